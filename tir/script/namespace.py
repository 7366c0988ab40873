"""`T`: the names of the script language."""

from typing import TYPE_CHECKING, Any

from tir.errors import TirError, did_you_mean
from tir.ir import Expr, math_ops
from tir.ir.intrinsics import FOREIGN_NAMES
from tir.script.function import macro, prim_func
from tir.script.language import axis, buffers, external, statements, types
from tir.script.language.arithmetic import (
    all, any, cast, ceildiv, check_divisor, check_index, dp4a, floordiv, floormod, if_then_else, ignore_loop_partition,
    max, min, philox, rand, randn, reinterpret, truncdiv, truncmod, undef, vectorcombine, vectorhigh, vectorlow,
)  # fmt: skip
from tir.script.language.blocks import block, block_attr, init, reads, where, writes
from tir.script.language.buffers import (
    BufferLoad, address_of, alloc_buffer, alloc_var, allocate, allocate_const, buffer_store, const_buffer, decl_buffer,
    empty, handle_add_byte_offset, isnullptr, match_buffer, prefetch, realize, tvm_access_ptr, type_annotation,
)  # fmt: skip
from tir.script.language.control_flow import (
    Else, If, Range, Then, While, attr, device_region, env_thread, grid, iter_var, launch_thread, parallel, serial,
    thread_binding, unroll, vectorized,
)  # fmt: skip
from tir.script.language.external import (
    call_extern, call_pure_extern, import_source, inline_ptx, inline_pure_ptx, ldexp,
)  # fmt: skip
from tir.script.language.nodes import (
    EQ, GE, GT, LE, LT, NE, Add, And, Broadcast, Call, Cast, Conditional, Div, FloorDiv, FloorMod, Let, Max, Min, Mod,
    Mul, Not, Or, Ramp, Select, Shuffle, Sub, call_intrin,
)  # fmt: skip
from tir.script.language.printing import print
from tir.script.language.statements import (
    Assert, LetStmt, arg_field, arg_is, arg_overlap, arg_shape, arg_stride, arg_value, assume, break_loop,
    call_function, call_tir, check_argument, continue_loop, end_profile_intrinsic, evaluate, func_attr, launch_kernel,
    ret, start_profile_intrinsic, thread_return,
)  # fmt: skip
from tir.script.language.tensor_cores import (
    cluster_rank, cluster_sync, cp_async, cp_async_arrive, cp_async_commit, cp_async_wait, elect, exp2_approx,
    fence_proxy_async, ldmatrix, mbarrier_arrive, mbarrier_arrive_in, mbarrier_expect, mbarrier_expect_bytes,
    mbarrier_init, mbarrier_wait, mma, multiprocessor_count, named_barrier, named_barrier_arrive, prefetch_l2,
    reciprocal_approx, setmaxnreg, stmatrix, store_in, tensor_map, tma_commit, tma_load, tma_store, tma_wait,
    tma_wait_complete, wgmma, wgmma_commit, wgmma_descriptor, wgmma_fence, wgmma_wait,
)  # fmt: skip
from tir.script.language.threads import (
    atomic_add, atomic_and, atomic_cas, atomic_exchange, atomic_max, atomic_min, atomic_or, atomic_xor, comm_reducer,
    load_acquire, memory_fence, store_nibble, store_release, sync_grid, syncthreads_or, tvm_storage_sync,
    tvm_thread_allreduce, tvm_warp_activemask, tvm_warp_shuffle, tvm_warp_shuffle_down, tvm_warp_shuffle_up,
    tvm_warp_shuffle_xor, warp_all, warp_any, warp_ballot, warp_match,
)  # fmt: skip
from tir.script.language.tiles import (
    GemmWarpPolicy, Kernel, Layout, Parallel, Persistent, Pipelined, alloc_barrier, alloc_fragment, alloc_local,
    alloc_shared, annotate_layout, barrier_arrive, barrier_wait, clear, copy, cumsum, fill, gemm, get_block_binding,
    get_thread_binding, im2col, reduce, reduce_absmax, reduce_max, reduce_min, reduce_sum, reshape, sync_threads,
    tma_copy, use_swizzle, view, wait_wgmma, ws,
)  # fmt: skip
from tir.script.language.types import (
    FloatImm, IntImm, SizeVar, StringImm, Var, const, dynamic, index_map, infinity, max_value, meta_var, min_value,
    pinned, target, var,
)  # fmt: skip

if TYPE_CHECKING:
    from tir.ir.math_ops import *  # noqa: F403  Editors and type checkers do not run the line below.

globals().update(math_ops.FUNCTIONS)

bool = types.ScalarType("bool")
int8 = types.ScalarType("int8")
int16 = types.ScalarType("int16")
int32 = types.ScalarType("int32")
int64 = types.ScalarType("int64")
uint8 = types.ScalarType("uint8")
uint16 = types.ScalarType("uint16")
uint32 = types.ScalarType("uint32")
uint64 = types.ScalarType("uint64")
int4 = types.ScalarType("int4")
uint4 = types.ScalarType("uint4")
float4_e2m1fn = types.ScalarType("float4_e2m1fn")
float8_e4m3fn = types.ScalarType("float8_e4m3fn")
float8_e5m2 = types.ScalarType("float8_e5m2")
float16 = types.ScalarType("float16")
bfloat16 = types.ScalarType("bfloat16")
float32 = types.ScalarType("float32")
float64 = types.ScalarType("float64")
void = types.ScalarType("void")
handle = types.PointerType("handle")
Buffer = Tensor = buffers.BufferType()
let = statements.LetForms()

# Other spellings, from older and newer releases of TVM.
boolean = bool
Ptr = ptr = buffer_var = handle
buffer = Buffer
buffer_decl = Buffer
fabs = math_ops.abs
power = math_ops.pow
ramp = Ramp
broadcast = Broadcast
sblock = block
sblock_attr = block_attr
sblock_alloc_buffer = alloc_buffer
Bind = LetStmt
bind = LetStmt
PrimExpr = Expr  # Python helpers are annotated with it.

__all__ = [
    "EQ", "GE", "GT", "LE", "LT", "NE", "Add", "And", "Assert", "Bind", "Broadcast", "Buffer", "BufferLoad", "Call",
    "Cast", "Conditional", "Div", "Else", "FloatImm", "FloorDiv", "FloorMod", "GemmWarpPolicy", "If", "IntImm",
    "Kernel", "Layout", "Let", "LetStmt", "Max", "Min", "Mod", "Mul", "Not", "Or", "Parallel", "Persistent",
    "Pipelined", "PrimExpr", "Ptr", "Ramp", "Range", "Select", "Shuffle", "SizeVar", "StringImm", "Sub", "Tensor",
    "Then", "Var", "While", "address_of", "all", "alloc_barrier", "alloc_buffer", "alloc_fragment", "alloc_local",
    "alloc_shared", "alloc_var", "allocate", "allocate_const", "annotate_layout", "any", "arg_field", "arg_is",
    "arg_overlap", "arg_shape", "arg_stride", "arg_value", "assume", "atomic_add", "atomic_and", "atomic_cas",
    "atomic_exchange", "atomic_max", "atomic_min", "atomic_or", "atomic_xor", "attr", "axis", "barrier_arrive",
    "barrier_wait", "bfloat16", "bind", "block", "block_attr", "bool", "boolean", "break_loop", "broadcast", "buffer",
    "buffer_decl", "buffer_store", "buffer_var", "call_extern", "call_function", "call_intrin", "call_pure_extern",
    "call_tir", "cast", "ceildiv", "check_argument", "check_divisor", "check_index", "clear", "cluster_rank",
    "cluster_sync", "comm_reducer", "const", "const_buffer", "continue_loop", "copy", "cp_async", "cp_async_arrive",
    "cp_async_commit", "cp_async_wait", "cumsum", "decl_buffer", "device_region", "dp4a", "dynamic", "elect", "empty",
    "end_profile_intrinsic", "env_thread", "evaluate", "exp2_approx", "fabs", "fence_proxy_async", "fill",
    "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "float64", "floordiv", "floormod",
    "func_attr", "gemm", "get_block_binding", "get_thread_binding", "grid", "handle", "handle_add_byte_offset",
    "if_then_else", "ignore_loop_partition", "im2col", "import_source", "index_map", "infinity", "init", "inline_ptx",
    "inline_pure_ptx", "int4", "int8", "int16", "int32", "int64", "isnullptr", "iter_var", "launch_kernel",
    "launch_thread", "ldexp", "ldmatrix", "let", "load_acquire", "macro", "match_buffer", "max", "max_value",
    "mbarrier_arrive", "mbarrier_arrive_in", "mbarrier_expect", "mbarrier_expect_bytes", "mbarrier_init",
    "mbarrier_wait", "memory_fence", "meta_var", "min", "min_value", "mma", "multiprocessor_count", "named_barrier",
    "named_barrier_arrive", "parallel", "philox", "pinned", "power", "prefetch", "prefetch_l2", "prim_func", "print",
    "ptr", "ramp", "rand", "randn", "reads", "realize", "reciprocal_approx", "reduce", "reduce_absmax", "reduce_max",
    "reduce_min", "reduce_sum", "reinterpret", "reshape", "ret", "sblock", "sblock_alloc_buffer", "sblock_attr",
    "serial", "setmaxnreg", "start_profile_intrinsic", "stmatrix", "store_in", "store_nibble", "store_release",
    "sync_grid", "sync_threads", "syncthreads_or", "target", "tensor_map", "thread_binding", "thread_return",
    "tma_commit", "tma_copy", "tma_load", "tma_store", "tma_wait", "tma_wait_complete", "truncdiv", "truncmod",
    "tvm_access_ptr", "tvm_storage_sync", "tvm_thread_allreduce", "tvm_warp_activemask", "tvm_warp_shuffle",
    "tvm_warp_shuffle_down", "tvm_warp_shuffle_up", "tvm_warp_shuffle_xor", "type_annotation", "uint4", "uint8",
    "uint16", "uint32", "uint64", "undef", "unroll", "use_swizzle", "var", "vectorcombine", "vectorhigh", "vectorized",
    "vectorlow", "view", "void", "wait_wgmma", "warp_all", "warp_any", "warp_ballot", "warp_match", "wgmma",
    "wgmma_commit", "wgmma_descriptor", "wgmma_fence", "wgmma_wait", "where", "writes", "ws",
]  # fmt: skip
__all__ += math_ops.FUNCTIONS


class UnknownNameError(TirError, AttributeError):
    """Python itself meets one in an annotation or a helper, where the parser cannot add a hint."""


def __getattr__(name: str) -> Any:
    """Vector types such as `T.float32x4`, and the intrinsics that are only held."""
    if name in FOREIGN_NAMES:
        return external.foreign_function(name)
    try:
        return types.ScalarType(name)
    except TirError:
        hint = None if name.startswith("_") else did_you_mean(name, __dir__(), "T.")
        raise UnknownNameError(f"`T` has no `{name}`", hint=hint) from None


def __dir__() -> list[str]:
    return [*__all__, *FOREIGN_NAMES]
