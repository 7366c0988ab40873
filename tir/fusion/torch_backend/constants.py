"""Moving constant scalars from the CPU to the device that reads them.

`y[mask] = 0.5` and `torch.tensor(0.5).to(y)` are traced with a tensor on the CPU. Left there, it would cost a copy in
each call, and keep the graph from being replayed as a CUDA graph.
"""

import operator

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from tir.fusion.torch_backend.metadata import example, is_tensor, main_device
from tir.fusion.torch_backend.translation import OpKind, kind_of


def move_constants(graph: Graph) -> None:
    """Only for the ops that take a scalar on either device alike."""
    device = main_device(graph)
    if device.type != "cuda":
        return
    for node, value in reversed(_constants(graph).items()):
        for reader in list(node.users):
            if kind_of(reader) in (OpKind.POINTWISE, OpKind.SCATTER) and _is_on(reader, device):
                options = {"dtype": value.dtype, "device": device}
                with _disable_current_modes(), graph.inserting_before(reader):
                    moved = graph.call_function(torch.ops.aten.full.default, ([], value.item()), options)
                with example(reader).fake_mode:
                    moved.meta = node.meta | {"val": torch.empty((), **options)}
                reader.replace_input_with(node, moved)
        if not node.users:
            graph.erase_node(node)


def _is_on(node: Node, device: torch.device) -> bool:
    return is_tensor(node) and example(node).device == device


def _constants(graph: Graph) -> dict[Node, torch.Tensor]:
    """The CPU scalars that depend on no input."""
    values: dict[Node, torch.Tensor] = {}
    with _disable_current_modes():
        for node in graph.nodes:
            if not _is_on(node, torch.device("cpu")) or example(node).ndim:
                continue
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(graph.owning_module)
            elif kind_of(node) in (OpKind.POINTWISE, OpKind.FACTORY) and values.keys() >= set(node.all_input_nodes):
                args, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **keywords)
    return values
