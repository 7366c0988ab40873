"""A warp's tensor-core instructions: mma, and ldmatrix and stmatrix, which move its fragments.

The fragment layouts are written here from PTX's definition, and not shared with the compiler, so that they check it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tir.interpreter import access
from tir.interpreter.memory import CodeSite, Location, Numbers
from tir.interpreter.ptx.instructions import checked_operand, instruction
from tir.interpreter.threads import Threads
from tir.ir import FLOAT32, DType
from tir.ir.meaning import Value, as_float32
from tir.ir.mma import Form
from tir.ir.target import WARP_SIZE

_TF32_BITS = np.uint32(0xFFFFE000)
_SIDE, _BITS = 8, DType("uint16")
_HALF_ROW = DType("uint64")  # A row of 16 bytes moves as two of these.


def _load_fragment(threads: Threads, first: Location, count: int, alignment: int = 1) -> Numbers:
    """A row of `count` values for each running thread."""
    checked_operand(threads, first, count * first.element.bytes, alignment)
    return np.ascontiguousarray(access.load_run(threads, first, count).T[threads.selection])


def _store_fragment(threads: Threads, first: Location, count: int, values: Numbers, alignment: int = 1) -> None:
    """`values` has `count` for each running thread, in the order of the threads."""
    checked_operand(threads, first, count * first.element.bytes, alignment)
    access.store_run(threads, first, [threads.spread(column) for column in values.reshape(-1, count).T])


@functools.cache
def _fragment_layout(rows: int, columns: int, width: int) -> Numbers:
    """For each lane and each element of its fragment, the position in the matrix. Operand B is n by k."""
    lane, element = np.ogrid[:WARP_SIZE, : rows * columns // WARP_SIZE]
    across, down = np.divmod(element // width, rows // 8)
    return np.asarray((down * 8 + lane // 4) * columns + (across * 4 + lane % 4) * width + element % width)


def _operand_matrices(threads: Threads, first: Location, rows: int, columns: int, width: int) -> Numbers:
    """One for each running warp."""
    layout = _fragment_layout(rows, columns, width)
    fragments = _load_fragment(threads, first, layout.shape[1]).reshape(-1, layout.size)
    return fragments.take(inverse(_fragment_layout, rows, columns, width), axis=1).reshape(-1, rows, columns)


@functools.cache
def inverse(layout: Callable[..., Numbers], *options: int) -> Numbers:
    return np.argsort(layout(*options), axis=None)


def as_operand(values: Numbers, dtype: DType) -> Numbers:
    """The values that a tensor core multiplies, in a type that holds their sums. Of a float32, it reads 19 bits."""
    if dtype is FLOAT32:
        values = (values.view(np.uint32) & _TF32_BITS).view(np.float32)
    return values.astype(np.int64) if dtype.is_integer else values if dtype.bits == 64 else as_float32(values)


@instruction("mma", WARP_SIZE)
def _multiply(threads: Threads, site: CodeSite, accumulator: Location, a: Location, b: Location, name: str) -> None:
    """The sum is exact and rounded once. A GPU's may differ in the last bits."""
    (m, n, k, variant), width = Form.named(name), max(4 // a.element.bytes, 1)
    left = as_operand(_operand_matrices(threads, a, m, k, width), a.element)
    right = as_operand(_operand_matrices(threads, b, n, k, width), b.element)
    wide: Any = np.float64 if accumulator.element.is_float else np.int64
    total = _operand_matrices(threads, accumulator, m, n, 2).astype(wide)
    total += left.astype(wide) @ right.astype(wide).swapaxes(1, 2)
    if variant == "satfinite":
        total = total.clip(-(2**31), 2**31 - 1)
    layout, rounded = _fragment_layout(m, n, 2), total.astype(accumulator.element.numpy)
    _store_fragment(threads, accumulator, layout.shape[1], rounded.reshape(-1, m * n)[:, layout])


@functools.cache
def _matrix_layout(count: int, is_transposed: bool) -> Numbers:
    """For each lane and each element of its fragment, the position among the rows that the lanes give."""
    lane, element = np.ogrid[:WARP_SIZE, : 2 * count]
    row, column = lane // 4, lane % 4 * 2 + element % 2
    return np.asarray(element // 2 * _SIDE * _SIDE + (column * _SIDE + row if is_transposed else row * _SIDE + column))


@contextmanager
def _lanes_with_rows(threads: Threads, count: int) -> Iterator[None]:
    """Afterwards the access happens before what any lane does, since the warp makes it as one."""
    with threads.only(threads.restricted(threads.lane < _SIDE * count)):
        yield
    if threads.races is not None:
        threads.races.barrier(threads.mask, is_warp_only=True)


def _as_bits(location: Location) -> Location:
    return location._replace(element=_BITS)


@instruction("ldmatrix", WARP_SIZE)
def _load_matrices(
    threads: Threads, site: CodeSite, fragment: Location, row: Location, count: Value, transpose: Value
) -> None:
    layout = _matrix_layout(int(count), bool(transpose))
    with _lanes_with_rows(threads, int(count)):
        halves = _load_fragment(threads, row._replace(element=_HALF_ROW), 2, alignment=16)
    rows = halves.view(_BITS.numpy).reshape(-1, layout.size)
    _store_fragment(threads, _as_bits(fragment), 2 * int(count), rows[:, layout], alignment=2)


@instruction("stmatrix", WARP_SIZE)
def _store_matrices(
    threads: Threads, site: CodeSite, row: Location, fragment: Location, count: Value, transpose: Value
) -> None:
    layout = _matrix_layout(int(count), bool(transpose))
    fragments = _load_fragment(threads, _as_bits(fragment), 2 * int(count), alignment=2).reshape(-1, layout.size)
    halves = fragments.take(inverse(_matrix_layout, int(count), bool(transpose)), axis=1).view(_HALF_ROW.numpy)
    with _lanes_with_rows(threads, int(count)):
        _store_fragment(threads, row._replace(element=_HALF_ROW), 2, halves, alignment=16)
