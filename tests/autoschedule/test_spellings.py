"""Other spellings of a sum, and extrema that are written with `if`, are reductions."""

import numpy as np
import pytest

import tir
from tests.support import parse
from tir.script import T


@pytest.mark.parametrize(
    ("update", "sign"), [("S[i] - A[i, j] * B[i, j]", -1), ("T.fma(A[i, j], B[i, j], S[i])", 1)], ids=["minus", "fma"]
)
def test_other_spellings_of_a_sum(update, sign):
    func = parse(f"""
        @T.prim_func
        def main(A: T.Buffer((3, 200)), B: T.Buffer((3, 200)), S: T.Buffer(3)):
            for x, y in T.grid(3, 200):
                with T.block("sum"):
                    i, j = T.axis.remap("SR", [x, y])
                    with T.init():
                        S[i] = 0
                    S[i] = {update}
    """)
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 3, 200)).astype("float32")
    module = tir.build(func, "cuda-sim")
    module(a, b, s := np.empty(3, "float32"))
    assert set(module.rules.values()) == {"reduction"}
    np.testing.assert_array_equal(s, sign * (a * b).sum(1))


def test_an_fma_in_plain_loops_stays_fused():
    func = parse("""
        @T.prim_func
        def main(A: T.Buffer((3, 200)), S: T.Buffer(3)):
            for i, j in T.grid(3, 200):
                S[i] = T.fma(A[i, j], A[i, j], S[i])
    """)
    assert "T.fma" in tir.auto_schedule(func, "cuda").script()


def awkward_rows(length):
    """Ties, signed zeros, NaNs and infinities."""
    x = np.random.default_rng(0).integers(-3, 4, (6, length)).astype("float32")
    x[0, ::7], x[1], x[2], x[3] = np.nan, np.nan, -np.inf, np.copysign(0, x[3])
    return x


@pytest.mark.parametrize("test", ["x > Best[i]", "Best[i] >= x", "j % 3 != 0 and x >= Best[i]"])
@pytest.mark.parametrize("target", ["llvm", "cuda-sim"])
def test_an_argmax_with_if_has_the_ties_and_nans_of_its_loops(target, test):
    length = 1500 if target == "llvm" else 150
    func = parse(f"""
        @T.prim_func
        def main(X: T.Buffer((6, {length})), Best: T.Buffer(6), At: T.Buffer(6, "int32"), Next: T.Buffer(6)):
            for i, j in T.grid(6, {length}):
                x = X[i, j]
                if {test}:
                    At[i] = j
                    Best[i] = x
                    Next[i] = X[5 - i, j]
    """)
    start = np.array([0, 1, -np.inf, -0.0, np.nan, 3], "float32")
    got, want = ([awkward_rows(length), start.copy(), np.full(6, -7, "int32"), start.copy()] for _ in range(2))
    module = tir.build(func, target)
    module(*got)
    tir.build(func.with_attr("tir.is_scheduled", True), "llvm")(*want)
    assert set(module.rules.values()) == {"reduction"}
    assert [each.tobytes() for each in got] == [each.tobytes() for each in want]


def test_an_argmin_over_all_axes_in_local_variables(scheduled):
    func = parse("""
        @T.prim_func
        def main(X: T.Buffer((90, 100), "int32"), Out: T.Buffer(2, "int32")):
            best, row, column = 100, -1, -1
            for i, j in T.grid(90, 100):
                if X[i, j] < best:
                    best = X[i, j]
                    row = i
                    column = j
            Out[0] = row
            Out[1] = column
    """)
    x = np.random.default_rng(0).integers(0, 999, (90, 100), "int32")
    scheduled(func, x, out := np.empty(2, "int32"))
    assert tuple(out) == np.unravel_index(x.argmin(), x.shape)


@pytest.mark.parametrize(
    "update",
    [
        "if X[i, j] > Best[i]: Best[i] = X[i, j]",
        "if X[i, j] > Best[i] or (X[i, j] == Best[i] and j < At[i]): Best[i] = X[i, j]; At[i] = j",
    ],
    ids=["maximum", "own_ties"],
)
def test_a_block_with_if_is_a_reduction(update):
    func = parse(f"""
        @T.prim_func
        def main(X: T.Buffer((2, 150)), Best: T.Buffer(2), At: T.Buffer(2, "int32")):
            for a, b in T.grid(2, 150):
                with T.block("best"):
                    i, j = T.axis.remap("SR", [a, b])
                    with T.init():
                        Best[i] = -9{"; At[i] = -1" * ("At" in update)}
                    {update}
    """)
    x, module = awkward_rows(150)[[0, 5]], tir.build(func, "cuda-sim")
    module(x, best := np.empty(2, "float32"), at := np.nanargmax(x, 1).astype("int32") * ("At" not in update))
    assert set(module.rules.values()) == {"reduction"}
    assert (best == 3).all() and (at == np.nanargmax(x, 1)).all()


def test_an_infinite_factor_of_an_empty_sum_leaves_its_start(gpu):
    @T.prim_func
    def main(A: T.Buffer((40, "k"), "float16"), B: T.Buffer(("k", 48), "float16"), Mean: T.Buffer((40, 48))):
        for i, j, k in T.grid(40, 48, A.shape[1]):
            with T.block("mean"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Mean[vi, vj] = 0
                Mean[vi, vj] += T.float32(A[vi, vk]) * T.float32(B[vk, vj]) * (1 / T.float32(A.shape[1]))

    gpu(main, np.zeros((40, 0), "float16"), np.zeros((0, 48), "float16"), mean := np.ones((40, 48), "float32"))
    assert not mean.any()
