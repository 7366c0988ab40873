"""Vector clocks within a cluster, for kernels whose barriers join only some of its threads.

A thread's row is its clock: what a column's owner did before the time in that column happens before it. Each thread
of the cluster owns two columns: one for its accesses, and one for those that it has fenced for the async proxy.
Each agent owns one. That is anything whose operations complete in order, such as the wgmmas of one warpgroup.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tir.errors import Span
from tir.interpreter.memory import Numbers

_SPARE_COLUMNS = 64


class VectorClocks:
    def __init__(self, spans: list[Span | None], count: int, per_block: int, cluster: int, in_lockstep: bool) -> None:
        """If they are `in_lockstep`, a block's threads have yet to get their barriers, so what one knows, all do."""
        self._spans, self._per_block, self._in_lockstep = spans, per_block, in_lockstep
        self._size = per_block * cluster
        self._times = np.zeros((count, 2 * self._size + _SPARE_COLUMNS), np.int32)
        self._agents: dict[Hashable, int] = {}

    def tick(self, span: Span | None = None) -> int:
        self._spans.append(span)
        return len(self._spans) - 1

    def span_at(self, time: int) -> Span | None:
        return self._spans[time]

    def column(self, thread: Any) -> Any:
        return thread % self._size

    def agent(self, thread: int, name: Hashable) -> int:
        """The column of the agent with this name in the block of `thread`."""
        key = self.column(thread) // self._per_block, name
        column = self._agents.setdefault(key, 2 * self._size + len(self._agents))
        if column == self._times.shape[1]:
            self._times = np.pad(self._times, ((0, 0), (0, _SPARE_COLUMNS)))
        return column

    def knows(self, who: Any, column: Any, time: Any) -> Any:
        return self._times[who, column] > time

    def follows(self, who: Any, thread: Any, time: Any) -> Any:
        """Whether what `thread` did at `time` happens before what `who` does now."""
        is_own = who // self._per_block == thread // self._per_block if self._in_lockstep else who == thread
        return is_own | (who // self._size == thread // self._size) & self.knows(who, self.column(thread), time)

    def is_fenced(self, who: Any, thread: Any, time: Any) -> Any:
        return self.knows(who, self._size + self.column(thread), time)

    def release(self, who: Numbers, earlier: Numbers | None = None) -> Numbers:
        """All that these threads of one cluster have done and know, joined with an earlier release."""
        who = self._sharers(who)
        clock: Numbers = self._times[_as_slice(who)].max(axis=0)
        clock[self.column(who)] = self.tick()
        if earlier is not None:
            np.maximum(clock[: len(earlier)], earlier, out=clock[: len(earlier)])
        return clock

    def acquire(self, who: Numbers, clock: Numbers) -> None:
        rows = _as_slice(self._sharers(who))
        own = self._times[rows, : len(clock)]
        np.maximum(own, clock, out=own)
        if not isinstance(rows, slice):
            self._times[rows, : len(clock)] = own

    def complete(self, who: Numbers, column: int, time: int) -> None:
        """These threads have waited for an agent's operations, up to the one at `time`."""
        who = self._sharers(who)
        self._times[who, column] = np.maximum(self._times[who, column], time + 1)

    def sync(self, who: Numbers, unit: Numbers) -> None:
        """Each run of threads with one `unit` passes a barrier."""
        for group in np.split(who, np.flatnonzero(np.diff(unit)) + 1):
            self._times[_as_slice(self._sharers(group))] = self.release(group)

    def fence_proxy(self, who: Numbers) -> None:
        self._times[who, self.column(who)] = self.tick()
        self._times[who, self._size : 2 * self._size] = self._times[who, : self._size]

    def _sharers(self, who: Numbers) -> Numbers:
        if not self._in_lockstep:
            return who
        firsts = np.unique(who // self._per_block) * self._per_block
        return np.ravel(np.add.outer(firsts, np.arange(self._per_block)))


def _as_slice(who: Numbers) -> Any:
    """Ascending thread numbers, as a slice if they have no gap, which spares a copy of their rows."""
    return slice(who[0], who[-1] + 1) if len(who) and who[-1] - who[0] + 1 == len(who) else who
