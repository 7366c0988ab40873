"""Which `while` loops of a kernel may be spin loops, which wait for another thread."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from tir.extern.functions import is_atomic
from tir.ir import (
    Assert, Bind, BufferLoad, BufferStore, Call, Evaluate, Expr, For, If, Jump, Node, Return, Stmt, Var, While,
    intrinsics, walk,
)  # fmt: skip


class LoopExit(NamedTuple):
    inputs: set[Var]  # The variables, and the pointers of the buffers, that decide when the loop ends.
    may_wait: bool


def loop_exit(loop: While) -> LoopExit:
    inputs = set(_sources(loop.condition))
    statements = list(walk(loop.body, Bind, BufferStore, If, For, While))
    count = -1
    while count < len(inputs):
        count = len(inputs)
        for stmt in statements:
            if stmt.contains(Jump) or any(target in inputs for target in _targets(stmt)):
                inputs.update(source for operand in operands_of(stmt) for source in _sources(operand))
    has_atomic = any(is_atomic(call) and call.op is not intrinsics.STORE_RELEASE for call in walk(loop, Call))
    return LoopExit(inputs, has_atomic or not _advances(loop, inputs))


def _advances(loop: While, inputs: set[Var]) -> bool:
    """Whether some input depends on what an earlier iteration stored, so that the loop can end by itself."""
    moving = {store.buffer.data for store in walk(loop.body, BufferStore)}
    for stmt in walk(loop.body, Bind, BufferStore):
        if any(source in moving for operand in operands_of(stmt) for source in _sources(operand)):
            if isinstance(stmt, Bind):
                moving.add(stmt.var)
            elif isinstance(stmt, BufferStore) and stmt.buffer.data in inputs:
                return True
    return False


def _sources(expr: Expr) -> Iterator[Var]:
    for part in walk(expr, Var, BufferLoad):
        yield part.buffer.data if isinstance(part, BufferLoad) else cast(Var, part)


def _targets(stmt: Node) -> Iterator[Var]:
    for part in walk(stmt, Bind, BufferStore):
        yield part.var if isinstance(part, Bind) else cast(BufferStore, part).buffer.data


def operands_of(stmt: Stmt) -> Sequence[Expr]:
    """What a statement evaluates itself, apart from its body."""
    match stmt:
        case Bind(_, value) | Evaluate(value) | If(value) | While(value) | Assert(value) | Return(Expr() as value):
            return (value,)
        case BufferStore(_, value, indices):
            return (value, *indices)
        case For(_, start, stop):
            return start, stop
    return ()
