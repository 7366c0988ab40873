"""Elementwise and broadcast work. A thread takes one vector of a few rows, and finds once what they have in common."""

from collections.abc import Mapping

from tir.ir import INT64, UINT32, Expr, Var, ops
from tir.ir.target import gpu_of
from tir.transforms.autoschedule.code import at_least_one, block_indices, ceil_div, long, power_of_two_below
from tir.transforms.autoschedule.gpu.machine import LOADED_BYTES, MAX_ELEMENTS, MIN_THREADS, VECTOR_BYTES
from tir.transforms.autoschedule.gpu.tile_loops import Side, Tile, tile_kernel, unflattened
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.layout import (
    Access, Run, accesses_of, dense_lanes, dense_starts, reach, vector_lanes, widest,
)  # fmt: skip
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace

_TILES_PER_FOLD = 16  # The last of them may be nearly empty.
_ROWS_THAT_SHARE = 4
_MAX_FOLDED_LENGTH = 1 << 24  # A position in a fold then fits in 32 bits, where a division costs a fraction as much.


def write_pointwise(graph: Graph, work: Workspace) -> None:
    axes, main = graph.axes, widest(graph, accesses_of(graph), work)
    (lanes,) = vector_lanes(graph, [Run(main, axes[-1], len(axes) == 1)], VECTOR_BYTES, work) if axes else [1]
    if len(axes) < 2:
        size = MIN_THREADS * lanes * _vectors_per_thread(graph, lanes, work)
        side = Side(Var("i"), size, MIN_THREADS, lanes) if axes else Side(Var("i"), 1, 1)
        with tile_kernel("pointwise", [ceil_div(work.count(axes), side.size)], side.threads, work) as (block, _):
            Tile(graph, work, [side]).spanning(side, axes, block).store(graph.stores)
        return None
    # Rows that are no whole vectors may be laid end to end, and then several of them are.
    length = work.count(axes[1:])
    if lanes < VECTOR_BYTES // 4 and (starts := dense_starts(graph, work)):
        has_folds = ops.logical_and(axes[0].extent >= 2 * MAX_ELEMENTS, length <= _MAX_FOLDED_LENGTH)
        is_worth_a_kernel = work.sizes.is_known(length) or not work.sizes.is_sure(length >= MIN_THREADS**2)
        if is_worth_a_kernel and (wider := dense_lanes(starts, VECTOR_BYTES, work, has_folds)) > lanes:
            return _write_rows(graph, axes[0], wider, starts, work)

    def merit(axis: Axis) -> tuple[int, int]:
        return _shared_loads(graph, axis), min(work.sizes.estimate(axis.extent), MAX_ELEMENTS)

    return _write_rows(graph, max(reversed(axes[:-1]), key=merit), lanes, {}, work)


def _shared_loads(graph: Graph, rows: Axis) -> int:
    """How many vary along a vector, and are the same in all rows."""
    last = graph.axes[-1].var
    return sum(reach(graph, load) & {rows.var, last} == {last} for load in graph.loads.values())


def _write_rows(graph: Graph, rows: Axis, lanes: int, starts: Mapping[Access, Expr], work: Workspace) -> None:
    """A row of the tile is part of a fold, which is as many rows as make it long. With `starts`, vectors cross rows."""
    code, is_sure, columns = work.code, work.sizes.is_sure, [axis for axis in graph.axes if axis is not rows]
    length, vectors, size = work.count(columns), _vectors_per_thread(graph, lanes, work), MIN_THREADS * lanes

    def suits(size: int) -> bool:
        return not starts and (is_sure(length % size == 0) or is_sure(length >= _TILES_PER_FOLD * size))

    if not (starts or work.sizes.is_known(length)):
        work.sizes.holds(length >= _TILES_PER_FOLD * size * max(vectors // _ROWS_THAT_SHARE, 1))  # Then none folds.
    height = min(vectors, ops.constant_value(rows.extent) or vectors)
    most = _ROWS_THAT_SHARE if _shared_loads(graph, rows) else 1
    while height > most and suits(2 * size):
        height, size = height // 2, 2 * size
    down, across = Side(Var("i"), height, 1), Side(Var("j"), size, MIN_THREADS, lanes)
    step, total = lanes if starts else 1, work.count(graph.axes)
    wanted = ((_TILES_PER_FOLD * size // step - 1) // at_least_one(length) + 1) * step
    fold = Axis(Var("row", INT64), long(1) if suits(size) else code.let("fold", wanted))
    counts = [ceil_div(rows.extent, fold.extent * height), ceil_div(fold.extent * length, size)]
    with tile_kernel("pointwise", [counts[0] * counts[1]], MIN_THREADS, work) as (block, _):
        group, part = (code.let("tile", each) for each in block_indices(block, counts))
        first = (group * height + long(down.var)) * fold.extent
        tile = Tile(graph, work, (down, across)).spanning(across, columns if suits(size) else [fold, *columns], part)
        if starts:
            position = first * length + part * size + long(across.var)
            indices = unflattened([fold, *columns], ops.cast(UINT32, part * size), across.var, 1)
            tile = tile.moved(indices, position < total // lanes * lanes)
            tile.places = {each: each.place.copy(indices=(start + position,)) for each, start in starts.items()}
        if suits(size):
            tile = tile.spanning(down, [rows], group)
        else:
            row, is_full = first + tile.indices[fold.var], starts or is_sure(rows.extent % (fold.extent * height) == 0)
            tile = tile.moved({rows.var: row}, *([] if is_full else [row < rows.extent]))
        tile.store(graph.stores)
        if starts and not is_sure(total % lanes == 0):
            with code.when(ops.equal(block, 0)):
                rest = Side(Var("i"), lanes, lanes)
                indices = unflattened(graph.axes, total // lanes * lanes, rest.var, 1)
                last = Tile(graph, work, [rest], indices, [long(rest.var) < total % lanes])
                last.compute([rest], stores=graph.stores)


def _vectors_per_thread(graph: Graph, lanes: int, work: Workspace) -> int:
    """Enough to keep the memory busy, unless that would leave multiprocessors without blocks."""
    main = widest(graph, accesses_of(graph), work)
    arrays = {load.place.buffer.data: load.place.dtype.bytes for load in graph.loads.values() if load in main}
    loaded = sum(arrays.values()) * lanes or VECTOR_BYTES
    # Where a thread's vectors have nothing in common, twice as many threads do a little better.
    wanted = LOADED_BYTES // loaded // (1 + (len(graph.axes) == 1 and lanes > 1))
    most = work.sizes.estimate(work.count(graph.axes)) if ops.constant_value(work.count(graph.axes)) else 1 << 40
    filling = most // (4 * gpu_of(work.target).multiprocessors * MIN_THREADS * lanes)
    return power_of_two_below(min(wanted, MAX_ELEMENTS // max(lanes, 2), filling))
