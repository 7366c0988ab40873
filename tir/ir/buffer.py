"""Buffers, and the expressions that refer to their elements."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tir.errors import TirError
from tir.ir.dtype import HANDLE, INT32, DType
from tir.ir.expr import Expr, IntImm, Operators, Var, require, require_integer
from tir.ir.node import READS_MEMORY, Label, Node, node

DEFAULT_ALIGNMENT = 64


@node
class Buffer(Node):
    """A typed, shaped view of the memory at `data`.

    Like a variable, a buffer is defined once and known by identity. Its fields are evaluated where it is
    defined, so a traversal enters them there and nowhere else.
    """

    name: Label[str]
    data: Var
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # In elements. None at all means row-major and compact.
    elem_offset: Expr
    align: int = DEFAULT_ALIGNMENT
    offset_factor: Label[int] = 1
    axis_separators: tuple[int, ...] = ()
    buffer_type: str = "default"
    # For errors to show indices as the user wrote them. An extent that is not a constant is None.
    shape_before_flattening: Label[tuple[int | None, ...] | None] = None

    def check(self) -> None:
        require(self.data.dtype is HANDLE, "the data of a buffer", self.data, "a pointer")
        for size in (*self.shape, *self.strides, self.elem_offset):
            require_integer("the shape, strides and offset of a buffer", size)
        if self.align < 1 or self.align.bit_count() != 1:
            raise TirError(f"the alignment of a buffer must be a power of two, not {self.align}")
        if self.strides and len(self.strides) != len(self.shape):
            raise TirError(f"a buffer with {len(self.shape)} axes cannot have {len(self.strides)} strides")

    def scope(self) -> str:
        """Where the memory is: "global", "shared", "shared.dyn" or "local"."""
        return self.data.scope

    @property
    def layout(self) -> tuple[Expr, ...]:
        return (*self.shape, *self.strides, self.elem_offset)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TirError(
            f"a Python helper cannot assign to `{self.name}[...]`",
            hint="call T.buffer_store(buffer, value, indices), or make the helper a T.macro",
        )

    def __iter__(self) -> Any:
        # Python would otherwise iterate through `__getitem__`, for ever.
        raise TirError(f"cannot iterate over the buffer `{self.name}`", hint="loop over a range and index it")

    if TYPE_CHECKING:  # `tir.ir.methods` defines these.

        def __getitem__(self, key: Any) -> "BufferLoad | BufferRegion": ...
        def vload(self, indices: Any, dtype: str | None = None, predicate: Any = None) -> Expr: ...
        def vstore(self, indices: Any, value: Any, predicate: Any = None) -> Node: ...
        def access_ptr(
            self, access_mask: str | int, ptr_type: str = "handle", content_lanes: int = 1, offset: Any = 0,
            extent: Any = None,
        ) -> Expr: ...  # fmt: skip


def new_buffer(name: str, dtype: DType, shape: Sequence[Expr | int], scope: str = "global") -> Buffer:
    """A compact buffer with a pointer of its own."""
    sizes = tuple(IntImm(INT32, size) if isinstance(size, int) else size for size in shape)
    data = Var(name, HANDLE, pointee=dtype.element, scope=scope)
    return Buffer(name, data, dtype, sizes, (), IntImm(INT32, 0))


def accessed_type(buffer: Buffer, indices: Sequence[Expr]) -> DType:
    """Check the indices of an access, and give the type of what it moves."""
    if len(indices) != len(buffer.shape):
        count = f"{len(indices)} {'index' if len(indices) == 1 else 'indices'}"
        raise TirError(f"`{buffer.name}` is {len(buffer.shape)}-dimensional, but is given {count}")
    lanes = 1
    for index in indices:
        if not index.dtype.is_integer or lanes > 1:
            require(index.dtype.is_integer, f"an index of `{buffer.name}`", index, "an integer")
            raise TirError(f"only the last index of `{buffer.name}` can be a vector")
        lanes = index.dtype.lanes
    return buffer.dtype if lanes == 1 else buffer.dtype.with_lanes(buffer.dtype.lanes * lanes)


@node
class BufferLoad(Expr):
    buffer: Buffer
    indices: tuple[Expr, ...]

    def infer_dtype(self) -> DType:
        return accessed_type(self.buffer, self.indices)

    def own_effects(self) -> int:
        return READS_MEMORY


@node
class AddressOf(Expr):
    """A pointer to an element. The element itself is not read.

    Only the place of a vector atomic has a vector index, and so an address for each lane.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]

    def infer_dtype(self) -> DType:
        if accessed_type(self.buffer, self.indices) is not self.buffer.dtype and self.buffer.dtype.lanes > 1:
            raise TirError(f"an address in `{self.buffer.name}` cannot have a vector index")
        return HANDLE


@node
class Range(Node):
    """The integers from `start` up to but not including `start + extent`."""

    start: Expr
    extent: Expr

    def check(self) -> None:
        require_integer("the start of a range", self.start)
        require_integer("the extent of a range", self.extent)


@node
class BufferRegion(Operators, Node):
    """A box of elements. As an operand it stands for a vector access along its last axis."""

    buffer: Buffer
    ranges: tuple[Range, ...]

    def check(self) -> None:
        accessed_type(self.buffer, [axis.start for axis in self.ranges])
