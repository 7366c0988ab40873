"""The expression for one element of a value, with its views and its pointwise producers inlined."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from tir.analysis.products import with_rounded_products
from tir.analysis.symbols import variables
from tir.arith.algebra import OffsetAlgebra, delinearize, linearize
from tir.fusion.errors import Origin
from tir.fusion.formulas import formula
from tir.fusion.parameters import Parameters
from tir.fusion.sizes import ZERO, Size
from tir.fusion.strides import reshape_groups
from tir.fusion.values import Value
from tir.ir import INT64, Expr, Let, Select, Var, ops
from tir.ir.checks import CHECK_DIVISOR, CHECK_INDEX

Index: TypeAlias = Sequence[Expr]
Loader: TypeAlias = Callable[[Index], Expr]

FIRST = ops.const(0, INT64)
_VECTOR_WIDTHS = (8, 4)


class Elements:
    """`loaders` read the values that the segment has in memory. Those of earlier segments become parameters."""

    def __init__(self, parameters: Parameters, members: Sequence[Value]) -> None:
        self._is_scan = any(member.op == "scan" for member in members)
        self.loaders: dict[Value, Loader] = {}
        self.origins: dict[Origin, None] = {}
        self._parameters, self._members, self._algebra = parameters, set(members), OffsetAlgebra()
        self._size = parameters.size
        self._lets: list[tuple[Var, Expr]] = []
        self._known: ChainMap[Hashable, Expr] = ChainMap()

    def scoped(self, build: Callable[[], Expr]) -> Expr:
        """What `build` gives, inside the lets that it has made."""
        outer, self._lets, self._known = self._lets, [], self._known.new_child()
        result = build()
        for var, value in reversed(self._lets):
            result = value if result is var else Let(var, value, result)
        self._lets, self._known = outer, self._known.parents
        return result

    def let(self, value: Expr) -> Expr:
        if not value.child_fields:
            return value
        self._lets.append((var := Var("x", value.dtype), value))
        return var

    def whole(self, value: Value, index: Index) -> Expr:
        return self.scoped(lambda: self.at(value, index))

    def at(self, value: Value, index: Index) -> Expr:
        """A variable or a constant. Along an axis of size 1 the index is ignored, which is how operands broadcast."""
        index = [FIRST if extent == 1 else each for extent, each in zip(value.extents, index, strict=False)]
        key = (value, *map(self._algebra.poly, index))
        if key not in self._known:
            self._known[key] = self.let(self._element(value, index))
        return self._known[key]

    def _element(self, value: Value, index: list[Expr]) -> Expr:
        if value in self.loaders:
            return self.loaders[value](index)
        if not value.is_inlined and value not in self._members:
            return self._parameters.array(value)[tuple(index)]  # type: ignore[return-value]
        match value.op:
            case "constant":
                return ops.const(value.detail, value.dtype)
            case "size":
                return self._size(value.detail)
            case "argument":
                return self._parameters.scalar(value)
            case "iota":
                return index[0]
            case "map":
                return self._mapped(value, [self.at(each, index) for each in value.operands])
            case "pad":
                return self._padded(value, index)
            case "cat":
                return self._cat_element(value, value.operands, index)
            case "gather":
                return self._gathered(value, index)
        return self.at(value.operands[0], self._source_index(value, index))

    def _mapped(self, value: Value, operands: list[Expr]) -> Expr:
        if value.origin:
            operands[1] = self.let(self._checked(value, ops.call(CHECK_DIVISOR, operands[1])))
        result = formula(value.detail, value.dtype, operands, self.let)
        # Each reader repeats a uniform value, and any value of a scan. An FMA could make the copies differ.
        is_pinned = value.is_uniform or self._is_scan or not value.allows_fma
        return with_rounded_products(result) if is_pinned else result

    def _checked(self, value: Value, check: Expr) -> Expr:
        """Its failure shows the user's line."""
        assert value.origin is not None
        self.origins[value.origin] = None
        return check.at(value.origin.span)

    def _source_index(self, view: Value, index: list[Expr]) -> Index:
        (source,) = view.operands
        if view.op == "slice":
            return [self._size(start) + each * stride for each, (start, stride) in zip(index, view.detail, strict=True)]
        if view.op == "windows":
            group = 1 + len(view.detail)
            taps = zip(index[1:group], index[group + 1 :], view.extents[group + 1 :], view.detail, strict=False)
            space = [
                window * each.stride + (tap if each.dilation > 0 else int(count) - 1 - tap) * abs(each.dilation)
                for window, tap, count, each in taps
            ]
            return [index[0], *space, index[group], index[-1]]
        indices: Mapping[int, Expr] = dict(enumerate(index))
        if view.op == "arrange":
            indices = dict(zip(view.detail, index, strict=True))
        elif view.op == "reshape":
            indices = {}
            for before, after in reshape_groups(source.extents, view.extents):
                old, new = (tuple(x.shape[axis] for axis in axes) for x, axes in ((source, before), (view, after)))
                parts = self._regrouped([index[axis] for axis in after], new, old)
                indices |= dict(zip(before, parts, strict=True))
        return [indices.get(axis, FIRST) for axis in range(source.rank)]

    def _regrouped(self, index: Index, shape: tuple[Size, ...], wanted: tuple[Size, ...]) -> Index:
        """The index of the same element in another shape. A reshape that undoes an earlier one needs no division."""
        position = linearize(index, list(map(self._size, shape)))
        key = self._algebra.poly(position)
        self._known.update({(key, shape, axis): each for axis, each in enumerate(index)})
        parts = delinearize(position, list(map(self._size, wanted)))
        return [self._known.get((key, wanted, axis), each) for axis, each in enumerate(parts)]

    def _is_before(self, index: Expr, boundary: Size) -> Expr:
        """At a boundary between two vectors, this is in a form that is plainly the same for all the lanes of each."""
        width = next((each for each in _VECTOR_WIDTHS if self._parameters.symbols.is_multiple(boundary, each)), 1)
        return index // width < self._size(boundary) // width

    def _padded(self, value: Value, index: list[Expr]) -> Expr:
        (source, filler), symbols = value.operands, self._parameters.symbols
        inside = []
        for each, width, size, whole in zip(index, value.detail, source.shape, value.shape, strict=True):
            if symbols.value(width) > 0:
                inside.append(ops.logical_not(self._is_before(each, width)))
            if symbols.value(whole - width - size) > 0:
                inside.append(self._is_before(each, width + size))
        moved = [each - self._size(width) for each, width in zip(index, value.detail, strict=True)]
        return ops.if_then_else(ops.all_of(inside), self.whole(source, moved), self.at(filler, ()))

    def _cat_element(self, value: Value, pieces: Sequence[Value], index: list[Expr]) -> Expr:
        """The element of a cat, found by binary search."""
        if len(pieces) == 1:
            return self.whole(pieces[0], index)
        axis, first, second = value.detail, pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        middle = sum((piece.shape[axis] for piece in first), ZERO)
        moved = [*index[:axis], index[axis] - self._size(middle), *index[axis + 1 :]]
        return ops.if_then_else(
            self._is_before(index[axis], middle),
            self._cat_element(value, first, index),
            self._cat_element(value, second, moved),
        )

    def _wrapped(self, given: Expr, length: Size) -> Expr:
        """A negative index counts from the end."""
        extent = self._size(length)
        return self.let(Select(ops.logical_and(given < 0, given >= -extent), given + extent, given))

    def scattered_to(self, indices: Sequence[tuple[Value, Size]], point: Index) -> list[Expr]:
        """A scatter's indices at a point, each for an axis of that length. They are yet to be checked."""

        def position(index: Value, length: Size) -> Expr:
            return self.scoped(lambda: self._wrapped(self.at(index, point), length))

        return [position(*pair) for pair in indices]

    def checked_index(self, value: Value, index: Expr, length: Size) -> Expr:
        return self._checked(value, ops.call(CHECK_INDEX, index, self._size(length)))

    def _gathered(self, value: Value, point: list[Expr]) -> Expr:
        source, *indices = value.operands
        lengths = value.detail.indexed(source.shape)
        given = list(zip([self.at(each, point) for each in indices], lengths, strict=True))
        if value.detail.clamps:
            nearest = [self.let(ops.minimum(ops.maximum(each, FIRST), self._size(size) - 1)) for each, size in given]
            return self.at(source, value.detail.address(point, nearest))
        chosen = [self._wrapped(*pair) for pair in given]
        checked = [self.let(self.checked_index(value, *pair)) for pair in zip(chosen, lengths, strict=True)]
        element = self.whole(source, value.detail.address(point, checked))
        # Where the source is the same all along an axis, a check whose result nothing reads would be dropped.
        used = variables(element)
        unread = [ours == theirs for ours, theirs in zip(checked, chosen, strict=True) if ours not in used]
        return Select(ops.all_of(unread), element, ops.const(0, value.dtype)) if unread else element
