"""The two forms of a function that is being scheduled: the exact one that primitives work on, and TVM's that users see.

In the exact form, an axis's domain is what its loops cover, and a tile is allocated in the loop that fills it, so that
concurrent iterations plainly do not share it. In TVM's, domains stay as they were declared, and a block lists the
allocations of all its loops. The build then has to find again where each belongs.
"""

from collections.abc import Sequence

from tir.analysis.dataflow import carrying_loops as loops_carrying_values
from tir.analysis.dependence import may_depend_quickly
from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE
from tir.analysis.pointers import is_compact
from tir.analysis.symbols import defined_symbols, free_symbols
from tir.ir import BLOCK_AXES, AxisKind, Block, BlockAxis, For, ForKind, PrimFunc, Stmt, Var, rewrite
from tir.schedule.coverage import covered_box, range_of, window_of
from tir.schedule.dependences import carrying_loops, conflicts_among, hidden_effect, is_concurrent, outside
from tir.schedule.rewriting import is_unit
from tir.schedule.scheduled_func import (
    Coverage, Path, ScheduledFunc, Site, common_path, key_of, loops_in, name_of, successor_name,
)  # fmt: skip

# The loops that the build moves an allocation into.
_ENTERED = (ForKind.SERIAL, ForKind.UNROLLED, ForKind.PARALLEL, ForKind.THREAD)


def as_scheduled(program: ScheduledFunc) -> ScheduledFunc:
    for block in program.blocks():
        if name_of(block).coverage is Coverage.UNKNOWN and block.axes:
            program = _with_exact_domain(program, program.block(block))
    return with_private_tiles(program)


def as_shown(program: ScheduledFunc) -> PrimFunc:
    for data, key in program.listed.items():
        home = program.homes[data]
        owner = next((stmt for stmt in home if isinstance(stmt, Block) and key_of(stmt) is key), None)
        if owner is not None and isinstance(home[-1], For) and _would_be_found_again(program, data, owner):
            program = program.with_allocation(program.allocations[data], owner)
    rank = {data: at for at, data in enumerate(program.listed)}

    def in_order(block: Block) -> Stmt:
        return block.replace(buffers=tuple(sorted(block.buffers, key=lambda each: rank.get(each.data, len(rank)))))

    def as_declared(axis: BlockAxis) -> BlockAxis:
        return axis.replace(domain=program.declared.get(axis.domain, axis.domain))

    return rewrite(program.func, {Block: in_order, BlockAxis: as_declared})


def _with_exact_domain(program: ScheduledFunc, block: Block) -> ScheduledFunc:
    """A block that runs at a box of its spatial points covers the whole of a smaller domain."""
    box, algebra = covered_box(program, block), program.algebra
    if box is None:
        return program
    moving = {*defined_symbols(program.scope(block).body), *(loop.var for loop in program.loops())}
    pairs = list(zip(block.axes, box, strict=True))
    for axis, window in pairs:
        is_free = axis.kind is AxisKind.SPATIAL and moving.isdisjoint(window.low.variables | window.span.variables)
        if not is_free and window != window_of(algebra, axis.domain):
            return program
    axes = [axis.replace(domain=range_of(algebra, window, axis.domain)) for axis, window in pairs]
    exact = block.replace(name=successor_name(block, Coverage.WHOLE), axes=tuple(axes))
    domains = {new.domain: old.domain for new, old in zip(axes, block.axes, strict=True)}
    return program.edited({block: exact}).with_declared(domains)


def with_private_tiles(program: ScheduledFunc) -> ScheduledFunc:
    """Move a buffer into the concurrent loops that would race on it, if each iteration fills what it reads."""
    for data in program.listed:
        sites, depth = program.sites_of(data), len(program.homes[data])
        path = common_path(*(site.path for site in sites))
        loops = [loop for loop in loops_in(path[depth:]) if is_concurrent(loop)]
        # A kernel would give it other memory.
        if not loops or (data.scope == "global" and any(loop.axis for loop in loops_in(path))):
            continue
        home = loops_in(path)[-1]
        is_tile = len(home.body) > 1 and _is_movable(program, data)
        if is_tile and _is_refilled(program, data, program.path(home)[depth:]) and _is_contested(program, sites, loops):
            program = program.with_allocation(program.allocations[data], home)
    return program


def _would_be_found_again(program: ScheduledFunc, data: Var, scope: Block) -> bool:
    """Whether CompactBufferAllocation has the proofs that it needs to move a buffer back from `scope` to its loop."""
    between, sites = program.homes[data][len(program.path(scope)) :], program.sites_of(data)
    loops, inner = loops_in(between), defined_symbols(between[0])
    is_nest = all(isinstance(stmt, Block) or (isinstance(stmt, For) and stmt.kind in _ENTERED) for stmt in between)
    if not (is_nest and _is_movable(program, data)) or inner.keys() & set(free_symbols(program.allocations[data])):
        return False
    if data.scope == "global" and any(loop.axis for loop in loops):
        return False  # Outside the kernel it would be in global memory, and not in the kernel's own.
    wide = [loop for loop in loops if not is_unit(loop)]
    writers = {site.block for site in sites if site.access.is_write}
    updates = [site for site in sites if site.block in writers]
    virtual = [loop for loop in wide if loop.axis and loop.axis.is_virtual]
    if not all(site.access.is_write for site in updates) and _is_contested(program, updates, virtual):
        return False  # No later pass would notice if they were left to accumulate in the same elements.
    if _is_refilled(program, data, between):
        return True
    if all(loop.axis and not loop.axis.is_virtual for loop in wide):  # Real threads and blocks have a copy each anyway.
        return not _is_contested(program, sites, wide)
    is_common = outside(program, loops[0])
    pairs = [(a.access, b.access) for a in sites for b in sites if a.access.is_write and not b.access.is_write]
    return not any(may_depend_quickly(write, read, [loop.var], is_common) for write, read in pairs for loop in wide)


def _is_movable(program: ScheduledFunc, data: Var) -> bool:
    buffer = program.allocations[data].buffer
    return is_compact(buffer) and all(site.access.buffer is buffer for site in program.sites_of(data))


def _is_contested(program: ScheduledFunc, sites: Sequence[Site], loops: Sequence[For]) -> bool:
    """Whether different iterations of one of the loops may meet in an element."""
    return any(carrying_loops(program, a, b, [loop]) for a, b in conflicts_among(program, sites) for loop in loops)


def _is_refilled(program: ScheduledFunc, data: Var, between: Path) -> bool:
    """Whether each iteration of some nested loops writes all that it reads of a buffer."""
    if hidden_effect(between[0]) is not None:
        return False
    together = BLOCK_AXES if data.scope in SHARED_SCOPES else BLOCK_AXES[:1] if data.scope == WARP_SCOPE else ()
    threads = {loop.var for loop in program.loops() if loop.axis in together}
    carrying = loops_carrying_values([site.access for site in program.sites_of(data)], threads.__contains__)
    return carrying is not None and carrying.isdisjoint(loop.var for loop in loops_in(between))
