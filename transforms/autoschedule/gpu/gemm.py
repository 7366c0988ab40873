"""A reduction whose operands have reuse, as a tile program.

An operand that is only moved goes straight to shared memory. One that is computed, as by a mask or a dequantisation,
has its loads staged there, and is computed in registers. With factors that the tensor cores take, an iteration is a
`T.gemm`, and otherwise the reduction's own update.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tir.arith import Analyzer, simplify
from tir.ir import (
    FLOAT32, INT32, Bind, Buffer, BufferLoad, BufferRegion, Choice, Expr, For, ForKind, If, Stmt, ThreadAxis, Var,
    indexing, ops, ptx, seq, serial_loop, substitute, tiles,
)  # fmt: skip
from tir.ir.checks import has_checks
from tir.ir.function import CLUSTER
from tir.ir.stmt import KEEP_ROLLED
from tir.ir.tiles import FRAGMENT, Gemm, assign
from tir.transforms.autoschedule.code import ceil_div, long, safe_delinearize
from tir.transforms.autoschedule.contraction import Contraction
from tir.transforms.autoschedule.gpu.gemm_configs import GemmConfig
from tir.transforms.autoschedule.gpu.gemm_epilogue import Epilogue, EpilogueWriter, OutputTile
from tir.transforms.autoschedule.gpu.tile_values import Span, TileValues
from tir.transforms.autoschedule.graph import Definition, Graph, Load
from tir.transforms.autoschedule.layout import innermost, period_of, reach
from tir.transforms.autoschedule.splitting import in_parts
from tir.transforms.autoschedule.stages import TRUE, Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace

_PANEL = 2048  # The columns that are taken together, so that a wave shares its operands in L2.
_MIN_ASYNC_BYTES = 4

Factors = Sequence[tuple[Expr, Expr]]  # Those of each reduction, for the tensor cores.


def moved_load(graph: Graph, factor: Expr, work: Workspace) -> Load | None:
    """The load that a factor is, except for whole rows of zeros, as in the padding of an image."""
    meaning = graph.resolve(factor)
    if isinstance(meaning, Choice) and ops.is_zero_bits(graph.resolve(meaning.false_value)):
        load = moved_load(graph, meaning.true_value, work)
        return load if load and innermost(graph, load, work) not in graph.axes_of(meaning.condition) else None
    return graph.loads.get(meaning) if isinstance(meaning, Var) else None


def with_needless_guards_after_loads(graph: Graph) -> Graph:
    """A load that would be in bounds anyway is made everywhere, so that it can be copied in bulk."""
    analyzer, definitions = Analyzer(), dict[Var, Definition]()
    for axis in graph.axes:
        analyzer.bind_range(axis.var, long(0), axis.extent)
    for var, each in graph.definitions.items():
        if isinstance(each, Load) and not is_true(each.condition) and not has_checks(each.place):
            pairs = zip(each.place.indices, each.place.buffer.shape, strict=True)
            if analyzer.can_prove(ops.all_of(test for at, size in pairs for test in (at >= 0, long(at) < long(size)))):
                definitions[whole := var.copy()] = replace(each, condition=TRUE)
                each = each.value(whole)
        definitions[var] = each
    return replace(graph, definitions=definitions)


def write_gemm(
    graph: Graph, contraction: Contraction, factors: Factors, config: GemmConfig, work: Workspace,
    scale: Expr | None = None,
) -> list[Graph]:  # fmt: skip
    """Write the kernel, and give the graphs of what is left to do. `scale` is the same throughout a `block_k`."""
    graph, split, rest = in_parts(graph, config.splits, contraction.kept, work)
    if config.is_swapped:
        contraction, factors = contraction.transposed(), [(b, a) for a, b in factors]
    _GemmWriter(graph, contraction, config, split, scale, work).write(factors)
    return rest


class _GemmWriter:
    def __init__(
        self,
        graph: Graph,
        contraction: Contraction,
        config: GemmConfig,
        split: Axis,
        scale: Expr | None,
        work: Workspace,
    ) -> None:
        self._epilogue = Epilogue(graph, contraction)
        self._graph, self._contraction, self._config, self._split = self._epilogue.graph, contraction, config, split
        self._scale, self._work, self._code = scale, work, work.code
        self._all_tiles = self._values = TileValues(
            self._graph, contraction.sizes(work), contraction.batch, work, [split], contraction[2:]
        )
        m, n, k = contraction.sizes(work)
        grid = map(ceil_div, (m, n), (config.block_m * config.cluster[0], config.block_n * config.cluster[1]))
        # Of the clusters' tiles.
        self._counts = [
            ops.cast(INT32, each) for each in (*(axis.extent for axis in (split, *contraction.batch)), *grid)
        ]
        self._iterations = ops.cast(self._values.index_type, ceil_div(k, config.block_k * config.splits))

    # The kernel.

    def write(self, factors: Factors) -> None:
        code, config, size = self._code, self._config, math.prod(self._config.cluster)
        total = clusters = ops.product(self._counts, INT32)
        if config.is_persistent:
            clusters = code.let("clusters", ops.minimum(total, ops.call(ptx.MULTIPROCESSOR_COUNT) // size))
        attrs = {tiles.TILE_KERNEL: True, tiles.DISJOINT_STORES: True, CLUSTER: size if size > 1 else 0}
        with (
            code.kernel("matmul", attrs),
            code.threads("block", ThreadAxis.BLOCK_X, clusters * size) as block,
            code.threads("thread", ThreadAxis.THREAD_X, config.threads),
        ):

            def tile_of(wave: Expr) -> OutputTile:
                return self._tile(block // size + wave * clusters, block % size)

            waves = ops.ceildiv(total - block // size, ops.maximum(clusters, 1)) if config.is_persistent else 1
            epilogue = EpilogueWriter(self._epilogue, config, self._work.sizes.estimate(self._iterations), self._work)
            with code.loop("wave", waves) as wave:
                tile = tile_of(wave)
                is_deferred = config.is_persistent and epilogue.has_chunks(tile)
                before = tile_of(ops.maximum(wave - 1, 0)) if is_deferred else None
                epilogue.prefetch(tile)
                with self._main_loop(tile, factors) as (iteration, totals):
                    if before:
                        self._defer(epilogue, before, wave > 0, iteration)
                epilogue.from_accumulators(tile, totals)
            if epilogue.has_chunks(tile):
                epilogue.at_once(tile_of(ops.as_expr(waves) - 1) if is_deferred else tile)

    def _tile(self, number: Expr, rank: Expr) -> OutputTile:
        """That of the block with this rank in the cluster that has the given piece of work."""
        code, config, (*outer, rows, columns) = self._code, self._config, self._counts
        *indices, number = safe_delinearize(code.let("tile", number), [*outer, rows * columns])
        indices += tiles.rasterize(number, rows, columns, max(_PANEL // (config.block_n * config.cluster[1]), 1))
        *indices, row, column = (
            code.let("tile", _clamped(index, count)) for index, count in zip(indices, self._counts, strict=True)
        )
        values, (tall, wide) = copy.copy(self._all_tiles), config.cluster
        values.fixed = {axis.var: at for axis, at in zip((self._split, *self._contraction.batch), indices, strict=True)}
        down = values.span(self._contraction.rows, row * tall + rank if tall > 1 else row, config.block_m, tall)
        across = values.span(
            self._contraction.columns, column * wide + rank if wide > 1 else column, config.block_n, wide
        )
        return OutputTile(values, (down, across))

    @contextmanager
    def _main_loop(self, tile: OutputTile, factors: Factors) -> Iterator[tuple[Expr, list[Buffer]]]:
        """The caller may add to each iteration. It gets the iteration's number, and the accumulators."""
        code, config, graph = self._code, self._config, self._graph
        self._values, (rows, columns) = tile
        self._values.hoist([each for pair in factors for each in pair] or graph.reductions[0].operands)
        totals = [code.buffer("acc", var.dtype, (rows.size, columns.size), FRAGMENT) for var in self._epilogue.results]
        starts = [start for each in graph.reductions for start in each.starts]
        for total, start in zip(totals, starts, strict=True):
            code.emit(self._values.filled(total, start, rows, columns, {}, is_zero_outside=False))

        k, stages = Var("k", self._iterations.dtype), {tiles.NUM_STAGES: config.stages}
        loop = For(k, ops.like(k, 0), self._iterations, seq(), ForKind.PIPELINED, annotations=stages)
        with code.nested(lambda body: loop.replace(body=body)):
            number = self._values.fixed[self._split.var] * self._iterations + k
            depth = self._values.span(self._contraction.depth, number, config.block_k, config.splits)
            if factors:
                self._multiply(factors, totals, rows, columns, depth)
            else:
                self._update(totals, rows, columns, depth)
            yield k, totals

    def _defer(self, epilogue: EpilogueWriter, tile: OutputTile, is_pending: Expr, iteration: Expr) -> None:
        """This iteration's share of the epilogue of the tile before."""
        share = ops.ceildiv(ops.like(iteration, epilogue.chunks), ops.maximum(self._iterations, 1))
        with self._code.rolled("part", simplify(share)) as part:
            chunk = self._code.let("chunk", iteration * share + part)
            with self._code.when(ops.logical_and(is_pending, chunk < epilogue.chunks)):
                epilogue.deferred(tile, ops.cast(INT32, chunk))

    # Operands.

    def _staged(
        self, value: Expr, side: Span, depth: Span, is_k_major: bool, stride: int = 1, scope: str = "shared.dyn"
    ) -> Buffer:
        """A tile of a value, at every `stride`-th position along k."""
        order = 1 if is_k_major else -1
        name = value.name.lower() if isinstance(value, Var) else "operand"
        tile = self._code.buffer(name, value.dtype, (side.size, depth.size // stride)[::order], scope)
        (down, across), (first, second) = (side, depth)[::order], (1, stride)[::order]
        self._code.emit(self._values.filled(tile, value, down, across, {}, (first, second)))
        return tile

    def _is_k_major(self, load: Load) -> bool:
        return innermost(self._graph, load, self._work) in {axis.var for axis in self._contraction.depth}

    def _staged_loads(
        self, values: Sequence[Expr], side: Span, depth: Span, as_in_memory: bool
    ) -> dict[Var, Callable[..., Expr]]:
        """Stage the loads of these values that vary along both spans. Each is then read by its place along them."""
        graph, readers = self._graph, dict[Var, Callable[..., Expr]]()
        own, along = ({axis.var for axis in each.axes} for each in (side, depth))
        for var, load in ((var, graph.loads[var]) for var in graph.needed(values) if var in graph.loads):
            if load.place.dtype.is_packed:  # Threads cannot store half a byte each.
                continue
            if (
                reach(graph, load) & own
                and reach(graph, load) & along
                and readers.keys().isdisjoint(graph.needed([var]))
            ):
                # A word of packed values, or a group's scale, is staged once.
                stride = period_of(graph, var, depth.axes[-1].var, depth.size if depth.is_box else 1)
                is_k_major = as_in_memory and (stride > 1 or self._is_k_major(load))
                # A producer would wait for each load that is too small for a cp.async. The consumers find most in L1.
                is_small = as_in_memory and stride == depth.size and var.dtype.bytes < _MIN_ASYNC_BYTES
                tile = self._staged(var, side, depth, is_k_major, stride, FRAGMENT if is_small else "shared.dyn")
                readers[var] = _reader(tile, stride, is_k_major)
        return readers

    def _operand(self, factor: Expr, side: Span, depth: Span, scope: str) -> tuple[BufferRegion, bool]:
        """Its tile, and whether that is K-major. `scope` is where a computed one goes."""
        if load := moved_load(self._graph, factor, self._work):
            is_k_major = self._is_k_major(load)
            return indexing.whole(self._staged(factor, side, depth, is_k_major)), is_k_major
        readers = self._staged_loads([factor], side, depth, as_in_memory=True)
        tile = self._code.buffer("operand", factor.dtype, (side.size, depth.size), scope)
        self._code.emit(self._values.filled(tile, factor, side, depth, readers))
        return indexing.whole(tile), True

    def _multiply(self, factors: Factors, totals: Sequence[Buffer], rows: Span, columns: Span, depth: Span) -> None:
        """Several GEMMs share their left operand."""
        code, uses_tensor_cores = self._code, self._config.uses_tensor_cores
        a, is_a_k_major = self._operand(factors[0][0], rows, depth, FRAGMENT if uses_tensor_cores else "shared.dyn")
        rights = [self._operand(b, columns, depth, "shared.dyn") for _, b in factors]
        for (b, is_b_k_major), total in zip(rights, totals, strict=True):
            gemm = Gemm(a, b, indexing.whole(total), ops.as_expr(False), not is_a_k_major, is_b_k_major)
            if uses_tensor_cores and a.buffer.dtype is FLOAT32:
                gemm = gemm.replace(precision="tf32")
            if not uses_tensor_cores:
                code.emit(gemm if depth.is_whole else _without_padding(gemm, depth))
            # The tensor cores add float8 products with fewer bits than float32 has.
            elif self._scale is not None or a.buffer.dtype.is_float8:
                self._promote(gemm, rows, columns, depth)
            else:
                code.emit(gemm)

    def _promote(self, gemm: Gemm, rows: Span, columns: Span, depth: Span) -> None:
        """The tensor cores start from zero, and their sums are scaled and added to the accumulator."""
        graph, scale, total = self._graph, self._scale, gemm.c.buffer
        readers: dict[Var, Callable[..., Expr]] = {}
        for var in (each for each in graph.needed([] if scale is None else [scale]) if each in graph.loads):
            spans = [each for each in (rows, columns) if graph.axes_of(var) & {axis.var for axis in each.axes}]
            if len(spans) == 1 and readers.keys().isdisjoint(graph.needed([var])):
                readers[var] = self._staged_scale(var, spans[0], depth, side=int(spans[0] is columns))
        part = self._code.buffer("partial", total.dtype, total.shape, FRAGMENT)
        self._code.emit(gemm.replace(c=indexing.whole(part), clear=ops.as_expr(True)))

        def add(i: Expr, j: Expr) -> Stmt:
            term: Expr = BufferLoad(part, (i, j))
            if scale is not None:
                point = rows.point(i) | columns.point(j) | depth.point(0)
                value = self._values.at(scale, point | {var: read(i, j) for var, read in readers.items()})
                is_inside = [depth.contains(ops.as_expr(0))]
                if not self._values.is_total(scale, known=readers):
                    is_inside += [rows.contains(i), columns.contains(j)]
                term *= ops.if_then_else(ops.all_of(is_inside), value, ops.const(0, FLOAT32))
            return assign(BufferLoad(total, (i, j)), BufferLoad(total, (i, j)) + term)

        self._code.emit(tiles.loop_nest(total.shape, add))

    def _staged_scale(self, var: Var, span: Span, depth: Span, side: int) -> Callable[..., Expr]:
        """It comes through the pipeline with the operands, or each iteration would wait for it."""
        period = period_of(self._graph, var, span.axes[-1].var, span.size & -span.size if span.is_box else 1)
        vector = self._staged(var, span, depth, is_k_major=False, stride=depth.size)
        return lambda *at: BufferLoad(vector, (ops.as_expr(0), at[side] // period * period))

    def _update(self, totals: Sequence[Buffer], rows: Span, columns: Span, depth: Span) -> None:
        """One position along k at a time, in order."""
        reduction = self._graph.reductions[0]
        readers = [self._staged_loads(reduction.operands, side, depth, as_in_memory=False) for side in (rows, columns)]

        def update(k: Expr, i: Expr, j: Expr) -> Stmt:
            point = rows.point(i) | columns.point(j) | depth.point(k)
            point |= {var: read(at, k) for own, at in zip(readers, (i, j), strict=True) for var, read in own.items()}
            places, reducer = [BufferLoad(each, (i, j)) for each in totals], reduction.reducer
            terms = [Bind(Var("term", each.dtype), self._values.at(each, point)) for each in reduction.operands]
            values = dict(zip((*reducer.left, *reducer.right), (*places, *(each.var for each in terms)), strict=True))
            results = [Bind(Var("next", each.dtype), substitute(each, values)) for each in reducer.results]
            body = seq(terms, results, [assign(place, let.var) for place, let in zip(places, results, strict=True)])
            is_inside = ops.logical_and(rows.contains(i), columns.contains(j))
            return body if self._values.is_total(*reduction.operands) or is_true(is_inside) else If(is_inside, body)

        count = depth.size if depth.is_whole else ops.cast(INT32, ops.minimum(depth.extent - depth.first, depth.size))
        with self._code.loop("k", count) as k:
            self._code.emit(tiles.loop_nest(totals[0].shape, lambda i, j: update(k, i, j)))


def _without_padding(gemm: Gemm, depth: Span) -> Stmt:
    """The zeros past the end of k would turn a sum of -0 into 0, so the last iteration takes just its own terms."""
    sums, count = gemm.c.buffer, ops.cast(INT32, depth.extent - depth.first)

    def add(k: Expr, i: Expr, j: Expr) -> Stmt:
        a, b = (ops.cast(sums.dtype, each) for each in (gemm.a_at(i, k), gemm.b_at(k, j)))
        return assign(BufferLoad(sums, (i, j)), BufferLoad(sums, (i, j)) + a * b)

    last = serial_loop(
        k := Var("k"), ops.minimum(count, depth.size), tiles.loop_nest(sums.shape, lambda i, j: add(k, i, j))
    )
    return If(
        depth.contains(ops.as_expr(depth.size - 1)), seq(gemm), seq(last.replace(annotations={KEEP_ROLLED: True}))
    )


def _clamped(index: Expr, count: Expr) -> Expr:
    """The proofs that follow need its range, and cannot derive that from the quotients."""
    return count - 1 if ops.constant_value(count) == 1 else ops.maximum(ops.minimum(simplify(index), count - 1), 0)


def _reader(tile: Buffer, stride: int, is_k_major: bool) -> Callable[..., Expr]:
    return lambda row, k: BufferLoad(tile, (row, k // stride)[:: 1 if is_k_major else -1])
