"""Running one program on every target, with NumPy arrays in and out."""

import functools
import os
import re
import textwrap
from unittest import mock

import numpy as np
import pytest

import tir
from tir.script import from_source
from tir.transforms import PassContext


def parse(text, **names):
    return from_source(textwrap.dedent(text), names)


def assert_round_trips(program, check_well_formed=True):
    text = program.script()
    again = from_source(text, check_well_formed=check_well_formed)
    tir.assert_structural_equal(again, program)
    assert again.script() == text


@functools.cache
def has_gpu():
    from tir.runtime import driver

    return driver.device_count() > 0


def needs_gpu():
    """CuPy, or skip the test."""
    if not has_gpu():
        pytest.skip("there is no GPU")
    return pytest.importorskip("cupy")


# The CUDA text of each build for "cuda-sim", until the "cuda" case of the same test takes it.
_simulated = {}


class Runner:
    """Builds for one target, or interprets. For "cuda" without a GPU, a call is skipped after NVRTC has compiled."""

    def __init__(self, target):
        self.target = target
        self.is_gpu, self._is_real = target.startswith("cuda"), target.split()[0] == "cuda"

    def loop(self, extent):
        """The text of an outer loop: serial on the CPU, and one thread for each step on a GPU."""
        return f'T.thread_binding({extent}, thread="threadIdx.x")' if self.is_gpu else f"range({extent})"

    def build(self, program, is_verified=True, **options):
        """A function of NumPy arrays.

        If it `is_verified`, the program round-trips before and after lowering, and the IR is checked after each pass.
        """
        twin = self._twin(program, is_verified, options) if self.is_gpu else None
        if self._is_real:
            pytest.importorskip("cupy")
            if twin in _simulated and not has_gpu():
                return _only_compiled(*_simulated.pop(twin), options)
        if is_verified:
            assert_round_trips(program)
        if self.target == "interpret":
            return functools.partial(tir.interpret, program)
        module = (_verified_build if is_verified else tir.build)(program, self.target, **options)
        if self._is_real:
            return functools.partial(_call_on_gpu, module)
        if self.is_gpu and module.device_source:
            _simulated[twin] = module.device_source, re.search(r"-arch=(\w+)", module.target)[1]
        return module

    def _twin(self, program, *options):
        """What a build for "cuda" and one for "cuda-sim" must share to be the same up to NVRTC.

        The test's name is part of it, since a test may patch the compiler according to its other parameters.
        """
        case = os.environ.get("PYTEST_CURRENT_TEST", ""), self.target
        return *(each.replace("cuda-sim", "cuda") for each in case), program.script(), repr(options)

    def __call__(self, program, *args, **options):
        return self.build(program, **options)(*args)

    def map(self, expr, dtype, **inputs):
        """The value of `expr` for each `i`, where `expr` may index the one-dimensional `inputs`."""
        count = len(next(iter(inputs.values())))
        arrays = {**inputs, "Out": np.zeros(count, numpy_type(dtype))}
        params = ", ".join(f'{name}: T.Buffer(({len(array)},), "{array.dtype.name}")' for name, array in arrays.items())
        text = f"@T.prim_func\ndef main({params}):\n    for i in {self.loop(count)}:\n        Out[i] = {expr}"
        self(parse(text), *arrays.values())
        return arrays["Out"]


def numpy_type(name):
    return tir.ir.DType(name).numpy


def _verified_build(program, target, **options):
    from tir.codegen import generate  # Some tests check that a process which imports this file has not loaded it.

    # The lowered program is taken from the build, since lowering is most of what the tests spend their time on.
    with PassContext(verify=True), mock.patch.object(generate, "generate_host", wraps=generate.generate_host) as spy:
        module = tir.build(program, target, **options)
    assert_round_trips(spy.call_args.args[0])
    return module


def _only_compiled(source, arch, options):
    """All that is left to check of a "cuda" build when there is no GPU, and "cuda-sim" has made the same one."""
    from tir.runtime import nvrtc

    nvrtc.compile_cubin(source, arch, nvrtc.options_for(options.get("fast_math", False)))
    return lambda *args: needs_gpu()


def _as_cupy_holds(array):
    return array.view("uint8") if array.dtype.name.startswith("float8") else array


def _with_its_type(device_array, dtype):
    """CuPy has no float8, so torch gives such an array its type."""
    if not dtype.name.startswith("float8"):
        return device_array
    torch = pytest.importorskip("torch")
    return torch.from_dlpack(device_array).view(getattr(torch, dtype.name))


def _call_on_gpu(module, *args):
    cupy, arrays = needs_gpu(), [arg for arg in args if isinstance(arg, np.ndarray)]
    copies = {id(arg): (_as_cupy_holds(arg), cupy.asarray(_as_cupy_holds(arg))) for arg in arrays}
    typed = {id(arg): _with_its_type(copies[id(arg)][1], arg.dtype) for arg in arrays}
    result = module(*[typed.get(id(arg), arg) for arg in args])
    for host, device in copies.values():
        if host.flags.writeable:
            host[...] = device.get()
    cupy.cuda.runtime.deviceSynchronize()
    return result
