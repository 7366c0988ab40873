"""GEMMs on the tensor cores: which instruction takes one, the layouts that it needs, and its code."""

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tir.analysis.launch import SHARED_SCOPES
from tir.analysis.tile_kernels import Nest
from tir.arith import Analyzer
from tir.ir import (
    FLOAT32, INT32, AddressOf, Buffer, BufferLoad, BufferRegion, DType, Expr, For, If, Stmt, Var, allocate, mma, ops,
    ptx, seq, tiles,
)  # fmt: skip
from tir.ir.layout import SWIZZLE_ROWS, Digit, Layout
from tir.ir.target import WARP_SIZE, Gpu
from tir.ir.tiles import Gemm, is_fragment
from tir.transforms.tile.annotations import Tiles
from tir.transforms.tile.loops import LoopLowerer, unrolled
from tir.transforms.tile.registers import WARPGROUP

# Both instructions give a warp 16 rows, and take 32 bytes along k.
_WARP_ROWS, _K_BYTES = 16, 32
_MAX_COLUMNS = 256  # Of one wgmma.
_OTHER_REGISTERS = 32  # What ptxas needs for one besides its accumulator.
SWIZZLE_WIDTHS = (128, 64, 32)


class Partition(NamedTuple):
    """The warps along the rows and the columns of an accumulator. Any that are left over compute replicas."""

    rows: int
    columns: int
    group: range

    @staticmethod
    def of(accumulator: Layout) -> "Partition":
        rows, columns = (math.prod(each.size for each in accumulator.threads if each.axis == axis) for axis in (0, 1))
        return Partition(rows // 8, columns // 4, accumulator.group)

    def _layout(self, shape: tuple[int, int], threads: list[Digit], registers: list[Digit]) -> Layout:
        spare = Digit(len(self.group) // (WARP_SIZE * self.rows * self.columns))
        layout = Layout.of(shape, [*threads, spare], registers, self.group.start)
        assert layout is not None
        return layout

    def accumulator(self, m: int, n: int) -> Layout:
        share = n // self.columns
        warps = [Digit(self.rows, 0, _WARP_ROWS), Digit(self.columns, 1, share)]
        registers = [Digit(2, 1, 1), Digit(2, 0, 8), Digit(share // 8, 1, 8)]
        return self._layout((m, n), [Digit(4, 1, 2), Digit(8, 0, 1), *warps], registers)

    def a_operand(self, m: int, k: int, dtype: DType) -> Layout:
        word = 4 // dtype.bytes  # The elements in a register.
        warps = [Digit(self.rows, 0, _WARP_ROWS), Digit(self.columns)]
        registers = [Digit(word, 1, 1), Digit(2, 0, 8), Digit(k // (4 * word), 1, 4 * word)]
        return self._layout((m, k), [Digit(4, 1, word), Digit(8, 0, 1), *warps], registers)

    def b_operand(self, n: int, dtype: DType) -> Layout:
        """Of one instruction's k, with n as its first axis."""
        word, share = 4 // dtype.bytes, n // self.columns
        warps = [Digit(self.rows), Digit(self.columns, 0, share)]
        registers = [Digit(word, 1, 1), Digit(2, 1, 4 * word), Digit(share // 8, 0, 8)]
        return self._layout((n, 8 * word), [Digit(4, 1, word), Digit(8, 0, 1), *warps], registers)


def _types(gemm: Gemm) -> tuple[DType, DType, DType]:
    return gemm.a.buffer.dtype, gemm.b.buffer.dtype, gemm.c.buffer.dtype


def _mma_form(gemm: Gemm) -> str:
    return {1: "m16n8k32", 2: "m16n8k16", 4: "m16n8k8.tf32"}.get(gemm.a.buffer.dtype.bytes, "m16n8k16")


def _has_tensor_core_shape(gemm: Gemm, group: range, unit: int, rows: int) -> bool:
    (m, n, k), dtype = gemm.shape, gemm.a.buffer.dtype
    is_allowed = dtype is not FLOAT32 or gemm.precision == "tf32"
    return is_allowed and not (
        group.start % unit or len(group) % unit or m % rows or n % 8 or k * dtype.bytes % _K_BYTES
    )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _instruction_columns(columns: int, dtype: DType, limit: int = _MAX_COLUMNS, unit: int = 8) -> int:
    """The widest wgmma that divides a warpgroup's columns. Of several, each starts at a multiple of `unit`."""
    allowed = ptx.WGMMA_INTEGER_COLUMNS if dtype is INT32 else range(8, _MAX_COLUMNS + 1, 8)
    fitting = [each for each in allowed if columns % each == 0 and (each % unit == 0 or each == columns)]
    return max((each for each in fitting if each <= limit), default=fitting[0])


def wgmma_registers(gemm: Gemm, known: Tiles) -> int:
    """What ptxas wants for the widest instruction, within the launch bound and whatever `setmaxnreg` grants."""
    share, dtype = gemm.shape[1] // Partition.of(known.layouts[gemm.c.buffer.data]).columns, gemm.c.buffer.dtype
    return _instruction_columns(share, dtype) * dtype.bytes // 8 + _OTHER_REGISTERS


def plan_mma(gemms: Sequence[Gemm], group: range, gpu: Gpu, prefers_rows: bool) -> Partition | None:
    """For all the GEMMs into one accumulator. The squarest share of a warp reads the least shared memory."""
    for gemm in gemms:
        has_types = _types(gemm) in mma.FORMS[_mma_form(gemm)]
        feature = "fp8_mma" if gemm.a.buffer.dtype.is_float8 else "mma"
        if not (has_types and feature in gpu.features and _has_tensor_core_shape(gemm, group, WARP_SIZE, _WARP_ROWS)):
            return None
    (m, n, _), warps, policy = gemms[0].shape, len(group) // WARP_SIZE, gemms[0].policy
    splits = [
        (rows, columns)
        for rows in _divisors(math.gcd(warps, m // _WARP_ROWS))
        for columns in _divisors(math.gcd(warps // rows, n // 8))
    ]

    def merit(split: tuple[int, int]) -> tuple[int, int]:
        rows, columns = split
        if policy == "FullCol":
            return rows * columns, columns
        return rows * columns, rows if policy == "FullRow" or prefers_rows else -(m // rows + n // columns)

    return Partition(*max(splits, key=merit), group)


def plan_wgmma(gemms: Sequence[Gemm], group: range, gpu: Gpu) -> Partition | None:
    """Rows are split first whatever the policy, since each wgmma reads all of its columns of B."""
    rows = 4 * _WARP_ROWS
    if "wgmma" not in gpu.features or not all(
        _types(each) in ptx.WGMMA_PRODUCTS and _has_tensor_core_shape(each, group, WARPGROUP, rows) for each in gemms
    ):
        return None
    (m, n, _), warpgroups = gemms[0].shape, len(group) // WARPGROUP
    down = math.gcd(warpgroups, m // rows)
    return Partition(4 * down, math.gcd(warpgroups // down, n // 16) if n % 16 == 0 else 1, group)


def wgmma_swizzles(
    gemm: Gemm, partition: Partition, analyzer: Analyzer, row_major: Container[Var]
) -> dict[Var, int] | None:
    """The widest swizzle with which a descriptor can name each shared operand, or None if there is one with none."""
    widths: dict[Var, int] = {}
    columns = _instruction_columns(gemm.shape[1] // partition.columns, gemm.c.buffer.dtype)
    for region, is_k_major, step in ((gemm.a, not gemm.transpose_a, 64), (gemm.b, gemm.transpose_b, columns)):
        buffer, rank = region.buffer, len(region.ranges)
        if buffer.scope() not in SHARED_SCOPES:
            continue
        size, (row, column) = buffer.dtype.bytes, (analyzer.factor(each.start) for each in region.ranges[-2:])
        pitch = (ops.constant_value(buffer.shape[-1]) or 1) * size
        # Along k an operand may start within a panel. Along m or n it must start at one.
        limit = pitch if is_k_major else math.gcd(pitch, column * size, step * size)
        width = next((each for each in SWIZZLE_WIDTHS if limit % each == 0), 0)
        is_aligned = row % SWIZZLE_ROWS == 0 and column * size % _K_BYTES == 0
        is_matrix = tiles.matrix_axes(region) == [rank - 2, rank - 1] and buffer.data not in row_major
        if not (width and is_aligned and is_matrix and (is_k_major or size == 2)):
            return None
        widths[buffer.data] = min(width, widths.get(buffer.data, width))
    return widths


def lower_wgmma(
    gemm: Gemm, known: Tiles, warp: Expr, registers: Callable[[Buffer], Buffer], register_limit: int
) -> Stmt:
    """`warp` counts from the first of the accumulator's. The instructions are issued, and not waited for."""
    (m, n, k), layout = gemm.shape, known.layouts[gemm.c.buffer.data]
    partition, depth = Partition.of(layout), _K_BYTES // gemm.a.buffer.dtype.bytes
    share, layer_rows = n // partition.columns, partition.rows * _WARP_ROWS
    dtype, unit = gemm.c.buffer.dtype, 8 if gemm.transpose_b else known.swizzle(gemm.b.buffer).panel
    columns = _instruction_columns(share, dtype, (register_limit - _OTHER_REGISTERS) * 8 // dtype.bytes, unit)
    warpgroup, down = warp // 4, partition.rows // 4
    top, left = warpgroup % down * 64, warpgroup // down % partition.columns * share

    def descriptor(first: BufferLoad, is_k_major: bool) -> Expr:
        swizzle = known.swizzle(first.buffer)
        leading, stride = swizzle.rows * swizzle.width, SWIZZLE_ROWS * swizzle.width
        address = AddressOf(first.buffer, first.indices).at(first)
        return ops.call(ptx.WGMMA_DESCRIPTOR, address, leading, stride, swizzle.width, not is_k_major)

    def instruction(step: Expr, layer: Expr, part: Expr) -> Stmt:
        row, column, at = layer * layer_rows, part * columns, step * depth
        sums = AddressOf(registers(gemm.c.buffer), (ops.as_expr(layout.register_of([row, column])),))
        if is_fragment(gemm.a.buffer):
            first = known.layouts[gemm.a.buffer.data].register_of([row, at])
            a: Expr = AddressOf(registers(gemm.a.buffer), (ops.as_expr(first),))
        else:
            a = descriptor(gemm.a_at(top + row, at), not gemm.transpose_a)
        b = descriptor(gemm.b_at(at, left + column), gemm.transpose_b)
        return ops.execute(ptx.WGMMA, sums, a, b, columns, ops.logical_or(ops.logical_not(gemm.clear), step > 0))

    instructions = unrolled((k // depth, m // layer_rows, share // columns), instruction)
    return seq(ops.execute(ptx.WGMMA_FENCE), instructions, ops.execute(ptx.WGMMA_COMMIT))


def lower_mma(gemm: Gemm, known: Tiles, loops: LoopLowerer) -> Stmt:
    """Each step along k loads its operands as any parallel loop would, which finds `ldmatrix` where it applies."""
    (m, n, k), layout, form = gemm.shape, known.layouts[gemm.c.buffer.data], _mma_form(gemm)
    partition, depth = Partition.of(layout), _K_BYTES // gemm.a.buffer.dtype.bytes
    layer_rows = partition.rows * _WARP_ROWS

    def loaded(name: str, region: BufferRegion, own: Layout, at: Callable[[Expr, Expr], Expr]) -> tuple[Buffer, Stmt]:
        fragment = tiles.temporary(name, region.buffer.dtype, own.shape).at(gemm)
        known.layouts[fragment.data] = own
        nest = tiles.loop_nest(own.shape, lambda i, j: tiles.assign(BufferLoad(fragment, (i, j)), at(i, j)))
        assert isinstance(nest, For)
        return fragment, seq(allocate(loops.registers(fragment)), loops.lower(Nest.of(nest), own))

    def address(fragment: Buffer, *indices: Expr | int) -> Expr:
        return AddressOf(loops.registers(fragment), (ops.as_expr(known.layouts[fragment.data].register_of(indices)),))

    def step(number: Expr) -> Stmt:
        at = number * depth
        a, load_a = gemm.a.buffer, seq()
        if not is_fragment(a):
            a, load_a = loaded("a", gemm.a, partition.a_operand(m, depth, a.dtype), lambda i, j: gemm.a_at(i, at + j))  # type: ignore[assignment]
        b, load_b = loaded("b", gemm.b, partition.b_operand(n, gemm.b.buffer.dtype), lambda i, j: gemm.b_at(at + j, i))

        def instruction(layer: Expr, part: Expr) -> Stmt:
            row, column = layer * layer_rows, part * 8
            operands = address(a, row, at if a is gemm.a.buffer else 0), address(b, column, 0)
            return ops.execute(mma.MMA, address(gemm.c.buffer, row, column), *operands, form)

        return seq(load_a, load_b, unrolled((m // layer_rows, n // partition.columns // 8), instruction))

    return seq(cleared(gemm, loops), unrolled((k // depth,), step))


def cleared(gemm: Gemm, loops: LoopLowerer) -> Stmt:
    """For an instruction that always adds to its accumulator."""
    sums = loops.registers(gemm.c.buffer)
    count, zero = ops.constant_value(sums.shape[0]) or 1, ops.const(0, sums.dtype)
    return If(gemm.clear, seq(unrolled((count,), lambda at: tiles.assign(BufferLoad(sums, (at,)), zero))))
