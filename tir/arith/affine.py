"""Affine forms: a constant plus whole multiples of atoms, which are the expressions that are not sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tir.ir import Add, DType, Expr, IntImm, Mul, Sub, ops
from tir.ir.equality import ValueNumbering


@dataclass(slots=True)
class Affine:
    """`constant + sum(coefficient * atom)` over unbounded integers. Atoms are known by their value numbers."""

    terms: dict[int, int] = field(default_factory=dict)
    constant: int = 0

    def add(self, other: "Affine", scale: int) -> None:
        """In place, which is only for a form that is still being made."""
        for atom, coefficient in other.terms.items():
            _add_term(self.terms, atom, coefficient * scale)
        self.constant += other.constant * scale

    def plus(self, other: "Affine", scale: int = 1) -> "Affine":
        result = Affine(self.terms.copy(), self.constant)
        result.add(other, scale)
        return result

    def __add__(self, other: "Affine | int") -> "Affine":
        return Affine(self.terms, self.constant + other) if isinstance(other, int) else self.plus(other)

    def __sub__(self, other: "Affine | int") -> "Affine":
        return Affine(self.terms, self.constant - other) if isinstance(other, int) else self.plus(other, -1)

    def __mul__(self, scale: int) -> "Affine":
        return Affine({atom: value * scale for atom, value in self.terms.items() if scale}, self.constant * scale)

    def __floordiv__(self, divisor: int) -> "Affine":
        """This form divided by a number that divides all its coefficients."""
        return Affine({atom: value // divisor for atom, value in self.terms.items()}, self.constant // divisor)

    def substituted(self, form_of: Callable[[int], "Affine"]) -> "Affine":
        """With a form in place of each atom."""
        result = Affine({}, self.constant)
        for atom, scale in self.terms.items():
            result.add(form_of(atom), scale)
        return result

    def gcd(self) -> int:
        return math.gcd(*self.terms.values())

    def split(self, factor: int) -> tuple["Affine", "Affine"]:
        """The terms that are multiples of `factor`, and the rest with the constant."""
        multiples = {atom: value for atom, value in self.terms.items() if value % factor == 0}
        rest = {atom: value for atom, value in self.terms.items() if atom not in multiples}
        return Affine(multiples), Affine(rest, self.constant)


def _add_term(terms: dict[int, int], atom: int, coefficient: int) -> None:
    if total := terms.get(atom, 0) + coefficient:
        terms[atom] = total
    else:
        terms.pop(atom, None)


def is_sum(expr: Expr) -> bool:
    """Whether `expr` is a sum, a difference or a constant multiple of scalar integers."""
    if type(expr) is Mul:
        return type(expr.a) is IntImm or type(expr.b) is IntImm
    return type(expr) in (Add, Sub) and expr.dtype.is_integer and expr.dtype.lanes == 1


def signed(value: int, dtype: DType) -> int:
    """The number nearest zero that has the low bits of `value`."""
    half = 1 << dtype.bits - 1
    return (value + half) % (2 * half) - half


def collect(expr: Expr, numbers: ValueNumbering) -> Affine:
    """The form of an integer expression. Since integers wrap, the two are equal only in their low bits."""
    form = Affine({})
    pending = [(expr, 1)]
    while pending:
        part, scale = pending.pop()
        if type(part) is IntImm:
            form.constant += part.value * scale
        elif type(part) is Add or type(part) is Sub:
            pending += [(part.b, scale if type(part) is Add else -scale), (part.a, scale)]
        elif type(part) is Mul and type(part.b) is IntImm:
            pending.append((part.a, signed(scale * part.b.value, expr.dtype)))
        elif type(part) is Mul and type(part.a) is IntImm:
            pending.append((part.b, signed(scale * part.a.value, expr.dtype)))
        else:
            _add_term(form.terms, numbers(part), scale)
    return form


def least_operations(form: Affine, dtype: DType) -> int:
    """A lower bound on the operations that `build` joins the atoms with."""
    sizes = [abs(signed(value, dtype)) for value in form.terms.values()]
    return sum(min(size, 2) for size in sizes) + (signed(form.constant, dtype) != 0) - 1


def build(form: Affine, dtype: DType, numbers: ValueNumbering) -> Expr:
    """An expression with the low bits of `form`: what it adds, then what it subtracts, then its constant."""
    terms = [(ops.cast(dtype, numbers.exprs[atom]), signed(value, dtype)) for atom, value in form.terms.items()]
    terms.sort(key=lambda term: term[1] < 0)
    constant = signed(form.constant, dtype)
    result = ops.const(0, dtype)
    if terms and terms[0][1] < 0:
        result, constant = ops.cast(dtype, constant), 0
    for atom, coefficient in (*terms, (ops.const(1, dtype), constant)):
        term = atom * ops.cast(dtype, abs(coefficient))
        result = result - term if coefficient < 0 else result + term
    return result
