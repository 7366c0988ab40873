"""Conversions between float32 and the floats of at most 8 bits, for targets that have no instruction for them."""

import math

from tir.ir import FLOAT16, FLOAT32, UINT8, UINT32, DType, Expr, Let, Min, Select, Var, ops
from tir.ir.ops import like


def decoded(code: Expr, dtype: DType) -> Expr:
    """The float32 that a uint8 stands for. It is read as a float16, which has room for its subnormals, and scaled."""
    scalar, half, lanes = dtype.scalar, FLOAT16.scalar, code.dtype.lanes
    bits = Var("bits", DType("uint16").with_lanes(lanes))
    all_ones = like(bits, (1 << scalar.bits - 1) - 1)
    sign = bits >> like(bits, scalar.bits - 1) << like(bits, 15)
    moved = sign | (bits & all_ones) << like(bits, half.mantissa_bits - scalar.mantissa_bits)
    value = ops.cast(FLOAT32.with_lanes(lanes), ops.reinterpret(FLOAT16.with_lanes(lanes), moved))
    if scalar.bias != half.bias:
        value *= like(value, 2.0 ** (half.bias - scalar.bias))
    if scalar.largest and dtype.is_float8:
        value = Select(ops.equal(bits & all_ones, all_ones), like(value, math.nan), value)
    return Let(bits, ops.cast(bits.dtype, code), value)


def encoded(value: Expr, dtype: DType) -> Expr:
    """The bits, as a uint8, of the value that is nearest to a float32. With no NaN in `dtype`, that saturates too."""
    scalar, single, lanes = dtype.scalar, FLOAT32.scalar, value.dtype.lanes
    bits, size = (Var(name, UINT32.with_lanes(lanes)) for name in ("bits", "size"))

    def pattern(number: float) -> Expr:
        return like(bits, FLOAT32.bit_pattern(number))

    magnitude, dropped = bits & like(bits, 0x7FFFFFFF), single.mantissa_bits - scalar.mantissa_bits
    to_even = (size >> like(bits, dropped) & like(bits, 1)) + like(bits, (1 << dropped - 1) - 1)
    normal = size + to_even - like(bits, single.bias - scalar.bias << single.mantissa_bits) >> like(bits, dropped)
    # The floats from `step` up are as far apart as the subnormals of `dtype`, so the sum rounds to one of those.
    step = 2.0 ** (1 - scalar.bias + dropped)
    subnormal = ops.reinterpret(bits.dtype, ops.reinterpret(value.dtype, size) + like(value, step)) - pattern(step)
    code: Expr = Select(size < pattern(2.0 ** (1 - scalar.bias)), subnormal, normal)
    code |= bits >> like(bits, 31) << like(bits, scalar.bits - 1)
    code = Select(magnitude > pattern(math.inf), like(bits, (1 << scalar.bits - 1) - 1), code)
    clamped = Min(magnitude, pattern(scalar.largest or 2.0 ** (scalar.bias + 1)))  # The second encodes as infinity.
    return Let(bits, ops.reinterpret(bits.dtype, value), Let(size, clamped, ops.cast(UINT8.with_lanes(lanes), code)))
