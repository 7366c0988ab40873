"""float8 on every target, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tir
from tests.support import Runner, needs_gpu, numpy_type, parse
from tir.script import T

FORMATS = ["float8_e4m3fn", "float8_e5m2"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype):
    return np.arange(256, dtype="uint8").view(numpy_type(dtype))


def rounded(values, dtype):
    """ml_dtypes gives NaN where e4m3fn saturates."""
    values = values.astype("float32")
    return (values.clip(-448, 448) if dtype == "float8_e4m3fn" else values).astype(numpy_type(dtype))


def assert_same(actual, expected):
    """Zeros have their signs, and any NaN is as good as another."""
    actual, expected = (np.where(np.isnan(x), np.nan, x) for x in (actual.astype("f8"), expected.astype("f8")))
    assert_array_equal(actual.view("u8"), expected.view("u8"))


def near_every_boundary(dtype):
    """1024 floats: each value, each tie, and the floats on both sides of each tie."""
    values = every_value(dtype).astype("float32")
    finite = np.unique(values[np.isfinite(values)])
    past = 2 * finite[-1] - finite[-2]
    ladder = np.array([-past, *finite, past])
    ties = (ladder[1:] + ladder[:-1]) / 2
    others = np.array([np.inf, -np.inf, past, 3e38, -1e-45, 1e-30], "float32")
    return np.resize(np.concatenate([values, others, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)]), 1024)


def conversions(runner, dtype):
    return parse(f"""
        @T.prim_func
        def main(
            Codes: T.Buffer(256, "{dtype}"), Floats: T.Buffer(1024, "float32"), Wide: T.Buffer((2, 256), "float32"),
            Halves: T.Buffer(256, "float16"), Narrow: T.Buffer((2, 1024), "{dtype}"),
        ):
            T.func_attr({{"tir.noalias": True}})
            for i in {runner.loop(64)}:
                for j in range(4):
                    Wide[0, i * 4 + j] = Codes[i * 4 + j]
                for j in T.vectorized(4):
                    Wide[1, i * 4 + j] = Codes[i * 4 + j]
                    Halves[i * 4 + j] = Codes[i * 4 + j]
                for j in range(16):
                    Narrow[0, i * 16 + j] = Floats[i * 16 + j]
                for j in T.vectorized(16):
                    Narrow[1, i * 16 + j] = Floats[i * 16 + j]
    """)


def assert_converts(runner, dtype):
    codes, floats = every_value(dtype), near_every_boundary(dtype)
    wide, halves, narrow = np.zeros((2, 256), "f4"), np.zeros(256, "f2"), np.zeros((2, 1024), codes.dtype)
    runner(conversions(runner, dtype), codes, floats, wide, halves, narrow, is_verified=dtype == FORMATS[0])
    for each in (*wide, halves):
        assert_same(each, codes)
    for each in narrow:
        assert_same(each, rounded(floats, dtype))


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_value_widens_exactly_and_floats_round_to_even(anywhere, dtype):
    assert_converts(anywhere, dtype)


def test_only_sm_89_and_later_convert_with_an_instruction_and_then_in_pairs():
    for arch, count in (("sm_75", 0), ("sm_89", 8)):
        source = tir.build(conversions(Runner("cuda"), FORMATS[0]), f"cuda-sim -arch={arch}").device_source
        assert source.rpartition("__global__")[2].count("floatx2_to_e4m3x2(") == count
    assert_converts(Runner("cuda -arch=sm_75"), FORMATS[0])


@pytest.mark.parametrize("dtype", FORMATS)
def test_arithmetic_computes_in_float32_and_rounds_once(anywhere, dtype):
    other = FORMATS[dtype == FORMATS[0]]
    a, b = every_value(dtype), np.random.default_rng(0).permutation(every_value(dtype))
    x, y = a.astype("f4"), b.astype("f4")
    cases = {
        "A[i] + B[i]": x + y,
        "A[i] * B[i]": x * y,
        "-A[i]": -x,
        "T.max(A[i], B[i])": np.where(x > y, x, y),
        "T.sqrt(A[i])": np.sqrt(x),
        "T.nextafter(A[i], B[i])": np.where(x == y, b, np.nextafter(a, b)),
        f"T.Select(T.isinf(A[i]), T.max_value('{dtype}'), Table[i % 2])": np.where(
            np.isinf(x), float(ml_dtypes.finfo(a.dtype).max), [0.3, -3] * 128
        ),
        f"T.Cast('{other}', A[i])": rounded(x, other),
        "T.Cast('int8', A[i])": np.nan_to_num(x).clip(-128, 127).astype("i1"),
        "T.Cast('bfloat16', A[i])": x,
        "T.Cast('float64', A[i])": x,
        "i * 300": np.arange(256) * 300,
        "A[i] < B[i]": x < y,
        f"T.reinterpret('{dtype}', T.reinterpret('uint8', A[i]) ^ T.uint8(128))": -x,
    }
    stores = "; ".join(f"Out[{row}, i] = {text}" for row, text in enumerate(cases))
    program = parse(
        f"""
        @T.prim_func
        def main(A: T.Buffer(256, dtype), B: T.Buffer(256, dtype), Out: T.Buffer(({len(cases)}, 256), dtype)):
            for i in {anywhere.loop(256)}:
                Table = T.const_buffer([0.3, -3], (2,), dtype)
                {stores}
    """,
        dtype=dtype,
    )
    anywhere(program, a, b, out := np.zeros((len(cases), 256), a.dtype), is_verified=False)
    for row, expected in zip(out, cases.values(), strict=True):
        assert_same(row, rounded(expected, dtype))


def test_lanes_exchange_float8(gpu):
    @T.prim_func
    def main(A: T.Buffer(32, "float8_e5m2")):
        for t in T.thread_binding(32, thread="threadIdx.x"):
            A[t] = T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), A[t], 31, 32)

    gpu(main, a := every_value("float8_e5m2")[:32])
    assert a.view("uint8").tolist() == list(range(31, -1, -1))


def test_names_constants_and_promotion():
    assert T.float8_e4m3.dtype is T.e4m3_float8.dtype is T.float8_e4m3fn.dtype
    assert tir.ir.DType("e5m2_float8x4") == "float8_e5m2x4"
    assert (T.float8_e4m3fn() + T.float8_e5m2()).dtype == "float32"
    assert T.cast(T.float32(1e9), "float8_e4m3fn").value == T.max_value("float8_e4m3fn").value == 448
    assert T.cast(T.float32(61440), "float8_e5m2").value == np.inf
    with pytest.raises(tir.TirError, match="ends at 448"):
        T.float8_e4m3fn(500)
    with pytest.raises(tir.TirError, match="has no infinity"):
        T.infinity("float8_e4m3fn")


def doubling(dtype):
    @T.prim_func
    def main(A: T.Buffer(4, dtype)):
        for i in range(4):
            A[i] = A[i] + A[i]

    return main


@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.parametrize("dtype", FORMATS)
def test_torch_tensors_are_arguments(dtype, target):
    torch = pytest.importorskip("torch")
    if target == "cuda":
        needs_gpu()
    module = tir.build(doubling(dtype), target)
    tensor = torch.tensor([1, -2, 0.5, 3], device="cpu" if target == "llvm" else "cuda").to(getattr(torch, dtype))
    module(tensor)
    module(tensor)  # The second call takes the native path.
    assert tensor.float().tolist() == [4, -8, 2, 12]
    for wrong in (torch.uint8, torch.float8_e4m3fnuz, getattr(torch, FORMATS[dtype == FORMATS[0]])):
        with pytest.raises(tir.TirError, match=f"must be a {dtype} array"):
            module(tensor.view(wrong))


def test_the_e4m3_of_ml_dtypes_that_has_infinities_is_another_type():
    with pytest.raises(tir.TirError, match="must be a float8_e4m3fn array .* but got a float8_e4m3 array"):
        tir.build(doubling("float8_e4m3"))(np.zeros(4, ml_dtypes.float8_e4m3))
