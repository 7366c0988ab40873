"""Types, constants and names in CUDA C++."""

import math
import string

from tir.codegen.cuda.helpers import is_helper
from tir.ir import FLOAT32, INT32, INT64, UINT32, UINT64, DType
from tir.ir.dtype import shortest_float32
from tir.ir.intrinsics import INTRINSICS

_TYPES = {
    "bool": "bool", "int8": "signed char", "uint8": "unsigned char", "int16": "short", "uint16": "unsigned short",
    "int32": "int", "uint32": "unsigned", "int64": "long long", "uint64": "unsigned long long", "float16": "half",
    "bfloat16": "bfloat", "float32": "float", "float64": "double", "handle": "void*", "void": "void",
    "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2",
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), "unsigned char"),  # Only as what a pointer points at.
}  # fmt: skip
_SUFFIXES = {INT32: "", UINT32: "u", INT64: "ll", UINT64: "ull"}
_PLAIN_CHARACTERS = string.ascii_letters + string.digits + " %.,:="

# The C name of each float intrinsic, for double. The one for float ends in "f".
MATH_FUNCTIONS = {op.name: op.libm for op in INTRINSICS.values() if op.libm and not op.expansion}

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
class compl concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default
delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
restrict return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true
try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq"""
_BUILT_IN = """threadIdx blockIdx blockDim gridDim warpSize memcpy uint4 status mailbox NULL assert offsetof linux unix
errno va_arg va_start va_end va_copy NAN INFINITY atomicAdd atomicMin atomicMax atomicExch atomicAnd atomicOr atomicXor
atomicCAS"""
KEYWORDS = frozenset(_KEYWORDS.split())
_RESERVED = frozenset({
    *KEYWORDS, *_BUILT_IN.split(),
    *(name + ending for name in MATH_FUNCTIONS.values() for ending in ("", "f")),
})  # fmt: skip


def is_reserved(name: str) -> bool:
    return name in _RESERVED or is_helper(name)


def safe_stem(name: str) -> str:
    """Keep clear of the families of macros that NVRTC defines."""
    return f"v_{name}" if name.startswith(("cuda", "CUDA", "CU_", "NV_")) else name


def c_type(dtype: DType) -> str:
    return _TYPES[dtype] if dtype.lanes == 1 else f"vec<{_TYPES[dtype.element]}, {dtype.lanes}>"


def literal(value: float, dtype: DType) -> str:
    """A constant. It may start with a minus sign or a cast, and otherwise needs no parentheses."""
    if dtype.is_bool:
        return "true" if value else "false"
    if dtype.is_narrow_float:
        return f"{c_type(dtype)}{{{dtype.bit_pattern(value):#0{2 + 2 * dtype.bytes}x} /* {value:g} */}}"
    if dtype.is_float and not math.isfinite(value):
        if dtype.bits == 32:
            return f"__uint_as_float({dtype.bit_pattern(value):#x} /* {value} */)"
        return f"__longlong_as_double({INT64.wrap(dtype.bit_pattern(value))}ll /* {value} */)"
    if dtype is FLOAT32:
        return f"{shortest_float32(value)!r}f"
    if dtype.is_float:
        return repr(float(value))
    if dtype not in _SUFFIXES:
        return f"({c_type(dtype)}){value}"
    if dtype.is_signed and value == dtype.lowest:
        return f"({value + 1}{_SUFFIXES[dtype]} - 1)"  # In C, it is the negation of a number that doesn't fit.
    return f"{value}{_SUFFIXES[dtype]}"


def string_literal(text: str, also_plain: str = "") -> str:
    characters, plain = map(chr, text.encode(errors="replace")), _PLAIN_CHARACTERS + also_plain
    return '"' + "".join(char if char in plain else f"\\{ord(char):03o}" for char in characters) + '"'
