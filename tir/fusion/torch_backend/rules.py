"""The rules for elementwise ops, views and reductions. The translation rounds each result, as eager does."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.torch_backend.metadata import (
    axis_of, data_type, example, extent, is_empty, is_tensor, shape_of,
)  # fmt: skip
from tir.fusion.torch_backend.translation import OpContext, OpKind, rule, widened
from tir.ir import INT64


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda call, *args: getattr(call.ops, name)(*map(call.promoted, args))


def _test(name: str) -> Callable[..., Any]:
    return lambda call, *args: getattr(call.ops, name)(*map(call.tensor, args))


def _comparison(name: str) -> Callable[..., Any]:
    def compare(call: OpContext, a: Any, b: Any) -> Any:
        dtype = data_type(torch.result_type(_stand_in(a), _stand_in(b)))
        return getattr(call.ops, name)(call.as_type(a, dtype), call.as_type(b, dtype))

    return compare


def _stand_in(arg: Any) -> Any:
    """What promotes as `arg` does, and has nothing symbolic."""
    value = example(arg)
    if is_tensor(arg):
        return torch.empty([1] * min(value.ndim, 1), dtype=value.dtype, device="meta")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)


for _name in """abs acos acosh asin asinh atan atan2 atanh bitwise_not ceil cos cosh erf erfc exp exp2 expm1 floor
    frac hypot lgamma log log10 log1p log2 maximum minimum neg reciprocal relu round rsqrt sigmoid sign silu sin sinh
    sqrt tan tanh trunc""".split():
    rule(OpKind.POINTWISE, _name)(_arithmetic(_name))
for _name in "bitwise_and bitwise_or bitwise_xor copysign div fmod mul remainder".split():
    rule(OpKind.POINTWISE, f"{_name}.Tensor {_name}.Scalar")(_arithmetic(_name))
for _name in "isinf isnan isneginf isposinf logical_and logical_not logical_or signbit".split():
    rule(OpKind.POINTWISE, _name)(_test(_name))
for _name in "eq ge gt le lt ne".split():
    rule(OpKind.POINTWISE, f"{_name}.Tensor {_name}.Scalar")(_comparison(_name))
for _side, _operator in (("left", "__lshift__"), ("right", "__rshift__")):
    _name = f"bitwise_{_side}_shift"
    rule(OpKind.POINTWISE, f"{_name}.Tensor {_name}.Tensor_Scalar {_operator}.Tensor {_operator}.Scalar")(
        _arithmetic(_name)
    )
rule(OpKind.POINTWISE, "true_divide.Tensor true_divide.Scalar")(_arithmetic("div"))
rule(OpKind.POINTWISE, "sgn")(_arithmetic("sign"))
rule(OpKind.POINTWISE, "lerp.Tensor lerp.Scalar")(_arithmetic("lerp"))


def scaled(call: OpContext, value: Any, factor: Any) -> Any:
    return value if factor == 1 else value * call.promoted(factor)


@rule(OpKind.POINTWISE, "add.Tensor add.Scalar")
def _add(call: OpContext, a: Any, b: Any, alpha: Any = 1) -> Any:
    return call.promoted(a) + scaled(call, call.promoted(b), alpha)


@rule(OpKind.POINTWISE, "sub.Tensor sub.Scalar")
def _sub(call: OpContext, a: Any, b: Any, alpha: Any = 1) -> Any:
    return call.promoted(a) - scaled(call, call.promoted(b), alpha)


@rule(OpKind.POINTWISE, "rsub.Tensor rsub.Scalar")
def _reflected_sub(call: OpContext, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sub(call, b, a, alpha)


@rule(OpKind.POINTWISE, "div.Tensor_mode div.Scalar_mode")
def _rounded_division(call: OpContext, a: Any, b: Any, rounding_mode: str | None) -> Any:
    ops, x, y = call.ops, call.promoted(a), call.promoted(b)
    if rounding_mode != "floor":
        return ops.trunc(x / y) if rounding_mode else x / y
    rest = ops.fmod(x, y)
    is_rounded_up = ops.cast((rest != 0) & ((rest < 0) ^ (y < 0)), x.dtype())
    if not example(call.node).is_floating_point():
        return x / y - is_rounded_up
    call.require_gpu()
    # As in Python, the quotient is the one that goes with the exact remainder.
    return ops.where(y == 0, x / y, ops.copysign(ops.round((x - rest) / y) - is_rounded_up, x / y))


@rule(OpKind.POINTWISE, "floor_divide")
def _floor_divide(call: OpContext, a: Any, b: Any) -> Any:
    return _rounded_division(call, a, b, "floor")


@rule(OpKind.POINTWISE, "round.decimals")
def _round(call: OpContext, arg: Node, decimals: int) -> Any:
    x, scale = call.promoted(arg), call.promoted(10.0 ** abs(decimals))
    return call.ops.round(x / scale) * scale if decimals < 0 else call.ops.round(x * scale) / scale


@rule(OpKind.POINTWISE, "nextafter")
def _nextafter(call: OpContext, a: Node, b: Node) -> Any:
    return call.ops.nextafter(call.as_type(a, call.dtype), call.as_type(b, call.dtype))


@rule(OpKind.POINTWISE, "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(call: OpContext, base: Any, exponent: Any) -> Any:
    if exponent in (0.5, -0.5):
        return (call.ops.sqrt if exponent > 0 else call.ops.rsqrt)(call.promoted(base))
    return call.promoted(base) ** call.promoted(exponent)


@rule(OpKind.POINTWISE, "clamp clamp.Tensor clamp_min clamp_min.Tensor")
def _clamp(call: OpContext, arg: Node, min: Any = None, max: Any = None) -> Any:
    result = call.promoted(arg)
    result = result if min is None else call.ops.maximum(result, call.promoted(min))
    return result if max is None else call.ops.minimum(result, call.promoted(max))


@rule(OpKind.POINTWISE, "clamp_max clamp_max.Tensor")
def _clamp_max(call: OpContext, arg: Node, max: Any) -> Any:
    return _clamp(call, arg, max=max)


@rule(OpKind.POINTWISE, "where.self")
def _where(call: OpContext, condition: Node, a: Node, b: Node) -> Any:
    return call.ops.where(call.tensor(condition), call.as_type(a, call.dtype), call.as_type(b, call.dtype))


@rule(OpKind.POINTWISE, "clone lift_fresh_copy _to_copy prims::convert_element_type")
def _converted(call: OpContext, arg: Node, dtype: Any = None, **options: Any) -> Any:
    """The node's metadata has the type and the memory format."""
    return call.tensor(arg)


@rule(OpKind.RESHAPE, "view _unsafe_view alias detach unsqueeze squeeze squeeze.dim squeeze.dims")
def _reshape(call: OpContext, arg: Node, *shape: Any) -> Any:
    return call.ops.reshape(call.tensor(arg), call.shape)


@rule(OpKind.VIEW, "permute")
def _permute(call: OpContext, arg: Node, dims: Sequence[int]) -> Any:
    return call.ops.permute(call.tensor(arg), dims)


@rule(OpKind.VIEW, "t transpose.int")
def _transpose(call: OpContext, arg: Node, dim0: int = 0, dim1: int = -1) -> Any:
    a, b = axis_of(arg, dim0), axis_of(arg, dim1)
    return _permute(call, arg, [{a: b, b: a}.get(axis, axis) for axis in range(example(arg).ndim)])


@rule(OpKind.VIEW, "expand")
def _expand(call: OpContext, arg: Node, size: Any, implicit: bool = False) -> Any:
    return call.ops.expand(call.tensor(arg), call.shape)


@rule(OpKind.VIEW, "prims::broadcast_in_dim")
def _broadcast(call: OpContext, arg: Node, shape: Any, dims: Sequence[int]) -> Any:
    return call.ops.broadcast_in_dim(call.tensor(arg), call.shape, dims)


@rule(OpKind.VIEW, "slice.Tensor")
def _slice(call: OpContext, arg: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    bounds = [[whole] * example(arg).ndim for whole in (0, INT64.highest, 1)]
    for values, given in zip(bounds, (start, end, step), strict=True):
        if given is not None:
            values[axis_of(arg, dim)] = call.size(given)
    return call.ops.slice(call.tensor(arg), *bounds)


@rule(OpKind.VIEW, "select.int")
def _select(call: OpContext, arg: Node, dim: int, index: Any) -> Any:
    return call.ops.select(call.tensor(arg), call.size(index), dim)


@rule(OpKind.VIEW, "split.Tensor split_with_sizes unsafe_split.Tensor")
def _split(call: OpContext, arg: Node, sizes: Any, dim: int = 0) -> list[Any]:
    pieces, start = [], 0
    for piece in example(call.node):
        end = start + extent(piece.shape[dim])
        pieces.append(_slice(call, arg, dim, start, end))
        start = end
    return pieces


@rule(OpKind.VIEW, "unbind.int")
def _unbind(call: OpContext, arg: Node, dim: int = 0) -> list[Any]:
    return [_select(call, arg, dim, index) for index in range(len(example(call.node)))]


def _filled(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, *args, **options: call.ops.full(call.shape, call.as_type(choose(*args), call.dtype), call.dtype)


rule(OpKind.FACTORY, "zeros zeros_like new_zeros zero _efficientzerotensor")(_filled(lambda *args: 0))
rule(OpKind.FACTORY, "empty.memory_format empty_like empty_strided new_empty new_empty_strided")(
    _filled(lambda *args: 0)
)
rule(OpKind.FACTORY, "ones ones_like new_ones")(_filled(lambda *args: 1))
rule(OpKind.FACTORY, "full full_like new_full fill.Scalar scalar_tensor")(_filled(lambda *args: args[-1]))


@rule(OpKind.FACTORY, "prims::iota")
def _iota(call: OpContext, length: Any, start: Any, step: Any, **options: Any) -> Any:
    return call.ops.iota(call.size(length), call.size(start), call.size(step), call.dtype)


@rule(OpKind.OTHER, "copy fill.Tensor")
def _copy(call: OpContext, target: Node, source: Node, non_blocking: bool = False) -> Any:
    return call.ops.expand(call.as_type(source, call.dtype), call.shape)


@rule(OpKind.OTHER, "cat")
def _cat(call: OpContext, tensors: Sequence[Node], dim: int = 0) -> Any:
    return call.ops.cat([call.as_type(each, call.dtype) for each in tensors if not is_empty(each)], dim)


@rule(OpKind.OTHER, "constant_pad_nd")
def _pad(call: OpContext, arg: Node, pad: Sequence[Any], value: Any = 0) -> Any:
    return call.ops.pad(call.tensor(arg), [call.size(each) for each in pad], call.as_type(value, call.dtype))


@rule(OpKind.OTHER, "slice_scatter")
def _slice_scatter(
    call: OpContext, arg: Node, source: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    values, axis = call.as_type(source, call.dtype), axis_of(arg, dim)
    if is_empty(source):
        return call.tensor(arg)
    if step != 1:
        bounds = [[call.size(whole if given is None else given)] for given, whole in ((start, 0), (end, INT64.highest))]
        positions = call.ops.slice(call.ops.iota(call.shape[axis]), *bounds, [call.size(step)])
        return call.ops.index_put(call.tensor(arg), [*[None] * axis, positions], values)
    before = [] if start is None else [_slice(call, arg, dim, None, start)]
    after = [] if end is None else [_slice(call, arg, dim, end, None)]
    return call.ops.cat([*before, values, *after], dim)


def _axes(arg: Node, dim: int | Sequence[int] | None) -> list[int]:
    """No axes stands for all of them."""
    given = [dim] if isinstance(dim, int) else dim or range(example(arg).ndim)
    return [axis_of(arg, each) for each in given][: example(arg).ndim]


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(call: OpContext, arg: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return getattr(call.ops, name)(call.as_type(arg, call.dtype), _axes(arg, dim), keepdim)

    return reduce


def _logical_reduction(name: str, of_nothing: bool) -> Callable[..., Any]:
    def reduce(call: OpContext, arg: Node, dim: Any = None, keepdim: bool = False) -> Any:
        if is_empty(arg):
            return call.ops.full(call.shape, of_nothing, DataType.Bool)
        return getattr(call.ops, name)(call.as_type(arg, DataType.Bool), [] if dim == [] else _axes(arg, dim), keepdim)

    return reduce


def _extremum_with_position(name: str) -> Callable[..., Any]:
    def reduce(call: OpContext, arg: Node, dim: int | None = None, keepdim: bool = False) -> Any:
        """The first of equal elements wins, and a NaN beats every number."""
        ops, x, axes, shape = call.ops, call.tensor(arg), _axes(arg, dim), shape_of(arg)
        best, position = getattr(ops, name)(x, axes, True), ops.full([], 0, DataType.Int)
        for axis in axes:
            position = position * call.size(shape[axis]) + call.positions(shape[axis], axis, len(shape))
        first = ops.min(ops.where((x == best) | ops.isnan(x), position, INT64.highest), axes, keepdim)
        return first if is_tensor(call.node) else (best if keepdim else ops.squeeze(best, axes), first)

    return reduce


def _running_extremum(name: str) -> Callable[..., Any]:
    def scan(call: OpContext, arg: Node, dim: int) -> Any:
        """The last of equal elements wins."""
        ops, x, shape, axis = call.ops, call.tensor(arg), shape_of(arg), axis_of(arg, dim)
        best = getattr(ops, name)(x, dim)
        positions = call.positions(shape[axis], axis, len(shape)) if shape else 0
        return best, ops.cummax(ops.where((x == best) | ops.isnan(x), positions, 0), dim)

    return scan


def _scan(name: str) -> Callable[..., Any]:
    return lambda call, arg, dim, dtype=None: getattr(call.ops, name)(call.as_type(arg, call.dtype), dim)


rule(OpKind.OTHER, "sum sum.dim_IntList")(_reduction("sum"))
rule(OpKind.OTHER, "prod prod.dim_int")(_reduction("prod"))
rule(OpKind.OTHER, "any any.dim any.dims")(_logical_reduction("max", False))
rule(OpKind.OTHER, "all all.dim all.dims")(_logical_reduction("min", True))
for _name in ("max", "min"):
    rule(OpKind.OTHER, f"a{_name} {_name}")(_reduction(_name))
    rule(OpKind.OTHER, f"arg{_name} {_name}.dim")(_extremum_with_position(_name))
    rule(OpKind.OTHER, f"cum{_name}")(_running_extremum(f"cum{_name}"))
for _name in ("cumsum", "cumprod"):
    rule(OpKind.OTHER, _name)(_scan(_name))


@rule(OpKind.OTHER, "mean mean.dim")
def _mean(call: OpContext, arg: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes, inner = _axes(arg, dim), widened(call.dtype)
    count = functools.reduce(operator.mul, [shape_of(arg)[axis] for axis in axes], 1)
    return call.ops.sum(call.as_type(arg, inner), axes, keepdim) / call.ops.cast(call.size(count), inner)


@rule(OpKind.OTHER, "var_mean.correction")
def _var_mean(call: OpContext, arg: Node, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    amount = 1 if correction is None else call.translation.number(correction)
    return call.ops.var_mean(call.tensor(arg), _axes(arg, dim), amount, keepdim)


@rule(OpKind.OTHER, "var.correction")
def _var(call: OpContext, *args: Any, **options: Any) -> Any:
    return _var_mean(call, *args, **options)[0]
