"""Reductions along rows that are gone over again, as in a softmax, as a tile program that reads each row once.

There is a pass for each round of reductions, and a last one for the stores. The blocks of a cluster may share a row,
and then exchange their partial results through distributed shared memory.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tir.ir import (
    INT32, Add, AddressOf, Buffer, BufferLoad, Call, Expr, Let, Max, Min, Mul, Select, Stmt, ThreadAxis, Var,
    indexing, ops, ptx, rewrite, seq, tiles,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.function import CLUSTER, MIN_BLOCKS
from tir.ir.tiles import FRAGMENT, Fill, Reduce, assign
from tir.transforms.autoschedule.code import ceil_div
from tir.transforms.autoschedule.gpu.persistent_configs import RowConfig
from tir.transforms.autoschedule.gpu.tile_values import Span, TileValues
from tir.transforms.autoschedule.graph import Definition, Graph, Reduction, calls_function, is_slow, parts_of
from tir.transforms.autoschedule.layout import accesses_of, widest
from tir.transforms.autoschedule.stages import Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace


def tile_reduction(reduction: Reduction) -> str | None:
    """The op of a `T.reduce` that does the same."""
    result, *others = reduction.reducer.results
    if others or reduction.summary or result.dtype.bits < 32:
        return None
    match result:
        case Add() | Mul():
            return "sum" if isinstance(result, Add) else "prod"
        case Max() | Min() if result.dtype.is_integer:
            return result.symbol
        case Call(_, op) if op.name in tiles.REDUCTIONS:
            return op.name
    return None


def _with_calls_shared(graph: Graph) -> Graph:
    """A function that is spelt twice, as the exponential of a softmax often is, becomes one value that can be kept."""
    numbers, names, definitions = ValueNumbering(), dict[int, Var](), dict[Var, Definition]()

    def named(call: Call) -> Expr:
        if not (call.is_movable and calls_function(call)):
            return call
        if (number := numbers(call)) not in names:
            names[number] = Var(call.op.name, call.dtype)
            definitions[names[number]] = call
        return names[number]

    def shared(expr: Expr) -> Expr:
        return expr if expr.contains(Let) else rewrite(expr, {Call: named})

    for var, each in graph.definitions.items():
        if isinstance(each, Reduction):
            each = replace(each, operands=tuple(map(shared, each.operands)))
        definitions[var] = shared(each) if isinstance(each, Expr) else each
    return replace(graph, definitions=definitions)


def write_persistent(
    graph: Graph, rows: Sequence[Axis], columns: Sequence[Axis], config: RowConfig, work: Workspace
) -> None:
    graph, code, count = _with_calls_shared(graph), work.code, work.count(rows)
    work.sizes.is_known_to_hold(count < INT32.highest // 2)  # If so, the tiles have 32-bit coordinates.
    values = TileValues(graph, (count, work.count(columns)), (), work)
    attrs = {tiles.TILE_KERNEL: True, MIN_BLOCKS: config.resident, CLUSTER: config.cluster * (config.cluster > 1)}
    with (
        code.kernel("inner_persistent", attrs),
        code.threads("block", ThreadAxis.BLOCK_X, ceil_div(count, config.block_m) * config.cluster) as block,
        code.threads("thread", ThreadAxis.THREAD_X, config.threads) as thread,
    ):
        if config.cluster > 1:
            code.emit(ops.execute(ptx.CLUSTER_SYNC))  # A block may be stored to only once it has started.
        own = values.span(rows, block // config.cluster, config.block_m)
        _Passes(graph, values, own, columns, block % config.cluster, thread, config, work).write()


class _Passes:
    def __init__(
        self, graph: Graph, values: TileValues, rows: Span, columns: Sequence[Axis], rank: Expr, thread: Expr,
        config: RowConfig, work: Workspace,
    ) -> None:  # fmt: skip
        self._graph, self._values, self._rows, self._columns = graph, values, rows, columns
        self._rank, self._thread, self._config, self._code = rank, thread, config, work.code
        self._main = widest(graph, accesses_of(graph), work)
        # What has been computed: a fragment for a value of a row, and a tile of the block's part for any other.
        self._held: dict[Var, Buffer] = {}

    def write(self) -> None:
        graph = self._graph
        along = [each for each in graph.stores if self._columns[0].var in set(each.axes)]
        pending = graph.reductions
        while pending:
            phase = min(graph.phases[each.results[0]] for each in pending)
            now = [each for each in pending if graph.phases[each.results[0]] == phase]
            pending = [each for each in pending if each not in now]
            self._keep([each.operands[0] for each in now], parts_of(*pending, *along))
            self._reduce(now)
        self._hold_row_values(parts_of(*along))
        for columns, first in self._chunks() if along else ():
            self._each_element(columns, first, lambda _, point, is_inside: self._values.stored(along, point, is_inside))
        if across := [each for each in graph.stores if each not in along]:
            with self._code.when(ops.equal(self._rank, 0)):
                self._each_row(lambda i, point: self._values.stored(across, point, self._rows.contains(i)))

    # Loops.

    def _each_row(self, body: Callable[[Expr, dict[Var, Expr]], Stmt]) -> None:
        def row(i: Expr) -> Stmt:
            held = {var: BufferLoad(each, (i,)) for var, each in self._held.items() if len(each.shape) == 1}
            return body(i, self._rows.point(i) | held)

        self._code.emit(tiles.loop_nest([self._rows.size], row))

    def _chunks(self) -> Iterator[tuple[Span, Expr]]:
        """The columns of each, and where it starts in the block's part of the rows."""
        config = self._config
        with self._code.rolled("chunk", ops.as_expr(config.chunks)) as chunk:
            number, count = self._rank * config.chunks + chunk, config.chunks * config.cluster
            yield self._values.span(self._columns, number, config.block_n, count), chunk * config.block_n

    def _each_element(
        self, columns: Span, first: Expr, body: Callable[[tuple[Expr, Expr], dict[Var, Expr], Expr], Stmt]
    ) -> None:
        def element(i: Expr, j: Expr) -> Stmt:
            held = {var: BufferLoad(each, (i, first + j)[: len(each.shape)]) for var, each in self._held.items()}
            is_inside = ops.logical_and(self._rows.contains(i), columns.contains(j))
            return body((i, j), self._rows.point(i) | columns.point(j) | held, is_inside)

        self._code.emit(tiles.loop_nest((self._rows.size, columns.size), element))

    # What stays on chip.

    def _is_along_row(self, var: Var) -> bool:
        return any(axis.var in self._graph.axes_of(var) for axis in self._columns)

    def _guarded(self, value: Expr, point: dict[Var, Expr], is_inside: Expr) -> Expr:
        result = self._values.at(value, point)
        return (
            result
            if self._values.is_total(value, known=point)
            else ops.if_then_else(is_inside, result, ops.const(0, value.dtype))
        )

    def _hold_row_values(self, exprs: Sequence[Expr]) -> None:
        """What is the same along a row, such as a reciprocal, is computed once."""
        graph = self._graph
        varying = [var for var in graph.needed(exprs, self._held) if self._is_along_row(var)]
        used = [*graph.values_in(exprs), *(each for var in varying for each in graph.inputs[var])]
        for var in dict.fromkeys(var for var in used if var not in self._held and not self._is_along_row(var)):
            self._hold_row_value(var)

    def _hold_row_value(self, var: Var) -> None:
        fragment = self._code.buffer(var.name, var.dtype, [self._rows.size], FRAGMENT)
        self._each_row(
            lambda i, point: assign(BufferLoad(fragment, (i,)), self._guarded(var, point, self._rows.contains(i)))
        )
        self._held[var] = fragment

    def _keep(self, now: Sequence[Expr], later: Sequence[Expr]) -> None:
        """Hold the large loads of this pass that a later one needs, and in registers its costly values too."""
        graph, config = self._graph, self._config
        self._hold_row_values(now)
        own = [var for var in graph.needed(now, self._held) if self._is_along_row(var)]
        costly = [var for var in own if is_slow(graph.definitions[var]) and config.chunks == 1]
        again = set(graph.needed(later, {*self._held, *costly}))
        again.update(graph.values_in(later), *(graph.inputs[var] for var in again))
        kept = [var for var in own if var in again and (var in costly or graph.loads.get(var) in self._main)]
        whole = self._values.span(self._columns, self._rank, config.block_n * config.chunks, config.cluster)
        for var in kept:
            self._hold_tile(var, whole)

    def _hold_tile(self, var: Var, columns: Span) -> None:
        scope = FRAGMENT if self._config.chunks == 1 else "shared.dyn"
        tile = self._code.buffer(var.name, var.dtype, (self._rows.size, columns.size), scope)
        self._each_element(
            columns,
            ops.as_expr(0),
            lambda at, point, is_inside: assign(BufferLoad(tile, at), self._guarded(var, point, is_inside)),
        )
        self._held[var] = tile

    # Reductions.

    def _reduce(self, reductions: Sequence[Reduction]) -> None:
        code, config = self._code, self._config
        names, results = [tile_reduction(each) or "" for each in reductions], [each.results[0] for each in reductions]
        partials = [code.buffer("terms", var.dtype, (config.block_m, config.block_n), FRAGMENT) for var in results]
        for name, each in zip(names, partials, strict=True) if config.chunks > 1 else ():
            code.emit(Fill(indexing.whole(each), tiles.identity(name, each.dtype)))

        def add(at: tuple[Expr, Expr], point: dict[Var, Expr], is_inside: Expr) -> Iterator[Stmt]:
            for name, reduction, each in zip(names, reductions, partials, strict=True):
                value, own = self._values.at(reduction.operands[0], point), BufferLoad(each, at)
                # A value that is computed everywhere can be reused by a later pass that spells it again.
                masked = Select if self._values.is_total(*reduction.operands, known=point) else ops.if_then_else
                term = value if is_true(is_inside) else masked(is_inside, value, tiles.identity(name, each.dtype))
                yield assign(own, tiles.combine(name, own, term) if config.chunks > 1 else term)

        for columns, first in self._chunks():
            self._each_element(columns, first, lambda *where: seq(add(*where)))
        totals = [code.buffer(var.name, var.dtype, [config.block_m], FRAGMENT) for var in results]
        for name, each, total in zip(names, partials, totals, strict=True):
            code.emit(Reduce(indexing.whole(each), indexing.whole(total), name, (1,)))
        if config.cluster > 1:
            self._across_cluster(names, totals)
        self._held |= dict(zip(results, totals, strict=True))

    def _across_cluster(self, names: Sequence[str], totals: Sequence[Buffer]) -> None:
        """Each block sends its partial results to all, and combines them in the same order as the others do."""
        code, size, zero = self._code, self._config.cluster, ops.const(0, INT32)
        inboxes = [code.buffer(f"{each.name}_of_blocks", each.dtype, [size], "shared.dyn") for each in totals]
        partials = [code.let("partial", BufferLoad(each, (zero,))) for each in totals]
        with code.when(self._thread < size):
            for inbox, partial in zip(inboxes, partials, strict=True):
                code.emit(ops.execute(ptx.STORE_IN, AddressOf(inbox, (self._rank,)), self._thread, partial))
        code.emit(ops.execute(ptx.CLUSTER_SYNC))
        for name, inbox, total in zip(names, inboxes, totals, strict=True):
            received: list[Expr] = [BufferLoad(inbox, (ops.as_expr(rank),)) for rank in range(size)]
            code.store(BufferLoad(total, (zero,)), functools.reduce(functools.partial(tiles.combine, name), received))
