"""Which tiling of the Hopper kernel is likely to be the fastest, by a model fitted to an H200 and an H100."""

import enum
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tir.kernels.hopper_matmul import SIDE, Tiling

LATE_COLUMNS = 96  # What the registers have room for beside the widest tile.
_MOST_SUMS = 256 * 192  # In the registers of a block.
_MOST_SUMS_WITH_LATE = 128 * (256 + LATE_COLUMNS)
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (4, 1), (1, 4), (2, 2), (3, 2))
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
# Larger clusters leave up to so many multiprocessors unused, and are chosen only if one wave still takes all tiles.
_LEFT_OVER = {4: 12, 6: 30}
_MANY_WAVES = 8
_LEAST_STEPS = 3  # In each part of a split k.
_NEIGHBOURS = 16  # Without clusters, about so many consecutive blocks run in one group of multiprocessors.
_MERGED = 0.3  # The share of neighbours' repeated requests that costs nothing.
_FOR_A_PAIR_ACROSS = 1.02  # A factor, since such clusters ask L2 for more than their shares suggest.

# Cycles, of which only the differences between choices matter.
_TO_START_A_CLUSTER = 250
_LEAST_FOR_A_STEP = 240
_TO_RECEIVE_A_ROW = 1.9
_TO_ASK_FOR_A_ROW = 0.9, 0.9, 2.9  # For each `Alignment`.
_OF_L2_FOR_A_ROW = 0.0065, 0.0137, 0.027
_FOR_A_TILE = 700
_FOR_A_RESULT = 0.1, 0.18  # With up to 128 rows, and with 256, which leave little room for late columns.
_TO_COMBINE = 5600
_TO_SWAP_PARTS = 1000  # What the transpose adds where k is split.
# Bytes in a cycle.
_FROM_MEMORY = 1700
_OF_PARTIAL_SUMS = 4000


class Alignment(enum.IntEnum):
    """Where the rows of the operands start."""

    AT_LINES = 0  # Of the cache.
    AT_SECTORS = 1
    WITHIN_SECTORS = 2


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    are_along_k: tuple[bool, bool]
    alignment: Alignment

    @property
    def swapped(self) -> "Shape":
        return self._replace(m=self.n, n=self.m, are_along_k=(self.are_along_k[1], self.are_along_k[0]))


def fastest(shape: Shape, multiprocessors: int) -> tuple[Tiling, int]:
    """A tiling, and the number of parts that k is cut into."""
    plain, swapped = (_fastest_as_it_lies(each, multiprocessors) for each in (shape, shape.swapped))
    extra = _TO_SWAP_PARTS if swapped[1] > 1 else 0
    if cycles(shape.swapped, *swapped, multiprocessors) + extra < cycles(shape, *plain, multiprocessors):
        return swapped[0]._replace(is_swapped=True), swapped[1]
    return plain


def _fastest_as_it_lies(shape: Shape, multiprocessors: int) -> tuple[Tiling, int]:
    splits = [each for each in _SPLITS if each == 1 or each * _LEAST_STEPS * SIDE <= shape.k]
    choices = (
        (tiling, parts)
        for tiling, parts in itertools.product(tilings(shape), splits)
        if (size := math.prod(tiling.cluster)) <= 2
        or _blocks(shape, tiling, parts) <= multiprocessors - _LEFT_OVER[size]
    )
    tiling, parts = min(choices, key=lambda choice: cycles(shape, choice[0], choice[1], multiprocessors))
    has_later_tiles = _blocks(shape, tiling, parts) > multiprocessors
    late_columns = _late_columns(tiling) * has_later_tiles
    return tiling._replace(late_columns=late_columns, is_row_by_row=_goes_row_by_row(shape, tiling)), parts


def _goes_row_by_row(shape: Shape, tiling: Tiling) -> bool:
    """Whether neighbouring blocks have more in common if the tiles are taken row by row."""
    if tiling.cluster != (1, 1) or not 1 < _grid(shape, tiling)[1] <= _NEIGHBOURS:
        return False
    return _distinct_rows(shape, tiling, is_row_by_row=True) < _distinct_rows(shape, tiling, is_row_by_row=False)


def _distinct_rows(shape: Shape, tiling: Tiling, is_row_by_row: bool) -> float:
    """A block's share of the operands' rows that its neighbours read, if each row counts once."""
    grid, side = _grid(shape, tiling), int(is_row_by_row)
    # Along a line of the grid, each block has one tile of its own, and one in common with the others.
    line, own, common = grid[side], tiling.shares[side], tiling.shares[1 - side]
    lines = 1 + (_NEIGHBOURS - 1) / line
    # Neighbours beyond a small grid have another matrix or another part of k, and share nothing.
    least = own / grid[1 - side] + common / line
    return max((min(line, _NEIGHBOURS) * own + lines * common) / _NEIGHBOURS, least)


def _rows_from_l2(shape: Shape, tiling: Tiling) -> float:
    """For one step of one block. Some requests of neighbours for the same data reach L2 as one."""
    asked = sum(tiling.shares)
    if tiling.cluster != (1, 1):
        return asked
    return asked - _MERGED * (asked - _distinct_rows(shape, tiling, _goes_row_by_row(shape, tiling)))


def _late_columns(tiling: Tiling) -> int:
    return max(0, min(tiling.columns, LATE_COLUMNS, _MOST_SUMS_WITH_LATE // tiling.rows - tiling.columns))


def tilings(shape: Shape) -> Iterator[Tiling]:
    for rows, columns, (tall, wide) in itertools.product((64, 128, 256), range(16, 257, 16), _CLUSTERS):
        is_half_idle = shape.m <= rows * (tall // 2) or shape.n <= columns * (wide // 2)
        if is_half_idle or rows * columns > _MOST_SUMS:
            continue
        needed = _rounded_up(shape.m, max(16, 8 * wide)), _rounded_up(shape.n, max(16, 8 * tall))
        a_rows, b_rows = (
            count if is_along_k and count < side else None
            for count, side, is_along_k in zip(needed, (rows, columns), shape.are_along_k, strict=True)
        )
        tiling = Tiling(rows, columns, (tall, wide), short_sides=(a_rows, b_rows))
        units = (8 if is_along_k else SIDE for is_along_k in shape.are_along_k)
        if all(share % unit == 0 for share, unit in zip(tiling.shares, units, strict=True)):
            yield tiling


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _grid(shape: Shape, tiling: Tiling) -> tuple[int, int]:
    """The clusters' pieces of one matrix, down and across."""
    height, width = tiling.span
    return math.ceil(shape.m / height), math.ceil(shape.n / width)


def _blocks(shape: Shape, tiling: Tiling, splits: int) -> int:
    return shape.batch * splits * math.prod(_grid(shape, tiling)) * math.prod(tiling.cluster)


def cycles(shape: Shape, tiling: Tiling, splits: int, multiprocessors: int) -> float:
    blocks, steps = _blocks(shape, tiling, splits), math.ceil(shape.k / SIDE / splits)
    # A long product is limited by power, of which idle multiprocessors leave more to the others.
    waves = blocks / multiprocessors if blocks > _MANY_WAVES * multiprocessors else math.ceil(blocks / multiprocessors)
    asked = sum(tiling.shares)
    rows, columns = tiling.short_sides[0] or tiling.rows, tiling.short_sides[1] or tiling.columns
    is_cluster = tiling.cluster != (1, 1)
    limits = (
        _LEAST_FOR_A_STEP,
        tiling.rows * tiling.columns / 32,  # The tensor cores.
        tiling.rows // SIDE * (SIDE + tiling.columns),  # Each warpgroup reads all of the right tile from shared memory.
        (rows + columns) * _TO_RECEIVE_A_ROW,
        asked * _TO_ASK_FOR_A_ROW[shape.alignment],
        _rows_from_l2(shape, tiling) * blocks / waves * _OF_L2_FOR_A_ROW[shape.alignment],
        shape.batch * (shape.m + shape.n) * shape.k * 2 / _FROM_MEMORY / (waves * steps),
    )
    step = math.pow(sum(limit**4 for limit in limits), 0.25)  # Limits that come close to the greatest add to it.
    combining = _TO_COMBINE + shape.batch * shape.m * shape.n * splits * 8 / _OF_PARTIAL_SUMS if splits > 1 else 0
    working = waves * (steps * step + _FOR_A_TILE + rows * columns * _FOR_A_RESULT[tiling.rows > 128])
    total = _TO_START_A_CLUSTER * is_cluster + working + combining
    return total * _FOR_A_PAIR_ACROSS if tiling.cluster == (1, 2) else total
