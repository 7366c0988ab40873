"""Elementwise work whose inputs run along another axis than its output: they turn round in shared memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tir.ir import Buffer, BufferLoad, DType, Expr, ThreadAxis, Var, ops
from tir.ir.function import OWN_BARRIERS
from tir.transforms.autoschedule.code import block_indices, ceil_div, long
from tir.transforms.autoschedule.gpu.machine import REGISTER_BYTES, SECTOR_BYTES, VECTOR_BYTES
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.layout import Run, accesses_of, turned_loads, vector_lanes, widest
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.tile import BOTH, COLUMNS, ROWS, Positions, Source, ThreadLayout, Tile
from tir.transforms.autoschedule.workspace import Workspace

_THREADS = 256
_SIDE = 64
_BANK_BYTES = 4
_MOST_SHARED_BYTES = 44 * 1024


class _Side(NamedTuple):
    """The stretch of one axis that a block takes."""

    axis: Axis
    length: int
    lanes: int
    origin: Expr


class _Patch(NamedTuple):
    """A block's elements of one input, in shared memory. Each line runs the way that they are read."""

    buffer: Buffer
    pitch: int
    lanes: int  # The lines that one thread takes when they are written out.

    @classmethod
    def padded(cls, var: Var, written: _Side, read: _Side, work: Workspace) -> "_Patch":
        """A word after each line, and one after each thread's lines, put neighbouring threads in different banks."""
        word = _padding(var.dtype)
        pitch, lanes = read.length + word, written.lanes
        shape = written.length // lanes, lanes * pitch + word * (lanes > 1)
        return cls(work.code.buffer(f"{var.name}_tile", var.dtype, shape, "shared"), pitch, lanes)

    def at(self, line: Expr, position: Expr) -> BufferLoad:
        return BufferLoad(self.buffer, (line // self.lanes, line % self.lanes * self.pitch + position))


def write_transpose(graph: Graph, work: Workspace) -> bool:
    """Say whether the rule applies, and if so write the kernel."""
    read, turned = turned_loads(graph, work)
    if read is None:
        return False
    main, written = widest(graph, accesses_of(graph), work), graph.axes[-1]
    shape = _shape_that_fits(read, written, [var.dtype for var in turned], graph.stores[0].place.dtype, work)
    if shape is None:
        return False
    read_length, written_length = shape
    runs = [Run(list(turned.values()), read), Run([each for each in main if each not in turned.values()], written)]
    read_lanes, written_lanes = vector_lanes(graph, runs, VECTOR_BYTES, work)
    if read_lanes == written_lanes == 1:  # Symbolic sizes may still allow pairs of half floats.
        read_lanes, written_lanes = vector_lanes(graph, runs, REGISTER_BYTES, work)
    most_lanes = read_length * written_length // _THREADS
    code, batch = work.code, [axis for axis in graph.axes[:-1] if axis is not read]
    counts = [
        *(axis.extent for axis in batch),
        ceil_div(read.extent, read_length),
        ceil_div(written.extent, written_length),
    ]
    with (
        # No analysis can prove the padded indices distinct, and so it would put barriers in the loops.
        code.kernel("transpose", {OWN_BARRIERS: True}),
        code.threads("block", ThreadAxis.BLOCK_X, ops.product(counts, counts[0].dtype)) as block,
        code.threads("thread", ThreadAxis.THREAD_X, _THREADS) as thread,
    ):
        *outer, read_tile, written_tile = (code.let("tile", each) for each in block_indices(block, counts))
        fixed = {axis.var: index for axis, index in zip(batch, outer, strict=True)}
        along_read = _Side(read, read_length, min(read_lanes, read_length, most_lanes), read_tile * read_length)
        along_written = _Side(
            written, written_length, min(written_lanes, written_length, most_lanes), written_tile * written_length
        )
        shared = {var: _Patch.padded(var, along_written, along_read, work) for var in turned}
        for reader, row, column in _tiles(graph, along_written, along_read, fixed, thread, work):
            _read_into(shared, reader, row, column)
        code.barrier()
        for writer, row, column in _tiles(graph, along_read, along_written, fixed, thread, work):
            writer.held = {var: _turned_round(patch, row, column) for var, patch in shared.items()}
            writer.compute((), BOTH, stores=graph.stores)
    return True


def _read_into(shared: Mapping[Var, _Patch], reader: Tile, row: Expr, column: Expr) -> None:
    def put(steps: Positions, values: list[Expr]) -> None:
        for patch, value in zip(shared.values(), values, strict=True):
            reader.code.store(patch.at(row + steps[ROWS].offset, column + steps[COLUMNS].offset), value)

    reader.compute(list(shared), BOTH, put)


def _turned_round(patch: _Patch, row: Expr, column: Expr) -> Source:
    return lambda steps: patch.at(column + steps[COLUMNS].offset, row + steps[ROWS].offset)


def _padding(dtype: DType) -> int:
    """The elements that it takes to reach the next bank of shared memory."""
    return max(1, _BANK_BYTES // dtype.bytes)


def _shape_that_fits(
    read: Axis, written: Axis, inputs: Sequence[DType], stored: DType, work: Workspace
) -> tuple[int, int] | None:
    """How much of each axis a block takes, or None if even one element for each thread is too much."""
    area, width = _SIDE * _SIDE, sum(each.bytes for each in inputs)
    while area * width > _MOST_SHARED_BYTES and area > _THREADS:
        area //= 4
    length, lines = _shape(read, written, area, stored.bytes, work)
    padding = 2 * sum(_padding(each) * each.bytes for each in inputs)  # Of a line, at most.
    while lines * (length * width + padding) > _MOST_SHARED_BYTES:
        if length * lines == _THREADS:
            return None
        length, lines = (length, lines // 2) if lines >= length else (length // 2, lines)
    return length, lines


def _shape(first: Axis, second: Axis, area: int, width: int, work: Workspace) -> tuple[int, int]:
    """A square, unless one of the axes is too short to fill it. `width` is the size of a stored element."""
    side = 1 << (area.bit_length() - 1) // 2
    fine, coarse = ([each for each in options if each < side] for options in ((2, 4, 8, 16, 32), (16,)))
    if short := work.sizes.round_up(first.extent, fine, coarse):
        return short, area // short
    if short := work.sizes.round_up(second.extent, fine, coarse):
        return area // short, short
    # Stores that start within a sector are dear, so each should go on for longer.
    if side >= _SIDE and work.sizes.is_known_to_hold(
        ops.logical_and(second.extent % (SECTOR_BYTES // width) != 0, first.extent >= 4 * side)
    ):
        return side // 2, side * 2
    return side, side


def _tiles(
    graph: Graph, across: _Side, along: _Side, fixed: Mapping[Var, Expr], thread: Expr, work: Workspace
) -> Iterator[tuple[Tile, Expr, Expr]]:
    """A tile in which neighbouring threads go `along`, and where in the block's patch this thread starts."""
    width = min(along.length // along.lanes, _THREADS)
    height = _THREADS // width
    row, column = thread // width, thread % width * along.lanes

    def walk(side: _Side, start: Expr, step: int, lanes: int, is_whole: bool = False) -> ThreadLayout:
        limit = None if is_whole or work.sizes.is_sure(side.axis.extent % side.length == 0) else side.axis.extent
        return ThreadLayout.within(
            work.code, limit, [side.axis], side.origin + long(start), step, side.length // step, lanes
        )

    def tile(is_whole: bool) -> tuple[Tile, Expr, Expr]:
        walks = walk(across, row, height, 1, is_whole), walk(along, column, width * along.lanes, along.lanes)
        return Tile(graph, work.code, walks, fixed), row, column

    if along.lanes > 1 or work.sizes.is_known(along.axis.extent):
        yield tile(is_whole=False)
        return
    # Between guards, NVRTC multiplies by a symbolic stride anew for each element.
    is_whole = across.origin + across.length <= across.axis.extent
    with work.code.when(is_whole):
        yield tile(is_whole=True)
    with work.code.when(ops.logical_not(is_whole)):
        yield tile(is_whole=False)
