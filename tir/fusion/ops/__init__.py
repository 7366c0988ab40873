"""What `fd.ops` offers. Each op is a function from nodes to nodes, made of the primitives in `concretization.py`."""

from tir.fusion.ops import attention, convolution, elementwise, indexing, networks, random, reductions, shapes, sorting
from tir.fusion.ops.operands import OPS

__all__ = [
    "OPS", "attention", "convolution", "elementwise", "indexing", "networks", "random", "reductions", "shapes",
    "sorting",
]  # fmt: skip
