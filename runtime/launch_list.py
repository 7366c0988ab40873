"""Many compiled functions behind one call, with no Python between them.

Each function was built by itself, so that equal ones are built once and the rest in parallel. A list links them: it
checks its own arguments, and then fills in each function's argument records from those and enters its host code.
The numbers that it needs are named by their index in an array of values, which each call passes, so one list serves
many sizes. On a GPU, a long list soon replays its launches as a CUDA graph.
"""

import array
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tir.runtime import driver, jit, services
from tir.runtime.abi import (
    LAUNCHER_SYMBOL, REPLAY_HOOKS, REPLAY_SYMBOL, ArgumentWord, ReplayWord, ResultKind,
)  # fmt: skip
from tir.runtime.arguments import CPU, Array, from_words
from tir.runtime.cuda import CudaDevice, arch_of
from tir.runtime.device import Device, Session
from tir.runtime.entry import Compiled, HostFunction, host_function
from tir.runtime.signature import NOT_OVERLAP, Failure, FailureKind, Signature

OWN_ARGUMENTS = 2  # The addresses of the program and of the values come before the caller's arguments.

_MIN_REPLAYED = 4  # Of functions. Fewer are launched as fast as a graph is.
_PLAIN_CALLS = 2  # To make a graph takes as long as several calls, which a list that runs once or twice would lose.
_NODES_PER_FUNCTION = 16  # On average. A list that launches more kernels is not replayed.


class Check(NamedTuple):
    """The bits `mask` of a word of the list's argument records must equal a value."""

    word: int
    mask: int
    value: int


class Move(NamedTuple):
    """A word of a function's records is set to a value, plus a word of the list's records unless `origin` is -1."""

    word: int
    origin: int
    value: int


class Launch(NamedTuple):
    function: Callable[..., Any]  # Of a built module.
    argument_count: int
    moves: Sequence[Move]


def word_of(position: int, word: int) -> int:
    """Where a word of one of the caller's arguments is among the list's records."""
    return (OWN_ARGUMENTS + position) * ArgumentWord.SIZE + word


@functools.cache
def _launcher() -> jit.Library:
    return jit.Library(services.machine_code("launcher"), [LAUNCHER_SYMBOL])


class LaunchList:
    """`call(program, values, *arguments)` gives None, or True if the arguments do not fit and so nothing has run.

    They do not fit if a check fails, or if one of `written` overlaps another of `apart`. `like` is an array on the
    device and the stream at hand.
    """

    def __init__(
        self,
        argument_count: int,
        checks: Sequence[Check],
        apart: Sequence[int],
        written: Collection[int],
        launches: Sequence[Launch],
        like: Array,
    ) -> None:
        self._like, self._simulator = like, _Simulated()
        self._failures = [Failure(FailureKind.ARGUMENT, f"as planned, and {NOT_OVERLAP}", None)]
        self._callees: list[HostFunction] = []  # Their code stays loaded as long as they live.
        is_replayed = like.device != CPU and len(launches) >= _MIN_REPLAYED and driver.can_replay(like.device)
        self.replay = _Replay(len(launches)) if is_replayed else None
        linked = {each: self._link(each, count) for each, count in dict(each[:2] for each in launches).items()}
        words = [len(checks), *itertools.chain(*checks), len(apart)]
        words += [each for position in apart for each in (word_of(position, 0), position in written)]
        words.append(ctypes.addressof(self.replay.state) if self.replay else 0)
        words += [max((each.argument_count for each in launches), default=0) * ArgumentWord.SIZE, len(launches)]
        for function, _, moves in launches:
            words += [*linked[function], len(moves), 0, 0, *(each for move in moves for each in (*move, 0))]
        self._words = array.array("q", words)
        self.program = self._words.buffer_info()[0]
        device = Device() if like.device == CPU else CudaDevice(b"", arch_of(driver.capability(like.device)), [], [])
        positions = tuple(OWN_ARGUMENTS + each for each in written if launches)
        signature = Signature("launch list", ("",) * (OWN_ARGUMENTS + argument_count), ResultKind.NONE, positions)
        entry = HostFunction(
            signature,
            _launcher(),
            LAUNCHER_SYMBOL,
            self._failures,
            self._simulator if self._simulator.callbacks else device,
            on_overlap=lambda *arguments: True,
            for_arch=lambda arch: entry,
        )
        self.call = entry.fastest_path()

    def _link(self, function: Callable[..., Any], argument_count: int) -> tuple[int, int, int, int]:
        """The words of a launch that depend on its function alone."""
        earlier, entry = len(self._failures), host_function(function)
        if entry is None:
            self._failures.append(Failure(FailureKind.PLAIN, "the simulator has failed", None))
            return self._simulator.callback(function, argument_count), 0, 0, earlier
        entry, address, session = entry.loaded_for(self._like)
        self._callees.append(entry)
        self._failures += [_of_callee(entry.signature, each) for each in entry.failures]
        return address, session.table_address, self.replay.with_hooks(session) if self.replay else 0, earlier


@functools.cache
def _replayer() -> jit.Library:
    functions = {name: driver.address_of(name) for name in driver.REPLAY_FUNCTIONS}
    return jit.Library(services.machine_code("replayer"), [REPLAY_SYMBOL, *REPLAY_HOOKS.values()], functions)


class _Replay:
    """The memory that replayer.py works in for one list."""

    def __init__(self, function_count: int) -> None:
        with jit.lock:
            self._library = _replayer()
        max_nodes, self._tables = function_count * _NODES_PER_FUNCTION, list[Any]()
        self.state = state = (ctypes.c_int64 * (ReplayWord.NODES + 2 * max_nodes))()
        state[ReplayWord.RUN] = self._library.address(REPLAY_SYMBOL)
        state[ReplayWord.WAIT], state[ReplayWord.MAX_NODES] = _PLAIN_CALLS, max_nodes
        release = weakref.finalize(
            self, lambda: driver.destroy_graph(state[ReplayWord.GRAPH], state[ReplayWord.EXECUTABLE])
        )
        release.atexit = False

    def with_hooks(self, session: Session) -> int:
        """The address of a copy of its device table."""
        assert session.table is not None
        self._tables.append(table := type(session.table)(*session.table))
        for position, name in REPLAY_HOOKS.items():
            table[position] = self._library.address(name)
        return ctypes.addressof(table)


def _of_callee(signature: Signature, failure: Failure) -> Failure:
    """Its arguments are not the caller's, so the failure cannot show them."""
    if failure.kind is not FailureKind.ARGUMENT:
        return failure
    text = f"`{signature.name}` has refused its argument {failure.position + 1}, which must be {failure.text}"
    return Failure(FailureKind.PLAIN, text, failure.span)


class _Simulated(Device):
    """The functions of "cuda-sim" are called back in Python, so that each is held to the bounds of its own arrays."""

    has_native_path = False

    def __init__(self) -> None:
        self.callbacks: list[Any] = []
        self._thread = threading.local()

    def callback(self, function: Callable[..., Any], argument_count: int) -> int:
        def enter(call: int, records: int) -> int:
            words = (ctypes.c_int64 * ArgumentWord.SIZE * argument_count).from_address(records)
            try:
                function(*(from_words(each[:]) for each in words))
            except BaseException as error:  # ctypes would swallow it.
                self._thread.error = error
                return 1
            return 0

        self.callbacks.append(Compiled(enter))
        return ctypes.cast(self.callbacks[-1], ctypes.c_void_p).value or 0

    @contextmanager
    def session(self, arrays: Sequence[Array]) -> Iterator[Session]:
        yield Session(CPU)
        if error := vars(self._thread).pop("error", None):
            raise error
