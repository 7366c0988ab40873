"""The rules for the host: each gives what the loops as written give, on any number of threads."""

import numpy as np
import pytest

import tir
from scripts.bench import workloads
from tests.support import assert_round_trips, parse
from tir.script import T, from_source


def function(params, body, sizes=""):
    """`params` gives each array's shape, and its type unless that is float32. `sizes` names the symbolic ones."""
    typed = {name: each if isinstance(each, list) else [each, "float32"] for name, each in params.items()}
    lines = [f"{size} = T.int32()" for size in sizes]
    lines += [f'{name} = T.match_buffer({name}_, ({shape},), "{dtype}")' for name, (shape, dtype) in typed.items()]
    text = "\n    ".join([*lines, *body.strip("\n").splitlines()])
    return from_source(f"@T.prim_func\ndef main({', '.join(f'{name}_: T.handle' for name in params)}):\n    {text}")


def arrays_for(func, **sizes):
    """Small whole numbers, so that no order of a sum, and no fused multiply-add, changes a result."""
    rng = np.random.default_rng(0)
    shapes = [
        [sizes[size.name] if hasattr(size, "name") else int(size) for size in each.shape] for each in func.buffers
    ]
    return [
        rng.integers(-3, 4, shape).astype(str(each.dtype)) for shape, each in zip(shapes, func.buffers, strict=True)
    ]


def as_written(func):
    return tir.build(func.with_attr("tir.is_scheduled", True))


def compare(func, rules, *calls, rtol=0):
    assert_round_trips(tir.auto_schedule(func, "llvm"))
    module, plain = tir.build(func), as_written(func)
    assert list(module.rules.values()) == rules
    for sizes in calls or [{}]:
        ours, theirs = arrays_for(func, **sizes), arrays_for(func, **sizes)
        assert module(*ours) == plain(*theirs)
        for result, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(result, expected, rtol=rtol, err_msg=str(sizes))


def reduction(loops, extents, kinds, place, update, first="0"):
    return f"""
for {", ".join(each + "_" for each in loops)} in T.grid({extents}):
    with T.block():
        {", ".join(loops)} = T.axis.remap("{kinds}", [{", ".join(each + "_" for each in loops)}])
        with T.init():
            {place} = {first}
        {place} = {update.format(place)}"""


@pytest.fixture
def threads():
    yield tir.set_num_threads
    tir.set_num_threads(None)


@pytest.mark.parametrize(
    ("name", "sizes", "rules"),
    [
        ("bias_gelu", (512, 4096), ["pointwise"]),
        ("softmax", (512, 4096), ["inner_persistent"]),
        ("transpose", (512, 4096), ["transpose"]),
        ("column_sum", (512, 4096), ["reduction"]),
        ("gemv", (512, 4096), ["gemv"]),
        ("matmul", (512, 512, 512), ["matmul"]),
    ],
)
def test_large_work_gets_its_rule_and_a_parallel_loop(name, sizes, rules):
    scheduled = tir.auto_schedule(getattr(workloads, name)(*sizes), "llvm")
    assert list(scheduled.attrs["tir.rules"]) == rules
    assert "T.parallel" in scheduled.script()


def test_small_work_is_left_as_written_and_middling_work_wakes_no_thread():
    for func in (workloads.add(1024), workloads.softmax(16, 100), workloads.matmul(16, 16, 16)):
        assert tir.auto_schedule(func, "llvm") is func
    script = tir.auto_schedule(workloads.add(20_000), "llvm").script()
    assert "T.vectorized" in script
    assert "T.parallel" not in script


def test_softmax_computes_each_exponential_once():
    assert tir.auto_schedule(workloads.softmax(64, 1024), "llvm").script().count("T.exp(") == 1


@pytest.mark.parametrize(
    ("a", "b"), [("A[b, i, r]", "Bt[j, r]"), ("At[b, r, i]", "B[r, j]"), ("T.max(A[b, i, r], 0)", "B[r, j]")]
)
def test_a_product_takes_any_layouts_and_sizes_with_its_epilogue(a, b):
    shapes = {"A": "p, m, k", "At": "p, k, m", "B": "k, n", "Bt": "n, k", "Bias": "n", "C": "p, m, n"}
    body = f"""
for b, i, j in T.grid(p, m, n):
    total = Bias[j] * 2
    for r in range(k):
        total += {a} * {b}
    C[b, i, j] = T.max(total + Bias[j], -9)"""
    sizes = [(1, 1, 1, 1), (2, 7, 5, 0), (0, 3, 3, 3), (3, 13, 17, 9), (1, 200, 290, 1100)]
    rules = ["matmul", "gemv"] if b == "Bt[j, r]" else ["matmul"]
    compare(function(shapes, body, "pmnk"), rules, *(dict(zip("pmnk", each, strict=True)) for each in sizes))


@pytest.mark.parametrize(("dtype", "total"), [("float64", "float64"), ("int8", "int32"), ("float16", "float32")])
def test_a_product_of_other_types_is_exact(dtype, total):
    term = f'{{}} + T.Cast("{total}", A[b, i, r]) * T.Cast("{total}", B[b, r, j])'
    shapes = {"A": ["3, 23, 700", dtype], "B": ["3, 700, 37", dtype], "C": ["3, 37, 23", total]}
    compare(function(shapes, reduction("bijr", "3, 23, 37, 700", "SSSR", "C[b, j, i]", term)), ["matmul"])


def test_a_padded_convolution_is_a_product():
    inside = "0 < y + u and y + u < 20 and 0 < x + v and x + v < 22"
    term = f"{{}} + T.if_then_else({inside}, X[n, c, y + u - 1, x + v - 1], 0.0) * W[o, c, u, v]"
    body = reduction("noyxcuv", "2, 10, 19, 21, 5, 3, 3", "SSSSRRR", "Y[n, o, y, x]", term)
    compare(function({"X": "2, 5, 19, 21", "W": "10, 5, 3, 3", "Y": "2, 10, 19, 21"}, body), ["matmul"])


def test_pooling_takes_its_short_windows_side_by_side():
    body = reduction("cyxuv", "9, 30, 31, 2, 2", "SSSRR", "Y[c, y, x]", "T.max({}, X[c, 2 * y + u, 2 * x + v])", "-9")
    compare(function({"X": "9, 60, 62", "Y": "9, 30, 31"}, body), ["reduction"])


@pytest.mark.parametrize(
    ("index", "shape", "rules"),
    [("i, j", "m, n", ["inner_persistent"]), ("j, i", "n, m", ["outer_persistent"])],
)
def test_a_masked_softmax_runs_along_either_axis(index, shape, rules):
    masked = f"T.if_then_else(j <= i, X[{index}], -30.0)"
    body = "Top = T.alloc_buffer((m,))\nSum = T.alloc_buffer((m,))"
    body += reduction("ij", "m, n", "SR", "Top[i]", f"T.max({{}}, {masked})", "-99")
    body += reduction("ij", "m, n", "SR", "Sum[i]", f"{{}} + T.exp({masked} - Top[i])")
    body += f"\nfor i, j in T.grid(m, n):\n    Y[{index}] = T.exp({masked} - Top[i]) / Sum[i]"
    sizes = [{"m": m, "n": n} for m, n in [(0, 4), (4, 0), (3, 5), (300, 203)]]
    compare(function({"X": shape, "Y": shape}, body, "mn"), rules, *sizes, rtol=1e-5)


def test_plain_sums_of_floats_keep_their_order():
    body = "for i, j in T.grid(m, n):\n    Rows[i] += X[i, j]\nfor i, j in T.grid(m, n):\n    Columns[j] += X[i, j]"
    module = tir.build(function({"X": "m, n", "Rows": "m", "Columns": "n"}, body, "mn"))
    x = np.random.default_rng(0).standard_normal((1003, 517), "float32")
    rows, columns = np.zeros(1003, "float32"), np.zeros(517, "float32")
    module(x, rows, columns)
    assert set(module.rules.values()) == {"reduction"}
    np.testing.assert_array_equal(rows, x.cumsum(axis=1)[:, -1])
    np.testing.assert_array_equal(columns, x.cumsum(axis=0)[-1])


def test_an_argmax_gives_the_first_of_equal_values():
    body = """
for i_, j_ in T.grid(50, 400):
    with T.block():
        i, j = T.axis.remap("SR", [i_, j_])
        with T.init():
            At[i] = -1
            Top[i] = -99.0
        at: T.int32 = T.Select(Top[i] >= X[i, j], At[i], j)
        top: T.float32 = T.Select(Top[i] >= X[i, j], Top[i], X[i, j])
        At[i] = at
        Top[i] = top"""
    compare(function({"X": "50, 400", "At": ["50", "int32"], "Top": "50"}, body), ["reduction"])


@pytest.mark.parametrize(
    ("name", "sizes"), [("full_sum", (700_001,)), ("row_sum", (3, 200_003)), ("column_sum", (9001, 70))]
)
def test_a_split_sum_is_the_same_on_any_number_of_threads(threads, name, sizes):
    func = getattr(workloads, name)(*sizes)
    assert "T.parallel" in tir.auto_schedule(func, "llvm").script()
    module, x, results = tir.build(func), np.random.default_rng(0).random(sizes, "float32"), []
    for count in (1, 2, 5):
        threads(count)
        module(x, out := arrays_for(func)[-1])
        results.append(out.tobytes())
    assert len(set(results)) == 1
    np.testing.assert_allclose(out, x.sum(axis=-1 if name == "row_sum" else 0, dtype="float64"), rtol=1e-5)


def test_a_batched_transpose_takes_other_operands_along():
    body = "for b, i, j in T.grid(p, m, n):\n    Y[b, i, j] = X[b, j, i] * 2 + Y[b, i, j]"
    sizes = [dict(zip("pmn", each, strict=True)) for each in [(0, 2, 2), (40, 3, 5), (2, 70, 1100)]]
    compare(function({"X": "p, n, m", "Y": "p, m, n"}, body, "pmn"), ["transpose"], *sizes)


def test_the_fallback_runs_no_step_of_an_empty_range_whose_length_would_wrap():
    text = """
        @T.prim_func
        def main(A: T.Buffer((4000,), "int64"), start: T.int64, stop: T.int64):
            for i in range(start, stop):
                old = A[i - start]
                while A[i - start] == old:
                    A[i - start] += 1
    """
    module, a = tir.build(from_source(text)), np.zeros(4000, "int64")
    module(a, 2**63 - 2000, -(2**63) + 2000)
    module(a, 5, 7)
    assert (list(module.rules.values()), a.sum()) == (["fallback"], 2)


def test_the_fallback_takes_the_outermost_independent_loop():
    scan = "for i in range(2, m):\n    for j in range(1, n):\n        X[i, j] += X[i, j - 1]\nreturn X[m - 1, n - 1]"
    compare(function({"X": "m, n"}, scan, "mn"), ["fallback"], {"m": 1, "n": 3}, {"m": 301, "n": 500})
    down = "for i in range(1, m):\n    for j in range(n):\n        X[i, j] += X[i - 1, j]"
    compare(function({"X": "m, n"}, down, "mn"), ["pointwise"], {"m": 5, "n": 70_001})
    chain = function({"X": "n"}, "for i in range(1, n):\n    X[i] += X[i - 1]", "n")
    assert tir.auto_schedule(chain, "llvm") is chain


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in range(n):\n    Y[i] = 7 // X[i]", "division by zero"),
        ("Unused = T.alloc_buffer((n,), 'int32')\nfor i in range(n):\n    Unused[i] = 7 // X[i]", "division by zero"),
        ("q = 7 // (n - 100000)\nfor i in range(n):\n    Y[i] = T.if_then_else(i < 0, q, 1)", "division by zero"),
        ("for i in range(n):\n    assert X[i] != 0, 'a zero'\n    Y[i] = X[i]", "a zero"),
    ],
)
def test_what_fails_as_written_still_fails(body, message):
    func = function({"X": ["n", "int32"], "Y": ["n", "int32"]}, body + "\nfor i in range(n):\n    Y[i] += 1", "n")
    x = np.ones(100_000, "int32")
    x[77_777] = 0
    with pytest.raises(tir.TirError, match=message):
        tir.build(func)(x, np.zeros_like(x))


def test_arrays_that_overlap_are_computed_as_written():
    func = function({"X": "n", "Y": "n"}, "for i in range(n):\n    Y[i] = X[i] + 1\nreturn Y[n - 1]", "n")
    module = tir.build(func)
    assert list(module.rules.values()) == ["pointwise"]
    # The first call with a kind of array goes through Python, and the later ones do not.
    for _ in range(2):
        room = np.zeros(100_001, "float32")
        assert module(room[:-1], room[1:]) == 100_000
        assert module(room, room) == 100_001
    with pytest.raises(tir.TirError, match="float32"):
        module(room, room.view("int32"))


def test_strided_arguments_are_read_by_their_strides():
    @T.prim_func
    def main(x: T.handle, Y: T.Buffer((300,), "float32")):
        across, down = T.int32(), T.int32()
        X = T.match_buffer(x, (300, 200), "float32", strides=(down, across))
        for i, k in T.grid(300, 200):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Y[vi] = 0
                Y[vi] += X[vi, vk]

    module, out = tir.build(main), np.zeros(300, "float32")
    room = np.random.default_rng(0).integers(0, 9, (600, 600)).astype("float32")
    for view in (room[:300, :200], room[::2, ::3], room.T[:300, :200]):
        module(view, out)
        np.testing.assert_array_equal(out, view.sum(axis=1))


@pytest.mark.parametrize("depth", [3, 70])
def test_a_linear_layer_with_a_symbolic_length_under_its_batch(depth):
    func = parse(f"""
        @T.prim_func
        def main(x: T.handle, W: T.Buffer((45, {depth})), y: T.handle):
            n = T.int64()
            X = T.match_buffer(x, (2, n, {depth}))
            Y = T.match_buffer(y, (n * 2, 45))
            for a, b, c in T.grid(n * 2, 45, {depth}):
                with T.block("linear"):
                    i, j, k = T.axis.remap("SSR", [a, b, c])
                    with T.init():
                        Y[i, j] = 0
                    Y[i, j] += X[i // n, i % n, k] * W[j, k]
    """)
    module, rng = tir.build(func, "llvm"), np.random.default_rng(0)
    assert set(module.rules.values()) == {"matmul", "gemv"}
    for n in (0, 1, 9):
        x, w = (rng.integers(-3, 4, shape).astype("float32") for shape in ((2, n, depth), (45, depth)))
        module(x, w, y := np.empty((2 * n, 45), "float32"))
        np.testing.assert_array_equal(y, x.reshape(-1, depth) @ w.T)
