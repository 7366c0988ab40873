"""Times the two hand-written schedules of examples/scheduled_gemm.py beside cuBLAS, in float16 at 4096^3."""

import functools
import sys
from pathlib import Path

from gpu_kernels import check
from timing import Trial, device_time, interleaved

import tir

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))

SIZE = 4096
TARGET = 1 / 3  # Of cuBLAS's speed, which is what TVM's dlight reaches.
CASES = [
    ("with_warps", {}),
    ("with_warps", {"block_n": 256, "warps": (2, 4)}),
    ("with_warps", {"warps": (4, 4), "stages": 2}),  # The tiles and the stages that dlight chooses.
    ("with_tiles", {}),
]


def prepare(schedule: str, options: dict[str, object]) -> Trial:
    import scheduled_gemm
    import torch

    module = tir.build(
        getattr(scheduled_gemm, schedule)(scheduled_gemm.linear(SIZE, SIZE, SIZE), **options).mod, "cuda"
    )
    a, b, c = torch.randn((3, SIZE, SIZE), device="cuda", dtype=torch.float16)
    module(a, b, c)
    check(c, a.double() @ b.double().T)
    calls = {"tir": functools.partial(module, a, b, c), "cuBLAS": functools.partial(torch.nn.functional.linear, a, b)}
    return {name: device_time(call) for name, call in calls.items()}


def main() -> None:
    for case, times in zip(CASES, interleaved(prepare, CASES), strict=True):
        if isinstance(times, str):
            print(*case, times)
            continue
        ratio, speed = times["cuBLAS"] / times["tir"], 2 * SIZE**3 / times["tir"] / 1e12
        print(*case, f"{speed:.0f} TFLOP/s, {ratio:.2f} of cuBLAS: {'met' if ratio >= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
