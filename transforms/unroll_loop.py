"""Unrolling: choosing the loops that TVM's pragmas ask for, and writing out the iterations of each unrolled loop."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tir.analysis.jumps import loop_jumps
from tir.analysis.tile_patterns import TILE_OP
from tir.arith import FactRewriter
from tir.errors import TirError
from tir.ir import (
    Attr, Block, BufferStore, Evaluate, Expr, For, ForKind, PrimFunc, Rewriter, Seq, Stmt, While, ops, seq, walk,
    with_fresh_symbols,
)  # fmt: skip
from tir.ir.stmt import KEEP_ROLLED, UNROLL_LATE
from tir.transforms.base import prim_func_pass
from tir.transforms.form_tile_kernels import STAGE

S = TypeVar("S", bound=Stmt)

# A loop that would grow past this many nodes stays a loop, marked for the back end to unroll as it sees fit.
_MAX_NODES = 50_000
_MAX_STEPS, _IS_EXPLICIT = "pragma_auto_unroll_max_step", "pragma_unroll_explicit"


@prim_func_pass
def ApplyUnrollPragmas(func: PrimFunc) -> PrimFunc:
    """
    for i in T.serial(n, annotations={"pragma_auto_unroll_max_step": 8}):    ->    for i in range(n):
        for j, k in T.grid(4, 4):                                                      for j in range(4):
            A[i, j, k] = 0                                                                 for k in T.unroll(4):

    Under the pragma, a loop is unrolled if it then makes no more statements than that, and holds no other loop. Where
    "pragma_unroll_explicit" is 0, NVRTC does the unrolling. It comes early, since lowering drops most annotations.
    """
    has_pragma = any(_MAX_STEPS in _pragmas_of(stmt) for stmt in walk(func, For, Block, Attr))
    return _PragmaFollower(bool(func.target and func.target.is_gpu)).visit(func) if has_pragma else func


def _pragmas_of(stmt: Stmt) -> Mapping[str, Any]:
    return {stmt.key: stmt.value} if isinstance(stmt, Attr) else getattr(stmt, "annotations", {})


class _PragmaFollower(Rewriter):
    def __init__(self, is_for_gpu: bool) -> None:
        super().__init__()
        self._is_for_gpu, self._pragmas = is_for_gpu, {_MAX_STEPS: 0, _IS_EXPLICIT: 1}
        self._steps: float = 0  # The statements so far, once unrolled. A loop that stays counts as infinitely many.

    def _under_pragmas(self, stmt: S, visit: Callable[[S], Stmt]) -> Stmt:
        outer = dict(self._pragmas)
        for key in outer.keys() & _pragmas_of(stmt).keys():
            given = _pragmas_of(stmt)[key]
            if not isinstance(value := ops.constant_value(given) if isinstance(given, Expr) else given, int):
                raise TirError(f'"{key}" must be a constant integer, not {given!r}', stmt)
            self._pragmas[key] = value
        result = visit(stmt)
        self._pragmas = outer
        return result

    def visit_block(self, stmt: Block | Attr) -> Stmt:
        return self._under_pragmas(stmt, self.visit_children)

    visit_attr = visit_block

    def visit_buffer_store(self, stmt: BufferStore | Evaluate) -> Stmt:
        self._steps += 1
        return stmt

    visit_evaluate = visit_buffer_store

    def visit_while(self, loop: While) -> Stmt:
        self._steps = math.inf
        return self.visit_children(loop)

    def visit_for(self, loop: For) -> Stmt:
        return self._under_pragmas(loop, self._chosen)

    def _chosen(self, loop: For) -> Stmt:
        before, self._steps = self._steps, 0
        loop = self.visit_children(loop)
        count = ops.constant_value(loop.extent)
        is_side_by_side = loop.kind in (ForKind.THREAD, ForKind.VECTORIZED)
        steps = self._steps if is_side_by_side else math.inf if count is None else self._steps * max(count, 1)
        is_free = loop.kind is ForKind.SERIAL and loop.annotations.keys().isdisjoint((KEEP_ROLLED, STAGE, TILE_OP))
        if is_free and 0 < steps <= self._pragmas[_MAX_STEPS]:
            is_late = self._is_for_gpu and not self._pragmas[_IS_EXPLICIT]
            loop = (
                loop.replace(annotations={**loop.annotations, UNROLL_LATE: True})
                if is_late
                else loop.replace(kind=ForKind.UNROLLED)
            )
        elif not is_side_by_side and loop.kind is not ForKind.UNROLLED:
            steps = math.inf
        self._steps = before + steps
        return loop


@prim_func_pass
def UnrollLoop(func: PrimFunc) -> PrimFunc:
    """
    for k in T.unroll(2):    ->    A[0] = 0
        A[k] = k                   A[1] = 1

    Each copy gets its own variables and buffers.
    """
    return _Unroller().visit(func) if _has_unrolled_loop(func.body) else func


def _has_unrolled_loop(body: Stmt) -> bool:
    return any(loop.kind is ForKind.UNROLLED for loop in walk(body, For))


class _Unroller(FactRewriter):
    def visit_for(self, loop: For) -> Stmt:
        if not _has_unrolled_loop(loop):
            return loop
        loop = self.rewrite_loop_body(loop)
        if loop.kind is not ForKind.UNROLLED or not (loop.start.is_pure and loop.stop.is_pure) or loop_jumps(loop.body):
            return loop
        count = self.analyzer.constant_difference(loop.stop, loop.start)
        if count is None or count < 0 or not self.analyzer.is_at_most(loop.start, loop.stop):
            return loop
        if count * loop.body.node_count > _MAX_NODES:
            return loop
        indices = (loop.start + ops.cast(loop.var.dtype, iteration) for iteration in range(count))
        copies = [with_fresh_symbols(loop.body, {loop.var: index}) for index in indices]
        return self._finish(copies) if _has_unrolled_loop(loop.body) else seq(copies)

    def _finish(self, copies: list[Seq]) -> Seq:
        """Unroll the inner loops whose extents have become constants, until the limit is reached."""
        finished: list[Seq] = []
        size = 0
        for copy in copies:
            finished.append(self.visit(copy) if size <= _MAX_NODES else copy)
            size += finished[-1].node_count
        return seq(finished)
