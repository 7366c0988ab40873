"""What the tile passes record in the IR for each other."""

from tir.analysis.tile_kernels import TileKernel
from tir.ir import Allocate, Attr, Buffer, For, Stmt, Var, seq, walk
from tir.ir.function import as_attribute
from tir.ir.layout import Layout, Swizzle
from tir.ir.node import Attribute
from tir.ir.tiles import COLLECTIVE, Copy, Gemm, WaitGemm, constant_shape

LAYOUT = "tir.layout"  # Of a fragment, or of the outermost loop of a parallel nest.
SWIZZLE = "tir.swizzle"  # Of a shared tile: its width in bytes.
CONVERTS = "tir.converts"  # Of a shared tile: the name of the fragment that goes through it to another layout.
INSTRUCTION = "tir.instruction"  # Of a GEMM: "wgmma", "mma" or "fma".
ASYNC = "tir.async"  # Of a copy or a nest: its stores are visible only after a wait.
MULTICAST = "tir.multicast"  # Of a copy: so many blocks make the same one, and each loads a share for all.
STAGES = "tir.stages"  # Of a shared tile whose first axis is a ring of stages.
RELEASE = "tir.release"  # The key of an `Attr` whose body tells the producer that stages of its subject are free.
PENDING = "tir.pending"  # Of a wait: the shared memory that the GEMMs which it completes have read.
FOLD = "tir.fold"  # The key of an `Attr` that ends a nest's body, and adds to the thread's own partial totals.
IS_SPECIALIZED = "tir.is_warp_specialized"  # Of a kernel.

Annotated = Allocate | For | Copy | Gemm | WaitGemm


def annotated(node: Annotated, key: str, value: Attribute = True) -> Stmt:
    return node.replace(annotations=as_attribute({**node.annotations, key: value}))


def layout_of(node: Allocate | For) -> Layout | None:
    return Layout.from_attribute(node.annotations[LAYOUT]) if LAYOUT in node.annotations else None


def swizzle_of(buffer: Buffer, width: int) -> Swizzle:
    return Swizzle(constant_shape(buffer.shape) or (), buffer.dtype.bytes, width)


class Tiles:
    """The layouts that a kernel's allocations state."""

    def __init__(self, kernel: TileKernel) -> None:
        self.allocations = {each.data: each for each in walk(kernel.body, Allocate)}
        self.layouts = {data: layout for data, each in self.allocations.items() if (layout := layout_of(each))}

    def swizzle(self, buffer: Buffer) -> Swizzle:
        allocation = self.allocations.get(buffer.data)
        return swizzle_of(buffer, allocation.annotations.get(SWIZZLE, 0) if allocation else 0)


def collective(body: Stmt, phase: str = "whole", **pointers: list[Var]) -> Stmt:
    """For `ThreadSync`: what a lowered operation `reads`, `writes` and atomically `updates`, and in which phase."""
    return Attr(as_attribute({kind: found for kind, found in pointers.items() if found}), COLLECTIVE, phase, seq(body))
