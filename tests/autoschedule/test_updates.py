"""An automatic schedule keeps the order of loops that overwrite what others read, and the number of their steps."""

import numpy as np
import pytest

from tests.properties import updates
from tests.support import parse


@pytest.mark.filterwarnings("ignore::tir.PerformanceWarning")
def test_random_updates_agree_with_the_loops_as_written():
    seeds = [seed for seed in range(10) if not updates.Updates(seed).is_symbolic]  # The others have dozens of kernels.
    ran = [target for seed in seeds for target in updates.check(seed, ["llvm", "cuda-sim"])]
    assert ran.count("cuda-sim") >= 4


def test_a_scatter_takes_its_indices_from_before_they_are_overwritten(scheduled):
    func = parse("""
        @T.prim_func
        def main(V: T.Buffer(8, "int32"), Where: T.Buffer(8, "int32"), Out: T.Buffer((8, 8), "int32")):
            for i in range(8):
                Where[i] = V[i] % 8
            for i in range(8):
                Out[i, Where[i]] = 1
            for i in range(8):
                Where[i] = 7 - i
    """)
    v, where, out = np.arange(8, dtype="int32") * 3, np.zeros(8, "int32"), np.zeros((8, 8), "int32")
    scheduled(func, v, where, out)
    assert (out == np.eye(8)[v % 8]).all() and where.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(("update", "total"), [("S[()] += 7", 12), ("for i in range(8): S[()] += A[i]", 33)])
def test_a_lone_element_is_read_only_by_the_thread_that_updates_it(scheduled, update, total):
    func = parse(f'@T.prim_func\ndef main(A: T.Buffer(8, "int32"), S: T.Buffer((), "int32")):\n    {update}')
    scheduled(func, np.arange(8, dtype="int32"), s := np.array(5, "int32"))
    assert s == total


@pytest.mark.parametrize(
    ("dtype", "start", "stop"),
    [("int32", 2**31 - 1, -(2**31)), ("int32", -3, 4), ("uint32", 5, 3), ("int8", -100, 100)],
)
def test_a_range_has_its_own_steps_though_the_difference_of_its_bounds_wraps(scheduled, dtype, start, stop):
    func = parse(f"""
        @T.prim_func
        def main(A: T.Buffer(256, "int32"), start: T.{dtype}, stop: T.{dtype}):
            for i in range(start, stop):
                A[T.Cast("int64", i) - T.Cast("int64", start)] += 1
    """)
    scheduled(func, a := np.zeros(256, "int32"), start, stop)
    assert (a == (np.arange(256) < stop - start)).all()
