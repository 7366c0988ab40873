"""Compiling segments, and reusing a kernel for all the sizes that pass its guards."""

import contextlib
import functools
import importlib
import operator
import pickle
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tir.arith import simplify
from tir.codegen.artefact import FlatModule
from tir.codegen.build import build
from tir.codegen.module import Module, recipe_of
from tir.collection import fewer_collections
from tir.errors import TirError
from tir.fusion.errors import Origin
from tir.fusion.parameters import Lowered
from tir.fusion.symints import hint
from tir.fusion.values import Value
from tir.ir import (
    EQ, GE, GT, LE, LT, NE, Add, And, Assert, Binary, Choice, Expr, FloorDiv, FloorMod, IntImm, Max, Min, Mul, Not, Or,
    IRModule, PrimFunc, Sub, Target, Var, ops, seq, substitute, walk,
)  # fmt: skip
from tir.ir.function import READS_UNALIGNED, as_module
from tir.runtime import driver
from tir.runtime.cache import DiskCache, key_of, open_cache
from tir.runtime.workers import in_workers, worker_count
from tir.transforms.autoschedule import is_unscheduled, schedule_function
from tir.transforms.base import PassContext

# Below this, a size can decide which arrays a schedule takes for the large ones, and no guard records that.
_SMALL = 5
# A worker takes about as long to start as three small kernels take to build for a GPU, or eight for the CPU.
_MIN_PARALLEL_BUILDS, _MIN_PARALLEL_CPU_BUILDS = 5, 16

_OPERATORS: dict[type[Expr], Callable[[Any, Any], Any]] = {
    Add: operator.add, Sub: operator.sub, Mul: operator.mul, FloorDiv: operator.floordiv, FloorMod: operator.mod,
    Min: min, Max: max, EQ: operator.eq, NE: operator.ne, LT: operator.lt, LE: operator.le, GT: operator.gt,
    GE: operator.ge,
}  # fmt: skip


class BuildOptions(NamedTuple):
    is_for_all_sizes: bool = False  # A kernel chooses among its schedules at the call, so that no size needs a build.
    is_tuned: bool = False

    @staticmethod
    def named(names: Collection[str]) -> "BuildOptions":
        return BuildOptions("all_sizes" in names, "autotune" in names)


class _Specialization(NamedTuple):
    """One schedule of a function, and the guards on its sizes under which the heuristics chose it."""

    guards: list[Expr]
    module: Module

    def matches(self, sizes: Mapping[str, int]) -> bool:
        return all(_evaluated(each, sizes) for each in self.guards)


def _evaluated(expr: Expr, sizes: Mapping[str, int]) -> Any:
    """By Python's operators, so that a schedule's guard on a SymInt becomes a guard of the plan."""
    match expr:
        case Var():
            return sizes[expr.name]
        case IntImm():
            return expr.value
        case Not(a):
            return not _evaluated(a, sizes)
        case And(a, b):
            return _evaluated(a, sizes) and _evaluated(b, sizes)
        case Or(a, b):
            return _evaluated(a, sizes) or _evaluated(b, sizes)
        case Choice(condition, a, b):
            return _evaluated(a if _evaluated(condition, sizes) else b, sizes)
        case Binary(a, b) if type(expr) in _OPERATORS:
            return _OPERATORS[type(expr)](_evaluated(a, sizes), _evaluated(b, sizes))
    given = {var: ops.const(sizes[var.name], var.dtype) for var in walk(expr, Var)}
    return ops.constant_value(simplify(substitute(expr, given)))


@functools.lru_cache(maxsize=1024)
def _specializations(key: Hashable) -> list[_Specialization]:
    """The specializations of a function that have been built so far, for the caller to add to."""
    return []


def pass_context() -> PassContext | None:
    """A part of the key of all compiled code, since a context may change the passes."""
    return PassContext.current() if PassContext.is_entered() else None


class _BuildJob(NamedTuple):
    func: PrimFunc
    script: str  # Of that function.
    values: dict[str, int]  # The expected sizes and addresses by name, which is the same in any process.
    sizes: list[str]  # The names of the symbols, expected or not.
    target: Target
    is_tuned: bool
    origins: tuple[Origin, ...]

    def cache_key(self) -> str:
        lines = [each.span.excerpt() for each in self.origins]
        return key_of("schedule", self.script, str(self.target), self.values, lines)

    def cache_entry(self) -> bytes | None:
        cache = disk_cache()
        return cache.get(self.cache_key()) if cache else None


class _Request:
    """A function, the sizes that it is wanted for, and its `module` once a specialization matches those."""

    def __init__(self, lowered: Lowered, script: str, target: Target, options: BuildOptions) -> None:
        func, expected = lowered.func, lowered.expected
        addresses = {var.name: value for var, value in expected.items() if var.dtype.is_handle and target.is_gpu}
        self._sizes = {var.name: value for var, value in expected.items() if not var.dtype.is_handle}
        # A GPU's GEMM has too many schedules to build them all.
        is_left_to_call = options.is_for_all_sizes and self._sizes and not (target.is_gpu and lowered.is_slow_to_build)
        is_tuned = options.is_tuned and not is_left_to_call and target.device != "simulator"
        if is_left_to_call:
            self._sizes = {}
        if not target.is_gpu:
            func = func.with_attr(READS_UNALIGNED, True)
        traits = (*addresses.values(), *(int(min(max(value, -1), _SMALL)) for value in self._sizes.values()))
        orders = tuple(each.order for each in lowered.arguments if isinstance(each, Value))
        self.key = (script, str(target), pass_context(), traits, orders, is_tuned, lowered.origins)
        self._hints = {name: hint(value) for name, value in self._sizes.items()}
        symbols = [var.name for var in expected if var.is_size]
        self.job = _BuildJob(func, script, self._hints | addresses, symbols, target, is_tuned, lowered.origins)
        self.is_slow_to_build = lowered.is_slow_to_build
        self._found: _Specialization | None = None
        self._specializations = _specializations(self.key)
        self._tried = 0

    def find(self) -> _Specialization | None:
        """Try the specializations that have come since the last call."""
        while self._found is None and self._tried < len(self._specializations):
            found = self._specializations[self._tried]
            self._tried += 1
            self._found = found if found.matches(self._hints) else None
        return self._found

    def add(self, asserted: Sequence[Expr], module: Module) -> _Specialization:
        guards = [each for each in asserted if all(var.name in self._sizes for var in walk(each, Var))]
        self._found = _Specialization(guards, module)
        self._specializations.append(self._found)
        return self._found

    def found_or_built(self) -> Module:
        found = self.find() or self.add(*_build(self.job))
        found.matches(self._sizes)  # This records the guards.
        return found.module


def compiled(functions: Sequence[Lowered], target: Target, options: BuildOptions) -> list[Module]:
    """A module is the same whether it is found or built, so no code depends on what the process did before."""
    script_of = functools.cache(PrimFunc.script)  # Repeated layers share their functions.
    requests = [_Request(each, script_of(each.func), target, options) for each in functions]
    if target.device != "simulator" and worker_count() > 1 and pass_context() is None:
        # Timing needs the machine to itself.
        missing = {each.key: each for each in requests if each.find() is None and not each.job.is_tuned}
        new = [each for each in missing.values() if not each.job.cache_entry()]
        if len(new) >= (_MIN_PARALLEL_BUILDS if target.is_gpu else _MIN_PARALLEL_CPU_BUILDS):
            _build_in_parallel(sorted(new, key=lambda each: (not each.is_slow_to_build, -len(each.job.script))))
    return [each.found_or_built() for each in requests]


def _build_in_parallel(requests: Sequence[_Request]) -> None:
    def meanwhile() -> None:
        if requests[0].job.target.is_gpu and driver.device_count():
            with contextlib.suppress(ImportError):  # The first launch needs it, and says so if it is missing.
                importlib.import_module("cupy")

    for request, result in zip(requests, in_workers(_build, [(x.job,) for x in requests], meanwhile), strict=True):
        if result:
            request.add(*result)


@fewer_collections()
def _build(job: _BuildJob) -> tuple[list[Expr], Module]:
    """The module, after the conditions that its schedule asserts."""
    scheduled = _scheduled(job) if is_unscheduled(job.func) else job.func
    ready = _with_size_assumptions(scheduled, [var for var in _variables(scheduled) if var.name in job.sizes])
    asserted = [stmt.condition for stmt in scheduled.body if isinstance(stmt, Assert)]
    return asserted, _module(_ModuleKey.of(as_module(ready), job.target, job.origins))


def _variables(func: PrimFunc) -> tuple[Var, ...]:
    return (*func.params, *func.sizes)


def _scheduled(job: _BuildJob) -> PrimFunc:
    """From the disk cache if it is there, since `build` finds its own entry only by the scheduled function."""
    expected = {var: job.values[var.name] for var in _variables(job.func) if var.name in job.values}
    if job.is_tuned:
        return _tuned_schedule(job.func, job.target, expected)
    if entry := job.cache_entry():
        stored: PrimFunc = pickle.loads(entry)
        return stored
    scheduled = schedule_function(job.func, job.target, expected)
    if cache := disk_cache():
        cache.put(job.cache_key(), pickle.dumps(scheduled))
    return scheduled


def disk_cache() -> DiskCache | None:
    return open_cache() if pass_context() is None else None


def _tuned_schedule(func: PrimFunc, target: Target, expected: Mapping[Var, int]) -> PrimFunc:
    from tir.tools.autotune import best_schedule

    try:
        return best_schedule(func, target, expected)
    except TirError:  # No arguments can be made up for it, as where a scalar is an index.
        return schedule_function(func, target, expected)


@dataclass(frozen=True)
class _ModuleKey:
    identity: Hashable
    program: FlatModule = field(compare=False)
    target: Target = field(compare=False)

    @staticmethod
    def of(program: IRModule, target: Target, origins: tuple[Origin, ...]) -> "_ModuleKey":
        flat = FlatModule.of(program)
        return _ModuleKey((flat.table, str(target), pass_context(), origins), flat, target)


@functools.lru_cache(maxsize=1024)
def _module(key: _ModuleKey) -> Module:
    return build(key.program, key.target)


def loader_of(module: Module, origins: tuple[Origin, ...]) -> Callable[[], Module]:
    """A function that gives it again in any process. Its pickle leaves the compiled code to the disk cache."""
    recipe = recipe_of(module)
    return functools.partial(_module, _ModuleKey.of(recipe.program, recipe.target, origins))


def _with_size_assumptions(func: PrimFunc, sizes: list[Var]) -> PrimFunc:
    """No symbol is ever 0 or 1. Knowing that, the passes drop the guards against empty loops."""
    return func.replace(body=seq([Assert(size > 1, "a symbolic size is at least 2") for size in sizes], func.body))
