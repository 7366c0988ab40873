"""Access patterns: where the elements of the running threads lie relative to one another.

In `A[k * 64 + tx]` the pattern is that of `tx`, and `k` only moves it. So the range, the alignment and the spacing of
an access are worked out once for all iterations.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tir.interpreter.memory import EVERY, Memory, Numbers, extremes, repeated, varies
from tir.ir.meaning import Value

_MAX_BITMAP_BYTES = 1 << 18  # More than any shared memory. A longer bitmap costs as much as the race detector.


class AccessPattern:
    """Each running thread has a run of `lanes` elements of `size` bytes, in its own copy of one memory.

    `offsets` are in bytes. A `start` is the byte of a copy at which the lowest run is placed.
    """

    def __init__(self, memory: Memory, offsets: Value, size: int, lanes: int, mask: Numbers, who: Any) -> None:
        self.size, self.lanes, self.mask, self.who = size, lanes, mask, who
        self.low, high = extremes(offsets[who] if varies(offsets) else offsets)
        self.extent = high - self.low + size * lanes
        # Threads that are not running are put at the start, where a load does no harm.
        relative = (offsets - self.low) * mask if high > self.low else np.int64(0)
        self.low_bits = int(np.bitwise_or.reduce(relative)) if varies(relative) else 0
        self.index_ranges: list[tuple[int, int]] = []  # The lowest and the highest index along each axis, if known.
        self.checked: dict[int, int] = {}  # For a start, the `Memory.version` in which it was seen to be readable.
        self._meetings: dict[int, bool] = {}
        self._relative, self._pitch = relative, memory.pitch // size
        self.is_register = high == self.low and memory.scope == "local" and memory.copy_of_thread is not None
        if memory.copy_of_thread is not None and not self.is_register:
            relative = relative + memory.copy_of_thread * memory.pitch
        self._firsts = self._pitch * np.arange(len(mask)) if self.is_register else repeated(relative // size, len(mask))

    @functools.cached_property
    def _positions(self) -> Numbers:
        return self._firsts + np.arange(self.lanes)[:, None] if self.lanes > 1 else self._firsts[None]

    @functools.cached_property
    def running_positions(self) -> Numbers:
        """A row for each lane, with the elements of the running threads if the start is 0."""
        return self._positions[:, self.who]

    @functools.cached_property
    def _ascending(self) -> Numbers:
        """The first byte of each running thread."""
        return np.sort(self._firsts[self.who] * self.size)

    @functools.cached_property
    def slack(self) -> int:
        """The fewest bytes between the runs of two threads. It is negative if they overlap."""
        gaps = np.diff(self._ascending)
        return int(gaps.min()) - self.lanes * self.size if len(gaps) else sys.maxsize

    def _meets_itself(self, distance: int) -> bool:
        if distance not in self._meetings:
            firsts, width = self._ascending, self.size * self.lanes
            near = firsts.searchsorted(firsts + distance + width) - firsts.searchsorted(firsts + distance - width + 1)
            self._meetings[distance] = bool(near.max() > (distance < width))  # A thread may meet its own run.
        return self._meetings[distance]

    @functools.cached_property
    def _bitmap(self) -> int:
        """A bit for each byte that is touched in some copy."""
        touched, width = np.zeros(self.extent, bool), self.size * self.lanes
        np.ndarray(self.extent - width + 1, f"V{width}", touched, strides=1)[self._relative] = np.void(b"\1" * width)
        return int.from_bytes(np.packbits(touched, bitorder="little").tobytes(), "little")

    def may_meet(self, other: "AccessPattern", distance: int) -> bool:
        """Whether a thread may share a byte with another thread of a pattern that starts `distance` bytes further."""
        if not -other.extent < distance < self.extent:
            return False
        if other is self:
            return abs(distance) > self.slack and self._meets_itself(abs(distance))
        if max(self.extent, other.extent) > _MAX_BITMAP_BYTES:
            return True
        return bool(
            self._bitmap >> distance & other._bitmap if distance > 0 else other._bitmap >> -distance & self._bitmap
        )

    def gather(self, array: Numbers, start: int) -> Numbers:
        """A row for each lane, with an element for each thread, running or not."""
        first = start // self.size
        if self.is_register:
            return array.reshape(-1, self._pitch).T[first : first + self.lanes].copy()
        return array[first:].take(self._positions)

    def scatter(self, array: Numbers, start: int, lanes: Iterable[Value]) -> None:
        first, who = start // self.size, self.who
        for lane, value in enumerate(lanes):
            if not self.is_register:
                array[first:][self.running_positions[lane]] = value[who] if varies(value) else value
            elif who is EVERY:
                array[first + lane :: self._pitch] = value
            else:
                np.copyto(array[first + lane :: self._pitch], value, "unsafe", self.mask)
