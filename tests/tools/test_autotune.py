"""`tir.build(..., tune=True)`."""

import numpy as np
import pytest

import tir
from tests.support import Runner, needs_gpu, parse
from tests.tile.programs import integers, product
from tir.tools.benchmark import Clock
from tir.transforms.autoschedule import offered_candidates
from tir.transforms.targets import resolve_target


def gemm(m=24):
    return parse(f"""
        @T.prim_func
        def main(a: T.handle, B: T.Buffer((16, 32), "float16"), c: T.handle):
            m = T.int32()
            A, C = T.match_buffer(a, ({m}, 32), "float16"), T.match_buffer(c, ({m}, 16), "float32")
            for x, y, z in T.grid({m}, 16, 32):
                with T.block("sum"):
                    i, j, k = T.axis.remap("SSR", [x, y, z])
                    with T.init():
                        C[i, j] = 0
                    C[i, j] += T.Cast("float32", A[i, k]) * T.Cast("float32", B[j, k])
    """)


def check(run):
    a, b = integers(24, 32), integers(16, 32)
    run(a, b, c := np.zeros((24, 16), "float32"))
    np.testing.assert_array_equal(c, product(a, b.T))


def test_the_fastest_candidate_wins_and_is_remembered(cache, monkeypatch):
    target, timed = "cuda-sim -arch=sm_80", []

    def measure(clock, module, args, *_):
        check(module)
        timed.append(module.device_source)
        return [1.0 if module.device_source != timed[min(2, len(timed) - 1)] or len(timed) < 3 else 0.1]

    monkeypatch.setattr(Clock, "measure", measure)
    tuned = tir.build(gemm(), target, tune=True)
    assert len(set(timed)) == len(offered_candidates(gemm(), resolve_target(target))[0]) > 2
    assert tuned.device_source == timed[2] != tir.build(gemm(), target).device_source
    monkeypatch.setattr(Clock, "measure", None)
    assert tir.build(gemm(), target, tune=True).device_source == tuned.device_source


def test_tuning_on_a_gpu():
    arrays = needs_gpu()
    a, b = integers(24, 32), integers(16, 32)
    tir.build(gemm(), "cuda", tune=True)(arrays.asarray(a), arrays.asarray(b), c := arrays.zeros((24, 16), "float32"))
    np.testing.assert_array_equal(c.get(), product(a, b.T))


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize("position", [1, 99])
def test_a_function_may_name_its_candidates(target, position):
    check(Runner(target).build(gemm().with_attr("tir.candidates", [position]), is_verified=False))


def test_with_nothing_to_choose_tuning_builds_as_usual():
    check(tir.build(gemm("m"), "llvm", tune=True))


@pytest.mark.parametrize(
    ("func", "tune", "message"),
    [
        (lambda: gemm("m"), True, "without a value for `m`"),
        (gemm, 3, "True, False or a tuple"),
        (lambda: gemm().with_attr("tir.candidates", "all"), False, "a list of positions"),
    ],
)
def test_what_cannot_be_tuned_is_refused(func, tune, message):
    with pytest.raises(tir.TirError, match=message):
        tir.build(func(), "cuda-sim -arch=sm_80", tune=tune)
