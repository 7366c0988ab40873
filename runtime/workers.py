"""Calls in other processes, for building a fusion's kernels or a tuner's candidates in parallel.

`multiprocessing` would run the user's script again, or fork a process that uses CUDA. loky does neither, but it takes
0.46 s of CPU time to start two workers and its resource trackers, where this takes 0.07 s, and it cannot start from a
daemonic process, such as a worker of Dask or of a DataLoader.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tir.runtime.processor import usable_cores

Result = TypeVar("Result")

_MAX_WORKERS = 16
_TIMEOUT_SECONDS = 600
_PROGRAM = """
import pickle, sys
function, jobs = pickle.load(sys.stdin.buffer)
results = []
for args in jobs:
    try:
        results.append(function(*args))
    except Exception:
        results.append(None)
sys.stdout.buffer.write(pickle.dumps(results))
"""


def worker_count() -> int:
    return min(usable_cores(), _MAX_WORKERS) if sys.executable and not getattr(sys, "frozen", False) else 0


def in_workers(
    function: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], meanwhile: Callable[[], object]
) -> list[Result | None]:
    """The jobs are dealt out round-robin, so that no core starts Python twice. This process runs `meanwhile`.

    A job that fails gives None. The caller then does it itself, and so gets the error with its own lines.
    """
    count = max(min(worker_count(), len(jobs)), 1)
    results: list[Result | None] = [None] * len(jobs)
    with ThreadPoolExecutor(count) as pool:
        replies = [pool.submit(_reply_to, pickle.dumps((function, jobs[at::count]))) for at in range(count)]
        meanwhile()
    for at, reply in enumerate(replies):
        with contextlib.suppress(OSError, subprocess.SubprocessError, pickle.UnpicklingError):
            results[at::count] = pickle.loads(reply.result())
    return results


def _reply_to(request: bytes) -> bytes:
    command = [sys.executable, "-P", "-c", _PROGRAM]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # A pipe would be fed in small pieces, each of which waits for the GIL while this process is busy.
    with tempfile.TemporaryFile() as file:
        file.write(request)
        file.seek(0)
        return subprocess.check_output(
            command, stdin=file, stderr=subprocess.DEVNULL, env=environment, timeout=_TIMEOUT_SECONDS
        )
