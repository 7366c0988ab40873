"""Where in an allocation or an array each pointer of a function points."""

from collections.abc import Sequence
from typing import NamedTuple

from tir.ir import INT64, AddressOf, Bind, Buffer, Call, Expr, PrimFunc, Storage, Var, indexing, intrinsics, ops, walk
from tir.ir.function import GLOBAL_SYMBOL


class PointerTarget(NamedTuple):
    owner: Buffer
    byte: Expr


def size_in_bytes(buffer: Buffer) -> Expr:
    return indexing.flat_size(buffer) * buffer.dtype.bytes


class PointerTargets:
    """It knows the pointers into compact buffers whose shapes are those of their memory."""

    def __init__(self, func: PrimFunc) -> None:
        # A caller in script passes only a pointer, behind which there may be more than the parameter's shape says.
        arrays = func.buffers if GLOBAL_SYMBOL in func.attrs else ()
        owners = [*arrays, *(storage.buffer for storage in walk(func, Storage))]
        self._known = {
            owner.data: PointerTarget(owner, ops.const(0, INT64))
            for owner in owners
            if not owner.strides and ops.constant_value(owner.elem_offset) == 0
        }
        for bind in walk(func, Bind):
            if bind.var.dtype.is_handle and (position := self._of_pointer(bind.value)):
                self._known[bind.var] = position

    def of_element(self, buffer: Buffer, indices: Sequence[Expr]) -> PointerTarget | None:
        return self._past(buffer.data, indexing.flat_offset(buffer, indices) * buffer.dtype.bytes)

    def _of_pointer(self, pointer: Expr) -> PointerTarget | None:
        match pointer:
            case Var():
                return self._known.get(pointer)
            case AddressOf(buffer, indices):
                return self.of_element(buffer, indices)
            case Call(_, intrinsics.ACCESS_PTR, (annotation, data, offset, *_)):
                return self._past(data, ops.cast(INT64, offset) * annotation.dtype.bytes)
        return None

    def _past(self, pointer: Expr, distance: Expr) -> PointerTarget | None:
        start = self._of_pointer(pointer)
        return start and PointerTarget(start.owner, start.byte + distance)
