"""Describing a call's Python arguments. No array is ever copied."""

import ctypes
import math
import numbers
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.ir.dtype import UINT8, DType
from tir.runtime import dlpack, torch_tensors
from tir.runtime.abi import MAX_RANK, TYPE_SHIFT, ArgumentWord, Trait, type_code, type_name

CPU = -1  # In place of the number of a CUDA device.
ELSEWHERE = -2

# Their arrays are immutable, and the DLPack capsules that they give are too old to say so.
_IMMUTABLE_LIBRARIES = frozenset({"jax", "jaxlib", "pyarrow", "tensorflow"})


@dataclass
class Array:
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    device: int = CPU
    is_writable: bool = True
    stream: int | None = None  # The current stream of its library.
    owner: object = None  # What keeps its memory, if its library would not keep that for the work on our stream.

    @property
    def is_compact(self) -> bool:
        expected = _compact_strides(self.shape, self.itemsize)
        axes = zip(self.shape, self.strides, expected, strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in axes)

    @property
    def numpy_type(self) -> np.dtype[Any]:
        """For a view of its memory, in which a pair of four-bit values is a uint8."""
        dtype = DType(self.dtype)
        return (UINT8 if dtype.is_packed else dtype).numpy

    @property
    def byte_range(self) -> tuple[int, int]:
        """The addresses of its lowest byte and of the one past its highest."""
        if 0 in self.shape:
            return self.address, self.address
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        return self.address + below, self.address + above + self.itemsize

    def __str__(self) -> str:
        notes = [] if self.is_writable else ["read-only"]
        text = f"{self.dtype} array of shape {self.shape}"
        if not self.is_compact:
            notes.append("strided")
            text += f" and strides {self.strides} in bytes"
        if self.address % max(self.itemsize, 1):
            text += f" at {self.address:#x}"
        text = f"{', '.join(notes)} {text}".lstrip()
        return f"{'an' if text[0] in 'aeio' else 'a'} {text} on {device_name(self.device)}"


@dataclass
class Unreadable:
    """An object that looks like an array, but whose memory cannot be had."""

    kind: str
    reason: str

    def __str__(self) -> str:
        return f"a {self.kind} that cannot be read in place ({self.reason})"


def device_name(device: int) -> str:
    return {CPU: "the CPU", ELSEWHERE: "a device that is neither the CPU nor CUDA"}.get(device, f"cuda:{device}")


def _compact_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def numpy_type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def cupy_type() -> type | tuple[()]:
    """For `isinstance`, without importing CuPy."""
    kind: type | tuple[()] = getattr(sys.modules.get("cupy"), "ndarray", ())
    return kind


def is_cupy_array(value: object) -> bool:
    return isinstance(value, cupy_type())


def why_unreadable(value: object) -> str | None:
    """Why the values of a NumPy array or a torch tensor are not simply those in its memory."""
    if isinstance(value, np.ndarray) and hasattr(value.__class__, "mask"):
        return "it has a mask: pass its filled(), or its data"
    return torch_tensors.why_unreadable(value) if isinstance(value, torch_tensors.tensor_type()) else None


def describe_all(values: Sequence[object]) -> list[object]:
    """Each value as an `Array` if it is one, and otherwise as it is."""
    described = [_describe(value, None) for value in values]
    # A producer that has no current stream is told the one that the kernels will run on. To DLPack, 1 is the default.
    stream = next((each.stream for each in described if isinstance(each, Array) and each.stream is not None), 0) or 1
    return [_describe(value, stream) if each is _LATER else each for value, each in zip(values, described, strict=True)]


_LATER = object()


def _describe(value: Any, stream: int | None) -> object:
    try:
        return _read(value, stream)
    except Exception as error:
        return Unreadable(type(value).__name__, str(error).split("\n")[0])


def _read(value: Any, stream: int | None) -> object:
    if value is None or isinstance(value, numbers.Number | np.generic | str):
        return value
    if reason := why_unreadable(value):
        raise BufferError(reason)
    if isinstance(value, np.ndarray):
        address = value.__array_interface__["data"][0]
        name = numpy_type_name(value.dtype)
        return Array(address, name, value.itemsize, value.shape, value.strides, is_writable=value.flags.writeable)
    if is_cupy_array(value):
        device = value.data.device_id
        current = sys.modules["cupy"].cuda.get_current_stream(device).ptr
        return Array(
            value.data.ptr, value.dtype.name, value.itemsize, value.shape, value.strides, device, stream=current
        )
    if api := dlpack.exchange_api(type(value)):
        api.view(value, tensor := dlpack.DLTensor())
        array = _from_tensor(tensor)
        if array.device >= 0:
            api.current_stream(dlpack.CUDA_DEVICE, array.device, ctypes.byref(current := ctypes.c_uint64()))
            array.stream = current.value
        array.owner = None if isinstance(value, torch_tensors.tensor_type()) else value
        return array
    if isinstance(value, torch_tensors.tensor_type()):
        array = _from_producer(value.detach(), -1)  # A proxy, or older torch. -1 asks for no synchronisation.
        array.stream = sys.modules["torch"].cuda.current_stream(array.device).cuda_stream if array.device >= 0 else None
        return array
    if hasattr(value, "__dlpack__"):
        return _LATER if stream is None else _from_producer(value, stream)
    return value


def _from_producer(value: Any, stream: int) -> Array:
    is_on_gpu = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in dlpack.CUDA_DEVICES
    tensor, is_writable, capsule = dlpack.export(value, stream if is_on_gpu else None)
    array = _from_tensor(tensor)
    libraries = {kind.__module__.partition(".")[0] for kind in value.__class__.__mro__}
    array.is_writable, array.owner = is_writable and libraries.isdisjoint(_IMMUTABLE_LIBRARIES), capsule
    return array


def _from_tensor(tensor: dlpack.DLTensor) -> Array:
    shape, itemsize = tuple(tensor.shape[: tensor.ndim]), (tensor.bits * tensor.lanes + 7) // 8
    strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
    name = type_name(tensor.code << 8 | tensor.bits) + (f"x{tensor.lanes}" if tensor.lanes != 1 else "")
    if not tensor.data and 0 not in shape:
        raise BufferError("it has no memory")
    address = tensor.data + tensor.byte_offset
    return Array(address, name, itemsize, shape, strides or _compact_strides(shape, itemsize), _device_of(tensor))


def _device_of(tensor: dlpack.DLTensor) -> int:
    if tensor.device_type in dlpack.CUDA_DEVICES:
        return int(tensor.device_id)
    return CPU if tensor.device_type in dlpack.CPU_DEVICES else ELSEWHERE


def to_words(argument: object, device: int) -> list[int]:
    """The `ArgumentWord` record of a described argument, for a call that runs on `device`."""
    words = [0] * ArgumentWord.SIZE
    if isinstance(argument, Array):
        traits = Trait.COMPACT * argument.is_compact + Trait.WRITABLE * argument.is_writable
        traits += Trait.HERE * (argument.device == device) + (type_code(argument.dtype) << TYPE_SHIFT)
        words[: ArgumentWord.SHAPE] = traits, argument.address, 0, len(argument.shape), *argument.byte_range
        for start, sizes in ((ArgumentWord.SHAPE, argument.shape), (ArgumentWord.STRIDES, argument.strides)):
            words[start : start + min(len(sizes), MAX_RANK)] = sizes[:MAX_RANK]
    elif argument is None:
        words[ArgumentWord.TRAITS] = Trait.NONE
    elif (number := _as_number(argument)) is not None:
        traits = int(Trait.NUMBER)
        if isinstance(number, int):
            traits += Trait.SIGNED * (-(2**63) <= number < 2**63) + Trait.UNSIGNED * (0 <= number < 2**64)
            words[ArgumentWord.VALUE] = (number + 2**63) % 2**64 - 2**63
        words[ArgumentWord.TRAITS] = traits
        (words[ArgumentWord.REAL],) = struct.unpack("q", struct.pack("d", number))
    return words


def from_words(words: Sequence[int]) -> Array | int | float:
    """The host array or the number that an `ArgumentWord` record describes."""
    traits, value = words[ArgumentWord.TRAITS], words[ArgumentWord.VALUE]
    if traits & Trait.NUMBER:
        return value if traits & Trait.SIGNED else struct.unpack("d", struct.pack("q", words[ArgumentWord.REAL]))[0]
    dtype, rank = DType(type_name(traits >> TYPE_SHIFT)), words[ArgumentWord.NDIM]
    shape, strides = (tuple(words[start : start + rank]) for start in (ArgumentWord.SHAPE, ArgumentWord.STRIDES))
    return Array(value, dtype, dtype.bytes, shape, strides, is_writable=bool(traits & Trait.WRITABLE))


def _as_number(value: Any) -> int | float | None:
    """None for what is no real number, or is too large for a float64."""
    if isinstance(value, np.timedelta64):  # NumPy counts it among the integers.
        return None
    is_whole = isinstance(value, numbers.Integral | np.bool_)
    # The scalars of ml_dtypes do not say that they are numbers.
    is_narrow_float = isinstance(value, np.generic) and "float" in value.dtype.name
    if not (is_whole or is_narrow_float or isinstance(value, numbers.Real)):
        return None
    try:
        real = float(value)
    except OverflowError:
        return None
    return int(value) if is_whole else real


def show(argument: object) -> str:
    if isinstance(argument, Array | Unreadable):
        return str(argument)
    if isinstance(argument, int) and abs(argument) > 10**30:
        return f"an integer of {argument.bit_length()} bits"
    if argument is None or isinstance(argument, int | float | complex | np.number | np.bool_):
        return repr(argument)
    if isinstance(argument, np.generic):
        return f"the {argument.dtype.name} {argument}"
    return f"a value of type {type(argument).__name__}"
