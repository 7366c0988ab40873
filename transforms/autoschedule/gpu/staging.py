"""Which short rows a block copies through shared memory, and how its threads then share them out."""

from collections.abc import Sequence
from typing import NamedTuple

from tir.ir.target import WARP_SIZE, gpu_of
from tir.transforms.autoschedule.gpu.machine import SECTOR_BYTES, VECTOR_BYTES
from tir.ir import Expr, ops
from tir.transforms.autoschedule.gpu.row_shapes import Plan
from tir.transforms.autoschedule.graph import Graph, Load, Store
from tir.transforms.autoschedule.layout import Access, Run, accesses_of, dense_start, reach, vector_lanes
from tir.transforms.autoschedule.stages import Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace

_SHARED_BYTES_PER_SHARE = 64
_USUAL_WARPS = 4  # Of a block. It has as many whole teams as fit in these, and at least one.
_MOST_REDUCED_BYTES = 32  # Each thread's totals take shared memory too.
# The most warps that share a row. Longer rows were measured to do better without the copy.
_MOST_WARPS, _MOST_WARPS_IF_CHEAP = 4, 8
_LEAST_HELD = 16  # Elements in a thread's registers.
_LENGTHS = (4, 8, 12, 16, 24, *range(32, _SHARED_BYTES_PER_SHARE * _MOST_WARPS_IF_CHEAP + 1, 16))  # For expected ones.


class Staging(NamedTuple):
    """The accesses that vary both along the rows and across them. Each goes through memory in order."""

    starts: dict[Access, Expr]
    homes: dict[Access, Access]  # Whose shared buffer each uses. A result takes the place of an input of its type.

    @property
    def lanes(self) -> int:
        """Of the copy."""
        return VECTOR_BYTES // max(each.place.dtype.bytes for each in self.starts)

    @property
    def share(self) -> int:
        """The most elements of one row that a thread takes."""
        size = sum(each.place.dtype.bytes for each in set(self.homes.values()))
        return _SHARED_BYTES_PER_SHARE // size // self.lanes * self.lanes


def find_staging(graph: Graph, columns: Sequence[Axis], work: Workspace) -> Staging | None:
    along, starts = {axis.var for axis in columns}, {}
    for access in accesses_of(graph):
        if (used := reach(graph, access)) & along and used - along:
            if not is_true(access.condition) or (start := dense_start(graph, access, work)) is None:
                return None
            starts[access] = start
    inputs = [each for each in starts if isinstance(each, Load)]
    if len(columns) != 1 or not inputs or any(each.place.dtype.bytes > VECTOR_BYTES for each in starts):
        return None
    homes = {each: each for each in starts}
    for store in (each for each in starts if isinstance(each, Store)):
        if load := next((each for each in inputs if each.place.dtype is store.place.dtype), None):
            inputs.remove(load)
            homes[store] = load
    staging = Staging(starts, homes)
    return staging if staging.share and graph.reduced_bytes <= _MOST_REDUCED_BYTES else None


def plan_staged(graph: Graph, staging: Staging, work: Workspace) -> Plan | None:
    """The plan, if the sizes call for one. The length is constant or expected."""
    sizes, column, is_ordered = work.sizes, graph.axes[-1], any(each.is_ordered for each in graph.reductions)
    length = column.extent
    longest = staging.share * (1 if is_ordered else _MOST_WARPS if graph.is_costly else _MOST_WARPS_IF_CHEAP)
    if not sizes.holds(ops.logical_and(length <= longest, _suits(graph, staging, work))):
        return None
    (lanes,) = vector_lanes(graph, [Run(list(staging.starts), column)], VECTOR_BYTES, work)
    bounds = [*(each for each in _LENGTHS if each < longest), longest]
    return _plan_in_registers(ops.constant_value(length) or sizes.round_up(length, bounds, ()) or 1, lanes, staging)


def _plan_in_registers(bound: int, lanes: int, staging: Staging) -> Plan:
    threads = -(-bound // staging.share)
    items = -(-bound // lanes // threads)
    held = items * lanes
    row_items = max(1, min(2, staging.share // held), min(8, min(_LEAST_HELD, 2 * staging.share) // held))
    return Plan(threads, items, WARP_SIZE * max(1, _USUAL_WARPS // threads), row_items, lanes, is_staged=True)


def _suits(graph: Graph, staging: Staging, work: Workspace) -> Expr:
    sizes, lanes, length, count = work.sizes, staging.lanes, graph.axes[-1].extent, work.count(graph.axes[:-1])
    is_constant = ops.constant_value(length) is not None
    # Rows of whole sectors would start in the same few banks, and they do well without the copy.
    whole = lanes * SECTOR_BYTES // VECTOR_BYTES
    conditions = [length % whole != 0, length != lanes, *(start % lanes == 0 for start in staging.starts.values())]
    if sizes.is_known(count):
        conditions.append(count >= gpu_of(work.target).multiprocessors * WARP_SIZE * _USUAL_WARPS)
    for access in staging.starts:
        # With a constant length, a misaligned argument can be left to the second version that lowering makes.
        if (pointer := access.place.buffer.data) in work.arguments and (
            not is_constant or sizes.knows_address(pointer)
        ):
            conditions.append(sizes.is_aligned(pointer, lanes * access.place.dtype.bytes))
    return ops.all_of(conditions)
