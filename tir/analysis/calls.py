"""Which functions of a module call which, and on which side each runs."""

import graphlib
from collections.abc import Iterable

from tir.analysis.launch import starts_kernel
from tir.errors import TirError
from tir.ir import (
    Call, DeviceRegion, Expr, For, FunctionCall, IRModule, LaunchKernel, LaunchThread, Node, PrimFunc, walk,
)  # fmt: skip
from tir.ir.intrinsics import ATOMICS
from tir.ir.node import HAS_EFFECT


def callees(node: Node) -> dict[str, Node]:
    """The names that `node` calls or launches, each with its last call."""
    calls: Iterable[Node] = walk(node, FunctionCall, LaunchKernel)
    return {call.callee if isinstance(call, FunctionCall) else call.kernel: call for call in calls}  # type: ignore[attr-defined]


def callees_first(module: IRModule) -> list[str]:
    """The names of the functions, each after all that it calls. Recursion is refused."""
    calls = {name: callees(func) for name, func in module.items()}
    graph = {name: [callee for callee in calls[name] if callee in module] for name in module}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
    message = f"functions cannot be recursive: {' -> '.join(cycle)}"
    raise TirError(message, at=calls[cycle[-2]][cycle[-1]], hint="write a loop instead")


def reachable(module: IRModule, roots: Iterable[str], through_kernels: bool = True) -> list[str]:
    """`roots` and all that they call, directly or not, each after its callees."""
    found: dict[str, None] = {}
    seen: set[str] = set()

    def follow(name: str) -> None:
        if name in module and name not in seen and (through_kernels or not module[name].is_kernel):
            seen.add(name)
            for callee in callees(module[name]):
                follow(callee)
            found[name] = None

    for root in roots:
        follow(root)
    return list(found)


def device_functions(module: IRModule) -> list[str]:
    """The kernels, and the functions that device code calls."""
    roots = [name for name, func in module.items() if func.is_kernel]
    for func in module.values():
        if func.contains(FunctionCall):
            regions: Iterable[Node] = walk(func, For, LaunchThread, DeviceRegion)
            roots += [name for region in regions if starts_kernel(region) for name in callees(region)]
    return reachable(module, roots)


def only_stores(value: Expr, module: IRModule) -> bool:
    """Whether it is an atomic, or a call that needs no other thread, as one with a barrier would."""
    if not isinstance(value, FunctionCall):
        return isinstance(value, Call) and value.op in ATOMICS
    called = [module[name] for name in reachable(module, [value.callee])]
    calls = [call for func in called for call in walk(func, Call)]
    return bool(called) and all(call.op in ATOMICS or not call.op.effects & HAS_EFFECT for call in calls)


def is_only_called_from_python(func: PrimFunc, module: IRModule) -> bool:
    """Whether the checks on a call's arguments cover every run of `func`."""
    return func in module.entries() and not any(func.name in callees(other) for other in module.values())
