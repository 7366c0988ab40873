"""Replaying an inference graph as a CUDA graph, for the modes "reduce-overhead" and "max-autotune".

The first call with some sizes runs as usual, and the second is captured. An input whose address has not changed, such
as a weight or a KV cache, is used where it lies. Any other is copied in, and the results are copied out, so that a
later call never overwrites an earlier result.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from tir import forks
from tir.fusion.torch_backend.metadata import example, is_tensor

_MAX_CAPTURES = 16  # Each keeps the memory of a run.
_MAX_FIRST_CALLS = 1024
_WAITS_FOR_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

Addresses = dict[int, int]  # Of the tensors among the arguments, by their positions.


def can_replay(graph: Graph) -> bool:
    """A CUDA graph repeats no work of the host."""
    devices = {example(node).device for node in graph.nodes if is_tensor(node)}
    waits = any(_WAITS_FOR_DATA.intersection(getattr(node.target, "tags", ())) for node in graph.nodes)
    return len(devices) == 1 and devices.pop().type == "cuda" and not waits


class _Capture(NamedTuple):
    graph: Any
    in_place: Addresses
    copied: dict[int, torch.Tensor]
    results: Sequence[Any]


class Replayer:
    """Wraps a boxed function. `written` are the positions of the arguments that it writes."""

    def __init__(self, run: Callable[[list[Any]], Any], device: torch.device, written: Collection[int]) -> None:
        self._run, self._device, self._written = run, device, written
        self._boxed_call = True
        self._first_calls: dict[Hashable, Addresses] = {}
        self._captures: dict[Hashable, _Capture] = {}
        self._captures_left, self._lock = _MAX_CAPTURES, forks.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._run(arguments)
        # Each stream has buffers of its own. The numbers include every size that may vary.
        numbers = [each for each in arguments if not isinstance(each, torch.Tensor)]
        key = (torch.cuda.current_stream(self._device), *numbers)
        with self._lock:
            capture = self._captures.get(key)
            if capture is None or any(arguments[at].data_ptr() != each for at, each in capture.in_place.items()):
                capture = self._captured(key, arguments) if key in self._first_calls and self._captures_left else None
            if capture is not None:
                for position, buffer in capture.copied.items():
                    buffer.copy_(arguments[position])
                capture.graph.replay()
                return _copies(capture.results)
        return self._first_call(key, arguments) if self._captures_left else self._run(arguments)

    def _first_call(self, key: Hashable, arguments: list[Any]) -> Any:
        """It builds the kernels, and shows whether a replay would give what a call does."""
        addresses, given = _addresses(arguments), _storages(arguments)
        state = torch.cuda.get_rng_state(self._device)
        results = self._run(arguments)
        is_random = not torch.equal(state, torch.cuda.get_rng_state(self._device))
        if is_random or not given.keys().isdisjoint(_storages(results)):
            self._captures_left = 0
        if len(self._first_calls) >= _MAX_FIRST_CALLS:
            self._first_calls.clear()
        self._first_calls[key] = addresses
        return results

    def _captured(self, key: Hashable, arguments: list[Any]) -> _Capture | None:
        earlier = self._captures.pop(key).in_place if key in self._captures else self._first_calls[key]
        addresses = _addresses(arguments)
        in_place = {at: each for at, each in addresses.items() if at in self._written or earlier.get(at) == each}
        self._captures_left -= 1
        graph = torch.cuda.CUDAGraph()
        try:
            copied = {at: _buffer_for(arguments[at]) for at in addresses if at not in in_place}
            with torch.cuda.device(self._device):
                stream = torch.cuda.Stream()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    results = self._run([copied.get(at, each) for at, each in enumerate(arguments)])
        except RuntimeError as error:
            self._captures_left = 0
            warnings.warn(f"a graph runs without CUDA graphs, since its capture failed: {error}", RuntimeWarning, 1)
            return None
        self._captures[key] = _Capture(graph, in_place, copied, results)
        return self._captures[key]


def _addresses(values: Sequence[Any]) -> Addresses:
    return {at: each.data_ptr() for at, each in enumerate(values) if isinstance(each, torch.Tensor)}


def _storages(values: Sequence[Any]) -> dict[int, Any]:
    storages = [each.untyped_storage() for each in values if isinstance(each, torch.Tensor) and each.numel()]
    return {each.data_ptr(): each for each in storages}


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """A later call may write it outside inference mode."""
    with torch.inference_mode(False):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(
            tensor
        )


def _copies(results: Sequence[Any]) -> list[Any]:
    """With the strides and the aliases of the originals."""
    storages = {address: each.clone() for address, each in _storages(results).items()}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor.clone()
        storage = storages[tensor.untyped_storage().data_ptr()]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy(each) if isinstance(each, torch.Tensor) else each for each in results]
