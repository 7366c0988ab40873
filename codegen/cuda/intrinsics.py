"""The intrinsics in CUDA C++. Each handler takes the call and the text of its operands."""

import difflib
from collections.abc import Callable

from tir.codegen.common import string_operand
from tir.codegen.cuda import mma, ptx, user_code
from tir.codegen.cuda.spelling import MATH_FUNCTIONS, c_type
from tir.errors import TirError
from tir.extern.functions import ATOMIC_NAMES, c_functions, find_c_function, printf_operands
from tir.ir import Call, DType, ops

_FENCES = {"block": "__threadfence_block()", "device": "__threadfence()", "system": "__threadfence_system()"}
_ATOMICS = {intrinsic: name for name, intrinsic in ATOMIC_NAMES.items()}

# The passes have to know of these, so they cannot hide behind a name.
_INSTEAD = {
    "__syncthreads": 'use T.tvm_storage_sync("shared")',
    "__syncwarp": 'use T.tvm_storage_sync("warp")',
    "__syncthreads_or": "use T.syncthreads_or",
    "__activemask": "use T.tvm_warp_activemask",
    **{text.removesuffix("()"): f'use T.memory_fence("{scope}")' for scope, text in _FENCES.items()},
    **{f"__shfl{kind}_sync": f"use T.tvm_warp_shuffle{kind}" for kind in ("", "_up", "_down", "_xor")},
}


def _math(call: Call, *args: str) -> str:
    if not call.dtype.is_float:
        return f"absolute({args[0]})" if call.dtype.is_signed else f"({args[0]})"
    ending = "f" if call.dtype.bits == 32 else ""
    return f"{MATH_FUNCTIONS[call.op.name]}{ending}({', '.join(args)})"


def _count_bits(call: Call, value: str) -> str:
    bits = call.dtype.bits
    function = {"popcount": "__popc", "clz": "__clz"}[call.op.name] + ("ll" if bits == 64 else "")
    padding = f" - {32 - bits}" if call.op.name == "clz" and bits < 32 else ""
    return f"({c_type(call.dtype)})({function}(({c_type(DType(f'uint{bits}'))})({value})){padding})"


def _dp4a(call: Call, *args: str) -> str:
    a, b = ("s" if operand.dtype.is_signed else "u" for operand in call.args[:2])
    return f"dp4a_{a}_{b}({', '.join(args)})"


def _barrier(call: Call, _: str) -> str:
    scope = string_operand(call, 0)
    if scope not in ("warp", "shared", "shared.dyn"):
        raise TirError(f'a GPU has no barrier for the scope "{scope}"', call, 'the scopes are "shared" and "warp"')
    return "__syncwarp()" if scope == "warp" else "__syncthreads()"


def _shuffle(call: Call, mask: str, value: str, lane: str, width: str) -> str:
    if ops.constant_value(call.args[3]) not in (None, 1, 2, 4, 8, 16, 32):
        raise TirError(f"the width of a shuffle must be a power of two up to 32, not {width}", at=call)
    function, kind = f"__shfl{call.op.name.removeprefix('tvm_warp_shuffle')}_sync", c_type(call.dtype)
    if call.dtype.is_narrow_float:
        word = c_type(DType(f"uint{call.dtype.bits}"))
        return f"{kind}{{({word}){function}({mask}, (int)({value}).bits, {lane}, {width})}}"
    if call.dtype.bits < 32:
        return f"({kind}){function}({mask}, (int)({value}), {lane}, {width})"
    return f"{function}({mask}, {value}, {lane}, {width})"


def _atomic(call: Call, pointer: str, *values: str) -> str:
    name, dtype, kind = call.op.name.removeprefix("atomic_"), call.dtype, c_type(call.dtype)
    if dtype.lanes > 1:
        return f"atomic_add_{c_type(dtype.element)}x{dtype.lanes}({pointer}, {values[0]})"
    combined = None
    if dtype.is_half:
        combined = f"to_{kind}(to_float(old) + to_float(x))"
    elif dtype.is_float and name != "add":
        combined = {"min": "float_min(x, old)", "max": "float_max(x, old)", "exchange": "x"}[name]
    if combined:
        return f"atomic_update(({kind}*)({pointer}), {values[0]}, []({kind} old, {kind} x) {{ return {combined}; }})"
    if dtype == "float32":
        return f"atomic_add_float((float*)({pointer}), {values[0]})"
    # CUDA has signed 64-bit atomics only where the sign matters.
    native = "unsigned long long" if dtype == "int64" and name not in ("min", "max") else kind
    operands = ", ".join(value if native == kind else f"({native})({value})" for value in values)
    result = f"{_ATOMICS[call.op.name]}(({native}*)({pointer}), {operands})"
    return result if native == kind else f"({kind}){result}"


def _external(call: Call, _: str, *args: str) -> str:
    name, function = string_operand(call, 0), find_c_function(call)
    if name == "printf":
        printf_operands(call)
        return f"({c_type(call.dtype)})::printf({', '.join(args)})"
    if function is None:
        close = difflib.get_close_matches(name, [*c_functions(), *ATOMIC_NAMES], 1)
        hint = f'did you mean "{close[0]}"?' if close else "define it with T.import_source"
        raise TirError(f"a kernel has no C function {name!r}", call, _INSTEAD.get(name, hint))
    count = len(function.params)
    pointers = [f"({c_type(dtype)}*)({arg})" for dtype, arg in zip(function.outputs, args[count:], strict=True)]
    text = f"::{function.name}({', '.join([*args[:count], *pointers])})"
    if function.result.bits or not call.dtype.bits:
        return f"({c_type(call.dtype)}){text}"
    return f"({text}, ({c_type(call.dtype)})0)"


HANDLERS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(MATH_FUNCTIONS, _math),
    "minimum": lambda call, a, b: f"min_or_nan({a}, {b})",
    "maximum": lambda call, a, b: f"max_or_nan({a}, {b})",
    "mul_rn": lambda call, a, b: f"__{'f' if call.dtype.bits == 32 else 'd'}mul_rn({a}, {b})",
    **ptx.HANDLERS,
    **mma.HANDLERS,
    "dp4a": _dp4a,
    "store_nibble": lambda call, *args: f"store_nibble<{args[3]}>({', '.join(args[:3])})",
    "popcount": _count_bits,
    "clz": _count_bits,
    "reinterpret": lambda call, value: f"bit_cast<{c_type(call.dtype)}>({value})",
    "isnullptr": lambda call, pointer: f"(({pointer}) == nullptr)",
    "handle_add_byte_offset": lambda call, pointer, offset: f"((char*)({pointer}) + ({offset}))",
    "assume": lambda call, condition: f"__builtin_assume({condition})" if call.args[0].is_pure else "(void)0",
    "tvm_storage_sync": _barrier,
    "syncthreads_or": lambda call, condition: f"(bool)__syncthreads_or({condition})",
    "tvm_warp_activemask": lambda call: "__activemask()",
    **dict.fromkeys((f"tvm_warp_shuffle{kind}" for kind in ("", "_up", "_down", "_xor")), _shuffle),
    "warp_all": lambda call, condition, mask: f"(bool)__all_sync({mask}, {condition})",
    "warp_any": lambda call, condition, mask: f"(bool)__any_sync({mask}, {condition})",
    "warp_ballot": lambda call, condition, mask: f"__ballot_sync({mask}, {condition})",
    "warp_match": lambda call, value, mask: f"__match_any_sync({mask}, +({value}))",  # The sign widens a narrow one.
    **dict.fromkeys(_ATOMICS, _atomic),
    "memory_fence": lambda call, _: _FENCES[string_operand(call, 0)],
    "load_acquire": lambda call, pointer: f"load_acquire((const {c_type(call.dtype)}*)({pointer}))",
    "store_release": lambda call, pointer, value: f"store_release(({c_type(call.args[1].dtype)}*)({pointer}), {value})",
    "inline_ptx": user_code.inline_ptx,
    "inline_pure_ptx": user_code.inline_ptx,
    "tvm_access_ptr": lambda call, _, data, offset, *__: f"(({c_type(call.args[0].dtype)}*)({data}) + ({offset}))",
    "call_extern": _external,
    "call_pure_extern": _external,
}

# These are C operators, and are written with the other operators.
OPERATORS = {
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "bitwise_not": "~",
    "shift_left": "<<",
    "shift_right": ">>",
}
