"""Choosing the rule for a graph."""

import functools

from tir.ir.target import gpu_of
from tir.transforms.autoschedule.contraction import find_contraction, find_pair, find_reuse, laid_out
from tir.transforms.autoschedule.gpu.factors import find_block_scaled, narrow_factors, with_scale_in_epilogue
from tir.transforms.autoschedule.gpu.gemm import write_gemm
from tir.transforms.autoschedule.gpu.gemm_configs import SCALAR
from tir.transforms.autoschedule.gpu.matmul import write_block_scaled_gemm, write_gemm_pair, write_matmul
from tir.transforms.autoschedule.gpu.pointwise import write_pointwise
from tir.transforms.autoschedule.gpu.reduction import write_reduction
from tir.transforms.autoschedule.gpu.skinny_gemms import as_gemvs, fills_a_tile, find_skinny, is_tiny, with_unit_row
from tir.transforms.autoschedule.gpu.sliding_windows import write_sliding_windows
from tir.transforms.autoschedule.gpu.transpose import write_transpose
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.layout import joined_in_store_order, with_strides
from tir.transforms.autoschedule.splitting import by_stored_axes, cut_after
from tir.transforms.autoschedule.workspace import Workspace


def write_graph(whole: Graph, work: Workspace) -> None:
    """Add the kernels of a graph to the workspace's code."""
    for part in by_stored_axes(whole):
        for rest in _write_first_kernels(with_strides(part, work), work):
            if work.sizes.is_known(work.count(rest.axes)):
                write_graph(rest, work)
            else:  # The kernels so far are not repeated for its questions.
                work.write_variants(functools.partial(write_graph, rest))


def _write_first_kernels(graph: Graph, work: Workspace) -> list[Graph]:
    """The result is the graphs of what is left to do."""
    if not graph.reductions:
        graph = joined_in_store_order(graph, work)
        if not write_transpose(graph, work):
            write_pointwise(graph, work)
        return []
    gpu = gpu_of(work.target)
    if pair := find_pair(graph):
        if (rest := write_gemm_pair(graph, pair, work)) is not None:
            return rest
        return [each for each in cut_after(graph, graph.reductions[:1], work) if each]
    graph = with_unit_row(with_scale_in_epilogue(graph, gpu), work)
    scaled = find_block_scaled(graph, gpu)
    if scaled and (rest := write_block_scaled_gemm(graph, *scaled, work)) is not None:
        return rest
    if contraction := find_contraction(graph):
        if skinny := find_skinny(graph, contraction, work):
            if (rest := write_sliding_windows(graph, work)) is not None:
                return rest
            return as_gemvs(graph, skinny, work) or write_reduction(graph, work)
        if narrow_factors(graph, contraction, gpu) or not is_tiny(contraction, work):
            return write_matmul(graph, contraction, work)
    elif (tiled := find_reuse(graph)) and fills_a_tile(tiled, work):
        return write_gemm(*laid_out(graph, tiled, work), (), SCALAR, work)
    elif (rest := write_sliding_windows(graph, work)) is not None:
        return rest
    return write_reduction(graph, work)
