"""From the graph that Dynamo has captured to a function that runs it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch.fx import Graph, GraphModule, Node

from tir.collection import fewer_collections
from tir.errors import did_you_mean
from tir.fusion.errors import require
from tir.fusion.executor import DonatedInputs
from tir.fusion.torch_backend.cuda_graphs import Replayer, can_replay
from tir.fusion.torch_backend.decompositions import decompositions, keep_resizing_of_bytes_whole
from tir.fusion.torch_backend.launcher import FusionRunner
from tir.fusion.torch_backend.metadata import main_device, origin_of, sizes_from_data_allowed
from tir.fusion.torch_backend.mutations import hoist_writes, save_old_values, writes_of_doubles_kept
from tir.fusion.torch_backend.overlaps import guarded_against_overlaps
from tir.fusion.torch_backend.partition import REFUSAL, Partition
from tir.fusion.torch_backend.report import FAILED, Fallback, GraphReport, Report, failure_reason, warn_of_failure
from tir.fusion.torch_backend.timing import TimedRun
from tir.fusion.torch_backend.trace_cache import arithmetic_settings, traces_cached
from tir.fusion.torch_backend.translation import IS_RECOMPUTED, Fusion
from tir.transforms.targets import TargetLike, resolve_target


class _Mode(NamedTuple):
    is_tuned: bool
    is_replayed: bool


class _Options(NamedTuple):
    report: Report
    is_timed: bool
    target: TargetLike | None
    mode: _Mode


_MODES = {
    "default": _Mode(is_tuned=False, is_replayed=False),
    "reduce-overhead": _Mode(is_tuned=False, is_replayed=True),
    "max-autotune": _Mode(is_tuned=True, is_replayed=True),
    "max-autotune-no-cudagraphs": _Mode(is_tuned=True, is_replayed=False),
}
_OPTIONS = ("mode", "report", "target")
# After so many refusals in one graph, the fault is taken to be no one op's.
_MAX_REFUSALS = 8


@fewer_collections()
def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Any:
    """What `torch.compile(model, backend="tir")` calls. The options are a `report` to fill, a `target` and a `mode`."""
    options = options or {}
    for name in options:
        require(name in _OPTIONS, f"the backend has no option `{name}`", did_you_mean(name, _OPTIONS))
    report, target = options.get("report", Report()), options.get("target")
    mode = str(mode or options.get("mode") or "default")
    require(mode in _MODES, f"the backend has no mode {mode!r}", f"the modes are {', '.join(_MODES)}")
    require(isinstance(report, Report), f"the option `report` must be a Report, not a {type(report).__name__}")
    if target is not None:
        resolve_target(target)
    chosen = _Options(report, "report" in options, target, _MODES[mode])
    compiler = functools.partial(_TracedGraph, chosen)
    keep_resizing_of_bytes_whole(module.graph)
    try:
        with (
            sizes_from_data_allowed(),
            writes_of_doubles_kept(module.graph),
            traces_cached(module, example_inputs, chosen),
        ):
            compiled = aot_autograd(
                inference_compiler=functools.partial(compiler, "inference"),
                fw_compiler=functools.partial(compiler, "forward"),
                bw_compiler=functools.partial(compiler, "backward"),
                decompositions=decompositions(),
                partition_fn=_forward_and_backward,
                keep_inference_input_mutations=True,
            )(module, example_inputs)
    except RestartAnalysis:  # No failure: Dynamo is asked to trace again.
        raise
    except Exception as error:
        report.graphs.append(entry := GraphReport("untraced", [], [], []))
        _fall_back_entirely(entry, module.graph, failure_reason(error, "AOTAutograd could not trace its graph"))
        return module.forward
    return guarded_against_overlaps(compiled, module.forward, example_inputs, _written_inputs(len(example_inputs)))


def _written_inputs(count: int) -> Sequence[int]:
    """Their positions. Those no longer fit where AOTAutograd has merged inputs that overlap, so then it may be any."""
    context = TracingContext.try_get()
    inputs = context.fw_metadata.input_info if context and context.fw_metadata else []
    written = [at for at, each in enumerate(inputs) if each.mutates_data]
    return range(count) if written and len(inputs) != count else written


def _forward_and_backward(joint: GraphModule, *args: Any, **options: Any) -> Any:
    _free_saved_results(joint)
    modules = min_cut_rematerialization_partition(joint, *args, **options)
    forward, backward = (
        {node.name: node for node in each.graph.nodes if node.op == "call_function"} for each in modules
    )
    for name in forward.keys() & backward.keys():
        forward[name].meta[IS_RECOMPUTED] = backward[name].meta[IS_RECOMPUTED] = True
    save_old_values(joint.graph, modules[0].graph, modules[1].graph, options["num_fwd_outputs"])
    modules[0].recompile()
    return modules


def _free_saved_results(joint: GraphModule) -> None:
    """The partitioner saves whatever an op that it cannot fuse reads. These two would keep a whole log-softmax."""
    aten = torch.ops.aten
    for node in joint.graph.find_nodes(op="call_function", target=aten.zeros_like.default):
        node.target, node.args = aten.full_like.default, (*node.args, 0)
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.target = aten.alias.default
    joint.recompile()


def _fall_back_entirely(entry: GraphReport, graph: Graph, reason: str) -> None:
    calls = [node.target for node in graph.nodes if node.op.startswith("call_")]
    entry.compiled, entry.fusions = [], []
    entry.fallbacks = [Fallback(str(each), reason) for each in calls if each is not operator.getitem]
    warn_of_failure(reason)


def _partition_of(graph: Graph, prepare: Callable[[Graph], None] = lambda graph: None) -> Partition | Exception:
    try:
        prepare(graph)
        return Partition(graph)
    except Exception as error:
        return error


class _TracedGraph(OutputCode):  # type: ignore[misc]
    """What AOTAutograd is given for a graph. Until its first call it holds only what the cache can store."""

    @fewer_collections()
    def __init__(self, options: _Options, kind: str, module: GraphModule, inputs: Any) -> None:
        if kind == "forward" and (context := TracingContext.try_get()) and context.fw_metadata.bw_donated_idxs:
            # No saved tensor is ever overwritten. Unless it is told so, AOTAutograd may refuse `retain_graph`.
            context.fw_metadata.bw_donated_idxs.clear()
        self._options, self._kind, self._module, self._settings = options, kind, module, arithmetic_settings()
        self._partition = _partition_of(module.graph, hoist_writes)
        self._boxed_call = True  # On the instance, from which Dynamo's wrapper copies it.

    def __getstate__(self) -> dict[str, Any]:
        reasons = self._partition.fallbacks.values() if isinstance(self._partition, Partition) else [FAILED]
        require(not any(each.startswith(FAILED) for each in reasons), "what has failed may not fail in another process")
        return self.__dict__

    def post_compile(self, *_: Any) -> None:
        """AOTAutograd calls this on one that comes from the cache."""

    def __call__(self, arguments: list[Any]) -> Any:
        return self._run(arguments)

    @functools.cached_property
    def _run(self) -> Callable[[list[Any]], Any]:
        options, graph = self._options, self._module.graph
        options.report.graphs.append(entry := GraphReport(self._kind, [], [], []))
        # The backward pass may run under other settings than the forward pass, with which it was partitioned.
        partition = self._partition if self._settings == arithmetic_settings() else _partition_of(graph)
        run = _CompiledGraph(self._module, partition, entry, options)
        # In training, copying out the saved activations would cost more than the launches. A fusion replays itself.
        if options.mode.is_replayed and self._kind == "inference" and entry.fallbacks and can_replay(graph):
            return Replayer(run, graph, entry)
        return run


class _CompiledGraph:
    """A function that empties its list of arguments, so that each saved tensor can be freed after its last use."""

    def __init__(
        self, module: GraphModule, partition: Partition | Exception, entry: GraphReport, options: _Options
    ) -> None:
        self._module, self._entry, self._target = module, entry, options.target
        # A size varies from call to call in serving, where a build would stall a request.
        self._options = ("all_sizes",) * (entry.kind == "inference") + ("autotune",) * options.mode.is_tuned
        self._refusals_left, self._is_stale = _MAX_REFUSALS, False
        self._run = self._program(partition)
        self._is_timed, self._has_run = options.is_timed, False

    def __call__(self, arguments: list[Any]) -> Any:
        # The first run builds the kernels, so its times say nothing.
        results = self._timed(arguments) if self._is_timed and self._has_run else self._run.forward(arguments)
        self._has_run = True
        if self._is_stale:
            self._run, self._is_stale = self._program(_partition_of(self._module.graph)), False
        return results

    def _timed(self, arguments: list[Any]) -> Any:
        device = main_device(self._module.graph)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._run.forward(arguments)
        run = TimedRun(self._run, {each.op for each in self._entry.fallbacks}, device)
        results = run.run(arguments)
        self._entry.laps, self._is_timed = run.laps, False
        return results

    def _refuse(self, nodes: Sequence[Node], reason: str) -> None:
        """From the next call on, these stay in PyTorch. So does the same op of the same line, as in every layer."""
        origins = {origin_of(node) for node in nodes} if len(nodes) == 1 else set()
        for node in (*nodes, *(each for each in self._module.graph.nodes if origin_of(each) in origins)):
            node.meta[REFUSAL] = reason
        self._refusals_left, self._is_stale = self._refusals_left - 1, True
        warn_of_failure(reason)

    def _program(self, partition: Partition | Exception) -> GraphModule:
        graph, entry = self._module.graph, self._entry
        if isinstance(partition, Exception):
            _fall_back_entirely(entry, graph, failure_reason(partition))
            return self._boxed(list(graph.nodes), {})
        fusions = [item for item in partition.order if isinstance(item, Fusion)]
        entry.compiled = [str(node.target) for node in partition.compiled]
        entry.fallbacks = [Fallback(str(node.target), reason) for node, reason in partition.fallbacks.items()]
        entry.fusions = [each.definition for each in fusions]
        prefix = partition.prefix if self._refusals_left > 0 else None
        runners = {x.definition: FusionRunner(x, self._target, self._options, prefix, self._refuse) for x in fusions}
        return self._boxed(partition.order, runners)

    def _boxed(self, order: Sequence[Node | Fusion], runners: Mapping[Any, FusionRunner]) -> GraphModule:
        graph = Graph()
        arguments = graph.placeholder("arguments")
        placeholders = self._module.graph.find_nodes(op="placeholder")
        copies = {node: graph.call_method("pop", (arguments,)) for node in reversed(placeholders)}
        for item in order:
            if isinstance(item, Fusion):
                # The list is a statement of its own, after which FX deletes the names that it has no more use for.
                inputs = [copies[each] for each in item.inputs]
                packed = graph.call_function(DonatedInputs if self._entry.kind == "backward" else list, (inputs,))
                results = graph.call_function(runners[item.definition].run, (packed,))
                for at, output in enumerate(item.outputs):
                    copies[output] = graph.call_function(operator.getitem, (results, at))
            elif item.op != "placeholder":
                copies[item] = graph.node_copy(item, copies.__getitem__)
        return GraphModule(self._module, graph)
