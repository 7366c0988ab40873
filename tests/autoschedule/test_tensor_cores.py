"""Products of half floats, from plain loops to the tensor cores, against float64."""

import functools
import itertools

import numpy as np
import pytest

import tir
from scripts.bench import workloads
from tests.support import _call_on_gpu, has_gpu, numpy_type, parse
from tir.script import T

LAYOUTS = ["mk nk", "mk kn", "km nk", "km kn"]
TINY = [(5, 8, 8), (72, 136, 200), (33, 70, 19), (8, 8, 0), (0, 8, 8)]
RAGGED = [
    (8, 8, 8),
    (129, 257, 65),
    (136, 264, 72),
    (16, 520, 4104),
    (1000, 1000, 1000),
    (2056, 2312, 136),
    (2049, 1031, 77),
]


@pytest.fixture(params=["cuda-sim", "cuda-sim -arch=sm_80", "cuda", "cuda -arch=sm_90"])
def target(request):
    if "sim" not in request.param and not has_gpu():
        pytest.skip("there is no GPU")
    return request.param


def product(layout, sizes, dtype, result="{}", out="mn"):
    """`Out = result(A @ B + Bias)`. A letter is an axis, and `b` is the batch."""
    a, b = layout.split()

    def at(axes):
        return ", ".join(axes)

    def shape(axes):
        return f"({at(axes.upper())},)"

    text = f"""
    @T.prim_func
    def main(A: T.Buffer({shape(a)}, dtype), W: T.Buffer({shape(b)}, dtype), Bias: T.Buffer((N,), dtype),
             Out: T.Buffer({shape(out)}, "float32")):
        for {at(out)} in T.grid{shape(out)}:
            total = T.Cast("float32", Bias[n])
            for k in range(K):
                total += T.Cast("float32", A[{at(a)}]) * T.Cast("float32", W[{at(b)}])
            Out[{at(out)}] = {result.format("total")}
    """
    return parse(text, dtype=dtype, **{name.upper(): size for name, size in sizes.items()})


def check(module, target, layout, sizes, dtype, finish=lambda x: x, out="mn", offset=0):
    rng = np.random.default_rng(0)

    def random(axes):
        shape = [sizes[axis] for axis in axes]
        return (
            rng.standard_normal(int(np.prod(shape)) + offset, "float32")
            .astype(numpy_type(dtype))[offset:]
            .reshape(shape)
        )

    a, b, bias = map(random, [*layout.split(), "n"])
    result = np.full([sizes[axis] for axis in out], np.nan, "float32")
    (module if "sim" in target else functools.partial(_call_on_gpu, module))(a, b, bias, result)
    expected = np.einsum(f"{layout.replace(' ', ',')}->{out}", a.astype("float64"), b.astype("float64"), optimize=True)
    expected = finish(expected + bias.astype("float64").reshape([-1 if axis == "n" else 1 for axis in out]))
    np.testing.assert_allclose(result, expected, atol=2e-6 * (sizes["k"] + 8), err_msg=str(sizes))


@pytest.mark.parametrize(("layout", "dtype"), list(zip(LAYOUTS, itertools.cycle(["bfloat16", "float16"]))))
def test_any_sizes_in_each_layout(target, layout, dtype):
    module = tir.build(product(layout, {axis: T.int32() for axis in "mnk"}, dtype), target)
    assert set(module.rules.values()) == {"matmul"}
    assert ("wgmma" in module.device_source) == ("arch" not in target)
    for sizes in TINY if "sim" in target else TINY + RAGGED:
        check(module, target, layout, dict(zip("mnk", sizes, strict=True)), dtype)
    check(module, target, layout, {"m": 16, "n": 24, "k": 32}, dtype, offset=1)


@pytest.mark.parametrize("sizes", [(16, 72, 2048), (200, 264, 64), (1024, 1024, 1024), (2048, 2304, 520)], ids=str)
def test_constant_sizes_with_an_epilogue(target, sizes):
    if "sim" in target and sizes[0] > 200:
        pytest.skip("too large for the simulator")
    sizes = dict(zip("mnk", sizes, strict=True))
    module = tir.build(product("mk nk", sizes, "bfloat16", "T.max({}, 0)", "nm"), target)
    check(module, target, "mk nk", sizes, "bfloat16", lambda x: np.maximum(x, 0), "nm")


@pytest.mark.parametrize("sizes", [(70, 24, 64), (130, 520, 72), (2000, 4008, 128)], ids=str)
def test_half_results_whose_rows_start_within_a_sector(target, sizes):
    if "sim" in target and sizes[0] > 200:
        pytest.skip("too large for the simulator")
    m, n, k = sizes
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, k)).astype("float16") for rows in (m, n))
    out = np.full((m, n), np.nan, "float16")
    module = tir.build(workloads.linear(m, n, k, "float16"), target)
    (module if "sim" in target else functools.partial(_call_on_gpu, module))(a, b, out)
    np.testing.assert_array_equal(out, a.astype("float32") @ b.astype("float32").T)


@pytest.mark.parametrize("layout", ["bmk bkn", "bmk nk", "mbk nbk", "mkb bnk"])
def test_batches_that_are_shared_interleaved_or_innermost(target, layout):
    sizes = {"b": 3, "m": 40, "n": 24, "k": 72}
    module = tir.build(product(layout, sizes, "float16", out="bmn"), target)
    assert "mma" in module.device_source
    check(module, target, layout, sizes, "float16", out="bmn")


def test_float32_operands_stay_off_the_tensor_cores():
    source = tir.build(product("mk nk", dict.fromkeys("mnk", 64), "float32"), "cuda-sim").device_source
    assert "mma" not in source


def test_nvrtc_takes_both_kernels():
    pytest.importorskip("cupy")
    module = tir.build(product("km kn", dict.fromkeys("mnk", 2048), "bfloat16"), "cuda -arch=sm_90a")
    aligned, unaligned = module.device_source.split("__global__")[1:3]
    assert ("tma_load" in aligned, "tma_load" in unaligned, "wgmma_n" in unaligned) == (True, False, True)
