"""The device of "cuda-sim": a table of Python functions in place of the driver's, under the same host code."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tir.errors import TirError
from tir.interpreter.expressions import from_lanes
from tir.interpreter.kernel import SimulatedKernel
from tir.interpreter.machine import Machine
from tir.interpreter.memory import Memory, find_pointer
from tir.interpreter.ptx.scalar import MULTIPROCESSORS
from tir.interpreter.ptx.tma import TensorMap
from tir.ir import DType, IRModule, Var, ptx
from tir.recursion import room_to_recurse
from tir.runtime.abi import TENSOR_MAP_TYPES, DeviceWord
from tir.runtime.arguments import CPU, Array
from tir.runtime.device import Device, Session

_WORD, _UNSIGNED = ctypes.c_uint64, ctypes.c_uint32
_WORDS, _INTS = ctypes.POINTER(_WORD), ctypes.POINTER(_UNSIGNED)
_INVALID_VALUE, _OUT_OF_MEMORY, _FAILED = 1, 2, 999  # The driver's codes.
_EMPTY_MAILBOX = _WORD()  # A simulated kernel raises its failure at once.

_SIGNATURES: dict[DeviceWord, tuple[Any, ...]] = {
    DeviceWord.LAUNCH: (_WORD, *[_UNSIGNED] * 7, _WORD, _WORDS, _WORD),
    DeviceWord.LAUNCH_EX: (_INTS, _WORD, _WORDS, _WORD),
    DeviceWord.ALLOCATE: (_WORDS, _WORD, _WORD, _WORD),
    DeviceWord.FREE: (_WORD, _WORD),
    DeviceWord.MEMSET: (_WORD, _UNSIGNED, _WORD, _WORD),
    DeviceWord.COPY_TO_HOST: (_WORD, _WORD, _WORD, _WORD),
    DeviceWord.SYNCHRONIZE: (_WORD,),
    DeviceWord.EXCHANGE_CAPTURE_MODE: (_WORD,),
    DeviceWord.ENCODE_TENSOR_MAP: (_WORDS, _UNSIGNED, _UNSIGNED, _WORD, _WORDS, _WORDS, _INTS, _INTS, *[_UNSIGNED] * 4),
}


class Simulator(Device):
    has_native_path = False

    def __init__(self, module: IRModule, kernels: Sequence[str], is_checked: bool) -> None:
        self._is_checked = is_checked
        machine = Machine(module, is_simulator=True, is_checked=is_checked)
        self._kernels = [(machine.named_kernel(name), module[name].params) for name in kernels]

    @contextmanager
    def session(self, arrays: Sequence[Array]) -> Iterator[Session]:
        memories = [Memory.of_argument(array) for array in arrays if array.device == CPU]
        call = _SimulatedCall(self._kernels, memories, self._is_checked)
        callbacks = {
            position: ctypes.CFUNCTYPE(ctypes.c_int, *signature)(functools.partial(call.guarded, position.name.lower()))
            for position, signature in _SIGNATURES.items()
        }
        table = (_WORD * (DeviceWord.KERNELS + len(self._kernels)))()
        for position, callback in callbacks.items():
            table[position] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        table[DeviceWord.MULTIPROCESSORS] = MULTIPROCESSORS
        table[DeviceWord.MAILBOX] = ctypes.addressof(_EMPTY_MAILBOX)
        table[DeviceWord.KERNELS :] = list(range(len(self._kernels)))
        try:
            with room_to_recurse:
                yield Session(CPU, table)
        finally:
            call.release()
        if call.error is not None:
            raise call.error

    def explain(self, code: int) -> str:
        return "invalid argument" if code == _INVALID_VALUE else "out of memory"


class _SimulatedCall:
    def __init__(
        self, kernels: Sequence[tuple[SimulatedKernel, Sequence[Var]]], memories: list[Memory], is_checked: bool
    ) -> None:
        self._kernels, self._memories, self._is_checked = kernels, memories, is_checked
        self._tensor_maps: list[TensorMap] = []  # The first word of an encoded map is its position here.
        self.error: BaseException | None = None

    def guarded(self, name: str, *args: Any) -> int:
        """ctypes would swallow an exception, so it is kept until the host code has returned."""
        method: Callable[..., int | None] = getattr(self, f"_{name}")
        try:
            return method(*args) or 0
        except BaseException as error:
            self.error = self.error or error
            return _FAILED

    def release(self) -> None:
        """Callbacks live until the garbage collector comes, and the arrays should not wait for it."""
        self._memories.clear()
        self._tensor_maps.clear()

    def _launch(self, handle: int, *args: Any) -> None:
        """The arguments are those of cuLaunchKernel."""
        kernel, params = self._kernels[handle]
        grid, block, pointers = args[:3], args[3:6], args[8]
        kernel.run(grid, block, {param: self._argument(param, pointers[at]) for at, param in enumerate(params)})

    def _launch_ex(self, config: Any, handle: int, pointers: Any, extra: int) -> None:
        """The arguments are those of cuLaunchKernelEx. The kernel would wait for the last, which here has ended."""
        self._launch(handle, *config[:7], 0, pointers, extra)

    def _argument(self, param: Var, address: int) -> Any:
        if param.scope == ptx.TENSOR_MAP_SCOPE:
            return self._tensor_maps[_WORD.from_address(address).value]
        lanes = np.frombuffer(ctypes.string_at(address, param.dtype.bytes), param.dtype.numpy)
        return find_pointer(int(lanes[0]), self._memories) if param.dtype.is_handle else from_lanes(list(lanes))

    def _encode_tensor_map(self, encoded: Any, kind: int, rank: int, address: int, *layout: Any) -> int:
        """The arguments are those of cuTensorMapEncodeTiled, which counts axes from the innermost."""
        shape, strides, box, _, _, swizzle, *_ = layout
        size = next(DType(name).bytes for name, code in TENSOR_MAP_TYPES.items() if code == kind)
        first, all_strides = find_pointer(address, self._memories), [*strides[: rank - 1][::-1], size]
        tensor = TensorMap(first, shape[:rank][::-1], all_strides, box[:rank][::-1], ptx.SWIZZLES[swizzle])
        encoded[0] = len(self._tensor_maps)
        self._tensor_maps.append(tensor)
        return _INVALID_VALUE if tensor.why_invalid() else 0

    def _allocate(self, found: Any, size: int, pool: int, stream: int) -> int:
        try:
            memory = Memory.allocate(size, "global", checked=self._is_checked)
        except TirError:
            return _OUT_OF_MEMORY
        self._memories.append(memory)
        found[0] = memory.address
        return 0

    def _free(self, address: int, stream: int) -> None:
        self._memories = [memory for memory in self._memories if memory.address != address]

    def _memset(self, address: int, value: int, count: int, stream: int) -> None:
        (_UNSIGNED * count).from_address(address)[:] = [value] * count

    def _copy_to_host(self, destination: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(destination, source, size)

    def _synchronize(self, stream: int) -> None:
        """Each launch has finished by the time it returns."""

    def _exchange_capture_mode(self, mode: int) -> None:
        """There are no graphs."""
