"""The sort and the top-k of rows on the CPU, where a core takes whole rows."""
# mypy: disable-error-code="arg-type, assignment, call-overload"

from tir.ir import Expr
from tir.kernels.sort_digits import BINS, digit
from tir.kernels.sort_rows import Rows
from tir.script import T

_INSERTED_PER_DIGIT = 12  # With more, a row that is in no order is sorted sooner by its digits.


@T.macro
def select_rows_on_cpu(s: Rows) -> None:
    most = _INSERTED_PER_DIGIT * s.order.digits
    for row in T.parallel(s.A.shape[0]):
        if s.k <= most:
            _insert(s, row, most)
        else:
            _sort_by_digits(s, row)
        for at in range(s.k):
            s.Values[row, at] = s.A[row, s.Indices[row, at]]


@T.macro
def _insert(s: Rows, row: Expr, most: int) -> None:
    """An insertion sort that forgets whatever falls past the first `k`."""
    Keys = T.decl_buffer((most + 1,), s.order.dtype, scope="local")
    Columns = T.decl_buffer((most + 1,), "int64", scope="local")
    for column in range(s.A.shape[1]):
        key, at = s.order.key(s.A[row, column]), T.min(column, s.k)
        while at > 0 and key < Keys[at - 1]:
            Keys[at], Columns[at] = Keys[at - 1], Columns[at - 1]
            at -= 1
        Keys[at], Columns[at] = key, column
    for at in range(s.k):
        s.Indices[row, at] = Columns[at]


@T.macro
def _sort_by_digits(s: Rows, row: Expr) -> None:
    length, digits = s.A.shape[1], s.order.digits
    Keys, Columns = T.decl_buffer((2, length), s.order.dtype), T.decl_buffer((2, length), length.dtype)
    Next = T.decl_buffer((digits, BINS), length.dtype, scope="local")
    for step, value in T.grid(digits, BINS):
        Next[step, value] = 0
    for column in range(length):
        key = s.order.key(s.A[row, column])
        Keys[0, column], Columns[0, column] = key, column
        for step in T.unroll(digits):
            Next[step, digit(key, step)] += 1
    for step in range(digits):
        start = T.Cast(length.dtype, 0)
        for value in range(BINS):
            Next[step, value], start = start, start + Next[step, value]
        for at in range(length):
            key = Keys[step % 2, at]
            to = Next[step, digit(key, step)]
            Next[step, digit(key, step)] = to + 1
            Keys[1 - step % 2, to], Columns[1 - step % 2, to] = key, Columns[step % 2, at]
    for at in range(s.k):
        s.Indices[row, at] = Columns[digits % 2, at]
