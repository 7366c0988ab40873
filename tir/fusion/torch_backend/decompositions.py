"""The ops that are decomposed as PyTorch traces, so that tir needs no rules for them.

Most decompositions are PyTorch's own. Only those are listed whose pieces all have rules, and fuse into about as little
work as the op's kernel does. Any other op is better left to that kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions as by_pytorch, get_decompositions
from torch._dispatch.python import no_python_dispatcher
from torch.fx import Graph
from torch.utils._pytree import tree_leaves, tree_map_only

from tir.fusion.torch_backend.attention import DECOMPOSITIONS
from tir.fusion.torch_backend.metadata import check_tensor

aten = torch.ops.aten
Decomposition = Callable[..., Any]

_BY_PYTORCH = {
    "elementwise": """addcdiv addcmul deg2rad heaviside logaddexp logaddexp2 logical_xor logit logit_backward
        masked_fill mvlgamma nan_to_num rad2deg sinc special_entr special_log_ndtr special_xlog1py xlogy""",
    "activations": """_log_softmax _log_softmax_backward_data _prelu_kernel _prelu_kernel_backward _safe_softmax
        _softmax _softmax_backward_data celu elu elu_backward gelu gelu_backward glu glu_backward hardshrink hardsigmoid
        hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward
        log_sigmoid_backward log_sigmoid_forward mish mish_backward native_dropout_backward sigmoid_backward
        silu_backward softplus softplus_backward softshrink tanh_backward threshold threshold_backward""",
    "norms": """_batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm _fused_rms_norm_backward
        _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
        _weight_norm_interface batch_norm_backward native_batch_norm_backward native_group_norm
        native_group_norm_backward native_layer_norm native_layer_norm_backward""",
    "losses": """binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
        huber_loss_backward mse_loss mse_loss_backward nll_loss2d_backward nll_loss2d_forward nll_loss_backward
        nll_loss_forward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward""",
    "reductions": "aminmax count_nonzero dist linalg_vector_norm logsumexp nansum norm renorm std std_mean trace",
    "products": "_euclidean_dist addmv addr affine_grid_generator dot linalg_cross mv vdot",
    "factories": """arange eye hann_window linspace logspace""",
    "copies": """_chunk_cat alias_copy block_diag channel_shuffle diag_embed diagonal_backward expand_copy im2col
        narrow_copy permute_copy pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d rot90 select_backward slice_backward
        split_with_sizes_copy squeeze_copy stack t_copy transpose_copy tril triu unbind_copy unsqueeze_copy
        view_copy""",
    "indexing": """_unsafe_masked_index _unsafe_masked_index_put_accumulate col2im index_add index_copy
        index_fill max_unpool2d max_unpool3d unfold_backward""",
}

# Their kernels compute in float32 and round once, but their decompositions would round, or overflow, at each op.
_ROUNDED_ONCE = """addmv dist linalg_cross logaddexp logaddexp2 native_dropout_backward nll_loss2d_forward
    nll_loss_forward renorm""".split()
_HALVES = (torch.float16, torch.bfloat16)

# Each is the op of the same name on every tensor of a list. Reductions stay, since each tensor would need its launches.
_FOREACH = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""
_FOREACH_RENAMED = {"maximum": torch.clamp_min, "minimum": torch.clamp_max, "zero": torch.zeros_like, "copy": aten.copy}

_OWN: dict[str, Decomposition] = {}


def _decomposes(names: str) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        _OWN.update(dict.fromkeys(names.split(), function))
        return function

    return register


@functools.cache
def decompositions() -> dict[Any, Decomposition]:
    names = [name for group in _BY_PYTORCH.values() for name in group.split() if hasattr(aten, name)]
    table = dict(get_decompositions([getattr(aten, name) for name in names]))
    table |= {op: function for name, function in _OWN.items() for op in _overloads(name)}
    for name, function in ({name: getattr(torch, name) for name in _FOREACH.split()} | _FOREACH_RENAMED).items():
        table |= dict.fromkeys(_overloads(f"_foreach_{name}"), functools.partial(_for_each, function))
    for name in ("addcdiv", "addcmul"):  # These take a tensor with a factor for each entry of the lists.
        del table[getattr(aten, f"_foreach_{name}").Tensor]
    for op in (op for name in _ROUNDED_ONCE for op in _overloads(name) if op in table):
        table[op] = functools.partial(_in_float32, table[op])
    for op in (op for name in ("index_add", "index_copy", "index_fill") for op in _overloads(name) if op in table):
        table[op] = functools.partial(_with_index_from_start, table[op], "fill" in op.name())
    return {op: functools.partial(_if_supported, function) for op, function in table.items()} | DECOMPOSITIONS


def keep_resizing_of_bytes_whole(graph: Graph) -> None:
    """In Dynamo's graph. Tracing would decompose it into floats, which round unlike eager's fixed point."""

    def whole(function: Callable[..., Any]) -> Callable[..., Any]:
        def resize(*args: Any, **options: Any) -> Any:
            with no_python_dispatcher():
                return function(*args, **options)

        return resize

    for node in graph.nodes:
        name, result = getattr(node.target, "__name__", ""), node.meta.get("example_value")
        if name.startswith(("interpolate", "upsample")) and isinstance(result, Tensor) and result.dtype is torch.uint8:
            node.target = whole(node.target)


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, name)
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    return [op for op in ops if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())]


def _if_supported(decompose: Decomposition, *args: Any, **options: Any) -> Any:
    """The op stays whole if its pieces would all run in PyTorch, or cannot be traced, which would cost the graph."""
    operands = [each for each in tree_leaves((args, options)) if isinstance(each, Tensor)]
    try:
        for each in operands:
            check_tensor(each)
        results = decompose(*args, **options)
    except RuntimeError:
        return NotImplemented
    # None of these ops is a view, but a decomposition with nothing to do may give one.
    memory = {each.untyped_storage()._cdata for each in operands}
    return tree_map_only(Tensor, lambda x: x.clone() if x.untyped_storage()._cdata in memory else x, results)


def _in_float32(decompose: Decomposition, *args: Any, **options: Any) -> Any:
    """For an op whose results all have the type of its operands."""
    dtypes = {each.dtype for each in args if isinstance(each, Tensor) and each.is_floating_point()}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALVES:
        return decompose(*args, **options)
    operands = tree_map_only(Tensor, lambda x: x.float() if x.dtype is dtype else x, args)
    return tree_map_only(Tensor, lambda x: x.to(dtype), decompose(*operands, **options))


def _with_index_from_start(
    decompose: Decomposition, may_be_negative: bool, x: Tensor, dim: int, index: Tensor, *args: Any, **options: Any
) -> Any:
    """These ops become an `index_put`, which would count a negative index from the end even where they must fail."""
    length = x.shape[dim] if x.ndim else 1
    positions = torch.where(index < 0, index + length if may_be_negative else length, index)
    return decompose(x, dim, positions, *args, **options)


def _for_each(function: Decomposition, *args: Any, **options: Any) -> list[Tensor]:
    """An argument that is no list is the same for all."""
    count = len(next(each for each in args if isinstance(each, list | tuple)))
    calls = zip(*(each if isinstance(each, list | tuple) else [each] * count for each in args), strict=True)
    if function in (torch.addcdiv, torch.addcmul):
        return [function(*each[:3], value=each[3] if len(each) > 3 else 1) for each in calls]
    return [function(*each, **options) for each in calls]


@_decomposes("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    copies = x.reshape([each for _, size in pairs for each in (1, size)]).expand(
        [each for pair in pairs for each in pair]
    )
    return copies.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])


@_decomposes("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """Two slices are read in whole vectors, and have no indices to check."""
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        start = -shift % x.shape[dim] if x.numel() else 0
        x = torch.cat([aten.slice(x, dim, start), aten.slice(x, dim, 0, start)], dim)
    return x


for _view in ("as_strided", "diagonal", "unfold"):
    _OWN[f"{_view}_copy"] = functools.partial(
        lambda view, *args: view(*args).clone(memory_format=torch.contiguous_format), getattr(aten, _view)
    )


def _pad_backward(pad: Decomposition, grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    """Padding the positions along an axis tells where each element came from."""
    result = grad
    for back in range(len(padding) // 2):
        axis = x.ndim - 1 - back
        sources = pad(torch.arange(x.shape[axis], device=x.device)[None], padding[2 * back : 2 * back + 2])[0]
        zeros = result.new_zeros([*result.shape[:axis], *x.shape[axis:]])
        result = aten._unsafe_index_put(zeros, [*[None] * axis, sources], result, True)
    return result


for _mode in ("reflection", "replication"):
    _decomposes(f"{_mode}_pad1d_backward {_mode}_pad2d_backward {_mode}_pad3d_backward")(
        functools.partial(_in_float32, functools.partial(_pad_backward, getattr(aten, f"{_mode}_pad1d")))
    )


@_decomposes("embedding_dense_backward")
def _embedding_gradient(grad: Tensor, tokens: Tensor, count: int, padding: int, is_scaled: bool) -> Any:
    """Half floats are added in float32. With few tokens, a row of sums for each spares a whole table of that type."""
    flat, last = tokens.reshape(-1), tokens.numel()
    if grad.dtype not in _HALVES or not 0 < 2 * last < count:
        return by_pytorch.embedding_dense_backward(grad, tokens, count, padding, is_scaled)
    # A token's sums are in the row of its first use. The last row stays zero, and serves all the unused tokens.
    is_used = (flat >= 0) & (flat < count) & (flat != padding)
    uses = torch.where(is_used, torch.arange(last, dtype=torch.int32, device=flat.device), last)
    flat = flat.long().clamp(0, count - 1)
    firsts = uses.new_full([count], last).scatter_reduce(0, flat, uses, "amin")
    rows = torch.where(is_used, aten._unsafe_index(firsts, [flat]), last)
    sums = by_pytorch.embedding_dense_backward(grad.reshape(last, -1).float(), rows, last + 1, last, is_scaled)
    return aten._unsafe_index(sums, [firsts]).to(grad.dtype)


@_decomposes("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """cuDNN leaves the bias to a slow kernel of PyTorch's. As an op of its own, it fuses with its neighbours."""
    if bias is None or not x.is_cuda:
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + bias.view(-1, *[1] * (weight.ndim - 2))


@_decomposes("convolution_backward")
def _convolution_backward(grad: Tensor, *args: Any) -> Any:
    """Each gradient is an op of its own, since tir is the faster for some and cuDNN for others."""
    *operands, mask = args
    if not grad.is_cuda or (sum(mask) == 1 and not mask[2]):
        return NotImplemented
    of_input = aten.convolution_backward(grad, *operands, [True, False, False])[0] if mask[0] else None
    of_weight = aten.convolution_backward(grad, *operands, [False, True, False])[1] if mask[1] else None
    return of_input, of_weight, grad.sum([0, *range(2, grad.ndim)]) if mask[2] else None


@_decomposes("take")
def _take(x: Tensor, index: Tensor) -> Any:
    return aten.index(x.reshape(-1), [index])


@_decomposes("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return aten.index_put(x.reshape(-1), [index], source.reshape(index.shape), accumulate).view(x.shape)


@_decomposes("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if source.numel() == 0:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    positions = (mask.reshape(-1).cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, source.reshape(-1)[positions].view(x.shape), x).contiguous()


@_decomposes("histc")
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """A router counts its tokens with it. Without a range, it would have to read that of the data back."""
    if not (bins > 0 and -math.inf < min < max < math.inf) or x.dtype in _HALVES:
        return NotImplemented
    values = x.reshape(-1) if x.is_floating_point() else x.reshape(-1).long()
    is_counted, scaled = (values >= min) & (values <= max), (values - min) * bins
    positions = scaled / (max - min) if x.is_floating_point() else scaled // (max - min)
    index = torch.where(is_counted, positions, 0).long().clamp(0, bins - 1)
    return aten._unsafe_index_put(x.new_zeros(bins, dtype=torch.int64), [index], is_counted.long(), True).to(x.dtype)


@_decomposes("hardshrink_backward softshrink_backward")
def _shrink_backward(grad: Tensor, x: Tensor, bound: float) -> Tensor:
    return torch.where(x.abs() <= bound, 0, grad)


@_decomposes("fmax")
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a > b), a, b)


@_decomposes("fmin")
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a < b), a, b)


@_decomposes("angle")
def _angle(x: Tensor) -> Any:
    return (
        torch.where(x.isnan(), x, torch.where(x < 0, math.pi, torch.zeros_like(x)))
        if x.is_floating_point()
        else NotImplemented
    )


@_decomposes("addbmm")
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """One GEMM, whose K runs over the batch too."""
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@_decomposes("_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Any:
    """For the orders 0 and infinity, each of PyTorch's kernels has its own way with a NaN, and none has the norm's."""
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1) if 0 < p < math.inf else NotImplemented
