"""Inputs that a graph writes: KV caches, an optimizer's state and running statistics."""

import copy
import math

import pytest

from tests.fusion.support import counted
from tests.fusion.torch_backend.support import assert_same, compiled, torch
from tir.fusion import executor
from tir.ir import BufferStore, For, ops, walk


def by_index(cache, new, at):
    cache.index_copy_(2, at, new.expand(3, 2, 2, 8) * 2)
    return cache.sum(2)


def by_slices(cache, new, at):
    cache[1:, :, 5:7] = new.sin()
    return cache[:, :, :7].sum(2)


def by_layer(cache, new, at):
    for layer in range(3):
        cache[layer, :, at] = new
        new = cache[layer, :, 5:7] + 1
    return new


def by_adding(cache, new, at):
    before = cache[0, :, 4:6] * 2
    cache[0][:, 5:7] += new
    cache[1, :, 9] = cache[2, :, 8]
    return before


def most_stores(report):
    """The iterations of the largest nest that stores, without its reductions."""
    nests = [
        nest for fusion in report.fusions for each in fusion.last_segments() if each.func for nest in each.func.body
    ]
    stores = [(nest, store) for nest in nests for store in walk(nest, BufferStore) if store.buffer.name[0] == "T"]
    return max(math.prod(ops.constant_value(loop.extent) for loop in walk(nest, For)) for nest, _ in stores)


@pytest.mark.parametrize(
    "step, target",
    [(by_index, "cuda-sim"), (by_slices, "cuda-sim"), (by_layer, "cuda-sim"), (by_layer, None), (by_adding, None)],
)
def test_a_cache_is_written_where_it_lies(device, step, target):
    inputs = [torch.randn(3, 2, 40, 8), torch.randn(2, 2, 8), torch.tensor([6, 5])]
    ours, theirs = ([each.to(device, copy=True) for each in inputs] for _ in range(2))
    function, report = compiled(step, **({"target": target} if device == "cpu" else {}))
    for _ in range(2):
        assert_same([function(*ours), ours[0]], [step(*theirs), theirs[0]])
    assert (report.share, len(report.fusions)) == (1, 1)
    assert most_stores(report) <= 3 * 2 * 2 * 8


def test_a_cache_for_a_batch_of_one_is_not_copied(device):
    cache, new = torch.zeros(1, 2, 40, 8, device=device), torch.randn(1, 2, 1, 8, device=device)
    function, report = compiled(lambda at: cache.index_copy_(2, at, new).sum(2))
    torch.testing.assert_close([function(torch.tensor([6], device=device)), cache[:, :, 6]], [new[:, :, 0]] * 2)
    assert most_stores(report) <= 2 * 8


def test_a_moving_position_needs_one_plan(monkeypatch):
    def step(cache, new, position: int):
        cache[:, position : position + 1] = new
        return (cache[:, : position + 1] * new).sum(1)

    (function, _), plans = compiled(step, dynamic=True), counted(monkeypatch, executor, "make_plan")
    ours, theirs = torch.zeros(3, 40, 16), torch.zeros(3, 40, 16)
    for position in range(4, 20):
        new = torch.randn(3, 1, 16)
        assert_same([function(ours, new, position), ours], [step(theirs, new, position), theirs])
    assert len(plans) == 1


def test_a_write_waits_for_the_ops_of_pytorch_that_read_the_old_value(device):
    def function(x, y):
        doubled, kept = x * 2, x.t().logcumsumexp(1)
        x.copy_(doubled)
        y.add_(x.logcumsumexp(1))
        return kept + y.t(), doubled

    ours = [torch.randn(4, 4, device=device) for _ in range(2)]
    theirs = [each.clone() for each in ours]
    results = compiled(function)[0](*ours)
    assert_same([*results, *ours], [*function(*theirs), *theirs])
    assert results[1].data_ptr() != ours[0].data_ptr()


def test_an_optimizer_stores_each_tensor_once(device):
    models = [model := torch.nn.Linear(8, 8, bias=False, device=device), copy.deepcopy(model)]
    plain, other = (torch.optim.AdamW(each.parameters(), foreach=True) for each in models)
    step, report = compiled(other.step)
    for x in torch.randn(2, 4, 8, device=device):
        for each, run in zip(models, (plain.step, step), strict=True):
            each.zero_grad()
            each(x).square().sum().backward()
            run()
    torch.testing.assert_close(*(each.state_dict() for each in models))
    segments = [each for fusion in report.fusions for each in fusion.last_segments() if each.func]
    assert [sum(len(buffer.shape) == 2 for buffer in each.func.buffers) for each in segments] == [4]


def test_batch_norm_updates_its_statistics_in_training(device):
    ours, x = torch.nn.BatchNorm1d(4, device=device), torch.randn(6, 4, device=device)
    theirs = copy.deepcopy(ours)
    function, report = compiled(ours)
    for each in (function, theirs):
        (each(x) * x).sum().backward()
    torch.testing.assert_close([ours.state_dict(), ours.weight.grad], [theirs.state_dict(), theirs.weight.grad])
    assert report.share == 1


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_gradient_sees_the_value_from_before_a_write(device, needs_gradient):
    def function(state, weight):
        loss = (state.clone().sin() * weight).sum()
        state.mul_(2)
        return loss

    def gradient(run):
        weight = torch.full((3,), 0.5, device=device, requires_grad=True)
        state = torch.arange(3.0, device=device) * (weight if needs_gradient else 1)
        return *torch.autograd.grad(run(state, weight), weight), state

    assert_same(gradient(compiled(function)[0]), gradient(function))


@pytest.mark.parametrize(
    "step",
    [
        lambda cache, at, table: cache.index_put_([at], table[:2]),
        lambda cache, at, table: cache[:2].copy_(table[at]),
        lambda cache, at, table: cache[0].index_add_(0, at, table[0, :2]),
    ],
)
def test_nothing_is_written_by_way_of_an_index_out_of_range(step):
    ours, table = compiled(step)[0], torch.ones(4, 4)
    for index in (4, -5):
        with pytest.raises(RuntimeError, match=r"out of (range|bounds)"):
            ours(cache := torch.zeros(4, 4), torch.tensor([index, index]), table)
        assert not cache.any()
    assert_same(*(run(torch.zeros(4, 4), torch.tensor([3, 1]), table) for run in (ours, step)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scalar_of_float64_keeps_its_updates(dynamic):
    def accumulate(total, x, power: float):
        total.add_(x.sum()).mul_(2)
        return x.clamp(max=power) ** power

    ours, total = compiled(accumulate, dynamic)[0], torch.zeros((), dtype=torch.float64)
    for expected in (6, 18, 42):
        assert_same(ours(total, torch.ones(3), 0.5), torch.full((3,), 0.5**0.5))
        assert total == expected


@pytest.mark.parametrize("starts", [(4, 0, 2, 4), (2, 4, 1, 2)])
def test_written_inputs_may_overlap_in_one_call_and_not_in_another(device, starts):
    def function(x, y):
        x.add_(1)
        y.mul_(3)
        return x + y

    ours, _ = compiled(function)
    for start in starts:
        memory, expected = (torch.arange(8.0, device=device) for _ in range(2))
        assert_same(*(run(x[:4], x[start : start + 4]) for run, x in ((ours, memory), (function, expected))))
        assert_same(memory, expected)


def test_a_bad_probability_raises_before_an_input_is_written():
    (ours, _), total = compiled(lambda total, chance: total.add_(torch.bernoulli(chance))), torch.zeros(2)
    with pytest.raises(RuntimeError, match="p_in >= 0"):
        ours(total, torch.tensor([1.0, 2.0]))
    assert total.tolist() == [0, 0]
