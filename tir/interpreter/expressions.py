"""Turning expressions into Python functions that evaluate them for all running threads at once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tir.errors import Span, TirError
from tir.interpreter.access import check_alignment, load
from tir.interpreter.faults import MemoryFault
from tir.interpreter.memory import CodeSite, Location, Pointer, View, is_any, varies
from tir.interpreter.threads import Threads, merge
from tir.ir import (
    INT64, AddressOf, And, Binary, Broadcast, BufferLoad, BufferStore, Call, Cast, Choice, Division, Expr, FloatImm,
    FunctionCall, IntImm, Let, Not, Or, Ramp, Shuffle, StringImm, Var, meaning, ops, structural_equal,
)  # fmt: skip
from tir.ir.checks import CHECK_DIVISOR, CHECK_INDEX
from tir.ir.meaning import Operation
from tir.runtime.signature import DIVISION_BY_ZERO, out_of_bounds_text

Thunk: TypeAlias = Callable[[Threads], Any]

# On NumPy's scalars, an operator gives what its ufunc does in a tenth of the time.
_OPERATORS: dict[Operation, Operation] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.floor_divide: operator.floordiv,
    np.mod: operator.mod, np.less: operator.lt, np.less_equal: operator.le, np.greater: operator.gt,
    np.greater_equal: operator.ge, np.equal: operator.eq, np.not_equal: operator.ne, np.bitwise_and: operator.and_,
    np.bitwise_xor: operator.xor,
}  # fmt: skip


def lanes_of(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def from_lanes(lanes: list[Any]) -> Any:
    return lanes if len(lanes) > 1 else lanes[0]


def lanewise(operation: Operation, operands: Sequence[Thunk], is_vector: bool) -> Thunk:
    operation = _OPERATORS.get(operation, operation)
    if is_vector:
        return lambda threads: [operation(*lanes) for lanes in zip(*[each(threads) for each in operands], strict=True)]
    if len(operands) == 2:
        a, b = operands
        return lambda threads: operation(a(threads), b(threads))
    if len(operands) == 1:
        (a,) = operands
        return lambda threads: operation(a(threads))
    return lambda threads: operation(*[each(threads) for each in operands])


def choose_lazily(condition: Thunk, if_true: Thunk, if_false: Thunk) -> Thunk:
    """Each thread evaluates only its own side."""

    def choose(threads: Threads) -> Any:
        test = condition(threads)
        if not varies(test):
            return if_true(threads) if test else if_false(threads)
        taking, others = threads.restricted(test), threads.restricted(~test)
        if not (is_any(taking) and is_any(others)):
            return if_true(threads) if is_any(taking) else if_false(threads)
        with threads.only(taking):
            a = if_true(threads)
        with threads.only(others):
            b = if_false(threads)
        return merge(test, a, b)

    return choose


class ExpressionCompiler:
    span: Span | None = None  # Of the statement that is being compiled.

    def site(self, access: BufferLoad | BufferStore | AddressOf) -> CodeSite:
        return CodeSite(access.span or self.span)

    def call(self, call: Call | FunctionCall) -> Thunk:
        raise NotImplementedError

    def compile(self, expr: Expr) -> Thunk:
        is_vector = expr.dtype.lanes > 1
        match expr:
            case Var():
                return lambda threads: threads.values[expr]
            case IntImm(dtype, number) | FloatImm(dtype, number):
                constant = dtype.numpy.type(number)
                return lambda threads: constant
            case StringImm(text):
                return lambda threads: text
            case And(a, b) if not (is_vector or b.is_movable):
                return choose_lazily(self.compile(a), self.compile(b), lambda threads: np.False_)
            case Or(a, b) if not (is_vector or b.is_movable):
                return choose_lazily(self.compile(a), lambda threads: np.True_, self.compile(b))
            case Binary(a, b):
                right = self._divisor(b, expr) if isinstance(expr, Division) and self.traps(expr) else self.compile(b)
                return lanewise(meaning.binary(type(expr), a.dtype.element), (self.compile(a), right), is_vector)
            case Not(a):
                return lanewise(np.logical_not, [self.compile(a)], is_vector)
            case Cast(dtype, operand) if dtype is operand.dtype:
                return self.compile(operand)
            case Cast(dtype, operand):
                return lanewise(lambda x: meaning.cast(x, operand.dtype, dtype), [self.compile(operand)], is_vector)
            case Choice(condition, a, b):
                parts = [self.compile(part) for part in (condition, a, b)]
                return lanewise(meaning.choose, parts, True) if condition.dtype.lanes > 1 else choose_lazily(*parts)
            case Ramp(base, stride, lanes):
                numbers, parts = np.arange(lanes).astype(base.dtype.numpy), [self.compile(base), self.compile(stride)]
                return lanewise(lambda first, step: [first + step * lane for lane in numbers], parts, False)
            case Broadcast(operand, lanes):
                return lanewise(lambda x: [x] * lanes, [self.compile(operand)], False)
            case Shuffle(vectors, picked):
                return lanewise(lambda *values: _pick(values, picked), [self.compile(each) for each in vectors], False)
            case Let(var, value, body):
                return self._let(var, self.compile(value), self.compile(body))
            case BufferLoad():
                return self.load(expr)
            case AddressOf():
                locations = self.locations(expr)
                return lambda threads: locations(threads)[0].pointer
            case Call() | FunctionCall():
                return self.call(expr)
        raise NotImplementedError(type(expr))

    def load(self, node: BufferLoad) -> Thunk:
        locations = self.locations(node)
        return lambda threads: from_lanes([load(threads, location) for location in locations(threads)])

    def check(self, check: Call) -> Thunk:
        return self._divisor(check.args[0], check) if check.op is CHECK_DIVISOR else self._index(check)

    def traps(self, division: Division) -> bool:
        """Whether a divisor of zero is an error here."""
        return bool(division.own_effects())

    def _divisor(self, divisor: Expr, at: Expr) -> Thunk:
        value, span = self.compile(divisor), at.span or self.span

        def checked(threads: Threads) -> Any:
            for lane in lanes_of(result := value(threads)):
                if threads.any(lane == 0):
                    raise TirError(DIVISION_BY_ZERO + threads.describe(threads.first(lane == 0)), span)
            return result

        return checked

    def _index(self, check: Call) -> Thunk:
        index, extent, *what = (self.compile(arg) for arg in check.args[:3])
        count = self.compile(ops.cast(INT64, check.args[3] if len(check.args) > 3 else 1))
        span = check.span or self.span

        def checked(threads: Threads) -> Any:
            given, size, length = index(threads), extent(threads).astype(np.int64), count(threads)
            position = given.astype(np.int64)
            is_outside = (position < 0) | (position >= size)
            if threads.any(is_wrong := (length > 0) & (is_outside | (length > size - position))):
                thread = threads.first(is_wrong)
                values = (threads.each(each)[thread] for each in (meaning.choose(is_outside, position, size), size))
                text = out_of_bounds_text(what[0](threads) if what else None).format(*values)
                raise MemoryFault(text + threads.describe(thread), span)
            return given

        return checked

    def _let(self, var: Var, value: Thunk, body: Thunk) -> Thunk:
        def let(threads: Threads) -> Any:
            threads.values[var] = value(threads)
            return body(threads)

        return let

    def access_bytes(self, access: BufferLoad | BufferStore | AddressOf) -> int:
        """The size of the one instruction that a vector access is, or 0 if its lanes move one by one."""
        return 0

    def locations(self, access: BufferLoad | BufferStore | AddressOf) -> Callable[[Threads], list[Location]]:
        """The scalars that an access moves, lane by lane."""
        thunks, locate = [self.compile(index) for index in indices_as_written(access)], self.locator(access)
        return lambda threads: locate(threads, [thunk(threads) for thunk in thunks])

    def locator(self, access: BufferLoad | BufferStore | AddressOf) -> Callable[[Threads, list[Any]], list[Location]]:
        """The same, from the values of its indices."""
        buffer, indices, site, width = access.buffer, access.indices, self.site(access), self.access_bytes(access)
        element = buffer.dtype.element
        if element.is_handle:
            raise TirError(f"the interpreter cannot store pointers in the buffer `{buffer.name}`", at=buffer)
        inner_offsets = [lane * element.bits // 8 for lane in range(buffer.dtype.lanes)]

        def find_scalar(threads: Threads, values: list[Any]) -> list[Location]:
            view = threads.values[buffer]
            return [Location(view.address(values), element, site, view, values)]

        def find(threads: Threads, values: list[Any]) -> list[Location]:
            view: View = threads.values[buffer]
            locations = []
            # Only the last index can be a vector.
            lanes = [[*values[:-1], last] for last in lanes_of(values[-1])] if values else [values]
            for lane in lanes:
                memory, offset = view.address(lane)
                locations += [
                    Location(Pointer(memory, offset + inner if inner else offset), element, site, view, lane)
                    for inner in inner_offsets
                ]
            if element.is_packed:
                is_vector = buffer.dtype.lanes > 1
                places = range(len(locations)) if is_vector else map(view.position, lanes)
                locations = [each._replace(is_high=at % 2 == 1) for each, at in zip(locations, places, strict=True)]
            if width:
                check_alignment(threads, locations[0], width)
            return locations

        is_scalar = not width and buffer.dtype.lanes == 1 and all(index.dtype.lanes == 1 for index in indices)
        return find_scalar if is_scalar and not element.is_packed else find


def indices_as_written(access: BufferLoad | BufferStore | AddressOf) -> list[Expr]:
    return [_as_written(*axis) for axis in zip(access.indices, access.buffer.shape, strict=True)]


def _as_written(index: Expr, extent: Expr) -> Expr:
    """Without a check that the access repeats, with an error that says more."""
    match index:
        case Call(_, op, (inner, limit, _)) if op is CHECK_INDEX and structural_equal(limit, extent):
            return inner
    return index


def _pick(vectors: Sequence[Any], picked: Sequence[int]) -> Any:
    lanes = [lane for vector in vectors for lane in lanes_of(vector)]
    return from_lanes([lanes[index] for index in picked])
