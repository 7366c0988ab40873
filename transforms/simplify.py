"""Simplify expressions, and eliminate dead code."""

from tir.analysis.accesses import find_accesses
from tir.analysis.jumps import loop_jumps
from tir.arith import ExprSimplifier
from tir.ir import (
    Allocate, Assert, Attr, Bind, Buffer, BufferStore, CheckArgument, DeclBuffer, Evaluate, FloatImm, For, If, IntImm,
    LaunchThread, Node, PrimFunc, Rewriter, Seq, Stmt, Storage, Symbol, Var, While, ops, seq, walk,
)  # fmt: skip
from tir.ir.node import MAY_TRAP
from tir.transforms.base import prim_func_pass


@prim_func_pass
def Simplify(func: PrimFunc) -> PrimFunc:
    """
    for i, j in T.grid(8, 4):            ->    for i, j in T.grid(8, 4):
        if i * 4 + j < 32:                         A[i] = j
            A[(i * 4 + j) // 4] = j
    """
    return _Simplifier().visit(func)


class _Simplifier(ExprSimplifier):
    def visit_bind(self, bind: Bind) -> Stmt:
        value = self.visit(bind.value)
        is_alias = isinstance(value, Var) and value.scope == bind.var.scope
        if not (is_alias or isinstance(value, IntImm | FloatImm)):
            return bind.replace(value=value)
        self.replace_uses(bind.var, value)
        return seq()

    def visit_if(self, branch: If) -> Stmt:
        condition = self.visit(branch.condition)
        truth = self.analyzer.truth(condition)
        if truth is None:
            return self.rewrite_branches(branch, condition)
        return self.visit(branch.then_body if truth else branch.else_body)

    def visit_for(self, loop: For) -> Stmt:
        start, stop = self.visit(loop.start), self.visit(loop.stop)
        if loop.axis is None and not (start.has_effect or stop.has_effect):
            if self.analyzer.is_at_most(stop, start):
                return seq()
            is_single = start.is_pure and self.analyzer.constant_difference(stop, start) == 1
            if is_single and self.analyzer.is_at_most(start, stop) and not loop_jumps(loop.body):
                return self.visit(seq(Bind(loop.var, start).at(loop), loop.body))
        return self.rewrite_loop_body(loop.replace(start=start, stop=stop))

    def visit_while(self, loop: While) -> Stmt:
        result = super().visit_while(loop)
        return seq() if isinstance(result, While) and ops.constant_value(result.condition) == 0 else result

    def visit_assert(self, check: Assert | CheckArgument) -> Stmt:
        check = self.visit_children(check)
        return seq() if ops.constant_value(check.condition) == 1 else check

    visit_check_argument = visit_assert


@prim_func_pass
def RemoveNoOp(func: PrimFunc) -> PrimFunc:
    """Remove empty loops and branches, unused lets and buffers, and stores to scratch memory that nothing reads."""
    unread: set[Var] = set()
    if func.contains(Allocate):
        accesses = find_accesses(func.body, inlines_lets=False)
        read = {each.root for each in accesses if not isinstance(each.node, BufferStore)}
        unread = {allocation.data for allocation in walk(func, Allocate) if allocation.data not in read}
    return _Remover(unread).visit(func)


def _is_idle(*parts: Node) -> bool:
    return not any(part.has_effect or part.kinds & MAY_TRAP for part in parts)


class _Remover(Rewriter):
    """Goes through each sequence backwards, so that it meets every use before its definition."""

    def __init__(self, unread: set[Var]) -> None:
        super().__init__()
        self._unread = unread
        self._used: set[Symbol] = set()

    def visit_seq(self, body: Seq) -> Seq:
        kept: list[Stmt] = []
        for old in reversed(body.stmts):
            new = self._statement(old)
            if new is not None:
                kept.append(new.at(old))
                self._note_uses(new)
        return body.replace(stmts=tuple(reversed(kept)))

    def _note_uses(self, stmt: Stmt) -> None:
        # Those in its bodies have been noted already.
        self._used.update(walk(stmt.map_bodies(lambda _: seq()) if stmt.contains(Seq) else stmt, Var, Buffer))

    def _statement(self, stmt: Stmt) -> Stmt | None:
        match stmt := self.visit(stmt):
            case Bind(var, value) if var not in self._used and _is_idle(value):
                return None
            case Storage() | DeclBuffer() if stmt.buffer not in self._used and _is_idle(*stmt.buffer.layout):
                return stmt if isinstance(stmt, Storage) and stmt.data in self._used else None
            case BufferStore(buffer, value, indices) if buffer.data in self._unread and _is_idle(value, *indices):
                return None
            case Evaluate(value) if _is_idle(value):
                return None
            case If(condition, then_body, else_body) if not then_body:
                if else_body:
                    return If(ops.logical_not(condition), else_body)
                return None if _is_idle(condition) else stmt
            case For() | LaunchThread() | Attr() if not stmt.body and _is_idle(stmt):
                return None
        return stmt
