"""Building a fusion's kernels in other processes."""

import functools
import math

import numpy as np
import pytest

from tests.fusion.support import assert_close, counted, define, normal
from tir.codegen import build
from tir.fusion import executor, kernels
from tir.fusion.arrays import read_array
from tir.fusion.lowering import lower
from tir.fusion.plan import segmented
from tir.runtime import nvrtc, workers
from tir.transforms.targets import resolve_target


@pytest.fixture
def only_workers(monkeypatch):
    """This process would finish small jobs before a worker has started."""
    monkeypatch.setattr(workers, "_take_jobs", lambda *args: {})


def test_results_keep_the_order_of_their_jobs_and_one_that_fails_gives_none(monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    assert workers.in_workers(math.sqrt, [(-1,), (4,), (9,)], lambda: None) == [None, 2, 3]


@pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
def test_workers_build_the_same_kernels_and_other_sizes_find_them(monkeypatch, only_workers):
    def sources(rows):
        x = normal(rows, 64)
        fd = define(lambda ops, x: ops.exp(ops.segment_set(ops.sum(x, [1]))), x)
        concretizer, _, groups = segmented(fd._recorder.graph, [read_array(x)])
        functions = [lower(group, concretizer.symbols, True) for group in groups]
        return [
            each.device_source for each in kernels.compiled(functions, resolve_target("cuda"), kernels.BuildOptions())
        ]

    monkeypatch.setattr(kernels, "_specializations", functools.cache(kernels._specializations.__wrapped__))
    here = sources(1000)
    monkeypatch.setattr(kernels, "_specializations", functools.cache(kernels._specializations.__wrapped__))
    monkeypatch.setattr(kernels, "_MIN_PARALLEL_BUILDS", 2)
    monkeypatch.setattr(kernels, "worker_count", lambda: 2)
    built_here, is_unscheduled = [], kernels.is_unscheduled
    monkeypatch.setattr(kernels, "is_unscheduled", lambda func: built_here.append(func.name) or is_unscheduled(func))
    assert len(here) == 2
    assert sources(1000) == sources(1008) == here
    assert built_here == []


def test_workers_build_for_the_cpu_too_and_a_later_process_schedules_nothing(monkeypatch, cache, only_workers):
    def run_as_a_new_process():
        for module, name in ((kernels, "_specializations"), (kernels, "_module"), (executor, "_plans_of")):
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
        x = normal(300, 64)
        fd = define(lambda ops, x: ops.exp(ops.segment_set(ops.max(x, [1]))), x)
        assert_close(fd.execute([x]), [np.exp(x.max(1))])

    monkeypatch.setattr(kernels, "_MIN_PARALLEL_CPU_BUILDS", 2)
    monkeypatch.setattr(kernels, "worker_count", lambda: 2)
    scheduled_here, started = (
        counted(monkeypatch, kernels, "schedule_function"),
        counted(monkeypatch, kernels, "in_workers"),
    )
    monkeypatch.setattr(build, "_generate", None)
    for _ in range(2):
        run_as_a_new_process()
        assert not scheduled_here and len(started) == 1
