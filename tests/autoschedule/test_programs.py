"""What `build` makes of whole functions: plain loops, fusion, the fallback, and arrays that are passed twice."""

import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tir
from tests.properties.tensor_programs import Program
from tests.support import has_gpu, parse
from tir.script import I, T


def integers(*shape):
    return np.random.default_rng(sum(shape)).integers(-9, 9, shape, "int32")


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")


def rules_of(func):
    """The rules of its kernels, once for each run of versions of one kernel."""
    rules = list(tir.build(func, "cuda-sim").rules.values())
    return [rule for position, rule in enumerate(rules) if rules[position - 1 : position] != [rule]]


def agrees_with_the_interpreter(run, func, *arguments):
    expected = [np.copy(each) if isinstance(each, np.ndarray) else each for each in arguments]
    tir.interpret(func, *expected)
    run(func, *arguments)
    for result, wanted in zip(arguments, expected, strict=True):
        assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_match_numpy(scheduled, seed):
    if scheduled.target == "cuda" and not has_gpu():
        pytest.skip("there is no GPU")
    Program(seed, 5000 if scheduled.target == "cuda-sim" else 3_000_000).check(scheduled.target)


PLAIN = {
    "matmul with a scalar sum": (
        ["matmul"],
        """
        for i, j in T.grid(20, 20):
            total = T.float32(0)
            for k in range(20):
                total = total + A[i, k] * A[k, j]
            Out[i, j] = T.max(total, 0)
        """,
    ),
    "softmax": (
        ["inner_persistent", "pointwise"],
        """
        for i in range(20):
            top = A[i, 0]
            for j in range(20):
                top = T.max(top, A[i, j])
            total = T.float32(0)
            for j in range(20):
                total += T.exp(A[i, j] - top)
            for j in range(20):
                Out[i, j] = T.exp(A[i, j] - top) / total
        """,
    ),
    "stencil": (
        ["pointwise"],
        """
        for i in range(1, 19):
            for j in range(1, 19):
                Out[i, j] = A[i - 1, j] + A[i + 1, j] + A[i, j - 1] + A[i, j + 1] - 4 * A[i, j]
        """,
    ),
    "branches": (
        ["fallback"],
        """
        for i, j in T.grid(20, 20):
            if A[i, j] > 0:
                Out[i, j] = 1
            elif j < i:
                Out[i, j] = A[j, i]
        """,
    ),
    "masked sum": (
        ["pointwise", "reduction"],
        """
        for i in range(20):
            Out[i, 0] = 0
            for j in range(20):
                if j <= i:
                    Out[i, 0] += A[i, j]
        """,
    ),
    "triangle": (["fallback"], "\nfor i in range(20):\n    for j in range(i):\n        Out[i, j] = A[j, i]"),
    "running sums of columns": (
        ["fallback"],
        "\nfor i in range(1, 20):\n    for j in range(20):\n        Out[i, j] = Out[i - 1, j] + A[i, j]",
    ),
    "time steps": (
        ["pointwise"],
        "\nfor t in range(1, 20):\n    for j in range(1, 20):\n        Out[t, j] = Out[t - 1, j - 1] + A[t, j]",
    ),
    "doubling": (
        ["pointwise"],
        """
        width = 1
        while width < 16:
            for j in range(20):
                Out[width, j] = A[width, j] * T.Cast("float32", width)
            width = width * 2
        """,
    ),
    "temporary declared outside": (
        ["fallback"],
        """
        Pair = T.alloc_buffer((2,), "float32", scope="local")
        for i in range(20):
            Pair[0] = 0
            Pair[1] = 1
            for j in range(20):
                Pair[0] = Pair[0] * 0.5 + Pair[1]
                Pair[1] = A[i, j]
                Out[i, j] = Pair[0]
        """,
    ),
    "search": (
        ["fallback"],
        """
        for i in range(20):
            for j in range(20):
                if A[i, j] > 1:
                    Out[i, 0] = T.Cast("float32", j)
                    break
        """,
    ),
    "scalar from memory": (
        ["pointwise"],
        "\nscale = A[0, 0] + 2\nfor i, j in T.grid(20, 20):\n    Out[i, j] = A[i, j] * scale",
    ),
    "one statement": (["pointwise"], "\nOut[3, 4] = A[4, 3]"),
}


def plain(body):
    header = '@T.prim_func\ndef main(A: T.Buffer((20, 20), "float32"), Out: T.Buffer((20, 20), "float32")):'
    return parse(header + textwrap.indent(textwrap.dedent(body), "    "))


@pytest.mark.parametrize("name", PLAIN)
def test_plain_loops_run_as_written(scheduled, name):
    rules, body = PLAIN[name]
    agrees_with_the_interpreter(scheduled, plain(body), floats(20, 20), floats(20, 20) + 1)
    if scheduled.target == "cuda-sim":
        assert rules_of(plain(body)) == rules


def test_a_plain_sum_of_floats_keeps_its_order(scheduled):
    @T.prim_func
    def main(A: T.Buffer((3, 5000), "float32"), Out: T.Buffer((3,), "float32")):
        for i in range(3):
            Out[i] = 1
            for k in range(5000):
                Out[i] += A[i, k]

    a, out = floats(3, 5000), np.zeros(3, "float32")
    scheduled(main, a, out)
    assert_array_equal(out, np.cumsum(np.insert(a, 0, 1, axis=1), axis=1)[:, -1])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Out[0, i] = Out[0, i - 1] + A[0, i]", "on `Out[0, i]`, which another iteration reads as `Out[0, i - 1]`"),
        ("Out[0, 0] += A[0, i]", "on `Out[0, 0]`, which another iteration reads"),
        ("Out[0, i // 2] = A[1, i]", "which another iteration writes"),
    ],
)
def test_a_dependence_is_named_for_a_gpu_and_run_on_the_cpu(cpu, line, expected):
    func = plain(f"\nfor i in range(1, 20):\n    {line}")
    with pytest.raises(tir.TirError, match="cannot run the loop over `i` on a GPU") as caught:
        tir.build(func, "cuda-sim")
    assert expected in str(caught.value)
    assert f"| {line}" in str(caught.value)
    agrees_with_the_interpreter(cpu, func, floats(20, 20), floats(20, 20))


def test_a_block_that_cannot_be_parallel_runs_on_one_thread(scheduled):
    @T.prim_func
    def main(A: T.Buffer((50,), "int32")):
        for i in range(49):
            with T.block("scan"):
                v = T.axis.scan(49, i)
                A[v + 1] += A[v]

    a = integers(50)
    expected = np.cumsum(a)
    scheduled(main, a)
    assert_array_equal(a, expected)


def test_a_histogram_with_atomics_is_parallel(scheduled):
    @T.prim_func
    def main(Keys: T.Buffer((1000,), "int32"), Counts: T.Buffer((18,), "int32")):
        for i in range(1000):
            T.atomic_add(Counts[Keys[i] + 9], 1)

    keys, counts = integers(1000), np.zeros(18, "int32")
    scheduled(main, keys, counts)
    assert_array_equal(counts, np.bincount(keys + 9))


@pytest.mark.parametrize(("channels", "rule"), [(8, "matmul"), (1, "sliding_window")])
def test_a_padded_convolution(scheduled, channels, rule):
    @T.prim_func
    def main(
        X: T.Buffer((2, 3, 9, 9), "int32"),
        W: T.Buffer((channels, 3, 3, 3), "int32"),
        Out: T.Buffer((2, channels, 5, 5), "int32"),
    ):
        Padded = T.alloc_buffer((2, 3, 11, 11), "int32")
        for n, c, y, x in T.grid(2, 3, 11, 11):
            Padded[n, c, y, x] = X[n, c, y - 1, x - 1] if 1 <= y < 10 and 1 <= x < 10 else 0
        for n, f, y, x, c, dy, dx in T.grid(2, channels, 5, 5, 3, 3, 3):
            with T.block("conv"):
                vn, vf, vy, vx, vc, vdy, vdx = T.axis.remap("SSSSRRR", [n, f, y, x, c, dy, dx])
                with T.init():
                    Out[vn, vf, vy, vx] = 0
                Out[vn, vf, vy, vx] += Padded[vn, vc, vy * 2 + vdy, vx * 2 + vdx] * W[vf, vc, vdy, vdx]

    agrees_with_the_interpreter(
        scheduled, main, integers(2, 3, 9, 9), integers(channels, 3, 3, 3), integers(2, channels, 5, 5)
    )
    assert rules_of(main)[0] == rule


def test_argmax_takes_the_first_of_equals(scheduled):
    @T.prim_func
    def main(A: T.Buffer((7, 3000), "int32"), Index: T.Buffer((7,), "int32")):
        Best = T.alloc_buffer((7,), "int32")
        for i, k in T.grid(7, 3000):
            with T.block("argmax"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Index[vi] = -1
                    Best[vi] = T.min_value("int32")
                index: T.int32 = T.Select(
                    Best[vi] > A[vi, vk] or (Best[vi] == A[vi, vk] and Index[vi] < vk), Index[vi], vk
                )
                best: T.int32 = T.Select(Best[vi] > A[vi, vk], Best[vi], A[vi, vk])
                Index[vi] = index
                Best[vi] = best

    a, index = integers(7, 3000), np.zeros(7, "int32")
    scheduled(main, a, index)
    assert_array_equal(index, a.argmax(axis=1))
    assert rules_of(main) == ["reduction"]


def test_sums_along_and_across_the_rows_share_one_read(scheduled):
    @T.prim_func
    def main(A: T.Buffer((700, 40), "int32"), Out: T.Buffer((700, 40), "int32"), Columns: T.Buffer((40,), "int32")):
        Rows = T.alloc_buffer((700,), "int32")
        for i in range(700):
            Rows[i] = 0
            for j in range(40):
                Rows[i] += A[i, j]
        for i, j in T.grid(700, 40):
            Out[i, j] = A[i, j] - Rows[i]
        for j in range(40):
            Columns[j] = 0
            for i in range(700):
                Columns[j] += A[i, j] * Rows[i]

    a, out, columns = integers(700, 40), integers(700, 40), integers(40)
    scheduled(main, a, out, columns)
    assert_array_equal(out, a - a.sum(1, keepdims=True))
    assert_array_equal(columns, a.sum(1) @ a)
    assert rules_of(main) == ["inner_outer_persistent"]


def test_a_reshape_between_stages_costs_no_division():
    @T.prim_func
    def main(a: T.handle, out: T.handle):
        m, n = T.int64(), T.int64()
        A, Out = T.match_buffer(a, (m, n), "int32"), T.match_buffer(out, (m * n,), "int32")
        for i in range(m * n):
            Out[i] = A[i // n, i % n] + 1

    module, out = tir.build(main, "cuda-sim"), np.zeros(35, "int32")
    module(integers(5, 7), out)
    assert_array_equal(out, integers(5, 7).ravel() + 1)
    assert "load_vector<4>" in module.device_source


def test_a_private_function_is_inlined_and_then_scheduled(scheduled):
    @I.ir_module
    class Module:
        @T.prim_func(private=True)
        def square(x: T.int32) -> T.int32:
            return x * x

        @T.prim_func
        def main(A: T.Buffer((300,), "int32")):
            for i in range(300):
                A[i] = Module.square(A[i])

    a = integers(300)
    scheduled(Module, a)
    assert_array_equal(a, integers(300) ** 2)


def test_a_function_that_says_it_is_scheduled_is_left_alone():
    func = plain("\nfor i in range(20):\n    Out[i, 0] = A[i, 0]").with_attr("tir.is_scheduled", True)
    assert tir.auto_schedule(func, "cuda") is func
    with pytest.raises(tir.TirError, match="runs on the host"):
        tir.build(func, "cuda-sim")


def test_one_array_as_input_and_output_is_computed_as_written_or_refused():
    in_place = plain("\nfor i, j in T.grid(20, 20):\n    Out[i, j] = A[i, j] * 2")
    a = floats(20, 20)
    tir.build(in_place, "cuda-sim")(a, a)
    assert_array_equal(a, floats(20, 20) * 2)
    # Fused, the second store would see `A` as it was before the first.
    for body in ("Out[i, j] = A[j, i]", "Out[i, j] = A[i, j] + 1\n    Out[i, j] = Out[i, j] * A[i, j]"):
        with pytest.raises(tir.TirError, match="overlap"):
            tir.build(plain(f"\nfor i, j in T.grid(20, 20):\n    {body}"), "cuda-sim")(a, a)


def test_a_quotient_rounded_to_float16_is_exact(scheduled):
    @T.prim_func
    def main(A: T.Buffer((300, 304), "float32"), B: T.Buffer((300,), "float32"), Out: T.Buffer((300, 304), "float16")):
        for i, j in T.grid(300, 304):
            Out[i, j] = A[i, j] / B[i]

    rng = np.random.default_rng(0)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-40, 1e-38, 3.4e38, -1e38, 2.0**60, 2.0**-60]
    b = np.append(edges, floats(288) * 2.0 ** rng.integers(-125, 125, 288)).astype("float32")
    # Halfway between two float16, a quotient that is wrong in its last bit would round the other way.
    halfway = (rng.integers(1024, 2048, (300, 304)) + 0.5) * 2.0 ** rng.integers(-25, 6, (300, 304))
    out = np.zeros((300, 304), "float16")
    with np.errstate(all="ignore"):
        a = (halfway * b[:, None]).astype("float32")
        a[:, :12] = edges
        expected = (a / b[:, None]).astype("float16")
    scheduled(main, a, b, out)
    assert_array_equal(out, expected)
    assert_array_equal(np.signbit(out[out == 0]), np.signbit(expected[out == 0]))
