"""Load the row numbers of a gather or a scatter first, so that their latencies overlap."""

from collections.abc import Container

from tir.analysis.symbols import defined_symbols, variables
from tir.analysis.tile_kernels import Nest
from tir.ir import BufferLoad, Division, Expr, For, Stmt, Var, allocate, rewrite, seq, substitute, tiles, walk
from tir.ir.equality import ValueNumbering
from tir.transforms.tile.accesses import coalesced_layout, contiguous_axis, elements_of, memory_accesses
from tir.transforms.tile.annotations import LAYOUT, Tiles, annotated, layout_of
from tir.transforms.tile.loops import with_lets_written_out

# So many lanes still move 128 contiguous bytes, and each thread then has few rows.
_ROW_LANES = 8
_MAX_REGISTERS = 16


def with_rows_loaded_first(loop: For, group: range, known: Tiles, written: Container[Var]) -> Stmt:
    """
    for i, j in T.Parallel(64, 128):    ->    for i in T.Parallel(64): rows[i] = Rows[i]
        S[i, j] = A[Rows[i], j]               for i, j in T.Parallel(64, 128): S[i, j] = A[rows[i], j]

    A read outside a tensor gives zero, so no condition has to guard the first loop.
    """
    nest = Nest.of(loop)
    nest = nest._replace(body=with_lets_written_out(nest.body))
    inner, accesses = defined_symbols(nest.body), memory_accesses(nest)

    def axes_of(value: Expr) -> list[int]:
        return [axis for axis, var in enumerate(nest.vars) if var in variables(value)]

    def is_row_number(load: BufferLoad) -> bool:
        is_fixed = load.buffer.scope() == "global" and load.buffer.data not in written and load.dtype.lanes == 1
        is_fixed &= all(each.is_pure for each in load.indices) and not any(var in inner for var in variables(load))
        return is_fixed and load.buffer not in inner and 0 < len(axes_of(load)) < len(nest.vars)

    used = [index for each in elements_of(nest.body) if each.buffer.scope() == "global" for index in each.indices]
    loads = [load for index in used for load in walk(index, BufferLoad) if is_row_number(load)]
    columns = {axis for each in accesses if (axis := contiguous_axis(each, nest)) is not None}
    # A row whose place takes divisions, as a pixel's does, is costly too.
    costly = [*loads, *(each for index in used for each in walk(index, Division))]
    rows = {axis for each in costly for axis in axes_of(each)}
    if not (loads or rows - columns) or nest.shape is None:
        return loop
    columns -= {axis for load in loads for axis in axes_of(load)}
    layout = layout_of(loop) or coalesced_layout([nest], group, dict.fromkeys(columns, _ROW_LANES))

    numbers, before, held = ValueNumbering(), list[Stmt](), dict[tuple[object, ...], Expr]()

    def key(load: BufferLoad) -> tuple[object, ...]:
        return load.buffer, *map(numbers, load.indices)

    for load in {key(each): each for each in loads}.values():
        own = [nest.vars[axis] for axis in axes_of(load)]
        placed = layout.without([axis for axis in range(len(nest.vars)) if axis not in axes_of(load)])
        if placed.register_count > _MAX_REGISTERS or len(placed.shape) < len(own):
            continue
        fragment = tiles.temporary(load.buffer.name.lower(), load.dtype, placed.shape).at(load)
        known.layouts[fragment.data], held[key(load)] = placed, BufferLoad(fragment, tuple(own)).at(load)
        fill = _filling(BufferLoad(fragment, tuple(own)), load, own, placed.shape)
        before += [allocate(fragment), annotated(fill, LAYOUT, placed)]

    def loaded(load: BufferLoad) -> Expr:
        return held.get(key(load), load)

    result = nest.around(rewrite(nest.body, {BufferLoad: loaded}))
    assert isinstance(result, For)
    return seq(before, annotated(result, LAYOUT, layout))


def _filling(place: BufferLoad, load: BufferLoad, own: list[Var], shape: tuple[int, ...]) -> For:
    nest = tiles.loop_nest(shape, lambda *at: substitute(tiles.assign(place, load), dict(zip(own, at, strict=True))))
    assert isinstance(nest, For)
    return nest.at(load)
