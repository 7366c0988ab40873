"""The kernels in examples/, against NumPy."""

import importlib

import numpy as np
import pytest

import tir
from examples import wgmma_tile


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("int4_gemv", ()),
        ("int4_gemv", (1, 1)),
        ("paged_attention", ()),
        ("paged_attention", ((16, 129), 1)),
        ("histogram", ()),
        ("histogram", (0,)),
    ],
)
def test_an_example_gives_what_numpy_does(gpu, name, sizes):
    module = importlib.import_module(f"examples.{name}")
    arguments, expected = module.example(*sizes)
    gpu(getattr(module, name), *arguments)
    np.testing.assert_allclose(arguments[-1], expected, rtol=1e-3, atol=1e-4)


def test_the_example_of_tma_and_wgmma_gives_what_numpy_does():
    arguments, expected = wgmma_tile.example()
    tir.build(wgmma_tile.wgmma_tile, "cuda-sim -arch=sm_90a")(*arguments)
    np.testing.assert_allclose(arguments[-1], expected, atol=1e-3)
