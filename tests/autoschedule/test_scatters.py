"""Scatters run in parallel on a GPU, and give the bits of the loops as written however often an index repeats."""

import numpy as np
import pytest

import tir
from tests.support import Runner, parse


@pytest.fixture(params=["cuda-sim", "cuda"])
def device(request):
    return Runner(request.param)


def program(body, n, width, rows, dtype="float32"):
    return parse(f"""
        @T.prim_func
        def main(Idx: T.Buffer(({n!r}, 2), "int32"), X: T.Buffer(({n!r}, {width!r}), "{dtype}"),
                 Out: T.Buffer(({rows!r}, {width!r}), "{dtype}"), Other: T.Buffer(({rows!r}, {width!r}), "{dtype}")):
            for i, d in T.grid(X.shape[0], X.shape[1]):
                {body}
    """)


def arguments(n, width, rows, dtype="float32"):
    rng = np.random.default_rng(0)
    values = [(rng.standard_normal((count, width)) * 99).astype(dtype) for count in (n, rows, rows)]
    return [rng.integers(0, rows, (n, 2), "int32"), *values]


def assert_as_written(run, func, *sizes):
    got, want = arguments(*sizes), arguments(*sizes)
    run(*got)
    tir.build(func.with_attr("tir.is_scheduled", True), "llvm")(*want)
    assert [each.tobytes() for each in got] == [each.tobytes() for each in want]


def kernels_of(func):
    return tir.auto_schedule(func, "cuda").script().count('"scatter"')


CASES = {
    "append": ("Out[Idx[i, 0], d] = X[i, d]; Other[Idx[i, 0], d] = -X[i, d]", 9, 1032, 5, "float16", 1),
    "float_sum": ("if Idx[i, 1] > 0: Out[Idx[i, 0], d] += X[i, d]", 30, 6, 7, "float32", 1),
    "two_indices": ("Out[Idx[i, 0], (Idx[i, 1] + d) % 3] -= X[i, d]", 12, 3, 4, "float32", 1),
    "maximum": ("if X[i, d] > Out[Idx[i, 0], d]: Out[Idx[i, 0], d] = X[i, d]", 20, 4, 3, "float32", 1),
    "degrees": ("Out[Idx[i, 0], d] += 1; Out[Idx[i, 1], d] -= X[i, d]", 50, 2, 9, "int32", 2),
    "histogram": ("Out[Idx[i, 0], d] = T.max(Out[Idx[i, 0], d], X[i, d])", 2100, 2, 70, "int64", 1),
    "few_bins": ("Out[Idx[i, 0], d] += X[i, d]", 1100, 1, 5, "int64", 1),
    "many_stores": ("if i % 5 > 0: Out[Idx[i, 0], d] = X[i, d]", 2100, 2, 800, "float32", 3),
    "beside_a_copy": ("Out[Idx[i, 0], d] = X[i, d]; Other[i, d] = X[i, d]", 6, 8, 6, "float32", 1),
}


@pytest.mark.parametrize("name", CASES)
def test_a_scatter_gives_the_bits_of_its_loops(device, name):
    body, *sizes, launches = CASES[name]
    func = program(body, *sizes)
    assert kernels_of(func) == launches
    assert_as_written(device.build(func), func, *sizes)


def test_a_sum_that_is_written_with_atomics_adds_whole_vectors(device):
    func = program("T.atomic_add(Out[Idx[i, 0], d], T.floor(X[i, d]))", 40, 8, 5)
    (index, x, out, other), expected = arguments(40, 8, 5), np.zeros((5, 8))
    device(func, index, x, out := np.zeros_like(out), other)
    np.add.at(expected, index[:, 0], np.floor(x))
    assert out.tolist() == expected.tolist()
    assert "atomic_add_floatx4" in tir.build(func, "cuda-sim").device_source


def test_two_slices_of_one_buffer_share_a_launch(device):
    func = parse("""
        @T.prim_func
        def main(Idx: T.Buffer((20, 2), "int32"), X: T.Buffer((20, 8), "float32"), Pages: T.Buffer((3, 2, 4, 8))):
            for i, d in T.grid(20, 8):
                if Idx[i, 0] != 0:
                    Pages[Idx[i, 0] // 4, 0, Idx[i, 0] % 4, d] = X[i, d]
                    Pages[Idx[i, 0] // 4, 1, Idx[i, 0] % 4, d] = -X[i, d]
    """)
    indices, x, *_ = arguments(20, 8, 12)
    got, want = np.zeros((2, 3, 2, 4, 8), "float32")
    device.build(func)(indices, x, got)
    tir.build(func.with_attr("tir.is_scheduled", True), "llvm")(indices, x, want)
    np.testing.assert_array_equal(got, want)
    assert kernels_of(func) == 1


def test_symbolic_sizes(device):
    func = program("Out[Idx[i, 0], d] += X[i, d]", "n", "w", "r")
    run = device.build(func)
    for sizes in [(7, 8, 3), (5, 3, 2), (0, 4, 2), (3, 0, 2)]:
        assert_as_written(run, func, *sizes)


def test_more_keys_than_a_block_reads_at_once():
    """On a real GPU, since the simulator takes seconds for so many threads."""
    func = program("Out[Idx[i, 0], d] += X[i, d]", 5000, 520, 300)
    assert_as_written(Runner("cuda").build(func), func, 5000, 520, 300)


def test_many_keys_are_sorted_first(device, monkeypatch):
    monkeypatch.setattr("tir.transforms.autoschedule.gpu.scatter._MAX_UNSORTED_KEYS", 10)
    func = program(CASES["float_sum"][0], 300, 6, 40)
    assert kernels_of(func) == 2
    assert_as_written(device.build(func, is_verified=False), func, 300, 6, 40)


def test_many_short_scatters_have_a_thread_each(device):
    func = program("Out[i, Idx[i, d] % 2] += X[i, d]", 1700, 2, 1700)
    assert "ballot" not in tir.auto_schedule(func, "cuda").script()
    assert_as_written(device.build(func), func, 1700, 2, 1700)


@pytest.mark.parametrize(("dtype", "index"), [("float32", -1), ("int32", 4)])
def test_an_index_out_of_bounds_is_an_error(dtype, index):
    given = arguments(5, 4, 4, dtype)
    given[0][3, 0] = index
    with pytest.raises(tir.TirError, match=f"index {index} is out of bounds for axis 0 of `Out`"):
        tir.build(program("Out[Idx[i, 0], d] += X[i, d]", 5, 4, 4, dtype), "cuda-sim")(*given)


def test_a_scatter_cannot_work_in_place():
    indices, x, _, other = arguments(4, 4, 4)
    with pytest.raises(tir.TirError, match="overlap|alias"):
        tir.build(program("Out[Idx[i, 0], d] = X[i, d]", 4, 4, 4), "cuda-sim")(indices, x, x, other)
