"""A GEMM from packed operands, with a tile of accumulators in registers.

A task is a block of the output. For each slice of the depth it packs a block of B, which stays in the second cache,
and runs one tile of rows of A at a time against all its panels. Operands are computed as they are packed.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from tir.arith.algebra import linearize
from tir.ir import INT64, Buffer, Expr, ForKind, Var, indexing, ops, serial_loop
from tir.runtime.processor import host_processor
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long
from tir.transforms.autoschedule.contraction import Contraction, laid_out, operand_loads
from tir.transforms.autoschedule.cpu.point import Point, element
from tir.transforms.autoschedule.cpu.tasks import TASK_ITERATIONS, IterationRange, clamped, per_task, rolled, tasks
from tir.transforms.autoschedule.graph import Graph, parts_of
from tir.transforms.autoschedule.layout import ONE, innermost
from tir.transforms.autoschedule.stages import Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace

_TILE_ROWS = 6
_NARROWEST_BLOCK, _WIDEST_BLOCK = 64, 256
# B is packed again for each block of rows, so blocks are short only to make enough tasks.
_FEWEST_TILES, _MAX_TILES = 16, 176
_ENOUGH_TASKS = 8
_TERMS_PER_ITERATION = 32  # So many terms take as long as one iteration of a plain loop.
_DEEPEST_SLICE = 1024
_TURNED_DEPTH = 64
_MAX_INTERLEAVE = 8  # Of the stores that LLVM vectorizes together.
_MIN_SIDE = 4

_Reader = Callable[[Expr, Expr], Expr]  # An element of A's tile, by its row and its depth.


def write_matmul(graph: Graph, contraction: Contraction, work: Workspace) -> bool:
    """Say whether the rule applies, and if so write the loops."""
    product = contraction.product
    if product.a.dtype.is_bool:
        return False
    # With few outputs for each operand, packing costs more than it saves. It costs most where it must transpose, and
    # only there is that worth a second version for symbolic sizes.
    sides = [work.count(axes) for axes in (contraction.rows, contraction.columns)]
    if not all(_runs_along(graph, each, contraction.depth, work) for each in (product.a, product.b)):
        sides = [side for side in sides if ops.constant_value(side) is not None]
    if not work.sizes.holds(ops.all_of(side >= _MIN_SIDE for side in sides)):
        return False
    work.rules.append("matmul")
    _Matmul(*laid_out(graph, contraction, work), work).write()
    return True


class _Matmul:
    def __init__(self, graph: Graph, contraction: Contraction, work: Workspace) -> None:
        self._graph, self._contraction, self._work, self._code = graph, contraction, work, work.code
        self._product, processor = contraction.product, host_processor()
        (self._result,) = self._product.reduction.results
        self._m, self._n, self._k = map(work.count, (contraction.rows, contraction.columns, contraction.depth))
        widest = max(self._result.dtype.bytes, self._product.b.dtype.bytes, 4)
        lanes = processor.vector_bytes // widest
        # The accumulators take three quarters of the registers, and leave room for a row of B and an element of A.
        self._panel = _evenly(self._n, lanes * processor.vector_registers // 8, lanes)
        self._height = _evenly(self._m, _TILE_ROWS, 1)
        # A block of B fills half the cache. It is wide rather than deep if A must be packed again for each.
        room = processor.l2_bytes // 2 // widest
        columns = _NARROWEST_BLOCK if self._is_read_in_place(self._product.a) else _WIDEST_BLOCK
        self._slice = _evenly(self._k, max(min(room // columns, _DEEPEST_SLICE), 64), 1)
        panels = max(min(room // self._slice, _WIDEST_BLOCK) // self._panel, 1)
        self._width = _evenly(self._n, panels * self._panel, self._panel)
        self._slices = at_least_one(ceil_div(self._k, self._slice))

    def write(self) -> None:
        code, batch = self._code, self._work.count(self._contraction.batch)
        iterations = self._m * self._n * self._k // _TERMS_PER_ITERATION
        tiles = code.let("tiles", self._tiles_per_block(batch, iterations))
        cuts = [
            (batch, per_task(iterations + self._m * self._n)),
            (self._n, long(self._width)),
            (self._m, tiles * self._height),
        ]
        with tasks(code, cuts) as (matrices, columns, rows):
            b, is_sliced = self._product.b, ops.constant_value(self._slices) != 1
            across = self._width // self._panel
            # The extra line keeps the panels in different sets of the cache.
            lines = -(-self._slice // _TURNED_DEPTH) * _TURNED_DEPTH + 1
            right = code.buffer("B_block", b.dtype, (across, lines * self._panel), "global")
            # Only between slices must the accumulators of all the tiles be kept.
            held = ops.if_then_else(self._slices > 1, tiles * across, long(1)) if is_sliced else long(1)
            totals = code.buffer("totals", self._result.dtype, (held, self._height, self._panel), "global")
            panels = code.let("panels", ceil_div(columns.length, self._panel))
            with matrices.iterations(code, "matrix") as matrix, rolled(code, "slice", self._slices) as number:
                origin = Point(self._graph, code).moved(self._contraction.batch, matrix)
                depth = IterationRange.whole(self._k).piece(code, number, self._slice)
                self._pack_right(origin, right, columns, depth, panels)
                with rows.pieces(code, "tile", self._height) as (tile, own):
                    left = self._left(origin, own, depth)
                    with columns.pieces(code, "panel", self._panel) as (panel, part):
                        slot = code.let("slot", ops.minimum(tile * across + panel, held - 1)) if is_sliced else long(0)
                        with code.when(number == 0):
                            self._start(origin, totals, slot, own, part)
                        self._multiply(left, right, totals, slot, panel, depth.length)
                        with code.when(number == self._slices - 1):
                            self._finish(origin, totals, slot, own, part)

    def _tiles_per_block(self, batch: Expr, iterations: Expr) -> Expr:
        tiles, across = ceil_div(self._m, self._height), at_least_one(ceil_div(self._n, self._width))
        wanted = ops.minimum(
            ceil_div(long(_ENOUGH_TASKS), at_least_one(batch * across)), iterations // TASK_ITERATIONS // across
        )
        blocks = clamped(wanted, ceil_div(tiles, _MAX_TILES), tiles // _FEWEST_TILES)
        return at_least_one(ceil_div(tiles, self._code.let("blocks", at_least_one(blocks))))

    def _left(self, origin: Point, rows: IterationRange, depth: IterationRange) -> _Reader:
        """Past the edge, the last row is taken again. Its accumulators there are never stored."""
        code, a, contraction = self._code, self._product.a, self._contraction

        def in_row(point: Point, row: Expr) -> Point:
            return point.moved(contraction.rows, rows.first + ops.minimum(row, rows.length - 1))

        if self._is_read_in_place(a):
            # LLVM would recompute in the inner loop any address that comes from a division, as those of a task do.
            (load,), starts = operand_loads(self._graph, a, self._work), code.buffer("starts", INT64, [self._height])
            offset = long(indexing.flat_offset(load.place.buffer, load.place.indices))
            with rolled(code, "row", self._height) as row:
                point = in_row(origin, row).moved(contraction.depth, depth.first)
                code.store(element(starts, row), *point.values([offset]))
            flat = self._work.flat_view(load.place.buffer)
            return lambda row, deep: element(flat, element(starts, row) + deep).at(load.place)
        left = code.buffer("A_tile", a.dtype, (self._height, self._slice), "global")
        if _runs_along(self._graph, a, contraction.rows, self._work):
            with rolled(code, "deep", depth.length) as deep:
                line = origin.moved(contraction.depth, depth.first + deep)
                with code.loop("row", long(self._height)) as row:
                    code.store(element(left, row, deep), *in_row(line, row).values([a]))
        else:
            with code.when(depth.length > 0), rolled(code, "row", long(self._height)) as row:
                for point, deep in in_row(origin, row).sweep_flat([a], contraction.depth, depth):
                    code.store(element(left, row, deep), *point.values([a]))
        return lambda row, deep: element(left, row, deep)

    def _is_read_in_place(self, a: Expr) -> bool:
        """Plain rows are as good as packed ones, and the wait for them then overlaps with the arithmetic."""
        depth = self._contraction.depth
        load = self._graph.loads.get(a) if isinstance(a, Var) else None
        if load is None or not is_true(load.condition) or self._graph.values_in(parts_of(load)):
            return False
        offset = self._work.algebra.poly(indexing.flat_offset(load.place.buffer, load.place.indices))
        _, strides, is_linear = self._work.algebra.strides(offset, {depth[0].var})
        return len(depth) == 1 and is_linear and strides.get(depth[0].var) == ONE

    def _pack_right(
        self, origin: Point, right: Buffer, columns: IterationRange, depth: IterationRange, panels: Expr
    ) -> None:
        code, b, contraction = self._code, self._product.b, self._contraction
        if not _runs_along(self._graph, b, contraction.columns, self._work):
            self._pack_transposed(origin, right, columns, depth, panels)
            return
        # By way of this line, a panel need not start where a run of B does.
        staged = code.buffer("B_line", b.dtype, [self._width], "global")
        for lane in self._lanes():
            code.store(element(staged, (panels - 1) * self._panel + lane), ops.const(0, b.dtype))
        with rolled(code, "deep", depth.length) as deep:
            line = origin.moved(contraction.depth, depth.first + deep)
            for point, column in line.sweep_flat([b], contraction.columns, columns):
                code.store(element(staged, column), *point.values([b]))
            with rolled(code, "panel", panels) as panel:
                for lane in self._lanes():
                    value = element(staged, panel * self._panel + lane)
                    code.store(element(right, panel, deep * self._panel + lane), value)

    def _pack_transposed(
        self, origin: Point, right: Buffer, columns: IterationRange, depth: IterationRange, panels: Expr
    ) -> None:
        """B runs along the depth, so it is read in runs into a tile, which is transposed in the first cache.

        Two perfect shuffles do that. LLVM makes vector permutations of them, where a strided loop would be gathers.
        """
        code, b, contraction = self._code, self._product.b, self._contraction
        size, first_ways = self._panel * _TURNED_DEPTH, math.gcd(self._panel, _MAX_INTERLEAVE)
        tile, shuffled = (code.buffer(name, b.dtype, [size], "global") for name in ("B_tile", "B_shuffled"))

        def shuffle(source: Buffer, ways: int) -> Iterator[tuple[Expr, Expr]]:
            with code.loop("group", long(size // ways)) as group:
                for way in range(ways):
                    yield group * ways + way, element(source, group + way * (size // ways))

        with code.when(depth.length < _TURNED_DEPTH), code.loop("position", long(size)) as position:
            code.store(element(tile, position), ops.const(0, b.dtype))
        with rolled(code, "panel", panels) as panel, depth.pieces(code, "run", _TURNED_DEPTH) as (number, run):
            with rolled(code, "lane", self._panel) as lane:
                column = columns.first + ops.minimum(panel * self._panel + lane, columns.length - 1)
                for point, deep in origin.moved(contraction.columns, column).sweep_flat([b], contraction.depth, run):
                    code.store(element(tile, lane * _TURNED_DEPTH + deep), *point.values([b]))
            for position, value in shuffle(tile, first_ways):
                code.store(element(shuffled, position), value)
            for position, value in shuffle(shuffled, self._panel // first_ways):
                code.store(element(right, panel, number * size + position), value)

    def _lanes(self) -> Iterator[Expr]:
        """In vectors whose length is a power of two. LLVM would keep any other accumulator in memory."""
        length = self._panel & -self._panel
        for first in range(0, self._panel, length):
            with self._code.loop("lane", long(length), ForKind.VECTORIZED) as lane:
                yield first + lane

    def _rows(self) -> Iterator[Expr]:
        """The rows of a tile, in a loop that is written out before LLVM decides what lives in registers."""
        header = serial_loop(Var("row", self._m.dtype), long(self._height), kind=ForKind.UNROLLED)
        with self._code.nested(lambda body: header.replace(body=body)):
            yield header.var

    def _registers(self) -> Iterator[tuple[Expr, Expr]]:
        return ((row, lane) for row in self._rows() for lane in self._lanes())

    def _start(self, origin: Point, totals: Buffer, slot: Expr, rows: IterationRange, columns: IterationRange) -> None:
        code, reduction = self._code, self._product.reduction
        for row, lane in self._registers():
            code.store(element(totals, slot, row, lane), reduction.reducer.identities[0])
        if reduction.is_ordered:
            with rolled(code, "row", rows.length) as row:
                line = origin.moved(self._contraction.rows, rows.first + row)
                for point, column in line.sweep_flat(reduction.starts, self._contraction.columns, columns):
                    code.store(element(totals, slot, row, column), *point.values(reduction.starts))

    def _multiply(self, left: _Reader, right: Buffer, totals: Buffer, slot: Expr, panel: Expr, length: Expr) -> None:
        code = self._code
        sums = code.buffer("sums", self._result.dtype, (self._height, self._panel))
        # Where the order is free, each slice is summed by itself, which keeps a long k accurate.
        is_blocked = ops.constant_value(self._slices) != 1 and not self._product.reduction.is_ordered
        (zero,) = self._product.reduction.reducer.identities
        for row, lane in self._registers():
            code.store(element(sums, row, lane), zero if is_blocked else element(totals, slot, row, lane))
        with code.loop("deep", length) as deep:
            for row in self._rows():
                factor = code.let("factor", left(row, deep))
                for lane in self._lanes():
                    term = self._product.term(factor, element(right, panel, deep * self._panel + lane))
                    code.store(element(sums, row, lane), element(sums, row, lane) + term)
        for row, lane in self._registers():
            total, part = element(totals, slot, row, lane), element(sums, row, lane)
            code.store(total, total + part if is_blocked else part)

    def _finish(self, origin: Point, totals: Buffer, slot: Expr, rows: IterationRange, columns: IterationRange) -> None:
        code, axes, stores = self._code, self._contraction.columns, self._graph.stores
        position = linearize([axis.var for axis in axes], [axis.extent for axis in axes])
        with rolled(code, "row", rows.length) as row:
            total = element(totals, slot, row, position - columns.first)
            line = origin.moved(self._contraction.rows, rows.first + row).reading({self._result: total}, axes[-1])
            for point, _ in line.sweep_flat(stores, axes, columns):
                point.store(stores)


def _runs_along(graph: Graph, operand: Expr, axes: Sequence[Axis], work: Workspace) -> bool:
    loads = operand_loads(graph, operand, work)
    return not loads or innermost(graph, loads[0], work) in {axis.var for axis in axes}


def _evenly(length: Expr, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts a length into as few pieces as `most` does, and into more equal ones."""
    known = ops.constant_value(length)
    if not known:
        return most
    pieces = -(-known // most)
    return -(-known // (pieces * unit)) * unit
