"""`tir.tune`."""

import ctypes
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tir
from tests.support import needs_gpu, numpy_type, parse
from tir.runtime.arguments import describe_all
from tir.tools import workspace

N = 1000

BODIES = {
    "plain": "B[i] = A[i] * 2",
    "slow": "x = A[i]\n        for _ in range(300):\n            x = T.sqrt(x * x)\n        B[i] = x * 2",
    "wrong": "B[i] = A[i] * 2 + T.float32(i == 7)",
    "lazy": "if i < 992:\n            B[i] = A[i] * 2",
    "vandal": "B[i] = A[i] * 2\n        A[i] = 0",
    "unbuildable": "B[i + 1] = A[i] * 2",
    "stray": "B[i] = A[i] * 2\n        B[T.int32(A[i]) * 1000] = 0",
    "unparsable": "B[i] = C[i]",
    "failing": "assert A[i] < 0, 'negative'\n        B[i] = A[i] * 2",
    "adding": "B[i] += A[i]",
    "zeroing": "B[i] = 0\n        B[i] += A[i] * 2",
}


def doubler(kind, loop=f"range({N})", dtype="float32"):
    arrays = f'A: T.Buffer(({N},), "{dtype}"), B: T.Buffer(({N},), "{dtype}")'
    return parse(f"@T.prim_func\ndef main({arrays}):\n    for i in {loop}:\n        {BODIES[kind]}")


def arrays(dtype="float32"):
    return np.random.default_rng(0).integers(1, 50, N).astype(numpy_type(dtype)), np.zeros(N, numpy_type(dtype))


def tune(*args, **options):
    return tir.tune(*args, seconds=0.003, **options)


def rejections(tuned):
    return {trial.config: trial.rejection for trial in tuned.trials if trial.rejection}


@pytest.mark.parametrize("library", ["numpy", "simulated", "torch", "cupy", "torch on a GPU"])
def test_the_fastest_right_candidate_wins_and_the_arrays_are_left_alone(library):
    loop = f"range({N})" if library in ("numpy", "torch") else f'T.thread_binding({N}, thread="threadIdx.x")'
    move = needs_gpu().asarray if library in ("cupy", "torch on a GPU") else np.copy
    target = "cuda-sim -checks=0" if library == "simulated" else None
    if "torch" in library:
        torch = pytest.importorskip("torch")
        if "GPU" in library and not torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        move = lambda array: torch.tensor(array, device="cuda" if "GPU" in library else "cpu")  # noqa: E731
    a, b = map(move, arrays())
    kinds = ["unparsable", "failing", "slow", "wrong", "plain", "vandal", "unbuildable", "stray"]
    tuned = tune(lambda kind: doubler(kind, loop), kinds, (a, b), target, reference=doubler("plain", loop))
    assert tuned.config == "plain" and repr(tuned).startswith("plain: ")
    assert [trial.config for trial in tuned.trials if trial.timing] == ["slow", "plain"]
    reasons = rejections(tuned)
    assert reasons["wrong"].startswith("its answer differs: `B[7]` is ") and "1 of 1,000" in reasons["wrong"]
    assert reasons["vandal"].startswith("it overwrites its input: `A[0]` is 0")
    assert reasons["failing"].startswith("it fails: assertion failed: negative")
    assert reasons["unbuildable"].startswith("it does not build: this access is out of bounds")
    assert reasons["stray"].startswith("it fails: ") and "out of bounds" in reasons["stray"]
    assert reasons["unparsable"].startswith("it cannot be made: ")
    assert [a.tolist(), b.tolist()] == [each.tolist() for each in arrays()]
    tuned.module(a, b)
    assert b.tolist() == (arrays()[0] * 2).tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_skipped_work_is_found_though_the_output_already_holds_the_answer(dtype):
    a, _ = arrays(dtype)
    for first in ["plain"] if dtype == "int32" else ["plain", "zeroing"]:
        tuned = tune(lambda kind: doubler(kind, dtype=dtype), [first, "lazy", first], (a, a + a))
        assert "`B[992]`" in rejections(tuned)["lazy"]


def test_a_candidate_that_needs_a_zeroed_output_is_not_taken_for_one_that_does_not():
    adding = parse(doubler("adding").script().replace("+ A[i]", "+ A[i] * 2"))
    for right in (doubler("plain"), doubler("zeroing")):
        assert list(rejections(tune([right, right, adding].__getitem__, range(3), arrays()))) == [2]


def test_a_result_has_the_tolerance_of_its_own_type():
    text = "@T.prim_func\ndef main() -> T.float64:\n    return T.float64({})"
    assert list(rejections(tune(lambda value: parse(text.format(value)), [1, 1 + 1e-12, 1 + 1e-6], ()))) == [1 + 1e-6]


def test_candidates_are_built_under_the_callers_pass_context_and_not_remembered(cache):
    tune(doubler, ["plain"], arrays())
    with tir.transforms.PassContext() as context:
        assert not tune(doubler, ["plain"], arrays()).is_remembered
    assert context.timings


def test_every_call_starts_from_the_callers_values():
    text = """
    @T.prim_func
    def append(Count: T.Buffer((1,), "int32"), Items: T.Buffer((4,), "int32")):
        assert Count[0] == 2
        Items[Count[0]] = 7
        Count[0] += 1
    """
    count, items = np.array([2], "int32"), np.zeros(4, "int32")
    assert rejections(tune(lambda _: parse(text), [0, 1], (count, items))) == {}
    assert count[0] == 2 and not items.any()


def test_an_array_passed_twice_stays_one_array():
    text = """
    @T.prim_func
    def main(A: T.Buffer((2,), "int32"), B: T.Buffer((2,), "int32"), Empty: T.Buffer((0,), "int32")):
        B[0] = 5
        B[1] = {}[0]
    """
    a = np.zeros(2, "int32")
    assert rejections(tune(lambda name: parse(text.format(name)), ["A", "B"], (a, a, a[:0].copy()))) == {}


def test_a_sum_in_another_order_is_the_same_answer_within_the_tolerance():
    text = """
    @T.prim_func
    def total(A: T.Buffer((1000,), "float32")) -> T.float32:
        s = T.float32(0)
        for i in range(1000):
            s = s + A[{}]
        return s
    """
    a, indices = np.random.default_rng(0).random(N, "float32"), ["i", "999 - i", "i // 2"]
    assert list(rejections(tune(lambda index: parse(text.format(index)), indices, [a]))) == ["i // 2"]
    assert rejections(tune(lambda index: parse(text.format(index)), indices, [a], tolerance=0.2)) == {}


def test_a_first_candidate_that_is_outvoted_gets_a_warning():
    with pytest.warns(UserWarning, match="2 of 3 candidates disagree with the first, wrong") as caught:
        tune(doubler, ["wrong", "plain", "zeroing"], arrays())
    assert caught[0].filename == __file__


def test_a_dict_of_lists_is_every_combination_and_a_schedule_is_a_program():
    tuned = tune(
        lambda kind, loop: tir.Schedule(doubler(kind, loop)),
        {"kind": ["slow", "plain"], "loop": [f"range({N})", f"T.parallel({N})"]},
        arrays(),
    )
    assert len(tuned.trials) == 4 and tuned.config["kind"] == "plain"


def test_the_winner_is_remembered_for_the_same_programs_and_shapes(cache, capsys):
    first = tune(doubler, ["slow", "plain", "wrong"], arrays(), progress=True)
    assert "tir.tune: timing" in capsys.readouterr().err
    again = tune(doubler, ["slow", "plain", "wrong"], arrays())
    assert (first.is_remembered, again.is_remembered, repr(again)) == (False, True, repr(first))
    again.module(*(pair := arrays()))
    assert (pair[1] == pair[0] * 2).all()
    assert not tune(doubler, ["slow", "plain", "wrong"], arrays(), remember=False).is_remembered
    assert not tune(lambda kind: doubler(kind, "range(999)"), ["slow", "plain", "wrong"], arrays()).is_remembered
    with pytest.raises(tir.TirError, match="all 3 configurations were rejected"):
        tune(doubler, ["slow", "plain", "wrong"], [each[:10] for each in arrays()])
    assert capsys.readouterr().err == ""


def check_builds_on(executor):
    tuned = tune(lambda kind: doubler(kind), ["slow", "unbuildable", "plain"], arrays(), executor=executor)
    assert tuned.config == "plain" and "B[i + 1]" in rejections(tuned)["unbuildable"]


def test_builds_run_in_other_processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        check_builds_on(pool)


def test_builds_run_on_dask():
    distributed = pytest.importorskip("distributed")
    with distributed.Client(n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
        check_builds_on(client.get_executor())
        with pytest.raises(tir.TirError, match=r"pass client\.get_executor\(\)"):
            check_builds_on(client)


def test_a_dead_executor_is_not_blamed_on_the_candidates():
    (pool := ThreadPoolExecutor(1)).shutdown()
    with pytest.raises(tir.TirError, match="the executor failed"):
        check_builds_on(pool)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"configs": []}, "nothing to try"),
        ({"configs": {"kind": "plain"}}, "must be a list"),
        ({"configs": [{"size": 1}]}, "unexpected keyword argument 'size'"),
        ({"make_func": lambda kind: None}, "expected a PrimFunc"),
        ({"make_func": 3}, "a function that makes a program"),
        ({"args": np.zeros(3)}, "a list or a tuple"),
        ({"args": []}, "takes 2 arguments"),
        ({"args": [np.zeros(N, "float32"), np.zeros(N, "complex64")]}, "argument 2 is a complex64 array"),
        ({"tolerance": -1}, "`tolerance`"),
        ({"target": "metal"}, "cannot build for"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(tir.TirError, match=message):
        tune(**{"make_func": doubler, "configs": ["plain"], "args": arrays(), **change})


class HostMemoryAsGpu:
    device, stream, copy = 0, 5, staticmethod(ctypes.memmove)

    def __init__(self):
        self.blocks = []

    def allocate(self, size):
        self.blocks.append(workspace.aligned_zeros(size))
        return self.blocks[-1].ctypes.data

    def wait(self):
        pass


def test_copies_on_a_device_keep_strides_alignments_and_overlaps():
    whole = np.arange(20, dtype="int32")
    views = [whole[1:9], whole[15:2:-3]]
    arguments = describe_all(views)
    for each in arguments:
        each.device = 0
    space = workspace.ArgumentCopies([*arguments, 3], HostMemoryAsGpu())
    first, second, scalar = space.args
    assert (first.address % 256, second.address - first.address) == (views[0].ctypes.data % 256, 56)
    assert (first.stream, scalar) == (5, 3)
    ctypes.memset(first.address + 8, 0, 4)
    values, changed = space.read()
    assert (values[0].tolist(), values[1].tolist(), changed) == ([1, 2, 0, 4, 5, 6, 7, 8], [15, 12, 9, 6, 0], [0, 1])
    space.restore([1])
    assert space.read()[1] == [] and whole.tolist() == list(range(20))


def test_many_candidates_are_built_in_worker_processes_and_a_function_may_check_them(monkeypatch):
    def make(value):
        return tir.script.from_source(f"@T.prim_func\ndef main(A: T.Buffer(1, 'int32')):\n    A[0] = {value}")

    def check(module):
        module(out := np.zeros(1, "int32"))
        assert out[0] == 5, "it is not 5"

    tuner = sys.modules["tir.tools.tune"]
    monkeypatch.setattr(tuner, "worker_count", lambda: 3)
    monkeypatch.setattr(tuner, "build", None)  # Only another process can build.
    monkeypatch.setattr("tir.runtime.workers._take_jobs", lambda *args: {})
    tuned = tir.tune(make, range(8), [np.zeros(1, "int32")], check=check, seconds=0)
    assert tuned.config == 5 and "it is not 5" in tuned.trials[0].rejection
