"""Named barriers, the barriers of a cluster and of the grid, and the happens-before edge that every barrier makes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tir.errors import Span
from tir.interpreter.faults import ThreadFault
from tir.interpreter.happens_before import NOTHING
from tir.interpreter.memory import CodeSite, Numbers
from tir.interpreter.ptx.instructions import instruction, running, uniform_operand, units
from tir.interpreter.threads import InstructionState, Stall, Threads
from tir.ir.meaning import Value
from tir.ir.target import WARP_SIZE

_NAMED_BARRIERS = range(1, 16)  # __syncthreads() uses number 0.


class BarrierClock(NamedTuple):
    """What a barrier passes from the threads that arrive at it to those that wait for it."""

    clock: Numbers | None = None
    node: int = NOTHING  # The same as a release, which fences and atomics can take beyond the cluster.
    fenced: int = NOTHING  # The part of that which has been fenced. Only this crosses an mbarrier to another block.

    def released_by(self, threads: Threads, who: Numbers, block: int | None = None) -> "BarrierClock":
        """`block` is that of an mbarrier."""
        clock = threads.clocks.release(who, self.clock)
        if threads.races is None or not (threads.races.ordering.may_publish or threads.races.ordering.has_fences):
            return BarrierClock(clock)
        ordering, near = threads.races.ordering, who if block is None else who[threads.block_number[who] == block]
        return BarrierClock(clock, ordering.release(near, self.node), ordering.fenced_by(who, self.fenced))

    def acquired_by(self, threads: Threads, who: Numbers) -> None:
        if self.clock is not None:
            threads.clocks.acquire(who, self.clock)
        if threads.races is not None and (self.node, self.fenced) != (NOTHING, NOTHING):
            threads.races.ordering.inherit(who, self.node, self.fenced)


@dataclass
class _CountingBarrier:
    name: str
    expected: int
    span: Span | None
    arrived: int = 0
    clock: BarrierClock = field(default_factory=BarrierClock)
    sleepers: list[Numbers] = field(default_factory=list)

    def stall(self) -> Stall:
        return Stall(f"only {self.arrived} of {self.expected} threads arrive at {self.name}", None, suspicion=0)

    def arrive(self, threads: Threads, who: Numbers, waits: bool) -> None:
        self.arrived += len(who)
        self.clock = self.clock.released_by(threads, who)
        if waits:
            self.sleepers.append(who)
            threads.sleep(who, self.stall)

    def complete(self, threads: Threads) -> None:
        for who in self.sleepers:
            self.clock.acquired_by(threads, who)
            threads.wake(who)


class _NamedBarriers(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.open: dict[tuple[int, int], _CountingBarrier] = {}  # By the block and the number.


def _arrive_at_named(threads: Threads, site: CodeSite, number: Value, count: Value, waits: bool) -> None:
    barriers, arriving = threads.state(_NamedBarriers).open, dict[tuple[int, int], list[Numbers]]()
    running_warps = units(threads, WARP_SIZE)
    ids = uniform_operand(threads, site, running_warps, number, "the id of a named barrier")
    for warp, own in zip(running_warps, ids.tolist(), strict=True):
        if own not in _NAMED_BARRIERS:
            raise ThreadFault(
                f"the id of a named barrier must be from 1 to 15, but is {own}{threads.describe(warp[0])}", site.span
            )
        arriving.setdefault((int(threads.block_number[warp[0]]), own), []).append(warp)
    for key, warps in arriving.items():
        barrier = barriers.setdefault(key, _CountingBarrier(f"the named barrier {key[1]}", int(count), site.span))
        if barrier.expected != count:
            message = f"{barrier.name} is given {count} threads here, while it waits for {barrier.expected}"
            raise ThreadFault(message, site.span, "that count is given at", barrier.span)
        barrier.arrive(threads, np.concatenate(warps), waits)
        if barrier.arrived > barrier.expected:
            message = f"too many arrivals: {barrier.arrived} threads arrive at {barrier.name}, which expects {count}"
            raise ThreadFault(message, site.span, hint="give each group of threads its own barrier id")
        if barrier.arrived == barrier.expected:
            barriers.pop(key).complete(threads)


@instruction("named_barrier", WARP_SIZE, may_sleep=True, needs_clocks=True)
def _named_barrier(threads: Threads, site: CodeSite, number: Value, count: Value) -> None:
    _arrive_at_named(threads, site, number, count, waits=True)


@instruction("named_barrier_arrive", WARP_SIZE, needs_clocks=True)
def _named_barrier_arrive(threads: Threads, site: CodeSite, number: Value, count: Value) -> None:
    _arrive_at_named(threads, site, number, count, waits=False)


class _ClusterBarriers(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.open: dict[int, _CountingBarrier] = {}

    def settle(self) -> None:
        """Threads that have ended are not waited for."""
        ended = self.threads.has_ended.reshape(-1, self.threads.per_block * self.threads.cluster).sum(axis=1)
        for cluster, barrier in list(self.open.items()):
            if barrier.arrived + ended[cluster] == barrier.expected:
                self.open.pop(cluster).complete(self.threads)
                if self.threads.races is not None:
                    self.threads.races.ordering.sync_cluster(np.concatenate(barrier.sleepers))


@instruction("cluster_sync", may_sleep=True, needs_clocks=True)
def _cluster_sync(threads: Threads, site: CodeSite) -> None:
    barriers, who, size = threads.state(_ClusterBarriers), running(threads), threads.per_block * threads.cluster
    for cluster in np.unique(who // size).tolist():
        barrier = barriers.open.setdefault(cluster, _CountingBarrier("the cluster barrier", size, site.span))
        barrier.arrive(threads, who[who // size == cluster], waits=True)
    barriers.settle()


class _GridBarrier(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.arrived = 0

    def stall(self) -> Stall:
        text = f"only {self.arrived} of the grid's {self.threads.count} threads arrive at T.sync_grid"
        return Stall(text, "no thread may skip it, or return before it", suspicion=0)


@instruction("sync_grid", may_sleep=True)
def _sync_grid(threads: Threads, site: CodeSite) -> None:
    """The whole grid is one batch, and each block has just passed a barrier of its own."""
    barrier, who = threads.state(_GridBarrier), running(threads)
    barrier.arrived += len(who)
    threads.sleep(who, barrier.stall)
    if barrier.arrived == threads.count:
        barrier.arrived = 0
        threads.wake(threads.number)
        if threads.races is not None:
            threads.races.ordering.sync_grid()
