"""Write tir's integer semantics in terms of the instructions that every target has, which leave cases undefined.

Each back end runs this on a function just before it emits it, since the last passes of the pipeline still make
divisions, and one function may be compiled for both the host and the GPU. Afterwards it may rely on these:
- There is no FloorDiv or FloorMod, and no Div or Mod of the lowest integer by -1.
- On a GPU, no divisor is zero. Host code raises an error for one, which is left to its back end.
- Each shift count is at least 0 and less than the width.
- A float that is cast to an integer is in that type's range, unless the target's own conversion saturates.
- There is no cast to or from float8, unless the target has instructions for it.
- Only a GPU has `T.dp4a`.

A guard is left out wherever bounds prove it needless.
"""

import functools
from collections.abc import Callable

from tir.extern.calls import formula_for
from tir.ir import (
    UINT8, Call, Cast, Div, Division, DType, Expr, FloorDiv, FloorMod, Let, Min, Mod, Mul, Node, PrimFunc, Select,
    Var, intrinsics, ops, walk,
)  # fmt: skip
from tir.ir.checks import CHECK_DIVISOR, has_checks
from tir.ir.math_ops import DP4A
from tir.ir.target import Gpu
from tir.transforms.kernels import BackEndRewriter
from tir.transforms.minifloats import decoded, encoded

_SHIFTS = ("shift_left", "shift_right")
_EXTERNS = (intrinsics.CALL_EXTERN, intrinsics.CALL_PURE_EXTERN)

# An operand up to this size is repeated at each use. A let would hide its bounds, and is a lambda in C++.
_MAX_REPEATED_NODES = 5


def legalize_arithmetic(func: PrimFunc, gpu: Gpu | None) -> PrimFunc:
    """`gpu` is None for host code.

    a // 8, a % 8    ->    a >> 3, a & 7
    a // 3                 T.truncdiv(a, 3) - T.Cast("int32", T.truncmod(a, 3) < 0)
    a << n                 a << n if T.Cast("uint32", n) <= 31 else 0
    """
    legalizer = _Legalizer(gpu)
    return legalizer.visit(func) if any(map(legalizer.applies_to, walk(func, Division, Call, Cast))) else func


class _Legalizer(BackEndRewriter):
    def applies_to(self, node: Node) -> bool:
        match node:
            case Call(_, op):
                return op.name in _SHIFTS or (self.gpu is None and op in (*_EXTERNS, DP4A))
            case Cast(dtype, value) if dtype.is_float8 != value.dtype.is_float8:
                return self.gpu is None or "fp8_conversions" not in self.gpu.features
            case Cast(dtype, value) if value.dtype.is_float and dtype.is_integer:
                # LLVM has a saturating conversion for every pair of types.
                return self.gpu is not None and (value.dtype, dtype) not in self.gpu.saturating_casts
        return isinstance(node, Division) and node.dtype.is_integer

    def visit_division(self, division: Division) -> Expr:
        division = self.visit_children(division)
        if not self.applies_to(division):
            return division
        a, b, dtype = division.a, division.b, division.dtype
        dividends, divisors = self.analyzer.bounds(a), self.analyzer.bounds(b)
        is_quotient = isinstance(division, Div | FloorDiv)
        if b.is_movable and (divisor := divisors.low) == divisors.high:
            # Whatever the dividend's bounds: a back end may compute a constant division before the test that gave them.
            if divisor == -1:
                return Mul(a, ops.const(-1 if is_quotient else 0, dtype))
            if divisor > 0 and divisor.bit_count() == 1 and (_rounds_down(division) or dividends.low >= 0):
                shift, mask = ops.const(divisor.bit_length() - 1, dtype), ops.const(divisor - 1, dtype)
                return a >> shift if is_quotient else a & mask
        may_overflow = dividends.low == dtype.lowest and divisors.low <= -1 <= divisors.high
        # A GPU cannot raise an error. The call has checked such a divisor, or else checks are off.
        is_checked = self.gpu is None or (isinstance(b, Call) and b.op is CHECK_DIVISOR)
        may_be_zero = not is_checked and divisors.low <= 0 <= divisors.high
        may_round_up = _rounds_down(division) and min(dividends.low, divisors.low) < 0

        def divided(x: Expr, y: Expr) -> Expr:
            x, y = _safe_operands(x, y, may_overflow, may_be_zero)
            if not may_round_up:
                return (Div if is_quotient else Mod)(x, y).at(division)
            return _named(functools.partial(_floored, division, divisors.low >= 0), dividend=x, divisor=y)

        if may_overflow or (may_be_zero and (division.has_effect or has_checks(a))):
            return _named(divided, a=a, b=b)
        return _named(functools.partial(divided, a), b=b) if may_be_zero else divided(a, b)

    def visit_call(self, call: Call) -> Expr:
        # A function that only CUDA has becomes a formula on the host, which may have shifts of its own.
        if self.gpu is None and call.op in _EXTERNS and (formula := formula_for(call)) is not None:
            return self.visit(formula)
        if self.gpu is None and call.op is DP4A and DP4A.expansion:
            return self.visit(DP4A.expansion(*call.args))
        call = self.visit_children(call)
        if call.op.name not in _SHIFTS or self.analyzer.bounds(call.args[1]).within(0, call.dtype.bits - 1):
            return call
        return _shifted_by_any_count(call)

    def visit_cast(self, cast: Cast) -> Expr:
        cast = self.visit_children(cast)
        if not self.applies_to(cast):
            return cast
        value, source = cast.value, cast.value.dtype
        if source.is_float8:
            return ops.cast(cast.dtype, decoded(ops.reinterpret(UINT8.with_lanes(source.lanes), value), source))
        if cast.dtype.is_float8:
            return ops.reinterpret(cast.dtype, encoded(value, cast.dtype))
        return _named(lambda x: _saturated(x, cast.dtype), value=value)


def _named(make: Callable[..., Expr], **operands: Expr) -> Expr:
    """`make(*operands)`, which may use each any number of times. They are evaluated once, and in order."""
    lets = {
        name: Var(name, value.dtype)
        for name, value in operands.items()
        if not value.is_movable or value.node_count > _MAX_REPEATED_NODES
    }
    result = make(*(operands | lets).values())
    for name, var in reversed(lets.items()):
        result = Let(var, operands[name], result)
    return result


def _rounds_down(division: Division) -> bool:
    return isinstance(division, FloorDiv | FloorMod)


def _safe_operands(a: Expr, b: Expr, may_overflow: bool, may_be_zero: bool) -> tuple[Expr, Expr]:
    """`a / -1` becomes `-a / 1`, which wraps, and `a / 0` becomes `0 / 1`.

    With no branch around it, the division works on vectors, and a compiler can merge it with an equal one.
    """
    zero, dividend, divisor = ops.const(0, a.dtype), a, b
    for is_needed, special, replacement in ((may_overflow, -1, zero - a), (may_be_zero, 0, zero)):
        if is_needed:
            is_special = ops.equal(b, ops.const(special, a.dtype))
            dividend = Select(is_special, replacement, dividend)
            divisor = Select(is_special, ops.const(1, a.dtype), divisor)
    return dividend, divisor


def _floored(division: Division, is_divisor_positive: bool, a: Expr, b: Expr) -> Expr:
    zero = ops.const(0, a.dtype)

    def corrected(remainder: Expr) -> Expr:
        # Truncation has rounded up if there is a remainder, and its sign is not the divisor's.
        is_up = remainder < zero if is_divisor_positive else ops.logical_and(remainder != zero, (remainder ^ b) < zero)
        if isinstance(division, FloorMod):
            return remainder + Select(is_up, b, zero)
        return Div(a, b).at(division) - Cast(a.dtype, is_up)

    return _named(corrected, remainder=Mod(a, b).at(division))


def _shifted_by_any_count(shift: Call) -> Expr:
    """A count that is negative, or at least the width, shifts every bit out."""
    dtype, (value, count) = shift.dtype, shift.args
    unsigned = DType(f"uint{dtype.bits}").with_lanes(dtype.lanes)
    max_count = ops.const(dtype.bits - 1, unsigned)
    if shift.op.name == "shift_right" and dtype.is_signed:
        return shift.replace(args=(value, ops.cast(dtype, Min(ops.cast(unsigned, count), max_count))))
    return _named(
        lambda x, n: Select(ops.cast(unsigned, n) <= max_count, shift.replace(args=(x, n)), ops.const(0, dtype)),
        value=value,
        count=count,
    )


def _saturated(value: Expr, dtype: DType) -> Expr:
    """The highest integer may round up as a float, and then everything below that float is in range."""
    result: Expr = Cast(dtype, value)
    result = Select(value >= ops.const(dtype.highest, value.dtype), ops.const(dtype.highest, dtype), result)
    result = Select(value <= ops.const(dtype.lowest, value.dtype), ops.const(dtype.lowest, dtype), result)
    return Select(ops.not_equal(value, value), ops.const(0, dtype), result)
