"""Memory planning by liveness: which launches share one call, and where in its workspace each intermediate lies."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeVar

from tir.analysis.placement import place_largest_first
from tir.fusion.symints import guard, hint, is_symbolic, maximum

Key = TypeVar("Key")

_ALIGNMENT = 256  # As a GPU's allocator gives, so that no array starts within a sector.
# A stage may hold this much more than its launches need: a fraction of the run's peak, or so many bytes.
_SLACK_FRACTION, _MIN_SLACK = 50, 1 << 20
_MAX_PLACEMENTS = 8


class Lifetime(NamedTuple):
    """The launches that need an array. The caller's starts at -1, and one that outlasts the run ends at their count."""

    first: int
    last: int
    size: int  # In bytes.


def stages(count: int, lifetimes: Collection[Lifetime]) -> Iterator[range]:
    """The launches, in runs that are each one native call.

    Only Python allocates and frees, so a stage holds all its arrays from its start to its end. It ends where that would
    raise the peak, as in a backward pass, whose gradients can take the place of the saved activations.
    """
    born: Counter[int] = Counter()
    results: Counter[int] = Counter()
    dying: list[list[Lifetime]] = [[] for _ in range(count + 1)]
    for each in (each._replace(size=hint(each.size)) for each in lifetimes):
        born[each.first] += each.size
        results[each.first] += each.size * (each.last == count)
        dying[each.last].append(each)
    changes = (born[at] - sum(each.size for each in dying[at - 1]) for at in range(1, count))
    live = list(itertools.accumulate(changes, initial=born[-1] + born[0]))
    slack, start = max(max(live) // _SLACK_FRACTION, _MIN_SLACK), 0
    donated = [each.size for each in lifetimes if each.first < 0 and each.last < count]
    # A donated input may be a weight, which is not freed after all. Then nothing tells where the peak is.
    peak = 0 if donated else max(live)
    # What is too small to be worth freeing now may not be so in a later, larger batch.
    varying = sum(size for size in donated if is_symbolic(size))
    guard(varying <= 2 * hint(varying) + _MIN_SLACK)
    while start < count:
        held, intermediates, workspace, needed = live[start] - born[start], 0, 0, peak
        for stop in range(start, count + 1):
            held += results[stop]
            intermediates += born[stop] - results[stop]
            workspace = max(workspace, intermediates)
            if stop == count or held + workspace > (needed := max(needed, live[stop])) + slack:
                break
            intermediates -= sum(each.size for each in dying[stop] if each.first >= start)
        yield range(start, stop)
        start = stop


def workspace_offsets(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """An offset for each array, and the size of the whole. Arrays that are live together lie apart.

    They are placed for the sizes at hand, and only their order is kept: an array starts where the highest of its
    neighbours below ends, which is right for any sizes.
    """
    sizes = {key: (each.size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT for key, each in lifetimes.items()}
    neighbours: dict[Key, list[Key]] = {key: [] for key in lifetimes}
    live: list[Key] = []
    hints, peak = {key: hint(size) for key, size in sizes.items()}, 0
    for key in sorted(lifetimes, key=lambda key: lifetimes[key].first):
        live = [each for each in live if lifetimes[each].last >= lifetimes[key].first]
        for each in live:
            neighbours[each].append(key)
        neighbours[key] += live
        live.append(key)
        peak = max(peak, sum(map(hints.__getitem__, live)))
    placed = _tightest(hints, neighbours, peak)
    offsets: dict[Key, int] = {}
    ends: dict[Key, int] = {}
    for key in sorted(placed, key=placed.__getitem__):
        offsets[key] = maximum([ends[each] for each in neighbours[key] if each in ends])
        ends[key] = offsets[key] + sizes[key]
    return offsets, maximum([1, *ends.values()])


def _tightest(sizes: Mapping[Key, int], neighbours: Mapping[Key, list[Key]], peak: int) -> dict[Key, int]:
    """The largest go first. While that needs more than is ever live, the arrays that end too high jump the queue.

    Along a residual stream, the large arrays of all layers would otherwise take the same place, and leave no room for
    what is handed from one layer to the next.
    """
    urgent: list[Key] = []
    tried: dict[int, dict[Key, int]] = {}  # By the size of the whole.
    for _ in range(_MAX_PLACEMENTS):
        starts = place_largest_first(sizes, neighbours.__getitem__, urgent=urgent)
        ends = {key: start + sizes[key] for key, start in starts.items()}
        tried.setdefault(max(ends.values(), default=0), starts)
        too_high = [key for key, end in ends.items() if end > peak + peak // _SLACK_FRACTION]
        if not too_high:
            break
        urgent = too_high + urgent
    return tried[min(tried)]
