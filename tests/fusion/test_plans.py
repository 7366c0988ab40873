"""Plans: one native call for a run, the memory of its intermediates, and one plan for many sizes."""

import operator
import random
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tir
from tests.fusion.support import HOST_TARGETS, TARGETS, assert_close, counted, define, execute, normal, schedulers
from tests.fusion.test_random_graphs import Builder
from tir.fusion import DataType, FusionDefinition, executor, kernels, lowering, plan
from tir.fusion.memory import Lifetime, stages, workspace_offsets
from tir.fusion.symints import SizeGuards, function_of


def chain(length):
    def function(ops, x):
        for _ in range(length):
            x = ops.segment_set(ops.tanh(x))
        return x

    return define(function, normal(2))


def after_chain(x, length):
    return after_chain(np.tanh(x), length - 1) if length else x


def test_no_python_runs_between_kernels():
    def python_calls(length):
        fd, x, events = chain(length), normal(64), []
        fd.execute([x])
        sys.setprofile(lambda *event: events.append(event))
        results = fd.execute([x])
        sys.setprofile(None)
        assert_close(results, [after_chain(x, length)])
        assert schedulers(fd).count("pointwise") == length
        return len(events)

    assert python_calls(30) == python_calls(3)


def test_intermediates_share_the_workspace():
    fd, x = chain(30), normal(1 << 15)
    fd.execute([x])
    tracemalloc.start()
    fd.execute([x])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3.2 * x.nbytes


def test_threads_share_a_plan_and_no_workspace():
    fd, inputs = chain(8), [normal(size) for size in (5000, 5000, 7001, 300) * 20]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: fd.execute([x])[0], inputs))
    assert_close(results, [after_chain(x, 8) for x in inputs])


def test_arrays_that_are_live_together_lie_apart_at_any_sizes():
    dice, guards = random.Random(0), SizeGuards()
    n, m = guards.size("inputs[0]", 100), guards.size("inputs[1]", 7)
    firsts = [dice.randrange(20) for _ in range(40)]
    lifetimes = [Lifetime(at, at + dice.randrange(5), dice.choice([n * 4, m * 64, n * m, 1000])) for at in firsts]
    offsets, whole = workspace_offsets(dict(enumerate(lifetimes)))
    evaluate = function_of(guards.evaluator([whole, *((offsets[at], x.size) for at, x in enumerate(lifetimes))]))
    for sizes in ((100, 7), (2, 5000), (9000, 3)):
        total, *places = evaluate(*sizes)
        for launch in range(25):
            live = sorted(at for at, each in zip(places, lifetimes, strict=True) if each.first <= launch <= each.last)
            starts = [*(start for start, _ in live), total]
            assert all(start + size <= following for (start, size), following in zip(live, starts[1:], strict=True))


def test_a_residual_stream_needs_no_more_workspace_than_is_ever_live():
    layer = ((0, 4, 1), (0, 1, 1), (1, 2, 1), (2, 3, 4), (3, 4, 1))
    lifetimes = [Lifetime(at + first, at + last, size << 10) for at in range(0, 200, 4) for first, last, size in layer]
    assert workspace_offsets(dict(enumerate(lifetimes)))[1] == 6 << 10


def test_a_stage_ends_only_where_that_lowers_the_peak():
    size = 1 << 30
    layers = [Lifetime(at, at + 1, size) for at in range(8)]
    assert list(stages(8, [*layers, Lifetime(-1, 8, 100 * size)])) == [range(8)]
    saved, gradients = [Lifetime(-1, at, size) for at in range(200)], [Lifetime(at, 200, size) for at in range(200)]
    assert list(stages(200, [*saved, *gradients])) == [range(at, at + 5) for at in range(0, 200, 5)]


def test_stages_are_planned_again_once_the_donated_inputs_are_worth_freeing():
    guards = SizeGuards()
    saved = [Lifetime(-1, at, guards.size("inputs[0]", 2) * 1024) for at in range(8)]
    assert list(stages(8, [*saved, *(Lifetime(at, 8, 1 << 30) for at in range(8))])) == [range(8)]
    evaluate = function_of(guards.evaluator([]))
    assert evaluate(100) == () and evaluate(1 << 20) is None


def test_sizes_that_pass_the_guards_give_what_plain_integers_give():
    names = "add sub mul floordiv mod lt le eq ne gt ge".split()
    passed = 0

    def program(seed, *values):
        dice, values = random.Random(seed), [*values, 0, 1, 3, 8, -4]
        for _ in range(6):
            name, a, b = dice.choice(names), dice.choice(values), dice.choice(values)
            values.append(max(a, b) if name in ("floordiv", "mod") and b == 0 else getattr(operator, name)(a, b))
        return tuple(values)

    for seed in range(300):
        guards = SizeGuards()
        evaluate = function_of(guards.evaluator(program(seed, guards.size("n", 12), guards.size("m", 5))))
        assert evaluate(12, 5) == program(seed, 12, 5)
        for sizes in ((13, 5), (2, 2), (8, 3), (4, 40), (1, 5)):
            if results := evaluate(*sizes):
                assert results == program(seed, *sizes)
                passed += 1
    assert passed > 400


@pytest.mark.parametrize("seed", range(100, 106))
def test_a_plan_that_is_reused_gives_what_a_new_one_does(seed):
    def defined(extra_lines):
        with FusionDefinition() as fd:
            builder = Builder(fd, seed)
            for _ in range(4):
                builder.grow()
            fd.add_output(builder.pool[-1][0])
            for _ in range(extra_lines):  # Equal definitions would share their plans.
                fd.define_scalar(0)
        return fd, builder.inputs

    def outcome(fd, inputs):
        try:
            return fd.execute(inputs, _enable_options=["all_sizes"])[0]
        except tir.TirError as error:
            return np.array(len(error.message))

    fd, inputs = defined(0)
    for number, growth in enumerate((8, 9, 10, 1, 0), 1):
        shapes = [[size + growth * (size > 1) for size in each.shape] for each in inputs]
        resized = [normal(*shape, dtype="float64") for shape in shapes]
        assert_close([outcome(fd, resized)], [outcome(defined(number)[0], resized)], 1e-9)


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_decoding_needs_no_new_plan_and_no_build(monkeypatch, target):
    with FusionDefinition() as fd:
        cache, new = fd.define_tensor([2, -1, 8]), fd.define_tensor([2, 1, 8])
        fd.add_output(keys := fd.ops.cat([cache, new], 1))
        fd.add_output(fd.ops.sum(fd.ops.segment_set(keys * new), [1]))
    plans, builds = counted(monkeypatch, executor, "make_plan"), counted(monkeypatch, kernels, "_build")
    for length in (3, 2, 4, 7, 8, 16, 65, 300):
        inputs = [normal(2, length, 8), normal(2, 1, 8)]
        expected = np.concatenate(inputs, 1)
        results = fd.execute(inputs, target=target, _enable_options=["all_sizes"])
        assert_close(results, [expected, (expected * inputs[1]).sum(1)], 1e-4)
        assert len(plans) == 1 and len(builds) <= 2


def test_attention_has_one_plan_for_all_batches_and_lengths(monkeypatch):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 1, -1, 4])
        fd.add_output(fd.ops.sdpfa_fwd(x, x, x, 0.5, None, None)[0])
    plans = counted(monkeypatch, executor, "make_plan")
    np.random.seed(0)
    for batch, length in ((3, 7), (2, 9), (5, 6)):
        (result,) = fd.execute([np.ones((batch, 1, length, 4), "float32")], _enable_options=["all_sizes"])
        assert result.shape == (batch, 1, length, 4) and result.std() > 0.1 and 0.6 < result.mean() < 1.4
    assert len(plans) == 1


def test_sizes_that_were_equal_by_chance_may_differ_later():
    fd = define(lambda ops, x: x * 0.625, normal(2, 3))
    for shape in ((4, 4), (1 << 20, 2), (4, 5), (4, 4)):  # As a square, the second would not fit in memory.
        assert_close(fd.execute([normal(*shape)]), [normal(*shape) * 0.625])


def test_a_plan_that_does_not_fit_leaves_the_generator_alone():
    fd, results = define(lambda ops, x: x + ops.rand_like(x), normal(2)), []
    dense, strided = normal(6), np.repeat(normal(6), 2)[::2]
    for x in (dense, strided, dense):
        np.random.seed(0)
        results += fd.execute([x])
    assert_close(results[1:], results[:-1])


def test_the_cpu_reads_a_misaligned_input_where_it_lies():
    x = np.frombuffer(b"\0" + normal(40, 40).tobytes(), "float32", offset=1).reshape(40, 40)
    product, view = define(lambda ops, x: [ops.matmul(x, x), ops.permute(x, [1, 0])], x).execute([x])
    assert_close([product], [normal(40, 40) @ normal(40, 40)], 1e-4)
    assert np.shares_memory(view, x)


@pytest.mark.parametrize("target", TARGETS)
def test_an_optimizers_state_is_updated_by_one_kernel(target):
    with FusionDefinition() as fd:
        weight, mean, square, gradient = (fd.define_tensor([-1]) for _ in range(4))
        fd.add_output(new_mean := fd.ops.lerp(mean, gradient, 0.25), alias_input=mean)
        fd.add_output(new_square := square * 0.5 + gradient * gradient, alias_input=square)
        fd.add_output(weight - new_mean / (fd.ops.abs(new_square) + 1), alias_input=weight)
        for each in (weight, mean, square):
            fd.add_output(each)
    w, m, s, g = inputs = [normal(1000, seed=seed) for seed in range(4)]
    m, s = m * 0.75 + g * 0.25, s * 0.5 + g * g
    expected = [w - m / (abs(s) + 1), m, s]
    assert_close(execute(fd, inputs, target), expected)
    assert schedulers(fd) == ["pointwise"] and len(fd.last_segments()[0].func.buffers) == 4
    assert fd.last_cuda_code().count("__global__") == (target != "llvm")


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_updates_that_need_each_others_old_values_get_them(target):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(a + b, alias_input=a)
        fd.add_output(a * b, alias_input=b)
        fd.add_output(fd.ops.cast(fd.ops.sum(fd.ops.segment_set(a + b) * a), DataType.Double))
    x, y = normal(9), normal(9, seed=1)
    total = fd.execute(inputs := [x.copy(), y.copy()], target=target)
    assert_close([*inputs, *total], [x + y, x * y, ((x + y) * x).sum()])
    fd.execute([both := x.copy(), both], target=target)
    assert_close([both], [x * x])


def test_a_scans_other_results_do_not_see_its_update():
    with FusionDefinition() as fd:
        total, x = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(new := fd.ops.cumsum(x, 0) + total, alias_input=total)
        fd.add_output(new * 2)
    expected = normal(5, seed=1).cumsum() + normal(5)
    results = fd.execute(inputs := [normal(5), normal(5, seed=1)])
    assert_close([inputs[0], *results], [expected, expected * 2])


def test_the_second_gemv_of_an_mlp_does_not_store_its_terms():
    x, up, down = normal(1, 8), normal(8, 24), normal(24, 8)
    fd = define(lambda ops, x, up, down: ops.matmul(ops.tanh(ops.matmul(x, up)), down), x, up, down)
    assert_close(fd.execute([x, up, down]), [np.tanh(x @ up) @ down], 1e-4)
    assert schedulers(fd) == ["reduction", "reduction"]


def test_a_scatter_does_not_overwrite_what_another_input_is_to_get():
    with FusionDefinition() as fd:
        a, b, at = fd.define_tensor([-1]), fd.define_tensor([-1]), fd.define_tensor([-1], dtype=DataType.Int)
        first = fd.ops.index_put(a, [at], fd.ops.cast(at, DataType.Float))
        fd.add_output(fd.ops.index_put(first, [at + 1], b), alias_input=a)
        fd.add_output(first, alias_input=b)
    fd.execute(inputs := [np.full(3, 9, "float32"), np.array([4, 5, 6], "float32"), np.array([0, 1, 1])])
    assert [each.tolist() for each in inputs[:2]] == [[0, 4, 6], [0, 1, 9]]


def test_a_slice_whose_step_is_an_input_has_a_plan_for_each_step(monkeypatch):
    with FusionDefinition() as fd:
        x, step = fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        fd.add_output(-fd.ops.slice(x, [1], [x.size(0)], [step]))
    plans = counted(monkeypatch, executor, "make_plan")
    for size, step in ((20, 3), (31, 3), (31, 4), (17, 4)):
        assert_close(fd.execute([normal(size), step], _enable_options=["all_sizes"]), [-normal(size)[1::step]])
    assert len(plans) == 2


def test_a_cpu_scalar_is_read_before_any_stage_writes_it(monkeypatch):
    monkeypatch.setattr(plan, "stages", lambda count, _: [range(at, at + 1) for at in range(count)])
    with FusionDefinition() as fd:
        x, first = fd.define_tensor([-1]), fd.define_tensor([], is_cpu=True)
        fd.add_output(doubled := x * 2, alias_input=x)
        fd.add_output(fd.ops.segment_set(doubled) - first)
    x = np.array([3, 5], "float32")
    assert fd.execute([x, x[0, ...]])[0].tolist() == [3, 7]


def test_threads_may_make_the_first_calls_of_a_subclass_together():
    class Halved(FusionDefinition):
        def definition(self):
            time.sleep(0.05)
            self.add_output(self.define_tensor([-1]) * 0.5)

    fd, inputs = Halved(), [normal(size) for size in (8, 9, 8, 10)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(pool.map(lambda x: fd.execute([x])[0], inputs), [x * 0.5 for x in inputs])


def test_repeated_layers_are_lowered_once_and_others_that_look_alike_are_not(monkeypatch):
    def function(ops, x, y):
        for factor in 2.0, 2.0, 0.0, -0.0, 2.0:
            x, y = ops.segment_set(x * factor - y), x
        return x

    lowered, x, y = counted(monkeypatch, lowering, "lower"), normal(6), normal(6, seed=1)
    assert_close(execute(define(function, x, y), [x, y]), [function(SimpleNamespace(segment_set=np.copy), x, y)])
    monkeypatch.undo()
    repeated = counted(monkeypatch, lowering, "lower")
    execute(chain(11), [x])
    assert len(lowered) == 5 and len(repeated) <= 3


def test_a_normalization_waits_for_the_later_operand_of_its_epilogue():
    def function(ops, x, a, b):
        return (x - ops.max(x, [1], keepdim=True)) * (ops.slice(ops.matmul(a, b), [0, 4], [1, 12]) + 1.0)

    x, a, b = normal(6, 8), normal(2, 5), normal(5, 16)
    with FusionDefinition() as fd:
        fd.add_output(function(fd.ops, *(fd.from_pytorch(each, static_sizes=True) for each in (x, a, b))))
    assert_close(fd.execute([x, a, b]), [(x - x.max(1, keepdims=True)) * ((a @ b)[:1, 4:12] + 1)])
    assert schedulers(fd) == ["matmul", "inner_persistent"]


def test_a_kernels_name_says_what_it_computes():
    x = normal(4, 8)
    fd = define(lambda ops, x: ops.tanh(ops.sum(x * x, [1])), x)
    fd.execute([x], target="cuda-sim")
    assert " reduction_tanh_mul_kernel(" in fd.last_cuda_code()
