"""Where CUDA code needs more ordering than its plain instructions give, and where less will do."""

from collections.abc import Iterator, Sequence

from tir.analysis.calls import reachable
from tir.ir import (
    AddressOf, Attr, BufferLoad, BufferStore, Call, Evaluate, For, FunctionCall, IRModule, LaunchThread, PrimFunc, Seq,
    Stmt, StringImm, Var, intrinsics, ops, ptx, walk,
)  # fmt: skip
from tir.ir.node import HAS_EFFECT, READS_MEMORY


def acquiring_atomics(func: PrimFunc, module: IRModule) -> dict[int, str]:
    """The helper to wrap each in, by the `id` of its call. There are none unless something fences or releases.

    A kernel may learn from an atomic that another thread has published data. CUDA's atomics are relaxed, so the loads
    after one could still be answered from a stale line of the L1 cache.
    """
    names = reachable(module, [func.name]) if func.is_kernel else module
    calls = (call for name in names for call in walk(module[name], Call))
    publishers = [call for call in calls if call.op in (intrinsics.FENCE, intrinsics.STORE_RELEASE)]
    if not publishers:
        return {}
    is_in_block = all(isinstance(scope := call.args[0], StringImm) and scope.value == "block" for call in publishers)
    unused = {id(stmt.value) for stmt in walk(func, Evaluate)}
    used = [id(call) for call in walk(func, Call) if call.op in intrinsics.ATOMICS and id(call) not in unused]
    return dict.fromkeys(used, "acquired_in_block" if is_in_block else "acquired")


def opening_sync(func: PrimFunc) -> Stmt | None:
    """A `T.cluster_sync()` before which the kernel has done nothing to memory but initialise mbarriers.

    It only has to publish those, and so needs no costly fence for all memory.
    """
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
    is_exempt = call.op in (ptx.MBARRIER_INIT, ptx.CLUSTER_RANK) or call.op.name == "tvm_warp_shuffle"
    return not is_exempt and bool(call.op.effects & (READS_MEMORY | HAS_EFFECT))


def wgmma_accumulators(func: PrimFunc) -> set[Var]:
    operands = [call.args[0] for call in walk(func, Call) if call.op is ptx.WGMMA]
    return {each.buffer.data for each in operands if isinstance(each, AddressOf)}


def leaves_wgmma_in_flight(loop: For) -> bool:
    """Such a loop must stay rolled. With two copies of its body, ptxas reads the accumulator before the last wait."""
    return any(call.op is ptx.WGMMA_WAIT and ops.constant_value(call.args[0]) for call in walk(loop, Call))


def with_pinned_registers(call: Call, text: str, accumulators: Sequence[str]) -> list[str]:
    """The lines of a wgmma fence or wait. NVRTC does not know that either orders the uses of the accumulators."""
    pins = [f"pin_registers({name});" for name in accumulators]
    return [*pins, f"{text};"] if call.op is ptx.WGMMA_FENCE else [f"{text};", *pins]
