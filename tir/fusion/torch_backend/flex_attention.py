"""The rules for `flex_attention` and its gradient.

Its functions are graphs on scalars. They are translated on whole score matrices, and the kernels inline them again.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.torch_backend.attention import check_operands, is_used
from tir.fusion.torch_backend.metadata import example, is_tensor, shape_of
from tir.fusion.torch_backend.translation import RULES, OpContext, OpKind, Rule, Translation, kind_of, widened

aten = torch.ops.aten

_WHOLE_MATRIX = 1 << 30  # The size of the one block that PyTorch makes up where there is no block mask.
_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh_copy.default)


def attach_functions(graph: Graph) -> None:
    """Tracing leaves no value on the nodes that name the functions."""
    for node in graph.find_nodes(op="get_attr"):
        if any(str(user.target) in ("flex_attention", "flex_attention_backward") for user in node.users):
            node.meta.setdefault("val", operator.attrgetter(node.target)(graph.owning_module))


class _Row(NamedTuple):
    """A captured tensor with its first indices, as in the `table[h]` of `table[h][i]`."""

    tensor: Any
    indices: tuple[Any, ...] = ()


class _Function(Translation):
    """Half floats are widened throughout, as in Inductor: the graph was traced with a score of the query's type."""

    def __init__(self, call: OpContext, function: Node, arguments: Sequence[Any]) -> None:
        super().__init__(call.translation.fd, call.translation._context, lambda node: node.op != "placeholder")
        self._outer, self._module, graph = call.translation, example(function), Graph()
        result = graph.graph_copy(self._module.graph, {})
        self._arguments = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in filter(is_tensor, graph.nodes):
            if example(node).dtype in (torch.float16, torch.bfloat16):
                with example(node).fake_mode:
                    node.meta["val"] = example(node).float()
        self.result = self.value(result[0] if isinstance(result, list | tuple) else result)

    def size(self, arg: Any) -> Any:
        return self._outer.size(arg)

    def _input(self, node: Node) -> Any:
        given = self._arguments[node]
        if not isinstance(given, Node):
            return given
        return self._element(_Row(self._outer.value(given))) if is_tensor(given) else self._outer.number(given)

    def _element(self, row: _Row) -> Any:
        if len(row.indices) < row.tensor.ndim:
            return row
        element = self.fd.ops.index(row.tensor, row.indices) if row.indices else row.tensor
        return self.fd.ops.cast(element, widened(element.dtype()))

    def _computed(self, node: Node) -> Any:
        ops = self.fd.ops
        if node.op == "get_attr":
            with torch.utils._python_dispatch._disable_current_modes():
                constant = getattr(self._module, node.target)
                require(constant.ndim == 0, "a function holds a constant tensor")
                number = constant.item()
            return ops.full([], number, {bool: DataType.Bool, int: DataType.Int}.get(type(number), DataType.Float))
        if node.target in _IDENTITIES:
            return self.value(node.args[0])
        if node.target in (aten.index.Tensor, aten.select.int):
            row, indices = self.value(node.args[0]), node.args[1] if len(node.args) == 2 else node.args[2:]
            is_leading = None not in indices and (node.target is aten.index.Tensor or node.args[1] == 0)
            require(is_leading and not any(is_tensor(x) and shape_of(x) for x in indices), "a function takes a slice")
            more = [self.value(x) if is_tensor(x) else ops.full([], self.number(x), DataType.Int) for x in indices]
            return self._element(_Row(row.tensor, (*row.indices, *more)))
        is_elementwise = kind_of(node) in (OpKind.POINTWISE, OpKind.FACTORY) and not shape_of(node)
        require(is_elementwise, f"a function uses {node.target}")
        return super()._computed(node)


class _Call:
    """The operands and the options that the forward and the backward op share."""

    def __init__(
        self, call: OpContext, operands: Sequence[Node], block_mask: Sequence[Any], scale: Any, of_mask: Sequence[Any]
    ) -> None:
        check_operands(call, *operands)
        require(call.dtype is not DataType.Double, "its log-sum-exp is traced in float32")
        self._call, ops, (batches, heads, queries, _) = call, call.ops, shape_of(operands[0])
        self.operands = [ops.expand(call.tensor(x), [*map(call.size, [batches, *shape_of(x)[1:]])]) for x in operands]
        lengths = enumerate((batches, heads, queries, shape_of(operands[1])[2]))
        self._at = [ops.cast(call.positions(length, axis, 4), DataType.Int32) for axis, length in lengths]
        self.scores = ops.attention_scores(*self.operands[:2], call.translation.number(scale))
        # The tiles must divide the blocks. Where their size is symbolic, `int` has Dynamo guard on it.
        block_size, mask_mod = [int(example(each)) for each in block_mask[-3:-1]], block_mask[-1]
        self.options = {"mask_mod": _Function(call, mask_mod, [*self._at, *of_mask]).result}
        if min(block_size) < _WHOLE_MATRIX:
            lists = block_mask[2 : 6 if str(call.node.target) == "flex_attention" else 10]
            self.options["block_mask"] = [*block_size, *(each and call.tensor(each) for each in lists)]

    def applied(self, function: Node, *arguments: Any) -> Any:
        return _Function(self._call, function, [self.scores, *self._at, *arguments]).result


def _forward(
    call: OpContext, query: Node, key: Node, value: Node, score_mod: Node, block_mask: Sequence[Any], scale: Any,
    kernel_options: Any, of_score: Sequence[Any] = (), of_mask: Sequence[Any] = (),
) -> Any:  # fmt: skip
    require(not is_used(call.node, 2), "it gives the largest scores")
    own = _Call(call, (query, key, value), block_mask, scale, of_mask)
    modified = [own.scores, own.applied(score_mod, *of_score)]
    output, lse, *_ = call.ops.sdpfa_fwd(*own.operands, score_mod=modified, **own.options)
    return output, lse * math.log2(math.e)


def _backward(
    call: OpContext, query: Node, key: Node, value: Node, out: Node, logsumexp: Node, grad_out: Node | None,
    grad_logsumexp: Node | None, score_mod: Node, joint: Node, block_mask: Sequence[Any], scale: Any,
    kernel_options: Any, of_score: Sequence[Any] = (), of_mask: Sequence[Any] = (),
) -> Any:  # fmt: skip
    """The joint graph is linear in the gradient that it is given, so for 1 it gives the derivative."""
    require(not is_used(call.node, 3), "a tensor that its score function reads needs a gradient")
    own, ops = _Call(call, (query, key, value), block_mask, scale, of_mask), call.ops
    derivative = own.applied(joint, ops.full([], 1.0, DataType.Float), *of_score)
    gradients = ops.sdpfa_bwd(
        call.tensor(grad_out) if grad_out else ops.full(call.tensor(out).shape(), 0.0, call.dtype),
        *own.operands,
        call.tensor(out),
        call.tensor(logsumexp) * math.log(2),
        philox_seed=0,
        philox_offset=0,
        grad_log_sumexp=grad_logsumexp and call.tensor(grad_logsumexp) * math.log2(math.e),
        score_mod=[own.scores, own.applied(score_mod, *of_score), derivative],
        **own.options,
    )
    is_shared = shape_of(key)[0] != shape_of(query)[0]
    return [gradients[0], *(ops.sum(each, [0], True) if is_shared else each for each in gradients[1:])]


RULES["flex_attention"], RULES["flex_attention_backward"] = (Rule(OpKind.OTHER, each) for each in (_forward, _backward))
