"""Parallel loops whose iterations update the same element. They become reductions, or run in order."""

import math
from collections.abc import Sequence

import numpy as np

from tir.analysis.accesses import find_accesses
from tir.analysis.dataflow import carrying_loops
from tir.analysis.symbols import defined_symbols, variables, variables_through_lets
from tir.analysis.tile_kernels import Nest
from tir.arith.tabulate import Table, tabulate
from tir.ir import (
    INT32, Add, Bind, Buffer, BufferLoad, BufferStore, Call, Expr, For, ForKind, Max, Min, Mul, Node, Seq, Stmt, Sub,
    Var, allocate, indexing, ops, rewrite, seq, structural_equal, substitute, tiles, walk,
)  # fmt: skip
from tir.ir.tiles import Reduce, is_fragment

# What stands for an extent and for any other value that only the run knows, when an index is tried at every point.
_SAMPLE_EXTENT, _SAMPLE_VALUE = 16, 1009
_MAX_POINTS = 1 << 20


def _axes_of(nest: Nest, indices: Sequence[Expr]) -> list[For]:
    """The loops that the indices may vary along."""
    lets = [(each.var, each.value) for each in walk(nest.body, Bind)]
    lets = [(each.var, each.start) for each in walk(nest.body, For)] + lets
    used = variables_through_lets(indices, lets)
    sources = [*indices, *(value for var, value in lets if var in used)]
    reads_scalars = any(load.buffer.scope() == "local" for each in sources for load in walk(each, BufferLoad))
    return [loop for loop in nest.loops if reads_scalars or loop.var in used]


def is_private(nest: Nest) -> bool:
    """Whether it runs along an array that each thread has to itself."""
    inner = defined_symbols(nest.body)
    stores = list(walk(nest.body, BufferStore))
    loads = [] if any(is_fragment(each.buffer) for each in stores) else list(walk(nest.body, BufferLoad))
    accesses: list[BufferStore | BufferLoad] = [*stores, *loads]
    return any(
        each.buffer.scope() == "local" and each.buffer.data not in inner and _axes_of(nest, each.indices)
        for each in accesses
    )


def _accumulation(store: BufferStore) -> tuple[str, Expr] | None:
    """The reduction and the term, if it has the form `x = x + term`."""
    place = BufferLoad(store.buffer, store.indices)
    match store.value:
        case Add(a, b) | Mul(a, b):
            op = "sum" if isinstance(store.value, Add) else "prod"
        case Sub(a, b) if structural_equal(a, place):
            op, b = "sum", -b
        case Max(a, b) | Min(a, b) if not place.dtype.is_float:
            op = store.value.symbol
        case Call(_, call, (a, b)) if call.name in ("fmax", "fmin"):
            op = call.name[1:]
        case _:
            return None
    return next(((op, term) for old, term in ((a, b), (b, a)) if structural_equal(old, place)), None)


def with_shared_scalars(nest: Nest) -> tuple[list[Stmt], Nest, list[Stmt]]:
    """The variables that the nest carries or leaves a result in, as fragments, with the copies before and after it.

    Otherwise each thread would end with the result of its own iterations.
    """
    inner, accesses = defined_symbols(nest.body), find_accesses(nest.body)
    before, after = list[Stmt](), list[Stmt]()
    for buffer in dict.fromkeys(store.buffer for store in walk(nest.body, BufferStore)):
        own = [each for each in accesses if each.root is buffer.data]
        if buffer.scope() != "local" or buffer.data in inner or any(each.buffer is not buffer for each in own):
            continue
        if all(each.is_write for each in own) or carrying_loops(own, lambda var: False) is None:
            first, body, last = _through_fragment(buffer, nest.body)
            before, nest, after = [*before, first], nest._replace(body=body), [*after, last]
    return before, nest, after


def _through_fragment(buffer: Buffer, body: Seq) -> tuple[Stmt, Seq, Stmt]:
    fragment = tiles.temporary(buffer.name, buffer.dtype, buffer.shape).at(buffer)

    def moved(access: BufferLoad | BufferStore) -> Node:
        indices = access.indices or (ops.const(0, INT32),)
        return access.replace(buffer=fragment, indices=indices) if access.buffer is buffer else access

    def copy(order: int) -> Stmt:
        def element(*at: Expr) -> Stmt:
            return tiles.assign(*(BufferLoad(buffer, at), BufferLoad(fragment, at or (ops.const(0, INT32),)))[::order])

        return tiles.loop_nest(buffer.shape, element, ForKind.SERIAL)

    return seq(allocate(fragment), copy(-1)), rewrite(body, {BufferLoad: moved, BufferStore: moved}), copy(1)


def _colliding_loops(nest: Nest, store: BufferStore, loops: list[For]) -> list[For]:
    """Those of `loops` along which two iterations may store to one element, as in `s[i // 4]` or `s[keys[i]]`."""
    if all(any(index is loop.var for index in store.indices) for loop in loops):
        return []
    lets: dict[Var, Expr] = {}
    for let in walk(nest.body, Bind):
        lets[let.var] = substitute(let.value, lets)
    indices = [substitute(index, lets) for index in store.indices]
    axes = [*loops, *(each for each in walk(nest.body, For) if each.var in variables(*indices))]
    shape = [_SAMPLE_EXTENT if (size := ops.constant_value(each.extent)) is None else max(size, 1) for each in axes]
    if math.prod(shape) > _MAX_POINTS:
        shape = [min(size, int(_MAX_POINTS ** (1 / len(shape)))) for size in shape]
    points = dict(zip((each.var for each in axes), np.indices(shape).reshape(len(shape), -1), strict=True))

    def sampled(load: BufferLoad) -> Expr:
        is_fixed = load.dtype.is_integer and variables(load).isdisjoint(points) and load.buffer not in written
        return ops.cast(load.dtype, _SAMPLE_VALUE) if is_fixed else load

    written = {each.buffer for each in walk(nest.body, BufferStore)}
    values = dict.fromkeys(variables(*indices), np.asarray(_SAMPLE_VALUE)) | points
    # An index that comes from the data has no table, and tells no iterations apart.
    tables = [
        each for index in indices if (each := tabulate(rewrite(index, {BufferLoad: sampled}), values)) is not None
    ]

    def distinct(*more: Table) -> int:
        columns = np.broadcast_arrays(np.zeros(math.prod(shape), np.int64), *tables, *more)
        return len(set(zip(*(each.tolist() for each in columns), strict=True)))

    elements = distinct()
    return [loop for loop in loops if elements < math.prod(shape) and distinct(points[loop.var]) > elements]


def without_dependences(nest: Nest, trusts_indices: bool) -> Stmt:
    """Iterations that update one element reduce into it, or else run in order.

    With `trusts_indices`, iterations are taken to differ in their indices wherever those use their variables.
    """
    ordered: dict[For, None] = {}
    for store in walk(nest.body, BufferStore):
        kept = _axes_of(nest, store.indices)
        others = [loop for loop in nest.loops if loop not in kept and ops.constant_value(loop.stop) != 1]
        if store.buffer.scope() == "local" or (trusts_indices and not others):
            continue
        accesses = [each for each in find_accesses(nest.body) if each.root is store.buffer.data]
        if all(each.is_write for each in accesses):
            continue
        others += [] if trusts_indices else _colliding_loops(nest, store, kept)
        if not others:
            continue
        is_whole = structural_equal((store.indices, store.buffer.shape), _corner_to_corner(kept))
        if len(accesses) == 2 and is_whole and nest.shape and (found := _accumulation(store)):
            return _as_reduction(nest, store, kept, *found, trusts_indices)
        ordered |= dict.fromkeys(others)
    free = Nest([loop for loop in nest.loops if loop not in ordered], nest.body)
    body = Nest([loop for loop in nest.loops if loop in ordered], nest.body).around(nest.body, ForKind.SERIAL)
    return free.around(body) if free.loops else tiles.loop_nest((), lambda: body).at(nest.loops[0])


def _corner_to_corner(loops: list[For]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    if not loops:
        return (ops.const(0, INT32),), (ops.const(1, INT32),)
    return tuple(loop.var for loop in loops), tuple(loop.stop for loop in loops)


def _as_reduction(nest: Nest, store: BufferStore, kept: list[For], op: str, term: Expr, trusts_indices: bool) -> Stmt:
    terms = tiles.temporary(f"{store.buffer.name}_terms", store.buffer.dtype.compute_type, nest.shape or ()).at(store)
    own, term = BufferLoad(terms, tuple(nest.vars)), ops.cast(terms.dtype, term)
    if any(stmt is store for stmt in nest.body):
        start, update = seq(), tiles.assign(own, term)
    else:
        start = seq(tiles.assign(own, tiles.identity(op, terms.dtype)))
        update = tiles.assign(own, tiles.combine(op, own, term))
    body = seq(start, rewrite(nest.body, {BufferStore: lambda each: update if each is store else each}))
    axes = tuple(axis for axis, loop in enumerate(nest.loops) if loop not in kept)
    reduction = Reduce((indexing.whole(terms),), (indexing.whole(store.buffer),), op, axes, clear=False).at(store)
    return seq(allocate(terms), without_dependences(nest._replace(body=body), trusts_indices), reduction)
