"""Any nest with independent loops: one thread for each of their iterations runs the rest as it is written."""

from collections.abc import Sequence

from tir.analysis.jumps import loop_jumps
from tir.analysis.symbols import defined_symbols, variables
from tir.ir import (
    Allocate, Bind, Buffer, BufferLoad, BufferStore, Expr, For, Node, Seq, Stmt, ThreadAxis, Var, indexing, ops,
    rewrite, seq, serial_loop, walk,
)  # fmt: skip
from tir.transforms.autoschedule.code import Code, ceil_div, long, safe_delinearize
from tir.transforms.autoschedule.stages import as_size

_THREADS = 128
_LARGEST_LOCAL = 4096  # In bytes.


def one_thread_per_iteration(nest: Stmt, loops: Sequence[For]) -> Seq:
    """Without `loops`, a single thread runs the whole nest."""
    code = Code()
    extents = [long(as_size(loop.extent)) for loop in loops]
    count = ops.product(extents, long(0).dtype)
    iteration = Var("iteration", count.dtype)
    body = _with_global_scratch(_without(nest, loops), defined_symbols(nest), iteration, count, code)
    with (
        code.kernel("fallback"),
        code.threads("block", ThreadAxis.BLOCK_X, ceil_div(count, _THREADS)) as block,
        code.threads("thread", ThreadAxis.THREAD_X, _THREADS if loops else 1) as thread,
    ):
        code.emit(Bind(iteration, long(block) * _THREADS + long(thread)))
        with code.when(iteration < count):
            for loop, index in zip(loops, safe_delinearize(iteration, extents), strict=True):
                code.emit(Bind(loop.var, loop.start + ops.cast(loop.var.dtype, index)).at(loop))
            code.emit(body)
    return code.result()


def _without(nest: Stmt, loops: Sequence[For]) -> Stmt:
    taken = {loop.var for loop in loops}

    def open_up(loop: For) -> Stmt:
        if loop.var not in taken:
            return loop
        # A `continue` needs a loop to end.
        return serial_loop(Var("once"), 1, loop.body) if loop_jumps(loop.body) else loop.body

    return rewrite(nest, {For: open_up})


def _with_global_scratch(body: Stmt, inner: dict[Var | Buffer, Node], iteration: Expr, count: Expr, code: Code) -> Stmt:
    """Give each iteration a slice of a global buffer for what is too large, or too uncertain, for a thread."""
    pointers = {var for var in walk(body, Var) if var.dtype.is_handle}
    slices: dict[Buffer, Buffer] = {}
    for buffer in (each.buffer for each in walk(body, Allocate)):
        size = ops.constant_value(indexing.flat_size(buffer))
        is_large = size is None or size * buffer.dtype.bytes > _LARGEST_LOCAL
        is_plain = (
            not buffer.strides
            and all(each.is_movable for each in buffer.shape)
            and variables(*buffer.shape).isdisjoint(inner)
        )
        if is_large and is_plain and buffer.data not in pointers:
            # With the iteration as the last axis, neighbouring threads touch neighbouring elements.
            slices[buffer] = code.buffer(buffer.name, buffer.dtype, (*map(as_size, buffer.shape), count), "global")

    def own_slice(access: BufferLoad | BufferStore) -> Node:
        if access.buffer not in slices:
            return access
        return access.replace(buffer=slices[access.buffer], indices=(*access.indices, iteration))

    handlers = {
        BufferLoad: own_slice,
        BufferStore: own_slice,
        Allocate: lambda stmt: seq() if stmt.buffer in slices else stmt,
    }
    return rewrite(body, handlers)
