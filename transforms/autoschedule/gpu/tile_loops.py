"""The parallel loops of a memory-bound tile kernel, which load, compute and store a graph's values."""

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tir.analysis.symbols import variables
from tir.ir import (
    INT32, INT64, BufferLoad, Expr, ForKind, If, ThreadAxis, Var, ops, seq, serial_loop, substitute, tiles,
)  # fmt: skip
from tir.ir.node import Attribute
from tir.transforms.autoschedule.code import long, safe_delinearize, without_round_trips
from tir.transforms.autoschedule.graph import Graph, Load, Store, parts_of
from tir.transforms.autoschedule.layout import Access
from tir.transforms.autoschedule.stages import Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace


class Side(NamedTuple):
    """A loop of a tile. `threads` go along it, and take vectors of `lanes` in turn."""

    var: Var
    size: int
    threads: int
    lanes: int = 1


class Assignment(NamedTuple):
    place: BufferLoad
    value: Expr
    # What the place gets where the tile is masked. Writing anything there would make a thread wait for each load.
    identity: Expr | None = None


@contextlib.contextmanager
def tile_kernel(
    rule: str, blocks: Sequence[Expr], threads: int, work: Workspace, attrs: Mapping[str, Attribute] | None = None
) -> Iterator[list[Expr]]:
    """It gives the block's indices, and then the thread's."""
    code, launches = work.code, zip(blocks, (ThreadAxis.BLOCK_X, ThreadAxis.BLOCK_Y), strict=False)
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(code.kernel(rule, {tiles.TILE_KERNEL: True, tiles.PLAIN_ACCESSES: True, **(attrs or {})}))
        indices = [scopes.enter_context(code.threads("block", axis, count)) for count, axis in launches]
        yield [*indices, scopes.enter_context(code.threads("thread", ThreadAxis.THREAD_X, threads))]


def unflattened(axes: Sequence[Axis], start: Expr, offset: Expr, lanes: int) -> dict[Var, Expr]:
    """The indices at `offset` from the vector `start` of the flattened axes. No vector crosses the end of the last."""
    if len(axes) == 1:
        return {axes[0].var: long(start * lanes) + long(offset)}
    extents = [ops.cast(start.dtype, axis.extent // lanes if axis is axes[-1] else axis.extent) for axis in axes]
    indices = list(map(long, safe_delinearize(start + ops.cast(start.dtype, offset // lanes), extents)))
    indices[-1:] = [each * lanes + long(offset % lanes) for each in indices[-1:]]
    return {axis.var: index for axis, index in zip(axes, indices, strict=True)}


@dataclass(eq=False)
class Tile:
    """`indices`, `masks` and the places are written in the variables of the `sides`. Vectors run along the last."""

    graph: Graph
    work: Workspace
    sides: Sequence[Side]
    indices: dict[Var, Expr] = field(default_factory=dict)  # Of the graph's axes.
    masks: list[Expr] = field(default_factory=list)
    held: dict[Var, Expr] = field(default_factory=dict)  # The values that have been computed.
    places: dict[Access, BufferLoad] = field(default_factory=dict)  # Those of the accesses that are made elsewhere.
    unit: Side | None = None  # A side that has no axes. All values count as varying along it.

    def moved(self, indices: Mapping[Var, Expr], *masks: Expr) -> "Tile":
        """What the new tile comes to hold stays its own."""
        masks = (*self.masks, *(each for each in masks if not is_true(each)))
        indices = {**self.indices, **indices}
        return replace(self, indices=indices, masks=list(masks), held=dict(self.held), places=dict(self.places))

    def spanning(self, side: Side, axes: Sequence[Axis], number: Expr, total: int | None = None) -> "Tile":
        """One side covers the `number`-th part of the flattened axes. The parts reach `total`, or else just the end."""
        code, is_sure, count = self.work.code, self.work.sizes.is_sure, self.work.count(axes)
        number = ops.cast(INT32 if is_sure(count < INT32.highest // 2) else INT64, number)
        run = side.size if axes and is_sure(axes[-1].extent % side.size == 0) else side.lanes
        indices = unflattened(axes, number * (side.size // run), side.var, run)
        if is_sure(count % side.size == 0 if total is None else ops.equal(count, total)):
            return self.moved(indices)
        # In 32 bits, a mask is one comparison.
        remaining = ops.cast(INT32, ops.minimum(count - long(number) * side.size, long(side.size)))
        return self.moved(indices, side.var < code.let("remaining", remaining))

    def sides_of(self, *exprs: Expr) -> tuple[Side, ...]:
        """Those along which the expressions may vary."""
        used = variables(*(self.indices[axis] for axis in self.graph.axes_of(*exprs)))
        return tuple(side for side in self.sides if side.var in used or side is self.unit)

    def fragment(self, like: Expr, sides: Sequence[Side], name: str = "value") -> BufferLoad:
        """Its element at the variables of the sides."""
        name = like.name.lower() if isinstance(like, Var) else name
        buffer = self.work.code.buffer(name, like.dtype, [side.size for side in sides], tiles.FRAGMENT)
        return BufferLoad(buffer, tuple(side.var for side in sides))

    @contextlib.contextmanager
    def loops(self, sides: Sequence[Side]) -> Iterator[None]:
        """A loop over all sides states its layout, and those of the others follow from it."""
        last = sides[-1]
        annotations = {tiles.BLOCKED: (last.lanes, last.threads)} if len(sides) == len(self.sides) else {}
        with contextlib.ExitStack() as scopes:
            for side in sides:
                loop = serial_loop(side.var, side.size, kind=ForKind.TILE)
                loop = loop.replace(annotations=annotations) if side is sides[0] else loop
                scopes.enter_context(self.work.code.nested(lambda body, loop=loop: loop.replace(body=body)))  # type: ignore[misc]
            yield

    def mask(self, sides: Sequence[Side]) -> Expr:
        others = {side.var for side in self.sides} - {side.var for side in sides}
        return ops.all_of(each for each in self.masks if others.isdisjoint(variables(each)))

    # One element.

    def values(self, exprs: Sequence[Expr], known: dict[Var, Expr] | None = None) -> list[Expr]:
        """This emits the lets of the values that are neither held nor `known`, and adds them to `known`."""
        known = {} if known is None else known
        known |= {**self.indices, **self.held, **known}
        for var in self.graph.needed(exprs, known):
            meaning = self.graph.definitions[var]
            if isinstance(meaning, Load):
                meaning = meaning.value(self._place(meaning))
            assert isinstance(meaning, Expr), "a reduction is held before it is used"
            known[var] = self.work.code.let(var.name, without_round_trips(substitute(meaning, known)))
        return [without_round_trips(substitute(each, known)) for each in exprs]

    def _place(self, access: Access) -> BufferLoad:
        return self.places.get(access, access.place)

    # Whole tiles.

    def compute(
        self, sides: Sequence[Side], assignments: Sequence[Assignment] = (), stores: Sequence[Store] = ()
    ) -> None:
        """One loop nest."""
        code, known, mask = self.work.code, dict[Var, Expr](), self.mask(sides)
        outside = seq(tiles.assign(place, identity) for place, _, identity in assignments if identity is not None)
        with self.loops(sides), code.nested(lambda body: body if is_true(mask) else If(mask, body, outside)):
            for place, value, _ in assignments:
                load = self.graph.loads.get(value) if isinstance(value, Var) and value not in self.held else None
                if load:  # As a branch, a conditional one is a vector wherever its lanes agree.
                    condition, element = self.values([load.condition, self._place(load)], known)
                    given, zero = (seq(tiles.assign(place, each)) for each in (element, ops.const(0, place.dtype)))
                    code.emit(given if is_true(condition) else If(condition, given, zero))
                else:
                    code.store(place, *self.values([value], known))
            # An output may be an input too, so all is computed before anything is stored.
            results = [self.values([each.condition, self._place(each), each.value], known) for each in stores]
            for condition, element, value in results:
                with code.when(condition):
                    code.store(element, value)

    def hold(self, values: Iterable[Var], sides: Sequence[Side]) -> None:
        """Compute the values into fragments."""
        places = {var: self.fragment(var, sides) for var in values if var not in self.held}
        self.compute(sides, [Assignment(place, var) for var, place in places.items()])
        self.held |= places

    def hold_along(self, sides: tuple[Side, ...], exprs: Sequence[Expr]) -> None:
        """Compute once the values that `exprs` need, and that vary along just this one side, or along none."""
        graph = self.graph
        others = [var for var in graph.needed(exprs, self.held) if self.sides_of(var) not in ((), sides)]
        used = dict.fromkeys([*graph.values_in(exprs), *(each for var in others for each in graph.inputs[var])])
        own = [var for var in used if var not in self.held and self.sides_of(var) == sides]
        if sides:
            self.hold(own, sides)
        else:
            self.held |= dict(zip(own, self.values(own), strict=True))

    def _hold_shared(self, exprs: Sequence[Expr]) -> None:
        """Compute once what several of a thread's elements have in common."""
        self.hold_along((), exprs)
        for side, other in itertools.permutations(self.sides, 2):
            if other.size > other.threads:
                self.hold_along((side,), exprs)

    def fetch(self, exprs: Sequence[Expr], only: Container[Access] | None = None) -> None:
        """Read what `exprs` need before any is used, so that the loads are in flight together."""
        graph, whole = self.graph, tuple(self.sides)
        loads = [var for var in graph.needed(exprs, self.held) if var in graph.loads and self.sides_of(var) == whole]
        loads = [var for var in loads if only is None or graph.loads[var] in only]
        self._hold_shared(parts_of(*(graph.loads[var] for var in loads)))
        self.hold(loads, whole)
        self._hold_shared(exprs)

    def store(self, stores: Sequence[Store]) -> None:
        self.fetch(parts_of(*stores))
        self.compute(self.sides, stores=stores)

    def copy(self, pairs: Sequence[tuple[BufferLoad, BufferLoad]]) -> None:
        """From the first place of each pair to the second, through registers, so that the loads overlap."""
        fragments = [self.fragment(source, self.sides, source.buffer.name.lower()) for source, _ in pairs]
        self.compute(self.sides, [Assignment(own, source) for own, (source, _) in zip(fragments, pairs, strict=True)])
        self.compute(self.sides, [Assignment(target, own) for own, (_, target) in zip(fragments, pairs, strict=True)])
