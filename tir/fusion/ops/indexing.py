"""Gathers and scatters.

A scatter gives a copy of its operand with some elements replaced, and where an index repeats the last value stays. With
`combine`, which is "add", "mul", "maximum" or "minimum", every value is combined with the element instead. Floats are
added in order, unless `repeatable` is False, which lets a GPU use atomics.
"""

import math
from collections.abc import Sequence

from tir.fusion.errors import require
from tir.fusion.graph import Addressing, OpNode
from tir.fusion.ops.elementwise import add, converted, div, lt, mapped, mul, where, wide
from tir.fusion.ops.operands import OPS, Operand, axis_of, describe, flag, listed, op, operand, scalar, tensor
from tir.fusion.ops.reductions import reduced
from tir.fusion.ops.shapes import placed, squeeze
from tir.ir import INT32, INT64, DType

_COMBINERS = (None, "add", "mul", "maximum", "minimum")


def _as_index(index: OpNode) -> OpNode:
    require(tensor(index, "the index").dtype.is_integer, f"the index must hold integers, but is {describe(index)}")
    return converted(index, INT64)


def _along(arg: OpNode, index: OpNode, axis: int, broadcasts: bool) -> tuple[list[OpNode], Addressing]:
    """One index with all the axes of the operand."""
    index = _as_index(index)
    require(index.rank == arg.rank, f"the index must have {arg.ndim} axes like the operand, but has {index.ndim}")
    return [index], Addressing(tuple(None if each == axis else each for each in range(arg.ndim)), broadcasts)


def _advanced(arg: OpNode, indices: Sequence[OpNode | None]) -> tuple[list[OpNode], Addressing]:
    """As in NumPy, the indices broadcast. Their axes replace the indexed ones, or lead if those are not adjacent."""
    given = {axis: _as_index(each) for axis, each in enumerate(listed(indices, "the indices")) if each is not None}
    require(len(indices) <= tensor(arg).ndim, f"there are {len(indices)} indices for {describe(arg)}")
    require(given, "there must be at least one index")
    count, kept = max(each.ndim for each in given.values()), [axis for axis in range(arg.ndim) if axis not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    places = {axis: at if at < first else at + count for at, axis in enumerate(kept)}
    end = first + count
    aligned = [placed(each, count + len(kept), range(end - each.ndim, end)) for each in given.values()]
    return aligned, Addressing(tuple(map(places.get, range(arg.ndim))), broadcasts=True)


def _gathered(arg: OpNode, indices: Sequence[OpNode], addressing: Addressing) -> OpNode:
    return OpNode("gather", arg.dtype, indices[0].rank, (arg, *indices), addressing)


def _scattered(
    arg: OpNode,
    source: Operand,
    indices: Sequence[OpNode],
    addressing: Addressing,
    combine: str | None,
    repeatable: bool,
) -> OpNode:
    require(combine in _COMBINERS, f"combine must be one of {_COMBINERS}, not {combine!r}")
    source, rank = converted(operand(source), arg.dtype), indices[0].ndim
    require(source.ndim <= rank, f"the values have {source.ndim} axes, but the indices select only {rank}")
    source = placed(source, rank, range(rank - source.ndim, rank))
    detail = addressing._replace(combine=combine, is_repeatable=flag(repeatable, "repeatable"))

    def scatter(old: OpNode, new: OpNode) -> OpNode:
        return OpNode("scatter", old.dtype, arg.rank, (old, new, *indices), detail)

    if combine is None:
        return scatter(arg, source)
    # A GPU has fast atomics for integers of 32 bits and more, and those give the same result in any order.
    inner = arg.dtype.compute_type if arg.dtype.is_float or arg.dtype.bits >= 32 else INT32
    old, new = converted(arg, inner), converted(source, inner)
    if inner.is_float and combine in ("maximum", "minimum"):
        keys = scatter(*(_sort_key(each, is_nan_greatest=combine == "maximum") for each in (old, new)))
        return converted(mapped("ordered_bits", inner, keys), arg.dtype)
    return converted(scatter(old, new), arg.dtype)


def _sort_key(values: OpNode, is_nan_greatest: bool) -> OpNode:
    dtype = DType(f"int{values.dtype.bits}")
    of_nan = converted(dtype.highest if is_nan_greatest else dtype.lowest, dtype)
    return where(OPS["isnan"](values), of_nan, mapped("ordered_bits", dtype, values))


@op
def gather(arg: OpNode, index: OpNode, dim: int) -> OpNode:
    return _gathered(arg, *_along(arg, index, axis_of(tensor(arg), dim), broadcasts=False))


@op
def take_along_axis(arg: OpNode, index: OpNode, dim: int) -> OpNode:
    return _gathered(arg, *_along(arg, index, axis_of(tensor(arg), dim), broadcasts=True))


@op
def index_select(arg: OpNode, index: OpNode, dim: int) -> OpNode:
    axis = axis_of(tensor(arg), dim)
    require(tensor(index, "the index").ndim <= 1, f"the index must have at most one axis, but is {describe(index)}")
    return take_along_axis(arg, placed(index, arg.ndim, [axis] * index.ndim), axis)


@op
def index(arg: OpNode, indices: Sequence[OpNode | None], clamp: bool = False) -> OpNode:
    """`arg[indices]`, where None keeps an axis. With `clamp`, a negative or too large index reads the border."""
    aligned, addressing = _advanced(arg, indices)
    return _gathered(arg, aligned, addressing._replace(clamps=flag(clamp, "clamp")))


@op
def index_put(
    arg: OpNode, indices: Sequence[OpNode | None], values: Operand, combine: str | None = None, repeatable: bool = True
) -> OpNode:
    """A copy of `arg` after `arg[indices] = values`."""
    return _scattered(arg, values, *_advanced(arg, indices), combine, repeatable)


@op
def scatter(
    arg: OpNode, index: OpNode, src: Operand, dim: int, combine: str | None = None, repeatable: bool = True
) -> OpNode:
    """A copy of `arg` with `src` in the elements that `gather` would read."""
    return _scattered(arg, src, *_along(arg, index, axis_of(tensor(arg), dim), broadcasts=False), combine, repeatable)


@op
def select(arg: OpNode, index: Operand, dim: int) -> OpNode:
    axis = axis_of(tensor(arg), dim)
    return OpNode("select", arg.dtype, arg.ndim - 1, (arg,), axis, (scalar(index, "the index"),))


@op
def embedding_fwd(
    input: OpNode,
    weight: OpNode,
    padding_idx: Operand | None = None,
    max_norm: Operand | None = None,
    norm_type: Operand | None = None,
    scale_grad_by_freq: Operand | None = None,
    sparse: Operand | None = None,
) -> OpNode:
    """Only the gradient depends on `padding_idx`, `scale_grad_by_freq` and `sparse`."""
    require(tensor(weight, "the weight").ndim == 2, f"the weight must have 2 axes, but is {describe(weight)}")
    rank = tensor(input, "the input").ndim
    table = placed(weight, max(rank, 1) + 1, [max(rank, 1) - 1, max(rank, 1)])
    rows = take_along_axis(table, placed(input, table.ndim, range(rank)), table.ndim - 2)
    if max_norm is not None:
        limit, order = scalar(max_norm, "max_norm"), scalar(2.0 if norm_type is None else norm_type, "norm_type")
        norm = _row_norms(wide(rows), order)
        rows = converted(where(lt(limit, norm), mul(rows, div(limit, add(norm, 1e-7))), rows), weight.dtype)
    return rows if rank else squeeze(rows, [0])


def _row_norms(rows: OpNode, order: OpNode) -> OpNode:
    """The orders 0 and infinity are limits, which the general formula does not reach."""
    sizes, power = OPS["abs"](rows), OPS["pow"]
    norms: OpNode = power(reduced("add", power(sizes, order), [-1], keepdim=True), div(1.0, order))
    limits = {0.0: ("add", OPS["sign"](sizes)), math.inf: ("maximum", sizes), -math.inf: ("minimum", sizes)}
    for special, (combine, terms) in limits.items():
        if order.op != "constant" or order.detail == special:
            norms = where(OPS["eq"](order, special), reduced(combine, terms, [-1], keepdim=True), norms)
    return norms
