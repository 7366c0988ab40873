"""A whole function on the host: which nests go to the rules, which to the fallback, and which stay as written."""

import math
from collections.abc import Mapping

from tir.analysis.dependence import without_casts
from tir.analysis.symbols import defined_symbols
from tir.ir import (
    Add, Assert, AxisKind, Bind, Block, Buffer, Call, Division, Evaluate, Expr, For, ForKind, If, Mul, PrimFunc, Seq,
    Stmt, Target, Var, While, ops, seq, walk,
)  # fmt: skip
from tir.transforms.autoschedule.code import Code, long
from tir.transforms.autoschedule.contraction import find_contraction
from tir.transforms.autoschedule.cpu.long_sums import LONGEST_CHAIN
from tir.transforms.autoschedule.cpu.matmul import write_matmul
from tir.transforms.autoschedule.cpu.pointwise import write_pointwise, write_transpose
from tir.transforms.autoschedule.cpu.reduction import write_reduction
from tir.transforms.autoschedule.cpu.tasks import is_small, iterations_of, per_task, tasks
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.independence import Independence
from tir.transforms.autoschedule.layout import joined_in_store_order, with_strides
from tir.transforms.autoschedule.program import ProgramScheduler
from tir.transforms.autoschedule.splitting import by_stored_axes
from tir.transforms.autoschedule.stages import Split
from tir.transforms.autoschedule.workspace import Workspace

# A nest is not distributed if scalar expansion would make its scratch this much larger than all its other buffers.
_MAX_GROWTH = 4


def schedule_for_host(func: PrimFunc, target: Target, expected: Mapping[Var, int] | None = None) -> PrimFunc:
    # No call can check what a bare pointer overlaps.
    if _is_left(func.body) or any(param.dtype.is_handle and param not in func.buffer_map for param in func.params):
        return func
    scheduler = CpuScheduler(func, target, expected)
    scheduled = scheduler.run()
    return scheduled if scheduler.rules else func


def _is_left(stmt: Stmt) -> bool:
    return is_small(stmt) and not _has_long_sum(stmt)


def _has_long_sum(stmt: Stmt) -> bool:
    """Whether a block may add up so many floats that the rules would be more accurate than its own loops."""
    for block in walk(stmt, Block):
        extents = [ops.constant_value(axis.domain.extent) for axis in block.axes if axis.kind is AxisKind.REDUCE]
        is_long = None in extents or math.prod(each or 0 for each in extents) > 2 * LONGEST_CHAIN
        if is_long and any(each.dtype.is_float for each in walk(block.body, Add)):
            return True
    return False


class CpuScheduler(ProgramScheduler):
    def write_graph(self, graph: Graph, work: Workspace) -> None:
        write_graph(graph, work)

    def sequence(self, body: Seq) -> Seq:
        # A let is written out where it is used, which may be nowhere. Its divisor of zero is still an error.
        checks = {
            stmt: Evaluate(stmt.value).at(stmt)
            for stmt in body
            if isinstance(stmt, Bind) and stmt.value.is_pure and not stmt.value.is_movable
        }
        return super().sequence(seq(seq(checks[stmt], stmt) if stmt in checks else stmt for stmt in body))

    def takes(self, stmt: Stmt, split: Split) -> bool:
        # The rules move and drop operations, and with a division they would move or drop its error.
        if (self._may_divide_by_zero(stmt) and not _has_long_sum(stmt)) or not stmt.contains(For):
            return False
        if any(stage.is_ordered and not stage.spatial for stage in split.stages):
            return False
        room = _MAX_GROWTH * max(map(self._size, walk(stmt, Buffer)))
        return all(self._size(buffer) <= room for buffer in split.scratch)

    def _may_divide_by_zero(self, stmt: Stmt, extents: tuple[Expr, ...] = ()) -> bool:
        """Not by a factor of the extent of a loop around, as where a fused index is taken apart again."""
        if isinstance(stmt, For) and not any(each.contains(Division) for each in (stmt.start, stmt.stop)):
            return any(self._may_divide_by_zero(each, (*extents, stmt.extent)) for each in stmt.body)
        factors = [factor for extent in extents for factor in _factors(extent)]
        divisors = (factor for each in walk(stmt, Division) if each.own_effects() for factor in _factors(each.b))
        return not all(ops.constant_value(each) or any(each is factor for factor in factors) for each in divisors)

    def _size(self, buffer: Buffer) -> int:
        return math.prod(map(self.sizes.estimate, buffer.shape))

    def fall_back(self, stmt: Stmt) -> Stmt:
        if _is_left(stmt):
            return stmt
        if isinstance(stmt, If):
            return stmt.replace(then_body=self._inside(stmt.then_body), else_body=self._inside(stmt.else_body))
        if isinstance(stmt, Block):
            return self.sequence(self.without_blocks(stmt))
        if isinstance(stmt, For):
            (loop,) = self.without_blocks(stmt)
            if isinstance(loop, For) and ops.constant_value(loop.extent) != 1 and can_run_in_parallel(loop):
                result = in_tasks(loop)
                if not any(each.kind is ForKind.PARALLEL for each in walk(result, For)):
                    return stmt
                self.note_overlaps(loop, [loop])
                self.rules.append("fallback")
                return result
        if isinstance(stmt, For | While):
            with self.analyzer.inside(stmt):
                return stmt.replace(body=self._inside(stmt.body))
        return stmt

    def _inside(self, body: Seq) -> Seq:
        count = len(self.rules)
        scheduled = body if _is_left(body) else self.sequence(body)
        return scheduled if len(self.rules) > count else body


def _factors(size: Expr) -> list[Expr]:
    size = without_casts(size)
    return [*_factors(size.a), *_factors(size.b)] if isinstance(size, Mul) else [size]


def can_run_in_parallel(loop: For) -> bool:
    """No iteration may run after one whose assertion fails, and atomic sums of floats must keep their order."""
    if loop.contains(Assert) or any(call.has_effect for call in walk(loop, Call)):
        return False
    is_countable = loop.var.dtype.bits < 64 or loop.var.dtype.is_signed
    return is_countable and Independence(loop).dependence([loop.var]) is None


def in_tasks(loop: For) -> Seq:
    code = Code()
    start = code.let("start", loop.start)
    stop = code.let("stop", ops.maximum(loop.stop, start))  # Or else the length of an empty range could wrap.
    iterations = iterations_of(loop.body, defined_symbols(loop))
    with tasks(code, [(long(stop) - long(start), per_task(iterations))]) as (span,):
        first = code.let("first", long(start) + span.first)
        dtype = loop.var.dtype
        code.emit(loop.replace(start=ops.cast(dtype, first), stop=ops.cast(dtype, first + span.length)))
    return code.result()


def write_graph(whole: Graph, work: Workspace) -> None:
    """Add the loops of a graph to the workspace's code."""
    for part in by_stored_axes(whole):
        graph = with_strides(part, work)
        if not graph.reductions:
            graph = joined_in_store_order(graph, work)
            if not write_transpose(graph, work):
                write_pointwise(graph, work)
        elif not ((contraction := find_contraction(graph)) and write_matmul(graph, contraction, work)):
            for rest in write_reduction(graph, work):
                write_graph(rest, work)
