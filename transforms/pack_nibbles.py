"""Rewrite the buffers of four-bit types as bytes, and their values as 8-bit integers."""

import numpy as np

from tir.analysis.calls import is_only_called_from_python
from tir.arith import FactRewriter
from tir.errors import TirError
from tir.ir import (
    FLOAT32, UINT8, AddressOf, Bind, Buffer, BufferLoad, BufferStore, Call, Cast, Constant, DeclBuffer, DeviceRegion,
    DType, Expr, FloatImm, For, ForKind, IntImm, IRModule, LaunchThread, PrimFunc, Ramp, Shuffle, Stmt,
    Var, intrinsics, meaning, ops, seq, walk,
)  # fmt: skip
from tir.ir.ops import like
from tir.ir.traversal import S
from tir.transforms.base import prim_func_pass
from tir.transforms.flatten_buffer import flatten_buffers, is_flat
from tir.transforms.minifloats import decoded, encoded


@prim_func_pass
def PackNibbles(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    x = A[i]                              ->    x = A_bytes[i // 2] >> i % 2 * 4 & 15
    B[i] = x                                    T.store_nibble(B_bytes[i // 2], i % 2 == 1, x)
    B[T.Ramp(i * 8, 1, 8)] = A[...]             B_bytes[T.Ramp(i * 4, 1, 4)] = A_bytes[...]

    An integer becomes the 8-bit one of the same value, and a float4 becomes its bits. A vector that is proved to fill
    whole bytes is a plain access. Any other store is atomic where another thread could have the rest of the byte.
    """
    buffers = list(walk(func.body, Buffer))
    if not any(each.dtype.is_packed for each in buffers) and not any(each.dtype.is_packed for each in walk(func, Expr)):
        return func
    if not all(map(is_flat, buffers)):
        func = flatten_buffers(func)
    is_entry = is_only_called_from_python(func, mod)
    loops = walk(func, For, LaunchThread, DeviceRegion)
    has_threads = any(not isinstance(each, For) or each.kind in (ForKind.PARALLEL, ForKind.THREAD) for each in loops)
    return _Packer(is_entry, has_threads or not is_entry).visit(func)


def _carrier(dtype: DType) -> DType:
    return DType("int8" if dtype.is_signed else "uint8").with_lanes(dtype.lanes)


def _from_low_bits(value: Expr, dtype: DType) -> Expr:
    """What carries the `dtype` that the low four bits of an integer are."""
    value = ops.cast(_carrier(dtype), value)
    return value << like(value, 4) >> like(value, 4) if dtype.is_signed else value & like(value, 15)


def _bits(carried: Expr) -> Expr:
    bits = ops.cast(UINT8.with_lanes(carried.dtype.lanes), carried)
    return bits & like(bits, 15) if carried.dtype.is_signed else bits


def _unpacked(octets: Expr, dtype: DType) -> Expr:
    count = octets.dtype.lanes
    order = tuple(lane // 2 + lane % 2 * count for lane in range(2 * count))
    return _from_low_bits(ops.once(octets, lambda x: Shuffle((x, x >> like(x, 4)), order)), dtype)


def _packed(carried: Expr) -> Expr:
    def join(bits: Expr) -> Expr:
        low, high = (Shuffle((bits,), tuple(range(first, bits.dtype.lanes, 2))) for first in (0, 1))
        return low | high << like(high, 4)

    return ops.once(_bits(carried), join)


class _Packer(FactRewriter):
    def __init__(self, is_entry: bool, has_threads: bool) -> None:
        super().__init__()
        self._is_entry, self._has_threads = is_entry, has_threads

    def visit_prim_func(self, func: PrimFunc) -> PrimFunc:
        """The parameters stay as they are, for the checks of the call."""
        packed = [buffer for buffer in func.buffers if buffer.dtype.is_packed]
        with self.analyzer.inside(func):
            for buffer in packed if self._is_entry else ():
                if buffer.shape and buffer.dtype.lanes == 1:
                    self.analyzer.assume(buffer.shape[-1] % 2 == 0)
            views = [DeclBuffer(self.define(buffer)).at(buffer) for buffer in packed if is_flat(buffer)]
            return func.replace(body=seq(views, self.visit(func.body)))

    def define(self, symbol: S) -> S:
        new = super().define(symbol)
        if isinstance(new, Buffer) and new.dtype.is_packed:
            size = ops.ceildiv(new.shape[0], 2)
            new = new.copy(dtype=UINT8, shape=(size,), shape_before_flattening=None)
        elif isinstance(new, Var) and new.dtype.is_packed:
            new = new.copy(dtype=_carrier(new.dtype))
        elif isinstance(new, Var) and new.pointee and new.pointee.is_packed:
            new = new.copy(pointee=UINT8)
        else:
            return new
        self.replace_uses(symbol, new)
        return new

    def visit_constant(self, table: Constant) -> Stmt:
        if table.buffer.dtype.is_packed:
            values = meaning.packed(np.array(table.values).astype(table.buffer.dtype.numpy))
            data, buffer = self.define(table.data), self.define(table.buffer)
            return table.replace(data=data, buffer=buffer, values=tuple(values.tolist()))
        return table

    def visit_int_imm(self, constant: IntImm | FloatImm) -> Expr:
        dtype = constant.dtype
        if not dtype.is_packed:
            return constant
        return ops.const(dtype.bit_pattern(constant.value) if dtype.is_float else constant.value, _carrier(dtype))

    visit_float_imm = visit_int_imm

    def visit_cast(self, cast: Cast) -> Expr:
        source, target = cast.value.dtype, cast.dtype
        if not (source.is_packed or target.is_packed):
            return self.visit_children(cast)
        value = self.visit(cast.value)
        if source is target:
            return value
        if source.is_packed and source.is_float:
            value = decoded(value, source)
        if not target.is_packed:
            return ops.cast(target, value)
        if target.is_float:
            return encoded(ops.cast(FLOAT32.with_lanes(target.lanes), value), target)
        if not source.is_float:
            return _from_low_bits(value, target)
        value = ops.cast(_carrier(target), value)
        return ops.minimum(ops.maximum(value, like(value, target.lowest)), like(value, target.highest))

    def visit_call(self, call: Call) -> Expr:
        if not any(each.dtype.is_packed for each in (call, *call.args)):
            return self.visit_children(call)
        if call.op is not intrinsics.REINTERPRET:  # The check of an index.
            return ops.call(call.op, *map(self.visit, call.args))
        (value,) = call.args
        if not call.dtype.is_packed:
            return ops.reinterpret(call.dtype, self._bytes(value))
        if not value.dtype.is_packed:
            return _unpacked(self._bytes(call), call.dtype)
        return _from_low_bits(self.visit(value), call.dtype)

    def _bytes(self, vector: Expr) -> Expr:
        """An even number of four-bit values as memory holds them."""
        match vector:
            case BufferLoad(buffer, (index,)) if (whole := self._whole_bytes(index)) is not None:
                return BufferLoad(self.visit(buffer), (whole,)).at(vector)
            case Call(dtype, intrinsics.REINTERPRET, (value,)) if not value.dtype.is_packed:
                return ops.reinterpret(UINT8.with_lanes(dtype.bytes), self.visit(value))
        return _packed(self.visit(vector))

    def _whole_bytes(self, index: Expr) -> Expr | None:
        """The index of the bytes that an access fills, if it does."""
        if not (isinstance(index, Ramp) and index.lanes % 2 == 0 and ops.constant_value(index.stride) == 1):
            return None
        if self.analyzer.factor(index.base) % 2 or not self.analyzer.is_steady_index(index):
            return None
        first = self.visit(index.base) // 2
        return first if index.lanes == 2 else Ramp(first, like(first, 1), index.lanes // 2)

    def visit_buffer_load(self, load: BufferLoad) -> Expr:
        if not load.dtype.is_packed:
            return self.visit_children(load)
        if self._whole_bytes(load.indices[0]) is not None:
            return _unpacked(self._bytes(load), load.dtype)

        def nibble(index: Expr) -> Expr:
            octet, two = BufferLoad(self.visit(load.buffer), (index // like(index, 2),)).at(load), like(index, 2)
            return octet >> ops.cast(octet.dtype, index % two) * like(octet, 4)

        return _from_low_bits(ops.once(self.visit(load.indices[0]), nibble), load.dtype)

    def visit_buffer_store(self, store: BufferStore) -> Stmt:
        if not store.buffer.dtype.is_packed:
            return self.visit_children(store)
        buffer, (given,) = self.visit(store.buffer), store.indices
        if (whole := self._whole_bytes(given)) is not None:
            return BufferStore(buffer, self._bytes(store.value), (whole,))
        value, position = _bits(self.visit(store.value)), self.visit(given)
        bits, index = Var("bits", value.dtype), Var("index", position.dtype)
        stmts: list[Stmt] = [Bind(bits, value), Bind(index, position)]
        is_atomic = self._has_threads and buffer.scope() != "local"
        for lane in range(bits.dtype.lanes):
            at = ops.extract(index, lane)
            place = AddressOf(buffer, (at // 2,))
            stmts.append(ops.execute(intrinsics.STORE_NIBBLE, place, at % 2 == 1, ops.extract(bits, lane), is_atomic))
        return seq(stmts)

    def visit_address_of(self, address: AddressOf) -> Expr:
        if not address.buffer.dtype.is_packed:
            return self.visit_children(address)
        if self.analyzer.factor(index := address.indices[0]) % 2:
            message = f"this address in `{address.buffer.name}` may be in the middle of a byte"
            raise TirError(message, address, f"{address.buffer.dtype} has addresses only at even offsets")
        return AddressOf(self.visit(address.buffer), (self.visit(index) // 2,))
