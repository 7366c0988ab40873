"""wgmma: the asynchronous matrix multiply-accumulate of a warpgroup."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tir.interpreter import access
from tir.interpreter.faults import MemoryFault
from tir.interpreter.memory import CodeSite, Location, Memory, Numbers, ShadowTags, Tag, is_any, of_thread, varies
from tir.interpreter.patterns import AccessPattern
from tir.interpreter.ptx.async_proxy import CHUNK, AsyncAccess, AsyncProxy, read_chunks, swizzled
from tir.interpreter.ptx.instructions import WARPGROUP_SIZE, checked_operand, instruction, uniform_operand, units
from tir.interpreter.ptx.mma import as_operand, inverse
from tir.interpreter.threads import InstructionState, Threads
from tir.ir.meaning import Value
from tir.ir.ptx import WGMMA_K_BYTES

_M, _WARPS = 64, 4
_TRANSPOSED_K = 16
_MAX_UNTAGGED = 2048
_USED_AT = "they are used at"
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
def _descriptor(threads: Threads, site: CodeSite, first: Location, *layout: Value) -> _Descriptor:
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
    """The same registers in each thread."""

    location: Location
    memory: Memory
    bytes: slice

    def of(self, raw: Numbers) -> Numbers:
        return raw.reshape(-1, self.memory.pitch)[:, self.bytes]

    @property
    def registers(self) -> Numbers:
        return self.of(self.memory.raw).view(self.location.element.numpy)


@dataclass
class _Wgmma:
    time: int
    site: CodeSite
    fragments: list[_Fragment]
    group: Numbers  # For each thread, how many commits came before it.
    is_open: Numbers  # For the threads that started it, until they wait for its group.

    @property
    def registers(self) -> list[tuple[Memory, slice]]:
        return [(each.memory, each.bytes) for each in self.fragments]

    def mark(self, mask: Numbers, hint: str | None) -> None:
        """Mark its registers in these threads as in flight, or without a hint as free."""
        if is_any(mask := mask & self.is_open):
            tag = Tag("is used while a T.wgmma may still be using it", self.site.span, hint) if hint else None
            for memory, columns in self.registers:
                memory.in_flight_tags().set_in_rows(memory.pitch, mask, columns, tag)


class WgmmaState(InstructionState):
    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self.open: list[_Wgmma] = []
        self._agents: dict[int, int] = {}
        self.commits = np.zeros(threads.count, np.int64)
        self.has_fenced = np.zeros(threads.count, bool)
        self.touched: dict[Memory, ShadowTags] = {}  # The registers that other code has used since the last fence.
        self.untagged: dict[
            tuple[Memory, AccessPattern, int], CodeSite
        ] = {}  # More such uses. A fence mostly spares their tags.

    def _is_watched(self, memory: Memory) -> bool:
        return memory.scope == "local" and self.threads.is_checked and memory.size >= CHUNK

    def _tags(self, memory: Memory) -> ShadowTags:
        return self.touched.get(memory) or self.touched.setdefault(memory, ShadowTags(len(memory.raw)))

    def allows(self, memory: Memory, pattern: AccessPattern, start: int, site: CodeSite) -> bool:
        if self._is_watched(memory):
            if len(self.untagged) > _MAX_UNTAGGED:
                self.tag_uses()
            self.untagged[memory, pattern, start] = site
        return True

    def watch(self, location: Location, memory: Memory, positions: Value, is_write: bool) -> None:
        if self._is_watched(memory):
            self._tags(memory).set(positions, location.element.bytes, Tag(_USED_AT, location.site.span))

    def tag_uses(self) -> None:
        for (memory, pattern, start), site in self.untagged.items():
            tags, size = self._tags(memory), pattern.size
            code = np.dtype(f"u{size}").type(tags.code(Tag(_USED_AT, site.span), size))
            pattern.scatter(tags.elements(size), start, [code] * pattern.lanes)
        self.untagged.clear()

    def fragment(self, site: CodeSite, location: Location, count: int, is_read: bool) -> _Fragment:
        """All running threads give the same start."""
        threads, size, who = self.threads, count * location.element.bytes, self.threads.selection
        memory, first = checked_operand(threads, location, size, 4), threads.first(np.True_)
        start = of_thread(location.pointer.offset, first)
        fragment = _Fragment(location, memory, slice(start, start + size))
        if is_read and memory.written is not None and fragment.of(memory.written)[who].min() == 0:
            problem = "starts a fragment that is read before all of it is written"
            raise access.fault(threads, location, ~fragment.of(memory.written).all(axis=1), problem)
        touched = self.touched.get(memory)
        if touched and (tag := touched.find_in_rows(memory.pitch, who, fragment.bytes)):
            name = location.name(first)
            message = f"no T.wgmma_fence() comes between this T.wgmma and the last use of its registers from {name} on"
            raise MemoryFault(message, site.span, tag.text, tag.span)
        return fragment

    def begin(self, wgmma: _Wgmma) -> None:
        """It stands for the one before it, if that has the same threads, registers and group."""
        last = self.open[-1] if self.open else None
        if last and last.is_open is wgmma.is_open and last.group is wgmma.group and last.registers == wgmma.registers:
            self.open.pop()
        self.open.append(wgmma)
        wgmma.mark(wgmma.is_open, _UNCOMMITTED)

    def agent(self, first: int) -> int:
        """That of the warpgroup with this first thread."""
        if first not in self._agents:
            self._agents[first] = self.threads.clocks.agent(first, ("wgmma", first % self.threads.per_block))
        return self._agents[first]

    def advice(self, block: int) -> str:
        who = self.threads.of_block(block)
        is_uncommitted = any((each.is_open & (each.group == self.commits))[who].any() for each in self.open)
        return _UNCOMMITTED if is_uncommitted else _UNRELEASED


def _shared_matrices(threads: Threads, site: CodeSite, descriptor: _Descriptor, rows: int) -> Numbers:
    """For each running warpgroup, the `rows` by k values that a descriptor stands for."""
    location, swizzle, offsets = descriptor.first, descriptor.swizzle, _layout(rows, *descriptor[1:])
    groups = units(threads, WARPGROUP_SIZE)
    firsts = groups[:, 0]
    starts = uniform_operand(threads, site, groups, location.pointer.offset, "a matrix descriptor")
    is_alike = not varies(location.pointer.offset)
    addresses = swizzled(starts[: 1 if is_alike else None, None] + offsets.ravel(), swizzle)
    sizes = addresses.max(axis=1) + CHUNK - starts
    size = sizes[0] if is_alike else threads.spread(sizes.repeat(WARPGROUP_SIZE))
    memory = checked_operand(threads, location, size, CHUNK)
    if swizzle and is_any(is_wrong := (starts % (8 * swizzle) >= swizzle) | (memory.alignment < 8 * swizzle)):
        problem = f"is misaligned: with this swizzle, it must be in a row that is aligned to {8 * swizzle} bytes"
        hint = f"declare the buffer with align={8 * swizzle}, and start at a multiple of 8 rows"
        raise access.fault(threads, location, threads.number == firsts[is_wrong.argmax()], problem, hint=hint)
    chunks = threads.block_number[firsts, None] * (memory.pitch // CHUNK) + addresses // CHUNK
    state = threads.state(WgmmaState)
    operation = AsyncAccess("wgmma", site.span, list(map(state.agent, firsts.tolist())), False, state.advice)
    threads.state(AsyncProxy).start(operation, location, memory, chunks, groups)
    values = read_chunks(threads, location, memory, chunks, firsts).view(location.element.numpy)
    values = as_operand(values, location.element)
    if descriptor.is_transposed:
        return values.reshape(len(groups), -1, rows).swapaxes(1, 2)
    return values.reshape(len(groups), rows, -1)


def _alike(threads: Threads, site: CodeSite, operands: list[tuple[Value, str]]) -> Iterator[None]:
    """Lets the warpgroups that give the same values of these operands run together. Mostly all do."""
    if not any(varies(value) for value, _ in operands):
        yield
        return
    groups, which = units(threads, WARPGROUP_SIZE), dict[tuple[int, ...], list[int]]()
    given = [uniform_operand(threads, site, groups, *operand).tolist() for operand in operands]
    for position, values in enumerate(zip(*given, strict=True)):
        which.setdefault(values, []).append(position)
    for positions in which.values():
        mask = np.zeros(threads.count, bool)
        mask[groups[positions]] = True
        with threads.only(mask):
            yield


@instruction("wgmma", WARPGROUP_SIZE, needs_clocks=True)
def _wgmma(
    threads: Threads,
    site: CodeSite,
    accumulator: Location,
    a: _Descriptor | Location,
    b: _Descriptor,
    n: Value,
    accumulate: Value,
) -> None:
    state, columns = threads.state(WgmmaState), int(n)
    if threads.any(~state.has_fenced):
        where = threads.describe(threads.first(~state.has_fenced))
        raise MemoryFault(f"no T.wgmma_fence() comes before the first T.wgmma{where}", site.span)
    state.tag_uses()
    in_registers = [each for each in (accumulator, a) if isinstance(each, Location)]
    starts = [(each.pointer.offset, "the start of a fragment") for each in in_registers]
    for _ in _alike(threads, site, [(accumulate, "`accumulate`"), *starts]):
        who, adds = threads.selection, threads.any(accumulate)
        fragments = [result := state.fragment(site, accumulator, columns // 2, adds)]
        if isinstance(a, _Descriptor):
            left = _shared_matrices(threads, site, a, _M)
        else:
            k = WGMMA_K_BYTES // a.element.bytes
            fragments.append(state.fragment(site, a, k // 2, True))
            held = as_operand(fragments[1].registers[who], a.element).reshape(-1, _M * k)
            left = held.take(inverse(_fragment_layout, k, 4 // a.element.bytes), axis=1)
        right = _shared_matrices(threads, site, b, columns).swapaxes(1, 2)
        # Warp by warp, since a BLAS may start threads for a larger GEMM.
        products = left.reshape(len(right), _WARPS, _M // _WARPS, -1) @ right[:, None]
        values = products.reshape(len(right), -1).take(_fragment_layout(columns), axis=1).reshape(-1, columns // 2)
        result.registers[who] = result.registers[who] + values if adds else values
        if result.memory.written is not None and not adds:
            result.of(result.memory.written)[who] = 0xFF
        state.begin(_Wgmma(threads.clocks.tick(), site, fragments, state.commits, threads.mask))


@instruction("wgmma_fence", WARPGROUP_SIZE, needs_clocks=True)
def _fence(threads: Threads, site: CodeSite) -> None:
    state = threads.state(WgmmaState)
    state.has_fenced |= threads.mask
    state.untagged = {use: site for use, site in state.untagged.items() if (use[1].mask & ~threads.mask).any()}
    state.tag_uses()
    for memory, tags in state.touched.items():
        tags.set_in_rows(memory.pitch, threads.mask, slice(None), None)


@instruction("wgmma_commit", WARPGROUP_SIZE, needs_clocks=True)
def _commit(threads: Threads, site: CodeSite) -> None:
    state = threads.state(WgmmaState)
    for wgmma in state.open:
        wgmma.mark(threads.restricted(wgmma.group == state.commits), _UNFINISHED)
    state.commits = state.commits + threads.mask


@instruction("wgmma_wait", WARPGROUP_SIZE, needs_clocks=True)
def _wait(threads: Threads, site: CodeSite, pending: Value) -> None:
    state, latest = threads.state(WgmmaState), np.zeros(threads.count, np.int64)
    for wgmma in state.open:
        is_done = threads.restricted(wgmma.is_open & (wgmma.group < state.commits - pending))
        wgmma.mark(is_done, None)
        wgmma.is_open, latest[is_done] = wgmma.is_open & ~is_done, wgmma.time
    state.open, has_waited = [wgmma for wgmma in state.open if wgmma.is_open.any()], latest != 0
    for wgmma in state.open:  # They may share registers with those that are done.
        is_committed = wgmma.group < state.commits
        wgmma.mark(has_waited & is_committed, _UNFINISHED)
        wgmma.mark(has_waited & ~is_committed, _UNCOMMITTED)
    for group in has_waited.nonzero()[0].reshape(-1, WARPGROUP_SIZE):
        threads.clocks.complete(group, state.agent(int(group[0])), latest[group[0]])
