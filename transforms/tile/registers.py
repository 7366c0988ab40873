"""How a multiprocessor's registers are split between the warpgroups of a block."""

from tir.ir.target import WARP_SIZE, Gpu

WARPGROUP = 4 * WARP_SIZE
_GRANULE, _MAX_REGISTERS = 8, 248


def initial_registers(threads: int, blocks: int, gpu: Gpu) -> int:
    """What each thread starts with, when so many blocks are to be resident."""
    return min(gpu.registers // (threads * blocks) // _GRANULE * _GRANULE, _MAX_REGISTERS)


def consumer_registers(consumers: int, producer_registers: int, blocks: int, gpu: Gpu) -> int:
    """What each consumer can have, once one more warpgroup has given up all but `producer_registers`."""
    total = initial_registers(consumers + WARPGROUP, blocks, gpu) * (consumers + WARPGROUP)
    return min((total - producer_registers * WARPGROUP) // consumers // _GRANULE * _GRANULE, _MAX_REGISTERS)
