"""Building a fusion's kernels in other processes."""

import functools
import math

import pytest

from tests.fusion.support import define, normal
from tir.fusion import kernels
from tir.fusion.arrays import read_array
from tir.fusion.lowering import lower
from tir.fusion.plan import segmented
from tir.runtime import nvrtc, workers
from tir.transforms.targets import resolve_target


def test_results_keep_the_order_of_their_jobs_and_one_that_fails_gives_none(monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    assert workers.in_workers(math.sqrt, [(-1,), (4,), (9,)], lambda: None) == [None, 2, 3]


@pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC")
def test_workers_build_the_same_kernels_and_other_sizes_find_them(monkeypatch):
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
    assert built_here == ["pointwise"]
