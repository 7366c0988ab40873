"""The regions of buffers that a piece of code reads and writes, as TVM's `IntSet` would find them.

A region has a symbolic low and high end along each axis, in the program's own terms. A tile needs a size that is the
same wherever it lies, which `IndexAlgebra.window` gives, at the price of a looser end.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tir.arith import Analyzer, is_index, simplify
from tir.ir import (
    Add, AddressOf, Bind, Block, Broadcast, Buffer, BufferLoad, BufferRegion, BufferStore, Cast, Expr, FloorDiv,
    FloorMod, For, IntImm, LaunchThread, MatchBuffer, Max, Min, Mul, Node, Ramp, Range, Sub, Symbol, Var, Visitor, ops,
    structural_equal, walk,
)  # fmt: skip


class Extremes(NamedTuple):
    """The least and the greatest value, as expressions."""

    low: Expr
    high: Expr


def relax(index: Expr, ranges: Mapping[Var, Extremes | None], analyzer: Analyzer) -> Extremes | None:
    """Pure bounds on `index` that mention none of the variables in `ranges`, or None.

    A variable whose range is None may be anything. As an index, the expression is taken not to overflow.
    """

    def of(expr: Expr) -> Extremes | None:
        if expr.dtype.lanes == 1 and expr.is_pure and not any(var in ranges for var in walk(expr, Var)):
            return Extremes(expr, expr)
        match expr:
            case Var():
                return ranges.get(expr)
            case Broadcast(value):
                return of(value)
            case Ramp(base, IntImm(dtype, stride), lanes) if inner := of(base):
                reach = stride * (lanes - 1)
                return Extremes(inner.low + ops.cast(dtype, min(reach, 0)), inner.high + ops.cast(dtype, max(reach, 0)))
            case Cast(dtype, value) if value.dtype.is_integer and dtype.bits >= 32 and (inner := of(value)):
                return Extremes(ops.cast(dtype.element, inner.low), ops.cast(dtype.element, inner.high))
            case Add(a, b) if (x := of(a)) and (y := of(b)):
                return Extremes(x.low + y.low, x.high + y.high)
            case Sub(a, b) if (x := of(a)) and (y := of(b)):
                return Extremes(x.low - y.high, x.high - y.low)
            case Min(a, b) | Max(a, b) if (x := of(a)) and (y := of(b)):
                return Extremes(*(ops.fold_binary(type(expr), *pair) for pair in zip(x, y, strict=True)))
            case Mul(a, b) if (x := of(a)) and (y := of(b)):
                for varying, fixed in ((x, y), (y, x)):
                    if fixed.low is fixed.high and analyzer.bounds(fixed.low).low >= 0:
                        return Extremes(varying.low * fixed.low, varying.high * fixed.low)
                    if fixed.low is fixed.high and analyzer.bounds(fixed.low).high <= 0:
                        return Extremes(varying.high * fixed.low, varying.low * fixed.low)
            case FloorDiv(a, IntImm() as divisor) if divisor.value > 0 and (inner := of(a)):
                return Extremes(inner.low // divisor, inner.high // divisor)
            case FloorMod(_, IntImm(dtype, divisor)) if divisor > 0:
                return Extremes(IntImm(dtype, 0), IntImm(dtype, divisor - 1))
        return None

    return of(index)


def relax_range(start: Expr, stop: Expr, ranges: Mapping[Var, Extremes | None], analyzer: Analyzer) -> Extremes | None:
    """The same for whatever lies in [start, stop)."""
    first, last = relax(start, ranges, analyzer), relax(stop, ranges, analyzer)
    return Extremes(first.low, last.high - IntImm(stop.dtype, 1)) if first and last else None


# The extremes of the index along each axis. None stands for the whole axis.
Box: TypeAlias = list[Extremes | None]


def join(a: Box, b: Box, analyzer: Analyzer) -> Box:
    """A box that holds both, and whose corners are corners of theirs."""
    joined: Box = []
    for x, y in zip(a, b, strict=True):
        low = high = None
        if x and y:
            low, high = _extreme(x.low, y.low, analyzer, is_low=True), _extreme(x.high, y.high, analyzer, is_low=False)
        joined.append(None if low is None or high is None else Extremes(low, high))
    return joined


def _extreme(a: Expr, b: Expr, analyzer: Analyzer, is_low: bool) -> Expr | None:
    gap = analyzer.constant_difference(*ops.promote(a, b))
    if gap is None:
        gap = -1 if analyzer.is_at_most(a, b) else 1 if analyzer.is_at_most(b, a) else None
    return None if gap is None else a if gap == 0 or (gap < 0) == is_low else b


class RegionFinder(Visitor):
    """Gathers a box for each buffer that is defined outside the visited code, over all its loops and lets.

    A gather may touch all of an axis. With `shows_gathers`, its index stands for the one position instead.
    """

    def __init__(self, shows_gathers: bool = False) -> None:
        self.analyzer, self._shows_gathers = Analyzer(), shows_gathers
        self.reads: dict[Buffer, Box] = {}
        self.writes: dict[Buffer, Box] = {}
        self.ranges: dict[Var, Extremes | None] = {}
        self._inner: dict[Buffer, BufferRegion | None] = {}  # With the source of each that is a view.

    def define(self, symbol: Symbol, binder: Node) -> None:
        if isinstance(symbol, Buffer):
            self._inner[symbol] = binder.source if isinstance(binder, MatchBuffer) else None
        else:
            self.ranges[symbol] = self.range_of(symbol, binder)
        super().define(symbol, binder)

    def range_of(self, var: Var, binder: Node) -> Extremes | None:
        match binder:
            case For(_, start, stop):
                return self._between(start, stop)
            case LaunchThread(_, _, extent):
                return self._between(IntImm(var.dtype, 0), extent)
        value = getattr(binder, "value", None)  # Of a let or of a block's axis.
        return self._relax(value) if value is not None and is_index(value) else None

    def _between(self, start: Expr, stop: Expr) -> Extremes | None:
        return relax_range(start, stop, self.ranges, self.analyzer)

    def _relax(self, index: Expr) -> Extremes | None:
        return relax(index, self.ranges, self.analyzer)

    def visit_bind(self, bind: Bind | MatchBuffer) -> None:
        self.visit_children(bind)

    visit_match_buffer = visit_storage = visit_decl_buffer = visit_block_axis = visit_bind

    def visit_block(self, block: Block) -> None:
        """What an inner reduction reads of its own output, it has written itself."""
        outer, self.reads = self.reads, {}
        self.visit_children(block)
        inner, self.reads = self.reads, outer
        own = set() if block.init is None else {store.buffer for store in walk(block.init, BufferStore)}
        for buffer, box in inner.items():
            if buffer not in own:
                self._add(self.reads, buffer, box)

    def visit_buffer_load(self, load: BufferLoad) -> None:
        # A gathered buffer is listed before the one that holds its indices, as `cache_read` counts them in TVM.
        self._record(self.reads, load.buffer, load.indices)
        self.visit_children(load)

    def visit_buffer_store(self, store: BufferStore) -> None:
        self.visit_children(store)
        self._record(self.writes, store.buffer, store.indices)

    def visit_address_of(self, address: AddressOf) -> None:
        self.visit_children(address)
        for boxes in (self.reads, self.writes):
            self._add(boxes, address.buffer, [None] * len(address.indices))

    def _record(self, boxes: dict[Buffer, Box], buffer: Buffer, indices: Sequence[Expr]) -> None:
        self._add(boxes, buffer, [self._relax(index) or self._gathered(index) for index in indices])

    def _gathered(self, index: Expr) -> Extremes | None:
        if not self._shows_gathers or index.has_effect or index.dtype.lanes > 1:
            return None
        is_inner = any(symbol in self.ranges or symbol in self._inner for symbol in walk(index, Var, Buffer))
        return None if is_inner else Extremes(index, index)

    def _add(self, boxes: dict[Buffer, Box], buffer: Buffer, box: Box) -> None:
        if buffer not in self._inner:
            boxes[buffer] = join(boxes[buffer], box, self.analyzer) if buffer in boxes else box
        elif (source := self._inner[buffer]) is not None:
            self._add(boxes, source.buffer, [self._between(r.start, r.start + r.extent) for r in source.ranges])


def block_regions(
    block: Block, shows_gathers: bool = False
) -> tuple[tuple[BufferRegion, ...], tuple[BufferRegion, ...]]:
    """What a block reads and writes, in terms of its axes. A reduction's own output does not count as read."""
    finder = RegionFinder(shows_gathers)
    for part in (*block.buffers, block.init, block.body):
        if part is not None:
            finder.visit(part)
    reads = {buffer: box for buffer, box in finder.reads.items() if block.init is None or buffer not in finder.writes}
    return _as_regions(reads), _as_regions(finder.writes)


def _as_regions(boxes: dict[Buffer, Box]) -> tuple[BufferRegion, ...]:
    return tuple(
        BufferRegion(buffer, tuple(_as_range(axis, size) for axis, size in zip(box, buffer.shape, strict=True)))
        for buffer, box in boxes.items()
    )


def _as_range(axis: Extremes | None, size: Expr) -> Range:
    if axis is None:
        return Range(IntImm(size.dtype, 0), size)
    low, high = ops.promote(*axis)
    if structural_equal(low, high):
        return Range(low, IntImm(low.dtype, 1))
    return Range(simplify(low), simplify(high - low + IntImm(low.dtype, 1)))
