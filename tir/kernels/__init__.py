"""Kernels that no schedule of plain loops gives, written in script."""

from tir.kernels.attention import attention, attention_backward, decode_attention
from tir.kernels.grouped_gemm import grouped_gemm
from tir.kernels.sampling import top_p_sampling
from tir.kernels.scan import scan
from tir.kernels.sort import sort
from tir.kernels.top_k import top_k

__all__ = [
    "attention",
    "attention_backward",
    "decode_attention",
    "grouped_gemm",
    "scan",
    "sort",
    "top_k",
    "top_p_sampling",
]
