"""What the threads of a kernel do together: barriers, shuffles, votes, reductions, atomics and fences."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir import ir
from tir.errors import TirError
from tir.extern.calls import pointee_of
from tir.ir import BOOL, INT32, UINT32, UINT8, AddressOf, DType, Expr, Var, indexing, intrinsics, ops, ptx
from tir.ir.intrinsics import INTRINSICS
from tir.script.builder import current
from tir.script.language.buffers import address_of, as_pointer, handle_add_byte_offset
from tir.script.language.tiles import atomic_add_tile


def tvm_storage_sync(
    storage_scope: str = "shared", is_load: Any = False, num_blocks: Any = -1, dtype: Any = None
) -> Expr:
    """A barrier: wait for all threads of the block, or with "warp" for those of the warp, and see their writes.

    `is_load` and `num_blocks` belong to TVM's barrier across blocks, which `build` refuses, and have no effect.
    """
    return ops.call(intrinsics.BARRIER, storage_scope)


def syncthreads_or(condition: Any) -> Expr:
    """A barrier that also tells whether `condition` holds in any thread of the block."""
    return ops.call(intrinsics.BARRIER_ANY, condition)


def sync_grid() -> Expr:
    """A barrier for all threads of the grid, which see each other's writes after it. All blocks must be resident."""
    return ops.call(ptx.SYNC_GRID)


def tvm_warp_activemask(dtype: Any = None) -> Expr:
    """A bit for each lane of the warp that is here."""
    return ops.call(intrinsics.ACTIVE_MASK)


def _shuffle(name: str, mask: Any, value: Any, lane: Any, width: Any) -> Expr:
    return ops.call(INTRINSICS[name], ops.cast(UINT32, mask), value, ops.cast(INT32, lane), ops.cast(INT32, width))


def tvm_warp_shuffle(
    mask: Any, value: Any, warp_id: Any, width: Any = 32, warp_size: Any = 32, dtype: Any = None
) -> Expr:
    """`value` as the lane `warp_id` has it, within each group of `width` lanes."""
    return _shuffle("tvm_warp_shuffle", mask, value, warp_id, width)


def tvm_warp_shuffle_up(
    mask: Any, value: Any, offset: Any, width: Any = 32, warp_size: Any = 32, dtype: Any = None
) -> Expr:
    """`value` from the lane `offset` below, or this lane's own if its group of `width` has none."""
    return _shuffle("tvm_warp_shuffle_up", mask, value, offset, width)


def tvm_warp_shuffle_down(
    mask: Any, value: Any, offset: Any, width: Any = 32, warp_size: Any = 32, dtype: Any = None
) -> Expr:
    """`value` from the lane `offset` above, or this lane's own if its group of `width` has none."""
    return _shuffle("tvm_warp_shuffle_down", mask, value, offset, width)


def tvm_warp_shuffle_xor(
    mask: Any, value: Any, lane_mask: Any, width: Any = 32, warp_size: Any = 32, dtype: Any = None
) -> Expr:
    """`value` from the lane whose number is this one's xor `lane_mask`."""
    return _shuffle("tvm_warp_shuffle_xor", mask, value, lane_mask, width)


def warp_all(condition: Any, mask: Any = 0xFFFFFFFF) -> Expr:
    """Whether `condition` holds in all lanes of `mask`. Each of them must take part, unless it has returned."""
    return ops.call(intrinsics.WARP_ALL, ops.truth(condition), ops.cast(UINT32, mask))


def warp_any(condition: Any, mask: Any = 0xFFFFFFFF) -> Expr:
    """Whether `condition` holds in any lane of `mask`."""
    return ops.call(intrinsics.WARP_ANY, ops.truth(condition), ops.cast(UINT32, mask))


def warp_ballot(condition: Any, mask: Any = 0xFFFFFFFF) -> Expr:
    """A uint32 with a bit for each lane of `mask` in which `condition` holds."""
    return ops.call(intrinsics.WARP_BALLOT, ops.truth(condition), ops.cast(UINT32, mask))


def warp_match(value: Any, mask: Any = 0xFFFFFFFF) -> Expr:
    """A uint32 with a bit for each lane of `mask` that has the same integer `value` as this one."""
    return ops.call(intrinsics.WARP_MATCH, value, ops.cast(UINT32, mask))


def comm_reducer(combiner: Callable[..., Any], identity: Sequence[Any]) -> ir.Reducer:
    """Describe a reduction. `combiner` takes all the left operands and then all the right ones."""
    identities = tuple(map(ops.as_expr, identity))
    names = list(inspect.signature(combiner).parameters)
    if len(names) != 2 * len(identities):
        raise TirError(f"with {len(identities)} identities, the combiner must take {2 * len(identities)} values")
    operands = tuple(Var(name, each.dtype) for name, each in zip(names, identities * 2, strict=True))
    result = combiner(*operands)
    results = tuple(map(ops.as_expr, result if isinstance(result, tuple | list) else [result]))
    return ir.Reducer(operands[: len(identities)], operands[len(identities) :], results, identities)


def tvm_thread_allreduce(count: Any, *args: Any, dtype: Any = None) -> ir.Stmt:
    """`(count, *values, condition, *destinations, *threads)`: reduce across threads, and give each the result.

    It stands under `with T.attr(T.comm_reducer(...), "reduce_scope", 0)`.
    """
    builder = current("tvm_thread_allreduce")
    reducers = [scope.reducer for scope in builder.scopes if scope.reducer]
    if not reducers:
        hint = 'put it under `with T.attr(T.comm_reducer(lambda x, y: x + y, [T.float32(0)]), "reduce_scope", 0):`'
        raise TirError("T.tvm_thread_allreduce needs a reducer", hint=hint)
    size = ops.constant_value(ops.as_expr(count)) or 0
    if size < 1 or len(args) <= 2 * size:
        raise TirError(
            "T.tvm_thread_allreduce takes a count, that many values, a condition, as many elements, and threads"
        )
    places = tuple(_destination(place) for place in args[size + 1 : 2 * size + 1])
    values, threads = (tuple(map(ops.as_expr, part)) for part in (args[:size], args[2 * size + 1 :]))
    reducer = reducers[-1]
    is_pinned = any(var in builder.aliases for var in reducer.left + reducer.right)
    own = reducer if is_pinned else ir.with_fresh_symbols(reducer)
    return ir.AllReduce(own, values, ops.cast(BOOL, args[size]), places, threads)


def _destination(place: Any) -> AddressOf:
    if isinstance(place, Var) and place.pointee:  # The pointer of a buffer of one element.
        place = ir.Buffer(place.name, place, place.pointee, (ops.as_expr(1),), (), ops.as_expr(0))
        current("tvm_thread_allreduce").emit(ir.DeclBuffer(place))
    address = address_of(place)
    assert isinstance(address, AddressOf)
    return address


def _addressed(place: Any) -> tuple[Expr, DType | None]:
    """A pointer, from an element or from a pointer, and the type that it is known to point at."""
    pointer = as_pointer(place)
    return pointer, pointee_of(pointer)


def _update(name: str, place: Any, *values: Any) -> Expr:
    pointer, dtype = _addressed(place)
    return ops.call(INTRINSICS[name], pointer, *(ops.convert(dtype, value) if dtype else value for value in values))


def atomic_add(place: Any, value: Any, *, annotations: Mapping[str, Any] | None = None) -> Any:
    """Atomically add `value` to an element or an address, and return the old value.

    A vector is added to a slice, or to the elements from `place` on along the last axis. Each lane is atomic by itself.
    In a `T.Kernel`, a tile is added to a tile as `T.copy` would copy it, and there is no result.
    """
    if atomic_add_tile(place, value, annotations):
        return None
    lanes, place = ops.as_expr(value).dtype.lanes, ops.as_expr(place)
    if isinstance(place, ir.BufferLoad) and max(lanes, place.dtype.lanes) > 1:
        indices = indexing.vector_indices(place.buffer, place.indices, place.dtype.with_lanes(lanes))
        address, wide = AddressOf(place.buffer, indices).at(place), place.replace(indices=indices).dtype
        return ops.call(intrinsics.ATOMIC_ADD, address, ops.convert(wide, value) if lanes in (1, wide.lanes) else value)
    if lanes > 1 and isinstance(place, AddressOf):
        return atomic_add(ir.BufferLoad(place.buffer, place.indices).at(place), value)
    if lanes == 1:
        return _update("atomic_add", place, value)
    dtype = (_addressed(place)[1] or ops.as_expr(value).dtype).element
    if place.has_effect:
        raise TirError("the address of a vector atomic cannot have a side effect", hint="give it a name first")

    def by_lane(vector: Expr) -> Expr:
        places = [handle_add_byte_offset(place, lane * dtype.bytes) for lane in range(lanes)]
        return ops.pack([_update("atomic_add", each, ops.extract(vector, lane)) for lane, each in enumerate(places)])

    return ops.once(ops.convert(dtype.with_lanes(lanes), value), by_lane)


def store_nibble(place: Any, is_high: Any, bits: Any, is_atomic: bool = True) -> Expr:
    """Store a uint8 below 16 in half of a byte. A store to a buffer of four-bit values is lowered to this."""
    return ops.call(intrinsics.STORE_NIBBLE, as_pointer(place), is_high, ops.adapt(bits, UINT8), is_atomic)


def _atomic(name: str, action: str) -> Callable[[Any, Any], Expr]:
    def update(place: Any, value: Any) -> Expr:
        return _update(name, place, value)

    update.__name__ = update.__qualname__ = name
    update.__doc__ = f"Atomically {action} an element or an address, and return the old value."
    return update


atomic_min = _atomic("atomic_min", "take the minimum of `value` and")
atomic_max = _atomic("atomic_max", "take the maximum of `value` and")
atomic_and = _atomic("atomic_and", "take the bitwise and of `value` and")
atomic_or = _atomic("atomic_or", "take the bitwise or of `value` and")
atomic_xor = _atomic("atomic_xor", "take the bitwise xor of `value` and")
atomic_exchange = _atomic("atomic_exchange", "store `value` in")


def atomic_cas(place: Any, expected: Any, value: Any) -> Expr:
    """Atomically store `value` if the place holds `expected` (compare and swap), and return the old value."""
    return _update("atomic_cas", place, expected, value)


def memory_fence(scope: str = "device") -> Expr:
    """Make this thread's earlier writes visible before its later ones, to the "block", "device" or "system"."""
    if scope not in ("block", "device", "system"):
        raise TirError(f'the scope of a fence is "block", "device" or "system", not {scope!r}')
    return ops.call(intrinsics.FENCE, scope)


def load_acquire(*args: Any) -> Expr:
    """`T.load_acquire(A[i])`: a load with acquire semantics, which sees the writes before the matching release."""
    *stated, place = args
    pointer, dtype = _addressed(place)
    return ops.call(intrinsics.LOAD_ACQUIRE, pointer, dtype=DType(stated[0]) if stated else dtype or ir.VOID)


def store_release(place: Any, value: Any) -> Expr:
    """A store with release semantics: a thread that acquires `value` also sees this one's earlier writes."""
    return _update("store_release", place, value)
