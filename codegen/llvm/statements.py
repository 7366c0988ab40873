"""The body of one function in LLVM IR."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from llvmlite import ir

from tir.analysis.symbols import free_vars
from tir.codegen.common import ascii_name, flat_index, not_lowered
from tir.codegen.llvm import arithmetic
from tir.codegen.llvm.emitter import Emitter, constant
from tir.codegen.llvm.expressions import ExpressionWriter
from tir.codegen.llvm.launch import KernelRecord, launch
from tir.codegen.llvm.memory import Allocator
from tir.ir import (
    FLOAT64, INT64, Allocate, Assert, Attr, Bind, Break, BufferStore, CheckArgument, Constant, Continue, DeclBuffer,
    Evaluate, Expr, For, ForKind, If, LaunchKernel, Return, Seq, Stmt, Var, While,
)  # fmt: skip
from tir.ir.stmt import KEEP_ROLLED
from tir.runtime.abi import CallWord, Pool
from tir.runtime.native import I1, I32, I64, POINTER, VOID
from tir.runtime.signature import FailureKind, assertion_text


class StatementWriter:
    """`result` is where a `return` leaves its value. Without one, it goes to the record of the call."""

    def __init__(
        self, e: Emitter, functions: Mapping[str, Any], kernels: Mapping[str, KernelRecord], result: Any = None
    ) -> None:
        self._e, self._b, self._kernels, self._result = e, e.b, kernels, result
        self._functions = functions
        self._expressions = ExpressionWriter(e, functions)
        self._value = self._expressions.value
        self._allocator = Allocator(e, self._expressions)
        self._loops: list[tuple[Any, Any]] = []  # Where `continue` and `break` go.

    def sequence(self, body: Seq) -> None:
        releases: list[Callable[[], None]] = []
        with self._e.analyzer.scope():
            for stmt in body:
                self._e.span = stmt.span or self._e.span
                if isinstance(stmt, Allocate):
                    self._e.values[stmt.data], release = self._allocator.allocate(stmt)
                    releases += [release] if release else []
                else:
                    self._statement(stmt)
                self._e.analyzer.learn(stmt)
        for release in reversed(releases):
            release()

    def _statement(self, stmt: Stmt) -> None:
        e, b = self._e, self._b
        match stmt:
            case Bind(var, value):
                e.values[var] = self._value(value)
            case DeclBuffer():
                pass
            case Constant(data, buffer, values):
                e.values[data] = e.constant_bytes(np.array(values, buffer.dtype.numpy).tobytes())
            case BufferStore(buffer, value, indices):
                self._expressions.store(buffer, flat_index(buffer, indices), value)
            case Evaluate(value):
                self._value(value)
            case Assert(condition, message):
                e.leave_unless(self._value(condition), e.failure(FailureKind.PLAIN, assertion_text(message)))
            case CheckArgument(condition, position, expected, values):
                kind = FailureKind.DETAILED if position == stmt.WHOLE_CALL else FailureKind.ARGUMENT
                failure = e.failure(kind, expected, position=position)
                e.leave_unless(
                    self._value(condition), failure, lambda: [self._expressions.word(value) for value in values]
                )
            case If():
                self._if(stmt)
            # Launches come in order on one stream, from the thread that has its context.
            case For(kind=ForKind.PARALLEL) if not self._kernels:
                self._parallel(stmt)
            case For() if stmt.axis is None:
                self._for(stmt, self._value(stmt.start), self._value(stmt.stop))
            case While(condition, body):
                # Or else LLVM may drop the call of a function whose endless loop it has emptied.
                keep = functools.partial(e.call_external, "llvm.sideeffect", VOID)
                self._loop("while", lambda: self._value(condition), lambda: self._when(condition, True, body), keep)
            case Break() | Continue():
                latch, done = self._loops[-1]
                b.branch(done if isinstance(stmt, Break) else latch)
                b.position_at_end(b.append_basic_block("after_jump"))
            case Return(result):
                self._return(result)
            case LaunchKernel():
                launch(e, self._expressions, self._allocator, stmt, self._kernels[stmt.kernel])
            case Attr():
                self.sequence(stmt.body)
            case _:
                raise not_lowered(stmt)

    def _when(self, condition: Expr, is_true: bool, body: Seq) -> None:
        with self._e.analyzer.assuming(condition, is_true):
            self.sequence(body)

    def _if(self, branch: If) -> None:
        b = self._b
        then_block, else_block, done = (b.append_basic_block(name) for name in ("then", "else", "end_if"))
        b.cbranch(self._value(branch.condition), then_block, else_block)
        for block, is_true, body in ((then_block, True, branch.then_body), (else_block, False, branch.else_body)):
            b.position_at_end(block)
            self._when(branch.condition, is_true, body)
            b.branch(done)
        b.position_at_end(done)

    def _parallel(self, loop: For) -> None:
        e, b, dtype = self._e, self._b, loop.var.dtype
        start, stop = self._value(loop.start), self._value(loop.stop)
        captured = [var for var in free_vars(loop.body) if var is not loop.var and var in e.values]
        values = [start, *(e.values[var] for var in captured)]
        record = ir.LiteralStructType([value.type for value in values])(ir.Undefined)
        for position, value in enumerate(values):
            record = b.insert_value(record, value, position)
        worker = e.outline(ascii_name(loop.var.name), POINTER, POINTER)
        StatementWriter(worker, self._functions, self._kernels)._worker(loop, captured, record.type)
        worker.b.function.attributes.add("noinline")
        e.stack_used = worker.stack_used
        with b.if_then(arithmetic.compare(e, "<", dtype, start, stop), likely=True):
            count = b.sub(e.resize(stop, dtype), e.resize(start, dtype))
            given, outcome = b.variable(record), b.slot(I32)
            with b.if_else(b.equal(count, 1)) as (alone, shared):
                with alone:
                    b.store(b.call(worker.b.function, [e.call, given, POINTER(None)]), outcome)
                with shared:
                    function = b.bitcast(worker.b.function, POINTER)
                    b.store(e.call_external(Pool.RUN, I32, e.call, function, given, count), outcome)
            status = b.load(outcome, typ=I32)
            e.leave_unless(b.equal(status, 0), status)

    def _worker(self, loop: For, captured: list[Var], record_type: Any) -> None:
        """What each thread of a parallel loop runs. Its scratch buffers serve all the ranges that it claims.

        A loop of one iteration has no job, and spares itself the pool's atomic operations.
        """
        e, b = self._e, self._b
        _, given, job = b.function.args
        record, claimed = b.load(given, typ=record_type), b.slot(I64, 2)
        start = b.extract_value(record, 0)
        for position, var in enumerate(captured, 1):
            e.values[var] = b.extract_value(record, position, ascii_name(var.name))
        for at in range(2):
            b.write(claimed, at, I64(at))
        has_range = b.variable(I1(False))

        def claim() -> Any:
            with b.if_else(b.not_null(job)) as (shared, alone):
                with shared:
                    b.store(e.call_external(Pool.CLAIM, I1, job, e.call, claimed), has_range)
                with alone:
                    b.store(b.not_(b.load(has_range, typ=I1)), has_range)
            return b.load(has_range, typ=I1)

        with b.while_loop(claim):
            first, end = (b.add(start, e.resize(b.read(claimed, at), INT64, loop.var.dtype)) for at in range(2))
            self._for(loop, first, end)
        e.finish()

    def _for(self, loop: For, start: Any, stop: Any) -> None:
        e, b, dtype = self._e, self._b, loop.var.dtype
        counter, name = b.variable(start), ascii_name(loop.var.name)

        def is_unfinished() -> Any:
            e.values[loop.var] = b.load(counter, name, typ=start.type)
            return arithmetic.compare(e, "<", dtype, e.values[loop.var], stop)

        def body() -> None:
            with e.analyzer.inside(loop):
                self.sequence(loop.body)

        def increment() -> None:
            b.store(b.add(e.values[loop.var], constant(1, dtype), flags=["nsw" if dtype.is_signed else "nuw"]), counter)

        self._loop(name, is_unfinished, body, increment, bool(loop.annotations.get(KEEP_ROLLED)))

    def _loop(
        self,
        name: str,
        condition: Callable[[], Any],
        body: Callable[[], None],
        latch_code: Callable[[], None],
        keeps_rolled: bool = False,
    ) -> None:
        b = self._b
        head, inside, latch, done = (
            b.append_basic_block(f"{name}.{part}") for part in ("head", "body", "next", "done")
        )
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(condition(), inside, done)
        b.position_at_end(inside)
        self._loops.append((latch, done))
        body()
        self._loops.pop()
        b.branch(latch)
        b.position_at_end(latch)
        latch_code()
        b.branch(head).set_metadata("llvm.loop", _loop_options(self._e.module, keeps_rolled))
        b.position_at_end(done)

    def _return(self, result: Expr | None) -> None:
        if result is not None and self._result is not None:
            self._b.store(self._value(result), self._result)
        elif result is not None:
            wide = FLOAT64 if result.dtype.is_float else INT64
            value = arithmetic.cast(self._e, self._value(result), result.dtype, wide)
            self._b.write(self._e.call, CallWord.RESULT, value)
        self._e.leave()


def _loop_options(module: Any, keeps_rolled: bool) -> Any:
    """Once vectorised, a loop is left alone. It is interleaved already, and unrolling it more only slows the build."""
    vectorised = module.add_metadata(["llvm.loop.isvectorized", I32(1)])
    rolled = module.add_metadata(["llvm.loop.unroll.disable"])
    options = module.add_metadata(["llvm.loop.vectorize.followup_all", vectorised, rolled])
    # LLVM tells loops apart by a node that refers to itself, which `add_metadata` cannot make.
    identity = ir.MDValue(module, (), str(len(module.metadata)))
    identity.operands = (identity, vectorised, rolled) if keeps_rolled else (identity, options)
    return identity
