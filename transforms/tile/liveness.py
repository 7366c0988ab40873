"""When the values of a tile are needed."""

import enum
from collections.abc import Iterable

from tir.analysis.tile_kernels import EffectFinder, Nest
from tir.ir import (
    Attr, BufferStore, Call, Evaluate, For, If, Jump, Seq, Stmt, Var, While, indexing, mma, ops, structural_equal, walk,
)  # fmt: skip
from tir.ir.tiles import Copy, Gemm, Reduce, WaitGemm, is_parallel
from tir.transforms.tile.annotations import ASYNC, PENDING, RELEASE


class Use(enum.Enum):
    """What some code first does to a tile."""

    NONE = enum.auto()  # On some path it does nothing, and on none does it read the old values.
    READS = enum.auto()
    OVERWRITES = enum.auto()


def bodies_of(stmt: Stmt) -> tuple[Seq, ...]:
    """Those that hold whole operations. A parallel loop is one itself."""
    if isinstance(stmt, If):
        return stmt.then_body, stmt.else_body
    return (stmt.body,) if isinstance(stmt, For | While | Attr) and not is_parallel(stmt) else ()


def header_of(stmt: Stmt) -> Stmt:
    return stmt.map_bodies(lambda _: Seq(()))


class Liveness:
    def __init__(self, body: Seq) -> None:
        self._body, self.effects = body, EffectFinder(body)

    def touched(self, stmt: Stmt) -> list[Var]:
        """An asynchronous GEMM goes on reading until its wait, and a stage is in use until it is released."""
        if isinstance(stmt, WaitGemm):
            return list(stmt.annotations.get(PENDING, ()))
        if isinstance(stmt, Attr) and stmt.key == RELEASE:
            return list(stmt.subject)
        return list(self.effects.of(header_of(stmt) if bodies_of(stmt) else stmt).roots)

    def overwrites(self, stmt: Stmt, root: Var) -> bool:
        """Whether this one operation writes all of the tile, and reads none of it."""
        if root in self.effects.of(stmt).reads:
            return False
        if isinstance(stmt, Copy | Gemm | Reduce):
            own = [each for each in stmt.writes if each.buffer.data is root]
            return any(structural_equal(each, indexing.whole(each.buffer)) for each in own)
        return is_parallel(stmt) and _stores_everywhere(nest := Nest.of(stmt), nest.body, root)

    def first_use(self, stmts: Iterable[Stmt], root: Var) -> Use:
        may_have_left = False
        for stmt in stmts:
            if root in self.touched(stmt):
                if not self.overwrites(stmt, root):
                    return Use.READS
                return Use.NONE if may_have_left else Use.OVERWRITES
            uses = [self.first_use(body, root) for body in bodies_of(stmt)]
            if Use.READS in uses:
                return Use.READS
            may_have_left |= stmt.contains(Jump)
            if isinstance(stmt, If | Attr) and set(uses) == {Use.OVERWRITES} and not may_have_left:
                return Use.OVERWRITES
        return Use.NONE

    def is_live_after(self, target: Stmt, root: Var) -> bool:
        def search(body: Seq) -> Use | None:
            """What follows the target within `body`, or None if it is not there."""
            for position, stmt in enumerate(body):
                use = Use.NONE if stmt is target else next(filter(None, map(search, bodies_of(stmt))), None)
                if use is None:
                    continue
                is_repeated = isinstance(stmt, For | While) and stmt is not target
                if use is Use.NONE and is_repeated and self.first_use(bodies_of(stmt)[0], root) is Use.READS:
                    return Use.READS
                return self.first_use(body.stmts[position + 1 :], root) if use is Use.NONE else use
            return None

        return search(self._body) is Use.READS

    def ranges(self, lasting: Iterable[Var] = ()) -> dict[Var, tuple[int, int]]:
        """The first and the last operation at which each buffer is live, in the order of the text.

        One is live throughout a loop unless each iteration starts by overwriting it, and it is not among `lasting`.
        """
        found: dict[Var, tuple[int, int]] = {}
        loops: list[tuple[Seq, int, int]] = []
        arriving: list[Var] = []  # A tile is live until its copy is complete, even if nothing reads it.
        position, lasting = 0, set(lasting)

        def visit(body: Seq) -> None:
            nonlocal position
            for stmt in body:
                first = position = position + 1
                touched = self.touched(stmt)
                if isinstance(stmt, Copy | For) and stmt.annotations.get(ASYNC):
                    arriving.extend(self.effects.of(stmt).writes)
                elif isinstance(stmt, Evaluate) and isinstance(stmt.value, Call) and stmt.value.op is mma.CP_ASYNC_WAIT:
                    touched, arriving[:] = list(arriving), []
                for root in touched:
                    found[root] = found.get(root, (position,))[0], position
                for inner in bodies_of(stmt):
                    visit(inner)
                if isinstance(stmt, For | While) and bodies_of(stmt):
                    loops.append((stmt.body, first, position := position + 1))

        visit(self._body)
        for body, start, end in loops:
            own = {stmt.data for stmt in walk(body, Stmt) if hasattr(stmt, "data")} - lasting
            for root, (first, last) in found.items():
                is_within = start < first and last < end
                is_fresh = is_within and (
                    root in own or (root not in lasting and self.first_use(body, root) is not Use.READS)
                )
                if first <= end and start <= last and not is_fresh:
                    found[root] = min(first, start), max(last, end)
        return found


def _stores_everywhere(nest: Nest, body: Seq, root: Var) -> bool:
    for stmt in body:
        if isinstance(stmt, If) and all(_stores_everywhere(nest, side, root) for side in bodies_of(stmt)):
            return True
        if isinstance(stmt, BufferStore) and stmt.buffer.data is root:
            stops = {loop.var: loop.stop for loop in nest.loops}
            sizes = [stops.pop(index, None) if isinstance(index, Var) else None for index in stmt.indices]
            pairs = zip(sizes, stmt.buffer.shape, strict=True)
            if all(structural_equal(extent, size) or ops.constant_value(extent) == 1 for size, extent in pairs):
                return True
    return False
