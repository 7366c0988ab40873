"""Timing and checking a kernel on invented inputs. Times are in milliseconds."""

import importlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tir.errors import TirError
from tir.ir import INT32, Buffer, Expr, Var, walk
from tir.runtime.arguments import CPU
from tir.runtime.arrays import allocator, ambient_place
from tir.tile.language.dtypes import dtype
from tir.tile.tensors import KernelParam, TensorSupplyType, get_tensor_supply, torch_assert_close
from tir.tools.benchmark import benchmark
from tir.tools.jit.kernel import Kernel
from tir.tools.jit.shapes import evaluate

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]

_BACKENDS = ("event", "cupti", "cudagraph")
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean, "median": statistics.median, "min": min, "max": max,
}  # fmt: skip


def do_bench(
    fn: Callable[[], Any], warmup: float = 25, rep: float = 100, _n_warmup: int = 0, _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None, fast_flush: bool = True, backend: str = "event",
    return_mode: str = "mean", *, device: int | None = None,
) -> Any:  # fmt: skip
    """The time of `fn()` by `tir.benchmark`: on the current GPU if there is one, with a cold L2 cache.

    `warmup` and `rep` are budgets in milliseconds, which the counts `_n_warmup` and `_n_repeat` replace. Every backend
    gives the device's time without that of the launch.
    """
    if backend not in _BACKENDS or return_mode not in _SUMMARIES:
        raise TirError(f"`backend` is one of {_BACKENDS}, and `return_mode` one of {tuple(_SUMMARIES)}")
    for _ in range(_n_warmup):
        fn()
    library, ambient = ambient_place(is_for_host=device == CPU)
    anchor = allocator(library, ambient if device is None else device, (1,), INT32)()  # Gives the stream.
    counts: dict[str, Any] = {"seconds": 0, "samples": _n_repeat} if _n_repeat else {"seconds": rep / 1000}
    timing = benchmark(lambda _: fn(), anchor, warmup=0 if _n_warmup else warmup / 1000, **counts)
    times = [each * 1000 for each in timing.samples]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


def params_of(kernel: Kernel, sizes: Mapping[str, int] | None = None) -> list[KernelParam]:
    """`sizes` give values to dynamic ones."""

    def extent(size: Expr) -> int | Expr:
        known = {var: (sizes or {}).get(var.name) for var in walk(size, Var)}
        return size if None in known.values() else int(evaluate(size, known))

    def described(param: Var, buffer: Buffer | None) -> KernelParam:
        if buffer is None:
            return KernelParam(param.name, dtype(param.dtype), None)
        return KernelParam(buffer.name, dtype(buffer.dtype), [extent(size) for size in buffer.shape])

    return [described(param, kernel.func.buffer_map.get(param)) for param in kernel.func.params]


def as_list(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def assert_all_close(outputs: Any, expected: Any, **tolerances: Any) -> None:
    """An output whose reference is None is not compared."""
    outputs, expected = as_list(outputs), as_list(expected)
    if len(outputs) != len(expected):
        raise AssertionError(f"the kernel gives {len(outputs)} outputs, and the reference {len(expected)}")
    for output, wanted in zip(outputs, expected, strict=True):
        if wanted is not None:
            torch_assert_close(output, wanted, **tolerances, base_name="the kernel", ref_name="the reference")


class Profiler:
    def __init__(self, kernel: Kernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        importlib.import_module("torch")
        self.func, self.params, self.result_idx = kernel, params_of(kernel), list(kernel.outputs)
        self._device = kernel.place(())[1]
        self.supply = get_tensor_supply(supply_type, self._device)

    def _get_inputs(
        self, with_output: bool = False, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> list[Any]:
        params = enumerate(params_of(self.func, dynamic_symbolic_constraints))
        return [self.supply(param) for at, param in params if with_output or at not in self.result_idx]

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def assert_allclose(
        self, reference_program: Callable[..., Any], input_tensors: Sequence[Any] | None = None, atol: float = 1e-2,
        rtol: float = 1e-2, max_mismatched_ratio: float = 0.01,
    ) -> None:  # fmt: skip
        """Compare the kernel's outputs with what `reference_program` returns for the same inputs."""
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        expected = reference_program(*inputs)
        assert_all_close(self.func(*inputs), expected, atol=atol, rtol=rtol, max_mismatched_ratio=max_mismatched_ratio)

    def manual_assert_close(
        self, reference_program: Callable[..., Any], input_tensors: Sequence[Any] | None,
        manual_check_prog: Callable[[list[Any], list[Any]], object],
    ) -> None:  # fmt: skip
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        expected = as_list(reference_program(*inputs))
        manual_check_prog(as_list(self.func(*inputs)), expected)

    def assert_consistent(self, repeat: int = 10) -> None:
        """Check that the same inputs give the same outputs, as they may not with a race."""
        inputs = self._get_inputs()
        first = self.func(*inputs)
        for _ in range(repeat):
            assert_all_close(self.func(*inputs), first, rtol=1e-5, atol=1e-8, max_mismatched_ratio=0)

    def do_bench(
        self, func: Callable[..., Any] | None = None, warmup: float = 25, rep: float = 100, n_warmup: int = 0,
        n_repeat: int = 0, input_tensors: Sequence[Any] | None = None, backend: str = "event",
        quantiles: Sequence[float] | None = None, return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Any:  # fmt: skip
        """The time of the kernel, or of `func` on the kernel's inputs."""
        inputs = self._get_inputs(False, dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        timed, device = func or self.func, self.func.place(inputs)[1]
        options = warmup, rep, n_warmup, n_repeat, quantiles
        return do_bench(lambda: timed(*inputs), *options, backend=backend, return_mode=return_mode, device=device)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.func(*args, **keywords)
