"""`argsort` and `topk`."""

import numpy as np
import pytest

import tir
from tests.fusion.support import counted, define, execute, normal, run, schedulers
from tests.kernels.sorting_reference import assert_is_top, awkward, stable_order
from tir.fusion import DataType, FusionDefinition, executor


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "uint8", "bool"])
def test_each_kind_of_type_by_insertion_and_by_digits(dtype):
    a = awkward((3, 200), dtype)
    fd = define(lambda ops, x: (*ops.topk(x, 7), *ops.topk(x, 150, largest=False)), a)
    results = execute(fd, [a])
    assert_is_top(*results[:2], a, descending=True)
    assert_is_top(*results[2:], a, descending=False)


def test_any_axis_of_any_view():
    whole = awkward((4, 6, 10), "float32")
    for a in (whole.transpose(2, 0, 1), whole[:, 1:4, ::2], np.broadcast_to(whole[:1, :, :1], (2, 6, 3))):
        results = run(lambda ops, x: [ops.argsort(x, axis, descending=True) for axis in (0, -1)], a)
        for axis, result in zip((0, -1), results, strict=True):
            np.testing.assert_array_equal(result, stable_order(a, True, axis), strict=True)


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_a_router_between_other_kernels(target):
    def route(ops, x):
        weights, experts = ops.topk(ops.exp(x), 2)
        return weights / ops.sum(weights, [2], keepdim=True), experts

    with FusionDefinition() as fd:
        for result in route(fd.ops, fd.define_tensor([-1, -1, 8], dtype=DataType.Float)):
            fd.add_output(result)
    weights, experts = execute(fd, [a := normal(2, 5, 8)], target)
    np.testing.assert_array_equal(experts, stable_order(a, True)[..., :2])
    top = np.exp(np.take_along_axis(a, experts, 2))
    np.testing.assert_allclose(weights, top / top.sum(2, keepdims=True), rtol=1e-5)
    assert schedulers(fd).count("sort") == 1


def test_one_plan_serves_every_size_and_k(monkeypatch):
    plans = counted(monkeypatch, executor, "make_plan")
    with FusionDefinition() as fd:
        for result in fd.ops.topk(fd.define_tensor([-1, -1], dtype=DataType.Float), fd.define_scalar(DataType.Int)):
            fd.add_output(result)
    for shape, k in [((3, 9), 4), ((5, 70), 60), ((2, 30), 2)]:
        assert_is_top(*fd.execute([a := awkward(shape, "float32"), k]), a, descending=True)
    assert len(plans) == 1
    for shape, k in [((0, 9), 4), ((3, 0), 0), ((3, 9), 0), ((1, 1), 1)]:
        assert_is_top(*fd.execute([a := awkward(shape, "float32"), k]), a, descending=True)
    for k in (-1, 10):
        with pytest.raises(tir.TirError, match=f"(?s)k must be from 0 to 9, the size of the axis, not {k}.*ops.topk"):
            fd.execute([normal(3, 9), k])


def test_what_cannot_be_sorted_is_named():
    for function, dtype, message in [
        (lambda ops, x: ops.topk(x, 1.5), "float32", "k must be an integer"),
        (lambda ops, x: ops.argsort(x, 2), "float32", "not an axis"),
        (lambda ops, x: ops.argsort(x, 0), "complex64", "no order"),
    ]:
        with pytest.raises(tir.TirError, match=message):
            define(function, np.zeros((2, 3), dtype))
