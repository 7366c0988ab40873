"""The index algebra: indices as polynomials over quotients, remainders and extrema, with their ranges and proofs.

A quotient keeps its operands, so that split and fused loops, reshapes and layouts compose and cancel. The language lets
us take a program's own indices not to overflow; `Analyzer` is for values that may. A quotient or a comparison that is
made here is written in 64 bits unless its operands fit in 32 for every size.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from tir.arith.analyzer import NEGATED, Analyzer, without_hint
from tir.arith.bounds import RULES, Interval
from tir.arith.constraints import Term, definition, with_definitions
from tir.arith.elimination import Formula, Inequality, refute
from tir.arith.polynomial import Atom, Polynomial, is_meant_to_wrap, multiplied_out
from tir.ir import (
    GE, GT, INT32, INT64, LE, LT, Add, Binary, Cast, Compare, DType, Expr, FloorDiv, FloorMod, For, IntImm, Max, Min,
    Mul, Not, Sub, Var, ops, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering

INDEX_TYPES = (INT32, INT64)

_HUGE = 1 << 256  # It stands for no bound. What is left of it after some divisions is still beyond any type.
_atom_numbers = itertools.count(1)  # One count for all, so that no atom of one algebra equals one of another.


class Window(NamedTuple):
    """The integers from `low` to `low + span`, both included."""

    low: Polynomial
    span: Polynomial


class IndexAlgebra:
    """Knows the ranges of the variables that are declared to it, and that `sizes` are not negative."""

    def __init__(self, loops: Iterable[For] = (), sizes: Iterable[Var] = (), keeps_unit_loops: bool = False) -> None:
        self._ranges = {loop.var: (loop.start, loop.stop) for loop in loops}
        self._sizes, self._keeps_unit_loops = set(sizes), keeps_unit_loops
        self._numbers = ValueNumbering()
        self._atoms: dict[object, Atom] = {}
        self._polys: dict[Expr, Polynomial] = {}
        self._intervals: dict[tuple[Atom, bool], Interval] = {}
        self._narrow: set[Atom] = set()  # Those that the program itself computes in 32 bits.

    def declare(self, var: Var, start: Expr, stop: Expr) -> None:
        self._ranges[var] = start, stop

    def declare_loop(self, loop: For) -> None:
        self.declare(loop.var, loop.start, loop.stop)

    def declare_range(self, var: Var, start: Expr, extent: Expr) -> None:
        start = ops.cast(var.dtype, start)
        self.declare(var, start, start + ops.cast(var.dtype, extent))

    def _range_of(self, atom: Atom) -> tuple[Polynomial, Polynomial] | None:
        bounds = self._ranges.get(atom.expr) if isinstance(atom.expr, Var) else None
        return bounds and (self.poly(bounds[0]), self.poly(bounds[1]))

    # From expressions and back.

    def poly(self, expr: Expr) -> Polynomial:
        if (known := self._polys.get(expr)) is None:
            known = self._polys[expr] = self._convert(expr)
        return known

    def _convert(self, expr: Expr) -> Polynomial:
        if isinstance(expr, IntImm):
            return Polynomial(expr.value)
        bounds = self._ranges.get(expr, ()) if isinstance(expr, Var) and not self._keeps_unit_loops else ()
        if [ops.constant_value(each) for each in bounds] == [0, 1]:
            return Polynomial()
        if expr.dtype in INDEX_TYPES:
            match expr:
                case Cast(_, value) if value.dtype in INDEX_TYPES:
                    return self._exact(value)
                case Add(FloorDiv(Sub(a, IntImm(_, 1)), b), IntImm(_, 1)) if self._is_ceiling(a, b):
                    return self.div(self.poly(a) + self.poly(b) - 1, self.poly(b))
                case Add(a, b):
                    return self._joined(self.poly(a) + self.poly(b))
                case Sub(a, b):
                    return self.poly(a) - self.poly(b)
                case Mul(a, b):
                    return self.poly(a) * self.poly(b)
                case FloorDiv(_, b) | FloorMod(_, b) if self.poly(b).terms and self._low(self.poly(b)) >= 0:
                    return self._as_written(expr, self.div if isinstance(expr, FloorDiv) else self.mod)
                case Min() | Max():
                    return self._as_written(expr, functools.partial(self.extremum, type(expr)))
        return self._opaque(expr)

    def _exact(self, expr: Expr) -> Polynomial:
        """For an operand of which more than the low bits matter."""
        poly = self.poly(expr)
        wraps = is_meant_to_wrap(poly, self.bounds, expr.dtype)
        return self._opaque(expr) if wraps and not self.interval(poly, within_types=True).fits(expr.dtype) else poly

    def _opaque(self, expr: Expr, is_repeatable: bool = False) -> Polynomial:
        if (key := self._numbers(expr) if is_repeatable or expr.is_pure else object()) not in self._atoms:
            atom = self._atoms[key] = Atom(next(_atom_numbers))
            atom.expr, atom.variables = expr, frozenset(walk(expr, Var))
        return Polynomial.of(self._atoms[key])

    def _is_ceiling(self, size: Expr, divisor: Expr) -> bool:
        """Whether `(size - 1) // divisor + 1` is to be read as `T.ceildiv`, which is one atom."""
        return self._low(self.poly(divisor)) >= 1 and not any(map(self.is_moving, self.poly(size).atoms()))

    def _as_written(self, expr: Binary, operation: Callable[[Polynomial, Polynomial], Polynomial]) -> Polynomial:
        a, b, first = self._exact(expr.a), self._exact(expr.b), len(self._atoms)
        result = operation(a, b)
        self._narrow.update(itertools.islice(self._atoms.values(), first, None) if expr.dtype is INT32 else ())
        return result

    def _apply(self, operation: type[Binary], a: Polynomial, b: Polynomial) -> Polynomial:
        if (key := (operation, a, b)) not in self._atoms:
            atom = self._atoms[key] = Atom(next(_atom_numbers))
            atom.operation, atom.a, atom.b, atom.variables = operation, a, b, a.variables | b.variables
        return Polynomial.of(self._atoms[key])

    def expr(self, poly: Polynomial, dtype: DType | None = None) -> Expr:
        """An expression of the type `dtype`, or else of one that holds every value of `poly`."""
        return poly.to_expr(self._atom_expr, dtype or self.type_of(poly))

    def type_of(self, *polys: Polynomial) -> DType:
        """A type that holds their values for every size."""
        return INT32 if all(map(self.fits_int32, polys)) and _type_of_parts(polys) is INT32 else INT64

    def fits_int32(self, poly: Polynomial) -> bool:
        return self.interval(poly, within_types=True).fits(INT32)

    def _atom_expr(self, atom: Atom) -> Expr:
        if atom.expr is None:
            assert atom.operation is not None
            dtype = _type_of_parts((atom.a, atom.b)) if atom in self._narrow else self.type_of(atom.a, atom.b)
            size = atom.a - atom.b + 1
            is_count = atom.operation is FloorDiv and self._low(atom.b) >= 1 and not self.is_moving(atom)
            if dtype is INT64 and is_count and self.type_of(size, size - 1, atom.b) is INT32:
                atom.expr = ops.ceildiv(self.expr(size, INT32), self.expr(atom.b, INT32))
            else:
                atom.expr = atom.operation(self.expr(atom.a, dtype), self.expr(atom.b, dtype))
        return atom.expr

    def tidy(self, expr: Expr) -> Expr:
        return self.expr(self.poly(expr), expr.dtype) if expr.dtype in INDEX_TYPES and expr.is_pure else expr

    def slack(self, condition: Expr, is_true: bool = True) -> Polynomial | None:
        """What is not negative exactly if the condition is `is_true`. None unless it orders two indices."""
        condition = without_hint(condition)
        if isinstance(condition, Not):
            return self.slack(condition.a, not is_true)
        if not (isinstance(condition, LT | LE | GT | GE) and condition.a.dtype in INDEX_TYPES and condition.is_pure):
            return None
        kind: type[Compare] = type(condition) if is_true else NEGATED[type(condition)]
        difference = self._exact(condition.b) - self._exact(condition.a)
        return (difference if kind in (LT, LE) else -difference) - int(kind in (LT, GT))

    def slacks(self, conditions: Iterable[Expr]) -> list[Polynomial]:
        """The facts that the conditions give to `is_not_negative`."""
        return [slack for slack in map(self.slack, conditions) if slack is not None]

    def condition(self, slack: Polynomial) -> Expr:
        """`slack >= 0`, with the loop variables on one side unless that would overflow."""
        moving = slack.select(lambda monomial: any(map(self.is_moving, monomial)))
        rest = slack - moving
        if any(value > 0 for value in moving.terms.values()):
            dtype = self.type_of(-rest, moving)
            return self.expr(-rest, dtype) <= self.expr(moving, dtype)
        return self.less(-moving, rest + 1)

    def less(self, index: Polynomial, limit: Polynomial) -> Expr:
        """`index < limit`. Where `i * 7 + j < n` could overflow, `j < n - i * 7` cannot."""
        terms = [Polynomial({key: value}) for key, value in index.terms.items()]
        largest = max(terms, key=lambda term: self.interval(term, within_types=True)[1], default=Polynomial())
        for moved in (Polynomial(), largest + limit.terms.get((), 0), largest):
            if self.type_of(index - moved, limit - moved) is INT32:
                return self.expr(index - moved, INT32) < self.expr(limit - moved, INT32)
        return self.expr(index, INT64) < self.expr(limit, INT64)

    def is_moving(self, atom: Atom) -> bool:
        """Whether it depends on a loop."""
        return any(var in self._ranges for var in atom.variables)

    # Operations. A divisor is never negative, and where it is zero nothing runs.

    def div(self, a: Polynomial, divisor: Polynomial) -> Polynomial:
        high, low = self._reduced(a, divisor)
        if self._is_digit(low, divisor):
            return high
        if (inner := low.atom) and inner.operation is FloorDiv:
            return high + self.div(inner.a, inner.b * divisor)
        if common := self._common_radix(low, divisor):
            return high + self.div(common[1], common[3])
        return high + self._apply(FloorDiv, low, divisor)

    def mod(self, a: Polynomial, divisor: Polynomial) -> Polynomial:
        _, low = self._reduced(a, divisor)
        if self._is_digit(low, divisor):
            return low
        if (inner := low.atom) and inner.operation is FloorMod and inner.b.divided_by(divisor) is not None:
            return self.mod(inner.a, divisor)
        if inner and inner.operation is FloorDiv:
            return self.div(self.mod(inner.a, inner.b * divisor), inner.b)
        if common := self._common_radix(low, divisor):
            radix, upper, lower, rest = common
            return self.mod(upper, rest) * radix + lower
        return self._apply(FloorMod, low, divisor)

    def _reduced(self, a: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        if a.constant is not None and divisor.constant:
            return Polynomial(a.constant // divisor.constant), Polynomial(a.constant % divisor.constant)
        return a.split(divisor)

    def _is_digit(self, value: Polynomial, radix: Polynomial) -> bool:
        return not value.terms or (self._low(value) >= 0 and self._is_plainly_not_negative(radix - value - 1))

    def _common_radix(
        self, a: Polynomial, divisor: Polynomial
    ) -> tuple[Polynomial, Polynomial, Polynomial, Polynomial] | None:
        """`(g, x, r, d)` such that `a` is `g * x + r`, the divisor is `g * d`, and `r` is in [0, g)."""
        factors = {math.gcd(value, divisor.content) for value in a.terms.values()} - {1}
        for radix in map(Polynomial, sorted(factors, reverse=True)):
            upper, lower = a.split(radix)
            if self._is_digit(lower, radix):
                return radix, upper, lower, divisor.split(radix)[0]
        return None

    def _joined(self, poly: Polynomial) -> Polynomial:
        """With `x` in place of each `x // d * d + x % d`."""
        for atom in poly.atoms() if len(poly.terms) > 1 else ():
            if atom.operation is FloorDiv and (scale := self._coefficient(poly, atom).divided_by(atom.b)):
                remainder = self.mod(atom.a, atom.b) * scale
                if remainder.terms and remainder.terms.items() <= poly.terms.items():
                    return self._joined(poly - remainder + (atom.a - Polynomial.of(atom) * atom.b) * scale)
        return poly

    def _coefficient(self, poly: Polynomial, atom: Atom) -> Polynomial:
        linear = poly.linear_in(lambda each: each is atom)
        return linear[0][atom] if linear else Polynomial()

    def extremum(self, operation: type[Binary], a: Polynomial, b: Polynomial) -> Polynomial:
        for small, large in ((a, b), (b, a)):
            if self._is_plainly_not_negative(large - small):
                return small if operation is Min else large
        return self._apply(operation, a, b)

    # Ranges.

    def window(self, poly: Polynomial, varies: Callable[[Var], bool]) -> Window | None:
        """Where `poly` lies as the chosen variables run through their loops, in terms of the others."""
        linear = poly.linear_in(lambda atom: is_impure(atom) or any(map(varies, atom.variables)))
        if linear is None:
            return None
        low, span = linear[1], Polynomial()
        for atom, scale in linear[0].items():
            if (own := self._atom_window(atom, varies)) is None:
                return None
            if self._low(scale) >= 0:
                low, span = low + own.low * scale, span + own.span * scale
            elif self._low(-scale) >= 0:
                low, span = low + (own.low + own.span) * scale, span - own.span * scale
            else:
                return None
        return Window(low, span)

    def _atom_window(self, atom: Atom, varies: Callable[[Var], bool]) -> Window | None:
        if atom.operation is None:
            if not (bounds := self._range_of(atom)):
                return None
            start, stop = (self.window(bound, varies) for bound in bounds)
            return Window(start.low, stop.low + stop.span - start.low - 1) if start and stop else None
        a, b = self.window(atom.a, varies), self.window(atom.b, varies)
        if atom.operation is FloorMod:
            return Window(Polynomial(), b.low + b.span - 1) if b else None
        if a is None or b is None:
            return None
        if atom.operation is not FloorDiv:
            return Window(self.extremum(atom.operation, a.low, b.low), self.extremum(Max, a.span, b.span))
        if b.span.terms:
            return None
        if a.low.divided_by(b.low) is None:
            # The start may lie anywhere in a group of `b`, but for a factor that the two have in common.
            step = math.gcd(a.low.content, b.low.content)
            return Window(self.div(a.low, b.low), self.div(a.span + b.low - step, b.low))
        count = (a.span + 1).divided_by(b.low)
        return Window(self.div(a.low, b.low), self.div(a.span, b.low) if count is None else count - 1)

    def interval(self, poly: Polynomial, within_types: bool = False) -> Interval:
        """Constant bounds. They may be huge, unless each variable is taken to be `within_types`."""
        return poly.interval(functools.partial(self.bounds, within_types=within_types))

    def _low(self, poly: Polynomial) -> int:
        return self.interval(poly).low

    def bounds(self, atom: Atom, within_types: bool = False) -> Interval:
        if (known := self._intervals.get((atom, within_types))) is None:
            known = self._find_bounds(atom, within_types)
            if within_types and atom.operation is None and atom.expr is not None and atom.expr.dtype.is_integer:
                low, high = Analyzer().bounds(atom.expr)
                known = Interval(max(known.low, low), min(known.high, high - (atom.expr in self._ranges)))
            self._intervals[atom, within_types] = known
        return known

    def _find_bounds(self, atom: Atom, within_types: bool) -> Interval:
        interval = functools.partial(self.interval, within_types=within_types)
        if atom.operation is None:
            if bounds := self._range_of(atom):
                start, stop = map(interval, bounds)
                return Interval(start.low, max(start.low, stop.high - 1))
            is_size = isinstance(atom.expr, Var) and (atom.expr.is_size or atom.expr in self._sizes)
            return Interval(0 if is_size else -_HUGE, _HUGE)
        a, b = interval(atom.a), interval(atom.b)
        if atom.operation in (FloorDiv, FloorMod):
            b = b.intersect(Interval(0, b.magnitude))
        low, high = RULES[atom.operation](a, b)
        if atom.operation is FloorDiv and within_types and b.low < b.high:
            # The quotient is also that of this, rounded up.
            high = min(high, max(interval(atom.a - atom.b + 1).high, low, 0))
        return Interval(low, high)

    # Proofs.

    def _is_plainly_not_negative(self, poly: Polynomial) -> bool:
        low, high = self.interval(poly)
        if low >= 0 or high < 0 or low >= INT64.lowest or not any(map(self.is_moving, poly.atoms())):
            return low >= 0
        window = self.window(poly, self._ranges.__contains__)
        return window is not None and self._low(window.low) >= 0

    def is_not_negative(self, poly: Polynomial, facts: Sequence[Polynomial] = ()) -> bool:
        """Try to prove `poly >= 0`, given that the same holds of each fact."""
        if self._is_plainly_not_negative(poly):
            return True
        if poly.constant is not None:
            return False
        formula = [Inequality(each) for each in (-poly - 1, *facts)]
        return refute(with_definitions(formula, self._definition), self) is not None

    def is_parameter(self, atom: Atom) -> bool:
        return not self.is_moving(atom)

    def _definition(self, atom: Atom) -> Formula:
        own = Term(Polynomial.of(atom))
        if atom.operation is not None:
            return definition(atom.operation, own, Term(atom.a), Term(atom.b))
        return own.is_in(*map(Term, bounds)) if (bounds := self._range_of(atom)) else []


class OffsetAlgebra(IndexAlgebra):
    """For flat offsets and sizes, in 64 bits. Equal polynomials give expressions of one structure.

    A remainder is written with its quotient, so that the two cancel in the offset of a reshaped buffer.
    """

    def _convert(self, expr: Expr) -> Polynomial:
        match expr:
            case _ if expr.dtype not in INDEX_TYPES and not isinstance(expr, IntImm):
                pass
            case _ if (found := multiplied_out(expr, self.poly)) is not None:
                return found
            case Cast(_, operand) if operand.dtype in INDEX_TYPES:
                return self.poly(operand)
            case FloorDiv(a, b) | FloorMod(a, b):
                # A symbolic divisor of an index is taken to be a size.
                if (divisor := self.poly(b)) and min(divisor.terms.values()) > 0:
                    quotient = self.div(self.poly(a), divisor)
                    return quotient if isinstance(expr, FloorDiv) else self.poly(a) - quotient * divisor
        return self._opaque(expr, is_repeatable=True)

    def type_of(self, *polys: Polynomial) -> DType:
        return INT64

    def expr(self, poly: Polynomial, dtype: DType | None = None) -> Expr:
        return super().expr(poly.sorted(), dtype)

    def are_equal(self, a: Expr, b: Expr) -> bool:
        return a is b or self.poly(a) == self.poly(b)

    def estimate(self, poly: Polynomial, guess: Callable[[Expr], int]) -> int:
        """Its value if each factor has the value that `guess` gives it."""
        return poly.evaluate(lambda atom: guess(self._atom_expr(atom)))

    def strides(self, poly: Polynomial, variables: Container[Var]) -> tuple[Polynomial, Mapping[Var, Polynomial], bool]:
        """The part without `variables`, the coefficient of each, and whether that leaves nothing out."""

        def moves(atom: Atom) -> bool:
            return any(var in variables for var in atom.variables)

        linear = poly.select(lambda key: [isinstance(atom.expr, Var) for atom in key if moves(atom)] in ([], [True]))
        coefficients, base = linear.sorted().linear_in(moves) or ({}, linear)
        strides = {atom.expr: stride for atom, stride in coefficients.items() if isinstance(atom.expr, Var)}
        return base, strides, len(linear.terms) == len(poly.terms)


def _type_of_parts(polys: Sequence[Polynomial]) -> DType:
    is_wide = any(abs(value) > INT32.highest for poly in polys for value in poly.terms.values())
    return INT64 if is_wide or any(var.dtype.bits > 32 for poly in polys for var in poly.variables) else INT32


def is_impure(atom: Atom) -> bool:
    """Whether its value depends on more than its variables."""
    if atom.operation is None:
        return atom.expr is not None and not atom.expr.is_pure
    return any(is_impure(each) for side in (atom.a, atom.b) for each in side.atoms())


def as_digit(atom: Atom) -> tuple[Polynomial, Polynomial, Polynomial | None]:
    """`(x, low, high)` such that the atom is `x % high // low`."""
    if atom.operation is FloorMod:
        return atom.a, Polynomial(1), atom.b
    if atom.operation is not FloorDiv:
        return Polynomial.of(atom), Polynomial(1), None
    inner = atom.a.atom
    return (inner.a, atom.b, inner.b) if inner and inner.operation is FloorMod else (atom.a, atom.b, None)


def linearize(indices: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The position of an element in a row-major box, in 64 bits."""
    position = ops.const(0, INT64)
    for index, extent in zip(indices, extents, strict=True):
        position = position * extent + index
    return position


def delinearize(position: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The indices of the element at `position` in a row-major box. The first is not reduced modulo its extent."""
    indices = []
    for extent in reversed(extents[1:]):
        position, index = position // extent, position % extent
        indices.append(index)
    return [position, *reversed(indices)] if extents else []
