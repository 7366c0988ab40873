"""Software pipelining: the threads that compute also prefetch the tiles of later iterations, with cp.async."""

from tir.analysis.tile_kernels import EffectFinder, TileKernel, rewrite_tile_kernels
from tir.ir import (
    INT32, Allocate, Bind, Call, Expr, For, If, Jump, PrimFunc, Rewriter, Seq, Stmt, Var, mma, ops, seq,
    serial_loop, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.stmt import UNROLL_LATE
from tir.ir.target import Gpu
from tir.ir.tiles import Copy, is_parallel
from tir.transforms.base import prim_func_pass
from tir.transforms.tile.annotations import ASYNC, annotated
from tir.transforms.tile.producers import Producer, ProducerFinder, Taint, as_serial, in_stage, loaded_tile, stages_of
from tir.transforms.tile.shared_memory import shared_bytes


@prim_func_pass
def PipelineLoops(func: PrimFunc) -> PrimFunc:
    """
    for k in T.Pipelined(n, num_stages=3):    ->    start(0); start(1)
        T.copy(A[k * 32, 0], a)                     for k in range(n):
        use(a)                                          wait for all but the last copy
                                                        if k + 2 < n: start(k + 2)
                                                        use(a[k % 3])

    There are fewer stages if shared memory cannot hold them. Any other copy to shared memory is waited for just before
    it is used.
    """
    gpu = func.target.gpu if func.target else None
    return rewrite_tile_kernels(func, lambda kernel, _: _pipelined(kernel, gpu).joined()) if gpu else func


def _pipelined(kernel: TileKernel, gpu: Gpu) -> TileKernel:
    most = max(map(stages_of, walk(kernel.body, For)), default=0) if "cp_async" in gpu.features else 0
    for limit in range(max(most, 1), 0, -1):
        pipeliner = _Pipeliner(kernel, limit)
        body = pipeliner.visit(kernel.body)
        result = kernel.with_body(seq(pipeliner.rings, body))
        if not pipeliner.rings or shared_bytes(result) <= gpu.max_shared_bytes:
            break
    return result.with_body(_LateWaits(result.body).visit(result.body)) if "cp_async" in gpu.features else result


def bytes_with_stages(kernel: TileKernel, limit: int) -> int:
    """The shared memory that a kernel needs if each loop gets the stages that it asks for, up to a limit."""
    pipeliner = _Pipeliner(kernel, limit)
    body = pipeliner.visit(kernel.body)
    return shared_bytes(kernel.with_body(seq(pipeliner.rings, body)))


def _commit() -> Stmt:
    return ops.execute(mma.CP_ASYNC_COMMIT)


def _wait(pending: int) -> Stmt:
    return ops.execute(mma.CP_ASYNC_WAIT, pending)


class _Pipeliner(Rewriter):
    def __init__(self, kernel: TileKernel, max_stages: int) -> None:
        super().__init__()
        self._finder, self._max_stages = ProducerFinder(kernel), max_stages
        self.rings: list[Allocate] = []

    def visit_for(self, loop: For) -> Stmt:
        stages = min(stages_of(loop), self._max_stages, max(ops.constant_value(loop.extent) or self._max_stages, 0))
        if is_parallel(loop) or stages < 2:
            return as_serial(self.visit_children(loop))
        # An iteration that runs early must not depend on anything that the loop writes.
        taint = Taint(loop.body, self._finder.effects.of(loop).writes, self._finder.effects)
        producers = [each for each in self._finder.find(loop, taint) if self._finder.is_only_source(each, loop)]
        return self._pipeline(loop, stages, producers, taint) if producers else as_serial(self.visit_children(loop))

    def _pipeline(self, loop: For, stages: int, producers: list[Producer], taint: Taint) -> Stmt:
        rings = {each.tile: self._finder.ring(each.tile, stages) for each in producers}
        self.rings += rings.values()
        moved = {each.stmt: annotated(each.stmt, ASYNC) for each in producers}
        early = taint.sliced(loop.body, moved.get)  # type: ignore[arg-type]
        first, count = Var("first", loop.var.dtype), Var("count", loop.var.dtype)

        def at_stage(body: Stmt, number: Expr) -> Seq:
            stage = Var("stage")
            stmts = in_stage(body, {tile: (ring.buffer, stage) for tile, ring in rings.items()})
            return seq(Bind(stage, ops.cast(INT32, number % stages)), stmts)

        def start(number: Expr) -> Stmt:
            copies = with_fresh_symbols(at_stage(early, number), {loop.var: first + number})
            return seq(If(number < count, copies), _commit())

        class Remover(Rewriter):
            def visit_stmt(self, stmt: Stmt) -> Stmt:
                return seq() if stmt in moved else self.visit_children(stmt)

        # The consumers are rewritten one by one, since an inner loop is known by its identity.
        rest = self.visit(Remover().visit(loop.body))
        ahead, number = Var("ahead", loop.var.dtype), Var(loop.var.name, loop.var.dtype)
        prologue = serial_loop(ahead, ops.cast(ahead.dtype, stages - 1), start(ahead)).replace(
            annotations={UNROLL_LATE: True}
        )
        body = seq(
            _wait(stages - 2), start(number + (stages - 1)), Bind(loop.var, first + number), at_stage(rest, number)
        )
        stmts = [Bind(first, loop.start), Bind(count, loop.stop - first), prologue, serial_loop(number, count, body)]
        return seq([stmt.at(loop) for stmt in stmts])


class _LateWaits(Rewriter):
    def __init__(self, body: Seq) -> None:
        super().__init__()
        self._effects = EffectFinder(body)

    def visit_for(self, loop: For) -> Stmt:
        """A wait for one copy within a pipeline would also wait for all that is prefetched."""
        is_pipeline = any(call.op is mma.CP_ASYNC_WAIT for call in walk(loop, Call))
        return loop if is_pipeline or is_parallel(loop) else self.visit_children(loop)

    def visit_seq(self, body: Seq) -> Seq:
        stmts: list[Stmt] = []
        pending: set[Var] = set()  # The tiles and their sources.
        targets: set[Var] = set()
        for stmt in body:
            if targets and self._needs_wait(stmt, pending, targets):
                stmts.append(_wait(0).at(stmt))
                pending, targets = set(), set()
            if (
                isinstance(stmt, Copy | For)
                and not stmt.annotations.get(ASYNC)
                and (tile := loaded_tile(stmt, self._effects))
            ):
                stmts += [annotated(stmt, ASYNC), _commit().at(stmt)]
                pending.update(root for root in self._effects.of(stmt).roots if root.scope != "local")
                targets.add(tile.data)
            else:
                stmts.append(self.visit(stmt))
        return seq(stmts, [_wait(0).at(body.stmts[-1])] * bool(targets)) if body else body

    def _needs_wait(self, stmt: Stmt, pending: set[Var], targets: set[Var]) -> bool:
        found = self._effects.of(stmt)
        is_sync = stmt.contains(Jump) or any(
            call.op.effects and call.op is not mma.CP_ASYNC_COMMIT and not call.dtype.bits for call in walk(stmt, Call)
        )
        return is_sync or not pending.isdisjoint(found.writes) or not targets.isdisjoint(found.reads)
