"""Parallel loops whose iterations update the same element. They become reductions, or run in order."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tir.analysis.accesses import Access, conditions_of, find_accesses, loops_of
from tir.analysis.dataflow import carrying_loops
from tir.analysis.dependence import dependent_loops, has_own_axis
from tir.analysis.symbols import defined_symbols, variables, variables_through_lets
from tir.analysis.tile_kernels import Nest
from tir.arith.tabulate import Table, tabulate
from tir.ir import (
    INT32, Add, Allocate, Attr, Bind, Buffer, BufferLoad, BufferStore, Call, Expr, For, ForKind, If, Jump, Max, Min,
    Mul, Node, Seq, Stmt, Sub, Var, While, allocate, indexing, ops, rewrite, seq, structural_equal, tiles, walk,
)  # fmt: skip
from tir.ir.stmt import heads_of
from tir.ir.tiles import Reduce, is_fragment

# What stands in turn for each value that only the run knows, when an index is tried at every point.
_SAMPLES = (1, 2, 1009)
_MAX_POINTS = 1 << 16


def _axes_of(nest: Nest, indices: Sequence[Expr]) -> list[For]:
    """The loops that the indices may vary along."""
    lets = [(each.var, each.value) for each in walk(nest.body, Bind)]
    lets = [(each.var, each.start) for each in walk(nest.body, For)] + lets
    used = variables_through_lets(indices, lets)
    sources = [*indices, *(value for var, value in lets if var in used)]
    reads_scalars = any(load.buffer.scope() == "local" for each in sources for load in walk(each, BufferLoad))
    return [loop for loop in nest.loops if reads_scalars or loop.var in used]


def is_private(nest: Nest, are_threads_alike: bool) -> bool:
    """Whether it runs along an array that each thread has to itself. If all hold the same, any can read it for all."""
    inner = defined_symbols(nest.body)
    stores = list(walk(nest.body, BufferStore))
    is_collective = are_threads_alike or any(is_fragment(each.buffer) for each in stores)
    loads = [] if is_collective else list(walk(nest.body, BufferLoad))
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


def with_shared_variables(nest: Nest, kernel: Seq) -> tuple[list[Stmt], Nest, list[Stmt]]:
    """The variables that the nest carries or leaves a result in, as fragments, with the copies before and after it.

    Otherwise each thread would end with the result of its own iterations.
    """
    inner, accesses = defined_symbols(nest.body), find_accesses(nest.body)
    before, after = list[Stmt](), list[Stmt]()
    for buffer in dict.fromkeys(store.buffer for store in walk(nest.body, BufferStore)):
        own = [each for each in accesses if each.root is buffer.data]
        if buffer.scope() != "local" or buffer.data in inner or any(each.buffer is not buffer for each in own):
            continue
        if ops.constant_value(indexing.flat_size(buffer)) == 1:
            _is_live(buffer, kernel, False, live := set[Var]())
            is_shared = nest.vars[0] in live
        else:
            is_shared = all(each.is_write for each in own) or carrying_loops(own, lambda var: False) is None
        if is_shared:
            first, body, last = _through_fragment(buffer, nest.body)
            before, nest, after = [*before, first], nest._replace(body=body), [*after, last]
    return before, nest, after


def _is_live(scalar: Buffer, body: Seq, is_live: bool, loops: set[Var], at_jump: bool = False) -> bool:
    """Before `body`, given whether it is after. This adds the `loops` at the end of whose iterations it is."""

    def is_read(*nodes: Node) -> bool:
        return any(load.buffer is scalar for node in nodes for load in walk(node, BufferLoad))

    for stmt in reversed(body.stmts):
        match stmt:
            case BufferStore() if stmt.buffer is scalar:
                is_live = is_read(stmt)
            case Allocate() if stmt.buffer is scalar:
                is_live = False
            case Jump():
                is_live = at_jump
            case If(condition, then_body, else_body):
                first, second = (_is_live(scalar, each, is_live, loops, at_jump) for each in (then_body, else_body))
                is_live = first or second or is_read(condition)
            case For() | While():
                is_live |= is_read(*heads_of(stmt)) or _is_live(scalar, stmt.body, False, set())
                _is_live(scalar, stmt.body, is_live, loops, at_jump=is_live)
                loops.update([stmt.var] if is_live and isinstance(stmt, For) else [])
            case Attr():
                is_live = _is_live(scalar, stmt.body, is_live, loops, at_jump)
            case _:
                is_live |= is_read(stmt)
    return is_live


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


def _colliding_loops(nest: Nest, buffer: Buffer, loops: list[For]) -> list[For]:
    """Those of `loops` along which two iterations may store to one element, as in `s[i // 4]` or `s[keys[i]]`.

    What cannot be proved is tried at every point, since a swizzle or a symbolic stride seldom collides.
    """
    whole = nest.around(nest.body)
    inner = defined_symbols(whole)
    writes = [each for each in find_accesses(whole) if each.is_write and each.buffer is buffer]
    unsettled = [loop.var for loop in loops if not has_own_axis(loop.var, writes)]
    pairs = itertools.combinations_with_replacement(writes if unsettled else (), 2)
    if not any(True for a, b in pairs for _ in dependent_loops(a, b, unsettled, lambda var: var not in inner)):
        return []
    found: set[Var] = set()
    for sample in _SAMPLES:
        rows = [_tabulated(each, nest, sample) for each in writes]
        # An index that comes from the data has no table, and tells no iterations apart.
        columns = [np.concatenate(each) for each in zip(*rows, strict=True) if all(x is not None for x in each)]
        elements, points = columns[len(nest.vars) :], dict(zip(nest.vars, columns, strict=False))
        found.update(var for var in unsettled if _distinct(*elements, points[var]) > _distinct(*elements))
    return [loop for loop in loops if loop.var in found]


def _distinct(*columns: Table) -> int:
    return len(set(zip(*(each.tolist() for each in columns), strict=True))) or 1


def _tabulated(access: Access, nest: Nest, sample: int) -> list[Any]:
    """The nest's variables and the indices, at each point where the access is made."""
    loops, inner = loops_of(access.context), defined_symbols(nest.around(nest.body))
    written = {each.buffer for each in walk(nest.body, BufferStore)}

    def sampled(load: BufferLoad) -> Expr:
        is_fixed = load.dtype.is_integer and variables(load).isdisjoint(inner) and load.buffer not in written
        return ops.cast(load.dtype, sample) if is_fixed else load

    def table(expr: Expr, points: Mapping[Var, Table]) -> Table | None:
        outer = dict.fromkeys(variables(expr).difference(inner), np.asarray(sample))
        return tabulate(rewrite(expr, {BufferLoad: sampled}), {**outer, **points})

    extents = [table(loop.stop - loop.start, {}) for loop in loops]
    shape = [max(_SAMPLES) if each is None else max(int(each), 0) for each in extents]
    while math.prod(shape) > _MAX_POINTS:
        shape[shape.index(max(shape))] //= 2
    points: dict[Var, Table] = {}
    for loop, offsets in zip(loops, np.indices(shape), strict=True):
        points[loop.var] = offsets + (0 if (start := table(loop.start, points)) is None else start)
    is_made = np.ones(shape, bool)
    for condition in conditions_of(access.context):
        is_made &= True if (holds := table(condition, points)) is None else holds
    tables = [table(each, points) for each in (*nest.vars, *access.indices)]
    return [None if each is None else np.broadcast_to(each, shape)[is_made] for each in tables]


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
        others += [] if trusts_indices else _colliding_loops(nest, store.buffer, kept)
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
