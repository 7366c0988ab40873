"""A stable radix sort of rows on the GPU, from the least significant digit to the most.

Rows that fit in a tile are sorted in shared memory, in one launch. Longer ones take a launch for each digit, in which
a block ranks one tile and looks back at the earlier tiles to learn where its bins go. That is the Onesweep algorithm.
"""
# mypy: disable-error-code="assignment, call-overload"

from collections.abc import Callable

from tir.errors import entry_point
from tir.ir import Buffer, Expr, PrimFunc
from tir.kernels.sort_digits import BINS, THREADS, Index, digit, position, rank, reordered, scan_bins
from tir.kernels.sort_keys import Order
from tir.kernels.sort_rows import (
    ITEMS, Rows, Window, column_reader, function, load_keys, occupancy, pass_on, store_result, tile_window,
    with_scratch,
)  # fmt: skip
from tir.script import T

_BLOCKS_PER_MULTIPROCESSOR = 4  # So many keep one busy.


@entry_point
def sort(dtype: str, descending: bool = False, *, items: int = ITEMS) -> PrimFunc:
    """A function `(A, Values, Indices)` for a GPU that sorts each row of a matrix. Equal elements keep their order.

    `Indices` is int64, and gets the column that each value came from. A NaN is greater than any number, and the two
    zeros are equal. The rows of `A` may have any stride. Each thread holds `items` elements.
    """
    return function(sort_rows, Order(dtype, descending), items, is_whole=True)


@T.macro
def sort_rows(s: Rows) -> None:
    if s.A.shape[1] <= s.tile_size:
        sort_short_rows(s, 0, s.A.shape[1])
    else:
        sort_long_rows(s)


@T.macro
def sort_short_rows(s: Rows, step: Index, length: Expr) -> None:
    """Rows share a tile if there are many. Each is padded to a power of two, and its number is a last digit."""
    rows, digits, shift = s.A.shape[0], s.order.digits, T.Cast("int32", T.ceil_log2(length))
    share = rows // (T.multiprocessor_count() * _BLOCKS_PER_MULTIPROCESSOR)
    block_rows = T.Cast("int32", T.max(T.min(share, T.min(s.tile_size >> shift, BINS)), 1))
    items, passes = T.ceildiv((block_rows - 1 << shift) + length, THREADS), digits + T.int32(block_rows > 1)
    with T.Kernel(T.ceildiv(rows, block_rows), threads=THREADS, attrs=occupancy(s)) as block:
        row, mask = block * block_rows, (1 << shift) - 1
        own_rows = T.Cast("int32", T.min(rows - row, block_rows))
        window = Window(row, own_rows, 0, length)
        Origins, Ranks = T.alloc_local(s.items, "int32"), T.alloc_local(s.items, "int32")
        for item in T.unroll(s.items):
            Origins[item] = position(item, items)
        Keys = load_keys(s, step, window, lambda item: (Origins[item] >> shift, Origins[item] & mask))

        def digits_of(number: Index) -> Callable[[Expr], Expr]:
            return lambda item: T.Select(number < digits, digit(Keys[item], number), Origins[item] >> shift)

        for number in range(passes):
            rank(digits_of(number), Ranks, items)
            SortedKeys, SortedOrigins = reordered(Keys, Ranks), reordered(Origins, Ranks)
            if number < passes - 1:
                for item in T.unroll(s.items):
                    Keys[item], Origins[item] = SortedKeys[position(item, items)], SortedOrigins[position(item, items)]
            else:
                column = column_reader(s, step, window)
                for at in T.Parallel((own_rows - 1 << shift) + s.k):
                    i, j = at >> shift, at & mask
                    store_result(s, row + i, j, SortedKeys[at], column(i, SortedOrigins[at] & mask))


@T.macro
def sort_long_rows(given: Rows) -> None:
    (rows, length), digits = given.A.shape, given.order.digits
    tiles = T.ceildiv(length, given.tile_size)
    s = with_scratch(given, length)
    Totals = T.decl_buffer((rows, digits, BINS), "int32")
    Published = T.decl_buffer((rows, tiles, BINS), "uint64")
    Tickets = T.decl_buffer((digits,), "int32")
    with T.Kernel(rows, threads=THREADS) as row:
        T.clear(Totals[row, :, :])
        if row == 0:
            T.clear(Tickets)
    _count_digits(given, Totals, Published)
    for step in range(digits):
        with T.Kernel(rows * tiles, threads=THREADS, attrs=occupancy(s)):
            # Blocks take tiles in the order in which they start, so none waits for a block that is not yet running.
            Ticket = T.alloc_shared(1, "int32")
            if T.get_thread_binding() == 0:
                Ticket[0] = T.atomic_add(Tickets[step], 1)
            row, tile = Ticket[0] // tiles, Ticket[0] % tiles
            _move_tile(s, step, row, tile, Totals, Published)


@T.macro
def _count_digits(s: Rows, Totals: Buffer, Published: Buffer) -> None:
    """One pass over the rows counts the digits of all steps. It also clears what the tiles will publish."""
    (rows, tiles, _), digits = Published.shape, Totals.shape[1]
    parts = T.Cast("int32", T.min(T.ceildiv(T.multiprocessor_count() * _BLOCKS_PER_MULTIPROCESSOR, rows), tiles))
    with T.Kernel(rows, parts, threads=THREADS) as (row, part):
        Counts = T.alloc_shared((digits, BINS), "int32")
        T.clear(Counts)
        for tile in range(part, tiles, parts):
            Published[row, tile, T.get_thread_binding()] = 0
            # Padding counts towards the last bin, whose total moves no other.
            Keys = load_keys(s, 0, tile_window(s, row, tile, s.A.shape[1]))
            for item in T.unroll(s.items):
                for number in T.unroll(digits):
                    T.atomic_add(Counts[number, digit(Keys[item], number)], 1)
        for number, value in T.Parallel(digits, BINS):
            T.atomic_add(Totals[row, number, value], Counts[number, value])


@T.macro
def _move_tile(s: Rows, step: Index, row: Expr, tile: Expr, Totals: Buffer, Published: Buffer) -> None:
    """The tile is first sorted in shared memory, so that neighbouring threads store to neighbouring places."""
    thread, window = T.get_thread_binding(), tile_window(s, row, tile, s.A.shape[1])
    Offsets = T.alloc_shared(BINS, "int32")
    Columns, Ranks = T.alloc_local(s.items, "int32"), T.alloc_local(s.items, "int32")
    total, Keys = Totals[row, step, thread], load_keys(s, step, window)
    start, count = rank(lambda item: digit(Keys[item], step), Ranks, s.items)
    T.atomic_exchange(Published[row, tile, thread], _message(2 * step + 1, count))
    SortedKeys, column = reordered(Keys, Ranks), column_reader(s, step, window)
    for item in T.unroll(s.items):
        Columns[item] = column(0, position(item, s.items))
    before = _look_back(Published, step, row, tile)
    T.atomic_exchange(Published[row, tile, thread], _message(2 * step + 2, before + count))
    SortedColumns = reordered(Columns, Ranks)
    first, _ = scan_bins(total)
    Offsets[thread] = first + before - start
    if step < Totals.shape[1] - 1:
        for at in T.Parallel(window.columns):
            pass_on(s, step, row, Offsets[digit(SortedKeys[at], step)] + at, SortedKeys[at], SortedColumns[at])
    else:
        for at in T.Parallel(window.columns):
            store_result(s, row, Offsets[digit(SortedKeys[at], step)] + at, SortedKeys[at], SortedColumns[at])


def _message(stamp: Index, count: Index) -> Expr:
    """The stamp `2 * step + 1` marks a tile's own count, and the next the sum up to it. So no step clears them."""
    return T.uint64(stamp) << 32 | T.uint64(T.uint32(count))


@T.macro
def _look_back(Published: Buffer, step: Index, row: Expr, tile: Expr) -> Expr:
    """How many keys of this thread's bin are in the earlier tiles."""
    before, other = T.int32(0), tile - 1
    while other >= 0:
        message = T.load_acquire(Published[row, other, T.get_thread_binding()])
        stamp = T.Cast("int32", message >> 32)
        if stamp > 2 * step:
            before += T.Cast("int32", message)
            other = other - 1 if stamp == 2 * step + 1 else -1
    return before
