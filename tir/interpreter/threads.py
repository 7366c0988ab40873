"""The state of the threads that run together: the host's one, or all those of a batch of blocks."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from tir.errors import TirError
from tir.interpreter.faults import thread_name
from tir.interpreter.memory import EVERY, CodeSite, Location, Memory, Numbers, Pointer, View, is_any, repeated, varies
from tir.interpreter.patterns import AccessPattern
from tir.interpreter.races import RaceDetector
from tir.interpreter.vector_clocks import VectorClocks
from tir.ir import BLOCK_AXES, GRID_AXES, ThreadAxis
from tir.ir.meaning import Value, choose
from tir.ir.target import WARP_SIZE

# A host-level shared or local buffer up to this size is copied into a kernel, as a mutable scalar must be.
_MAX_INHERITED_BYTES = 4096

# Groups of threads and access patterns are each kept until they have about this many entries in all.
_KEPT_ENTRIES, _MAX_KEPT = 1 << 21, 1024


class Stall(NamedTuple):
    """Why sleeping threads are never woken."""

    text: str
    hint: str | None
    suspicion: int  # Of several stalls, the one with most is likely to have caused the others.


class InstructionState:
    """What a family of instructions keeps for one batch of threads."""

    def __init__(self, threads: "Threads") -> None:
        self.threads = threads

    def watch(self, location: Location, memory: Memory, positions: Value, is_write: bool) -> None:
        """The running threads make a plain access."""

    def allows(self, memory: Memory, pattern: AccessPattern, start: int, site: CodeSite) -> bool:
        """Stand in for `watch` if the pattern is enough for that, and say whether it is."""
        return True

    def settle(self) -> None:
        """Some threads have ended."""

    def finish(self) -> None:
        """All threads have ended."""


AnyState = TypeVar("AnyState", bound=InstructionState)


class Threads:
    """A value is a NumPy scalar if all threads share it, or an array with an entry for each. A vector is a list."""

    clocks: VectorClocks  # Only in a kernel with an instruction that needs them.

    def __init__(self, grid: Sequence[int] = (), block: Sequence[int] = (1, 1, 1), blocks: range = range(1)) -> None:
        self.is_host = not grid
        self.is_checked = True  # For reads of unwritten memory, and for uses of memory in flight.
        self.races: RaceDetector | None = None
        self.block_shape = tuple(block)
        self.per_block = math.prod(block)
        self.count = self.per_block * len(blocks)
        self.number = np.arange(self.count)
        self.block_number, self.in_block = np.divmod(self.number, self.per_block)
        self.lane = self.in_block % WARP_SIZE
        self.index: dict[ThreadAxis, Value] = {}
        if grid:
            self.index |= _coordinates(GRID_AXES, grid, self.block_number + blocks.start)
            self.index |= _coordinates(BLOCK_AXES, block, self.in_block)
        self.values: dict[object, Any] = {}
        self.arguments: list[object] = []  # Of the host's call, for the error that refuses one.
        self.active: Value = None  # A mask, or None if every thread is running.
        self.selection: Any = EVERY  # An index that picks the running threads. One group mostly has one object.
        self.others_at: Sequence[int] = ()  # The program counters of the other threads.
        self._everyone = np.ones(self.count, bool)
        self._everyone.flags.writeable = False
        self.has_left = np.zeros(self.count, bool)
        self.changes = 0  # Counts the stores that change memory, while a loop may be waiting for one.
        self.counts_changes = False
        self.cluster = self.blocks_per_sm = 1
        self.states: dict[type[InstructionState], InstructionState] = {}
        self.has_ended, self.is_asleep = np.zeros((2, self.count), bool)
        self.stalls: dict[int, Callable[[], Stall]] = {}  # For each thread that sleeps.
        self.patterns: dict[Hashable, AccessPattern] = {}
        self.plans: dict[object, Any] = {}  # What each access site last made of a pattern.
        self._pattern_inputs: list[object] = []
        self._groups: dict[bytes, tuple[Value, Any]] = {}
        self._max_kept = min(_KEPT_ENTRIES // self.count, _MAX_KEPT)
        self._copies: dict[object, Memory] = {}

    def state(self, kind: type[AnyState]) -> AnyState:
        if kind not in self.states:
            self.states[kind] = kind(self)
        return cast(AnyState, self.states[kind])

    def sleep(self, who: Numbers, stall: Callable[[], Stall]) -> None:
        """These threads go no further than the current instruction until they are woken."""
        self.is_asleep[who] = True
        self.stalls.update(dict.fromkeys(who.tolist(), stall))

    def wake(self, who: Numbers) -> None:
        self.is_asleep[who] = False

    def of_block(self, block: int) -> Numbers:
        return self.number[block * self.per_block : (block + 1) * self.per_block]

    @property
    def mask(self) -> np.ndarray[Any, Any]:
        return self._everyone if self.active is None else self.active

    def activate(self, mask: Numbers) -> None:
        key = np.packbits(mask).tobytes()
        if key not in self._groups:
            if len(self._groups) >= self._max_kept:
                self._groups.clear()
            self._groups[key] = (None, EVERY) if mask.all() else (mask.copy(), mask.nonzero()[0])
        self.active, self.selection = self._groups[key]

    def new_pattern(self, memory: Memory, offsets: Value, size: int, lanes: int) -> AccessPattern:
        return AccessPattern(memory, offsets, size, lanes, self.mask, self.selection)

    def keep(self, key: Hashable, pattern: AccessPattern, inputs: object = None) -> AccessPattern:
        """The key may have the ids of `inputs`, which are held so that no other object gets them."""
        if len(self.patterns) >= self._max_kept:
            self.patterns, self.plans, self._pattern_inputs = {}, {}, []
        self.patterns[key] = pattern
        self._pattern_inputs.append(inputs)
        return pattern

    def restricted(self, condition: Value) -> np.ndarray[Any, Any]:
        if not varies(condition):  # NumPy is slow to combine an array of bools with one bool.
            return self.mask if condition else np.zeros(self.count, bool)
        return self.each(condition) if self.active is None else self.active & condition

    @contextmanager
    def only(self, mask: Numbers) -> Iterator[None]:
        """Let just these threads run for a while."""
        outer = self.active, self.selection
        self.activate(mask)
        yield
        self.active, self.selection = outer

    def first(self, condition: Value) -> int:
        """The first running thread where `condition` holds."""
        return int(self.restricted(condition).argmax())

    def each(self, value: Value) -> np.ndarray[Any, Any]:
        return repeated(value, self.count)

    def of_active(self, value: Value) -> Value:
        return value if self.active is None or not varies(value) else value[self.selection]

    def spread(self, values: Value) -> Value:
        """From one value for each running thread to one for each thread."""
        if self.active is None or not varies(values):
            return values
        full = np.zeros(self.count, values.dtype)
        full[self.selection] = values
        return full

    def any(self, condition: Value) -> bool:
        return is_any(condition if self.active is None or not varies(condition) else condition & self.active)

    def same_block(self, mask: Value) -> np.ndarray[Any, Any]:
        """The threads whose block has one of `mask`."""
        return np.repeat(mask.reshape(-1, self.per_block).any(axis=1), self.per_block)

    def same_warp(self, mask: Value) -> np.ndarray[Any, Any]:
        return self.count_in_unit(mask, WARP_SIZE) > 0

    def count_in_unit(self, mask: Value, size: int) -> Numbers:
        """For each thread, how many of `mask` are in its warp or warpgroup, whichever has this size."""
        leaders = self.number - self.in_block % size
        return np.asarray(np.bincount(leaders[mask], minlength=self.count)[leaders])

    def along(self, axis: ThreadAxis, position: Value) -> Value:
        """For each thread, the number of the one that differs from it only by standing at `position` on `axis`."""
        stride = math.prod(self.block_shape[: BLOCK_AXES.index(axis)])
        return self.number + (position - self.index[axis]) * stride

    def assign(self, key: object, value: Any, scope: range) -> None:
        """Give the running threads a value. Others that stand within its scope keep the one they have."""
        if self.active is not None and key in self.values and any(pc in scope for pc in self.others_at):
            value = merge(self.active, value, self.values[key])
        self.values[key] = value

    def allocate(self, key: object, size: int, scope: str) -> Memory:
        if self.is_host:
            return Memory.allocate(size, scope)
        memory = self._copies.get(key)
        sharers = self.per_block if scope.startswith("shared") else self.block_shape[0] if scope == "warp" else 1
        if memory is None or memory.size < size:
            copies = self.number // sharers
            memory = self._copies[key] = Memory.allocate(size, scope, copies, self.is_checked)
        elif memory.written is not None and memory.size:
            # What an earlier iteration left here is gone. Shared memory stays while some threads are elsewhere.
            is_here = self.mask
            if scope != "local":
                is_here = (is_here | self.has_left).reshape(-1, sharers).all(axis=1)
            memory.written.reshape(-1, memory.pitch)[EVERY if self.active is None else is_here] = 0
            memory.version += 1
            memory.registers.clear()
        return memory

    def own(self, memory: Memory) -> Memory:
        """These threads' copies of shared or local memory that was allocated outside the kernel."""
        if self.is_host or memory.copy_of_thread is not None or memory.scope == "global":
            return memory
        if memory not in self._copies:
            copies = self.allocate(memory, memory.size, memory.scope)
            copies.alignment = memory.alignment
            if 0 < memory.size <= _MAX_INHERITED_BYTES:
                copies.raw.reshape(-1, copies.pitch)[:] = memory.raw
                if copies.written is not None:
                    copies.written.reshape(-1, copies.pitch)[:] = 0xFF if memory.written is None else memory.written
        return self._copies[memory]

    def describe(self, thread: int) -> str:
        if self.is_host:
            return ""
        within, block = ([self.each(self.index[axis])[thread] for axis in axes] for axes in (BLOCK_AXES, GRID_AXES))
        return f" in {thread_name(within, block)}"


def _coordinates(axes: Sequence[ThreadAxis], extents: Sequence[int], numbers: Value) -> dict[ThreadAxis, Value]:
    found = {}
    for axis, extent in zip(axes, extents, strict=True):
        numbers, position = np.divmod(numbers, extent)
        found[axis] = position[0] if (position == position[0]).all() else position
    return found


def merge(condition: Value, a: Any, b: Any) -> Any:
    """`a` for the threads where `condition` holds, and `b` for the others."""
    if a is b:
        return a
    if isinstance(a, list):
        return [merge(condition, x, y) for x, y in zip(a, b, strict=True)]
    if isinstance(a, View):
        return View(a.buffer, *(merge(condition, x, y) for x, y in zip(a[1:], b[1:], strict=True)))
    if isinstance(a, Pointer):
        if a.memory is not b.memory:
            raise TirError(
                "the simulator cannot follow a pointer that points to different buffers in different threads"
            )
        return Pointer(a.memory, choose(condition, a.offset, b.offset))
    return a if a is None else choose(condition, a, b)
