"""The short forms of activations whose results are half floats, on a GPU."""

import math

import numpy as np
import pytest

import tir
from scripts.bench import workloads
from tests.support import parse

FORMS = {
    "1 + T.tanh(X[i])": lambda x: 1 + np.tanh(x),
    "1 + T.erf(X[i])": np.vectorize(lambda x: math.erfc(-x)),
    "3 / (1 + T.exp(-X[i]))": lambda x: 1.5 + 1.5 * np.tanh(x / 2),
}


def activation(form, dtype):
    return parse(f"""
    @T.prim_func
    def main(X: T.Buffer((4096,), "float32"), Out: T.Buffer((4096,), "{dtype}")):
        for i in range(4096):
            Out[i] = {form}
    """)


@pytest.mark.parametrize("form", FORMS)
def test_each_rounds_to_the_half_that_the_exact_value_does(gpu, form):
    x = np.array([*np.linspace(-12, 12, 4089), 0, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan], "float32")
    out = np.zeros(4096, "float16")
    gpu(activation(form, "float16"), x, out)
    np.testing.assert_allclose(out, FORMS[form](x.astype("float64")), rtol=2**-11, atol=2**-21)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "is_cheap"), [("float16", True), ("float32", False)])
def test_only_half_results_get_the_short_form(form, dtype, is_cheap):
    assert ("exp2_approx" in tir.build(activation(form, dtype), "cuda-sim").device_source) == is_cheap


def test_a_softmax_of_half_floats_keeps_its_subnormal_results_and_its_masked_ones(gpu):
    x = np.array([[*np.linspace(-92, 0, 253), -1e30, -np.inf, 0]] * 3, "bfloat16")
    func, out, exact = workloads.softmax(3, 256, "bfloat16"), np.zeros_like(x), np.exp(x.astype("float64"))
    gpu(func, x, out)
    np.testing.assert_allclose(out.astype("float64"), exact / exact.sum(1, keepdims=True), rtol=2**-8, atol=2**-133)
    assert "exp2_approx" in tir.build(func, "cuda-sim").device_source
    assert "exp2_approx" not in tir.build(workloads.softmax(3, 256, "float32"), "cuda-sim").device_source
