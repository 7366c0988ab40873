"""Integer expressions and conditions as polynomial inequalities, in the form that elimination takes."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping

from tir.arith.analyzer import NEGATED, Analyzer, is_index, without_hint
from tir.arith.bounds import Interval
from tir.arith.elimination import AnyOf, Formula, Inequality, Premises, atoms_of
from tir.arith.polynomial import MAX_TERMS, Atom, Polynomial
from tir.ir import (
    EQ, GT, LE, LT, NE, Add, And, Binary, Call, Cast, Choice, Compare, Div, Division, DType, Expr, FloorDiv, FloorMod,
    IntImm, Max, Min, Mul, Not, Or, Sub, Var, ops,
)  # fmt: skip
from tir.ir.checks import CHECK_INDEX

_MAX_EXPRESSIONS = 400


class Term:
    """A polynomial that equals an expression, provided that the numbered `premises` hold."""

    def __init__(self, polynomial: Polynomial, premises: Premises = frozenset()) -> None:
        self.polynomial, self.premises = polynomial, premises

    @staticmethod
    def number(value: int) -> "Term":
        return Term(Polynomial(value))

    def __add__(self, other: "Term") -> "Term":
        return Term(self.polynomial + other.polynomial, self.premises | other.premises)

    def __sub__(self, other: "Term") -> "Term":
        return Term(self.polynomial - other.polynomial, self.premises | other.premises)

    def __mul__(self, other: "Term") -> "Term":
        return Term(self.polynomial * other.polynomial, self.premises | other.premises)

    def at_most(self, other: "Term", gap: int = 0) -> Inequality:
        """`self + gap <= other`."""
        return Inequality(other.polynomial - self.polynomial - Polynomial(gap), self.premises | other.premises)

    def equals(self, other: "Term") -> list[Inequality]:
        return [self.at_most(other), other.at_most(self)]

    def is_in(self, start: "Term", stop: "Term") -> list[Inequality]:
        return [start.at_most(self), self.at_most(stop, 1)]


ZERO = Term.number(0)


def definition(operation: type[Binary], own: Term, a: Term, b: Term) -> Formula:
    """What holds of `own` if it is this quotient, remainder or extremum. A divisor must be positive."""
    if operation in (Min, Max):
        sure = [own.at_most(each) if operation is Min else each.at_most(own) for each in (a, b)]
        return [*sure, AnyOf((own.equals(a), own.equals(b)))]
    return (own if operation is FloorMod else a - own * b).is_in(ZERO, b)


def with_definitions(formula: Formula, definition_of: Callable[[Atom], Formula]) -> Formula:
    """`formula` with the definitions of its atoms, and of theirs."""
    result, pending = list(formula), list(atoms_of(formula))
    for atom in pending:
        result += (own := definition_of(atom))
        pending += [each for each in atoms_of(own) if each not in pending]
    return result


class Constraints:
    """Translates what holds at one point of a program, where `analyzer` stands.

    Each value that is no polynomial is an atom, with a formula that defines it or at least bounds it. Integers wrap, so
    a polynomial may stand for a sum only on the premise that the sum does not overflow. `overflows` lists those.
    """

    def __init__(
        self,
        analyzer: Analyzer,
        is_parameter: Callable[[Expr], bool],
        lets: Mapping[Var, Expr] | None = None,
        shapes: Container[int] = (),
    ) -> None:
        """`shapes` has the value numbers of the sums that are known not to overflow."""
        self._analyzer, self._is_parameter, self._lets, self._shapes = analyzer, is_parameter, lets or {}, shapes
        self.overflows: list[tuple[Expr, Term]] = []  # By the number of the premise. One rests on earlier ones alone.
        self.definitions: dict[int, Formula] = {}
        self.opaque: set[int] = set()  # The atoms that their formulas do not decide.
        self.are_parameters: dict[int, bool] = {}
        self._terms: dict[int, Term] = {}
        self._rings: dict[int, Term] = {}
        self._is_evaluated = True

    def expr(self, atom: Atom) -> Expr:
        return self._analyzer.numbers.exprs[atom]

    def is_parameter(self, atom: Atom) -> bool:
        if atom not in self.are_parameters:
            self.are_parameters[atom] = self._is_parameter(self.expr(atom))
        return self.are_parameters[atom]

    def bounds(self, atom: Atom) -> Interval:
        return self._analyzer.bounds(self.expr(atom))

    def defined(self, formula: Formula, is_wanted: Callable[[Atom], bool] = lambda atom: True) -> Formula:
        return with_definitions(formula, lambda atom: self.definitions.get(atom, ()) if is_wanted(atom) else ())

    @contextlib.contextmanager
    def _perhaps_skipped(self) -> Iterator[None]:
        """For an operand that may not be evaluated, so that nothing follows from its not failing."""
        outer, self._is_evaluated = self._is_evaluated, False
        yield
        self._is_evaluated = outer

    # Conditions.

    def condition(self, condition: Expr, is_true: bool = True) -> Formula:
        condition = without_hint(condition)
        match condition:
            case IntImm(_, value):
                return [] if bool(value) == is_true else [ZERO.at_most(ZERO, 1)]
            case Var() if condition in self._lets:
                return self.condition(self._lets[condition], is_true)
            case Not(operand):
                return self.condition(operand, not is_true)
            case And(a, b) | Or(a, b):
                first = self.condition(a, is_true)
                if isinstance(condition, And) == is_true:
                    return [*first, *self.condition(b, is_true)]
                with self._perhaps_skipped():
                    return [AnyOf((first, self.condition(b, is_true)))]
            case Compare(a, b) if is_index(a) and condition.is_pure:
                return _compared(type(condition) if is_true else NEGATED[type(condition)], self.term(a), self.term(b))
        # Memory may have changed since a load was tested, so each test of one is an unknown of its own.
        flag = self._opaque(condition if condition.is_pure else Var("unknown", condition.dtype))
        return flag.equals(Term.number(int(is_true)))

    def in_range(self, var: Var, start: Expr, stop: Expr) -> Formula:
        own = self._rings[self._analyzer.numbers(var)] = self._atom(var)
        return own.is_in(*(self.term(each if each.is_pure else Var("unknown", var.dtype)) for each in (start, stop)))

    # Values.

    def term(self, expr: Expr) -> Term:
        number = self._analyzer.numbers(expr)
        if number not in self._terms:
            self._terms[number] = self._exact(expr, number)
        return self._terms[number]

    def _exact(self, expr: Expr, number: int) -> Term:
        if isinstance(expr, Var) and expr in self._lets:
            return self.term(self._lets[expr])
        ring = self.low_bits(expr)
        if number in self._shapes or ring.polynomial.interval(self.bounds).fits(expr.dtype):
            return ring
        if not may_be_taken_exact(expr.dtype):
            return self._opaque(expr)
        self.overflows.append((expr, ring))
        return Term(ring.polynomial, ring.premises | {len(self.overflows) - 1})

    def low_bits(self, expr: Expr) -> Term:
        """A term that equals `expr` once it is wrapped to its type."""
        number = self._analyzer.numbers(expr)
        if number not in self._rings:
            is_affordable = len(self._rings) < _MAX_EXPRESSIONS and expr.node_levels < _MAX_EXPRESSIONS
            self._rings[number] = self._translate(expr) if is_affordable else self._opaque(expr)
        return self._rings[number]

    def _translate(self, expr: Expr) -> Term:
        ring = self.low_bits
        match expr:
            case IntImm(_, value):
                return Term.number(value)
            case Var() if expr in self._lets:
                return ring(self._lets[expr])
            case Add(a, b):
                return ring(a) + ring(b)
            case Sub(a, b):
                return ring(a) - ring(b)
            case Mul(a, b) if len(ring(a).polynomial.terms) * len(ring(b).polynomial.terms) <= MAX_TERMS:
                return ring(a) * ring(b)
            case Cast(dtype, value) if is_index(value):
                return ring(value) if dtype.bits <= value.dtype.bits else self.term(value)
            case Division(a, b) if self._analyzer.bounds(b).low >= (0 if self._is_evaluated else 1):
                if isinstance(expr, FloorDiv | FloorMod) or self._analyzer.bounds(a).low >= 0:
                    return self._divided(expr, a, b, is_quotient=isinstance(expr, FloorDiv | Div))
            case Min(a, b) | Max(a, b):
                return self._defined_as(expr, definition(type(expr), self._atom(expr), self.term(a), self.term(b)))
            case Choice(condition, a, b):
                own, tests = self._atom(expr), [self.condition(condition, is_true) for is_true in (True, False)]
                with self._perhaps_skipped():
                    cases = [[*test, *own.equals(self.term(side))] for test, side in zip(tests, (a, b), strict=True)]
                return self._defined_as(expr, [AnyOf(tuple(cases))])
            case Call(_, op, (_, extent) | (_, extent, _)) if op is CHECK_INDEX and self._is_evaluated:
                return self._defined_as(expr, self._opaque(expr).is_in(ZERO, self.term(extent)))
            case Call(dtype, op, (value, IntImm(_, bits))) if (
                op.name.startswith("shift") and 0 <= bits < dtype.bits - 1
            ):
                power = ops.const(1 << bits, dtype)
                return ring((Mul if op.name == "shift_left" else FloorDiv)(value, power))
        return self._opaque(expr)

    def _divided(self, expr: Division, a: Expr, b: Expr, is_quotient: bool) -> Term:
        """The divisor is not zero, or else the program would have stopped."""
        divisor = self.term(b)
        if is_quotient:
            return self._defined_as(expr, definition(FloorDiv, self._atom(expr), self.term(a), divisor))
        # The dividend of a remainder, as of a hash or a ring buffer's position, may be meant to overflow.
        dividend = self.low_bits(a)
        is_exact = dividend.polynomial.interval(self.bounds).fits(a.dtype)
        own = self._atom(expr) if is_exact else self._opaque(expr)
        parts = own.equals(dividend - self.low_bits(FloorDiv(a, b)) * divisor) if is_exact else []
        return self._defined_as(expr, [*definition(FloorMod, own, dividend, divisor), *parts])

    def _atom(self, expr: Expr) -> Term:
        return Term(Polynomial.of(Atom(self._analyzer.numbers(expr))))

    def _opaque(self, expr: Expr) -> Term:
        self.opaque.add(self._analyzer.numbers(expr))
        return self._atom(expr)

    def _defined_as(self, expr: Expr, formula: Formula) -> Term:
        self.definitions[self._analyzer.numbers(expr)] = formula
        return self._atom(expr)


def may_be_taken_exact(dtype: DType) -> bool:
    """Narrow and unsigned arithmetic is often meant to wrap."""
    return dtype.is_signed and dtype.bits >= 32


def _compared(kind: type[Compare], a: Term, b: Term) -> Formula:
    if kind is EQ:
        return a.equals(b)
    if kind is NE:
        return [AnyOf(([a.at_most(b, 1)], [b.at_most(a, 1)]))]
    return [a.at_most(b, kind is LT)] if kind in (LT, LE) else [b.at_most(a, kind is GT)]
