"""Let a scratch buffer use the memory of one whose live range has ended."""

from collections.abc import Mapping
from dataclasses import dataclass

from tir.analysis.accesses import AccessFinder
from tir.analysis.launch import starts_kernel
from tir.ir import (
    Allocate, Buffer, DeclBuffer, DeviceRegion, For, FunctionCall, LaunchKernel, LaunchThread, PrimFunc, Seq, Stmt, Var,
    ops, rewrite, seq, structural_equal, substitute, walk,
)  # fmt: skip
from tir.ir.buffer import DEFAULT_ALIGNMENT
from tir.ir.function import CLUSTER, OWN_BARRIERS, as_attribute
from tir.ir.tiles import SHARED_OFFSET
from tir.transforms.base import prim_func_pass
from tir.transforms.flatten_buffer import is_flat

REUSED = "tir.reused"  # Marks an allocation that serves several buffers.

# To reuse shared memory can cost a barrier, which a smaller saving is not worth.
_MIN_SHARED_BYTES = 256


@prim_func_pass
def StorageRewrite(func: PrimFunc) -> PrimFunc:
    """
    X = T.decl_buffer((64,))    ->    X = T.decl_buffer((64,))
    Y = T.decl_buffer((32,))          Y = T.decl_buffer((32,), data=X.data)
    (last use of X)
    (first use of Y)

    The two are allocated in one sequence, with one scope and one type. Local buffers are left to become registers,
    and a host buffer never shares memory with a kernel's.
    """
    # Reuse needs barriers, which nobody would add to a kernel that has its own, or between the blocks of a cluster.
    attributes = [func.attrs, *(region.attrs for region in walk(func, DeviceRegion))]
    has_own_barriers = any(each.get(OWN_BARRIERS) or each.get(CLUSTER, 1) != 1 for each in attributes)
    return rewrite(func, {Seq: _reuse}) if func.contains(Allocate) and not has_own_barriers else func


@dataclass
class _Slot:
    owner: Allocate  # The one that keeps its memory. It is the first in the sequence of all that use the slot.
    size: int | None
    busy_until: int


def _is_candidate(allocation: Allocate) -> bool:
    buffer = allocation.buffer
    if buffer.scope() == "local" or SHARED_OFFSET in allocation.annotations or not is_flat(buffer):
        return False
    count = ops.constant_value(buffer.shape[0])
    return buffer.scope() == "global" or count is None or count * buffer.dtype.bytes >= _MIN_SHARED_BYTES


def _reuse(body: Seq) -> Seq:
    positions = {stmt: at for at, stmt in enumerate(body) if isinstance(stmt, Allocate) and _is_candidate(stmt)}
    reusers = _plan_reuse(body, positions) if len(positions) > 1 else {}
    if not reusers:
        return body
    owners = {slot.owner: slot for slot in reusers.values()}

    def redefined(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Allocate):
            return stmt
        if stmt in reusers:
            return DeclBuffer(stmt.buffer).at(stmt)
        return _as_owner(stmt, owners[stmt].size) if stmt in owners else stmt

    return substitute(seq(map(redefined, body)), {reuser.data: slot.owner.data for reuser, slot in reusers.items()})


def _as_owner(allocation: Allocate, size: int | None) -> Stmt:
    buffer = allocation.buffer
    marked = allocation.replace(annotations=as_attribute({**allocation.annotations, REUSED: 1}))
    if size is None or size == ops.constant_value(buffer.shape[0]):
        return marked
    return seq(marked.replace(buffer=buffer.copy(shape=(ops.as_expr(size),))), DeclBuffer(buffer).at(allocation))


def _uses(body: Seq) -> tuple[dict[Var, list[int]], set[Var]]:
    """The positions in `body` at which each pointer is used, and the pointers that kernels use."""
    uses: dict[Var, list[int]] = {}
    on_device: set[Var] = set()
    finder = AccessFinder(inlines_lets=False)
    for position, stmt in enumerate(body):
        kernels = filter(starts_kernel, walk(stmt, For, LaunchThread, DeviceRegion))
        in_kernels = {root for kernel in kernels for used in walk(kernel, Buffer) for root in finder.roots(used.data)}
        for access in finder.find(stmt):
            # A pointer that has been handed on may be used at any later time.
            is_passed = isinstance(access.node, FunctionCall | LaunchKernel)
            is_kept = access.buffer is None and not is_passed
            if is_passed or access.root in in_kernels:
                on_device.add(access.root)
            uses.setdefault(access.root, []).extend((position, len(body)) if is_kept else (position,))
    return uses, on_device


def _plan_reuse(body: Seq, positions: Mapping[Allocate, int]) -> dict[Allocate, _Slot]:
    """The allocations that can use the memory of an earlier one."""
    uses, on_device = _uses(body)
    slots: list[_Slot] = []
    reusers: dict[Allocate, _Slot] = {}
    for stmt in sorted((each for each in positions if each.data in uses), key=lambda each: uses[each.data][0]):
        size, first, last = ops.constant_value(stmt.buffer.shape[0]), uses[stmt.data][0], max(uses[stmt.data])
        free = (slot for slot in slots if slot.busy_until < first and positions[slot.owner] < positions[stmt])
        nearby = (slot for slot in free if (slot.owner.data in on_device) == (stmt.data in on_device))
        slot = next((slot for slot in nearby if _can_reuse(slot, stmt, size)), None)
        if slot is None:
            slots.append(_Slot(stmt, size, last))
        else:
            slot.busy_until, slot.size = last, None if size is None or slot.size is None else max(size, slot.size)
            reusers[stmt] = slot
    return reusers


def _can_reuse(slot: _Slot, reuser: Allocate, size: int | None) -> bool:
    owner, buffer = slot.owner.buffer, reuser.buffer
    is_alike = owner.dtype is buffer.dtype and owner.scope() == buffer.scope()
    if not is_alike or buffer.align > max(owner.align, DEFAULT_ALIGNMENT):
        return False
    return (slot.size is not None and size is not None) or structural_equal(owner.shape, buffer.shape)
