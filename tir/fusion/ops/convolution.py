"""Convolutions and their gradients, as implicit GEMMs: sums of products over a view of sliding windows.

The ops take torch's axes. Within, the channels are last, and are split into groups and the channels of a group.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tir.fusion.errors import require
from tir.fusion.graph import OpNode, SlidingWindow
from tir.fusion.ops.elementwise import add, converted, div, le, mul, sub, where, wide
from tir.fusion.ops.networks import require_same_dtype
from tir.fusion.ops.operands import OPS, Operand, describe, op, scalars, shape_of, size_of, tensor, with_same_sizes
from tir.fusion.ops.reductions import reduced
from tir.fusion.ops.shapes import pad, permute, placed, reshape, segment_set, slice

Option = int | Sequence[int]


class _Geometry(NamedTuple):
    """Along one spatial axis."""

    stride: int
    padding: int
    dilation: int


def _geometries(input: OpNode, weight: OpNode, groups: int, *options: Option) -> list[_Geometry]:
    rank = tensor(input, "the input").ndim - 2
    require(rank >= 1, f"the input must have a batch, channels and spatial axes, but is {describe(input)}")
    require(tensor(weight, "the weight").ndim == input.ndim, f"the weight must have {input.ndim} axes too")
    require_same_dtype(input, weight)
    require(isinstance(groups, int) and groups > 0, f"groups must be a positive integer, not {describe(groups)}")
    columns = []
    for name, option in zip(_Geometry._fields, options, strict=True):
        values, least = list(option) if isinstance(option, list | tuple) else [option], int(name != "padding")
        is_valid = len(values) in (1, rank) and all(isinstance(each, int) and each >= least for each in values)
        require(is_valid, f"the {name} must be an integer from {least} up, or one for each of {rank} axes")
        columns.append(values * (rank // len(values)))
    return [_Geometry(*each) for each in zip(*columns, strict=True)]


def _grouped_image(image: OpNode, groups: int) -> OpNode:
    """[n, channels, *space] as [n, *space, group, channel]."""
    n, channels, *space = shape_of(image)
    return reshape(permute(image, [0, *range(2, image.ndim), 1]), [n, *space, groups, div(channels, groups)])


def _image(grouped: OpNode) -> OpNode:
    *outer, groups, channels = shape_of(grouped)
    return permute(reshape(grouped, [*outer, mul(groups, channels)]), [0, len(outer), *range(1, len(outer))])


def _grouped_weight(weight: OpNode, groups: int) -> OpNode:
    """[filters, channel, *taps] as [group, filter, *taps, channel]."""
    filters, channels, *taps = shape_of(weight)
    return reshape(permute(weight, [0, *range(2, weight.ndim), 1]), [groups, div(filters, groups), *taps, channels])


def _padded(arg: OpNode, first_axis: int, widths: Sequence[tuple[Operand, Operand]]) -> OpNode:
    pairs = [*widths, *[(0, 0)] * (arg.ndim - first_axis - len(widths))]
    return pad(arg, [width for pair in reversed(pairs) for width in pair])  # type: ignore[misc]


def _windows(
    image: OpNode, counts: Sequence[OpNode], taps: Sequence[OpNode], windows: Sequence[SlidingWindow]
) -> OpNode:
    """[n, *space, group, channel] as [n, *counts, group, *taps, channel]."""
    n, *_, groups, channels = shape_of(image)
    sizes = scalars([n, *counts, groups, *taps, channels], "the shape")
    return OpNode("windows", image.dtype, len(sizes), (image,), tuple(windows), sizes)


def _unfolded(image: OpNode, taps: Sequence[OpNode], axes: Sequence[_Geometry]) -> OpNode:
    """im2col, which is never stored."""
    counts = [
        div(add(sub(length, mul(sub(size, 1), each.dilation)), 2 * each.padding - 1 + each.stride), each.stride)
        for length, size, each in zip(shape_of(image)[1:], taps, axes, strict=False)
    ]
    padded = _padded(image, 1, [(each.padding, each.padding) for each in axes])
    return _windows(padded, counts, taps, [SlidingWindow(each.stride, each.dilation) for each in axes])


def _contracted(a: OpNode, a_axes: Sequence[str], b: OpNode, b_axes: Sequence[str], kept: Sequence[str]) -> OpNode:
    """An einsum, in the type that it is accumulated in."""
    order = list(dict.fromkeys([*kept, *a_axes, *b_axes]))
    a = with_same_sizes(a, b, *((a_axes.index(name), at) for at, name in enumerate(b_axes) if name in a_axes))
    left, right = (wide(placed(x, len(order), [*map(order.index, own)])) for x, own in ((a, a_axes), (b, b_axes)))
    return reduced("add", mul(left, right), range(len(kept), len(order)))


def _named(prefix: str, axes: Sequence[_Geometry]) -> list[str]:
    return [f"{prefix}{at}" for at in range(len(axes))]


@op
def convolution(
    input: OpNode, weight: OpNode, bias: OpNode | None = None, stride: Option = 1, padding: Option = 0,
    dilation: Option = 1, groups: int = 1,
) -> OpNode:  # fmt: skip
    axes = _geometries(input, weight, groups, stride, padding, dilation)
    y, r = _named("y", axes), _named("r", axes)
    columns = _unfolded(_grouped_image(input, groups), shape_of(weight)[2:], axes)
    filters = _grouped_weight(weight, groups)
    result = _contracted(columns, ["n", *y, "g", *r, "c"], filters, ["g", "f", *r, "c"], ["n", *y, "g", "f"])
    if bias is not None:
        require(tensor(bias, "the bias").ndim == 1, f"the bias must have one axis, but is {describe(bias)}")
        result = add(result, wide(reshape(bias, shape_of(filters)[:2])))
    return _image(converted(result, input.dtype))


@op
def convolution_backward(
    grad_output: OpNode, input: OpNode, weight: OpNode, stride: Option = 1, padding: Option = 0, dilation: Option = 1,
    groups: int = 1,
) -> tuple[OpNode, OpNode]:  # fmt: skip
    """The gradients of the input and of the weight."""
    axes = _geometries(input, weight, groups, stride, padding, dilation)
    require(tensor(grad_output, "the gradient").ndim == input.ndim, f"the gradient must have {input.ndim} axes too")
    require_same_dtype(input, grad_output)
    y, r, grad = _named("y", axes), _named("r", axes), _grouped_image(grad_output, groups)
    columns = _unfolded(_grouped_image(input, groups), shape_of(weight)[2:], axes)
    grad = with_same_sizes(grad, columns, *((at, at) for at in range(len(axes) + 1)))
    of_weight = _contracted(grad, ["n", *y, "g", "f"], columns, ["n", *y, "g", *r, "c"], ["g", "f", *r, "c"])
    of_weight = reshape(converted(of_weight, input.dtype), [size_of(weight, 0), *shape_of(of_weight)[2:]])
    # The sizes of windows are constants, which the GEMM's divisions need here too.
    filters = with_same_sizes(_grouped_weight(weight, groups), columns, *((at, at) for at in range(-len(axes) - 1, 0)))
    of_input = _input_gradient(grad, filters, shape_of(with_same_sizes(input, columns))[2:], axes)
    return _image(of_input), permute(of_weight, [0, weight.ndim - 1, *range(1, weight.ndim - 1)])


def _input_gradient(grad: OpNode, filters: OpNode, lengths: Sequence[OpNode], axes: Sequence[_Geometry]) -> OpNode:
    """A convolution of stride 1 whose filters are the phases of the weight, so that no zeros lie between the inputs.

    With the padded position `stride * y + phase`, the result sums `grad[y - tap] * weight[stride * tap + phase]`.
    """
    counts, starts, windows = list[OpNode](), list[OpNode](), list[SlidingWindow]()
    widths: list[tuple[Operand, Operand]] = []
    for at, (length, each) in enumerate(zip(lengths, axes, strict=True)):
        (filters, lead), step = _in_phases(filters, 2 + 2 * at, each), each.dilation if each.stride == 1 else 1
        starts.append(OPS["mod"](padding := add(lead, each.padding), each.stride))
        counts.append(div(add(add(length, starts[-1]), each.stride - 1), each.stride))
        reach = mul(sub(size_of(filters, 2 + 2 * at), 1), step)
        before = sub(reach, div(padding, each.stride))
        widths.append((before, sub(sub(add(counts[-1], reach), before), size_of(grad, 1 + at))))
        windows.append(SlidingWindow(1, -step))
    if any(each.stride > 1 for each in axes):  # Once its zeros are stored, TMA can copy it.
        filters = segment_set(filters)
    columns = _windows(_padded(grad, 1, widths), counts, shape_of(filters)[2:-1:2], windows)
    y, r, p = (_named(prefix, axes) for prefix in "yrp")
    # With each phase after its position, the GEMM stores the image as it is to lie in memory.
    taps, space = ([name for pair in zip(each, p, strict=True) for name in pair] for each in (r, y))
    result = _contracted(columns, ["n", *y, "g", *r, "f"], filters, ["g", "f", *taps, "c"], ["n", *space, "g", "c"])
    n, *_, groups, channels = shape = shape_of(result := converted(result, grad.dtype))
    # A filter that is shorter than the stride leaves some phases without a gradient.
    missing = [sub(each.stride, phases) for each, phases in zip(axes, shape[2::2], strict=False)]
    result = _padded(result, 1, [width for count in missing for width in ((0, 0), (0, count))])
    padded = [mul(count, each.stride) for count, each in zip(counts, axes, strict=True)]
    result = reshape(result, [n, *padded, groups, channels])
    return slice(result, [0, *starts, 0, 0], [n, *map(add, lengths, starts), groups, channels])


def _in_phases(filters: OpNode, axis: int, geometry: _Geometry) -> tuple[OpNode, OpNode]:
    """With one axis of taps as two, those of a phase and the phases, and how many zeros now lead the taps.

    Where the taps leave room, those zeros make the padding a multiple of the stride, so that the image starts a phase.
    """
    before, after, size = shape_of(filters)[:axis], shape_of(filters)[axis + 1 :], size_of(filters, axis)
    if geometry.stride > 1 and geometry.dilation > 1:
        spread = _padded(reshape(filters, [*before, size, 1, *after]), axis + 1, [(0, geometry.dilation - 1)])
        filters = reshape(spread, [*before, size := mul(size, geometry.dilation), *after])
    taps, phases = div(add(size, geometry.stride - 1), geometry.stride), OPS["minimum"](size, geometry.stride)
    room, wanted = sub(mul(taps, phases), size), -geometry.padding % geometry.stride
    lead = where(le(wanted, room), wanted, 0)
    return reshape(_padded(filters, axis, [(lead, sub(room, lead))]), [*before, taps, phases, *after]), lead
