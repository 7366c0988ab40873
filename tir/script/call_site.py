"""What an eager `tir.jit` function learns of the call that it is being specialised for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tir.errors import TirError
from tir.ir import Buffer, DType, Expr


class ArrayType(NamedTuple):
    """An array argument, less its memory."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.


class Extent(NamedTuple):
    """One number in the layout of an argument."""

    parameter: str
    part: str  # "shape" or "strides".
    axis: int
    scale: int = 1  # How many of the buffer's elements one of the array's holds.

    def read(self, arguments: Mapping[str, Any]) -> Any:
        """None if the argument is left out or has too few axes."""
        sizes = getattr(arguments.get(self.parameter), self.part, ())
        return sizes[self.axis] * self.scale if self.axis < len(sizes) else None


def extents_of(parameter: str, buffer: Buffer, argument: Any) -> list[tuple[Expr, Extent]]:
    """Each size and stride of `buffer`, with where the argument has its value."""
    rank = len(buffer.shape) + (buffer.dtype.lanes > 1)
    if not isinstance(argument, ArrayType) or len(argument.shape) != rank:
        is_array = isinstance(argument, ArrayType)
        got = f"one of shape {argument.shape}" if is_array else f"a value of type {type(argument).__name__}"
        raise TirError(f"`{parameter}` must be a {rank}-dimensional array, not {got}", at=buffer)
    scales = [2 if buffer.dtype.is_packed and axis == rank - 1 else 1 for axis in range(rank)]
    sizes = [(size, Extent(parameter, "shape", axis, scales[axis])) for axis, size in enumerate(buffer.shape)]
    return sizes + [(stride, Extent(parameter, "strides", axis)) for axis, stride in enumerate(buffer.strides)]


@dataclass
class CallSite:
    arguments: Mapping[str, Any]  # An array is an `ArrayType`. A run-time argument may be left out.
    constant: Callable[[str], Any]  # Gives the size that `T.const` knows by this name.
    outputs: list[Buffer] = field(default_factory=list)
    guards: dict[Extent, int] = field(default_factory=dict)  # What the program has been specialised for.

    def read(self, extent: Extent) -> int:
        value: int = self.guards.setdefault(extent, int(extent.read(self.arguments)))
        return value


class Undeclared:
    """A run-time parameter before its annotation. An array already has a `dtype` and a `shape`."""

    def __init__(self, name: str, site: CallSite) -> None:
        self._name, self._site = name, site

    def _array(self) -> ArrayType:
        if not isinstance(array := self._site.arguments.get(self._name), ArrayType):
            raise TirError(f"`{self._name}` is used before its annotation, so it must be given an array")
        return array

    @property
    def dtype(self) -> DType:
        return DType(self._array().dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._site.read(Extent(self._name, "shape", axis)) for axis in range(len(self._array().shape)))

    def __getitem__(self, key: object) -> None:
        raise TirError(f"`{self._name}` is used before its annotation")
