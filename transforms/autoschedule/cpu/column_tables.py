"""Tables of what every row of a gather would compute again for each column, as the positions in an upsampling."""

from tir.ir import Var
from tir.transforms.autoschedule.cpu.point import Point, element
from tir.transforms.autoschedule.cpu.tasks import IterationRange, is_short
from tir.transforms.autoschedule.graph import Graph, parts_of


def with_column_tables(origin: Point, columns: IterationRange) -> Point:
    """Fill the tables for these columns, and give the point that reads them."""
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
