"""Recognising scatters: stores whose indices come from the data, so that several iterations may share an element."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tir.analysis.reduction_patterns import match_reduction
from tir.analysis.symbols import variables
from tir.ir import (
    AddressOf, Bind, Block, BufferLoad, BufferStore, Call, Compare, Evaluate, Expr, For, If, Reducer, Seq, Stmt, Var,
    intrinsics, new_buffer, ops, rewrite, seq, serial_loop, structural_equal, substitute, walk,
)  # fmt: skip
from tir.ir.checks import without_checks
from tir.transforms.autoschedule.independence import Independence
from tir.transforms.autoschedule.stages import TRUE, Axis, as_size, is_plain_nest, is_true
from tir.transforms.autoschedule.updates import as_sum, place_of, reads

_MAX_LET_NODES = 512  # Lets are written out, which could otherwise take exponential time.


class Update(NamedTuple):
    """`for axes: if guard: store`. The store reads nothing that its nest writes, but its own element."""

    axes: tuple[Axis, ...]
    guard: Expr
    store: BufferStore
    is_atomic: bool = False  # It stands for an atomic addition, and so may run in any order.

    @property
    def overwrites(self) -> bool:
        return not reads(self.store.value, [self.store.buffer])

    def is_apart_from(self, other: "Update") -> bool:
        """Whether they write different buffers, or slices of one that a constant index tells apart."""
        if self.store.buffer is not other.store.buffer:
            return True
        pairs = zip(*(map(ops.constant_value, each.store.indices) for each in (self, other)), strict=True)
        return any(a is not None and b is not None and a != b for a, b in pairs)

    def with_old_value(self, old: Expr) -> Expr:
        """What is stored, if the element holds `old`."""
        return rewrite(self.store.value, {BufferLoad: lambda load: old if load.buffer is self.store.buffer else load})

    def as_nest(self) -> Stmt:
        nest: Stmt = self.store if is_true(self.guard) else If(self.guard, seq(self.store))
        for axis in reversed(self.axes):
            nest = serial_loop(axis.var, axis.extent, nest).at(self.store)
        return nest

    def free_axes(self) -> list[Axis]:
        """Those along which no two iterations share an element."""
        nest = self.as_nest()
        independence = Independence(nest) if isinstance(nest, For) else None
        return [axis for axis in self.axes if independence and independence.dependence([axis.var]) is None]

    @property
    def indirect(self) -> set[Var]:
        """The variables of the indices that come from the data."""
        return set(variables(*(index for index in self.store.indices if index.contains(BufferLoad))))

    def is_scatter(self) -> bool:
        free = {axis.var for axis in self.free_axes()}
        return any(axis.var in self.indirect and axis.var not in free for axis in self.axes)

    def as_reduction(self) -> tuple[Reducer, Expr] | None:
        """How an integer is combined with what, where the order of the iterations makes no difference."""
        store = self.store
        if not store.value.dtype.is_integer:
            return None
        total = BufferLoad(new_buffer("total", store.value.dtype, ()), ())
        body = seq(BufferStore(total.buffer, as_sum(self.with_old_value(total), total.buffer, may_reorder=True), ()))
        found = match_reduction(Block("", (), None, (), (), (), None, body))
        return found and (found.reducer, found.inputs[0])


def find_scatters(nest: For) -> list[Update] | None:
    """The updates that do, in any order, what a nest without blocks does, if one of them is a scatter."""
    is_atomic = not nest.contains(BufferStore)
    if not is_plain_nest(plain := rewrite(nest, {Evaluate: _as_store}) if is_atomic else nest):
        return None
    try:
        updates = [each._replace(is_atomic=is_atomic) for each in _updates(seq(plain), (), TRUE)]
    except _NoUpdatesError:
        return None
    written = [each.store.buffer for each in updates]
    for update in updates:
        guard, store = update.guard, update.store
        own = without_checks(place_of(store))
        old = [load for load in walk(store.value, BufferLoad) if load.buffer in written]
        if any(reads(each, written) for each in (guard, *store.indices)):
            return None
        if not all(structural_equal(without_checks(load), own) for load in old):
            return None
        siblings = [each for each in updates if not each.is_apart_from(update)]
        if len(siblings) > 1 and not _commute(siblings):
            return None
    return updates if any(each.is_scatter() for each in updates) else None


def _as_store(stmt: Evaluate) -> Stmt:
    match stmt.value:
        case Call(_, intrinsics.ATOMIC_ADD, (AddressOf(buffer, indices), value)) if value.dtype is buffer.dtype:
            return BufferStore(buffer, BufferLoad(buffer, indices).at(stmt) + value, indices).at(stmt)
    return stmt


def _commute(updates: Sequence[Update]) -> bool:
    found = [each.as_reduction() for each in updates]
    return all(each and found[0] and structural_equal(each[0], found[0][0]) for each in found)


class _NoUpdatesError(Exception):
    pass


def _updates(body: Seq, axes: tuple[Axis, ...], guard: Expr) -> Iterator[Update]:
    lets: dict[Var, Expr] = {}
    for position, old in enumerate(body):
        match stmt := substitute(old, lets):
            case Bind(var, value) if value.node_count <= _MAX_LET_NODES and _stays(value, body.stmts[position:]):
                lets[var] = value
            case BufferStore():
                yield Update(axes, guard, stmt)
            case If(condition, Seq((BufferStore() as store,)), Seq(())) if reads(condition, [store.buffer]):
                value = ops.if_then_else(condition, store.value, place_of(store))
                if not any(structural_equal(without_checks(place_of(store)), each) for each in _sure_loads(condition)):
                    raise _NoUpdatesError
                yield Update(axes, guard, store.replace(value=value))
            case If(condition, then_body, else_body):
                yield from _updates(then_body, axes, ops.logical_and(guard, condition))
                yield from _updates(else_body, axes, ops.logical_and(guard, ops.logical_not(condition)))
            case For(var, start) if start.is_pure and stmt.extent.is_movable:
                if not variables(stmt.extent).isdisjoint(axis.var for axis in axes):
                    raise _NoUpdatesError
                inner = stmt.body if ops.constant_value(start) == 0 else substitute(stmt.body, {var: start + var})
                yield from _updates(inner, (*axes, Axis(var, as_size(stmt.extent))), guard)
            case _:
                raise _NoUpdatesError


def _stays(value: Expr, rest: Sequence[Stmt]) -> bool:
    """Whether a let has the same value wherever the `rest` of its body uses it."""
    stores = [store for stmt in rest for store in walk(stmt, BufferStore)]
    is_read = reads(value, [store.buffer for store in stores])
    return not is_read or (len(stores) == 1 and not any(stmt.contains(For) for stmt in rest))


def _sure_loads(condition: Expr) -> list[Expr]:
    """The operands of a comparison, which are read whatever its outcome."""
    return [without_checks(each) for each in (condition.a, condition.b)] if isinstance(condition, Compare) else []
