"""Insert a barrier at each hazard in shared memory: where one thread may access what another has just used."""

import operator
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from tir.analysis.accesses import Access, AccessFinder, Guard, loop_of
from tir.analysis.dependence import may_depend_quickly, may_race_by_enumeration
from tir.analysis.jumps import loop_jumps
from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE
from tir.analysis.symbols import defined_symbols
from tir.analysis.uniformity import Uniformity, is_barrier, is_group
from tir.arith import Affine
from tir.arith.affine import collect
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, INT32, INT64, Allocate, Attr, Bind, Block, Break, BufferStore, Call, Evaluate, Expr, For, If, IRModule,
    LaunchThread, Node, PrimFunc, Seq, Stmt, Symbol, Var, While, intrinsics, mma, ops, ptx, rewrite, seq, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.function import OWN_BARRIERS
from tir.ir.target import WARP_SIZE
from tir.ir.tiles import COLLECTIVE, SHARED_OFFSET, THREAD_GROUP
from tir.transforms.base import prim_func_pass
from tir.transforms.kernels import rewrite_kernels
from tir.transforms.lift_barriers import lift_barriers
from tir.transforms.lower_blocks import ORDERED, lower_blocks
from tir.transforms.unify_thread_binding import unify_threads

# Past this many proofs for one statement, a barrier is cheaper than the time to find that it is needless.
_MAX_PROOFS = 128
_MBARRIER_UPDATES = (
    ptx.MBARRIER_ARRIVE, ptx.MBARRIER_ARRIVE_IN, ptx.MBARRIER_EXPECT, ptx.MBARRIER_EXPECT_BYTES, ptx.MBARRIER_WAIT,
    mma.CP_ASYNC_ARRIVE,
)  # fmt: skip
_NAMED_BARRIERS = range(15, 0, -1)  # Programs that name their own tend to start from 1.


@prim_func_pass
def ThreadSync(func: PrimFunc, storage_scope: str = "shared", *, mod: IRModule) -> PrimFunc:
    """
    Tile[t] = A[t]             ->    Tile[t] = A[t]
    B[t] = Tile[63 - t]              T.tvm_storage_sync("shared")
                                     B[t] = Tile[63 - t]

    A barrier goes in unless the accesses are proved independent. One run serves every shared scope. A region or
    a function with the attribute "tir.own_barriers" is left alone. In a tile kernel, a group of whole warps gets a
    named barrier of its own.
    """
    if storage_scope not in (*SHARED_SCOPES, WARP_SCOPE):
        raise TirError(f"ThreadSync cannot order the scope {storage_scope!r}", hint='write "shared"')
    if not (func.contains(Attr) or any(var.scope in SHARED_SCOPES for var in walk(func, Var))):
        return func
    func = lower_blocks(func) if func.contains(Block) else func
    return rewrite_kernels(unify_threads(func, mod), lambda kernel: synchronize(kernel, mod), unless=OWN_BARRIERS)


def synchronize(kernel: Seq, module: IRModule, has_named_barriers: bool = True) -> Stmt:
    planner = _Planner(kernel, module, has_named_barriers)
    planned, _ = planner.sequence(kernel)
    planned = lift_barriers(planned, planner.inserted) if planner.inserted else planned
    return rewrite(planned, {Attr: lambda attr: attr.body if attr.key in (COLLECTIVE, THREAD_GROUP) else attr})


class _Finder(AccessFinder):
    """A lowered tile operation states its accesses. Those of a group of threads have the group as their node."""

    def visit_attr(self, attr: Attr) -> None:
        first = len(self.accesses)
        if attr.key != COLLECTIVE:
            self.visit(attr.body)
        for kind, roots in attr.subject.items() if attr.key == COLLECTIVE else ():
            self.accesses += [Access(root, None, (), kind != "reads", kind == "updates", (), attr) for root in roots]
        if is_group(attr):
            self.accesses[first:] = [each._replace(node=attr) for each in self.accesses[first:]]

    def visit_call(self, call: Call) -> None:
        first = len(self.accesses)
        super().visit_call(call)
        if call.op in _MBARRIER_UPDATES:
            self.accesses[first:] = [
                each._replace(is_atomic=each.is_atomic or each.node is call) for each in self.accesses[first:]
            ]


def _is_copy(node: Node) -> bool:
    return isinstance(node, Call) and node.op is mma.CP_ASYNC


def _need_order(a: Access, b: Access) -> bool:
    """Two atomics or two new mbarriers need none, and no barrier could give one to two asynchronous copies."""
    first, second = (each.node.op if isinstance(each.node, Call) else None for each in (a, b))
    are_exempt = (a.is_atomic and b.is_atomic) or (first is second and first in (mma.CP_ASYNC, ptx.MBARRIER_INIT))
    return (a.is_write or b.is_write) and not are_exempt


def _copied_by(kernel: Seq, module: IRModule) -> list[Access]:
    """What the kernel's asynchronous copies read and write. They may do so as late as a wait."""
    if not any(call.op is mma.CP_ASYNC_WAIT for call in walk(kernel, Call)):
        return []
    finder = _Finder(module)
    issues = [attr for attr in walk(kernel, Attr) if attr.key == COLLECTIVE and attr.value == "issue"]
    accesses = [each for each in finder.find(rewrite(kernel, {Attr: _ungrouped})) if _is_copy(each.node)]
    accesses += [each for attr in issues for each in finder.find(attr)]
    return [each._replace(node=kernel) for each in accesses]


def _ungrouped(attr: Attr) -> Stmt:
    return attr.body if is_group(attr) else attr


def _barriers_of(group: Attr) -> list[Call]:
    """The program's named barriers for just these threads."""
    own = rewrite(group.body, {Attr: lambda attr: seq() if is_group(attr) else attr})
    named = [call for call in walk(own, Call) if call.op is ptx.NAMED_BARRIER]
    return [call for call in named if ops.constant_value(call.args[1]) == group.value[1]]


class _Summary(NamedTuple):
    """The accesses of a statement that no barrier of its own separates from what comes before and after."""

    opening: Sequence[Access] = ()
    closing: Sequence[Access] = ()
    has_barrier: bool = False  # On every path through it.


class _Pattern(NamedTuple):
    """An access as the constant term of each index, and a number that stands for all else about its address."""

    kind: int
    constants: tuple[int, ...]


class _Planner:
    """Places barriers as if all threads took the same path. `lift_barriers` then makes that so."""

    def __init__(self, kernel: Seq, module: IRModule, has_named_barriers: bool) -> None:
        self.inserted: set[Stmt] = set()
        self._numbers = ValueNumbering()
        self._kinds: dict[Hashable, int] = {}
        self._patterns: dict[int, tuple[_Pattern, Access]] = {}
        self._verdicts: dict[Hashable, bool] = {}
        self._kernel, self._finder, self._uniformity = kernel, _Finder(module), Uniformity(kernel)
        launches = [launch for launch in walk(kernel, LaunchThread) if launch.axis in BLOCK_AXES]
        self._threads = [launch.var for launch in launches if ops.constant_value(launch.extent) != 1]
        self._ordered = {pointer for attr in walk(kernel, Attr) if attr.key == ORDERED for pointer in attr.subject}
        self._copied = _copied_by(kernel, module)
        self._offsets = {
            each.data: place for each in walk(kernel, Allocate) if (place := each.annotations.get(SHARED_OFFSET))
        }
        self._groups = [attr for attr in walk(kernel, Attr) if is_group(attr)]
        calls = list(walk(kernel, Call)) if self._groups else []
        named = [call for call in calls if call.op in (ptx.NAMED_BARRIER, ptx.NAMED_BARRIER_ARRIVE)]
        self._group_barriers = {call for group in self._groups for call in _barriers_of(group)}
        # A barrier between groups that wait for each other could deadlock. They have ordered their accesses themselves.
        self._are_groups_ordered = not self._group_barriers.issuperset(named)
        self._are_groups_ordered |= any(call.op is ptx.MBARRIER_WAIT for call in calls)
        free = [each for each in _NAMED_BARRIERS if all(ops.constant_value(call.args[0]) != each for call in named)]
        whole_warps = dict.fromkeys(each.value for each in self._groups if not any(n % WARP_SIZE for n in each.value))
        self._barrier_numbers = dict(zip(whole_warps, free, strict=False)) if has_named_barriers else {}
        self._loop_depth = 0

    def _accesses(self, node: Node) -> list[Access]:
        found = self._finder.find(node)
        return [each for each in found if each.root.scope in SHARED_SCOPES or each.root in self._ordered]

    def _may_overlap(self, a: Var, b: Var) -> bool:
        x, y = self._offsets.get(a), self._offsets.get(b)
        return a is b or bool(x and y and x[0] < y[1] and y[0] < x[1])

    def _conflict(self, earlier: Iterable[Access], later: Sequence[Access], changed: Container[Symbol] = ()) -> bool:
        """Whether two threads may race on an element. The variables in `changed` have advanced between the two."""
        pairs = [(a, b) for a in earlier for b in later if self._may_overlap(a.root, b.root) and _need_order(a, b)]
        if self._are_groups_ordered:
            pairs = [(a, b) for a, b in pairs if not (is_group(a.node) and is_group(b.node))]

        def is_common(var: Var) -> bool:
            return var not in changed and self._uniformity.is_uniform(var)

        verdicts = {} if changed else self._verdicts

        def collide(a: Access, b: Access) -> bool:
            if a.root is not b.root:
                return True
            # Within one buffer, only the distance between the constants counts.
            x, y = self._pattern(a), self._pattern(b)
            key = (x.kind, y.kind, *map(operator.sub, x.constants, y.constants)) if a.buffer is b.buffer else (x, y)
            if key not in verdicts:
                tests = may_depend_quickly, may_race_by_enumeration
                verdicts[key] = all(test(a, b, self._threads, is_common) for test in tests)
            return verdicts[key]

        return bool(self._threads) and (len(pairs) > _MAX_PROOFS or any(collide(a, b) for a, b in pairs))

    def _barrier(self, before: Stmt) -> Stmt:
        barrier = ops.execute(intrinsics.BARRIER, "shared").at(before)
        self.inserted.add(barrier)
        return barrier

    def sequence(self, body: Seq) -> tuple[Seq, _Summary]:
        stmts: list[Stmt] = []
        opening: dict[Hashable, Access] = {}
        closing: dict[Hashable, Access] = {}
        has_barrier = False
        for part in (part for stmt in body for part in self._with_reads_split(stmt)):
            planned, summary = self._statement(part)
            if self._conflict(closing.values(), summary.opening):
                stmts.append(self._barrier(part))
                closing, has_barrier = {}, True
            stmts.append(planned)
            if not has_barrier:
                opening |= self._distinct(summary.opening)
            if summary.has_barrier:
                closing = {}
            closing |= self._distinct(summary.closing)
            has_barrier |= summary.has_barrier
        return body.replace(stmts=seq(stmts).stmts), _Summary([*opening.values()], [*closing.values()], has_barrier)

    def _distinct(self, accesses: Sequence[Access]) -> dict[Hashable, Access]:
        """One of each kind, so that a long run of like statements needs no more proofs than a short one."""
        return {
            (each.is_write, each.is_atomic, _is_copy(each.node), is_group(each.node), *self._pattern(each)): each
            for each in accesses
        }

    def _pattern(self, access: Access) -> _Pattern:
        if (known := self._patterns.get(id(access))) is None:
            forms = [
                collect(index, self._numbers) if index.dtype in (INT32, INT64) else Affine({self._numbers(index): 1})
                for index in access.indices
            ]
            rest = (access.root, access.buffer, id(access.context), *(tuple(form.terms.items()) for form in forms))
            pattern = _Pattern(self._kinds.setdefault(rest, len(self._kinds)), tuple(form.constant for form in forms))
            known = self._patterns[id(access)] = pattern, access  # Keeping the access keeps its id from reuse.
        return known[0]

    def _with_reads_split(self, stmt: Stmt) -> list[Stmt]:
        """Split a statement whose own reads may need a barrier before the rest of it."""
        lets: list[Stmt] = []

        def name(text: str, value: Expr) -> Var:
            bind = Bind(Var(text, value.dtype), value).at(stmt)
            lets.append(bind)
            self._uniformity.visit(bind)
            return bind.var

        def read_first(value: Expr) -> Expr:
            return name("value", value) if self._accesses(value) else value

        match stmt:
            case BufferStore(_, value, indices):
                accesses = self._accesses(stmt)
                reads = [each for each in accesses if each.node is not stmt]
                if self._conflict(reads, [each for each in accesses if each.node is stmt]):
                    stmt = stmt.replace(value=read_first(value), indices=tuple(map(read_first, indices)))
            case If(condition):
                stmt = stmt.replace(condition=read_first(condition))
                if stmt.else_body and not self._uniformity.is_uniform(condition) and self._branches_conflict(stmt):
                    taken = name("taken", stmt.condition)
                    halves = If(taken, stmt.then_body), If(ops.logical_not(taken), stmt.else_body)
                    return [*lets, *(half.at(stmt) for half in halves)]
            case For(_, start, stop):
                stmt = stmt.replace(start=read_first(start), stop=read_first(stop))
            case While(condition, body) if self._conflict(
                self._accesses(condition), self._accesses(body), defined_symbols(stmt)
            ):
                leave = If(ops.logical_not(condition), seq(Break().at(stmt))).at(stmt)
                stmt = stmt.replace(condition=ops.as_expr(True), body=seq(leave, body))
        return [*lets, stmt]

    def _branches_conflict(self, branch: If) -> bool:
        first, second = (self._accesses(branch.replace(**{other: seq()})) for other in ("else_body", "then_body"))
        return self._conflict(first, second)

    def _statement(self, stmt: Stmt) -> tuple[Stmt, _Summary]:
        match stmt:
            case Evaluate(value) | Bind(_, value) if is_barrier(value):
                return stmt, _Summary(self._accesses(stmt), (), True)
            case Evaluate(Call() as call) if call.op is ptx.CLUSTER_SYNC or call in self._group_barriers:
                return stmt, _Summary((), (), True)
            case Attr() if stmt.key == COLLECTIVE:
                # An asynchronous operation has a hazard with what comes before its issue, and after its wait.
                own = self._accesses(stmt)
                return stmt, _Summary(own if stmt.value != "wait" else (), own if stmt.value != "issue" else ())
            case Attr() if is_group(stmt):
                return self._group(stmt)
            case Evaluate(Call(_, mma.CP_ASYNC_WAIT)):
                return stmt, _Summary((), self._copied)
            case If(condition, then_body, else_body):
                with self._finder.within(Guard(condition, True)):
                    then_body, first = self.sequence(then_body)
                with self._finder.within(Guard(condition, False)):
                    else_body, second = self.sequence(else_body)
                both = _Summary(
                    [*first.opening, *second.opening],
                    [*first.closing, *second.closing],
                    first.has_barrier and second.has_barrier,
                )
                return stmt.replace(then_body=then_body, else_body=else_body), both
            case LaunchThread() if not stmt.axis.is_virtual:
                with self._finder.within(loop_of(stmt)):
                    body, summary = self.sequence(stmt.body)
                return stmt.replace(body=body), summary
            case For() | LaunchThread():
                with self._finder.within(loop_of(stmt)):
                    return self._loop(stmt, always_runs=(ops.constant_value(stmt.extent) or 0) > 0)
            case While(condition):
                planned, inner = self._loop(stmt, always_runs=ops.constant_value(condition) == 1)
                reads = self._accesses(condition)
                return planned, _Summary([*reads, *inner.opening], [*inner.closing, *reads], inner.has_barrier)
            case Attr():
                body, summary = self.sequence(stmt.body)
                return body if stmt.key == ORDERED else stmt.replace(body=body), summary
        accesses = self._accesses(stmt)
        return stmt, _Summary(accesses, accesses)

    def _group(self, group: Attr) -> tuple[Stmt, _Summary]:
        """To the code around it, a group's own barriers order nothing."""
        if group.value not in self._barrier_numbers:
            # The threads around it take part in its barriers.
            self.inserted.update(each for each in walk(group, Evaluate) if is_barrier(each.value))
            body, summary = self.sequence(group.body)
            opening, closing = ([each._replace(node=group) for each in accesses] for accesses in summary[:2])
            return group.replace(body=body), summary._replace(opening=opening, closing=closing)

        outer = self.inserted, self._uniformity
        self.inserted, self._uniformity = set(), Uniformity(self._kernel, within_groups=True)
        body, summary = self.sequence(group.body)
        twins = [each for each in self._groups if each.value == group.value and (each is not group or self._loop_depth)]
        later = [access for each in twins for access in self._accesses(each.body)]
        if self._are_groups_ordered and self._conflict(summary.closing, later, defined_symbols(self._kernel)):
            body = seq(body, self._barrier(group))
        body = lift_barriers(body, self.inserted, around=self._uniformity) if self.inserted else body
        self.inserted, self._uniformity = outer

        def named(call: Call) -> Expr:
            if call.op is intrinsics.BARRIER_ANY:
                message = (
                    "the threads of this group diverge in a loop that needs barriers, which only a whole block can"
                )
                raise TirError(message, group, "give all of them the same bounds, and guard the body with an `if`")
            is_own = call.op is intrinsics.BARRIER and is_barrier(call)
            return ops.call(ptx.NAMED_BARRIER, self._barrier_numbers[group.value], group.value[1]) if is_own else call

        accesses = self._accesses(group)
        return group.replace(body=rewrite(body, {Call: named})), _Summary(accesses, accesses)

    def _loop(self, loop: For | LaunchThread | While, always_runs: bool) -> tuple[Stmt, _Summary]:
        self._loop_depth += 1
        body, summary = self.sequence(loop.body)
        self._loop_depth -= 1
        if loop_jumps(body):
            summary = _Summary(summary.opening, self._accesses(body))
        if summary.closing and self._conflict(summary.closing, summary.opening, defined_symbols(loop)):
            # As late as it can be, so that the loads and the GEMMs before it are under way while the threads wait.
            users = [(at, own) for at, stmt in enumerate(body) if (own := self._accesses(stmt))]
            needy = (at for at, own in users if self._conflict(summary.closing, own, defined_symbols(loop)))
            first = 0 if loop_jumps(body) else next(needy, users[0][0])
            body = seq(body.stmts[:first], self._barrier(loop), body.stmts[first:])
            summary = _Summary([each for at, own in users if at < first for each in own], summary.closing, True)
        return loop.replace(body=body), summary._replace(has_barrier=summary.has_barrier and always_runs)
