"""The CUDA text that a program imports, and the calls that go to it."""

import re
from collections.abc import Iterable

from tir.extern.functions import ATOMIC_NAMES, called_name, find_c_function
from tir.ir import Call, PrimFunc, intrinsics
from tir.ir.function import CUDA_SOURCES

# A function's name, perhaps with a namespace and with template arguments.
_NAME = re.compile(r"(?:\w+::)*(\w+)(?:<[\w\s,:<>*-]*>)?", re.ASCII)


def sources_of(functions: Iterable[PrimFunc]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for func in functions for text in func.attrs.get(CUDA_SOURCES, ())))


def is_imported(call: Call, sources: tuple[str, ...]) -> bool:
    """Whether it calls a function that one of `sources` names. The C functions that tir knows come first."""
    if not sources or call.op not in (intrinsics.CALL_EXTERN, intrinsics.CALL_PURE_EXTERN):
        return False
    name = _NAME.fullmatch(called_name(call))
    if name is None or name[0] in ("printf", *ATOMIC_NAMES) or find_c_function(call):
        return False
    return any(re.search(rf"\b{name[1]}\b", text) for text in sources)
