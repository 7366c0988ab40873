"""Lay out each kernel's shared memory, which also holds the "warp" scope."""

import functools
from collections.abc import Mapping

from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE, LaunchShape, join_launches, split_launches
from tir.arith import simplify
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, INT64, UINT8, AddressOf, Allocate, Bind, DeclBuffer, Expr, IntImm, IRModule, LaunchThread, PrimFunc,
    Rewriter, Seq, Stmt, Var, allocate, indexing, intrinsics, new_buffer, ops, rewrite, seq, walk,
)  # fmt: skip
from tir.ir.buffer import DEFAULT_ALIGNMENT
from tir.ir.target import Gpu, gpu_of
from tir.ir.tiles import SHARED_OFFSET
from tir.transforms.base import prim_func_pass
from tir.transforms.kernels import launches_of_several, rewrite_kernels
from tir.transforms.unify_thread_binding import unify_threads


@prim_func_pass
def LowerWarpMemory(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    y = T.launch_thread("threadIdx.y", 4)     ->    y = T.launch_thread("threadIdx.y", 4)
    W = T.decl_buffer((32,), scope="warp")          rows = T.decl_buffer((4, 32), scope="shared")
                                                    W = (a view of rows[y])

    The threads that differ only in threadIdx.x share such a buffer. On the host it is ordinary memory.
    """
    if not any(each.buffer.scope() == WARP_SCOPE for each in walk(func, Allocate)):
        return func
    return _Mover("local", []).visit(rewrite_kernels(unify_threads(func, mod), _share_among_warps))


def _share_among_warps(kernel: Seq) -> Stmt:
    return _Mover("shared", launches_of_several(kernel, BLOCK_AXES[1:])).visit(kernel)


class _Mover(Rewriter):
    def __init__(self, scope: str, launches: list[LaunchThread]) -> None:
        super().__init__()
        self._scope, self._launches = scope, launches

    def _moved(self, pointer: Var) -> Var:
        self.replace_uses(pointer, moved := pointer.copy(scope=self._scope))
        return moved

    def visit_bind(self, bind: Bind) -> Stmt:
        bind = self.visit_children(bind)
        return bind.replace(var=self._moved(bind.var)) if bind.var.scope == WARP_SCOPE else bind

    def visit_allocate(self, allocation: Allocate) -> Stmt:
        if allocation.buffer.scope() != WARP_SCOPE:
            return self.visit_children(allocation)
        data, buffer = self._moved(allocation.data), self.define(allocation.buffer)
        if not self._launches:
            return allocation.replace(data=data, buffer=buffer)
        shape = (*(launch.extent for launch in self._launches), indexing.flat_size(buffer))
        rows = new_buffer(f"{buffer.name}_rows", buffer.dtype, shape, self._scope)
        own_row = AddressOf(rows, (*(launch.var for launch in self._launches), ops.as_expr(0)))
        return seq(allocate(rows), Bind(data, own_row), DeclBuffer(buffer))


@prim_func_pass
def MergeSharedMemoryAllocations(func: PrimFunc) -> PrimFunc:
    """
    X = T.decl_buffer((n,), scope="shared")         ->    pool = T.decl_buffer((..., ), "uint8", scope="shared.dyn")
    Y = T.decl_buffer((64,), scope="shared.dyn")          X, Y: views of it

    CUDA has one dynamic allocation for each kernel. It takes the "shared.dyn" buffers, those whose size is not a
    constant, and all of them if together they pass the 48 KiB that can be static. The others move to the kernel's
    top, so that unrolling doesn't multiply them.
    """
    return (
        rewrite_kernels(func, lambda kernel: _merge(kernel, gpu_of(func.target))) if func.contains(Allocate) else func
    )


def alignment_in_kernel(allocation: Allocate, gpu: Gpu) -> int:
    """Enough for any vector access. The default is what TVM assumes of host arrays, and here would waste memory."""
    return gpu.vector_bytes if allocation.buffer.align <= DEFAULT_ALIGNMENT else allocation.buffer.align


def _merge(kernel: Seq, gpu: Gpu) -> Stmt:
    sizes = _sizes_in_bytes(kernel)
    if not sizes or (len(sizes) == 1 and _is_pool(*sizes)):
        return kernel
    static = _static_sizes(sizes, gpu)
    dynamic = {each: size for each, size in sizes.items() if each not in static}
    offsets, total = _offsets(dynamic, gpu)
    pool = new_buffer("shared_memory", UINT8, (total,), "shared.dyn")
    top: list[Stmt] = []
    if dynamic:
        alignment = max(alignment_in_kernel(each, gpu) for each in dynamic)
        top.append(allocate(pool.replace(align=alignment)).at(next(iter(dynamic))))

    def place(each: Allocate) -> Stmt:
        buffer = each.buffer
        if each in offsets:
            return seq(Bind(each.data, ops.call(intrinsics.POINTER_ADD, pool.data, offsets[each])), DeclBuffer(buffer))
        if each not in static:
            return each
        if all(ops.constant_value(size) is not None for size in buffer.layout):
            top.append(each)
            return seq()
        whole = new_buffer(buffer.name, buffer.dtype, (static[each] // buffer.dtype.bytes,), "shared")
        top.append(allocate(whole.replace(data=each.data)).at(each))
        return DeclBuffer(buffer)

    launches, body = split_launches(kernel)
    body = rewrite(body, {Allocate: place})
    return join_launches(launches, seq(top, body))


def _is_pool(allocation: Allocate) -> bool:
    return allocation.buffer.dtype is UINT8 and allocation.buffer.scope() == "shared.dyn"


def _sizes_in_bytes(kernel: Seq) -> dict[Allocate, Expr]:
    shape = functools.cache(lambda: LaunchShape(kernel))  # It goes through the whole kernel, and few need it.
    sizes = {}
    for allocation in (each for each in walk(kernel, Allocate) if each.buffer.scope() in SHARED_SCOPES):
        count = indexing.flat_size(allocation.buffer)
        if not isinstance(count, IntImm):
            count = _count_from_outside(allocation, shape())
        sizes[allocation] = simplify(ops.maximum(count, 0) * allocation.buffer.dtype.bytes)
    return sizes


def _count_from_outside(allocation: Allocate, shape: LaunchShape) -> Expr:
    count = shape.from_outside(indexing.flat_size(allocation.buffer))
    if count is None or not count.is_pure:
        count = shape.shared[allocation]
    if count is None:
        message = f"the size of the shared buffer `{allocation.buffer.name}` is not known before the kernel starts"
        raise TirError(message, allocation, "give it the largest size that it can need")
    return count


def _static_sizes(sizes: Mapping[Allocate, Expr], gpu: Gpu) -> dict[Allocate, int]:
    static = {
        each: count
        for each, size in sizes.items()
        if each.buffer.scope() == "shared"
        and SHARED_OFFSET not in each.annotations
        and (count := ops.constant_value(size)) is not None
    }
    total = sum(count + -count % alignment_in_kernel(each, gpu) for each, count in static.items())
    return static if total <= gpu.max_static_shared_bytes else {}


def _offsets(sizes: Mapping[Allocate, Expr], gpu: Gpu) -> tuple[dict[Allocate, Expr], Expr]:
    """Where each starts, and where the last ends. Constant sizes come first, and so have constant offsets."""
    offsets: dict[Allocate, Expr] = {}
    planned = {each: each.annotations[SHARED_OFFSET] for each in sizes if SHARED_OFFSET in each.annotations}
    offsets |= {each: ops.const(start, INT64) for each, (start, _) in planned.items()}
    end = ops.const(max((stop for _, stop in planned.values()), default=0), INT64)
    for each in sorted(
        (each for each in sizes if each not in planned), key=lambda each: ops.constant_value(sizes[each]) is None
    ):
        alignment = alignment_in_kernel(each, gpu)
        offsets[each] = simplify(ops.ceildiv(end, alignment) * alignment)
        end = offsets[each] + sizes[each]
    return offsets, simplify(end)
