"""Refuse, by name, what script can say and no target can run."""

from tir.analysis.accesses import find_accesses
from tir.analysis.calls import callees, callees_first, device_functions, reachable
from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE, binds_thread, starts_kernel
from tir.analysis.tile_kernels import has_tile_kernel
from tir.errors import ScheduleError, TirError
from tir.extern.sources import is_imported, sources_of
from tir.ir import (
    AllReduce, Binary, Buffer, Call, Constant, DeviceRegion, DType, Expr, For, IRModule, LaunchThread, Node, PrimFunc,
    Return, Storage, Symbol, Visitor, checks, intrinsics, mma, ops, ptx, walk,
)  # fmt: skip
from tir.ir.function import IS_KERNEL, UNFINISHED
from tir.ir.intrinsics import Intrinsic
from tir.ir.target import gpu_of
from tir.ir.tiles import FRAGMENT, PORTABLE_OPS, is_tile_kernel
from tir.transforms.base import module_pass

_SCOPES = ("global", "local", *SHARED_SCOPES, WARP_SCOPE)
_NEED_THREADS = (intrinsics.BARRIER_ANY, intrinsics.ACTIVE_MASK, *intrinsics.WARP_EXCHANGES)
_USE_SIMULATOR = 'build it for "cuda", or for "cuda-sim" to run it without a GPU'
_USE_THREADS = "put it under a thread binding"


@module_pass
def VerifySupported(module: IRModule) -> IRModule:
    """Check the functions that the module's entries reach, and drop the others."""
    callees_first(module)  # It refuses recursion.
    entries = [func.name for func in module.entries()]
    if not entries:
        raise TirError(
            "the module has no function that can be called from the host",
            hint="write one that launches its kernels" if module else None,
        )
    used = reachable(module, entries)
    if len(used) < len(module):
        module = module.with_functions([func for func in module.values() if func.name in used])
    on_device = device_functions(module)
    for func in module.values():
        if reason := func.attrs.get(UNFINISHED):
            hint = "move the blocks under the same thread loops, or give the buffer a wider scope"
            raise ScheduleError(f"the schedule of `{func.name}` is not finished: {reason}", func, hint)
        _Checker(func, func.name in on_device, sources_of(module.values())).visit(func)
        _refuse_writes_to_constants(func, module)
        for name, call in callees(func).items():
            for size in module[name].sizes:
                hint = f"make `{size.name}` a parameter of `{name}`"
                raise TirError(
                    f"`{name}` is called with pointers, so its symbolic size `{size.name}` cannot be inferred",
                    call,
                    hint,
                )
    return module


def _refuse_writes_to_constants(func: PrimFunc, module: IRModule) -> None:
    """The verifier has seen to direct writes. These go through a view or another function."""
    constants = {each.data: each.buffer for each in walk(func, Constant)}
    for access in find_accesses(func.body, module) if constants else ():
        # What an external function does with a pointer is not known.
        if access.is_write and access.root in constants and not isinstance(access.node, Call):
            raise TirError(f"`{constants[access.root].name}` is constant, and this writes it", access.node)


def _computed_types(node: Node) -> list[DType]:
    """The types of what an operation takes and gives, unless it only moves or converts values."""
    match node:
        case Binary(a):
            return [a.dtype]
        case Call(dtype, op, args) if op not in (intrinsics.REINTERPRET, checks.CHECK_INDEX):
            return [dtype, *(arg.dtype for arg in args)]
        case PrimFunc():
            return [node.return_type]
    return []


class _Checker(Visitor):
    def __init__(self, func: PrimFunc, on_device: bool, sources: tuple[str, ...]) -> None:
        self._func, self._on_device, self._sources = func, on_device, sources
        self._is_for_cpu = func.target is not None and not func.target.is_gpu
        self._site: Node = func
        self._in_region = self._in_tile_kernel = False
        if func.attrs.get(IS_KERNEL) and self._is_for_cpu:
            raise TirError(f'`{func.name}` is a GPU kernel, and the target is "llvm"', func, _USE_SIMULATOR)

    def _refuse(self, message: str, hint: str | None = None) -> TirError:
        return TirError(message, self._site, hint)

    def visit_node(self, node: Node) -> None:
        if isinstance(node, Buffer):
            return
        outer = self._site, self._in_region, self._in_tile_kernel
        self._site = node if node.span and node.child_fields else self._site
        self._check(node)
        self.visit_children(node)
        self._site, self._in_region, self._in_tile_kernel = outer

    def define(self, symbol: Symbol, binder: Node) -> None:
        if not symbol.dtype.is_computable:
            raise TirError(f"no target can compute with the type {symbol.dtype} of `{symbol.name}`", symbol)
        if symbol.dtype.is_packed:
            self._check_packed(symbol, binder)
        if isinstance(symbol, Buffer) and symbol.dtype.is_handle:
            raise TirError(f"no target can keep pointers in a buffer, as `{symbol.name}` does", symbol)
        # A CPU has one kind of memory, which serves for every scope.
        is_gpu_storage = isinstance(binder, Storage) and not self._is_for_cpu
        if (
            isinstance(symbol, Buffer)
            and is_gpu_storage
            and symbol.scope() not in (*_SCOPES, *[FRAGMENT] * self._in_tile_kernel)
        ):
            hint = f"the scopes are {', '.join(_SCOPES)}"
            raise TirError(f'a kernel cannot have the scope "{symbol.scope()}" of `{symbol.name}`', binder, hint)
        super().define(symbol, binder)

    def _check_packed(self, symbol: Symbol, binder: Node) -> None:
        name, dtype = symbol.name, symbol.dtype
        if not isinstance(symbol, Buffer):
            if isinstance(binder, PrimFunc):
                raise TirError(f"the parameter `{name}` cannot be {dtype}, which is only for storage", symbol)
        elif ops.constant_value(symbol.elem_offset) != 0 or (dtype.lanes > 1 and dtype.lanes % 2):
            raise TirError(f"`{name}` holds {dtype}, so it can have no elem_offset and no odd number of lanes", symbol)

    def _check_hardware(self, op: Intrinsic, feature: str, is_device_code: bool) -> None:
        if self._in_tile_kernel and op in PORTABLE_OPS:
            return
        if op is ptx.MULTIPROCESSOR_COUNT and not self._func.is_kernel and has_tile_kernel(self._func):
            return
        if self._is_for_cpu:
            raise self._refuse(f'T.{op.name} needs a GPU, and the target is "llvm"', _USE_SIMULATOR)
        if op.is_for_host and is_device_code:
            raise self._refuse(f"T.{op.name} belongs in host code", "give it a name before the kernel")
        if not op.is_for_host and not is_device_code:
            raise self._refuse(f"T.{op.name} belongs in a kernel", _USE_THREADS)
        gpu_of(self._func.target).require(feature, f"T.{op.name}", self._site)

    def _check(self, node: Node) -> None:
        is_device_code = self._on_device or self._in_region
        if isinstance(node, Expr) and not node.dtype.is_computable:
            raise self._refuse(f"no target can compute with the type {node.dtype}")
        for dtype in _computed_types(node):
            if dtype.is_packed:
                raise self._refuse(f"{dtype} is only for storage", f"cast it to {dtype.compute_type} first")
        if isinstance(node, Call) and isinstance(node.op, intrinsics.Foreign):
            raise self._refuse(f"T.{node.op.name} can be parsed and printed, but no target of tir's runs it")
        if isinstance(node, Call) and not is_device_code and is_imported(node, self._sources):
            message = f"{node.args[0]} is a function of T.import_source, which only a kernel can call"
            raise self._refuse(message, f'{_USE_THREADS}, and build for "cuda"')
        if isinstance(node, Call) and node.op.feature:
            self._check_hardware(node.op, node.op.feature, is_device_code)
            if node.op is mma.MMA and ptx.type_of(node.args[1]) in ptx.FLOAT8S:
                gpu_of(self._func.target).require("fp8_mma", "T.mma on float8", self._site)
        needs_threads = isinstance(node, AllReduce) or (isinstance(node, Call) and node.op in _NEED_THREADS)
        if needs_threads and self._in_tile_kernel and self._is_for_cpu:
            raise self._refuse('the target "llvm" has no warps to exchange values in', _USE_SIMULATOR)
        if needs_threads and not is_device_code:
            name = node.op.name if isinstance(node, Call) else "tvm_thread_allreduce"
            raise self._refuse(f"T.{name} works across GPU threads, and is outside any thread binding", _USE_THREADS)
        if isinstance(node, Return) and node.value is not None and self._in_region and not self._func.is_kernel:
            raise self._refuse("a kernel cannot return a value", "store it in a buffer")
        if isinstance(node, For | LaunchThread | DeviceRegion) and starts_kernel(node):
            self._in_tile_kernel |= is_tile_kernel(node)
            self._check_kernel(node)
            self._in_region = True

    def _check_kernel(self, start: For | LaunchThread | DeviceRegion) -> None:
        name, what = self._func.name, f"a thread binding to {start.axis}" if binds_thread(start) else "a device region"
        if self._is_for_cpu and not self._in_tile_kernel:
            raise self._refuse(f'`{name}` has {what}, and the target "llvm" has no GPU threads', _USE_SIMULATOR)
        if self._on_device and not self._func.is_kernel:
            hint = "pass it the thread's index"
            raise self._refuse(f"`{name}` is called from a kernel, so it cannot have {what}", hint)
