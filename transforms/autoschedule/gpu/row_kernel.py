"""The kernel in which neighbouring threads take neighbouring elements, straight from global memory."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir.ir import INT32, AddressOf, AllReduce, BufferLoad, Expr, ThreadAxis, Var, ops
from tir.ir.function import MIN_BLOCKS, PLAIN_STORES, READ_ONCE, STARTS_EARLY
from tir.ir.target import WARP_SIZE
from tir.transforms.autoschedule.accumulate import side_by_side, start_totals
from tir.transforms.autoschedule.code import ceil_div, long
from tir.transforms.autoschedule.gpu.rest import rest_of_row
from tir.transforms.autoschedule.gpu.row_passes import RowPasses
from tir.transforms.autoschedule.gpu.row_shapes import Plan
from tir.transforms.autoschedule.graph import Graph, Reduction, Store, parts_of
from tir.transforms.autoschedule.layout import whole_loads
from tir.transforms.autoschedule.stages import TRUE, Axis
from tir.transforms.autoschedule.tile import COLUMNS, ROWS, Source, ThreadLayout, Tile
from tir.transforms.autoschedule.workspace import Workspace

# A thread has few predicate registers. With more guards, NVRTC starts some loads only after others have arrived.
_MOST_GUARDS = 4


class RowKernel(RowPasses):
    def __init__(
        self, graph: Graph, rows: Sequence[Axis], columns: Sequence[Axis], plan: Plan, work: Workspace
    ) -> None:
        super().__init__(graph.with_named_results() if plan.stores_last else graph, rows, columns, plan, work)
        self._split = ops.as_expr(0)
        # Where the number of warps is symbolic: the items that each has at least, and how many warps have no more.
        self._stretches: tuple[Expr, Expr] | None = None
        if not (isinstance(plan.threads, int) or plan.is_outer or plan.is_within_warp):
            items, warps = ops.cast(INT32, ceil_div(self._length, WARP_SIZE * plan.lanes)), plan.threads // WARP_SIZE
            self._stretches = work.code.let("least", items // warps), work.code.let("shorter", warps - items % warps)

    def write(self, rule: str, split: Axis | None = None) -> None:
        """With `split`, each block takes a share of its rows, and the graph may use the number of that share."""
        code, plan, count, height = self._code, self._plan, self._count, long(self._plan.rows_per_block)
        reads_arguments = any(load.place.buffer.data in self._work.arguments for load in whole_loads(self._graph))
        attrs = {
            # Whole stores pin the order of the code, which was measured to slow a normalisation.
            PLAIN_STORES: not (plan.is_outer or self._only_reduces()),
            READ_ONCE: self._read_once(),
            # A plain reduction of scratch buffers mostly combines partial results, and is over so soon that the gap
            # before it counts. It has no stores between its loads, and so does not miss `restrict`.
            STARTS_EARLY: self._only_reduces() and not reads_arguments,
        }
        with code.kernel(rule, attrs), self._launch(ceil_div(count, height), split) as block:
            fixed = {split.var: long(self._split)} if split else {}
            if plan.row_items == 1 or plan.is_outer or self._work.sizes.is_sure(count % height == 0):
                self._passes(self._tile(long(block), fixed))
                return
            # With a guard on each of a thread's rows, CUDA would repeat for each what they have in common.
            with code.when(long(block) < count // height):
                self._passes(self._tile_from(long(block) * height, plan.row_items, None, fixed))
            with code.when(long(block) >= count // height), code.loop("part", plan.row_items) as part:
                self._passes(self._tile_from(long(block) * height + long(part * plan.groups), 1, count, fixed))

    def write_with_column_totals(
        self, rule: str, reductions: Sequence[Reduction], stores: Sequence[Store], team: Axis, resident: int
    ) -> None:
        """Each `team` goes through many rows, and also reduces its columns over them, for `stores` to save.

        `resident` blocks are to fit on a multiprocessor.
        """
        code, plan = self._code, self._plan
        blocks = team.extent // plan.groups
        with code.kernel(rule, {MIN_BLOCKS: resident, READ_ONCE: self._read_once()}), self._launch(blocks) as block:
            fixed = {team.var: long(block) * plan.groups + long(self._group)}
            outside = self._tile(long(block), fixed)
            totals = start_totals(outside, reductions, (COLUMNS,))
            rounds = ceil_div(self._count, plan.rows_per_block)
            with code.loop("round", (rounds - long(block) + blocks - 1) // ops.maximum(blocks, long(1))) as step:
                own = code.let("own", step * blocks + long(block))

                def prefetch() -> None:
                    """So few teams fit on a multiprocessor that memory would be idle while they reduce their rows."""
                    with code.when(ops.logical_and(plan.lanes > 1, own + blocks < rounds)):
                        self._tile(own + blocks, fixed).prefetch(parts_of(*self._graph.stores, *reductions))

                self._passes(self._tile(own, fixed), reductions, totals, prefetch)
            outside.held |= totals
            outside.compute((), (COLUMNS,), stores=stores)

    @contextlib.contextmanager
    def _launch(self, blocks: Expr, split: Axis | None = None) -> Iterator[Expr]:
        code, plan = self._code, self._plan
        with contextlib.ExitStack() as scopes:
            block = scopes.enter_context(code.threads("block", ThreadAxis.BLOCK_X, blocks))
            if split:
                self._split = scopes.enter_context(code.threads("split", ThreadAxis.BLOCK_Y, split.extent))
            counts = {"rank": plan.threads, "group": plan.groups}
            order = ("group", "rank") if plan.is_outer else ("rank", "group")
            ids = {
                name: scopes.enter_context(code.threads(name, axis, counts[name]))
                for name, axis in zip(order, (ThreadAxis.THREAD_X, ThreadAxis.THREAD_Y), strict=True)
            }
            self._rank, self._group = ids["rank"], ids["group"]
            yield block

    def _tile(self, block: Expr, fixed: dict[Var, Expr]) -> Tile:
        height = long(self._plan.rows_per_block)
        limit = None if self._work.sizes.is_sure(self._count % height == 0) else self._count
        return self._tile_from(block * height, self._plan.row_items, limit, fixed)

    def _tile_from(self, first_row: Expr, row_items: int, limit: Expr | None, fixed: dict[Var, Expr]) -> Tile:
        plan = self._plan
        lanes = plan.lanes if plan.is_outer else 1
        first = first_row + long(self._group) * lanes
        rows = ThreadLayout.within(self._code, limit, self._rows, first, plan.groups * lanes, row_items, lanes)
        columns = ThreadLayout(self._columns, long(0)) if plan.is_streamed else self._column_walk(long(0))
        return Tile(self._graph, self._code, (rows, columns), fixed, ROWS if plan.is_outer else COLUMNS)

    def _column_walk(self, start: Expr, is_whole: bool = False) -> ThreadLayout:
        if self._stretches:
            return self._walk_in_stretch(*self._stretches)
        plan, length, sizes = self._plan, self._length, self._work.sizes
        lanes = 1 if plan.is_outer else plan.lanes
        is_whole = is_whole or sizes.is_sure(length % plan.span == 0 if plan.is_streamed else length == plan.span)
        first, step = start + long(self._rank * lanes), plan.threads * lanes
        walk = ThreadLayout.within(
            self._code, None if is_whole else length, self._columns, first, step, plan.items, lanes
        )
        if is_whole or plan.is_streamed or not isinstance(step, int):
            return walk
        return replace(walk, sure_items=sum(sizes.is_sure(length >= step * (item + 1)) for item in range(plan.items)))

    def _walk_in_stretch(self, least: Expr, shorter: Expr) -> ThreadLayout:
        """With a stretch for each warp, the distances between a thread's items are constants all the same."""
        plan, warp = self._plan, self._rank // WARP_SIZE
        step, half = WARP_SIZE * plan.lanes, plan.items // 2
        start, end = ((each * least + ops.maximum(each - shorter, 0)) * step for each in (warp, warp + 1))
        first, limit = start + self._rank % WARP_SIZE * plan.lanes, ops.minimum(long(end), self._length)
        walk = ThreadLayout.within(self._code, limit, self._columns, first, step, plan.items, plan.lanes)
        # There are no more warps than it takes, and so each has at least half of its items.
        return replace(walk, sure_items=half if self._work.sizes.is_sure(self._length > step * half) else 0)

    def _for_reading(self, tile: Tile) -> Tile:
        """Under a guard on each of a thread's rows, NVRTC works out every address anew and delays some loads."""
        plan = self._plan
        has_barrier = plan.threads != 1  # Without one, the last row's owner might overwrite it while others read it.
        if not (plan.is_outer and plan.is_streamed and plan.row_items > 1 and has_barrier):
            return tile
        return replace(tile, layouts=(tile.layouts[ROWS].clamped(self._count), tile.layouts[COLUMNS]))

    def _parts(self, tile: Tile, exprs: Sequence[Expr], backwards: bool = False) -> Iterator[Tile]:
        code, plan, length, sizes = self._code, self._plan, self._length, self._work.sizes
        if not plan.is_streamed:
            yield tile
            return
        tile.hold(tile.row_values(exprs))
        lanes = plan.lanes if not plan.is_outer and sizes.is_sure(length % plan.lanes == 0) else 1
        is_guard_cheap = isinstance(plan.threads, int) if plan.is_outer else lanes > 1 and plan.items <= _MOST_GUARDS
        has_rest = not is_guard_cheap and not sizes.is_sure(length % plan.span == 0)
        shares = long(1) if plan.splits is None else plan.splits
        chunks = length // plan.span if has_rest else ceil_div(length, plan.span)
        count = (chunks - long(self._split) + shares - 1) // ops.maximum(shares, long(1))

        def part(walk: ThreadLayout) -> Tile:
            return replace(tile, layouts=(tile.layouts[ROWS], walk), held=dict(tile.held))

        # Unrolled, it takes so many registers that fewer blocks fit on a multiprocessor.
        with code.rolled("chunk", count) as step:
            chunk = (count - 1 - step if backwards else step) * shares + long(self._split)
            yield part(self._column_walk(chunk * plan.span, is_whole=has_rest))
        if has_rest:
            with (
                code.when(long(self._split) == shares - 1),
                rest_of_row(code, self._columns, chunks * plan.span, length, self._rank, plan.threads, lanes) as walk,
            ):
                yield part(walk)

    def _across_threads(self, tile: Tile, reductions: Sequence[Reduction], totals: dict[Var, Source]) -> None:
        if ops.constant_value(ops.as_expr(self._plan.threads)) == 1:
            return
        with tile.positions((ROWS,), is_guarded=False) as steps:
            values = tuple(totals[var](steps) for each in reductions for var in each.results)
            places = tuple(AddressOf(each.buffer, each.indices) for each in values if isinstance(each, BufferLoad))
            self._code.emit(AllReduce(side_by_side(reductions), values, TRUE, places, (self._rank,)))
