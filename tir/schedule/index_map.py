"""Functions from indices to indices, which describe the layout of a buffer or of a block's iteration domain."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir.arith.algebra import INDEX_TYPES, IndexAlgebra
from tir.errors import ScheduleError, TirError
from tir.ir import INT32, INT64, Add, Binary, Expr, Mul, Sub, Var, ops, substitute, walk
from tir.ir.print_expr import as_tuple
from tir.recursion import usual_limit
from tir.schedule.scheduled_func import Refusal


def substitute_promoting(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """As `substitute`, where a value may be wider than its variable. The arithmetic on it is then as wide."""
    if isinstance(expr, Var):
        return values.get(expr, expr)
    if isinstance(expr, Binary) and expr.dtype in INDEX_TYPES:
        a, b = ops.promote(substitute_promoting(expr.a, values), substitute_promoting(expr.b, values))
        return ops.fold_binary(type(expr), a, b)
    return substitute(expr, {var: ops.cast(var.dtype, value) for var, value in values.items()})


def bind_indices(function: Callable[..., Any], indices: Sequence[Expr]) -> inspect.BoundArguments:
    """In `lambda *outer, k`, the keyword takes the last index."""
    signature = inspect.signature(function)
    required = [each for each in signature.parameters.values() if each.default is each.empty]
    names = [each.name for each in required if each.kind is each.KEYWORD_ONLY]
    count = len(indices) - len(names)
    return signature.bind(*indices[:count], **dict(zip(names, indices[count:], strict=True)))


class IndexMap:
    """`lambda *initial_indices: final_indices` as data, so that a trace can print it. It is called like the lambda."""

    AXIS_SEPARATOR = "axis_separator"  # Among the results, it begins another axis of the flattened buffer.

    def __init__(self, initial_indices: Sequence[Var], final_indices: Any, inverse_index_map: object = None) -> None:
        self.initial_indices = tuple(initial_indices)
        self.final_indices = tuple(final_indices) if isinstance(final_indices, list) else final_indices

    @staticmethod
    def from_func(
        mapping_function: Callable[..., Any], ndim: int | None = None, *, index_dtype: str = "int32"
    ) -> "IndexMap":
        """`ndim` is needed for a function of `*indices`."""
        count = len(inspect.signature(mapping_function).parameters) if ndim is None else ndim
        indices = [Var(f"i{at}", ops.cast(index_dtype, 0).dtype) for at in range(count)]
        call = bind_indices(mapping_function, indices)
        return IndexMap(indices, mapping_function(*call.args, **call.kwargs))

    def __call__(self, *indices: Any) -> Any:
        if len(indices) != len(self.initial_indices):
            raise ScheduleError(f"the index map takes {len(self.initial_indices)} indices, not {len(indices)}")
        values = dict(zip(self.initial_indices, map(ops.as_expr, indices), strict=True))

        def mapped(index: Any) -> Any:
            return substitute_promoting(index, values) if isinstance(index, Expr) else index

        is_several = isinstance(self.final_indices, tuple)
        return tuple(map(mapped, self.final_indices)) if is_several else mapped(self.final_indices)

    def __repr__(self) -> str:
        indices = [var.copy(name=f"i{at}") for at, var in enumerate(self.initial_indices)]
        results = self(*indices)
        text = as_tuple(map(repr, results)) if isinstance(results, tuple) else repr(results)
        return f"lambda {', '.join(var.name for var in indices)}: {text}"


def call_with_indices(function: Callable[..., Any], arguments: Sequence[Expr], what: str, refuse: Refusal) -> Any:
    if not callable(function):
        refuse(f"{what} must be a function of the indices, not {function!r}")
    try:
        call = bind_indices(function, arguments)
    except (TypeError, ValueError):
        refuse(f"{what} must take {len(arguments)} indices")
    with usual_limit:
        return function(*call.args, **call.kwargs)


def map_box(
    algebra: IndexAlgebra, index_map: Callable[..., Any], position: Sequence[Var], refuse: Refusal
) -> tuple[list[Expr], list[Expr]]:
    """The new indices in terms of the old, whose ranges `algebra` knows, and the shape of a box that holds them."""

    def mapped(arguments: Sequence[Expr]) -> list[Expr]:
        result = call_with_indices(index_map, arguments, "the index map", refuse)
        try:
            return [ops.as_expr(index) for index in (result if isinstance(result, list | tuple) else [result])]
        except TirError:
            refuse(f"the index map must give a list of indices, not {result!r}")

    def size_for(index: Expr) -> Expr:
        window = algebra.window(algebra.poly(index), set(position).__contains__) if index.dtype in INDEX_TYPES else None
        if window is None or not index.is_pure or not algebra.is_not_negative(window.low):
            refuse(f"the new index `{index}` is not known to stay in a range from zero")
        return algebra.expr(window.low + window.span + 1, index.dtype)

    indices = mapped(position)
    parts = (part for index in indices for part in walk(index, Add, Sub, Mul) if part.dtype is INT32)
    if not all(algebra.fits_int32(algebra.poly(part)) for part in parts):
        indices = mapped([ops.cast(INT64, var) for var in position])
    return indices, [size_for(index) for index in indices]
