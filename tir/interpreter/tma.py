"""Copies of boxes between a tensor map and shared memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tir.interpreter.faults import MemoryFault, ThreadFault
from tir.interpreter.groups import Groups
from tir.interpreter.instructions import instruction, of_thread, reach, running
from tir.interpreter.marks import Note
from tir.interpreter.mbarriers import MBarrier, MBarriers, block_of_rank
from tir.interpreter.memory import Memory, Numbers, Place, Pointer, Site
from tir.interpreter.tensor_maps import TensorMap
from tir.interpreter.threads import State, Threads
from tir.interpreter.transfers import PIECE, Transfer, Transfers, pieces_of, read_pieces, swizzled
from tir.ir.meaning import Value

_TILE_ALIGNMENT = 128
_WAIT_FOR_STORE = "the thread that stores calls T.tma_commit() and T.tma_wait()"
_RELEASE_SOURCE = f"{_WAIT_FOR_STORE}, and any other thread then waits for it at a barrier"


class _Copies(State):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.stores: defaultdict[int, Groups[int]] = defaultdict(Groups)  # The times of each thread's.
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
                raise ThreadFault(message, clocks.span_at(time), hint="wait for each load that is started")


class _Box:
    """One thread's box, in its tensor and in shared memory."""

    def __init__(
        self, threads: Threads, site: Site, thread: int, tile: Place, tensor: TensorMap, at: Sequence[Value]
    ) -> None:
        self._threads, self._site, self._thread = threads, site, thread
        self.memory, self.element = tensor.memory, tile.element
        corner, where = [of_thread(each, thread) for each in at], threads.describe(thread)
        if len(corner) != len(tensor.shape):
            message = f"this tensor map has {len(tensor.shape)} axes, but is given {len(corner)} coordinates"
            raise MemoryFault(message, site.span)
        self.name = f"the box at {corner}{where}"
        if corner[-1] * self.element.bytes % PIECE:
            raise MemoryFault(f"{self.name} is misaligned: its rows must start at a multiple of 16 bytes", site.span)
        self.is_inside, offsets = tensor.locate(corner)
        if len(offsets) and (offsets.min() < 0 or offsets.max() + self.element.bytes > self.memory.size):
            message = f"{self.name} is out of bounds of the {self.memory.size} bytes behind its tensor map"
            raise MemoryFault(message, site.span, hint="the map's shape and strides must stay within the buffer")
        self.positions = offsets // self.element.bytes
        self.size = len(self.is_inside) * self.element.bytes
        start = of_thread(tile.pointer.offset, thread)
        self._addresses = swizzled(np.arange(start, start + self.size, PIECE), tensor.swizzle)

    def pieces(self, shared: Memory, block: int) -> Numbers:
        return np.asarray((block * shared.pitch + self._addresses) // PIECE)

    def load(self) -> Numbers:
        memory, size = self.memory, self.element.bytes
        if memory.written is not None and (memory.written.view(f"i{size}")[self.positions] != -1).any():
            raise MemoryFault(f"{self.name} is read before all of it is written", self._site.span)
        if memory.in_flight is not None and (found := memory.in_flight.find(self.positions, size)):
            text, span, hint = found[1]
            raise MemoryFault(f"{self.name} {text}", self._site.span, "that starts at", span, hint)
        self._check_races(None)
        source = memory.view(self.element)
        values = np.zeros(len(self.is_inside), source.dtype)
        values[self.is_inside] = source[self.positions]
        return pieces_of(values.view(np.uint8))

    def store(self, pieces: Numbers) -> None:
        memory, size = self.memory, self.element.bytes
        bits, values = memory.view(self.element).view(f"i{size}"), pieces.ravel().view(f"i{size}")[self.is_inside]
        self._check_races(bits[self.positions] != values)
        bits[self.positions] = values
        if memory.written is not None:
            memory.written.view(f"i{size}")[self.positions] = -1
        if self._threads.is_checked:
            hint = "T.tma_wait() waits only for the reads of shared memory, so use the result in a later kernel"
            note = Note("is used while a T.tma_store may still be writing it", self._site.span, hint)
            memory.flight_marks().set(self.positions, size, note)

    def _check_races(self, changes: Numbers | None) -> None:
        if self._threads.races is not None and len(self.positions):
            place = Place(Pointer(self.memory, self.positions[0] * self.element.bytes), self.element, self._site)
            self._threads.races.copy(self._threads, self._thread, place, self.positions, changes)


def _shared_memory(threads: Threads, tile: Place, tensor: TensorMap) -> Memory:
    return reach(threads, tile, math.prod(tensor.box) * tile.element.bytes, max(8 * tensor.swizzle, _TILE_ALIGNMENT))


def _advice_for(barrier: MBarrier) -> str:
    return f"wait for its barrier first, with the right parity: {barrier}"


@instruction("tma_load", needs_clocks=True)
def _load(threads: Threads, site: Site, tile: Place, tensor: TensorMap, at: Place, mask: Value, *corner: Value) -> None:
    shared, copies = _shared_memory(threads, tile, tensor), threads.state(_Copies)
    reach(threads, at, 8, 8)
    for who in running(threads)[:, None]:
        thread = int(who[0])
        box = _Box(threads, site, thread, tile, tensor, corner)
        values, bits = box.load(), int(of_thread(mask, thread))
        ranks = np.array([rank for rank in range(32) if bits >> rank & 1])
        for block in (block_of_rank(threads, site, thread, ranks) if bits else threads.block_number[who]).tolist():
            barrier, pieces = threads.state(MBarriers).find(site, at, who, block), box.pieces(shared, block)
            transfer = Transfer("tma_load", site.span, barrier.agent, True, functools.partial(_advice_for, barrier))
            copies.last_loads[barrier] = threads.state(Transfers).start(transfer, tile, shared, pieces, who)
            pieces_of(shared.raw)[pieces] = values
            if shared.written is not None:
                pieces_of(shared.written)[pieces] = 0xFF
            barrier.deliver(site, thread, box.size)


def _store_agent(threads: Threads, thread: int) -> int:
    return threads.clocks.agent(thread, ("tma_store", int(threads.in_block[thread])))


@instruction("tma_store", needs_clocks=True)
def _store(threads: Threads, site: Site, tile: Place, tensor: TensorMap, *corner: Value) -> None:
    shared = _shared_memory(threads, tile, tensor)
    for who in running(threads)[:, None]:
        thread = int(who[0])
        box = _Box(threads, site, thread, tile, tensor, corner)
        if any(of_thread(each, thread) < 0 for each in corner):
            raise MemoryFault(f"{box.name} cannot be stored: only a load may have negative coordinates", site.span)
        if np.ptp(box.is_inside.reshape(-1, PIECE // tile.element.bytes).astype(int), axis=1).any():
            message = f"{box.name} would be stored past the ends of the tensor's rows"
            raise MemoryFault(message, site.span, hint="TMA stores 16 bytes at a time, so pad the rows to that")
        pieces = box.pieces(shared, threads.block_number[thread])
        transfer = Transfer("tma_store", site.span, _store_agent(threads, thread), False, lambda: _RELEASE_SOURCE)
        time = threads.state(Transfers).start(transfer, tile, shared, pieces, who)
        threads.state(_Copies).stores[thread].uncommitted.append(time)
        # What is clipped need not have been written.
        read_pieces(threads, tile, shared, pieces[box.is_inside[:: PIECE // tile.element.bytes]], thread)
        box.store(pieces_of(shared.raw)[pieces])


@instruction("tma_commit", needs_clocks=True)
def _commit(threads: Threads, site: Site) -> None:
    for thread, groups in threads.state(_Copies).stores.items():
        if threads.mask[thread]:
            groups.commit()


@instruction("tma_wait", needs_clocks=True)
def _wait(threads: Threads, site: Site, pending: Value) -> None:
    for thread, groups in threads.state(_Copies).stores.items():
        if threads.mask[thread] and (done := groups.wait(int(pending))):
            threads.clocks.complete(np.array([thread]), _store_agent(threads, thread), done[-1])
