import numpy as np
import pytest

import tir
from tests.support import parse
from tests.transforms.before_after import assert_keeps, assert_rewrites, function
from tir.ir import BufferStore, walk
from tir.transforms import UnrollLoop


@pytest.mark.parametrize(
    "before, after",
    [
        ("for k in T.unroll(2, 4):\n    B[k] = k", "B[2] = 2\nB[3] = 3"),
        ("for k in T.unroll(2):\n    x = A[k]\n    B[k] = x", "x = A[0]\nB[0] = x\ny = A[1]\nB[1] = y"),
        (
            "for i in range(4):\n    for k in T.unroll(i, i + 2):\n        B[k] = i",
            "for i in range(4):\n    B[i] = i\n    B[i + 1] = i",
        ),
        ("for i in T.unroll(3):\n    for j in T.unroll(i):\n        B[i] = j", "B[1] = 0\nB[2] = 0\nB[2] = 1"),
    ],
)
def test_each_iteration_is_written_out_with_its_own_variables(before, after):
    assert_rewrites(UnrollLoop(), before, after)


@pytest.mark.parametrize(
    "body",
    [
        "for k in range(2):\n    B[k] = k",
        "for k in T.unroll(n):\n    B[k] = k",
        "for k in T.unroll(4):\n    if k == n:\n        break\n    B[k] = k",
    ],
)
def test_a_loop_whose_iterations_are_not_known_stays(body):
    assert_keeps(UnrollLoop(), body)


@pytest.mark.parametrize(
    "body",
    ["for k in T.unroll(100000000):\n    B[0] += k", "for i in T.unroll(999):\n  for j in T.unroll(i):\n    B[0] += j"],
)
def test_unrolling_stops_before_the_code_is_huge(body):
    assert len(list(walk(UnrollLoop()(function(body)), BufferStore))) < 20_000


@pytest.mark.parametrize(
    ("steps", "is_explicit", "loops", "hints"), [(3, 1, 2, 0), (4, 1, 1, 0), (12, 1, 0, 0), (4, 0, 2, 1)]
)
def test_a_pragma_unrolls_the_inner_loops_that_fit_its_steps(steps, is_explicit, loops, hints):
    func = parse(f"""
        @T.prim_func
        def main(A: T.Buffer((2, 3, 4), "int32")):
            pragmas = T.meta_var({{"pragma_auto_unroll_max_step": {steps}, "pragma_unroll_explicit": {is_explicit}}})
            for t in T.thread_binding(2, "threadIdx.x", annotations=pragmas):
                for i, j in T.grid(3, 4):
                    A[t, i, j] = t * 12 + i * 4 + j
        """)
    module = tir.build(func, "cuda-sim")
    module(a := np.zeros((2, 3, 4), "int32"))
    assert a.ravel().tolist() == list(range(24))
    assert (module.device_source.count("for ("), module.device_source.count("#pragma unroll")) == (loops, hints)
