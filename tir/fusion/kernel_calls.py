"""The ops that library kernels compute. The results of each are a segment of their own, into which nothing is fused.

The sorts and the grouped GEMM are here, and attention is in flash.py.
"""

import functools
from dataclasses import dataclass

from tir.fusion.errors import Origin, require
from tir.fusion.ops.sorting import Sorting
from tir.fusion.parameters import ALIGNMENT, Lowered
from tir.fusion.shape_rules import reshaped
from tir.fusion.sizes import Size, product
from tir.fusion.strides import dense_strides
from tir.fusion.values import StridedLayout, Value, Values, numel, view_base
from tir.ir import INT32, INT64, Call, DType, PrimFunc, ops, rewrite
from tir.ir.checks import is_check
from tir.ir.function import GLOBAL_SYMBOL
from tir.ir.target import DEFAULT_GPU, Gpu
from tir.kernels.grouped_gemm import grouped_function
from tir.kernels.sort import sort_rows
from tir.kernels.sort_keys import Order
from tir.kernels.sort_on_cpu import select_rows_on_cpu
from tir.kernels.sort_rows import ITEMS, sort_function
from tir.kernels.top_k import select_rows


@dataclass(frozen=True, eq=False)
class KernelCall:
    scheduler: str  # The name that its segment shows.
    lowered: Lowered  # Its first parameters take the results, which `arguments` leaves out.
    results: tuple[Value, ...]  # Values with their types, shapes and orders.


def called(values: Values, call: KernelCall) -> list[Value]:
    """Its results. The first stands for the call, and is the operand of the others."""
    like, operands = call.results[0], [each for each in call.lowered.arguments if isinstance(each, Value)]
    return _results(values, values.make("kernel", like.dtype, like.shape, operands, call, like.order))


def lowered_call(values: Values, first: Value) -> Lowered:
    lowered: Lowered = first.detail.lowered
    return lowered._replace(arguments=[*_results(values, first), *lowered.arguments])


def _results(values: Values, first: Value) -> list[Value]:
    others = enumerate(first.detail.results[1:], 1)
    return [first, *(values.make("result", each.dtype, each.shape, (first,), at, each.order) for at, each in others)]


def strided_layout(values: Values, operand: Value) -> StridedLayout | None:
    """How a kernel would be given it. None if it is no strided view of an array, and so has to be copied."""
    base = view_base(operand)
    return None if base.is_inlined else values.layout(operand, base)


def is_misaligned_input(value: Value) -> bool:
    return value.op == "input" and bool(value.detail.address)


def compact(values: Values, operand: Value) -> Value:
    """It, or a copy of it, in row-major order at an aligned address."""
    base, layout, axes = view_base(operand), strided_layout(values, operand), range(operand.rank)
    is_aligned = layout and layout.offset * operand.dtype.bytes % ALIGNMENT == 0 and not is_misaligned_input(base)
    if layout and is_aligned and layout.strides == dense_strides(operand.extents, axes):
        return operand
    return values.copy(operand, axes)


def _with_results_first(func: PrimFunc, name: str, results: int) -> PrimFunc:
    params = (*func.params[-results:], *func.params[:-results])
    return func.with_attr(GLOBAL_SYMBOL, name).replace(name=name, params=params)


def sorted_along(values: Values, arg: Value, count: Size, how: Sorting, is_gpu: bool) -> list[Value]:
    """The first `count` values and their indices. The kernels take the rows of a matrix."""
    symbols, length = values.symbols, arg.extents[how.axis]
    k = symbols.value(count)
    require(0 <= k <= length, f"k must be from 0 to {length}, the size of the axis, not {k}")
    require(length <= INT32.highest, f"an axis to sort must have fewer than 2**31 elements, not {length}")
    axes = [*(axis for axis in arg.order if axis != how.axis), how.axis]
    *others, own = (arg.shape[axis] for axis in axes)
    rows = product(others)
    results = [values.make("result", dtype, (rows, count), is_shared=False) for dtype in (arg.dtype, INT64)]
    if 0 not in results[0].extents:
        matrix = reshaped(values, moved := values.arrange(arg, axes), (rows, own))
        if (layout := strided_layout(values, matrix)) is None or layout.strides[1] != 1:
            matrix = reshaped(values, values.copy(moved, range(arg.rank)), (rows, own))
        constants = (symbols.resolved(size).constant for size in (own, count))
        func = _sort_kernel(arg.dtype, how.descending, is_gpu, count == own, *constants)
        results = called(values, KernelCall("sort", Lowered(func, [matrix], {}, is_slow_to_build=True), tuple(results)))
    back = [axes.index(axis) for axis in range(arg.rank)]
    return [values.arrange(reshaped(values, each, (*others, count)), back) for each in results]


@functools.lru_cache(maxsize=64)
def _sort_kernel(
    dtype: DType, descending: bool, is_gpu: bool, is_whole: bool, length: int | None, k: int | None
) -> PrimFunc:
    """`(Values, Indices, A)`. The sizes that are constants rule out kernels, which then need no build."""
    launch = (sort_rows if is_whole else select_rows) if is_gpu else select_rows_on_cpu
    func = sort_function(launch, Order(str(dtype), descending), ITEMS, is_whole)
    sizes = {"length": length, "k": None if is_whole else k}
    func = func.specialize({name: size for name, size in sizes.items() if size is not None})
    return _with_results_first(func, "sort" if is_whole else "top_k", results=2)


def grouped_gemm(values: Values, a: Value, b: Value, ends: Value, gpu: Gpu | None, origin: Origin | None) -> Value:
    """The groups lie along M if `b` has a matrix for each, and along K if not."""
    sizes = {"M": a.shape[0], "K": a.shape[1], "N": b.shape[-1], "groups": ends.shape[0]}
    shape = [sizes[name] for name in (("M", "N") if b.rank == 3 else ("groups", "M", "N"))]
    require(all(each <= INT32.highest // 2 for each in (*a.extents, *b.extents)), "a size must be less than 2**30")
    if numel(a) == 0 or numel(b) == 0 or numel(ends) == 0:
        return values.filled(shape, values.constant(a.dtype, 0.0))
    (left, transpose_a), (right, transpose_b) = _as_stored(values, a), _as_stored(values, b)
    constants = tuple((name, each) for name, size in sizes.items() if (each := values.symbols.resolved(size).constant))
    func = _grouped_kernel(str(a.dtype), b.rank == 3, (transpose_a, transpose_b), gpu or DEFAULT_GPU, constants)
    if origin:  # Bad offsets show the user's line.
        func = _with_checks_at(func, origin)
    origins = (origin,) if origin else ()
    lowered = Lowered(func, [left, right, compact(values, ends)], {}, origins=origins, is_slow_to_build=True)
    result = values.make("result", a.dtype, shape, is_shared=False)
    return called(values, KernelCall("grouped_gemm", lowered, (result,)))[0]


def _with_checks_at(func: PrimFunc, origin: Origin) -> PrimFunc:
    return rewrite(func, {Call: lambda call: ops.call(call.op, *call.args).at(origin.span) if is_check(call) else call})


def _as_stored(values: Values, matrices: Value) -> tuple[Value, bool]:
    """The kernel takes compact matrices: the operand, or its transpose if that is how it lies in memory."""
    *outer, rows, columns = range(matrices.rank)
    is_transposed = matrices.order.index(columns) < matrices.order.index(rows)
    stored = values.arrange(matrices, [*outer, columns, rows]) if is_transposed else matrices
    return compact(values, stored), is_transposed


@functools.lru_cache(maxsize=64)
def _grouped_kernel(
    dtype: str, is_along_m: bool, transposes: tuple[bool, bool], gpu: Gpu, constants: tuple[tuple[str, int], ...]
) -> PrimFunc:
    """`(C, A, B, Offsets)`. A constant size spares the versions of the kernel for other alignments."""
    func = grouped_function(dtype, is_along_m, *transposes, gpu).specialize(dict(constants))
    return _with_results_first(func, "grouped_gemm", results=1)
