"""float8 tensors in and out of fusions. CuPy has none, so the tests of torch.compile run them on a GPU."""

import numpy as np
import pytest

from tests.codegen.test_float8 import assert_same, every_value, rounded
from tests.fusion.support import HOST_TARGETS, normal, run
from tir.fusion import DataType


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_rows_are_quantized_and_float8_operands_are_widened(target):
    def fusion(ops, x, a, b):
        scale = ops.broadcast_in_dim(ops.max(ops.abs(x), [1]), [4, 64], [0])
        quantized = ops.cast(ops.mul(ops.div(x, scale), 512.0), DataType.Float8_e4m3fn)
        return quantized, ops.cast(ops.add(a, b), DataType.Float8_e5m2), ops.max(ops.neg(a), [1])

    x, a, b = normal(4, 64), *(every_value(each).reshape(4, 64) for each in ("float8_e4m3fn", "float8_e5m2"))
    quantized, total, greatest = run(fusion, x, a, b, target=target)
    assert (quantized.dtype, total.dtype) == (a.dtype, b.dtype)
    with np.errstate(invalid="ignore"):
        assert_same(quantized, rounded(x / np.abs(x).max(1, keepdims=True) * 512, "float8_e4m3fn"))
        assert_same(total, rounded(a.astype("f4") + b.astype("f4"), "float8_e5m2"))
        assert_same(greatest, (-a.astype("f4")).max(1))
