"""The prefix sums of a tile with few rows: a warp takes each row, and scans 32 elements at a time with shuffles."""

import math

from tir.ir import (
    UINT32, Bind, BufferLoad, Expr, ForKind, If, Seq, Stmt, Var, allocate, intrinsics, new_buffer, ops, seq, tiles,
)  # fmt: skip
from tir.ir.target import WARP_SIZE
from tir.ir.tiles import Scan, assign, constant_shape


def _shape(scan: Scan) -> tuple[tuple[int, ...], int]:
    """That of the source, and the position in it of the axis to scan."""
    return constant_shape(tiles.extents(scan.src)) or (), tiles.long_axes(scan.src).index(scan.axis)


def suits_warps(scan: Scan, group: range) -> bool:
    """With many rows, each thread does better to take its own, as in the plain form."""
    if scan.axis not in tiles.long_axes(scan.src) or group.start % WARP_SIZE or len(group) % WARP_SIZE:
        return False
    shape, position = _shape(scan)
    return math.prod(shape) // shape[position] * 4 < len(group)


def _shuffle(name: str, value: Expr, lane: int) -> Expr:
    return ops.call(intrinsics.INTRINSICS[name], ops.const(0xFFFFFFFF, UINT32), value, lane, WARP_SIZE)


def scan_by_warps(scan: Scan, rank: Expr, threads: int) -> Seq:
    """Kogge and Stone's scan, in a shared tile that has the rows in the order of the scan."""
    shape, position = _shape(scan)
    length, warps, dtype = shape[position], threads // WARP_SIZE, scan.dst.buffer.dtype.compute_type
    rows, lane = math.prod(shape) // length, rank % WARP_SIZE
    sums = new_buffer(f"{scan.dst.buffer.name}_sums", dtype, (rows, length), "shared.dyn").at(scan)
    carry = BufferLoad(new_buffer("carry", dtype, (), "local"), ())

    def place(at: tuple[Expr, ...]) -> BufferLoad:
        row = ops.as_expr(0)
        for axis, size in enumerate(shape):
            row = row if axis == position else row * size + at[axis]
        return BufferLoad(sums, (row, length - 1 - at[position] if scan.reverse else at[position]))

    def segment(row: Expr, number: Expr) -> Stmt:
        column = number * WARP_SIZE + lane
        own, is_inside = BufferLoad(sums, (row, column)), ops.logical_and(row < rows, column < length)
        lets = [Bind(Var("sum", dtype), ops.if_then_else(is_inside, own, ops.const(0, dtype)))]
        for distance in (1 << level for level in range((min(length, WARP_SIZE) - 1).bit_length())):
            total = lets[-1].var
            lets.append(Bind(earlier := Var("earlier", dtype), _shuffle("tvm_warp_shuffle_up", total, distance)))
            lets.append(Bind(Var("sum", dtype), ops.if_then_else(lane >= distance, earlier + total, total)))
        last = _shuffle("tvm_warp_shuffle", lets[-1].var, WARP_SIZE - 1)
        return seq(lets, If(is_inside, seq(assign(own, carry + lets[-1].var))), assign(carry, carry + last))

    def one_row(turn: Expr) -> Stmt:
        row = turn * warps + rank // WARP_SIZE
        segments = tiles.loop_nest([-(-length // WARP_SIZE)], lambda number: segment(row, number), ForKind.SERIAL)
        return seq(allocate(carry.buffer), assign(carry, ops.const(0, dtype)), segments)

    stmts = [
        tiles.loop_nest(shape, lambda *at: assign(place(at), tiles.element(scan.src, at))),
        tiles.loop_nest([-(-rows // warps)], one_row, ForKind.SERIAL),
        tiles.loop_nest(shape, lambda *at: assign(tiles.element(scan.dst, at), place(at))),
    ]
    return seq(allocate(sums), [each.at(scan) for each in stmts])
