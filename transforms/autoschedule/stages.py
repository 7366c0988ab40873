"""Taking a loop nest apart into stages, each of which computes one thing over a box of indices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tir.analysis.blocks import axis_values, outer_predicate
from tir.analysis.reduction_patterns import match_reduction
from tir.analysis.symbols import variables
from tir.arith.algebra import OffsetAlgebra, delinearize
from tir.ir import (
    INT32, INT64, Add, AddressOf, Allocate, Assert, Attr, AxisKind, Bind, Block, Buffer, BufferLoad, BufferStore, Call,
    Constant, DeclBuffer, Evaluate, Expr, For, FunctionCall, If, Jump, Let, Max, Min, Node, Reducer, Seq, Stmt,
    StringImm, Var, While, new_buffer, ops, rewrite, seq, serial_loop, structural_equal, substitute, walk,
)  # fmt: skip
from tir.ir.checks import is_check
from tir.transforms.autoschedule.independence import Independence
from tir.transforms.autoschedule.updates import (
    Search, as_selects, guarded_stores, match_search, place_of, reads, with_plain_sums,
)  # fmt: skip

TRUE = ops.as_expr(True)
_LARGEST_INLINED_LET = 64


def is_true(condition: Expr) -> bool:
    return ops.constant_value(condition) == 1


class Axis(NamedTuple):
    """`var` runs from 0 up to `extent`."""

    var: Var
    extent: Expr


@dataclass(frozen=True, eq=False)
class Stage:
    """For each point of `spatial`, `places = values`, or `places = reducer(starts, values over reduced)`.

    The points are independent: none reads or writes what another writes.
    """

    spatial: tuple[Axis, ...]
    places: tuple[BufferLoad, ...]
    values: tuple[Expr, ...]
    condition: Expr = TRUE
    reduced: tuple[Axis, ...] = ()
    reducer: Reducer | None = None
    starts: tuple[Expr, ...] = ()
    is_ordered: bool = False  # The values must be combined in the order of the loops.
    nest: Stmt | None = None  # Where it came from.

    @property
    def written(self) -> list[Buffer]:
        return [place.buffer for place in self.places]

    @property
    def loads(self) -> list[BufferLoad]:
        indices = [index for place in self.places for index in place.indices]
        parts = (*self.values, *self.starts, self.condition, *indices)
        return [load for part in parts for load in walk(part, BufferLoad)]

    def reading(self, renamed: dict[Buffer, Buffer]) -> "Stage":
        """This stage with other buffers to read from, also where it reads the index of a place."""
        return replace(
            self,
            places=tuple(
                place.replace(indices=tuple(substitute(index, renamed) for index in place.indices))
                for place in self.places
            ),
            values=tuple(substitute(value, renamed) for value in self.values),
            starts=tuple(substitute(start, renamed) for start in self.starts),
            condition=substitute(self.condition, renamed),
        )


class Split(NamedTuple):
    stages: list[Stage]
    scratch: list[Buffer]  # What the nest allocated or named for each iteration, now with an axis for each loop.


def is_plain_nest(nest: Stmt) -> bool:
    """Whether it only loads, computes and stores scalars, under loops and conditions."""
    if nest.contains(While, Jump, Assert, Evaluate, FunctionCall, AddressOf, DeclBuffer, Constant):
        return False
    values = (expr for expr in walk(nest, Expr) if not isinstance(expr, Var | StringImm))
    if any(expr.dtype.lanes > 1 or expr.dtype.is_handle for expr in values):
        return False
    return not any(call.op.effects and not is_check(call) for call in walk(nest, Call))


def split_nest(nest: Stmt, algebra: OffsetAlgebra) -> Split | None:
    """The stages that do, one after the other, what `nest` does. None if it has no such form."""
    if not is_plain_nest(nest):
        return None
    splitter = _Splitter(algebra)
    try:
        splitter.body(seq(nest), _Context((), TRUE, may_reorder=False))
    except _NoStagesError:
        return None
    return Split([replace(stage, nest=nest) for stage in splitter.stages], splitter.scratch)


class _NoStagesError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoStagesError


class _Context(NamedTuple):
    axes: tuple[Axis, ...]
    condition: Expr
    may_reorder: bool

    def under(self, condition: Expr) -> "_Context":
        return self._replace(condition=ops.logical_and(self.condition, condition))

    @property
    def loops(self) -> list[Var]:
        return [axis.var for axis in self.axes]


class _Splitter:
    def __init__(self, algebra: OffsetAlgebra) -> None:
        self._algebra = algebra
        self.stages: list[Stage] = []
        self.scratch: list[Buffer] = []

    def body(self, body: Seq, context: _Context) -> None:
        body = tidied(body)
        if self._conditional_update(body, None, context):
            return
        match body.stmts:
            case ():
                pass
            case (For() as loop,):
                self._loop(loop, context)
            case (Block() as block,):
                self._block(block, context)
            case (If(condition, then_body, Seq(())),):
                self.body(then_body, context.under(condition))
            case _:
                self._statements(body, context)

    def _statements(self, body: Seq, context: _Context) -> None:
        is_plain = all(isinstance(stmt, Bind | BufferStore) for stmt in body)
        stores = [stmt for stmt in body if isinstance(stmt, BufferStore)]
        if is_plain and stores and _reduced_axes(stores, context):
            self._reduction(body, None, context)
        elif is_plain and len(stores) == 1 and body.stmts[-1] is stores[0]:
            self._pointwise(body, stores[0], context)
        else:
            self._distribute(body, context)

    def _loop(self, loop: For, context: _Context) -> None:
        extent = loop.extent
        _require(extent.is_pure and loop.start.is_pure and variables(extent).isdisjoint(context.loops))
        # Outside its condition, an extent may be anything.
        _require(extent.is_movable or is_true(context.condition))
        if ops.constant_value(extent) == 1:
            return self.body(substitute(loop.body, {loop.var: loop.start}), context)
        shifted = {} if ops.constant_value(loop.start) == 0 else {loop.var: loop.start + loop.var}
        return self.body(substitute(loop.body, shifted), context._replace(axes=(*context.axes, Axis(loop.var, extent))))

    def _block(self, block: Block, context: _Context) -> None:
        values = axis_values(block)
        _require(all(value.is_pure for value in values.values()))
        body = substitute(seq(block.buffers, block.body), values)
        reduce_axes = [axis for axis in block.axes if axis.kind is AxisKind.REDUCE]
        context = context.under(outer_predicate(block))._replace(may_reorder=context.may_reorder or bool(reduce_axes))
        if block.init is None:
            return self.body(body, context)
        init = tidied(substitute(block.init, values))
        # The init must run in the first iteration of the loops that the reduce axes follow, and only then.
        followed: set[Var] = set()
        for axis in reduce_axes:
            distance = self._algebra.poly(values[axis.var]) - self._algebra.poly(substitute(axis.domain.start, values))
            base, slopes, is_linear = self._algebra.strides(distance, set(context.loops))
            _require(is_linear and not base and all((slope.constant or 0) > 0 for slope in slopes.values()))
            followed.update(slopes)
        _require(not block.buffers)
        if not followed:
            return self.body(seq(init, body), context)
        body = tidied(body)
        stores = list(walk(body, BufferStore))
        _require(is_true(context.condition) and followed == {axis.var for axis in _reduced_axes(stores, context)})
        return None if self._conditional_update(body, init, context) else self._reduction(body, init, context)

    def _conditional_update(self, body: Seq, init: Seq | None, context: _Context) -> bool:
        """Take an `if` that compares with what it stores, as an argmax does. Say whether `body` is one."""
        may_be_one = body.contains(If) and not body.contains(For, Block)
        found = guarded_stores(body) if may_be_one and _reduced_axes(list(walk(body, BufferStore)), context) else None
        if found is None or not _reduced_axes(found.stores, context):
            return False
        # A condition from further out is not tested in each iteration.
        _require(not reads(context.condition, [store.buffer for store in found.stores]))
        search = match_search([context.condition, *found.conditions], found.stores)
        if search is None:
            selects = as_selects(*found) if context.may_reorder else None
            if selects:
                self._reduction(selects, init, context)
            return selects is not None
        best = search.best
        if search.others or not is_true(search.guard) or (best.value.dtype.is_float and not context.may_reorder):
            self._search(search, body, init, context)
        else:
            extremum = (Max if search.is_max else Min)(best.value, place_of(best))
            self._reduction(seq(best.replace(value=extremum)), init, context)
        return True

    def _search(self, search: Search, body: Seq, init: Seq | None, context: _Context) -> None:
        """One stage finds the winner's position, and the others compute at that position what is stored with it."""
        places = tuple(map(place_of, (search.best, *search.others)))
        reduced = _reduced_axes(places, context)
        spatial = tuple(axis for axis in context.axes if not any(axis is each for each in reduced))
        _require_independent(body, context, spatial)
        _require(all(index.is_pure for place in places for index in place.indices))
        if not is_true(search.guard):
            self._require_in_bounds(places, spatial)
        start, *starts = places if init is None else _first_values(init, places, reduced)
        _require(init is None or not reads(init, [place.buffer for place in places]))
        dtype = INT32 if len(reduced) == 1 and reduced[0].var.dtype == INT32 else INT64
        extents, position = [ops.cast(dtype, axis.extent) for axis in reduced], ops.const(0, dtype)
        for axis, extent in zip(reduced, extents, strict=True):
            position = position * extent + ops.cast(dtype, axis.var)
        reducer, rows = search.reducer(dtype), context._replace(axes=spatial)
        winner = BufferLoad(self._scratch(Var("winner", dtype), (), rows), tuple(rows.loops))
        pairs = zip((search.best.value, position), reducer.identities, strict=True)
        values = tuple(ops.if_then_else(search.guard, value, identity) for value, identity in pairs)
        firsts = (start, ops.const(-1, dtype))
        self.stages.append(Stage(spatial, (places[0], winner), values, TRUE, reduced, reducer, firsts))
        indices = delinearize(winner, [ops.maximum(extent, ops.const(1, dtype)) for extent in extents])
        point = {axis.var: ops.cast(axis.var.dtype, index) for axis, index in zip(reduced, indices, strict=True)}
        for store, old in zip(search.others, starts, strict=True):
            value = ops.if_then_else(winner >= 0, substitute(store.value, point), old)
            self.stages.append(Stage(spatial, (place_of(store),), (value,)))

    def _require_in_bounds(self, places: Sequence[BufferLoad], spatial: Sequence[Axis]) -> None:
        """Where a guard lets no iteration run, a place may be out of bounds."""
        _require(all(isinstance(index, Var) or not index.contains(Var) for each in places for index in each.indices))
        _require(all(_spans(place, spatial, self._algebra) for place in places))

    def _pointwise(self, body: Seq, store: BufferStore, context: _Context) -> None:
        lets = [stmt for stmt in body if isinstance(stmt, Bind)]
        _require(variables(*store.indices).isdisjoint(let.var for let in lets))
        _require_independent(body, context, context.axes)
        value = store.value
        for let in reversed(lets):
            value = Let(let.var, let.value, value)
        self.stages.append(Stage(context.axes, (place_of(store),), (value,), context.condition))

    def _reduction(self, body: Seq, init: Seq | None, context: _Context) -> None:
        found = match_reduction(Block("", (), None, (), (), (), init, with_plain_sums(body, context.may_reorder)))
        _require(found)
        assert found is not None
        stores = [stmt for stmt in body if isinstance(stmt, BufferStore)]
        places = tuple(place.at(store) for place, store in zip(found.places, stores, strict=True))
        reduced = _reduced_axes(places, context)
        spatial = tuple(axis for axis in context.axes if not any(axis is each for each in reduced))
        _require_independent(body, context, spatial)
        written = [place.buffer for place in places]
        starts = places if init is None else _first_values(init, places, reduced)
        checked = (context.condition, *(() if init is None else starts))
        _require(not any(load.buffer in written for part in checked for load in walk(part, BufferLoad)))
        values = found.inputs
        if not is_true(context.condition):
            # Only in these cases is combining with the identity sure to change nothing, even a NaN.
            _require(all(isinstance(each, Add) or not each.dtype.is_float for each in found.reducer.results))
            self._require_in_bounds(places, spatial)
            pairs = zip(values, found.reducer.identities, strict=True)
            values = tuple(ops.if_then_else(context.condition, value, identity) for value, identity in pairs)
        is_ordered = not context.may_reorder and any(place.dtype.is_float for place in places)
        _require(not (is_ordered and found.is_regrouped))
        self.stages.append(Stage(spatial, places, values, TRUE, reduced, found.reducer, starts, is_ordered))

    def _distribute(self, body: Seq, context: _Context) -> None:
        """Give each statement its own copy of the loops."""
        _require(context.condition.is_pure)
        _require_independent(body, context, context.axes)
        iterations = tuple(context.loops)
        expanded: dict[Buffer, Buffer] = {}
        named: dict[Var, Expr] = {}

        def in_its_iteration(access: BufferLoad | BufferStore) -> Node:
            if access.buffer not in expanded:
                return access
            return access.replace(buffer=expanded[access.buffer], indices=(*iterations, *access.indices))

        for old in body:
            stmt = substitute(old, named) if named else old
            if expanded:
                stmt = rewrite(stmt, {BufferLoad: in_its_iteration, BufferStore: in_its_iteration})
            match stmt:
                case Allocate(_, buffer):
                    _require(all(size.is_movable for size in buffer.shape) and not buffer.strides)
                    _require(variables(*buffer.shape).isdisjoint(iterations))
                    expanded[buffer] = self._scratch(buffer, buffer.shape, context)
                case Bind(var, value):
                    named[var] = place = BufferLoad(self._scratch(var, (), context), iterations).at(stmt)
                    self.stages.append(Stage(context.axes, (place,), (value,), context.condition))
                case If(condition, then_body, else_body) if else_body:
                    _require(condition.is_pure)
                    self.body(then_body, context.under(condition))
                    self.body(else_body, context.under(ops.logical_not(condition)))
                case _:
                    self.body(seq(stmt), context)

    def _scratch(self, like: Buffer | Var, shape: Sequence[Expr], context: _Context) -> Buffer:
        extents = [as_size(axis.extent) for axis in context.axes]
        self.scratch.append(new_buffer(like.name, like.dtype, (*extents, *shape)).at(like))
        return self.scratch[-1]


def as_size(extent: Expr) -> Expr:
    """A loop whose extent is negative has no iterations."""
    return ops.maximum(extent, ops.const(0, extent.dtype))


def tidied(body: Seq) -> Seq:
    """Without attributes and small pure lets, and with each choice between two stores made one store."""
    stmts: list[Stmt] = []
    lets: dict[Var, Expr] = {}
    for old in body:
        stmt = substitute(old, lets) if lets else old
        match stmt:
            case Bind(var, value) if value.is_pure and value.node_count <= _LARGEST_INLINED_LET:
                lets[var] = value
            case Attr():
                stmts += tidied(stmt.body)
            case If(condition, then_body, else_body) if else_body:
                stmts.append(_as_one_store(condition, tidied(then_body), tidied(else_body)) or stmt)
            case _:
                stmts.append(stmt)
    return seq(stmts)


def _as_one_store(condition: Expr, first: Seq, second: Seq) -> BufferStore | None:
    match first.stmts, second.stmts:
        case (BufferStore() as a,), (BufferStore() as b,) if a.buffer is b.buffer:
            if structural_equal(a.indices, b.indices) and all(index.is_pure for index in a.indices):
                return a.replace(value=ops.if_then_else(condition, a.value, b.value))
    return None


def _reduced_axes(places: Sequence[BufferStore | BufferLoad], context: _Context) -> tuple[Axis, ...]:
    used = variables(*(index for place in places for index in place.indices))
    return tuple(axis for axis in context.axes if axis.var not in used)


def _first_values(init: Seq, places: Sequence[BufferLoad], reduced: Sequence[Axis]) -> tuple[Expr, ...]:
    stores = {stmt.buffer: stmt for stmt in init if isinstance(stmt, BufferStore)}
    _require(len(init) == len(stores) == len(places))
    _require(
        all(each.buffer in stores and structural_equal(stores[each.buffer].indices, each.indices) for each in places)
    )
    first_iteration = {axis.var: ops.const(0, axis.var.dtype) for axis in reduced}
    return tuple(substitute(stores[place.buffer].value, first_iteration) for place in places)


def _spans(place: BufferLoad, axes: Sequence[Axis], algebra: OffsetAlgebra) -> bool:
    """Whether each axis that is an index of `place` is as long as the buffer is there."""
    extents = {axis.var: axis.extent for axis in axes}
    pairs = zip(place.indices, place.buffer.shape, strict=True)
    return all(is_same_size(extents[index], size, algebra) for index, size in pairs if index in extents)  # type: ignore[index]


def is_same_size(extent: Expr, size: Expr, algebra: OffsetAlgebra) -> bool:
    return algebra.are_equal(extent, size) or algebra.are_equal(as_size(extent), size)


def _require_independent(body: Seq, context: _Context, axes: Sequence[Axis]) -> None:
    nest: Stmt = body if is_true(context.condition) else If(context.condition, body)
    for axis in reversed(context.axes):
        nest = serial_loop(axis.var, axis.extent, nest)
    if axes:
        assert isinstance(nest, For)
        _require(Independence(nest).dependence([axis.var for axis in axes]) is None)
