"""TileLang's interfaces to a tuner, over `tir.tune`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

from tir.codegen.module import Module
from tir.errors import TirError, did_you_mean
from tir.ir import PrimFunc, tiles
from tir.runtime.arrays import library_of
from tir.tile.kernels import JITKernel, TileFunction, jit
from tir.tile.profiler import as_list, assert_all_close, do_bench, params_of
from tir.tile.tensors import TensorSupplyType
from tir.tools.jit.function import Config, Variant, as_configs, fastest
from tir.tools.jit.kernel import Kernel
from tir.tools.jit.shapes import picked

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "get_autotune_inputs", "set_autotune_inputs"]

# These steer how TileLang spends its time, and not what it finds.
_IGNORED = (
    "timeout", "backend", "cache_input_tensors", "early_stop", "early_stop_factor", "use_pipeline",
    "enable_grouped_compile", "group_compile_size", "benchmark_multi_gpu", "benchmark_devices", "do_not_specialize",
)  # fmt: skip

_inputs: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)
get_autotune_inputs = _inputs.get


@contextlib.contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Within this, kernels are tuned on these inputs, or on the one list of them."""
    token = _inputs.set(list(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args))
    try:
        yield
    finally:
        _inputs.reset(token)


@dataclasses.dataclass(frozen=True)
class _ProfileArgs:
    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[..., Any] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False

    def updated(self, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(self)]
        for name in options.keys() - {*known, *_IGNORED}:
            raise TirError(f"the autotuner has no option `{name}`", hint=did_you_mean(name, [*known, *_IGNORED]))
        return dataclasses.replace(self, **{name: value for name, value in options.items() if name in known})

    def inputs_for(self, kernel: JITKernel, given: Sequence[Any] | None) -> list[Any]:
        if (chosen := get_autotune_inputs()) is not None:
            return chosen
        if self.supply_prog:
            return list(self.supply_prog([kernel.params[at] for at in kernel.inputs]))
        return kernel.get_profiler(self.supply_type)._get_inputs() if given is None else list(given)

    def check_of(self, kernel: Kernel, inputs: Sequence[Any]) -> Callable[[Module], None] | bool:
        """Candidates are compared with `ref_prog` alone, and not with each other."""
        if self.ref_prog is None or self.skip_check:
            return False
        expected = self.ref_prog(*_copies(inputs))

        def check(module: Module) -> None:
            module(*(arguments := kernel.arguments(_copies(inputs))))
            outputs = picked(arguments, kernel.returned)
            if self.manual_check_prog:
                self.manual_check_prog(as_list(outputs), as_list(expected))
            else:
                ratio = self.max_mismatched_ratio
                assert_all_close(outputs, expected, rtol=self.rtol, atol=self.atol, max_mismatched_ratio=ratio)

        return check


def _copies(values: Sequence[Any]) -> list[Any]:
    """A reference or a kernel may work in place."""
    libraries = zip(values, map(library_of, values), strict=True)
    return [value.clone() if library == "torch" else value.copy() if library else value for value, library in libraries]


class _TunedFunction(TileFunction):
    def __init__(self, function: TileFunction, configs: Any, profiling: _ProfileArgs) -> None:
        super().__init__(*function.options)
        self._configs, self._profiling = configs if callable(configs) else as_configs(configs), profiling

    def _candidates(self, given: Mapping[str, Any], more: Sequence[Any], extra: Mapping[str, Any]) -> list[Config]:
        if not callable(self._configs):
            return super()._candidates(given, more, extra)
        wanted = inspect.signature(self._configs).parameters
        names = [name for name, each in wanted.items() if each.kind is not each.VAR_KEYWORD]
        if all(name in self._dispatcher.names or name in extra for name in names):  # It need not take them all.
            known = {**self._defaults, **given, **extra}
            passed = [*names, *given, *extra] if len(names) < len(wanted) else names
            return as_configs(self._configs(**{name: known[name] for name in passed if name in known}))
        bound = inspect.BoundArguments(self._signature, dict(given))
        return as_configs(self._configs(*bound.args, *more, **bound.kwargs, **extra))

    def _make(self, arguments: Config, more: tuple[Any, ...], extra: Config, config: Config) -> Variant:
        variant = super()._make(arguments, more, extra, {k: v for k, v in config.items() if k != "pass_configs"})
        if "pass_configs" not in config:
            return variant
        kernel, merged = variant.kernel, {**self._pass_configs, **(config["pass_configs"] or {})}
        func = kernel.func.without_attr(tiles.DISABLE_TMA).without_attr(tiles.DISABLE_WARP_SPECIALIZATION)
        options = self._target, merged, self._compile_flags
        return variant._replace(kernel=JITKernel.of(func, kernel.outputs, kernel.returned, *options))

    def _search(
        self, make: Callable[[Config], Kernel], configs: Sequence[Config], first: Kernel, inputs: Sequence[Any] | None
    ) -> Kernel:
        """Candidates that differ in their parameters or their build options are tuned separately."""
        kernels: dict[int, Kernel] = {}
        groups: dict[str, list[int]] = {}
        for at, config in enumerate(configs):
            with contextlib.suppress(Exception):
                kernels[at] = kernel = make(config)
                groups.setdefault(repr((params_of(kernel), kernel.fast_math)), []).append(at)
        profiling, winners, errors = self._profiling, [], []
        for group in groups.values():
            model, own = kernels[group[0]], [configs[at] for at in group]
            assert isinstance(model, JITKernel)
            given = profiling.inputs_for(model, inputs)
            try:
                options = {"seconds": profiling.rep / 1000, "check": profiling.check_of(model, given)}
                winner = fastest(lambda config: kernels[configs.index(config)], own, model, given, **options)
                winners.append((winner, given))
            except TirError as error:
                errors.append(error)
        if not winners:
            raise errors[0]
        winner, given = min(winners, key=lambda pair: float(pair[0].tuned.timing if pair[0].tuned else "inf"))
        assert isinstance(winner, JITKernel)
        if reference := profiling.ref_prog:
            timed = functools.partial(reference, *_copies(given))
            winner.ref_latency = do_bench(timed, profiling.warmup, profiling.rep, device=winner.place(given)[1])
        return winner


def autotune(func: Any = None, *, configs: Any, **options: Any) -> Any:
    """Put above `jit`: unless a call passes a tuned parameter, use the fastest of `configs`.

    That is a list of dicts, or a function of the call's arguments that gives one. Each is timed for `rep` milliseconds.
    With `ref_prog`, those that disagree with it are dropped. `supply_prog` makes inputs from the parameters.
    """
    __tracebackhide__ = True
    profiling = _ProfileArgs().updated(options)
    if func is None:
        return functools.partial(autotune, configs=configs, **options)
    return _TunedFunction(func if isinstance(func, TileFunction) else jit(func), configs, profiling)


@dataclasses.dataclass(frozen=True)
class AutotuneResult:
    kernel: JITKernel
    func: PrimFunc
    config: Config
    latency: float | None
    ref_latency: float | None

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()


class AutoTuner:
    """`autotune` as an object, for a function that takes only the tuned parameters and returns a PrimFunc."""

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        self._function, self._configs, self._profiling = fn, configs, _ProfileArgs()
        self._compile_args: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> Self:
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> Self:
        """Those of `jit`."""
        self._compile_args |= options
        return self

    def set_profile_args(self, **options: Any) -> Self:
        """Those of `autotune`."""
        self._profiling = self._profiling.updated(options)
        return self

    def run(self, warmup: float | None = None, rep: float | None = None, timeout: Any = None, **options: Any) -> Any:
        __tracebackhide__ = True
        budgets = {name: value for name, value in (("warmup", warmup), ("rep", rep)) if value is not None}
        function = (
            self._function if isinstance(self._function, TileFunction) else jit(self._function, **self._compile_args)
        )
        kernel = _TunedFunction(function, self._configs, self._profiling.updated(options | budgets)).compile()
        assert isinstance(kernel, JITKernel)
        return AutotuneResult(kernel, kernel.func, kernel.config, kernel.latency, kernel.ref_latency)

    __call__ = run
