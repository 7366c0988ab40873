"""The primitives that give a block other axes or other operands, and `merge`."""

import numpy as np
import pytest

import tir
from tests.schedule.workloads import (
    assert_keeps_results,
    assert_refused,
    chain,
    conv2d,
    extents,
    function,
    matmul,
    stage,
)
from tests.support import Runner

RUN = Runner("interpret")


def scheduled(func):
    return tir.Schedule(func, debug_mask="all")


def shape_written(sch, block):
    return [str(size) for size in sch.get(block).writes[0].buffer.shape]


def test_a_convolution_becomes_a_gemm():
    sch = scheduled(func := conv2d(3, 4))
    patches = sch.reindex("conv", "P")
    assert shape_written(sch, patches) == ["3", "4", "2", "3", "3"]
    sch.transform_layout(patches, ("write", 0), lambda y, x, c, ky, kx: (y * 4 + x, c * 9 + ky * 3 + kx))
    sch.transform_block_layout("conv", lambda o, y, x, c, ky, kx: (o, y * 4 + x, c * 9 + ky * 3 + kx))
    assert extents(sch, "conv") == ["3", "12", "18"]
    assert [axis.kind for axis in sch.get("conv").axes] == ["spatial", "spatial", "reduce"]
    assert "P_reindex[v1, v2]" in sch.mod.script()
    assert_keeps_results(RUN, func, sch)


def test_a_result_is_reindexed_and_written_back():
    sch = scheduled(func := chain("n", "m"))
    assert extents(sch, sch.reindex("C", ("write", 0))) == ["n", "m"]
    assert_keeps_results(RUN, func, sch, {"n": 2, "m": 3}, {"n": 0, "m": 3})


def test_reindex_refuses_a_read_that_only_its_condition_keeps_in_bounds():
    sch = scheduled(conv2d(3, 4))
    assert_refused(sch, "read under a condition", sch.reindex, "pad", "A")


@pytest.mark.parametrize(
    "value",
    [
        "T.float32(vi < 2 and A[vi + 2] > 0.0)",
        "T.if_then_else(vi < 2, A[T.int32(X[vi + 1]) % 4], 0.0)",
        "T.if_then_else(n > 0, A[vi // n % 4], 0.0)",
    ],
)
def test_reindex_refuses_whatever_else_a_condition_keeps_safe(value):
    sch = scheduled(function({"A": "4", "X": "n", "B": "3"}, [stage("B", f"B[vi] = {value}", i=3)]))
    assert_refused(sch, "read under a condition", sch.reindex, "B", "A")


def test_reindex_refuses_two_elements_of_one_buffer():
    sch = scheduled(function({"A": "5", "B": "4"}, [stage("B", "B[vi] = A[vi] + A[vi + 1]", i=4)]))
    assert_refused(sch, "more than one element of `A`", sch.reindex, "B", "A")


def test_caches_take_the_layout_of_an_index_map():
    sch = scheduled(func := matmul("n", 6, 4))
    sch.split(sch.get_loops("C")[0], [None, 2])
    assert shape_written(sch, sch.reindex_cache_read("C", "B", "local", lambda i, j, k: (j // 2, k, j % 2))) == [
        "3",
        "4",
        "2",
    ]
    sch.reindex_cache_write("C", 0, "local", lambda i, j, k: (j, i))
    assert shape_written(sch, "C") == ["6", "n"]
    assert_keeps_results(RUN, func, sch, {"n": 3})


@pytest.mark.parametrize(
    ("index_map", "reason"), [(lambda i, j, k: (i + k,), "injective"), (lambda i, j, k: (i, j), "differ in `vj`")]
)
def test_a_cache_must_keep_the_elements_apart(index_map, reason):
    sch = scheduled(matmul(4, 4, 4))
    assert_refused(sch, reason, sch.reindex_cache_read, "C", "A", "local", index_map)


@pytest.mark.parametrize(
    ("index_map", "reason"),
    [
        (lambda i, j, k: (i + j, k), "bijection"),
        (lambda i, j, k: (i // 3, i % 3, j, k), "bijection"),
        (lambda i, j, k: (i, j * 4 + k), "both spatial and reduce"),
        (lambda i, j, k: (i, j, 3 - k), "no longer begin"),
        (lambda i, j: (j, i), "must take 3 indices"),
    ],
)
def test_new_axes_must_run_through_the_same_points(index_map, reason):
    sch = scheduled(matmul(4, 4, 4))
    assert_refused(sch, reason, sch.transform_block_layout, "C", index_map)


def test_a_padded_gemm_splits_without_tails():
    sch = scheduled(func := matmul("n", 3, "r", relu=True))
    sch.pad_einsum("C", [4, 2, 4])
    for loop in sch.get_loops("C"):
        sch.split(loop, [None, 2], disable_predication=True)
    assert_keeps_results(RUN, func, sch, {"n": 5, "r": 3}, {"n": 2, "r": 0})


@pytest.mark.parametrize(
    "update", ["B[vi] = T.max(B[vi], A[vi, vk])", "B[vi] += T.exp(A[vi, vk])", "B[vi] += A[vi, vk] * S[vi]"]
)
def test_a_reduction_that_zeros_could_change_is_padded_only_across(update):
    sch = scheduled(func := function({"A": "3, 3", "S": "3", "B": "3"}, [stage("B", update, "B[vi] = -9.0", i=3, k=3)]))
    assert_refused(sch, "zeros along `vk`", sch.pad_einsum, "B", [1, 4])
    sch.pad_einsum("B", [4, 1])
    assert_keeps_results(RUN, func, sch)


@pytest.mark.parametrize(("size", "update"), [(1, "B[0] = A[vi]"), (3, "at = vi; B[at] = A[vi]")])
def test_the_new_points_of_a_padded_block_never_write_its_real_output(size, update):
    sch = scheduled(function({"A": "4", "B": "4"}, [stage("B", update, i=size)]))
    assert_refused(sch, "`vi` is not an index of `B`", sch.pad_einsum, "B", [4])


def test_padding_is_never_a_divisor_of_integers():
    sch = scheduled(function({"A": "3", "B": "3"}, [stage("B", "B[vi] = 12 // T.int32(A[vi])", i=3)]))
    assert_refused(sch, "divide an integer by the padding", sch.pad_einsum, "B", [4])


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("12 // d", "divide an integer by the padding"),
        ("W[d - 1]", r"take `W\[d - 1\]` out of bounds"),
        ("T.if_then_else(d == 0, W[0], 1.0)", r"take `W\[0\]` out of bounds"),
    ],
)
def test_padding_reaches_no_divisor_and_no_index_through_a_let_or_a_branch(value, reason):
    sch = scheduled(function({"A": "3", "W": "n", "B": "3"}, [stage("B", f"d = T.int32(A[vi]); B[vi] = {value}", i=3)]))
    assert_refused(sch, reason, sch.pad_einsum, "B", [4])


def test_a_padded_copy_does_not_read_the_first_column_of_an_array_that_has_none():
    sch = scheduled(func := function({"A": "3, n", "B": "3, n"}, [stage("B", "B[vi, vj] = A[vi, 0]", i=3, j="n")]))
    sch.pad_einsum("B", [4, 1])
    assert_keeps_results(RUN, func, sch, {"n": 0}, {"n": 2})


@pytest.mark.parametrize(
    "step",
    [
        lambda sch: sch.pad_einsum("B", [2, 1]),
        lambda sch: sch.reindex("B", "A"),
        lambda sch: sch.reindex_cache_write("B", 0, "global", lambda i, j: (j, i)),
        lambda sch: sch.transform_layout(sch.cache_read("B", 0, "global"), ("write", 0), lambda i, j: (2 * i, j)),
    ],
)
def test_a_copy_for_a_loop_of_negative_extent_is_empty(step):
    func = function({"A": "n, m", "B": "n, m"}, [stage("B", "B[vi, vj] = A[vi, vj] + 1.0", i="n - 3", j="m - 2")])
    step(sch := scheduled(func))
    assert_keeps_results(RUN, func, sch, {"n": 0, "m": 3}, {"n": 4, "m": 1}, {"n": 4, "m": 3})


@pytest.mark.parametrize("is_inlined", [False, True])
def test_a_size_that_padding_takes_past_int32_is_refused_by_the_call(is_inlined):
    func = function({"A": "n, m", "B": "n, m"}, [stage("B", "B[vi, vj] = A[vi, vj]", i="n", j="m")])
    (sch := scheduled(func)).pad_einsum("B", [32, 1])
    if is_inlined:
        sch.compute_inline("A_pad")
        sch.reverse_compute_inline("B_pad")
    module, empty = tir.build(sch.mod, "llvm"), np.zeros((2**31 - 31, 0), "float32")
    with pytest.raises(tir.TirError, match="would overflow int32"):
        module(empty, empty)
    module(a := np.ones((3, 2), "float32"), b := np.zeros_like(a))
    assert (a == b).all()


@pytest.mark.parametrize("is_tiled", [False, True])
def test_padding_is_written_apart_from_the_copy(is_tiled):
    sch = scheduled(func := conv2d("n", 4))
    if is_tiled:
        sch.compute_at("pad", sch.split(sch.get_loops("conv")[1], [None, 2])[0])
    fill = sch.decompose_padding("pad", sch.get_loops("pad")[-3])
    assert "if_then_else" not in sch.mod.script()
    assert (extents(sch, fill)[-1], extents(sch, "pad")[-1]) == ("6", "4")
    assert_keeps_results(RUN, func, sch, {"n": 3}, {"n": 0})
    assert not sch.can_decompose_padding("conv", sch.get_loops("conv")[0])


def test_padding_is_not_written_ahead_of_a_predicate_that_reads_memory():
    update = "T.where(M[i] > 0.0); B[vi] = T.if_then_else(vi > 1, A[vi], 0.0)"
    stages = [stage("M", "M[vi] = -1.0", i=4), stage("B", update, i=4)]
    sch = scheduled(function({"A": "4", "M": "4", "B": "4"}, stages))
    loop = sch.merge(sch.get_loops("M")[0], sch.get_loops("B")[0])
    assert_refused(sch, "read memory", sch.decompose_padding, "B", loop)


def test_a_block_updates_a_copy_in_place(cpu):
    func = function({"A": "n, 3"}, [stage("A", "for j in range(2): A[vi, j + 1] += A[vi, j]", i="n")])
    fill, back = (sch := scheduled(func)).cache_inplace("A", 0, "local")
    assert extents(sch, fill) == extents(sch, back) == ["n", "1", "3"]
    assert [region.buffer.name for region in sch.get("A").writes] == ["A_local"]
    sch.parallel(sch.get_loops("A")[0])
    assert_keeps_results(cpu, func, sch, {"n": 4})


def test_a_scatter_whose_author_made_it_parallel_is_not_cached_in_place():
    scatter = stage("A", "A[T.int32(X[vi])] += 1.0", i=4).replace("range", "T.parallel")
    sch = scheduled(function({"A": "4", "X": "4"}, [scatter]))
    assert_refused(sch, "dependence on `A`", sch.cache_inplace, "A", "A", "local")


def test_merged_loops_run_both_bodies():
    sch = scheduled(func := chain("n", 3))
    merged = sch.merge(sch.get_loops("B")[1], sch.get_loops("C")[1])
    assert sch.get_loops("B") == sch.get_loops("C") and sch.get_loops("C")[1] == merged
    assert_keeps_results(RUN, func, sch, {"n": 2})


def test_merge_keeps_dependences():
    stages = [stage("B", "B[vi] = A[vi]", i=4), stage("C", "C[vi] = B[3 - vi]", i=4), stage("D", "D[vi] = C[vi]", i=4)]
    sch = scheduled(function({"A": "4", "D": "4"}, stages, {"B": "4", "C": "4"}))
    b, c, d = (sch.get_loops(name)[0] for name in "BCD")
    assert_refused(sch, "loop-carried dependence on `B`", sch.merge, b, c)
    assert_refused(sch, "reverse a dependence on `B`", sch.merge, b, d)
    assert_refused(sch, "reverse a dependence on `C`", sch.merge, d, c)
