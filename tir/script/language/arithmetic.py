"""Arithmetic, conversions, vector operations and random numbers. These promote their operands and fold constants.

The math ops, such as `T.exp` and `T.popcount`, are in `tir.ir.math_ops`.
"""

import functools
from typing import Any

from tir.errors import TirError
from tir.ir import UINT64, Expr, IntImm, Select, checks, intrinsics, math_ops, ops
from tir.ir.expr import require_integer
from tir.ir.intrinsics import Intrinsic
from tir.ir.philox import PHILOX, RAND, RANDN
from tir.script.builder import active_builder
from tir.script.language.types import dtype_of


def floordiv(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`a // b`, which rounds down."""
    return ops.floordiv(a, b)


def floormod(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`a % b`, which has the sign of `b`."""
    return ops.floormod(a, b)


def truncdiv(a: Any, b: Any, dtype: Any = None) -> Expr:
    """Division that rounds towards zero, as in C."""
    return ops.truncdiv(a, b)


def truncmod(a: Any, b: Any, dtype: Any = None) -> Expr:
    """The remainder with the sign of `a`, as in C."""
    return ops.elementwise("fmod", a, b) if ops.promote(a, b)[0].dtype.is_float else ops.truncmod(a, b)


def ceildiv(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`(a + b - 1) // b`, without the overflow of that sum."""
    dividend, divisor = ops.promote(a, b, may_wrap=False)
    builder, dtype = active_builder(), dividend.dtype
    is_size = not isinstance(dividend, IntImm) and not (builder and builder.depends_on_data(dividend))
    if is_size or not dtype.is_signed:
        return ops.ceildiv(a, b)

    # The form that the provers know subtracts one from the dividend, which wraps at the lowest value of its type.
    def exact(x: Expr, y: Expr) -> Expr:
        lowest = ops.const(dtype.lowest, dtype)
        at_lowest, otherwise = (lowest + (y - ops.like(y, 1))) // y, ops.ceildiv(x, y)
        if isinstance(x, IntImm):
            return at_lowest if x.value == dtype.lowest else otherwise
        return Select(ops.equal(x, lowest), at_lowest, otherwise)

    has_effect = dividend.has_effect or divisor.has_effect
    return ops.each_once([dividend, divisor], exact) if has_effect else exact(dividend, divisor)


def check_index(index: Any, extent: Any, what: str | None = None, count: Any = None) -> Expr:
    """`index`, if it and the `count - 1` after it are in `range(extent)`.

    Otherwise it fails as an access out of bounds does, and names `what`. `build` writes these where it has no proof.
    """
    details = [what or "an array", count] if count is not None else [what] * (what is not None)
    return ops.call(checks.CHECK_INDEX, index, extent, *details)


def check_divisor(divisor: Any) -> Expr:
    """`divisor`, unless it is zero. Then it fails as a division by it does. `build` writes these in kernels."""
    return ops.call(checks.CHECK_DIVISOR, divisor)


def ignore_loop_partition(condition: Any) -> Expr:
    """`condition`. In TVM, it keeps a loop from being split on it."""
    return ops.as_expr(condition)


def min(a: Any, b: Any, *more: Any, dtype: Any = None) -> Expr:
    """`a if a < b else b`, so with a NaN it is `b`."""
    return functools.reduce(ops.minimum, more, ops.minimum(a, b))


def max(a: Any, b: Any, *more: Any, dtype: Any = None) -> Expr:
    """`a if a > b else b`, so with a NaN it is `b`."""
    return functools.reduce(ops.maximum, more, ops.maximum(a, b))


def all(*conditions: Any) -> Expr:
    """Whether every condition holds."""
    return ops.all_of(conditions)


def any(*conditions: Any) -> Expr:
    """Whether some condition holds."""
    return ops.any_of(conditions)


def if_then_else(condition: Any, true_value: Any, false_value: Any, dtype: Any = None) -> Expr:
    """`true_value if condition else false_value`. The other side is never evaluated, so it can guard an index."""
    return ops.if_then_else(condition, true_value, false_value)


def cast(value: Any, dtype: Any) -> Expr:
    """`value` converted to `dtype`, or itself if it has that type."""
    return ops.typed(ops.cast(dtype_of(dtype), value))


def reinterpret(*args: Any, dtype: Any = None, value: Any = None) -> Expr:
    """`T.reinterpret(dtype, value)`: the bits of a value as another type of the same size."""
    given = [each for each in (dtype, *args, value) if each is not None]
    if len(given) != 2:
        raise TirError("T.reinterpret takes a type and a value", hint='write T.reinterpret("uint32", x)')
    stated, operand = given
    return ops.reinterpret(dtype_of(stated), operand)


def undef(dtype: Any = "int32") -> Expr:
    """A value that doesn't matter."""
    return ops.call(intrinsics.UNDEF, dtype=dtype_of(dtype))


def vectorlow(dtype: Any, vec: Any) -> Expr:
    """The first half of a vector's lanes, as a `dtype`."""
    return ops.call(math_ops.VECTOR_LOW, vec, dtype=dtype_of(dtype))


def vectorhigh(dtype: Any, vec: Any) -> Expr:
    """The second half of a vector's lanes, as a `dtype`."""
    return ops.call(math_ops.VECTOR_HIGH, vec, dtype=dtype_of(dtype))


def vectorcombine(dtype: Any, vec1: Any, vec2: Any) -> Expr:
    """Two vectors concatenated, as a `dtype`."""
    return ops.call(math_ops.VECTOR_COMBINE, vec1, vec2, dtype=dtype_of(dtype))


def dp4a(vec1: Any, vec2: Any, acc: Any = 0, dtype: Any = None) -> Expr:
    """`acc` plus the dot product of two vectors of four 8-bit integers."""
    return ops.call(math_ops.DP4A, vec1, vec2, acc)


def _random(op: Intrinsic, *operands: Any) -> Expr:
    """The generator is counter-based: each number is a function of its operands alone."""
    for operand in operands:
        require_integer(f"each operand of T.{op.name}", ops.as_expr(operand))
    return ops.call(op, *(ops.cast(UINT64, operand) for operand in operands))


def philox(seed: Any, offset: Any, sequence: Any = 0) -> Expr:
    """The uint32x4 of Philox4x32-10, for the key `seed` and the counter with `offset` low and `sequence` high."""
    return _random(PHILOX, seed, offset, sequence)


def rand(seed: Any, offset: Any) -> Expr:
    """The float32 at `offset` in a stream that is uniform from 0 up to but not including 1."""
    return _random(RAND, seed, offset)


def randn(seed: Any, offset: Any) -> Expr:
    """The float32 at `offset` in a stream with the standard normal distribution."""
    return _random(RANDN, seed, offset)
