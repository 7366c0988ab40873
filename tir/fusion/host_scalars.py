"""Evaluating, on the host, the scalars that decide shapes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tir.fusion.errors import FusionError, require
from tir.fusion.formulas import DIVISIONS, formula
from tir.fusion.graph import postorder
from tir.fusion.sizes import Size, Symbols, number
from tir.fusion.values import Value
from tir.ir import Binary, Call, Cast, Expr, FloatImm, IntImm, Rewriter, Select, meaning, ops

_POLYNOMIAL: dict[str, Callable[..., Any]] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
_POLYNOMIAL["cast"] = lambda x: x
# As the formulas compute them, given that no operand of a division is negative.
_EXACT: dict[str, Callable[..., int]] = {
    **_POLYNOMIAL,
    **dict.fromkeys(("fmod", "mod", "remainder"), operator.mod),
    "div": operator.floordiv,
    "maximum": max,
    "minimum": min,
}
# A size may be computed in float32, as in `n * reciprocal(m)`.
_ROUNDING = 1e-6


class HostScalars:
    def __init__(self, inputs: Sequence[Any], symbols: Symbols) -> None:
        self._inputs, self._symbols = inputs, symbols
        self._numbers: dict[Value, Expr] = {}
        self._integers: dict[Value, int | None] = {}
        self._sizes: dict[Value, Size] = {}

    def number(self, scalar: Value) -> float:
        for value in postorder([scalar], lambda value: value.operands, self._numbers):
            self._numbers[value] = self._constant(value)
        result = self._numbers[scalar]
        if not isinstance(result, IntImm | FloatImm):
            raise FusionError(f"a size comes out as `{result}`, which has no value")
        return result.value

    def _constant(self, value: Value) -> Expr:
        if value.op == "map":
            fold, operands = _ConstantFolder().visit, [self._numbers[each] for each in value.operands]
            if value.detail in DIVISIONS and value.dtype.is_integer:
                require(ops.constant_value(operands[1]) != 0, "a size or an index comes from a division by zero")
            return fold(formula(value.detail, value.dtype, operands, fold))
        return ops.const(self._given(value), value.dtype)

    def _given(self, value: Value) -> Any:
        if value.op == "size":
            return self._symbols.value(value.detail)
        return value.detail if value.op == "constant" else self._inputs[value.detail]

    def _exact(self, value: Value) -> int | None:
        """By Python's own arithmetic, under which a SymInt stays one. None if that cannot tell."""
        operands: list[Any] = [self._integers[each] for each in value.operands]
        if value.dtype.is_integer and value.op == "map" and value.detail == "where":
            return self._integers[value.operands[1 if self.number(value.operands[0]) else 2]]
        if not value.dtype.is_integer or any(each is None for each in operands):
            return None
        if value.op != "map":
            result: int = self._given(value)
        elif value.detail in _EXACT and (value.detail not in DIVISIONS or (operands[0] >= 0 and operands[1] > 0)):
            result = _EXACT[value.detail](*operands)
        else:
            return None
        return result if value.dtype.lowest <= result <= value.dtype.highest else None

    def integer(self, scalar: Value) -> int:
        for value in postorder([scalar], lambda value: value.operands, self._integers):
            self._integers[value] = self._exact(value)
        if (exact := self._integers[scalar]) is not None:
            return exact
        result = self.number(scalar)
        is_integer = math.isfinite(result) and math.isclose(result, round(result), rel_tol=_ROUNDING)
        require(is_integer, f"a size or an index must be an integer, not {result}")
        return round(result)

    def size(self, scalar: Value) -> Size:
        """A polynomial where the arithmetic allows, and otherwise a symbol of its own."""
        if scalar not in self._sizes:
            self._sizes[scalar] = self._size(scalar)
        return self._sizes[scalar]

    def _size(self, scalar: Value) -> Size:
        if scalar.op == "size":
            size: Size = scalar.detail
            return size
        value = self.integer(scalar)
        if scalar.op == "map" and all(each.dtype.is_integer for each in (scalar, *scalar.operands)):
            combine = _POLYNOMIAL.get(scalar.detail)
            if combine and self._symbols.value(size := combine(*map(self.size, scalar.operands))) == value:
                return size
        is_fixed = all(map(self._is_constant, postorder([scalar], lambda value: value.operands)))
        return number(value) if is_fixed or value < 0 else self._symbols.new(value)

    def _is_constant(self, scalar: Value) -> bool:
        """Provided that its operands are."""
        if scalar.op == "size":
            return self._symbols.resolved(scalar.detail).constant is not None
        return scalar.op in ("constant", "map")


class _ConstantFolder(Rewriter):
    """Unlike the simplifier, this also folds the functions whose last digit is up to the target."""

    def visit_expr(self, expr: Expr) -> Expr:
        match expr := self.visit_children(expr):
            case Binary(a, b):
                return ops.fold_binary(type(expr), a, b)
            case Cast(dtype, value):
                return ops.cast(dtype, value)
            case Select(condition, a, b):
                return ops.if_then_else(condition, a, b)
            case Call(dtype, op, args) if op.is_elementwise and all(isinstance(x, IntImm | FloatImm) for x in args):
                operands = [x.dtype.numpy.type(x.value) for x in args]  # type: ignore[attr-defined]
                with np.errstate(all="ignore"):
                    return ops.const(meaning.elementwise(op, args[0].dtype)(*operands), dtype)
        return expr
