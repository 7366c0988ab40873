"""Functions that bind loops to blocks and none to threads, which would leave each block with a single thread."""

from typing import TypeVar

from tir.arith.algebra import OffsetAlgebra
from tir.ir import (
    Allocate, AllReduce, DeviceRegion, For, ForKind, FunctionCall, LaunchKernel, LaunchThread, Node, PrimFunc, Stmt,
    ThreadAxis, rewrite, seq, serial_loop, walk,
)  # fmt: skip
from tir.transforms.autoschedule.nests import free_loops, longest_nest
from tir.transforms.autoschedule.scatters import find_scatters
from tir.transforms.autoschedule.stages import is_plain_nest, split_nest
from tir.transforms.lower_blocks import lower_blocks

N = TypeVar("N", bound=Node)

_MIN_ITERATIONS = 1024  # Of a block. With fewer, the binding is likelier to be meant as it stands.
_BLOCK_AXES = (ThreadAxis.BLOCK_X, ThreadAxis.BLOCK_Y, ThreadAxis.BLOCK_Z)


def without_block_bindings(func: PrimFunc) -> PrimFunc:
    """The function with plain loops, for the rules to bind anew, if that keeps its blocks parallel and adds threads."""
    bound = _bindings(func)
    if not bound or func.contains(DeviceRegion, LaunchKernel, AllReduce, FunctionCall):
        return func
    if not all(each.axis in _BLOCK_AXES and is_plain_nest(each) for each in bound):
        return func
    innermost = [each for each in bound if not _bindings(each.body)]
    uses_shared = any(each.buffer.scope().startswith("shared") for each in walk(func, Allocate))
    if uses_shared or all(longest_nest(each.body) < _MIN_ITERATIONS for each in innermost):
        return func
    inner = {each for loop in bound for each in _bindings(loop.body)}
    return _unbound(func) if all(_stays_parallel(each, func) for each in bound if each not in inner) else func


def _bindings(node: Node) -> list[For | LaunchThread]:
    """The loops that are not serial, and the launches."""
    return [*(loop for loop in walk(node, For) if loop.kind is not ForKind.SERIAL), *walk(node, LaunchThread)]


def _unbound(node: N) -> N:
    handlers = {
        For: lambda loop: loop.replace(kind=ForKind.SERIAL, axis=None),
        LaunchThread: lambda launch: serial_loop(launch.var, launch.extent, launch.body).at(launch),
    }
    return rewrite(node, handlers)


def _stays_parallel(bound: Stmt, func: PrimFunc) -> bool:
    """A binding may rest on what only its author knows, such as that the segments of an array are disjoint."""
    nest = _unbound(bound)
    if split := split_nest(nest, OffsetAlgebra()):
        return all(stage.spatial or not stage.is_ordered for stage in split.stages)
    (plain,) = lower_blocks(func.replace(body=seq(nest))).body
    if not isinstance(plain, For):
        return False
    return find_scatters(plain) is not None or len(free_loops(plain)) > len(_bindings(bound))
