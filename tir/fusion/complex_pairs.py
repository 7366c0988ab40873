"""Running a definition that has complex values as one of pairs of reals, so that no later stage knows such a type.

A complex input becomes two, which view its parts. A complex output is made with a last axis for its parts.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tir.fusion.complex_formulas import COMPLEX_FORMULAS, Complex, Real
from tir.fusion.dtypes import ComplexType, DataType, dtype_label, type_name
from tir.fusion.errors import FusionError, require
from tir.fusion.executor import ExecutorCache, flattened
from tir.fusion.graph import FusionGraph, FusionOutput, OpNode, set_origin
from tir.fusion.ops.elementwise import converted
from tir.fusion.ops.operands import constant, shape_of
from tir.fusion.ops.shapes import cat, full, placed
from tir.fusion.plan import ExecutionPlan
from tir.runtime.arrays import library_of

# These only move elements, or read a shape, so they do the same to each part.
_MOVES = "arrange cat expand full gather match pad reshape segment_set select set size slice without_fma".split()


def is_complex(node: OpNode) -> bool:
    return isinstance(node.dtype, ComplexType)


class ComplexExecutor:
    def __init__(self, graph: FusionGraph, lines: Sequence[str]) -> None:
        self._graph, splitter = graph, _ComplexSplitter(graph)
        real, parts = splitter.graph, splitter.parts
        for target, source in graph.updates.items():
            real.updates.update(zip(parts[target], parts[source], strict=True))
        # The position of the input that an output is, or has been written into.
        given = {source: target for target, source in graph.updates.items()} | {each: each for each in graph.inputs}
        self._returned_inputs: dict[int, int] = {}
        for position, (node, order) in enumerate(graph.outputs):
            if not is_complex(node):
                real.outputs.append(FusionOutput(parts[node][0], order))
            elif node in given and order is None:
                self._returned_inputs[position] = graph.inputs.index(given[node])
            else:
                joined = cat([placed(each, node.ndim + 1, range(node.ndim)) for each in parts[node]], -1)
                real.outputs.append(FusionOutput(replace(joined, origin=node.origin), order and (*order, node.ndim)))
        self._executor = ExecutorCache(real, lines)

    def run(self, inputs: Sequence[Any], *options: Any) -> tuple[ExecutionPlan, list[Any]]:
        inputs = flattened(inputs, len(self._graph.inputs))
        reals = list(inputs)
        for position, node in enumerate(self._graph.inputs):
            if is_complex(node):
                reals[position], imaginary = self._parts_of(inputs[position], node, position)
                reals.append(imaginary)
        plan, results = self._executor.run(reals, *options)
        rest, outputs = iter(results), []
        for position, (node, _) in enumerate(self._graph.outputs):
            if position in self._returned_inputs:
                outputs.append(inputs[self._returned_inputs[position]])
            else:
                outputs.append(_as_complex(next(rest), node) if is_complex(node) else next(rest))
        return plan, outputs

    def _parts_of(self, given: Any, node: OpNode, position: int) -> tuple[Any, Any]:
        library = library_of(given)
        is_number = isinstance(given, int | float | complex)
        if not (is_number if node.op == "scalar" else library and type_name(given.dtype) == node.dtype):
            wanted = f"a {'scalar' if node.op == 'scalar' else 'tensor'} of dtype {dtype_label(node.dtype)}"
            got = f"an array of {type_name(given.dtype)}" if library else f"a {type(given).__name__}"
            raise FusionError(f"input {position} must be {wanted}, but got {got}", node.origin)
        if library == "torch" and given.is_conj():
            require(node not in self._graph.updates, f"input {position} is a conjugated view, so it cannot be written")
            given = given.resolve_conj()
        return given.real, given.imag


def _as_complex(array: Any, node: OpNode) -> Any:
    if library_of(array) == "torch":
        import torch

        return torch.view_as_complex(array)
    return array.view(str(node.dtype))[..., 0]


class _ComplexSplitter:
    """`parts` has one or two nodes for each of the definition's. `graph` has their inputs, with the new ones last."""

    def __init__(self, graph: FusionGraph) -> None:
        self.graph = FusionGraph(list(graph.inputs))
        self.parts: dict[OpNode, tuple[OpNode, ...]] = {}
        for node in graph.nodes():
            with node.origin or contextlib.nullcontext():
                self.parts[node] = self._split(node)
            set_origin(self.parts[node], node.origin)

    def _split(self, node: OpNode) -> tuple[OpNode, ...]:
        require(not any(map(is_complex, node.sizes)), "a size cannot be complex")
        if not is_complex(node) and not any(map(is_complex, node.operands)):
            return (self._part(node, 0) if node.parts else node,)
        dtype = _part_type(node)
        if node.op == "constant":
            return constant(node.detail.real, dtype), constant(node.detail.imag, dtype)
        if node.op in ("input", "scalar"):
            last = len(self.graph.inputs)
            detail = last if node.op == "scalar" else node.detail._replace(position=last)
            pair = replace(node, dtype=dtype), replace(node, dtype=dtype, detail=detail)
            self.graph.inputs[self.graph.inputs.index(node)] = pair[0]
            self.graph.inputs.append(pair[1])
            return pair
        if node.op == "map":
            return tuple(converted(each, dtype) for each in self._mapped(node))
        is_sum = node.op in ("reduce", "scan") and node.detail[0] == "add"
        is_linear = is_sum or (node.op == "scatter" and node.detail.combine in (None, "add"))
        require(is_linear or node.op in _MOVES, "it does not take complex operands")
        return tuple(self._part(node, part) for part in range(1 + is_complex(node)))

    def _part(self, node: OpNode, part: int) -> OpNode:
        """The same op on the real or the imaginary parts of those operands that have both."""
        operands = tuple(self.parts[each][part * is_complex(each)] for each in node.operands)
        sizes = tuple(self.parts[each][0] for each in node.sizes)
        return replace(node, dtype=_part_type(node), operands=operands, sizes=sizes)

    def _mapped(self, node: OpNode) -> Sequence[OpNode]:
        operands = [self.parts[each] for each in node.operands]
        if node.detail == "cast":
            (first, *second), dtype = operands[0], DataType(_part_type(node))
            return first, *(second or [constant(0.0) if first.rank is None else full(shape_of(first), 0, dtype)])
        require(node.detail in COMPLEX_FORMULAS, "it does not take complex operands")
        numbers = [Complex(*map(Real, each)) if len(each) == 2 else Real(*each) for each in operands]
        result = COMPLEX_FORMULAS[node.detail](*numbers)
        return (result.re.node, result.im.node) if isinstance(result, Complex) else (result.node,)


def _part_type(node: OpNode) -> Any:
    return node.dtype.part if isinstance(node.dtype, ComplexType) else node.dtype
