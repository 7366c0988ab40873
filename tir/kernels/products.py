"""What the matrix-product kernels are given: two operands, and something to do with the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tir.ir import Buffer, BufferLoad, Expr, Stmt
from tir.script import T
from tir.script.builder import building
from tir.script.finish import finish_function

_BAND = 2048  # Rows.


class Operand(NamedTuple):
    """A batch of half-float matrices of `rows` by k, of which one axis is contiguous. All sizes are int64."""

    first: BufferLoad  # Its element (0, 0), in a flat buffer.
    rows: Expr  # That is m for the left operand, and n for the right.
    stride: Expr  # Of the axis that is not contiguous, in elements.
    is_along_k: bool  # Whether k is the contiguous one.
    batch_strides: Sequence[Expr | None] = ()  # None where all of the batch shares one matrix.


class Problem(NamedTuple):
    """`a @ b.T` for each point of `batch`. With `splits`, k is cut into as many parts, each with its own results."""

    a: Operand
    b: Operand
    k: Expr
    batch: Sequence[Expr] = ()
    splits: Expr | int = 1


class Results(NamedTuple):
    """Some of a thread's float32 results. Those outside the matrix are to be left out.

    `values[i, j, lane]` is the one in row `row + i * row_step` and column `column + j * column_step + lane`.
    """

    values: Buffer
    batch: Sequence[Expr]
    split: Expr
    row: Expr
    row_step: int
    column: Expr
    column_step: int


Epilogue = Callable[[Results], Stmt | None]  # A macro, or a function that gives a statement.


def digits(number: Expr, radixes: Sequence[Expr]) -> list[Expr]:
    """The indices of the element at the position `number` in a box."""
    indices = []
    for radix in reversed(radixes):
        indices.append(number % T.Cast(number.dtype, radix))
        number = number // T.Cast(number.dtype, radix)
    return indices[::-1]


def rolled(count: int) -> Any:
    """A loop that only the CUDA compiler unrolls, which keeps the IR small and the build quick."""
    return T.serial(count, annotations={"pragma_unroll": True})


def traded(sum_at: Callable[[Expr], Expr], columns: int, run: int, lane: Expr) -> tuple[Buffer, Expr]:
    """A thread's sums for two rows, as runs of 4 or 8 neighbours, and the column at which its first run starts.

    Tensor cores leave each thread pairs of columns. Lanes trade those, so that their stores fill whole sectors.
    `sum_at` gives the accumulators in their order, and the runs are `4 * run` columns apart.
    """
    fours = _doubled(lambda row, at, e: sum_at(at * 4 + row * 2 + e), (2, columns // 16), 2, 1, lane)
    if run == 4:
        return fours, lane % 2 * 8 + lane % 4 // 2 * 4
    return _doubled(lambda row, at, e: fours[row, at, e], (2, columns // 32), 4, 2, lane), lane % 4 * 8


def transposed(sum_at: Callable[[Expr], Expr], columns: int, lane: Expr) -> tuple[Buffer, Expr, Expr]:
    """A warp's 16 rows of sums as columns: a thread's runs of 4, 8 rows apart, and where the first one starts."""
    pairs = _doubled(lambda row, at, _: sum_at(row * 4 + at), (columns // 8, 2), 1, 4, lane)
    fours = _doubled(lambda row, at, e: pairs[row, at, e], (columns // 8, 1), 2, 8, lane)
    return fours, lane % 4 * 2 + lane % 8 // 4, lane % 16 // 8 * 8 + lane % 32 // 16 * 4


@T.macro
def _doubled(value_at: Callable[..., Expr], shape: tuple[int, int], length: int, distance: int, lane: Expr) -> Buffer:
    """Of each two of its runs, a thread gives one to the lane `distance` away, and gets the neighbour of the other."""
    rows, count = T.meta_var(shape)
    Runs = T.decl_buffer((rows, count, 2 * length), "float32", scope="local")
    is_second = lane % (2 * distance) >= distance
    for each in rolled(rows * count * length):
        at, row, e = T.meta_var((each // (rows * length), each // length % rows, each % length))
        first, second = value_at(row, 2 * at, e), value_at(row, 2 * at + 1, e)
        other = T.tvm_warp_shuffle_xor(0xFFFFFFFF, T.Select(is_second, first, second), distance)
        Runs[row, at, e] = T.Select(is_second, other, first)
        Runs[row, at, e + length] = T.Select(is_second, second, other)
    return Runs


def place_in_bands(tile: Expr, down: Expr, across: Expr, height: int) -> tuple[Expr, Expr]:
    """The row and column of a tile. They are taken column by column within a band, so a wave shares much in L2."""
    band = _BAND // height
    top = tile // (band * across) * band
    within, band_height = tile - top * across, T.max(T.min(down - top, band), 1)
    return top + within % band_height, within // band_height


def warp_number(thread: Expr) -> Expr:
    """The shuffle shows CUDA that a warp agrees on it, so what follows from it can stay in uniform registers."""
    return T.tvm_warp_shuffle(0xFFFFFFFF, thread // 32, 0)


def expand(macro: Callable[..., None], *args: Any) -> Stmt:
    """The statements of a macro, for IR that is not being parsed."""
    with building() as builder:
        macro(*args)
        while len(builder.scopes) > 1:
            builder.close()
        return finish_function("expansion", builder, root_block=False).body
