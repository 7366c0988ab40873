"""The rules for GEMMs: plain, of bytes, of float8 with scales, and grouped."""

import math
from typing import Any

import torch
from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.torch_backend.metadata import example, is_empty, shape_of
from tir.fusion.torch_backend.rules import scaled
from tir.fusion.torch_backend.translation import OpContext, OpKind, rule

_SCALE_BLOCK = 128


def _product(call: OpContext, a: Node, b: Node) -> Any:
    """It is not rounded yet."""
    result = call.ops.matmul(call.promoted(a), call.promoted(b))
    is_allowed = call.is_on_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return call.ops.with_tf32(result) if is_allowed and call.dtype is DataType.Float else result


rule(OpKind.MATMUL, "mm bmm")(_product)


@rule(OpKind.MATMUL, "addmm baddbmm")
def _added_product(call: OpContext, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Any:
    require(not isinstance(beta, Node), "its beta is symbolic")
    product = scaled(call, _product(call, a, b), alpha)
    return product if beta == 0 else product + scaled(call, call.promoted(bias), beta)


@rule(OpKind.MATMUL, "_int_mm")
def _int_mm(call: OpContext, a: Node, b: Node) -> Any:
    call.require_gpu()
    return _product(call, a, b)


@rule(OpKind.MATMUL, "_scaled_mm")
def _scaled_mm(
    call: OpContext, a: Node, b: Node, scale_a: Node, scale_b: Node, bias: Node | None = None,
    scale_result: Node | None = None, out_dtype: Any = None, use_fast_accum: bool = False,
) -> Any:  # fmt: skip
    ops, (m, k), (_, n) = call.ops, shape_of(a), shape_of(b)
    require(scale_result is None, "it scales its result")
    require(example(scale_a).dtype is example(scale_b).dtype is torch.float32, "its scales are not float32")
    require(not is_empty(a), "its operand is empty")
    left, right = (ops.cast(call.tensor(each), DataType.Float) for each in (a, b))
    if all(math.prod(shape_of(each)) == 1 for each in (scale_a, scale_b)):
        result = ops.matmul(left, right) * (
            ops.reshape(call.tensor(scale_a), []) * ops.reshape(call.tensor(scale_b), [])
        )
    elif [*shape_of(scale_a), *shape_of(scale_b)] == [m, 1, 1, n]:
        result = ops.matmul(left, right) * call.tensor(scale_a) * call.tensor(scale_b)
    else:
        rows, columns, depth = (call.positions(size, axis, 3) for axis, size in enumerate((m, n, k)))
        block = depth / _SCALE_BLOCK
        scales = [
            ops.index(call.tensor(scale_a), [_block_of(rows, m, shape_of(scale_a)[0]), block], clamp=True),
            ops.index(call.tensor(scale_b), [block, _block_of(columns, n, shape_of(scale_b)[1])], clamp=True),
        ]
        terms = ops.broadcast(left, [False, True, False]) * ops.broadcast(
            ops.permute(right, [1, 0]), [True, False, False]
        )
        result = ops.sum(terms * scales[0] * scales[1], [2])
    return result if bias is None else result + ops.cast(call.tensor(bias), DataType.Float)


@rule(OpKind.OTHER, "_grouped_mm")
def _grouped_mm(
    call: OpContext, a: Node, b: Node, offs: Node | None = None, bias: Node | None = None, out_dtype: Any = None
) -> Any:
    call.require_gpu()
    require(bias is None and out_dtype in (None, example(a).dtype), "it has a bias, or a result of another type")
    return _product(call, a, b) if offs is None else call.ops.grouped_mm(*map(call.tensor, (a, b, offs)))


def _block_of(positions: Any, length: Any, scales: Any) -> Any:
    """A scale is for one row or column, or for a block of them."""
    is_known = isinstance(length, int) and isinstance(scales, int)
    require(length == scales or (is_known and scales == -(-length // _SCALE_BLOCK)), "its scales have another shape")
    return positions if length == scales else positions / _SCALE_BLOCK
