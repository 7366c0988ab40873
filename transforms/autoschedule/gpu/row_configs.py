"""The candidate tilings of rows that are reduced, and what each has the GPU do."""

import enum
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tir.ir.target import WARP_SIZE, Gpu
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.code import power_of_two_above, power_of_two_below
from tir.transforms.autoschedule.gpu.cost_model import Workload, ranked
from tir.transforms.autoschedule.gpu.machine import (
    LOADED_BYTES, MAX_ELEMENTS, MAX_THREADS, MIN_THREADS, REGISTER_BYTES, SECTOR_BYTES,
)  # fmt: skip

BLOCKS_PER_MULTIPROCESSOR = 8  # What few rows are split into.
_CLUSTERS = (1, 2, 4, 8)  # Larger ones are not portable.
_WORKING_REGISTERS = 24  # Of a thread, beside its tiles.
_RESERVED_SHARED_BYTES = 2048  # For the driver, and for partial results.
_MAX_RESIDENT_THREADS = 2048

# In arithmetic operations, which the cost model counts in fives. scripts/bench/refit.py times the candidates.
_SECTOR = 2  # Each that a warp's access touches.
_BROADCAST_BYTE = 0.5
_EXPOSED_BYTE = 7  # Of a block that is alone on its multiprocessor, which cannot hide its waits.
_SHUFFLED_BYTE = 0.75
_THREAD = 20
_RECOMPUTED = 2.3  # Each operation, if every pass loads and converts the row anew. A streamed one also rescales.


class Home(enum.Enum):
    """Where the rows are between their passes."""

    REGISTERS = enum.auto()
    STAGED = enum.auto()  # There too, but short rows are copied in and out through shared memory, in whole vectors.
    SHARED = enum.auto()
    MEMORY = enum.auto()  # Each pass streams through them.


class RowConfig(NamedTuple):
    """`threads_per_row` share a row, and each takes `items` vectors of it at a time, and of `row_items` rows."""

    home: Home
    threads_per_row: int
    items: int
    row_groups: int = 1  # The sets of such threads in a block.
    row_items: int = 1
    cluster: int = 1  # The blocks that share a row.
    chunks: int = 1  # The tiles that a block has room for in shared memory, for each row.
    has_parts: bool = False  # A row takes as many of the tile's rows as the call's sizes turn out to need.
    is_peeled: bool = False  # A row's vectors start where they are aligned, and its head and tail are taken apart.

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.row_groups


class RowShape(NamedTuple):
    """The bytes are those of one element."""

    rows: int
    length: int
    lanes: int  # Of a vector.
    is_outer: bool  # Neighbours in memory are in different rows, and so are the lanes of a vector.
    element_bytes: int  # Of the widest access.
    read_bytes: int
    kept_bytes: int  # Those that a later pass reads again.
    written_bytes: int
    broadcast_bytes: int  # Those that the rows have in common.
    total_bytes: int  # Of a row's accumulators.
    column_bytes: int  # Of the accumulators of reductions across the rows.
    passes: int
    operations: int
    has_word_totals: bool  # Only those can be sent to another block.

    def tile(self, config: RowConfig) -> tuple[int, int]:
        """Its rows and its columns."""
        across, along = (self.lanes, 1) if self.is_outer else (1, self.lanes)
        return config.row_groups * config.row_items * across, config.threads_per_row * config.items * along

    @property
    def vectors(self) -> int:
        """What a thread takes at a time: enough to keep the memory busy, or what its registers hold between passes."""
        size = 2 * LOADED_BYTES // (self.kept_bytes + self.column_bytes) if self.kept_bytes else 0
        elements = size or LOADED_BYTES // max(self.read_bytes, 1)
        # Each scalar takes a register and a mask, however narrow.
        return power_of_two_below(min(elements, MAX_ELEMENTS // (1 + (self.lanes == 1))) // self.lanes)


def _in_registers(shape: RowShape, cluster: int) -> Iterator[RowConfig]:
    vectors = math.ceil(shape.length / cluster / shape.lanes)
    # Fewer threads need fewer shuffles. But what is read only once leaves the cache first, and so needs whole lines.
    narrowest = (WARP_SIZE // 4, WARP_SIZE // 2, WARP_SIZE) if shape.kept_bytes else (WARP_SIZE,)
    for most, least in itertools.product((shape.vectors, shape.vectors * (1 + bool(shape.kept_bytes))), narrowest):
        needed = math.ceil(vectors / most)
        if needed <= WARP_SIZE and cluster == 1:
            threads_per_row = power_of_two_above(max(needed, min(vectors, least)))
            items = math.ceil(vectors / threads_per_row)
            row_items = min(power_of_two_below(shape.vectors // items), 4)
            yield RowConfig(Home.REGISTERS, threads_per_row, items, MIN_THREADS // threads_per_row, row_items)
        elif (threads_per_row := needed + -needed % WARP_SIZE) >= MIN_THREADS or cluster == 1:
            yield RowConfig(
                Home.REGISTERS,
                threads_per_row,
                math.ceil(vectors / threads_per_row),
                max(MIN_THREADS // threads_per_row, 1),
                1,
                cluster,
            )


def in_shared_memory(shape: RowShape, length: int, cluster: int = 1) -> RowConfig:
    threads, items = MAX_THREADS // 2, max(shape.vectors // 2, 1)
    chunks = math.ceil(length / (cluster * threads * items * shape.lanes))
    return RowConfig(Home.SHARED, threads, items, cluster=cluster, chunks=chunks)


def _staged(shape: RowShape) -> Iterator[RowConfig]:
    vectors = math.ceil(shape.length / shape.lanes)
    for size in (3 * LOADED_BYTES // 2, 3 * LOADED_BYTES // 4):
        most = max(size // max(shape.read_bytes, 2) // shape.lanes, 1)
        if (threads_per_row := power_of_two_above(math.ceil(vectors / most))) <= WARP_SIZE // 4:
            items = math.ceil(vectors / threads_per_row)
            yield RowConfig(
                Home.STAGED, threads_per_row, items, MIN_THREADS // threads_per_row, 1 + (items * 4 <= most)
            )


def _streamed(shape: RowShape) -> Iterator[RowConfig]:
    if shape.broadcast_bytes > shape.read_bytes and shape.passes == 1:
        yield RowConfig(Home.MEMORY, MIN_THREADS, max(shape.vectors // 4, 1), row_items=4)
    for threads in (MAX_THREADS // 4, MAX_THREADS // 2)[shape.passes == 1 :]:
        if shape.length > threads * shape.vectors * shape.lanes:
            yield RowConfig(Home.MEMORY, threads, shape.vectors)


def streamed_across(shape: RowShape, width: int, has_many_rows: bool = True) -> RowConfig:
    """For rows that lie across memory, with `width` threads side by side."""
    # With small vectors a thread takes several, or a warp would read too little of each line.
    is_narrow, most = has_many_rows and shape.lanes * shape.element_bytes <= REGISTER_BYTES, 2 * shape.vectors
    threads_per_row, row_items = 2 * MIN_THREADS // width, min(4 if is_narrow else 1, most)
    return RowConfig(
        Home.MEMORY,
        threads_per_row,
        min(most // row_items, math.ceil(shape.length / threads_per_row)),
        width,
        row_items,
    )


def _outer(shape: RowShape) -> Iterator[RowConfig]:
    vectors = math.ceil(shape.rows / shape.lanes)
    for width in (WARP_SIZE, 2 * MIN_THREADS, WARP_SIZE // 4) if vectors > 2 * WARP_SIZE else (vectors,):
        config = streamed_across(shape, width, has_many_rows=vectors > 2 * WARP_SIZE)
        is_held = shape.tile(config)[1] >= shape.length
        if width >= min(WARP_SIZE, vectors) or (is_held and shape.kept_bytes):
            yield config._replace(home=Home.REGISTERS) if is_held else config


def _registers(config: RowConfig, shape: RowShape) -> int:
    """What a thread is taken to need."""
    elements, own_rows = config.items * config.row_items * shape.lanes, shape.tile(config)[0] // config.row_groups
    is_held = shape.kept_bytes and config.home in (Home.REGISTERS, Home.STAGED)
    # A narrow element takes a whole register, once it is converted or if it is loaded alone.
    size = max(shape.read_bytes, REGISTER_BYTES if is_held or shape.lanes == 1 else 0)
    totals = own_rows * shape.total_bytes + config.items * shape.lanes * shape.column_bytes
    if shape.column_bytes:  # The loop over rows has its own addresses, and each input is held as a float32.
        return 2 * _WORKING_REGISTERS + (elements * 2 * size + totals) // REGISTER_BYTES
    return _WORKING_REGISTERS + (elements * size + totals) // REGISTER_BYTES


def resident_blocks(config: RowConfig, shape: RowShape, gpu: Gpu) -> int:
    """Those that a multiprocessor holds. It is 0 if the config does not fit."""
    (block_m, block_n), threads = shape.tile(config), config.threads
    held = {Home.STAGED: shape.read_bytes + shape.written_bytes, Home.SHARED: shape.kept_bytes}.get(config.home, 0)
    warps = config.threads_per_row if shape.is_outer else config.threads_per_row // WARP_SIZE
    partials = block_m * warps * shape.total_bytes + config.row_groups * block_n * shape.column_bytes
    shared = block_m * block_n * config.chunks * held + partials + _RESERVED_SHARED_BYTES
    by_registers = gpu.registers // (threads * min(_registers(config, shape), 255))
    most = min(_MAX_RESIDENT_THREADS // threads, by_registers, gpu.max_shared_bytes // shared)
    return most if threads <= MAX_THREADS else 0


def _workload(config: RowConfig, shape: RowShape, gpu: Gpu) -> Workload:
    (block_m, block_n), is_streamed = shape.tile(config), config.home is Home.MEMORY
    blocks, splits = math.ceil(shape.rows / block_m) * config.cluster, 1
    if shape.is_outer and is_streamed and blocks < 2 * gpu.multiprocessors and shape.length > 4 * block_n:
        splits = min(BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // blocks, math.ceil(shape.length / block_n / 2))
    chunks = math.ceil(shape.length / block_n / splits) if is_streamed else config.chunks
    reads_again = is_streamed and bool(shape.written_bytes and shape.kept_bytes)
    moved = shape.read_bytes + reads_again * shape.kept_bytes + shape.written_bytes
    resident, elements = resident_blocks(config, shape, gpu), block_m * block_n * chunks
    run = (config.row_groups if shape.is_outer else config.threads_per_row) * shape.lanes * shape.element_bytes
    is_recomputed = shape.kept_bytes > 0 and config.home in (Home.SHARED, Home.MEMORY)
    per_element = (
        ((shape.operations + 2 * is_streamed) * _RECOMPUTED if is_recomputed else shape.operations)
        + _SECTOR * (1 if config.home is Home.STAGED else moved * SECTOR_BYTES / run)
        + _BROADCAST_BYTE * shape.broadcast_bytes / config.row_items
        + _EXPOSED_BYTE * moved / resident
    )
    shuffled = block_m / config.row_groups * shape.total_bytes * math.log2(2 * config.threads_per_row)
    operations = elements * per_element + config.threads * (_SHUFFLED_BYTE * shuffled + _THREAD)
    iterations = max(chunks * (1 + reads_again) if is_streamed else shape.passes, 1)
    return Workload(
        blocks=blocks * splits,
        resident=resident,
        iterations=iterations,
        tensor_core_cycles=0,
        l2_bytes=elements * moved / iterations,
        computed_elements=operations / 5 / iterations,
        memory_bytes=shape.rows * shape.length * moved,
        partial_bytes=2 * shape.rows * splits * shape.total_bytes * (splits > 1),
        cluster_barriers=shape.passes * (config.cluster > 1),
    )


def row_configs(shape: RowShape, may_be_staged: bool, gpu: Gpu) -> list[RowConfig]:
    """All that fit, for rows of a known length."""
    configs = list(_outer(shape) if shape.is_outer else _in_registers(shape, 1))
    if not (shape.is_outer or shape.column_bytes):
        configs += [*_streamed(shape), *(_staged(shape) if may_be_staged else ())]
        sizes = _CLUSTERS if "clusters" in gpu.features and shape.has_word_totals else (1,)
        for cluster in sizes if shape.kept_bytes else ():
            shared = in_shared_memory(shape, shape.length, cluster)
            configs += [*_in_registers(shape, cluster), *[shared] * (shared.chunks > 2 and shape.lanes > 2)]
    return [each for each in dict.fromkeys(configs) if resident_blocks(each, shape, gpu)]


def best_configs(configs: list[RowConfig], shape: RowShape, gpu: Gpu) -> list[Candidate[RowConfig]]:
    return ranked(((each, _workload(each, shape, gpu)) for each in configs), gpu)
