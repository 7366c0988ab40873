"""Where a thread that fails a check can stop, and how."""

from tir.analysis.symbols import free_vars
from tir.ir import (
    INT32, INT64, Assert, BufferStore, Call, DType, Expr, For, FunctionCall, PrimFunc, Return, While, ops, ptx, walk,
)  # fmt: skip
from tir.ir.checks import CHECK_INDEX, has_checks, is_check
from tir.ir.intrinsics import ORDERED_ACCESSES, WARP_EXCHANGES
from tir.ir.node import HAS_EFFECT

_NEED_ALL_THREADS = (ptx.MBARRIER_WAIT, ptx.NAMED_BARRIER, ptx.WGMMA, ptx.SETMAXNREG, ptx.SYNC_GRID)
_MAX_DEFERRED_ITERATIONS = 1 << 16


def may_deadlock(func: PrimFunc) -> bool:
    """Whether a thread that exits early could leave others waiting. `__syncthreads` and shuffles tolerate one."""
    polling = [call for loop in walk(func, While) for call in walk(loop, Call) if call.op in ORDERED_ACCESSES]
    return bool(polling) or any(call.op in _NEED_ALL_THREADS for call in walk(func, Call))


def limits_of(check: Call) -> tuple[Expr, ...]:
    """The extent of an index check, and its count if it has one."""
    return check.args[1], *check.args[3:]


def comparison_type(check: Call) -> str:
    types = [each.dtype for each in (check.args[0], *limits_of(check))]
    return "int" if all(dtype is INT32 or dtype.bits < 32 for dtype in types) else "long long"


def deferrable_checks(loop: For) -> list[Call]:
    """The checks of the loop, if they can all wait until it ends.

    A branch in each iteration keeps NVRTC from unrolling a loop and issuing its loads together. A loop that changes
    only the thread's own memory needs none: it can go on with index 0 for a bad one, since nobody sees its results.
    """
    if not has_checks(loop.body) or loop.contains(While, Return, Assert, FunctionCall):
        return []
    inner_extents = [ops.constant_value(each.extent) for each in walk(loop.body, For)]
    if None in inner_extents or loop.start.has_effect or loop.stop.has_effect:
        return []
    calls = list(walk(loop.body, Call))
    if any(call.op.effects & HAS_EFFECT and call.op not in WARP_EXCHANGES for call in calls):
        return []
    if any(store.buffer.scope() != "local" for store in walk(loop.body, BufferStore)):
        return []
    checks, outer = list({id(call): call for call in calls if is_check(call)}.values()), set(free_vars(loop))

    def is_invariant(limit: Expr) -> bool:
        return limit.is_pure and not has_checks(limit) and outer.issuperset(free_vars(limit))

    return checks if all(each.op is CHECK_INDEX and all(map(is_invariant, limits_of(each))) for each in checks) else []


def conditions_to_defer(loop: For, checks: list[Call]) -> list[Expr]:
    """Index 0 must be in bounds itself, and a corrupt bound of the loop must not delay the failure for long."""
    conditions = []
    for extent, *counts in map(limits_of, checks):
        conditions += [ops.less(0, each) for each in (extent, *counts)]
        conditions += [ops.less_equal(ops.cast(INT64, count), ops.cast(INT64, extent)) for count in counts]
    if ops.constant_value(loop.extent) is None:
        unsigned = DType(f"uint{max(loop.var.dtype.bits, 32)}")
        iterations = ops.cast(unsigned, loop.stop) - ops.cast(unsigned, loop.start)
        conditions.append(ops.less_equal(iterations, _MAX_DEFERRED_ITERATIONS))
    return conditions
