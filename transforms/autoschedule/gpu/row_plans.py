"""Choosing how the threads of a block share out the rows of a reduction, and the elements of each row."""

from tir.ir import INT32, Expr, ops
from tir.runtime.limits import MAX_THREADS, WARP_SIZE, max_shared_bytes
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long, power_of_two_above
from tir.transforms.autoschedule.gpu.machine import multiprocessors
from tir.transforms.autoschedule.gpu.resident_plans import (
    LEAST_THREADS, is_short_and_narrow, plan_resident, plan_short_and_narrow, symbolic_bounds,
)  # fmt: skip
from tir.transforms.autoschedule.gpu.row_shapes import Plan, Rows
from tir.transforms.autoschedule.workspace import Workspace

_STREAMING_THREADS = 256
# Each is 4/3 or 3/2 of the one before, so a kernel that is made for one serves a fair range of sizes.
_LENGTHS = (1, *(base << shift for shift in range(16) for base in (2, 3)))


def plan_inner(rows: Rows, work: Workspace, may_use_shared: bool) -> Plan:
    """For rows that lie along memory."""
    sizes, lanes, is_known = work.sizes, rows.lanes, work.sizes.is_known(rows.length)
    if rows.kept_bytes:
        elements = max(lanes, 32 if rows.kept_bytes <= 4 else 16 if rows.kept_bytes <= 8 else 8)
        # With a register and a guard for each element, so many would spill.
        held = min(elements, 16) if rows.is_narrow and not is_known else elements
        capacity = held * MAX_THREADS
    else:
        held = elements = max(lanes, min(32 if lanes > 1 else 16, power_of_two_above(128 // rows.read_bytes + 1) // 2))
        capacity = elements * _STREAMING_THREADS
    fine, coarse = ([each for each in bounds if each < capacity] for bounds in (_LENGTHS, symbolic_bounds(rows)))
    bound = sizes.round_up(rows.length, [*fine, capacity], [*coarse, capacity])
    streamed = Plan(_STREAMING_THREADS, elements // lanes, lanes=lanes, is_streamed=True)
    if bound is None and (splits := _splits(rows, streamed, 1 if rows.kept_bytes else 4, work)) is not None:
        return streamed._replace(splits=splits)
    if rows.kept_bytes:
        streamed = streamed._replace(threads=2 * _STREAMING_THREADS)
    elif bound is None and _are_few_and_long(rows, streamed, work):
        streamed = streamed._replace(threads=MAX_THREADS)
    # A block that fills an SM's registers leaves it idle while it waits for its row. Shared memory has room for two.
    if rows.kept_bytes and may_use_shared and is_known and (bound is None or bound > capacity // 2):
        room = max_shared_bytes(work.target.options["arch"]) // 2 - 4096
        if sizes.holds(rows.length * rows.kept_bytes <= room):
            sizes.holds(rows.length % streamed.span == 0)  # If so, the kernel needs no guards.
            return streamed._replace(keeps_in_shared=True)
    if bound is None:
        return streamed
    if is_short_and_narrow(rows, bound, work):
        return plan_short_and_narrow(rows, bound, elements, work)
    return plan_resident(rows, bound, held, work)


def plan_outer(rows: Rows, work: Workspace) -> Plan:
    """For rows that lie across memory, as the columns of a matrix do."""
    sizes, lanes = work.sizes, rows.lanes
    row_items = 1 if lanes > 1 else 4
    items = max(1, min(8, 32 // (lanes * row_items), 256 // (rows.read_bytes * lanes * row_items)))
    if sizes.holds(rows.length <= 4 * items):
        is_streamed = not sizes.is_sure(rows.length <= items)
        return Plan(1, items, LEAST_THREADS, row_items, lanes, is_outer=True, is_streamed=is_streamed)
    narrow = [each for each in _LENGTHS if each <= WARP_SIZE * lanes]
    bound = sizes.round_up(rows.number, narrow, (_STREAMING_THREADS,))
    if bound is not None and lanes == 1:
        row_items, items = 1, items * 2
    if bound is not None and not sizes.is_known(rows.number):
        return _plan_across_all(rows, items, work)
    groups = WARP_SIZE if bound is None else -(-(ops.constant_value(rows.number) or bound) // lanes)
    plan = Plan(_STREAMING_THREADS // groups, items, groups, row_items, lanes, is_outer=True)
    if sizes.is_sure(rows.length <= plan.span):
        return plan
    return plan._replace(is_streamed=True, splits=_splits(rows, plan, 2, work))


def _plan_across_all(rows: Rows, items: int, work: Workspace) -> Plan:
    """A block spans all of a few rows, however many they turn out to be, so that its loads are side by side."""
    width = ops.cast(INT32, at_least_one(rows.number // rows.lanes))
    plan = Plan(_STREAMING_THREADS // width, items, width, 1, rows.lanes, is_outer=True, is_streamed=True)
    # No question may have a symbolic divisor, as the plan's span does. This one compares the same, but for rounding.
    if not work.sizes.holds(rows.length * rows.number > _STREAMING_THREADS * items * rows.lanes * 4):
        return plan
    return plan._replace(
        splits=ops.minimum(long(8 * multiprocessors(work.target)), ceil_div(rows.length, plan.span * 2))
    )


def plan_in_order(rows: Rows, is_outer: bool) -> Plan:
    """One thread goes through each row, with many loads in flight since the threads may be few."""
    lanes = 1 if is_outer else rows.lanes
    return Plan(1, 16 if lanes == 1 else 8, 2 * WARP_SIZE, lanes=lanes, is_outer=is_outer, is_streamed=True)


def _are_few_and_long(rows: Rows, plan: Plan, work: Workspace) -> bool:
    """Such rows may need a second wave of a few blocks, which keep the memory busy only if they are large."""
    question = ops.logical_and(rows.number < 8 * multiprocessors(work.target), rows.length > plan.span * 4)
    return not rows.is_costly and work.sizes.is_known_to_hold(question)


def _splits(rows: Rows, plan: Plan, least_waves: int, work: Workspace) -> Expr | None:
    """How many blocks should share each row, if there are too few rows to fill the GPU."""
    blocks, count = ceil_div(rows.number, plan.rows_per_block), multiprocessors(work.target)
    if not work.sizes.holds(ops.logical_and(blocks < least_waves * count, rows.length > plan.span * 4)):
        return None
    return ops.minimum(long(8 * count) // at_least_one(blocks), ceil_div(rows.length, plan.span * 2))
