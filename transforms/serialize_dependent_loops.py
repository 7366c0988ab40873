"""Run a parallel loop serially if its iterations may depend on each other."""

import itertools
from collections.abc import Container, Iterable

from tir.analysis.accesses import Access, Loop, find_accesses, loops_of
from tir.analysis.dependence import dependent_loops, has_own_axis, without_casts
from tir.analysis.jumps import may_end_early
from tir.analysis.pointers import is_compact
from tir.analysis.symbols import defined_symbols, variables
from tir.arith.algebra import OffsetAlgebra
from tir.ir import (
    Add, AddressOf, Allocate, Bind, Buffer, BufferLoad, BufferStore, Call, Expr, FloorDiv, For, ForKind, FunctionCall,
    IRModule, Max, Min, Mul, PrimFunc, Seq, Stmt, Sub, Symbol, Var, While, ops, rewrite, substitute, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.function import IN_BOUNDS, RULES
from tir.ir.intrinsics import ORDERED_ACCESSES
from tir.ir.stmt import INDEPENDENT
from tir.transforms.base import prim_func_pass

# Past this many distinct pairs of accesses to one buffer, the loop is serial without a proof.
_MAX_PROOFS = 1024


@prim_func_pass
def SerializeDependentLoops(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    for i in T.parallel(1, n):    ->    for i in range(1, n):
        A[i] = A[i - 1] + 1                 A[i] = A[i - 1] + 1

    A loop stays parallel if it is proved free of loop-carried dependences, or where only its author can know: for a
    scatter, the segments of a ragged array, pointers that it passes on, and iterations that wait for each other.
    """
    if not any(loop.kind is ForKind.PARALLEL for loop in walk(func, For)):
        return func
    is_trusted = (RULES in func.attrs and func.attrs.get(IN_BOUNDS)) or (func.target and not func.target.has_checks)
    accesses = [] if is_trusted else find_accesses(func.body, mod)

    def checked(loop: For) -> Stmt:
        if loop.kind is not ForKind.PARALLEL or loop.annotations.get(INDEPENDENT):
            return loop
        own = [each for each in accesses if any(fact.var is loop.var for fact in loops_of(each.context))]
        is_serial = may_end_early(loop) or (not is_trusted and _may_carry_dependence(loop, own, func.buffers, mod))
        return loop.replace(kind=ForKind.SERIAL) if is_serial else loop

    return rewrite(func, {For: checked})


def _may_carry_dependence(
    loop: For, accesses: list[Access], arguments: Container[Buffer | None], module: IRModule
) -> bool:
    if not accesses and not loop.body.contains(FunctionCall):
        return False
    if any(call.op in ORDERED_ACCESSES for waiting in walk(loop, While) for call in walk(waiting, Call)):
        return False
    inner, numbers, taint = defined_symbols(loop), ValueNumbering(), _Taint(loop.body, [loop.var])
    if any(_writes_same_elements(call, module, taint, inner) for call in walk(loop.body, FunctionCall)):
        return True
    by_root: dict[Var, dict[object, Access]] = {}
    for each in accesses:
        if each.buffer is not None and each.root not in inner:
            key = (each.buffer, each.is_write, each.is_atomic, id(each.context), *map(numbers, each.indices))
            by_root.setdefault(each.root, {})[key] = each

    def is_scatter(access: Access) -> bool:
        return access.is_write and any(map(taint.is_indirect, access.indices))

    def is_in_segment(access: Access) -> bool:
        """Whether an inner loop runs from an offset that the data give, as over a row of a CSR matrix."""
        counters = {each.var for each in loops_of(access.context) if each.var in inner and each.var is not loop.var}
        for index in filter(taint.is_indirect, access.indices):
            outside_loads = rewrite(index, {BufferLoad: lambda load: ops.const(0, load.dtype)})
            if not counters.isdisjoint(variables(outside_loads)):
                return True
        return False

    def may_conflict(a: Access, b: Access) -> bool:
        if all(map(is_scatter, (a, b))) or all(map(is_in_segment, (a, b))):
            return False
        # The call checks that the elements of an argument that is written are distinct.
        are_distinct = a.buffer in arguments
        found = dependent_loops(a, b, [loop.var], lambda var: var not in inner, has_distinct_elements=are_distinct)
        return next(found, None) is not None

    chunks = {each.var: each for access in accesses for each in loops_of(access.context)}.values()
    owners = [loop.var, *(each.var for each in chunks if _is_own_chunk(each, loop.var, inner))]
    for group in (list(each.values()) for each in by_root.values()):
        buffer = group[0].buffer
        if buffer and (buffer in arguments or is_compact(buffer)) and any(has_own_axis(var, group) for var in owners):
            continue
        pairs = itertools.combinations_with_replacement(group, 2)
        competing = ((a, b) for a, b in pairs if (a.is_write or b.is_write) and not (a.is_atomic and b.is_atomic))
        if any(count >= _MAX_PROOFS or may_conflict(*pair) for count, pair in enumerate(competing)):
            return True
    return False


def _is_own_chunk(chunk: Loop, parallel: Var, inner: Container[Symbol]) -> bool:
    """Whether the loop runs from `f(i)` to `f(i + 1)` for a monotonic `f`, such as `i * n // 8`."""

    def is_monotonic(expr: Expr) -> bool:
        if isinstance(expr, Add | Sub | Mul | Min | Max | FloorDiv):
            moving = [side for side in (expr.a, expr.b) if any(var in inner for var in variables(side))]
            is_divisor = isinstance(expr, FloorDiv) and any(side is expr.b for side in moving)
            return len(moving) == 1 and not is_divisor and is_monotonic(moving[0])
        return without_casts(expr) is parallel

    if chunk.var not in inner or not (chunk.start.is_pure and is_monotonic(chunk.start)):
        return False
    following = substitute(chunk.start, {parallel: parallel + ops.const(1, parallel.dtype)})
    return OffsetAlgebra().are_equal(following, chunk.stop)


def _writes_same_elements(call: FunctionCall, module: IRModule, taint: "_Taint", inner: Container[Symbol]) -> bool:
    """Whether the callee stores to a buffer of all the iterations, at an index that nothing of theirs decides."""
    callee = module[call.callee]
    given = dict(zip(callee.params, call.args, strict=True))
    own = _Taint(callee.body, [param for param, arg in given.items() if taint.varies(arg)])
    for access in find_accesses(callee.body, module):
        if (
            access.buffer
            and access.is_write
            and not access.is_atomic
            and (pointer := given.get(access.root)) is not None
        ):
            roots = variables(pointer) | {each.buffer.data for each in walk(pointer, AddressOf)}
            if not (any(each in inner for each in roots) or any(map(own.varies, access.indices))):
                return True
    return False


class _Taint:
    """What depends on the `seeds`, and what on memory that is read at such an index. It is flow-insensitive."""

    def __init__(self, body: Seq, seeds: Iterable[Var]) -> None:
        own = {each.data for each in walk(body, Allocate)}
        flows = [(let.var, let.value) for let in walk(body, Bind)]
        flows += [(each.var, each.start) for each in walk(body, For)]
        flows += [(each.buffer.data, each.value) for each in walk(body, BufferStore) if each.buffer.data in own]
        self._own, self._varying, self._indirect = own, set(seeds), set[Var]()
        count = -1
        while count != (count := len(self._varying) + len(self._indirect)):
            self._varying.update([var for var, value in flows if self.varies(value)])
            self._indirect.update([var for var, value in flows if self.is_indirect(value)])

    def _sources(self, expr: Expr) -> set[Var]:
        return variables(expr) | {load.buffer.data for load in walk(expr, BufferLoad)}

    def varies(self, expr: Expr) -> bool:
        return not self._varying.isdisjoint(self._sources(expr))

    def is_indirect(self, expr: Expr) -> bool:
        loads = (load for load in walk(expr, BufferLoad) if load.buffer.data not in self._own)
        return not self._indirect.isdisjoint(self._sources(expr)) or any(map(self.varies, loads))
