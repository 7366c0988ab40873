"""`T` as TileLang has it. A name that is not defined here is that of `tir.script`."""

import operator
from collections.abc import Callable
from typing import Any

from tir import ir as _ir
from tir.errors import TirError, did_you_mean, entry_point
from tir.script import namespace as _script
from tir.script.function import read_function, read_macro
from tir.script.language.types import ByReference as _ByReference
from tir.script.names import Dialect
from tir.tile.language import dtypes, hints, instructions, memory
from tir.tile.language.dtypes import dtype
from tir.tile.language.instructions import (
    activemask, all_sync, any_sync, ballot_sync, call_extern, cast, ieee_add, ieee_fdiv, ieee_fmaf, ieee_frcp,
    ieee_frsqrt, ieee_fsqrt, ieee_mul, ieee_sub, ldg32, ldg64, ldg128, ldg256, shuffle_elect, stg32, stg64, stg128,
    stg256, syncthreads_and, syncthreads_or,
)  # fmt: skip
from tir.tile.language.memory import access_ptr, alloc_global, alloc_reducer, alloc_var, empty, make_tensor
from tir.tile.language.random import rng_init, rng_rand, rng_rand_float
from tir.tile.language.scalars import (
    Cast, align_up, all_of, any_of, ceildiv, clamp, dp4a, floordiv, floormod, index_to_coordinates, max, min,
    reinterpret,
)  # fmt: skip
from tir.tile.language.tensor_cores import (
    cp_async_barrier_noinc, dec_max_nreg, gemm, inc_max_nreg, mbarrier_arrive, mbarrier_wait_parity, ptx_cp_async,
    set_max_nreg, wgmma_gemm,
)  # fmt: skip
from tir.tile.language.threads import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_load, atomic_max, atomic_min, atomic_or, atomic_store, device_assert,
    get_block_bindings, get_block_extent, get_block_extents, get_lane_idx, get_thread_bindings, get_thread_extent,
    get_thread_extents, get_warp_group_idx, get_warp_idx, parallel, serial, shfl_down, shfl_sync, shfl_up, shfl_xor,
    sync_warp, thread_binding, unroll, warp_reduce_bitand, warp_reduce_bitor, warp_reduce_max, warp_reduce_min,
    warp_reduce_sum,
)  # fmt: skip
from tir.tile.language.tiles import (
    cummax, reduce, reduce_absmax, reduce_abssum, reduce_bitand, reduce_bitor, reduce_bitxor, reduce_max, reduce_min,
    reduce_sum, transpose,
)  # fmt: skip
from tir.tile.options import annotate_compile_flags, annotate_pass_configs


@entry_point
def prim_func(func: Callable[..., Any]) -> Any:
    """Read a Python function as a PrimFunc, with TileLang's meaning of its Python."""
    return read_function(func, Dialect.TILE, private=False, check_well_formed=True, root_block=True)


@entry_point
def macro(func: Callable[..., Any] | None = None) -> Any:
    """Make a function's statements available for pasting into a kernel. It may return values."""
    return macro if func is None else read_macro(func, True, Dialect.TILE)


Tensor = Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = memory.TensorType()
StridedTensor = memory.StridedTensorType()
ptr = dtypes.AddressType("handle")
Ref = _ByReference()
Fragment = hints.LayoutHint
Layout = _script.Layout

Kernel = hints.accepting(_script.Kernel, "is_cpu")
Parallel = hints.accepting(_script.Parallel, "loop_layout", "prefer_async")
copy = hints.accepting(_script.copy, "loop_layout", "prefer_instruction")
tma_copy = hints.accepting(_script.tma_copy, "leader_scope_threads")
print = hints.accepting(_script.print, "warp_group_id", "warp_id")
async_copy = copy  # It is complete by the time that the program waits for it.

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
barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
round = instructions.round
sync_global = _script.sync_grid
WarpSpecialize = _script.ws
warpgroup_wait = _script.wait_wgmma
make_tensor_from_addr = make_tensor
ballot = ballot_sync
match_any_sync = _script.warp_match
fast_rcp = _script.reciprocal_approx
extract_lane = _ir.ops.extract
PrimFunc = _ir.PrimFunc
lds32, lds64, lds128, sts32, sts64, sts128 = ldg32, ldg64, ldg128, stg32, stg64, stg128
add2, sub2, mul2, fma2, min2, max2, abs2 = operator.add, operator.sub, operator.mul, _script.fma, min, max, _script.abs
__ldg, __ffs = instructions.load_read_only, instructions.first_set_bit


finalize_reducer = disable_warp_group_reg_alloc = no_set_max_nreg = hints.ignored
annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = hints.ignored
annotate_l2_hit_ratio = annotate_restrict_buffers = annotate_min_blocks_per_sm = hints.ignored
tma_store_arrive = tma_store_wait = hints.ignored  # Whatever follows a copy to global memory already waits for it.
pdl_trigger = pdl_sync = hints.ignored  # Such a kernel starts only when the one before it has ended.

__all__ = [
    "Cast", "Fragment", "FragmentBuffer", "Layout", "LocalBuffer", "Ref", "Serial", "SharedBuffer", "StridedTensor",
    "Tensor", "Unroll", "Vectorized", "access_ptr", "activemask", "align_up", "all_of", "all_sync", "alloc_global",
    "alloc_reducer", "alloc_var", "annotate_compile_flags", "annotate_pass_configs", "any_of", "any_sync", "atomic_add",
    "atomic_addx2", "atomic_addx4", "atomic_load", "atomic_max", "atomic_min", "atomic_or", "atomic_store",
    "ballot_sync", "call_extern", "cast", "cdiv", "ceildiv", "clamp", "cp_async_barrier_noinc", "cummax",
    "dec_max_nreg", "device_assert", "dp4a", "dtype", "empty", "floordiv", "floormod", "gemm", "get_block_bindings",
    "get_block_extent", "get_block_extents", "get_lane_idx", "get_thread_bindings", "get_thread_extent",
    "get_thread_extents", "get_warp_group_idx", "get_warp_idx", "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp",
    "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub", "inc_max_nreg", "index_to_coordinates", "ldg256", "macro",
    "make_tensor", "max", "mbarrier_arrive", "mbarrier_wait_parity", "min", "parallel", "prim_func", "ptr",
    "ptx_cp_async", "reduce", "reduce_absmax", "reduce_abssum", "reduce_bitand", "reduce_bitor", "reduce_bitxor",
    "reduce_max", "reduce_min", "reduce_sum", "reinterpret", "rng_init", "rng_rand", "rng_rand_float", "serial",
    "set_max_nreg", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor", "shuffle_elect", "stg256", "sync_warp",
    "syncthreads_and", "syncthreads_or", "thread_binding", "transpose", "unroll", "warp_reduce_bitand",
    "warp_reduce_bitor", "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "wgmma_gemm",
]  # fmt: skip
__all__ += [*_script.__all__, "symbolic"]  # For `import *`.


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
