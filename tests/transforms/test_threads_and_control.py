"""The passes that unify and interleave threads, inline calls and views, and tidy control flow."""

import numpy as np
import pytest

import tir
from tests.support import parse
from tests.transforms.before_after import apply, assert_keeps, assert_rewrites, function
from tir.ir import BufferLoad, FunctionCall, LaunchThread, MatchBuffer, walk
from tir.transforms import (
    HoistIfThenElse, InjectVirtualThread, InlinePrivateFunctions, LowerMatchBuffer, RemoveNoOp, UnifyThreadBinding,
)  # fmt: skip

UNEVEN_LOOPS = """
    for b in T.thread_binding(2, thread="blockIdx.x"):
        for t in T.thread_binding(16, thread="threadIdx.x"):
            A[b * 32 + t] += 1
        A[b * 32 + 16] += 1
        for t in T.thread_binding(4, thread="threadIdx.x"):
            B[b * 4 + t] = A[b * 32 + 16 - t]
"""


def test_thread_loops_of_one_axis_share_the_widest_launch():
    launches = walk(apply(UnifyThreadBinding(), UNEVEN_LOOPS)["main"], LaunchThread)
    assert [(str(each.axis), each.extent.value) for each in launches] == [("blockIdx.x", 2), ("threadIdx.x", 16)]


def test_thread_loops_still_follow_each_other_and_what_is_between_them_happens_once(gpu):
    a, b = np.arange(64, dtype="int32"), np.zeros(64, "int32")
    gpu(function(UNEVEN_LOOPS), a, b, 0)
    assert b[:9].tolist() == [17, 16, 15, 14, 49, 48, 47, 46, 0]


@pytest.mark.parametrize(
    ("before", "store", "expected"),
    [
        ("first = A[0]", "A[t] = first + t", [5, 6]),
        ("first = A[0]; A[0] = 9", "A[t + 1] = first", [9, 5]),
        ("A[0] = 9; first = A[0]", "B[t] = first", [9, 5]),
    ],
)
def test_what_every_thread_reads_outside_a_thread_loop_keeps_its_order(gpu, before, store, expected):
    body = f"""
        for b in T.thread_binding(1, thread="blockIdx.x"):
            {before}
            for t in T.thread_binding(63, thread="threadIdx.x"):
                {store}
    """
    gpu(function(body), a := np.full(64, 5, "int32"), np.zeros(64, "int32"), 0)
    assert a[:2].tolist() == expected


def test_a_call_between_thread_loops_stores_once_even_if_it_is_not_inlined(gpu):
    module = parse("""
        @I.ir_module
        class Module:
            @T.prim_func(private=True)
            def count(Counts: T.Buffer((2,), "int32"), at: T.int32):
                if at > 1:
                    return
                Counts[at] += 1

            @T.prim_func
            def main(Counts: T.Buffer((2,), "int32"), Out: T.Buffer((2, 64), "int32")):
                for b in T.thread_binding(2, thread="blockIdx.x"):
                    Module.count(Counts.data, b)
                    for t in T.thread_binding(64, thread="threadIdx.x"):
                        Out[b, t] = Counts[b]
    """)
    gpu(module, counts := np.zeros(2, "int32"), out := np.zeros((2, 64), "int32"))
    assert (counts == 1).all() and (out == 1).all()


def test_an_atomic_outside_a_thread_loop_counts_once_for_each_copy_of_its_memory(gpu):
    body = """
        for b in T.thread_binding(2, thread="blockIdx.x"):
            Count = T.alloc_buffer((1,), "int32", scope="shared")
            Count[0] = 10
            T.atomic_add(Count[0], 1)
            T.atomic_add(A[0], 1)
            for t in T.thread_binding(32, thread="threadIdx.x"):
                T.atomic_add(A[1], 1)
                B[b * 32 + t] = Count[0]
    """
    gpu(function(body), a := np.zeros(64, "int32"), b := np.zeros(64, "int32"), 0)
    assert a[:2].tolist() == [2, 64] and (b == 11).all()


def test_each_thread_fills_its_own_local_buffer_even_through_a_view(gpu):
    body = """
        for b in T.thread_binding(2, thread="blockIdx.x"):
            Own = T.alloc_buffer((2,), "int32", scope="local")
            Last = T.decl_buffer((1,), "int32", data=T.address_of(Own[1]))
            Last[0] = 7
            for t in T.thread_binding(32, thread="threadIdx.x"):
                B[b * 32 + t] = Own[1]
    """
    gpu(function(body), np.zeros(64, "int32"), b := np.zeros(64, "int32"), 0)
    assert (b == 7).all()


def test_virtual_threads_do_their_common_work_once_and_keep_their_own_memory():
    before = """
        v = T.launch_thread("vthread.x", 2)
        Common = T.decl_buffer((1,), "int32", scope="local")
        Sum = T.decl_buffer((1,), "int32", scope="local")
        Sum[0] = v
        for k in range(8):
            Common[0] = A[k]
            Sum[0] += Common[0] * (v + 1)
        B[v] = Sum[0]
    """
    after = """
        Common = T.decl_buffer((1,), "int32", scope="local")
        Sum = T.decl_buffer((2,), "int32", scope="local")
        for v in T.unroll(2):
            Sum[v] = v
        for k in range(8):
            Common[0] = A[k]
            for v in T.unroll(2):
                Sum[v] += Common[0] * (v + 1)
        for v in T.unroll(2):
            B[v] = Sum[v]
    """
    assert_rewrites(InjectVirtualThread(), before, after)


def test_virtual_threads_of_unknown_number_run_in_turn():
    after = apply(InjectVirtualThread(), 'v = T.launch_thread("vthread.x", n)\nB[v] = A[v]')
    assert not after["main"].contains(LaunchThread)


def test_a_view_of_a_view_becomes_an_access_to_the_buffer():
    before = """
        for i in range(4):
            with T.block("outer"):
                Row = T.match_buffer(A[i * 16 : i * 16 + 16], (16,), "int32")
                with T.block("inner"):
                    Part = T.match_buffer(Row[4:8], (4,), "int32", offset_factor=1)
                    B[i] = Part[1]
    """
    after = apply(LowerMatchBuffer(), before)["main"]
    assert not after.contains(MatchBuffer)
    assert [load.buffer.name for load in walk(after, BufferLoad)] == ["A"]


def test_an_inlined_function_evaluates_its_argument_once(cpu):
    module = parse("""
        @I.ir_module
        class Module:
            @T.prim_func(private=True)
            def spread(data: T.handle("int32"), value: T.int32):
                Out = T.decl_buffer((4,), "int32", data=data)
                for i in range(4):
                    Out[i] = value + 1

            @T.prim_func
            def main(A: T.Buffer((4,), "int32")):
                Module.spread(A.data, A[0])
    """)
    inlined = InlinePrivateFunctions()(module)
    assert list(inlined) == ["main"]
    assert not inlined["main"].contains(FunctionCall)
    cpu(inlined, a := np.full(4, 6, "int32"))
    assert a.tolist() == [7] * 4


def test_only_the_invariant_part_of_a_condition_leaves_the_loop():
    before = "for i in range(8):\n    if n > 2 and i < n:\n        B[i] = 1"
    after = "if n > 2:\n    for i in range(8):\n        if i < n:\n            B[i] = 1"
    assert_rewrites(HoistIfThenElse(), before, after)


@pytest.mark.parametrize("condition", ["B[0] < 20", "12 // n > 2"])
def test_a_condition_that_reads_memory_or_may_trap_stays_in_the_loop(condition):
    assert_keeps(HoistIfThenElse(), f"for i in range(n):\n    if {condition}:\n        B[0] += 30")


def test_what_nothing_depends_on_is_removed():
    before = """
        X = T.decl_buffer((8,), "int32")
        unused = n * 2
        for i in range(8):
            X[i] = A[i] + unused
        if n > 2:
            T.evaluate(0)
        else:
            B[0] = 1
    """
    after = apply(RemoveNoOp(), before)["main"]
    assert [type(stmt).__name__ for stmt in after.body] == ["If"]
    assert not after.body.stmts[0].else_body


@pytest.mark.parametrize("statement", ["unused = 7 // n", "B[0] = 7 // n - 7 // n", "B[0] = 7 % n - 7 % n + 1"])
def test_a_division_by_zero_is_reported_even_if_its_value_is_not_needed(cpu, statement):
    with pytest.raises(tir.TirError, match="by zero"):
        cpu(function(statement), np.zeros(64, "int32"), np.zeros(64, "int32"), 0)


def test_the_threads_of_a_row_may_all_read_and_then_replace_its_statistic(gpu):
    body = """
        for row in T.thread_binding(1, thread="threadIdx.y"):
            for t in T.thread_binding(64, thread="threadIdx.x"):
                scale = B[row]
                A[row * 64 + t] *= scale
                B[row] = scale + 1
    """
    gpu(function(body), a := np.arange(64, dtype="int32"), b := np.full(64, 3, "int32"), 0)
    assert a.tolist() == list(range(0, 192, 3)) and b[0] == 4


def test_a_counter_without_an_atomic_is_still_a_race():
    func = function('t = T.launch_thread("threadIdx.x", 64)\nslot = B[0]\nB[0] = slot + 1\nA[t] = slot')
    with pytest.raises(tir.TirError, match="data race on `B"):
        tir.build(func, "cuda-sim")(np.zeros(64, "int32"), np.zeros(64, "int32"), 0)
