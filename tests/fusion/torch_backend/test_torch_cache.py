"""What a later process finds in the disk cache, and what it must not."""

import contextlib
import functools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fusion.support import counted
from tests.fusion.torch_backend.support import assert_same, check, check_training, compiled, torch
from tir.fusion import executor, kernels, plan


def hits():
    return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]


def use_graphs(device):
    """Training with dynamic sizes, an update in place, dropout, a constant, a fallback and a bad index."""

    def lookup(table, index, total):
        total += torch.tensor([1.0, 2.0], device=device)
        return table[index].topk(1).indices, torch.dropout(table, 0.5, True)

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3, device=device)
    report = check_training(model, torch.randn(5, 4, device=device), dynamic=True)
    assert report.share == 1 and all(each.last_segments()[0].func for each in report.fusions)

    (ours, report), table = compiled(lookup, mode="reduce-overhead"), torch.rand(8, 8, device=device) + 1
    index, total = torch.tensor([1, 7], device=device), torch.zeros(2, device=device)
    (best, first), (_, second) = ours(table, index, total), ours(table, index, total)
    assert_same(best, table[index].argmax(1, keepdim=True))
    assert_same(first, torch.where(first == 0, 0, table * 2))
    assert total.tolist() == [2, 4] and not torch.equal(first, second)
    assert all(each.reason.endswith("faster") for each in report.fallbacks)
    if device == "cpu":
        assert [each.op for each in report.fallbacks] == ["aten.topk.default"]
        with pytest.raises(RuntimeError, match=f"out of range, at .*:{lookup.__code__.co_firstlineno + 2}"):
            ours(table, index + 1, total)


def cold_and_then_warm():
    """The two processes share only their imports."""
    import tir.fusion.torch_backend  # noqa: F401

    if os.fork():
        assert os.wait()[1] == 0
        plan._PlanBuilder = None
    use_graphs("cpu")
    assert hits() == (0 if plan._PlanBuilder else 2)
    os._exit(0)


def test_a_later_process_traces_and_plans_nothing(cache):
    program = f"import sys; sys.path = {sys.path}; import {__name__} as test; test.cold_and_then_warm()"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=200)


@pytest.fixture
def anew(cache, monkeypatch):
    """Forgets what this process holds, and gives the count of hits since it was last called."""
    seen = [hits()]

    def forget():
        torch.compiler.reset()
        for module, name in ((kernels, "_specializations"), (kernels, "_module"), (executor, "_plans_of")):
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
        seen.append(hits())
        return seen[-1] - seen[-2]

    forget()
    return forget


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_graphs_and_plans_for_a_gpu_are_found_again(anew, device, monkeypatch):
    use_graphs(device)
    anew()
    monkeypatch.setattr(plan, "_PlanBuilder", None)
    use_graphs(device)
    assert anew() == 2


def test_a_trace_serves_only_its_own_inputs_and_settings(anew):
    def function(x, y):
        return x.t() @ y, x[1:]

    x, y = torch.randn(2, 3, 3)
    calls = [
        (contextlib.nullcontext(), x.clone(), y),
        (contextlib.nullcontext(), x.clone().t(), y),
        (contextlib.nullcontext(), y, x.clone()),  # At an offset.
        (contextlib.nullcontext(), x.clone().requires_grad_(), y),
        (torch.autocast("cpu", torch.bfloat16), x.clone(), y),
        (torch.autocast("cpu", torch.float16), x.clone(), y),
    ]
    for expected_hits in (0, 1):
        for context, *inputs in calls:
            with context:
                ours, theirs = compiled(function)[0](*inputs), function(*inputs)
            assert_same(ours, theirs, 1e-2)
            assert ours[0].requires_grad == theirs[0].requires_grad and ours[1].data_ptr() == theirs[1].data_ptr()
            assert anew() == expected_hits


def test_a_trace_keeps_its_guards_on_sizes(anew):
    def function(x):
        return x[:5] * 2

    for first, then, expected_hits in ((8, (), 0), (3, (), 0), (9, (4,), 2)):
        ours, _ = compiled(function, dynamic=True)
        for x in map(torch.randn, (first, *then)):
            assert_same(ours(x), function(x))
        assert anew() == expected_hits


def test_a_trace_does_not_narrow_the_sizes_of_another_program(anew):
    for greatest, expected_hits in ((10, 0), (100, 0), (10, 1)):
        torch._dynamo.mark_dynamic(x := torch.ones(6), 0, min=2, max=greatest)
        check(lambda x: x * 2, x, dynamic=None)
        assert anew() == expected_hits


def test_a_trace_that_pins_a_size_keeps_the_guards_that_named_it(anew):
    def function(x, y):
        return y[: x.shape[0]].mean() + x.cumprod(0)  # Tracing its gradient pins the size.

    for length in (5, 2):
        x, y = torch.ones(3, requires_grad=True), torch.ones(length)
        assert_same(compiled(function, dynamic=True)[0](x, y), function(x, y))
        assert anew() == 0


def test_the_sign_of_a_nan_is_in_every_key(anew):
    for value in (math.nan, -math.nan):
        check(lambda x: x.copysign(value), torch.ones(3))
        torch.compiler.reset()  # The plans and the kernels stay in memory.


def test_an_edit_of_a_function_that_passes_for_one_of_torch_is_seen(anew):
    def scaling(factor):
        scaled = torch.compiler.allow_in_graph(functools.wraps(torch.nn.functional.silu)(lambda x: x * factor))
        return lambda x: scaled(x) + 1

    for factor in (2, 3):
        check(scaling(factor), torch.ones(3))
        assert anew() == 0


def test_an_op_whose_rule_has_failed_is_tried_again(anew, monkeypatch):
    from tir.fusion.torch_backend.translation import RULES

    op = "aten.erf.default"
    for rule, fallbacks in ((RULES[op]._replace(apply=lambda *args: 1 / 0), [op]), (RULES[op], [])):
        monkeypatch.setitem(RULES, op, rule)
        assert [each.op for each in check(lambda x: x.erf() + 1, torch.ones(3)).fallbacks] == fallbacks
        anew()


def test_another_thread_keeps_torchs_own_cache(anew, monkeypatch):
    from tir.fusion.torch_backend import compiler, trace_cache

    def save_meanwhile(graph):
        with ThreadPoolExecutor() as pool:
            pool.submit(torchs.save, "theirs").result()

    torchs = trace_cache.autograd_cache.AOTAutogradCache
    monkeypatch.setattr(torchs, "save", (saved := []).append)
    monkeypatch.setattr(compiler, "hoist_writes", save_meanwhile)
    check(lambda x: x + 1, torch.ones(3))
    assert saved == ["theirs"]


def test_a_graph_with_a_side_effect_runs_in_every_process(anew):
    for _ in range(2):
        check(lambda x: torch.linalg.inv(x), torch.eye(2) * 2)  # It checks that the matrix is not singular.
        anew()


def test_an_edit_of_a_custom_op_is_seen(anew):
    for factor in (2, 3):
        with torch.library._scoped_library("tir_edited", "DEF") as library:
            library.define("scaled(Tensor x) -> Tensor")
            library.impl("scaled", functools.partial(torch.mul, other=factor), "CompositeImplicitAutograd")
            check(lambda x: torch.ops.tir_edited.scaled(x), torch.ones(3))
        assert anew() == 0


def test_a_damaged_entry_is_a_miss_and_the_cache_can_be_turned_off(anew, cache, monkeypatch):
    def hits_and_plans():
        plans = counted(monkeypatch, plan, "segmented")
        check(lambda x: x.sin() + 2, torch.arange(3.0))
        return anew(), len(plans)

    assert [hits_and_plans() for _ in range(2)] == [(0, 1), (1, 0)]
    for path in cache.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert [hits_and_plans() for _ in range(2)] == [(0, 1), (1, 0)]
    monkeypatch.setenv("TIR_CACHE_DIR", "off")
    assert hits_and_plans() == (0, 1)


def test_an_op_that_fails_after_a_hit_costs_only_itself(anew, monkeypatch):
    def function(x):
        return (x * 3).erf().sum(1)

    def without_erf(job, build=kernels._build):
        return 1 / 0 if "erf" in job.func.script() else build(job)

    compiled(function, dynamic=True)[0](torch.randn(3, 4))
    anew()
    monkeypatch.setattr(kernels, "_build", without_erf)
    (ours, report), x = compiled(function, dynamic=True), torch.randn(5, 6)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        for _ in range(2):
            assert_same(ours(x), function(x))
    assert [each.op for each in report.fallbacks] == ["aten.erf.default"] and anew() == 1
