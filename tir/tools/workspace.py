"""Private copies of a call's arrays, on their own device, which can be put back as they were and read."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tir.errors import TirError
from tir.interpreter.arguments import overlapping
from tir.interpreter.memory import ALIGNMENT, aligned_zeros, bytes_at
from tir.ir import DType
from tir.runtime.arguments import CPU, Array, describe_all
from tir.tools.gpu import GpuStream

Values = np.ndarray[Any, Any]


class _Region:
    """The copy of some arrays that overlap each other. It keeps their strides, alignments and overlaps."""

    def __init__(self, arrays: dict[int, Array], gpu: GpuStream | None) -> None:
        self.arrays, self._gpu = arrays, gpu
        self._begin = min(array.byte_range[0] for array in arrays.values())
        self._size = size = max(array.byte_range[1] for array in arrays.values()) - self._begin
        skew = self._begin % ALIGNMENT
        if gpu:
            self._address, self._spare = gpu.allocate(size + ALIGNMENT) + skew, gpu.allocate(size + 1)
            self.set_start(self._fetch(gpu, self._begin))
        else:
            self._bytes = aligned_zeros(size + ALIGNMENT)[skew : skew + size]
            self.set_start(bytes_at(self._begin, self._begin + size).copy())
        self.restore()

    def set_start(self, start: Values) -> None:
        """Choose the bytes that `restore` puts back."""
        self.start = start
        if self._gpu:
            self._gpu.copy(self._spare, start.ctypes.data, self._size)
            self._gpu.wait()

    def restore(self) -> None:
        if self._gpu:
            self._gpu.copy(self._address, self._spare, self._size)
        else:
            self._bytes[:] = self.start

    def read(self) -> Values:
        return self._fetch(self._gpu, self._address) if self._gpu else self._bytes.copy()

    def argument(self, array: Array) -> object:
        if self._gpu:
            address = self._address + array.address - self._begin
            return dataclasses.replace(array, address=address, stream=self._gpu.stream)
        # A NumPy array takes the native path into a module, so that no Python is timed.
        view = self.view(array, self._bytes)
        view.flags.writeable = array.is_writable
        return view

    def view(self, array: Array, contents: Values) -> Values:
        return np.ndarray(array.shape, array.numpy_type, contents, array.address - self._begin, array.strides)

    def _fetch(self, gpu: GpuStream, address: int) -> Values:
        contents = np.empty(self._size, np.uint8)
        gpu.wait()
        gpu.copy(contents.ctypes.data, address, self._size)
        gpu.wait()
        return contents


def _has_known_type(array: Array) -> bool:
    try:
        return bool(DType(array.dtype))
    except TirError:
        return False


class ArgumentCopies:
    """`args` stands in for the caller's arguments, whose arrays are read once and never written."""

    def __init__(self, args: Sequence[object], gpu: GpuStream | None) -> None:
        described = describe_all(args)
        for number, argument in enumerate(described, 1):
            if isinstance(argument, Array) and not _has_known_type(argument):
                raise TirError(f"argument {number} is {argument}, and tir has no such type")
        self._regions: list[_Region] = []
        # Arrays on any other device are left for the call to refuse.
        for device, place in {CPU: None, **({gpu.device: gpu} if gpu else {})}.items():
            here = {at: each for at, each in enumerate(described) if isinstance(each, Array) and each.device == device}
            self._regions += [_Region(group, place) for group in overlapping(here)]
        copies = {at: region.argument(array) for region in self._regions for at, array in region.arrays.items()}
        self.args = tuple(copies.get(position, arg) for position, arg in enumerate(args))

    def restore(self, positions: Collection[int] | None = None) -> None:
        for region in self._regions:
            if positions is None or any(position in positions for position in region.arrays):
                region.restore()

    def read(self) -> tuple[dict[int, Values], list[int]]:
        """The arrays by position, and the positions of those that have changed."""
        values: dict[int, Values] = {}
        changed: list[int] = []
        for region in self._regions:
            if np.array_equal(contents := region.read(), region.start):
                contents = region.start
            else:
                changed += region.arrays
            values |= {position: region.view(array, contents) for position, array in region.arrays.items()}
        return dict(sorted(values.items())), changed

    def set_start(self, position: int, values: Values) -> None:
        """Have an array start with other values, unless it shares its memory with another."""
        for region in self._regions:
            if list(region.arrays) == [position]:
                start = region.start.copy()
                region.view(region.arrays[position], start)[...] = values
                region.set_start(start)
