"""Calls of known C and CUDA functions, rewritten as intrinsics, as formulas, or as calls with exact types."""

from collections.abc import Sequence

from tir.errors import TirError
from tir.extern.functions import ATOMIC_NAMES, CFunction, Library, called_name, find_c_function
from tir.ir import FLOAT32, FLOAT64, AddressOf, Call, DType, Expr, Var, intrinsics, ops
from tir.ir.intrinsics import INTRINSICS
from tir.ir.ops import each_once


def extern_as_intrinsic(call: Call) -> Expr | None:
    """A call of a known C or CUDA function in its plain form, or None if it is unknown or has that form already.

    The plain form is the function's formula, or else scalar calls that have exactly the function's types.
    """
    name, args = called_name(call), list(call.args[1:])
    if name in ATOMIC_NAMES and args and args[0].dtype.is_handle:
        return _as_stated(call, _atomic(call, *args))
    function = find_c_function(call)
    if function is None:
        return None
    lanes = max(each.dtype.lanes for each in (call, *args))
    if any(arg.dtype.lanes not in (1, lanes) for arg in args) or (lanes > 1 and call.dtype.lanes != lanes):
        raise TirError(f"the operands and the result of {name} must have the same number of lanes", at=call)
    operands = [ops.cast(param.with_lanes(lanes), arg) for param, arg in zip(function.params, args, strict=False)]
    pointers = args[len(operands) :]
    for pointer, output in zip(pointers, function.outputs, strict=True):
        if pointee_of(pointer) not in (None, output) or lanes > 1:
            raise TirError(f"the C function {function.name} takes {function.signature}", at=call)
    if function.library is Library.TIR and function.formula:
        return _as_stated(call, ops.cast(function.result.with_lanes(lanes), function.formula(*operands).at(call)))
    if lanes > 1:
        return _as_stated(call, each_once(operands, lambda *vectors: _lane_by_lane(call, function, vectors)))
    plain = _exact_call(call, function, [*operands, *pointers])
    given, exact = ([each.dtype for each in (version, *version.args)] for version in (call, plain))
    return None if name == function.name and given == exact else _as_stated(call, plain)


def formula_for(call: Call) -> Expr | None:
    """What stands in for the plain call of a function that only CUDA has."""
    function = find_c_function(call)
    if function is None or function.formula is None:
        return None
    # A formula of several operations keeps all the digits of a float32 in float64. Only fma would be rounded twice.
    is_widened = function.params[0] is FLOAT32 and not function.name.startswith("__fma")
    operands = [ops.cast(FLOAT64, arg) if is_widened else arg for arg in call.args[1:]]
    return _as_stated(call, ops.cast(function.result, each_once(operands, function.formula)))


def _as_stated(call: Call, value: Expr) -> Expr:
    """A call whose result is not used often states a type that means nothing."""
    if value.dtype is call.dtype or not call.dtype.bits or call.dtype.is_handle:
        return value
    return ops.cast(call.dtype, value)


def _exact_call(call: Call, function: CFunction, args: list[Expr]) -> Call:
    has_result = function.result.bits and call.dtype.bits and not call.dtype.is_handle
    op = intrinsics.CALL_EXTERN if function.outputs else call.op
    return ops.call(op, function.name, *args, dtype=function.result if has_result else call.dtype).at(call)


def _lane_by_lane(call: Call, function: CFunction, vectors: Sequence[Expr]) -> Expr:
    lanes = [[ops.extract(vector, lane) for vector in vectors] for lane in range(call.dtype.lanes)]
    return ops.pack([_exact_call(call, function, operands) for operands in lanes])


def pointee_of(pointer: Expr) -> DType | None:
    if isinstance(pointer, Call) and pointer.op is intrinsics.ACCESS_PTR:
        return pointer.args[0].dtype
    if isinstance(pointer, AddressOf):
        return pointer.buffer.dtype
    return pointer.pointee if isinstance(pointer, Var) else None


def _atomic(call: Call, pointer: Expr, *values: Expr) -> Expr:
    dtype = pointee_of(pointer)
    operands = [ops.cast(dtype, value) if dtype else value for value in values]
    try:
        return ops.call(INTRINSICS[ATOMIC_NAMES[called_name(call)]], pointer, *operands).at(call)
    except TirError as error:
        raise TirError(error.message, at=call) from None
