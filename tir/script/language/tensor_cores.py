"""Tensor cores, and the barriers and copies that feed them.

An operand in memory or in registers is written as its first element, as in `Tile[stage, 0, 0]`. A fragment is the
contiguous elements from there on in a local buffer, and each thread has its own.
"""

from collections.abc import Sequence
from typing import Any

from tir.errors import TirError
from tir.ir import FLOAT32, INT32, INT64, DType, Expr, ops, ptx
from tir.ir.mma import CP_ASYNC, CP_ASYNC_ARRIVE, CP_ASYNC_COMMIT, CP_ASYNC_WAIT, MMA
from tir.script.language.buffers import as_pointer


def _integer(value: Any, dtype: DType = INT32) -> Expr:
    given = ops.as_expr(value)
    return ops.cast(dtype, given) if given.dtype.is_integer else given


def _integers(values: Any, dtype: DType = INT32) -> list[Expr]:
    if not isinstance(values, list | tuple):
        raise TirError(f"expected a list with a number for each axis, but got `{values}`")
    return [_integer(each, dtype) for each in values]


def mma(accumulator: Any, a: Any, b: Any, form: str = "m16n8k16") -> Expr:
    """`mma.sync`: a warp computes `accumulator += a @ b`, of m x k by k x n. All are fragments (sm_80).

    | Operands | Accumulator | Forms |
    |---|---|---|
    | float16 | float32, float16 | "m16n8k16", "m16n8k8" |
    | bfloat16 | float32 | "m16n8k16", "m16n8k8" |
    | float8_e4m3fn, float8_e5m2, in any pair (sm_89) | float32 | "m16n8k32" |
    | float32, truncated to TF32 | float32 | "m16n8k8.tf32", "m16n8k4.tf32" |
    | int8, uint8 | int32 | "m16n8k32", "m16n8k16", "m8n8k16", each also with ".satfinite" |
    | float64 | float64 | "m8n8k4" |

    A matrix is cut into blocks of 8 rows (for `b`, 8 columns) by `4 * v`, where `v` is 2 in the accumulator, and in `a`
    and `b` the elements that fill a register. From each block in turn, going down first, a lane has the `v` elements
    from `lane % 4 * v` on of the row `lane // 4`. That is also what `ldmatrix` gives.
    """
    return ops.call(MMA, as_pointer(accumulator), as_pointer(a), as_pointer(b), form)


def ldmatrix(destination: Any, source: Any, count: int = 4, transpose: bool = False) -> Expr:
    """A warp reads `count` 8x8 matrices of 16-bit values from shared memory (sm_75).

    Lane `8 * m + r` gives, as `source`, the 16-byte row `r` of matrix `m`. Lane `l` gets, in the elements `2 * m` and
    `2 * m + 1` of its fragment, the columns `l % 4 * 2` and the next of row `l // 4`, after any transposing.
    Without `transpose` the buffers may have any type: the lane gets the 4 bytes from `l % 4 * 4` on of that row.
    """
    return ops.call(ptx.LDMATRIX, as_pointer(destination), as_pointer(source), count, transpose)


def stmatrix(destination: Any, source: Any, count: int = 4, transpose: bool = False) -> Expr:
    """The reverse of `ldmatrix`: each lane gives a row as `destination`, and its fragment as `source` (sm_90)."""
    return ops.call(ptx.STMATRIX, as_pointer(destination), as_pointer(source), count, transpose)


def exp2_approx(x: Any) -> Expr:
    """`2 ** x` in one instruction of a GPU. It is within 2 ulp, and gives zero in place of a subnormal result."""
    return ops.call(ptx.EXP2_APPROX, ops.adapt(x, FLOAT32))


def reciprocal_approx(x: Any) -> Expr:
    """`1 / x` in one instruction of a GPU. It is within 1 ulp, and takes subnormal operands and results for zero."""
    return ops.call(ptx.RECIPROCAL_APPROX, ops.adapt(x, FLOAT32))


def prefetch_l2(element: Any) -> Expr:
    """Prefetch an element of global memory into the L2 cache, so that a later load waits less."""
    return ops.call(ptx.PREFETCH_L2, as_pointer(element))


def cp_async(destination: Any, source: Any, size: int = 16, read: Any = None) -> Expr:
    """Copy `size` bytes (4, 8 or 16) from global to shared memory, asynchronously. Both are aligned to `size`.

    With `read`, only that many bytes are read and the rest are zeros. If it is 0, `source` may lie outside its buffer.
    """
    sizes = _integer(size), _integer(size if read is None else read)
    return ops.call(CP_ASYNC, as_pointer(destination), as_pointer(source), *sizes)


def cp_async_commit() -> Expr:
    """Commit a group of the `cp_async`s that this thread has started. It may be empty."""
    return ops.call(CP_ASYNC_COMMIT)


def cp_async_wait(pending: int = 0) -> Expr:
    """Wait for all but this thread's last `pending` groups. Other threads see the data after a barrier."""
    return ops.call(CP_ASYNC_WAIT, pending)


def cp_async_arrive(barrier: Any, counts: bool = True) -> Expr:
    """Arrive at an mbarrier once all the `cp_async`s that this thread has started are complete.

    Without `counts`, this is none of the arrivals that the barrier expects, and only holds its phase open until then.
    """
    return ops.call(CP_ASYNC_ARRIVE, as_pointer(barrier), counts)


def mbarrier_init(barrier: Any, count: Any) -> Expr:
    """Make a shared uint64 a barrier, whose phase ends after `count` arrivals and all the bytes that it expects."""
    return ops.call(ptx.MBARRIER_INIT, as_pointer(barrier), _integer(count))


def mbarrier_arrive(barrier: Any) -> Expr:
    """Count as one arrival, without waiting. Whoever waits for the phase sees what this thread did before."""
    return ops.call(ptx.MBARRIER_ARRIVE, as_pointer(barrier))


def mbarrier_arrive_in(barrier: Any, rank: Any) -> Expr:
    """Arrive at the same barrier of the block with this rank in the cluster (sm_90).

    It orders shared memory. For global memory, call `memory_fence` both before this and after the wait.
    """
    return ops.call(ptx.MBARRIER_ARRIVE_IN, as_pointer(barrier), _integer(rank))


def store_in(place: Any, rank: Any, value: Any, barrier: Any = None) -> Expr:
    """Store to the same element of the shared memory of the block with this rank in the cluster (sm_90).

    Call `cluster_sync` before it, so that the block has started, and after it, before that block reads or ends.
    Instead of the second, that block's `barrier` may expect the value's bytes, which needs no fence for all memory.
    """
    pointer, signal = as_pointer(place), [] if barrier is None else [as_pointer(barrier)]
    return ops.call(ptx.STORE_IN, pointer, _integer(rank), ops.adapt(value, ptx.type_of(pointer) or INT32), *signal)


def mbarrier_expect(barrier: Any, size: Any) -> Expr:
    """Arrive, and make the phase also wait for `size` more bytes from `tma_load` (sm_90)."""
    return ops.call(ptx.MBARRIER_EXPECT, as_pointer(barrier), _integer(size))


def mbarrier_expect_bytes(barrier: Any, size: Any) -> Expr:
    """`mbarrier_expect` without the arrival (sm_90)."""
    return ops.call(ptx.MBARRIER_EXPECT_BYTES, as_pointer(barrier), _integer(size))


def mbarrier_wait(barrier: Any, parity: Any) -> Expr:
    """Wait until the barrier's phase is not one of this parity. It starts in phase 0, so at first 1 passes at once.

    Some thread must wait for each phase before any arrives in the next.
    """
    return ops.call(ptx.MBARRIER_WAIT, as_pointer(barrier), _integer(parity))


def named_barrier(number: Any, threads: int) -> Expr:
    """Wait until `threads` threads of the block, in whole warps, have come to the barrier `number`, from 1 to 15."""
    return ops.call(ptx.NAMED_BARRIER, _integer(number), threads)


def named_barrier_arrive(number: Any, threads: int) -> Expr:
    """Count towards a `named_barrier` without waiting."""
    return ops.call(ptx.NAMED_BARRIER_ARRIVE, _integer(number), threads)


def cluster_sync() -> Expr:
    """Wait for all threads of all blocks of the cluster, whose size is the region's attribute "tir.cluster" (sm_90)."""
    return ops.call(ptx.CLUSTER_SYNC)


def cluster_rank() -> Expr:
    """This block's number in its cluster, which is `blockIdx.x` modulo the cluster's size (sm_90)."""
    return ops.call(ptx.CLUSTER_RANK)


def elect() -> Expr:
    """True in one thread of a warp, all of whose threads must ask (sm_90).

    A `tma_load` under this condition takes fewer instructions than one under a test of the thread's index.
    """
    return ops.call(ptx.ELECT)


def fence_proxy_async() -> Expr:
    """Let `tma_store` and `wgmma` see this thread's stores to shared memory. It goes before the barrier (sm_90)."""
    return ops.call(ptx.FENCE_PROXY_ASYNC)


def setmaxnreg(direction: str, count: int) -> Expr:
    """All threads of a warpgroup give up registers ("dec"), or take those that another gave up ("inc") (sm_90a)."""
    return ops.call(ptx.SETMAXNREG, direction, count)


def tensor_map(first: Any, shape: Sequence[Any], strides: Sequence[Any], box: Sequence[int], swizzle: int = 0) -> Expr:
    """In host code, describe a tensor for `tma_load` and `tma_store`, which move a `box` of it at a time (sm_90).

    Axes go from the outermost in. `strides` are in elements, for all axes but the last, which is contiguous. They and
    the address of `first` must be multiples of 16 bytes. With `swizzle` (32, 64 or 128), a row of the box has that many
    bytes, and in shared memory the 16-byte chunk at the address `a` moves to `a ^ (a >> 7 << 4) % swizzle`.
    """
    sizes = [_integers(each, INT64) for each in (shape, strides, box)]
    if [len(each) for each in sizes] != [len(sizes[0]), len(sizes[0]) - 1, len(sizes[0])]:
        raise TirError("a tensor map takes an extent and a box size for each axis, and a stride for each but the last")
    return ops.call(ptx.TENSOR_MAP, as_pointer(first), swizzle, *sizes[0], *sizes[1], *sizes[2])


def tma_load(destination: Any, source: Any, coordinates: Sequence[Any], barrier: Any, multicast: Any = 0) -> Expr:
    """Start to copy the box at `coordinates` of a tensor map to shared memory, with zeros past the tensor's edges.

    The box's bytes are counted off at `barrier`. With a `multicast` mask, a bit for each rank in the cluster, the box
    goes to the same place, and counts at the same barrier, in each of those blocks. It may be any int32 expression.
    `destination` is aligned to 128 bytes, and with a swizzle to 8 rows. The last coordinate is a multiple of 16 bytes.
    """
    return ops.call(
        ptx.TMA_LOAD, as_pointer(destination), source, as_pointer(barrier), multicast, *_integers(coordinates)
    )


def tma_store(destination: Any, coordinates: Sequence[Any], source: Any, reduce: str | None = None) -> Expr:
    """Start to copy a box from shared memory to a tensor map, leaving out what lies past the tensor's edges.

    No coordinate is negative, and a row that the box overhangs is a multiple of 16 bytes long. The kernel itself
    can read what it has stored this way only after `tma_wait_complete`.

    With `reduce="add"`, each element is added atomically. That takes float16, bfloat16, float32, whose subnormals a GPU
    may flush to zero, and integers of 32 or 64 bits.
    """
    reduction = () if reduce is None else (str(reduce),)
    return ops.call(ptx.TMA_STORE, as_pointer(source), destination, *_integers(coordinates), *reduction)


def tma_commit() -> Expr:
    """Commit a group of the `tma_store`s that this thread has started."""
    return ops.call(ptx.TMA_COMMIT)


def tma_wait(pending: int = 0) -> Expr:
    """Wait until all but the last `pending` groups have read their shared memory. A kernel does so before it ends."""
    return ops.call(ptx.TMA_WAIT, pending)


def tma_wait_complete(pending: int = 0) -> Expr:
    """`tma_wait`, until those groups have also been written. This thread sees them, and others do after a barrier."""
    return ops.call(ptx.TMA_WAIT_COMPLETE, pending)


def multiprocessor_count() -> Expr:
    """In host code, the number of multiprocessors of the GPU, for the grid of a persistent kernel."""
    return ops.call(ptx.MULTIPROCESSOR_COUNT)


def wgmma_descriptor(first: Any, leading: int, stride: int, swizzle: int = 128, transpose: bool = False) -> Expr:
    """An operand of `wgmma` in shared memory: rows of 32 bytes of k, or with `transpose` 16 rows, one for each k.

    `leading` and `stride` are PTX's two offsets, in bytes. With a swizzle, rows are that many bytes apart, and groups
    of 8 rows `stride` apart; a transposed matrix that is wider than one row goes on `leading` bytes further. `first`
    is in the first row of a group. With no swizzle, `leading` leads to the next 16 bytes of k, and `stride` to the next
    8 rows. Only float16 and bfloat16 can be transposed.
    """
    return ops.call(ptx.WGMMA_DESCRIPTOR, as_pointer(first), leading, stride, swizzle, transpose)


def wgmma(accumulator: Any, a: Any, b: Any, n: int, accumulate: Any = True) -> Expr:
    """The 128 threads of a warpgroup issue a 64 x `n` x k MMA, to add to or overwrite `accumulator` (sm_90a).

    | Operands | k | Accumulator | `n`, up to 256 |
    |---|---|---|---|
    | float16 | 16 | float32, float16 | A multiple of 8 |
    | bfloat16 | 16 | float32 | The same |
    | float32, truncated to TF32 | 8 | float32 | The same |
    | float8_e4m3fn, float8_e5m2, in any pair | 32 | float32, float16 | The same |
    | int8, uint8, in any pair | 32 | int32 | 8, 24 or a multiple of 16 |

    `b` is a descriptor, and `a` a descriptor or a fragment of 16 bytes. The accumulator is a fragment of `n // 2`
    values. Element `e` of a thread's fragment is in row `warp % 4 * 16 + lane // 4 + e // v % 2 * 8` and column
    `e // (2 * v) * 4 * v + lane % 4 * v + e % v`. In the accumulator `v` is 2, and in `a` it is the elements that fill
    a register: 1, 2 or 4. No operand may be touched until `wgmma_wait`. A GPU sums float8 products with fewer bits than
    float32 has.
    """
    return ops.call(ptx.WGMMA, as_pointer(accumulator), as_pointer(a), b, n, accumulate)


def wgmma_fence() -> Expr:
    """It goes before the first `wgmma`, and before any whose registers other code has touched since."""
    return ops.call(ptx.WGMMA_FENCE)


def wgmma_commit() -> Expr:
    """Commit a group of the `wgmma`s that have been started."""
    return ops.call(ptx.WGMMA_COMMIT)


def wgmma_wait(pending: int = 0) -> Expr:
    """Wait until all but the last `pending` groups are complete."""
    return ops.call(ptx.WGMMA_WAIT, pending)
