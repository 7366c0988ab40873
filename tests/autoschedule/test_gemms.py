"""GEMMs that are scheduled as tile programs: other spellings, narrow types, computed operands and other reductions."""

import numpy as np
import pytest

import tir
from tests.support import Runner, parse
from tests.tile.programs import integers, product
from tir.script import from_source
from tir.transforms.autoschedule import schedule_function
from tir.transforms.targets import resolve_target

pytestmark = pytest.mark.parametrize("target", ["cuda-sim", "cuda"])


def reduction(arrays, axes, result, update, start="0"):
    """`arrays` are the arguments by name, and `axes` the extents. Those that `result` lacks are reduced."""
    params = ", ".join(f'{name}: T.Buffer({each.shape}, "{each.dtype}")' for name, each in arrays.items())
    kinds = "".join("S" if name in result.split("[")[1] else "R" for name in axes)
    loops = ", ".join(f"{name}_" for name in axes)
    return parse(f"""
        @T.prim_func
        def main({params}):
            for {loops} in T.grid({", ".join(map(str, axes.values()))}):
                with T.block("sum"):
                    {", ".join(axes)} = T.axis.remap("{kinds}", [{loops}])
                    with T.init():
                        {result} = {start}
                    {result} = {update}
    """)


def check(target, arrays, axes, result, update, expected, start="0", instruction="mma", rules=("matmul",)):
    func = reduction(arrays, axes, result, update, start)
    run = Runner(target).build(func, is_verified=False)
    run(*arrays.values())
    np.testing.assert_array_equal(arrays["C"], expected)
    if "sim" in target:
        assert (set(run.rules.values()), "mma" in run.device_source) == (set(rules), instruction == "mma")
    return func


WIDE = 'T.Cast("float32", {})'.format
A, B = WIDE("A[i, k]"), WIDE("B[j, k]")
MATRIX = {"i": 70, "j": 40, "k": 72}


def operands(a="float16", b="float16", c="float32"):
    return {"A": integers(70, 72, dtype=a), "B": integers(40, 72, dtype=b), "C": np.zeros((70, 40), c)}


@pytest.mark.parametrize(
    ("term", "reference"),
    [
        (f"{A} * {WIDE('B[j, 0]')} * {B} * 0.5", lambda a, b: product(a, b.T) * b[:, 0] / 2),
        (f"T.if_then_else(k <= i, {A}, T.float32(0)) * {B}", lambda a, b: product(np.tril(a), b.T)),
        (f"{WIDE('T.abs(A[i, k])')} * {WIDE('B[j, k] + B[j, 0]')}", lambda a, b: product(abs(a), (b + b[:, :1]).T)),
    ],
    ids=["scales", "a mask", "both computed"],
)
def test_a_product_reaches_the_tensor_cores_however_it_is_spelt(target, term, reference):
    arrays = operands()
    check(target, arrays, MATRIX, "C[i, j]", f"C[i, j] + {term}", reference(arrays["A"], arrays["B"]))


@pytest.mark.parametrize(
    "types",
    [("int8", "int8", "int32"), ("float8_e4m3fn",) * 2 + ("float32",), ("bfloat16", "int8", "float32")],
    ids=str,
)
def test_narrow_types(target, types):
    arrays = operands(*types)
    term = f'T.Cast("{types[2]}", A[i, k]) * T.Cast("{types[2]}", B[j, k])'
    check(target, arrays, MATRIX, "C[i, j]", f"C[i, j] + {term}", product(arrays["A"], arrays["B"].T))


@pytest.mark.parametrize("rows", [1, 24])
def test_four_bit_weights_are_decoded_in_registers(target, rows):
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (136, 32)).astype("int32")
    arrays = {"X": integers(rows, 256), "W": words, "S": integers(136, 2), "C": np.zeros((rows, 136), "f4")}
    weight = 'T.Cast("float16", (W[j, k // 8] >> (k % 8 * 4) & 15) - 8) * S[j, k // 128]'
    weights = ((words[..., None] >> np.arange(0, 32, 4) & 15) - 8).reshape(136, 256) * arrays["S"].repeat(128, 1)
    update = f"C[i, j] + {WIDE('X[i, k]')} * {WIDE(weight)}"
    check(target, arrays, {"i": rows, "j": 136, "k": 256}, "C[i, j]", update, product(arrays["X"], weights.T))


def test_an_expert_and_gathered_rows_are_read_where_they_lie_and_checked(target):
    x, w, rows, experts = integers(9, 64), integers(3, 24, 64), np.arange(40, dtype="i4") % 9, np.array([2, 0], "i4")
    arrays = {"X": x, "W": w, "Rows": rows.reshape(2, 20), "E": experts, "C": np.zeros((2, 20, 24), "f4")}
    update = f"C[g, i, j] + {WIDE('X[Rows[g, i], k]')} * {WIDE('W[E[g], j, k]')}"
    expected = product(x[arrays["Rows"]], w[experts].transpose(0, 2, 1))
    func = check(target, arrays, {"g": 2, "i": 20, "j": 24, "k": 64}, "C[g, i, j]", update, expected)
    experts[1] = 3
    with pytest.raises(tir.TirError, match="axis 0 of `W`"):
        tir.build(func, "cuda-sim")(*arrays.values())


def test_a_padded_convolution_is_an_implicit_gemm(target):
    arrays = {"X": integers(2, 5, 5, 16), "W": integers(24, 3, 3, 16), "C": np.zeros((2, 5, 5, 24), "f4")}
    pixel = "T.if_then_else(0 < y + r < 6 and 0 < x + s < 6, X[n, y + r - 1, x + s - 1, c], T.float16(0))"
    padded = np.pad(arrays["X"].astype("f4"), ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("nyxcrs,frsc->nyxf", windows, arrays["W"].astype("f4"))
    axes = {"n": 2, "y": 5, "x": 5, "f": 24, "r": 3, "s": 3, "c": 16}
    check(target, arrays, axes, "C[n, y, x, f]", f"C[n, y, x, f] + {WIDE(pixel)} * {WIDE('W[f, r, s, c]')}", expected)


def test_a_reduction_that_is_no_product_is_tiled_too(target):
    arrays = {"A": integers(70, 19, dtype="int32"), "B": integers(19, 20, dtype="int32"), "C": np.zeros((70, 20), "i4")}
    expected = (arrays["A"][:, :, None] + arrays["B"] + 10).min(1)
    update = "T.min(C[i, j], A[i, k] + B[k, j] + 10)"
    check(target, arrays, {"i": 70, "j": 20, "k": 19}, "C[i, j]", update, expected, "99", instruction=None)


def test_the_schedule_is_a_tile_program_that_can_be_edited_and_built_again(target):
    arrays = operands("float16", "int8")
    func = reduction(arrays, MATRIX, "C[i, j]", f"C[i, j] + {A} * {B}")
    text = tir.auto_schedule(func, target).script()
    assert "T.gemm(" in text
    Runner(target)(from_source(text.replace("T.fill(acc, T.float32(0.0))", "T.fill(acc, 1)")), *arrays.values())
    np.testing.assert_array_equal(arrays["C"], product(arrays["A"], arrays["B"].T) + 1)


@pytest.mark.parametrize(("dtype", "low", "high"), [("float16", -512, 511), ("bfloat16", -64, 63)])
def test_small_integers_are_converted_exactly(target, dtype, low, high):
    values = np.arange(low - 2, high + 3, dtype="i4")
    got = Runner(target).map(f'T.Cast("{dtype}", T.min(T.max(X[i], {low}), {high}))', dtype, X=values[-1024:])
    assert got.tobytes() == values[-1024:].clip(low, high).astype("f4").astype(got.dtype).tobytes()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("field", ["(X[i] >> 4 & 15) - 8", "X[i] & 63", "(X[i] & 7) + 20", "X[i] % 50 - 7"])
def test_a_bit_field_is_converted_exactly(target, dtype, field):
    x = np.arange(-500, 524, dtype="i4") * 77
    got = Runner(target).map(f'T.Cast("{dtype}", {field})', dtype, X=x)
    assert got.tobytes() == eval(field.replace("X[i]", "x")).astype("f4").astype(got.dtype).tobytes()


def gated(m, n, k, dtype="float16", first="X[i, k]", second="X[i, k]", out="Y[i, j]"):
    return parse(f"""
        @T.prim_func
        def main(X: T.Buffer(({m}, {k}), "{dtype}"), A: T.Buffer(({n}, {k}), "{dtype}"),
                 B: T.Buffer(({k}, {n}), "{dtype}"), Y: T.Buffer({(m, n) if out == "Y[i, j]" else (n, m)}, "float32")):
            Gate, Up = T.alloc_buffer(({m}, {n}), "float32"), T.alloc_buffer(({m}, {n}), "float32")
            Active = T.alloc_buffer(({m}, {n}), "float32")
            for a, b, c in T.grid({m}, {n}, {k}):
                with T.block("gate"):
                    i, j, k = T.axis.remap("SSR", [a, b, c])
                    with T.init():
                        Gate[i, j] = 0
                    Gate[i, j] += {WIDE(first)} * {WIDE("A[j, k]")}
            for i, j in T.grid({m}, {n}):
                Active[i, j] = T.max(Gate[i, j], 0)
            for a, b, c in T.grid({m}, {n}, {k}):
                with T.block("up"):
                    i, j, k = T.axis.remap("SSR", [a, b, c])
                    with T.init():
                        Up[i, j] = 1
                    Up[i, j] += {WIDE("B[k, j]")} * {WIDE(second)}
            for i, j in T.grid({m}, {n}):
                {out} = Active[i, j] * Up[i, j]
    """)


@pytest.mark.parametrize(
    ("sizes", "options", "rules"),
    [
        ((70, 40, 72), {}, ["matmul"]),
        ((72, 40, 72), {"out": "Y[j, i]"}, ["matmul"]),
        ((24, 16, 6144), {}, ["matmul", "reduction"]),
        ((70, 40, 72), {"second": "T.abs(X[i, k])"}, ["matmul", "matmul"]),
        ((70, 40, 72), {"dtype": "float32"}, ["matmul", "matmul"]),
        ((2, 40, 72), {}, ["gemv", "gemv"]),
    ],
    ids=["plain", "transposed", "split-K", "nothing shared", "float32", "skinny"],
)
def test_two_gemms_that_share_an_operand_and_an_epilogue_are_one_kernel(target, sizes, options, rules):
    (m, n, k), dtype = sizes, options.get("dtype", "float16")
    x, a, b = integers(m, k, dtype=dtype), integers(n, k, dtype=dtype), integers(k, n, dtype=dtype)
    expected = np.maximum(product(x, a.T), 0) * (product(abs(x) if "second" in options else x, b) + 1)
    expected = expected.T if "out" in options else expected
    func = gated(*sizes, **options)
    Runner(target).build(func, is_verified=False)(x, a, b, y := np.zeros(expected.shape, "float32"))
    np.testing.assert_array_equal(y, expected)
    assert rules_for_aligned_arrays(func) == rules


def rules_for_aligned_arrays(func):
    scheduled = schedule_function(func, resolve_target("cuda-sim"), dict.fromkeys(func.params, 0))
    return [each.attrs["tir.rule"] for each in tir.ir.walk(scheduled, tir.ir.DeviceRegion)]


@pytest.mark.parametrize("b", ["B[j, k]", "B[k, j]"])
def test_factors_that_are_cut_to_tf32_reach_the_tensor_cores(target, b):
    a, other = integers(136, 72, dtype="float32"), integers(136, 72, dtype="float32")
    arrays = {"A": a * np.float32(1 + 2**-12), "B": other if b == "B[j, k]" else other.T.copy()}
    arrays["C"] = np.zeros((136, 136), "float32")
    rules = ["matmul"] if b == "B[j, k]" else ["matmul", "transpose"]
    update = f"C[i, j] + T.tf32(A[i, k]) * T.tf32({b})"
    check(target, arrays, {"i": 136, "j": 136, "k": 72}, "C[i, j]", update, product(a, other.T), rules=rules)


@pytest.mark.parametrize(("dtype", "block", "k"), [("float8_e4m3fn", 128, 320), ("int8", 32, 96)])
def test_scales_for_blocks_of_k_are_applied_to_each_steps_sum(target, dtype, block, k):
    a, b, blocks = integers(70, k, dtype=dtype), integers(40, k, dtype=dtype), -(-k // block)
    arrays = {"A": a, "B": b, "S": integers(70, blocks, dtype="float32"), "R": integers(2, blocks, dtype="float32")}
    arrays["C"] = np.zeros((70, 40), "float32")
    left = a.astype("float32") * arrays["S"].repeat(block, 1)[:, :k]
    right = b.astype("float32") * arrays["R"].repeat(32, 0).repeat(block, 1)[:40, :k]
    update = f"C[i, j] + {A} * S[i, k // {block}] * ({B} * R[j // 32, k // {block}])"
    check(target, arrays, {**MATRIX, "k": k}, "C[i, j]", update, left @ right.T)
