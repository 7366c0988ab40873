"""Tensors, allocations and pointers."""

from typing import Any

from tir.errors import TirError
from tir.ir import INT64, AddressOf, Buffer, Expr, Var, ops
from tir.script import namespace as T
from tir.script.builder import current
from tir.script.language.buffers import BufferType
from tir.tile.language.dtypes import AddressType
from tir.tile.language.dtypes import dtype as as_dtype


class TensorType(BufferType):
    """`T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`: a compact tensor, or with `data` a view of that memory."""

    def __call__(self, shape: Any, dtype: Any = "float32", *args: Any, **keywords: Any) -> Buffer:
        return super().__call__(shape, INT64 if isinstance(dtype, AddressType) else as_dtype(dtype), *args, **keywords)


class StridedTensorType(TensorType):
    """`T.StridedTensor(shape, strides, dtype)`."""

    def __call__(self, shape: Any, strides: Any, dtype: Any = "float32", **keywords: Any) -> Buffer:  # type: ignore[override]
        return super().__call__(shape, dtype, strides=strides, **keywords)

    def __getitem__(self, key: Any) -> Buffer:
        return self(*key)


def empty(*shape: Any, dtype: Any = "float32") -> Buffer:
    """`T.empty(shape, dtype)` or `T.empty(*sizes, dtype=...)`: an output that each call allocates, uninitialised."""
    if len(shape) == 2 and not isinstance(shape[1], int | Expr):
        return T.empty(shape[0], as_dtype(shape[1]))
    return T.empty(shape[0] if len(shape) == 1 else shape, as_dtype(dtype))


def alloc_var(dtype: Any, *args: Any, init: Any = None, scope: str = "local.var") -> Buffer:
    """A mutable scalar of each thread, which starts as `init` or zero."""
    return T.alloc_var(as_dtype(dtype), next((each for each in args if not isinstance(each, str)), init))


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """Uninitialised scratch memory, for one kernel to leave to the next."""
    return T.alloc_buffer(shape, as_dtype(dtype))


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Buffer:
    """A fragment. Whatever a parallel loop accumulates in one is complete when the loop ends."""
    if op not in ("sum", "max", "min"):
        raise TirError(f'a reducer takes a "sum", a "max" or a "min", not {op!r}')
    return T.alloc_fragment(shape, dtype)


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Buffer:
    """The tensor at a `T.ptr` parameter, or at an address from a tensor of `T.ptr`."""
    builder, pointer = current("make_tensor"), ops.as_expr(ptr)
    if isinstance(pointer, Var) and pointer.dtype.is_handle and pointer in builder.params:
        return T.match_buffer(pointer, shape, as_dtype(dtype), strides=strides)
    data = pointer if pointer.dtype.is_handle else ops.reinterpret("handle", ops.cast(INT64, pointer))
    return T.decl_buffer(shape, as_dtype(dtype), data=data, strides=strides)


def access_ptr(base: Any, access_type: str = "r", *extents: Any, offset: Any = 0, extent: Any = None) -> Expr:
    """The address of an element, or of the first of a buffer or a slice, and `offset` elements on in its last axis."""
    if not isinstance(access_type, str) or set(access_type) - set("rw"):
        raise TirError(f'an access is "r", "w" or "rw", not {access_type!r}')
    address = T.address_of(base)
    assert isinstance(address, AddressOf)
    return address.copy(indices=(*address.indices[:-1], *(last + offset for last in address.indices[-1:])))
