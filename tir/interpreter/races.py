"""Finding data races. Threads run in lock-step, which hides them, so shadow memory records each access."""

import enum
import itertools
import math
import weakref
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.errors import Span
from tir.interpreter.deferred import DeferredAccesses
from tir.interpreter.faults import ThreadFault, thread_name
from tir.interpreter.happens_before import BLOCK_BITS, NOTHING, WARP_BITS, Barriers, HappensBefore, Timeline
from tir.interpreter.memory import EVERY, CodeSite, Location, Memory, Numbers, aligned_zeros, is_any, repeated
from tir.interpreter.patterns import AccessPattern
from tir.ir.meaning import Value


class AccessKind(enum.StrEnum):
    READ = "reads"
    WRITE = "writes"
    ATOMIC_READ = "atomically reads"
    ATOMIC_WRITE = "atomically writes"


_CONFLICTS = {
    AccessKind.READ: (AccessKind.WRITE, AccessKind.ATOMIC_WRITE),
    AccessKind.WRITE: tuple(AccessKind),
    AccessKind.ATOMIC_READ: (AccessKind.WRITE,),
    AccessKind.ATOMIC_WRITE: (AccessKind.WRITE, AccessKind.READ),
}

_PUBLISHED = "published"


class _ShadowMemory:
    """Tables with an epoch for each cell of one memory. Each is made when it is first needed.

    For each kind of access, two epochs are kept: the latest, and the one furthest from it that is not ordered before
    it. Whichever thread comes next, if it races with any such access, it all but always races with one of those two.
    """

    def __init__(self, size: int, cell_bytes: int) -> None:
        self._size, self._cell_bytes = size, cell_bytes
        self.tables: dict[object, Numbers] = {}
        self.last_time: dict[AccessKind, int] = {}
        self.deferred = DeferredAccesses()

    def catch_up(self) -> None:
        """Enter the deferred accesses in the tables, just as they would have been entered when they were made."""
        for time, is_write, pattern, start, barriers in self.deferred.take():
            kind, epochs = AccessKind.WRITE if is_write else AccessKind.READ, barriers.epochs(pattern.who, time)
            for positions in pattern.running_positions + start // pattern.size:
                for cells in self.cells(positions, pattern.size):
                    entry = _RecordedAccess(barriers, kind, self, cells, pattern.who, epochs, settled=0)
                    if is_write:
                        entry.forget(np.True_)
                    entry.record()

    def table(self, key: object) -> Numbers:
        if key not in self.tables:
            self.tables[key] = aligned_zeros(-(-self._size // self._cell_bytes) * 8).view(np.int64)
        return self.tables[key]

    def rows(self, key: object, size: int) -> Numbers:
        """A table with a row for each `size` bytes."""
        return self.tables[key].reshape(-1, size // self._cell_bytes)

    def cells(self, positions: Numbers, element_bytes: int) -> list[Numbers]:
        """A cell is as large as the narrowest access so far, so a wider one covers several."""
        if element_bytes < self._cell_bytes:
            self.tables = {key: old.repeat(self._cell_bytes // element_bytes) for key, old in self.tables.items()}
            self._cell_bytes = element_bytes
        parts = element_bytes // self._cell_bytes
        return [positions] if parts == 1 else [positions * parts + part for part in range(parts)]


class WatchedLaunch:
    """Shared memory is watched for races, and so is the global memory in `written`."""

    def __init__(self, grid: Sequence[int], block: Sequence[int], written: Container[Memory]) -> None:
        self.grid, self.block, self.written = grid, block, written
        self.timeline = Timeline(math.prod(grid))
        self.shadows: weakref.WeakKeyDictionary[Memory, _ShadowMemory] = weakref.WeakKeyDictionary()


class RaceDetector:
    """Watches one batch of a launch's blocks. `who` selects the threads of an access, as in `HappensBefore`."""

    def __init__(self, launch: WatchedLaunch, block: Numbers, in_block: Numbers, cluster: int) -> None:
        self._launch, self._shadows, self.cluster = launch, launch.shadows, cluster
        self.ordering = HappensBefore(launch.timeline, block, in_block)

    def watches(self, memory: Memory) -> bool:
        return memory.scope.startswith("shared") or memory in self._launch.written

    def barrier(self, mask: Numbers, is_warp_only: bool = False) -> None:
        self.ordering.sync(np.flatnonzero(mask), WARP_BITS if is_warp_only else BLOCK_BITS)

    def fence(self, who: Any, scope: str) -> None:
        self.ordering.fence(who, is_device_wide=scope != "block")

    def defer(self, memory: Memory, pattern: AccessPattern, start: int, site: CodeSite, is_write: bool) -> bool:
        """Note a plain access for later if it cannot race with any so far, and say whether that is so."""
        ordering = self.ordering
        if ordering.clocks is not None or site.is_atomic:
            return False
        shadow, settled = self._shadow(memory, pattern.size, pattern.who)
        if shadow.deferred.is_full:
            shadow.catch_up()
        if shadow.last_time:
            conflicts = _CONFLICTS[AccessKind.WRITE if is_write else AccessKind.READ]
            if any(shadow.last_time.get(kind, -1) >= settled for kind in conflicts):
                return False
        if shadow.deferred.may_conflict(pattern, start, is_write, settled):
            return False
        shadow.deferred.add(pattern, start, is_write, ordering.tick(site.span), ordering.barriers)
        return True

    def _shadow(self, memory: Memory, size: int, who: Any) -> tuple[_ShadowMemory, int]:
        """With the time before which all accesses to the memory are ordered before these threads."""
        shadow = self._shadows.get(memory) or self._shadows.setdefault(memory, _ShadowMemory(len(memory.raw), size))
        if memory.scope == "global" or self.cluster > 1:
            return shadow, 0
        # Outside a cluster only a block's own threads reach its shared memory, so its barriers settle what came before.
        settled = self.ordering.settled(who)
        shadow.deferred.drop_settled(settled, self.ordering)
        return shadow, settled

    def read(self, who: Any, location: Location, memory: Memory, positions: Value) -> None:
        kind = AccessKind.ATOMIC_READ if location.site.is_atomic else AccessKind.READ
        for access in self._accesses(who, location, memory, positions, kind):
            access.check()
            access.record()
            if location.site.is_atomic and _PUBLISHED in access.shadow.tables:
                self.ordering.acquire(access.who, access.shadow.table(_PUBLISHED)[access.cells])

    def write(
        self, who: Any, location: Location, memory: Memory, positions: Value, changes: Value, is_overruled: Value
    ) -> None:
        """`changes` marks the threads whose value is a new one, and `is_overruled` those that lost it to another."""
        if location.site.is_atomic:
            self.fence(who, "device")
            self.update(who, location, memory, positions, acquires=False)
            return
        for access in self._accesses(who, location, memory, positions, AccessKind.WRITE):
            access.check(changes)
            access.forget(changes)
            access.record()
            if is_any(is_overruled):
                loser = int(np.argmax(is_overruled))
                raise access.race(loser, AccessKind.WRITE, int(access.epochs[access.cells == access.cells[loser]][-1]))

    def update(self, who: Any, location: Location, memory: Memory, positions: Value, acquires: bool = True) -> None:
        for access in self._accesses(who, location, memory, positions, AccessKind.ATOMIC_WRITE):
            access.check()
            access.record()
            if self.ordering.has_fences or _PUBLISHED in access.shadow.tables:
                found = self.ordering.publish(access.who, access.cells, access.shadow.table(_PUBLISHED))
                if acquires:
                    self.ordering.acquire(access.who, found)

    def _accesses(
        self, who: Any, location: Location, memory: Memory, positions: Value, kind: AccessKind
    ) -> Iterator["_CellAccess"]:
        if not self.watches(memory):
            return
        shadow, settled = self._shadow(memory, location.element.bytes, who)
        shadow.catch_up()
        epochs = self.ordering.barriers.epochs(who, self.ordering.tick(location.site.span))
        for cells in shadow.cells(repeated(positions, len(epochs)), location.element.bytes):
            yield _CellAccess(self.ordering, kind, shadow, cells, who, epochs, settled, self, location)

    def copy(self, thread: int, location: Location, positions: Numbers, changes: Numbers | None) -> None:
        """One thread has TMA read many elements, or with `changes` write them, or add to them at an atomic site."""
        assert location.pointer.memory is not None
        write = AccessKind.ATOMIC_WRITE if location.site.is_atomic else AccessKind.WRITE
        kind, who = AccessKind.READ if changes is None else write, np.full(len(positions), thread)
        for access in self._accesses(who, location, location.pointer.memory, positions, kind):
            if changes is None:
                access.check_unwritten()
            access.check(changes)
            access.record()

    def earlier(
        self, memory: Memory, chunks: Numbers, size: int, kind: AccessKind
    ) -> Iterator[tuple[AccessKind, Numbers]]:
        """The epochs of the accesses that could race with one of `kind` to these chunks of `size` bytes.

        Each row of `chunks` has a row of epochs, with 0 for none.
        """
        if (shadow := self._shadows.get(memory)) is not None:
            for other, key in itertools.product(_CONFLICTS[kind], ("latest", "furthest")):
                if (other, key) in shadow.tables:
                    rows = shadow.rows((other, key), size)
                    if (epochs := rows.take(chunks, axis=0)).any():
                        yield other, epochs.reshape(len(chunks), -1)
                        if kind is AccessKind.WRITE:
                            rows[chunks] = 0  # The write stands for them from now on.

    def describe(self, epoch: int) -> tuple[str, Span | None]:
        """The thread of an access, and its span in the source."""
        block, within = divmod(epoch & self.ordering.identity_mask, 1 << BLOCK_BITS)
        thread_index = np.unravel_index(within, self._launch.block, order="F")
        block_index = np.unravel_index(block, self._launch.grid, order="F")
        return thread_name(thread_index, block_index), self.ordering.span_of(epoch)


@dataclass
class _RecordedAccess:
    """An access as the tables take it. The threads `who` each touch one cell."""

    ordering: HappensBefore | Barriers
    kind: AccessKind
    shadow: _ShadowMemory
    cells: Numbers
    who: Any
    epochs: Numbers
    settled: int  # Accesses before this time are ordered before each of these threads.

    def _tables(self, kind: AccessKind) -> list[Numbers]:
        if self.shadow.last_time.get(kind, -1) < self.settled:
            return []
        return [self.shadow.tables[key] for key in ((kind, "latest"), (kind, "furthest")) if key in self.shadow.tables]

    def forget(self, changes: Value) -> None:
        """A write that comes after all earlier accesses can stand for them."""
        changed = self.cells if changes.all() else self.cells[np.broadcast_to(changes, len(self.cells))]
        for kind in AccessKind:
            for table in self._tables(kind):
                table[changed] = 0

    def record(self) -> None:
        latest = self.shadow.table((self.kind, "latest"))
        if self._tables(self.kind):
            displaced = latest[self.cells]
            self._keep_if_furthest(self.cells, displaced, self.ordering.distances(displaced, self.who), self.who)
        latest[self.cells] = self.epochs
        self.shadow.last_time[self.kind] = int(self.epochs[0]) >> self.ordering.identity_bits
        # Of several threads on one cell, the last has stayed, and the first is the furthest from it.
        winners = latest[self.cells]
        losers = np.flatnonzero(winners != self.epochs)[::-1]
        if len(losers):
            who = losers if self.who is EVERY else self.who[losers]
            self._keep_if_furthest(self.cells[losers], self.epochs[losers], (winners ^ self.epochs)[losers], who)

    def _keep_if_furthest(self, cells: Numbers, epochs: Numbers, distances: Numbers, who: Any) -> None:
        if is_any(distances):
            furthest = self.shadow.table((self.kind, "furthest"))
            is_further = distances > self.ordering.distances(furthest[cells], who)
            furthest[cells[is_further]] = epochs[is_further]


@dataclass
class _CellAccess(_RecordedAccess):
    """One that is being made now, and can be checked."""

    ordering: HappensBefore
    detector: RaceDetector
    location: Location

    def check(self, changes: Value = None) -> None:
        for kind in _CONFLICTS[self.kind]:
            for table in self._tables(kind):
                earlier = table[self.cells]
                if kind is self.kind is AccessKind.WRITE:
                    earlier *= changes  # Threads may all write one value.
                if kind is AccessKind.ATOMIC_WRITE and _PUBLISHED in self.shadow.tables:
                    earlier *= ~self._has_seen_last_release()
                position = self.ordering.first_unordered(earlier, self.who)
                if position is not None:
                    raise self.race(position, kind, int(earlier[position]))

    def check_unwritten(self) -> None:
        """TMA reads through the async proxy, which neither barriers nor T.memory_fence order after a store."""
        for table in (*self._tables(AccessKind.WRITE), *self._tables(AccessKind.ATOMIC_WRITE)):
            if epoch := int(table[self.cells].max()):
                writer, span = self.detector.describe(epoch)
                message = f"this T.tma_load may not see what {writer} has stored in the same kernel"
                hint = "load it in a later kernel, or without TMA"
                raise ThreadFault(message, self.location.site.span, "the store", span, hint)

    def _has_seen_last_release(self) -> Numbers:
        """A thread that has made or read a cell's last release comes after the atomics on that cell too."""
        published = self.shadow.table(_PUBLISHED)[self.cells]
        latest = self.shadow.table((AccessKind.ATOMIC_WRITE, "latest"))[self.cells]
        has_made = self.ordering.distances(latest, self.who) == 0
        has_seen: Numbers = (published != NOTHING) & (has_made | (published == self.ordering.acquired[self.who]))
        return has_seen

    def race(self, position: int, other_kind: AccessKind, other: int) -> ThreadFault:
        own = int(self.epochs[position])
        element = self.location.name(position if self.who is EVERY else int(self.who[position]))
        (name, span), (other_name, other_span) = self.detector.describe(own), self.detector.describe(other)
        block, other_block = ((each & self.ordering.identity_mask) >> BLOCK_BITS for each in (own, other))
        if block != other_block and block // self.detector.cluster == other_block // self.detector.cluster:
            hint = "use T.cluster_sync(), or T.memory_fence() both before T.mbarrier_arrive_in and after the wait"
        elif block != other_block:
            hint = "blocks run in any order: use two kernels, atomics, or T.store_release with T.load_acquire"
        elif other_span is span and other_kind is self.kind:
            hint = "give each thread its own element, let one thread write, or use an atomic"
        else:
            hint = 'put T.tvm_storage_sync("shared") between the two, which orders global memory too'
        message = f"data race on {element}: {name} {self.kind} it, and {other_name} {other_kind} it, in no fixed order"
        return ThreadFault(message, span, "the other access", other_span, hint)
