"""A reduction whose operands have reuse, as a tile program.

An operand that is only moved goes straight to shared memory. One that is computed, as by a mask or a dequantisation,
has its loads staged there, and is computed in registers. With factors that the tensor cores take, the inner step is a
`T.gemm`, and otherwise the reduction's own update.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tir.arith import Analyzer, simplify
from tir.ir import (
    FLOAT32, INT32, Bind, Buffer, BufferLoad, BufferRegion, Choice, Expr, For, ForKind, If,
    Stmt, ThreadAxis, Var, indexing, ops, ptx, seq, substitute, tiles,
)  # fmt: skip
from tir.ir.checks import has_checks
from tir.ir.tiles import FRAGMENT, Gemm, assign
from tir.transforms.autoschedule.code import ceil_div, long, safe_delinearize
from tir.transforms.autoschedule.contraction import Contraction
from tir.transforms.autoschedule.gpu.gemm_configs import GemmConfig
from tir.transforms.autoschedule.gpu.tile_values import Span, TileValues
from tir.transforms.autoschedule.graph import Definition, Graph, Load
from tir.transforms.autoschedule.layout import innermost, period_of, reach
from tir.transforms.autoschedule.splitting import in_parts
from tir.transforms.autoschedule.stages import TRUE, Axis, is_true
from tir.transforms.autoschedule.workspace import Workspace

_PANEL = 8  # The columns of tiles that are taken together, so that a wave shares its operands in L2.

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
                each = ops.if_then_else(each.condition, whole, ops.const(0, var.dtype))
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
        self._graph, self._contraction, self._config, self._split = graph, contraction, config, split
        self._scale, self._work, self._code = scale, work, work.code
        self._values = TileValues(graph, contraction.sizes(work), contraction.batch, work, [split])

    # The kernel.

    def write(self, factors: Factors) -> None:
        code, config, contraction = self._code, self._config, self._contraction
        m, n, _ = contraction.sizes(self._work)
        outer = [self._split, *contraction.batch]
        rows, columns = (ops.cast(INT32, each) for each in (ceil_div(m, config.block_m), ceil_div(n, config.block_n)))
        counts = [*(ops.cast(INT32, axis.extent) for axis in outer), rows * columns]
        total = blocks = ops.product(counts, INT32)
        if config.is_persistent:
            blocks = code.let("blocks", ops.minimum(total, ops.call(ptx.MULTIPROCESSOR_COUNT)))
        with (
            code.kernel("matmul", {tiles.TILE_KERNEL: True}),
            code.threads("block", ThreadAxis.BLOCK_X, blocks) as block,
            code.threads("thread", ThreadAxis.THREAD_X, config.threads),
            code.loop(
                "wave", ops.ceildiv(total - block, ops.maximum(blocks, 1)) if config.is_persistent else 1
            ) as wave,
        ):
            *indices, number = safe_delinearize(code.let("tile", block + wave * blocks), counts)
            indices += tiles.rasterize(number, rows, columns, _PANEL)
            # The proofs that follow need the ranges, and cannot derive them from the quotients.
            *indices, row, column = (
                code.let("tile", simplify(ops.maximum(ops.minimum(index, count - 1), 0)))
                for index, count in zip(indices, [*counts[:-1], rows, columns], strict=True)
            )
            self._values.fixed = {axis.var: index for axis, index in zip(outer, indices, strict=True)}
            self._write_tile(
                self._values.span(contraction.rows, row, config.block_m),
                self._values.span(contraction.columns, column, config.block_n),
                factors,
            )

    def _write_tile(self, rows: Span, columns: Span, factors: Factors) -> None:
        code, config, graph = self._code, self._config, self._graph
        shape = rows.size, columns.size
        self._values.hoist([each for pair in factors for each in pair] or graph.reductions[0].operands)
        results = [var for each in graph.reductions for var in each.results]
        totals = [code.buffer("acc", var.dtype, shape, FRAGMENT) for var in results]
        for total, start in zip(totals, [start for each in graph.reductions for start in each.starts], strict=True):
            code.emit(self._values.filled(total, start, rows, columns, {}, is_zero_outside=False))

        steps = ceil_div(self._work.count(self._contraction.depth), config.block_k * config.splits)
        steps, step = ops.cast(self._values.index_type, steps), Var("k", self._values.index_type)
        loop = For(
            step, ops.like(step, 0), steps, seq(), ForKind.PIPELINED, annotations={tiles.NUM_STAGES: config.stages}
        )
        with code.nested(lambda body: loop.replace(body=body)):
            number = self._values.fixed[self._split.var] * steps + step
            depth = self._values.span(self._contraction.depth, number, config.block_k, config.splits)
            if factors:
                self._multiply(factors, totals, rows, columns, depth)
            else:
                self._update(totals, rows, columns, depth)
        held = dict(zip(results, totals, strict=True))
        code.emit(tiles.loop_nest(shape, lambda i, j: self._epilogue(held, rows, columns, i, j)))

    def _epilogue(self, totals: Mapping[Var, Buffer], rows: Span, columns: Span, i: Expr, j: Expr) -> Stmt:
        stores, point = self._graph.stores, rows.point(i) | columns.point(j)
        point |= {var: BufferLoad(each, (i, j)) for var, each in totals.items()}
        return self._values.stored(stores, point, ops.logical_and(rows.contains(i), columns.contains(j)))

    # Operands.

    def _staged(self, value: Expr, side: Span, depth: Span, is_k_major: bool, stride: int = 1) -> Buffer:
        """A shared tile of a value, at every `stride`-th position along k."""
        order = 1 if is_k_major else -1
        name = value.name.lower() if isinstance(value, Var) else "operand"
        tile = self._code.buffer(name, value.dtype, (side.size, depth.size // stride)[::order], "shared.dyn")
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
                tile = self._staged(var, side, depth, is_k_major, stride)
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
        a, is_a_k_major = self._operand(factors[0][0], rows, depth, FRAGMENT)
        rights = [self._operand(b, columns, depth, "shared.dyn") for _, b in factors]
        for (b, is_b_k_major), total in zip(rights, totals, strict=True):
            gemm = Gemm(a, b, indexing.whole(total), ops.as_expr(False), not is_a_k_major, is_b_k_major)
            self._accumulate(
                gemm.replace(precision="tf32") if a.buffer.dtype is FLOAT32 else gemm, rows, columns, depth
            )

    def _accumulate(self, gemm: Gemm, rows: Span, columns: Span, depth: Span) -> None:
        total, scale = gemm.c.buffer, self._scale
        # The tensor cores add float8 products with fewer bits than float32 has, so then too each step starts from zero.
        if scale is None and not gemm.a.buffer.dtype.is_float8:
            return self._code.emit(gemm)
        part = self._code.buffer("partial", total.dtype, total.shape, FRAGMENT)
        self._code.emit(gemm.replace(c=indexing.whole(part), clear=ops.as_expr(True)))

        def add(i: Expr, j: Expr) -> Stmt:
            term: Expr = BufferLoad(part, (i, j))
            if scale is not None:
                is_inside = ops.all_of([rows.contains(i), columns.contains(j), depth.contains(ops.as_expr(0))])
                value = self._values.at(scale, rows.point(i) | columns.point(j) | depth.point(0))
                term *= ops.if_then_else(is_inside, value, ops.const(0, FLOAT32))
            return assign(BufferLoad(total, (i, j)), BufferLoad(total, (i, j)) + term)

        return self._code.emit(tiles.loop_nest(total.shape, add))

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


def _reader(tile: Buffer, stride: int, is_k_major: bool) -> Callable[..., Expr]:
    return lambda row, k: BufferLoad(tile, (row, k // stride)[:: 1 if is_k_major else -1])
