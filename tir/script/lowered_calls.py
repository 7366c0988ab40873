"""The calls that TVM's LowerDeviceKernelLaunch writes, which name a function of the module by its symbol."""

from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, Call, Evaluate, Expr, FunctionCall, IRModule, LaunchKernel, PrimFunc, Stmt, StringImm, ops,
    rewrite,
)  # fmt: skip
from tir.ir.function import DYNAMIC_SHARED, GLOBAL_SYMBOL, IS_KERNEL, LAUNCH_PARAMS
from tir.ir.intrinsics import CALL_EXTERN


def with_calls_by_symbol_resolved(module: IRModule) -> IRModule:
    """A `T.call_packed` of a kernel is its launch, and a `T.call_extern` of a function for the CPU is its call."""
    exposed = {func.attrs.get(GLOBAL_SYMBOL): func for func in module.values() if func.attrs.get(IS_KERNEL)}

    def callee(call: Call) -> PrimFunc | None:
        return exposed.get(call.args[0].value) if call.args and isinstance(call.args[0], StringImm) else None

    def as_call(call: Call) -> Expr:
        func = callee(call) if call.op is CALL_EXTERN else None
        return call if func is None or func.is_kernel else FunctionCall(func.return_type, func.name, call.args[1:])

    def as_launch(stmt: Evaluate) -> Stmt:
        call = stmt.value
        if not (isinstance(call, Call) and call.op.name in ("call_packed", "tvm_call_packed")):
            return stmt
        kernel = callee(call)
        return _launch(kernel, call) if kernel and kernel.is_kernel and LAUNCH_PARAMS in kernel.attrs else stmt

    if not exposed:
        return module
    return module.with_functions([rewrite(func, {Call: as_call, Evaluate: as_launch}) for func in module.values()])


def _launch(kernel: PrimFunc, call: Call) -> Stmt:
    """The kernel's own arguments are followed by one for each of its launch parameters."""
    tags, count, args = kernel.attrs[LAUNCH_PARAMS], len(kernel.params), call.args[1:]
    known = [*(axis.value for axis in GRID_AXES + BLOCK_AXES), DYNAMIC_SHARED]
    if not isinstance(tags, tuple) or any(tag not in known for tag in tags):
        raise TirError(f'"{LAUNCH_PARAMS}" is a list of thread axes, not {tags!r}', kernel)
    if len(args) != count + len(tags):
        message = f"`{kernel.name}` takes {count} arguments and {len(tags)} launch parameters, but is given {len(args)}"
        raise TirError(message, call)
    given = dict(zip(tags, args[count:], strict=True))
    *extents, shared_bytes = (ops.as_expr(given.get(tag, int(tag != DYNAMIC_SHARED))) for tag in known)
    return LaunchKernel(kernel.name, tuple(extents[:3]), tuple(extents[3:]), shared_bytes, args[:count])
