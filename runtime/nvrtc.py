"""Compiling CUDA C++ with NVRTC, which needs no GPU and no driver.

It is the library that CuPy would load, called through ctypes. CuPy takes a second to import. With `cuda.bindings`, the
first call takes 76 ms in place of 35, and even a cached build makes one, since NVRTC's version is in its key.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tir import forks
from tir.errors import TirError
from tir.ir.target import capability_of

INSTALL_HINT = 'install the extra for your CUDA version, as in `pip install ".[cuda13]"`, or build for "cuda-sim"'

# A second thread would find NVRTC already loaded, and compile before the first has loaded its builtins.
_load_lock = forks.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        with _load_lock:
            library = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        reason = str(error).strip().split("\n")[0]
        raise TirError(f'building for "cuda" needs NVRTC: {reason}', hint=INSTALL_HINT) from None
    return library


def _status(name: str, *args: Any) -> int:
    function = getattr(_library(), name)
    with forks.held_off():  # NVRTC has locks of its own.
        return int(function(*args))


def _call(name: str, *args: Any) -> None:
    if code := _status(name, *args):
        raise TirError(f"NVRTC failed in {name}: {_library().nvrtcGetErrorString(code).decode()}")


def _version() -> tuple[int, int]:
    _call("nvrtcVersion", ctypes.byref(major := ctypes.c_int()), ctypes.byref(minor := ctypes.c_int()))
    return major.value, minor.value


def version() -> tuple[int, int] | None:
    """None if there is no NVRTC."""
    try:
        return _version()
    except TirError:
        return None


def capabilities() -> list[int]:
    """Those that this NVRTC compiles for, such as 90 for sm_90."""
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
    _call("nvrtcGetSupportedArchs", known := (ctypes.c_int * count.value)())
    return list(known)


def options_for(fast_math: bool, line_info: bool = False) -> list[str]:
    return ["--use_fast_math", "-DFLUSHES_SUBNORMALS"] * fast_math + ["--generate-line-info"] * line_info


def compile_cubin(source: str, arch: str, options: Sequence[str] = ()) -> bytes:
    """Machine code for `arch`. PTX would need a driver at least as new as NVRTC."""
    with _compiled(source, arch, options) as program:
        return _output(program, "CUBIN")


def compile_listing(source: str, arch: str, options: Sequence[str] = ()) -> tuple[str, str]:
    """The PTX, and ptxas's log of each kernel's registers, spills and shared memory."""
    with _compiled(source, arch, [*options, "--ptxas-options=--verbose"]) as program:
        return _text(program, "PTX"), _text(program, "ProgramLog")


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size := ctypes.c_size_t()))
    _call(f"nvrtcGet{kind}", program, output := ctypes.create_string_buffer(size.value))
    return output.raw


def _text(program: ctypes.c_void_p, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")


def _flags(arch: str, options: Sequence[str]) -> list[bytes]:
    known = capabilities()
    if capability_of(arch) not in known:
        hint = f"it has {', '.join(f'sm_{each}' for each in known)}"
        raise TirError(f"this NVRTC cannot compile for {arch}", hint=hint)
    flags = [f"--gpu-architecture={arch}", "--std=c++17", *options]
    if _version() >= (12, 4):
        flags.append("--minimal")
    if _version() >= (12, 9):
        # NVRTC's own cache repeats tir's, keeps no log, and has to start the driver first.
        flags.append("--no-cache")
    return [flag.encode() for flag in flags]


@contextmanager
def _compiled(source: str, arch: str, options: Sequence[str]) -> Iterator[ctypes.c_void_p]:
    flags, program = _flags(arch, options), ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        if _status("nvrtcCompileProgram", program, len(flags), (ctypes.c_char_p * len(flags))(*flags)):
            raise TirError(f"NVRTC failed to compile the generated CUDA code:\n{_text(program, 'ProgramLog').strip()}")
        yield program
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
