"""A primitive that might change the results says why, and leaves the schedule as it was."""

import pytest

import tir
from tests.schedule.workloads import assert_refused, chain, function, gemv, matmul, softmax, stage
from tests.support import parse


def loop(sch, block, at):
    return sch.get_loops(block)[at]


BAD_STEPS = {
    "no block `sun`": lambda sch: sch.get_block("sun"),
    "expected a loop": lambda sch: sch.parallel(sch.get_block("sum")),
    "expected a block or a loop": lambda sch: sch.reorder(sch.get_loops("sum")),
    "at most one is None": lambda sch: sch.split(loop(sch, "sum", 0), [None, None]),
    "must be a positive integer": lambda sch: sch.split(loop(sch, "sum", 0), [None, 0]),
    "a factor must be an integer": lambda sch: sch.split(loop(sch, "sum", 0), [None, 2.5]),
    "may be fewer": lambda sch: sch.split(loop(sch, "sum", 1), [4, 4]),
    "not known to divide": lambda sch: sch.split(loop(sch, "sum", 0), [None, 4], disable_predication=True),
    "not the only statement": lambda sch: sch.fuse(*sch.get_loops("sum")[::-1]),
    "listed twice": lambda sch: sch.reorder(loop(sch, "sum", 0), loop(sch, "sum", 0)),
    "not nested": lambda sch: sch.reorder(loop(sch, "sum", 0), loop(sch, "max", 0)),
    "not a constant": lambda sch: sch.vectorize(loop(sch, "exp", 1)),
    "loop-carried dependence on `Sum`": lambda sch: sch.bind(loop(sch, "sum", 1), "blockIdx.x"),
    "not a thread axis": lambda sch: sch.bind(loop(sch, "sum", 0), "blockidx.x"),
    "not a scope": lambda sch: sch.cache_read("sum", 0, "shard"),
    "reads no buffer `1`": lambda sch: sch.cache_read("sum", 1, "local"),
    "consumer `sum` is not inside": lambda sch: sch.compute_at("exp", loop(sch, "norm", 0)),
    "is an output block": lambda sch: sch.compute_at("norm", loop(sch, "sum", 0)),
    "same point|may not be done": lambda sch: sch.reverse_compute_at("exp", loop(sch, "max", 1)),
    "`sum` may not be done": lambda sch: sch.reverse_compute_at("norm", loop(sch, "exp", 0)),
    "is a reduction": lambda sch: sch.reverse_compute_inline("norm"),
    "not a reduce loop": lambda sch: sch.rfactor(loop(sch, "sum", 0), 0),
    "factor_axis must be": lambda sch: sch.rfactor(loop(sch, "sum", 1), 2),
    "no T.init": lambda sch: sch.decompose_reduction("exp", loop(sch, "exp", 0)),
    "is a parameter": lambda sch: sch.set_scope("norm", 0, "shared"),
    "no axis 2": lambda sch: sch.storage_align("exp", 0, 2, 32, 1),
    "not known to be injective": lambda sch: sch.transform_layout("exp", "E", lambda i, j: (i + j,)),
    "ambiguous": lambda sch: sch.transform_layout("exp", "E", lambda i, j: (i / 2, j)),
    "must fit in 64 bits": lambda sch: sch.split(loop(sch, "sum", 0), [None, 2**70]),
    "int64 cannot count": lambda sch: sch.split(loop(sch, "sum", 0), [None, 2**40, 2**40]),
    "is malformed": lambda sch: sch.annotate("exp", "buffer_dim_align", 1),
    "is a string": lambda sch: sch.annotate("exp", [], 1),
    "must take 2 indices": lambda sch: sch.transform_layout("exp", "E", lambda i: (i,)),
}


@pytest.mark.parametrize("reason", BAD_STEPS)
def test_a_bad_step_is_refused_with_its_reason(reason):
    sch = tir.Schedule(softmax(6, "m"))
    assert_refused(sch, reason, BAD_STEPS[reason], sch)


def test_a_refusal_shows_the_line_of_the_script_and_a_way_out():
    sch = tir.Schedule(matmul(4, 4, 4))
    text = str(assert_refused(sch, "cannot parallelize `k`", sch.parallel, loop(sch, "C", 2)))
    assert "for i, j, k in T.grid(4, 4, 4)" in text
    assert "rfactor" in text


def test_the_kinds_and_regions_that_a_block_declares_are_not_trusted():
    update = "T.reads(A[vi, vj]); T.writes(A[vi, vj]); A[vi + 1, vj] += A[vi, vj + 1]"
    sch = tir.Schedule(function({"A": "6, 6"}, [stage("wave", update, i=5, j=5)]))
    i, j = sch.get_loops("wave")
    assert_refused(sch, "loop-carried dependence", sch.parallel, i)
    assert_refused(sch, "loop-carried dependence", sch.reorder, j, i)
    sch.vectorize(j)


def test_a_block_is_not_moved_past_a_write_to_its_input():
    stages = [stage("B", "B[vi] = A[vi]", i=4), stage("A", "A[vi] = 0.0", i=4), stage("C", "C[vi] = B[vi]", i=4)]
    sch = tir.Schedule(function({"A": "4", "C": "4"}, stages, {"B": "4"}))
    assert_refused(sch, "may be changed by `A`", sch.compute_inline, "B")
    assert_refused(sch, "may be changed by `A`", sch.compute_at, "B", loop(sch, "C", 0))


@pytest.mark.parametrize("size", ["4", "n"])
@pytest.mark.parametrize(
    ("stop", "value", "guard"), [("N", "i", "i % 2 == 0"), ("(N + 1) // 2", "i * 2", "True"), ("N", "i // 2", "True")]
)
def test_a_block_that_skips_points_is_not_spread_over_its_domain(size, stop, value, guard):
    text = f"""\
for i in range({stop}):
    with T.block("B"):
        vi = T.axis.spatial(N, {value})
        T.where({guard})
        B[vi] = A[vi]"""
    sch = tir.Schedule(function({"A": size, "B": size}, [text.replace("N", size)]))
    assert_refused(sch, "exactly once", sch.cache_write, "B", 0, "local")


LAUNCHED = """
    @T.prim_func
    def main(A: T.Buffer((4, 4), "float32")):
        B = T.alloc_buffer((4, 4), "float32")
        for i, j in T.grid(4, 4):
            with T.block("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = A[vi, vj]
        t = T.launch_thread("threadIdx.x", 4)
        Row = T.alloc_buffer((4,), "float32", scope="local")
        for j in range(4):
            with T.block("Row"):
                vj = T.axis.spatial(4, j)
                Row[vj] = B[3 - t, vj]
        for j in range(4):
            A[t, j] = Row[j]
"""


def test_threads_and_memory_stay_as_they_are_under_a_thread_launch():
    sch = tir.Schedule(parse(LAUNCHED))
    assert_refused(sch, "T.launch_thread", sch.bind, loop(sch, "Row", 0), "threadIdx.x")
    assert_refused(sch, "T.launch_thread", sch.set_scope, "Row", 0, "shared")
    assert_refused(sch, "T.launch_thread", sch.cache_read, "Row", 0, "shared")
    assert_refused(sch, "T.launch_thread", sch.compute_inline, "B")
    sch.vectorize(sch.split(loop(sch, "Row", 0), [None, 2])[1])
    sch.cache_read("B", 0, "local")
    sch.bind(loop(sch, "B", 0), "threadIdx.x")


def test_a_parameter_keeps_its_layout_if_the_module_calls_its_function():
    module = parse("""
        @I.ir_module
        class Module:
            @T.prim_func
            def main(A: T.Buffer((2, 3), "float32")):
                Module.number(A.data)

            @T.prim_func(private=True)
            def number(A: T.Buffer((2, 3), "float32")):
                for i, j in T.grid(2, 3):
                    with T.block("A"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        A[vi, vj] = vi
    """)
    sch = tir.Schedule(module)
    sch.work_on("number")
    assert_refused(sch, "`main` would go on passing", sch.transform_layout, "A", "A", lambda i, j: (j, i))


def test_a_block_that_writes_through_a_view_is_not_moved():
    view = 'V = T.decl_buffer((3, 2), "float32", data=B.data)'
    stages = [view, stage("V", "V[vi, vj] = A[vj, vi]", i=3, j=2), stage("A", "A[vi, vj] = B[vi, vj]", i=2, j=3)]
    sch = tir.Schedule(function({"A": "2, 3"}, stages, {"B": "2, 3"}))
    assert_refused(sch, "through the view", sch.compute_at, "V", loop(sch, "A", 0))


def test_an_update_in_place_is_not_given_an_empty_cache():
    sch = tir.Schedule(function({"A": "4"}, [stage("A", "A[vi] += 1.0", i=4)]))
    assert_refused(sch, "held before", sch.cache_write, "A", 0, "local")


def test_an_init_cannot_be_left_inside_a_reduce_loop():
    sch = tir.Schedule(matmul(4, 4, 4))
    _, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    assert_refused(sch, "further out", sch.decompose_reduction, "C", j)


def test_only_what_can_be_regrouped_is_factored():
    sch = tir.Schedule(function({"A": "8", "S": "1"}, [stage("S", "S[0] = S[0] * 0.5 + A[vk]", "S[0] = 0.0", k=8)]))
    assert_refused(sch, "associative and commutative", sch.rfactor, loop(sch, "S", 0), 0)


@pytest.mark.parametrize(
    ("scope", "threads", "reason"), [("shared", 8, "only 4 threads"), ("local", 2, "different work|not in shared")]
)
def test_threads_fetch_together_only_what_they_can(scope, threads, reason):
    sch = tir.Schedule(gemv(4, 16))
    i, _ = sch.get_loops("Y")
    sch.bind(i, "threadIdx.x")
    copy = sch.cache_read("Y", "A", scope)
    sch.compute_at(copy, i)
    assert_refused(sch, reason, sch.bind, sch.split(loop(sch, copy, -1), [None, threads])[1], "threadIdx.x")


def test_a_build_refuses_local_memory_that_another_thread_would_have_to_read():
    sch = tir.Schedule(chain(4, 8))
    sch.compute_inline("B")
    i, j = sch.get_loops("D")
    sch.compute_at("C", i)
    sch.bind(i, "blockIdx.x")
    sch.bind(sch.split(j, [None, 4])[1], "threadIdx.x")
    sch.bind(sch.split(loop(sch, "C", -1), [4, None])[0], "threadIdx.x")
    sch.set_scope("C", 0, "local")
    with pytest.raises(tir.ScheduleError, match=r"`C_local`, in local memory, at different threadIdx\.x"):
        tir.build(sch.mod, "cuda-sim")
    sch.set_scope("C", 0, "shared")
    tir.build(sch.mod, "cuda-sim")


def test_what_the_first_block_of_a_grid_writes_cannot_be_read_by_all_of_them():
    stages = [stage("B", "B[vi] = A[vi] + 1.0", i=2), stage("C", "C[vi] = B[1 - vi]", i=2)]
    sch = tir.Schedule(function({"A": "2", "B": "2", "C": "2"}, stages))
    copy = sch.cache_write("C", 0, "local")
    outer = sch.blockize(["B", "C", copy])
    sch.bind(sch.add_unit_loop(outer), "blockIdx.y")
    sch.bind(sch.get_loops(copy)[-1], "blockIdx.x")
    with pytest.raises(tir.ScheduleError, match="one element of `B`, in global memory, at different blockIdx.x"):
        tir.build(sch.mod, "cuda-sim")
