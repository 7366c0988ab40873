"""Which of a reduction's elements a block's tile covers, and where they are between the passes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tir.arith.algebra import linearize
from tir.ir import INT32, BufferLoad, Expr, Select, Var, ops, substitute
from tir.ir.target import gpu_of
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long
from tir.transforms.autoschedule.gpu.machine import MIN_THREADS, VECTOR_BYTES
from tir.transforms.autoschedule.gpu.row_configs import Home, RowConfig, RowShape
from tir.transforms.autoschedule.gpu.tile_loops import Assignment, Side, Tile, unflattened
from tir.transforms.autoschedule.graph import Graph, Load, Store
from tir.transforms.autoschedule.layout import Access, accesses_of, dense_start, dense_starts, is_whole, widest
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace


class RowTiles:
    """One tile holds the block's share of its rows, in registers. The subclasses are the other ways."""

    is_chunked = has_own_barriers = False

    def __init__(
        self, graph: Graph, rows: Sequence[Axis], columns: Sequence[Axis], shape: RowShape, config: RowConfig,
        work: Workspace,
    ) -> None:  # fmt: skip
        self.graph, self.rows, self.columns, self.shape, self.config = graph, rows, columns, shape, config
        self.work, self.code, self.count, self.length = work, work.code, work.count(rows), work.count(columns)
        (block_m, block_n), lanes = shape.tile(config), (shape.lanes, 1) if shape.is_outer else (1, shape.lanes)
        self.down = Side(Var("i"), block_m, config.row_groups, lanes[0])
        self.across = Side(Var("j"), block_n, config.threads_per_row, lanes[1])
        self.main = widest(graph, accesses_of(graph), work)
        self.rank, self.splits = ops.as_expr(0), long(1)  # The block's place among those that share a row.
        # Where a row takes several of the tile's: how many, how far apart, and which of them `i` is.
        self.parts, self.stride, self.part = ops.as_expr(1), ops.as_expr(1), ops.as_expr(0)

    def launch(self) -> tuple[Expr, Expr | None]:
        """The tiles that it takes to cover the rows, and a block's busy threads, unless all are. This is host code."""
        return ceil_div(self.count, self.down.size), None

    def sides(self, along: Side) -> tuple[Side, Side]:
        return (along, self.down) if self.shape.is_outer else (self.down, along)

    def unplaced(self) -> Tile:
        """Until a side spans its axes, their indices only tell which side that is."""
        pairs, unit = ((self.rows, self.down), (self.columns, self.across)), None if self.rows else self.down
        indices = {axis.var: long(side.var) for axes, side in pairs for axis in axes}
        return Tile(self.graph, self.work, self.sides(self.across), indices, unit=unit)

    def along_rows(self, tile: Tile) -> Tile:
        return tile.spanning(self.across, self.columns, self.rank, self.across.size * self.config.cluster)

    @contextlib.contextmanager
    def placed(self, number: Expr) -> Iterator[Tile]:
        tile = self.unplaced().spanning(self.down, self.rows, number)
        yield tile if self.is_chunked else self.along_rows(tile)

    def chunks(self, tile: Tile, now: Sequence[Expr], later: Sequence[Expr], backwards: bool) -> Iterator[Tile]:
        """The tiles of the pass that computes `now`, with the code of each in its place."""
        yield tile


class _InShared(RowTiles):
    is_chunked = True

    def chunks(self, tile: Tile, now: Sequence[Expr], later: Sequence[Expr], backwards: bool) -> Iterator[Tile]:
        graph, code, across, count = self.graph, self.code, self.across, self.config.chunks
        again, side = set(graph.needed(later, tile.held)), across._replace(size=across.size * count)
        loads = {var: graph.loads[var] for var in graph.needed(now, tile.held) if graph.loads.get(var) in self.main}
        kept = [var for var in loads if var in again and loads[var] not in tile.places and not graph.inputs[var]]
        total = side.size * self.config.cluster
        whole = replace(tile, sides=(self.down, side)).spanning(side, self.columns, self.rank, total)
        whole.hold(kept, whole.sides)
        for var in kept:
            row = code.buffer(f"{var.name}_row", var.dtype, (1, side.size), "shared.dyn")
            tile.places[loads[var]] = BufferLoad(row, (self.down.var, side.var))
        whole.compute(whole.sides, [Assignment(tile.places[loads[var]], var) for var in kept])
        with code.rolled("chunk", ops.as_expr(count)) as chunk:
            part = tile.spanning(across, self.columns, self.rank * count + chunk, total)
            indices = self.down.var, chunk * across.size + across.var
            yield replace(part, places={load: place.replace(indices=indices) for load, place in tile.places.items()})


class _Streamed(RowTiles):
    is_chunked = True

    def chunks(self, tile: Tile, now: Sequence[Expr], later: Sequence[Expr], backwards: bool) -> Iterator[Tile]:
        total = ceil_div(self.length, self.parts * self.across.size)
        count = ceil_div(total - long(self.rank), at_least_one(self.splits))
        with self.code.rolled("chunk", count) as iteration:  # Unrolled, it would take registers from other blocks.
            yield self._chunk(tile, (count - 1 - iteration if backwards else iteration) * self.splits + long(self.rank))

    def _chunk(self, tile: Tile, number: Expr) -> Tile:
        return tile.spanning(self.across, self.columns, number)


class _Peeled(_Streamed):
    """The block's one row is streamed in aligned vectors. Then a thread takes each element of its head and its tail."""

    def chunks(self, tile: Tile, now: Sequence[Expr], later: Sequence[Expr], backwards: bool) -> Iterator[Tile]:
        let, (j, _, threads, lanes) = self.code.let, self.across
        row = linearize([tile.indices[axis.var] for axis in self.rows], [axis.extent for axis in self.rows])
        start = let("start", substitute(row, {self.down.var: ops.as_expr(0)}) * self.length)
        self._first = let("first", ceil_div(start, lanes))  # Counted in vectors, which shows that they are aligned.
        self._head = let("head", self._first * lanes - start)
        self._vectors = let("vectors", (start + self.length) // lanes - self._first)
        yield from super().chunks(tile, now, later, backwards)
        column = long(j) + Select(long(j) < self._head, long(0), self._vectors * lanes)
        ends = replace(tile, sides=(self.down, Side(j, threads, threads)))
        with self.code.when(ops.equal(self.rank, 0)):
            yield ends.moved({self.columns[0].var: column}, long(j) < self.length - self._vectors * lanes)

    def _chunk(self, tile: Tile, number: Expr) -> Tile:
        j, size, _, lanes = self.across
        before = number * (size // lanes)
        remaining = self.code.let("remaining", ops.cast(INT32, ops.minimum(self._vectors - before, long(size))))
        tile = tile.moved({self.columns[0].var: self._head + before * lanes + long(j)}, j < remaining * lanes)
        for each, start in dense_starts(self.graph, self.work).items():
            tile.places[each] = each.place.copy(indices=(start + (self._first + before) * lanes + long(j),))
        return tile


class _Staged(RowTiles):
    """The block's rows follow each other in memory, and so can be copied in vectors whatever their length."""

    @contextlib.contextmanager
    def placed(self, number: Expr) -> Iterator[Tile]:
        with self._staging(number, self.down.size) as staged, super().placed(number) as tile:
            tile.places |= staged(self.down.var, self.across.var)
            yield tile

    @contextlib.contextmanager
    def _staging(self, number: Expr, height: Expr | int) -> Iterator[Callable[[Expr, Expr], dict[Access, BufferLoad]]]:
        """Copy the block's `height` rows in and out. It gives the places of the accesses at a row and a column."""
        graph, length, first = self.graph, ops.cast(INT32, self.length), long(number) * long(height)
        accesses = [each for each in accesses_of(graph) if is_whole(graph, each)]
        size = self.down.size * self.across.size * self.config.chunks
        lanes = VECTOR_BYTES // max(each.place.dtype.bytes for each in accesses)
        side = Side(Var("k"), size + -size % lanes, self.config.threads, lanes)
        used = self.code.let("used", ops.cast(INT32, ops.minimum(self.count - first, long(height))) * length)
        shared = {
            each: self.code.buffer(f"{each.place.buffer.name}_rows", each.place.dtype, [side.size], "shared.dyn")
            for each in accesses
        }

        def copy(kind: type[Access]) -> None:
            """The tail has a loop of its own. A branch for it at each vector would make a thread wait for each load."""
            tail, whole = Side(Var("k"), lanes, lanes), used // lanes * lanes
            for own, at, end in ((side, side.var, whole), (tail, whole + tail.var, used)):
                pairs = []
                for each in (each for each in accesses if isinstance(each, kind)):
                    index = first * self.length + dense_start(graph, each, self.work) + long(at)
                    pair = each.place.copy(indices=(index,)), BufferLoad(shared[each], (at,))
                    pairs.append(pair if kind is Load else pair[::-1])
                Tile(graph, self.work, [own], masks=[at < end]).copy(pairs)

        copy(Load)
        yield lambda i, j: {each: BufferLoad(buffer, (i * length + j,)) for each, buffer in shared.items()}
        copy(Store)


class _StagedAndStreamed(_Staged, _Streamed):
    """Short rows of a symbolic length. A block stages as many as fit, and loops over them and over their columns."""

    has_own_barriers = True  # No proof shows that rows of such a length are disjoint, so each chunk would get one.

    def launch(self) -> tuple[Expr, Expr | None]:
        room, blocks = self.across.size * self.config.chunks, 4 * gpu_of(self.work.target).multiprocessors
        wanted = ops.minimum(room // at_least_one(self.length), self.count // (blocks * self.down.size))
        self._rounds = self.code.let("rounds", _within(wanted, room))
        return ceil_div(self.count, self._rounds * self.down.size), None

    @contextlib.contextmanager
    def placed(self, number: Expr) -> Iterator[Tile]:
        down, rounds = self.down, self._rounds
        with self._staging(number, long(rounds) * down.size) as staged:
            self.code.barrier()
            with self.code.rolled("round", rounds) as at:
                tile = self.unplaced().spanning(down, self.rows, long(number) * long(rounds) + long(at))
                tile.places |= staged(at * down.size + down.var, ops.cast(INT32, self.columns[0].var))
                yield tile
            self.code.barrier()


class _InParts(RowTiles):
    """A row of a symbolic length takes as many of the tile's rows, and so of its threads, as it needs."""

    def launch(self) -> tuple[Expr, Expr | None]:
        let, (_, size, threads, lanes) = self.code.let, self.across
        self.parts = let("parts", _within(ceil_div(self.length, size), self.down.size))
        self._height = let("height", at_least_one(MIN_THREADS // threads // self.parts))
        items = ops.cast(INT32, ceil_div(self.length, threads * lanes))
        self._least, self._shorter = let("least", items // self.parts), let("shorter", self.parts - items % self.parts)
        return ceil_div(self.count, self._height), self._height * self.parts * threads

    @contextlib.contextmanager
    def placed(self, number: Expr) -> Iterator[Tile]:
        i, (j, size, threads, lanes), height = self.down.var, self.across, long(self._height)
        self.part, step, first = i % self.parts, threads * lanes, long(number) * height
        used = self.code.let("used", ops.cast(INT32, ops.minimum(self.count - first, height)) * self.parts)
        # The parts are nearly equal, and so the first half of each needs no mask.
        start, end = (each * self._least + ops.maximum(each - self._shorter, 0) for each in (self.part, self.part + 1))
        count = ops.maximum(ops.minimum(end * step, ops.cast(INT32, self.length)) - start * step, 0)
        sure = size // step // 2 * step * self.work.sizes.is_sure(self.length > size // 2)
        tile = self.unplaced().moved(unflattened(self.rows, first, i // self.parts, 1), i < used)
        mask = ops.logical_or(j < sure, j < ops.minimum(count, size))
        start %= self.down.size * size // step  # It is less already, but this shows that no address wraps round.
        yield tile.moved(unflattened(self.columns, start * threads, j, lanes), mask)


class _StreamedInParts(_Streamed):
    """A symbolic few rows that lie across memory are side by side in the tile, as many times as they fit."""

    def launch(self) -> tuple[Expr, Expr | None]:
        self.stride = self.code.let("rows", _within(self.count, self.down.size))
        self.parts = self.code.let("parts", at_least_one(self.down.size // self.stride))
        return ops.minimum(self.count, long(1)), None

    @contextlib.contextmanager
    def placed(self, number: Expr) -> Iterator[Tile]:
        i, lanes = self.down.var, self.down.lanes
        vectors = at_least_one(self.stride // lanes)
        self.part, used = i // lanes // vectors, self.code.let("used", vectors * self.parts * lanes)
        yield self.unplaced().moved(unflattened(self.rows, i // lanes % vectors, i % lanes, lanes), i < used)

    def _chunk(self, tile: Tile, number: Expr) -> Tile:
        let, j, size = self.code.let, self.across.var, long(self.parts * self.across.size)
        first, offset = let("first", number * size), j * self.parts + self.part
        remaining = let("remaining", ops.cast(INT32, ops.minimum(self.length - first, size)))
        mask = ops.logical_or(j < let("whole", remaining // self.parts), offset < remaining)
        return tile.moved(unflattened(self.columns, first, offset, 1), mask)


def _within(count: Expr, limit: int) -> Expr:
    """A count that is known to be at most `limit`, in a form that shows it."""
    return ops.cast(INT32, at_least_one(ops.minimum(count, long(limit))))


def tiles_for(config: RowConfig) -> type[RowTiles]:
    if config.has_parts:
        return _StreamedInParts if config.home is Home.MEMORY else _InParts
    if config.is_peeled:
        return _Peeled
    if config.home is Home.STAGED and config.chunks > 1:
        return _StagedAndStreamed
    return {Home.STAGED: _Staged, Home.SHARED: _InShared, Home.MEMORY: _Streamed}.get(config.home, RowTiles)
