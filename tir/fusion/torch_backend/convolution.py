"""The rules for convolution. They take the forms in which tir, with what it fuses, was measured to match cuDNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.torch_backend.metadata import example, is_empty, shape_of
from tir.fusion.torch_backend.translation import SLOWER, OpContext, OpKind, rule
from tir.ir.target import DEFAULT_GPU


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
    require(filters * dtype.itemsize % DEFAULT_GPU.vector_bytes == 0, SLOWER)


def _allows_tf32() -> bool:
    """cuDNN's flag alone is on by default, and cuDNN often declines, so a user may count on all of float32's bits."""
    return bool(torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "tf32")


def _with_precision(call: OpContext, result: Any) -> Any:
    return call.ops.with_tf32(result) if result.dtype() is DataType.Float and _allows_tf32() else result


def _operands(call: OpContext, input: Node, weight: Node, stride: Sequence[int], groups: int) -> list[Any]:
    """With zeros that fill the channels up to whole vectors, unless the windows are patches, which are read once."""
    operands, (_, channels, *taps) = [call.tensor(input), call.tensor(weight)], shape_of(weight)
    missing = -channels % (DEFAULT_GPU.vector_bytes // example(input).dtype.itemsize)
    if groups > 1 or not missing or max(taps) <= min(stride):
        return operands
    image, filters = (call.ops.pad(each, [0, 0] * len(taps) + [0, missing]) for each in operands)
    # An image in another layout is stored anyway, as it is transposed.
    return [call.ops.segment_set(image) if example(input).stride(1) == 1 else image, call.ops.segment_set(filters)]


@rule(OpKind.OTHER, "convolution")
def _convolution(
    call: OpContext, input: Node, weight: Node, bias: Node | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
) -> Any:  # fmt: skip
    _require_fast(call, input, weight, transposed, groups)
    operands = *_operands(call, input, weight, stride, groups), bias and call.tensor(bias)
    return _with_precision(call, call.ops.convolution(*operands, stride, padding, dilation, groups))


@rule(OpKind.OTHER, "convolution_backward")
def _convolution_backward(
    call: OpContext, grad: Node, input: Node, weight: Node, bias_sizes: Any, stride: Sequence[int],
    padding: Sequence[int], dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
    output_mask: Sequence[bool],
) -> Any:  # fmt: skip
    _require_fast(call, input, weight, transposed, groups, is_of_weight=output_mask[1])
    ops, seed, options = call.ops, call.tensor(grad), (stride, padding, dilation, groups)
    of_input, _ = ops.convolution_backward(seed, call.tensor(input), call.tensor(weight), *options)
    _, of_weight = ops.convolution_backward(seed, *_operands(call, input, weight, stride, groups), *options)
    of_weight = ops.slice(_with_precision(call, of_weight), [0] * seed.ndim, shape_of(weight))
    return _with_precision(call, of_input), of_weight, ops.sum(seed, [0, *range(2, seed.ndim)])
