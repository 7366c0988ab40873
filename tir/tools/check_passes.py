"""Finding the pass that breaks a program, by running the program after each."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tir.analysis.tile_kernels import has_tile_kernel
from tir.analysis.verify import faults_as_error, find_faults
from tir.errors import TirError, entry_point
from tir.interpreter.arguments import copy_arguments
from tir.interpreter.machine import prepare_function
from tir.interpreter.memory import bytes_at
from tir.ir import AllReduce, AxisKind, BlockAxis, Call, DType, IRModule, PrimFunc, walk
from tir.ir.function import as_module
from tir.runtime.arguments import CPU, Array, describe_all
from tir.tools.correctness import argument_names, first_index
from tir.tools.workspace import Values
from tir.transforms.base import PassContext
from tir.transforms.pipeline import lower_module
from tir.transforms.targets import TargetLike, resolve_target

_MAX_DIFF_LINES = 200


class BrokenPassError(TirError):
    """`pass_name` turned the module `before` into `after`, which is ill-formed or computes something else."""

    def __init__(self, pass_name: str, problem: str, before: IRModule, after: IRModule) -> None:
        old, new = (each.script().splitlines() for each in (before, after))
        lines = list(difflib.unified_diff(old, new, f"before {pass_name}", f"after {pass_name}", lineterm=""))
        if len(lines) > _MAX_DIFF_LINES:
            lines[_MAX_DIFF_LINES:] = [f"(and {len(lines) - _MAX_DIFF_LINES} more: see the error's .before and .after)"]
        super().__init__("\n".join([f"the pass {pass_name} {problem}", *lines]))
        self.pass_name, self.before, self.after = pass_name, before, after


class _Outcome(NamedTuple):
    values: dict[str, Values]  # The arrays after the call, and what it returned.
    error: TirError | None = None


@entry_point
def check_passes(program: PrimFunc | IRModule, *args: object, target: TargetLike | None = None) -> bool:
    """Lower a program, and interpret it on copies of `args` after every pass that changes it.

    Returns True, or raises an error that names the first pass to leave ill-formed IR or to change the results, and
    shows what it did to the IR. The passes are those of the current `PassContext`. Floats must be equal, except that
    a program with a reduction, which a pass may reorder, is allowed the rounding errors of that.
    """
    module = as_module(program)
    for position, argument in enumerate(describe_all(args), 1):
        if isinstance(argument, Array) and argument.device != CPU:
            hint = "the program is interpreted on the CPU whatever the target, so pass NumPy arrays"
            raise TirError(f"argument {position} of the program is {argument}", hint=hint)
    if faults := find_faults(module, may_share_symbols=True):
        raise faults_as_error(faults)
    entry = program if isinstance(program, PrimFunc) else module["main"]
    with _CheckingContext(PassContext.current(), module, entry, args):
        lower_module(module, resolve_target(target, module))
    return True


class _CheckingContext(PassContext):
    def __init__(self, outer: PassContext, module: IRModule, entry: PrimFunc, args: Sequence[object]) -> None:
        super().__init__(
            disabled_pass=outer.disabled_pass,
            add_passes=outer.add_passes,
            print_after=outer.print_after,
            file=outer.file,
        )
        self._entry, self._args = entry, args
        self._may_reorder = any(map(_has_reduction, module.values()))
        self._has_barriers = False
        self._expected = self._run(module)
        if self._expected.error:
            raise self._expected.error

    def after_pass(self, name: str, before: IRModule, after: IRModule, seconds: float) -> None:
        super().after_pass(name, before, after, seconds)
        # Tensor cores add in an order of their own.
        self._may_reorder |= name == "AutoSchedule" and any(
            call.op.feature for func in after.values() for call in walk(func, Call)
        )
        if after is not before and (problem := self._problem(name, after)):
            raise BrokenPassError(name, problem, before, after)
        if name == "ThreadSync":
            # Only now can threads be said to race, and a race that is left is the program's own.
            self._has_barriers = True
            if error := self._run(after).error:
                raise error

    def _problem(self, name: str, module: IRModule) -> str | None:
        if faults := find_faults(module, may_share_symbols=name != "ConvertSSA"):
            return f"leaves ill-formed IR: {faults_as_error(faults)}"
        if self._entry.name not in module:
            return f"drops the function `{self._entry.name}`"
        outcome = self._run(module)
        if outcome.error:
            return f"makes the program fail: {outcome.error}"
        for label, expected in self._expected.values.items():
            if difference := _difference(label, expected, outcome.values.get(label), self._may_reorder):
                return f"changes the result: {difference}"
        return None

    def _run(self, module: IRModule) -> _Outcome:
        copies = copy_arguments(self._args)
        try:
            result = prepare_function(module, self._entry.name, self._has_barriers)(copies)
        except TirError as error:
            return _Outcome({}, error)
        named = zip(argument_names(self._entry), copies, strict=False)
        values = {name: _contents(each) for name, each in named if isinstance(each, Array)}
        return _Outcome(values if result is None else {**values, "the returned value": np.array(result)})


def _has_reduction(func: PrimFunc) -> bool:
    has_reduce_axis = any(axis.kind is AxisKind.REDUCE for axis in walk(func, BlockAxis))
    return has_reduce_axis or func.contains(AllReduce) or has_tile_kernel(func)


def _contents(array: Array) -> Values:
    begin, end = array.byte_range
    view = np.ndarray(array.shape, array.numpy_type, bytes_at(begin, end), array.address - begin, array.strides)
    return view.copy()


def _difference(label: str, old: Values, new: Values | None, may_round: bool) -> str | None:
    if new is None:
        return f"{label} is gone"
    is_wrong = old != new
    if (dtype := DType(old.dtype.name)).is_float:
        x, y = old.astype(np.float64), new.astype(np.float64)
        is_wrong = (is_wrong | (np.signbit(x) != np.signbit(y))) & ~(np.isnan(x) & np.isnan(y))
        if may_round:
            # Sums that cancel have errors in proportion to their terms, of which the other elements are a measure.
            scale = np.abs(x[np.isfinite(x)]).max(initial=0)
            with np.errstate(invalid="ignore"):
                is_wrong &= ~(np.abs(x - y) <= dtype.scalar.pass_tolerance * scale)
    if not is_wrong.any():
        return None
    first = first_index(is_wrong)
    element = f"`{label}{list(first)}`" if first else label
    return f"{element} was {old[first]} and is now {new[first]} ({is_wrong.sum()} of {old.size} values differ)"
