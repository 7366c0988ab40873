"""The CUDA driver API, for what CuPy does not expose: function addresses, contexts and a memory pool of our own.

It is called through ctypes. `cuda.bindings` takes 67 ms to import, which a build for "cuda" would pay to ask for
the architecture, and the device table needs the functions' raw addresses in any case.
"""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tir.errors import TirError
from tir.runtime.abi import CAPTURE_RELAXED

_MULTIPROCESSOR_COUNT, _MAX_SHARED_PER_BLOCK, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 97, 75, 76
_FUNCTION_STATIC_SHARED, _FUNCTION_MAX_DYNAMIC_SHARED = 1, 8
_HAS_POOLS, _POOL_RELEASE_THRESHOLD = 115, 4
_EVENT_BLOCKING_SYNC, _EVENT_DISABLE_TIMING = 1, 2
_HOST_PORTABLE, _HOST_MAPPED = 1, 2
_NOT_WHILE_CAPTURING = 900

# The pool keeps this fraction of the device's memory between calls, so that scratch memory costs next to nothing.
_POOL_FRACTION = 16

# What replayer.py calls. A driver from before CUDA 12.3 lacks some.
REPLAY_FUNCTIONS = (
    "cuGraphCreate", "cuGraphAddKernelNode_v2", "cuGraphAddDependencies_v2", "cuGraphInstantiateWithFlags",
    "cuGraphExecKernelNodeSetParams_v2", "cuGraphLaunch", "cuGraphExecDestroy", "cuGraphDestroy", "cuStreamIsCapturing",
    "cuThreadExchangeStreamCaptureMode", "cuMemAllocFromPoolAsync", "cuMemFreeAsync",
)  # fmt: skip


class _PoolProperties(ctypes.Structure):
    _fields_ = (
        ("allocation_type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("location_id", ctypes.c_int),
        ("reserved", ctypes.c_ubyte * 72),
    )


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == 0 else None


def address_of(name: str) -> int:
    return ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value or 0


def explain(code: int) -> str:
    text = ctypes.c_char_p()
    if (library := _library()) is not None:
        library.cuGetErrorString(code, ctypes.byref(text))
    return f"{(text.value or b'unknown error').decode()} (CUDA error {code})"


def _status(name: str, *args: Any) -> int:
    return int(getattr(_library(), name)(*args))


def _call(name: str, *args: Any) -> None:
    if code := _status(name, *args):
        raise TirError(f"the CUDA driver failed in {name}: {explain(code)}")


def _query(name: str, *args: Any, kind: Any = ctypes.c_int) -> int:
    """Call a function that gives its result through its first argument."""
    _call(name, ctypes.byref(result := kind()), *args)
    return int(result.value or 0)


def device_count() -> int:
    return 0 if _library() is None else _query("cuDeviceGetCount")


def current_device() -> int:
    device, context, library = ctypes.c_int(), ctypes.c_void_p(), _library()
    # To ask for the device without a context is an error, which compute-sanitizer would report.
    if library is not None and library.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context.value:
        library.cuCtxGetDevice(ctypes.byref(device))
    return device.value


def multiprocessor_count(device: int) -> int:
    return _query("cuDeviceGetAttribute", _MULTIPROCESSOR_COUNT, device)


def capability(device: int) -> int:
    """90 for a device of compute capability 9.0."""
    major, minor = (_query("cuDeviceGetAttribute", which, device) for which in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    return major * 10 + minor


@functools.cache
def primary_context(device: int) -> int:
    """The context that CuPy and torch use too."""
    return _query("cuDevicePrimaryCtxRetain", device, kind=ctypes.c_void_p)


@contextmanager
def on_device(device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", ctypes.c_void_p(primary_context(device)))
    try:
        yield
    finally:
        _query("cuCtxPopCurrent_v2", kind=ctypes.c_void_p)


@contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Allow set-up work while this thread or another is capturing a CUDA graph."""
    mode = ctypes.c_int(CAPTURE_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def is_capturing(stream: int) -> bool:
    """Whether the stream's work goes into a CUDA graph. The default stream gives an error if another's does."""
    status = ctypes.c_int()
    try:
        _call("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
    except TirError:
        return True
    return status.value != 0


@functools.cache
def scratch_pool(device: int) -> int:
    """0 for a device that has no memory pools, as some virtual GPUs don't."""
    if not _query("cuDeviceGetAttribute", _HAS_POOLS, device):
        return 0
    properties = _PoolProperties(allocation_type=1, location_type=1, location_id=device)  # Pinned, on a device.
    pool = _query("cuMemPoolCreate", ctypes.byref(properties), kind=ctypes.c_void_p)
    threshold = ctypes.c_uint64(_query("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t) // _POOL_FRACTION)
    _call("cuMemPoolSetAttribute", ctypes.c_void_p(pool), _POOL_RELEASE_THRESHOLD, ctypes.byref(threshold))
    return pool


def can_replay(device: int) -> bool:
    return bool(scratch_pool(device)) and all(hasattr(_library(), name) for name in REPLAY_FUNCTIONS)


def destroy_graph(graph: int, executable: int) -> None:
    """The driver keeps it until its last launch has run. In a forked child, which has no CUDA, this does nothing."""
    if executable:
        with suppress(TirError), relaxed_capture_mode():
            _call("cuGraphExecDestroy", ctypes.c_void_p(executable))
            _call("cuGraphDestroy", ctypes.c_void_p(graph))


def allocate_without_pool(found: int, size: int, pool: int, stream: int) -> int:
    """In place of cuMemAllocFromPoolAsync. A graph would go on using the memory after it is freed."""
    if is_capturing(stream):
        return _NOT_WHILE_CAPTURING
    return _status("cuMemAlloc_v2", ctypes.c_void_p(found), ctypes.c_size_t(size))


def free_without_pool(address: int, stream: int) -> int:
    """In place of cuMemFreeAsync."""
    return _status("cuStreamSynchronize", ctypes.c_void_p(stream)) or _status("cuMemFree_v2", ctypes.c_uint64(address))


def allocate_pinned(size: int) -> int:
    """Mapped host memory, which kernels access at the same address."""
    return _query("cuMemHostAlloc", ctypes.c_size_t(size), _HOST_PORTABLE | _HOST_MAPPED, kind=ctypes.c_void_p)


def free_pinned(address: int) -> None:
    _call("cuMemFreeHost", ctypes.c_void_p(address))


def opt_in_to_max_shared_memory(function: int, device: int) -> None:
    """Without this, a launch can ask for at most 48 KiB."""
    handle = ctypes.c_void_p(function)
    static = _query("cuFuncGetAttribute", _FUNCTION_STATIC_SHARED, handle)
    limit = _query("cuDeviceGetAttribute", _MAX_SHARED_PER_BLOCK, device)
    _call("cuFuncSetAttribute", handle, _FUNCTION_MAX_DYNAMIC_SHARED, limit - static)


def unload(module: int) -> None:
    _call("cuModuleUnload", ctypes.c_void_p(module))


def order_streams(earlier: int, later: int) -> None:
    """Make what is put on `later` from now on wait for what is on `earlier` now."""
    event = ctypes.c_void_p(_query("cuEventCreate", _EVENT_DISABLE_TIMING, kind=ctypes.c_void_p))
    try:
        _call("cuEventRecord", event, ctypes.c_void_p(earlier))
        _call("cuStreamWaitEvent", ctypes.c_void_p(later), event, 0)
    finally:
        _call("cuEventDestroy_v2", event)


def record_event(stream: int) -> int:
    """An event for `synchronize_event`, which follows what is on the stream now."""
    event = _query("cuEventCreate", _EVENT_BLOCKING_SYNC | _EVENT_DISABLE_TIMING, kind=ctypes.c_void_p)
    _call("cuEventRecord", ctypes.c_void_p(event), ctypes.c_void_p(stream))
    return event


def synchronize_event(event: int) -> None:
    """Sleep until the event has completed or the device has failed, and destroy it."""
    for name in ("cuEventSynchronize", "cuEventDestroy_v2"):
        _status(name, ctypes.c_void_p(event))
