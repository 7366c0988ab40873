"""Types that are strings, and cast when they are called."""

from typing import Any, Self

from tir.errors import TirError
from tir.ir import Expr
from tir.runtime.arrays import torch_type
from tir.script.language.types import ScalarType, dtype_of

_ALIASES: dict[Any, str] = {
    "half": "float16", "double": "float64", "short": "int16", "long": "int64", "tfloat32": "float32",
    int: "int32", float: "float32", bool: "bool",
}  # fmt: skip


class dtype(ScalarType, str):
    """From a name, or a type of torch, NumPy or Python. It equals the type's usual name, such as "float32"."""

    def __new__(cls, value: Any) -> Self:
        is_alias = isinstance(value, str | type) and value in _ALIASES
        return str.__new__(cls, dtype_of(_ALIASES[value] if is_alias else value))

    def __init__(self, value: Any) -> None:
        super().__init__(str(self))
        self.bits, self.lanes, self.bytes = self.dtype.bits, self.dtype.lanes, self.dtype.bytes

    def as_torch(self) -> Any:
        return torch_type(self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),)


class Pointer(ScalarType):
    """`T.ptr` annotates a pointer. A tensor of them holds addresses, as int64."""

    def __call__(self, *args: Any, **keywords: Any) -> Expr:
        return super().__call__()


def map_torch_type(name: Any) -> Any:
    return dtype(name).as_torch()


def determine_fp8_type(fp8_format: str = "e4m3") -> dtype:
    """The float8 type that NVIDIA's GPUs have for a format."""
    if fp8_format not in ("e4m3", "e5m2"):
        raise TirError(f'the format of a float8 is "e4m3" or "e5m2", not {fp8_format!r}')
    return dtype(f"float8_{fp8_format}")


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    return determine_fp8_type(fp8_format).as_torch()
