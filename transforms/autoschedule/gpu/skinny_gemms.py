"""Skinny GEMMs, with few rows or columns, whose time goes into reading the long factor. Reductions do that best."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tir.ir import INT64, BufferLoad, Expr, Var, ops, substitute
from tir.ir.target import gpu_of
from tir.transforms.autoschedule.code import long
from tir.transforms.autoschedule.contraction import Contraction, find_contraction, find_product, operand_loads
from tir.transforms.autoschedule.gpu.factors import ALIGNED_ELEMENTS, narrow_factors, with_packed_factors
from tir.transforms.autoschedule.gpu.machine import REGISTER_BYTES, VECTOR_BYTES
from tir.transforms.autoschedule.graph import Definition, Graph, Load, Reduction, Store
from tir.transforms.autoschedule.layout import Access, innermost, with_strides
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace

_FEW = 4  # Rows.
# Without tensor cores, more rows gain too, if their totals fit in these bytes and k outweighs adding them up.
_MAX_BYTES, _MIN_DEPTH = 64, 512
_TILE = 128  # The least side that keeps tensor cores busy.
_MIN_SIDE = 16
_MAX_TINY, _LONG = 64, 4096  # Results of one matrix, and k.
_MAX_SCATTERED = 256  # Elements of the short factor. Up to these, a warp's reads of it stay within a few lines.


def find_skinny(graph: Graph, contraction: Contraction, work: Workspace) -> Contraction | None:
    """The GEMM with its short side as the rows, if it is not worth tiles."""
    sizes, halves = work.sizes, narrow_factors(graph, contraction, gpu_of(work.target))
    both_ways = contraction, contraction.transposed()
    for skinny in both_ways:
        if sizes.is_known_to_hold(work.count(skinny.rows) <= _FEW):
            return None if halves and _suits_tensor_cores(graph, skinny, halves, work) else skinny
    reduction = contraction.product.reduction
    is_known = sizes.is_known(work.count(graph.axes))  # Or else so many sums would stand in each of many kernels.
    # Bytes in rows that are not aligned would reach the tensor cores one by one.
    is_odd = sizes.is_known_to_hold(work.count(contraction.depth) % VECTOR_BYTES != 0)
    if (
        (halves and not (halves[0].dtype.bytes == 1 and is_odd))
        or reduction.is_ordered
        or len(contraction.depth) > 1
        or not is_known
    ):
        return None
    most = _MAX_BYTES // max(reduction.results[0].dtype.bytes, REGISTER_BYTES)
    for skinny in both_ways:
        m, n, k = skinny.sizes(work)
        if all(map(sizes.is_known_to_hold, (m <= most, n >= _TILE, k >= _MIN_DEPTH))):
            return skinny
    return None


def is_tiny(contraction: Contraction, work: Workspace) -> bool:
    """Whether its sums are long, and so few that the least tile would be nearly empty."""
    m, n, k = contraction.sizes(work)
    conditions = m * n <= _MAX_TINY, k > _LONG
    return not contraction.product.reduction.is_ordered and all(map(work.sizes.is_known_to_hold, conditions))


def fills_a_tile(contraction: Contraction, work: Workspace) -> bool:
    """Whether a reduction with reuse may have results enough for tiles. With few, threads had better share a sum."""
    m, n, k = contraction.sizes(work)
    is_few = ops.logical_and(m * n * work.count(contraction.batch) < _TILE**2, k > _LONG)
    return not any(map(work.sizes.is_known_to_hold, (m < _MIN_SIDE, n < _MIN_SIDE, is_few)))


def as_gemvs(graph: Graph, skinny: Contraction, work: Workspace) -> list[Graph]:
    """Graphs whose last has a sum for each row, so that one read of the long factor serves all.

    A graph before it may pack the short factor. There are none if the GEMM is best left as it is.
    """
    sizes, product, (m, n, k) = work.sizes, skinny.product, skinny.sizes(work)
    lengths = [sizes.value(axis.extent) or 0 for axis in skinny.rows]
    if product.reduction.is_ordered or not sizes.is_known_to_hold(m > 1) or sizes.is_known_to_hold(n <= _FEW):
        return []
    if not all(
        length and sizes.holds(ops.equal(axis.extent, length))
        for axis, length in zip(skinny.rows, lengths, strict=True)
    ):
        return []
    first: list[Graph] = []
    is_crossed = _runs_along_depth(graph, skinny, product.b, work) and not _runs_along_depth(
        graph, skinny, product.a, work
    )
    if is_crossed and len(skinny.depth) == 1 and sizes.is_known_to_hold(m * k > _MAX_SCATTERED):
        factors = narrow_factors(graph, skinny, gpu_of(work.target)) or (product.a, product.b)
        *first, graph = with_packed_factors(graph, skinny, factors, (True, False), work)
    for axis, length in zip(skinny.rows, lengths, strict=True):
        graph = _unrolled(graph, axis.var, length)
    return [*first, graph]


def _runs_along_depth(graph: Graph, skinny: Contraction, factor: Expr, work: Workspace) -> bool:
    depth = {axis.var for axis in skinny.depth}
    return all(innermost(graph, load, work) in depth for load in operand_loads(graph, factor, work))


def _is_decoded(graph: Graph, factor: Expr) -> bool:
    """Whether it is a float that is made of integers, as a quantised weight is."""
    loads = [
        var for var in graph.needed([factor]) if var in graph.loads and graph.axes_of(var) == graph.axes_of(factor)
    ]
    return factor.dtype.is_float and any(var.dtype.is_integer for var in loads)


def with_unit_row(graph: Graph, work: Workspace) -> Graph:
    """A GEMV with quantised weights as a GEMM of one row, since the tensor cores then take the sums off its threads."""
    product = find_product(graph)
    if product is None or find_contraction(graph):
        return graph
    short, long_factor = sorted((product.a, product.b), key=lambda each: len(graph.axes_of(each)))
    if not _is_decoded(graph, long_factor):
        return graph
    unit = Axis(Var("row", INT64), long(1))
    own = [graph.loads[var] for var in graph.needed([short]) if var in graph.loads]

    def with_row(access: Access) -> Access:
        place = access.place
        if not (place.indices and (isinstance(access, Store) or access in own)):
            return access
        last = place.indices[-1] + ops.cast(place.indices[-1].dtype, unit.var * long(place.buffer.shape[-1]))
        access = replace(access, place=place.replace(indices=(*place.indices[:-1], last)))
        return replace(access, axes=(unit.var, *access.axes)) if isinstance(access, Store) else access

    wider = with_strides(replace(graph, axes=(unit, *graph.axes)).with_accesses(with_row), work)
    found = find_contraction(wider)
    return wider if found and find_skinny(wider, found, work) is None else graph


def _suits_tensor_cores(graph: Graph, skinny: Contraction, factors: tuple[Expr, Expr], work: Workspace) -> bool:
    """Reductions are slow if they must keep the order of k, go across memory, or decode the long factor."""
    m, n, k = skinny.sizes(work)
    is_slow = skinny.product.reduction.is_ordered or not _runs_along_depth(graph, skinny, skinny.product.b, work)
    are_stored = all(factor in graph.loads for factor in factors)
    is_decoded = _is_decoded(graph, skinny.product.b)
    needs = [*(each >= _TILE for each in (n, k)), *(each % ALIGNED_ELEMENTS == 0 for each in (n, k))]
    is_wanted = is_decoded or (is_slow and are_stored and work.sizes.is_known_to_hold(m > 1))
    return is_wanted and all(map(work.sizes.is_known_to_hold, needs))


def _unrolled(graph: Graph, axis: Var, length: int) -> Graph:
    """The graph with a copy of whatever varies along `axis` for each of its points.

    Every store must be along the axis. A reduction must have one result, and must not be over the axis.
    """
    varying = [var for var in graph.definitions if axis in graph.axes_of(var)]
    copies = [_Copy({var: var.copy() for var in varying}, axis, point) for point in range(length)]
    definitions: dict[Var, Definition] = {}
    for var, each in graph.definitions.items():
        if axis in graph.axes_of(var):
            definitions |= {copy.names[var]: copy.of_definition(each) for copy in copies}
        else:
            definitions[var] = each
    stores = tuple(copy.of_store(store) for store in graph.stores for copy in copies)
    return Graph(tuple(each for each in graph.axes if each.var is not axis), definitions, stores)


class _Copy:
    def __init__(self, names: Mapping[Var, Var], axis: Var, point: int) -> None:
        self.names, self._axis = names, axis
        self._values: dict[Var, Expr] = {**names, axis: ops.const(point, axis.dtype)}

    def _of(self, expr: Expr) -> Expr:
        return substitute(expr, self._values)

    def _of_all(self, exprs: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple(map(self._of, exprs))

    def _of_place(self, place: BufferLoad) -> BufferLoad:
        return place.copy(indices=self._of_all(place.indices))

    def of_definition(self, definition: Definition) -> Definition:
        match definition:
            case Load(place, condition):
                return Load(self._of_place(place), self._of(condition))
            case Reduction():
                (result,), operands, starts = definition.results, definition.operands, definition.starts
                return replace(
                    definition,
                    results=(self.names[result],),
                    operands=self._of_all(operands),
                    starts=self._of_all(starts),
                )
        return self._of(definition)

    def of_store(self, store: Store) -> Store:
        axes = tuple(var for var in store.axes if var is not self._axis)
        return Store(self._of_place(store.place), self._of(store.value), axes, self._of(store.condition))
