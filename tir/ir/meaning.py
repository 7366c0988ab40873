"""The meanings of ops on NumPy values, where NumPy has no one function that is right.

The record of each op names its meaning, which the constant folder and the interpreter share. These functions
take NumPy scalars or arrays, and expect NumPy's floating-point warnings to be turned off.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tir.ir.dtype import INT32, DType

if TYPE_CHECKING:
    from tir.ir.expr import Binary
    from tir.ir.intrinsics import Intrinsic

Value: TypeAlias = Any
Operation: TypeAlias = Callable[..., Value]


def choose(condition: Value, a: Value, b: Value) -> Value:
    """`np.where` that gives a scalar for scalars."""
    return np.asarray(np.where(condition, a, b))[()]


def truncating_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return np.divide(a, b)
    return np.floor_divide(np.subtract(a, np.fmod(a, b)), b)


def lesser(a: Value, b: Value) -> Value:
    return choose(a < b, a, b)


def greater(a: Value, b: Value) -> Value:
    return choose(a > b, a, b)


def in_float64(function: Operation) -> Operation:
    """NumPy's float32 functions can be off by several units in the last place. Rounded float64 ones are not."""
    return lambda *args: np.asarray(function(*(arg.astype(np.float64) for arg in args))).astype(args[0].dtype)[()]


@functools.cache
def from_libm(name: str, arity: int = 1) -> Operation:
    """Python's `math` raises an exception where C gives an infinity or a NaN."""
    function = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * arity)((name, ctypes.CDLL(None)))
    return np.vectorize(lambda *args: function(*args), otypes=[np.float64])


def libm_function(name: str, params: Sequence[DType], result: DType, outputs: Sequence[DType]) -> Operation:
    """A function of the C library. It gives its result, and then what it stores through each of its pointers."""
    param_types = [np.ctypeslib.as_ctypes_type(dtype.numpy) for dtype in params]
    output_types = [np.ctypeslib.as_ctypes_type(dtype.numpy) for dtype in outputs]
    result = result if result.bits else INT32
    prototype = ctypes.CFUNCTYPE(
        np.ctypeslib.as_ctypes_type(result.numpy), *param_types, *[ctypes.c_void_p] * len(outputs)
    )
    function = prototype((name, ctypes.CDLL(None)))

    def call(*args: float) -> Any:
        cells = [kind() for kind in output_types]
        value = function(*args, *map(ctypes.addressof, cells))
        return (value, *[cell.value for cell in cells]) if cells else value

    for_each = np.vectorize(call, otypes=[dtype.numpy for dtype in (result, *outputs)])
    return lambda *args: [values[()] for values in (for_each(*args) if outputs else [for_each(*args)])]


def power(base: Value, exponent: Value) -> Value:
    """NumPy may take a square root for the exponent 0.5, which differs from C's `pow` at -0.0 and at -inf."""
    is_special = (exponent == 0.5) & ((base == 0) | np.isinf(base))
    return np.power(choose(is_special, np.abs(base), base), exponent)


def fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    if a.dtype == np.float64:
        return np.asarray(from_libm("fma", 3)(a, b, c))[()]
    # The product is exact in float64. Where rounding twice could matter, an inexact sum is moved to its odd neighbour,
    # so it rounds to float32 as the exact sum would.
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + addend
    result = np.array(total, np.float32)
    may_tie = (total.view(np.int64) & (1 << 29) - 1 == 1 << 28) | (np.abs(total) < 2.0**-126)
    product, addend, total = (np.broadcast_to(each, result.shape)[may_tie] for each in (product, addend, total))
    added = total - product
    error = (product - (total - added)) + (addend - added)
    must_move = (np.abs(error) > 0) & (total.view(np.int64) % 2 == 0)
    result[may_tie] = np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)
    return result[()]


def _bits(value: Value) -> Value:
    return value.view(f"u{value.dtype.itemsize}")


def popcount(value: Value) -> Value:
    bits = _bits(value).astype(np.uint64)
    ones = [(bits >> np.uint64(place)) & np.uint64(1) for place in range(value.dtype.itemsize * 8)]
    return np.sum(ones, axis=0).astype(value.dtype)


def bit_length(value: Value) -> Value:
    bits = _bits(value).astype(np.uint64)
    for distance in (1, 2, 4, 8, 16, 32):
        bits = bits | (bits >> np.uint64(distance))
    return popcount(bits).astype(value.dtype)


def ceil_log2(value: Value) -> Value:
    one = value.dtype.type(1)
    return bit_length(np.maximum(value, one) - one)


def fixed_point_multiply(x: Value, y: Value, q: Value, left: Value, right: Value) -> Value:
    """`(x << left) * y`, divided by `2 ** (q + right)` with halves rounded up."""
    product = np.multiply(np.left_shift(x.astype(np.int64), left), y)
    shift = np.add(right, q).astype(np.int64)
    return np.right_shift(np.add(product, np.left_shift(np.int64(1), shift - 1)), shift).astype(np.int32)


def next_narrow(a: Value, b: Value) -> Value:
    """`nextafter` on the bits, which unlike other operations cannot go by way of float32."""
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    bits = _bits(a)
    one, sign = bits.dtype.type(1), bits.dtype.type(1 << DType(a.dtype.name).bits - 1)
    neighbour = choose((wide_a < wide_b) == (wide_a > 0), np.add(bits, one), np.subtract(bits, one))
    neighbour = choose(wide_a == 0, (_bits(b) & sign) | one, neighbour).view(a.dtype)
    return choose(np.isnan(wide_a), a, choose(np.isnan(wide_b) | (wide_a == wide_b), b, neighbour))


def float_maximum(a: Value, b: Value) -> Value:
    """As in IEEE 754, a NaN stays, and -0.0 is less than 0.0."""
    return choose(a == b, choose(np.signbit(a), b, a), np.maximum(a, b))


def float_minimum(a: Value, b: Value) -> Value:
    return choose(a == b, choose(np.signbit(a), a, b), np.minimum(a, b))


def from_nibbles(bits: Value, dtype: DType) -> Value:
    """The values of a four-bit type that the low halves of these bytes stand for. ml_dtypes has one to a byte."""
    return (bits & np.uint8(15)).view(dtype.numpy)


def packed(values: Value) -> Value:
    """The bytes that hold four-bit values, along the last axis."""
    codes = np.pad(values.view(np.uint8), [*[(0, 0)] * (values.ndim - 1), (0, values.shape[-1] % 2)])
    return codes[..., ::2] & np.uint8(15) | codes[..., 1::2] << np.uint8(4)


def as_float32(value: Value) -> Value:
    """Looking up an array of float16 is several times as fast as NumPy's conversion."""
    is_half_array = value.dtype == np.float16 and value.ndim
    return _halves().take(value.view(np.uint16)) if is_half_array else value.astype(np.float32)


@functools.cache
def _halves() -> Value:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _rounded(value: Value, dtype: DType) -> Value:
    """On overflow, ml_dtypes would give NaN in a type that has no infinity. float4 has no NaN either."""
    largest = dtype.scalar.largest
    if dtype.is_packed and dtype.is_integer:
        return from_nibbles(value.astype(np.uint8), dtype)
    if dtype.is_packed:
        value = choose(np.isnan(value), np.float32(largest), value)
    return (np.clip(value, -largest, largest) if largest else value).astype(dtype.numpy)


def _by_way_of_float32(operation: Operation, dtype: DType) -> Operation:
    if not dtype.is_narrow_float:
        return operation

    def compute(*args: Value) -> Value:
        result = operation(*map(as_float32, args))
        return _rounded(result, dtype) if result.dtype == np.float32 else result

    return compute


def binary(kind: type["Binary"], operand_type: DType) -> Operation:
    return _by_way_of_float32(kind.compute, operand_type)


def elementwise(op: "Intrinsic", operand_type: DType) -> Operation:
    assert op.compute is not None
    if op.compute_narrow and operand_type.is_narrow_float:
        return op.compute_narrow
    return _by_way_of_float32(op.compute, operand_type)


def cast(value: Value, source: DType, target: DType) -> Value:
    if source.scalar.computes_in:
        value = as_float32(value) if source.is_narrow_float else value.astype(source.compute_type.numpy)
    if target.is_float and target.scalar.needs_ml_dtypes:
        value = value.astype(np.float32)
    if target.is_bool:
        return value != 0
    if not (source.is_float and target.is_integer):
        return _rounded(value, target)
    wide = value.astype(np.float64)
    too_high, too_low = wide >= float(target.highest + 1), wide <= float(target.lowest)
    inside = choose(too_high | too_low | np.isnan(wide), 0.0, wide).astype(target.numpy)
    return choose(
        too_high, target.numpy.type(target.highest), choose(too_low, target.numpy.type(target.lowest), inside)
    )
