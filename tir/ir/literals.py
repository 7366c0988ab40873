"""Weak typing: what the parser remembers of Python literals, once they are expressions of an inferred type."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tir.errors import Span, TirError
from tir.ir.dtype import DType
from tir.ir.expr import Expr, Var


class Literal(NamedTuple):
    value: float
    names: tuple[Var, ...] = ()  # The variables that it came through. One that is assigned again may hold another.


class Literals:
    """For one function that is being parsed."""

    def __init__(self, locate: Callable[[], Span | None]) -> None:
        self.locate = locate
        # A float32 value that owes its type to literals alone is weakly typed. Each has its float64 form here.
        self.wide_forms: dict[Expr, Expr] = {}
        # The literals that an expression chooses among, with None for a value of another kind.
        self.choices: dict[Expr, tuple[Literal | None, ...]] = {}
        # Errors that stand unless one of the variables turns out to be assigned again.
        self.range_errors: list[tuple[tuple[Var, ...], TirError]] = []


_current: ContextVar[Literals | None] = ContextVar("literals", default=None)
being_parsed = _current.get


@contextmanager
def remembering(literals: Literals) -> Iterator[None]:
    token = _current.set(literals)
    try:
        yield
    finally:
        _current.reset(token)


def is_bare(value: object) -> bool:
    return type(value) in (bool, int, float)


def wide_form(value: Any) -> Any:
    """The float64 form of a weakly typed expression. Any other value stays as it is."""
    known = being_parsed()
    return known.wide_forms.get(value, value) if known and isinstance(value, Expr) else value


def choices_of(value: Any) -> tuple[Literal | None, ...]:
    if is_bare(value):
        return (Literal(value),)
    known = being_parsed()
    return known.choices.get(value, (None,)) if known and isinstance(value, Expr) else (None,)


def choosing(result: Expr, *operands: Any) -> Expr:
    """`result`, of which it is noted that it has the value of one of the operands."""
    if known := being_parsed():
        choices = tuple(dict.fromkeys(each for operand in operands for each in choices_of(operand)))
        if any(choices):
            known.choices[result] = choices
    return result


def holds(dtype: DType, value: float, may_vanish: bool = False) -> bool:
    """An integer type must have the very value. A float type may round it, but not to infinity, or else to zero."""
    element = dtype.element
    if element.is_integer or element.is_bool:
        return element.lowest <= value <= element.highest and value == int(value)
    if abs(value) > (element.scalar.largest or math.inf):
        return False
    if not (element.is_float and element.is_computable) or not 0 < abs(value) < math.inf:
        return True
    nearest = element.nearest(float(value)) if abs(value) < 2**1024 else math.inf
    return math.isfinite(nearest) and (may_vanish or nearest != 0)


def require_fit(dtype: DType, value: Any, may_vanish: bool = False) -> None:
    """Refuse `value` if it is a literal that `dtype` cannot hold, or if it names or chooses one."""
    for literal in choices_of(value):
        if literal is None or holds(dtype, literal.value, may_vanish):
            continue
        error, known = _out_of_range(dtype.element, literal.value), being_parsed()
        if not (literal.names and known):
            raise error
        error.span, error.is_placed = known.locate(), True
        known.range_errors.append((literal.names, error))


def _out_of_range(dtype: DType, value: float) -> TirError:
    if not dtype.is_float:
        message = f"{value} does not fit in {dtype}, which holds the integers {dtype.lowest} to {dtype.highest}"
        return TirError(message, hint=f'write T.Cast("{dtype}", ...) to convert it anyway')
    if abs(value) < 1:
        return TirError(f"{value} is too small for {dtype}, in which it would be zero", hint="use a wider type")
    if dtype.scalar.largest:
        return TirError(
            f"{value} is too large for {dtype}, which ends at {dtype.scalar.largest}", hint="use a wider type"
        )
    return TirError(f"{value} is too large for {dtype}", hint=f'write T.{dtype}("{"-" * (value < 0)}inf") for infinity')
