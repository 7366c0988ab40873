"""Times whole models under torch.compile, host time included: tir beside eager, Inductor and its CUDA graphs.

For each model, tir and the peers have a process each, with empty caches, and then another for a warm first call.
Several processes can compile at once, each on its own share of the cores. They time one at a time.
The error is the root mean square of the difference from the model in float32, over that of its results or gradients.
"""

import argparse
import collections
import contextlib
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import re
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from filelock import FileLock
from model_workloads import WORKLOADS

from tir.fusion.torch_backend import Report, backend

OURS, PEERS, REFERENCE = ("tir", "tir-graphs"), ("eager", "inductor", "inductor-graphs"), "float32"
BACKENDS = (*PEERS, *OURS, REFERENCE)
CACHES = ("TIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
SAMPLE = 1 << 16  # Of a step's values, for the comparison with the reference.
WARM_UP, ROUNDS = 3, 7
# A round has more calls of a short step, since the GPU is idle until the first has been launched.
ROUND_SECONDS, MIN_CALLS, MAX_CALLS = 0.05, 5, 25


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
    error: float = 0


class Job(NamedTuple):
    """The work of one process."""

    model: str
    names: Sequence[str]
    is_warm: bool = False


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


def in_float32(model: Any) -> Any:
    model.float()
    return lambda *args, **options: model(*(x.float() if x.is_floating_point() else x for x in args), **options)


def compiler(name: str, report: Report) -> Any:
    mode = "reduce-overhead" if name.endswith("-graphs") else "default"
    if name in OURS:
        return functools.partial(torch.compile, backend=backend, options={"report": report, "mode": mode})
    return {"eager": lambda model: model, REFERENCE: in_float32}.get(name, functools.partial(torch.compile, mode=mode))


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
    calls = min(max(int(ROUND_SECONDS / timed(step, WARM_UP, wait)[1]), MIN_CALLS), MAX_CALLS)
    # The fastest round counts, since the first call of another process may use the GPU during any one of them.
    seconds = min(timed(step, calls, wait)[1] for _ in range(ROUNDS))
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


def sampled(results: Sequence[torch.Tensor]) -> Any:
    stride = sum(each.numel() for each in results) // SAMPLE | 1
    return torch.cat([each.flatten()[::stride].float() for each in results]).cpu().numpy()


def measure(model: str, name: str, options: argparse.Namespace, turns: Turns, is_first_call_only: bool) -> Measured:
    is_gpu, report = options.device == "cuda", Report()
    wait, held = (torch.cuda.synchronize, torch.cuda.memory_allocated()) if is_gpu else (tuple, 0)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16 if is_gpu else torch.float32)
    with torch.device(options.device):
        step = WORKLOADS[model](compiler(name, report), lambda full, tiny: tiny if options.tiny else full)
    torch.set_default_dtype(torch.float32)
    torch.compiler.cudagraph_mark_step_begin()  # Its imports are no part of any backend's first call.
    results: list[torch.Tensor] = []
    turns.waited = 0
    first = timed(lambda: results.extend(step()), 1, wait)[1] - turns.waited
    sample = sampled(results)
    results.clear()
    if is_first_call_only:
        return Measured(first, sample=sample)
    timed(step, WARM_UP, wait)  # A later call may compile or capture.
    if not is_gpu:
        return Measured(first, *turns.alone(step_times)(step, wait), sample=sample, report=str(report))
    torch.cuda.reset_peak_memory_stats()
    times, peak = turns.alone(step_times)(step, wait), torch.cuda.max_memory_allocated() - held
    trace = options.traces and options.traces / f"{model}.{name}.json"
    return Measured(first, *times, *turns.alone(kernel_times)(step, report, trace), peak, sample, str(report))


def run_job(job: Job, options: argparse.Namespace, folder: Path, cores: list[int]) -> None:
    """Each result goes to a file at once, so that it outlasts the process, and to stderr as progress."""
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    os.sched_setaffinity(0, cores)
    config.compile_threads, turns = len(cores), Turns(folder)
    torch.set_num_threads(len(cores))
    os.environ.update({each: str(folder / job.model / str(job.names[0] in OURS) / each) for each in CACHES})
    # Inductor times versions of a kernel in its first call, for which it needs an idle GPU too.
    tune = turns.alone(CachingAutotuner.benchmark_all_configs)
    with mock.patch.object(CachingAutotuner, "benchmark_all_configs", tune):
        for name in job.names:
            # Several models in float32 at once could take all of the GPU's memory.
            with FileLock(folder / REFERENCE) if name == REFERENCE else contextlib.nullcontext():
                try:
                    result = measure(job.model, name, options, turns, job.is_warm or name == REFERENCE)
                    (folder / f"{job.model}.{name}{'.warm' * job.is_warm}").write_bytes(pickle.dumps(result))
                    print(row(job.model, name + ", warm" * job.is_warm, result), file=sys.stderr, flush=True)
                except Exception:
                    print(f"{job.model} failed under {name}: {traceback.format_exc(limit=-6)}", flush=True)
                torch.compiler.reset()
                gc.collect()
                torch.cuda.empty_cache()


def run_jobs(jobs: Sequence[Job], options: argparse.Namespace, folder: Path) -> None:
    """A warm job joins the end of the queue once its caches are filled."""
    # The processes share the imports. They could not use CUDA if one of those had started it to count the GPUs.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context, cores = multiprocessing.get_context("forkserver"), sorted(os.sched_getaffinity(0))
    context.set_forkserver_preload(["torch._dynamo", "transformers.modeling_utils", "timm"])
    shares = [cores[start :: options.processes] for start in range(min(options.processes, len(cores)))]
    waiting, running, end = collections.deque(jobs), {}, time.monotonic() + options.seconds
    with contextlib.suppress(KeyboardInterrupt):  # What has been measured is still shown.
        while (waiting or running) and time.monotonic() < end:
            while waiting and shares:
                job, share = waiting.popleft(), shares.pop()
                (process := context.Process(target=run_job, args=(job, options, folder, share))).start()
                running[process.sentinel] = process, job, share
            for sentinel in multiprocessing.connection.wait(running, end - time.monotonic()):
                process, job, share = running.pop(sentinel)
                process.join()
                shares.append(share)
                if process.exitcode:
                    print(f"{job.model} ended its process under {' or '.join(job.names)}: {process.exitcode}")
                elif not (job.is_warm or options.no_warm):
                    waiting += [Job(job.model, [each], True) for each in job.names if each in ("tir", "inductor")]
    for process, job, _ in running.values():
        process.kill()
        print(f"{job.model} ran out of time under {' or '.join(job.names)}")


def results_of(model: str, folder: Path) -> dict[str, Measured]:
    found = {path.name.removeprefix(f"{model}."): pickle.loads(path.read_bytes()) for path in folder.glob(f"{model}.*")}
    results, reference = {}, found.get(REFERENCE)
    for name in (each for each in (*PEERS, *OURS) if each in found):
        norms = reference and [np.linalg.norm(x) for x in (found[name].sample - reference.sample, reference.sample)]
        warm = found.get(f"{name}.warm", Measured(0)).first
        results[name] = found[name]._replace(warm=warm, error=norms[0] / norms[1] if norms else 0)
    return results


def row(model: str, name: str, each: Measured) -> str:
    times = "".join(f"{seconds * 1e3:>10.2f}" for seconds in (each.step, each.host, each.kernels))
    rest = f"{each.peak / 2**20:>10.0f}{each.first:>8.1f}{each.warm:>8.1f}{each.error:>9.1e}"
    return f"{model:<17}{name:<16}{times}{rest}"


def show(model: str, results: dict[str, Measured], is_with_report: bool) -> None:
    for name, each in results.items():
        print(row(model, name, each))
    print(results["tir"].report if is_with_report and "tir" in results else "")


def ratios_of(results: dict[str, Measured]) -> dict[str, float]:
    ours, inductor, eager = (results.get(name, Measured(0)) for name in ("tir", "inductor", "eager"))
    best = min((results[name].step for name in PEERS if name in results), default=0)
    fractions = {
        "speed over the best peer (mean at least 1.05, none below 0.95)": (best, ours.step),
        "the same in the faster of tir's modes": (best, min(results.get(name, ours).step for name in OURS)),
        "step over its kernels (at most 1.25 in decode)": (ours.step, ours.kernels),
        "GPU time in tir's kernels (at least 0.85)": (ours.own, ours.kernels),
        "peak memory over Inductor's (at most 1.05)": (ours.peak, inductor.peak),
        "cold first call over Inductor's (at most 0.7)": (ours.first, inductor.first),
        "warm first call over Inductor's (at most 1)": (ours.warm, inductor.warm),
        "error over eager's": (ours.error, eager.error),
    }
    return {what: a / b for what, (a, b) in fractions.items() if a and b}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--processes", type=int, default=1, help="how many compile at once")
    parser.add_argument("--seconds", type=float, default=3600, help="stop so long after the imports, as Ctrl-C does")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that the script works")
    parser.add_argument("--no-warm", action="store_true", help="leave out the warm first calls")
    parser.add_argument("--reports", action="store_true", help="also list what stays in PyTorch")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="save the profile of each step")
    options = parser.parse_args()
    # What the targets need most comes first, in case time runs out.
    sides = [("inductor", "eager", "inductor-graphs"), ("tir", REFERENCE, "tir-graphs")]
    chosen = [names for side in sides if (names := [each for each in side if each in options.backends])]
    longest_first = sorted(options.models, key=lambda model: "training" not in model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run_jobs([Job(model, names) for model in longest_first for names in chosen], options, Path(folder))
        results = {model: results_of(model, Path(folder)) for model in options.models}
    columns = "".join(f"{each:>10}" for each in ("step, ms", "host, ms", "GPU, ms", "peak, MiB"))
    print(f"{'':<33}{columns}{'cold, s':>8}{'warm, s':>8}{'error':>9}")
    for model, each in results.items():
        show(model, each, options.reports)
    ratios = {model: ratios_of(each) for model, each in results.items()}
    for what in dict.fromkeys(what for each in ratios.values() for what in each):
        found = {model: each[what] for model, each in ratios.items() if what in each}
        print(f"{what}: {statistics.geometric_mean(found.values()):.2f} as a geometric mean")
        print("  " + ", ".join(f"{model} {ratio:.2f}" for model, ratio in found.items()))


if __name__ == "__main__":
    main()
