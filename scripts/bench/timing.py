"""How things are timed. Trials are interleaved, so that a drift in the machine's speed affects all candidates alike."""

import contextlib
import functools
import gc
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
_HELD_SHARE = 0.4  # Of the GPU's memory, for the jobs that wait to be timed. The rest is for their references.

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

    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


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


class _Shared(NamedTuple):
    ready: Any  # A barrier.
    turn: Any  # A lock.
    results: Any
    unfinished: Any  # The number of jobs.


def interleaved(
    prepare: Callable[..., Trial], jobs: Sequence[tuple[Any, ...]], rounds: int = 21
) -> list[dict[str, float] | str]:
    """The medians of each job's candidates, or its error. Processes compile in parallel, and time one at a time."""
    context = multiprocessing.get_context("spawn")
    count = min(len(jobs), len(os.sched_getaffinity(0)))
    shared = _Shared(context.Barrier(count), context.Lock(), context.Queue(), context.Value("i", len(jobs)))
    numbered = list(enumerate(jobs))
    # Neighbouring jobs go to one process, where they can share a build.
    shares = [numbered[len(jobs) * at // count : len(jobs) * (at + 1) // count] for at in range(count)]
    workers = [context.Process(target=_work, args=(prepare, own, rounds, shared), daemon=True) for own in shares]
    for worker in workers:
        worker.start()
    outcomes = sorted(shared.results.get(timeout=900) for _ in jobs)
    for worker in workers:
        worker.join()  # Or the next barrier would get the memory of this one, at which they may still wait.
    return [outcome for _, outcome in outcomes]


class _WantsToTune(Exception):
    pass


def _compiled_without_tuning(trial: Trial) -> Trial:
    """torch.compile times several versions of a kernel in its first call, which must wait for an idle GPU."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    with mock.patch.object(CachingAutotuner, "autotune_to_one_config", side_effect=_WantsToTune):
        for candidate in trial.values():
            with contextlib.suppress(_WantsToTune):
                candidate()
    return trial


def _work(prepare: Callable[..., Trial], jobs: list[Any], rounds: int, shared: _Shared) -> None:
    """In waves: all processes prepare as many jobs as their share of the GPU's memory holds, and then time them."""
    import torch

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Past its limit of shapes for one function, torch.compile would run the eager code and seem slow.
    torch._dynamo.config.recompile_limit = 2 * len(jobs) + 8
    room = _HELD_SHARE * torch.cuda.get_device_properties().total_memory / shared.ready.parties

    def finish(number: int, outcome: dict[str, float] | str) -> None:
        shared.results.put((number, outcome))
        with shared.unfinished.get_lock():
            shared.unfinished.value -= 1

    @contextlib.contextmanager
    def reporting_errors(number: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            finish(number, traceback.format_exc(limit=-2))

    def release() -> None:
        gc.collect()
        # After a kernel's fault this fails too, and the other processes would wait for this one for ever.
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()

    while True:
        trials, held = dict[int, Trial](), torch.cuda.memory_allocated()
        while jobs and torch.cuda.memory_allocated() - held < room:
            number, job = jobs.pop(0)
            with reporting_errors(number):
                trials[number] = _compiled_without_tuning(prepare(*job))
            release()
        shared.ready.wait()
        for number, trial in trials.items():
            with shared.turn, reporting_errors(number):
                finish(number, dict(zip(trial, medians(list(trial.values()), rounds), strict=True)))
        trials.clear()
        trial = {}
        shared.ready.wait()  # Freeing memory, or ending, holds up the driver for the others.
        is_over = not shared.unfinished.value
        shared.ready.wait()  # All have seen the same count, before the next wave can change it.
        if is_over:
            return
        release()
