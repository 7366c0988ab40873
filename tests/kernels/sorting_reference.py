"""Rows that are hard to sort, and their order by NumPy."""

import numpy as np

from tests.support import numpy_type


def awkward(shape, dtype, seed=0):
    """Any bits, with many ties, and the values at both ends and in the middle of the type."""
    rng, dtype = np.random.default_rng([seed, *shape]), numpy_type(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    bits = 8 * dtype.itemsize
    pool = rng.integers(0, 1 << bits, 16 + int(np.prod(shape)) // 4, "uint64").astype(f"uint{bits}")
    sign = 1 << bits - 1
    pool[:7] = 0, 1, sign - 1, sign, sign + 1, 2 * sign - 1, sign - 2
    if "float" in dtype.name:
        pool.view(dtype)[7:9] = np.inf, -np.inf
    return pool[rng.integers(0, np.where(rng.random(shape) < 0.2, 9, len(pool)))].view(dtype)


def stable_order(a, descending=False, axis=-1):
    """A NaN is the greatest, and the zeros are equal."""
    with np.errstate(invalid="ignore"):
        wide = a.astype("float64") if "float" in a.dtype.name else a
    ranks = np.unique(wide, return_inverse=True)[1].reshape(a.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def assert_is_top(values, indices, a, descending, axis=-1):
    """Bit for bit."""
    expected = stable_order(a, descending, axis).take(range(indices.shape[axis]), axis)
    np.testing.assert_array_equal(indices, expected, strict=True)
    assert values.tobytes() == np.take_along_axis(a, expected, axis).tobytes()
