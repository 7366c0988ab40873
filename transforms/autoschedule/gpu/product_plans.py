"""The tiles of Hopper's kernel for plain half operands, and its split-K factor."""

from collections.abc import Callable
from typing import NamedTuple

from tir.ir.target import gpu_of
from tir.transforms.autoschedule.gpu.machine import SECTOR_BYTES
from tir.ir import Expr, ops
from tir.kernels import hopper_matmul
from tir.kernels.hopper_matmul import Tiling
from tir.kernels.products import Problem
from tir.transforms.autoschedule.code import ceil_div
from tir.transforms.autoschedule.gpu.hopper_tilings import LATE_COLUMNS, Alignment, Shape, fastest
from tir.transforms.autoschedule.gpu.product_sizes import bounds_of
from tir.transforms.autoschedule.workspace import Workspace

_FOR_ANY_LARGE, _FOR_ANY_SMALL = Tiling(128, 256, (2, 1), LATE_COLUMNS), Tiling(64, 128, (1, 1))
_SECTOR = SECTOR_BYTES // 2  # In elements.
_LINE = 4 * _SECTOR


class ProductPlan(NamedTuple):
    launch: Callable[..., None]  # The kernel's macro.
    sides: tuple[int, int]  # Of a tile, or of a cluster's tiles together.
    splits: int


def plan_product(problem: Problem, run: int, work: Workspace) -> ProductPlan:
    """`run` is how many neighbouring results a thread had best store together."""
    tiling, splits = _hopper_tiling(problem, work)
    launch = hopper_matmul.hopper_matmul(tiling._replace(run=run if splits == 1 else 4))
    return ProductPlan(launch, tiling.span[::-1] if tiling.is_swapped else tiling.span, splits)


def _hopper_tiling(problem: Problem, work: Workspace) -> tuple[Tiling, int]:
    sizes, count, (a, b) = work.sizes, gpu_of(work.target).multiprocessors, problem[:2]
    bounds = _bounds(problem, work)
    if bounds is None:
        is_large = sizes.holds(ops.logical_and(_tiles(problem, 128, 256) >= count // 2, a.rows > 128))
        return _FOR_ANY_LARGE if is_large else _FOR_ANY_SMALL, 1
    return fastest(Shape(*bounds, (a.is_along_k, b.is_along_k), _alignment(problem, work)), count)


def _alignment(problem: Problem, work: Workspace) -> Alignment:
    def misses(unit: int) -> Expr:
        return ops.logical_not(ops.all_of(each.stride % unit == 0 for each in (problem.a, problem.b)))

    if work.sizes.is_known_to_hold(misses(_SECTOR)):
        return Alignment.WITHIN_SECTORS
    # This matters too little to be worth another build for an expected size.
    return Alignment.AT_SECTORS if work.sizes.is_sure(misses(_LINE)) else Alignment.AT_LINES


def _batch(problem: Problem) -> Expr:
    return ops.product(problem.batch, problem.k.dtype)


def _tiles(problem: Problem, rows: int, columns: int) -> Expr:
    return _batch(problem) * ceil_div(problem.a.rows, rows) * ceil_div(problem.b.rows, columns)


def _bounds(problem: Problem, work: Workspace) -> tuple[int, int, int, int] | None:
    return bounds_of((problem.a.rows, problem.b.rows, problem.k, _batch(problem)), work)
