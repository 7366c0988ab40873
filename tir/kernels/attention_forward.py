"""Flash attention in tiles: a block keeps a tile of queries, and loops over their keys with an online softmax.

To decode, the heads that share a key head become the rows of one tile, and the keys are split among blocks, as in
split-K. A second kernel merges their results.
"""
# ruff: noqa: E731, B023 (a lambda in script builds an expression at once)

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tir.ir import Buffer, Expr, ops
from tir.ir.function import MIN_BLOCKS
from tir.ir.target import Gpu
from tir.ir.tiles import FRAGMENT
from tir.kernels.attention_blocks import Visits, visits
from tir.kernels.attention_checks import check_cache, check_starts
from tir.kernels.attention_dropout import dropout_scale, dropped
from tir.kernels.attention_grids import KERNEL_ATTRS, block_indices, fast_divider, launch_tiles
from tir.kernels.attention_logits import MaskTiles, to_logits
from tir.kernels.attention_problem import LOG2E, Attention, clear_tail, load_keys, locate
from tir.kernels.attention_tilings import forward_tiling, padded_sizes
from tir.script import T

_OfRow: TypeAlias = Callable[[Expr], Any]

_LOWEST = T.min_value("float32")  # The maximum of a row with no key yet. From -inf, a difference would be NaN.
_MAX_FUSED_LOGIT = 2.0**15
_MAX_SPLITS, _MERGED_ELEMENTS = 128, 4096
# Splits beyond those that fill the GPU only balance the load. They need so many keys, or fewer if a wave has gaps.
_LONG_SPLIT, _SPLIT_FOR_GAPS, _WAVES = 4096, 1024, 4


class _SplitResults(NamedTuple):
    """The results of each split. A log-sum-exp would round the sum away beside a huge maximum."""

    Results: Buffer
    Maxima: Buffer
    Sums: Buffer


class _ForwardGrid(NamedTuple):
    tiles: Expr  # Of a head, or of `pack` neighbouring heads whose queries alternate in the rows.
    pack: Any = 1
    query_of: Callable[[Expr], Expr] = lambda row: row
    splits: Any = 1
    partial: Any = None


def forward(
    a: Attention, gpu: Gpu, Out: Buffer, LogSumExp: Buffer, is_decode: bool = False, packs_heads: bool = False
) -> None:
    """Launch the kernels. No axis may be empty. A query that sees no key gets zeros, and a log-sum-exp of -inf."""
    tiling, (size, value_size), dtype = forward_tiling(a, gpu, is_decode), padded_sizes(a), a.Q.dtype
    (block_m, block_n, threads, stages), by_rows = tiling[:4], T.GemmWarpPolicy.FullRow
    # With wgmma, a softmax runs while the tensor cores multiply the weights of the iteration before by their values.
    overlaps = "wgmma" in gpu.features and not is_decode
    batches, heads, queries, _ = a.Q.shape
    # A row keeps so many partial sums, to which no thread needs another's weights. They are added after the loop.
    sum_columns = 8 if tiling.weights_scope == FRAGMENT else block_n

    @T.macro
    def online_softmax(scores: Buffer, scale: Any, row_max: Buffer, rescale: Buffer, sums: Buffer) -> None:
        """Turn `scores * scale` into weights about each row's new maximum. `rescale` is for the accumulator."""
        tile_max, logit_max, shift = [T.alloc_fragment(block_m, "float32") for _ in range(3)]
        is_huge: _OfRow = lambda i: T.abs(row_max[i]) > _MAX_FUSED_LOGIT
        T.reduce_max(scores, tile_max, dim=1)
        for i in T.Parallel(block_m):
            logit_max[i] = tile_max[i] * scale
            rescale[i] = T.exp2_approx((row_max[i] - T.fmax(row_max[i], logit_max[i])) * LOG2E)
            row_max[i] = T.fmax(row_max[i], logit_max[i])
            shift[i] = (row_max[i] - (logit_max[i] if is_huge(i) else 0)) * LOG2E
        # The shift is rounded, and a logit's product is not. Where the gap could overflow a weight, subtract first.
        for i, j in T.Parallel(block_m, block_n):
            if is_huge(i):
                scores[i, j] -= T.fmax(tile_max[i], _LOWEST)
        for i, j in T.Parallel(block_m, block_n):
            scores[i, j] = T.exp2_approx(T.fma(scores[i, j], T.float32(scale * LOG2E), -shift[i]))
        for i, j in T.Parallel(block_m, sum_columns):
            sums[i, j] *= rescale[i]
            for part in T.unroll(block_n // sum_columns):
                sums[i, j] += scores[i, part * sum_columns + j]

    @T.macro
    def attend(grid: _ForwardGrid, batch: Expr, head_pack: Expr, slot: Expr, split: Any = 0) -> None:
        tiles, pack, query_of, splits, partial = T.meta_var(grid)
        # The later queries of a causal head take longest, so they come first.
        sequence, first = locate(a, batch, T.max(tiles - 1 - slot, 0), block_m, a.QueryStarts)
        head = head_pack * pack
        key_head = head // a.group
        whole = visits(a, sequence, head, query_of(first), query_of(first + block_m - 1), block_n)
        chunk = T.ceildiv(whole.length, splits)
        count = T.max(T.min(whole.length - split * chunk, chunk), 0)
        visited = Visits(count, lambda t: whole.start(split * chunk + t), lambda t: whole.is_partial(split * chunk + t))

        q, k = T.alloc_shared((block_m, size), dtype), T.alloc_shared((block_n, size), dtype)
        v = k if a.V is a.K else T.alloc_shared((block_n, value_size), dtype)
        masks = MaskTiles.of(a.dense_masks * tiling.loads_masks, block_m, block_n)
        scores, sums, acc = [T.alloc_fragment((block_m, n), "float32") for n in (block_n, sum_columns, value_size)]
        weights = T.alloc_fragment((block_m, block_n), dtype, tiling.weights_scope)
        row_max, rescale, row_sum = [T.alloc_fragment(block_m, "float32") for _ in range(3)]
        q_operand = T.alloc_fragment((block_m, size), dtype) if tiling.holds_queries else q
        packed_row: _OfRow = lambda i: (head + first + i - query_of(first + i) * pack, query_of(first + i))
        row: _OfRow = lambda i: (head, first + i)
        if packs_heads:  # Few rows are real. With their indices in fragments, the others skip the stores.
            own_head, own_query = [T.alloc_fragment(block_m, "int32") for _ in range(2)]
            for i in T.Parallel(block_m):
                own_head[i], own_query[i] = packed_row(i)
            row = lambda i: (own_head[i], own_query[i])

        def load_queries() -> None:
            if packs_heads:
                for i, d in T.Parallel(block_m, size):
                    q[i, d] = a.Q[sequence.batch, *packed_row(i), d]
            else:
                T.copy(a.Q[sequence.batch, head, sequence.query_start + first, 0], q)
            if q_operand is not q:
                T.copy(q, q_operand)

        def gemm_keys(start: Expr) -> None:
            load_keys(a, sequence, a.K, key_head, start, k)
            T.gemm(q_operand, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)

        def softmax(t: Any, start: Expr, rescales: bool = True) -> None:
            at: Callable[..., Any] = lambda i, j: (sequence.number, *row(i), start + j)
            logit_scale = to_logits(a, sequence, scores, masks, at, visited.is_partial(t))
            online_softmax(scores, logit_scale, row_max, rescale, sums)
            if rescales:
                for i, d in T.Parallel(block_m, value_size):
                    acc[i, d] *= rescale[i]
            for i, j in T.Parallel(block_m, block_n):
                query = row(i)[1] if packs_heads else (first, i)
                weights[i, j] = dropped(a, scores[i, j], sequence.number, row(i)[0], query, (start, j))

        def gemm_values(start: Expr, may_be_last: bool) -> None:
            if v is not k:
                load_keys(a, sequence, a.V, key_head, start, v)
            if may_be_last:
                clear_tail(a, sequence.keys - start, v)
            T.gemm(weights, v[:, :value_size], acc, policy=by_rows)

        T.clear(acc)
        T.clear(sums)
        T.fill(row_max, _LOWEST)
        if not overlaps:
            load_queries()
            for t in T.Pipelined(count, num_stages=stages):
                start = visited.start(t)
                gemm_keys(start)
                softmax(t, start)
                gemm_values(start, may_be_last=True)
        elif count > 0:
            load_queries()
            first_start = visited.start(0)
            gemm_keys(first_start)
            softmax(0, first_start, rescales=False)
            for t in T.Pipelined(1, count, num_stages=stages):
                start = visited.start(t)
                gemm_keys(start)
                gemm_values(visited.start(t - 1), may_be_last=False)
                softmax(t, start)
            gemm_values(visited.start(count - 1), may_be_last=True)

        T.reduce_sum(sums, row_sum, dim=1)
        for i in T.Parallel(block_m):
            keys_max = row_max[i]
            sink = a.sink(row(i)[0]) if a.sink and split == 0 else -math.inf
            row_max[i] = T.max(keys_max, sink)
            keys_share = T.exp(keys_max - row_max[i]) if a.sink else 1
            row_sum[i] = row_sum[i] * keys_share + (T.exp(sink - row_max[i]) if a.sink else 0)
            rescale[i] = keys_share * dropout_scale(a) * _reciprocal_or_zero(row_sum[i])

        def store(Results: Buffer, *outer: Expr) -> None:
            where: _OfRow = lambda i: (*outer, sequence.batch, row(i)[0], sequence.query_start + row(i)[1])
            for i, d in T.Parallel(block_m, value_size):
                if not (a.is_packed or packs_heads) or row(i)[1] < sequence.queries:
                    Results[*where(i), d] = acc[i, d] * rescale[i]
            for i in T.Parallel(block_m):
                if outer:
                    partial.Maxima[where(i)], partial.Sums[where(i)] = row_max[i], row_sum[i]
                elif not a.is_packed or row(i)[1] < sequence.queries:
                    LogSumExp[where(i)] = row_max[i] + T.log(row_sum[i])

        if not is_decode or splits == 1:
            store(Out)
        else:
            store(partial.Results, split)
        # Here the checks cost the loop nothing.
        if a.KeyLengths is not None:
            check_cache(a, sequence, visited, block_n, threads)
        if a.is_packed and head_pack + slot == 0:
            check_starts(a, threads)

    @T.macro
    def merge(partial: _SplitResults, splits: Any) -> None:
        """Each row of the tiles merges some splits online, so that no load waits for another."""
        width = min(1 << (_MERGED_ELEMENTS // value_size).bit_length() - 1, 32)
        # With flat rows and a clamped split, the loads are seen to need no guards.
        rows = batches * heads * queries
        Results, Maxima, Sums = [T.decl_buffer((splits, rows, *X.shape[4:]), X.dtype, X.data) for X in partial]
        # Without a stated occupancy, ptxas saves registers by making each load wait for the one before.
        with T.Kernel(rows, attrs=KERNEL_ATTRS | {MIN_BLOCKS: 4}) as block:
            maxima, sums, rescale, weights = [T.alloc_fragment(width, "float32") for _ in range(4)]
            row_max, row_sum = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32")
            acc, out = T.alloc_fragment((width, value_size), "float32"), T.alloc_fragment(value_size, "float32")
            T.fill(maxima, _LOWEST)
            T.clear(sums)
            T.clear(acc)
            for first_split in T.serial(0, splits, step=width):
                at: _OfRow = lambda s: (T.min(first_split + s, splits - 1), block)
                for s in T.Parallel(width):
                    new_max = T.max(maxima[s], Maxima[at(s)])
                    rescale[s] = T.exp2_approx((maxima[s] - new_max) * LOG2E)
                    weight = T.exp2_approx((Maxima[at(s)] - new_max) * LOG2E) * Sums[at(s)]
                    weights[s] = weight if first_split + s < splits else 0
                    maxima[s], sums[s] = new_max, sums[s] * rescale[s] + weights[s]
                for s, d in T.Parallel(width, value_size):
                    term = weights[s] * Results[*at(s), d]
                    acc[s, d] = acc[s, d] * rescale[s] + (term if weights[s] != 0 else 0)
            T.reduce_max(maxima, row_max, dim=0)
            for s in T.Parallel(width):
                rescale[s] = T.exp2_approx((maxima[s] - row_max[0]) * LOG2E)
                sums[s] *= rescale[s]
            for s, d in T.Parallel(width, value_size):
                acc[s, d] *= rescale[s]
            T.reduce_sum(sums, row_sum, dim=0)
            T.reduce_sum(acc, out, dim=0)
            row = block_indices(block, batches, heads, queries)
            for d in T.Parallel(value_size):
                Out[*row, d] = out[d] * _reciprocal_or_zero(row_sum[0])
            for _ in T.Parallel(1):
                LogSumExp[*row] = row_max[0] + T.log(row_sum[0])

    @T.macro
    def decode() -> None:
        pack = a.group if packs_heads else 1
        tiles = a.slots(queries * pack, block_m)
        blocks, resident = T.max(batches * (heads // pack) * tiles, 1), tiling.occupancy * T.multiprocessor_count()
        to_fill = T.max(resident // blocks, 1)
        has_gaps = -(blocks * to_fill) % resident > blocks * to_fill // 4
        shortest = _SPLIT_FOR_GAPS if has_gaps else _LONG_SPLIT
        to_balance = T.min(T.ceildiv(_WAVES * resident, blocks), a.capacity // shortest)
        key_tiles = T.max(T.ceildiv(a.capacity, block_n), 1)
        chunk = T.ceildiv(key_tiles, T.min(T.max(to_fill, to_balance), _MAX_SPLITS))
        splits = T.max(T.ceildiv(key_tiles, T.max(chunk, 1)), 1)
        shape = (splits if splits > 1 else 0, batches, heads, queries)
        partial = _SplitResults(*[T.decl_buffer(each, "float32") for each in ((*shape, a.value_size), shape, shape)])
        grid = _ForwardGrid(tiles, pack, fast_divider(pack) if packs_heads else lambda row: row, splits, partial)
        launch_tiles([batches, heads // pack, tiles, splits], threads, 0, functools.partial(attend, grid))
        if splits > 1:
            merge(partial, splits)

    if is_decode:
        decode()
    else:
        grid = _ForwardGrid(a.slots(queries, block_m))
        launch_tiles([batches, heads, grid.tiles], threads, tiling.outer_stages, functools.partial(attend, grid))


def _reciprocal_or_zero(total: ops.Operand) -> Expr:
    return T.Select(total != 0, T.reciprocal_approx(total), T.float32(0))
