"""Choosing the target of a build. `tir.ir.target` describes the targets."""

from collections.abc import Mapping
from typing import Any

from tir.ir import DeviceRegion, IRModule, PrimFunc, Target, rewrite
from tir.ir.function import IS_KERNEL, TARGET
from tir.runtime.cuda import current_arch
from tir.transforms.base import prim_func_pass

TargetLike = str | Mapping[str, Any] | Target


def resolve_target(description: TargetLike | None, module: IRModule | None = None) -> Target:
    """One of our targets, with its architecture filled in. Without a description, the module's own, or "llvm"."""
    if description is None:
        stated = [func.target for func in (module or {}).values() if func.target]
        description = next((each for each in stated if each.is_gpu), stated[0] if stated else "llvm")
    return Target.of(description).resolved(current_arch)


@prim_func_pass
def BindTarget(func: PrimFunc, target: TargetLike) -> PrimFunc:
    """Record the target in each function, for the passes that depend on it. It replaces those that are stated."""
    if IS_KERNEL in func.attrs and not func.is_kernel:
        func = func.without_attr(IS_KERNEL)
    func = rewrite(func, {DeviceRegion: lambda region: region.replace(target=None)})
    return func.with_attr(TARGET, Target.of(target))
