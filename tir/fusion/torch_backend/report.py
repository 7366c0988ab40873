"""What was compiled, and what stayed in PyTorch."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tir.errors import TirError
from tir.fusion.definition import FusionDefinition

FAILED = "its graph failed in tir"


class Fallback(NamedTuple):
    op: str
    reason: str


class Lap(NamedTuple):
    op: str | None  # None for a fusion.
    seconds: Callable[[], float]


def failure_reason(error: Exception, event: str = FAILED) -> str:
    cause = error.message if isinstance(error, TirError) else f"{type(error).__name__}: {error}"
    return f"{event}: " + cause.partition("\n")[0]


def warn_of_failure(reason: str) -> None:
    warnings.warn(f"a part of the model runs in PyTorch, since {reason}", RuntimeWarning, stacklevel=1)


@dataclass
class GraphReport:
    """`kind` is "inference", "forward", "backward" or "untraced". Views and arithmetic on sizes do not count as ops."""

    kind: str
    compiled: list[str]
    fallbacks: list[Fallback]
    fusions: list[FusionDefinition]
    laps: list[Lap] = field(default_factory=list, repr=False)  # Of one run.

    def __str__(self) -> str:
        count, total, fusions = len(self.compiled), len(self.compiled) + len(self.fallbacks), len(self.fusions)
        head = f"{self.kind}: {count} of {total} ops in {fusions} fusion{'s' * (fusions != 1)}"
        left = [f"  in PyTorch: {times} x {op}: {reason}" for (op, reason), times in Counter(self.fallbacks).items()]
        return "\n".join([head, *left])


@dataclass(eq=False)
class Report:
    """Pass one as `options={"report": report}`. It gains an entry for each graph as that is compiled."""

    graphs: list[GraphReport] = field(default_factory=list)

    @property
    def fallbacks(self) -> list[Fallback]:
        return [each for graph in self.graphs for each in graph.fallbacks]

    @property
    def fusions(self) -> list[FusionDefinition]:
        return [each for graph in self.graphs for each in graph.fusions]

    @property
    def share(self) -> float:
        """Of the ops, from 0 to 1."""
        compiled = sum(len(graph.compiled) for graph in self.graphs)
        return compiled / max(compiled + len(self.fallbacks), 1)

    @property
    def times(self) -> dict[str, float]:
        """The seconds in "tir" and in each op of PyTorch, longest first, over the second run of each graph."""
        totals: dict[str, float] = {}
        for op, seconds in (lap for graph in self.graphs for lap in graph.laps):
            totals[op or "tir"] = totals.get(op or "tir", 0) + seconds()
        return dict(sorted(totals.items(), key=lambda each: -each[1]))

    @property
    def time_share(self) -> float | None:
        """Of the time, from 0 to 1. None until a graph has run twice."""
        times = self.times
        return times.get("tir", 0) / total if (total := sum(times.values())) else None

    def __str__(self) -> str:
        lines, times = [f"tir compiled {self.share:.0%} of the ops", *map(str, self.graphs)], self.times
        if total := sum(times.values()):
            lines.append("time: " + ", ".join(f"{seconds / total:.0%} in {op}" for op, seconds in times.items()))
        return "\n".join(lines)
