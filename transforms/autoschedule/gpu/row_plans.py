"""How the threads of a block share out the rows of a reduction, and the elements of each row."""

from typing import NamedTuple

from tir.ir import INT32, Expr, ops
from tir.runtime.limits import MAX_THREADS, WARP_SIZE, max_shared_bytes
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long, power_of_two_above
from tir.transforms.autoschedule.gpu.machine import multiprocessors
from tir.transforms.autoschedule.workspace import Workspace
from tir.transforms.lower_device_vectors import VECTOR_BYTES

_LEAST_THREADS = 128
_STREAMING_THREADS = 256
W1024 = True
_WARP_ROW = 512  # Up to this length, a row is never shared between warps.
# Up to these lengths, a thread with narrow accesses takes fewer elements: if the length is known, and if not.
_SHORT_ROW, _SHORT_SYMBOLIC_ROW = 1024, 4096
# Each is 4/3 or 3/2 of the one before, so a kernel that is made for one serves a fair range of sizes.
_LENGTHS = (1, *(base << shift for shift in range(16) for base in (2, 3)))


class Rows(NamedTuple):
    """What a plan depends on."""

    number: Expr
    length: Expr
    lanes: int
    read_bytes: int  # For each element.
    kept_bytes: int  # Those of them that a later pass over the row needs again.
    is_costly: bool  # Each element goes through a function such as exp.
    could_be_staged: bool = False  # It was only the sizes or the addresses that kept them out of shared memory.

    @property
    def is_narrow(self) -> bool:
        return self.lanes * self.read_bytes < VECTOR_BYTES


class Plan(NamedTuple):
    """`threads` share a row, and each takes `items` runs of it at a time. A block has `groups` such teams."""

    threads: Expr | int
    items: int
    groups: Expr | int = 1
    row_items: int = 1  # The rows, or runs of neighbouring rows, that one team works on at once.
    lanes: int = 1
    is_outer: bool = False  # Neighbours in memory are in different rows, and so are the lanes of a run.
    is_streamed: bool = False  # The row may be longer than the team holds at once.
    keeps_in_shared: bool = False
    is_staged: bool = False  # The block copies all of its rows through shared memory.
    splits: Expr | None = None  # The number of blocks that share a row.

    @property
    def rows_per_block(self) -> Expr | int:
        return self.groups * self.row_items * (self.lanes if self.is_outer else 1)

    @property
    def stores_last(self) -> bool:
        """Where a thread has a whole row, each store fills part of a sector, and the rest must follow at once."""
        has_whole_row = isinstance(self.threads, int) and self.threads == 1
        return has_whole_row and not (self.is_streamed or self.is_outer or self.is_staged)

    @property
    def span(self) -> Expr:
        """The elements of a row that a team holds at once."""
        return long(self.threads) * (self.items * (1 if self.is_outer else self.lanes))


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
    fine, coarse = ([each for each in bounds if each < capacity] for bounds in (_LENGTHS, _symbolic_bounds(rows)))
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
    if rows.is_narrow and bound <= (_SHORT_ROW if is_known else _SHORT_SYMBOLIC_ROW):
        return _plan_short_and_narrow(rows, bound, elements, work)
    return plan_resident(rows, bound, held, work)


def _symbolic_bounds(rows: Rows) -> tuple[int, ...]:
    """Each bound on a length that is not known costs a kernel."""
    if not rows.is_narrow:
        # A plain reduction is so quick that blocks of one warp could not be started fast enough.
        return 8, 16, 32, 64, 128, 256, _WARP_ROW, *[_SHORT_ROW] * (not rows.kept_bytes)
    # If short rows can be staged, only misaligned ones are left.
    return (
        32,
        *[128] * (not rows.could_be_staged),
        256,
        _WARP_ROW,
        *[_SHORT_ROW] * (rows.kept_bytes > 0 and W1024),
        _SHORT_SYMBOLIC_ROW,
    )


def _plan_short_and_narrow(rows: Rows, bound: int, elements: int, work: Workspace) -> Plan:
    """Narrow accesses fill sectors only if many neighbours make them together, so each thread takes few of them."""
    is_known = work.sizes.is_known(rows.length)
    few = rows.lanes * (8 if rows.is_costly or rows.lanes == 1 or not is_known else 4)
    plan = plan_resident(
        rows,
        bound,
        min(elements, max(few, bound // WARP_SIZE) if bound <= (_WARP_ROW if is_known else _SHORT_ROW) else few),
        work,
    )
    # A second row keeps more bytes in flight, and shares the guards. These cases were measured to gain by it.
    gains = rows.lanes == 1 or rows.is_costly or is_known
    fits = rows.kept_bytes <= 4 and bound > 128 and (bound <= _WARP_ROW or not rows.kept_bytes)
    return (
        plan._replace(row_items=2)
        if gains and fits and plan.row_items == 1 and not _are_few(rows, plan, work)
        else plan
    )


def plan_resident(rows: Rows, bound: int, elements: int, work: Workspace) -> Plan:
    """Each thread holds its part of a row, of at most `elements`, in registers."""
    lanes, most_items, length = rows.lanes, max(1, elements // rows.lanes), ops.constant_value(rows.length)
    if not work.sizes.is_known(rows.length) and bound > WARP_SIZE * elements:
        warps = at_least_one(ceil_div(rows.length, WARP_SIZE * most_items * lanes))
        return Plan(warps * WARP_SIZE, most_items, lanes=lanes)
    runs = max(1, -(-(bound if length is None else length) // lanes))
    threads = -(-runs // most_items)
    if threads > WARP_SIZE:
        threads = -(-threads // WARP_SIZE) * WARP_SIZE
    elif not work.sizes.is_known(rows.length) and lanes > 4 and rows.is_costly and runs == 4:
        threads = max(threads, 2)  # The row may have three runs or four. This was measured to suit both.
    elif (
        rows.kept_bytes
        and rows.is_costly
        and lanes > 4
        and 2 < runs <= most_items
        and not work.sizes.is_sure(rows.length == 4 * lanes)
    ):
        # Such a row would leave a thread of its team idle, where instructions are what is short.
        threads = 1
    else:
        # Fewer threads need fewer shuffles, but they should still read whole sectors.
        threads = power_of_two_above(max(threads, min(runs, 8)))
    items = -(-runs // threads)
    row_items = min(4, most_items // items) if threads <= WARP_SIZE else 1
    groups = max(1, _LEAST_THREADS // threads)
    plan = Plan(threads, items, groups, row_items, lanes)
    if _are_few(rows, plan, work):
        count = ops.constant_value(rows.number) or 1
        return plan._replace(row_items=1, groups=min(groups, count) if threads >= WARP_SIZE else groups)
    return plan


def plan_outer(rows: Rows, work: Workspace) -> Plan:
    """For rows that lie across memory, as the columns of a matrix do."""
    sizes, lanes = work.sizes, rows.lanes
    row_items = 1 if lanes > 1 else 4
    items = max(1, min(8, 32 // (lanes * row_items), 256 // (rows.read_bytes * lanes * row_items)))
    if sizes.holds(rows.length <= 4 * items):
        is_streamed = not sizes.is_sure(rows.length <= items)
        return Plan(1, items, _LEAST_THREADS, row_items, lanes, is_outer=True, is_streamed=is_streamed)
    narrow = [each for each in _LENGTHS if each <= WARP_SIZE * lanes]
    bound = sizes.round_up(rows.number, narrow, (_STREAMING_THREADS,))
    if bound is not None and lanes == 1:
        row_items, items = 1, items * 2
    if bound is None or sizes.is_known(rows.number):
        groups = WARP_SIZE if bound is None else -(-(ops.constant_value(rows.number) or bound) // lanes)
        plan = Plan(_STREAMING_THREADS // groups, items, groups, row_items, lanes, is_outer=True)
    else:
        # A block spans all the rows, however many they turn out to be, so that its loads are side by side.
        width = ops.cast(INT32, at_least_one(rows.number // lanes))
        plan = Plan(_STREAMING_THREADS // width, items, width, row_items, lanes, is_outer=True)
    if sizes.is_sure(rows.length <= plan.span):
        return plan
    return plan._replace(is_streamed=True, splits=_splits(rows, plan, 2, work))


def plan_in_order(rows: Rows, is_outer: bool) -> Plan:
    """One thread goes through each row, with many loads in flight since the threads may be few."""
    lanes = 1 if is_outer else rows.lanes
    return Plan(1, 16 if lanes == 1 else 8, 2 * WARP_SIZE, lanes=lanes, is_outer=is_outer, is_streamed=True)


def _are_few(rows: Rows, plan: Plan, work: Workspace) -> bool:
    least = long(plan.rows_per_block) * (4 * multiprocessors(work.target))
    return ops.constant_value(rows.number) is not None and work.sizes.is_sure(rows.number < least)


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
