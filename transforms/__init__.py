"""Passes from IR to IR, and what it takes to write one. `pipeline.py` lists them in order."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tir.ir import Rewriter, Visitor, rewrite, walk
    from tir.transforms.autoschedule import AutoSchedule
    from tir.transforms.base import PassContext, Sequential, module_pass, prim_func_pass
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
    from tir.transforms.split_host_device import (
        AnnotateDeviceRegions,
        ConvertSSA,
        LowerDeviceKernelLaunch,
        SplitHostDevice,
    )
    from tir.transforms.storage_rewrite import StorageRewrite
    from tir.transforms.targets import BindTarget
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

__all__ = [
    "AnnotateDeviceRegions", "AnnotateOverlap", "ApplyUnrollPragmas", "AutoSchedule", "BindTarget",
    "CommonSubexprElimTIR", "CompactBufferAllocation", "CompactViewedBuffers", "ConvertSSA", "FlattenBuffer",
    "FormTileKernels", "HoistChecks", "HoistIfThenElse", "InferLayouts", "InjectVirtualThread",
    "InlinePrivateFunctions", "InsertChecks", "InsertViewChecks", "LegalizeHalfPrecision", "LegalizeTileOps",
    "LowerCrossThreadReduction", "LowerDeviceKernelLaunch", "LowerDeviceVectors", "LowerInitBlock", "LowerIntrin",
    "LowerMatchBuffer", "LowerOpaqueBlock", "LowerTensorCoreCalls", "LowerThreadAllreduce", "LowerTileOps",
    "LowerWarpMemory", "MakePackedAPI", "MergeSharedMemoryAllocations", "NarrowDataType", "PackNibbles", "PassContext",
    "PipelineLoops", "PlaceGemmWaits", "PlanAndUpdateBufferAllocationLocation", "PlanSharedMemory", "RemoveNoOp",
    "Rewriter", "RoundSharedProducts", "Sequential", "SerializeDependentLoops", "Simplify", "SpecializeKernels",
    "SpecializeWarps", "SplitHostDevice", "StageEpilogues", "StorageRewrite", "ThreadSync", "UnifyThreadBinding",
    "UnrollLoop", "VectorizeLoop", "VerifyBounds", "VerifyGPUCode", "VerifyInitialized", "VerifyMemory",
    "VerifySupported", "Visitor", "module_pass", "prim_func_pass", "rewrite", "walk",
]  # fmt: skip

# A build that the disk cache answers needs `base` and `targets` alone, so the passes load on first use.
if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tir.transforms' has no attribute {name!r}")
        from tir import ir
        from tir.transforms import base, pipeline

        # The pipeline imports every pass.
        globals()[name] = value = next(getattr(home, name) for home in (base, pipeline, ir) if hasattr(home, name))
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
