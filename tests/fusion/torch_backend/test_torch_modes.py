"""The modes of torch.compile. On the CPU none replays a graph."""

import pytest

from tests.fusion.torch_backend.support import assert_same, compiled, torch
from tir.fusion.errors import FusionError


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay of a CUDA graph."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    return replays


@torch.library.custom_op("tir_tests::foreign", mutates_args=())
def foreign(x: torch.Tensor) -> torch.Tensor:
    """A graph with no op of PyTorch needs no capture."""
    return x.clone()


foreign.register_fake(torch.empty_like)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_later_call_leaves_earlier_results_alone(replays, device, mode):
    def step(x, weight, total):
        total += x.sum()
        scores = (foreign(x) @ weight).softmax(-1)
        return scores, scores[1:].t()

    (function, report), weights = compiled(step, mode=mode), torch.randn(2, 8, 8, device=device)
    ours, theirs = (torch.zeros((), device=device) for _ in range(2))
    calls = [(x, weights[at // 4]) for at, x in enumerate(torch.randn(6, 4, 8, device=device))]
    results = [function(*each, ours) for each in calls]
    for each, (scores, view) in zip(calls, results, strict=True):
        assert_same((scores, view), step(*each, theirs))
        assert view.data_ptr() == scores[1].data_ptr()
    assert_same(ours, theirs)
    assert len(report.fallbacks) == 1 and len(replays) == 5 * (device == "cuda")


def test_indices_constants_and_expanded_inputs_are_replayed(replays, device):
    def function(x, index):
        y = x[index] * torch.tensor(3.0).sqrt().to(x)
        y[y > 1] = 0.5
        return foreign(y)

    ours, report = compiled(function, mode="reduce-overhead")
    for row in torch.randn(3, 8, device=device):
        inputs = row.expand(4, 8), torch.randint(4, (5,), device=device)
        assert_same(ours(*inputs), function(*inputs))
    assert len(report.fallbacks) == 1 and len(replays) == 2 * (device == "cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
def test_a_capture_that_fails_leaves_pytorch_as_it_was():
    @torch.library.custom_op("tir_tests::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        return x * x[0].item()

    waits.register_fake(torch.empty_like)
    (ours, _), x = compiled(lambda x: waits(x + 1) + 1, mode="reduce-overhead"), torch.ones(4, device="cuda")
    with pytest.warns(RuntimeWarning, match="its capture failed"):
        assert [ours(x).tolist() for _ in range(3)] == [[5] * 4] * 3
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert x.cauchy_().shape == (4,)  # A generator that is still in the capture would raise.


def test_a_replayed_graph_would_repeat_its_random_values_and_so_is_not_replayed(device):
    function, _ = compiled(lambda x: foreign(x + torch.rand_like(x)), mode="reduce-overhead")
    assert len({function(torch.zeros(4, device=device)).sum().item() for _ in range(4)}) == 4


def test_an_unknown_mode_is_refused():
    from tir.fusion.torch_backend import backend

    with pytest.raises(FusionError, match="no mode 'fast'"):
        backend(torch.fx.symbolic_trace(lambda x: x + 1), [torch.ones(3)], mode="fast")


@pytest.mark.parametrize("dtype, expected", [(torch.int64, True), (torch.bool, False)])
def test_of_indices_only_a_mask_needs_the_host(dtype, expected):
    from torch._subclasses import FakeTensorMode

    from tir.fusion.torch_backend.cuda_graphs import can_replay

    graph = torch.fx.Graph()
    x, index = graph.placeholder("x"), graph.placeholder("index")
    graph.call_function(torch.ops.aten.index.Tensor, (x, [None, index]))
    with FakeTensorMode():
        x.meta["val"], index.meta["val"] = torch.empty(4, 4, device="cuda"), torch.empty(4, dtype=dtype, device="cuda")
    assert can_replay(graph) == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
def test_in_the_callers_own_capture_pytorch_draws_the_random_values():
    (ours, report), total = compiled(lambda x: x.add_(torch.rand_like(x) + 1)), torch.zeros(64, device="cuda")
    ours(total)
    with pytest.warns(RuntimeWarning, match="same random values"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours(total)
    steps = []
    for _ in range(2):
        total.zero_()
        graph.replay()
        steps.append(total.clone())
    assert all(((each >= 1) & (each <= 2)).all() for each in steps) and not torch.equal(*steps)
    assert [each.op for each in report.fallbacks] == ["aten.rand_like.default"]


def test_a_divisor_of_zero_is_raised_where_a_graph_could_be_replayed(device):
    ours, _ = compiled(lambda a, b: foreign(a // b), mode="reduce-overhead")
    a, b = torch.tensor([5, -7], device=device), torch.tensor([2, 2], device=device)
    for _ in range(3):
        ours(a, b)
    with pytest.raises(RuntimeError, match="by zero"):
        ours(a, b.zero_()).tolist()
        ours(a, b)
