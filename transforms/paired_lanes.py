"""The vector operations on narrow floats that a GPU does two lanes at a time, with the same result as lane by lane.

They are found in the form that LegalizeHalfPrecision leaves. ptxas itself pairs the casts from float32 to half floats.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tir.ir import FLOAT16, FLOAT32, UINT32, Add, Broadcast, Call, Cast, DType, Expr, FloatImm, Max, Min, Mul, Sub, ops
from tir.ir.target import Gpu

_SIGNS = 0x80008000


class PairedForm(NamedTuple):
    make: Callable[..., Expr]  # From two lanes of each operand. The result may have yet to be widened.
    operands: Sequence[Expr]


def paired_form(cast: Cast, gpu: Gpu) -> PairedForm | None:
    value, target = cast.value, cast.dtype.element
    if cast.dtype.lanes % 2:
        return None
    if "fp8_conversions" in gpu.features:
        to_halves = functools.partial(Cast, FLOAT16.with_lanes(2))
        match value:
            case Cast(wide, narrow) if narrow.dtype.is_float8 and (wide.element, target) == (FLOAT32, FLOAT16):
                return PairedForm(to_halves, [narrow])
            case _ if value.dtype.is_float8 and target is FLOAT32:
                return PairedForm(to_halves, [value])
            case _ if value.dtype.element is FLOAT32 and target.is_float8:
                return PairedForm(functools.partial(Cast, target.with_lanes(2)), [value])
    return _without_widening(cast, gpu)


def native_half_operation(cast: Cast, gpu: Gpu) -> Expr | None:
    """A scalar sum or product has an instruction too, which saves three conversions."""
    form = _without_widening(cast, gpu)
    return form.make(*form.operands) if form and form.make in (Add, Sub, Mul) else None


def _without_widening(cast: Cast, gpu: Gpu) -> PairedForm | None:
    value, target = cast.value, cast.dtype.element
    if not target.is_half or value.dtype.element is not FLOAT32 or not (form := _operation(value, target, gpu)):
        return None
    operands = [half for each in form.operands if (half := _before_widening(each, target)) is not None]
    return form._replace(operands=operands) if len(operands) == len(form.operands) else None


def _operation(wide: Expr, half: DType, gpu: Gpu) -> PairedForm | None:
    """An FMA is not among them: float32 rounds its result, and the cast then rounds it again."""
    has_arithmetic = half is FLOAT16 or "bfloat16_fma" in gpu.features
    match wide:
        case Mul(a, Broadcast(FloatImm(_, -1))):
            return PairedForm(lambda x: ops.reinterpret(x.dtype, _bits(x) ^ ops.const(_SIGNS, UINT32)), [a])
        case Call(_, op, args) if op.name == "abs":
            return PairedForm(lambda x: ops.reinterpret(x.dtype, _bits(x) & ~ops.const(_SIGNS, UINT32)), args)
        case Add(a, b) | Sub(a, b) | Mul(a, b) if has_arithmetic:
            return PairedForm(type(wide), [a, b])
        case Call(_, op, args) if op.name == "mul_rn" and has_arithmetic:
            return PairedForm(Mul, args)
        case Min(a, b) | Max(a, b) if half is FLOAT16 or "bfloat16_comparisons" in gpu.features:
            return PairedForm(type(wide), [a, b])
    return None


def _bits(pair: Expr) -> Expr:
    return ops.reinterpret(UINT32, pair)


def _before_widening(wide: Expr, half: DType) -> Expr | None:
    match wide:
        case Cast(_, value) if value.dtype.element is half:
            return value
        case FloatImm(_, number) if half.nearest(number) == number:
            return ops.const(number, half)
        case Broadcast(value, lanes) if (narrow := _before_widening(value, half)) is not None:
            return Broadcast(narrow, lanes)
    return None
