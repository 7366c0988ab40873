"""Alias analysis of the outputs. Each is an array of its own, a view of another, or an input that was written."""

from typing import NamedTuple

from tir.fusion.concretization import Concretizer
from tir.fusion.errors import FusionError
from tir.fusion.graph import FusionGraph, OpNode
from tir.fusion.strides import dense_strides
from tir.fusion.values import StridedLayout, Value, numel, unexpanded, view_base

_VIEW_NODES = "arrange expand match reshape segment_set select set slice with_tf32 without_fma".split()


class GivenInput(NamedTuple):
    position: int


class GeneratorState(NamedTuple):
    """A CPU scalar: `factor` times an argument that comes from the random generator."""

    argument: Value
    factor: int


class StoredOutput(NamedTuple):
    """`base` itself, or with a layout a view of it."""

    base: Value
    extents: tuple[int, ...] = ()
    layout: StridedLayout | None = None


Result = GivenInput | GeneratorState | StoredOutput


def under_views(node: OpNode) -> OpNode:
    """The node whose memory an output may share."""
    while node.op in _VIEW_NODES:
        node = node.operands[0]
    return node


def reject_cpu_outputs(graph: FusionGraph) -> None:
    """A kernel cannot write to the host, so no computed output may depend on CPU scalars alone."""
    places: dict[OpNode, set[str]] = {}
    for node in graph.nodes():
        if node.op in ("input", "state", "full", "iota"):
            places[node] = {"cpu" if node.op == "state" or (node.op == "input" and node.detail.is_cpu) else "device"}
        else:
            places[node] = set().union(*(places[each] for each in node.operands if node.rank is not None))
    for position, (node, _) in enumerate(graph.outputs):
        if places[node] == {"cpu"} and node.op not in ("input", "state"):
            raise FusionError(
                f"output {position} is computed from CPU scalars alone, and a fusion cannot make a CPU tensor",
                node.origin,
                "compute it outside the fusion, or combine it with a device tensor",
            )


class Outputs:
    """`roots` are the values that kernels must store for the `results` and for the updates of inputs."""

    def __init__(self, graph: FusionGraph, concretizer: Concretizer) -> None:
        self._graph, self._concretizer = graph, concretizer
        self._returned = {output.node for output in graph.outputs}
        self._written = {view_base(concretizer.bound[target]) for target in graph.updates}
        self._arrays: dict[OpNode, Value] = {}
        self._taken: set[Value] = set()
        self.results = [self._result(*output) for output in graph.outputs]
        updates = [self._update(target, node) for target, node in graph.updates.items()]
        stored = [*(result.base for result in self.results if isinstance(result, StoredOutput)), *updates]
        self.roots = [value for value in stored if value.op not in ("input", "empty")]

    def _result(self, node: OpNode, order: tuple[int, ...] | None) -> Result:
        concretizer = self._concretizer
        if node.op == "state":
            return GeneratorState(concretizer.bound[node.operands[0]], node.detail)
        for target, source in self._graph.updates.items():
            is_alike = concretizer.bound[node].extents == concretizer.bound[target].extents
            # An input that is itself written stands for its own memory, wherever else its old values go.
            if node is source and node not in self._graph.updates and order is None and is_alike:
                return GivenInput(target.detail.position)
        if node.op == "input" and (not order or node.detail.is_cpu):
            return GivenInput(node.detail.position)
        return self._as_view(node, order) or StoredOutput(concretizer.copy(concretizer.bound[node], order))

    def _as_view(self, node: OpNode, order: tuple[int, ...] | None) -> StoredOutput | None:
        concretizer, value, source, is_whole = self._concretizer, self._concretizer.bound[node], node, True
        while source.op in _VIEW_NODES:
            is_whole = source.op == "segment_set" or (is_whole and source.op not in ("slice", "select"))
            source = source.operands[0]
        base = unexpanded(concretizer.bound[source]) if source.op == "input" else concretizer.bound[source]
        if source.op == "map" and base.op == "reshape":  # The work was moved before the reshape.
            (base,) = base.operands
        is_stored_anyway = source.op == "input" or source in self._returned
        layout, is_whole = concretizer.layout(value, base), is_whole or numel(unexpanded(value)) == numel(base)
        if layout is None or base in self._written or numel(value) == 0 or not (is_whole or is_stored_anyway):
            return None
        if order is not None:
            dense = dense_strides(value.extents, order)
            if any(dense[axis] != layout.strides[axis] for axis in value.nonunit_axes):
                return None
            layout = StridedLayout(dense, layout.offset)
        if source.op == "input" and base.op == "input":
            return StoredOutput(base, value.extents, layout)
        if base.op == "input":  # Folding has left nothing to compute, but the user was promised a new array.
            return None
        if source not in self._arrays:
            # Equal values are one value, and yet two outputs must not share memory by chance.
            self._arrays[source] = concretizer.copy(base) if base.is_inlined or base in self._taken else base
            self._taken.add(base)
        is_same = value is base and layout == concretizer.layout(base, base)
        return StoredOutput(self._arrays[source], value.extents, None if is_same else layout)

    def _update(self, target: OpNode, node: OpNode) -> Value:
        concretizer = self._concretizer
        array, value = concretizer.bound[target], concretizer.bound[node]
        own, given = ([axis for axis in range(each.rank) if each.extents[axis] != 1] for each in (array, value))
        if [array.extents[axis] for axis in own] != [value.extents[axis] for axis in given]:
            subject = f"input {target.detail.position}, of shape {list(array.extents)},"
            raise FusionError(f"{subject} cannot take a result of shape {list(value.extents)}", node.origin)
        for ours, theirs in zip(own, given, strict=True):
            concretizer.symbols.equate(array.shape[ours], value.shape[theirs])
        if value.extents != array.extents:
            sources = [given[own.index(axis)] if axis in own else None for axis in range(array.rank)]
            value = concretizer.arrange(value, sources)
        # Axes of size 1 may have come and gone, which moves nothing.
        if value.op == "arrange" and value.operands[0].extents == array.extents:
            value = value.operands[0] if all(value.detail[axis] == axis for axis in own) else value
        # What is written is a value of its own, which can be computed in place, and no array that is being written.
        value = concretizer.copy(value, array.order) if value.is_inlined or value.op == "input" else value
        return concretizer.make("update", array.dtype, array.shape, (value,), array, array.order, is_shared=False)
