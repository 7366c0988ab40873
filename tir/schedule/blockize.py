"""Making one block of a loop nest, so that the nest can be moved, cached or tensorized as a unit."""

from collections.abc import Sequence
from typing import NamedTuple

from tir.analysis.blocks import axes_of, axis_values, conditions, feeding, with_conditions
from tir.analysis.symbols import variables
from tir.arith.algebra import IndexAlgebra
from tir.arith.polynomial import Polynomial
from tir.ir import (
    AxisKind, Block, BlockAxis, Expr, For, Range, Stmt, Var, ops, seq, structural_equal, substitute, with_fresh_symbols,
)  # fmt: skip
from tir.schedule.concurrency import checked
from tir.schedule.coverage import always_holds, are_positive, coverage, runs_once
from tir.schedule.outputs import outputs
from tir.schedule.rewriting import init_body, nest, with_regions, with_tidy_indices
from tir.schedule.scheduled_func import (
    BlockName, Coverage, Refusal, ScheduledFunc, common_path, loops_in, name_of, successor_name,
)  # fmt: skip


class _TiledBlock(NamedTuple):
    """A block whose axes are divided as `outer * size + inner`. The inner one is in terms of the outer axes."""

    outer_axes: tuple[BlockAxis, ...]
    outer_conditions: list[Expr]
    inner: Block
    is_even: bool  # The inner domains divide the old ones.


def _divide_value(
    algebra: IndexAlgebra, value: Polynomial, inner: set[Var]
) -> tuple[Polynomial, Polynomial, Polynomial] | None:
    """`(outer, size, inner)`, where only the last has the inner loops, and it lies in [0, size)."""
    own = value.select(lambda monomial: any(atom.variables & inner for atom in monomial))
    window = algebra.window(own, inner.__contains__)
    if window is None or any(algebra.is_moving(atom) for atom in (*window.low.atoms(), *window.span.atoms())):
        return None
    if any(map(algebra.is_moving, (atom for var in own.variables - inner for atom in algebra.poly(var).atoms()))):
        return None
    outer = (value - own + window.low).divided_by(window.span + 1)
    return None if outer is None else (outer, window.span + 1, own - window.low)


def _divide(
    program: ScheduledFunc, block: Block, loops: Sequence[For], keeps_units: bool, refuse: Refusal
) -> _TiledBlock:
    inner, values = {loop.var for loop in loops}, axis_values(block)
    around = {loop.var for loop in program.loops_around(block)} - inner
    for loop in loops:
        if variables(loop.start, loop.stop) & around:
            refuse(f"the bounds of `{loop.var}` depend on a loop further out", at=loop)
    if not block.axes or not all(each.is_pure for each in (*values.values(), *conditions(block))):
        refuse(f"`{block.name}` must have axes, whose bindings read no memory", at=block)
    plain, tidier = program.algebra, program.new_algebra(keeps_unit_loops=True)
    algebras = (tidier, plain) if keeps_units else (plain,)
    outer_axes, inner_axes, replacements, is_even = [], [], {}, True
    for axis in block.axes:
        start, dtype = axis.domain.start, axis.var.dtype
        for algebra in algebras:
            if parts := _divide_value(algebra, algebra.poly(values[axis.var]) - algebra.poly(start), inner):
                break
        else:
            hint = "split its loops so that the inner ones count through a whole tile"
            refuse(f"`{axis.var}` is not a tile's corner plus a position inside it", hint, block)
        (outer, size, position), extent, zero = parts, algebra.poly(axis.domain.extent), ops.const(0, dtype)
        count = extent.divided_by(size)
        is_even &= count is not None
        count = algebra.div(extent + size - 1, size) if count is None else count
        corner = axis.var.copy(name=f"{axis.var.name}_o")
        tiles = Range(zero, algebra.expr(count, dtype))
        outer_axes.append(BlockAxis(corner, axis.kind, tiles, algebra.expr(outer, dtype)))
        is_zero = count == 1 and not plain.poly(outer_axes[-1].value) and (size != 1 or not keeps_units)
        replacements[axis.var] = start + (zero if is_zero else corner * algebra.expr(size, dtype))
        if size != 1:
            var, domain = axis.var.copy(name=f"{axis.var.name}_i"), Range(zero, algebra.expr(size, dtype))
            inner_axes.append(BlockAxis(var, axis.kind, domain, algebra.expr(position, dtype)).at(axis))
            replacements[axis.var] += var
            tidier.declare_range(var, zero, domain.extent)
    outer_parts, inner_parts = _divide_conditions(program, block, inner, around, refuse)
    divided = block.replace(axes=tuple(inner_axes), predicate=None)
    divided = with_conditions(with_tidy_indices(tidier, divided, replacements), inner_parts)
    return _TiledBlock(tuple(outer_axes), outer_parts, divided, is_even)


def _divide_conditions(
    program: ScheduledFunc, block: Block, inner: set[Var], around: set[Var], refuse: Refusal
) -> tuple[list[Expr], list[Expr]]:
    algebra = program.algebra
    outer_parts, inner_parts = [], []
    for part in conditions(block):
        if not variables(part) & inner:
            outer_parts.append(part)
        elif not variables(part) & around:
            inner_parts.append(part)
        elif (slack := algebra.slack(part)) is not None and (parts := _divide_value(algebra, slack, inner)):
            outer_parts.append(algebra.condition(parts[0]))  # It holds for all of a tile or for none of it.
        else:
            refuse(f"the condition `{part}` cuts through a tile", "pad the block to whole tiles with pad_einsum", block)
    return outer_parts, inner_parts


def _init_nest(program: ScheduledFunc, block: Block, inner: Block, loops: Sequence[For], refuse: Refusal) -> Stmt:
    """The init for all of a tile, which then runs before any of the tile's updates."""
    outputs(program, block, refuse, may_update=True)
    reducing, spatial = feeding(block, AxisKind.REDUCE), feeding(block, AxisKind.SPATIAL)
    own = [loop for loop in loops if loop.var in reducing]
    starts, poly = {loop.var: loop.start for loop in own}, program.algebra.poly
    is_first = all(not poly(substitute(axis.value, starts)) for axis in axes_of(inner, AxisKind.REDUCE))
    if not (is_first and runs_once(program, block, loops)) or starts.keys() & spatial:
        refuse(f"its loops do not begin the reduction of `{block.name}` once for each element", at=block)
    parts = [part for part in conditions(inner) if not variables(part) & starts.keys()]
    for part in (part for part in conditions(inner) if variables(part) & starts.keys()):
        if not always_holds(program.algebra, substitute(part, starts)):
            refuse(f"`{part}` may not hold in the first iteration of the reduction", at=block)
    if are_positive(program, [loop.extent for loop in own]) and feeding(block, AxisKind.REDUCE) - starts.keys():
        refuse("a reduce loop inside it may be empty", "call decompose_reduction first", block)
    axes = tuple(axes_of(inner, AxisKind.SPATIAL))
    init = inner.replace(name=BlockName(f"{block.name}_init"), axes=axes, reads=(), writes=(), annotations={})
    init = with_conditions(init.replace(init=None, body=init_body(inner)), parts)
    used = variables(*(axis.value for axis in axes), *parts)
    clones, renamed = program.cloned_loops([loop for loop in loops if loop.var in used])
    return nest(clones, with_regions(with_fresh_symbols(init, renamed)))


def _with_coverage_found(program: ScheduledFunc, outer: Block, found: Coverage) -> ScheduledFunc:
    """While the loops inside a new block are simple, note which of the blocks there cover their domains."""
    inside = [block for block in program.blocks_in(outer) if program.scope(block) is outer]
    whole = [block for block in inside if coverage(program, block) is Coverage.WHOLE]
    own = Coverage.ON_DEMAND if found is Coverage.ON_DEMAND else Coverage.WHOLE
    names = {block: successor_name(block, own) for block in whole}
    names[outer] = successor_name(outer, found if whole == inside else Coverage.UNKNOWN)
    return program.edited({block: lambda new, name=name: new.replace(name=name) for block, name in names.items()})


def blockize(program: ScheduledFunc, loop: For, keeps_units: bool) -> tuple[ScheduledFunc, Block]:
    """
    for i0, i1 in T.grid(8, 16):                  ->    for i0 in range(8):
        with T.block("B"):                                  with T.block("B_o"):
            vi = T.axis.spatial(128, i0 * 16 + i1)              vi_o = T.axis.spatial(8, i0)
            B[vi] = 0                                           for i1 in range(16):
                                                                    with T.block("B"):
                                                                        vi_i = T.axis.spatial(16, i1)
                                                                        B[vi_o * 16 + vi_i] = 0
    """
    refuse: Refusal = Refusal(f"make a block of `{loop.var}`", loop)
    block = program.only_block(loop, refuse)
    loops = loops_in(program.path(block)[len(program.path(loop)) - 1 :])
    axes, parts, inner, is_even = _divide(program, block, loops, keeps_units, refuse)
    init = None if block.init is None else seq(_init_nest(program, block, inner, loops, refuse))
    inner = with_regions(inner.replace(name=successor_name(block, Coverage.UNKNOWN), init=None))
    outer = Block(BlockName(f"{block.name}_o"), axes, None, (), (), (), init, seq(nest(loops, inner))).at(block)
    outer = with_regions(with_conditions(outer, parts))
    result = program.edited({loop: outer})
    # A tile that threads fill together is known by being computed on demand, even if it happens to be whole.
    found = Coverage.ON_DEMAND if name_of(block).coverage is Coverage.ON_DEMAND else coverage(program, block)
    result = _with_coverage_found(result, outer, found if is_even else Coverage.UNKNOWN)
    return checked(program, result, refuse), result.block(outer)


def blockize_blocks(program: ScheduledFunc, blocks: Sequence[Block], keeps_units: bool) -> tuple[ScheduledFunc, Block]:
    """One block around neighbouring nests, which must agree on the tile that the loops around them choose."""
    refuse: Refusal = Refusal("make one block of " + " and ".join(f"`{block.name}`" for block in blocks), blocks[0])
    for block in blocks:
        program.scope(block)  # It refuses the root.
    shared = common_path(*(program.path(block)[:-1] for block in blocks))
    holder, paths = shared[-1], [program.path(block)[len(shared) :] for block in blocks]
    if not isinstance(holder, For | Block) or not all(path[0] in holder.body.stmts for path in paths):
        refuse("they must be directly inside one loop or block")
    first = holder.body.stmts.index(paths[0][0])
    if list(holder.body.stmts[first : first + len(blocks)]) != [path[0] for path in paths]:
        refuse("their nests must follow each other, in this order")
    divisions, nests = list[_TiledBlock](), list[Stmt]()
    for block, path in zip(blocks, paths, strict=True):
        if not set(path[:-1]) <= set(program.own_loops(block)):
            refuse(f"the nest of `{block.name}` holds something else too", at=block)
        divisions.append(own := _divide(program, block, loops_in(path), keeps_units, refuse))
        axes, parts = divisions[0].outer_axes, divisions[0].outer_conditions
        tiles = [[(axis.kind, axis.value) for axis in each] for each in (own.outer_axes, axes)]
        if not structural_equal([tiles[0], own.outer_conditions], [tiles[1], parts]):
            refuse(f"`{block.name}` and `{blocks[0].name}` are not tiled alike", at=block)
        is_partial = any(program.algebra.poly(each.value) for each in axes if each.kind is AxisKind.REDUCE)
        if block.init is not None and is_partial:
            refuse(f"the reduction of `{block.name}` goes on outside them", "call decompose_reduction first", block)
        inner = substitute(own.inner, {old.var: new.var for old, new in zip(own.outer_axes, axes, strict=True)})
        nests.append(nest(loops_in(path), with_regions(inner.replace(name=successor_name(block, Coverage.UNKNOWN)))))
    # Loops that leave a block at one place do not divide its domain.
    units = [axis.replace(domain=Range(axis.domain.start, ops.like(axis.var, 1))) for axis in axes]
    axes = tuple(axis if program.algebra.poly(axis.value) else unit for axis, unit in zip(axes, units, strict=True))
    name = BlockName("outer_" + "".join(f"{block.name}_" for block in blocks))
    outer = with_regions(with_conditions(Block(name, axes, None, (), (), (), None, seq(nests)).at(blocks[0]), parts))
    stmts = holder.body.stmts
    result = program.edited({holder: holder.replace(body=seq(stmts[:first], outer, stmts[first + len(blocks) :]))})
    result = _with_coverage_found(result, outer, Coverage.UNKNOWN)
    return checked(program, result, refuse), result.block(outer)
