"""Tile kernels. They run as threads in lock-step, with every fragment in shared memory, so no layout plays a part."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tir.analysis.tile_kernels import GroupRewriter, Nest, TileKernel, rewrite_tile_kernels
from tir.analysis.tile_semantics import canonical, expanded, guarded, with_scope
from tir.analysis.uniformity import is_barrier
from tir.arith import Analyzer
from tir.interpreter import access
from tir.interpreter.expressions import ExpressionCompiler
from tir.interpreter.memory import Numbers
from tir.interpreter.threads import Threads
from tir.ir import FLOAT64, INT64, Allocate, BufferLoad, Call, Evaluate, For, PrimFunc, Stmt, Var, ops, ptx, seq, walk
from tir.ir.tiles import Gemm, is_fragment, is_parallel


def in_lock_step(func: PrimFunc) -> PrimFunc:
    """Of the tile operations, only the GEMMs are left."""
    return rewrite_tile_kernels(func, _in_lock_step)


def _in_lock_step(kernel: TileKernel, analyzer: Analyzer) -> Stmt:
    kernel = canonical(kernel)
    body = guarded(expanded(kernel.body, Gemm), analyzer)
    fragments = {each.data: "shared" for each in walk(body, Allocate) if is_fragment(each.buffer)}
    return _LoopDistributor(kernel.with_body(with_scope(body, fragments))).run().joined()


class _LoopDistributor(GroupRewriter):
    def visit_evaluate(self, stmt: Evaluate) -> Stmt:
        """Threads in lock-step need no barrier of their group, and have no registers to share out."""
        is_idle = isinstance(stmt.value, Call) and stmt.value.op is ptx.SETMAXNREG
        return seq() if is_idle or (is_barrier(stmt.value) and self.group != self.kernel.everyone) else stmt

    def visit_for(self, loop: For) -> Stmt:
        return Nest.of(loop).shared_among(self.rank, len(self.group)) if is_parallel(loop) else super().visit_for(loop)


def gemm(compiler: ExpressionCompiler, op: Gemm) -> Callable[[Threads], None]:
    """NumPy multiplies the matrices of all blocks at once, in double precision."""
    (m, n, k), row, column = op.shape, Var("row"), Var("column")
    dtype, clear = op.c.buffer.dtype, compiler.compile(op.clear)
    wide = FLOAT64 if dtype.is_float else INT64
    result, place = Var("result", wide), op.c_at(row, column)
    rounded, destination = compiler.compile(ops.cast(dtype, result)), compiler.locations(place)

    def shares(threads: Threads, shape: tuple[int, int]) -> Iterator[tuple[Any, ...]]:
        """Lets the running threads of each block go through a matrix, and gives the element that each is at."""
        mask = threads.mask.reshape(-1, threads.per_block)
        rank, counts = (mask.cumsum(axis=1) - 1).ravel(), mask.sum(axis=1)
        count, size = counts[threads.block_number], shape[0] * shape[1]
        for turn in range(-(-size // counts[counts > 0].min())):
            position = rank + turn * count
            is_busy = threads.mask & (position < size)
            rows, columns = np.divmod(position.astype(np.int32), shape[1])
            threads.values |= {row: rows, column: columns}
            with threads.only(is_busy):
                yield threads.block_number[is_busy], rows[is_busy], columns[is_busy]

    def reader(element: BufferLoad, shape: tuple[int, int], is_operand: bool) -> Callable[[Threads], Numbers]:
        load = compiler.compile(ops.cast(wide, op.operand(element) if is_operand else element))

        def read(threads: Threads) -> Numbers:
            matrices = np.zeros((threads.count // threads.per_block, *shape), wide.numpy)
            for at in shares(threads, shape) if threads.mask.any() else ():
                matrices[at] = threads.each(load(threads))[threads.mask]
            return matrices

        return read

    a, b = reader(op.a_at(row, column), (m, k), True), reader(op.b_at(row, column), (k, n), True)
    c = reader(place, (m, n), False)

    def run(threads: Threads) -> None:
        accumulators = a(threads) @ b(threads)
        with threads.only(threads.restricted(~clear(threads))):
            accumulators += c(threads)
        for at in shares(threads, (m, n)):
            threads.values[result] = threads.spread(accumulators[at])
            access.store(threads, destination(threads)[0], rounded(threads))

    return run
