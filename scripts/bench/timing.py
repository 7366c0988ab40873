"""How things are timed. Trials are interleaved, so that a drift in the machine's speed affects all candidates alike."""

import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

# Builds are timed cold, here and in child processes.
os.environ["TIR_CACHE_DIR"] = "off"

_HEAD_START = 1_000_000  # Cycles of the GPU, in which even a slow host has launched what is timed.

Trial = dict[str, Callable[[], float]]  # Candidates by name.


class Row(NamedTuple):
    what: str
    ours: float  # Seconds.
    baseline: str
    theirs: float
    max_ratio: float  # The highest ratio of our time to the baseline's that meets the target.


def medians(candidates: list[Callable[[], float]], rounds: int) -> list[float]:
    """Each candidate gives the seconds of one trial. The first round is a warm-up."""
    trials = [[candidate() for candidate in candidates] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*trials[1:], strict=True)]


def in_new_process(code: str, interpreter: str = sys.executable, **variables: str) -> str:
    """What the code prints. It can import this checkout's tir, and the modules of this folder."""
    here = Path(__file__).resolve().parent
    environment = os.environ | {"PYTHONPATH": f"{here.parents[1]}{os.pathsep}{here}", **variables}
    # pip compiles an installed package to bytecode, as it has the baselines. A checkout gets its own in a warm-up.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return subprocess.check_output([interpreter, "-c", code], env=environment, text=True)


def host_time(
    function: Callable[..., Any], *args: Any, calls: int, then: Callable[[], Any] = tuple
) -> Callable[[], float]:
    """The time of one call on the host. `then` runs after each batch, untimed."""

    def trial() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*args)
        elapsed = time.perf_counter() - start
        then()
        return elapsed / calls

    return trial


@functools.cache
def _l2_flush_buffer() -> Any:
    import torch

    return torch.empty(768 << 20, dtype=torch.uint8, device="cuda")


def device_time(function: Callable[[], Any]) -> Callable[[], float]:
    """The time of one call on the GPU, between two events, with the L2 cache flushed before it."""
    import torch

    def trial() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START)
        _l2_flush_buffer().zero_()
        start.record()
        function()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return trial


def interleaved(
    prepare: Callable[..., Trial], jobs: Sequence[tuple[Any, ...]], rounds: int = 21
) -> list[dict[str, float] | str]:
    """The medians of each job's candidates, or its error. Processes compile in parallel, and time one at a time."""
    context = multiprocessing.get_context("spawn")
    count = min(len(jobs), len(os.sched_getaffinity(0)))
    ready, turn, results = context.Barrier(count), context.Lock(), context.Queue()
    numbered = list(enumerate(jobs))
    # Neighbouring jobs go to one process, where they can share a build.
    shares = [numbered[len(jobs) * at // count : len(jobs) * (at + 1) // count] for at in range(count)]
    workers = [
        context.Process(target=_work, args=(prepare, own, rounds, ready, turn, results), daemon=True) for own in shares
    ]
    for worker in workers:
        worker.start()
    outcomes = sorted(results.get(timeout=900) for _ in jobs)
    for worker in workers:
        worker.join()  # Or the next barrier would get the memory of this one, at which they may still wait.
    return [outcome for _, outcome in outcomes]


class _WantsToTune(Exception):
    pass


def _compile_without_tuning(trial: Trial) -> None:
    """torch.compile times several versions of a kernel in its first call, which must wait for an idle GPU."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    with mock.patch.object(CachingAutotuner, "autotune_to_one_config", side_effect=_WantsToTune):
        for candidate in trial.values():
            with contextlib.suppress(_WantsToTune):
                candidate()


def _work(prepare: Callable[..., Trial], jobs: list[Any], rounds: int, ready: Any, turn: Any, results: Any) -> None:
    import torch

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Past its limit of shapes for one function, torch.compile would run the eager code and seem slow.
    torch._dynamo.config.recompile_limit = 2 * len(jobs) + 8

    @contextlib.contextmanager
    def reporting_errors(number: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            results.put((number, traceback.format_exc(limit=-2)))

    trials = {}
    for number, job in jobs:
        with reporting_errors(number):
            _compile_without_tuning(trial := prepare(*job))
            trials[number] = trial
        # After a kernel's fault this fails too, and the other processes would wait for this one for ever.
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()  # The references in float64 are large, and all processes share one GPU.
    ready.wait()
    for number, trial in trials.items():
        with turn, reporting_errors(number):
            results.put((number, dict(zip(trial, medians(list(trial.values()), rounds), strict=True))))
    ready.wait()  # A process that ends holds up the driver for the others.
