"""The sort, the top-k and top-p sampling. With `items=1` a tile has 256 elements, so small rows take every path."""

import functools

import numpy as np
import pytest

import tir
from tests.kernels.sorting_reference import assert_is_top, awkward
from tests.support import Runner, needs_gpu, numpy_type
from tir.kernels import sort, top_k, top_p_sampling
from tir.script import T


@pytest.fixture(params=["cuda-sim", "cuda"])
def target(request):
    return request.param


@functools.cache
def built(target, kernel, *args, **options):
    return Runner(target).build(kernel(*args, **options), is_verified=False)


def check(target, kernel, a, k, descending, items):
    values, indices = np.zeros((len(a), k), a.dtype), np.full((len(a), k), -1)
    built(target, kernel, a.dtype.name, descending, items=items)(a, values, indices)
    assert_is_top(values, indices, a, descending)


def test_sorting_rows_of_any_length_and_number(target):
    for shape in [(0, 5), (3, 0), (1, 1), (2, 33), (101, 5), (35, 129), (2, 512), (2, 513), (2, 1600)]:
        check(target, sort, awkward(shape, "float32"), shape[1], False, items=2)
    for fill in (1, np.nan):  # The key of a NaN is that of the padding.
        for length in (70, 700):
            check(target, sort, np.full((2, length), fill, "float32"), length, False, items=2)


def test_sorting_keys_of_64_bits(target):
    for shape in [(40, 20), (1, 300)]:
        check(target, sort, awkward(shape, "float64"), shape[1], True, items=1)


def test_the_top_k_for_any_k(target):
    cases = [(0, 9, 2), (2, 9, 0), (1, 1, 1), (70, 60, 4), (2, 129, 1), (2, 256, 129), (2, 257, 128), (1, 1800, 100)]
    for rows, length, k in [*cases, (2, 600, 129)]:
        check(target, top_k, awkward((rows, length), "bfloat16"), k, True, items=1)
    for length, k in [(8, 2), (33, 32), (64, 3)]:  # A warp for each row.
        check(target, top_k, awkward((9, length), "bfloat16"), k, True, items=2)
    for row in (np.ones(700), np.full(700, -np.inf), np.arange(700.0)):
        check(target, top_k, row[None].astype(numpy_type("bfloat16")), 50, True, items=1)


def test_rows_with_gaps_between_them():
    check("cuda-sim", top_k, awkward((2, 3, 301), "bfloat16")[::-1, 1], 5, True, items=1)


def test_what_cannot_be_sorted_is_named():
    for make, message in [
        (lambda: sort("float8_e4m3fn"), "no order for float8_e4m3fn"),
        (lambda: top_k("int32", items=0), "1 to 32 items"),
        (lambda: top_p_sampling("int32"), "must be floats"),
    ]:
        with pytest.raises(tir.TirError, match=message):
            make()
    module, a = built("cuda-sim", top_k, "bfloat16", True, items=1), awkward((2, 4), "bfloat16")
    with pytest.raises(tir.TirError, match="more than the length"):
        module(a, np.zeros((2, 5), a.dtype), np.zeros((2, 5), "int64"))
    with pytest.raises(tir.TirError, match="overlap|alias"):
        module(a, a, np.zeros((2, 4), "int64"))


def drawn(probs, top_p, uniform):
    tokens = []
    for row, p, u in zip(probs.astype("float64"), top_p, uniform, strict=True):
        ranked = np.sort(row)[::-1]
        sums = np.where(row >= ranked[np.searchsorted(ranked.cumsum(), p * ranked.cumsum()[-1])], row, 0).cumsum()
        tokens.append(np.searchsorted(sums, u * sums[-1], "right"))
    return tokens


def sampled(target, probs, top_p, uniform):
    top_p, uniform = (np.full(len(probs), each, "float32") for each in (top_p, uniform))
    built(target, top_p_sampling, "float32")(
        np.array(probs, "float32"), top_p, uniform, tokens := np.full(len(probs), 7)
    )
    return tokens.tolist()


def test_sampling_inverts_the_distribution_of_the_nucleus(target):
    rng = np.random.default_rng(0)
    for shape in [(0, 3), (2, 1), (8, 100), (3, 8192 + 300), (1, 3 * 8192 + 5)]:
        probs, (top_p, uniform) = rng.random(shape, "float32") ** 8, rng.random((2, shape[0]), "float32")
        assert sampled(target, probs, top_p, uniform) == drawn(probs, top_p, uniform)


def test_sampling_at_the_edges(target):
    row = [0, 1, 4, 0, 2, 1, 0]
    assert sampled(target, [row] * 6, [0, 0.5, 0.75, 0.8, 1, np.nan], 0.999) == [2, 2, 4, 5, 5, 2]
    assert sampled(target, [row] * 4, 1, [0, 0.125, 1, np.nan]) == [1, 2, 5, 1]
    assert sampled(target, [[1e-42] * 300, [3e38] * 300], 0.1, 0.501) == [150, 150]
    assert sampled(target, [[np.nan, -1, 2], [0, np.inf, 1], [0, 0, 0], [np.nan] * 3], 1, 0) == [2, 1, -1, -1]
    assert sampled(target, [[], []], 1, 0) == [-1, -1]


def test_sampling_logits_from_a_seed(target):
    @T.prim_func
    def numbers(Out: T.Buffer((6,), "float32")):
        for row in range(6):
            Out[row] = T.rand(11, 40 + row)

    tir.interpret(numbers, uniform := np.zeros(6, "float32"))
    logits = (np.random.default_rng(1).standard_normal((6, 500)) * 3 + 200).astype("float16")
    logits[:, ::3], top_p, tokens = -np.inf, np.full(6, 0.9, "float32"), np.zeros(6, "int64")
    built(target, top_p_sampling, "float16", logits=True, seeded=True)(logits, top_p, 11, 40, tokens)
    assert tokens.tolist() == drawn(np.exp(logits.astype("float64")), top_p, uniform)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int64", "uint8"])
def test_real_sizes_on_a_gpu(dtype):
    needs_gpu()
    for shape in [(200000, 3), (20000, 100), (300, 3000), (3, 151936), (1, 3_000_001)]:
        a = awkward(shape, dtype)
        check("cuda", sort, a, shape[1], False, items=16)
        for k in (1, 50, 1024, 2049):
            check("cuda", top_k, a, min(k, shape[1]), True, items=16)
