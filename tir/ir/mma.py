"""The intrinsics that came with sm_80: warp-level MMA, and cp.async from global to shared memory.

`tir.script.language.tensor_cores` says what each does. They are declared in the manner of `tir.ir.ptx`.
"""

import re
from typing import NamedTuple

from tir.errors import TirError
from tir.ir.expr import Call, StringImm
from tir.ir.ptx import (
    BYTE_PRODUCTS, FLOAT8_PRODUCTS, HALF_PRODUCTS, constant, declare, element, same_type, type_of, value,
)  # fmt: skip

_SHARED = ("shared", "shared.dyn")

# The types of A, B and the accumulator.
FORMS: dict[str, list[tuple[str, str, str]]] = {
    "m16n8k8": HALF_PRODUCTS,
    "m16n8k16": HALF_PRODUCTS + BYTE_PRODUCTS,
    "m8n8k4": [("float64",) * 3],
    "m8n8k16": BYTE_PRODUCTS,
    "m16n8k32": BYTE_PRODUCTS + FLOAT8_PRODUCTS,
    **dict.fromkeys(("m8n8k16.satfinite", "m16n8k16.satfinite", "m16n8k32.satfinite"), BYTE_PRODUCTS),
    # Precision is lost, so that has to be asked for by name.
    **dict.fromkeys(("m16n8k4.tf32", "m16n8k8.tf32"), [("float32",) * 3]),
}


class Form(NamedTuple):
    m: int
    n: int
    k: int
    variant: str

    @classmethod
    def named(cls, name: str) -> "Form":
        shape, _, variant = name.partition(".")
        m, n, k = map(int, re.findall(r"\d+", shape))
        return cls(m, n, k, variant)

    @property
    def fragment_sizes(self) -> tuple[int, int, int]:
        """The elements that a lane holds of the accumulator, of A and of B."""
        return self.m * self.n // 32, self.m * self.k // 32, self.n * self.k // 32


def form_name(call: Call) -> str:
    assert isinstance(name := call.args[3], StringImm)
    return name.value


def _check_types(call: Call) -> None:
    name, (c, a, b) = form_name(call), map(type_of, call.args[:3])
    if (a, b, c) not in FORMS[name]:
        allowed = ", ".join(f"{left} x {right} into {accumulator}" for left, right, accumulator in FORMS[name])
        others = " or ".join(f'"{other}"' for other, types in FORMS.items() if (a, b, c) in types)
        hint = f"cast the values as you fill the fragments{f', or use {others}' * bool(others)}"
        raise TirError(f'T.mma cannot multiply {a} x {b} into {c}: "{name}" takes {allowed}', call, hint)


MMA = declare(
    "mma",
    "mma",
    *(element(role, ("local",)) for role in ("the accumulator", "operand A", "operand B")),
    constant("its form", FORMS),
    also=_check_types,
    reads_only=(1, 2),
)
CP_ASYNC = declare(
    "cp_async",
    "cp_async",
    element("its destination", _SHARED),
    element("its source", ("global",)),
    constant("the number of bytes", (4, 8, 16)),
    value("the number of bytes to read"),
    also=same_type(0, 1),
    reads_only=(1,),
    spell=lambda texts: texts[: 3 if texts[2] == texts[3] else 4],
)
CP_ASYNC_COMMIT = declare("cp_async_commit", "cp_async")
CP_ASYNC_WAIT = declare(
    "cp_async_wait", "cp_async", constant("the number of groups that may stay pending", range(64), "0 to 63")
)
CP_ASYNC_ARRIVE = declare(
    "cp_async_arrive", "cp_async", element("the barrier", _SHARED, ("uint64",)), constant("`counts`", (0, 1), "a bool")
)
