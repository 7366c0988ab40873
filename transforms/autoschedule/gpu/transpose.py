"""Elementwise work whose inputs run along another axis than its output: they are transposed in shared memory."""

from collections.abc import Sequence
from dataclasses import replace

from tir.ir import BufferLoad, DType, Var, ops
from tir.transforms.autoschedule.code import block_indices, ceil_div, long
from tir.transforms.autoschedule.gpu.machine import REGISTER_BYTES, SECTOR_BYTES, VECTOR_BYTES
from tir.transforms.autoschedule.gpu.tile_loops import Assignment, Side, Tile, tile_kernel
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.layout import Run, accesses_of, transposed_loads, vector_lanes, widest
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace

_THREADS, _SIDE = 256, 64
_MAX_SHARED_BYTES = 44 * 1024


def write_transpose(graph: Graph, work: Workspace) -> bool:
    """Say whether the rule applies, and if so write the kernel."""
    (read, transposed), code = transposed_loads(graph, work), work.code
    if read is None or not (shape := _shape(graph, read, [var.dtype for var in transposed], work)):
        return False
    main, axes = widest(graph, accesses_of(graph), work), (read, graph.axes[-1])
    runs = [
        Run(list(transposed.values()), read),
        Run([each for each in main if each not in transposed.values()], axes[1]),
    ]
    if (widths := vector_lanes(graph, runs, VECTOR_BYTES, work)) == [1, 1]:
        widths = vector_lanes(graph, runs, REGISTER_BYTES, work)  # Symbolic sizes may still allow pairs of half floats.
    batch, names = [axis for axis in graph.axes if all(axis is not each for each in axes)], (Var("i"), Var("j"))
    counts = [*(axis.extent for axis in batch), *map(ceil_div, [axis.extent for axis in axes], shape)]
    with tile_kernel("transpose", [ops.product(counts, counts[0].dtype)], _THREADS, work) as (block, _):
        # A count of at most 1 may be 0, so it stands for 1 only inside a block that is launched.
        divisors = [long(1) if work.sizes.is_sure(count <= 1) else count for count in counts]
        numbers = [code.let("tile", each) for each in block_indices(block, divisors)]

        def tile_along(at: int) -> Tile:
            lanes = min(widths[at], shape[at], shape[0] * shape[1] // _THREADS)
            along = Side(names[at], shape[at], min(shape[at] // lanes, _THREADS), lanes)
            sides = Side(names[1 - at], shape[1 - at], _THREADS // along.threads), along
            tile = Tile(graph, work, sides, {axis.var: number for axis, number in zip(batch, numbers, strict=False)})
            for side, own in zip(sides, (1 - at, at), strict=True):
                tile = tile.spanning(side, [axes[own]], numbers[len(batch) + own])
            return tile

        reader, writer = tile_along(0), tile_along(1)
        # Under the mask of its load, each store to the tile would wait for that load before the next one starts.
        held = {var: reader.fragment(var, reader.sides) for var in transposed}
        reader.compute(reader.sides, [Assignment(place, var, ops.const(0, var.dtype)) for var, place in held.items()])
        sizes = {var: (shape[1], shape[0] + _padding(var.dtype)) for var in transposed}
        shared = {
            var: BufferLoad(code.buffer("tile", var.dtype, sizes[var], "shared"), names[::-1]) for var in transposed
        }
        replace(reader, masks=[]).compute(reader.sides, [Assignment(shared[var], held[var]) for var in transposed])
        writer.held |= shared
        writer.store(graph.stores)
    return True


def _padding(dtype: DType) -> int:
    """A word after each row of a shared tile spreads its columns over the banks."""
    return max(1, REGISTER_BYTES // dtype.bytes)


def _shape(graph: Graph, read: Axis, inputs: Sequence[DType], work: Workspace) -> tuple[int, int] | None:
    """How much a block takes of the axis that is read along, and of the last. A square, unless one is too short."""
    sizes, written, side = work.sizes, graph.axes[-1], _SIDE
    # At worst, a row of two elements has its padding.
    while side * side * sum((2 + _padding(each)) * each.bytes for each in inputs) // 2 > _MAX_SHARED_BYTES:
        side //= 2
    if side * side < _THREADS:
        return None
    fine, coarse = ([each for each in options if each < side] for options in ((2, 4, 8, 16, 32), (16,)))
    for axis, order in ((read, 1), (written, -1)):
        if short := sizes.round_up(axis.extent, fine, coarse):
            return (short, side * side // short) if order == 1 else (side * side // short, short)
    # Stores that start within a sector are dear, so each should go on for longer.
    is_odd = written.extent % max(SECTOR_BYTES // graph.stores[0].place.dtype.bytes, 1) != 0
    is_oblong = side == _SIDE and sizes.is_known_to_hold(ops.logical_and(is_odd, read.extent >= 4 * side))
    return (side // 2, side * 2) if is_oblong else (side, side)
