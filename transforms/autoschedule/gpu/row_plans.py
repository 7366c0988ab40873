"""Choosing how the threads of a block share out the rows of a reduction, and the elements of each row."""

from tir.ir import INT32, Expr, ops
from tir.runtime.limits import MAX_THREADS, WARP_SIZE, max_shared_bytes
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long, power_of_two_above
from tir.transforms.autoschedule.gpu.machine import REGISTER_BYTES, multiprocessors
from tir.transforms.autoschedule.gpu.resident_plans import (
    LEAST_THREADS, is_short_and_narrow, plan_resident, plan_short_and_narrow, symbolic_bounds,
)  # fmt: skip
from tir.transforms.autoschedule.gpu.row_shapes import Plan, Rows
from tir.transforms.autoschedule.workspace import Workspace

_STREAMING_THREADS = 256
_BYTES_IN_FLIGHT = 64  # For each thread of a plain reduction.
_LONGEST_AT_ONCE = 16384  # Of a plain reduction's rows, if it can read them in vectors.
_LONG_ROW = 1 << 18  # Past this, an uneven spread of blocks over multiprocessors costs more than a second kernel.
# Each is 4/3 or 3/2 of the one before, so a kernel that is made for one serves a fair range of sizes.
_LENGTHS = (1, *(base << shift for shift in range(16) for base in (2, 3)))


def plan_inner(rows: Rows, work: Workspace, may_use_shared: bool) -> Plan:
    """For rows that lie along memory."""
    return _plan_with_later_passes(rows, work, may_use_shared) if rows.kept_bytes else _plan_one_pass(rows, work)


def _plan_one_pass(rows: Rows, work: Workspace) -> Plan:
    lanes, count = rows.lanes, multiprocessors(work.target)
    fitting = power_of_two_above(_BYTES_IN_FLIGHT // rows.read_bytes + 1) // 2
    elements = max(lanes, min(32 if lanes > 1 else 16, fitting))
    capacity = min(_LONGEST_AT_ONCE // (1 if lanes > 1 else 2), elements * MAX_THREADS)
    if (bound := _bound(rows, capacity, work)) is not None:
        return _plan_held_at_once(rows, bound, elements, elements, work)
    plan = Plan(_STREAMING_THREADS, elements // lanes, lanes=lanes, is_streamed=True)
    # One block on each multiprocessor keeps the memory busy, or two if a thread has fewer bytes in flight.
    enough = count if elements >= fitting else 2 * count
    are_few = ops.logical_or(rows.number < enough, ops.logical_and(rows.number < 4 * count, rows.length > _LONG_ROW))
    if (splits := _splits(rows, plan, are_few, work)) is not None:
        return plan._replace(splits=splits)
    # Long rows tend to be few, and a few blocks keep the memory busy only if they are large.
    return plan if rows.is_costly else plan._replace(threads=2 * _STREAMING_THREADS)


def _plan_with_later_passes(rows: Rows, work: Workspace, may_use_shared: bool) -> Plan:
    sizes, lanes, is_known = work.sizes, rows.lanes, work.sizes.is_known(rows.length)
    elements = max(lanes, 32 if rows.kept_bytes <= 4 else 16 if rows.kept_bytes <= 8 else 8)
    # A symbolic length puts a guard on each run, of which a thread should not have many.
    held = elements if is_known else min(elements, 16 if rows.is_narrow else max(16, 4 * lanes))
    # The longest rows that one block's registers hold, and those of which a multiprocessor holds two.
    capacity, two_in_registers = held * MAX_THREADS, elements * MAX_THREADS // 2
    shared_bytes = max_shared_bytes(work.target.options["arch"]) // 2 - 4096 if may_use_shared else 0
    two_in_shared = shared_bytes // rows.kept_bytes
    # A lone block leaves its multiprocessor idle while it waits for its row, so shared memory goes before that.
    if (bound := _bound(rows, two_in_registers if two_in_shared > two_in_registers else capacity, work)) is not None:
        return _plan_held_at_once(rows, bound, elements, held, work)
    plan = Plan(_STREAMING_THREADS, elements // lanes, lanes=lanes, is_streamed=True)
    if (splits := _splits(rows, plan, rows.number < multiprocessors(work.target), work)) is not None:
        return plan._replace(splits=splits)
    plan = plan._replace(threads=2 * _STREAMING_THREADS)
    if sizes.holds(rows.length <= two_in_shared):
        plan = plan._replace(items=min(plan.items, 16), keeps_in_shared=True)
        sizes.is_known_to_hold(rows.length % plan.span == 0)  # If so, the kernel needs no guards.
        return plan
    return plan_resident(rows, capacity, held, work) if sizes.holds(rows.length <= capacity) else plan


def _bound(rows: Rows, capacity: int, work: Workspace) -> int | None:
    """What the length is rounded up to, or None if it is above `capacity`."""
    fine, coarse = ([each for each in bounds if each < capacity] for bounds in (_LENGTHS, symbolic_bounds(rows)))
    return work.sizes.round_up(rows.length, [*fine, capacity], [*coarse, capacity])


def _plan_held_at_once(rows: Rows, bound: int, elements: int, held: int, work: Workspace) -> Plan:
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
    elif bound is None and lanes > 1 and lanes * rows.read_bytes <= REGISTER_BYTES:
        row_items, items = 4, max(1, items // 2)  # Otherwise a warp would read too little of each line of a matrix.
    if bound is not None and not sizes.is_known(rows.number):
        return _plan_across_all(rows, items, work)
    groups = WARP_SIZE if bound is None else -(-(ops.constant_value(rows.number) or bound) // lanes)
    plan = Plan(_STREAMING_THREADS // groups, items, groups, row_items, lanes, is_outer=True)
    if sizes.is_sure(rows.length <= plan.span):
        return plan
    are_few = ceil_div(rows.number, plan.rows_per_block) < 2 * multiprocessors(work.target)
    # With a symbolic stride, NVRTC works out each guarded address anew, which is too much for loads so small.
    has_dear_guards = row_items > 1 and rows.read_bytes < REGISTER_BYTES and not sizes.is_known(rows.number)
    return plan._replace(is_streamed=True, splits=_splits(rows, plan, are_few, work), has_dear_guards=has_dear_guards)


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


def _splits(rows: Rows, plan: Plan, are_few: Expr, work: Workspace) -> Expr | None:
    """How many blocks should share each row, if the rows are too few to fill the GPU, and long."""
    blocks, count = ceil_div(rows.number, plan.rows_per_block), multiprocessors(work.target)
    if not work.sizes.holds(ops.logical_and(are_few, rows.length > plan.span * 4)):
        return None
    return ops.minimum(long(8 * count) // at_least_one(blocks), ceil_div(rows.length, plan.span * 2))
