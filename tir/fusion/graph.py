"""The graph of a definition. Its nodes know their types and ranks, but not their shapes."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tir.fusion.errors import Origin
from tir.fusion.formulas import DIVISIONS
from tir.ir import DType

Item = TypeVar("Item")


@dataclass(eq=False, slots=True)
class OpNode:
    """One primitive. `concretization.py` has a method for each `op`, which shows what its `detail` is."""

    op: str
    dtype: DType
    rank: int | None  # None for a scalar, which is not a tensor with no axes.
    operands: tuple["OpNode", ...] = ()
    detail: Any = None
    sizes: tuple["OpNode", ...] = ()  # Scalars whose values must be known before there can be a kernel.
    origin: Origin | None = None

    @property
    def ndim(self) -> int:
        return self.rank or 0

    @property
    def parts(self) -> tuple["OpNode", ...]:
        return self.operands + self.sizes

    @property
    def may_fail(self) -> bool:
        """For some values of its indices, or of an integer divisor."""
        if self.op == "map" and self.detail in DIVISIONS and self.dtype.is_integer:
            divisor = self.operands[1]
            source = divisor.operands[0] if divisor.detail == "cast" else divisor
            return not (source.op == "constant" and source.dtype.is_integer and divisor.dtype.wrap(source.detail))
        return self.op == "grouped_mm" or (self.op in ("gather", "scatter") and not self.detail.clamps)


class Declaration(NamedTuple):
    """The detail of an input tensor."""

    position: int
    shape: tuple[int, ...]
    is_cpu: bool
    broadcasts: tuple[int, ...]  # The axes whose contiguity is None, which broadcast if they turn out to have size 1.


class Addressing(NamedTuple):
    """The detail of a gather or a scatter: the element of its first operand that belongs to a point of its indices."""

    axes: tuple[int | None, ...]  # For each axis of that operand, the axis of the point, or None for the next index.
    broadcasts: bool  # Otherwise the indices may be shorter than the operand along the axes that both have.
    clamps: bool = False  # An index outside its axis, as a negative one is, reads the nearest element.
    combine: str | None = None  # The formula that a scatter applies to the old and the new element, if it has one.
    is_repeatable: bool = True  # A scatter adds floats in the order of the points.

    def indexed(self, entries: Sequence[Item]) -> list[Item]:
        """Of one entry for each axis of the operand, those that belong to the indices."""
        return [each for each, axis in zip(entries, self.axes, strict=True) if axis is None]

    def address(self, point: Sequence[Item], indices: Iterable[Item]) -> list[Item]:
        rest = iter(indices)
        return [next(rest) if axis is None else point[axis] for axis in self.axes]


class SlidingWindow(NamedTuple):
    """The detail of a view of windows, along one axis. With a negative dilation, a window is read from its end."""

    stride: int
    dilation: int


class FusionOutput(NamedTuple):
    node: OpNode
    order: tuple[int, ...] | None


@dataclass
class FusionGraph:
    inputs: list[OpNode] = field(default_factory=list)
    outputs: list[FusionOutput] = field(default_factory=list)
    updates: dict[OpNode, OpNode] = field(default_factory=dict)  # For an input, what is written into it.

    def nodes(self) -> list[OpNode]:
        roots = [*(output.node for output in self.outputs), *self.updates.values()]
        return postorder([*self.inputs, *roots], lambda node: node.parts)


def set_origin(roots: Iterable[OpNode], origin: Origin | None) -> None:
    """Of the nodes that have none yet, which are those that one call has made."""
    for node in postorder(roots, lambda node: () if node.origin else node.parts):
        node.origin = node.origin or origin


def postorder(roots: Iterable[Item], parts: Callable[[Item], Sequence[Item]], done: Container[Item] = ()) -> list[Item]:
    """A post-order traversal from the roots, which does not go into what is `done`."""
    result: list[Item] = []
    seen: set[Item] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            result.append(item)
        elif item not in seen and item not in done:
            seen.add(item)
            stack.append((item, True))
            stack += [(part, False) for part in reversed(parts(item))]
    return result
