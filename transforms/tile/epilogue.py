"""Store an accumulator to global memory in whole rows."""

from collections.abc import Container

from tir.analysis.symbols import variables
from tir.analysis.tile_kernels import GroupRewriter, Nest, TileKernel, rewrite_tile_kernels
from tir.arith import Analyzer, simplify
from tir.ir import (
    Allocate, Bind, Buffer, BufferLoad, BufferRegion, BufferStore, Expr, For, If, PrimFunc, Range, Seq, Stmt, Var,
    allocate, indexing, new_buffer, ops, rewrite, seq, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.layout import Layout
from tir.ir.target import Gpu
from tir.ir.tiles import BLOCKED, Copy, Gemm, assign, is_fragment, is_parallel
from tir.transforms.base import prim_func_pass
from tir.transforms.tile.accesses import contiguous_axis, elements_of, memory_accesses
from tir.transforms.tile.annotations import CONVERTS, SWIZZLE, layout_of
from tir.transforms.tile.gemm import SWIZZLE_WIDTHS
from tir.transforms.tile.pipeline_loops import bytes_with_stages
from tir.transforms.tile.registers import SCALAR_REGISTERS, fragment_registers
from tir.transforms.tile.specialize_warps import specialized_bytes

_SECTOR_BYTES = 32
_STAGES = 3  # A further stage gains less than this pass does.
_MIN_REGISTERS = 32  # Fewer stores than these cost less than two barriers.


@prim_func_pass
def StageEpilogues(func: PrimFunc) -> PrimFunc:
    """
    for i, j in T.Parallel(128, 128):    ->    for i, j in T.Parallel(128, 128): staged[i, j] = acc[i, j]
        C[m + i, n + j] = acc[i, j]            T.copy(staged, C[m, n])

    In the layout of an accumulator, a warp would write at most a sector of each row. The detour is taken if its shared
    memory leaves a pipeline three stages, and still lets a second block be resident where one was.
    """
    gpu = func.target.gpu if func.target else None
    if gpu is None:
        return func
    allocated = {each.data for each in walk(func, Allocate)}
    return rewrite_tile_kernels(func, lambda kernel, analyzer: _staged(kernel, analyzer, gpu, allocated).joined())


def _staged(kernel: TileKernel, analyzer: Analyzer, gpu: Gpu, allocated: Container[Var]) -> TileKernel:
    if not any(walk(kernel.body, Gemm)) and any(BLOCKED in loop.annotations for loop in walk(kernel.body, For)):
        return kernel  # It says itself which thread stores what.
    staged = _Stager(kernel, analyzer).run()
    if staged.body is kernel.body:
        return kernel

    def resident(each: TileKernel) -> int:
        size = specialized_bytes(each, analyzer, gpu, allocated, _STAGES) or bytes_with_stages(each, _STAGES)
        return gpu.max_shared_bytes // max(size, 1)

    by_registers = gpu.registers // (len(kernel.everyone) * (fragment_registers(kernel) + SCALAR_REGISTERS))
    after = resident(staged)
    return staged if after >= max(min(by_registers, 2), 1) or after >= max(resident(kernel), 1) else kernel


def _only_store(body: Seq) -> BufferStore | None:
    """If there is nothing else but lets and conditions that can be evaluated twice, by any thread."""
    *lets, last = body.stmts or (seq(),)
    if not all(isinstance(each, Bind) and _is_repeatable(each.value) for each in lets):
        return None
    if isinstance(last, If) and not last.else_body and _is_repeatable(last.condition):
        return _only_store(last.then_body)
    is_store = isinstance(last, BufferStore) and all(map(_is_repeatable, last.indices))
    return last if is_store and isinstance(last, BufferStore) and last.buffer.scope() == "global" else None


def _is_repeatable(value: Expr) -> bool:
    return not value.has_effect and all(each.scope() == "global" for each in walk(value, Buffer))


def _run_bytes(layout: Layout, axis: int, element_bytes: int) -> int:
    """How much of a row the lanes of a warp hold side by side."""
    run = layout.vector.size if layout.vector.axis == axis else 1
    for digit in layout.threads[:2]:
        run *= digit.size if (digit.axis, digit.stride) == (axis, run) else 1
    return run * element_bytes


class _Stager(GroupRewriter):
    def visit_for(self, loop: For) -> Stmt:
        if not is_parallel(loop):
            return super().visit_for(loop)
        nest, layout = Nest.of(loop), layout_of(loop)
        store = _only_store(nest.body)
        if not (store and layout and len(nest.loops) == 2 and layout.register_count >= _MIN_REGISTERS):
            return loop
        places = [each for each in memory_accesses(nest) if each.buffer.data is store.buffer.data]
        dtype, axis = store.buffer.dtype, contiguous_axis(places[0], nest) if len(places) == 1 else None
        if axis is None or store.value.dtype.lanes > 1 or dtype.bits < 8 or layout.group != self.group:
            return loop
        width = next((each for each in SWIZZLE_WIDTHS[:2] if layout.shape[axis] * dtype.bytes % each == 0), 0)
        fragments = [each.buffer for each in elements_of(store.value) if is_fragment(each.buffer)]
        if not (width and fragments and _run_bytes(layout, axis, dtype.bytes) <= _SECTOR_BYTES):
            return loop

        loops = [nest.loops[1 - axis].replace(annotations={}), nest.loops[axis].replace(annotations={})]
        tile = new_buffer(f"{store.buffer.name}_staged", dtype, [each.stop for each in loops], "shared.dyn").at(store)
        own = BufferLoad(tile, tuple(each.var for each in loops)).at(store)
        allocation = allocate(tile).replace(annotations={SWIZZLE: width, CONVERTS: fragments[0].name})
        fill = rewrite(loop, {BufferStore: lambda each: assign(own, store.value)})
        if nest.body.stmts[0] is store and (region := self._region(store, loops)) is not None:
            return seq(allocation, fill, Copy(indexing.whole(tile), region).at(store))
        drain = Nest(loops, nest.body).around(rewrite(nest.body, {BufferStore: lambda each: each.replace(value=own)}))
        return seq(allocation, fill, with_fresh_symbols(seq(drain)))

    def _region(self, store: BufferStore, loops: list[For]) -> BufferRegion | None:
        """What the store writes, if that is a box whose axes are the loops in this order."""
        ranges, pending = list[Range](), list(loops)
        for index in store.indices:
            start, extent = index, ops.like(index, 1)
            if pending and pending[0].var in variables(index) and index.dtype is pending[0].var.dtype:
                start, extent = simplify(index - pending[0].var, self.analyzer), pending.pop(0).stop
            if not (start.is_pure and variables(start).isdisjoint(each.var for each in loops)):
                return None
            ranges.append(Range(start, extent))
        return None if pending else BufferRegion(store.buffer, tuple(ranges)).at(store)
