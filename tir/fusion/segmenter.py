"""The segmenter: it splits the graph into segments, each of which should be one kernel, and names their schedulers.

Every group has a level, and reads only from groups of lower levels. So groups of one level can merge with no search for
a cycle, and the whole takes a time near linear in the number of values. Views, widening casts and scalars belong to no
group: each reader repeats them.

Segmentation decides only the speed. The automatic schedules give any segment as many kernels as it needs.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tir.fusion.graph import postorder
from tir.fusion.sizes import Symbols
from tir.fusion.values import Value

# Larger kernels spill registers, and take long to compile.
_MAX_MEMBERS = 192


class SegmentedGroup(NamedTuple):
    """A segment before it is written as a function."""

    scheduler: str
    members: list[Value]  # Each after those that it reads.
    stored: list[Value]

    @property
    def is_kernel_call(self) -> bool:
        return self.members[0].op == "kernel"


class Read(NamedTuple):
    """An operand, as the value that is computed or loaded, and the views of that from the inside out."""

    source: Value
    views: tuple[Value, ...]

    @property
    def is_segment_set(self) -> bool:
        return any(view.op == "segment_set" for view in self.views)


class _RowMapping(NamedTuple):
    """How a value follows from a reduction of its own group, whose threads each know only their own row's result."""

    reduced: frozenset[int]  # Positions in the group's domain.
    axes: tuple[int | None, ...]  # For each axis of the value, the kept position that it runs along.


@dataclass(eq=False)
class _FusionGroup:
    level: int
    kind: str = "map"  # Or the op that sets its loops: reduce, matmul, scan, kernel, scatter or update.
    members: list[Value] = field(default_factory=list)
    domain: tuple[Hashable, ...] = ()  # The sizes of a reduction's operand, without those of 1.
    directions: dict[frozenset[int], bool] = field(default_factory=dict)  # What is reduced, and if that is innermost.
    is_persistent: bool = False

    @property
    def scheduler(self) -> str:
        if self.kind == "kernel":
            return str(self.members[0].detail.scheduler)
        if self.kind != "reduce":
            return self.kind if self.kind in ("matmul", "scan") else "pointwise"
        if len(self.directions) > 1:
            return "inner_outer_persistent"
        if not self.is_persistent:
            return "reduction"
        return "inner_persistent" if all(self.directions.values()) else "outer_persistent"


def segment(roots: Sequence[Value], symbols: Symbols, is_gpu: bool) -> list[SegmentedGroup]:
    """Segments that, run in order, store the roots."""
    return _Segmenter(roots, symbols, is_gpu).segments()


def successive_values(update: Value) -> list[Value]:
    """What an input could hold in turn: the value that is written, after the scatters that lead to it."""
    chain = [update.operands[0]]
    while chain[0].op == "scatter" and chain[0].operands[0].op == "scatter":
        chain.insert(0, chain[0].operands[0])
    return chain


class _Segmenter:
    def __init__(self, roots: Sequence[Value], symbols: Symbols, is_gpu: bool) -> None:
        self._roots, self._symbols, self._is_gpu = dict.fromkeys(roots), symbols, is_gpu
        updates = [root for root in roots if root.op == "update"]
        # These are to run in place, so their groups hold nothing that would stand in the way.
        self._scatters = {each for root in updates for each in successive_values(root) if each.op == "scatter"}
        self._values = [each for each in postorder(roots, lambda value: value.operands) if _is_computed(each)]
        self._position = {value: at for at, value in enumerate(self._values)}
        self._reads = {value: [read for read in map(read_of, value.operands) if read] for value in self._values}
        self._terms = {value.operands[0] for value in self._values if value.op == "reduce"}
        self._group: dict[Value, _FusionGroup] = {}
        self._rows: dict[Value, _RowMapping] = {}
        self._readers: dict[Value, list[tuple[Value, Read]]] = {value: [] for value in self._values}
        for value in self._values:
            for read in self._computed_reads(value):
                self._readers[read.source].append((value, read))
            self._assign(value)
        self._updates = [self._group[root] for root in updates]
        self._refine()

    def _refine(self) -> None:
        """The moves that need to know all the readers of a value."""
        last = max((group.level for group in self._group.values()), default=0) + 1
        for group in self._updates:  # Inputs are written after all their readers have run.
            group.level = last
        for group in self._groups():
            is_merged = self._group[group.members[0]] is not group
            if group.kind in ("matmul", "reduce") and not (group.is_persistent or is_merged):
                self._shorten_epilogue(group)
        self._merge_siblings(("reduce",))  # What they all read can then be their prologue.
        for group in sorted(self._groups(), key=lambda group: -group.level):
            self._sink(group)
        self._merge_siblings(("map", "reduce"))

    def _computed_reads(self, value: Value) -> list[Read]:
        return [read for read in self._reads[value] if read.source.op != "input"]

    def _groups(self) -> list[_FusionGroup]:
        return list(dict.fromkeys(self._group[value] for value in self._values))

    def _outside_uses(self, group: _FusionGroup) -> list[tuple[Value, Read]]:
        return [use for member in group.members for use in self._readers[member] if self._group[use[0]] is not group]

    def _is_only_reader(self, value: Value, group: _FusionGroup) -> bool:
        """`value` may not have a group yet."""
        readers = (reader for member in group.members for reader, _ in self._readers[member])
        return all(reader is value or self._group[reader] is group for reader in readers)

    def _assign(self, value: Value) -> None:
        """Join the latest groups that `value` reads, if one kernel can do it all. Otherwise start the next level."""
        if value.op == "result":
            self._group[value] = self._group[value.operands[0]]
            self._group[value].members.append(value)
            return
        reads = self._computed_reads(value)
        if value.op == "map":
            self._order_matmuls(value, reads)
        level = max((self._group[read.source].level for read in reads), default=0)
        near = [read for read in reads if self._group[read.source].level == level]
        self._group[value] = own = self._singleton(value, level)
        groups = [*dict.fromkeys(self._group[read.source] for read in near), own]
        if near and not (_can_merge(groups) and self._fuses(value, near, groups)):
            own.level += 1
        else:
            self._merge(groups)
        if value.op == "map" and self._group[value].kind == "map":
            self._continue_rows(value, reads)
        if value.op in ("reduce", "matmul", "scan"):
            self._rows[value] = _rows_of_result(value)

    def _order_matmuls(self, value: Value, reads: Sequence[Read]) -> None:
        """Two matmuls that one epilogue combines share a kernel, or else one waits for the other."""
        groups = list(dict.fromkeys(self._group[read.source] for read in reads))
        if len(groups) == 2 and all(each.kind == "matmul" and each.level == groups[0].level for each in groups):
            if self._is_gpu and _can_pair(groups):
                self._merge(groups)
                return
            if self._is_only_reader(value, groups[1]):
                groups[1].level += 1

    def _continue_rows(self, value: Value, reads: Sequence[Read]) -> None:
        """A normalization that nothing else has read yet waits for the other operands of its epilogue."""
        own = self._group[value]
        for group in dict.fromkeys(self._group[read.source] for read in reads):
            if group.is_persistent and group.level < own.level and _can_merge([group, own]):
                rows = [read for read in reads if self._group[read.source] is group]
                if self._is_only_reader(value, group) and self._fuses(value, rows, [group, own]):
                    return self._merge([group, own], own.level)
        return None

    def _fuses(self, value: Value, reads: Sequence[Read], groups: Sequence[_FusionGroup]) -> bool:
        """Whether each thread would have what it needs of the reductions. If so, note how `value` follows from them."""
        if value.op in ("matmul", "scan", "update") or any(read.is_segment_set for read in reads):
            return False
        if any(group.kind == "scatter" for group in groups):
            sources = (read.source for group in groups[:-1] for each in group.members for read in self._reads[each])
            return value in self._scatters and value.operands[0] not in {*sources, *(read.source for read in reads)}
        dependent = [read for read in reads if read.source in self._rows]
        if not dependent:
            return True
        leader, own = self._group[dependent[0].source], groups[-1]
        rows = _joined([_through_views(self._rows[read.source], read.views) for read in dependent], value)
        if rows is None or value.op not in ("map", "reduce"):
            return False
        if leader.kind == "scan" and (len(groups) > 2 or any(read.views for read in reads)):
            return False
        if value.op == "reduce":
            positions = _positions(value.operands[0])
            is_aligned = all(axis in (None, position) for axis, position in zip(rows.axes, positions, strict=True))
            own.is_persistent = is_aligned and (rows.reduced in own.directions or leader.directions[rows.reduced])
            return own.is_persistent
        across = self._domain(value, [axis for axis, position in enumerate(rows.axes) if position is None])
        if across and across != tuple(leader.domain[position] for position in sorted(rows.reduced)):
            return False
        if across and self._starts_a_gemv(value, leader):
            return False
        own.is_persistent, self._rows[value] = bool(across), rows
        return True

    def _starts_a_gemv(self, value: Value, leader: _FusionGroup) -> bool:
        """Whether it is a term of a sum over another matrix, which only happens to be as large, as in an MLP."""
        if value not in self._terms:
            return False
        matrices = [x.source for x in self._reads[value] if len(self._domain(x.source)) >= len(self._domain(value))]
        known = {*leader.members, *(read.source for member in leader.members for read in self._reads[member])}
        return bool(matrices) and known.isdisjoint(matrices)

    def _merge(self, groups: Sequence[_FusionGroup], level: int | None = None) -> None:
        host = max(groups, key=lambda group: len(group.members))
        for group in groups:
            if group is not host:
                host.members += group.members
                self._group.update(dict.fromkeys(group.members, host))
                host.directions |= group.directions
                host.is_persistent |= group.is_persistent
                if group.kind != "map":
                    host.kind, host.domain = group.kind, group.domain
        host.level = host.level if level is None else level

    def _shorten_epilogue(self, group: _FusionGroup) -> None:
        """A matmul or a reduction leaves the tail of its epilogue to later reductions, if it then has less to store."""

        def stored_bits(members: Sequence[Value]) -> int:
            own = set(members)
            stored = (x for x in members if x in self._roots or any(each not in own for each, _ in self._readers[x]))
            return sum(each.dtype.bits for each in stored)

        tail: list[Value] = []  # The maps that only `hosts` read, from the last one backwards.
        hosts: list[_FusionGroup] = []
        best_length, best_hosts, least_bits = 0, hosts, stored_bits(group.members)
        for member in sorted(group.members, key=self._position.__getitem__, reverse=True):
            uses = [(self._group[each], read) for each, read in self._readers[member] if each not in tail]
            if member.op != "map" or member in self._roots or any(read.is_segment_set for _, read in uses):
                continue
            wider = list(dict.fromkeys([*hosts, *(reader for reader, _ in uses)]))
            if all(each.kind == "reduce" and each is not group for each in wider) and self._can_meet(wider):
                tail, hosts = [*tail, member], wider
                bits = stored_bits([each for each in group.members if each not in tail])
                if bits < least_bits:
                    best_length, best_hosts, least_bits = len(tail), hosts, bits
        moved = _FusionGroup(group.level, members=tail[:best_length])
        if moved.members and _can_merge([*best_hosts, moved]):
            group.members = [each for each in group.members if each not in moved.members]
            self._group.update(dict.fromkeys(moved.members, moved))
            self._merge([*best_hosts, moved], max(each.level for each in best_hosts))

    def _can_meet(self, groups: Sequence[_FusionGroup]) -> bool:
        """Whether they can merge at the level of the latest. Only a reduction waits, since it has little to store."""
        level = max(group.level for group in groups)
        for group in (each for each in groups if each.level < level):
            readers = (self._group[each] for each, _ in self._outside_uses(group))
            if group.kind != "reduce" or group.is_persistent or any(each.level <= level for each in readers):
                return False
        return _can_merge(groups)

    def _sink(self, group: _FusionGroup) -> None:
        """Pointwise ops that only one later group reads become its prologue, and are never stored."""
        if group.kind != "map" or any(member in self._roots for member in group.members):
            return
        uses = self._outside_uses(group)
        readers = list(dict.fromkeys(self._group[reader] for reader, _ in uses))
        if len(readers) != 1 or any(read.is_segment_set for _, read in uses):
            return
        # A matmul would repeat any other work for each tile. Padding only masks its loads.
        if any(reader.op == "matmul" for reader, _ in uses) and any(each.op != "pad" for each in group.members):
            return
        (reader,) = readers
        if reader.kind not in ("scan", "scatter", "update") and _can_merge([group, reader]):
            self._merge([group, reader], reader.level)

    def _domain(self, value: Value, axes: Iterable[int] | None = None) -> tuple[Hashable, ...]:
        chosen = range(value.rank) if axes is None else axes
        return tuple(self._symbols.identity(value.shape[axis]) for axis in chosen if value.extents[axis] != 1)

    def _singleton(self, value: Value, level: int) -> _FusionGroup:
        sets_loops = value.op in ("reduce", "matmul", "scan", "kernel", "update") or value in self._scatters
        group = _FusionGroup(level, value.op if sets_loops else "map", [value])
        if value.op == "reduce":
            (operand,) = value.operands
            group.domain = self._domain(operand)
            group.directions[_rows_of_result(value).reduced] = operand.nonunit_axes[-1] in value.detail[1]
        return group

    def _merge_siblings(self, kinds: Sequence[str]) -> None:
        """Horizontal fusion: groups that read the same array in the same loops read it once."""
        earlier: dict[tuple[Value, tuple[Hashable, ...]], dict[int, Value]] = {}
        for value in self._values:
            domain = self._domain(value.operands[0] if value.op == "reduce" else value)
            for read in self._reads[value] if self._group[value].kind in kinds else ():
                whole = read.views[0] if read.views and read.views[0].op == "reshape" else read.source
                if Counter(domain) != Counter(self._domain(whole)):
                    continue
                group = self._group[value]
                by_level = earlier.setdefault((read.source, group.domain or domain), {})
                sibling = self._group[by_level.get(group.level) or next(reversed(by_level.values()), value)]
                if sibling is not group and self._can_meet([sibling, group]):
                    self._merge([sibling, group], max(sibling.level, group.level))
                by_level.setdefault(self._group[value].level, value)

    def segments(self) -> list[SegmentedGroup]:
        import networkx

        position = self._position
        graph = networkx.DiGraph()
        graph.add_nodes_from(self._groups())
        stored = set(self._roots)
        for source, uses in self._readers.items():
            for reader, _ in uses:
                if self._group[reader] is not self._group[source]:
                    graph.add_edge(self._group[source], self._group[reader])
                    stored.add(source)

        def priority(group: _FusionGroup) -> tuple[bool, int]:
            # In the order of their last values, what is stored is soon read, and can soon be freed.
            return group.kind == "update", max(position[member] for member in group.members)

        segments = []
        for group in networkx.lexicographical_topological_sort(graph, key=priority):
            members = sorted(group.members, key=position.__getitem__)
            segments.append(SegmentedGroup(group.scheduler, members, [each for each in members if each in stored]))
        return segments


def _is_computed(value: Value) -> bool:
    return not value.is_inlined and value.op != "input"


def read_of(operand: Value) -> Read | None:
    views = []
    while operand.is_inlined:
        if operand.is_uniform or not operand.operands:
            return None
        if not operand.is_widening:
            views.append(operand)
        operand = operand.operands[0]
    return Read(operand, tuple(reversed(views)))


def _positions(value: Value) -> list[int | None]:
    """Where each axis is in the domain."""
    numbers = iter(range(value.rank))
    return [None if extent == 1 else next(numbers) for extent in value.extents]


def _rows_of_result(value: Value) -> _RowMapping:
    if value.op != "reduce":
        return _RowMapping(frozenset(), tuple(_positions(value)))
    positions, axes = _positions(value.operands[0]), value.detail[1]
    reduced = frozenset(position for axis in axes if (position := positions[axis]) is not None)
    return _RowMapping(reduced, tuple(position for axis, position in enumerate(positions) if axis not in axes))


def _can_merge(groups: Sequence[_FusionGroup]) -> bool:
    if sum(len(group.members) for group in groups) > _MAX_MEMBERS or any(each.kind == "kernel" for each in groups):
        return False
    leaders = [group for group in groups if group.kind != "map"]
    if len(leaders) < 2:
        return True
    if any(group.kind != "reduce" or group.domain != leaders[0].domain for group in leaders):
        return False
    first, *others = dict.fromkeys(direction for group in leaders for direction in group.directions)
    return not others or others == [frozenset(range(len(leaders[0].domain))) - first]


def _can_pair(groups: Sequence[_FusionGroup]) -> bool:
    """Whether they are two matmuls of one shape with a narrow operand in common, as the tensor cores take together."""
    first, second, *others = (each for group in groups for each in group.members if each.op == "matmul")
    is_shared = any(each.is_widening and each in second.operands for each in first.operands)
    has_room = sum(len(group.members) for group in groups) < _MAX_MEMBERS
    return is_shared and has_room and not others and first.extents == second.extents


def _through_views(rows: _RowMapping, views: Iterable[Value]) -> _RowMapping | None:
    axes = rows.axes
    for view in views:
        if view.op == "arrange":
            axes = tuple(None if source is None else axes[source] for source in view.detail)
        elif view.op != "expand":
            return None
    return _RowMapping(rows.reduced, axes)


def _joined(parts: Sequence[_RowMapping | None], value: Value) -> _RowMapping | None:
    """What the operands of `value` agree on."""
    known = [each for each in parts if each]
    if len(known) < len(parts) or len({each.reduced for each in known}) > 1:
        return None
    rank = (value.operands[0] if value.op == "reduce" else value).rank
    forms = {each.axes or (None,) * rank for each in known}
    return _RowMapping(known[0].reduced, forms.pop()) if len(forms) == 1 else None
