"""Tiles: the part of a domain that one iteration of a loop needs or makes, and the loop nests that run over it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tir.analysis.accesses import conditions_of
from tir.analysis.blocks import conditions, with_conditions
from tir.analysis.symbols import variables
from tir.arith.algebra import IndexAlgebra, Window
from tir.arith.polynomial import Polynomial
from tir.ir import (
    INT64, AxisKind, Block, BlockAxis, Buffer, BufferLoad, BufferStore, Expr, FloorMod, For, Max, Min, Range, Stmt, Var,
    indexing, ops, seq, substitute,
)  # fmt: skip
from tir.schedule.coverage import window_of
from tir.schedule.rewriting import as_plain_loop, nest, with_regions
from tir.schedule.scheduled_func import BlockName, ScheduledFunc, Site


class AxisUse(NamedTuple):
    """The values that one access gives to some axes, and what is known there not to be negative."""

    values: Mapping[Var, Polynomial]
    facts: Sequence[Polynomial]


class Box(NamedTuple):
    """An axis with no window runs over its whole domain. `limits` are in terms of the axes, and not negative."""

    windows: Mapping[Var, Window]
    limits: Sequence[Polynomial] = ()


def spatial_axis(position: int, domain: Range) -> BlockAxis:
    """For a new block. `over_tile` gives it its value."""
    dtype = domain.extent.dtype
    return BlockAxis(Var(f"v{position}", dtype), AxisKind.SPATIAL, domain, ops.const(0, dtype))


def copy_block(name: BlockName, axes: Sequence[BlockAxis], to: BufferLoad, value: Expr, origin: Block) -> Block:
    store = BufferStore(to.buffer, value, to.indices).at(origin)
    return with_regions(Block(name, tuple(axes), None, (), (), (), None, seq(store)).at(origin))


def axes_over(buffer: Buffer) -> tuple[BlockAxis, ...]:
    return tuple(spatial_axis(at, domain) for at, domain in enumerate(indexing.whole(buffer).ranges))


def use_of(algebra: IndexAlgebra, site: Site, values: Mapping[Var, Expr]) -> AxisUse:
    polys = {var: algebra.poly(value) for var, value in values.items()}
    return AxisUse(polys, algebra.slacks(conditions_of(site.access.context)))


def tile_of(
    algebra: IndexAlgebra, uses: Sequence[AxisUse], axes: Sequence[BlockAxis], varies: Callable[[Var], bool]
) -> Box:
    """A tile that holds all the uses, as the chosen variables run through their loops."""
    windows = {}
    for axis in axes:
        found = [_window(algebra, use, axis.var, varies) for use in uses]
        known = [window for window in found if window is not None]
        if len(known) == len(found) and (window := _hull(algebra, known)) is not None:
            domain = window_of(algebra, axis.domain)
            if (window := _clipped(algebra, window, domain)) != domain:
                windows[axis.var] = window
    limits = [_limits(algebra, use, varies) for use in uses]
    return Box(windows, [limit for limit in limits[0] if all(limit in others for others in limits)])


def _clipped(algebra: IndexAlgebra, window: Window, domain: Window) -> Window:
    """A window that stays in one place is cut to the domain. One that moves keeps its size, and needs a guard."""
    if any(map(algebra.is_moving, (window.low - domain.low).atoms())):
        return window
    low = domain.low if algebra.is_not_negative(domain.low - window.low) else window.low
    high, last = window.low + window.span, domain.low + domain.span
    span = (last if algebra.is_not_negative(high - last) else high) - low
    return Window(low, span) if algebra.interval(span).high >= 0 else window


def _window(algebra: IndexAlgebra, use: AxisUse, var: Var, varies: Callable[[Var], bool]) -> Window | None:
    value = use.values.get(var)
    window = None if value is None else algebra.window(value, varies)
    if value is None or window is None:
        return None
    for fact in use.facts:  # The guard of an uneven split may cut the same amount off every iteration.
        reach = fact + value - window.low
        is_steady = not any(map(algebra.is_moving, reach.atoms())) and not any(map(varies, reach.variables))
        if is_steady and algebra.is_not_negative(window.span - reach):
            window = Window(window.low, reach)
    return window


def _hull(algebra: IndexAlgebra, windows: Sequence[Window]) -> Window | None:
    low, high = windows[0].low, windows[0].low + windows[0].span
    for window in windows[1:]:
        low, high = algebra.extremum(Min, low, window.low), algebra.extremum(Max, high, window.low + window.span)
    return None if any(map(algebra.is_moving, (high - low).atoms())) else Window(low, high - low)


def _limits(algebra: IndexAlgebra, use: AxisUse, varies: Callable[[Var], bool]) -> list[Polynomial]:
    """The facts that can be told in terms of the axes and of what does not vary."""
    # Each pair is two ways to write one number: in terms of loops, and in terms of axes.
    numbers = [(value, algebra.poly(var)) for var, value in use.values.items()]
    for (remainder, low), (quotient, high) in itertools.permutations(list(numbers), 2):
        if (atom := remainder.atom) and atom.operation is FloorMod and algebra.div(atom.a, atom.b) == quotient:
            numbers.append((atom.a, high * atom.b + low))
    facts = list(use.facts)
    for number, _ in numbers[len(use.values) :]:  # The box around its digits may reach past its greatest value.
        if window := algebra.window(number, varies):
            facts.append(window.low + window.span - number)
    limits = []
    for fact in facts:
        for old, new in numbers:
            term = next((key for key in old.terms if any(map(varies, Polynomial({key: 1}).variables))), None)
            if term is not None:
                fact = fact.plus(new - old, fact.terms.get(term, 0) // old.terms[term])
        if not any(map(varies, fact.variables - use.values.keys())):
            limits.append(fact)
    return limits


def over_tile(program: ScheduledFunc, block: Block, tile: Box, guards: Sequence[Expr], keeps_unit_loops: bool) -> Stmt:
    """`block` in new loops, which run over the part of `tile` that is inside its domain."""
    algebra = program.algebra
    loops: list[For] = []
    values: dict[Var, Expr] = {}
    slacks: list[Polynomial] = []
    for axis in block.axes:
        start, extent, dtype = algebra.poly(axis.domain.start), algebra.poly(axis.domain.extent), axis.var.dtype
        low, span = tile.windows.get(axis.var, Window(start, extent - 1))
        value = algebra.expr(low, dtype)
        if span.terms or keeps_unit_loops:
            fits = axis.var not in tile.windows or algebra.fits_int32(span + 1)
            count = algebra.expr(span + 1, dtype if fits else INT64)
            loops.append(program.new_loop(f"ax{len(loops)}", count, block))
            value = value + ops.cast(dtype, loops[-1].var)
        values[axis.var] = value
        slacks += [algebra.poly(value) - start, start + extent - 1 - algebra.poly(value)]
    slacks += [algebra.poly(substitute(algebra.expr(limit), values)) for limit in tile.limits]
    needed: list[Polynomial] = []
    for slack in slacks:
        if not algebra.is_not_negative(slack, needed):
            needed.append(slack)
    own = [algebra.condition(slack) for slack in needed if not any(algebra.slack(each) == slack for each in guards)]
    axes = tuple(axis.replace(value=values[axis.var]) for axis in block.axes)
    return nest(loops, with_conditions(block.replace(axes=axes), [*guards, *own]))


def over_domain(program: ScheduledFunc, block: Block, guards: Sequence[Expr] = ()) -> Stmt:
    return over_tile(program, block, Box({}), guards, keeps_unit_loops=True)


def following(
    program: ScheduledFunc,
    block: Block,
    leader: Block,
    inner: Sequence[For],
    values: Mapping[Var, Expr],
    guards: Sequence[Expr],
    keeps_unit_loops: bool,
) -> Iterator[Stmt]:
    """Nests that run `block` at the `values` that some of its axes take in the `inner` loops of `leader`.

    The first runs over a box. If the points don't make one, as after fusing and splitting, the second is exact.
    """
    algebra, changing, placed = program.algebra, {loop.var for loop in inner}, variables(*values.values())
    # A guard that has nothing to do with these axes says nothing of which of their values are taken.
    parts = [part for part in conditions(leader) if variables(part) & placed]
    use = AxisUse({var: algebra.poly(value) for var, value in values.items()}, algebra.slacks(parts))
    tile = tile_of(algebra, [use], block.axes, changing.__contains__)
    yield over_tile(program, block, tile, guards, keeps_unit_loops)

    used = [loop for loop in inner if loop.var in placed]
    if variables(*parts, *(loop.extent for loop in used)) & (changing - placed):
        return
    clones, renamed = program.cloned_loops(map(as_plain_loop, used))
    points = {var: Window(algebra.poly(substitute(value, renamed)), Polynomial()) for var, value in values.items()}
    kept = [*guards, *(substitute(part, renamed) for part in parts)]
    yield nest(clones, over_tile(program, block, Box(points), kept, keeps_unit_loops=False))
