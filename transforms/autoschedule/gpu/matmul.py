"""The rule for GEMMs: which operands are stored first, and which configs the kernel may have."""

from collections.abc import Sequence

from tir.ir import FLOAT32, INT32, Call, DType, Expr, Var, ops, structural_equal, walk
from tir.ir.target import gpu_of
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.contraction import Contraction, find_pair, laid_out
from tir.transforms.autoschedule.gpu.factors import (
    narrow_factors, scalar_factors, with_accumulator, with_packed_factors,
)  # fmt: skip
from tir.transforms.autoschedule.gpu.gemm import moved_load, with_needless_guards_after_loads, write_gemm
from tir.transforms.autoschedule.gpu.gemm_configs import SCALAR, UNALIGNED, GemmConfig, GemmShape, best_configs
from tir.transforms.autoschedule.gpu.gemm_epilogue import Epilogue
from tir.transforms.autoschedule.gpu.machine import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES
from tir.transforms.autoschedule.gpu.skinny_gemms import find_skinny
from tir.transforms.autoschedule.graph import Graph, calls_function, parts_of
from tir.transforms.autoschedule.layout import ONE, accesses_of, flat_stride, innermost, period_of, widest
from tir.transforms.autoschedule.stages import is_true
from tir.transforms.autoschedule.workspace import Workspace

Pair = tuple[Expr, Expr]

_MIN_REUSE = 128  # With fewer rows on the other side, an operand is read only once anyway.
_MAX_BLOCK_K = 256
_SMALL_SIDE = 512  # What symbolic sizes are planned for, where they turn out too small to fill the GPU.
# What expected sizes are rounded up to. Each bound costs a build, so only short sides have more than one to a doubling.
_BATCHES = tuple(1 << shift for shift in range(63))
_SIDES, _DEPTHS = (16, 32, 48, 64, 96, *_BATCHES[7:]), _BATCHES[8:]


def write_matmul(graph: Graph, contraction: Contraction, work: Workspace) -> list[Graph]:
    """Write the GEMM's kernel, or else those that must come first, and give the graphs of what is left to do."""
    (graph, contraction), gpu = laid_out(graph, contraction, work), gpu_of(work.target)
    graph = with_needless_guards_after_loads(graph)
    if not (factors := narrow_factors(graph, contraction, gpu)):
        return _write_without_tensor_cores(graph, contraction, work)
    sides = contraction, contraction.transposed()
    are_packed = [_gains_from_packing(graph, *each, work) for each in zip(factors, sides, strict=True)]
    if any(are_packed):
        return with_packed_factors(graph, contraction, factors, are_packed, work)
    graph = with_accumulator(graph, contraction.product.reduction, _accumulator_type(factors))
    return write_gemm(graph, contraction, [factors], _config(graph, contraction, [factors], work), work)


def _write_without_tensor_cores(graph: Graph, contraction: Contraction, work: Workspace) -> list[Graph]:
    if not (factors := scalar_factors(graph, contraction)):
        return write_gemm(graph, contraction, (), SCALAR, work)
    config = _config(graph, contraction, [factors], work, uses_tensor_cores=False)
    return write_gemm(graph, contraction, [factors], config, work)


def write_gemm_pair(graph: Graph, pair: tuple[Contraction, Contraction], work: Workspace) -> list[Graph] | None:
    """Two GEMMs that share an operand, as in SwiGLU, in one kernel. None if they are better taken one by one."""
    gpu = gpu_of(work.target)
    sides = [{frozenset(axis.var for axis in axes) for axes in (each.rows, each.columns)} for each in pair]
    if sides[0] != sides[1] or not all(narrow_factors(graph, each, gpu) for each in pair):
        return None
    if find_skinny(graph, pair[0], work):
        return None
    graph, contraction = laid_out(graph, pair[0], work)
    graph, rows = with_needless_guards_after_loads(graph), contraction.rows[0].var
    oriented = [each if rows in graph.axes_of(each.product.a) else each.transposed() for each in find_pair(graph) or ()]
    factors = [found for each in oriented if (found := narrow_factors(graph, each, gpu))]
    shares_a, shares_b = (structural_equal(*each) for each in zip(*factors, strict=True))
    operands = [each for own in factors for each in zip(own, (contraction, contraction.transposed()), strict=True)]
    if shares_a == shares_b or any(_gains_from_packing(graph, *each, work) for each in operands):
        return None
    for reduction, own in zip(graph.reductions, factors, strict=True):
        graph = with_accumulator(graph, reduction, _accumulator_type(own))
    if shares_b:
        config = _config(graph, contraction.transposed(), [(b, a) for a, b in factors], work)._replace(is_swapped=True)
    else:
        config = _config(graph, contraction, factors, work)
    return write_gemm(graph, contraction, factors, config, work)


def write_block_scaled_gemm(graph: Graph, contraction: Contraction, scale: Expr, work: Workspace) -> list[Graph] | None:
    """An iteration's products are summed on the tensor cores, and then scaled. None if none is within a block."""
    (graph, contraction), gpu = laid_out(graph, contraction, work), gpu_of(work.target)
    factors, inner = narrow_factors(graph, contraction, gpu), contraction.depth[-1]
    assert factors is not None
    block = period_of(graph, scale, inner.var, _MAX_BLOCK_K)
    while len(contraction.depth) > 1 and not work.sizes.is_known_to_hold(inner.extent % block == 0) and block > 1:
        block //= 2
    if block * factors[0].dtype.bytes < SECTOR_BYTES:
        return None
    graph = with_accumulator(graph, contraction.product.reduction, FLOAT32)
    config = _config(graph, contraction, [factors], work, is_scaled=True)
    return write_gemm(graph, contraction, [factors], config._replace(block_k=min(config.block_k, block)), work, scale)


def _gains_from_packing(graph: Graph, factor: Expr, side: Contraction, work: Workspace) -> bool:
    """Storing an operand costs one pass over it. A slow operand costs once for each tile of the other side."""
    if not work.sizes.is_known_to_hold(work.count(side.columns) >= _MIN_REUSE):
        return False
    load = moved_load(graph, factor, work)
    if load is None:
        parts = [factor, *parts_of(*(graph.definitions[var] for var in graph.needed([factor])))]
        return any(call.dtype.is_float and calls_function(call) for each in parts for call in walk(each, Call))
    along = innermost(graph, load, work)
    extent = next(axis.extent for axis in graph.axes if axis.var is along)
    # Only 16-bit operands can be transposed on their way to the tensor cores.
    is_transposed = along is side.rows[-1].var and factor.dtype.bytes == 2
    if load.strides.get(along, ONE) != ONE or not (is_transposed or along is side.depth[-1].var):  # type: ignore[arg-type]
        return True
    count, multiples = VECTOR_BYTES // factor.dtype.bytes, _matrix_offsets(graph, factor, side, work) or [extent]
    return work.sizes.is_known_to_hold(ops.logical_not(ops.all_of(each % count == 0 for each in multiples)))


def _accumulator_type(factors: Pair) -> DType:
    return FLOAT32 if factors[0].dtype.is_float else INT32


def _config(
    graph: Graph, contraction: Contraction, factors: Sequence[Pair], work: Workspace, uses_tensor_cores: bool = True,
    is_scaled: bool = False,
) -> GemmConfig:  # fmt: skip
    """For GEMMs that share their left operand."""
    gpu, (a, b), reduction = gpu_of(work.target), factors[0], graph.reductions[0]
    sides = contraction, contraction.transposed()
    offsets = [[_matrix_offsets(graph, *each, work) for each in zip(pair, sides, strict=True)] for pair in factors]
    matrices = [
        (x.dtype, own) for each in zip(factors, offsets, strict=True) for x, own in zip(*each, strict=True) if own
    ]
    is_aligned = _is_aligned(graph, contraction, matrices, work)
    epilogue = Epilogue(graph, contraction)
    has_aligned_rows = is_aligned and work.sizes.holds(epilogue.alignment(work))
    loads, depth = [moved_load(graph, each, work) for each in (a, b)], {axis.var for axis in contraction.depth}
    are_k_major = [not each or innermost(graph, each, work) in depth for each in loads]
    shape = GemmShape(
        *_planned_sizes(contraction, has_aligned_rows, work),
        instruction="fma" if not uses_tensor_cores else "wgmma" if "wgmma" in gpu.features else "mma",
        element_bytes=a.dtype.bytes,
        are_computed=(not loads[0], not loads[1]),
        are_k_major=(are_k_major[0], are_k_major[1]),
        are_matrices=(is_aligned and bool(offsets[0][0]), is_aligned and bool(offsets[0][1])),
        epilogue=epilogue.shape(has_aligned_rows),
        requests=1 + sum(_are_rows_misaligned(matrices, unit, work) for unit in (LINE_BYTES, SECTOR_BYTES)),
        sum_words=2 if is_scaled or a.dtype.is_float8 or reduction.results[0].dtype.bytes > 4 else 1,
        gemms=len(factors),
    )
    may_split = work.sizes.is_known(work.count(graph.axes)) and (uses_tensor_cores or not reduction.is_ordered)
    configs = best_configs(shape, gpu, may_split)
    if not configs or (not is_aligned and a.dtype.bytes < 4):
        is_swapped = shape.are_computed == (False, True) and len(factors) == 1
        plain = UNALIGNED._replace(is_swapped=is_swapped, uses_tensor_cores=uses_tensor_cores)
        configs = [Candidate(plain._replace(splits=configs[0].config.splits if configs else 1))]
    return work.choose(configs)


def _are_rows_misaligned(matrices: Sequence[tuple[DType, list[Expr]]], unit: int, work: Workspace) -> bool:
    """This matters too little to be worth another build for an expected size."""
    return any(work.sizes.is_sure(offsets[1] * dtype.bytes % unit != 0) for dtype, offsets in matrices)


def _planned_sizes(contraction: Contraction, is_aligned: bool, work: Workspace) -> tuple[int, int, int, int]:
    """m, n, k and the batch. A size that is only expected is rounded up, so that those near it share its kernel."""
    sizes = [*contraction.sizes(work), work.count(contraction.batch)]

    def bound(size: Expr, bounds: tuple[int, ...]) -> int:
        constant = ops.constant_value(size)
        return (work.sizes.round_up(size, bounds, ()) if constant is None else constant) or 1

    if all(map(work.sizes.is_known, sizes)):
        m, n, k, batch = map(bound, sizes, (_SIDES, _SIDES, _DEPTHS, _BATCHES))
        return m, n, k, batch
    m, n, k, batch = (max(work.sizes.estimate(each), 1) for each in sizes)
    fills_gpu = sizes[0] * sizes[1] * sizes[3] >= gpu_of(work.target).multiprocessors * 128**2
    is_small = is_aligned and not work.sizes.holds(fills_gpu)
    return (min(m, _SMALL_SIDE), min(n, _SMALL_SIDE), k, 1) if is_small else (m, n, k, batch)


def _matrix_offsets(graph: Graph, factor: Expr, side: Contraction, work: Workspace) -> list[Expr]:
    """If the left factor is a batch of matrices in memory: its first offset, and its strides that are not 1."""
    load = graph.loads.get(factor) if isinstance(factor, Var) else None
    if load is None or not is_true(load.condition) or len(load.place.indices) != 1 or graph.inputs[factor]:  # type: ignore[index]
        return []
    offset = work.algebra.poly(load.place.indices[0])
    base, _, is_linear = work.algebra.strides(offset, {axis.var for axis in graph.axes})
    across, along = (flat_stride(load.strides, axes, work) for axes in (side.rows, side.depth))
    if not (is_linear and across and along and ONE in (across, along)) or load.place.buffer.strides:
        return []
    batch = [load.strides[axis.var] for axis in side.batch if axis.var in load.strides]
    return list(map(work.algebra.expr, (base, across if along == ONE else along, *batch)))


def _is_aligned(
    graph: Graph, contraction: Contraction, matrices: Sequence[tuple[DType, list[Expr]]], work: Workspace
) -> bool:
    """Whether the operands can be copied 16 bytes at a time, within the 32-bit coordinates of TMA."""
    strides = [stride for _, offsets in matrices for stride in offsets[1:]]
    sizes = [*contraction.sizes(work), *(axis.extent for axis in contraction.batch)]
    # The pointers of the epilogue are asked about too, or lowering would make a second kernel for them.
    operands = [graph.loads[var] for var in graph.needed(parts_of(*graph.reductions)) if var in graph.loads]
    places = [
        each.place
        for each in accesses_of(graph)
        if ONE in each.strides.values() or each in widest(graph, operands, work)
    ]
    pointers = [
        pointer for pointer in dict.fromkeys(place.buffer.data for place in places) if pointer in work.arguments
    ]
    conditions = [
        *(each % (VECTOR_BYTES // dtype.bytes) == 0 for dtype, offsets in matrices for each in offsets),
        *(each > 0 for each in (*strides, *sizes)),
        *(each < INT32.highest // 2 for each in sizes),
        *(work.sizes.is_aligned(pointer, VECTOR_BYTES) for pointer in pointers),
    ]
    return work.sizes.holds(ops.all_of(conditions))
