"""Refuse what a GPU cannot run: host code that touches device memory, and kernels beyond the target's limits."""

from collections.abc import Mapping

from tir.analysis.accesses import Access, find_accesses
from tir.analysis.calls import device_functions, reachable
from tir.analysis.jumps import always_returns
from tir.analysis.launch import SHARED_SCOPES, cluster_size
from tir.arith import Analyzer
from tir.errors import TirError
from tir.extern.functions import is_atomic
from tir.ir import (
    Allocate, Buffer, Call, Expr, FunctionCall, IRModule, LaunchKernel, PrimFunc, Stmt, Var, indexing, ops, rewrite,
    seq, walk,
)  # fmt: skip
from tir.ir.function import MIN_BLOCKS
from tir.ir.intrinsics import ORDERED_ACCESSES
from tir.ir.target import Gpu, gpu_of
from tir.transforms.base import prim_func_pass
from tir.transforms.flatten_buffer import is_flat
from tir.transforms.kernels import BackEndRewriter

ON_DEVICE = "tir.on_device"


@prim_func_pass
def VerifyMemory(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """Decide which scratch buffers live on the device, and refuse host code that touches device memory.

    In a build for a GPU, arguments are device memory, and so is global scratch that is passed to a function.
    """
    if func.target is None or not func.target.is_gpu or func.name in device_functions(mod):
        return func
    accesses = find_accesses(func.body, mod, inlines_lets=False)
    passed = {each.root for each in accesses if _is_passed(each)}
    on_device = {root for root in passed if root.scope == "global"} | set(func.params)
    for access in accesses:
        name = access.buffer.name if access.buffer else access.root.name
        if _is_passed(access) and access.root not in on_device:
            hint = 'give it the scope "global", and fill it in a kernel'
            raise TirError(f"`{name}` is in host memory, and cannot be passed to device code", access.node, hint)
        is_touched = access.buffer is not None or (isinstance(access.node, Call) and access.node.op.effects)
        if is_touched and access.root in on_device:
            hint = 'bind the loop around it to threads, as in T.thread_binding(n, "threadIdx.x"), or build for "llvm"'
            raise TirError(f"`{name}` is in the GPU's memory, and this code runs on the host", access.node, hint)

    def mark(allocation: Allocate) -> Stmt:
        if allocation.data not in on_device:
            return allocation
        return allocation.replace(annotations={**allocation.annotations, ON_DEVICE: True})

    return rewrite(func, {Allocate: mark})


def _is_passed(access: Access) -> bool:
    return isinstance(access.node, FunctionCall | LaunchKernel)


@prim_func_pass
def VerifyGPUCode(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """Check the threads and the shared memory that are known now. The launch itself checks the rest.

    In device code, also check local memory, atomics and returns.
    """
    if func.name in device_functions(mod):
        _verify_device_code(func, mod)
    analyzer = Analyzer()
    for launch in walk(func, LaunchKernel):
        grid, block = ([max(analyzer.bounds(size).low, 1) for size in sizes] for sizes in (launch.grid, launch.block))
        kernel = mod[launch.kernel]
        gpu = gpu_of(kernel.target)
        gpu.check_launch(grid, block, launch)
        cluster, blocks = cluster_size(kernel.attrs, kernel), ops.constant_value(launch.grid[0])
        if cluster > 1:
            gpu.require("clusters", "a cluster", launch)
        if blocks is not None and blocks % cluster:
            raise TirError(f"{blocks} blocks along blockIdx.x do not make whole clusters of {cluster}", launch)
        needed = static_shared_bytes(kernel) + max(analyzer.bounds(launch.shared_bytes).low, 0)
        if needed > gpu.max_shared_bytes:
            first = next(each for each in walk(kernel, Allocate) if each.buffer.scope().startswith("shared"))
            raise TirError(
                f"this kernel needs {needed} bytes of shared memory, and {gpu.arch} has {gpu.max_shared_bytes}",
                first,
            )
    return func


def _verify_device_code(func: PrimFunc, module: IRModule) -> None:
    if func.return_type.bits and not always_returns(func.body):
        raise TirError(f"`{func.name}` can end without returning a value", func, "end every path with a `return`")
    blocks = func.attrs.get(MIN_BLOCKS) if func.is_kernel else None
    if blocks is not None and not (isinstance(blocks, int) and 1 <= blocks <= 32):
        raise TirError(f'the attribute "{MIN_BLOCKS}" is a number from 1 to 32, not {blocks!r}', func)
    local = {each.data: each for each in walk(func, Allocate) if each.buffer.scope() not in SHARED_SCOPES}
    if local:
        _refuse_local_atomics(func, module, local)
        _refuse_excess_local_memory(func, local)


def _refuse_local_atomics(func: PrimFunc, module: IRModule, local: Mapping[Var, Allocate]) -> None:
    """PTX has them for global and shared memory alone, and a GPU faults on any other address."""
    calls = (call for name in reachable(module, [func.name]) for call in walk(module[name], Call))
    if not any(call.op in ORDERED_ACCESSES or is_atomic(call) for call in calls):
        return
    for access in find_accesses(func.body, module, inlines_lets=False):
        if access.root in local and (access.is_atomic or (isinstance(access.node, Call) and is_atomic(access.node))):
            name = local[access.root].buffer.name
            message = f"`{name}` is in local memory, and a GPU has atomics only for global and shared memory"
            raise TirError(message, access.node, "use a plain load or store")


def _refuse_excess_local_memory(func: PrimFunc, local: Mapping[Var, Allocate]) -> None:
    lengths, limit, total = array_lengths(func), gpu_of(func.target).max_local_bytes, 0
    for data, allocation in local.items():
        buffer = allocation.buffer
        total += (size := lengths[data] * buffer.dtype.bytes)
        if total > limit:
            count = _element_count(buffer)
            needed = f"`{count}` elements" if ops.constant_value(count) is None else f"{size} bytes"
            message = f"`{buffer.name}` needs {needed}, and a thread has at most {limit} bytes of local memory"
            hint = 'give it a small constant size, or allocate it outside the kernel with the scope "global"'
            raise TirError(message, allocation, hint)


def _element_count(buffer: Buffer) -> Expr:
    return buffer.shape[0] if is_flat(buffer) else indexing.flat_size(buffer)


def array_lengths(func: PrimFunc) -> dict[Var, int]:
    """The elements to reserve for each allocation of device code, by its pointer: an upper bound, and at least 1."""
    finder = _ArrayLengths(gpu_of(func.target))
    fixed = [each for each in walk(func, Allocate) if each.buffer.scope() != "shared.dyn"]
    if all(ops.constant_value(_element_count(each.buffer)) is not None for each in fixed):
        finder.visit(seq(fixed))  # Constants need none of the facts around them.
    else:
        finder.visit(func)
    return finder.lengths


class _ArrayLengths(BackEndRewriter):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.lengths: dict[Var, int] = {}

    def visit_allocate(self, allocation: Allocate) -> Stmt:
        self.lengths[allocation.data] = max(self.analyzer.bounds(_element_count(allocation.buffer)).high, 1)
        return allocation


def static_shared_bytes(kernel: PrimFunc) -> int:
    buffers = [each.buffer for each in walk(kernel, Allocate) if each.buffer.scope() == "shared"]
    return sum((ops.constant_value(indexing.flat_size(buffer)) or 0) * buffer.dtype.bytes for buffer in buffers)
