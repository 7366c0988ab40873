"""Filling the gaps of a layout that has more elements than its buffer had."""

from collections.abc import Sequence
from typing import Any

from tir.analysis.blocks import axes_of
from tir.arith.algebra import IndexAlgebra
from tir.arith.polynomial import Polynomial
from tir.ir import (
    AxisKind, Block, BlockAxis, Buffer, BufferLoad, BufferStore, Expr, Node, Var, indexing, ops, rewrite, seq,
    structural_equal, substitute, walk,
)  # fmt: skip
from tir.schedule.coverage import reduces_anything
from tir.schedule.index_map import call_with_indices
from tir.schedule.inversion import Inverse, tidied
from tir.schedule.rewriting import contents, is_plain_loop, nest, with_regions
from tir.schedule.scheduled_func import (
    BlockName, Coverage, Refusal, ScheduledFunc, name_of, successor_name, writes_among,
)  # fmt: skip


def with_gaps_filled(
    program: ScheduledFunc, old: Buffer, new: Buffer, layout: Inverse, pad_value: Any, refuse: Refusal
) -> ScheduledFunc:
    """If one plain nest writes `old`, it runs over all of `new` instead. Otherwise a nest for the gaps follows.

    for i in range(6):    ->    for axis0, axis1 in T.grid(2, 4):
        B[i] = A[i]                 B[axis0, axis1] = 0 if axis0 == 1 and 2 <= axis1 else A[axis0 * 4 + axis1]
    """
    if not layout.is_one_to_one:
        refuse("the index map has no known inverse, so its gaps cannot be told from its elements")
    writes = writes_among(program.sites_of(old.data))
    writer, algebra = writes[-1].block, program.algebra
    loops = [program.new_loop(f"axis{at}", size, writer) for at, size in enumerate(new.shape)]
    axes = tuple(
        BlockAxis(Var(f"v_{loop.var.name}", loop.var.dtype), AxisKind.SPATIAL, domain, loop.var)
        for loop, domain in zip(loops, indexing.whole(new).ranges, strict=True)
    )
    in_loops, element = tuple(loop.var for loop in loops), tuple(axis.var for axis in axes)
    is_gap = ops.any_of(_is_negative(algebra, slack) for slack in layout.conditions_at(algebra, in_loops))
    given = call_with_indices(pad_value, element, "pad_value", refuse) if callable(pad_value) else pad_value
    value = ops.convert(new.dtype, given)

    written = _row_major_axes(program, writer, old) if all(site.block is writer for site in writes) else None
    if written is not None:
        own, is_gap = program.own_loops(writer), substitute(is_gap, dict(zip(in_loops, element, strict=True)))

        def moved(access: BufferLoad | BufferStore) -> Node:
            if access.buffer is not old:
                return access
            if isinstance(access, BufferLoad):
                return BufferLoad(new, element)
            return BufferStore(new, ops.if_then_else(is_gap, value, access.value), element)

        point = zip(written, layout.axes_at(element).values(), strict=True)
        padded = substitute(
            rewrite(writer.replace(axes=()), {BufferLoad: moved, BufferStore: moved}),
            {var: ops.cast(var.dtype, tidied(algebra, index)) for var, index in point},
        )
        assert isinstance(padded, Block)
        reduced = axes_of(writer, AxisKind.REDUCE)
        padded = with_regions(padded.replace(name=successor_name(writer, Coverage.WHOLE), axes=(*axes, *reduced)))
        return program.edited({own[0]: nest([*loops, *own[len(written) :]], padded)})

    home = program.homes.get(old.data, (program.root,))
    holder = home[-1]
    if old.scope() != "global" or not isinstance(holder, Block):
        return program  # Nothing reads the gaps of a tile, and a nest over all of it would keep it from shrinking.
    store = BufferStore(new, value, element).at(writer)
    fill = Block(BlockName(f"buffer_{old.name}_padding"), axes, is_gap, (), (), (), None, seq(store)).at(writer)
    after = max((at + 1 for at, stmt in enumerate(holder.body) if stmt in writes[-1].path), default=0)
    return program.inserted(holder, after, nest(loops, with_regions(fill)))


def _row_major_axes(program: ScheduledFunc, block: Block, buffer: Buffer) -> Sequence[Var] | None:
    """The axes that index a buffer, if the block's outermost loops go through that in order, and it does no more."""
    loops, stores = program.own_loops(block), contents(block).stmts
    spatial = {axis.value: axis for axis in axes_of(block, AxisKind.SPATIAL)}
    outer = loops[: len(spatial)]
    if name_of(block).coverage is not Coverage.WHOLE or block.predicate is not None or reduces_anything(program, block):
        return None
    if not outer or not all(is_plain_loop(loop) and loop.var in spatial for loop in outer) or len(outer) < len(spatial):
        return None
    axes, poly = [spatial[loop.var] for loop in outer], program.algebra.poly
    covered = [(poly(axis.domain.start), poly(axis.domain.extent)) for axis in axes]
    if covered != [(Polynomial(), poly(size)) for size in buffer.shape]:
        return None
    indices = tuple(axis.var for axis in axes)
    accesses = [*stores, *(load for load in walk(contents(block), BufferLoad) if load.buffer is buffer)]
    return indices if all(_is_at(each, buffer, indices) for each in accesses) else None


def _is_at(access: Node, buffer: Buffer, indices: tuple[Expr, ...]) -> bool:
    is_own = isinstance(access, BufferLoad | BufferStore) and access.buffer is buffer
    return is_own and structural_equal(getattr(access, "indices", ()), indices)


def _is_negative(algebra: IndexAlgebra, slack: Polynomial) -> Expr:
    """`slack < 0`. For the tail of an uneven split, that is a position in its last group."""
    scales, rest = slack.linear_in(algebra.is_moving) or ({}, slack)
    if len(scales) == 2 and rest.constant is not None:
        (low, unit), (high, stride) = sorted(scales.items(), key=lambda term: term[1] != -1)
        if unit == -1 and (size := -(stride.constant or 0)) > 1:
            last, used = divmod(rest.constant + 1, size)
            if algebra.bounds(high).high == last and algebra.bounds(low) == (0, size - 1):
                group, position = (algebra.expr(Polynomial.of(each)) for each in (high, low))
                return ops.logical_and(group == last, ops.less_equal(used, position))
    return algebra.condition(-slack - 1)
