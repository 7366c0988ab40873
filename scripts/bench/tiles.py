"""Times the GEMM and the flash attention of examples/ beside cuBLAS and cuDNN."""

import sys
from pathlib import Path

from timing import Trial, device_time, interleaved

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))

CASES = [
    *(("GEMM", (size, size), dtype) for size in (4096, 8192) for dtype in ("float16", "bfloat16")),
    *((kind, (4, 16, 4096, size), "float16") for kind in ("attention", "causal attention") for size in (128, 64)),
]


def prepare(kind: str, shape: tuple[int, ...], dtype: str) -> Trial:
    import torch
    from flash_attention import flash_attention
    from gemm import matmul
    from torch.nn import attention, functional

    a, b, c = torch.randn((3, *shape), device="cuda", dtype=getattr(torch, dtype))

    def ours() -> torch.Tensor:
        return matmul(a, b) if kind == "GEMM" else flash_attention(a, b, c, "causal" in kind)

    def theirs() -> torch.Tensor:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            return (
                a @ b
                if kind == "GEMM"
                else functional.scaled_dot_product_attention(a, b, c, is_causal="causal" in kind)
            )

    torch.testing.assert_close(ours(), theirs(), rtol=2e-2, atol=0.1 if kind == "GEMM" else 2e-3)
    return {"tir": device_time(ours), "baseline": device_time(theirs)}


def main() -> None:
    for case, times in zip(CASES, interleaved(prepare, CASES), strict=True):
        if isinstance(times, str):
            print(*case, times)
        else:
            print(*case, f"{times['tir'] * 1e6:.1f} us, {times['baseline'] / times['tir']:.3f} of the baseline's speed")


if __name__ == "__main__":
    main()
