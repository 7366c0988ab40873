"""Loops, atomics, and what threads do together, under TileLang's names."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from tir.errors import TirError
from tir.ir import BLOCK_AXES, AddressOf, Buffer, BufferRegion, Expr, If, ops
from tir.ir.target import WARP_SIZE
from tir.script import namespace as T
from tir.script.builder import Scope
from tir.script.language.control_flow import Annotations
from tir.script.language.tiles import enclosing_kernel, thread_number
from tir.script.operators import as_python
from tir.tile.language import scalars
from tir.tile.language.tiles import update_atomically

ALL_LANES = 0xFFFFFFFF
_MEMORY_ORDERS = (None, "relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Annotations = None) -> Scope:
    """A loop of which every thread runs every iteration."""
    return T.serial(start, stop, step=step, annotations=annotations)


def unroll(
    start: Any, stop: Any = None, step: Any = None, *, explicit: bool = False, unroll_factor: int | None = None,
    annotations: Annotations = None,
) -> Scope:  # fmt: skip
    """A loop that is unrolled, if its bounds are constants and no factor is given."""
    is_constant = all(each is None or ops.constant_value(ops.as_expr(each)) is not None for each in (start, stop, step))
    loop = T.unroll if is_constant and unroll_factor is None else T.serial
    return loop(start, stop, step=step, annotations=annotations)


def parallel(start: Any, stop: Any = None, *, annotations: Annotations = None) -> Scope:
    """`T.Parallel` of one loop, which may have a start."""
    loop = T.Parallel(start if stop is None else stop - start, annotations=annotations)
    if stop is not None:
        loop.value = [loop.value[0] + start]
    return loop


def thread_binding(start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None) -> Scope:
    """In a T.Kernel, the index that the thread has along an axis. Those beyond `stop` skip what follows."""
    if thread is None and isinstance(stop, str):
        stop, thread = None, stop
    if thread not in BLOCK_AXES:
        raise TirError(f'a T.Kernel can bind "threadIdx.x", "threadIdx.y" and "threadIdx.z", not {thread!r}')
    dim = BLOCK_AXES.index(thread)
    first, count = (0, start) if stop is None else (start, stop - start)
    index, is_all = T.get_thread_binding(dim), as_python(ops.as_expr(count) >= get_thread_extent(dim)) is True
    return Scope("a loop", lambda body: body if is_all else If(index < count, body), [index + first], "for")


def get_thread_extent(dim: int = 0) -> int:
    """How many threads the block has along an axis."""
    return get_thread_extents()[dim]


def get_thread_extents() -> list[int]:
    counts = [int(ops.constant_value(each.extent) or 1) for each in enclosing_kernel("get_thread_extents").threads]
    return [*counts, 1, 1][:3]


def get_block_extent(dim: int = 0) -> Any:
    """How many blocks the grid has along an axis."""
    return get_block_extents()[dim]


def get_block_extents() -> list[Any]:
    return [*(as_python(each.extent) for each in enclosing_kernel("get_block_extents").blocks), 1, 1][:3]


def get_thread_bindings() -> list[Expr]:
    return [T.get_thread_binding(dim) for dim in range(3)]


def get_block_bindings() -> list[Expr]:
    return [T.get_block_binding(dim) for dim in range(3)]


def get_lane_idx(warp_size: int = WARP_SIZE) -> Expr:
    return thread_number("get_lane_idx") % warp_size


def get_warp_idx(warp_size: int = WARP_SIZE) -> Expr:
    return thread_number("get_warp_idx") // warp_size


def get_warp_group_idx(warp_size: int = WARP_SIZE, warps_per_group: int = 4) -> Expr:
    return get_warp_idx(warp_size) // warps_per_group


def _ordered(memory_order: str | None, access: Callable[[], Any]) -> Any:
    """An atomic access between the fences that its memory order asks for."""
    if memory_order not in _MEMORY_ORDERS:
        raise TirError(f"`memory_order` is one of {_MEMORY_ORDERS[1:]}, not {memory_order!r}")
    if memory_order in ("release", "acq_rel", "seq_cst"):
        T.evaluate(T.memory_fence())
    result = access()
    if memory_order in ("consume", "acquire", "acq_rel", "seq_cst"):
        result = None if result is None else T.LetStmt(result)
        T.evaluate(T.memory_fence())
    return result


def _atomic(name: str) -> Callable[..., Any]:
    def update(
        dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, use_tma: bool = False
    ) -> Any:
        result = _ordered(memory_order, lambda: update_atomically(name, dst, value))
        if return_prev and result is None:
            raise TirError(f"T.{name} of a tile cannot return its old values")
        return result if return_prev else T.evaluate(result)

    update.__name__ = update.__qualname__ = name
    update.__doc__ = f"`T.{name}` of script, as a statement unless it is to `return_prev`."
    return update


atomic_add, atomic_max, atomic_min, atomic_or = map(_atomic, ("atomic_add", "atomic_max", "atomic_min", "atomic_or"))


def _add_vector(lanes: int, dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Add the elements from `value` on to those from `dst` on."""
    place = T.address_of(dst) if isinstance(dst, Buffer | BufferRegion) else dst
    element = place.buffer[place.indices] if isinstance(place, AddressOf) else place
    return atomic_add(element, scalars.vector_at(value, lanes), return_prev=return_prev)


atomic_addx2, atomic_addx4 = (functools.partial(_add_vector, lanes) for lanes in (2, 4))


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Any:
    return T.load_acquire(src)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    T.evaluate(T.store_release(dst, src))


def _shuffle(shuffle: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda value, delta, width=WARP_SIZE, mask=ALL_LANES: shuffle(mask, value, delta, width)


shfl_up, shfl_down, shfl_xor = map(_shuffle, (T.tvm_warp_shuffle_up, T.tvm_warp_shuffle_down, T.tvm_warp_shuffle_xor))


def shfl_sync(value: Any, srcLane: Any, width: Any = WARP_SIZE, mask: Any = ALL_LANES) -> Expr:
    return T.tvm_warp_shuffle(mask, value, srcLane, width)


def _across_warp(combine: Callable[[Any, Any], Any], value: Any) -> Any:
    """The reduction of a value over the warp, in every lane."""
    for distance in (16, 8, 4, 2, 1):
        value = T.LetStmt(value)
        value = combine(value, shfl_xor(value, distance))
    return T.LetStmt(value)


warp_reduce_sum, warp_reduce_max, warp_reduce_min, warp_reduce_bitand, warp_reduce_bitor = (
    functools.partial(_across_warp, combine)
    for combine in (operator.add, scalars.max, scalars.min, operator.and_, operator.or_)
)


def sync_warp(mask: Any = None) -> Expr:
    return T.tvm_storage_sync("warp")


def device_assert(condition: Any, msg: str = "") -> None:
    T.Assert(condition, msg)
