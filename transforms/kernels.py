"""Finding the kernels of a function and their launches, for the passes that rewrite them one by one."""

from collections.abc import Callable, Container

from tir.analysis.launch import split_launches, starts_kernel
from tir.arith import Analyzer, FactRewriter
from tir.ir import (
    BLOCK_AXES, GRID_AXES, DeviceRegion, For, LaunchThread, PrimFunc, Rewriter, Seq, Stmt, ThreadAxis, ops, seq,
)  # fmt: skip
from tir.ir.target import Gpu
from tir.ir.traversal import S


class _EachKernel(Rewriter):
    def __init__(self, transform: Callable[[Seq], Stmt], unless: str | None) -> None:
        super().__init__()
        self._transform, self._unless = transform, unless

    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        if self._unless and region.attrs.get(self._unless):
            return region
        return region.replace(body=_kept_if_same(region.body, self._transform(region.body)))

    def visit_for(self, stmt: For | LaunchThread) -> Stmt:
        if not starts_kernel(stmt):
            return self.visit_children(stmt)
        result = seq(self._transform(seq(stmt)))
        return result.stmts[0] if len(result) == 1 else result

    visit_launch_thread = visit_for


def _kept_if_same(old: Seq, new: Stmt) -> Seq:
    return old.replace(stmts=seq(new).stmts)


def rewrite_kernels(func: PrimFunc, transform: Callable[[Seq], Stmt], unless: str | None = None) -> PrimFunc:
    """Apply `transform` to the code of each kernel, at any stage of lowering, `unless` it has that attribute."""
    if unless and func.attrs.get(unless):
        return func
    if func.is_kernel:
        return func.replace(body=_kept_if_same(func.body, transform(func.body)))
    return _EachKernel(transform, unless).visit(func)


def launches_of_several(kernel: Seq, axes: Container[ThreadAxis]) -> list[LaunchThread]:
    """Those of a kernel's launches along `axes` that may have more than one thread."""
    return [each for each in split_launches(kernel)[0] if each.axis in axes and ops.constant_value(each.extent) != 1]


def enter_launch(analyzer: Analyzer, launch: LaunchThread, gpu: Gpu) -> None:
    """Add the range of a thread's index, which the GPU's limits bound even where the extent is symbolic."""
    analyzer.enter(launch)
    limit = dict(zip(GRID_AXES + BLOCK_AXES, gpu.max_grid + gpu.max_block, strict=True)).get(launch.axis)
    if limit is not None and limit <= launch.var.dtype.highest:
        analyzer.assume(ops.less(launch.var, limit))


class BackEndRewriter(FactRewriter):
    """Sees a lowered function as its back end does: that of `gpu`, or the host's if that is None.

    Device code evaluates neither its launch extents nor its buffers' layouts, so those stay as they are.
    """

    def __init__(self, gpu: Gpu | None) -> None:
        super().__init__()
        self.gpu = gpu

    def define(self, symbol: S) -> S:
        return symbol if self.gpu else super().define(symbol)

    def visit_launch_thread(self, launch: LaunchThread) -> Stmt:
        if self.gpu is None:
            return super().visit_launch_thread(launch)
        with self.analyzer.scope():
            enter_launch(self.analyzer, launch, self.gpu)
            return launch.replace(body=self.visit(launch.body))
