"""The tile of a product on the ordinary arithmetic units, and the number of parts that k is cut into."""

import math

from tir.ir import ops
from tir.transforms.autoschedule.code import ceil_div
from tir.transforms.autoschedule.contraction import Contraction
from tir.transforms.autoschedule.gpu.machine import multiprocessors
from tir.transforms.autoschedule.gpu.product_sizes import bounds_of
from tir.transforms.autoschedule.workspace import Workspace

_MANY_WAVES = 8  # Past these, an uneven last one matters little.
_LEAST_TO_SPLIT, _LEAST_PART = 256, 64  # Of k.

# Times on an H100, in units of what the largest tile takes for one step along k. The tables go by the side of a tile.
_FOR_A_STEP = {128: 1, 64: 0.35, 32: 0.17}
_WHEN_ALONE = {128: 1.07, 64: 1.6, 32: 1.6}  # A factor, since a multiprocessor then idles while its block waits.
_FOR_A_RESULT = 0.0025
_TO_COMBINE = 25


def plan_matmul(contraction: Contraction, work: Workspace) -> tuple[int, int]:
    """The side of a block's square of results, and the number of parts."""
    reduction, count = contraction.product.reduction, multiprocessors(work.target)
    axes = contraction.rows, contraction.columns, contraction.depth, contraction.batch
    m, n, _, batch = sizes = [work.count(each) for each in axes]
    sides = (64, 32) if reduction.results[0].dtype.bytes > 4 else (128, 64, 32)
    largest, is_known = sides[0], all(map(work.sizes.is_known, sizes))
    blocks, enough = batch * ceil_div(m, largest) * ceil_div(n, largest), count * (_MANY_WAVES if is_known else 1)
    if (is_known or largest > 64) and work.sizes.holds(
        ops.all_of([blocks >= enough, m > largest // 2, n > largest // 2])
    ):
        return largest, 1
    bounds = bounds_of(sizes, work)
    return (64, 1) if bounds is None else _fastest(bounds, sides, not reduction.is_ordered, count)


def _fastest(bounds: tuple[int, int, int, int], sides: tuple[int, ...], may_split: bool, count: int) -> tuple[int, int]:
    m, n, k, batch = bounds
    tiles = {side: batch * math.ceil(m / side) * math.ceil(n / side) for side in sides}
    most = k // _LEAST_PART if may_split and k > _LEAST_TO_SPLIT else 1

    def time(choice: tuple[int, int]) -> float:
        side, splits = choice
        waves = max(math.ceil(tiles[side] * splits / count), _WHEN_ALONE[side])
        return waves * (k / splits * _FOR_A_STEP[side] + side * side * _FOR_A_RESULT) + _TO_COMBINE * (splits > 1)

    choices = (
        (side, max(1, min(waves * count // tiles[side], most))) for side in sides for waves in range(_MANY_WAVES + 1)
    )
    return min(choices, key=time)
