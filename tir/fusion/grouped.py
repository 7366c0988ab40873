"""The `grouped_gemm` scheduler: how the op calls its kernel, which takes compact matrices or their transposes."""

import functools

from tir.fusion.errors import Origin, require
from tir.fusion.kernel_calls import KernelCall, called, compact
from tir.fusion.parameters import Lowered
from tir.fusion.values import Value, Values, numel
from tir.ir import INT32, Call, PrimFunc, ops, rewrite
from tir.ir.checks import is_check
from tir.ir.function import GLOBAL_SYMBOL
from tir.ir.target import DEFAULT_GPU, Gpu
from tir.kernels.grouped_gemm import grouped_function


def grouped_product(values: Values, a: Value, b: Value, ends: Value, gpu: Gpu | None, origin: Origin | None) -> Value:
    """The groups lie along M if `b` has a matrix for each, and along K if not."""
    sizes = {"M": a.shape[0], "K": a.shape[1], "N": b.shape[-1], "groups": ends.shape[0]}
    shape = [sizes[name] for name in (("M", "N") if b.rank == 3 else ("groups", "M", "N"))]
    require(all(each <= INT32.highest // 2 for each in (*a.extents, *b.extents)), "a size must be less than 2**30")
    if numel(a) == 0 or numel(b) == 0 or numel(ends) == 0:
        return values.filled(shape, values.make("constant", a.dtype, (), detail=0.0))
    (left, transpose_a), (right, transpose_b) = _as_stored(values, a), _as_stored(values, b)
    constants = tuple((name, each) for name, size in sizes.items() if (each := values.symbols.resolved(size).constant))
    func = _function(str(a.dtype), b.rank == 3, (transpose_a, transpose_b), gpu or DEFAULT_GPU, constants)
    if origin:  # Bad offsets show the user's line.
        func = _with_checks_at(func, origin)
    origins = (origin,) if origin else ()
    lowered = Lowered(func, [left, right, compact(values, ends)], {}, origins=origins, is_slow_to_build=True)
    result = values.make("result", a.dtype, shape, is_shared=False)
    return called(values, KernelCall("grouped_gemm", lowered, (result,)))[0]


def _with_checks_at(func: PrimFunc, origin: Origin) -> PrimFunc:
    return rewrite(func, {Call: lambda call: ops.call(call.op, *call.args).at(origin.span) if is_check(call) else call})


def _as_stored(values: Values, matrices: Value) -> tuple[Value, bool]:
    """The operand, or its transpose if that is how it lies in memory."""
    *outer, rows, columns = range(matrices.rank)
    is_transposed = matrices.order.index(columns) < matrices.order.index(rows)
    stored = values.arrange(matrices, [*outer, columns, rows]) if is_transposed else matrices
    return compact(values, stored), is_transposed


@functools.lru_cache(maxsize=64)
def _function(
    dtype: str, is_along_m: bool, transposes: tuple[bool, bool], gpu: Gpu, constants: tuple[tuple[str, int], ...]
) -> PrimFunc:
    """`(C, A, B, Offsets)`. A constant size spares the versions of the kernel for other alignments."""
    func = grouped_function(dtype, is_along_m, transposes, gpu).specialize(dict(constants))
    named = func.with_attr(GLOBAL_SYMBOL, "grouped_gemm")
    return named.replace(name="grouped_gemm", params=(func.params[-1], *func.params[:-1]))
