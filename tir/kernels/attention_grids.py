"""How the attention kernels are launched: grids of one axis, and persistent blocks."""

from collections.abc import Callable
from typing import Any

from tir.arith.algebra import delinearize
from tir.ir import INT32, Buffer, Expr, ops
from tir.ir.function import RULE, STARTS_EARLY
from tir.ir.tiles import DISJOINT_STORES
from tir.script import T

# With a rule's name, a tile kernel gets no second version for unaligned rows. The host code refuses those.
KERNEL_ATTRS = {RULE: "attention", STARTS_EARLY: True, DISJOINT_STORES: True}


@T.macro
def block_indices(block: Expr, *extents: Any) -> list[Expr]:
    """A block's index, delinearized. The grids have one axis, since CUDA's other two end at 65,535."""
    return [_named(each) for each in delinearize(block, [T.max(each, 1) for each in extents])]


@T.macro
def _named(value: Expr) -> Expr:
    """Or each guarded load would repeat the divisions, in a branch of its own."""
    index = value
    return index  # noqa: RET504


@T.macro
def fast_divider(divisor: Expr) -> Callable[[Expr], Expr]:
    """Unsigned division by a magic number that the host computes, since a GPU has no instruction for it."""
    shift = 63 - T.clz(divisor - 1)
    reciprocal = T.uint32(((T.int64(1) << T.int64(shift)) - 1) // T.int64(divisor) + 1)
    return lambda n: T.max(T.int32(T.uint64(T.uint32(n)) * T.uint64(reciprocal) >> T.uint64(shift)), 0)


@T.macro
def launch_tiles(
    extents: list[Any], threads: int, stages: int, work: Callable[..., None], attrs: Any = (), waves: int = 1
) -> None:
    """Launch a kernel that calls `work` with the indices of each tile in a grid of these extents.

    With `stages`, its blocks are persistent, and load a tile's operands while they finish the tile before. They take
    tiles from the two ends in turn, since the lengths of those two causal rows have the same sum for all. With
    several `waves` of blocks, the GPU's own scheduler balances the rest.
    """
    count = ops.product(extents, INT32)
    dividers = [fast_divider(T.max(each, 1)) for each in extents[1:]]

    def work_on(number: Expr, axis: int = len(dividers), *inner: Expr) -> None:
        if axis == 0:
            work(number, *inner)
        else:
            outer = dividers[axis - 1](number)
            index = T.max(number - outer * extents[axis], 0)
            work_on(outer, axis - 1, index, *inner)

    blocks = T.max(T.min(count, T.multiprocessor_count() * waves), 1) if stages else count
    with T.Kernel(blocks, threads=threads, attrs=KERNEL_ATTRS | dict(attrs)) as block:
        if stages:
            for wave in T.Pipelined(T.ceildiv(count - block, blocks), num_stages=stages):
                from_end = wave // 2 * blocks + block
                work_on(from_end if wave % 2 == 0 else count - 1 - from_end)
        else:
            work_on(block)


@T.macro
def fill(X: Buffer, value_at: Callable[..., Any]) -> None:
    """Launch a kernel that sets all of a tensor."""
    with T.Kernel(ops.product(X.shape[:-1], INT32), threads=128, attrs=KERNEL_ATTRS) as block:
        row = block_indices(block, *X.shape[:-1]) if len(X.shape) > 1 else []
        for i in T.serial(T.get_thread_binding(), X.shape[-1], step=128):
            X[*row, i] = value_at(*row, i)
