"""The kernel for short rows that are not whole sectors. A block copies its rows through shared memory, in vectors.

There, each thread of a warp takes a row of its own, so no lane is idle whatever the length, and none has to shuffle.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tir.ir import INT32, INT64, Buffer, BufferLoad, Expr, ThreadAxis, Var, ops
from tir.ir.function import OWN_BARRIERS, READ_ONCE
from tir.transforms.autoschedule.accumulate import side_by_side, update
from tir.transforms.autoschedule.code import ceil_div, long, safe_delinearize
from tir.transforms.autoschedule.gpu.block_copy import BlockCopy, Stretch
from tir.transforms.autoschedule.gpu.row_passes import RowPasses
from tir.transforms.autoschedule.gpu.row_shapes import Plan
from tir.transforms.autoschedule.gpu.staging import Staging
from tir.transforms.autoschedule.graph import Graph, Load, Reduction
from tir.transforms.autoschedule.layout import ONE, Access
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.tile import ROWS, Source, ThreadLayout, Tile
from tir.transforms.autoschedule.workspace import Workspace


class StagedKernel(RowPasses):
    def __init__(self, graph: Graph, staging: Staging, plan: Plan, work: Workspace) -> None:
        super().__init__(graph, graph.axes[:-1], graph.axes[-1:], plan, work)
        self._staging = staging
        self._runs = ops.cast(INT32, self._length // plan.lanes)

    def write(self, rule: str) -> None:
        code, plan, height, homes = self._code, self._plan, long(self._plan.rows_per_block), self._staging.homes
        with (
            # No analysis sees that a thread keeps to its own elements, and so it would put barriers in the loops.
            code.kernel(rule, {OWN_BARRIERS: True, READ_ONCE: self._read_once()}),
            code.threads("block", ThreadAxis.BLOCK_X, ceil_div(self._count, height)) as block,
            code.threads("group", ThreadAxis.THREAD_X, plan.groups) as self._group,
            code.threads("rank", ThreadAxis.THREAD_Y, plan.threads) as self._rank,
        ):
            first_row = code.let("first_row", long(block) * height)
            rows = code.let("rows", ops.minimum(self._count - first_row, height))
            start, size = code.let("start", first_row * self._length), code.let("size", rows * self._length)
            buffers = {
                each: code.buffer(f"{each.place.buffer.name}_rows", each.place.dtype, [height * self._length], "shared")
                for each in dict.fromkeys(homes.values())
            }
            shared = {each: buffers[home] for each, home in homes.items()}
            pairs = {
                each: (Stretch(each.place.buffer, base + start), Stretch(shared[each], long(0)))
                for each, base in self._staging.starts.items()
            }
            self._copy([pair for each, pair in pairs.items() if isinstance(each, Load)], size)
            code.barrier()
            self._take_rows(self._graph_in(shared, first_row), rows)
            if results := [
                (inside, outside) for each, (outside, inside) in pairs.items() if not isinstance(each, Load)
            ]:
                code.barrier()
                self._copy(results, size)

    def _copy(self, pairs: Sequence[tuple[Stretch, Stretch]], size: Expr) -> None:
        plan, lanes = self._plan, self._staging.lanes
        copy = BlockCopy(pairs, size, lanes, self._work)
        thread = self._code.let("thread", self._rank * plan.groups + self._group)
        copy.write(thread, -(-plan.row_items * plan.items * plan.lanes // lanes))

    def _graph_in(self, shared: Mapping[Access, Buffer], first_row: Expr) -> Graph:
        """The work of one block, on its copy of the rows."""
        row, (column,) = Axis(Var("row", INT64), long(self._plan.rows_per_block)), self._columns

        def moved(access: Access) -> Access:
            if access not in shared:
                return access
            place = BufferLoad(shared[access], (row.var * self._length + column.var,))
            return replace(access, place=place, strides={column.var: ONE})

        indices = safe_delinearize(first_row + row.var, [axis.extent for axis in self._rows])
        named = {axis.var: index for axis, index in zip(self._rows, indices, strict=True)}
        return self._graph.with_accesses(moved).with_axes((row, column), named)

    def _take_rows(self, graph: Graph, rows: Expr) -> None:
        code, plan, step = self._code, self._plan, ops.as_expr(self._plan.groups)

        def take(limit: Expr | None, first: Expr, step: Expr, items: int) -> None:
            across = self._whole_share()
            down = ThreadLayout.within(code, limit, graph.axes[:1], first, step, items)
            self._passes(Tile(graph, code, (down, across)))

        if plan.row_items <= 2 or plan.threads != 1:
            take(rows, self._group, step, plan.row_items)
            return
        # Rows so short would cost less than their guards, which only the last block needs.
        with code.when(rows == plan.rows_per_block):
            take(None, self._group, step, plan.row_items)
        with code.when(rows != plan.rows_per_block), code.rolled("part", ops.as_expr(plan.row_items)) as part:
            take(rows, self._group + part * step, step, 1)

    def _whole_share(self) -> ThreadLayout:
        plan, sizes = self._plan, self._work.sizes
        limit = None if sizes.is_sure(self._length == plan.span) else self._length
        first = self._rank * (plan.items * plan.lanes)
        walk = ThreadLayout.within(self._code, limit, self._columns, first, plan.lanes, plan.items, plan.lanes)
        of_last_thread = self._runs - (plan.threads - 1) * plan.items
        return replace(walk, sure_items=sum(sizes.is_sure(of_last_thread > item) for item in range(plan.items)))

    def _parts(self, tile: Tile, exprs: Sequence[Expr], backwards: bool = False) -> Iterator[Tile]:
        yield tile

    def _across_threads(self, tile: Tile, reductions: Sequence[Reduction], totals: dict[Var, Source]) -> None:
        code, plan, threads = self._code, self._plan, ops.as_expr(self._plan.threads)
        if ops.constant_value(threads) == 1:
            return
        results = [var for each in reductions for var in each.results]
        shape = (threads, plan.row_items, plan.groups)
        partials = [code.buffer("partials", var.dtype, shape, "shared") for var in results]

        def each_row(rank: Expr) -> Iterator[tuple[list[Expr], list[Expr]]]:
            """This thread's totals, and the places for those of the thread `rank`."""
            with tile.positions((ROWS,), is_guarded=False) as steps:
                places: list[Expr] = [BufferLoad(each, (rank, steps[ROWS].item, self._group)) for each in partials]
                yield [totals[var](steps) for var in results], places

        with code.when(threads > 1):
            for own, places in each_row(self._rank):
                code.store_each(places, own)
            code.barrier()
            for own, places in each_row(ops.as_expr(0)):
                code.store_each(own, places)
            with code.loop("other", threads - 1) as other:
                for own, places in each_row(other + 1):
                    update(code, side_by_side(reductions), own, places)
