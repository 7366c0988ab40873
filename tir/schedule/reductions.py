"""Taking a reduction apart: its init from its updates, or its iterations into partial results."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from tir.analysis.blocks import axes_of, axis_values, conditions, feeding, with_conditions
from tir.analysis.reduction_patterns import ReductionPattern, match_reduction, merger
from tir.analysis.symbols import free_symbols, variables
from tir.ir import (
    Add, AxisKind, Bind, Block, BlockAxis, BufferLoad, BufferStore, Expr, FloatImm, For, ForKind, Max, Min, Range,
    Reducer, Seq, Stmt, Var, allocate, indexing, new_buffer, ops, seq, substitute, walk, with_fresh_symbols,
)  # fmt: skip
from tir.schedule.concurrency import checked
from tir.schedule.coverage import (
    always_holds, are_positive, as_size, axes_starting_late, normalized, reduces_anything, require_regular, runs_once,
)  # fmt: skip
from tir.schedule.dependences import carrying_loops, conflicting, hidden_effect, require_only_stores
from tir.schedule.outputs import outputs
from tir.schedule.rewriting import binding_vars, init_body, is_unit, nest, with_regions
from tir.schedule.scheduled_func import (
    BlockName, Coverage, Refusal, ScheduledFunc, common_path, loops_in, successor_name,
)  # fmt: skip

E = TypeVar("E", bound=Expr)


def _reduce_loops(program: ScheduledFunc, block: Block, loops: Sequence[For], refuse: Refusal) -> list[For]:
    """Those of `loops` that the block reduces over. No other loop may do that, and each has one job."""
    reducing, spatial = feeding(block, AxisKind.REDUCE), feeding(block, AxisKind.SPATIAL)
    for loop in (loop for loop in program.loops_around(block) if not is_unit(loop)):
        if loop.var in reducing and loop not in loops:
            refuse(f"the reduce loop `{loop.var}` is further out", at=loop)
        if loop.var in reducing and loop.var in spatial:
            refuse(f"`{loop.var}` runs over a spatial axis and a reduce axis at once", at=loop)
    if not runs_once(program, block, loops):
        refuse("a loop repeats the block")
    found = [loop for loop in loops if loop.var in reducing and loop.var not in spatial]
    for var in axes_starting_late(program, block, found):
        refuse(f"`{var}` does not begin at the start of its domain")
    return found


def _first_iteration_conditions(program: ScheduledFunc, block: Block, reducing: Sequence[For]) -> list[Expr]:
    """When the block writes its result, in terms of the other loops. Its init runs even if there is no iteration."""
    algebra, starts = program.algebra, {loop.var: loop.start for loop in reducing}
    parts = [part for part in conditions(block) if not variables(part) & starts.keys()]
    parts += reduces_anything(program, block)
    loops = {loop.var for loop in program.loops_around(block)}
    for part in (substitute(part, starts) for part in conditions(block) if variables(part) & starts.keys()):
        if block.init is not None and loops.isdisjoint(variables(part)):
            continue
        if not always_holds(algebra, part, algebra.slacks(parts)):
            parts.append(normalized(algebra, part))
    return parts


def _spatial_axes(block: Block) -> tuple[BlockAxis, ...]:
    values = axis_values(block)
    return tuple(axis.replace(value=values[axis.var]) for axis in axes_of(block, AxisKind.SPATIAL))


def decompose_reduction(program: ScheduledFunc, block: Block, loop: For) -> tuple[ScheduledFunc, Block]:
    """
    for k, j in T.grid(8, 4):    ->    for j_init in range(4):
        with T.init():                     C[j_init] = 0
            C[j] = 0                   for k, j in T.grid(8, 4):
        C[j] += A[k, j]                    C[j] += A[k, j]
    """
    refuse: Refusal = Refusal(f"decompose `{block.name}` at `{loop.var}`", block)
    around = program.loops_around(block)
    if loop not in around:
        refuse("that loop is not around it")
    if block.init is None:
        refuse("it has no T.init()")
    outputs(program, block, refuse, may_update=True)
    found = require_regular(program, block, refuse, Coverage.WHOLE, Coverage.ON_DEMAND)
    require_only_stores(loop, refuse, "the loop has")
    inner = around[around.index(loop) :]
    reducing = _reduce_loops(program, block, inner, refuse)
    parts = _first_iteration_conditions(program, block, reducing)
    used = variables(*(axis.value for axis in _spatial_axes(block)), *parts)
    kept = [each.replace(annotations={}) for each in inner if each.var in used]
    clones, renamed = program.cloned_loops(kept, "_init")
    body = init_body(block)
    if not {each.buffer for each in block.buffers}.isdisjoint(free_symbols(body)):
        refuse("its init uses a buffer of the block's own")
    init = block.replace(name=BlockName(f"{block.name}_init", found), axes=_spatial_axes(block), init=None, body=body)
    init = with_conditions(init.replace(buffers=()), parts)
    init = with_regions(with_fresh_symbols(init, renamed))
    # It now reads what it accumulates in, which comes first among its reads.
    reads = (*block.writes, *block.reads)
    update = with_regions(block.replace(name=successor_name(block, found, "_update"), reads=reads, init=None))

    early = [site for site in program.sites_in(block) if any(stmt in site.path for stmt in block.init)]
    others = [site for site in program.sites_in(loop) if block not in site.path]
    depth = len(program.path(loop)) - 1
    for other, own in conflicting(others, early):
        shared = [each for each in loops_in(common_path(other.path, own.path)[depth:]) if each not in reducing]
        is_needed_first = other.time < own.time or (other.access.is_write and not own.access.is_write)
        if is_needed_first or carrying_loops(program, other, own, shared):
            refuse(f"`{other.block.name}` uses `{other.name}` inside that loop", at=other.path[-1])
    holder = program.path(loop)[-2]
    result = program.edited({block: update, loop: lambda changed: seq(nest(clones, init), changed)})
    for root in dict.fromkeys(site.access.root for site in early):
        if loop in program.homes.get(root, ()):
            if not isinstance(holder, For | Block):
                refuse(f"`{root.name}` is allocated inside `{loop.var}`")
            result = result.with_allocation(program.allocations[root], holder)
    return checked(program, result, refuse), init


def rfactor(program: ScheduledFunc, loop: For, factor_axis: int) -> tuple[ScheduledFunc, Block]:
    """
    for k0, k1 in T.grid(16, 8):    ->    for k0, k1 in T.grid(16, 8):
        B[()] += A[k0 * 8 + k1]               B_rf[k1] += A[k0 * 8 + k1]
                                          for k1 in range(8):
                                              B[()] += B_rf[k1]

    The first nest is new. The second is what is left of the old one, and so keeps its handles.
    """
    refuse: Refusal = Refusal(f"factor the reduction over `{loop.var}`", loop)
    block = program.only_block(loop, refuse)
    if loop.kind is not ForKind.SERIAL:
        refuse(f"it is already a T.{loop.kind} loop", "factor it first")
    outputs(program, block, refuse, may_update=True)
    found = require_regular(program, block, refuse, Coverage.WHOLE, Coverage.ON_DEMAND)
    loops, placed = program.own_loops(block), binding_vars(block)
    while loops[0] is not loop and loops[0].var not in placed and not is_unit(loops[0]):
        del loops[0]  # It only repeats the whole reduction.
    reducing = _reduce_loops(program, block, loops, refuse)
    if loop not in reducing and not (is_unit(loop) and loop.var not in feeding(block, AxisKind.SPATIAL)):
        refuse(f"it is not a reduce loop of `{block.name}`")
    reduced = {each.var for each in reducing}
    others = {each.var for each in program.loops_around(block)} - reduced
    if any(variables(part) & reduced and variables(part) & others for part in conditions(block)):
        refuse("one uneven split covers a spatial loop and a reduce loop", "factor it before fusing the two")
    reduction = match_reduction(block)
    if reduction is None:
        hint = "the update must be a sum, a product, an extremum, a bit operation or a selection such as argmax"
        refuse(f"`{block.name}` is not an associative and commutative reduction", hint, block)
    rank = min(len(place.indices) for place in reduction.places)
    if not -rank - 1 <= factor_axis <= rank:
        refuse(f"factor_axis must be from {-rank - 1} to {rank}, not {factor_axis}")

    reduction = _as_declared(block, reduction)
    factor = _axis_over(loop, AxisKind.SPATIAL)
    partials = [_partial_place(program, place, loop, factor, factor_axis) for place in reduction.places]
    first, reducer = _partial_block(program, block, reduction, partials, factor, reducing)
    outer = _loops_to_leave(program, block, loops)
    clones, renamed = program.cloned_loops([*outer, *loops])
    first = with_fresh_symbols(first.replace(name=BlockName(f"{block.name}_rf", found)), renamed)

    total = block.replace(
        name=successor_name(block, found),
        axes=(factor.replace(kind=AxisKind.REDUCE), *_spatial_axes(block)),
        reads=tuple(indexing.whole(partial.buffer) for partial in partials),
        init=block.init and init_body(block),
        body=_update(reducer, reduction.places, partials, block),
    )
    total = with_conditions(total, _first_iteration_conditions(program, block, reducing))
    combining = nest([each for each in loops if each is loop or each not in reducing], with_regions(total))
    start = [*outer, *loops][0]
    edits: dict[Stmt, Callable[[Stmt], Stmt]] = {loops[0]: lambda _: combining}
    edits[start] = lambda changed: seq(nest(clones, first), changed if outer else combining)
    result = program.edited(edits)
    holder = next(stmt for stmt in reversed(program.path(start)[:-1]) if isinstance(stmt, For | Block))
    for partial in partials:
        result = result.with_allocation(allocate(partial.buffer), holder)
    return checked(program, result, refuse), first


def _loops_to_leave(program: ScheduledFunc, block: Block, own: Sequence[For]) -> list[For]:
    """The loops that the block shares with others, if its partial results can all be computed ahead of them."""
    around = program.loops_around(block)
    outer, path = around[: around.index(own[0])], program.path(block)
    # One that holds a tile begins with its allocation.
    is_first = all(loop.kind is ForKind.SERIAL and loop.body.stmts[0] is path[path.index(loop) + 1] for loop in outer)
    if not (outer and is_first and runs_once(program, block, around)) or hidden_effect(outer[0]) is not None:
        return []
    is_nest = all(isinstance(stmt, For) for stmt in path[path.index(outer[0]) : -1])
    writes = [site for site in program.sites_in(outer[0]) if site.access.is_write and block not in site.path]
    is_steady = all(loop.start.is_pure and loop.stop.is_pure for loop in around)
    return outer if is_nest and is_steady and not any(conflicting(writes, program.sites_in(block))) else []


def _as_declared(block: Block, reduction: ReductionPattern) -> ReductionPattern:
    """With its results in the order of the block's writes, and with identities that look like its init."""
    firsts = {stmt.buffer: stmt.value for stmt in block.init or () if isinstance(stmt, BufferStore)}
    ranks = {region.buffer: at for at, region in enumerate(block.writes)}
    places, old = reduction.places, reduction.reducer
    order = sorted(range(len(places)), key=lambda at: ranks.get(places[at].buffer, len(ranks)))

    def ordered(items: Sequence[E]) -> tuple[E, ...]:
        return tuple(items[at] for at in order)

    identities = list(map(_identity, old.results, old.identities, (firsts.get(place.buffer) for place in places)))
    reducer = Reducer(ordered(old.left), ordered(old.right), ordered(old.results), ordered(identities))
    return reduction._replace(places=ordered(places), inputs=ordered(reduction.inputs), reducer=reducer)


def _identity(result: Expr, identity: Expr, first: Expr | None) -> Expr:
    """That of a float sum is -0.0, and that of a maximum is minus infinity. The usual inits hide the difference."""
    if not isinstance(first, FloatImm):
        return identity
    if isinstance(result, Add):
        return identity if first.value == 0 and math.copysign(1, first.value) < 0 else ops.const(0, first.dtype)
    is_extreme = first.value == (first.dtype.lowest if isinstance(result, Max) else first.dtype.highest)
    return first if isinstance(result, Max | Min) and is_extreme else identity


def _axis_over(loop: For, kind: AxisKind) -> BlockAxis:
    return BlockAxis(Var(f"v{loop.var.name}", loop.var.dtype), kind, Range(loop.start, loop.extent), loop.var).at(loop)


def _partial_place(
    program: ScheduledFunc, place: BufferLoad, loop: For, factor: BlockAxis, factor_axis: int
) -> BufferLoad:
    """Like `place`, in a new buffer that has one more axis for the iterations of `loop`."""
    at, shape = factor_axis % (len(place.indices) + 1), place.buffer.shape
    count = as_size(program, loop.extent)
    buffer = new_buffer(f"{place.buffer.name}_rf", place.dtype, (*shape[:at], count, *shape[at:]), place.buffer.scope())
    return BufferLoad(buffer.at(place), (*place.indices[:at], factor.var - loop.start, *place.indices[at:])).at(place)


def _partial_block(
    program: ScheduledFunc,
    block: Block,
    reduction: ReductionPattern,
    partials: Sequence[BufferLoad],
    factor: BlockAxis,
    reducing: Sequence[For],
) -> tuple[Block, Reducer]:
    """The block that computes the partial results, and how to combine those.

    A reduce axis that the factored loop has a part in gives way to an axis for each of its loops. The iterations past
    the end of an uneven split then add the identity, so that each partial result is written, if only that.
    """
    values, loops = axis_values(block), {loop.var: loop for loop in reducing}
    tied = _loops_split_with(factor, block, reducing)
    inside: dict[Expr, Expr] = {factor.value: factor.var}
    axes, dissolved = [factor], []
    for axis in block.axes:
        used = list(walk(values[axis.var], Var))
        if axis.kind is AxisKind.SPATIAL or tied.isdisjoint(used):
            axes.append(axis.replace(value=values[axis.var]))
            continue
        dissolved.append(axis.var)
        for var in used:
            if var in loops and var not in inside:
                axes.append(_axis_over(loops[var], AxisKind.REDUCE))
                inside[var] = axes[-1].var
    inside = {loop.var: loop.start for loop in program.loops_around(block) if is_unit(loop)} | inside
    point = {var: substitute(values[var], inside) for var in dissolved}
    inputs = [substitute(value, point) for value in reduction.inputs]
    reducer, extents = reduction.reducer, [axis.domain.extent for axis in axes if axis.kind is AxisKind.REDUCE]
    ragged = [substitute(part, inside) for part in conditions(block) if variables(part) & tied]
    if ragged or are_positive(program, extents):
        reducer = merger(reducer)  # Identities will stand for missing values.
    if ragged:
        inputs = [ops.if_then_else(ops.all_of(ragged), *pair) for pair in zip(inputs, reducer.identities, strict=True)]
    partial = block.replace(
        axes=tuple(axes),
        init=_stores(partials, reducer.identities, block) if extents else None,
        body=_update(reducer, partials, inputs, block) if extents else _stores(partials, inputs, block),
    )
    parts = [part for part in conditions(block) if not variables(part) & tied]
    return with_regions(with_conditions(partial, parts)), reducer


def _loops_split_with(factor: BlockAxis, block: Block, reducing: Sequence[For]) -> set[Var]:
    """The factored loop, and the reduce loops that bindings and guards tie to it."""
    found, wide = variables(factor.value), {loop.var for loop in reducing if not is_unit(loop)}
    values, axes = axis_values(block), axes_of(block, AxisKind.REDUCE)
    ties = [variables(each) for each in (*(values[axis.var] for axis in axes), *conditions(block))]
    for _ in ties:
        found = found.union(*(tie & wide for tie in ties if tie & found))
    return found


def _update(reducer: Reducer, places: Sequence[BufferLoad], inputs: Sequence[Expr], origin: Stmt) -> Seq:
    """`places = reducer(places, inputs)`. Several results are all worked out before any is stored."""
    operands = dict(zip(reducer.left + reducer.right, (*places, *inputs), strict=True))
    results = [with_fresh_symbols(result, operands) for result in reducer.results]
    lets: list[Bind] = []
    if len(places) > 1:
        for place, result in zip(places, results, strict=True):
            lets.append(Bind(Var(f"v_{place.buffer.name}", place.dtype), result).at(origin))
        results = [let.var for let in lets]
    return seq(lets, _stores(places, results, origin))


def _stores(places: Sequence[BufferLoad], values: Sequence[Expr], origin: Stmt) -> Seq:
    pairs = zip(places, values, strict=True)
    return seq(BufferStore(place.buffer, value, place.indices).at(origin) for place, value in pairs)
