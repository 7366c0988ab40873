"""Memory and pointers as the interpreter holds them."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tir.errors import Span, TirError
from tir.ir import UINT8, Buffer, DType
from tir.ir.meaning import Value
from tir.runtime.arguments import Array

Numbers: TypeAlias = np.ndarray[Any, Any]

ALIGNMENT, MIN_ALIGNMENT = 256, 16
_MAX_TAGS = 255

EVERY = slice(None)  # Selects all threads.


class Tag(NamedTuple):
    text: str  # For memory in flight, it follows the element's name: "is used before ...".
    span: Span | None
    hint: str | None = None


class ShadowTags:
    """Shadow memory with a tag for each byte, such as that an asynchronous operation is still using it.

    `where` indexes the memory seen as elements of `size` bytes, with the copies of all threads end to end.
    """

    def __init__(self, length: int) -> None:
        self._codes = np.zeros(length, np.uint8)
        self._tags: list[Tag] = []

    def elements(self, size: int) -> np.ndarray[Any, Any]:
        return self._codes[: len(self._codes) // size * size].view(f"u{size}")

    def code(self, tag: Tag | None, size: int = 1) -> int:
        """What an element with this tag holds."""
        if tag is None:
            return 0
        if tag not in self._tags:
            self._tags[_MAX_TAGS - 1 :] = [tag]
        return int.from_bytes(bytes([self._tags.index(tag) + 1]) * size, "little")

    def set(self, where: Any, size: int, tag: Tag | None) -> None:
        """None clears the tags."""
        self.elements(size)[where] = self.code(tag, size)

    def find(self, where: Any, size: int) -> tuple[Any, Tag] | None:
        """Which of the elements are tagged, and the tag of the first that is."""
        codes = np.asarray(self.elements(size)[where])
        if not codes.any():
            return None
        return codes != 0, self._tags[max(codes[codes != 0][0].tobytes()) - 1]

    def set_in_rows(self, pitch: int, rows: Any, columns: slice, tag: Tag | None) -> None:
        """The same bytes in the copies of several threads."""
        self._codes.reshape(-1, pitch)[rows, columns] = self.code(tag)

    def find_in_rows(self, pitch: int, rows: Any, columns: slice) -> Tag | None:
        code = int(self._codes.reshape(-1, pitch)[rows, columns].max())
        return self._tags[code - 1] if code else None


class Memory:
    """One allocation. In a kernel, shared and local memory have a copy for each block or thread, end to end."""

    def __init__(self, raw: Numbers, size: int, scope: str = "global", copies: Value = None) -> None:
        self.raw, self.size, self.scope = raw, size, scope
        self.copy_of_thread = copies  # Which copy each thread sees, or None if there is just one.
        self.address = int(raw.ctypes.data)
        self.pitch = _round_up(size)
        self.argument: Array | None = None  # The caller's array, if this is one.
        self.has_negative_strides = False
        self.written: Numbers | None = None  # All ones in each byte that has a value. None if all are taken to.
        self.in_flight: ShadowTags | None = None  # No load or store may touch the bytes that are tagged.
        self.alignment = MIN_ALIGNMENT  # What a GPU is sure to give each copy.
        self.version = 0  # It rises whenever bytes may lose their value, or be tagged.
        self.registers: dict[int, tuple[DType, Any, Value]] = {}  # See `fast_access`. Any other write clears it.
        self._views: dict[DType, Numbers] = {}

    def in_flight_tags(self) -> ShadowTags:
        """The tags, for changing them."""
        self.version += 1
        self.registers.clear()
        if self.in_flight is None:
            self.in_flight = ShadowTags(len(self.raw))
        return self.in_flight

    @staticmethod
    def allocate(size: int, scope: str, copies: Value = None, checked: bool = True) -> "Memory":
        total = _round_up(size) * (1 if copies is None else int(copies[-1]) + 1)
        memory = Memory(aligned_zeros(total), size, scope, copies)
        if checked:
            memory.written = aligned_zeros(total)
        return memory

    @staticmethod
    def of_argument(array: Array) -> "Memory":
        begin, end = array.byte_range
        memory = Memory(bytes_at(begin, end), end - begin)
        memory.address, memory.argument = begin, array
        memory.has_negative_strides = min(array.strides, default=0) < 0 and not array.is_compact
        return memory

    def view(self, element: DType) -> Numbers:
        view = self._views.get(element)
        if view is None:
            aligned = self.raw[-self.address % element.bytes :]
            whole = aligned[: len(aligned) // element.bytes * element.bytes]
            view = self._views[element] = whole.view((UINT8 if element.is_bool or element.is_packed else element).numpy)
        return view


def aligned_zeros(size: int) -> Numbers:
    """Pages that are never touched cost nothing, which matters for large buffers that are not compacted yet."""
    try:
        padded = np.zeros(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise TirError(f"out of host memory: cannot allocate {size} bytes") from None
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start : start + size]


def bytes_at(begin: int, end: int) -> Numbers:
    if begin == end:
        return np.empty(0, np.uint8)
    # A ctypes array would do too, but ctypes keeps a type for each size that it has seen.
    return np.ctypeslib.as_array(_memory_view(begin, end - begin, _WRITABLE))


_WRITABLE = 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _round_up(size: int) -> int:
    return -(-size // MIN_ALIGNMENT) * MIN_ALIGNMENT


class Pointer(NamedTuple):
    memory: Memory | None  # None for the null pointer.
    offset: Value = 0  # In bytes, and it may differ between threads.


class View(NamedTuple):
    """A buffer with its layout worked out. `start` points at its first element, and the strides are in bytes.

    For a four-bit scalar they are in elements.
    """

    buffer: Buffer
    start: Pointer
    shape: list[Value]
    strides: list[Value]

    def address(self, indices: list[Value]) -> Pointer:
        if self.buffer.dtype.width == 4:
            return Pointer(self.start.memory, self.start.offset + (self.position(indices) >> 1))
        return Pointer(self.start.memory, self.position(indices, self.start.offset))

    def position(self, indices: list[Value], offset: Value = 0) -> Value:
        for index, stride in zip(indices, self.strides, strict=True):
            term = stride * (index if type(index) is np.int32 else index.astype(np.int64, copy=False))
            offset = term if not varies(offset) and offset == 0 else offset + term
        return offset


class CodeSite(NamedTuple):
    """An access in the program's text."""

    span: Span | None
    is_atomic: bool = False
    is_progress: bool = True  # If it changes memory, a waiting loop may be nearer its end.


class Location(NamedTuple):
    """One scalar for each thread, and how to name it in an error."""

    pointer: Pointer
    element: DType
    site: CodeSite
    view: View | None = None
    indices: list[Value] | None = None
    is_high: Value = False  # For a four-bit element, whether it is the second of its byte.

    def shifted(self, offset: Value) -> "Location":
        """This many bytes further. Errors go on naming the element that the program gave."""
        return self._replace(pointer=Pointer(self.pointer.memory, self.pointer.offset + offset))

    def name(self, thread: int) -> str:
        """The element that one thread accesses, with the axes that the user gave its buffer."""
        if self.view is None or self.indices is None:
            return f"byte {of_thread(self.pointer.offset, thread)} from the pointer"
        indices, shape = [of_thread(index, thread) for index in self.indices], self.shape(thread)
        if len(indices) != len(shape):
            (rest,) = indices
            indices = []
            for extent in reversed(shape[1:]):
                rest, index = divmod(rest, extent)
                indices.insert(0, index)
            indices = [rest, *indices][: len(shape)]
        return f"`{self.view.buffer.name}{indices or '[()]'}`"

    def shape(self, thread: int) -> tuple[int, ...]:
        """The buffer's shape, or for a flattened buffer the one that it had."""
        assert self.view is not None
        shape = tuple(of_thread(extent, thread) for extent in self.view.shape)
        before = self.view.buffer.shape_before_flattening
        if before is not None and None in before and self.pointer.memory and self.pointer.memory.argument:
            before = self.pointer.memory.argument.shape
        known = tuple(extent for extent in before or () if extent)
        if before is None or len(known) != len(before) or (math.prod(known),) != shape:
            return shape
        return known


# The next three stand for np.ndim, np.any and np.broadcast_to, whose Python wrappers cost more than most of their work.
def varies(value: Value) -> bool:
    """Whether `value` has an entry for each thread."""
    return type(value) is np.ndarray and value.ndim > 0


def is_any(condition: Value) -> bool:
    return bool(np.count_nonzero(condition) if type(condition) is np.ndarray else condition)


def repeated(value: Value, count: int) -> Numbers:
    return value if varies(value) and len(value) == count else np.full(count, value)


def extremes(values: Value) -> tuple[int, int]:
    if not varies(values):
        return int(values), int(values)
    # `argmin` and `argmax` are called in a fraction of the time of `min` and `max`.
    return values.item(values.argmin()), values.item(values.argmax())


def of_thread(value: Value, thread: int) -> int:
    """One thread's entry of an integer that may be the same for all."""
    return int(value[thread] if varies(value) else value)


def find_pointer(address: int, memories: Sequence[Memory]) -> Pointer:
    """A raw address as a pointer into the nearest of `memories`, which it need not be inside."""

    def distance(memory: Memory) -> tuple[int, bool, int]:
        past_the_end = address - (memory.address + max(memory.size - 1, 0))
        return max(memory.address - address, past_the_end, 0), memory.address != address, -memory.size

    if not address or not memories:
        return Pointer(None)
    nearest = min(memories, key=distance)
    return Pointer(nearest, address - nearest.address)
