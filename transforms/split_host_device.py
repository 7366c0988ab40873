"""Separate host from device: mark the device regions, outline each as a kernel, and launch it."""

from tir.analysis.calls import callees
from tir.analysis.launch import LaunchShape, binds_thread, starts_kernel
from tir.analysis.symbols import definitions, free_symbols, free_vars, variables_of
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, INT32, Allocate, Assert, Attr, Bind, Buffer, DeclBuffer, DeviceRegion, Evaluate, Expr, For,
    FunctionCall, IRModule, Jump, LaunchKernel, LaunchThread, PrimFunc, Return, Rewriter, Seq, Stmt, Symbol, Target,
    Var, indexing, ops, seq, substitute, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import (
    CALLING_CONV, DYNAMIC_SHARED, GLOBAL_SYMBOL, IS_KERNEL, KERNEL_LAUNCH, LAUNCH_PARAMS, NO_ALIAS, READ_ONCE, RESTRICT,
    TARGET, is_for_cpu,
)  # fmt: skip
from tir.ir.print_expr import NameTable
from tir.ir.node import nodes_in
from tir.ir.stmt import fixed
from tir.ir.traversal import Renamer
from tir.transforms.base import module_pass, prim_func_pass
from tir.transforms.lower_blocks import plain_attributes


@prim_func_pass
def AnnotateDeviceRegions(func: PrimFunc) -> PrimFunc:
    """
    b = T.launch_thread("blockIdx.x", n)    ->    with T.device_region(T.target("cuda")):
    ...                                               b = T.launch_thread("blockIdx.x", n)
                                                      ...

    The attribute "device_scope" starts a region too, which has one thread unless it launches more.
    """
    return func if func.is_kernel else _RegionMarker(_device_target(func)).visit(func)


def _device_target(func: PrimFunc) -> Target | None:
    if func.target is None or is_for_cpu(func.target):
        return None
    return Target.of({key: value for key, value in func.target.to_dict().items() if key != "host"})


class _RegionMarker(Rewriter):
    def __init__(self, target: Target | None) -> None:
        super().__init__()
        self._target = target

    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        return region

    def visit_for(self, stmt: For | LaunchThread) -> Stmt:
        return DeviceRegion(seq(stmt), self._target) if starts_kernel(stmt) else self.visit_children(stmt)

    visit_launch_thread = visit_for

    def visit_attr(self, attr: Attr) -> Stmt:
        is_region = attr.key == "device_scope" and self._target is not None
        return DeviceRegion(seq(attr), self._target) if is_region else self.visit_children(attr)


@module_pass
def SplitHostDevice(module: IRModule) -> IRModule:
    """Replace every region by a call to a new kernel that shares no variable with the host.

    with T.device_region():    ->    Module.main_kernel(A.data, n)
        body(A, n)

    The pointers come first, and then the scalars, each in the order of their names. Code under a "target" attribute
    for the CPU becomes a function that returns an error code.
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
        kernel = self._function_of(region.body, region.target or _device_target(self._host)).at(region)

        def positions(pointers: object) -> list[int]:
            chosen = nodes_in(pointers)
            return [position for position, var in enumerate(kernel.params) if any(var is each for each in chosen)]

        attrs = {
            **plain_attributes(region.attrs),
            RESTRICT: positions(region.restrict),
            READ_ONCE: positions(region.attrs.get(READ_ONCE)),
        }
        return Evaluate(self._call(kernel.with_attr({key: value for key, value in attrs.items() if value})))

    def visit_attr(self, attr: Attr) -> Stmt:
        is_for_function = attr.key == TARGET and isinstance(attr.subject, Target) and is_for_cpu(attr.subject)
        if not is_for_function or attr.contains(Jump):
            return self.visit_children(attr)
        func = self._function_of(seq(self.visit(attr.body), Return(ops.as_expr(0))), attr.subject).at(attr)
        code = Bind(Var("error_code"), self._call(func.replace(return_type=INT32)))
        return seq(code, Assert(code.var == 0, "Error executing compute kernel"))

    def _function_of(self, code: Seq, target: Target | None) -> PrimFunc:
        free = free_symbols(code)
        buffers = sorted((each for each in free if isinstance(each, Buffer)), key=lambda each: each.name)
        body = seq([DeclBuffer(each).at(each) for each in buffers], code)
        # A variable that only sizes the grid counts too: the launch is later derived from the kernel alone.
        captured = tuple(sorted(variables_of([*buffers, *free]), key=lambda var: (not var.dtype.is_handle, var.name)))
        func = PrimFunc(self._names.fresh(f"{self._host.name}_kernel"), captured, (), (), body)
        # "tir.noalias" is TVM's mark of every kernel. The back end relies on "tir.restrict" alone, which is proved.
        return func.with_attr({IS_KERNEL: True, NO_ALIAS: True, **({TARGET: target} if target else {})})

    def _call(self, func: PrimFunc) -> Expr:
        self.kernels.append(with_fresh_symbols(func))
        return FunctionCall(func.return_type, func.name, func.params).at(func)


@module_pass
def ConvertSSA(module: IRModule) -> IRModule:
    """Give a new variable or buffer to every definition but the first, and to the uses in its scope.

    Threads are definitions like any other, and their extents are uses like any other.
    """
    symbols = [symbol for func in module.values() for symbol, _ in definitions(func)]
    if len(set(symbols)) == len(symbols):
        return module
    renamer = _RepeatRenamer()
    return module.with_functions([renamer.visit(func) for func in module.values()])


class _RepeatRenamer(Renamer):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Symbol] = set()

    def needs_new(self, symbol: Symbol) -> bool:
        is_repeat = symbol in self._seen
        self._seen.add(symbol)
        return is_repeat


@module_pass
def LowerDeviceKernelLaunch(module: IRModule) -> IRModule:
    """
    Module.kernel(A.data, m)    ->    T.launch_kernel("kernel", [A.data, m], grid=(m // 8, 1, 1), block=(8, 1, 1))

    The extents in the kernel are in terms of its parameters, and the caller's arguments take their place. A function
    for a GPU is a kernel if a function for the CPU calls it, even if it is not marked as one.
    """
    exposed = {
        name: None
        for caller in module.values()
        for name in callees(caller)
        if name in module and (module[name].is_kernel or _leaves_back_end(caller, module[name]))
    }
    if not exposed:
        return module
    module = module.with_functions([_exposed(func) if name in exposed else func for name, func in module.items()])
    return module.with_functions([_Launcher(module, func).visit(func) for func in module.values()])


def _leaves_back_end(caller: PrimFunc, callee: PrimFunc) -> bool:
    here, there = caller.target, callee.target
    return here is not None and there is not None and is_for_cpu(here) and here.kind != there.kind


def _exposed(func: PrimFunc) -> PrimFunc:
    """With the attributes by which TVM says how another back end calls it."""
    func = func.with_attr({GLOBAL_SYMBOL: func.attrs.get(GLOBAL_SYMBOL, func.name), IS_KERNEL: True})
    if not func.is_kernel:
        return func
    bound = (each.axis for each in walk(func, For, LaunchThread) if binds_thread(each))
    axes = {axis.value: None for axis in bound if axis and not axis.is_virtual}
    is_dynamic = any(each.buffer.scope() == "shared.dyn" for each in walk(func, Allocate))
    return func.with_attr({CALLING_CONV: KERNEL_LAUNCH, LAUNCH_PARAMS: [*axes, *[DYNAMIC_SHARED] * is_dynamic]})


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
        lets: list[Stmt] = []
        # An argument may size the grid too, and must be evaluated once.
        args = zip(kernel.params, call.args, strict=True)
        values = {param: fixed(self.visit(arg), param.name, lets) for param, arg in args}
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
