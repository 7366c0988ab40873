"""Reductions, and the normalisations that go over their rows again: how many kernels, and the config of each."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tir.ir import INT64, Expr, Var, ops
from tir.ir.target import WARP_SIZE, gpu_of
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long, power_of_two_above
from tir.transforms.autoschedule.contraction import is_gemv
from tir.transforms.autoschedule.gpu.cheaper import with_cheaper_exponentials
from tir.transforms.autoschedule.gpu.machine import MAX_THREADS, MIN_THREADS, REGISTER_BYTES, SECTOR_BYTES, VECTOR_BYTES
from tir.transforms.autoschedule.gpu.row_configs import (
    BLOCKS_PER_MULTIPROCESSOR, Home, RowConfig, RowShape, best_configs, in_shared_memory, resident_blocks, row_configs,
    streamed_across,
)  # fmt: skip
from tir.transforms.autoschedule.gpu.row_kernel import RowKernel
from tir.transforms.autoschedule.gpu.row_tiles import tiles_for
from tir.transforms.autoschedule.graph import Graph, is_slow, parts_of
from tir.transforms.autoschedule.layout import (
    Run, accesses_of, dense_lanes, dense_starts, in_memory_order, innermost, joined, reach, vector_lanes, widest,
)  # fmt: skip
from tir.transforms.autoschedule.online import with_online_reductions
from tir.transforms.autoschedule.splitting import cut_after, first_reductions, partials
from tir.transforms.autoschedule.stages import TRUE, Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace

# What an expected length is rounded up to, so that one build serves a range of them.
_LENGTHS = (1, 2, 3, *(quarters << shift for shift in range(18) for quarters in range(4, 8)))
_MANY = 1 << 24  # Stands for a size that may be any larger one.
_SHORT_COLUMN, _TINY_ROW, _MAX_STAGED, _LONG_ROW = 32, 32, 128, 32 * MAX_THREADS
_SLOW_OPERATIONS = 8  # What a function such as exp counts as.


def write_reduction(graph: Graph, work: Workspace) -> list[Graph]:
    """Write the first kernels of a graph that has reductions, and give the graphs of what is left to do."""
    main = widest(graph, graph.loads.values(), work) or widest(graph, graph.stores, work)
    fastest = innermost(graph, main[0], work)
    directions = list({frozenset(each.axes): each for each in graph.reductions}.values())
    leading = next((each for each in directions if fastest in set(each.axes)), directions[0])
    summed = set(leading.axes)
    rows = in_memory_order([axis for axis in graph.axes if axis.var not in summed], main[0], work)
    columns = [axis for axis in graph.axes if axis.var in summed]
    if leading.is_ordered:
        columns = [axis for var in leading.axes for axis in columns if axis.var is var]
    else:
        columns = in_memory_order(columns, main[0], work)
    is_outer = bool(rows) and fastest is not None and fastest not in summed
    graph, (rows, columns) = joined(graph, [rows, columns], work)
    if len(directions) > 1:
        return _write_both_ways(graph, rows, columns, work)
    rules = _Rows(graph, rows, columns, is_outer, work)
    config, splits = (rules.in_order if leading.is_ordered else rules.outer if is_outer else rules.inner)()
    if config.home is Home.MEMORY:
        graph = with_online_reductions(graph)
    if rules.shape.element_bytes <= 2:
        graph = with_cheaper_exponentials(graph)
    rule = "gemv" if is_gemv(graph) else "reduction"
    if splits is None:
        persistent = "outer_persistent" if is_outer else "inner_persistent"
        rules.kernel(graph, config).write(persistent if rules.shape.passes > 1 else rule)
        return []
    # Blocks share each row, and a second kernel combines their results, in an order that is always the same.
    first, rest = cut_after(graph, first_reductions(graph, [axis.var for axis in columns]), work)
    share = Axis(Var("split", INT64), work.code.let("splits", splits))
    stores, combining = partials(first, first.reductions, [share, *rows] if is_outer else [*rows, share], share, work)
    stores = [replace(store, axes=tuple(axis.var for axis in rows)) for store in stores]
    rules.shape = rules.shape._replace(passes=1)
    rules.kernel(first.with_stores(stores), config).write(rule, share)
    _write_combining(combining.with_stores(first.stores), rows, share, splits, is_outer, rule, work)
    return [rest] if rest else []


def _write_combining(
    graph: Graph, rows: Sequence[Axis], share: Axis, count: Expr, is_outer: bool, rule: str, work: Workspace
) -> None:
    """It has little to read, and so it takes threads enough to read all of a row's partial results at once."""
    items, known = 4, work.sizes.value(count)
    threads = min(power_of_two_above(-(-known // items)), MIN_THREADS) if known else 2 * WARP_SIZE
    if graph.reduced_bytes > VECTOR_BYTES:  # The totals of several warps would take shared memory.
        threads = min(threads, WARP_SIZE)
    threads, groups = (threads, max(MIN_THREADS // threads, 8 * is_outer)) if rows else (2 * MIN_THREADS, 1)
    config = RowConfig(Home.MEMORY, threads, items, groups)
    _Rows(graph, rows, [share], is_outer, work).kernel(graph, config).write(rule)


class _Rows:
    """Each method gives a config, and the number of blocks that share a row if there is a second kernel for that."""

    def __init__(
        self, graph: Graph, rows: Sequence[Axis], columns: Sequence[Axis], is_outer: bool, work: Workspace
    ) -> None:
        self._graph, self._work, self._sizes, self._gpu = graph, work, work.sizes, gpu_of(work.target)
        self._rows, self._columns, self._count, self._length = rows, columns, work.count(rows), work.count(columns)
        self._main = main = widest(graph, accesses_of(graph), work)
        along, results = {axis.var for axis in columns}, {var for each in graph.reductions for var in each.results}
        stores = [store for store in graph.stores if len(store.axes) == len(graph.axes)]
        later = parts_of(*stores, *(each for each in graph.reductions if graph.phases[each.results[0]] > 1))
        loads = {var: load for var, load in graph.loads.items() if along & reach(graph, load)}
        first = {var for var in graph.needed(parts_of(*graph.reductions)) if loads.get(var) in main}
        column_bytes = sum(var.dtype.bytes for var in results if graph.axes_of(var) & along)
        passes = max(graph.phases[var] for var in results) + (graph.phase_of(*parts_of(*stores)) > 0)
        values = [each for var, each in graph.definitions.items() if graph.axes_of(var) & along]
        self.shape = RowShape(
            rows=max(count, 1) if (count := ops.constant_value(self._count)) is not None else _MANY,
            length=_MANY,
            lanes=1,
            is_outer=is_outer,
            element_bytes=max(each.place.dtype.bytes for each in main),
            read_bytes=max(sum(var.dtype.bytes for var, load in loads.items() if load in main), 1),
            kept_bytes=sum(var.dtype.bytes for var in graph.needed(later, results) if var in first) * (passes > 1),
            written_bytes=sum(each.place.dtype.bytes for each in stores),
            broadcast_bytes=sum(var.dtype.bytes for var, load in loads.items() if load not in main),
            total_bytes=graph.reduced_bytes - column_bytes,
            column_bytes=column_bytes,
            passes=passes,
            operations=len(results) + sum(_SLOW_OPERATIONS if is_slow(each) else 1 for each in values),
            has_word_totals=all(var.dtype.bits >= 32 for var in results),
        )

    def kernel(self, graph: Graph, config: RowConfig) -> RowKernel:
        return RowKernel(tiles_for(config)(graph, self._rows, self._columns, self.shape, config, self._work))

    def _find_lanes(self, may_be_ragged: bool = False, provided: Expr = TRUE) -> None:
        run = Run(self._main, (self._rows if self.shape.is_outer else self._columns)[-1], may_be_ragged)
        self.shape = self.shape._replace(lanes=vector_lanes(self._graph, [run], VECTOR_BYTES, self._work, provided)[0])

    def _dense_lanes(self, provided: Expr) -> int:
        """Those of vectors that ignore where rows end, if the rows follow each other in memory. Otherwise 1."""
        starts = dense_starts(self._graph, self._work)
        is_dense = starts and all(is_true(each.condition) for each in starts) and len(self._columns) == 1
        return dense_lanes(starts, VECTOR_BYTES, self._work, provided) if is_dense else 1

    def _bound(self, size: Expr, bounds: Sequence[int]) -> int:
        constant = ops.constant_value(size)
        return (self._sizes.round_up(size, bounds, ()) or _MANY) if constant is None else max(constant, 1)

    def _may_be_staged(self) -> bool:
        """Rows of whole sectors would start in the same few banks, and they do well without the copy."""
        shape = self.shape
        suits = ops.all_of([self._length * shape.element_bytes % SECTOR_BYTES != 0, self._length != shape.lanes])
        return shape.length <= _MAX_STAGED and bool(self._rows) and self._dense_lanes(suits) > 1

    def _best(self, configs: list[RowConfig]) -> RowConfig:
        return self._work.choose(best_configs(configs, self.shape, self._gpu))

    def _splits(self, config: RowConfig, blocks: Expr, width: Expr | int = 1) -> Expr:
        chunks = ceil_div(self._length, at_least_one(long(width)) * (2 * self.shape.tile(config)[1]))
        wanted = long(BLOCKS_PER_MULTIPROCESSOR * self._gpu.multiprocessors) // at_least_one(blocks)
        return at_least_one(ops.minimum(wanted, chunks))

    def in_order(self) -> tuple[RowConfig, None]:
        """One thread goes through each row, with many loads in flight since the threads may be few."""
        if not self.shape.is_outer:
            self._find_lanes()
            self.shape = self.shape._replace(length=self._bound(self._length, _LENGTHS))
        staged = row_configs(self.shape, True, self._gpu) if self._may_be_staged() else []
        streamed = RowConfig(Home.MEMORY, 1, 8 * (1 + (self.shape.lanes == 1)), 2 * WARP_SIZE if self._rows else 1)
        return next((each for each in staged if each.home is Home.STAGED and each.threads_per_row == 1), streamed), None

    def inner(self) -> tuple[RowConfig, Expr | None]:
        sizes, count, length, blocks = self._sizes, self._count, self._length, self._gpu.multiprocessors
        is_once, is_known = self.shape.passes == 1, sizes.is_known(length)
        # With very long rows, an uneven spread of blocks over multiprocessors costs more than a second kernel.
        is_uneven = ops.all_of([is_once, count < 4 * blocks, length > 8 * _LONG_ROW])
        are_few = ops.logical_and(count < blocks * (1 + is_once), length > _LONG_ROW // (1 + is_once))
        is_split = ops.logical_or(are_few, is_uneven)
        if not (is_known or is_once):
            # With later passes, a split costs several kernels. So it has no vectors, and takes all long rows without.
            self._find_lanes(provided=ops.logical_not(is_split))
            return self._symbolic() or (self._split() if self.shape.lanes == 1 else self._streamed())
        is_lone = sizes.holds(is_split) and not self._rows and len(self._columns) == 1
        self._find_lanes(may_be_ragged=is_lone)
        # Shorter rows fit in registers, and whole words do as well without vectors.
        is_narrow = is_known and self.shape.lanes * self.shape.element_bytes < REGISTER_BYTES
        if is_narrow and (lanes := self._dense_lanes(length > _LONG_ROW)) > 1:
            self.shape = self.shape._replace(lanes=lanes)
            config, splits = self._split() if sizes.holds(is_split) else self._streamed()
            return config._replace(is_peeled=True), splits
        if sizes.holds(is_split):
            return self._split()
        if not is_known:
            return self._symbolic() or self._streamed()
        self.shape = self.shape._replace(length=self._bound(length, _LENGTHS))
        configs = row_configs(self.shape, self._may_be_staged(), self._gpu)
        return (self._best(configs), None) if configs else self._streamed()

    def _split(self) -> tuple[RowConfig, Expr]:
        config = RowConfig(Home.MEMORY, 2 * MIN_THREADS, self.shape.vectors)
        return config, self._splits(config, self._count)

    def _streamed(self) -> tuple[RowConfig, None]:
        """The last blocks to finish keep the memory busy only if they are large. But two have to fit."""
        shape = self.shape
        is_light = shape.passes == 1 and shape.total_bytes <= VECTOR_BYTES and not shape.broadcast_bytes
        return RowConfig(Home.MEMORY, MAX_THREADS // (2 - is_light), shape.vectors), None

    def _symbolic(self) -> tuple[RowConfig, None] | None:
        """Each config costs a kernel: for tiny rows, short ones, those that it fits its threads to, and long ones."""
        shape = self.shape
        threads, items = (4, min(shape.vectors, 4)) if shape.lanes > 1 else (8, shape.vectors)
        tiny = RowConfig(Home.REGISTERS, 2, 2, MIN_THREADS // 2, row_items=2)
        short = RowConfig(Home.REGISTERS, threads, items, MIN_THREADS // threads)
        in_parts = RowConfig(Home.REGISTERS, 2 * threads, items, MAX_THREADS // 2 // threads, has_parts=True)
        most = min(math.prod(shape.tile(in_parts)), _LONG_ROW // 2)
        options = [(short, shape.tile(short)[1], 1), (in_parts, most, 1)]  # With the blocks that have to be resident.
        if shape.lanes == 1:
            staged = RowConfig(Home.STAGED, 1, _TINY_ROW // 8, MIN_THREADS, chunks=8)
            fits = self._rows and resident_blocks(staged, shape, self._gpu) > 2
            if fits and self._dense_lanes(self._length <= _TINY_ROW) > 1:
                return staged, None
        elif items > 2:
            options.insert(0, (tiny, 3 * shape.lanes, 1))
        if shape.kept_bytes and shape.lanes > 2:
            options.append((in_shared_memory(shape, _LONG_ROW), _LONG_ROW, 3))
        for config, capacity, blocks in options if self._rows else ():
            if resident_blocks(config, shape, self._gpu) >= blocks and self._sizes.holds(self._length <= capacity):
                return config, None
        return None

    def outer(self) -> tuple[RowConfig, Expr | None]:
        sizes, count, length = self._sizes, self._count, self._length
        self._find_lanes()
        shape, config = self.shape, streamed_across(self.shape, WARP_SIZE)
        if sizes.is_known(count) and sizes.is_known(length):
            widths = [each for each in _LENGTHS if each <= 2 * WARP_SIZE * shape.lanes]
            self.shape = shape._replace(rows=self._bound(count, widths), length=self._bound(length, [_SHORT_COLUMN]))
            config = self._best(row_configs(self.shape, False, self._gpu) or [RowConfig(Home.MEMORY, 1, 1, WARP_SIZE)])
        elif sizes.holds(length <= _SHORT_COLUMN):
            return config._replace(threads_per_row=1, items=max(config.items // 2, 1), row_groups=MIN_THREADS), None
        else:
            narrow = RowConfig(Home.MEMORY, 1, shape.vectors, 2 * MIN_THREADS, has_parts=True)
            size, fits = shape.tile(narrow)[0], resident_blocks(config, shape, self._gpu)
            if fits and sizes.holds(count <= min(size, MAX_THREADS // 2)):
                return narrow, self._splits(narrow, long(1), size // at_least_one(count))
            config = config if fits else config._replace(threads_per_row=1)
        block_m, block_n = self.shape.tile(config)
        are_few = ops.logical_and(ceil_div(count, block_m) < 2 * self._gpu.multiprocessors, length > 4 * block_n)
        is_split = config.home is Home.MEMORY and sizes.holds(are_few)
        return config, self._splits(config, ceil_div(count, block_m)) if is_split else None

    def both_ways(self) -> RowConfig | None:
        self.shape = self.shape._replace(length=self._bound(self._length, _LENGTHS))
        if self.shape.length > _LONG_ROW:
            return None
        self._find_lanes()
        return self._best(configs) if (configs := row_configs(self.shape, False, self._gpu)) else None


def _write_both_ways(graph: Graph, rows: list[Axis], columns: list[Axis], work: Workspace) -> list[Graph]:
    """Reductions along the rows and across them, as in the gradient of a layer norm, with one read of the inputs."""
    along, gpu, rule = {axis.var for axis in columns}, gpu_of(work.target), "inner_outer_persistent"
    across = [each for each in graph.reductions if set(each.axes) != along]
    column_stores = [store for store in graph.stores if set(store.axes) == along]
    other_stores = [store for store in graph.stores if store not in column_stores]
    before, rules = graph.needed(parts_of(*other_stores, *across)), _Rows(graph, rows, columns, False, work)
    if not {var for each in across for var in each.results}.isdisjoint(before) or not (config := rules.both_ways()):
        first, rest = cut_after(graph, first_reductions(graph, graph.reductions[0].axes), work)
        return [first, rest] if rest else [first]
    resident = long(resident_blocks(config, rules.shape, gpu) * gpu.multiprocessors)
    blocks = at_least_one(ops.minimum(ceil_div(work.count(rows), rules.shape.tile(config)[0]), resident))
    share = Axis(Var("team", INT64), work.code.let("blocks", blocks))
    saves, combining = partials(graph, across, [share, *columns], share, work)
    kernel = rules.kernel(Graph(graph.axes, graph.definitions, tuple(other_stores)), config)
    kernel.write_with_column_totals(rule, across, saves, share)
    _write_combining(combining.with_stores(column_stores), columns, share, blocks, True, rule, work)
    return []
