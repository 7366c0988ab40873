"""Reductions, and the normalisations that go over their rows again: how many kernels, and the plan of each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tir.ir.target import WARP_SIZE, gpu_of
from tir.transforms.autoschedule.gpu.machine import MAX_THREADS, VECTOR_BYTES
from tir.ir import INT32, INT64, Var, ops
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.code import at_least_one, ceil_div, long, power_of_two_above
from tir.transforms.autoschedule.contraction import is_gemv
from tir.transforms.autoschedule.gpu.inner_plans import plan_inner
from tir.transforms.autoschedule.gpu.outer_plans import plan_outer
from tir.transforms.autoschedule.gpu.persistent import tile_reduction, write_persistent
from tir.transforms.autoschedule.gpu.persistent_configs import LONG_LENGTHS, RowConfig, RowShape, best_row_configs
from tir.transforms.autoschedule.gpu.resident_plans import LEAST_THREADS, plan_resident
from tir.transforms.autoschedule.gpu.row_kernel import RowKernel
from tir.transforms.autoschedule.gpu.row_plans import plan_in_order
from tir.transforms.autoschedule.gpu.row_shapes import Plan, Rows
from tir.transforms.autoschedule.gpu.staged_kernel import StagedKernel
from tir.transforms.autoschedule.gpu.staging import find_staging, plan_staged
from tir.transforms.autoschedule.gpu.symbolic_plans import plan_symbolic
from tir.transforms.autoschedule.graph import Graph, parts_of
from tir.transforms.autoschedule.layout import (
    Run, accesses_of, in_memory_order, innermost, joined, reach, vector_lanes, widest,
)  # fmt: skip
from tir.transforms.autoschedule.online import with_online_reductions
from tir.transforms.autoschedule.splitting import cut_after, first_reductions, partials
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.workspace import Workspace

# Running totals for each column take registers too.
_ELEMENTS_WITH_COLUMN_TOTALS = 16
_WORKING_REGISTERS = 32  # Of a thread, beside those that hold its row and its totals.
_LONGEST_RESIDENT = 32 * MAX_THREADS
_MOST_BYTES_FOR_A_LARGE_BLOCK = 20  # Of a thread's totals, each of which goes through shared memory.
_COMBINING_TEAMS = Plan(WARP_SIZE, 16, groups=16, is_outer=True, is_streamed=True)
_COMBINING_ALONG = Plan(8 * WARP_SIZE, 4, is_streamed=True)


def write_reduction(graph: Graph, work: Workspace) -> list[Graph]:
    """Write the first kernels of a graph that has reductions, and give the graphs of what is left to do."""
    main = widest(graph, graph.loads.values(), work) or widest(graph, graph.stores, work)
    fastest = innermost(graph, main[0], work)
    directions = list({frozenset(each.axes): each for each in graph.reductions}.values())
    leading = next((each for each in directions if fastest in set(each.axes)), directions[0])
    summed = set(leading.axes)
    rows = in_memory_order([axis for axis in graph.axes if axis.var not in summed], main[0], work)
    columns = [axis for axis in graph.axes if axis.var in summed]
    if leading.is_ordered:
        columns = [axis for var in leading.axes for axis in columns if axis.var is var]
    else:
        columns = in_memory_order(columns, main[0], work)
    is_outer = bool(rows) and fastest is not None and fastest not in summed
    graph, (rows, columns) = joined(graph, [rows, columns], work)
    if len(directions) > 1:
        return _write_both_ways(graph, rows, columns, work)
    is_known = work.sizes.is_known(work.count(columns))
    staging = find_staging(graph, columns, work) if is_known and not is_outer else None
    if staging and (plan := plan_staged(graph, staging, work)):
        StagedKernel(graph, staging, plan, work).write(_rule(graph, is_outer, bool(_kept_bytes(graph, work))))
        return []
    is_ordered = leading.is_ordered
    shape = _rows(graph, rows, columns, is_outer, work, has_lanes=not (is_outer and is_ordered))
    if is_ordered:
        plan = plan_in_order(shape, is_outer)
    elif is_outer:
        plan = plan_outer(shape, work)
    else:
        plan = (plan_inner if is_known else plan_symbolic)(shape, work, may_use_shared=len(columns) == 1)
    may_be_tiled = rows and shape.kept_bytes and not (is_ordered or is_outer or shape.is_narrow)
    if may_be_tiled and (config := _tile_config(graph, shape, plan, work)):
        write_persistent(graph, rows, columns, config, work)
        return []
    if plan.is_streamed and not plan.keeps_in_shared:
        graph = with_online_reductions(graph)
    if plan.splits is None:
        RowKernel(graph, rows, columns, plan, work).write(_rule(graph, is_outer, bool(shape.kept_bytes)))
        return []
    reductions = first_reductions(graph, [axis.var for axis in columns])
    first, rest = cut_after(graph, reductions, work)
    _write_split(first, rows, columns, plan, _rule(graph, is_outer, is_persistent=False), work)
    return [rest] if rest else []


def _tile_config(graph: Graph, rows: Rows, plan: Plan, work: Workspace) -> RowConfig | None:
    """That of the tile program, if it is chosen over `plan`. It is the default where a row is too long for a block."""
    is_long = plan.is_streamed or (isinstance(plan.threads, int) and plan.threads > MAX_THREADS // 2)
    # With nothing to store along the row, an online reduction reads it once anyway.
    is_long &= plan.splits is None and any(len(each.axes) == len(graph.axes) for each in graph.stores)
    length = ops.constant_value(rows.length)
    if length is None and is_long and work.sizes.is_known(rows.length):
        length = work.sizes.round_up(rows.length, LONG_LENGTHS, ())  # Each bound costs a build.
    if not (length and all(map(tile_reduction, graph.reductions))):
        return None
    moved = sum(each.place.dtype.bytes for each in widest(graph, accesses_of(graph), work))
    passes = max(graph.phases.values()) + 1
    shape = RowShape(max(work.sizes.estimate(rows.number), 1), length, rows.lanes, rows.kept_bytes, moved, passes)
    candidates: list[Candidate[Any]] = [*best_row_configs(shape, gpu_of(work.target))]
    is_default = is_long and candidates and candidates[0].config.cluster > 1
    candidates.insert(1 if is_default else 0, Candidate(None))
    return work.choose(candidates)  # type: ignore[no-any-return]


def _rule(graph: Graph, is_outer: bool, is_persistent: bool) -> str:
    if is_persistent:
        return "outer_persistent" if is_outer else "inner_persistent"
    return "gemv" if is_gemv(graph) else "reduction"


def _rows(
    graph: Graph, rows: Sequence[Axis], columns: Sequence[Axis], is_outer: bool, work: Workspace, has_lanes: bool = True
) -> Rows:
    main, length, kept_bytes = widest(graph, accesses_of(graph), work), work.count(columns), _kept_bytes(graph, work)
    # Only a long row is streamed, and can have its rest taken by itself.
    is_lone_row = not rows and len(columns) == 1 and not work.sizes.is_sure(length <= _LONGEST_RESIDENT)
    run = Run(main, (rows if is_outer else columns)[-1], is_lone_row and work.sizes.holds(length > _LONGEST_RESIDENT))
    (lanes,) = vector_lanes(graph, [run], VECTOR_BYTES, work) if has_lanes else [1]
    reads = [var.dtype.bytes for var, load in graph.loads.items() if load in main] or [1]
    totals = sum(len(each.results) for each in graph.reductions)
    along = {axis.var for axis in columns}
    broadcast = sum(load not in main and along <= reach(graph, load) for load in graph.loads.values())
    return Rows(work.count(rows), length, lanes, len(reads), sum(reads), kept_bytes, broadcast, totals, graph.is_costly)


def _kept_bytes(graph: Graph, work: Workspace) -> int:
    """What a later pass over a row needs again of each element. It is 0 only if there is no such pass."""
    main = widest(graph, accesses_of(graph), work)
    wide_stores = [store for store in graph.stores if len(store.axes) == len(graph.axes)]
    parts = parts_of(*wide_stores, *(each for each in graph.reductions if graph.phases[each.results[0]] > 1))
    reduced = {var for each in graph.reductions for var in each.results}
    kept = sum(var.dtype.bytes for var in graph.needed(parts, reduced) if graph.loads.get(var) in main)
    return max(kept, 1) if graph.phase_of(*parts) > 0 else 0


def _write_split(graph: Graph, rows: list[Axis], columns: list[Axis], plan: Plan, rule: str, work: Workspace) -> None:
    """Blocks share each row, and a second kernel combines their results, in an order that is always the same."""
    assert plan.splits is not None
    last = _plan_to_combine_across(graph, plan, work) if plan.is_outer else _COMBINING_ALONG
    share = Axis(Var("split", INT64), work.code.let("splits", plan.splits))
    plan = plan._replace(splits=share.extent)
    stores, combining = partials(
        graph, graph.reductions, [share, *rows] if plan.is_outer else [*rows, share], share, work
    )
    stores = [replace(store, axes=tuple(axis.var for axis in rows)) for store in stores]
    RowKernel(graph.with_stores(stores), rows, columns, plan, work).write(rule, share)
    RowKernel(combining.with_stores(graph.stores), rows, [share], last, work).write(rule)


def _plan_to_combine_across(graph: Graph, first: Plan, work: Workspace) -> Plan:
    """Enough threads to read all of a row's partial results at once. Few rows have many, and many rows have few."""
    assert first.splits is not None
    splits, items = work.sizes.value(first.splits), 8
    most = 4 * WARP_SIZE if graph.reduced_bytes <= _MOST_BYTES_FOR_A_LARGE_BLOCK else WARP_SIZE
    if splits is None and isinstance(first.groups, int):
        # The teams are as large as the call turns out to need, and a block has as many as fit.
        needed = ops.minimum(at_least_one(ceil_div(first.splits, items // 2)), long(WARP_SIZE))
        ranks = work.code.let("ranks", ops.cast(INT32, needed))
        return Plan(ranks, items, work.code.let("groups", 2 * LEAST_THREADS // ranks), is_outer=True, is_streamed=True)
    threads = most if splits is None else min(power_of_two_above(-(-splits // items)), most)
    return Plan(threads, items, groups=max(8, LEAST_THREADS // threads), is_outer=True, is_streamed=True)


def _write_both_ways(graph: Graph, rows: list[Axis], columns: list[Axis], work: Workspace) -> list[Graph]:
    """Reductions along the rows and across them, as in the gradient of a layer norm, with one read of the inputs."""
    along = {axis.var for axis in columns}
    across = [each for each in graph.reductions if set(each.axes) != along]
    column_stores = [store for store in graph.stores if set(store.axes) == along]
    other_stores = [store for store in graph.stores if store not in column_stores]
    across_results = {var for each in across for var in each.results}
    before = graph.needed(parts_of(*other_stores, *across))
    length, capacity = work.count(columns), _ELEMENTS_WITH_COLUMN_TOTALS * MAX_THREADS // 2
    bound = work.sizes.round_up(length, [1 << shift for shift in range(capacity.bit_length())], coarse=())
    if bound is None or across_results.intersection(before):
        first, rest = cut_after(graph, first_reductions(graph, graph.reductions[0].axes), work)
        return [first, rest] if rest else [first]
    shape = _rows(graph, rows, columns, False, work)
    plan = plan_resident(shape, bound, _ELEMENTS_WITH_COLUMN_TOTALS, work)
    assert isinstance(plan.threads, int) and isinstance(plan.groups, int)
    column_bytes = shape.read_bytes * plan.row_items + sum(var.dtype.bytes for var in across_results)
    registers = plan.items * plan.lanes * column_bytes // 4 + _WORKING_REGISTERS
    resident = max(1, min(4, gpu_of(work.target).registers // (registers * plan.threads * plan.groups)))
    blocks = at_least_one(
        ops.minimum(
            ceil_div(work.count(rows), plan.rows_per_block), long(resident * gpu_of(work.target).multiprocessors)
        )
    )
    # The next kernel may ask about this extent, and so it cannot be a let, which the questions would come before.
    team = Axis(Var("team", INT64), blocks * plan.groups)
    saves, combining = partials(graph, across, [team, *columns], team, work)
    kernel = RowKernel(Graph(graph.axes, graph.definitions, tuple(other_stores)), rows, columns, plan, work)
    kernel.write_with_column_totals("inner_outer_persistent", across, saves, team, resident)
    last = combining.with_stores(column_stores)
    if plan.groups > 1:  # So many teams may need more than one kernel to combine them.
        return [last]
    RowKernel(last, columns, [team], _COMBINING_TEAMS, work).write("inner_outer_persistent")
    return []
