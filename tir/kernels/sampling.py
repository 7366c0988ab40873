"""Top-p sampling on the GPU, with no sort.

A block takes a row, and rounds its probabilities to integer weights. One radix select on the scores finds the smallest
that is in the nucleus, and a second on the columns finds where the weights in the nucleus pass the random number. If
the rows are few and long, several blocks take each, and add up their results at a barrier of the grid.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.errors import TirError, entry_point
from tir.ir import Buffer, Expr, PrimFunc, ops
from tir.ir.function import GLOBAL_SYMBOL, MIN_BLOCKS
from tir.ir.target import WARP_SIZE
from tir.kernels.sort_digits import BINS, DIGIT_BITS, Index, radix_select, shifted
from tir.kernels.sort_keys import Order
from tir.kernels.sort_rows import ATTRIBUTES
from tir.script import T

_THREADS, _TILE_SIZE = 512, 8192
_TOTAL_WEIGHT = 2.0**31  # A uint32 holds this and all that rounding adds to it.
_ONE_BLOCK = {MIN_BLOCKS: 1}  # Left alone, NVRTC would spill registers to fit two.
_MIN_PARTS = 4  # Of a row. Fewer would not pay for the barriers.


class _RowPart(NamedTuple):
    """A block's share of a row is every `parts`-th tile, from the tile `number`. The blocks meet in the scratch."""

    Scores: Buffer
    row: Expr
    number: Index = 0
    parts: Index = 1
    Results: Buffer | None = None  # (reduction, row, part)
    Weights: Buffer | None = None  # (digit, row, part, bin)


@entry_point
def top_p_sampling(dtype: str, *, logits: bool = False, seeded: bool = False) -> PrimFunc:
    """A function `(Scores, TopP, Uniform, Tokens)` for a GPU that draws one column from each row of a matrix.

    The scores are probabilities up to a factor, or with `logits` their logarithms. A row's nucleus is its fewest
    greatest scores whose probabilities reach its `TopP`, and all that tie with them. Its token is the first column at
    which the nucleus's cumulative probability exceeds its `Uniform`, or -1 if no column has any. NaN counts as none.

    `TopP` and `Uniform` are float32, and `Tokens` is int64. If it is `seeded`, the function is
    `(Scores, TopP, seed, offset, Tokens)`, and a row's number is `T.rand(seed, offset + row)`.
    """
    order = Order(dtype, descending=True)
    if not order.element.is_float:
        raise TirError(f"the scores to sample from must be floats, not {dtype}")

    @T.macro
    def run(scores: Expr, top_p: Expr, uniform: Callable[[Expr], Expr], tokens: Expr, rows: Expr) -> None:
        T.func_attr(ATTRIBUTES)
        length, stride = T.int32(), T.int64()
        Scores = T.match_buffer(scores, (rows, length), dtype, strides=(stride, 1))
        TopP, Tokens = T.match_buffer(top_p, (rows,), "float32"), T.match_buffer(tokens, (rows,), "int64")
        parts = T.int32(T.min(T.multiprocessor_count() // T.max(rows, 1), T.ceildiv(length, _TILE_SIZE)))
        if parts >= _MIN_PARTS:
            Results = T.decl_buffer((2, rows, parts), Scores.dtype.compute_type)
            Weights = T.decl_buffer((order.digits + 32 // DIGIT_BITS, rows, parts, BINS), "uint32")
            with T.Kernel(parts, rows, threads=_THREADS, attrs=_ONE_BLOCK) as (number, row):
                part = _RowPart(Scores, row, number, parts, Results, Weights)
                _draw(part, order, logits, TopP[row], uniform(row), Tokens)
        else:
            with T.Kernel(rows, threads=_THREADS, attrs=_ONE_BLOCK) as row:
                _draw(_RowPart(Scores, row), order, logits, TopP[row], uniform(row), Tokens)

    @T.prim_func
    def from_numbers(scores: T.handle, top_p: T.handle, uniform: T.handle, tokens: T.handle) -> None:  # type: ignore[valid-type]
        rows = T.int64()
        Uniform = T.match_buffer(uniform, (rows,), "float32")
        run(scores, top_p, lambda row: Uniform[row], tokens, rows)

    @T.prim_func
    def from_seed(scores: T.handle, top_p: T.handle, seed: T.uint64, offset: T.int64, tokens: T.handle) -> None:  # type: ignore[valid-type]
        rows = T.int64()
        run(scores, top_p, lambda row: T.rand(seed, offset + row), tokens, rows)

    return (from_seed if seeded else from_numbers).with_attr(GLOBAL_SYMBOL, "main")


@T.macro
def _visit(part: _RowPart, visit: Callable[..., None], start: Index = 0, stop: Expr | None = None) -> None:
    """Call `visit(i, column, score)` for the block's tiles from `start` to `stop`, with `i` in a tile."""
    Tile, length = T.alloc_fragment(_TILE_SIZE, part.Scores.dtype), part.Scores.shape[1]
    first = start // _TILE_SIZE + (part.number - start // _TILE_SIZE) % part.parts
    for tile in T.serial(first, T.ceildiv(length if stop is None else stop, _TILE_SIZE), step=part.parts):
        T.copy(part.Scores[part.row, tile * _TILE_SIZE], Tile)
        for i in T.Parallel(_TILE_SIZE):
            if tile * _TILE_SIZE + i < length:
                visit(i, tile * _TILE_SIZE + i, Tile[i])


@T.macro
def _reduced(part: _RowPart, term: Callable[[Expr], Expr], op: str) -> ops.Operand:
    dtype, combine = part.Scores.dtype.compute_type, {"max": T.fmax, "sum": operator.add}[op]
    Partials, Whole = T.alloc_fragment(_TILE_SIZE, dtype), T.alloc_fragment(1, dtype)
    T.fill(Partials, -math.inf if op == "max" else 0)

    def update(i: Expr, column: Expr, score: Expr) -> None:
        Partials[i] = combine(Partials[i], term(T.Cast(dtype, score)))

    _visit(part, update)
    T.reduce(Partials, Whole, op)
    whole, slot = Whole[0], int(op == "sum")
    if part.Results is not None:
        if T.get_thread_binding() == 0:
            part.Results[slot, part.row, part.number] = whole
        T.sync_grid()
        whole = part.Results[slot, part.row, 0]
        for other in T.serial(1, part.parts):
            whole = combine(whole, part.Results[slot, part.row, other])
    return whole


@T.macro
def _histogram(
    part: _RowPart,
    slot: Expr,
    bin_of: Callable[[Expr, Expr], Expr],
    weight_of: Callable[[Expr], Expr],
    start: Index = 0,
    stop: Expr | None = None,
) -> Expr:
    """Each lane has bins of its own, since neighbours mostly fall in the same few. That avoids bank conflicts."""
    thread = T.get_thread_binding()
    Bins = T.alloc_shared((BINS, WARP_SIZE), "uint32")
    T.clear(Bins)

    def add(i: Expr, column: Expr, score: Expr) -> None:
        own = bin_of(column, score)
        if own < BINS:
            T.atomic_add(Bins[T.int32(own), thread % WARP_SIZE], weight_of(score))

    _visit(part, add, start, stop)
    weight = T.uint32(0)
    if thread < BINS:
        for lane in T.unroll(WARP_SIZE):
            weight += Bins[thread, (thread + lane) % WARP_SIZE]
    if part.Weights is not None:
        if thread < BINS:
            part.Weights[slot, part.row, part.number, thread] = weight
        T.sync_grid()
        weight = T.uint32(0)
        if thread < BINS:
            for other in T.serial(part.parts):
                weight += part.Weights[slot, part.row, other, thread]
    return weight


def _quota(part_of: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """It is computed in float64, which holds every uint32, and is valid even for a NaN."""
    return lambda total: T.uint32(T.fmin(T.fmax(part_of(T.float64(total)), 1.0), T.float64(total)))


@T.macro
def _draw(part: _RowPart, order: Order, logits: bool, top_p: Expr, uniform: Expr, Tokens: Buffer) -> None:
    """Rows that meet at barriers must all make the same passes, even one that has no probability."""
    length, token = part.Scores.shape[1], T.int32(-1)
    row_max = _reduced(part, lambda x: x, "max")
    has_any = row_max > (-math.inf if logits else 0)

    def odds(x: Expr) -> Expr:
        """Against the best score, which may be infinite."""
        return T.Select(x == row_max or not has_any, 1.0, T.fmax(T.exp(x - row_max) if logits else x / row_max, 0.0))

    if length > 0:
        unit = _TOTAL_WEIGHT / _reduced(part, odds, "sum")

        def weight(score: Expr) -> Expr:
            return T.uint32(T.round(odds(T.Cast(row_max.dtype, score)) * unit))

        def by_score(low: Expr, shift: Expr) -> Any:
            def bin_of(column: Expr, score: Expr) -> Expr:
                return shifted(order.key(score) - low, shift)

            return _histogram(part, shift // DIGIT_BITS, bin_of, weight)

        nucleus = _quota(lambda total: T.ceil(top_p * total))
        _, last = radix_select(by_score, order.dtype, order.bits, nucleus, stops_early=part.Weights is None)

        def by_column(low: Expr, shift: Expr) -> Any:
            def bin_of(column: Expr, score: Expr) -> Expr:
                return T.Select(order.key(score) <= last, shifted(T.uint32(column) - low, shift), BINS)

            stop = T.int32(T.min(T.int64(low) + (T.int64(BINS) << shift), length))
            slot = order.digits + T.ceildiv(shift, DIGIT_BITS)
            return _histogram(part, slot, bin_of, weight, T.int32(low), stop)

        bits = T.max(T.int32(T.ceil_log2(length)), 1)
        drawn = _quota(lambda total: uniform * total + 1)
        column, _ = radix_select(by_column, "uint32", bits, drawn, stops_early=False)
        token = T.Select(has_any, T.int32(column), -1)
    if T.get_thread_binding() == 0 and part.number == 0:
        Tokens[part.row] = token
