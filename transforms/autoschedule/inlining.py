"""Which stages are recomputed wherever they are read, and the graph of a stage with those written out."""

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from tir.analysis.reduction_patterns import is_selection, takes_nan
from tir.analysis.symbols import variables
from tir.arith import simplify
from tir.arith.algebra import OffsetAlgebra
from tir.ir import (
    And, Buffer, BufferLoad, Call, Choice, Conditional, Division, Expr, FloatImm, Let, Or, Rewriter, Select, Var, ops,
    structural_equal, substitute, with_fresh_symbols,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.node import MAY_TRAP
from tir.transforms.autoschedule.graph import Definition, Graph, Load, Reduction, Store, calls_function
from tir.transforms.autoschedule.invariants import is_sure_to_exist
from tir.transforms.autoschedule.regions import index_axes
from tir.transforms.autoschedule.stages import TRUE, Axis, Stage, is_true

# A stage is stored if one element of a consumer would compute it more often than this,
_MAX_REPEATS = 4
# or if several consumers would each have to read more buffers than this for it.
_MAX_SOURCES = 3
_MIN_REUSE = 8


def choose_inlined(stages: Sequence[Stage], outputs: Container[Buffer], algebra: OffsetAlgebra) -> dict[Buffer, Stage]:
    """The scratch buffers that are cheaper to recompute than to store. A stored one may yet stay in registers."""
    readers: dict[Buffer, dict[Stage, list[BufferLoad]]] = {}
    for stage in stages:
        for load in stage.loads:
            readers.setdefault(load.buffer, {}).setdefault(stage, []).append(load)

    def repeats_in(reader: Stage, buffer: Buffer) -> int:
        return len({tuple(map(algebra.poly, load.indices)) for load in readers[buffer][reader]})

    inlined: dict[Buffer, Stage] = {}
    sources: dict[Buffer, set[Buffer]] = {}
    repeats: dict[Buffer, int] = {}
    costly: set[Buffer] = set()
    for stage in stages:
        buffer, read = stage.places[0].buffer, dict.fromkeys(load.buffer for load in stage.loads)
        if stage.reducer or buffer in outputs or buffer in read or index_axes(stage, stage.places[0]) is None:
            continue
        sources[buffer] = set().union(*(sources[each] if each in inlined else {each} for each in read))
        repeats[buffer] = max(
            (repeats_in(stage, each) * (repeats[each] if each in inlined else 1) for each in read), default=0
        )
        users = readers.get(buffer, {})
        if _is_slow(stage.values[0]) or repeats[buffer] > 1 or any(each in costly and each in inlined for each in read):
            costly.add(buffer)
        most_repeats = max((repeats_in(user, buffer) for user in users), default=0)
        if most_repeats > 1 and buffer in costly and most_repeats * max(repeats[buffer], 1) > _MAX_REPEATS:
            continue
        if len(users) > 1 and (len(sources[buffer]) > _MAX_SOURCES or repeats[buffer] > _MAX_REPEATS):
            continue
        is_heavy = buffer in costly or len(sources[buffer]) > 1
        if not (is_heavy and any(_is_reused(load, user) for user, loads in users.items() for load in loads)):
            inlined[buffer] = stage
    return inlined


def _is_slow(value: Expr) -> bool:
    return calls_function(value) or (value.dtype.is_float and value.contains(Division) and not value.contains(Choice))


def _is_reused(load: BufferLoad, reader: Stage) -> bool:
    """Whether a reduction reads each element for many of its outputs, as a GEMM does."""
    used = variables(*load.indices)
    if not any(axis.var in used for axis in reader.reduced):
        return False
    others = [ops.constant_value(axis.extent) for axis in reader.spatial if axis.var not in used]
    return bool(others) and (None in others or math.prod(each or 0 for each in others) >= _MIN_REUSE)


class CannotJoinError(Exception):
    """A stage reads what the same kernel computes at another point."""


class GraphBuilder:
    """Adds stages to one graph. Equal reads become one value, so nothing is computed twice."""

    def __init__(
        self,
        axes: Sequence[Axis],
        inlined: Mapping[Buffer, Stage],
        arguments: Container[Buffer],
        algebra: OffsetAlgebra,
    ) -> None:
        self.axes = tuple(axes)
        self.definitions: dict[Var, Definition] = {}
        self.stores: list[Store] = []
        self._inlined, self._algebra, self._numbers = inlined, algebra, ValueNumbering()
        self._arguments = arguments
        self._known: dict[Hashable, Expr] = {}
        self._written: dict[Buffer, None] = {}

    def graph(self) -> Graph:
        return Graph(self.axes, dict(self.definitions), tuple(self.stores))

    def add(self, stage: Stage, axes: Mapping[Var, Var]) -> None:
        """Add `stage`, with the graph's `axes` in place of its own, or raise and change nothing."""
        tables: list[dict[Any, Any]] = [self.definitions, self._known]
        sizes = [len(table) for table in tables]
        try:
            stores = self._stores(stage, {own: ops.cast(own.dtype, axis) for own, axis in axes.items()}, axes)
        except CannotJoinError:
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            raise
        self.stores += stores
        for store in stores:
            self._written[store.place.buffer] = None
            key = self._key(store.place, TRUE)
            self._known.pop(key, None)
            if is_true(stage.condition):
                self._known["stored", key] = store.value

    def _stores(self, stage: Stage, point: dict[Var, Expr], axes: Mapping[Var, Var]) -> list[Store]:
        condition = self.evaluate(substitute(stage.condition, point), TRUE)
        values = [self.evaluate(substitute(value, point), condition) for value in stage.values]
        if stage.reducer:
            starts = [self.evaluate(substitute(start, point), TRUE) for start in stage.starts]
            values = self._reduce(stage, values, starts, tuple(axes[axis.var] for axis in stage.reduced))
        spatial = tuple(axes[axis.var] for axis in stage.spatial)
        stores = []
        for place, value in zip(stage.places, values, strict=True):
            indices = tuple(self.evaluate(substitute(index, point), condition) for index in place.indices)
            stores.append(Store(place.copy(indices=indices), self.named(place.buffer.name, value), spatial, condition))
        return stores

    def _reduce(self, stage: Stage, operands: list[Expr], starts: list[Expr], axes: tuple[Var, ...]) -> list[Expr]:
        reducer = stage.reducer
        assert reducer is not None
        results = tuple(Var(place.buffer.name, place.dtype).at(place) for place in stage.places)
        firsts = tuple(starts) if stage.is_ordered else reducer.identities
        reduction = Reduction(results, reducer, tuple(operands), axes, firsts, stage.is_ordered)
        self.definitions.update(dict.fromkeys(results, reduction))
        if stage.is_ordered or (is_selection(reducer) and structural_equal(tuple(starts), firsts)):
            return list(results)
        sides = dict(zip(reducer.left + reducer.right, (*starts, *results), strict=True))
        has_iterations = ops.all_of(axis.extent > 0 for axis in stage.reduced)
        totals = []
        for result, old, start in zip(reducer.results, reducer.left, starts, strict=True):
            may_lose_nan = takes_nan(result, old) and not (isinstance(start, FloatImm) and start.value == start.value)
            totals.append(
                ops.if_then_else(has_iterations if may_lose_nan else TRUE, with_fresh_symbols(result, sides), start)
            )
        return totals

    def named(self, name: str, value: Definition) -> Expr:
        if isinstance(value, Expr) and not value.child_fields:
            return value
        assert not isinstance(value, Reduction)
        var = Var(name, value.place.dtype if isinstance(value, Load) else value.dtype)
        self.definitions[var] = value
        return var

    def evaluate(self, expr: Expr, condition: Expr) -> Expr:
        """`expr` in terms of the graph's values. It need be right only where `condition` holds."""
        return _Evaluator(self, condition).visit(expr)

    def _key(self, load: BufferLoad, condition: Expr) -> Hashable:
        return load.buffer, self._numbers(condition), *map(self._algebra.poly, load.indices)

    def read(self, load: BufferLoad, condition: Expr) -> Expr:
        buffer, always = load.buffer, self._key(load, TRUE)
        if buffer in self._written:
            if ("stored", always) not in self._known:
                raise CannotJoinError
            return self._known["stored", always]
        key = always if always in self._known else self._key(load, condition)
        if key not in self._known:
            if stage := self._inlined.get(buffer):
                self._known[key] = self.named(buffer.name, self._recompute(stage, load, condition))
            elif self._may_read_early(load, condition):
                return self.read(load, TRUE)
            else:
                self._known[key] = self.named(buffer.name, Load(load, condition))
        return self._known[key]

    def _may_read_early(self, load: BufferLoad, condition: Expr) -> bool:
        """To wait for one load to decide on another costs more than to read an element that is sure to be there."""
        if load.buffer not in self._arguments or variables(condition).isdisjoint(self.definitions):
            return False
        return is_sure_to_exist(load, self.axes, self._algebra)

    def _recompute(self, stage: Stage, load: BufferLoad, condition: Expr) -> Expr:
        axes = index_axes(stage, stage.places[0])
        assert axes is not None
        indices = [simplify(index) if index.contains(Division) else index for index in load.indices]
        point = {
            axis: ops.cast(axis.dtype, index) for axis, index in zip(axes, indices, strict=True) if axis is not None
        }
        return self.evaluate(substitute(stage.values[0], point), condition)


class _Evaluator(Rewriter):
    """Takes the loads out of an expression, each with the condition under which it is reached."""

    def __init__(self, builder: GraphBuilder, condition: Expr) -> None:
        super().__init__()
        self._builder, self._condition = builder, condition

    def _under(self, condition: Expr, expr: Expr) -> Expr:
        outer, self._condition = self._condition, ops.logical_and(self._condition, condition)
        result = self.visit(expr)
        self._condition = outer
        return result

    def visit_buffer_load(self, load: BufferLoad) -> Expr:
        return self._builder.read(self.visit_children(load), self._condition)

    def visit_let(self, let: Let) -> Expr:
        self.replace_uses(let.var, self._builder.named(let.var.name, self.visit(let.value)))
        return self.visit(let.body)

    def visit_choice(self, choice: Choice) -> Expr:
        condition = self.visit(choice.condition)
        true_value = self._under(condition, choice.true_value)
        return Select(condition, true_value, self._under(ops.logical_not(condition), choice.false_value))

    def visit_and(self, expr: And | Or) -> Expr:
        first = self.visit(expr.a)
        return expr.replace(a=first, b=self._under(first if isinstance(expr, And) else ops.logical_not(first), expr.b))

    visit_or = visit_and

    def visit_division(self, expr: Division | Call) -> Expr:
        """What may fail needs a guard, as a load does."""
        expr = self.visit_children(expr)
        if is_true(self._condition) or not expr.own_effects() & MAY_TRAP:
            return expr
        return Conditional(self._condition, expr, ops.const(0, expr.dtype))

    visit_call = visit_division
