"""The symbolic sizes of kernels. The value of each symbol is an int or a SymInt, which decides every question."""

import functools
from collections.abc import Hashable, Iterable
from typing import TypeAlias

from tir.arith.polynomial import Atom, Polynomial
from tir.fusion.symints import guard

Size: TypeAlias = Polynomial


def number(value: int) -> Size:
    return Polynomial(int(value))


ZERO, ONE = number(0), number(1)


def _symbol(position: int) -> Size:
    return Polynomial.of(Atom(position))


# The size of an axis that was declared with -1 and happens to be 1. Unlike `ONE`, it does not broadcast.
NON_BROADCAST_ONE = _symbol(0)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(Polynomial.__mul__, sizes, ONE)


class Symbols:
    def __init__(self) -> None:
        self.values = [1]
        self._solved: dict[int, Size] = {0: ONE}
        self._evaluated: dict[Size, int] = {}
        # Whether one kernel is to serve every value of its symbols, so that no choice of speed may look at them.
        self.is_for_all_sizes = False

    def new(self, value: int) -> Size:
        """0 and 1 are never symbolic, since they change what there is to compute."""
        if value in (0, 1):
            return number(value)
        self.values.append(value)
        return _symbol(len(self.values) - 1)

    def value(self, size: Size) -> int:
        if (value := size.constant) is None and (value := self._evaluated.get(size)) is None:
            value = self._evaluated[size] = size.evaluate(self.values.__getitem__)
        return value

    def identity(self, size: Size) -> Hashable:
        """Equal for the sizes that a choice of speed may take to be equal."""
        return self.resolved(size) if self.is_for_all_sizes else self.value(size)

    def is_multiple(self, size: Size, factor: int) -> bool:
        """For a choice of speed: False if a kernel may not rely on it."""
        return (self.resolved(size).content if self.is_for_all_sizes else self.value(size)) % factor == 0

    def extents(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple([self.value(size) for size in sizes])

    def resolved(self, size: Size) -> Size:
        """In terms of the symbols that no equality has eliminated."""
        if not any(each in self._solved for each in size.atoms()):
            return size
        result = ZERO
        for monomial, factor in size.terms.items():
            result += product([number(factor), *[self._solution(each) for each in monomial]])
        return result

    def _solution(self, symbol: int) -> Size:
        if symbol not in self._solved:
            return _symbol(symbol)
        self._solved[symbol] = solution = self.resolved(self._solved[symbol])
        return solution

    def fix(self, size: Size) -> None:
        """Make it a constant, so that a kernel serves this value alone."""
        self.equate(size, number(self.value(size)))

    def equate(self, a: Size, b: Size, may_stay_unknown: bool = False) -> None:
        """Record that two sizes of one value are equal. If no symbol follows from that, they all become constants."""
        if a == b:
            return
        guard(self.value(a) == self.value(b))
        a, b = self.resolved(a), self.resolved(b)
        difference = (a - b).divided_by(number((a - b).content or 1)) or ZERO
        used = [symbol for monomial in difference.terms for symbol in monomial]
        for monomial, factor in reversed(difference.sorted().terms.items()):
            if len(monomial) == 1 and abs(factor) == 1 and used.count(monomial[0]) == 1:
                solution = _symbol(monomial[0]) - difference * factor
                if all(factor > 0 for factor in solution.terms.values()):
                    self._solved[monomial[0]] = solution
                    return
        if not may_stay_unknown or a.constant is not None or b.constant is not None:
            self._solved |= {each: number(self.values[each]) for each in used}
