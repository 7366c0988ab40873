"""The values of an index at many points at once. A tile is small enough that questions about it need no proof."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tir.ir import Binary, Call, Cast, Choice, Expr, IntImm, Not, Var
from tir.ir.checks import is_check

Table: TypeAlias = np.ndarray[Any, Any]


class _NotAnIndexError(Exception):
    pass


def tabulate(expr: Expr, values: Mapping[Var, Table]) -> Table | None:
    """Broadcast over the tables of its variables. None if it depends on anything else. It is taken not to overflow."""

    def of(part: Expr) -> Any:
        match part:
            case IntImm(_, value):
                return np.int64(value)
            case Var() if part in values:
                return values[part]
            case Binary(a, b) if not a.dtype.is_float:
                return type(part).compute(of(a), of(b))
            case Not(a):
                return np.logical_not(of(a))
            case Cast(dtype, value) if dtype.is_integer and dtype.bits >= 32:
                return of(value).astype(np.int64)
            case Choice(condition, a, b):
                return np.where(of(condition), of(a), of(b))
            case Call(_, _, (value, *_)) if is_check(part):
                return of(value)
            case Call(dtype, op, args) if op.compute and not dtype.is_float:
                return op.compute(*map(of, args))
        raise _NotAnIndexError

    try:
        with np.errstate(all="ignore"):
            return np.asarray(of(expr))
    except _NotAnIndexError:
        return None
