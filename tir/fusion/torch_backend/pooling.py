"""The rules for pooling, as gathers of the elements of each window, which are its taps, and a reduction over those.

The gradients are gathers too, whose taps are the windows that may cover an element. So they need no atomics.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.torch_backend.metadata import Extent, example, shape_of
from tir.fusion.torch_backend.translation import OpContext, OpKind, rule
from tir.ir import INT32, INT64


# So many taps are written out one by one, and are then elementwise work. More get axes of their own.
_MAX_UNROLLED = 9
# Those, and windows of uneven sizes, run in scalar code on the CPU. With more taps in all, PyTorch's call costs less.
_MAX_SCALAR_TAPS = 1 << 15


class _Windows(NamedTuple):
    """Those along one axis. The functions take and give tensors of positions."""

    length: Extent  # Of the input.
    count_: Extent
    taps: Any  # The most elements in a window.
    overlap: Any  # The most windows over an element.
    start: Callable[[Any], Any]
    end: Callable[[Any], Any]  # It may be in the padding, as the start may, but is not beyond that.
    last: Callable[[Any], Any]  # The last window that starts at or before a position.
    dilation: int = 1
    is_whole: bool = False  # Every window has all its taps, and they are in the input.


def _sliding(
    call: OpContext, length: Extent, count: Extent, size: int, stride: int, padding: int, dilation: int
) -> _Windows:
    require(all(isinstance(each, int) for each in (size, stride, padding, dilation)), "its window is symbolic")
    span = (size - 1) * dilation + 1
    is_known = isinstance(length, int) and isinstance(count, int)
    return _Windows(
        length,
        count,
        size,
        -(-span // stride),
        lambda window: window * stride - padding,
        lambda window: call.ops.minimum(window * stride + (span - padding), call.size(length) + padding),
        lambda position: (position + padding) / stride,
        dilation,
        is_whole=is_known and padding == 0 and (count - 1) * stride + span <= length,
    )


def _adaptive(call: OpContext, length: Extent, count: Extent) -> _Windows:
    n, m = call.size(length), call.size(count)
    if not isinstance(n, int) or not isinstance(m, int):
        taps, overlap = call.ops.div(n, m) + 2, call.ops.div(m, n) + 2
    elif n % m == 0:
        return _sliding(call, n, m, n // m, n // m, 0, 1)
    else:
        taps, overlap = (-(-(a + b - math.gcd(a, b)) // b) for a, b in ((n, m), (m, n)))
    return _Windows(
        length,
        count,
        taps,
        overlap,
        lambda window: window * n / m,
        lambda window: (window * n + (n + m - 1)) / m,
        lambda position: (position * m + (m - 1)) / n,
    )


class _Tap(NamedTuple):
    positions: list[Any]  # Along each pooled axis.
    tests: list[Any]  # Where one is false, the tap does not exist.


class _Pooling:
    """`arg` is the operand of the forward op, and `pooled` has the shape of its result."""

    def __init__(self, call: OpContext, arg: Node, pooled: Any, *options: int | Sequence[int]) -> None:
        """The `options` are the size, stride, padding and dilation of the windows. Without any, they are adaptive."""
        self.call, self.ops = call, call.ops
        self.rank = next(count for count in (2, 3) if f"pool{count}d" in str(call.node.target))
        self._tap_axes: list[int] = []
        self.leading = example(arg).ndim - self.rank
        lists = [[each] if isinstance(each, int) else list(each or options[0]) for each in options]  # type: ignore[arg-type]
        columns = [shape_of(arg)[-self.rank :], shape_of(pooled)[-self.rank :]]
        columns += [each * (self.rank // len(each)) for each in lists]
        self.axes = [(_sliding if options else _adaptive)(call, *each) for each in zip(*columns, strict=True)]
        taps, outputs = math.prod(each.taps for each in self.axes), math.prod(shape_of(pooled))
        is_small = isinstance(taps, int) and isinstance(outputs, int) and taps * outputs <= _MAX_SCALAR_TAPS
        is_regular = bool(options) or all(each.is_whole for each in self.axes)
        if not is_small and not (is_regular and isinstance(taps, int) and taps <= _MAX_UNROLLED):
            call.require_gpu()

    def taps(self, lengths: Sequence[Extent], counts: Sequence[Any]) -> tuple[list[Any], list[Sequence[Any]]]:
        """The positions in the result along each pooled axis, and for each tap its number along those axes."""
        is_unrolled = all(isinstance(each, int) for each in counts) and math.prod(counts) <= _MAX_UNROLLED
        rank = self.rank if is_unrolled else 2 * self.rank
        self._tap_axes = list(range(self.rank - rank, 0))
        positions = [self.call.positions(length, axis, rank) for axis, length in enumerate(lengths)]
        if is_unrolled:
            return positions, list(itertools.product(*map(range, counts)))
        flags = [[at != axis for at in range(rank)] for axis in range(self.rank, rank)]
        return positions, [[self.ops.broadcast(self.ops.iota(n), each) for n, each in zip(counts, flags, strict=True)]]

    def reduced(self, name: str, terms: Sequence[Any]) -> Any:
        """Over the taps, whose axes are kept."""
        if self._tap_axes:
            return getattr(self.ops, name)(terms[0], self._tap_axes, True)
        return functools.reduce({"sum": self.ops.add, "max": self.ops.maximum, "min": self.ops.minimum}[name], terms)

    def result(self, reduced: Any) -> Any:
        return self.ops.squeeze(reduced, self._tap_axes)

    def gather(self, tensor: Any, positions: Sequence[Any]) -> Any:
        return self.ops.index(tensor, [*[None] * self.leading, *positions], clamp=True)

    def masked(self, values: Any, tests: Sequence[Any], otherwise: float) -> Any:
        return self.ops.where(functools.reduce(operator.and_, tests), values, otherwise) if tests else values

    def flattened(self, positions: Sequence[Any]) -> Any:
        result = positions[0]
        for each, position in zip(self.axes[1:], positions[1:], strict=True):
            result = result * self.call.size(each.length) + position
        return result

    def elements(self) -> tuple[list[Any], list[_Tap]]:
        """The number of each window, and its elements."""
        windows, numbers = self.taps([each.count_ for each in self.axes], [each.taps for each in self.axes])
        taps = [_Tap([], []) for _ in numbers]
        for axis, (each, window) in enumerate(zip(self.axes, windows, strict=True)):
            start, end = each.start(window), self.ops.minimum(each.end(window), self.call.size(each.length))
            for tap, number in zip(taps, numbers, strict=True):
                tap.positions.append(position := start + number[axis] * each.dilation)
                tap.tests.extend([] if each.is_whole else [(position >= 0) & (position < end)])
        return windows, taps

    def covers(self) -> tuple[list[Any], list[_Tap]]:
        """The position of each element, and the windows that may cover it."""
        positions, numbers = self.taps([each.length for each in self.axes], [each.overlap for each in self.axes])
        taps = [_Tap([], []) for _ in numbers]
        for axis, (each, position) in enumerate(zip(self.axes, positions, strict=True)):
            last, count = each.last(position), self.call.size(each.count_)
            for tap, number in zip(taps, numbers, strict=True):
                tap.positions.append(window := last - number[axis])
                tap.tests.append((window >= 0) & (window < count) & (position < each.end(window)))
        return positions, taps

    def divisor(self, windows: Sequence[Any], counts_padding: bool = True, override: int | None = None) -> Any:
        counts = []
        for each, window in zip(self.axes, windows, strict=True):
            start, end = each.start(window), each.end(window)
            if not counts_padding:
                start, end = self.ops.maximum(start, 0), self.ops.minimum(end, self.call.size(each.length))
            counts.append(each.taps if each.is_whole else end - start)
        return override or functools.reduce(operator.mul, counts)


def _maximum(pooling: _Pooling, arg: Node) -> Any:
    require(example(arg).is_floating_point(), "its operand holds no floats")
    ops, x, taps = pooling.ops, pooling.call.promoted(arg), pooling.elements()[1]
    values = [pooling.masked(pooling.gather(x, tap.positions), tap.tests, -math.inf) for tap in taps]
    best, keys = pooling.reduced("max", values), []
    area = math.prod(each.length for each in pooling.axes)
    dtype = INT32 if isinstance(area, int) and area < INT32.highest // 2 else INT64  # Twice the lanes in a vector.
    for tap, value in zip(taps, values, strict=True):
        # As in eager, the first of equal elements wins, but the last of several NaNs.
        position = ops.cast(pooling.flattened(tap.positions), DataType(dtype))
        key = pooling.masked(position, [*tap.tests, value == best], dtype.highest)
        keys.append(ops.where(ops.isnan(value), -position, key))
    return pooling.result(best), abs(pooling.result(pooling.reduced("min", keys)))


def _maximum_gradient(pooling: _Pooling, grad: Node, indices: Node) -> Any:
    call, (positions, taps) = pooling.call, pooling.covers()
    own, grads, terms = pooling.flattened(positions), call.promoted(grad), []
    for windows, tests in taps:
        has_won = pooling.gather(call.tensor(indices), windows) == own
        terms.append(pooling.masked(pooling.gather(grads, windows), [*tests, has_won], 0))
    return pooling.result(pooling.reduced("sum", terms))


def _average(pooling: _Pooling, arg: Node, *divisor: Any) -> Any:
    x, (windows, taps) = pooling.call.promoted(arg), pooling.elements()
    terms = [pooling.masked(pooling.gather(x, positions), tests, 0) for positions, tests in taps]
    return pooling.result(pooling.reduced("sum", terms) / pooling.divisor(windows, *divisor))


def _average_gradient(pooling: _Pooling, grad: Node, *divisor: Any) -> Any:
    call, (_, taps) = pooling.call, pooling.covers()
    windows = [call.positions(each.count_, axis, pooling.rank) for axis, each in enumerate(pooling.axes)]
    shares = call.promoted(grad) / pooling.divisor(windows, *divisor)
    terms = [pooling.masked(pooling.gather(shares, windows), tests, 0) for windows, tests in taps]
    return pooling.result(pooling.reduced("sum", terms))


@rule(OpKind.OTHER, "max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    call: OpContext,
    arg: Node,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    return _maximum(_Pooling(call, arg, example(call.node)[0], size, stride, padding, dilation), arg)


@rule(OpKind.OTHER, "max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(call: OpContext, grad: Node, arg: Node, *rest: Any) -> Any:
    *options, _, indices = rest
    return _maximum_gradient(_Pooling(call, arg, grad, *options), grad, indices)


@rule(OpKind.OTHER, "avg_pool2d avg_pool3d")
def _avg_pool(
    call: OpContext, arg: Node, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False, *divisor: Any
) -> Any:
    return _average(_Pooling(call, arg, call.node, size, stride, padding, 1), arg, *divisor)


@rule(OpKind.OTHER, "avg_pool2d_backward avg_pool3d_backward")
def _avg_pool_backward(
    call: OpContext, grad: Node, arg: Node, size: Any, stride: Any, padding: Any, ceil_mode: bool, *divisor: Any
) -> Any:
    return _average_gradient(_Pooling(call, arg, grad, size, stride, padding, 1), grad, *divisor)


@rule(OpKind.OTHER, "adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(call: OpContext, arg: Node, size: Any) -> Any:
    return _maximum(_Pooling(call, arg, example(call.node)[0]), arg)


@rule(OpKind.OTHER, "adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def _adaptive_max_pool_backward(call: OpContext, grad: Node, arg: Node, indices: Node) -> Any:
    return _maximum_gradient(_Pooling(call, arg, grad), grad, indices)


@rule(OpKind.OTHER, "_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(call: OpContext, arg: Node, size: Any) -> Any:
    return _average(_Pooling(call, arg, call.node), arg)


@rule(OpKind.OTHER, "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_backward(call: OpContext, grad: Node, arg: Node) -> Any:
    return _average_gradient(_Pooling(call, arg, grad), grad)
