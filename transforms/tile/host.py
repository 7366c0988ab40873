"""Tile kernels on a CPU. The blocks are a parallel loop, and the operations plain loops.

A kernel that tells its threads apart is cut at its barriers, and each piece becomes a loop over the threads.
"""

import functools

from tir.analysis.jumps import loop_jumps
from tir.analysis.tile_kernels import EffectFinder, GroupRewriter, Nest, TileKernel
from tir.analysis.tile_semantics import expanded, guarded, serially, with_scope
from tir.analysis.uniformity import is_barrier
from tir.arith import Analyzer
from tir.arith.algebra import delinearize
from tir.ir import (
    BOOL, HANDLE, INT64, UINT64, AddressOf, Allocate, Attr, Bind, Break, BufferLoad, BufferStore, Call, Constant,
    DeclBuffer, Evaluate, Expr, For, ForKind, If, IRModule, Jump, Return, Seq, Stmt, Var, While, allocate, indexing,
    intrinsics, new_buffer, ops, rewrite, seq, serial_loop, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.stmt import INDEPENDENT
from tir.ir.tiles import PORTABLE_OPS, is_fragment, is_parallel
from tir.transforms.lower_blocks import ORDERED
from tir.transforms.thread_sync import synchronize
from tir.transforms.tile.annotations import collective
from tir.transforms.tile.producers import as_serial


def lower(kernel: TileKernel, analyzer: Analyzer, module: IRModule) -> Stmt:
    body = rewrite(guarded(expanded(kernel.body), analyzer), {For: as_serial, Evaluate: _without_barrier})
    kernel = kernel.with_body(_without_returns(body))
    body = _thread_by_thread(kernel, module) if kernel.tells_threads_apart() else seq(serially(kernel.body))
    body = rewrite(body, {Attr: lambda attr: attr.body})
    body = with_scope(body, {each.data: "local" for each in walk(body, Allocate)})
    block, extents = Var("block", INT64), [ops.maximum(ops.cast(INT64, each.extent), 0) for each in kernel.blocks[::-1]]
    indices = delinearize(block, extents)
    lets = [
        Bind(each.var, ops.cast(each.var.dtype, index))
        for each, index in zip(kernel.blocks[::-1], indices, strict=True)
    ]
    loop = serial_loop(block, ops.product(extents, INT64), *lets, body, kind=ForKind.PARALLEL)
    return loop.replace(annotations={INDEPENDENT: True}).at(kernel.region)


def _without_barrier(stmt: Evaluate) -> Stmt:
    """ThreadSync finds all that a named barrier is needed for, and the other hints mean nothing here."""
    return seq() if isinstance(stmt.value, Call) and stmt.value.op in PORTABLE_OPS else stmt


def _without_returns(body: Seq) -> Seq:
    """A thread that returns sets a flag instead, under which it leaves its loops and skips the rest."""
    if not body.contains(Return):
        return body
    flag = new_buffer("has_returned", BOOL, (), "local")
    has_returned = BufferLoad(flag, ())

    def rewritten(stmts: Seq, is_in_loop: bool) -> Seq:
        for position, stmt in enumerate(stmts):
            if isinstance(stmt, Return):
                return seq(stmts.stmts[:position], BufferStore(flag, ops.as_expr(True), ()), [Break()] * is_in_loop)
            if stmt.contains(Return):
                stmt = stmt.map_bodies(
                    functools.partial(rewritten, is_in_loop=is_in_loop or isinstance(stmt, For | While))
                )
                rest = rewritten(seq(stmts.stmts[position + 1 :]), is_in_loop)
                return seq(stmts.stmts[:position], stmt, If(has_returned, seq([Break()] * is_in_loop), rest))
        return stmts

    return seq(allocate(flag), BufferStore(flag, ops.as_expr(False), ()), rewritten(body, False))


def _thread_by_thread(kernel: TileKernel, module: IRModule) -> Seq:
    body = with_scope(
        kernel.body, {each.data: "shared" for each in walk(kernel.body, Allocate) if is_fragment(each.buffer)}
    )
    effects = EffectFinder(body)
    ordered = tuple(root for root in effects.of(body).writes if root.scope == "global")

    class Sharer(GroupRewriter):
        def visit_for(self, loop: For) -> Stmt:
            if not is_parallel(loop):
                return super().visit_for(loop)
            found = effects.of(loop)
            reads, writes = ([root for root in roots if root.scope != "local"] for roots in found)
            return collective(Nest.of(loop).shared_among(self.rank, len(self.group)), reads=reads, writes=writes)

    kernel = Sharer(kernel.with_body(Attr(ordered, ORDERED, True, body))).run()
    region = kernel.joined()
    kernel = TileKernel.of(region.replace(body=seq(synchronize(region.body, module, has_named_barriers=False))))
    return _Fission(kernel).sequence(rewrite(kernel.body, {Attr: lambda attr: attr.body}), [])


class _Fission:
    """What a thread keeps across a barrier becomes an array, with an entry for each thread."""

    def __init__(self, kernel: TileKernel) -> None:
        self._count, self._thread = len(kernel.everyone), Var("thread")
        indices = delinearize(self._thread, [each.extent for each in kernel.threads[::-1]])
        self._indices: list[Stmt] = [
            Bind(each.var, index) for each, index in zip(kernel.threads[::-1], indices, strict=True)
        ]

    def _for_threads(self, definitions: list[Stmt], stmts: list[Stmt], count: int | None = None) -> list[Stmt]:
        """`definitions` give a thread its own variables and buffers again."""
        loop = serial_loop(self._thread, count or self._count, *self._indices, *definitions, *stmts)
        return [with_fresh_symbols(seq(loop))] if stmts else []

    def _common(self, value: Expr, definitions: list[Stmt]) -> tuple[list[Stmt], Expr]:
        """A value that the threads agree on, since there is a barrier under it. A vote has all of them take part."""
        cell = new_buffer("common", value.dtype, (), "local")
        votes = {
            call: new_buffer("any", BOOL, (), "local")
            for call in walk(value, Call)
            if call.op is intrinsics.BARRIER_ANY
        }
        stmts: list[Stmt] = [allocate(cell)]
        for call, vote in votes.items():
            update = BufferStore(vote, ops.logical_or(call.args[0], BufferLoad(vote, ())), ())
            stmts += [
                allocate(vote),
                BufferStore(vote, ops.as_expr(False), ()),
                *self._for_threads(definitions, [update]),
            ]
        value = rewrite(value, {Call: lambda call: BufferLoad(votes[call], ()) if call in votes else call})
        return stmts + self._for_threads(definitions, [BufferStore(cell, value, ())], 1), BufferLoad(cell, ())

    def _is_cut(self, stmt: Stmt) -> bool:
        return any(map(is_barrier, walk(stmt, Call))) or bool(loop_jumps(seq(stmt)))

    def sequence(self, body: Seq, outer: list[Stmt]) -> Seq:
        stmts, run, definitions = list[Stmt](), list[Stmt](), list(outer)
        last_cut = max((at for at, stmt in enumerate(body) if self._is_cut(stmt)), default=-1)
        for position, stmt in enumerate(body):
            is_shared = isinstance(stmt, Constant) or (isinstance(stmt, Allocate) and stmt.buffer.scope() != "local")
            if is_shared:
                stmts.append(stmt)
            elif position > last_cut or not (self._is_cut(stmt) or isinstance(stmt, Bind | Allocate | DeclBuffer)):
                run.append(stmt)
            else:
                stmts += self._for_threads(definitions, run)
                stmts += self._cut(stmt, definitions) if self._is_cut(stmt) else self._keep(stmt, definitions)
                run = []
        return seq(stmts, self._for_threads(definitions, run))

    def _keep(self, stmt: Stmt, definitions: list[Stmt]) -> list[Stmt]:
        if isinstance(stmt, Allocate):
            rows = new_buffer(
                stmt.buffer.name, stmt.buffer.dtype, (self._count, indexing.flat_size(stmt.buffer)), "local"
            )
            definitions += [Bind(stmt.data, AddressOf(rows, (self._thread, ops.as_expr(0)))), DeclBuffer(stmt.buffer)]
            return [allocate(rows)]
        if not isinstance(stmt, Bind) or stmt.value.is_pure:
            definitions.append(stmt)
            return []
        dtype = UINT64 if stmt.var.dtype is HANDLE else stmt.var.dtype
        values = new_buffer(stmt.var.name, dtype, (self._count,), "local")
        stmts = self._for_threads(
            definitions, [BufferStore(values, ops.reinterpret(dtype, stmt.value), (self._thread,))]
        )
        definitions.append(stmt.replace(value=ops.reinterpret(stmt.var.dtype, BufferLoad(values, (self._thread,)))))
        return [allocate(values), *stmts]

    def _cut(self, stmt: Stmt, definitions: list[Stmt]) -> list[Stmt]:
        match stmt:
            case If(condition, then_body, else_body):
                stmts, condition = self._common(condition, definitions)
                return [
                    *stmts,
                    If(condition, self.sequence(then_body, definitions), self.sequence(else_body, definitions)),
                ]
            case For(_, start, stop, body):
                (first, start), (second, stop) = self._common(start, definitions), self._common(stop, definitions)
                return [*first, *second, For(stmt.var, start, stop, self.sequence(body, definitions))]
            case While(condition, body):
                leave = If(ops.logical_not(condition), seq(Break()))
                return [While(ops.as_expr(True), self.sequence(seq(leave, body), definitions))]
            case Bind(var, value):
                stmts, value = self._common(value, definitions)
                return [*stmts, Bind(var, value)]
        return [stmt] * isinstance(stmt, Jump)
