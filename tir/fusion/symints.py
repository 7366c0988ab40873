"""Integers that stand for a plan's varying sizes, and the guards under which the plan serves other values of them.

A plan is made by ordinary Python, for the inputs at hand. Its sizes are `SymInt`s, as in torch: each has a hint, which
answers every comparison, and the comparison is recorded as a guard. The same steps would be taken for any sizes that
pass the guards, so those need no plan of their own.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

from tir.arith.polynomial import Atom, Polynomial

# 0 and 1 change what there is to compute, so they are always constants.
MIN_SYMBOLIC = 2


class SizeGuards:
    """The sizes that are read from the inputs, and a straight-line Python program of the tests and values that follow.

    Every atom is a variable of that program, and none is negative.
    """

    def __init__(self) -> None:
        self._sources: dict[str, Atom] = {}  # By the Python expression that reads each from `inputs`.
        self._by_hint: dict[int, int] = {}
        self._defined: dict[str, int] = {}
        self._minimums: list[int] = []
        self._lines: dict[str, None] = {}

    def size(self, source: str, value: int) -> int:
        """A size that the expression `source` reads. Sizes of one value are one symbol, which each call must verify."""
        if value < MIN_SYMBOLIC:
            return value
        if value not in self._by_hint:
            self._sources[source] = atom = Atom(len(self._minimums))
            self._by_hint[value] = self._new_atom(value, MIN_SYMBOLIC)
            self._lines[f"if s{atom} < {MIN_SYMBOLIC}: return None"] = None
        return self._by_hint[value]

    def _new_atom(self, value: int, minimum: int) -> int:
        self._minimums.append(minimum)
        return self.number(Polynomial.of(Atom(len(self._minimums) - 1)), value)

    def define(self, expression: str, value: int, minimum: int = 0) -> int:
        """An atom for what is no polynomial."""
        if expression not in self._defined:
            self._lines[f"s{len(self._minimums)} = {expression}"] = None
            self._defined[expression] = self._new_atom(value, minimum)
        return self._defined[expression]

    def number(self, poly: Polynomial, value: int) -> int:
        """To a type checker a SymInt is an int, since it goes wherever a size does."""
        return value if poly.constant is not None else cast(int, SymInt(self, poly, value))

    def minimum(self, poly: Polynomial) -> float:
        is_increasing = all(factor > 0 for monomial, factor in poly.terms.items() if monomial)
        return poly.evaluate(self._minimums.__getitem__) if is_increasing else -float("inf")

    def require(self, poly: Polynomial, relation: str) -> None:
        """Record that `poly` stands in this relation to zero."""
        self._lines[f"if not {_spelled(poly)} {relation} 0: return None"] = None

    def reader(self) -> str:
        """The source of a `function` from the inputs to the values of the symbols."""
        return f"def function(inputs): return ({''.join(f'{each}, ' for each in self._sources)})"

    def evaluator(self, results: Sequence[Any]) -> str:
        """That of one from those values to these results, which may be nested tuples. None if a guard fails."""
        header = f"def function({', '.join(f's{atom}' for atom in self._sources.values())}):"
        return "\n    ".join([header, *self._lines, f"return {source_of(tuple(results))}"])


def function_of(source: str) -> Callable[..., Any]:
    names: dict[str, Any] = {}
    exec(source, names)
    function: Callable[..., Any] = names["function"]
    return function


def _spelled(poly: Polynomial) -> str:
    terms = ("*".join([str(factor), *(f"s{atom}" for atom in atoms)]) for atoms, factor in sorted(poly.terms.items()))
    return f"({' + '.join(terms) or 0})"


def source_of(value: Any) -> str:
    """The Python expression for a size or a tuple of them. Unlike a comparison, comparing these adds no guard."""
    if isinstance(value, tuple):
        return f"({''.join(f'{source_of(each)}, ' for each in value)})"
    return _spelled(value.poly) if isinstance(value, SymInt) else str(int(value))


def hint(value: int) -> int:
    """The value for the inputs at hand, with no guard. Only speed may depend on it."""
    return value.hint if isinstance(value, SymInt) else value


def is_symbolic(value: int) -> bool:
    return isinstance(value, SymInt)


def guard(condition: bool) -> None:
    """For a comparison that holds for the inputs at hand, and is made only for the guard that it records."""
    assert condition


def maximum(values: Sequence[int]) -> int:
    """Of sizes that are not negative, with no guard on which is the greatest."""
    symbolic = {source_of(each): each for each in values if isinstance(each, SymInt)}
    least = max((each for each in values if not isinstance(each, SymInt)), default=0)
    if not symbolic:
        return least
    first = cast(SymInt, next(iter(symbolic.values())))
    if len(symbolic) == 1 and first.minimum >= least:
        return cast(int, first)
    return first.guards.define(f"max({least}, {', '.join(sorted(symbolic))})", max(map(hint, values)), least)


def _poly(value: "SymInt | int") -> Polynomial:
    return value.poly if isinstance(value, SymInt) else Polynomial(int(value))


def _arithmetic(combine: Callable[[Any, Any], Any]) -> Callable[["SymInt", Any], Any]:
    def method(self: "SymInt", other: Any) -> Any:
        if not isinstance(other, SymInt | int):
            return combine(int(self), other)
        return self.guards.number(combine(self.poly, _poly(other)), combine(self.hint, hint(cast(int, other))))

    return method


def _comparison(sign: int, margin: int) -> Callable[["SymInt", Any], bool]:
    """Whether `sign * (self - other)` is at least `margin`."""

    def method(self: "SymInt", other: Any) -> bool:
        if isinstance(other, int) and other < self.minimum:
            return sign > 0
        excess = (self - other) * sign
        if not isinstance(excess, SymInt):
            return bool(excess >= margin if isinstance(excess, int) else excess > 0 or (excess == 0 and not margin))
        holds = excess.hint >= margin
        slack = excess.poly - margin if holds else -excess.poly + (margin - 1)
        if self.guards.minimum(slack) < 0:
            self.guards.require(slack, ">=")
        return holds

    return method


def _divmod(guards: SizeGuards, a: Any, b: Any) -> tuple[Any, Any]:
    if not (isinstance(a, SymInt | int) and isinstance(b, SymInt | int) and b > 0):
        a, b = (int(each) if isinstance(each, SymInt) else each for each in (a, b))
        return a // b, a % b
    quotient, remainder = divmod(hint(cast(int, a)), divisor := hint(cast(int, b)))
    whole, rest = _poly(a).split(_poly(b))
    if not rest or (rest.constant is not None and isinstance(b, int)):
        return guards.number(whole + (rest.constant or 0) // divisor, quotient), remainder
    if a < 0:  # As in `-(-a // b)`.
        return -(up := (b - 1 - a) // b), a + up * b
    operands = _spelled(_poly(a)), _spelled(_poly(b))
    return guards.define(" // ".join(operands), quotient), guards.define(" % ".join(operands), remainder)


class SymInt:
    """What needs a plain number, such as `int` or `range`, gets the hint, and pins the plan to that value."""

    __slots__ = ("guards", "hint", "minimum", "poly")

    def __init__(self, guards: SizeGuards, poly: Polynomial, value: int) -> None:
        self.guards, self.poly, self.hint, self.minimum = guards, poly, value, guards.minimum(poly)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(lambda a, b: b - a)
    __ge__, __gt__, __le__, __lt__ = _comparison(1, 0), _comparison(1, 1), _comparison(-1, 0), _comparison(-1, 1)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int) and other < self.minimum:
            return False
        if not isinstance(other, SymInt | int):
            return isinstance(other, float) and int(self) == other
        difference = self - other
        if not isinstance(difference, SymInt):
            return not difference
        if max(difference.minimum, self.guards.minimum(-difference.poly)) <= 0:
            self.guards.require(difference.poly, "!=" if difference.hint else "==")
        return not difference.hint

    def __hash__(self) -> int:
        """Keys with different hints stay apart with no guard, which can only cost a table a hit."""
        return hash(self.hint)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.guards.require(self.poly - self.hint, "==")
        return self.hint

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floordiv__(self, other: Any) -> Any:
        return _divmod(self.guards, self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return _divmod(self.guards, other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return _divmod(self.guards, self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return _divmod(self.guards, other, self)[1]

    def __repr__(self) -> str:
        return repr(self.hint)
