"""Giving buffers their memory and their layout when the statements that define them run."""

from collections.abc import Callable

import numpy as np

from tir.errors import TirError
from tir.interpreter.expressions import ExpressionCompiler, Thunk
from tir.interpreter.memory import Memory, Pointer, View
from tir.interpreter.threads import Threads
from tir.ir import INT64, Allocate, Buffer, Constant, Expr, MatchBuffer, Var, indexing, meaning, ops
from tir.ir.buffer import DEFAULT_ALIGNMENT


def _wide(compiler: ExpressionCompiler, size: Expr) -> Thunk:
    return compiler.compile(ops.cast(INT64, size))


def view_of(compiler: ExpressionCompiler, buffer: Buffer) -> Callable[[Threads], View]:
    size = buffer.dtype.bytes
    if buffer.dtype.is_packed and ops.constant_value(buffer.elem_offset) != 0:
        raise TirError(f"`{buffer.name}` holds {buffer.dtype}, so it can have no elem_offset", buffer)
    shape = [_wide(compiler, extent) for extent in buffer.shape]
    strides = [_wide(compiler, stride * size) for stride in indexing.strides_of(buffer)]
    offset = _wide(compiler, buffer.elem_offset)

    def make(threads: Threads) -> View:
        data: Pointer = threads.values[buffer.data]
        start = Pointer(data.memory, data.offset + offset(threads) * size)
        return View(buffer, start, [extent(threads) for extent in shape], [stride(threads) for stride in strides])

    return make


def allocation(compiler: ExpressionCompiler, stmt: Allocate, scope: str) -> Callable[[Threads], Pointer]:
    buffer = stmt.buffer
    count, extents = _wide(compiler, indexing.flat_size(buffer)), [_wide(compiler, extent) for extent in buffer.shape]

    def allocate(threads: Threads) -> Pointer:
        if any(threads.any(extent(threads) < 0) for extent in extents):
            raise TirError(f"`{buffer.name}` cannot be allocated with a negative size")
        size = -(-max(int(np.max(threads.of_active(count(threads)))), 0) * buffer.dtype.width // 8)
        memory = threads.allocate(stmt, size, scope)
        if buffer.align > DEFAULT_ALIGNMENT:
            memory.alignment = buffer.align
        return Pointer(memory)

    return allocate


def constant(stmt: Constant) -> Callable[[Threads], Pointer]:
    dtype = stmt.buffer.dtype
    raw = np.array(stmt.values).astype(dtype.numpy) if dtype.is_float else np.array(stmt.values, dtype.numpy)
    raw = meaning.packed(raw) if dtype.is_packed else raw
    pointer = Pointer(Memory(raw.view(np.uint8), raw.nbytes))
    return lambda threads: pointer


def matched_view(compiler: ExpressionCompiler, match: MatchBuffer) -> Callable[[Threads], dict[object, object]]:
    """The values of all that a view defines. It has its source's pointer and strides, whatever it states."""
    buffer, source = match.buffer, match.source
    starts = [compiler.compile(axis.start) for axis in source.ranges]
    dropped = len(source.ranges) - len(buffer.shape)
    extents = [_wide(compiler, axis.extent) for axis in source.ranges[dropped:]]

    def make(threads: Threads) -> dict[object, object]:
        whole: View = threads.values[source.buffer]
        data: Pointer = threads.values[source.buffer.data]
        start = whole.address(indices := [each(threads) for each in starts])
        if buffer.dtype.width == 4 and threads.any(whole.position(indices) % 2 == 1):
            raise TirError(f"`{buffer.name}` starts in the middle of a byte of `{source.buffer.name}`", match)
        view = View(buffer, start, [extent(threads) for extent in extents], whole.strides[dropped:])
        size = buffer.dtype.bytes
        stated = [
            *zip(buffer.shape, view.shape, strict=True),
            (buffer.elem_offset, (start.offset - data.offset) // size),
        ]
        stated += [(own, given // size) for own, given in zip(buffer.strides, view.strides, strict=False)]
        sizes = {
            own: np.asarray(given).astype(own.dtype.numpy)[()]
            for own, given in stated
            if isinstance(own, Var) and own in match.sizes
        }
        return {**sizes, match.data: data if buffer.elem_offset in sizes else start, buffer: view}  # type: ignore[dict-item]

    return make
