"""The `sort` scheduler: how a sort or a top-k along any axis calls the kernels, which take the rows of a matrix."""

import functools

from tir.fusion.errors import require
from tir.fusion.kernel_calls import KernelCall, called, strided_layout
from tir.fusion.ops.sorting import Sorting
from tir.fusion.parameters import Lowered
from tir.fusion.shape_rules import reshaped
from tir.fusion.sizes import Size, product
from tir.fusion.values import Value, Values
from tir.ir import INT32, INT64, DType, PrimFunc
from tir.ir.function import GLOBAL_SYMBOL
from tir.kernels.sort import sort_rows
from tir.kernels.sort_keys import Order
from tir.kernels.sort_on_cpu import select_rows_on_cpu
from tir.kernels.sort_rows import ITEMS, function
from tir.kernels.top_k import select_rows


def sorted_along(values: Values, arg: Value, count: Size, how: Sorting, is_gpu: bool) -> list[Value]:
    """The first `count` values and their indices."""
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
        func = _function(arg.dtype, how.descending, is_gpu, count == own, *constants)
        results = called(values, KernelCall("sort", Lowered(func, [matrix], {}, is_slow_to_build=True), tuple(results)))
    back = [axes.index(axis) for axis in range(arg.rank)]
    return [values.arrange(reshaped(values, each, (*others, count)), back) for each in results]


@functools.lru_cache(maxsize=64)
def _function(
    dtype: DType, descending: bool, is_gpu: bool, is_whole: bool, length: int | None, k: int | None
) -> PrimFunc:
    """`(Values, Indices, A)`. The sizes that are constants rule out kernels, which then need no build."""
    launch = (sort_rows if is_whole else select_rows) if is_gpu else select_rows_on_cpu
    func = function(launch, Order(str(dtype), descending), ITEMS, is_whole)
    sizes = {"length": length, "k": None if is_whole else k}
    func = func.specialize({name: size for name, size in sizes.items() if size is not None})
    name = "sort" if is_whole else "top_k"
    return func.with_attr(GLOBAL_SYMBOL, name).replace(name=name, params=(*func.params[1:], func.params[0]))
