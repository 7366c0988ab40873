"""Replaying an inference graph with ops of PyTorch as a CUDA graph, for "reduce-overhead" and "max-autotune".

The first call with some sizes runs as usual, and the second is captured. An input whose address has not changed, such
as a weight or a KV cache, is used where it lies. Any other is copied in, and the results are copied out, so that a
later call never overwrites an earlier result.
"""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tir import forks
from tir.fusion.torch_backend.metadata import example, is_tensor, main_device
from tir.fusion.torch_backend.mutations import written_positions
from tir.fusion.torch_backend.report import GraphReport
from tir.ir import Call, walk
from tir.ir.checks import CHECK_DIVISOR

_MAX_CAPTURES = 16  # Each keeps the memory of a run.
_MAX_FIRST_CALLS = 1024
_NEEDS_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe}

Addresses = dict[int, int]  # Of the tensors among the arguments, by their positions.


def can_replay(graph: Graph) -> bool:
    """A CUDA graph repeats no work of the host."""
    devices = {example(node).device for node in graph.nodes if is_tensor(node)}
    return len(devices) == 1 and devices.pop().type == "cuda" and not any(map(_needs_host, graph.nodes))


def _needs_host(node: Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:  # Its tag is true only of masks.
        return any(example(index).dtype in (torch.bool, torch.uint8) for index in node.args[1] if index is not None)
    return not _NEEDS_HOST.isdisjoint(getattr(node.target, "tags", ()))


class _Capture(NamedTuple):
    graph: Any
    in_place: Addresses
    copied: dict[int, torch.Tensor]
    results: Sequence[Any]


class Replayer:
    """Wraps the boxed function of a graph, which `report` describes."""

    def __init__(self, run: Callable[[list[Any]], Any], graph: Graph, report: GraphReport) -> None:
        self._run, self._device, self._written = run, main_device(graph), written_positions(graph)
        self._report = report
        self._numbers = [at for at, each in enumerate(graph.find_nodes(op="placeholder")) if not is_tensor(each)]
        self._first_calls: dict[Hashable, Addresses] = {}
        self._captures: dict[Hashable, _Capture] = {}
        self._captures_left, self._lock = _MAX_CAPTURES, forks.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._run(arguments)
        # Each stream has buffers of its own. The numbers include every size that may vary.
        key = (torch._C._cuda_getCurrentRawStream(self._device.index), *(arguments[at] for at in self._numbers))
        with self._lock:
            capture = self._captures.get(key)
            if capture is None or any(arguments[at].data_ptr() != each for at, each in capture.in_place.items()):
                capture = self._captured(key, arguments) if key in self._first_calls and self._captures_left else None
            if capture is not None:
                for position, buffer in capture.copied.items():
                    buffer.copy_(_unexpanded(arguments[position]))
                capture.graph.replay()
                return _copies(capture.results)
        return self._first_call(key, arguments) if self._captures_left else self._run(arguments)

    def _first_call(self, key: Hashable, arguments: list[Any]) -> Any:
        """It builds the kernels, and shows whether a replay would give what a call does."""
        addresses, given = _addresses(arguments), _storages(arguments)
        state = torch.cuda.get_rng_state(self._device)
        results = self._run(arguments)
        is_random = not torch.equal(state, torch.cuda.get_rng_state(self._device))
        if is_random or _checks_divisors(self._report) or not given.keys().isdisjoint(_storages(results)):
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
        try:
            copied = {at: _buffer_for(arguments[at]) for at in addresses if at not in in_place}
            with _capturing(self._device) as graph:
                results = self._run([copied[at].expand_as(x) if at in copied else x for at, x in enumerate(arguments)])
        except RuntimeError as error:
            self._captures_left = 0
            warnings.warn(f"a graph runs without CUDA graphs, since its capture failed: {error}", RuntimeWarning, 1)
            return None
        self._captures[key] = _Capture(graph, in_place, copied, results)
        return self._captures[key]


def _checks_divisors(report: GraphReport) -> bool:
    """It is the host code of the next call that raises a divisor of zero, and a replay would skip that."""
    functions = {segment.func for each in report.fusions for segment in each.last_segments() if segment.func}
    return any(call.op is CHECK_DIVISOR for func in functions for call in walk(func, Call))


@contextlib.contextmanager
def _capturing(device: torch.device) -> Iterator[Any]:
    """If an op waits for the GPU, CUDA ends the capture, but PyTorch's stream, allocator and generator stay in it."""
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()):
        graph, pool, stream = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                yield graph
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # After any other failure, PyTorch has done this itself.
                torch._C._cuda_endAllocateToPool(device.index, pool)
                torch._C._cuda_releasePool(device.index, pool)
            # Only a capture that succeeds releases the generator.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
                torch.ones(1, device=device)
            raise


def _addresses(values: Sequence[Any]) -> Addresses:
    return {at: each.data_ptr() for at, each in enumerate(values) if isinstance(each, torch.Tensor)}


def _storages(values: Sequence[Any]) -> dict[int, Any]:
    storages = [each.untyped_storage() for each in values if isinstance(each, torch.Tensor) and each.numel()]
    return {each.data_ptr(): each for each in storages}


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """A later call may write it outside inference mode."""
    with torch.inference_mode(False):
        return tensor.new_empty_strided(_unexpanded(tensor).shape, tensor.stride())


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch copies nothing into a tensor that repeats its elements."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if each else 1) for each in strides)] if 0 in strides else tensor


def _copies(results: Sequence[Any]) -> list[Any]:
    """With the strides and the aliases of the originals."""
    storages = {address: each.clone() for address, each in _storages(results).items()}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor.clone()
        storage = storages[tensor.untyped_storage().data_ptr()]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy(each) if isinstance(each, torch.Tensor) else each for each in results]
