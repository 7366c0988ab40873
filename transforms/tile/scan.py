"""The scan of a fragment, in whatever layout it has.

Each digit of the layout along the scanned axis is a level. Going up, a level scans the totals of the one below: in a
thread's registers, by shuffles within a warp, or through shared memory. Going down, it adds what comes before it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tir.ir import INT32, Bind, Buffer, BufferLoad, Expr, Stmt, Var, allocate, new_buffer, ops, seq, tiles
from tir.ir.layout import REPLICA, Layout, places
from tir.ir.target import WARP_SIZE
from tir.ir.tiles import Scan, assign
from tir.transforms.tile.annotations import Tiles, collective
from tir.transforms.tile.loops import LoopLowerer, unrolled, when
from tir.transforms.tile.reduce import shuffle


class _Level(NamedTuple):
    kind: str  # "registers", "lanes" or "warps".
    size: int
    place: int  # The value of a unit of its digit in a thread's number, or among the registers that are left.
    values: int  # Those that a thread has at this level.


def _levels(scan: Scan, layout: Layout) -> Iterator[_Level]:
    has_warps = layout.first % WARP_SIZE == len(layout.group) % WARP_SIZE == 0
    found = [(digit, place, "registers") for digit, place in places(layout.registers)]
    for digit, place in places([part for each in layout.threads for part in each.primes()]):
        found.append((digit, place, "lanes" if has_warps and WARP_SIZE % (place * digit.size) == 0 else "warps"))
    runs: list[tuple[str, int, int]] = []
    for digit, place, kind in sorted(
        (each for each in found if each[0].axis == scan.axis), key=lambda each: each[0].stride
    ):
        if runs and runs[-1][0] == kind and runs[-1][1] * runs[-1][2] == place:
            runs[-1] = kind, runs[-1][1] * digit.size, runs[-1][2]
        else:
            runs.append((kind, digit.size, place))
    gone: list[tuple[int, int]] = []
    for kind, size, place in runs:
        below = math.prod(each for each, other in gone if other < place and kind == "registers")
        yield _Level(kind, size, place // below, layout.register_count // math.prod(each for each, _ in gone))
        gone += [(size, place)] * (kind == "registers")


def _scratch_shapes(scan: Scan, layout: Layout) -> Iterator[tuple[int, int]]:
    """For each level that goes through shared memory, a thread's values and the threads whose values differ."""
    threads = len(layout.group) // layout.replicas
    for level in _levels(scan, layout):
        if level.kind == "warps":
            yield level.values, threads
        threads //= 1 if level.kind == "registers" else level.size


def scratch_bytes(scan: Scan, known: Tiles) -> int:
    sizes = [
        math.prod(each) * scan.dst.buffer.dtype.bytes
        for each in _scratch_shapes(scan, known.layouts[scan.dst.buffer.data])
    ]
    return sum(size + -size % 16 for size in sizes)


def lower_scan(scan: Scan, known: Tiles, loops: LoopLowerer) -> tuple[list[Stmt], Stmt]:
    """The scratch memory that it needs, and its code. It works in place, on a whole fragment."""
    return _ScanLowerer(scan, known.layouts[scan.dst.buffer.data], loops).run(loops.registers(scan.dst.buffer))


class _ScanLowerer:
    def __init__(self, scan: Scan, layout: Layout, loops: LoopLowerer) -> None:
        self._scan, self._layout, (self._thread, self._is_member) = scan, layout, loops.thread_in(layout)
        self._identity, self._shapes = tiles.identity(scan.op, scan.dst.buffer.dtype), _scratch_shapes(scan, layout)
        self._scratch, self._stmts = list[Stmt](), list[Stmt]()
        # The digits of a thread's number along which its totals are the same.
        self._repeated = [(digit.size, place) for digit, place in places(layout.threads) if digit.axis == REPLICA]

    def run(self, elements: Buffer) -> tuple[list[Stmt], Stmt]:
        layout, levels = self._layout, list(_levels(self._scan, self._layout))

        def pad(at: Expr) -> Stmt:
            sizes = zip(layout.indices(self._thread, at), layout.shape, layout.padded_shape, strict=True)
            is_inside = ops.all_of(ops.less(index, size) for index, size, padded in sizes if padded > size)
            return when(ops.logical_not(is_inside), assign(BufferLoad(elements, (at,)), self._identity))

        self._emit(unrolled((layout.register_count,), pad) if layout.padded_shape != layout.shape else seq())
        befores, totals = list[Buffer](), elements
        for level in levels:
            before, above = self._registers(level.values), self._registers(level.values // self._merged(level))
            {"registers": self._in_registers, "lanes": self._by_shuffles, "warps": self._through_memory}[level.kind](
                level, totals, before, above
            )
            self._repeated += [(level.size, level.place)] * (level.kind != "registers")
            befores, totals = [*befores, before], above
        # The elements are the lowest level, which has what the first says comes before each.
        steps = [(_Level("registers", 1, 1, layout.register_count), elements), *zip(levels, befores, strict=True)]
        for (level, own), (_, above) in reversed(list(itertools.pairwise(steps))):
            self._emit(self._with_earlier(level, own, above))
        return self._scratch, seq(self._stmts)

    def _registers(self, count: int) -> Buffer:
        self._stmts.append(allocate(buffer := new_buffer("prefix", self._identity.dtype, (count,), "local")))
        return buffer

    def _emit(self, code: Stmt, **accesses: list[Var]) -> None:
        self._stmts.append(collective(when(self._is_member, code), "whole", **accesses))

    def _combined(self, a: Expr, b: Expr) -> Expr:
        return tiles.combine(self._scan.op, a, b)

    @staticmethod
    def _merged(level: _Level) -> int:
        """How many of a thread's values have one total."""
        return level.size if level.kind == "registers" else 1

    def _with_earlier(self, level: _Level, own: Buffer, above: Buffer) -> Stmt:
        def add(at: Expr) -> Stmt:
            total = at // (level.place * level.size) * level.place + at % level.place if self._merged(level) > 1 else at
            return assign(place := BufferLoad(own, (at,)), self._combined(BufferLoad(above, (total,)), place))

        return unrolled((level.values,), add)

    def _in_registers(self, level: _Level, values: Buffer, before: Buffer, totals: Buffer) -> None:
        def add(high: Expr, low: Expr, k: Expr) -> Stmt:
            at, total = (high * level.size + k) * level.place + low, BufferLoad(totals, (high * level.place + low,))
            earlier = Bind(Var("earlier", total.dtype), ops.if_then_else(k > 0, total, self._identity))
            now = self._combined(earlier.var, BufferLoad(values, (at,)))
            return seq(earlier, assign(BufferLoad(before, (at,)), earlier.var), assign(total, now))

        self._emit(unrolled((level.values // level.size // level.place, level.place, level.size), add))

    def _by_shuffles(self, level: _Level, values: Buffer, before: Buffer, totals: Buffer) -> None:
        """Kogge and Stone's scan."""
        digit = self._thread // level.place % level.size

        def one(at: Expr) -> Stmt:
            total, stmts = BufferLoad(totals, (at,)), list[Stmt]()

            def below(distance: int) -> Expr:
                stmts.append(let := Bind(Var("earlier", total.dtype), shuffle("_up", total, distance * level.place)))
                return ops.if_then_else(digit >= distance, let.var, self._identity)

            stmts.append(assign(total, BufferLoad(values, (at,))))
            for distance in (1 << step for step in range(level.size.bit_length() - 1)):
                stmts.append(assign(total, self._combined(below(distance), total)))
            stmts.append(assign(BufferLoad(before, (at,)), below(1)))
            return seq(
                stmts, assign(total, shuffle("", total, self._thread % WARP_SIZE | (level.size - 1) * level.place))
            )

        self._emit(unrolled((level.values,), one))

    def _through_memory(self, level: _Level, values: Buffer, before: Buffer, totals: Buffer) -> None:
        shared = new_buffer("totals", values.dtype, next(self._shapes), "shared.dyn").at(self._scan)
        self._scratch.append(allocate(shared))
        digit = self._thread // level.place % level.size

        def slot(at: Expr, thread: Expr) -> BufferLoad:
            for size, place in sorted(self._repeated, key=lambda each: -each[1]):
                thread = thread // (place * size) * place + thread % place
            return BufferLoad(shared, (at, thread))

        def gather(at: Expr) -> Stmt:
            total, own = BufferLoad(totals, (at,)), BufferLoad(before, (at,))

            def add(k: Expr) -> Stmt:
                other = slot(at, self._thread - digit * level.place + k * level.place)
                return seq(when(ops.equal(k, digit), assign(own, total)), assign(total, self._combined(total, other)))

            return seq(assign(total, self._identity), assign(own, self._identity), unrolled((level.size,), add))

        repeat = sum((self._thread // place % size for size, place in self._repeated), ops.const(0, INT32))
        publish = unrolled((level.values,), lambda at: assign(slot(at, self._thread), BufferLoad(values, (at,))))
        self._emit(when(ops.equal(repeat, 0), publish), writes=[shared.data])
        self._emit(unrolled((level.values,), gather), reads=[shared.data])
