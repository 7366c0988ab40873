"""Sorts. All are stable and give their results in order, which meets any value of `stable` and `sorted`."""

from typing import NamedTuple

from tir.fusion.dtypes import ComplexType
from tir.fusion.errors import require
from tir.fusion.graph import OpNode
from tir.fusion.ops.elementwise import converted
from tir.fusion.ops.operands import Operand, axis_of, describe, flag, op, scalar, size_of, tensor
from tir.ir import FLOAT16, INT64


class Sorting(NamedTuple):
    """The detail of the node. Its one size is how many elements of the axis it keeps."""

    axis: int
    descending: bool


def _first(arg: OpNode, count: OpNode, axis: int, descending: bool) -> tuple[OpNode, OpNode]:
    require(not isinstance(arg.dtype, ComplexType), "complex numbers have no order")
    wide = converted(arg, FLOAT16) if arg.dtype.is_float8 else arg
    whole = OpNode("sort", wide.dtype, arg.rank, (wide,), Sorting(axis, descending), (count,))
    values, indices = (OpNode("part", dtype, arg.rank, (whole,), at) for at, dtype in enumerate((wide.dtype, INT64)))
    return converted(values, arg.dtype), indices


@op
def argsort(arg: OpNode, dim: int, descending: bool = False, stable: bool = False) -> OpNode:
    axis = axis_of(tensor(arg), dim)
    flag(stable, "stable")
    return _first(arg, size_of(arg, axis), axis, flag(descending, "descending"))[1]


@op
def topk(arg: OpNode, k: Operand, dim: int = -1, largest: bool = True, sorted: bool = False) -> tuple[OpNode, OpNode]:
    """The values and their indices."""
    axis, count = axis_of(tensor(arg), dim), scalar(k, "k")
    require(count.dtype.is_integer, f"k must be an integer, not {describe(count)}")
    flag(sorted, "sorted")
    return _first(arg, count, axis, flag(largest, "largest"))
