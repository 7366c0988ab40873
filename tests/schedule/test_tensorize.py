"""`blockize`, and `tensorize` with a user's intrinsics and with TVM's."""

import numpy as np
import pytest

import tir
from tests.schedule.workloads import (
    assert_keeps_results,
    assert_refused,
    chain,
    extents,
    function,
    matmul,
    scratch_sizes,
    stage,
)
from tests.support import Runner
from tir.script import T
from tir.tvm_intrinsics import cuda


@T.prim_func
def outer_product(A: T.Buffer((2, 1)), B: T.Buffer((1, 2)), C: T.Buffer((2, 2))):
    for i, j in T.grid(2, 2):
        with T.block("update"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] += A[vi, 0] * B[0, vj]


@T.prim_func
def outer_product_by_rows(A: T.Buffer((2, 1)), B: T.Buffer((1, 2)), C: T.Buffer((2, 2))):
    for row in T.unroll(2):
        C[row, 0:2] += T.Broadcast(A[row, 0], 2) * B[0, 0:2]


tir.TensorIntrin.register("outer_product", outer_product, outer_product_by_rows, override=True)


def tiled(func):
    sch = tir.Schedule(func, debug_mask="all")
    i, j, k = sch.get_loops("C")
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 2])
    sch.reorder(i0, j0, k, i1, j1)
    return sch, k, i1


def test_a_block_of_a_tile_takes_the_init_and_can_be_scheduled():
    sch, k, i1 = tiled(func := matmul(4, 6, "r"))
    outer = sch.blockize(i1)
    assert [str(axis.domain.extent) for axis in sch.get(outer).axes] == ["2", "3", "r"]
    assert [sch.get(child).name for child in sch.get_child_blocks(outer)] == ["C_init", "C"]
    assert extents(sch, "C") == ["2", "2"]
    sch.parallel(sch.get_loops(outer)[0])
    assert_refused(sch, "dependence on `C`", sch.parallel, k)
    assert_keeps_results(Runner("interpret"), func, sch, {"r": 3}, {"r": 0})


def test_a_tail_of_whole_tiles_guards_the_new_block_and_any_other_is_refused():
    sch, _, i1 = tiled(func := matmul(6, 2, 2))
    sch.split(sch.get_loops("C")[0], [None, 2])
    assert sch.get(sch.blockize(i1)).predicate is not None and sch.get("C").predicate is None
    assert_keeps_results(Runner("interpret"), func, sch)
    sch, _, i1 = tiled(matmul(5, 2, 2))
    assert_refused(sch, "cuts through a tile", sch.blockize, i1)


def test_neighbouring_nests_become_one_block():
    sch = tir.Schedule(func := chain(2, 3), debug_mask="all")
    assert_refused(sch, "follow each other", sch.blockize, ["B", "D"])
    assert_refused(sch, "root block", sch.blockize, ["root"])
    assert len(sch.get_child_blocks(sch.blockize(["B", "C"]))) == 2
    assert_keeps_results(Runner("interpret"), func, sch)


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_an_intrinsic_of_the_users_replaces_a_nest(cpu, is_decomposed):
    sch, k, i1 = tiled(func := matmul(4, 6, "r", relu=True))
    if is_decomposed:
        sch.decompose_reduction("C", k)
    sch.tensorize(i1, "outer_product")
    sch.split(k, [None, 2])
    assert "for row in T.unroll(2)" in sch.mod.script()
    assert_refused(sch, "replaced by an intrinsic", sch.unroll, i1)
    assert_keeps_results(cpu, func, sch, {"r": 3})


def test_a_nest_must_match_the_description_and_go_on_matching():
    sch, k, i1 = tiled(matmul(4, 4, 4))
    assert_refused(
        sch, r"it has `for k in range\(4\):` where the description|it has `for k, ", sch.tensorize, k, "outer_product"
    )
    assert_refused(sch, "did you mean `outer_product`", sch.tensorize, i1, "outer_produce")
    sch.tensorize(i1, "outer_product")
    assert_refused(sch, "cannot keep `C_o` with outer_product", sch.transform_layout, "C_o", "A", lambda i, k: (k, i))


@T.prim_func
def double_tile(A: T.Buffer((2, 2), scope="shared"), B: T.Buffer((2, 2), scope="local")):
    for i, j in T.grid(2, 2):
        B[i, j] = A[i, j] * 2.0


@T.prim_func
def double_through_pointers(a: T.handle, b: T.handle):
    a_stride, b_stride = T.int32(), T.int32()
    A = T.match_buffer(a, (2, 2), scope="shared", strides=(a_stride, 1), offset_factor=1)
    B = T.match_buffer(b, (2, 2), scope="local", strides=(b_stride, 1))
    Source = T.decl_buffer((A.elem_offset + a_stride + 2,), data=A.data, scope="shared")
    Target = T.decl_buffer((b_stride + 2,), data=B.data, scope="local")
    for i, j in T.grid(2, 2):
        Target[i * b_stride + j] = Source[A.elem_offset + i * a_stride + j] * 2.0


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_buffers_shrink_though_an_intrinsic_takes_pointers_into_them(target):
    tir.TensorIntrin.register("double_tile", double_tile, double_through_pointers, override=True)
    sch = tir.Schedule(
        func := function({"A": "8, 8", "B": "8, 8"}, [stage("B", "B[vi, vj] = A[vi, vj] * 2.0", i=8, j=8)])
    )
    (i0, i1), (j0, j1, j2) = map(sch.split, sch.get_loops("B"), ([4, 2], [2, 2, 2]))
    sch.reorder(i0, j0, j1, i1, j2)
    sch.bind(i0, "blockIdx.x")
    sch.bind(j1, "threadIdx.x")
    sch.compute_at(tile := sch.cache_read("B", 0, "shared"), j0)
    sch.storage_align(tile, 0, axis=0, factor=8, offset=5)
    sch.reverse_compute_at(sch.cache_write("B", 0, "local"), j1)
    sch.tensorize(i1, "double_tile")
    sizes = scratch_sizes(sch, "cuda")
    assert (sizes["A_shared"], sizes["B_local"]) == (9, 4)
    assert_keeps_results(Runner(target), func, sch)


@T.prim_func
def double(A: T.Buffer((2, 2)), B: T.Buffer((2, 2))):
    for i, j in T.grid(2, 2):
        B[i, j] = A[i, j] * 2.0


def doubling(width, impl):
    tir.TensorIntrin.register("double", double, impl, override=True)
    shapes = dict.fromkeys("AB", f"4, {width}")
    sch = tir.Schedule(func := function(shapes, [stage("B", "B[vi, vj] = A[vi, vj] * 2.0", i=4, j=2)]))
    return func, sch, sch.split(sch.get_loops("B")[0], [None, 2])


@pytest.mark.parametrize("strides", [None, (2, 1)])
def test_a_tile_has_the_strides_that_a_pointer_into_it_counts_on(strides):
    @T.prim_func
    def flat(a: T.handle, B: T.Buffer((2, 2))):
        A = T.match_buffer(a, (2, 2), strides=strides)
        Source = T.decl_buffer((4,), data=A.data)
        for i in range(4):
            B[i // 2, i % 2] = Source[i] * 2.0

    for width in (3, "n"):
        _, sch, (_, inner) = doubling(width, flat)
        assert_refused(sch, f"axis 0 of `A` to be 2, and in `A` it is {width}", sch.tensorize, inner, "double")
    func, sch, (_, inner) = doubling(2, flat)
    sch.tensorize(inner, "double")
    assert_keeps_results(Runner("interpret"), func, sch)


def test_the_threads_that_an_intrinsic_launches_cannot_each_have_a_tile():
    @T.prim_func
    def by_threads(A: T.Buffer((2, 2)), B: T.Buffer((2, 2))):
        j = T.launch_thread("threadIdx.x", 2)
        for i in range(2):
            B[i, j] = A[i, j] * 2.0

    _, sch, (outer, inner) = doubling(2, by_threads)
    sch.tensorize(inner, "double")
    assert_refused(sch, "needs all the threads along threadIdx.x", sch.bind, outer, "threadIdx.x")


def test_an_intrinsic_brings_the_source_that_it_imports():
    @T.prim_func
    def in_cuda(A: T.Buffer((2, 1)), B: T.Buffer((1, 2)), C: T.Buffer((2, 2))):
        T.import_source("__device__ void update(float* c, float a, float b) { *c += a * b; }")
        for i, j in T.grid(2, 2):
            T.call_extern("void", "update", T.address_of(C[i, j]), A[i, 0], B[0, j])

    tir.TensorIntrin.register("outer_product_in_cuda", outer_product, in_cuda, override=True)
    sch, _, i1 = tiled(func := matmul(4, 4, 2))
    sch.bind(sch.get_loops("C")[0], "blockIdx.x")
    sch.tensorize(i1, "outer_product_in_cuda")
    assert_keeps_results(Runner("cuda"), func, sch)


def test_registration_is_checked():
    with pytest.raises(tir.ScheduleError, match="already"):
        tir.TensorIntrin.register("outer_product", outer_product, outer_product)
    with pytest.raises(tir.ScheduleError, match="differ in number, type, scope or shape"):
        tir.TensorIntrin.register("other", outer_product, matmul(2, 2, 2))
    assert tir.TensorIntrin.get("other", allow_missing=True) is None


def test_tvms_constants_name_the_intrinsics():
    assert cuda.WMMA_LOAD_16x16x16_F16_B_TRANS_DYN_INTRIN == "wmma_load_16x16x16_f16_b_trans_shared_dyn"
    assert cuda.LDMATRIX_i8_A_INTRIN == "mma_ldmatrix_i8_a"
    assert cuda.MMA_store_16x16_f16_shared_dyn_INTRIN_SIMPLE == "mma_store_16x16_f16_shared_dyn_simple_"


def one_warp(dtype, sum_type, depth, is_a_transposed, is_b_transposed, scopes):
    """A schedule for one tile, with the copies that the five intrinsics of a group stand for."""
    a_shape, b_shape = (16, depth)[:: -1 if is_a_transposed else 1], (depth, 16)[:: -1 if is_b_transposed else 1]

    @T.prim_func
    def main(A: T.Buffer(a_shape, dtype), B: T.Buffer(b_shape, dtype), C: T.Buffer((16, 16), sum_type)):
        for _ in T.thread_binding(1, "blockIdx.x"):
            for i, j, k in T.grid(16, 16, depth):
                with T.block("C"):
                    vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                    with T.init():
                        C[vi, vj] = 0
                    a, b = T.meta_var(
                        (A[vk, vi] if is_a_transposed else A[vi, vk], B[vj, vk] if is_b_transposed else B[vk, vj])
                    )
                    C[vi, vj] += a.astype(sum_type) * b.astype(sum_type)

    sch, blocks = tir.Schedule(main), {}
    block, first = sch.get_loops("C")[:2]
    for operand, role in enumerate(["load_a", "load_b"]):
        sch.compute_at(sch.cache_read("C", operand, "shared"), block)
        sch.compute_at(blocks.setdefault(role, sch.cache_read("C", operand, scopes[operand])), block)
    sch.reverse_compute_at(blocks.setdefault("store", sch.cache_write("C", 0, scopes[2])), block)
    blocks["init"] = sch.decompose_reduction("C", first)
    return sch, {role: sch.get_loops(each)[-2] for role, each in blocks.items()} | {"compute": first}, blocks


WMMA_SCOPES = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
LAYOUTS = {
    (16, 16): cuda.shared_16x16_to_ldmatrix_32x8_layout,
    (16, 32): cuda.shared_16x32_to_ldmatrix_32x16_layout,
    (32, 16): cuda.shared_32x16_to_ldmatrix_32x16_layout,
}


@pytest.mark.parametrize(
    ("family", "dtype", "sum_type", "trans_a", "trans_b"),
    [
        ("wmma", "float16", "float16", False, False),
        ("wmma", "int8", "int32", False, True),
        ("mma", "float16", "float32", False, False),
        ("mma", "float16", "float16", True, True),
        ("mma", "int8", "int32", False, False),
        ("mma", "int8", "int32", False, True),
    ],
)
@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_each_group_of_tvms_intrinsics_multiplies(target, family, dtype, sum_type, trans_a, trans_b):
    depth = 32 if (family, dtype) == ("mma", "int8") else 16
    sch, loops, blocks = one_warp(
        dtype, sum_type, depth, trans_a, trans_b, WMMA_SCOPES if family == "wmma" else ["warp"] * 3
    )
    a, b = (
        np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)
        for seed, shape in enumerate([(16, depth), (depth, 16)])
    )
    stored = [each.T.copy() if is_transposed else each for each, is_transposed in ((a, trans_a), (b, trans_b))]
    if family == "wmma":
        group = cuda.get_wmma_intrin_group("shared", "global", dtype, sum_type, trans_b)
    else:
        group = cuda.get_mma_intrin_group("shared", "global", dtype, sum_type, trans_a, trans_b)
        for role, shape in (("load_a", stored[0].shape), ("load_b", stored[1].shape), ("init", (16, 16))):
            sch.transform_layout(blocks[role], ("write", 0), LAYOUTS[shape])
    for role, loop in loops.items():
        sch.tensorize(loop, group[role])
    Runner(target)(sch.mod, *stored, c := np.zeros((16, 16), sum_type))
    np.testing.assert_array_equal(c, a.astype("int32") @ b.astype("int32"))


def test_intrinsics_that_disagree_on_a_fragments_order_do_not_build():
    sch, loops, _ = one_warp("float16", "float32", 16, False, True, WMMA_SCOPES)
    group = cuda.get_wmma_intrin_group("shared", "global", "float16", "float32", trans_b=True)
    for role, loop in loops.items():
        sch.tensorize(loop, (group | {"load_b": cuda.WMMA_LOAD_16x16x16_F16_B_INTRIN})[role])
    with pytest.raises(tir.ScheduleError, match="as operand B, and wmma_sync.* as the transpose of operand B"):
        tir.build(sch.mod, "cuda-sim")


def test_the_lanes_of_a_warp_cannot_each_have_a_tile():
    @T.prim_func
    def main():
        C = T.alloc_buffer((512, 16), scope="wmma.accumulator")
        for t, i, j in T.grid(32, 16, 16):
            with T.block("C"):
                vi, vj = T.axis.spatial(512, t * 16 + i), T.axis.spatial(16, j)
                C[vi, vj] = 0.0

    sch = tir.Schedule(main)
    t, i, _ = sch.get_loops("C")
    sch.tensorize(i, "wmma_fill_16x16x16_f32")
    assert_refused(sch, "needs all the threads along threadIdx.x", sch.bind, t, "threadIdx.x")
