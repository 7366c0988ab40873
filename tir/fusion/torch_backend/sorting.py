"""The rules for sorting. `argsort` is traced as a sort."""

import operator
from typing import Any

import torch
from torch.fx import Node

from tir.fusion.dtypes import DataType, element_type
from tir.fusion.torch_backend.metadata import data_type, example, shape_of
from tir.fusion.torch_backend.translation import OpContext, OpKind, kind_of, rule


@rule(OpKind.OTHER, "sort sort.stable")
def _sort(call: OpContext, arg: Node, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    if example(arg).ndim == 1 and not example(arg).is_floating_point():
        call.require_gpu()  # PyTorch spreads one long row of integers over the cores.
    return _first(call, arg, (shape_of(arg) or [1])[dim], dim, descending)


@rule(OpKind.OTHER, "topk")
def _topk(call: OpContext, arg: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    call.require_gpu()
    return _first(call, arg, k, dim, largest)


def _first(call: OpContext, arg: Node, count: Any, dim: int, descending: bool) -> Any:
    tensor = call.tensor(arg)
    if not tensor.ndim:
        return tensor, call.ops.full([], 0, DataType.Int)
    keys = call.ops.cast(tensor, _key_type(arg))
    values, indices = call.ops.topk(keys, call.size(count), dim, descending, sorted=True)
    return call.ops.cast(values, call.dtype), indices


def _key_type(keys: Node) -> DataType:
    """A radix sort takes a pass for each byte. A router sorts the indices of its top-k, which need few of their 8."""
    source = keys
    while kind_of(source) is OpKind.RESHAPE:
        source = source.all_input_nodes[0]
    if source.target is operator.getitem and source.args[1] == 1:
        (op,) = source.all_input_nodes
        if op.target is torch.ops.aten.topk.default:
            length = (shape_of(op.args[0]) or [1])[op.args[2] if len(op.args) > 2 else -1]
            for dtype in (DataType.UInt8, DataType.Int16, DataType.Int32) if isinstance(length, int) else ():
                if length - 1 <= element_type(dtype).highest:
                    return dtype
    return data_type(example(keys).dtype)
