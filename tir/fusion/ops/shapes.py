"""Views, padding, concatenation, sizes, and factory ops."""

import functools
from collections.abc import Sequence

from tir.fusion.dtypes import DataType, element_type
from tir.fusion.errors import require
from tir.fusion.graph import OpNode
from tir.fusion.ops.elementwise import add, common_type, converted, le, mul, where
from tir.fusion.ops.operands import (
    OPS, Operand, Shape, axes_of, axis_of, constant, describe, flag, listed, memory_order, op, operand, permutation,
    scalar, scalars, shape_of, size_of, tensor,
)  # fmt: skip
from tir.ir import INT64


def arranged(arg: OpNode, sources: Sequence[int | None], drops_expanded: bool = False) -> OpNode:
    """Each axis of the result is one of `arg`, or a new one of size 1. Those that are left out must have size 1."""
    return OpNode("arrange", arg.dtype, len(sources), (arg,), (tuple(sources), drops_expanded))


def placed(arg: OpNode, rank: int, places: Sequence[int]) -> OpNode:
    """`arg` with its axes at `places` among `rank` axes."""
    return arranged(arg, [places.index(axis) if axis in places else None for axis in range(rank)])


@op
def broadcast(arg: OpNode, is_broadcast_dim: Sequence[bool]) -> OpNode:
    kept = [axis for axis, is_new in enumerate(listed(is_broadcast_dim, "is_broadcast_dim")) if not is_new]
    require(len(kept) == tensor(arg).ndim, f"is_broadcast_dim must have a False for each of the {arg.ndim} axes")
    return placed(arg, len(is_broadcast_dim), kept)


@op
def expand(arg: OpNode, shape: Shape) -> OpNode:
    sizes = scalars(shape, "the shape")
    require(len(sizes) >= tensor(arg).ndim, f"{describe(arg)} cannot expand to a shape of {len(sizes)} axes")
    aligned = placed(arg, len(sizes), range(len(sizes) - arg.ndim, len(sizes)))
    return OpNode("expand", arg.dtype, len(sizes), (aligned,), sizes=sizes)


@op
def broadcast_in_dim(arg: OpNode, shape: Shape, broadcast_dims: Sequence[int]) -> OpNode:
    rank = len(listed(shape, "the shape"))
    places = axes_of(tensor(arg), broadcast_dims, rank)
    require(len(places) == arg.ndim, f"broadcast_dims must have an entry for each of the {arg.ndim} axes")
    require(list(places) == sorted(places), f"broadcast_dims must increase, but is {broadcast_dims}", "permute first")
    return expand(placed(arg, rank, places), shape)


@op
def permute(arg: OpNode, dims: Sequence[int]) -> OpNode:
    return arranged(arg, permutation(tensor(arg), dims, "dims"))


@op
def squeeze(arg: OpNode, dims: Sequence[int], squeeze_expanded: bool = False) -> OpNode:
    dropped = axes_of(tensor(arg), dims)
    kept = [axis for axis in range(arg.ndim) if axis not in dropped]
    return arranged(arg, kept, flag(squeeze_expanded, "squeeze_expanded"))


@op
def reshape(arg: OpNode, new_shape: Shape) -> OpNode:
    sizes = scalars(new_shape, "the shape")
    return OpNode("reshape", tensor(arg).dtype, len(sizes), (arg,), sizes=sizes)


@op
def slice(
    arg: OpNode,
    start_indices: Shape,
    end_indices: Shape,
    strides: Shape | None = None,
    manual_normalization: bool = False,
) -> OpNode:
    rank = tensor(arg).ndim
    given_strides = [1] * rank if strides is None else strides
    sizes: tuple[OpNode, ...] = ()
    for name, values in (("start_indices", start_indices), ("end_indices", end_indices), ("strides", given_strides)):
        sizes += scalars(values, name)
        require(len(values) == rank, f"{name} must have an entry for each of the {rank} axes, but has {len(values)}")
    return OpNode("slice", arg.dtype, rank, (arg,), sizes=sizes)


@op
def pad(arg: OpNode, pad_widths: Shape, value: Operand | None = None) -> OpNode:
    widths, rank = scalars(pad_widths, "pad_widths"), tensor(arg).ndim
    require(len(widths) % 2 == 0 and len(widths) <= 2 * rank, f"pad_widths must be at most {rank} pairs")
    filler = converted(scalar(0 if value is None else value, "the value"), arg.dtype)
    return OpNode("pad", arg.dtype, rank, (arg, filler), sizes=widths)


@op
def cat(tensors: Sequence[OpNode], dim: int = 0, manual_padding: bool = False) -> OpNode:
    pieces = [tensor(each, "each tensor") for each in listed(tensors, "tensors")]
    require(pieces, "there must be at least one tensor")
    require(len({each.rank for each in pieces}) == 1, f"the tensors differ in rank: {[each.rank for each in pieces]}")
    dtype, axis = common_type(*pieces), axis_of(pieces[0], dim)
    if flag(manual_padding, "manual_padding"):
        # Each is zero wherever another has its elements.
        return converted(functools.reduce(add, pieces), dtype)
    return OpNode("cat", dtype, pieces[0].rank, tuple(converted(each, dtype) for each in pieces), axis)


@op
def full(shape: Shape, fill_value: Operand, dtype: DataType) -> OpNode:
    value = converted(scalar(fill_value, "the fill value"), element_type(dtype))
    sizes = scalars(shape, "the shape")
    return OpNode("full", value.dtype, len(sizes), (value,), sizes=sizes)


def arange(length: Operand) -> OpNode:
    return OpNode("iota", INT64, 1, sizes=(scalar(length, "the length"),))


def positions(arg: OpNode, axis: int) -> OpNode:
    """The index along one axis, in a form that broadcasts against `arg`."""
    return placed(arange(size_of(arg, axis)), arg.ndim, [axis % arg.ndim])


@op
def iota(
    length: Operand, start: Operand | None = None, step: Operand | None = None, dtype: DataType = DataType.Int
) -> OpNode:
    result = element_type(dtype)
    require(not result.is_bool, "the dtype cannot be Bool")
    if start is None and step is None:
        return converted(arange(length), result)
    inner = result.compute_type
    first, stride = (
        converted(scalar(default if each is None else each, "the start or the step"), inner)
        for each, default in ((start, 0), (step, 1))
    )
    return converted(add(mul(converted(arange(length), inner), stride), first), result)


@op
def triu(input: OpNode, diagonal: Operand = 0) -> OpNode:
    require(tensor(input).ndim >= 2, f"the operand must have at least 2 axes, but is {describe(input)}")
    offset = scalar(diagonal, "the diagonal")
    require(offset.dtype.is_integer, f"the diagonal must be an integer, not {describe(offset)}")
    if offset.op == "constant":  # Adding a row to the largest integer would wrap around.
        offset = constant(min(offset.detail, INT64.highest // 2), offset.dtype)
    return where(le(add(positions(input, -2), offset), positions(input, -1)), input, constant(0, input.dtype))


@op
def stride_order(arg: OpNode, stride_order: Sequence[int]) -> OpNode:
    order = memory_order(tensor(arg), stride_order)
    return OpNode("set", arg.dtype, arg.rank, (arg,), order)


@op
def segment_set(arg: OpNode) -> OpNode:
    return OpNode("segment_set", tensor(arg).dtype, arg.rank, (arg,))


def _set(arg: Operand) -> OpNode:
    node = operand(arg)
    return OpNode("set", node.dtype, node.rank, (node,))


OPS["set"] = _set


@op
def size(arg: OpNode, dim: int) -> OpNode:
    return size_of(arg, axis_of(tensor(arg), dim))


@op
def shape(arg: OpNode) -> list[OpNode]:
    return shape_of(tensor(arg))


@op
def tensor_sizes(arg: OpNode) -> tuple[OpNode, ...]:
    return tuple(shape(arg))


@op
def at(arg: Shape, index: int) -> OpNode:
    entries = scalars(arg, "the vector")
    is_inside = isinstance(index, int) and -len(entries) <= index < len(entries)
    require(is_inside, f"{describe(index)} is not an index of a vector of {len(entries)}")
    return entries[index]
