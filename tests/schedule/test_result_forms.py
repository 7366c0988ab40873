"""A result has the loops, axes, regions and allocations that the next line of a TVM schedule expects."""

import textwrap

import numpy as np
import pytest

import tir
from tests.schedule.workloads import (
    assert_keeps_results, assert_refused, chain, extents, function, gemv, matmul, scratch_sizes, stage, tiled,
)  # fmt: skip
from tests.support import Runner, parse
from tir.ir import Allocate, Block, walk


def root(sch):
    return sch.mod["main"].body.stmts[0]


def shown(sch, name):
    return next(block for block in walk(root(sch), Block) if block.name == name)


def order(sch):
    return [block.name for block in walk(root(sch), Block)][1:]


def allocations(block):
    return {each.buffer.name: [str(size) for size in each.buffer.shape] for each in block.buffers}


def assert_same_results(func, sch):
    """By the interpreter, which also reports a read of what was never written."""
    assert_keeps_results(Runner("interpret"), func, sch)


def blur():
    stages = [stage("B", "B[vi] = A[vi] * 2.0", i=34), stage("C", "C[vi] = B[vi] + B[vi + 2]", i=32)]
    return function({"A": "34", "C": "32"}, stages, {"B": "34"})


def test_tiles_stay_in_the_list_of_their_block_in_the_order_of_their_making():
    sch = tir.Schedule(matmul(8, 8, 8, relu=True))
    i, _, k = sch.get_loops("C")
    sch.compute_at(sch.cache_read("C", "B", "local"), k)
    sch.cache_read("C", "A", "global")
    sch.reverse_compute_at("D", i)
    sch.set_scope("C", 0, "local")
    assert list(allocations(root(sch))) == ["C_local", "B_local", "A_global"]
    assert scratch_sizes(sch, "llvm") == {"C_local": 8, "B_local": 1, "A_global": 64}


@pytest.mark.parametrize("is_parallel_first", [True, False])
def test_overlapping_tiles_of_a_printed_module_are_still_private(cpu, is_parallel_first):
    func = blur()
    sch = tir.Schedule(func)
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 8])
    sch.compute_at("B", outer)
    if is_parallel_first:
        sch.parallel(outer)
    assert list(allocations(root(sch))) == ["B"]
    again = tir.Schedule(tir.script.from_source(sch.mod.script()))
    again.parallel(again.get_loops("C")[0])
    assert scratch_sizes(again, "llvm") == {"B": 10}
    assert_keeps_results(cpu, func, again)


@pytest.mark.parametrize("step", [lambda sch, loop: sch.bind(loop, "blockIdx.x"), tir.Schedule.vectorize])
def test_a_tile_stays_in_its_loop_if_the_build_would_not_put_it_back(step):
    sch = tir.Schedule(blur())
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 8])
    sch.compute_at("B", outer)
    step(sch, outer)
    assert not root(sch).buffers
    assert [each.buffer.name for each in walk(root(sch), Allocate)] == ["B"]


def test_a_buffer_that_carries_values_between_iterations_is_not_made_private():
    steps = [stage("S", "S[vi] = A[vi] if t == 0 else S[vi] + 1.0", i=2), stage("B", "B[t, vi] = S[vi]", i=2)]
    text = textwrap.indent("\n".join(steps), "        ")
    nest = f'for u in range(3):\n    with T.block("step"):\n        t = T.axis.spatial(3, u)\n{text}'
    sch = tir.Schedule(function({"A": "2", "B": "3, 2"}, [nest], {"S": "2"}))
    assert_refused(sch, "dependence on `S`", sch.parallel, sch.get_loops("step")[0])


def test_rfactor_keeps_the_order_of_the_axes_and_those_that_it_has_no_part_in(cpu):
    update = stage("S", "S[vi] += A[vi, vk, vkk]", "S[vi] = 0.0", k=6, i=2, kk=5)
    func = function({"A": "2, 6, 5", "S": "2"}, [update])
    sch = tir.Schedule(func)
    _, inner = sch.split(sch.get_loops("S")[0], [None, 3])
    sch.split(sch.get_loops("S")[-1], [None, 2])
    sch.rfactor(inner, 0)
    axes = [(axis.var.name, axis.kind) for axis in shown(sch, "S_rf").axes]
    assert axes == [("vk_1", "spatial"), ("vk_0", "reduce"), ("vi", "spatial"), ("vkk", "reduce")]
    assert sch.get_loops("S")[0] == inner
    assert_keeps_results(cpu, func, sch)


@pytest.mark.parametrize(("first", "identity"), [("0.0", "0.0"), ("T.float32(-0.0)", "-0.0")])
def test_partial_sums_start_from_minus_zero_only_where_that_shows(first, identity):
    sch = tir.Schedule(function({"A": "4", "S": "1"}, [stage("S", "S[0] += A[vk]", f"S[0] = {first}", k=4)]))
    sch.rfactor(sch.split(sch.get_loops("S")[0], [None, 2])[1], 0)
    assert str(shown(sch, "S_rf").init.stmts[0].value.value) == identity
    tir.interpret(sch.mod["main"], np.full(4, -0.0, "float32"), total := np.ones(1, "float32"))
    assert str(total[0]) == identity


def test_partial_results_of_single_values_are_no_reduction():
    func = gemv(3, 4)
    sch = tir.Schedule(func)
    sch.compute_inline(sch.rfactor(sch.get_loops("Y")[1], 0))
    assert_same_results(func, sch)


def test_an_input_is_cached_first_and_whole_and_an_output_is_written_back_last():
    stages = [stage("B", "B[0, vi] = X[vi]", i=4), stage("C", "C[vi] = A[vi + 1]", i=4)]
    func = function({"X": "4", "A": "6", "B": "1, 4", "C": "4"}, stages)
    sch = tir.Schedule(func)
    read, written = sch.cache_read("C", 0, "local"), sch.cache_write("B", 0, "local")
    assert order(sch) == ["A_local", "B", "C", "B_local"]
    assert (extents(sch, read), extents(sch, written)) == (["6"], ["1", "4"])
    assert_same_results(func, sch)


@pytest.mark.parametrize("store", ["B[vi + 2]", "B[vi * 2]"])
def test_a_write_back_leaves_alone_what_the_block_does_not_write(store):
    func = function({"A": "4", "B": "8"}, [stage("B", f"{store} = A[vi]", i=4)])
    sch = tir.Schedule(func)
    sch.reverse_compute_at(sch.cache_write("B", 0, "local"), sch.split(sch.get_loops("B")[0], [None, 3])[0])
    assert_same_results(func, sch)


def test_a_cache_inside_a_loop_also_serves_the_readers_after_it():
    stages = [stage("B", "B[vi] = A[vi]", i=6), *(stage(name, f"{name}[vi] = B[vi]", i=6) for name in "CD")]
    func = function({"A": "6", "C": "6", "D": "6"}, stages, {"B": "6"})
    sch = tir.Schedule(func)
    sch.reverse_compute_at("C", sch.split(sch.get_loops("B")[0], [None, 4])[0])
    copy = sch.cache_read("C", 0, "global")
    assert (extents(sch, copy), shown(sch, "D").reads[0].buffer.name) == (["2", "4"], "B_global")
    assert_same_results(func, sch)


def test_a_gathered_buffer_comes_before_its_indices():
    func = function({"A": "4", "I": "4", "B": "4"}, [stage("B", 'B[vi] = A[T.Cast("int32", I[vi])]', i=4)])
    assert [region.buffer.name for region in tir.Schedule(func).get("B").reads] == ["A", "I"]


def test_a_block_that_holds_others_is_cached_moved_and_decomposed(cpu):
    func = tiled()
    sch = tir.Schedule(func, debug_mask="all")
    io, jo, ko = sch.get_loops("tile")
    sch.compute_at(operand := sch.cache_read("tile", "B", "local"), ko)
    sch.reverse_compute_at(result := sch.cache_write("tile", 0, "local"), jo)
    assert (extents(sch, operand)[3:], extents(sch, result)[2:]) == (["2", "3"], ["2", "3"])
    init = sch.decompose_reduction("tile", ko)
    assert sch.get_child_blocks(init) == [sch.get_block("zero")]
    sch.reverse_compute_at("rows", io)
    assert_keeps_results(cpu, func, sch)


def test_a_block_that_holds_others_is_computed_at_its_consumer():
    func = tiled()
    sch = tir.Schedule(func, debug_mask="all")
    sch.compute_at("tile", sch.get_loops("rows")[0])
    assert extents(sch, "tile") == ["2", "2", "3"]
    assert_same_results(func, sch)


def test_a_cache_inside_a_block_has_the_size_of_what_that_block_uses():
    func = tiled()
    sch = tir.Schedule(func, debug_mask="all")
    sch.cache_read("D", 0, "local")
    sch.cache_write("E", 0, "local")
    sch.compute_at("D", sch.get_loops("E")[0])
    assert allocations(shown(sch, "rows")) == {"C_local": ["2", "6"], "E_local": ["2", "6"]}
    assert_same_results(func, sch)


@pytest.mark.parametrize(("value", "rows"), [("{}", "1"), ("{} if A[vr] > 0 else 0.0", "5")])
def test_a_cache_holds_just_the_row_that_its_block_gathers_if_that_is_sure_to_be_read(value, rows):
    gather = stage("B", "B[vr, vj] = " + value.format('W[T.Cast("int32", T.abs(A[vr])), vj]'), j=3)
    rows_of_b = stage("rows", textwrap.indent(gather, " " * 8).lstrip(), r=4)
    func = function({"A": "4", "W": "5, 3", "B": "4, 3"}, [rows_of_b])
    sch = tir.Schedule(func, debug_mask="all")
    sch.compute_at(sch.cache_read("B", "W", "local"), sch.get_loops("B")[0])
    assert allocations(shown(sch, "rows")) == {"W_local": [rows, "3"]}
    assert_same_results(func, sch)


def test_producers_come_in_the_order_of_the_reads():
    stages = [stage(name, f"{name}[vi] = A[vi]", i=4) for name in "PQ"] + [stage("R", "R[vi] = Q[vi] - P[vi]", i=4)]
    sch = tir.Schedule(function({"A": "4", "R": "4"}, stages, {"P": "4", "Q": "4"}))
    assert sch.get_producers("R") == [sch.get_block("Q"), sch.get_block("P")]


def test_nothing_moves_between_an_init_and_its_update():
    sch = tir.Schedule(tiled())
    assert_refused(sch, "same block scope", sch.reverse_compute_at, "C", sch.get_loops("zero")[0])


def test_a_producer_is_not_moved_if_its_consumer_reads_what_an_earlier_run_of_their_scope_left():
    steps = [stage("B", "B[vr * 2 + vi] = A[vr * 2 + vi]", i=2), stage("C", "C[vr * 2 + vi] = B[vi]", i=2)]
    rows = stage("rows", textwrap.indent("\n".join(steps), " " * 8).lstrip(), r=2)
    sch = tir.Schedule(function({"A": "4", "C": "4"}, [rows], {"B": "4"}))
    assert_refused(sch, "another run of `rows`", sch.compute_at, "B", sch.get_loops("C")[0])


CONSUMERS = {
    "flattened": ("24", "C[vi] = B[vi // 6, vi % 6]", {"i": 24}),
    "shortened": ("3, 5", "C[vi, vj] = B[vi, vj]", {"i": 3, "j": 5}),
    "regrouped": ("8, 3", "C[vi, vj] = B[(vi * 3 + vj) // 6, (vi * 3 + vj) % 6]", {"i": 8, "j": 3}),
    "reversed": ("4, 6", "C[vi, vj] = B[3 - vi, vj]", {"i": 4, "j": 6}),
}


@pytest.mark.parametrize("is_inlined", [True, False])
@pytest.mark.parametrize("case", CONSUMERS)
def test_a_consumer_may_reshape_or_shorten_what_it_reads(case, is_inlined):
    shape, update, loops = CONSUMERS[case]
    stages = [stage("B", "B[vi, vj] = A[vi, vj] + 1.0", i=4, j=6), stage("C", update, **loops)]
    func = function({"A": "4, 6", "C": shape}, stages, {"B": "4, 6"})
    sch = tir.Schedule(func, debug_mask="all")
    if is_inlined:
        sch.reverse_compute_inline("C")
    else:
        sch.reverse_compute_at("C", sch.get_loops("B")[0])
    assert [str(axis.domain.extent) for axis in shown(sch, "B").axes] == ["4", "6"]
    assert_same_results(func, sch)


def test_a_consumer_follows_both_branches_of_its_producer():
    branches = "if vi < 5:\n            B[vi] = A[vi]\n        else:\n            B[vi] = 0.0"
    func = function({"A": "5", "C": "8"}, [stage("B", branches, i=8), stage("C", "C[vi] = B[vi]", i=8)], {"B": "8"})
    sch = tir.Schedule(func)
    sch.reverse_compute_at("C", sch.split(sch.get_loops("B")[0], [None, 4])[0])
    assert_same_results(func, sch)


def test_a_store_under_a_condition_follows_its_producer_but_gets_no_cache():
    stages = [stage("B", "B[vi] = A[vi]", i=6), stage("C", "if B[vi] > 0: C[vi] = B[vi]", i=6)]
    func = function({"A": "6", "C": "6"}, stages, {"B": "6"})
    sch = tir.Schedule(func)
    assert_refused(sch, "does not always write", sch.cache_write, "C", 0, "local")
    sch.reverse_compute_at("C", sch.split(sch.get_loops("B")[0], [None, 4])[0])
    assert_same_results(func, sch)


def test_a_block_that_covers_part_of_its_domain_is_moved_with_just_that_part():
    part = stage("C", "C[vi] = B[vi]", i=5).replace('T.axis.remap("S", [i])', "T.axis.spatial(8, i + 2)")
    func = function({"A": "8", "C": "8"}, [stage("B", "B[vi] = A[vi]", i=8), part], {"B": "8"})
    sch = tir.Schedule(func)
    sch.cache_write("C", 0, "local")
    sch.reverse_compute_at("C", sch.split(sch.get_loops("B")[0], [None, 4])[0])
    assert str(shown(sch, "C").axes[0].domain.extent) == "8"
    assert_same_results(func, sch)


def test_a_tile_of_a_quotient_is_no_longer_than_its_alignment_requires():
    stages = [stage("B", "B[vi] = A[vi]", i=5), stage("C", "C[vi] = B[vi // 8]", i=36)]
    func = function({"A": "5", "C": "36"}, stages, {"B": "5"})
    sch = tir.Schedule(func)
    sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 12])[0])
    assert extents(sch, "B") == ["3", "2"]
    assert_same_results(func, sch)


@pytest.mark.parametrize(("is_split", "blocks"), [(False, ["B"]), (True, ["B", "buffer_B_padding"])])
def test_a_plain_producer_fills_the_gaps_of_its_layout_itself(is_split, blocks):
    sch = tir.Schedule(function({"A": "6, 2", "B": "6"}, [stage("B", "B[vi] += A[vi, vk]", "B[vi] = 1.0", i=6, k=2)]))
    if is_split:
        sch.split(sch.get_loops("B")[0], [None, 2])
    layout = lambda i: [i // 4, tir.IndexMap.AXIS_SEPARATOR, i % 4]  # noqa: E731
    sch.transform_layout("B", "B", layout, pad_value=lambda i, j: -j)
    assert (order(sch), sch.mod["main"].buffers[1].axis_separators) == (blocks, (1,))
    tir.build(sch.mod)(np.ones((6, 2), "float32"), b := np.zeros((2, 4), "float32"))
    assert b.ravel().tolist() == [3] * 6 + [-2, -3]


def test_views_follow_their_buffer_to_another_scope(cpu):
    view = "V = T.match_buffer(B[vi, 0:2], (2,)); C[vi] = V[0] + V[1]"
    stages = [stage("B", "B[vi, vj] = A[vi, vj]", i=3, j=2), stage("C", view, i=3)]
    func = function({"A": "3, 2", "C": "3"}, stages, {"B": "3, 2"})
    sch = tir.Schedule(func)
    sch.cache_read("C", 0, "local")
    assert shown(sch, "C").buffers[0].buffer.scope() == "local"
    sch.set_scope("B_local", 0, "global")
    assert shown(sch, "C").buffers[0].buffer.scope() == "global"
    assert_keeps_results(cpu, func, sch)


def test_a_statement_knows_the_one_around_it():
    sch = tir.Schedule(chain(2, 2))
    found = sch.get_sref("B")
    assert found.stmt.same_as(sch.get("B"))
    assert (found.parent.stmt.var.name, found.parent.parent.parent.parent) == ("j", None)


REPLICATED = """
    @T.prim_func
    def main(A: T.Buffer((4, 2)), Start: T.Buffer((1,), "int32"), B: T.Buffer((6, 2))):
        for thread in T.thread_binding(4, thread="threadIdx.x"):
            with T.block("threads"):
                t = T.axis.spatial(4, thread)
                Mine = T.alloc_buffer((4, 2), scope="local")
                scale = T.alloc_buffer((1,), scope="local")
                scale[0] = {scale}
                for i, j in T.grid(4, 2):
                    with T.block("Mine"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        Mine[vi, vj] = A[vi, vj] * scale[0]
                for i, j in T.grid(4, 2):
                    with T.block("B"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        row = Start[0] + vi
                        B[row, vj] = Mine[{row}, vj]
"""


def shared_out(scale="2", row="vi", blocks=("Mine", "B")):
    sch = tir.Schedule(parse(REPLICATED.format(scale=scale, row=row)))
    for name in blocks:
        sch.bind(sch.get_loops(name)[0], "threadIdx.x")
    return sch.mod


def test_threads_share_out_the_loops_that_each_of_them_ran_whole(gpu):
    a, b = np.arange(8, dtype="float32").reshape(4, 2), np.zeros((6, 2), "float32")
    gpu(shared_out(), a, np.array([1], "int32"), b)
    assert b.tolist() == np.pad(a * 2, ((1, 1), (0, 0))).tolist()


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"scale": "t"}, "different work"), ({"row": "3 - vi"}, "not finished"), ({"blocks": ["Mine"]}, "not finished")],
)
def test_threads_do_not_share_out_what_another_of_them_would_need(options, reason):
    with pytest.raises(tir.ScheduleError, match=reason):
        tir.build(shared_out(**options), "cuda-sim")


def test_an_offset_that_the_loop_changes_is_not_taken_for_a_constant():
    update = 'first = T.Cast("int32", A[0]); A[first + vi] = 1.0'
    sch = tir.Schedule(function({"A": "8"}, [stage("A", update, i=4)]))
    assert_refused(sch, "loop-carried dependence", sch.parallel, sch.get_loops("A")[0])
