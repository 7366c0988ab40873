"""The user's own device code: the text of `T.import_source`, the calls into it, and inline PTX."""

import re
from collections.abc import Sequence

from tir.analysis.accesses import pointers_in
from tir.analysis.launch import SHARED_SCOPES
from tir.codegen.common import string_operand
from tir.codegen.cuda.spelling import KEYWORDS, c_type, string_literal
from tir.errors import TirError
from tir.extern.calls import pointee_of
from tir.extern.sources import is_imported, sources_of
from tir.ir import Call, DType, Expr, IRModule, intrinsics, ptx, walk

# In a namespace of its own, the text can clash with no generated name.
_NAMESPACE = "imported"

# NVRTC comes without headers. These lines stand in for the parts of them that device functions commonly use.
_REPLACED_HEADERS = re.compile(r"^[ \t]*#[ \t]*include *[<\"](c?stdint|cuda(_fp16|_bf16|_runtime)?)(\.h)?[>\"]", re.M)
_INTEGERS = """
using int8_t = signed char; using int16_t = short; using int32_t = int; using int64_t = long long;
using uint8_t = unsigned char; using uint16_t = unsigned short; using uint32_t = unsigned;
using uint64_t = unsigned long long; using uchar = uint8_t; using ushort = uint16_t; using uint = unsigned;
"""
_HALF = """
struct NAME : ::BASE {
  NAME() = default;
  __device__ NAME(::BASE x) : ::BASE(x) {}
  __device__ NAME(float x) : ::BASE(to_BASE(x)) {}
  __device__ operator float() const { return to_float(*this); }
  __device__ NAME& operator+=(float x) { return *this = *this + x; }
  __device__ NAME& operator-=(float x) { return *this = *this - x; }
  __device__ NAME& operator*=(float x) { return *this = *this * x; }
  __device__ NAME& operator/=(float x) { return *this = *this / x; }
};
struct alignas(4) NAME2 { NAME x, y; };
__device__ inline float __WORD2float(NAME x) { return x; }
__device__ inline NAME __float2WORD(float x) { return x; }
__device__ inline NAME __float2WORD_rn(float x) { return x; }
__device__ inline ushort __WORD_as_ushort(NAME x) { return x.bits; }
__device__ inline NAME __ushort_as_WORD(ushort x) { return ::BASE{x}; }
__device__ inline uint __pack_half2(NAME low, NAME high) { return low.bits | (uint)high.bits << 16; }
"""
_HALF_NAMES = {"float16": "half", "bfloat16": "nv_bfloat16"}
_ALIASES = """
using __half = half; using __half2 = half2; using half_t = half;
using __nv_bfloat16 = nv_bfloat16; using __nv_bfloat162 = nv_bfloat162; using bfloat16_t = nv_bfloat16;
"""


def prelude() -> str:
    halves = [
        _HALF.replace("NAME", name).replace("BASE", c_type(DType(dtype))).replace("WORD", name.removeprefix("nv_"))
        for dtype, name in _HALF_NAMES.items()
    ]
    return f"namespace {_NAMESPACE} {{{''.join([_INTEGERS, *halves, _ALIASES])}}}"


def _as_compiled(source: str) -> str:
    return _REPLACED_HEADERS.sub("", source)


def imported_text(sources: Sequence[str]) -> str:
    """It follows `prelude`. Its macros end with it, since they could replace a name in a kernel."""
    text = "\n".join(map(_as_compiled, sources))
    macros = dict.fromkeys(re.findall(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", text, re.M))
    return "\n".join([f"namespace {_NAMESPACE} {{", text, "\n}", *(f"#undef {name}" for name in macros)])


def _type_there(dtype: DType) -> str:
    return f"{_NAMESPACE}::{_HALF_NAMES[dtype]}" if dtype in _HALF_NAMES else c_type(dtype)


def _pointee(pointer: Expr) -> DType | None:
    is_offset = isinstance(pointer, Call) and pointer.op is intrinsics.POINTER_ADD
    return _pointee(pointer.args[0]) if isinstance(pointer, Call) and is_offset else pointee_of(pointer)


def _qualified(name: str) -> str:
    """A function's name and its template arguments, which mean what they do in the imported text."""
    return re.sub(r"(?<![\w:])[A-Za-z_]\w*", lambda word: f"{_NAMESPACE}::" * (word[0] not in KEYWORDS) + word[0], name)


def imported_call(call: Call, args: Sequence[str]) -> str:
    name = string_operand(call, 0)
    if any(each.dtype.lanes > 1 for each in (call, *call.args)):
        raise TirError(f"{name} cannot take or return a vector", call, "pass its lanes, or a pointer to a buffer")
    operands = []
    for operand, text in zip(call.args[1:], args, strict=True):
        if operand.dtype.is_handle and (pointee := _pointee(operand)) and pointee.is_computable:
            text = f"({_type_there(pointee.element)}*)({text})"
        operands.append(f"{_type_there(operand.dtype)}({text})" if operand.dtype in _HALF_NAMES else text)
    rounding = f"({_type_there(call.dtype)})" * (call.dtype in _HALF_NAMES)
    return f"({c_type(call.dtype)}){rounding}{_qualified(name)}({', '.join(operands)})"


def _register(dtype: DType) -> tuple[str, str]:
    """The constraint and the C type of the register that holds this."""
    if dtype in ("float32", "float64"):
        return "f" if dtype == "float32" else "d", c_type(dtype)
    size = 32 if dtype.is_bool or dtype.bytes == 1 else dtype.bytes * 8
    return {16: "h", 32: "r", 64: "l"}[size], c_type(DType(f"uint{size}"))


def _parts_of(dtype: DType) -> tuple[int, DType]:
    """How many registers it takes, and a type with the size of each one's share, which a cast widens rightly."""
    parts = ptx.register_types(dtype)
    is_number = parts[0].lanes == 1 and (parts[0].is_integer or parts[0].is_bool or parts[0] in ("float32", "float64"))
    return len(parts), parts[0] if is_number else DType(f"uint{parts[0].bytes * 8}")


def inline_ptx(call: Call, _: str, *args: str) -> str:
    """A lambda, since `asm` is a statement. It takes each operand as an array with an element for each register."""
    params, given, inputs = [], [], []
    for position, (operand, text) in enumerate(zip(call.args[1:], args, strict=True)):
        dtype = operand.dtype
        if dtype.is_handle and any(pointer.scope in SHARED_SCOPES for pointer in list(pointers_in(operand))[:1]):
            dtype, text = DType("uint32"), f"shared_address({text})"
        count, part = _parts_of(dtype)
        (constraint, register), array = _register(part), f"vec<{c_type(part)}, {count}>"
        params.append(f"{array} x{position}")
        given.append(f"bit_cast<{array}>({text})")
        inputs += [f'"{constraint}"(({register})x{position}.lane[{at}])' for at in range(count)]
    declaration, outputs, result = "", [], ""
    if call.dtype.bits:
        count, part = _parts_of(call.dtype)
        constraint, register = _register(part)
        declaration, outputs = f"{register} y[{count}]; ", [f'"={constraint}"(y[{at}])' for at in range(count)]
        lanes = ", ".join(f"({c_type(part)})y[{at}]" for at in range(count))
        result = f" return bit_cast<{c_type(call.dtype)}>(vec<{c_type(part)}, {count}>{{{{{lanes}}}}});"
    # Each copy has a scope of its own for its labels and registers. A special register needs its `%` doubled.
    text = re.sub(r"%%|%(?!\d)", "%%", f"{{ {string_operand(call, 0)}\n}}")
    is_pure = call.op is ptx.INLINE_PURE_PTX
    literal = string_literal(text, also_plain="{}[];_+-@!|")
    sections = " : ".join([literal, ", ".join(outputs), ", ".join(inputs), *['"memory"'] * (not is_pure)])
    body = f"{declaration}asm{' volatile' * (not is_pure)}({sections});{result}"
    return f"([]({', '.join(params)}) {{ {body} }}({', '.join(given)}))"


def blamed(error: TirError, module: IRModule, text: str) -> TirError:
    """NVRTC's failure to compile `text`, in terms of the user's own device code if the module has any."""
    sources, (heading, _, log) = sources_of(module.values()), error.message.partition("\n")
    calls = [call for func in module.values() for call in walk(func, Call)]
    inline = {string_operand(call, 0): call for call in calls if call.op in (ptx.INLINE_PTX, ptx.INLINE_PURE_PTX)}
    imported = [call for call in calls if is_imported(call, sources)]
    if not (log and (sources or inline)):
        return error
    if inline and "ptxas" in log:
        quoted = re.findall(r"'([^']+)'", log)
        suspects = [
            each for each in inline if any(re.search(rf"{re.escape(word)}\b", each) for word in quoted)
        ] or list(inline)
        shown = "\n".join(f"  {each.strip()}" for each in suspects)
        return TirError(f"NVRTC cannot compile this inline PTX:\n{shown}\n{log}", inline[suspects[0]])

    def renumbered(position: re.Match[str]) -> str:
        for number, source in enumerate(map(_as_compiled, sources), 1):
            line = int(position[1]) - text.count("\n", 0, text.find(source, text.find(prelude()) + len(prelude())))
            if 1 <= line <= source.count("\n") + 1:
                return f"imported source{f' {number}' * (len(sources) > 1)}, line {line}"
        return position[0]

    log = re.sub(r"kernels\.cu\((\d+)\)", renumbered, log)
    named = [call for call in imported if string_operand(call, 0) in log]
    heading = "NVRTC cannot compile the text of T.import_source, or a call of it:" if sources else heading
    return TirError(f"{heading}\n{log}", next(iter(named + imported), None))
