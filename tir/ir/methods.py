"""The methods of nodes that need the rest of the IR: operators, indexing, printing, pickling and `specialize`.

Those build on the node classes, so the classes cannot import them. Each class declares such methods for type checkers
alone, and this file, which `tir.ir` always imports, puts them on the class. No other file adds to a node class.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tir.ir import indexing, ops, printer, serialization, specialization
from tir.ir.buffer import Buffer, BufferLoad
from tir.ir.dtype import DType
from tir.ir.expr import Expr, Operators
from tir.ir.function import IRModule, PrimFunc
from tir.ir.node import Node

F = TypeVar("F", bound=Callable[..., Any])


def _install(owner: type, **methods: Callable[..., Any]) -> None:
    for name, method in methods.items():
        setattr(owner, name, method)


def _method_of(*owners: type) -> Callable[[F], F]:
    def install(method: F) -> F:
        for owner in owners:
            setattr(owner, method.__name__, method)
        return method

    return install


def _reflected(build: Callable[[Any, Any], Expr]) -> Callable[[Any, Any], Expr]:
    return lambda self, other: build(other, self)


def _equality(build: Callable[[Any, Any], Expr]) -> Callable[[Any, Any], Any]:
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else build(self, other)


_ARITHMETIC = {
    "add": ops.add, "sub": ops.sub, "mul": ops.mul, "truediv": ops.divide, "floordiv": ops.floordiv,
    "mod": ops.floormod, "lshift": ops.shift_left, "rshift": ops.shift_right, "and": ops.bitwise_and,
    "or": ops.bitwise_or, "xor": ops.bitwise_xor,
}  # fmt: skip
_install(Operators, **{f"__{name}__": build for name, build in _ARITHMETIC.items()})
_install(Operators, **{f"__r{name}__": _reflected(build) for name, build in _ARITHMETIC.items()})
_install(Operators, __neg__=ops.negate, __pos__=ops.as_expr, __invert__=ops.bitwise_not, __abs__=ops.absolute)
_install(Operators, __lt__=ops.less, __le__=ops.less_equal, __gt__=ops.greater, __ge__=ops.greater_equal)
_install(Operators, __eq__=_equality(ops.equal), __ne__=_equality(ops.not_equal))
_install(Buffer, __getitem__=indexing.subscript)
_install(Node, __repr__=printer.to_script, __reduce__=serialization.reduce_for_pickle)
_install(IRModule, __repr__=printer.to_script)


@_method_of(Operators)
def equal(self: Any, other: Any) -> Expr:
    """`self == other`."""
    return ops.equal(self, other)


@_method_of(Operators)
def astype(self: Any, dtype: str) -> Expr:
    """This value converted to `dtype`."""
    return ops.typed(ops.cast(dtype, self))


@_method_of(Node)
def same_as(self: Node, other: object) -> bool:
    """TVM's way to write `self is other`."""
    return self is other


@_method_of(Node, IRModule)
def script(self: Node | IRModule) -> str:
    """This as script. `from_source` reads that of a function or a module back."""
    return printer.to_script(self)


@_method_of(Node, IRModule)
def show(self: Node | IRModule) -> None:
    """Print `script()`."""
    print(self.script())


@_method_of(Buffer)
def vload(self: Buffer, indices: Any, dtype: str | None = None, predicate: Any = None) -> Expr:
    """Load as many contiguous elements from `indices` as `dtype` has lanes, where `predicate` holds."""
    load = BufferLoad(self, indexing.vector_indices(self, indices, DType(dtype or self.dtype)))
    return load if predicate is None else indexing.predicated_load(load, predicate)


@_method_of(Buffer)
def vstore(self: Buffer, indices: Any, value: Any, predicate: Any = None) -> Node:
    """The statement that stores the lanes of `value` contiguously from `indices`, where `predicate` holds."""
    value = ops.as_expr(value)
    store = indexing.store(self, indexing.vector_indices(self, indices, value.dtype), value)
    return store if predicate is None else indexing.predicated_store(store, predicate)


@_method_of(Buffer)
def access_ptr(
    self: Buffer,
    access_mask: str | int,
    ptr_type: str = "handle",
    content_lanes: int = 1,
    offset: Any = 0,
    extent: Any = None,
) -> Expr:
    """The address of the element at the flat position `offset`, to be read ("r"), written ("w") or both."""
    return indexing.access_ptr(self, access_mask, content_lanes, offset, extent)


@_method_of(PrimFunc)
def specialize(self: PrimFunc, values: Mapping[Any, Any]) -> PrimFunc:
    """This function with some of what it takes fixed.

    A key is a parameter, a size, a buffer, or the name of one. A number fixes a scalar, which then is no
    parameter any more. A `T.Buffer` or a shape fixes the sizes in an array's layout.
    """
    return specialization.specialize(self, values)
