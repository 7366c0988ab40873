"""The graph for one input signature. Its values have shapes, and are simplified as they are made."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tir.fusion.dtypes import is_exact_cast
from tir.fusion.errors import Origin
from tir.fusion.sizes import NON_BROADCAST_ONE, ONE, Size, Symbols, number
from tir.fusion.strides import dense_strides, reshaped_strides
from tir.ir import FLOAT32, DType

VIEWS = ("arrange", "expand", "reshape", "slice", "windows", "segment_set")


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, or with no axes a scalar.

    | op | detail |
    |---|---|
    | input | an `Input` |
    | argument, constant, size | where the scalar comes from; the number; the size |
    | iota, empty, expand, reshape, segment_set | none |
    | map | the name of the formula. Each operand has no axes, or the result's with some of size 1 |
    | arrange | a permute, squeeze and unsqueeze in one: for each axis, the operand's, or None for a new one |
    | slice, pad | for each axis, the start and the step; the width before |
    | windows | a `SlidingWindow` for each spatial axis. It views [n, *space, g, c] as [n, *windows, g, *taps, c] |
    | cat | the axis |
    | gather, scatter | an `Addressing`. The operands are the array, for a scatter what it stores, and the indices |
    | reduce, matmul, scan | the formula that combines, and the axes. A matmul sums its two operands' product |
    | kernel, result | its `KernelCall`; the position of a further result of that kernel, which is the operand |
    | update | the input that is written |
    """

    op: str
    dtype: DType
    shape: tuple[Size, ...]
    extents: tuple[int, ...]  # The values of the sizes.
    operands: tuple["Value", ...]
    detail: Any
    order: tuple[int, ...]  # The axes as they lie in memory, or would, outermost first.
    is_uniform: bool  # It depends on scalars alone.
    origin: Origin | None = None  # Only if it may fail.
    allows_fma: bool = True
    allows_tf32: bool = False
    home: "Value | None" = None  # The written input in whose memory it is computed.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nonunit_axes(self) -> list[int]:
        """Those that need a loop, in memory order."""
        return [axis for axis in self.order if self.extents[axis] != 1]

    @property
    def is_widening(self) -> bool:
        return self.op == "map" and self.detail == "cast" and is_exact_cast(self.operands[0].dtype, self.dtype)

    @property
    def is_inlined(self) -> bool:
        """Whether each consumer recomputes it, which is cheaper than a load."""
        return self.is_uniform or self.op in VIEWS or self.op == "iota" or self.is_widening


class Input(NamedTuple):
    position: int
    shape: tuple[Size, ...]  # With the expanded axes, which have size 1 in the value.
    strides: tuple[Size, ...]
    address: int  # Modulo 16.


class StridedLayout(NamedTuple):
    """Where the elements of a view are, counted from the first element of the array."""

    strides: tuple[int, ...]
    offset: int = 0


class Values:
    """Makes values, with common subexpression elimination: equal ones are the same object."""

    def __init__(self) -> None:
        self.symbols = Symbols()
        self._known: dict[Hashable, Value] = {}
        self._made_once: dict[Hashable, list[Value]] = {}

    def make(
        self,
        op: str,
        dtype: DType,
        shape: Sequence[Size],
        operands: Sequence[Value] = (),
        detail: Any = None,
        order: Sequence[int] | None = None,
        is_shared: bool = True,
    ) -> Value:
        extents = self.symbols.extents(shape)
        if 0 in extents:
            op, operands, detail, is_shared = "empty", (), None, False
        pairs = zip(shape, extents, strict=True)
        shape = tuple([size if extent > 1 or size == NON_BROADCAST_ONE else number(extent) for size, extent in pairs])
        key = (op, dtype, shape, *operands, repr(detail) if op == "constant" else detail)
        if is_shared and key in self._known:
            return self._known[key]
        is_uniform = op in ("argument", "constant", "size") or (
            is_shared and op in ("map", *VIEWS) and all(each.is_uniform for each in operands)
        )
        order = tuple(range(len(shape)) if order is None else order)
        value = Value(op, dtype, shape, extents, tuple(operands), detail, order, is_uniform)
        return self._known.setdefault(key, value) if is_shared else value

    def once(self, key: Hashable, make: Callable[[], list[Value]]) -> list[Value]:
        """For values that have no common subexpression to be found by, as the results of a library kernel."""
        if key not in self._made_once:
            self._made_once[key] = make()
        return self._made_once[key]

    def constant(self, dtype: DType, value: float) -> Value:
        return self.make("constant", dtype, (), detail=value)

    def copy(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """The same elements in memory of their own."""
        order = value.order if order is None else order
        return self.make("map", value.dtype, value.shape, (value,), "copy", order, is_shared=False)

    def allowing_tf32(self, value: Value) -> Value:
        """A matmul, or a view of one, as a value of its own: other users of an equal matmul keep their precision."""
        if value.op in VIEWS:
            operands = (self.allowing_tf32(value.operands[0]), *value.operands[1:])
            return self.make(value.op, value.dtype, value.shape, operands, value.detail, value.order)
        if value.op != "matmul" or value.dtype is not FLOAT32:
            return value
        return self._known.setdefault(("tf32", value), replace(value, allows_tf32=True))

    def filled(self, shape: Sequence[Size], scalar: Value) -> Value:
        return self.expand(self.arrange(scalar, [None] * len(shape)), shape)

    def expand(self, value: Value, shape: Sequence[Size]) -> Value:
        value = unexpanded(value)
        if self.symbols.extents(shape) == value.extents:
            return value
        return self.make("expand", value.dtype, shape, (value,), order=value.order)

    def arrange(self, value: Value, sources: Sequence[int | None]) -> Value:
        """Expansion stays outermost, so that elementwise work can be done before it."""
        shape = [ONE if source is None else value.shape[source] for source in sources]
        if value.op == "expand":
            return self.expand(self.arrange(value.operands[0], sources), shape)
        if value.op == "arrange":
            return self.arrange(value.operands[0], [None if each is None else value.detail[each] for each in sources])
        if list(sources) == list(range(value.rank)):
            return value
        ranked = iter([sources.index(axis) for axis in value.order if axis in sources])
        order = [axis if source is None else next(ranked) for axis, source in enumerate(sources)]
        return self.make("arrange", value.dtype, shape, (value,), tuple(sources), order)

    def map(self, name: str, dtype: DType, operands: Sequence[Value], shape: Sequence[Size]) -> Value:
        """The operands have no axes, or broadcast to `shape`."""
        if 0 in self.symbols.extents(shape):
            return self.make("empty", dtype, shape)
        operands = [unexpanded(each) for each in operands]
        if name == "cast" and (folded := self._folded_cast(operands[0], dtype)):
            return self.expand(folded, shape)
        tensors = [each for each in operands if each.rank]
        own = [size if any(each.shape[axis] != ONE for each in tensors) else ONE for axis, size in enumerate(shape)]
        extents = self.symbols.extents(own)
        widest = max((each for each in tensors if each.extents == extents), key=lambda x: x.dtype.bits, default=None)
        return self.expand(self.make("map", dtype, own, operands, name, widest.order if widest else None), shape)

    def cast(self, value: Value, dtype: DType) -> Value:
        return self.map("cast", dtype, [value], value.shape)

    def _folded_cast(self, value: Value, dtype: DType) -> Value | None:
        if value.dtype is dtype:
            return value
        if value.is_widening:
            return self.cast(value.operands[0], dtype)
        if value.op == "scan" and value.detail[0] in ("add", "mul") and dtype.is_integer:
            # The low bits of an integer sum or product depend on the low bits alone.
            (terms,) = value.operands
            if terms.is_widening and terms.operands[0].dtype is dtype:
                return self.make("scan", dtype, value.shape, terms.operands, value.detail, value.order)
        return None

    def layout(self, value: Value, base: Value) -> StridedLayout | None:
        """How `value` lies in the memory of `base`. None if it is no view of that, or none that strides can express."""
        if value is base:
            if base.op == "input":
                return StridedLayout(self.symbols.extents(base.detail.strides))
            return StridedLayout(dense_strides(base.extents, base.order))
        inner = self.layout(value.operands[0], base) if value.op in VIEWS else None
        if inner is None:
            return None
        before, (strides, offset) = value.operands[0].extents, inner
        match value.op:
            case "arrange":
                dense = dense_strides(value.extents, value.order)
                strides = tuple(dense[axis] if at is None else strides[at] for axis, at in enumerate(value.detail))
            case "expand":
                strides = tuple(each * (a == b) for each, a, b in zip(strides, before, value.extents, strict=True))
            case "slice":
                ranges = list(zip(strides, value.detail, strict=True))
                offset += sum(stride * self.symbols.value(start) for stride, (start, _) in ranges)
                strides = tuple(stride * step for stride, (_, step) in ranges)
            case "windows":
                n, *space, group, channel = strides
                steps = [
                    (stride * each.stride, stride * each.dilation)
                    for stride, each in zip(space, value.detail, strict=True)
                ]
                taps = value.extents[len(space) + 2 : -1]
                offset -= sum(min(step, 0) * (count - 1) for (_, step), count in zip(steps, taps, strict=True))
                strides = n, *(step for step, _ in steps), group, *(step for _, step in steps), channel
            case "reshape":
                moved = reshaped_strides(before, strides, value.extents)
                return None if moved is None else StridedLayout(moved, offset)
        return StridedLayout(strides, offset)


def unexpanded(value: Value) -> Value:
    return value.operands[0] if value.op == "expand" else value


def view_base(value: Value) -> Value:
    """The tensor that a chain of views starts from."""
    while value.op in VIEWS:
        value = value.operands[0]
    return value


def numel(value: Value) -> int:
    return math.prod(value.extents)
