"""A graph's values as the expressions and operations of a tile kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tir.analysis.dependence import without_casts
from tir.analysis.symbols import variables
from tir.ir import (
    INT32, INT64, Bind, Buffer, BufferLoad, BufferRegion, DeclBuffer, Expr, If, Let, Range, Stmt, Var, indexing, ops,
    seq, substitute, tiles,
)  # fmt: skip
from tir.ir.checks import has_checks
from tir.ir.tiles import Copy, Fill, assign
from tir.transforms.autoschedule.code import safe_delinearize, without_round_trips
from tir.transforms.autoschedule.graph import Graph, Load, Store
from tir.transforms.autoschedule.layout import Access, accesses_of, flat_stride
from tir.transforms.autoschedule.stages import Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace

Point = Mapping[Var, Expr]


class Span(NamedTuple):
    """What a tile covers of some axes, which are taken as one: `size` positions from `first`."""

    axes: Sequence[Axis]
    extent: Expr
    first: Expr
    size: int
    is_whole: bool  # Whether no tile hangs over the end.
    is_box: bool  # Whether only the last axis varies within a tile.
    position: Var | None = None  # Along all the axes, for a tensor in which they are one.

    def point(self, offset: Expr | int) -> dict[Var, Expr]:
        extents = [ops.cast(self.first.dtype, axis.extent) for axis in self.axes]
        indices = safe_delinearize(self.first if self.is_box else self.first + offset, extents)
        indices[-1:] = [each + offset if self.is_box else each for each in indices[-1:]]
        point = {axis.var: index for axis, index in zip(self.axes, indices, strict=True)}
        return point if self.position is None else point | {self.position: self.first + offset}

    def contains(self, offset: Expr) -> Expr:
        return ops.as_expr(True) if self.is_whole else self.first + offset < self.extent


class TileValues:
    """Tiles run along axes with the given `sizes`, and not along the `batch`. The stores may use `more_axes` too.

    Each of the `groups` is the axes of a span.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Sequence[Expr],
        batch: Sequence[Axis],
        work: Workspace,
        more_axes: Sequence[Axis] = (),
        groups: Sequence[Sequence[Axis]] = (),
    ) -> None:
        self._graph, self._work, self._code = graph, work, work.code
        self._extents = {axis.var: axis.extent for axis in (*more_axes, *graph.axes)}
        self._tiled = self._extents.keys() - {axis.var for axis in batch}
        fits = work.sizes.is_sure(ops.all_of(each < INT32.highest // 2 for each in sizes))
        self.index_type = INT32 if fits else INT64
        self._groups = {Var("position", INT64): axes for axes in groups if len(axes) > 1}
        self._boxes = {each: box for each in accesses_of(graph) if (box := self._box(each)) is not None}
        self.fixed: dict[Var, Expr] = {}  # What is the same throughout a tile.

    def _box(self, access: Access) -> BufferLoad | None:
        """The access in a tensor whose edges are the graph's, so that it needs no mask and TMA may make it."""
        place, extents = access.place, self._extents
        if not is_true(access.condition) or place.dtype.is_packed:
            return None
        algebra, tiled = self._work.algebra, self._tiled
        indices = [without_casts(index) for index in place.indices]
        if all(
            algebra.are_equal(extents[index], size)
            if isinstance(index, Var) and index in extents
            else tiled.isdisjoint(self._graph.axes_of(index))
            for index, size in zip(indices, place.buffer.shape, strict=True)
        ) and len(set(indices)) == len(indices):
            return place.replace(indices=tuple(indices))
        offset = algebra.poly(indexing.flat_offset(place.buffer, place.indices))
        base, strides, is_linear = algebra.strides(offset, extents.keys() | self._graph.definitions.keys())
        for position, axes in self._groups.items():
            if stride := flat_stride(strides, axes, self._work):
                extents, strides = {**extents, position: self._work.count(axes)}, {**strides, position: stride}
                strides = {var: each for var, each in strides.items() if all(var is not axis.var for axis in axes)}
        order = sorted((var for var in strides if strides[var]), key=lambda var: -self._work.estimate(strides[var]))
        distances = tuple(algebra.expr(strides[var]) for var in order)
        if not (is_linear and order and extents.keys() >= set(order)) or not all(
            self._work.sizes.is_sure(each >= 0) for each in distances
        ):
            return None
        shape = tuple(extents[var] for var in order)
        view = place.buffer.copy(
            shape=shape, strides=distances, elem_offset=algebra.expr(base), shape_before_flattening=None
        )
        self._code.emit(DeclBuffer(view).at(place))
        return BufferLoad(view, tuple(order)).at(place)

    def _place(self, access: Access, point: Point, evaluate: Callable[[Expr], Expr]) -> BufferLoad:
        place, own = self._boxes.get(access, access.place), dict[Expr, Expr]({**self.fixed, **point}.items())
        indices = [own[each] if access in self._boxes and each in own else evaluate(each) for each in place.indices]
        return place.replace(indices=tuple(indices))

    def at(self, expr: Expr, point: Point) -> Expr:
        """A value of the graph as one expression. `point` gives axes, and any values that are at hand."""
        graph, lets = self._graph, list[tuple[Var, Expr]]()
        known = {var: ops.cast(var.dtype, value) for var, value in {**self.fixed, **point}.items()}
        needed = graph.needed([expr], known)
        uses = [*graph.values_in([expr]), *(used for var in needed for used in graph.inputs[var])]
        for var in needed:
            if isinstance(meaning := graph.definitions[var], Load):
                load = self._place(meaning, point, lambda each: substitute(each, known))
                value = ops.if_then_else(substitute(meaning.condition, known), load, ops.const(0, var.dtype))
            else:
                assert isinstance(meaning, Expr)
                value = substitute(meaning, known)
            # Indices stay written out, where later passes can see that they are contiguous.
            if uses.count(var) > 1 and not value.is_pure:
                lets.append((var.copy(), value))
                value = lets[-1][0]
            known[var] = value
        result = substitute(expr, known)
        for var, value in reversed(lets):
            result = Let(var, value, result)
        return without_round_trips(result)

    def is_total(self, *exprs: Expr, known: Iterable[Var] = ()) -> bool:
        """Whether they can be evaluated outside the graph's box, from the `known` values."""
        definitions = [self._graph.definitions[var] for var in self._graph.needed(exprs, {*self.fixed, *known})]
        parts = [*exprs, *(each for each in definitions if isinstance(each, Expr))]
        loads = [each for each in definitions if isinstance(each, Load)]
        return all(each in self._boxes for each in loads) and not any(map(_may_fail, parts))

    def span(self, axes: Sequence[Axis], number: Expr, size: int, parts: int = 1) -> Span:
        count, is_sure = self._work.count(axes), self._work.sizes.is_sure
        first, is_box = (
            ops.cast(self.index_type, number) * size,
            len(axes) <= 1 or is_sure(axes[-1].extent % size == 0),
        )
        position = next((var for var, group in self._groups.items() if group is axes), None)
        is_whole = is_sure(count % (size * parts) == 0)
        return Span(axes, ops.cast(self.index_type, count), first, size, is_whole, is_box, position)

    def hoist(self, exprs: Sequence[Expr]) -> None:
        """Compute once what `exprs` need and is the same throughout the tile."""
        graph, code = self._graph, self._code
        for var in graph.needed(exprs):
            if graph.axes_of(var) <= self.fixed.keys():
                self.fixed[var] = code.let(var.name, self.at(var, {}))
        self._boxes = dict(self._boxes)  # A copy of these values may be for another tile.
        for access, box in self._boxes.items():  # A copy's corner is made of plain values.
            indices = [code.let("index", self.at(each, {})) if has_checks(each) else each for each in box.indices]
            self._boxes[access] = box.replace(indices=tuple(indices))

    def filled(
        self, tile: Buffer, value: Expr, down: Span, across: Span, held: Mapping[Var, Callable[..., Expr]],
        strides: tuple[int, int] = (1, 1), is_zero_outside: bool = True,
    ) -> Stmt:  # fmt: skip
        """The statement that gives a tile the value at each of its points, or at every so many."""
        if not variables(value):
            return Fill(indexing.whole(tile), value)
        load = self._graph.loads.get(value) if isinstance(value, Var) and value not in held else None
        is_plain = load in self._boxes and self.is_total(value)

        def element(i: Expr, j: Expr) -> Stmt:
            a, b = i * strides[0], j * strides[1]
            point = down.point(a) | across.point(b) | {var: read(i, j) for var, read in held.items()}
            result = self.at(value, point)
            if not (is_plain or (self.is_total(value) and not is_zero_outside)):
                is_inside = ops.logical_and(down.contains(a), across.contains(b))
                result = ops.if_then_else(is_inside, result, ops.const(0, result.dtype))
            return assign(BufferLoad(tile, (i, j)), result)

        region = self.region(load, down, across) if load and is_plain and strides == (1, 1) else None
        if region is not None:
            return Copy(region, indexing.whole(tile)).at(region)
        return tiles.loop_nest(tile.shape, element)

    def region(self, access: Access, down: Span, across: Span) -> BufferRegion | None:
        """What an access covers in a tile, if that is a box of a tensor."""
        template = self._boxes[access].indices if access in self._boxes else ()
        ends: dict[Expr, int] = {}
        for span in (down, across):
            is_flat = any(each is span.position for each in template)
            if not (is_flat or span.is_box):
                return None
            ends[span.position if is_flat and span.position is not None else span.axes[-1].var] = span.size
        if [id(each) for each in template if each in ends] != list(map(id, ends)):
            return None
        corner = self._place(access, down.point(0) | across.point(0), lambda each: self.at(each, {}))
        sizes = [ends.get(each, 1) for each in template]
        ranges = [Range(at, ops.cast(at.dtype, size)) for at, size in zip(corner.indices, sizes, strict=True)]
        return BufferRegion(corner.buffer, tuple(ranges)).at(corner)

    def stored(self, stores: Sequence[Store], point: Point, is_inside: Expr) -> Stmt:
        """The stores at one point of a tile."""
        # An output may be an input too, so all is computed before anything is stored.
        lets = [Bind(Var("result", each.value.dtype), self.at(each.value, point)) for each in stores]

        def stored(store: Store, value: Expr) -> Stmt:
            stmt = assign(self._place(store, point, lambda each: self.at(each, point)), value)
            return stmt if is_true(store.condition) else If(self.at(store.condition, point), seq(stmt))

        if len(stores) == 1:
            body = seq(stored(stores[0], lets[0].value))
        else:
            body = seq(lets, [stored(store, let.var) for store, let in zip(stores, lets, strict=True)])
        is_safe = all(each in self._boxes for each in stores) and self.is_total(*(each.value for each in stores))
        return body if is_safe or is_true(is_inside) else If(is_inside, body)


def _may_fail(value: Expr) -> bool:
    return has_checks(value) or not value.is_movable
