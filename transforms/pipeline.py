"""The passes in the order in which a program goes through them."""

from collections.abc import Callable

from tir.analysis.verify import faults_as_error, find_faults
from tir.errors import TirError, entry_point
from tir.ir import IRModule, PrimFunc, Target
from tir.ir.function import as_module
from tir.recursion import reserves_stack
from tir.transforms.autoschedule import AutoSchedule
from tir.transforms.base import PassContext, Sequential
from tir.transforms.common_subexpr_elim import CommonSubexprElimTIR
from tir.transforms.compact_buffers import CompactBufferAllocation
from tir.transforms.compact_viewed_buffers import CompactViewedBuffers
from tir.transforms.flatten_buffer import FlattenBuffer
from tir.transforms.form_tile_kernels import FormTileKernels
from tir.transforms.inject_virtual_thread import InjectVirtualThread
from tir.transforms.inline_private_functions import InlinePrivateFunctions
from tir.transforms.insert_checks import InsertChecks, InsertViewChecks
from tir.transforms.legalize_half import LegalizeHalfPrecision
from tir.transforms.lower_blocks import LowerInitBlock, LowerMatchBuffer, LowerOpaqueBlock
from tir.transforms.lower_cross_thread_reduction import LowerCrossThreadReduction
from tir.transforms.lower_device_vectors import LowerDeviceVectors
from tir.transforms.lower_intrin import LowerIntrin, LowerTensorCoreCalls
from tir.transforms.lower_thread_allreduce import LowerThreadAllreduce
from tir.transforms.make_packed_api import AnnotateOverlap, MakePackedAPI
from tir.transforms.narrow_data_type import NarrowDataType
from tir.transforms.pack_nibbles import PackNibbles
from tir.transforms.place_allocations import PlanAndUpdateBufferAllocationLocation
from tir.transforms.round_shared_products import RoundSharedProducts
from tir.transforms.serialize_dependent_loops import SerializeDependentLoops
from tir.transforms.shared_memory import LowerWarpMemory, MergeSharedMemoryAllocations
from tir.transforms.simplify import RemoveNoOp, Simplify
from tir.transforms.specialize_kernels import SpecializeKernels
from tir.transforms.split_host_device import AnnotateDeviceRegions, ConvertSSA, LowerDeviceKernelLaunch, SplitHostDevice
from tir.transforms.storage_rewrite import StorageRewrite
from tir.transforms.targets import BindTarget, TargetLike, resolve_target
from tir.transforms.thread_sync import ThreadSync
from tir.transforms.tile.epilogue import StageEpilogues
from tir.transforms.tile.gemm_waits import PlaceGemmWaits
from tir.transforms.tile.infer_layouts import InferLayouts
from tir.transforms.tile.legalize import LegalizeTileOps
from tir.transforms.tile.lower import LowerTileOps
from tir.transforms.tile.pipeline_loops import PipelineLoops
from tir.transforms.tile.shared_memory import PlanSharedMemory
from tir.transforms.tile.specialize_warps import SpecializeWarps
from tir.transforms.unify_thread_binding import UnifyThreadBinding
from tir.transforms.unroll_loop import ApplyUnrollPragmas, UnrollLoop
from tir.transforms.unswitch_loops import HoistChecks, HoistIfThenElse
from tir.transforms.vectorize_loop import VectorizeLoop
from tir.transforms.verify_accesses import VerifyBounds, VerifyInitialized
from tir.transforms.verify_gpu_code import VerifyGPUCode, VerifyMemory
from tir.transforms.verify_supported import VerifySupported

# Without these, a module would be handed code or memory of the wrong device.
_INDISPENSABLE = (BindTarget, VerifySupported, VerifyMemory)


def default_pipeline(target: TargetLike) -> Sequential:
    """What `tir.lower` runs. It is the same for every target: a pass with nothing to do returns at once."""
    return Sequential(
        [
            BindTarget(resolve_target(target)),
            LowerTensorCoreCalls(),
            VerifySupported(),
            VerifyBounds(),
            VerifyInitialized(),
            AutoSchedule(),
            ApplyUnrollPragmas(),
            CompactViewedBuffers(),
            FormTileKernels(),
            # From tiles to threads.
            LegalizeTileOps(),
            InferLayouts(),
            StageEpilogues(),
            SpecializeWarps(),
            PipelineLoops(),
            PlaceGemmWaits(),
            PlanSharedMemory(),
            LowerTileOps(),
            RoundSharedProducts(),
            # From blocks to plain loops.
            LowerCrossThreadReduction(),
            LowerInitBlock(),
            InsertViewChecks(),
            LowerMatchBuffer(),
            LowerOpaqueBlock(),
            InlinePrivateFunctions(),
            InsertChecks(),
            # Threads are unified and buffers are placed before indices are flattened.
            AnnotateOverlap(),
            PlanAndUpdateBufferAllocationLocation(),
            UnifyThreadBinding(),
            CompactBufferAllocation(),
            SerializeDependentLoops(),
            LowerWarpMemory(),
            LowerThreadAllreduce(),
            FlattenBuffer(),
            InjectVirtualThread(),
            StorageRewrite(),
            NarrowDataType(),
            Simplify(),
            # Barriers are planned before unrolling, on one copy of each loop's body.
            VectorizeLoop(),
            ThreadSync(),
            PackNibbles(),
            MergeSharedMemoryAllocations(),
            HoistIfThenElse(),
            UnrollLoop(),
            Simplify(),
            RemoveNoOp(),
            HoistChecks(),
            # Down to the operations that the back ends have.
            LowerIntrin(),
            LegalizeHalfPrecision(),
            CommonSubexprElimTIR(),
            # Host code and kernels are separated.
            AnnotateDeviceRegions(),
            SpecializeKernels(),
            LowerDeviceVectors(),
            SplitHostDevice(),
            ConvertSSA(),
            VerifyMemory(),
            MakePackedAPI(),
            LowerDeviceKernelLaunch(),
            VerifyGPUCode(),
        ],
        name="Lower",
    )


@entry_point
@reserves_stack
def lower(program: PrimFunc | IRModule, target: TargetLike | None = None) -> IRModule:
    """The module that code generation is given: host functions that take packed arguments, and their kernels."""
    module = as_module(program)
    return lower_module(module, resolve_target(target, module))


def lower_module(
    module: IRModule, target: Target, on_scheduled: Callable[[IRModule], object] | None = None
) -> IRModule:
    """`on_scheduled` is given the result of AutoSchedule, if that changes the module."""
    # A user may well put one function in a module twice, so sharing between functions is mended, not refused.
    if faults := find_faults(module, may_share_symbols=True):
        raise faults_as_error(faults)
    passes, context = default_pipeline(target), PassContext.current()
    context.check_names([each.name for each in passes.passes])
    for each in _INDISPENSABLE:
        if each.name in context.disabled_pass:
            raise TirError(f"the pass {each.name} cannot be disabled, since a build is not safe to run without it")
    lowered = module
    for stage in passes.passes:
        before, lowered = lowered, stage.run(lowered, context)
        if on_scheduled and stage.name == AutoSchedule.name and lowered is not before:
            on_scheduled(lowered)
    if faults := find_faults(lowered):
        fault = faults_as_error(faults)
        hint = "build under tir.transforms.PassContext(verify=True) to find the pass"
        raise TirError(f"lowering left ill-formed IR: {fault.message}", fault.span, hint)
    return lowered
