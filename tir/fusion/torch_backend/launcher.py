"""Running one fusion of a graph. Its kernels are built when it first runs, and a failure costs the op at fault."""

import bisect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tir.fusion.errors import CaptureError, DataError
from tir.fusion.executor import LaunchError
from tir.fusion.strides import order_of_ranks
from tir.fusion.torch_backend.metadata import Extent, example, extent, is_tensor, shape_of, stride_order
from tir.fusion.torch_backend.report import failure_reason
from tir.fusion.torch_backend.translation import WRITE, Fusion
from tir.runtime.torch_tensors import why_unreadable
from tir.transforms.targets import TargetLike


class FusionRunner:
    """`prefix` gives the fusion of a fusion's first nodes, and `refuse` leaves nodes to PyTorch in later calls."""

    def __init__(
        self,
        fusion: Fusion,
        target: TargetLike | None,
        options: tuple[str, ...],
        prefix: Callable[[Fusion, int], Fusion | None] | None,
        refuse: Callable[[Sequence[Node], str], None],
    ) -> None:
        self._fusion, self._prefix, self._refuse = fusion, prefix, refuse
        device = str(example(fusion.outputs[0]).device)
        self._options: dict[str, Any] = {"device": device, "target": target, "_enable_options": options}
        self._written = {node.args[0] for node in fusion.nodes if node.target is WRITE}

    def run(self, inputs: list[Any]) -> list[Any]:
        fusion = self._fusion
        try:
            results = fusion.definition.execute(inputs, **self._options)
        except (DataError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return self._fall_back(inputs[: len(fusion.inputs)], error)
        for at, message in enumerate(fusion.checks, len(fusion.outputs)):
            torch.ops.aten._assert_async.msg(results[at], message)
        return results

    def _fall_back(self, inputs: list[Any], error: Exception) -> list[Any]:
        fusion, has_launched = self._fusion, isinstance(error, LaunchError)
        if any(each is None for each in inputs) or (has_launched and self._written):  # The old inputs are gone.
            raise error
        results = _run_eagerly(fusion, inputs)  # If the fault is in the inputs, this raises PyTorch's own error.
        if any(why_unreadable(each) for each in inputs if isinstance(each, torch.Tensor)):
            return results  # No op is at fault for a gradient that `vmap` has wrapped, so the next call is compiled.
        if isinstance(error, CaptureError):  # PyTorch's random ops read their seeds anew in each replay.
            nodes, reason = [node for node in fusion.nodes if _is_random(node)], error.message
        elif any(map(_differs_from_trace, inputs, fusion.inputs)):
            nodes, reason = fusion.nodes, "an op of PyTorch gave another shape than it was traced with"
        else:
            nodes, reason = fusion.nodes if has_launched else self._culprits(inputs), failure_reason(error)
        self._refuse(nodes, reason)
        return results

    def _culprits(self, inputs: list[Any]) -> list[Node]:
        """The first node with which the fusion fails, by bisection. Or else all of them."""
        nodes, values, prefix = self._fusion.nodes, dict(zip(self._fusion.inputs, inputs, strict=True)), self._prefix
        if prefix is None:
            return nodes

        def fails(count: int) -> bool:
            try:
                if part := prefix(self._fusion, count):
                    given = [values[each].clone() if each in self._written else values[each] for each in part.inputs]
                    part.definition.execute(given, **self._options)
            except DataError:
                return False
            except Exception:
                return True
            return False

        node = nodes[bisect.bisect_left(range(1, len(nodes)), True, key=fails)]
        return [node.args[0] if node.target is operator.getitem else node]


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _differs_from_trace(value: Any, node: Node) -> bool:
    """Tracing can take a size that depends on the data for a constant, as torch 2.11 does that of `_unique`."""
    sizes = zip(shape_of(node), value.shape, strict=True) if is_tensor(node) else ()
    return any(isinstance(traced, int) and traced != size for traced, size in sizes)


def _run_eagerly(fusion: Fusion, inputs: list[Any]) -> list[Any]:
    values = dict(zip(fusion.inputs, inputs, strict=True))
    sizes: dict[Extent, int] = {}
    for node, value in values.items():
        if is_tensor(node):
            sizes.update(zip(shape_of(node), value.shape, strict=True))
        elif isinstance(example(node), torch.SymInt):
            sizes[extent(example(node))] = value
    symbols = {size: sympy.Integer(value) for size, value in sizes.items() if not isinstance(size, int)}

    def number(traced: Any) -> Any:
        size = extent(traced)
        return size.xreplace(symbols) if isinstance(size, sympy.Expr) else sympy.sympify(size)

    def argument(node: Node) -> Any:
        """A fusion is not given the sizes that it can work out, nor a tensor that only lends its shape or its type."""
        if node in values:
            return values[node]
        if not is_tensor(node):
            return example(node) if node.op == "get_attr" else int(number(example(node)))
        shape = [int(size) if size.is_Integer else 1 for size in map(number, example(node).shape)]
        return torch.empty(shape, dtype=example(node).dtype, device=example(node).device)

    last_reader = {operand: node for node in fusion.nodes for operand in node.all_input_nodes}
    for node in fusion.nodes:
        values[node] = node.target(*map_arg(node.args, argument), **map_arg(node.kwargs, argument))
        for operand in node.all_input_nodes:
            if last_reader[operand] is node and operand not in fusion.outputs:
                values.pop(operand, None)
    return [
        values[output] if output.target is WRITE else _as_traced(values[output], output) for output in fusion.outputs
    ]


def _as_traced(tensor: torch.Tensor, node: Node) -> torch.Tensor:
    """The graph counts on the order of the strides, which a stand-in for an operand may have changed."""
    order = order_of_ranks(stride_order(example(node)))
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
