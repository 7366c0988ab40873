"""The rules for random ops. They follow the seed of PyTorch's generator, but draw other values than its kernels do."""

import math
from collections.abc import Callable
from typing import Any

import torch._inductor.config
from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.torch_backend.indexing import FEEDS_WRITE
from tir.fusion.torch_backend.metadata import example, is_tensor, shape_of
from tir.fusion.torch_backend.translation import OpContext, OpKind, rule

# The 53 bits of a Double then leave no integer noticeably likelier than another.
_MAX_INTEGERS = 1 << 32


def _draw(call: OpContext, distribution: str, dtype: DataType | None = None, like: Node | None = None) -> Any:
    """Standard "uniform" or "normal" values. They are in float32 at least, so that a probability is not rounded."""
    require(not torch._inductor.config.fallback_random, "`fallback_random` asks for the values that eager draws")
    require(call.node.kwargs.get("generator") is None, "it has a generator of its own")
    dtype = dtype or (DataType.Double if call.dtype is DataType.Double else DataType.Float)
    return getattr(call.ops, distribution)(0.0, 1.0, [call.size(each) for each in shape_of(like or call.node)], dtype)


def _distribution(names: str, sample: Callable[..., Any]) -> None:
    """`sample` takes the call and the op's parameters, without the size or the tensor that gives the shape."""

    def apply(call: OpContext, like: Any, *parameters: Any, **options: Any) -> Any:
        return sample(call, *map(call.translation.number, parameters))

    rule(OpKind.OTHER, names)(apply)


def _uniform(call: OpContext, low: Any = 0.0, high: Any = 1.0) -> Any:
    """What rounds up to the upper bound becomes the lower one."""
    values = call.ops.cast(_draw(call, "uniform") * (high - low) + low, call.dtype)
    return call.ops.where(values == call.ops.cast(high, call.dtype), call.ops.cast(low, call.dtype), values)


def _normal(call: OpContext, mean: Any = 0.0, std: Any = 1.0) -> Any:
    call.require_gpu()
    return _draw(call, "normal") * std + mean


def _exponential(call: OpContext, rate: Any = 1.0) -> Any:
    """It is never zero, since sampling divides by it."""
    return (
        -call.ops.log1p(
            -call.ops.maximum(_draw(call, "uniform"), 2.0**-54 if call.dtype is DataType.Double else 2.0**-25)
        )
        / rate
    )


def _cauchy(call: OpContext, median: Any = 0.0, sigma: Any = 1.0) -> Any:
    return call.ops.tan((_draw(call, "uniform") - 0.5) * math.pi) * sigma + median


def _geometric(call: OpContext, p: Any) -> Any:
    return call.ops.floor(call.ops.log1p(-_draw(call, "uniform")) / call.ops.log1p(-p)) + 1


_distribution("rand rand_like uniform", _uniform)
_distribution("randn randn_like normal_functional", _normal)
_distribution("exponential", _exponential)
_distribution("cauchy", _cauchy)
_distribution("geometric", _geometric)
_distribution("log_normal", lambda call, mean=1.0, std=2.0: call.ops.exp(_normal(call, mean, std)))


@rule(OpKind.OTHER, "bernoulli bernoulli.p bernoulli.Tensor")
def _bernoulli(call: OpContext, arg: Node, p: Any = None, generator: Any = None) -> Any:
    draws, given = _draw(call, "uniform"), arg if p is None else p
    chance = call.as_type(given, draws.dtype())
    if is_tensor(given):
        # A check fails only after its fusion, and on the CPU the caller can catch that and look at the input.
        require(call.is_on_gpu or FEEDS_WRITE not in call.node.meta, "a bad probability would reach an input")
        call.check((chance >= 0) & (chance <= 1), "a probability of {op} is not from 0 to 1")
    else:
        require(isinstance(given, int | float) and 0 <= given <= 1, "its probability is symbolic, or not from 0 to 1")
    return draws < chance


@rule(OpKind.OTHER, "randint randint.low randint_like randint_like.low_dtype")
def _integers(call: OpContext, *args: Any, **options: Any) -> Any:
    low, high = [0, *(each for each in args if isinstance(example(each), int | torch.SymInt))][-2:]
    require(isinstance(low, int) and isinstance(high, int) and high - low <= _MAX_INTEGERS, "its range is too wide")
    if (dtype := example(call.node).dtype).is_floating_point:  # One that is rounded could reach the upper bound.
        require(max(-low, high) <= 2 / torch.finfo(dtype).eps, "its type lacks some integers of its range")
    return call.ops.cast(_draw(call, "uniform", DataType.Double) * (high - low), DataType.Int) + low


@rule(OpKind.OTHER, "native_dropout")
def _dropout(call: OpContext, arg: Node, p: Any, train: bool | None) -> Any:
    require(train is not False and isinstance(p, int | float), "it is not in training, or its probability is symbolic")
    is_kept = _draw(call, "uniform", DataType.Float, like=arg) >= p
    return call.promoted(arg) * is_kept * (1 / (1 - p) if p < 1 else 0.0), is_kept
