"""Reductions as tile programs, in each kind of config."""

from unittest import mock

import numpy as np
import pytest

import tir
from scripts.bench import workloads
from tests.autoschedule.test_rules import REFERENCES
from tests.support import Runner, assert_round_trips, parse
from tir.transforms.autoschedule import offered_candidates
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.gpu import reduction
from tir.transforms.autoschedule.gpu.row_configs import Home, RowConfig
from tir.transforms.targets import resolve_target

CONFIGS = {
    "several rows": (RowConfig(Home.REGISTERS, 32, 2, row_groups=2, row_items=2), 6, 200),
    "a cluster": (RowConfig(Home.REGISTERS, 64, 2, cluster=4), 2, 1096),  # The last block has nothing.
    "shared memory": (RowConfig(Home.SHARED, 64, 2, chunks=3), 2, 1096),
    "both": (RowConfig(Home.SHARED, 32, 2, cluster=2, chunks=2), 3, 1024),
    "streamed": (RowConfig(Home.MEMORY, 64, 2), 2, 1096),
}


def built(target, func, config):
    with mock.patch.object(reduction, "best_configs", return_value=[Candidate(config)]):
        scheduled = tir.auto_schedule(func, target)
    assert "T.reduce" in scheduled.script()
    assert_round_trips(scheduled)
    return Runner(target).build(scheduled, is_verified=False)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(("config", "m", "n"), CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize(("name", "dtype"), [("softmax", "float16"), ("layer_norm", "float32")])
def test_each_way_to_hold_a_row_is_right(target, config, m, n, name, dtype):
    x, w, b = np.random.default_rng(0).standard_normal((3, m, n)).astype(dtype)
    inputs = [x + 30] if name == "softmax" else [x + 30, w[0], b[0]]
    if name == "softmax":
        inputs[0][0, : n - 5] = -np.inf
    built(target, getattr(workloads, name)(m, n, dtype), config)(*inputs, out := np.zeros_like(x))
    expected = REFERENCES[name](*(each.astype("float64") for each in inputs))
    np.testing.assert_allclose(out, expected, rtol=2e-3, atol=1e-6 if name == "softmax" else 1e-4)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(("config", "m", "n"), [CONFIGS["several rows"], CONFIGS["a cluster"]])
def test_results_of_rows_gathers_and_nans(target, config, m, n):
    func = parse(f"""
        @T.prim_func
        def main(X: T.Buffer(({m}, {n})), At: T.Buffer({m}, "int32"), Y: T.Buffer(({m}, {n})), Top: T.Buffer({m})):
            for a, b in T.grid({m}, {n}):
                with T.block("max"):
                    i, j = T.axis.remap("SR", [a, b])
                    with T.init():
                        Top[i] = -T.infinity("float32")
                    Top[i] = T.maximum(Top[i], X[i, j])
            for i, j in T.grid({m}, {n}):
                Y[i, j] = X[i, j] - Top[i] + X[i, At[i]]
    """)
    x, at = np.random.default_rng(0).integers(-99, 0, (m, n)).astype("float32"), np.arange(m, dtype="int32") * 30
    x[1, -1] = np.nan
    built(target, func, config)(x, at, y := np.zeros_like(x), top := np.zeros(m, "float32"))
    np.testing.assert_equal([top, y], [x.max(1), x - x.max(1)[:, None] + x[range(m), at][:, None]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("length", [32_768, 50_304, 151_936, 262_144])
def test_a_long_row_goes_over_a_cluster_that_holds_all_of_it(dtype, length):
    (candidates,) = offered_candidates(workloads.softmax(1024, length, dtype), resolve_target("cuda"))
    configs = [each.config for each in candidates if each.config]
    held, lanes = [each for each in configs if each.home is not Home.MEMORY], 16 // np.dtype(dtype).itemsize
    assert configs[0] in held and configs[0].cluster > 1
    assert all(each.threads_per_row * each.items * lanes * each.chunks * each.cluster >= length for each in held)


def test_an_edited_schedule_is_built_and_checked_again():
    text = tir.auto_schedule(workloads.row_sum(6, 200), "cuda-sim").script()
    a, out = np.ones((6, 200), "float32"), np.zeros(6, "float32")
    tir.build(parse(text.replace("j < 200", "j < 100")), "cuda-sim")(a, out)
    assert out.tolist() == [100] * 6
    with pytest.raises(tir.TirError, match="`A`"):
        tir.build(parse(text.replace("j < 200", "j < 220")), "cuda-sim")(a, out)


def test_a_long_softmax_on_a_gpu():
    x = np.random.default_rng(0).standard_normal((140, 50_304), "float32").astype("float16")
    Runner("cuda").build(workloads.softmax(*x.shape), is_verified=False)(x, out := np.zeros_like(x))
    np.testing.assert_allclose(out, REFERENCES["softmax"](x.astype("float32")), rtol=2e-3, atol=1e-7)
