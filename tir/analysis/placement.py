"""Placing blocks of memory whose lifetimes are known, as a workspace's arrays and a kernel's shared tiles are."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key")


def place_largest_first(
    sizes: Mapping[Key, int],
    conflicts: Callable[[Key], Iterable[Key]],
    alignment: Callable[[Key], int] = lambda _: 1,
    urgent: Sequence[Key] = (),
) -> dict[Key, int]:
    """The start of each: the lowest at which it overlaps none of its `conflicts` that are larger, or were first.

    Those that are `urgent` are placed before all others.
    """
    starts: dict[Key, int] = {}
    for key in dict.fromkeys([*urgent, *sorted(sizes, key=lambda key: -sizes[key])]):
        start = 0
        for first, size in sorted((starts[each], sizes[each]) for each in conflicts(key) if each in starts):
            if start + sizes[key] > first:
                start = max(start, first + size + -(first + size) % alignment(key))
        starts[key] = start
    return starts
