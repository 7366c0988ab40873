"""The table of ops, and the checks of their arguments."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tir.fusion.dtypes import ComplexType, dtype_label, element_type, torch_dtype_to_nvfuser_dtype
from tir.fusion.errors import FusionError, require
from tir.fusion.graph import OpNode
from tir.fusion.strides import order_of_ranks
from tir.ir import INT64, DType

Operand: TypeAlias = OpNode | float
Shape: TypeAlias = Sequence[OpNode | int]
Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}


def op(function: Function) -> Function:
    OPS[function.__name__] = function
    return function


def describe(value: object) -> str:
    if isinstance(value, OpNode):
        label = dtype_label(value.dtype)
        return f"a scalar of dtype {label}" if value.rank is None else f"a {value.rank}-d {label} tensor"
    return repr(value) if value is None or isinstance(value, numbers.Number) else f"a {type(value).__name__}"


def constant(value: Any, dtype: DType | None = None) -> OpNode:
    value = value.item() if isinstance(value, np.generic) else value
    require(isinstance(value, int | float | complex), f"expected a Tensor, a Scalar or a number, not {describe(value)}")
    kind = next(each for each in (bool, int, float, complex) if isinstance(value, each))
    own = element_type(torch_dtype_to_nvfuser_dtype(kind))
    dtype = dtype or own
    if dtype.is_bool:
        return OpNode("constant", dtype, None, detail=bool(value))
    if isinstance(value, complex):
        require(isinstance(dtype, ComplexType), f"{value} does not fit in {dtype_label(dtype)}")
        return OpNode("constant", dtype, None, detail=value)
    if dtype.is_integer:
        require(dtype.lowest <= value <= dtype.highest, f"{value} does not fit in {dtype_label(dtype)}")
        return OpNode("constant", dtype, None, detail=int(value))
    require(own.is_float or abs(value) <= sys.float_info.max, f"the integer is too large for {dtype_label(dtype)}")
    return OpNode("constant", dtype, None, detail=value)


def operand(value: Operand) -> OpNode:
    return value if isinstance(value, OpNode) else constant(value)


def tensor(value: object, what: str = "the operand") -> OpNode:
    if not isinstance(value, OpNode) or value.rank is None:
        raise FusionError(f"{what} must be a Tensor, not {describe(value)}")
    return value


def scalar(value: Operand, what: str) -> OpNode:
    node = operand(value)
    require(node.rank is None, f"{what} must be a Scalar, not {describe(node)}")
    return node


def flag(value: object, what: str) -> bool:
    require(value is None or isinstance(value, int), f"{what} must be True or False, not {describe(value)}")
    return bool(value)


def listed(values: Any, what: str) -> list[Any]:
    require(isinstance(values, list | tuple), f"{what} must be a list, not {describe(values)}")
    return list(values)


def scalars(values: Shape, what: str) -> tuple[OpNode, ...]:
    return tuple(scalar(each, f"each entry of {what}") for each in listed(values, what))


def axis_of(arg: OpNode, dim: object, rank: int | None = None) -> int:
    rank = arg.ndim if rank is None else rank
    if not isinstance(dim, int | np.integer) or not -rank <= dim < rank:
        raise FusionError(f"{describe(dim)} is not an axis of a {rank}-d tensor")
    return int(dim) % rank


def axes_of(arg: OpNode, dims: Any, rank: int | None = None) -> tuple[int, ...]:
    given = [dims] if isinstance(dims, int | np.integer) else listed(dims, "the axes")
    axes = tuple(axis_of(arg, dim, rank) for dim in given)
    require(len(set(axes)) == len(axes), f"the axes {given} contain a duplicate")
    return axes


def permutation(arg: OpNode, dims: Any, what: str) -> tuple[int, ...]:
    axes = axes_of(arg, dims)
    require(len(axes) == arg.ndim, f"{what} must have an entry for each of the {arg.ndim} axes, but is {dims}")
    return axes


def memory_order(arg: OpNode, stride_order: Any) -> tuple[int, ...] | None:
    """The axes from the outermost, or None if no `stride_order` is given."""
    if stride_order is None or not listed(stride_order, "stride_order"):
        return None
    return order_of_ranks(permutation(arg, stride_order, "stride_order"))


def size_of(arg: OpNode, axis: int) -> OpNode:
    return OpNode("size", INT64, None, (arg,), axis % arg.ndim)


def shape_of(arg: OpNode) -> list[OpNode]:
    return [size_of(arg, axis) for axis in range(arg.ndim)]


def with_same_sizes(arg: OpNode, other: OpNode, *pairs: tuple[int, int]) -> OpNode:
    """`arg`, once each pair of an axis of it and an axis of `other` is known to have one size."""
    return OpNode("match", arg.dtype, arg.rank, (arg, other), tuple((a % arg.ndim, b % other.ndim) for a, b in pairs))
