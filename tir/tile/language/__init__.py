"""`T` as TileLang has it. A name that is not defined here is that of `tir.script`."""

import functools
from collections.abc import Callable
from typing import Any

from tir.errors import TirError, did_you_mean
from tir.script import namespace as _script
from tir.script.function import read_function, read_macro
from tir.script.language.types import ByReference as _ByReference
from tir.script.names import Dialect
from tir.tile.language import dtypes, hints, memory
from tir.tile.language.dtypes import dtype
from tir.tile.language.memory import access_ptr, alloc_global, alloc_reducer, alloc_var, empty, make_tensor
from tir.tile.language.random import rng_init, rng_rand
from tir.tile.language.scalars import (
    Cast, all_of, any_of, ceildiv, clamp, dp4a, floordiv, floormod, max, min, reinterpret,
)  # fmt: skip
from tir.tile.language.tensor_cores import (
    cp_async_barrier_noinc, dec_max_nreg, gemm, inc_max_nreg, mbarrier_arrive, mbarrier_wait_parity, ptx_cp_async,
    set_max_nreg, wgmma_gemm,
)  # fmt: skip
from tir.tile.language.threads import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_load, atomic_max, atomic_min, atomic_store, device_assert,
    get_block_bindings, get_lane_idx, get_thread_bindings, get_thread_extent, get_thread_extents, get_warp_group_idx,
    get_warp_idx, parallel, serial, shfl_down, shfl_sync, shfl_up, shfl_xor, sync_warp, thread_binding, unroll,
    warp_reduce_max, warp_reduce_min, warp_reduce_sum,
)  # fmt: skip


def prim_func(func: Callable[..., Any]) -> Any:
    """Read a Python function as a PrimFunc, with TileLang's meaning of its Python."""
    __tracebackhide__ = True
    try:
        return read_function(func, Dialect.TILE, private=False, check_well_formed=True, root_block=True)
    except TirError as error:
        raise error.with_traceback(None) from error.__cause__


def macro(func: Callable[..., Any] | None = None) -> Any:
    """Make a function's statements available for pasting into a kernel. It may return values."""
    __tracebackhide__ = True
    return macro if func is None else read_macro(func, True, Dialect.TILE)


Tensor = Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = memory.TensorType()
StridedTensor = memory.StridedTensorType()
ptr = dtypes.Pointer("handle")
Ref = _ByReference()
Fragment = hints.LayoutHint
Layout = _script.Layout

Kernel = hints.accepting(_script.Kernel, "is_cpu")
Parallel = hints.accepting(_script.Parallel, "loop_layout", "prefer_async")
copy = hints.accepting(_script.copy, "loop_layout", "prefer_instruction")

cdiv = ceildiv
symbolic = _script.dynamic
Serial = serial
Unroll = unroll
Vectorized = _script.vectorized
loop_break = _script.break_loop
gemm_v1 = gemm_v2 = gemm
c2d_im2col = _script.im2col
get_warp_idx_sync = get_warp_idx
ptx_commit_group = _script.cp_async_commit
ptx_wait_group = _script.cp_async_wait
sync_global = _script.sync_grid


def _reduce(op: str, buffer: Any, out: Any, dim: Any = -1, clear: Any = True) -> None:
    _script.reduce(buffer, out, op, dim, clear)


reduce_abssum, reduce_bitand, reduce_bitor, reduce_bitxor = (
    functools.partial(_reduce, op) for op in ("abssum", "bitand", "bitor", "bitxor")
)

finalize_reducer = disable_warp_group_reg_alloc = no_set_max_nreg = hints.ignored
annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = hints.ignored
annotate_l2_hit_ratio = annotate_restrict_buffers = annotate_min_blocks_per_sm = hints.ignored
pdl_trigger = pdl_sync = hints.ignored  # Such a kernel starts only when the one before it has ended.

__all__ = [
    "Cast", "Fragment", "FragmentBuffer", "Layout", "LocalBuffer", "Ref", "Serial", "SharedBuffer", "StridedTensor",
    "Tensor", "Unroll", "Vectorized", "access_ptr", "all_of", "alloc_global", "alloc_reducer", "alloc_var", "any_of",
    "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_load", "atomic_max", "atomic_min", "atomic_store", "cdiv",
    "ceildiv", "clamp", "cp_async_barrier_noinc", "dec_max_nreg", "device_assert", "dp4a", "dtype", "empty", "floordiv",
    "floormod", "gemm", "get_block_bindings", "get_lane_idx", "get_thread_bindings", "get_thread_extent",
    "get_thread_extents", "get_warp_group_idx", "get_warp_idx", "inc_max_nreg", "macro", "make_tensor", "max",
    "mbarrier_arrive", "mbarrier_wait_parity", "min", "parallel", "prim_func", "ptr", "ptx_cp_async", "reinterpret",
    "serial", "set_max_nreg", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor", "sync_warp", "thread_binding", "unroll",
    "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "wgmma_gemm",
]  # fmt: skip
__all__ += ["rng_init", "rng_rand"]


def __getattr__(name: str) -> Any:
    """A type such as `T.float16`, `T.half` or `T.int8x4`, or else script's meaning of the name."""
    try:
        found: Any = _script.handle if name == "handle" else dtype(name)
    except TirError:
        # As `T.__exp`. In tir it is the build that chooses the approximate functions.
        plain = name.removeprefix("__") if not name.endswith("__") else name
        if plain not in dir(_script):
            hint = None if name.startswith("_") else did_you_mean(name, __dir__(), "T.")
            raise _script.UnknownNameError(f"`T` has no `{name}`", hint=hint) from None
        found = getattr(_script, plain)
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return sorted({*globals(), *dir(_script)})
