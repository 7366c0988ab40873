"""Block sparsity: which tiles of the score matrix a block of threads visits, and the kernels that list them."""
# mypy: disable-error-code="assignment, call-overload, misc"

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.analysis.symbols import variables
from tir.ir import Buffer, Expr
from tir.kernels.attention_problem import (
    ANYWHERE, KERNEL_ATTRS, Attention, BlockLists, Sequence, is_in_window, locate, place,
)  # fmt: skip
from tir.script import T

BLOCK = 128  # The side of the blocks that `with_block_lists` sorts.
_IS_VISIBLE, _IS_MASKED = 1, 2


class Visits(NamedTuple):
    length: Expr | int
    start: Callable[[Expr], Expr]  # Of the tile that an iteration visits.
    is_partial: Callable[[Expr], Any]  # Whether it needs the mask and the bias.


@T.macro
def visits(
    a: Attention, sequence: Sequence, head: Expr, first: Expr, last: Expr, tile: int, is_transposed: bool = False
) -> Visits:
    """The tiles of keys that the queries from `first` to `last` see, or if transposed the queries that see keys."""
    lists = a.by_keys if is_transposed else a.by_queries
    rows, columns = (sequence.keys, sequence.queries) if is_transposed else (sequence.queries, sequence.keys)
    if lists is None:
        window = a.window[::-1] if is_transposed else a.window
        diagonal = -sequence.diagonal if is_transposed else sequence.diagonal
        low = 0 if window[0] is None else T.max(first + diagonal - window[0], 0) // tile
        stop = columns if window[1] is None else T.min(last + diagonal + window[1] + 1, columns)
        count = T.max(T.ceildiv(stop, tile) - low, 0) if not a.is_packed or first < rows else 0
        return Visits(count, lambda t: (low + t) * tile, lambda t: True)
    row = sequence.number, head, first // lists.rows
    parts = T.min(lists.columns // tile, T.max(T.ceildiv(columns, tile), 1))
    full = T.max(lists.full_count(*row), 0) if lists.full_count else 0
    count = (full + T.max(lists.partial_count(*row), 0)) * parts

    def start(t: Expr) -> Expr:
        entry = t // parts
        is_full = lists.full_count and entry < full
        column = lists.full_column(*row, entry) if is_full else lists.partial_column(*row, entry - full)
        return (column * (lists.columns // tile) + t % parts) * tile

    return Visits(count, start, lambda t: t >= full * parts)


def _is_used(a: Attention, axis: int) -> bool:
    """Whether the mask or the bias varies with the batch or the head."""
    return ANYWHERE[axis] in variables(*a.mask_terms(ANYWHERE))


@T.macro
def with_block_lists(a: Attention, needs_transposed: bool = False) -> Attention:
    """Launch the kernels that find the blocks which the mask and the bias hide, and those which they leave alone."""
    batches, heads = [a.Q.shape[axis] if _is_used(a, axis) else 1 for axis in (0, 1)]
    rows, columns = a.slots(a.Q.shape[2], BLOCK), a.slots(a.K.shape[2], BLOCK)
    Kinds = T.decl_buffer((batches, heads, rows, columns), "int32")
    with T.Kernel(batches * heads * rows * columns, threads=256, attrs=KERNEL_ATTRS) as block:
        b, h, row, column = place(block, batches, heads, rows, columns)
        sequence, first = locate(a, b, row, BLOCK, None)
        flags, kind = T.alloc_fragment((BLOCK, BLOCK), "int32"), T.alloc_fragment(1, "int32")
        for i, j in T.Parallel(BLOCK, BLOCK):
            at = b, h, first + i, column * BLOCK + j
            bias = T.float32(a.bias(*at)) if a.bias else T.float32(0)
            logit = bias if not a.mask or a.mask(*at) else -math.inf
            counts = first + i < sequence.queries and is_in_window(a, sequence, *at[2:])
            found = T.int32(logit != -math.inf) * _IS_VISIBLE + T.int32(logit != 0) * _IS_MASKED
            flags[i, j] = found if counts else 0
        T.reduce(flags, kind, "bitor", dim=(0, 1))
        for _ in T.Parallel(1):
            Kinds[b, h, row, column] = kind[0]
    by_queries = _listed(a, Kinds, rows, columns, lambda b, h, row, column: Kinds[b, h, row, column])
    if not needs_transposed:
        return a._replace(by_queries=by_queries)
    by_keys = _listed(a, Kinds, columns, rows, lambda b, h, column, row: Kinds[b, h, row, column])
    return a._replace(by_queries=by_queries, by_keys=by_keys)


@T.macro
def _listed(a: Attention, Kinds: Buffer, rows: Expr, columns: Expr, kind_at: Callable[..., Any]) -> BlockLists:
    """A warp takes a row, and counts the blocks of each kind by ballot."""
    batches, heads = Kinds.shape[0], Kinds.shape[1]
    Counts = T.decl_buffer((2, batches, heads, rows), "int32")  # The full blocks, and then the partial ones.
    Columns = T.decl_buffer((2, batches, heads, rows, columns), "int32")
    with T.Kernel(batches * heads * rows, threads=32, attrs=KERNEL_ATTRS) as block:
        b, h, row = place(block, batches, heads, rows)
        lane = T.get_thread_binding()
        for which, wanted in enumerate((_IS_VISIBLE, _IS_VISIBLE | _IS_MASKED)):
            count = 0
            for chunk in range(T.ceildiv(columns, 32)):
                is_wanted = kind_at(b, h, row, chunk * 32 + lane) == wanted
                votes = T.warp_ballot(is_wanted)
                if is_wanted:
                    below = votes & (T.uint32(1) << T.uint32(lane)) - T.uint32(1)
                    Columns[which, b, h, row, count + T.int32(T.popcount(below))] = chunk * 32 + lane
                count += T.int32(T.popcount(votes))
            if lane == 0:
                Counts[which, b, h, row] = count
    return BlockLists(BLOCK, BLOCK, *(_reader(a, X, which) for which in (1, 0) for X in (Counts, Columns)))


def _reader(a: Attention, X: Buffer, which: int) -> Callable[..., Any]:
    by_batch, by_head = _is_used(a, 0), _is_used(a, 1)
    return lambda b, h, *rest: X[which, b if by_batch else 0, h if by_head else 0, *rest]
