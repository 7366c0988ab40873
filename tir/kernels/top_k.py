"""The first k of each sorted row on the GPU, as a tournament that reads the rows once.

A block holds a tile in registers, finds its k-th key by a radix select, and passes on k candidates. The candidates of
a row are the next round's row, until they are few enough for one block to sort.
"""

from tir.errors import entry_point
from tir.ir import INT32, Expr, PrimFunc, ops
from tir.ir.target import WARP_SIZE
from tir.kernels.sort import sort_long_rows, sort_short_rows
from tir.kernels.sort_digits import BINS, THREADS, Index, exchanged, position, radix_select, rank, shifted
from tir.kernels.sort_keys import Order
from tir.kernels.sort_rows import (
    ITEMS, RowWindow, SortProblem, column_reader, load_keys, occupancy, sort_function, store_result, store_scratch,
    tile_window, with_scratch,
)  # fmt: skip
from tir.script import T


@entry_point
def top_k(dtype: str, largest: bool = True, *, items: int = ITEMS) -> PrimFunc:
    """A function `(A, Values, Indices)` for a GPU that gives the first columns of what `sort` would.

    It takes `k` from the results, which are (rows, k). Of equal elements, those in the earlier columns are chosen.
    """
    return sort_function(select_rows, Order(dtype, largest), items, is_whole=False)


@T.macro
def select_rows(s: SortProblem) -> None:
    length, half = T.meta_var(s.A.shape[1]), s.tile_size // 2
    if s.k <= WARP_SIZE and length <= WARP_SIZE * s.items:
        _select_in_warps(s)
    elif s.k > half and length > s.tile_size:  # A round would not even halve the row.
        sort_long_rows(s)
    elif _needs_round(s, length):
        _play_tournament(with_scratch(s, _candidates(s, length)))
    else:
        sort_short_rows(s, 0, length)


@T.macro
def _select_in_warps(s: SortProblem) -> None:
    """A warp holds a short row, and takes its first key k times over. Lane i keeps the i-th."""
    (rows, length), warps = s.A.shape, THREADS // WARP_SIZE
    with T.Kernel(T.ceildiv(rows, warps), threads=THREADS) as block:
        row, lane = block * warps + T.get_thread_binding() // WARP_SIZE, T.get_thread_binding() % WARP_SIZE
        window = RowWindow(T.min(row, rows - 1), 1, 0, length)
        Keys = load_keys(s, 0, window, lambda item: (0, item * WARP_SIZE + lane))
        taken, own_key, own_column = T.uint32(0), s.order.last, T.int32(0)
        for rank_in_row in T.serial(s.k):
            key, column = s.order.last, T.int32(INT32.highest)
            for back in T.unroll(s.items):  # Of equal keys, the earliest is seen last.
                item = s.items - 1 - back
                if item * WARP_SIZE < length and taken >> T.uint32(item) & 1 == 0 and Keys[item] <= key:
                    key, column = Keys[item], item * WARP_SIZE + lane
            smallest = _warp_min(key)
            winner = _warp_min(T.Select(key == smallest, column, INT32.highest))
            taken |= T.uint32(winner == column) << T.uint32(winner // WARP_SIZE)
            if lane == rank_in_row:
                own_key, own_column = smallest, winner
        if row < rows:
            store_result(s, row, lane, own_key, own_column)


@T.macro
def _warp_min(value: Expr) -> Expr:
    smallest = value
    for level in T.unroll(5):
        smallest = T.min(smallest, T.tvm_warp_shuffle_xor(0xFFFFFFFF, smallest, 1 << level))
    return smallest


def _needs_round(s: SortProblem, length: Expr) -> Expr:
    return T.And(length > s.tile_size // 2, length - s.k > s.k)


@T.macro
def _play_tournament(s: SortProblem) -> None:
    sort_pass, left = 0, s.A.shape[1]
    while _needs_round(s, left):
        _play_round(s, sort_pass, left)
        sort_pass, left = sort_pass + 1, _candidates(s, left)
    sort_short_rows(s, sort_pass, left)


def _candidates(s: SortProblem, length: Expr) -> Expr:
    return length // s.tile_size * s.k + T.min(length % s.tile_size, s.k)


@T.macro
def _play_round(s: SortProblem, sort_pass: Index, length: Expr) -> None:
    tiles = T.ceildiv(length, s.tile_size)
    with T.Kernel(s.A.shape[0] * tiles, threads=THREADS, attrs=occupancy(s)) as block:
        thread, row, tile = T.get_thread_binding(), T.int32(block) // tiles, T.int32(block) % tiles
        window = tile_window(s, row, tile, length)
        Keys = load_keys(s, sort_pass, window)

        def histogram(low: Expr, shift: Expr) -> ops.Operand:
            """The keys outside the range go to one more bin, which is cheaper than a branch for each."""
            Counts = T.alloc_shared(BINS + 1, "uint32")
            T.clear(Counts)
            for item in T.unroll(s.items):
                T.atomic_add(Counts[T.int32(T.min(shifted(Keys[item] - low, shift), BINS))], 1)
            return Counts[thread]

        low, high = radix_select(histogram, s.order.dtype, s.order.bits, lambda _: T.uint32(s.k))
        # A stable partition into winners, ties and losers takes the earliest ties, and keeps equal keys in order.
        Origins, Ranks = T.alloc_local(s.items, "int32"), T.alloc_local(s.items, "int32")
        rank(lambda item: T.int32(Keys[item] >= low) + T.int32(Keys[item] > high), Ranks, s.items, bits=2)
        for item in T.unroll(s.items):
            Origins[item] = position(item, s.items)
        SortedKeys, SortedOrigins = exchanged(Keys, Ranks), exchanged(Origins, Ranks)
        column = column_reader(s, sort_pass, window)
        for at in T.Parallel(T.min(s.k, window.columns)):
            store_scratch(s, sort_pass, row, tile * s.k + at, SortedKeys[at], column(0, SortedOrigins[at]))
