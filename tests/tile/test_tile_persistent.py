"""Pipelined loops within a pipelined loop over the tiles of a persistent block."""

import numpy as np
import pytest

import tir
from tests.support import Runner
from tests.tile.programs import integers
from tir.script import T


def peeled(stages, attrs=None):
    """`C[n] = A @ (B[n, 0] + ... + B[n, 4])`, and `D[n] = -C[n]`."""

    @T.prim_func
    def main(
        A: T.Buffer((64, 64), "float16"),
        B: T.Buffer((3, 5, 64, 64), "float16"),
        C: T.Buffer((3, 64, 64), "float32"),
        D: T.Buffer((3, 64, 64), "float32"),
    ):
        with T.Kernel(1, attrs=attrs):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for n in T.Pipelined(3, num_stages=stages):
                T.clear(acc)
                for k in T.Pipelined(2, num_stages=stages):
                    T.copy(B[n, k, 0, 0], b)
                    T.gemm(a, b, acc)
                for k in (2, 3, 4):
                    T.copy(B[n, k, 0, 0], b)
                    T.gemm(a, b, acc)
                T.copy(acc, C[n, 0, 0])
                for i, j in T.Parallel(64, 64):
                    D[n, i, j] = -acc[i, j]

    return main


@pytest.mark.parametrize("stages", [1, 2])
def test_a_tile_may_be_filled_more_often_than_it_has_stages(everywhere, stages):
    a, b = integers(64, 64), integers(3, 5, 64, 64)
    c, d = np.zeros((2, 3, 64, 64), "float32")
    everywhere.build(peeled(stages))(a, b, c, d)
    expected = a.astype("float32") @ b.astype("float32").sum(1)
    assert (c == expected).all() and (d == -expected).all()


def test_the_copies_of_one_tile_share_a_ring_and_a_store_waits_only_for_itself():
    source = tir.build(peeled(2), "cuda-sim").device_source.split("__global__", 1)[1]
    assert source.count("mbarrier_init") == 4 and source.count("tma_load") == 4
    assert source.count("tma_wait_complete<1>") == 2


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_stores_that_need_no_order_are_made_by_each_warp_without_a_barrier(target):
    func, a, b = peeled(2, {"tir.disjoint_stores": True}), integers(64, 64), integers(3, 5, 64, 64)
    Runner(target).build(func)(a, b, *(results := np.zeros((2, 3, 64, 64), "float32")))
    assert (results[0] == a.astype("float32") @ b.astype("float32").sum(1)).all() and (results.sum(0) == 0).all()
    assert "named_barrier" not in tir.build(func, "cuda-sim").device_source.split("wgmma_wait")[-1]
