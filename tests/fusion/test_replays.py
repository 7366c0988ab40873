"""A long launch list replays its launches as a CUDA graph, which must give what the launches would."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fusion.support import define
from tests.support import has_gpu
from tir.fusion import DataType, FusionDefinition
from tir.fusion.errors import DataError
from tir.runtime import launch_list
from tir.runtime.abi import ReplayWord

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not has_gpu(), reason="there is no GPU")


@pytest.fixture
def replays(monkeypatch):
    """Gives how many calls have been replayed. Each test has a definition of its own, and so new launch lists."""
    made, make = [], launch_list._Replay
    monkeypatch.setattr(launch_list, "_Replay", lambda count: made.append(make(count)) or made[-1])
    return lambda: sum(each.state[ReplayWord.REPLAYS] for each in made)


def chain(ops, x, step, length=5):
    for _ in range(length):
        x = ops.segment_set(ops.add(x, step))
    return x


def numbers(*shape, seed=0):
    return torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(seed)).float().cuda()


def test_a_replay_follows_new_arrays_sizes_and_scalars(replays):
    with FusionDefinition() as fd:
        fd.add_output(chain(fd.ops, fd.from_pytorch(numbers(64)), fd.define_scalar(None, DataType.Float)))
    calls = [(numbers(size, seed=at), float(at // 2)) for at, size in enumerate([64, 64, 64, 64, 128, 128, 64, 64])]
    results = [fd.execute(list(each)) for each in calls]
    assert all(torch.equal(result, x + 5 * step) for (result,), (x, step) in zip(results, calls, strict=True))
    assert replays() == 6


def test_other_kernels_are_launched_as_they_are_and_later_get_a_graph(replays):
    """A long row's partial sums lie in scratch memory."""
    fd = define(lambda ops, x: chain(ops, ops.sum(x, [1]), 1.0), numbers(2, 8))
    counts = []
    for x in numbers(2, 8), numbers(2, 1 << 16), numbers(2, 1 << 17):
        for _ in range(14):
            assert torch.equal(*fd.execute([x], _enable_options=["all_sizes"]), x.sum(1) + 5)
        counts.append(replays())
    assert 0 < counts[0] < counts[1] <= counts[2]


def test_a_replay_reports_the_bad_index_of_an_earlier_call(replays):
    x, good, bad = numbers(8), torch.tensor([1, 2]).cuda(), torch.tensor([1, 8]).cuda()
    fd, index = define(lambda ops, x, index: chain(ops, ops.index_select(x, index, 0), 2.0), x, good), good.clone()
    for _ in range(4):
        fd.execute([x, index])
    fd.execute([x, index.copy_(bad)])
    torch.cuda.synchronize()
    with pytest.raises(DataError, match="index_select"):
        fd.execute([x, index.copy_(good)])
    assert torch.equal(*fd.execute([x, index]), x[good] + 10) and replays() == 3


def test_the_callers_capture_gets_the_launches_themselves(replays):
    x, other = numbers(64), numbers(64, seed=1)
    fd = define(lambda ops, x: chain(ops, x, 3.0), x)
    for _ in range(4):
        fd.execute([x])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (captured,) = fd.execute([x])
    assert torch.equal(*fd.execute([other]), other + 15) and replays() == 3
    x += 1
    graph.replay()
    assert torch.equal(captured, x + 15)


@pytest.mark.parametrize("has_own_streams", [False, True])
def test_threads_share_a_list_that_replays(replays, has_own_streams):
    step = 4.0 + has_own_streams
    fd = define(lambda ops, x: chain(ops, x, step), numbers(64))

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if has_own_streams else None):
            inputs = [numbers(64, seed=100 * seed + at) for at in range(30)]
            results = [fd.execute([x])[0] for x in inputs]
            return all(torch.equal(result, x + 5 * step) for result, x in zip(results, inputs, strict=True))

    assert work(0) and replays()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
