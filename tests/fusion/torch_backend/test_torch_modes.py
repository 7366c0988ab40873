"""The modes of torch.compile. On the CPU none replays a graph."""

import pytest

from tests.fusion.torch_backend.support import assert_same, compiled, torch
from tir.fusion.errors import FusionError


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_later_call_leaves_earlier_results_alone(monkeypatch, device, mode):
    def step(x, weight, total):
        total += x.sum()
        scores = (x @ weight).softmax(-1)
        return scores, scores[1:].t()

    replays = []
    if device == "cuda":
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    (function, report), weights = compiled(step, mode=mode), torch.randn(2, 8, 8, device=device)
    ours, theirs = (torch.zeros((), device=device) for _ in range(2))
    calls = [(x, weights[at // 4]) for at, x in enumerate(torch.randn(6, 4, 8, device=device))]
    results = [function(*each, ours) for each in calls]
    for each, (scores, view) in zip(calls, results, strict=True):
        assert_same((scores, view), step(*each, theirs))
        assert view.data_ptr() == scores[1].data_ptr()
    assert_same(ours, theirs)
    assert report.share == 1 and len(replays) == 5 * (device == "cuda")


def test_a_replayed_graph_would_repeat_its_random_values_and_so_is_not_replayed(device):
    function, _ = compiled(lambda x: x + torch.rand_like(x), mode="reduce-overhead")
    assert len({function(torch.zeros(4, device=device)).sum().item() for _ in range(4)}) == 4


def test_an_unknown_mode_is_refused():
    from tir.fusion.torch_backend import backend

    with pytest.raises(FusionError, match="no mode 'fast'"):
        backend(torch.fx.symbolic_trace(lambda x: x + 1), [torch.ones(3)], mode="fast")
