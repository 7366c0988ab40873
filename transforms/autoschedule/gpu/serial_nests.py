"""Marking the kernels that leave much work to few threads. The mark says why, and `build` warns with it."""

from collections.abc import Sequence

from tir.analysis.symbols import defined_symbols, variables
from tir.ir import DeviceRegion, For, Node, Stmt, rewrite, walk
from tir.ir.function import NEARLY_SERIAL
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.independence import Independence
from tir.transforms.autoschedule.nests import longest_nest, point_count

_FEW_THREADS, _MANY_ITERATIONS = 1024, 1 << 13


def _marked(kernels: Stmt, threads: float, cause: str, at: Node) -> Stmt:
    text = f"this nest runs on {'one GPU thread' if threads == 1 else f'only {threads} GPU threads'}: {cause}"
    return rewrite(kernels, {DeviceRegion: lambda each: each.replace(attrs={**each.attrs, NEARLY_SERIAL: text}).at(at)})


def marked_if_ordered(kernels: Stmt, graph: Graph) -> Stmt:
    """For the kernels of a graph, in which a reduction that keeps its order has one thread for each result."""
    for reduction in (each for each in graph.reductions if each.is_ordered):
        reduced = set(reduction.axes)
        threads = point_count([axis.extent for axis in graph.axes if axis.var not in reduced])
        length = point_count([axis.extent for axis in graph.axes if axis.var in reduced])
        if 0 < threads < _FEW_THREADS and length >= _MANY_ITERATIONS:
            cause = "a float reduction in plain loops keeps its order. Write it as a T.block with a reduce axis"
            return _marked(kernels, threads, cause, reduction.results[0])
    return kernels


def marked_if_dependent(kernel: Stmt, nest: Stmt, parallel: Sequence[For]) -> Stmt:
    """For the fallback, which has one thread for each iteration of the `parallel` loops of a nest."""
    threads = point_count([loop.extent for loop in parallel])
    # Nothing says that a loop is long if the data or an outer loop give its extent.
    loops, inner = list(walk(nest, For)), defined_symbols(nest)
    uncertain = [each for each in loops if not (each.extent.is_pure and variables(each.extent).isdisjoint(inner))]
    skipped = {*parallel, *uncertain}
    if not 0 < threads < _FEW_THREADS or longest_nest(nest, skipped) < _MANY_ITERATIONS:
        return kernel
    longest = max((loop for loop in loops if loop not in skipped), key=lambda loop: longest_nest(loop, skipped))
    found = Independence(longest).dependence([longest.var])
    cause = found.reason if found else "no rule takes its form, and only the outermost loops can then be parallel"
    cause = f"the loop over `{longest.var.name}` is serial: {cause}"
    return _marked(kernel, threads, cause, found.at if found else longest)
