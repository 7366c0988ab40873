"""The grouped GEMM, with groups that are empty, ragged, or longer than a tile."""

import numpy as np
import pytest

import tir
from tests.support import Runner
from tests.tile.programs import integers, product
from tir.kernels.grouped_gemm import grouped_gemm

TARGETS = ["llvm", "cuda-sim", "cuda"]
OFFSETS = np.array([3, 3, 140, 150], "int32")
GROUPS = list(zip([0, *OFFSETS[:-1]], OFFSETS, strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_groups_of_rows(target):
    a, b = integers(157, 72), integers(4, 24, 72)
    run = Runner(target).build(grouped_gemm("float16", transpose_b=True, target=target), is_verified=False)
    run(a, b, OFFSETS, c := np.ones((157, 24), "float16"))
    expected = [product(a[start:end], each.T) for (start, end), each in zip(GROUPS, b, strict=True)]
    np.testing.assert_array_equal(c, np.concatenate([*expected, np.zeros((7, 24))]))


@pytest.mark.parametrize("target", TARGETS)
def test_groups_along_k_do_not_see_each_others_infinities(target):
    a, b = integers(157, 16), integers(157, 24)
    a[150:] = b[150:] = np.inf
    run = Runner(target).build(grouped_gemm("float16", "k", transpose_a=True, target=target), is_verified=False)
    run(a, b, OFFSETS, c := np.ones((4, 16, 24), "float16"))
    np.testing.assert_array_equal(c, [product(a[start:end].T, b[start:end]) for start, end in GROUPS])
    assert target != "cuda-sim" or "tma_store" in run.device_source


def test_groups_lie_along_m_or_k():
    with pytest.raises(tir.TirError, match='along "m" or "k"'):
        grouped_gemm("float16", "n")
