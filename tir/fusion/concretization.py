"""Concretization: giving the nodes of a definition their shapes for one input signature, and checking those."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from tir.fusion import shape_rules
from tir.fusion.errors import FusionError, require
from tir.fusion.flash import flash
from tir.fusion.formulas import identity
from tir.fusion.graph import OpNode, postorder
from tir.fusion.host_scalars import HostScalars
from tir.fusion.inputs import array_value
from tir.fusion.kernel_calls import grouped_gemm, sorted_along
from tir.fusion.normalizations import Normalizations
from tir.fusion.ops.attention import SdpaSettings, decomposed, operands_of
from tir.fusion.sizes import ONE, Size, number
from tir.fusion.values import VIEWS, Value, Values, unexpanded, view_base
from tir.ir import FLOAT32, INT64
from tir.ir.target import DEFAULT_GPU, Gpu


class Concretizer(Values):
    """The method `_name` binds a node whose op is `name`, given the values of its operands."""

    def __init__(self, inputs: Sequence[Any], gpu: Gpu | None) -> None:
        """`inputs` are numbers, and a `TensorMeta` for each tensor."""
        super().__init__()
        self.bound: dict[OpNode, Value] = {}
        self.philox_increment = 0  # How far a run advances the generator's offset.
        self._inputs, self._scalars = inputs, HostScalars(inputs, self.symbols)
        self._gpu = gpu
        self._results: dict[OpNode, list[Value]] = {}
        self._normalizations = Normalizations(self, ())

    def bind_graph(self, nodes: Sequence[OpNode]) -> None:
        self._normalizations = Normalizations(self, nodes)
        self.bind(nodes)

    def bind(self, roots: Sequence[OpNode]) -> None:
        for node in postorder(roots, lambda node: node.parts, self.bound):
            with node.origin or contextlib.nullcontext():
                value = getattr(self, f"_{node.op}")(node, *[self.bound[each] for each in node.operands])
                if math.prod(max(extent, 1) for extent in value.extents) * value.dtype.bytes > INT64.highest:
                    raise FusionError(f"the shape {list(value.extents)} is too large for any array")
            self.bound[node] = value
            # A scatter of nothing is just its operand.
            if node.may_fail and (source := view_base(value)).op == node.op:
                source.origin = source.origin or node.origin

    def _sizes(self, node: OpNode) -> list[Size]:
        return [self._scalars.size(self.bound[each]) for each in node.sizes]

    def _shape(self, node: OpNode) -> list[Size]:
        sizes = self._sizes(node)
        extents = list(self.symbols.extents(sizes))
        require(all(each >= 0 for each in extents), f"a size cannot be negative, but the shape is {extents}")
        return sizes

    def _input(self, node: OpNode) -> Value:
        position = node.detail.position
        if node.detail.is_cpu:
            return self.make("argument", node.dtype, (), detail=position)
        return array_value(self, node.dtype, node.detail, self._inputs[position])

    def _scalar(self, node: OpNode) -> Value:
        return self.make("argument", node.dtype, (), detail=node.detail)

    def _constant(self, node: OpNode) -> Value:
        return self.constant(node.dtype, node.detail)

    def _size(self, node: OpNode, arg: Value) -> Value:
        return self.make("size", INT64, (), detail=arg.shape[node.detail])

    def _integer(self, node: OpNode) -> Value:
        return self.make("size", INT64, (), detail=self._shape(node)[0])

    def _seed(self, node: OpNode) -> Value:
        return self.make("argument", INT64, (), detail=("seed", 0))

    def _offset(self, node: OpNode) -> Value:
        earlier = self.philox_increment
        self.philox_increment += self._scalars.integer(self.bound[node.sizes[0]])
        return self.make("argument", INT64, (), detail=("offset", earlier))

    def _state(self, node: OpNode, arg: Value) -> Value:
        return self.map("mul", INT64, [arg, self.constant(INT64, node.detail)], ())

    def _set(self, node: OpNode, arg: Value) -> Value:
        return arg

    def _without_fma(self, node: OpNode, arg: Value) -> Value:
        view_base(arg).allows_fma = False
        return arg

    def _with_tf32(self, node: OpNode, arg: Value) -> Value:
        return self.allowing_tf32(arg)

    def _segment_set(self, node: OpNode, arg: Value) -> Value:
        own = unexpanded(arg)
        return self.expand(self.make("segment_set", own.dtype, own.shape, (own,), order=own.order), arg.shape)

    def _match(self, node: OpNode, arg: Value, other: Value) -> Value:
        for ours, theirs in node.detail:
            a, b = arg.extents[ours], other.extents[theirs]
            require(a == b, f"two axes of the operands must have the same size, but have {a} and {b}")
            self.symbols.equate(arg.shape[ours], other.shape[theirs])
        return arg

    def _map(self, node: OpNode, *args: Value) -> Value:
        aligned = [
            self.arrange(arg, [*[None] * (node.ndim - arg.rank), *range(arg.rank)]) if arg.rank else arg for arg in args
        ]
        tensors = [each for each in aligned if each.rank]
        shape = [
            shape_rules.broadcast_size(self.symbols, [each.shape[axis] for each in tensors], args)
            for axis in range(node.ndim)
        ]
        return self._normalizations.map(node, aligned, shape)

    def _full(self, node: OpNode, value: Value) -> Value:
        return self.filled(self._shape(node), value)

    def _iota(self, node: OpNode) -> Value:
        return self.make("iota", INT64, self._shape(node))

    def _arrange(self, node: OpNode, arg: Value) -> Value:
        sources, drops_expanded = node.detail
        own = unexpanded(arg) if drops_expanded else arg
        for axis in range(arg.rank):
            require(axis in sources or own.extents[axis] == 1, f"axis {axis} has size {arg.extents[axis]}, not 1")
        return self.arrange(arg, sources)

    def _expand(self, node: OpNode, arg: Value) -> Value:
        return shape_rules.expanded(self, arg, self._sizes(node))

    def _reshape(self, node: OpNode, arg: Value) -> Value:
        return shape_rules.reshaped(self, arg, shape_rules.inferred_shape(self.symbols, arg, self._sizes(node)))

    def _slice(self, node: OpNode, arg: Value) -> Value:
        return shape_rules.sliced(self, arg, self._sizes(node))

    def _windows(self, node: OpNode, arg: Value) -> Value:
        """A GEMM divides by all these sizes but the batch, which is cheap only if they are constants."""
        shape, space = self._sizes(node), list(arg.extents[1:-2])
        require(all(each > 0 for each in self.symbols.extents(shape[1:])), f"no window fits in a padded {space}")
        for size in (*arg.shape[1:], *shape[1:]):
            self.symbols.fix(size)
        shape[1:] = map(number, self.symbols.extents(shape[1:]))
        # The channels of a group are the GEMM's k, which it reads in vectors. The copy fuses with the producer.
        # If the windows are just the pixels, the GEMM can read the image as a transposed matrix.
        is_gathered = arg.op == "pad" or self.symbols.extents(shape[1 : arg.rank - 2]) != tuple(space)
        has_vectors = arg.extents[-1] * arg.dtype.bytes >= DEFAULT_GPU.vector_bytes
        if is_gathered and has_vectors and not self._has_channels_last(arg):
            arg = self.copy(arg, range(arg.rank))
        return self.make("windows", arg.dtype, shape, (arg,), node.detail)

    def _has_channels_last(self, image: Value) -> bool:
        source = image.operands[0] if image.op == "pad" else image
        layout = self.layout(source, view_base(source))
        return layout is not None and layout.strides[-1] == 1

    def _select(self, node: OpNode, arg: Value) -> Value:
        return shape_rules.selected(self, arg, node.detail, *self._sizes(node))

    def _pad(self, node: OpNode, arg: Value, filler: Value) -> Value:
        return shape_rules.padded(self, arg, self._sizes(node), filler)

    def _cat(self, node: OpNode, *args: Value) -> Value:
        return shape_rules.concatenated(self, args, node.detail)

    def _gather(self, node: OpNode, arg: Value, *indices: Value) -> Value:
        return self._normalizations.gather(node, arg, indices)

    def _scatter(self, node: OpNode, arg: Value, source: Value, *indices: Value) -> Value:
        return shape_rules.scattered(self, arg, source, indices, node.detail)

    def _reduce(self, node: OpNode, arg: Value) -> Value:
        combine, axes = node.detail
        kept = [axis for axis in range(arg.rank) if axis not in axes]
        shape = [arg.shape[axis] for axis in kept]
        if any(arg.extents[axis] == 0 for axis in axes):
            require(combine in ("add", "mul"), f"an empty axis of the shape {list(arg.extents)} has no {combine}")
            start = identity(combine, arg.dtype).value  # type: ignore[attr-defined]
            return self.filled(shape, self.constant(arg.dtype, start))
        if combine == "add" and _is_matmul(arg, axes):
            return self.make("matmul", arg.dtype, shape, [self._strided(each) for each in arg.operands], node.detail)
        if all(arg.extents[axis] == 1 for axis in axes):
            return self.arrange(arg, kept)
        if unmerged := self._normalizations.reduced(arg, combine, axes):
            return shape_rules.reshaped(self, unmerged, shape)
        order = [kept.index(axis) for axis in arg.order if axis in kept]
        return self.make("reduce", arg.dtype, shape, (arg,), node.detail, order)

    def _corrected(self, node: OpNode, plain: Value, corrected: Value, terms: Value) -> Value:
        """A moment needs no correction for the rounding of its mean where the terms are far coarser than that."""
        source = view_base(terms)
        limit = 0
        if source.is_widening and (narrow := source.operands[0].dtype).is_narrow_float:
            # A float32 has so many more bits that this many equal values add up exactly.
            limit = 1 << FLOAT32.scalar.mantissa_bits - narrow.scalar.mantissa_bits
        return plain if math.prod(terms.extents[axis] for axis in node.detail) <= limit else corrected

    def _strided(self, value: Value) -> Value:
        """An operand of a matmul, as one cast of an array that is read with plain strides."""

        def narrow(view: Value) -> Value:
            if view.is_widening:
                return narrow(view.operands[0])
            if view.op not in VIEWS:
                return view
            inner = narrow(view.operands[0])
            view = self.make(view.op, inner.dtype, view.shape, (inner,), view.detail, view.order)
            if view.is_uniform or self.layout(view, view_base(view)):
                return view
            # Both gradients of a linear layer read it.
            return self.once(("copy", view), lambda: [self.copy(view)])[0]

        return self.cast(narrow(value), value.dtype)

    def _scan(self, node: OpNode, arg: Value) -> Value:
        combine, axis = node.detail
        if arg.extents[axis] == 1:
            return arg
        return self.make("scan", arg.dtype, arg.shape, (arg,), (combine, (axis,)), arg.order)

    def _sort(self, node: OpNode, arg: Value) -> Value:
        self._results[node] = sorted_along(self, arg, self._sizes(node)[0], node.detail, self._gpu is not None)
        return self._results[node][0]

    def _grouped_mm(self, node: OpNode, a: Value, b: Value, ends: Value) -> Value:
        return grouped_gemm(self, a, b, ends, self._gpu, node.origin)

    def _attention(self, node: OpNode, query: Value, key: Value, value: Value, *rest: Value) -> Value:
        dropout_p, is_causal, scale = (self._scalars.number(self.bound[each]) for each in node.sizes)
        require(0 <= dropout_p <= 1, f"dropout_p must be from 0 to 1, not {dropout_p}")
        heads, key_heads = query.extents[1], key.extents[1]
        is_grouped = heads != key_heads
        divides = key_heads > 0 and heads % key_heads == 0
        require(not is_grouped or divides, f"{key_heads} key heads cannot be shared evenly among {heads} query heads")
        settings = SdpaSettings(dropout_p > 0, bool(is_causal), scale, is_grouped, key.extents[2] > 0)
        given = {name: self.bound[each] for name, each in operands_of(node).items()}
        results = flash(self, self._gpu, given, node.detail, settings)
        if results is None:
            self.bind(parts := decomposed(node, settings))
            results = [self.bound[each] for each in parts]
        self._results[node] = results
        return self._results[node][0]

    _attention_gradient = _attention

    def _part(self, node: OpNode, whole: Value) -> Value:
        return self._results[node.operands[0]][int(node.detail)]


def _is_matmul(terms: Value, axes: Sequence[int]) -> bool:
    if terms.op != "map" or terms.detail != "mul":
        return False
    left, right = ({axis for axis, size in enumerate(each.shape) if size != ONE} for each in terms.operands)
    summed = (left | right).intersection(axes)
    return bool(summed and summed <= left & right and left - right and right - left)
