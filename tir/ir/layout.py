"""Layouts: which thread and register hold each element of a tile, and where each is in shared memory.

A `Layout` reads a thread's number and a register's number as mixed-radix numbers. Each digit steps along one axis of
the tile, or along none, and then the threads that differ in it hold replicas. The accumulator of an `mma` is

    threads    4 x (axis 1, stride 2), 8 x (axis 0, stride 1)
    registers  2 x (axis 1, stride 1), 2 x (axis 0, stride 8)

The iterations of a parallel loop have a layout too, whose "registers" count the iterations of one thread. The formulas
here take integers, NumPy tables and expressions alike.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

REPLICA = -1
CHUNK_BYTES = 16  # What a swizzle permutes.
SWIZZLE_ROWS = 8  # Its pattern repeats after these.
_BANKS, _BANK_BYTES = 32, 4

Index: TypeAlias = Any
IndexMap: TypeAlias = Callable[[Sequence[Index]], Sequence[Index]]  # On NumPy tables.


class Digit(NamedTuple):
    size: int
    axis: int = REPLICA
    stride: int = 0

    def primes(self) -> Iterator["Digit"]:
        """The same as digits of prime sizes, the least significant first."""
        size, stride, factor = self.size, self.stride, 2
        while size > 1:
            if size % factor:
                factor += 1
                continue
            yield Digit(factor, self.axis, stride)
            size, stride = size // factor, stride * factor

    def __str__(self) -> str:
        return (
            f"{self.size} replicas"
            if self.axis == REPLICA
            else f"{self.size} x (axis {self.axis}, stride {self.stride})"
        )


def places(digits: Sequence[Digit]) -> Iterator[tuple[Digit, int]]:
    """Each with the value of a unit in it."""
    place = 1
    for digit in digits:
        yield digit, place
        place *= digit.size


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    result: list[Digit] = []
    for digit in (each for each in digits if each.size > 1):
        if result and result[-1].axis == digit.axis and result[-1].size * result[-1].stride == digit.stride:
            low = result.pop()
            digit = low._replace(size=low.size * digit.size)
        result.append(digit)
    return tuple(result)


def digit_values(digits: Sequence[Digit], number: Index) -> Iterator[tuple[Digit, Index]]:
    for position, (digit, place) in enumerate(places(digits), 1):
        yield digit, number // place if position == len(digits) else number // place % digit.size


class Layout(NamedTuple):
    """The digits may reach past `shape`. What lies there is padding, which is never computed."""

    shape: tuple[int, ...]
    threads: tuple[Digit, ...]
    registers: tuple[Digit, ...]
    first: int = 0  # The number of the first thread.

    @staticmethod
    def of(
        shape: Sequence[int], threads: Iterable[Digit], registers: Iterable[Digit], first: int = 0
    ) -> "Layout | None":
        """With more registers for all that the digits leave out. None if two of them overlap."""
        threads, registers = list(threads), list(registers)
        gaps = _gaps(shape, threads + registers)
        if gaps is None:
            return None
        # Neighbours along the last axis go in neighbouring registers, so that they can be a vector.
        vector = [gap for gap in gaps if (gap.axis, gap.stride) == (len(shape) - 1, 1)]
        registers = vector + registers + [gap for gap in gaps if gap not in vector]
        return Layout(tuple(shape), _merged(threads), _merged(registers), first)

    @staticmethod
    def blocked(shape: Sequence[int], group: range, axis: int, width: int, max_lanes: int | None = None) -> "Layout":
        """The coalesced layout: vectors of `width` along `axis`, which neighbouring threads take in turn."""
        covered = [width if each == axis else 1 for each in range(len(shape))]
        threads: list[Digit] = []

        def take(along: int, is_wanted: Callable[[int, int], bool]) -> None:
            spare, left = len(group) // math.prod(each.size for each in threads), -(-shape[along] // covered[along])
            size = max((each for each in range(1, spare + 1) if spare % each == 0 and is_wanted(each, left)), default=1)
            threads.append(Digit(size, along, covered[along]))
            covered[along] *= size

        def fits(size: int, left: int) -> bool:
            return -(-left // size) * size * 8 <= left * 9

        take(axis, lambda size, left: fits(size, left) and size <= (max_lanes or size) and size.bit_count() == 1)
        for along in [*(each for each in reversed(range(len(shape))) if each != axis), axis]:
            take(along, fits)
        take(max(range(len(shape)), key=lambda each: shape[each] / covered[each]), lambda size, left: True)
        layout = Layout.of(shape, threads, [Digit(width, axis, 1)], group.start)
        assert layout is not None
        return layout

    @staticmethod
    def replicated(shape: Sequence[int], group: range) -> "Layout":
        """Every thread holds all of it."""
        layout = Layout.of(shape, [Digit(len(group))], [], group.start)
        assert layout is not None
        return layout

    @property
    def group(self) -> range:
        return range(self.first, self.first + math.prod(each.size for each in self.threads))

    @property
    def register_count(self) -> int:
        return math.prod(each.size for each in self.registers)

    @property
    def replicas(self) -> int:
        return math.prod(each.size for each in self.threads if each.axis == REPLICA)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        digits = self.threads + self.registers
        return tuple(math.prod(each.size for each in digits if each.axis == axis) for axis in range(len(self.shape)))

    @property
    def vector(self) -> Digit:
        """The consecutive elements that a thread has in consecutive registers."""
        return self.registers[0] if self.registers and self.registers[0].stride == 1 else Digit(1, 0, 1)

    def by_vectors(self, width: int) -> "Layout":
        """The layout of the first elements of vectors of `width`, which divides `vector.size`."""
        if width == 1:
            return self
        first, *others = self.registers
        return self._replace(registers=_merged([Digit(first.size // width, first.axis, width), *others]))

    def indices(self, thread: Index, register: Index) -> list[Index]:
        """The element in a register of a thread, which is counted from `first`."""
        result: list[Index] = [0] * len(self.shape)
        for digit, value in (*digit_values(self.threads, thread), *digit_values(self.registers, register)):
            if digit.axis != REPLICA:
                result[digit.axis] = result[digit.axis] + value * digit.stride
        return result

    def register_of(self, indices: Sequence[Index]) -> Index:
        """The inverse: where the threads that hold an element have it."""
        return sum(indices[each.axis] // each.stride % each.size * place for each, place in places(self.registers))

    def replica_of(self, thread: Index) -> Index:
        """Zero for just one of the threads that hold the same elements."""
        return sum(value for digit, value in digit_values(self.threads, thread) if digit.axis == REPLICA)

    def table(self) -> list[Index]:
        """The indices for each thread and register."""
        threads, registers = np.indices((len(self.group), self.register_count), sparse=True)
        return [each + 0 * (threads + registers) for each in self.indices(threads, registers)]

    def compose(self, access: IndexMap, shape: Sequence[int]) -> "Layout | None":
        """From the layout of a loop, that of a tile in which each thread holds what its iterations `access`.

        It follows single steps along each digit, so for an irregular map it is a guess that has to be checked.
        """
        threads, registers = ([part for digit in digits for part in digit.primes()] for digits in self[1:3])
        steps = np.zeros((len(self.shape), 1 + len(threads) + len(registers)), int)
        for column, digit in enumerate(threads + registers, 1):
            steps[digit.axis, column] = digit.stride
        images = []
        for digit, move in zip(threads + registers, _moves(access, steps)[1:], strict=True):
            axes = np.flatnonzero(move)
            if len(axes) > 1 or move.min() < 0:
                return None
            images.append(Digit(digit.size, int(axes[0]), int(move[axes[0]])) if len(axes) else Digit(digit.size))
        kept = [each for each in images[len(threads) :] if each.axis != REPLICA and each.stride < shape[each.axis]]
        return Layout.of(shape, images[: len(threads)], kept, self.first)

    def invert(self, access: IndexMap, shape: Sequence[int], spreads: bool = False) -> "Layout | None":
        """From the layout of a tile, that of a loop whose iterations run where what they `access` is held.

        Where several iterations access one element, its replicas share them if it `spreads`, or else each runs all.
        """
        reach = max(*shape, *self.padded_shape)
        sources: dict[tuple[int, ...], tuple[bool, int, int]] = {}
        for axis, extent in enumerate(shape):
            steps = np.zeros((len(shape), reach), int)
            steps[axis] = np.arange(reach)
            moves, firsts = np.unique(_moves(access, steps), axis=0, return_index=True)
            for move, step in zip(map(tuple, moves.tolist()), firsts.tolist(), strict=True):
                found = step >= extent, step, axis
                sources[move] = min(sources.get(move, found), found)

        def source(digit: Digit) -> Digit | None:
            found = sources.get(tuple(digit.stride * (axis == digit.axis) for axis in range(len(self.shape))))
            return digit if digit.axis == REPLICA else found and Digit(digit.size, found[2], found[1])

        threads, registers = ([source(part) for digit in digits for part in digit.primes()] for digits in self[1:3])
        known = [each for each in threads if each]
        kept = [each for each in registers if each and each.stride < shape[each.axis]]
        for position, digit in enumerate(known) if spreads else ():
            gap = next((each for each in _gaps(shape, known + kept) or () if each.size % digit.size == 0), None)
            if gap and digit.axis == REPLICA:
                known[position] = gap._replace(size=digit.size)
        return Layout.of(shape, known, kept, self.first) if len(known) == len(threads) else None

    def without(self, axes: Sequence[int]) -> "Layout":
        """The layout of a reduction along `axes`, whose result every thread that took part has."""
        kept = [axis for axis, size in enumerate(self.shape) if axis not in axes and size > 1]

        def moved(digit: Digit) -> Digit:
            return digit._replace(axis=kept.index(digit.axis)) if digit.axis in kept else Digit(digit.size)

        registers = _merged(moved(each) for each in self.registers if each.axis in kept)
        return Layout(
            tuple(self.shape[axis] for axis in kept) or (1,), _merged(map(moved, self.threads)), registers, self.first
        )

    @staticmethod
    def from_attribute(value: Any) -> "Layout":
        shape, threads, registers, first = value
        return Layout(shape, tuple(Digit(*each) for each in threads), tuple(Digit(*each) for each in registers), first)

    def __str__(self) -> str:
        threads, registers = (", ".join(map(str, digits)) or "1" for digits in self[1:3])
        return f"threads {threads}; registers {registers}"


def _moves(access: IndexMap, points: Index) -> Index:
    """For each column of `points`, how far its element is from that of the first."""
    elements = np.array([each + np.zeros(points.shape[1], int) for each in access(list(points))]).T
    return elements - elements[0]


def _gaps(shape: Sequence[int], digits: Sequence[Digit]) -> list[Digit] | None:
    """The digits that are needed besides, from the last axis back. None if two overlap."""
    gaps = []
    for axis in reversed(range(len(shape))):
        covered = 1
        for digit in sorted(
            (each for each in digits if each.axis == axis and each.size > 1), key=lambda each: each.stride
        ):
            if digit.stride % covered:
                return None
            gaps.append(Digit(digit.stride // covered, axis, covered))
            covered = digit.stride * digit.size
        gaps.append(Digit(-(-shape[axis] // covered), axis, covered))
    return [each for each in gaps if each.size > 1]


class Swizzle(NamedTuple):
    """The layout of a tile in shared memory that TMA writes and wgmma reads. With a `width` of 0 it is row-major.

    The last axis is cut into panels `width` bytes wide, which lie one after another. Within a panel, the number of each
    16-byte chunk is xored with its row's, so that a column of chunks is spread over all the banks.
    """

    shape: tuple[int, ...]
    element_bytes: int
    width: int = 0

    @property
    def panel(self) -> int:
        """The columns of one."""
        return self.width // self.element_bytes if self.width else self.shape[-1]

    @property
    def rows(self) -> int:
        """With the padding that starts each panel at the start of the pattern."""
        return self.shape[-2] + -self.shape[-2] % SWIZZLE_ROWS

    @property
    def size(self) -> int:
        return math.prod((*self.shape[:-2], self.rows, self.shape[-1]) if self.width else self.shape)

    @property
    def alignment(self) -> int:
        return max(self.width * SWIZZLE_ROWS, _BANKS * _BANK_BYTES)

    def offset(self, indices: Sequence[Index], is_first_row: bool = False) -> Index:
        """In elements. The first row of each period of the pattern is not permuted."""
        outer: Index = 0
        for index, extent in zip(indices[: -2 if self.width else None], self.shape, strict=False):
            outer = outer * extent + index
        if not self.width:
            return outer
        (row, column), panels, chunk = indices[-2:], self.shape[-1] // self.panel, CHUNK_BYTES // self.element_bytes
        panel, within = (column // self.panel, column % self.panel) if panels > 1 else (0, column)
        if not is_first_row:
            chunks = self.width // CHUNK_BYTES
            within = (within // chunk ^ row // (SWIZZLE_ROWS // chunks) % chunks) * chunk + within % chunk
        return ((outer * panels + panel) * self.rows + row) * self.panel + within

    def bank_conflicts(self, indices: Sequence[Index], vector_width: int) -> int:
        """The extra wavefronts when the lanes of a warp access vectors at `indices`."""
        size = max(vector_width * self.element_bytes, _BANK_BYTES)
        slots = np.broadcast_arrays(self.offset(indices) * self.element_bytes // size, np.zeros(_BANKS))[0]
        lanes = _BANKS * _BANK_BYTES // size  # Those that one wavefront can serve.
        return sum(int(np.bincount(np.unique(part) % lanes).max()) - 1 for part in slots.reshape(-1, lanes))
