"""Flash attention against float64."""

import functools
import multiprocessing
import re

import numpy as np
import pytest

import tir
from tests.kernels.attention_reference import assert_matches, operands, reference, window_bias
from tests.support import Runner, assert_round_trips, has_gpu
from tir.runtime import nvrtc
from tir.script import T

# Without a GPU, one test is enough to show that NVRTC takes the template.
ON_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not has_gpu(), reason="there is no GPU"))


@functools.cache
def built(target, dtype, size, causal):
    return Runner(target).build(tir.kernels.attention(dtype, size, causal), is_verified=False)


def listing(func):
    """In a new process, since NVRTC optimises less for good once the other tests have asked it to be quick."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(nvrtc.compile_listing, (tir.build(func, "cuda-sim").device_source, "sm_90a"))


def unwritten(like, *shape, dtype=None):
    return np.full(shape or like.shape, np.nan, dtype or like.dtype)


def with_results(q, k, v):
    return q, k, v, unwritten(q, *q.shape[:3], v.shape[3]), unwritten(q, *q.shape[:3], dtype="float32")


def arguments(dtype, size, *shape):
    return with_results(*operands(dtype, *shape, size))


def check(q, k, v, out, log_sum_exp, scale, causal):
    bias = window_bias(q.shape[2], k.shape[2], after=0 if causal else None)
    assert_matches([out, log_sum_exp], reference(q, k, v, scale, bias))


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(
    ("dtype", "size", "causal"),
    [("bfloat16", 128, False), ("float16", 128, True), ("float16", 64, False), ("bfloat16", 64, True)],
)
def test_any_lengths_and_grouped_heads(target, dtype, size, causal):
    shapes = [(1, 1, 1, 1, 1), (1, 2, 1, 130, 300), (0, 2, 2, 5, 5)]
    if target == "cuda" and has_gpu():
        shapes += [
            (2, 6, 2, 1000, 1000),
            (3, 2, 2, 513, 77),
            (1, 3, 3, 64, 2049),
            (1, 2, 2, 256, 256),
            (9, 8, 4, 600, 600),
        ]
    for shape in shapes:
        given = arguments(dtype, size, *shape)
        built(target, dtype, size, causal)(*given, 0.3)
        check(*given, 0.3, causal)


def test_heads_may_be_interleaved_in_memory():
    given = [
        np.ascontiguousarray(each.swapaxes(1, 2)).swapaxes(1, 2)
        for each in arguments("float16", 64, 2, 2, 2, 9, 20)[:4]
    ]
    given.append(np.zeros((2, 2, 9), "float32"))
    built("cuda-sim", "float16", 64, False)(*given, 0.125)
    check(*given, 0.125, False)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_scores_may_be_huge(target):
    q, k, v, out, log_sum_exp = arguments("float16", 64, 1, 1, 1, 20, 200)
    given = q * 8000, k * 8000, v, out, log_sum_exp
    built(target, "float16", 64, False)(*given, 3)
    check(*given, 3, False)


def test_keys_may_be_broadcast_but_not_reversed():
    q, k, v, out, log_sum_exp = arguments("float16", 64, 2, 1, 1, 9, 20)
    given = q, np.broadcast_to(k[:1], k.shape), v, out, log_sum_exp
    built("cuda-sim", "float16", 64, False)(*given, 0.125)
    check(*given, 0.125, False)
    with pytest.raises(tir.TirError, match="the strides of `K` must be multiples of 16 bytes, and not negative"):
        built("cuda-sim", "float16", 64, False)(q, k[:, :, ::-1], *given[2:], 0.125)


@pytest.mark.parametrize(
    ("shape", "scale", "message"),
    [((1, 3, 2, 4, 4), 1, "must divide"), ((1, 2, 2, 4, 4), -1, "positive")],
)
def test_what_it_cannot_take_is_refused(shape, scale, message):
    with pytest.raises(tir.TirError, match=message):
        built("cuda-sim", "float16", 64, False)(*arguments("float16", 64, *shape), scale)


def test_it_round_trips():
    assert_round_trips(tir.kernels.attention("float16", 64, causal=True, target="cuda-sim"))


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (20, {}, "heads of 20"),
        (2048, {}, "do not fit a block"),
        (64, {"windows": (3, 0)}, "did you mean `window`"),
        (64, {"window": (-1, 0)}, "is no window"),
        (64, {"softcap": 0}, "positive number"),
        (64, {"mask": np.ones(3)}, "must be a function"),
        (64, {"mask": lambda i, j: i > j}, r"a function of \(batch, head, query, key\)"),
        (64, {"mask": lambda b, h, i, j: i - j}, "`mask` must give a bool, not int32"),
        (64, {"bias": lambda *at: "1"}, "`bias` must give a number"),
        (64, {"bias": lambda *at: T.Buffer((4,), "float32")[0]}, "reads a buffer that is not a parameter"),
        (64, {"score": lambda x, *at: x}, "needs a `score_derivative`"),
        (64, {"target": "cuda -arch=sm_75"}, "needs sm_80"),
    ],
)
def test_wrong_options_are_named(size, options, message):
    with pytest.raises(tir.TirError, match=message):
        tir.kernels.attention_backward("float16", size, **options)


def both_passes(target, *args, deterministic=False, **options):
    """A function of q, k, v and the further arguments. It gives all the results, and the gradient that it made up."""
    build = functools.partial(Runner(target).build, is_verified=False)
    forward = build(tir.kernels.attention(*args, target=target, **options))
    backward = build(tir.kernels.attention_backward(*args, deterministic=deterministic, target=target, **options))

    def run(q, k, v, *more):
        forward(*(given := with_results(q, k, v)), 0.2, *more)
        grad_out = np.random.default_rng(1).standard_normal(given[3].shape).astype(q.dtype)
        gradients = [unwritten(each) for each in (q, k, v, *more[: "sinks" in options])]
        backward(grad_out, *given, *gradients[:3], 0.2, *more, *gradients[3:])
        return [*given[3:], *gradients], grad_out

    return run


@pytest.mark.parametrize("target", ["cuda-sim", ON_GPU])
def test_a_window_a_cap_and_sinks_with_their_gradients(target):
    run = both_passes(target, "float16", 24, value_size=8, window=(20, 7), from_end=True, softcap=2.0, sinks=True)
    shapes = [(1, 2, 1, 70, 150), (2, 1, 1, 12, 1), (1, 1, 1, 5, 0), (1, 1, 1, 0, 5), (0, 1, 1, 3, 3)]
    for shape in shapes + [(2, 6, 2, 1000, 777), (9, 8, 8, 500, 600)] * (target == "cuda"):
        given, sinks = operands("float16", *shape, 24, 8), np.linspace(-1, 3, shape[1], dtype="float32")
        results, grad_out = run(*given, sinks)
        bias = window_bias(*shape[3:], 20, 7, from_end=True)
        assert_matches(results, reference(*given, 0.2, bias, 2.0, sinks, grad_out=grad_out))


@pytest.mark.parametrize("target", ["cuda-sim", ON_GPU])
def test_persistent_blocks_take_several_tiles_and_split_the_heads_of_a_group(target):
    run = both_passes(target, "bfloat16", 64, True)
    for shape in [(1, 5, 1, 130, 130), (5, 1, 1, 20, 130)] + [(2, 14, 2, 1000, 1000)] * (target == "cuda"):
        results, grad_out = run(*(given := operands("bfloat16", *shape, 64)))
        assert_matches(results, reference(*given, 0.2, window_bias(*shape[3:], after=0), grad_out=grad_out))


@pytest.mark.parametrize("target", ["cuda-sim", ON_GPU])
def test_decoding_skips_the_blocks_that_a_mask_hides(target):
    func = tir.kernels.decode_attention("float16", 16, mask=lambda b, h, i, j: j // 128 != 1, target=target)
    (q, k, v), is_hidden = operands("float16", 2, 3, 1, 2, 300, 16), np.arange(300) // 128 == 1
    given = with_results(q, k, np.where(is_hidden[:, None], unwritten(v), v))
    Runner(target).build(func, is_verified=False)(*given, 0.2, np.int32([300, 100]))
    for at, length in enumerate((300, 100)):
        bias = np.where(is_hidden[:length], -np.inf, window_bias(2, length, after=0, from_end=True))
        own = q[at, None], k[at, None, :, :length], v[at, None, :, :length]
        assert_matches([each[at, None] for each in given[3:]], reference(*own, 0.2, bias))


@pytest.mark.parametrize("target", ["cuda-sim", ON_GPU])
def test_blocks_that_a_mask_hides_are_never_read(target):
    Bias = T.Buffer(("queries", "keys"), "float32")
    options = {"bias": lambda b, h, i, j: Bias[i, j], "mask": lambda b, h, i, j: j // 128 != 1, "arrays": [Bias]}
    run = Runner(target).build(tir.kernels.attention("bfloat16", 16, target=target, **options), is_verified=False)
    q, k, v = operands("bfloat16", 1, 1, 1, 9, 261, 16)
    bias = np.random.default_rng(0).standard_normal((9, 261), "float32")
    bias[:, :128], bias[8, 256:] = 0, -np.inf
    is_hidden = np.arange(261) // 128 == 1
    run(*(given := with_results(q, k, np.where(is_hidden[:, None], unwritten(v), v))), 0.2, bias)
    assert_matches(given[3:], reference(q, k, v, 0.2, np.where(is_hidden, -np.inf, bias)))


@pytest.mark.parametrize("target", ["cuda-sim", ON_GPU])
def test_packed_rows_with_only_the_lowest_bias_have_equal_weights_in_both_passes(target):
    Bias = T.Buffer((140,), "float32")
    options = {"bias": lambda b, h, i, j: Bias[i], "mask": lambda b, h, i, j: j < 100, "arrays": [Bias], "packed": True}
    (q, k, v), starts = operands("float16", 1, 1, 1, 145, 145, 16), np.int32([0, 5, 145])
    bias = np.where(np.arange(140) % 3, 0, np.finfo("float32").min).astype("float32")
    results, grad_out = both_passes(target, "float16", 16, **options)(q, k, v, starts, starts, bias)
    for own, length in ((np.s_[:, :, :5], 5), (np.s_[:, :, 5:], 140)):
        # The bias absorbs the scores, as a query of zeros would. The gradient of the keys still comes from the query.
        visible, absorbed = np.where(np.arange(length) < 100, 0, -np.inf), q[own] * (bias[:length, None] == 0)
        out, _, grad_q, _, grad_v, _ = reference(absorbed, k[own], v[own], 0.2, visible, grad_out=grad_out[own])
        for result, expected in zip(results[::2], (out, grad_q, grad_v), strict=True):
            assert_matches([result[own]], [expected])


@pytest.mark.parametrize("target", ["cuda-sim -arch=sm_80", ON_GPU])
def test_packed_sequences_see_nothing_of_each_other(target):
    starts = np.cumsum([[0, 3, 0, 70, 5, 4], [0, 9, 4, 130, 0, 2]], axis=1, dtype="int32")
    q, k, v = operands("float16", 1, 1, 1, *starts[:, -1] + 3, 16)
    q[:, :, -3:] = k[:, :, -3:] = v[:, :, -3:] = np.nan
    run = both_passes(target, "float16", 16, True, deterministic=True, packed=True, from_end=True)
    results, grad_out = run(q, k, v, *starts)
    for first, end in zip(starts.T, starts.T[1:], strict=False):
        rows, columns = (np.s_[:, :, a:b] for a, b in zip(first, end, strict=True))
        bias = window_bias(*end - first, after=0, from_end=True)
        expected = reference(q[rows], k[columns], v[columns], 0.2, bias, grad_out=grad_out[rows])
        assert_matches([each[rows if at < 3 else columns] for at, each in enumerate(results)], expected)


@pytest.mark.parametrize("target", ["cuda-sim", ON_GPU])
@pytest.mark.parametrize(("size", "page", "options"), [(16, 16, {}), (576, 64, {"latent": True, "value_size": 512})])
def test_decoding_reads_only_the_filled_part_of_its_pages(target, size, page, options):
    lengths = [150] if options else [150, 0, 1]
    q, k, v = operands("float16", len(lengths), 3, 1, 2, 192, size)
    v = k[..., :512] if options else v
    for at, length in enumerate(lengths):
        k[at, :, length:] = v[at, :, length:] = np.nan
    order = np.random.default_rng(0).permutation(len(lengths) * 192 // page).astype("int32")
    pages = [each.reshape(-1, 1, page, size)[np.argsort(order)] for each in ([k] if options else [k, v])]
    func = tir.kernels.decode_attention("float16", size, page_size=page, target=target, **options)
    results, tables = with_results(q, k, v)[3:], (np.array(lengths, "int32"), order.reshape(len(lengths), -1))
    Runner(target).build(func, is_verified=False)(q, *pages, *results, 0.1, *tables)
    for at, length in enumerate(lengths):
        given = q[at, None], k[at, None, :, :length], v[at, None, :, :length]
        bias = window_bias(2, length, after=0, from_end=True)
        assert_matches([each[at, None] for each in results], reference(*given, 0.1, bias))


def test_a_bad_page_or_length_is_reported_unless_no_query_needs_it():
    func = tir.kernels.decode_attention("float16", 16, page_size=16, window=(20, 0), target="cuda-sim")
    run, (q, k, v) = tir.build(func, "cuda-sim"), operands("float16", 1, 1, 1, 1, 16, 16)

    def decode(length, *pages):
        run(*(given := with_results(q, k, v)), 0.1, np.int32([length]), np.int32([pages]))
        return given[3:]

    twice = [np.tile(each, (1, 1, 2, 1)) for each in (k, v)]
    assert_matches(decode(48, -1, 0, 0, 7), reference(q, *twice, 0.1, window_bias(1, 32, 20, 0, from_end=True)))
    for arguments, name in [((48, 0, -1, 0, 0), "pages"), ((49, 0, 0, 0, 1), "pages"), ((17, 0), "KeyLengths")]:
        with pytest.raises(tir.TirError, match=f"out of bounds for .*{name}"):
            decode(*arguments)


@pytest.mark.skipif(nvrtc.version() is None, reason="needs NVRTC")
def test_the_checks_cost_decoding_neither_its_producer_nor_its_registers():
    func = tir.kernels.decode_attention("float16", 128, page_size=64, target="cuda-sim")
    ptx, log = listing(func)
    assert "setmaxnreg" in ptx and set(re.findall(r"(\d+) bytes spill", log)) == {"0"} and "serialized" not in log


def test_bad_starts_and_a_bad_index_from_data_are_reported():
    Table, Kinds = T.Buffer((3,), "float32"), T.Buffer((9,), "int32")
    options = {"bias": lambda b, h, i, j: Table[Kinds[j] - 1], "arrays": [Table, Kinds], "packed": True}
    run = tir.build(tir.kernels.attention("float16", 16, target="cuda-sim", **options), "cuda-sim")
    given, table, kinds = arguments("float16", 16, 1, 1, 1, 9, 9), np.float32([0, 1, -2]), np.int32([1, 2, 3] * 3)
    run(*given, 0.2, *np.int32([[0, 9]] * 2), table, kinds)
    assert_matches(given[3:], reference(*given[:3], 0.2, np.tile(table, (9, 3))))
    with pytest.raises(tir.TirError, match=r"(?s)index 3 is out of bounds.*Table\[Kinds"):
        run(*given, 0.2, *np.int32([[0, 9]] * 2), table, kinds + 1)
    with pytest.raises(tir.TirError, match="the starts, in order"):
        run(*given, 0.2, *np.int32([[0, 10], [0, 9]]), table, kinds)


@pytest.mark.parametrize(
    ("index", "length"),
    [(lambda x, i, j: j, 9), (lambda x, i, j: i - j, 4), (lambda x, i, j: T.int32(x < 1e9) * 2, 3)],
    ids=["key", "distance", "score"],
)
def test_a_bad_index_of_a_function_is_reported_unless_its_key_is_hidden(index, length):
    Table = T.Buffer(("length",), "float32")
    functions = {"score": lambda x, b, h, i, j: x + Table[index(x, i, j)], "mask": lambda b, h, i, j: i - j < 4}
    run = tir.build(
        tir.kernels.attention("float16", 16, True, arrays=[Table], target="cuda-sim", **functions), "cuda-sim"
    )
    run(*(given := arguments("float16", 16, 1, 1, 1, 9, 12)), 0.2, np.zeros(length, "float32"))
    assert_matches(given[3:], reference(*given[:3], 0.2, window_bias(9, 12, 3, 0)))
    with pytest.raises(tir.TirError, match=f"index {length - 1} is out of bounds"):
        run(*given, 0.2, np.zeros(length - 1, "float32"))


@pytest.mark.skipif(nvrtc.version() is None, reason="needs NVRTC")
def test_the_gradient_fits_hoppers_registers():
    """Of all the kernels, this one has the least to spare."""
    ptx, log = listing(tir.kernels.attention_backward("bfloat16", 128, True, target="cuda-sim"))
    assert "wgmma.mma_async" in ptx and "cp.reduce.async.bulk.tensor" in ptx
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"} and "serialized" not in log
