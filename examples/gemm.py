"""A persistent GEMM in tiles. On Hopper it becomes wgmma and TMA, with a producer warpgroup."""

import tir
from tir.script import T


@tir.jit
def matmul(A, B, tile_m=128, tile_n=256, tile_k=64):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), A.dtype)
    B: T.Tensor((K, N), A.dtype)
    C = T.empty((M, N), A.dtype)
    blocks = T.multiprocessor_count()
    with T.Kernel(blocks, threads=256) as block:
        a = T.alloc_shared((tile_m, tile_k), A.dtype)
        b = T.alloc_shared((tile_k, tile_n), A.dtype)
        c = T.alloc_fragment((tile_m, tile_n), "float32")
        for m, n in T.Persistent([T.ceildiv(M, tile_m), T.ceildiv(N, tile_n)], blocks, block):
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, tile_k), num_stages=3):
                T.copy(A[m * tile_m, k * tile_k], a)
                T.copy(B[k * tile_k, n * tile_n], b)
                T.gemm(a, b, c)
            T.copy(c, C[m * tile_m, n * tile_n])
    return C
