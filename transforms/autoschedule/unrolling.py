"""Writing out a short axis of a graph, so that one thread has all of its points and they share their other loads."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tir.ir import BufferLoad, Expr, Var, ops, substitute
from tir.transforms.autoschedule.graph import Definition, Graph, Load, Reduction, Store


def unrolled(graph: Graph, axis: Var, length: int) -> Graph:
    """The graph with a copy of whatever varies along `axis` for each of its points.

    Every store must be along the axis. A reduction must have one result, and must not be over the axis.
    """
    varying = [var for var in graph.definitions if axis in graph.axes_of(var)]
    copies = [_Copy({var: var.copy() for var in varying}, axis, point) for point in range(length)]
    definitions: dict[Var, Definition] = {}
    for var, each in graph.definitions.items():
        if axis in graph.axes_of(var):
            definitions |= {copy.names[var]: copy.of_definition(each) for copy in copies}
        else:
            definitions[var] = each
    stores = tuple(copy.of_store(store) for store in graph.stores for copy in copies)
    return Graph(tuple(each for each in graph.axes if each.var is not axis), definitions, stores)


class _Copy:
    def __init__(self, names: Mapping[Var, Var], axis: Var, point: int) -> None:
        self.names, self._axis = names, axis
        self._values: dict[Var, Expr] = {**names, axis: ops.const(point, axis.dtype)}

    def _of(self, expr: Expr) -> Expr:
        return substitute(expr, self._values)

    def _of_all(self, exprs: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple(map(self._of, exprs))

    def _of_place(self, place: BufferLoad) -> BufferLoad:
        return place.copy(indices=self._of_all(place.indices))

    def of_definition(self, definition: Definition) -> Definition:
        match definition:
            case Load(place, condition):
                return Load(self._of_place(place), self._of(condition))
            case Reduction():
                (result,), operands, starts = definition.results, definition.operands, definition.starts
                return replace(
                    definition,
                    results=(self.names[result],),
                    operands=self._of_all(operands),
                    starts=self._of_all(starts),
                )
        return self._of(definition)

    def of_store(self, store: Store) -> Store:
        axes = tuple(var for var in store.axes if var is not self._axis)
        return Store(self._of_place(store.place), self._of(store.value), axes, self._of(store.condition))
