"""The short forms of activations whose results are half floats, on a GPU."""

import math

import numpy as np
import pytest

import tir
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
