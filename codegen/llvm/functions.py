"""The functions of a module in LLVM IR."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from tir.analysis.calls import callees, reachable
from tir.analysis.symbols import free_vars
from tir.codegen.common import Failures, ascii_name, not_lowered
from tir.codegen.llvm.emitter import Emitter, value_type
from tir.codegen.llvm.launch import KernelRecord, report_earlier_failure
from tir.codegen.llvm.memory import indexed_by_variables
from tir.codegen.llvm.statements import StatementWriter
from tir.ir import CheckArgument, FloatImm, IRModule, PrimFunc, Seq, Stmt, Var, seq, walk
from tir.ir.function import PACKED_PARAMS
from tir.runtime.native import I32, POINTER
from tir.runtime.signature import FailureKind
from tir.transforms.legalize_arithmetic import legalize_arithmetic


class HostCode(NamedTuple):
    text: str
    symbols: dict[str, str]  # For each entry.
    imports: list[str]  # The functions that it calls and does not define.


def generate_host(
    module: IRModule, kernels: Mapping[str, KernelRecord], failures: Failures, fast_math: bool
) -> HostCode:
    """An entry is `int32 (Call *, Argument *)`. Any other function is `int32 (Call *, result *, parameters...)`."""
    entries = [name for name, func in module.items() if PACKED_PARAMS in func.attrs]
    if not entries:
        raise not_lowered(module.entries()[0], "an entry with unpacked parameters")
    # LLVM would take a mask of -inf for poison.
    has_infinity = any(not math.isfinite(each.value) for func in module.values() for each in walk(func, FloatImm))
    writer = _ModuleWriter(kernels, failures, fast_math and not has_infinity)
    for name in reachable(module, entries, through_kernels=False):
        func = legalize_arithmetic(module[name], gpu=None)
        if name not in entries:
            writer.write_callee(func)
        elif kernels:
            writer.write_launching_entry(func)
        else:
            writer.write_computing_entry(func)
    imports = [function.name for function in writer.output.functions if function.is_declaration]
    return HostCode(str(writer.output), {name: writer.functions[name].name for name in entries}, imports)


def _checks_one_argument(stmt: Stmt) -> bool:
    return isinstance(stmt, CheckArgument) and stmt.position != stmt.WHOLE_CALL


class _ModuleWriter:
    def __init__(self, kernels: Mapping[str, KernelRecord], failures: Failures, fast_math: bool) -> None:
        self._kernels, self._failures, self._fast_math = kernels, failures, fast_math
        self.output = ir.Module("tir")
        self.functions: dict[str, Any] = {}
        self._stack_used: dict[str, int] = {}

    def write_callee(self, func: PrimFunc) -> None:
        e = self._start(ascii_name(func.name), func.params, takes_result=True)
        e.b.function.linkage = "internal"
        self._finish(e, func, func.body, result=e.b.function.args[1])
        self.functions[func.name] = e.b.function

    def write_launching_entry(self, func: PrimFunc) -> None:
        e = self._start(ascii_name(func.name), func.params)
        if any(kernel.has_checks for kernel in self._kernels.values()):
            report_earlier_failure(e)
        self._finish(e, func, func.body)
        self.functions[func.name] = e.b.function

    def write_computing_entry(self, func: PrimFunc) -> None:
        """The checks stand in a function of their own, since optimising them would take a third of a small build."""
        count = max((at + 1 for at, stmt in enumerate(func.body) if _checks_one_argument(stmt)), default=0)
        checks, work = seq(func.body.stmts[:count]), seq(func.body.stmts[count:])
        passed = free_vars(work)
        entry = self._start(ascii_name(func.name), func.params)
        body = self._start(f"{ascii_name(func.name)}.body", passed)
        body.b.function.linkage = "internal"
        entry.b.function.attributes.add("noinline")
        entry.b.function.attributes.add("optnone")

        StatementWriter(entry, self.functions, self._kernels).sequence(checks)
        entry.leave(entry.b.call(body.b.function, [entry.call, *[entry.values[var] for var in passed]]))
        entry.finish()
        for stmt in checks:
            body.analyzer.learn(stmt)
        self._finish(body, func, work)
        self.functions[func.name] = entry.b.function

    def _start(self, name: str, params: Sequence[Var], takes_result: bool = False) -> Emitter:
        leading = [POINTER, POINTER] if takes_result else [POINTER]
        kind = ir.FunctionType(I32, leading + [value_type(param.dtype) for param in params])
        # With the dot, the name clashes with no C function's.
        function = ir.Function(self.output, kind, self.output.get_unique_name(f"tir.{name}"))
        function.attributes.add("nounwind")
        e = Emitter(function, self._failures, self._fast_math)
        e.call.name = "call"
        for param, arg in zip(params, function.args[len(leading) :], strict=True):
            arg.name = ascii_name(param.name)
            e.values[param] = arg
        return e

    def _finish(self, e: Emitter, func: PrimFunc, body: Seq, result: Any = None) -> None:
        e.stack_used = max((self._stack_used.get(name, 0) for name in callees(func)), default=0)
        e.in_memory = indexed_by_variables(body)
        StatementWriter(e, self.functions, self._kernels, result).sequence(body)
        self._stack_used[func.name] = e.stack_used
        if func.return_type.bits:
            e.leave(e.failure(FailureKind.PLAIN, f"`{func.name}` ended without returning a value", func.span))
        e.finish()
