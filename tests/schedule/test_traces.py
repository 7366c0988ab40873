"""Sampling, and the traces that record it."""

import json
import math

import pytest

import tir
from tests.schedule.workloads import arguments, assert_keeps_results, assert_refused, chain, matmul
from tests.support import Runner
from tir.script import T


def sampled(func, seed=0):
    sch = tir.Schedule(func, seed=seed)
    i, j, k = sch.get_loops(block := sch.get_block("C"))
    sch.split(i, sch.sample_perfect_tile(i, n=2))
    j0, j1 = sch.split(j, sch.sample_perfect_tile(j, n=2, max_innermost_factor=4))
    width = sch.sample_categorical([1, 2], [0.5, 0.5])
    sch.reorder(sch.split(k, [None, width * 2])[0], j1)
    sch.annotate(j0, "note", ["b0", width, 1.5])
    copy = sch.cache_read(block, "B", "local", [block])
    sch.transform_layout(copy, ("write", 0), lambda *outer, j: (j // width, *outer, j % width))
    sch.compute_at(copy, sch.sample_compute_location(copy))
    return sch


def replays_of(trace):
    def by_text(sch):
        exec(f"{trace}\napply_trace(sch)", {"tir": tir, "T": T, "sch": sch})

    stored = json.loads(json.dumps(trace.as_json()))
    return [trace.apply_to_schedule, by_text, lambda sch: tir.Trace.apply_json_to_schedule(stored, sch)]


@pytest.mark.parametrize("seed", range(3))
def test_a_trace_replays_as_itself_as_text_and_as_json(seed):
    sch = sampled(func := matmul("n", 12, 4), seed)
    assert_keeps_results(Runner("interpret"), func, sch, {"n": 2})
    for replay in replays_of(sch.trace):
        replay(again := tir.Schedule(matmul("n", 12, 4)))
        tir.assert_structural_equal(again.mod, sch.mod)
        assert str(again.trace) == str(sch.trace)


def test_a_trace_prints_the_calls_that_succeeded():
    sch = tir.Schedule(chain(4, 6))
    _, j = sch.get_loops("B")
    assert_refused(sch, "factor", sch.split, j, [0, None])
    sch.split(j, sch.sample_perfect_tile(j, n=2, decision=[2, 3]))
    sch.get_block("D")
    assert sch.trace.simplified().as_python() == [
        'l0, l1 = sch.get_loops(block="B")',
        "v2, v3 = sch.sample_perfect_tile(loop=l1, n=2, max_innermost_factor=16, decision=[2, 3])",
        "l4, l5 = sch.split(loop=l1, factors=[v2, v3], preserve_unit_iters=True, disable_predication=False)",
    ]


def test_a_size_in_a_trace_is_that_of_the_function_it_is_replayed_on():
    sch = tir.Schedule(func := chain("n", "m"))
    sch.transform_layout("B", "B", lambda i, j: (i * func.sizes[1] + j,))
    for replay in replays_of(sch.trace)[::2]:
        replay(again := tir.Schedule(chain("n", "m")))
        tir.assert_structural_equal(again.mod, sch.mod)


def test_perfect_tiles_are_all_drawn_and_follow_a_changed_decision():
    sch = tir.Schedule(chain(12, 1), seed=1)
    i, _ = sch.get_loops("B")
    drawn = {tuple(map(sch.get, sch.sample_perfect_tile(i, 3, max_innermost_factor=2))) for _ in range(100)}
    assert len(drawn) == 10 and all(math.prod(each) == 12 and each[2] <= 2 for each in drawn)
    assert list(map(sch.get, sch.sample_perfect_tile(i, 2, decision=[2, 8]))) == [3, 4]


def test_one_decision_of_a_trace_can_be_changed():
    sch = tir.Schedule(chain(4, 6))
    sch.compute_at("B", sch.sample_compute_location("B", decision=-1))
    sch.trace.with_decision(sch.trace.insts[0], -2).apply_to_schedule(inlined := tir.Schedule(chain(4, 6)))
    assert (len(sch.get_child_blocks("root")), len(inlined.get_child_blocks("root"))) == (3, 2)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda sch: sch.sample_categorical([1, 2], [1.0]), "one length"),
        (lambda sch: sch.sample_categorical([1, 2], [0, 0]), "not all zero"),
        (lambda sch: sch.sample_categorical([1], [1], decision=1), "position among"),
        (lambda sch: sch.sample_perfect_tile(sch.get_loops("B")[0], 0), "0 factors"),
        (lambda sch: tir.Trace.apply_json_to_schedule([[["Splt", [], [], []]], []], sch), "did you mean `Split`"),
        (lambda sch: tir.Trace.apply_json_to_schedule({"a": 1}, sch), "not what `Trace.as_json` gives"),
    ],
)
def test_bad_samples_and_traces_are_refused(step, reason):
    sch = tir.Schedule(chain(4, 6))
    assert_refused(sch, reason, step, sch)


def test_tune_searches_the_samples_of_a_schedule():
    sch = tir.Schedule(func := matmul(4, 6, 2))
    j = sch.get_loops("C")[1]
    sch.vectorize(sch.split(j, sch.sample_perfect_tile(j, 2, max_innermost_factor=3))[1])
    tuned = tir.tune(sch, 5, arguments(func, {}), reference=func, seconds=0.001)
    assert sorted(decision[1] for trial in tuned.trials for decision in trial.trace.decisions.values()) == [1, 2, 3]
    tuned.trace.apply_to_schedule(again := tir.Schedule(func))
    tir.assert_structural_equal(again.mod, tuned.program)


def test_a_product_of_factors_does_not_replay_on_a_symbolic_extent():
    sch = tir.Schedule(matmul(8, 2, 2))
    a, b, c = sch.sample_perfect_tile(loop := sch.get_loops("C")[0], 3)
    sch.split(loop, [a * b, c])
    with pytest.raises(tir.ScheduleError, match="whose extent is symbolic"):
        sch.trace.apply_to_schedule(tir.Schedule(matmul("n", 2, 2)))


def test_a_removed_handle_alone_stops_working():
    sch = tir.Schedule(matmul(2, 2, 2))
    first, second, number = sch.get_block("C"), sch.get_block("C"), sch.sample_categorical([4], [1])
    for removed in (first, number):
        sch.remove_rv(removed)
        with pytest.raises(tir.ScheduleError):
            sch.get(removed)
    assert (sch.get(second).name, sch.func_working_on) == ("C", "main")
