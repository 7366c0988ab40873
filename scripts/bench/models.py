"""Times whole models under torch.compile, host time included: tir beside eager, Inductor and its CUDA graphs.

Each backend runs in a process of its own with empty caches. tir and Inductor then run again, for a warm first call.
"""

import argparse
import functools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from model_workloads import WORKLOADS

from tir.fusion.torch_backend import Report, backend

PEERS = ("eager", "inductor", "inductor-graphs")
BACKENDS = (*PEERS, "tir", "tir-graphs")
CACHES = ("TIR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
SAMPLE = 1 << 16  # Of a result's values, for the comparison with eager's.
WARM_UP, ROUNDS, CALLS = 3, 7, 10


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


def compiler(name: str, report: Report) -> Any:
    mode = "reduce-overhead" if name.endswith("-graphs") else "default"
    if name.startswith("tir"):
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


def kernel_times(step: Any, report: Report) -> tuple[float, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, 1, torch.cuda.synchronize)
    code = "".join(each.last_cuda_code() for each in report.fusions)
    ours = set(re.findall(r"\b\w+_kernel\w*", code))
    events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    seconds = [(each.name in ours, each.time_range.elapsed_us() / 1e6) for each in events]
    return sum(each for _, each in seconds), sum(each for is_ours, each in seconds if is_ours)


def measure(model: str, name: str, options: argparse.Namespace, is_first_call_only: bool) -> Measured:
    is_gpu, report = options.device == "cuda", Report()
    wait = torch.cuda.synchronize if is_gpu else tuple
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16 if is_gpu else torch.float32)
    with torch.device(options.device):
        step = WORKLOADS[model](compiler(name, report), lambda full, tiny: tiny if options.tiny else full)
    torch.set_default_dtype(torch.float32)
    torch.compiler.cudagraph_mark_step_begin()  # Its imports are no part of any backend's first call.
    samples: list[torch.Tensor] = []
    _, first = timed(lambda: samples.append(step().flatten()), 1, wait)
    if is_first_call_only:
        return Measured(first)
    sample = samples[0][:: max(len(samples[0]) // SAMPLE, 1)].float().cpu().numpy()
    samples.clear()
    timed(step, WARM_UP, wait)
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    host = statistics.median(timed(step, 1, wait)[0] for _ in range(ROUNDS))
    seconds = statistics.median(timed(step, CALLS, wait)[1] for _ in range(ROUNDS))
    peak, times = (torch.cuda.max_memory_allocated(), kernel_times(step, report)) if is_gpu else (0, (0, 0))
    return Measured(first, seconds, host, *times, peak, sample, str(report))


def in_new_process(*args: Any) -> Measured:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def compare(model: str, options: argparse.Namespace) -> dict[str, float]:
    """Prints a line for each backend, and gives tir's ratios."""
    results: dict[str, Measured] = {}
    warm: dict[str, float] = {}
    for name in options.backends:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ.update({each: os.path.join(folder, each.lower()) for each in CACHES})
            try:
                results[name] = ours = in_new_process(model, name, options, False)
                if name in ("tir", "inductor") and not options.no_warm:
                    warm[name] = in_new_process(model, name, options, True).first
            except Exception as error:
                print(f"{model:<17}{name:<16}failed: {error!r:.300}", flush=True)
                continue
        expected = results.get("eager", ours).sample
        error = abs(ours.sample - expected).max() / abs(expected).max()
        times = "".join(f"{each * 1e3:>10.2f}" for each in (ours.step, ours.host, ours.kernels))
        print(
            f"{model:<17}{name:<16}{times}{ours.peak / 2**20:>10.0f}{ours.first:>8.1f}{warm.get(name, 0):>8.1f}"
            f"{error:>9.1e}",
            flush=True,
        )
        if name == "tir" and options.reports:
            print(ours.report)
    return ratios_of(results, warm) if "tir" in results else {}


def ratios_of(results: dict[str, Measured], warm: dict[str, float]) -> dict[str, float]:
    ours, inductor = results["tir"], results.get("inductor", Measured(0))
    best = min((results[name].step for name in PEERS if name in results), default=0)
    fractions = {
        "speed over the best peer (mean at least 1.05, none below 0.95)": (best, ours.step),
        "step over its kernels (at most 1.25 in decode)": (ours.step, ours.kernels),
        "GPU time in tir's kernels (at least 0.85)": (ours.own, ours.kernels),
        "peak memory over Inductor's (at most 1.05)": (ours.peak, inductor.peak),
        "cold first call over Inductor's (at most 0.7)": (ours.first, inductor.first),
        "warm first call over Inductor's (at most 1)": (warm.get("tir", 0), warm.get("inductor", 0)),
    }
    return {what: a / b for what, (a, b) in fractions.items() if a and b}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that the script works")
    parser.add_argument("--no-warm", action="store_true", help="leave out the warm first calls")
    parser.add_argument("--reports", action="store_true", help="also list what stays in PyTorch")
    options = parser.parse_args()
    columns = "".join(f"{each:>10}" for each in ("step, ms", "host, ms", "GPU, ms", "peak, MiB"))
    print(f"{'':<33}{columns}{'cold, s':>8}{'warm, s':>8}{'error':>9}")
    ratios = {model: compare(model, options) for model in options.models}
    for what in dict.fromkeys(what for each in ratios.values() for what in each):
        found = {model: each[what] for model, each in ratios.items() if what in each}
        print(f"\n{what}: {statistics.geometric_mean(found.values()):.2f} as a geometric mean")
        print("  " + ", ".join(f"{model} {ratio:.2f}" for model, ratio in found.items()))


if __name__ == "__main__":
    main()
