"""The term of a sum as the two narrow factors that the tensor cores take, however it is spelt, and packing them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir.arith.algebra import linearize
from tir.ir import (
    FLOAT16, FLOAT32, INT32, Add, BufferLoad, Call, Cast, Choice, DType, Expr, FloatImm, IntImm, Mul, Var, math_ops,
    ops, rewrite,
)  # fmt: skip
from tir.ir.target import Gpu
from tir.ir.tiles import make_reducer
from tir.transforms.autoschedule.code import ceil_div
from tir.transforms.autoschedule.contraction import Contraction, Product, contraction_of, find_contraction
from tir.transforms.autoschedule.gpu.machine import VECTOR_BYTES
from tir.transforms.autoschedule.graph import Definition, Graph, Load, Reduction, Store
from tir.transforms.autoschedule.layout import period_of
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace

_MIN_SCALE_BLOCK = 32  # Along k. The tensor cores take no less at a time.
ALIGNED_ELEMENTS = VECTOR_BYTES // 2  # Of half floats.


def _narrowed(graph: Graph, value: Expr) -> Expr:
    """The same number in the narrowest type that it is known to fit."""
    match meaning := graph.resolve(value):
        case Cast(dtype, inner) if dtype is inner.dtype or _is_exact_in(inner.dtype, dtype):
            return _narrowed(graph, inner)
        case Choice(condition, first, second):
            sides = [_narrowed(graph, each) for each in (first, second)]
            dtype = min((each.dtype for each in sides), key=lambda each: each.bits)
            a, b = (_as_constant(each, dtype) for each in sides)
            if a.dtype is b.dtype is not value.dtype:
                return ops.if_then_else(condition, a, b)
    return meaning if isinstance(meaning, Var | IntImm | FloatImm) else value


def _is_exact_in(narrow: DType, wide: DType) -> bool:
    if narrow.is_float:
        return wide is FLOAT32 and narrow.bits <= 32
    return wide in (FLOAT32, INT32) and narrow.bits <= 8 and not narrow.is_bool


def _as_constant(value: Expr, dtype: DType) -> Expr:
    is_small = isinstance(value, IntImm | FloatImm) and value.value in (0, 1)
    return ops.cast(dtype, value) if is_small else value


def narrow_factors(graph: Graph, contraction: Contraction, gpu: Gpu) -> tuple[Expr, Expr] | None:
    """The factors in a type of the tensor cores, if they are no more than that."""
    product = contraction.product
    a, b = (_narrowed(graph, each) for each in (product.a, product.b))
    types = product.a.dtype, *product.casts
    if "mma" not in gpu.features:
        return None
    match graph.resolve(product.a), graph.resolve(product.b):
        case Call(_, math_ops.TF32, (first,)), Call(_, math_ops.TF32, (second,)) if set(types) == {FLOAT32}:
            return first, second
    if all(dtype is INT32 for dtype in types):
        return (a, b) if a.dtype.bits == b.dtype.bits == 8 else None
    if a.dtype.is_float8 and b.dtype.is_float8 and "fp8_mma" in gpu.features and set(types) == {FLOAT32}:
        return a, b
    # Both half floats hold every value of a byte.
    half = next((each.dtype for each in (a, b) if each.dtype.is_half), FLOAT16)
    fits = all(each.dtype is half or each.dtype.bits <= 8 for each in (a, b)) and set(types) <= {FLOAT32, half}
    return (ops.cast(half, a), ops.cast(half, b)) if fits else None


def scalar_factors(graph: Graph, contraction: Contraction) -> tuple[Expr, Expr] | None:
    """The factors for a `T.gemm` without tensor cores, if it would round as the term does."""
    product = contraction.product
    if product.casts or product.a.dtype.bits < 32:
        return None
    a, b = (_narrowed(graph, each) for each in (product.a, product.b))
    is_narrower = a.dtype is b.dtype and a.dtype.is_float == product.a.dtype.is_float and a.dtype.bits >= 8
    return (a, b) if is_narrower else (product.a, product.b)


def widened(factor: Expr, dtype: DType) -> Expr:
    """One of the `narrow_factors` as the term had it. Those of float32 were TF32."""
    return math_ops.tf32(factor) if factor.dtype is FLOAT32 else ops.cast(dtype, factor)


def _factors(graph: Graph, term: Expr) -> Iterator[Expr]:
    meaning = graph.resolve(term)
    if isinstance(meaning, Mul):
        yield from (factor for side in (meaning.a, meaning.b) for factor in _factors(graph, side))
    else:
        yield term


def with_scale_in_epilogue(graph: Graph, gpu: Gpu) -> Graph:
    """If the tensor cores can then take a sum, it is multiplied once by the factors that all its terms share."""
    if len(graph.reductions) != 1 or not isinstance((reduction := graph.reductions[0]).reducer.results[0], Add):
        return graph
    term = reduction.operands[0]
    if len(reduction.results) > 1 or term.dtype not in (FLOAT32, INT32):
        return graph
    factors = list(_factors(graph, term))
    varying = [each for each in factors if not graph.axes_of(each).isdisjoint(reduction.axes)]
    scales = [each for each in factors if graph.axes_of(each).isdisjoint(reduction.axes)]
    if len(varying) != 2 or not scales:
        return graph
    # An infinite factor must not make a NaN of an empty sum.
    scales = [ops.if_then_else(graph.has_iterations(reduction), each, ops.const(1, each.dtype)) for each in scales]
    plain = with_accumulator(graph, replace(reduction, operands=(varying[0] * varying[1],)), term.dtype, scales)
    return plain if (found := find_contraction(plain)) and narrow_factors(plain, found, gpu) else graph


def find_block_scaled(graph: Graph, gpu: Gpu) -> tuple[Contraction, Expr] | None:
    """A GEMM of two narrow factors, and a scale of its terms that is the same throughout blocks of k."""
    if len(graph.reductions) != 1 or not isinstance((reduction := graph.reductions[0]).reducer.results[0], Add):
        return None
    if len(reduction.results) > 1 or reduction.operands[0].dtype is not FLOAT32:
        return None
    factors, summed = list(_factors(graph, reduction.operands[0])), set(reduction.axes)
    for axis in (each for each in graph.axes if each.var in summed and len(factors) > 2):
        periods = [period_of(graph, each, axis.var, _MIN_SCALE_BLOCK) for each in factors]
        varying = [each for each, period in zip(factors, periods, strict=True) if period < _MIN_SCALE_BLOCK]
        found = len(varying) == 2 and contraction_of(graph, Product(reduction, varying[0], varying[1], ()))
        if found and all(summed <= graph.axes_of(each) for each in varying) and narrow_factors(graph, found, gpu):
            first, *others = (each for each, period in zip(factors, periods, strict=True) if period >= _MIN_SCALE_BLOCK)
            return found, math.prod(others, start=first)
    return None


def _is_zero(value: Expr) -> bool:
    return isinstance(value, IntImm | FloatImm) and value.value == 0


def with_accumulator(graph: Graph, reduction: Reduction, dtype: DType, scales: list[Expr] | None = None) -> Graph:
    """With the sum kept in `dtype` from zero. Its start is added, and it is rounded, at the end."""
    total, (result,), zero = Var("total", dtype), reduction.results, ops.const(0, dtype)
    reducer = make_reducer((zero,), lambda a, b: (a + b,))
    wide = Reduction((total,), reducer, (ops.cast(dtype, reduction.operands[0]),), reduction.axes, (zero,))
    definitions: dict[Var, Definition] = {}

    def without_zero(addition: Add) -> Expr:
        """A sum from zero is never -0, so adding a zero changes nothing."""
        return result if addition.b is result and _is_zero(graph.resolve(addition.a)) else addition

    for var, definition in graph.definitions.items():
        if var is result:
            definitions[total] = replace(wide, is_ordered=reduction.is_ordered)
            scaled = math.prod(scales or [], start=total)
            start = ops.cast(dtype, reduction.starts[0])
            definition = ops.cast(result.dtype, scaled if _is_zero(start) and not scales else start + scaled)
        elif isinstance(definition, Expr) and _is_zero(reduction.starts[0]) and not scales:
            definition = rewrite(definition, {Add: without_zero})
        definitions[var] = definition
    return Graph(graph.axes, definitions, ()).with_stores(graph.stores)


def with_packed_factors(
    graph: Graph, contraction: Contraction, factors: Sequence[Expr], are_packed: Sequence[bool], work: Workspace
) -> list[Graph]:
    """The graphs that store each chosen factor as a matrix that runs along k, and then the GEMM of those."""

    def position(axes: Sequence[Axis]) -> Expr:
        return linearize([axis.var for axis in axes], [axis.extent for axis in axes])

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
