"""The backend of `torch.compile`. Importing this imports torch.

compiler.py has AOTAutograd trace the forward and backward graphs. partition.py splits each into regions and the ops
that fall back to PyTorch, and translation.py writes each region as a fusion, by the rules in rules.py.
launcher.py runs a fusion, or its ops in PyTorch if it fails. trace_cache.py keeps the partitioned graphs on disk.
"""

from tir.fusion.torch_backend.compiler import backend
from tir.fusion.torch_backend.report import Report

__all__ = ["Report", "backend"]
