"""A schedule changes no value beyond the order of a block's reduce axes: not beside a NaN, a tie or a large offset."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tir
from scripts.bench import workloads
from tests.support import has_gpu, parse
from tir.script import T

NAN, INF = np.nan, np.inf


@pytest.fixture
def scheduled(scheduled):
    """Only the values matter here, and checking each pass and each access would take most of the time."""
    if scheduled.target != "cuda":
        return _Plain(scheduled.target)
    if not has_gpu():
        pytest.skip("there is no GPU")
    return scheduled


class _Plain(NamedTuple):
    target: str

    def __call__(self, func, *arrays):
        tir.build(func, self.target.replace("cuda-sim", "cuda-sim -checks=0"))(*arrays)


def reduction(shape, update, init="-T.infinity('float32')", is_outer=False):
    """Over the second of two axes. `x` is the element and `best` the result."""
    update = update.replace("best", "Out[i]").replace("x_", "X[k, i]" if is_outer else "X[i, k]")
    return parse(f"""
        @T.prim_func
        def main(X: T.Buffer({shape[:: -1 if is_outer else 1]}), Out: T.Buffer(({shape[0]!r},))):
            for a, b in T.grid(Out.shape[0], X.shape[{0 if is_outer else 1}]):
                with T.block("reduce"):
                    i, k = T.axis.remap("SR", [a, b])
                    with T.init():
                        Out[i] = {init}
                    Out[i] = {update}
    """)


def rows_with_nans(length):
    x = np.random.default_rng(0).standard_normal((5, length), "float32")
    x[0, 1::3] = x[1, -1] = x[2, 0] = x[3] = NAN
    return x


@pytest.mark.parametrize(("length", "is_outer"), [(2000, False), (70_001, False), (2000, True)])
def test_a_maximum_that_skips_nan_does_so_in_any_order(scheduled, length, is_outer):
    x, out = rows_with_nans(length), np.zeros(5, "float32")
    scheduled(reduction(x.shape, "T.max(x_, best)", is_outer=is_outer), x.T.copy() if is_outer else x, out)
    assert_array_equal(out, np.fmax.reduce(x, 1, initial=-INF))


@pytest.mark.parametrize("update", ["T.max(best, x_)", "T.Select(best >= x_, best, x_)"])
def test_a_maximum_that_takes_nan_gives_one_of_the_elements(scheduled, update):
    x, out = np.tile(rows_with_nans(5), (400, 1)), np.zeros(2000, "float32")
    scheduled(reduction(x.shape, update), x, out)
    assert np.isnan(out[3]) and out[4] == x[4].max()
    assert all(np.isnan(best) or best in row for best, row in zip(out[:3], x, strict=False))


@pytest.mark.parametrize(
    "update",
    [
        "T.min(X[i, k], Out[i])",
        "T.max(Out[i], X[i, k])",
        "T.max(X[i, 63 - k], T.max(X[i, k], Out[i]))",
        "Out[i] + X[i, k] * 2**25 + X[i, 63 - k]",
    ],
)
def test_plain_loops_keep_their_bits(scheduled, update):
    func = parse(f"""
        @T.prim_func
        def main(X: T.Buffer((128, 64)), Out: T.Buffer((128,))):
            for i, k in T.grid(128, 64):
                Out[i] = {update}
    """)
    x = np.random.default_rng(0).choice(np.array([0.0, -0.0, NAN, 1, -1], "float32"), (128, 64))
    x[:40], x[40:80] = x[:40] * 0, np.nan_to_num(x[40:80])
    x[:20] = np.nan_to_num(x[:20])
    got, wanted = np.zeros((2, 128), "float32")
    tir.interpret(func, x, wanted)
    scheduled(func, x, got)
    assert list(map(str, got)) == list(map(str, wanted))


def test_an_argmax_that_takes_ties_finds_an_element_of_a_masked_row(scheduled):
    @T.prim_func
    def main(X: T.Buffer((2000, 40)), Where: T.Buffer((2000,), "int32"), Best: T.Buffer((2000,))):
        for a, b in T.grid(2000, 40):
            with T.block("argmax"):
                i, k = T.axis.remap("SR", [a, b])
                with T.init():
                    Where[i], Best[i] = -1, -T.infinity("float32")
                where = T.Select(X[i, k] >= Best[i], k, Where[i])
                best = T.Select(X[i, k] >= Best[i], X[i, k], Best[i])
                Where[i] = where
                Best[i] = best

    x, where, best = np.full((2000, 40), -INF, "float32"), np.zeros(2000, "int32"), np.zeros(2000, "float32")
    x[1, 7], x[1, 9] = 3, NAN
    scheduled(main, x, where, best)
    assert where.min() >= 0 and (where[1], best[1]) == (7, 3)


def two_passes(length, first, centre, term):
    return parse(f"""
        @T.prim_func
        def main(X: T.Buffer((7, {length})), Out: T.Buffer((7,)), Centre: T.Buffer((7,))):
            First = T.alloc_buffer((7,))
            for a, b in T.grid(7, {length}):
                with T.block("first"):
                    i, k = T.axis.remap("SR", [a, b])
                    with T.init():
                        First[i] = {"-T.infinity('float32')" if "max" in first else 0}
                    First[i] = {first}
            for i in range(7):
                Centre[i] = {centre}
            for a, b in T.grid(7, {length}):
                with T.block("second"):
                    i, k = T.axis.remap("SR", [a, b])
                    with T.init():
                        Out[i] = 0
                    distance = X[i, k] - Centre[i]
                    Out[i] += {term}
    """)


@pytest.mark.parametrize(
    ("first", "centre", "term", "is_one_pass"),
    [
        ("First[i] + X[i, k]", "First[i] / 40000", "distance * distance", True),
        ("T.max(X[i, k], First[i])", "First[i]", "distance * distance", False),
        ("T.max(X[i, k], First[i])", "T.min(First[i], 2e6)", "T.exp(distance)", True),
    ],
)
def test_a_sum_about_a_centre_is_that_of_two_passes(scheduled, first, centre, term, is_one_pass):
    func, x = two_passes(40_000, first, centre, term), np.full((7, 40_000), 1e6 + 0.3, "float32")
    x[0, ::100] -= 1 / 16
    x[1], x[2], x[3, 5], x[4, 6], x[5, 7] = 2.0**100, -INF, -INF, INF, NAN
    x[6, ::3] = np.finfo("float32").min  # Their sum overflows.
    out, centres = np.zeros((2, 7), "float32")
    scheduled(func, x, out, centres)
    with np.errstate(all="ignore"):
        distances = x.astype("float64") - centres[:, None]
        wanted = (np.exp(distances) if "exp" in term else distances**2).sum(1).astype("float32")
    assert_allclose(out, wanted, rtol=1e-5)
    if scheduled.target == "cuda-sim":
        assert ("centre: " in tir.auto_schedule(func, "cuda-sim").script()) == is_one_pass


def test_a_recomputed_product_has_one_value(scheduled):
    @T.prim_func
    def main(X: T.Buffer((40, 259)), W: T.Buffer((259,)), Out: T.Buffer((2, 40, 259))):
        Y, Z, Least = T.alloc_buffer((40, 259)), T.alloc_buffer((40, 259)), T.alloc_buffer((2, 40))
        for i, j in T.grid(40, 259):
            Y[i, j] = X[i, j] * 0.3
            Z[i, j] = X[i, j] * 0.7 + W[j] * X[i, 0]
        for a, b in T.grid(40, 259):
            with T.block("least"):
                i, k = T.axis.remap("SR", [a, b])
                with T.init():
                    Least[0, i] = 1e30
                Least[0, i] = T.min(Y[i, k], Least[0, i])
        for a, b in T.grid(40, 259):
            with T.block("least_sum"):
                i, k = T.axis.remap("SR", [a, b])
                with T.init():
                    Least[1, i] = 1e30
                Least[1, i] = T.min(Z[i, k], Least[1, i])
        for i, j in T.grid(40, 259):
            Out[0, i, j] = Y[i, j] - Least[0, i]
        for i, j in T.grid(40, 259):
            Out[1, i, j] = Z[i, j] - Least[1, i]

    x, out = np.random.default_rng(0).standard_normal((41, 259), "float32"), np.ones((2, 40, 259), "float32")
    scheduled(main, x[:40], x[40], out)
    assert not out.min(2).any()


@functools.cache
def sum_of_any_size(is_outer):
    return tir.build(reduction(("m", "n"), "best + x_", "0", is_outer), "llvm")


@pytest.mark.parametrize(
    ("rows", "length", "is_outer"),
    [(1, 4_000_000, False), (40, 100_001, False), (3, 1_000_001, True), (70, 5000, True)],
)
def test_a_long_sum_on_the_cpu_does_not_drift(rows, length, is_outer):
    x, out = np.full((length, rows) if is_outer else (rows, length), 0.1, "float32"), np.zeros(rows, "float32")
    sum_of_any_size(is_outer)(x, out)
    assert_allclose(out, length * 0.1, rtol=1.5e-6)


@pytest.mark.parametrize(("length", "element"), [(8000, "x_"), (100_000, "X[i, k // X.shape[0]]")])
def test_nor_does_one_in_a_small_function_or_beside_a_division(length, element):
    rows = "m" if "//" in element else 1
    module, out = tir.build(reduction((rows, length), f"best + {element}", "0"), "llvm"), np.zeros(1, "float32")
    module(np.full((1, length), 0.1, "float32"), out)
    assert_allclose(out, length * 0.1, rtol=1.5e-6)


def test_an_empty_axis_gives_the_init(scheduled):
    x, out = np.zeros((9000, 0), "float32"), np.zeros(9000, "float32")
    scheduled(reduction(x.shape, "T.max(best, x_)", "i"), x, out)
    assert_array_equal(out, np.arange(9000))


@pytest.mark.parametrize("term", ["X[i, 2]", "W[i]", "W[Keys[i]]", "X[i, j] * (7 // Keys[i])"])
def test_an_empty_axis_reads_and_divides_nothing(scheduled, term):
    func = parse(f"""
@T.prim_func
def main(
    X: T.Buffer((300, "m"), "int32"), W: T.Buffer(("k",), "int32"), Keys: T.Buffer((300,), "int32"),
    Out: T.Buffer((300,), "int32"),
):
    for i in range(300):
        Out[i] = 5
        for j in range(X.shape[1]):
            Out[i] += {term}
""")
    x, w, keys, out = (np.zeros(shape, "int32") for shape in [(300, 0), 0, 300, 300])
    scheduled(func, x, w, keys, out)
    assert_array_equal(out, 5)


def test_an_empty_output_reads_nothing(scheduled):
    func = parse("""
@T.prim_func
def main(X: T.Buffer(("n", "m"), "int32"), Out: T.Buffer(("n", "m"), "int32")):
    for i, j in T.grid(*Out.shape):
        Out[i, j] = X[i, j] - X[i, 0] + X[0, j]
""")
    for shape in [(300, 0), (0, 300), (3, 2)]:
        x, out = np.ones((2, *shape), "int32")
        scheduled(func, x, out)
        assert_array_equal(out, x)


def test_the_padding_of_a_gemm_keeps_a_negative_zero(scheduled):
    func = parse(workloads.matmul(17, 136, 3).script().replace("T.float32(0.0)", "T.float32(-0.0)"))
    out = np.ones((17, 136), "float32")
    scheduled(func, np.zeros((17, 3), "float32"), np.full((3, 136), -1, "float32"), out)
    assert np.signbit(out).all() and not out.any()


def test_a_gemm_with_no_terms_is_zero(scheduled):
    a, out = np.ones((40, 0), "float16"), np.ones((40, 40), "float16")
    scheduled(workloads.linear(40, 40, 0, "float16"), a, a.copy(), out)
    assert not out.any()


def test_the_slices_of_a_long_gemm_on_the_cpu_are_summed_apart():
    a, out = np.full((4, 200_000), 0.1, "float32"), np.zeros((4, 4), "float32")
    tir.build(workloads.matmul(4, 4, 200_000))(a, np.ones((200_000, 4), "float32"), out)
    assert_allclose(out, 20_000, rtol=3e-5)
