"""A thread's asynchronous copies to shared memory.

A copy writes when it starts, and again when its thread has waited for it, so another thread's access must be ordered
before the one or after the other. In between, nobody may touch those bytes.
"""

from dataclasses import dataclass

import numpy as np

from tir.errors import Span
from tir.interpreter import access
from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import CodeSite, Location, Memory, Numbers, of_thread
from tir.interpreter.patterns import AccessPattern
from tir.interpreter.ptx.instructions import checked_operand, instruction, running
from tir.interpreter.ptx.mbarrier import by_barrier
from tir.interpreter.threads import InstructionState, Threads
from tir.ir import DType
from tir.ir.meaning import Value

_WORD = 4  # The smallest copy.


@dataclass(eq=False)
class _CpAsync:
    number: int
    memory: Memory
    words: Numbers  # A row for each thread.
    pattern: AccessPattern
    destination: Location
    parts: list[Value]
    group: Numbers
    is_open: Numbers  # For the threads that started it, until they wait for its group.


class _CpAsyncState(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.commits = np.zeros(threads.count, np.int64)
        self.open: list[_CpAsync] = []
        self.spans: list[Span | None] = [None]
        # For each word: any copy that is in flight, and if it arrives at a barrier, at which and when.
        self._tables: dict[Memory, Numbers] = {}
        self.left_to_barriers: set[Memory] = set()  # Such copies are not open, and may still be in flight.

    def mark(self, copy: _CpAsync, who: Numbers, number: int, agent: int = 0, time: int = 0) -> None:
        if copy.memory not in self._tables:
            self._tables[copy.memory] = np.zeros((len(copy.memory.raw) // _WORD, 3), np.int32)
        self._tables[copy.memory][copy.words[who]] = number, agent, time

    def write(self, copy: _CpAsync, mask: Numbers) -> None:
        with self.threads.only(mask):
            is_whole = self.threads.selection is copy.pattern.who
            access.store_run(self.threads, copy.destination, copy.parts, copy.pattern if is_whole else None)

    def land(self, copy: _CpAsync, mask: Numbers) -> None:
        copy.is_open = copy.is_open & ~mask
        if not copy.is_open.any():
            self.open.remove(copy)
        self.mark(copy, mask, 0)
        if self.threads.races is not None:
            self.write(copy, mask)

    def allows(self, memory: Memory, pattern: AccessPattern, start: int, site: CodeSite) -> bool:
        if memory not in self._tables:
            return True
        others = (copy.pattern for copy in self.open if copy.memory is memory)
        is_near = any(other is pattern or pattern.may_meet(other, other.low - start) for other in others)
        return not is_near and memory not in self.left_to_barriers

    def watch(self, location: Location, memory: Memory, positions: Value, is_write: bool) -> None:
        if memory not in self._tables or not self.threads.is_checked:
            return
        threads, who, size = self.threads, running(self.threads), location.element.bytes
        for part in range(0, size, _WORD):
            number, agent, time = self._tables[memory][(np.broadcast_to(positions, len(who)) * size + part) // _WORD].T
            is_open = number != 0
            if time.any():
                is_open &= (time == 0) | ~threads.clocks.knows(who, agent, time)
            if is_open.any():
                at = int(is_open.argmax())
                subject = f"{location.name(int(who[at]))} is {'written' if is_write else 'read'}"
                message = f"{subject}{threads.describe(int(who[at]))}, while a T.cp_async may still be writing it"
                hint = "call T.cp_async_commit(), and then T.cp_async_wait() with few enough groups left pending"
                hint = "wait for the barrier at which it arrives, with the right parity" if time[at] else hint
                raise ThreadFault(message, location.site.span, "which is issued at", self.spans[number[at]], hint)


def _read(threads: Threads, source: Location, size: int, read: Value, unit: DType) -> list[Value]:
    values = []
    for at in range(0, size, unit.bytes):
        reads, value = threads.restricted(read > at), np.zeros(threads.count, unit.numpy)
        if reads.any():
            with threads.only(reads):
                if not at:
                    checked_operand(threads, source, read)
                    access.check_alignment(threads, source, size)
                np.copyto(value, access.load(threads, source._replace(element=unit).shifted(at)), where=reads)
        values.append(value)
    return values


@instruction("cp_async")
def _start(threads: Threads, site: CodeSite, destination: Location, source: Location, size: Value, read: Value) -> None:
    size, copies = int(size), threads.state(_CpAsyncState)
    if threads.any(is_wrong := (read < 0) | (read > size)):
        thread = threads.first(is_wrong)
        message = f"a copy of {size} bytes cannot read {of_thread(read, thread)}{threads.describe(thread)}"
        raise ThreadFault(message, site.span)
    memory = checked_operand(threads, destination, size, size)
    unit = DType(f"uint{8 * np.gcd.reduce(threads.each(read)[threads.mask], initial=min(size, 8))}")
    parts = _read(threads, source, size, read, unit)
    first = (memory.copy_of_thread * memory.pitch + destination.pointer.offset) // _WORD
    words = np.add.outer(first, np.arange(size // _WORD))
    pattern = threads.new_pattern(memory, destination.pointer.offset, unit.bytes, len(parts))
    place = destination._replace(element=unit)
    copy = _CpAsync(len(copies.spans), memory, words, pattern, place, parts, copies.commits.copy(), threads.mask)
    copies.write(copy, copy.is_open)
    copies.mark(copy, copy.is_open, copy.number)
    copies.spans.append(site.span)
    copies.open.append(copy)


@instruction("cp_async_commit")
def _commit(threads: Threads, site: CodeSite) -> None:
    threads.state(_CpAsyncState).commits += threads.mask


@instruction("cp_async_wait")
def _wait(threads: Threads, site: CodeSite, pending: Value) -> None:
    copies = threads.state(_CpAsyncState)
    for copy in list(copies.open):
        if (is_done := threads.restricted(copy.is_open & (copy.group < copies.commits - pending))).any():
            copies.land(copy, is_done)


@instruction("cp_async_arrive", needs_clocks=True)
def _arrive(threads: Threads, site: CodeSite, location: Location, counts: Value) -> None:
    """From here on, it is the barrier that tells when these copies are complete."""
    copies = threads.state(_CpAsyncState)
    for barrier, who in by_barrier(threads, site, location):
        for copy in list(copies.open):
            if (is_own := copy.is_open & np.isin(threads.number, who)).any():
                copies.land(copy, is_own)
                copies.mark(copy, is_own, copy.number, barrier.agent, threads.clocks.tick(site.span))
                copies.left_to_barriers.add(copy.memory)
        if counts:
            barrier.arrive(site, who)
        else:
            for thread in who.tolist():
                barrier.deliver(site, thread, 0)
