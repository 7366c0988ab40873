"""The tile sizes of the attention kernels: the largest whose fragments and stages fit a multiprocessor."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tir.errors import TirError
from tir.ir import BufferLoad
from tir.ir.target import WARP_SIZE, Gpu
from tir.ir.tiles import FRAGMENT
from tir.kernels.attention_dropout import DROPOUT_COLUMNS
from tir.kernels.attention_problem import ANYWHERE, Attention, BlockLists

# What a thread's fragments may take of the 240 registers that it has beside a producer. Without wgmma it has 255, but
# the operands of a GEMM and the addresses of the copies go through them too.
_WITH_WGMMA, _WITH_MMA = 208, 192
_UNDER_PRESSURE = 32  # How many fewer under register pressure from other work.
SMALLEST_BLOCK = 64  # The sides of the blocks of `BlockLists` are multiples of this, so that some tiling divides them.
_WARP_ROWS = 16
_RESERVED_BYTES = 2048  # Of barriers, of the scratch of reductions, and what the driver keeps.


class Tiling(NamedTuple):
    block_m: int  # The rows that a block keeps: queries, or keys for their own gradient.
    block_n: int  # The columns of one iteration.
    threads: int
    stages: int = 2
    occupancy: int = 1  # The blocks that are to be resident on a multiprocessor.
    outer_stages: int = 0  # Of the tiles that a block keeps. With none, the kernel is not persistent.
    loads_masks: bool = False  # Into shared tiles.
    holds_queries: bool = False  # In registers, so that a GEMM reads less shared memory.
    reuses_weights: bool = False  # For the gradient of the scores, which frees the registers of the unrounded ones.

    @property
    def weights_scope(self) -> str:
        """A GEMM's result can stay in registers for the next one only if each warp has whole rows."""
        return FRAGMENT if self.threads // WARP_SIZE * _WARP_ROWS <= self.block_m else "shared.dyn"


def padded_sizes(a: Attention) -> tuple[int, int]:
    """Of the tiles of keys and of values. Their rows are padded with zeros to a multiple of 64 bytes."""
    size, value_size = (16 if each <= 16 else each + -each % 32 for each in (a.head_size, a.value_size))
    return size, value_size


def _registers(a: Attention, gpu: Gpu, threads: int) -> int:
    """What a thread's fragments may take. `ptxas -v` shows where other work makes them spill."""
    reads_masks = any(each.contains(BufferLoad) for each in a.mask_terms(ANYWHERE))
    has_pressure = bool(a.score) + reads_masks + bool(a.dropout) > 1
    if "wgmma" in gpu.features:
        return _WITH_WGMMA - _UNDER_PRESSURE * has_pressure
    # The addresses of the copies are in registers here, and with fewer threads each has more of them.
    return _WITH_MMA - _UNDER_PRESSURE * (2 if threads < 256 else has_pressure or reads_masks)


def _first_fitting(
    a: Attention, gpu: Gpu, tilings: Iterable[Tiling], lists: BlockLists | None,
    footprint: Callable[[Tiling], tuple[int, int]],
) -> Tiling | None:  # fmt: skip
    """`footprint` gives the bytes that a block's fragments take, and those of its shared tiles."""
    for each in tilings:
        in_registers, in_shared = footprint(each)
        divides = lists is None or lists.block_m % each.block_m == lists.block_n % each.block_n == 0
        divides &= a.dropout is None or each.block_n % DROPOUT_COLUMNS == 0
        fits = (in_shared + _RESERVED_BYTES) * each.occupancy <= gpu.max_shared_bytes
        if divides and fits and in_registers <= 4 * each.threads * _registers(a, gpu, each.threads):
            return each
    return None


def _required(tiling: Tiling | None, a: Attention, gpu: Gpu) -> Tiling:
    if tiling is None:
        raise TirError(f"heads of {a.head_size} with values of {a.value_size} do not fit a block of {gpu.arch}")
    return tiling


_LARGE = [Tiling(128, block_n, 256) for block_n in (128, 96, 80, 64)]
_BY_KEYS = [Tiling(128, 128, 256), Tiling(128, 64, 256), Tiling(128, 32, 256)]
_SMALL = [
    Tiling(block_m, block_n, threads, stages)
    for block_m, stages in ((64, 2), (64, 1), (32, 1))
    for block_n in (64, 32, 16)
    for threads in (128, 256)
]


def _with_extras(a: Attention, gpu: Gpu, tiling: Tiling, shared_bytes: int, kept_columns: int = 0) -> Tiling:
    """What a producer warpgroup can do with the shared memory that is left."""
    if "tma" not in gpu.features:
        return tiling
    left = gpu.max_shared_bytes - _RESERVED_BYTES - shared_bytes
    masks = sum(each.dtype.bytes for each in a.dense_masks) * tiling.block_m * tiling.block_n
    left -= masks * (loads_masks := masks <= left)
    # A second stage of the kept tiles gains less than it does to stage the results, which are of the same size.
    has_room = 0 < 4 * tiling.block_m * kept_columns <= left
    return tiling._replace(outer_stages=1 + has_room, loads_masks=loads_masks)


def forward_tiling(a: Attention, gpu: Gpu, is_decode: bool) -> Tiling:
    size, value_size = padded_sizes(a)

    def footprint(each: Tiling) -> tuple[int, int]:
        scores, stage = each.block_m * each.block_n, each.block_n * (size + value_size * (a.V is not a.K))
        shared = each.block_m * size + each.stages * stage + scores * (each.weights_scope != FRAGMENT)
        return 4 * each.block_m * value_size + 6 * scores, 2 * shared

    # Decoding waits for memory. A second resident block keeps it busy while the first starts and ends.
    tilings = [Tiling(64, 64, 128, stages, occupancy=2) for stages in (3, 2)] if is_decode else _LARGE
    tiling = _required(_first_fitting(a, gpu, tilings + _SMALL, a.by_queries, footprint), a, gpu)
    if is_decode:
        return tiling
    registers = (footprint(tiling)[0] + 2 * tiling.block_m * size) // (4 * tiling.threads)
    has_room = registers <= _registers(a, gpu, tiling.threads) - _UNDER_PRESSURE * a.has_mask
    holds_queries = "wgmma" in gpu.features and has_room
    return _with_extras(a, gpu, tiling._replace(holds_queries=holds_queries), footprint(tiling)[1])


def query_gradient_tiling(a: Attention, gpu: Gpu) -> Tiling:
    size, value_size = padded_sizes(a)

    def footprint(each: Tiling) -> tuple[int, int]:
        scores = each.block_m * each.block_n
        shared = (each.block_m + each.stages * each.block_n) * (size + value_size)
        return 4 * each.block_m * size + 10 * scores, 2 * (shared + scores * (each.weights_scope != FRAGMENT))

    tiling = _required(_first_fitting(a, gpu, _LARGE + _SMALL, a.by_queries, footprint), a, gpu)
    return _with_extras(a, gpu, tiling, footprint(tiling)[1], size + value_size)


def key_gradient_tiling(a: Attention, gpu: Gpu) -> Tiling:
    return _required(_by_keys(a, gpu, _BY_KEYS + _SMALL, with_queries=False), a, gpu)


def fused_gradient_tiling(a: Attention, gpu: Gpu) -> Tiling | None:
    """For a kernel that also adds to the queries' gradient, which is only worth it with large tiles."""
    # The queries are the rows of their gradient, of which a wgmma needs 64.
    tilings = [each for each in _BY_KEYS if each.block_n >= 64 or "wgmma" not in gpu.features]
    return _by_keys(a, gpu, tilings + [Tiling(64, 64, 256)] * ("wgmma" not in gpu.features), with_queries=True)


def _by_keys(a: Attention, gpu: Gpu, tilings: Iterable[Tiling], with_queries: bool) -> Tiling | None:
    size, value_size = padded_sizes(a)

    def footprint(each: Tiling) -> tuple[int, int]:
        scores = each.block_m * each.block_n
        shared = (each.block_m + each.stages * each.block_n) * (size + value_size)
        shared += 2 * scores if each.weights_scope != FRAGMENT else scores * with_queries
        of_queries = 4 * each.block_n * size * with_queries  # With TMA, it goes out through shared memory.
        temporaries = max((8 if each.reuses_weights else 10) * scores, 4 * scores + of_queries)
        return 4 * each.block_m * (size + value_size) + temporaries, 2 * shared + of_queries * ("tma" in gpu.features)

    if "wgmma" in gpu.features and not (a.dropout or a.score):  # Those two need the weights before they are rounded.
        tilings = [Tiling(128, 128, 256, reuses_weights=True), *tilings]
    if (tiling := _first_fitting(a, gpu, tilings, a.by_keys, footprint)) is None:
        return None
    return _with_extras(a, gpu, tiling, footprint(tiling)[1], size + value_size)
