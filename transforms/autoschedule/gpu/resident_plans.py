"""Plans in which each thread holds its part of a row in registers."""

from tir.ir.target import WARP_SIZE, gpu_of
from tir.transforms.autoschedule.gpu.machine import SECTOR_BYTES
from tir.ir import ops
from tir.transforms.autoschedule.code import long, power_of_two_above
from tir.transforms.autoschedule.gpu.row_shapes import Plan, Rows
from tir.transforms.autoschedule.workspace import Workspace

LEAST_THREADS = 128  # Of a block.
_WARP_ROW = 512  # Up to this length, one warp takes a row of narrow accesses.
SHORT_ROW = 1024  # Up to this one, such a row has a plan of its own.


def plan_short_and_narrow(rows: Rows, bound: int, most_elements: int, work: Workspace) -> Plan:
    """Narrow accesses fill sectors only if many neighbours make them together, so each thread takes few of them."""
    lanes = rows.lanes
    items = 8 if rows.is_costly or lanes == 1 else 4
    if bound <= _WARP_ROW:  # More items spare a team its barriers.
        items = max(items, min(bound // (WARP_SIZE * lanes), 16))
    plan = plan_resident(rows, bound, min(most_elements, items * lanes), work)
    # A second row keeps more bytes in flight, and shares the guards. These cases were measured to gain by it.
    gains = 128 < bound <= (_WARP_ROW if rows.kept_bytes else SHORT_ROW) and rows.kept_bytes <= 4
    if not gains or plan.row_items > 1 or _are_few(rows, plan, work):
        return plan
    # A team of several warps has barriers, at which it should not wait for other teams.
    return plan._replace(row_items=2, groups=plan.groups if work.sizes.is_sure(long(plan.threads) <= WARP_SIZE) else 1)


def plan_resident(rows: Rows, bound: int, elements: int, work: Workspace) -> Plan:
    """A row is no longer than `bound`, and a thread holds at most `elements`."""
    lanes, most_items, length = rows.lanes, max(1, elements // rows.lanes), ops.constant_value(rows.length)
    runs = max(1, -(-(bound if length is None else length) // lanes))
    threads = _team_size(rows, runs, most_items, work)
    items, groups = -(-runs // threads), max(1, LEAST_THREADS // threads)
    plan = Plan(threads, items, groups, min(4, most_items // items) if threads <= WARP_SIZE else 1, lanes)
    if _are_few(rows, plan, work):
        count = ops.constant_value(rows.number) or 1
        return plan._replace(row_items=1, groups=min(groups, count) if threads >= WARP_SIZE else groups)
    return plan


def _team_size(rows: Rows, runs: int, most_items: int, work: Workspace) -> int:
    needed = -(-runs // most_items)
    if needed > WARP_SIZE:
        return -(-needed // WARP_SIZE) * WARP_SIZE
    if rows.is_narrow and rows.totals == 1 and runs >= 4 * WARP_SIZE:
        return WARP_SIZE  # Its loads span fewer lines, but it costs each total another shuffle.
    is_short = rows.kept_bytes and rows.lanes > 4 and rows.is_costly and 2 < runs <= most_items
    if is_short and not work.sizes.is_sure(rows.length == 4 * rows.lanes):
        return 1  # Such a row would leave a thread of its team idle, where instructions are what is short.
    return power_of_two_above(max(needed, min(runs, _least_team(rows))))


def _least_team(rows: Rows) -> int:
    """Fewer threads need fewer shuffles, but their accesses should still fill sectors."""
    if not rows.kept_bytes:
        return WARP_SIZE  # What a plain reduction reads leaves the cache first, so it had best read whole lines.
    length = ops.constant_value(rows.length) or 0
    if rows.has_wide_elements and length * (rows.read_bytes // rows.loads) % SECTOR_BYTES:
        # Each access of a team then has part of a sector at either end, which a longer one outweighs.
        return WARP_SIZE if rows.is_narrow else WARP_SIZE // 2
    return 8


def _are_few(rows: Rows, plan: Plan, work: Workspace) -> bool:
    least = long(plan.rows_per_block) * (4 * gpu_of(work.target).multiprocessors)
    return ops.constant_value(rows.number) is not None and work.sizes.is_sure(rows.number < least)
