"""Flash attention in tiles: a block takes some queries past their keys with an online softmax, and keeps no scores.

To decode, the heads that share a key head become the rows of one tile, and the keys are split among blocks whose
results a second kernel merges.
"""
# mypy: disable-error-code="arg-type, call-overload, no-any-return, no-untyped-call"
# ruff: noqa: E731, B023 (a lambda in script builds an expression at once)

import functools
import math
from typing import Any, NamedTuple

from tir.ir import Buffer, Expr
from tir.ir.target import Gpu
from tir.kernels.attention_blocks import visits
from tir.kernels.attention_checks import check_cache, check_starts
from tir.kernels.attention_problem import (
    KERNEL_ATTRS, LOG2E, Attention, dropout_scale, dropped, load_keys, locate, place, to_logits, trim,
)  # fmt: skip
from tir.kernels.attention_tilings import forward_tiling, widths
from tir.script import T

_LOWEST = T.min_value("float32")  # The maximum of a row with no key yet. From -inf, a difference would be NaN.
_LARGEST_FUSED = 2.0**16
_MAX_SPLITS, _MERGED_AT_ONCE = 128, 8
# The fewest keys of a split while multiprocessors are idle, and once more splits only even out the last wave.
_SHORT_SPLIT, _LONG_SPLIT, _WAVES = 128, 1024, 4


class _Partial(NamedTuple):
    """The results of each split. A log-sum-exp would round the sum away beside a huge maximum."""

    Rows: Buffer
    Maxima: Buffer
    Sums: Buffer


def forward(
    a: Attention, gpu: Gpu, Out: Buffer, LogSumExp: Buffer, is_decode: bool = False, packs_heads: bool = False
) -> None:
    """Launch the kernels. No axis may be empty. A query that sees no key gets zeros, and a log-sum-exp of -inf."""
    tiling, (size, value_size), dtype = forward_tiling(a, gpu, is_decode), widths(a), a.Q.dtype
    (tile_m, tile_n, threads, stages, _), by_rows = tiling, T.GemmWarpPolicy.FullRow
    # With wgmma, a softmax runs while the tensor cores multiply the weights of the iteration before by their values.
    overlaps = "wgmma" in gpu.features and not is_decode
    batches, heads, queries, _ = a.Q.shape

    def head_and_query(head: Expr, first: Expr, pack: Any, i: Expr) -> tuple[Expr, Expr]:
        """Of a row of a tile. An unsigned division needs no corrections for signs."""
        if not packs_heads:
            return head, first + i
        return head + T.int32(T.uint32(first + i) % T.uint32(pack)), T.int32(T.uint32(first + i) // T.uint32(pack))

    @T.macro
    def online_softmax(scores: Buffer, scores_max: Buffer, scores_scale: Buffer, scores_sum: Buffer) -> None:
        """Turn logits into weights about the new maximum of their row, and say how the earlier sums must be scaled."""
        factor, shift = a.unit * LOG2E, T.alloc_fragment(tile_m, "float32")
        T.copy(scores_max, scores_scale)
        T.reduce_max(scores, scores_max, dim=1, clear=False)
        for i in T.Parallel(tile_m):
            scores_scale[i] = T.exp2_approx((scores_scale[i] - scores_max[i]) * factor)
            scores_sum[i] *= scores_scale[i]
            shift[i] = scores_max[i] * factor if T.abs(scores_max[i] * factor) < _LARGEST_FUSED else 0
        # The shift is rounded, and a logit's product is not. Where the gap could overflow a weight, subtract first.
        for i, j in T.Parallel(tile_m, tile_n):
            if shift[i] == 0:
                scores[i, j] -= scores_max[i]
        for i, j in T.Parallel(tile_m, tile_n):
            scores[i, j] = T.exp2_approx(T.fma(scores[i, j], factor, -shift[i]))
        T.reduce_sum(scores, scores_sum, dim=1, clear=False)

    @T.macro
    def attend(pack: Any, tiles: Expr, splits: Any, partial: Any) -> None:
        """A row of a tile is a query of one of `pack` neighbouring heads."""
        with T.Kernel(batches * (heads // pack) * tiles * splits, threads=threads, attrs=KERNEL_ATTRS) as block:
            batch, which, split, slot = place(block, batches, heads // pack, splits, tiles)
            # The later queries of a causal head take longest, so they start first.
            sequence, first = locate(a, batch, tiles - 1 - slot, tile_m, a.QueryStarts)
            head = which * pack
            key_head = head // a.group
            row = functools.partial(head_and_query, head, first, pack)
            seen = visits(a, sequence, head, row(0)[1], row(tile_m - 1)[1], tile_n)
            share = T.ceildiv(seen.length, splits)
            count = T.max(T.min(seen.length - split * share, share), 0)

            q, k = T.alloc_shared((tile_m, size), dtype), T.alloc_shared((tile_n, size), dtype)
            v = k if a.V is a.K else T.alloc_shared((tile_n, value_size), dtype)
            scores, acc = [T.alloc_fragment((tile_m, width), "float32") for width in (tile_n, value_size)]
            weights = T.alloc_fragment((tile_m, tile_n), dtype, tiling.weights_scope)
            scores_max, scores_scale, scores_sum = [T.alloc_fragment(tile_m, "float32") for _ in range(3)]

            def add_values(start: Expr, may_be_last: bool) -> None:
                if v is not k:
                    load_keys(a, sequence, a.V, key_head, start, v)
                if may_be_last:
                    trim(a, sequence.keys - start, v)
                T.gemm(weights, v[:, :value_size], acc, policy=by_rows)

            def start_before(t: Expr) -> Expr:
                """Before the first iteration, a place outside the tensor, whose values are zero like their weights."""
                return seen.start(T.max(t - 1, 0)) if t > 0 else -tile_n - sequence.key_start

            for i, d in T.Parallel(tile_m, size):
                q[i, d] = a.Q[sequence.batch, row(i)[0], sequence.query_start + row(i)[1], d]
            T.clear(weights)
            T.clear(acc)
            T.clear(scores_sum)
            T.fill(scores_max, _LOWEST)
            for t in T.Pipelined(count, num_stages=stages):
                start = seen.start(split * share + t)
                at = lambda i, j: (sequence.number, *row(i), start + j)
                load_keys(a, sequence, a.K, key_head, start, k)
                T.gemm(q, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                if overlaps:
                    add_values(start_before(t), may_be_last=False)
                to_logits(a, sequence, scores, at, seen.is_partial(split * share + t))
                online_softmax(scores, scores_max, scores_scale, scores_sum)
                for i, d in T.Parallel(tile_m, value_size):
                    acc[i, d] *= scores_scale[i]
                for i, j in T.Parallel(tile_m, tile_n):
                    query = row(i)[1] if packs_heads else (first, i)
                    weights[i, j] = dropped(a, scores[i, j], *at(i, j)[:2], query, (start, j))
                if not overlaps:
                    add_values(start, may_be_last=True)
            if overlaps:
                add_values(start_before(count), may_be_last=True)

            for i in T.Parallel(tile_m):
                top = T.max(scores_max[i] * a.unit, _LOWEST)
                sink = a.sink(row(i)[0]) if a.sink and split == 0 else -math.inf
                scores_max[i] = T.max(top, sink)
                share_of_keys = T.exp(top - scores_max[i]) if a.sink else 1
                scores_sum[i] = scores_sum[i] * share_of_keys + (T.exp(sink - scores_max[i]) if a.sink else 0)
                scores_scale[i] = share_of_keys * dropout_scale(a) * _reciprocal_or_zero(scores_sum[i])

            def store(Rows: Buffer, *outer: Expr) -> None:
                where = lambda i: (*outer, sequence.batch, row(i)[0], sequence.query_start + row(i)[1])
                for i in T.Parallel(tile_m):
                    if outer:
                        partial.Maxima[where(i)], partial.Sums[where(i)] = scores_max[i], scores_sum[i]
                    elif not a.is_packed or row(i)[1] < sequence.queries:
                        LogSumExp[where(i)] = scores_max[i] + T.log(scores_sum[i])
                for i, d in T.Parallel(tile_m, value_size):
                    if not a.is_packed or row(i)[1] < sequence.queries:
                        Rows[*where(i), d] = acc[i, d] * scores_scale[i]

            if not is_decode or splits == 1:
                store(Out)
            else:
                store(partial.Rows, split)
            # Here the checks cost the loop nothing.
            if a.KeyLengths is not None:
                check_cache(a, sequence, seen.start(split * share), seen.start(split * share + count), threads)
            if a.is_packed and block == 0:
                check_starts(a, threads)

    @T.macro
    def merge(partial: _Partial, splits: Any) -> None:
        with T.Kernel(batches * heads * queries, attrs=KERNEL_ATTRS) as block:
            row = place(block, batches, heads, queries)
            maxima, weights = T.alloc_fragment(_MAX_SPLITS, "float32"), T.alloc_shared(_MAX_SPLITS, "float32")
            top, total = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32")
            acc = T.alloc_fragment((_MERGED_AT_ONCE, value_size), "float32")
            out = T.alloc_fragment(value_size, "float32")
            for s in T.Parallel(_MAX_SPLITS):
                maxima[s] = partial.Maxima[s, *row] if s < splits else _LOWEST
            T.reduce_max(maxima, top, dim=0)
            for s in T.Parallel(_MAX_SPLITS):
                weights[s] = T.exp(maxima[s] - top[0]) * partial.Sums[s, *row]
            T.reduce_sum(weights, total, dim=0)
            T.clear(acc)
            for done in range(0, T.min(splits, _MAX_SPLITS), _MERGED_AT_ONCE):
                for s, d in T.Parallel(_MERGED_AT_ONCE, value_size):
                    acc[s, d] += weights[done + s] * partial.Rows[done + s, *row, d]
            T.reduce_sum(acc, out, dim=0)
            for d in T.Parallel(value_size):
                Out[*row, d] = out[d] * _reciprocal_or_zero(total[0])
            for _ in T.Parallel(1):
                LogSumExp[*row] = top[0] + T.log(total[0])

    @T.macro
    def decode() -> None:
        pack = a.group if packs_heads else 1
        tiles = a.slots(queries * pack, tile_m)
        blocks, resident = T.max(batches * (heads // pack) * tiles, 1), tiling.blocks * T.multiprocessor_count()
        to_fill = T.min(resident // blocks, T.ceildiv(a.capacity, _SHORT_SPLIT))
        to_balance = T.min(T.ceildiv(_WAVES * resident, blocks), a.capacity // _LONG_SPLIT)
        splits = T.min(T.max(T.max(to_fill, to_balance), 1), _MAX_SPLITS)
        shape = (splits if splits > 1 else 0, batches, heads, queries)
        partial = _Partial(*[T.decl_buffer(each, "float32") for each in ((*shape, a.value_size), shape, shape)])
        attend(pack, tiles, splits, partial)
        if splits > 1:
            merge(partial, splits)

    if is_decode:
        decode()
    else:
        attend(1, a.slots(queries, tile_m), 1, None)


def _reciprocal_or_zero(total: Expr) -> Expr:
    return T.Select(total != 0, T.reciprocal_approx(total), T.float32(0))
