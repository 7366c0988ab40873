"""Each rule, on the benchmark's own functions, against NumPy at odd, tiny and empty sizes."""

import functools
import math
from unittest import mock

import numpy as np
import pytest

import tir
from scripts.bench import workloads
from tests.support import Runner, assert_round_trips, has_gpu
from tir.interpreter.kernel import SimulatedKernel
from tir.script import T


def softmax(x):
    exp = np.exp(x - x.max(axis=1, keepdims=True, initial=-1e30))
    return exp / exp.sum(axis=1, keepdims=True)


def gelu(y):
    return 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))


def mean(x):
    return x.sum(axis=1, keepdims=True) / max(x.shape[1], 1)


def normalised(x):
    return x / np.sqrt(mean(x * x) + 1e-5)


REFERENCES = {
    "add": np.add,
    "bias_gelu": lambda x, bias: gelu(x + bias),
    "softmax": softmax,
    "layer_norm": lambda x, w, b: normalised(x - mean(x)) * w + b,
    "rms_norm": lambda x, w: normalised(x) * w,
    "transpose": np.transpose,
    "row_sum": lambda a: a.sum(axis=1),
    "column_sum": lambda a: a.sum(axis=0),
    "full_sum": np.sum,
    "gemv": np.matmul,
    "matmul": np.matmul,
}
MATRICES = [
    (0, 5),
    (5, 0),
    (1, 1),
    (3, 7),
    (70, 24),
    (37, 200),
    (131, 20),
    (67, 301),
    (7, 510),
    (9, 1000),
    (5, 4099),
    (2, 8192),
    (1030, 33),
    (2, 40_003),
    (1, 70_001),
]
SIZES = {
    "add": [(0,), (1,), (7,), (1024,), (5003,)],
    "full_sum": [(0,), (1,), (7,), (1000,), (40_000,), (100_003,)],
    "matmul": [(0, 5, 3), (5, 6, 0), (1, 1, 1), (3, 40, 50), (33, 70, 19), (64, 128, 32)],
}
# Only a real GPU or processor has time for enough rows to take these paths.
LARGE = [(600, 40_000), (300, 70_001), (140, 131_072), (20_000, 1025), (100_000, 24), (8, 400_037)]
LARGE_ON_HOST = [(20, 70_001), (2000, 1025), (50_000, 24), (3, 400_037)]
LARGE_SIZES = {
    "add": [(3_000_001,)],
    "full_sum": [(30_000_001,)],
    "matmul": [(8, 8, 5000), (1500, 1700, 333), (2048, 1024, 256)],
}


def build(func, target):
    return Runner(target).build(func, is_verified=False)


def check(run, name, sizes, misaligned=False):
    rng = np.random.default_rng(sum(sizes))
    buffers = getattr(workloads, name)(*sizes).buffers
    arrays = []
    for buffer in buffers:
        shape = [int(size) for size in buffer.shape]
        count, dtype = math.prod(shape) + 1, str(buffer.dtype)
        is_output = buffer is buffers[-1]
        room = np.full(count, 777, dtype) if is_output else rng.standard_normal(count, "float32").astype(dtype)
        arrays.append((room[1:] if misaligned else room[:-1]).reshape(shape))
    *inputs, out = arrays
    expected = REFERENCES[name](*(each.astype("float64") for each in inputs))
    run(*arrays)
    tolerance = 2e-3 if out.dtype == "float16" else 2e-5
    scale = np.abs(expected).max(initial=1e-3) if name != "full_sum" else math.sqrt(sizes[0] + 1) * 10
    np.testing.assert_allclose(out, expected, rtol=tolerance, atol=tolerance * scale, err_msg=str(sizes))


def sizes_for(name, target):
    large = {"llvm": LARGE_ON_HOST, "cuda": LARGE if has_gpu() else []}.get(target, [])
    return SIZES.get(name, MATRICES) + (LARGE_SIZES.get(name, large) if large else [])


@pytest.mark.parametrize("name", REFERENCES)
def test_constant_sizes(scheduled, name):
    sizes = sizes_for(name, scheduled.target)
    # Each is a build of its own, so the targets share them out.
    if not has_gpu():
        sizes = sizes[{"llvm": 0, "cuda-sim": 1, "cuda": 0}[scheduled.target] :: 2]
    for each in sizes[-1:] if scheduled.target == "cuda" and not has_gpu() else sizes:
        check(build(getattr(workloads, name)(*each), scheduled.target), name, each)


@pytest.mark.parametrize("name", REFERENCES)
def test_an_empty_tensor_is_neither_read_nor_written(name):
    for sizes in SIZES.get(name, MATRICES):
        if 0 in sizes:
            check(build(getattr(workloads, name)(*sizes), "cuda-sim"), name, sizes)


def most_blocks(run, name, sizes):
    with mock.patch.object(SimulatedKernel, "run", autospec=True, side_effect=SimulatedKernel.run) as launches:
        check(run, name, sizes)
    return max(math.prod(call.args[1]) for call in launches.call_args_list)


@functools.cache
def symbolic(name):
    return getattr(workloads, name)(*(T.int32() for _ in SIZES.get(name, MATRICES)[0]))


@pytest.mark.parametrize("name", REFERENCES)
def test_symbolic_sizes(scheduled, name):
    if scheduled.target == "cuda" and not has_gpu() and name not in ("add", "matmul"):
        pytest.skip("there is no GPU")
    run = build(symbolic(name), scheduled.target)
    for sizes in sizes_for(name, scheduled.target):
        check(run, name, sizes)
    if scheduled.target != "cuda":
        check(run, name, (40, 64, 32)[-len(sizes) :], misaligned=True)
    if scheduled.target == "cuda-sim" and name not in SIZES:
        for sizes in (30_000, 7), (1500, 200), (2, 150_001):
            assert most_blocks(run, name, sizes) >= 8, f"{sizes} would leave a GPU idle"


def test_the_simulator_prepares_only_the_kernels_that_a_call_takes():
    run = build(symbolic("column_sum"), "cuda-sim")
    with mock.patch.object(
        SimulatedKernel, "__init__", autospec=True, side_effect=SimulatedKernel.__init__
    ) as prepared:
        check(run, "column_sum", (70, 640))
    assert prepared.call_count == 1 < len(run.rules)


@pytest.mark.parametrize(
    ("name", "sizes", "rules"),
    [
        ("bias_gelu", (512, 4096), {"pointwise"}),
        ("softmax", (512, 4096), {"inner_persistent"}),
        ("softmax", (512, 131072), {"inner_persistent"}),
        ("softmax", (2, 131072), {"reduction", "pointwise"}),
        ("transpose", (512, 4096), {"transpose"}),
        ("column_sum", (512, 4096), {"reduction"}),
        ("gemv", (512, 4096), {"gemv"}),
        ("matmul", (2048, 2048, 512), {"matmul"}),
        ("matmul", (128, 128, 4096), {"matmul", "reduction"}),
    ],
)
def test_the_module_names_the_rule_of_each_kernel(name, sizes, rules):
    func = getattr(workloads, name)(*sizes)
    module = tir.build(func, "cuda-sim")
    assert set(module.rules.values()) == rules
    assert all(f" {kernel}(" in module.device_source for kernel in module.rules)
    by_hand = tir.auto_schedule(func, "cuda-sim")
    assert_round_trips(by_hand)
    assert tir.auto_schedule(by_hand, "cuda-sim") is by_hand
    assert tir.build(by_hand, "cuda-sim").device_source == module.device_source


@pytest.mark.parametrize("length", [40_000, 70_001])
def test_a_long_row_that_is_masked_or_far_from_zero_is_right(scheduled, length):
    x = np.random.default_rng(0).standard_normal((2, length), "float32")
    x[0, : length - 5] = -np.inf
    x[1] += 1000
    out = np.zeros_like(x)
    build(workloads.softmax(2, length, "float32"), scheduled.target)(x, out)
    np.testing.assert_allclose(out, softmax(x.astype("float64")), rtol=1e-4)
    x[0] = 5
    ones = np.ones(length, "float32")
    build(workloads.layer_norm(2, length, "float32"), scheduled.target)(x, ones, ones, out)
    np.testing.assert_allclose(out[1], normalised(x - mean(x.astype("float64")))[1] + 1, atol=2e-3)
