"""The sort and the top-k of rows on the CPU, where a core takes whole rows."""

from tir.ir import Expr
from tir.kernels.sort_digits import BINS, digit
from tir.kernels.sort_rows import SortProblem
from tir.script import T

_INSERTED_PER_DIGIT = 12  # With more, a row that is in no order is faster to radix sort.


@T.macro
def select_rows_on_cpu(s: SortProblem) -> None:
    max_inserted = _INSERTED_PER_DIGIT * s.order.digits
    for row in T.parallel(s.A.shape[0]):
        if s.k <= max_inserted:
            _insertion_sort(s, row, max_inserted)
        else:
            _radix_sort(s, row)
        for at in T.serial(s.k):
            s.Values[row, at] = s.A[row, s.Indices[row, at]]


@T.macro
def _insertion_sort(s: SortProblem, row: Expr, max_inserted: int) -> None:
    """An insertion sort that forgets whatever falls past the first `k`."""
    Keys = T.decl_buffer((max_inserted + 1,), s.order.dtype, scope="local")
    Columns = T.decl_buffer((max_inserted + 1,), "int64", scope="local")
    for column in T.serial(s.A.shape[1]):
        key, at = s.order.key(s.A[row, column]), T.min(column, s.k)
        while at > 0 and key < Keys[at - 1]:
            Keys[at], Columns[at] = Keys[at - 1], Columns[at - 1]
            at -= 1
        Keys[at], Columns[at] = key, column
    for at in T.serial(s.k):
        s.Indices[row, at] = Columns[at]


@T.macro
def _radix_sort(s: SortProblem, row: Expr) -> None:
    length, digits = s.A.shape[1], s.order.digits
    Keys, Columns = T.decl_buffer((2, length), s.order.dtype), T.decl_buffer((2, length), length.dtype)
    Offsets = T.decl_buffer((digits, BINS), length.dtype, scope="local")
    for number, value in T.grid(digits, BINS):
        Offsets[number, value] = 0
    for column in T.serial(length):
        key = s.order.key(s.A[row, column])
        Keys[0, column], Columns[0, column] = key, column
        for number in T.unroll(digits):
            Offsets[number, digit(key, number)] += 1
    for number in range(digits):
        start = T.Cast(length.dtype, 0)
        for value in range(BINS):
            Offsets[number, value], start = start, start + Offsets[number, value]
        for at in T.serial(length):
            moved = Keys[number % 2, at]
            to = Offsets[number, digit(moved, number)]
            Offsets[number, digit(moved, number)] = to + 1
            Keys[1 - number % 2, to], Columns[1 - number % 2, to] = moved, Columns[number % 2, at]
    for at in T.serial(s.k):
        s.Indices[row, at] = Columns[digits % 2, at]
