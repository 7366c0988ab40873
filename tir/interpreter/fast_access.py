"""Loads and stores that their pattern shows to be harmless, with no look at each thread's address.

Nothing here reports a fault. An access that is in any doubt is left undone, for `tir.interpreter.access` to make.

A register's last value is also kept as it was given, with its type and its threads. That spares a strided copy at each
load, and a value that all threads share stays one number.
"""

from collections.abc import Sequence

import numpy as np

from tir.interpreter.memory import EVERY, CodeSite, Memory, Numbers
from tir.interpreter.patterns import AccessPattern
from tir.interpreter.threads import Threads
from tir.ir import DType
from tir.ir.meaning import Value

_WRITTEN = np.int8(-1)


def try_load(
    threads: Threads, memory: Memory, pattern: AccessPattern, start: int, element: DType, site: CodeSite
) -> Numbers | list[Value] | None:
    """The value of each lane."""
    if not _is_allowed(threads, memory, pattern, start, site):
        return None
    kept = memory.registers.get(start) if pattern.is_register and pattern.lanes == 1 else None
    if kept and kept[0] is element and (kept[1] is pattern.who or kept[1] is EVERY):
        return [kept[2]]
    if memory.written is not None and pattern.checked.get(start) != memory.version:
        if threads.any(pattern.gather(memory.written.view(f"i{pattern.size}"), start) != _WRITTEN):
            return None
        pattern.checked[start] = memory.version
    races = threads.races
    if races is not None and races.watches(memory) and not races.defer(memory, pattern, start, site, is_write=False):
        return None
    values = pattern.gather(memory.view(element), start)
    return values != 0 if element.is_bool else values


def try_store(
    threads: Threads,
    memory: Memory,
    pattern: AccessPattern,
    start: int,
    element: DType,
    site: CodeSite,
    lanes: Sequence[Value],
) -> bool:
    if pattern.slack < 0 or not _is_allowed(threads, memory, pattern, start, site):
        return False
    races = threads.races
    if races is not None and races.watches(memory) and not races.defer(memory, pattern, start, site, is_write=True):
        return False
    array = memory.view(element)
    before = pattern.gather(array, start).tobytes() if threads.counts_changes and site.is_progress else None
    pattern.scatter(array, start, lanes)
    is_one_register = pattern.is_register and pattern.lanes == 1
    if memory.registers and not (is_one_register and next(iter(memory.registers.values()))[0] is element):
        memory.registers.clear()
    if is_one_register:
        memory.registers[start] = element, pattern.who, lanes[0]
    if before is not None and before != pattern.gather(array, start).tobytes():
        threads.changes += 1
    if memory.written is not None and pattern.checked.get(start) != memory.version:
        pattern.scatter(memory.written.view(f"i{pattern.size}"), start, [_WRITTEN] * pattern.lanes)
        pattern.checked[start] = memory.version
    return True


def _is_allowed(threads: Threads, memory: Memory, pattern: AccessPattern, start: int, site: CodeSite) -> bool:
    """Whether it is in bounds and aligned, and no asynchronous operation is using its bytes."""
    if not 0 <= start <= memory.size - pattern.extent or (memory.address | start | pattern.low_bits) % pattern.size:
        return False
    tags = memory.in_flight if pattern.checked.get(start) != memory.version else None
    if tags is not None and threads.any(pattern.gather(tags.elements(pattern.size), start) != 0):
        return False
    return not threads.states or all(state.allows(memory, pattern, start, site) for state in threads.states.values())
