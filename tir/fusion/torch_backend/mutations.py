"""Writing a graph's inputs where they lie.

AOTAutograd computes the new value of an input as a tensor of its own, and ends the graph with a `copy_` of it into the
input. Here that copy moves up to the value, so that one fusion has both and computes the value in the input's memory.
An assignment to a part of the input becomes a scatter, which stores only that part.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import Graph, Node

from tir.fusion.graph import postorder
from tir.fusion.torch_backend.indexing import FEEDS_WRITE, safe_index
from tir.fusion.torch_backend.metadata import axis_of, example, extent, is_tensor, main_device, shape_of
from tir.fusion.torch_backend.translation import OWN_RULE, WRITE, OpContext, OpKind, Rule, rule
from tir.ir import INT64

aten = torch.ops.aten

# For each op that assigns to a view, the view, and the defaults of the arguments that the two share.
_ASSIGNMENTS = {
    aten.slice_scatter.default: (aten.slice.Tensor, (0, None, None, 1)),
    aten.select_scatter.default: (aten.select.int, (0, 0)),
}


@rule(OpKind.OTHER, "copy_")
def _write(call: OpContext, target: Node, source: Node, non_blocking: bool = False) -> Any:
    value = call.ops.expand(call.as_type(source, call.dtype), call.shape)
    call.translation.fd.add_output(value, alias_input=call.tensor(target))
    return value


@rule(OpKind.OTHER, "select_scatter")
def _select_scatter(call: OpContext, arg: Node, source: Node, dim: int, index: Any) -> Any:
    shape, axis = shape_of(arg), axis_of(arg, dim)
    is_chosen = call.positions(shape[axis], axis, len(shape)) == call.ops.remainder(call.size(index), call.shape[axis])
    values = call.ops.broadcast(call.as_type(source, call.dtype), [each == axis for each in range(len(shape))])
    return call.ops.where(is_chosen, values, call.tensor(arg))


def written_positions(graph: Graph) -> list[int]:
    inputs = graph.find_nodes(op="placeholder")
    return [at for at, each in enumerate(inputs) if any(x.target is WRITE and x.args[0] is each for x in each.users)]


def hoist_writes(graph: Graph) -> None:
    """Move each write to just after its value and the last reader of the old one. Later readers then read the input."""
    position = {node: at for at, node in enumerate(graph.nodes)}
    sharing: dict[int, list[Node]] = {}
    for node in filter(_is_strided, graph.nodes):
        sharing.setdefault(_storage(node), []).append(node)
    device, (output,) = main_device(graph), graph.find_nodes(op="output")
    writes = graph.find_nodes(op="call_function", target=WRITE)
    for node in postorder(writes, lambda node: node.all_input_nodes):
        node.meta[FEEDS_WRITE] = True
    for write in writes:
        target, source = write.args[:2]
        if not (_is_strided(target) and _is_strided(source)):
            continue
        if target.op != "placeholder" or example(target).device != device:
            continue
        readers = [user for alias in sharing[_storage(target)] if alias is not write for user in alias.users]
        last = max([source, *(each for each in readers if each not in (write, output))], key=position.__getitem__)
        if last.op == "placeholder" or last.target is WRITE:
            continue
        last.append(write)
        position[write] = position[last]
        is_returned = any(output in alias.users for alias in sharing[_storage(source)])
        if _layout(source) == _layout(target) and not is_returned and source.op != "placeholder":
            for user in [each for each in source.users if position[each] > position[last] and each.target is not WRITE]:
                user.replace_input_with(source, write)
        for node in _first_operands(source):
            if node.target in _ASSIGNMENTS:
                node.meta[OWN_RULE] = Rule(OpKind.SCATTER, _assignment)


def save_old_values(joint: Graph, forward: Graph, backward: Graph, output_count: int) -> None:
    """Save a copy of an input that the forward pass writes, where the backward graph needs its old value.

    The partitioner takes any input for one that it can recompute from, though it is overwritten by then.
    """
    writes, later_writes = (each.find_nodes(op="call_function", target=WRITE) for each in (forward, backward))
    inputs, output = forward.find_nodes(op="placeholder"), forward.output_node()
    # AOTAutograd itself writes an input that needs a gradient, after the graph.
    described = joint.output_node().meta.get("desc") or ()
    outside = [each.mutated_input for each in described if isinstance(each, InputMutationAOTOutput)]
    targets = [*(write.args[0] for write in writes), *(each for each in inputs if each.meta.get("desc") in outside)]
    written = {_storage(each) for each in targets if _is_strided(each)}
    shared = {write.args[0].name for write in later_writes}  # The backward graph needs these inputs themselves.
    results = list(output.args[0])
    for at, saved in enumerate(results[output_count:], output_count):
        if _is_strided(saved) and _storage(saved) in written and saved not in writes and saved.name not in shared:
            with forward.inserting_after(inputs[-1] if saved in inputs else saved), example(saved).fake_mode:
                results[at] = forward.call_function(aten.clone.default, (saved,))
                results[at].meta = saved.meta | {"val": example(saved).detach().clone()}
    output.args = (tuple(results),)


@contextlib.contextmanager
def writes_of_doubles_kept(captured: Graph) -> Iterator[None]:
    """AOTAutograd takes a CPU scalar of float64 for a Python float, and has Dynamo trace again with it as a constant.

    Dynamo then deletes an op such as `total.add_(x)`. So while AOTAutograd traces, those pass for constants already.
    """
    results = (node.meta.get("example_value") for node in captured.nodes if node.op != "placeholder" and not node.users)
    numbers = (getattr(each, "item_memo", None) for each in results)
    names = {str(each.node._expr) for each in numbers if isinstance(each, torch.SymFloat)}
    TensorifyState.force_specializations |= names
    try:
        yield
    finally:
        TensorifyState.force_specializations -= names


def _is_strided(arg: Any) -> bool:
    return is_tensor(arg) and example(arg).layout is torch.strided


def _storage(node: Node) -> int:
    return int(example(node).untyped_storage()._cdata)


def _layout(node: Node) -> list[Any]:
    value = example(node)
    strides = [extent(stride) for stride, size in zip(value.stride(), shape_of(node), strict=True) if size != 1]
    return [value.dtype, value.device, shape_of(node), strides]


def _first_operands(node: Node) -> Iterator[Node]:
    """The assignments and scatters that lead to a value, each of which changes a part of the one before it."""
    while node.target in _ASSIGNMENTS or node.target is aten.index_put.default:
        yield node
        node = node.args[0]


def _window(node: Node) -> list[Any]:
    """The arguments that choose the part, of an assignment or of the view that it assigns to."""
    defaults = next(each for op, (view, each) in _ASSIGNMENTS.items() if node.target in (op, view))
    given = node.args[2 if node.target in _ASSIGNMENTS else 1 :]
    return [*given, *defaults[len(given) :]]


def _is_assigned_part(view: Node, assignments: Sequence[Node]) -> bool:
    """Whether `view` is the old value of the part that these nested assignments reach, from the outermost in."""
    for assignment in reversed(assignments):
        if view.target is not _ASSIGNMENTS[assignment.target][0]:
            return False
        ours, theirs = ([extent(example(each)) for each in _window(node)] for node in (view, assignment))
        if ours != theirs:
            return False
        view = view.args[0]
    return view is assignments[0].args[0]


def _assignment(call: OpContext, arg: Node, source: Node, *window: Any) -> Any:
    """`x[i][:, a:b] = y` is traced as a new `x[i]` within a new `x`. This is one scatter of `y` into `x`."""
    ops, nested = call.ops, [call.node]
    while source.target in _ASSIGNMENTS and _is_assigned_part(source.args[0], nested):
        nested.append(source)
        source = source.args[1]
    # For each axis of `x`, the positions along it. `axes` are those that no select has dropped.
    positions, axes = [ops.iota(each) for each in call.shape], list(range(len(call.shape)))
    for node in nested:
        dim, *bounds = _window(node)
        if node.target is aten.select_scatter.default:
            axis = axes.pop(dim)
            positions[axis] = ops.select(positions[axis], call.size(bounds[0]), 0)
        else:
            pairs = zip(bounds, (0, INT64.highest, 1), strict=True)
            ends = [[call.size(whole if given is None else given)] for given, whole in pairs]
            positions[axes[dim]] = ops.slice(positions[axes[dim]], *ends)
    if source.target is aten.index_put.default and _is_assigned_part(source.args[0], nested):
        part, indices, values, *accumulates = source.args
        (dim, index), *others = [(dim, index) for dim, index in enumerate(indices) if index]
        is_list = example(index).ndim == 1 and example(index).dtype in (torch.int64, torch.int32)
        if is_list and not others and not any(accumulates) and example(values).ndim <= len(axes):
            chosen = safe_index(OpContext(call.translation, source, {}), index, shape_of(part)[dim], True)
            positions[axes[dim]], source = ops.index_select(positions[axes[dim]], chosen, 0), values
    for axis in axes:
        positions[axis] = ops.broadcast(positions[axis], [each != axis for each in axes])
    return ops.index_put(call.tensor(arg), positions, call.as_type(source, call.dtype))
