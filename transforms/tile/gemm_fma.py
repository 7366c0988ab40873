"""GEMMs without tensor cores. Each thread has a tile of sums in registers, and adds outer products to it."""

import math
from collections.abc import Callable, Sequence

from tir.analysis.tile_kernels import Nest
from tir.ir import BufferLoad, Expr, For, Stmt, Var, allocate, ops, seq, serial_loop, tiles
from tir.ir.layout import CHUNK_BYTES, Digit, Layout
from tir.ir.stmt import KEEP_ROLLED
from tir.ir.target import WARP_SIZE
from tir.ir.tiles import Gemm, is_fragment
from tir.transforms.tile.annotations import Tiles
from tir.transforms.tile.gemm import cleared
from tir.transforms.tile.loops import LoopLowerer, unrolled

_LANES = 4, 8  # Of a warp, down and across. It then reads at most 128 distinct bytes of an operand at once.
_MAX_RUN = 4
_MAX_UNROLLED = 2048  # Multiply-adds. More would not fit in the instruction cache.


def _run(gemm: Gemm) -> int:
    """How many elements of an operand a thread reads at once."""
    return min(CHUNK_BYTES // max(gemm.a.buffer.dtype.bytes, gemm.b.buffer.dtype.bytes), _MAX_RUN)


def plan_fma(gemms: Sequence[Gemm], group: range) -> Layout | None:
    """The layout of an accumulator. The squarest share of a thread reads the least shared memory."""
    gemm, (m, n, _), warps = gemms[0], gemms[0].shape, len(group) // WARP_SIZE
    splits = [(each, warps // each) for each in range(1, warps + 1) if warps % each == 0]
    splits = [(down, across) for down, across in splits if m % (down * _LANES[0]) == n % (across * _LANES[1]) == 0]
    is_plain = all(
        not is_fragment(each.a.buffer) and min(each.a.buffer.dtype.bits, each.b.buffer.dtype.bits) >= 8
        for each in gemms
    )
    if not (splits and is_plain and gemm.c.buffer.dtype.bits >= 32) or len(group) % WARP_SIZE:
        return None
    split = min(splits, key=lambda each: m // (each[0] * _LANES[0]) + n // (each[1] * _LANES[1]))
    # A thread's vectors run along k in a K-major operand, and along its own rows or columns otherwise.
    runs = [
        1 if is_k_major else math.gcd(_run(gemm), size // (count * lanes))
        for size, count, lanes, is_k_major in zip(
            (m, n), split, _LANES, (not gemm.transpose_a, gemm.transpose_b), strict=True
        )
    ]
    lanes = [Digit(_LANES[axis], axis, runs[axis]) for axis in (1, 0)]
    by_warp = [Digit(split[axis], axis, (m, n)[axis] // split[axis]) for axis in (1, 0)]
    return Layout.of((m, n), lanes + by_warp, [Digit(runs[1], 1, 1)], group.start)


def _operand_layout(sums: Layout, axis: int, depth: int, is_k_major: bool) -> Layout:
    """What each thread needs of `depth` positions along k, which is the second axis."""
    threads = [each._replace(axis=0) if each.axis == axis else Digit(each.size) for each in sums.threads]
    own = sorted((each._replace(axis=0) for each in sums.registers if each.axis == axis), key=lambda each: each.stride)
    along_k = [Digit(depth, 1, 1)]
    layout = Layout.of((sums.shape[axis], depth), threads, along_k + own if is_k_major else own + along_k, sums.first)
    assert layout is not None
    return layout


def fma_registers(gemm: Gemm, known: Tiles) -> int:
    """What a thread holds of both operands."""
    sums = known.layouts[gemm.c.buffer.data]
    words = sum(_operand_layout(sums, axis, _run(gemm), True).register_count for axis in (0, 1))
    return words * gemm.c.buffer.dtype.bytes // 4


def lower_fma(gemm: Gemm, known: Tiles, loops: LoopLowerer) -> Stmt:
    """Each sum takes its terms in the order of k."""
    sums, k = gemm.c.buffer, gemm.shape[2]
    layout, depth = known.layouts[sums.data], math.gcd(_run(gemm), k)

    def for_each(own: Layout, body: Callable[[Expr, Expr], Stmt]) -> Stmt:
        nest = tiles.loop_nest(own.shape, body)
        assert isinstance(nest, For)
        return loops.lower(Nest.of(nest), own)

    def loaded(axis: int, is_k_major: bool, at: Callable[[Expr, Expr], Expr]) -> tuple[Callable[..., Expr], Stmt]:
        own = _operand_layout(layout, axis, depth, is_k_major)
        fragment = tiles.temporary("ab"[axis], sums.dtype, own.shape).at(gemm)
        known.layouts[fragment.data] = own
        load = for_each(
            own, lambda i, j: tiles.assign(BufferLoad(fragment, (i, j)), ops.cast(sums.dtype, gemm.operand(at(i, j))))
        )
        return lambda *indices: BufferLoad(fragment, indices), seq(allocate(loops.registers(fragment)), load)

    def outer_products(first: Expr) -> Stmt:
        a, load_a = loaded(0, not gemm.transpose_a, lambda i, j: gemm.a_at(i, first + j))
        b, load_b = loaded(1, gemm.transpose_b, lambda i, j: gemm.b_at(first + j, i))

        def add(at: Expr) -> Stmt:
            return for_each(
                layout,
                lambda i, j: tiles.assign(BufferLoad(sums, (i, j)), BufferLoad(sums, (i, j)) + a(i, at) * b(j, at)),
            )

        return seq(load_a, load_b, unrolled((depth,), add))

    count = k // depth
    together = max(
        each
        for each in range(1, count + 1)
        if count % each == 0 and (each == 1 or each * depth * layout.register_count <= _MAX_UNROLLED)
    )
    outer = Var("k")
    body = unrolled((together,), lambda inner: outer_products((outer * together + inner) * depth))
    return seq(
        cleared(gemm, loops), serial_loop(outer, count // together, body).replace(annotations={KEEP_ROLLED: True})
    )
