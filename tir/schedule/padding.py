"""Padding a block's domain to whole tiles, and taking a block that pads apart."""

import math
from collections.abc import Mapping, Sequence

from tir.analysis.blocks import axis_values, conditions, with_conditions
from tir.analysis.symbols import variables
from tir.arith.polynomial import Polynomial
from tir.ir import (
    Add, AxisKind, Bind, Block, BlockAxis, Buffer, BufferLoad, BufferStore, Cast, Choice, Division, Expr, FloatImm, For,
    IntImm, Let, Max, Min, Mul, Range, Stmt, Sub, Var, allocate, new_buffer, ops, seq, structural_equal, substitute,
    walk, with_fresh_symbols,
)  # fmt: skip
from tir.schedule.concurrency import checked
from tir.schedule.coverage import (
    always_holds, are_positive, as_size, constant_guards, coverage, normalized, reduces_anything,
)  # fmt: skip
from tir.schedule.dependences import comes_first, conflicting, hidden_effect
from tir.schedule.outputs import outputs
from tir.schedule.reindexing import conditional_parts, may_fault, only_element, with_element
from tir.schedule.rewriting import as_plain_loop, is_unit, nest, with_regions, with_tidy_indices
from tir.schedule.scheduled_func import BlockName, Coverage, Refusal, ScheduledFunc, successor_name, writes_among
from tir.schedule.tiles import copy_block, over_domain, spatial_axis


def pad_einsum(program: ScheduledFunc, block: Block, padding: Sequence[int]) -> ScheduledFunc:
    """Round the extent of each axis up to a multiple. The block then works on copies that are padded with zeros.

    for i in range(n):    ->    for i in range((n + 7) // 8 * 8): A_pad[i] = A[i] if i < n else 0
        B[i] = A[i]             for i in range((n + 7) // 8 * 8): B_pad[i] = A_pad[i]
                                for i in range(n): B[i] = B_pad[i]
    """
    refuse: Refusal = Refusal(f"pad `{block.name}`", block)
    if len(padding) != len(block.axes) or min(padding, default=1) < 1:
        refuse(f"it needs a positive multiple for each of its {len(block.axes)} axes, not {list(padding)}")
    poly, own = program.algebra.poly, {loop.var: loop for loop in program.own_loops(block)}
    values, padded, stops = axis_values(block), dict[Var, Expr](), dict[Var, Expr]()
    for axis, multiple in zip(block.axes, padding, strict=True):
        value, extent = values[axis.var], axis.domain.extent
        loop = own.get(value) if isinstance(value, Var) else None
        if loop is None and ops.constant_value(extent) == multiple == 1 and not poly(value):
            continue
        is_whole = loop and not (poly(loop.start) or poly(axis.domain.start)) and poly(loop.stop) == poly(extent)
        if loop is None or loop.var in stops or not is_whole:
            hint = "pad it before scheduling its loops"
            refuse(f"`{axis.var}` must have a loop of its own that runs from zero", hint)
        if (ops.constant_value(extent) or 0) + multiple > extent.dtype.highest:
            refuse(f"{extent.dtype} cannot count the padded extent of `{axis.var}`")
        if poly(extent).divided_by(Polynomial(multiple)) is None:
            padded[axis.var] = (extent + (multiple - 1)) // multiple * multiple
        stops[loop.var] = ops.cast(loop.var.dtype, padded.get(axis.var, loop.stop))
    if not padded:
        return program
    if len(stops) < len(own) or len(constant_guards(program, block)) < len(conditions(block)):
        refuse("a loop repeats it, or its predicate depends on a loop")
    if block.body.contains(Block, For):
        refuse("it holds loops or blocks", "pad it before blockize")
    written = outputs(program, block, refuse, may_update=True)
    _require_harmless(block, padded, refuse)

    new, before, after, caches = block, list[Stmt](), list[Stmt](), list[Buffer]()
    accesses = [site.access for site in program.sites_within(block)]
    grown = [each.buffer for each in accesses if variables(*each.indices) & padded.keys()]
    read = [*(region.buffer for region in block.reads), *grown]
    inputs = [each for each in read if each is not None and each not in written]
    for buffer in (each for each in dict.fromkeys([*inputs, *written]) if each in grown):
        if buffer in written:
            outputs(program, block, refuse)  # The padded copy starts with none of the old contents.
        element = only_element(program, block, buffer, refuse)
        cached, stage = _padded_copy(program, block, element, padded, buffer in written, refuse)
        (after if buffer in written else before).append(stage)
        new = with_element(new, buffer, cached)
        caches.append(cached.buffer)
    axes = tuple(
        axis.replace(domain=axis.domain.replace(extent=padded.get(axis.var, axis.domain.extent))) for axis in block.axes
    )
    new, loops = new.replace(axes=axes), [loop.replace(stop=stops[loop.var]) for loop in own.values()]
    _require_no_faults(program, new, set(padded), caches, refuse)
    result = program.edited({next(iter(own.values())): seq(before, nest(loops, new), after)})
    for cache in caches:
        result = result.with_allocation(allocate(cache), program.scope(block))
    return checked(program, result, refuse)


def _require_no_faults(
    program: ScheduledFunc, block: Block, padded: set[Var], caches: Sequence[Buffer], refuse: Refusal
) -> None:
    """At a new point of the padded block, an index or a divisor must be safe, or one that an old point has too."""
    changed, work = set(padded), seq(block.init or (), block.body)
    lets: list[Bind | Let] = [*walk(work, Bind), *walk(work, Let)]
    results = {store.buffer for store in walk(work, BufferStore)}

    def may_change(expr: Expr) -> bool:
        return bool(variables(expr) & changed) or any(load.buffer in results for load in walk(expr, BufferLoad))

    for _ in lets:
        changed |= {let.var for let in lets if may_change(let.value)}
    algebra, skipped = program.algebra_inside(block), conditional_parts(block)
    for part in walk(work, Expr):
        if isinstance(part, Division):
            operands, fault = [part.b], "it may divide an integer by the padding"
        elif isinstance(part, BufferLoad) and part.buffer not in {*caches, *results}:
            operands, fault = list(part.indices), f"the padding may take `{part}` out of bounds"
        else:
            continue
        if (part in skipped or any(map(may_change, operands))) and may_fault(algebra, part):
            refuse(fault, at=part)


def _require_harmless(block: Block, padded: Mapping[Var, Expr], refuse: Refusal) -> None:
    """The new points must leave the results of the old ones as they are."""
    hint = "give that axis the multiple 1"
    for axis in (axis for axis in block.axes if axis.var in padded):
        if axis.kind is AxisKind.SPATIAL:
            for store in walk(block, BufferStore):
                if axis.var not in variables(*store.indices):
                    refuse(f"`{axis.var}` is not an index of `{store.buffer.name}`", hint, store)
        if axis.kind is AxisKind.REDUCE:
            for stmt in block.body:
                if not (isinstance(stmt, BufferStore) and _adds_zero(stmt, axis.var)):
                    reason = f"zeros along `{axis.var}` could change its result, since it is not a sum of products"
                    refuse(reason, hint, stmt)


def _adds_zero(store: BufferStore, var: Var) -> bool:
    """Whether it leaves its element as it is, where all the loads along one axis give zero."""

    def is_zero(value: Expr) -> bool:
        match value:
            case BufferLoad(_, indices):
                return var in variables(*indices)
            case Cast(_, operand):
                return is_zero(operand)
            case Add(a, b) | Sub(a, b):
                return is_zero(a) and is_zero(b)
            case Mul(a, b):  # Zero times an infinity would be NaN.
                return any(is_zero(x) and (is_zero(y) or is_finite(y)) for x, y in ((a, b), (b, a)))
        return False

    def is_finite(value: Expr) -> bool:
        return not value.dtype.is_float or (isinstance(value, FloatImm) and math.isfinite(value.value))

    total, value = BufferLoad(store.buffer, store.indices), store.value
    orders = ((value.a, value.b), (value.b, value.a)) if isinstance(value, Add) else ()
    return any(structural_equal(old, total) and is_zero(term) for old, term in orders)


def _padded_copy(
    program: ScheduledFunc,
    block: Block,
    element: BufferLoad,
    padded: Mapping[Var, Expr],
    is_write: bool,
    refuse: Refusal,
) -> tuple[BufferLoad, Stmt]:
    """What stands for `element` in its padded copy, and the nest that fills that copy or empties it."""
    buffer, algebra = element.buffer, program.algebra
    extents = {axis.var: axis.domain.extent for axis in block.axes}
    shape, axes, inside, indices, position = [], [], [], list[Expr](), []
    for at, (index, size) in enumerate(zip(element.indices, buffer.shape, strict=True)):
        is_axis = isinstance(index, Var) and index in extents
        is_repeated = is_write and is_axis and any(index is each for each in indices)
        if is_repeated or not (is_axis or isinstance(index, IntImm)):
            refuse(f"each index of `{element}` must be a constant or an axis of its own", "call reindex first", element)
        assert isinstance(index, Var | IntImm)
        extent = extents[index] if isinstance(index, Var) else ops.like(index, 1)
        if is_axis and not algebra.is_not_negative(algebra.poly(size) - algebra.poly(extent)):
            refuse(f"`{index}` may run past the end of `{buffer.name}`", at=element)
        shape.append(padded.get(index, extent) if isinstance(index, Var) else extent)
        axes.append(spatial_axis(at, Range(ops.like(extent, 0), extent if is_write else shape[-1])))
        inside += [axes[-1].var < extent] * (shape[-1] is not extent)
        inside += [] if is_axis else are_positive(program, [index + 1, size - index])
        indices.append(index if is_axis else ops.like(index, 0))
        position.append(axes[-1].var if is_axis else axes[-1].var + index)
    sizes = [as_size(program, each) for each in shape]
    cache = new_buffer(f"{buffer.name}_pad", buffer.dtype, sizes, buffer.scope()).at(buffer)
    own, other = BufferLoad(cache, tuple(axis.var for axis in axes)), element.replace(indices=tuple(position))
    name, parts = BlockName(cache.name, Coverage.WHOLE), constant_guards(program, block)
    if is_write:
        copy, parts = copy_block(name, axes, other, own, block), parts + reduces_anything(program, block)
    else:
        value = ops.if_then_else(ops.all_of(inside), other, ops.const(0, buffer.dtype))
        copy = copy_block(name, axes, own, value, block)
    return BufferLoad(cache, tuple(indices)).at(element), over_domain(program, copy, parts)


def decompose_padding(program: ScheduledFunc, block: Block, loop: For) -> tuple[ScheduledFunc, Block]:
    """
    for i in range(10):                            ->    for i in range(10):
        B[i] = A[i - 1] if 1 <= i < 9 else 0                 B[i] = 0
                                                         for i in range(8):
                                                             B[i + 1] = A[i]
    """
    refuse: Refusal = Refusal(f"decompose the padding of `{block.name}` at `{loop.var}`", block)
    around = program.loops_around(block)
    if loop not in around:
        refuse("that loop is not around it")
    match block.body.stmts:
        case (BufferStore(value=Choice(false_value=IntImm() | FloatImm()) as choice) as store,) if block.init is None:
            outputs(program, block, refuse)
        case _:
            refuse("it must be one store of T.if_then_else(condition, value, constant)")
    inner = around[around.index(loop) :]
    if len(program.path(block)) - len(program.path(loop)) != len(inner) or hidden_effect(loop) is not None:
        refuse("the loop holds a branch around it, or side effects other than buffer stores")
    if not choice.condition.is_pure or any(axis.kind is not AxisKind.SPATIAL for axis in block.axes):
        refuse("its condition must depend on spatial axes alone")
    values = axis_values(block)
    if not all(each.is_pure for each in (*values.values(), *conditions(block), *(each.extent for each in inner))):
        refuse("its bindings, its predicate or the bounds of its loops read memory")
    _require_unseen(program, block, store.buffer, loop, refuse)

    units = {each.var: each.start for each in around if is_unit(each) and each not in inner}
    axes = tuple(axis.replace(value=substitute(values[axis.var], units)) for axis in block.axes)
    clones, renamed = program.cloned_loops(map(as_plain_loop, inner))
    fill = block.replace(name=BlockName(f"{block.name}_pad_const"), axes=axes)
    fill = fill.replace(body=seq(store.replace(value=choice.false_value)))
    fill = with_regions(with_fresh_symbols(with_conditions(fill, conditions(block)), renamed))
    own = [each for each in program.own_loops(block) if each in inner]
    copy = block.replace(axes=axes, body=seq(store.replace(value=choice.true_value)))
    shortened = _in_bounds(program, copy, choice.condition, own, refuse)
    result = program.edited({own[0] if own else block: shortened})
    result = result.edited({result.loop(loop): seq(nest(clones, fill), result.loop(loop))})
    if loop in program.homes.get(store.buffer.data, ()):
        result = result.with_allocation(program.allocations[store.buffer.data], program.scope(block))
    return checked(program, result, refuse), fill


def _require_unseen(program: ScheduledFunc, block: Block, buffer: Buffer, loop: For, refuse: Refusal) -> None:
    """Nothing in the loop may notice that the constant is now written earlier, and for a while everywhere."""
    others = [site for site in program.sites_in(loop) if block not in site.path]
    writes = writes_among(program.sites_in(block))
    is_on_demand, depth = coverage(program, block) is Coverage.ON_DEMAND, len(program.path(loop)) - 1
    for other, write in conflicting(others, writes):
        is_fed = (write.time < other.time and is_on_demand) or comes_first(program, write, other, depth)
        if other.access.is_write or not is_fed:
            refuse(f"`{other.block.name}` uses `{buffer.name}` inside that loop", at=other.path[-1])


def _in_bounds(program: ScheduledFunc, block: Block, condition: Expr, loops: Sequence[For], refuse: Refusal) -> Stmt:
    """The block at just the points where the condition holds, in its own `loops`, shortened where possible."""
    algebra, values = program.algebra_inside(block), axis_values(block)
    parts = [part for part in ops.conjuncts(condition) if not always_holds(algebra, part)]
    if not parts:
        refuse("its condition always holds")
    by_var, axes, shifts = {loop.var: loop for loop in loops}, list[BlockAxis](), dict[Var, Expr]()
    for axis in block.axes:
        dtype, start = axis.var.dtype, algebra.poly(axis.domain.start)
        low, high = start, (stop := start + algebra.poly(axis.domain.extent))
        bounding = []
        for part in parts:
            if (slack := algebra.slack(part)) is None:
                continue
            for sign in (1, -1):
                rest = slack - algebra.poly(axis.var) * sign
                if not any(map(algebra.is_moving, rest.atoms())):
                    low = algebra.extremum(Max, low, -rest) if sign > 0 else low
                    high = algebra.extremum(Min, high, rest + 1) if sign < 0 else high
                    bounding.append(part)
        value, domain = values[axis.var], Range(ops.const(0, dtype), algebra.expr(high - low, dtype))
        shifts[axis.var] = axis.var + algebra.expr(low, dtype)
        loop = by_var.get(value) if isinstance(value, Var) else None
        others = [*(each for var, each in values.items() if var is not axis.var), *conditions(block)]
        others += [bound for each in loops for bound in (each.start, each.stop)]
        others += [part for part in parts if axis.var in variables(part) and not any(part is each for each in bounding)]
        is_own = loop is not None and variables(*others).isdisjoint((loop.var, axis.var))
        if loop is not None and is_own and (algebra.poly(loop.start), algebra.poly(loop.stop)) == (start, stop):
            by_var[loop.var] = loop.replace(start=domain.start, stop=domain.extent)
            parts = [part for part in parts if not any(part is each for each in bounding)]
        elif low:
            value = program.algebra.tidy(value - algebra.expr(low, dtype))
        axes.append(axis.replace(domain=domain, value=value))
    tests = [normalized(program.algebra, substitute(part, values)) for part in parts]
    inner = with_tidy_indices(program.algebra, block.replace(axes=(), predicate=None), shifts)
    inner = inner.replace(name=successor_name(block, Coverage.UNKNOWN), axes=tuple(axes))
    return nest(list(by_var.values()), with_regions(with_conditions(inner, [*tests, *conditions(block)])))
