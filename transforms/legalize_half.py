"""Make explicit that float16, bfloat16 and the narrower floats compute in float32."""

from tir.ir import (
    FLOAT16, FLOAT32, FLOAT64, INT32, Binary, Call, Cast, DType, Expr, Let, PrimFunc, Select, Var, ops, rewrite, walk,
)  # fmt: skip
from tir.transforms.base import prim_func_pass


@prim_func_pass
def LegalizeHalfPrecision(func: PrimFunc) -> PrimFunc:
    """
    a + b    ->    T.Cast("float16", T.Cast("float32", a) + T.Cast("float32", b))

    Afterwards a narrow float is only moved, chosen, or converted to or from float32.
    """
    if not any(expr.dtype.is_narrow_float for expr in walk(func.body, Expr)):
        return func
    return rewrite(func, {Binary: _binary, Call: _call, Cast: _cast})


def _wide(value: Expr) -> Expr:
    return ops.cast(FLOAT32.with_lanes(value.dtype.lanes), value)


def _binary(expr: Binary) -> Expr:
    return (
        ops.cast(expr.dtype, type(expr)(_wide(expr.a), _wide(expr.b)).at(expr))
        if expr.a.dtype.is_narrow_float
        else expr
    )


def _call(call: Call) -> Expr:
    if not (call.op.is_elementwise and call.args[0].dtype.is_narrow_float):
        return call
    if call.op.name == "nextafter":
        return _next_after(*call.args)
    return ops.cast(call.dtype, ops.call(call.op, *map(_wide, call.args)).at(call))


def _cast(cast: Cast) -> Expr:
    source, target = cast.value.dtype.element, cast.dtype.element
    if source is target:
        return cast.value
    if not (source.is_narrow_float or target.is_narrow_float) or FLOAT32 in (source, target):
        return cast
    middle = _rounded_to_odd(cast.value) if (source, target) == (FLOAT64, FLOAT16) else _wide(cast.value)
    return Cast(cast.dtype, middle)


def _rounded_to_odd(value: Expr) -> Expr:
    """A float64 as a float32 whose last bit records any loss, so that rounding it again is rounding once."""
    exact, near = Var("exact", value.dtype), Var("near", FLOAT32.with_lanes(value.dtype.lanes))
    bits, back = ops.reinterpret(INT32.with_lanes(value.dtype.lanes), near), ops.cast(value.dtype, near)
    odd = (bits - ops.cast(bits.dtype, abs(back) > abs(exact))) | ops.cast(bits.dtype, abs(back - exact) > 0)
    return Let(exact, value, Let(near, _wide(exact), ops.reinterpret(near.dtype, odd)))


def _next_after(a: Expr, b: Expr) -> Expr:
    start, goal = Var("start", a.dtype), Var("goal", a.dtype)
    word = DType(f"uint{8 * a.dtype.element.bytes}").with_lanes(a.dtype.lanes)
    x, y, bits, one = _wide(start), _wide(goal), ops.reinterpret(word, start), ops.const(1, word)
    adjacent = Select(ops.equal(x < y, x > 0), bits + one, bits - one)
    adjacent = Select(x == 0, ops.reinterpret(word, goal) & ops.const(1 << a.dtype.bits - 1, word) | one, adjacent)
    result = Select(x != x, start, Select(ops.logical_or(y != y, x == y), goal, ops.reinterpret(a.dtype, adjacent)))
    return Let(start, a, Let(goal, b, result))
