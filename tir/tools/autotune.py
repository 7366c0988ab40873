"""Timing the candidate configs of the automatic schedules, one choice after another."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tir.arith import simplify
from tir.errors import TirError
from tir.ir import Buffer, DType, Expr, PrimFunc, Target, Var, indexing, ops, substitute
from tir.runtime import driver
from tir.runtime.arguments import Array, describe_all
from tir.tools.gpu import GpuStream, stream_of
from tir.tools.tune import tune
from tir.transforms.autoschedule import offered_candidates, schedule_function
from tir.transforms.autoschedule.choices import CANDIDATES

Sizes = Mapping[Var, int]

_PATTERN = 1 << 20  # So many random values are repeated through an array. Zeros would draw less power, and run faster.


def with_best_candidates(
    func: PrimFunc, target: Target, args: Sequence[object] | None = None, fast_math: bool = False,
    expected: Sizes | None = None,
) -> PrimFunc:  # fmt: skip
    """The function with the winners in its attribute. Without `args`, they are timed on arrays that are made here."""
    taken: list[int] = []

    def candidate(position: int) -> PrimFunc:
        chosen = func.with_attr(CANDIDATES, (*taken, position))
        return schedule_function(chosen, target, expected) if expected else chosen

    with contextlib.ExitStack() as cleanup:
        # A winner may have other choices after it, as split-K has a kernel that adds up the parts.
        while later := offered_candidates(func.with_attr(CANDIDATES, taken), target, expected)[len(taken) :]:
            if args is None:
                args = cleanup.enter_context(example_arguments(func, target, expected or {}))
            taken.append(tune(candidate, range(len(later[0])), args, target, fast_math=fast_math, check=False).config)
    return func.with_attr(CANDIDATES, taken) if any(taken) else func


def best_schedule(func: PrimFunc, target: Target, expected: Sizes) -> PrimFunc:
    """`schedule_function`, tuned for the expected sizes."""
    return schedule_function(with_best_candidates(func, target, expected=expected), target, expected)


@contextlib.contextmanager
def example_arguments(func: PrimFunc, target: Target, sizes: Sizes) -> Iterator[list[object]]:
    """Floats and bytes are random. Other integers may be indices or divisors, and so are 1."""
    known = {var: ops.const(value, var.dtype) for var, value in sizes.items() if not var.dtype.is_handle}
    hint = "pass example arguments, as in tune=(a, b, c)"

    def value(size: Expr) -> int:
        if (found := ops.constant_value(simplify(substitute(size, known)))) is None:
            raise TirError(f"cannot tune `{func.name}` without a value for `{size}`", func, hint)
        return found

    if target.device == "cuda" and not driver.device_count():
        raise TirError("tuning times kernels, and there is no GPU", hint="build without `tune`")
    with stream_of([], target.device == "cuda") as gpu:
        yield [
            _array(func.buffer_map[param], value, gpu)
            if param in func.buffer_map
            else 1.0 if param.dtype.is_float else value(param)
            for param in func.params
        ]  # fmt: skip


def _array(buffer: Buffer, value: Callable[[Expr], int], gpu: GpuStream | None) -> object:
    dtype = buffer.dtype
    if dtype.lanes > 1 or dtype.is_packed:
        raise TirError(f"cannot make up an array of {dtype} to tune with", buffer, "pass example arguments as `tune`")
    shape, strides = ([value(each) for each in part] for part in (buffer.shape, indexing.strides_of(buffer)))
    count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    flat = np.resize(_values(dtype, min(count, _PATTERN)), count)
    array = np.ndarray(shape, flat.dtype, flat.view("uint8"), 0, [each * dtype.bytes for each in strides])
    if gpu is None:
        return array
    gpu.copy(address := gpu.allocate(flat.nbytes), flat.ctypes.data, flat.nbytes)
    gpu.wait()
    (described,) = describe_all([array])
    assert isinstance(described, Array)
    return dataclasses.replace(described, address=address, device=gpu.device, stream=gpu.stream)


def _values(dtype: DType, count: int) -> np.typing.NDArray[np.generic]:
    random = np.random.default_rng(0)
    if dtype.is_float:
        return random.standard_normal(count, "float32").astype(dtype.numpy)
    return (random.integers(1, 128, count) if dtype.bits == 8 else np.ones(count)).astype(dtype.numpy)
