"""The shapes of a function's outputs, from those of its inputs. Sizes may be torch's symbolic integers."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir.errors import TirError
from tir.ir import (
    EQ, GE, GT, LE, LT, NE, Add, Buffer, Cast, Choice, Expr, FloorDiv, FloorMod, IntImm, Max, Min, Mul, PrimFunc, Sub,
    Var, walk,
)  # fmt: skip
from tir.runtime.arguments import CPU, ELSEWHERE, Array, describe_all, numpy_type_name
from tir.runtime.arrays import ambient_place, library_of
from tir.script.call_site import ArrayType, extents_of
from tir.script.eager import Returned

_OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    Add: operator.add, Sub: operator.sub, Mul: operator.mul, FloorDiv: operator.floordiv, FloorMod: operator.mod,
    Min: min, Max: max, EQ: operator.eq, NE: operator.ne, LT: operator.lt, LE: operator.le, GT: operator.gt,
    GE: operator.ge,
}  # fmt: skip


def array_type(value: Any) -> ArrayType | None:
    """None if it is no array. A torch tensor need not have memory."""
    library = library_of(value)
    if library == "torch":
        strides = value.stride() if value.layout is sys.modules["torch"].strided else ()
        return ArrayType(str(value.dtype).removeprefix("torch."), tuple(value.shape), strides)
    if library is None:
        (value,) = describe_all([value]) if hasattr(value, "__dlpack__") else (None,)
        if not isinstance(value, Array):
            return None
    dtype = value.dtype if library is None else numpy_type_name(value.dtype)
    return ArrayType(dtype, tuple(value.shape), tuple(stride // max(value.itemsize, 1) for stride in value.strides))


def place_of(values: Sequence[Any], is_for_host: bool) -> tuple[str, int]:
    """The library and the device of the first array, which the outputs get too."""
    for value in values:
        library = library_of(value)
        if library == "torch":
            return library, (value.device.index or 0) if value.is_cuda else CPU
        if library or hasattr(value, "__dlpack__"):
            device = getattr(describe_all([value])[0], "device", CPU)
            return ("numpy", CPU) if device in (CPU, ELSEWHERE) else ("cupy", device)
    return ambient_place(is_for_host)


def picked(arguments: Sequence[Any], returned: Returned) -> Any:
    """What a call with these arguments returns."""
    if isinstance(returned, tuple):
        return tuple(picked(arguments, each) for each in returned)
    return None if returned is None else arguments[returned]


def evaluate(size: Expr, known: Mapping[Var, Any]) -> Any:
    match size:
        case IntImm():
            return size.value
        case Var() if size in known:
            return known[size]
        case Var():
            raise TirError(f"the size `{size.name}` of an output does not follow from the inputs", at=size)
        case Cast() if size.dtype.is_integer and not size.value.dtype.is_float:
            return evaluate(size.value, known)
        case Choice():
            return evaluate(size.true_value if evaluate(size.condition, known) else size.false_value, known)
    if type(size) not in _OPERATIONS:
        raise TirError(f"the size of an output must be integer arithmetic on sizes, and `{size}` is not", at=size)
    a, b = (evaluate(getattr(size, side), known) for side in "ab")
    if isinstance(size, FloorDiv | FloorMod) and b == 0:
        raise TirError(f"the size `{size}` of an output divides by zero", at=size)
    return _OPERATIONS[type(size)](a, b)


def output_shapes(func: PrimFunc, inputs: Mapping[Var, Any], outputs: Sequence[Buffer]) -> list[tuple[Any, ...]]:
    """The call checks the inputs against each other, so it is enough here to read each size once."""
    known: dict[Var, Any] = {}
    if any(size.contains(Var) for buffer in outputs for size in buffer.shape):
        known = _sizes(func, inputs)
    shapes = [tuple(evaluate(size, known) for size in buffer.shape) for buffer in outputs]
    for buffer, shape in zip(outputs, shapes, strict=True):
        if any(type(extent) is int and extent < 0 for extent in shape):
            raise TirError(f"the output `{buffer.name}` would have the shape {shape}", at=buffer)
    return shapes


def _sizes(func: PrimFunc, inputs: Mapping[Var, Any]) -> dict[Var, Any]:
    buffers, known = func.buffer_map, {}
    equations: list[tuple[Expr, Any]] = []
    for param, value in inputs.items():
        if (buffer := buffers.get(param)) is not None:
            given = array_type(value)
            extents = extents_of(buffer.name, buffer, given or value)
            equations += [
                (size, extent.read({buffer.name: given})) for size, extent in extents if extent.part == "shape"
            ]
        elif param.dtype.is_integer:
            if not hasattr(value, "__index__"):
                raise TirError(f"`{param.name}` must be an integer, not {value!r}", at=param)
            known[param] = value if type(value).__name__ == "SymInt" else operator.index(value)
    for size, extent in sorted(equations, key=lambda equation: not isinstance(equation[0], Var)):
        unknown = [var for var in dict.fromkeys(walk(size, Var)) if var not in known]
        if len(unknown) == 1:  # As `n + 1` or `n * 4`. The call refuses an extent that it does not come out for.
            at_zero, at_one = (evaluate(size, {**known, unknown[0]: value}) for value in (0, 1))
            if at_one != at_zero:
                known[unknown[0]] = (extent - at_zero) // (at_one - at_zero)
    return known
