"""Room on Python's stack for the passes, which recurse as deep as a program is nested.

`sys.setrecursionlimit` would give that room to every thread, and to the user's own Python, where recursion through C
then overflows the C stack. So the room goes into the count of the frames that the calling thread has left.
"""

import ctypes
import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Python's own parser accepts sums of a few thousand terms, and a pass takes several frames for each.
FRAMES_PER_LEVEL = 16
_ROOM = 100_000
_ROOM_ON_C_STACK = 4_000
# Python 3.12 and 3.13 count calls through C separately, and a pass that recurses in a generator makes one a level.
_ROOM_FOR_C_CALLS = 25_000

# The frames of ours that lie between a call in script and the macro or the lambda that it calls.
_OWN_FRAMES = 8


@functools.cache
def _c_stack_test() -> Callable[[], bool]:
    """Whether calls use the C stack, as they do while a tool such as TorchDynamo evaluates the frames (PEP 523)."""
    api, address = ctypes.pythonapi, ctypes.c_void_p
    if not hasattr(api, "_PyInterpreterState_GetEvalFrameFunc"):
        return lambda: True
    interpreter = ctypes.PYFUNCTYPE(address)(("PyInterpreterState_Get", api))
    evaluator_of = ctypes.PYFUNCTYPE(address, address)(("_PyInterpreterState_GetEvalFrameFunc", api))
    default = ctypes.cast(api._PyEval_EvalFrameDefault, address).value
    return lambda: bool(evaluator_of(interpreter()) != default)


def _counters() -> tuple[ctypes.c_int, ctypes.c_int]:
    """The frames and the C calls that this thread has left, in its PyThreadState.

    Their place differs between versions, but the limit lies between them. Without them, deep programs are refused.
    """
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    fields = (ctypes.c_int * 24).from_address(state)
    here, deeper = fields[:], next(map(operator.call, [lambda: fields[:]]))

    def counter(at: int) -> ctypes.c_int | None:
        is_counting = 0 < here[at] - deeper[at] < _OWN_FRAMES
        return ctypes.c_int.from_buffer(fields, at * ctypes.sizeof(ctypes.c_int)) if is_counting else None

    for at in range(len(fields) - 2):
        if here[at + 1] == sys.getrecursionlimit() and (frames := counter(at)) is not None:
            return frames, counter(at + 2) or ctypes.c_int()
    return ctypes.c_int(sys.getrecursionlimit()), ctypes.c_int()


class _Entry(NamedTuple):
    """An open `with`."""

    added: int  # To the frames left.
    allowance: int  # The frames that the user's Python has.
    has_room: bool
    c_calls: int  # All that have been added, here and further out.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames_left, self.c_calls_left = _counters()
        self.entered: list[_Entry] = []


_thread = _Thread()


class _Room:
    def _open(self, entry: _Entry) -> None:
        entered = _thread.entered
        _thread.c_calls_left.value += entry.c_calls - (entered[-1].c_calls if entered else 0)
        entered.append(entry)
        _thread.frames_left.value += entry.added

    def __exit__(self, *exception: object) -> None:
        entered = _thread.entered
        entry = entered.pop()
        _thread.c_calls_left.value -= entry.c_calls - (entered[-1].c_calls if entered else 0)
        _thread.frames_left.value -= entry.added


class _RoomToRecurse(_Room):
    """Gives the calling thread the frames that the deepest program needs."""

    def __enter__(self) -> None:
        left, entered = _thread.frames_left.value, _thread.entered
        if entered and entered[-1].has_room:
            return self._open(entered[-1]._replace(added=0))
        # Recursion that goes to and fro between the user's Python and ours must end too.
        allowance = min(entered[-1].allowance - 1, left + _OWN_FRAMES) if entered else left
        if allowance < _OWN_FRAMES:
            raise RecursionError("maximum recursion depth exceeded")
        frames, c_calls = (_ROOM_ON_C_STACK, 0) if _c_stack_test()() else (_ROOM, _ROOM_FOR_C_CALLS)
        return self._open(_Entry(frames, allowance, True, c_calls))


class UsualLimit(_Room):
    """For the user's own Python: the frames that it had when it called the compiler, and `extra` more."""

    def __init__(self, extra: int = 0) -> None:
        self._extra = extra

    def __enter__(self) -> None:
        left, entered = _thread.frames_left.value, _thread.entered
        allowance = entered[-1].allowance if entered else left
        extra = self._extra and min(self._extra, _ROOM_ON_C_STACK if _c_stack_test()() else _ROOM)
        self._open(_Entry(allowance + extra - left, allowance, False, 0))


room_to_recurse = _RoomToRecurse()
usual_limit = UsualLimit()


def reserves_stack(function: F) -> F:
    """Mark a long-running function that recurses a lot. A call of it costs some microseconds more.

    CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that the stack crosses into it, which
    a traversal does thousands of times. A frame of 256 KiB gets a chunk of 512 KiB, whose rest serves its callees.
    """
    function.__code__ = function.__code__.replace(co_stacksize=1 << 15)
    return function
