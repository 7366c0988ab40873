"""Warp votes, and the simulator's check of their masks."""

import numpy as np
import pytest

import tir
from tests.support import parse


def bits(lanes):
    return sum(1 << lane for lane in lanes)


def test_votes_count_the_lanes_of_their_mask_that_have_not_returned(gpu):
    program = parse("""
        @T.prim_func
        def main(A: T.Buffer((44,), "int8"), Out: T.Buffer((44, 5), "uint32")):
            t = T.launch_thread("threadIdx.x", 48)
            if t >= 44:
                return
            Out[t, 0] = T.warp_ballot(A[t] > 2)
            Out[t, 1] = T.warp_match(A[t])
            Out[t, 2] = T.warp_all(t != 3, 0xFF << (t % 32 // 8 * 8))
            Out[t, 3] = T.call_extern("int32", "__any_sync", -1, t == 40)
            odd = T.warp_ballot(t % 2)
            if t % 2 == 1:
                Out[t, 4] = T.warp_any(t < 4, odd) + T.warp_any(t == 2, odd) * 2
    """)
    a, out = (np.arange(44) * 7 % 6 - 1).astype("int8"), np.zeros((44, 5), "uint32")
    gpu(program, a, out)
    for t in range(44):
        warp = a[t // 32 * 32 :][:32]
        ballot, match = (bits(np.flatnonzero(holds).tolist()) for holds in (warp > 2, warp == a[t]))
        assert out[t].tolist() == [ballot, match, t >= 8, t >= 32, t < 32 and t % 2]


@pytest.mark.parametrize(
    ("mask", "problem"), [(0x1F, "lane 4 does not take part"), (7, "lane 3 takes part and is not")]
)
def test_a_wrong_mask_is_found(mask, problem):
    program = parse(f"""
        @T.prim_func
        def main(Out: T.Buffer((32,), "uint32")):
            t = T.launch_thread("threadIdx.x", 32)
            if t < 4:
                Out[t] = T.warp_ballot(True, {mask})
    """)
    with pytest.raises(tir.TirError, match=rf"(?s){problem}.*T.warp_ballot"):
        tir.build(program, "cuda-sim")(np.zeros(32, "uint32"))
