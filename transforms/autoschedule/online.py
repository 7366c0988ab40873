"""Saving a pass over a row that cannot stay on chip, by making a second reduction independent of the first.

A sum of `exp(x - c)` has to wait for a maximum `c`, and one of `(x - c) ** 2` for a mean. Instead, each part of the row
is summarised about a centre of its own, the summaries are merged, and the result is moved to `c` at the end.
"""

import math
from collections.abc import Hashable
from typing import Literal, TypeAlias, TypeGuard

import numpy as np

from tir.ir import (
    FLOAT32, FLOAT64, Add, Call, Cast, Choice, Div, DType, Expr, FloatImm, Mul, Reducer, Select, Sub, Var, math_ops,
    ops, ptx, structural_equal,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.tiles import make_reducer
from tir.transforms.autoschedule.graph import Definition, Graph, Reduction

_Form: TypeAlias = Literal["exponentials", "squares", "deviations"]


def _exp(x: Expr) -> Expr:
    return ops.elementwise("exp", x)


class Exponentials:
    """The greatest value, and the sum of the exponentials about it."""

    names = ("greatest", "sum")

    def __init__(self, dtype: DType) -> None:
        self._lowest, self._largest = ops.const(-math.inf, dtype), ops.const(float(np.finfo(dtype.numpy).max), dtype)
        self.reducer = make_reducer((self._lowest, ops.const(0, dtype)), self._merge)

    def _merge(self, max_a: Expr, sum_a: Expr, max_b: Expr, sum_b: Expr) -> tuple[Expr, ...]:
        greatest = ops.elementwise("fmax", max_a, max_b)
        centre = self.centre([greatest])
        return greatest, sum_a * _exp(max_a - centre) + sum_b * _exp(max_b - centre)

    def first(self, x: Expr) -> tuple[Reducer, tuple[Expr, ...]]:
        return make_reducer((self._lowest,), lambda a, b: (ops.elementwise("fmax", a, b),)), (x,)

    def centre(self, firsts: list[Expr]) -> Expr:
        # About an infinite centre, a part that is all masked would be NaN, where it should add nothing.
        return ops.elementwise("fmin", ops.elementwise("fmax", firsts[0], -self._largest), self._largest)

    def term(self, x: Expr, firsts: list[Expr], centre: Expr) -> Expr:
        """Beside the greatest term, which is 1, neither the errors of the small ones nor their underflow shows."""
        return ops.call(ptx.EXP2_APPROX, (x - centre) * math.log2(math.e)) if x.dtype is FLOAT32 else _exp(x - centre)

    def operands(self, firsts: list[Expr], centre: Expr, total: Expr) -> tuple[Expr, ...]:
        return firsts[0], total

    def about(self, centre: Expr, _: Expr, greatest: Expr, total: Expr) -> Expr:
        return total * _exp(greatest - centre)


class Squares:
    """Welford's count, mean, and sum of squared deviations from that mean.

    The mean is an offset from a pivot, which is one of the values. So it keeps its digits however far the values are
    from zero, and is exact for a constant row. Offsets are scaled down, so that their sums do not overflow.
    """

    names = ("count", "pivot", "offset", "squares")

    def __init__(self, dtype: DType) -> None:
        self._zero, self._one = ops.const(0, dtype), ops.const(1, dtype)
        self._scale, self._unscale = ops.const(2.0**-10, dtype), ops.const(2.0**10, dtype)
        self.reducer = make_reducer((self._zero,) * 4, self._merge)

    def _merge(self, *both: Expr) -> tuple[Expr, ...]:
        count_a, pivot_a, offset_a, squares_a, count_b, pivot_b, offset_b, squares_b = both
        count, pivot = count_a + count_b, Select(count_a > 0, pivot_a, pivot_b)
        scaled = self._offset(pivot_b, pivot) + (offset_b - offset_a)
        distance, share = scaled * self._unscale, count_b / ops.maximum(count, self._one)
        weight = count_a * share  # Beside an empty part it is 0, and the distance may have rounded to infinity.
        squares = squares_a + squares_b + Select(weight > 0, distance * (distance * weight), self._zero)
        return count, pivot, offset_a + scaled * share, squares

    def first(self, x: Expr) -> tuple[Reducer, tuple[Expr, ...]]:
        def add(count: Expr, earlier: Expr, total: Expr, one: Expr, value: Expr, _: Expr) -> tuple[Expr, ...]:
            pivot = Select(count > 0, earlier, value)
            return count + one, pivot, total + self._offset(value, pivot)

        return make_reducer((self._zero,) * 3, add), (self._one, x, x)

    def centre(self, firsts: list[Expr]) -> Expr:
        return firsts[2] / ops.maximum(firsts[0], self._one)

    def term(self, x: Expr, firsts: list[Expr], centre: Expr) -> Expr:
        return (deviation := x - firsts[1] - centre * self._unscale) * deviation

    def operands(self, firsts: list[Expr], centre: Expr, total: Expr) -> tuple[Expr, ...]:
        return firsts[0], firsts[1], centre, total

    def about(self, centre: Expr, scale: Expr, count: Expr, pivot: Expr, offset: Expr, squares: Expr) -> Expr:
        """The sum of `((x - centre) * scale) ** 2`."""
        distance = self._distance(centre, scale, pivot, offset)
        total = squares * scale * scale + count * (distance * distance)
        # A finite offset means finite values, so that only an overflow or the centre can have made a NaN.
        has_overflowed = ops.all_of([total != total, ops.elementwise("isfinite", offset), centre == centre])
        return Select(has_overflowed, ops.const(math.inf, total.dtype), total)

    def deviations(self, centre: Expr, scale: Expr, count: Expr, pivot: Expr, offset: Expr, squares: Expr) -> Expr:
        """The sum of `(x - centre) * scale`."""
        return count * self._distance(centre, scale, pivot, offset)

    def _distance(self, centre: Expr, scale: Expr, pivot: Expr, offset: Expr) -> Expr:
        return (self._offset(pivot, centre) + offset) * (self._unscale * scale)

    def _offset(self, value: Expr, origin: Expr) -> Expr:
        """Scaled first, since the difference of two finite values may overflow."""
        return value * self._scale - origin * self._scale


def with_online_reductions(graph: Graph) -> Graph:
    found = {each: match for each in graph.reductions if (match := _match(graph, each))}
    numbers = ValueNumbering()
    keys = {each: (numbers(graph.resolve(x)), frozenset(each.axes)) for each, (_, x, _, _) in found.items()}
    squared = {keys[each] for each, (form, *_) in found.items() if form == "squares"}
    summaries: dict[Hashable, tuple[Var, ...]] = {}
    definitions: dict[Var, Definition] = {}
    for var, definition in graph.definitions.items():
        if not isinstance(definition, Reduction) or definition not in found:
            definitions[var] = definition
            continue
        form, x, centre, scale = found[definition]
        if form == "deviations" and keys[definition] not in squared:  # By itself it is not worth a summary.
            definitions[var] = definition
            continue
        summary = (Exponentials if form == "exponentials" else Squares)(x.dtype)
        if (key := (summary.names, keys[definition])) not in summaries:
            definitions[operand := Var("x", x.dtype)] = x
            summaries[key], reducer = tuple(Var(name, var.dtype) for name in summary.names), summary.reducer
            merged = Reduction(
                summaries[key], reducer, (operand,), definition.axes, reducer.identities, summary=summary
            )
            definitions |= dict.fromkeys(summaries[key], merged)
        finish = summary.deviations if isinstance(summary, Squares) and form == "deviations" else summary.about
        result = finish(centre, scale, *summaries[key])
        definitions[var] = ops.if_then_else(graph.has_iterations(definition), result, definition.starts[0])
    return Graph(graph.axes, definitions, graph.stores).with_stores(graph.stores)


def _is_sum(definition: Definition | None) -> TypeGuard[Reduction]:
    is_single = isinstance(definition, Reduction) and len(definition.results) == 1
    return is_single and isinstance(definition.reducer.results[0], Add)  # type: ignore[union-attr]


def _match(graph: Graph, reduction: Reduction) -> tuple[_Form, Expr, Expr, Expr] | None:
    """What is summed, `x`, `c`, and a factor of `x - c`."""
    if not _is_sum(reduction) or reduction.is_ordered or reduction.results[0].dtype not in (FLOAT32, FLOAT64):
        return None
    form: _Form
    match graph.resolve(reduction.operands[0]):
        case Call(_, op, (argument,)) if op.name == "exp":
            form = "exponentials"
        case Call(_, op, (argument, FloatImm(_, 2))) if op.name == "pow":
            form = "squares"
        case Mul(argument, other) | Call(_, math_ops.MUL_RN, (argument, other)) if _are_same(graph, argument, other):
            form = "squares"
        case argument:
            form = "deviations"
    scale: Expr = ops.const(1, argument.dtype)
    match graph.resolve(argument):
        case Mul(difference, factor) | Call(_, math_ops.MUL_RN, (difference, factor)) if form != "exponentials":
            if _only_guards_against_overflow(graph, factor) and graph.axes_of(factor).isdisjoint(reduction.axes):
                argument, scale = difference, factor
    match graph.resolve(argument):
        case Sub(x, centre) if graph.phase_of(x) < graph.phase_of(centre):
            varies = graph.axes_of(x).issuperset(reduction.axes) and graph.axes_of(centre).isdisjoint(reduction.axes)
            if varies and (form == "exponentials" or _is_like_a_mean(graph, centre, x)):
                return form, x, centre, scale
    return None


def _only_guards_against_overflow(graph: Graph, factor: Expr) -> bool:
    """Whether it is 1 except in some rows, as in a fusion's variance. A summary's own squares are not scaled."""
    choice = graph.resolve(factor)
    return (
        isinstance(choice, Choice) and isinstance(one := graph.resolve(choice.false_value), FloatImm) and one.value == 1
    )


def _are_same(graph: Graph, a: Expr, b: Expr) -> bool:
    return structural_equal(graph.resolve(a), graph.resolve(b))


def _is_like_a_mean(graph: Graph, centre: Expr, x: Expr) -> bool:
    """Whether `centre` is finite only if every `x` is. A summary of infinite values is NaN, whatever the centre."""
    pending, seen = [centre], set()
    while pending:
        if (part := graph.resolve(pending.pop())) in seen:
            continue
        seen.add(part)
        if _are_same(graph, part, x):
            return True
        match part:
            case Var() if _is_sum(total := graph.definitions.get(part)):
                pending += total.operands
            case Add(a, b) | Sub(a, b) | Mul(a, b):
                pending += [a, b]
            case Call(_, op, operands) if op.name in ("mul_rn", "fma"):
                pending += operands
            case Div(a) | Cast(_, a) if a.dtype.is_float:
                pending.append(a)
    return False
