"""Move barriers out of the branches and loops in which the threads of a block diverge."""

from collections.abc import Callable, Container

from tir.analysis.jumps import loop_jumps
from tir.analysis.uniformity import Uniformity
from tir.ir import (
    BOOL, HANDLE, UINT64, AllReduce, Bind, Break, Buffer, BufferLoad, BufferStore, Continue, DeclBuffer, Evaluate, Expr,
    For, If, Seq, Stmt, Storage, Var, While, allocate, intrinsics, new_buffer, ops, seq, walk,
)  # fmt: skip
from tir.ir.stmt import heads_of

_ALWAYS = ops.as_expr(True)

# From a statement that all threads must reach, and the condition under which each meant to, to what replaces it.
GuardedForm = Callable[[Stmt, Expr], Stmt]


def lift_barriers(
    kernel: Seq,
    barriers: Container[Stmt],
    when_guarded: GuardedForm = lambda barrier, guard: barrier,
    around: Uniformity | None = None,
) -> Seq:
    """Make every thread reach each of `barriers`, by guarding the statements around it instead.

    if t < 40:         ->    if t < 40: first()
        first()              barrier()
        barrier()            if t < 40: second()
        second()

    For a part of a kernel, `around` knows the variables that are defined outside it.
    """
    # The analysis trusts a branch that has a barrier in it, so it is not shown those that are in question.
    return _Lifter(Uniformity(kernel, ignoring=barriers, around=around), barriers, when_guarded).sequence(
        kernel, _ALWAYS
    )


def _if_taken(guard: Expr, value: Expr) -> Expr:
    if value.is_movable or guard is _ALWAYS:
        return value
    nothing = ops.reinterpret(HANDLE, ops.const(0, UINT64)) if value.dtype.is_handle else ops.const(0, value.dtype)
    return ops.if_then_else(guard, value, nothing)


class _Lifter:
    def __init__(self, uniformity: Uniformity, barriers: Container[Stmt], when_guarded: GuardedForm) -> None:
        self._uniformity, self._barriers, self._when_guarded = uniformity, barriers, when_guarded
        self._guarded: set[Var] = set()  # Lets whose value idle threads don't compute.

    def _has_barrier(self, stmt: Stmt) -> bool:
        return any(each in self._barriers for each in walk(stmt, Evaluate, AllReduce))

    def sequence(self, body: Seq, guard: Expr) -> Seq:
        """`body` for all threads to go through, in which only those where `guard` holds do anything."""
        if not self._has_barrier(body):
            return body if guard is _ALWAYS or not body else seq(If(guard, body).at(body.stmts[0]))
        stmts: list[Stmt] = []
        run: list[Stmt] = []
        for stmt in body:
            is_definition = isinstance(stmt, Bind | Storage | DeclBuffer)
            if not (is_definition or self._has_barrier(stmt)):
                run.append(stmt)
                continue
            stmts += self.sequence(seq(run), guard)
            run = []
            if isinstance(stmt, Bind):
                if guard is not _ALWAYS and not self._is_known_to_all(stmt.value):
                    self._guarded.add(stmt.var)
                stmt = stmt.replace(value=_if_taken(guard, stmt.value))
            stmts += seq(stmt if is_definition else self._statement(stmt, guard))
        return seq(stmts, self.sequence(seq(run), guard))

    def _statement(self, stmt: Stmt, guard: Expr) -> Stmt:
        if stmt in self._barriers:
            return stmt if guard is _ALWAYS else self._when_guarded(stmt, guard)
        if not isinstance(stmt, If | For | While):
            return stmt.replace(body=self.sequence(stmt.body, guard))  # type: ignore[attr-defined]
        is_shared = guard is _ALWAYS or all(map(self._is_known_to_all, heads_of(stmt)))
        is_uniform = is_shared and not self._uniformity.diverges(stmt)
        if isinstance(stmt, If):
            return self._branch(stmt, guard, is_uniform)
        jumps = loop_jumps(stmt.body)
        if is_uniform and (guard is _ALWAYS or not jumps):
            return stmt.replace(body=self.sequence(stmt.body, guard))
        return self._loop_until_all_are_done(stmt, guard)

    def _is_known_to_all(self, value: Expr) -> bool:
        return value.is_movable and not any(var in self._guarded for var in walk(value, Var))

    def _branch(self, branch: If, guard: Expr, is_uniform: bool) -> Stmt:
        if is_uniform:
            return branch.replace(
                then_body=self.sequence(branch.then_body, guard), else_body=self.sequence(branch.else_body, guard)
            )
        taken, other = Var("taken", BOOL), Var("not_taken", BOOL)
        first = [
            Bind(taken, ops.logical_and(guard, branch.condition)).at(branch),
            self.sequence(branch.then_body, taken),
        ]
        if not branch.else_body:
            return seq(first)
        return seq(
            first,
            Bind(other, ops.logical_and(guard, ops.logical_not(taken))).at(branch),
            self.sequence(branch.else_body, other),
        )

    def _loop_until_all_are_done(self, loop: For | While, guard: Expr) -> Stmt:
        """Threads that have finished go on through the loop, idle, for as long as any other is working."""
        going, active = new_buffer("going", BOOL, (1,), "local"), Var("active", BOOL)
        first = (ops.as_expr(0),)
        before: list[Stmt] = [allocate(going), BufferStore(going, guard, first)]
        body = loop.body
        if isinstance(loop, While):
            condition = loop.condition
        else:
            counter, stop = new_buffer("counter", loop.var.dtype, (1,), "local"), Var("stop", loop.var.dtype)
            before += [
                allocate(counter),
                BufferStore(counter, _if_taken(guard, loop.start), first),
                Bind(stop, _if_taken(guard, loop.stop)),
            ]
            condition = BufferLoad(counter, first) < stop
            increment = BufferStore(counter, loop.var + ops.const(1, loop.var.dtype), first)
            body = seq(Bind(loop.var, BufferLoad(counter, first)), increment, body)
        head = [
            BufferStore(going, ops.logical_and(BufferLoad(going, first), condition), first),
            Bind(active, BufferLoad(going, first)),
            If(ops.logical_not(ops.call(intrinsics.BARRIER_ANY, active)), seq(Break())),
        ]
        if loop_jumps(body):
            body, head = self._without_jumps(body, going, head)
        result = seq(before, While(_ALWAYS, seq(head, self.sequence(body, active))))
        return seq([stmt.at(loop) for stmt in result])

    def _without_jumps(self, body: Seq, going: Buffer, head: list[Stmt]) -> tuple[Seq, list[Stmt]]:
        """A jump would skip the barriers, so it only clears a flag that guards the rest of the iteration."""
        in_iteration, first = new_buffer("in_iteration", BOOL, (1,), "local"), (ops.as_expr(0),)

        def flagged(stmts: Seq) -> Seq:
            for position, stmt in enumerate(stmts):
                if isinstance(stmt, Break | Continue):
                    cleared = (in_iteration, going) if isinstance(stmt, Break) else (in_iteration,)
                    return seq(
                        stmts.stmts[:position],
                        [BufferStore(flag, ops.as_expr(False), first).at(stmt) for flag in cleared],
                    )
                if isinstance(stmt, If) and loop_jumps(seq(stmt)):
                    stmt = stmt.replace(then_body=flagged(stmt.then_body), else_body=flagged(stmt.else_body))
                    rest = If(BufferLoad(in_iteration, first), flagged(seq(stmts.stmts[position + 1 :]))).at(stmt)
                    return seq(stmts.stmts[:position], stmt, rest)
            return stmts

        return flagged(body), [*head, allocate(in_iteration), BufferStore(in_iteration, _ALWAYS, first)]
