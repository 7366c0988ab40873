"""Reductions along rows as a tile program: a pass for each round of reductions, and a last one for the stores."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tir.analysis.reduction_patterns import is_selection, merger
from tir.ir import (
    UINT64, AddressOf, BufferLoad, Expr, Reducer, Var, indexing, ops, ptx, structural_equal, substitute, tiles,
    with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import CLUSTER, MIN_BLOCKS, OWN_BARRIERS, PLAIN_STORES, READ_ONCE, STARTS_EARLY
from tir.ir.node import Attribute
from tir.ir.target import gpu_of
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long
from tir.transforms.autoschedule.gpu.machine import MAX_THREADS
from tir.transforms.autoschedule.gpu.row_configs import Home, resident_blocks
from tir.transforms.autoschedule.gpu.row_tiles import RowTiles
from tir.transforms.autoschedule.gpu.tile_loops import Assignment, Side, Tile, tile_kernel
from tir.transforms.autoschedule.graph import Reduction, Store, is_slow, parts_of
from tir.transforms.autoschedule.layout import is_whole
from tir.transforms.autoschedule.stages import TRUE, Axis, is_true

Totals = Mapping[Var, BufferLoad]

# Above this many bytes, asking for vectors to leave the cache first costs more than it gains.
_MAX_BYTES_READ_ONCE = 256 << 20


class RowKernel:
    def __init__(self, rows: RowTiles) -> None:
        self._rows, self._graph, self._config, self._work = rows, rows.graph, rows.config, rows.work
        self._code, self._down, self._across, self._thread = rows.code, rows.down, rows.across, ops.as_expr(0)
        self._slots = Side(Var("slot"), rows.across.threads, rows.across.threads)  # Of a row's partial results.
        self._element_stores = [each for each in rows.graph.stores if rows.columns[0].var in set(each.axes)]
        self._resident = resident_blocks(rows.config, rows.shape, gpu_of(rows.work.target))
        self._rounds = max(rows.graph.phases.values())

    def write(self, rule: str, split: Axis | None = None) -> None:
        """With `split`, each block takes a share of its rows, and the graph may use the number of that share."""
        rows, config, graph, (count, busy) = self._rows, self._config, self._graph, self._rows.launch()
        only_reduces = self._rounds == 1 and not self._element_stores
        pointers = [load.place.buffer.data for load in graph.loads.values() if is_whole(graph, load)]
        # A lone block would leave its multiprocessor idle while it waits for its rows, so it is to spare registers.
        resident = self._resident if config.home is Home.SHARED else min(self._resident, MAX_THREADS // config.threads)
        # A few more registers than planned would cost a large block, or one that only reads a long row, a whole wave.
        is_streamed = config.home is Home.MEMORY and not (rows.shape.is_outer or split or self._element_stores)
        is_large = config.threads >= MAX_THREADS // 4 if is_streamed else config.threads > MAX_THREADS // 4
        attrs: dict[str, Attribute] = {
            PLAIN_STORES: not (rows.shape.is_outer or only_reduces),  # Whole ones would pin the order of the code.
            READ_ONCE: self._read_once() if only_reduces else (),
            # This mostly combines partial results, and is over so soon that the gap before it counts.
            STARTS_EARLY: only_reduces and not any(each in self._work.arguments for each in pointers),
            MIN_BLOCKS: is_large and resident > 1 and resident,
            CLUSTER: config.cluster > 1 and config.cluster,
            tiles.BUSY_THREADS: busy,
            OWN_BARRIERS: rows.has_own_barriers,
        }
        grid = [count, split.extent] if split else [count * config.cluster]
        with tile_kernel(rule, grid, config.threads, self._work, attrs) as (block, *shares, self._thread):
            rows.rank, rows.splits = (shares[0], split.extent) if split else (block % config.cluster, long(1))
            if config.cluster > 1:
                self._start_cluster()
            with rows.placed(block // config.cluster) as tile:
                self._passes(tile.moved({split.var: long(rows.rank)} if split else {}))

    def write_with_column_totals(self, rule: str, across: list[Reduction], saves: list[Store], share: Axis) -> None:
        """Each block of `share` goes through many rows, and also reduces `across` them, for `saves` to store."""
        rows, code, blocks = self._rows, self._code, share.extent
        with tile_kernel(rule, [blocks], self._config.threads, self._work, {MIN_BLOCKS: self._resident}) as (block, _):
            outside = rows.along_rows(rows.unplaced()).moved({share.var: long(block)})
            totals = self._totals(outside, across, self._across, is_cleared=True)
            with code.loop("round", ceil_div(rows.launch()[0] - long(block), at_least_one(blocks))) as iteration:
                own = code.let("own", iteration * blocks + long(block))
                tile = outside.spanning(self._down, rows.rows, own)
                self._passes(tile, across, totals, lambda: self._prefetch(outside, own + blocks))
            outside.held |= totals
            outside.compute([self._across], stores=saves)

    def _read_once(self) -> tuple[Var, ...]:
        """The arguments that the kernel streams through. Keeping them would push more useful data out of L2."""
        rows, loads = self._rows, self._graph.loads.values()
        size = (self._work.sizes.value(rows.count * rows.length) or 0) * rows.shape.element_bytes
        pointers = [load.place.buffer.data for load in loads]
        regular = [load.place.buffer.data for load in loads if len(load.strides) == len(self._graph.axes)]
        once = (each for each in regular if each in self._work.arguments and pointers.count(each) == 1)
        return () if rows.shape.lanes > 1 and size > _MAX_BYTES_READ_ONCE else tuple(once)

    def _prefetch(self, tile: Tile, number: Expr) -> None:
        """So few blocks fit on a multiprocessor that the memory would be idle while they reduce their rows."""
        rows, graph, code, (j, size, threads, lanes) = self._rows, self._graph, self._code, self._across
        loads = [load for var, load in graph.loads.items() if load in rows.main and not graph.inputs[var]]
        with code.when(ops.logical_and(lanes > 1, (number + 1) * self._down.size <= rows.count)):
            ahead = tile.spanning(self._down, rows.rows, number)
            with (
                tile.loops([self._down, Side(j, size // lanes, threads)]),
                code.nested(lambda body: substitute(body, {j: j * lanes})),
                code.when(tile.mask([self._across])),
            ):
                for place in ahead.values([each.place for each in loads if is_true(each.condition)]):
                    assert isinstance(place, BufferLoad)
                    code.emit(ops.execute(ptx.PREFETCH_L2, AddressOf(place.buffer, place.indices)))

    # Passes.

    def _passes(
        self, tile: Tile, across: Sequence[Reduction] = (), column_totals: Totals | None = None,
        after_first_loads: Callable[[], None] | None = None,
    ) -> None:  # fmt: skip
        rows, graph, stores = self._rows, self._graph, self._element_stores
        pending, last = [each for each in graph.reductions if each not in across], parts_of(*stores, *across)
        backwards = False  # Going back over a long row meets first what is still in the cache.

        def chunks(now: Sequence[Expr], later: Sequence[Expr]) -> Iterator[Tile]:
            for sides in ((), (self._down,)) if rows.is_chunked else ():
                tile.hold_along(sides, now)
            return rows.chunks(tile, now, later, backwards)

        for phase in sorted({graph.phases[each.results[0]] for each in pending}):
            now = [each for each in pending if graph.phases[each.results[0]] == phase]
            pending, backwards = [each for each in pending if each not in now], backwards and not now[0].is_ordered
            operands, later = [each for own in now for each in own.operands], [*parts_of(*pending), *last]
            totals = self._totals(tile, now, self._down, is_cleared=rows.is_chunked)
            for part in chunks(operands, later):
                part.fetch(operands, rows.main if self._config.has_parts else None)
                if after_first_loads and phase == 1:
                    after_first_loads()
                self._reduce(part, now, totals, [] if rows.is_chunked else _worth_keeping(part, operands, later))
            if self._config.cluster > 1:
                totals = self._across_cluster(tile, now, totals, phase)
            tile.held |= self._across_parts(tile, now, totals) if self._config.has_parts else totals
            backwards = not backwards
        for part in chunks(last, ()) if last else ():
            # What the rows have in common comes from a cache, and spares registers if it is read where it is used.
            part.fetch(last, rows.main)
            self._reduce_terms(part, across, column_totals or {}, self._down, stores=stores)
        with self._code.when(ops.equal(rows.rank, 0) if self._config.cluster > 1 else TRUE):
            firsts = tile.moved({}, ops.equal(rows.part, 0))
            firsts.compute([self._down], stores=[each for each in graph.stores if each not in stores])

    def _totals(self, tile: Tile, reductions: Sequence[Reduction], side: Side, is_cleared: bool) -> Totals:
        totals = {var: tile.fragment(var, [side]) for each in reductions for var in each.results}
        starts = map(Assignment, totals.values(), [start for each in reductions for start in each.starts])
        if reductions[0].is_ordered:
            tile.compute([side], list(starts))
        elif is_cleared:  # A row that is masked still takes part in the reduction.
            replace(tile, masks=[]).compute([side], list(starts))
        return totals

    def _reduce(self, tile: Tile, reductions: Sequence[Reduction], totals: Totals, kept: Sequence[Var]) -> None:
        if reductions[0].is_ordered:
            tile.hold_along((self._across,), [each for own in reductions for each in own.operands])
            with tile.loops([self._down]), self._own_columns(tile, ops.as_expr(0)):
                for each in reductions:
                    places = [totals[var] for var in each.results]
                    self._code.emit(tiles.update(each.reducer, places, tile.values(each.operands)))
            return
        self._reduce_terms(tile, [each for each in reductions if not each.summary], totals, self._across, kept)
        for each in (each for each in reductions if each.summary):
            self._emit_reduce([each], self._summaries(tile, each), totals, self._slots, clear=False)

    def _reduce_terms(
        self, tile: Tile, reductions: Sequence[Reduction], totals: Totals, along: Side, kept: Sequence[Var] = (),
        stores: Sequence[Store] = (),
    ) -> None:  # fmt: skip
        """The loop that computes the terms also holds the values `kept`, and makes the `stores`."""
        values = [pair for each in reductions for pair in zip(_terms(each), each.reducer.identities, strict=True)]
        terms = [Assignment(tile.fragment(identity, tile.sides, "terms"), term, identity) for term, identity in values]
        held = {var: tile.fragment(var, tile.sides) for var in kept}
        tile.compute(tile.sides, [*(Assignment(place, var) for var, place in held.items()), *terms], stores)
        tile.held |= held
        if reductions:
            is_only_tile = along is self._across and not self._rows.is_chunked
            self._emit_reduce(reductions, [each.place for each in terms], totals, along, clear=is_only_tile)

    def _emit_reduce(
        self, reductions: Sequence[Reduction], terms: Sequence[BufferLoad], totals: Totals, along: Side, clear: bool
    ) -> None:
        places = terms, [totals[var] for each in reductions for var in each.results]
        sources, results = (tuple(indexing.whole(each.buffer) for each in own) for own in places)
        axis = next(at for at, index in enumerate(terms[0].indices) if index is along.var)
        self._code.emit(tiles.Reduce.by(_merger(reductions), sources, results, (axis,), clear))

    @contextlib.contextmanager
    def _own_columns(self, tile: Tile, slot: Expr) -> Iterator[None]:
        """In order, those of the vectors whose partial result is in `slot`."""
        code, mask = self._code, tile.mask(tile.sides)
        j, size, threads, lanes = next(side for side in tile.sides if side is not self._down)
        are_whole = self._config.is_peeled or self._work.sizes.is_sure(self._rows.length % lanes == 0)
        with code.unrolled("vector", size // threads // lanes) as vector:
            first = (vector * threads + slot) * lanes
            outer, inner = (substitute(mask, {j: first}), TRUE) if are_whole else (TRUE, mask)
            with (
                code.when(outer),
                code.unrolled("lane", lanes) as lane,
                code.nested(lambda body: substitute(body, {j: first + lane})),
                code.when(inner),
            ):
                yield

    def _summaries(self, tile: Tile, reduction: Reduction) -> list[BufferLoad]:
        """Each slot condenses its share of the tile, in two passes over it."""
        summary, (x,), code, sides = reduction.summary, reduction.operands, self._code, self._rows.sides(self._slots)
        assert summary is not None
        tile.hold(tile.graph.values_in([x]), tile.sides)
        (value,), results = tile.values([x]), [tile.fragment(var, sides) for var in reduction.results]
        (reducer, operands), zero = summary.first(value), ops.const(0, x.dtype)
        with tile.loops(sides):
            *firsts, total = (BufferLoad(code.buffer("own", each.dtype, ()), ()) for each in (*reducer.identities, x))
            code.store_each([*firsts, total], [*reducer.identities, zero])
            with self._own_columns(tile, self._slots.var):
                code.emit(tiles.update(reducer, firsts, operands))
            centre = code.let("centre", summary.centre([*firsts]))
            with self._own_columns(tile, self._slots.var):
                code.store(total, total + summary.term(value, [*firsts], centre))
            code.store_each(results, summary.operands([*firsts], centre, total))
        return results

    # The totals of whole rows, from those of their parts.

    def _start_cluster(self) -> None:
        code = self._code
        self._barriers = code.buffer("arrived", UINT64, [self._rounds], "shared.dyn")
        with code.when(ops.equal(self._thread, 0)), code.unrolled("round", self._rounds) as at:
            code.emit(ops.execute(ptx.MBARRIER_INIT, AddressOf(self._barriers, (at,)), 1))
        code.emit(ops.execute(ptx.CLUSTER_SYNC))  # A block may be stored to only once it has started.

    def _across_cluster(self, tile: Tile, reductions: Sequence[Reduction], partials: Totals, phase: int) -> Totals:
        """Each block sends its partial results to all, and combines them in the same order as the others do."""
        code, size, barrier = self._code, self._config.cluster, AddressOf(self._barriers, (ops.as_expr(phase - 1),))
        inboxes = [code.buffer(f"{var.name}_parts", var.dtype, [size], "shared.dyn") for var in partials]
        own = [code.let("partial", each.replace(indices=(ops.as_expr(0),))) for each in partials.values()]
        with code.when(ops.equal(self._thread, 0)):
            code.emit(ops.execute(ptx.MBARRIER_EXPECT, barrier, size * sum(each.dtype.bytes for each in own)))
        with code.when(self._thread < size):
            for inbox, each in zip(inboxes, own, strict=True):
                code.emit(ops.execute(ptx.STORE_IN, AddressOf(inbox, (self._rows.rank,)), self._thread, each, barrier))
        code.emit(ops.execute(ptx.MBARRIER_WAIT, barrier, 0))
        totals = self._totals(tile, reductions, self._down, is_cleared=True)
        with tile.loops([self._down]), code.unrolled("rank", size) as rank:
            received = [BufferLoad(each, (rank,)) for each in inboxes]
            code.emit(tiles.update(_merger(reductions), [*totals.values()], received))
        return totals

    def _across_parts(self, tile: Tile, reductions: Sequence[Reduction], partials: Totals) -> Totals:
        rows, code, down, slots, reducer = self._rows, self._code, self._down, self._slots, _merger(reductions)
        inboxes = [code.buffer(f"{var.name}_parts", var.dtype, [down.size], "shared.dyn") for var in partials]
        with tile.loops([down]):
            code.store_each([BufferLoad(each, (down.var,)) for each in inboxes], [*partials.values()])
        sums = [tile.fragment(var, rows.sides(slots)) for var in partials]
        totals = self._totals(tile, reductions, down, is_cleared=False)
        # Without a later pass, only the first part needs the total.
        is_wanted = ops.logical_and(tile.mask([down]), rows.shape.passes > 1 or ops.equal(rows.part, 0))
        turns = (rows.parts - slots.var + slots.size - 1) // slots.size
        with tile.loops(rows.sides(slots)):
            code.store_each(sums, reducer.identities)
            with code.when(is_wanted), code.rolled("turn", turns) as turn:
                other = down.var + (turn * slots.size + slots.var - rows.part) * rows.stride
                code.emit(tiles.update(reducer, sums, [BufferLoad(each, (other,)) for each in inboxes]))
        self._emit_reduce(reductions, sums, totals, slots, clear=True)
        return totals


def _merger(reductions: Sequence[Reduction]) -> Reducer:
    """One reducer for the partial results of them all."""
    reducers = [with_fresh_symbols(merger(each.reducer)) for each in reductions]
    fields = ("left", "right", "results", "identities")
    return Reducer(*(tuple(part for each in reducers for part in getattr(each, field)) for field in fields))


def _terms(reduction: Reduction) -> Sequence[Expr]:
    """An element as a partial result. One that a selection would pass over, such as a NaN, is then the identity."""
    reducer = reduction.reducer
    if not is_selection(reducer) or structural_equal(merger(reducer), reducer):
        return reduction.operands
    return tiles.applied(reducer, [*reducer.identities, *reduction.operands])


def _worth_keeping(tile: Tile, now: Sequence[Expr], later: Sequence[Expr]) -> list[Var]:
    """The values of this pass that a later one uses, unless they follow cheaply from one load, which is narrower."""
    graph, whole = tile.graph, tuple(tile.sides)
    computed = {var for var in graph.needed(now, tile.held) if var not in graph.loads and tile.sides_of(var) == whole}
    users = graph.needed(later, computed | tile.held.keys())
    used = [*graph.values_in(later), *(var for user in users for var in graph.inputs[user])]

    def is_cheap(var: Var) -> bool:
        values = [each for each in graph.needed([var]) if tile.sides_of(each) == whole]
        is_costly = any(is_slow(graph.definitions[each]) for each in values if each in computed)
        return not is_costly and sum(each in graph.loads for each in values) <= 1

    return [var for var in dict.fromkeys(used) if var in computed and not is_cheap(var)]
