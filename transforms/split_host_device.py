"""Separate host from device: mark the device regions, outline each as a kernel, and launch it."""

from tir.analysis.launch import LaunchShape, starts_kernel
from tir.analysis.symbols import free_symbols, free_vars
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, VOID, Bind, Buffer, DeclBuffer, DeviceRegion, Evaluate, Expr, For, FunctionCall, IRModule,
    LaunchKernel, LaunchThread, PrimFunc, Rewriter, Stmt, Symbol, Var, indexing, ops, seq, substitute,
    with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import IS_KERNEL, READ_ONCE, RESTRICT, TARGET
from tir.ir.print_expr import NameTable
from tir.ir.node import nodes_in
from tir.ir.traversal import Renamer
from tir.transforms.base import module_pass, prim_func_pass
from tir.transforms.lower_blocks import plain_attributes


@prim_func_pass
def AnnotateDeviceRegions(func: PrimFunc) -> PrimFunc:
    """
    b = T.launch_thread("blockIdx.x", n)    ->    with T.device_region():
    ...                                               b = T.launch_thread("blockIdx.x", n)
                                                      ...
    """
    return func if func.is_kernel else _RegionMarker().visit(func)


class _RegionMarker(Rewriter):
    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        return region

    def visit_for(self, stmt: For | LaunchThread) -> Stmt:
        return DeviceRegion(seq(stmt)) if starts_kernel(stmt) else self.visit_children(stmt)

    visit_launch_thread = visit_for


@module_pass
def SplitHostDevice(module: IRModule) -> IRModule:
    """Replace every region by a call to a new kernel that shares no variable with the host.

    with T.device_region():    ->    Module.main_kernel(A.data, n)
        body(A, n)
    """
    names = NameTable(module.__contains__)
    functions: list[PrimFunc] = []
    for func in module.values():
        outliner = _Outliner(func, names)
        functions += [outliner.visit(func), *outliner.kernels]
    return module.with_functions(functions) if len(functions) > len(module) else module


class _Outliner(Rewriter):
    def __init__(self, host: PrimFunc, names: NameTable) -> None:
        super().__init__()
        self._host, self._names = host, names
        self.kernels: list[PrimFunc] = []

    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        buffers = [DeclBuffer(symbol).at(symbol) for symbol in free_symbols(region.body) if isinstance(symbol, Buffer)]
        body = seq(buffers, region.body)
        # A variable that only sizes the grid counts too: the launch is later derived from the kernel alone.
        captured = tuple(sorted(free_vars(body), key=lambda var: not var.dtype.is_handle))
        kernel = PrimFunc(self._names.fresh(f"{self._host.name}_kernel"), captured, (), (), body).at(region)

        def positions(pointers: object) -> list[int]:
            chosen = nodes_in(pointers)
            return [position for position, var in enumerate(captured) if any(var is each for each in chosen)]

        attrs = {
            **plain_attributes(region.attrs),
            IS_KERNEL: True,
            TARGET: self._host.target or region.target,
            RESTRICT: positions(region.restrict),
            READ_ONCE: positions(region.attrs.get(READ_ONCE)),
        }
        self.kernels.append(with_fresh_symbols(kernel).with_attr({key: value for key, value in attrs.items() if value}))
        return Evaluate(FunctionCall(VOID, kernel.name, captured).at(region))


@module_pass
def ConvertSSA(module: IRModule) -> IRModule:
    """Give a new variable or buffer to every definition but the first, and to the uses in its scope.

    Threads are definitions like any other, and their extents are uses like any other.
    """
    renamer = _RepeatRenamer()
    functions = [renamer.visit(func) for func in module.values()]
    return module if all(func is module[func.name] for func in functions) else module.with_functions(functions)


class _RepeatRenamer(Renamer):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Symbol] = set()

    def needs_new(self, symbol: Symbol) -> bool:
        is_repeat = symbol in self._seen
        self._seen.add(symbol)
        return is_repeat


@prim_func_pass
def LowerDeviceKernelLaunch(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    Module.kernel(A.data, m)    ->    T.launch_kernel("kernel", [A.data, m], grid=(m // 8, 1, 1), block=(8, 1, 1))

    The extents in the kernel are in terms of its parameters, and the caller's arguments take their place.
    """
    return _Launcher(mod, func).visit(func)


class _Launcher(Rewriter):
    def __init__(self, module: IRModule, caller: PrimFunc) -> None:
        super().__init__()
        self._module, self._caller = module, caller

    def _kernel_of(self, value: Expr) -> PrimFunc | None:
        callee = self._module.functions.get(value.callee) if isinstance(value, FunctionCall) else None
        return callee if callee and callee.is_kernel else None

    def visit_function_call(self, call: FunctionCall) -> Expr:
        if self._kernel_of(call):
            raise TirError(
                f"`{call.callee}` is a kernel, and returns no value", call, "call it in a statement of its own"
            )
        return self.visit_children(call)

    def visit_evaluate(self, stmt: Evaluate) -> Stmt:
        call, kernel = stmt.value, self._kernel_of(stmt.value)
        if kernel is None or not isinstance(call, FunctionCall):
            return self.visit_children(stmt)
        if self._caller.is_kernel:
            raise TirError(f"the kernel `{kernel.name}` can be launched only from the host", call)
        if len(call.args) != len(kernel.params):
            raise TirError(f"`{kernel.name}` takes {len(kernel.params)} arguments, but is given {len(call.args)}", call)
        lets: list[Bind] = []
        values: dict[Var, Expr] = {}
        for param, arg in zip(kernel.params, call.args, strict=True):
            if not arg.is_pure:  # It may size the grid too, and must be evaluated once.
                lets.append(Bind(Var(param.name, arg.dtype), self.visit(arg)))
                arg = lets[-1].var
            values[param] = arg
        shape = LaunchShape(kernel.body)
        extents = shape.extents()
        sizes = [extents.get(axis, ops.as_expr(1)) for axis in GRID_AXES + BLOCK_AXES] + [_dynamic_shared_bytes(shape)]
        for size in sizes:
            _check_known_to_host(size, kernel, call)
        *dims, shared_bytes = (substitute(size, values) for size in sizes)
        grid, block = tuple(dims[:3]), tuple(dims[3:])
        return seq(lets, LaunchKernel(kernel.name, grid, block, shared_bytes, tuple(values.values())))


def _check_known_to_host(size: Expr, kernel: PrimFunc, call: FunctionCall) -> None:
    prefix, hint = f"the launch of `{kernel.name}` depends on", "pass it as a scalar"
    if not size.is_pure:
        raise TirError(f"{prefix} `{size}`, which the host cannot read", size if size.span else call, hint)
    for var in free_vars(size):
        if not any(var is param for param in kernel.params):
            raise TirError(f"{prefix} `{var.name}`, which is not one of its parameters", call, hint)


def _dynamic_shared_bytes(shape: LaunchShape) -> Expr:
    dynamic = [allocation for allocation in shape.shared if allocation.buffer.scope() == "shared.dyn"]
    if not dynamic:
        return ops.as_expr(0)
    buffer = dynamic[0].buffer
    size = shape.from_outside(indexing.flat_size(buffer) * buffer.dtype.bytes)
    if size is None or len(dynamic) > 1:
        hint = "run MergeSharedMemoryAllocations first"
        raise TirError(
            "a kernel has one dynamic shared buffer, whose size is known before it starts", dynamic[-1], hint
        )
    return size
