"""Calls that leave the language: C functions, CUDA text and PTX, and the intrinsics of other runtimes and hardware."""

from collections.abc import Callable
from typing import Any

from tir.errors import TirError
from tir.extern.functions import find_c_function
from tir.ir import FLOAT32, FLOAT64, INT32, Buffer, Call, Expr, StringImm, intrinsics, math_ops, ops, ptx
from tir.ir.function import CUDA_SOURCES
from tir.ir.intrinsics import FOREIGN_NAMES, Intrinsic
from tir.script.builder import current
from tir.script.language.types import dtype_of


def _typed_call(op: Intrinsic, args: tuple[Any, ...], dtype: Any) -> Call:
    if dtype is None:
        if not args:
            raise TirError(f"T.{op.name} needs the type of its result, as its first argument or as `dtype=`")
        dtype, *args = args  # type: ignore[assignment]
    operands = [arg.data if isinstance(arg, Buffer) else arg for arg in args]
    return ops.call(op, *operands, dtype=dtype_of(dtype))


def _c_call(op: Intrinsic, args: tuple[Any, ...], dtype: Any) -> Expr:
    """A weakly typed float keeps its digits if the function is known to take a double."""
    call = _typed_call(op, args, dtype)
    operands = args[len(args) - len(call.args) + 1 :]
    if not any(map(ops.is_weakly_typed, operands)) or not isinstance(call.args[0], StringImm):
        return call
    function, given = find_c_function(call), list(call.args)
    for at, (operand, param) in enumerate(zip(operands, function.params if function else (), strict=False), 1):
        if param is FLOAT64 and ops.is_weakly_typed(operand):
            given[at] = ops.adapt(operand, FLOAT64)
    return call.replace(args=tuple(given))


def call_extern(*args: Any, dtype: Any = None) -> Expr:
    """`T.call_extern("float32", "cbrtf", x)`: call a function of the C library, of CUDA's or of `T.import_source`."""
    return _c_call(intrinsics.CALL_EXTERN, args, dtype)


def call_pure_extern(*args: Any, dtype: Any = None) -> Expr:
    """`T.call_extern` for a function that writes nothing."""
    return _c_call(intrinsics.CALL_PURE_EXTERN, args, dtype)


def import_source(source: str | None) -> None:
    """Add CUDA C++ text, whose `__device__` functions the module's kernels may call with `T.call_extern`."""
    if source is None:
        return
    if not isinstance(source, str) or "\0" in source:
        raise TirError(f"T.import_source takes CUDA text, but got {source!r:.60}")
    attrs = current("import_source").attrs
    attrs[CUDA_SOURCES] = tuple(dict.fromkeys((*attrs.get(CUDA_SOURCES, ()), source)))


def inline_ptx(dtype: Any, text: str, *operands: Any) -> Expr:
    """`T.inline_ptx("uint32", "mov.u32 %0, %smid;")`: PTX, in which `%0`, `%1`, ... are the result and the operands.

    A vector takes a register for each 32 bits or wider lane. A pointer into shared memory is a 32-bit address there.
    """
    return _typed_call(ptx.INLINE_PTX, (text, *operands), dtype)


def inline_pure_ptx(dtype: Any, text: str, *operands: Any) -> Expr:
    """`T.inline_ptx` for instructions whose result depends on their operands alone, which may be moved or dropped."""
    return _typed_call(ptx.INLINE_PURE_PTX, (text, *operands), dtype)


@ops.preserves_weak_type
def ldexp(x: Any, y: Any, dtype: Any = None) -> Expr:
    """`x * 2 ** y`. With an integer `y`, it is right even where `2 ** y` itself would overflow."""
    value, power = ops.as_expr(x), ops.as_expr(y)
    lanes = max(value.dtype.lanes, power.dtype.lanes)
    result = (value.dtype if value.dtype.is_float else FLOAT32).with_lanes(lanes)
    wide = (FLOAT64 if result.element is FLOAT64 else FLOAT32).with_lanes(lanes)
    if power.dtype.is_float:
        return ops.cast(result, ops.cast(wide, value) * math_ops.exp2(ops.cast(wide, y)))
    if not INT32.holds(power.dtype):
        power = ops.cast(FLOAT64.with_lanes(lanes), power)  # From a float, the cast below saturates.
    name = "ldexp" if wide.element is FLOAT64 else "ldexpf"
    operands = ops.cast(wide, value), ops.cast(INT32.with_lanes(lanes), power)
    return ops.cast(result, ops.call(intrinsics.CALL_PURE_EXTERN, name, *operands, dtype=wide))


def foreign_function(name: str) -> Callable[..., Expr]:
    def call(*args: Any, dtype: Any = None) -> Expr:
        if name == "tvm_struct_get" and dtype is None and len(args) == 4:  # Its type may come last.
            dtype, args = args[-1], args[:-1]
        return _typed_call(intrinsics.named(name), args, FOREIGN_NAMES[name] if dtype is None else dtype)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = "An intrinsic of TVM's that script can hold and print. `tir.build` refuses it."
    return call
