"""Times narrow and grouped GEMMs and convolutions under torch.compile, beside the faster of eager and Inductor.

Each convolution runs in tir's kernels, even one that the backend would leave to cuDNN, so that its choice can be
checked. With `--dry-run` there is no need for a GPU: the first case of each kind runs small, on the simulator.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from timing import Trial, device_time, interleaved
from torch.nn import functional

from tir.fusion.torch_backend import Report, backend, convolution
from tir.fusion.torch_backend.translation import OpContext

Call = tuple[Callable[..., Any], list[torch.Tensor]]
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn

# M, N and K: the projections of Llama 3 8B in prefill and in batched decoding, and one of DeepSeek-V3.
LINEARS = [(4096, 6144, 4096), (4096, 14336, 4096), (4096, 4096, 14336), (64, 14336, 4096), (4096, 7168, 2048)]
# The same with the number of experts: Mixtral, Qwen3 30B and DeepSeek-V2-Lite.
EXPERTS = [(8192, 14336, 4096, 8), (32768, 768, 2048, 128), (24576, 1408, 2048, 64), (512, 768, 2048, 128)]
BATCH = 64
# The side of the image, the channels in and out, the side of the window, the stride, and the groups.
RESNET_50 = [
    (224, 3, 64, 7, 2, 1),
    *[(3584 // width, width, width, 3, 1, 1) for width in (64, 128, 256, 512)],
    *[(7168 // width, width, width, 3, 2, 1) for width in (128, 256, 512)],
    *[(3584 // width, width * a, width * b, 1, 1, 1) for width in (64, 128, 256, 512) for a, b in ((1, 4), (4, 1))],
    *[(14336 // width, width, width * 2, 1, 2, 1) for width in (256, 512, 1024)],
]
CONVNEXT_T = [
    (224, 3, 96, 4, 4, 1),
    *[(5376 // width, width, width, 7, 1, width) for width in (96, 192, 384, 768)],
    *[(5376 // width, width, width * 2, 2, 2, 1) for width in (96, 192, 384)],
]


def values(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return (torch.randn(shape) * (1 if dtype.is_floating_point else 20)).to(dtype)


def float8(scales: str, m: int, n: int, k: int) -> Call:
    shapes = {"tensor": [(), ()], "row": [(m, 1), (n, 1)], "block": [(k // 128, m), (n // 128, k // 128)]}[scales]
    scale_a, scale_b = (torch.rand(shape) for shape in shapes)
    scale_a = scale_a.t() if scales == "block" else scale_a  # As cuBLAS wants it.
    return lambda *args: torch._scaled_mm(*args, out_dtype=BF16), [
        values(m, k, dtype=FP8), values(n, k, dtype=FP8).t(), scale_a, scale_b.t(),
    ]  # fmt: skip


def int8(m: int, n: int, k: int) -> Call:
    return lambda a, b: torch._int_mm(a, b), [values(m, k, dtype=torch.int8), values(n, k, dtype=torch.int8).t()]


def tf32(m: int, n: int, k: int) -> Call:
    return lambda x, w: x @ w.t(), [values(m, k, dtype=torch.float32), values(n, k, dtype=torch.float32)]


def swiglu(m: int, n: int, k: int) -> Call:
    return lambda x, gate, up: functional.silu(x @ gate.t()) * (x @ up.t()), [values(m, k), values(n, k), values(n, k)]


def grouped(part: str, m: int, n: int, k: int, experts: int) -> Call:
    """Groups are padded to 16 rows, as trainers do for the weights' gradient."""
    ends = (torch.randint(experts, (m // 16,)).bincount(minlength=experts).cumsum(0) * 16).int()
    a, b = {
        "forward": (values(m, k), values(experts, n, k).mT),
        "input gradient": (values(m, n), values(experts, n, k)),
        "weight gradient": (values(m, n).t(), values(m, k)),
    }[part]
    return lambda *args: torch._grouped_mm(*args), [a, b, ends]


def convolve(
    part: str, batch: int, side: int, inputs: int, outputs: int, window: int, stride: int, groups: int
) -> Call:
    padding = 0 if window == stride else window // 2
    result = (side + 2 * padding - window) // stride + 1
    shapes = (batch, outputs, result, result), (batch, inputs, side, side), (outputs, inputs // groups, window, window)
    tensors = [values(*shape).contiguous(memory_format=torch.channels_last) for shape in shapes]
    if part == "forward":
        return lambda x, weight: functional.conv2d(x, weight, None, stride, padding, 1, groups), tensors[1:]
    wanted = [part == "input gradient", part == "weight gradient", False]
    options = None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups, wanted
    return lambda *args: torch.ops.aten.convolution_backward(*args, *options)[wanted.index(True)], tensors


class Kind(NamedTuple):
    make: Callable[..., Call]
    variants: list[tuple[str, ...]]
    sizes: list[Any]
    small: tuple[int, ...]
    goal: float


_PARTS: list[tuple[str, ...]] = [("forward",), ("input gradient",), ("weight gradient",)]
KINDS = {
    "float8": Kind(float8, [("tensor",), ("row",), ("block",)], LINEARS, (32, 256, 256), 0.95),
    "int8": Kind(int8, [()], LINEARS, (32, 64, 64), 0.95),
    "tf32": Kind(tf32, [()], LINEARS, (32, 64, 64), 0.95),
    "swiglu": Kind(swiglu, [()], LINEARS, (32, 64, 64), 1.0),
    "grouped": Kind(grouped, _PARTS, EXPERTS, (64, 32, 32, 3), 0.95),
    "convolution": Kind(
        convolve, _PARTS, [(BATCH, *each) for each in RESNET_50 + CONVNEXT_T], (1, 8, 8, 16, 3, 1, 1), 0.9
    ),
}


def compiled(function: Callable[..., Any], args: list[torch.Tensor], **options: Any) -> Callable[..., Any]:
    ours = torch.compile(function, backend=backend, dynamic=False, options={"report": (report := Report()), **options})
    with mock.patch.object(convolution, "_require_fast"):
        ours(*args)
    assert not report.fallbacks, report
    return ours


def prepare(kind: str, *arguments: Any) -> Trial:
    torch.set_default_device("cuda")
    torch.backends.cudnn.benchmark = True
    function, args = KINDS[kind].make(*arguments)
    ours, inductor = compiled(function, args), torch.compile(function, dynamic=False)
    got, want = ours(*args).double(), function(*args).double()
    assert (got - want).norm() <= 0.01 * want.norm()
    return {
        name: device_time(lambda call=call: call(*args))  # type: ignore[misc]
        for name, call in {"tir": ours, "eager": function, "Inductor": inductor}.items()
    }


def jobs(kinds: list[str], is_dry: bool) -> Iterator[tuple[Any, ...]]:
    for name in kinds:
        for sizes in [KINDS[name].small] if is_dry else KINDS[name].sizes:
            yield from ((name, *variant, *sizes) for variant in KINDS[name].variants)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    cases = list(jobs(options.kinds, options.dry_run))
    if options.dry_run:
        for kind, *arguments in cases:
            torch.compiler.reset()
            with mock.patch.object(OpContext, "is_on_gpu", True):
                compiled(*KINDS[kind].make(*arguments), target="cuda-sim")
            print(kind, *arguments, "runs")
        return
    speedups: dict[str, list[float]] = {}
    for case, times in zip(cases, interleaved(prepare, cases, rounds=9), strict=True):
        if isinstance(times, str):
            print(case, times)
            continue
        speedups.setdefault(case[0], []).append(speedup := min(times["eager"], times["Inductor"]) / times["tir"])
        print(f"{case}: {times['tir'] * 1e6:.1f} us, {speedup:.2f}")
    for kind, found in speedups.items():
        print(f"{kind}: {statistics.geometric_mean(found):.2f}, at least {min(found):.2f}; goal {KINDS[kind].goal}")


# The processes that time the cases import this file too.
torch.backends.cuda.matmul.fp32_precision = "tf32"
if __name__ == "__main__":
    main()
