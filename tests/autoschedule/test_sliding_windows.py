"""Reductions over sliding windows, with tiles that are ragged, strided, reversed, ordered or shared."""

import numpy as np
import pytest

import tir
from tests.support import Runner, parse

LOOPS = """
    @T.prim_func
    def main(X: T.Buffer(({height!r}, 15, 4)), W: T.Buffer((4, 3, 3)), Y: T.Buffer(({rows!r}, 11, 4))):
        for y, x, c, r, s in T.grid(Y.shape[0], 11, 4, 3, 3):
            {body}
"""
BLOCK = """with T.block():
                vy, vx, vc, vr, vs = T.axis.remap("RRSSS", [y, x, c, r, s])
                with T.init():
                    W[vc, vr, vs] = 0
                W[vc, vr, vs] += T.float32(T.int32(X[vy + vr, vx + vs, vc]) * T.int32(Y[vy, vx, vc]))"""
BODIES = {
    "in_order": "Y[y, x, c] += X[y + r, x + s, c] - W[c, r, s]",
    "reversed_and_dilated": "Y[y, x, c] -= X[y + 2 - r, x + 2 * s, c] - W[c, r, s]",
    "maximum": "Y[y, x, c] = T.max(Y[y, x, c], X[2 * y + r, x + s, c])",
    "mask_that_does_not_slide": "Y[y, x, c] += T.Select(r < y, X[y + r, x + s, c], 0)",
    "gradient": BLOCK,
}


def assert_as_written(target, func, height, rows):
    shapes = (height, 15, 4), (4, 3, 3), (rows, 11, 4)
    got, want = ([np.random.default_rng(0).normal(0, 9, each).astype("float32") for each in shapes] for _ in range(2))
    Runner(target)(func, *got)
    tir.build(func.with_attr("tir.is_scheduled", True), "llvm")(*want)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize("name", BODIES)
def test_a_window_is_tiled_and_gives_the_bits_of_its_loops(target, name):
    func = parse(LOOPS.format(body=BODIES[name], height=23, rows=11))
    assert '"sliding_window"' in tir.auto_schedule(func, "cuda").script()
    assert_as_written(target, func, 23, 11)


def test_a_costly_term_is_not_unrolled():
    func = parse(LOOPS.format(body="Y[y, x, c] += T.exp(X[y + r, x + s, c] * W[c, r, s])", height=23, rows=11))
    assert '"sliding_window"' not in tir.auto_schedule(func, "cuda").script()


@pytest.mark.parametrize("rows", [1, 5])
def test_an_image_may_turn_out_smaller_than_a_tile(rows):
    func = parse(LOOPS.format(body=BODIES["in_order"], height=7, rows="rows"))
    assert_as_written("cuda-sim", func, 7, rows)
