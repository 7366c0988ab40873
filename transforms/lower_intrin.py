"""Rewrite intrinsics in terms of those that the back ends have."""

from tir.arith import FactRewriter
from tir.extern.calls import extern_as_intrinsic
from tir.extern.sources import is_imported, sources_of
from tir.ir import (
    BFLOAT16, FLOAT16, INT32, UINT32, Call, Cast, Div, DType, Expr, FloorDiv, FloorMod, IRModule, Mod, PrimFunc, Sub,
    intrinsics, math_ops, ops,
)  # fmt: skip
from tir.transforms.base import prim_func_pass
from tir.tvm_intrinsics import lower_tvm_calls

# The start of the binade in which a float's last bit counts 1, and its bits.
_BIASES = {FLOAT16: (1024, 0x6400), BFLOAT16: (128, 0x4300)}


@prim_func_pass
def LowerTensorCoreCalls(func: PrimFunc) -> PrimFunc:
    """Turn TVM's tensor-core and copy calls into tir's own intrinsics.

    C = T.decl_buffer((16, 16), scope="wmma.accumulator")    ->    C = T.decl_buffer((1, 1, 8), scope="local")
    T.tvm_fill_fragment(C.data, 16, 16, 16, 0, 0.0)                for e in range(8):
                                                                       C[0, 0, e] = 0.0
    """
    return lower_tvm_calls(func)


@prim_func_pass
def LowerIntrin(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """Expand the intrinsics that are made of simpler ones, and pick the cheap forms of division.

    T.sigmoid(x)                      ->    1 / (1 + T.exp(-x))
    T.call_extern("float32", "expf", x)     T.exp(x)
    i // n, with neither negative           T.truncdiv(i, n)
    """
    if not func.contains(Call, Cast, FloorDiv, FloorMod):
        return func
    return _Lowerer(sources_of(mod.values()), bool(func.target and func.target.is_gpu)).visit(func)


class _Lowerer(FactRewriter):
    def __init__(self, sources: tuple[str, ...], is_for_gpu: bool) -> None:
        super().__init__()
        self._sources, self._is_for_gpu = sources, is_for_gpu

    def _typed(self, operand: Expr) -> Expr:
        """An access pointer stays one, since its type may choose an overload or a template's argument."""
        is_typed = isinstance(operand, Call) and operand.op is intrinsics.ACCESS_PTR
        return self.visit_children(operand) if is_typed else self.visit(operand)

    def visit_call(self, call: Call) -> Expr:
        if is_imported(call, self._sources):
            return call.replace(args=tuple(map(self._typed, call.args)))
        is_extern = call.op in (intrinsics.CALL_EXTERN, intrinsics.CALL_PURE_EXTERN)
        if is_extern and (known := extern_as_intrinsic(call)) is not None:
            return self.visit(known)
        if call.op in (intrinsics.UNDEF, intrinsics.TYPE_ANNOTATION) and not call.dtype.is_handle:
            return ops.const(0, call.dtype)
        if call.op.expansion is None or call.op is math_ops.DP4A:  # A GPU has that, and the host expands it later.
            return self.visit_children(call)
        # An intrinsic on narrow floats rounds once, at its end.
        wide = [ops.cast(arg.dtype.compute_type, arg) if call.op.is_elementwise else arg for arg in call.args]
        return self.visit(ops.cast(call.dtype, call.op.expansion(*wide)))

    def visit_cast(self, cast: Cast) -> Expr:
        """A GPU converts few integers in a cycle. A small one can be added to the bits of a float instead."""
        cast = self.visit_children(cast)
        dtype, value = cast.dtype, cast.value
        if not (self._is_for_gpu and dtype.element in _BIASES and value.dtype.is_integer and not value.dtype.is_bool):
            return cast
        (bias, bits), (low, high) = _BIASES[dtype.element], self.analyzer.bounds(value)
        if value.dtype.is_packed or low < -bias // 2 or high >= bias // 2:
            return cast
        # Counted from its least value. That cancels the offset of a quantised weight, and leaves just its bit field.
        field = ops.cast(INT32.with_lanes(dtype.lanes), value) - int(low)
        match value:
            case Sub(inner, offset) if self.analyzer.bounds(offset) == (-low, -low):
                field = inner
        return ops.reinterpret(dtype, self._with_bits(field, bits)) - ops.const(bias - low, dtype)

    def _with_bits(self, field: Expr, bits: int) -> Expr:
        """As 16-bit words. A pair is masked after it is packed, which takes one instruction for both."""
        halves = DType("uint16").with_lanes(field.dtype.lanes)
        match field:
            case Call(_, op, (word, mask)) if op.name == "bitwise_and" and field.dtype.lanes == 2:
                low, high = self.analyzer.bounds(mask)
                if 0 <= low == high < 2**16:
                    return ops.reinterpret(UINT32, ops.cast(halves, word)) & int(low) * 0x10001 | bits * 0x10001
        return ops.cast(halves, field) | ops.const(bits, halves)

    def visit_floor_div(self, division: FloorDiv | FloorMod) -> Expr:
        # This is decided now because a kernel, once it stands alone, no longer knows that sizes are not negative.
        division = self.visit_children(division)
        is_power_of_two = (ops.constant_value(division.b) or 0).bit_count() == 1
        if is_power_of_two or min(self.analyzer.bounds(division.a).low, self.analyzer.bounds(division.b).low) < 0:
            return division
        return (Div if isinstance(division, FloorDiv) else Mod)(division.a, division.b)

    visit_floor_mod = visit_floor_div
