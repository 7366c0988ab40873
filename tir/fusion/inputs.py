"""The inputs of a run: checking them, giving them symbolic shapes and strides, and copying those that need it."""

import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tir.fusion.arrays import TensorMeta, read_array
from tir.fusion.dtypes import dtype_label
from tir.fusion.errors import FusionError, require
from tir.fusion.graph import Declaration, FusionGraph, OpNode, postorder
from tir.fusion.parameters import ALIGNMENT
from tir.fusion.sizes import NON_BROADCAST_ONE, ONE, ZERO, Size, number
from tir.fusion.strides import may_overlap_itself, order_of_strides
from tir.fusion.symints import SizeGuards, hint
from tir.fusion.values import Input, Value, Values
from tir.ir import DType, Target
from tir.runtime.arguments import Array


def read_inputs(graph: FusionGraph, inputs: Sequence[Any]) -> list[Any]:
    """A number or a `TensorMeta` for each."""
    result = []
    for position, (node, each) in enumerate(zip(graph.inputs, inputs, strict=True)):
        name = f"input {position}"
        try:
            given = read_array(each, name) or each
            (_check_scalar if node.op == "scalar" else _check_tensor)(node, given, name)
            if node in graph.updates:
                _check_written(given, name)
        except FusionError as error:
            raise FusionError(error.message, node.origin, error.hint) from None
        result.append(given)
    return result


def _check_scalar(node: OpNode, given: Any, name: str) -> None:
    dtype = node.dtype
    if dtype.is_float:
        fits = isinstance(given, float) or (isinstance(given, int) and abs(given) <= sys.float_info.max)
    else:
        fits = isinstance(given, int) and dtype.lowest <= given <= dtype.highest
    if not fits:
        raise FusionError(f"{name} must be a scalar of dtype {dtype_label(dtype)}, but got {_described(given)}")


def _check_tensor(node: OpNode, given: Any, name: str) -> None:
    shape = node.detail.shape
    fits = isinstance(given, TensorMeta) and given.dtype == node.dtype and len(given.shape) == len(shape)
    if not fits or any(fixed not in (-1, size) for fixed, size in zip(shape, given.shape, strict=True)):
        expected = f"a tensor of dtype {dtype_label(node.dtype)} and shape {list(shape)}"
        raise FusionError(f"{name} must be {expected}, but got {_described(given)}")


def _check_written(array: TensorMeta, name: str) -> None:
    require(array.is_writable, f"{name} is read-only, so it cannot be written")
    repeats = may_overlap_itself(array.shape, array.strides)
    require(not repeats, f"{name} is expanded or overlaps itself, so it cannot be written", "pass a dense copy")


def _described(given: Any) -> str:
    if isinstance(given, int) and given.bit_length() > 64:
        return f"an integer of {given.bit_length()} bits"
    return str(given) if isinstance(given, TensorMeta | int | float | complex | None) else f"a {type(given).__name__}"


def array_value(values: Values, dtype: DType, declared: Declaration, array: TensorMeta) -> Value:
    """A stride is a symbol of its own only if it does not follow from the axes inside it."""
    symbols = values.symbols

    def size_of(axis: int, extent: int) -> Size:
        if declared.shape[axis] != -1:
            return number(extent)
        return NON_BROADCAST_ONE if extent == 1 and axis not in declared.broadcasts else symbols.new(extent)

    shape = [size_of(axis, extent) for axis, extent in enumerate(array.shape)]
    order = order_of_strides(array.shape, array.strides)
    stored, strides, dense = list(shape), [ONE] * len(shape), ONE
    for axis in reversed(order):
        if array.shape[axis] > 1 and array.strides[axis] == 0:
            stored[axis], strides[axis] = ONE, ZERO
        elif array.shape[axis] > 1:
            is_dense = array.strides[axis] == symbols.value(dense)
            strides[axis] = dense if is_dense else symbols.new(array.strides[axis])
            dense = strides[axis] * shape[axis]
    detail = Input(declared.position, tuple(shape), tuple(strides), array.address % ALIGNMENT)
    return values.expand(values.make("input", dtype, stored, (), detail, order), shape)


def symbolic_inputs(graph: FusionGraph, given: Sequence[Any], guards: SizeGuards) -> list[Any]:
    """`given` with a symbol for each size, stride or scalar that may vary. A scalar that decides no shape is None."""
    sizes = [size for node in graph.nodes() for size in node.sizes]
    in_shapes = set(postorder(sizes, lambda node: () if node.op == "size" else node.parts))
    result = []
    for position, (node, each) in enumerate(zip(graph.inputs, given, strict=True)):
        name = f"inputs[{position}]"
        if node.op == "input":
            each = _symbolic_array(node.detail, each, name, guards)
            if node in graph.updates:
                _check_written(each, f"input {position}")  # For its guards.
        elif node not in in_shapes:
            each = None
        elif node.dtype.is_integer:
            each = guards.size(f"int({name})", int(each))
        result.append(each)
    return result


def _symbolic_array(declared: Declaration, array: TensorMeta, name: str, guards: SizeGuards) -> TensorMeta:
    sizes = enumerate(zip(declared.shape, array.shape, strict=True))
    shape = [guards.size(f"{name}.shape[{axis}]", size) if fixed == -1 else size for axis, (fixed, size) in sizes]
    strides, dense = list(array.strides), 1
    for axis in reversed(order_of_strides(array.shape, array.strides)):
        if array.shape[axis] > 1 and array.strides[axis]:
            source = (
                f"{name}.stride({axis})" if array.library == "torch" else f"{name}.strides[{axis}] // {name}.itemsize"
            )
            strides[axis] = dense if strides[axis] == hint(dense) else guards.size(source, strides[axis])
            dense = strides[axis] * shape[axis]
    return dataclasses.replace(array, shape=tuple(shape), strides=tuple(strides))


def inputs_to_copy(arrays: Mapping[int, TensorMeta], written: Collection[int], target: Target) -> list[int]:
    """The positions of those that overlap an input that is written, or whose elements are misaligned.

    A fusion reads the values from before its writes. The CPU reads from any address, as mapped weights may need.
    """
    described = {}
    for position, array in arrays.items():
        width = DType(array.dtype).bytes
        strides = tuple(stride * width for stride in array.strides)
        if 0 not in array.shape:
            described[position] = Array(array.address, array.dtype, width, array.shape, strides)
    copied = [at for at, each in described.items() if each.address % each.itemsize and (target.is_gpu or at in written)]
    if not written:
        return copied
    from tir.interpreter.arguments import overlapping  # Most runs need not wait for the interpreter to load.

    for group in overlapping(described):
        kept = next((position for position in group if position in written), None)
        copied += [position for position in group if kept not in (None, position)]
    return copied


def copy_of(array: Any) -> Any:
    return array.detach().clone() if hasattr(array, "clone") else array.copy("K")
