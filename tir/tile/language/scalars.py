"""The operations on scalars whose signature or meaning differs from script's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tir.ir import Buffer, BufferLoad, BufferRegion, Expr, Ramp, indexing, literals, ops
from tir.script import namespace as T
from tir.script.operators import as_python, is_symbolic


def _for_python_too(operation: Callable[..., Expr]) -> Callable[..., Any]:
    """Host code does arithmetic on sizes with these."""

    @functools.wraps(operation)
    def apply(*args: Any, **keywords: Any) -> Any:
        return as_python(operation(*args, **keywords))

    return apply


ceildiv, floordiv, floormod = map(_for_python_too, (T.ceildiv, T.floordiv, T.floormod))


def _extremum(on_floats: Callable[..., Expr], on_others: Callable[..., Expr], operands: tuple[Any, ...]) -> Any:
    is_float = any(ops.as_expr(each).dtype.is_float for each in operands) and not all(map(literals.is_bare, operands))
    return as_python(functools.reduce(on_floats if is_float else on_others, operands))


def min(a: Any, b: Any, *more: Any) -> Any:
    """The least value. As in CUDA, it passes over NaN."""
    return _extremum(T.fmin, T.min, (a, b, *more))


def max(a: Any, b: Any, *more: Any) -> Any:
    """The greatest value. As in CUDA, it passes over NaN."""
    return _extremum(T.fmax, T.max, (a, b, *more))


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    return min(max(dst, min_val), max_val)


def align_up(x: Any, y: Any) -> Any:
    return ceildiv(x, y) * y


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The position of an element in a row-major box, from its number."""
    return [floormod(index // math.prod(shape[axis + 1 :]), size) for axis, size in enumerate(shape)]


def Cast(dtype: Any, value: Any) -> Expr:
    return T.cast(value, dtype)


def reinterpret(*args: Any, **keywords: Any) -> Expr:
    """The bits of a value as another type of the same size. The type may come first or last."""
    return T.reinterpret(*sorted(args, key=lambda each: is_symbolic(each) or literals.is_bare(each)), **keywords)


def first_element(place: Any) -> BufferLoad:
    """That of a buffer or a slice, or the element itself."""
    region = indexing.as_region(place)
    return BufferLoad(region.buffer, tuple(axis.start for axis in region.ranges))


def vector_at(element: Any, lanes: int) -> Expr:
    """The vector of the elements from this one on. Any other value stays as it is."""
    if not isinstance(element, BufferLoad | Buffer):
        return ops.as_expr(element)
    first = first_element(element)
    *outer, last = first.indices
    return BufferLoad(first.buffer, (*outer, Ramp(last, ops.like(last, 1), lanes)))


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Add to the element `C` the dot product of the four 8-bit integers from the elements `A` and `B` on."""
    place = first_element(C)
    T.buffer_store(place.buffer, T.dp4a(vector_at(A, 4), vector_at(B, 4), place), place.indices)


def _over_elements(join: Callable[..., Expr], buffer: Buffer | BufferRegion) -> Any:
    region, result = indexing.as_region(buffer), T.alloc_var("bool", join is T.all)
    with T.grid(*(axis.extent for axis in region.ranges)) as loops:
        offsets = loops if isinstance(loops, list) else [loops]
        element = BufferLoad(region.buffer, tuple(a.start + i for a, i in zip(region.ranges, offsets, strict=True)))
        T.buffer_store(result, join(result[0], T.cast(element, "bool")), 0)
    return result[0]


def any_of(buffer: Buffer | BufferRegion) -> Any:
    """Whether some element is not zero."""
    return _over_elements(T.any, buffer)


def all_of(buffer: Buffer | BufferRegion) -> Any:
    """Whether no element is zero."""
    return _over_elements(T.all, buffer)
