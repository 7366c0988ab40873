"""The single-pass scan."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tir
from tests.support import Runner, needs_gpu, numpy_type
from tir.kernels import scan
from tir.kernels.scan import row_scanner
from tir.script import T

UFUNCS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


@pytest.fixture(params=["cuda-sim", "cuda"])
def target(request):
    return request.param


@functools.cache
def built(target, dtype, op="sum", **options):
    return Runner(target).build(scan(dtype, op, **options), is_verified=False)


def scanned(target, a, op="sum", **options):
    built(target, a.dtype.name, op, ndim=a.ndim, **options)(a, out := np.zeros_like(a))
    return out


@pytest.mark.parametrize(
    "shape", [(0, 5), (3, 0), (1, 1), (70, 3), (37, 24), (5, 64), (3, 65), (2, 256), (3, 257), (2, 256 * 33 + 4)]
)
def test_rows_of_any_length_and_number(target, shape):
    a = np.random.default_rng(0).integers(-(2**31), 2**31, shape, "int32")
    assert_array_equal(scanned(target, a, threads=64, items=4), a.cumsum(-1, "int32"))


def test_a_row_with_three_levels_of_tiles(target):
    a = np.random.default_rng(1).integers(-(2**62), 2**62, 64 * (1024 + 70) + 1)
    assert_array_equal(scanned(target, a, threads=32, items=2), a.cumsum())


@pytest.mark.parametrize(
    ("dtype", "op"),
    [("int8", "product"), ("uint16", "max"), ("int64", "min"), ("float16", "sum"), ("bfloat16", "sum")],
)
def test_each_kind_of_type_and_operator(target, dtype, op):
    for length in (50, 700):
        a = (np.random.default_rng(2).integers(-40, 40, length) * 2 + 1).astype(numpy_type(dtype))
        wide = a.astype("float32") if "float" in dtype else a
        expected = UFUNCS[op].accumulate(wide, dtype=wide.dtype).astype(a.dtype)
        assert scanned(target, a, op, threads=32, items=8).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("dtype", "op"), [("float32", "max"), ("float64", "sum")])
def test_negative_zeros_infinities_and_nans_are_kept(target, dtype, op):
    a = np.full(1000, -0.0, dtype)
    a[[300, 500, 800]] = 2, np.inf, np.nan
    out = scanned(target, a, op, threads=32, items=4)
    assert_array_equal(out, UFUNCS[op].accumulate(a))
    assert np.signbit(out[:300]).all()


def test_a_load_and_a_store_can_be_fused_in(target):
    count_rows = row_scanner("int32", "sum", threads=32, items=4)

    @T.prim_func
    def rank_from_the_end(A: T.Buffer((2, 300), "float32"), Out: T.Buffer((300, 2), "int64")):
        count_rows(2, 300, positive(A), reversed_into(Out))

    a, out = np.random.default_rng(3).standard_normal((2, 300), "float32"), np.zeros((300, 2), "int64")
    Runner(target)(rank_from_the_end, a, out)
    assert_array_equal(out, (a > 0).cumsum(1).T[::-1])


def positive(A):
    return lambda row, column: T.Cast("int32", A[row, column] > 0)


def reversed_into(Out):
    @T.macro
    def store(row, column, value):
        Out[299 - column, row] = value

    return store


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "bool"}, "integers or floats"),
        ({"op": "mean"}, "no operator 'mean'"),
        ({"ndim": 3}, "1 or 2 axes"),
        ({"threads": 48}, "48 threads"),
        ({"items": 3}, "3 items"),
    ],
)
def test_what_cannot_be_scanned_is_named(arguments, message):
    with pytest.raises(tir.TirError, match=message):
        scan(**{"dtype": "int32", **arguments})


def test_floats_are_the_same_on_every_run_stream_and_replay():
    cupy = needs_gpu()
    host = np.random.default_rng(4).random((1 << 24) + 5, "float32")
    module, first = tir.build(scan("float32", ndim=1), "cuda"), scanned("cuda", host)
    assert_allclose(first, host.cumsum(dtype="float64"), rtol=1e-5)
    a, outs = cupy.asarray(host), [cupy.zeros(host.size, "float32") for _ in range(4)]
    cupy.cuda.runtime.deviceSynchronize()
    streams, graphs = [cupy.cuda.Stream(non_blocking=True) for _ in outs], []
    for stream, out in zip(streams, outs, strict=True):
        with stream:
            stream.begin_capture()
            module(a, out)
            graphs.append(stream.end_capture())
    for stream, graph, out in zip(streams * 3, graphs * 3, outs * 3, strict=True):
        with stream:
            module(a, out)
            out.fill(0)
            graph.launch()
    cupy.cuda.runtime.deviceSynchronize()
    for out in outs:
        assert_array_equal(out.get(), first)


def test_a_row_of_more_than_two_to_the_31_elements():
    cupy = needs_gpu()
    a = cupy.ones((1 << 31) + 512, "uint8")
    tir.build(scan("uint8", ndim=1), "cuda")(a, out := cupy.zeros_like(a))
    assert (out.reshape(-1, 256) == (cupy.arange(256) + 1).astype("uint8")).all()
