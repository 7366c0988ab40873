"""Hand a kernel that a schedule has made over to the tile passes, if it asks for what only they can do."""

import itertools
import warnings
from collections.abc import Container, Sequence
from typing import Any

from tir.analysis.accesses import conditions_of, find_accesses
from tir.analysis.calls import callees, is_only_called_from_python
from tir.analysis.dependence import dependent_loops
from tir.analysis.launch import SHARED_SCOPES, split_launches, starts_kernel
from tir.analysis.symbols import defined_symbols, variables
from tir.analysis.tile_kernels import TileKernel
from tir.analysis.tile_patterns import TILE_OP, as_tile_op
from tir.analysis.tile_semantics import with_scope
from tir.analysis.uniformity import Uniformity
from tir.arith.algebra import INDEX_TYPES, IndexAlgebra
from tir.errors import PerformanceWarning, TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, INT32, Allocate, Attr, Bind, BufferLoad, BufferStore, DeclBuffer, DeviceRegion, Expr, For,
    ForKind, If, IRModule, LaunchThread, Node, PrimFunc, Rewriter, Seq, Stmt, ThreadAxis, Var, ops, rewrite, seq,
    substitute, tiles, walk,
)  # fmt: skip
from tir.ir.checks import has_checks
from tir.schedule.dependences import hidden_effect
from tir.transforms.base import PassContext, PassFactory, prim_func_pass
from tir.transforms.compact_buffers import CompactBufferAllocation
from tir.transforms.insert_checks import with_checks
from tir.transforms.lower_blocks import LowerOpaqueBlock
from tir.transforms.lower_cross_thread_reduction import LowerCrossThreadReduction
from tir.transforms.place_allocations import PlanAndUpdateBufferAllocationLocation
from tir.transforms.unify_thread_binding import UnifyThreadBinding

STAGE, ORDER, ASYNC_STAGES = (f"software_pipeline_{part}" for part in ("stage", "order", "async_stages"))
_THREADS = 128  # Of a kernel with tile operations. `InferLayouts` doubles them if its fragments need that.


@prim_func_pass
def FormTileKernels(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    for k in T.serial(n, annotations={"software_pipeline_stage": [0, 2]}):    ->    for k in T.Pipelined(n, 3):
        for t in T.thread_binding(64, "threadIdx.x"):                                   for i in T.Parallel(64):
            S[k * 64 + t] = A[k * 64 + t]                                                   S[i] = A[k * 64 + i]
        use(S)                                                                          use(S)

    The rest stays the code of each thread. In a kernel with a nest that is marked as a tile operation, all the loops
    but those over blocks are shared out anew.
    """
    if not (func.target and func.target.is_gpu and any(map(_is_wanted, _scheduled_kernels(func)))):
        return func
    # The checks come first, since a tile kernel would take an access outside a tensor for a masked one.
    func = with_checks(func, func.target, is_only_called_from_python(func, mod), mod)
    func = _replaced(
        func, {kernel: _without_threads(kernel) for kernel in _scheduled_kernels(func) if _has_tile_op(kernel)}
    )
    func = run_steps(func, mod, LowerCrossThreadReduction, LowerOpaqueBlock, PlanAndUpdateBufferAllocationLocation)
    return _replaced(
        func, {kernel: _formed(func, mod, kernel) for kernel in _scheduled_kernels(func) if _is_wanted(kernel)}
    )


def _scheduled_kernels(node: Node) -> list[Stmt]:
    if isinstance(node, Stmt) and starts_kernel(node):
        return [] if isinstance(node, DeviceRegion) else [node]
    return [kernel for child in node._children() if child.contains(For) for kernel in _scheduled_kernels(child)]


def _replaced(func: PrimFunc, kernels: dict[Stmt, Stmt]) -> PrimFunc:
    class Replacer(Rewriter):
        def visit_stmt(self, stmt: Stmt) -> Stmt:
            return kernels[stmt] if stmt in kernels else self.visit_children(stmt)

    return Replacer().visit(func)


def run_steps(func: PrimFunc, mod: IRModule, *passes: PassFactory) -> PrimFunc:
    """Passes as steps of another, which the user's `PassContext` does not see. `mod` has the function's callees."""
    module = IRModule({**{name: mod[name] for name in callees(func) if name in mod}, func.name: func})
    for each in passes:
        module = each().run(module, PassContext())
    return module[func.name]


def _has_tile_op(stmt: Stmt) -> bool:
    return any(TILE_OP in loop.annotations for loop in walk(stmt, For))


def _is_wanted(stmt: Stmt) -> bool:
    return _has_tile_op(stmt) or any(_stage_count(loop) > 1 for loop in walk(stmt, For))


def _stage_count(loop: For) -> int:
    """A copy in stage 0 for a use in stage `n` runs `n` iterations ahead. The pipeliner decides on the order."""

    def numbers(key: str) -> list[int]:
        given: Any = loop.annotations.get(key, ())
        values = (
            [ops.constant_value(each) if isinstance(each, Expr) else each for each in given]
            if isinstance(given, tuple)
            else [None]
        )
        if not all(isinstance(each, int) and each >= 0 for each in values):
            raise TirError(f'"{key}" must be a list of integers that are not negative, not {given!r}', loop)
        return values  # type: ignore[return-value]

    stages, order, asynchronous = numbers(STAGE), numbers(ORDER), numbers(ASYNC_STAGES)
    if order and sorted(order) != list(range(len(stages))):
        raise TirError(f'"{ORDER}" must number the {len(stages)} entries of "{STAGE}", but it is {order}', loop)
    if not set(asynchronous) <= set(stages):
        raise TirError(f'"{ASYNC_STAGES}" must be among those of "{STAGE}", but they are {asynchronous}', loop)
    return max(stages, default=0) - min(stages, default=0) + 1


def _without_threads(kernel: Stmt) -> Stmt:
    def serial(loop: For) -> Stmt:
        return loop if loop.axis in GRID_AXES else loop.replace(kind=ForKind.SERIAL, axis=None)

    return rewrite(kernel, {For: serial}) if any(loop.axis in GRID_AXES for loop in walk(kernel, For)) else kernel


def _formed(func: PrimFunc, mod: IRModule, kernel: Stmt) -> Stmt:
    def left(reason: str) -> Stmt:
        loop = next(loop for loop in walk(kernel, For) if TILE_OP in loop.annotations or _stage_count(loop) > 1)
        what = "made a tile operation" if TILE_OP in loop.annotations else "pipelined"
        place = f"\n{loop.span.excerpt()}" if loop.span else ""
        warnings.warn(f"`{loop.var}` is not {what}, since {reason}{place}", PerformanceWarning, stacklevel=1)
        return kernel

    launches, body = split_launches(
        run_steps(func.replace(body=seq(kernel)), mod, UnifyThreadBinding, CompactBufferAllocation).body
    )
    blocks, threads = ([each for each in launches if each.axis in axes] for axes in (GRID_AXES, BLOCK_AXES))
    counts = tiles.constant_shape([each.extent for each in threads])
    if counts is None or any(each.axis.is_virtual for each in walk(kernel, LaunchThread)):
        return left("its kernel has virtual threads, or a number of threads that is not a constant")
    if _has_tile_op(body) and (threads or hidden_effect(body) is not None):
        return left("its kernel has no loop over blocks, launches threads itself, or has side effects besides stores")
    former = _Former(threads, Uniformity(seq(TileKernel(DeviceRegion(seq()), blocks, threads, body).joined())))
    body = former.collective(body) if _has_tile_op(body) else former.pipelined(body)
    if not (former.has_prefetches or _has_tile_op(kernel)):
        return left("no statement directly in it fills a shared tile of its own from global memory alone")

    # The tile passes count threads in int32.
    narrow = [_launch(each.axis, count) for each, count in zip(threads, counts, strict=True)]
    body = substitute(
        body, {old.var: ops.cast(old.var.dtype, new.var) for old, new in zip(threads, narrow, strict=True)}
    )
    # The schedule has given each thread its work, so there is no producer warpgroup to start copies by TMA.
    attrs = {} if _has_tile_op(kernel) else {tiles.DISABLE_WARP_SPECIALIZATION: True, tiles.DISABLE_TMA: True}
    region = DeviceRegion(seq(), attrs={**attrs, tiles.TILE_KERNEL: True}).at(kernel)
    alone = [_launch(ThreadAxis.THREAD_X, _THREADS if _has_tile_op(kernel) else 1)]
    return TileKernel(region, blocks or [_launch(ThreadAxis.BLOCK_X, 1)], narrow or alone, body).joined()


def _launch(axis: ThreadAxis, extent: int) -> LaunchThread:
    return LaunchThread(Var(axis[0] + axis[-1], INT32), axis, ops.as_expr(extent), seq())


class _Former:
    def __init__(self, threads: Sequence[LaunchThread], uniformity: Uniformity) -> None:
        self._threads, self._uniformity = threads, uniformity
        self.has_prefetches = False

    def pipelined(self, body: Seq) -> Seq:
        """With `T.Pipelined` for each annotated loop that all threads run alike, and that has something to prefetch."""
        return seq(map(self._pipelined, body))

    def _pipelined(self, stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For | If | Attr) or not _is_wanted(stmt):
            return stmt
        if not isinstance(stmt, Attr) and self._uniformity.diverges(stmt):
            return stmt
        if isinstance(stmt, If):
            return stmt.replace(then_body=self.pipelined(stmt.then_body), else_body=self.pipelined(stmt.else_body))
        stmt = stmt.replace(body=self.pipelined(stmt.body))
        if not isinstance(stmt, For) or _stage_count(stmt) < 2:
            return stmt
        # A tile that the loop's body allocates carries nothing from one iteration to the next.
        own = {each.data for each in stmt.body if isinstance(each, Allocate) and each.buffer.scope() in SHARED_SCOPES}
        writers = [each.root for each in find_accesses(stmt.body, inlines_lets=False) if each.is_write]
        loads = {each: self._tile_load(each, {root for root in own if writers.count(root) == 1}) for each in stmt.body}
        if not any(loads.values()):
            return stmt
        self.has_prefetches = True
        body = seq(loads[each] or each for each in stmt.body)
        return stmt.replace(body=body, kind=ForKind.PIPELINED, annotations={tiles.NUM_STAGES: _stage_count(stmt)})

    def _tile_load(self, stmt: Stmt, fillable: Container[Var]) -> Stmt | None:
        """A nest that fills a tile from global memory, as a parallel loop over all the tile's elements.

        An element that the nest leaves out held nothing, so it may as well be written.
        """
        stores = list(walk(stmt, BufferStore))
        if len(stores) != 1 or not all(isinstance(each, For | If | Seq | BufferStore) for each in walk(stmt, Stmt)):
            return None
        (store,), shape = stores, tiles.constant_shape(stores[0].buffer.shape)
        is_load = {load.buffer.scope() for load in walk(stmt, BufferLoad)} == {"global"} and not store.value.has_effect
        is_scalar = all(index.is_pure and index.dtype in INDEX_TYPES for index in store.indices)
        if store.buffer.data not in fillable or shape is None or not (is_load and is_scalar) or has_checks(stmt):
            return None
        algebra = IndexAlgebra(walk(stmt, For))
        for launch in self._threads:
            algebra.declare_range(launch.var, ops.as_expr(0), launch.extent)
        inner = defined_symbols(stmt)

        def varies(expr: Expr) -> bool:
            return any(var in inner or not self._uniformity.is_uniform(var) for var in outer & variables(expr))

        outer = set(walk(stmt, Var))
        guards = conditions_of(next(each for each in find_accesses(stmt) if each.is_write).context)

        def element(*position: Expr) -> Stmt:
            class InTile(Rewriter):
                """Writes each index that is one of the store's plus a corner in terms of the position in the tile."""

                def visit_expr(self, expr: Expr) -> Expr:
                    if not varies(expr):
                        return expr
                    pairs = zip(store.indices, position, strict=True)
                    for index, own in pairs if expr.dtype in INDEX_TYPES and expr.is_pure else ():
                        if not varies(corner := algebra.expr(algebra.poly(expr) - algebra.poly(index), expr.dtype)):
                            return corner + ops.cast(expr.dtype, own) if algebra.poly(index).variables else corner
                    return expr if isinstance(expr, Var) else self.visit_children(expr)

            masks = [mask for mask in map(InTile().visit, guards) if not varies(mask)]
            value = ops.if_then_else(ops.all_of(masks), InTile().visit(store.value), ops.const(0, store.value.dtype))
            return store.replace(value=value, indices=position)

        nest = tiles.loop_nest(shape, element).at(stmt)
        assert isinstance(nest, For)
        if any(varies(each.value) for each in walk(nest, BufferStore)):
            return None
        return as_tile_op(nest) or nest

    def collective(self, body: Seq) -> Seq:
        """Code for one thread, as tile operations and parallel loops for a block. Its own memory becomes fragments."""
        fragments: dict[Var, str] = {}

        def shared_out(stmt: Stmt) -> Stmt:
            match stmt:
                case Allocate(data) if data.scope == "local":
                    fragments[data] = tiles.FRAGMENT
                case For(kind=ForKind.TILE) | Allocate() | Bind() | DeclBuffer() | tiles.TileOp():
                    pass
                case For() if TILE_OP in stmt.annotations:
                    pass
                case For() if not _is_wanted(stmt) and stmt.kind is not ForKind.PIPELINED and _is_independent(stmt):
                    return _parallel(stmt)
                case For() | Attr():
                    return stmt.replace(body=seq(map(shared_out, stmt.body)))
                case If(_, then_body, else_body):
                    return stmt.replace(
                        then_body=seq(map(shared_out, then_body)), else_body=seq(map(shared_out, else_body))
                    )
                case _:
                    return tiles.loop_nest((), lambda: stmt).at(stmt)
            return stmt

        def operation(loop: For) -> Stmt:
            if TILE_OP not in loop.annotations:
                return loop
            if (found := as_tile_op(loop)) is None:
                reason = (
                    f"the nest of `{loop.var}` is no longer a {loop.annotations[TILE_OP]}, or may leave its buffers"
                )
                raise TirError(reason, loop, "tensorize it after the primitives that change its block")
            return found

        body = seq(map(shared_out, self.pipelined(body)))
        return rewrite(with_scope(body, fragments), {For: operation})


def _is_independent(loop: For) -> bool:
    inner = defined_symbols(loop)
    accesses = [each for each in find_accesses(loop) if each.root not in inner]
    pairs = [(a, b) for a, b in itertools.product(accesses, repeat=2) if a.root is b.root and a.is_write]
    is_carried = any(list(dependent_loops(a, b, [loop.var], lambda var: var not in inner)) for a, b in pairs)
    return ops.constant_value(loop.start) == 0 and not is_carried


def _parallel(loop: For) -> For:
    """With the independent loops directly inside it too."""
    match loop.body.stmts:
        case (For() as inner,) if _is_independent(inner) and loop.var not in variables(inner.stop):
            loop = loop.replace(body=seq(_parallel(inner)))
    return loop.replace(kind=ForKind.TILE, annotations={})
