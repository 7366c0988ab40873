"""What is installed, what works, and how to get the rest."""

import contextlib
import ctypes
import importlib
import io
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import tir
from tir.errors import TirError

_REQUIRED = ("numpy", "llvmlite", "ml_dtypes", "networkx", "pygments", "tqdm")

_DOUBLE = """
@T.prim_func
def double(A: T.Buffer((32,), "int32")):
    for i in {loop}:
        A[i] = A[i] * 2
"""


class _Requirement(NamedTuple):
    subject: str
    probe: Callable[[], str]  # Says what there is, or raises.
    remedy: str
    is_required: bool = False


def diagnose() -> int:
    """Print a line for each check. The status is 1 if something is wrong that tir cannot do without."""
    print(f"tir {tir.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    status = 0
    for check in _checks():
        try:
            # A native module that cannot be imported may print a traceback of its own.
            with contextlib.redirect_stderr(io.StringIO()):
                print(f"  ok       {check.subject:<12}{check.probe()}", flush=True)
        except Exception as error:
            reason = (str(error).strip() or type(error).__name__).split("\n")[0]
            print(f"  {'BROKEN' if check.is_required else 'missing':<9}{check.subject:<12}{reason}")
            print(f"{'':<23}{check.remedy}", flush=True)
            status |= check.is_required
    return status


def _checks() -> Iterator[_Requirement]:
    for name in _REQUIRED:
        yield _Requirement(name, partial(_version, name), f"pip install --upgrade {name}", is_required=True)
    for target in ("llvm", "cuda-sim"):
        yield _Requirement(target, partial(_try_target, target), "fix what is broken above, or reinstall tir", True)
    major = min(max(_driver_version() // 1000 or 13, 12), 13)
    extra = f'for the target "cuda": pip install ".[cuda{major}]" in a clone of tir'
    yield _Requirement("CuPy", partial(_version, "cupy"), extra)
    yield _Requirement("NVRTC", _nvrtc, extra)
    yield _Requirement("GPU", _gpus, 'running "cuda" needs an NVIDIA GPU and its driver; "cuda-sim" needs neither')
    if _driver_version():
        yield _Requirement("cuda", partial(_try_target, "cuda"), extra)
    # Importing torch takes seconds, and tir itself never does it.
    yield _Requirement(
        "torch", partial(metadata.version, "torch"), "for torch tensors and torch.compile: pip install torch"
    )


def _version(name: str) -> str:
    return str(importlib.import_module(name).__version__)


def _driver_version() -> int:
    """13000 for CUDA 13.0, and 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def _nvrtc() -> str:
    from tir.runtime import nvrtc

    archs = nvrtc.capabilities()
    return f"{'.'.join(map(str, nvrtc.version() or ()))}, for sm_{min(archs)} to sm_{max(archs)}"


def _gpus() -> str:
    from tir.runtime import driver

    if not (version := _driver_version()):
        raise TirError("there is no CUDA driver")
    described = f"a driver for CUDA {version // 1000}.{version % 1000 // 10}"
    if not (count := driver.device_count()):
        raise TirError(f"there is {described}, but it sees no device")
    return f"{', '.join(f'cuda:{each} is sm_{driver.capability(each)}' for each in range(count))}, with {described}"


def _try_target(target: str) -> str:
    from tir.codegen.build import build
    from tir.script import from_source

    loop = "T.parallel(32)" if target == "llvm" else 'T.thread_binding(32, thread="threadIdx.x")'
    values = importlib.import_module("cupy" if target == "cuda" else "numpy").asarray(list(range(32)), "int32")
    build(from_source(_DOUBLE.format(loop=loop)), target)(values)
    if values.tolist() != list(range(0, 64, 2)):
        raise TirError("a test program gave the wrong answer")
    return "builds and runs a test program"
