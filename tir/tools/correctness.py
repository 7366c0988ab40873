"""Whether a candidate computes what a reference does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tir.analysis.accesses import find_accesses
from tir.errors import TirError
from tir.ir import BufferStore, DType, IRModule, PrimFunc
from tir.ir.dtype import FLOAT_NAMES, SCALARS
from tir.tools.workspace import ArgumentCopies, Values

_NARROWEST_TOLERANCE = 0.25  # For the floats that tir has no record of.


class RunResult(NamedTuple):
    arrays: dict[int, Values]  # By position.
    changed: list[int]
    result: Any


def argument_names(func: PrimFunc) -> list[str]:
    """For an array, that of its buffer."""
    return [func.buffer_map.get(param, param).name for param in func.params]


def first_index(mask: Values) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def run_once(function: Callable[..., Any], copies: ArgumentCopies) -> RunResult:
    copies.restore()
    result = function(*copies.args)
    return RunResult(*copies.read(), result)


class ReferenceRun:
    """Holds the reference's results, and compares a candidate's with them."""

    def __init__(
        self, program: IRModule, function: Callable[..., Any], copies: ArgumentCopies, tolerance: float | None
    ) -> None:
        entry = program["main"]
        self._names, self._result_type = argument_names(entry), entry.return_type
        self._tolerance, self._expected = tolerance, run_once(function, copies)
        self._poison_outputs(program, function, copies)
        self._expected = run_once(function, copies)

    def _poison_outputs(self, program: IRModule, function: Callable[..., Any], copies: ArgumentCopies) -> None:
        """Or else a candidate could pass that skips what an output already holds, or that needs it to be zero."""
        entry = program["main"]
        accesses = find_accesses(entry.body, program)
        copies.restore()
        given, _ = copies.read()
        for position, values in self._expected.arrays.items():
            own = [access for access in accesses if access.root is entry.params[position]]
            is_float = DType(values.dtype.name).is_float
            if own and all(isinstance(access.node, BufferStore) and access.is_write for access in own):
                copies.set_start(position, np.full_like(values, np.nan) if is_float else ~values)
            elif is_float and any(access.is_write for access in own):
                # It is read too, as a sum's result is. If NaN makes no difference, that is only after a write.
                # The answer is tried first, since NaN could keep a program that works in place from ever ending.
                starts = (values, np.full_like(values, np.nan))
                if not all(self._is_unaffected(function, copies, position, start) for start in starts):
                    copies.set_start(position, given[position])

    def _is_unaffected(
        self, function: Callable[..., Any], copies: ArgumentCopies, position: int, start: Values
    ) -> bool:
        """Have an array start with other values, and say whether the answer stays the same."""
        copies.set_start(position, start)
        try:
            return self.mismatch(run_once(function, copies)) is None
        except TirError:
            return False

    def mismatch(self, actual: RunResult) -> str | None:
        """How the results differ from the reference's, if they do."""
        for position, expected in self._expected.arrays.items():
            if position not in actual.changed and position not in self._expected.changed:
                continue
            name = self._names[position]
            if difference := self._difference(name, expected, actual.arrays[position]):
                is_input = position not in self._expected.changed
                return f"it overwrites its input: {difference}" if is_input else f"its answer differs: {difference}"
        result, expected = actual.result, self._expected.result
        if isinstance(result, float) and isinstance(expected, float):
            is_same = not self._wrong(np.array(expected), np.array(result), self._result_type)
        else:
            is_same = result == expected
        return None if is_same else f"its answer differs: it returns {result}, not {expected}"

    def _difference(self, name: str, expected: Values, got: Values) -> str | None:
        is_wrong = self._wrong(expected, got, expected.dtype.name)
        if not is_wrong.any():
            return None
        first = first_index(is_wrong)
        count = f"{is_wrong.sum():,} of {is_wrong.size:,} values differ"
        return f"`{name}{list(first) or ''}` is {got[first]!s}, not {expected[first]!s} ({count})"

    def _wrong(self, expected: Values, got: Values, dtype: str) -> Values:
        with np.errstate(all="ignore"):
            is_wrong: Values = np.asarray(expected != got)
            if not DType(dtype).is_float or not is_wrong.any():
                return is_wrong
            wide: Any = np.float64 if expected.itemsize > 4 else np.float32
            x, y = expected.astype(wide), got.astype(wide)
            usual = SCALARS[dtype].tune_tolerance if dtype in FLOAT_NAMES else _NARROWEST_TOLERANCE
            tolerance = usual if self._tolerance is None else self._tolerance
            # A sum that cancels is as inexact as its terms are large, and a typical element is a measure of those.
            sizes = np.abs(x[np.isfinite(x) & (x != 0)])
            typical = np.median(sizes) if sizes.size else 0
            is_close = np.isfinite(x) & (np.abs(x - y) <= tolerance * (np.abs(x) + typical))
            return np.asarray(is_wrong & ~is_close & ~(np.isnan(x) & np.isnan(y)))
