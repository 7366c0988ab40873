"""The cost model that ranks a rule's candidate configs: a roofline for each multiprocessor, with latencies."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tir.ir.target import Gpu
from tir.transforms.autoschedule.choices import Candidate

Config = TypeVar("Config")

_MAX_CANDIDATES = 6


class Pipeline(NamedTuple):
    """Of a block whose copies run ahead. Its bytes are for one iteration, and its cycles for one tile."""

    stages: int
    copied_bytes: float  # Into shared memory.
    requested_bytes: float  # From L2. Multicast makes them fewer, and rows that straddle lines more.
    epilogue_cycles: float  # Those during which the tensor cores wait.
    is_persistent: bool


class Workload(NamedTuple):
    """What a config has the GPU do."""

    blocks: int
    resident: int  # The blocks that fit on a multiprocessor together, and hide each other's latencies.
    iterations: int  # Of a block's main loop. The next three are for one iteration.
    tensor_core_cycles: float
    l2_bytes: float
    computed_elements: float
    memory_bytes: float  # Of the whole kernel.
    partial_bytes: float = 0  # Those that a second kernel combines, as with split-K.
    cluster_barriers: int = 0  # In each block.
    pipeline: Pipeline | None = None


class Rates(NamedTuple):
    """What a multiprocessor does in a cycle, what the whole GPU does, and latencies in cycles."""

    l2_bytes: float
    computed_elements: float
    memory_bytes: float
    iteration: float
    block: float
    second_kernel: float
    cluster_barrier: float
    copied_bytes: float
    requested_bytes: float  # Of the whole GPU.
    copy: float


# scripts/bench/refit.py writes the row of the GPU at hand. An architecture without one takes the first.
RATES = {
    "sm_90": Rates(48, 24, 1700, 300, 2000, 5000, 1000, 85, 12900, 1460),
}


def rates_of(gpu: Gpu) -> Rates:
    return RATES.get(gpu.arch.rstrip("af"), next(iter(RATES.values())))


def _soft_maximum(*limits: float) -> float:
    return math.pow(sum(each**4 for each in limits), 0.25)


def cycles(work: Workload, gpu: Gpu, rates: Rates) -> float:
    """Limits that come close to the greatest add to it, so they are combined as the sides of a triangle."""
    waves = math.ceil(work.blocks / gpu.multiprocessors)
    resident = max(min(waves, work.resident), 1)
    limits = work.tensor_core_cycles, work.l2_bytes / rates.l2_bytes, work.computed_elements / rates.computed_elements
    start, epilogue = rates.block + work.cluster_barriers * rates.cluster_barrier, 0.0
    if pipeline := work.pipeline:
        iteration = _soft_maximum(
            *limits,
            pipeline.copied_bytes / rates.copied_bytes,
            pipeline.requested_bytes * work.blocks / waves / rates.requested_bytes,
            rates.copy / ((pipeline.stages - 1) * resident),
        )
        start, epilogue = start / (waves if pipeline.is_persistent else 1), pipeline.epilogue_cycles
    else:
        iteration = math.hypot(max(limits), rates.iteration / resident)
    block = work.iterations * iteration + start / resident + epilogue / math.sqrt(resident)
    combining = rates.second_kernel + work.partial_bytes / rates.memory_bytes if work.partial_bytes else 0
    return math.hypot(waves * block, work.memory_bytes / rates.memory_bytes) + combining


def ranked(candidates: Iterable[tuple[Config, Workload]], gpu: Gpu) -> list[Candidate[Config]]:
    """The few that are likely to be the fastest, the best first."""
    best = sorted(candidates, key=lambda each: cycles(each[1], gpu, rates_of(gpu)))[:_MAX_CANDIDATES]
    return [Candidate(*each) for each in best]
