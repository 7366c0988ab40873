"""Keeping Python's garbage collector from taking a tenth of the time of a build.

The compiler makes millions of nodes, and few cycles. At the usual thresholds that sets off one full collection after
another, each of which goes through all that the process holds, such as torch and a model.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 200_003  # Of new objects. No program would choose this very number.


@contextmanager
def fewer_collections() -> Iterator[None]:
    """The threshold is the process's, so the thread that has raised it puts it back, unless it has changed since."""
    usual, *older = gc.get_threshold()
    if is_ours := 0 < usual < _THRESHOLD:
        gc.set_threshold(_THRESHOLD, *older)
    try:
        yield
    finally:
        if is_ours and gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(usual)
