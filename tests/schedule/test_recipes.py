"""The usual schedules are accepted, keep the results, and leave scratch buffers the size of their tiles."""

import numpy as np
import pytest

import tir
from tests.schedule.workloads import arguments, assert_keeps_results, conv2d, gemv, matmul, scratch_sizes, softmax
from tests.support import Runner

MATMULS = {
    "even": ((32, 32, 16), [{}]),
    "uneven": ((21, 19, 13), [{}]),
    "symbolic": (("n", "m", "r"), [{"n": 17, "m": 35, "r": 9}, {"n": 1, "m": 1, "r": 1}]),
}
ROWS = {
    "uneven": ((3, 45), [{}]),
    "symbolic": (("n", "r"), [{"n": 3, "r": 45}, {"n": 1, "r": 2}]),
}
RAGGED = ["uneven", "symbolic"]


@pytest.fixture(params=["cuda-sim", "cuda"])
def device(request):
    return Runner(request.param)


@pytest.mark.parametrize("case", RAGGED)
def test_a_tiled_and_packed_matmul_for_the_cpu(case):
    shape, sizes = MATMULS[case]
    func = matmul(*shape)
    sch = tir.Schedule(func, debug_mask="all")
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    (i0, i1), (j0, j1), (k0, k1) = sch.split(i, [None, 4]), sch.split(j, [None, 8]), sch.split(k, [None, 4])
    sch.reorder(i0, j0, k0, k1, i1, j1)
    packed = sch.cache_read(block, "B", "global")
    sch.transform_layout(packed, ("write", 0), lambda k, j: (j // 8, k, j % 8))
    sch.reverse_compute_at(sch.cache_write(block, 0, "global"), j0)
    sch.vectorize(j1)
    sch.parallel(sch.fuse(i0, j0))
    sch.decompose_reduction(block, k0)
    assert_keeps_results(Runner("llvm"), func, sch, *sizes)
    assert scratch_sizes(sch, "llvm")["C_global"] == 4 * 8

    sch.compute_at(packed, k0)
    assert_keeps_results(Runner("llvm"), func, sch, *sizes)
    assert scratch_sizes(sch, "llvm")["B_global"] == 4 * 8


def fetch_together(sch, block, index, loop, threads):
    shared = sch.cache_read(block, index, "shared")
    sch.compute_at(shared, loop)
    _, thread, lane = sch.split(sch.fuse(*sch.get_loops(shared)[-2:]), [None, threads, 2])
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return shared


@pytest.mark.parametrize("case", MATMULS)
def test_a_matmul_with_shared_tiles(device, case):
    shape, sizes = MATMULS[case]
    func = matmul(*shape)
    sch = tir.Schedule(func, debug_mask="all")
    block = sch.get_block("C")
    local = sch.cache_write(block, 0, "local")
    i, j, k = sch.get_loops(block)
    (i0, i1, i2), (j0, j1, j2) = sch.split(i, [None, 4, 2]), sch.split(j, [None, 4, 4])
    k0, k1 = sch.split(k, [None, 4])
    sch.reorder(i0, j0, i1, j1, k0, k1, i2, j2)
    sch.reverse_compute_at(local, j1)
    sch.bind(i0, "blockIdx.y")
    sch.bind(j0, "blockIdx.x")
    sch.bind(sch.fuse(i1, j1), "threadIdx.x")
    for index in (0, 1):
        fetch_together(sch, block, index, k0, 16)
    sch.decompose_reduction(block, k0)
    assert scratch_sizes(sch, "cuda") == {"C_local": 2 * 4, "A_shared": 8 * 4, "B_shared": 4 * 16}
    assert_keeps_results(device, func, sch, *sizes)


@pytest.mark.parametrize("case", RAGGED)
def test_a_matmul_with_virtual_threads_and_an_epilogue(device, case):
    shape, sizes = MATMULS[case]
    func = matmul(*shape, relu=True)
    sch = tir.Schedule(func, debug_mask="all")
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    rows, columns = sch.split(i, [None, 2, 2, 2]), sch.split(j, [None, 2, 4, 2])
    k0, k1, k2 = sch.split(k, [None, 2, 2])
    sch.reorder(
        *[loop for pair in zip(rows[:3], columns[:3], strict=True) for loop in pair], k0, k1, k2, rows[3], columns[3]
    )
    for level, axis in enumerate(["blockIdx.x", "vthread.x", "threadIdx.x"]):
        fused = sch.fuse(rows[level], columns[level])
        sch.bind(fused, axis)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), fused, preserve_unit_loops=True)
    sch.storage_align(fetch_together(sch, block, 0, k0, 8), 0, axis=-2, factor=8, offset=5)
    fetch_together(sch, block, 1, k0, 8)
    sch.compute_at(sch.cache_read(block, 1, "local"), k2)
    sch.reverse_compute_inline("D")
    sch.decompose_reduction(block, k0)
    found = scratch_sizes(sch, "cuda")
    assert (found["C_local"], found["A_shared"], found["B_shared"]) == (4 * 2 * 2, 7 * 5 + 4, 4 * 16)
    assert_keeps_results(device, func, sch, *sizes)


@pytest.mark.parametrize("case", RAGGED)
def test_a_reduction_through_partial_sums_in_registers(device, case):
    shape, sizes = ROWS[case]
    func = gemv(*shape)
    sch = tir.Schedule(func, debug_mask="all")
    _, k = sch.get_loops("Y")
    partial = sch.rfactor(sch.split(k, [None, 8])[1], 0)
    row, step, thread = sch.get_loops(partial)
    sch.reorder(row, thread, step)
    sch.bind(row, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.set_scope(partial, 0, "local")
    sch.decompose_reduction(partial, step)
    with pytest.raises(tir.ScheduleError, match="not finished"):
        finished = sch.copy()
        finished.bind(finished.get_loops("Y")[0], "blockIdx.x")
        tir.build(finished.mod, "cuda-sim")
    sch.reverse_compute_at("Y", row, preserve_unit_loops=True)
    _, thread, unit = sch.get_loops("Y")
    sch.reorder(unit, thread)
    sch.bind(thread, "threadIdx.x")
    sch.reverse_compute_at("Z", row)
    sch.set_scope("Y", 0, "local")
    assert scratch_sizes(sch, "cuda")["Y_rf_local"] == 1
    assert_keeps_results(device, func, sch, *sizes)


@pytest.mark.parametrize("case", RAGGED)
def test_a_gemv_that_is_factored_twice(device, case):
    shape, sizes = ROWS[case]
    func = gemv(*shape)
    sch = tir.Schedule(func, debug_mask="all")
    i, k = sch.get_loops("Y")
    sch.split(i, [None, 2])
    first = sch.rfactor(sch.split(k, [None, 8])[1], 0)
    second = sch.rfactor(sch.split(sch.get_loops("Y")[-1], [4, None])[0], 0)
    block, row, step, lanes = sch.get_loops(first)
    thread, lane = sch.split(lanes, [4, None])
    sch.reorder(block, row, thread, step, lane)
    sch.bind(block, "blockIdx.x")
    sch.bind(row, "threadIdx.y")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    for each in (second, "Y"):
        sch.reverse_compute_at(each, block, preserve_unit_loops=True)
        _, across, *lanes, down = sch.get_loops(each)
        sch.reorder(down, across, *lanes)
        sch.bind(down, "threadIdx.y")
        sch.bind(across, "threadIdx.x")
    sch.decompose_reduction(first, step)
    for each in (first, second):
        sch.set_scope(each, 0, "local")
    sch.reverse_compute_at("Z", block)
    sch.set_scope("Y", 0, "shared")
    sch.bind(sch.get_loops("Z")[-1], "threadIdx.x")
    assert_keeps_results(device, func, sch, *sizes)


@pytest.mark.parametrize("case", RAGGED)
def test_a_softmax_with_a_block_of_threads_for_each_row(device, case):
    shape, sizes = ROWS[case]
    func = softmax(*shape)
    sch = tir.Schedule(func, debug_mask="all")
    sch.compute_inline("exp")
    row, j = sch.get_loops("norm")
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.split(j, [None, 32])[1], "threadIdx.x")
    for name in ("sum", "max"):
        sch.set_scope(name, 0, "shared")
        sch.compute_at(name, row, preserve_unit_loops=True)
        step, thread = sch.split(sch.get_loops(name)[-1], [None, 32])
        sch.reorder(thread, step)
        sch.bind(thread, "threadIdx.x")
    assert_keeps_results(device, func, sch, *sizes)


@pytest.mark.parametrize("case", RAGGED)
def test_a_softmax_that_finishes_each_row_before_the_next(case):
    shape, sizes = ROWS[case]
    func = softmax(*shape)
    sch = tir.Schedule(func, debug_mask="all")
    row, _ = sch.get_loops("norm")
    for name in ("sum", "exp", "max"):
        sch.compute_at(name, row)
    sch.parallel(row)
    assert_keeps_results(Runner("llvm"), func, sch, *sizes)
    assert set(scratch_sizes(sch, "llvm").values()) <= {1, shape[1], None}


@pytest.mark.parametrize("padding", ["inline", "tile"])
@pytest.mark.parametrize("shape", [(7, 10), ("n", "m")], ids=str)
def test_a_convolution_with_its_padding_fused(anywhere, shape, padding):
    func = conv2d(*shape)
    sch = tir.Schedule(func, debug_mask="all")
    o, y, x, *_ = sch.get_loops("conv")
    (y0, y1), (x0, x1) = sch.split(y, [None, 4]), sch.split(x, [None, 4])
    sch.reorder(y0, x0, y1, x1, o)
    tile, point = sch.fuse(y0, x0), sch.fuse(y1, x1)
    if padding == "inline":
        sch.compute_inline("pad")
    else:
        sch.compute_at("pad", tile)
    if anywhere.is_gpu:
        sch.bind(tile, "blockIdx.x")
        sch.bind(point, "threadIdx.x")
        if padding == "tile":
            sch.set_scope("pad", 0, "shared")
            sch.bind(sch.split(sch.fuse(*sch.get_loops("pad")[1:]), [None, 16])[1], "threadIdx.x")
    else:
        sch.parallel(tile)
    sizes = scratch_sizes(sch, "cuda" if anywhere.is_gpu else "llvm")
    assert list(sizes.values()) == ([2 * 6 * 6] if padding == "tile" else [])
    assert_keeps_results(anywhere, func, sch, {"n": 5, "m": 9})


@pytest.mark.parametrize("case", RAGGED)
def test_a_thread_for_each_element_of_a_fused_nest(device, case):
    shape, sizes = MATMULS[case]
    func = matmul(*shape, relu=True)
    sch = tir.Schedule(func, debug_mask="all")
    i, j, k = sch.get_loops("C")
    block, thread = sch.split(sch.fuse(i, j), [None, 48])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.reverse_compute_at("D", thread)
    sch.set_scope("C", 0, "local")
    sch.decompose_reduction("C", k)
    assert scratch_sizes(sch, "cuda") == {"C_local": 1}
    assert_keeps_results(device, func, sch, *sizes)


def test_a_parameter_can_be_passed_packed():
    func = matmul(4, 16, 6)
    sch = tir.Schedule(func)
    sch.transform_layout("C", "B", lambda k, j: (j // 8, k, j % 8))
    a, b, c = arguments(func, {})
    tir.build(sch.mod, "llvm")(a, b.reshape(6, 2, 8).transpose(1, 0, 2).copy(), c)
    np.testing.assert_array_equal(c, a @ b)
