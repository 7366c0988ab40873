"""Random tensors. An element depends on the seed, the offset and its own position, and never on the schedule."""

import functools
from collections.abc import Callable

from tir.fusion.dtypes import DataType, dtype_label, element_type
from tir.fusion.errors import require
from tir.fusion.graph import OpNode
from tir.fusion.ops.elementwise import add, converted, mapped, mul
from tir.fusion.ops.operands import OPS, Operand, Shape, constant, op, scalar, scalars, shape_of, tensor
from tir.fusion.ops.shapes import arange, reshape
from tir.ir import INT64, DType


def fresh_state(increment: Operand) -> tuple[OpNode, OpNode]:
    """The generator's seed and offset at the time of the run. The offset then advances by `increment`."""
    return OpNode("seed", INT64, None), OpNode("offset", INT64, None, sizes=(scalar(increment, "the increment"),))


def _samples(name: str, shape: Shape, seed: Operand | None, offset: Operand | None, dtype: DType) -> OpNode:
    """Values of the standard form of a distribution, in the type that arithmetic on `dtype` is done in."""
    require(dtype.is_float, f"random values must be floats, not {dtype_label(dtype)}")
    require((seed is None) == (offset is None), "give both rng_seed and rng_offset, or neither")
    given = fresh_state(1) if seed is None or offset is None else (seed, offset)
    state = [converted(scalar(each, "the seed or the offset"), INT64) for each in given]
    sizes = [OpNode("integer", INT64, None, sizes=(size,)) for size in scalars(shape, "the shape")]
    position = reshape(arange(functools.reduce(mul, sizes, constant(1))), sizes)
    return mapped(name, dtype.compute_type, *state, position)


@op
def uniform(
    minval: Operand,
    maxval: Operand,
    shape: Shape,
    dtype: DataType = DataType.Float,
    *,
    rng_seed: Operand | None = None,
    rng_offset: Operand | None = None,
) -> OpNode:
    result = element_type(dtype)
    unit = _samples("uniform", shape, rng_seed, rng_offset, result)
    bounds = [converted(scalar(each, "a bound"), unit.dtype) for each in (minval, maxval)]
    return mapped("between", result, unit, *bounds)


@op
def normal(
    mean: Operand,
    std: Operand,
    shape: Shape,
    dtype: DataType = DataType.Float,
    *,
    rng_seed: Operand | None = None,
    rng_offset: Operand | None = None,
) -> OpNode:
    result = element_type(dtype)
    unit = _samples("normal", shape, rng_seed, rng_offset, result)
    loc, scale = (converted(scalar(each, "the mean or the standard deviation"), unit.dtype) for each in (mean, std))
    return converted(add(mul(unit, scale), loc), result)


def _like(distribution: Callable[..., OpNode]) -> Callable[..., OpNode]:
    def apply(arg: OpNode, rng_seed: Operand | None = None, rng_offset: Operand | None = None) -> OpNode:
        shape = shape_of(tensor(arg))
        return distribution(0.0, 1.0, shape, DataType(arg.dtype), rng_seed=rng_seed, rng_offset=rng_offset)

    return apply


OPS["rand_like"], OPS["randn_like"] = _like(uniform), _like(normal)
