"""Flash attention in tiles: a block takes some queries past their keys with an online softmax, and keeps no scores.

To decode, the heads that share a key head become the rows of one tile, and the keys are split among blocks whose
results a second kernel merges.
"""
# mypy: disable-error-code="arg-type, call-overload, no-any-return, no-untyped-call"
# ruff: noqa: E731, B023 (a lambda in script builds an expression at once)

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.ir import Buffer, Expr
from tir.ir.function import MIN_BLOCKS
from tir.ir.target import Gpu
from tir.ir.tiles import FRAGMENT
from tir.kernels.attention_blocks import Visits, visits
from tir.kernels.attention_checks import check_cache, check_starts
from tir.kernels.attention_dropout import dropout_scale, dropped
from tir.kernels.attention_grids import KERNEL_ATTRS, divider, launch_tiles, place
from tir.kernels.attention_logits import MaskTiles, to_logits
from tir.kernels.attention_problem import LOG2E, Attention, load_keys, locate, trim
from tir.kernels.attention_tilings import forward_tiling, widths
from tir.script import T

_LOWEST = T.min_value("float32")  # The maximum of a row with no key yet. From -inf, a difference would be NaN.
_LARGEST_FUSED = 2.0**15
_MAX_SPLITS, _MERGED_ELEMENTS = 128, 4096
# Splits beyond those that fill the GPU only even out the work. They need so many keys, or fewer if a wave has gaps.
_LONG_SPLIT, _SPLIT_FOR_GAPS, _WAVES = 4096, 1024, 4


class _Partial(NamedTuple):
    """The results of each split. A log-sum-exp would round the sum away beside a huge maximum."""

    Rows: Buffer
    Maxima: Buffer
    Sums: Buffer


class _Grid(NamedTuple):
    tiles: Expr  # Of a head, or of `pack` neighbouring heads whose queries alternate in the rows.
    pack: Any = 1
    query_of: Callable[[Expr], Expr] = lambda row: row
    splits: Any = 1
    partial: Any = None


def forward(
    a: Attention, gpu: Gpu, Out: Buffer, LogSumExp: Buffer, is_decode: bool = False, packs_heads: bool = False
) -> None:
    """Launch the kernels. No axis may be empty. A query that sees no key gets zeros, and a log-sum-exp of -inf."""
    tiling, (size, value_size), dtype = forward_tiling(a, gpu, is_decode), widths(a), a.Q.dtype
    (tile_m, tile_n, threads, stages), by_rows = tiling[:4], T.GemmWarpPolicy.FullRow
    # With wgmma, a softmax runs while the tensor cores multiply the weights of the iteration before by their values.
    overlaps = "wgmma" in gpu.features and not is_decode
    batches, heads, queries, _ = a.Q.shape
    # A row keeps so many partial sums, to which no thread needs another's weights. They are added after the loop.
    sum_columns = 8 if tiling.weights_scope == FRAGMENT else tile_n

    @T.macro
    def online_softmax(scores: Buffer, unit: Any, scores_max: Buffer, scores_scale: Buffer, sums: Buffer) -> None:
        """Turn `scores * unit` into weights about the new maximum of their row, and say how the sums must shrink."""
        tile_max, top, shift = [T.alloc_fragment(tile_m, "float32") for _ in range(3)]
        is_huge = lambda i: T.abs(scores_max[i]) > _LARGEST_FUSED
        T.reduce_max(scores, tile_max, dim=1)
        for i in T.Parallel(tile_m):
            top[i] = tile_max[i] * unit
            scores_scale[i] = T.exp2_approx((scores_max[i] - T.fmax(scores_max[i], top[i])) * LOG2E)
            scores_max[i] = T.fmax(scores_max[i], top[i])
            shift[i] = (scores_max[i] - (top[i] if is_huge(i) else 0)) * LOG2E
        # The shift is rounded, and a logit's product is not. Where the gap could overflow a weight, subtract first.
        for i, j in T.Parallel(tile_m, tile_n):
            if is_huge(i):
                scores[i, j] -= T.fmax(tile_max[i], _LOWEST)
        for i, j in T.Parallel(tile_m, tile_n):
            scores[i, j] = T.exp2_approx(T.fma(scores[i, j], T.float32(unit * LOG2E), -shift[i]))
        for i, j in T.Parallel(tile_m, sum_columns):
            sums[i, j] *= scores_scale[i]
            for part in T.unroll(tile_n // sum_columns):
                sums[i, j] += scores[i, part * sum_columns + j]

    @T.macro
    def attend(grid: _Grid, batch: Expr, which: Expr, slot: Expr, split: Any = 0) -> None:
        tiles, pack, query_of, splits, partial = T.meta_var(grid)
        # The later queries of a causal head take longest, so they come first.
        sequence, first = locate(a, batch, T.max(tiles - 1 - slot, 0), tile_m, a.QueryStarts)
        head = which * pack
        key_head = head // a.group
        whole = visits(a, sequence, head, query_of(first), query_of(first + tile_m - 1), tile_n)
        share = T.ceildiv(whole.length, splits)
        count = T.max(T.min(whole.length - split * share, share), 0)
        seen = Visits(count, lambda t: whole.start(split * share + t), lambda t: whole.is_partial(split * share + t))

        q, k = T.alloc_shared((tile_m, size), dtype), T.alloc_shared((tile_n, size), dtype)
        v = k if a.V is a.K else T.alloc_shared((tile_n, value_size), dtype)
        masks = MaskTiles.of(a.dense_masks * tiling.loads_masks, tile_m, tile_n)
        scores, sums, acc = [T.alloc_fragment((tile_m, n), "float32") for n in (tile_n, sum_columns, value_size)]
        weights = T.alloc_fragment((tile_m, tile_n), dtype, tiling.weights_scope)
        scores_max, scores_scale, scores_sum = [T.alloc_fragment(tile_m, "float32") for _ in range(3)]
        left = T.alloc_fragment((tile_m, size), dtype) if tiling.holds_queries else q
        packed_row = lambda i: (head + first + i - query_of(first + i) * pack, query_of(first + i))
        row = lambda i: (head, first + i)
        if packs_heads:  # Few rows are real. With their places in fragments, the others skip the stores.
            own_head, own_query = [T.alloc_fragment(tile_m, "int32") for _ in range(2)]
            for i in T.Parallel(tile_m):
                own_head[i], own_query[i] = packed_row(i)
            row = lambda i: (own_head[i], own_query[i])

        def load_queries() -> None:
            if packs_heads:
                for i, d in T.Parallel(tile_m, size):
                    q[i, d] = a.Q[sequence.batch, *packed_row(i), d]
            else:
                T.copy(a.Q[sequence.batch, head, sequence.query_start + first, 0], q)
            if left is not q:
                T.copy(q, left)

        def multiply_keys(start: Expr) -> None:
            load_keys(a, sequence, a.K, key_head, start, k)
            T.gemm(left, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)

        def weigh(t: Any, start: Expr, has_sums: bool = True) -> None:
            at = lambda i, j: (sequence.number, *row(i), start + j)
            unit = to_logits(a, sequence, scores, masks, at, seen.is_partial(t))
            online_softmax(scores, unit, scores_max, scores_scale, sums)
            if has_sums:
                for i, d in T.Parallel(tile_m, value_size):
                    acc[i, d] *= scores_scale[i]
            for i, j in T.Parallel(tile_m, tile_n):
                query = row(i)[1] if packs_heads else (first, i)
                weights[i, j] = dropped(a, scores[i, j], *at(i, j)[:2], query, (start, j))

        def add_values(start: Expr, may_be_last: bool) -> None:
            if v is not k:
                load_keys(a, sequence, a.V, key_head, start, v)
            if may_be_last:
                trim(a, sequence.keys - start, v)
            T.gemm(weights, v[:, :value_size], acc, policy=by_rows)

        T.clear(acc)
        T.clear(sums)
        T.fill(scores_max, _LOWEST)
        if not overlaps:
            load_queries()
            for t in T.Pipelined(count, num_stages=stages):
                start = seen.start(t)
                multiply_keys(start)
                weigh(t, start)
                add_values(start, may_be_last=True)
        elif count > 0:
            load_queries()
            first_start = seen.start(0)
            multiply_keys(first_start)
            weigh(0, first_start, has_sums=False)
            for t in T.Pipelined(1, count, num_stages=stages):
                start = seen.start(t)
                multiply_keys(start)
                add_values(seen.start(t - 1), may_be_last=False)
                weigh(t, start)
            add_values(seen.start(count - 1), may_be_last=True)

        T.reduce_sum(sums, scores_sum, dim=1)
        for i in T.Parallel(tile_m):
            top = scores_max[i]
            sink = a.sink(row(i)[0]) if a.sink and split == 0 else -math.inf
            scores_max[i] = T.max(top, sink)
            share_of_keys = T.exp(top - scores_max[i]) if a.sink else 1
            scores_sum[i] = scores_sum[i] * share_of_keys + (T.exp(sink - scores_max[i]) if a.sink else 0)
            scores_scale[i] = share_of_keys * dropout_scale(a) * _reciprocal_or_zero(scores_sum[i])

        def store(Rows: Buffer, *outer: Expr) -> None:
            where = lambda i: (*outer, sequence.batch, row(i)[0], sequence.query_start + row(i)[1])
            for i, d in T.Parallel(tile_m, value_size):
                if not (a.is_packed or packs_heads) or row(i)[1] < sequence.queries:
                    Rows[*where(i), d] = acc[i, d] * scores_scale[i]
            for i in T.Parallel(tile_m):
                if outer:
                    partial.Maxima[where(i)], partial.Sums[where(i)] = scores_max[i], scores_sum[i]
                elif not a.is_packed or row(i)[1] < sequence.queries:
                    LogSumExp[where(i)] = scores_max[i] + T.log(scores_sum[i])

        if not is_decode or splits == 1:
            store(Out)
        else:
            store(partial.Rows, split)
        # Here the checks cost the loop nothing.
        if a.KeyLengths is not None:
            check_cache(a, sequence, seen, tile_n, threads)
        if a.is_packed and which + slot == 0:
            check_starts(a, threads)

    @T.macro
    def merge(partial: _Partial, splits: Any) -> None:
        """Each row of the tiles merges some splits online, so that no load waits for another."""
        width = min(1 << (_MERGED_ELEMENTS // value_size).bit_length() - 1, 32)
        # With flat rows and a clamped split, the loads are seen to need no guards.
        rows = batches * heads * queries
        Rows, Maxima, Sums = [T.decl_buffer((splits, rows, *X.shape[4:]), X.dtype, X.data) for X in partial]
        # Without a stated occupancy, ptxas saves registers by making each load wait for the one before.
        with T.Kernel(rows, attrs=KERNEL_ATTRS | {MIN_BLOCKS: 4}) as block:
            maxima, sums, shrink, weights = [T.alloc_fragment(width, "float32") for _ in range(4)]
            top, total = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32")
            acc, out = T.alloc_fragment((width, value_size), "float32"), T.alloc_fragment(value_size, "float32")
            T.fill(maxima, _LOWEST)
            T.clear(sums)
            T.clear(acc)
            for done in range(0, splits, width):
                at = lambda s: (T.min(done + s, splits - 1), block)
                for s in T.Parallel(width):
                    greater = T.max(maxima[s], Maxima[at(s)])
                    shrink[s] = T.exp2_approx((maxima[s] - greater) * LOG2E)
                    weight = T.exp2_approx((Maxima[at(s)] - greater) * LOG2E) * Sums[at(s)]
                    weights[s] = weight if done + s < splits else 0
                    maxima[s], sums[s] = greater, sums[s] * shrink[s] + weights[s]
                for s, d in T.Parallel(width, value_size):
                    term = weights[s] * Rows[*at(s), d]
                    acc[s, d] = acc[s, d] * shrink[s] + (term if weights[s] != 0 else 0)
            T.reduce_max(maxima, top, dim=0)
            for s in T.Parallel(width):
                shrink[s] = T.exp2_approx((maxima[s] - top[0]) * LOG2E)
                sums[s] *= shrink[s]
            for s, d in T.Parallel(width, value_size):
                acc[s, d] *= shrink[s]
            T.reduce_sum(sums, total, dim=0)
            T.reduce_sum(acc, out, dim=0)
            row = place(block, batches, heads, queries)
            for d in T.Parallel(value_size):
                Out[*row, d] = out[d] * _reciprocal_or_zero(total[0])
            for _ in T.Parallel(1):
                LogSumExp[*row] = top[0] + T.log(total[0])

    @T.macro
    def decode() -> None:
        pack = a.group if packs_heads else 1
        tiles = a.slots(queries * pack, tile_m)
        blocks, resident = T.max(batches * (heads // pack) * tiles, 1), tiling.blocks * T.multiprocessor_count()
        to_fill = T.max(resident // blocks, 1)
        has_gaps = -(blocks * to_fill) % resident > blocks * to_fill // 4
        shortest = _SPLIT_FOR_GAPS if has_gaps else _LONG_SPLIT
        to_balance = T.min(T.ceildiv(_WAVES * resident, blocks), a.capacity // shortest)
        key_tiles = T.max(T.ceildiv(a.capacity, tile_n), 1)
        share = T.ceildiv(key_tiles, T.min(T.max(to_fill, to_balance), _MAX_SPLITS))
        splits = T.max(T.ceildiv(key_tiles, T.max(share, 1)), 1)
        shape = (splits if splits > 1 else 0, batches, heads, queries)
        partial = _Partial(*[T.decl_buffer(each, "float32") for each in ((*shape, a.value_size), shape, shape)])
        grid = _Grid(tiles, pack, divider(pack) if packs_heads else lambda row: row, splits, partial)
        launch_tiles([batches, heads // pack, tiles, splits], threads, 0, functools.partial(attend, grid))
        if splits > 1:
            merge(partial, splits)

    if is_decode:
        decode()
    else:
        grid = _Grid(a.slots(queries, tile_m))
        launch_tiles([batches, heads, grid.tiles], threads, tiling.kept_stages, functools.partial(attend, grid))


def _reciprocal_or_zero(total: Expr) -> Expr:
    return T.Select(total != 0, T.reciprocal_approx(total), T.float32(0))
