"""The rules for the special functions that a fusion has under another name, or has a short formula for."""

import functools
import math
from typing import Any

from numpy.polynomial import Polynomial
from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.torch_backend.translation import OpContext, OpKind, rule

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4 and so on.
_MAX_ORDER = 12  # The coefficients grow as a factorial, and must fit in a float32.


def _renamed(name: str, call: OpContext, arg: Node) -> Any:
    return getattr(call.ops, name)(call.promoted(arg))


for _name in ("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "erfcx"):
    rule(OpKind.POINTWISE, f"special_{_name}")(functools.partial(_renamed, _name.removeprefix("bessel_")))


@rule(OpKind.POINTWISE, "erfinv")
def _erfinv(call: OpContext, arg: Node) -> Any:
    call.require_gpu()
    return call.ops.erfinv(call.promoted(arg))


@rule(OpKind.POINTWISE, "special_ndtri")
def _normal_quantile(call: OpContext, arg: Node) -> Any:
    call.require_gpu()
    return call.ops.erfcinv(call.promoted(arg) * 2) * -math.sqrt(2)


def _horner(coefficients: Any, x: Any) -> Any:
    """The constant term comes first."""
    return functools.reduce(lambda total, each: total * x + each, [float(each) for each in reversed(coefficients)])


@rule(OpKind.POINTWISE, "polygamma")
def _polygamma(call: OpContext, n: int, arg: Node) -> Any:
    """The recurrence moves the operand up to where the asymptotic series holds. A negative one is reflected first."""
    require(isinstance(n, int) and 0 <= n <= _MAX_ORDER, "its order is too high")
    ops, x, sign = call.ops, call.promoted(arg), (-1) ** (n + 1)
    shift, terms = (12, 7) if call.dtype is DataType.Double else (6, 4)
    y = ops.where(x < 0, 1 - x, x)
    inverse = 1 / (y + shift)
    series = [each * math.factorial(2 * k + n + 1) / math.factorial(2 * k + 2) for k, each in enumerate(_BERNOULLI)]
    total = (_horner(series[:terms], inverse * inverse) * inverse + math.factorial(n) / 2) * inverse
    total = (total + math.factorial(n - 1)) * math.prod([inverse] * n) if n else total - ops.log(y + shift)
    for step in reversed(range(shift)):
        total += math.prod([1 / (y + step)] * (n + 1)) * math.factorial(n)
    derivative = Polynomial([0, math.pi])  # Of pi cot(pi x), as a polynomial in that cotangent.
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    rest = x - ops.round(x)
    cotangent = ops.sin((0.5 - abs(rest)) * math.pi) / ops.sin(rest * math.pi)
    reflected = ops.where(rest == 0, sign * math.inf if n else math.nan, -total - _horner(derivative.coef, cotangent))
    return ops.where(x < 0, reflected, total * sign)


@rule(OpKind.POINTWISE, "digamma")
def _digamma(call: OpContext, arg: Node) -> Any:
    return _polygamma(call, 0, arg)
