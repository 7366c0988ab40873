"""Storing a factor of a product as a plain matrix, by a kernel of its own."""

from collections.abc import Sequence
from dataclasses import replace

from tir.transforms.autoschedule.gpu.machine import VECTOR_BYTES
from tir.ir import BufferLoad, Expr, Var
from tir.transforms.autoschedule.code import ceil_div, long
from tir.transforms.autoschedule.contraction import Contraction
from tir.transforms.autoschedule.gpu.factors import widened
from tir.transforms.autoschedule.graph import Definition, Graph, Load, Store
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace

ALIGNED_ELEMENTS = VECTOR_BYTES // 2  # Of half floats.


def with_packed_factors(
    graph: Graph, contraction: Contraction, factors: Sequence[Expr], are_packed: Sequence[bool], work: Workspace
) -> list[Graph]:
    """The graphs that store each chosen factor as a matrix that runs along k, and then the product of those."""

    def position(axes: Sequence[Axis]) -> Expr:
        flat = long(0)
        for axis in axes:
            flat = flat * axis.extent + axis.var
        return flat

    graphs, loads, operands = [], {}, []
    sides = contraction, contraction.transposed()
    for factor, side, is_packed in zip(factors, sides, are_packed, strict=True):
        own, is_narrowed = side.rows, factor is not side.product.a
        if is_packed:
            rows = [*(axis for axis in contraction.batch if axis.var in graph.axes_of(factor)), *own]
            unit = max(ALIGNED_ELEMENTS, VECTOR_BYTES // factor.dtype.bytes)
            pitch = ceil_div(work.count(contraction.depth), unit) * unit
            matrix = work.code.buffer("packed", factor.dtype, (work.count(rows), pitch), "global")
            place, value = (
                BufferLoad(matrix, (position(rows), position(contraction.depth))),
                Var("factor", factor.dtype),
            )
            store = Store(place, value, tuple(axis.var for axis in (*rows, *contraction.depth)))
            graphs.append(graph.with_stores([store], {value: factor}))
            loads[factor := value.copy()] = Load(place)
        operands.append(widened(factor, side.product.a.dtype) if is_narrowed else factor)
    reduction = contraction.product.reduction
    changed: dict[Var, Definition] = {
        reduction.results[0]: replace(reduction, operands=(contraction.product.term(*operands),))
    }
    return [*graphs, Graph(graph.axes, {**loads, **graph.definitions}, ()).with_stores(graph.stores, changed)]
