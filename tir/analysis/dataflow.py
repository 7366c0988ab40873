"""Proving that a buffer carries no value from one iteration of a loop to another."""

from collections.abc import Callable, Container, Sequence

from tir.analysis.accesses import Access, Context, conditions_of, loops_of
from tir.analysis.footprints import find_footprint
from tir.analysis.regions import Extremes, relax, relax_range
from tir.analysis.symbols import variables
from tir.arith import Affine, Analyzer, simplify
from tir.ir import Expr, ForKind, Var, ops, substitute

_MAX_WRITES_TRIED = 8


def index_ranges(access: Access, varies: Callable[[Var], bool], analyzer: Analyzer) -> list[Extremes | None]:
    """Bounds on each index as the chosen variables run through their loops, which `analyzer` must know."""
    loops = loops_of(access.context)
    mentioned = variables(*access.indices, *(part for loop in loops for part in (loop.var, loop.start, loop.stop)))
    ranges: dict[Var, Extremes | None] = {var: None for var in mentioned if varies(var)}
    for loop in loops:
        if loop.var in ranges:
            ranges[loop.var] = relax_range(loop.start, loop.stop, ranges, analyzer)
    return [relax(simplify(index, analyzer), ranges, analyzer) for index in access.indices]


def index_limits(
    access: Access, varies: Callable[[Var], bool], analyzer: Analyzer
) -> list[tuple[Affine, Affine] | None]:
    """`index_ranges` as forms, made exact where the iterations can be counted."""
    limits: list[tuple[Affine, Affine] | None] = []
    for index, extremes in zip(access.indices, index_ranges(access, varies, analyzer), strict=True):
        limit = None
        if extremes:
            low, high = (analyzer.index_form(simplify(each, analyzer)) for each in extremes)
            limit = low, high
        may_be_loose = limit is None or limit[0] != limit[1]
        if may_be_loose and (footprint := find_footprint([index], access.context, varies, analyzer)):
            limit = footprint.lows[0], footprint.highs[0]
        limits.append(limit)
    return limits


def carrying_loops(accesses: Sequence[Access], is_per_thread: Callable[[Var], bool]) -> set[Var] | None:
    """The loops that a buffer's values may have to outlive, among those around all its accesses. None if unknown.

    Each read must find its elements written by one store before it, in the same iteration of the loops around both or,
    as with the init of a reduction, in their first iteration. `is_per_thread` picks the variables that differ between
    the threads which fill the buffer together.
    """
    carrying: set[Var] = set()
    writes: list[Access] = []
    for access in accesses:
        if access.is_write:
            writes.append(access)
            continue
        for write in writes[:_MAX_WRITES_TRIED]:
            if (loops := _feeds(write, access, is_per_thread)) is not None:
                carrying |= loops
                break
        else:
            return None
    return carrying


def _common_facts(a: Context, b: Context) -> Context:
    return tuple(x for x, y in zip(a, b, strict=False) if x is y)


def _feeds(write: Access, read: Access, is_per_thread: Callable[[Var], bool]) -> set[Var] | None:
    """The loops only in whose first iteration `write` runs, if it writes all that `read` reads."""
    assert read.buffer is not None
    common = _common_facts(write.context, read.context)
    fixed = {loop.var for loop in loops_of(common) if not is_per_thread(loop.var)}
    moving = {loop.var for loop in loops_of(write.context + read.context)} - fixed

    def varies(var: Var) -> bool:
        return var in moving or is_per_thread(var)

    analyzer = Analyzer()
    for loop in loops_of(read.context):
        analyzer.bind_range(loop.var, loop.start, loop.stop)
    for loop in loops_of(write.context):
        if loop.var in moving:
            if (ops.constant_value(loop.stop) or 0) <= 0 or not analyzer.is_at_most(loop.start, loop.stop, 1):
                return None
            analyzer.bind_range(loop.var, loop.start, loop.stop)
    written = find_footprint(write.indices, write.context, varies, analyzer)
    if written is None or not written.is_dense:
        return None
    limits = index_limits(read, varies, analyzer)
    for low, high, limit, size in zip(written.lows, written.highs, limits, read.buffer.shape, strict=True):
        # Whatever its bounds say, a read stays inside the buffer.
        floors = [Affine(), *(limit[:1] if limit else ())]
        ceilings = [analyzer.index_form(size) - 1, *(limit[1:] if limit else ())]
        if not any(analyzer.is_not_negative(floor - low) for floor in floors):
            return None
        if not any(analyzer.is_not_negative(high - ceiling) for ceiling in ceilings):
            return None
    for condition in conditions_of(read.context):
        if not any(is_per_thread(var) for var in variables(condition)):
            analyzer.assume(simplify(condition, analyzer))
    for index, size in zip(write.indices, read.buffer.shape, strict=True):
        if index.dtype.lanes == 1:
            analyzer.assume(ops.logical_and(index >= 0, ops.cast(size.dtype, index) < size))
    doubtful = [condition for condition in written.conditions if not analyzer.can_prove(condition)]
    return _first_iterations(write, doubtful, written.conditions, fixed, analyzer) if doubtful else set()


def _first_iterations(
    write: Access, doubtful: Sequence[Expr], conditions: Sequence[Expr], fixed: Container[Var], analyzer: Analyzer
) -> set[Var] | None:
    """The loops that `doubtful` mentions, if in their first iteration the same write is sure to have happened."""
    loops, mentioned = loops_of(write.context), variables(*doubtful)
    starts = {
        loop.var: loop.start
        for loop in loops
        if loop.var in mentioned and loop.var in fixed and loop.kind in (ForKind.SERIAL, ForKind.UNROLLED)
    }
    bounds = [bound for loop in loops for bound in (loop.start, loop.stop)]
    if variables(*write.indices, *bounds) & starts.keys() or not all(bound.is_pure for bound in bounds):
        return None
    # A let that could not be written out may have had another value then.
    known = {loop.var for loop in loops} | variables(*(write.buffer.shape if write.buffer else ()))
    if not variables(*write.indices, *bounds, *conditions) <= known:
        return None
    has_happened = all(analyzer.can_prove(substitute(condition, starts)) for condition in conditions)
    return set(starts) if has_happened else None
