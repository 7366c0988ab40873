"""Partitioning an ATen graph into fusions and the ops that fall back to eager PyTorch.

A view belongs to no region. A fusion that reads it repeats it, and for any other reader PyTorch takes it of the stored
tensor. So results alias each other, and the inputs, just as they do in the graph.
"""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from tir.fusion.torch_backend import (  # noqa: F401 (they fill the table of rules)
    convolution, gemms, indexing, mutations, pooling, random, rules, sorting, special,
)  # fmt: skip
from tir.fusion.torch_backend.attention import forget_unused_state
from tir.fusion.torch_backend.constants import move_constants
from tir.fusion.torch_backend.flex_attention import attach_functions
from tir.fusion.torch_backend.metadata import example, getitems_of, is_tensor, main_device, symbol_sources
from tir.fusion.torch_backend.translation import (
    WRITE, Fusion, GraphContext, OpKind, kind_of, translate, unsupported_reason,
)  # fmt: skip

REFUSAL = "tir.refusal"  # In the `meta` of a node on which tir has failed: why it stays in PyTorch.


class Partition:
    """`order` has the nodes and fusions as they run. `compiled` and `fallbacks` have the ops that do some work."""

    def __init__(self, graph: Graph) -> None:
        self._context = GraphContext(main_device(graph), symbol_sources(graph))
        self.compiled: list[Node] = []
        self.fallbacks: dict[Node, str] = {}
        self._members: set[Node] = set()
        self._repeated: set[Node] = set()
        move_constants(graph)
        forget_unused_state(graph)
        attach_functions(graph)
        self._classify(graph)
        self.order = self._needed(list(self._regions(graph)))

    def _classify(self, graph: Graph) -> None:
        calls = [node for node in graph.nodes if node.op == "call_function" and not _is_bookkeeping(node)]
        writers = [node.target for node in calls if _is_mutation(node)]
        for node in calls:
            _forget_unused_strides(node)
            kind = kind_of(node)
            reason = f"{writers[0]} mutates a tensor in its graph" if writers else node.meta.get(REFUSAL)
            reason = reason or unsupported_reason(node, self._context)
            if reason is not None:
                if not _is_view(node):
                    self.fallbacks[node] = reason
                continue
            if kind in (OpKind.VIEW, OpKind.RESHAPE, OpKind.FACTORY):
                self._repeated.update([node, *getitems_of(node)])
            if not _is_view(node):
                self.compiled.append(node)
                self._members.update([node, *getitems_of(node)])

    def _regions(self, graph: Graph) -> Iterator[Node | list[Node]]:
        """A region grows until PyTorch needs one of its results. PyTorch's ops keep their order, random ones too."""
        region: dict[Node, None] = {}
        waiting: dict[Node, None] = {}  # The views and sizes of the region's results.
        for node in graph.nodes:
            is_member, is_free = node in self._members, node in self._repeated or _is_bookkeeping(node)
            if is_member and node.target is operator.getitem:
                continue
            pending = [each for each in node.all_input_nodes if each in region or each in waiting]
            if is_member:
                ends = any(isinstance(example(each), torch.SymFloat) for each in pending)
            else:
                # The region may read the old value of an input that PyTorch writes.
                ends = node.op == "output" or node.target is WRITE or (bool(pending) and not is_free)
            if ends:
                yield from (list(region), *waiting)
                region, waiting = {}, {}
            if is_member:
                region |= dict.fromkeys([node, *(part for part in getitems_of(node) if part.users)])
            elif pending and not ends:
                waiting[node] = None
            else:
                yield node

    def _needed(self, order: list[Node | list[Node]]) -> list[Node | Fusion]:
        """Going backwards shows what each region must store, and which views PyTorch need not take."""
        needed: set[Node] = set()
        kept: list[Node | Fusion] = []
        for item in reversed(order):
            if isinstance(item, list):
                if outputs := [member for member in item if member in needed or member.target is WRITE]:
                    kept.append(fusion := translate(item, outputs, self._repeated, self._context))
                    needed.update(fusion.inputs)
            elif item in needed or not (item in self._repeated or _is_bookkeeping(item)):
                kept.append(item)
                needed.update(item.all_input_nodes)
        return kept[::-1]

    def prefix(self, fusion: Fusion, count: int) -> Fusion | None:
        """The fusion of its first nodes, if those compute anything."""
        members = dict.fromkeys(node for node in fusion.nodes[:count] if node in self._members)
        ends = [
            node for node in members if is_tensor(node) and not (node.users and node.users.keys() <= members.keys())
        ]
        return translate(list(members), ends, self._repeated, self._context) if ends else None


def _forget_unused_strides(node: Node) -> None:
    """What is assigned to a slice is traced with the strides of the slice, though only its values are read."""
    inserts = [f"aten.{view}_scatter.default" for view in ("slice", "select", "diagonal", "as_strided")]
    readers = (str(user.target) in (*inserts, str(WRITE)) and user.args[0] is not node for user in node.users)
    if str(node.target) in ("aten.copy.default", *inserts[:3]) and all(readers):
        with (value := example(node)).fake_mode:
            node.meta["val"] = torch.empty_like(value)


def _is_op(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _is_mutation(node: Node) -> bool:
    """Other than a write of an input, which comes after all that reads the old value."""
    is_write = node.target is WRITE and node.args[0].op == "placeholder"
    return _is_op(node) and node.target._schema.is_mutable and not is_write


def _is_view(node: Node) -> bool:
    """Or an allocation, which PyTorch also makes with no kernel."""
    is_allocation = str(node.target).startswith(("aten.empty", "aten.new_empty"))
    return is_allocation or kind_of(node) in (OpKind.VIEW, OpKind.RESHAPE) or (_is_op(node) and node.target.is_view)


def _is_bookkeeping(node: Node) -> bool:
    """Whether it only picks a result, reads a size, or computes with numbers."""
    if node.op != "call_function" or _is_op(node):
        return str(node.target).startswith(("aten.sym_size", "aten.sym_numel", "aten.sym_stride"))
    is_number = isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    return node.target is operator.getitem or (is_number and not any(map(is_tensor, node.all_input_nodes)))
