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
from pathlib import Path
from typing import Any, TypeVar

from tir.runtime.processor import usable_cores

Result = TypeVar("Result")

_MAX_WORKERS = 16
_TIMEOUT_SECONDS = 600
# To create a job's file is to claim the job.
_PROGRAM = """
import contextlib, pathlib, pickle, sys
folder = pathlib.Path(sys.argv[1])
for number, job in enumerate(pickle.loads((folder / "jobs").read_bytes())):
    with contextlib.suppress(Exception), (folder / str(number)).open("xb") as file:
        function, args = pickle.loads(job)
        file.write(pickle.dumps(function(*args)))
"""


def worker_count() -> int:
    return min(usable_cores(), _MAX_WORKERS) if sys.executable and not getattr(sys, "frozen", False) else 0


def in_workers(
    function: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], meanwhile: Callable[[], object]
) -> list[Result | None]:
    """Each process takes the next job whenever it is free, so the longest should come first.

    This one takes jobs too, while the workers are still starting, and then runs `meanwhile`. A job that fails gives
    None. The caller then does it itself, and so gets the error with its own lines.
    """
    count = max(min(worker_count(), len(jobs)) - 1, 1)
    with tempfile.TemporaryDirectory(prefix="tir-") as folder:
        Path(folder, "jobs").write_bytes(pickle.dumps([pickle.dumps((function, each)) for each in jobs]))
        with ThreadPoolExecutor(count) as pool:
            for _ in range(count):
                pool.submit(_run_worker, folder)
            own = _take_jobs(function, jobs, folder)
            meanwhile()
        return [own[at] if at in own else _result(Path(folder, str(at))) for at in range(len(jobs))]


def _take_jobs(function: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], folder: str) -> dict[int, Result]:
    results = {}
    for number, args in enumerate(jobs):
        with contextlib.suppress(Exception):
            Path(folder, str(number)).touch(exist_ok=False)
            results[number] = function(*args)
    return results


def _run_worker(folder: str) -> None:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, nothing = [sys.executable, "-P", "-c", _PROGRAM, folder], subprocess.DEVNULL
    subprocess.call(command, stdin=nothing, stdout=nothing, stderr=nothing, env=environment, timeout=_TIMEOUT_SECONDS)


def _result(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
