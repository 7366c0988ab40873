"""`jit` and `compile`: `tir.jit` with TileLang's options, and with its meaning of a body's Python."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir.codegen.build import build
from tir.errors import TirError
from tir.ir import PrimFunc
from tir.runtime.arguments import CPU
from tir.script.eager import Returned
from tir.script.names import Dialect
from tir.tile.options import read_options, read_target
from tir.tile.profiler import Profiler, params_of
from tir.tile.tensors import KernelParam, TensorSupplyType
from tir.tools.jit.function import JitFunction, Program
from tir.tools.jit.kernel import Kernel, outputs_at
from tir.tools.jit.shapes import place_of
from tir.transforms.targets import TargetLike

PassConfigs = Mapping[str, Any] | None
Flags = Sequence[str] | str | None


class JITKernel(Kernel):
    """A compiled kernel. One that was tuned has its `config`, and `latency` and `ref_latency` in milliseconds."""

    ref_latency: float | None = None

    @classmethod
    def of(
        cls, func: object, outputs: Sequence[int], returned: Returned, target: TargetLike | None,
        pass_configs: PassConfigs, compile_flags: Flags,
    ) -> "JITKernel":  # fmt: skip
        fast_math, attrs = read_options(pass_configs, compile_flags)
        return cls(_checked(func).with_attr(attrs), outputs, returned, target, fast_math)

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

    def show_source(self) -> None:
        print(self.get_kernel_source())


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
