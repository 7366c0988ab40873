"""The operands of a sort or a top-k, and how its kernels read and write them."""

from collections.abc import Callable
from typing import NamedTuple

from tir.errors import TirError
from tir.ir import Buffer, Expr, PrimFunc
from tir.ir.function import IN_BOUNDS, MIN_BLOCKS, NO_ALIAS
from tir.kernels.sort_digits import THREADS, Index, position
from tir.kernels.sort_keys import Order
from tir.script import T

ITEMS = 16  # With more, a thread's keys and ranks leave room for too few blocks.
# The indices into shared memory are ranks and digits, which no proof bounds.
ATTRIBUTES = {IN_BOUNDS: True, NO_ALIAS: True, "tir.unaligned": True}


class SortProblem(NamedTuple):
    """The first `k` elements of each sorted row of `A` go to `Values`, and their columns to `Indices`.

    The work is done in passes. Pass 0 reads `A`, and each later one reads what the pass before has left in the double
    buffers `Keys` and `Columns`.
    """

    order: Order
    items: int  # Of a tile, in each thread.
    A: Buffer
    Values: Buffer
    Indices: Buffer
    Keys: Buffer | None = None
    Columns: Buffer | None = None

    @property
    def tile_size(self) -> int:
        return THREADS * self.items

    @property
    def k(self) -> Expr:
        return self.Indices.shape[1]


class RowWindow(NamedTuple):
    """The rows and columns that a block works on. In a view of them, an access has short offsets and a simple guard."""

    row: Expr
    rows: Index
    start: Index = 0
    columns: Expr | None = None  # By default, whole rows.

    def of(self, X: Buffer, sort_pass: Index = 0) -> Buffer:
        """Of scratch, it is in the half that this pass writes."""
        stride = T.Cast("int64", (X.strides or X.shape[-1:])[0])
        offset = (sort_pass % 2 * X.shape[-2] + self.row) * stride + self.start
        shape = self.rows, X.shape[-1] if self.columns is None else self.columns
        return T.decl_buffer(shape, X.dtype, data=X.data, strides=(stride, 1), elem_offset=offset)


def sort_function(launch: Callable[[SortProblem], None], order: Order, items: int, is_whole: bool) -> PrimFunc:
    """The results have the shape of `A` if it `is_whole`, and otherwise `k` columns."""
    if not (isinstance(items, int) and 1 <= items <= 32):
        raise TirError(f"a thread holds 1 to 32 items, not {items!r}")

    @T.prim_func
    def main(a: T.handle, values: T.handle, indices: T.handle) -> None:  # type: ignore[valid-type]
        T.func_attr(ATTRIBUTES)
        rows, length, stride, k = T.int64(), T.int32(), T.int64(), T.int32()
        shape = [rows, length if is_whole else k]
        A = T.match_buffer(a, (rows, length), order.element, strides=(stride, 1))
        Values, Indices = T.match_buffer(values, shape, order.element), T.match_buffer(indices, shape, "int64")
        assert shape[1] <= length, "k must not be more than the length of a row"
        if rows > 0 and shape[1] > 0:
            launch(SortProblem(order, items, A, Values, Indices))

    return main


def occupancy(s: SortProblem) -> dict[str, int]:
    """Left alone, NVRTC spends registers on overlapping all of a thread's items, and few blocks fit."""
    return {MIN_BLOCKS: 2 if s.order.bits > 32 else 3}


@T.macro
def with_scratch(s: SortProblem, length: Expr) -> SortProblem:
    Keys = T.decl_buffer((2, s.A.shape[0], length), s.order.dtype)
    Columns = T.decl_buffer((2, s.A.shape[0], length), "int32")
    return s._replace(Keys=Keys, Columns=Columns)


@T.macro
def tile_window(s: SortProblem, row: Expr, tile: Expr, length: Expr) -> RowWindow:
    start = tile * s.tile_size
    count = T.min(length - start, s.tile_size)
    return RowWindow(row, 1, start, count)


@T.macro
def load_keys(
    s: SortProblem, sort_pass: Index, window: RowWindow, place: Callable[[Expr], tuple[Index, Expr]] | None = None
) -> Buffer:
    """A thread's keys. `place(item)` gives their indices in the window, which by default is a tile of one row.

    Outside the window is padding. It has the last key, and so stays behind all that comes before it.
    """
    place = place or (lambda item: (0, position(item, s.items)))
    Keys = T.alloc_local(s.items, s.order.dtype)
    if s.Keys is None or sort_pass == 0:
        Source, Elements = window.of(s.A), T.alloc_local(s.items, s.A.dtype)
        for item in T.unroll(s.items):  # All the loads are in flight before the first is used.
            Elements[item] = Source[place(item)]
        for item in T.unroll(s.items):
            Keys[item] = s.order.key(Elements[item])
    else:
        Source = window.of(s.Keys, sort_pass - 1)
        for item in T.unroll(s.items):
            Keys[item] = Source[place(item)]
    for item in T.unroll(s.items):
        i, j = place(item)
        Keys[item] = T.Select(T.And(i < window.rows, j < window.columns), Keys[item], s.order.last)
    return Keys


def column_reader(s: SortProblem, sort_pass: Index, window: RowWindow) -> Callable[[Index, Expr], Expr]:
    """From the indices of a key in the window to the column of `A` that it came from."""
    if s.Columns is None:
        return lambda i, j: window.start + j
    Source = window.of(s.Columns, sort_pass - 1)
    return lambda i, j: T.if_then_else(sort_pass == 0, window.start + j, Source[i, j])


@T.macro
def store_scratch(s: SortProblem, sort_pass: Index, row: Expr, at: Expr, key: Expr, column: Expr) -> None:
    Keys, Columns = (RowWindow(row, 1).of(each, sort_pass) for each in (s.Keys, s.Columns) if each is not None)
    Keys[0, at], Columns[0, at] = key, column


@T.macro
def store_result(s: SortProblem, row: Expr, at: Expr, key: Expr, column: Expr) -> None:
    if 0 <= at < s.k:
        s.Indices[row, at] = column
        s.Values[row, at] = s.order.value(key, s.A[row, column])
