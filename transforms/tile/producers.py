"""The copies of a pipelined loop that can run ahead of the rest, and the part of a program that they need."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tir.analysis.jumps import loop_jumps
from tir.analysis.launch import SHARED_SCOPES
from tir.analysis.symbols import defined_symbols
from tir.analysis.tile_kernels import EffectFinder, TileKernel
from tir.ir import (
    AddressOf, Allocate, Bind, Buffer, BufferLoad, BufferRegion, BufferStore, Call, DeclBuffer, Expr, For, ForKind,
    FunctionCall, If, Jump, Node, Return, Seq, Stmt, Var, While, indexing, new_buffer, ops, rewrite, seq, walk,
)  # fmt: skip
from tir.ir.checks import is_check
from tir.ir.tiles import NUM_STAGES, Copy, constant_shape, is_parallel
from tir.transforms.tile.annotations import STAGES, Tiles, annotated
from tir.transforms.tile.liveness import Liveness, bodies_of, header_of


def stages_of(stmt: Stmt) -> int:
    return int(stmt.annotations.get(NUM_STAGES, 0)) if isinstance(stmt, For) and stmt.kind is ForKind.PIPELINED else 0


class Taint:
    """What depends on some variables or memory, by way of lets, of each thread's own memory, and of control flow."""

    def __init__(self, code: Seq, seeds: Iterable[Var], effects: EffectFinder) -> None:
        self._tainted, self._effects = set(seeds), effects
        count = -1
        while count != (count := len(self._tainted)):
            self._spread(code, False)

    def __call__(self, node: Node) -> bool:
        """Whether what it reads is tainted. What it defines itself is not."""
        has_effect = any(each.own_effects() and not is_check(each) for each in walk(node, Call, FunctionCall))
        reads = (*walk(node, Var), *self._effects.of(node).reads)
        return has_effect or not self._tainted.isdisjoint(reads)

    def __contains__(self, var: Var) -> bool:
        return var in self._tainted

    def _spread(self, body: Seq, is_controlled: bool) -> None:
        for stmt in body:
            if bodies := bodies_of(stmt):
                is_inner = is_controlled or self(header_of(stmt)) or self._has_tainted_jump(stmt)
                self._tainted.update([stmt.var] if is_inner and isinstance(stmt, For) else [])
                for inner in bodies:
                    self._spread(inner, is_inner)
            elif isinstance(stmt, Bind):
                self._tainted.update([stmt.var] * self(stmt.value))
            elif isinstance(stmt, DeclBuffer):
                self._tainted.update([stmt.buffer.data] * any(map(self, stmt.buffer.layout)))
            elif is_controlled or not isinstance(stmt, BufferStore) or self(stmt):
                self._tainted.update(root for root in self._effects.of(stmt).writes if root.scope == "local")

    def _has_tainted_jump(self, stmt: Stmt) -> bool:
        branches = [each for each in walk(stmt, If) if each.contains(Jump)] if isinstance(stmt, For | While) else []
        return any(self(each.condition) for each in branches)

    def decides(self, stmt: Stmt) -> bool:
        """Whether the way through a loop or a branch is tainted."""
        return self(header_of(stmt)) or self._has_tainted_jump(stmt)

    def sliced(self, body: Seq, replace: Callable[[Stmt], Stmt | None]) -> Seq:
        """The scalar code that is not tainted, around what `replace` makes of some statements."""
        stmts: list[Stmt] = []
        for stmt in body:
            if (new := replace(stmt)) is not None:
                stmts.append(new)
            elif bodies_of(stmt) and not self.decides(stmt):
                sliced = stmt.map_bodies(lambda inner: self.sliced(inner, replace))
                stmts += [as_serial(sliced)] * any(each.has_effect for each in bodies_of(sliced))
            elif self._is_clean(stmt):
                stmts.append(stmt)
        return seq(stmts)

    def _is_clean(self, stmt: Stmt) -> bool:
        match stmt:
            case Bind(var):
                return var not in self
            case Allocate(_, buffer) | BufferStore(buffer):
                return buffer.scope() == "local" and buffer.data not in self
            case DeclBuffer(buffer):
                return buffer.scope() in ("global", "local") and buffer.data not in self
        return isinstance(stmt, Jump)


def as_serial(stmt: Stmt) -> Stmt:
    is_pipelined = isinstance(stmt, For) and stmt.kind is ForKind.PIPELINED
    return stmt.replace(kind=ForKind.SERIAL, annotations={}) if is_pipelined else stmt


class Producer(NamedTuple):
    """A copy or a parallel loop that fills a shared tile from global memory, for some statements of `body` alone."""

    stmt: Copy | For
    tile: Buffer
    body: Seq
    first_use: int  # Positions in `body`.
    last_use: int


def loaded_tile(stmt: Stmt, effects: EffectFinder) -> Buffer | None:
    """The shared tile that `stmt` writes, if it writes nothing else and reads global memory but no tile."""
    if not (is_parallel(stmt) or (isinstance(stmt, Copy) and stmt.barrier is None and not stmt.is_atomic)):
        return None
    found, inner = effects.of(stmt), defined_symbols(stmt)
    scopes = {root.scope for root in found.reads if root not in inner}
    written = [each for each in dict.fromkeys(walk(stmt, Buffer)) if each.data in found.writes and each not in inner]
    is_load = len(written) == 1 and written[0].scope() in SHARED_SCOPES and scopes - {"local"} == {"global"}
    return written[0] if is_load else None


class ProducerFinder:
    def __init__(self, kernel: TileKernel) -> None:
        self.liveness, self._known = Liveness(kernel.body), Tiles(kernel)
        self.effects = self.liveness.effects
        self._aliased = {each.buffer.data for each in walk(kernel.body, DeclBuffer)}
        self._aliased |= {
            var for each in walk(kernel.body, Call, Bind) for var in each._children() if isinstance(var, Var)
        }

    def find(self, loop: For, taint: Taint) -> list[Producer]:
        """A tile may have several, here or in other loops, if the value of each is dead before the next is copied."""
        return [] if loop_jumps(loop.body) or loop.contains(Return) else list(self._find(loop.body, taint))

    def is_only_source(self, producer: Producer, loop: For) -> bool:
        """Whether all that the loop does with the tile follows from this producer."""
        stmts = producer.body.stmts[: producer.last_use + 1]
        own = stmts[next(at for at, stmt in enumerate(stmts) if stmt is producer.stmt) :]
        counts = [
            [each.root for each in self.effects.find(part)].count(producer.tile.data) for part in (seq(own), loop)
        ]
        return counts[0] == counts[1]

    def _find(self, body: Seq, taint: Taint) -> Iterator[Producer]:
        for position, stmt in enumerate(body):
            if isinstance(stmt, If) and not taint(stmt.condition):
                for side in bodies_of(stmt):
                    yield from self._find(side, taint)
            tile = loaded_tile(stmt, self.effects)
            if tile is None or tile.data in self._aliased or tile.data not in self._known.allocations or taint(stmt):
                continue
            later = (at for at in range(position + 1, len(body)) if tile.data in self.effects.of(body.stmts[at]))
            users = list(itertools.takewhile(lambda at: not self._loads(body.stmts[at], tile), later))  # noqa: B023
            is_whole = constant_shape(tile.layout) and self.liveness.overwrites(stmt, tile.data)
            if users and is_whole and not self.liveness.is_live_after(body.stmts[users[-1]], tile.data):
                assert isinstance(stmt, Copy | For)
                yield Producer(stmt, tile, body, users[0], users[-1])

    def _loads(self, stmt: Stmt, tile: Buffer) -> bool:
        loads = (each for each in walk(stmt, Copy, For) if self.liveness.overwrites(each, tile.data))
        return any(loaded_tile(each, self.effects) for each in loads)

    def ring(self, tile: Buffer, stages: int) -> Allocate:
        """The allocation of so many stages of a tile."""
        buffer = new_buffer(tile.name, tile.dtype, (stages, *tile.shape), "shared.dyn").at(tile)
        if tile.strides:  # Its rows are padded. Each stage begins where a 16-byte copy can.
            size = ops.constant_value(indexing.flat_size(tile)) or 0
            buffer = buffer.replace(strides=(ops.as_expr(size + -size % 16), *tile.strides))
        ring = annotated(self._known.allocations[tile.data].replace(data=buffer.data, buffer=buffer), STAGES, stages)
        assert isinstance(ring, Allocate)
        return ring


def in_stage(stmt: Stmt, rings: dict[Buffer, tuple[Buffer, Expr]]) -> Stmt:
    """With each tile replaced by one stage of its ring."""

    def element(access: BufferLoad | BufferStore | AddressOf) -> Node:
        if access.buffer not in rings:
            return access
        ring, stage = rings[access.buffer]
        return access.replace(buffer=ring, indices=(stage, *access.indices))

    def region(part: BufferRegion) -> Node:
        if part.buffer not in rings:
            return part
        ring, stage = rings[part.buffer]
        return part.replace(buffer=ring, ranges=(indexing.point(stage), *part.ranges))

    return rewrite(stmt, {**dict.fromkeys((BufferLoad, BufferStore, AddressOf), element), BufferRegion: region})
