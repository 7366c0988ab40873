"""The free choices of a schedule. Each is among a few candidate configs, of which the first is the default."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tir.errors import TirError
from tir.ir import PrimFunc

Config = TypeVar("Config")

# Of a function: which candidate to take at each choice, in the order in which the rules meet them. Tuning sets it.
CANDIDATES = "tir.candidates"


class Candidate(NamedTuple, Generic[Config]):
    config: Config
    workload: Any = None  # What the cost model ranked it by, if it did.


class Choices:
    def __init__(self, func: PrimFunc) -> None:
        self._taken = func.attrs.get(CANDIDATES, ())
        if not (isinstance(self._taken, tuple) and all(isinstance(each, int) and each >= 0 for each in self._taken)):
            raise TirError(f'the attribute "{CANDIDATES}" is a list of positions, not {self._taken!r}', func)
        self.offered: list[Sequence[Candidate[Any]]] = []
        self.next = 0  # The variants of a kernel each start at the same choice, and so share their positions.

    def choose(self, candidates: Sequence[Candidate[Config]]) -> Config:
        """Any candidate is right, so a position that was tuned for another variant, target or release does no harm."""
        if len(candidates) == 1:
            return candidates[0].config
        position: int = next(iter(self._taken[self.next :]), 0)
        self.offered += [candidates] * (self.next == len(self.offered))
        self.next += 1
        return candidates[position if position < len(candidates) else 0].config
