"""A stream of random numbers for each thread, as cuRAND's Philox generator gives them."""

import weakref
from typing import Any

from tir.errors import TirError
from tir.ir import UINT64, Buffer, Expr, ops
from tir.script import namespace as T
from tir.script.builder import Builder, current
from tir.script.language.tiles import enclosing_kernel

# The seed, the sequence and the position of the last `rng_init` in each function that is being parsed.
_states: weakref.WeakKeyDictionary[Builder, tuple[Expr, Expr, Buffer]] = weakref.WeakKeyDictionary()


def rng_init(seed: Any, seq: Any = None, off: Any = 0) -> None:
    """Start at the word `off` of the sequence `seq`, which by default is the thread's number in the grid."""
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
