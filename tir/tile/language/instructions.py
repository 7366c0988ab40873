"""Single CUDA instructions under TileLang's names: votes, rounded arithmetic, wide accesses and C functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

from tir.errors import TirError
from tir.ir import FLOAT64, INT32, UINT32, UINT64, Buffer, BufferLoad, DType, Expr, ops
from tir.script import namespace as T
from tir.script.language.tiles import thread_number
from tir.tile.language.scalars import first_element, vector_at
from tir.tile.language.threads import ALL_LANES, get_thread_extents


def any_sync(predicate: Any, mask: Any = ALL_LANES) -> Expr:
    return T.cast(T.warp_any(predicate, mask), INT32)


def all_sync(predicate: Any, mask: Any = ALL_LANES) -> Expr:
    return T.cast(T.warp_all(predicate, mask), INT32)


def ballot_sync(predicate: Any, mask: Any = ALL_LANES) -> Expr:
    return T.cast(T.warp_ballot(predicate, mask), UINT64)


def activemask() -> Expr:
    return T.cast(T.tvm_warp_activemask(), UINT64)


def syncthreads_or(predicate: Any) -> Expr:
    return T.cast(T.syncthreads_or(ops.truth(predicate)), INT32)


def syncthreads_and(predicate: Any) -> Expr:
    return 1 - syncthreads_or(ops.logical_not(ops.truth(predicate)))


def shuffle_elect(thread_extent: int) -> Expr:
    """True in one thread of each group of this many, or with 0 in one of the block."""
    return ops.equal(thread_number("shuffle_elect") % (thread_extent or math.prod(get_thread_extents())), 0)


def _rounded(name: str, arity: int) -> Callable[..., Expr]:
    """An operation with one IEEE rounding, which fast math leaves alone. The mode may follow the operands."""

    def apply(*args: Any, rounding_mode: str = "rn") -> Expr:
        mode, dtype = args[arity] if len(args) > arity else rounding_mode, ops.as_expr(args[0]).dtype
        function = name.removesuffix("f").replace("f", "f" if "fma" in name else "d", 1) if dtype is FLOAT64 else name
        return T.call_pure_extern(dtype, f"__{function}_{mode}", *args[:arity])

    return apply


ieee_add, ieee_sub, ieee_mul, ieee_fdiv = (_rounded(name, 2) for name in ("fadd", "fsub", "fmul", "fdiv"))
ieee_frcp, ieee_fsqrt, ieee_frsqrt = (_rounded(name, 1) for name in ("frcp", "fsqrt", "frsqrt"))
ieee_fmaf = _rounded("fmaf", 3)


def first_set_bit(value: Any) -> Expr:
    return T.call_pure_extern(INT32, "__ffsll" if ops.as_expr(value).dtype.bits == 64 else "__ffs", value)


def load_read_only(load_or_buf: Any, index: Any = None) -> Any:
    """tir finds out by itself which tensors a kernel only reads."""
    return load_or_buf[index] if isinstance(load_or_buf, Buffer) else load_or_buf


def _elements(bits: int, first: Any) -> Expr:
    corner = first_element(first)
    return corner if bits == corner.dtype.width else vector_at(corner, bits // corner.dtype.width)


def _load(bits: int, src: Any, pred: Any = None) -> Expr:
    """So many bits from an element on, as uint32 words, or zeros if `pred` fails."""
    words = T.reinterpret(UINT32.with_lanes(bits // 32), _elements(bits, src))
    return words if pred is None else ops.if_then_else(ops.truth(pred), words, ops.like(words, 0))


def _store(bits: int, dst: Any, value: Any, pred: Any = None) -> None:
    place = _elements(bits, dst)
    assert isinstance(place, BufferLoad)
    with T.If(True if pred is None else ops.truth(pred)), T.Then():
        T.buffer_store(place.buffer, T.reinterpret(place.dtype, value), place.indices)


ldg32, ldg64, ldg128, ldg256 = (functools.partial(_load, bits) for bits in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (functools.partial(_store, bits) for bits in (32, 64, 128, 256))

# The functions that TileLang's generated CUDA can call without importing them, and that script has no C name for.
_BUILT_IN: dict[str, Callable[..., Any]] = {
    "__shfl_sync": T.tvm_warp_shuffle, "__shfl_up_sync": T.tvm_warp_shuffle_up,
    "__shfl_down_sync": T.tvm_warp_shuffle_down, "__shfl_xor_sync": T.tvm_warp_shuffle_xor,
    "__match_any_sync": lambda mask, value: T.warp_match(value, mask), "__activemask": T.tvm_warp_activemask,
    "__syncthreads": T.sync_threads, "__syncwarp": lambda mask=ALL_LANES: T.tvm_storage_sync("warp"),
    "__threadfence": T.memory_fence, "__threadfence_block": functools.partial(T.memory_fence, "block"),
    "__threadfence_system": functools.partial(T.memory_fence, "system"),
    "AtomicAdd": T.atomic_add, "AtomicMax": T.atomic_max, "AtomicMin": T.atomic_min,
}  # fmt: skip


def call_extern(*args: Any, dtype: Any = None) -> Any:
    """Script's `T.call_extern`, which also knows CUDA's shuffles, barriers and fences."""
    stated, *rest = args if dtype is None and args else (dtype, *args)
    if not (rest and isinstance(rest[0], str) and rest[0] in _BUILT_IN):
        return T.call_extern(*args, dtype=dtype)
    result, wanted = _BUILT_IN[rest[0]](*rest[1:]), DType(getattr(stated, "dtype", stated))
    return T.cast(result, wanted) if result.dtype.bits and wanted.bits and not wanted.is_handle else result


def round(x: Any, rounding_mode: str = "ties-to-even") -> Expr:
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise TirError(f'T.round takes "ties-to-even" or "ties-away-from-zero", not {rounding_mode!r}')
    value = ops.as_expr(x)
    is_even = rounding_mode == "ties-to-even" or not value.dtype.is_float
    return T.round(x) if is_even else T.call_pure_extern(value.dtype, "round", value)


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True) -> Expr:
    if round not in ("", "rn"):
        raise TirError(f"T.cast rounds to the nearest, and has no mode {round!r}")
    return T.cast(value, dtype)
