"""Times the automatic schedules on the GPU beside torch eager, torch.compile and a copy of as many bytes."""

import argparse
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import workloads
from timing import Trial, device_time, interleaved

import tir
from tir.script import T

ODD_SIZES = [(10007, 4099), (1048576, 24), (8, 4000037)]
SHORT_LENGTHS = (7, 12, 20, 40, 101, 130, 200, 300, 601, 1100)
ON_MATRICES = ("bias_gelu", "softmax", "layer_norm", "rms_norm", "transpose", "row_sum", "column_sum", "gemv")


class Case(NamedTuple):
    workload: str
    sizes: tuple[int, ...]
    speedup: float = 0.98  # The targets: the minimum speedup over the faster baseline, and over a copy.
    of_copy: float = 0
    is_symbolic: bool = False
    dtype: str = ""  # If it is not the workload's usual one.

    def __str__(self) -> str:
        words = self.workload, self.dtype, "x".join(map(str, self.sizes)), "symbolic" * self.is_symbolic
        return " ".join(filter(None, words))


def cases() -> Iterator[Case]:
    usual = [
        Case("add", (1 << 27,), of_copy=0.88),
        Case("bias_gelu", (16384, 8192), of_copy=0.88),
        Case("softmax", (16384, 4096), of_copy=0.88),
        Case("softmax", (4096, 32768), of_copy=0.85),
        Case("softmax", (1024, 131072), of_copy=0.85),
        Case("layer_norm", (16384, 4096), of_copy=0.88),
        Case("rms_norm", (16384, 4096), of_copy=0.88),
        Case("transpose", (8192, 8192), of_copy=0.88),
        Case("row_sum", (16384, 8192), of_copy=0.88),
        Case("column_sum", (16384, 8192), of_copy=0.88),
        Case("full_sum", (1 << 27,), of_copy=0.88),
        Case("gemv", (16384, 16384), of_copy=0.88),
        Case("cumsum", (1 << 24,)),
        Case("cumsum", (1 << 27,), of_copy=0.6),
        Case("matmul", (4096, 4096, 4096), speedup=0.75),
    ]
    yield from usual
    for case in usual[:12]:
        yield Case(case.workload, case.sizes, 0.9, is_symbolic=True)
    for name, rank in {case.workload: len(case.sizes) for case in usual[:-1]}.items():
        for sizes in ODD_SIZES if rank == 2 else [(math.prod(ODD_SIZES[0]),)]:
            yield from (
                Case(name, sizes, 0.9, is_symbolic=is_symbolic) for is_symbolic in (False, True)[name == "cumsum" :]
            )


def short_rows() -> Iterator[Case]:
    """Few of these lengths are multiples of the vector width. Each matrix has about 24 million elements."""
    for length, name, is_symbolic in itertools.product(SHORT_LENGTHS, ON_MATRICES, (False, True)):
        yield Case(name, (24_000_000 // length + 1, length), 0.9, is_symbolic=is_symbolic)


def in_torch(workload: str) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    baselines: dict[str, Callable[..., Any]] = {
        "add": lambda a, b: a + b,
        "bias_gelu": lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
        "softmax": lambda x: torch.softmax(x, -1),
        "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b, 1e-5),
        "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
        "transpose": lambda a: a.t().contiguous(),
        "row_sum": lambda a: a.sum(1),
        "column_sum": lambda a: a.sum(0),
        "full_sum": lambda a: a.sum(),
        "gemv": lambda a, x: torch.mv(a, x),
        "cumsum": lambda a: torch.cumsum(a, 0, dtype=a.dtype),
        "matmul": lambda a, b: a @ b,
    }
    return baselines[workload]


def function(case: Case) -> tir.PrimFunc:
    if case.workload == "cumsum":
        return tir.kernels.scan("int32")
    sizes = [T.int32() for _ in case.sizes] if case.is_symbolic else case.sizes
    func: tir.PrimFunc = getattr(workloads, case.workload)(*sizes, *filter(None, [case.dtype]))
    return func


@functools.cache
def _symbolic_module(workload: str, rank: int, dtype: str, target: str) -> Any:
    return tir.build(function(Case(workload, (1,) * rank, is_symbolic=True, dtype=dtype)), target)


def module(case: Case, target: str = "cuda") -> Any:
    if case.is_symbolic:
        return _symbolic_module(case.workload, len(case.sizes), case.dtype, target)
    return tir.build(function(case), target)


def arrays(case: Case) -> list[Any]:
    """Random inputs, and room for the output."""
    import torch

    if case.workload == "cumsum":
        return [torch.randint(-99, 99, case.sizes, dtype=torch.int32, device="cuda") for _ in range(2)]
    buffers = function(case._replace(is_symbolic=False)).buffers
    return [
        torch.randn([int(size) for size in each.shape], device="cuda").to(getattr(torch, each.dtype))
        for each in buffers
    ]


def check(result: Any, reference: Any) -> None:
    error, rounding = (
        (each.double() - reference).norm() / reference.norm() for each in (result, reference.to(result.dtype))
    )
    assert error <= 1e-4 + 2 * rounding, f"the error is {error}"


def copy_of(tensors: list[Any]) -> Callable[[], Any]:
    import torch

    source = torch.randint(0, 255, (sum(each.nbytes for each in tensors) // 32 * 16,), dtype=torch.uint8, device="cuda")
    return functools.partial(torch.empty_like(source).copy_, source)


def by_shape(chosen: list[Case]) -> list[list[Case]]:
    groups: dict[tuple[str, str, tuple[int, ...]], list[Case]] = {}
    for case in chosen:
        groups.setdefault((case.workload, case.dtype, case.sizes), []).append(case)
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def prepare(group: list[Case], compiles: bool) -> Trial:
    """The cases have one workload and one shape, and so share their baselines."""
    import torch

    *inputs, out = arrays(group[0])
    eager = in_torch(group[0].workload)
    reference = eager(*(each.double() for each in inputs))
    candidates = {"copy": copy_of([*inputs, out]), "eager": functools.partial(eager, *inputs)}
    if compiles:
        candidates["compile"] = functools.partial(torch.compile(eager, dynamic=False), *inputs)
    for case in group:
        candidates[str(case)] = functools.partial(module(case), *inputs, out)
        out.fill_(7)
        candidates[str(case)]()
        check(out, reference)
    return {name: device_time(call) for name, call in candidates.items()}


def line(case: Case, times: dict[str, float]) -> str:
    ours, baselines = times[str(case)], [times.get(name, math.inf) for name in ("eager", "compile")]
    speedup, of_copy = min(baselines) / ours, times["copy"] / ours
    verdict = "met" if speedup >= case.speedup and of_copy >= case.of_copy else "MISSED"
    microseconds = "".join(f"{seconds * 1e6:9.1f}" for seconds in (ours, *baselines, times["copy"]))
    return f"{case!s:<42}{microseconds}{speedup:8.2f}{of_copy:8.2f}  {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the cases that this regular expression finds")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    chosen = [case for case in (*cases(), *short_rows()) if re.search(options.pattern, str(case))]
    groups = by_shape(chosen)
    outcomes = interleaved(prepare, [(group, not options.no_compile) for group in groups])
    print(f"{'microseconds':<42}{'tir':>9}{'eager':>9}{'compile':>9}{'copy':>9}{'speedup':>8}{'of copy':>8}")
    for group, times in zip(groups, outcomes, strict=True):
        for case in group:
            print(f"{case}: {times}" if isinstance(times, str) else line(case, times))


if __name__ == "__main__":
    main()
