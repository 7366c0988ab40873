"""Rows that are not whole vectors, and the plans that only many rows get."""

import dataclasses
import itertools
import math
import random
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tir
from scripts.bench import workloads
from tests.autoschedule.test_rules import REFERENCES, SIZES, build, check, symbolic
from tests.support import _call_on_gpu, has_gpu, parse
from tir.ir.target import KINDS, nvidia_gpu
from tir.script import T
from tir.transforms.autoschedule import schedule_function
from tir.transforms.targets import resolve_target

ON_MATRICES = [name for name in REFERENCES if name not in SIZES]


@pytest.fixture(autouse=True)
def one_multiprocessor(monkeypatch):
    """A few hundred rows are then many, and the simulator has time to check every access."""

    def make_gpu(arch):
        return dataclasses.replace(nvidia_gpu(arch), multiprocessors=1)

    for kind in ("cuda", "cuda-sim"):
        monkeypatch.setitem(KINDS, kind, KINDS[kind]._replace(make_gpu=make_gpu))


@pytest.fixture(params=["cuda-sim", "cuda"])
def target(request):
    if request.param == "cuda" and not has_gpu():
        pytest.skip("there is no GPU")
    return request.param


def check_random_sizes(name, seed, target):
    dice = random.Random(f"{name} {seed}")
    n = dice.choice([dice.randint(1, 40), dice.randint(1, 300), dice.randint(1, 40) * 4, dice.randint(1, 1200)])
    step = 1 << dice.randint(0, 7)
    m = max(1, dice.randint(1, min(3000, 200_000 // n)) // step * step + dice.choice([0, 0, 1, -1]))
    if dice.random() < 0.6:
        func = getattr(workloads, name)(m, n)
    else:
        func = getattr(workloads, name)(T.int32(), T.int32())
        func = schedule_function(func, resolve_target(target), dict(zip(func.buffers[0].shape, (m, n), strict=True)))
    check(build(func, target), name, (m, n), misaligned=dice.random() < 0.15)


@pytest.mark.parametrize("name", ON_MATRICES)
def test_random_sizes(target, name):
    for seed in range(4 if target == "cuda-sim" else 12):
        check_random_sizes(name, seed, target)


@pytest.mark.parametrize("sizes", [(1152, 8), (1040, 64)])
def test_a_last_block_whose_teams_each_have_some_of_their_rows_stays_in_bounds(target, sizes):
    check(build(workloads.row_sum(*sizes), target), "row_sum", sizes)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("gemv", (5, 9334)), ("row_sum", (1, 40_002)), ("softmax", (2, 70_002)), ("column_sum", (700, 100))],
)
def test_long_rows_of_pairs_and_few_partial_results(target, name, sizes):
    check(build(getattr(workloads, name)(*sizes), target), name, sizes)


@pytest.mark.parametrize("sizes", [(9, 32_771), (1, 70_001)])
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_long_unaligned_rows_are_peeled_into_vectors(target, name, sizes):
    func = getattr(workloads, name)(*sizes)
    check(build(func, target), name, sizes)
    assert '"tir.blocked": [8, ' in tir.auto_schedule(func, target).script()


@pytest.mark.parametrize(("m", "n"), [(300, 106), (131, 188), (70, 251)])
def test_float_rows_that_start_within_a_sector(target, m, n):
    x, out = np.random.default_rng(0).standard_normal((2, m, n), "float32")
    build(workloads.softmax(m, n, "float32"), target)(x, out)
    np.testing.assert_allclose(out, REFERENCES["softmax"](x.astype("float64")), rtol=1e-5)


@pytest.mark.parametrize("name", ["rms_norm", "gemv"])
def test_the_shortest_and_the_long_symbolic_rows(target, name):
    run = build(symbolic(name), target)
    for length in range(4, 18):
        check(run, name, (270, length))
    for length in 602, 1032, 1544, 4101, 6002, 16_384, 16_392, 17_001, 18_002, 50_002, 60_001:
        check(run, name, (5, length))
    check(run, name, (1, 262_146))


def test_long_symbolic_rows_of_floats(target):
    func = workloads.gemv(T.int32(), T.int32(), "float32")
    module, rng = tir.build(func, target), np.random.default_rng(0)
    for m, n in (5, 16_382), (5, 16_386), (4, 40_002), (1, 262_146):
        a, x, out = (rng.integers(-3, 4, shape).astype("float32") for shape in ((m, n), n, m))
        _call_on_gpu(module, a, x, out) if target == "cuda" else module(a, x, out)
        assert_array_equal(out, a @ x)


def test_symbolic_column_sums_of_half_floats(target):
    run = build(workloads.column_sum(T.int32(), T.int32(), "float16"), target)
    for sizes in (33, 258), (300, 450), (1000, 302), (40, 1000), (700, 259), (9, 600):
        a, out = np.random.default_rng(0).integers(-3, 4, sizes).astype("float16"), np.empty(sizes[1], "float16")
        run(a, out)
        assert_array_equal(out, a.sum(0, "float32"))


@pytest.mark.parametrize("sizes", [(70, 257), (150, 383), (45, 514), None])
def test_columns_are_centred_in_place_though_the_last_block_reads_one_of_them_again(target, sizes):
    m, n = sizes or (T.int32(), T.int32())

    @T.prim_func
    def main(X: T.Buffer((m, n), "int16"), Scale: T.Buffer((n,), "int16")):
        for j in range(n):
            total = T.int16(0)
            for k in range(m):
                total += X[k, j] * Scale[j]
            for i in range(m):
                X[i, j] -= total

    run = build(main, target)
    for shape in [sizes] if sizes else [(70, 257), (45, 514), (300, 259)]:
        x, scale = (np.random.default_rng(0).integers(-9, 9, each, "int16") for each in (shape, shape[1]))
        expected = x - (x * scale).sum(0, "int16")
        run(x, scale)
        assert_array_equal(x, expected)


def test_symbolic_transposes_of_half_floats(target):
    run = build(workloads.transpose(T.int32(), T.int32(), "float16"), target)
    for m, n in itertools.product((6, 8, 13, 14, 16, 24, 30, 67, 70, 72), (8, 10, 33, 258, 264)):
        for shape in (m, n), (n, m):
            a, out = np.arange(m * n, dtype="int16").view("float16").reshape(shape), np.empty(shape[::-1], "float16")
            run(a, out)
            assert_array_equal(out, a.T)


def function(body, m, n):
    head = """
        @T.prim_func
        def main(
            A: T.Buffer((m, n), "int32"), Small: T.Buffer((m, n), "int8"), Down: T.Buffer((m,), "int32"),
            Across: T.Buffer((n,), "int32"), Out: T.Buffer((m, n), "int32"), Wide: T.Buffer((m, n), "int64"),
        ):
    """
    return parse(textwrap.dedent(head) + textwrap.indent(textwrap.dedent(body), "    "), m=m, n=n)


def check_program(run, expected, m, n):
    rng = np.random.default_rng(m + n)
    shapes = [((m, n), "int32"), ((m, n), "int8"), (m, "int32"), (n, "int32"), ((m, n), "int32"), ((m, n), "int64")]
    arrays = [rng.integers(-99, 99, shape, dtype) for shape, dtype in shapes]
    names = ("A", "Small", "Down", "Across", "Out", "Wide")
    wanted = {name: each.astype("int64") for name, each in zip(names, arrays, strict=True)}
    exec(expected, {"np": np, "i": np.arange(m)[:, None], "j": np.arange(n)}, wanted)
    run(*arrays)
    for name, result in zip(names, arrays, strict=True):
        assert_array_equal(result, wanted[name], f"{name} at {m}x{n}")


STAGED = {
    "in place, with operands for each row and column": (
        """
        for i in range(m):
            total = Down[i]
            for k in range(n):
                total += A[i, k] * Across[k]
            for j in range(n):
                A[i, j] = A[i, j] - total + i
        """,
        "A += i - (Down + A @ Across)[:, None]",
    ),
    "inputs of two widths, and a total that adds to its place": (
        """
        for i, k in T.grid(m, n):
            Down[i] += A[i, k] * T.Cast("int32", Small[i, k])
        """,
        "Down += (A * Small).sum(1)",
    ),
    "a result of another type than any input": (
        """
        for i in range(m):
            most = T.int32(-1000)
            for k in range(n):
                most = T.max(most, T.Cast("int32", Small[i, k]))
            for j in range(n):
                Out[i, j] = T.Cast("int32", Small[i, j]) * most + j
        """,
        "Out[:] = Small * Small.max(1, keepdims=True, initial=-1000) + j",
    ),
}
FOLDED = {
    "operands for each row and column, and the indices": (
        """
        for i, j in T.grid(m, n):
            Out[i, j] = A[i, j] * Across[j] + Down[i] + i * 3 - j
        """,
        "Out[:] = A * Across + Down[:, None] + i * 3 - j",
    ),
    "in place, under a condition": (
        """
        for i, j in T.grid(m, n):
            if Across[j] > 0:
                A[i, j] = A[i, j] + T.Cast("int32", Small[i, j])
        """,
        "A += np.where(Across > 0, Small, 0)",
    ),
    "a neighbour that is there for some columns": (
        """
        for i, j in T.grid(m, n):
            Wide[i, j] = T.Cast("int64", A[i, j] + T.if_then_else(j > 0, Across[j - 1], 0))
        """,
        "Wide[:] = A; Wide[:, 1:] += Across[:-1]",
    ),
}
PROGRAMS = STAGED | FOLDED


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_at_constant_sizes(target, name):
    body, expected = PROGRAMS[name]
    for sizes in (259, 3), (300, 37):
        module = tir.build(function(body, *sizes), "cuda-sim")
        assert "load_vector" in module.device_source or "load_once<4>" in module.device_source
        check_program(build(function(body, *sizes), target), expected, *sizes)


def test_peeled_rows_are_updated_in_place_with_operands_for_each_row_and_column(target):
    @T.prim_func
    def main(A: T.Buffer((5, 32_773), "int16"), Down: T.Buffer(5, "int16"), Across: T.Buffer(32_773, "int16")):
        for i in range(5):
            total = Down[i]
            for k in range(32_773):
                total += A[i, k] * Across[k]
            for j in range(32_773):
                A[i, j] += total + T.Cast("int16", j)

    a, down, across = (np.random.default_rng(0).integers(-9, 9, each, "int16") for each in ((5, 32_773), 5, 32_773))
    expected = a + (down + a @ across)[:, None] + np.arange(32_773).astype("int16")
    build(main, target)(a, down, across)
    assert_array_equal(a, expected)
    assert "head" in tir.auto_schedule(main, target).script()


@pytest.mark.parametrize("name", [*list(STAGED)[1:2], *list(FOLDED)[:1]])
def test_programs_at_symbolic_sizes(target, name):
    body, expected = PROGRAMS[name]
    run = build(function(body, T.int32(), T.int32()), target)
    for sizes in (0, 3), (70, 0), (1, 1), (257, 1), (131, 6), (65, 13), (97, 38), (64, 59):
        check_program(run, expected, *sizes)


def test_rows_over_several_axes(target):
    @T.prim_func
    def main(X: T.Buffer((9, 31, 10), "int32"), Scale: T.Buffer((31,), "int32"), Out: T.Buffer((9, 31, 10), "int32")):
        for b, i in T.grid(9, 31):
            total = T.int32(0)
            for k in range(10):
                total += X[b, i, k]
            for j in range(10):
                Out[b, i, j] = X[b, i, j] * Scale[i] - total + b

    x, scale = np.arange(2790, dtype="int32").reshape(9, 31, 10) % 17, np.arange(31, dtype="int32")
    out = np.zeros_like(x)
    build(main, target)(x, scale, out)
    assert "X_rows" in tir.build(main, "cuda-sim").device_source
    assert_array_equal(out, x * scale[:, None] - x.sum(2, keepdims=True) + np.arange(9)[:, None, None])


def test_a_plain_sum_of_floats_keeps_its_order(target):
    @T.prim_func
    def main(X: T.Buffer((300, 13), "float32"), Out: T.Buffer((300,), "float32")):
        for i, k in T.grid(300, 13):
            Out[i] += X[i, k]

    x, out = np.exp(np.random.default_rng(0).normal(0, 5, (300, 13))).astype("float32"), np.zeros(300, "float32")
    build(main, target)(x, out)
    assert "X_rows" in tir.build(main, "cuda-sim").device_source
    assert_array_equal(out, np.cumsum(x, 1)[:, -1])


@pytest.mark.parametrize("name", ON_MATRICES)
def test_symbolic_sizes_take_few_variants(name):
    def variants(body):
        branches = [stmt for stmt in body if isinstance(stmt, tir.ir.If)]
        return math.prod(variants(each.then_body) + variants(each.else_body) for each in branches)

    assert variants(tir.auto_schedule(symbolic(name), "cuda").body) <= 10


def test_an_ordered_sum_has_one_thread_however_its_expected_length_is_rounded(target):
    m, n = T.int32(), T.int32()

    @T.prim_func
    def main(X: T.Buffer((m, n), "float64"), W: T.Buffer((m, n), "int8"), Out: T.Buffer((m,), "float64")):
        for i, k in T.grid(m, n):
            Out[i] += X[i, k] * T.Cast("float64", W[i, k])

    scheduled = schedule_function(main, resolve_target(target), dict(zip(main.buffers[0].shape, (300, 5), strict=True)))
    out = np.full(300, 100.0)
    build(scheduled, target)(np.ones((300, 5)), np.ones((300, 5), "int8"), out)
    assert_array_equal(out, 105)


def many_sums(count, shape, axes):
    kept, size = ("vj", shape[1]) if axes == "RS" else ("vi", shape[0])
    params = ", ".join(f'Out{each}: T.Buffer(({size},), "float64")' for each in range(count))
    sums = "; ".join(f"Out{each}[{kept}] += A[vi, vj] * {each + 2}" for each in range(count))
    text = f"""
    @T.prim_func
    def main(A: T.Buffer({shape}, "float64"), {params}):
        for i, j in T.grid{shape}:
            with T.block("sums"):
                vi, vj = T.axis.remap("{axes}", [i, j])
                {sums}
    """
    return parse(text)


@pytest.mark.parametrize(("axes", "size"), [("RS", 62), ("SR", 2000)])
def test_many_sums_of_one_array_fit_in_a_small_shared_memory(axes, size):
    results = np.zeros((17, size))
    tir.build(many_sums(17, (2000, 62), axes), "cuda-sim -arch=sm_75")(np.ones((2000, 62)), *results)
    assert_array_equal(results.T, np.tile((np.arange(17) + 2) * (2000 * 62 // size), (size, 1)))


@pytest.mark.parametrize("count", [2, 17])
def test_many_sums_of_long_rows(count):
    module, results = tir.build(many_sums(count, (4, 9001), "SR"), "cuda-sim"), np.zeros((count, 4))
    module(np.ones((4, 9001)), *results)
    assert_array_equal(results.T, np.tile((np.arange(count) + 2) * 9001, (4, 1)))


@pytest.mark.parametrize("length", [20_000, None], ids=["constant", "expected"])
def test_a_long_row_beside_a_mask_that_rows_share(length):
    text = """
    @T.prim_func
    def main(X: T.Buffer((2, 5, n), "int16"), Mask: T.Buffer((2, n), "int32"), Out: T.Buffer((2, 5, n), "int32")):
        for b, i in T.grid(2, 5):
            most = T.int32(0)
            for k in range(n):
                most = T.max(most, X[b, i, k] + Mask[b, k])
            for j in range(n):
                Out[b, i, j] = X[b, i, j] + Mask[b, j] - most
    """
    func, target = parse(text, n=length or T.int32()), "cuda-sim -arch=sm_86"
    if length is None:
        func = schedule_function(func, resolve_target(target), {func.buffers[0].shape[2]: 20_000})
    rng, module = np.random.default_rng(0), tir.build(func, target)
    x, mask = rng.integers(0, 9999, (2, 5, 20_000), "int16"), rng.integers(0, 9999, (2, 20_000), "int32")
    module(x, mask, out := np.empty(x.shape, "int32"))
    assert_array_equal(out, x + mask[:, None] - (x + mask[:, None]).max(2, keepdims=True))


@pytest.mark.parametrize(("count", "dtype"), [(4, "int16"), (10, "int8"), (60, "int8")])
@pytest.mark.parametrize("sizes", [(1100, 2), (3, 1100), (70, 70)], ids=str)
def test_a_transpose_of_many_inputs_fits_in_a_small_shared_memory(count, dtype, sizes):
    params = ", ".join(f'A{each}: T.Buffer((m, n), "{dtype}")' for each in range(count))
    text = f"""
    @T.prim_func
    def main({params}, Out: T.Buffer((n, m), "{dtype}")):
        for j, i in T.grid(n, m):
            Out[j, i] = {" ^ ".join(f"A{each}[i, j]" for each in range(count))}
    """
    inputs, out = np.random.default_rng(0).integers(0, 99, (count, *sizes), dtype), np.empty(sizes[::-1], dtype)
    tir.build(parse(text, m=sizes[0], n=sizes[1]), "cuda-sim -arch=sm_75")(*inputs, out)
    assert_array_equal(out, np.bitwise_xor.reduce(inputs).T)
