"""The autotuner: it builds, checks and times a program for each configuration, and picks the fastest."""

import functools
import itertools
import json
import numbers
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tir.codegen.build import build
from tir.codegen.module import Module, written_by
from tir.errors import TirError, entry_point
from tir.ir import IRModule, PrimFunc, Target
from tir.ir.function import as_module
from tir.recursion import usual_limit
from tir.runtime.arguments import Array, describe_all, show
from tir.runtime.cache import key_of, open_cache
from tir.runtime.processor import get_num_threads, usable_cores
from tir.runtime.workers import in_workers, worker_count
from tir.schedule import Schedule, Trace
from tir.tools.benchmark import Timing, check_seconds, clock_for
from tir.tools.correctness import ReferenceRun, run_once
from tir.tools.gpu import GpuStream, stream_of
from tir.tools.workspace import ArgumentCopies
from tir.transforms.base import PassContext
from tir.transforms.targets import TargetLike, resolve_target

Program = PrimFunc | IRModule
Check = Callable[[Module], object] | bool

_ROUNDS = 3
_PRUNE_RATIO = 2  # A candidate that is this many times slower than the best is timed no further.
_ALIGNMENT = 16  # The most that a kernel asks of an array.
_MAX_REASONS = 5
_DRAWS_PER_SAMPLE = 8  # Many draws of a schedule repeat an earlier one, or are refused.
_MIN_BUILDS_FOR_WORKERS = 8  # Fewer do not pay for starting Python in each.


@dataclass(repr=False)
class Trial:
    """One configuration. It has either a `timing` or a `rejection`, which says why it was left out."""

    config: Any
    program: Program | None = None
    timing: Timing | None = None
    rejection: str | None = None
    trace: Trace | None = None  # If the program came as a schedule.

    def __repr__(self) -> str:
        return f"{self.config}: {self.timing or f'rejected, since {self.rejection}'}"


@dataclass(frozen=True, repr=False)
class Tuned:
    """The winner's configuration, program, built module and time, and `trials` for all in the order given."""

    config: Any
    program: Program
    module: Module
    timing: Timing
    trials: list[Trial]
    is_remembered: bool
    trace: Trace | None

    def __repr__(self) -> str:
        ranked = sorted(self.trials, key=lambda trial: float(trial.timing or "inf"))
        return "\n".join(repr(trial).split("\n")[0] for trial in ranked)


@entry_point
def tune(
    make_func: Callable[..., Program | Schedule] | Schedule,
    configs: Iterable[Any] | Mapping[str, Iterable[Any]] | int,
    args: Sequence[Any],
    target: TargetLike | None = None,
    *,
    executor: Executor | None = None,
    reference: Program | Schedule | None = None,
    tolerance: float | None = None,
    seconds: float = 0.1,
    fast_math: bool = False,
    remember: bool = True,
    progress: bool | None = None,
    check: Check = True,
) -> Tuned:
    """Build `make_func(**config)` for each configuration, and give the fastest on `args` of those that are right.

    `configs` is a list of dicts, a list of single values, or a dict of lists that stands for every combination.
    In place of the two, a schedule with sampling primitives and a count try that many of its different samples.
    Builds run on `executor`, or else in parallel here. A candidate is right if it leaves copies of the arrays as
    `reference` does, or else as the first candidate that runs does, floats within `tolerance`. `check` replaces that
    comparison if it is a function, which raises AssertionError for a wrong module, and skips it if it is False.
    Each is timed for about `seconds`. With `remember`, and no such function, the outcome is kept in the disk cache.
    `progress` draws a bar; None does so on a terminal.
    """
    _check_options(make_func, args, executor, tolerance)
    check_seconds(seconds)
    if isinstance(make_func, Schedule):
        trials = _samples(make_func, configs)
    else:
        trials = [_make(make_func, config) for config in expand_configs(configs)]
    reference = reference.mod if isinstance(reference, Schedule) else reference
    described = describe_all(args)
    with stream_of(described) as gpu:
        _check_any_left(trials)
        first = next(trial.program for trial in trials if trial.program is not None)
        chosen = resolve_target(target or ("cuda" if gpu else None), as_module(first))
        tuner = _Tuner(trials, reference, tolerance, chosen, bool(fast_math), progress)
        cache = open_cache() if remember and not callable(check) and not PassContext.is_entered() else None
        key = tuner.key(described, gpu, bool(check)) if cache else ""
        if cache and (record := cache.get(key)):
            tuner.recall(record)
            return tuner.winner(is_remembered=True)
        tuner.build_all(executor)
        copies = ArgumentCopies(args, gpu)
        tuner.time_all(copies, tuner.check_all(copies, check), gpu, seconds)
        if cache:
            cache.put(key, tuner.record())
        return tuner.winner(is_remembered=False)


def _check_options(make_func: object, args: object, executor: object, tolerance: object) -> None:
    if isinstance(make_func, Program) or not (callable(make_func) or isinstance(make_func, Schedule)):
        raise TirError(f"tune takes a function that makes a program, not a {type(make_func).__name__}")
    if not isinstance(args, list | tuple):
        raise TirError(f"`args` must be a list or a tuple of the call's arguments, not a {type(args).__name__}")
    if not isinstance(executor, Executor | None):
        hint = "pass client.get_executor()" if hasattr(executor, "get_executor") else None
        raise TirError(f"`executor` must be a concurrent.futures.Executor, not a {type(executor).__name__}", hint=hint)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
        raise TirError(f"`tolerance` must be a number that is not negative, not {tolerance!r}")


def expand_configs(configs: Iterable[Any] | Mapping[str, Iterable[Any]] | int) -> list[Any]:
    def listed(values: Any, subject: str) -> list[Any]:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TirError(f"{subject} must be a list, not {values!r}")
        if not (items := list(values)):
            raise TirError(f"there is nothing to try: {subject} is empty")
        return items

    if not isinstance(configs, Mapping):
        return listed(configs, "`configs`")
    choices = [listed(values, f"`configs[{name!r}]`") for name, values in configs.items()]
    return [dict(zip(configs, values, strict=True)) for values in itertools.product(*choices)]


def _make(make_func: Callable[..., Any], config: Any) -> Trial:
    """This runs in the caller's process, so `make_func` need not pickle, and its program can be part of the key."""
    try:
        with usual_limit:
            made = make_func(**config) if isinstance(config, Mapping) else make_func(config)
        program = made.mod if isinstance(made, Schedule) else made
        as_module(program)["main"]
    except Exception as error:
        return Trial(config, rejection=f"it cannot be made: {_explain(error)}")
    return Trial(config, program, trace=made.trace if isinstance(made, Schedule) else None)


def _samples(space: Schedule, count: object) -> list[Trial]:
    """Random search. The configuration of each is its seed, so the candidates are the same in every run."""
    if not isinstance(count, int) or count < 1:
        raise TirError(f"with a schedule, `configs` is the number of samples to try, not {count!r}")
    made: dict[str, Trial] = {}
    refused: dict[str | None, Trial] = {}
    for seed in range(count * _DRAWS_PER_SAMPLE if space.trace.decisions else 1):
        trial = _make(space.resampled, seed)
        if trial.trace is None:
            refused.setdefault(trial.rejection, trial)
        else:
            made.setdefault(repr(trial.trace), trial)
        if len(made) == count:
            break
    return [*made.values(), *refused.values()]


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, TirError) else f"{type(error).__name__}: {error}"


def _signature_of(argument: object) -> Any:
    """What of an argument can decide the winner, short of an array's values."""
    if not isinstance(argument, Array):
        return show(argument)
    return argument.dtype, argument.shape, argument.strides, argument.address % _ALIGNMENT, argument.device >= 0


def _check_any_left(trials: Sequence[Trial]) -> None:
    if any(trial.rejection is None for trial in trials):
        return
    reasons = {trial.rejection: trial for trial in reversed(trials)}
    lines = [f"{trial.config}: {trial.rejection}" for trial in trials if reasons[trial.rejection] is trial]
    raise TirError("\n".join([f"all {len(trials)} configurations were rejected", *lines[:_MAX_REASONS]]))


def _build(program: Program, target: Target, fast_math: bool) -> Module | str:
    """What a worker runs. A build error is returned, which tells it from a failure of the worker."""
    try:
        return build(program, target, fast_math=fast_math)
    except Exception as error:
        return _explain(error)


@dataclass
class _Tuner:
    trials: list[Trial]
    reference: Program | None
    tolerance: float | None
    target: Target
    fast_math: bool
    progress: bool | None
    modules: dict[int, Module] = field(default_factory=dict)  # By position in `trials`, for those still in.

    def key(self, arguments: Sequence[object], gpu: GpuStream | None, is_checked: bool) -> str:
        programs = [self.reference, *(trial.program for trial in self.trials)]
        scripts = [None if each is None else as_module(each).script() for each in programs]
        options = [self.target.to_dict(), self.fast_math, repr(self.tolerance), is_checked]
        device = gpu.name if gpu else get_num_threads()
        return key_of("tune", device, options, scripts, [_signature_of(each) for each in arguments])

    def build_all(self, executor: Executor | None) -> None:
        """All builds end before any timing starts, which they would disturb."""
        programs = {at: trial.program for at, trial in enumerate(self.trials) if trial.program is not None}
        if PassContext.is_entered():  # It does not reach other threads or processes.
            items = self._bar("building", programs.items(), len(programs))
            built = {position: _build(program, self.target, self.fast_math) for position, program in items}
        elif executor is None and len(programs) >= _MIN_BUILDS_FOR_WORKERS and worker_count() > 2:
            # Threads would take turns at the passes, which are Python.
            jobs = [(program, self.target, self.fast_math) for program in programs.values()]
            outcomes = zip(programs, jobs, in_workers(_build, jobs, lambda: None), strict=True)
            built = {position: _build(*job) if outcome is None else outcome for position, job, outcome in outcomes}
        else:
            built = self._build_on(executor, programs)
        for position, outcome in sorted(built.items()):
            if isinstance(outcome, str):
                self._reject(position, f"it does not build: {outcome}")
            else:
                self.modules[position] = outcome
        _check_any_left(self.trials)

    def _build_on(self, executor: Executor | None, programs: Mapping[int, Program]) -> dict[int, Module | str]:
        with ExitStack() as cleanup:
            pool = executor or cleanup.enter_context(ThreadPoolExecutor(usable_cores()))
            positions = {}
            try:
                for position, program in programs.items():
                    future = pool.submit(_build, program, self.target, self.fast_math)
                    positions[future] = position
                    cleanup.callback(future.cancel)
                finished = self._bar("building", as_completed(positions), len(positions))
                return {positions[each]: each.result() for each in finished}
            except Exception as error:
                hint = "its workers need the same version of tir as this process"
                raise TirError(f"the executor failed: {_explain(error)}", hint=hint) from error

    def check_all(self, copies: ArgumentCopies, check: Check) -> list[int]:
        """Reject those that fail or are wrong. Gives the positions of the arrays that the others change."""
        reference = None
        if self.reference is not None:
            reference = ReferenceRun(
                as_module(self.reference), build(self.reference, self.target), copies, self.tolerance
            )
        changed: set[int] = set()
        mismatches = 0
        for position, module in self._bar("checking", list(self.modules.items()), len(self.modules)):
            trial = self.trials[position]
            assert trial.program is not None
            try:
                if check is not True:
                    for _ in range(2):  # A kernel's failed check is raised by the next call.
                        copies.restore()
                        module(*copies.args)
                    changed.update(written_by(module))
                    if callable(check):
                        check(module)
                    continue
                reference = reference or ReferenceRun(as_module(trial.program), module, copies, self.tolerance)
                actual = run_once(module, copies)
                if self.target.device == "cuda":
                    run_once(module, copies)
            except AssertionError as error:
                self._reject(position, f"its answer differs: {error}")
                continue
            except TirError as error:
                self._reject(position, f"it fails: {error}")
                continue
            except RuntimeError as error:
                # After a fault such as an illegal address, the GPU is lost to this process.
                hint = 'tune for "cuda-sim" with small NumPy arrays to see where'
                raise TirError(f"the GPU failed in the candidate {trial.config}: {error}", hint=hint) from None
            if mismatch := reference.mismatch(actual):
                self._reject(position, mismatch)
                mismatches += 1
            else:
                changed.update(actual.changed)
        _check_any_left(self.trials)
        first = self.trials[min(self.modules)]
        if self.reference is None and mismatches >= len(self.modules):
            warnings.warn(
                f"{mismatches} of {mismatches + len(self.modules)} candidates disagree with the first, {first.config}, "
                "which was taken to be right: pass `reference=` to be sure",
                stacklevel=4,
            )
        return sorted(changed)

    def time_all(self, copies: ArgumentCopies, changed: list[int], gpu: GpuStream | None, seconds: float) -> None:
        """Candidates are timed round-robin, so that a drift in the machine's speed hits them alike."""
        clock, reset = clock_for(gpu), functools.partial(copies.restore, changed)
        copies.restore()
        timings: dict[int, Timing] = {}
        schedule = list(itertools.product(range(_ROUNDS), self.modules))
        for _, position in self._bar("timing", schedule, len(schedule)):
            earlier = timings.get(position)
            if earlier and earlier.min > _PRUNE_RATIO * min(map(float, timings.values())):
                continue
            samples = clock.measure(self.modules[position], copies.args, seconds / _ROUNDS, reset if changed else None)
            timings[position] = self.trials[position].timing = Timing((*(earlier.samples if earlier else ()), *samples))

    def record(self) -> bytes:
        return json.dumps([(trial.timing and trial.timing.samples, trial.rejection) for trial in self.trials]).encode()

    def recall(self, record: bytes) -> None:
        for trial, (samples, rejection) in zip(self.trials, json.loads(record), strict=True):
            trial.timing, trial.rejection = samples and Timing(tuple(samples)), rejection

    def winner(self, is_remembered: bool) -> Tuned:
        position = min(range(len(self.trials)), key=lambda each: float(self.trials[each].timing or "inf"))
        best = self.trials[position]
        assert best.program is not None and best.timing is not None
        module = self.modules.get(position) or build(best.program, self.target, fast_math=self.fast_math)
        return Tuned(best.config, best.program, module, best.timing, self.trials, is_remembered, best.trace)

    def _reject(self, position: int, reason: str) -> None:
        self.trials[position].rejection = reason
        self.modules.pop(position, None)

    def _bar(self, stage: str, items: Iterable[Any], count: int) -> Iterable[Any]:
        from tqdm import tqdm

        is_hidden = None if self.progress is None else not self.progress
        bar: Iterable[Any] = tqdm(items, f"tir.tune: {stage}", count, leave=False, file=sys.stderr, disable=is_hidden)
        return bar
