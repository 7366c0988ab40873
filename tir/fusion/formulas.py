"""What each elementwise op computes. The operands are variables or constants, so a formula may repeat them."""

import functools
import math
from collections.abc import Callable, Sequence

from tir.ir import BOOL, DType, Expr, FloatImm, Select, intrinsics, math_ops, ops, philox
from tir.ir.ops import elementwise, like
from tir.ir.philox import LetBinder
from tir.kernels.attention_dropout import is_kept


def _unsigned(x: Expr) -> Expr:
    return ops.cast(f"uint{x.dtype.bits}", x)


def _extremum(name: str, of_integers: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: elementwise(name, a, b) if a.dtype.is_float else of_integers(a, b)


def _rounding(name: str) -> Callable[[Expr], Expr]:
    return lambda x: elementwise(name, x) if x.dtype.is_float else x


def _float_test(test: Callable[[Expr], Expr], of_integers: bool) -> Callable[[Expr], Expr]:
    return lambda x: test(x) if x.dtype.is_float else ops.const(of_integers, BOOL)


def _from_c(name: str) -> Callable[[Expr], Expr]:
    return lambda x: ops.call(intrinsics.CALL_PURE_EXTERN, name + "f" * (x.dtype.bits == 32), x, dtype=x.dtype)


def _fmod(a: Expr, b: Expr) -> Expr:
    return elementwise("fmod", a, b) if a.dtype.is_float else ops.truncmod(a, b)


def _signbit(x: Expr) -> Expr:
    return (elementwise("copysign", like(x, 1), x) if x.dtype.is_float else x) < like(x, 0)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Exact at both ends."""
    return Select(weight < 0.5, start + weight * (end - start), end - (end - start) * (like(weight, 1) - weight))


def _remainder(let: LetBinder, dtype: DType, a: Expr, b: Expr) -> Expr:
    if dtype.is_integer:
        return ops.floormod(a, b)
    rest, zero = let(_fmod(a, b)), like(a, 0)
    return Select(ops.logical_and(rest != zero, ops.bitwise_xor(rest < zero, b < zero)), rest + b, rest)


def _power(let: LetBinder, dtype: DType, base: Expr, exponent: Expr) -> Expr:
    one = like(base, 1)
    if dtype.is_float:
        products = {1.0: base, 2.0: base * base, 3.0: base * base * base, -1.0: one / base}
        is_small = isinstance(exponent, FloatImm) and exponent.value in products
        return products[float(exponent)] if is_small else elementwise("pow", base, exponent)
    known = ops.constant_value(exponent)
    result, square = one, base
    for place in range(dtype.highest.bit_length() if known is None or known < 0 else known.bit_length()):
        result = let(result * ops.if_then_else((exponent >> like(base, place) & one) == one, square, one))
        square = let(square * square)
    is_fraction = ops.logical_and(exponent < like(base, 0), abs(base) != one)
    return ops.if_then_else(is_fraction, like(base, 0), result)


def _gcd(let: LetBinder, dtype: DType, a: Expr, b: Expr) -> Expr:
    """Euclid's algorithm with the remainder nearest to zero, which at least halves in each iteration."""
    large, small = let(_unsigned(abs(a))), let(_unsigned(abs(b)))
    for _ in range(dtype.bits):
        divisor = let(ops.maximum(small, like(small, 1)))
        rest = let(ops.truncmod(large, divisor))
        large, small = let(Select(small == like(small, 0), large, small)), let(ops.minimum(rest, divisor - rest))
    return ops.cast(dtype, large)


def _between(let: LetBinder, dtype: DType, unit: Expr, low: Expr, high: Expr) -> Expr:
    """A value that would round up to `high` becomes `low`, which has only half of its share otherwise."""
    value = let(ops.cast(dtype, low + unit * (high - low)))
    return Select(value == ops.cast(dtype, high), ops.cast(dtype, low), value)


def _ordered_bits(let: LetBinder, dtype: DType, x: Expr) -> Expr:
    """From floats to integers that have the same order, or back. All but the sign of a negative number is inverted."""
    bits = let(ops.reinterpret(dtype, x)) if dtype.is_integer else x
    flipped = bits ^ (bits >> like(bits, dtype.bits - 1) & like(bits, bits.dtype.highest))
    return flipped if dtype.is_integer else ops.reinterpret(dtype, flipped)


C_FUNCTIONS = ("erfinv", "erfcinv", "erfcx", "j0", "j1", "y0", "y1")
DIVISIONS = ("div", "fmod", "mod", "remainder")

FORMULAS: dict[str, Callable[..., Expr]] = {
    # An op is the IR's math op of the same name, unless it has another formula below.
    **{name: functools.partial(elementwise, name) for name in math_ops.FUNCTIONS},
    **{name: _rounding(name) for name in ("ceil", "floor", "round", "trunc")},
    **{name: _from_c(name) for name in C_FUNCTIONS},
    **{name: getattr(ops, name) for name in ("add", "sub", "mul", "logical_not")},
    "copy": lambda x: x,
    "neg": ops.negate,
    "div": ops.truncdiv,
    "truediv": ops.truncdiv,
    "fmod": _fmod,
    "mod": _fmod,
    "reciprocal": lambda x: like(x, 1) / x,
    "maximum": _extremum("maximum", ops.maximum),
    "minimum": _extremum("minimum", ops.minimum),
    "relu": lambda x: FORMULAS["maximum"](x, like(x, 0)),
    "silu": lambda x: x / (like(x, 1) + elementwise("exp", -x)),
    "frac": lambda x: x - FORMULAS["trunc"](x),
    "sign": lambda x: ops.cast(x.dtype, x > like(x, 0)) - ops.cast(x.dtype, x < like(x, 0)),
    "signbit": _signbit,
    "lerp": _lerp,
    "where": Select,
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
    "logical_and": ops.bitwise_and,
    "logical_or": ops.bitwise_or,
    "bitwise_left_shift": ops.shift_left,
    "bitwise_right_shift": ops.shift_right,
    "logical_right_shift": lambda a, b: ops.cast(a.dtype, _unsigned(a) >> _unsigned(b)),
    "isnan": _float_test(functools.partial(elementwise, "isnan"), False),
    "isinf": _float_test(functools.partial(elementwise, "isinf"), False),
    "isfinite": _float_test(functools.partial(elementwise, "isfinite"), True),
    "isposinf": _float_test(lambda x: x == like(x, math.inf), False),
    "isneginf": _float_test(lambda x: x == like(x, -math.inf), False),
    "isreal": lambda x: ops.const(True, BOOL),
}

# These also take a way to bind their intermediate results, and the type of the result.
_WITH_LETS: dict[str, Callable[..., Expr]] = {
    "cast": lambda let, dtype, x: ops.cast(dtype, x),
    "remainder": _remainder,
    "pow": _power,
    "gcd": _gcd,
    "uniform": philox.uniform,
    "normal": philox.normal,
    "between": _between,
    "ordered_bits": _ordered_bits,
    "attention_mask": lambda let, dtype, *operands: is_kept(let, *operands),
}


def formula(name: str, dtype: DType, operands: Sequence[Expr], let: LetBinder) -> Expr:
    return _WITH_LETS[name](let, dtype, *operands) if name in _WITH_LETS else FORMULAS[name](*operands)


def identity(name: str, dtype: DType) -> Expr:
    """What a reduction with this op starts from."""
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    return ops.const({"add": 0, "mul": 1, "maximum": lowest, "minimum": highest}[name], dtype)
