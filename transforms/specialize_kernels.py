"""Give each kernel what it may assume of its pointers, with a second version where only the call can tell."""

import itertools
from collections.abc import Container, Sequence

from tir.analysis.accesses import Access, find_accesses
from tir.analysis.overlap import OverlapRules
from tir.analysis.symbols import defined_symbols
from tir.arith import Analyzer, FactRewriter, is_index
from tir.ir import (
    Allocate, Call, DeviceRegion, Expr, FunctionCall, If, IRModule, PrimFunc, Ramp, Stmt, Symbol, Var, intrinsics, ops,
    seq, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import NO_ALIAS
from tir.ir.node import MAY_TRAP
from tir.ir.target import gpu_of
from tir.transforms.base import prim_func_pass
from tir.transforms.lower_device_vectors import address_of, widest_access

# Keeps the host code linear in the number of arrays.
_MAX_COMPARISONS_PER_ARRAY = 8


@prim_func_pass
def SpecializeKernels(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    with T.device_region():    ->    if (A and B are 16-byte aligned) and n % 4 == 0:
        (vector accesses)                with T.device_region(restrict=[...]): (the same)
                                     else:
                                         with T.device_region(): (the same)

    LowerDeviceVectors keeps accesses wide where such a condition proves them aligned. A pointer is restricted if
    the checks of the call prove that it aliases no other. Under "tir.noalias", the first version also assumes
    that no array is given twice.
    """
    return _Specializer(func, mod).visit(func) if func.contains(DeviceRegion) else func


class _Specializer(FactRewriter):
    def __init__(self, func: PrimFunc, module: IRModule) -> None:
        super().__init__()
        self._func, self._module = func, module
        self._allocated = {allocation.data for allocation in walk(func, Allocate)}
        rules = OverlapRules.stated_by(func).listed()
        self._may_be_identical = {
            frozenset(func.params[at] for at in rule[:2]): rule.may_be_identical for rule in rules
        }

    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        inner = defined_symbols(region)
        accesses = find_accesses(region, self._module)
        outer = [access for access in accesses if access.root not in inner]
        conditions = [each for access in accesses for each in self._alignment_conditions(access, inner)]
        general = region.replace(restrict=self._restricted(region, outer, ()))
        fast = general
        if self._func.attrs.get(NO_ALIAS):
            pairs = [pair for pair in _conflicting_pairs(outer) if self._may_be_identical.get(frozenset(pair))]
            is_affordable = len(pairs) <= _MAX_COMPARISONS_PER_ARRAY * len(self._func.params)
            if is_affordable and len(restrict := self._restricted(region, outer, pairs)) > len(general.restrict):
                conditions += [address_of(a) != address_of(b) for a, b in pairs]
                fast = region.replace(restrict=restrict)
        unique = {self.analyzer.numbers(each): each for each in conditions if not self.analyzer.can_prove(each)}
        return If(ops.all_of(unique.values()), seq(fast), with_fresh_symbols(seq(general))) if unique else fast

    def _alignment_conditions(self, access: Access, inner: Container[Symbol]) -> list[Expr]:
        """What the host could check to make this access as wide as it can be."""
        index = access.indices[-1] if access.indices else None
        if access.buffer is None or access.root.scope == "local" or not isinstance(index, Ramp):
            return []
        lanes = widest_access(access.buffer, index, gpu_of(self._func.target), access.is_atomic)
        conditions: list[Expr] = []
        trial = Analyzer()
        if trial.factor(index.base) % lanes:
            sizes = [var for var in dict.fromkeys(walk(index.base, Var)) if var not in inner and is_index(var)]
            conditions = _fewest_that_align(
                index.base, lanes, [size % ops.cast(size.dtype, lanes) == 0 for size in sizes]
            )
            if not conditions:
                return []
        if lanes > 1 and access.root not in inner and access.root not in self._allocated:
            conditions.append(address_of(access.root) % (lanes * access.buffer.dtype.bytes) == 0)
        return conditions

    def _restricted(
        self, region: DeviceRegion, accesses: list[Access], assumed_distinct: Sequence[tuple[Var, Var]]
    ) -> tuple[Var, ...]:
        roots = dict.fromkeys(access.root for access in accesses)
        if not all(root in self._allocated or root in self._func.params for root in roots):
            return ()
        distinct = {frozenset(pair) for pair in assumed_distinct}
        for pair in _conflicting_pairs(accesses):
            is_checked = self._may_be_identical.get(frozenset(pair)) is False or frozenset(pair) in distinct
            if not (is_checked or any(root in self._allocated for root in pair)):
                roots.pop(pair[0], None)
                roots.pop(pair[1], None)
        # A compiler may move the accesses of a restricted pointer across barriers and fences.
        if region.contains(FunctionCall) or any(
            call.op.effects & ~MAY_TRAP and call.op not in intrinsics.WARP_EXCHANGES for call in walk(region, Call)
        ):
            for access in accesses:
                if access.is_write or access.is_atomic:
                    roots.pop(access.root, None)
        return tuple(roots)


def _conflicting_pairs(accesses: list[Access]) -> list[tuple[Var, Var]]:
    """The pairs of pointers of which at least one is written."""
    written = {access.root for access in accesses if access.is_write}
    roots = dict.fromkeys(access.root for access in accesses)
    return [(a, b) for a, b in itertools.combinations(roots, 2) if a in written or b in written]


def _fewest_that_align(offset: Expr, lanes: int, candidates: list[Expr]) -> list[Expr]:
    def suffice(conditions: list[Expr]) -> bool:
        analyzer = Analyzer()
        analyzer.assume(ops.all_of(conditions))
        return analyzer.factor(offset) % lanes == 0

    if not suffice(candidates):
        return []
    for candidate in list(candidates):
        if suffice(fewer := [each for each in candidates if each is not candidate]):
            candidates = fewer
    return candidates
