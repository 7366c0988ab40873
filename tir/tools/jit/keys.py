"""What of an argument selects a specialisation. Each type has a reader, which is native code where it can be."""

import dataclasses
import functools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tir.errors import TirError
from tir.ir import Expr, Node
from tir.runtime import torch_tensors
from tir.runtime.arguments import cupy_type

Reader = Callable[[Any], Any]

_MAX_ELEMENTS = 4096


class Missing:
    """The type of an argument that is left out."""


MISSING = Missing()
UNKEYED = Missing()  # The key of what must take the slow path on every call.


class Readers(dict[type, Reader]):
    """`readers[type(x)](x)` is the key of `x`. It tells 1 from True and from 1.0, which Python takes for equal."""

    def __init__(
        self, arrays: Literal["values", "shape", "strides"], numbers: Literal["values", "integers", "types"]
    ) -> None:
        self[type(None)] = self[Missing] = type
        self._arrays, self._numbers = arrays, numbers

    def __missing__(self, kind: type) -> Reader:
        return self.setdefault(kind, self._array_reader(kind) or self._value_reader(kind))

    def _array_reader(self, kind: type) -> Reader | None:
        if self._arrays == "values":
            return _by_elements if hasattr(kind, "__dlpack__") else None
        if issubclass(kind, torch_tensors.tensor_type()):
            torch = sys.modules["torch"]
            if kind not in (torch.Tensor, torch.nn.Parameter):
                return _unkeyed  # It may be a fake tensor.
            layout, strides = operator.attrgetter("shape", "dtype", "device"), operator.methodcaller("stride")
        elif issubclass(kind, np.ndarray):
            layout, strides = operator.attrgetter("shape", "dtype"), operator.attrgetter("strides")  # type: ignore[assignment]
        elif issubclass(kind, cupy_type()):
            layout, strides = operator.attrgetter("shape", "dtype", "data.device_id"), operator.attrgetter("strides")  # type: ignore[assignment]
        else:
            return _unkeyed if hasattr(kind, "__dlpack__") else None
        return layout if self._arrays == "shape" else lambda array: (layout(array), strides(array))

    def _value_reader(self, kind: type) -> Reader:
        is_integer = issubclass(kind, int | np.integer)
        if kind.__module__ == "torch" and kind.__name__.startswith("Sym"):
            return _unkeyed
        if self._numbers == "types" or (self._numbers == "integers" and not is_integer):
            return type
        if kind in _BUILT_IN:
            return _BUILT_IN[kind]
        if issubclass(kind, list | tuple):
            return lambda items: (kind, *map(key_of_value, items))
        if issubclass(kind, dict):
            return lambda items: (kind, *map(key_of_value, items.items()))
        if issubclass(kind, np.floating):
            return lambda number: (kind, number.tobytes())
        if issubclass(kind, set | frozenset):
            return lambda items: (kind, frozenset(map(key_of_value, items)))
        if issubclass(kind, Expr):
            return lambda expr: (kind, expr.dtype, repr(expr))
        is_compared_by_fields = dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__
        if kind.__hash__ is None or is_compared_by_fields:
            return _by_fields
        return (lambda value: (kind, value, _state(value, set()))) if _is_mutable(kind) else lambda value: (kind, value)


_BUILT_IN: dict[type, Reader] = {int: operator.pos, bool: repr, float: float.hex, str: repr}

readers = functools.cache(Readers)
_VALUES = readers("values", "values")


def key_of_value(value: Any) -> Any:
    return _VALUES[type(value)](value)


def _unkeyed(value: Any) -> Any:
    return UNKEYED


def _by_elements(array: Any) -> Any:
    """A factory may read anything of an array, such as a list of sizes."""
    if not hasattr(array, "tolist") or math.prod(array.shape) > _MAX_ELEMENTS:
        message = f"an array that specialises a function counts by its elements, and so can have up to {_MAX_ELEMENTS}"
        raise TirError(message, hint="pass a factory the sizes, and its kernel the arrays")
    return type(array), str(array.dtype), tuple(array.shape), key_of_value(array.tolist())


def _is_mutable(kind: Any) -> bool:
    """Whether its instances have attributes that their hash does not follow, as a configuration's class may."""
    is_code = issubclass(kind, type | types.ModuleType | types.FunctionType | Node)
    return kind.__hash__ is object.__hash__ and kind.__dictoffset__ != 0 and not is_code


def _state(value: Any, seen: set[int]) -> Any:
    """All that a build could read through it. An array counts by its shape, since it may be a model's weight."""
    if hasattr(value, "__dlpack__"):
        return tuple(value.shape), str(value.dtype)
    parts = vars(value) if _is_mutable(type(value)) or isinstance(value, types.SimpleNamespace) else value
    if not isinstance(parts, dict | list | tuple):
        return (
            id(value) if type(value).__hash__ is None and not dataclasses.is_dataclass(value) else key_of_value(value)
        )
    if id(value) in seen:
        return None
    seen.add(id(value))
    items = parts.items() if isinstance(parts, dict) else enumerate(parts)
    return tuple((key, _state(each, seen)) for key, each in items)


def _by_fields(value: Any) -> Any:
    if not hasattr(value, "__dict__"):
        if dataclasses.is_dataclass(value):  # It has slots.
            return type(value), key_of_value([getattr(value, each.name) for each in dataclasses.fields(value)])
        hint = "pass numbers, strings, or lists, tuples, dicts and dataclasses of these"
        raise TirError(f"a {type(value).__name__} cannot specialise a jit function, as it has no hash", hint=hint)
    return type(value), key_of_value(vars(value))
