"""Splitting, fusing, reordering and merging loops."""

import itertools
import math
from collections.abc import Mapping, Sequence

from tir.analysis.blocks import axis_values
from tir.analysis.jumps import loop_jumps
from tir.analysis.symbols import variables
from tir.arith.algebra import INDEX_TYPES
from tir.arith.polynomial import Polynomial
from tir.ir import (
    INT32, INT64, Allocate, Block, BlockAxis, Expr, For, ForKind, If, Max, Seq, Stmt, Var, ops, rewrite, seq,
    substitute, walk,
)  # fmt: skip
from tir.schedule.concurrency import checked
from tir.schedule.dependences import carrying_loops, conflicting, conflicts_among, is_reduced_over, require_only_stores
from tir.schedule.rewriting import is_plain_loop, nest
from tir.schedule.scheduled_func import Refusal, ScheduledFunc, Site, common_path, loops_in


def require_plain(loop: For, refuse: Refusal) -> None:
    if not is_plain_loop(loop):
        state = "annotated" if loop.kind is ForKind.SERIAL else f"a T.{loop.kind} loop"
        refuse(f"`{loop.var}` is already {state}", "split and fuse loops first", loop)
    if not (loop.start.is_pure and loop.stop.is_pure):
        refuse(f"the bounds of `{loop.var}` are read from memory", "give them names before the loop", loop)
    if loop.var.dtype not in INDEX_TYPES:
        refuse(f"`{loop.var}` is {loop.var.dtype}, and not int32 or int64", at=loop)
    for jump in loop_jumps(loop.body):
        refuse(f"`{type(jump).__name__.lower()}` would then belong to another loop", at=jump)


def _rebound(
    program: ScheduledFunc, body: Seq, values: Mapping[Var, Expr], loops: Sequence[For], keeps_units: bool
) -> Seq:
    """`body` in terms of new loops."""
    algebra = program.new_algebra(keeps_units)
    for loop in loops:
        algebra.declare_loop(loop)
    untouched = set(walk(body, BlockAxis))

    def tidy(axis: BlockAxis) -> BlockAxis:
        return axis if axis in untouched else axis.replace(value=algebra.tidy(axis.value))

    body = substitute(body, {var: ops.cast(var.dtype, value) for var, value in values.items()})
    return rewrite(body, {BlockAxis: tidy})


def _guarded(body: Seq, condition: Expr) -> Seq:
    """Blocks take the condition into their predicates, which leaves the loops around them free to be moved."""

    def can_take(stmt: Stmt) -> bool:
        if isinstance(stmt, Block):
            return all(part.is_pure for part in (*axis_values(stmt).values(), stmt.predicate) if part is not None)
        return isinstance(stmt, Allocate) or (isinstance(stmt, For) and stmt.start.is_pure and stmt.stop.is_pure)

    def guard(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            return stmt.replace(predicate=ops.all_of(part for part in (stmt.predicate, condition) if part is not None))
        return stmt.replace(body=_guarded(stmt.body, condition)) if isinstance(stmt, For) else stmt

    return seq(map(guard, body)) if all(map(can_take, body)) else seq(If(condition, body))


def split(
    program: ScheduledFunc, loop: For, factors: Sequence[Expr | None], keeps_units: bool, is_unguarded: bool
) -> tuple[ScheduledFunc, list[For]]:
    """
    for i in range(n):    ->    for i_0, i_1 in T.grid((n + 7) // 8, 8):
        B[i] = 0                    if i_0 * 8 + i_1 < n:
                                        B[i_0 * 8 + i_1] = 0
    """
    refuse: Refusal = Refusal(f"split `{loop.var}`", loop)
    require_plain(loop, refuse)
    algebra = program.algebra
    extent, given = algebra.poly(loop.extent), [factor for factor in factors if factor is not None]
    if not factors or len(factors) - len(given) > 1:
        refuse("it needs a list of factors, of which at most one is None")
    is_inferred = len(given) < len(factors)

    def size_of(factor: Expr) -> Polynomial:
        size = algebra.poly(factor)
        if factor.dtype not in INDEX_TYPES or not factor.is_pure or algebra.interval(size)[1] < 1:
            refuse(f"a factor must be a positive integer, not `{factor}`")
        # A symbolic one may turn out otherwise. It must not be negative then, nor zero if it is divided by.
        return algebra.extremum(Max, size, Polynomial(int(is_inferred)))

    sizes = [None if factor is None else size_of(factor) for factor in factors]
    product = math.prod((size for size in sizes if size is not None), start=Polynomial(1))
    extents = [algebra.div(extent + product - 1, product) if size is None else size for size in sizes]
    total = math.prod(extents, start=Polynomial(1))
    if not is_inferred and not algebra.is_not_negative(total - extent):
        reason = f"the factors make {algebra.expr(total)} iterations, which may be fewer than its {loop.extent}"
        refuse(reason, "write None for one factor, and it is inferred")
    count = total.constant or product.constant or 0
    if count > INT64.highest:
        refuse(f"the factors make {count} iterations, which int64 cannot count")
    dtype = loop.var.dtype if count <= INT32.highest and all(map(algebra.fits_int32, extents)) else INT64
    loops = [
        program.new_loop(f"{loop.var.name}_{at}", algebra.expr(size, dtype), loop) for at, size in enumerate(extents)
    ]
    index = ops.const(0, dtype)
    for at, each in enumerate(loops):
        index = index + each.var * algebra.expr(math.prod(extents[at + 1 :], start=Polynomial(1)), dtype)
    body = _rebound(program, loop.body, {loop.var: index + loop.start}, loops, keeps_units)
    if not algebra.is_not_negative(extent - total):
        if is_unguarded:
            refuse(f"the factors are not known to divide its extent `{loop.extent}`", "leave out disable_predication")
        in_range = algebra.less(algebra.poly(index), extent)
        if keeps_units and total.constant is not None and extent.constant is not None:
            # Nothing can overflow, so it can have TVM's nested form.
            position = ops.const(0, dtype)
            for each in loops:
                position = position * each.stop + each.var
            in_range = position < ops.cast(dtype, loop.extent)
        body = _guarded(body, in_range)
    result = program.edited({loop: nest(loops, body)})
    if any(factor.contains(Var) for factor in given):
        result.require_in_scope(refuse)
    return result, loops


def _require_chain(loops: Sequence[For], refuse: Refusal) -> None:
    for outer, inner in itertools.pairwise(loops):
        if outer.body.stmts != (inner,):
            refuse(f"`{inner.var}` is not the only statement directly inside `{outer.var}`", at=inner)


def fuse(program: ScheduledFunc, loops: Sequence[For], keeps_units: bool) -> tuple[ScheduledFunc, For]:
    """
    for i, j in T.grid(4, 8):    ->    for i_j_fused in range(32):
        B[i, j] = 0                        B[i_j_fused // 8, i_j_fused % 8] = 0
    """
    refuse: Refusal = Refusal("fuse " + " and ".join(f"`{loop.var}`" for loop in loops), loops[0])
    _require_chain(loops, refuse)
    for loop in loops:
        require_plain(loop, refuse)
        if variables(loop.start, loop.stop) & {each.var for each in loops}:
            refuse(f"the bounds of `{loop.var}` depend on another of them", at=loop)
    algebra = program.algebra
    # Two negative extents must not make a positive one.
    extents = [algebra.extremum(Max, algebra.poly(loop.extent), Polynomial()) for loop in loops]
    total = math.prod(extents, start=Polynomial(1))
    is_narrow = all(map(algebra.fits_int32, (total, *extents))) and all(loop.var.dtype is INT32 for loop in loops)
    dtype = INT32 if is_narrow else INT64
    name = "_".join(loop.var.name for loop in loops) + "_fused"
    fused = program.new_loop(name, algebra.expr(total, dtype), loops[0])
    values: dict[Var, Expr] = {}
    stride = Polynomial(1)
    for loop, extent in reversed(list(zip(loops, extents, strict=True))):
        period = stride * (extent or 1)
        digits = fused.var if loop is loops[0] else fused.var % algebra.expr(period, dtype)
        values[loop.var] = digits // algebra.expr(stride, dtype) + loop.start
        stride = period
    body = _rebound(program, loops[-1].body, values, [fused], keeps_units)
    return program.edited({loops[0]: nest([fused], body)}), fused


def reorder(program: ScheduledFunc, order: Sequence[For]) -> ScheduledFunc:
    """Put the given loops in this order, in the places that they have now. Those between them stay."""
    refuse: Refusal = Refusal("reorder " + ", ".join(f"`{loop.var}`" for loop in order), order[0])
    if len(set(order)) < len(order):
        refuse("a loop is listed twice")
    path = max(map(program.path, order), key=len)
    if not all(loop in path for loop in order):
        refuse("they are not nested in each other")
    chain = loops_in(path[min(map(path.index, order)) :])
    _require_chain(chain, refuse)
    arriving = iter(order)
    new = [next(arriving) if loop in order else loop for loop in chain]
    if new == chain:
        return program
    for at, loop in enumerate(new):
        if variables(loop.start, loop.stop) & {each.var for each in new[at:]} or not loop.extent.is_pure:
            refuse(f"the bounds of `{loop.var}` may change while the others run", at=loop)
    require_only_stores(chain[-1].body, refuse, "they have")
    lasting = [site for site in program.sites_in(chain[0]) if chain[0] not in program.homes.get(site.access.root, ())]
    for a, b in conflicts_among(program, lasting):
        if not _may_be_reordered(program, a, b, chain, new):
            refuse(f"that could reverse a loop-carried dependence on `{a.name}`", at=a.path[-1])
    return program.edited({chain[0]: nest(new, chain[-1].body)})


def _may_be_reordered(program: ScheduledFunc, a: Site, b: Site, old: Sequence[For], new: Sequence[For]) -> bool:
    """The loops that carry a dependence between the accesses must keep their order, or else be those of a reduction."""
    carrying = carrying_loops(program, a, b, old)
    return carrying == [loop for loop in new if loop in carrying] or is_reduced_over(program, a, b, carrying)


def add_unit_loop(program: ScheduledFunc, stmt: For | Block) -> tuple[ScheduledFunc, For]:
    program.scope(stmt)  # It refuses the root.
    for jump in loop_jumps(seq(stmt)):
        Refusal("add a loop", jump)(f"`{type(jump).__name__.lower()}` would then belong to it")
    loop = program.new_loop("u", ops.as_expr(1), stmt)
    return program.edited({stmt: nest([loop], stmt)}), loop


def merge(program: ScheduledFunc, loops: Sequence[For]) -> tuple[ScheduledFunc, For]:
    """Loop fusion in the classical sense: one loop runs the bodies of several.

    for i in range(8):    ->    for i_m in range(8):
        B[i] = A[i]                 B[i_m] = A[i_m]
    for j in range(8):              C[i_m] = B[i_m]
        C[j] = B[j]

    The loops around them are merged too. The result stands where the last of the given loops did.
    """
    refuse: Refusal = Refusal("merge " + " and ".join(f"`{loop.var}`" for loop in loops), loops[0])
    shared = common_path(*map(program.path, loops))
    paths = [program.path(loop)[len(shared) :] for loop in loops]
    if len(set(loops)) < max(len(loops), 2) or not all(paths):
        refuse("it needs two or more loops, of which none is inside another")
    stmts: Sequence[Stmt] = getattr(shared[-1], "body", seq()).stmts
    chains, poly = [loops_in(path) for path in paths], program.algebra.poly
    for path, chain in zip(paths, chains, strict=True):
        if path[0] not in stmts or len(chain) < len(path) or any(len(loop.body) > 1 for loop in chain[:-1]):
            refuse(f"something other than a perfect nest of loops is around `{chain[-1].var}`", at=chain[-1])
        if len(chain) != len(chains[0]):
            refuse("they are not equally deep in their nests", at=chain[-1])
        for loop, model in zip(chain, chains[0], strict=True):
            require_plain(loop, refuse)
            if (poly(loop.start), poly(loop.stop)) != (poly(model.start), poly(model.stop)):
                refuse(f"`{loop.var}` and `{model.var}` have different bounds", at=loop)
    tops = [path[0] for path in paths]
    places = [stmts.index(top) for top in tops]
    crossed = stmts[min(places) : max(places) + 1]
    require_only_stores(seq(crossed), refuse, "the code around them has")
    order = [new for old in crossed for new in (tops if old is tops[-1] else () if old in tops else (old,))]
    for first, second in itertools.combinations(crossed, 2):
        if order.index(first) > order.index(second):
            for site, _ in conflicting(program.sites_in(first), program.sites_in(second)):
                refuse(f"that would reverse a dependence on `{site.name}`", at=site.path[-1])

    merged, _ = program.cloned_loops(chains[0], "_m")
    bodies = []
    for chain in chains:
        renamed = {old.var: ops.cast(old.var.dtype, new.var) for old, new in zip(chain, merged, strict=True)}
        bodies.append(substitute(chain[-1].body, renamed))
    result = program.edited({top: nest(merged, seq(bodies)) if top is tops[-1] else seq() for top in tops})
    merged = [result.loop(loop) for loop in merged]
    sites = [[site for stmt in body for site in result.sites_in(stmt)] for body in bodies]
    for these, those in itertools.combinations(sites, 2):
        for a, b in conflicting(these, those):
            if carrying_loops(result, a, b, merged):
                refuse(f"possible loop-carried dependence on `{a.name}` between their bodies", at=b.path[-1])
    return checked(program, result, refuse), merged[-1]
