"""`sort`, `argsort` and `topk`."""

import pytest

from tests.fusion.torch_backend.support import assert_same, check, check_training, compiled, schedulers

torch = pytest.importorskip("torch")


def test_sorts_keep_ties_in_order_and_the_strides_of_their_operand(device):
    def function(x, flags):
        first, second = x.t().sort(dim=0, stable=True), x[0, 0].sort()
        return *first, *second, x.argsort(dim=0, descending=True, stable=True), flags.argsort(stable=True)

    x = torch.tensor([0.0, -0.0, 1, -1, torch.nan, torch.inf], device=device)[torch.randint(6, (5, 60))]
    report = check(function, x, (x > 0).byte(), tolerance=0)
    assert not report.fallbacks and schedulers(report).count("sort") == 3


def test_a_sort_may_replace_its_operand_at_any_size(device):
    def function(x):
        return x.copy_(x.sort().values) + 1

    ours, report = compiled(function, dynamic=True)
    for shape in [(3, 7), (4, 90)]:
        expected = (x := torch.randn(shape, device=device)).sort().values
        assert_same([ours(x), x], [expected + 1, expected], tolerance=0)
    assert not report.fallbacks


def test_topk_and_its_gradient(gpu):
    x = torch.randn(6, 16, requires_grad=True)
    report = check_training(torch.nn.Identity(), x, run=lambda x: x.topk(3, largest=False).values, **gpu)
    assert not report.fallbacks and "sort" in schedulers(report)


def test_the_indices_of_a_top_k_are_sorted_by_the_bytes_that_they_need(gpu):
    report = check(lambda x: tuple(x.topk(2).indices.reshape(-1).sort(stable=True)), torch.randn(40, 256), **gpu)
    assert (
        '"uint8"' in [each for each in report.fusions[0].last_segments() if each.scheduler == "sort"][1].func.script()
    )
