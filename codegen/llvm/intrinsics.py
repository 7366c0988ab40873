"""The intrinsics that are not elementwise, in LLVM IR."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from tir.codegen.common import failure_text, string_operand
from tir.codegen.llvm import arguments, arithmetic
from tir.codegen.llvm.device import device_word, encode_tensor_map
from tir.codegen.llvm.emitter import Emitter, value_type
from tir.errors import TirError
from tir.extern.functions import printf_operands
from tir.ir import FLOAT64, INT32, Call, DType, ops
from tir.runtime.abi import DeviceWord
from tir.runtime.native import I32, I64, I8, POINTER, VOID, Verbatim, word
from tir.runtime.signature import FailureKind


def _check_index(e: Emitter, call: Call, index: Any, extent: Any, _: Any = None, count: Any = None) -> Any:
    b = e.b
    position, size = e.resize(index, call.args[0].dtype), e.resize(extent, call.args[1].dtype)
    if e.analyzer.bounds(call.args[1]).low < 0:
        size = b.select(b.less(size, 0), word(0), size)
    is_fine = is_first_inside = b.icmp_unsigned("<", position, size)
    if count is not None:
        length = e.resize(count, call.args[3].dtype)
        is_fine = b.or_(b.less(length, 1), b.and_(is_fine, b.icmp_signed("<=", length, b.sub(size, position))))
    failure = e.failure(FailureKind.DETAILED, failure_text(call), call.span)
    e.leave_unless(is_fine, failure, lambda: [b.select(is_first_inside, size, position), size])
    return index


def _check_divisor(e: Emitter, call: Call, divisor: Any) -> Any:
    failure = e.failure(FailureKind.PLAIN, failure_text(call), call.span)
    e.leave_unless(e.b.icmp_signed("!=", divisor, divisor.type(0)), failure)
    return divisor


def _reinterpret(e: Emitter, call: Call, value: Any) -> Any:
    source, target = call.args[0].dtype, call.dtype
    if source.is_handle:
        value = e.b.ptrtoint(value, I64)
    if target.is_handle:
        return e.b.inttoptr(e.b.bitcast(value, I64), POINTER)
    return e.b.bitcast(value, value_type(target))


def _external(e: Emitter, call: Call, _: Any, *args: Any) -> Any:
    name = string_operand(call, 0)
    if not (name.isascii() and name.isidentifier() and hasattr(ctypes.CDLL(None), name)):
        hint = "load its library first, with ctypes.CDLL(path, ctypes.RTLD_GLOBAL)"
        raise TirError(f"this process has no C function {name!r}", call, hint)
    if any(each.dtype.is_narrow_float or each.dtype.lanes > 1 for each in (call, *call.args)):
        raise TirError(
            f"the C function {name} cannot take or return narrow floats or vectors", call, "cast them to float32"
        )
    if name == "printf":
        return _printf(e, call, args)
    return e.call_external(name, value_type(call.dtype), *args)


def _printf(e: Emitter, call: Call, args: Sequence[Any]) -> Any:
    """C widens the operands of a variadic function, and calls it in another way."""
    widened = []
    for operand, value in zip(printf_operands(call)[1], args[1:], strict=True):
        wide = FLOAT64 if operand.dtype.is_float else INT32 if operand.dtype.bits < 32 else operand.dtype
        widened.append(value if wide is operand.dtype else arithmetic.cast(e, value, operand.dtype, wide))
    kind = ir.FunctionType(I32, [POINTER], var_arg=True)
    count = e.b.call(e.module.globals.get("printf") or ir.Function(e.module, kind, "printf"), [args[0], *widened])
    # Or else it would wait in C's buffer while Python prints what comes later.
    e.call_external("fflush", I32, POINTER(None))
    return arithmetic.cast(e, count, INT32, call.dtype) if call.dtype.is_integer or call.dtype.is_float else None


def atomic_update(e: Emitter, call: Call, pointer: Any, value: Any) -> Any:
    """One lane of an atomic."""
    name, dtype = call.op.name.removeprefix("atomic_"), call.dtype.element
    if dtype.is_float and name != "exchange":
        return _update_float(e, name, dtype, pointer, value)
    operation = "xchg" if name == "exchange" else name
    if dtype.is_unsigned and name in ("min", "max"):
        operation = f"u{name}"
    return e.b.atomic_update(operation, pointer, value, "monotonic")


def _update_float(e: Emitter, name: str, dtype: DType, pointer: Any, value: Any) -> Any:
    b, bits = e.b, ir.IntType(dtype.bits)
    again, done = b.append_basic_block("update"), b.append_basic_block("updated")
    b.branch(again)
    b.position_at_end(again)
    seen = Verbatim(e.b, bits, f"load atomic {bits}, {{}} monotonic, align {dtype.bytes}", pointer)
    old, wide = b.bitcast(seen, value.type), dtype.compute_type
    if name == "add":
        new = arithmetic.cast(e, b.fadd(*(arithmetic.cast(e, each, dtype, wide) for each in (old, value))), wide, dtype)
    else:
        new = b.select(b.fcmp_ordered("<" if name == "min" else ">", value, old), value, old)
    b.cbranch(b.extract_value(b.compare_and_swap(pointer, seen, b.bitcast(new, bits), "monotonic"), 1), done, again)
    b.position_at_end(done)
    return old


def _store_nibble(e: Emitter, call: Call, pointer: Any, is_high: Any, code: Any, _: Any) -> None:
    b = e.b
    shift = b.select(is_high, I8(4), I8(0))
    ones = b.shl(code, shift)
    kept = b.or_(b.not_(b.shl(I8(15), shift)), ones)  # No bit changes twice, so threads may all store one value.
    if ops.constant_value(call.args[3]) == 0:
        b.store(b.or_(b.and_(b.load(pointer, typ=I8), kept), ones), pointer)
    else:
        b.atomic_update("and", pointer, kept, "monotonic")
        b.atomic_update("or", pointer, ones, "monotonic")


def _compare_and_swap(e: Emitter, call: Call, pointer: Any, expected: Any, value: Any) -> Any:
    return e.b.extract_value(e.b.compare_and_swap(pointer, expected, value, "monotonic"), 0)


def _load_acquire(e: Emitter, call: Call, pointer: Any) -> Any:
    kind = value_type(call.dtype)
    return Verbatim(e.b, kind, f"load atomic {kind}, {{}} acquire, align {call.dtype.bytes}", pointer)


def _store_release(e: Emitter, call: Call, pointer: Any, value: Any) -> None:
    Verbatim(e.b, VOID, f"store atomic {{}}, {{}} release, align {call.args[1].dtype.bytes}", value, pointer)


# Each is given the call, and the values of its arguments.
HANDLERS: dict[str, Callable[..., Any]] = {
    "tensor_map": encode_tensor_map,
    "multiprocessor_count": lambda e, call: e.b.trunc(device_word(e, DeviceWord.MULTIPROCESSORS, I64), I32),
    **arguments.HANDLERS,
    "check_index": _check_index,
    "check_divisor": _check_divisor,
    "reinterpret": _reinterpret,
    "isnullptr": lambda e, call, pointer: e.b.not_(e.b.not_null(pointer)),
    "handle_add_byte_offset": lambda e, call, pointer, offset: e.b.gep(pointer, [offset], source_etype=I8),
    "call_extern": _external,
    "call_pure_extern": _external,
    # The analyzer has already taken in the first, and one thread has nobody to wait for.
    "assume": lambda *_: None,
    "tvm_storage_sync": lambda *_: None,
    "memory_fence": lambda e, *_: e.b.fence("seq_cst"),
    **{f"atomic_{name}": atomic_update for name in ("add", "min", "max", "exchange", "and", "or", "xor")},
    "store_nibble": _store_nibble,
    "atomic_cas": _compare_and_swap,
    "load_acquire": _load_acquire,
    "store_release": _store_release,
}
