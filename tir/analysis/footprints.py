"""Exactly which elements an access touches, found by going through the iterations of its loops.

Schedules fuse loops, split them again and guard the ragged end, as in `if f < 144: Tile[f // 36, f % 36]`. Bounds
lose too much on such indices, and a tile is small enough to count.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tir.analysis.accesses import Context, Loop, conditions_of
from tir.analysis.symbols import variables
from tir.arith import Affine, Analyzer, is_index, simplify
from tir.arith.tabulate import Table, tabulate
from tir.ir import (
    INT32, Add, And, Cast, Compare, Expr, FloorDiv, FloorMod, IntImm, Mul, Not, Or, Ramp, Sub,
    Var, ops, walk,
)  # fmt: skip

_MAX_ITERATIONS = 1 << 17


class Footprint(NamedTuple):
    """Along each axis, the index is between the two forms, and reaches both unless `conditions` prevent it."""

    lows: list[Affine]
    highs: list[Affine]
    is_dense: bool  # Whether every element between them is touched.
    conditions: list[Expr]  # Those around the access that were left out of account.


def find_footprint(
    indices: Sequence[Expr], context: Context, varies: Callable[[Var], bool], analyzer: Analyzer
) -> Footprint | None:
    """The elements touched as the chosen variables run through their loops, which `analyzer` must know.

    None unless each index is a part that they leave alone plus a part that depends on constant loops alone.
    """
    iterations = _Iterations(context, varies, analyzer)
    parts = [iterations.split(index) for index in indices]
    forms = [part for part in parts if part is not None]
    if len(forms) < len(parts):
        return None
    used = variables(*(analyzer.numbers.exprs[atom] for _, moving in forms for atom in moving.terms))
    counted, left_out = [], []
    for condition in conditions_of(context):
        plain = simplify(condition, analyzer)
        if variables(plain) & used and iterations.can_count(plain):
            counted.append(plain)
        elif ops.constant_value(plain) != 1:
            left_out.append(plain)
    grid = iterations.grid(used | variables(*counted))
    if grid is None:
        return None
    is_taken = np.ones([values.size for values in grid.values()], bool)
    for condition in counted:
        is_taken &= _evaluate(condition, grid)
    if not is_taken.any():
        return None
    lows, highs, positions, size = [], [], np.int64(0), 1
    for fixed, moving in forms:
        terms = (scale * _evaluate(analyzer.numbers.exprs[atom], grid) for atom, scale in moving.terms.items())
        offsets = np.broadcast_to(sum(terms), is_taken.shape)[is_taken]
        low, high = int(offsets.min()), int(offsets.max())
        lows.append(fixed + low)
        highs.append(fixed + high)
        size *= high - low + 1
        if size <= _MAX_ITERATIONS:
            positions = positions * (high - low + 1) + (offsets - low)
    is_dense = size <= _MAX_ITERATIONS and np.count_nonzero(np.bincount(np.ravel(positions))) == size
    # A condition on loops that the indices don't use only has to hold at some iteration of them.
    aside = [each for each in left_out if iterations.can_count(each) and not variables(each) & grid.keys()]
    if aside and iterations.is_satisfiable(aside):
        left_out = [each for each in left_out if not any(each is other for other in aside)]
    return Footprint(lows, highs, is_dense, left_out)


class _Iterations:
    def __init__(self, context: Context, varies: Callable[[Var], bool], analyzer: Analyzer) -> None:
        self._varies, self._analyzer = varies, analyzer
        self._ranges = {
            fact.var: range(fact.start.value, fact.stop.value)
            for fact in context
            if isinstance(fact, Loop)
            and varies(fact.var)
            and isinstance(fact.start, IntImm)
            and isinstance(fact.stop, IntImm)
        }

    def can_count(self, expr: Expr) -> bool:
        return all(self._is_countable(part) for part in walk(expr, Expr))

    def _is_countable(self, part: Expr) -> bool:
        match part:
            case Var():
                return part in self._ranges
            case FloorDiv(_, divisor) | FloorMod(_, divisor):
                return isinstance(divisor, IntImm) and divisor.value > 0
            case Cast(dtype) if dtype.bits < 32:
                return False
            case Add() | Sub() | Mul() | Cast():
                is_exact = is_index(part) and not self._analyzer.may_wrap(part)
                return is_exact and self._analyzer.bounds(part).fits(INT32)
            case IntImm(_, value):
                return abs(value) <= INT32.highest
        return isinstance(part, Compare | And | Or | Not)

    def split(self, index: Expr) -> tuple[Affine, Affine] | None:
        """The part of an index that stays, and the part that moves."""
        if isinstance(index, Ramp) and isinstance(index.stride, IntImm):
            lane = Var("lane", index.base.dtype)
            self._ranges[lane] = range(index.lanes)
            index = index.base + lane * index.stride
        if not (is_index(index) and index.is_pure):
            return None
        form = self._analyzer.index_form(simplify(index, self._analyzer))
        fixed, moving = Affine({}, form.constant), Affine()
        for atom, scale in form.terms.items():
            expr = self._analyzer.numbers.exprs[atom]
            if self.can_count(expr):
                moving.terms[atom] = scale
            elif any(self._varies(var) for var in variables(expr)):
                return None
            else:
                fixed.terms[atom] = scale
        return fixed, moving

    def grid(self, wanted: Container[Var]) -> dict[Var, Table] | None:
        """The values of each variable, along an axis of its own."""
        ranges = {var: iterations for var, iterations in self._ranges.items() if var in wanted}
        if not 0 < math.prod(map(len, ranges.values())) <= _MAX_ITERATIONS or len(ranges) > 16:
            return None
        return dict(zip(ranges, np.ix_(*ranges.values()), strict=True))

    def is_satisfiable(self, conditions: Sequence[Expr]) -> bool:
        grid = self.grid(variables(*conditions))
        return grid is not None and bool(np.any(_evaluate(ops.all_of(conditions), grid)))


def _evaluate(expr: Expr, grid: Mapping[Var, Table]) -> Table:
    table = tabulate(expr, grid)
    assert table is not None
    return table
