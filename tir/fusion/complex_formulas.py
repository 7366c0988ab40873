"""The elementwise ops on complex numbers, as ops on their real and imaginary parts.

Branch cuts are those of C and NumPy, with the side chosen by the sign of a zero. The inverse functions follow Kahan.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tir.fusion.graph import OpNode
from tir.fusion.ops import OPS


def _op(name: str, is_reflected: bool = False) -> Callable[..., "Real"]:
    def apply(*args: "Real | float") -> "Real":
        nodes = [each.node if isinstance(each, Real) else each for each in args]
        return Real(OPS[name](*(reversed(nodes) if is_reflected else nodes)))

    return apply


@dataclass(eq=False)
class Real:
    """A node with Python's operators."""

    node: OpNode

    __add__, __sub__, __mul__, __truediv__ = _op("add"), _op("sub"), _op("mul"), _op("div")
    __rsub__, __rtruediv__ = _op("sub", is_reflected=True), _op("div", is_reflected=True)
    __and__, __or__, __neg__, __abs__ = _op("bitwise_and"), _op("bitwise_or"), _op("neg"), _op("abs")


where, equal, less, copysign, hypot, atan2 = map(_op, ("where", "eq", "lt", "copysign", "hypot", "atan2"))
exp, log, sin, cos, sinh, cosh, asinh = map(_op, ("exp", "log", "sin", "cos", "sinh", "cosh", "asinh"))


@dataclass(eq=False)
class Complex:
    re: Real
    im: Real

    def __add__(self, other: "Complex | float") -> "Complex":
        if isinstance(other, Complex):
            return Complex(self.re + other.re, self.im + other.im)
        return Complex(self.re + other, self.im)

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return self + -other

    def __mul__(self, other: "Complex | float") -> "Complex":
        if isinstance(other, Complex):
            return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)
        return Complex(self.re * other, self.im * other)

    def conjugate(self) -> "Complex":
        return Complex(self.re, -self.im)

    def times_i(self) -> "Complex":
        return Complex(-self.im, self.re)


def _where(test: Real, a: Complex, b: Complex) -> Complex:
    return Complex(where(test, a.re, b.re), where(test, a.im, b.im))


def _is_zero(z: Complex) -> Real:
    return equal(z.re, 0) & equal(z.im, 0)


def _quotient(x: Real | float, y: Real | float, z: Complex) -> Complex:
    """(x + iy) / z by Smith's method, which squares nothing, and so overflows only where the result does."""
    is_steep = less(abs(z.re), abs(z.im))
    large, small = where(is_steep, z.im, z.re), where(is_steep, z.re, z.im)
    first, second = where(is_steep, y, x), where(is_steep, x, y)
    ratio = where(equal(large, 0), 0, small / large)
    divisor, im = large + small * ratio, second - first * ratio
    return Complex((first + second * ratio) / divisor, where(is_steep, -im, im) / divisor)


def _sqrt(z: Complex) -> Complex:
    """The larger part of the root suffers no cancellation, and the smaller follows from it."""
    large = _op("sqrt")(abs(z.re) * 0.5 + hypot(z.re * 0.5, z.im * 0.5))
    small = where(equal(large, 0) | _op("isinf")(z.im), large, abs(z.im) / large * 0.5)
    is_left = less(z.re, 0)
    return Complex(where(is_left, small, large), copysign(where(is_left, large, small), z.im))


def _times_sine(factor: Real, angle: Real) -> Real:
    """On the real axis, an infinite factor must leave no NaN."""
    return where(equal(angle, 0), angle, factor * sin(angle))


def _exp(z: Complex) -> Complex:
    return Complex(exp(z.re) * cos(z.im), _times_sine(exp(z.re), z.im))


def _expm1(z: Complex) -> Complex:
    half = sin(z.im * 0.5)
    return Complex(_op("expm1")(z.re) * cos(z.im) - half * half * 2, _exp(z).im)


def _log(z: Complex) -> Complex:
    return Complex(log(hypot(z.re, z.im)), atan2(z.im, z.re))


def _log1p(z: Complex) -> Complex:
    far, near = _log(z + 1), _op("log1p")(z.re * (z.re + 2) + z.im * z.im) * 0.5
    return Complex(where(less(hypot(z.re, z.im), 0.5), near, far.re), far.im)


def _power(base: Complex, exponent: Complex) -> Complex:
    result, is_one = _exp(exponent * _log(base)), _is_zero(exponent)
    is_exact = is_one | (_is_zero(base) & less(0, exponent.re))
    return Complex(where(is_one, 1, where(is_exact, 0, result.re)), where(is_exact, 0, result.im))


def _sinh(z: Complex) -> Complex:
    return Complex(sinh(z.re) * cos(z.im), _times_sine(cosh(z.re), z.im))


def _cosh(z: Complex) -> Complex:
    return Complex(cosh(z.re) * cos(z.im), _times_sine(sinh(z.re), z.im))


def _tanh(z: Complex) -> Complex:
    """By the addition theorem, in which nothing overflows."""
    real, tangent, inverse = _op("tanh")(z.re), _op("tan")(z.im), 1 / cosh(z.re)
    divisor = real * real * tangent * tangent + 1
    return Complex(real * (tangent * tangent + 1) / divisor, tangent * inverse * inverse / divisor)


def _asin(z: Complex) -> Complex:
    below, above = _sqrt(-z + 1), _sqrt(z + 1)
    return Complex(atan2(z.re, (below * above).re), asinh((below.conjugate() * above).im))


def _acos(z: Complex) -> Complex:
    below, above = _sqrt(-z + 1), _sqrt(z + 1)
    return Complex(atan2(below.re, above.re) * 2, asinh((above.conjugate() * below).im))


def _acosh(z: Complex) -> Complex:
    below, above = _sqrt(z + -1), _sqrt(z + 1)
    return Complex(asinh((below.conjugate() * above).re), atan2(below.im, above.re) * 2)


def _atanh(z: Complex) -> Complex:
    return (_log1p(z) - _log1p(-z)) * 0.5


def _sigmoid(z: Complex) -> Complex:
    return _where(less(z.re, 0), _exp(z) * _quotient(1, 0, _exp(z) + 1), _quotient(1, 0, _exp(-z) + 1))


def _rotated(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """A circular function from its hyperbolic one, or the reverse: f(iz) / i."""
    return lambda z: -function(z.times_i()).times_i()


COMPLEX_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Complex, f"__{name}__") for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("div", "truediv"), lambda a, b: _quotient(a.re, a.im, b)),
    "reciprocal": lambda z: _quotient(1, 0, z),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "where": _where,
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "abs": lambda z: hypot(z.re, z.im),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _quotient(1, 0, _sqrt(z)),
    "pow": _power,
    "exp": _exp,
    "exp2": lambda z: _exp(z * math.log(2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z) * (1 / math.log(2)),
    "log10": lambda z: _log(z) * (1 / math.log(10)),
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "silu": lambda z: z * _sigmoid(z),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(z.times_i()),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "eq": lambda a, b: equal(a.re, b.re) & equal(a.im, b.im),
    "ne": lambda a, b: _op("ne")(a.re, b.re) | _op("ne")(a.im, b.im),
    "isnan": lambda z: _op("isnan")(z.re) | _op("isnan")(z.im),
    "isinf": lambda z: _op("isinf")(z.re) | _op("isinf")(z.im),
    "isfinite": lambda z: _op("isfinite")(z.re) & _op("isfinite")(z.im),
    "isreal": lambda z: equal(z.im, 0),
}
