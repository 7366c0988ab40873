"""Making arrays of torch, CuPy and NumPy. No library is imported that the user has not asked for."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tir.errors import TirError
from tir.ir.dtype import DType
from tir.runtime import driver
from tir.runtime.arguments import CPU, is_cupy_array


def library_of(value: object) -> str | None:
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return "torch"
    return "numpy" if isinstance(value, np.ndarray) else "cupy" if is_cupy_array(value) else None


def ambient_place(is_for_host: bool) -> tuple[str, int]:
    """The library and the device of the arrays that are made where none is given: torch's if it is in use."""
    torch = sys.modules.get("torch")
    # To ask for the GPU would start CUDA, which takes memory and cannot be used after a fork.
    if is_for_host or not driver.device_count():
        return "numpy" if torch is None else "torch", CPU
    if torch is not None and torch.cuda.is_available():
        return "torch", torch.cuda.current_device()
    return "cupy", driver.current_device()


def torch_device(device: int) -> Any:
    torch = importlib.import_module("torch")
    return torch.device("cpu") if device == CPU else torch.device("cuda", device)


def _bytes_of(packed: DType) -> str:
    return "int8" if packed.is_signed else "uint8"


def torch_type(dtype: DType) -> Any:
    """That of the tensors that hold this type."""
    name = f"{dtype}_x2" if dtype.is_packed and dtype.is_float else _bytes_of(dtype) if dtype.is_packed else dtype
    if (found := getattr(importlib.import_module("torch"), name, None)) is None:
        raise TirError(f"torch has no type {dtype}")
    return found


def allocator(name: str, device: int, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
    """A function that makes an uninitialised, compact array of the library `name`.

    The lanes of a vector are a further axis. Four-bit values are packed two to a byte along the last one.
    """
    library = importlib.import_module(name)
    shape, dtype = (*shape, *[dtype.lanes] * (dtype.lanes > 1)), dtype.element
    if dtype.is_packed and shape:
        shape = (*shape[:-1], (shape[-1] + 1) // 2)
    if name == "torch":
        return functools.partial(library.empty, shape, dtype=torch_type(dtype), device=torch_device(device))
    if name == "cupy" and dtype.is_float8:
        raise TirError(f"CuPy has no arrays of {dtype}", hint="pass torch tensors")
    allocate = functools.partial(library.empty, shape, _bytes_of(dtype) if dtype.is_packed else dtype.numpy)
    if name == "numpy":
        return allocate

    def allocate_on_device() -> Any:
        if library.cuda.runtime.getDevice() == device:
            return allocate()
        with library.cuda.Device(device):
            return allocate()

    return allocate_on_device
