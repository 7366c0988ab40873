"""A record of what each pass does to a program."""

from collections import Counter
from typing import NamedTuple

from tir.errors import TirError, did_you_mean
from tir.ir import IRModule, Target
from tir.transforms.base import PassContext
from tir.transforms.pipeline import default_pipeline, lower_module


class PassRun(NamedTuple):
    label: str  # "Simplify", and "Simplify:2" for its second run.
    seconds: float
    before: str
    after: str
    result: IRModule

    @property
    def is_change(self) -> bool:
        return self.before != self.after


class LoweringTrace(NamedTuple):
    module: IRModule
    target: Target
    runs: list[PassRun]
    lowered: IRModule | None  # None if lowering did not get to its end.
    error: TirError | None

    def text_after(self, label: str) -> str:
        for run in self.runs:
            if run.label == label:
                return run.after
        raise self.error or TirError(f"the pass {label} did not run")


def trace_lowering(module: IRModule, target: Target, until: str | None = None) -> LoweringTrace:
    """Lower a module, up to the pass labelled `until`. If a pass raises, the trace has the passes before it."""
    counts = Counter[str]()
    labels = [_label(run.name, counts) for run in default_pipeline(target).passes]
    if until is not None and until not in labels:
        raise TirError(f"there is no pass {until}", hint=did_you_mean(until, labels) or "--list-passes names them")
    with _TracingContext(module.script(), until) as recorder:
        try:
            return LoweringTrace(module, target, recorder.runs, lower_module(module, target), None)
        except _StopLowering:
            return LoweringTrace(module, target, recorder.runs, None, None)
        except TirError as error:
            return LoweringTrace(module, target, recorder.runs, None, error)


def _label(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}:{counts[name]}"


class _StopLowering(Exception):
    pass


class _TracingContext(PassContext):
    def __init__(self, text: str, until: str | None) -> None:
        super().__init__()
        self.runs: list[PassRun] = []
        self._text, self._until, self._counts = text, until, Counter[str]()

    def after_pass(self, name: str, before: IRModule, after: IRModule, seconds: float) -> None:
        text = self._text if after is before else after.script()
        self.runs.append(PassRun(_label(name, self._counts), seconds, self._text, text, after))
        self._text = text
        if self.runs[-1].label == self._until:
            raise _StopLowering
