"""`jit` and `compile`: `tir.jit` with TileLang's options, and with its meaning of a body's Python."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tir.analysis.symbols import free_symbols
from tir.codegen.build import build
from tir.errors import TirError
from tir.ir import Buffer, PrimFunc, Var, walk
from tir.runtime.arguments import CPU
from tir.runtime.arrays import library_of, torch_type
from tir.script.eager import Returned
from tir.script.names import Dialect
from tir.tile.options import FAST_MATH, Flags, PassConfigs, read_options, read_target
from tir.tile.profiler import Profiler, params_of
from tir.tile.tensors import KernelParam, TensorSupplyType
from tir.tools.jit.dispatch import Launch
from tir.tools.jit.function import JitFunction, Program
from tir.tools.jit.kernel import Kernel, outputs_at
from tir.tools.jit.shapes import array_type, place_of
from tir.transforms.targets import TargetLike


class JITKernel(Kernel):
    """A compiled kernel. One that was tuned has its `config`, and `latency` and `ref_latency` in milliseconds."""

    ref_latency: float | None = None

    @classmethod
    def of(
        cls, func: object, outputs: Sequence[int], returned: Returned, target: TargetLike | None,
        pass_configs: PassConfigs, compile_flags: Flags,
    ) -> "JITKernel":  # fmt: skip
        fast_math, attrs = read_options(pass_configs, compile_flags)
        program = _checked(func).with_attr(attrs)
        return cls(program, outputs, returned, target, fast_math or FAST_MATH in program.attrs)

    def launch(
        self, inputs: Sequence[Any], count: int, sources: Sequence[int | Callable[[], Any]], returned: Returned
    ) -> Launch:
        """An array that the kernel never touches may be None, and an array of bytes may stand for one of bools."""
        self.tune(inputs)
        func, buffers = self.func, [self.func.buffer_map.get(self.func.params[at]) for at in self.inputs]
        for at, (buffer, value, source) in enumerate(zip(buffers, inputs, sources, strict=True)):
            if buffer is not None and value is None and not _is_used(buffer, func):
                rest = ([*each[:at], *each[at + 1 :]] for each in (inputs, sources))
                kernel, position = self._without(self.inputs[at]), self.inputs[at]
                return kernel.launch(next(rest), count, next(rest), _renumbered(returned, position))
            given = array_type(value)
            if buffer and given and isinstance(source, int) and _are_bool_and_byte(buffer.dtype, given.dtype):
                wanted = torch_type(buffer.dtype) if library_of(value) == "torch" else buffer.dtype.numpy
                launch = self.launch(_viewed(inputs, at, wanted), count, sources, returned)
                return functools.partial(_launch_on_view, launch, source, wanted)
        return super().launch(inputs, count, sources, returned)

    @functools.cached_property
    def _narrowed(self) -> dict[int, "JITKernel"]:
        return {}

    def _without(self, position: int) -> "JITKernel":
        if position not in self._narrowed:
            func, param = self.func, self.func.params[position]
            buffers = tuple(each for each in func.buffers if each.data is not param)
            mentioned = {var for each in buffers for size in each.layout for var in walk(size, Var)}
            params = tuple(each for each in func.params if each is not param)
            func = func.replace(params=params, buffers=buffers, sizes=tuple(filter(mentioned.__contains__, func.sizes)))
            outputs, returned = (_renumbered(each, position) for each in (self.outputs, self.returned))
            self._narrowed[position] = JITKernel(func, outputs, returned, self.target, self.fast_math)
        return self._narrowed[position]

    def place(self, inputs: Sequence[Any]) -> tuple[str, int]:
        """Where no array or target says otherwise, a kernel is for the GPU."""
        return place_of(inputs, is_for_host=False) if self.target is None else super().place(inputs)

    def prepare(self, inputs: Sequence[Any]) -> "JITKernel":
        """Tune and build it, unless only a call can tell whether it is wanted on the CPU."""
        self.tune(inputs if inputs and len(inputs) == len(self.inputs) else None)
        if (device := self.place(inputs)[1]) != CPU or inputs or self.target is not None:
            self.module_on(device)
        return self

    @property
    def latency(self) -> float | None:
        return None if self.tuned is None else self.tuned.timing.median * 1000

    @property
    def prim_func(self) -> PrimFunc:
        return self.func

    @property
    def params(self) -> list[KernelParam]:
        return params_of(self)

    @property
    def out_idx(self) -> list[int]:
        return list(self.outputs)

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, tensor_supply_type)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The CUDA text, also on a machine with no GPU. For the target "llvm" it is the LLVM IR."""
        if self.target is None and self.place(())[1] == CPU:
            return build(self.program, "cuda-sim", fast_math=self.fast_math).device_source
        module = self.module_on(self.place(())[1])
        return module.device_source or module.host_source

    def get_host_source(self) -> str:
        return self.module.host_source

    kernel_source, host_source = property(get_kernel_source), property(get_host_source)

    def show_source(self) -> None:
        print(self.get_kernel_source())

    def export_sources(self, kernel_path: str | None = None, host_path: str | None = None) -> None:
        for path, source in ((kernel_path, self.get_kernel_source), (host_path, self.get_host_source)):
            if path is not None:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(source())

    def get_tuner_result(self) -> dict[str, Any]:
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}


def _is_used(buffer: Buffer, func: PrimFunc) -> bool:
    return any(each is buffer or each is buffer.data for each in free_symbols(func.body))


def _renumbered(returned: Any, removed: int) -> Any:
    if isinstance(returned, tuple):
        return tuple(_renumbered(each, removed) for each in returned)
    return returned and returned - (returned > removed)


def _are_bool_and_byte(*dtypes: str) -> bool:
    return set(dtypes) in ({"bool", "int8"}, {"bool", "uint8"})


def _viewed(values: Sequence[Any], at: int, dtype: Any) -> list[Any]:
    return [*values[:at], values[at].view(dtype), *values[at + 1 :]]


def _launch_on_view(launch: Launch, at: int, dtype: Any, *values: Any) -> Any:
    return launch(*_viewed(values, at, dtype))


def _checked(func: object) -> PrimFunc:
    if not isinstance(func, PrimFunc):
        raise TirError(f"expected a function under @T.prim_func, but got a {type(func).__name__}")
    return func


class TileFunction(JitFunction):
    """A function under `jit`."""

    dialect = Dialect.TILE

    def __init__(
        self, function: Callable[..., Any], out_idx: int | Sequence[int] | None, target: TargetLike | None,
        pass_configs: PassConfigs, compile_flags: Flags,
    ) -> None:  # fmt: skip
        super().__init__(function, out_idx, read_target(target), read_options(pass_configs, compile_flags).fast_math)
        self.options = function, out_idx, target, pass_configs, compile_flags
        self._pass_configs, self._compile_flags = dict(pass_configs or {}), compile_flags

    def get_kernel_source(self, /, *args: Any, **keywords: Any) -> str:
        kernel = self.compile(*args, **keywords)
        assert isinstance(kernel, JITKernel)
        return kernel.get_kernel_source()

    def par_compile(self, configs: Iterable[Any], num_workers: int | None = None) -> list[Kernel]:
        """A kernel for each dict of keywords or tuple of arguments, built one after another."""
        return [self.compile(**each) if isinstance(each, Mapping) else self.compile(*each) for each in configs]

    def _kernel(self, program: Program, outputs: Sequence[int], returned: Returned) -> Kernel:
        return JITKernel.of(program, outputs, returned, self._target, self._pass_configs, self._compile_flags)

    def _prepare(self, kernel: Kernel, inputs: Sequence[Any]) -> None:
        assert isinstance(kernel, JITKernel)
        kernel.prepare(inputs)


def jit(
    func: Any = None, *, out_idx: int | Sequence[int] | None = None, target: TargetLike | None = None,
    target_host: Any = None, execution_backend: str | None = None, verbose: bool | None = None,
    pass_configs: PassConfigs = None, debug_root_path: str | None = None, compile_flags: Flags = None,
) -> Any:  # fmt: skip
    """Make a function that is the kernel, or that returns one, compile on first use. See `tir.jit`."""
    __tracebackhide__ = True
    options: dict[str, Any] = {"target": target, "pass_configs": pass_configs, "compile_flags": compile_flags}
    if func is None:
        return functools.partial(jit, out_idx=out_idx, **options)
    return compile(func, out_idx, **options) if isinstance(func, PrimFunc) else TileFunction(func, out_idx, **options)


def compile(
    func: PrimFunc, out_idx: int | Sequence[int] | None = None, execution_backend: str | None = None,
    target: TargetLike | None = None, target_host: Any = None, verbose: bool | None = None,
    pass_configs: PassConfigs = None, compile_flags: Flags = None,
) -> JITKernel:  # fmt: skip
    """A kernel that allocates and returns the parameters at `out_idx`, and takes the others."""
    __tracebackhide__ = True
    outputs, returned = outputs_at(_checked(func), out_idx)
    return JITKernel.of(func, outputs, returned, read_target(target), pass_configs, compile_flags).prepare(())


def par_compile(
    funcs: Iterable[PrimFunc], *args: Any, num_workers: int | None = None, **options: Any
) -> list[JITKernel]:
    """`compile` of each function, one after another."""
    return [compile(func, *args, **options) for func in funcs]
