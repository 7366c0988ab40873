"""Pickling traced graphs, with their fake tensors and the fusions that were made of them.

A graph's own pickle is its Python code, and loses all that tracing has recorded. `torch.fx._graph_pickler` replaces the
shape environment of the process that loads it, and has no references to nodes, which a partition is made of.
"""

import io
import operator
import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.sym_node import SymNode
from torch.utils._python_dispatch import _disable_current_modes

from tir.fusion.definition import FusionDefinition
from tir.fusion.torch_backend.metadata import extent

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MAX_ELEMENTS = 1 << 56  # A fake tensor has no memory, so each can be a view of one this long.


def dumps(value: Any, shared: Sequence[Any], symbols: set[Any]) -> bytes:
    """The objects in `shared` are left out, for `loads` to be given its own. Sizes may use only these `symbols`."""
    with _disable_current_modes():
        _Pickler(file := io.BytesIO(), shared, symbols).dump(value)
    return file.getvalue()


def loads(data: bytes, shared: Sequence[Any]) -> Any:
    with _disable_current_modes():
        return _Unpickler(data, shared).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, pid: int) -> Any:
        return self._shared[pid]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[Any], symbols: set[Any]) -> None:
        super().__init__(file)
        self._shared, self._symbols = {id(each): at for at, each in enumerate(shared)}, symbols
        self._tensors: dict[Hashable, FakeTensor] = {}

    def persistent_id(self, obj: Any) -> int | None:
        return self._shared.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        match obj:
            case Node():
                meta = {key: x for key, x in obj.meta.items() if key in ("val", "stack_trace") or "tir." in key}
                return _node, (obj.graph, meta, obj.op, obj.target, obj.args, obj.kwargs, obj.name)
            case Graph():  # Its nodes add themselves as they are loaded.
                return Graph, (), list(obj.nodes), None, None, _ignore
            case GraphModule():
                names = [node.target for node in obj.graph.find_nodes(op="get_attr")]
                return _module, ({name: operator.attrgetter(name)(obj) for name in names}, obj.graph)
            case torch._ops.OpOverload():
                return _op, (str(obj),)
            case torch._ops.HigherOrderOperator():
                return _op, (f"higher_order.{obj.name()}",)
            case FakeTensor():
                return self._reduced_tensor(obj)
            case FusionDefinition():  # Its own pickle would repeat every call, and lose the user's lines.
                calls = obj._recorder
                return _definition, (calls.graph.nodes(), calls.graph, calls.lines, calls.indices)
        if isinstance(obj, _NUMBERS):
            if not obj.node.expr.free_symbols <= self._symbols:
                raise pickle.PicklingError(f"{obj} does not follow from the sizes of the inputs")
            return _number, (type(obj), obj.node.expr, obj.node.shape_env, obj.node.pytype)
        return NotImplemented

    def _reduced_tensor(self, tensor: FakeTensor) -> Any:
        """Equal ones come back as one, since each takes long to make. So they no longer tell which alias."""
        if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_conj() or tensor.is_quantized:
            raise pickle.PicklingError("a tensor is more than its type and its strides")
        shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        first = self._tensors.setdefault(
            (tensor.dtype, tensor.device, *map(extent, (*shape, *strides, offset))), tensor
        )
        if first is not tensor:
            return operator.getitem, ([first], 0)
        return _tensor, (tensor.fake_mode, tensor.dtype, tensor.device, shape, strides, offset)


def _node(graph: Graph, meta: dict[str, Any], *fields: Any) -> Node:
    node = graph.create_node(*fields)
    node.meta = meta
    return node


def _ignore(graph: Graph, nodes: list[Node]) -> None:
    pass


def _module(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    return _LazyGraphModule(attributes, graph)  # Most are never run as they are, and so need no code.


def _op(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _number(kind: type, expr: Any, shape_env: Any, python_type: type) -> Any:
    return kind(SymNode(expr, shape_env, python_type, hint=None))


def _tensor(mode: Any, dtype: torch.dtype, device: torch.device, *layout: Any) -> torch.Tensor:
    with mode, mode.shape_env.suppress_guards():
        return torch.empty(_MAX_ELEMENTS, dtype=dtype, device=device).as_strided(*layout)


def _definition(nodes: Any, *recorded: Any) -> FusionDefinition:
    """`nodes` are in order, so that pickle never has to follow a long chain of them."""
    with FusionDefinition() as fd:
        fd._recorder.graph, fd._recorder.lines, fd._recorder.indices = recorded
    return fd
