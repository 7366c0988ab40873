"""The rules for convolution. They take the forms in which tir, with what it fuses, was measured to match cuDNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.torch_backend.metadata import example, is_empty, shape_of
from tir.fusion.torch_backend.translation import SLOWER, OpContext, OpKind, rule

_VECTOR = 8  # Of half floats.


def _require_fast(
    call: OpContext, input: Node, weight: Node, transposed: bool, groups: int, is_of_weight: bool = False
) -> None:
    require(not transposed, "it is transposed")
    require(not is_empty(input), "its input is empty")
    call.require_gpu()
    dtype, (filters, channels, *taps) = example(input).dtype, shape_of(weight)
    is_fixed = all(isinstance(each, int) for each in (*shape_of(input)[1:], *shape_of(weight)))
    require(is_fixed, "each size of its image would need a build")
    is_half = dtype in (torch.float16, torch.bfloat16)
    if groups > 1:
        is_depthwise = filters == groups and channels == 1 and len(taps) == 2
        require(is_depthwise and (is_half or dtype is torch.float32), SLOWER)
        return
    # The tensor cores cannot transpose TF32 operands, as the weight's gradient needs.
    require(is_half or (dtype is torch.float32 and _allows_tf32() and not is_of_weight), SLOWER)
    require(filters % _VECTOR == 0 and (channels % _VECTOR == 0 or channels < _VECTOR), SLOWER)


def _allows_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")


def _with_precision(call: OpContext, result: Any) -> Any:
    return call.ops.with_tf32(result) if result.dtype() is DataType.Float and _allows_tf32() else result


@rule(OpKind.OTHER, "convolution")
def _convolution(
    call: OpContext, input: Node, weight: Node, bias: Node | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
) -> Any:  # fmt: skip
    _require_fast(call, input, weight, transposed, groups)
    operands = [each and call.tensor(each) for each in (input, weight, bias)]
    return _with_precision(call, call.ops.convolution(*operands, stride, padding, dilation, groups))


@rule(OpKind.OTHER, "convolution_backward")
def _convolution_backward(
    call: OpContext, grad: Node, input: Node, weight: Node, bias_sizes: Any, stride: Sequence[int],
    padding: Sequence[int], dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
    output_mask: Sequence[bool],
) -> Any:  # fmt: skip
    _require_fast(call, input, weight, transposed, groups, is_of_weight=output_mask[1])
    gradients = call.ops.convolution_backward(
        *map(call.tensor, (grad, input, weight)), stride, padding, dilation, groups
    )
    return *(_with_precision(call, each) for each in gradients), call.ops.sum(
        call.tensor(grad), [0, *range(2, example(grad).ndim)]
    )
