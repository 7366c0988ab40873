"""Where a buffer is, and how its elements are laid out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tir.analysis.blocks import Padding, paddings_of, with_paddings
from tir.analysis.delinearization import is_injective
from tir.analysis.symbols import variables
from tir.arith.algebra import IndexAlgebra
from tir.ir import (
    INT32, INT64, Block, Buffer, BufferLoad, BufferStore, Expr, Node, PrimFunc, Var, indexing, ops, rewrite, substitute,
)  # fmt: skip
from tir.schedule.concurrency import checked
from tir.schedule.coverage import as_size
from tir.schedule.index_map import IndexMap, call_with_indices, map_box
from tir.schedule.inversion import Inverse, tidied
from tir.schedule.padded_layouts import with_gaps_filled
from tir.schedule.rewriting import declare_ranges, name_in_scope, with_regions, with_regions_for
from tir.schedule.scheduled_func import Refusal, ScheduledFunc


def _require_plain_uses(program: ScheduledFunc, buffer: Buffer, refuse: Refusal) -> None:
    is_defined = buffer in program.func.buffers or any(each.buffer is buffer for each in program.allocations.values())
    if not is_defined or any(site.access.buffer is not buffer for site in program.sites_of(buffer.data)):
        refuse("its memory is also reached through a view or a pointer")


def _require_scratch(program: ScheduledFunc, buffer: Buffer, refuse: Refusal) -> None:
    if buffer.data in program.func.params:
        refuse("it is a parameter, whose memory is the caller's", "use cache_read or cache_write to get a scratch copy")
    if not any(each.buffer is buffer for each in program.allocations.values()):
        refuse("it is a view or a constant, and has no allocation of its own")


def set_scope(program: ScheduledFunc, block: Block, buffer: Buffer, scope: str) -> ScheduledFunc:
    refuse: Refusal = Refusal(f"move `{buffer.name}` to {scope} memory", block)
    _require_scratch(program, buffer, refuse)
    if scope == buffer.scope():
        return program
    if any(site.access.buffer is None for site in program.sites_of(buffer.data)):
        refuse("its memory is also reached through a pointer")
    name = name_in_scope(buffer, scope)
    result = program.with_buffer(buffer, buffer.copy(name=name, data=buffer.data.copy(name=name, scope=scope)))
    return checked(program, result, refuse)


def storage_align(
    program: ScheduledFunc, block: Block, buffer: Buffer, axis: int, factor: int, offset: int
) -> ScheduledFunc:
    """Ask for the stride of an axis to leave `offset` when divided by `factor`."""
    refuse: Refusal = Refusal(f"align the rows of `{buffer.name}`", block)
    _require_scratch(program, buffer, refuse)
    _require_plain_uses(program, buffer, refuse)
    rank = len(buffer.shape)
    if not -rank <= axis < rank:
        refuse(f"it has {rank} axes, and so no axis {axis}")
    if not 1 <= factor <= INT32.highest:
        refuse(f"the factor must be a positive int32, not {factor}")
    listed = block if any(region.buffer is buffer for region in block.writes) else with_regions(block)
    others = [each for each in paddings_of(listed) if (each.buffer, each.axis) != (buffer, axis % rank)]
    padding = Padding(buffer, axis % rank, factor, offset % factor)
    return program.edited({block: with_paddings(listed, [*others, padding])})


def transform_layout(
    program: ScheduledFunc,
    block: Block,
    buffer: Buffer,
    index_map: Callable[..., Any],
    pad_value: Any,
    is_trusted: bool,
) -> ScheduledFunc:
    """Keep each element at `index_map(*indices)`. For a parameter, that changes the array that the caller passes."""
    refuse: Refusal = Refusal(f"change the layout of `{buffer.name}`", block)
    _require_plain_uses(program, buffer, refuse)
    sites = program.sites_of(buffer.data)
    if buffer.strides or any(each.dtype.lanes > 1 for site in sites for each in site.access.indices):
        refuse("it has strides of its own, or is used through vectors")
    ranges = {Var(f"i{at}", each.extent.dtype): each for at, each in enumerate(indexing.whole(buffer).ranges)}
    algebra = declare_ranges(program.new_algebra(knows_all_axes=True), ranges)
    indices, new = _new_layout(algebra, buffer, list(ranges), index_map, refuse)
    if not (is_trusted or is_injective(algebra, [algebra.poly(index) for index in indices], ranges.keys())):
        hint = "if you know better, pass assume_injective_transform=True"
        refuse("the index map is not known to be injective", hint)
    if buffer in program.func.buffers:
        _require_inferable_sizes(program.func, buffer, new, refuse)
    else:
        kept = set(map(algebra.poly, buffer.shape))
        shape = tuple(size if algebra.poly(size) in kept else as_size(program, size) for size in new.shape)
        new = new.copy(shape=shape)
    result = program
    old_count, new_count = (algebra.poly(ops.product(each.shape, INT64)) for each in (buffer, new))
    if pad_value is not None and new_count != old_count and any(site.access.is_write for site in sites):
        result = with_gaps_filled(program, buffer, new, Inverse(program, ranges, indices), pad_value, refuse)

    def moved(access: BufferLoad | BufferStore) -> Node:
        if access.buffer is not buffer:
            return access
        given = {var: ops.cast(var.dtype, index) for var, index in zip(ranges, access.indices, strict=True)}
        return access.replace(buffer=new, indices=tuple(tidied(algebra, substitute(index, given)) for index in indices))

    refreshed = functools.partial(with_regions_for, buffer, new)
    root = rewrite(result.root, {BufferLoad: moved, BufferStore: moved, Block: refreshed})
    result = result.edited({result.root: root}).with_buffer(buffer, new)
    result.require_in_scope(refuse)
    return result


def _new_layout(
    algebra: IndexAlgebra, buffer: Buffer, position: Sequence[Var], index_map: Callable[..., Any], refuse: Refusal
) -> tuple[list[Expr], Buffer]:
    """The new indices in terms of the old, and the buffer that they index."""
    separators: list[int] = []

    def without_separators(*old: Expr) -> Any:
        result = call_with_indices(index_map, old, "the index map", refuse)
        if not isinstance(result, list | tuple):
            return result
        marks = [at for at, each in enumerate(result) if isinstance(each, str) and each == IndexMap.AXIS_SEPARATOR]
        separators[:] = [at - count for count, at in enumerate(marks)]
        return [each for at, each in enumerate(result) if at not in marks]

    def size_of(extent: Expr) -> Expr:
        # A size that stays as it was keeps its type, so that a call can still learn it from the array.
        size = algebra.poly(extent)
        return algebra.expr(size, None if size.atom or extent.dtype is INT32 else INT64)

    indices, shape = map_box(algebra, without_separators, position, refuse)
    return indices, buffer.copy(shape=tuple(map(size_of, shape)), axis_separators=tuple(separators))


def _require_inferable_sizes(func: PrimFunc, old: Buffer, new: Buffer, refuse: Refusal) -> None:
    """A call learns each symbolic size from an axis of an array that is just that long."""
    inferable = {size for each in func.buffers for size in (new if each is old else each).shape}
    needed = variables(*old.shape)
    for size in func.sizes:
        if size in needed and size not in inferable:
            refuse(
                f"the size `{size}` could then be inferred from no argument", "transform a copy made with cache_read"
            )
