"""Rewrite intrinsics in terms of those that the back ends have."""

from tir.arith import FactRewriter
from tir.extern.calls import extern_as_intrinsic
from tir.extern.sources import is_imported, sources_of
from tir.ir import Call, Div, Expr, FloorDiv, FloorMod, IRModule, Mod, PrimFunc, intrinsics, math_ops, ops
from tir.transforms.base import prim_func_pass
from tir.tvm_intrinsics import lower_tvm_calls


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
    return _Lowerer(sources_of(mod.values())).visit(func) if func.contains(Call, FloorDiv, FloorMod) else func


class _Lowerer(FactRewriter):
    def __init__(self, sources: tuple[str, ...]) -> None:
        super().__init__()
        self._sources = sources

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

    def visit_floor_div(self, division: FloorDiv | FloorMod) -> Expr:
        # This is decided now because a kernel, once it stands alone, no longer knows that sizes are not negative.
        division = self.visit_children(division)
        is_power_of_two = (ops.constant_value(division.b) or 0).bit_count() == 1
        if is_power_of_two or min(self.analyzer.bounds(division.a).low, self.analyzer.bounds(division.b).low) < 0:
            return division
        return (Div if isinstance(division, FloorDiv) else Mod)(division.a, division.b)

    visit_floor_mod = visit_floor_div
