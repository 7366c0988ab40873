"""What the intrinsics that touch memory, other threads or the call's arguments do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tir.errors import TirError
from tir.interpreter import access
from tir.interpreter.arguments import ARGUMENT_INTRINSICS
from tir.interpreter.expressions import ExpressionCompiler, Thunk, from_lanes, lanes_of, lanewise
from tir.interpreter.external_calls import compile_external, compile_print
from tir.interpreter.memory import CodeSite, Location, Pointer
from tir.interpreter.ptx.instructions import INSTRUCTIONS, compile_instruction
from tir.interpreter.threads import Threads
from tir.ir import UINT8, Add, AddressOf, Call, DType, Max, Min, intrinsics, meaning, ops, ptx
from tir.ir.checks import is_check
from tir.ir.meaning import Value, choose
from tir.ir.target import WARP_SIZE


def _reinterpret(threads: Threads, dtype: DType, value: Any) -> Any:
    if isinstance(value, Pointer):
        value = np.add(value.memory.address if value.memory else 0, value.offset, dtype=np.int64)
    if dtype.is_handle:
        if threads.any(value != 0):
            raise TirError("the interpreter cannot cast an integer other than 0 to a pointer")
        return Pointer(None)
    joined = np.stack(np.broadcast_arrays(*lanes_of(value)), axis=-1)
    if DType(joined.dtype.name).is_packed:
        joined = meaning.packed(joined)
    if dtype.is_packed:
        octets = joined.view(np.uint8)
        joined = meaning.from_nibbles(np.stack([octets, octets >> 4], -1).reshape(*octets.shape[:-1], -1), dtype)
    joined = joined.view(dtype.numpy)
    return from_lanes([joined[..., lane][()] for lane in range(dtype.lanes)])


def _shuffle(source_lane: Callable[[Value, Value, Value], Value]) -> Callable[..., Value]:
    def shuffle(threads: Threads, dtype: DType, mask: Value, value: Value, operand: Value, width: Value) -> Value:
        if threads.any(is_wrong := (width < 1) | (width > WARP_SIZE) | (width & (width - 1) != 0)):
            wrong = threads.each(width)[threads.first(is_wrong)]
            raise TirError(f"the width of a shuffle must be a power of two up to 32, not {wrong}")
        lane = threads.lane
        first = lane & -width
        source = source_lane(lane, operand & (WARP_SIZE - 1), width)
        # A xor may reach into an earlier group of lanes, and only that.
        is_valid = (source < first + width) & ((source >= first) | (source_lane is _butterfly))
        exists = threads.in_block - lane + source < threads.per_block
        return threads.each(value)[threads.number + np.where(is_valid & exists, source - lane, 0)]

    return shuffle


def _butterfly(lane: Value, operand: Value, width: Value) -> Value:
    return lane ^ operand


def _lanes_where(threads: Threads, holds: Value, *keys: Value) -> Value:
    """For each thread, a bit for each lane of its warp in which `holds` is true and each key is as its own."""
    groups = threads.number - threads.lane
    for key in keys:
        ranks = np.unique(threads.each(key), return_inverse=True)[1]
        groups = np.unique(groups * threads.count + ranks, return_inverse=True)[1]
    bits = np.zeros(threads.count, np.uint32)
    np.bitwise_or.at(bits, groups, holds.astype(np.uint32) << threads.lane.astype(np.uint32))
    return bits[groups]


def _vote(threads: Threads, condition: Value, mask: Value, *keys: Value) -> Value:
    """The lanes of `mask` that vote for `condition`. On a GPU, a wrong mask gives any result, or a deadlock."""
    wrong = _lanes_where(threads, threads.mask, mask) ^ (mask & _lanes_where(threads, ~threads.has_left))
    if threads.any(wrong != 0):
        thread = threads.first(wrong != 0)
        given, lane = int(threads.each(mask)[thread]), int(wrong[thread] & -wrong[thread]).bit_length() - 1
        problem = "does not take part with that mask" if given >> lane & 1 else "takes part and is not in it"
        message = f"this vote has the mask {given:#010x}{threads.describe(thread)}, but lane {lane} {problem}"
        raise TirError(message, hint="vote outside the branch, or give the mask of the lanes that take it")
    return _lanes_where(threads, threads.restricted(condition), *keys) & mask


def _assume(threads: Threads, dtype: DType, condition: Value) -> None:
    if threads.any(~condition):
        raise TirError("the condition of T.assume is false")


def _sync(threads: Threads, dtype: DType, scope: str) -> None:
    if threads.races is not None and scope == "warp":
        threads.races.barrier(threads.mask, is_warp_only=True)


def _fence(threads: Threads, dtype: DType, scope: str) -> None:
    if threads.races is not None:
        threads.races.fence(threads.selection, scope)


_HANDLERS: dict[str, Callable[..., Any]] = {
    **ARGUMENT_INTRINSICS,
    "reinterpret": _reinterpret,
    "store_nibble": lambda threads, _, pointer, is_high, bits, __: access.store_nibble(
        threads, Location(pointer, UINT8, CodeSite(None), is_high=is_high), bits
    ),
    "assume": _assume,
    "isnullptr": lambda _, __, pointer: np.bool_(pointer.memory is None),
    "handle_add_byte_offset": lambda _, __, pointer, offset: Pointer(pointer.memory, pointer.offset + offset),
    "tvm_warp_shuffle": _shuffle(lambda lane, operand, width: (lane & -width) + (operand & (width - 1))),
    "tvm_warp_shuffle_up": _shuffle(lambda lane, operand, width: lane - operand),
    "tvm_warp_shuffle_down": _shuffle(lambda lane, operand, width: lane + operand),
    "tvm_warp_shuffle_xor": _shuffle(_butterfly),
    "tvm_warp_activemask": lambda threads, _: _lanes_where(threads, threads.mask),
    "warp_all": lambda threads, _, condition, mask: _vote(threads, ~condition, mask) == 0,
    "warp_any": lambda threads, _, condition, mask: _vote(threads, condition, mask) != 0,
    "warp_ballot": lambda threads, _, condition, mask: _vote(threads, condition, mask),
    "warp_match": lambda threads, _, value, mask: _vote(threads, np.True_, mask, value),
    # The scheduler has made a block's threads wait before these.
    "tvm_storage_sync": _sync,
    "syncthreads_or": lambda threads, _, condition: threads.same_block(threads.restricted(condition)),
    "memory_fence": _fence,
}

_UPDATES: dict[str, Callable[[DType], Callable[..., Value]]] = {
    "atomic_add": lambda dtype: meaning.binary(Add, dtype),
    "atomic_min": lambda dtype: lambda old, new: meaning.binary(Min, dtype)(new, old),
    "atomic_max": lambda dtype: lambda old, new: meaning.binary(Max, dtype)(new, old),
    "atomic_and": lambda dtype: np.bitwise_and,
    "atomic_or": lambda dtype: np.bitwise_or,
    "atomic_xor": lambda dtype: np.bitwise_xor,
    "atomic_exchange": lambda dtype: lambda old, new: new,
    "atomic_cas": lambda dtype: lambda old, expected, new: choose(old == expected, new, old),
}


# All that `compile_intrinsic` knows, apart from the ops whose records give a meaning or an expansion.
NAMES = (
    *_HANDLERS, *_UPDATES, *INSTRUCTIONS, "undef", "type_annotation", "print", "call_extern",
    "call_pure_extern", "load_acquire", "store_release", "check_index", "check_divisor",
)  # fmt: skip


def compile_intrinsic(compiler: ExpressionCompiler, call: Call) -> Thunk:
    op, dtype = call.op, call.dtype
    if op.is_elementwise:
        operation = meaning.elementwise(op, call.args[0].dtype.element)
        return lanewise(operation, [compiler.compile(arg) for arg in call.args], dtype.lanes > 1)
    if op.expansion:
        return compiler.compile(op.expansion(*call.args))
    if op in (ptx.INLINE_PTX, ptx.INLINE_PURE_PTX):
        raise TirError(f"only real hardware can run T.{op.name}", call, 'build it for "cuda"')
    if op.name not in NAMES:
        raise TirError(f"T.{op.name} can be parsed and printed, but not run", at=call)
    if op.name in INSTRUCTIONS:
        return compile_instruction(compiler, call)
    if op in (intrinsics.UNDEF, intrinsics.TYPE_ANNOTATION):
        return compiler.compile(ops.const(0, dtype))
    if op in (intrinsics.CALL_EXTERN, intrinsics.CALL_PURE_EXTERN):
        return compile_external(compiler, call)
    if op is intrinsics.PRINT:
        return compile_print(compiler, call)
    if is_check(call):
        return compiler.check(call)
    if op.name in _UPDATES or op in (intrinsics.LOAD_ACQUIRE, intrinsics.STORE_RELEASE):
        return _compile_atomic(compiler, call)
    handler, operands = _HANDLERS[op.name], [compiler.compile(arg) for arg in call.args]
    return lambda threads: handler(threads, dtype, *[operand(threads) for operand in operands])


def _compile_atomic(compiler: ExpressionCompiler, call: Call) -> Thunk:
    address, *values = call.args
    element, operands = values[0].dtype.element if values else call.dtype, [compiler.compile(value) for value in values]
    locations = compiler.locations(address) if isinstance(address, AddressOf) else None
    pointer, site = compiler.compile(address), CodeSite(call.span or compiler.span, is_atomic=True)

    def run(threads: Threads) -> Any:
        if locations:
            places = [each._replace(element=element, site=site) for each in locations(threads)]
        else:
            places = [Location(pointer(threads), element, site)]
        given = [lanes_of(operand(threads)) for operand in operands]
        if call.op is intrinsics.LOAD_ACQUIRE:
            return access.load(threads, places[0])
        if call.op is intrinsics.STORE_RELEASE:
            return access.store(threads, places[0], *given[0])
        combine, lanes = _UPDATES[call.op.name](element), zip(places, *given, strict=False)
        return from_lanes([access.update(threads, place, combine, *lane) for place, *lane in lanes])

    return run
