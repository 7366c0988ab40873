"""Running a finished definition, with the first of its plans that fits the inputs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from tir.errors import TirError
from tir.fusion.arrays import TensorMeta, ambient_device, choose_placement, is_deterministic, place_of
from tir.fusion.errors import CaptureError, DataError, FusionError, require
from tir.fusion.graph import FusionGraph
from tir.fusion.inputs import copy_of, inputs_to_copy, read_inputs
from tir.fusion.kernels import BuildOptions, pass_context
from tir.fusion.outputs import reject_cpu_outputs
from tir.fusion.plan import ExecutionPlan, make_plan
from tir.transforms.targets import TargetLike

_MAX_PLANS = 100


@functools.lru_cache(maxsize=1024)
def _plans_of(definition: Hashable) -> Callable[[Hashable], list[ExecutionPlan]]:
    """An LRU cache from a key to the plans that have been made for it, with the one that last fitted first.

    Every warm call looks here. `functools.lru_cache` is thread-safe with no lock that a fork could inherit, while
    cachetools needs one, and with it takes 0.8 us for a hit.
    """
    return functools.lru_cache(_MAX_PLANS)(lambda key: [])


class DonatedInputs(list[Any]):
    """Flat inputs that the caller donates. A run works in this list, and sets each to None after its last use."""


class LaunchError(FusionError):
    """A run has failed after it may have written its inputs, or dropped them."""


class ExecutorCache:
    def __init__(self, graph: FusionGraph, lines: Sequence[str]) -> None:
        reject_cpu_outputs(graph)
        self._graph, self._lines, self._count = graph, lines, len(graph.inputs)
        nodes, declared = graph.nodes(), [node.detail for node in graph.inputs if node.op == "input"]
        self._first_array = next((each.position for each in declared if not each.is_cpu), None)
        self._on_cpu = [each.position for each in declared if each.is_cpu]
        self._may_be_unordered = any(node.op == "attention_gradient" for node in nodes)
        self._fallible = [node.origin for node in nodes if node.may_fail and node.origin]
        # Equal definitions share their plans. Each keeps its own graph, so that its errors show its own lines.
        # A kernel that may fail knows its line, so such definitions are equal only if they come from the same lines.
        self._plans = _plans_of((*lines, *self._fallible))

    def _key(self, inputs: Sequence[Any], device: Any, target: TargetLike | None, options: Any) -> tuple[Any, ...]:
        """What a plan depends on and does not check for itself."""
        place = ambient_device(device, target) if self._first_array is None else place_of(inputs[self._first_array])
        key: tuple[Any, ...] = device, target, options, pass_context(), place, type(inputs) is DonatedInputs
        for position in self._on_cpu:
            key += type(scalar := inputs[position]), scalar.shape, scalar.dtype
        return (*key, is_deterministic()) if self._may_be_unordered else key

    def run(
        self, inputs: Sequence[Any], device: Any, target: TargetLike | None, options: tuple[str, ...]
    ) -> tuple[ExecutionPlan, list[Any]]:
        """This is the path of every warm call."""
        if ((kind := type(inputs)) is list or kind is tuple or kind is DonatedInputs) and len(inputs) == self._count:
            try:
                plans = self._plans(self._key(inputs, device, target, options))
            except (TypeError, AttributeError, RuntimeError):
                pass  # The inputs are wrong, or come in a form that needs more work.
            else:
                if found := self._run_any(plans, inputs):
                    return found
        flat = inputs if isinstance(inputs, DonatedInputs) else flattened(inputs, self._count)
        return self._run_slowly(flat, device, target, options)

    def _run_any(self, plans: list[ExecutionPlan], inputs: Sequence[Any]) -> tuple[ExecutionPlan, list[Any]] | None:
        for plan in plans:
            try:
                results = plan.run(inputs if type(inputs) is DonatedInputs else [*inputs])
            except CaptureError:
                raise
            except TirError as error:
                if type(inputs) is not DonatedInputs:
                    read_inputs(self._graph, inputs)  # If a kernel has rejected one, this names it as the user does.
                raise self._explained(error) from None
            if results is not None:
                if plan is not plans[0]:
                    plans[:] = [plan, *(each for each in plans if each is not plan)]
                return plan, results
        return None

    def _run_slowly(
        self, inputs: list[Any], device: Any, target: TargetLike | None, options: tuple[str, ...]
    ) -> tuple[ExecutionPlan, list[Any]]:
        given = read_inputs(self._graph, inputs)
        tensors = {at: each for at, each in enumerate(given) if isinstance(each, TensorMeta) and at not in self._on_cpu}
        placement = choose_placement(tensors, [given[at] for at in self._on_cpu], device, target)
        written = {node.detail.position for node in self._graph.updates}
        if copied := inputs_to_copy(tensors, written, placement.target):
            return self._run_on_copies(inputs, copied, written, device, target, options)
        plans = self._plans(tuple(map(_hashable, self._key(inputs, device, target, options))))
        if found := self._run_any(plans, inputs):
            return found
        lines = [(each.op, each.span.excerpt()) for each in self._fallible]
        identity, is_donated = (self._lines, lines, is_deterministic()), type(inputs) is DonatedInputs
        plan = make_plan(self._graph, identity, given, placement, BuildOptions.named(options), is_donated)
        plans[:] = [plan, *plans[: _MAX_PLANS - 1]]
        found = self._run_any([plan], inputs)
        assert found, "a plan does not fit the inputs that it was made for"
        return found

    def _run_on_copies(
        self, inputs: list[Any], copied: Sequence[int], written: set[int], *options: Any
    ) -> tuple[ExecutionPlan, list[Any]]:
        copies = [copy_of(each) if position in copied else each for position, each in enumerate(inputs)]
        plan, results = self.run(copies, *options)
        for position in sorted(written.intersection(copied)):
            original = inputs[position]
            (original.detach() if hasattr(original, "detach") else original)[...] = copies[position]
            results = [original if each is copies[position] else each for each in results]
        return plan, results

    def _explained(self, error: TirError) -> FusionError:
        location = error.span and (error.span.source.name, error.span.line)
        if ops := dict.fromkeys(each.op for each in self._fallible if (each.file, each.line) == location):
            return DataError(f"{' or '.join(ops)}: {error.message}", error.span, error.hint)
        return LaunchError(error.message, error.span, error.hint)


def flattened(inputs: Any, count: int) -> list[Any]:
    if not isinstance(inputs, list | tuple):
        raise FusionError(f"the inputs must be a list, not a {type(inputs).__name__}", hint="write execute([x])")
    flat = [item for each in inputs for item in (each if isinstance(each, list | tuple) else [each])]
    require(len(flat) == count, f"the fusion takes {count} input{'s' * (count != 1)}, but got {len(flat)}")
    return [each.item() if isinstance(each, np.generic) else each for each in flat]


def _hashable(option: Any) -> Hashable:
    try:
        hash(option)
    except TypeError:
        return repr(option)
    return cast(Hashable, option)
