"""Splitting an index into its access pattern, which depends on the thread, and a shift, which a loop changes."""

from collections.abc import Container, Hashable
from typing import NamedTuple

from tir.arith.affine import Affine, build, collect
from tir.ir import Expr, Let, Var, walk
from tir.ir.equality import ValueNumbering


class SplitIndex(NamedTuple):
    """The index is `steady + shift`."""

    steady: Expr
    shift: Expr
    name: Hashable  # The same for all indices of one splitter with this steady part.
    inputs: list[Var]  # While they keep their values, so does the steady part.


class IndexSplitter:
    """It looks through lets, since CommonSubexprElimTIR puts parts of both kinds in one."""

    def __init__(self, per_thread: Container[Var]) -> None:
        self._per_thread, self._numbers = per_thread, ValueNumbering()
        self._inputs: dict[Expr, dict[Var, None]] = {}
        self._forms: dict[Expr, Affine] = {}

    def bind(self, var: Var, value: Expr) -> None:
        if var.dtype.is_integer and var.dtype.lanes == 1 and _is_formula(value):
            self._inputs[var], self._forms[var] = self._inputs_of(value), self._form(value)

    def split(self, index: Expr) -> SplitIndex:
        form = self._form(index) if not index.has_effect else Affine({self._numbers(index): 1})
        steady, inputs = Affine(), dict[Var, None]()
        for atom, coefficient in form.terms.items():
            term = self._numbers.exprs[atom]
            if _is_formula(term) and any(var in self._per_thread for var in self._inputs_of(term)):
                steady.terms[atom] = coefficient
                inputs |= self._inputs_of(term)
        parts = (build(each, index.dtype, self._numbers) for each in (steady, form - steady))
        return SplitIndex(next(parts), next(parts), frozenset(steady.terms.items()), list(inputs))

    def _form(self, expr: Expr) -> Affine:
        own = collect(expr, self._numbers)
        form = Affine({}, own.constant)
        for atom, coefficient in own.terms.items():
            form = form.plus(self._forms.get(self._numbers.exprs[atom]) or Affine({atom: 1}), coefficient)
        return form

    def _inputs_of(self, expr: Expr) -> dict[Var, None]:
        if expr not in self._inputs:
            self._inputs[expr] = {each: None for var in walk(expr, Var) for each in self._inputs.get(var, (var,))}
        return self._inputs[expr]


def _is_formula(expr: Expr) -> bool:
    return expr.is_movable and not expr.contains(Let)
