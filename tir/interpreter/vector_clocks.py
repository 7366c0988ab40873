"""Vector clocks within a cluster, for kernels whose barriers join only some of its threads.

A thread's row is its clock: what a column's owner did before the time in that column happens before it. Each thread
of the cluster owns two columns: one for its accesses, and one for those that it has fenced for the async proxy.
Each agent owns one. That is anything whose operations complete in order, such as the wgmmas of one warpgroup.
Threads that a barrier has given one clock share a row, that of the first of them, until they learn different things.
"""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from tir.errors import Span
from tir.interpreter.memory import Numbers, is_any
from tir.ir.meaning import Value

_SPARE_COLUMNS = 64


class VectorClocks:
    def __init__(self, spans: list[Span | None], count: int, per_block: int, cluster: int, in_lockstep: bool) -> None:
        """If they are `in_lockstep`, a block's threads have yet to get their barriers, so what one knows, all do."""
        self._spans, self._per_block, self._in_lockstep = spans, per_block, in_lockstep
        self._size = per_block * cluster
        self._times = np.zeros((count, 2 * self._size + _SPARE_COLUMNS), np.int32)
        self._row = np.arange(count) // per_block * per_block
        self._users = np.bincount(self._row, minlength=count)  # Of each row.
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
        return self._times[self._row[who], column] > time

    def follows(self, who: Any, thread: Any, time: Any) -> Any:
        """Whether what `thread` did at `time` happens before what `who` does now."""
        is_own = who // self._per_block == thread // self._per_block if self._in_lockstep else who == thread
        return is_own | (who // self._size == thread // self._size) & self.knows(who, self.column(thread), time)

    def is_fenced(self, who: Any, thread: Any, time: Any) -> Any:
        return self.knows(who, self._size + self.column(thread), time)

    def release(self, who: Numbers, earlier: Numbers | None = None) -> Numbers:
        """All that these threads of one cluster have done and know, joined with an earlier release."""
        who = self._sharers(who)
        rows = self._rows_of(who)
        clock: Numbers = self._times[rows].max(axis=0) if len(rows) > 1 else self._times[rows[0]].copy()
        clock[self.column(who)] = self.tick()
        if earlier is not None:
            np.maximum(clock[: len(earlier)], earlier, out=clock[: len(earlier)])
        return clock

    def acquire(self, who: Numbers, clock: Numbers) -> None:
        rows = self._own_rows(self._sharers(who))
        self._times[rows, : len(clock)] = np.maximum(self._times[rows, : len(clock)], clock)

    def complete(self, who: Numbers, column: int, time: int) -> None:
        """These threads have waited for an agent's operations, up to the one at `time`."""
        rows = self._own_rows(self._sharers(who))
        self._times[rows, column] = np.maximum(self._times[rows, column], time + 1)

    def sync(self, who: Numbers, unit: Numbers) -> None:
        """Each run of threads with one `unit` passes a barrier."""
        starts = np.flatnonzero(np.diff(unit, prepend=-1))
        clocks = [self.release(who[start:end]) for start, end in itertools.pairwise([*starts.tolist(), len(who)])]
        self._own_rows(who)
        self._times[who[starts]] = clocks
        self._share(who, np.repeat(who[starts], np.diff(starts, append=len(who))))

    def fence_proxy(self, who: Numbers) -> None:
        self._own_rows(who)
        self._times[who] = self._times[self._row[who]]
        self._share(who, who)
        self._times[who, self.column(who)] = self.tick()
        self._times[who, self._size : 2 * self._size] = self._times[who, : self._size]

    def _share(self, who: Numbers, rows: Value) -> None:
        self._row[who] = rows
        self._users = np.bincount(self._row, minlength=len(self._row))

    def _own_rows(self, who: Numbers) -> Numbers:
        """The rows of these threads, which no other thread uses from now on."""
        rows = self._rows_of(who)
        if self._users[rows].sum() == len(who):
            return rows
        is_chosen = np.zeros(len(self._row), bool)
        is_chosen[who] = True
        for row in rows[np.bincount(self._row[who])[rows] < self._users[rows]]:
            leaving = np.flatnonzero((self._row == row) & (is_chosen != is_chosen[row]))
            self._times[leaving[0]] = self._times[row]
            self._share(leaving, leaving[0])
        return self._rows_of(who)

    def _rows_of(self, who: Numbers) -> Numbers:
        rows: Numbers = self._row[who]
        return rows[:1] if not is_any(rows != rows[0]) else np.bincount(rows).nonzero()[0]

    def _sharers(self, who: Numbers) -> Numbers:
        if not self._in_lockstep:
            return who
        firsts = np.unique(who // self._per_block) * self._per_block
        return np.ravel(np.add.outer(firsts, np.arange(self._per_block)))
