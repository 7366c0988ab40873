"""Types that are strings, and cast when they are called."""

from typing import Any

from tir.errors import TirError
from tir.ir import Expr
from tir.script.language.types import NamedType, ScalarType

dtype = NamedType


class AddressType(ScalarType):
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


def __getattr__(name: str) -> dtype:
    try:
        return dtype(name)
    except TirError:
        raise AttributeError(f"there is no type {name!r}") from None
