"""Finding the cluster barrier that only makes mbarriers known, and so needs no costly fence for all memory."""

from collections.abc import Iterator

from tir.ir import (
    Attr, BufferLoad, BufferStore, Call, Evaluate, FunctionCall, LaunchThread, PrimFunc, Seq, Stmt, ptx, walk,
)  # fmt: skip
from tir.ir.node import HAS_EFFECT, READS_MEMORY


def opening_sync(func: PrimFunc) -> Stmt | None:
    """A `T.cluster_sync()` before which the kernel has done nothing to memory but initialise barriers."""
    for stmt in _in_order(func.body) if func.is_kernel else ():
        match stmt:
            case Evaluate(Call(_, ptx.CLUSTER_SYNC)):
                return stmt if sum(each is stmt for each in walk(func, Evaluate)) == 1 else None
        if stmt.contains(BufferLoad, BufferStore, FunctionCall) or any(map(_touches_memory, walk(stmt, Call))):
            break
    return None


def _in_order(body: Seq) -> Iterator[Stmt]:
    for stmt in body:
        yield from _in_order(stmt.body) if isinstance(stmt, LaunchThread | Attr) else [stmt]


def _touches_memory(call: Call) -> bool:
    return call.op not in (ptx.MBARRIER_INIT, ptx.CLUSTER_RANK) and bool(call.op.effects & (READS_MEMORY | HAS_EFFECT))
