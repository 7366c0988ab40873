"""`T.sync_grid`, and the cooperative launch that it needs."""

import numpy as np
import pytest

import tir
from tests.support import needs_gpu, parse

ROTATE = """
    @T.prim_func
    def main(a: T.handle):
        n = T.int32()
        A = T.match_buffer(a, (n, 64), "int32")
        b = T.launch_thread("blockIdx.x", n)
        t = T.launch_thread("threadIdx.x", 64)
        for step in range(3):
            x = A[(b + 1) % n, 63 - t]
            {first}
            A[b, t] = x + 1
            T.sync_grid()
"""


def test_each_block_sees_what_the_others_wrote_before_the_barrier(gpu):
    a = np.arange(7 * 64, dtype="int32").reshape(7, 64)
    expected = np.roll(a, -3, 0)[:, ::-1] + 3
    gpu(parse(ROTATE.format(first="T.sync_grid()")), a)
    assert a.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("first", "problem"),
    [
        ('T.tvm_storage_sync("shared")', "data race"),
        ("if b == 1: return", "only 128 of the grid's 192 threads arrive at T.sync_grid"),
    ],
)
def test_the_simulator_finds_a_barrier_that_is_missing_or_missed(first, problem):
    text = ROTATE.format(first=first) if "sync" in first else ROTATE.format(first=f"{first}\n{' ' * 12}T.sync_grid()")
    with pytest.raises(tir.TirError, match=problem):
        tir.build(parse(text), "cuda-sim")(np.zeros((3, 64), "int32"))


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_a_grid_that_cannot_be_resident_is_refused_at_the_call(target):
    a = (needs_gpu() if target == "cuda" else np).zeros((10000, 64), "int32")
    module = tir.build(parse(ROTATE.format(first="T.sync_grid()")), target)
    with pytest.raises(tir.TirError, match=r"T.sync_grid needs all 10000 blocks resident|resident for T.sync_grid"):
        module(a)
    module(a[:5])
    assert a.sum() == 5 * 64 * 3
