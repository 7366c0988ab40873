"""GEMMs of many groups in one launch, as the experts of a mixture need. Only the GPU knows the groups' sizes."""

from typing import Any, NamedTuple

from tir.errors import TirError, entry_point
from tir.ir import PrimFunc, Target, Var
from tir.ir.target import DEFAULT_GPU, Gpu
from tir.runtime.cuda import current_arch
from tir.script import T


class _Tiling(NamedTuple):
    m: int
    n: int
    k: int
    threads: int
    stages: int = 3


def _tiling(gpu: Gpu) -> _Tiling:
    return _Tiling(128, 256, 64, 256) if "wgmma" in gpu.features else _Tiling(128, 128, 32, 128)


def _swapped(x: Any, y: Any, is_swapped: bool) -> tuple[Any, Any]:
    return (y, x) if is_swapped else (x, y)


@T.macro
def _loaded(Matrix: Any, outer: Any, row: Any, column: Any, shape: Any, is_transposed: bool) -> Any:
    """A shared tile of a matrix, or of its transpose as that lies in memory."""
    tile = T.alloc_shared(_swapped(shape[0], shape[1], is_transposed), Matrix.dtype)
    T.copy(Matrix[(*outer, *_swapped(row, column, is_transposed))], tile)
    return tile


@T.macro
def _end(Offsets: Any, group: Any, start: Any, length: Any) -> Any:
    """Offsets that decrease, or that pass the end, make no access go astray."""
    return T.max(T.min(Offsets[group], length), start)


@T.macro
def _along_m(A: Any, B: Any, Offsets: Any, C: Any, transposes: Any, gpu: Gpu) -> None:
    """`C[rows of g] = A[rows of g] @ B[g]`. Each group starts a tile of its own, and rows past the last get zeros."""
    (M, N), groups, tile = C.shape, Offsets.shape[0], _tiling(gpu)
    K = A.shape[0 if transposes[0] else 1]
    with T.Kernel(T.ceildiv(N, tile.n), T.ceildiv(M, tile.m) + groups, threads=tile.threads) as (n, number):
        acc = T.alloc_fragment((tile.m, tile.n), "float32")
        group, start, end, skipped = T.int32(0), T.int32(0), M, T.int32(0)
        while group < groups:
            end = _end(Offsets, group, start, M)
            count = T.ceildiv(end - start, tile.m)
            if number < skipped + count:
                break
            group, start, end, skipped = group + 1, end, M, skipped + count
        first, stop, expert = start + (number - skipped) * tile.m, end, T.max(T.min(group, groups - 1), 0)
        iterations = T.if_then_else(group < groups, T.ceildiv(K, tile.k), 0)
        T.clear(acc)
        for k in T.Pipelined(iterations, num_stages=tile.stages):
            a = _loaded(A, (), first, k * tile.k, (tile.m, tile.k), transposes[0])
            b = _loaded(B, (expert,), k * tile.k, n * tile.n, (tile.k, tile.n), transposes[1])
            T.gemm(a, b, acc, transposes[0], transposes[1])
        for i, j in T.Parallel(tile.m, tile.n):
            if first + i < stop:
                C[first + i, n * tile.n + j] = acc[i, j]


@T.macro
def _along_k(A: Any, B: Any, Offsets: Any, C: Any, transposes: Any, gpu: Gpu) -> None:
    """`C[g] = A[:, k of g] @ B[k of g]`, which is the gradient of the other's weights."""
    (groups, M, N), tile = C.shape, _tiling(gpu)
    K = A.shape[0 if transposes[0] else 1]
    with T.Kernel(T.ceildiv(N, tile.n), T.ceildiv(M, tile.m), groups, threads=tile.threads) as (n, m, group):
        acc = T.alloc_fragment((tile.m, tile.n), "float32")
        start = T.if_then_else(group > 0, _end(Offsets, group - 1, 0, K), 0)
        length = _end(Offsets, group, start, K) - start
        T.clear(acc)
        for k in T.Pipelined(length // tile.k, num_stages=tile.stages):
            a = _loaded(A, (), m * tile.m, start + k * tile.k, (tile.m, tile.k), transposes[0])
            b = _loaded(B, (), start + k * tile.k, n * tile.n, (tile.k, tile.n), transposes[1])
            T.gemm(a, b, acc, transposes[0], transposes[1])
        # Both sides of the last iteration are masked, since zero times the next group's infinity would be NaN.
        last, rest = start + length // tile.k * tile.k, length % tile.k
        if rest > 0:
            a_rest = _masked(A, m * tile.m, last, rest, tile.m, tile.k, transposes[0])
            b_rest = _masked(B, n * tile.n, last, rest, tile.n, tile.k, not transposes[1])
            T.gemm(a_rest, b_rest, acc, transposes[0], transposes[1])
        T.copy(acc, C[group, m * tile.m, n * tile.n])


@T.macro
def _masked(Matrix: Any, first: Any, k: Any, count: Any, side: int, depth: int, is_k_outer: bool) -> Any:
    tile = T.alloc_shared(_swapped(side, depth, is_k_outer), Matrix.dtype)
    for x, y in T.Parallel(*tile.shape):
        i, j = _swapped(x, y, is_k_outer)
        tile[x, y] = T.if_then_else(j < count, Matrix[_swapped(first + i, k + j, is_k_outer)], 0)
    return tile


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
    return grouped_function(dtype, along == "m", (transpose_a, transpose_b), gpu)


def grouped_function(dtype: str, is_along_m: bool, transposes: tuple[bool, bool], gpu: Gpu) -> PrimFunc:
    launch = _along_m if is_along_m else _along_k
    M, N, K, groups = (Var(name, is_size=True) for name in ("M", "N", "K", "groups"))
    a, b = _swapped(M, K, transposes[0]), _swapped(K, N, transposes[1])
    shapes = (a, (groups, *b), (M, N)) if is_along_m else (a, b, (groups, M, N))

    @T.prim_func
    def main(left: T.handle, right: T.handle, offsets: T.handle, out: T.handle) -> None:  # type: ignore[valid-type]
        A, B = T.match_buffer(left, shapes[0], dtype), T.match_buffer(right, shapes[1], dtype)
        Offsets, C = T.match_buffer(offsets, (groups,), "int32"), T.match_buffer(out, shapes[2], dtype)
        launch(A, B, Offsets, C, transposes, gpu)

    return main
