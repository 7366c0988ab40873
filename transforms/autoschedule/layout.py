"""Putting a graph's axes in the order of memory, and joining those that every buffer lays out as one."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tir.analysis.symbols import variables
from tir.arith import Analyzer, simplify
from tir.arith.polynomial import Polynomial
from tir.ir import INT32, BufferLoad, Cast, Expr, Var, indexing, ops, rewrite, substitute
from tir.transforms.autoschedule.code import long
from tir.transforms.autoschedule.graph import Graph, Load, Reduction, Store, parts_of
from tir.transforms.autoschedule.stages import TRUE, Axis
from tir.transforms.autoschedule.workspace import Workspace

ONE = Polynomial(1)
Access = Load | Store


class _Offset(NamedTuple):
    base: Polynomial
    strides: dict[Var, Polynomial]
    is_linear: bool


def with_strides(graph: Graph, work: Workspace) -> Graph:
    """The graph with the strides of each access filled in."""
    return graph.with_accesses(lambda access: replace(access, strides=_offset(access, graph, work).strides))


def _offset(access: Access, graph: Graph, work: Workspace) -> _Offset:
    axes = {axis.var for axis in graph.axes}
    offset = work.algebra.poly(indexing.flat_offset(access.place.buffer, access.place.indices))
    base, slopes, is_linear = work.algebra.strides(offset, axes | graph.definitions.keys())
    strides = {var: slope for var, slope in slopes.items() if var in axes and slope}
    return _Offset(base, strides, is_linear and slopes.keys() <= axes)


def dense_start(graph: Graph, access: Access, work: Workspace) -> Expr | None:
    """The offset of the first element, if the access goes through the graph's box in order and without gaps."""
    base, strides, is_linear = _offset(access, graph, work)
    row_major = {axis.var: work.algebra.poly(work.count(graph.axes[at + 1 :])) for at, axis in enumerate(graph.axes)}
    return work.algebra.expr(base) if is_linear and strides == row_major else None


def dense_starts(graph: Graph, work: Workspace) -> dict[Access, Expr]:
    """That of each access that varies along every axis. Empty unless all of those are dense."""
    whole = [each for each in accesses_of(graph) if is_whole(graph, each)]
    starts = {each: start for each in whole if (start := dense_start(graph, each, work)) is not None}
    return starts if len(starts) == len(whole) else {}


def flat_stride(strides: Mapping[Var, Polynomial], axes: Sequence[Axis], work: Workspace) -> Polynomial | None:
    """The stride along the axes taken as one, if they are evenly spaced."""
    own = [strides.get(axis.var) for axis in axes]
    neighbours = zip(own, own[1:], axes[1:], strict=False)
    is_even = all(own) and all(
        inner and outer == inner * work.algebra.poly(axis.extent) for outer, inner, axis in neighbours
    )
    return own[-1] if is_even else None


def accesses_of(graph: Graph) -> list[Access]:
    return [*graph.loads.values(), *graph.stores]


def reach(graph: Graph, access: Access) -> frozenset[Var]:
    return graph.axes_of(*access.place.indices)


def is_whole(graph: Graph, access: Access) -> bool:
    """Whether it varies along every axis."""
    return len(reach(graph, access)) == len(graph.axes)


def widest(graph: Graph, accesses: Iterable[Access], work: Workspace) -> list[Access]:
    """Those that move the most elements, which decide the speed. The others are broadcast, and come from a cache."""
    sizes = {axis.var: max(work.sizes.estimate(axis.extent), 1) for axis in graph.axes}
    counts = {each: functools.reduce(int.__mul__, (sizes[var] for var in reach(graph, each)), 1) for each in accesses}
    return [each for each, count in counts.items() if count * 4 > max(counts.values())]


def in_memory_order(axes: Sequence[Axis], reference: Access | None, work: Workspace) -> list[Axis]:
    """Outermost first. An axis whose stride is not known keeps its place."""
    strides = reference.strides if reference else {}
    known = iter(
        sorted((axis for axis in axes if axis.var in strides), key=lambda axis: -work.estimate(strides[axis.var]))
    )
    return [next(known) if axis.var in strides else axis for axis in axes]


def innermost(graph: Graph, access: Access, work: Workspace) -> Var | None:
    """The axis along which the access moves least."""
    moving = [axis for axis in graph.axes if axis.var in reach(graph, access)]
    units = [axis.var for axis in moving if access.strides.get(axis.var) == ONE]
    return units[-1] if units else in_memory_order(moving, access, work)[-1].var if moving else None


def period_of(graph: Graph, value: Expr, axis: Var, limit: int) -> int:
    """For how many aligned neighbours along an axis a value is the same: a power of two, up to `limit`."""
    group, member, size = Var("group"), Var("member"), limit
    while size > 1:
        # The simplifier does not look through a cast, so the position is written in the type of each use.
        narrow, wide = group * size + member, long(group) * size + long(member)
        analyzer, known = Analyzer(), {axis: wide}
        analyzer.bind_range(group, ops.as_expr(0), ops.as_expr(INT32.highest // size))
        analyzer.bind_range(member, ops.as_expr(0), ops.as_expr(size))
        for var in graph.needed([value]):
            match graph.definitions[var]:
                case Load() as load:
                    known[var] = substitute(load.value(), known)
                case Expr() as meaning:
                    known[var] = substitute(meaning, known)
        whole = rewrite(substitute(value, known), {Cast: functools.partial(_narrowed, wide, narrow)})
        if member not in variables(simplify(whole, analyzer)):
            break
        size //= 2
    return size


def _narrowed(wide: Expr, narrow: Expr, cast: Cast) -> Expr:
    return narrow if cast.value is wide and cast.dtype is narrow.dtype else cast


def transposed_loads(graph: Graph, work: Workspace) -> tuple[Axis | None, dict[Var, Load]]:
    """An axis other than the last along which some of the widest loads run, and those loads."""
    if len(graph.axes) < 2:
        return None, {}
    main, written = widest(graph, accesses_of(graph), work), graph.axes[-1]
    transposed = {var: load for var, load in graph.loads.items() if load in main and not graph.inputs[var]}
    transposed = {var: load for var, load in transposed.items() if load.strides.get(written.var, ONE) != ONE}
    along = {var: innermost(graph, load, work) for var, load in transposed.items()}
    read = next((axis for axis in graph.axes[:-1] if any(axis.var is each for each in along.values())), None)
    return read, {var: load for var, load in transposed.items() if read and along[var] is read.var}


def joined(graph: Graph, groups: Sequence[Sequence[Axis]], work: Workspace) -> tuple[Graph, list[list[Axis]]]:
    """The graph with flat accesses, and its groups of axes with neighbours made one wherever that changes nothing."""
    offsets = {access: _offset(access, graph, work) for access in accesses_of(graph)}
    pinned: set[Var] = set()
    for item in (*graph.definitions.values(), *graph.stores):
        is_linear = isinstance(item, Load | Store) and offsets[item].is_linear
        pinned |= variables(*parts_of(item)[len(item.place.indices) if is_linear else 0 :])  # type: ignore[union-attr]

    def continues(outer: Axis, inner: Axis) -> bool:
        length, nothing = work.algebra.poly(inner.extent), Polynomial()
        return pinned.isdisjoint((outer.var, inner.var)) and all(
            each.strides.get(outer.var, nothing) == each.strides.get(inner.var, nothing) * length
            for each in offsets.values()
        )

    results: list[list[Axis]] = []
    for group in groups:
        results.append(merged := list(group[-1:]))
        for outer in reversed(group[:-1]):
            if continues(outer, merged[0]):
                merged[0] = Axis(merged[0].var, work.count([outer, merged[0]]))
            else:
                merged.insert(0, outer)
    axes = tuple(axis for group in results for axis in group)
    left = {axis.var for axis in axes}

    def flat(access: Access) -> Access:
        base, strides, is_linear = offsets[access]
        strides = {var: stride for var, stride in strides.items() if var in left}
        changed = replace(access, strides=strides)
        if isinstance(changed, Store):
            changed = replace(changed, axes=tuple(var for var in changed.axes if var in left))
        if not is_linear:
            return changed
        offset = work.algebra.expr(base)
        for axis in (axis for axis in axes if axis.var in strides):
            offset = offset + axis.var * work.algebra.expr(strides[axis.var])
        return replace(changed, place=BufferLoad(work.flat_view(access.place.buffer), (offset,)).at(access.place))

    reductions = {old: replace(old, axes=tuple(var for var in old.axes if var in left)) for old in graph.reductions}
    graph = graph.with_accesses(flat)
    definitions = {
        var: reductions[each] if isinstance(each, Reduction) else each for var, each in graph.definitions.items()
    }
    return Graph(axes, definitions, graph.stores), results


def joined_in_store_order(graph: Graph, work: Workspace) -> Graph:
    """For elementwise work."""
    return joined(graph, [in_memory_order(graph.axes, widest(graph, graph.stores, work)[0], work)], work)[0]


class Run(NamedTuple):
    """Accesses that a rule would like to make in vectors along `axis`."""

    accesses: Sequence[Access]
    axis: Axis
    may_be_ragged: bool = False  # The rule deals with a rest that does not fill a vector.


def vector_lanes(
    graph: Graph, runs: Sequence[Run], vector_bytes: int, work: Workspace, provided: Expr = TRUE
) -> list[int]:
    """For each run, how many neighbours to move at once, so that its accesses stay aligned. It is 1 unless `provided`.

    Where that is left to the call, there is one question for all of them, since each answer costs a kernel.
    """
    needs = [_Needs(graph, run, vector_bytes, work) for run in runs]
    if all(each.widest == 1 for each in needs):
        return [1] * len(needs)
    if not all(map(work.sizes.is_known, [provided, *(size for each in needs for size in each.sizes)])):
        aligned = [each.condition(each.widest, checks_addresses=True) for each in needs]
        fits = work.sizes.holds(ops.all_of([provided, *aligned]))
        return [each.widest if fits else 1 for each in needs]
    if not work.sizes.holds(provided):
        return [1] * len(needs)
    choices = ([each.widest >> shift for shift in range(each.widest.bit_length())] for each in needs)
    return [
        next(lanes for lanes in widths if work.sizes.holds(each.condition(lanes, checks_addresses=False)))
        for each, widths in zip(needs, choices, strict=True)
    ]


def dense_lanes(starts: Mapping[Access, Expr], vector_bytes: int, work: Workspace, provided: Expr) -> int:
    """The same for accesses that go through memory in order from their `starts`: a whole vector, or else 1."""
    sizes, lanes = work.sizes, max(vector_bytes // max(each.place.dtype.bytes for each in starts), 1)
    conditions = [provided, *(start % lanes == 0 for start in starts.values())]
    is_open = not all(map(sizes.is_known, conditions))
    for access in starts:
        if (pointer := access.place.buffer.data) in work.arguments and (is_open or sizes.knows_address(pointer)):
            conditions.append(sizes.is_aligned(pointer, lanes * access.place.dtype.bytes))
    return lanes if lanes > 1 and sizes.holds(ops.all_of(conditions)) else 1


class _Needs:
    def __init__(self, graph: Graph, run: Run, vector_bytes: int, work: Workspace) -> None:
        var, self._work = run.axis.var, work
        self._running = [
            each for each in run.accesses if var in reach(graph, each) and each.strides.get(var, ONE) == ONE
        ]
        # The broadcast operands ride along, and lowering would make a second kernel for them if they were left out.
        riders = [each for each in accesses_of(graph) if each.strides.get(var) == ONE]
        self._elements = {each.place.buffer.data: each.place.dtype.bytes for each in (*self._running, *riders)}
        self._vector_bytes = vector_bytes
        self.widest = min((max(1, vector_bytes // each.place.dtype.bytes) for each in self._running), default=1)
        sizes = [] if run.may_be_ragged else [work.algebra.poly(run.axis.extent)]
        for offset in (_offset(each, graph, work) for each in self._running):
            if offset.is_linear:
                sizes += [offset.base, *(stride for other, stride in offset.strides.items() if other is not var)]
        self.sizes = [work.algebra.expr(size) for size in dict.fromkeys(sizes)] if self.widest > 1 else []

    def condition(self, lanes: int, checks_addresses: bool) -> Expr:
        """Without `checks_addresses`, a misaligned argument is left to the second version that lowering makes."""
        if lanes == 1:
            return ops.as_expr(True)
        sizes, pointers = self._work.sizes, self._elements
        checked = [
            each
            for each in pointers
            if each in self._work.arguments and (checks_addresses or sizes.knows_address(each))
        ]
        addresses = [
            sizes.is_aligned(pointer, min(lanes * pointers[pointer], self._vector_bytes)) for pointer in checked
        ]
        return ops.all_of([*(size % long(lanes) == 0 for size in self.sizes), *addresses])
