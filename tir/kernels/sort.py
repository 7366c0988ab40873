"""A stable radix sort of rows on the GPU, from the least significant digit to the most.

Rows that fit in a tile are sorted in shared memory, in one launch. Longer ones take a launch for each digit, in which
a block ranks one tile and gets its bins' offsets by a decoupled look-back. That is the Onesweep algorithm.
"""

from collections.abc import Callable

from tir.errors import entry_point
from tir.ir import Buffer, Expr, PrimFunc
from tir.kernels.sort_digits import BINS, THREADS, Index, digit, exchanged, position, rank, scan_bins
from tir.kernels.sort_keys import Order
from tir.kernels.sort_rows import (
    ITEMS, RowWindow, SortProblem, column_reader, load_keys, occupancy, sort_function, store_result, store_scratch,
    tile_window, with_scratch,
)  # fmt: skip
from tir.script import T

_BLOCKS_PER_MULTIPROCESSOR = 4  # So many keep one busy.


@entry_point
def sort(dtype: str, descending: bool = False, *, items: int = ITEMS) -> PrimFunc:
    """A function `(A, Values, Indices)` for a GPU that sorts each row of a matrix. Equal elements keep their order.

    `Indices` is int64, and gets the column that each value came from. A NaN is greater than any number, and the two
    zeros are equal. The rows of `A` may have any stride. Each thread holds `items` elements.
    """
    return sort_function(sort_rows, Order(dtype, descending), items, is_whole=True)


@T.macro
def sort_rows(s: SortProblem) -> None:
    if s.A.shape[1] <= s.tile_size:
        sort_short_rows(s, 0, s.A.shape[1])
    else:
        sort_long_rows(s)


@T.macro
def sort_short_rows(s: SortProblem, sort_pass: Index, length: Expr) -> None:
    """Rows share a tile if there are many. Each is padded to a power of two, and its number is a last digit."""
    rows, digits, shift = s.A.shape[0], s.order.digits, T.Cast("int32", T.ceil_log2(length))
    share = rows // (T.multiprocessor_count() * _BLOCKS_PER_MULTIPROCESSOR)
    block_rows = T.Cast("int32", T.max(T.min(share, T.min(s.tile_size >> shift, BINS)), 1))
    items, passes = T.ceildiv((block_rows - 1 << shift) + length, THREADS), digits + T.int32(block_rows > 1)
    with T.Kernel(T.ceildiv(rows, block_rows), threads=THREADS, attrs=occupancy(s)) as block:
        row, mask = block * block_rows, (1 << shift) - 1
        own_rows = T.Cast("int32", T.min(rows - row, block_rows))
        window = RowWindow(row, own_rows, 0, length)
        Origins, Ranks = T.alloc_local(s.items, "int32"), T.alloc_local(s.items, "int32")
        for item in T.unroll(s.items):
            Origins[item] = position(item, items)
        Keys = load_keys(s, sort_pass, window, lambda item: (Origins[item] >> shift, Origins[item] & mask))

        def digits_of(number: Index) -> Callable[[Expr], Expr]:
            return lambda item: T.Select(number < digits, digit(Keys[item], number), Origins[item] >> shift)

        for number in T.serial(passes):
            rank(digits_of(number), Ranks, items)
            SortedKeys, SortedOrigins = exchanged(Keys, Ranks), exchanged(Origins, Ranks)
            if number < passes - 1:
                for item in T.unroll(s.items):
                    Keys[item], Origins[item] = SortedKeys[position(item, items)], SortedOrigins[position(item, items)]
            else:
                column = column_reader(s, sort_pass, window)
                for at in T.Parallel((own_rows - 1 << shift) + s.k):
                    i, j = at >> shift, at & mask
                    store_result(s, row + i, j, SortedKeys[at], column(i, SortedOrigins[at] & mask))


@T.macro
def sort_long_rows(given: SortProblem) -> None:
    (rows, length), digits = given.A.shape, given.order.digits
    tiles = T.ceildiv(length, given.tile_size)
    s = with_scratch(given, length)
    Totals = T.decl_buffer((rows, digits, BINS), "int32")
    Status = T.decl_buffer((rows, tiles, BINS), "uint64")
    Tickets = T.decl_buffer((digits,), "int32")
    with T.Kernel(rows, threads=THREADS) as row:
        T.clear(Totals[row, :, :])
        if row == 0:
            T.clear(Tickets)
    _histogram(given, Totals, Status)
    for sort_pass in range(digits):
        with T.Kernel(rows * tiles, threads=THREADS, attrs=occupancy(s)):
            # Blocks take tiles in the order in which they start, so none waits for a block that is not yet running.
            Ticket = T.alloc_shared(1, "int32")
            if T.get_thread_binding() == 0:
                Ticket[0] = T.atomic_add(Tickets[sort_pass], 1)
            row, tile = Ticket[0] // tiles, Ticket[0] % tiles
            _onesweep(s, sort_pass, row, tile, Totals, Status)


@T.macro
def _histogram(s: SortProblem, Totals: Buffer, Status: Buffer) -> None:
    """One read of the rows counts the digits for all passes. It also clears what the tiles will publish."""
    (rows, tiles, _), digits = Status.shape, Totals.shape[1]
    parts = T.Cast("int32", T.min(T.ceildiv(T.multiprocessor_count() * _BLOCKS_PER_MULTIPROCESSOR, rows), tiles))
    with T.Kernel(rows, parts, threads=THREADS) as (row, part):
        Counts = T.alloc_shared((digits, BINS), "int32")
        T.clear(Counts)
        for tile in T.serial(part, tiles, step=parts):
            Status[row, tile, T.get_thread_binding()] = 0
            # Padding counts towards the last bin, whose total moves no other.
            Keys = load_keys(s, 0, tile_window(s, row, tile, s.A.shape[1]))
            for item in T.unroll(s.items):
                for number in T.unroll(digits):
                    T.atomic_add(Counts[number, digit(Keys[item], number)], 1)
        for number, value in T.Parallel(digits, BINS):
            T.atomic_add(Totals[row, number, value], Counts[number, value])


@T.macro
def _onesweep(s: SortProblem, sort_pass: Index, row: Expr, tile: Expr, Totals: Buffer, Status: Buffer) -> None:
    """The tile is first sorted in shared memory, so that the stores are coalesced."""
    thread, window = T.get_thread_binding(), tile_window(s, row, tile, s.A.shape[1])
    Offsets = T.alloc_shared(BINS, "int32")
    Columns, Ranks = T.alloc_local(s.items, "int32"), T.alloc_local(s.items, "int32")
    total, Keys = Totals[row, sort_pass, thread], load_keys(s, sort_pass, window)
    start, count = rank(lambda item: digit(Keys[item], sort_pass), Ranks, s.items)
    T.atomic_exchange(Status[row, tile, thread], _status(2 * sort_pass + 1, count))
    SortedKeys, column = exchanged(Keys, Ranks), column_reader(s, sort_pass, window)
    for item in T.unroll(s.items):
        Columns[item] = column(0, position(item, s.items))
    before = _look_back(Status, sort_pass, row, tile)
    T.atomic_exchange(Status[row, tile, thread], _status(2 * sort_pass + 2, before + count))
    SortedColumns = exchanged(Columns, Ranks)
    first, _ = scan_bins(total)
    Offsets[thread] = first + before - start
    if sort_pass < Totals.shape[1] - 1:
        for at in T.Parallel(window.columns):
            to = T.meta_var(Offsets[digit(SortedKeys[at], sort_pass)] + at)
            store_scratch(s, sort_pass, row, to, SortedKeys[at], SortedColumns[at])
    else:
        for at in T.Parallel(window.columns):
            store_result(s, row, Offsets[digit(SortedKeys[at], sort_pass)] + at, SortedKeys[at], SortedColumns[at])


def _status(flag: Index, count: Index) -> Expr:
    """The flag `2 * sort_pass + 1` marks a tile's own count, and the next its prefix sum. So no pass clears them."""
    return T.uint64(flag) << 32 | T.uint64(T.uint32(count))


@T.macro
def _look_back(Status: Buffer, sort_pass: Index, row: Expr, tile: Expr) -> Expr:
    """How many keys of this thread's bin are in the earlier tiles."""
    before, other = T.int32(0), tile - 1
    while other >= 0:
        status = T.load_acquire(Status[row, other, T.get_thread_binding()])
        flag = T.Cast("int32", status >> 32)
        if flag > 2 * sort_pass:
            before += T.Cast("int32", status)
            other = other - 1 if flag == 2 * sort_pass + 1 else T.int32(-1)
    return before
