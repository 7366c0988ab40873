"""An init runs in the first iteration of its block's reduce loops. Where they have none, it runs alone."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tir.analysis.accesses import loop_of
from tir.analysis.blocks import axis_sources, axis_values, outer_predicate
from tir.analysis.symbols import defined_symbols, free_symbols, variables_through_lets
from tir.ir import (
    Assert, AxisKind, Bind, Block, BufferStore, DeclBuffer, Expr, For, If, LaunchThread, MatchBuffer, Node, Rewriter,
    Seq, Stmt, Storage, Visitor, ops, seq, substitute, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.node import N

Loop: TypeAlias = For | LaunchThread
# What a block depends on, from the outside in: loops, definitions, and conditions.
Context: TypeAlias = Sequence[Stmt | Expr]


def with_empty_inits(node: N, is_chosen: Callable[[Block], bool] = lambda block: True) -> N:
    """
    for i, k in T.grid(4, n):    ->    for i in range(4):
        with T.init():                     if n <= 0:
            B[i] = 0                           B[i] = 0
        B[i] += A[i, k]                    for k in range(n): ...

    The caller then runs or lowers the inits of the chosen blocks, so that this is done to each once.
    """
    cases = empty_cases(node, is_chosen)
    return _Inserter(cases).visit(node) if cases else node


def empty_cases(node: Node, is_chosen: Callable[[Block], bool] = lambda block: True) -> dict[Stmt, dict[Block, Stmt]]:
    """For the outermost reduce loop of each block that may have no iterations, the code that goes before it."""
    finder = _Finder(is_chosen)
    finder.visit(node)
    return finder.cases


class _Inserter(Rewriter):
    def __init__(self, cases: dict[Stmt, dict[Block, Stmt]]) -> None:
        super().__init__()
        self._cases = cases

    def visit_for(self, loop: Loop) -> Stmt:
        before = self._cases.get(loop, {}).values()
        return seq(map(with_fresh_symbols, before), self.visit_children(loop))

    visit_launch_thread = visit_for


class _Finder(Visitor):
    def __init__(self, is_chosen: Callable[[Block], bool]) -> None:
        self.cases: dict[Stmt, dict[Block, Stmt]] = {}
        self._is_chosen = is_chosen
        self._context: list[Stmt | Expr] = []

    def _within(self, context: Context, body: Seq) -> None:
        depth = len(self._context)
        self._context += context
        for stmt in body if body.contains(Block) else ():
            self.visit(stmt)
            if isinstance(stmt, Bind | Storage | DeclBuffer | MatchBuffer):
                self._context.append(stmt)
        del self._context[depth:]

    def visit_seq(self, body: Seq) -> None:
        self._within((), body)

    def visit_for(self, loop: Loop) -> None:
        self._within([loop], loop.body)

    visit_launch_thread = visit_for

    def visit_if(self, branch: If) -> None:
        self._within(ops.conjuncts(branch.condition), branch.then_body)
        self._within([ops.logical_not(branch.condition)], branch.else_body)

    def visit_block(self, block: Block) -> None:
        lets = [Bind(axis.var, axis.value).at(axis) for axis in block.axes]
        own: Context = [*ops.conjuncts(outer_predicate(block)), *lets, *block.buffers]
        if block.init is not None and self._is_chosen(block):
            for loop, code in _Reduction(block, [*self._context, *own]).code_before_loops():
                self.cases.setdefault(loop, {})[block] = code.at(block)
        self._within(own, block.init or seq())
        self._within(own, block.body)


class _Reduction:
    def __init__(self, block: Block, context: Context) -> None:
        self._block, self._context = block, context
        self._axes = [axis for axis in block.axes if axis.kind is AxisKind.REDUCE]
        self._others = [axis for axis in block.axes if axis.kind is not AxisKind.REDUCE]
        self._is_empty = ops.any_of(axis.domain.extent <= 0 for axis in self._axes)
        self._lets = [(each.var, each.value) for each in context if isinstance(each, Bind)]
        reduced, spatial = axis_sources(block, self._lets)
        loops = [each for each in context if isinstance(each, Loop) and each.var in reduced]
        self._loops = [loop for loop in loops if loop.var not in spatial]
        self._fused = [loop for loop in loops if loop.var in spatial]

    def _from(self, loop: Loop) -> Context:
        return self._context[next(at for at, each in enumerate(self._context) if each is loop) :]

    def code_before_loops(self) -> list[tuple[Loop, Stmt]]:
        found = [(loop, check) for loop in self._fused if (check := self._refusal(loop))]
        is_empty = ops.any_of([self._is_empty, *map(_has_no_iteration, self._loops)])
        if self._loops and ops.constant_value(is_empty) != 0:
            found.append((self._loops[0], self._init_alone(is_empty)))
        return found

    def _refusal(self, loop: Loop) -> Stmt | None:
        """A loop over spatial and reduce axes at once does not even reach the spatial points."""
        has_points = ops.all_of(axis.domain.extent > 0 for axis in self._others)
        is_lost = ops.all_of([_has_no_iteration(loop), self._is_empty, has_points])
        if ops.constant_value(is_lost) == 0 or not is_lost.is_movable or _uses(is_lost, loop):
            return None
        message = (
            f"`{self._block.name}` has an empty reduce axis, and its T.init cannot run, since the loop over "
            f"`{loop.var.name}` covers a spatial axis too"
        )
        return Assert(ops.logical_not(is_lost), message)

    def _init_alone(self, is_empty: Expr) -> Stmt:
        """The way to the init as it would be in the first iteration, without the conditions on that iteration."""
        block, reduced = self._block, {loop.var for loop in self._loops}
        assert block.init is not None
        values = axis_values(block)
        is_first = ops.all_of(axis.var == axis.domain.start for axis in self._axes if values[axis.var].is_pure)
        body: Stmt = If(is_first, block.init)
        waiting: Expr | None = is_empty  # It goes as far out as it can, where it may spare a launch.
        is_local = all(store.buffer.scope() == "local" for store in walk(block.init, BufferStore))
        for each in reversed(self._from(self._loops[0])):
            if waiting is not None and (not waiting.is_movable or _uses(waiting, each)):
                body, waiting = If(waiting, seq(body)), None
            if isinstance(each, Expr):
                sources = variables_through_lets([each], self._lets)
                is_kept = ops.constant_value(each) != 1 and reduced.isdisjoint(sources)
                body = If(each, seq(body)) if is_kept else body
            elif not isinstance(each, Loop):
                body = seq(each, body) if _uses(body, each) else body
            elif each.var not in reduced:
                body = each.replace(body=seq(body))
            elif each.axis is None:
                body = seq(Bind(each.var, loop_of(each).start), body)
            else:
                body = _on_threads(each, body, is_local)
        return body if waiting is None else If(waiting, seq(body))


def _on_threads(loop: Loop, body: Stmt, is_local: bool) -> Stmt:
    """A result in local memory goes to every thread, and any other is written by one."""
    _, start, stop, *_ = loop_of(loop)
    first = seq(substitute(body, {loop.var: start}))
    stop = ops.maximum(stop, start + ops.const(1, start.dtype))
    some = loop.replace(stop=stop) if isinstance(loop, For) else loop.replace(extent=stop)
    return some.replace(body=first if is_local else seq(If(loop.var == start, first)))


def _uses(node: Node, binder: Node) -> bool:
    defined = defined_symbols(binder)
    return any(symbol in defined for symbol in free_symbols(node))


def _has_no_iteration(loop: Loop) -> Expr:
    return loop_of(loop).stop <= loop_of(loop).start
