"""Doing away with a scratch buffer, by computing its elements where they are read or using them where they are made."""

import functools
from collections import Counter

from tir.analysis.blocks import axes_of, axis_values, conditions, with_conditions
from tir.analysis.products import with_rounded_products
from tir.ir import (
    AxisKind, Bind, Block, BufferLoad, BufferStore, Expr, Var, rewrite, seq, structural_equal, substitute, walk,
    with_fresh_symbols,
)  # fmt: skip
from tir.schedule.compute_at import require_only_writer, require_same_inputs, require_same_order
from tir.schedule.concurrency import checked
from tir.schedule.coverage import box_of, guards, range_of, require_regular, runs_once
from tir.schedule.dependences import code_between, require_only_stores
from tir.schedule.inversion import Inverse, tidied
from tir.schedule.outputs import Output, outputs
from tir.schedule.rewriting import binding_vars, domains_of, with_regions, with_regions_for
from tir.schedule.scheduled_func import Coverage, Refusal, ScheduledFunc, Site, common_path, loops_in, successor_name


def _for_copying(value: Expr, is_repeated: bool) -> Expr:
    """A back end could contract a product into an FMA in one copy and not in another."""
    return with_rounded_products(value) if is_repeated else value


def _only_store(block: Block, refuse: Refusal) -> BufferStore:
    """The one statement of a block, with its lets written out."""
    if block.init is not None or axes_of(block, AxisKind.REDUCE):
        refuse(f"`{block.name}` is a reduction", "use compute_at or reverse_compute_at", block)
    lets: dict[Var, Expr] = {}
    uses = Counter(walk(block.body, Var))
    for stmt in block.body.stmts[:-1]:
        if not isinstance(stmt, Bind):
            refuse(f"`{block.name}` has more than one store", at=stmt)
        lets[stmt.var] = _for_copying(substitute(stmt.value, lets), uses[stmt.var] > 1)
    if not block.body or not isinstance(store := block.body.stmts[-1], BufferStore):
        refuse(f"`{block.name}` does not end in a store", at=block)
    return substitute(store, lets)


def compute_inline(program: ScheduledFunc, block: Block) -> ScheduledFunc:
    """
    B[vi] = A[vi] * 2           ->    C[vi] = A[vi] * 2 + A[vi + 1] * 2
    C[vi] = B[vi] + B[vi + 1]
    """
    refuse: Refusal = Refusal(f"inline `{block.name}`", block)
    program.scope(block)  # It refuses the root.
    store = _only_store(block, refuse)
    output = outputs(program, block, refuse)[store.buffer]
    reads = require_only_writer(program, block, store.buffer, refuse)
    require_regular(program, block, refuse, Coverage.WHOLE, Coverage.ON_DEMAND)
    require_same_inputs(program, block, reads, refuse)
    value = _for_copying(store.value, len(reads) != 1 or not _is_read_once(program, reads[0]))

    def computed(load: BufferLoad) -> Expr:
        if load.buffer is not store.buffer:
            return load
        point = {var: program.algebra.tidy(value) for var, value in output.axes_at(load.indices).items()}
        return with_fresh_symbols(value, point)

    refreshed = functools.partial(with_regions_for, store.buffer, None)
    result = program.edited({block: seq()}).with_allocation(program.allocations[store.buffer.data], None)
    result = result.edited({result.root: rewrite(result.root, {BufferLoad: computed, Block: refreshed})})
    return checked(program, result, refuse)


def _is_read_once(program: ScheduledFunc, read: Site) -> bool:
    """Whether the indices have each axis of the reader, so that its points read different elements."""
    load = read.access.node
    indices = {program.algebra.poly(index) for index in load.indices} if isinstance(load, BufferLoad) else set()
    return all(program.algebra.poly(axis.var) in indices for axis in read.block.axes)


def reverse_compute_inline(program: ScheduledFunc, block: Block) -> ScheduledFunc:
    """
    B[vi] = A[vi] * 2    ->    C[vi] = A[vi] * 2 + 1
    C[vi] = B[vi] + 1
    """
    refuse: Refusal = Refusal(f"inline `{block.name}` into its producer", block)
    scope, store = program.scope(block), _only_store(block, refuse)
    outputs(program, block, refuse, may_update=True)
    require_regular(program, block, refuse, Coverage.WHOLE)
    producer = _last_producer(program, block, scope, refuse)
    made = _only_store(producer, refuse)
    output = outputs(program, producer, refuse)[made.buffer]
    require_regular(program, producer, refuse, Coverage.WHOLE)
    for site in require_only_writer(program, producer, made.buffer, refuse):
        if block not in site.path:
            refuse(f"`{site.block.name}` reads `{site.name}` too", at=site.path[-1])
    loads = [load for load in walk(store, BufferLoad) if load.buffer is made.buffer]
    if not loads or not all(structural_equal(load.indices, loads[0].indices) for load in loads):
        refuse(f"it must read one element of `{made.buffer.name}`", "inline the producer with compute_inline instead")
    header, renamed = _narrowed(program, producer, block, output, loads[0], refuse)
    shared = common_path(program.path(block), program.path(producer))
    if not all(runs_once(program, each, loops_in(program.path(each)[len(shared) :])) for each in (block, producer)):
        refuse("a loop repeats one of the two")
    require_only_stores(code_between(program.path(producer), program.path(block)), refuse)

    # It is first put just after the producer, to see whether it may run there.
    beside = with_fresh_symbols(header.replace(name=block.name, body=substitute(block.body, renamed)))
    placed = binding_vars(producer)
    depth = min([len(shared), *(shared.index(loop) for loop in loops_in(shared) if loop.var in placed)])
    require_same_order(program, program.edited({block: seq(), producer: seq(producer, beside)}), block, depth, refuse)

    def computed(load: BufferLoad) -> Expr:
        return with_fresh_symbols(_for_copying(made.value, len(loads) > 1)) if load.buffer is made.buffer else load

    body = seq(rewrite(substitute(store, renamed), {BufferLoad: computed}))
    result = program.edited({block: seq(), producer: with_regions(header.replace(body=body))})
    result = result.with_declared({new.domain: old.domain for new, old in zip(header.axes, producer.axes, strict=True)})
    return checked(program, result.with_allocation(program.allocations[made.buffer.data], None), refuse)


def _last_producer(program: ScheduledFunc, block: Block, scope: Block, refuse: Refusal) -> Block:
    own = program.sites_in(block)
    read = {site.access.root for site in own if not site.access.is_write}
    writes = [site for site in program.sites[: own[0].time] if site.access.is_write and site.access.root in read]
    if not writes:
        refuse("it has no producer")
    producer = writes[-1].block
    if producer is program.root or program.scope(producer) is not scope:
        refuse("the producer must be a sibling block", at=writes[-1].path[-1])
    return producer


def _narrowed(
    program: ScheduledFunc, producer: Block, consumer: Block, output: Output, load: BufferLoad, refuse: Refusal
) -> tuple[Block, dict[Var, Expr]]:
    """The producer at just the points that the consumer reads, and the consumer's axes in terms of the producer's."""
    reader = Inverse(program, domains_of(consumer.axes), load.indices)
    if not reader.is_one_to_one:
        refuse(f"its points are not known to read different elements of `{load.buffer.name}`", at=load)
    if output.conditions_at(reader.algebra, load.indices):
        refuse(f"it may read beyond what `{producer.name}` computes", at=load)
    algebra, bound = output.algebra, axis_values(producer)
    limits = reader.conditions_at(algebra, output.indices)
    axes, box = producer.axes, box_of(algebra, output.ranges, [axis.var for axis in producer.axes], limits)
    if box is not None:
        axes = tuple(
            axis.replace(domain=range_of(algebra, window, axis.domain)) for axis, window in zip(axes, box, strict=True)
        )
    in_loops = [program.algebra.poly(substitute(algebra.expr(limit), bound)) for limit in limits]
    known = program.algebra.slacks(conditions(producer))
    added = [program.algebra.condition(each) for each in in_loops if not program.algebra.is_not_negative(each, known)]
    name = successor_name(producer, Coverage.UNKNOWN if box is None else Coverage.WHOLE)
    parts = [*conditions(producer), *guards(program, consumer), *added]
    header = with_conditions(producer.replace(name=name, axes=axes), parts)
    return header, {var: tidied(algebra, value) for var, value in reader.axes_at(output.indices).items()}
