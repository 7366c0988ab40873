"""Deciding which stages of a region share a kernel."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tir.analysis.dependence import without_casts
from tir.arith.algebra import OffsetAlgebra
from tir.ir import INT64, Buffer, BufferLoad, Var, ops
from tir.transforms.autoschedule.contraction import find_contraction
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.inlining import CannotJoinError, GraphBuilder, choose_inlined
from tir.transforms.autoschedule.invariants import with_invariants_guarded, with_invariants_named
from tir.transforms.autoschedule.stages import Axis, Stage

# A stage looks this far back for a kernel that reads the same buffers.
_MAX_SIBLINGS = 8
# With more loads and stores than this, a kernel runs short of registers and of parameters.
_MAX_ACCESSES = 96


def group_stages(
    stages: Sequence[Stage], outputs: Container[Buffer], arguments: Container[Buffer], algebra: OffsetAlgebra,
    pairs_gemms: bool,
) -> list[Graph]:  # fmt: skip
    """Graphs that, run in order, leave in `outputs` what the stages of one region would.

    With `pairs_gemms`, two GEMMs that share a buffer may share a graph, if one epilogue needs them both.
    """
    inlined = choose_inlined(stages, outputs, algebra)
    partners = _reductions_that_meet(stages) if pairs_gemms else set()
    groups: list[_Group] = []
    producers: dict[Buffer, int] = {}
    for stage in stages:
        if stage.places[0].buffer in inlined:
            continue
        alone = _Group(stage, inlined, arguments, algebra)
        earliest = max((producers[buffer] for buffer in alone.loaded if buffer in producers), default=0)
        positions = dict.fromkeys([earliest, *range(max(earliest, len(groups) - _MAX_SIBLINGS), len(groups))])
        position = next((at for at in positions if groups and groups[at].absorb(alone, partners)), len(groups))
        if position == len(groups):
            groups.append(alone)
        producers.update(dict.fromkeys(stage.written, position))
    graphs: list[Graph] = []
    wanted: set[Buffer] = set()
    for group in reversed(groups):
        whole = group.builder.graph()
        if stores := [each for each in whole.stores if each.place.buffer in outputs or each.place.buffer in wanted]:
            graphs.append(graph := with_invariants_guarded(with_invariants_named(whole.with_stores(stores)), algebra))
            wanted.update(load.place.buffer for load in graph.loads.values())
    return graphs[::-1]


def _reductions_that_meet(stages: Sequence[Stage]) -> set[frozenset[Stage]]:
    """The pairs of them that some elementwise work is computed from."""
    sources: dict[Buffer, frozenset[Stage]] = {}
    for stage in stages:
        read = frozenset().union(*(sources.get(load.buffer, ()) for load in stage.loads))
        sources |= dict.fromkeys(stage.written, frozenset([stage]) if stage.reducer else read)
    return {each for each in sources.values() if len(each) == 2}


class _Member(NamedTuple):
    stage: Stage
    spatial: frozenset[Var]
    reduced: frozenset[Var]
    is_contraction: bool


class _Group:
    def __init__(
        self, stage: Stage, inlined: Mapping[Buffer, Stage], arguments: Container[Buffer], algebra: OffsetAlgebra
    ) -> None:
        self._algebra, self._first = algebra, stage
        own = stage.spatial + stage.reduced
        self._axes = {axis.var: Axis(Var(axis.var.name, INT64), ops.cast(INT64, axis.extent)) for axis in own}
        self.builder = GraphBuilder(list(self._axes.values()), inlined, arguments, algebra)
        mapping = {var: axis.var for var, axis in self._axes.items()}
        self.builder.add(stage, mapping)
        graph = self.builder.graph()
        self._loads = [load.place for load in graph.loads.values()]
        self.loaded = dict.fromkeys(load.buffer for load in self._loads)
        self._is_contraction = find_contraction(graph) is not None
        self._members = [self._as_member(mapping)]

    def absorb(self, other: "_Group", partners: Container[frozenset[Stage]]) -> bool:
        """Take in the one stage of `other`, if the two share a buffer and one kernel can do both."""
        reductions = frozenset([other._first, *(each.stage for each in self._members if each.reduced)])
        is_pair = self._is_contraction and reductions in partners and self._is_independent(other)
        if other._is_contraction and not is_pair:
            return False
        if len(self._loads) + len(other._loads) + len(self._members) > _MAX_ACCESSES:
            return False
        matched = self._match_axes(other)
        if matched is None:
            return False
        mapping = {var: matched[axis.var] for var, axis in other._axes.items()}
        members = [*self._members, other._as_member(mapping)]
        if not self._fit_together(members):
            return False
        try:
            self.builder.add(other._first, mapping)
        except CannotJoinError:
            return False
        self._members = members
        self._loads = [load.place for load in self.builder.graph().loads.values()]
        return True

    def _as_member(self, mapping: Mapping[Var, Var]) -> _Member:
        stage = self._first
        spatial, reduced = (frozenset(mapping[axis.var] for axis in axes) for axes in (stage.spatial, stage.reduced))
        return _Member(stage, spatial, reduced, self._is_contraction)

    def _is_independent(self, other: "_Group") -> bool:
        return not any(store.place.buffer in other.loaded for store in self.builder.stores)

    def _match_axes(self, other: "_Group") -> dict[Var, Var] | None:
        """For each axis of `other`, one of ours: first as shared buffers pair them, and then by extent."""
        ours, theirs = ({axis.var: axis.extent for axis in group.builder.axes} for group in (self, other))
        known: list[BufferLoad] = [*(store.place for store in self.builder.stores), *self._loads]
        shared = [(load, place) for place in known for load in other._loads if load.buffer is place.buffer]
        pairs = [
            (without_casts(x), without_casts(y))
            for load, place in shared
            for x, y in zip(load.indices, place.indices, strict=True)
        ]
        matched: dict[Var, Var] = {}
        taken: set[Var] = set()
        for x, y in [*pairs, *((x, y) for x in theirs for y in ours)]:
            is_free = isinstance(x, Var) and isinstance(y, Var) and x not in matched and y not in taken
            if is_free and x in theirs and y in ours and self._algebra.are_equal(theirs[x], ours[y]):  # type: ignore[index]
                matched[x] = y  # type: ignore[index, assignment]
                taken.add(y)  # type: ignore[arg-type]
        return matched if shared and len(matched) == len(theirs) else None

    def _fit_together(self, members: list[_Member]) -> bool:
        everything = frozenset(axis.var for axis in self.builder.axes)
        reductions = [each for each in members if each.reduced]
        others = [each.spatial for each in members if not each.reduced]
        if not reductions:
            return all(axes == everything for axes in others)
        kept = {each.spatial for each in reductions}
        if any(each.spatial | each.reduced != everything for each in reductions) or len(kept) > 2:
            return False
        if len(kept) == 2 and not (all(kept) and {each.reduced for each in reductions} == kept):
            return False
        if self._is_contraction or any(each.stage.is_ordered for each in reductions):
            # One thread goes through all of a reduction, and would write whole rows badly.
            is_alike = len({(each.stage.is_ordered, tuple(each.reduced)) for each in reductions}) == 1
            # Only a GEMM's partner is a GEMM too, since `absorb` lets no other in.
            is_pair = all(each.is_contraction for each in reductions)
            may_share = is_pair if self._is_contraction else len(reductions[0].reduced) == 1
            has_room = len(reductions) == 1 or (is_alike and may_share)
            return has_room and all(axes in kept for axes in others)
        is_shared = everything in others or len(reductions) > 1
        if is_shared and any(_reads_itself(each.stage) for each in members if each.spatial != everything):
            return False  # All the threads of a row would read the old value while one writes the new.
        return all(axes == everything or axes in kept for axes in others)


def _reads_itself(stage: Stage) -> bool:
    return any(load.buffer in stage.written for load in stage.loads)
