"""Kernels that no schedule of plain loops gives, written in script."""

from tir.kernels.attention import attention, attention_backward, decode_attention
from tir.kernels.scan import scan

__all__ = ["attention", "attention_backward", "decode_attention", "scan"]
