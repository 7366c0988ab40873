"""Times fusions on the GPU beside torch eager, torch.compile and a copy, and the front end's own costs on the host."""

import argparse
import functools
import re
import statistics
import time
from typing import Any

import gpu_kernels
import numpy as np
from fusion_workloads import WORKLOADS, baseline_of
from gpu_kernels import Case, check, copy_of, line
from timing import Trial, device_time, host_time, interleaved

from tir.fusion import DataType, FusionDefinition
from tir.fusion.arrays import read_array
from tir.fusion.plan import segmented

# The geometric mean is over these.
MEMORY_BOUND = [
    *(case for case in list(gpu_kernels.cases())[:14]),
    Case("var_mean", (16384, 8192), of_copy=0.88),
    Case("layer_norm_backward", (16384, 4096), speedup=1.5),
]
OF_MODELS = [
    Case("rotary", (128, 4096, 128), speedup=1),
    Case("swiglu", (8192, 14336), speedup=1),
    Case("cross_entropy", (8192, 32768), speedup=1),
    Case("residual_rms_norm", (16384, 4096), speedup=1),
    *(Case(name, (512, 262144), of_copy=0.85) for name in ("softmax", "rms_norm", "cross_entropy")),
]


def inputs_of(case: Case, device: str = "cuda") -> list[Any]:
    import torch

    inputs = []
    for name, axes in (each.split(":") for each in WORKLOADS[case.workload].inputs.split()):
        shape, dtype = [case.sizes[int(axis)] for axis in axes], getattr(torch, name)
        values = (
            torch.randn(shape, device=device) if dtype.is_floating_point else torch.randint(16, shape, device=device)
        )
        inputs.append(values.to(dtype))
    return inputs


def fusion_of(case: Case, inputs: list[Any]) -> FusionDefinition:
    """Each result has the type of the first input."""
    with FusionDefinition() as fd:
        tensors = [fd.from_pytorch(each) for each in inputs]
        for result in _as_tuple(WORKLOADS[case.workload].define(fd.ops, *tensors)):
            fd.add_output(fd.ops.cast(result, tensors[0].dtype()))
    return fd


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def check_results(case: Case, inputs: list[Any], results: list[Any]) -> None:
    exact = baseline_of(case.workload)(*(each.double() if each.is_floating_point() else each for each in inputs))
    for result, reference in zip(results, _as_tuple(exact), strict=True):
        check(result, reference.double())


def prepare(case: Case | None, compiles: bool) -> Trial:
    import torch

    if case is None:
        return prepare_warm_calls()
    inputs, eager = inputs_of(case), baseline_of(case.workload)
    run = functools.partial(fusion_of(case, inputs).execute, inputs)
    check_results(case, inputs, results := run())
    candidates = {str(case): run, "eager": functools.partial(eager, *inputs), "copy": copy_of(inputs + results)}
    if compiles:
        candidates["compile"] = functools.partial(torch.compile(eager, dynamic=False), *inputs)
    return {name: device_time(call) for name, call in candidates.items()}


def prepare_warm_calls() -> Trial:
    import torch

    inputs = inputs_of(case := Case("add", (1024,)))
    timed = functools.partial(host_time, calls=500, then=torch.cuda.synchronize)
    compiled = torch.compile(lambda a, b: a + b, dynamic=False)
    return {"ours": timed(fusion_of(case, inputs).execute, inputs), "compile": timed(compiled, *inputs)}


def segmenting_time(count: int = 3000) -> float:
    """For a stack of normalised, gated layers with at least `count` ops."""
    with FusionDefinition() as fd:
        x, weight = (fd.define_tensor([-1, -1], dtype=DataType.BFloat16) for _ in range(2))
        while x.index < count:
            variance, mean = fd.ops.var_mean(x, [1], keepdim=True)
            normalized = fd.ops.cast((x - mean) * fd.ops.rsqrt(variance + 1e-5), DataType.BFloat16)
            hidden = fd.ops.linear(normalized, weight)
            x = fd.ops.cast(x + hidden * fd.ops.sigmoid(hidden), DataType.BFloat16)
        fd.add_output(x)
    given = [read_array(np.zeros((64, 64), x.node.dtype.numpy))] * 2
    start = time.perf_counter()
    segmented(fd._recorder.graph, given)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the cases that this regular expression finds")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    chosen = [case for case in MEMORY_BOUND + OF_MODELS if re.search(options.pattern, str(case))]
    *outcomes, warm = interleaved(prepare, [(case, not options.no_compile) for case in [*chosen, None]])
    print(f"{'microseconds':<34}{'tir':>9}{'eager':>9}{'compile':>9}{'copy':>9}{'speedup':>8}{'of copy':>8}")
    ratios = []
    for case, times in zip(chosen, outcomes, strict=True):
        print(f"{case}: {times}" if isinstance(times, str) else line(case, times))
        if case in MEMORY_BOUND and not isinstance(times, str):
            ratios.append(min(times["eager"], times.get("compile", times["eager"])) / times[str(case)])
    if ratios:
        print(f"geometric mean speedup of {len(ratios)} memory-bound kernels: {statistics.geometric_mean(ratios):.2f}")
    if isinstance(warm, str):
        print(f"a warm execute: {warm}")
    else:
        ours, theirs = warm["ours"] * 1e6, warm["compile"] * 1e6
        print(f"a warm execute: {ours:.1f} us, {ours / theirs:.2f} of torch.compile's {theirs:.1f} us (at most 0.5)")
    print(f"segmenting 3,000 ops: {segmenting_time():.2f} s (at most 2)")


if __name__ == "__main__":
    main()
