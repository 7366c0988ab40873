"""Which iterations of the loops around two accesses can meet in one element."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from tir.analysis.dependence import dependent_loops
from tir.analysis.symbols import defined_symbols
from tir.ir import AllReduce, Assert, Call, Expr, For, ForKind, FunctionCall, Jump, Stmt, Var, While, seq, walk
from tir.schedule.scheduled_func import Path, ScheduledFunc, Site, bodies, common_path, is_unit, loops_in


def is_concurrent(loop: For) -> bool:
    return loop.kind not in (ForKind.SERIAL, ForKind.UNROLLED)


def outside(program: ScheduledFunc, loop: For) -> Callable[[Var], bool]:
    """Picks the variables that keep their values while a loop runs."""
    if (inner := program.definitions.get(loop)) is None:
        inner = program.definitions[loop] = defined_symbols(loop)
    return lambda var: var not in inner


def carrying_loops(program: ScheduledFunc, a: Site, b: Site, loops: Sequence[For]) -> list[For]:
    """Those of the nested `loops` that may carry a dependence between the accesses, within one run of the first."""
    loops = [loop for loop in loops if not is_unit(loop)]
    if not loops:
        return []
    by_var, is_common = {loop.var: loop for loop in loops}, outside(program, loops[0])
    return [by_var[var] for var in dependent_loops(a.access, b.access, list(by_var), is_common, program.algebra)]


def shared_loops(program: ScheduledFunc, a: Site, b: Site, depth: int = 0) -> list[For]:
    """The loops around both accesses, from `depth` in their paths on, that the memory outlives."""
    return loops_in(common_path(a.path, b.path)[max(depth, len(program.homes.get(a.access.root, ()))) :])


def conflicting(these: Sequence[Site], those: Sequence[Site]) -> Iterator[tuple[Site, Site]]:
    """The pairs that go to the same memory, and of which one writes."""
    for a, b in itertools.product(these, those):
        if a.access.root is b.access.root and (a.access.is_write or b.access.is_write):
            yield a, b


def conflicts_among(program: ScheduledFunc, sites: Sequence[Site]) -> Iterator[tuple[Site, Site]]:
    """Each such pair once, with a write first, and without those that only repeat the indices of another."""
    distinct: dict[object, Site] = {}
    for site in sorted(sites, key=lambda site: not site.access.is_write):
        access = site.access
        indices = tuple(map(program.algebra.poly, access.indices))
        distinct.setdefault((access.root, access.buffer, indices, site.block, tuple(map(id, access.context))), site)
    for a, b in itertools.combinations_with_replacement(distinct.values(), 2):
        if a.access.root is b.access.root and a.access.is_write:
            yield a, b


def comes_first(program: ScheduledFunc, a: Site, b: Site, depth: int = 0) -> bool | None:
    """Whether `a` is before `b` each time that they meet, or after it. None if that is not known."""
    return None if carrying_loops(program, a, b, shared_loops(program, a, b, depth)) else a.time < b.time


def hidden_effect_between(a: Path, b: Path) -> Stmt | Expr | None:
    """One that a statement would pass on its way from the one place to the other."""
    shared = common_path(a, b)
    if len(shared) in (len(a), len(b)):
        return hidden_effect(shared[-1])
    for _, body in bodies(shared[-1]):
        ends = [at for at, stmt in enumerate(body) if stmt in (a[len(shared)], b[len(shared)])]
        if len(ends) == 2:
            return hidden_effect(seq(body.stmts[ends[0] : ends[1] + 1]))
    return hidden_effect(shared[-1])


def hidden_effect(stmt: Stmt) -> Stmt | Expr | None:
    """A part that has side effects other than buffer stores, and so has to keep its place in time."""
    parts: Iterator[Stmt | Expr] = walk(stmt, Jump, While, Assert, AllReduce, Call, FunctionCall)
    return next((part for part in parts if isinstance(part, Stmt) or part.has_effect), None)
