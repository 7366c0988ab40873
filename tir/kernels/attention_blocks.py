"""Block sparsity: which tiles of the score matrix a block of threads visits, and the kernels that list them."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tir.analysis.symbols import variables
from tir.ir import Buffer, Expr
from tir.ir.target import WARP_SIZE
from tir.kernels.attention_grids import KERNEL_ATTRS, block_indices
from tir.kernels.attention_problem import ANYWHERE, Attention, BlockLists, Sequence, is_in_window, locate
from tir.script import T

BLOCK = 128  # The side of the blocks that `list_blocks` classifies.
# Models hide a key with the lowest number of a type, and so does PyTorch with a boolean mask. Such a masking bias
# leaves the key no weight in a row that also has a key with an ordinary bias.
_MASKING_BIAS, _ORDINARY_BIAS = -65504.0, -(2.0**14)
_HAS_KEYS, _HAS_UNMASKED, _IS_PARTIAL, _LACKS_ORDINARY = 1, 2, 4, 8


class Visits(NamedTuple):
    length: Expr | int
    start: Callable[..., Expr]  # Of the tile that an iteration visits.
    is_partial: Callable[..., Any]  # Whether it needs the mask and the bias.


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
    start_of_rows = sequence.key_start if is_transposed else sequence.query_start
    row = sequence.batch, head, first // lists.block_m + a.first_slot(sequence, start_of_rows, lists.block_m)
    parts = T.min(lists.block_n // tile, T.max(T.ceildiv(columns, tile), 1))
    full = T.max(lists.full_count(*row), 0) if lists.full_count else 0
    count = (full + T.max(lists.partial_count(*row), 0)) * parts if not a.is_packed or first < rows else 0

    def start(t: Expr) -> Expr:
        entry = t // parts
        full_column, is_full = lists.full_column, lists.full_count and entry < full
        column = full_column(*row, entry) if full_column and is_full else lists.partial_column(*row, entry - full)
        return (column * (lists.block_n // tile) + t % parts) * tile

    return Visits(count, start, lambda t: t >= full * parts)


def varies_along(a: Attention, axis: int) -> bool:
    """Whether the blocks that are hidden depend on the batch, or on the head."""
    return ANYWHERE[axis] in variables(*a.mask_terms(ANYWHERE)) or (axis == 0 and a.KeyLengths is not None)


def list_shapes(extents: Iterable[Any], needs_transposed: bool) -> list[tuple[Any, ...]]:
    """Of the arrays behind the functions of `BlockLists`: those by queries, and then any by keys."""
    batches, heads, rows, columns = extents
    sides = [(rows, columns), (columns, rows)][: 1 + needs_transposed]
    return [(batches, heads, *each[:rank]) for each in sides for rank in (1, 2, 1, 2)]


@T.macro
def with_block_lists(a: Attention, needs_transposed: bool) -> Attention:
    varies = T.meta_var([varies_along(a, axis) for axis in (0, 1)])
    outer = [a.Q.shape[axis] if varies[axis] else 1 for axis in (0, 1)]
    shapes = list_shapes([*outer, a.slots(a.Q.shape[2], BLOCK), a.slots(a.capacity, BLOCK)], needs_transposed)
    arrays = [T.decl_buffer(shape, "int32") for shape in shapes]
    list_blocks(a, *arrays)
    readers = [lambda b, h, *rest, X=X: X[b if varies[0] else 0, h if varies[1] else 0, *rest] for X in arrays]
    by_keys = BlockLists(BLOCK, BLOCK, *readers[4:]) if needs_transposed else None
    return a._replace(by_queries=BlockLists(BLOCK, BLOCK, *readers[:4]), by_keys=by_keys)


@T.macro
def list_blocks(a: Attention, *arrays: Buffer) -> None:
    """Launch the kernels that find the blocks which the mask and the bias hide, and those which they leave alone."""
    batches, heads, rows, columns = arrays[1].shape
    Kinds = T.decl_buffer((batches, heads, rows, columns), "int32")
    with T.Kernel(batches * heads * rows * columns, threads=256, attrs=KERNEL_ATTRS) as block:
        b, h, row, column = block_indices(block, batches, heads, rows, columns)
        sequence, first = locate(a, b, row, BLOCK, a.QueryStarts)
        flags, of_rows, kind = [T.alloc_fragment(shape, "int32") for shape in ((BLOCK, BLOCK), BLOCK, 1)]
        T.fill(kind, _LACKS_ORDINARY)
        if first < sequence.queries and column * BLOCK < sequence.keys:
            for i, j in T.Parallel(BLOCK, BLOCK):
                at = sequence.number, h, first + i, column * BLOCK + j
                bias = T.float32(a.bias(*at)) if a.bias else T.float32(0)
                logit = bias if not a.mask or a.mask(*at) else -math.inf
                tests = logit != -math.inf, not logit <= _MASKING_BIAS, logit != 0, logit > _ORDINARY_BIAS
                found = sum(T.int32(test) << bit for bit, test in enumerate(tests))
                flags[i, j] = found if is_in_window(a, sequence, *at[2:]) else 0
            T.reduce(flags, of_rows, "bitor", dim=1)
            for i in T.Parallel(BLOCK):
                of_rows[i] = of_rows[i] ^ _LACKS_ORDINARY if first + i < sequence.queries else 0
            T.reduce(of_rows, kind, "bitor", dim=0)
        for _ in T.Parallel(1):
            Kinds[b, h, row, column] = kind[0]

    with T.Kernel(batches * heads * rows, threads=WARP_SIZE, attrs=KERNEL_ATTRS) as block:
        b, h, row = block_indices(block, batches, heads, rows)
        has_ordinary = T.bool(False)
        for column in T.serial(T.get_thread_binding(), columns, step=WARP_SIZE):
            has_ordinary = has_ordinary or Kinds[b, h, row, column] & _LACKS_ORDINARY == 0
        needed = _HAS_UNMASKED if T.warp_ballot(has_ordinary) != 0 else _HAS_KEYS
        for column in T.serial(T.get_thread_binding(), columns, step=WARP_SIZE):
            bits = Kinds[b, h, row, column]
            Kinds[b, h, row, column] = bits & (_HAS_KEYS | _IS_PARTIAL) if bits & needed != 0 else 0
        _list_row(arrays[:4], (b, h, row), columns, lambda column: Kinds[b, h, row, column])

    if len(arrays) > 4:
        with T.Kernel(batches * heads * columns, threads=WARP_SIZE, attrs=KERNEL_ATTRS) as block:
            b, h, slot = block_indices(block, batches, heads, columns)
            sequence, first = locate(a, b, slot, BLOCK, a.KeyStarts)
            top = a.first_slot(sequence, sequence.query_start, BLOCK)
            count = T.min(T.ceildiv(sequence.queries, BLOCK), rows)
            _list_row(arrays[4:], (b, h, slot), count, lambda row: Kinds[b, h, top + row, first // BLOCK])


@T.macro
def _list_row(arrays: tuple[Buffer, ...], row: tuple[Expr, ...], length: Expr, kind_at: Callable[..., Any]) -> None:
    """A warp compacts the partial and then the full blocks by ballot."""
    lane = T.get_thread_binding()
    for (Counts, Columns), wanted in ((arrays[:2], _HAS_KEYS | _IS_PARTIAL), (arrays[2:], _HAS_KEYS)):
        count = T.int32(0)
        for chunk in T.serial(0, length, step=WARP_SIZE):
            is_wanted = chunk + lane < length and kind_at(chunk + lane) == wanted
            votes = T.warp_ballot(is_wanted)
            if is_wanted:
                below = votes & (T.uint32(1) << T.uint32(lane)) - T.uint32(1)
                Columns[*row, count + T.int32(T.popcount(below))] = chunk + lane
            count += T.int32(T.popcount(votes))
        if lane == 0:
            Counts[row] = count
