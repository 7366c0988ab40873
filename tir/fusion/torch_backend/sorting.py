"""The rules for sorting. `argsort` is traced as a sort."""

from typing import Any

from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.torch_backend.metadata import example, shape_of
from tir.fusion.torch_backend.translation import OpContext, OpKind, rule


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
    if tensor.ndim:
        return call.ops.topk(tensor, call.size(count), dim, descending, sorted=True)
    return tensor, call.ops.full([], 0, DataType.Int)
