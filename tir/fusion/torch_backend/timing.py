"""Timing each fusion and each op of PyTorch in one run of a graph, for its report."""

import time
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from tir.fusion.torch_backend.launcher import FusionRunner
from tir.fusion.torch_backend.report import Lap


class TimedRun(Interpreter):  # type: ignore[misc]
    """On a GPU it records events, so that the run does not wait. They are read when the report is."""

    def __init__(self, module: GraphModule, fallbacks: Container[str], device: torch.device) -> None:
        super().__init__(module)
        self.extra_traceback = False  # An error keeps its own message.
        self.laps: list[Lap] = []
        self._fallbacks, self._device = fallbacks, device

    def run_node(self, n: Node) -> Any:
        is_fusion = isinstance(getattr(n.target, "__self__", None), FusionRunner)
        if not (is_fusion or str(n.target) in self._fallbacks):
            return super().run_node(n)
        start = self._now()
        result = super().run_node(n)
        self.laps.append(Lap(None if is_fusion else str(n.target), _seconds_between(start, self._now())))
        return result

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))


def _seconds_between(start: Any, end: Any) -> Callable[[], float]:
    def seconds() -> float:
        if isinstance(end, float):
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return seconds
