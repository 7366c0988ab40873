"""`tir.jit`, on plain loops and threads. tests/tile has it on tiles."""

import dataclasses
import os
import pickle
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tir
from tests.support import needs_gpu
from tir.script import T
from tir.tools.jit import kernel as kernels


@pytest.fixture
def builds():
    with mock.patch.object(kernels, "build", wraps=kernels.build) as spy:
        yield spy


def floats(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


@tir.jit
def row_sums(X, scale=1.0, *, shift: T.float32 = 0.0):
    n, m = T.const("n"), T.dynamic("m")
    X: T.Tensor((m, n), X.dtype)
    Y = T.empty((m,), X.dtype)
    half = n // 2
    for i in range(m):
        parts = T.alloc_buffer((half,), X.dtype, scope="local")
        total = 0.0
        for j in range(half):
            parts[j] = X[i, 2 * j] + X[i, 2 * j + 1]
            total += parts[j]
        Y[i] = total * scale + shift
    return Y


@tir.jit(out_idx=[0, -1])
def split(n, dtype="float32"):
    m = T.dynamic("m")

    @T.prim_func
    def main(Low: T.Buffer((m - n,), dtype), Offsets: T.Buffer((m + 1,), dtype), High: T.Buffer((n,), dtype)):
        for i in range(m - n):
            Low[i] = Offsets[i]
        for i in range(n):
            High[i] = Offsets[m - n + i]

    return main


def test_constants_and_python_values_specialise_and_dynamic_sizes_and_scalars_do_not(builds):
    x, sums = floats(3, 4), tir.jit(row_sums.__wrapped__)  # With none of the builds of other tests.
    for _ in range(2):
        assert sums(x).tolist() == x.sum(1).tolist()
        assert sums(floats(5, 4), shift=2).tolist() == (floats(5, 4).sum(1) + 2).tolist()
        assert sums(X=x, scale=1.0, shift=0.5).tolist() == (x.sum(1) + 0.5).tolist()
        assert builds.call_count == 1
    assert sums(x, 2.0).tolist() == (x.sum(1) * 2).tolist()
    assert sums(floats(3, 2)).tolist() == floats(3, 2).sum(1).tolist()
    assert builds.call_count == 3


def test_a_factory_gives_one_kernel_for_equal_arguments_which_allocates_its_outputs():
    kernel = split(2)
    assert kernel is split(n=2, dtype="float32") is not split(3)
    for _ in range(2):
        low, high = kernel(floats(6))
        assert (low.tolist(), high.tolist()) == ([0, 1, 2], [3, 4])
    assert [each.tolist() for each in pickle.loads(pickle.dumps(kernel))(Offsets=floats(4))] == [[0], [1, 2]]
    assert pickle.loads(pickle.dumps(split)) is split


def test_values_that_python_takes_for_equal_are_kept_apart():
    @dataclasses.dataclass
    class Options:
        tile: int

    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        scale: float

    @tir.jit
    def make(value, *more, **options):
        return tir.script.from_source("@T.prim_func\ndef main():\n    pass")

    values = [
        1,
        True,
        1.0,
        "1",
        0.0,
        -0.0,
        (1, 2),
        (1.0, 2),
        [1, 2],
        {"a": 1},
        Options(1),
        Options(2),
        Frozen(1),
        Frozen(1.0),
        frozenset([1]),
        frozenset([1.0]),
        np.float32(0.0),
        np.float32(-0.0),
        tir.ir.Target.of("cuda -arch=sm_80"),
        tir.ir.Target.of("llvm"),
        floats(2),
        -floats(2),
    ]
    first = [make(value) for value in values] + [make(1, 2), make(1, tile=2), make(1, tile=3)]
    assert len(set(first)) == len(first)
    assert [make(pickle.loads(pickle.dumps(value))) for value in values[:10]] == first[:10]
    assert make(Options(1)) is first[10]


def test_arrays_without_annotations_optional_arrays_and_writing_in_place():
    @tir.jit
    def add(X, Bias=None):
        for i in range(X.shape[0]):
            X[i] += 1 if Bias is None else Bias[i]
        return X

    x = floats(3)
    for _ in range(2):
        assert add(x) is x and add(x, floats(3)) is x
    assert x.tolist() == [2, 5, 8]
    assert add(np.zeros(2, "int8")).tolist() == [1, 1]


def test_a_number_is_a_variable_only_if_something_assigns_to_it_at_run_time():
    @tir.jit
    def count(is_wide):
        width, calls = 1, 0
        if is_wide:
            width = 2

        def note():
            nonlocal calls
            calls += 1

        Y = T.empty([1] * width, "int32")
        for i in range(3):
            note()
        Y[(0,) * width] = calls
        return Y

    assert (count(False).tolist(), count(True).tolist()) == ([3], [[3]])


def test_a_scalar_may_size_an_output_and_strides_may_be_constants():
    @tir.jit
    def head(X, count: T.int32):
        n, stride = T.const("n, stride")
        X: T.Buffer((n,), "float32", strides=(stride,))
        Y = T.empty((count,), "float32")
        for i in range(count):
            Y[i] = X[i]
        return Y

    for _ in range(2):
        assert [head(floats(4), count).tolist() for count in (1, 2)] == [[0], [0, 1]]
        assert head(floats(8)[::2], 2).tolist() == [0, 2]


def test_an_array_of_four_bit_values_has_half_their_last_axis():
    @tir.jit
    def reverse(X):
        n = T.const("n")
        X: T.Tensor((n,), "uint4")
        Y = T.empty((n,), "uint4")
        for i in range(n):
            Y[i] = X[n - 1 - i]
        return Y

    assert reverse(np.array([0x12, 0x34], "uint8")).tolist() == [0x43, 0x21]


def test_keywords_stand_in_for_the_arrays_of_compile_and_get_tir():
    assert row_sums.get_tir(floats(1, 6)).buffers[0].shape[1] == 6

    @tir.jit
    def iota(Like):
        n = T.const("n")
        assert n % 2 == 0, "n must be even"
        Like: T.Tensor[[n], T.float32]
        Y = T.empty((n,), T.int32)
        for i in range(n):
            Y[i] = i
        return Y

    assert iota.compile(n=4)(floats(4)).tolist() == [0, 1, 2, 3]
    with pytest.raises(tir.TirError, match="n must be even\n.*assert n % 2"):
        iota(floats(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: row_sums(floats(4)), "`X` must be a 2-dimensional array.*\n.*X: T.Tensor"),
        (lambda: row_sums(floats(2, 4), scael=2), "did you mean `scale`"),
        (lambda: row_sums(floats(2, 4), 1, 2), "takes 2 arguments by position, but got 3"),
        (lambda: row_sums(floats(4, 4).T), "contiguous"),
        (lambda: split(), "missing its argument `n`"),
        (lambda: split(2)(), "missing its argument `Offsets`"),
        (lambda: split(2)(floats(2)), r"`Low` would have the shape \(-1,\)"),
        (lambda: split(bytearray()), "has no hash"),
        (lambda: split(floats(99, 99)), "pass a factory the sizes"),
        (lambda: tir.jit(lambda: 3)(), "returns no program, but a value of type int"),
        (lambda: tir.jit(split(2).func, out_idx=3), "has 3 parameters"),
        (lambda: tir.jit(row_sums.__wrapped__, out_idx=0), "cannot have `out_idx`"),
        (lambda: T.const("n"), "belongs in a jit function"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(tir.TirError, match=message):
        call()


def test_it_tunes_once_on_the_first_call_unless_that_passes_a_tuned_parameter():
    def double(X, step=1):
        n = T.const("n")
        X: T.Tensor((n,), "float32")
        Y = T.empty((n,), "float32")
        assert step != 2
        for i, j in T.grid(n // step, step):
            Y[i * step + j] = 2 * X[i * step + j]
        return Y

    tuned, x = tir.jit(double, configs={"step": [2, 4, 3, 1]}, tuning={"seconds": 0}), floats(8)
    assert tuned(x).tolist() == tuned(x, step=8).tolist() == (2 * x).tolist()
    kernel = tuned.compile(x)
    assert kernel.config["step"] in (1, 4) and "its answer differs" in kernel.tuned.trials[2].rejection
    assert tuned.compile(x, step=8).config is None


def test_threads_and_a_forked_child_may_call_it():
    sizes = [6, 7, 6, 7] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda m: row_sums(floats(m, 8)).shape, sizes)) == [(m,) for m in sizes]
    if (child := os.fork()) == 0:
        os._exit(int(row_sums(floats(1, 8))[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 28


def negate(X):
    n = T.dynamic("n")
    X: T.Tensor((n,), "float32")
    Y = T.empty((n,), "float32")
    for i in T.thread_binding(n, thread="blockIdx.x"):
        Y[i] = -X[i]
    return Y


def test_it_builds_for_the_target_that_it_is_given():
    assert tir.jit(negate, target="cuda-sim")(floats(3)).tolist() == [0, -1, -2]


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_gpu_arrays_choose_cuda_and_the_library_of_the_outputs(library):
    cupy, jitted = needs_gpu(), tir.jit(negate)
    x = cupy.asarray(floats(3)) if library == "cupy" else pytest.importorskip("torch").arange(3.0, device="cuda")
    for _ in range(2):
        y = jitted(x)
        assert (type(y), y.device, y.tolist()) == (type(x), x.device, [0, -1, -2])


def test_a_changed_attribute_of_an_object_builds_again():
    class Config:
        def __init__(self):
            self.inner, self.weight, self.itself = types.SimpleNamespace(scale=2), np.zeros(10_000), self

    @tir.jit
    def scaled(A, config):
        A: T.Tensor((4,), "float32")
        Out = T.empty((4,), "float32")
        for i in range(4):
            Out[i] = A[i] * config.inner.scale
        return Out

    a, config = np.ones(4, "float32"), Config()
    assert scaled(a, config).tolist() == [2] * 4
    first, config.inner.scale = scaled.compile(a, config), 3
    assert scaled(a, config).tolist() == [3] * 4
    config.inner.scale = 2
    assert scaled.compile(a, config) is first
