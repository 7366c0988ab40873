"""Which iterations of the loops around two accesses can meet in one element."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from tir.analysis.accesses import Access
from tir.analysis.blocks import axis_values, conditions, feeding
from tir.analysis.delinearization import Delinearization
from tir.analysis.dependence import IsCommon, delinearized, dependent_loops
from tir.analysis.symbols import defined_symbols, free_symbols, variables
from tir.arith import is_index
from tir.ir import (
    AllReduce, Assert, AxisKind, Bind, BufferLoad, Call, Expr, For, ForKind, FunctionCall, Jump, Rewriter, Stmt, Var,
    While, seq, substitute, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.schedule.coverage import axes_starting_late
from tir.schedule.rewriting import bodies, is_unit
from tir.schedule.scheduled_func import Path, Refusal, ScheduledFunc, Site, common_path, loops_in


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
    is_common, invariants = outside(program, loops[0]), _InvariantLoads(program, loops[0])
    by_var = {loop.var: loop for loop in loops}
    if a.block is b.block and loops[-1] in program.path(a.block) and a.block not in (a.path[-1], b.path[-1]):
        by_var = {var: by_var[var] for var in _not_told_by_axes(program, a, b, list(by_var), is_common, invariants)}
    first, second = (invariants.of(site.access, program.finder.lets) for site in (a, b))
    found = dependent_loops(first, second, [loop.var for loop in loops], is_common, program.algebra) if by_var else ()
    return [by_var[var] for var in found if var in by_var]


def _not_told_by_axes(
    program: ScheduledFunc, a: Site, b: Site, loops: Sequence[Var], is_common: IsCommon, invariants: "_InvariantLoads"
) -> list[Var]:
    """Two accesses of one block may meet only where some of its axes agree, which in turn may settle some loops.

    Each of these two steps is easy, where the indices in terms of loops that were split and fused are not.
    """
    block, algebra = a.block, program.algebra
    first, second = (invariants.of(program.seen_from(block, site).access, {}) for site in (a, b))
    points = delinearized(first, second, is_common, program.algebra_of_axes)
    values = [
        algebra.poly(value) for var, value in axis_values(block).items() if points.determines(var) and value.is_pure
    ]
    facts = algebra.slacks(conditions(block))
    iterations = Delinearization(algebra, zip(values, values, strict=True), (facts, facts), is_common)
    return [var for var in loops if not iterations.determines(var)]


class _InvariantLoads(Rewriter):
    """Puts a variable in place of each load that has one value all through a loop, as a ragged array's offset does.

    The dependence test takes any other load, and any let that is made of one, to have a new value each time.
    """

    def __init__(self, program: ScheduledFunc, loop: For) -> None:
        super().__init__()
        self._program, self._loop, self._inner = program, loop, program.definitions[loop]
        self._numbers, self._names = ValueNumbering(), dict[int, Var]()

    def of(self, access: Access, lets: Mapping[Var, Expr]) -> Access:
        return access._replace(indices=tuple(substitute(self.visit(index), lets) for index in access.indices))

    def visit_var(self, var: Var) -> Expr:
        let = self._inner.get(var)
        value = self.visit(let.value) if isinstance(let, Bind) and is_index(var) else var
        return value if value.is_pure else var

    def visit_buffer_load(self, load: BufferLoad) -> Expr:
        finder = self._program.finder
        load = load.replace(indices=tuple(finder.inline(self.visit(index)) for index in load.indices))
        is_fixed = all(index.is_pure for index in load.indices) and self._inner.keys().isdisjoint(free_symbols(load))
        written = {site.access.root for site in self._program.sites_in(self._loop) if site.access.is_write}
        if not is_fixed or not written.isdisjoint(finder.roots(load.buffer.data)):
            return load
        return self._names.setdefault(self._numbers(load), Var(load.buffer.name, load.dtype))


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


def is_reduced_over(program: ScheduledFunc, a: Site, b: Site, loops: Sequence[For]) -> bool:
    """Whether the accesses are those of a reduction to its own result, whose init runs at the start of `loops`."""
    block, poly = a.block, program.algebra.poly
    if b.block is not block or list(map(poly, a.access.indices)) != list(map(poly, b.access.indices)):
        return False
    others = set().union(*(feeding(block, kind) for kind in AxisKind if kind is not AxisKind.REDUCE))
    reducing = feeding(block, AxisKind.REDUCE) - others - variables(*a.access.indices)
    if a.access.buffer is None or not all(loop.var in reducing for loop in loops):
        return False
    if not all(index.is_pure for index in a.access.indices):
        return False
    return block.init is None or not axes_starting_late(program, block, program.loops_around(block))


def code_between(a: Path, b: Path) -> Stmt:
    """What a statement would pass on its way from the one place to the other."""
    shared = common_path(a, b)
    if len(shared) < min(len(a), len(b)):
        for _, body in bodies(shared[-1]):
            ends = [at for at, stmt in enumerate(body) if stmt in (a[len(shared)], b[len(shared)])]
            if len(ends) == 2:
                return seq(body.stmts[ends[0] : ends[1] + 1])
    return shared[-1]


def hidden_effect(stmt: Stmt) -> Stmt | Expr | None:
    """A part that has side effects other than buffer stores, and so has to keep its place in time."""
    parts: Iterator[Stmt | Expr] = walk(stmt, Jump, While, Assert, AllReduce, Call, FunctionCall)
    return next((part for part in parts if isinstance(part, Stmt) or part.has_effect), None)


def require_only_stores(stmt: Stmt, refuse: Refusal, subject: str = "the code around it has") -> None:
    if (effect := hidden_effect(stmt)) is not None:
        refuse(f"{subject} side effects other than buffer stores", at=effect)
