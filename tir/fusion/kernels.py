"""Compiling segments, and reusing a kernel for all the sizes that pass its guards."""

import contextlib
import functools
import importlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tir.arith import simplify
from tir.codegen.build import build
from tir.codegen.module import Module
from tir.fusion.errors import Origin
from tir.fusion.parameters import Lowered
from tir.fusion.values import Value
from tir.ir import Assert, Expr, PrimFunc, Target, Var, ops, seq, substitute, walk
from tir.runtime import driver
from tir.runtime.workers import in_workers, worker_count
from tir.transforms.autoschedule import is_unscheduled, schedule_function
from tir.transforms.base import PassContext

# Below this, a size can decide which arrays a schedule takes for the large ones, and no guard records that.
_SMALL = 5
# A worker takes about as long to start as three small kernels take to build.
_MIN_PARALLEL_BUILDS = 5


class _Specialization(NamedTuple):
    """One schedule of a function, and the guards on its sizes under which the heuristics chose it."""

    guards: list[Expr]
    module: Module

    def matches(self, sizes: dict[str, int]) -> bool:
        given = {var: ops.const(sizes[var.name], var.dtype) for each in self.guards for var in walk(each, Var)}
        return all(ops.constant_value(simplify(substitute(each, given))) == 1 for each in self.guards)


@functools.lru_cache(maxsize=1024)
def _specializations(key: Hashable) -> list[_Specialization]:
    """The specializations of a function that have been built so far, for the caller to add to."""
    return []


def pass_context() -> PassContext | None:
    """A part of the key of all compiled code, since a context may change the passes."""
    return PassContext.current() if PassContext.is_entered() else None


class _BuildJob(NamedTuple):
    """The arguments of `_build`."""

    func: PrimFunc
    values: dict[str, int]  # The expected sizes and addresses by name, which is the same in any process.
    target: Target
    origins: tuple[Origin, ...]


class _Request:
    """A function, the sizes that it is wanted for, and its `module` once a specialization matches those."""

    def __init__(self, lowered: Lowered, target: Target) -> None:
        expected = lowered.expected
        traits = tuple(value if var.dtype.is_handle else min(max(value, -1), _SMALL) for var, value in expected.items())
        orders = tuple(each.order for each in lowered.arguments if isinstance(each, Value))
        self.key = (lowered.func.script(), str(target), pass_context(), traits, orders, lowered.origins)
        self.job = _BuildJob(
            lowered.func, {var.name: value for var, value in expected.items()}, target, lowered.origins
        )
        self.is_slow_to_build = lowered.is_slow_to_build
        self.module: Module | None = None
        self._sizes = {var.name: value for var, value in expected.items() if not var.dtype.is_handle}
        self._specializations = _specializations(self.key)
        self._tried = 0

    def find(self) -> Module | None:
        """Try the specializations that have come since the last call."""
        while self.module is None and self._tried < len(self._specializations):
            found = self._specializations[self._tried]
            self._tried += 1
            self.module = found.module if found.matches(self._sizes) else None
        return self.module

    def add(self, scheduled: PrimFunc, module: Module) -> Module:
        asserted = [stmt.condition for stmt in scheduled.body if isinstance(stmt, Assert)]
        guards = [each for each in asserted if all(var.name in self._sizes for var in walk(each, Var))]
        self._specializations.append(_Specialization(guards, module))
        self.module = module
        return module

    def found_or_built(self) -> Module:
        module = self.find()
        return self.add(*_build(*self.job)) if module is None else module


def compiled(functions: Sequence[Lowered], target: Target) -> list[Module]:
    """A module is the same whether it is found or built, so no code depends on what the process did before."""
    requests = [_Request(each, target) for each in functions]
    if target.device == "cuda" and worker_count() > 1 and pass_context() is None:
        missing = {each.key: each for each in requests if each.find() is None}
        if len(missing) >= _MIN_PARALLEL_BUILDS:
            _build_in_parallel(sorted(missing.values(), key=lambda each: not each.is_slow_to_build))
    return [each.found_or_built() for each in requests]


def _build_in_parallel(requests: Sequence[_Request]) -> None:
    """The last is built here. That loads what this process needs for linking, in time that it would spend waiting."""
    *theirs, ours = requests

    def meanwhile() -> None:
        ours.found_or_built()
        if driver.device_count():
            with contextlib.suppress(ImportError):  # The first launch needs it, and says so if it is missing.
                importlib.import_module("cupy")

    for request, result in zip(theirs, in_workers(_build, [each.job for each in theirs], meanwhile), strict=True):
        if result:
            request.add(*result)


def _build(func: PrimFunc, values: dict[str, int], target: Target, origins: Hashable) -> tuple[PrimFunc, Module]:
    variables = {var.name: var for var in (*func.params, *func.sizes)}
    expected = {variables[name]: value for name, value in values.items()}
    scheduled = schedule_function(func, target, expected) if is_unscheduled(func) else func
    ready = _with_size_assumptions(scheduled, [var for var in expected if var.is_size])
    return scheduled, _module(_ModuleKey((ready.script(), str(target), pass_context(), origins), ready, target))


@dataclass(frozen=True)
class _ModuleKey:
    identity: Hashable
    func: PrimFunc = field(compare=False)
    target: Target = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _module(key: _ModuleKey) -> Module:
    return build(key.func, key.target)


def _with_size_assumptions(func: PrimFunc, sizes: list[Var]) -> PrimFunc:
    """No symbol is ever 0 or 1. Knowing that, the passes drop the guards against empty loops."""
    return func.replace(body=seq([Assert(size > 1, "a symbolic size is at least 2") for size in sizes], func.body))
