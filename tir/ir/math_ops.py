# mypy: disable-error-code="empty-body"
"""The math ops. To add one, declare it here with `@math_op`.

That is all that `T`, the printer, the constant folder, the interpreter and `T.call_extern` need. A back end needs a
line of its own only for an op that has neither a C function nor an expansion, or for a better instruction.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from tir.ir import meaning, ops
from tir.ir.dtype import BOOL, FLOAT32, HANDLE, INT32, INT64, UINT32, VOID, DType
from tir.ir.expr import Expr, Select, Shuffle
from tir.ir.intrinsics import INTRINSICS, Intrinsic
from tir.ir.meaning import Operation, in_float64
from tir.ir.ops import like, once

_F = TypeVar("_F", bound=Callable[..., Expr])

FUNCTIONS: dict[str, Callable[..., Expr]] = {}  # What `T` calls each math op, and the function that builds it.


def _on_floats(name: str, *args: Any) -> Expr:
    """Integer operands become float32."""
    operands = ops.promote(*args)
    dtype = operands[0].dtype
    return ops.elementwise(
        name, *(args if dtype.is_float else [ops.cast(FLOAT32.with_lanes(dtype.lanes), x) for x in operands])
    )


def _unless_whole(name: str, x: Any) -> Expr:
    value = ops.as_expr(x)
    return ops.elementwise(name, x) if value.dtype.is_float else value


def _on_int32(name: str, *args: Any) -> Expr:
    lanes = ops.promote(*args)[0].dtype.lanes
    return ops.elementwise(name, *(ops.cast(INT32.with_lanes(lanes), arg) for arg in args))


class _TypeRule(NamedTuple):
    """The operands of a math op all have one type, which is also that of its result unless it is a test."""

    noun: str  # For errors.
    accepts: Callable[[DType], bool]
    build: Callable[..., Expr] = ops.elementwise  # From the op's name and the operands as script gives them.
    is_test: bool = False


_FLOATS = _TypeRule("float", lambda dtype: dtype.is_float, _on_floats)
_ROUNDED = _FLOATS._replace(build=_unless_whole)
_TESTED = _FLOATS._replace(is_test=True)
_NUMBERS = _TypeRule("number", lambda dtype: dtype.is_float or dtype.is_integer)
_INTEGERS = _TypeRule("integer", lambda dtype: dtype.is_integer)
_BITS = _TypeRule("integer", lambda dtype: dtype.is_integer or dtype.is_bool)
_INT32S = _TypeRule("int32", lambda dtype: dtype.element is INT32, _on_int32)
_FLOAT32S = _TypeRule("float32", lambda dtype: dtype.element is FLOAT32, _on_floats)
_VALUES = _TypeRule("value", lambda dtype: dtype.bits > 0)


def math_op(
    compute: Operation, types: _TypeRule = _FLOATS, *, libm: str | bool = False, **fields: Any
) -> Callable[[_F], _F]:
    """Make the record of an op, and the function that builds it, from a function that has no body.

    That function gives the name, the docstring and the operands, after which `dtype` is accepted and ignored, as
    TVM prints it. `libm=True` says that C has the same name for it. `fields` are further ones of `Intrinsic`.
    """

    def declare(stub: _F) -> _F:
        name, arity = stub.__name__, stub.__code__.co_argcount - 1
        params = stub.__code__.co_varnames[:arity]

        def rule(given: Sequence[DType], stated: DType) -> DType | None:
            if len(given) != arity or not types.accepts(given[0]) or any(dtype is not given[0] for dtype in given):
                return None
            return BOOL.with_lanes(given[0].lanes) if types.is_test else given[0]

        @functools.wraps(stub)
        def build(*args: Any, **keywords: Any) -> Expr:
            stub(*args, **keywords)  # Python refuses the arguments that do not fit the signature.
            return types.build(name, *args[:arity], *(keywords[param] for param in params[len(args) :]))

        takes = f"one {types.noun}" if arity == 1 else f"{arity} {types.noun}s of one type"
        c_name = name if libm is True else libm or None
        Intrinsic(name, takes, rule, arity=arity, compute=compute, libm=c_name, **fields)
        FUNCTIONS[name] = build
        return cast(_F, build)

    return declare


# Exponentials, logarithms and powers.


@math_op(in_float64(np.exp), libm=True)
def exp(x: Any, dtype: Any = None) -> Expr:
    """e to the power `x`."""


@math_op(in_float64(np.exp2), libm=True)
def exp2(x: Any, dtype: Any = None) -> Expr:
    """2 to the power `x`."""


@math_op(in_float64(lambda x: np.power(10.0, x)), libm=True)
def exp10(x: Any, dtype: Any = None) -> Expr:
    """10 to the power `x`."""


@math_op(in_float64(np.expm1), libm=True)
def expm1(x: Any, dtype: Any = None) -> Expr:
    """`exp(x) - 1`, accurate near zero."""


@math_op(in_float64(np.log), libm=True)
def log(x: Any, dtype: Any = None) -> Expr:
    """The natural logarithm."""


@math_op(in_float64(np.log2), libm=True)
def log2(x: Any, dtype: Any = None) -> Expr:
    """The logarithm to base 2. For integers, see `T.ceil_log2`."""


@math_op(in_float64(np.log10), libm=True)
def log10(x: Any, dtype: Any = None) -> Expr:
    """The logarithm to base 10."""


@math_op(in_float64(np.log1p), libm=True)
def log1p(x: Any, dtype: Any = None) -> Expr:
    """`log(1 + x)`, accurate near zero."""


@math_op(in_float64(meaning.power), libm=True)
def pow(x: Any, y: Any, dtype: Any = None) -> Expr:
    """`x` to the power `y`."""


@math_op(np.sqrt, libm=True)
def sqrt(x: Any, dtype: Any = None) -> Expr:
    """The square root."""


@math_op(lambda x: np.reciprocal(np.sqrt(x)), expansion=lambda x: like(x, 1) / sqrt(x))
def rsqrt(x: Any, dtype: Any = None) -> Expr:
    """`1 / sqrt(x)`."""


@math_op(in_float64(np.cbrt), libm=True)
def cbrt(x: Any, dtype: Any = None) -> Expr:
    """The cube root."""


@math_op(in_float64(np.hypot), libm=True)
def hypot(x: Any, y: Any, dtype: Any = None) -> Expr:
    """`sqrt(x * x + y * y)`, without overflow on the way."""


@math_op(in_float64(lambda x: 1 / (1 + np.exp(-x))), expansion=lambda x: like(x, 1) / (like(x, 1) + exp(-x)))
def sigmoid(x: Any, dtype: Any = None) -> Expr:
    """`1 / (1 + exp(-x))`."""


# Trigonometric and hyperbolic functions.


@math_op(in_float64(np.sin), libm=True)
def sin(x: Any, dtype: Any = None) -> Expr:
    """The sine."""


@math_op(in_float64(np.cos), libm=True)
def cos(x: Any, dtype: Any = None) -> Expr:
    """The cosine."""


@math_op(in_float64(np.tan), libm=True)
def tan(x: Any, dtype: Any = None) -> Expr:
    """The tangent."""


@math_op(in_float64(np.arcsin), libm=True)
def asin(x: Any, dtype: Any = None) -> Expr:
    """The inverse sine."""


@math_op(in_float64(np.arccos), libm=True)
def acos(x: Any, dtype: Any = None) -> Expr:
    """The inverse cosine."""


@math_op(in_float64(np.arctan), libm=True)
def atan(x: Any, dtype: Any = None) -> Expr:
    """The inverse tangent."""


@math_op(in_float64(np.arctan2), libm=True)
def atan2(x: Any, y: Any, dtype: Any = None) -> Expr:
    """The angle of the point `(y, x)`: the inverse tangent of `x / y`, in the right quadrant."""


@math_op(in_float64(np.sinh), libm=True)
def sinh(x: Any, dtype: Any = None) -> Expr:
    """The hyperbolic sine."""


@math_op(in_float64(np.cosh), libm=True)
def cosh(x: Any, dtype: Any = None) -> Expr:
    """The hyperbolic cosine."""


@math_op(in_float64(np.tanh), libm=True)
def tanh(x: Any, dtype: Any = None) -> Expr:
    """The hyperbolic tangent."""


@math_op(in_float64(np.arcsinh), libm=True)
def asinh(x: Any, dtype: Any = None) -> Expr:
    """The inverse hyperbolic sine."""


@math_op(in_float64(np.arccosh), libm=True)
def acosh(x: Any, dtype: Any = None) -> Expr:
    """The inverse hyperbolic cosine."""


@math_op(in_float64(np.arctanh), libm=True)
def atanh(x: Any, dtype: Any = None) -> Expr:
    """The inverse hyperbolic tangent."""


# Special functions.


@math_op(in_float64(np.vectorize(math.erf, otypes=[np.float64])), libm=True)
def erf(x: Any, dtype: Any = None) -> Expr:
    """The error function."""


@math_op(in_float64(np.vectorize(math.erfc, otypes=[np.float64])), libm=True)
def erfc(x: Any, dtype: Any = None) -> Expr:
    """`1 - erf(x)`, accurate for large `x`."""


@math_op(in_float64(lambda x: meaning.from_libm("tgamma")(x)), libm=True)
def tgamma(x: Any, dtype: Any = None) -> Expr:
    """The gamma function."""


@math_op(in_float64(lambda x: meaning.from_libm("lgamma")(x)), libm=True)
def lgamma(x: Any, dtype: Any = None) -> Expr:
    """The logarithm of the gamma function's absolute value."""


# Rounding, and arithmetic on floats.


@math_op(np.floor, _ROUNDED, libm=True, folds_floats=True)
def floor(x: Any, dtype: Any = None) -> Expr:
    """Round down."""


@math_op(np.ceil, _ROUNDED, libm=True, folds_floats=True)
def ceil(x: Any, dtype: Any = None) -> Expr:
    """Round up."""


@math_op(np.trunc, _ROUNDED, libm=True, folds_floats=True)
def trunc(x: Any, dtype: Any = None) -> Expr:
    """Round towards zero."""


@math_op(np.rint, _ROUNDED, libm="rint", folds_floats=True)
def round(x: Any, dtype: Any = None) -> Expr:
    """Round to the nearest integer, with ties to even."""


@math_op(np.rint, _ROUNDED, libm=True, folds_floats=True, expansion=round)
def nearbyint(x: Any, dtype: Any = None) -> Expr:
    """The same as `T.round`."""


@math_op(np.abs, _NUMBERS, libm="fabs", folds_floats=True)
def abs(x: Any, dtype: Any = None) -> Expr:
    """The absolute value. That of the lowest integer wraps to itself."""


@math_op(np.copysign, libm=True)
def copysign(x: Any, y: Any, dtype: Any = None) -> Expr:
    """`x` with the sign of `y`."""


@math_op(np.fmod, libm=True)
def fmod(x: Any, y: Any, dtype: Any = None) -> Expr:
    """The remainder of `x / y`, with the sign of `x`."""


@math_op(np.nextafter, libm=True, compute_narrow=meaning.next_narrow)
def nextafter(x: Any, y: Any, dtype: Any = None) -> Expr:
    """The float next to `x` in the direction of `y`."""


@math_op(np.fmin, libm=True)
def fmin(x: Any, y: Any, dtype: Any = None) -> Expr:
    """The smaller value, or the one that is not NaN."""


@math_op(np.fmax, libm=True)
def fmax(x: Any, y: Any, dtype: Any = None) -> Expr:
    """The larger value, or the one that is not NaN."""


@math_op(meaning.float_minimum)
def minimum(x: Any, y: Any, dtype: Any = None) -> Expr:
    """The smaller value, or NaN if either is."""


@math_op(meaning.float_maximum)
def maximum(x: Any, y: Any, dtype: Any = None) -> Expr:
    """The larger value, or NaN if either is."""


@math_op(meaning.fused_multiply_add, libm=True)
def fma(x: Any, y: Any, z: Any, dtype: Any = None) -> Expr:
    """`x * y + z`, rounded once."""


@math_op(np.multiply)
def mul_rn(x: Any, y: Any, dtype: Any = None) -> Expr:
    """`x * y`, rounded to nearest. It is never contracted with an addition into an FMA."""


MUL_RN = INTRINSICS["mul_rn"]

_TF32_BITS = 0xFFFFE000


def _as_tf32(x: Expr) -> Expr:
    words = UINT32.with_lanes(x.dtype.lanes)
    return ops.reinterpret(x.dtype, ops.reinterpret(words, x) & ops.const(_TF32_BITS, words))


@math_op(lambda x: (x.view(np.uint32) & np.uint32(_TF32_BITS)).view(np.float32), _FLOAT32S, expansion=_as_tf32)
def tf32(x: Any, dtype: Any = None) -> Expr:
    """A float32 without its last 13 bits. A GEMM of two such factors is scheduled for the tensor cores."""


TF32 = INTRINSICS["tf32"]


# Tests of floats.


@math_op(np.isnan, _TESTED, folds_floats=True, expansion=lambda x: once(x, lambda x: x != x))
def isnan(x: Any, dtype: Any = None) -> Expr:
    """Whether `x` is NaN."""


@math_op(np.isinf, _TESTED, folds_floats=True, expansion=lambda x: abs(x) == like(x, math.inf))
def isinf(x: Any, dtype: Any = None) -> Expr:
    """Whether `x` is infinite."""


@math_op(np.isfinite, _TESTED, folds_floats=True, expansion=lambda x: abs(x) < like(x, math.inf))
def isfinite(x: Any, dtype: Any = None) -> Expr:
    """Whether `x` is neither infinite nor NaN."""


# Bits. NumPy shifts every bit out when the count is negative or at least the width, and so does tir.


@math_op(np.left_shift, _INTEGERS)
def shift_left(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`a << b`. A count that is negative or at least the width gives 0."""


@math_op(np.right_shift, _INTEGERS)
def shift_right(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`a >> b`, which keeps the sign. A count that is negative or at least the width shifts every bit out."""


@math_op(np.bitwise_and, _BITS)
def bitwise_and(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`a & b`."""


@math_op(np.bitwise_or, _BITS)
def bitwise_or(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`a | b`."""


@math_op(np.bitwise_xor, _BITS)
def bitwise_xor(a: Any, b: Any, dtype: Any = None) -> Expr:
    """`a ^ b`."""


@math_op(np.invert, _BITS)
def bitwise_not(x: Any, dtype: Any = None) -> Expr:
    """`~x`."""


@math_op(meaning.popcount, _INTEGERS)
def popcount(x: Any, dtype: Any = None) -> Expr:
    """The population count: how many bits are set."""


@math_op(lambda x: x.dtype.type(x.dtype.itemsize * 8) - meaning.bit_length(x), _INTEGERS)
def clz(x: Any, dtype: Any = None) -> Expr:
    """The number of leading zero bits. It has the type of `x`."""


@math_op(
    meaning.ceil_log2,
    _INTEGERS,
    expansion=lambda x: like(x, x.dtype.bits) - clz(ops.maximum(x, like(x, 1)) - like(x, 1)),
)
def ceil_log2(x: Any, dtype: Any = None) -> Expr:
    """The least `k` for which `2 ** k >= x`, exactly. It is 0 if `x` is at most 1."""


# Hints.


@math_op(lambda x: x, _VALUES, folds_floats=True, expansion=lambda x: x)
def likely(x: Any, dtype: Any = None) -> Expr:
    """`x`, which is usually true."""


@math_op(lambda x: x, _VALUES, expansion=lambda x: x)
def tvm_thread_invariant(x: Any, dtype: Any = None) -> Expr:
    """`x`, with the promise that it is the same in every thread of a block."""


# Fixed-point arithmetic.


def _fixed_point(x: Expr, y: Expr, q: Expr, left: Expr, right: Expr) -> Expr:
    wide = INT64.with_lanes(x.dtype.lanes)
    product = (ops.cast(wide, x) << ops.cast(wide, left)) * ops.cast(wide, y)
    rounded = once(ops.cast(wide, right + q), lambda shift: (product + (like(shift, 1) << (shift - 1))) >> shift)
    return ops.cast(x.dtype, rounded)


@math_op(
    lambda x, y, q, s: meaning.fixed_point_multiply(x, y, q, np.maximum(s, 0), np.maximum(-s, 0)),
    _INT32S,
    expansion=lambda x, y, q, s: once(s, lambda s: _fixed_point(x, y, q, ops.maximum(s, 0), ops.maximum(-s, 0))),
)
def q_multiply_shift(x: Any, y: Any, q: Any, s: Any, dtype: Any = None) -> Expr:
    """`x * y * 2 ** s` for a fixed-point `y` with `q` fractional bits, rounded with halves up."""


@math_op(
    lambda x, y, left, right, q, shifts_left, _: meaning.fixed_point_multiply(
        x, y, q, meaning.choose(shifts_left != 0, left, np.int32(0)), right
    ),
    _INT32S,
    expansion=lambda x, y, left, right, q, shifts_left, _: _fixed_point(
        x, y, q, Select(shifts_left != 0, left, like(left, 0)), right
    ),
)
def q_multiply_shift_per_axis(
    x: Any, y: Any, ls: Any, rs: Any, q: Any, is_lshift_required: Any, is_rshift_required: Any, dtype: Any = None
) -> Expr:
    """`T.q_multiply_shift`, with the left shift `ls` and the right shift `rs` given separately."""


# Across the lanes of vectors.


def _half_type(types: Sequence[DType], stated: DType) -> DType | None:
    if len(types) == 1 and not types[0].is_computable:  # Such as a scalable vector, which script only holds.
        return stated
    return types[0].with_lanes(types[0].lanes // 2) if len(types) == 1 and types[0].lanes % 2 == 0 else None


def _half(name: str, which: int) -> Intrinsic:
    def expand(vector: Expr) -> Expr:
        count = vector.dtype.lanes // 2
        return Shuffle((vector,), tuple(range(which * count, (which + 1) * count)))

    return Intrinsic(name, "a vector with an even number of lanes", _half_type, states_type=True, expansion=expand)


def _joined_type(types: Sequence[DType], stated: DType) -> DType | None:
    if len(types) != 2 or types[0] is not types[1] or types[0] in (HANDLE, VOID):
        return None
    return types[0].with_lanes(types[0].lanes * 2) if types[0].is_computable else stated


def _dp4a_type(types: Sequence[DType], stated: DType) -> DType | None:
    are_bytes = len(types) == 3 and all(dtype in ("int8x4", "uint8x4") for dtype in types[:2])
    return types[2] if are_bytes and types[2] in (INT32, UINT32) else None


def _expand_dp4a(a: Expr, b: Expr, accumulator: Expr) -> Expr:
    wide = accumulator.dtype.with_lanes(4)
    return once(
        ops.cast(wide, a) * ops.cast(wide, b),
        lambda products: functools.reduce(ops.add, [*(ops.extract(products, lane) for lane in range(4)), accumulator]),
    )


VECTOR_LOW, VECTOR_HIGH = _half("vectorlow", 0), _half("vectorhigh", 1)
VECTOR_COMBINE = Intrinsic(
    "vectorcombine", "two vectors of one type", _joined_type, states_type=True, expansion=lambda *parts: ops.pack(parts)
)
DP4A = Intrinsic("dp4a", "two vectors of four 8-bit integers, and a 32-bit integer", _dp4a_type, expansion=_expand_dp4a)
