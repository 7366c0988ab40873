"""A kernel that combines partial results is launched while the one that makes them still runs."""

import numpy as np
import pytest

import tir
from scripts.bench import workloads
from tests.autoschedule.test_rules import check
from tests.support import needs_gpu


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_only_the_combining_kernel_waits_and_it_takes_nothing_as_constant(arch):
    module = tir.build(workloads.column_sum(9000, 130), f"cuda-sim -arch={arch}")
    *firsts, last = module.device_source.split('extern "C"')[1:]
    assert not any("wait_for_last_kernel" in each for each in firsts)
    head, first_line = last.splitlines()[:2]
    assert first_line.strip() == "wait_for_last_kernel();" and "__restrict__" not in head
    check(module, "column_sum", (9000, 130))


@pytest.mark.parametrize("is_captured", [False, True])
def test_calls_in_a_row_never_see_the_partial_results_of_another(is_captured):
    cupy = needs_gpu()
    module = tir.build(workloads.column_sum(40_000, 130), "cuda")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = [cupy.full((40_000, 130), value, "float32") for value in range(1, 6)]
        outs = cupy.zeros((200, 132), "float32")
        module(inputs[0], outs[0, :130])
        if is_captured:
            stream.begin_capture()
        for call in range(200):
            module(inputs[call % 5], outs[call, :130])
        if is_captured:
            stream.end_capture().launch(stream)
        np.testing.assert_array_equal(outs.get()[:, :130].T, np.tile(40_000 * (np.arange(200) % 5 + 1), (130, 1)))
