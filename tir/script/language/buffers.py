"""Declaring, allocating and accessing buffers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tir import ir
from tir.errors import TirError, entry_point
from tir.ir import HANDLE, INT32, Expr, IntImm, Var, indexing, intrinsics, literals, ops
from tir.ir.buffer import DEFAULT_ALIGNMENT
from tir.ir.function import as_attribute
from tir.script.builder import Scope, active_builder, current
from tir.script.language.types import dtype_of, scope_name


def _sizes(sizes: Any) -> tuple[Expr, ...]:
    return tuple(_size(size) for size in (sizes if isinstance(sizes, tuple | list) else (sizes,)))


def _size(size: Any) -> Expr:
    if not isinstance(size, str):
        return ops.as_expr(int(size) if isinstance(size, np.integer) else size)
    if size in ("int32", "int64"):
        return Var("size", ir.DType(size))
    if not size.isidentifier():
        hint = "declare `n = T.int32()`, and write the size as an expression in T.match_buffer"
        raise TirError(f"a size that is given as a string must be a name, not {size!r}", hint=hint)
    builder, var = active_builder(), Var(size)
    return builder.named_sizes.setdefault(size, var) if builder else var


def _make_buffer(
    shape: Any,
    dtype: Any = "float32",
    data: Any = None,
    strides: Any = None,
    elem_offset: Any = None,
    scope: str = "global",
    align: int = 0,
    offset_factor: int = 0,
    buffer_type: str = "",
    axis_separators: Sequence[int] | None = None,
    is_parameter: bool = False,
) -> ir.Buffer:
    element, sizes = dtype_of(dtype), _sizes(shape)
    for size in sizes:
        if isinstance(size, IntImm) and size.value < 0:
            raise TirError(f"a buffer cannot have the size {size.value}")
    if not element.bits:
        raise TirError("a buffer cannot hold void")
    if data is None:
        data = Var("", HANDLE, False, element.element, scope_name(scope))
    elif isinstance(data, str):
        raise TirError(f"the data of a buffer is a pointer, not {data!r}", hint=f'write scope="{data}"')
    elif not isinstance(data, Var):
        pointer = ops.as_expr(data)
        data = Var("pointer", HANDLE, False, element.element, scope_name(scope))
        current("decl_buffer").emit(ir.Bind(data, pointer))
    buffer = ir.Buffer(
        "",
        data,
        element,
        sizes,
        () if strides is None else _sizes(strides),
        IntImm(INT32, 0) if elem_offset is None else _size(elem_offset),
        int(align) if align > 0 else DEFAULT_ALIGNMENT,
        int(offset_factor) or 1,
        tuple(map(int, axis_separators or ())),
        str(buffer_type) or "default",
    )
    builder = active_builder()
    return builder.with_frozen_layout(buffer, is_parameter) if builder else buffer


def _with_free_offset(buffer: ir.Buffer) -> ir.Buffer:
    """For a buffer over memory that it is given, an offset factor alone says that its offset is given too."""
    return buffer.replace(elem_offset=Var("elem_offset", buffer.shape[0].dtype if buffer.shape else INT32))


class BufferType:
    """As an annotation, `T.Buffer(shape, dtype)` takes an array. In a body, with `data`, it views that memory."""

    @entry_point  # Python itself calls it, as an annotation.
    def __call__(
        self, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, elem_offset: Any = None,
        scope: str = "global", align: int = 0, offset_factor: int = 0, buffer_type: str = "",
        axis_separators: Sequence[int] | None = None,
    ) -> ir.Buffer:  # fmt: skip
        """`strides` and `elem_offset` count elements. Without `strides`, the elements are compact and row-major."""
        buffer = _make_buffer(
            shape, dtype, data, strides, elem_offset, scope, align, offset_factor, buffer_type, axis_separators
        )
        if offset_factor and elem_offset is None and data is None:
            buffer = _with_free_offset(buffer)
        if builder := active_builder():
            builder.unplaced[buffer] = data is not None
        return buffer

    def __getitem__(self, key: Any) -> ir.Buffer:
        is_typed = isinstance(key, tuple) and len(key) == 2 and not isinstance(key[1], int | Expr)
        return self(*key) if is_typed else self(key)

    def __repr__(self) -> str:
        return "T.Buffer"


def match_buffer(
    param: Any, shape: Any = None, dtype: Any = None, data: Any = None, strides: Any = None, elem_offset: Any = None,
    scope: str = "global", align: int = 0, offset_factor: int = 0, buffer_type: str = "",
    axis_separators: Sequence[int] | None = None,
) -> ir.Buffer:  # fmt: skip
    """The buffer that a `T.handle` parameter takes, or a view of a region such as `A[i, 0:16]`.

    Variables in its shape, strides and offset get their values from the match.
    """
    source = None if isinstance(param, Var) else indexing.as_region(param)
    if source is not None:
        scope = source.buffer.scope()
        if dtype is None or shape is None:
            dtype = source.buffer.dtype
        if shape is None:
            shape = [axis.extent for axis in source.ranges]
    elif shape is None:
        raise TirError(f"the buffer of `{param.name}` needs a shape")
    elif dtype is None:
        dtype = "float32"
    buffer = _make_buffer(
        shape, dtype, data, strides, elem_offset, scope, align, offset_factor, buffer_type, axis_separators,
        is_parameter=source is None,
    )  # fmt: skip
    if offset_factor and elem_offset is None and data is None:
        buffer = _with_free_offset(buffer)
    if source is None:
        return _match_parameter(param, buffer)
    builder = current("match_buffer")
    builder.view_sources[buffer] = source
    builder.emit_buffer(ir.MatchBuffer(buffer.data, (), buffer, source))
    return buffer


def _match_parameter(param: Var, buffer: ir.Buffer) -> ir.Buffer:
    builder = current("match_buffer")
    if not param.dtype.is_handle or param not in builder.params:
        hint = "T.decl_buffer(..., data=p) views any pointer"
        raise TirError(f"`{param.name}` is not a T.handle parameter", hint=hint)
    if param in builder.param_buffers:
        raise TirError(f"`{param.name}` is already matched to `{builder.param_buffers[param].name}`")
    builder.aliases[param] = data = buffer.data.copy(name=param.name).at(param)
    builder.param_buffers[param] = matched = buffer.replace(data=data)
    return matched


def alloc_buffer(
    shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, elem_offset: Any = None,
    scope: str = "global", align: int = 0, offset_factor: int = 0, buffer_type: str = "",
    axis_separators: Sequence[int] | None = None, *, annotations: Mapping[str, Any] | None = None,
) -> ir.Buffer:  # fmt: skip
    """Allocate a buffer for the enclosing block or function. The compiler moves it to where it is used.

    `scope` is "global", "shared", "shared.dyn" or "local".
    """
    buffer = _make_buffer(
        shape, dtype, data, strides, elem_offset, scope, align, offset_factor, buffer_type, axis_separators
    )
    if buffer.data.name:
        buffer = buffer.replace(data=buffer.data.copy(name=""))
    current("alloc_buffer").emit_buffer(ir.Allocate(buffer.data, buffer, as_attribute(dict(annotations or {}))))
    return buffer


def empty(shape: Any, dtype: Any = "float32") -> ir.Buffer:
    """In a `tir.jit` function, an output that each call allocates, uninitialised, for the function to return."""
    builder = current("empty")
    if builder.call_site is None:
        raise TirError("T.empty belongs in a function under @tir.jit", hint="T.alloc_buffer gives scratch memory")
    buffer = _make_buffer(shape, dtype, is_parameter=True)
    builder.call_site.outputs.append(buffer)
    builder.param_buffers[buffer.data] = buffer
    return buffer


def alloc_var(dtype: Any, init: Any = None) -> ir.Buffer:
    """A mutable scalar of each thread, which starts as `init` or zero. Assigning to its name stores, in a macro too."""
    builder, buffer = current("alloc_var"), _make_buffer(1, dtype, scope="local")
    builder.emit(ir.seq(ir.allocate(buffer), indexing.store(buffer, 0, 0 if init is None else init)))
    builder.scalars[buffer] = None
    return buffer


def decl_buffer(
    shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, elem_offset: Any = None,
    scope: str = "global", align: int = 0, offset_factor: int = 0, buffer_type: str = "",
    axis_separators: Sequence[int] | None = None, *, annotations: Mapping[str, Any] | None = None,
) -> ir.Buffer:  # fmt: skip
    """A view of the memory at `data`, or without `data` a new allocation, for the rest of the scope."""
    buffer = _make_buffer(
        shape, dtype, data, strides, elem_offset, scope, align, offset_factor, buffer_type, axis_separators
    )
    if builder := active_builder():
        if data is None:
            builder.emit(ir.Allocate(buffer.data, buffer, as_attribute(dict(annotations or {}))))
        else:
            builder.emit(ir.DeclBuffer(buffer))
    return buffer


def _pointer_to(buffer: ir.Buffer) -> Var:
    current("allocate").owners[buffer.data] = buffer
    return buffer.data


def allocate(
    extents: Any, dtype: Any, scope: str = "global", condition: Any = None, annotations: Mapping[str, Any] | None = None
) -> Var:
    """Allocate memory for the rest of the scope, and give its pointer. It is allocated whatever `condition` is."""
    return _pointer_to(decl_buffer(extents, dtype, scope=scope, annotations=annotations))


def const_buffer(
    values: Any, shape: Any, dtype: Any, annotations: Mapping[str, Any] | None = None, **layout: Any
) -> ir.Buffer:
    """A read-only buffer that holds `values`, in row-major order."""
    buffer = _make_buffer(shape, dtype, **layout)
    flat = np.asarray(values, dtype=object).ravel().tolist()
    for value in flat:
        literals.require_fit(buffer.dtype, value, may_vanish=True)
    constants = [ops.cast(buffer.dtype.element, value) for value in flat]
    numbers = tuple(each.value for each in constants if isinstance(each, IntImm | ir.FloatImm))
    count = math.prod(ops.constant_value(size) or 0 for size in buffer.shape) * buffer.dtype.lanes
    if not count == len(flat) == len(numbers):
        raise TirError(f"a constant buffer of shape {buffer.shape} needs {count} numbers, but is given {len(numbers)}")
    current("const_buffer").emit(ir.Constant(buffer.data, buffer, numbers, as_attribute(dict(annotations or {}))))
    return buffer


def allocate_const(data: Any, dtype: Any, extents: Any, annotations: Mapping[str, Any] | None = None) -> Var:
    """The pointer to read-only memory that holds `data`. As in TVM, `extents` need not agree with it."""
    count = np.size(np.asarray(data, dtype=object)) // dtype_of(dtype).lanes
    if count != math.prod(ops.constant_value(size) or 0 for size in _sizes(extents)):
        extents = count
    return _pointer_to(const_buffer(data, extents, dtype, annotations))


def realize(buffer_slice: Any, storage_scope: str = "", condition: Any = True) -> Scope:
    """Mark where a region is needed. A buffer that has no memory yet is allocated here, whole."""
    builder, region = current("realize"), indexing.as_region(buffer_slice)
    if builder.unplaced.pop(region.buffer, None) is False:
        builder.emit(ir.allocate(region.buffer))
    value = as_attribute([storage_scope, condition])
    return Scope("T.realize", lambda body: ir.Attr(region, "realize", value, body), usage="either")


def prefetch(buffer: ir.Buffer, bounds: Sequence[ir.Range]) -> None:
    """A hint that has no effect."""
    current("prefetch").emit(ir.Attr(buffer, "prefetch", as_attribute(bounds), ir.seq()))


def _checked(buffer: Any) -> ir.Buffer:
    if not isinstance(buffer, ir.Buffer):
        raise TirError(f"expected a buffer, but got `{buffer}`")
    return buffer


def BufferLoad(buffer: ir.Buffer, indices: Any) -> Expr:
    """`buffer[indices]`."""
    return ops.as_expr(_checked(buffer)[indices])


def buffer_store(buffer: ir.Buffer, value: Any, indices: Any) -> None:
    """`buffer[indices] = value`, for use in a Python helper."""
    current("buffer_store").emit(indexing.store(_checked(buffer), indices, value))


def address_of(element: Any, dtype: Any = None) -> Expr:
    """A pointer to an element such as `A[i]`, or to the first of a buffer or a region."""
    region = indexing.as_region(element)
    return ir.AddressOf(region.buffer, tuple(axis.start for axis in region.ranges)).at(region)


def as_pointer(place: Any) -> Expr:
    """An operand that may be written as a pointer, or as the element that it points at."""
    is_element = isinstance(place, ir.BufferLoad) and not place.dtype.is_handle
    return address_of(place) if is_element else ops.as_expr(place)


def type_annotation(dtype: Any) -> Expr:
    """An operand that stands for a type."""
    return ops.call(intrinsics.TYPE_ANNOTATION, dtype=dtype_of(dtype))


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any, dtype: Any = None) -> Expr:
    """The pointer `offset` elements of the type `ptype` after `data`."""
    ptype = ptype.value if isinstance(ptype, ir.StringImm) else ptype
    annotation = ptype if isinstance(ptype, Expr) else type_annotation(ptype)
    return ops.call(intrinsics.ACCESS_PTR, annotation, data, offset, extent, rw_mask)


def handle_add_byte_offset(pointer: Any, offset: Any) -> Expr:
    """The pointer `offset` bytes after `pointer`."""
    return ops.call(intrinsics.POINTER_ADD, pointer, ops.cast("int64", offset))


def isnullptr(pointer: Any, dtype: Any = None) -> Expr:
    """Whether a pointer is null, as it is for an argument of None."""
    return ops.call(intrinsics.IS_NULL, pointer)
