"""Times GEMMs beside cuBLAS, and attention beside PyTorch's flash backend and cuDNN."""

import argparse
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import workloads
from gpu_kernels import check
from timing import Trial, device_time, interleaved

import tir

SHAPES = {
    (1024, 1024, 1024): 0.85,
    (2048, 2048, 2048): 0.85,
    (4096, 4096, 4096): 0.95,
    (8192, 8192, 8192): 0.95,
    (4000, 4000, 4000): 0.85,
    (4096, 14336, 4096): 0.95,
    (16, 8192, 8192): 0.85,
}


class Case(NamedTuple):
    kind: str
    sizes: tuple[int, ...]
    targets: dict[str, float]  # The minimum speedup over each baseline.
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.kind} {'x'.join(map(str, self.sizes))}{'' if self.dtype == 'bfloat16' else ' ' + self.dtype}"

    @property
    def flops(self) -> float:
        if "attention" not in self.kind:
            return 2 * math.prod(self.sizes)
        return (2 if "causal" in self.kind else 4) * math.prod(self.sizes) * self.sizes[2]


def cases() -> Iterator[Case]:
    yield from (Case("linear", sizes, {"cuBLAS": target}) for sizes, target in SHAPES.items())
    yield Case("linear_gelu", (4096,) * 3, {"eager": 1, "compile": 1})
    yield Case("mma.sync", (4096,) * 3, {"cuBLAS": 0.55})
    yield from (
        Case(kind, (4, 16, 4096, 128), {"flash": 1.4, "cuDNN": 0.8}) for kind in ("attention", "causal attention")
    )


def random(*shape: int, dtype: str = "bfloat16") -> Any:
    import torch

    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))


def gemms(case: Case) -> dict[str, Callable[[], Any]]:
    import torch
    from torch.nn import functional

    m, n, k = case.sizes
    a, b, out = (random(*shape, dtype=case.dtype) for shape in ((m, k), (n, k), (m, n)))
    if case.kind != "linear_gelu":
        target = "cuda" if case.kind == "linear" else "cuda -arch=sm_90"  # Without the "a", it has no wgmma.
        module = tir.build(workloads.linear(m, n, k, case.dtype), target)
        module(a, b, out)
        check(out, a.double() @ b.double().T)
        return {"tir": functools.partial(module, a, b, out), "cuBLAS": lambda: functional.linear(a, b)}

    def eager(a: Any, b: Any, bias: Any) -> Any:
        return functional.gelu(functional.linear(a, b, bias), approximate="tanh")

    inputs, module = (a, b, random(n)), tir.build(workloads.linear_gelu(m, n, k), "cuda")
    module(*inputs, out)
    check(out, eager(*(each.double() for each in inputs)))
    baselines = {"eager": eager, "compile": torch.compile(eager)}
    return {
        "tir": functools.partial(module, *inputs, out),
        **{name: functools.partial(each, *inputs) for name, each in baselines.items()},
    }


def attentions(case: Case) -> dict[str, Callable[[], Any]]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v, out = (random(*case.sizes) for _ in range(4))
    is_causal, size = "causal" in case.kind, case.sizes[3]
    module = tir.build(tir.kernels.attention("bfloat16", size, is_causal), "cuda")
    ours = functools.partial(module, q, k, v, out, torch.empty(case.sizes[:3], device="cuda"), size**-0.5)

    def baseline(backend: Any, inputs: tuple[Any, ...] = (q, k, v)) -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=is_causal)

    ours()
    check(out[-1:, -2:], baseline(SDPBackend.MATH, tuple(each[-1:, -2:].double() for each in (q, k, v))))
    return {
        "tir": ours,
        "flash": lambda: baseline(SDPBackend.FLASH_ATTENTION),
        "cuDNN": lambda: baseline(SDPBackend.CUDNN_ATTENTION),
    }


def prepare(case: Case) -> Trial:
    return {name: device_time(call) for name, call in (attentions if "attention" in case.kind else gemms)(case).items()}


def line(case: Case, times: dict[str, float]) -> str:
    ratios = {baseline: times[baseline] / times["tir"] for baseline in case.targets}
    verdict = "met" if all(ratios[baseline] >= target for baseline, target in case.targets.items()) else "MISSED"
    baselines = ", ".join(f"{ratio:.2f} of {name} ({times[name] * 1e6:.1f} us)" for name, ratio in ratios.items())
    speed = f"{times['tir'] * 1e6:8.1f} us{case.flops / times['tir'] / 1e12:5.0f} TFLOP/s"
    return f"{case!s:<34}{speed}  {baselines}  {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the cases that this regular expression finds")
    chosen = [case for case in cases() if re.search(parser.parse_args().pattern, str(case))]
    for case, times in zip(chosen, interleaved(prepare, [(case,) for case in chosen]), strict=True):
        print(f"{case}: {times}" if isinstance(times, str) else line(case, times))


if __name__ == "__main__":
    main()
