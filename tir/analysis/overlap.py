"""Which arrays of a call must not alias, and which may be one and the same."""

import itertools
from collections.abc import Container, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from tir.analysis.accesses import Access, Loop, find_accesses, loops_of
from tir.analysis.dependence import may_depend_quickly
from tir.analysis.symbols import defined_symbols
from tir.ir import (
    INT64, Buffer, Expr, For, ForKind, FunctionCall, IRModule, LaunchKernel, LaunchThread, PrimFunc, Symbol, ops, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.function import OVERLAP_RULES

_CONCURRENT = (ForKind.PARALLEL, ForKind.VECTORIZED, ForKind.THREAD)

# Past this many proofs for one pair of arrays, or for a whole function, the arrays simply must not alias.
_MAX_PROOFS = 64
_MAX_PROOFS_IN_ALL = 2048

# More rules than this are written, and checked, as a table.
_MAX_LISTED = 32

_ByElement = dict[object, list[Access]]


class Demand(IntEnum):
    """What a call demands of two arrays."""

    NONE = 0
    APART_OR_IDENTICAL = 1
    APART = 2


class OverlapRule(NamedTuple):
    """Two parameters, by position, of which one is written. They must not alias, or else identical if allowed.

    If the two are one parameter, no two elements of its array may overlap.
    """

    first: int
    second: int
    may_be_identical: bool


class OverlapRules:
    """A `Demand` for each pair of parameters. There are too many pairs to spend a proof or a statement on each."""

    def __init__(self, func: PrimFunc) -> None:
        self._demands = np.zeros((len(func.params),) * 2, np.uint8)  # The lower triangle.

    @classmethod
    def stated_by(cls, func: PrimFunc) -> Self:
        rules = cls(func)
        for at, entry in enumerate(func.attrs.get(OVERLAP_RULES, ())):
            if isinstance(entry, str):
                rules._demands[at, : len(entry)] = np.frombuffer(entry.encode(), np.uint8) - ord("0")
            else:
                rules._demands[max(entry[:2]), min(entry[:2])] = Demand.APART - entry[2]
        return rules

    def as_attribute(self) -> list[Any]:
        return self.listed() if self.are_few else list(map(self.row, range(len(self._demands))))

    def add(self, firsts: Sequence[int], seconds: Sequence[int], may_be_identical: bool) -> None:
        """A rule for each of `firsts` with each of `seconds` but itself."""
        a, b = np.array(firsts, int)[:, None], np.array(seconds, int)
        places = np.maximum(a, b), np.minimum(a, b)
        self._demands[places] = np.maximum(self._demands[places], (a != b) * (Demand.APART - may_be_identical))

    def add_written(self, position: int, buffer: Buffer) -> None:
        """The rule for a parameter whose elements are written out of order."""
        if len(buffer.strides) + (buffer.dtype.lanes > 1) > 1:
            self._demands[position, position] = Demand.APART

    def update(self, other: "OverlapRules") -> None:
        np.maximum(self._demands, other._demands, out=self._demands)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._demands))

    @property
    def are_few(self) -> bool:
        return len(self) <= _MAX_LISTED

    def listed(self) -> list[OverlapRule]:
        firsts, seconds = self._demands.T.nonzero()
        verdicts = self._demands[seconds, firsts] == Demand.APART_OR_IDENTICAL
        return list(map(OverlapRule, firsts.tolist(), seconds.tolist(), verdicts.tolist()))

    def row(self, position: int) -> str:
        """A digit for the demand on a parameter and each one up to itself, without the last zeros."""
        return bytes(self._demands[position] + ord("0")).decode().rstrip("0")


def rows_are_apart(sizes: Sequence[Expr], strides: Sequence[Expr], width: int = 1) -> Expr:
    """Whether each axis steps past all that those of no larger stride reach, as in any slice or transpose.

    No two elements of that `width` then overlap.
    """
    distances = [ops.absolute(ops.cast(INT64, stride)) for stride in strides]
    reaches = [distance * (ops.cast(INT64, size) - 1) for distance, size in zip(distances, sizes, strict=True)]
    are_clear = []
    for axis, distance in enumerate(distances):
        inner = (
            ops.if_then_else(distances[at] <= distance, reaches[at], 0) for at in range(len(distances)) if at != axis
        )
        are_clear.append(ops.logical_or(sizes[axis] == 1, distance >= sum(inner, start=ops.const(width, INT64))))
    return ops.any_of([*(size <= 0 for size in sizes), ops.all_of(are_clear)])


def with_overlap_rules(func: PrimFunc, module: IRModule | None = None) -> PrimFunc:
    """`func` with its rules as an attribute, where they outlast the loops that they were drawn from."""
    if OVERLAP_RULES in func.attrs or not (rules := overlap_rules(func, module)):
        return func
    return func.with_attr(OVERLAP_RULES, rules.as_attribute())


def overlap_rules(func: PrimFunc, module: IRModule | None = None) -> OverlapRules:
    """The rules under which iterations that run at once cannot race through the parameters.

    Arrays that only serial code uses together get no rule: that code does what it says, however they overlap.
    """
    rules = OverlapRules.stated_by(func)
    is_concurrent = func.contains(LaunchThread, FunctionCall, LaunchKernel)
    if OVERLAP_RULES in func.attrs or not (is_concurrent or any(loop.kind in _CONCURRENT for loop in walk(func, For))):
        return rules
    positions = {param: position for position, param in enumerate(func.params)}
    buffers = {positions[buffer.data]: buffer for buffer in func.buffers}
    nests: dict[object, dict[int, _ByElement]] = {}
    numbers = ValueNumbering()
    for access in find_accesses(func.body, module):
        loops = _concurrent_loops(access)
        if access.root in positions and (loops or isinstance(access.node, FunctionCall | LaunchKernel)):
            nest, at = nests.setdefault(loops[0].var if loops else access.node, {}), positions[access.root]
            nest.setdefault(at, {}).setdefault(_element_of(access, numbers), []).append(access)
            if access.is_write and not access.is_atomic and at in buffers:
                rules.add_written(at, buffers[at])
    # The pointers of two such buffers differ even when their arrays are one.
    shifted = {at for at, buffer in buffers.items() if ops.constant_value(buffer.elem_offset) != 0}
    prover = _Prover(defined_symbols(func.body), shifted)
    for nest in nests.values():
        prover.add_rules(rules, nest)
    return rules


class _Prover:
    def __init__(self, inner: Container[Symbol], shifted: Container[int]) -> None:
        self._inner, self._shifted, self._proofs_left = inner, shifted, _MAX_PROOFS_IN_ALL

    def add_rules(self, rules: OverlapRules, nest: dict[int, _ByElement]) -> None:
        """Arrays that the nest accesses alike share their proofs."""
        alike: dict[object, list[int]] = {}
        for at, elements in sorted(nest.items()):
            uses = ((key, each.is_write, *map(id, each.context)) for key in elements for each in elements[key])
            alike.setdefault((frozenset(uses), at in self._shifted), []).append(at)
        groups = list(alike.values())
        are_written = [any(each.is_write for uses in nest[group[0]].values() for each in uses) for group in groups]
        for number, group in enumerate(groups):
            partners: dict[bool, list[int]] = {}
            for other, is_written in zip(groups[number:], are_written[number:], strict=True):
                first, second = group[0], other[-1]
                if first != second and (is_written or are_written[number]):
                    is_shifted = first in self._shifted or second in self._shifted
                    verdict = not is_shifted and self._works_in_place(nest[first], nest[second])
                    partners.setdefault(verdict, []).extend(other)
            for verdict, others in partners.items():
                rules.add(group, others, verdict)

    def _works_in_place(self, xs: _ByElement, ys: _ByElement) -> bool:
        if len(xs) * len(ys) > _MAX_PROOFS**2:
            return False
        groups = [(xs[here], ys[there]) for here in xs for there in ys if here != there]
        candidates = (
            pair for group in groups for pair in itertools.product(*group) if pair[0].is_write or pair[1].is_write
        )
        pairs = list(itertools.islice(candidates, _MAX_PROOFS + 1))
        if len(pairs) > min(_MAX_PROOFS, self._proofs_left):
            return False
        for x, y in pairs:
            x_loops, y_loops = _concurrent_loops(x), _concurrent_loops(y)
            common = dict.fromkeys(loop.var for loop in x_loops if any(loop.var is each.var for each in y_loops))
            # Separate vector loops of one thread run one after the other. Separate thread loops may not.
            if any(loop.kind is ForKind.THREAD and loop.var not in common for loop in (*x_loops, *y_loops)):
                return False
            self._proofs_left -= 1
            if may_depend_quickly(x, y, list(common), lambda var: var not in self._inner):
                return False
        return True


def _concurrent_loops(access: Access) -> list[Loop]:
    return [loop for loop in loops_of(access.context) if loop.kind in _CONCURRENT]


def _element_of(access: Access, numbers: ValueNumbering) -> object:
    """Equal for two accesses that name one position of arrays that are laid out alike."""
    buffer = access.buffer
    if buffer is None or buffer.data is not access.root or not all(index.is_pure for index in access.indices):
        return object()
    parts = (access.indices, buffer.shape[1:], buffer.strides, (buffer.elem_offset,))
    return buffer.dtype.width, *(tuple(map(numbers, part)) for part in parts)
