"""Every kind of tiling of the Hopper product, whether or not the model would choose it at sizes this small."""

import random

import numpy as np
import pytest

from tests.support import Runner, needs_gpu, parse
from tir.kernels.hopper_matmul import SIDE, Tiling
from tir.transforms.autoschedule.gpu import hopper_tilings, product_plans
from tir.transforms.autoschedule.gpu.hopper_tilings import Alignment, Shape, fastest


def accumulating_product(m, n, k, is_b_along_k):
    """A result that is stored twice, as overlapping tiles might, is then added twice."""
    text = f"""
    @T.prim_func
    def main(A: T.Buffer((m, k), "float16"), B: T.Buffer({"(n, k)" if is_b_along_k else "(k, n)"}, "float16"),
             Out: T.Buffer((m, n), "float32")):
        for i, j in T.grid(m, n):
            total = T.float32(0)
            for r in range(k):
                total += T.Cast("float32", A[i, r]) * T.Cast("float32", B[{"j, r" if is_b_along_k else "r, j"}])
            Out[i, j] += total
    """
    return parse(text, m=m, n=n, k=k)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(
    ("tiling", "splits", "sizes", "is_b_along_k"),
    [
        (Tiling(128, 80, (1, 2), 80, short_sides=(96, None)), 1, (81, 200, 200), True),
        (Tiling(64, 48, (2, 1), 32), 3, (150, 104, 584), True),
        (Tiling(64, 32, (4, 1), 16), 1, (270, 200, 72), True),
        (Tiling(64, 16, (1, 4), short_sides=(32, None)), 1, (21, 136, 1000), True),
        (Tiling(64, 48, (2, 2), 32), 2, (200, 200, 520), True),
        (Tiling(64, 96, (3, 2)), 1, (131, 408, 72), True),
        (Tiling(128, 128, (2, 2), 96), 1, (300, 264, 72), False),
        (Tiling(64, 144, (1, 1), 96), 1, (200, 600, 136), True),
        (Tiling(128, 256, (2, 1), 96), 1, (300, 552, 72), False),
        (Tiling(256, 96, (2, 1), 32), 1, (600, 200, 136), True),
        (Tiling(256, 160, (1, 2), short_sides=(208, None)), 2, (201, 408, 400), True),
        (Tiling(128, 176, (1, 2), 96, is_swapped=True), 1, (403, 264, 136), True),
        (Tiling(64, 48, (2, 1), 32, is_swapped=True), 3, (150, 104, 584), True),
        (Tiling(256, 96, (2, 1), 32, is_swapped=True), 1, (200, 600, 136), False),
        (Tiling(128, 64, (2, 1), is_swapped=True), 1, (192, 256, 72), True),
        (Tiling(128, 80, (1, 2), short_sides=(96, None), is_swapped=True), 1, (200, 83, 200), True),
        (Tiling(64, 48, (1, 1), 32, is_row_by_row=True), 2, (300, 136, 400), True),
        (Tiling(128, 144, (1, 1), 96, is_swapped=True, is_row_by_row=True), 1, (270, 520, 72), True),
    ],
    ids=str,
)
def test_each_result_is_stored_once(monkeypatch, target, tiling, splits, sizes, is_b_along_k):
    monkeypatch.setattr(product_plans, "fastest", lambda shape, multiprocessors: (tiling, splits))
    if target == "cuda" and not tiling.is_swapped:
        needs_gpu()  # Without one, the swapped tilings are enough to show that NVRTC takes the kernel.
    m, n, k = sizes
    if target == "cuda" and not tiling.short_sides[0]:
        m += 5000  # So that each block has several tiles, as it does on the simulator's few multiprocessors.
    rng = np.random.default_rng(0)
    a, b, out = (rng.integers(-3, 4, shape).astype("float16") for shape in ((m, k), (n, k), (m, n)))
    expected, out = out + a.astype("float64") @ b.astype("float64").T, out.astype("float32")
    func = accumulating_product(m, n, k, is_b_along_k)
    run = Runner(target).build(func)
    assert target == "cuda" or f"n{tiling.columns}k16" in run.device_source
    run(a, b if is_b_along_k else b.T.copy(), out)
    np.testing.assert_array_equal(out, expected)


def test_the_model_chooses_only_what_the_kernel_can_do():
    dice = random.Random(0)
    for _ in range(300):
        m, n, k, batch = (round(2 ** dice.uniform(0, most)) for most in (14, 14, 14, 4))
        are_along_k = dice.random() < 0.5, dice.random() < 0.5
        shape = Shape(m, n, k, batch, are_along_k, dice.choice(list(Alignment)))
        tiling, splits = fastest(shape, 132)
        m, n, _, _, are_along_k, _ = shape.swapped if tiling.is_swapped else shape
        assert splits == 1 or splits * SIDE <= k
        assert all(share % (8 if along else SIDE) == 0 for share, along in zip(tiling.shares, are_along_k, strict=True))
        assert all(size <= (bound or size) for size, bound in zip((m, n), tiling.short_sides, strict=True))


@pytest.mark.parametrize(
    ("tiling", "sizes", "is_row_by_row"),
    [
        (Tiling(64, 32, (1, 1)), (800, 280), True),
        (Tiling(64, 32, (1, 1)), (280, 800), False),
        (Tiling(64, 192, (1, 1)), (800, 1900), False),
    ],
    ids=str,
)
def test_tiles_go_in_the_order_in_which_neighbours_share_most(monkeypatch, tiling, sizes, is_row_by_row):
    monkeypatch.setattr(
        hopper_tilings, "tilings", lambda shape: [tiling] if (shape.m, shape.n) == sizes else [Tiling()]
    )
    chosen, _ = fastest(Shape(*sizes, 256, 1, (True, True), Alignment.AT_LINES), 132)
    assert chosen == tiling._replace(is_row_by_row=is_row_by_row)
