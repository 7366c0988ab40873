"""Operators, conversions and elementwise intrinsics in LLVM IR."""

from typing import Any

from llvmlite import ir

from tir.codegen.common import not_lowered
from tir.codegen.llvm import elementary
from tir.codegen.llvm.emitter import Emitter, constant, shaped, suffix, value_type
from tir.ir import (
    BFLOAT16, BOOL, FLOAT32, INT32, NE, Add, And, Binary, Call, Compare, Div, Division, DType, Max, Min, Mul, Or, Sub,
)  # fmt: skip
from tir.ir.intrinsics import INTRINSICS
from tir.runtime.native import I1, I32
from tir.runtime.processor import host_processor
from tir.runtime.signature import DIVISION_BY_ZERO, FailureKind

_INTEGER_OPERATIONS = {Add: "add", Sub: "sub", Mul: "mul", And: "and_", Or: "or_"}
_FLOAT_OPERATIONS = {Add: "fadd", Sub: "fsub", Mul: "fmul", Div: "fdiv"}

_LLVM_INTRINSICS = {
    "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven", "copysign": "copysign",
    "fma": "fma", "fmin": "minnum", "fmax": "maxnum", "minimum": "minimum", "maximum": "maximum", "popcount": "ctpop",
}  # fmt: skip
_LIBM_FUNCTIONS = {op.name: op.libm for op in INTRINSICS.values() if op.libm and not op.expansion and op.name != "abs"}
_BITWISE = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor", "bitwise_not": "not_"}
_CURRENT_ROUNDING = 4

ELEMENTWISE = (*_LLVM_INTRINSICS, *_LIBM_FUNCTIONS, *_BITWISE, "abs", "clz", "shift_left", "shift_right", "mul_rn")


def compare(e: Emitter, symbol: str, dtype: DType, a: Any, b: Any) -> Any:
    if dtype.is_float:
        return (e.b.fcmp_unordered if symbol == NE.symbol else e.b.fcmp_ordered)(symbol, a, b)
    return (e.b.icmp_signed if dtype.is_signed else e.b.icmp_unsigned)(symbol, a, b)


def binary(e: Emitter, expr: Binary, a: Any, b: Any, never_wraps: bool) -> Any:
    kind, dtype = type(expr), expr.a.dtype
    if dtype.is_narrow_float:
        raise not_lowered(expr, f"arithmetic on {dtype}")
    if isinstance(expr, Compare):
        return compare(e, expr.symbol, dtype, a, b)
    if isinstance(expr, Min | Max):
        return _extreme(e, kind is Min, dtype, a, b)
    if dtype.is_float:
        return getattr(e.b, _FLOAT_OPERATIONS[kind])(a, b, flags=e.float_flags)
    if isinstance(expr, Division):
        return _divide(e, expr, a, b)
    flags = []
    if dtype.is_integer and (never_wraps or not e.analyzer.may_wrap(expr)):
        flags.append("nsw" if dtype.is_signed else "nuw")
    return getattr(e.b, _INTEGER_OPERATIONS[kind])(a, b, flags=flags)


def _extreme(e: Emitter, is_min: bool, dtype: DType, a: Any, b: Any) -> Any:
    """AVX has just this operation on floats. Given a select, LLVM often makes a blend or a slow masked store."""
    size, widest = dtype.lanes * dtype.element.bytes, host_processor().vector_bytes
    if not (dtype.is_float and widest >= 32 and size >= 32 and size.bit_count() == 1):
        return e.b.select(compare(e, "<" if is_min else ">", dtype, a, b), a, b)
    if size > widest:
        half = dtype.with_lanes(dtype.lanes // 2)
        low, high = (
            _extreme(e, is_min, half, *(_lanes(e, side, side, start, half.lanes) for side in (a, b)))
            for start in (0, half.lanes)
        )
        return _lanes(e, low, high, 0, dtype.lanes)
    name = f"{'min' if is_min else 'max'}.{'ps' if dtype.bits == 32 else 'pd'}"
    if size == 64:
        return e.call_external(f"llvm.x86.avx512.{name}.512", a.type, a, b, I32(_CURRENT_ROUNDING))
    return e.call_external(f"llvm.x86.avx.{name}.256", a.type, a, b)


def _lanes(e: Emitter, a: Any, b: Any, start: int, count: int) -> Any:
    return e.b.shuffle_vector(a, b, ir.VectorType(I32, count)(list(range(start, start + count))))


def _divide(e: Emitter, expr: Division, a: Any, b: Any) -> Any:
    """The processor would trap on a divisor of zero, so that is tested even when checks are off."""
    builder, dtype = e.b, expr.dtype
    dividends, divisors = e.analyzer.bounds(expr.a), e.analyzer.bounds(expr.b)
    if divisors.low <= 0 <= divisors.high:
        is_fine = builder.icmp_signed("!=", b, constant(0, dtype))
        if dtype.lanes > 1:
            is_fine = e.call_external(f"llvm.vector.reduce.and.{suffix(BOOL.with_lanes(dtype.lanes))}", I1, is_fine)
        e.leave_unless(is_fine, e.failure(FailureKind.PLAIN, DIVISION_BY_ZERO, expr.span))
    if min(dividends.low, divisors.low) >= 0:
        return builder.udiv(a, b) if isinstance(expr, Div) else builder.urem(a, b)
    return builder.sdiv(a, b) if isinstance(expr, Div) else builder.srem(a, b)


def cast(e: Emitter, value: Any, source: DType, target: DType) -> Any:
    b, kind = e.b, value_type(target)
    if source is target:
        return value
    if source.is_half or target.is_half:
        wide = FLOAT32.with_lanes(source.lanes)
        if source.is_half:
            return cast(e, _from_half(e, value, source), wide, target)
        return _to_half(e, cast(e, value, source, wide), target)
    if target.is_bool:
        return compare(e, "!=", source, value, constant(0, source))
    if source.is_float and target.is_float:
        return b.fpext(value, kind) if target.bits > source.bits else b.fptrunc(value, kind)
    if source.is_float:
        conversion = "fptosi" if target.is_signed else "fptoui"
        return e.call_external(f"llvm.{conversion}.sat.{suffix(target)}.{suffix(source)}", kind, value)
    if target.is_float:
        return b.sitofp(value, kind) if source.is_signed else b.uitofp(value, kind)
    return e.resize(value, source, target)


def _from_half(e: Emitter, bits: Any, dtype: DType) -> Any:
    wide, words = value_type(FLOAT32.with_lanes(dtype.lanes)), INT32.with_lanes(dtype.lanes)
    if dtype.element is BFLOAT16:
        return e.b.bitcast(e.b.shl(e.b.zext(bits, value_type(words)), constant(16, words)), wide)
    return e.b.fpext(e.b.bitcast(bits, shaped(ir.HalfType(), dtype.lanes)), wide)


def _to_half(e: Emitter, value: Any, dtype: DType) -> Any:
    b, words = e.b, INT32.with_lanes(dtype.lanes)
    if dtype.element is not BFLOAT16:
        return b.bitcast(b.fptrunc(value, shaped(ir.HalfType(), dtype.lanes)), value_type(dtype))
    bits, sixteen = b.bitcast(value, value_type(words)), constant(16, words)
    to_even = b.add(b.and_(b.lshr(bits, sixteen), constant(1, words)), constant(0x7FFF, words))
    # Rounding could carry a NaN into an infinity or a zero, so a NaN only gets its quiet bit.
    rounded = b.select(
        b.fcmp_unordered("uno", value, value), b.or_(bits, constant(0x400000, words)), b.add(bits, to_even)
    )
    return b.trunc(b.lshr(rounded, sixteen), value_type(dtype))


def elementwise(e: Emitter, call: Call, args: list[Any]) -> Any:
    name, dtype = call.op.name, call.args[0].dtype
    kind = value_type(dtype)
    if dtype.is_narrow_float or name not in ELEMENTWISE:
        raise not_lowered(call, f"T.{name} on {dtype}")
    if name == "mul_rn":
        return e.b.fmul(*args)  # Without the flag "contract".
    if name in _LLVM_INTRINSICS:
        return e.call_external(f"llvm.{_LLVM_INTRINSICS[name]}.{suffix(dtype)}", kind, *args)
    # Their accuracy rests on fused multiply-adds.
    if name in elementary.FUNCTIONS and dtype.element is FLOAT32 and host_processor().has_fma:
        return elementary.elementary(e, name, dtype, args[0])
    if name in _LIBM_FUNCTIONS:
        symbol, scalar = _LIBM_FUNCTIONS[name] + ("f" if dtype.bits == 32 else ""), value_type(dtype.element)
        return e.lanewise(dtype, lambda *lanes: e.call_external(symbol, scalar, *lanes, is_pure=True), *args)
    if name in _BITWISE:
        return getattr(e.b, _BITWISE[name])(*args)
    if name == "abs" and not dtype.is_signed:
        return e.call_external(f"llvm.fabs.{suffix(dtype)}", kind, *args) if dtype.is_float else args[0]
    if name in ("abs", "clz"):
        return e.call_external(f"llvm.{'abs' if name == 'abs' else 'ctlz'}.{suffix(dtype)}", kind, args[0], I1(0))
    if name == "shift_left":
        return e.b.shl(*args)
    return e.b.ashr(*args) if e.analyzer.bounds(call.args[0]).low < 0 else e.b.lshr(*args)
