"""What each step makes, under which names, and what becomes of the handles."""

import textwrap
from copy import deepcopy

import numpy as np
import pytest

import tir
from tests.schedule.workloads import (
    arguments, assert_keeps_results, assert_refused, chain, extents, function, gemv, matmul, softmax, stage,
)  # fmt: skip
from tests.support import parse


def names(sch, blocks):
    return [sch.get(block).name for block in blocks]


def test_loops_and_blocks_are_named_after_those_that_they_come_from():
    sch = tir.Schedule(matmul(64, 64, 64))
    block = sch.get_sblock("C")
    i, j, k = sch.get_loops(block)
    (_, i1), (_, k1) = sch.split(i, factors=[None, 10]), sch.split(k, factors=[8, None])
    fused = sch.fuse(i1, j)
    sch.cache_read(block, 0, "shared.dyn")
    sch.cache_write(block, "C", "local")
    partial = sch.rfactor(k1, factor_axis=0)
    init = sch.decompose_reduction(partial, sch.get_loops(partial)[1])
    assert names(sch, sch.get_child_blocks("root")) == ["A_shared.dyn", "C_rf_init", "C_rf_update", "C", "C_local"]
    assert [sch.get(loop).var.name for loop in sch.get_loops(init)] == ["i_0", "i_1_j_fused_init", "k_1_init"]
    assert extents(sch, partial) == ["7", "640", "8", "8"]
    assert sch.get(block).name == "C"
    assert sch.get_loops(block)[1:] == [fused, k1]
    assert sch.get(fused).loop_var.name == "i_1_j_fused"
    assert sch.get(partial).name_hint == "C_rf_update"


def test_producers_and_consumers_follow_the_buffers():
    sch = tir.Schedule(softmax(4, 8))
    assert names(sch, sch.get_producers("norm")) == ["exp", "sum"]
    assert names(sch, sch.get_consumers("exp")) == ["sum", "norm"]
    assert names(sch, sch.get_output_blocks("root")) == ["norm"]
    assert sch.get_child_blocks(sch.get_loops("sum")[0]) == [sch.get_block("sum")]


@pytest.mark.parametrize("copy", [tir.Schedule.copy, deepcopy])
def test_a_copy_goes_its_own_way_with_the_same_handles(copy):
    func = matmul(8, 8, 8)
    sch = tir.Schedule(func)
    i, j, _ = sch.get_loops("C")
    other = copy(sch)
    other.fuse(i, j)
    assert (extents(sch, "C"), extents(other, "C")) == (["8", "8", "8"], ["64", "8"])
    tir.assert_structural_equal(sch.mod["main"], func)
    assert_refused(other, "not in the program any more", other.parallel, i)


def test_work_on_chooses_among_the_functions_of_a_module():
    first, second = matmul(4, 4, 4), matmul(6, 6, 6)
    sch = tir.Schedule(tir.IRModule({"first": first, "second": second}))
    assert_refused(sch, "several functions", sch.get_block, "C")
    sch.work_on("second")
    sch.split(sch.get_loops("C")[0], [None, 2])
    assert extents(sch, "C") == ["3", "2", "6", "6"]
    assert extents(sch, sch.get_block("C", func_name="first")) == ["4", "4", "4"]


@pytest.mark.parametrize("factors", [lambda n, m: [None, m], lambda n, m: [3, None], lambda n, m: [(n + 1) // 2, 2]])
def test_a_factor_may_be_symbolic(cpu, factors):
    func = chain("n", "m")
    sch = tir.Schedule(func)
    i, j = sch.get_loops("D")
    outer, _ = sch.split(i, factors(sch.get(i).extent, sch.get(j).extent))
    sch.compute_at("C", outer)
    sch.parallel(outer)
    assert_keeps_results(cpu, func, sch, {"n": 7, "m": 3}, {"n": 2, "m": 0}, {"n": 0, "m": 2})


def test_unit_loops_are_kept_only_when_asked_for():
    sch = tir.Schedule(chain(4, 6))
    i, _ = sch.get_loops("D")
    sch.compute_at("C", i, preserve_unit_loops=True)
    sch.compute_at("B", i)
    assert (extents(sch, "C"), extents(sch, "B")) == (["4", "1", "6"], ["4", "6"])
    for keeps, text in ((True, "j_0 * 6 + j_1"), (False, "j_1")):
        other = sch.copy()
        other.split(other.get_loops("D")[1], [1, None], preserve_unit_iters=keeps)
        assert str(other.get("D").axes[1].value) == text


@pytest.mark.parametrize(("index", "order"), [(-1, ["P", "Q", "R"]), (-2, ["Q", "P", "R"]), (0, ["Q", "P", "R"])])
def test_the_index_says_where_among_its_neighbours_a_block_goes(index, order):
    stages = [stage(name, f"{name}[vi] = A[vi]", i=4) for name in "PQ"] + [stage("R", "R[vi] = P[vi] + Q[vi]", i=4)]
    sch = tir.Schedule(function({"A": "4", "R": "4"}, stages, {"P": "4", "Q": "4"}))
    (i,) = sch.get_loops("R")
    sch.compute_at("P", i)
    assert_refused(sch, "the index must be", sch.compute_at, "Q", i, index=2)
    sch.compute_at("Q", i, index=index)
    assert names(sch, sch.get_child_blocks(i)) == order


def test_a_cache_serves_only_the_consumers_that_are_listed(cpu):
    func = softmax(3, 5)
    sch = tir.Schedule(func)
    assert names(sch, sch.get_consumers(sch.cache_read("exp", "A", "local", consumer_blocks=["exp"]))) == ["exp"]
    assert names(sch, sch.get_consumers(sch.cache_read("sum", "E", "local"))) == ["sum", "norm"]
    sch.cache_write("max", 0, "local", consumer_blocks="exp")
    assert "Top_local[vi]" in sch.get("exp").script()
    assert_keeps_results(cpu, func, sch)


@pytest.mark.parametrize(
    "step",
    [
        lambda sch, k: sch.cache_write("C", 0, "local"),
        lambda sch, k: sch.decompose_reduction("C", k),
        lambda sch, k: sch.rfactor(sch.split(k, [None, 4])[1], 0),
    ],
)
def test_a_reduction_over_nothing_still_writes_nothing(cpu, step):
    func = matmul(3, 2, "r")
    sch = tir.Schedule(func)
    step(sch, sch.get_loops("C")[2])
    assert_keeps_results(cpu, func, sch, {"r": 0}, {"r": 1}, {"r": 6})


def test_rfactor_counts_the_init_once(cpu):
    func = function({"A": "23", "S": "1"}, [stage("S", "S[0] += A[vk]", "S[0] = 100.0", k=23)])
    sch = tir.Schedule(func)
    sch.parallel(sch.get_loops(sch.rfactor(sch.split(sch.get_loops("S")[0], [4, None])[0], -1))[0])
    assert_keeps_results(cpu, func, sch)


def test_rfactor_takes_an_argmax(cpu):
    func = parse("""
        @T.prim_func
        def main(A: T.Buffer((2, 11), "float32"), Where: T.Buffer((2,), "int32"), Top: T.Buffer((2,), "float32")):
            T.func_attr({"tir.is_scheduled": True})
            for i, k in T.grid(2, 11):
                with T.block("argmax"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        Where[vi] = -1
                        Top[vi] = T.min_value("float32")
                    where = T.Select(Top[vi] >= A[vi, vk], Where[vi], vk)
                    top = T.Select(Top[vi] >= A[vi, vk], Top[vi], A[vi, vk])
                    Where[vi] = where
                    Top[vi] = top
    """)
    sch = tir.Schedule(func)
    sch.rfactor(sch.split(sch.get_loops("argmax")[1], [None, 4])[1], 1)
    a = np.random.default_rng(0).random((2, 11), "float32")
    where, top = np.zeros(2, "int32"), np.zeros(2, "float32")
    cpu(sch.mod, a, where, top)
    assert (where.tolist(), top.tolist()) == (a.argmax(1).tolist(), a.max(1).tolist())


def test_plain_loops_without_blocks_inside_can_be_split(cpu):
    func = function(
        {"A": "10"}, ["for i in range(1, 10):\n    x = A[i - 1]\n    A[i] += x", stage("A", "A[vi] *= 2.0", i=10)]
    )
    wrapped = function({"A": "10"}, ['for i in range(1, 10):\n    with T.block("sum"):\n        A[i] += A[i - 1]'])
    for each, block in ((func, "A"), (wrapped, "sum")):
        sch = tir.Schedule(each)
        sch.split(sch.get_loops(block)[0], [None, 4])
        assert_keeps_results(cpu, each, sch)


def test_a_scheduled_module_can_be_scheduled_further(cpu):
    func = gemv(10, 12)
    sch = tir.Schedule(func)
    i, k = sch.get_loops("Y")
    sch.split(sch.fuse(*sch.split(i, [None, 5])), [None, 4])
    sch.split(k, [None, 5])
    again = tir.Schedule(tir.script.from_source(sch.mod.script()))
    again.reverse_compute_at("Z", again.get_loops("Y")[0])
    assert_keeps_results(cpu, func, again)


def test_symbolic_loops_that_were_split_or_fused_are_still_known_to_cover_their_block():
    sch = tir.Schedule(chain("n", "m"))
    sch.split(sch.get_loops("B")[0], [None, 4, 2])
    sch.split(sch.get_loops("B")[-1], [3, None])
    sch.split(sch.fuse(*sch.get_loops("C")), [None, 4])
    again = tir.Schedule(tir.script.from_source(sch.mod.script()))
    again.compute_inline("B")
    again.compute_inline("C")
    assert names(again, again.get_child_blocks("root")) == ["D"]


def test_a_fused_loop_is_as_wide_as_its_extent_needs():
    for size, dtype in ((1 << 10, "int32"), (1 << 16, "int64"), ("n", "int64")):
        sch = tir.Schedule(chain(size, size))
        assert sch.get(sch.fuse(*sch.get_loops("B"))).var.dtype == dtype


def test_the_padding_of_an_output_is_filled(cpu):
    func = function({"A": "6", "B": "6"}, [stage("B", "B[vi] = A[vi] * 2.0", i=6)])
    sch = tir.Schedule(func)
    sch.transform_layout("B", ("write", 0), lambda i: [i // 4, i % 4], pad_value=-1)
    a, b = arguments(func, {})[0], np.zeros((2, 4), "float32")
    cpu(sch.mod, a, b)
    assert b.ravel().tolist() == [*(a * 2), -1, -1]


@pytest.mark.parametrize(
    "step",
    [lambda sch: sch.reverse_compute_inline("C"), lambda sch: sch.transform_layout("B", "B", lambda i, j: i + j)],
)
def test_a_padding_goes_with_the_axis_that_it_was_for(cpu, step):
    stages = [stage("B", "B[vi, 0] = A[vi]", i=4), stage("C", "C[vi] = B[vi, 0]", i=4)]
    func = function({"A": "4", "C": "4"}, stages, {"B": "4, 1"})
    sch = tir.Schedule(func)
    sch.storage_align("B", 0, axis=1, factor=8, offset=1)
    step(sch)
    assert_keeps_results(cpu, func, sch)


def test_annotations_come_and_go():
    sch = tir.Schedule(chain(2, 2))
    unit = sch.add_unit_loop("B")
    sch.annotate(unit, "order", [0, 1])
    sch.annotate("B", ann_key="note", ann_val="text")
    assert (sch.get(unit).annotations, sch.get("B").annotations) == ({"order": (0, 1)}, {"note": "text"})
    sch.unannotate(unit, "order")
    assert not sch.get(unit).annotations


def test_an_init_stays_inside_a_split_that_covers_both_kinds_of_loop(cpu):
    func = gemv(3, 4)
    sch = tir.Schedule(func)
    _, rows, steps = sch.split(sch.fuse(*sch.get_loops("Y")), [None, 2, 4])
    assert_refused(sch, "one uneven split", sch.rfactor, steps, 0)
    sch.decompose_reduction("Y", rows)
    assert_keeps_results(cpu, func, sch)


def test_a_copy_of_a_packed_buffer_leaves_out_the_padding(cpu):
    func = chain(3, 6)
    sch = tir.Schedule(func)
    sch.transform_layout("B", ("write", 0), lambda i, j: (j // 4, i, j % 4))
    sch.cache_read("C", 0, "local")
    assert_keeps_results(cpu, func, sch)


def test_a_write_back_shares_the_guard_of_a_loop_that_only_repeats(cpu):
    steps = "\n".join([stage("B", "B[vi] = A[vi] + 1.0", i=4), stage("A", "A[vi] = B[vi]", i=4)])
    func = function({"A": "4", "B": "4"}, ["for t in range(3):\n" + textwrap.indent(steps, "    ")])
    sch = tir.Schedule(func)
    sch.split(sch.get_loops("B")[0], [None, 2])
    sch.cache_write("B", 0, "local")
    sch.reverse_compute_at("A", sch.get_loops("B_local")[-1])
    assert_keeps_results(cpu, func, sch)


def test_a_block_with_both_branches_can_be_moved(cpu):
    pad = "if vi < 5:\n            B[vi] = A[vi]\n        else:\n            B[vi] = 0.0"
    func = function(
        {"A": "5", "C": "7"}, [stage("B", pad, i=8), stage("C", "C[vi] = B[vi] + B[vi + 1]", i=7)], {"B": "8"}
    )
    sch = tir.Schedule(func)
    sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 3])[0])
    assert extents(sch, "B") == ["3", "4"]
    assert_keeps_results(cpu, func, sch)


@pytest.mark.parametrize("read", ["S[(v * 1103515245 + 12345) % 1000]", "S[v // (k - 1)] if k > 1 else 1.0"])
@pytest.mark.parametrize("primitive", ["compute_inline", "compute_at", "transform_layout"])
def test_an_index_that_wraps_or_has_a_guarded_divisor_keeps_its_meaning(read, primitive):
    func = parse(f"""
@T.prim_func
def main(A: T.Buffer((1000,)), B: T.Buffer((64,)), k: T.int32):
    S = T.alloc_buffer((1000,))
    for i in range(1000):
        with T.block("S"):
            v = T.axis.spatial(1000, i)
            S[v] = A[v]
    for i in range(64):
        with T.block("B"):
            v = T.axis.spatial(64, i)
            B[v] = {read}
""")
    sch = tir.Schedule(func)
    operands = {"compute_at": sch.get_loops("B"), "transform_layout": [("write", 0), lambda i: (i % 8, i // 8)]}
    getattr(sch, primitive)("S", *operands.get(primitive, ()))
    a, (b, expected) = np.arange(1000, dtype="float32"), np.zeros((2, 64), "float32")
    tir.interpret(func, a, expected, 1)
    tir.build(sch.mod)(a, b, 1)
    assert b.tolist() == expected.tolist()
