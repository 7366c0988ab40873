"""GEMMs and the asynchronous instructions of hand-scheduled kernels, under TileLang's names."""

from typing import Any

from tir.ir import AddressOf, Expr, ops
from tir.script import namespace as T
from tir.script.language.buffers import as_pointer


def gemm(
    A: Any, B: Any, C: Any, transpose_A: bool = False, transpose_B: bool = False, policy: Any = T.GemmWarpPolicy.Square,
    clear_accum: Any = False, k_pack: int = 1, wg_wait: int = 0,
) -> None:  # fmt: skip
    """`C += A @ B`. float32 operands multiply as TF32. With a `wg_wait` of -1, it is `T.wgmma_gemm`."""
    T.gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, precision="tf32", is_async=wg_wait != 0)
    if wg_wait > 0:
        T.wait_wgmma(wg_wait)


def wgmma_gemm(
    A: Any, B: Any, C: Any, transpose_A: bool = False, transpose_B: bool = False, policy: Any = T.GemmWarpPolicy.Square,
    clear_accum: Any = False,
) -> None:  # fmt: skip
    """Start a `T.gemm`, for `T.wait_wgmma` to wait for."""
    gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, wg_wait=-1)


def mbarrier_arrive(mbarrier: Any) -> Expr:
    return T.barrier_arrive(mbarrier)


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> Expr:
    return T.barrier_wait(mbarrier, parity)


def set_max_nreg(reg_count: int, is_inc: Any) -> Expr:
    return T.setmaxnreg("inc" if is_inc else "dec", reg_count)


def inc_max_nreg(reg_count: int) -> Expr:
    return set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: int) -> Expr:
    return set_max_nreg(reg_count, False)


def ptx_cp_async(dst: Any, src: Any, num_elems: int, predicate: Any = None) -> Expr:
    """Start a copy from global to shared memory. It gives zeros where `predicate` fails, or outside the tensor."""
    source, conditions = as_pointer(src), [] if predicate is None else [ops.truth(predicate)]
    size = int(num_elems)
    if isinstance(source, AddressOf):
        size = size * source.buffer.dtype.bits // 8
        for index, extent in zip(source.indices, source.buffer.shape, strict=True):
            conditions += [index >= 0, index < extent]
    return T.cp_async(dst, source, size, ops.if_then_else(ops.all_of(conditions), size, 0))


def cp_async_barrier_noinc(barrier: Any) -> Expr:
    """One of the barrier's arrivals, once the copies that this thread has started are complete."""
    return T.cp_async_arrive(barrier if isinstance(barrier, AddressOf) else T.address_of(barrier))
