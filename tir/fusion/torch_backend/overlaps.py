"""A graph that writes its inputs is right only where they overlap as they did when it was traced.

Dynamo has no guard for that, so each call checks it. One that differs runs as it was captured, op by op.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor

from tir.runtime.arguments import Array, describe_all
from tir.runtime.launch_list import LaunchList
from tir.runtime.torch_tensors import why_unreadable


def guarded_against_overlaps(
    compiled: Callable[..., Any], captured: Callable[..., Any], examples: Sequence[Any], written: Collection[int]
) -> Callable[..., Any]:
    """`written` has the positions of the inputs that the graph may write."""
    devices = {at: each.device for at, each in enumerate(examples) if written and _has_memory(each)}
    for device in dict.fromkeys(each for at, each in devices.items() if at in written):
        positions = [at for at, each in devices.items() if each == device]
        if len(positions) > 1:
            compiled = _guarded(compiled, captured, examples, positions, written)
    return compiled


def _has_memory(value: Any) -> bool:
    is_real = isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)  # DDP's pieces get fake ones.
    return is_real and (value.is_cpu or value.is_cuda) and not why_unreadable(value)


def _guarded(
    compiled: Callable[..., Any],
    captured: Callable[..., Any],
    examples: Sequence[Any],
    positions: Sequence[int],
    written: Collection[int],
) -> Callable[..., Any]:
    own = [number for number, at in enumerate(positions) if at in written]
    (like,) = describe_all([torch.empty(0, device=examples[positions[0]].device)])
    assert isinstance(like, Array)
    check, pick = LaunchList(len(positions), [], range(len(positions)), own, [], like), operator.itemgetter(*positions)

    def overlaps(inputs: Sequence[Any]) -> Hashable:
        return _overlaps(pick(inputs), own) if check.call(check.program, 0, *pick(inputs)) else ()

    traced = overlaps(examples)
    return lambda *inputs: (compiled if overlaps(inputs) == traced else captured)(*inputs)


def _overlaps(tensors: Sequence[Any], written: Collection[int]) -> Hashable:
    """For each group of tensors that overlap and are not only read, their positions and their relative addresses."""
    from tir.interpreter.arguments import overlapping  # Most runs need not wait for the interpreter to load.

    arrays = {at: each for at, each in enumerate(describe_all(tensors)) if isinstance(each, Array) and all(each.shape)}
    groups = (group for group in overlapping(arrays) if len(group) > 1 and not group.keys().isdisjoint(written))
    return tuple(sorted((at, min(x), each.address - x[min(x)].address) for x in groups for at, each in x.items()))
