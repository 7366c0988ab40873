"""Accesses that the race detector has yet to enter in its tables, since their ranges show that they race with none.

Most never are entered: a barrier settles them, or the kernel ends, before any access comes near them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tir.interpreter.happens_before import Barriers, HappensBefore
from tir.interpreter.patterns import AccessPattern

# The patterns and the records of barriers that are held have about this many entries in all, and each counts for some.
_MAX_WEIGHT, _MIN_WEIGHT = 1 << 22, 1 << 13
_MAX_STARTS = 64  # An access is compared with at most this many of one pattern.


class Deferred(NamedTuple):
    time: int
    is_write: bool
    pattern: AccessPattern
    start: int
    barriers: Barriers


@dataclass
class _Series:
    """The reads or the writes with one pattern. Of those at one start, the last stands for all."""

    lowest: int
    highest: int
    time: int = 0
    by_start: dict[int, Deferred] = field(default_factory=dict)


class DeferredAccesses:
    """Those to one memory."""

    def __init__(self) -> None:
        self._reads: dict[AccessPattern, _Series] = {}
        self._writes: dict[AccessPattern, _Series] = {}
        self._weight = self._settled = 0
        self._barriers: Barriers | None = None

    @property
    def is_full(self) -> bool:
        return self._weight > _MAX_WEIGHT

    def may_conflict(self, pattern: AccessPattern, start: int, is_write: bool, settled: int) -> bool:
        """Whether this access may share a byte with another thread's from the time `settled` on, and one writes."""
        for earlier in (self._writes, self._reads) if is_write else (self._writes,):
            for other, series in earlier.items():
                is_near = series.lowest < start + pattern.extent and start < series.highest + other.extent
                if is_near and series.time >= settled:
                    if other is pattern and max(start - series.lowest, series.highest - start) <= pattern.slack:
                        continue
                    starts = series.by_start
                    if len(starts) > _MAX_STARTS or any(pattern.may_meet(other, each - start) for each in starts):
                        return True
        return False

    def add(self, pattern: AccessPattern, start: int, is_write: bool, time: int, barriers: Barriers) -> None:
        own = self._writes if is_write else self._reads
        series = own.get(pattern)
        if series is None or barriers is not self._barriers:
            self._weight += max(len(pattern.mask) * pattern.lanes, _MIN_WEIGHT)
            series, self._barriers = own.setdefault(pattern, _Series(start, start)), barriers
        series.lowest, series.highest, series.time = min(series.lowest, start), max(series.highest, start), time
        series.by_start[start] = Deferred(time, is_write, pattern, start, barriers)

    def drop_settled(self, settled: int, ordering: HappensBefore) -> None:
        """If `settled` shows that there has been a barrier, forget the accesses whose blocks have all passed one."""
        if settled > self._settled:
            self._reads, self._writes = (
                {pattern: series for pattern, series in each.items() if series.time >= ordering.settled(pattern.who)}
                for each in (self._reads, self._writes)
            )
            self._settled, self._weight = settled, self._weight if self._reads or self._writes else 0

    def take(self) -> list[Deferred]:
        """Give up all accesses, oldest first."""
        if not self._weight:
            return []
        all_series = *self._reads.values(), *self._writes.values()
        found = [each for series in all_series for each in series.by_start.values()]
        self._reads, self._writes, self._weight = {}, {}, 0
        return sorted(found, key=lambda each: each.time)
