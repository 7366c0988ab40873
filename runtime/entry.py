"""Calling a compiled function from Python."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tir.errors import TirError
from tir.runtime import jit, services, torch_tensors
from tir.runtime.abi import (
    MAX_DEVICES, STUB_ATTRIBUTES, STUB_SYMBOL, CallWord, EntryWord, Reader, ResultKind, RouteWord, StateWord, type_code,
)  # fmt: skip
from tir.runtime.arguments import Array, cupy_type, describe_all, numpy_type_name, to_words, why_unreadable
from tir.runtime.device import Device, Session
from tir.runtime.signature import Failure, FailureKind, Signature

Compiled = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_Call = ctypes.c_int64 * CallWord.SIZE
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _SharedStub:
    """The compiled stub, and the Python types that are registered with it. It lives as long as the process."""

    def __init__(self) -> None:
        self._library = jit.Library(services.machine_code("stub"), [STUB_SYMBOL])
        self._definition = _MethodDefinition(b"compiled", self._library.address(STUB_SYMBOL), _FASTCALL_WITH_KEYWORDS)
        self._readers: dict[type, int] = {int: Reader.INT, bool: Reader.INT, float: Reader.FLOAT}
        self._type_codes: dict[np.dtype[Any], int] = {}
        self._names = [sys.intern(name) for name in STUB_ATTRIBUTES]
        objects = [self._readers, self._type_codes, None, None, None, *self._names]
        self.state = (ctypes.c_uint64 * len(objects))(*map(id, objects))
        self._cupy_stream = None
        self._torch_record: ctypes.Array[ctypes.c_uint64] | None = None
        # Builtins point into this object, and some outlive this module's globals when Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def builtin(self, context: tuple[Any, ...]) -> Callable[..., Any]:
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        made: Callable[..., Any] = signature(("PyCFunction_NewEx", ctypes.pythonapi))(
            ctypes.byref(self._definition), context, None
        )
        return made

    def register_type(self, value: Any) -> None:
        # The stub goes by the object's own type, while `isinstance` would believe a proxy.
        kind, reader = type(value), None
        if issubclass(kind, np.ndarray) and not why_unreadable(value):
            reader = Reader.NUMPY
        elif issubclass(kind, cupy_type()):
            self._cupy_stream = sys.modules["cupy"].cuda.get_current_stream
            self.state[StateWord.CUPY_STREAM] = id(self._cupy_stream)
            reader = Reader.CUPY
        elif issubclass(kind, torch_tensors.tensor_type()) and kind not in self._readers:
            with jit.lock:
                self._torch_record = self._torch_record or torch_tensors.native_record(value)
            if self._torch_record:
                self.state[StateWord.TORCH] = ctypes.addressof(self._torch_record)
                self._readers[kind] = Reader.TORCH
        if reader and (code := type_code(numpy_type_name(value.dtype))):
            self._readers[kind], self._type_codes[value.dtype] = reader, code


_shared_stub = functools.cache(_SharedStub)


class HostFunction:
    """One compiled function. Calling this object takes the slow path, in Python, which handles every kind of argument.

    `on_overlap` takes the calls whose arrays alias in a way that the compiled code rejects. `for_arch` gives the
    same function as built for another GPU.
    """

    def __init__(
        self,
        signature: Signature,
        library: jit.Library,
        symbol: str,
        failures: Sequence[Failure],
        device: Device,
        on_overlap: Callable[..., Any] | None,
        for_arch: Callable[[str], "HostFunction"],
    ) -> None:
        self._on_overlap, self._for_arch = on_overlap, for_arch
        self.signature, self.failures, self._device = signature, failures, device
        self._library, self._address = library, library.address(symbol)
        self._function = Compiled(self._address)
        self._stub: _SharedStub | None = None
        self._routes = (ctypes.c_uint64 * RouteWord.SIZE * MAX_DEVICES)()
        self._rebuilt: dict[int, HostFunction] = {}  # By the number of a GPU that this one does not suit.

    def fastest_path(self) -> Callable[..., Any]:
        """A callable that runs no Python for ordinary arguments, where the device allows that."""
        if not self._device.has_native_path:
            return self
        with jit.lock:
            self._stub = shared = _shared_stub()
        written = (ctypes.c_uint64 * len(self.signature.written))(*self.signature.written)
        words = {
            EntryWord.FUNCTION: self._address,
            EntryWord.COUNT: len(self.signature.parameters),
            EntryWord.RESULT: self.signature.result,
            EntryWord.IS_ON_GPU: self._device.is_gpu,
            EntryWord.ROUTES: ctypes.addressof(self._routes),
            EntryWord.STATE: ctypes.addressof(shared.state),
            EntryWord.WRITTEN: ctypes.addressof(written),
            EntryWord.WRITTEN_COUNT: len(written),
        }
        record = (ctypes.c_uint64 * EntryWord.SIZE)(*(words[position] for position in sorted(words)))
        return shared.builtin((ctypes.addressof(record), self, self._failure_handler, record, written))

    def loaded_for(self, like: Array) -> tuple["HostFunction", int, Session]:
        """The function that suits this array's device, its address, and its session, for native code to call."""
        arch = self._device.other_arch([like])
        entry = self._for_arch(arch) if arch else self
        with entry._device.session([like]) as session:
            return entry, entry._address, session

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            self.signature.check_count(args, list(keywords))
            return self._run(args)
        except TirError as error:
            raise error.with_traceback(None) from None
        except MemoryError:
            raise TirError(f"out of host memory in `{self.signature.name}`") from None

    def _run(self, args: Sequence[Any]) -> Any:
        if self._stub:
            for value in args:
                self._stub.register_type(value)
        arguments = describe_all(args)
        arrays = [each for each in arguments if isinstance(each, Array)]
        arch = self._device.other_arch(arrays)
        entry, status = self._for_arch(arch) if arch else self, 0
        try:
            with entry._device.session(arrays) as session:
                self._add_route(entry, session)
                words = [word for argument in arguments for word in to_words(argument, session.device)]
                call = _Call(session.table_address, session.stream)
                status = entry._function(call, (ctypes.c_int64 * len(words))(*words))
        finally:
            entry._mark_written(args, status)
        if status and (other := entry._fallback(status)):
            return other(*args)
        if status:
            raise entry._error(status, call[CallWord.DETAILS :], arguments, session.device)
        return _decode_result(self.signature.result, call[CallWord.RESULT])

    def _add_route(self, entry: "HostFunction", session: Session) -> None:
        """From now on, the stub sends the calls on this GPU to `entry`."""
        if not 0 <= session.device < MAX_DEVICES or self._routes[session.device][RouteWord.TABLE]:
            return
        # Two threads may each have rebuilt it, and only the one that is kept here stays loaded.
        if entry is self or self._rebuilt.setdefault(session.device, entry) is entry:
            self._routes[session.device][:] = [entry._address, session.table_address]

    def _mark_written(self, args: Sequence[Any], status: int) -> None:
        """A call that fails may have written too, unless it has rejected an argument."""
        if not status or self.failures[status - 1].kind is not FailureKind.ARGUMENT:
            torch_tensors.mark_written(args[position] for position in self.signature.written)

    def _fallback(self, status: int) -> Callable[..., Any] | None:
        return self._on_overlap if self.failures[status - 1].is_overlap else None

    def _failure_handler(self, status: int, call: int, device: int) -> Callable[..., Any]:
        """What the stub calls, with the call's arguments, once the compiled code has failed."""
        entry, details = self._rebuilt.get(device, self), _Call.from_address(call)[CallWord.DETAILS :]

        def fail(*args: Any) -> NoReturn:
            __tracebackhide__ = True
            entry._mark_written(args, status)
            raise entry._error(status, details, describe_all(args), device)

        return entry._fallback(status) or fail

    def _error(self, status: int, details: Sequence[int], arguments: Sequence[object], device: int) -> TirError:
        failure = self.failures[status - 1]
        match failure.kind:
            case FailureKind.ARGUMENT:
                return self.signature.argument_error(failure, details, arguments, device)
            case FailureKind.DRIVER:
                return TirError(
                    f"{failure.text.format(*details[1:])}: {self._device.explain(details[0])}", failure.span
                )
            case FailureKind.DETAILED | FailureKind.DEFERRED:
                return TirError(failure.text.format(*details), failure.span)
        return TirError(failure.text, failure.span)


def host_function(function: Callable[..., Any]) -> HostFunction | None:
    """The function behind a builtin that `fastest_path` has made. None for any other callable."""
    context = getattr(function, "__self__", None)
    return context[1] if isinstance(context, tuple) else None


def _decode_result(kind: ResultKind, word: int) -> int | float | bool | None:
    if kind is ResultKind.FLOAT:
        return float(struct.unpack("d", struct.pack("q", word))[0])
    return {ResultKind.SIGNED: word, ResultKind.UNSIGNED: word % 2**64, ResultKind.BOOL: bool(word)}.get(kind)
