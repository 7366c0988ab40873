"""Finding the faults that lowering would hide from "cuda-sim".

Once a buffer is flat, a column past the end is just the next row. A compacted buffer fits whatever indices it is
given, and one that reuses another's memory finds it written. Where any of that could happen, the simulator first
interprets the program as it was written, on copies of the arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

from tir.arith import FactRewriter
from tir.errors import TirError, entry_point
from tir.extern.functions import called_name
from tir.extern.printing import as_printf
from tir.interpreter.arguments import copy_arguments
from tir.interpreter.faults import MemoryFault
from tir.interpreter.machine import prepare_function
from tir.ir import (
    AddressOf, Allocate, BufferLoad, BufferStore, Call, DeclBuffer, DeviceRegion, Expr, IRModule, PrimFunc, Stmt,
    StringImm, Target, ops, rewrite, walk,
)  # fmt: skip
from tir.ir.function import OWN_BARRIERS, PACKED_PARAMS
from tir.ir.intrinsics import CALL_EXTERN, CALL_PURE_EXTERN, PRINT
from tir.transforms import AutoSchedule, BindTarget, PassContext, Sequential
from tir.transforms.flatten_buffer import is_flat
from tir.transforms.storage_rewrite import REUSED


class DryRun:
    def __init__(self, source: IRModule, scheduled: IRModule | None, lowered: IRModule, target: Target) -> None:
        self._written, self._scheduled, self._lowered, self._target = source, scheduled, lowered, target
        self._prepared: dict[tuple[str, bool], Callable[..., Any]] = {}

    @functools.cached_property
    def _source(self) -> IRModule:
        """With the automatic schedules applied, since plain loops would be interpreted one iteration at a time."""
        if self._scheduled is not None:
            return self._scheduled
        return Sequential([BindTarget(self._target), AutoSchedule()]).run(self._written, PassContext())

    @functools.cached_property
    @entry_point
    def _silent(self) -> IRModule:
        """Or else each line would be printed twice."""
        functions = {name: rewrite(func, {Call: _silenced}) for name, func in self._source.items()}
        return IRModule(functions, self._source.attrs)

    def before(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which is the entry `name` of the built module, with the dry run put before each call."""

        def call(*args: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if not keywords and self._is_needed:
                self._run(name, args)
            return function(*args, **keywords)

        return call

    def _run(self, name: str, args: tuple[Any, ...]) -> None:
        __tracebackhide__ = True
        fault = self._fault_in(name, args, is_silent=True)
        if fault and any(self._silent[key] is not func for key, func in self._source.items()):
            # The call itself will not run, and what it prints on the way to the fault may explain that.
            self._fault_in(name, args, is_silent=False)
        if fault:
            raise fault

    def _fault_in(self, name: str, args: tuple[Any, ...], is_silent: bool) -> MemoryFault | None:
        module, key = self._silent if is_silent else self._source, (name, is_silent)
        try:
            if key not in self._prepared:
                # With symbolic sizes, a call takes one or two of some dozens of kernels.
                self._prepared[key] = prepare_function(module, name, is_lazy=True)
            self._prepared[key](copy_arguments(args))
        except MemoryFault as fault:
            return fault
        except (TirError, MemoryError):
            pass  # The call itself will meet it, or else it is one of the interpreter's own limits.
        return None

    @functools.cached_property
    @entry_point
    def _is_needed(self) -> bool:
        allocations = (each for func in self._lowered.values() for each in walk(func, Allocate))
        if any(REUSED in allocation.annotations for allocation in allocations):
            return True
        return any(_UnprovedIndices(func).found for func in self._source.values() if PACKED_PARAMS not in func.attrs)


def _silenced(call: Call) -> Expr:
    if call.op is PRINT:
        return rewrite(as_printf(call, on_device=False), {Call: _silenced})
    if call.op in (CALL_EXTERN, CALL_PURE_EXTERN) and called_name(call) == "printf":
        return call.replace(args=(call.args[0], StringImm(""), *call.args[2:]))
    return call


class _UnprovedIndices(FactRewriter):
    """Looks for an index that is not provably in bounds, in a buffer that lowering may reshape."""

    def __init__(self, func: PrimFunc) -> None:
        super().__init__()
        self.found = False
        views = [each.buffer for each in walk(func, DeclBuffer)]
        self._kept = {buffer for buffer in (*func.buffers, *views) if is_flat(buffer)}
        self.visit(func)

    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        """A kernel for the tensor cores is slow to run and hard to prove, and lowering keeps its buffers' sizes."""
        is_exempt = region.attrs.get(OWN_BARRIERS) and any(call.op.feature for call in walk(region, Call))
        return region if is_exempt else self.visit_children(region)

    def visit_buffer_load(self, access: BufferLoad | BufferStore | AddressOf) -> BufferLoad | BufferStore | AddressOf:
        if not self.found and access.buffer not in self._kept:
            self.found = not all(map(self._is_in_bounds, access.indices, access.buffer.shape))
        return self.visit_children(access)

    visit_buffer_store = visit_address_of = visit_buffer_load

    def _is_in_bounds(self, index: Expr, extent: Expr) -> bool:
        lanes = [ops.extract(index, lane) for lane in range(index.dtype.lanes)] if index.dtype.lanes > 1 else [index]
        zero = ops.as_expr(0)
        return all(self.analyzer.is_at_most(zero, lane) and self.analyzer.is_at_most(lane, extent, 1) for lane in lanes)
