"""Reductions, variances and scans."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tir.fusion.dtypes import DataType, element_type, is_given, is_inexact
from tir.fusion.errors import require
from tir.fusion.graph import OpNode
from tir.fusion.ops.elementwise import add, converted, div, lt, maximum, mul, sub, where, wide
from tir.fusion.ops.operands import (
    OPS, Operand, axes_of, axis_of, constant, flag, op, scalar, shape_of, size_of, tensor,
)  # fmt: skip
from tir.fusion.ops.shapes import full, placed, squeeze
from tir.ir import FLOAT32, INT32, INT64


def reduced(combine: str, arg: OpNode, axes: Sequence[int], keepdim: bool = False) -> OpNode:
    """The reduction with an elementwise op, in the operand's own type."""
    axes = sorted(axis % arg.ndim for axis in axes)
    result = OpNode("reduce", arg.dtype, arg.ndim - len(axes), (arg,), (combine, tuple(axes)))
    return placed(result, arg.ndim, [axis for axis in range(arg.ndim) if axis not in axes]) if keepdim else result


def _reduced_axes(arg: OpNode, dims: Any) -> Sequence[int]:
    """As in torch, a tensor with no axes may be reduced along 0 or -1."""
    rank = tensor(arg).ndim
    return range(rank) if dims is None else axes_of(arg, dims, max(rank, 1))[:rank]


def _accumulated(arg: OpNode, combine: str, dtype: object, run: Callable[[OpNode], OpNode]) -> OpNode:
    result = element_type(dtype) if is_given(dtype) else tensor(arg).dtype
    if combine in ("add", "mul") and not is_inexact(result) and not is_given(dtype):
        result = INT64
    values = converted(tensor(arg), result)
    if result.is_bool:
        return converted(run(converted(values, INT64 if combine == "add" else INT32)), result)
    return converted(run(wide(values)), result)


def _reduction(combine: str) -> Callable[..., OpNode]:
    def apply(arg: OpNode, dims: Any = None, keepdim: bool = False, dtype: Any = None, *, dim: Any = None) -> OpNode:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        require(dims is None or dim is None, "give `dims` or `dim`, not both")
        require(combine in ("add", "mul") or not is_given(dtype), "it takes no dtype", "cast the operand instead")
        dims = dim if dims is None else dims
        axes, keeps = _reduced_axes(arg, dims), flag(keepdim, "keepdim")
        return _accumulated(arg, combine, dtype, lambda values: reduced(combine, values, axes, keeps))

    return apply


def _scan(combine: str) -> Callable[..., OpNode]:
    def apply(arg: OpNode, dim: int, init: Operand | None = None) -> OpNode:
        def run(values: OpNode) -> OpNode:
            result = values
            if values.ndim or dim not in (0, -1):
                result = OpNode("scan", values.dtype, values.rank, (values,), (combine, axis_of(values, dim)))
            return result if init is None else OPS[combine](result, converted(scalar(init, "init"), values.dtype))

        return _accumulated(arg, combine, None, run)

    return apply


for _name, _combine in {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}.items():
    OPS[_name], OPS[f"cum{_name}"] = _reduction(_combine), _scan(_combine)


def moments(arg: OpNode, axes: Sequence[int]) -> tuple[OpNode, OpNode, OpNode]:
    """The mean and M2, the sum of the squared deviations from it, with the axes kept, and the count.

    This is the corrected two-pass algorithm: the deviations from an estimate of the mean add up to its error.
    """
    values = wide(arg) if arg.dtype.is_float else converted(arg, FLOAT32)
    count = functools.reduce(mul, [size_of(arg, axis) for axis in axes], constant(1))

    def total(terms: OpNode) -> OpNode:
        return reduced("add", terms, axes, keepdim=True)

    def average(headroom: int) -> OpNode:
        """Of up to `2 ** headroom` terms, whose sum is scaled so that it cannot overflow. With an FMA that is free."""
        return div(total(mul(values, 2.0**-headroom)), mul(converted(count, values.dtype), typed(2.0**-headroom)))

    def typed(number: float) -> OpNode:
        return converted(constant(number), values.dtype)

    plain_mean, estimate = average(16), average(40)
    plain_m2 = total(mul(centred := sub(values, plain_mean), centred))

    # The rounding error of a huge estimate would overflow when it is squared, so those deviations are scaled down.
    limits = np.finfo(values.dtype.numpy)
    is_huge, shift = lt(2.0 ** (limits.maxexp // 2 - 4), OPS["abs"](estimate)), limits.maxexp * 2 // 3
    scale, unscale = (where(is_huge, typed(2.0**power), typed(1.0)) for power in (-shift, shift))
    deviations, offset = mul(sub(values, estimate), scale), mul(estimate, scale)
    residual, squares = total(deviations), total(mul(deviations, deviations))
    error = div(residual, count)
    # Where the mean is smaller than the spread, the residual is no more exact than the estimate.
    has_offset = lt(squares, add(mul(mul(offset, offset), count), float(limits.tiny)))
    mean = where(has_offset, add(estimate, mul(error, unscale)), estimate)
    m2 = mul(mul(where(has_offset, maximum(sub(squares, mul(residual, error)), 0), squares), unscale), unscale)

    def corrected(plain: OpNode, better: OpNode) -> OpNode:
        return OpNode("corrected", plain.dtype, plain.rank, (plain, better, values), axes)

    return corrected(plain_mean, mean), corrected(plain_m2, m2), count


@op
def var_mean(arg: OpNode, dims: Sequence[int], correction: Operand = 1, keepdim: bool = False) -> tuple[OpNode, OpNode]:
    axes = _reduced_axes(arg, dims)
    mean, m2, count = moments(arg, axes)
    variance = div(m2, maximum(sub(count, scalar(correction, "the correction")), 0))
    return (variance, mean) if flag(keepdim, "keepdim") else (squeeze(variance, axes), squeeze(mean, axes))


@op
def var(arg: OpNode, dims: Sequence[int], correction: Operand = 1, keepdim: bool = False) -> OpNode:
    return var_mean(arg, dims, correction, keepdim)[0]


@op
def welford(arg: OpNode, dims: Sequence[int]) -> tuple[OpNode, OpNode, OpNode]:
    axes = _reduced_axes(arg, dims)
    mean, m2, count = moments(arg, axes)
    kept = [size for axis, size in enumerate(shape_of(arg)) if axis not in axes]
    return squeeze(mean, axes), squeeze(m2, axes), full(kept, count, DataType.Int)
