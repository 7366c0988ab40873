"""The kernel that takes rows through one pass for each round of reductions, and a last one for the stores."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tir.ir import AddressOf, AllReduce, BufferLoad, Call, Division, Expr, ThreadAxis, Var, ops
from tir.runtime.limits import WARP_SIZE
from tir.transforms.autoschedule.accumulate import accumulate, side_by_side, start_totals
from tir.transforms.autoschedule.code import ceil_div, long
from tir.transforms.autoschedule.gpu.rest import rest_of_row
from tir.transforms.autoschedule.gpu.row_plans import Plan
from tir.transforms.autoschedule.graph import Graph, Load, Reduction, Store, parts_of
from tir.transforms.autoschedule.layout import ONE
from tir.transforms.autoschedule.stages import TRUE, Axis
from tir.transforms.autoschedule.tile import BOTH, COLUMNS, ROWS, Source, Tile, Walk
from tir.transforms.autoschedule.workspace import Workspace


class RowKernel:
    def __init__(
        self, graph: Graph, rows: Sequence[Axis], columns: Sequence[Axis], plan: Plan, work: Workspace
    ) -> None:
        # Where a thread has a whole row, each store fills part of a sector, and the rest must follow at once.
        self._stores_last = (
            isinstance(plan.threads, int) and plan.threads == 1 and not (plan.is_streamed or plan.is_outer)
        )
        graph = graph.with_named_results() if self._stores_last else graph
        self._graph, self._rows, self._columns, self._plan, self._work = graph, rows, columns, plan, work
        self._code, self._length = work.code, work.count(columns)
        self._rank = self._group = self._split = ops.as_expr(0)

    def write(self, rule: str, split: Axis | None = None) -> None:
        """With `split`, each block takes a share of its rows, and the graph may use the number of that share."""
        code, plan, count = self._code, self._plan, self._work.count(self._rows)
        with self._launch(rule, ceil_div(count, plan.rows_per_block), split) as block:
            fixed = {split.var: long(self._split)} if split else {}
            if plan.row_items == 1 or plan.is_outer or self._work.sizes.is_sure(count % plan.rows_per_block == 0):
                self._passes(self._tile(long(block), fixed))
                return
            # With a guard on each of a thread's rows, CUDA would repeat for each what they have in common.
            with code.when(long(block) < count // plan.rows_per_block):
                self._passes(self._tile(long(block), fixed, is_whole=True))
            self._plan = plan._replace(row_items=1)  # The last block takes its rows in as many parts.
            with code.when(long(block) >= count // plan.rows_per_block), code.loop("part", plan.row_items) as part:
                self._passes(self._tile(long(block) * plan.row_items + long(part), fixed))

    def write_with_column_totals(
        self, rule: str, reductions: Sequence[Reduction], stores: Sequence[Store], team: Axis, resident: int
    ) -> None:
        """Each `team` goes through many rows, and also reduces its columns over them, for `stores` to save.

        `resident` blocks are to fit on a multiprocessor.
        """
        code, plan = self._code, self._plan
        blocks = team.extent // plan.groups
        with self._launch(rule, blocks, None, resident) as block:
            fixed = {team.var: long(block) * plan.groups + long(self._group)}
            outside = self._tile(long(block), fixed)
            totals = start_totals(outside, reductions, (COLUMNS,))
            rounds = ceil_div(self._work.count(self._rows), plan.rows_per_block)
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
    def _launch(self, rule: str, blocks: Expr, split: Axis | None, resident: int | None = None) -> Iterator[Expr]:
        code, plan = self._code, self._plan
        with contextlib.ExitStack() as scopes:
            # Whole stores pin the order of the code, which was measured to slow a normalisation.
            plain_stores = rule == "inner_persistent"
            scopes.enter_context(code.kernel(rule, resident, self._read_once(), plain_stores))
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

    def _read_once(self) -> list[Var]:
        """The arguments that a plain reduction streams through. Keeping them would push more useful data out of L2.

        With vectors, the hint was measured to cost more than it gains.
        """
        if self._plan.lanes > 1:
            return []
        graph, loads = self._graph, self._graph.loads.values()
        if max(graph.phases.values(), default=0) > 1 or any(
            len(store.axes) == len(graph.axes) for store in graph.stores
        ):
            return []
        pointers = [load.place.buffer.data for load in loads]
        whole = [load.place.buffer.data for load in loads if len(load.strides) == len(graph.axes)]
        return [
            each for each in whole if each in self._work.arguments and sum(each is other for other in pointers) == 1
        ]

    def _tile(self, block: Expr, fixed: dict[Var, Expr], is_whole: bool = False) -> Tile:
        plan, count = self._plan, self._work.count(self._rows)
        lanes = plan.lanes if plan.is_outer else 1
        limit = None if is_whole or self._work.sizes.is_sure(count % plan.rows_per_block == 0) else count
        first = block * plan.rows_per_block + long(self._group) * lanes
        rows = Walk.within(self._code, limit, self._rows, first, plan.groups * lanes, plan.row_items, lanes)
        columns = Walk(self._columns, long(0)) if plan.is_streamed else self._column_walk(long(0))
        return Tile(self._graph, self._code, (rows, columns), fixed, ROWS if plan.is_outer else COLUMNS)

    def _column_walk(self, start: Expr, is_whole: bool = False) -> Walk:
        plan, length, sizes = self._plan, self._length, self._work.sizes
        lanes, rank = 1 if plan.is_outer else plan.lanes, self._rank
        is_whole = is_whole or sizes.is_sure(length % plan.span == 0 if plan.is_streamed else length == plan.span)
        if isinstance(plan.threads, int):
            step, first = plan.threads * lanes, rank * lanes
        else:
            # With a stretch for each warp, the distances between a thread's items are constants all the same.
            step = WARP_SIZE * lanes
            first = rank // WARP_SIZE * (step * plan.items) + rank % WARP_SIZE * lanes
        walk = Walk.within(
            self._code, None if is_whole else length, self._columns, start + long(first), step, plan.items, lanes
        )
        if is_whole or plan.is_streamed or not isinstance(plan.threads, int):
            return walk
        return replace(walk, sure_items=sum(sizes.is_sure(length >= step * (item + 1)) for item in range(plan.items)))

    def _parts(self, tile: Tile, exprs: Sequence[Expr], backwards: bool = False) -> Iterator[Tile]:
        """The tiles that cover this block's share of the rows, with the code of each in its place."""
        code, plan, length, sizes = self._code, self._plan, self._length, self._work.sizes
        if not plan.is_streamed:
            yield tile
            return
        assert isinstance(plan.threads, int)
        tile.hold(tile.row_values(exprs))
        is_guard_cheap = plan.is_outer or (plan.lanes > 1 and sizes.is_sure(length % plan.lanes == 0))
        has_rest = not is_guard_cheap and not sizes.is_sure(length % plan.span == 0)
        shares = long(1) if plan.splits is None else plan.splits
        chunks = length // plan.span if has_rest else ceil_div(length, plan.span)
        count = (chunks - long(self._split) + shares - 1) // ops.maximum(shares, long(1))

        def part(walk: Walk) -> Tile:
            return replace(tile, walks=(tile.walks[ROWS], walk), held=dict(tile.held))

        with code.loop("chunk", count) as step:
            chunk = (count - 1 - step if backwards else step) * shares + long(self._split)
            yield part(self._column_walk(chunk * plan.span, is_whole=has_rest))
        if has_rest:
            with (
                code.when(long(self._split) == shares - 1),
                rest_of_row(code, self._columns, chunks * plan.span, length, self._rank, plan.threads) as walk,
            ):
                yield part(walk)

    def _passes(
        self,
        tile: Tile,
        across: Sequence[Reduction] = (),
        across_totals: dict[Var, Source] | None = None,
        after_first: Callable[[], None] | None = None,
    ) -> None:
        graph = self._graph
        rounds: dict[int, list[Reduction]] = {}
        for reduction in (each for each in graph.reductions if each not in across):
            rounds.setdefault(graph.phases[reduction.results[0]], []).append(reduction)
        passes = [rounds[phase] for phase in sorted(rounds)]
        element_stores = [each for each in graph.stores if self._columns[0].var in set(each.axes)]
        last = parts_of(*element_stores, *across)
        for position, reductions in enumerate(passes):
            operands = [operand for each in reductions for operand in each.operands]
            later = [
                *(operand for others in passes[position + 1 :] for each in others for operand in each.operands),
                *last,
            ]
            totals = start_totals(tile, reductions, (ROWS,))
            saves, reloads = self._shared_copies(tile, operands, later)
            for part in self._parts(tile, operands, backwards=position % 2 == 1 and not reductions[0].is_ordered):
                keep = [] if self._plan.is_streamed else _worth_keeping(part, operands, later)
                accumulate(part, reductions, totals, keep, saves)
            if after_first and position == 0:
                after_first()
            self._across_threads(tile, reductions, totals)
            tile.held |= totals
            if reloads:
                tile.graph = Graph(graph.axes, {**tile.graph.definitions, **reloads}, graph.stores)
        # Going back over a long row meets first what is still in the cache.
        for part in self._parts(tile, last, backwards=len(passes) % 2 == 1) if last else ():
            if self._stores_last:
                part.hold(each.value for each in element_stores if isinstance(each.value, Var))
            accumulate(part, across, across_totals or {}, stores=element_stores)
        with self._code.when(self._rank == 0):
            tile.compute((), (ROWS,), stores=[each for each in graph.stores if each not in element_stores])

    def _shared_copies(
        self, tile: Tile, now: Sequence[Expr], later: Sequence[Expr]
    ) -> tuple[list[Store], dict[Var, Load]]:
        """The stores that keep in shared memory what this pass reads and a later one needs, and the loads of that."""
        saves, reloads = [], {}
        again = set(tile.graph.needed(later, tile.held)) if self._plan.keeps_in_shared else set()
        for var in tile.graph.needed(now, tile.held):
            load = tile.graph.loads.get(var)
            if var in again and load and tile.sides_of(var) == BOTH and load.place.buffer.scope() == "global":
                (column,), strides = self._columns, {self._columns[0].var: ONE}
                place = BufferLoad(
                    self._code.buffer(f"{var.name}_row", var.dtype, [self._length], "shared"), (column.var,)
                )
                saves.append(Store(place, var, (column.var,), strides=strides))
                reloads[var] = Load(place, strides=strides)
        return saves, reloads

    def _across_threads(self, tile: Tile, reductions: Sequence[Reduction], totals: dict[Var, Source]) -> None:
        if ops.constant_value(ops.as_expr(self._plan.threads)) == 1:
            return
        with tile.positions((ROWS,), is_guarded=False) as steps:
            values = tuple(totals[var](steps) for each in reductions for var in each.results)
            places = tuple(AddressOf(each.buffer, each.indices) for each in values if isinstance(each, BufferLoad))
            self._code.emit(AllReduce(side_by_side(reductions), values, TRUE, places, (self._rank,)))


def _worth_keeping(tile: Tile, now: Sequence[Expr], later: Sequence[Expr]) -> list[Var]:
    """The values of this pass that a later one uses, unless they follow cheaply from one load, which is narrower."""
    graph = tile.graph
    computed = {var for var in graph.needed(now, tile.held) if var not in graph.loads and tile.sides_of(var) == BOTH}
    users = graph.needed(later, computed | tile.held.keys())
    used = [*graph.values_in(later), *(var for user in users for var in graph.inputs[user])]

    def is_cheap(var: Var) -> bool:
        steps = [each for each in graph.needed([var]) if tile.sides_of(each) == BOTH]
        exprs = [graph.definitions[each] for each in steps if each in computed]
        is_slow = any(isinstance(each, Expr) and each.contains(Call, Division) for each in exprs)
        return not is_slow and sum(each in graph.loads for each in steps) <= 1

    return [var for var in dict.fromkeys(used) if var in computed and not is_cheap(var)]
