"""Expressions in LLVM IR."""

from collections.abc import Callable, Mapping
from typing import Any


from tir.analysis.accesses import is_vector_atomic
from tir.codegen.common import flat_index, not_lowered
from tir.codegen.llvm import arithmetic, intrinsics
from tir.codegen.llvm.emitter import Emitter, constant, storage_type, value_type
from tir.errors import TirError
from tir.extern.printing import as_printf
from tir.ir import (
    INT64, Add, AddressOf, And, Binary, Broadcast, Buffer, BufferLoad, Call, Cast, Choice, DType, Expr, FloatImm,
    FunctionCall, IntImm, Let, Mul, Not, Or, Ramp, Shuffle, StringImm, Sub, Var, ops,
)  # fmt: skip
from tir.ir.intrinsics import PRINT
from tir.runtime.native import I1, I32, POINTER, word


class ExpressionWriter:
    def __init__(self, e: Emitter, functions: Mapping[str, Any]) -> None:
        self.e, self.b, self._functions = e, e.b, functions

    def value(self, expr: Expr, is_offset: bool = False) -> Any:
        """A 64-bit offset is assumed not to overflow."""
        e, b = self.e, self.b
        match expr:
            case Var():
                return e.values[expr]
            case IntImm(dtype, number) | FloatImm(dtype, number):
                return constant(number, dtype)
            case And(x, y) if expr.dtype.lanes == 1 and not y.is_movable:
                return self._branch(x, lambda: self.value(y), lambda: I1(False))
            case Or(x, y) if expr.dtype.lanes == 1 and not y.is_movable:
                return self._branch(x, lambda: I1(True), lambda: self.value(y))
            case Binary(x, y):
                is_offset = is_offset and expr.dtype is INT64 and isinstance(expr, Add | Sub | Mul)
                return arithmetic.binary(e, expr, self.value(x, is_offset), self.value(y, is_offset), is_offset)
            case Not(operand):
                return b.not_(self.value(operand))
            case Cast(dtype, operand):
                return arithmetic.cast(e, self.value(operand), operand.dtype, dtype)
            case Choice(condition, x, y) if condition.dtype.lanes > 1 or (x.is_movable and y.is_movable):
                return b.select(self.value(condition), self.value(x), self.value(y))
            case Choice(condition, x, y):
                return self._branch(condition, lambda: self.value(x), lambda: self.value(y))
            case Broadcast(operand):
                return e.splat(expr.dtype, self.value(operand))
            case Ramp(base, stride, lanes):
                iota = value_type(expr.dtype)([constant(base.dtype.wrap(lane), base.dtype) for lane in range(lanes)])
                first = e.splat(expr.dtype, self.value(base))
                return b.add(first, b.mul(e.splat(expr.dtype, self.value(stride)), iota))
            case Shuffle(vectors, picked):
                given = [lane for vector in vectors for lane in self._lanes(self.value(vector), vector.dtype)]
                return e.pack(expr.dtype, [given[index] for index in picked])
            case Let(var, bound, body):
                e.values[var] = self.value(bound)
                with e.analyzer.scope():
                    e.analyzer.bind(var, bound)
                    return self.value(body)
            case BufferLoad(buffer, indices):
                return self._load(buffer, flat_index(buffer, indices))
            case AddressOf(buffer, indices):
                return self._addresses(buffer, flat_index(buffer, indices), is_inside=False)[0]
            case StringImm(text):
                return e.constant_bytes(text.encode(errors="replace") + b"\0")
            case Call(_, op, args) if op.is_elementwise:
                return arithmetic.elementwise(e, expr, [self.value(arg) for arg in args])
            case Call(_, op) if op is PRINT:
                return self.value(as_printf(expr, on_device=False))
            case Call(dtype, _, (AddressOf(buffer, indices), vector)) if is_vector_atomic(expr):
                places = self._addresses(buffer, flat_index(buffer, indices), is_inside=False)
                if len(places) == 1:
                    element = storage_type(buffer.dtype)
                    places = [self.b.gep(places[0], [word(at)], source_etype=element) for at in range(dtype.lanes)]
                pairs = zip(places, self._lanes(self.value(vector), dtype), strict=True)
                return e.pack(dtype, [intrinsics.atomic_update(e, expr, *pair) for pair in pairs])
            case Call():
                return self._intrinsic(expr)
            case FunctionCall():
                return self._call(expr)
        raise not_lowered(expr)

    def _intrinsic(self, call: Call) -> Any:
        if call.op.name not in intrinsics.HANDLERS:
            raise TirError(f"T.{call.op.name} cannot run on the host", call)
        operands = []
        for position, arg in enumerate(call.args):
            # A handler reads names from the call itself. Only an external function takes strings as values.
            is_name = isinstance(arg, StringImm) and (position == 0 or "extern" not in call.op.name)
            operands.append(None if is_name else self.value(arg))
        return intrinsics.HANDLERS[call.op.name](self.e, call, *operands)

    def word(self, expr: Expr) -> Any:
        return self.e.resize(self.value(expr), expr.dtype)

    def _lanes(self, value: Any, dtype: DType) -> list[Any]:
        if dtype.lanes == 1:
            return [value]
        return [self.b.extract_element(value, I32(lane)) for lane in range(dtype.lanes)]

    def _branch(self, condition: Expr, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        incoming = []
        with self.b.if_else(self.value(condition)) as branches:
            for branch, side, is_true in zip(branches, (if_true, if_false), (True, False), strict=True):
                with branch, self.e.analyzer.assuming(condition, is_true):
                    incoming.append((side(), self.b.block))
        result = self.b.phi(incoming[0][0].type)
        for value, block in incoming:
            result.add_incoming(value, block)
        return result

    def _addresses(self, buffer: Buffer, index: Expr, is_inside: bool = True) -> list[Any]:
        """One address for a scalar or a contiguous vector, and otherwise one for each lane."""
        # The lanes of a narrow type are not contiguous if it wraps between them.
        if isinstance(index, Ramp) and ops.constant_value(index.stride) == 1 and self.e.analyzer.is_steady_index(index):
            index = index.base
        offsets = self.e.resize(self.value(index, is_offset=True), index.dtype, INT64.with_lanes(index.dtype.lanes))
        data, element = self.e.values[buffer.data], storage_type(buffer.dtype)
        return [
            self.b.gep(data, [offset], is_inside, source_etype=element) for offset in self._lanes(offsets, index.dtype)
        ]

    def _load(self, buffer: Buffer, index: Expr) -> Any:
        addresses = self._addresses(buffer, index)
        dtype = buffer.dtype.with_lanes(index.dtype.lanes)
        part = dtype if len(addresses) == 1 else buffer.dtype
        # No alignment is claimed, since a function with READS_UNALIGNED takes arrays that start at any byte.
        values = [self.b.load(address, align=1, typ=storage_type(part)) for address in addresses]
        if dtype.is_bool:
            values = [self.b.icmp_unsigned("!=", value, value.type(None)) for value in values]
        return values[0] if len(values) == 1 else self.e.pack(dtype, values)

    def stored(self, expr: Expr) -> Any:
        value = self.value(expr)
        return self.b.zext(value, storage_type(expr.dtype)) if expr.dtype.is_bool else value

    def store(self, buffer: Buffer, index: Expr, expr: Expr) -> None:
        value = self.stored(expr)
        addresses = self._addresses(buffer, index)
        parts = [value] if len(addresses) == 1 else self._lanes(value, expr.dtype)
        for address, part in zip(addresses, parts, strict=True):
            self.b.store(part, address, align=buffer.dtype.bytes)

    def _call(self, call: FunctionCall) -> Any:
        if call.callee not in self._functions:
            raise not_lowered(call, f"the call of the kernel `{call.callee}`")
        result = self.b.slot(value_type(call.dtype)) if call.dtype.bits else POINTER(None)
        args = [self.value(arg) for arg in call.args]
        status = self.b.call(self._functions[call.callee], [self.e.call, result, *args])
        self.e.leave_unless(self.b.equal(status, 0), status)
        return self.b.load(result, typ=value_type(call.dtype)) if call.dtype.bits else None
