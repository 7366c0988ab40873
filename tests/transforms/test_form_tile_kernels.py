"""Schedules that ask for a software pipeline or for tile operations."""

import numpy as np
import pytest

import tir
from examples.scheduled_gemm import linear, with_tiles, with_warps
from tests.schedule.workloads import assert_keeps_results, assert_refused, matmul
from tests.support import Runner, parse
from tir.runtime import nvrtc

on_gpu = pytest.mark.parametrize("target", ["cuda-sim", "cuda"])


@on_gpu
@pytest.mark.parametrize(("schedule", "instruction"), [(with_warps, "cp_async_wait<1>"), (with_tiles, "wgmma")])
def test_a_scheduled_gemm_is_pipelined_and_right_at_uneven_sizes(target, schedule, instruction):
    module = Runner(target).build(
        schedule(linear(70, 24, 104), block_m=64, block_n=32, block_k=32).mod, is_verified=False
    )
    a, b = (np.random.default_rng(rows).integers(-2, 3, (rows, 104)).astype("float16") for rows in (70, 24))
    module(a, b, c := np.zeros((70, 24), "float16"))
    np.testing.assert_array_equal(c, a @ b.T)
    assert target == "cuda" or instruction in module.device_source


def test_padding_that_misaligns_the_rows_of_a_wmma_load_is_refused():
    sch = with_warps(linear(32, 32, 32), block_m=32, block_n=32, block_k=32, stages=1)
    sch.storage_align("A_shared.dyn", 0, axis=-2, factor=16, offset=2)
    with pytest.raises(tir.TirError, match="aligned rows, but those of `A_shared.dyn` are 68 bytes apart"):
        tir.build(sch.mod, "cuda-sim")


def test_the_benchmarks_gemm_keeps_its_fragments_in_registers():
    pytest.importorskip("cupy")
    source = tir.build(with_warps(linear(4096, 4096, 4096)).mod, "cuda-sim").device_source
    _, log = nvrtc.compile_listing(source, "sm_90a", nvrtc.options_for(False))
    assert log.count("bytes stack frame") == log.count(" 0 bytes stack frame, 0 bytes spill stores") > 0


def staged(func, stages):
    """A GEMM with a thread for each element, and with no tensor cores."""
    sch = tir.Schedule(func)
    (i0, i1), (j0, j1), (k0, k1) = (sch.split(loop, [None, 4]) for loop in sch.get_loops("C"))
    sch.reorder(i0, j0, i1, j1, k0, k1)
    sch.bind(sch.fuse(i0, j0), "blockIdx.x")
    sch.bind(sch.fuse(i1, j1), "threadIdx.x")
    for operand in "AB":
        sch.compute_at(tile := sch.cache_read("C", operand, "shared"), k0)
        sch.bind(sch.fuse(*sch.get_loops(tile)[-2:]), "threadIdx.x")
    sch.annotate(k0, "software_pipeline_stage", stages)
    return sch


@on_gpu
def test_a_pipeline_has_the_stages_that_it_asks_for_at_any_size(target):
    sch = staged(func := matmul("n", 8, "r"), [0, 0, 3])
    assert_keeps_results(Runner(target), func, sch, {"n": 5, "r": 22}, {"n": 4, "r": 3}, {"n": 1, "r": 0})


def test_virtual_threads_leave_a_kernel_as_it_is():
    sch = staged(func := matmul(8, 8, 8), [0, 0, 1])
    sch.bind(sch.add_unit_loop(sch.get_loops("C")[1]), "vthread.x")
    with pytest.warns(tir.PerformanceWarning, match="virtual threads"):
        assert_keeps_results(Runner("cuda-sim"), func, sch)


def test_a_malformed_pipeline_is_refused():
    with pytest.raises(tir.TirError, match="must be a list of integers"):
        tir.build(staged(matmul(8, 8, 8), [0, -1]).mod, "cuda-sim")


def ring(body):
    return parse(f"""
        @T.prim_func
        def main(A: T.Buffer((40,), "int32"), n: T.int32):
            for t in T.thread_binding(8, "threadIdx.x"):
                for k in T.serial(n, annotations={{"software_pipeline_stage": [0, 1]}}):
                    S = T.decl_buffer((8,), "int32", scope="shared")
                    {body}
                    A[k * 8 + 8 + t] += S[7 - t]
        """)


def test_a_copy_of_what_the_loop_writes_does_not_run_ahead():
    a = np.arange(40, dtype="int32")
    tir.build(ring("S[t] = A[k * 8 + 7 - t]"), "cuda-sim")(a, 4)
    np.testing.assert_array_equal(a, np.arange(40).reshape(5, 8).cumsum(0).ravel())


def test_a_pipelined_loop_still_reports_an_access_out_of_bounds():
    with pytest.raises(tir.TirError, match="out of bounds"):
        tir.build(ring("S[t] = A[k * 8 + 7 - t]"), "cuda-sim")(np.zeros(40, "int32"), 5)


def test_a_loop_with_nothing_to_prefetch_says_so():
    with pytest.warns(tir.PerformanceWarning, match="`k` is not pipelined"):
        tir.build(ring("S[t] = k"), "cuda-sim")


@on_gpu
def test_nests_become_a_tile_copy_fill_and_gemm(target):
    sch = tir.Schedule(func := matmul(8, 16, 12, relu=True))
    i, j, k = sch.get_loops("C")
    (j0, j1), (k0, k1) = sch.split(j, [None, 8]), sch.split(k, [None, 4])
    sch.reorder(j0, k0, i, j1, k1)
    sch.bind(j0, "blockIdx.x")
    sch.compute_at(tile := sch.cache_read("C", "B", "shared"), k0)
    sch.reverse_compute_at("D", j0)
    assert_refused(sch, "still has its init", sch.tensorize, i, "tile_gemm")
    sch.tensorize(sch.get_loops(sch.decompose_reduction("C", k0))[-2], "tile_fill")
    assert_refused(sch, "not a copy", sch.tensorize, i, "tile_copy")
    sch.tensorize(sch.get_loops(tile)[-2], "tile_copy")
    sch.tensorize(i, "tile_gemm")
    formed = tir.transforms.FormTileKernels(tir.transforms.BindTarget("cuda")(sch.mod)).script()
    assert all(f"T.{name}(" in formed for name in ("fill", "copy", "gemm"))
    assert_keeps_results(Runner(target), func, sch)
