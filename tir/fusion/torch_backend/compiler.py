"""From the graph that Dynamo has captured to a function that runs it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node

from tir.errors import did_you_mean
from tir.fusion.errors import require
from tir.fusion.executor import DonatedInputs
from tir.fusion.torch_backend.decompositions import decompositions
from tir.fusion.torch_backend.launcher import FusionRunner
from tir.fusion.torch_backend.partition import Partition
from tir.fusion.torch_backend.report import Fallback, GraphReport, Report, failure_reason
from tir.fusion.torch_backend.translation import IS_RECOMPUTED, Fusion
from tir.transforms.targets import TargetLike, resolve_target

_OPTIONS = ("report", "target")


def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Any:
    """What `torch.compile(model, backend="tir")` calls. The options are a `report` to fill, and a `target`."""
    options = options or {}
    require(mode is None, f"the backend has no mode {mode!r}", "leave `mode` out")
    for name in options:
        require(name in _OPTIONS, f"the backend has no option `{name}`", did_you_mean(name, _OPTIONS))
    report, target = options.get("report", Report()), options.get("target")
    require(isinstance(report, Report), f"the option `report` must be a Report, not a {type(report).__name__}")
    if target is not None:
        resolve_target(target)
    compiler = functools.partial(_compile, report, target)
    try:
        return aot_autograd(
            inference_compiler=functools.partial(compiler, "inference"),
            fw_compiler=functools.partial(compiler, "forward"),
            bw_compiler=functools.partial(compiler, "backward"),
            decompositions=decompositions(),
            partition_fn=_forward_and_backward,
        )(module, example_inputs)
    except RestartAnalysis:  # No failure: Dynamo is asked to trace again.
        raise
    except Exception as error:
        _fall_back_entirely(
            report, "untraced", module.graph, failure_reason(error, "AOTAutograd could not trace its graph")
        )
        return module.forward


def _forward_and_backward(joint: GraphModule, *args: Any, **options: Any) -> Any:
    modules = min_cut_rematerialization_partition(joint, *args, **options)
    forward, backward = (
        {node.name: node for node in each.graph.nodes if node.op == "call_function"} for each in modules
    )
    for name in forward.keys() & backward.keys():
        forward[name].meta[IS_RECOMPUTED] = backward[name].meta[IS_RECOMPUTED] = True
    return modules


def _fall_back_entirely(report: Report, kind: str, graph: Graph, reason: str) -> None:
    report.graphs.append(entry := GraphReport(kind, [], [], []))
    calls = [node.target for node in graph.nodes if node.op.startswith("call_")]
    entry.record_failure([str(each) for each in calls if each is not operator.getitem], reason)


def _compile(report: Report, target: TargetLike | None, kind: str, module: GraphModule, inputs: Any) -> Any:
    try:
        partition = Partition(module.graph)
    except Exception as error:
        _fall_back_entirely(report, kind, module.graph, failure_reason(error))
        return _boxed(module, list(module.graph.nodes), report.graphs[-1], target)
    entry = GraphReport(
        kind,
        [str(node.target) for node in partition.compiled],
        [Fallback(str(node.target), reason) for node, reason in partition.fallbacks.items()],
        [item.definition for item in partition.order if isinstance(item, Fusion)],
    )
    report.graphs.append(entry)
    return _boxed(module, partition.order, entry, target)


def _boxed(
    module: GraphModule, order: Sequence[Node | Fusion], entry: GraphReport, target: TargetLike | None
) -> Callable[[list[Any]], Any]:
    """A function that empties its list of arguments, so that each saved tensor is freed after its last use."""
    graph = Graph()
    arguments = graph.placeholder("arguments")
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    copies = {node: graph.call_method("pop", (arguments,)) for node in reversed(placeholders)}
    for item in order:
        if isinstance(item, Fusion):
            # The list is a statement of its own, after which FX deletes the names that it has no more use for.
            inputs = [copies[each] for each in item.inputs]
            packed = graph.call_function(DonatedInputs if entry.kind == "backward" else list, (inputs,))
            results = graph.call_function(FusionRunner(item, entry, target).run, (packed,))
            for at, output in enumerate(item.outputs):
                copies[output] = graph.call_function(operator.getitem, (results, at))
        elif item.op != "placeholder":
            copies[item] = graph.node_copy(item, copies.__getitem__)
    run = functools.partial(GraphModule(module, graph).forward)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
