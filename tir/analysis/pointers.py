"""Where in an allocation or an array each pointer of a function points, and how far an intrinsic reaches from it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tir.ir import (
    INT64, UINT8, AddressOf, Binary, Bind, Buffer, Call, Cast, Choice, DType, Expr, IntImm, PrimFunc, Select, Storage,
    Var, indexing, intrinsics, mma, new_buffer, ops, ptx, walk,
)  # fmt: skip


class PointerTarget(NamedTuple):
    owner: Buffer
    byte: Expr


def size_in_bytes(buffer: Buffer) -> Expr:
    return _in_bytes(indexing.flat_size(buffer), buffer.dtype)


def _in_bytes(count: Expr, dtype: DType) -> Expr:
    return (count + 1) // 2 if dtype.width == 4 else count * dtype.bytes


def untyped(count: Expr) -> Expr:
    """A size as a reader would write it, without the casts that keep it from wrapping."""
    match count:
        case Cast(_, value):
            return untyped(value)
        case IntImm(_, number):
            return ops.as_expr(number)
        case Binary(a, b):
            return type(count)(*ops.promote(untyped(a), untyped(b)))
    return count


def is_compact(buffer: Buffer) -> bool:
    return not buffer.strides and ops.constant_value(buffer.elem_offset) == 0


def memory_span(target: PointerTarget, dtype: DType) -> tuple[Expr, Expr]:
    """In elements of `dtype`: how many fit between the start of the memory and the pointer, and in all of it."""
    if dtype.width == 4:
        before, count = memory_span(target, UINT8)
        return before * 2, count * 2
    owner, size = target.owner, dtype.bytes
    first, count = ops.cast(INT64, owner.elem_offset), ops.product(owner.shape, INT64)
    if owner.strides:
        offsets = [
            (ops.cast(INT64, n) - 1) * offset for n, offset in zip(owner.shape, indexing.strides_of(owner), strict=True)
        ]
        first = sum((ops.minimum(offset, 0) for offset in offsets), first)
        reach = sum((ops.maximum(offset, -offset) for offset in offsets), ops.const(1, INT64))
        count = ops.if_then_else(ops.all_of(n > 0 for n in owner.shape), reach, 0)
    if owner.dtype.width == 4:
        first, count = first // 2, _in_bytes(count, owner.dtype)
    before = target.byte - first * owner.dtype.bytes
    if owner.dtype.bytes % size == 0:
        return before // size, count * (owner.dtype.bytes // size)
    return before // size, (count * owner.dtype.bytes - before % size) // size


class PointerTargets:
    """It knows the pointers into the function's allocations and into `arrays`."""

    def __init__(self, func: PrimFunc, arrays: Sequence[Buffer]) -> None:
        owners = [*arrays, *(storage.buffer for storage in walk(func, Storage))]
        self._known = {owner.data: PointerTarget(owner, ops.const(0, INT64)) for owner in owners}
        for bind in walk(func, Bind):
            if bind.var.dtype.is_handle and (position := self.of_pointer(bind.value)):
                self._known[bind.var] = position

    def of_element(self, buffer: Buffer, indices: Sequence[Expr]) -> PointerTarget | None:
        offset = indexing.flat_offset(buffer, indices)
        return self._past(buffer.data, offset // 2 if buffer.dtype.width == 4 else offset * buffer.dtype.bytes)

    def of_pointer(self, pointer: Expr) -> PointerTarget | None:
        match pointer:
            case Var():
                return self._known.get(pointer)
            case AddressOf(buffer, indices):
                return self.of_element(buffer, indices)
            case Call(_, intrinsics.ACCESS_PTR, (annotation, data, offset, *_)):
                return self._past(data, ops.cast(INT64, offset) * annotation.dtype.bytes)
            case Call(_, intrinsics.POINTER_ADD, (base, distance)):
                return self._past(base, distance)
            case Choice(condition, a, b) if (
                condition.is_pure and (x := self.of_pointer(a)) and (y := self.of_pointer(b))
            ):
                byte, size = (
                    Select(condition, *pair) for pair in zip(memory_span(x, UINT8), memory_span(y, UINT8), strict=True)
                )
                return PointerTarget(new_buffer(f"{x.owner.name}` or `{y.owner.name}", UINT8, (size,)), byte)
        return None

    def _past(self, pointer: Expr, distance: Expr) -> PointerTarget | None:
        start = self.of_pointer(pointer)
        return start and PointerTarget(start.owner, start.byte + distance)


_ROW_BYTES = 16  # What a lane gives ldmatrix and stmatrix.
_MATRIX_BYTES = 4  # A lane's share of an 8x8 matrix.
_WGMMA_FRAGMENT_BYTES = 16


def operand_extents(call: Call, tensor_maps: Mapping[Var, Call]) -> dict[int, Expr]:
    """By the position of the operand. An address that is left out is not followed, or is a bare pointer."""
    addresses = {at: arg for at, arg in enumerate(call.args) if isinstance(arg, AddressOf)}

    def in_elements(at: int, size: Expr | int) -> Expr:
        dtype = addresses[at].buffer.dtype
        return ops.as_expr(size * 2) if dtype.width == 4 else ops.ceildiv(size, dtype.bytes)

    extents: dict[int, Expr | int] = dict.fromkeys(addresses, 1)
    match call.op:
        case ptx.LDMATRIX | ptx.STMATRIX:
            fragment = int(call.op is ptx.STMATRIX)
            extents[fragment] = in_elements(fragment, call.args[2] * _MATRIX_BYTES)
            extents[1 - fragment] = in_elements(1 - fragment, _ROW_BYTES)
        case mma.CP_ASYNC:
            extents = {at: in_elements(at, ops.minimum(call.args[2 + at], call.args[2])) for at in addresses}
        case mma.MMA:
            extents = dict(enumerate(mma.Form.named(mma.form_name(call)).fragment_sizes))
        case ptx.WGMMA:
            extents = {at: in_elements(at, _WGMMA_FRAGMENT_BYTES) if at else call.args[3] // 2 for at in addresses}
        case ptx.TMA_LOAD | ptx.TMA_STORE if isinstance(name := call.args[1], Var) and name in tensor_maps:
            extents[0] = ops.product(ptx.tensor_map_parts(tensor_maps[name])[2], INT64)
        case ptx.TENSOR_MAP:
            shape, strides, _ = ptx.tensor_map_parts(call)
            last = sum(((size - 1) * stride for size, stride in zip(shape, strides, strict=False)), shape[-1])
            extents[0] = ops.if_then_else(ops.all_of(size > 0 for size in shape), last, 0)
        case op if op is ptx.PREFETCH_L2 or not (op.feature or op in intrinsics.ORDERED_ACCESSES):
            return {}
    return {at: ops.as_expr(extent) for at, extent in extents.items()}
