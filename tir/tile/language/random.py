"""A stream of random numbers for each thread, as cuRAND's Philox generator gives them."""

import math
import weakref
from typing import Any

from tir.errors import TirError
from tir.ir import UINT64, Buffer, Expr, ops
from tir.script import namespace as T
from tir.script.builder import Builder, current
from tir.script.language.tiles import enclosing_kernel

_PHILOX = "curandStatePhilox4_32_10_t"

# The seed, the sequence and the position of the last `rng_init` in each function that is being parsed.
_states: weakref.WeakKeyDictionary[Builder, tuple[Expr, Expr, Buffer]] = weakref.WeakKeyDictionary()


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Start at the word `off` of the sequence `seq`, which by default is the thread's number in the grid."""
    if generator != _PHILOX:
        raise TirError(f"the only generator is {_PHILOX!r}, not {generator!r}")
    if seq is None:
        kernel, seq = enclosing_kernel("rng_init"), ops.const(0, UINT64)
        for launch in reversed([*kernel.threads, *kernel.blocks]):
            seq = seq * ops.cast(UINT64, launch.extent) + ops.cast(UINT64, launch.var)
    key, sequence = (T.LetStmt(ops.cast(UINT64, each)) for each in (seed, seq))
    _states[current("rng_init")] = key, sequence, T.alloc_var(UINT64, ops.cast(UINT64, off))


def rng_rand() -> Expr:
    """The next uint32 of the stream."""
    if (state := _states.get(current("rng_rand"))) is None:
        raise TirError("T.rng_rand needs a T.rng_init before it")
    seed, sequence, position = state
    at = T.LetStmt(position[0])
    T.buffer_store(position, at + 1, 0)
    words = T.LetStmt(T.philox(seed, at // 4, sequence))
    word = ops.extract(words, 0)
    for lane in (1, 2, 3):
        word = T.Select(at % 4 == lane, ops.extract(words, lane), word)
    return word


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Expr:
    """The next float of the stream: uniform in (0, 1], or "normal" by the Box-Muller transform."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise TirError(f'a random float has 32 or 64 bits and is "uniform" or "normal", not {bit!r} and {dist!r}')
    if dist == "normal":
        radius, turn = T.LetStmt(rng_rand_float(bit)), T.LetStmt(rng_rand_float(bit))
        return T.sqrt(-2 * T.log(radius)) * T.sin(math.tau * turn)
    return T.cast(rng_rand(), f"float{bit}") * 2.0**-32 + 2.0**-33
