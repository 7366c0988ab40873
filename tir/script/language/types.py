"""Types, constants and declarations."""

import contextlib
import functools
import inspect
import math
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tir import ir
from tir.errors import TirError
from tir.ir import HANDLE, VOID, DType, Expr, Target, literals, ops
from tir.runtime.arrays import torch_type
from tir.script.builder import active_builder
from tir.script.names import Pinned


_TILE_ALIASES: dict[Any, str] = {
    "half": "float16", "double": "float64", "short": "int16", "long": "int64", "tfloat32": "float32",
    int: "int32", float: "float32", bool: "bool",
}  # fmt: skip


def dtype_of(value: Any) -> DType:
    """A type from its name, from `T.float32` and the like, or from NumPy's or torch's."""
    if isinstance(value, ScalarType):
        return value.dtype
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return DType(np.dtype(value).name)
    if type(value).__module__ == "torch":
        return DType(str(value).removeprefix("torch."))
    if isinstance(value, Expr):
        hint = "the type comes first in T.Cast(dtype, value), and last in T.cast(value, dtype)"
        raise TirError(f"expected a type, but got `{value}`", hint=hint)
    return DType(value)


class ScalarType:
    """A type. `T.int32` is an annotation, `T.int32(5)` a constant or a cast, and `T.int32()` declares a variable."""

    def __init__(self, name: str) -> None:
        self.dtype = DType(name)

    def __call__(self, value: Any = None, *, is_size_var: bool = False) -> Expr:
        dtype = self.dtype
        if value is None:
            return ir.Var("", dtype, bool(is_size_var))
        if isinstance(value, str) and not dtype.is_float:
            if not value.isidentifier():
                raise TirError(f"T.{dtype} takes a number or the name of a new variable, not {value!r}")
            return (SizeVar if is_size_var else Var)(value, dtype)
        if isinstance(value, str | np.generic):
            value = float(value) if isinstance(value, str) else value.item()
        if type(value) in (int, bool) and not (dtype.is_float or dtype.is_bool):
            return ops.const(value, dtype)
        if literals.is_bare(value) and not dtype.is_bool:
            # TVM's programs have an epsilon such as `T.float16(1e-12)`, which is meant to round as it may.
            whole = value if dtype.is_float or not math.isfinite(value) else int(value)
            literals.require_fit(dtype, whole, may_vanish=dtype.is_narrow_float)
        return ops.typed(ops.cast(dtype, value))

    def __repr__(self) -> str:
        return f"T.{self.dtype}"


class NamedType(ScalarType, str):
    """A type of the tile dialect, which is also its name. From a name, or a type of torch, NumPy or Python.

    It equals each of its names, and hashes as the usual one.
    """

    def __new__(cls, value: Any) -> Self:
        is_alias = isinstance(value, str | type) and value in _TILE_ALIASES
        return str.__new__(cls, dtype_of(_TILE_ALIASES[value] if is_alias else value))

    def __init__(self, value: Any) -> None:
        super().__init__(str(self))
        self.bits, self.lanes = self.dtype.bits, self.dtype.lanes
        self.bytes = self.itemsize = self.dtype.bytes

    def as_torch(self) -> Any:
        return torch_type(self.dtype)

    def with_lanes(self, lanes: int) -> "NamedType":
        return NamedType(self.dtype.with_lanes(lanes))

    def __eq__(self, other: object) -> bool:
        with contextlib.suppress(TirError):
            return isinstance(other, str) and self.dtype is DType(str(other))
        return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),)


class PointerType(ScalarType):
    """`T.handle` annotates a pointer or an array. `T.handle("float32", "shared")` also says what it points at."""

    def __call__(self, dtype: Any = None, storage_scope: str = "global", *, is_size_var: bool = False) -> Expr:
        pointee = None if dtype is None else dtype_of(dtype).element
        return ir.Var("", HANDLE, False, None if pointee is VOID else pointee, scope_name(storage_scope))

    def __getitem__(self, key: Any) -> Expr:
        return self(*key) if isinstance(key, tuple) else self(key)


def scope_name(scope: str) -> str:
    if not isinstance(scope, str):
        raise TirError(f'a scope is a string such as "shared", not {scope!r}')
    return scope or "global"


def Var(name: str, dtype: Any = "int32") -> ir.Var:
    """Declare a variable with a name of its own."""
    return _declare(ir.Var(str(name), dtype_of(dtype)))


def SizeVar(name: str, dtype: Any = "int32") -> ir.Var:
    """Declare a variable that is never negative."""
    return _declare(ir.Var(str(name), dtype_of(dtype), is_size=True))


def _declare(var: ir.Var) -> ir.Var:
    if builder := active_builder():
        builder.declared[var] = None
    return var


def var(dtype: Any, name: str = "") -> ir.Var:
    """Declare a variable. The same as `T.int32()` and its kin."""
    return Var(name, dtype)


def IntImm(dtype: Any, value: int) -> Expr:
    """An integer constant."""
    return ops.const(value, dtype_of(dtype))


def FloatImm(dtype: Any, value: float) -> Expr:
    """A floating-point constant."""
    return ScalarType(dtype_of(dtype))(value)


def const(value: Any, dtype: Any = None) -> Any:
    """A constant of the type `dtype`, or else of the type that a bare number has.

    In a `tir.jit` function, `m, n = T.const("m, n")` gives sizes that are read off the arguments, as Python integers.
    """
    if isinstance(value, str) and (dtype is None or dtype_of(dtype).is_integer):
        builder = active_builder()
        if builder is None or builder.call_site is None:
            message = f'T.const("{value}") reads sizes off the arguments of a call, so it belongs in a jit function'
            raise TirError(message, hint="T.dynamic gives a size that is bound at launch")
        return _one_or_all([builder.call_site.constant(name) for name in _names_in(value)])
    return ops.as_expr(value) if dtype is None else ScalarType(dtype_of(dtype))(value)


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that is read off the arrays at each launch, or with "m, n" several. One name is always one size."""
    return _one_or_all([_declare(_named_size(each, dtype_of(dtype))) for each in _names_in(name)])


@functools.cache
def _named_size(name: str, dtype: DType) -> ir.Var:
    return ir.Var(name, dtype, is_size=True)


def _names_in(text: str) -> list[str]:
    names = str(text).replace(",", " ").split()
    if not names:
        raise TirError(f'expected the names of sizes, such as "m, n", but got {text!r}')
    return names


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def StringImm(value: str) -> Expr:
    """Text as an operand."""
    return ir.StringImm(str(value))


def min_value(dtype: Any) -> Expr:
    """The lowest value of a type. For a float it is finite."""
    stated = dtype_of(dtype)
    return ops.const(stated.finite_range[0], stated)


def max_value(dtype: Any) -> Expr:
    """The highest value of a type. For a float it is finite."""
    stated = dtype_of(dtype)
    return ops.const(stated.finite_range[1], stated)


def infinity(dtype: Any) -> Expr:
    """Positive infinity."""
    if not dtype_of(dtype).is_float or dtype_of(dtype).scalar.largest:
        raise TirError(f"{dtype_of(dtype)} has no infinity", hint="T.max_value gives the highest value of any type")
    return ScalarType(dtype_of(dtype))(float("inf"))


@dataclass
class MetaValue:
    value: Any


def meta_var(value: Any) -> Any:
    """Give a name to a Python value or an expression without making a variable: each use pastes it."""
    return MetaValue(value)


class ByReference:
    """Annotates a macro's parameter that takes an element, so that assigning to the parameter stores."""


class LetAnnotation:
    """`x: T.let = e` and `x: T.let[T.int32] = e` declare a variable, as any annotated assignment does."""

    def __init__(self, stated: Any = None) -> None:
        self.stated = stated

    def __getitem__(self, stated: Any) -> "LetAnnotation":
        return LetAnnotation(stated)


def pinned(*symbols: Any) -> Any:
    """`x, A = T.pinned(x, A)`: every definition under one of these names defines that one symbol again.

    Ill-formed IR is printed with it.
    """
    if not all(isinstance(symbol, ir.Var | ir.Buffer) for symbol in symbols):
        raise TirError("T.pinned takes declarations of variables and buffers")
    return Pinned(symbols[0]) if len(symbols) == 1 else tuple(map(Pinned, symbols))


class _IndexMapText(UserDict[str, str]):
    """In an attribute it is its text. A schedule primitive can still call it."""

    def __init__(self, mapping: Callable[..., Any], texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        self.__wrapped__ = mapping  # For `inspect.signature`.

    def __call__(self, *indices: Any, **named: Any) -> Any:
        return self.__wrapped__(*indices, **named)


def index_map(mapping: Callable[..., Any], *, inverse_index_map: Callable[..., Any] | None = None) -> Mapping[str, str]:
    """A map from indices to indices, for `transform_layout` or for an attribute, which keeps it as text."""
    maps = {"index_map": mapping, "inverse": inverse_index_map}
    return _IndexMapText(mapping, {key: _map_as_text(each) for key, each in maps.items() if each is not None})


def _map_as_text(mapping: Callable[..., Any]) -> str:
    indices = [ir.Var(f"i{axis}") for axis in range(len(inspect.signature(mapping).parameters))]
    results = mapping(*indices)
    return f"{indices} -> {list(results) if isinstance(results, list | tuple) else [results]}"


def target(description: str | Mapping[str, Any] | Target, host: Any = None) -> Target:
    """A target, for the "target" attribute."""
    return Target.of(description, host)
