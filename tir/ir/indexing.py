"""From subscripts to loads, stores and regions, and from indices to offsets."""

from collections.abc import Sequence
from typing import Any

from tir.errors import TirError
from tir.ir import ops
from tir.ir.buffer import Buffer, BufferLoad, BufferRegion, Range, accessed_type
from tir.ir.dtype import BOOL, INT32, INT64, DType
from tir.ir.equality import structural_equal
from tir.ir.expr import Add, Expr, IntImm, Ramp, Sub
from tir.ir.intrinsics import ACCESS_PTR, POINTER_ADD, TYPE_ANNOTATION
from tir.ir.stmt import BufferStore, If, Seq, Stmt, fixed, seq


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return tuple(key) if isinstance(key, tuple | list) else (key,)


def _split_constant(expr: Expr) -> tuple[Expr, int]:
    constant = 0
    while isinstance(expr, Add | Sub) and isinstance(expr.b, IntImm):
        constant += expr.b.value if isinstance(expr, Add) else -expr.b.value
        expr = expr.a
    if isinstance(expr, Add) and isinstance(expr.a, IntImm):
        return expr.b, constant + expr.a.value
    return expr, constant


def range_between(start: ops.Operand, stop: ops.Operand) -> Range:
    """The range `start:stop`. Whatever the printer writes for a range comes back with the same extent."""
    first, last = ops.promote(start, stop)
    if isinstance(last, Add) and structural_equal(last.a, first):
        return Range(first, last.b)
    (first_rest, first_constant), (last_rest, last_constant) = _split_constant(first), _split_constant(last)
    if structural_equal(first_rest, last_rest):
        return Range(first, ops.cast(first.dtype, last_constant - first_constant))
    if isinstance(last, Add) and structural_equal(last.b, first):
        return Range(first, last.a)
    return Range(first, last - first)


def point(index: Expr) -> Range:
    return Range(index, IntImm(index.dtype, 1))


def whole(buffer: Buffer) -> BufferRegion:
    return BufferRegion(buffer, tuple(Range(IntImm(size.dtype, 0), size) for size in buffer.shape))


def subscript(buffer: Buffer, key: Any) -> BufferLoad | BufferRegion:
    """`buffer[key]`: a region if the key has a slice without a step, and otherwise a load."""
    items = _as_tuple(key)
    if not any(isinstance(item, slice) for item in items):
        return BufferLoad(buffer, tuple(ops.as_expr(item) for item in items))
    accessed_type(buffer, [IntImm(INT32, 0)] * len(items))
    ranges = tuple(
        range_between(0 if item.start is None else item.start, size if item.stop is None else item.stop)
        if isinstance(item, slice)
        else point(ops.as_expr(item))
        for item, size in zip(items, buffer.shape, strict=True)
    )
    if all(getattr(item, "step", None) is None for item in items):
        return BufferRegion(buffer, ranges)
    *outer, last = ranges
    stated_step = getattr(items[-1], "step", None)
    step = None if stated_step is None else ops.constant_value(ops.as_expr(stated_step))
    extent = ops.constant_value(last.extent)
    if not step or step < 0 or extent is None or any(isinstance(item, slice) for item in items[:-1]):
        raise TirError("a slice with a step must be the last index, with a constant length and a positive step")
    lanes = len(range(0, extent, step))
    index = Ramp(last.start, IntImm(last.start.dtype, step), lanes) if lanes != 1 else last.start
    return BufferLoad(buffer, (*(axis.start for axis in outer), index))


def as_region(value: Any) -> BufferRegion:
    """A region, an element or a whole buffer as a region."""
    match value:
        case BufferRegion():
            return value
        case Buffer():
            return whole(value)
        case BufferLoad(buffer, indices):
            return BufferRegion(buffer, tuple(_covering_range(index) for index in indices)).at(value)
    raise TirError(f"expected a part of a buffer, such as A[i, 0:4], but got `{value}`")


def _covering_range(index: Expr) -> Range:
    if isinstance(index, Ramp):
        return Range(index.base, index.stride * ops.cast(index.stride.dtype, index.lanes - 1) + 1)
    return point(index)


def store(buffer: Buffer, key: Any, value: ops.Operand) -> BufferStore:
    """`buffer[key] = value`, which converts the value to the buffer's type."""
    place = ops.as_expr(subscript(buffer, key))
    assert isinstance(place, BufferLoad)
    lanes = ops.as_expr(value).dtype.lanes
    if lanes not in (1, place.dtype.lanes):
        raise TirError(f"cannot store {lanes} lanes in `{place}`, which has {place.dtype.lanes}")
    return BufferStore(buffer, ops.convert(place.dtype, value), place.indices)


def vector_indices(buffer: Buffer, key: Any, dtype: DType) -> tuple[Expr, ...]:
    """The indices of a `dtype` that starts at `key`."""
    indices = [ops.as_expr(item) for item in _as_tuple(key)]
    lanes = dtype.lanes // buffer.dtype.lanes
    if indices and lanes > 1 and indices[-1].dtype.lanes == 1:
        indices[-1] = Ramp(indices[-1], IntImm(indices[-1].dtype, 1), lanes)
    return tuple(indices)


def _guarded_lanes(access: BufferLoad, predicate: ops.Operand) -> list[tuple[Expr, BufferLoad]]:
    """The condition and the element of each lane."""
    mask, lanes = ops.as_expr(predicate), access.dtype.lanes
    if mask.dtype is not BOOL.with_lanes(lanes) or access.buffer.dtype.lanes > 1:
        raise TirError(f"the predicate of `{access}` must be a bool for each of its elements, not {mask.dtype}")
    return [
        (ops.extract(mask, lane), access.copy(indices=tuple(ops.extract(index, lane) for index in access.indices)))
        for lane in range(lanes)
    ]


def predicated_load(load: BufferLoad, predicate: ops.Operand) -> Expr:
    """`load`, which reads only the lanes where `predicate` holds, and has zero in the others."""
    zero = ops.const(0, load.dtype.element)
    return ops.pack([ops.if_then_else(holds, element, zero) for holds, element in _guarded_lanes(load, predicate)])


def predicated_store(store: BufferStore, predicate: ops.Operand) -> Seq:
    """`store`, which writes only the lanes where `predicate` holds."""
    stmts: list[Stmt] = []
    mask, value = fixed(ops.as_expr(predicate), "mask", stmts), fixed(store.value, "value", stmts)
    place = BufferLoad(store.buffer, tuple(fixed(index, "index", stmts) for index in store.indices))
    for lane, (holds, element) in enumerate(_guarded_lanes(place, mask)):
        stmts.append(If(holds, seq(BufferStore(store.buffer, ops.extract(value, lane), element.indices))))
    return seq(stmts)


def shifted(index: Expr, start: Expr) -> Expr:
    """`start + index`, which is still a ramp if `index` is one."""
    if not isinstance(index, Ramp):
        return start + index
    base = start + index.base
    return Ramp(base, ops.cast(base.dtype, index.stride), index.lanes)


def strides_of(buffer: Buffer, dtype: DType = INT64) -> list[Expr]:
    """The stride of each axis, in elements."""
    if buffer.strides:
        return [ops.cast(dtype, stride) for stride in buffer.strides]
    return [ops.product(buffer.shape[axis + 1 :], dtype) for axis in range(len(buffer.shape))]


def flat_offset(buffer: Buffer, indices: Sequence[Expr], dtype: DType = INT64) -> Expr:
    """The offset in elements from the buffer's pointer to the element at the scalar `indices`."""
    offset = ops.const(0, dtype)
    for index, stride in zip(indices, strides_of(buffer, dtype), strict=True):
        offset = offset + ops.cast(dtype, index) * stride
    return offset + ops.cast(dtype, buffer.elem_offset)


def flat_size(buffer: Buffer, dtype: DType = INT64) -> Expr:
    """How many elements from the buffer's pointer its last one ends, if no stride is negative."""
    if not buffer.strides:
        return ops.product(buffer.shape, dtype) + ops.cast(dtype, buffer.elem_offset)
    return flat_offset(buffer, [ops.cast(dtype, size) - 1 for size in buffer.shape], dtype) + 1


def access_ptr(buffer: Buffer, mask: str | int, lanes: int, offset: ops.Operand, extent: ops.Operand | None) -> Expr:
    if isinstance(mask, str):
        if set(mask) - set("rw"):
            raise TirError(f'an access is "r", "w" or "rw", not {mask!r}')
        mask = (1 if "r" in mask else 0) | (2 if "w" in mask else 0)
    start = ops.add(buffer.elem_offset, offset)
    if extent is None:
        size = buffer.strides[0] * buffer.shape[0] if buffer.strides else ops.product(buffer.shape, start.dtype)
        extent = ops.sub(size, offset)
    annotation = ops.call(TYPE_ANNOTATION, dtype=buffer.dtype.with_lanes(buffer.dtype.lanes * lanes))
    return ops.call(ACCESS_PTR, annotation, buffer.data, start // lanes, ops.floordiv(extent, lanes), mask)


def _expand_access_ptr(annotation: Expr, data: Expr, offset: Expr, extent: Expr, mask: Expr) -> Expr:
    if ops.constant_value(offset) == 0:
        return data
    return ops.call(POINTER_ADD, data, ops.cast(INT64, offset) * annotation.dtype.bytes)


ACCESS_PTR.expansion = _expand_access_ptr
