"""Loads, stores and atomics, with the checks that involve no other thread: bounds, alignment and initialisation."""

from collections.abc import Callable, Sequence

import numpy as np

from tir.interpreter import fast_access
from tir.interpreter.faults import MemoryFault
from tir.interpreter.memory import Location, Memory, Numbers, ShadowTags, extremes, is_any, repeated, varies
from tir.interpreter.patterns import AccessPattern
from tir.interpreter.threads import Threads
from tir.ir.meaning import Value, choose, from_nibbles


def _access(threads: Threads, location: Location, is_write: bool) -> tuple[Memory, Value]:
    """Like `locate`, for an access that no asynchronous operation may overlap."""
    memory, positions = locate(threads, location)
    if is_write:
        memory.registers.clear()
    if memory.in_flight is not None:
        _check_not_in_flight(threads, location, memory.in_flight, positions)
    for state in threads.states.values():
        state.watch(location, memory, positions, is_write)
    return memory, positions


def locate(threads: Threads, location: Location) -> tuple[Memory, Value]:
    """The memory, and the position in it of each running thread's element."""
    if location.pointer.memory is None:
        raise fault(threads, location, np.True_, "is accessed through a null pointer")
    memory, size = threads.own(location.pointer.memory), location.element.bytes
    check_bounds(threads, location, memory)
    check_alignment(threads, location, size)
    shift, offset = size.bit_length() - 1, threads.of_active(location.pointer.offset)
    if memory.copy_of_thread is None:
        return memory, offset >> shift
    return memory, (offset + threads.of_active(memory.copy_of_thread) * memory.pitch) >> shift


def load(threads: Threads, location: Location) -> Value:
    memory, positions = _access(threads, location, is_write=False)
    if threads.races is not None and threads.races.watches(memory):
        threads.races.read(threads.selection, location, memory, positions)
    if memory.written is not None:
        _check_written(threads, location, memory.written, positions)
    values = threads.spread(memory.view(location.element)[positions])
    if location.element.is_packed:
        return from_nibbles(choose(location.is_high, values >> np.uint8(4), values), location.element)
    return values != 0 if location.element.is_bool else values


def store(threads: Threads, location: Location, value: Value) -> None:
    if location.element.is_packed:
        store_nibble(threads, location, value.view(np.uint8) & np.uint8(15))
        return
    memory, positions = _access(threads, location, is_write=True)
    array, values = memory.view(location.element), threads.of_active(value)
    if varies(values):
        positions = repeated(positions, len(values))  # If several threads write one element, the last wins.
    is_watched = threads.races is not None and threads.races.watches(memory)
    before = _bits(array[positions]) if is_watched or threads.counts_changes else None
    array[positions] = values
    if memory.written is not None:
        memory.written.view(f"i{array.itemsize}")[positions] = -1
    if before is None:
        return
    wanted, after = _bits(np.asarray(values, array.dtype)), _bits(array[positions])
    if location.site.is_progress and is_any(before != after):
        threads.changes += 1
    if threads.races is not None and is_watched:
        threads.races.write(threads.selection, location, memory, positions, wanted != before, wanted != after)


def store_nibble(threads: Threads, location: Location, bits: Value) -> None:
    """The race detector is not told, since it knows only bytes, and two threads may each have half of one."""
    memory, located = _access(threads, location, is_write=True)
    array, positions = memory.raw, _each_position(threads, located)
    is_high, bits = (np.broadcast_to(threads.of_active(each), len(positions)) for each in (location.is_high, bits))
    before, low, high = array[positions], positions[~is_high], positions[is_high]
    array[low] = array[low] & 0xF0 | bits[~is_high]
    array[high] = array[high] & 0x0F | bits[is_high] << 4
    if memory.written is not None:
        memory.written[positions] = 0xFF
    threads.changes += is_any(before != array[positions])


def _each_position(threads: Threads, located: Value) -> Numbers:
    return repeated(located, int(np.count_nonzero(threads.mask)))


def load_run(threads: Threads, first: Location, lanes: int) -> Numbers:
    """The elements from `first` on: a row for each lane, with a value for each thread."""
    rows = fast_access.try_load(threads, *_place(threads, first, lanes), first.element, first.site)
    if isinstance(rows, np.ndarray):
        return rows
    return np.stack([threads.each(lane) for lane in rows or [load(threads, each) for each in _run(first, lanes)]])


def store_run(threads: Threads, first: Location, lanes: Sequence[Value], pattern: AccessPattern | None = None) -> None:
    """A caller may know the `pattern` of the addresses."""
    placed = _place(threads, first, len(lanes), pattern)
    if not fast_access.try_store(threads, *placed, first.element, first.site, lanes):
        for location, value in zip(_run(first, len(lanes)), lanes, strict=True):
            store(threads, location, value)


def _run(first: Location, lanes: int) -> list[Location]:
    return [first.shifted(lane * first.element.bytes) for lane in range(lanes)]


def _place(
    threads: Threads, first: Location, lanes: int, pattern: AccessPattern | None = None
) -> tuple[Memory, AccessPattern, int]:
    assert first.pointer.memory is not None
    memory, offset, size = threads.own(first.pointer.memory), first.pointer.offset, first.element.bytes
    if pattern or varies(offset):
        pattern = pattern or threads.new_pattern(memory, offset, size, lanes)
        return memory, pattern, pattern.low
    key = memory, size, lanes, id(threads.selection)
    pattern = threads.patterns.get(key) or threads.keep(key, threads.new_pattern(memory, 0, size, lanes))
    return memory, pattern, int(offset)


def update(threads: Threads, location: Location, combine: Callable[..., Value], *operands: Value) -> Value:
    """Replace each element by `combine(old, *operands)`, one thread after another, and give the old values."""
    memory, located = _access(threads, location, is_write=True)
    array, running = memory.view(location.element), int(threads.mask.sum())
    positions = _each_position(threads, located)
    if threads.races is not None:
        threads.races.update(threads.selection, location, memory, positions)
    if memory.written is not None:
        _check_written(threads, location, memory.written, positions)
    given = [np.broadcast_to(threads.of_active(operand), running) for operand in operands]
    before, old = _bits(array[positions]), np.empty(running, array.dtype)
    # Each round takes one thread for each element.
    order = np.argsort(positions, kind="stable")
    turns = np.arange(running) - np.searchsorted(positions[order], positions[order])
    by_turn = order[np.argsort(turns, kind="stable")]
    for chosen in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        old[chosen] = array[positions[chosen]]
        array[positions[chosen]] = combine(old[chosen], *(operand[chosen] for operand in given))
    if is_any(before != _bits(array[positions])):
        threads.changes += 1
    return old[0] if threads.count == 1 else threads.spread(old)


def _bits(values: Value) -> Numbers:
    """A copy as integers, which compare equal exactly if the bytes do."""
    return np.array(values).view(f"i{values.itemsize}")


def check_bounds(threads: Threads, location: Location, memory: Memory) -> None:
    if location.view is not None and location.indices is not None and not _runs_backwards(location, memory):
        for index, extent in zip(location.indices, location.view.shape, strict=True):
            if _is_any_outside(threads, index, extent):
                raise fault(threads, location, (index < 0) | (index >= extent), "is out of bounds", shows_shape=True)
    offset, limit = location.pointer.offset, memory.size - location.element.bytes + 1
    if _is_any_outside(threads, offset, limit):
        problem = f"is out of bounds of the {memory.size} bytes allocated for the buffer"
        raise fault(threads, location, (offset < 0) | (offset >= limit), problem)


def _runs_backwards(location: Location, memory: Memory) -> bool:
    """The flat form of an array with negative strides has negative indices."""
    return memory.has_negative_strides and location.view is not None and not location.view.buffer.strides


def _is_any_outside(threads: Threads, values: Value, limit: Value) -> bool:
    if varies(limit):
        return threads.any((values < 0) | (values >= limit))
    if not varies(values):
        return not 0 <= int(values) < int(limit)
    # Threads that are not running usually hold harmless values too, and leaving them out costs more than this test.
    return not (_is_within(values, limit) or _is_within(threads.of_active(values), limit))


def _is_within(values: Numbers, limit: Value) -> bool:
    low, high = extremes(values)
    return low >= 0 and high < int(limit)


def check_alignment(threads: Threads, location: Location, size: int) -> None:
    memory, offset = location.pointer
    if memory is None or size == 1:
        return
    running = threads.of_active(offset + memory.address % size if memory.address % size else offset)
    if (np.bitwise_or.reduce(running) if varies(running) else running) % size:
        is_misaligned = (memory.address + offset) % size != 0
        raise fault(threads, location, is_misaligned, f"is misaligned: it is not aligned to {size} bytes")


def _check_written(threads: Threads, location: Location, written: Numbers, positions: Value) -> None:
    is_missing = written.view(f"i{location.element.bytes}")[positions] != -1
    if is_any(is_missing):
        hint = "a buffer that the program allocates starts uninitialised"
        raise fault(threads, location, threads.spread(is_missing), "is read before anything has written it", hint=hint)


def _check_not_in_flight(threads: Threads, location: Location, in_flight: ShadowTags, positions: Value) -> None:
    if found := in_flight.find(positions, location.element.bytes):
        is_tagged, tag = found
        error = fault(threads, location, threads.spread(is_tagged), tag.text, hint=tag.hint)
        error.label, error.other = "which is issued at", tag.span
        raise error


def fault(
    threads: Threads,
    location: Location,
    is_wrong: Value,
    problem: str,
    shows_shape: bool = False,
    hint: str | None = None,
) -> MemoryFault:
    """The error for the first running thread where `is_wrong` holds."""
    thread = threads.first(is_wrong)
    message = f"{location.name(thread)} {problem}{threads.describe(thread)}"
    if location.view is None:
        return MemoryFault(message, location.site.span, hint=hint)
    buffer = location.view.buffer
    if shows_shape:
        message += f": the shape of `{buffer.name}` is {location.shape(thread)}"
    return MemoryFault(message, location.site.span, f"`{buffer.name}` is defined at", buffer.span, hint)
