"""Copies of a buffer in other memory, through which a block then reads or writes."""

import itertools
from collections.abc import Container, Sequence

from tir.analysis.accesses import conditions_of
from tir.analysis.blocks import axis_values, feeding
from tir.analysis.pointers import is_compact
from tir.analysis.symbols import defined_symbols, free_symbols, variables
from tir.arith import simplify
from tir.arith.algebra import Window
from tir.ir import (
    AddressOf, AxisKind, Block, BlockAxis, Buffer, BufferLoad, BufferRegion, BufferStore, Expr, For, Jump, Node, Range,
    Stmt, Symbol, Var, allocate, indexing, new_buffer, ops, rewrite, seq, structural_equal, substitute, walk,
    with_fresh_symbols,
)  # fmt: skip
from tir.schedule.concurrency import checked, require_no_races
from tir.schedule.coverage import (
    are_positive, guards, range_of, reduces_anything, require_regular, runs_once, unfinished_loop, window_of,
)  # fmt: skip
from tir.schedule.dependences import hidden_effect, require_only_stores
from tir.schedule.outputs import Output, outputs
from tir.schedule.rewriting import binding_vars, name_in_scope, redirected
from tir.schedule.scheduled_func import BlockName, Coverage, Refusal, ScheduledFunc, Site, loops_in, writes_among
from tir.schedule.tiles import (
    Box, axes_over, copy_block, following, over_domain, over_tile, spatial_axis, tile_of, use_of,
)  # fmt: skip


class _Cache:
    """A copy of the part of a buffer that lies in the `held` ranges, which it indexes from zero."""

    def __init__(self, program: ScheduledFunc, original: Buffer, scope: str, held: Sequence[Range]) -> None:
        self._algebra, self.original, self.held = program.algebra, original, held
        name = name_in_scope(original, scope)
        self.buffer = new_buffer(name, original.dtype, [each.extent for each in held], scope).at(original)

    def _relative(self, index: Expr, held: Range) -> Expr:
        if not held.start.is_pure:
            return ops.const(0, index.dtype)  # The one position that is gathered.
        return index if ops.constant_value(held.start) == 0 else self._algebra.tidy(index - held.start)

    def _relative_range(self, own: Range, held: Range) -> Range:
        return Range(self._relative(own.start, held), own.extent if held.start.is_pure else held.extent)

    def used_by(self, stmt: Stmt) -> Stmt:
        def access(old: BufferLoad | BufferStore | AddressOf) -> Node:
            is_cached = old.buffer is self.buffer
            return old.replace(indices=tuple(map(self._relative, old.indices, self.held))) if is_cached else old

        def region(old: BufferRegion) -> Node:
            is_cached = old.buffer is self.buffer
            return old.replace(ranges=tuple(map(self._relative_range, old.ranges, self.held))) if is_cached else old

        stmt = redirected(stmt, self.original, self.buffer)
        return rewrite(stmt, {BufferLoad: access, BufferStore: access, AddressOf: access, BufferRegion: region})


def _shrunk(program: ScheduledFunc, scope: Block, whole: Range, window: Window | None) -> Range:
    """The part of an axis that a cache in the list of `scope` holds: the window, if that is sure to fit."""
    # The readers could not name a loop in their indices, nor the allocation a let in its shape.
    unnamed = {*defined_symbols(scope.body), *(loop.var for loop in program.loops())}
    if window is None or not unnamed.isdisjoint(window.low.variables | window.span.variables):
        return whole
    room = program.algebra.poly(whole.extent) - 1 - window.low - window.span
    fits = all(map(program.algebra.is_not_negative, (window.low, window.span + 1, room)))
    return range_of(program.algebra, window, whole) if fits else whole


def _gathered(program: ScheduledFunc, scope: Block, reads: Sequence[Site], axis: int) -> Range | None:
    """The one position along an axis that a run of `scope` reads, if that is itself read from memory."""
    index, *others = (site.access.indices[axis] for site in reads)
    written = {site.access.root for site in program.sites_in(scope) if site.access.is_write}
    sources = {root for load in walk(index, BufferLoad) for root in program.finder.roots(load.buffer.data)}
    is_steady = sources.isdisjoint(written) and defined_symbols(scope.body).keys().isdisjoint(free_symbols(index))
    if index.is_pure or index.has_effect or not is_steady or not all(structural_equal(index, each) for each in others):
        return None
    # The copy must not use an index that the program never would.
    loops = loops_in(reads[0].path[len(program.path(scope)) :])
    starts = {loop.var: loop.start for loop in loops}
    at_first = [simplify(substitute(each, starts)) for each in conditions_of(reads[0].access.context)]
    is_sure = all(ops.constant_value(each) == 1 for each in at_first)
    return indexing.point(index) if is_sure and not are_positive(program, [loop.extent for loop in loops]) else None


def _transfer(cache: _Cache, like: Sequence[BlockAxis]) -> tuple[tuple[BlockAxis, ...], BufferLoad, BufferLoad]:
    """An axis for each axis of a cache, with its element there and that of the original."""
    domains = indexing.whole(cache.buffer).ranges
    axes = tuple(axis.replace(domain=domain) for axis, domain in zip(like, domains, strict=True))
    position = tuple(axis.var for axis in axes)
    original = tuple(each.start + var for each, var in zip(cache.held, position, strict=True))
    return axes, BufferLoad(cache.buffer, position), BufferLoad(cache.original, original)


def _positions(holder: For | Block, sites: Sequence[Site]) -> list[int]:
    """Those of the statements in a body that hold any of the sites."""
    return [at for at, stmt in enumerate(holder.body) if any(stmt in site.path for site in sites)]


def _outermost_free(
    program: ScheduledFunc, block: Block, obstacles: Sequence[Site], root: Var, refuse: Refusal
) -> tuple[For | Block, Stmt]:
    """The largest statement around a block that holds none of the obstacles, after the one that holds it."""
    path = program.path(block)
    first = max(len(program.path(program.scope(block))), len(program.homes.get(root, ())))
    for outer, stmt in itertools.pairwise(path[first - 1 :]):
        is_free = not any(stmt in site.path for site in obstacles)
        if is_free and isinstance(outer, For | Block) and stmt in outer.body.stmts:
            return outer, stmt
    raise refuse.error("the cache stage cannot be placed in the block's scope")


def cache_read(
    program: ScheduledFunc, block: Block, buffer: Buffer, scope: str, consumers: Sequence[Block]
) -> tuple[ScheduledFunc, Block]:
    """Copy `buffer`, and have the `consumers` read the copy. By default all that can do so.

    An input is copied first thing. What a block produces is copied just before its first consumer.
    """
    refuse: Refusal = Refusal(f"cache `{buffer.name}` for `{block.name}`", block)
    sites, outer = program.sites_of(buffer.data), program.scope(block)
    writes = writes_among(sites)
    if any(block in site.path for site in writes):
        refuse("the block writes it too", "use cache_write")
    if not any(block in site.path for site in sites):
        refuse("the block does not read it, or it is a view")
    producers = {_child(outer, site) for site in writes}
    wanted = [site for site in sites if _child(outer, site) not in {None, *producers}]
    wanted = [site for site in wanted if not consumers or any(each in site.path for each in consumers)]
    is_produced_once = producers == {_child(outer, sites[0])} - {None} and bool(writes)
    first_reader = _child(outer, wanted[0]) if wanted and (consumers or is_produced_once) else None
    holder, own = _outermost_free(program, first_reader or block, writes, buffer.data, refuse)
    # The copy is good from one write to the next.
    stmts, changes = holder.body.stmts, _positions(holder, writes)
    first = max((at + 1 for at in changes if at < stmts.index(own)), default=0)
    last = min((at for at in changes if at > stmts.index(own)), default=len(stmts))
    reads = [site for site in wanted if any(stmt in site.path for stmt in stmts[first:last])]
    if not reads:
        refuse("its consumers are not in its scope")
    produced = [site for site in writes if first and is_produced_once and holder in site.path]
    # If each write is copied, the cache is as good as a scratch buffer for the rest of that buffer's life.
    is_mirror = produced and buffer.data in program.homes and hidden_effect(holder) is None
    is_mirror = is_mirror and unfinished_loop(program, _child(outer, produced[0]) or block, holder) is None
    later = [site for site in wanted if is_mirror and holder not in site.path]
    for consumer in consumers:
        if not any(consumer in site.path for site in (*reads, *later)):
            refuse(f"`{consumer.name}` does not read the same contents of it", at=consumer)

    position = _positions(holder, reads)[0]
    while not changes and position and _is_nest(stmts[position - 1]):
        position -= 1
    touched: list[Site] = []
    if not all(_is_direct(site, buffer) for site in (*produced, *reads, *later)):
        if not is_compact(buffer):
            refuse("it is not compact, and is also reached through a view, a pointer or a vector")
    elif changes or holder is not program.root:
        touched = [program.seen_from(outer, site) for site in (*produced, *reads)]
    inner = defined_symbols(seq([stmts[at] for at in changes], stmts[position:]))
    owner = holder if isinstance(holder, Block) and not later else None
    cache, copy, loops = _read_stage(program, block, buffer, scope, touched, inner, owner)
    readers = consumers or [reader for site in (*reads, *later) if (reader := _child(outer, site))]
    result = program.edited(dict.fromkeys(readers, cache.used_by)).inserted(holder, position, loops)
    home = _home_of(program, buffer, refuse) if later else holder
    return checked(program, result.with_allocation(allocate(cache.buffer), home), refuse), copy


def _read_stage(
    program: ScheduledFunc,
    block: Block,
    buffer: Buffer,
    scope: str,
    sites: Sequence[Site],
    inner: Container[Symbol],
    owner: Block | None,
) -> tuple[_Cache, Block, Stmt]:
    """A cache, the block that fills it, and its nest. That covers what the sites touch as the `inner` variables vary.

    With no sites, it covers everything. The cache is only as large as that if one run of an `owner` is all it serves.
    """
    algebra, axes, held = program.algebra, axes_over(buffer), list(indexing.whole(buffer).ranges)
    position = [axis.var for axis in axes]
    uses = [use_of(algebra, site, dict(zip(position, site.access.indices, strict=True))) for site in sites]
    tile = tile_of(algebra, uses, axes, inner.__contains__) if uses else Box({})
    windows = dict(tile.windows)
    limited = {var for limit in tile.limits for var in limit.variables}
    for at, var in enumerate(position):
        if owner is not None and sites and var not in limited:
            part = _gathered(program, owner, sites, at) or _shrunk(program, owner, held[at], windows.get(var))
            if part is not held[at]:
                held[at] = part
                windows.pop(var, None)
    cache = _Cache(program, buffer, scope, held)
    axes, to, source = _transfer(cache, axes)
    copy = copy_block(BlockName(f"{buffer.name}_{scope}", Coverage.ON_DEMAND), axes, to, source, block)
    return cache, copy, over_tile(program, copy, Box(windows, tile.limits), (), keeps_unit_loops=True)


def cache_inplace(
    program: ScheduledFunc, block: Block, buffer: Buffer, scope: str
) -> tuple[ScheduledFunc, list[Block]]:
    """Have a block update a copy of `buffer`, which is filled just before each of its runs and written back after."""
    refuse: Refusal = Refusal(f"cache `{buffer.name}` in place for `{block.name}`", block)
    outer, holder = program.scope(block), program.path(block)[-2]
    sites = [site for site in program.sites_of(buffer.data) if block in site.path]
    if not any(site.access.is_write for site in sites):
        refuse("the block does not write it, or it is a view", "use cache_read")
    if block.init is not None or block.contains(Jump) or not isinstance(holder, For | Block):
        refuse("it has an init or a jump, or is inside an `if`", "for a reduction, use cache_write")
    is_direct = all(_is_direct(site, buffer) and all(each.is_pure for each in site.access.indices) for site in sites)
    if not (is_direct or is_compact(buffer)):
        refuse("it is not compact, and is also reached through a view, a pointer or a vector")
    touched = [program.seen_from(outer, site) for site in sites] if is_direct else []
    cache, fill, before = _read_stage(program, block, buffer, scope, touched, defined_symbols(block), None)

    def reversed_copy(copy: Block) -> Stmt:
        (store,) = walk(copy, BufferStore)
        assert isinstance(store.value, BufferLoad)
        back = copy_block(BlockName(copy.name), copy.axes, store.value, BufferLoad(store.buffer, store.indices), block)
        return back.replace(predicate=copy.predicate)

    after = with_fresh_symbols(rewrite(seq(before), {Block: reversed_copy}))
    result = program.edited({block: seq(before, cache.used_by(block), after)})
    result = checked(program, result.with_allocation(allocate(cache.buffer), holder), refuse)
    # The write-back is not atomic, and covers elements that the block leaves to other threads.
    require_no_races(result, block, buffer, refuse)
    return result, [fill, *walk(after, Block)]


def _child(scope: Block, site: Site) -> Block | None:
    """The block of a scope that makes an access."""
    inside = site.path[site.path.index(scope) + 1 :] if scope in site.path else ()
    return next((stmt for stmt in inside if isinstance(stmt, Block)), None)


def _is_nest(stmt: Stmt) -> bool:
    """Whether a copy can change places with it, if they touch different buffers."""
    return isinstance(stmt, For | Block) and hidden_effect(stmt) is None


def _is_direct(site: Site, buffer: Buffer) -> bool:
    return site.access.buffer is buffer and all(index.dtype.lanes == 1 for index in site.access.indices)


def _home_of(program: ScheduledFunc, buffer: Buffer, refuse: Refusal) -> For | Block:
    home = program.homes.get(buffer.data, (program.root,))[-1]
    if not isinstance(home, For | Block):
        refuse("it is allocated inside an `if` or a `while`")
    return home


def cache_write(
    program: ScheduledFunc, block: Block, buffer: Buffer, scope: str, consumers: Sequence[Block]
) -> tuple[ScheduledFunc, Block]:
    """Have the block write a copy of `buffer`, which goes back as late as can be. The `consumers` read that copy."""
    refuse: Refusal = Refusal(f"cache `{buffer.name}` for `{block.name}`", block)
    written = outputs(program, block, refuse)
    if buffer not in written:
        refuse("the block does not write it")
    output, coverage = written[buffer], require_regular(program, block, refuse, Coverage.WHOLE, Coverage.ON_DEMAND)
    others = [site for site in program.sites_of(buffer.data) if block not in site.path]
    obstacles = [site for site in others if not any(each in site.path for each in consumers)]
    holder, own = _outermost_free(program, block, obstacles, buffer.data, refuse)
    around, stmts = program.path(holder), holder.body.stmts
    require_only_stores(own, refuse)
    if (loop := unfinished_loop(program, block, holder)) is not None:
        refuse(f"it is used inside `{loop.var}`, before the reduction is finished", at=loop)
    kept = _conditions_to_write(program, block, len(around), refuse)
    position, stops = stmts.index(own) + 1, _positions(holder, obstacles)
    while position < len(stmts) and position not in stops and _is_nest(stmts[position]) and ops.all_of(kept).is_pure:
        position += 1

    placed, box, held = feeding(block, AxisKind.SPATIAL), output.box(), list(indexing.whole(buffer).ranges)
    is_everything = coverage is Coverage.WHOLE and placed.isdisjoint(loop.var for loop in loops_in(around))
    windows = [window_of(program.algebra, each) for each in box or ()]
    if windows and is_everything and isinstance(holder, Block) and not consumers:
        held = [_shrunk(program, holder, whole, window) for whole, window in zip(held, windows, strict=True)]
    cache = _Cache(program, buffer, scope, held)
    copy, values = _write_back(program, BlockName(f"{buffer.name}_{scope}", coverage), block, output, cache)
    if is_everything:
        nests = [over_domain(program, copy, kept)]
    else:
        inner = [*loops_in(program.path(block)[len(around) :]), *output.loops]
        nests = list(following(program, copy, block, inner, values, kept, keeps_unit_loops=True))
    holds_all = is_everything and not kept and windows == [window_of(program.algebra, each) for each in cache.held]
    # What a scratch buffer holds beyond that was never written, and is not read.
    is_same = (holds_all or buffer.data in program.homes) and not any(site.access.is_write for site in others)
    for consumer in consumers:
        reads = [site for site in others if consumer in site.path]
        is_later = all(site.time > program.sites_in(block)[-1].time and _is_direct(site, buffer) for site in reads)
        if not (is_later and is_same):
            refuse(f"`{consumer.name}` may read elements that the copy does not hold", at=consumer)

    changed = program.edited(dict.fromkeys((block, *consumers), cache.used_by))
    if box is not None:
        whole = indexing.whole(cache.buffer).ranges
        changed = changed.with_declared({axis.domain: each for axis, each in zip(copy.axes, whole, strict=True)})
    home = _home_of(program, buffer, refuse) if consumers else holder
    for at, loops in enumerate(nests):
        result = changed.inserted(holder, position, loops)
        is_exact = is_everything or at > 0
        if is_exact or (coverage is Coverage.WHOLE and _boxes_are_disjoint(result, result.block(copy))):
            return checked(program, result.with_allocation(allocate(cache.buffer), home), refuse), copy
    hint = "cache it before moving it into other loops"
    raise refuse.error("the region that one iteration writes cannot be inferred", hint)


def _write_back(
    program: ScheduledFunc, name: BlockName, block: Block, output: Output, cache: _Cache
) -> tuple[Block, dict[Var, Expr]]:
    """The block that copies what `block` writes, and the values of its axes when that is written.

    It has an axis for each of the buffer's if that is a box. Otherwise it has those that `block` writes it with.
    """
    bound, algebra = axis_values(block), program.algebra
    if (box := output.box()) is not None:
        axes, source, to = _transfer(cache, axes_over(cache.original))
        axes = tuple(
            axis if window_of(algebra, own) == window_of(algebra, held) else axis.replace(domain=own)
            for axis, own, held in zip(axes, box, cache.held, strict=True)
        )
        values = {axis.var: substitute(index, bound) for axis, index in zip(axes, output.indices, strict=True)}
        return copy_block(name, axes, to, source, block), values

    def first_use(var: Var) -> int:
        return next((at for at, index in enumerate(output.indices) if var in variables(index)), len(output.indices))

    new = {var: spatial_axis(at, output.ranges[var]) for at, var in enumerate(sorted(output.ranges, key=first_use))}
    indices = tuple(substitute(index, {var: axis.var for var, axis in new.items()}) for index in output.indices)
    to, source = BufferLoad(cache.original, indices), BufferLoad(cache.buffer, indices)
    values = {axis.var: bound.get(var, var) for var, axis in new.items()}
    return copy_block(name, [*new.values()], to, source, block), values


def _conditions_to_write(program: ScheduledFunc, block: Block, depth: int, refuse: Refusal) -> list[Expr]:
    """When the loops around a block, from `depth` in its path on, have it write anything."""
    inner, placed = loops_in(program.path(block)[depth:]), binding_vars(block)
    if not runs_once(program, block, [loop for loop in inner if loop.var in placed]):
        refuse("one of its loops both repeats it and moves it")
    repeats = [loop.extent for loop in inner if loop.var not in placed]
    return [*guards(program, block), *reduces_anything(program, block), *are_positive(program, repeats)]


def _boxes_are_disjoint(program: ScheduledFunc, copy: Block) -> bool:
    """A box holds nothing more than was written if the boxes of all the iterations together hold each point once."""
    placed = feeding(copy, AxisKind.SPATIAL)
    return runs_once(program, copy, [loop for loop in program.loops_around(copy) if loop.var in placed])
