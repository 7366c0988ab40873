"""Interval arithmetic: the least and the greatest value that an integer expression can have."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tir.ir import (
    Add, Binary, Broadcast, Call, Cast, Choice, DType, Div, Expr, FloorDiv, FloorMod, IntImm, Max, Min, Mod, Mul, Ramp,
    Sub, Var, checks,
)  # fmt: skip


class Interval(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: int
    high: int

    @staticmethod
    @functools.cache
    def of_type(dtype: DType) -> "Interval":
        return Interval(dtype.lowest, dtype.highest)

    @staticmethod
    def around(values: Iterable[int]) -> "Interval":
        listed = list(values)
        return Interval(min(listed), max(listed))

    def fits(self, dtype: DType) -> bool:
        return dtype.lowest <= self.low and self.high <= dtype.highest

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def intersect(self, other: "Interval") -> "Interval":
        """The common part. There is none only in code that never runs, where `self` will do."""
        if self.low <= other.low <= other.high <= self.high:
            return other
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Interval(low, high) if low <= high else self

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def times(self, other: "Interval") -> "Interval":
        (a, b), (c, d) = self, other
        return Interval(a * c, b * d) if a >= 0 and c >= 0 else Interval.around((a * c, a * d, b * c, b * d))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


def unwrapped_bounds(expr: Expr, bounds: Callable[[Expr], Interval]) -> Interval | None:
    """Bounds on the result before it wraps, from the `bounds` of its operands. They hold for every lane."""
    if isinstance(expr, Binary):
        rule = RULES.get(type(expr))
        return rule(bounds(expr.a), bounds(expr.b)) if rule else None
    match expr:
        case IntImm():
            return Interval(expr.value, expr.value)
        case Var():
            return Interval(0, expr.dtype.highest) if expr.is_size else None
        case Choice(_, a, b):
            return Interval.around((*bounds(a), *bounds(b)))
        case Cast(dtype, operand) if not (operand.dtype.is_float or dtype.is_bool):
            return bounds(operand)
        case Broadcast(operand):
            return bounds(operand)
        case Ramp(base, stride, lanes):
            return bounds(base).plus(bounds(stride).times(Interval(0, lanes - 1)))
        case Call(_, checks.CHECK_INDEX, (index, extent) | (index, extent, _)):
            return bounds(index).intersect(Interval(0, bounds(extent).high - 1))
        case Call(_, checks.CHECK_INDEX | checks.CHECK_DIVISOR, (value, *_)):
            return bounds(value)
        case Call(dtype, op, args) if op.is_elementwise and dtype.is_integer:
            return _intrinsic(op.name, dtype, [bounds(arg) for arg in args])
    return None


# A divisor of zero raises an error or gives any value at all, so the rules below may leave it out.


def _quotient(a: Interval, b: Interval, rounds_down: bool) -> Interval:
    if b.low < 0 or b.high == 0:
        return Interval(-a.magnitude, a.magnitude)
    if a.low >= 0:
        return Interval(a.low // b.high, a.high // max(b.low, 1))
    corners = [(x, y) for x in a for y in (max(b.low, 1), b.high)]
    return Interval.around(x // y if rounds_down or x >= 0 else -(-x // y) for x, y in corners)


def _remainder(a: Interval, b: Interval, rounds_down: bool) -> Interval:
    most = max(b.magnitude - 1, 0)
    if a.low >= 0 and (b.low >= 0 or not rounds_down):
        return a if a.high < b.low else Interval(0, min(a.high, most))
    return Interval(0 if rounds_down and b.low >= 0 else -most, most)


# The bounds of each operation on unbounded integers, from those of its operands.
RULES: dict[type[Binary], Callable[[Interval, Interval], Interval]] = {
    Add: Interval.plus,
    Sub: lambda a, b: Interval(a.low - b.high, a.high - b.low),
    Mul: Interval.times,
    FloorDiv: functools.partial(_quotient, rounds_down=True),
    Div: functools.partial(_quotient, rounds_down=False),
    FloorMod: functools.partial(_remainder, rounds_down=True),
    Mod: functools.partial(_remainder, rounds_down=False),
    Min: lambda a, b: Interval(*map(min, a, b)),
    Max: lambda a, b: Interval(*map(max, a, b)),
}


def _intrinsic(name: str, dtype: DType, args: list[Interval]) -> Interval | None:
    a, b = args[0], args[-1]
    match name:
        case "likely" | "tvm_thread_invariant":
            return a
        case "abs":
            return Interval(max(a.low, -a.high, 0), a.magnitude)
        case "popcount" | "clz" | "ceil_log2":
            return Interval(0, dtype.bits)
        case "shift_left" if b.within(0, dtype.bits - 1):
            return a.times(Interval(1 << b.low, 1 << b.high))
        case "shift_right":
            counts = b if b.within(0, dtype.bits) else Interval(0, dtype.bits)
            return Interval.around(x >> count for x in a for count in counts)
        case "bitwise_and" if max(a.low, b.low) >= 0:
            return Interval(0, min(side.high for side in (a, b) if side.low >= 0))
        case "bitwise_or" | "bitwise_xor" if min(a.low, b.low) >= 0:
            return Interval(0, (1 << max(a.high, b.high).bit_length()) - 1)
    return None
