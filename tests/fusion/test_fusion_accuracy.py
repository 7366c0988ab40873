"""Scans and variances where float32 runs short of digits, against float64."""

import ml_dtypes
import numpy as np
import pytest

from tests.fusion.support import TARGETS, define, normal, run


def test_a_long_scan_does_not_drift():
    steps, rates = np.full((500_000, 2), 0.1, "float32"), np.full(500_000, 1.000001, "float32")
    sums, products = run(lambda ops, x, y: [ops.cumsum(x, 0), ops.cumprod(y, 0)], steps, rates)
    np.testing.assert_allclose(sums, steps.cumsum(0, "float64"), rtol=1e-6)
    np.testing.assert_allclose(products, rates.cumprod(0, "float64"), rtol=1e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_is_accurate_whatever_the_offset(target, axis):
    noise = normal(700)
    rows = [1e6 + np.arange(700) % 16 / 16, noise - 3e4, noise, np.full(700, 0.1), np.full(700, 1e20), np.eye(700)[0]]
    x = np.ascontiguousarray(np.moveaxis(np.array(rows, "float32"), 1, axis))
    variance, mean = run(lambda ops, x: ops.var_mean(x, [axis], 0), x, target=target)
    np.testing.assert_allclose(variance, x.var(axis, "float64"), rtol=1e-5)
    np.testing.assert_allclose(mean, x.mean(axis, "float64"), rtol=2e-7, atol=2e-8)
    assert mean[3] == np.float32(0.1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "length", "axis"),
    [("float32", 77, 1), ("float32", 777, 0), ("float32", 40_001, 1), ("bfloat16", 77, 1), ("float64", 77, 1)],
)
def test_a_constant_row_has_no_variance_at_any_magnitude(target, dtype, length, axis):
    limits = ml_dtypes.finfo(dtype)
    values = np.array([limits.min, float(limits.max) * 1.1e-9, float(limits.tiny) * 1.7e8], dtype)
    x = np.stack([values] * length, axis)
    variance, mean = run(lambda ops, x: ops.var_mean(x, [axis]), x, target=target)
    np.testing.assert_equal([variance, mean], np.array([values * 0, values], mean.dtype))


def test_the_variance_of_huge_values_that_barely_differ():
    x = np.float32(2.0**82) + np.float32(2.0**59) * (np.arange(77, dtype="float32") % 3)
    (variance,) = run(lambda ops, x: [ops.var(x, [0], 0)], x)
    np.testing.assert_allclose(variance, x.var(dtype="float64"), rtol=1e-5)


def test_the_mean_beside_a_variance_keeps_an_infinity():
    variance, mean = run(lambda ops, x: ops.var_mean(x, [1]), np.array([[1, np.inf], [-1e30, 1e30]], "float32"))
    np.testing.assert_equal([variance, mean], [[np.nan, np.inf], [np.inf, 0]])


def test_short_rows_of_halves_take_two_sums_and_long_ones_are_still_exact():
    for length, sums in ((4096, 2), (50_001, 3)):
        x = np.full((2, length), 0.1001, "float16")
        fd = define(lambda ops, x: ops.var_mean(x, [1]), x)
        np.testing.assert_equal(fd.execute([x]), [[0, 0], x[:, 0]])
        assert fd.last_segments()[0].func.script().count("T.init()") == sums


@pytest.mark.parametrize("shape", [(64, 64), (2, 32, 64)])
def test_tf32_does_not_reach_an_equal_plain_matmul(shape):
    def products(ops, x, y):
        return [ops.matmul(x, y), ops.with_tf32(ops.matmul(x, y))]

    a, b = normal(*shape), normal(64, 64)
    plain, cut = run(products, a, b, target="cuda-sim")
    exact = a.astype("float64") @ b
    np.testing.assert_allclose(plain, exact, atol=1e-4)
    assert 1e-3 < np.abs(cut - exact).max() < 0.2
