"""The inverse of an index map: from an element back to the point that touches it."""

from collections.abc import Mapping, Sequence

from tir.arith.algebra import IndexAlgebra, as_digit
from tir.arith.polynomial import Atom, Polynomial
from tir.ir import Expr, Range, Var, ops, substitute
from tir.schedule.rewriting import declare_ranges
from tir.schedule.scheduled_func import ScheduledFunc


def is_plain_index(index: Expr) -> bool:
    return index.is_pure and index.dtype.lanes == 1


def tidied(algebra: IndexAlgebra, index: Expr) -> Expr:
    """A variable that is an index by itself stays, even if it has just one value."""
    return index if isinstance(index, Var) else algebra.tidy(index)


class Inverse:
    """Solves `indices == element` for some variables. It guesses, and `exact` has those that it proves."""

    def __init__(self, program: ScheduledFunc, ranges: Mapping[Var, Range], indices: Sequence[Expr]) -> None:
        self.ranges, self.indices = ranges, tuple(indices)
        self.algebra = algebra = declare_ranges(program.new_algebra(), ranges)
        # A variable for each index of an element, but those that are read from memory or are vectors.
        self._position = {
            at: Var(f"index{at}", index.dtype) for at, index in enumerate(indices) if is_plain_index(index)
        }
        self._guess = self._solved()
        self.exact = {var for var, value in self.axes_at(indices).items() if algebra.poly(value) == algebra.poly(var)}
        self.is_one_to_one = len(self._position) == len(indices) and len(self.exact) == len(ranges)

    def _moves(self, atom: Atom) -> bool:
        return any(var in self.ranges for var in atom.variables)

    def _solved(self) -> dict[Var, Expr]:
        """Adds up the digits of each number wherever they are found, and then splits those numbers in turn."""
        poly = self.algebra.poly
        given = {self.indices[at]: var for at, var in self._position.items()}
        equations = [(poly(index), poly(var)) for index, var in given.items()]
        digits: dict[Polynomial, dict[Polynomial, Polynomial]] = {}
        numbers: dict[Polynomial, Polynomial] = {}
        unknowns = set(map(poly, self.ranges))
        while equations:
            for number, value in equations:
                self._split(number, value, digits)
            totals = {key: sum((a * b for a, b in own.items()), Polynomial()) for key, own in digits.items()}
            equations = [(key, value) for key, value in totals.items() if key not in numbers and key not in unknowns]
            numbers = totals
        return {
            var: given[var] if var in given else self.algebra.expr(numbers.get(poly(var), poly(own.start)), var.dtype)
            for var, own in self.ranges.items()
        }

    def _split(
        self, number: Polynomial, value: Polynomial, digits: dict[Polynomial, dict[Polynomial, Polynomial]]
    ) -> None:
        """Note what each term of `number` is if the whole is `value`, by its source and its place value there."""
        algebra = self.algebra
        scales, rest = number.linear_in(self._moves) or ({}, Polynomial())
        for atom, written in scales.items():
            part, scale = (rest - value, -written) if written == -1 else (value - rest, written)
            larger = [each for each in scales.values() if each != written and each.divided_by(scale) is not None]
            for modulus in sorted(larger, key=lambda each: (-max(map(len, each.terms)), -each.content)):
                part = algebra.mod(part, modulus)
            source, low, _ = as_digit(atom)
            if algebra.interval(scale)[0] >= 0:
                digits.setdefault(source, {}).setdefault(low, algebra.div(part, scale))

    def axes_at(self, element: Sequence[Expr]) -> dict[Var, Expr]:
        """The point that touches an element, if any does."""
        given = {var: ops.cast(var.dtype, element[at]) for at, var in self._position.items()}
        return {var: ops.cast(var.dtype, substitute(value, given)) for var, value in self._guess.items()}

    def conditions_at(
        self, algebra: IndexAlgebra, element: Sequence[Expr], facts: Sequence[Polynomial] = ()
    ) -> list[Polynomial]:
        """What must not be negative for some point to touch the element, less what `algebra` can prove."""
        point, poly = self.axes_at(element), algebra.poly
        slacks = []
        for var, own in self.ranges.items():
            offset = poly(point[var]) - poly(own.start)
            slacks += [offset, poly(own.extent) - 1 - offset]
        for index, wanted in zip(self.indices, element, strict=True):
            difference = poly(substitute(index, point)) - poly(wanted)
            slacks += [difference, -difference]
        return [slack for slack in dict.fromkeys(slacks) if not algebra.is_not_negative(slack, facts)]
