"""Statements, kernels and whole modules in CUDA C++."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tir.analysis.accesses import Access, find_accesses
from tir.analysis.calls import callees, device_functions, reachable
from tir.analysis.launch import cluster_size
from tir.codegen.common import Failures, ascii_name, failure_text, flat_index, not_lowered
from tir.codegen.cuda.checks import comparison_type, conditions_to_defer, deferrable_checks, limits_of, may_deadlock
from tir.codegen.cuda.expressions import ExpressionPrinter, Level
from tir.codegen.cuda.helpers import definitions_for
from tir.codegen.cuda.ordering import (
    acquiring_atomics, leaves_wgmma_in_flight, opening_sync, wgmma_accumulators, with_pinned_registers,
)  # fmt: skip
from tir.codegen.cuda.spelling import c_type, is_reserved, literal, safe_stem, string_literal
from tir.codegen.cuda.user_code import imported_text, prelude
from tir.errors import Span
from tir.extern.sources import is_imported, sources_of
from tir.ir import (
    BLOCK_AXES, VOID, Allocate, Assert, Attr, Bind, Break, BufferStore, Call, Constant, Continue, DeclBuffer, Division,
    DType, Evaluate, For, ForKind, FunctionCall, If, IRModule, LaunchThread, PrimFunc, Return, Seq, Stmt, Var, While,
    ops, ptx, walk,
)  # fmt: skip
from tir.ir.checks import CHECK_INDEX, has_checks
from tir.ir.function import MIN_BLOCKS, PLAIN_STORES, READ_ONCE, RESTRICT, STARTS_EARLY
from tir.ir.node import HAS_EFFECT
from tir.ir.print_expr import NameTable
from tir.ir.stmt import KEEP_ROLLED, UNROLL_LATE
from tir.ir.target import Gpu, gpu_of
from tir.runtime.signature import FailureKind, assertion_text
from tir.transforms.kernels import enter_launch
from tir.transforms.legalize_arithmetic import legalize_arithmetic
from tir.transforms.shared_memory import alignment_in_kernel
from tir.transforms.verify_gpu_code import array_lengths

_LONG_UNROLLED = 16  # Iterations.


class DeviceCode(NamedTuple):
    text: str
    symbols: dict[str, str]  # For each kernel.
    has_checks: set[str]  # These functions take the mailbox after their own arguments.
    can_fail: set[str]  # The functions with assertions. Each takes a last argument where it leaves the status.
    spans: Sequence[Span | None] = ()  # For each line of the functions, which end the text, where it comes from.

    def with_line_directives(self) -> str:
        lines = self.text.split("\n")[:-1]
        for at, span in enumerate(self.spans, len(lines) - len(self.spans)):
            name, number = (span.source.name, span.line) if span else ("kernels.cu", at + 1)
            lines[at] = f"#line {number} {string_literal(name, also_plain='/_-<>')}\n{lines[at]}"
        return "\n".join(lines) + "\n"


def generate_device(module: IRModule, failures: Failures) -> DeviceCode:
    names, order = NameTable(is_reserved), device_functions(module)
    code = DeviceCode("", {}, set(), set())
    for name in order:
        # With the suffix, the name clashes with nothing that CUDA declares.
        suffix = "_kernel" if module[name].is_kernel else "_device"
        stem = safe_stem(ascii_name(name))
        code.symbols[name] = names.add(name, stem if suffix in stem else stem + suffix)
        if has_checks(module[name]) or code.has_checks.intersection(callees(module[name])):
            code.has_checks.add(name)
        if module[name].contains(Assert) or code.can_fail.intersection(callees(module[name])):
            code.can_fail.add(name)
    called = [reachable(module, [name]) for name in order if module[name].is_kernel and name in code.has_checks]
    trapping = {name for group in called if any(may_deadlock(module[each]) for each in group) for name in group}
    lines: list[tuple[str, Span | None]] = []
    for name in order:
        printer = _FunctionPrinter(module, module[name], code, name in trapping, failures)
        lines += [*[("", None)] * bool(lines), *printer.function()]
    bodies = "\n".join(text for text, _ in lines)
    own = [prelude(), imported_text(sources)] if (sources := sources_of(module.values())) else []
    return code._replace(
        text="\n\n".join([*definitions_for("\n".join([*own[:1], bodies])), *own, bodies]) + "\n" if order else "",
        symbols={name: symbol for name, symbol in code.symbols.items() if module[name].is_kernel},
        spans=[span for text, span in lines for _ in text.split("\n")],
    )


class _FunctionPrinter:
    def __init__(self, module: IRModule, func: PrimFunc, code: DeviceCode, traps: bool, failures: Failures) -> None:
        self._module, self._symbols, self._traps, self._failures = module, code.symbols, traps, failures
        self._gpu, self._has_checks, self._can_fail = gpu_of(func.target), code.has_checks, code.can_fail
        self._lengths = array_lengths(func)
        self._span = func.span or _first_span(func)  # Of the statement that is being written, or the last that has one.
        self._func = func = legalize_arithmetic(func, self._gpu)
        self._x = ExpressionPrinter(self._call, self._check, set(code.symbols.values()).__contains__)
        self._x.sources, self._x.acquires = sources_of(module.values()), acquiring_atomics(func, module)
        accesses = find_accesses(func.body, module, inlines_lets=False)
        self._written = {access.root for access in accesses if access.is_write}
        self._needs_alignment = {access.root for access in accesses if _needs_alignment(access)}
        self._accumulators, self._opening_sync = wgmma_accumulators(func), opening_sync(func)
        # Pointers to global memory, whose vector stores must not be split.
        self._global = set(func.params if func.is_kernel and not func.attrs.get(PLAIN_STORES) else ())
        self._lines: list[tuple[str, Span | None]] = []
        self._indent = ""
        self._allocated: list[Var] = []  # Those in scope.
        self._deferred: dict[int, str] | None = None  # In a loop with deferred checks, the maximum index of each.

    def _call(self, call: FunctionCall, args: list[str]) -> str:
        params = self._module[call.callee].params
        args = [
            f"({c_type(param.pointee) if param.pointee else 'void'}*){arg}"
            if param.dtype.is_handle and param.scope != ptx.TENSOR_MAP_SCOPE
            else arg
            for param, arg in zip(params, args, strict=True)
        ]
        if call.callee in self._has_checks:
            args.append("mailbox")
        if call.callee in self._can_fail:
            args.append("status")
        return f"{self._symbols[call.callee]}({', '.join(args)})"

    def _check(self, check: Call, operands: str) -> str:
        if self._deferred and id(check) in self._deferred:
            return f"clamp_index<{comparison_type(check)}>({self._deferred[id(check)]}, {operands})"
        text = f"a kernel of an earlier call stopped: {failure_text(check)}"
        number = self._failures.add(FailureKind.DEFERRED, text, check.span)
        options = [str(self._traps).lower(), *([comparison_type(check)] if check.op is CHECK_INDEX else [])]
        return f"{check.op.name}<{', '.join(options)}>(mailbox, {number}, {operands})"

    def _line(self, text: str) -> None:
        self._lines.append((textwrap.indent(text, self._indent), self._span))

    @contextmanager
    def _braces(self, header: str) -> Iterator[None]:
        self._line(f"{header} {{")
        self._indent, span = self._indent + "  ", self._span
        with self._x.names.scope(), self._x.analyzer.scope():
            yield
        self._indent, self._span = self._indent[:-2], span
        self._line("}")

    def function(self) -> list[tuple[str, Span | None]]:
        func, written = self._func, self._written
        is_dependent_launch = func.is_kernel and func.attrs.get(STARTS_EARLY)
        # NVRTC takes restricted data to be constant, and could read it before the wait.
        restricted = () if is_dependent_launch else func.attrs.get(RESTRICT, ())
        params = []
        for position, param in enumerate(func.params):
            if param.scope == ptx.TENSOR_MAP_SCOPE:
                kind = "__grid_constant__ TensorMap" if func.is_kernel else "TensorMap&"
                params.append(f"const {kind} {self._x.define(param)}")
                continue
            kind, name = self._x.declaration(param).rsplit(" ", 1)
            if position in restricted:
                kind = f"{kind} __restrict__" if param in written else f"const {kind} __restrict__"
                if position in func.attrs.get(READ_ONCE, ()) and param not in written:
                    self._x.read_once.add(param)
            params.append(f"{kind} {name}")
        if func.name in self._has_checks:
            params.append("long long* mailbox")
        if func.name in self._can_fail:
            params.append("int* status")
        if func.is_kernel:
            blocks = func.attrs.get(MIN_BLOCKS)
            bounds = str(_max_threads(func, self._gpu)) + ("" if blocks is None else f", {int(blocks)}")
            opening = f'extern "C" __global__ void __launch_bounds__({bounds})'
            if (cluster := cluster_size(func.attrs, func)) > 1:
                opening += f" __cluster_dims__({cluster}, 1, 1)"
        else:
            opening = f"__device__ {c_type(func.return_type)}"
        with self._braces(f"{opening} {self._symbols[func.name]}({', '.join(params)})"):
            if is_dependent_launch:
                self._line("wait_for_last_kernel();")
            self._sequence(func.body)
        return self._lines

    def _sequence(self, body: Seq) -> None:
        depth = len(self._allocated)
        for stmt in body:
            self._span = stmt.span or self._span
            self._statement(stmt)
            self._x.analyzer.learn(stmt)
        del self._allocated[depth:]

    def _statement(self, stmt: Stmt) -> None:
        x = self._x
        match stmt:
            case Bind(var, value):
                self._line(x.binding(var, value))
            case DeclBuffer():
                pass
            case Allocate():
                self._allocate(stmt)
                self._allocated.append(stmt.data)
            case Constant():
                self._constant(stmt)
            case BufferStore(buffer, value, indices) if value.dtype.lanes == 1:
                self._line(f"{x.element(buffer, flat_index(buffer, indices))} = {x.text(value)};")
            case BufferStore(buffer, value, indices):
                store = "store_global" if buffer.data in self._global and value.dtype.bytes == 16 else "store_vector"
                self._line(f"{store}({x.vector_address(buffer, flat_index(buffer, indices))}, {x.text(value)});")
            case Evaluate(Call(_, ptx.WGMMA_FENCE | ptx.WGMMA_WAIT) as call):
                live = [x.names[each] for each in self._allocated if each in self._accumulators]
                for line in with_pinned_registers(call, x.text(call), live):
                    self._line(line)
            case Evaluate() if stmt is self._opening_sync:
                self._line("cluster_sync_after_init();")
            case Evaluate(Call() as call) if is_imported(call, x.sources):
                self._line(f"{x.text(call.replace(dtype=VOID))};")  # An unused call often states a wrong type.
            case Evaluate(value):
                self._line(f"{x.text(value)};")
            case Assert(condition, message):
                # A trap would leave the whole CUDA context unusable.
                number = self._failures.add(FailureKind.PLAIN, assertion_text(message), stmt.span)
                self._line(f'if (!{x.text(condition, Level.UNARY)}) {{ *status = {number}; asm volatile("exit;"); }}')
            case If():
                self._if(stmt)
            case For() if stmt.axis is None and self._deferred is None and (checks := deferrable_checks(stmt)):
                self._for_with_deferred_checks(stmt, checks)
            case For() if stmt.axis is None:
                self._for(stmt)
            case While(condition, body):
                with self._braces(f"while ({x.text(condition)})"):
                    if not any(call.op.effects & HAS_EFFECT for call in walk(stmt, Call)):
                        self._line('asm volatile("");')  # C++ may assume that a loop with no side effect ends.
                    x.analyzer.assume(condition)
                    self._sequence(body)
            case Break() | Continue():
                self._line(f"{type(stmt).__name__.lower()};")
            case Return(result):
                self._line("return;" if result is None or self._func.is_kernel else f"return {x.text(result)};")
            case LaunchThread(var, axis, _, body) if not axis.is_virtual:
                enter_launch(x.analyzer, stmt, self._gpu)
                if any(used is var for used in walk(body, Var)):
                    self._line(f"{x.declaration(var, 'const ')} = {axis};")
                self._sequence(body)
            case Attr():
                self._sequence(stmt.body)
            case _:
                raise not_lowered(stmt)

    def _if(self, branch: If, keyword: str = "if") -> None:
        with self._braces(f"{keyword} ({self._x.branch_condition(branch)})"):
            self._x.analyzer.assume(branch.condition)
            self._sequence(branch.then_body)
        if not branch.else_body:
            return
        self._lines.pop()  # The closing brace goes on the line of the `else`.
        first, *others = branch.else_body
        with self._x.analyzer.assuming(branch.condition, False):
            if isinstance(first, If) and not others:
                self._if(first, "} else if")
                return
            with self._braces("} else"):
                loops = [each for each in branch.else_body if isinstance(each, For) and UNROLL_LATE in each.annotations]
                if any((ops.constant_value(each.extent) or 0) >= _LONG_UNROLLED for each in loops):
                    self._line('asm volatile("");')  # Or NVRTC may make selects of it, which the other side pays for.
                self._sequence(branch.else_body)

    def _for(self, loop: For) -> None:
        x = self._x
        start, stop = x.text(loop.start), x.text(loop.stop, Level.SUM)
        if loop.kind is ForKind.UNROLLED and ops.constant_value(loop.extent) is None:
            self._line("#pragma unroll 4")
        elif loop.annotations.get(UNROLL_LATE):
            self._line("#pragma unroll")
        elif loop.annotations.get(KEEP_ROLLED) or leaves_wgmma_in_flight(loop):
            self._line("#pragma unroll 1")
        with x.names.scope():
            first, name = f"{x.declaration(loop.var)} = {start}", x.names[loop.var]
            # NVRTC moves no division out of a loop, since it takes branches.
            if not loop.stop.is_pure or loop.stop.contains(Division):
                limit = x.names.fresh(f"{name}_stop")
                first, stop = f"{first}, {limit} = {stop}", limit
            with self._braces(f"for ({first}; {name} < {stop}; ++{name})"):
                x.analyzer.enter(loop)
                self._sequence(loop.body)

    def _for_with_deferred_checks(self, loop: For, checks: list[Call]) -> None:
        x, needs = self._x, conditions_to_defer(loop, checks)
        unproved = dict.fromkeys(x.text(each, Level.UNARY) for each in needs if not x.analyzer.can_prove(each))
        with self._braces(f"if ({' && '.join(unproved)})" if unproved else "/* The checks wait for the loop. */"):
            greatest = [x.names.fresh("greatest") for _ in checks]
            for check, name in zip(checks, greatest, strict=True):
                self._line(f"{comparison_type(check)} {name} = 0;")
            self._deferred = dict(zip(map(id, checks), greatest, strict=True))
            self._for(loop)
            self._deferred = {}
            for check, name in zip(checks, greatest, strict=True):
                self._line(f"{self._check(check, ', '.join([name, *map(x.text, limits_of(check))]))};")
        if unproved:
            self._lines.pop()
            with self._braces("} else"):
                self._for(loop)
        self._deferred = None

    def _constant(self, table: Constant) -> None:
        dtype, values = table.buffer.dtype, list(table.values)
        if dtype.is_float and not dtype.is_narrow_float and not all(map(math.isfinite, values)):
            # Infinity and NaN are not constants in NVRTC, so the table holds bits.
            floats, dtype = np.array(values, dtype.numpy), DType(f"uint{dtype.bits}")
            values = floats.view(dtype.numpy).tolist()
        self._x.pointees[table.data] = dtype
        name, listed = self._x.define(table.data), ", ".join(literal(value, dtype) for value in values)
        self._line(f"alignas(16) static const {c_type(dtype)} {name}[{max(len(values), 1)}] = {{{listed}}};")

    def _allocate(self, allocation: Allocate) -> None:
        x, buffer, data = self._x, allocation.buffer, allocation.data
        x.pointees[data], kind = buffer.dtype, c_type(buffer.dtype)
        alignment = f"__align__({alignment_in_kernel(allocation, self._gpu)})"
        name = x.define(data)
        if buffer.scope() == "shared.dyn":
            self._line(f"extern __shared__ {alignment} {kind} {name}[];")
        elif buffer.scope() == "shared":
            self._line(f"__shared__ {alignment} {kind} {name}[{self._lengths[data]}];")
        elif self._lengths[data] == 1:
            x.scalars[data] = name
            self._line(f"{kind} {name};")
        else:
            self._line(f"{alignment} " * (data in self._needs_alignment) + f"{kind} {name}[{self._lengths[data]}];")


def _first_span(func: PrimFunc) -> Span | None:
    return next((stmt.span for stmt in walk(func, Stmt) if stmt.span), None)


def _needs_alignment(access: Access) -> bool:
    """Whether it may move more than one element at once: as a vector, as another type, or through a pointer."""
    if access.buffer is None or access.buffer.dtype is not access.root.pointee:
        return True
    return any(index.dtype.lanes > 1 for index in access.indices or ())


def _max_threads(kernel: PrimFunc, gpu: Gpu) -> int:
    extents = [ops.constant_value(launch.extent) for launch in walk(kernel, LaunchThread) if launch.axis in BLOCK_AXES]
    # Without a bound the compiler may use so many registers that a full block cannot be launched.
    threads = gpu.max_threads if None in extents else math.prod(extent or 1 for extent in extents)
    return min(max(threads, 1), gpu.max_threads)
