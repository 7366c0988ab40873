"""The epilogue of a GEMM in tiles: from the accumulators to the stores.

A direct one runs in the accumulators' layout. A staged one puts the results in shared memory, in the narrowest type
that they pass through. If those are what is stored, one copy does the rest. Otherwise it runs on chunks of whole rows,
whose accesses are coalesced. A persistent block defers them to the main loop of its next tile, where the tensor cores
are busy meanwhile.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tir.ir import Buffer, BufferLoad, BufferRegion, Call, Division, Expr, Range, Stmt, Var, indexing, ops, tiles, walk
from tir.ir.tiles import FRAGMENT, Copy, assign
from tir.transforms.autoschedule.contraction import Contraction
from tir.transforms.autoschedule.gpu.gemm_configs import EpilogueShape, GemmConfig
from tir.transforms.autoschedule.gpu.machine import VECTOR_BYTES
from tir.transforms.autoschedule.gpu.tile_values import Span, TileValues
from tir.transforms.autoschedule.graph import Graph, calls_function, is_slow, parts_of
from tir.transforms.autoschedule.layout import ONE, Access
from tir.transforms.autoschedule.workspace import Workspace

_FUNCTION_INSTRUCTIONS = 8  # Also those of a division.
_MAX_CHUNK_ELEMENTS = 32  # For each thread.

Place = Sequence[Expr]  # In a tile, along the accumulators' axes.


class OutputTile(NamedTuple):
    """One tile of the results. Its spans are the rows and the columns of the accumulators."""

    values: TileValues
    spans: tuple[Span, Span]


class Epilogue:
    """What a graph does with the results of its GEMMs."""

    def __init__(self, graph: Graph, contraction: Contraction) -> None:
        self.graph = graph = graph.with_named_results()
        self._sides = [{axis.var for axis in axes} for axes in (contraction.rows, contraction.columns)]
        self.results = [var for each in graph.reductions for var in each.results]
        self.stored = [store.value for store in graph.stores]
        self.loads = [var for var in self._elementwise(self.stored, self.results) if var in graph.loads]
        self.staged = list(map(self._narrowest, self.results))

    def sides_of(self, var: Var) -> list[int]:
        return [at for at, side in enumerate(self._sides) if side & self.graph.axes_of(var)]

    def _elementwise(self, exprs: Sequence[Expr], known: Sequence[Var]) -> list[Var]:
        return [var for var in self.graph.needed(exprs, known) if len(self.sides_of(var)) == 2]

    def _narrowest(self, var: Var) -> Var:
        """Among the values that alone follow from a result, in a few instructions each."""
        graph, chain, ends = self.graph, [var], parts_of(*self.graph.stores)
        candidates = self._elementwise(ends, self.results)
        while len(users := [each for each in candidates if var in graph.inputs[each]]) == 1:
            has_others = any(each is not var and len(self.sides_of(each)) == 2 for each in graph.inputs[users[0]])
            is_cheap = users[0] not in graph.loads and not is_slow(graph.definitions[users[0]])
            if has_others or not is_cheap or var in graph.values_in(ends):
                break
            chain.append(var := users[0])
        narrowest = min(chain, key=lambda each: each.dtype.bits if each.dtype.bits >= 8 else math.inf)
        return [each for each in chain if graph.resolve(each) is graph.resolve(narrowest)][-1]

    def vectors(self, exprs: Sequence[Expr], known: Sequence[Var]) -> list[Var]:
        """The values along one side of a tile that its elements use, such as a bias."""
        users = [var for var in self._elementwise(exprs, known) if var not in self.graph.loads]
        used = [*self.graph.values_in(exprs), *(each for var in users for each in self.graph.inputs[var])]
        return [var for var in dict.fromkeys(used) if len(self.sides_of(var)) == 1 and var.dtype.bits >= 16]

    def alignment(self, work: Workspace) -> Expr:
        """The condition that the rows of its tensors start at multiples of 16 bytes."""
        accesses: list[Access] = [*self.graph.stores, *map(self.graph.loads.__getitem__, self.loads)]
        return ops.all_of(
            work.algebra.expr(stride) % (VECTOR_BYTES // each.place.dtype.bytes) == 0
            for each in accesses
            for stride in each.strides.values()
            if stride != ONE
        )

    def shape(self, is_aligned: bool) -> EpilogueShape:
        later = [self.graph.definitions[var] for var in self._elementwise(self.stored, self.staged)]
        nodes = [node for each in later if isinstance(each, Expr) for node in walk(each, Expr) if node.child_fields]
        functions = sum(
            isinstance(each, Division) or (isinstance(each, Call) and calls_function(each)) for each in nodes
        )
        return EpilogueShape(
            instructions=len(nodes) + _FUNCTION_INSTRUCTIONS * functions,
            staged_bytes=sum(var.dtype.bytes for var in self.staged),
            loaded_bytes=sum(var.dtype.bytes for var in self.loads),
            stored_bytes=sum(value.dtype.bytes for value in self.stored),
            is_a_copy=is_aligned and len(self.stored) == 1 and self.stored[0] is self.staged[0],
        )


class EpilogueWriter:
    """Its buffers are allocated where it is made, and so last from one tile to the next."""

    def __init__(self, epilogue: Epilogue, config: GemmConfig, iterations: int, work: Workspace) -> None:
        self._epilogue, self._config, self._code = epilogue, config, work.code
        self._sides = config.block_m, config.block_n
        self._order = -1 if config.is_swapped else 1  # From the accumulators' axes to the output's.
        self._height, self._width = shape = config.output_sides
        staged = epilogue.staged if config.is_staged else []
        self._staged = {var: self._code.buffer("staged", var.dtype, shape, "shared.dyn") for var in staged}
        self._early = epilogue.vectors(staged or epilogue.stored, epilogue.results)
        self._late = epilogue.vectors(epilogue.stored, staged) if staged else []
        self._vectors = {var: self._vector(var, "shared.dyn") for var in dict.fromkeys(self._early + self._late)}
        self._prefetched: dict[Var, Buffer] = {}
        self._is_aligned = work.sizes.is_sure(epilogue.alignment(work))
        self._is_a_copy = epilogue.shape(self._is_aligned).is_a_copy
        self.chunks = self._chunks(iterations)
        self._loaded = self._fragments(self.chunks) if config.is_staged and config.is_persistent else {}

    def _vector(self, var: Var, scope: str) -> Buffer:
        return self._code.buffer(var.name.lower(), var.dtype, (self._sides[self._epilogue.sides_of(var)[0]],), scope)

    def _chunks(self, wanted: int) -> int:
        """Each gives every thread whole vectors, and not too many."""
        most = self._config.max_chunks or 1
        least = self._height * self._width / (self._config.threads * _MAX_CHUNK_ELEMENTS)
        counts = [each for each in range(1, most + 1) if most % each == self._height % each == 0]
        fitting = [each for each in counts if each >= least] or counts[-1:]
        return max((each for each in fitting if each <= wanted), default=fitting[0])

    def _fragments(self, chunks: int) -> dict[Var, Buffer]:
        shape = self._height // chunks, self._width
        return {var: self._code.buffer(var.name.lower(), var.dtype, shape, FRAGMENT) for var in self._epilogue.loads}

    def _fill(self, tile: Buffer, value: Callable[[Place], Expr]) -> Buffer:
        self._code.emit(tiles.loop_nest(tile.shape, lambda *at: assign(BufferLoad(tile, at), value(at))))
        return tile

    def _copy(self, sources: Mapping[Var, Buffer], targets: Mapping[Var, Buffer]) -> None:
        for var, source in sources.items():
            self._code.emit(Copy(indexing.whole(source), indexing.whole(targets[var])))

    def _point(self, tile: OutputTile, vectors: Sequence[Var], at: Place) -> dict[Var, Expr]:
        held = {var: BufferLoad(self._vectors[var], (at[self._epilogue.sides_of(var)[0]],)) for var in vectors}
        return tile.spans[0].point(at[0]) | tile.spans[1].point(at[1]) | held

    def _stores(self, tile: OutputTile, at: Place, point: Mapping[Var, Expr]) -> Stmt:
        is_inside = ops.all_of(span.contains(each) for span, each in zip(tile.spans, at, strict=True))
        return tile.values.stored(self._epilogue.graph.stores, point, is_inside)

    def _target(self, tile: OutputTile) -> BufferRegion | None:
        store = self._epilogue.graph.stores[0]
        return tile.values.region(store, *tile.spans[:: self._order]) if self._is_a_copy else None

    def has_chunks(self, tile: OutputTile) -> bool:
        return self._config.is_staged and self._target(tile) is None

    # Before and after the main loop.

    def prefetch(self, tile: OutputTile) -> None:
        """Each element of a vector is computed by one thread, whose loads are under way during the main loop."""

        def element(var: Var, at: Expr) -> Expr:
            span = tile.spans[self._epilogue.sides_of(var)[0]]
            return ops.if_then_else(span.contains(at), tile.values.at(var, span.point(at)), ops.const(0, var.dtype))

        for var in self._vectors:
            self._prefetched[var] = self._fill(self._vector(var, FRAGMENT), lambda at, var=var: element(var, *at))  # type: ignore[misc]

    def from_accumulators(self, tile: OutputTile, totals: Sequence[Buffer]) -> None:
        """All that comes before the chunks."""

        def point(at: Place) -> dict[Var, Expr]:
            held = {var: BufferLoad(each, tuple(at)) for var, each in zip(self._epilogue.results, totals, strict=True)}
            return self._point(tile, self._early, at) | held

        def stage(var: Var) -> None:
            # All are computed before any is stored, since no load from shared memory could move past a store.
            results = self._code.buffer("results", var.dtype, self._sides, FRAGMENT)
            self._fill(results, lambda at: tile.values.at(var, point(at)))
            self._fill(self._staged[var], lambda at: BufferLoad(results, tuple(at[:: self._order])))

        self._copy({var: self._prefetched[var] for var in self._early}, self._vectors)
        for var in self._staged:
            stage(var)
        if not self._staged:
            self._code.emit(tiles.loop_nest(self._sides, lambda *at: self._stores(tile, at, point(at))))
        elif (target := self._target(tile)) is not None:
            self._code.emit(Copy(indexing.whole(*self._staged.values()), target).at(target))
        self._copy({var: self._prefetched[var] for var in self._late if var not in self._early}, self._vectors)
        self._load(tile, self._loaded, ops.as_expr(0))

    # Chunks.

    def deferred(self, tile: OutputTile, chunk: Expr) -> None:
        """One chunk, whose operands are in registers by now. The next one's are loaded meanwhile."""
        self._load(tile, ahead := self._fragments(self.chunks), ops.minimum(chunk + 1, self.chunks - 1))
        self._finish(tile, self._loaded, chunk, self._height // self.chunks)
        self._copy(ahead, self._loaded)

    def at_once(self, tile: OutputTile) -> None:
        """All chunks. Nothing hides their latencies, so they are as large as they may be."""
        chunks = self._chunks(1)
        with self._code.rolled("chunk", ops.as_expr(chunks)) as chunk:
            self._load(tile, loaded := self._fragments(chunks), chunk)
            self._finish(tile, loaded, chunk, self._height // chunks)

    def _load(self, tile: OutputTile, fragments: Mapping[Var, Buffer], chunk: Expr) -> None:
        down, across = tile.spans[:: self._order]
        for var, fragment in fragments.items():
            rows = ops.constant_value(fragment.shape[0]) or 1
            part = down._replace(first=down.first + ops.cast(down.first.dtype, chunk * rows), size=rows)
            self._code.emit(tile.values.filled(fragment, var, part, across, {}))

    def _finish(self, tile: OutputTile, loaded: Mapping[Var, Buffer], chunk: Expr, rows: int) -> None:
        fragments = dict(loaded)
        for var, staged in self._staged.items():
            fragments[var] = self._code.buffer("results", var.dtype, (rows, self._width), FRAGMENT)
            part = BufferRegion(staged, (Range(chunk * rows, ops.as_expr(rows)), indexing.whole(staged).ranges[1]))
            self._code.emit(Copy(part, indexing.whole(fragments[var])))

        def element(i: Expr, j: Expr) -> Stmt:
            held = {var: BufferLoad(each, (i, j)) for var, each in fragments.items()}
            at = (chunk * rows + i, j)[:: self._order]
            return self._stores(tile, at, self._point(tile, self._late, at) | held)

        nest = tiles.loop_nest((rows, self._width), element)
        # Where rows are not aligned, only neighbouring lanes can fill a sector in one instruction.
        self._code.emit(nest if self._is_aligned else nest.replace(annotations={tiles.BLOCKED: (1, self._width)}))
