"""Rewrites around a normalization, so that what follows it joins its kernel or need not read its result."""

from collections.abc import Sequence

from tir.fusion.graph import OpNode, postorder
from tir.fusion.shape_rules import gathered, reshaped
from tir.fusion.sizes import Size
from tir.fusion.strides import reshape_groups
from tir.fusion.values import Value, Values, numel, unexpanded, view_base

_REDUCTIONS = ("reduce", "scan", "sort", "grouped_mm", "attention", "attention_gradient")
_SPARSE_GATHER = 16  # Elements of the array for each that is read.
# These give the same bits in any kernel. A division or a function may get a cheaper form in one.
_REPEATABLE = ("add", "sub", "mul", "neg", "cast")


class Normalizations:
    """A normalization is elementwise work on the result of a reduction over its own shape."""

    def __init__(self, values: Values, nodes: Sequence[OpNode]) -> None:
        self._values, reductions = values, [node for node in nodes if node.op in _REDUCTIONS]
        # No reduction reads the first, however indirectly. The second are best computed by the one that reads them.
        self._after_reductions = set(nodes).difference(postorder(reductions, lambda node: node.operands))
        self._prologues = set(postorder(reductions, _prologue_operands))
        self._epilogues: set[Value] = set()  # Elementwise work on the result of a matmul, in its shape.
        self._known: dict[Value, bool] = {}

    def _is_reshaped_one(self, view: Value) -> bool:
        if view.op != "reshape":
            return False
        if (value := view.operands[0]) not in self._known:
            sources = postorder([value], lambda each: each.operands if each.op in ("map", "arrange", "expand") else ())
            shapes = [each.operands[0].extents for each in sources if each.op == "reduce"]
            self._known[value] = value.op == "map" and value.extents in shapes
        return self._known[value]

    def map(self, node: OpNode, args: Sequence[Value], shape: Sequence[Size]) -> Value:
        """Work after a reshape of a normalization moves before the reshape, as in a group norm."""
        extents = self._values.symbols.extents(shape)
        is_plain = all(unexpanded(each).extents == extents for each in args if each.rank)
        may_move = node in self._after_reductions or (is_plain and node not in self._prologues)
        is_epilogue = any(each.op == "matmul" or each in self._epilogues for each in args)
        for arg in args if may_move and not is_epilogue else ():
            if arg.extents == extents and self._is_reshaped_one(arg):
                return self._before_reshape(node, args, shape, arg.operands[0].shape, is_plain)
        result = self._values.map(node.detail, node.dtype, args, shape)
        if is_epilogue:
            self._epilogues.add(result)
        return result

    def _before_reshape(
        self, node: OpNode, args: Sequence[Value], shape: Sequence[Size], old: Sequence[Size], is_plain: bool
    ) -> Value:
        values, symbols = self._values, self._values.symbols
        for ours, theirs in reshape_groups(symbols.extents(shape), symbols.extents(old)):
            # A weight's index is then a quotient, which is cheap only with a constant divisor.
            if len(ours) > 1 and not is_plain:
                for size in [*(shape[axis] for axis in ours[1:]), *(old[axis] for axis in theirs[1:])]:
                    symbols.fix(size)
        moved = [reshaped(values, values.expand(arg, shape), old) if arg.rank else arg for arg in args]
        result = values.map(node.detail, node.dtype, moved, old)
        self._known[result] = True
        return values.make("reshape", node.dtype, shape, (result,))

    def reduced(self, terms: Value, combine: str, axes: Sequence[int]) -> Value | None:
        """A reduction of one before the reshape that merged its axes, as for the gradient of a bias. Or else None."""
        view = terms.operands[0] if terms.is_widening else terms
        if not self._is_reshaped_one(view):
            return None
        source = self._values.cast(view.operands[0], terms.dtype)
        groups = list(reshape_groups(source.extents, view.extents))
        if any(len(new) > 1 for _, new in groups):
            return None
        old_axes = tuple(axis for old, (new,) in groups if new in axes for axis in old)
        shape = [size for axis, size in enumerate(source.shape) if axis not in old_axes]
        return self._values.make("reduce", terms.dtype, shape, (source,), (combine, old_axes))

    def gather(self, node: OpNode, arg: Value, indices: Sequence[Value]) -> Value:
        """A loss needs one log-probability of each row. It computes those again, so that none has to be stored."""
        values = self._values
        whole = gathered(values, arg, indices, node.detail)
        maps = _normalizing_maps(arg, node.detail.indexed(range(arg.rank)))
        if not maps or numel(whole) * _SPARSE_GATHER > numel(arg):
            return whole

        def picked(value: Value) -> Value:
            if not value.rank:
                return value
            if value in maps:
                result = values.map(value.detail, value.dtype, [picked(each) for each in value.operands], whole.shape)
                value.allows_fma = view_base(result).allows_fma = False  # Or the two copies could differ.
            else:
                result = gathered(values, values.expand(value, arg.shape), indices, node.detail)
                result.origin = result.origin or (node.origin if node.may_fail else None)
            return result

        return picked(arg)


def _prologue_operands(node: OpNode) -> list[OpNode]:
    """The maps that it reads, up to a narrowing cast, where a value is cheapest to store."""
    maps = (each for each in node.operands if each.op == "map")
    return [each for each in maps if not (each.detail == "cast" and each.dtype.bits < each.operands[0].dtype.bits)]


def _normalizing_maps(value: Value, axes: Sequence[int]) -> list[Value]:
    """The chain of maps that makes it from one array that varies along the axes, if they apply a statistic of that."""
    chain: list[Value] = []
    length = 0
    while value.op == "map" and value.dtype.is_float and value.detail in _REPEATABLE:
        varying = [each for each in value.operands if each.rank and any(each.extents[axis] != 1 for axis in axes)]
        if len(varying) != 1:
            break
        others = (view_base(each) for each in value.operands if each is not varying[0])
        has_statistic = any(each.op in ("reduce", "map") and not each.is_uniform for each in others)
        chain.append(value)
        # Below the statistics, it goes on as far as the array gets no wider.
        if has_statistic or (length and length == len(chain) - 1 and varying[0].dtype.bits <= value.dtype.bits):
            length = len(chain)
        value = varying[0]
    return chain[:length]
