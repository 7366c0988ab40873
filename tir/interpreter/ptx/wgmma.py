"""wgmma: the asynchronous matrix multiply-accumulate of a warpgroup."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tir.interpreter import access
from tir.interpreter.faults import MemoryFault
from tir.interpreter.memory import Location, Memory, Numbers, ShadowTags, Site, Tag
from tir.interpreter.ptx.async_proxy import CHUNK, AsyncAccess, AsyncProxy, CommitGroups, read_chunks, swizzled
from tir.interpreter.ptx.instructions import WARPGROUP_SIZE, checked_operand, instruction, uniform_operand, units
from tir.interpreter.ptx.mma import as_factor
from tir.interpreter.threads import InstructionState, Threads
from tir.ir.meaning import Value
from tir.ir.ptx import WGMMA_K_BYTES

_M = 64
_TRANSPOSED_K = 16
_UNCOMMITTED = "a T.wgmma_wait() completes only the wgmmas that a T.wgmma_commit() has put in a group"
_UNFINISHED = "call T.wgmma_wait() first, with few enough groups left pending"
_UNRELEASED = "the warpgroup calls T.wgmma_commit() and T.wgmma_wait(), and then a barrier that the writer waits for"


class _Descriptor(NamedTuple):
    first: Location
    leading: int
    stride: int
    swizzle: int
    is_transposed: bool


@instruction("wgmma_descriptor")
def _descriptor(threads: Threads, site: Site, first: Location, *layout: Value) -> _Descriptor:
    leading, stride, swizzle, transpose = map(int, layout)
    return _Descriptor(first, leading, stride, swizzle, bool(transpose))


@functools.lru_cache(maxsize=64)
def _layout(rows: int, leading: int, stride: int, swizzle: int, is_transposed: bool) -> Numbers:
    """PTX's canonical layouts, before the swizzle: each chunk's offset, by row and k, or transposed by k and row."""
    if not is_transposed:
        row, chunk = np.ogrid[:rows, : WGMMA_K_BYTES // CHUNK]
        return np.asarray(row % 8 * (swizzle or CHUNK) + row // 8 * stride + chunk * (CHUNK if swizzle else leading))
    k, chunk = np.ogrid[:_TRANSPOSED_K, : rows // 8]
    if not swizzle:
        return np.asarray(k % 8 * CHUNK + k // 8 * leading + chunk * stride)
    return np.asarray(k % 8 * swizzle + k // 8 * stride + chunk * CHUNK % swizzle + chunk * CHUNK // swizzle * leading)


@functools.cache
def _fragment_layout(columns: int, width: int = 2) -> Numbers:
    """For each thread and each element of its fragment, the position in a matrix of 64 rows."""
    thread, element = np.ogrid[:WARPGROUP_SIZE, : columns // 2]
    row = thread // 32 * 16 + thread % 32 // 4 + element // width % 2 * 8
    return np.asarray(row * columns + (element // (2 * width) * 4 + thread % 4) * width + element % width)


class _Fragment(NamedTuple):
    """The same registers in each thread of a warpgroup."""

    location: Location
    memory: Memory
    threads: slice
    bytes: slice

    def of(self, raw: Numbers) -> Numbers:
        return raw.reshape(-1, self.memory.pitch)[self.threads, self.bytes]

    @property
    def values(self) -> Numbers:
        return self.of(self.memory.raw).view(self.location.element.numpy)


class _Wgmma(NamedTuple):
    time: int
    site: Site
    fragments: list[_Fragment]

    def mark(self, hint: str | None) -> None:
        """Mark its registers as in flight, or without a hint as free."""
        tag = Tag("is used while a T.wgmma may still be using it", self.site.span, hint) if hint else None
        for _, memory, rows, columns in self.fragments:
            memory.in_flight_tags().set_in_rows(memory.pitch, rows, columns, tag)


class WgmmaState(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.groups: defaultdict[int, CommitGroups[_Wgmma]] = defaultdict(
            CommitGroups
        )  # By the warpgroup's first thread.
        self.has_fenced = np.zeros(threads.count, bool)
        self.touched: dict[Memory, ShadowTags] = {}  # The registers that other code has used since the last fence.

    def watch(self, location: Location, memory: Memory, positions: Value, is_write: bool) -> None:
        if memory.scope == "local" and self.threads.is_checked and memory.size >= CHUNK:
            if memory not in self.touched:
                self.touched[memory] = ShadowTags(len(memory.raw))
            self.touched[memory].set(positions, location.element.bytes, Tag("they are used at", location.site.span))

    def fragment(self, site: Site, group: Numbers, location: Location, count: int, is_read: bool) -> _Fragment:
        threads, size = self.threads, count * location.element.bytes
        memory = checked_operand(threads, location, size, 4)
        start = uniform_operand(threads, site, group, location.pointer.offset, "the start of a fragment")
        fragment = _Fragment(location, memory, slice(group[0], group[-1] + 1), slice(start, start + size))
        if is_read and memory.written is not None and not fragment.of(memory.written).all():
            problem = "starts a fragment that is read before all of it is written"
            raise access.fault(threads, location, threads.number == group[0], problem)
        touched = self.touched.get(memory)
        if touched and (tag := touched.find_in_rows(memory.pitch, fragment.threads, fragment.bytes)):
            name = location.name(group[0])
            message = f"no T.wgmma_fence() comes between this T.wgmma and the last use of its registers from {name} on"
            raise MemoryFault(message, site.span, tag.text, tag.span)
        return fragment


def _agent(threads: Threads, group: Numbers) -> int:
    return threads.clocks.agent(group[0], ("wgmma", int(threads.in_block[group[0]])))


def _advice(threads: Threads, group: Numbers) -> str:
    return _UNCOMMITTED if threads.state(WgmmaState).groups[group[0]].uncommitted else _UNRELEASED


def _shared_matrix(threads: Threads, site: Site, group: Numbers, descriptor: _Descriptor, rows: int) -> Numbers:
    """The `rows` by k values that a descriptor stands for."""
    location, swizzle, offsets = descriptor.first, descriptor.swizzle, _layout(rows, *descriptor[1:])
    start = uniform_operand(threads, site, group, location.pointer.offset, "a matrix descriptor")
    addresses = swizzled(start + offsets.ravel(), swizzle)
    size = np.where(threads.number == group[0], addresses.max() + CHUNK - start, 0)
    memory = checked_operand(threads, location, size, CHUNK)
    if swizzle and (memory.alignment < 8 * swizzle or start % (8 * swizzle) >= swizzle):
        problem = f"is misaligned: with this swizzle, it must be in a row that is aligned to {8 * swizzle} bytes"
        hint = f"declare the buffer with align={8 * swizzle}, and start at a multiple of 8 rows"
        raise access.fault(threads, location, threads.number == group[0], problem, hint=hint)
    chunks = (threads.block_number[group[0]] * memory.pitch + addresses) // CHUNK
    operation = AsyncAccess(
        "wgmma", site.span, _agent(threads, group), False, functools.partial(_advice, threads, group)
    )
    threads.state(AsyncProxy).start(operation, location, memory, chunks, group)
    values = read_chunks(threads, location, memory, chunks, group[0]).view(location.element.numpy)
    values = as_factor(values, location.element)
    return values.reshape(-1, rows).T if descriptor.is_transposed else values.reshape(rows, -1)


@instruction("wgmma", WARPGROUP_SIZE, needs_clocks=True)
def _wgmma(
    threads: Threads,
    site: Site,
    accumulator: Location,
    a: _Descriptor | Location,
    b: _Descriptor,
    n: Value,
    accumulate: Value,
) -> None:
    state, columns = threads.state(WgmmaState), int(n)
    for group in units(threads, WARPGROUP_SIZE):
        if not state.has_fenced[group[0]]:
            raise MemoryFault(
                f"no T.wgmma_fence() comes before the first T.wgmma{threads.describe(group[0])}", site.span
            )
        adds = bool(uniform_operand(threads, site, group, accumulate, "`accumulate`"))
        fragments = [result := state.fragment(site, group, accumulator, columns // 2, adds)]
        if isinstance(a, _Descriptor):
            left = _shared_matrix(threads, site, group, a, _M)
        else:
            k = WGMMA_K_BYTES // a.element.bytes
            fragments.append(state.fragment(site, group, a, k // 2, True))
            held = as_factor(fragments[1].values, a.element)
            left = np.empty((_M, k), held.dtype)
            left.put(_fragment_layout(k, 4 // a.element.bytes), held)
        # einsum, since a BLAS may start threads for each of these small GEMMs.
        right = np.ascontiguousarray(_shared_matrix(threads, site, group, b, columns).T)
        values = np.einsum("ik,kj->ij", left, right).take(_fragment_layout(columns))
        result.values[...] = result.values + values if adds else values
        if result.memory.written is not None:
            result.of(result.memory.written)[...] = 0xFF
        wgmma = _Wgmma(threads.clocks.tick(), site, fragments)
        wgmma.mark(_UNCOMMITTED)
        state.groups[group[0]].uncommitted.append(wgmma)


@instruction("wgmma_fence", WARPGROUP_SIZE, needs_clocks=True)
def _fence(threads: Threads, site: Site) -> None:
    state = threads.state(WgmmaState)
    state.has_fenced |= threads.mask
    for memory, tags in state.touched.items():
        tags.set_in_rows(memory.pitch, threads.mask, slice(None), None)


@instruction("wgmma_commit", WARPGROUP_SIZE, needs_clocks=True)
def _commit(threads: Threads, site: Site) -> None:
    for group in units(threads, WARPGROUP_SIZE):
        groups = threads.state(WgmmaState).groups[group[0]]
        for wgmma in groups.uncommitted:
            wgmma.mark(_UNFINISHED)
        groups.commit()


@instruction("wgmma_wait", WARPGROUP_SIZE, needs_clocks=True)
def _wait(threads: Threads, site: Site, pending: Value) -> None:
    for group in units(threads, WARPGROUP_SIZE):
        groups = threads.state(WgmmaState).groups[group[0]]
        if done := groups.wait(int(pending)):
            threads.clocks.complete(group, _agent(threads, group), done[-1].time)
            for wgmma in done:
                wgmma.mark(None)
            for wgmma in groups.unfinished:  # They may share registers with those that are done.
                wgmma.mark(_UNFINISHED)
            for wgmma in groups.uncommitted:
                wgmma.mark(_UNCOMMITTED)
