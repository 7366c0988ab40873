"""Random numbers from the Philox 4x32 generator of Salmon, Moraes, Dror and Shaw, as expressions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tir.ir import ops
from tir.ir.dtype import FLOAT32, FLOAT64, UINT32, UINT64, DType
from tir.ir.expr import Expr, Let, Select, Var
from tir.ir.intrinsics import Intrinsic
from tir.ir.ops import like

# Gives a value a name, so that it can be mentioned many times and computed once.
LetBinder: TypeAlias = Callable[[Expr], Expr]

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def _halves(value: Expr) -> list[Expr]:
    bits = ops.cast(UINT64, value)
    return [ops.cast(UINT32, bits), ops.cast(UINT32, bits >> like(bits, 32))]


def philox(let: LetBinder, seed: Expr, offset: Expr, sequence: Expr, rounds: int = _ROUNDS) -> list[Expr]:
    """Four random words. The counter is `offset` in its low half and `sequence` in its high half."""
    key, words = [let(half) for half in _halves(seed)], [*_halves(let(offset)), *_halves(let(sequence))]
    for _ in range(rounds):
        (low0, high0), (low2, high2) = (
            _halves(let(ops.cast(UINT64, word) * ops.const(multiplier, UINT64)))
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [let(high2 ^ words[1] ^ key[0]), low2, let(high0 ^ words[3] ^ key[1]), low0]
        key = [let(half + like(half, increment)) for half, increment in zip(key, _KEY_INCREMENTS, strict=True)]
    return words


def select(let: LetBinder, values: list[Expr], position: Expr) -> Expr:
    result, position = values[-1], let(position)
    for at in reversed(range(len(values) - 1)):
        result = Select(position == at, values[at], result)
    return let(result)


def _unit_uniforms(let: LetBinder, dtype: DType, seed: Expr, offset: Expr, position: Expr, count: int) -> list[Expr]:
    """`count` numbers from 0 up to 1 for one position. Neighbours share the four words of a counter."""
    per_counter = 4 // (count * dtype.bits // 32)
    words = philox(let, seed, offset, position // per_counter)
    if dtype is FLOAT64:
        wide = [ops.cast(UINT64, word) for word in words]
        words = [high << like(high, 32) | low for low, high in zip(wide[::2], wide[1::2], strict=True)]
    digits = 53 if dtype is FLOAT64 else 24
    own = [select(let, words[at::count], position % per_counter) for at in range(count)]
    return [ops.cast(dtype, word >> like(word, dtype.bits - digits)) * ops.const(2.0**-digits, dtype) for word in own]


def uniform(let: LetBinder, dtype: DType, seed: Expr, offset: Expr, position: Expr) -> Expr:
    return _unit_uniforms(let, dtype, seed, offset, position, 1)[0]


def normal(let: LetBinder, dtype: DType, seed: Expr, offset: Expr, position: Expr) -> Expr:
    """By the method of Box and Muller."""
    length, turn = _unit_uniforms(let, dtype, seed, offset, position, 2)
    radius = ops.elementwise("sqrt", like(length, -2) * ops.elementwise("log", like(length, 1) - length))
    return radius * ops.elementwise("cos", turn * like(turn, 2 * math.pi))


def with_lets(formula: Callable[..., Expr], *operands: Expr) -> Expr:
    """`formula(let, *operands)` as one expression."""
    lets: list[tuple[Var, Expr]] = []

    def let(value: Expr) -> Expr:
        if not value.child_fields:
            return value
        lets.append((Var("bits", value.dtype), value))
        return lets[-1][0]

    body = formula(let, *map(let, operands))
    for var, value in reversed(lets):
        body = Let(var, value, body)
    return body


def _declare(name: str, arity: int, result: DType, formula: Callable[..., Expr]) -> Intrinsic:
    def rule(types: Sequence[DType], stated: DType) -> DType | None:
        return result if list(types) == [UINT64] * arity else None

    return Intrinsic(name, f"{arity} integers", rule, expansion=functools.partial(with_lets, formula))


_ZERO = ops.const(0, UINT64)
PHILOX = _declare("philox", 3, UINT32.with_lanes(4), lambda *operands: ops.pack(philox(*operands)))
RAND = _declare("rand", 2, FLOAT32, lambda let, seed, position: uniform(let, FLOAT32, seed, _ZERO, position))
RANDN = _declare("randn", 2, FLOAT32, lambda let, seed, position: normal(let, FLOAT32, seed, _ZERO, position))
