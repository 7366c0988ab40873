"""Taking rows through one pass for each round of reductions, and a last one for the stores, while they are in cache."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir.ir import INT64, Buffer, Expr, ForKind, Var, ops
from tir.ir.tiles import update
from tir.transforms.autoschedule.code import Code, ceil_div, long
from tir.transforms.autoschedule.cpu.long_sums import MAX_LANES, LongSums
from tir.transforms.autoschedule.cpu.point import Point, Wanted, element
from tir.transforms.autoschedule.cpu.tasks import IterationRange, is_short
from tir.transforms.autoschedule.graph import Graph, Reduction, is_slow, parts_of
from tir.transforms.autoschedule.stages import Axis

# This many vectors of accumulators hide the latency of an addition.
_ACCUMULATORS = 4
# Lines that are read side by side are so many streams for the prefetcher. Only cheap terms wait for memory.
_JAMMED_LINES, _MAX_JAMMED_VALUES = 4, 8


class RowPasses:
    """`columns` are the reduced axes, and `spans` the part of each that this task takes."""

    def __init__(self, graph: Graph, code: Code, columns: Sequence[Axis], spans: Sequence[IterationRange]) -> None:
        self._code, self._columns, self._spans = code, columns, spans
        rounds: dict[int, list[Reduction]] = {}
        for reduction in graph.reductions:
            rounds.setdefault(graph.phases[reduction.results[0]], []).append(reduction)
        self._rounds = [rounds[phase] for phase in sorted(rounds)]
        self._element_stores = [each for each in graph.stores if columns[0].var in set(each.axes)]
        self._row_stores = [each for each in graph.stores if each not in self._element_stores]
        self._kept = [self._worth_keeping(graph, position) for position in range(len(self._rounds))]

    def scratch_rows(self) -> dict[Var, Buffer]:
        """Room for the costly values that one pass along a row leaves for a later one."""
        shape = [axis.extent for axis in self._columns]
        kept = dict.fromkeys(var for group in self._kept for var in group)
        return {var: self._code.buffer(f"{var.name}_row", var.dtype, shape, "global") for var in kept}

    def along_row(self, row: Point, scratch: dict[Var, Buffer], is_in_order: bool) -> None:
        """One row, whose neighbouring elements are the lanes."""
        code, last = self._code, self._columns[-1]
        waiting = {var: element(buffer, *(axis.var for axis in self._columns)) for var, buffer in scratch.items()}
        for reductions, kept in zip(self._rounds, self._kept, strict=True):
            saved = {var: waiting.pop(var) for var in kept if var in waiting}
            wanted = [*_operands(reductions), *saved]
            lanes = 1 if is_in_order else self._total_lanes(row, wanted)
            totals = self._totals(reductions, lanes)
            starts = row.values([start for each in reductions for start in each.starts])
            with code.loop("lane", long(lanes), ForKind.VECTORIZED) as lane:
                for total, start in zip(totals.values(), starts, strict=True):
                    code.store(element(total, lane), start)
            long_sums = LongSums(code, reductions, totals, long(lanes), self._iterations(lanes))
            parts = functools.partial(long_sums.parts, is_all=len(self._columns) == 1)
            with self._lines(row, len(self._columns) - 1) as line:
                for point, lane in line.sweep(wanted, last, self._spans[-1], lanes, parts):
                    self._accumulate(point, reductions, totals, lane)
                    for var, place in saved.items():
                        code.store(*point.values([place, var]))
                if len(self._columns) > 1:  # What does not fill a vector adds up over the lines.
                    long_sums.count(self._spans[-1].length % lanes)
            long_sums.finish()
            while lanes := lanes // 2:
                with code.loop("lane", long(lanes), ForKind.VECTORIZED) as lane:
                    for each in reductions:
                        low, high = ([element(totals[var], at) for var in each.results] for at in (lane, lane + lanes))
                        # Lanes fill from the first, so this way round an empty one never replaces a NaN.
                        mirrored = each.reducer.replace(left=each.reducer.right, right=each.reducer.left)
                        code.emit(update(mirrored, low, high))
            row = row.reading(saved, last)
            row.known |= {var: code.let(var.name, element(total, 0)) for var, total in totals.items()}
        if self._element_stores:
            with self._lines(row, len(self._columns) - 1) as line:
                for point, _ in line.sweep(self._element_stores, last, self._spans[-1]):
                    point.store(self._element_stores)
        row.store(self._row_stores)

    def across_rows(self, block: Point, axis: Axis, span: IterationRange, width: int) -> None:
        """A span of at most `width` rows along `axis`, which are the lanes. Each row is read in order."""
        code = self._code

        def sweep(start: Point, wanted: Wanted) -> Iterator[Point]:
            return (point for point, _ in start.sweep(wanted, axis, span, start.lanes(wanted, axis)))

        for reductions in self._rounds:
            totals, starts = self._totals(reductions, width), [start for each in reductions for start in each.starts]
            places = {var: element(total, axis.var - span.first) for var, total in totals.items()}
            for point in sweep(block, starts):
                for place, start in zip(places.values(), starts, strict=True):
                    code.store(*point.values([place, start]))
            long_sums = LongSums(code, reductions, totals, span.length, self._iterations(1))
            for line, *others in self._line_groups(block, _operands(reductions), axis, long_sums):
                for point in sweep(line, _operands(reductions)):
                    row = point.known[axis.var]
                    for each in (point, *(replace(other, known=other.known | {axis.var: row}) for other in others)):
                        self._accumulate(each, reductions, totals, row - span.first)
            long_sums.finish()
            block = block.reading(places, axis)
        if self._element_stores:
            with self._lines(block, len(self._columns)) as line:
                for point in sweep(line, self._element_stores):
                    point.store(self._element_stores)
        if self._row_stores:
            for point, _ in block.sweep(self._row_stores, axis, span):
                point.store(self._row_stores)

    def _line_groups(self, block: Point, wanted: list[Expr], axis: Axis, long_sums: LongSums) -> Iterator[list[Point]]:
        """The loops over all the columns. The last is unrolled, to be jammed into the loop along `axis`."""
        code, last, span = self._code, self._columns[-1], self._spans[-1]
        is_cheap = len(block.graph.needed(wanted, block.known)) <= _MAX_JAMMED_VALUES and block.is_regular(wanted, axis)
        with self._lines(block, len(self._columns) - 1) as outer, long_sums.blocks(span) as part:
            if is_cheap and not is_short(part.length):
                with IterationRange.whole(part.length // _JAMMED_LINES).iterations(code, "lines") as group:
                    first = part.first + group * _JAMMED_LINES
                    yield [outer.moved([last], first + offset) for offset in range(_JAMMED_LINES)]
                rest = part.length % _JAMMED_LINES
                part = IterationRange(part.first + part.length - rest, rest)
            if ops.constant_value(part.length) != 0:
                with part.iterations(code, last.var.name) as position:
                    yield [outer.moved([last], position)]

    @contextlib.contextmanager
    def _lines(self, point: Point, count: int) -> Iterator[Point]:
        """The loops over the first `count` columns. Nothing is read for a row that has no elements."""
        with contextlib.ExitStack() as loops:
            loops.enter_context(self._code.when(ops.all_of(span.length > 0 for span in self._spans[count:])))
            for axis, span in zip(self._columns[:count], self._spans, strict=False):
                point = point.moved([axis], loops.enter_context(span.iterations(self._code, axis.var.name)))
            yield point

    def _iterations(self, lanes: int) -> Expr:
        *outer, last = (span.length for span in self._spans)
        return ops.product([*outer, ceil_div(last, lanes)], INT64)

    def _totals(self, reductions: Sequence[Reduction], count: int) -> dict[Var, Buffer]:
        return {var: self._code.buffer(var.name, var.dtype, [count]) for each in reductions for var in each.results}

    def _accumulate(self, point: Point, reductions: Sequence[Reduction], totals: dict[Var, Buffer], at: Expr) -> None:
        for each in reductions:
            places = [element(totals[var], at) for var in each.results]
            self._code.emit(update(each.reducer, places, point.values(each.operands)))

    def _total_lanes(self, row: Point, wanted: Sequence[Expr]) -> int:
        """Several registers, unless that would leave much of a row to the scalar loop at its end."""
        last = self._columns[-1]
        lanes, length = row.lanes(wanted, last), ops.constant_value(last.extent)
        if not row.is_regular(wanted, last):
            return lanes
        if length is None:
            return min(2 * lanes, MAX_LANES)
        is_long = length >= 4 * _ACCUMULATORS * lanes
        return min(_ACCUMULATORS * lanes if is_long else lanes, MAX_LANES)

    def _worth_keeping(self, graph: Graph, position: int) -> list[Var]:
        """The values of one pass that a later one uses, and that take a function or a division to compute."""
        last, totals = self._columns[-1].var, {var for each in graph.reductions for var in each.results}
        later = parts_of(*self._element_stores, *(each for group in self._rounds[position + 1 :] for each in group))
        now = graph.needed(_operands(self._rounds[position]), totals)
        computed = {var for var in now if var not in graph.loads and last in graph.axes_of(var)}
        users = graph.needed(later, computed | totals)
        used = [*graph.values_in(later), *(var for user in users for var in graph.inputs[user])]

        def is_costly(var: Var) -> bool:
            parts = [graph.definitions[each] for each in graph.needed([var], totals) if each in computed]
            return any(map(is_slow, parts))

        return [var for var in dict.fromkeys(used) if var in computed and is_costly(var)]


def _operands(reductions: Sequence[Reduction]) -> list[Expr]:
    return [operand for each in reductions for operand in each.operands]
