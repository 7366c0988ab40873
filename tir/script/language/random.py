"""Counter-based random numbers: each is a function of its operands alone."""

from typing import Any

from tir.ir import UINT64, Expr, ops
from tir.ir.expr import require_integer
from tir.ir.intrinsics import Intrinsic
from tir.ir.philox import PHILOX, RAND, RANDN


def _call(op: Intrinsic, *operands: Any) -> Expr:
    for operand in operands:
        require_integer(f"each operand of T.{op.name}", ops.as_expr(operand))
    return ops.call(op, *(ops.cast(UINT64, operand) for operand in operands))


def philox(seed: Any, offset: Any, sequence: Any = 0) -> Expr:
    """The uint32x4 of Philox4x32-10, for the key `seed` and the counter with `offset` low and `sequence` high."""
    return _call(PHILOX, seed, offset, sequence)


def rand(seed: Any, offset: Any) -> Expr:
    """The float32 at `offset` in a stream that is uniform from 0 up to but not including 1."""
    return _call(RAND, seed, offset)


def randn(seed: Any, offset: Any) -> Expr:
    """The float32 at `offset` in a stream with the standard normal distribution."""
    return _call(RANDN, seed, offset)
