"""Shrink the shared and local buffers whose tiles go to an intrinsic, before a pointer fixes their layout."""

from tir.analysis.tile_kernels import has_tile_kernel
from tir.ir import (
    Allocate, Attr, Block, BufferLoad, BufferRegion, BufferStore, Evaluate, Expr, For, ForKind, IntImm, IRModule,
    MatchBuffer, PrimFunc, Range, Stmt, Var, ops, rewrite, seq, substitute, tiles, walk,
)  # fmt: skip
from tir.transforms.base import prim_func_pass
from tir.transforms.compact_buffers import CompactBufferAllocation
from tir.transforms.form_tile_kernels import run_steps
from tir.transforms.insert_checks import InsertViewChecks
from tir.transforms.lower_blocks import ORDERED, LowerOpaqueBlock
from tir.transforms.lower_cross_thread_reduction import LowerCrossThreadReduction
from tir.transforms.place_allocations import PlanAndUpdateBufferAllocationLocation
from tir.transforms.unify_thread_binding import UnifyThreadBinding

_STANDS_FOR = "tir.stands_for_view"  # Of a nest that makes the accesses of a view: its number, and if it is the first.


@prim_func_pass
def CompactViewedBuffers(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    S = T.alloc_buffer((1024,), scope="shared")        ->    S = T.decl_buffer((16,), scope="shared")
    Tile = T.match_buffer(S[i * 16:i * 16 + 16], ...)        Tile = T.match_buffer(S[0:16], ...)
    T.call_extern("void", "f", Tile.access_ptr("r"))         T.call_extern("void", "f", Tile.access_ptr("r"))

    While the buffer is compacted, loops over the viewed region stand in for the view. What goes through the pointer
    is taken to stay in the view, and to be what the block's `T.reads` and `T.writes` say, since nothing else can tell.
    """
    if not func.contains(MatchBuffer) or has_tile_kernel(func):
        return func
    scratch = {each.buffer for each in walk(func, Allocate) if each.buffer.scope() != "global"}
    views = [
        view
        for block in walk(func, Block)
        if block.init is None
        for view in block.buffers
        if isinstance(view, MatchBuffer) and view.source.buffer in scratch
        if view.data in set(walk(block.body, Var)) and _states_its_layout(view)
    ]
    if not views:
        return func

    def hidden(block: Block) -> Stmt:
        own = [view for view in views if view in block.buffers]
        stand_ins = [_stand_in(block, view, views.index(view)) for view in own]
        others = tuple(each for each in block.buffers if each not in own)
        return block.replace(buffers=others, body=seq(stand_ins, block.body))

    def revealed(loop: For) -> Stmt:
        if _STANDS_FOR not in loop.annotations:
            return loop
        number, is_first = loop.annotations[_STANDS_FOR]
        if not is_first:
            return seq()
        view, corner = views[int(number)], {each.var: each.start for each in walk(loop, For)}
        access = next(iter([*walk(loop, BufferStore), *walk(loop, BufferLoad)]))
        assert isinstance(access, BufferLoad | BufferStore)
        starts = [substitute(index, corner) for index in access.indices]
        ranges = [
            Range(start, ops.cast(start.dtype, old.extent))
            for start, old in zip(starts, view.source.ranges, strict=True)
        ]
        return view.replace(source=BufferRegion(access.buffer, tuple(ranges)))

    def without_views(attr: Attr) -> Stmt:
        """A pointer that is not defined has been taken for one into global memory."""
        if attr.key != ORDERED:
            return attr
        own = {view.data for view in views}
        return attr.replace(subject=tuple(pointer for pointer in attr.subject if pointer not in own))

    func = rewrite(func, {Block: hidden})
    steps = LowerCrossThreadReduction, InsertViewChecks, LowerOpaqueBlock, PlanAndUpdateBufferAllocationLocation
    func = run_steps(func, mod, *steps, UnifyThreadBinding, CompactBufferAllocation)
    return rewrite(func, {For: revealed, Attr: without_views})


def _states_its_layout(view: MatchBuffer) -> bool:
    """Otherwise whoever gets the pointer counts on the strides or the offset that the buffer has now."""
    buffer, sizes = view.buffer, set(view.sizes)
    has_own_strides = len(buffer.shape) < 2 or (
        bool(buffer.strides) and all(each in sizes for each in buffer.strides[:-1])
    )
    is_closed = all(isinstance(each, IntImm) or each in sizes for each in buffer.layout)
    is_fixed = all(each.start.is_pure and isinstance(each.extent, IntImm) for each in view.source.ranges)
    return has_own_strides and is_closed and is_fixed


def _stand_in(block: Block, view: MatchBuffer, number: int) -> Stmt:
    """Always two nests, so that the buffer's allocation cannot sink into one."""
    region, axes = view.source, range(len(view.source.ranges))
    is_read, is_written = (any(each.buffer is region.buffer for each in part) for part in (block.reads, block.writes))
    sides = (is_written and not is_read, is_written or not is_read)

    def nest(is_write: bool, is_first: bool) -> Stmt:
        def access(_: Expr, *indices: Expr) -> Stmt:
            element = tiles.element(region, indices, axes)
            return (
                BufferStore(region.buffer, ops.const(0, element.dtype), element.indices)
                if is_write
                else Evaluate(element)
            )

        loops = tiles.loop_nest([1, *tiles.extents(region, axes)], access, ForKind.SERIAL).at(view)
        return loops.replace(annotations={_STANDS_FOR: (number, is_first)})

    return seq(nest(sides[0], True), nest(sides[1], False))
