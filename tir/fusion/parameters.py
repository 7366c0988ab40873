"""The parameters of a segment's function. They are named and ordered by their first use, and by nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

from tir.fusion.errors import Origin
from tir.fusion.sizes import ONE, Size, Symbols
from tir.fusion.values import Value
from tir.ir import INT64, Buffer, Expr, PrimFunc, Seq, Var, new_buffer
from tir.ir.function import GLOBAL_SYMBOL, IN_BOUNDS

# All the arrays that a plan allocates start at a multiple of this, and none is known to do better.
ALIGNMENT = 16


class Lowered(NamedTuple):
    func: PrimFunc
    arguments: list[Value | int]  # For each parameter, the array or the scalar, or the value of a size.
    expected: dict[Var, int]  # The values of the sizes, and the addresses of the arrays modulo 16.
    is_slow_to_build: bool = False
    origins: tuple[Origin, ...] = ()  # The lines that its failures show, which its script does not.


class Parameters:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self._arrays: dict[Value, Buffer] = {}
        self._scalars: dict[Value, Var] = {}
        self._sizes: dict[int, Var] = {}

    def size(self, size: Size) -> Expr:
        return self.symbols.resolved(size).sorted().to_expr(self._symbol, INT64)

    def _symbol(self, symbol: int) -> Var:
        if symbol not in self._sizes:
            self._sizes[symbol] = Var(f"n{len(self._sizes)}", INT64, is_size=self.symbols.values[symbol] >= 0)
        return self._sizes[symbol]

    def scalar(self, value: Value) -> Var:
        if value not in self._scalars:
            self._scalars[value] = Var(f"S{len(self._scalars)}", value.dtype)
        return self._scalars[value]

    def array(self, value: Value) -> Buffer:
        value = value.home or value
        if value not in self._arrays:
            dense = _dense_strides(value, range(value.rank))
            shape, strides = value.shape, _dense_strides(value, value.order)
            if value.op == "input":
                shape, strides = value.detail.shape, list(value.detail.strides)
            buffer = new_buffer(f"T{len(self._arrays)}", value.dtype, [self.size(size) for size in shape])
            is_compact = strides == dense and shape == value.shape
            self._arrays[value] = buffer if is_compact else buffer.replace(strides=tuple(map(self.size, strides)))
        return self._arrays[value]

    def function(self, name: str, body: Seq, is_slow_to_build: bool) -> Lowered:
        buffers = tuple(self._arrays.values())
        expected = {var: self.symbols.values[symbol] for symbol, var in self._sizes.items()}
        given = {size for buffer in buffers for size in buffer.layout}
        sizes, passed = (tuple(var for var in expected if (var in given) == wanted) for wanted in (True, False))
        params = (*(buffer.data for buffer in buffers), *self._scalars.values(), *passed)
        arguments: list[Value | int] = [*self._arrays, *self._scalars, *(expected[var] for var in passed)]
        for value, buffer in self._arrays.items():
            expected[buffer.data] = (value.op == "input" and value.detail.address) or ALIGNMENT
        # The shapes have been checked, and an index or a divisor that comes from the data has a check of its own.
        func = PrimFunc(name, params, sizes, buffers, body, attrs={GLOBAL_SYMBOL: name, IN_BOUNDS: True})
        return Lowered(func, arguments, expected, is_slow_to_build)


def _dense_strides(value: Value, order: Sequence[int]) -> list[Size]:
    strides, stride = [ONE] * value.rank, ONE
    for axis in reversed(order):
        if value.extents[axis] != 1:
            strides[axis], stride = stride, stride * value.shape[axis]
    return strides
