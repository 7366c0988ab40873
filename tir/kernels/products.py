"""What the matrix-product kernels are given: two operands, and something to do with the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tir.ir import Buffer, BufferLoad, Expr, Stmt
from tir.script import T
from tir.script.builder import building
from tir.script.finish import finish_function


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
