"""The part of a graph's box that one thread works on at a time, and the code that loads, computes and stores it."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tir.ir import (
    INT32, AddressOf, Buffer, BufferLoad, BufferStore, DType, Expr, ForKind, If, Var, ops, ptx, seq,
    substitute,
)  # fmt: skip
from tir.transforms.autoschedule.code import Code, long, safe_delinearize
from tir.transforms.autoschedule.graph import Graph, Load, Store, parts_of
from tir.transforms.autoschedule.stages import TRUE, Axis, is_true

ROWS, COLUMNS = 0, 1
BOTH = (ROWS, COLUMNS)
Sides = tuple[int, ...]

# A broadcast operand with more elements than this in a thread is read where it is used, to spare registers.
_MAX_KEPT_BROADCASTS = 8


@dataclass(frozen=True, eq=False)
class ThreadLayout:
    """What one thread holds of the flattened `axes`: from `first`, `items` vectors of `lanes`, `stride` apart."""

    axes: Sequence[Axis]
    first: Expr
    stride: Expr | int = 0
    items: int = 1
    lanes: int = 1
    remaining: Expr | None = None  # How many positions from `first` on exist, unless all do.
    is_ragged: bool = False  # A run may cross the end of the last axis.
    sure_items: int = 0  # The first so many items exist in every thread.
    last: Expr | None = None  # A run that would start after this position starts at it.

    @staticmethod
    def within(
        code: Code,
        limit: Expr | None,
        axes: Sequence[Axis],
        first: Expr,
        stride: Expr | int = 0,
        items: int = 1,
        lanes: int = 1,
        is_ragged: bool = False,
    ) -> "ThreadLayout":
        """The layout that leaves out the positions from `limit` on."""
        first = code.let("first", long(first))
        remaining = None
        if limit is not None:
            # With this in 32 bits, each guard is one comparison with a constant.
            span = long(stride) * (items - 1) + lanes
            remaining = code.let("remaining", ops.cast(INT32, ops.maximum(ops.minimum(limit - first, span), long(0))))
        return ThreadLayout(axes, first, stride, items, lanes, remaining, is_ragged and lanes > 1)

    def clamped(self, limit: Expr) -> "ThreadLayout":
        """With no guards: positions from `limit` on repeat the last run. What they compute must never be stored."""
        return self if self.remaining is None else replace(self, remaining=None, last=limit - self.lanes)

    @property
    def slots(self) -> int:
        return self.items * self.lanes

    def decides(self, used: Container[Var]) -> bool:
        """Whether a value that varies along the `used` axes is computed under this layout's loops and guards.

        With no axes, a guard leaves one thread all the work. The others must not read what it may be overwriting.
        """
        return any(axis.var in used for axis in self.axes) if self.axes else self.remaining is not None


class Position(NamedTuple):
    """One position of a layout."""

    layout: ThreadLayout
    item: Expr
    lane: Expr

    @property
    def slot(self) -> Expr:
        return self.item * self.layout.lanes + self.lane

    @property
    def offset(self) -> Expr:
        """Its distance from the layout's first position."""
        return self.item * self.layout.stride + self.lane

    def coordinates(self) -> dict[Var, Expr]:
        layout = self.layout
        start, lane = layout.first + long(self.item) * long(layout.stride), long(self.lane)
        start = start if layout.last is None else ops.minimum(start, layout.last)
        indices = safe_delinearize(start + lane if layout.is_ragged else start, [axis.extent for axis in layout.axes])
        if indices and not layout.is_ragged:
            indices[-1] = indices[-1] + lane
        return {axis.var: index for axis, index in zip(layout.axes, indices, strict=True)}

    def guard(self, of_lane: bool) -> Expr:
        """What must hold for the position to exist. That is a matter of the lane only in a ragged layout."""
        if self.layout.remaining is None or of_lane != self.layout.is_ragged:
            return TRUE
        exists = self.offset < self.layout.remaining
        return ops.logical_or(self.item < self.layout.sure_items, exists) if self.layout.sure_items else exists


Positions = Mapping[int, Position]
Source = Callable[[Positions], Expr]  # The element that holds a value at a position.


@dataclass(eq=False)
class Tile:
    """A graph's axes are those of two layouts and the `fixed` ones. Vectors run along the layout `major`."""

    graph: Graph
    code: Code
    layouts: tuple[ThreadLayout, ThreadLayout]
    fixed: Mapping[Var, Expr] = field(default_factory=dict)
    major: int = COLUMNS
    held: dict[Var, Source] = field(default_factory=dict)  # The values that have been computed.
    uses_vectors: bool = True

    def sides_of(self, *exprs: Expr) -> Sides:
        used = self.graph.axes_of(*exprs)
        return tuple(side for side in BOTH if self.layouts[side].decides(used))

    def registers(self, name: str, dtype: DType, sides: Sides) -> Source:
        """Room for one value at each position of the given layouts."""
        order = sorted((side for side in sides if self.layouts[side].axes), key=lambda side: side == self.major)
        counts = [self.layouts[side].slots for side in order]
        buffer = self.code.buffer(name, dtype, [counts[0] * counts[1] if len(counts) == 2 else sum(counts) or 1])

        def element(positions: Positions) -> Expr:
            index = ops.as_expr(0)
            for side, count in zip(order, counts, strict=True):
                index = index * count + positions[side].slot
            return BufferLoad(buffer, (index,))

        return element

    def filled(self, name: str, value: Expr, sides: Sides) -> Source:
        source = self.registers(name, value.dtype, sides)
        with self.positions(sides, is_guarded=False) as positions:
            self.code.store(source(positions), value)
        return source

    # Going through the positions.

    @contextlib.contextmanager
    def _items(self, sides: Sides, is_guarded: bool, known: Positions | None = None) -> Iterator[dict[int, Position]]:
        """The loops over all but the lanes of the major layout."""
        positions = dict(known or {})
        with contextlib.ExitStack() as loops:
            for side in sorted(sides, reverse=True):
                layout = self.layouts[side]
                if side not in positions:
                    positions[side] = Position(
                        layout, loops.enter_context(self.code.unrolled("item", layout.items)), ops.as_expr(0)
                    )
                    loops.enter_context(self.code.when(positions[side].guard(of_lane=False) if is_guarded else TRUE))
            for side in (side for side in sides if side != self.major and side not in (known or ())):
                positions = loops.enter_context(self._lanes(positions, is_guarded, ForKind.UNROLLED, side))
            yield positions

    @contextlib.contextmanager
    def _lanes(
        self, positions: Positions, is_guarded: bool, kind: ForKind, side: int | None = None
    ) -> Iterator[dict[int, Position]]:
        side = self.major if side is None else side
        if side not in positions:
            yield dict(positions)
            return
        with self.code.loop("lane", self.layouts[side].lanes, kind) as lane:
            position = positions[side]._replace(lane=lane)
            with self.code.when(position.guard(of_lane=True) if is_guarded else TRUE):
                yield {**positions, side: position}

    @contextlib.contextmanager
    def positions(self, sides: Sides, is_guarded: bool = True, kind: ForKind = ForKind.UNROLLED) -> Iterator[Positions]:
        with self._items(sides, is_guarded) as outer, self._lanes(outer, is_guarded, kind) as positions:
            yield positions

    def at(self, positions: Positions, exprs: Sequence[Expr], local: Mapping[Var, Source] | None = None) -> list[Expr]:
        """The expressions at one position. This emits the lets of the values that are not held."""
        known: dict[Var, Expr] = dict(self.fixed)
        for position in positions.values():
            known |= position.coordinates()
        sources = {**self.held, **(local or {})}

        def written_out(expr: Expr) -> Expr:
            known.update((var, sources[var](positions)) for var in self.graph.values_in([expr]) if var not in known)
            return substitute(expr, known)

        for var in self.graph.needed(exprs, sources):
            definition = self.graph.definitions[var]
            assert isinstance(definition, Expr), "a load or a reduction is held before it is used"
            known[var] = self.code.let(var.name, written_out(definition))
        return [written_out(expr) for expr in exprs]

    # Loading and computing.

    def fetch(self, exprs: Iterable[Expr], leave: Iterable[Var] = ()) -> None:
        """Read all that `exprs` need into registers, so that the loads are in flight together."""
        left = set(leave)
        for var in self.graph.needed(exprs, self.held):
            if isinstance(load := self.graph.definitions[var], Load) and var not in left:
                self.hold(self.graph.values_in(parts_of(load)))
                sides = self.sides_of(var)
                source = self.registers(var.name, var.dtype, sides)
                with self._items(sides, is_guarded=True) as positions:
                    self._load(load, source, positions)
                self.held[var] = source

    def prefetch(self, exprs: Iterable[Expr]) -> None:
        """Ask the GPU's L2 cache for each run that `exprs` need, of the loads that wait for nothing else."""
        for var in self.graph.needed(exprs):
            load = self.graph.loads.get(var)
            if load and is_true(load.condition) and not self.graph.inputs[var] and self.sides_of(var) == BOTH:
                with self._items(BOTH, is_guarded=True) as positions:
                    (element,) = self.at(positions, [load.place])
                    assert isinstance(element, BufferLoad)
                    self.code.emit(ops.execute(ptx.PREFETCH_L2, AddressOf(element.buffer, element.indices)))

    def _load(self, load: Load, target: Source, outer: Positions) -> None:
        with self._lanes(outer, True, self._kind_for(load)) as positions:
            element, condition = self.at(positions, [load.place, load.condition])
            place = target(positions)
            assert isinstance(place, BufferLoad)
            given, missing = (
                seq(BufferStore(place.buffer, each, place.indices)) for each in (element, ops.const(0, element.dtype))
            )
            self.code.emit(given if is_true(load.condition) else If(condition, given, missing))

    def _kind_for(self, access: Load | Store) -> ForKind:
        """Vector code for an access that could never be wide would only take longer to lower."""
        layout = self.layouts[self.major]
        stride = access.strides.get(layout.axes[-1].var) if layout.axes else None
        may_be_wide = self.uses_vectors and (stride is None or stride.constant == 1)
        varying = [
            var
            for var in self.graph.values_in([*access.place.indices, access.condition])
            if self.major in self.sides_of(var)
        ]
        return ForKind.VECTORIZED if may_be_wide and not varying and not layout.is_ragged else ForKind.UNROLLED

    def hold(self, values: Iterable[Var]) -> None:
        """Compute the values into registers."""
        by_sides: dict[Sides, list[Var]] = {}
        for var in values:
            if var not in self.held:
                by_sides.setdefault(self.sides_of(var), []).append(var)
        for sides, group in sorted(by_sides.items(), key=lambda item: len(item[0])):
            self.fetch(group)
            self.compute((), sides, keep=[var for var in group if var not in self.held])

    def compute(
        self,
        exprs: Sequence[Expr],
        sides: Sides,
        use: Callable[[Positions, list[Expr]], None] | None = None,
        keep: Sequence[Var] = (),
        stores: Sequence[Store] = (),
    ) -> None:
        """At each position, give `exprs` to `use`, hold the values `keep`, and make the `stores`."""
        wanted = [*exprs, *keep, *parts_of(*stores)]
        if not wanted:
            return
        if sides == BOTH:
            self.hold(self.row_values(wanted))
        late = self._late_loads(wanted) if sides == BOTH else {}
        self.fetch(wanted, late)
        kept = {var: self.registers(var.name, var.dtype, sides) for var in keep}
        with self._items(sides[-1:] if late else (), is_guarded=True) as known:
            local = {var: self._late_load(load, var, known) for var, load in late.items()}
            with self._items(sides, True, known) as outer:
                wide = {
                    each: self._run(each.place.buffer.name, each.value.dtype)
                    for each in stores
                    if self._is_wide(each, outer)
                }
                with self._lanes(outer, True, ForKind.UNROLLED) as positions:
                    values = dict(zip(map(id, wanted), self.at(positions, wanted, local), strict=True))
                    if use:
                        use(positions, [values[id(expr)] for expr in exprs])
                    for var, source in kept.items():
                        self.code.store(source(positions), values[id(var)])
                    for store in stores:
                        if store in wide:
                            self.code.store(wide[store](positions), values[id(store.value)])
                            continue
                        with self.code.when(values[id(store.condition)]):
                            indices = tuple(values[id(index)] for index in store.place.indices)
                            self.code.store(store.place.copy(indices=indices), values[id(store.value)])
                for store, source in wide.items():
                    with self._lanes(outer, True, ForKind.VECTORIZED) as positions:
                        place, condition = self.at(positions, [store.place, store.condition])
                        with self.code.when(condition):
                            self.code.store(place, source(positions))
        self.held |= kept

    def hold_results(self, stores: Iterable[Store]) -> None:
        """Compute all that is to be stored, so that the stores follow each other. The graph has named its results."""
        self.hold(self.graph.values_in(each.value for each in stores))

    def row_values(self, exprs: Sequence[Expr]) -> list[Var]:
        """The values that don't vary along the columns, and that `exprs` or a value that does vary uses directly."""
        varying = [var for var in self.graph.needed(exprs, self.held) if COLUMNS in self.sides_of(var)]
        used = [*self.graph.values_in(exprs), *(each for var in varying for each in self.graph.inputs[var])]
        return [var for var in dict.fromkeys(used) if COLUMNS not in self.sides_of(var)]

    def _late_loads(self, exprs: Sequence[Expr]) -> dict[Var, Load]:
        """The broadcast operands, such as a bias, that are read one run at a time."""
        if self.major != COLUMNS or self.layouts[COLUMNS].slots <= _MAX_KEPT_BROADCASTS or not self.layouts[ROWS].axes:
            return {}
        needed = self.graph.needed(exprs, self.held)
        loads = {var: self.graph.loads[var] for var in needed if var in self.graph.loads}
        if any(self.graph.inputs[var] for var in loads):
            return {}
        return {var: load for var, load in loads.items() if self.sides_of(var) == (COLUMNS,)}

    def _run(self, name: str, dtype: DType) -> Source:
        """Room for the lanes of one item."""
        buffer: Buffer = self.code.buffer(name, dtype, [self.layouts[self.major].lanes])
        return lambda positions: BufferLoad(buffer, (positions[self.major].lane,))

    def _late_load(self, load: Load, var: Var, positions: Positions) -> Source:
        source = self._run(var.name, var.dtype)
        self._load(load, source, positions)
        return source

    def _is_wide(self, store: Store, positions: Positions) -> bool:
        if not self.uses_vectors or self.major not in positions or self.layouts[self.major].lanes == 1:
            return False
        if self.graph.values_in([*store.place.indices, store.condition]):
            return False
        layout = self.layouts[self.major]
        # The guard of a ragged run is tested for all its lanes at once.
        is_contiguous = (
            len(layout.axes) == 1 and (stride := store.strides.get(layout.axes[0].var)) and stride.constant == 1
        )
        return bool(is_contiguous) or self._kind_for(store) is ForKind.VECTORIZED
