"""A rewriter that knows all that decides whether the node it visits is reached."""

import contextlib
from collections.abc import Iterator

from tir.analysis.accesses import Context, Guard, Loop, loop_of, unknown_guard
from tir.analysis.blocks import axis_sources, init_condition, outer_predicate
from tir.analysis.jumps import may_end_early, may_skip_what_follows
from tir.analysis.symbols import variables_through_lets
from tir.arith import Analyzer
from tir.ir import (
    And, Assert, Bind, Block, Call, Cast, Choice, Evaluate, Expr, For, If, IntImm, Jump, LaunchThread, Let, Mul, Node,
    Or, PrimFunc, Rewriter, Seq, Stmt, Var, While, intrinsics, ops, seq,
)  # fmt: skip
from tir.ir.node import Attribute

_HEADS: dict[type[Node], tuple[str, ...]] = {For: ("start", "stop"), LaunchThread: ("extent",)}


class ContextRewriter(Rewriter):
    """Unlike a FactRewriter's, its facts are about the program as it was, whatever a subclass makes of it."""

    def __init__(self, func: PrimFunc) -> None:
        super().__init__()
        self._func = func
        self._trail: tuple[Loop | Guard | tuple[Var, Expr], ...] = ()  # The context, with the lets between its facts.
        self.context: Context = ()
        self.analyzer = Analyzer()
        self.analyzer.enter(func)
        self.declarations: list[Stmt] = []  # They go before the statement that is being visited.

    def bind(self, var: Var, value: Expr) -> None:
        self._trail += ((var, value),)
        self.analyzer.bind(var, value)

    def _learn(self, fact: Loop | Guard) -> None:
        self._trail += (fact,)
        self.context += (fact,)
        if isinstance(fact, Loop):
            self.analyzer.bind_range(*fact[:3])
            # The body of a fused loop divides by the factors of its extent.
            for factor in _factors(fact.stop) if ops.constant_value(fact.start) == 0 else ():
                self.analyzer.assume(factor != 0)
        else:
            self.analyzer.assume(*fact)

    @contextlib.contextmanager
    def within(self, *facts: Loop | Guard) -> Iterator[None]:
        outer = self._trail, self.context
        with self.analyzer.scope():
            for fact in facts:
                self._learn(fact)
            yield
        self._trail, self.context = outer

    def rewrite_attribute(self, value: Attribute) -> Attribute:
        """Nothing in an attribute is evaluated."""
        return value

    def visit_seq(self, body: Seq) -> Seq:
        stmts, outer = list[Stmt](), self.declarations
        with self.within():
            for stmt in body:
                self.declarations = stmts
                stmts.append(self.visit(stmt))
                self._go_past(stmt)
        self.declarations = outer
        return body.replace(stmts=seq(stmts).stmts)

    def _go_past(self, stmt: Stmt) -> None:
        match stmt:
            case Bind(var, value):
                self.bind(var, value)
            case Assert(condition) | Evaluate(Call(_, intrinsics.ASSUME, (condition,))) if condition.is_pure:
                self._learn(Guard(condition, True))
            case If(condition, Seq((*_, Jump())), Seq(())):
                self._learn(Guard(condition, False))
            case _ if may_skip_what_follows(stmt):
                self._learn(unknown_guard())

    def visit_for(self, loop: For | LaunchThread) -> Stmt:
        heads = {name: self.visit(getattr(loop, name)) for name in _HEADS[type(loop)]}
        with self.within(loop_of(loop), *[unknown_guard()] * may_end_early(loop)):
            return loop.replace(**heads, body=self.visit(loop.body))

    visit_launch_thread = visit_for

    def visit_while(self, loop: While) -> Stmt:
        condition = self.visit(loop.condition)
        with self.within(Guard(loop.condition, True)):
            return loop.replace(condition=condition, body=self.visit(loop.body))

    def visit_if(self, branch: If | Choice) -> Node:
        if branch.condition.dtype.lanes > 1:
            return self.visit_children(branch)
        parts: dict[str, Node] = {"condition": self.visit(branch.condition)}
        for field, is_true in zip(branch.child_fields[1:], (True, False), strict=True):
            with self.within(Guard(branch.condition, is_true)):
                parts[field.name] = self.visit(getattr(branch, field.name))
        return branch.replace(**parts)

    visit_choice = visit_if

    def visit_and(self, expr: And | Or) -> Expr:
        first = self.visit(expr.a)
        with self.within(*[Guard(expr.a, isinstance(expr, And))] * (expr.dtype.lanes == 1)):
            return expr.replace(a=first, b=self.visit(expr.b))

    visit_or = visit_and

    def visit_let(self, let: Let) -> Expr:
        value = self.visit(let.value)
        with self.within():
            self.bind(let.var, let.value)
            return let.replace(value=value, body=self.visit(let.body))

    def visit_block(self, block: Block) -> Stmt:
        with self.within():
            axes = []
            for axis in block.axes:
                with self.within(Guard(outer_predicate(block), True)):
                    axes.append(axis.replace(value=self.visit(axis.value)))
                self.bind(axis.var, axis.value)
            predicate = None if block.predicate is None else self.visit(block.predicate)
            self._learn(Guard(ops.as_expr(True) if block.predicate is None else block.predicate, True))
            init = None if block.init is None else self._init(block, block.init)
            return block.replace(axes=tuple(axes), predicate=predicate, init=init, body=self.visit(block.body))

    def _init(self, block: Block, init: Seq) -> Seq:
        """It also runs where the reduce loops have no iteration, so nothing that they or their guards imply holds."""
        lets = [entry for entry in self._trail if not isinstance(entry, Loop | Guard)]
        reduced, spatial = axis_sources(block, lets)
        outer = trail, _, analyzer = self._trail, self.context, self.analyzer
        self._trail, self.context, self.analyzer = (), (), Analyzer()
        self.analyzer.numbers = analyzer.numbers
        self.analyzer.enter(self._func)
        loops = {entry.var for entry in trail if isinstance(entry, Loop) and entry.var in reduced} - spatial
        for entry in trail:
            if isinstance(entry, Loop):
                self._learn(
                    entry._replace(stop=entry.start + ops.const(1, entry.var.dtype)) if entry.var in loops else entry
                )
            elif isinstance(entry, Guard):
                for part in ops.conjuncts(entry.condition if entry.is_true else ops.logical_not(entry.condition)):
                    is_kept = loops.isdisjoint(variables_through_lets([part], lets))
                    self._learn(Guard(part, True) if is_kept else unknown_guard())
            else:
                self.bind(*entry)
        self._learn(Guard(init_condition(block), True))
        result = self.visit(init)
        self._trail, self.context, self.analyzer = outer
        return result


def _factors(extent: Expr) -> list[Expr]:
    """The parts of a product, none of which is zero if the product is not."""
    if isinstance(extent, Cast) and extent.value.dtype.is_integer:
        return [extent, *_factors(extent.value)]
    sides = (extent.a, extent.b) if isinstance(extent, Mul) else ()
    return [each for side in sides if not isinstance(side, IntImm) for each in (side, *_factors(side))]
