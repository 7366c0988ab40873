"""A matrix product for sm_90a: one warpgroup copies tiles with TMA, and the others multiply them with wgmma.

The blocks are persistent, so the copies for a block's next tile are under way while it stores the last. The blocks of
a cluster take neighbouring tiles, and each fetches for all of them a share of the operand that they have in common.
"""
# mypy: ignore-errors

import math
from collections.abc import Callable
from typing import NamedTuple

from tir.ir import Expr
from tir.kernels.clusters import Cluster
from tir.kernels.products import Operand, Results, digits, place_in_bands, rolled, traded, transposed, warp_number
from tir.script import T

SIDE = 64  # In shared memory a tile is lines of this many elements, which are what the swizzle permutes.
_WARPGROUP = 128
_STRIP = 32  # The most columns that the epilogue gets at once.
_MOST_STAGES = 12
_SHARED_BYTES = 224 * 1024


class Tiling(NamedTuple):
    rows: int = 128  # 64, 128 or 256. Up to two warpgroups multiply, each in layers of 64 rows.
    columns: int = 256  # A multiple of 16.
    cluster: tuple[int, int] = (2, 1)  # Its blocks down and across.
    late_columns: int = 0  # The results of the last so many wait in registers, and are stored during the next tile.
    # For an operand along k, a bound on its rows that is below the tile's. TMA is slow to fill in the zeros past them.
    short_sides: tuple[int | None, int | None] = (None, None)
    run: int = 4  # The neighbouring results that a thread stores together, 4 or 8. It takes shuffles to get 8.
    # The kernel computes the transpose, so that m is cut as finely as columns are. The fields above describe that,
    # except that its runs are always of 4.
    is_swapped: bool = False
    is_row_by_row: bool = False  # The order of the tiles, which otherwise go down the columns of a band.

    @property
    def stages(self) -> int:
        return min(_SHARED_BYTES // ((self.rows + self.columns) * SIDE * 2), _MOST_STAGES)

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns of a cluster's tiles together."""
        return self.rows * self.cluster[0], self.columns * self.cluster[1]

    @property
    def shares(self) -> tuple[int, int]:
        """The rows of each operand that one block copies: a multiple of 8, or of 64 if the operand is not along k."""
        a_rows, b_rows = self.short_sides
        return (a_rows or self.rows) // self.cluster[1], (b_rows or self.columns) // self.cluster[0]


def _tensor_map(operand: Operand, k: Expr, batch: list[Expr], rows: int) -> Expr:
    own = [(size, stride) for size, stride in zip(batch, operand.batch_strides, strict=True) if stride is not None]
    shape, box = ([operand.rows, k], [rows, SIDE]) if operand.is_along_k else ([k, operand.rows], [SIDE, SIDE])
    strides = [*(stride for _, stride in own), operand.stride]
    return T.tensor_map(operand.first, [*(size for size, _ in own), *shape], strides, [1] * len(own) + box, swizzle=128)


def _coordinates(operand: Operand, batch: list[Expr], row: Expr, depth: Expr) -> list[Expr]:
    own = [index for index, stride in zip(batch, operand.batch_strides, strict=True) if stride is not None]
    return [*own, row, depth] if operand.is_along_k else [*own, depth, row]


class _Works(NamedTuple):
    """The pieces of work of one cluster, as a range."""

    first: Expr
    end: Expr
    stride: Expr


class _Start(NamedTuple):
    at: Expr
    repeated: Expr  # How many of the tile's first rows belong to the tile before.


def _start(operand: Operand, index: Expr, side: int, unit: int) -> _Start:
    """A tile that would hang over the edge moves back by whole units, since TMA is slow to fill in zeros.

    A unit is what a warp stores at once, so that it is either all new or all repeated.
    """
    furthest = T.Cast("int32", T.ceildiv(T.max(operand.rows - side, 0), unit) * unit)
    at = T.min(index * side, furthest)
    return _Start(at, index * side - at)


def _descriptor(Tile, operand: Operand, stage: Expr, row: Expr, depth: Expr) -> Expr:
    first = Tile[stage, row, depth] if operand.is_along_k else Tile[stage, row + depth, 0]
    return T.wgmma_descriptor(first, leading=SIDE * 128, stride=8 * 128, transpose=not operand.is_along_k)


def hopper_matmul(tiling: Tiling) -> Callable[..., None]:
    """A macro `(problem, epilogue, attrs)` for host code. No size may be zero, and TMA must take the operands."""
    height, width, (tall, wide), late_columns, *_ = tiling
    stages, consumers, cluster = tiling.stages, min(height // SIDE, 2), Cluster(tall, wide)
    layers = height // (consumers * SIDE)
    a_rows, b_rows = tiling.shares[0] * wide, tiling.shares[1] * tall
    moves_registers = consumers > 1 and layers * (width + late_columns) > 192
    strip = math.gcd(width, late_columns, _STRIP)
    run = tiling.run if strip == 32 else 4
    strips, late_strips = width // strip, late_columns // strip

    def place_of(tile, down, across):
        if tiling.is_row_by_row:
            return tile // across, tile % across
        return place_in_bands(tile, down, across, height * tall)

    @T.macro
    def locate(problem, work):
        """The batch, the part of k, and the row and column of this block's tile, for a cluster's piece of work."""
        down = T.Cast("int32", T.ceildiv(problem.a.rows, height * tall))
        across = T.Cast("int32", T.ceildiv(problem.b.rows, width * wide))
        *batch, split, tile = digits(work, [*problem.batch, problem.splits, down * across])
        top, left = place_of(tile, down, across)
        own_row, own_column = T.meta_var(cluster.own_place())
        row, column = top * tall + own_row, left * wide + own_column
        return batch, split, _start(problem.a, row, height, 16), _start(problem.b, column, width, strip)

    def steps_of(problem, split):
        steps = T.ceildiv(problem.k, SIDE)
        return [T.Cast("int32", steps * T.Cast("int64", end) // problem.splits) for end in (split, split + 1)]

    @T.macro
    def copy(Tile, stage, count, sharers, operand, tensor, at, barrier):
        """This block's `count` rows, for all the `sharers`. `at` is the batch, the row and the depth of the tile."""
        first = T.meta_var(sharers.place * count)
        for box in T.unroll(1 if operand.is_along_k else count // SIDE):
            where = T.meta_var(_coordinates(operand, at[0], at[1] + first + box * SIDE, at[2]))
            T.tma_load(Tile[stage, first + box * SIDE, 0], tensor, where, barrier, sharers.ranks)

    @T.macro
    def clear(Tiles, first, thread):
        """The rows from `first` on, which no copy writes."""
        pieces = T.meta_var(int(Tiles.shape[1]) * 8)
        Words = T.decl_buffer((stages, pieces, 4), "uint32", data=Tiles.data, scope="shared.dyn")
        for stage in range(stages):
            for piece in range(first * 8 + thread, pieces, consumers * _WARPGROUP):
                Words[stage, piece, 0:4] = T.uint32(0)
        T.fence_proxy_async()
        T.named_barrier(1, consumers * _WARPGROUP)

    @T.macro
    def produce(problem, works, maps, A, B, Full, Empty):
        count = T.uint32(0)
        for work in range(*works):
            batch, split, row, column = T.meta_var(locate(problem, work))
            top, left = row.at, column.at
            for step in range(*steps_of(problem, split)):
                stage = T.Cast("int32", count % stages)
                T.mbarrier_wait(Empty[stage], count // stages % 2 ^ 1)
                T.mbarrier_expect(Full[stage], (a_rows + b_rows) * SIDE * 2)
                full, depth = T.meta_var((Full[stage], step * SIDE))
                copy(A, stage, a_rows // wide, cluster.own_row(), problem.a, maps[0], (batch, top, depth), full)
                copy(B, stage, b_rows // tall, cluster.own_column(), problem.b, maps[1], (batch, left, depth), full)
                count += 1
        if cluster.size > 1:  # No block may end while another can still arrive at its barriers.
            for later in range(stages):
                last = count + T.Cast("uint32", later)
                T.mbarrier_wait(Empty[T.Cast("int32", last % stages)], last // stages % 2 ^ 1)

    @T.macro
    def release(Empty, count, lane):
        """Tell each block that writes into a stage that this warp has done with it."""
        if cluster.is_in_line(lane):
            stage = T.Cast("int32", count % stages)
            T.mbarrier_arrive_in(Empty[stage], lane) if cluster.size > 1 else T.mbarrier_arrive(Empty[stage])

    def results_of(sum_at, tile, down, across, thread):
        """A thread's part of its warp's strip, which begins at `down` and `across` in the tile."""
        batch, split, row, column = tile
        if tiling.is_swapped:
            values, top, left = transposed(sum_at, strip, thread)
            return Results(values, batch, split, column.at + (across + top), 8, row.at + (down + left), 16)
        values, left = traded(sum_at, strip, run, thread)
        return Results(
            values, batch, split, row.at + (down + thread % 32 // 4), 8, column.at + (across + left), 4 * run
        )

    @T.macro
    def hand_over(Sums, index, epilogue, tile, skipped, thread):
        """One strip of sums, which begin `skipped` columns into the tile."""
        _, _, row, column = T.meta_var(tile)
        for layer in rolled(layers):
            down, across = layer * (consumers * SIDE) + thread // 32 * 16, skipped + index * strip
            sum_at = T.meta_var(lambda at, layer=layer: Sums[layer, index * (strip // 2) + at])
            results = T.meta_var(results_of(sum_at, tile, down, across, thread))
            if down >= row.repeated and across >= column.repeated:
                epilogue(results)

    @T.macro
    def consume(problem, works, epilogue, A, B, Full, Empty, thread, warp):
        group, lane = warp // 4 if consumers > 1 else 0, thread % 32
        Sums = T.decl_buffer((layers, width // 2), "float32", scope="local")
        Late = T.decl_buffer((layers, max(late_columns // 2, 1)), "float32", scope="local")
        count = T.uint32(0)
        for work in range(*works):
            tile = T.meta_var(locate(problem, work))
            before = T.meta_var(locate(problem, T.max(work - works.stride, 0)) if late_columns else None)
            _, split, _, _ = T.meta_var(tile)
            first, last = steps_of(problem, split)
            has_before, has_next = work >= works.stride, work + works.stride < works.end
            for step in range(first, last):
                stage = T.Cast("int32", count % stages)
                T.mbarrier_wait(Full[stage], count // stages % 2)
                T.wgmma_fence()
                for depth in T.unroll(SIDE // 16):
                    b = T.meta_var(_descriptor(B, problem.b, stage, 0, depth * 16))
                    for layer in T.unroll(layers):
                        a = T.meta_var(_descriptor(A, problem.a, stage, (layer * consumers + group) * SIDE, depth * 16))
                        T.wgmma(Sums[layer, 0], a, b, width, step > first or depth > 0)
                T.wgmma_commit()
                T.wgmma_wait(1)  # The tensor cores go on with this step while the one before is released.
                if step > first:
                    release(Empty, count - 1, lane)
                count += 1
                if late_columns and has_before and step - first < late_strips:
                    for index in rolled(late_strips):
                        if step == T.min(first + index, last - 1):  # One a step, and the rest in the last.
                            hand_over(Late, index, epilogue, before, width - late_columns, thread)
            T.wgmma_wait(0)
            release(Empty, count - 1, lane)
            for index in rolled(strips):
                if index < strips - late_strips or not has_next:
                    hand_over(Sums, index, epilogue, tile, 0, thread)
            for layer in rolled(layers):
                for e in rolled(late_columns // 2):
                    Late[layer, e] = Sums[layer, (width - late_columns) // 2 + e]

    @T.macro
    def launch(problem, epilogue, attrs):
        a_map = _tensor_map(problem.a, problem.k, problem.batch, a_rows // wide)
        b_map = _tensor_map(problem.b, problem.k, problem.batch, b_rows // tall)
        tiles = T.ceildiv(problem.a.rows, height * tall) * T.ceildiv(problem.b.rows, width * wide)
        total = T.Cast("int32", math.prod(problem.batch, start=tiles * problem.splits))
        clusters = T.max(T.min(total, T.multiprocessor_count() // cluster.size), 1)
        with T.device_region(
            attrs={"tir.own_barriers": True, "tir.cluster": cluster.size, "tir.min_blocks_per_sm": 1, **attrs}
        ):
            block = T.launch_thread("blockIdx.x", clusters * cluster.size)
            thread = T.launch_thread("threadIdx.x", (consumers + 1) * _WARPGROUP)
            dtype = T.meta_var(problem.a.first.dtype)
            A = T.decl_buffer((stages, height, SIDE), dtype, scope="shared.dyn", align=1024)
            B = T.decl_buffer((stages, width, SIDE), dtype, scope="shared.dyn", align=1024)
            Full = T.decl_buffer((stages,), "uint64", scope="shared.dyn")
            Empty = T.decl_buffer((stages,), "uint64", scope="shared.dyn")
            if thread < stages:
                T.mbarrier_init(Full[thread], 1)
                T.mbarrier_init(Empty[thread], consumers * 4 * cluster.count_in_line)
            T.cluster_sync() if cluster.size > 1 else T.tvm_storage_sync("shared")
            works = T.meta_var(_Works(block // cluster.size, total, clusters))
            warp = warp_number(thread)
            if warp >= consumers * 4:
                if moves_registers:
                    T.setmaxnreg("dec", 40)
                if warp == consumers * 4 and T.elect():
                    produce(problem, works, (a_map, b_map), A, B, Full, Empty)
            else:
                if moves_registers:
                    T.setmaxnreg("inc", 232)
                if a_rows < height:
                    clear(A, a_rows, thread)
                if b_rows < width:
                    clear(B, b_rows, thread)
                consume(problem, works, epilogue, A, B, Full, Empty, thread, warp)

    if tiling.is_swapped:
        return lambda problem, *rest: launch(problem._replace(a=problem.b, b=problem.a), *rest)
    return launch
