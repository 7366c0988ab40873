"""The random choices of a schedule. Each function gives a decision, which is drawn unless one is handed in."""

import math
import numbers
import random
from collections.abc import Sequence
from typing import Any

from tir.analysis.blocks import feeding
from tir.errors import ScheduleError
from tir.ir import AxisKind, Block, For
from tir.schedule.inlining import compute_inline
from tir.schedule.rewriting import is_unit
from tir.schedule.scheduled_func import ScheduledFunc
from tir.schedule.state import integer

# The places for a block that are not loops. Any other decision is a position among its consumer's loops.
AT_ROOT, INLINED = -1, -2


def categorical(rng: random.Random, candidates: Sequence[Any], probs: Sequence[Any], decision: Any) -> int:
    """A position among the candidates."""
    if not (isinstance(candidates, list | tuple) and isinstance(probs, list | tuple) and len(candidates) == len(probs)):
        raise ScheduleError("`candidates` and `probs` must be lists of one length")
    if not (all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in probs) and any(probs)):
        raise ScheduleError(f"`probs` must be weights that are not negative, and not all zero, but they are {probs}")
    position = rng.choices(range(len(probs)), probs)[0] if decision is None else integer(decision, "the decision")
    if position not in range(len(candidates)):
        raise ScheduleError(f"the decision must be a position among the {len(candidates)} candidates, not {position}")
    return position


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _random_factors(rng: random.Random, product: int, count: int) -> list[int]:
    """Each ordered factorisation is as likely as any other: the powers of each prime are cut at random places."""
    factors = [1] * count
    for prime in _divisors(product)[1:]:
        power = 0
        while product % prime == 0:
            product, power = product // prime, power + 1
        cuts = [-1, *sorted(rng.sample(range(power + count - 1), count - 1)), power + count - 1]
        factors = [factor * prime ** (cuts[at + 1] - cuts[at] - 1) for at, factor in enumerate(factors)]
    return factors


def perfect_tile(rng: random.Random, extent: int | None, count: int, most: int, decision: Any) -> list[int]:
    """Factors whose product is `extent`. Unless `most` is -1, the last is no greater. The first is -1 if unknown."""
    if count < 1 or (most < 1 and most != -1):
        raise ScheduleError(f"cannot sample {count} factors of which the last is at most {most}")
    if extent is None or extent < 1:
        return [-1, *[1] * (count - 1)]
    if decision is None:
        if most == -1 or count == 1:
            return _random_factors(rng, extent, count)
        last = rng.choice([each for each in _divisors(extent) if each <= most])
        return [*_random_factors(rng, extent // last, count - 1), last]
    if not isinstance(decision, list | tuple) or len(decision) != count:
        raise ScheduleError(f"the decision must be a list of {count} factors, not {decision!r}")
    # After a change to an earlier decision the extent may be another. The inner factors keep what they can.
    inner: list[int] = []
    for factor in reversed(decision[1:]):
        inner.insert(0, math.gcd(integer(factor, "a factor"), extent // math.prod(inner)))
    return [extent // math.prod(inner), *inner]


def compute_location(
    rng: random.Random, program: ScheduledFunc, block: Block, consumer: Block | None, decision: Any
) -> tuple[int, For | None]:
    """Where to compute a block: inlined, where it is, or in a loop of its consumer down to the reduce loops."""
    places: dict[int, For | None] = {AT_ROOT: None}
    try:
        compute_inline(program, block)
        places[INLINED] = None
    except ScheduleError:
        pass
    reducing = feeding(consumer, AxisKind.REDUCE) if consumer else set()
    is_reducing = False
    for at, loop in enumerate(program.loops_around(consumer) if consumer else ()):
        if not is_unit(loop):
            if is_reducing and loop.var not in reducing:
                break
            places[at], is_reducing = loop, loop.var in reducing
    if decision is None:
        decision = rng.choice(sorted(places))
    # A place that is no longer there gives way to the nearest one further out.
    chosen = max((at for at in places if at <= integer(decision, "the decision")), default=AT_ROOT)
    return chosen, places[chosen]
