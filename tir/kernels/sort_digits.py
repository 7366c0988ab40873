"""What a block does with the digits of keys: a stable ranking, and a radix select.

A digit has as many values as a sorting block has threads, so thread `d` owns the bin of the digit `d`.
"""

from collections.abc import Callable
from typing import TypeAlias

from tir.ir import Buffer, DType, Expr, ops
from tir.ir.target import WARP_SIZE
from tir.script import T

Index: TypeAlias = Expr | int

DIGIT_BITS = 8
BINS = THREADS = 1 << DIGIT_BITS
_WARPS, _ALL_LANES = BINS // WARP_SIZE, 0xFFFFFFFF


def digit(key: ops.Operand, number: Index) -> Expr:
    """Number 0 is the least significant."""
    return T.Cast("int32", shifted(ops.as_expr(key), number * DIGIT_BITS)) & BINS - 1


def shifted(key: Expr, count: Index) -> Expr:
    """The mask spares each shift the test of its count."""
    return key >> (T.Cast(key.dtype, count) & key.dtype.bits - 1)


def position(item: Expr, items: Index) -> Expr:
    """Where in its tile a thread's item is, in a warp-striped arrangement."""
    thread = T.get_thread_binding()
    return (thread // WARP_SIZE * items + item) * WARP_SIZE + thread % WARP_SIZE


@T.macro
def scan_bins(amount: Expr) -> tuple[Expr, Expr]:
    """From the amount in this thread's bin to the exclusive prefix sum of the bins, and their total."""
    warp, lane = T.get_thread_binding() // WARP_SIZE, T.get_thread_binding() % WARP_SIZE
    WarpTotals = T.alloc_shared(_WARPS, amount.dtype)
    inclusive = amount
    for level in T.unroll(5):
        below = T.tvm_warp_shuffle_up(_ALL_LANES, inclusive, 1 << level)
        inclusive += T.Select(lane >= 1 << level, below, 0)
    if lane == WARP_SIZE - 1 and warp < _WARPS:
        WarpTotals[warp] = inclusive
    before, total = inclusive - amount, T.Cast(amount.dtype, 0)
    for other in T.unroll(_WARPS):
        before += T.Select(other < warp, WarpTotals[other], 0)
        total += WarpTotals[other]
    return before, total


@T.macro
def _match_any(own: Expr, bits: Index) -> Expr:
    """`T.warp_match` gives the same, but takes longer the more the lanes differ."""
    differing = T.uint32(0)
    for bit in T.unroll(bits):
        as_sign = own << 31 - bit
        differing |= T.warp_ballot(as_sign < 0) ^ T.uint32(as_sign >> 31)
    return ~differing


@T.macro
def rank(digit_of: Callable[[Expr], Expr], Ranks: Buffer, items: Index, bits: Index = DIGIT_BITS) -> tuple[Expr, Expr]:
    """Give each of a thread's first `items` items its position in a stable sort of the tile by `digit_of(item)`.

    This returns where the thread's bin starts, and how many items it has.
    """
    thread = T.get_thread_binding()
    warp, lane = thread // WARP_SIZE, thread % WARP_SIZE
    Counts = T.alloc_shared((_WARPS, BINS), "int32")
    T.clear(Counts)
    for item in T.unroll(Ranks.shape[0]):
        if item < items:
            own = digit_of(item)
            peers = _match_any(own, bits)
            leader = WARP_SIZE - 1 - T.Cast("int32", T.clz(peers))
            peers_below = T.Cast("int32", T.popcount(peers & (T.uint32(1) << T.uint32(lane)) - 1))
            earlier = 0
            if lane == leader:
                earlier = T.atomic_add(Counts[warp, own], peers_below + 1)
            # The shuffle waits for the atomic, which keeps a warp's items in order.
            Ranks[item] = T.tvm_warp_shuffle(_ALL_LANES, earlier, leader) + peers_below
    count = T.int32(0)
    for other in T.unroll(_WARPS):
        count += Counts[other, thread]
    start, _ = scan_bins(count)
    end = start + count
    for other in T.unroll(_WARPS):
        end -= Counts[_WARPS - 1 - other, thread]
        Counts[_WARPS - 1 - other, thread] = end
    for item in T.unroll(Ranks.shape[0]):
        if item < items:
            Ranks[item] += Counts[warp, digit_of(item)]
        else:
            Ranks[item] = item * THREADS + thread
    return start, count


@T.macro
def exchanged(Items: Buffer, Ranks: Buffer) -> Buffer:
    """A shared tile with each item at its rank. They are one scatter, since separate stores would get barriers."""
    count = T.meta_var(Items.shape[0])
    Tile = T.alloc_shared(count * THREADS, Items.dtype)
    Tile[Ranks[0:count]] = Items[0:count]
    return Tile


@T.macro
def radix_select(
    histogram: Callable[[Expr, Expr], ops.Operand],
    dtype: DType | str,
    bits: Index,
    quota: Callable[[Expr], Expr],
    stops_early: bool = True,
) -> tuple[Expr, Expr]:
    """Find the key at which the weights, summed in the order of their keys, reach `quota(total)`, from 1 to the total.

    It narrows a range of keys one digit at a time. `histogram(low, shift)` gives the weight in this thread's bin, and
    a key is in the bin `key - low >> shift`. Weights are uint32, and so have the same sums in any order. This returns
    the first and the last key of the range, which differ if it `stops_early`, at a bin that meets the quota exactly.
    """
    thread = T.get_thread_binding()
    Found = T.alloc_shared(3, "uint32")
    low, shift, missing = T.Cast(dtype, 0), T.Cast("int32", bits), T.uint32(0)
    while True:
        is_first = shift == bits
        shift = T.max(shift - DIGIT_BITS, 0)
        weight = histogram(low, shift)
        before, total = scan_bins(weight)
        if is_first:
            missing = quota(total)
        if before < missing <= before + weight:
            Found[0], Found[1], Found[2] = T.uint32(thread), before, weight
        low += T.Cast(dtype, Found[0]) << T.Cast(dtype, shift)
        missing -= Found[1]
        if T.tvm_thread_invariant(shift == 0 or (stops_early and missing == Found[2])):
            break
    return low, low + ((T.Cast(dtype, 1) << T.Cast(dtype, shift)) - 1)
