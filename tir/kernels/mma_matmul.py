"""A matrix product for sm_80 and later: all warps copy tiles several steps ahead, and multiply them with mma.

Within a step, a warp reads the fragments of the next 16 values of k while it multiplies the last. Steps whose tiles lie
inside the operands have a loop of their own, with no guards.
"""
# mypy: ignore-errors

import math
from collections.abc import Callable
from typing import NamedTuple

from tir.errors import TirError
from tir.ir import Buffer, Expr
from tir.kernels.products import Operand, Results, digits, place_in_bands, rolled, traded
from tir.script import T

_PIECE = 8  # The elements in 16 bytes: a row for ldmatrix, and the most that one copy moves.


class Tiling(NamedTuple):
    """All sizes are powers of two, from 32 up. The default fits the 99 kB of shared memory that sm_86 has."""

    rows: int = 128
    columns: int = 256
    depth: int = 32  # The values of k in a step.
    stages: int = 4  # The steps that shared memory holds, at least 2.

    @property
    def warp_tile(self) -> tuple[int, int]:
        return min(self.rows // 2, 64), min(self.columns // 2, 64)

    @property
    def threads(self) -> int:
        return self.rows * self.columns // math.prod(self.warp_tile) * 32

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * self.depth * 2


LARGE, SMALL = Tiling(), Tiling(64, 64, 64, 4)


@T.macro
def _from(element):
    """The memory from an element on. CUDA keeps such a pointer in a register, and adds constants to it at no cost."""
    pointer = T.address_of(element)
    return T.decl_buffer(element.buffer.shape, element.dtype, data=pointer, scope=element.buffer.scope())


class _Panel(NamedTuple):
    """A block's rows of one operand. They pass through `Tiles` in shared memory, as lines along the contiguous axis."""

    operand: Operand
    height: int
    depth: int
    rows: Expr  # How many of `height` the operand has.
    start: Expr  # The offset of the first element.
    Tiles: Buffer

    def ordered(self, row, k):
        """The one of these that counts lines, and the one that goes along a line."""
        return (row, k) if self.operand.is_along_k else (k, row)

    def place(self, stage, line, along, lines_on, further):
        """The element at a thread's own `line` and `along`, moved by the constants `lines_on` and `further`.

        The pieces of a line are permuted, so that the same piece of 8 neighbouring lines is in 8 different banks.
        """
        length = self.ordered(self.height, self.depth)[1]
        pieces, line, along = min(length // _PIECE, 8), line + lines_on % 8, along + further % 64
        Own = _from(self.Tiles[line * length + (along ^ line // (8 // pieces) % pieces * _PIECE)])
        return _from(Own[stage * self.height * self.depth])[lines_on // 8 * 8 * length + further // 64 * 64]


def mma_matmul(tiling: Tiling, is_aligned: bool) -> Callable[..., None]:
    """A macro `(problem, epilogue, attrs)` for host code. Aligned addresses and strides are multiples of 16 bytes."""
    height, width, depth, stages = tiling
    (warp_height, warp_width), threads, slices = tiling.warp_tile, tiling.threads, depth // 16
    unit = _PIECE if is_aligned else 1
    sides = height, width, depth
    if any(side < 32 or side.bit_count() != 1 for side in sides) or threads * _PIECE > min(height, width, 64) * depth:
        raise TirError(f"{tiling} does not divide evenly among its {threads} threads")

    @T.macro
    def panel_of(operand, count, batch, row, k):
        Tiles = T.decl_buffer((stages * count * depth,), operand.first.dtype, scope="shared.dyn", align=128)
        own = T.meta_var((operand.stride, 1) if operand.is_along_k else (1, operand.stride))
        axes = T.meta_var(list(zip([*batch, row, k], [*operand.batch_strides, *own], strict=True)))
        start = sum(T.Cast("int64", index) * stride for index, stride in axes if stride is not None)
        rows = T.Cast("int32", T.min(operand.rows - row, count))
        return _Panel(operand, count, depth, rows, operand.first.indices[0] + start, Tiles)

    @T.macro
    def copy(panel, stage, k, k_left, thread, part, parts):
        """One of `parts` of a tile. Unless `k_left` is None, what lies past the operand's edges becomes zero."""
        lines, length = T.meta_var(panel.ordered(panel.height, depth))
        across = T.meta_var(min(length, 64) // unit)  # The threads that share a line.
        count, per_line = T.meta_var((lines * length // (unit * threads), length // (unit * across)))
        line, along, stride = thread // across, thread % across * unit, panel.operand.stride
        Own = _from(panel.operand.first.buffer[panel.start + line * stride + along])
        Source = _from(Own[k if panel.operand.is_along_k else k * stride])
        for each in rolled(count):
            if each * parts // count == part:
                lines_on, further = each // per_line * (threads // across), each % per_line * 64
                to = T.meta_var(panel.place(stage, line, along, lines_on, further))
                source = T.meta_var(_from(Source[lines_on * stride])[further])
                if k_left is None:
                    inside = unit
                else:
                    last_line, end = T.meta_var(panel.ordered(panel.rows, k_left))
                    inside = T.Select(lines_on < last_line - line, T.max(T.min(end - along - further, unit), 0), 0)
                if is_aligned:
                    T.cp_async(to, source, 16, inside * 2)
                else:
                    to.buffer[to.indices] = T.if_then_else(inside > 0, source, T.Cast(source.dtype, 0))

    @T.macro
    def read(Fragments, panel, stage, row, k, lane, is_left):
        """Squares of 16 by 16. Of their four quarters, mma wants a left factor's by rows and a right factor's by k."""
        row_half, k_half = T.meta_var((lane // 8 % 2, lane // 16) if is_left else (lane // 16, lane // 8 % 2))
        line, along = T.meta_var(panel.ordered(row + row_half * 8, k_half * 8))
        for i in rolled(int(Fragments.shape[1])):
            at = T.meta_var(panel.place(stage, line + lane % 8, along, *panel.ordered(i * 16, k)))
            T.ldmatrix(Fragments[k // 16 % 2, i, 0], at, 4, not panel.operand.is_along_k)

    @T.macro
    def fetch(a, b, stage, step, k_total, thread, part=0, parts=1):
        k = T.Cast("int64", step) * depth
        k_left = None if k_total is None else T.Cast("int32", T.min(k_total - k, depth))
        copy(a, stage, k, k_left, thread, part, parts)
        copy(b, stage, k, k_left, thread, part, parts)
        if is_aligned and part == parts - 1:
            T.cp_async_commit()

    @T.macro
    def read_slice(A, B, a, b, stage, index, corner, thread):
        if index == 0:  # Past this barrier, the stage is full and nobody reads the one before.
            if is_aligned:
                T.cp_async_wait(stages - 2)
            T.tvm_storage_sync("shared")
        read(A, a, stage, corner[0], index * 16, thread % 32, True)
        read(B, b, stage, corner[1], index * 16, thread % 32, False)

    @T.macro
    def multiply(Sums, A, B, a, b, steps, k_total, corner, thread):
        for step in range(*steps):
            for index in rolled(slices):
                stage = (step + (index + 1) // slices) % stages
                read_slice(A, B, a, b, stage, (index + 1) % slices, corner, thread)
                if index < slices - 1:
                    fetch(a, b, (step + stages - 1) % stages, step + stages - 1, k_total, thread, index, slices - 1)
                for i in rolled(warp_height // 16):
                    for turn in rolled(warp_width // 8):
                        j = T.Select(i % 2 == 0, turn, warp_width // 8 - 1 - turn)  # To and fro, to reuse operands.
                        T.mma(Sums[i, j * 4], A[index % 2, i, 0], B[index % 2, j // 2, j % 2 * 4])

    @T.macro
    def hand_over(Sums, epilogue, batch, split, row, column, lane):
        for i in rolled(warp_height // 16):
            Values, first = T.meta_var(traded(lambda at, i=i: Sums[i, at], warp_width, 4, lane))
            epilogue(Results(Values, batch, split, row + i * 16 + lane // 4, 8, column + first, 16))

    @T.macro
    def launch(problem, epilogue, attrs):
        down = T.Cast("int32", T.ceildiv(problem.a.rows, height))
        across = T.Cast("int32", T.ceildiv(problem.b.rows, width))
        with T.device_region(attrs={"tir.own_barriers": True, **attrs}):
            counts = T.meta_var([*problem.batch, problem.splits, down * across])
            block = T.launch_thread("blockIdx.x", math.prod(T.Cast("int64", count) for count in counts))
            thread = T.launch_thread("threadIdx.x", threads)
            *batch, split, tile = digits(T.Cast("int32", block), counts)
            tile_row, tile_column = place_in_bands(tile, down, across, height)
            row, column = tile_row * height, tile_column * width
            all_steps = T.ceildiv(problem.k, depth)
            k = all_steps * T.Cast("int64", split) // problem.splits * depth
            k_total = T.min(all_steps * T.Cast("int64", split + 1) // problem.splits * depth, problem.k) - k

            a = T.meta_var(panel_of(problem.a, height, batch, row, k))
            b = T.meta_var(panel_of(problem.b, width, batch, column, k))
            A = T.decl_buffer((2, warp_height // 16, 8), a.Tiles.dtype, scope="local")
            B = T.decl_buffer((2, warp_width // 16, 8), b.Tiles.dtype, scope="local")
            Sums = T.decl_buffer((warp_height // 16, warp_width // 2), "float32", scope="local")
            for i in rolled(warp_height // 16):
                for e in rolled(warp_width // 2):
                    Sums[i, e] = 0.0

            top = thread // 32 % (height // warp_height) * warp_height
            left = thread // 32 // (height // warp_height) * warp_width
            for step in range(stages - 1):
                fetch(a, b, step, step, k_total, thread)
            read_slice(A, B, a, b, 0, 0, (top, left), thread)
            is_inside = a.rows == height and b.rows == width
            plain = T.Select(is_inside, T.max(T.Cast("int32", k_total // depth) - (stages - 1), 0), 0)
            multiply(Sums, A, B, a, b, (0, plain), None, (top, left), thread)
            multiply(
                Sums, A, B, a, b, (plain, T.Cast("int32", T.ceildiv(k_total, depth))), k_total, (top, left), thread
            )
            if is_aligned:
                T.cp_async_wait(0)
            hand_over(Sums, epilogue, batch, split, row + top, column + left, thread % 32)

    return launch
