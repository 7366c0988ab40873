"""mbarriers: barriers in shared memory, whose phases complete after a number of arrivals and of bytes.

A thread may also arrive at the barrier of another block of its cluster, and store to that block's shared memory.
"""

from collections.abc import Iterator

import numpy as np

from tir.errors import Span
from tir.interpreter import access
from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import CodeSite, Location, Memory, Numbers, extremes, is_any, of_thread, varies
from tir.interpreter.ptx.barriers import BarrierClock
from tir.interpreter.ptx.instructions import checked_operand, instruction, running
from tir.interpreter.threads import InstructionState, Stall, Threads
from tir.ir.meaning import Value

_MAX_COUNT = (1 << 20) - 1  # Of arrivals, and of bytes.
_NO_BYTES = np.int32(0)


class MBarrier:
    def __init__(self, threads: Threads, site: CodeSite, location: Location, thread: int, count: int) -> None:
        self._threads, self._count, self._block = threads, count, int(threads.block_number[thread])
        self.name = location.name(thread)
        self.maker, self.made = thread, threads.clocks.tick(site.span)
        # The copies that count here are known to be complete by whoever has seen their phase end.
        self.agent = threads.clocks.agent(thread, (location.pointer.memory, of_thread(location.pointer.offset, thread)))
        self._phase = self._arrivals = self._expected = self._delivered = self._ended = 0
        self._gathering = self._last = BarrierClock()
        self._sleepers: list[Numbers] = []
        self._is_unseen = False  # No wait has passed since the last phase ended.

    def __str__(self) -> str:
        text = f"{self.name} is in phase {self._phase}, with {self._arrivals} of {self._count} arrivals"
        has_bytes = self._expected or self._delivered
        return f"{text} and {self._delivered} bytes of the {self._expected} expected" if has_bytes else text

    def stall(self) -> Stall:
        if self._arrivals == self._count:
            hint = "the bytes given to T.mbarrier_expect must be those of the whole boxes that are loaded"
            return Stall(f"the byte count does not match: {self}", hint, suspicion=2)
        hint = "check the barrier's count, and the parity, which flips each time that the barrier is used"
        text = f"this wait for parity {self._phase % 2} never ends: {self}"
        if self._is_unseen:
            return Stall(f"{text}, and nothing has waited for phase {self._phase - 1}", hint, suspicion=2)
        return Stall(text, hint, suspicion=int(self._arrivals > 0))

    def arrive(self, site: CodeSite, who: Numbers, size: int = 0) -> None:
        if self._arrivals + len(who) > self._count or not self._has_seen_last_phase(who):
            message = f"too many arrivals: {len(who)} more, the last{self._threads.describe(int(who[-1]))}, when {self}"
            hint = "each thread that arrives counts once, and a phase must be waited for before any arrives in the next"
            raise self._fault(message, site.span, hint)
        self._arrivals += len(who)
        self._expected += size
        self._gathering = self._gathering.released_by(self._threads, who, self._block)
        self._end_phase_if_complete()

    def expect(self, size: int) -> None:
        self._expected += size

    def deliver(self, site: CodeSite, thread: int, size: int, is_cluster_wide: bool = False) -> None:
        if not self._has_seen_last_phase(thread):
            message = (
                f"the byte count does not match: {size} more bytes arrive{self._threads.describe(thread)}, "
                f"which is not ordered after a wait for phase {self._phase - 1} of {self.name}"
            )
            hint = "expect the bytes of all the boxes of a phase, and wait until a stage is released before reusing it"
            raise self._fault(message, site.span, hint)
        self._delivered += size
        block = None if is_cluster_wide else self._block
        self._gathering = self._gathering.released_by(self._threads, np.array([thread]), block)
        self._end_phase_if_complete()

    def wait(self, who: Numbers, parity: int) -> None:
        if self._phase % 2 == parity:
            self._sleepers.append(who)
            self._threads.sleep(who, self.stall)
        elif self._phase:
            self._is_unseen = False
            self._last.acquired_by(self._threads, who)
            self._threads.clocks.complete(who, self.agent, self._ended)

    def _has_seen_last_phase(self, who: Value) -> bool:
        return not self._phase or not is_any(~self._threads.clocks.knows(who, self.agent, self._ended))

    def _end_phase_if_complete(self) -> None:
        if self._arrivals < self._count or self._delivered != self._expected:
            return
        self._phase, self._ended, self._last = self._phase + 1, self._threads.clocks.tick(), self._gathering
        self._arrivals = self._expected = self._delivered = 0
        self._is_unseen = True
        while self._sleepers:
            who = self._sleepers.pop()
            self._threads.wake(who)
            self.wait(who, (self._phase - 1) % 2)

    def _fault(self, message: str, span: Span | None, hint: str) -> ThreadFault:
        return ThreadFault(message, span, "it is initialised at", self._threads.clocks.span_at(self.made), hint)


class MBarriers(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.made: dict[tuple[Memory | None, int, int], MBarrier] = {}  # By the memory, the block and the offset.
        self._visits: dict[tuple[int, int], int] = {}  # When each thread last accessed each other block.

    def find(self, site: CodeSite, location: Location, who: Numbers, block: int) -> MBarrier:
        threads, thread = self.threads, int(who[0])
        barrier = self.made.get((location.pointer.memory, block, of_thread(location.pointer.offset, thread)))
        sync = "T.cluster_sync()" if threads.cluster > 1 else 'T.tvm_storage_sync("shared")'
        hint = f"let one thread call T.mbarrier_init, and then all {sync}"
        if barrier is None:
            message = f"the barrier {location.name(thread)} is used before it is initialised"
            raise ThreadFault(message + threads.describe(thread), site.span, hint=hint)
        if not (is_after := threads.clocks.follows(who, barrier.maker, barrier.made)).all():
            message = f"the barrier {barrier.name} may be used before it is initialised"
            where, made = threads.describe(int(who[is_after.argmin()])), threads.clocks.span_at(barrier.made)
            raise ThreadFault(message + where, site.span, "it is initialised at", made, hint)
        return barrier

    def visit(self, site: CodeSite, who: Numbers, blocks: Numbers) -> None:
        """These threads access the shared memory of those blocks."""
        is_remote = blocks != self.threads.block_number[who]
        visitors = zip(who[is_remote].tolist(), blocks[is_remote].tolist(), strict=True)
        self._visits |= dict.fromkeys(visitors, self.threads.clocks.tick(site.span))

    def finish(self) -> None:
        threads = self.threads
        for (thread, block), time in self._visits.items():
            if not threads.clocks.follows(threads.of_block(block), thread, time).any():
                message = f"a block may have ended before this access to its shared memory{threads.describe(thread)}"
                raise ThreadFault(message, threads.clocks.span_at(time), hint="end the kernel with T.cluster_sync()")


def block_of_rank(threads: Threads, site: CodeSite, thread: Value, rank: Value) -> Value:
    if np.any(is_wrong := (rank < 0) | (rank >= threads.cluster)):
        message = f"there is no block of rank {np.extract(is_wrong, rank)[0]} in a cluster of {threads.cluster}"
        raise ThreadFault(message, site.span, hint='the attribute "tir.cluster" gives the size of a cluster')
    return threads.block_number[thread] // threads.cluster * threads.cluster + rank


def by_barrier(
    threads: Threads, site: CodeSite, location: Location, blocks: Value = None
) -> Iterator[tuple[MBarrier, Numbers]]:
    """Each barrier that the running threads name, in their own blocks or in `blocks`, and those that name it."""
    memory, who = checked_operand(threads, location, 8, 8), running(threads)
    blocks = threads.block_number[who] if blocks is None else blocks
    keys = blocks * memory.pitch + threads.of_active(location.pointer.offset)
    for key, users in _grouped(who, keys):
        yield threads.state(MBarriers).find(site, location, users, key // memory.pitch), users


def _grouped(who: Numbers, keys: Value) -> list[tuple[int, Numbers]]:
    """The threads that have each key."""
    lowest, highest = extremes(keys)
    return [(lowest, who)] if lowest == highest else [(key, who[keys == key]) for key in sorted(set(keys.tolist()))]


def _total(sizes: Value, who: Numbers) -> int:
    return int(sizes[who].sum()) if varies(sizes) else int(sizes) * len(who)


def _check_range(threads: Threads, site: CodeSite, role: str, value: Value, low: int, high: int) -> None:
    if threads.any(is_wrong := (value < low) | (value > high)):
        thread = threads.first(is_wrong)
        message = f"{role} must be from {low} to {high}, but is {of_thread(value, thread)}{threads.describe(thread)}"
        raise ThreadFault(message, site.span)


@instruction("mbarrier_init", needs_clocks=True)
def _init(threads: Threads, site: CodeSite, location: Location, count: Value) -> None:
    checked_operand(threads, location, 8, 8)
    _check_range(threads, site, "a barrier's count", count, 1, _MAX_COUNT)
    for thread in running(threads).tolist():
        key = location.pointer.memory, int(threads.block_number[thread]), of_thread(location.pointer.offset, thread)
        threads.state(MBarriers).made[key] = MBarrier(threads, site, location, thread, of_thread(count, thread))


@instruction("mbarrier_arrive", needs_clocks=True)
@instruction("mbarrier_expect", needs_clocks=True)
def _arrive(threads: Threads, site: CodeSite, location: Location, size: Value = _NO_BYTES) -> None:
    _check_range(threads, site, "the number of bytes", size, 0, _MAX_COUNT)
    for barrier, who in by_barrier(threads, site, location):
        barrier.arrive(site, who, _total(size, who))


@instruction("mbarrier_expect_bytes", needs_clocks=True)
def _expect(threads: Threads, site: CodeSite, location: Location, size: Value) -> None:
    _check_range(threads, site, "the number of bytes", size, 0, _MAX_COUNT)
    for barrier, who in by_barrier(threads, site, location):
        barrier.expect(_total(size, who))


@instruction("mbarrier_arrive_in", needs_clocks=True)
def _arrive_in(threads: Threads, site: CodeSite, location: Location, rank: Value) -> None:
    who = running(threads)
    blocks = block_of_rank(threads, site, who, threads.of_active(rank))
    threads.state(MBarriers).visit(site, who, blocks)
    for barrier, users in by_barrier(threads, site, location, blocks):
        barrier.arrive(site, users)


@instruction("mbarrier_wait", may_sleep=True, needs_clocks=True)
def _wait(threads: Threads, site: CodeSite, location: Location, parity: Value) -> None:
    _check_range(threads, site, "a parity", parity, 0, 1)
    for barrier, who in by_barrier(threads, site, location):
        for each, waiters in _grouped(who, parity[who] if varies(parity) else parity):
            barrier.wait(waiters, each)


@instruction("store_in", needs_clocks=True)
def _store_in(
    threads: Threads, site: CodeSite, location: Location, rank: Value, value: Value, signal: Location | None = None
) -> None:
    memory, who = checked_operand(threads, location, location.element.bytes), running(threads)
    blocks = block_of_rank(threads, site, who, threads.of_active(rank))
    # A thread that knows of anything that the block has done knows that it has started.
    has_started = (blocks == threads.block_number[who]) | threads.clocks.follows(who, blocks * threads.per_block, 0)
    if not has_started.all():
        where, hint = threads.describe(int(who[has_started.argmin()])), "begin the kernel with T.cluster_sync()"
        raise ThreadFault(f"the block that T.store_in writes may not have started{where}", site.span, hint=hint)
    threads.state(MBarriers).visit(site, who, blocks)
    own = memory.copy_of_thread
    memory.copy_of_thread = np.array(threads.block_number)
    memory.copy_of_thread[who] = blocks
    try:
        access.store(threads, location, value)
    finally:
        memory.copy_of_thread = own
    for barrier, senders in by_barrier(threads, site, signal, blocks) if signal else ():
        for thread in senders.tolist():
            barrier.deliver(site, thread, location.element.bytes, is_cluster_wide=True)
