"""Reaching the device from LLVM IR, through its table of functions: driver calls and tensor maps."""

import functools
from typing import Any

from tir.codegen.llvm.emitter import Emitter
from tir.ir import AddressOf, Call, ops, ptx
from tir.runtime.abi import CAPTURE_RELAXED, TENSOR_MAP_TYPES, CallWord, DeviceWord
from tir.runtime.native import I32, I64, POINTER, word
from tir.runtime.signature import FailureKind, escaped

_WORDS, _ALIGNMENT = 16, 64
_STRIDE_BITS = (1 << 40) - 16  # All that a stride in bytes may have set.
_PROMOTE_TO_L2_BY_128_BYTES = 2  # With 256, rows that straddle sectors were measured to load a tenth slower.


def device_word(e: Emitter, position: int, kind: Any = POINTER) -> Any:
    return e.b.read(e.b.read(e.call, CallWord.DEVICE, POINTER), position, kind)


def call_device(e: Emitter, function: DeviceWord, *args: Any) -> Any:
    """Call a function of the device table that takes the stream last.

    In the usual capture mode, to allocate or to wait would spoil a CUDA graph that any other thread is capturing.
    """
    b, exchange = e.b, device_word(e, DeviceWord.EXCHANGE_CAPTURE_MODE)
    b.call_pointer(exchange, I32, mode := b.variable(I32(CAPTURE_RELAXED)))
    code = b.call_pointer(device_word(e, function), I32, *args, b.read(e.call, CallWord.STREAM))
    b.call_pointer(exchange, I32, mode)
    return code


def check_driver(e: Emitter, code: Any, text: str, *details: Any) -> None:
    e.leave_unless(e.b.equal(code, 0), e.failure(FailureKind.DRIVER, text), lambda: (e.b.zext(code, I64), *details))


def encode_tensor_map(e: Emitter, call: Call, first: Any, _: Any, *sizes: Any) -> Any:
    """The address of the map, which lasts as long as the function. The driver counts axes from the innermost."""
    b, dtype, rank = e.b, ptx.type_of(call.args[0]), len(ptx.tensor_map_parts(call)[0])
    assert dtype is not None

    def array(kind: Any, values: list[Any]) -> Any:
        slot = b.slot(kind, rank + 1)
        for position, value in enumerate(reversed(values)):
            b.store(value, b.gep(slot, [word(position)], source_etype=kind))
        return slot

    encoded = b.slot(I64, _WORDS)
    encoded.align = _ALIGNMENT
    shape = array(I64, list(sizes[:rank]))
    strides = [b.mul(each, word(dtype.bytes)) for each in sizes[rank : 2 * rank - 1]]
    _check_strides(e, call, strides)
    box = array(I32, [b.trunc(side, I32) for side in sizes[2 * rank - 1 :]])
    element_strides = array(I32, [I32(1)] * rank)
    swizzle = ptx.SWIZZLES.index(ops.constant_value(call.args[1]) or 0)
    options = (I32(each) for each in (0, swizzle, _PROMOTE_TO_L2_BY_128_BYTES, 0))
    kind = TENSOR_MAP_TYPES.get(dtype, TENSOR_MAP_TYPES[f"uint{dtype.bits}"])
    layout = I32(kind), I32(rank), first, shape, array(I64, strides), box, element_strides
    code = b.call_pointer(device_word(e, DeviceWord.ENCODE_TENSOR_MAP), I32, encoded, *layout, *options)
    rules = "its address must be a multiple of 16 bytes, and its sizes from 1 to 2**32"
    check_driver(e, code, f"cannot make this tensor map ({rules})")
    return encoded


def _check_strides(e: Emitter, call: Call, strides: list[Any]) -> None:
    """The driver would only say that some argument is invalid."""
    b, first = e.b, call.args[0]
    assert isinstance(first, AddressOf)
    is_fit = b.equal(b.and_(functools.reduce(b.or_, strides, word(0)), word(~_STRIDE_BITS)), 0)
    given = f"`{escaped(first.buffer.name)}` has strides of ({', '.join(['{}'] * len(strides))}) bytes"
    text = f"cannot make this tensor map: {given}, and TMA takes only multiples of 16 from 0 to 2**40"
    e.leave_unless(is_fit, e.failure(FailureKind.DETAILED, text), lambda: strides)
