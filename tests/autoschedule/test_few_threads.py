"""Blocks that were given no threads get them, and a build warns of a large nest that stays nearly serial."""

import warnings

import numpy as np
import pytest

import tir
from tests.support import parse

GEMV = """
    @T.prim_func
    def main(X: T.Buffer(64), W: T.Buffer((2, 24, 64)), Y: T.Buffer((2, 24)), Where: T.Buffer(2, "int32")):
        for expert in T.thread_binding(2, thread="blockIdx.y"):
            for a, b in T.grid(24, 64):
                with T.block("gemv"):
                    e, n, k = T.axis.remap("SSR", [expert, a, b])
                    with T.init():
                        Y[{0}, n] = 0
                    Y[{0}, n] += X[k] * W[e, n, k]
"""


@pytest.mark.parametrize(("row", "rules"), [("e", {"gemv"}), ("Where[e]", set())])
def test_a_block_binding_is_scheduled_unless_its_independence_is_the_author_s_word(row, rules):
    rng, module = np.random.default_rng(0), tir.build(parse(GEMV.format(row)), "cuda-sim")
    x, w = (rng.integers(-3, 3, shape).astype("float32") for shape in (64, (2, 24, 64)))
    module(x, w, y := np.empty((2, 24), "float32"), np.arange(2, dtype="int32"))
    np.testing.assert_array_equal(y, w @ x)
    assert set(module.rules.values()) == rules


def test_a_binding_is_kept_on_request():
    func = parse(GEMV.format("e")).with_attr("tir.is_scheduled", True)
    assert tir.auto_schedule(func, "cuda") is func


def rows(count, update):
    return parse(f"""
        @T.prim_func
        def main(A: T.Buffer(({count}, 50000)), S: T.Buffer({count})):
            for i, j in T.grid({count}, 50000):
                {update}
    """)


@pytest.mark.parametrize(
    ("update", "cause"),
    [("S[i] += A[i, j]", "keeps its order"), ("S[i] = S[i] * 0.5 + A[i, j]", "dependence on `S[i]`")],
)
def test_a_nearly_serial_nest_warns_with_its_line_even_from_the_cache(update, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        with pytest.warns(tir.PerformanceWarning, match="only 4 GPU threads") as caught:
            tir.build(rows(4, update), "cuda-sim")
        (warning,) = caught
        assert cause in str(warning.message) and f"| {update}" in str(warning.message)
        assert warning.filename == __file__
        assert any(tmp_path.iterdir())
    with warnings.catch_warnings(action="error"):
        tir.build(rows(4096, update), "cuda-sim")
