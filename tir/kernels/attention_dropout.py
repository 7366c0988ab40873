"""Dropout of attention's weights. Every kernel and target draws the same bits for a weight."""
# ruff: noqa: B023 (a lambda in script builds an expression at once)

from collections.abc import Callable
from typing import Any

from tir.ir import INT64, UINT32, Expr, ops, philox
from tir.ir.philox import LetBinder
from tir.kernels.attention_problem import Attention
from tir.script import T

_ROWS, DROPOUT_COLUMNS = 16, 32  # A tile of this size takes 32 Philox counters, and each weight a byte of one.
_PHILOX_ROUNDS = 7


def is_kept(let: LetBinder, seed: Expr, offset: Expr, head: Expr, row: Expr, column: Expr, keep_prob: Expr) -> Expr:
    """Whether a weight survives dropout."""
    (tile_row, row), (tile_column, column) = _divided(row, _ROWS), _divided(column, DROPOUT_COLUMNS)
    words = _random_words(let, seed, offset, head, tile_row, tile_column, _counter_of(row, column))
    return _keeps(philox.select(let, words, column // 8), row, column, keep_prob)


def _counter_of(row: Expr, column: Expr) -> Expr:
    """As in flash attention, the weights that one thread holds of an accumulator share a counter."""
    return row % 8 * 4 + column % 8 // 2


def _random_words(let: LetBinder, seed: Expr, offset: Expr, head: Expr, *position: Expr) -> list[Expr]:
    tile_row, tile_column, counter = position
    tile = ops.cast(INT64, tile_column) * ops.const(1 << 32, INT64) + tile_row
    return philox.philox(let, seed, offset + head * 32 + counter, tile, _PHILOX_ROUNDS)


def _keeps(word: Expr, row: Expr, column: Expr, keep_prob: Expr) -> Expr:
    """A byte at the top of a word can be compared without a mask."""
    shift, highest = 24 - (row // 8 * 2 + column % 2) * 8, ops.cast(UINT32, keep_prob * ops.like(keep_prob, 255))
    return word << ops.cast(UINT32, shift) <= (highest << ops.like(word, 24) | ops.like(word, 0xFFFFFF))


def _divided(position: Expr | tuple[Expr, Expr], side: int) -> tuple[Expr, Expr]:
    start, within = position if isinstance(position, tuple) else (0, position)
    return start // side + within // side, within % side


def dropped(a: Attention, value: ops.Operand, batch: ops.Operand, head: Expr, query: Any, key: Any) -> ops.Operand:
    """A position may be a pair of a tile's start and an offset. CUDA then sees which elements share a counter."""
    if a.dropout is None:
        return value
    (keep_prob, seed, offset), number = a.dropout, ops.cast(INT64, batch) * a.Q.shape[1] + head
    kept = philox.with_lets(lambda let: is_kept(let, seed, offset, number, query, key, keep_prob))
    return T.Select(kept, value, T.float32(0))


@T.macro
def tile_dropout(a: Attention, corner: tuple[Expr, ...], queries: int, keys: int) -> Callable[..., Expr]:
    """`dropped` as a function of a value, a query and a key of one tile, whose random words go through shared memory.

    In a transposed accumulator, four threads would each have to draw every counter.
    """
    if a.dropout is None:
        return lambda value, *_: value
    (keep_prob, seed, offset), (batch, head, query, key) = T.meta_var((a.dropout, corner))
    number = T.int64(batch) * a.Q.shape[1] + head
    words = T.alloc_shared((queries // _ROWS, keys // DROPOUT_COLUMNS, 32, 4), "uint32")
    for tile_row, tile_column, counter in T.Parallel(*words.shape[:3]):
        position = query // _ROWS + tile_row, key // DROPOUT_COLUMNS + tile_column, counter
        for n in (0, 1, 2, 3):
            words[tile_row, tile_column, counter, n] = philox.with_lets(
                lambda let: _random_words(let, seed, offset, number, *position)[n]
            )

    def drop(value: Expr, i: Expr, j: Expr) -> Expr:
        word = T.meta_var(words[i // _ROWS, j // DROPOUT_COLUMNS, _counter_of(i, j), j // 8 % 4])
        return T.Select(_keeps(word, i % _ROWS, j, keep_prob), value, T.float32(0))

    return drop


def dropout_scale(a: Attention) -> Any:
    """This makes up for dropout. It comes after the weights are rounded."""
    if a.dropout is None:
        return 1.0
    keep_prob = T.float32(a.dropout.keep_prob)
    return T.Select(keep_prob > 0, 1 / keep_prob, T.float32(0))
