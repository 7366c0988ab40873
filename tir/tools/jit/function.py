"""The decorator, and the specialisations of the function that it is put on."""

import functools
import inspect
import numbers
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tir.errors import TirError, entry_point
from tir.ir import IRModule, PrimFunc, Target
from tir.ir.function import as_module
from tir.recursion import usual_limit
from tir.schedule import Schedule
from tir.script.call_site import ArrayType, Extent
from tir.script.eager import EagerFunction, Returned
from tir.script.loaded_text import keep_text_of_importer
from tir.script.names import Dialect
from tir.script.source import inspect_function
from tir.tools.jit.dispatch import CallDispatcher, Dispatched
from tir.tools.jit.kernel import (
    Kernel, call_as_op, for_any_alignment, is_misaligned, is_traced, outputs_at, require_all,
)  # fmt: skip
from tir.tools.jit.keys import key_of_value, readers
from tir.tools.jit.shapes import array_type
from tir.tools.tune import expand_configs, tune
from tir.transforms.targets import TargetLike

Config = Mapping[str, Any]
Configs = Iterable[Config] | Mapping[str, Iterable[Any]]
Program = PrimFunc | IRModule

_SYMBOLIC_NUMBERS: dict[str, Callable[[Any], Any]] = {"SymInt": int, "SymFloat": float, "SymBool": bool}


class Variant(NamedTuple):
    kernel: Kernel
    inputs: tuple[str, ...] = ()  # The parameters of an eager function that the kernel takes.
    guards: Mapping[Extent, int] = {}


class JitFunction(Dispatched):
    """A function under `tir.jit`. No lock is held while it is specialised, so two threads may both do that."""

    dialect = Dialect.JIT

    def __init__(
        self, function: Callable[..., Any], out_idx: int | Sequence[int] | None, target: TargetLike | None,
        fast_math: bool, configs: Any = None, tuning: Mapping[str, Any] | None = None,
    ) -> None:  # fmt: skip
        if not callable(function) or isinstance(function, Dispatched):
            raise TirError(f"jit goes on a Python function, not on a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "kernel")
        self._out_idx, self._target, self._fast_math = out_idx, target, bool(fast_math)
        self._configs, self._tuning = configs, dict(tuning or {})
        self._signature = inspect.signature(function)
        self._eager = self._unreadable = None
        try:
            self._eager = _as_eager(function, self.dialect)
        except TirError as error:
            self._unreadable = error  # A factory is only called, and so needs no source.
        self.is_factory = self._eager is None
        self._variants: dict[Hashable, list[Variant]] = {}
        parameters = self._signature.parameters.values()
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        self._rest = {each.kind: each.name for each in parameters if each.kind in starred}
        if self._eager and (out_idx is not None or self._rest):
            fault = "`*` or `**` parameters" if self._rest else "`out_idx`: it returns arrays from T.empty"
            raise TirError(f"`{self._name}` is itself the kernel, and so cannot have {fault}")
        positional = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        keyword_only = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        self._run_time = [each.name for each in parameters if self._eager and self._eager.is_run_time(each.name)]
        static = readers("values" if self.is_factory else "shape", "values")
        self._dispatcher = CallDispatcher(positional, keyword_only, self._run_time, self._miss, static)
        self._call = self._dispatcher.call

    def compile(self, /, *args: Any, **keywords: Any) -> Kernel:
        """The kernel for these arguments. A keyword such as `m=1024` gives a `T.const`, in place of the arrays."""
        __tracebackhide__ = True
        given, more, extra = self._dispatcher.bind(args, keywords)
        variant = self._variant(given, more, extra)
        self._prepare(variant.kernel, [given[name] for name in variant.inputs if name in given])
        return variant.kernel

    def get_tir(self, /, *args: Any, **keywords: Any) -> PrimFunc:
        """The function that `compile` would build for these arguments."""
        __tracebackhide__ = True
        return self._variant(*self._dispatcher.bind(args, keywords)).kernel.func

    def resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Kernel, list[Any]]:
        """The kernel that a call would launch or give, and its inputs."""
        given, more, extra = self._dispatcher.bind(args, keywords)
        variant = self._variant(given, more, extra)
        return variant.kernel, self._inputs(variant, given)

    def _inputs(self, variant: Variant, given: Mapping[str, Any]) -> list[Any]:
        arguments = {**self._defaults, **given}
        require_all(self._name, variant.inputs, arguments)
        return [arguments[name] for name in variant.inputs]

    def _prepare(self, kernel: Kernel, inputs: Sequence[Any]) -> None:
        """Build it now, if the device is known and there is nothing to tune."""
        if kernel.search is None and (inputs or kernel.target is not None):
            kernel.module_on(kernel.place(inputs)[1])

    def _miss(self, given: dict[str, Any], more: tuple[Any, ...], extra: dict[str, Any]) -> Any:
        variant, dispatcher = self._variant(given, more, extra), self._dispatcher
        kernel, inputs = variant.kernel, self._inputs(variant, given)
        if self.is_factory:
            self._prepare(kernel, ())
            if not (more or extra):
                dispatcher.remember(given, lambda *values: kernel)
            return kernel
        if is_traced(inputs):
            return call_as_op(kernel, inputs)
        sources = [
            dispatcher.names.index(name) if name in given else functools.partial(self._defaults.get, name)
            for name in variant.inputs
        ]
        launch = kernel.launch(inputs, len(dispatcher.names), sources, kernel.returned)
        if not extra:
            strides = any(each.part == "strides" for each in variant.guards)
            dispatcher.remember(given, launch, strides, kernel.has_scalar_sizes)
        return launch(*dispatcher.values(given))

    @entry_point
    def _variant(self, given: Mapping[str, Any], more: tuple[Any, ...], extra: dict[str, Any]) -> Variant:
        takes_keywords = self._eager is not None or inspect.Parameter.VAR_KEYWORD in self._rest
        surplus = () if inspect.Parameter.VAR_POSITIONAL in self._rest else more
        self._dispatcher.refuse_surplus(self._name, surplus, () if takes_keywords else extra)
        arguments = {name: self._described(name, value) for name, value in {**self._defaults, **given}.items()}
        extra = {name: _concrete(value) for name, value in extra.items()}
        static = [(name, self._key(name, arguments[name])) for name in self._dispatcher.names if name in arguments]
        tuned = None if self._configs is None else frozenset(given)
        variants = self._variants.setdefault((*static, key_of_value([more, sorted(extra.items())]), tuned), [])
        while True:
            for variant in variants:
                if all(extent.read(arguments) == value for extent, value in variant.guards.items()):
                    return variant
            make = functools.partial(self._make, arguments, more, extra)
            configs = self._configs_for(given, more, extra)
            variants.append(self._untuned(make, configs) if configs else make({}))

    def _described(self, name: str, value: Any) -> Any:
        if self._eager and (array := array_type(value)):
            return array
        return value if name in self._run_time else _concrete(value)

    def _key(self, name: str, argument: Any) -> Hashable:
        if self._eager and isinstance(argument, ArrayType):
            return argument.dtype, len(argument.shape)
        return argument is None if name in self._run_time else key_of_value(argument)

    def _make(self, arguments: Config, more: tuple[Any, ...], extra: Config, config: Config) -> Variant:
        names = self._dispatcher.names
        arguments = {**arguments, **{name: value for name, value in config.items() if name in names}}
        extra = {**extra, **{name: value for name, value in config.items() if name not in names}}
        require_all(self._name, [name for name in names if name not in self._run_time], arguments)
        if self._eager:
            for name, size in extra.items():
                if not isinstance(size, numbers.Integral):
                    self._dispatcher.refuse_surplus(self._name, (), [name])
            func, inputs, returned, guards = self._eager.specialize(arguments, {n: int(v) for n, v in extra.items()})
            return Variant(self._kernel(func, range(len(inputs), len(func.params)), returned), inputs, guards)
        if self._unreadable and any(map(array_type, arguments.values())):
            raise self._unreadable
        if inspect.Parameter.VAR_KEYWORD not in self._rest:
            self._dispatcher.refuse_surplus(self._name, (), extra)
        rest = {name: more if kind is inspect.Parameter.VAR_POSITIONAL else extra for kind, name in self._rest.items()}
        bound = inspect.BoundArguments(self._signature, {**arguments, **rest})
        with usual_limit:
            made = self._function(*bound.args, **bound.kwargs)
        if not isinstance(made, PrimFunc | IRModule | Schedule):
            hint = "return a function under @T.prim_func, or be the kernel: annotate the arrays and use T.empty"
            raise TirError(f"`{self._name}` returns no program, but a value of type {type(made).__name__}", hint=hint)
        program = made.mod if isinstance(made, Schedule) else made
        return Variant(self._kernel(program, *outputs_at(as_module(program)["main"], self._out_idx)))

    def _kernel(self, program: Program, outputs: Sequence[int], returned: Returned) -> Kernel:
        return Kernel(program, outputs, returned, self._target, self._fast_math)

    def _configs_for(self, given: Mapping[str, Any], more: Sequence[Any], extra: Mapping[str, Any]) -> list[Config]:
        """None at all if the call fixes a tuned parameter itself."""
        configs = self._candidates(given, more, extra)
        return [] if any(name in given or name in extra for config in configs for name in config) else configs

    def _candidates(self, given: Mapping[str, Any], more: Sequence[Any], extra: Mapping[str, Any]) -> list[Config]:
        return list(self._configs or ())

    def _untuned(self, make: Callable[[Config], Variant], configs: Sequence[Config]) -> Variant:
        """The first candidate that can be made, which stands for them all until it has inputs to be tuned on."""
        errors = []
        for config in configs:
            try:
                variant = make(config)
            except Exception as error:
                errors.append(error)
                continue
            first = variant.kernel
            first.search = functools.partial(self._search, lambda each: make(each).kernel, configs, first)
            return variant
        raise errors[0]

    def _search(
        self, make: Callable[[Config], Kernel], configs: Sequence[Config], first: Kernel, inputs: Sequence[Any] | None
    ) -> Kernel:
        assert inputs is not None
        return fastest(make, configs, first, inputs, **self._tuning)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def __repr__(self) -> str:
        return f"<tir.jit function {self._name}>"


def fastest(
    make: Callable[[Config], Kernel], configs: Sequence[Config], model: Kernel, inputs: Sequence[Any], **options: Any
) -> Kernel:
    """The winner of `tir.tune` among kernels that have the parameters and the build options of `model`."""
    made: dict[int, Kernel] = {}
    device = model.place(inputs)[1]
    arguments, target = model.arguments(inputs), model.target_on(device)
    is_aligned = not is_misaligned(arguments)

    def make_program(**config: Any) -> Program:
        kernel = make(config)
        program = kernel.program if is_aligned else for_any_alignment(kernel.program)
        made[id(program)] = kernel
        return program

    tuned = tune(make_program, configs, arguments, target, fast_math=model.fast_math, **options)
    winner = made[id(tuned.program)]
    winner.keep(tuned, device, is_aligned)
    return winner


def _concrete(value: Any) -> Any:
    """A number that torch.compile has left symbolic, which it then guards on."""
    if type(value) in (list, tuple):
        items = [_concrete(item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    convert = _SYMBOLIC_NUMBERS.get(type(value).__name__)
    return convert(value) if convert else value


def _as_eager(function: Callable[..., Any], dialect: Dialect) -> EagerFunction | None:
    """None for a factory."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_globals is not getattr(function, "__globals__", None):
        frame = frame.f_back
    if frame:
        keep_text_of_importer(frame)  # It may be parsed much later, when its file has been edited.
    eager = EagerFunction(inspect_function(function, "jit"), dialect)
    return None if eager.is_factory else eager


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    out_idx: int | Sequence[int] | None = None,
    target: TargetLike | None = None,
    fast_math: bool = False,
    configs: Configs | None = None,
    tuning: Mapping[str, Any] | None = None,
) -> Any:
    """Specialise a function for its Python arguments, and build it for the device of its arrays, on first use.

    The function is either the kernel itself, which returns arrays from `T.empty`, or a factory, which returns a
    PrimFunc. Calling a factory gives a kernel, which allocates and returns the parameters at `out_idx`.
    `configs` are values for some of the parameters. Unless a call passes one of those, `tir.tune` picks among them on
    its arrays, with the options in `tuning`.
    """
    __tracebackhide__ = True
    if function is None:
        options = {"out_idx": out_idx, "target": target, "fast_math": fast_math, "configs": configs, "tuning": tuning}
        return functools.partial(jit, **options)  # type: ignore[arg-type]
    if target is not None:
        Target.of(target)
    if isinstance(function, PrimFunc | IRModule) and configs is None:
        return Kernel(function, *outputs_at(as_module(function)["main"], out_idx), target, bool(fast_math))
    return JitFunction(function, out_idx, target, fast_math, None if configs is None else as_configs(configs), tuning)


def as_configs(configs: Configs) -> list[Config]:
    listed = expand_configs(configs)
    if not all(isinstance(each, Mapping) for each in listed):
        raise TirError("`configs` must name the parameters: it is a list of dicts, or a dict of lists")
    return listed
