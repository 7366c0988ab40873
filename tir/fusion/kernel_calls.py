"""An op that a library kernel computes. Its results are a segment of their own, into which nothing is fused."""

from dataclasses import dataclass

from tir.fusion.parameters import ALIGNMENT, Lowered
from tir.fusion.strides import dense_strides
from tir.fusion.values import StridedLayout, Value, Values, view_base


@dataclass(frozen=True, eq=False)
class KernelCall:
    scheduler: str  # The name that its segment shows.
    lowered: Lowered  # Its first parameters take the results, which `arguments` leaves out.
    results: tuple[Value, ...]  # Values with their types, shapes and orders.


def called(values: Values, call: KernelCall) -> list[Value]:
    """Its results. The first stands for the call, and is the operand of the others."""
    like, operands = call.results[0], [each for each in call.lowered.arguments if isinstance(each, Value)]
    return _results(values, values.make("kernel", like.dtype, like.shape, operands, call, like.order))


def lowered_call(values: Values, first: Value) -> Lowered:
    lowered: Lowered = first.detail.lowered
    return lowered._replace(arguments=[*_results(values, first), *lowered.arguments])


def _results(values: Values, first: Value) -> list[Value]:
    others = enumerate(first.detail.results[1:], 1)
    return [first, *(values.make("result", each.dtype, each.shape, (first,), at, each.order) for at, each in others)]


def strided_layout(values: Values, operand: Value) -> StridedLayout | None:
    """How a kernel would be given it. None if it is no strided view of an array, and so has to be copied."""
    base = view_base(operand)
    return None if base.is_inlined else values.layout(operand, base)


def is_misaligned_input(value: Value) -> bool:
    return value.op == "input" and bool(value.detail.address)


def compact(values: Values, operand: Value) -> Value:
    """It, or a copy of it, in row-major order at an aligned address."""
    base, layout, axes = view_base(operand), strided_layout(values, operand), range(operand.rank)
    is_aligned = layout and layout.offset * operand.dtype.bytes % ALIGNMENT == 0 and not is_misaligned_input(base)
    if layout and is_aligned and layout.strides == dense_strides(operand.extents, axes):
        return operand
    return values.copy(operand, axes)
