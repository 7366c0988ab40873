"""GEMMs of many groups in one launch, as the experts of a mixture need. Only the GPU knows the groups' sizes."""

from typing import Any, NamedTuple

from tir.arith.algebra import delinearize
from tir.errors import TirError, entry_point
from tir.ir import Buffer, DType, Expr, PrimFunc, Target, Var
from tir.ir.target import DEFAULT_GPU, Gpu
from tir.ir.tiles import rasterize
from tir.runtime.cuda import current_arch
from tir.script import T

_CHUNK = 128  # The groups that one iteration lists.
_RASTER_ROWS = 8  # The rows of tiles in a group of the rasterisation, so that a wave shares its operands in L2.


class _GroupedTiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    threads: int
    stages: int
    occupancy: int  # Blocks on a multiprocessor.


def _tiling(gpu: Gpu, is_along_m: bool) -> _GroupedTiling:
    """Along m, a narrower tile leaves room for a fourth stage."""
    if "wgmma" not in gpu.features:
        return _GroupedTiling(128, 128, 32, 128, 3, 2)
    return _GroupedTiling(128, 192, 64, 256, 4, 1) if is_along_m else _GroupedTiling(128, 256, 64, 256, 3, 1)


def _swapped(x: Any, y: Any, is_swapped: bool) -> tuple[Any, Any]:
    return (y, x) if is_swapped else (x, y)


@T.macro
def _alloc_tiles(dtype: DType, tile: _GroupedTiling, trans_a: bool, trans_b: bool) -> tuple[Buffer, Buffer, Buffer]:
    """The operands, each as its matrix lies in memory, and the accumulator."""
    a = T.alloc_shared(_swapped(tile.block_m, tile.block_k, trans_a), dtype)
    b = T.alloc_shared(_swapped(tile.block_k, tile.block_n, trans_b), dtype)
    acc = T.alloc_fragment((tile.block_m, tile.block_n), "float32")
    return a, b, acc


@T.macro
def _check(Offsets: Buffer, length: Expr) -> None:
    """This is for a kernel before the GEMM's, in which a thread that stopped would leave the others waiting.

    With an `assert`, the call would wait for the GPU, and could not be captured in a CUDA graph.
    """
    for group in T.Parallel(Offsets.shape[0]):
        end = T.check_index(Offsets[group], T.int64(length) + 1, "the range of the offsets")
        start = T.if_then_else(group > 0, Offsets[group - 1], 0)
        T.evaluate(T.check_index(start, T.int64(end) + 1, "the offsets, in order"))


@T.macro
def _bounds(Offsets: Buffer, group: Expr, length: Expr) -> tuple[Expr, Expr]:
    """The group after the last has the rest. The GEMM runs even if the check fails, so they are clamped."""
    start = T.max(T.min(T.if_then_else(group > 0, Offsets[group - 1], 0), length), 0)
    end = T.max(T.min(T.if_then_else(group < Offsets.shape[0], Offsets[group], length), length), start)
    return start, end


def _blocks(tiles: Expr, tile: _GroupedTiling) -> Expr:
    """They are persistent, so that the loads of one tile overlap the epilogue of the last."""
    return T.min(tiles, T.multiprocessor_count() * tile.occupancy)


@T.macro
def _list_rows_of_tiles(Offsets: Buffer, M: Expr, block_m: int) -> tuple[Buffer, Buffer]:
    """For each, its group and its index in that. A block that searched the groups would take longer than its GEMM."""
    groups = Offsets.shape[0] + 1
    max_rows = M // block_m + groups
    Rows, Count = T.decl_buffer((max_rows, 2), "int32"), T.decl_buffer(1, "int32")
    with T.Kernel(1, threads=_CHUNK):
        Ends, listed = T.alloc_shared(_CHUNK, "int32"), T.int32(0)
        for chunk in T.serial(0, groups, step=_CHUNK):
            thread = T.get_thread_binding()
            start, end = _bounds(Offsets, chunk + thread, M)
            count = T.Select(chunk + thread < groups, T.ceildiv(end - start, block_m), 0)
            Ends[thread] = count
            T.cumsum(Ends, Ends)
            first = listed + Ends[thread] - count
            for row in T.serial(T.min(count, max_rows - first)):
                Rows[first + row, 0], Rows[first + row, 1] = chunk + thread, row
            listed = T.min(listed + Ends[_CHUNK - 1], max_rows)
        if T.get_thread_binding() == 0:
            Count[0] = listed
        _check(Offsets, M)
    return Rows, Count


@T.macro
def _along_m(A: Buffer, B: Buffer, Offsets: Buffer, C: Buffer, trans_a: bool, trans_b: bool, gpu: Gpu) -> None:
    """`C[rows of g] = A[rows of g] @ B[g]`. Each group starts a tile of its own, and rows past the last get zeros."""
    (M, N), groups, tile = C.shape, Offsets.shape[0], _tiling(gpu, is_along_m=True)
    K, columns = A.shape[0 if trans_a else 1], T.ceildiv(N, tile.block_n)
    Rows, Count = _list_rows_of_tiles(Offsets, M, tile.block_m)
    blocks = _blocks(Rows.shape[0] * columns, tile)
    with T.Kernel(blocks, threads=tile.threads) as block:
        a, b, acc = _alloc_tiles(A.dtype, tile, trans_a, trans_b)
        for number in T.serial(block, Count[0] * columns, step=blocks):
            row = number // T.max(columns, 1)
            group, earlier = Rows[row, 0], (row - Rows[row, 1]) * columns
            (start, end), expert = _bounds(Offsets, group, M), T.max(T.min(group, groups - 1), 0)
            n, m = rasterize(number - earlier, columns, T.ceildiv(end - start, tile.block_m), _RASTER_ROWS)
            first = start + m * tile.block_m
            T.clear(acc)
            for k in T.Pipelined(T.Select(group < groups, T.ceildiv(K, tile.block_k), 0), num_stages=tile.stages):
                T.copy(A[_swapped(first, k * tile.block_k, trans_a)], a)
                T.copy(B[(expert, *_swapped(k * tile.block_k, n * tile.block_n, trans_b))], b)
                T.gemm(a, b, acc, trans_a, trans_b)
            for i, j in T.Parallel(tile.block_m, tile.block_n):
                if first + i < end:
                    C[first + i, n * tile.block_n + j] = acc[i, j]


@T.macro
def _along_k(A: Buffer, B: Buffer, Offsets: Buffer, C: Buffer, trans_a: bool, trans_b: bool, gpu: Gpu) -> None:
    """`C[g] = A[:, k of g] @ B[k of g]`, which is the gradient of the other's weights."""
    (groups, M, N), tile = C.shape, _tiling(gpu, is_along_m=False)
    K, rows, columns = A.shape[0 if trans_a else 1], T.ceildiv(M, tile.block_m), T.ceildiv(N, tile.block_n)
    with T.Kernel(1):
        _check(Offsets, K)
    tiles = groups * rows * columns
    blocks = _blocks(tiles, tile)
    with T.Kernel(blocks, threads=tile.threads) as block:
        a, b, acc = _alloc_tiles(A.dtype, tile, trans_a, trans_b)
        for wave in T.Pipelined(T.ceildiv(tiles - block, blocks), num_stages=tile.stages):
            group, number = delinearize(block + wave * blocks, [groups, T.max(rows * columns, 1)])
            (m, n), (start, end) = rasterize(number, rows, columns, _RASTER_ROWS), _bounds(Offsets, group, K)
            tail = (end - start) % tile.block_k
            T.clear(acc)
            for k in T.Pipelined((end - start) // tile.block_k, num_stages=tile.stages):
                T.copy(A[_swapped(m * tile.block_m, start + k * tile.block_k, trans_a)], a)
                T.copy(B[_swapped(start + k * tile.block_k, n * tile.block_n, trans_b)], b)
                T.gemm(a, b, acc, trans_a, trans_b)
            if tail > 0:
                T.copy(A[_swapped(m * tile.block_m, end - tail, trans_a)], a)
                T.copy(B[_swapped(end - tail, n * tile.block_n, trans_b)], b)
                # Both sides are masked, since zero times the next group's infinity would be NaN. With one loop for
                # the two, they still share the main loop's stages.
                for k, i in T.Parallel(tile.block_k, tile.block_m):
                    if k >= tail:
                        a[_swapped(i, k, trans_a)] = 0
                        for part in T.unroll(tile.block_n // tile.block_m):
                            b[_swapped(k, part * tile.block_m + i, trans_b)] = 0
                T.gemm(a, b, acc, trans_a, trans_b)
            T.copy(acc, C[group, m * tile.block_m, n * tile.block_n])


@entry_point
def grouped_gemm(
    dtype: str, along: str = "m", *, transpose_a: bool = False, transpose_b: bool = False, target: Any = "cuda"
) -> PrimFunc:
    """A function `(A, B, Offsets, C)` of any sizes. The int32 `Offsets` has the end of each group.

    With `along="m"`, A is (M, K), B is (groups, K, N) and C is (M, N). With "k", B is (K, N) and C is (groups, M, N).
    A transposed operand is passed with its last two axes swapped. The tile sizes are for `target`.
    """
    if along not in ("m", "k"):
        raise TirError(f'the groups lie along "m" or "k", not {along!r}')
    gpu = Target.of(target).resolved(current_arch).gpu or DEFAULT_GPU
    return grouped_function(dtype, along == "m", transpose_a, transpose_b, gpu)


def grouped_function(dtype: str, is_along_m: bool, trans_a: bool, trans_b: bool, gpu: Gpu) -> PrimFunc:
    launch = _along_m if is_along_m else _along_k
    M, N, K, groups = (Var(name, is_size=True) for name in ("M", "N", "K", "groups"))
    a, b = _swapped(M, K, trans_a), _swapped(K, N, trans_b)
    shapes = (a, (groups, *b), (M, N)) if is_along_m else (a, b, (groups, M, N))

    @T.prim_func
    def main(left: T.handle, right: T.handle, offsets: T.handle, out: T.handle) -> None:  # type: ignore[valid-type]
        A, B = T.match_buffer(left, shapes[0], dtype), T.match_buffer(right, shapes[1], dtype)
        Offsets, C = T.match_buffer(offsets, (groups,), "int32"), T.match_buffer(out, shapes[2], dtype)
        if is_along_m or groups > 0:  # TMA stores only to a tensor that is known to have elements.
            launch(A, B, Offsets, C, trans_a, trans_b, gpu)

    return main
