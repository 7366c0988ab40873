"""The loops at the top of a nest that has no stages, and which of them can run in parallel."""

import math
from collections.abc import Container, Iterable

from tir.analysis.accesses import find_accesses
from tir.analysis.dataflow import carrying_loops
from tir.analysis.symbols import defined_symbols, free_symbols, variables
from tir.arith import FactRewriter
from tir.ir import (
    INT64, AddressOf, Allocate, Bind, Expr, For, PrimFunc, Seq, Stmt, Sub, While, ops, seq, substitute, walk,
)  # fmt: skip
from tir.ir.traversal import children
from tir.transforms.autoschedule.independence import Independence


def top_loops(nest: For) -> list[For]:
    """The loops with nothing between them but pure lets."""
    loops = [nest]
    while True:
        *lets, last = loops[-1].body.stmts or (None,)
        if not isinstance(last, For) or not all(isinstance(each, Bind) and each.value.is_movable for each in lets):
            return loops
        loops.append(last)


def free_loops(nest: For) -> list[For]:
    """The top loops that could each be the outermost, and run all its iterations at once."""
    inner, independence = defined_symbols(nest), Independence(nest)
    return [
        loop
        for loop in top_loops(nest)
        if all(bound.is_movable if loop is not nest else bound.is_pure for bound in (loop.start, loop.stop))
        and variables(loop.start, loop.stop).isdisjoint(inner)
        and independence.dependence([loop.var]) is None
    ]


def point_count(extents: Iterable[Expr]) -> float:
    """The points of a box. If a size is symbolic, they may be any number, which counts as infinity."""
    values = [ops.constant_value(extent) for extent in extents]
    known = math.prod(max(each, 0) for each in values if each is not None)
    return math.inf if known and None in values else known


def longest_nest(stmt: Stmt, skipped: Container[For] = ()) -> float:
    """The most iterations that one statement runs for, but for those of the `skipped` loops."""
    inner = max((longest_nest(each, skipped) for each in inner_statements(stmt)), default=1)
    own = point_count([stmt.extent]) if isinstance(stmt, For) and stmt not in skipped else 1
    return own and inner and own * inner


def inner_statements(stmt: Stmt) -> list[Stmt]:
    """Those directly inside that have loops."""
    found = (child for field in stmt.child_fields for child in children(stmt, field))
    return [child for child in found if isinstance(child, Stmt) and child.contains(For, While)]


def with_private_buffers(body: Seq) -> Seq:
    """Privatize: move each allocation into the loops that carry no value through it."""
    allocations = [stmt for stmt in body if isinstance(stmt, Allocate)]
    if not allocations or not body.contains(For):
        return body
    users: dict[object, list[Stmt]] = {}
    for stmt in body:
        for symbol in free_symbols(stmt) if not isinstance(stmt, Allocate) else ():
            users.setdefault(symbol, []).append(stmt)
    moved: dict[Stmt, list[Allocate]] = {}
    for allocation in allocations:
        match users.get(allocation.buffer, []):
            case [For() as loop] if allocation.data not in users and _is_private(allocation, loop):
                moved.setdefault(loop, []).append(allocation)
    gone = {allocation for group in moved.values() for allocation in group}
    return seq(
        stmt.replace(body=with_private_buffers(seq(moved[stmt], stmt.body))) if stmt in moved else stmt  # type: ignore[attr-defined]
        for stmt in body
        if stmt not in gone
    )


def _is_private(allocation: Allocate, loop: For) -> bool:
    accesses = [each for each in find_accesses(loop) if each.root is allocation.data]
    if any(each.buffer is None or loop.var in variables(*each.indices) for each in accesses):
        return False
    if any(address.buffer is allocation.buffer for address in walk(loop, AddressOf)):
        return False
    carriers = carrying_loops(accesses, lambda var: False)
    return carriers is not None and loop.var not in carriers


def with_exact_extents(func: PrimFunc) -> PrimFunc:
    return _ExactExtents().visit(func) if any(map(_is_shifted, walk(func, For))) else func


def _is_shifted(loop: For) -> bool:
    return ops.constant_value(loop.start) != 0 and loop.extent.is_pure


class _ExactExtents(FactRewriter):
    def visit_for(self, loop: For) -> Stmt:
        loop = self.rewrite_loop_body(loop)
        if not _is_shifted(loop) or self.analyzer.exact_form(Sub(loop.stop, loop.start)) is not None:
            return loop
        if loop.var.dtype.bits == 64:
            return loop.replace(stop=ops.maximum(loop.stop, loop.start))
        wide = loop.var.copy(dtype=INT64)
        body = substitute(loop.body, {loop.var: ops.cast(loop.var.dtype, wide)})
        return loop.replace(var=wide, start=ops.cast(INT64, loop.start), stop=ops.cast(INT64, loop.stop), body=body)
