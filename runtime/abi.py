"""The records that the runtime and compiled host code share. Each is an array of 64-bit words.

A compiled entry is `int32 entry(Call *call, Argument *arguments)`. It returns 0, or the number of a `Failure`.
"""

from enum import IntEnum, IntFlag

from tir.ir.dtype import DLPACK_CODES, DLPACK_FORMATS, DType

MAX_RANK = 16
MAX_DEVICES = 64


class ArgumentWord(IntEnum):
    TRAITS = 0  # `Trait` bits, and above them the type code of an array.
    VALUE = 1  # An integer, or the address of an array's first element.
    REAL = 2  # A number as a float64.
    NDIM = 3
    BEGIN = 4  # The bytes that an array spans are in [BEGIN, END).
    END = 5
    SHAPE = 6
    STRIDES = SHAPE + MAX_RANK  # In bytes.
    SIZE = STRIDES + MAX_RANK


class Trait(IntFlag):
    NUMBER = 1
    SIGNED = 2  # An integer that fits in int64.
    UNSIGNED = 4  # An integer that fits in uint64.
    NONE = 8
    COMPACT = 16
    WRITABLE = 32
    HERE = 64  # An array on the device that the call runs on.
    VERSIONED = 128  # A torch tensor. Only the stub sets and reads this.


TYPE_SHIFT = 16

_KINDS = {number: kind for kind, number in DLPACK_CODES.items()}
_FORMATS = {name: number << 8 | DType(name).width for name, number in DLPACK_FORMATS.items()}


def type_code(name: str) -> int:
    """DLPack's code and bit count in one number, or 0 for a type that no program can take."""
    kind = name.rstrip("0123456789")
    return DLPACK_CODES[kind] << 8 | int(name[len(kind) :] or 8) if kind in DLPACK_CODES else _FORMATS.get(name, 0)


def type_name(code: int) -> str:
    number, bits = divmod(code, 1 << 8)
    if number not in _KINDS:
        return next((name for name, each in _FORMATS.items() if each == code), f"DLPack type {number}, bits {bits}")
    return "bool" if _KINDS[number] == "bool" else f"{_KINDS[number]}{bits}"


def trait_test(name: str) -> tuple[int, int]:
    """`(mask, value)` such that an argument has a trait, or is an array of a type, if `traits & mask == value`."""
    if name.upper() in Trait.__members__:
        return int(Trait[name.upper()]), int(Trait[name.upper()])
    return 0xFFFF << TYPE_SHIFT, (type_code(DType(name)) or 0xFFFF) << TYPE_SHIFT


class CallWord(IntEnum):
    DEVICE = 0  # The address of a device table, if the function uses one.
    STREAM = 1
    RESULT = 2  # An int64, or the bits of a float64.
    DETAILS = 3  # The values that a failure reports.
    SIZE = DETAILS + MAX_RANK + 1


class DeviceWord(IntEnum):
    """A device table. Each function has the signature of the CUDA driver's that is named beside it."""

    LAUNCH = 0  # cuLaunchKernel
    ALLOCATE = 1  # cuMemAllocFromPoolAsync
    FREE = 2  # cuMemFreeAsync
    MEMSET = 3  # cuMemsetD32Async
    COPY_TO_HOST = 4  # cuMemcpyDtoHAsync
    SYNCHRONIZE = 5  # cuStreamSynchronize
    GET_CONTEXT = 6  # cuCtxGetCurrent
    PUSH_CONTEXT = 7  # cuCtxPushCurrent
    POP_CONTEXT = 8  # cuCtxPopCurrent
    IS_CAPTURING = 9  # cuStreamIsCapturing
    ENCODE_TENSOR_MAP = 10  # cuTensorMapEncodeTiled
    LAUNCH_EX = 11  # cuLaunchKernelEx
    EXCHANGE_CAPTURE_MODE = 12  # cuThreadExchangeStreamCaptureMode
    CONTEXT = 13
    POOL = 14
    MULTIPROCESSORS = 15
    WAS_CAPTURED = 16  # Not zero once a CUDA graph may hold one of the kernels.
    MAILBOX = 17  # Pinned memory in which a kernel reports a failed check, if any kernel has checks.
    KERNELS = 18  # A handle for each kernel of the module, in order.


# A mailbox has a failure's number in its first word. The details of failure `k` start at word `k * MAILBOX_DETAILS`.
MAILBOX_DETAILS = 2


class ConfigWord(IntEnum):
    """The driver's CUlaunchConfig. The grid, the block and the shared bytes come first, in 32 bits each."""

    STREAM = 4
    ATTRIBUTES = 5
    ATTRIBUTE_COUNT = 6
    SIZE = 7


# A CUlaunchAttribute, in words, which asks for programmatic dependent launch ("programmatic stream serialization").
DEPENDENT_LAUNCH_ATTRIBUTE = (6, 1, *[0] * 7)
COOPERATIVE_LAUNCH_ATTRIBUTE = (2, 1, *[0] * 7)

# The capture mode in which a thread may allocate, wait and load while it or another thread captures a CUDA graph.
CAPTURE_RELAXED = 2

# The driver's codes for a tensor map's elements. Any other type is copied, or added, as the unsigned one of its size.
TENSOR_MAP_TYPES = {"uint8": 0, "uint16": 1, "uint32": 2, "uint64": 4, "float16": 6, "float32": 7, "bfloat16": 9}


class ResultKind(IntEnum):
    NONE = 0
    SIGNED = 1
    UNSIGNED = 2
    FLOAT = 3
    BOOL = 4

    @staticmethod
    def of(dtype: DType) -> "ResultKind":
        if not dtype.bits:
            return ResultKind.NONE
        if dtype.is_float:
            return ResultKind.FLOAT
        if dtype.is_bool:
            return ResultKind.BOOL
        return ResultKind.SIGNED if dtype.is_signed else ResultKind.UNSIGNED


class Pool:
    """The symbols of the thread pool."""

    # int32 (Call *, body, captured *, uint64 count), where `body` is int32 (Call *, captured *, Job *).
    RUN = "tir.pool.run"
    # bool (Job *, Call *, uint64 range[2]), which `body` calls until no range of iterations is left.
    CLAIM = "tir.pool.claim"

    WORKERS, LIMIT = "tir.pool.workers", "tir.pool.limit"  # The data that it is linked to.
    WORKER_WORDS = 32


class Scratch:
    """The symbols of the host's caching allocator for scratch memory."""

    ALLOCATE = "tir.scratch.take"  # void *(uint64 size), which gives null if there is no memory.
    FREE = "tir.scratch.give"  # void (void *, uint64 size)
    ALIGNMENT = 64

    FREE_LISTS, CACHED_BYTES = "tir.scratch.free_lists", "tir.scratch.cached"  # The data that it is linked to.
    MAX_BITS, SLOTS = 30, 128  # A free list for each size class up to 2 ** MAX_BITS, with so many slots.


class Halves:
    """The symbols of the conversions between float16 and float32."""

    WIDEN, NARROW = "tir.half.widen", "tir.half.narrow"


# What the entry stub is handed. A process that finds the stub in the cache needs these, but not stub.py.
STUB_SYMBOL = "tir_enter"

LAUNCHER_SYMBOL = "tir.launch_list.run"  # An entry that calls other entries.


class LaunchWord(IntEnum):
    """One call in a launch list's program. Its moves follow it."""

    FUNCTION = 0
    TABLE = 1
    HOOKS = 2  # The table that a replay gives it.
    EARLIER_FAILURES = 3  # How many of the list's failures come before the function's own.
    MOVE_COUNT = 4
    END_NODE = 5  # The number of the node after its last.
    SCRATCH = 6  # The scratch memory that its nodes refer to, or 0.
    SIZE = 7


class MoveWord(IntEnum):
    """A `Move` of launch_list.py, and what it gave in the last replay."""

    WORD = 0
    ORIGIN = 1
    VALUE = 2
    LAST = 3
    SIZE = 4


# int32 (ReplayWord *, Call *, Argument *, values *, launches *), which gives what an entry does, or NOT_REPLAYED.
REPLAY_SYMBOL, NOT_REPLAYED = "tir.replay.run", -1
REPLAY_HOOKS = {
    each: f"tir.replay.{each.name.lower()}"
    for each in (DeviceWord.LAUNCH, DeviceWord.LAUNCH_EX, DeviceWord.ALLOCATE, DeviceWord.FREE, DeviceWord.MEMSET)
}


class ReplayWord(IntEnum):
    """The state of a launch list's CUDA graph."""

    RUN = 0  # The address of REPLAY_SYMBOL.
    IS_BUSY = 1
    WAIT = 2  # The calls that are left before a graph is made.
    PENALTY = 3  # What the last miss made it wait, less the replays since.
    REPLAYS = 4
    STREAM = 5
    GRAPH = 6
    EXECUTABLE = 7
    SCRATCH = 8
    SCRATCH_BYTES = 9
    SCRATCH_USED = 10  # By the function that is running.
    HAS_MISSED = 11
    NODE = 12  # The number of the next one.
    MAX_NODES = 13
    NODES = 14  # For each, its handle and its kernel's.


class EntryWord(IntEnum):
    """The record of one entry. The stub's `self` is a tuple of its address and two Python callables."""

    FUNCTION = 0
    COUNT = 1
    RESULT = 2
    IS_ON_GPU = 3
    ROUTES = 4  # The address of a `RouteWord` record for each GPU, by its number.
    STATE = 5
    WRITTEN = 6  # The address of the positions of the arguments that it may write.
    WRITTEN_COUNT = 7
    SIZE = 8


class RouteWord(IntEnum):
    """How an entry runs on one GPU, whose architecture may need other host code."""

    FUNCTION = 0
    TABLE = 1  # Null until the Python path has made a call there.
    SIZE = 2


class StateWord(IntEnum):
    """What all entries share. Most are Python objects."""

    READERS = 0  # A dict from a type to its `Reader`.
    TYPE_CODES = 1  # A dict from a NumPy dtype to its type code.
    CUPY_STREAM = 2  # cupy.cuda.get_current_stream
    NONE = 3
    TORCH = 4  # The address of a `TorchWord` record.
    NAMES = 5  # The strings in `STUB_ATTRIBUTES`.


class TorchWord(IntEnum):
    EXCHANGE_API = 0  # DLPack's table of functions.
    PAYLOAD = 1  # Which word of a Python tensor is its `at::Tensor`.
    IS_NEGATED = 2  # bool (at::Tensor *)
    STORAGE_OFFSET = 3  # int32 (at::Tensor *, int64 *), which gives 0 on success.
    STORAGE_BYTES = 4  # The same.
    VERSION_COUNTER = 5  # void **(at::Tensor *). The inner pointer is null if it has no counter.
    BUMP_VERSION = 6  # void (at::Tensor *), which throws if it has none.


STUB_ATTRIBUTES = ("data", "ptr", "device_id", "shape", "strides", "dtype")


class Reader(IntEnum):
    INT = 1
    FLOAT = 2
    NUMPY = 3
    CUPY = 4
    TORCH = 5
