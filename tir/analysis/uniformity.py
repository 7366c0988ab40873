"""Which values and branches may differ between the threads of a block."""

from collections.abc import Container

from tir.analysis.accesses import find_accesses
from tir.ir import (
    BLOCK_AXES, AllReduce, Attr, Bind, BufferLoad, BufferStore, Call, Evaluate, Expr, For, FunctionCall, If, Jump,
    LaunchThread, Node, Return, Seq, Stmt, StringImm, Var, Visitor, While, intrinsics, ops, ptx, walk,
)  # fmt: skip
from tir.ir.checks import is_check
from tir.ir.stmt import heads_of
from tir.ir.tiles import COLLECTIVE, THREAD_GROUP, is_parallel


def is_barrier(node: Node) -> bool:
    """Whether `node` is a call at which all threads of a block wait."""
    if not isinstance(node, Call):
        return False
    if node.op is intrinsics.BARRIER:
        return not (isinstance(scope := node.args[0], StringImm) and scope.value == "warp")
    return node.op in (intrinsics.BARRIER_ANY, ptx.SYNC_GRID)


def is_group(stmt: Node) -> bool:
    return isinstance(stmt, Attr) and stmt.key == THREAD_GROUP


class Uniformity(Visitor):
    """A branch or a loop with a barrier of the author's in it is taken to be uniform, as CUDA demands.

    So is one with a lowered tile operation. With `within_groups`, only the threads of one group are compared.
    """

    def __init__(
        self,
        kernel: Stmt,
        ignoring: Container[Stmt] = (),
        within_groups: bool = False,
        around: "Uniformity | None" = None,
    ) -> None:
        self._ignored, self._within_groups = ignoring, within_groups
        self._varying: set[Var | Stmt] = set()  # Variables, pointers to local memory, and divergent loops.
        self._varying.update(around._varying if around else ())
        self._loops: list[For | While] = []
        self._is_divergent = False
        for access in find_accesses(kernel, inlines_lets=False):
            is_indirect = access.buffer is None or access.buffer.data is not access.root
            if access.is_write and is_indirect and access.root.scope == "local":
                self._varying.add(access.root)
        count = -1
        while count != len(self._varying):
            count = len(self._varying)
            self.visit(kernel)

    def is_uniform(self, expr: Expr) -> bool:
        match expr:
            case Var():
                return expr not in self._varying
            case BufferLoad(buffer) if buffer.data in self._varying:
                return False
            case Call(_, op) if op is intrinsics.BARRIER_ANY or op.name == "tvm_thread_invariant":
                return True
            case Call() | FunctionCall() if expr.own_effects() and not is_check(expr):
                return False
        for part in expr._children():  # noqa: SIM110  A generator would recurse on the C stack.
            if isinstance(part, Expr) and not self.is_uniform(part):
                return False
        return True

    def diverges(self, stmt: If | For | While) -> bool:
        """Whether threads that reach `stmt` together may go different ways in it."""
        if stmt not in self._varying and all(map(self.is_uniform, heads_of(stmt))):
            return False
        if isinstance(stmt, If) and any(is_group(each) for each in (*stmt.then_body, *stmt.else_body)):
            return not self._within_groups
        if any(attr.key == COLLECTIVE for attr in walk(stmt, Attr)) and not any(map(is_group, walk(stmt, Attr))):
            return False
        return not any(is_barrier(each.value) and each not in self._ignored for each in walk(stmt, Evaluate))

    def _nested(self, stmt: If | For | While, *bodies: Seq) -> None:
        outer = self._is_divergent
        self._is_divergent |= self.diverges(stmt)
        for body in bodies:
            self.visit(body)
        self._is_divergent = outer

    def visit_launch_thread(self, launch: LaunchThread | For) -> None:
        if launch.axis in BLOCK_AXES and ops.constant_value(launch.extent) != 1:
            self._varying.add(launch.var)
        self.visit(launch.body)

    def visit_bind(self, bind: Bind) -> None:
        if not self.is_uniform(bind.value):
            self._varying.add(bind.var)

    def visit_buffer_store(self, store: BufferStore) -> None:
        if store.buffer.scope() == "local" and (
            self._is_divergent or not all(map(self.is_uniform, (store.value, *store.indices)))
        ):
            self._varying.add(store.buffer.data)

    def visit_all_reduce(self, reduce: AllReduce) -> None:
        self._varying.update(place.buffer.data for place in reduce.destinations if place.buffer.scope() == "local")

    def visit_if(self, branch: If) -> None:
        self._nested(branch, branch.then_body, branch.else_body)

    def visit_for(self, loop: For | While) -> None:
        if isinstance(loop, For) and loop.axis is not None:
            self.visit_launch_thread(loop)
            return
        if isinstance(loop, For) and (is_parallel(loop) or self.diverges(loop)):
            self._varying.add(loop.var)
        self._loops.append(loop)
        self._nested(loop, loop.body)
        self._loops.pop()

    visit_while = visit_for

    def visit_jump(self, jump: Jump) -> None:
        if self._is_divergent and self._loops and not isinstance(jump, Return):
            self._varying.add(self._loops[-1])
