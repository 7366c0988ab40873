"""Flash attention in tiles. Each softmax runs while the tensor cores multiply the previous one by its values."""

import math

import tir
from tir.script import T


@tir.jit(fast_math=True)
def flash_attention(Q, K, V, is_causal=False, tile_m=128, tile_n=128):
    batch, heads, queries, keys, size = T.const("batch, heads, queries, keys, size")
    Q: T.Tensor((batch, heads, queries, size), Q.dtype)
    K: T.Tensor((batch, heads, keys, size), Q.dtype)
    V: T.Tensor((batch, heads, keys, size), Q.dtype)
    Out = T.empty((batch, heads, queries, size), Q.dtype)
    scale = math.log2(math.e) / math.sqrt(size)  # In base 2, since exp2 is one instruction.
    with T.Kernel(T.ceildiv(queries, tile_m), heads, batch, threads=256) as (block, h, b):
        q = T.alloc_shared((tile_m, size), Q.dtype)
        k = T.alloc_shared((tile_n, size), Q.dtype)
        v = T.alloc_shared((tile_n, size), Q.dtype)
        scores = T.alloc_fragment((tile_m, tile_n), "float32")
        weights = T.alloc_fragment((tile_m, tile_n), Q.dtype)
        out = T.alloc_fragment((tile_m, size), "float32")
        top = T.alloc_fragment(tile_m, "float32")
        shrink = T.alloc_fragment(tile_m, "float32")
        total = T.alloc_fragment(tile_m, "float32")
        first = block * tile_m
        count = T.ceildiv(T.min(keys, first + tile_m) if is_causal else keys, tile_n)
        T.copy(Q[b, h, first, 0], q)
        T.clear(weights)
        T.clear(out)
        T.clear(total)
        T.fill(top, -math.inf)
        for t in T.Pipelined(count, num_stages=2):
            T.copy(K[b, h, t * tile_n, 0], k)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            T.copy(V[b, h, (t - 1) * tile_n, 0], v)  # At first this is outside the tensor, and so zero.
            T.gemm(weights, v, out)
            for i, j in T.Parallel(tile_m, tile_n):
                is_visible = t * tile_n + j < keys and (not is_causal or t * tile_n + j <= first + i)
                scores[i, j] = scores[i, j] if is_visible else -math.inf
            T.copy(top, shrink)
            T.reduce_max(scores, top, dim=1, clear=False)
            for i in T.Parallel(tile_m):
                shrink[i] = T.exp2((shrink[i] - top[i]) * scale)
                total[i] *= shrink[i]
            for i, j in T.Parallel(tile_m, tile_n):
                scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
            T.reduce_sum(scores, total, dim=1, clear=False)
            for i, j in T.Parallel(tile_m, size):
                out[i, j] *= shrink[i]
            T.copy(scores, weights)
        T.copy(V[b, h, (count - 1) * tile_n, 0], v)
        T.gemm(weights, v, out)
        for i, j in T.Parallel(tile_m, size):
            Out[b, h, first + i, j] = out[i, j] / total[i]
    return Out
