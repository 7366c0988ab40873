"""Tile kernels and data for the tests. Values are small integers, so every order of a sum gives the same result."""

import numpy as np

from tests.support import numpy_type
from tir.script import T


def integers(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype("f4").astype(numpy_type(dtype))


def product(a, b):
    return a.astype("f8") @ b.astype("f8")


def gemm(m, n, k, tile=(64, 64, 32), stages=2, threads=128, dtype="float16", flips=(False, False), **options):
    """`options` are `cluster`, `policy`, `out` and `attrs`."""
    (rows, columns, depth), total = tile, "int32" if dtype == "int8" else "float32"
    a_shape, b_shape = (k, m) if flips[0] else (m, k), (n, k) if flips[1] else (k, n)

    @T.prim_func
    def main(A: T.Buffer(a_shape, dtype), B: T.Buffer(b_shape, dtype), C: T.Buffer((m, n), options.get("out", total))):
        with T.Kernel(
            T.ceildiv(m, rows), T.ceildiv(n, columns), threads=threads, cluster=options.get("cluster", 1),
            attrs=options.get("attrs"),
        ) as (x, y):  # fmt: skip
            a = T.alloc_shared((depth, rows) if flips[0] else (rows, depth), dtype)
            b = T.alloc_shared((columns, depth) if flips[1] else (depth, columns), dtype)
            c = T.alloc_fragment((rows, columns), total)
            T.clear(c)
            for t in T.Pipelined(T.ceildiv(k, depth), num_stages=stages):
                T.copy(A[t * depth, x * rows] if flips[0] else A[x * rows, t * depth], a)
                T.copy(B[y * columns, t * depth] if flips[1] else B[t * depth, y * columns], b)
                T.gemm(a, b, c, *flips, options.get("policy", "Square"), precision="tf32")
            T.copy(c, C[x * rows, y * columns])

    return main
