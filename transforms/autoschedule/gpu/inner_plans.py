"""Plans for rows of a known length that lie along memory."""

from tir.ir.target import gpu_of
from tir.transforms.autoschedule.gpu.machine import MAX_THREADS
from tir.ir import Expr, ops
from tir.transforms.autoschedule.code import power_of_two_above
from tir.transforms.autoschedule.gpu.resident_plans import (
    LEAST_THREADS, SHORT_ROW, plan_resident, plan_short_and_narrow,
)  # fmt: skip
from tir.transforms.autoschedule.gpu.row_plans import LENGTHS, STREAMING_THREADS, splits_for
from tir.transforms.autoschedule.gpu.row_shapes import Plan, Rows
from tir.transforms.autoschedule.workspace import Workspace

_LONGEST_AT_ONCE = 16384  # Of a plain reduction's rows, if it can read them in vectors.
_BYTES_IN_FLIGHT = 64  # For each thread of a plain reduction.
_SCALARS_IN_FLIGHT = 16  # Each takes a register, however narrow. Given more, NVRTC waits for each before the next.
MAX_TOTALS = 4  # In the largest block, whose threads have only 64 registers each.
# With more broadcast operands the caches limit the speed, and so a thread uses what it reads of them for several rows.
_MOST_BROADCAST_LOADS, _ROWS_THAT_SHARE = 4, 4
_LONG_ROW = 1 << 18  # Past this, an uneven spread of blocks over multiprocessors costs more than a second kernel.


def plan_inner(rows: Rows, work: Workspace, may_use_shared: bool) -> Plan:
    return _plan_with_later_passes(rows, work, may_use_shared) if rows.kept_bytes else _plan_one_pass(rows, work)


def elements_in_flight(rows: Rows) -> int:
    """Those that a thread takes of a row at once."""
    if rows.kept_bytes:
        return max(rows.lanes, 32 if rows.kept_bytes <= 4 else 16 if rows.kept_bytes <= 8 else 8)
    most = 32 if rows.lanes > 1 else power_of_two_above(_SCALARS_IN_FLIGHT // rows.loads + 1) // 2
    return max(rows.lanes, min(most, _fitting_elements(rows)))


def _fitting_elements(rows: Rows) -> int:
    return power_of_two_above(_BYTES_IN_FLIGHT // rows.read_bytes + 1) // 2


def are_few(rows: Rows, work: Workspace) -> Expr:
    """Whether long rows are too few for a block each."""
    count = gpu_of(work.target).multiprocessors
    if rows.kept_bytes:
        return rows.number < count
    # One block on each multiprocessor keeps the memory busy, or two if a thread has fewer bytes in flight.
    enough = count if elements_in_flight(rows) >= _fitting_elements(rows) else 2 * count
    return ops.logical_or(rows.number < enough, ops.logical_and(rows.number < 4 * count, rows.length > _LONG_ROW))


def shared_capacity(rows: Rows, work: Workspace) -> int:
    """The longest rows of which a multiprocessor's shared memory holds two."""
    return (gpu_of(work.target).max_shared_bytes // 2 - 4096) // rows.kept_bytes


def _plan_one_pass(rows: Rows, work: Workspace) -> Plan:
    lanes, count, elements = rows.lanes, gpu_of(work.target).multiprocessors, elements_in_flight(rows)
    is_large = ops.logical_and(rows.length > 8 * LEAST_THREADS, rows.number >= _ROWS_THAT_SHARE * count)
    if rows.broadcast_loads > _MOST_BROADCAST_LOADS and work.sizes.is_known_to_hold(is_large):
        return Plan(LEAST_THREADS, 1 if lanes > 1 else 4, row_items=_ROWS_THAT_SHARE, lanes=lanes, is_streamed=True)
    capacity = min(_LONGEST_AT_ONCE // (1 if lanes > 1 else 2), elements * MAX_THREADS)
    if (bound := _bound(rows, capacity, work)) is not None:
        return _plan_held_at_once(rows, bound, elements, work)
    plan = Plan(STREAMING_THREADS, elements // lanes, lanes=lanes, is_streamed=True)
    if (splits := splits_for(rows, plan, are_few(rows, work), work)) is not None:
        return plan._replace(splits=splits)
    # Long rows tend to be few, and the last blocks to finish keep the memory busy only if they are large.
    if rows.is_costly or not work.sizes.holds(rows.length > plan.span * 2):
        return plan
    if rows.totals > MAX_TOTALS or not work.sizes.holds(rows.length > plan.span * 4):
        return plan._replace(threads=2 * STREAMING_THREADS)
    return plan._replace(threads=MAX_THREADS)


def _plan_with_later_passes(rows: Rows, work: Workspace, may_use_shared: bool) -> Plan:
    sizes, lanes, elements = work.sizes, rows.lanes, elements_in_flight(rows)
    # The longest rows that one block's registers hold, and those of which a multiprocessor holds two.
    capacity, two_in_registers = elements * MAX_THREADS, elements * MAX_THREADS // 2
    two_in_shared = shared_capacity(rows, work) if may_use_shared else 0
    # A lone block leaves its multiprocessor idle while it waits for its row, so shared memory goes before that.
    if (bound := _bound(rows, two_in_registers if two_in_shared > two_in_registers else capacity, work)) is not None:
        return _plan_held_at_once(rows, bound, elements, work)
    plan = Plan(STREAMING_THREADS, elements // lanes, lanes=lanes, is_streamed=True)
    if (splits := splits_for(rows, plan, are_few(rows, work), work)) is not None:
        return plan._replace(splits=splits)
    plan = plan._replace(threads=2 * STREAMING_THREADS)
    if sizes.holds(rows.length <= two_in_shared):
        plan = plan._replace(items=min(plan.items, 16), keeps_in_shared=True)
        sizes.holds(rows.length % plan.span == 0)  # If so, the kernel needs no guards.
        return plan
    return plan_resident(rows, capacity, elements, work) if sizes.holds(rows.length <= capacity) else plan


def _bound(rows: Rows, capacity: int, work: Workspace) -> int | None:
    """What the length is rounded up to, or None if it is above `capacity`."""
    return work.sizes.round_up(rows.length, [*(each for each in LENGTHS if each < capacity), capacity], ())


def _plan_held_at_once(rows: Rows, bound: int, elements: int, work: Workspace) -> Plan:
    plan = plan_short_and_narrow if rows.is_narrow and bound <= SHORT_ROW else plan_resident
    return plan(rows, bound, elements, work)
