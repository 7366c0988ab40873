"""Reductions and normalisations: which way the vectors run, and how the rows are shared between tasks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tir.analysis.reduction_patterns import is_selection
from tir.analysis.symbols import variables
from tir.ir import EQ, GT, INT64, LT, Expr, Reducer, Var, ops, walk
from tir.runtime.processor import host_processor
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long
from tir.transforms.autoschedule.contraction import is_gemv
from tir.transforms.autoschedule.cpu.point import Point
from tir.transforms.autoschedule.cpu.row_passes import RowPasses
from tir.transforms.autoschedule.cpu.tasks import TASK_ITERATIONS, IterationRange, clamped, is_short, per_task, tasks
from tir.transforms.autoschedule.graph import Graph, Reduction
from tir.transforms.autoschedule.layout import ONE, in_memory_order, innermost, joined, widest, with_strides
from tir.transforms.autoschedule.splitting import cut_after, first_reductions, partials
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace

# With fewer tasks than this, long rows are split. It is no count of cores, so that no result depends on that.
_ENOUGH_TASKS = 32
_MIN_SHARE = 64
_WIDEST_BLOCK = 1024
_LARGEST_WINDOW = 27
# Rows that are read a few elements at a time must all stay in the cache, even if they fall in one of its sets.
_INTERLEAVED_ROWS = 8


class _Shape(NamedTuple):
    rows: list[Axis]
    columns: list[Axis]
    is_in_order: bool
    width: int | None  # How many rows are taken side by side, if the vectors run across them.


def write_reduction(graph: Graph, work: Workspace) -> list[Graph]:
    """Write the first loops of a graph that has reductions, and give the graphs of what is left to do."""
    if len({frozenset(each.axes) for each in graph.reductions}) > 1:
        first, rest = cut_after(graph, first_reductions(graph, graph.reductions[0].axes), work)
        return [first, rest] if rest else [first]
    graph, shape = _laid_out(graph, work)
    shares = _shares(graph, shape, work)
    if ops.constant_value(shares) == 1:
        work.rules.append(_rule(graph, shape))
        _write(graph, shape, work)
        return []
    graph, rest = cut_after(graph, first_reductions(graph, [axis.var for axis in shape.columns]), work)
    work.rules.append(_rule(graph, shape))
    share = Axis(Var("share", INT64), work.code.let("shares", shares))
    saves, combining = partials(graph, graph.reductions, [share, *shape.rows], share, work)
    saves = [replace(store, axes=tuple(axis.var for axis in shape.rows)) for store in saves]
    _write(with_strides(graph.with_stores(saves), work), shape, work, share)
    last = _Shape(shape.rows, [share], True, shape.width)
    combining = combining.in_order()  # There are too few shares to need a second level.
    _write(with_strides(combining.with_stores(graph.stores), work), last, work)
    return [rest] if rest else []


def _is_in_order(reduction: Reduction) -> bool:
    """Which of two equal candidates an argmax gives should not change with the size of its input."""
    return reduction.is_ordered or (is_selection(reduction.reducer) and not _breaks_ties(reduction.reducer))


def _breaks_ties(reducer: Reducer) -> bool:
    """Whether it orders the candidates by each of their values in turn."""
    ranked = variables(*(each for result in reducer.results for each in walk(result, LT, GT)))
    return reducer.results[0].contains(EQ) and len(reducer.left) > 1 and ranked.issuperset(reducer.left)


def _is_persistent(graph: Graph) -> bool:
    """Whether it goes over its rows again after a reduction."""
    has_element_stores = any(len(store.axes) == len(graph.axes) for store in graph.stores)
    return has_element_stores or any(graph.phases[each.results[0]] > 1 for each in graph.reductions)


def _is_window(graph: Graph, columns: Sequence[Axis], work: Workspace) -> bool:
    """Whether it is one pass over so few elements that all its loops can be written out, as in pooling."""
    is_few = (ops.constant_value(work.count(columns)) or 0) <= _LARGEST_WINDOW
    return is_few and all(is_short(axis.extent) for axis in columns) and not _is_persistent(graph)


def _rule(graph: Graph, shape: _Shape) -> str:
    if _is_persistent(graph):
        return "outer_persistent" if shape.width else "inner_persistent"
    return "gemv" if is_gemv(graph) else "reduction"


def _laid_out(graph: Graph, work: Workspace) -> tuple[Graph, _Shape]:
    main = (widest(graph, graph.loads.values(), work) or widest(graph, graph.stores, work))[0]
    ordered = next(filter(_is_in_order, graph.reductions), None)
    summed = (ordered or graph.reductions[0]).axes
    rows = in_memory_order([axis for axis in graph.axes if axis.var not in set(summed)], main, work)
    columns = [axis for var in summed for axis in graph.axes if axis.var is var]
    is_outer = innermost(graph, main, work) in {axis.var for axis in rows}
    is_contiguous = is_outer or (bool(rows) and main.strides.get(rows[-1].var) == ONE)
    graph, (rows, columns) = joined(graph, [rows, columns if ordered else in_memory_order(columns, main, work)], work)
    width, has_short_lines = None, is_short(columns[-1].extent)
    if rows and (is_outer or ordered or has_short_lines):
        is_interleaved = not (is_contiguous or has_short_lines)
        width = _INTERLEAVED_ROWS if is_interleaved else _block_width(graph, columns, bool(ordered), work)
        width = min(width, ops.constant_value(rows[-1].extent) or width)
    return graph, _Shape(rows, columns, ordered is not None, width)


def _block_width(graph: Graph, columns: Sequence[Axis], is_in_order: bool, work: Workspace) -> int:
    """Wide blocks read long runs. Narrow ones stay in the cache for another pass, and make more tasks."""
    if not _is_persistent(graph):
        return _WIDEST_BLOCK // 4 if is_in_order else _WIDEST_BLOCK
    fitting = host_processor().l2_bytes // 8 // max(work.sizes.estimate(work.count(columns)), 1)
    return max(64, min(fitting // 64 * 64, _WIDEST_BLOCK // 4))


def _shares(graph: Graph, shape: _Shape, work: Workspace) -> Expr:
    """Into how many parts to split each row."""
    if shape.is_in_order or (shape.rows and _is_persistent(graph)):
        return long(1)
    blocks = work.count(shape.rows)
    if shape.width:
        blocks = work.count(shape.rows[:-1]) * ceil_div(shape.rows[-1].extent, shape.width)
    wanted = long(_ENOUGH_TASKS) // at_least_one(blocks)
    length = work.count(shape.columns)
    bounds = (wanted, length // _MIN_SHARE, length * (shape.width or 1) // TASK_ITERATIONS)
    if any(ops.constant_value(bound) in (0, 1) for bound in bounds):
        return long(1)
    tasks_per_block = length * work.count(shape.rows) // TASK_ITERATIONS // at_least_one(blocks)
    worthwhile = ops.minimum(tasks_per_block, length // _MIN_SHARE)
    return clamped(ops.minimum(worthwhile, shape.columns[0].extent), 1, wanted)


def _write(graph: Graph, shape: _Shape, work: Workspace, share: Axis | None = None) -> None:
    code, (rows, columns, is_in_order, width) = work.code, shape
    spans, iterations = [IterationRange.whole(axis.extent) for axis in columns], work.count(columns)
    outer, across = (rows[:-1], rows[-1].extent) if width else (rows, long(1))
    iterations = iterations * ops.minimum(across, long(width or 1))
    # Short blocks are taken several to a task: along their own axis, and then along the others.
    cuts = [
        (share.extent if share else long(1), long(1)),
        (work.count(outer), per_task(work.count(columns) * across) if outer else long(1)),
        (across, per_task(iterations) * width if width else long(1)),
    ]
    with tasks(code, cuts) as (own_share, own_rows, strip):
        origin = Point(graph, code, {share.var: own_share.first} if share else {})
        if share:
            size = ceil_div(columns[0].extent, at_least_one(share.extent))
            first = code.let("first", ops.minimum(own_share.first * size, columns[0].extent))
            spans[0] = IterationRange(first, code.let("length", ops.minimum(size, columns[0].extent - first)))
        passes = RowPasses(graph, code, columns, spans)
        scratch = {} if width else passes.scratch_rows()
        with own_rows.iterations(code, "row") as row:
            point = origin.moved(outer, row)
            if width and _is_window(graph, columns, work):
                with strip.iterations(code, "window", is_rolled=False) as window:
                    passes.along_row(point.moved(rows[-1:], window), {}, is_in_order=True)
            elif width:
                with strip.pieces(code, "block", width) as (_, block):
                    passes.across_rows(point, rows[-1], block, width)
            else:
                passes.along_row(point, scratch, is_in_order)
