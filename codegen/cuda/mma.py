"""The intrinsics of `tir.ir.mma` in CUDA C++, in the manner of `tir.codegen.cuda.ptx`."""

import re
from collections.abc import Callable

from tir.codegen.cuda.ptx import BARRIER_INPUT, PTX_TYPES, TYPE_PATTERN, asm_function, constant_of, placeholders
from tir.ir import Call, ops, ptx
from tir.ir.mma import Form, form_name

_WHOLE_REGISTERS = {"f32": "f", "f64": "d", "s32": "r"}  # Their constraints. Other types are packed into 32 bits.

HELPERS: dict[str, str] = {
    "cp_async_commit": asm_function("cp_async_commit", "", "cp.async.commit_group;"),
    "cp_async_wait": asm_function("cp_async_wait", "", "cp.async.wait_group %0;", inputs='"n"(N)', template="int N"),
    **{
        name: asm_function(
            name, "void* barrier", f"cp.async.mbarrier.arrive{option}.shared.b64 [%0];", inputs=BARRIER_INPUT
        )
        for name, option in (("cp_async_arrive", ".noinc"), ("cp_async_hold", ""))
    },
}


def _define_cp_async(name: str, size: str, is_partial: str | None) -> str:
    """Only a copy of 16 bytes can bypass the L1 cache."""
    params, inputs = "void* to, const void* from", '"r"(shared_address(to)), "l"(from)'
    instruction = f"cp.async.{'cg' if size == '16' else 'ca'}.shared.global.L2::128B [%0], [%1], {size}"
    if is_partial:
        return asm_function(name, f"{params}, int read", f"{instruction}, %2;", inputs=f'{inputs}, "r"(read)')
    return asm_function(name, params, f"{instruction};", inputs=inputs)


def _registers(fragment: str, kind: str, size: int) -> list[str]:
    if kind in _WHOLE_REGISTERS:
        return [f'"{_WHOLE_REGISTERS[kind]}"({fragment}[{at}])' for at in range(size)]
    packed = {"tf32": 1, "f16": 2, "bf16": 2}.get(kind, 4)
    return [f'"r"(register_of({fragment} + {at}))' for at in range(0, size, packed)]


def _define_mma(name: str, shape: str, saturates: str | None, a: str, b: str, c: str) -> str:
    acc, left, right = map(_registers, "dab", (c, a, b), Form.named(shape).fragment_sizes)
    before = after = ""
    if c not in _WHOLE_REGISTERS:
        before, after = f"  unsigned r[{len(acc)}];\n  memcpy(r, d, sizeof r);\n", "  memcpy(d, r, sizeof r);\n"
        acc = [f'"r"(r[{at}])' for at in range(len(acc))]
    operands = placeholders(0, len(acc)), placeholders(len(acc), len(left)), placeholders(len(acc + left), len(right))
    return f"""template <class D, class A, class B>
__device__ inline void {name}(D* d, const A* a, const B* b) {{
{before}  asm volatile("mma.sync.aligned.{shape}.row.col{".satfinite" * bool(saturates)}.{c}.{a}.{b}.{c} "
    "{", ".join(f"{{{each}}}" for each in (*operands, operands[0]))};"
    : {", ".join(f'"+{each[1:]}' for each in acc)}
    : {", ".join(left)},
      {", ".join(right)});
{after}}}"""


FAMILIES: dict[re.Pattern[str], Callable[..., str]] = {
    re.compile(r"cp_async_(4|8|16)(_partial)?"): _define_cp_async,
    re.compile(rf"mma_(m\d+n8k\d+)(_satfinite)?_{TYPE_PATTERN}_{TYPE_PATTERN}_{TYPE_PATTERN}"): _define_mma,
}


def _call_mma(call: Call, accumulator: str, left: str, right: str, _: str) -> str:
    c, a, b = (PTX_TYPES[str(ptx.type_of(operand))] for operand in call.args[:3])
    form = form_name(call)
    if form.endswith(".tf32"):
        form, a, b = form.removesuffix(".tf32"), "tf32", "tf32"
    return f"mma_{form.replace('.', '_')}_{a}_{b}_{c}({accumulator}, {left}, {right})"


def _call_cp_async(call: Call, destination: str, source: str, size: str, read: str) -> str:
    if ops.constant_value(call.args[3]) == constant_of(call.args[2]):
        return f"cp_async_{size}({destination}, {source})"
    return f"cp_async_{size}_partial({destination}, {source}, {read})"


HANDLERS: dict[str, Callable[..., str]] = {
    "mma": _call_mma,
    "cp_async": _call_cp_async,
    "cp_async_commit": lambda call: "cp_async_commit()",
    "cp_async_wait": lambda call, pending: f"cp_async_wait<{pending}>()",
    "cp_async_arrive": lambda call, barrier, _: (
        f"cp_async_{'arrive' if constant_of(call.args[1]) else 'hold'}({barrier})"
    ),
}
