"""The happens-before relation of a launch: which earlier accesses barriers, fences and atomics order before a thread.

Time counts the simulator's own events. An access has an epoch: its time, and in the low bits its thread's identity.
Every atomic operation acquires, as the generated CUDA makes it do where that matters. What a thread has fenced before a
barrier, any thread may publish after it.

Each release is a node of a graph. It covers some accesses of its own thread, warp and block, and through its two
parents whatever they cover. What a thread has acquired is one node, so it costs nothing to hold or to pass on.
Vector clocks would answer faster, but need memory for each pair of threads, so they are kept only within a cluster.
"""

import array
import functools
import heapq
from typing import Any, NamedTuple

import numpy as np

from tir.errors import Span
from tir.interpreter.memory import EVERY, Numbers, is_any
from tir.interpreter.vector_clocks import VectorClocks
from tir.ir.meaning import Value

NOTHING = 0  # The node that covers nothing.

# A thread's identity is its block's number, then its warp's, then its lane. Without these low bits, it names a unit.
THREAD_BITS, WARP_BITS, BLOCK_BITS = 0, 5, 10


class Release(NamedTuple):
    """One node, or many if the fields are arrays. It covers what its units did before the three times."""

    made: Any
    first_parent: Any
    second_parent: Any
    thread: Any = 0
    thread_time: Any = 0
    warp_time: Any = 0
    block_time: Any = 0
    is_device_wide: Any = 0  # If not, only threads of the same block may rely on it.


class Releases:
    def __init__(self) -> None:
        self._words = array.array("q", Release(0, NOTHING, NOTHING))
        self._ancestry = functools.lru_cache(maxsize=64)(functools.partial(_Ancestry, self._words))

    def __len__(self) -> int:
        return len(self._words) // _WIDTH

    def add(self, nodes: Release) -> Numbers:
        """Add nodes, and give their numbers."""
        first = len(self)
        self._words.frombytes(np.stack(np.broadcast_arrays(*nodes), axis=1).astype(np.int64).tobytes())
        return np.arange(first, len(self))

    def covers(self, node: int, asker: int, thread: int, time: int) -> bool:
        """Whether `asker`, which knows `node`, is sure to see what `thread` did at `time`."""
        return self._ancestry(node).covers(thread, time, asker >> BLOCK_BITS == thread >> BLOCK_BITS)


_WIDTH = len(Release._fields)


class _Ancestry:
    """A search from one node back in time. It goes only as far as each question needs, and the next one resumes it."""

    def __init__(self, words: "array.array[int]", node: int) -> None:
        self._words = words
        self._pending, self._seen = [-node], {node}
        self._times: dict[tuple[int, int, bool], int] = {}  # By a unit's low bits, its name, and `is_device_wide`.

    def covers(self, thread: int, time: int, is_same_block: bool) -> bool:
        scopes = (True, False) if is_same_block else (True,)
        keys = [(bits, thread >> bits, scope) for bits in (BLOCK_BITS, THREAD_BITS, WARP_BITS) for scope in scopes]
        while not any(self._times.get(key, 0) > time for key in keys):
            if not self._advance(thread >> BLOCK_BITS, time):
                return False
        return True

    def _advance(self, block: int, time: int) -> bool:
        """Take nodes up to the next one of this block, and say whether one was made since `time`."""
        while self._pending and self._words[(start := -self._pending[0] * _WIDTH)] >= time:
            heapq.heappop(self._pending)
            _, first_parent, second_parent, thread, *times, is_device_wide = self._words[start : start + _WIDTH]
            self._take(thread, times, bool(is_device_wide), (first_parent, second_parent))
            if thread >> BLOCK_BITS == block:
                return True
        return False

    def _take(self, thread: int, times: list[int], is_device_wide: bool, parents: tuple[int, int]) -> None:
        for bits, time in zip((THREAD_BITS, WARP_BITS, BLOCK_BITS), times, strict=True) if any(times) else ():
            key = (bits, thread >> bits, is_device_wide)
            if time > self._times.get(key, 0):
                self._times[key] = time
        for parent in parents:
            if parent not in self._seen:
                self._seen.add(parent)
                heapq.heappush(self._pending, -parent)


class Timeline:
    """What all the threads of a launch share."""

    def __init__(self, blocks: int) -> None:
        self.identity_bits = BLOCK_BITS + blocks.bit_length()
        self.releases = Releases()
        self.spans: list[Span | None] = [None]  # For each time, where in the source its access is.


class Barriers:
    """When each thread of a batch had last passed a barrier of each kind, at one moment. It never changes."""

    def __init__(self, identity: Numbers, identity_bits: int, synced: dict[int, Numbers], grid_synced: int) -> None:
        self.identity, self.identity_bits = identity, identity_bits
        self.synced, self.grid_synced = synced, grid_synced  # The first is by the low bits of the unit.

    def epochs(self, who: Any, time: int) -> Numbers:
        epochs: Numbers = self.identity[who] | time << self.identity_bits
        return epochs

    def distances(self, epochs: Numbers, who: Any) -> Numbers:
        """For each thread, 0 if barriers put its epoch before it, and otherwise more for a thread further away."""
        distance: Numbers = (epochs ^ self.identity[who]) & (1 << self.identity_bits) - 1
        distance *= epochs >= self.grid_synced << self.identity_bits
        if is_any(distance):
            times = epochs >> self.identity_bits
            for bits, synced in self.synced.items():
                distance *= (distance >= 1 << bits) | (times >= synced[who])
        return distance


class HappensBefore:
    """The state of one batch of threads. `who` selects some of them: it is an array of their numbers, or `EVERY`."""

    def __init__(self, timeline: Timeline, block: Numbers, in_block: Numbers) -> None:
        self._releases, self._spans = timeline.releases, timeline.spans
        self.identity_bits, self.identity_mask = timeline.identity_bits, (1 << timeline.identity_bits) - 1
        self.identity = block << BLOCK_BITS | in_block
        # No access has a time below 1, but the epoch 0 of none.
        never = dict.fromkeys((BLOCK_BITS, WARP_BITS), np.zeros_like(block))
        self.barriers = Barriers(self.identity, self.identity_bits, never, grid_synced=1)
        self._began = self.time + 1
        self._settled: tuple[Any, int] = None, 0  # The last question to `settled`, and its answer.
        # For each thread: the node that it knows, and the last that it acquired.
        self._known, self.acquired = np.zeros_like(block), np.zeros_like(block)
        self._cluster_synced = np.zeros_like(block)
        self._fenced = np.zeros_like(block)  # The node that each thread's next atomic write will publish.
        self._unacquired = np.zeros_like(block)  # What other blocks have fenced, which its own next fence will acquire.
        self._fence_time = np.zeros_like(block)  # When that node was made, if by a device-wide fence of its own.
        self.has_fences = False
        self.clocks: VectorClocks | None = None
        self.may_publish = False  # It has fences or atomics, so what the clocks know is kept in releases too.
        self._per_block = int(in_block[-1]) + 1

    @property
    def time(self) -> int:
        return len(self._spans) - 1

    def span_of(self, epoch: int) -> Span | None:
        return self._spans[epoch >> self.identity_bits]

    @property
    def _synced(self) -> dict[int, Numbers]:
        return self.barriers.synced

    def tick(self, span: Span | None) -> int:
        """The time of an access that happens now."""
        self._spans.append(span)
        return len(self._spans) - 1

    def settled(self, who: Any) -> int:
        """The blocks of these threads have each passed a barrier since the times below this."""
        if self._settled[0] is not who:
            self._settled = who, max(int(self._synced[BLOCK_BITS][who].min()), self._began)
        return self._settled[1]

    def distances(self, epochs: Numbers, who: Any) -> Numbers:
        """Those of `Barriers`, and 0 too where the vector clocks give an order."""
        distance = self.barriers.distances(epochs, who)
        if self.clocks is not None and len(suspects := distance.nonzero()[0]):
            askers, times = suspects if who is EVERY else who[suspects], epochs[suspects] >> self.identity_bits
            # An arrival at another block's mbarrier neither flushes this block's stores nor empties that one's L1.
            is_visible = (distance[suspects] < 1 << BLOCK_BITS) | (times < self._cluster_synced[askers])
            distance[suspects[is_visible & self.clocks.follows(askers, *self.origins(epochs[suspects]))]] = 0
        return distance

    def origins(self, epochs: Numbers) -> tuple[Numbers, Numbers]:
        """The threads of these accesses, numbered from the batch's first, and their times."""
        block, within = np.divmod((epochs & self.identity_mask) - self.identity[0], 1 << BLOCK_BITS)
        return block * self._per_block + within, epochs >> self.identity_bits

    def first_unordered(self, epochs: Numbers, who: Any) -> int | None:
        """The position of the first epoch that does not happen before its thread."""
        suspects = np.flatnonzero(self.distances(epochs, who))
        if not len(suspects):
            return None
        known, askers = self._known[who][suspects], self.identity[who][suspects]
        order = np.argsort(known, kind="stable")
        questions = zip(*(each[order].tolist() for each in (suspects, known, askers, epochs[suspects])), strict=True)
        answered = None
        for position, node, asker, epoch in questions:
            if (node, asker >> BLOCK_BITS, epoch) != answered:
                if not self._releases.covers(node, asker, epoch & self.identity_mask, epoch >> self.identity_bits):
                    return int(position)
                answered = node, asker >> BLOCK_BITS, epoch
        return None

    def sync(self, who: Numbers, bits: int) -> None:
        """These threads pass a barrier with the others of their block or their warp."""
        self._spans.append(None)
        if len(self._releases) > 1:
            self._share(self._known, who, bits)
            self._merge_fences(who, WARP_BITS)
            if bits == BLOCK_BITS:
                self._merge_fences(who, BLOCK_BITS)
            self._share(self._fenced, who, bits)
            self._share(self._unacquired, who, bits)
            self._fence_time[who] = 0
        synced = self._synced | {bits: self._synced[bits].copy()}
        synced[bits][who] = self.time
        self.barriers = Barriers(self.identity, self.identity_bits, synced, self.barriers.grid_synced)
        if bits == BLOCK_BITS:
            self._settled = None, 0
        if self.clocks is not None:
            self.clocks.sync(who, self.identity[who] >> bits)

    def _share(self, nodes: Numbers, who: Numbers, bits: int) -> None:
        if nodes[who].any():
            unit = np.unique(self.identity[who] >> bits, return_inverse=True)[1]
            nodes[who] = self._join_units(unit, nodes[who])[unit]

    def _merge_fences(self, who: Numbers, bits: int) -> None:
        """One node stands for a fence that a whole unit has made together, which keeps the searches short."""
        if not (times := self._fence_time[who]).any():
            return
        _, starts, unit = np.unique(self.identity[who] >> bits, return_index=True, return_inverse=True)
        time = np.minimum.reduceat(times, starts)
        is_whole = (time > 0) & (time == np.maximum.reduceat(times, starts))
        firsts, time = who[starts[is_whole]], time[is_whole]
        block_time = time if bits == BLOCK_BITS else self._synced[BLOCK_BITS][firsts]
        nodes = np.zeros(len(starts), np.int64)
        nodes[is_whole] = self._releases.add(
            Release(self.time, self._known[firsts], NOTHING, self.identity[firsts], 0, time, block_time, 1)
        )
        self._fenced[who] = np.where(is_whole[unit], nodes[unit], self._fenced[who])

    def sync_cluster(self, who: Numbers) -> None:
        self._spans.append(None)
        self._cluster_synced[who] = self.time

    def sync_grid(self) -> None:
        self._spans.append(None)
        self.barriers = Barriers(self.identity, self.identity_bits, self._synced, self.time)

    def _join_units(self, unit: Numbers, nodes: Numbers) -> Numbers:
        """For each unit, one node that covers all of its threads' nodes."""
        joined = np.zeros(unit[-1] + 1, np.int64)
        units, nodes = np.divmod(np.unique(unit * len(self._releases) + nodes), len(self._releases))
        units, nodes = units[nodes != NOTHING], nodes[nodes != NOTHING]
        continues = np.diff(units, prepend=-1) == 0
        chain = np.where(continues, len(self._releases) + np.cumsum(continues) - 1, nodes)
        self._releases.add(Release(self.time, nodes[continues], np.roll(chain, 1)[continues]))
        joined[units] = chain
        return joined

    def release(self, who: Numbers, node: int) -> int:
        """A node that covers `node`, and for all that these threads have done and know."""
        if not self.may_publish or not len(who):
            return node
        self._spans.append(None)
        chain = np.concatenate(([node], len(self._releases) + np.arange(len(who) - 1)))
        times = self.time, self._synced[WARP_BITS][who], self._synced[BLOCK_BITS][who]
        return int(self._releases.add(Release(self.time, self._known[who], chain, self.identity[who], *times, 1))[-1])

    def fenced_by(self, who: Numbers, node: int) -> int:
        """A node that covers `node`, and for what these threads would publish."""
        if not self._fenced[who].any():
            return node
        return int(self._join_units(np.zeros(len(who) + 1, np.int64), np.append(self._fenced[who], node))[0])

    def inherit(self, who: Numbers, node: int, fenced: int) -> None:
        """These threads pass a barrier that others have released `node` to, and have brought `fenced` to."""
        self.acquire(who, np.full(len(who), node))
        if fenced != NOTHING:
            self._fence_time[who] = 0
            for nodes in (self._fenced, self._unacquired):
                nodes[who] = self._joined(nodes[who], np.full(len(who), fenced))

    def fence(self, who: Any, is_device_wide: bool) -> None:
        self._spans.append(None)
        self.has_fences, self._fence_time[who] = True, self.time * is_device_wide
        if is_device_wide:
            self.acquire(who, self._unacquired[who])
            self._unacquired[who] = NOTHING
        parents = self._known[who], self._fenced[who]
        times = self.time, self._synced[WARP_BITS][who], self._synced[BLOCK_BITS][who]
        self._fenced[who] = self._releases.add(Release(self.time, *parents, self.identity[who], *times, is_device_wide))

    def publish(self, who: Any, cells: Numbers, published: Numbers) -> Numbers:
        """Each thread in turn adds what it has fenced to its cell's node. The result is the node that each found."""
        if not self.has_fences:
            return published[cells]
        order = np.argsort(cells, kind="stable")
        cells, fenced = cells[order], self._fenced[who][order]
        adds = fenced != NOTHING
        own = np.where(adds, len(self._releases) + np.cumsum(adds) - 1, NOTHING)
        previous = np.concatenate(([NOTHING], np.maximum.accumulate(own)[:-1]))
        is_of_same_cell = previous > previous[np.searchsorted(cells, cells)]
        found = np.where(is_of_same_cell, previous, published[cells])
        self._releases.add(Release(self.time, fenced[adds], found[adds]))
        published[cells] = np.where(adds, own, found)
        return found[np.argsort(order)]

    def acquire(self, who: Any, nodes: Value) -> None:
        is_news = (nodes != NOTHING) & (nodes != self.acquired[who])
        if not is_news.any():
            return
        threads, nodes = np.arange(len(self.identity))[who][is_news], nodes[is_news]
        self.acquired[threads] = nodes
        self._known[threads] = self._joined(self._known[threads], nodes)

    def _joined(self, old: Numbers, new: Numbers) -> Numbers:
        """For each pair, a node that covers both. No new one is NOTHING."""
        pairs, pair_of = np.unique(old * len(self._releases) + new, return_inverse=True)
        old, new = np.divmod(pairs, len(self._releases))
        both = (old != NOTHING) & (old != new)
        new[both] = self._releases.add(Release(self.time, old[both], new[both]))
        return new[pair_of]
