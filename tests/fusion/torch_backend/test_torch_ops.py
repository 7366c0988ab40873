"""Each family of ops is compiled whole, with its gradient."""

import math

import pytest

from tests.fusion.torch_backend.support import assert_same, check, compiled, torch

F = torch.nn.functional


def _indexing(x, i):
    rows = i[:, None].expand(-1, x.shape[1])
    return (
        *(x[i - 1, None], x[i, i], F.embedding(i, x, padding_idx=1), x.flip(0).roll(2, 1).repeat(1, 2)),
        *(x.index_add(0, i, x[i]), x.scatter_reduce(0, rows, x[i] * 2, "mean", include_self=False), x[:, ::2]),
    )


def _pooling(x, i):
    x = x[None, None]
    pools = F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, (2, 3), 2, 1, count_include_pad=False)
    return *pools, F.adaptive_avg_pool2d(x, (4, 7)), F.interpolate(x, scale_factor=2)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (_indexing, {"dynamic": True}),
        (_indexing, {"target": "cuda-sim"}),
        (_pooling, {}),
        (_pooling, {"target": "cuda-sim"}),
    ],
)
def test_a_family_of_ops_and_its_gradient(device, function, options):
    options = {"dynamic": options.get("dynamic", False)} if device == "cuda" else options
    x, index = torch.randn(6, 5, device=device, requires_grad=True), torch.tensor([3, 0, 3, 1], device=device)
    ours, report = compiled(function, **options)
    results, expected = ours(x, index), function(x, index)
    assert_same(results, expected)
    seeds = [torch.randn_like(each) for each in expected]
    assert_same(*(torch.autograd.grad(each, x, seeds) for each in (results, expected)))
    assert not report.fallbacks


def test_ties_and_nans_give_the_positions_that_eager_gives(device):
    def function(x):
        pooled = F.max_pool2d(x[None], 2, 1, 1, return_indices=True)
        return x.argmax(), *x.min(1), *x.cummax(0), *pooled

    x = torch.tensor([[-math.inf, 1, 1], [2, math.nan, math.nan], [2, 0, 0]], device=device)
    assert check(function, x).share == 1


def test_upsampling_of_any_size():
    def function(x):
        return F.interpolate(x, (x.size(2) + 2, x.size(3) * 3), mode="bilinear")

    ours = compiled(function, dynamic=True)[0]
    for shape in ((2, 2, 3, 5), (2, 2, 2, 11000)):  # A row of the second is longer than a task.
        assert_same(ours(x := torch.rand(shape)), function(x), 5e-3)


def test_pooling_keeps_a_memory_format(device):
    x = torch.randn(2, 4, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert check(lambda x: F.max_pool2d(x.relu(), 2), x).share == 1


def test_assignments_to_parts_of_a_tensor(device):
    def function(x, mask):
        y = x + 1
        y[1:, 1:3] = x[:-1, :2]
        y[mask] = 0.5
        y.diagonal(1).zero_()
        return y

    assert (
        check(function, torch.randn(3, 4, device=device), torch.tensor([True, False, False], device=device)).share == 1
    )


def test_small_integers_wrap_and_promote_as_in_eager(device):
    def function(a, b):
        return a * a, a + b, -a, a // 7, b % -5, a >> 1, b.abs(), a.sum(), (a > b).to(torch.int16), (b * 2.5).byte()

    a = torch.tensor([0, 3, 200, 255], dtype=torch.uint8, device=device)
    assert check(function, a, torch.tensor([-128, 5, -7, 127], dtype=torch.int8, device=device)).share == 1


def test_the_derivatives_of_lgamma(device):
    x = torch.tensor([-7.3, -0.5, 0, 1e-3, 1.5, 40], dtype=torch.float64, device=device)
    assert check(lambda x: (x.digamma(), x.polygamma(2), x.polygamma(5)), x, tolerance=1e-11).share == 1


def test_a_histogram_leaves_out_what_is_outside_its_range(device):
    x = torch.tensor([-1.0, 0, 0.99, 1, 3.5, 7, 7.01, float("nan"), float("inf"), 6], device=device)
    assert not check(lambda x: torch.histc(x, 8, 0, 7), x).fallbacks


def test_a_loss_stores_nothing_as_large_as_its_logits_but_their_gradient(device):
    def loss(logits, labels):
        return F.cross_entropy(logits.float().flatten(0, 1), labels)

    logits = torch.randn(2, 3, 101, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.tensor([0, 100, -100, 7, 7, 50], device=device)
    ours, report = compiled(loss)
    results = ours(logits, labels), loss(logits, labels)
    torch.testing.assert_close(*([each, torch.autograd.grad(each, logits)] for each in results))
    buffers = [
        x for fusion in report.fusions for each in fusion.last_segments() if each.func for x in each.func.buffers
    ]
    assert [str(each.dtype) for each in buffers if each.shape and int(each.shape[-1]) == 101] == ["bfloat16"] * 4
    if device == "cpu":
        with pytest.raises(RuntimeError, match="out of range"):
            ours(logits, labels + 1 + 100 * (labels < 0))


def test_empty_tensors(device):
    def function(x, none, index):
        joined = torch.cat([none, x]).index_add(0, index, none)
        return joined, none.sum(0), none.T @ none, (none > 0).all(0), x[index] * 2

    x = torch.randn(2, 3, device=device)
    assert check(function, x, x[:0], torch.zeros(0, dtype=torch.int64, device=device)).share == 1


def test_an_index_of_a_scatter_out_of_range_is_an_error():
    ours = compiled(lambda x, i: x.scatter_add(0, i, x))[0]
    with pytest.raises(RuntimeError, match="an index of aten.scatter_add.default is out of range"):
        ours(torch.ones(2), torch.tensor([0, 2]))


def test_a_negative_index_is_an_error_where_it_is_in_eager():
    x, index = torch.randn(3, 2), torch.tensor([0, -1])
    assert check(lambda x, i: x.index_fill(0, i, 2.0), x, index).share == 1
    for op in (torch.index_add, torch.index_copy):
        with pytest.raises(RuntimeError, match="out of range"):
            compiled(lambda x, i, op=op: op(x, 0, i, x[:2]))[0](x, index)


def test_a_scatter_of_nothing_leaves_its_operand_alone(device):
    def function(x, none):
        return (x * (x - 1)).index_add(0, none, x[:0]), (-x).index_put((none,), x[:0]) + 1

    x = torch.arange(3, device=device)
    assert check(function, x, x[:0]).share == 1


def test_a_scatter_with_symbolic_sizes_on_a_gpu(gpu):
    x = torch.randn(3, 70)
    assert check(lambda x, i: x.scatter(1, i, x), x, x.argsort(), dynamic=True, **gpu).share == 1


def test_a_gradient_whose_size_depends_on_the_data_costs_only_its_own_ops(device):
    def function(x, row):
        y = x.sin()
        y[x[:, 0] > 0] = row
        return y.index_fill(1, torch.tensor([2, 2], device=device), row[0])

    given = [torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 3), (3,))]
    ours, report = compiled(function)
    assert_same(*([y, *torch.autograd.grad(y.square().sum(), given)] for y in (ours(*given), function(*given))))
    assert [each.kind for each in report.graphs] == ["forward", "backward"] and not report.graphs[0].fallbacks


def test_random_ops_follow_the_seed_and_have_their_distributions(device):
    def function(x):
        filled = torch.empty_like(x).exponential_(2), torch.empty_like(x).uniform_(1, 3), torch.randint_like(x, 2, 5)
        return torch.stack([torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), x.bernoulli(0.2), *filled])

    (ours, report), x = compiled(function), torch.ones(8192, device=device)
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first)
    assert_same(first.mean(1).cpu(), torch.tensor([0.5, 0.5, 0, 0.2, 0.5, 2, 3]), 0.04)
    assert_same(first.var(1).cpu(), torch.tensor([1 / 12, 1 / 12, 1, 0.16, 0.25, 1 / 3, 2 / 3]), 0.04)
    assert (torch.cat([first, second]).corrcoef().cpu() - torch.eye(14)).abs().max() < 0.05
    assert [each.op for each in report.fallbacks] == ["aten.randn_like.default"] * (device == "cpu")


def test_random_ops_keep_to_their_ranges():
    draw = compiled(torch.bernoulli)[0]
    assert draw(torch.tensor([1.0, 0.0])).tolist() == [1, 0]
    with pytest.raises(RuntimeError, match="a probability of aten.bernoulli.default is not from 0 to 1"):
        draw(torch.tensor([1.5, 0.0]))
    ours, report = compiled(lambda x: torch.randint_like(x, 256))
    assert ours(torch.ones(4096, dtype=torch.bfloat16)).max() == 255 and report.share == 1


def test_dropout_has_one_mask_for_its_result_and_its_gradient(device):
    (ours, report), x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(4096, device=device, requires_grad=True)
    result = ours(x)
    assert result.count_nonzero().item() / 4096 == pytest.approx(0.75, abs=0.03)
    assert_same(torch.autograd.grad(result.sum(), x)[0], result.detach())
    assert report.share == 1


def test_ops_on_lists_of_tensors(device):
    def function(xs, ys):
        squares = torch._foreach_addcmul(xs, ys, ys, [0.5, 2.0])
        return *torch._foreach_maximum(squares, 0.1), *torch._foreach_sub(xs, ys, alpha=3)

    xs, ys = ([torch.randn(shape, device=device) for shape in ((3,), (2, 2))] for _ in range(2))
    assert check(function, xs, ys).share == 1


def test_a_decomposition_with_nothing_to_do_still_gives_a_new_tensor(device):
    x = torch.randn(1, 1, 3, device=device)
    assert compiled(lambda x: F.pixel_shuffle(x, 1))[0](x).data_ptr() != x.data_ptr()


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_gradient_of_a_large_embedding_of_half_floats(gpu, is_scaled):
    def gradient(grad, tokens):
        return torch.ops.aten.embedding_dense_backward(grad, tokens, 50, 7, is_scaled)

    tokens = torch.tensor([[49, 7, 0, 3], [3, 3, 49, 3]])
    assert not check(gradient, torch.randint(-9, 9, (2, 4, 8)).half(), tokens, tolerance=0, **gpu).fallbacks


@pytest.mark.parametrize("p", [0, 1, torch.inf])
def test_distances_with_a_nan(device, p):
    x = torch.tensor([[0, 1, torch.nan], [2, torch.inf, 1], [2, 1, 1]], device=device)
    check(lambda x: torch.cdist(x, x, p), x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_resizing_an_image_of_bytes(mode):
    image = torch.randint(256, (1, 3, 4, 5), dtype=torch.uint8)
    report = check(lambda x: F.interpolate(x, (7, 9), mode=mode) // 1, image, tolerance=0)
    assert report.graphs[0].kind == "inference"
