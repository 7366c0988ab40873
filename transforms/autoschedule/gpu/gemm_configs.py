"""The candidate tilings of a GEMM in tiles, and what each has the GPU do."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tir.ir.target import Gpu
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.gpu.cost_model import Workload, ranked
from tir.transforms.tile.registers import WARPGROUP

# What a step takes of each row. The warps of an mma kernel also copy, so it needs room for several blocks.
_K_BYTES = {"wgmma": 128, "mma": 64}
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_MIN_STEPS = 4  # In each part of a split k.
_MAX_STAGES = 4
_SUMS_PER_THREAD = 128  # At most.
_PRODUCT_BYTES = {"wgmma": 8192, "mma": 2048}  # What a multiprocessor's tensor cores take in a cycle.
_PARTIAL_BYTES = 8  # A partial sum is written and read again.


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


def _configs(shape: GemmShape, gpu: Gpu, may_split: bool) -> Iterator[GemmConfig]:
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


def _workload(config: GemmConfig, shape: GemmShape, gpu: Gpu) -> Workload:
    shape = shape.swapped if config.is_swapped else shape
    sides, size = (config.block_m, config.block_n), shape.element_bytes
    computed = sum(side for side, is_computed in zip(sides, shape.are_computed, strict=True) if is_computed)
    results = shape.batch * shape.m * shape.n
    return Workload(
        blocks=shape.batch * config.splits * math.ceil(shape.m / sides[0]) * math.ceil(shape.n / sides[1]),
        resident=min(max(128 * 256 // (math.prod(sides) * shape.accumulators), 1), 4),
        iterations=math.ceil(shape.k / config.block_k / config.splits),
        tensor_core_cycles=math.prod(sides) * config.block_k * size / _PRODUCT_BYTES[_instruction(gpu)],
        l2_bytes=sum(sides) * config.block_k * size,
        computed_elements=computed * config.block_k,
        memory_bytes=shape.batch * (shape.m + shape.n) * shape.k * size * (not computed),
        partial_bytes=results * config.splits * _PARTIAL_BYTES * (config.splits > 1),
    )


def best_configs(shape: GemmShape, gpu: Gpu, may_split: bool) -> list[Candidate[GemmConfig]]:
    return ranked(((each, _workload(each, shape, gpu)) for each in _configs(shape, gpu, may_split)), gpu)


def best_pair_configs(shape: GemmShape, gpu: Gpu, may_split: bool, is_swapped: bool) -> list[Candidate[GemmConfig]]:
    """Two GEMMs that share their left operand cost what one of twice the width does, and each has half its tile."""
    own = shape.swapped if is_swapped else shape
    wide = own._replace(n=2 * own.n)
    configs = (each for each in _configs(wide, gpu, may_split) if not each.is_swapped and each.block_n > 16)
    halves = (
        (each._replace(block_n=each.block_n // 2, is_swapped=is_swapped), _workload(each, wide, gpu))
        for each in configs
    )
    return ranked(halves, gpu)
