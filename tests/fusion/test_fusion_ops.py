"""Each op gives what torch or NumPy does, in the type that nvFuser's rules say."""

import math

import numpy as np
import pytest

import tir
from tests.fusion.support import HOST_TARGETS, TARGETS, assert_close, define, execute, normal, run, schedulers
from tir.fusion import DataType, FusionDefinition

torch = pytest.importorskip("torch")

UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac isfinite isinf isnan
isneginf isposinf isreal lgamma log log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt
tan tanh trunc acosh""".split()
BINARY = "add atan2 div eq fmod ge gt le lt maximum minimum mul ne nextafter pow remainder sub".split()
OF_INTEGERS = "add bitwise_and bitwise_or bitwise_xor fmod gcd logical_and logical_or maximum remainder".split()


def like_torch(function, peer, *tensors, target="llvm", **tolerances):
    results = define(function, *tensors).execute(tensors, target=target)
    expected = peer(*tensors)
    torch.testing.assert_close(results, list(expected), equal_nan=True, **tolerances)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_unary_ops_agree_with_torch():
    x = torch.tensor([-2.5, -1, -0.3, -0.0, 0, 0.5, 0.9, 1.5, 7, math.inf, -math.inf, math.nan])
    like_torch(
        lambda ops, x: [getattr(ops, name)(x) for name in UNARY], lambda x: [getattr(torch, n)(x) for n in UNARY], x
    )


def test_binary_ops_agree_with_torch():
    values = torch.tensor([-2.5, -1, 0, 0.5, 3, math.inf, math.nan])
    like_torch(
        lambda ops, a, b: [getattr(ops, name)(a, b) for name in BINARY],
        lambda a, b: [getattr(torch, name)(a, b) for name in BINARY],
        values[:, None],
        values,
    )


def test_integer_ops_agree_with_torch():
    a, b = torch.tensor([-12, -7, 0, 9, 1836311903], dtype=torch.int32), torch.tensor([[-8], [3], [1134903170]]).int()
    like_torch(
        lambda ops, a, b: [*(getattr(ops, name)(a, b) for name in OF_INTEGERS), a / b, ops.truediv(a, b), a**3, a >> 2],
        lambda a, b: [
            *(getattr(torch, n)(a, b) for n in OF_INTEGERS),
            a.div(b, rounding_mode="trunc"),
            a / b,
            a**3,
            a >> 2,
        ],
        a,
        b,
    )
    (shifted,) = run(lambda ops, x: ops.logical_right_shift(x, 3), np.array([-1, 64], "int32"))
    assert shifted.tolist() == [2**29 - 1, 8]


def test_every_bit_of_an_unsigned_exponent_counts():
    base, exponent = np.uint8([[0], [2], [3]]), np.uint8([0, 7, 128, 129, 255])
    (powers,) = run(lambda ops, a, b: ops.pow(a, b), base, exponent)
    assert powers.tolist() == [[pow(a, b, 256) for b in exponent.tolist()] for a in (0, 2, 3)]


@pytest.mark.parametrize(
    "types, function, expected",
    [
        ("Half Half", lambda ops, a, b: a + b, "Float"),
        ("Half BFloat16", lambda ops, a, b: ops.where(a > b, a, b), "Float"),
        ("Half Half", lambda ops, a, b: ops.where(a > b, a, b), "Half"),
        ("BFloat16", lambda ops, a: ops.sum(ops.clamp(ops.silu(-a), 0, 1)), "BFloat16"),
        ("Int32", lambda ops, a: a + 1, "Int32"),
        ("Int32", lambda ops, a: a + 0.5, "Double"),
        ("Int32", lambda ops, a: ops.exp(a), "Float"),
        ("Bool", lambda ops, a: ops.sum(a), "Int"),
        ("Float Double", lambda ops, a, b: a * ops.sum(b), "Float"),
    ],
)
def test_types_follow_the_tiers(types, function, expected):
    with FusionDefinition() as fd:
        result = function(fd.ops, *[fd.define_tensor([-1], dtype=DataType[name]) for name in types.split()])
    assert result.dtype() is DataType[expected]


@pytest.mark.parametrize("target", TARGETS)
def test_extrema_keep_a_nan(target):
    x = normal(3, 40)
    x[1, 17] = np.nan
    assert_close(run(lambda ops, x: [ops.max(x, 1), ops.min(x, 1)], x, target=target), [x.max(1), x.min(1)])


@pytest.mark.parametrize("target", TARGETS)
def test_indexing_wraps_negative_indices(target):
    x, index = normal(4, 5), np.array([3, -1, -4])
    rows, picked = run(lambda ops, x, i: [ops.index_select(x, i, 0), ops.select(x, -2, 1)], x, index, target=target)
    assert_close([rows, picked], [x[index], x[:, -2]])


def test_gathers_and_embeddings_agree_with_torch():
    x, index = torch.randn(6, 5), torch.randint(5, (3, 4))
    like_torch(
        lambda ops, x, i: [
            ops.gather(x, i, 0),
            ops.embedding_fwd(i, x),
            ops.embedding_fwd(i, x, None, 1.5),
            ops.triu(x, 1),
        ],
        lambda x, i: [x.gather(0, i), x[i], torch.nn.functional.embedding(i, x.clone(), max_norm=1.5), x.triu(1)],
        x,
        index,
    )


def test_an_embedding_is_limited_in_a_norm_of_any_order():
    x, index = torch.tensor([[3.0, 0, -4], [0.1, 0.2, 0], [2, 2, 5]]), torch.tensor([2, 0, 1])
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.embedding_fwd(fd.from_pytorch(index), fd.from_pytorch(x), None, 1.5, fd.define_scalar()))
    for order in (0.0, 1.0, math.inf, -math.inf):
        expected = torch.nn.functional.embedding(index, x.clone(), max_norm=1.5, norm_type=order)
        torch.testing.assert_close(fd.execute([index, x, order]), [expected])


def test_the_largest_diagonal_and_stride_do_not_wrap_around():
    x, largest = normal(3, 4), 2**63 - 1
    results = run(lambda ops, x: [ops.triu(x, largest), ops.slice(x, [0, 0], [3, 4], [largest, 1])], x)
    assert_close(results, [0 * x, x[:1]])


@pytest.mark.parametrize("shapes", ["5 5", "5 5,3", "4,5 5", "2,1,4,5 3,5,2", "4,1 1,3", "4,0 0,3"])
def test_matmul_has_the_shape_rules_of_torch(shapes):
    a, b = (torch.randn([int(size) for size in shape.split(",")]) for shape in shapes.split())
    like_torch(lambda ops, a, b: ops.matmul(a, b), lambda a, b: [a @ b], a, b)


@pytest.mark.parametrize("target", TARGETS)
def test_linear_and_its_activation_are_one_segment(target):
    x, weight, bias = (normal(*shape, dtype="float16") for shape in [(2, 8, 16), (24, 16), (24,)])
    fd = define(lambda ops, *args: ops.relu(ops.linear(*args)), x, weight, bias)
    assert_close(execute(fd, [x, weight, bias], target), [np.maximum(x @ weight.T.astype(float) + bias, 0)], 2e-3)
    assert schedulers(fd) == ["matmul"]


@pytest.mark.parametrize("target", TARGETS)
def test_two_products_are_combined_in_an_epilogue(target):
    x, gate, up = (normal(16, 16, dtype="float16", seed=seed) for seed in range(3))
    fd = define(lambda ops, x, gate, up: ops.relu(ops.linear(x, gate)) * ops.linear(x, up), x, gate, up)
    wide = x.astype(float)
    assert_close(execute(fd, [x, gate, up], target), [np.maximum(wide @ gate.T, 0) * (wide @ up.T)], 4e-3)
    assert schedulers(fd) == ["matmul"] * (2 if target == "llvm" else 1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_does_not_store_the_squares_for_a_norm(target):
    def normalised(ops, x):
        y = ops.matmul(x, x)
        return y * ops.rsqrt(ops.sum(y * y, [1], keepdim=True))

    x = normal(16, 16, dtype="float16")
    fd, y = define(normalised, x), x.astype(float) @ x
    assert_close(execute(fd, [x], target), [y / np.linalg.norm(y, axis=1, keepdims=True)], 2e-3)
    assert [buffer.dtype for buffer in fd.last_segments()[0].func.buffers] == ["float16", "float16"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_scan_takes_in_the_casts_around_it(target):
    x = np.arange(90, dtype="int32").reshape(3, 30) << 24
    fd = define(lambda ops, x: ops.cast(ops.cumsum(x, 1), DataType.Int32) + 1, x)
    assert (execute(fd, [x], target)[0] == x.cumsum(1, dtype="int32") + 1).all()
    assert schedulers(fd) == ["scan"]


def test_batch_norm_updates_its_running_statistics():
    x, weight, bias, mean, variance = torch.randn(4, 3, 5), *torch.rand(4, 3)
    running = mean.clone(), variance.clone()
    expected = torch.nn.functional.batch_norm(x, *running, weight, bias, True, 0.1, 1e-5)
    inputs = [x, weight, bias, mean, variance]
    (result,) = define(lambda ops, *args: ops.batch_norm(*args, 0.1, 1e-5, True)[0], *inputs).execute(inputs)
    torch.testing.assert_close([result, mean, variance], [expected, *running])


@pytest.mark.parametrize("dropout_p, is_causal", [(0.0, False), (0.25, True)])
def test_attention_and_its_gradient_agree_with_torch(dropout_p, is_causal):
    """With the identity for its values, attention gives its weights, and so shows what dropout has kept."""
    query, key, gradient = torch.randn(3, 2, 2, 8, 8, dtype=torch.float64)
    inputs = [query, key, torch.eye(8, dtype=torch.float64).repeat(2, 2, 1, 1)]
    output, log_total, *state = define(lambda ops, *qkv: ops.sdpfa_fwd(*qkv, dropout_p, is_causal), *inputs).execute(
        inputs
    )
    leaves = [each.clone().requires_grad_() for each in inputs]
    is_seen = torch.ones(8, 8, dtype=torch.bool).tril(0 if is_causal else 8)
    scores = (leaves[0] @ leaves[1].mT / 8**0.5).masked_fill(~is_seen, -math.inf)
    expected = scores.softmax(-1) * (output != 0) / (1 - dropout_p) @ leaves[2]
    torch.testing.assert_close([output, log_total], [expected, scores.logsumexp(-1).float()])
    assert (output[..., is_seen] == 0).double().mean() == pytest.approx(dropout_p, abs=0.1)
    like_torch(
        lambda ops, *args: ops.sdpfa_bwd(*args[:6], dropout_p, is_causal, *args[6:]),
        lambda *_: torch.autograd.grad(expected, leaves, gradient),
        *(gradient, *inputs, output, log_total, *state),
        atol=1e-5,
        rtol=1e-5,
    )


@pytest.mark.parametrize("dtype", [DataType.Double, DataType.BFloat16])
def test_random_values_are_fresh_repeatable_and_in_range(dtype):
    fd = define(lambda ops: [ops.uniform(-1.5, 3.7, [100, 200], dtype), ops.normal(2, 3, [20000], dtype)])
    torch.manual_seed(1)
    (uniform, gauss), second = fd.execute([], target="llvm"), fd.execute([], target="llvm")
    torch.manual_seed(1)
    assert torch.equal(fd.execute([], target="llvm")[0], uniform) and not torch.equal(second[0], uniform)
    assert uniform.min() >= -1.5 and uniform.max() < torch.tensor(3.7, dtype=uniform.dtype)
    figures = [uniform.double().mean(), gauss.double().mean(), gauss.double().std()]
    assert figures == pytest.approx([1.1, 2, 3], abs=0.08)


def test_given_a_seed_every_target_has_the_same_random_values():
    fd = define(lambda ops: ops.uniform(0, 1, [3, 11], rng_seed=5, rng_offset=7))
    assert torch.equal(*(fd.execute([], target=target)[0] for target in HOST_TARGETS))


def test_empty_tensors_need_no_kernel_of_their_own():
    x, y = normal(0, 3), normal(2, 3)
    results = run(lambda ops, x, y: [x * 2, ops.prod(x, 0), ops.cat([x, y]), ops.pad(x, [0, 0, 1, 0], 2)], x, y)
    assert_close(results, [x, np.ones(3), y, np.full((1, 3), 2)])
    with pytest.raises(tir.TirError, match="max: an empty axis"):
        run(lambda ops, x: ops.max(x, 0), x)


def test_a_large_constant_does_not_wrap_around_before_the_op():
    x = np.array([-8, 0, 9], "int32")
    results = run(lambda ops, x: [x < 2**32, ops.clamp(x, 0, 2**40), x / 2**32], x)
    assert_close(results, [[1, 1, 1], [0, 0, 9], [0, 0, 0]])
    assert [each.dtype for each in results] == ["bool", "int32", "int32"]


def test_attention_takes_a_bias_and_a_mask_by_place_or_by_name():
    """The mask hides all keys from the last query."""
    query, bias, mask = torch.randn(2, 2, 4, 3), torch.randn(2, 1, 4, 4), torch.ones(4, 4, dtype=torch.bool).triu(1)
    attend = torch.nn.functional.scaled_dot_product_attention
    like_torch(
        lambda ops, q, b, m: [ops.sdpfa_fwd(q, q, q, b, m, None, None, 0.5)[0], ops.sdpfa_fwd(q, q, q, mask=m)[0]],
        lambda q, b, m: [attend(q, q, q, b.masked_fill(~m, -math.inf), scale=0.5), attend(q, q, q, m)],
        *(query, bias, mask),
    )


def test_a_tensor_with_no_axes_reduces_to_itself():
    results = run(lambda ops, x: [ops.sum(ops.max(x), [0]), *ops.var_mean(ops.max(x), [-1], 0)], normal(3))
    assert_close(results, [normal(3).max(), 0, normal(3).max()])


def test_a_sum_of_a_c_function_still_gets_a_parallel_reduction():
    x = np.linspace(0, 2, 256, dtype="float32")
    fd = define(lambda ops, x: ops.sum(ops.erfcx(x)), x)
    assert_close(fd.execute([x], target="cuda-sim"), [sum(math.exp(each**2) * math.erfc(each) for each in x)])
    assert "reduction" in fd.last_segments()[0].module.rules.values()
