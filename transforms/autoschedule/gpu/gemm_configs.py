"""The candidate tilings of a GEMM in tiles, and a model of their times that chooses among them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tir.ir.target import Gpu
from tir.transforms.tile.registers import WARPGROUP

# What a step takes of each row. The warps of an mma kernel also copy, so it needs room for several blocks.
_K_BYTES = {"wgmma": 128, "mma": 64}
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_MIN_STEPS = 4  # In each part of a split k.
_MAX_STAGES = 4
_SUMS_PER_THREAD = 128  # At most.
# What a multiprocessor does in a cycle: bytes of products on the tensor cores by each instruction, bytes from L2, and
# elements of a computed operand. All of them share the bytes from memory.
_PRODUCT_BYTES = {"wgmma": 8192, "mma": 2048}
_L2_BYTES, _COMPUTED_ELEMENTS, _MEMORY_BYTES = 48, 24, 1700
# Cycles: the latency of a step, a tile's start and end, and a kernel that adds up the parts of a split k.
_STEP, _TILE, _COMBINE = 300, 2000, 5000


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    threads: int
    stages: int
    splits: int = 1
    is_swapped: bool = False  # The kernel computes the transpose.
    is_persistent: bool = False


SCALAR = GemmConfig(64, 64, 16, 128, 2)  # For a reduction that the tensor cores do not take.
UNALIGNED = GemmConfig(64, 64, 32, 128, 2)  # Loads of single elements would make a larger kernel slow to build.


class GemmShape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    element_bytes: int
    are_computed: tuple[bool, bool]
    accumulators: int = 1

    @property
    def swapped(self) -> "GemmShape":
        return self._replace(m=self.n, n=self.m, are_computed=(self.are_computed[1], self.are_computed[0]))


def _instruction(gpu: Gpu) -> str:
    return "wgmma" if "wgmma" in gpu.features else "mma"


def candidates(shape: GemmShape, gpu: Gpu, may_split: bool) -> Iterator[GemmConfig]:
    """Only the left operand can come from registers, so that is the side for a computed one."""
    has_wgmma = "wgmma" in gpu.features
    for is_swapped, block_m, block_n in itertools.product((False, True), (128, 64), (256, 128, 64, 32, 16)):
        own = shape.swapped if is_swapped else shape
        sums = block_m * block_n * own.accumulators
        is_narrow = block_n <= 32  # Then a longer step has room, and its rows are longer if they are packed.
        block_k = _K_BYTES[_instruction(gpu)] // own.element_bytes * (2 if is_narrow and own.are_computed[0] else 1)
        fitting = gpu.max_shared_bytes / ((block_m + block_n) * block_k * own.element_bytes)
        threads, stages = 2 * block_m if has_wgmma else WARPGROUP, min(int(fitting * 2 / 3), _MAX_STAGES)
        # Something has to run during each epilogue: a second block, or else a persistent block's next loads.
        is_persistent = has_wgmma and sums >= _SUMS_PER_THREAD * WARPGROUP
        if is_persistent and sums == _SUMS_PER_THREAD * WARPGROUP and fitting >= 6 and not any(own.are_computed):
            threads, stages, is_persistent = WARPGROUP, 3, False
        if own.are_computed == (False, True) or sums > _SUMS_PER_THREAD * threads or stages < 2:
            continue
        for splits in _SPLITS if may_split else (1,):
            if splits == 1 or splits * _MIN_STEPS * block_k <= own.k:
                yield GemmConfig(block_m, block_n, block_k, threads, stages, splits, is_swapped, is_persistent)


def cycles(config: GemmConfig, shape: GemmShape, gpu: Gpu) -> float:
    shape = shape.swapped if config.is_swapped else shape
    sides, size = (config.block_m, config.block_n), shape.element_bytes
    blocks = shape.batch * config.splits * math.ceil(shape.m / sides[0]) * math.ceil(shape.n / sides[1])
    waves, steps = math.ceil(blocks / gpu.multiprocessors), math.ceil(shape.k / config.block_k / config.splits)
    rate = _PRODUCT_BYTES[_instruction(gpu)]
    computed = sum(side for side, is_computed in zip(sides, shape.are_computed, strict=True) if is_computed)
    limits = math.prod(sides) * size / rate, sum(sides) * size / _L2_BYTES, computed / _COMPUTED_ELEMENTS
    # Small blocks are resident together, and hide each other's latencies.
    resident = min(waves, max(128 * 256 // (math.prod(sides) * shape.accumulators), 1), 4)
    step = math.hypot(max(limits) * config.block_k, _STEP / resident)
    memory = shape.batch * (shape.m + shape.n) * shape.k * size / _MEMORY_BYTES * (not computed)
    combining = _COMBINE + shape.batch * shape.m * shape.n * config.splits * 8 / _MEMORY_BYTES
    return math.hypot(waves * (steps * step + _TILE / resident), memory) + combining * (config.splits > 1)


def fastest(shape: GemmShape, gpu: Gpu, may_split: bool) -> GemmConfig:
    return min(candidates(shape, gpu, may_split), key=lambda each: cycles(each, shape, gpu))
