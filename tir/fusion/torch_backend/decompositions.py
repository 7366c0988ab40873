"""The ops that PyTorch decomposes as it traces, so that tir needs no rules for them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.utils._pytree import tree_map_only

# PyTorch decomposes these before tir sees them. It lists only the ops whose decompositions have rules throughout: any
# other is better left to PyTorch's own kernel.
_DECOMPOSED = """_batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _safe_softmax
    _softmax _softmax_backward_data addcdiv addcmul arange binary_cross_entropy_with_logits dot elu elu_backward gelu
    gelu_backward glu glu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward huber_loss huber_loss_backward leaky_relu leaky_relu_backward linalg_vector_norm
    log_sigmoid_backward log_sigmoid_forward logsumexp masked_fill mish mish_backward mse_loss mse_loss_backward mv
    nan_to_num native_batch_norm_backward native_dropout_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward nll_loss_backward nll_loss_forward select_backward select_scatter
    sigmoid_backward silu_backward slice_backward smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward
    stack std tanh_backward threshold threshold_backward tril triu""".split()

# Their kernels compute in float32 and round once, but their decompositions would round, or overflow, at each op.
_ROUNDED_ONCE = ("native_dropout_backward", "nll_loss_forward")
_HALVES = (torch.float16, torch.bfloat16)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table = dict(get_decompositions([getattr(aten, name) for name in _DECOMPOSED if hasattr(aten, name)]))
    ops = [getattr(aten, name).default for name in _ROUNDED_ONCE]
    return table | {op: functools.partial(_in_float32, table[op]) for op in ops}


def _in_float32(decompose: Callable[..., Any], first: torch.Tensor, *rest: Any) -> Any:
    """For an op whose results all have the type of its first operand."""
    if first.dtype not in _HALVES:
        return decompose(first, *rest)
    operands = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype in _HALVES else x, (first, *rest))
    return tree_map_only(torch.Tensor, lambda x: x.to(first.dtype), decompose(*operands))
