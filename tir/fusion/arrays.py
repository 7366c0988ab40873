"""The arrays of torch, CuPy and NumPy: reading their layouts, making new ones, and choosing where a fusion runs."""

import functools
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tir.fusion.dtypes import type_name
from tir.fusion.errors import CaptureError, FusionError, require
from tir.fusion.strides import dense_strides
from tir.ir import INT64, DType, Target
from tir.runtime import driver
from tir.runtime.arguments import CPU, device_name, why_unreadable
from tir.runtime.arrays import allocator, ambient_place, library_of, torch_device
from tir.runtime.cuda import arch_of
from tir.transforms.targets import TargetLike, resolve_target


@dataclass
class TensorMeta:
    library: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    device: int
    address: int
    is_writable: bool = True

    def __str__(self) -> str:
        return f"an array of {self.dtype} with shape {list(self.shape)} on {device_name(self.device)}"


def read_array(value: Any, name: str = "the array") -> TensorMeta | None:
    """None if it is no array. `name` is for errors."""
    library = library_of(value)
    if library is None:
        return None
    if library == "torch":
        is_reachable = value.is_cuda or value.is_cpu
        require(is_reachable, f"{name} must be on the CPU or on a CUDA device, not on {value.device}")
    if reason := why_unreadable(value):
        raise FusionError(f"{name} cannot be read in place: {reason}")
    if library == "torch":
        device = value.get_device() if value.is_cuda else CPU
        return TensorMeta(library, type_name(value.dtype), tuple(value.shape), value.stride(), device, value.data_ptr())
    dtype, shape, width = type_name(value.dtype), tuple(value.shape), max(value.itemsize, 1)
    is_whole = all(stride % width == 0 or size < 2 for size, stride in zip(shape, value.strides, strict=True))
    require(is_whole, f"{name} has strides of {value.strides} bytes, which are not whole elements", "pass a copy")
    strides = tuple(stride // width for stride in value.strides)
    if library == "cupy":
        return TensorMeta(library, dtype, shape, strides, value.data.device_id, value.data.ptr)
    return TensorMeta(library, dtype, shape, strides, CPU, value.ctypes.data, value.flags.writeable)


def place_of(array: Any) -> Hashable:
    """What decides the library and the device of a run's outputs. This runs on every call."""
    if isinstance(array, np.ndarray):
        return "numpy"
    return ("torch", array.get_device()) if hasattr(array, "get_device") else ("cupy", array.data.device_id)


class Placement(NamedTuple):
    """Where a fusion runs, and which library's arrays it gives."""

    library: str
    device: int
    target: Target

    def allocator(self, dtype: DType, order: Sequence[int], extents: tuple[int, ...]) -> Callable[[], Any]:
        if self.library == "torch":
            torch, strides = sys.modules["torch"], dense_strides(extents, order)
            return functools.partial(
                torch.empty_strided, extents, strides, dtype=getattr(torch, dtype), device=torch_device(self.device)
            )
        require(self.library == "numpy" or not dtype.is_float8, f"CuPy has no arrays of {dtype}", "pass torch tensors")
        empty = allocator(self.library, self.device, tuple(extents[axis] for axis in order), dtype)
        back = [order.index(axis) for axis in range(len(order))]
        return empty if back == sorted(back) else lambda: empty().transpose(back)

    def cpu_scalar(self, value: int) -> Any:
        if self.library == "torch":
            return sys.modules["torch"].tensor(value, dtype=sys.modules["torch"].int64, device="cpu")
        return np.array(value, np.int64)

    def next_philox_state(self, increment: int) -> tuple[int, int]:
        """A seed and an offset that no other run has, from the generator that the library's own seed sets."""
        if self.library != "torch":
            return int(np.random.randint(INT64.highest, dtype=np.int64)), 0
        torch = sys.modules["torch"]
        if self.device == CPU:
            return int(torch.randint(INT64.highest, (), device="cpu")), 0
        torch.cuda.init()
        if torch.cuda.is_current_stream_capturing():
            raise CaptureError(_NO_CAPTURE, hint="pass rng_seed and rng_offset")
        generator = torch.cuda.default_generators[self.device]
        offset = generator.get_offset()  # torch counts words, four to a Philox counter.
        generator.set_offset(offset + 4 * increment)
        return INT64.wrap(generator.initial_seed()), offset // 4


_NO_CAPTURE = "a CUDA graph would repeat the same random values on each replay"


def view(extents: tuple[int, ...], strides: tuple[int, ...], offset: int, base: Any) -> Any:
    """Strides and offset are in elements, from the first element of `base`."""
    library = library_of(base)
    if library == "torch":
        base = base.detach() if base.requires_grad else base
        return base.as_strided(extents, strides, base.storage_offset() + offset)
    byte_strides = tuple(stride * base.itemsize for stride in strides)
    if library == "cupy":
        return sys.modules["cupy"].ndarray(extents, base.dtype, base.data + offset * base.itemsize, byte_strides)
    as_strided = np.lib.stride_tricks.as_strided
    return as_strided(as_strided(base, (2,), (offset * base.itemsize,))[1:], extents, byte_strides)


def ambient_device(device: Any, target: TargetLike | None) -> tuple[bool, int]:
    """What places a fusion that has no input array: whether torch is in use, and the current GPU."""
    is_for_host = str(device) == "cpu" or (device is None and target is not None and Target.of(target).device != "cuda")
    library, number = ambient_place(is_for_host)
    return library == "torch", number


def is_deterministic() -> bool:
    """Whether torch asks for the same bits in each run. The executor keeps a plan for each answer."""
    return "torch" in sys.modules and sys.modules["torch"].are_deterministic_algorithms_enabled()


def choose_placement(
    arrays: dict[int, TensorMeta], scalars: Sequence[TensorMeta], device: Any, target: TargetLike | None
) -> Placement:
    """`arrays` are the device tensors by position, and `scalars` the CPU scalar tensors."""
    wanted = None if device is None else _device_number(device)
    if arrays:
        first, array = next(iter(arrays.items()))
        library, number = array.library, array.device
        for position, other in arrays.items():
            places = (
                f"input {position} is on {device_name(other.device)}, but input {first} is on {device_name(number)}"
            )
            hint = "nothing is copied between devices implicitly. A 0-d tensor can stay on the CPU with is_cpu=True"
            require(other.device == number, places, hint)
        require(wanted in (None, number), f"input {first} is on {device_name(number)}, but `device` is {device!r}")
    else:
        uses_torch, number = ambient_device(device, target)
        number = number if wanted is None else wanted
        library = "torch" if uses_torch else "numpy" if number == CPU else "cupy"
        library = scalars[0].library if scalars and number == CPU else library
    chosen = Target.of(target if target is not None else "llvm" if number == CPU else "cuda")
    if chosen.device == "cuda" and number != CPU:
        chosen = Target(chosen.kind, {"arch": arch_of(driver.capability(number)), **chosen.options})
    chosen = resolve_target(chosen)
    if (chosen.device == "cuda") != (number != CPU):
        hint = 'move the inputs to a GPU, or use "cuda-sim"' if number == CPU else "copy the inputs to the host"
        raise FusionError(f'the target "{chosen.kind}" cannot run on {device_name(number)}', hint=hint)
    return Placement(library, number, chosen)


def _device_number(device: Any) -> int:
    """From a number, a name such as "cuda:1", or a device of torch or CuPy."""
    found = re.fullmatch(r"(cpu)|cuda|(?:cuda:)?(\d+)", str(getattr(device, "id", device)))
    if found is None:
        raise FusionError(f"{device!r} is not a device", hint='write "cpu", "cuda", "cuda:1" or a number')
    if found[1]:
        return CPU
    number = max(ambient_device(None, None)[1], 0) if found[2] is None else int(found[2])
    require(number < driver.device_count(), f"there is no device cuda:{number}")
    return number
