"""Finding an access that is sure to happen with an index outside its buffer."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tir.analysis.accesses import Access, AccessFinder, Guard, Loop, conditions_of, loop_of, loops_of, unknown_guard
from tir.analysis.footprints import find_footprint
from tir.analysis.jumps import may_end_early, may_skip_what_follows
from tir.analysis.pointers import PointerTargets, is_compact, size_in_bytes
from tir.analysis.symbols import stepped_variable, variables
from tir.arith import Analyzer, simplify
from tir.ir import (
    And, Buffer, DeclBuffer, DeviceRegion, Expr, FloorMod, For, LaunchThread, Or, PrimFunc, Select, Seq, Var, While,
    ops, substitute, walk,
)  # fmt: skip
from tir.ir.function import GLOBAL_SYMBOL
from tir.ir.tiles import is_tile_kernel


class Overrun(NamedTuple):
    access: Access
    buffer: Buffer  # What it leaves: its own buffer, or for a view the one that has the memory.
    axis: int | None  # None for a view, whose position counts bytes.
    reached: Expr  # A value that the index takes.
    iteration: dict[Var, Expr]  # Where it does, if that is known.


class _Limit(NamedTuple):
    """An access stays in `buffer` only if `0 <= position < size`."""

    buffer: Buffer
    axis: int | None
    position: Expr
    size: Expr


def find_overrun(func: PrimFunc) -> Overrun | None:
    """The first access that leaves its buffer in every call in which its loops run at all."""
    # A buffer over another's pointer often has a token shape, so it is held only to the memory behind it.
    views = {declaration.buffer for declaration in walk(func, DeclBuffer)}
    # A caller in script passes only a pointer, behind which there may be more than the parameter's shape says.
    targets = PointerTargets(func, func.buffers if GLOBAL_SYMBOL in func.attrs else ())
    finder, analyzer = StrictAccessFinder(), Analyzer()
    analyzer.enter(func)
    # An assert outside all loops says which calls there are.
    for stmt in func.body:
        analyzer.learn(stmt)
    accesses = finder.find(func.body)
    indexing = variables(*(index for access in accesses for index in access.indices))
    for access in accesses:
        if access.buffer is None:
            continue
        is_view = access.buffer in views
        limits = _memory_limits(access.buffer, access.indices, targets) if is_view else _axis_limits(access)
        for buffer, axis, *bounds in limits:
            index, size = map(finder.inline, bounds)
            located = access._replace(indices=(index,)) if is_view else access
            if index.is_pure and size.is_pure and (found := _witness(located, index, size, indexing, analyzer)):
                reached, iteration = found
                return Overrun(access, buffer, axis, reached, _as_written(func, index, iteration, finder))
    return None


def _outer_lanes(index: Expr) -> list[Expr]:
    return [ops.extract(index, lane) for lane in sorted({0, index.dtype.lanes - 1})]


def _axis_limits(access: Access) -> Iterator[_Limit]:
    assert access.buffer is not None
    for axis, (index, size) in enumerate(zip(access.indices, access.buffer.shape, strict=True)):
        for lane in _outer_lanes(index):
            yield _Limit(access.buffer, axis, lane, size)


def _memory_limits(view: Buffer, indices: Sequence[Expr], targets: PointerTargets) -> Iterator[_Limit]:
    for lanes in itertools.product(*map(_outer_lanes, indices)):
        if (position := targets.of_element(view, lanes)) and is_compact(position.owner):
            yield _Limit(position.owner, None, position.byte, size_in_bytes(position.owner) - (view.dtype.bytes - 1))


def _as_written(func: PrimFunc, index: Expr, iteration: dict[Var, Expr], finder: AccessFinder) -> dict[Var, Expr]:
    """The iterations that decide `index`, by the variables that the user gave their loops."""
    lets = {loop.var: let for loop in walk(func, For) if (let := stepped_variable(loop))}
    written = {}
    for var, position in iteration.items():
        if var in variables(index):
            name, value = (lets[var].var, finder.inline(lets[var].value)) if var in lets else (var, position)
            written[name] = simplify(substitute(value, iteration))
    return written


class StrictAccessFinder(AccessFinder):
    """The context of each access says all that decides whether it happens, if need be with an unknown condition."""

    def visit_seq(self, body: Seq) -> None:
        # An assertion that fails is an error too, so what follows one is as sure as what comes before.
        outer = self.context
        for stmt in body:
            self.visit(stmt)
            if may_skip_what_follows(stmt):
                self.context += (unknown_guard(),)
        self.context = outer

    def visit_device_region(self, region: DeviceRegion) -> None:
        """A tile kernel makes a global access only if it is in bounds."""
        first = len(self.accesses)
        self.visit_children(region)
        if is_tile_kernel(region):
            self.accesses[first:] = [
                each._replace(context=(*each.context, unknown_guard())) if each.root.scope == "global" else each
                for each in self.accesses[first:]
            ]

    def visit_while(self, loop: While) -> None:
        self.visit(loop.condition)
        self.search_within(unknown_guard(), loop.body)

    def visit_and(self, expr: And | Or) -> None:
        self.visit(expr.a)
        self.search_within(Guard(expr.a, isinstance(expr, And)), expr.b)

    visit_or = visit_and

    def visit_select(self, choice: Select) -> None:
        (self.visit_if if choice.condition.dtype.lanes == 1 else self.visit_children)(choice)

    def visit_for(self, loop: For | LaunchThread) -> None:
        fact, runs = loop_of(loop), unknown_guard()
        if not (fact.start.is_pure and fact.stop.is_pure):
            with self.within(runs):
                super().visit_for(loop)
        elif may_end_early(loop):
            with self.within(fact), self.within(Guard(Or(fact.var == fact.start, runs.condition), True)):
                self.visit(loop.body)
        else:
            super().visit_for(loop)

    visit_launch_thread = visit_for


def _loops_to_be_run(loops: list[Loop], indexing: Container[Var]) -> set[Var]:
    """Threads, and loops over an axis of some buffer, are there to be run. Any other may be serving as a condition."""
    own = {loop.var for loop in loops}
    fixed = (loop for loop in loops if own.isdisjoint(variables(loop.start, loop.stop)))
    return {loop.var for loop in fixed if loop.axis is not None or loop.var in indexing}


def _witness(
    access: Access, index: Expr, size: Expr, indexing: Container[Var], analyzer: Analyzer
) -> tuple[Expr, dict[Var, Expr]] | None:
    loops = loops_of(access.context)
    with analyzer.scope():
        for loop in loops:
            analyzer.bind_range(loop.var, loop.start, loop.stop)
        if analyzer.bounds(index).low >= 0 and analyzer.is_at_most(index, size, 1):
            return None
        running = _loops_to_be_run(loops, indexing)
        weights = analyzer.index_form(index).terms
        falling = {loop.var for loop in loops if weights.get(analyzer.numbers(loop.var), 0) < 0}
        counted = list(_counted_extremes(access, index, running, analyzer))
    for is_upper in (True, False):
        with analyzer.scope():
            iteration = _corner(
                access, {loop.var: (loop.var in falling) != is_upper for loop in loops}, running, analyzer
            )
            if iteration is not None and _is_outside(
                value := simplify(substitute(index, iteration), analyzer), size, analyzer
            ):
                return value, {var: simplify(position, analyzer) for var, position in iteration.items()}
    return next(((value, {}) for value in counted if _is_outside(value, size, analyzer)), None)


def _is_outside(index: Expr, size: Expr, analyzer: Analyzer) -> bool:
    return analyzer.bounds(index).high < 0 or analyzer.is_at_most(size, index)


def _corner(access: Access, is_last: dict[Var, bool], running: set[Var], analyzer: Analyzer) -> dict[Var, Expr] | None:
    """The first or the last iteration of each loop, if the access is sure to happen then."""
    iteration: dict[Var, Expr] = {}
    used = variables(*access.indices)
    for fact in access.context:
        if isinstance(fact, Guard):
            if analyzer.truth(simplify(substitute(fact.condition, iteration), analyzer)) is not fact.is_true:
                return None
            continue
        start, stop = (simplify(substitute(bound, iteration), analyzer) for bound in (fact.start, fact.stop))
        has_iterations = analyzer.truth(start < stop)
        if has_iterations is None and fact.var in running:
            analyzer.assume(start < stop)
        elif not has_iterations:
            return None
        iteration[fact.var] = stop - ops.const(1, stop.dtype) if is_last[fact.var] and fact.var in used else start
    return iteration


def _counted_extremes(access: Access, index: Expr, running: set[Var], analyzer: Analyzer) -> Iterator[Expr]:
    """The least and the greatest index, where constant loops let every iteration and its conditions be tried."""
    # Without a condition or a remainder, they lie at the ends of the loops.
    if not conditions_of(access.context) and not index.contains(FloorMod):
        return
    loops = loops_of(access.context)
    deciding = variables(index, *(fact.start if isinstance(fact, Loop) else fact.condition for fact in access.context))
    # A loop of unknown length only repeats the access, if nothing here looks at its variable.
    unknown = (loop.var for loop in loops if ops.constant_value(loop.stop - loop.start) is None)
    repeating = running.intersection(unknown).difference(deciding)
    loops = [loop for loop in loops if loop.var not in repeating]
    if not all((ops.constant_value(loop.stop - loop.start) or 0) > 0 for loop in loops):
        return
    context = tuple(fact for fact in access.context if isinstance(fact, Guard) or fact.var not in repeating)
    own = {loop.var for loop in loops}
    footprint = find_footprint([index], context, own.__contains__, analyzer)
    if footprint and not footprint.conditions:
        yield from (ops.as_expr(form.constant) for form in (*footprint.highs, *footprint.lows) if not form.terms)
