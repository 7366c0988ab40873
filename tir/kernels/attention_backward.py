"""The gradient of flash attention in tiles. It computes the weights again, from the log-sum-exp of each row.

A block keeps some keys and values with their gradients, and loops over the queries that see them. It adds to the
gradient of those queries atomically, or else another kernel computes that with two more GEMMs, in a fixed order.
"""
# ruff: noqa: B023 (a lambda in script builds an expression at once)

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.analysis.tile_kernels import SMALL_PRODUCER
from tir.ir import INT64, Buffer, Expr, indexing
from tir.ir.function import MIN_BLOCKS
from tir.ir.target import Gpu
from tir.ir.tiles import is_fragment
from tir.kernels.attention_blocks import visits
from tir.kernels.attention_dropout import dropout_scale, dropped, tile_dropout
from tir.kernels.attention_grids import KERNEL_ATTRS, block_indices, fill, launch_tiles
from tir.kernels.attention_logits import MaskTiles, approximated, to_logits
from tir.kernels.attention_problem import (
    LOG2E, Attention, Sequence, aligned, clear_tail, is_in_window, load_keys, locate,
)  # fmt: skip
from tir.kernels.attention_tilings import (
    Tiling, fused_gradient_tiling, key_gradient_tiling, padded_sizes, query_gradient_tiling,
)  # fmt: skip
from tir.script import T

# Scratch memory has this many rows for each slot of queries, so that every tile of it is whole and aligned.
_SLOT = 128
_CHUNK_ROWS, _TILES_PER_MULTIPROCESSOR, _WAVES_IF_PACKED = 32, 3, 4
_LSE, _DELTA, _LSE_ERROR = 0, 1, 2  # The statistics of a row. The last is what the log-sum-exp has lost by rounding.
_ABSORBING = 2.0**28  # A bias of this size leaves nothing of a score, nor of the logarithm of a sum.


class Gradients(NamedTuple):
    Out: Buffer  # This one is given.
    Q: Buffer
    K: Buffer
    V: Buffer
    Bias: Buffer | None = None  # Of the shape of the scores. There can be no score function then.
    Sinks: Any = None
    log_sum_exp: Callable[..., Expr] | None = None  # Given too, as a function of the batch, the head and the query.


class _Accumulators(NamedTuple):
    """What the kernel of the keys reads and accumulates into, besides the problem."""

    Statistics: Buffer
    Q: Any  # In float32, if that kernel adds to it.
    K: Buffer  # These have a head for each split of a key head.
    V: Buffer
    group: Expr
    splits: Expr


class _ScoreTile(NamedTuple):
    """Functions whose last parameters are a row and a column of it."""

    at: Callable[..., Any]  # The batch, the head, the query and the key.
    drop: Callable[..., Any]
    statistic: Callable[..., Any]
    is_partial: Any


def backward(
    a: Attention, gpu: Gpu, Out: Buffer, log_sum_exp: Callable[..., Expr], grad: Gradients, is_deterministic: bool
) -> None:
    """Launch the kernels. No axis may be empty."""
    (size, value_size), dtype, by_rows = padded_sizes(a), a.Q.dtype, T.GemmWarpPolicy.FullRow
    (batches, heads, queries, _), (_, key_heads, keys, _) = a.Q.shape, a.K.shape
    fused = None if is_deterministic or grad.Bias is not None else fused_gradient_tiling(a, gpu)
    by_keys = fused or key_gradient_tiling(a, gpu)
    block_n, block_m, threads, stages = by_keys[:4]  # Its score matrix is transposed.

    kinds = 3 if a.bias else 2  # Of statistics.
    lse_scale = 1.0 if a.score or a.bias else LOG2E  # A bias may overflow if it is multiplied before the subtraction.

    def scratch_row(sequence: Sequence) -> Expr | int:
        return a.first_slot(sequence, sequence.query_start, _SLOT) * _SLOT

    @T.macro
    def store(X: Buffer, batch: Expr, head: Expr, start: Expr, count: Expr, tile: Buffer, factor: Any) -> None:
        for i, d in T.Parallel(*tile.shape):
            if not a.is_packed or i < count:
                X[batch, T.max(head, 0), T.max(start, 0) + i, d] = tile[i, d] * factor

    @T.macro
    def lse_error(bias: Callable[..., Expr], sequence: Sequence, head: Expr, query: Expr) -> Expr:
        """If all of a row has the lowest bias, its log-sum-exp is just that. Its keys then have equal weights."""
        total, lse = T.float32(0), log_sum_exp(sequence.batch, head, sequence.query_start + query)
        if query < sequence.queries and _ABSORBING < T.abs(lse) < math.inf:
            for key in T.serial(sequence.keys):
                at = sequence.number, head, query, key
                is_seen = is_in_window(a, sequence, query, key) and (not a.mask or a.mask(*at))
                total += T.float32(is_seen and T.float32(bias(*at)) == lse)
        return T.log2(T.max(total, 1.0))

    @T.macro
    def preprocess(Statistics: Buffer, QuerySums: Any, slots: Expr) -> None:
        """A row's log-sum-exp, and delta, the mean gradient of its weights. An empty or absent row gets no weights."""
        with T.Kernel(batches * heads * slots, threads=256, attrs=KERNEL_ATTRS | {MIN_BLOCKS: 2}) as block:
            batch, head, slot = block_indices(block, batches, heads, slots)
            sequence, first = locate(a, batch, slot, _SLOT, a.QueryStarts)
            products = T.alloc_fragment((_CHUNK_ROWS, value_size), "float32")
            delta = T.alloc_fragment(_CHUNK_ROWS, "float32")
            for chunk in T.serial(0, _SLOT, step=_CHUNK_ROWS):
                row, own = sequence.query_start + first + chunk, slot * _SLOT + chunk
                for i, d in T.Parallel(_CHUNK_ROWS, value_size):
                    at = T.meta_var((batch, head, row + i, d))
                    products[i, d] = T.float32(Out[at]) * T.float32(grad.Out[at])
                T.reduce_sum(products, delta, dim=1)
                for i in T.Parallel(_CHUNK_ROWS):
                    lse = log_sum_exp(batch, head, row + i)
                    counts = first + chunk + i < sequence.queries and lse != -math.inf
                    direct = grad.log_sum_exp(batch, head, row + i) if grad.log_sum_exp else 0
                    Statistics[batch, head, _LSE, own + i] = lse * lse_scale if counts else math.inf
                    Statistics[batch, head, _DELTA, own + i] = delta[i] - direct if counts else 0
            if a.bias:
                for i in T.Parallel(_SLOT):
                    Statistics[batch, head, _LSE_ERROR, slot * _SLOT + i] = lse_error(a.bias, sequence, head, first + i)
            if fused:
                T.clear(QuerySums[batch, head, slot * _SLOT : slot * _SLOT + _SLOT, :])

    def minus_delta(grads: Buffer, tile: _ScoreTile, i: Expr, j: Expr) -> Any:
        return tile.drop(grads[i, j] * dropout_scale(a), i, j) - tile.statistic(_DELTA, i, j)

    @T.macro
    def to_weights(sequence: Sequence, scores: Buffer, grads: Buffer, masks: MaskTiles, tile: _ScoreTile) -> None:
        if a.score and a.score_derivative:  # The derivative needs the scores before they are replaced.
            for i, j in T.Parallel(*scores.shape):
                slope = approximated(a.score_derivative(scores[i, j] * a.scale, *tile.at(i, j)))
                grads[i, j] = minus_delta(grads, tile, i, j) * slope
        scale = to_logits(a, sequence, scores, masks, tile.at, tile.is_partial, checks_queries=bool(a.score or a.bias))
        for i, j in T.Parallel(*scores.shape):
            exponent = (scores[i, j] * (scale * lse_scale) - tile.statistic(_LSE, i, j)) * (LOG2E / lse_scale)
            scores[i, j] = T.exp2_approx(exponent - tile.statistic(_LSE_ERROR, i, j) if a.bias else exponent)

    @T.macro
    def to_score_gradients(weights: Buffer, grads: Buffer, tile: _ScoreTile) -> None:
        """From the gradients of the weights."""
        for i, j in T.Parallel(*grads.shape):
            if a.score:  # It may give NaN where the mask hides it.
                grads[i, j] = weights[i, j] * grads[i, j] if weights[i, j] != 0 else 0
            else:
                grads[i, j] = T.float32(weights[i, j]) * minus_delta(grads, tile, i, j)

    @T.macro
    def key_gradients(accum: _Accumulators, share: Expr, batch: Expr, key_head: Expr, split: Expr, slot: Expr) -> None:
        """The score matrix is transposed here, so that it is the left operand of the GEMMs that follow.

        A split has a `share` of the heads that use this key head.
        """
        sequence, first = locate(a, batch, slot, block_n, a.KeyStarts)
        k, v = [T.alloc_shared((block_n, width), dtype) for width in (size, value_size)]
        q, grad_out = [T.alloc_shared((block_m, width), dtype) for width in (size, value_size)]
        statistics = T.alloc_shared((kinds, block_m), "float32")
        masks = MaskTiles.of(a.dense_masks * by_keys.loads_masks, block_m, block_n, is_transposed=True)
        scores, grads = [T.alloc_fragment((block_n, block_m), "float32") for _ in range(2)]
        weights, grad_scores = [T.alloc_fragment(scores.shape, dtype, by_keys.weights_scope) for _ in range(2)]
        grad_k, grad_v = [T.alloc_fragment((block_n, width), "float32") for width in (size, value_size)]
        for X, kept in ((a.K, k), (a.V, v)):
            T.copy(X[batch, key_head, sequence.key_start + first, 0], kept)
        clear_tail(a, sequence.keys - first, k, v)
        T.clear(grad_k)
        T.clear(grad_v)
        for member in T.serial(split * share, T.min(split * share + share, accum.group)):
            head = key_head * accum.group + member
            visited = visits(a, sequence, head, first, first + block_n - 1, block_m, is_transposed=True)
            for t in T.Pipelined(visited.length, num_stages=stages):
                start = visited.start(t)
                T.copy(a.Q[batch, head, sequence.query_start + start, 0], q)
                T.copy(grad.Out[batch, head, sequence.query_start + start, 0], grad_out)
                T.copy(accum.Statistics[batch, head, 0, scratch_row(sequence) + start], statistics)
                clear_tail(a, sequence.queries - start, q, grad_out)
                T.gemm(k, q, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                T.gemm(v, grad_out, grads, transpose_B=True, policy=by_rows, clear_accum=True)
                drop = tile_dropout(a, (sequence.number, head, start, first), block_m, block_n)
                tile = _ScoreTile(
                    lambda j, i: (sequence.number, head, start + i, first + j),
                    lambda x, j, i: drop(x, i, j),
                    lambda n, j, i: statistics[n, i],
                    visited.is_partial(t),
                )
                to_weights(sequence, scores, grads, masks, tile)
                if not by_keys.reuses_weights:
                    to_score_gradients(scores, grads, tile)
                for j, i in T.Parallel(block_n, block_m):
                    weights[j, i] = drop(scores[j, i], i, j)
                T.gemm(weights, grad_out, grad_v, policy=by_rows)
                if by_keys.reuses_weights:
                    to_score_gradients(weights, grads, tile)
                T.copy(grads, grad_scores)
                grad_q = query_gradient_of(grad_scores, k) if fused else None
                T.gemm(grad_scores, q, grad_k, policy=by_rows)
                if fused:  # This runs beside the last GEMM.
                    add_to_queries(accum.Q, batch, head, scratch_row(sequence) + start, grad_q)
        own = batch, key_head * accum.splits + split, sequence.key_start + first, sequence.keys - first
        store(accum.K, *own, grad_k, a.scale)
        store(accum.V, *own, grad_v, dropout_scale(a))

    @T.macro
    def query_gradient_of(grad_scores: Buffer, k: Buffer) -> Buffer:
        """This GEMM sums over the keys, which are spread over all the warps."""
        shared = T.alloc_shared(grad_scores.shape, dtype) if is_fragment(grad_scores) else grad_scores
        if shared is not grad_scores:
            T.copy(grad_scores, shared)
        grad_q = T.alloc_fragment((block_m, size), "float32")
        T.gemm(shared, k, grad_q, transpose_A=True, clear_accum=True)
        return grad_q

    @T.macro
    def add_to_queries(QuerySums: Buffer, batch: Expr, head: Expr, row: Expr, grad_q: Buffer) -> None:
        # TMA cannot add at a negative index, and the compiler cannot see that this is none.
        corner = batch, T.max(head, 0), T.max(row, 0), 0
        if "tma" in gpu.features:  # One instruction then adds a whole box.
            staged = T.alloc_shared((block_m, size), "float32")
            T.copy(grad_q, staged)
            T.atomic_add(QuerySums[corner], staged)
        else:
            T.atomic_add(QuerySums[corner], grad_q)

    @T.macro
    def round_query_gradients(QuerySums: Buffer, slots: Expr) -> None:
        with T.Kernel(batches * heads * slots, threads=256, attrs=KERNEL_ATTRS) as block:
            batch, head, slot = block_indices(block, batches, heads, slots)
            sequence, first = locate(a, batch, slot, _SLOT, a.QueryStarts)
            for i, d in T.Parallel(_SLOT, size):
                if first + i < sequence.queries:
                    total = QuerySums[batch, head, slot * _SLOT + i, d]
                    grad.Q[batch, head, sequence.query_start + first + i, d] = total * a.scale

    @T.macro
    def add_splits(parts: list[Buffer], splits: Expr) -> None:
        slots = a.slots(keys, _CHUNK_ROWS)
        with T.Kernel(batches * key_heads * slots, threads=256, attrs=KERNEL_ATTRS) as block:
            batch, key_head, slot = block_indices(block, batches, key_heads, slots)
            sequence, first = locate(a, batch, slot, _CHUNK_ROWS, a.KeyStarts)
            row, count = sequence.key_start + first, sequence.keys - first
            for Parts, X, width in ((parts[0], grad.K, size), (parts[1], grad.V, value_size)):
                total = T.alloc_fragment((_CHUNK_ROWS, width), "float32")
                T.clear(total)
                for part in T.serial(key_head * splits, (key_head + 1) * splits):
                    for j, d in T.Parallel(_CHUNK_ROWS, width):
                        total[j, d] += T.float32(Parts[batch, part, row + j, d]) if j < count else 0
                store(X, batch, key_head, row, count, total, 1)

    @T.macro
    def query_gradients(Statistics: Buffer, tiling: Tiling, slots: Expr, batch: Expr, head: Expr, slot: Expr) -> None:
        sequence, first = locate(a, batch, T.max(slots - 1 - slot, 0), tiling.block_m, a.QueryStarts)
        q, grad_out = [T.alloc_shared((tiling.block_m, width), dtype) for width in (size, value_size)]
        k, v = [T.alloc_shared((tiling.block_n, width), dtype) for width in (size, value_size)]
        masks = MaskTiles.of(a.dense_masks * tiling.loads_masks, *tiling[:2])
        statistics = [T.alloc_fragment(tiling.block_m, "float32") for _ in range(kinds)]
        scores, grads = [T.alloc_fragment(tiling[:2], "float32") for _ in range(2)]
        grad_scores = T.alloc_fragment(tiling[:2], dtype, tiling.weights_scope)
        grad_q = T.alloc_fragment((tiling.block_m, size), "float32")
        for X, kept in ((a.Q, q), (grad.Out, grad_out)):
            T.copy(X[batch, head, sequence.query_start + first, 0], kept)
        for which, fragment in enumerate(statistics):
            T.copy(Statistics[batch, head, which, scratch_row(sequence) + first], fragment)
        T.clear(grad_q)
        visited = visits(a, sequence, head, first, first + tiling.block_m - 1, tiling.block_n)
        key_head = head // a.group
        for t in T.Pipelined(visited.length, num_stages=tiling.stages):
            start = visited.start(t)
            tile = _ScoreTile(
                lambda i, j: (sequence.number, head, first + i, start + j),
                lambda x, i, j: dropped(a, x, sequence.number, head, (first, i), (start, j)),
                lambda n, i, j: statistics[n][i],
                visited.is_partial(t),
            )
            load_keys(a, sequence, a.K, key_head, start, k)
            load_keys(a, sequence, a.V, key_head, start, v)
            clear_tail(a, sequence.keys - start, k, v)
            T.gemm(q, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)
            T.gemm(grad_out, v, grads, transpose_B=True, policy=by_rows, clear_accum=True)
            to_weights(sequence, scores, grads, masks, tile)
            to_score_gradients(scores, grads, tile)
            T.copy(grads, grad_scores)
            if grad.Bias is not None:
                T.copy(grad_scores, grad.Bias[batch, head, first, start])
            T.gemm(grad_scores, k, grad_q, policy=by_rows)
        store(grad.Q, batch, head, sequence.query_start + first, sequence.queries - first, grad_q, a.scale)

    @T.macro
    def sink_gradients(sink: Callable[[Expr], Any], Statistics: Buffer, slots: Expr) -> None:
        with T.Kernel(heads, attrs=KERNEL_ATTRS) as head:
            terms, total = T.alloc_fragment(_SLOT, "float32"), T.alloc_fragment(1, "float32")
            T.clear(terms)
            for batch, slot in T.grid(batches, slots):
                for i in T.Parallel(_SLOT):
                    lse, delta = [Statistics[batch, head, which, slot * _SLOT + i] for which in (_LSE, _DELTA)]
                    terms[i] -= T.exp(sink(head) - lse / lse_scale) * delta
            T.reduce_sum(terms, total, dim=0)
            T.copy(total, grad.Sinks[head])

    @T.macro
    def launch() -> None:
        slots = a.slots(queries, _SLOT)
        rows = T.int64(slots) * _SLOT
        Statistics = T.decl_buffer((batches, heads, kinds, rows), "float32")
        QuerySums = T.decl_buffer((batches, heads, rows, size), "float32") if fused else None
        preprocess(Statistics, QuerySums, slots)
        # Where the blocks would be too few to balance the load, they split the heads that share a key head.
        group, tiles = a.group, a.slots(keys, block_n)
        wanted = _TILES_PER_MULTIPROCESSOR * T.multiprocessor_count() // T.max(batches * key_heads * tiles, 1)
        share = T.ceildiv(group, T.max(wanted, 1))
        splits = T.max(T.ceildiv(group, T.max(share, 1)), 1)
        shape = batches if splits > 1 else 0, key_heads * splits, keys
        parts = [T.decl_buffer((*shape, width), dtype) for width in (a.head_size, a.value_size)]
        targets = _either(splits > 1, parts[0], grad.K), _either(splits > 1, parts[1], grad.V)
        accum = _Accumulators(Statistics, QuerySums, *targets, group, splits)
        # Beside two accumulators of this size, the two tiles of scores need every register.
        attrs = {SMALL_PRODUCER: block_n * (size + value_size) >= 128 * threads}
        work, waves = functools.partial(key_gradients, accum, share), _WAVES_IF_PACKED if a.is_packed else 1
        launch_tiles([batches, key_heads, splits, tiles], threads, by_keys.outer_stages, work, attrs, waves)
        if splits > 1:
            add_splits(parts, splits)
        if grad.Bias is not None and (a.by_queries or any(side is not None for side in a.window)):
            fill(grad.Bias, lambda *_: 0)  # For the tiles that no block visits.
        if fused:
            round_query_gradients(QuerySums, slots)
        else:
            tiling = query_gradient_tiling(a, gpu)
            query_tiles = a.slots(queries, tiling.block_m)
            work = functools.partial(query_gradients, Statistics, tiling, query_tiles)
            launch_tiles([batches, heads, query_tiles], tiling.threads, tiling.outer_stages, work)
        if a.sink:
            sink_gradients(a.sink, Statistics, slots)

    launch()


@T.macro
def _either(is_first: Expr, First: Buffer, Second: Buffer) -> Buffer:
    """A view of one of two tensors that differ in their heads, so that one kernel can store to both."""
    data: T.handle(First.dtype) = First.data if is_first else Second.data  # type: ignore[valid-type]
    pairs = T.meta_var(zip(indexing.strides_of(First, INT64)[:3], Second.strides, strict=False))
    strides = [first if is_first else second for first, second in pairs]
    shape = Second.shape[0], T.max(First.shape[1], 1), *Second.shape[2:]
    Sums = T.decl_buffer(shape, First.dtype, data, [*strides, 1])
    return aligned(Sums)  # type: ignore[no-any-return]
