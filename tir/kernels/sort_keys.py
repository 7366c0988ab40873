"""Unsigned keys that are in the order of the elements that they stand for, so that their digits can be sorted."""

import numpy as np

from tir.errors import TirError
from tir.ir import UINT32, UINT64, DType, Expr, ops
from tir.kernels.sort_digits import DIGIT_BITS
from tir.script import T

_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Order:
    """As in torch, every NaN is greater than infinity, and the two zeros are equal. The smallest key comes first."""

    def __init__(self, dtype: str, descending: bool) -> None:
        self.element = element = DType(dtype)
        is_integral = (element.is_integer or element.is_bool) and element.is_computable and element.lanes == 1
        if not (is_integral or str(element) in _FLOATS):
            raise TirError(f"there is no order for {dtype}", hint=f"use bool, an integer, or {', '.join(_FLOATS)}")
        self.bits = 8 * element.bytes
        self.digits = self.bits // DIGIT_BITS
        self.dtype = UINT64 if self.bits > 32 else UINT32
        self.last = ops.const((1 << self.bits) - 1, self.dtype)
        self._unsigned = DType(f"uint{self.bits}")
        self._sign = ops.const(0 if element.is_bool or element is self._unsigned else 1 << self.bits - 1, self.dtype)
        self._reversal = self.last if descending else ops.const(0, self.dtype)

    def key(self, x: ops.Operand) -> Expr:
        bits = T.Cast(self.dtype, x if self.element.is_bool else T.reinterpret(self._unsigned, x))
        if not self.element.is_float:
            return bits ^ self._sign ^ self._reversal
        # A float is a sign and a magnitude. Tests of its bits hold even where subnormals are flushed to zero.
        infinity = ops.const(int(np.array(np.inf, self.element.numpy).view(self._unsigned.numpy)), self.dtype)
        number = T.Select(bits > self._sign, bits ^ self.last, bits | self._sign)
        return T.Select(bits & ~self._sign > infinity, self.last, number) ^ self._reversal

    def value(self, key: Expr, original: ops.Operand) -> Expr:
        """The element again. `original` is read only for a zero or a NaN, whose key has lost some of its bits."""
        bits = key ^ self._reversal
        if not self.element.is_float:
            return T.Cast(self.element, bits ^ self._sign)
        number = T.Cast(self._unsigned, bits ^ T.Select(bits > self._sign, self._sign, self.last))
        is_lossy = T.Or(bits == self._sign, bits == self.last)
        return T.if_then_else(is_lossy, original, T.reinterpret(self.element, number))
