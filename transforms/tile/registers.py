"""How many registers a kernel's fragments need, and how those of a multiprocessor are split between warpgroups."""

from tir.analysis.tile_kernels import TileKernel
from tir.ir.target import WARP_SIZE, Gpu
from tir.transforms.tile.annotations import Tiles
from tir.transforms.tile.liveness import Liveness

WARPGROUP = 4 * WARP_SIZE
SCALAR_REGISTERS = 40  # What a thread is taken to need besides its fragments.
_GRANULE, _MAX_REGISTERS = 8, 248


def fragment_registers(kernel: TileKernel) -> float:
    """The most that a thread's live fragments take at any point."""
    known = Tiles(kernel)
    words = {
        data: each.register_count * known.allocations[data].buffer.dtype.bytes / 4
        for data, each in known.layouts.items()
    }
    live = [(span, words[data]) for data, span in Liveness(kernel.body).ranges().items() if data in words]
    return max((sum(size for (first, last), size in live if first <= at < last) for (at, _), _ in live), default=0)


def initial_registers(threads: int, blocks: int, gpu: Gpu) -> int:
    """What each thread starts with, when so many blocks are to be resident."""
    return min(gpu.registers // (threads * blocks) // _GRANULE * _GRANULE, _MAX_REGISTERS)


def consumer_registers(consumers: int, producer_registers: int, blocks: int, gpu: Gpu) -> int:
    """What each consumer can have, once one more warpgroup has given up all but `producer_registers`."""
    total = initial_registers(consumers + WARPGROUP, blocks, gpu) * (consumers + WARPGROUP)
    return min((total - producer_registers * WARPGROUP) // consumers // _GRANULE * _GRANULE, _MAX_REGISTERS)
