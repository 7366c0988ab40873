"""Copies of an operand that are indexed by the axes of its block, whatever the operand's own indices are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tir.analysis.blocks import axis_values, conditions, paddings_of, with_conditions, with_paddings
from tir.analysis.delinearization import is_injective
from tir.analysis.symbols import variables
from tir.arith.algebra import IndexAlgebra
from tir.ir import (
    And, AxisKind, Block, Buffer, BufferLoad, BufferRegion, BufferStore, Conditional, Division, Expr, For, If, Node, Or,
    Stmt, Var, allocate, indexing, new_buffer, ops, rewrite, seq, structural_equal, substitute, walk,
    with_fresh_symbols,
)  # fmt: skip
from tir.schedule.concurrency import checked
from tir.schedule.coverage import (
    are_positive, as_size, constant_guards, reduces_anything, require_regular, unfinished_loop,
)  # fmt: skip
from tir.schedule.dependences import hidden_effect
from tir.schedule.index_map import map_box
from tir.schedule.outputs import outputs
from tir.schedule.rewriting import as_plain_loop, binding_vars, name_in_scope, nest, with_inserted
from tir.schedule.scheduled_func import BlockName, Coverage, Refusal, ScheduledFunc, loops_in, writes_among
from tir.schedule.tiles import copy_block, over_domain


def may_fault(algebra: IndexAlgebra, part: Expr) -> bool:
    """Whether it may leave its buffer or divide an integer by zero, somewhere in the domain that `algebra` knows."""
    if isinstance(part, Division):
        return bool(part.own_effects()) and not algebra.is_not_negative(algebra.poly(part.b) - 1)
    if not isinstance(part, BufferLoad):
        return False
    pairs = zip(map(algebra.poly, part.indices), map(algebra.poly, part.buffer.shape), strict=True)
    return not all(algebra.is_not_negative(slack) for index, size in pairs for slack in (index, size - index - 1))


def conditional_parts(block: Block) -> set[Node]:
    """What a point of the block may skip: all that is inside a branch or a short circuit."""
    return {part for choice in walk(block, If, Conditional, And, Or) for part in walk(choice, Expr, Buffer)}


def only_element(program: ScheduledFunc, block: Block, buffer: Buffer, refuse: Refusal) -> BufferLoad:
    """The one element of a buffer that each point of a block uses."""
    if block.body.contains(Block, For) or hidden_effect(block) is not None:
        refuse(f"`{block.name}` holds loops, blocks or side effects")
    nodes = [site.access.node for site in program.sites_in(block) if site.access.root is buffer.data]
    accesses = [each for each in nodes if isinstance(each, BufferLoad | BufferStore) and each.buffer is buffer]
    if not accesses or len(accesses) < len(nodes):
        refuse(f"`{buffer.name}` must be used by plain loads and stores, and not through a view or a pointer")
    indices = accesses[0].indices
    for access in accesses:
        if not structural_equal(access.indices, indices) or any(index.dtype.lanes > 1 for index in indices):
            refuse(f"`{block.name}` uses more than one element of `{buffer.name}`", at=block)
    return BufferLoad(buffer, indices).at(accesses[0])


def with_element(block: Block, buffer: Buffer, new: BufferLoad) -> Block:
    """With `new` in place of the element of `buffer` that the block uses."""

    def access(old: BufferLoad | BufferStore) -> Node:
        return old.replace(buffer=new.buffer, indices=new.indices) if old.buffer is buffer else old

    def region(old: BufferRegion) -> Node:
        return indexing.as_region(new) if old.buffer is buffer else old

    result = rewrite(block, {BufferLoad: access, BufferStore: access, BufferRegion: region})
    assert isinstance(result, Block)
    return with_paddings(result, paddings_of(block))


class _Operand:
    """The element that a block reads or writes, and the largest statement around it that a copy can serve."""

    def __init__(self, program: ScheduledFunc, block: Block, buffer: Buffer, is_write: bool, refuse: Refusal) -> None:
        self._program, self._block, self._is_write, self._refuse = program, block, is_write, refuse
        self.algebra = program.algebra_inside(block)
        element = only_element(program, block, buffer, refuse)
        self.element = element.replace(indices=tuple(map(self.algebra.tidy, element.indices)))
        self.axes = [axis for axis in block.axes if axis.var in variables(*self.element.indices)]
        self.coverage = require_regular(program, block, refuse, Coverage.WHOLE, Coverage.ON_DEMAND)
        roots = {load.buffer.data for load in walk(element, BufferLoad)}
        sites = [site for site in program.sites if site.access.root in roots]
        if is_write:
            if buffer not in outputs(program, block, refuse):
                refuse("the block does not write it")
            self._obstacles = [site for site in sites if block not in site.path]
        else:
            self._obstacles = writes_among(sites)
            if any(block in site.path for site in self._obstacles):
                refuse("the block writes it too")
        path = program.path(block)
        first = max(len(program.path(program.scope(block))), *(len(program.homes.get(root, ())) for root in roots))
        free = (each for each in path[first:] if not any(each in site.path for site in self._obstacles))
        stmt = next(each for each in free if hidden_effect(each) is None)
        holder = path[path.index(stmt) - 1]
        assert isinstance(holder, For | Block)  # A regular block has nothing else around it.
        if stmt not in holder.body.stmts:
            refuse("it is inside the init of another block")
        self._holder, self._position = holder, holder.body.stmts.index(stmt)
        self.loops = loops_in(path[path.index(stmt) :])
        if is_write and (loop := unfinished_loop(program, block, holder)) is not None:
            refuse(f"it is used inside `{loop.var}`, before the reduction is finished", at=loop)

    def conditions_to_copy(self, left_out: Sequence[Expr]) -> list[Expr]:
        """The copy must touch no element that the block does not, when `left_out` are extents that it lacks."""
        program, block, element = self._program, self._block, self.element
        if self._is_write:
            return reduces_anything(program, block)
        if not any(may_fault(self.algebra, part) for part in walk(element, Expr)):
            return []
        if block.init is not None and block.init.contains(BufferLoad) or element.buffer in conditional_parts(block):
            self._refuse("it is read under a condition, which may be what keeps its indices in bounds")
        return are_positive(program, left_out)

    def with_copy(self, cached: BufferLoad, stage: Stmt, is_early: bool = False) -> ScheduledFunc:
        """`is_early` puts the copy of an input that nothing writes before all the nests beside it."""
        program, holder, at = self._program, self._holder, self._position + self._is_write
        if is_early and not self._obstacles and all(isinstance(each, For | Block) for each in holder.body.stmts[:at]):
            at = 0 if hidden_effect(seq(holder.body.stmts[:at])) is None else at
        insert = functools.partial(with_inserted, position=at, stmt=stage)
        result = program.edited({self._block: with_element(self._block, self.element.buffer, cached), holder: insert})
        result = result.with_allocation(allocate(cached.buffer), program.scope(self._block))
        return checked(program, result, self._refuse)

    def copy(self, name: str, cached: BufferLoad) -> Block:
        to, source = (self.element, cached) if self._is_write else (cached, self.element)
        values = axis_values(self._block)
        axes = [axis.replace(kind=AxisKind.SPATIAL, value=values[axis.var]) for axis in self.axes]
        return copy_block(BlockName(name, self.coverage), axes, to, source, self._block)


def reindex(program: ScheduledFunc, block: Block, buffer: Buffer, is_write: bool) -> tuple[ScheduledFunc, Block]:
    """
    for i, k in T.grid(8, 3):    ->    for v0, v1 in T.grid(8, 3):
        B[i] += A[i * 2 + k]               A_reindex[v0, v1] = A[v0 * 2 + v1]
                                       for i, k in T.grid(8, 3):
                                           B[i] += A_reindex[i, k]
    """
    refuse: Refusal = Refusal(f"reindex `{buffer.name}` for `{block.name}`", block)
    operand = _Operand(program, block, buffer, is_write, refuse)
    outer = {loop.var for loop in program.loops_around(block) if loop not in operand.loops}
    if operand.coverage is not Coverage.WHOLE or binding_vars(block) & outer:
        refuse("the block runs in pieces, between other uses of it", "reindex it before moving it into other loops")
    shape = [as_size(program, axis.domain.extent) for axis in operand.axes]
    cache = new_buffer(f"{buffer.name}_reindex", buffer.dtype, shape, buffer.scope()).at(buffer)
    cached = BufferLoad(cache, tuple(axis.var - axis.domain.start for axis in operand.axes)).at(operand.element)
    copy = with_fresh_symbols(operand.copy(cache.name, cached))
    renamed = {axis.var: Var(f"v{at}", axis.var.dtype) for at, axis in enumerate(copy.axes)}
    copy = substitute(copy.replace(axes=tuple(axis.replace(var=renamed[axis.var]) for axis in copy.axes)), renamed)
    left_out = [axis.domain.extent for axis in block.axes if axis not in operand.axes]
    placed = binding_vars(block)
    repeats = are_positive(program, [loop.extent for loop in operand.loops if loop.var not in placed])
    parts = [*constant_guards(program, block), *repeats, *operand.conditions_to_copy(left_out)]
    return operand.with_copy(cached, over_domain(program, copy, parts)), copy


def reindex_cache(
    program: ScheduledFunc, block: Block, buffer: Buffer, is_write: bool, scope: str, index_map: Callable[..., Any]
) -> tuple[ScheduledFunc, Block]:
    """As `reindex`, into `scope` and at `index_map(*axes)`. The copy has the loops that the block has."""
    refuse: Refusal = Refusal(f"cache `{buffer.name}` for `{block.name}`", block)
    operand = _Operand(program, block, buffer, is_write, refuse)
    indices, shape = map_box(operand.algebra, index_map, [axis.var for axis in block.axes], refuse)
    used = {axis.var for axis in operand.axes}
    for axis in block.axes:
        if (axis.var in used) != (axis.var in variables(*indices)):
            refuse(f"the index map must use the axes that `{operand.element}` does, and they differ in `{axis.var}`")
    moving = {axis.var for axis in operand.axes if ops.constant_value(axis.domain.extent) != 1}
    if not is_injective(operand.algebra, [operand.algebra.poly(index) for index in indices], moving):
        refuse("the index map is not known to be injective")
    shape = [as_size(program, size) for size in shape]
    cache = new_buffer(name_in_scope(buffer, scope), buffer.dtype, shape, scope).at(buffer)
    cached = BufferLoad(cache, tuple(indices)).at(operand.element)
    copy = operand.copy(f"{buffer.name}_{scope}", cached)
    placed = variables(*(axis.value for axis in copy.axes))
    dropped = {loop.var: loop.extent for loop in operand.loops if loop.var not in placed}
    parts = [part for part in conditions(block) if not variables(part) & dropped.keys()]
    for part in conditions(block):
        if variables(part) & dropped.keys() and variables(part) & placed:
            refuse(f"the condition `{part}` joins a loop that the copy has with one that it lacks")
    bound = binding_vars(block)
    repeats = are_positive(program, [extent for var, extent in dropped.items() if var not in bound])
    parts += [*repeats, *operand.conditions_to_copy(list(dropped.values()))]
    clones, renamed = program.cloned_loops(as_plain_loop(loop) for loop in operand.loops if loop.var in placed)
    copy = with_fresh_symbols(with_conditions(copy, parts), renamed)
    return operand.with_copy(cached, nest(clones, copy), is_early=not is_write), copy
