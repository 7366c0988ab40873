"""`sdpfa_fwd` on the flash kernel, and with shared key heads."""

import numpy as np
import pytest

import tir
from tests.fusion.support import TARGETS, assert_close, define, execute, normal, run, schedulers
from tests.kernels.attention_reference import assert_matches, reference, window_bias
from tests.kernels.test_attention import check
from tests.support import needs_gpu


@pytest.fixture(params=["cuda-sim", "cuda"])
def hopper(request):
    if request.param == "cuda" and needs_gpu().cuda.Device().compute_capability != "90":
        pytest.skip("needs sm_90")
    return request.param


def operands(heads=2, key_heads=2, queries=70, keys=150, size=64, dtype="float16"):
    shapes = [(1, heads, queries, size), *[(1, key_heads, keys, size)] * 2]
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("sizes", [(2, 2, 70, 150), (4, 2, 1, 33), (1, 1, 9, 1)])
def test_attention_of_halves_is_one_flash_kernel(hopper, sizes):
    inputs = operands(*sizes)
    fd = define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv, None, True)[:2], *inputs)
    check(*inputs, *execute(fd, inputs, hopper), 1 / 8, True)
    assert schedulers(fd) == ["attention"]


def test_heads_are_read_in_place_from_a_packed_array_and_come_out_in_its_order(hopper):
    packed = normal(2, 40, 3 * 2 * 64, dtype="float16")

    def attend(ops, x):
        pieces = [ops.slice(x, [0, 0, 128 * at], [2, 40, 128 * (at + 1)]) for at in range(3)]
        heads = [ops.permute(ops.reshape(each, [2, 40, 2, 64]), [0, 2, 1, 3]) for each in pieces]
        output, log_total, *_ = ops.sdpfa_fwd(*heads, None, True, 0.3)
        return ops.reshape(ops.permute(output, [0, 2, 1, 3]), [2, 40, 128]), log_total

    fd = define(attend, packed)
    merged, log_total = execute(fd, [packed], hopper)
    qkv = packed.reshape(2, 40, 3, 2, 64).transpose(2, 0, 3, 1, 4)
    check(*qkv, merged.reshape(2, 40, 2, 64).swapaxes(1, 2), log_total, 0.3, True)
    assert [each for each in schedulers(fd) if each != "alias"] == ["attention"]


def test_operands_that_tma_cannot_take_are_copied_first(hopper):
    query, keys_down, wide = (
        operands()[0],
        normal(1, 2, 64, 150, dtype="float16"),
        normal(1, 2, 150, 65, dtype="float16"),
    )

    def attend(ops, q, k, v):
        k, v = ops.permute(k, [0, 1, 3, 2]), ops.slice(v, [0, 0, 0, 1], [1, 2, 150, 65])
        output, log_total, *_ = ops.sdpfa_fwd(ops.neg(q), k, v, None, True)
        return ops.neg(output), ops.neg(log_total)

    fd = define(attend, query, keys_down, wide)
    output, log_total = execute(fd, [query, keys_down, wide], hopper)
    check(-query, keys_down.swapaxes(2, 3), wide[..., 1:], -output, -log_total, 1 / 8, True)
    assert schedulers(fd).count("attention") == 1


@pytest.mark.parametrize(("size", "scale", "is_flash"), [(4, 0.5, False), (8, -0.1, True)])
def test_a_head_of_any_size_takes_any_scale(size, scale, is_flash):
    inputs = operands(queries=3, keys=4, size=size)
    fd = define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv, None, False, scale)[:2], *inputs)
    check(*inputs, *execute(fd, inputs, "cuda-sim"), scale, False)
    assert ("attention" in schedulers(fd)) == is_flash


def test_both_passes_drop_the_same_weights_on_every_target(hopper):
    """With the identity for its values, attention gives its weights, and so shows what dropout has kept."""
    options = {"window": [30, 2], "softcap": 3.0, "dropout_p": 0.25, "philox_seed": 5, "philox_offset": 7}

    def both_ways(ops, gradient, sinks, *qkv):
        output, log_total, *_ = ops.sdpfa_fwd(*qkv, sinks=sinks, **options)
        return output, log_total, *ops.sdpfa_bwd(gradient, *qkv, output, log_total, sinks=sinks, **options)

    qkv = [*operands(2, 1, 40, 40, 8)[:2], np.eye(40, dtype="float16")[None, None]]
    inputs = [normal(1, 2, 40, 40, dtype="float16"), normal(2), *qkv]
    fd = define(both_ways, *inputs)
    (on_cpu,) = run(lambda ops, sinks, *qkv: ops.sdpfa_fwd(*qkv, sinks=sinks, **options)[0], *inputs[1:])
    is_kept, bias = on_cpu != 0, window_bias(40, 40, 30, 2)
    assert is_kept[..., bias == 0].mean() == pytest.approx(0.75, abs=0.04)
    expected = reference(*qkv, 8**-0.5, bias, 3.0, inputs[1], is_kept / 0.75, inputs[0])
    assert_matches(execute(fd, inputs, hopper), expected)
    assert_matches([on_cpu], expected)


@pytest.mark.parametrize("target", [each for each in TARGETS if each != "cuda-sim"])
def test_shared_key_heads_act_as_repeated_ones_and_sum_their_gradients(target):
    def both_ways(ops, gradient, *qkv):
        output, log_total, *state = ops.sdpfa_fwd(*qkv)
        return output, *ops.sdpfa_bwd(gradient, *qkv, output, log_total, None, None, *state)

    query, *others = operands(6, 2, 3, 5, 4, "float32")
    shared = [normal(*query.shape, seed=9), query, *others]
    repeated = [*shared[:2], *(np.repeat(each, 3, axis=1) for each in others)]
    expected = execute(define(both_ways, *repeated), repeated, target)
    expected[2:] = [each.reshape(1, 2, 3, 5, 4).sum(2) for each in expected[2:]]
    assert_close(execute(define(both_ways, *shared), shared, target), expected)


def test_key_heads_must_divide_the_heads():
    inputs = operands(heads=3)
    with pytest.raises(tir.TirError, match="2 key heads cannot be shared evenly among 3"):
        define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv)[0], *inputs).execute(inputs)


def test_layers_share_the_blocks_of_a_mask_and_skip_those_that_the_lowest_bias_hides(hopper):
    """Such a bias does not hide a key from a query that has no better one."""
    q, k, v = operands(1, 1, 130, 264, 16)
    bias = np.zeros((130, 264), "float16")
    bias[:, 120:] = bias[129] = np.finfo("float16").min
    gradient, poisoned = normal(*q.shape, dtype="float16"), v.copy()
    poisoned[:, :, 128:] = np.nan

    def layers(ops, q, k, v, poisoned, bias, gradient):
        output, log_total, *_ = ops.sdpfa_fwd(q, k, v, bias=bias)
        gradients = ops.sdpfa_bwd(gradient, q, k, v, output, log_total, philox_seed=0, philox_offset=0, bias=bias)
        return output, log_total, *gradients, ops.sdpfa_fwd(q, k, poisoned, bias=bias)[0]

    fd = define(layers, *(inputs := [q, k, v, poisoned, bias, gradient]))
    *results, second = execute(fd, inputs, hopper)
    assert_matches(results, reference(q, k, v, 0.25, bias.astype("float64"), grad_out=gradient))
    assert (second[:, :, :128] == results[0][:, :, :128]).all()
    assert schedulers(fd).count("attention_blocks") == 2  # The gradient also needs them by keys.


def test_a_block_mask_with_half_a_list_of_full_blocks_is_refused():
    def attend(ops, q, counts, columns):
        return ops.sdpfa_fwd(q, q, q, block_mask=[128, 128, counts, columns, counts, None])[0]

    with pytest.raises(tir.TirError, match="each of `block_mask` must be a Tensor, not None"):
        define(attend, normal(1, 1, 4, 8), np.ones((1, 1, 1), "int32"), np.zeros((1, 1, 1, 1), "int32"))
