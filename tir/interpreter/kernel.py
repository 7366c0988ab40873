"""Running a kernel on a grid, one batch of blocks at a time and in the order of their numbers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tir.analysis.accesses import find_accesses
from tir.analysis.calls import callees, reachable
from tir.analysis.launch import SHARED_SCOPES, cluster_size
from tir.analysis.symbols import free_symbols
from tir.errors import TirError
from tir.extern.functions import is_atomic
from tir.interpreter.ptx.instructions import INSTRUCTIONS
from tir.interpreter.ptx.tma import TensorMap
from tir.interpreter.ptx.wgmma import WgmmaState
from tir.interpreter.races import RaceDetector, WatchedLaunch
from tir.interpreter.scheduler import Scheduler
from tir.interpreter.spin_loops import loop_exit
from tir.interpreter.statements import Services, StatementCompiler
from tir.interpreter.threads import Threads
from tir.interpreter.vector_clocks import VectorClocks
from tir.ir import Allocate, Buffer, Call, Stmt, While, indexing, intrinsics, ops, ptx, walk
from tir.ir.function import MIN_BLOCKS, OWN_BARRIERS
from tir.ir.node import Attributes
from tir.ir.target import DEFAULT_GPU, WARP_SIZE

# A batch has about this many threads, and at most this much shared and local memory.
_BATCH_THREADS = 1 << 15
_BATCH_BYTES = 1 << 26

# A command costs as much for one running thread as for all, and blocks that wait for each other run one after another.
_WAITING_BATCH_THREADS = 1 << 12

# While blocks wait, later ones start, until there are about as many threads as a large GPU holds at once.
_THREADS_PER_MULTIPROCESSOR = 2048
_RESIDENT_THREADS = DEFAULT_GPU.multiprocessors * _THREADS_PER_MULTIPROCESSOR


class SimulatedKernel:
    """Device code that is ready to run on any grid."""

    def __init__(self, services: Services, body: Stmt, attrs: Attributes, buffers: Sequence[Buffer] = ()) -> None:
        self._program = StatementCompiler(services, on_device=True, is_kernel=True).bytecode(body, buffers)
        bodies = [body, *(services.module[name].body for name in reachable(services.module, callees(body)))]
        self._polls = any(loop_exit(loop).may_wait for each in bodies for loop in walk(each, While))
        self._is_checked = services.is_checked
        self._finds_races = services.finds_races or (services.is_checked and bool(attrs.get(OWN_BARRIERS)))
        self._cluster, self._blocks_per_sm = cluster_size(attrs, body), attrs.get(MIN_BLOCKS, 1)
        calls = [call for each in bodies for call in walk(each, Call)]
        self._may_publish = any(is_atomic(call) or call.op is intrinsics.FENCE for call in calls)
        self._may_publish |= any(call.op is ptx.STORE_IN and len(call.args) > 3 for call in calls)
        self._grid_barrier = next((call for call in calls if call.op is ptx.SYNC_GRID), None)
        self._has_wgmma = any(call.op is ptx.WGMMA for call in calls)
        self._needs_clocks = any(each.needs_clocks for call in calls if (each := INSTRUCTIONS.get(call.op.name)))
        accesses = find_accesses(body, services.module, inlines_lets=False) if self._finds_races else []
        self._written = {access.root for access in accesses if access.is_write}
        used = [each.buffer for each in walk(body, Allocate)]
        used += [each for each in free_symbols(body) if isinstance(each, Buffer)]
        self._bytes_per_thread = _constant_bytes([each for each in used if each.scope() == "local"])
        self._bytes_per_block = _constant_bytes([each for each in used if each.scope() in SHARED_SCOPES])

    def run(self, grid: Sequence[int], block: Sequence[int], values: dict[object, Any]) -> None:
        if min(*grid, *block) <= 0:
            return
        DEFAULT_GPU.check_launch(grid, block)
        if grid[0] % self._cluster:
            raise TirError(f"{grid[0]} blocks along blockIdx.x do not make whole clusters of {self._cluster}")
        size = self._whole_grid(grid, block) if self._grid_barrier is not None else self._batch_size(math.prod(block))
        max_resident = max(1, _RESIDENT_THREADS // (size * math.prod(block)))
        waiting: list[Scheduler] = []
        with np.errstate(all="ignore"):
            for batch in self._batches(grid, block, size, values):
                if not batch.advance():
                    waiting.append(batch)
                while len(waiting) > max_resident:
                    waiting = _resume(waiting)
            while waiting:
                waiting = _resume(waiting)
        for value in values.values():
            if isinstance(value, TensorMap):
                value.memory.in_flight = None

    def _whole_grid(self, grid: Sequence[int], block: Sequence[int]) -> int:
        """A cooperative launch is one batch. A real GPU may hold fewer blocks, for want of registers."""
        by_threads = _THREADS_PER_MULTIPROCESSOR // max(math.prod(block), 2 * WARP_SIZE)
        by_memory = max(DEFAULT_GPU.max_shared_bytes // max(self._bytes_per_block, 1), 1)
        count, limit = math.prod(grid), DEFAULT_GPU.multiprocessors * min(by_threads, by_memory)
        if count > limit:
            message = f"T.sync_grid needs all {count} blocks resident, and the simulated GPU holds {limit}"
            raise TirError(
                message, self._grid_barrier, "launch T.multiprocessor_count() blocks that loop over the work"
            )
        return count

    def _batch_size(self, per_block: int) -> int:
        threads = _WAITING_BATCH_THREADS if self._polls or self._needs_clocks else _BATCH_THREADS
        block_bytes = self._bytes_per_block + self._bytes_per_thread * per_block
        return max(1, min(threads // per_block, _BATCH_BYTES // (block_bytes + 1)) // self._cluster) * self._cluster

    def _batches(
        self, grid: Sequence[int], block: Sequence[int], size: int, values: dict[object, Any]
    ) -> Iterator[Scheduler]:
        launch = WatchedLaunch(grid, block, {values[root].memory for root in self._written if root in values})
        count = math.prod(grid)
        for first in range(0, count, size):
            threads = Threads(grid, block, range(first, min(first + size, count)))
            threads.values = dict(values)
            threads.counts_changes, threads.is_checked = self._polls, self._is_checked
            if self._finds_races:
                threads.races = RaceDetector(launch, first + threads.block_number, threads.in_block, self._cluster)
            threads.cluster, threads.blocks_per_sm = self._cluster, self._blocks_per_sm
            if self._needs_clocks:
                self._start_clocks(threads, launch)
            yield Scheduler(self._program, threads)

    def _start_clocks(self, threads: Threads, launch: WatchedLaunch) -> None:
        races = threads.races
        threads.clocks = VectorClocks(
            launch.timeline.spans, threads.count, threads.per_block, self._cluster, races is None
        )
        if races is not None:
            races.ordering.clocks, races.ordering.may_publish = threads.clocks, self._may_publish
        if self._has_wgmma:
            threads.state(WgmmaState)  # It watches the registers from the start.


def _resume(waiting: list[Scheduler]) -> list[Scheduler]:
    """Give each waiting batch a turn, and return those that still wait."""
    changes = [batch.changes for batch in waiting]
    remaining = [batch for batch in waiting if not batch.advance()]
    if [batch.changes for batch in remaining] == changes:
        raise waiting[0].deadlock()
    return remaining


def _constant_bytes(buffers: Sequence[Buffer]) -> int:
    return sum((ops.constant_value(indexing.flat_size(each)) or 0) * each.dtype.bytes for each in buffers)
