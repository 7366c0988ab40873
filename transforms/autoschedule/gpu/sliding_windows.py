"""A reduction over a sliding window, as in a depthwise convolution, tiled in each thread's registers.

`x[y + r]` is one value along a whole diagonal of `y` and `r`. So a thread takes a tile of both, and reads each element
of the tile's footprint once. It makes no difference which of the two is the long one, and so a weight's gradient, which
keeps `r` and reduces `y`, has the same schedule. Neighbouring threads take neighbouring channels.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tir.ir import (
    INT32, INT64, Buffer, BufferLoad, Choice, Expr, ForKind, ThreadAxis, Var, ops, structural_equal, substitute,
)  # fmt: skip
from tir.ir.function import MIN_BLOCKS
from tir.ir.target import gpu_of
from tir.ir.traversal import children
from tir.ir.tiles import update
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.code import block_indices, ceil_div, long
from tir.transforms.autoschedule.gpu.machine import VECTOR_BYTES
from tir.transforms.autoschedule.gpu.tile_values import TileValues
from tir.transforms.autoschedule.graph import Definition, Graph, is_slow, parts_of
from tir.transforms.autoschedule.layout import (
    ONE, Access, Run, accesses_of, in_memory_order, innermost, vector_lanes, widest,
)  # fmt: skip
from tir.transforms.autoschedule.splitting import in_parts
from tir.transforms.autoschedule.stages import TRUE, Axis
from tir.transforms.autoschedule.workspace import Workspace

_THREADS, _RESIDENT = 128, 4  # So a thread has 128 registers.
_MAX_TAPS = 8  # Of a tile, along the shorter axis of a slide.
_SMALL_WINDOW = 16  # Taps.
_MAX_TERM_NODES = 32


class _Config(NamedTuple):
    lanes: int  # The most channels of a thread.
    side: int  # The most of its tile, along the longer axis of each slide.


class _Side(NamedTuple):
    """Along `axis` the window moves by `step`. A tile has `size` positions, in the order in which the window moves."""

    axis: Axis
    step: int
    size: int = 1

    @property
    def tiles(self) -> Expr:
        return ceil_div(self.axis.extent, self.size)


class _Slide(NamedTuple):
    """Two axes that move one window. One of the steps is 1 or -1, and the reduced axis has a positive one."""

    kept: _Side
    reduced: _Side

    @property
    def footprint(self) -> int:
        return 1 + sum((side.size - 1) * abs(side.step) for side in self)

    @property
    def fine_and_coarse(self) -> list[_Side]:
        return sorted(self, key=lambda side: abs(side.step))

    def sides_of(self, used: frozenset[Var]) -> list[_Side]:
        return [side for side in self if side.axis.var in used]


Point = dict[Var, Expr]


def write_sliding_windows(graph: Graph, work: Workspace) -> list[Graph] | None:
    """Write the kernel, and give the graphs of what is left to do. None if no window slides, or tiles gain nothing."""
    reduction, *others = (graph := _without_second_masks(graph)).reductions
    kept = [axis for axis in graph.axes if axis.var not in set(reduction.axes)]
    if others or reduction.summary or any(len(store.axes) != len(kept) for store in graph.stores):
        return None
    operands = [graph.loads[var] for var in graph.needed(reduction.operands) if var in graph.loads]
    found = ((load, _find_slides(graph, load, work)) for load in widest(graph, operands, work))
    image, slides = next(((load, slides) for load, slides in found if slides), (None, []))
    if image is None:
        return None
    fastest, sliding = innermost(graph, image, work), {side.axis.var for slide in slides for side in slide}
    channel = next((axis for axis in kept if axis.var is fastest and fastest not in sliding), None)
    config = work.choose(_configs(slides, channel is not None, work))
    slides = [_tiled(slide, config.side, image, work) for slide in slides]
    held, lanes = _held_values(graph, reduction.operands, slides, work), 1
    reduced = [axis for var in reduction.axes for axis in graph.axes if axis.var is var]
    needs = [side.axis.extent >= side.size for slide in slides for side in slide]
    needs += [work.count(axes) < INT32.highest // 2 for axes in (kept, reduced)]
    if reduction.is_ordered:
        needs.append(slides[-1].reduced.tiles == 1)
    if not (_gains(graph, slides, held) and work.sizes.holds(ops.all_of(needs))):
        return None
    if channel:
        if packing := _with_packed_filter(graph, held, channel, work):
            return packing
        lanes = min(config.lanes, *vector_lanes(graph, [Run(accesses_of(graph), channel)], VECTOR_BYTES, work))
    reduced = reduced if reduction.is_ordered else in_memory_order(reduced, image, work)
    writer = _Writer(graph, slides, held, channel, lanes, work)
    return writer.write(in_memory_order(kept, image, work), reduced)


def _without_second_masks(graph: Graph) -> Graph:
    """A load gives zero where its condition fails, so padding with zeros needs no select as well."""
    changed: dict[Var, Definition] = {}
    for var, each in graph.definitions.items():
        if isinstance(each, Choice) and isinstance(each.true_value, Var) and ops.is_zero_bits(each.false_value):
            load = graph.loads.get(each.true_value)
            if load and structural_equal(load.condition, each.condition):
                changed[var] = each.true_value
    return graph.with_stores(graph.stores, changed)


def _find_slides(graph: Graph, load: Access, work: Workspace) -> list[_Slide]:
    """The two that are reduced last. If there is only one, the first is of axes with a single position."""
    reduction, axes = graph.reductions[0], {axis.var: axis for axis in graph.axes}
    unused, slides = {var: axis for var, axis in axes.items() if var not in set(reduction.axes)}, list[_Slide]()
    indices = [work.algebra.strides(work.algebra.poly(index), axes)[1] for index in load.place.indices]
    for reduced in reversed(reduction.axes):
        options = []
        for strides, kept in itertools.product(indices, unused):
            a, b = (strides[var].constant if var in strides else None for var in (kept, reduced))
            if not (a and b):
                continue
            unit = math.gcd(a, b) * (1 if b > 0 else -1)
            slide = _Slide(_Side(axes[kept], a // unit), _Side(axes[reduced], b // unit))
            fine, coarse = (abs(side.step) for side in slide.fine_and_coarse)
            is_known = any(work.sizes.is_known(side.axis.extent) for side in slide)
            if fine == 1 and coarse < _MAX_TAPS and is_known and _slides(graph, load.place, slide, work):
                options.append(slide)
        if options:
            slides.insert(0, min(options, key=lambda slide: abs(slide.kept.step * slide.reduced.step)))
            del unused[slides[0].kept.axis.var]
        if len(slides) == 2 or (reduction.is_ordered and not options):
            break
    return [_Slide(_Side(_single_axis(), 1), _Side(_single_axis(), 1)), *slides][-2:] if slides else []


def _slides(graph: Graph, value: Expr, slide: _Slide, work: Workspace) -> bool:
    """Whether it stays the same as one axis moves the window on, and the other moves it back."""
    kept, reduced = (side.axis.var for side in slide)
    if graph.axes_of(value).isdisjoint((kept, reduced)):
        return True
    if isinstance(value, Var):
        parts = parts_of(graph.definitions[value]) if value in graph.definitions else []
        return bool(parts) and all(_slides(graph, part, slide, work) for part in parts)
    if value.dtype.is_integer and not graph.values_in([value]):
        moved = substitute(value, {kept: kept + slide.reduced.step, reduced: reduced - slide.kept.step})
        if work.algebra.are_equal(value, moved):
            return True
    operands = (each for field in value.child_fields for each in children(value, field) if isinstance(each, Expr))
    return all(_slides(graph, each, slide, work) for each in operands)


def _configs(slides: Sequence[_Slide], has_channels: bool, work: Workspace) -> list[Candidate[_Config]]:
    """A small window leaves registers for more channels, and needs them, since it is bound by the memory."""
    taps = math.prod(min(work.sizes.estimate(side.axis.extent) for side in slide) for slide in slides)
    configs = [Candidate(_Config(lanes=1, side=7)), Candidate(_Config(lanes=4, side=4))]
    return configs[::-1] if has_channels and taps <= _SMALL_WINDOW else configs


def _tiled(slide: _Slide, most: int, image: Access, work: Workspace) -> _Slide:
    """Where the window slides along the memory, neighbouring threads take neighbouring positions."""
    longer = max(slide, key=lambda side: work.sizes.estimate(side.axis.extent))
    is_contiguous = any(image.strides.get(side.axis.var) == ONE for side in slide)

    def tiled(side: _Side) -> _Side:
        extent = max(work.sizes.estimate(side.axis.extent), 1)
        limit = _MAX_TAPS if side is not longer else 1 if is_contiguous else most
        # Each tile costs its positions, and about one more for the halo that is read again.
        sizes = range(min(limit, extent), 0, -1)
        return side._replace(size=min(sizes, key=lambda size: math.ceil(extent / size) * (size + 1)))

    return _Slide(*map(tiled, slide))


def _held_values(graph: Graph, exprs: Sequence[Expr], slides: Sequence[_Slide], work: Workspace) -> list[Var]:
    """The last values on the way to `exprs` that several terms share."""
    held: list[Var] = []
    for var in graph.values_in(exprs):
        if all(len(slide.sides_of(graph.axes_of(var))) < 2 or _slides(graph, var, slide, work) for slide in slides):
            held.append(var)
        else:
            held += _held_values(graph, parts_of(graph.definitions[var]), slides, work)
    return list(dict.fromkeys(held))


def _gains(graph: Graph, slides: Sequence[_Slide], held: Sequence[Var]) -> bool:
    """Whether terms share loads, and are cheap. A costly term hides its loads, and is slow to compile unrolled."""
    (reduction,) = graph.reductions
    steps = [graph.definitions[var] for var in graph.needed(reduction.operands, set(held))]
    term = parts_of(*steps, *reduction.operands, *reduction.reducer.results)
    is_cheap = sum(each.node_count for each in term) <= _MAX_TERM_NODES and not any(map(is_slow, term))
    return is_cheap and any(slide.kept.size * slide.reduced.size > slide.footprint for slide in slides)


def _with_packed_filter(graph: Graph, held: Sequence[Var], channel: Axis, work: Workspace) -> list[Graph]:
    """The graphs that first store a small operand with its channels last, if a warp's reads would be scattered."""
    main = widest(graph, graph.loads.values(), work)
    for var in held:
        loads = [graph.loads[each] for each in graph.needed([var]) if each in graph.loads]
        is_scattered = any(each.strides.get(channel.var, ONE) != ONE for each in loads)
        if is_scattered and not any(each in main for each in loads):
            axes = [axis for axis in graph.axes if axis.var in graph.axes_of(var) and axis is not channel]
            stores, packed = work.stored(graph, [var], [*axes, channel])
            return [graph.with_stores(stores), graph.with_stores(graph.stores, packed)]
    return []


class _Writer:
    """A thread has one tile of the kept axes, and goes through the tiles of the reduced axes, or through its share."""

    def __init__(
        self, graph: Graph, slides: Sequence[_Slide], held: Sequence[Var], channel: Axis | None, lanes: int,
        work: Workspace,
    ) -> None:  # fmt: skip
        self._graph, self._slides, self._held, self._work, self._code = graph, slides, held, work, work.code
        self._channel = _Side(channel or _single_axis(), 1, lanes)
        self._sides = {side.axis.var: side for side in (self._channel, *itertools.chain(*slides))}
        self._numbers: Point = {}  # Of the tile at hand, along each axis.

    def _count(self, axis: Axis) -> Expr:
        return self._sides[axis.var].tiles if axis.var in self._sides else axis.extent

    def write(self, kept: list[Axis], reduced: list[Axis]) -> list[Graph]:
        code, work, (reduction,) = self._code, self._work, self._graph.reductions
        owners, iterations = (ops.product(map(self._count, axes), INT64) for axes in (kept, reduced))
        splits = 1 if reduction.is_ordered else _splits(owners, iterations, work)
        graph, split, rest = in_parts(self._graph, splits, kept, work)
        self._values = values = TileValues(graph, [], [], work, [split])
        # Without channels to run along, neighbouring threads take neighbouring tiles of whichever kind has more.
        is_split_fastest = kept[-1] is not self._channel.axis and splits > work.sizes.estimate(owners)
        with (
            code.kernel("sliding_window", {MIN_BLOCKS: _RESIDENT}),
            code.threads("block", ThreadAxis.BLOCK_X, ceil_div(owners * splits, _THREADS)) as block,
            code.threads("thread", ThreadAxis.THREAD_X, _THREADS) as thread,
            code.when((position := code.let("position", long(block) * _THREADS + long(thread))) < owners * splits),
        ):
            self._go_to([*kept, split] if is_split_fastest else [split, *kept], position)
            shape = [*(slide.kept.size for slide in self._slides), self._channel.size]
            totals = {var: code.buffer(var.name, var.dtype, shape) for var in reduction.results}
            with self._results(totals, ForKind.UNROLLED) as (point, is_own):
                # A start may be the old value of a result, which only its own thread may read.
                for var, start, identity in zip(totals, reduction.starts, reduction.reducer.identities, strict=True):
                    code.store(point[var], ops.if_then_else(is_own, values.at(start, point), identity))
            first = self._numbers[split.var]
            with code.rolled("iteration", ceil_div(iterations - first, splits)) as iteration:
                self._go_to(reduced, first + iteration * splits)
                self._accumulate(totals)
            with self._results(totals, ForKind.VECTORIZED) as (point, is_own), code.when(is_own):
                code.emit(values.stored(graph.stores, point, TRUE))
        return rest

    def _go_to(self, axes: Sequence[Axis], position: Expr) -> None:
        self._numbers |= {axis.var: long(0) for axis in axes}
        axes = [axis for axis in axes if ops.constant_value(self._count(axis)) != 1]
        numbers = block_indices(ops.cast(INT32, position), list(map(self._count, axes)))
        self._numbers |= {axis.var: self._code.let("tile", each) for axis, each in zip(axes, numbers, strict=True)}

    def _coordinate(self, var: Var, at: Expr) -> tuple[Expr, Expr]:
        """And whether it is the tile's own. A last tile that would hang over the end moves back, onto its neighbour."""
        side = self._sides[var]
        start = self._numbers.get(var, long(0)) * side.size
        offset = long(at if side.step > 0 else side.size - 1 - at)
        if side is self._channel or self._work.sizes.is_sure(side.axis.extent % side.size == 0):
            return start + offset, TRUE
        coordinate = ops.minimum(start, side.axis.extent - side.size) + offset
        return coordinate, coordinate >= start

    def _point(self, place: Point) -> Point:
        """From positions in the tile to the graph's coordinates."""
        return self._numbers | {var: self._coordinate(var, at)[0] for var, at in place.items()}

    def _is_own(self, place: Point, sides: Iterable[_Side]) -> Expr:
        return ops.all_of(self._coordinate(side.axis.var, place[side.axis.var])[1] for side in sides)

    @contextlib.contextmanager
    def _loops(self, sides: Sequence[_Side], kind: ForKind) -> Iterator[Point]:
        """Over the positions along some sides, and then the channels."""
        with contextlib.ExitStack() as nest:
            place = {side.axis.var: nest.enter_context(self._code.unrolled("at", side.size)) for side in sides}
            lane = nest.enter_context(self._code.loop("lane", self._channel.size, kind))
            yield place | {self._channel.axis.var: lane}

    @contextlib.contextmanager
    def _results(self, totals: dict[Var, Buffer], kind: ForKind) -> Iterator[tuple[Point, Expr]]:
        with self._loops(sides := [slide.kept for slide in self._slides], kind) as place:
            own = {var: BufferLoad(each, tuple(place.values())) for var, each in totals.items()}
            yield self._point(place) | own, self._is_own(place, sides)

    def _accumulate(self, totals: dict[Var, Buffer]) -> None:
        """The footprint is read a row at a time, and each row goes into all its terms, so that few are live."""
        code, (reduction,), (outer, inner) = self._code, self._graph.reductions, self._slides
        uses = {var: self._graph.axes_of(var) for var in self._held}
        buffers = {
            var: code.buffer(var.name, var.dtype, [_length(outer, used), _length(inner, used), self._channel.size])
            for var, used in uses.items()
        }
        by_rows = [var for var, used in uses.items() if len(outer.sides_of(used)) == 2]
        for var in (var for var in uses if var not in set(by_rows)):
            with code.unrolled("row", _length(outer, uses[var])) as row:
                self._read_row(var, buffers[var], row)
        with code.unrolled("row", outer.footprint) as row:
            for var in by_rows:
                self._read_row(var, buffers[var], row)
            with (
                code.unrolled("at", outer.fine_and_coarse[1].size) as coarse,
                self._meeting(outer, row, coarse) as place,
                self._loops([inner.reduced, inner.kept], ForKind.UNROLLED) as within,
                # What is added to a neighbour's results is never stored, so only the reduced axes need a guard.
                code.when(self._is_own(place := place | within, [outer.reduced, inner.reduced])),
            ):
                i, j, lane = (place[side.axis.var] for side in (outer.kept, inner.kept, self._channel))
                point = self._point(place)
                for var, used in uses.items():
                    point[var] = BufferLoad(buffers[var], (_slot(outer, used, place), _slot(inner, used, place), lane))
                terms = [self._values.at(each, point) for each in reduction.operands]
                code.emit(
                    update(reduction.reducer, [BufferLoad(each, (i, j, lane)) for each in totals.values()], terms)
                )

    @contextlib.contextmanager
    def _meeting(self, slide: _Slide, slot: Expr, at: Expr) -> Iterator[Point]:
        """The place in a tile that has this slot of the footprint and is `at` along the coarse side, if any is."""
        fine, coarse = slide.fine_and_coarse
        rest = slot - at * abs(coarse.step)
        with self._code.when(ops.logical_and(rest >= 0, rest < fine.size)):
            yield {fine.axis.var: rest, coarse.axis.var: at}

    def _read_row(self, var: Var, buffer: Buffer, row: Expr) -> None:
        code, used, place = self._code, self._graph.axes_of(var), Point()
        with contextlib.ExitStack() as nest:
            column = nest.enter_context(code.unrolled("column", _length(self._slides[1], used)))
            for slide, slot in zip(self._slides, (row, column), strict=True):
                if len(sides := slide.sides_of(used)) < 2:
                    place |= {side.axis.var: slot for side in sides}
                    continue
                coarse = slide.fine_and_coarse[1]
                at = ops.minimum(slot // abs(coarse.step), coarse.size - 1)
                place |= nest.enter_context(self._meeting(slide, slot, at))
            lanes = nest.enter_context(self._loops([], ForKind.VECTORIZED))
            value = self._values.at(var, self._point(place | lanes))
            code.store(BufferLoad(buffer, (row, column, *lanes.values())), value)


def _single_axis() -> Axis:
    return Axis(Var("single", INT64), long(1))


def _length(slide: _Slide, used: frozenset[Var]) -> int:
    """How many values a tile has along a slide, of what varies along the `used` axes."""
    sides = slide.sides_of(used)
    return slide.footprint if len(sides) == 2 else math.prod(side.size for side in sides)


def _slot(slide: _Slide, used: frozenset[Var], place: Point) -> Expr:
    """Which of those is at a place."""
    sides = slide.sides_of(used)
    return sum((place[side.axis.var] * (abs(side.step) if len(sides) == 2 else 1) for side in sides), ops.as_expr(0))


def _splits(owners: Expr, iterations: Expr, work: Workspace) -> int:
    """How many threads share a tile's sums, for one full wave of equal shares."""
    most = max(gpu_of(work.target).multiprocessors * _RESIDENT * _THREADS // max(work.sizes.estimate(owners), 1), 1)
    count = ops.constant_value(iterations)
    return math.ceil(count / math.ceil(count / most)) if count else most
