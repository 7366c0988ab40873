"""The memory accesses of a piece of code, each with the pointer that it goes back to and the facts around it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias, TypeGuard

from tir.analysis.blocks import init_condition
from tir.arith import is_index
from tir.arith.analyzer import without_hint
from tir.ir import (
    BOOL, AddressOf, AllReduce, Bind, Block, Buffer, BufferLoad, BufferRegion, BufferStore, Call, Choice, Expr, For,
    ForKind, FunctionCall, If, IntImm, IRModule, LaunchKernel, LaunchThread, MatchBuffer, Node, PrimFunc, Symbol,
    ThreadAxis, Var, Visitor, intrinsics, ops, substitute, walk,
)  # fmt: skip
from tir.ir.checks import without_checks
from tir.ir.node import HAS_EFFECT, MAY_TRAP
from tir.ir.tiles import TileOp
from tir.ir.traversal import passes_through

_LARGEST_INLINED_LET = 64


class Loop(NamedTuple):
    """`var` is in [start, stop)."""

    var: Var
    start: Expr
    stop: Expr
    kind: ForKind
    axis: ThreadAxis | None


class Guard(NamedTuple):
    condition: Expr
    is_true: bool


def unknown_guard() -> Guard:
    """The fact for code that may not be reached, for a reason that no condition states."""
    return Guard(Var("is_reached", BOOL), True)


Context: TypeAlias = tuple[Loop | Guard, ...]


class Access(NamedTuple):
    root: Var  # The pointer that was allocated or passed in.
    buffer: Buffer | None  # None, with no indices, if the pointer escapes and any element may be touched.
    indices: tuple[Expr, ...]  # With small lets written out.
    is_write: bool
    is_atomic: bool
    context: Context
    node: Node


def loop_of(node: For | LaunchThread) -> Loop:
    if isinstance(node, For):
        return Loop(node.var, node.start, node.stop, node.kind, node.axis)
    return Loop(node.var, IntImm(node.var.dtype, 0), node.extent, ForKind.THREAD, node.axis)


def loops_of(context: Context) -> list[Loop]:
    return [fact for fact in context if isinstance(fact, Loop)]


def conditions_of(context: Context) -> list[Expr]:
    guards = [fact for fact in context if isinstance(fact, Guard)]
    wholes = [without_hint(guard.condition) if guard.is_true else ops.logical_not(guard.condition) for guard in guards]
    return [without_hint(part) for whole in wholes for part in ops.conjuncts(whole)]


def note_let(lets: dict[Var, Expr], var: Var, value: Expr) -> None:
    """Add a pure integer let to those that can be written out, unless a chain of lets has made it large."""
    if is_index(var) and value.is_pure:
        inlined = substitute(value, lets)
        if inlined.node_count <= _LARGEST_INLINED_LET:
            lets[var] = inlined


def pointers_in(value: Expr) -> Iterator[Var]:
    for part in walk(value, Var, AddressOf):
        pointer = part.buffer.data if isinstance(part, AddressOf) else part
        if isinstance(pointer, Var) and pointer.dtype.is_handle:
            yield pointer


def is_vector_atomic(expr: Node) -> TypeGuard[Call]:
    return isinstance(expr, Call) and expr.op is intrinsics.ATOMIC_ADD and expr.dtype.lanes > 1


def _is_for_reading(pointer: Expr) -> bool:
    """Whether it is an `A.access_ptr("r")`."""
    if not (isinstance(pointer, Call) and pointer.op is intrinsics.ACCESS_PTR):
        return False
    return ops.constant_value(pointer.args[4]) == 1


class AccessFinder(Visitor):
    """Collects accesses in the order in which they happen. It keeps the lets of earlier visits in mind."""

    def __init__(self, module: IRModule | None = None, inlines_lets: bool = True) -> None:
        self.accesses: list[Access] = []
        self.context: Context = ()
        self.lets: dict[Var, Expr] = {}
        self._module, self._inlines_lets = module, inlines_lets
        self._callees: dict[str, set[int] | None] = {}
        self._roots: dict[Var, tuple[Var, ...]] = {}

    def find(self, node: Node) -> list[Access]:
        self.accesses = []
        self.visit(node)
        return self.accesses

    def roots(self, pointer: Var) -> tuple[Var, ...]:
        """What a pointer may have been derived from."""
        return self._roots.get(pointer, (pointer,))

    def inline(self, expr: Expr) -> Expr:
        return without_checks(substitute(expr, self.lets))

    def _with(self, fact: Loop | Guard) -> Context:
        if not self._inlines_lets:
            return ()
        if isinstance(fact, Loop):
            return (*self.context, Loop(fact.var, self.inline(fact.start), self.inline(fact.stop), *fact[3:]))
        return (*self.context, Guard(self.inline(fact.condition), fact.is_true))

    @contextmanager
    def within(self, fact: Loop | Guard) -> Iterator[None]:
        outer, self.context = self.context, self._with(fact)
        yield
        self.context = outer

    def search_within(self, fact: Loop | Guard, node: Node) -> None:
        if node.kinds & self._handled:
            outer, self.context = self.context, self._with(fact)
            self.visit(node)
            self.context = outer

    def _record(self, node: BufferLoad | BufferStore | AddressOf, is_write: bool, is_atomic: bool = False) -> None:
        for index in node.indices:
            self.visit(index)
        indices = tuple(map(self.inline, node.indices)) if self._inlines_lets else node.indices
        for root in self.roots(node.buffer.data):
            self.accesses.append(Access(root, node.buffer, indices, is_write, is_atomic, self.context, node))

    def _escape(self, value: Expr, node: Node, is_write: bool = True) -> None:
        for root in (root for pointer in pointers_in(value) for root in self.roots(pointer)):
            self.accesses.append(Access(root, None, (), is_write, False, self.context, node))

    def _let(self, var: Var, value: Expr) -> None:
        self.visit(value)
        if var.dtype.is_handle:
            self._roots[var] = tuple(root for pointer in pointers_in(value) for root in self.roots(pointer)) or (var,)
        if self._inlines_lets:
            note_let(self.lets, var, value)

    def define(self, symbol: Symbol, binder: Node) -> None:
        if isinstance(binder, MatchBuffer) and symbol is binder.data:
            self._roots[binder.data] = self.roots(binder.source.buffer.data)
        super().define(symbol, binder)

    def visit_match_buffer(self, match: MatchBuffer) -> None:
        self.visit_children(match)

    def visit_buffer_region(self, region: BufferRegion) -> None:
        """A region describes accesses, and makes none."""

    def visit_bind(self, bind: Bind) -> None:
        self._let(bind.var, bind.value)

    def visit_buffer_load(self, load: BufferLoad) -> None:
        self._record(load, is_write=False)

    def visit_buffer_store(self, store: BufferStore) -> None:
        self.visit(store.value)
        self._record(store, is_write=True)

    def visit_tile_op(self, op: TileOp) -> None:
        self.visit(op.plain())

    def visit_all_reduce(self, reduce: AllReduce) -> None:
        for operand in (*reduce.values, reduce.condition):
            self.visit(operand)
        for place in reduce.destinations:
            self._record(place, is_write=True)

    def visit_call(self, call: Call) -> None:
        args = call.args
        if call.op in intrinsics.ORDERED_ACCESSES and isinstance(args[0], AddressOf):
            self._record(args[0], is_write=call.op is not intrinsics.LOAD_ACQUIRE, is_atomic=True)
            args = args[1:]
        for position, arg in enumerate(args):
            self.visit(arg)
            if arg.dtype.is_handle and (call.op.effects & ~MAY_TRAP or call.op is intrinsics.REINTERPRET):
                is_read_only = position in call.op.reads_only or _is_for_reading(arg)
                self._escape(arg, call, is_write=bool(call.op.effects & HAS_EFFECT) and not is_read_only)

    def visit_function_call(self, call: FunctionCall | LaunchKernel) -> None:
        name = call.callee if isinstance(call, FunctionCall) else call.kernel
        for position, arg in enumerate(call.args):
            self.visit(arg)
            if arg.dtype.is_handle:
                written = self._written_params(name)
                self._escape(arg, call, written is None or position in written)

    visit_launch_kernel = visit_function_call

    def _written_params(self, name: str) -> set[int] | None:
        """The positions of the pointers that a function may write through, or None if that is not known."""
        if self._module is None or name not in self._module:
            return None
        if name not in self._callees:
            self._callees[name] = None  # So a call back to it counts as a write, and cannot recurse for ever.
            finder, callee = AccessFinder(self._module, inlines_lets=False), self._module[name]
            finder._callees = self._callees
            written = {access.root for access in finder.find(callee.body) if access.is_write}
            self._callees[name] = {position for position, param in enumerate(callee.params) if param in written}
        return self._callees[name]

    @passes_through
    def visit_for(self, loop: For | LaunchThread) -> None:
        fact = loop_of(loop)
        self.visit(fact.start)
        self.visit(fact.stop)
        self.search_within(fact, loop.body)

    visit_launch_thread = visit_for

    @passes_through
    def visit_if(self, branch: If | Choice) -> None:
        self.visit(branch.condition)
        first, second = (
            (branch.then_body, branch.else_body) if isinstance(branch, If) else (branch.true_value, branch.false_value)
        )
        self.search_within(Guard(branch.condition, True), first)
        self.search_within(Guard(branch.condition, False), second)

    visit_conditional = visit_if

    def visit_block(self, block: Block) -> None:
        for axis in block.axes:
            self._let(axis.var, axis.value)
        predicate = IntImm(BOOL, 1) if block.predicate is None else block.predicate
        self.visit(predicate)
        with self.within(Guard(predicate, True)):
            for buffer in block.buffers:
                self.visit(buffer)
            if block.init is not None:
                self.search_within(Guard(init_condition(block), True), block.init)
            self.visit(block.body)


def find_accesses(node: Node, module: IRModule | None = None, inlines_lets: bool = True) -> list[Access]:
    """It is faster without `inlines_lets`. Then indices are as they are written, and an access has no context."""
    return AccessFinder(module, inlines_lets).find(node)


def written_pointers(func: PrimFunc, module: IRModule | None = None) -> Mapping[Var, Access]:
    """The pointers through which a function may write, each with its first write."""
    accesses = find_accesses(func.body, module, inlines_lets=False)
    return {access.root: access for access in reversed(accesses) if access.is_write}
