"""What tracing has recorded about a node. Nothing here compares a symbolic size, since that would add a guard."""

import contextlib
import dataclasses
import operator
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from tir.fusion.dtypes import DataType, torch_dtype_to_nvfuser_dtype
from tir.fusion.errors import Origin, require
from tir.fusion.strides import dense_strides

Extent = Any  # An int, or an expression of SymPy.

_TYPES = (
    torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int64,
    torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
)  # fmt: skip


@contextlib.contextmanager
def sizes_from_data_allowed() -> Iterator[None]:
    """Dynamo ends a graph at an op with such a size, but never sees the gradients. That of `x[mask] = y` has one."""
    context = torch._guards.TracingContext.try_get()
    if not (sizes := context and context.fake_mode and context.fake_mode.shape_env):
        yield
        return
    settings = sizes.settings
    sizes.settings = dataclasses.replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        yield
    finally:
        sizes.settings = settings


def example(arg: Any) -> Any:
    """The fake tensor or the symbolic number that stood for an argument."""
    return arg.meta.get("val") if isinstance(arg, Node) else arg


def is_tensor(arg: Any) -> bool:
    return isinstance(example(arg), torch.Tensor)


def extent(size: Any) -> Extent:
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def shape_of(node: Node) -> list[Extent]:
    return [extent(size) for size in example(node).shape]


def is_empty(arg: Any) -> bool:
    return is_tensor(arg) and 0 in shape_of(arg)


def axis_of(arg: Node, dim: int) -> int:
    """PyTorch lets a tensor with no axes stand for one with a single element."""
    rank: int = example(arg).ndim
    return dim % max(rank, 1)


def data_type(dtype: torch.dtype) -> DataType:
    require(dtype in _TYPES, f"a fusion does not support the dtype {dtype}")
    return torch_dtype_to_nvfuser_dtype(dtype)


def check_tensor(tensor: torch.Tensor) -> None:
    data_type(tensor.dtype)
    require(tensor.layout is torch.strided and not tensor.is_neg(), "a tensor is sparse or has its negative bit set")


def _size_hint(size: Any) -> int:
    value: int = size.node.hint if isinstance(size, torch.SymInt) else size
    require(value is not None, "a size depends on the data")
    return value


def stride_order(tensor: torch.Tensor) -> list[int]:
    """The rank of each axis in memory. The tensor must be dense, as all that a fusion makes are."""
    sizes, strides = ([_size_hint(each) for each in values] for values in (tensor.shape, tensor.stride()))
    order = sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] == 1))
    pairs = zip(sizes, strides, dense_strides(sizes, order), strict=True)
    is_dense = all(size == 1 or stride == dense for size, stride, dense in pairs)
    require(is_dense and extent(tensor.storage_offset()) == 0, "its result is not dense")
    return [len(order) - 1 - order.index(axis) for axis in range(len(order))]


def origin_of(node: Node) -> Origin:
    """The op, and the innermost line outside PyTorch that led to it."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    file, line = (own or frames or [("<graph>", 0)])[-1]
    return Origin(str(node.target), file, int(line))


def getitems_of(node: Node) -> list[Node]:
    """The nodes that pick the results of an op that has several."""
    return [user for user in node.users if user.target is operator.getitem]


def main_device(graph: Graph) -> torch.device:
    devices = [example(node).device for node in graph.nodes if is_tensor(node)]
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def symbol_sources(graph: Graph) -> dict[Extent, tuple[Node, int | None]]:
    """For each size, an input of the graph that is that number, or else one that has an axis of that size."""
    inputs = graph.find_nodes(op="placeholder")
    axes = {size: (node, axis) for node in inputs if is_tensor(node) for axis, size in enumerate(shape_of(node))}
    return axes | {extent(example(node)): (node, None) for node in inputs if isinstance(example(node), torch.SymInt)}
