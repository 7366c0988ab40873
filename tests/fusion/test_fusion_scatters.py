"""Indexing by several tensors, and scatters."""

import numpy as np
import pytest

from tests.fusion.support import TARGETS, assert_close, define, execute, normal, run
from tir.fusion import DataType
from tir.fusion.errors import FusionError

ROWS, COLUMNS = np.array([[3], [-1], [0]]), np.array([1, 1, -2, 0], "int32")


@pytest.mark.parametrize("target", TARGETS)
def test_indices_broadcast_and_place_their_axes_as_in_numpy(target):
    def function(ops, x, i, j):
        return ops.index(x, [None, i, j]), ops.index(x, [i, None, j])

    x = normal(4, 5, 3, 2)
    assert_close(run(function, x, ROWS, COLUMNS, target=target), [x[:, ROWS, COLUMNS], x[ROWS, :, COLUMNS]], 0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("combine", "dtype"), [(None, "float16"), ("add", "float32"), ("mul", "int8"), ("minimum", "float32")]
)
def test_a_repeated_index_keeps_the_last_value_or_combines_them_all(target, combine, dtype):
    x, values = (normal(4, 3, 2) * 3).astype(dtype), (normal(3, 4, 2) * 3).astype(dtype)
    expected = x.copy()
    if combine == "minimum":
        values[0, 0, 0] = np.nan
    if combine:
        with np.errstate(invalid="ignore"):
            getattr(np, combine.replace("mul", "multiply")).at(expected, (ROWS, COLUMNS), values)
    else:
        expected[ROWS, COLUMNS] = values
    results = run(lambda ops, x, i, j, v: ops.index_put(x, [i, j], v, combine), x, ROWS, COLUMNS, values, target=target)
    assert_close(results, [expected], 0)


@pytest.mark.parametrize("target", TARGETS)
def test_points_may_collide_without_an_index_in_memory_that_tells_them_apart(target):
    def function(ops, x, i):
        zeros = ops.full([3], 0, DataType.Float)
        indices = ops.iota(x.size(0)) / 2, ops.expand(i, x.shape())
        return [ops.scatter(zeros, each, x, 0, "add") + 1 for each in indices]

    x = np.arange(6, dtype="float32")
    assert_close(run(function, x, np.array([2]), target=target), [[2, 6, 10], [1, 1, 16]], 0)


@pytest.mark.parametrize("repeatable", [True, False])
def test_floats_are_added_by_atomics_only_where_that_is_allowed(repeatable):
    x, index = normal(40), np.arange(40) % 3
    fd = define(lambda ops, x, i: ops.scatter(x, i, x, 0, "add", repeatable), x, index)
    assert_close(execute(fd, [x, index], "cuda-sim"), [x + np.bincount(index, x, 40)])
    assert ("atomic_add" in fd.last_cuda_code()) != repeatable


@pytest.mark.parametrize("target", ["llvm", "cuda-sim"])
def test_a_scatter_checks_its_indices(target):
    with pytest.raises(FusionError, match=r"index_put: .*\n.*ops.index_put"):
        run(lambda ops, x, i: ops.index_put(x, [i], 1.0), normal(3, 2), np.array([0, 3]), target=target)


def test_a_scatter_refuses_values_that_do_not_fit():
    x, index = normal(3, 2), np.array([0, 1, 1, 2])
    with pytest.raises(FusionError, match=r"the shape \[3, 2\] cannot expand to \[4, 2\]"):
        run(lambda ops, x, i: ops.index_put(x, [i], x), x, index)
    with pytest.raises(FusionError, match="combine must be one of"):
        define(lambda ops, x, i: ops.index_put(x, [i], 1.0, "sum"), x, index)


def test_a_where_guards_every_index_of_a_gather():
    def function(ops, x, i):
        return ops.where(i < 3, ops.index(x, [i, i]), -1.0)

    x = normal(3, 3)
    assert_close(run(function, x, np.array([2, 7])), [[x[2, 2], -1]], 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gather_of_few_normalized_elements_computes_and_checks_only_those(axis):
    def fusion(ops, x, index):
        scaled = x * 0.3
        return ops.take_along_axis(scaled - ops.max(scaled, [axis], keepdim=True), index, axis)

    x = normal(40, 40) * np.float32(1e30)
    index = x.argmax(axis, keepdims=True)
    index.flat[0] = 39
    fd, scaled = define(fusion, x, index), x * np.float32(0.3)
    expected = np.take_along_axis(scaled - scaled.max(axis, keepdims=True), index, axis)
    np.testing.assert_array_equal(execute(fd, [x, index])[0], expected)
    with pytest.raises(FusionError, match="out of bounds"):
        execute(fd, [x, index + 1])
