"""The candidate tilings of rows that stay on chip between their passes, and what each has the GPU do."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tir.ir.target import Gpu
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.code import power_of_two_above
from tir.transforms.autoschedule.gpu.cost_model import Workload, ranked
from tir.transforms.autoschedule.gpu.machine import REGISTER_BYTES

# What an expected length is rounded up to. At most an eighth of a tile is then padding.
LONG_LENGTHS = tuple(eighths << shift for shift in range(9, 17) for eighths in range(8, 16))

_CLUSTERS = (1, 2, 4, 8)  # Larger ones are not portable.
_ROW_REGISTERS = (32, 16)  # Of a thread.
_WORKING_REGISTERS = 32
_MIN_THREADS, _MIN_LANES = 128, 8  # Of a block, and along a row.
_CHUNK_THREADS, _CHUNK_VECTORS = 512, 2  # Of a pass over shared memory, and for each thread.
_SHARED_PASS_COST = 2  # Such a pass reads and computes again what registers would have kept.
_RESERVED_SHARED_BYTES = 2048  # For the driver, and for partial results.


class RowConfig(NamedTuple):
    """A block has `chunks` tiles of its rows. One is kept in registers, and more in shared memory."""

    block_m: int
    block_n: int
    threads: int
    resident: int  # The blocks that a multiprocessor is to hold.
    chunks: int = 1
    cluster: int = 1  # The blocks that share a row.


class RowShape(NamedTuple):
    rows: int
    length: int
    lanes: int  # Of a vector.
    kept_bytes: int  # For each element.
    moved_bytes: int
    passes: int


def _in_registers(shape: RowShape, cluster: int, gpu: Gpu) -> Iterator[RowConfig]:
    vectors = math.ceil(shape.length / cluster / shape.lanes)
    for registers in _ROW_REGISTERS:
        # Narrow elements are kept as the float32 that they are computed in.
        most = max(registers * REGISTER_BYTES // max(shape.kept_bytes, REGISTER_BYTES) // shape.lanes, 1)
        needed = math.ceil(vectors / most)
        team = (
            max(power_of_two_above(needed), _MIN_LANES)
            if needed < _MIN_THREADS
            else needed + -needed % gpu.subgroup_size
        )
        threads = max(team, _MIN_THREADS)
        if threads <= gpu.max_threads and (cluster == 1 or team == threads):
            resident = gpu.registers // (threads * (max(_ROW_REGISTERS) + _WORKING_REGISTERS))
            yield RowConfig(
                threads // team, math.ceil(vectors / team) * team * shape.lanes, threads, resident, 1, cluster
            )


def _in_shared_memory(shape: RowShape, cluster: int, gpu: Gpu) -> Iterator[RowConfig]:
    block_n = _CHUNK_THREADS * _CHUNK_VECTORS * shape.lanes
    chunks = math.ceil(shape.length / cluster / block_n)
    fitting = gpu.max_shared_bytes // (chunks * block_n * shape.kept_bytes + _RESERVED_SHARED_BYTES)
    if chunks > 1 and fitting:
        resident = min(fitting, gpu.registers // (_CHUNK_THREADS * 2 * _WORKING_REGISTERS))
        yield RowConfig(1, block_n, _CHUNK_THREADS, resident, chunks, cluster)


def _workload(config: RowConfig, shape: RowShape) -> Workload:
    elements = config.block_m * config.block_n * config.chunks
    return Workload(
        blocks=math.ceil(shape.rows / config.block_m) * config.cluster,
        resident=config.resident,
        iterations=shape.passes,
        tensor_core_cycles=0,
        l2_bytes=elements * shape.moved_bytes / shape.passes,
        computed_elements=elements * (_SHARED_PASS_COST if config.chunks > 1 else 1),
        memory_bytes=shape.rows * shape.length * shape.moved_bytes,
        cluster_barriers=shape.passes * (config.cluster > 1),
    )


def best_row_configs(shape: RowShape, gpu: Gpu) -> list[Candidate[RowConfig]]:
    clusters = _CLUSTERS if "clusters" in gpu.features else _CLUSTERS[:1]
    configs = (
        each for size in clusters for kind in (_in_registers, _in_shared_memory) for each in kind(shape, size, gpu)
    )
    best = ranked(((each, _workload(each, shape)) for each in dict.fromkeys(configs)), gpu)
    # The model takes loads to overlap the arithmetic, which only a second block can make them do. It does not know
    # that a small cluster is the easier to place, either.
    return sorted(best, key=lambda each: (each.config.resident == 1, each.config.chunks > 1, each.config.cluster))
