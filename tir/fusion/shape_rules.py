"""Shape inference and folding for the data-movement ops."""

import math
from collections.abc import Sequence

from tir.fusion.errors import FusionError, require
from tir.fusion.graph import Addressing
from tir.fusion.sizes import NON_BROADCAST_ONE, ONE, ZERO, Size, Symbols, product
from tir.fusion.strides import reshape_groups
from tir.fusion.values import Value, Values, numel, view_base

_SHORT_ROW, _VECTOR = 256, 8


def broadcast_size(symbols: Symbols, sizes: Sequence[Size], operands: Sequence[Value]) -> Size:
    """The size that these broadcast to. `operands` are for the error."""
    first, *others = [size for size in sizes if size != ONE] or [ONE]
    for other in others:
        if symbols.value(first) != symbols.value(other):
            hint = "an axis broadcasts only if it is declared with size 1" if NON_BROADCAST_ONE in sizes else None
            shapes = " and ".join(str(list(each.extents)) for each in operands if each.rank)
            raise FusionError(f"the shapes {shapes} do not broadcast", hint=hint)
        symbols.equate(first, other)
    return first


def expanded(values: Values, arg: Value, sizes: Sequence[Size]) -> Value:
    """A size of -1 keeps the operand's."""
    shape, wanted = list(sizes), values.symbols.extents(sizes)
    for axis, (extent, goal) in enumerate(zip(arg.extents, wanted, strict=True)):
        fits = goal in (-1, extent) or (extent == 1 and goal >= 0)
        require(fits, f"the shape {list(arg.extents)} cannot expand to {list(wanted)}")
        if goal == extent:
            values.symbols.equate(arg.shape[axis], shape[axis])
        if goal in (-1, extent):
            shape[axis] = arg.shape[axis]
    return values.expand(arg, shape)


def inferred_shape(symbols: Symbols, arg: Value, sizes: Sequence[Size]) -> list[Size]:
    """The shape that a reshape gives, with a size for its -1."""
    shape, wanted = list(sizes), list(symbols.extents(sizes))
    message = f"the shape {list(arg.extents)} cannot be reshaped to {wanted}"
    require(all(each >= -1 for each in wanted) and wanted.count(-1) <= 1, message, "only one size may be -1")
    if -1 in wanted:
        free, known = wanted.index(-1), -math.prod(wanted)
        require(known and numel(arg) % known == 0, message)
        total, others = (symbols.resolved(product(each)) for each in (arg.shape, shape[:free] + shape[free + 1 :]))
        quotient, rest = total.split(others)
        wanted[free] = numel(arg) // known
        shape[free] = symbols.new(wanted[free]) if rest else quotient
    require(math.prod(wanted) == numel(arg), message)
    return [ONE if size == NON_BROADCAST_ONE else size for size in shape]


def reshaped(values: Values, arg: Value, shape: Sequence[Size]) -> Value:
    if arg.op == "reshape":
        arg = arg.operands[0]
    if numel(arg) == 0:
        return values.make("empty", arg.dtype, shape)
    sources: list[int | None] = [None] * len(shape)
    is_arrangement = True
    for before, after in reshape_groups(arg.extents, values.symbols.extents(shape)):
        old, new = product(arg.shape[axis] for axis in before), product(shape[axis] for axis in after)
        values.symbols.equate(old, new, may_stay_unknown=True)
        sources[after[0]] = before[0]
        is_arrangement &= len(before) == len(after) == 1
    return values.arrange(arg, sources) if is_arrangement else values.make("reshape", arg.dtype, shape, (arg,))


def sliced(values: Values, arg: Value, bounds: Sequence[Size]) -> Value:
    """`bounds` has all the starts, then all the ends, and then all the strides."""
    symbols, ranges, shape = values.symbols, [], []
    for axis, (length, extent) in enumerate(zip(arg.shape, arg.extents, strict=True)):
        start, end, stride = bounds[axis :: arg.rank]
        step = symbols.value(stride)
        require(step > 0, f"the strides must be positive, not {step}")
        start, end = _position(symbols, start, length), _position(symbols, end, length)
        span = max(0, symbols.value(end - start))
        # A kernel has the step as a constant. One beyond the axis would only make the view's stride overflow.
        ranges.append((start, int(min(step, max(extent, 2)))))
        is_run = step == 1 and span > 1
        if is_run and span == extent:
            shape.append(length)
            continue
        shape.append(end - start if is_run else symbols.new(-(-span // step)))
        if span and symbols.value(end) == extent:
            symbols.equate(end, length)
    return _slice_of(values, arg, ranges, shape)


def _position(symbols: Symbols, index: Size, length: Size) -> Size:
    """As in Python, a negative one counts from the end, and none is outside."""
    value, extent = symbols.value(index), symbols.value(length)
    if value >= 0:
        return length if value > extent else index
    return length + index if value > -extent else ZERO


def _slice_of(values: Values, arg: Value, ranges: Sequence[tuple[Size, int]], shape: Sequence[Size]) -> Value:
    """`ranges` has the start and the step for each axis."""
    if tuple(shape) == arg.shape:
        return arg
    return values.make("slice", arg.dtype, shape, (arg,), tuple(ranges), arg.order)


def selected(values: Values, arg: Value, axis: int, index: Size) -> Value:
    value, extent = values.symbols.value(index), arg.extents[axis]
    require(-extent <= value < extent, f"the index {value} is out of bounds for an axis of size {extent}")
    ranges, shape = [(ZERO, 1)] * arg.rank, list(arg.shape)
    ranges[axis], shape[axis] = (_position(values.symbols, index, arg.shape[axis]), 1), ONE
    return values.arrange(_slice_of(values, arg, ranges, shape), [each for each in range(arg.rank) if each != axis])


def padded(values: Values, arg: Value, widths: Sequence[Size], filler: Value) -> Value:
    """`widths` are pairs, from the last axis backwards."""
    widths = [*widths, *[ZERO] * (2 * arg.rank - len(widths))]
    before, after = widths[::2][::-1], widths[1::2][::-1]
    shape = [left + size + right for left, size, right in zip(before, arg.shape, after, strict=True)]
    extents = values.symbols.extents(shape)
    is_valid = all(each >= 0 for each in extents)
    require(is_valid, f"padding gives the shape {list(arg.extents)} a negative size: {list(extents)}")
    if numel(arg) == 0:
        return values.filled(shape, filler)
    if all(each <= 0 for each in values.symbols.extents(widths)):
        return _slice_of(values, arg, [(ZERO - width, 1) for width in before], shape)
    _fix_short_row(values.symbols, arg, [axis for axis in range(arg.rank) if extents[axis] != arg.extents[axis]])
    return values.make("pad", arg.dtype, shape, (arg, filler), tuple(before), arg.order)


def concatenated(values: Values, args: Sequence[Value], axis: int) -> Value:
    first, shape = args[0], list(args[0].shape)
    for arg in args[1:]:
        message = f"{list(first.extents)} and {list(arg.extents)} cannot be concatenated along axis {axis}"
        for other in range(arg.rank):
            if other != axis:
                require(arg.extents[other] == first.extents[other], message)
                values.symbols.equate(shape[other], arg.shape[other])
        shape[axis] += arg.shape[axis]
    pieces = [arg for arg in args if arg.extents[axis]] or [first]
    if len(pieces) == 1:
        return pieces[0]
    if whole := _merged_slices(values, pieces, axis, shape):
        return whole
    for piece in pieces:
        _fix_short_row(values.symbols, piece, [axis])
    return values.make("cat", first.dtype, shape, pieces, axis, pieces[0].order)


def _merged_slices(values: Values, pieces: Sequence[Value], axis: int, shape: Sequence[Size]) -> Value | None:
    """Slices that lie end to end in one tensor are one slice of it, or all of it."""
    first, symbols = pieces[0], values.symbols
    if any(piece.op != "slice" or piece.operands != first.operands for piece in pieces):
        return None
    ranges = [(symbols.value(start), step) for start, step in first.detail]
    for piece in pieces:
        if [(symbols.value(start), step) for start, step in piece.detail] != ranges:
            return None
        start, step = ranges[axis]
        ranges[axis] = start + step * piece.extents[axis], step
    (source,) = first.operands
    pairs = zip(source.shape, shape, strict=True)
    sizes = [old if symbols.value(old) == symbols.value(new) > 1 else new for old, new in pairs]
    return _slice_of(values, source, first.detail, sizes)


def _fix_short_row(symbols: Symbols, piece: Value, axes: Sequence[int]) -> None:
    """Where a cat or a pad splits short rows of whole vectors, a constant position spares a predicate per element."""
    if len(piece.nonunit_axes) > 1 and not symbols.is_for_all_sizes:
        innermost = piece.nonunit_axes[-1]
        if innermost in axes and (extent := piece.extents[innermost]) <= _SHORT_ROW and extent % _VECTOR == 0:
            symbols.fix(piece.shape[innermost])


def _addressed_shape(symbols: Symbols, arg: Value, indices: Sequence[Value], addressing: Addressing) -> list[Size]:
    """That of the points of a gather or a scatter."""
    rank = indices[0].rank
    shape = [broadcast_size(symbols, [each.shape[axis] for each in indices], indices) for axis in range(rank)]
    extents = symbols.extents(shape)
    for own, axis in enumerate(addressing.axes):
        if axis is not None and addressing.broadcasts:
            pairs = (arg.shape[own], arg.extents[own]), (shape[axis], extents[axis])
            sizes = [size if extent != 1 else ONE for size, extent in pairs]
            shape[axis] = broadcast_size(symbols, sizes, (arg, *indices))
        elif axis is not None:
            if extents[axis] > arg.extents[own]:
                shapes = f"{list(extents)} is larger than the operand's {list(arg.extents)}"
                raise FusionError(f"the index's shape {shapes} along axis {axis}")
            if extents[axis] == arg.extents[own]:
                symbols.equate(shape[axis], arg.shape[own])
    if not numel(arg) and 0 not in symbols.extents(shape):
        raise FusionError(f"cannot index an empty tensor of shape {list(arg.extents)}")
    return shape


def gathered(values: Values, arg: Value, indices: Sequence[Value], addressing: Addressing) -> Value:
    shape = _addressed_shape(values.symbols, arg, indices, addressing)
    order = None
    if arg.nonunit_axes and addressing.axes[arg.nonunit_axes[-1]] is not None:  # Whole rows move, and stay innermost.
        new = [axis for axis in range(len(shape)) if axis not in addressing.axes]
        kept = [addressing.axes[axis] for axis in arg.order]
        order = list(dict.fromkeys(each for axis in kept for each in (new if axis is None else [axis])))
    return values.make("gather", arg.dtype, shape, (arg, *indices), addressing, order)


def scattered(values: Values, arg: Value, source: Value, indices: Sequence[Value], addressing: Addressing) -> Value:
    """The source is expanded to the shape of the points, which it then stands for."""
    if view_base(source) is arg:  # With a copy of that part, the scatter can run in place.
        source = values.copy(source)
    source = expanded(values, source, _addressed_shape(values.symbols, arg, indices, addressing))
    if not numel(source):
        return arg
    return values.make("scatter", arg.dtype, arg.shape, (arg, source, *indices), addressing, arg.order)
