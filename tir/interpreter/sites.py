"""A load or a store in a kernel's text, which keeps its access pattern from one iteration to the next.

Each index is split into that pattern, which depends on the thread, and a shift, which a loop changes.
"""

import operator
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tir.arith.affine import Affine, build, collect
from tir.interpreter import access, fast_access
from tir.interpreter.expressions import ExpressionCompiler, indices_as_written
from tir.interpreter.memory import Location, Memory, View, extremes, varies
from tir.interpreter.patterns import AccessPattern
from tir.interpreter.threads import Threads
from tir.ir import BufferLoad, BufferStore, Expr, Let, Ramp, Var, ops, walk
from tir.ir.equality import ValueNumbering
from tir.ir.meaning import Value


class SplitIndex(NamedTuple):
    """The index is `steady + shift`."""

    steady: Expr
    shift: Expr
    name: Hashable  # The same for all indices of one splitter with this steady part.
    inputs: list[Var]  # While they keep their values, so does the steady part.


class IndexSplitter:
    """It looks through lets, since CommonSubexprElimTIR puts parts of both kinds in one."""

    def __init__(self, per_thread: Container[Var]) -> None:
        self._per_thread, self._numbers = per_thread, ValueNumbering()
        self._inputs: dict[Expr, dict[Var, None]] = {}
        self._forms: dict[Expr, Affine] = {}

    def bind(self, var: Var, value: Expr) -> None:
        if var.dtype.is_integer and var.dtype.lanes == 1 and _is_formula(value):
            self._inputs[var], self._forms[var] = self._inputs_of(value), self._form(value)

    def split(self, index: Expr) -> SplitIndex:
        form = self._form(index) if not index.has_effect else Affine({self._numbers(index): 1})
        steady, inputs = Affine(), dict[Var, None]()
        for atom, coefficient in form.terms.items():
            term = self._numbers.exprs[atom]
            if _is_formula(term) and any(var in self._per_thread for var in self._inputs_of(term)):
                steady.terms[atom] = coefficient
                inputs |= self._inputs_of(term)
        parts = (build(each, index.dtype, self._numbers) for each in (steady, form - steady))
        return SplitIndex(next(parts), next(parts), frozenset(steady.terms.items()), list(inputs))

    def _form(self, expr: Expr) -> Affine:
        own, exprs = collect(expr, self._numbers), self._numbers.exprs
        return own.substituted(lambda atom: self._forms.get(exprs[atom]) or Affine({atom: 1}))

    def _inputs_of(self, expr: Expr) -> dict[Var, None]:
        if expr not in self._inputs:
            self._inputs[expr] = {each: None for var in walk(expr, Var) for each in self._inputs.get(var, (var,))}
        return self._inputs[expr]


def _is_formula(expr: Expr) -> bool:
    return expr.is_movable and not expr.contains(Let)


def first_indices(node: BufferLoad | BufferStore) -> list[Expr] | None:
    """Those of the first lane, if the lanes are whole scalars that follow one another."""
    dtype, indices = node.buffer.dtype, indices_as_written(node)
    if indices and isinstance(indices[-1], Ramp) and ops.constant_value(indices[-1].stride) == 1:
        indices[-1] = indices[-1].base
    is_plain = dtype.lanes == 1 and not (dtype.is_packed or dtype.is_handle)
    return indices if is_plain and all(index.dtype.lanes == 1 for index in indices) else None


class _Plan(NamedTuple):
    given: Sequence[object]  # The running threads, the view and the inputs for which it holds.
    memory: Memory
    pattern: AccessPattern
    start: int  # With no shift.
    axes: list[tuple[int, int, int]]  # The lowest and the highest shift that is in bounds, and the stride.


class AccessSite:
    def __init__(
        self, compiler: ExpressionCompiler, splitter: IndexSplitter, node: BufferLoad | BufferStore, first: list[Expr]
    ) -> None:
        self._buffer, self._element, self._site = node.buffer, node.buffer.dtype, compiler.site(node)
        self._lanes = node.indices[-1].dtype.lanes if node.indices else 1
        self._alignment = compiler.access_bytes(node) or self._element.bytes
        self._highest = [index.dtype.highest for index in first]  # Past this, the index would wrap.
        parts = [splitter.split(index) for index in first]
        self._steady = [compiler.compile(each.steady) for each in parts]
        self._shifts = [compiler.compile(each.shift) for each in parts]
        self._inputs = list({var: None for each in parts for var in each.inputs})
        self._name = splitter, tuple(each.name for each in parts), self._element.bytes, self._lanes
        self._locate = compiler.locator(node)

    def load(self, threads: Threads) -> Any:
        shifts = [shift(threads) for shift in self._shifts]
        placed = self._place(threads, shifts)
        lanes: Any = placed and fast_access.try_load(threads, *placed, self._element, self._site)
        if lanes is None:
            lanes = [access.load(threads, each) for each in self._locations(threads, shifts)]
        return lanes[0] if self._lanes == 1 else list(lanes)

    def store(self, threads: Threads, lanes: list[Value]) -> None:
        shifts = [shift(threads) for shift in self._shifts]
        placed = self._place(threads, shifts)
        if not (placed and fast_access.try_store(threads, *placed, self._element, self._site, lanes)):
            for location, lane in zip(self._locations(threads, shifts), lanes, strict=True):
                access.store(threads, location, lane)

    def _indices(self, threads: Threads, shifts: Sequence[Value]) -> list[Any]:
        return [steady(threads) + shift for steady, shift in zip(self._steady, shifts, strict=True)]

    def _locations(self, threads: Threads, shifts: Sequence[Value]) -> list[Location]:
        indices = self._indices(threads, shifts)
        if self._lanes > 1:
            indices[-1] = [indices[-1] + lane for lane in range(self._lanes)]
        return self._locate(threads, indices)

    def _place(self, threads: Threads, shifts: Sequence[Value]) -> tuple[Memory, AccessPattern, int] | None:
        """The memory, the pattern and its start, if all lanes are within the buffer's shape and aligned together."""
        values, plan = threads.values, threads.plans.get(self)
        if any(map(varies, shifts)):
            plan, shifts = self._plan(threads, (), self._indices(threads, shifts)), [0] * len(shifts)
        else:
            given = [threads.selection, values[self._buffer], *map(values.__getitem__, self._inputs)]
            if plan is None or not all(map(operator.is_, given, plan.given)):
                plan = threads.plans[self] = self._plan(threads, given)
        if plan is None:
            return None
        _, memory, pattern, start, axes = plan
        for shift, (lowest, highest, stride) in zip(map(int, shifts), axes, strict=True):
            if not lowest <= shift <= highest:
                return None
            start += shift * stride
        return None if (memory.address + start | pattern.low_bits) % self._alignment else (memory, pattern, start)

    def _plan(self, threads: Threads, given: Sequence[object], indices: list[Value] | None = None) -> _Plan | None:
        """For these indices, or else for the steady parts."""
        view: View = threads.values[self._buffer]
        memory, offset = view.start
        if memory is None or any(map(varies, (offset, *view.shape, *view.strides))):
            return None
        if self._lanes > 1 and view.strides[-1] != self._element.bytes:
            return None
        memory = threads.own(memory)
        if indices is not None:
            pattern = self._pattern(threads, memory, view, indices)
        elif self._inputs or memory.copy_of_thread is not None:
            pattern = self._kept_pattern(threads, memory, view)
        else:
            return None  # All threads have one element, whose value is best kept as one number.
        limits = zip(pattern.index_ranges, view.shape, view.strides, self._highest, strict=True)
        axes = [(-low, min(int(size) - 1, top) - high, int(stride)) for (low, high), size, stride, top in limits]
        return _Plan(given, memory, pattern, int(offset) + pattern.low, axes)

    def _kept_pattern(self, threads: Threads, memory: Memory, view: View) -> AccessPattern:
        """All sites with the same steady parts share one."""
        inputs = [threads.values[var] for var in self._inputs]
        given = [each.tobytes() if isinstance(each, np.generic) else id(each) for each in inputs]
        key = self._name, memory, id(threads.selection), *view.strides, *given
        return threads.patterns.get(key) or threads.keep(
            key, self._pattern(threads, memory, view, [steady(threads) for steady in self._steady]), inputs
        )

    def _pattern(self, threads: Threads, memory: Memory, view: View, indices: list[Value]) -> AccessPattern:
        pattern = threads.new_pattern(memory, view.position(indices), self._element.bytes, self._lanes)
        for axis, index in enumerate(indices, 1):
            low, high = extremes(threads.of_active(index))
            pattern.index_ranges.append((low, high + self._lanes - 1 if axis == len(indices) else high))
        return pattern
