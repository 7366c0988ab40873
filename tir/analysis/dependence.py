"""The dependence test: whether two accesses, made by different iterations or threads, can touch the same element.

It has three stages, each slower and sharper than the last, and any of them can prove independence:

1. The GCD test and Banerjee's bounds, with delinearization by constant strides (`may_depend_quickly`).
2. Delinearization by symbolic strides, and of quotients and remainders (`delinearized`).
3. Fourier-Motzkin elimination over the loops and guards around both accesses (`may_meet`).

`dependent_loops` runs them in turn. The passes that ask about every pair of accesses in a kernel stop at the first.
A block's threads are few, so for them it can also try every point (`may_race_by_enumeration`).
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tir.analysis.accesses import Access, Guard, Loop, conditions_of, loops_of
from tir.analysis.delinearization import Delinearization
from tir.analysis.reachability import can_be_reached
from tir.arith import Affine, Analyzer, is_index
from tir.arith.affine import collect
from tir.arith.algebra import IndexAlgebra
from tir.arith.constraints import Constraints
from tir.arith.elimination import Formula
from tir.arith.tabulate import Table, tabulate
from tir.ir import (
    INT32, INT64, Add, BufferLoad, Call, Cast, Expr, FloorDiv, FloorMod, ForKind, FunctionCall, IntImm, Mul, Ramp, Sub,
    Var, indexing, ops, rewrite, substitute, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering

_MAX_POINTS = 1 << 17  # Of one enumeration.

IsCommon = Callable[[Var], bool]  # Whether a variable has one value for both accesses.


def dependent_loops(
    a: Access,
    b: Access,
    loops: Sequence[Var],
    is_common: IsCommon,
    algebra: IndexAlgebra | None = None,
    has_distinct_elements: bool = False,
) -> Iterator[Var]:
    """Those of the `loops` in which two iterations may differ if `a` in one and `b` in the other touch one element.

    The two roots are taken to be the same memory. With `has_distinct_elements`, the buffer's strides make no two
    elements overlap. An `algebra` that knows the loops can be given, to save work.
    """

    def is_fixed(var: Var) -> bool:
        return is_common(var) and not any(var is each for each in loops)

    def is_carried(var: Var) -> bool:
        if solved.determines(var) or (len(loops) > 1 and not may_depend_quickly(a, b, [var], is_fixed)):
            return False
        return may_meet(a, b, lambda own: own(var) != var, is_fixed, has_distinct_elements)

    if may_depend_quickly(a, b, loops, is_fixed):
        solved = delinearized(a, b, is_fixed, algebra)
        yield from filter(is_carried, loops)


def without_casts(index: Expr) -> Expr:
    while isinstance(index, Cast) and index.dtype.bits >= 32 and index.value.dtype.is_integer:
        index = index.value
    return index


def has_own_axis(var: Var, accesses: Sequence[Access]) -> bool:
    """The common case, which needs no proof: along one axis, every access has `var` as its index."""
    buffer = accesses[0].buffer
    if buffer is None or any(each.buffer is not buffer for each in accesses):
        return False
    return any(all(without_casts(each.indices[axis]) is var for each in accesses) for axis in range(len(buffer.shape)))


def may_depend_quickly(a: Access, b: Access, loops: Sequence[Var], is_common: IsCommon) -> bool:
    """Whether `a` and `b` may touch one element while they differ in at least one of the variables `loops`."""
    if a.buffer is None or b.buffer is None or a.buffer.dtype.width != b.buffer.dtype.width:
        return True
    if a.buffer.data is not a.root or b.buffer.data is not b.root:
        return True
    analyzer = Analyzer()
    first = _Instance(a, analyzer, lambda var: True)
    second = _Instance(b, analyzer, lambda var: is_common(var) and var not in loops)
    by_axes = _are_comparable_by_axes(a, b, is_common)
    equal: list[Affine] = []
    for x, y in zip(first.coordinates(by_axes), second.coordinates(by_axes), strict=True):
        if x is None or y is None:
            continue
        if not _split_into_digits(x - y, analyzer, equal):
            return False
    return not all(_is_forced_equal(var, second, equal, analyzer) for var in loops)


def may_race_by_enumeration(a: Access, b: Access, threads: Sequence[Var], is_common: IsCommon) -> bool:
    """Whether two threads may touch one element of a flat buffer. It sees through swizzles, which no form does."""
    if len(a.indices) != 1 or not _are_comparable_by_axes(a, b, is_common):
        return True
    numbers = ValueNumbering()
    first, second = (_footprint(each, threads, is_common, numbers) for each in (a, b))
    if first is None or second is None or first[0] != second[0]:
        return True
    # The lowest and the highest thread of `a` at each element that it touches.
    (_, elements, owners), (_, others, their_owners) = first, second
    touched, places = np.unique(elements, return_inverse=True)
    lowest, highest = np.full(len(touched), _MAX_POINTS), np.full(len(touched), -1)
    np.minimum.at(lowest, places, owners)
    np.maximum.at(highest, places, owners)
    is_met = np.isin(others, touched)
    at, their_owners = np.searchsorted(touched, others[is_met]), their_owners[is_met]
    return bool(((lowest[at] != their_owners) | (highest[at] != their_owners)).any())


def _footprint(
    access: Access, threads: Sequence[Var], is_common: IsCommon, numbers: ValueNumbering
) -> tuple[dict[int, int], Table, Table] | None:
    """The terms of the index that are common, and each value of the others with the thread that has it."""
    (index,), lanes = access.indices, np.zeros(1, int)
    if isinstance(index, Ramp) and (stride := ops.constant_value(index.stride)) is not None:
        lanes, index = np.arange(index.lanes) * stride, index.base
    if index.dtype not in (INT32, INT64) or not index.is_pure:
        return None
    form = collect(index, numbers)
    common = {
        atom: slope
        for atom, slope in form.terms.items()
        if all(is_common(var) and var not in threads for var in walk(numbers.exprs[atom], Var))
    }
    varying = [(numbers.exprs[atom], slope) for atom, slope in form.terms.items() if atom not in common]
    bounds = {loop.var: [ops.constant_value(each) for each in loop[1:3]] for loop in loops_of(access.context)}
    ranges, analyzer = dict[Var, range](), Analyzer()
    for var in (*threads, *(var for term, _ in varying for var in walk(term, Var))):
        start, stop = bounds.get(var, (None, None))
        if start is None or stop is None:
            return None
        ranges[var] = range(start, stop)
        analyzer.bind_range(var, ops.like(var, start), ops.as_expr(stop))
    if math.prod(map(len, ranges.values())) * len(lanes) > _MAX_POINTS:
        return None
    *grids, offsets = np.meshgrid(*ranges.values(), lanes, indexing="ij", sparse=True)
    values = dict(zip(ranges, grids, strict=True))
    owners = sum(values[var] * math.prod(len(ranges[each]) for each in threads[:at]) for at, var in enumerate(threads))

    def exact(expr: Expr) -> Table | None:
        parts = [each for each in walk(expr, Add, Sub, Mul, Cast, Call) if isinstance(each, Expr) and is_index(each)]
        return None if any(map(analyzer.may_wrap, parts)) else tabulate(expr, values)

    for term, slope in varying:
        if (table := exact(term)) is None or abs(table).max(initial=0) * abs(slope) > INT32.highest:
            return None
        offsets = offsets + table * slope
    # A guard that depends on anything else is taken to hold.
    masks = [table != 0 for each in conditions_of(access.context) if (table := exact(each)) is not None]
    elements, owners, *masks = np.broadcast_arrays(offsets + form.constant, owners, True, *masks)
    is_run = np.logical_and.reduce(masks)
    return common, elements[is_run], owners[is_run]


def delinearized(a: Access, b: Access, is_common: IsCommon, algebra: IndexAlgebra | None = None) -> Delinearization:
    """What the two accesses agree on whenever they touch one element."""
    if algebra is None:
        algebra = IndexAlgebra(sizes=[size for size in (a.buffer.shape if a.buffer else ()) if isinstance(size, Var)])
        for loop in loops_of((*a.context, *b.context)):
            algebra.declare(loop.var, loop.start, loop.stop)
    pairs = zip(a.indices, b.indices, strict=True) if _are_comparable_by_axes(a, b, is_common) else ()
    equations = [(algebra.poly(i), algebra.poly(j)) for i, j in pairs if i.dtype.lanes == j.dtype.lanes == 1]
    first, second = (algebra.slacks(conditions_of(each.context)) for each in (a, b))
    return Delinearization(algebra, equations, (first, second), is_common)


def may_meet(
    a: Access,
    b: Access,
    relation: Callable[[Callable[[Expr], Expr]], Expr],
    is_common: IsCommon,
    has_distinct_elements: bool = False,
) -> bool:
    """Whether `a` and `b` may touch one element while a `relation` holds, such as a direction of the dependence.

    The relation is given what turns one of `b`'s variables into its value there. Left as it is, a variable is `a`'s.
    """
    first, second = _Instance(a, Analyzer(), lambda var: True), _Instance(b, Analyzer(), is_common)
    by_axes = _are_comparable_by_axes(a, b, is_common, has_distinct_elements)
    pairs = list(zip(first.indices(), second.indices(), strict=True)) if by_axes else []

    def goal(constraints: Constraints) -> Formula:
        same = [constraints.term(x).equals(constraints.term(y)) for x, y in pairs if x is not None and y is not None]
        return [*itertools.chain(*same), *constraints.condition(relation(second.own))]

    context = (*first.context, *second.context)
    loops = {loop.var for loop in loops_of(context)}
    return can_be_reached(context, goal, lambda expr: loops.isdisjoint(walk(expr, Var)))


def _are_comparable_by_axes(a: Access, b: Access, is_common: IsCommon, has_distinct_elements: bool = False) -> bool:
    """Whether the two touch one element only where all their indices are equal."""
    buffer = a.buffer
    if buffer is None or buffer is not b.buffer or buffer.data is not a.root:
        return False
    is_in_one_place = all(is_common(var) for var in walk(buffer.elem_offset, Var))
    return is_in_one_place and (has_distinct_elements or not buffer.strides)


class _Instance:
    """One execution of an access, with its own copies of the variables that it does not share."""

    def __init__(self, access: Access, analyzer: Analyzer, keeps: Callable[[Var], bool]) -> None:
        self._access, self._analyzer, self._keeps = access, analyzer, keeps
        self._copies: dict[Var, Var] = {}
        self.context: list[Loop | Guard] = []
        for fact in access.context:
            if isinstance(fact, Loop):
                var = self.own(fact.var)
                assert isinstance(var, Var)
                self._enter(fact._replace(var=var, start=self.own(fact.start), stop=self.own(fact.stop)))
            else:
                self.context.append(guard := Guard(self.own(fact.condition), fact.is_true))
                analyzer.assume(*guard)

    def _enter(self, loop: Loop) -> None:
        self.context.append(loop)
        self._analyzer.bind_range(loop.var, loop.start, loop.stop)

    def own(self, expr: Expr) -> Expr:
        if not expr.is_pure:
            # Memory can change between the two, so each load is an unknown of its own.
            expr = rewrite(expr, dict.fromkeys((BufferLoad, Call, FunctionCall), _unknown_if_impure))
        for var in walk(expr, Var):
            if var not in self._copies and not self._keeps(var):
                self._copies[var] = var.copy()
        return substitute(expr, self._copies)

    def indices(self) -> list[Expr | None]:
        return [self._one_lane(self.own(index)) for index in self._access.indices]

    def coordinates(self, by_axes: bool) -> list[Affine | None]:
        buffer = self._access.buffer
        assert buffer is not None
        indices = self.indices()
        if by_axes:
            return [None if index is None else self._analyzer.index_form(index) for index in indices]
        scalars = [index for index in indices if index is not None]
        if len(scalars) < len(indices):
            return [None]
        offset = ops.cast(INT64, self.own(buffer.elem_offset))
        for index, stride in zip(scalars, indexing.strides_of(buffer), strict=True):
            offset = offset + ops.cast(INT64, index) * self.own(stride)
        return [self._analyzer.index_form(offset)]

    def _one_lane(self, index: Expr) -> Expr | None:
        if not isinstance(index, Ramp):
            return index if index.dtype.lanes == 1 else None
        dtype = index.base.dtype
        lane = Var("lane", dtype)
        self._enter(Loop(lane, IntImm(dtype, 0), ops.cast(dtype, index.lanes), ForKind.VECTORIZED, None))
        return index.base + lane * index.stride


def _unknown_if_impure(expr: Expr) -> Expr:
    return expr if expr.is_pure else Var("unknown", expr.dtype)


def _split_into_digits(form: Affine, analyzer: Analyzer, zeros: list[Affine]) -> bool:
    """Say whether `form` can be zero, and add to `zeros` the parts of it that would then be zero each."""
    if analyzer.is_not_negative(form - 1) or analyzer.is_not_negative(form * -1 - 1):
        return False
    if form.terms and form.constant % form.gcd():
        return False
    for base in sorted({abs(coefficient) for coefficient in form.terms.values()})[1:]:
        upper, lower = form.split(base)
        low, high = analyzer.interval(lower)
        first, last = -(-low // base), high // base
        if first > last:
            return False
        if first == last:
            carry = first * base
            return all(_split_into_digits(part, analyzer, zeros) for part in (lower - carry, upper + carry))
    if form.terms:
        zeros.append(form // form.gcd())
    return True


def _forms(expr: Expr, analyzer: Analyzer) -> list[Affine]:
    """Under a guard such as `t == 0`, an index may say either `t` or `0`."""
    low, high = analyzer.bounds(expr)
    return [analyzer.form(expr), Affine({}, int(low))] if low == high else [analyzer.form(expr)]


def _is_forced_equal(expr: Expr, second: _Instance, zeros: list[Affine], analyzer: Analyzer) -> bool:
    for first, other in itertools.product(_forms(expr, analyzer), _forms(second.own(expr), analyzer)):
        if first == other or first - other in zeros or other - first in zeros:
            return True
    # A number is known by its quotient and its remainder.
    for atom in dict.fromkeys(atom for zero in zeros for atom in zero.terms):
        remainder = analyzer.numbers.exprs[atom]
        if isinstance(remainder, FloorMod) and isinstance(remainder.b, IntImm):
            parts = (remainder, FloorDiv(remainder.a, remainder.b))
            is_of_expr = analyzer.numbers(remainder.a) == analyzer.numbers(expr)
            if is_of_expr and all(_is_forced_equal(part, second, zeros, analyzer) for part in parts):
                return True
    return False
