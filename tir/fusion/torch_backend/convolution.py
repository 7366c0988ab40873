"""The rules for convolution. They take the layouts and types whose implicit GEMM reads whole vectors of channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from tir.fusion.errors import require
from tir.fusion.torch_backend.metadata import example, is_empty, shape_of
from tir.fusion.torch_backend.translation import SLOWER, OpContext, OpKind, rule

_VECTOR = 8  # Of half floats.


def _require_fast(call: OpContext, input: Node, weight: Node, transposed: bool, groups: int) -> None:
    require(not transposed, "it is transposed")
    require(not is_empty(input), "its input is empty")
    call.require_gpu()
    image, channels = example(input), shape_of(weight)[:2]
    is_in_vectors = all(isinstance(each, int) and each % _VECTOR == 0 for each in channels)
    is_channels_last = isinstance(image.stride(1), int) and image.stride(1) == 1
    require(image.dtype in (torch.float16, torch.bfloat16) and groups == 1 and is_in_vectors, SLOWER)
    require(is_channels_last, f"{SLOWER}, unless the input has torch.channels_last")


@rule(OpKind.OTHER, "convolution")
def _convolution(
    call: OpContext, input: Node, weight: Node, bias: Node | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
) -> Any:  # fmt: skip
    _require_fast(call, input, weight, transposed, groups)
    operands = [each and call.tensor(each) for each in (input, weight, bias)]
    return call.ops.convolution(*operands, stride, padding, dilation, groups)


@rule(OpKind.OTHER, "convolution_backward")
def _convolution_backward(
    call: OpContext, grad: Node, input: Node, weight: Node, bias_sizes: Any, stride: Sequence[int],
    padding: Sequence[int], dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
    output_mask: Sequence[bool],
) -> Any:  # fmt: skip
    _require_fast(call, input, weight, transposed, groups)
    gradients = call.ops.convolution_backward(
        *map(call.tensor, (grad, input, weight)), stride, padding, dilation, groups
    )
    return *gradients, call.ops.sum(call.tensor(grad), [0, *range(2, example(grad).ndim)])
