"""Timing a call, on the CPU or on a GPU."""

import math
import numbers
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tir.codegen.module import Module
from tir.errors import TirError
from tir.ir import IRModule, PrimFunc
from tir.runtime.arguments import describe_all
from tir.tools.gpu import GpuStream, stream_of

_MIN_SAMPLES = 5
_WARM_UP_FRACTION = 0.2
_MIN_BATCH_SECONDS = 100e-6  # Beside this, reading the clock costs nothing.
_MIN_FLUSH_BYTES = 128 << 20
_FIRST_FLUSHES, _MAX_FLUSHES = 4, 64

Call = Callable[[], Any]


@dataclass(frozen=True, repr=False)
class Timing:
    """The seconds that one call took, in each of several measurements. As a float, it is the median."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def max(self) -> float:
        return max(self.samples)

    def __float__(self) -> float:
        return self.median

    def __repr__(self) -> str:
        spread = f"{_duration(self.min)} to {_duration(self.max)}"
        return f"{_duration(self.median)} (median of {len(self.samples)}, from {spread})"


def _duration(seconds: float) -> str:
    unit, size = next((each for each in (("s", 1), ("ms", 1e-3), ("us", 1e-6)) if seconds >= each[1]), ("ns", 1e-9))
    return f"{seconds / size:.{2 if seconds < 100 * size else 0}f} {unit}"


def benchmark(
    function: Callable[..., Any], *args: Any, seconds: float = 0.2, reset: Call | None = None,
    warmup: float | None = None, samples: int = _MIN_SAMPLES,
) -> Timing:  # fmt: skip
    """Time `function(*args)` for about `seconds`, and at least `samples` times. It is a module, or any callable.

    First it warms up for `warmup` seconds, or else for a fifth of `seconds`.
    With arrays on a GPU this is the device's time, with a cold L2 cache. Otherwise it is wall-clock time.
    `reset` runs before each call and is not timed: use it where a call changes what the next one reads.
    """
    __tracebackhide__ = True
    if isinstance(function, PrimFunc | IRModule) or not callable(function):
        raise TirError(f"cannot time a {type(function).__name__}", hint="pass what tir.build gives")
    if not (reset is None or callable(reset)):
        raise TirError(f"`reset` must be a function, not {reset!r}")
    check_seconds(seconds)
    check_seconds(warmup or 0, "warmup")
    if not isinstance(samples, numbers.Integral) or samples < 1:
        raise TirError(f"`samples` must be a positive integer, not {samples!r}")
    is_for_gpu = isinstance(function, Module) and function.target.split()[0] == "cuda"
    with stream_of(describe_all(args), is_for_gpu) as gpu:
        return Timing(tuple(clock_for(gpu).measure(function, args, seconds, reset, warmup, samples)))


def check_seconds(seconds: float, name: str = "seconds") -> None:
    if not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise TirError(f"`{name}` must be a finite number that is not negative, not {seconds!r}")


class Clock:
    """Times calls on the host."""

    def measure(
        self, function: Callable[..., Any], args: tuple[Any, ...], seconds: float, reset: Call | None,
        warmup: float | None = None, samples: int = _MIN_SAMPLES,
    ) -> list[float]:  # fmt: skip
        self._start()
        # The first call may load code, start threads or touch pages, and tells nothing of the others.
        self._sample(function, args, 1, reset)
        warmup = seconds * _WARM_UP_FRACTION if warmup is None else warmup
        usual = min(self._repeat(lambda: self._sample(function, args, 1, reset), warmup, 1))
        calls = 1 if reset else math.ceil(_MIN_BATCH_SECONDS / max(usual, 1e-8))
        return self._repeat(lambda: self._sample(function, args, calls, reset), seconds, samples)

    @staticmethod
    def _repeat(sample: Callable[[], float], seconds: float, min_samples: int) -> list[float]:
        samples: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(samples) < min_samples or time.perf_counter() < deadline:
            samples.append(sample())
        return samples

    def _start(self) -> None:
        pass

    def _sample(self, function: Callable[..., Any], args: tuple[Any, ...], calls: int, reset: Call | None) -> float:
        if reset:
            reset()
        iterations, start = range(calls), time.perf_counter()
        for _ in iterations:
            function(*args)
        return (time.perf_counter() - start) / calls


class _GpuClock(Clock):
    """Times single calls between two events, each behind a flush of the L2 cache.

    The flush also keeps the GPU busy while the host launches. If the GPU gets to the first event before the host is
    done, the time has the host's in it, so the flush is made longer.
    """

    def __init__(self, gpu: GpuStream) -> None:
        self._gpu, self._events = gpu, (gpu.event(), gpu.event())
        self._size = max(4 * gpu.l2_bytes, _MIN_FLUSH_BYTES)
        self._scratch = gpu.allocate(self._size)
        self._start()

    def _start(self) -> None:
        self._flushes, self._is_first = _FIRST_FLUSHES, True

    def _sample(self, function: Callable[..., Any], args: tuple[Any, ...], calls: int, reset: Call | None) -> float:
        gpu, (start, end) = self._gpu, self._events
        while True:
            if reset:
                reset()
            for _ in range(self._flushes):
                gpu.clear(self._scratch, self._size)
            gpu.record(start)
            function(*args)
            gpu.record(end)
            is_late = gpu.has_reached(start) and not self._is_first
            seconds, self._is_first = gpu.seconds_between(start, end), False
            # A call that waits for its own kernels is late behind any flush.
            if not is_late or self._flushes >= _MAX_FLUSHES:
                return seconds
            self._flushes *= 2


def clock_for(gpu: GpuStream | None) -> Clock:
    return _GpuClock(gpu) if gpu else Clock()
