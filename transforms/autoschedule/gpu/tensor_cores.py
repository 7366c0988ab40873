"""A GEMM of narrow factors goes to the tensor cores: which operands are stored first, and which kernel takes it."""

from collections.abc import Callable, Sequence
from typing import Any

from tir.arith.polynomial import Polynomial
from tir.ir import FLOAT32, INT32, BufferLoad, Call, DType, Expr, Stmt, Var, ops, structural_equal, walk
from tir.ir.function import PLAIN_STORES, RULE
from tir.ir.ptx import MAX_TENSOR_AXES
from tir.ir.target import gpu_of
from tir.kernels.products import Operand, Problem, Results, expand
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.code import Code, long
from tir.transforms.autoschedule.contraction import Contraction, find_pair, laid_out
from tir.transforms.autoschedule.gpu.factors import narrow_factors, with_accumulator
from tir.transforms.autoschedule.gpu.gemm import moved_load, with_needless_guards_after_loads, write_gemm
from tir.transforms.autoschedule.gpu.gemm_configs import UNALIGNED, GemmShape, best_configs, best_pair_configs
from tir.transforms.autoschedule.gpu.machine import SECTOR_BYTES, VECTOR_BYTES
from tir.transforms.autoschedule.gpu.packing import with_packed_factors
from tir.transforms.autoschedule.gpu.product_plans import plan_product
from tir.transforms.autoschedule.gpu.product_sizes import bounds_of
from tir.transforms.autoschedule.gpu.thin_products import find_thin
from tir.transforms.autoschedule.graph import Graph, Load, calls_function, parts_of
from tir.transforms.autoschedule.layout import ONE, accesses_of, innermost, period_of, widest
from tir.transforms.autoschedule.splitting import in_parts
from tir.transforms.autoschedule.stages import Axis, is_true
from tir.transforms.autoschedule.tile import BOTH, COLUMNS, ROWS, ThreadLayout, Tile
from tir.transforms.autoschedule.workspace import Workspace

_MIN_REUSE = 128  # With fewer rows on the other side, an operand is read only once anyway.
_MAX_BLOCK_K = 256
_SMALL_SIDE = 512  # What symbolic sizes are planned for, where they turn out too small to fill the GPU.


def write_tensor_core_matmul(graph: Graph, contraction: Contraction, work: Workspace) -> list[Graph]:
    """Write the GEMM's kernel, or else those that must come first, and give the graphs of what is left to do."""
    (graph, contraction), gpu = laid_out(graph, contraction, work), gpu_of(work.target)
    graph = with_needless_guards_after_loads(graph)
    factors = narrow_factors(graph, contraction, gpu)
    assert factors is not None
    sides = contraction, contraction.transposed()
    are_packed = [_gains_from_packing(graph, *each, work) for each in zip(factors, sides, strict=True)]
    if any(are_packed):
        return with_packed_factors(graph, contraction, factors, are_packed, work)
    graph = with_accumulator(graph, contraction.product.reduction, _accumulator_type(factors))
    a, b = (_operand(graph, factor, side.rows, contraction, work) for factor, side in zip(factors, sides, strict=True))
    is_aligned = _is_aligned(graph, contraction, [each for each in (a, b) if each], work)
    has_own_kernel = "wgmma" in gpu.features and factors[0].dtype.is_half
    if not (a and b and is_aligned and has_own_kernel and len(contraction.batch) <= MAX_TENSOR_AXES - 2):
        shape, may_split = _shape(graph, contraction, factors, is_aligned, work)
        configs = best_configs(shape, gpu, may_split)
        if not is_aligned:
            is_swapped = shape.are_computed == (False, True)
            configs = [Candidate(UNALIGNED._replace(splits=configs[0].config.splits, is_swapped=is_swapped))]
        return write_gemm(graph, contraction, [factors], work.choose(configs), work)

    candidates: list[Candidate[Any]] = [Candidate(None)]  # Hopper's own kernel.
    if work.sizes.is_known(work.count(graph.axes)):
        shape, may_split = _shape(graph, contraction, factors, is_aligned, work)
        candidates += best_configs(shape, gpu, may_split)
    if config := work.choose(candidates):
        return write_gemm(graph, contraction, [factors], config, work)
    problem = Problem(a, b, work.count(contraction.depth), [axis.extent for axis in contraction.batch])
    launch, sides_of_tile, splits = plan_product(problem, _best_run(graph, contraction, work), work)
    graph, split, rest = in_parts(graph, splits, contraction.kept, work)
    epilogue = _epilogue(graph, contraction, split.var, sides_of_tile, work)
    work.code.emit(expand(launch, problem._replace(splits=splits), epilogue, {PLAIN_STORES: True, RULE: "matmul"}))
    return rest


def write_gemm_pair(graph: Graph, pair: tuple[Contraction, Contraction], work: Workspace) -> list[Graph] | None:
    """Two GEMMs that share an operand, as in SwiGLU, in one kernel. None if they are better taken one by one."""
    gpu = gpu_of(work.target)
    sides = [{frozenset(axis.var for axis in axes) for axes in (each.rows, each.columns)} for each in pair]
    if sides[0] != sides[1] or not all(narrow_factors(graph, each, gpu) for each in pair):
        return None
    if find_thin(graph, pair[0], work):
        return None
    graph, contraction = laid_out(graph, pair[0], work)
    graph, rows = with_needless_guards_after_loads(graph), contraction.rows[0].var
    oriented = [each if rows in graph.axes_of(each.product.a) else each.transposed() for each in find_pair(graph) or ()]
    factors = [found for each in oriented if (found := narrow_factors(graph, each, gpu))]
    shares_a, shares_b = (structural_equal(*each) for each in zip(*factors, strict=True))
    operands = [each for own in factors for each in zip(own, (contraction, contraction.transposed()), strict=True)]
    if shares_a == shares_b or any(_gains_from_packing(graph, *each, work) for each in operands):
        return None
    matrices = [_operand(graph, factor, side.rows, contraction, work) for factor, side in operands]
    if not _is_aligned(graph, contraction, [each for each in matrices if each], work):
        return None
    shape, may_split = _shape(graph, contraction, factors[0], True, work)
    if not (configs := best_pair_configs(shape, gpu, may_split, is_swapped=shares_b)):
        return None
    for reduction, own in zip(graph.reductions, factors, strict=True):
        graph = with_accumulator(graph, reduction, _accumulator_type(own))
    return write_gemm(graph, contraction, factors, work.choose(configs), work)


def write_block_scaled_gemm(graph: Graph, contraction: Contraction, scale: Expr, work: Workspace) -> list[Graph] | None:
    """Each step's products are summed on the tensor cores, and then scaled. None if no step is within a block."""
    (graph, contraction), gpu = laid_out(graph, contraction, work), gpu_of(work.target)
    factors, inner = narrow_factors(graph, contraction, gpu), contraction.depth[-1]
    assert factors is not None
    sides = contraction.rows, contraction.columns
    matrices = [_operand(graph, factor, axes, contraction, work) for factor, axes in zip(factors, sides, strict=True)]
    is_aligned = _is_aligned(graph, contraction, [each for each in matrices if each], work)
    shape, may_split = _shape(graph, contraction, factors, is_aligned, work)
    block = period_of(graph, scale, inner.var, _MAX_BLOCK_K)
    while len(contraction.depth) > 1 and not work.sizes.is_known_to_hold(inner.extent % block == 0) and block > 1:
        block //= 2
    if block * factors[0].dtype.bytes < SECTOR_BYTES:
        return None
    configs = best_configs(shape._replace(accumulators=2), gpu, may_split) if is_aligned else [Candidate(UNALIGNED)]
    config = work.choose(configs)
    graph = with_accumulator(graph, contraction.product.reduction, FLOAT32)
    return write_gemm(graph, contraction, [factors], config._replace(block_k=min(config.block_k, block)), work, scale)


def _gains_from_packing(graph: Graph, factor: Expr, side: Contraction, work: Workspace) -> bool:
    """Storing an operand costs one pass over it. A slow operand costs once for each tile of the other side."""
    if not work.sizes.is_known_to_hold(work.count(side.columns) >= _MIN_REUSE):
        return False
    load = moved_load(graph, factor, work)
    if load is None:
        steps = [factor, *parts_of(*(graph.definitions[var] for var in graph.needed([factor])))]
        return any(call.dtype.is_float and calls_function(call) for each in steps for call in walk(each, Call))
    along = innermost(graph, load, work)
    extent = next(axis.extent for axis in graph.axes if axis.var is along)
    # Only 16-bit operands can be transposed on their way to the tensor cores.
    is_turned = along is side.rows[-1].var and factor.dtype.bytes == 2
    if load.strides.get(along, ONE) != ONE or not (is_turned or along is side.depth[-1].var):  # type: ignore[arg-type]
        return True
    count, matrix = VECTOR_BYTES // factor.dtype.bytes, _operand(graph, factor, side.rows, side, work)
    multiples = _multiples(matrix) if matrix else [extent]
    return work.sizes.is_known_to_hold(ops.logical_not(ops.all_of(each % count == 0 for each in multiples)))


def _accumulator_type(factors: tuple[Expr, Expr]) -> DType:
    return FLOAT32 if factors[0].dtype.is_float else INT32


def _shape(
    graph: Graph, contraction: Contraction, factors: tuple[Expr, Expr], is_aligned: bool, work: Workspace
) -> tuple[GemmShape, bool]:
    """What to plan for, and whether that is known well enough for split-K."""
    sizes, gpu = [*contraction.sizes(work), work.count(contraction.batch)], gpu_of(work.target)
    bounds, (a, b) = bounds_of(sizes, work), (moved_load(graph, each, work) is None for each in factors)
    m, n, k, batch = bounds or [max(work.sizes.estimate(each), 1) for each in sizes]
    fills_gpu = sizes[0] * sizes[1] * sizes[3] >= gpu.multiprocessors * 128**2
    if not bounds and is_aligned and not work.sizes.holds(fills_gpu):
        m, n, batch = min(m, _SMALL_SIDE), min(n, _SMALL_SIDE), 1
    return GemmShape(m, n, k, batch, factors[0].dtype.bytes, (a, b), 1 + factors[0].dtype.is_float8), bounds is not None


def _best_run(graph: Graph, contraction: Contraction, work: Workspace) -> int:
    """Where every other row of half floats starts in the middle of a sector, longer stores split fewer sectors."""
    are_halves = all(store.value.dtype.bytes == 2 for store in graph.stores)
    length = work.sizes.value(contraction.columns[-1].extent)
    return 8 if are_halves and length is not None and length % (SECTOR_BYTES // 2) == 8 else 4


def _flat_stride(load: Load, axes: Sequence[Axis], work: Workspace) -> Polynomial | None:
    """The stride along the axes taken as one, if they are evenly spaced."""
    strides = [load.strides.get(axis.var) for axis in axes]
    steps = zip(strides, strides[1:], axes[1:], strict=False)
    is_even = all(strides) and all(
        inner and outer == inner * work.algebra.poly(axis.extent) for outer, inner, axis in steps
    )
    return strides[-1] if is_even else None


def _operand(
    graph: Graph, factor: Expr, axes: Sequence[Axis], contraction: Contraction, work: Workspace
) -> Operand | None:
    """The factor as a matrix in memory, if it is one."""
    load = graph.loads.get(factor) if isinstance(factor, Var) else None
    if load is None or not is_true(load.condition) or len(load.place.indices) != 1 or graph.inputs[factor]:  # type: ignore[index]
        return None
    offset = work.algebra.poly(load.place.indices[0])
    base, _, is_linear = work.algebra.strides(offset, {axis.var for axis in graph.axes})
    across, along = _flat_stride(load, axes, work), _flat_stride(load, contraction.depth, work)
    if not (is_linear and across and along and ONE in (across, along)) or load.place.buffer.strides:
        return None
    batch = [
        work.algebra.expr(load.strides[axis.var]) if axis.var in load.strides else None for axis in contraction.batch
    ]
    first = load.place.copy(indices=(work.algebra.expr(base),))
    return Operand(first, work.count(axes), work.algebra.expr(across if along == ONE else along), along == ONE, batch)


def _multiples(operand: Operand) -> list[Expr]:
    return [each for each in (operand.stride, *operand.batch_strides, operand.first.indices[0]) if each is not None]


def _is_aligned(graph: Graph, contraction: Contraction, matrices: Sequence[Operand], work: Workspace) -> bool:
    """Whether the operands can be copied 16 bytes at a time, within the 32-bit coordinates of TMA."""
    strides = [stride for each in matrices for stride in _multiples(each)[:-1]]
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
        *(size % (VECTOR_BYTES // each.first.dtype.bytes) == 0 for each in matrices for size in _multiples(each)),
        *(each > 0 for each in (*strides, *sizes)),
        *(each < INT32.highest // 2 for each in sizes),
        *(work.sizes.is_aligned(pointer, VECTOR_BYTES) for pointer in pointers),
    ]
    return work.sizes.holds(ops.all_of(conditions))


def _epilogue(
    graph: Graph, contraction: Contraction, split: Var, sides: tuple[int, int], work: Workspace
) -> Callable[[Results], Stmt]:
    def epilogue(results: Results) -> Stmt:
        code, sizes, inner = Code(), work.sizes, contraction.columns[-1].extent
        down, across, run = (int(ops.constant_value(size) or 0) for size in results.values.shape)
        is_whole = sizes.is_known_to_hold(inner % run == 0)

        def walk(axes: Sequence[Axis], side: int, first: Expr, step: int, items: int, lanes: int) -> ThreadLayout:
            count = work.count(axes)
            return ThreadLayout.within(
                code,
                None if sizes.is_sure(count % side == 0) else count,
                axes,
                first,
                step,
                items,
                lanes,
                is_ragged=not is_whole,
            )

        walks = (
            walk(contraction.rows, sides[ROWS], results.row, results.row_step, down, 1),
            walk(contraction.columns, sides[COLUMNS], results.column, results.column_step, across, run),
        )
        fixed = {axis.var: long(index) for axis, index in zip(contraction.batch, results.batch, strict=True)}
        tile = Tile(graph, code, walks, {**fixed, split: long(results.split)}, uses_vectors=True)
        tile.held[graph.reductions[0].results[0]] = lambda steps: BufferLoad(
            results.values, (steps[ROWS].item, steps[COLUMNS].item, steps[COLUMNS].lane)
        )
        tile.compute((), BOTH, stores=graph.stores)
        return code.result()

    return epilogue
