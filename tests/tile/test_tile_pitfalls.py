"""Programs in which pipelining, TMA, the reuse of memory or a layout could change a result, or get them refused."""

import numpy as np
import pytest

import tir
from tests.support import Runner, parse
from tests.tile.programs import integers, product
from tir.script import T

pytestmark = pytest.mark.parametrize("run", ["cuda-sim -arch=sm_80", "cuda-sim", "cuda"], indirect=True)


@pytest.fixture
def run(request):
    return Runner(request.param)


def result(run, body, shape=(32, 64), threads=128):
    """`body` has A, which is five tiles of 32 x 64, a shared tile s, a zero fragment f that is stored, and n = 3."""
    lines = "\n".join(f"        {line}" for line in body)
    text = f"""
@T.prim_func
def main(A: T.Buffer((160, 64), "float32"), Out: T.Buffer({shape}, "float32"), n: T.int32):
    with T.Kernel(1, threads={threads}):
        s, f = T.alloc_shared((32, 64), "float32"), T.alloc_fragment((32, 64), "float32")
        T.clear(f)
{lines}
        T.copy(f, Out[0, 0])
"""
    run(parse(text), A, out := np.zeros(shape, "f4"), 3)
    return out


A = integers(160, 64, dtype="float32")
TILES = A.reshape(5, 32, 64)
ADD = "for i, j in T.Parallel(32, 64): f[i, j] += s[i, j]"
PARTLY_FILLED = TILES[0].copy()
PARTLY_FILLED[3:9, 8:] = 7

PIPELINES = {
    "a tile that is read and then overwritten": (
        ["T.clear(s)", "for k in T.Pipelined(4, num_stages=2):", f"    {ADD}", "    T.copy(A[k * 32, 0], s)"],
        TILES[:3].sum(0),
    ),
    "a copy before the loop": (
        ["T.copy(A[128, 0], s)", "for k in T.Pipelined(3, num_stages=2):",
         "    if k > 0: T.copy(A[k * 32, 0], s)", f"    {ADD}"],
        TILES[[4, 1, 2]].sum(0),
    ),
    "a tile that is used after the loop": (
        ["for k in T.Pipelined(n, num_stages=2):", "    T.copy(A[k * 32, 0], s)", f"    {ADD}", ADD],
        TILES[[0, 1, 2, 2]].sum(0),
    ),
    "phases that carry over an outer loop with 0 to 4 trips": (
        ["for trips in range(5):", "    for k in T.Pipelined(trips, num_stages=3):",
         "        T.copy(A[k * 32, 0], s)", f"        {ADD}"],
        np.tensordot([4, 3, 2, 1, 0], TILES, 1),
    ),
    "one trip": (["for k in T.Pipelined(1, num_stages=3):", "    T.copy(A[32, 0], s)", f"    {ADD}"], TILES[1]),
    "a loop inside a while": (
        ['at = T.alloc_var("int32")', "while at < n:", "    for k in T.Pipelined(2, num_stages=2):",
         "        T.copy(A[(at + k) * 32, 0], s)", f"        {ADD}", "    at += 2"],
        TILES[:4].sum(0),
    ),
    "a source that the loop writes": (
        ["T.copy(A[0:32, :], Out)", "for k in T.Pipelined(3, num_stages=3):",
         "    T.copy(Out, s)", f"    {ADD}", "    T.copy(f, Out)"],
        TILES[0] * 4,
    ),
    "a copy and then a partial fill": (["T.copy(A[0, 0], s)", "T.fill(s[3:9, 8:], 7)", ADD], PARTLY_FILLED),
    "a misaligned corner": (
        ["for k in T.Pipelined(2, num_stages=2):", "    T.copy(A[k * 32 + 1, n], s)", f"    {ADD}"],
        np.pad(A[1:33, 3:] + A[33:65, 3:], ((0, 0), (0, 3))),
    ),
    "memory that is reused": (
        ["T.copy(A[0, 0], s)", ADD, 't = T.alloc_shared((64, 32), "float32")',
         "for i, j in T.Parallel(32, 64): t[j, i] = f[i, j]",
         "for i, j in T.Parallel(32, 64): f[i, j] += t[63 - j, i]"],
        TILES[0] + TILES[0, :, ::-1],
    ),
    "memory that is reused after a copy that nothing reads": (
        ['t = T.alloc_shared((32, 64), "float32")', "T.copy(A[32, 0], t)", "T.copy(A[0, 0], s)", ADD],
        TILES[0],
    ),
    "slices of a fragment": (
        ['g = T.alloc_fragment((64, 64), "float32")', "T.copy(A[0, 0], g)", "T.copy(g[n : n + 32, :], f)"],
        A[3:35],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PIPELINES)
def test_the_result_is_that_of_the_serial_program(run, name):
    body, expected = PIPELINES[name]
    np.testing.assert_array_equal(result(run, body), expected)


@pytest.mark.parametrize(("threads", "shape"), [(5, (32, 64)), ((16, 8), (30, 61))])
def test_any_threads_store_a_tile_with_any_tail(run, threads, shape):
    body = ["for k in T.Pipelined(2, num_stages=2):", "    T.copy(A[k * 32, 0], s)", f"    {ADD}"]
    out = result(run, [*body, "T.copy(f, s)", "T.copy(s, Out[0, 0])", "return"], shape, threads)
    np.testing.assert_array_equal(out, TILES[:2].sum(0)[: shape[0], : shape[1]])


def test_a_partial_tile_of_one_axis(run):
    @T.prim_func
    def main(X: T.Buffer(300, "float16"), Y: T.Buffer(300, "float16")):
        with T.Kernel(1):
            s = T.alloc_shared(192, "float16")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(X[k * 192], s)
                T.copy(s, Y[k * 192])

    run(main, x := integers(300), y := np.zeros(300, "f2"))
    np.testing.assert_array_equal(y, x)


def test_two_warpgroups_read_one_tile(run):
    body = ["T.copy(A[0, 0], s)"]
    for group in range(2):
        body += [f"with T.ws({group}):", f"    for i, j in T.Parallel(16, 64): Out[{group * 16} + i, j] = s[31 - i, j]"]
    out = result(run, [*body, "T.clear(s)", "return"], threads=256)
    np.testing.assert_array_equal(out, np.tile(TILES[0, :15:-1], (2, 1)))


def test_gemms_that_disagree_about_layouts(run):
    @T.prim_func
    def main(X: T.Buffer((64, 32), "float16"), Out: T.Buffer((64, 64), "float32"), Sums: T.Buffer(64, "float32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_shared((64, 32), "float16")
            first, second = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            half = T.alloc_fragment((64, 64), "float16")
            T.copy(X, x)
            T.gemm(x, x, first, transpose_B=True, policy="FullCol", clear_accum=True)
            T.copy(first, half)
            T.gemm(half, half, second, transpose_A=True, policy="FullRow", clear_accum=True)
            T.gemm(x, x, second, transpose_B=True, policy="FullCol")
            for i, j in T.Parallel(64, 64):
                Out[i, j] = second[i, j] + first[j, 63 - i]
            T.reduce_sum(first, Sums, dim=0)

    run(main, x := integers(64, 32), out := np.zeros((64, 64), "f4"), sums := np.zeros(64, "f4"))
    first = product(x, x.T)
    np.testing.assert_array_equal(out, first.T @ first + first + first.T[::-1])
    np.testing.assert_array_equal(sums, first.sum(0))


def test_rows_of_192_on_128_threads(run):
    @T.prim_func
    def main(X: T.Buffer((3, 192), "float32")):
        with T.Kernel(3) as row:
            x, total = T.alloc_fragment((1, 192), "float32"), T.alloc_fragment(1, "float32")
            T.copy(X[row, 0], x)
            T.reduce_sum(x, total)
            for j in T.Parallel(192):
                X[row, j] = x[0, j] - total[0]

    x = integers(3, 192, dtype="float32")
    expected = x - x.sum(1, keepdims=True)
    run(main, x)
    np.testing.assert_array_equal(x, expected)


def test_a_stage_is_not_refilled_while_it_is_being_stored(run):
    @T.prim_func
    def main(X: T.Buffer((160, 64), "float32"), Y: T.Buffer((160, 64), "float32")):
        with T.Kernel(1):
            s = T.alloc_shared((32, 64), "float32")
            for k in T.Pipelined(5, num_stages=2):
                T.copy(X[k * 32, 0], s)
                T.copy(s, Y[k * 32, 0])

    run(main, A, y := np.zeros_like(A))
    np.testing.assert_array_equal(y, A)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_parallel_updates_whose_indices_collide_lose_nothing(run, allocate):
    @T.prim_func
    def main(Keys: T.Buffer((20, 10), "int32"), Out: T.Buffer((3, 32), "int32")):
        with T.Kernel(1):
            sums = allocate((3, 32), "int32")
            T.clear(sums)
            for i in T.Parallel(200):
                sums[0, i // 25] += i
            for i, j in T.Parallel(20, 10):
                sums[1, i + j] += 1
                sums[2, Keys[i, j]] += 1
            T.copy(sums, Out)

    keys, (i, j) = np.arange(200, dtype="int32").reshape(20, 10) % 7, np.indices((20, 10))
    run(main, keys, out := np.zeros((3, 32), "int32"))
    np.testing.assert_array_equal(out[0], np.bincount(np.arange(200) // 25, np.arange(200), 32))
    np.testing.assert_array_equal(out[1:], [np.bincount(each.ravel(), minlength=32) for each in (i + j, keys)])


def test_a_variable_has_the_whole_result_of_a_parallel_loop(run):
    @T.prim_func
    def main(X: T.Buffer((2, 200), "int32"), Out: T.Buffer((2, 200), "int32"), Calls: T.Buffer(2, "int32")):
        with T.Kernel(2) as row:
            total, best, at, has_seven, twice = T.int32(1), T.int32(-1), T.int32(0), T.int32(0), T.int32(0)
            for i in T.Parallel(200):
                twice = X[row, i] * 2
                total += twice
                if X[row, i] == 7:
                    has_seven = 1
            for i in T.Parallel(200):
                if X[row, i] > best:
                    best = X[row, i]
                    at = i
            for i in T.Parallel(200):
                Out[row, i] = total * 1000 + at * 2 + has_seven
            Calls[row] += 1

    x = np.random.default_rng(0).integers(8, 99, (2, 200), "int32")
    x[1, 150] = 7
    run(main, x, out := np.zeros_like(x), calls := np.ones(2, "int32"))
    assert ((2 * x.sum(1) + 1) * 1000 + x.argmax(1) * 2 + [0, 1] == out.T).all()
    assert calls.tolist() == [2, 2]


def test_a_variable_is_shared_only_where_it_outlives_its_iteration(run):
    @T.prim_func
    def main(X: T.Buffer(200, "int32"), Y: T.Buffer(200, "int32"), Out: T.Buffer(2, "int32")):
        with T.Kernel(1):
            found, total, magnitude = T.int32(0), T.int32(0), T.int32(0)
            for i in T.Parallel(200):
                if i == 77:
                    found = X[i] * 2
                    X[i] = found
            for i in T.Parallel(200):
                if X[i] < 0:
                    magnitude = -X[i]
                else:
                    magnitude = X[i]
                Y[i] = magnitude
                total += magnitude
            if total < 0:
                T.print(total)
            if T.get_thread_binding() == 127:
                Out[0], Out[1] = found, total

    run(main, x := np.arange(200, dtype="int32") - 50, y := np.zeros_like(x), out := np.zeros(2, "int32"))
    assert (y.tolist(), out.tolist()) == (abs(x).tolist(), [54, abs(x).sum()])
    assert tir.build(main, "cuda-sim").device_source.count("i < 200") <= 1  # Only the first loop runs in order.


def test_updates_that_collide_only_at_run_time_or_between_statements_lose_nothing(run):
    @T.prim_func
    def main(X: T.Buffer((16, 8), "int32"), Y: T.Buffer(100, "int32"), Z: T.Buffer(17, "int32"), hop: T.int32):
        with T.Kernel(1):
            for i, j in T.Parallel(16, 8):
                Y[i * hop + j] += X[i, j]
            for i in T.Parallel(16):
                Z[i] += 1
                Z[i + 1] += 2

    run(main, np.ones((16, 8), "int32"), y := np.zeros(100, "int32"), z := np.zeros(17, "int32"), 4)
    np.testing.assert_array_equal(y, np.bincount((np.arange(16)[:, None] * 4 + np.arange(8)).ravel(), minlength=100))
    assert z.tolist() == [1, *[3] * 15, 2]


def test_operations_read_their_operands_before_they_overwrite_them(run):
    @T.prim_func
    def main(X: T.Buffer((5, 300), "int32"), n: T.int32):
        with T.Kernel(1):
            s = T.alloc_shared(300, "int32")
            T.copy(X[0, 0:n], X[0, 1 : n + 1])
            T.copy(X[1, :], s)
            T.clear(X[1, 1:300])
            T.cumsum(s[0:299], s[1:300])
            T.copy(s, X[2, :])
            T.fill(s, s[2] + 1)
            for i in T.Parallel(s[0] + 200):
                s[i] = 0
            T.copy(s, X[3, :])
            for i in T.Parallel(1):
                first = X[4, 0]
                for j in T.Parallel(300):
                    X[4 + i, j] -= first

    x = np.random.default_rng(0).integers(1, 9, (5, 300), "int32")
    expected, filler = np.zeros_like(x), x[1, 0] + x[1, 1] + 1
    expected[0], expected[1, 0], expected[3, filler + 200 :] = [x[0, 0], *x[0, :299]], x[1, 0], filler
    expected[2], expected[4] = [x[1, 0], *x[1, :299].cumsum()], x[4] - x[4, 0]
    run(main, x, 299)
    np.testing.assert_array_equal(x, expected)


def test_all_threads_test_a_tensor_and_read_a_local_table_as_one(run):
    @T.prim_func
    def main(Flag: T.Buffer(1, "int32"), Y: T.Buffer(200, "int32")):
        with T.Kernel(1):
            table = T.alloc_local(4, "int32")
            for k in range(4):
                table[k] = k * k
            if Flag[0] > 0:
                Flag[0] = 0
                for i in T.Parallel(200):
                    T.atomic_add(Y[i], table[i % 4])

    run(main, flag := np.ones(1, "int32"), y := np.zeros(200, "int32"))
    assert (flag[0], y.tolist()) == (0, [0, 1, 4, 9] * 50)
