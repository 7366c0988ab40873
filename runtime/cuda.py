"""Running a module's kernels on real GPUs."""

import ctypes
import itertools
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tir import forks
from tir.errors import TirError
from tir.ir.target import capability_of
from tir.runtime import driver, nvrtc
from tir.runtime.abi import DeviceWord
from tir.runtime.arguments import Array
from tir.runtime.device import Device, Session
from tir.runtime.mailbox import Mailbox
from tir.runtime.signature import Failure, FailureKind

_DRIVER_FUNCTIONS = {
    DeviceWord.LAUNCH: "cuLaunchKernel",
    DeviceWord.ALLOCATE: "cuMemAllocFromPoolAsync",
    DeviceWord.FREE: "cuMemFreeAsync",
    DeviceWord.MEMSET: "cuMemsetD32Async",
    DeviceWord.COPY_TO_HOST: "cuMemcpyDtoHAsync_v2",
    DeviceWord.SYNCHRONIZE: "cuStreamSynchronize",
    DeviceWord.GET_CONTEXT: "cuCtxGetCurrent",
    DeviceWord.PUSH_CONTEXT: "cuCtxPushCurrent_v2",
    DeviceWord.POP_CONTEXT: "cuCtxPopCurrent_v2",
    DeviceWord.IS_CAPTURING: "cuStreamIsCapturing",
    DeviceWord.ENCODE_TENSOR_MAP: "cuTensorMapEncodeTiled",
    DeviceWord.LAUNCH_EX: "cuLaunchKernelEx",
    DeviceWord.EXCHANGE_CAPTURE_MODE: "cuThreadExchangeStreamCaptureMode",
}
_WITHOUT_POOL = {
    DeviceWord.ALLOCATE: ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)(driver.allocate_without_pool),
    DeviceWord.FREE: ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 2)(driver.free_without_pool),
}

_releaser = ThreadPoolExecutor(1, "tir-releaser")  # Its thread starts with the first array.


class _Loaded(NamedTuple):
    """A module's kernels on one GPU."""

    table: "ctypes.Array[ctypes.c_uint64]"
    code: Any  # What a RawModule has loaded, or None if there is no kernel.
    mailbox: Mailbox | None

    def unload(self) -> None:
        """CuPy's memo keeps `code` for ever, so it is emptied instead. Nothing tells when a graph is gone."""
        if self.code is not None and not self.table[DeviceWord.WAS_CAPTURED]:
            handle, self.code.ptr = self.code.ptr, 0
            driver.unload(handle)
            if self.mailbox:
                self.mailbox.close()


_load_lock = forks.Lock()
_file_numbers = itertools.count()

# For each GPU, the kernels of modules that are gone. Unloading waits for the GPU, so it is not left to the garbage
# collector's timing: the next module to be loaded does it.
_to_unload: defaultdict[int, list[_Loaded]] = defaultdict(list)


def arch_of(capability: int) -> str:
    # Hopper's tensor-core instructions exist only in the "a" variant.
    return f"sm_{capability}a" if capability == 90 else f"sm_{capability}"


def current_arch() -> str | None:
    return arch_of(driver.capability(driver.current_device())) if driver.device_count() else None


def _device_of(arrays: Sequence[Array]) -> int:
    return next((array.device for array in arrays if array.device >= 0), driver.current_device())


def _table_words(device: int, mailbox: Mailbox | None) -> list[int]:
    """All of a device table but its kernels."""
    words = {position: driver.address_of(name) for position, name in _DRIVER_FUNCTIONS.items()}
    words |= {
        DeviceWord.CONTEXT: driver.primary_context(device),
        DeviceWord.POOL: driver.scratch_pool(device),
        DeviceWord.MULTIPROCESSORS: driver.multiprocessor_count(device),
        DeviceWord.WAS_CAPTURED: 0,
        DeviceWord.MAILBOX: mailbox.address if mailbox else 0,
    }
    if not words[DeviceWord.POOL]:
        words |= {at: ctypes.cast(function, ctypes.c_void_p).value or 0 for at, function in _WITHOUT_POOL.items()}
    return [words[position] for position in sorted(words)]


class CudaDevice(Device):
    """A module's kernels, which are loaded on each GPU when it is first used."""

    is_gpu = True

    def __init__(self, cubin: bytes, arch: str, kernels: Sequence[str], failures: Sequence[Failure]) -> None:
        self._failures = failures
        self._cubin, self._capability, self._kernels = cubin, capability_of(arch), kernels
        self._loaded: dict[int, _Loaded] = {}

    def other_arch(self, arrays: Sequence[Array]) -> str | None:
        if not driver.device_count() or (device := _device_of(arrays)) in self._loaded:
            return None
        capability = driver.capability(device)
        return None if capability == self._capability else arch_of(capability)

    @contextmanager
    def session(self, arrays: Sequence[Array]) -> Iterator[Session]:
        if not driver.device_count():
            raise TirError(
                'this module was built for "cuda", and there is no CUDA device',
                hint='build it for "cuda-sim" to run it on the CPU',
            )
        device = _device_of(arrays)
        streams = dict.fromkeys(array.stream for array in arrays if array.device == device and array.stream is not None)
        stream, *others = streams or (0,)
        with driver.on_device(device):
            table = self._table(device, stream)
            if is_captured := bool(stream) and driver.is_capturing(stream):
                table[DeviceWord.WAS_CAPTURED] = 1
            # Arrays of several libraries may be in use on several streams. The call comes in order on all of them.
            for other in others:
                driver.order_streams(other, stream)
            try:
                yield Session(device, table, stream)
            finally:
                for other in others:
                    driver.order_streams(stream, other)
                # Whoever replays a graph keeps its arrays.
                if not is_captured and (owners := [each.owner for each in arrays if each.owner is not None]):
                    _keep_alive_until_done(owners, device, stream)

    def explain(self, code: int) -> str:
        return driver.explain(code)

    def _table(self, device: int, stream: int) -> "ctypes.Array[ctypes.c_uint64]":
        if device not in self._loaded:
            with _load_lock, driver.relaxed_capture_mode():
                if device not in self._loaded:
                    while _to_unload[device] and not driver.is_capturing(stream):
                        _to_unload[device].pop().unload()
                    code, kernels = self._load(device) if self._kernels else (None, [])
                    has_checks = any(each.kind is FailureKind.DEFERRED for each in self._failures)
                    mailbox = Mailbox(self._failures) if has_checks else None
                    values = _table_words(device, mailbox) + kernels
                    self._loaded[device] = loaded = _Loaded((ctypes.c_uint64 * len(values))(*values), code, mailbox)
                    weakref.finalize(self, _to_unload[device].append, loaded)
        return self._loaded[device].table

    def _load(self, device: int) -> tuple[Any, list[int]]:
        """The loaded code, and the handles of its kernels."""
        try:
            import cupy
        except ImportError as error:
            raise TirError(f"launching kernels needs CuPy: {error}", hint=nvrtc.INSTALL_HINT) from None
        try:
            with tempfile.TemporaryDirectory(prefix="tir-") as folder, cupy.cuda.Device(device):
                # CuPy remembers modules by path, so none is used twice.
                path = Path(folder, f"{next(_file_numbers)}.cubin")
                path.write_bytes(self._cubin)
                code = cupy.RawModule(path=str(path)).module
                kernels = [code.get_function(name).ptr for name in self._kernels]
        except (OSError, RuntimeError) as error:
            raise TirError(f"cannot load the kernels on cuda:{device}: {error}") from None
        for kernel in kernels:
            driver.opt_in_to_max_shared_memory(kernel, device)
        return code, kernels


def _keep_alive_until_done(owners: list[object], device: int, stream: int) -> None:
    """Take over the list, and empty it once the work that is now on the stream is done.

    CuPy and torch free memory in stream order. Any other library would reuse an array's memory at once.
    """
    event = driver.record_event(stream)
    try:
        _releaser.submit(_drop_after, owners, device, event)
    except RuntimeError:  # Python is shutting down.
        _drop_after(owners, device, event)


def _drop_after(owners: list[object], device: int, event: int) -> None:
    with driver.on_device(device), driver.relaxed_capture_mode():
        driver.synchronize_event(event)
        owners.clear()
