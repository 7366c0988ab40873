"""What a program holds while it defines a fusion."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tir.fusion.dtypes import DataType
from tir.fusion.errors import FusionError, Origin
from tir.fusion.graph import OpNode


class _Definition(Protocol):
    """What a handle needs of its FusionDefinition."""

    ops: Any


class State:
    """`index` counts the handles of a definition. Its name is the one in the printed program."""

    def __init__(self, fd: _Definition, index: int) -> None:
        self.fd, self.index = fd, index

    def __repr__(self) -> str:
        return f"{type(self).__name__[0]}{self.index}"


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: State, *others: object) -> Any:
        if not all(isinstance(other, Val | int | float | complex) for other in others):
            return NotImplemented
        return getattr(self.fd.ops, name)(*((*others, self) if is_reflected else (self, *others)))

    return apply


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, is_reflected=True)


class Val(State):
    def __init__(self, fd: _Definition, index: int, node: OpNode) -> None:
        super().__init__(fd, index)
        self.node = node

    def dtype(self) -> DataType:
        return DataType(self.node.dtype)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("pow")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if self.node.dtype.is_bool:
            raise FusionError(
                f"{self} has no value until the fusion runs", Origin.of_caller("bool"), "choose with fd.ops.where"
            )
        return True


class Scalar(Val):
    """A number: a constant, an input, a size, or computed from those."""


class Tensor(Val):
    """An input array, or the result of an op."""

    @property
    def ndim(self) -> int:
        return self.node.ndim

    def shape(self) -> "Vector":
        vector: Vector = self.fd.ops.shape(self)
        return vector

    def size(self, dim: int) -> Scalar:
        size: Scalar = self.fd.ops.size(self, dim)
        return size


class Vector(State):
    """Scalars that serve as a shape."""

    def __init__(self, fd: _Definition, index: int, nodes: list[OpNode]) -> None:
        super().__init__(fd, index)
        self.nodes = nodes

    @property
    def size(self) -> int:
        return len(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, index: int) -> Scalar:
        entry: Scalar = self.fd.ops.at(self, index)
        return entry

    def __iter__(self) -> Iterator[Scalar]:
        return (self[index] for index in range(len(self)))
