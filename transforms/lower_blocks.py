"""Lower what only schedules need: inits, views of regions, blocks, and loops that stand for threads."""

from collections.abc import Callable

from tir.analysis.blocks import ALIGNMENTS, init_condition, outer_predicate, paddings_of
from tir.analysis.empty_reductions import with_empty_inits
from tir.analysis.jumps import loop_jumps
from tir.arith import FactRewriter
from tir.errors import TirError
from tir.ir import (
    INT64, AddressOf, Allocate, Attr, Bind, Block, Buffer, BufferLoad, BufferRegion, BufferStore, Expr, For, If, IntImm,
    LaunchThread, MatchBuffer, PrimFunc, Range, Rewriter, Stmt, Var, indexing, intrinsics, ops, rewrite, seq,
    serial_loop, walk,
)  # fmt: skip
from tir.ir.node import Attributes, N, nodes_in
from tir.ir.stmt import fixed
from tir.ir.tiles import COLLECTIVE, THREAD_GROUP
from tir.transforms.base import prim_func_pass

# The subject of this attribute is the global pointers through which the threads of a block communicate.
ORDERED = "tir.ordered_within_block"

RowAlignment = tuple[int, int, int]  # An axis, a factor and an offset.


@prim_func_pass
def LowerInitBlock(func: PrimFunc) -> PrimFunc:
    """
    with T.init():           ->    if vk == 0:
        C[vi] = 0                      C[vi] = 0
    C[vi] += A[vi, vk]             C[vi] += A[vi, vk]
    """
    return lower_inits(func)


def lower_inits(node: N, is_chosen: Callable[[Block], bool] = lambda block: True) -> N:
    return rewrite(
        with_empty_inits(node, is_chosen), {Block: lambda block: _without_init(block) if is_chosen(block) else block}
    )


def _without_init(block: Block) -> Block:
    if block.init is None:
        return block
    condition = init_condition(block)
    first = block.init if isinstance(condition, IntImm) else If(condition, block.init).at(block)
    return block.replace(init=None, body=seq(first, block.body))


@prim_func_pass
def LowerMatchBuffer(func: PrimFunc) -> PrimFunc:
    """
    Row = T.match_buffer(A[i, 4:20], (16,))    ->    A[i, 4 + j] = 0
    Row[j] = 0
    """
    return lower_views(func)


def lower_views(func: PrimFunc) -> PrimFunc:
    if not func.contains(MatchBuffer):
        return func
    pointers = {match.data for match in walk(func, MatchBuffer)}
    func = _Views().visit(func)
    # A pointer into a buffer pins its layout, so only those that the program asks for are kept.
    unused = pointers.difference(walk(func, Var))
    return rewrite(func, {Bind: lambda bind: seq() if bind.var in unused else bind})


def _layout_facts(view: Buffer, region: BufferRegion) -> list[tuple[Expr, Expr, str]]:
    """What the view states, what the region makes of it, and how an error calls it."""
    dropped = len(region.ranges) - len(view.shape)
    extents, strides = [axis.extent for axis in region.ranges], indexing.strides_of(region.buffer)
    return [
        *((ops.const(1, extent.dtype), extent, "an axis that it drops") for extent in extents[:dropped]),
        *((size, extent, "its shape") for size, extent in zip(view.shape, extents[dropped:], strict=True)),
        *((own, given, "a stride") for own, given in zip(view.strides, strides[dropped:], strict=False)),
    ]


class _Views(FactRewriter):
    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[Buffer, tuple[Buffer, list[Expr]]] = {}  # Each view's source, and where it starts in it.

    def visit_block(self, block: Block) -> Stmt:
        if not any(isinstance(stmt, MatchBuffer) for stmt in block.buffers):
            return super().visit_block(block)
        # What a view becomes cannot stand among a block's buffers, so the block is opened up.
        opened = _without_init(block)
        own = {stmt.buffer for stmt in block.buffers}
        reads, writes = (tuple(each for each in part if each.buffer not in own) for part in (block.reads, block.writes))
        return super().visit_block(
            opened.replace(buffers=(), reads=reads, writes=writes, body=seq(block.buffers, opened.body))
        )

    def visit_match_buffer(self, match: MatchBuffer) -> Stmt:
        view, region = match.buffer, self.visit(match.source)
        stmts: list[Stmt] = []
        # A view stays where it was made, even if the memory that its position came from changes.
        starts = [fixed(axis.start, "start", stmts) for axis in region.ranges]
        source = region.buffer
        self._sources[view] = source, starts
        facts = _layout_facts(view, region)
        has_offset = isinstance(view.elem_offset, Var) and view.elem_offset in match.sizes
        unbound = dict.fromkeys(match.sizes)
        if has_offset:
            facts.append((view.elem_offset, indexing.flat_offset(source, starts), "its offset"))
        for own, given, what in facts:
            if isinstance(own, Var) and own in unbound:
                del unbound[own]
                stmts.append(Bind(own, ops.cast(own.dtype, given)))
            elif self.analyzer.truth(ops.cast(INT64, self.visit(own)) == ops.cast(INT64, given)) is False:
                raise TirError(f"`{view.name}` cannot view `{match.source}`: {what} does not match", at=match)
        first = AddressOf(source, tuple(starts))
        pointer: Expr = source.data if has_offset else first
        if not has_offset and ops.constant_value(view.elem_offset) != 0:
            pointer = ops.call(intrinsics.POINTER_ADD, first, ops.cast(INT64, view.elem_offset) * -view.dtype.bytes)
        return seq(stmts, Bind(match.data, pointer))

    def _in_source(self, view: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr, ...]]:
        source, starts = self._sources[view]
        dropped = len(starts) - len(indices)
        return source, (
            *starts[:dropped],
            *(indexing.shifted(index, start) for start, index in zip(starts[dropped:], indices, strict=True)),
        )

    def visit_buffer_load(self, access: BufferLoad | BufferStore | AddressOf) -> BufferLoad | BufferStore | AddressOf:
        access = self.visit_children(access)
        if access.buffer not in self._sources:
            return access
        buffer, indices = self._in_source(access.buffer, access.indices)
        return access.replace(buffer=buffer, indices=indices)

    visit_buffer_store = visit_address_of = visit_buffer_load

    def visit_buffer_region(self, region: BufferRegion) -> BufferRegion:
        region = self.visit_children(region)
        if region.buffer not in self._sources:
            return region
        buffer, starts = self._in_source(region.buffer, tuple(axis.start for axis in region.ranges))
        extents = [1] * (len(starts) - len(region.ranges)) + [axis.extent for axis in region.ranges]
        return BufferRegion(
            buffer, tuple(Range(*ops.promote(start, extent)) for start, extent in zip(starts, extents, strict=True))
        )


@prim_func_pass
def LowerOpaqueBlock(func: PrimFunc) -> PrimFunc:
    """
    for t in T.thread_binding(32, "threadIdx.x"):    ->    t = T.launch_thread("threadIdx.x", 32)
        with T.block("copy"):                              if t < n:
            v = T.axis.spatial(n, t)                           B[t] = A[t]
            T.where(t < n)
            B[v] = A[v]
    """
    return lower_blocks(func)


def lower_blocks(func: PrimFunc) -> PrimFunc:
    return _BlockLowerer().visit(lower_views(with_empty_inits(_note_alignments(func))))


def plain_attributes(attributes: Attributes) -> Attributes:
    """Those that mention no variable or buffer, and so stay meaningful through lowering."""
    kept = {
        key: value
        for key, value in attributes.items()
        if not any(each.contains(Var, Buffer) for each in nodes_in(value))
    }
    return attributes if len(kept) == len(attributes) else kept


class _BlockLowerer(Rewriter):
    def visit_block(self, block: Block) -> Stmt:
        predicate = self.visit(outer_predicate(block))
        lets: list[Stmt] = []
        for axis in block.axes:
            value = self.visit(axis.value)
            if value.is_pure:
                self.replace_uses(axis.var, value)
            else:
                lets.append(Bind(axis.var, value).at(axis))
        body = seq(lets, self.visit(seq(block.buffers, _without_init(block).body)))
        return body if ops.constant_value(predicate) == 1 else If(predicate, body)

    def visit_attr(self, attr: Attr) -> Stmt:
        return self.visit_children(attr) if attr.key in (ORDERED, COLLECTIVE, THREAD_GROUP) else self.visit(attr.body)

    def visit_for(self, loop: For) -> Stmt:
        loop = self.visit_children(loop.replace(annotations=plain_attributes(loop.annotations)))
        if loop.axis is None:
            return loop
        # A `continue` needs a loop to end.
        body = seq(serial_loop(Var("once"), 1, loop.body)) if loop_jumps(loop.body) else loop.body
        if ops.constant_value(loop.start) == 0:
            return LaunchThread(loop.var, loop.axis, loop.stop, body)
        index = loop.var.copy()
        return LaunchThread(index, loop.axis, loop.extent, seq(Bind(loop.var, loop.start + index).at(loop), body))


def _note_alignments(func: PrimFunc) -> PrimFunc:
    """Copy the row padding that the blocks ask for to the allocations, which outlast them."""
    wanted: dict[Buffer, tuple[RowAlignment, ...]] = {}
    for block in walk(func, Block):
        for buffer, axis, factor, offset in paddings_of(block):
            wanted[buffer] = (*wanted.get(buffer, ()), (axis, factor, offset))

    def note(allocation: Allocate) -> Stmt:
        if allocation.buffer not in wanted:
            return allocation
        return allocation.replace(annotations={**allocation.annotations, ALIGNMENTS: wanted[allocation.buffer]})

    return rewrite(func, {Allocate: note}) if wanted else func
