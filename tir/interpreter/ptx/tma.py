"""TMA: tensor maps as the driver encodes them, and the copies of their boxes to and from shared memory."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tir.errors import TirError
from tir.interpreter.faults import MemoryFault, ThreadFault
from tir.interpreter.memory import CodeSite, Location, Memory, Numbers, Pointer, Tag, of_thread
from tir.interpreter.ptx.async_proxy import (
    CHUNK, AsyncAccess, AsyncProxy, CommitGroups, chunks_of, read_chunks, swizzled, write_chunks,
)  # fmt: skip
from tir.interpreter.ptx.instructions import checked_operand, instruction, running
from tir.interpreter.ptx.mbarrier import MBarrier, MBarriers, block_of_rank
from tir.interpreter.threads import InstructionState, Threads
from tir.ir import Add, meaning
from tir.ir.meaning import Value

_TILE_ALIGNMENT = 128
_WAIT_FOR_STORE = "the thread that stores calls T.tma_commit() and T.tma_wait()"
_RELEASE_SOURCE = f"{_WAIT_FOR_STORE}, and any other thread then waits for it at a barrier"


class TensorMap(NamedTuple):
    """Axes go from the outermost in, and the strides are in bytes. The last is the size of an element."""

    first: Pointer
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int

    @property
    def memory(self) -> Memory:
        assert self.first.memory is not None
        return self.first.memory

    def why_invalid(self) -> str | None:
        """Why the driver would refuse it. The box and the swizzle were checked when the call was made."""
        memory, offset = self.first
        if memory is None or (memory.address + int(offset)) % 16:
            return "the address of its first element is not a multiple of 16 bytes"
        for size in self.shape:
            if not 1 <= size <= 1 << 32:
                return f"it has a size of {size}, which is not from 1 to 2**32"
        for stride in self.strides[:-1]:
            if stride % 16 or not 0 <= stride < 1 << 40:
                return f"it has a stride of {stride} bytes, which is not a multiple of 16 from 0 to 2**40"
        return None

    def locate(self, corner: Sequence[int]) -> tuple[Numbers, Numbers]:
        """Which elements of the box at `corner` are inside the tensor, and the offsets of those in its memory.

        No stride is negative, so the first offset is the lowest and the last is the highest.
        """
        offsets = _box_offsets(tuple(self.box), tuple(self.strides))
        first = int(self.first.offset) + sum(map(operator.mul, corner, self.strides))
        axes = list(zip(corner, self.box, self.shape, strict=True))
        if all(0 <= start <= size - side for start, side, size in axes):
            return np.ones(len(offsets), bool), offsets + first
        masks = [(np.arange(start, start + side) >= 0) & (np.arange(side) < size - start) for start, side, size in axes]
        is_inside = functools.reduce(np.logical_and.outer, masks).ravel()
        return is_inside, offsets[is_inside] + first if is_inside.any() else offsets[:0]


@functools.lru_cache(maxsize=16)
def _box_offsets(box: tuple[int, ...], strides: tuple[int, ...]) -> Numbers:
    offsets = [np.arange(side) * stride for side, stride in zip(box, strides, strict=True)]
    return functools.reduce(np.add.outer, offsets).ravel()


@instruction("tensor_map")
def _tensor_map(threads: Threads, site: CodeSite, first: Location, swizzle: Value, *given: Value) -> TensorMap:
    numbers, rank, size = [int(each) for each in given], (len(given) + 1) // 3, first.element.bytes
    strides = [stride * size for stride in (*numbers[rank:-rank], 1)]
    tensor = TensorMap(first.pointer, numbers[:rank], strides, numbers[-rank:], int(swizzle))
    if reason := tensor.why_invalid():
        raise TirError(f"cannot make this tensor map: {reason}", site.span)
    return tensor


class _TmaState(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.stores: defaultdict[int, CommitGroups[int]] = defaultdict(CommitGroups)  # The times of each thread's.
        # Their writes to global memory, which a wait for the reads leaves pending.
        self.writes: defaultdict[int, CommitGroups[_BoxCopy]] = defaultdict(CommitGroups)
        self.last_loads: dict[MBarrier, int] = {}

    def finish(self) -> None:
        threads, clocks = self.threads, self.threads.clocks
        for thread, groups in self.stores.items():
            for time in groups.unfinished:
                message = f"the kernel ends while this T.tma_store may still be reading{threads.describe(thread)}"
                raise ThreadFault(message, clocks.span_at(time), hint=f"before it ends, {_WAIT_FOR_STORE}")
        for barrier, time in self.last_loads.items():
            if not clocks.knows(threads.of_block(threads.block_number[barrier.maker]), barrier.agent, time).any():
                message = f"a block ends while this T.tma_load may still be writing to it: {barrier}"
                raise ThreadFault(message, clocks.span_at(time), hint="wait for each load that is issued")


@functools.lru_cache(maxsize=128)
def _swizzled_chunks(start: int, size: int, swizzle: int) -> Numbers:
    return swizzled(np.arange(start, start + size, CHUNK), swizzle) // CHUNK


class _BoxCopy:
    """One thread's box, in its tensor and in shared memory."""

    def __init__(
        self, threads: Threads, site: CodeSite, thread: int, tile: Location, tensor: TensorMap, at: Sequence[Value]
    ) -> None:
        self._threads, self._site, self._thread = threads, site, thread
        self.memory, self.element = tensor.memory, tile.element
        self._corner = corner = [of_thread(each, thread) for each in at]
        if len(corner) != len(tensor.shape):
            message = f"this tensor map has {len(tensor.shape)} axes, but is given {len(corner)} coordinates"
            raise MemoryFault(message, site.span)
        if corner[-1] * self.element.bytes % CHUNK:
            raise MemoryFault(f"{self.name} is misaligned: its rows must start at a multiple of 16 bytes", site.span)
        self.is_inside, offsets = tensor.locate(corner)
        if len(offsets) and (offsets[0] < 0 or offsets[-1] + self.element.bytes > self.memory.size):
            message = f"{self.name} is out of bounds of the {self.memory.size} bytes that its tensor map points to"
            raise MemoryFault(message, site.span, hint="the map's shape and strides must stay within the buffer")
        self.positions = offsets >> self.element.bytes.bit_length() - 1
        self.size = len(self.is_inside) * self.element.bytes
        start = of_thread(tile.pointer.offset, thread)
        self._chunks = _swizzled_chunks(start, self.size, tensor.swizzle)

    @property
    def name(self) -> str:
        return f"the box at {self._corner}{self._threads.describe(self._thread)}"

    def chunks(self, shared: Memory, block: int) -> Numbers:
        return np.asarray(self._chunks + block * shared.pitch // CHUNK)

    def _check_written(self) -> None:
        written = self.memory.written
        if written is not None and (written.view(f"i{self.element.bytes}")[self.positions] != -1).any():
            raise MemoryFault(f"{self.name} is read before all of it is written", self._site.span)

    def load(self) -> Numbers:
        memory, size = self.memory, self.element.bytes
        self._check_written()
        if memory.in_flight is not None and (found := memory.in_flight.find(self.positions, size)):
            text, span, hint = found[1]
            raise MemoryFault(f"{self.name} {text}", self._site.span, "which is issued at", span, hint)
        self._check_races(None)
        source = memory.view(self.element)
        values = inside = source.take(self.positions)
        if len(inside) < len(self.is_inside):
            values = np.zeros(len(self.is_inside), source.dtype)
            values[self.is_inside] = inside
        return chunks_of(values.view(np.uint8))

    def store(self, chunks: Numbers) -> None:
        memory, size = self.memory, self.element.bytes
        bits, values = memory.view(self.element).view(f"i{size}"), chunks.ravel().view(f"i{size}")[self.is_inside]
        if self._site.is_atomic:
            self._check_written()
            old, new = (each.view(self.element.numpy) for each in (bits[self.positions], values))
            values = meaning.binary(Add, self.element)(old, new).view(bits.dtype)
        self._changes = bits[self.positions] != values
        self._check_races(self._changes)
        bits[self.positions] = values
        if memory.written is not None:
            memory.written.view(f"i{size}")[self.positions] = -1
        if self._threads.is_checked:
            hint = "T.tma_wait() waits only for the reads of shared memory, so call T.tma_wait_complete() first"
            tag = Tag("is used while a T.tma_store may still be writing it", self._site.span, hint)
            memory.in_flight_tags().set(self.positions, size, tag)

    def complete(self) -> None:
        """The store counts as made now, so only a later barrier orders it before the accesses of other threads."""
        if self._threads.is_checked:
            self.memory.in_flight_tags().set(self.positions, self.element.bytes, None)
        self._check_races(self._changes)

    def _check_races(self, changes: Numbers | None) -> None:
        if self._threads.races is not None and self._threads.races.watches(self.memory) and len(self.positions):
            location = Location(Pointer(self.memory, self.positions[0] * self.element.bytes), self.element, self._site)
            self._threads.races.copy(self._thread, location, self.positions, changes)


def _shared_memory(threads: Threads, tile: Location, tensor: TensorMap) -> Memory:
    size = math.prod(tensor.box) * tile.element.bytes
    return checked_operand(threads, tile, size, max(8 * tensor.swizzle, _TILE_ALIGNMENT))


class _PendingLoad(NamedTuple):
    thread: int
    barrier: MBarrier
    chunks: Numbers
    values: Numbers


def _advice_for(barriers: dict[int, MBarrier], block: int) -> str:
    return f"wait for its barrier first, with the right parity: {barriers[block]}"


@instruction("tma_load", needs_clocks=True)
def _load(
    threads: Threads, site: CodeSite, tile: Location, tensor: TensorMap, at: Location, mask: Value, *corner: Value
) -> None:
    shared, loads = _shared_memory(threads, tile, tensor), dict[int, _PendingLoad]()
    checked_operand(threads, at, 8, 8)
    for who in running(threads)[:, None]:
        thread = int(who[0])
        box = _BoxCopy(threads, site, thread, tile, tensor, corner)
        values, bits = box.load(), int(of_thread(mask, thread))
        ranks = np.array([rank for rank in range(bits.bit_length()) if bits >> rank & 1]) if bits else None
        for block in (block_of_rank(threads, site, thread, ranks) if bits else threads.block_number[who]).tolist():
            if block in loads:
                _start_loads(threads, site, tile, shared, loads)
                loads = {}
            barrier = threads.state(MBarriers).find(site, at, who, block)
            loads[block] = _PendingLoad(thread, barrier, box.chunks(shared, block), values)
    _start_loads(threads, site, tile, shared, loads)


def _start_loads(
    threads: Threads, site: CodeSite, tile: Location, shared: Memory, loads: dict[int, _PendingLoad]
) -> None:
    """Loads into different blocks cannot conflict, so they are checked together."""
    who, barriers, chunks, _ = zip(*loads.values(), strict=True)
    advice = functools.partial(_advice_for, dict(zip(loads, barriers, strict=True)))
    operation = AsyncAccess("tma_load", site.span, [each.agent for each in barriers], True, advice)
    time = threads.state(AsyncProxy).start(operation, tile, shared, np.array(chunks), np.array(who)[:, None])
    for load in loads.values():
        threads.state(_TmaState).last_loads[load.barrier] = time
        write_chunks(shared, load.chunks, load.values)
        load.barrier.deliver(site, load.thread, load.values.size)


def _store_agent(threads: Threads, thread: int) -> int:
    return threads.clocks.agent(thread, ("tma_store", int(threads.in_block[thread])))


@instruction("tma_store", needs_clocks=True)
def _store(threads: Threads, site: CodeSite, tile: Location, tensor: TensorMap, *corner: Value) -> None:
    shared, state = _shared_memory(threads, tile, tensor), threads.state(_TmaState)
    if isinstance(corner[-1], str):
        site, corner = site._replace(is_atomic=True), corner[:-1]
    for who in running(threads)[:, None]:
        thread = int(who[0])
        box = _BoxCopy(threads, site, thread, tile, tensor, corner)
        if any(of_thread(each, thread) < 0 for each in corner):
            raise MemoryFault(f"{box.name} cannot be stored: only a load may have negative coordinates", site.span)
        if np.ptp(box.is_inside.reshape(-1, CHUNK // tile.element.bytes).astype(int), axis=1).any():
            message = f"{box.name} would be stored past the ends of the tensor's rows"
            raise MemoryFault(message, site.span, hint="TMA stores 16 bytes at a time, so pad the rows to that")
        chunks, agent = box.chunks(shared, threads.block_number[thread]), _store_agent(threads, thread)
        operation = AsyncAccess("tma_store", site.span, [agent], False, lambda _: _RELEASE_SOURCE)
        time = threads.state(AsyncProxy).start(operation, tile, shared, chunks[None], who[None])
        state.stores[thread].uncommitted.append(time)
        state.writes[thread].uncommitted.append(box)
        # What is clipped need not have been written.
        read_chunks(threads, tile, shared, chunks[None, box.is_inside[:: CHUNK // tile.element.bytes]], who)
        box.store(chunks_of(shared.raw)[chunks])


@instruction("tma_commit", needs_clocks=True)
def _commit(threads: Threads, site: CodeSite) -> None:
    state = threads.state(_TmaState)
    for thread, groups in state.stores.items():
        if threads.mask[thread]:
            groups.commit()
            state.writes[thread].commit()


@instruction("tma_wait", needs_clocks=True)
def _wait(threads: Threads, site: CodeSite, pending: Value) -> None:
    for thread, groups in threads.state(_TmaState).stores.items():
        if threads.mask[thread] and (done := groups.wait(int(pending))):
            threads.clocks.complete(np.array([thread]), _store_agent(threads, thread), done[-1])


@instruction("tma_wait_complete", needs_clocks=True)
def _wait_complete(threads: Threads, site: CodeSite, pending: Value) -> None:
    _wait(threads, site, pending)
    for thread, groups in threads.state(_TmaState).writes.items():
        for box in groups.wait(int(pending)) if threads.mask[thread] else ():
            box.complete()
