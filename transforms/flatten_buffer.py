"""Make every buffer one-dimensional and of a scalar type."""

import math

from tir.analysis.pointers import is_compact
from tir.arith import Analyzer, FactRewriter
from tir.ir import (
    FLOAT64, INT32, INT64, AddressOf, Allocate, Block, Buffer, BufferLoad, BufferRegion, BufferStore, DType,
    DeclBuffer, Expr, IntImm, MatchBuffer, PrimFunc, Ramp, Select, Stmt, Storage, indexing, ops, seq,
)  # fmt: skip
from tir.ir.node import Attribute
from tir.ir.stmt import fixed
from tir.transforms.base import prim_func_pass
from tir.transforms.lower_blocks import lower_blocks


@prim_func_pass
def FlattenBuffer(func: PrimFunc) -> PrimFunc:
    """
    A[i, j] = 0    ->    A_1 = T.decl_buffer((64,), data=A.data)
                         A_1[i * 8 + j] = 0

    An offset is 64 bits wide unless the buffer is sure to be smaller than 32 bits can count.
    """
    return flatten_buffers(func)


def flatten_buffers(func: PrimFunc) -> PrimFunc:
    return _Flattener().visit(lower_blocks(func) if func.contains(Block, MatchBuffer, BufferRegion) else func)


def is_flat(buffer: Buffer) -> bool:
    return len(buffer.shape) == 1 and buffer.dtype.lanes == 1 and is_compact(buffer) and buffer.shape[0].is_pure


class _Flattener(FactRewriter):
    def __init__(self) -> None:
        super().__init__()
        # For each buffer, its layout as lets fix it, and its flat form.
        self._flat: dict[Buffer, tuple[Buffer, Buffer]] = {}

    def visit_prim_func(self, func: PrimFunc) -> PrimFunc:
        with self.analyzer.inside(func):
            views = [DeclBuffer(self._flatten(buffer, [])).at(buffer) for buffer in func.buffers if not is_flat(buffer)]
            body = self.visit(func.body)
        return func.replace(body=seq(views, body) if views else body)

    def rewrite_attribute(self, value: Attribute) -> Attribute:
        if isinstance(value, Buffer) and value in self._flat:
            return self._flat[value][1]
        return super().rewrite_attribute(value)

    def visit_buffer(self, buffer: Buffer) -> Buffer:
        """So that an attribute with a buffer is visited, even where there is no access."""
        return buffer

    def visit_storage(self, stmt: Storage | DeclBuffer) -> Stmt:
        if is_flat(stmt.buffer):
            return stmt
        lets: list[Stmt] = []
        flat = self._flatten(stmt.buffer, lets, is_allocated=isinstance(stmt, Allocate))
        return seq(lets, stmt.replace(buffer=flat))

    visit_decl_buffer = visit_storage

    def _flatten(self, buffer: Buffer, lets: list[Stmt], is_allocated: bool = False) -> Buffer:
        # A layout is evaluated where the buffer is defined, and memory may change before it is used.
        shape, strides, (offset,) = (
            tuple(fixed(self.visit(size), "size", lets) for size in sizes)
            for sizes in (buffer.shape, buffer.strides, [buffer.elem_offset])
        )
        layout = buffer.replace(shape=shape, strides=strides, elem_offset=offset)
        size = indexing.flat_size(layout) * buffer.dtype.lanes
        is_static = all(isinstance(each, IntImm) and each.value >= 0 for each in layout.layout)
        if (is_static or not strides) and self.analyzer.bounds(size).fits(INT32):
            size = indexing.flat_size(layout, INT32) * buffer.dtype.lanes
        largest = math.prod(self.analyzer.bounds(each).magnitude for each in shape)
        if is_allocated and buffer.scope() == "global" and size.dtype is INT64 and largest > INT64.highest:
            # A size that wrapped would allocate too little. One that saturates is refused by the allocator.
            size = Select(ops.absolute(ops.product(shape, FLOAT64)) < 2.0**62, size, ops.const(INT64.highest, INT64))
        flat = buffer.copy(
            dtype=buffer.dtype.element,
            shape=(size,),
            strides=(),
            elem_offset=IntImm(INT32, 0),
            axis_separators=(),
            shape_before_flattening=None if strides else tuple(map(ops.constant_value, shape)),
        )
        self._flat[buffer] = layout, flat
        return flat

    def visit_buffer_load(self, access: BufferLoad | BufferStore | AddressOf) -> BufferLoad | BufferStore | AddressOf:
        access = self.visit_children(access)
        if access.buffer not in self._flat:
            return access
        layout, flat = self._flat[access.buffer]
        is_narrow = flat.shape[0].dtype is INT32 and all(INT32.holds(index.dtype) for index in access.indices)
        offset = flat_position(layout, access.indices, INT32 if is_narrow else INT64, self.analyzer)
        lanes = layout.dtype.lanes
        if lanes > 1:
            offset = offset * lanes if isinstance(access, AddressOf) else _all_lanes(offset, lanes)
        return access.replace(buffer=flat, indices=(offset,))

    visit_buffer_store = visit_address_of = visit_buffer_load


def flat_position(buffer: Buffer, indices: tuple[Expr, ...], dtype: DType, analyzer: Analyzer) -> Expr:
    """`indexing.flat_offset`, for a last index that may be a vector."""
    if not indices or indices[-1].dtype.lanes == 1:
        return indexing.flat_offset(buffer, indices, dtype)
    *outer, last = indices
    stride = indexing.strides_of(buffer, dtype)[-1]
    if isinstance(last, Ramp) and analyzer.is_steady_index(last):
        base = indexing.flat_offset(buffer, [*outer, last.base], dtype)
        return Ramp(base, ops.cast(dtype, last.stride) * stride, last.lanes)
    row = indexing.flat_offset(buffer, [*outer, IntImm(dtype, 0)], dtype)
    return row + ops.cast(dtype.with_lanes(last.dtype.lanes), last) * stride


def _all_lanes(offset: Expr, lanes: int) -> Expr:
    """From the positions of vectors to those of their lanes."""
    one = IntImm(offset.dtype.element, 1)
    if isinstance(offset, Ramp) and ops.constant_value(offset.stride) == 1:
        return Ramp(offset.base * lanes, one, offset.lanes * lanes)
    return ops.pack([Ramp(ops.extract(offset, lane) * lanes, one, lanes) for lane in range(offset.dtype.lanes)])
