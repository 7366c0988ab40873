"""The async proxy, through which TMA and wgmma access shared memory: its races, its fence and its commit groups.

Each operation moves its data when it is issued. It counts as in flight for every thread whose vector clock does not
show its completion, so a program that is not refused has the result that any timing would give.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tir.errors import Span
from tir.interpreter import access
from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import CodeSite, Location, Memory, Numbers, extremes, is_any, repeated, varies
from tir.interpreter.patterns import AccessPattern
from tir.interpreter.ptx.instructions import instruction, running
from tir.interpreter.races import AccessKind
from tir.interpreter.threads import InstructionState, Threads
from tir.ir.meaning import Value
from tir.ir.target import WARP_SIZE

Operation = TypeVar("Operation")
CHUNK = 16  # These operations move aligned chunks of this many bytes.


class CommitGroups(Generic[Operation]):
    """Operations are committed in groups, and waited for by the number of groups left pending."""

    def __init__(self) -> None:
        self.uncommitted: list[Operation] = []
        self._committed: list[list[Operation]] = []

    @property
    def unfinished(self) -> list[Operation]:
        return [each for group in (*self._committed, self.uncommitted) for each in group]

    def commit(self) -> None:
        self._committed.append(self.uncommitted)
        self.uncommitted = []

    def wait(self, pending: int) -> list[Operation]:
        """The operations that this wait completes, oldest first."""
        count = max(len(self._committed) - pending, 0)
        done, self._committed = self._committed[:count], self._committed[count:]
        return [each for group in done for each in group]


class AsyncAccess(NamedTuple):
    """One instruction, for several units that each start an operation. A unit is a thread or a warpgroup."""

    name: str
    span: Span | None
    agents: Sequence[int]  # The column of each unit's in the clocks.
    is_write: bool
    advice: Callable[[int], str]  # On how to wait for the operation in a block.


class _AsyncShadow:
    """For each chunk of one memory, when its last write began and with which agent, and each agent's last read."""

    def __init__(self, memory: Memory) -> None:
        self.written, self.writer = np.zeros((2, len(memory.raw) // CHUNK), np.int32)
        self.read: dict[int, Numbers] = {}

    def conflicts(self, chunks: Numbers, is_write: bool) -> list[tuple[Value, Numbers]]:
        """The agents and the times of the operations that an access must come after. The time of none is 0."""
        reads = [(agent, table[chunks]) for agent, table in self.read.items() if is_write]
        return [(self.writer[chunks], self.written[chunks]), *reads]


class AsyncProxy(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self._shadows: dict[Memory, _AsyncShadow] = {}
        self._started: dict[int, AsyncAccess] = {}

    def start(self, operation: AsyncAccess, location: Location, memory: Memory, chunks: Numbers, who: Numbers) -> int:
        """Check and record operations, and give their time. Those that write must be in different blocks.

        `chunks` and the threads `who` have a row for each unit.
        """
        threads = self.threads
        time = threads.clocks.tick(operation.span)
        if not threads.is_checked:
            return time
        if memory not in self._shadows:
            self._shadows[memory] = _AsyncShadow(memory)
        shadow = self._shadows[memory]

        def subject(unit: int) -> str:
            action, thread = f"T.{operation.name} {'overwrites' if operation.is_write else 'reads'}", int(who[unit, 0])
            return f"{action} the tile at {location.name(thread)}{threads.describe(thread)}"

        # The lanes of a warp start together, so one may wait for all. The warps of a warpgroup need not.
        warps = who.reshape(len(who), -1, min(who.shape[1], WARP_SIZE))
        for agents, times in shadow.conflicts(chunks, operation.is_write):
            if is_any(times) and (missed := _first_missed(threads.clocks.knows, warps, _latest(agents, times))):
                unit, _, when = missed
                block = int(chunks[unit, 0]) * CHUNK // memory.pitch
                raise _fault(subject(unit), operation.span, self._started[when], block)
        self._check_plain_accesses(operation, subject, memory, chunks, warps)
        self._started[time] = operation
        for agent, own in zip(operation.agents, chunks, strict=True):
            if operation.is_write:
                shadow.written[own], shadow.writer[own] = time, agent
            else:
                if agent not in shadow.read:
                    shadow.read[agent] = np.zeros_like(shadow.written)
                shadow.read[agent][own] = time
        return time

    def allows(self, memory: Memory, pattern: AccessPattern, start: int, site: CodeSite) -> bool:
        return memory not in self._shadows

    def watch(self, location: Location, memory: Memory, positions: Value, is_write: bool) -> None:
        if (shadow := self._shadows.get(memory)) is None:
            return
        who = running(self.threads)
        chunks = repeated(positions, len(who)) * location.element.bytes // CHUNK
        for agent, times in shadow.conflicts(chunks, is_write):
            if is_any(times) and is_any(is_open := (times != 0) & ~self.threads.clocks.knows(who, agent, times)):
                thread, other = int(who[is_open.argmax()]), self._started[int(times[is_open.argmax()])]
                subject = f"{location.name(thread)} is {'written' if is_write else 'read'}"
                block = int(self.threads.block_number[thread])
                raise _fault(subject + self.threads.describe(thread), location.site.span, other, block)

    def _check_plain_accesses(
        self, operation: AsyncAccess, subject: Callable[[int], str], memory: Memory, chunks: Numbers, warps: Numbers
    ) -> None:
        races, clocks = self.threads.races, self.threads.clocks
        if races is None:
            return
        own_kind = AccessKind.WRITE if operation.is_write else AccessKind.READ
        for kind, epochs in races.earlier(memory, chunks, CHUNK, own_kind):
            events = _latest(*races.ordering.origins(epochs))
            if missed := _first_missed(clocks.follows, warps, events):
                problem = f"data race: {subject(missed[0])}, and a thread {kind} it, in no fixed order"
                hint = "that thread must arrive at a barrier after its access, and this one must wait on that barrier"
            elif not operation.is_write and (missed := _first_missed(clocks.is_fenced, warps, events)):
                problem = f"{subject(missed[0])}, and may not see what a thread wrote: a proxy fence is missing"
                hint = "each thread that writes calls T.fence_proxy_async() after its stores, and before the barrier"
            else:
                continue
            label = f"the other access is{self.threads.describe(missed[1])}"
            raise ThreadFault(problem, operation.span, label, clocks.span_at(missed[2]), hint)


def _latest(owners: Value, times: Numbers) -> Numbers:
    """From a row of events for each unit, the last of each owner. The result's columns are (unit, owner, time)."""
    if not varies(owners) or (owners == owners[:, :1]).all():
        last = times.max(axis=1)
        units = last.nonzero()[0]
        return np.array([units, owners[units, 0] if varies(owners) else np.full(len(units), owners), last[units]])
    units, columns = times.nonzero()
    owners = owners[units, columns]
    lowest, highest = extremes(owners)
    latest = np.zeros((len(times), highest - lowest + 1), times.dtype)
    np.maximum.at(latest.ravel(), units * latest.shape[1] + (owners - lowest), times[units, columns])
    units, owners = latest.nonzero()
    return np.array([units, owners + lowest, latest[units, owners]])


def _first_missed(knows: Callable[[Any, Any, Any], Numbers], warps: Numbers, events: Numbers) -> list[int] | None:
    """The first of the events of which a whole warp of its unit knows nothing."""
    for lanes in (slice(1), slice(None)):  # Mostly the first lanes know them all.
        units, owners, times = events
        is_known = knows(warps[:, :, lanes][units], owners[:, None, None], times[:, None, None])
        if is_known.all():
            return None
        events = events[:, ~np.all(np.any(is_known, axis=2), axis=1)]
    return list(events[:, 0].tolist()) if events.size else None


def _fault(subject: str, span: Span | None, other: AsyncAccess, block: int) -> ThreadFault:
    message = f"{subject}, while a T.{other.name} may still be {'writing' if other.is_write else 'reading'} it"
    return ThreadFault(message, span, "which is issued at", other.span, other.advice(block))


def swizzled(addresses: Numbers, swizzle: int) -> Numbers:
    return addresses ^ addresses >> 3 & swizzle - CHUNK if swizzle else addresses


def chunks_of(raw: Numbers) -> Numbers:
    return raw.reshape(-1, CHUNK)


def read_chunks(threads: Threads, location: Location, memory: Memory, chunks: Numbers, readers: Numbers) -> Numbers:
    """Each of the threads `readers` has a row of `chunks`."""
    if memory.written is not None and (written := chunks_of(memory.written).take(chunks, 0)).min(initial=1) == 0:
        problem = "starts a tile that is read before all of it is written"
        hint = "if T.tma_load writes it, wait for its barrier first, with the right parity"
        is_wrong = threads.number == readers[written.all(axis=(1, 2)).argmin()]
        raise access.fault(threads, location, is_wrong, problem, hint=hint)
    return chunks_of(memory.raw).take(chunks, axis=0)


def write_chunks(memory: Memory, chunks: Numbers, values: Numbers) -> None:
    whole = f"V{CHUNK}"  # As one element each, chunks are moved much faster than as rows.
    memory.raw.view(whole)[chunks] = values.view(whole).ravel()
    if memory.written is not None:
        memory.written.view(whole)[chunks] = b"\xff" * CHUNK


@instruction("fence_proxy_async", needs_clocks=True)
def _fence(threads: Threads, site: CodeSite) -> None:
    threads.clocks.fence_proxy(running(threads))
