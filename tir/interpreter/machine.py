"""Running the functions of a module: host code on one thread, and kernels on a whole grid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tir.analysis.arguments import parameter_names, unpack_arguments, written_arguments
from tir.analysis.calls import callees_first
from tir.analysis.empty_reductions import with_empty_inits
from tir.analysis.launch import LaunchShape
from tir.analysis.overlap import overlap_rules
from tir.analysis.verify import faults_as_error, find_faults
from tir.errors import TirError, entry_point
from tir.interpreter.arguments import PackedArguments
from tir.interpreter.expressions import ExpressionCompiler, Thunk
from tir.interpreter.kernel import SimulatedKernel
from tir.interpreter.memory import Pointer
from tir.interpreter.scheduler import Bytecode, Scheduler
from tir.interpreter.statements import RESULT, StatementCompiler
from tir.interpreter.threads import Threads
from tir.interpreter.tiles import in_lock_step
from tir.ir import (
    BLOCK_AXES, GRID_AXES, HANDLE, CheckArgument, DeviceRegion, FunctionCall, IRModule, LaunchKernel, PrimFunc, Stmt,
    Var, ops, seq,
)  # fmt: skip
from tir.ir.function import OWN_BARRIERS, PACKED_PARAMS, as_module
from tir.runtime import torch_tensors
from tir.runtime.arguments import CPU, describe_all
from tir.runtime.signature import Failure, FailureKind, Signature
from tir.tvm_intrinsics import lower_tvm_calls


class Machine:
    """Compiles each function of a module once, when it is first needed.

    A machine that `is_lazy` compiles only the device regions that run. It may then refuse one after others have run.
    """

    def __init__(
        self,
        module: IRModule,
        is_simulator: bool = False,
        is_checked: bool = True,
        has_barriers: bool = False,
        is_lazy: bool = False,
    ) -> None:
        self.module, self.is_simulator, self.is_checked, self._is_lazy = module, is_simulator, is_checked, is_lazy
        # Until its barriers have been inserted, a block's threads are in lock-step by definition.
        self.finds_races = is_checked and (is_simulator or has_barriers)
        self._kernels: dict[str, SimulatedKernel] = {}
        self._programs: dict[tuple[str, bool], Bytecode] = {}
        self._signature = Signature("", ())
        self._has_own_barriers = False  # The entry says so of all its kernels.

    def named_kernel(self, name: str) -> SimulatedKernel:
        if name not in self._kernels:
            func = self._callee(name)
            self._kernels[name] = SimulatedKernel(self, func.body, func.attrs, func.buffers)
        return self._kernels[name]

    def _callee(self, name: str) -> PrimFunc:
        if name not in self.module:
            hint = "interpret the whole module, not one function of it"
            raise TirError(f"there is no function `{name}` to call", hint=hint)
        func = self.module[name]
        for size in func.sizes:
            message = f"`{name}` is called with pointers, which do not determine `{size.name}`"
            raise TirError(message, size, "make it a parameter")
        return func

    def kernel(self, region: Stmt) -> Callable[[Threads], None]:
        own = region.attrs if isinstance(region, DeviceRegion) else {}

        @functools.cache
        def starter() -> Callable[[Threads], None]:
            return self._starter(region, SimulatedKernel(self, region, {OWN_BARRIERS: self._has_own_barriers, **own}))

        return (lambda host: starter()(host)) if self._is_lazy else starter()

    def _starter(self, body: Stmt, kernel: SimulatedKernel) -> Callable[[Threads], None]:
        """Starts a kernel on the grid that its own thread bindings ask for."""
        compiler, extents = StatementCompiler(self, on_device=False), LaunchShape(body).extents()
        sizes = [compiler.compile(extents.get(axis, ops.as_expr(1))) for axis in GRID_AXES + BLOCK_AXES]

        def start(host: Threads) -> None:
            # Code outside a binding runs even if that binding has no threads.
            shape = [max(int(size(host)), 1) for size in sizes]
            kernel.run(shape[:3], shape[3:], host.values)

        return start

    def launch(self, launch: LaunchKernel, compiler: ExpressionCompiler) -> Callable[[Threads], None]:
        kernel, params = self.named_kernel(launch.kernel), self.module[launch.kernel].params
        sizes, args = ([compiler.compile(each) for each in part] for part in (launch.grid + launch.block, launch.args))

        def start(host: Threads) -> None:
            shape = [int(size(host)) for size in sizes]
            kernel.run(shape[:3], shape[3:], {param: arg(host) for param, arg in zip(params, args, strict=True)})

        return start

    def call(self, call: FunctionCall, compiler: ExpressionCompiler, on_device: bool) -> Thunk:
        func, args = self._callee(call.callee), [compiler.compile(arg) for arg in call.args]
        key = (func.name, on_device)
        if func.is_kernel and not on_device:
            enter = self._starter(func.body, self.named_kernel(func.name))
        else:
            if key not in self._programs:
                self._programs[key] = StatementCompiler(self, on_device).bytecode(func.body, func.buffers)

            def enter(threads: Threads) -> None:
                Scheduler(self._programs[key], threads).run()

        def run(threads: Threads) -> Any:
            outer = threads.values
            threads.values = {param: arg(threads) for param, arg in zip(func.params, args, strict=True)}
            enter(threads)
            inner, threads.values = threads.values, outer
            return _result(func, inner)

        return run

    def refuse(self, check: CheckArgument, details: Sequence[int], arguments: list[object]) -> TirError:
        failure = Failure(FailureKind.ARGUMENT, check.expected, check.span, check.position)
        error = self._signature.argument_error(failure, details, arguments, CPU)
        error.hint = error.hint and error.hint.replace('build for "cuda"', "build it for the GPU")
        return error

    def entry(self, func: PrimFunc) -> Callable[[Sequence[object]], Any]:
        """A machine has one entry, which may be called many times."""
        if PACKED_PARAMS in func.attrs:
            names, packed, body = func.attrs[PACKED_PARAMS], func.params[0], func.body
        else:
            names, packed = parameter_names(func), Var("args", HANDLE)
            body = seq(unpack_arguments(func, packed, overlap_rules(func, self.module), self.module), func.body)
        self._signature = Signature(func.name, tuple(names))
        self._has_own_barriers = bool(func.attrs.get(OWN_BARRIERS))
        code, written = StatementCompiler(self, on_device=False).bytecode(body), written_arguments(body)

        def run(args: Sequence[object]) -> Any:
            self._signature.check_count(args)
            host = Threads()
            host.arguments = describe_all(args)
            host.values[packed] = PackedArguments(host.arguments)
            torch_tensors.mark_written(args[position] for position in written)
            with np.errstate(all="ignore"):
                Scheduler(code, host).run()
            return _to_python(func, _result(func, host.values))

        return run


def _to_python(func: PrimFunc, result: Any) -> Any:
    if isinstance(result, Pointer | list):
        raise TirError(f"`{func.name}` returns {func.return_type}, which cannot be returned to Python", at=func)
    if result is None:
        return None
    return float(result) if func.return_type.is_float else result.item()


def _result(func: PrimFunc, values: dict[object, Any]) -> Any:
    if func.return_type.bits and RESULT not in values:
        raise TirError(f"`{func.name}` ended without returning a value", at=func)
    return values.get(RESULT)


@entry_point
def interpret(program: PrimFunc | IRModule, *args: object) -> Any:
    """Run a function, or the "main" of a module, on host arrays, and give what it returns.

    This is the reference meaning of a program at any stage of lowering. The threads of a block run in lock-step.
    """
    module = as_module(program)
    if faults := find_faults(program, may_share_symbols=True):
        raise faults_as_error(faults)
    callees_first(module)
    return prepare_function(module, next(iter(module)) if isinstance(program, PrimFunc) else "main")(args)


@entry_point
def prepare_function(
    module: IRModule, name: str, has_barriers: bool = False, is_lazy: bool = False
) -> Callable[[Sequence[object]], Any]:
    """What runs a function of a module that is known to be well-formed. It may be called many times."""
    module = module.with_functions([with_empty_inits(in_lock_step(lower_tvm_calls(func))) for func in module.values()])
    return entry_point(Machine(module, has_barriers=has_barriers, is_lazy=is_lazy).entry(module[name]))
