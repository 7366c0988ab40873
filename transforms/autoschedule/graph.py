"""What one kernel computes: values over a box of indices, with no loops yet."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

from tir.arith.polynomial import Polynomial
from tir.ir import BufferLoad, Call, Division, Expr, Reducer, Var, ops, walk
from tir.transforms.autoschedule.stages import TRUE, Axis, is_true


@dataclass(frozen=True, eq=False)
class Load:
    """The element at `place` where `condition` holds, and otherwise zero."""

    place: BufferLoad
    condition: Expr = TRUE
    strides: Mapping[Var, Polynomial] = field(default_factory=dict)  # Along the axes where they are known.

    def value(self, element: Expr | None = None) -> Expr:
        """As one expression, in which `element` may stand for the place."""
        element = self.place if element is None else element
        return ops.if_then_else(self.condition, element, ops.const(0, element.dtype))


@dataclass(frozen=True, eq=False)
class Store:
    """For each point of `axes` where `condition` holds, `place = value`."""

    place: BufferLoad
    value: Expr
    axes: tuple[Var, ...]
    condition: Expr = TRUE
    strides: Mapping[Var, Polynomial] = field(default_factory=dict)


class Summary(Protocol):
    """Condenses the few values that one thread holds, in two passes over them, into one operand of a reducer."""

    def first(self, x: Expr) -> tuple[Reducer, tuple[Expr, ...]]:
        """The reducer of the first pass, and its operands."""

    def centre(self, firsts: list[Expr]) -> Expr: ...

    def term(self, x: Expr, firsts: list[Expr], centre: Expr) -> Expr:
        """What the second pass adds up."""

    def operands(self, firsts: list[Expr], centre: Expr, total: Expr) -> tuple[Expr, ...]: ...


@dataclass(frozen=True, eq=False)
class Reduction:
    """`results` combine `starts` and the `operands` at each point of `axes`."""

    results: tuple[Var, ...]
    reducer: Reducer
    operands: tuple[Expr, ...]
    axes: tuple[Var, ...]
    starts: tuple[Expr, ...]  # The identities, unless it is ordered.
    is_ordered: bool = False
    summary: Summary | None = None  # With one, there is a single operand, which the summary condenses.


Definition: TypeAlias = Expr | Load | Reduction


def calls_function(expr: Expr) -> bool:
    """Whether it has an intrinsic such as exp, and not only those that spell a product."""
    return any(call.op.name not in ("mul_rn", "fma") for call in walk(expr, Call))


def is_slow(definition: Definition) -> bool:
    return isinstance(definition, Expr) and (calls_function(definition) or definition.contains(Division))


def parts_of(*items: Definition | Store) -> list[Expr]:
    return [part for item in items for part in _parts(item)]


def _parts(item: Definition | Store) -> tuple[Expr, ...]:
    match item:
        case Load():
            return (*item.place.indices, item.condition)
        case Store():
            return (*item.place.indices, item.value, item.condition)
        case Reduction():
            return (*item.operands, *item.starts)
    return (item,)


@dataclass(frozen=True, eq=False)
class Graph:
    """Each value is defined after those that it uses. Only a Load reads memory, and only a Load needs a guard."""

    axes: tuple[Axis, ...]
    definitions: Mapping[Var, Definition]
    stores: tuple[Store, ...]

    @functools.cached_property
    def reductions(self) -> list[Reduction]:
        return list(dict.fromkeys(each for each in self.definitions.values() if isinstance(each, Reduction)))

    @functools.cached_property
    def loads(self) -> dict[Var, Load]:
        return {var: each for var, each in self.definitions.items() if isinstance(each, Load)}

    @property
    def reduced_bytes(self) -> int:
        """Of all the accumulators together."""
        return sum(var.dtype.bytes for each in self.reductions for var in each.results)

    def has_iterations(self, reduction: Reduction) -> Expr:
        return ops.all_of(axis.extent > 0 for axis in self.axes if axis.var in set(reduction.axes))

    def values_in(self, exprs: Iterable[Expr]) -> list[Var]:
        return list(dict.fromkeys(var for expr in exprs for var in walk(expr, Var) if var in self.definitions))

    @functools.cached_property
    def inputs(self) -> dict[Var, list[Var]]:
        return {var: self.values_in(parts_of(each)) for var, each in self.definitions.items()}

    @functools.cached_property
    def _axes_of(self) -> dict[Var, frozenset[Var]]:
        found = {axis.var: frozenset([axis.var]) for axis in self.axes}
        everything = frozenset(found)
        for var, each in self.definitions.items():
            if isinstance(each, Reduction):
                found[var] = everything.difference(each.axes)
            else:
                found[var] = _union(found, parts_of(each))
        return found

    def axes_of(self, *exprs: Expr) -> frozenset[Var]:
        """The axes along which the expressions may vary."""
        return _union(self._axes_of, exprs)

    @functools.cached_property
    def phases(self) -> dict[Var, int]:
        """For each value, how many reductions must finish one after the other before it is known."""
        found: dict[Var, int] = {}
        for var, each in self.definitions.items():
            found[var] = max((found[used] for used in self.inputs[var]), default=0) + isinstance(each, Reduction)
        return found

    def phase_of(self, *exprs: Expr) -> int:
        return max((self.phases[var] for var in self.values_in(exprs)), default=0)

    def needed(self, exprs: Iterable[Expr], known: Container[Var] = ()) -> list[Var]:
        """The values that it takes to compute `exprs` from the `known` ones, in order."""
        found: set[Var] = set()
        pending = self.values_in(exprs)
        while pending:
            var = pending.pop()
            if var not in found and var not in known:
                found.add(var)
                pending += self.inputs[var]
        return [var for var in self.definitions if var in found]

    def resolve(self, expr: Expr) -> Expr:
        """What a value that merely names an expression stands for."""
        while isinstance(expr, Var) and isinstance(meaning := self.definitions.get(expr), Expr):
            expr = meaning
        return expr

    def with_stores(self, stores: Iterable[Store], changed: Mapping[Var, Definition] | None = None) -> "Graph":
        """The graph that makes just these stores, with the `changed` definitions, and without what it doesn't need."""
        whole = Graph(self.axes, {**self.definitions, **(changed or {})}, tuple(stores))
        needed = set(whole.needed(parts_of(*whole.stores)))
        kept = {
            var: each
            for var, each in whole.definitions.items()
            if var in needed or (isinstance(each, Reduction) and needed.intersection(each.results))
        }
        used = {
            var for each in (*whole.stores, *kept.values()) if isinstance(each, Store | Reduction) for var in each.axes
        }
        return Graph(tuple(axis for axis in self.axes if axis.var in used), kept, whole.stores)

    def with_named_results(self) -> "Graph":
        """The same graph, in which what is stored everywhere is a value that can be held until then."""
        names = {store: Var("result", store.value.dtype) for store in self.stores if is_true(store.condition)}
        stores = tuple(replace(store, value=names.get(store, store.value)) for store in self.stores)
        return Graph(self.axes, {**self.definitions, **{var: store.value for store, var in names.items()}}, stores)

    def in_order(self) -> "Graph":
        ordered = {each: replace(each, is_ordered=True) for each in self.reductions}
        changed = {var: new for old, new in ordered.items() for var in old.results}
        return replace(self, definitions={**self.definitions, **changed})

    def with_accesses(self, change: Callable[[Load | Store], Load | Store]) -> "Graph":
        loads = {var: change(load) for var, load in self.loads.items()}
        return replace(self, definitions={**self.definitions, **loads}, stores=tuple(map(change, self.stores)))  # type: ignore[arg-type, dict-item]


def _union(axes_of: Mapping[Var, frozenset[Var]], exprs: Iterable[Expr]) -> frozenset[Var]:
    return frozenset().union(*(axes_of[var] for expr in exprs for var in walk(expr, Var) if var in axes_of))
