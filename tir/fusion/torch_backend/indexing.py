"""The rules for gathers and scatters."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from tir.fusion.dtypes import DataType, element_type
from tir.fusion.errors import require
from tir.fusion.formulas import identity
from tir.fusion.torch_backend.metadata import Extent, axis_of, example, extent, is_empty, is_tensor, shape_of
from tir.fusion.torch_backend.translation import SLOWER, OpContext, OpKind, rule, widened

_COMBINERS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}
# A product of floats has no atomic, so on a GPU its updates take turns, which is far slower than PyTorch for more.
_MAX_ORDERED_UPDATES = 8192

FEEDS_WRITE = "tir.feeds_write"  # In the `meta` of a node on which the new value of a graph's input depends.


def _checked(call: OpContext, index: Node, length: Extent, may_be_negative: bool = False) -> Any:
    """As in eager, every index is checked, whether or not its element is used."""
    require(example(index).dtype in (torch.int64, torch.int32), "the number of its elements depends on a mask")
    values, end = call.as_type(index, DataType.Int), call.size(length)
    if may_be_negative:
        values = call.ops.where(values < 0, values + end, values)
    if not is_empty(index) and "_unsafe" not in str(call.node.target):
        call.check((values >= 0) & (values < end), "an index of {op} is out of range")
    return values


def _fails_at_once(call: OpContext) -> bool:
    """On the CPU the caller can catch the error, and must not find its tensor written by way of a clamped index."""
    return FEEDS_WRITE in call.node.meta and not call.is_on_gpu and "_unsafe" not in str(call.node.target)


def safe_index(call: OpContext, index: Node, length: Extent, may_be_negative: bool = False) -> Any:
    """One that is out of range is clamped, or else is one on which the fusion's own op fails."""
    values, end = _checked(call, index, length, may_be_negative), call.size(length)
    return call.ops.where(values < 0, end, values) if _fails_at_once(call) else call.ops.clamp(values, 0, end - 1)


def _index_along(call: OpContext, index: Node, arg: Node, dim: int) -> Any:
    return _with_axis(call, safe_index(call, index, (shape_of(arg) or [1])[dim]))


def _with_axis(call: OpContext, tensor: Any) -> Any:
    return tensor if tensor.ndim else call.ops.broadcast(tensor, [True])


@rule(OpKind.OTHER, "embedding")
def _embedding(call: OpContext, weight: Node, indices: Node, *of_the_gradient: Any) -> Any:
    return call.ops.embedding_fwd(safe_index(call, indices, shape_of(weight)[0]), call.tensor(weight))


@rule(OpKind.OTHER, "gather")
def _gather(call: OpContext, arg: Node, dim: int, index: Node, sparse_grad: bool = False) -> Any:
    result = call.ops.gather(_with_axis(call, call.tensor(arg)), _index_along(call, index, arg, dim), dim)
    return call.ops.reshape(result, call.shape)


@rule(OpKind.OTHER, "index_select")
def _index_select(call: OpContext, arg: Node, dim: int, index: Node) -> Any:
    result = call.ops.index_select(_with_axis(call, call.tensor(arg)), _index_along(call, index, arg, dim), dim)
    return call.ops.reshape(result, call.shape)


@rule(OpKind.OTHER, "index.Tensor _unsafe_index.Tensor")
def _advanced_index(call: OpContext, arg: Node, indices: Sequence[Node | None]) -> Any:
    pairs = zip(indices, shape_of(arg), strict=False)
    check = safe_index if _fails_at_once(call) else _checked
    checked = [index and check(call, index, length, may_be_negative=True) for index, length in pairs]
    return call.ops.index(call.tensor(arg), checked, clamp=check is _checked)


@rule(OpKind.OTHER, "flip")
def _flip(call: OpContext, arg: Node, dims: Sequence[int]) -> Any:
    result = call.tensor(arg)
    for dim in dims if result.ndim else ():
        backwards = call.ops.iota(call.shape[dim], call.shape[dim] - 1, -1)
        result = call.ops.index(result, [*[None] * axis_of(arg, dim), backwards], clamp=True)
    return result


def _may_reorder() -> bool:
    """Dynamo traces again if this changes."""
    return not torch.are_deterministic_algorithms_enabled()


@rule(OpKind.SCATTER, "index_put _unsafe_index_put")
def _index_put(
    call: OpContext, arg: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Any:
    ops, old, new = call.ops, call.tensor(arg), call.as_type(values, call.dtype)
    while new.ndim and shape_of(values)[-new.ndim] == 1:  # They may outnumber the axes that the indices select.
        new = ops.squeeze(new, [0])
    (axis, first), *others = [(axis, index) for axis, index in enumerate(indices) if index]
    after = old.ndim - axis - example(first).ndim
    if example(first).dtype is torch.bool and not others and new.ndim <= after:  # Each chosen part gets the same.
        mask = ops.broadcast(call.tensor(first), [False] * example(first).ndim + [True] * after)
        return ops.where(mask, ops.cast(old + new, call.dtype) if accumulate else new, old)
    pairs = zip(indices, shape_of(arg), strict=False)
    checked = [index and safe_index(call, index, length, may_be_negative=True) for index, length in pairs]
    return ops.index_put(old, checked, new, "add" if accumulate else None, not _may_reorder())


def _reduced_into(
    call: OpContext, scatter: Callable[..., Any], arg: Node, source: Any, reduce: str | None, include_self: bool
) -> Any:
    """`scatter` takes an array, the values and a combiner. An old value that it hits counts with `include_self`."""
    ops, combine = call.ops, _COMBINERS.get(reduce or "")
    dtype = widened(call.dtype) if combine else call.dtype
    old, new = _with_axis(call, call.as_type(arg, dtype)), ops.cast(source, dtype)
    if combine and not include_self:
        old = scatter(old, identity(combine, element_type(dtype)).value, None)  # type: ignore[attr-defined]
    result = scatter(old, new, combine)
    if reduce == "mean":
        counts = ops.maximum(scatter(ops.full(old.shape(), int(include_self), DataType.Int32), 1, "add"), 1)
        is_float = example(arg).is_floating_point()
        result = (result if is_float else result - ops.remainder(result, counts)) / counts
    return ops.reshape(result, call.shape)


def _require_few_products(call: OpContext, reduce: str | None, updates: Node) -> None:
    count = math.prod(shape_of(updates))
    is_few = isinstance(count, int) and count <= _MAX_ORDERED_UPDATES
    require(is_few or not call.is_on_gpu or _COMBINERS.get(reduce or "") != "mul", SLOWER)


@rule(OpKind.SCATTER, "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    call: OpContext, arg: Node, dim: int, index: Node, src: Any, reduce: str | None = None, include_self: bool = True
) -> Any:
    if is_empty(index):
        return call.tensor(arg)
    _require_few_products(call, reduce, index)
    ops, axis, shape = call.ops, axis_of(arg, dim), shape_of(arg)
    indices, source = _index_along(call, index, arg, dim), call.as_type(src, call.dtype)
    if is_tensor(src) and source.ndim:  # It may be larger than the index.
        source = ops.slice(source, [0] * source.ndim, indices.shape())
    if reduce is None and shape and shape_of(index) == [*shape[:axis], 1, *shape[axis + 1 :]]:
        # One element of each row, as in the gradient of a loss. In this form it fuses with its readers.
        return ops.where(call.positions(shape[axis], axis, len(shape)) == indices, source, call.tensor(arg))

    def scatter(old: Any, new: Any, combine: str | None) -> Any:
        return ops.scatter(old, indices, new, axis, combine, not _may_reorder())

    return _reduced_into(call, scatter, arg, source, reduce, include_self)


rule(OpKind.SCATTER, "scatter_add")(functools.partial(_scatter, reduce="add"))


@rule(OpKind.SCATTER, "index_reduce")
def _index_reduce(
    call: OpContext, arg: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Any:
    _require_few_products(call, reduce, index)
    indices = [*[None] * axis_of(arg, dim), _index_along(call, index, arg, dim)]

    def scatter(old: Any, new: Any, combine: str | None) -> Any:
        return call.ops.index_put(old, indices, new, combine, not _may_reorder())

    return _reduced_into(call, scatter, arg, call.tensor(source), reduce, include_self)


@rule(OpKind.OTHER, "diagonal_scatter")
def _diagonal_scatter(call: OpContext, arg: Node, src: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    if is_empty(src):
        return call.tensor(arg)
    ops, shape, axes = call.ops, shape_of(arg), (axis_of(arg, dim1), axis_of(arg, dim2))
    row, column = (call.positions(shape[axis], axis, len(shape)) for axis in axes)
    before, length = max(-offset, 0), shape_of(src)[-1]
    by_row = ops.pad(call.as_type(src, call.dtype), [before, call.size(shape[axes[0]] - before - length)])
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    values = ops.permute(ops.broadcast(by_row, [False] * by_row.ndim + [True]), [*map(order.index, range(len(shape)))])
    return ops.where(column - row == offset, values, call.tensor(arg))


@rule(OpKind.SCATTER, "as_strided_scatter")
def _as_strided_scatter(call: OpContext, arg: Node, src: Node, size: Any, stride: Any, offset: Any = None) -> Any:
    shape, base = shape_of(arg), example(arg)
    is_flat = all(
        length == 1 or extent(step) == math.prod(shape[axis + 1 :])
        for axis, (length, step) in enumerate(zip(shape, base.stride(), strict=True))
    )
    is_whole = is_flat and extent(base.untyped_storage().nbytes()) == math.prod(shape) * base.element_size()
    require(is_whole, "its operand does not fill its memory in order")
    steps = (call.positions(length, axis, len(size)) * call.size(stride[axis]) for axis, length in enumerate(size))
    positions = functools.reduce(operator.add, steps, call.ops.full([], call.size(offset or 0), DataType.Int))
    flat = call.ops.index_put(call.ops.reshape(call.tensor(arg), [-1]), [positions], call.tensor(src))
    return call.ops.reshape(flat, call.shape)
