"""Elementwise work on the CPU, in tiles where an input runs along another axis than the output."""

from tir.ir import Var, ops
from tir.transforms.autoschedule.code import long
from tir.transforms.autoschedule.cpu.point import Point, element
from tir.transforms.autoschedule.cpu.tasks import TASK_ITERATIONS, IterationRange, is_short, per_task, tasks
from tir.transforms.autoschedule.graph import Graph, parts_of
from tir.transforms.autoschedule.layout import transposed_loads
from tir.transforms.autoschedule.workspace import Workspace

_SIDE, _MAX_TILES = 64, 8  # Of a transpose.


def write_pointwise(graph: Graph, work: Workspace) -> None:
    work.rules.append("pointwise")
    code, origin = work.code, Point(graph, work.code)
    if not graph.axes:
        origin.store(graph.stores)
        return
    *outer, last = graph.axes
    cuts = [(work.count(outer), per_task(last.extent) if outer else 1), (last.extent, TASK_ITERATIONS)]
    lanes = 1 if is_short(last.extent) else None
    with tasks(code, cuts) as (rows, columns):
        origin = _with_column_tables(origin, columns)
        with rows.iterations(code, "row", is_rolled=lanes is None) as row:
            for point, _ in origin.moved(outer, row).sweep(graph.stores, last, columns, lanes):
                point.store(graph.stores)


def write_transpose(graph: Graph, work: Workspace) -> bool:
    """Say whether the rule applies, and if so write the loops."""
    read, transposed = transposed_loads(graph, work)
    if read is None or len(transposed) > _MAX_TILES or is_short(read.extent) or is_short(graph.axes[-1].extent):
        return False
    work.rules.append("transpose")
    code, written = work.code, graph.axes[-1]
    batch = [axis for axis in graph.axes[:-1] if axis is not read]
    height, width = (min(ops.constant_value(axis.extent) or _SIDE, _SIDE) for axis in (written, read))
    # A task is a strip of tiles, so that what it writes is long runs.
    strip = per_task(long(width * height)) * height
    together = per_task(read.extent * written.extent)
    cuts = [(work.count(batch), together), (read.extent, long(width)), (written.extent, strip)]
    with tasks(code, cuts) as (matrices, along_read, along_strip):
        tiles = {var: code.buffer(f"{var.name}_tile", var.dtype, (height, width), "global") for var in transposed}
        with (
            matrices.iterations(code, "matrix") as matrix,
            along_strip.pieces(code, "tile", height) as (_, along_written),
        ):
            origin = Point(graph, code).moved(batch, matrix)
            places = {
                var: element(tile, written.var - along_written.first, read.var - along_read.first)
                for var, tile in tiles.items()
            }
            with along_written.iterations(code, "line") as line:
                for point, _ in origin.moved([written], line).sweep(list(transposed), read, along_read):
                    for var, place in places.items():
                        code.store(*point.values([place, var]))
            with along_read.iterations(code, "line") as line:
                start = origin.moved([read], line).reading(places, written)
                for point, _ in start.sweep(graph.stores, written, along_written):
                    point.store(graph.stores)
    return True


def _with_column_tables(origin: Point, columns: IterationRange) -> Point:
    """The point that reads from tables what each row of a gather would compute again, as in an upsampling."""
    graph, code, last = origin.graph, origin.code, origin.graph.axes[-1]
    if not (values := _worth_a_table(graph)):
        return origin
    tables = {var: code.buffer(f"{var.name}_table", var.dtype, [columns.length], "global") for var in values}
    places = {var: element(table, last.var - columns.first) for var, table in tables.items()}
    for point, _ in origin.sweep(values, last, columns, lanes=1):
        for var, place in places.items():
            code.store(*point.values([place, var]))
    return origin.reading(places, last)


def _worth_a_table(graph: Graph) -> list[Var]:
    """The computed values of a column that the rows use. A gather runs in scalar code, where a load is cheaper."""
    last = graph.axes[-1]
    of_column = [var for var in graph.definitions if graph.axes_of(var) == {last.var}]
    of_points = {var: each for var, each in graph.definitions.items() if graph.axes_of(var) > {last.var}}
    indices = [index for var, load in graph.loads.items() if var in of_points for index in load.place.indices]
    # An index of integer arithmetic alone may turn out affine, as a flip's does, and is then read in vectors.
    opaque = {var for var in of_column if var in graph.loads or var.dtype.is_float}
    if is_short(last.extent) or opaque.isdisjoint(graph.needed(indices)):
        return []
    used = set(graph.values_in(parts_of(*of_points.values(), *graph.stores)))
    return [var for var in of_column if var in used and var not in graph.loads]
