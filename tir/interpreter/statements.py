"""Compiling a body of statements to bytecode."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from tir.analysis.accesses import AccessFinder
from tir.analysis.blocks import init_condition, outer_predicate, refuse_reduction_across_blocks
from tir.analysis.calls import only_stores
from tir.analysis.launch import axes_that_share, binds_thread, scope_in_kernel, starts_kernel
from tir.analysis.uniformity import is_barrier
from tir.errors import Span, TirError
from tir.interpreter import access, allreduce, buffers, tiles
from tir.interpreter.expressions import ExpressionCompiler, Thunk, lanes_of
from tir.interpreter.intrinsics import compile_intrinsic
from tir.interpreter.memory import CodeSite
from tir.interpreter.ptx.instructions import INSTRUCTIONS, InstructionRecord
from tir.interpreter.scheduler import Barrier, Branch, Bytecode, Command, Converge, Do, Label, Sleep
from tir.interpreter.sites import AccessSite, IndexSplitter, first_indices
from tir.interpreter.spin_loops import LoopExit, loop_exit, operands_of
from tir.interpreter.threads import Threads, merge
from tir.ir import (
    BLOCK_AXES, GRID_AXES, AddressOf, Allocate, AllReduce, Assert, Attr, AxisKind, Bind, Block, Break, Buffer,
    BufferLoad, BufferStore, Call, CheckArgument, Constant, Continue, DeclBuffer, DeviceRegion, Division, Evaluate,
    Expr, For, FunctionCall, If, IRModule, LaunchKernel, LaunchThread, MatchBuffer, Ramp, Return, Seq, Stmt, ThreadAxis,
    Var, While, ops, ptx, seq, walk,
)  # fmt: skip
from tir.ir.node import HAS_EFFECT
from tir.ir.tiles import Gemm
from tir.runtime.signature import assertion_text

RESULT = "result"  # The key under which a function leaves what it returns.


class Services(Protocol):
    """What a program needs from the machine that runs it."""

    module: IRModule
    is_checked: bool
    finds_races: bool
    is_simulator: bool  # It runs lowered kernels as a GPU would, where a vector access is one instruction.

    def kernel(self, region: Stmt) -> Callable[[Threads], None]: ...
    def launch(self, launch: LaunchKernel, compiler: ExpressionCompiler) -> Callable[[Threads], None]: ...
    def call(self, call: FunctionCall, compiler: ExpressionCompiler, on_device: bool) -> Thunk: ...
    def refuse(self, check: CheckArgument, details: Sequence[int], arguments: list[object]) -> TirError: ...


def _instructions(value: Expr) -> dict[str, InstructionRecord]:
    return {call.op.name: INSTRUCTIONS[call.op.name] for call in walk(value, Call) if call.op.name in INSTRUCTIONS}


def _is_first_along(axes: Sequence[ThreadAxis]) -> Thunk:
    return lambda threads: sum(threads.index[axis] for axis in axes) == 0


def _end_threads(threads: Threads) -> None:
    threads.has_ended |= threads.mask
    for state in threads.states.values():
        state.settle()
    if threads.has_ended.all():
        for state in threads.states.values():
            state.finish()


class StatementCompiler(ExpressionCompiler):
    def __init__(self, services: Services, on_device: bool, is_kernel: bool = False) -> None:
        self._services, self._on_device, self._is_kernel = services, on_device, is_kernel
        self._commands: list[Command] = []
        self._spans: list[Span | None] = []
        self._end, self._scope_end = Label(), Label()
        self._loops: list[tuple[Label, Label]] = []  # Where `continue` and `break` go.
        self._axes_of: dict[Var, tuple[ThreadAxis, ...]] = {}  # The thread axes that each variable depends on.
        self._splitter = IndexSplitter(self._axes_of)
        self._reducing_along: Sequence[ThreadAxis] = ()
        self._entered: list[ThreadAxis] = []  # Of the thread loops around this point.
        self._body: Stmt = seq()
        self._scopes: dict[Var, str] = {}  # Of what a kernel allocates.
        self._exits: list[LoopExit] = []  # Of the enclosing loops that may wait.
        self._swapped: set[Var] = set()

    def bytecode(self, body: Stmt, buffers_first: Sequence[Buffer] = ()) -> Bytecode:
        self._body = body
        swaps = (call.args[0] for call in walk(body, Call) if call.op.name == "atomic_cas")
        self._swapped = {address.buffer.data for swap in swaps for address in walk(swap, AddressOf)}
        with self._scope():
            for buffer in buffers_first:
                self._declare(buffer)
            self._statement(body)
        self._place(self._end)
        if self._is_kernel:
            self._add(Do(_end_threads))
        return Bytecode(self._commands, self._spans)

    def call(self, call: Call | FunctionCall) -> Thunk:
        if isinstance(call, FunctionCall):
            return self._services.call(call, self, self._on_device)
        # An instruction with no effect may stand in loops that a schedule has yet to move to the device.
        op = call.op
        if op.feature and op.effects & HAS_EFFECT and not op.is_for_host and not self._on_device:
            raise TirError(f"T.{op.name} belongs in a kernel", call, "put it under a thread binding")
        if op is ptx.TENSOR_MAP and self._on_device:
            raise TirError(f"T.{op.name} belongs in host code", call, "give it a name before the kernel")
        return compile_intrinsic(self, call)

    def load(self, node: BufferLoad) -> Thunk:
        site = self._access_site(node)
        return super().load(node) if site is None else site.load

    def _access_site(self, node: BufferLoad | BufferStore) -> AccessSite | None:
        first = first_indices(node) if self._on_device else None
        return None if first is None else AccessSite(self, self._splitter, node, first)

    def site(self, access: BufferLoad | BufferStore | AddressOf) -> CodeSite:
        data = access.buffer.data
        # A compare-and-swap loop starts from a plain load, and is right whichever value that gives.
        is_guess = isinstance(access, BufferLoad) and data in self._swapped
        is_idle = data.scope == "local" and bool(self._exits) and not any(data in each.inputs for each in self._exits)
        return CodeSite(access.span or self.span, is_atomic=is_guess, is_progress=not is_idle)

    def traps(self, division: Division) -> bool:
        """On a GPU a division gives some value. Lowering has put a check into each that the program asks for."""
        return super().traps(division) and not (self._on_device and self._services.is_simulator)

    def access_bytes(self, access: BufferLoad | BufferStore | AddressOf) -> int:
        index = access.indices[-1] if access.indices else None
        if not (self._on_device and self._services.is_simulator and isinstance(index, Ramp)):
            return 0
        is_one_instruction = ops.constant_value(index.stride) == 1 and access.buffer.scope() != "local"
        return index.lanes * access.buffer.dtype.bytes if is_one_instruction else 0

    def _add(self, command: Command) -> None:
        self._commands.append(command)
        self._spans.append(self.span)

    def _place(self, label: Label) -> None:
        label.pc = len(self._commands)

    @contextmanager
    def _scope(self) -> Iterator[Label]:
        outer, self._scope_end = self._scope_end, Label()
        yield self._scope_end
        self._place(self._scope_end)
        self._scope_end = outer

    def _set(self, key: object, value: Thunk, first: int | None = None) -> None:
        """A command that gives `key` a value. Its scope is from here, or from the pc `first`, to the scope's end."""
        start, end = len(self._commands) + 1 if first is None else first, self._scope_end
        self._add(Do(lambda threads: threads.assign(key, value(threads), range(start, end.pc))))

    def _bind(self, var: Var, value: Expr) -> None:
        self._set(var, self.compile(value))
        if self._on_device:
            self._splitter.bind(var, value)
        if axes := self._thread_axes(value):
            self._axes_of[var] = axes

    def _thread_axes(self, *values: Expr) -> tuple[ThreadAxis, ...]:
        found = {axis for value in values for var in walk(value, Var) for axis in self._axes_of.get(var, ())}
        return tuple(axis for axis in GRID_AXES + BLOCK_AXES if axis in found)

    def _declare(self, buffer: Buffer) -> None:
        self._set(buffer, buffers.view_of(self, buffer))

    def _statement(self, stmt: Stmt) -> None:
        self.span = stmt.span or self.span
        if not self._on_device and starts_kernel(stmt):
            self._add(Do(self._services.kernel(stmt)))
            return
        for operand in () if isinstance(stmt, While) else operands_of(stmt):  # A loop waits in each iteration.
            self._wait_if_needed(operand)
        match stmt:
            case Seq():
                for each in stmt:
                    self._statement(each)
            case Bind(var, value):
                self._bind(var, value)
            case Allocate(data, buffer):
                is_under_threads = any(axis in BLOCK_AXES for axis in self._entered)
                scope = scope_in_kernel(buffer, is_under_threads) if self._is_kernel else buffer.scope()
                self._scopes[data] = scope
                self._set(data, buffers.allocation(self, stmt, scope))
                self._declare(buffer)
            case Constant(data, buffer):
                self._set(data, buffers.constant(stmt))
                self._declare(buffer)
            case DeclBuffer(buffer):
                self._declare(buffer)
            case MatchBuffer():
                values = buffers.matched_view(self, stmt)
                for key in (*stmt.sizes, stmt.data, stmt.buffer):
                    self._set(key, lambda threads, key=key: values(threads)[key])  # type: ignore[misc]
            case BufferStore():
                self._store(stmt)
            case Evaluate(value) if axes := self._axes_to_run_once_along(stmt):
                self._if(_is_first_along(axes), lambda: self._add(Do(self.compile(value))))
            case Evaluate(value):
                self._add(Do(self.compile(value)))
                if any(each.may_sleep for each in _instructions(value).values()):
                    self._add(Sleep())
            case Assert() | CheckArgument():
                self._check(stmt)
            case If(condition, then_body, else_body):
                self._if(self.compile(condition), lambda: self._statement(then_body), else_body)
            case For() | LaunchThread() if stmt.axis is not None and not stmt.axis.is_virtual:
                self._thread_loop(stmt, stmt.axis)
            case For(var, start, stop, body):
                self._loop(var, self.compile(start), self.compile(stop), lambda: self._statement(body))
            case LaunchThread(var, _, extent, body):
                zero = self.compile(ops.const(0, var.dtype))
                self._loop(var, zero, self.compile(extent), lambda: self._statement(body))
            case While():
                self._while(stmt)
            case Break() | Continue():
                latch, done = self._loops[-1]
                self._add(Branch(done if isinstance(stmt, Break) else latch))
            case Return(result):
                self._return(result)
            case Block():
                self._block(stmt)
            case AllReduce():
                axes = [axis for axis in self._thread_axes(*stmt.threads) if axis in BLOCK_AXES]
                self._add(Do(allreduce.all_reduce(self, stmt, axes)))
            case Gemm():
                self._add(Do(tiles.gemm(self, stmt)))
            case Attr() | DeviceRegion():
                self._statement(stmt.body)
            case LaunchKernel():
                self._add(Do(self._services.launch(stmt, self)))
            case _:
                raise NotImplementedError(type(stmt))

    def _axes_to_run_once_along(self, stmt: Evaluate) -> list[ThreadAxis]:
        """Outside a thread loop, threads that store in lock-step act as one. Atomics would each count."""
        module = self._services.module
        if not self._is_kernel or not only_stores(stmt.value, module):
            return []
        bound = {loop.axis for loop in walk(self._body, For, LaunchThread) if binds_thread(loop)}
        if bound <= set(self._entered):
            return []
        finder = AccessFinder(module)
        finder.find(self._body)  # For the memory that each view is in.
        roots = [root for each in finder.find(stmt) if each.is_write for root in finder.roots(each.root)]
        sharing = axes_that_share({self._scopes.get(root, root.scope) for root in roots})
        return [axis for axis in sharing if axis in bound and axis not in self._entered]

    def _wait_if_needed(self, value: Expr) -> None:
        if not (self._on_device and value.has_effect):
            return
        for call in walk(value, Call):
            if is_barrier(call):
                self._add(Barrier())
        for name, each in _instructions(value).items():
            if each.together > 1:
                self._add(Converge(each.together, name))

    def _store(self, store: BufferStore) -> None:
        value, axes = self.compile(store.value), self._reducing_along if store.buffer.scope() == "local" else ()
        if not axes and (site := self._access_site(store)):
            self._add(Do(lambda threads: site.store(threads, lanes_of(value(threads)))))
            return
        locations = self.locations(store)

        def run(threads: Threads) -> None:
            lanes = lanes_of(value(threads))
            for location, lane in zip(locations(threads), lanes, strict=True):
                if axes:
                    allreduce.store_in_all(threads, axes, location, lane)
                else:
                    access.store(threads, location, lane)

        self._add(Do(run))

    def _check(self, check: Assert | CheckArgument) -> None:
        condition = self.compile(check.condition)
        details = [self.compile(value) for value in getattr(check, "values", ())]

        def run(threads: Threads) -> None:
            if not threads.any(~condition(threads)):
                return
            if isinstance(check, CheckArgument):
                values = [int(detail(threads)) for detail in details]
                if check.position == check.WHOLE_CALL:
                    raise TirError(check.expected.format(*values), at=check)
                raise self._services.refuse(check, values, threads.arguments)
            raise TirError(assertion_text(check.message), at=check)

        self._add(Do(run))

    def _if(self, condition: Thunk, then_body: Callable[[], None], else_body: Seq | None = None) -> None:
        otherwise, done = Label(), Label()
        self._add(Branch(otherwise, condition))
        with self._scope():
            then_body()
        if else_body:
            self._add(Branch(done))
        self._place(otherwise)
        if else_body:
            with self._scope():
                self._statement(else_body)
        self._place(done)

    def _loop(self, var: object, start: Thunk, stop: Thunk, body: Callable[[], None]) -> None:
        head, latch, limit = Label(), Label(), object()
        with self._scope() as done:
            self._set(limit, stop)
            self._set(var, start)
            self._place(head)
            self._add(Branch(done, lambda threads: threads.values[var] < threads.values[limit]))
            with self._loop_body(latch, done):
                body()
            self._set(var, lambda threads: threads.values[var] + threads.values[var].dtype.type(1), head.pc)
            self._add(Branch(head))

    @contextmanager
    def _loop_body(self, latch: Label, done: Label) -> Iterator[None]:
        span = self.span
        self._loops.append((latch, done))
        with self._scope():
            yield
        self._loops.pop()
        self._place(latch)
        self.span = span

    def _while(self, loop: While) -> None:
        head, latch, done = Label(), Label(), Label()
        self._place(head)
        self._wait_if_needed(loop.condition)
        self._add(Branch(done, self.compile(loop.condition)))
        outer, own = self._exits, loop_exit(loop)
        is_polling = self._on_device and own.may_wait
        self._exits = [*outer, own] if is_polling or outer else outer
        with self._loop_body(latch, done):
            self._statement(loop.body)
        self._exits = outer
        self._add(Branch(head, is_polling=is_polling))
        self._place(done)

    def _thread_loop(self, loop: For | LaunchThread, axis: ThreadAxis) -> None:
        numpy_type, extent = loop.var.dtype.numpy, self.compile(loop.extent)
        start = self.compile(loop.start if isinstance(loop, For) else ops.const(0, loop.var.dtype))
        self._axes_of[loop.var] = () if ops.constant_value(loop.extent) == 1 else (axis,)

        def body() -> None:
            self._set(loop.var, lambda threads: start(threads) + threads.index[axis].astype(numpy_type))
            self._entered.append(axis)
            end = Label()
            with self._loop_body(end, end):
                self._statement(loop.body)
            self._entered.pop()

        self._if(lambda threads: threads.index[axis] < extent(threads), body)

    def _return(self, result: Expr | None) -> None:
        value = None if result is None else self.compile(result)

        def leave(threads: Threads) -> None:
            if self._is_kernel:
                threads.has_left |= threads.mask
            elif value is not None:
                new, old = value(threads), threads.values.get(RESULT)
                threads.values[RESULT] = new if old is None else merge(threads.mask, new, old)

        self._add(Do(leave))
        self._add(Branch(self._end))

    def _block(self, block: Block) -> None:
        reduce_axes = [axis for axis in block.axes if axis.kind is AxisKind.REDUCE]

        def contents() -> None:
            for axis in block.axes:
                self._bind(axis.var, axis.value)
            for stmt in block.buffers:
                self._statement(stmt)
            if (init := block.init) is not None:
                self._if(self.compile(init_condition(block)), lambda: self._statement(init))
            self._statement(block.body)

        def instance() -> None:
            self._if(self.compile(outer_predicate(block)), contents)

        across = self._thread_axes(*(axis.value for axis in reduce_axes))
        if any(axis in GRID_AXES for axis in across):
            refuse_reduction_across_blocks(block)
        across = tuple(axis for axis in across if axis in BLOCK_AXES)
        if across and not self._reducing_along:
            self._one_thread_at_a_time(across, instance)
        else:
            instance()

    def _one_thread_at_a_time(self, axes: Sequence[ThreadAxis], body: Callable[[], None]) -> None:
        """The threads that a block reduces across all update one element, so they take turns."""
        turn = object()

        def extents(threads: Threads) -> list[int]:
            return [threads.block_shape[BLOCK_AXES.index(axis)] for axis in axes]

        def is_my_turn(threads: Threads) -> Any:
            positions = [threads.each(threads.index[axis]) for axis in axes]
            return np.ravel_multi_index(positions, extents(threads)) == threads.values[turn]

        self._reducing_along = axes
        self._loop(
            turn, lambda _: np.int64(0), lambda threads: math.prod(extents(threads)), lambda: self._if(is_my_turn, body)
        )
        self._reducing_along = ()
