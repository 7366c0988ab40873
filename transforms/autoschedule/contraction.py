"""Recognising a GEMM in a graph, whatever its axes are called and however its operands are made."""

import itertools
from typing import NamedTuple

from tir.ir import Add, Cast, DType, Expr, Mul, ops
from tir.transforms.autoschedule.graph import Graph, Reduction
from tir.transforms.autoschedule.layout import Access, in_memory_order, innermost, joined, widest
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace


class Product(NamedTuple):
    """A reduction that adds up `a * b`, rounded as the type of `a` has it, and converted to each of `casts`."""

    reduction: Reduction
    a: Expr
    b: Expr
    casts: tuple[DType, ...]

    def term(self, a: Expr, b: Expr) -> Expr:
        result = a * b
        for dtype in self.casts:
            result = ops.cast(dtype, result)
        return result


class Contraction(NamedTuple):
    """`a` varies along `rows`, `b` along `columns`, both along `depth`, and both or neither along `batch`."""

    product: Product
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]
    depth: list[Axis]

    @property
    def kept(self) -> list[Axis]:
        return [*self.batch, *self.rows, *self.columns]

    def sizes(self, work: Workspace) -> tuple[Expr, Expr, Expr]:
        """m, n and k."""
        return work.count(self.rows), work.count(self.columns), work.count(self.depth)

    def transposed(self) -> "Contraction":
        product = self.product._replace(a=self.product.b, b=self.product.a)
        return self._replace(product=product, rows=self.columns, columns=self.rows)


def find_product(graph: Graph) -> Product | None:
    """The graph's one reduction, if it is a GEMM."""
    return _as_product(graph, graph.reductions[0]) if len(graph.reductions) == 1 else None


def is_gemv(graph: Graph) -> bool:
    """Whether each reduction is a GEMM, in which a factor serves several results."""
    products = (_as_product(graph, each) for each in graph.reductions)
    return all(each and graph.axes_of(each.a) != graph.axes_of(each.b) for each in products)


def _as_product(graph: Graph, reduction: Reduction) -> Product | None:
    """The reduction as a sum of products, whose factors both vary along all that it sums."""
    if len(reduction.results) != 1 or not isinstance(reduction.reducer.results[0], Add):
        return None
    term, casts = graph.resolve(reduction.operands[0]), []
    while isinstance(term, Cast):
        casts.append(term.dtype)
        term = graph.resolve(term.value)
    if not isinstance(term, Mul) or not all(
        graph.axes_of(side).issuperset(reduction.axes) for side in (term.a, term.b)
    ):
        return None
    return Product(reduction, term.a, term.b, tuple(reversed(casts)))


def find_contraction(graph: Graph) -> Contraction | None:
    """The GEMM, if each factor has axes of its own, and nothing else is stored along the summed axes."""
    product = find_product(graph)
    return product and contraction_of(graph, product)


def find_pair(graph: Graph) -> tuple[Contraction, Contraction] | None:
    """Two GEMMs over the same axes, if those are the graph's reductions."""
    products = [_as_product(graph, each) for each in graph.reductions] if len(graph.reductions) == 2 else [None, None]
    first, second = (each and contraction_of(graph, each) for each in products)
    return (first, second) if first and second else None


def find_reuse(graph: Graph) -> Contraction | None:
    """Any reduction that can be tiled as a GEMM is. `a` and `b` are then two of its loads, and its term is its own."""
    if len(graph.reductions) != 1 or (reduction := graph.reductions[0]).summary:
        return None
    summed = set(reduction.axes)
    loads = [var for var in graph.needed(reduction.operands) if var in graph.loads and summed <= graph.axes_of(var)]
    for a, b in itertools.combinations(loads, 2):
        if found := contraction_of(graph, Product(reduction, a, b, ())):
            sides = [{axis.var for axis in axes} for axes in (found.rows, found.columns)]
            return None if any(all(side & graph.axes_of(var) for side in sides) for var in loads) else found
    return None


def contraction_of(graph: Graph, product: Product) -> Contraction | None:
    summed, left, right = set(product.reduction.axes), graph.axes_of(product.a), graph.axes_of(product.b)
    kept = [axis for axis in graph.axes if axis.var not in summed]
    rows = [axis for axis in kept if axis.var in left and axis.var not in right]
    columns = [axis for axis in kept if axis.var in right and axis.var not in left]
    if not (rows and columns) or any(len(store.axes) != len(kept) for store in graph.stores):
        return None
    batch = [axis for axis in kept if (axis.var in left) == (axis.var in right)]
    depth = [axis for axis in graph.axes if axis.var in summed]
    # Operands with no elements have no strides to lay them out by.
    is_empty = any(ops.constant_value(axis.extent) == 0 for axis in depth)
    return None if is_empty else Contraction(product, batch, rows, columns, depth)


def operand_loads(graph: Graph, operand: Expr, work: Workspace) -> list[Access]:
    """The loads that an operand is mostly made of."""
    return widest(graph, [graph.loads[var] for var in graph.needed([operand]) if var in graph.loads], work)


def laid_out(graph: Graph, contraction: Contraction, work: Workspace) -> tuple[Graph, Contraction]:
    """With the output's fastest axis among the columns, and each kind of axis in memory order and joined."""
    store = graph.stores[0]
    if innermost(graph, store, work) in {axis.var for axis in contraction.rows}:
        contraction = contraction.transposed()
    product, depth = contraction.product, contraction.depth
    # An operand that does not run along its tile's rows has to be packed, which costs the widest one most.
    loads = [each for side in (product.a, product.b) for each in operand_loads(graph, side, work)[:1]]
    main = next(iter(widest(graph, loads, work)), None)
    if product.reduction.is_ordered:
        depth = [axis for var in product.reduction.axes for axis in depth if axis.var is var]
    else:
        depth = in_memory_order(depth, main, work)
    kept = [in_memory_order(axes, store, work) for axes in (contraction.batch, contraction.rows, contraction.columns)]
    if main and store not in widest(graph, [store, main], work) and innermost(graph, main, work) is not depth[-1].var:
        kept[-1] = in_memory_order(kept[-1], main, work)
    graph, groups = joined(graph, [*kept, depth], work)
    return graph, Contraction(product._replace(reduction=graph.reductions[0]), *groups)
