"""The values of a graph at one point of its box, and the loops that move that point along an axis in vectors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tir.analysis.symbols import variables
from tir.ir import Buffer, BufferLoad, Cast, Expr, ForKind, Var, ops, substitute, walk
from tir.runtime.processor import host_processor
from tir.transforms.autoschedule.code import Code, at_least_one, ceil_div, long, safe_delinearize
from tir.transforms.autoschedule.cpu.tasks import IterationRange, rolled
from tir.transforms.autoschedule.graph import Graph, Load, Store, parts_of
from tir.transforms.autoschedule.layout import ONE, Access
from tir.transforms.autoschedule.stages import Axis

Wanted = Sequence[Expr | Store]


@dataclass(eq=False)
class Point:
    """`known` has the axes that are fixed here, and the values that have been computed."""

    graph: Graph
    code: Code
    known: dict[Var, Expr] = field(default_factory=dict)

    def moved(self, axes: Sequence[Axis], position: Expr) -> "Point":
        """The point at a position of the flattened `axes`."""
        indices = safe_delinearize(position, [axis.extent for axis in axes])
        fixed = {axis.var: self.code.let(axis.var.name, index) for axis, index in zip(axes, indices, strict=True)}
        return Point(self.graph, self.code, self.known | fixed)

    def reading(self, places: Mapping[Var, BufferLoad], along: Axis) -> "Point":
        """This point with some values taken from scratch buffers, which run `along` an axis."""
        loads = {var: Load(place, strides={along.var: ONE}) for var, place in places.items()}
        graph = Graph(self.graph.axes, {**self.graph.definitions, **loads}, self.graph.stores)
        return Point(graph, self.code, dict(self.known))

    def values(self, exprs: Sequence[Expr]) -> list[Expr]:
        for var in self.graph.needed(exprs, self.known):
            value = self.graph.definitions[var]
            if isinstance(value, Load):
                value = value.value()
            assert isinstance(value, Expr), "a reduction is finished before it is used"
            self.known[var] = self.code.let(var.name, substitute(value, self.known))
        return [substitute(expr, self.known) for expr in exprs]

    def store(self, stores: Sequence[Store]) -> None:
        """All is read before anything is written, since an output may be an input too."""
        self.values(self.graph.values_in(parts_of(*stores)))
        for store in stores:
            with self.code.when(substitute(store.condition, self.known)):
                self.code.store(substitute(store.place, self.known), substitute(store.value, self.known))

    def _needed(self, wanted: Wanted) -> list[Var]:
        return self.graph.needed(parts_of(*wanted), self.known)

    def lanes(self, wanted: Wanted, axis: Axis) -> int:
        """How many of the widest values that vary along the axis fit in a register."""
        varying = [var for var in self._needed(wanted) if axis.var in self.graph.axes_of(var)]
        own = [each.value if isinstance(each, Store) else each for each in wanted]
        return host_processor().vector_bytes // max(each.dtype.bytes for each in (*varying, *own))

    def is_regular(self, wanted: Wanted, axis: Axis) -> bool:
        """Whether all that it reads and writes along the axis lies side by side, with no condition between."""
        graph = self.graph
        loads = [graph.loads[var] for var in self._needed(wanted) if var in graph.loads]
        accesses: list[Access] = [*loads, *(each for each in wanted if isinstance(each, Store))]
        for access in accesses:
            if axis.var in graph.axes_of(access.condition):
                return False
            if axis.var in graph.axes_of(*access.place.indices) and (
                access.strides.get(axis.var) != ONE
                or any(axis.var in variables(cast) for cast in walk(access.place, Cast))
            ):
                return False
        return True

    def sweep(
        self,
        wanted: Wanted,
        axis: Axis,
        span: IterationRange,
        lanes: int | None = None,
        parts: Callable[[IterationRange], Iterable[IterationRange]] = lambda span: [span],
    ) -> Iterator[tuple["Point", Expr]]:
        """A point and its lane in a loop over whole vectors, and again for the rest. The span must not be empty.

        Unless told the lanes, it leaves irregular accesses to LLVM, which knows what this processor can mask or gather.
        `parts` may cut the loop over the vectors into several.
        """
        if lanes is None:
            lanes = self.lanes(wanted, axis) if self.is_regular(wanted, axis) else 1
        code, outside = self.code, Point(self.graph, self.code, dict(self.known))
        outside.values([var for var in self._needed(wanted) if axis.var not in self.graph.axes_of(var)])

        def run(first: Expr, count: int) -> Iterator[tuple[Point, Expr]]:
            with code.loop("lane", long(count), ForKind.VECTORIZED) as lane:
                yield Point(self.graph, code, outside.known | {axis.var: first + lane}), lane

        vectors, rest = span.length // lanes, span.length % lanes if lanes > 1 else long(0)
        if ops.constant_value(vectors) != 0:
            loop = rolled if lanes > 1 else Code.loop
            for part in parts(IterationRange.whole(vectors)):
                with loop(code, axis.var.name, part.length) as iteration:
                    yield from run(span.first + (part.first + iteration) * lanes, lanes)
        if (count := ops.constant_value(rest)) is None:
            with rolled(code, "rest", rest) as iteration:
                yield from run(span.first + vectors * lanes + iteration, 1)
        elif count:
            yield from run(span.first + vectors * lanes, count)

    def sweep_flat(self, wanted: Wanted, axes: Sequence[Axis], span: IterationRange) -> Iterator[tuple["Point", Expr]]:
        """The points of a span of the flattened `axes`, each with its distance from the first."""
        code, (*outer, last) = self.code, axes
        if not outer:
            for point, _ in self.sweep(wanted, last, span):
                yield point, point.known[last.var] - span.first
            return
        width = at_least_one(last.extent)
        top = code.let("top", span.first // width)
        with IterationRange(top, ceil_div(span.first + span.length, width) - top).iterations(code, "line") as line:
            start = code.let("start", line * width - span.first)
            first = code.let("first", ops.maximum(-start, long(0)))
            part = IterationRange(first, code.let("length", ops.minimum(span.length - start, width) - first))
            for point, _ in self.moved(outer, line).sweep(wanted, last, part):
                yield point, start + point.known[last.var]


def element(buffer: Buffer, *indices: Expr | int) -> BufferLoad:
    return BufferLoad(buffer, tuple(map(long, indices)))
