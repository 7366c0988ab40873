"""Automatic schedules: from plain loops and blocks to kernels.

stages.py takes each nest apart, regions.py and grouping.py decide what shares a kernel, and that is then a graph of
values (graph.py). The rules under gpu/ and cpu/ write the loops of a graph, on a GPU as tile programs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tir.analysis.calls import is_only_called_from_python
from tir.analysis.verify import faults_as_error, find_faults
from tir.errors import TirError, entry_point
from tir.ir import (
    AllReduce, DeviceRegion, For, ForKind, FunctionCall, IRModule, LaunchKernel, LaunchThread, PrimFunc, Target, Var,
    walk,
)  # fmt: skip
from tir.ir.function import IN_BOUNDS, IS_SCHEDULED, PACKED_PARAMS, as_module
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.cpu.program import schedule_for_host
from tir.transforms.autoschedule.gpu.bindings import without_block_bindings
from tir.transforms.autoschedule.gpu.program import GpuScheduler
from tir.transforms.base import PassContext, module_pass
from tir.transforms.inline_private_functions import InlinePrivateFunctions
from tir.transforms.insert_checks import sealed
from tir.transforms.targets import TargetLike, resolve_target


def is_unscheduled(func: PrimFunc) -> bool:
    if func.attrs.get(IS_SCHEDULED) or func.is_kernel or PACKED_PARAMS in func.attrs:
        return False
    is_parallel = func.contains(LaunchThread, DeviceRegion, LaunchKernel, AllReduce)
    return not is_parallel and all(loop.kind is ForKind.SERIAL for loop in walk(func, For))


def _plain_loops(func: PrimFunc, target: Target) -> PrimFunc:
    is_kept = func.attrs.get(IS_SCHEDULED) or func.is_kernel or PACKED_PARAMS in func.attrs or not target.is_gpu
    return func if is_kept else without_block_bindings(func)


def offered_candidates(
    func: PrimFunc, target: Target, expected: Mapping[Var, int] | None = None
) -> list[Sequence[Candidate[Any]]]:
    """Those of each choice that the rules meet in this function."""
    plain = _plain_loops(func, target)
    if not (target.is_gpu and is_unscheduled(plain)) or func.contains(FunctionCall):
        return []
    (scheduler := GpuScheduler(plain, target, expected)).run()
    return scheduler.choices.offered


def schedule_function(func: PrimFunc, target: Target, expected: Mapping[Var, int] | None = None) -> PrimFunc:
    """With the `expected` values of its sizes, and addresses of its arrays, the result asserts what it relies on."""
    if not target.is_gpu:
        return schedule_for_host(func, target, expected)
    return GpuScheduler(func, target, expected).run()


@module_pass
def AutoSchedule(module: IRModule) -> IRModule:
    """Schedule each function that is called from Python alone, and that has no schedule of its own."""

    def is_chosen(func: PrimFunc, plain: PrimFunc) -> bool:
        return is_unscheduled(plain) and is_only_called_from_python(func, module)

    if any(
        is_chosen(func, func) and func.contains(FunctionCall) and func.target and func.target.is_gpu
        for func in module.values()
    ):
        module = InlinePrivateFunctions().run(module, PassContext())
    changed = {
        name: schedule_function(plain, func.target)
        for name, func in module.items()
        if func.target and is_chosen(func, plain := _plain_loops(func, func.target)) and not func.contains(FunctionCall)
    }
    return (
        IRModule({**module, **changed}, module.attrs)
        if any(changed[name] is not module[name] for name in changed)
        else module
    )


@entry_point
def auto_schedule(func: PrimFunc, target: TargetLike | None = None) -> PrimFunc:
    """The function as `build` would schedule it for the target. One that has a schedule is returned as it is."""
    if not isinstance(func, PrimFunc):
        hint = (
            'pass one of its functions, as in mod["main"]'
            if isinstance(func, IRModule)
            else "decorate it with @T.prim_func"
        )
        raise TirError(f"auto_schedule takes a PrimFunc, not a {type(func).__name__}", hint=hint)
    if faults := find_faults(func):
        raise faults_as_error(faults)
    chosen = resolve_target(target, as_module(func))
    plain = _plain_loops(func, chosen)
    if not is_unscheduled(plain) or func.contains(FunctionCall):
        return func
    scheduled = schedule_function(plain, chosen)
    return scheduled if IN_BOUNDS in func.attrs else sealed(scheduled)
