"""Polynomials with integer coefficients: the normal form of indices, sizes and strides."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tir.arith.bounds import Interval
from tir.ir import Add, Binary, DType, Expr, IntImm, Mul, Sub, Var, ops

MAX_TERMS = 64  # A product with more is not multiplied out.


class Atom(int):
    """A factor that is no sum or product. It is known by its number, which also orders the factors of a monomial.

    An `IndexAlgebra` gives its atoms a structure: `operation(a, b)`, or else an `expr` that is not looked into.
    """

    variables: frozenset[Var] = frozenset()
    expr: Expr | None = None
    operation: type[Binary] | None = None
    a: "Polynomial"
    b: "Polynomial"


Monomial: TypeAlias = tuple[Atom, ...]


def _product(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b)) if a and b else a or b


def _quotient(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    others = list(monomial)
    for atom in divisor:
        if atom not in others:
            return None
        others.remove(atom)
    return tuple(others)


def _degree_order(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial


class Polynomial:
    """It is immutable and compares by value. Its terms keep the order in which they were written."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int] | int = 0) -> None:
        self.terms: dict[Monomial, int] = terms if isinstance(terms, dict) else {(): terms} if terms else {}

    @staticmethod
    def of(atom: Atom) -> "Polynomial":
        return Polynomial({(atom,): 1})

    def plus(self, other: "Polynomial | int", scale: int) -> "Polynomial":
        terms = dict(self.terms)
        for monomial, value in other.terms.items() if isinstance(other, Polynomial) else (((), other),):
            if total := terms.get(monomial, 0) + value * scale:
                terms[monomial] = total
            else:
                terms.pop(monomial, None)
        return Polynomial(terms)

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        return self.plus(other, 1)

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self.plus(other, -1)

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        if isinstance(other, int):
            return Polynomial({monomial: value * other for monomial, value in self.terms.items()} if other else {})
        total = Polynomial()
        for factor, scale in other.terms.items():
            total = total.plus(Polynomial({_product(key, factor): value for key, value in self.terms.items()}), scale)
        return total

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return bool(self.terms)

    @property
    def constant(self) -> int | None:
        """Its value, if it has no atoms."""
        return self.terms.get(()) if len(self.terms) == 1 else None if self.terms else 0

    @property
    def atom(self) -> Atom | None:
        """The atom that it consists of, if that is all."""
        if len(self.terms) != 1:
            return None
        ((monomial, value),) = self.terms.items()
        return monomial[0] if len(monomial) == 1 and value == 1 else None

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for atom in self.atoms()))

    @property
    def content(self) -> int:
        """The greatest common divisor of its coefficients."""
        return math.gcd(*self.terms.values())

    def atoms(self) -> Iterator[Atom]:
        return iter(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    def sorted(self) -> "Polynomial":
        """With its terms in the one order that all equal polynomials share."""
        return Polynomial(dict(sorted(self.terms.items())))

    def select(self, is_chosen: Callable[[Monomial], bool]) -> "Polynomial":
        return Polynomial({monomial: value for monomial, value in self.terms.items() if is_chosen(monomial)})

    def linear_in(self, is_chosen: Callable[[Atom], bool]) -> "tuple[dict[Atom, Polynomial], Polynomial] | None":
        """The coefficient of each chosen atom, and the rest. None if two of them are multiplied."""
        coefficients: dict[Atom, Polynomial] = {}
        rest: dict[Monomial, int] = {}
        for monomial, value in self.terms.items():
            match [atom for atom in monomial if is_chosen(atom)]:
                case []:
                    rest[monomial] = value
                case [atom]:
                    others = tuple(each for each in monomial if each != atom)
                    coefficients.setdefault(atom, Polynomial()).terms[others] = value
                case _:
                    return None
        return coefficients, Polynomial(rest)

    def split(self, radix: "Polynomial") -> "tuple[Polynomial, Polynomial]":
        """`(high, low)` such that this is `high * radix + low`, with all the plain multiples of `radix` in `high`."""
        if not radix:
            return Polynomial(), self
        leader = max(radix.terms, key=_degree_order)
        high, low, rest = Polynomial(), Polynomial(), Polynomial(dict(self.terms))
        while rest:
            # Long division. By a single term, each step touches no other, so the written order can stay.
            monomial = next(iter(rest.terms)) if len(radix.terms) == 1 else max(rest.terms, key=_degree_order)
            others, (scale, remainder) = _quotient(monomial, leader), divmod(rest.terms[monomial], radix.terms[leader])
            if others is None or remainder:
                low.terms[monomial] = rest.terms.pop(monomial)
            else:
                high.terms[others] = scale
                rest -= radix * Polynomial({others: scale})
        return high, low

    def divided_by(self, divisor: "Polynomial") -> "Polynomial | None":
        """The quotient, if there is no remainder."""
        high, low = self.split(divisor)
        return None if low else high

    def evaluate(self, value_of: Callable[[Atom], int]) -> int:
        return sum(value * math.prod(map(value_of, monomial)) for monomial, value in self.terms.items())

    def interval(self, bounds: Callable[[Atom], Interval]) -> Interval:
        """Bounds on its value, from the `bounds` of its atoms."""
        low = high = 0
        for monomial, value in self.terms.items():
            least, most = functools.reduce(Interval.times, map(bounds, monomial)) if monomial else (1, 1)
            low += value * (least if value > 0 else most)
            high += value * (most if value > 0 else least)
        return Interval(low, high)

    def to_expr(self, expr_of: Callable[[Atom], Expr], dtype: DType) -> Expr:
        """What it adds, then what it subtracts, with the constant last in either."""
        total = ops.const(0, dtype)
        for monomial, value in sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0])):
            factors = [ops.cast(dtype, expr_of(atom)) for atom in monomial]
            term = ops.product([*factors, ops.const(dtype.wrap(abs(value)), dtype)], dtype)
            total = total - term if value < 0 else total + term
        return total


def multiplied_out(expr: Expr, of: Callable[[Expr], Polynomial]) -> Polynomial | None:
    """An integer constant, sum, difference or product, in terms `of` its operands. These hold where integers wrap."""
    if isinstance(expr, IntImm):
        return Polynomial(expr.value)
    if not (isinstance(expr, Add | Sub | Mul) and expr.dtype.is_integer):
        return None
    a, b = of(expr.a), of(expr.b)
    if isinstance(expr, Mul):
        return a * b if len(a.terms) * len(b.terms) <= MAX_TERMS else None
    return a + b if isinstance(expr, Add) else a - b


def is_meant_to_wrap(poly: Polynomial, bounds: Callable[[Atom], Interval], dtype: DType) -> bool:
    """Whether it overflows even at modest sizes, as a hash does. It must not be taken for an index that never would."""

    def modest(atom: Atom, degree: int) -> Interval:
        most = 1 << (16 if degree == 1 else 7)
        return bounds(atom).intersect(Interval(-most, most)) if bounds(atom).magnitude > 1 << 24 else bounds(atom)

    parts = [poly.select(lambda key: len(key) <= 1), poly.select(lambda key: len(key) > 1)]
    linear, others = (part.interval(functools.partial(modest, degree=at + 1)) for at, part in enumerate(parts))
    return not linear.plus(others).fits(dtype)
