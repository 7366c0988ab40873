"""Interleave the virtual threads of each real thread."""

from tir.analysis.accesses import find_accesses
from tir.ir import (
    AddressOf, Allocate, Bind, Buffer, BufferLoad, BufferStore, Call, DeclBuffer, Expr, For, ForKind, FunctionCall, If,
    IntImm, Jump, LaunchThread, Node, PrimFunc, Seq, Stmt, Var, allocate, indexing, intrinsics, new_buffer, ops,
    rewrite, seq, serial_loop, substitute, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.checks import is_check
from tir.ir.node import N
from tir.transforms.base import prim_func_pass
from tir.transforms.flatten_buffer import is_flat


@prim_func_pass
def InjectVirtualThread(func: PrimFunc) -> PrimFunc:
    """
    v = T.launch_thread("vthread.x", 2)    ->    acc = T.decl_buffer((2,), scope="local")
    acc = T.decl_buffer((1,), scope="local")     for k in range(8):
    for k in range(8):                               Tile[t] = A[k, t]
        Tile[t] = A[k, t]                            for v in T.unroll(2):
        acc[0] += Tile[v]                                acc[v] += Tile[v]

    What is the same in all of them is done once. Where their buffers may alias, they run serially.
    """
    return rewrite(func, {LaunchThread: lambda launch: _inject(launch) if launch.axis.is_virtual else launch})


def _serially(launch: LaunchThread, body: Stmt) -> Stmt:
    return with_fresh_symbols(serial_loop(launch.var, launch.extent, body, kind=ForKind.UNROLLED)).at(launch)


def _can_interleave(launch: LaunchThread) -> bool:
    body = launch.body
    own = {stmt.data: stmt.buffer for stmt in walk(body, Allocate)}
    if not isinstance(launch.extent, IntImm) or launch.extent.value < 1:
        return False
    if body.contains(Jump, FunctionCall, AddressOf, LaunchThread, DeclBuffer):
        return False
    if any(call.op.effects and call.op is not intrinsics.BARRIER and not is_check(call) for call in walk(body, Call)):
        return False
    for access in find_accesses(body):
        if access.root in own:
            buffer = own[access.root]
            if access.buffer is not buffer or not (is_flat(buffer) and isinstance(buffer.shape[0], IntImm)):
                return False
        elif access.is_write and access.root.scope != "global":
            return False
    return not any(bind.var.dtype.is_handle for bind in walk(body, Bind))


def _inject(launch: LaunchThread) -> Stmt:
    if not _can_interleave(launch):
        return _serially(launch, launch.body)
    return _Interleaver(launch).result()


def _control_parts(stmt: Stmt) -> tuple[Node, ...]:
    """What must be the same in all virtual threads for them to go through `stmt` together."""
    if isinstance(stmt, For) and stmt.kind is not ForKind.VECTORIZED:
        return stmt.start, stmt.stop
    return (stmt.condition,) if isinstance(stmt, If) else (stmt,)


class _Interleaver:
    def __init__(self, launch: LaunchThread) -> None:
        self._launch = launch
        own = {stmt.data for stmt in walk(launch.body, Allocate)}
        outer = {store.buffer.data for store in walk(launch.body, BufferStore)} - own
        self._varying: set[Var] = {launch.var, *outer}  # With the pointers of buffers whose contents vary.
        count = 0
        while count != len(self._varying):
            count = len(self._varying)
            self._spread(launch.body)
        self._copies: dict[Buffer, Buffer] = {}
        self._lets: dict[Var, Expr] = {}

    def _varies(self, *nodes: Node) -> bool:
        symbols = (symbol for node in nodes for symbol in walk(node, Var, Buffer))
        return any((symbol.data if isinstance(symbol, Buffer) else symbol) in self._varying for symbol in symbols)

    def _spread(self, body: Seq) -> None:
        for stmt in body:
            if self._varies(*_control_parts(stmt)):
                self._varying.update(each.buffer.data for each in walk(stmt, BufferStore))
                self._varying.update([stmt.var] if isinstance(stmt, Bind) else [])
            elif isinstance(stmt, For | If):
                for inner in (stmt.body,) if isinstance(stmt, For) else (stmt.then_body, stmt.else_body):
                    self._spread(inner)

    def result(self) -> Stmt:
        return self._sequence(self._launch.body)

    def _sequence(self, body: Seq) -> Seq:
        return seq([self._statement(stmt) for stmt in body])

    def _statement(self, stmt: Stmt) -> Stmt:
        count = ops.constant_value(self._launch.extent) or 1
        if isinstance(stmt, Allocate) and stmt.data in self._varying:
            self._copies[stmt.buffer] = copies = stmt.buffer.copy(shape=(stmt.buffer.shape[0] * count,))
            return stmt.replace(buffer=copies)
        if isinstance(stmt, Bind) and stmt.var in self._varying:
            value = self._for_one(stmt.value)
            if value.is_pure:
                self._lets[stmt.var] = value
                return seq()
            cell = new_buffer(stmt.var.name, value.dtype, (count,), "local")
            self._lets[stmt.var] = BufferLoad(cell, (self._launch.var,))
            return seq(allocate(cell), _serially(self._launch, BufferStore(cell, value, (self._launch.var,)).at(stmt)))
        if isinstance(stmt, For) and stmt.kind is not ForKind.VECTORIZED and not self._varies(stmt.start, stmt.stop):
            return stmt.replace(body=self._sequence(stmt.body))
        if isinstance(stmt, If) and not self._varies(stmt.condition):
            return stmt.replace(then_body=self._sequence(stmt.then_body), else_body=self._sequence(stmt.else_body))
        return _serially(self._launch, self._for_one(stmt)) if self._varies(stmt) else stmt

    def _for_one(self, node: N) -> N:
        """`node` as one virtual thread does it, on its own part of each buffer."""

        def moved(access: BufferLoad | BufferStore) -> Node:
            if access.buffer not in self._copies:
                return access
            (index,), start = access.indices, self._launch.var * access.buffer.shape[0]
            return access.replace(buffer=self._copies[access.buffer], indices=(indexing.shifted(index, start),))

        return substitute(rewrite(node, {BufferLoad: moved, BufferStore: moved}), self._lets)
