"""Times whole models under torch.compile, host time included: tir beside eager, Inductor and its CUDA graphs.

For each model, tir and the peers have a process each, with empty caches, and then another for a warm first call.
Several processes can compile at once, each on its own share of the cores. They time one at a time.
"""

import argparse
import functools
import gc
import multiprocessing
import os
import queue
import re
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from filelock import FileLock
from model_workloads import WORKLOADS

from tir.fusion.torch_backend import Report, backend

OURS, PEERS = ("tir", "tir-graphs"), ("eager", "inductor", "inductor-graphs")
BACKENDS = (*PEERS, *OURS)
CACHES = ("TIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
SAMPLE = 1 << 16  # Of a result's values, for the comparison with eager's.
WARM_UP, ROUNDS, CALLS = 3, 7, 5


class Measured(NamedTuple):
    """In seconds and bytes. `host` is what a step takes to launch, and `own` is the time in tir's kernels."""

    first: float
    step: float = 0
    host: float = 0
    kernels: float = 0
    own: float = 0
    peak: int = 0
    sample: Any = None
    report: str = ""
    warm: float = 0


class Turns:
    """Lets one process at a time measure. Waiting for a turn is no part of a first call."""

    def __init__(self, folder: Path) -> None:
        self.lock, self.waited = FileLock(folder / "turn"), 0.0

    def alone(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            with self.lock:
                self.waited += time.perf_counter() - start
                return function(*args, **options)

        return call


def compiler(name: str, report: Report) -> Any:
    mode = "reduce-overhead" if name.endswith("-graphs") else "default"
    if name in OURS:
        return functools.partial(torch.compile, backend=backend, options={"report": report, "mode": mode})
    return (lambda model: model) if name == "eager" else functools.partial(torch.compile, mode=mode)


def timed(step: Any, calls: int, wait: Any) -> tuple[float, float]:
    """The seconds of a step: until the host has launched it, and until it has run."""
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        torch.compiler.cudagraph_mark_step_begin()
        step()
    launched = time.perf_counter()
    wait()
    return (launched - start) / calls, (time.perf_counter() - start) / calls


def step_times(step: Any, wait: Any) -> tuple[float, float]:
    timed(step, WARM_UP, wait)
    seconds = statistics.median(timed(step, CALLS, wait)[1] for _ in range(ROUNDS))
    return seconds, statistics.median(timed(step, 1, wait)[0] for _ in range(ROUNDS))


def kernel_times(step: Any, report: Report, trace: Path | None) -> tuple[float, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, 1, torch.cuda.synchronize)
    if trace:
        profile.export_chrome_trace(str(trace))
    code = "".join(each.last_cuda_code() for each in report.fusions)
    ours = set(re.findall(r"\b\w+_kernel\w*", code))
    events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    seconds = [(each.name in ours, each.time_range.elapsed_us() / 1e6) for each in events]
    return sum(each for _, each in seconds), sum(each for is_ours, each in seconds if is_ours)


def measure(model: str, name: str, options: argparse.Namespace, turns: Turns, is_first_call_only: bool) -> Measured:
    is_gpu, report = options.device == "cuda", Report()
    wait, held = (torch.cuda.synchronize, torch.cuda.memory_allocated()) if is_gpu else (tuple, 0)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16 if is_gpu else torch.float32)
    with torch.device(options.device):
        step = WORKLOADS[model](compiler(name, report), lambda full, tiny: tiny if options.tiny else full)
    torch.set_default_dtype(torch.float32)
    torch.compiler.cudagraph_mark_step_begin()  # Its imports are no part of any backend's first call.
    samples: list[torch.Tensor] = []
    turns.waited = 0
    first = timed(lambda: samples.append(step().flatten()), 1, wait)[1] - turns.waited
    if is_first_call_only:
        return Measured(first)
    sample = samples[0][:: max(len(samples[0]) // SAMPLE, 1)].float().cpu().numpy()
    samples.clear()
    timed(step, WARM_UP, wait)  # A second call may compile or capture.
    if not is_gpu:
        return Measured(first, *turns.alone(step_times)(step, wait), sample=sample, report=str(report))
    torch.cuda.reset_peak_memory_stats()
    times, peak = turns.alone(step_times)(step, wait), torch.cuda.max_memory_allocated() - held
    trace = options.traces and options.traces / f"{model}.{name}.json"
    return Measured(first, *times, *turns.alone(kernel_times)(step, report, trace), peak, sample, str(report))


def measure_each(
    model: str, names: Sequence[str], options: argparse.Namespace, folder: Path, cores: list[int], is_warm: bool
) -> dict[str, Measured]:
    """The work of one process."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    os.sched_setaffinity(0, cores)
    os.environ.update({each: str(folder / model / names[-1] / each.lower()) for each in CACHES})
    turns, results = Turns(folder), {}
    # Inductor times versions of a kernel in its first call, for which it needs an idle GPU too.
    tune = turns.alone(CachingAutotuner.benchmark_all_configs)
    with mock.patch.object(CachingAutotuner, "benchmark_all_configs", tune):
        for name in (each for each in names if not is_warm or each in ("tir", "inductor")):
            try:
                results[name] = measure(model, name, options, turns, is_warm)
            except Exception:
                print(f"{model} failed under {name}: {traceback.format_exc(limit=-6)}", flush=True)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    return results


def measure_side(
    model: str, names: Sequence[str], options: argparse.Namespace, folder: Path, shares: queue.Queue[list[int]]
) -> dict[str, Measured]:
    def in_new_process(is_warm: bool) -> dict[str, Measured]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure_each, model, names, options, folder, cores, is_warm).result()

    cores = shares.get()
    try:
        results = in_new_process(False)
        warm = {} if options.no_warm else in_new_process(True)
    except RuntimeError as error:  # The process died.
        print(f"{model} failed under {' or '.join(names)}: {error}", flush=True)
        return {}
    finally:
        shares.put(cores)
    return results | {name: results[name]._replace(warm=each.first) for name, each in warm.items() if name in results}


def show(model: str, results: dict[str, Measured], is_with_report: bool) -> None:
    for name, each in results.items():
        expected = results.get("eager", each).sample
        error = abs(each.sample - expected).max() / abs(expected).max()
        times = "".join(f"{seconds * 1e3:>10.2f}" for seconds in (each.step, each.host, each.kernels))
        print(f"{model:<17}{name:<16}{times}{each.peak / 2**20:>10.0f}{each.first:>8.1f}{each.warm:>8.1f}{error:>9.1e}")
    print(results["tir"].report if is_with_report and "tir" in results else "", flush=True)


def ratios_of(results: dict[str, Measured]) -> dict[str, float]:
    ours, inductor = (results.get(name, Measured(0)) for name in ("tir", "inductor"))
    best = min((results[name].step for name in PEERS if name in results), default=0)
    fractions = {
        "speed over the best peer (mean at least 1.05, none below 0.95)": (best, ours.step),
        "the same in the faster of tir's modes": (best, min(results.get(name, ours).step for name in OURS)),
        "step over its kernels (at most 1.25 in decode)": (ours.step, ours.kernels),
        "GPU time in tir's kernels (at least 0.85)": (ours.own, ours.kernels),
        "peak memory over Inductor's (at most 1.05)": (ours.peak, inductor.peak),
        "cold first call over Inductor's (at most 0.7)": (ours.first, inductor.first),
        "warm first call over Inductor's (at most 1)": (ours.warm, inductor.warm),
    }
    return {what: a / b for what, (a, b) in fractions.items() if a and b}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--processes", type=int, default=1, help="how many compile at once")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that the script works")
    parser.add_argument("--no-warm", action="store_true", help="leave out the warm first calls")
    parser.add_argument("--reports", action="store_true", help="also list what stays in PyTorch")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="save the profile of each step")
    options, cores, shares = parser.parse_args(), sorted(os.sched_getaffinity(0)), queue.Queue[list[int]]()
    for start in range(options.processes):
        shares.put(cores[start :: options.processes])
    sides = [names for side in (PEERS, OURS) if (names := [each for each in side if each in options.backends])]
    columns = "".join(f"{each:>10}" for each in ("step, ms", "host, ms", "GPU, ms", "peak, MiB"))
    print(f"{'':<33}{columns}{'cold, s':>8}{'warm, s':>8}{'error':>9}")
    ratios = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ThreadPoolExecutor(len(cores)) as pool:
        run = functools.partial(pool.submit, measure_side, options=options, folder=Path(folder), shares=shares)
        for model, futures in {model: [run(model, names) for names in sides] for model in options.models}.items():
            results = {name: each for future in futures for name, each in future.result().items()}
            show(model, results, options.reports)
            ratios[model] = ratios_of(results)
    for what in dict.fromkeys(what for each in ratios.values() for what in each):
        found = {model: each[what] for model, each in ratios.items() if what in each}
        print(f"{what}: {statistics.geometric_mean(found.values()):.2f} as a geometric mean")
        print("  " + ", ".join(f"{model} {ratio:.2f}" for model, ratio in found.items()))


if __name__ == "__main__":
    main()
