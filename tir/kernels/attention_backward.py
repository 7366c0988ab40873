"""The gradient of flash attention in tiles. It computes the weights again, from the log-sum-exp of each row.

A block keeps some keys and values with their gradients, and goes past the queries that see them. It adds to the
gradient of those queries atomically, or else another kernel computes that with two more GEMMs, in a fixed order.
"""
# mypy: disable-error-code="call-overload, misc, no-untyped-call"
# ruff: noqa: E731, B023 (a lambda in script builds an expression at once)

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.analysis.tile_kernels import SMALL_PRODUCER
from tir.ir import Buffer, Expr
from tir.ir.function import MIN_BLOCKS
from tir.ir.target import Gpu
from tir.kernels.attention_blocks import visits
from tir.kernels.attention_problem import (
    KERNEL_ATTRS, LOG2E, Attention, Sequence, approximated, dropout_scale, dropped, fill, load_keys, locate, place,
    to_logits, trim,
)  # fmt: skip
from tir.kernels.attention_tilings import (
    Tiling,
    fused_gradient_tiling,
    key_gradient_tiling,
    query_gradient_tiling,
    widths,
)
from tir.script import T

# Scratch memory has this many rows for each slot of queries, so that every tile of it is whole and aligned.
_SLOT = 128
_ROWS_AT_ONCE = 32
_LOG_SUM, _DELTA = 0, 1  # The statistics of a row.


class Gradients(NamedTuple):
    Out: Buffer  # This one is given.
    Q: Buffer
    K: Buffer
    V: Buffer
    Bias: Buffer | None = None  # Of the shape of the scores. There can be no score function then.
    Sinks: Any = None
    log_sum_exp: Callable[..., Expr] | None = None  # Given too, as a function of the batch, the head and the query.


def backward(
    a: Attention, gpu: Gpu, Out: Buffer, log_sum_exp: Callable[..., Expr], grad: Gradients, is_deterministic: bool
) -> None:
    """Launch the kernels. No axis may be empty."""
    (size, value_size), dtype, by_rows = widths(a), a.Q.dtype, T.GemmWarpPolicy.FullRow
    (batches, heads, queries, _), (_, key_heads, keys, _) = a.Q.shape, a.K.shape
    with_queries = None if is_deterministic or grad.Bias is not None else fused_gradient_tiling(a, gpu)
    tile_n, tile_m, threads, stages, _ = by_keys = with_queries or key_gradient_tiling(a, gpu)

    def scratch_row(sequence: Sequence) -> Expr | int:
        return (sequence.query_start // _SLOT + sequence.number) * _SLOT if a.is_packed else 0

    @T.macro
    def load(tile: Buffer, X: Buffer, batch: Expr, head: Expr, start: Expr, count: Expr) -> None:
        for i, d in T.Parallel(*tile.shape):
            tile[i, d] = X[batch, head, start + i, d] if not a.is_packed or i < count else T.Cast(dtype, 0)

    @T.macro
    def store(X: Buffer, batch: Expr, head: Expr, start: Expr, count: Expr, tile: Buffer, factor: Any) -> None:
        for i, d in T.Parallel(*tile.shape):
            if not a.is_packed or i < count:
                X[batch, head, start + i, d] = tile[i, d] * factor

    @T.macro
    def prepare(Statistics: Buffer, QuerySums: Any, slots: Expr) -> None:
        """A row's log-sum-exp, and the mean gradient of its weights. An empty or absent row gets weights of zero."""
        with T.Kernel(batches * heads * slots, threads=256, attrs=KERNEL_ATTRS | {MIN_BLOCKS: 2}) as block:
            batch, head, slot = place(block, batches, heads, slots)
            sequence, first = locate(a, batch, slot, _SLOT, a.QueryStarts)
            products, delta = (
                T.alloc_fragment((_ROWS_AT_ONCE, value_size), "float32"),
                T.alloc_fragment(_ROWS_AT_ONCE, "float32"),
            )
            for done in range(0, _SLOT, _ROWS_AT_ONCE):
                row, own = sequence.query_start + first + done, slot * _SLOT + done
                for i, d in T.Parallel(_ROWS_AT_ONCE, value_size):
                    products[i, d] = T.float32(Out[batch, head, row + i, d]) * T.float32(
                        grad.Out[batch, head, row + i, d]
                    )
                T.reduce_sum(products, delta, dim=1)
                for i in T.Parallel(_ROWS_AT_ONCE):
                    log_sum = log_sum_exp(batch, head, row + i)
                    counts = first + done + i < sequence.queries and log_sum != -math.inf
                    direct = grad.log_sum_exp(batch, head, row + i) if grad.log_sum_exp else 0
                    Statistics[batch, head, _LOG_SUM, own + i] = log_sum if counts else math.inf
                    Statistics[batch, head, _DELTA, own + i] = delta[i] - direct if counts else 0
            if with_queries:
                T.clear(QuerySums[batch, head, slot * _SLOT : slot * _SLOT + _SLOT, :])

    @T.macro
    def differentiate(
        sequence: Sequence,
        scores: Buffer,
        grads: Buffer,
        at: Callable[..., Any],
        drop: Callable[..., Expr],
        statistic: Callable[..., Any],
        is_partial: Any,
    ) -> None:
        """From the scores and the gradients of their weights, the weights and the gradients of the scores."""
        rescale = dropout_scale(a)
        centred = lambda i, j: drop(grads[i, j] * rescale, i, j) - statistic(_DELTA, i, j)
        if a.score:  # The derivative needs the scores before they are replaced.
            for i, j in T.Parallel(*scores.shape):
                grads[i, j] = centred(i, j) * approximated(a.score_derivative(scores[i, j] * a.scale, *at(i, j)))
        to_logits(a, sequence, scores, at, is_partial, checks_queries=bool(a.score or a.bias))
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.exp2_approx((scores[i, j] * a.unit - statistic(_LOG_SUM, i, j)) * LOG2E)
        for i, j in T.Parallel(*scores.shape):
            if a.score:  # It may give NaN where the mask hides it.
                grads[i, j] = scores[i, j] * grads[i, j] if scores[i, j] != 0 else 0
            else:
                grads[i, j] = scores[i, j] * centred(i, j)
            scores[i, j] = drop(scores[i, j], i, j)

    @T.macro
    def key_gradients(Statistics: Buffer, QuerySums: Any) -> None:
        """The score matrix is transposed here, so that it is the left operand of the GEMMs that follow."""
        slots, group = a.slots(keys, tile_n), a.group
        # Beside two accumulators of this size, the two tiles of scores need every register.
        attrs = KERNEL_ATTRS | {SMALL_PRODUCER: tile_n * (size + value_size) >= 128 * threads}
        with T.Kernel(batches * key_heads * slots, threads=threads, attrs=attrs) as block:
            batch, key_head, slot = place(block, batches, key_heads, slots)
            sequence, first = locate(a, batch, slot, tile_n, a.KeyStarts)
            k, v = [T.alloc_shared((tile_n, width), dtype) for width in (size, value_size)]
            q, grad_out = [T.alloc_shared((tile_m, width), dtype) for width in (size, value_size)]
            statistics = T.alloc_shared((2, tile_m), "float32")
            scores, grads = [T.alloc_fragment((tile_n, tile_m), "float32") for _ in range(2)]
            weights = T.alloc_fragment((tile_n, tile_m), dtype, by_keys.weights_scope)
            grad_scores = T.alloc_fragment(weights.shape, dtype, "shared.dyn" if with_queries else weights.scope())
            grad_k, grad_v = [T.alloc_fragment((tile_n, width), "float32") for width in (size, value_size)]
            own = batch, key_head, sequence.key_start + first, sequence.keys - first
            load(k, a.K, *own)
            load(v, a.V, *own)
            T.clear(grad_k)
            T.clear(grad_v)
            for member in range(group):
                head = key_head * group + member
                seen = visits(a, sequence, head, first, first + tile_n - 1, tile_m, is_transposed=True)
                for t in T.Pipelined(seen.length, num_stages=stages):
                    start = seen.start(t)
                    at = lambda j, i: (sequence.number, head, start + i, first + j)
                    drop = lambda x, j, i: dropped(a, x, sequence.number, head, (start, i), (first, j))
                    T.copy(a.Q[batch, head, sequence.query_start + start, 0], q)
                    T.copy(grad.Out[batch, head, sequence.query_start + start, 0], grad_out)
                    T.copy(Statistics[batch, head, 0, scratch_row(sequence) + start], statistics)
                    trim(a, sequence.queries - start, q, grad_out)
                    T.gemm(k, q, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                    T.gemm(v, grad_out, grads, transpose_B=True, policy=by_rows, clear_accum=True)
                    differentiate(
                        sequence, scores, grads, at, drop, lambda n, j, i: statistics[n, i], seen.is_partial(t)
                    )
                    T.copy(scores, weights)
                    T.gemm(weights, grad_out, grad_v, policy=by_rows)
                    T.copy(grads, grad_scores)
                    T.gemm(grad_scores, q, grad_k, policy=by_rows)
                    if with_queries:
                        # TMA cannot add at a negative place, and the compiler cannot see that this is none.
                        corner = batch, T.max(head, 0), T.max(scratch_row(sequence) + start, 0), 0
                        add_to_queries(QuerySums, corner, grad_scores, k)
            store(grad.K, *own, grad_k, a.scale)
            store(grad.V, *own, grad_v, dropout_scale(a))

    @T.macro
    def add_to_queries(QuerySums: Any, corner: tuple[Any, ...], grad_scores: Buffer, k: Buffer) -> None:
        grad_q = T.alloc_fragment((tile_m, size), "float32")
        T.gemm(grad_scores, k, grad_q, transpose_A=True, clear_accum=True)
        if "tma" in gpu.features:  # One instruction then adds a whole box.
            staged = T.alloc_shared((tile_m, size), "float32")
            T.copy(grad_q, staged)
            T.atomic_add(QuerySums[corner], staged)
        else:
            T.atomic_add(QuerySums[corner], grad_q)

    @T.macro
    def round_query_gradients(QuerySums: Any, slots: Expr) -> None:
        with T.Kernel(batches * heads * slots, threads=256, attrs=KERNEL_ATTRS) as block:
            batch, head, slot = place(block, batches, heads, slots)
            sequence, first = locate(a, batch, slot, _SLOT, a.QueryStarts)
            for i, d in T.Parallel(_SLOT, size):
                if first + i < sequence.queries:
                    grad.Q[batch, head, sequence.query_start + first + i, d] = (
                        QuerySums[batch, head, slot * _SLOT + i, d] * a.scale
                    )

    @T.macro
    def query_gradients(Statistics: Buffer, tiling: Tiling) -> None:
        slots = a.slots(queries, tiling.rows)
        with T.Kernel(batches * heads * slots, threads=tiling.threads, attrs=KERNEL_ATTRS) as block:
            batch, head, slot = place(block, batches, heads, slots)
            sequence, first = locate(a, batch, slots - 1 - slot, tiling.rows, a.QueryStarts)
            q, grad_out = [T.alloc_shared((tiling.rows, width), dtype) for width in (size, value_size)]
            k, v = [T.alloc_shared((tiling.columns, width), dtype) for width in (size, value_size)]
            statistics = [T.alloc_fragment(tiling.rows, "float32") for _ in range(2)]
            scores, grads = [T.alloc_fragment(tiling[:2], "float32") for _ in range(2)]
            grad_scores = T.alloc_fragment(tiling[:2], dtype, tiling.weights_scope)
            grad_q = T.alloc_fragment((tiling.rows, size), "float32")
            own = batch, head, sequence.query_start + first, sequence.queries - first
            load(q, a.Q, *own)
            load(grad_out, grad.Out, *own)
            for which, fragment in enumerate(statistics):
                T.copy(Statistics[batch, head, which, scratch_row(sequence) + first], fragment)
            T.clear(grad_q)
            key_head, seen = head // a.group, visits(a, sequence, head, first, first + tiling.rows - 1, tiling.columns)
            for t in T.Pipelined(seen.length, num_stages=tiling.stages):
                start = seen.start(t)
                at = lambda i, j: (sequence.number, head, first + i, start + j)
                drop = lambda x, i, j: dropped(a, x, sequence.number, head, (first, i), (start, j))
                load_keys(a, sequence, a.K, key_head, start, k)
                load_keys(a, sequence, a.V, key_head, start, v)
                trim(a, sequence.keys - start, k, v)
                T.gemm(q, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                T.gemm(grad_out, v, grads, transpose_B=True, policy=by_rows, clear_accum=True)
                differentiate(sequence, scores, grads, at, drop, lambda n, i, j: statistics[n][i], seen.is_partial(t))
                T.copy(grads, grad_scores)
                if grad.Bias is not None:
                    T.copy(grad_scores, grad.Bias[batch, head, first, start])
                T.gemm(grad_scores, k, grad_q, policy=by_rows)
            store(grad.Q, *own, grad_q, a.scale)

    @T.macro
    def sink_gradients(Statistics: Buffer, slots: Expr) -> None:
        with T.Kernel(heads, attrs=KERNEL_ATTRS) as head:
            terms, total = T.alloc_fragment(_SLOT, "float32"), T.alloc_fragment(1, "float32")
            T.clear(terms)
            for batch, slot in T.grid(batches, slots):
                for i in T.Parallel(_SLOT):
                    log_sum, delta = [Statistics[batch, head, which, slot * _SLOT + i] for which in (_LOG_SUM, _DELTA)]
                    terms[i] -= T.exp(a.sink(head) - log_sum) * delta
            T.reduce_sum(terms, total, dim=0)
            T.copy(total, grad.Sinks[head])

    @T.macro
    def launch() -> None:
        slots = a.slots(queries, _SLOT)
        rows = T.int64(slots) * _SLOT
        Statistics = T.decl_buffer((batches, heads, 2, rows), "float32")
        QuerySums = T.decl_buffer((batches, heads, rows, size), "float32") if with_queries else None
        prepare(Statistics, QuerySums, slots)
        key_gradients(Statistics, QuerySums)
        if grad.Bias is not None and (a.by_queries or any(side is not None for side in a.window)):
            fill(grad.Bias, lambda *_: 0)  # For the tiles that no block visits.
        if with_queries:
            round_query_gradients(QuerySums, slots)
        else:
            query_gradients(Statistics, query_gradient_tiling(a, gpu))
        if grad.Sinks is not None:
            sink_gradients(Statistics, slots)

    launch()
