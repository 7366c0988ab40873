"""Plans for rows along memory whose length only the call knows.

Each plan costs a kernel, so there are few, and the launch fits the number of a row's threads to its length.
"""

from tir.ir import INT32, Expr, ops
from tir.ir.target import WARP_SIZE, gpu_of
from tir.transforms.autoschedule.code import at_least_one, ceil_div
from tir.transforms.autoschedule.gpu.inner_plans import MAX_TOTALS, are_few, elements_in_flight, shared_capacity
from tir.transforms.autoschedule.gpu.machine import MAX_THREADS
from tir.transforms.autoschedule.gpu.row_plans import STREAMING_THREADS, splits_for
from tir.transforms.autoschedule.gpu.row_shapes import Plan, Rows
from tir.transforms.autoschedule.workspace import Workspace

# Each of a thread's accesses has a guard, and so it should not have many.
_MAX_VECTORS, _MAX_SCALARS = 4, 16
_MIN_TEAM = 8  # With fewer threads side by side, an access would use too little of each line.


def plan_symbolic(rows: Rows, work: Workspace, may_use_shared: bool) -> Plan:
    sizes, lanes, length = work.sizes, rows.lanes, rows.length
    items = min(elements_in_flight(rows) // lanes, _MAX_SCALARS // lanes if rows.is_narrow else _MAX_VECTORS) or 1
    per_warp = WARP_SIZE * items * lanes
    if sizes.holds(length <= per_warp):
        needed = ops.maximum(ops.minimum(ceil_div(length, lanes), _MIN_TEAM), ceil_div(length, items * lanes))
        shift = _ceil_log2(needed)
        return Plan(1 << shift, items, STREAMING_THREADS >> shift, lanes=lanes, is_within_warp=True)
    if sizes.holds(length <= min(per_warp * MAX_THREADS // WARP_SIZE, 16 * MAX_THREADS)):
        return Plan(ceil_div(length, per_warp) * WARP_SIZE, items, lanes=lanes)
    plan = Plan(STREAMING_THREADS, items, lanes=lanes, is_streamed=True)
    if rows.is_narrow:  # One plan serves any number of these rows: a single split is none.
        wanted = ceil_div(ops.as_expr(8 * gpu_of(work.target).multiprocessors), at_least_one(rows.number))
        return plan._replace(splits=at_least_one(ops.minimum(wanted, length // (plan.span * 2))))
    if (splits := splits_for(rows, plan, are_few(rows, work), work)) is not None:
        return plan._replace(splits=splits)
    if rows.kept_bytes:
        fits = may_use_shared and sizes.holds(length <= shared_capacity(rows, work))
        return plan._replace(threads=2 * STREAMING_THREADS, keeps_in_shared=fits)
    # Long rows tend to be few, and the last blocks to finish keep the memory busy only if they are large.
    return plan if rows.is_costly else plan._replace(threads=MAX_THREADS // (1 + (rows.totals > MAX_TOTALS)))


def _ceil_log2(count: Expr) -> Expr:
    """Of at most a warp's threads."""
    bits = INT32.bits - ops.elementwise("clz", ops.cast(INT32, at_least_one(count) - 1))
    return ops.minimum(ops.maximum(bits, 0), WARP_SIZE.bit_length() - 1)
