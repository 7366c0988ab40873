"""The candidate tilings of a GEMM in tiles, and what each has the GPU do."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tir.ir.target import WARP_SIZE, Gpu
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.gpu.cost_model import Pipeline, Workload, ranked
from tir.transforms.tile.registers import SCALAR_REGISTERS, WARPGROUP

_K_BYTES = {"wgmma": 128, "mma": 64, "fma": 128}  # What an iteration takes of each row.
# What a multiprocessor does in a cycle: bytes of a factor multiplied, bytes of shared memory read, instructions.
_PRODUCT_BYTES = {"wgmma": 8192, "mma": 2048, "fma": 512}
_SHARED_BYTES = _INSTRUCTIONS = 128
_STORED_BYTES = 18  # What a block moves in a cycle, from its accumulators to memory.
_SIDES = {
    "wgmma": ((64, 128, 192, 256), range(16, 257, 16)),
    "mma": ((64, 128), (16, 32, 64, 128, 256)),
    "fma": ((32, 64, 128), (32, 64, 128, 256)),
}
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MIN_ITERATIONS = 3  # In each part of a split k.
_MIN_STAGES, _MAX_STAGES = 3, 10
_MAX_SUMS = 192  # In the registers of a thread.
_PARTIAL_BYTES = 8  # A partial sum is written and read again.
_RESERVED_BYTES = 3072  # Of shared memory, for barriers and for the vectors of an epilogue.


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    threads: int
    stages: int
    splits: int = 1
    is_swapped: bool = False  # The kernel computes the transpose.
    is_persistent: bool = False
    cluster: tuple[int, int] = (1, 1)  # Its blocks down and across, which share the loads of an operand.
    is_staged: bool = False  # The epilogue.
    uses_tensor_cores: bool = True

    @property
    def output_sides(self) -> tuple[int, int]:
        return (self.block_n, self.block_m) if self.is_swapped else (self.block_m, self.block_n)

    @property
    def max_chunks(self) -> int:
        """Of whole rows of the output, in which all threads have as many vectors of 8. Zero if there are none such."""
        height, width = self.output_sides
        count, rest = divmod(height * math.gcd(width // 8, WARP_SIZE), self.threads)
        return 0 if rest else count


SCALAR = GemmConfig(64, 64, 16, 128, 2, uses_tensor_cores=False)  # For a reduction that is no sum of products.
UNALIGNED = GemmConfig(64, 64, 32, 128, 2)  # Loads of single elements would make a larger kernel slow to build.


class EpilogueShape(NamedTuple):
    """For each result. The instructions are those after the values that would be staged."""

    instructions: int = 0
    staged_bytes: int = 4
    loaded_bytes: int = 0
    stored_bytes: int = 4
    is_a_copy: bool = True  # Of what is staged, to aligned rows.


class GemmShape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    instruction: str  # "wgmma", "mma" or "fma".
    element_bytes: int
    are_computed: tuple[bool, bool]
    are_k_major: tuple[bool, bool]
    are_matrices: tuple[bool, bool]  # Then TMA can copy them.
    epilogue: EpilogueShape
    # For each row of an iteration: more if rows start within a line of the cache, or within a sector.
    requests: int = 1
    sum_words: int = 1  # The registers for each sum.
    gemms: int = 1  # That share their left operand.

    @property
    def swapped(self) -> "GemmShape":
        pairs = {name: getattr(self, name)[::-1] for name in ("are_computed", "are_k_major", "are_matrices")}
        return self._replace(m=self.n, n=self.m, **pairs)


def _threads(block_m: int, block_n: int, shape: GemmShape) -> int:
    if shape.instruction == "wgmma":
        return 2 * block_m if block_m < 256 else 2 * WARPGROUP
    return 2 * WARPGROUP if shape.instruction == "fma" and block_m * block_n > 64 * 128 else WARPGROUP


def _tilings(shape: GemmShape, gpu: Gpu) -> Iterator[GemmConfig]:
    """Of the GEMM as it lies, with one part of k and no pipeline yet."""
    is_plain = all(shape.are_matrices)  # Otherwise the producer needs more of the registers.
    for block_m, block_n in itertools.product(*_SIDES[shape.instruction]):
        threads, sums = _threads(block_m, block_n, shape), block_m * block_n * shape.gemms * shape.sum_words
        registers = min(gpu.registers // (threads + WARPGROUP // 2) - SCALAR_REGISTERS, _MAX_SUMS if is_plain else 128)
        # An operand that is not K-major comes in panels of 128 bytes.
        has_panels = shape.are_k_major[1] or block_n % 64 == 0 or block_n.bit_count() == 1
        # A warpgroup with two layers of rows reads B twice. Only a producer's registers are a reason for that.
        suits = block_m < 256 if is_plain else threads <= 2 * WARPGROUP
        if has_panels and sums <= threads * registers and suits:
            # With few columns a longer iteration has room, and its rows are longer if they are packed.
            length = _K_BYTES[shape.instruction] * (2 if block_n <= 32 and shape.are_computed[0] else 1)
            block_k = min(length // shape.element_bytes, 32 if shape.instruction == "fma" else length)
            yield GemmConfig(block_m, block_n, block_k, threads, 0, uses_tensor_cores=shape.instruction != "fma")


def _epilogue(config: GemmConfig, shape: GemmShape) -> EpilogueShape:
    partial = 4 * shape.gemms
    return shape.epilogue if config.splits == 1 else EpilogueShape(0, partial, 0, partial, shape.gemms == 1)


def _pipelines(config: GemmConfig, shape: GemmShape, gpu: Gpu) -> Iterator[GemmConfig]:
    """Something has to run during each epilogue: a persistent block's next tile, or else another block."""
    epilogue, room = _epilogue(config, shape), gpu.max_shared_bytes - _RESERVED_BYTES
    stage = (config.block_m + config.block_n * shape.gemms) * config.block_k * shape.element_bytes
    has_producer = shape.instruction == "wgmma" and any(shape.are_matrices)
    # Rows of the staged results are copied in pieces of at least 64 bytes, and in chunks of at least 128.
    width = config.output_sides[1]
    can_stage = (
        width % 32 == 0 and config.uses_tensor_cores if epilogue.is_a_copy else width % 64 == 0 and config.max_chunks
    )
    for is_staged in (True, False) if can_stage else (False,):
        config = config._replace(is_staged=is_staged)
        staged = config.block_m * config.block_n * epilogue.staged_bytes * is_staged
        if _blocks(config, shape) <= gpu.multiprocessors and has_producer and staged <= room:
            yield config._replace(stages=min(room // stage, _MAX_STAGES))
            continue
        is_alone = _resident(config, shape) == 1
        if (has_producer or is_alone) and (stages := (room - staged) // stage) >= _MIN_STAGES:
            yield config._replace(stages=min(stages, _MAX_STAGES), is_persistent=True)
        share = room if is_alone else room // 2
        stages = min(share // stage, 4 if config.uses_tensor_cores else 3)
        if stages >= 2 and staged <= share and not (has_producer and all(shape.are_matrices)):
            yield config._replace(stages=stages)


def _resident(config: GemmConfig, shape: GemmShape) -> int:
    """As far as the registers go."""
    words = config.block_m * config.block_n * shape.gemms * shape.sum_words * (1 if config.uses_tensor_cores else 2)
    return min(max(128 * 256 // words, 1), 4)


def _configs(shape: GemmShape, gpu: Gpu, may_split: bool) -> Iterator[GemmConfig]:
    """Only the left operand can come from registers, so that is the side for a computed one."""
    for is_swapped in (False, True) if shape.instruction != "fma" and shape.gemms == 1 else (False,):
        own = shape.swapped if is_swapped else shape
        if own.are_computed == (False, True) and own.instruction != "fma" and own.gemms == 1:
            continue
        clusters = _CLUSTERS if own.instruction == "wgmma" and all(own.are_matrices) else _CLUSTERS[:1]
        for tiling, cluster in itertools.product(_tilings(own, gpu), clusters):
            config = tiling._replace(is_swapped=is_swapped, cluster=cluster)
            if own.m <= config.block_m * (cluster[0] - 1) or own.n <= config.block_n * (cluster[1] - 1):
                continue
            most = min(own.k // (_MIN_ITERATIONS * config.block_k), 4 * gpu.multiprocessors // _blocks(config, own))
            for splits in (each for each in _SPLITS if each == 1 or (may_split and each <= most)):
                yield from _pipelines(config._replace(splits=splits), own, gpu)


def _blocks(config: GemmConfig, shape: GemmShape) -> int:
    sides = zip((shape.m, shape.n), (config.block_m, config.block_n), config.cluster, strict=True)
    return shape.batch * config.splits * math.prod(-(-size // (side * count)) * count for size, side, count in sides)


def _arithmetic_cycles(config: GemmConfig, shape: GemmShape, gpu: Gpu) -> float:
    """Of an iteration. Each warpgroup or warp reads its share of both operands from shared memory."""
    m, n, row = config.block_m, config.block_n * shape.gemms, config.block_k * shape.element_bytes
    products = m * n * row / _PRODUCT_BYTES[shape.instruction]
    if shape.instruction == "fma":  # Its loads take the slots of multiply-adds, and a lone warp waits for each.
        is_alone = config.threads <= WARPGROUP and _blocks(config, shape) <= gpu.multiprocessors
        return products * (1 + 4 / math.sqrt(m * n / config.threads)) * (1.5 if is_alone else 1)
    return max(products, m / 64 * (64 + n) * row / _SHARED_BYTES)


def _epilogue_cycles(config: GemmConfig, shape: GemmShape) -> float:
    """About half of what is deferred still holds up the main loop. A direct one's accesses are not coalesced."""
    epilogue, area = _epilogue(config, shape), config.block_m * config.block_n
    accesses = (epilogue.loaded_bytes + epilogue.stored_bytes) / _STORED_BYTES
    rest = 0 if epilogue.is_a_copy else accesses + epilogue.instructions / _INSTRUCTIONS
    if not config.is_staged:
        return area * (rest + accesses * (2 if epilogue.is_a_copy else 3))
    return area * (epilogue.staged_bytes / _STORED_BYTES + rest * (0.5 if config.is_persistent else 1))


def _workload(config: GemmConfig, shape: GemmShape, gpu: Gpu) -> Workload:
    shape = shape.swapped if config.is_swapped else shape
    sides, row = (config.block_m, config.block_n * shape.gemms), config.block_k * shape.element_bytes
    # The threads handle each element of an operand that is computed or gathered.
    computed = sum(side for side, is_matrix in zip(sides, shape.are_matrices, strict=True) if not is_matrix)
    requested = min(sides[0], shape.m) / config.cluster[1] + min(sides[1], shape.n * shape.gemms) / config.cluster[0]
    results, operands = shape.batch * shape.m * shape.n, shape.batch * (shape.m + shape.n * shape.gemms) * shape.k
    return Workload(
        blocks=_blocks(config, shape),
        resident=1 if config.is_persistent else _resident(config, shape),
        iterations=math.ceil(shape.k / config.block_k / config.splits),
        tensor_core_cycles=_arithmetic_cycles(config, shape, gpu),
        l2_bytes=0,
        computed_elements=computed * config.block_k,
        memory_bytes=operands * shape.element_bytes * (not computed) + results * shape.epilogue.stored_bytes,
        partial_bytes=results * shape.gemms * config.splits * _PARTIAL_BYTES * (config.splits > 1),
        cluster_barriers=2 * (config.cluster != (1, 1)),  # Its blocks start and end together.
        pipeline=Pipeline(
            config.stages,
            copied_bytes=sum(sides) * row,
            requested_bytes=requested * row * shape.requests,
            epilogue_cycles=_epilogue_cycles(config, shape),
            is_persistent=config.is_persistent,
        ),
    )


def best_configs(shape: GemmShape, gpu: Gpu, may_split: bool) -> list[Candidate[GemmConfig]]:
    return ranked(((each, _workload(each, shape, gpu)) for each in _configs(shape, gpu, may_split)), gpu)
