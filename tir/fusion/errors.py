"""The errors of a definition or of its inputs."""

import contextlib
import inspect
import linecache
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from tir.errors import Source, Span, TirError


class FusionError(TirError, RuntimeError):
    """Programs written for nvFuser catch a RuntimeError."""


class CaptureError(FusionError):
    """A run cannot be captured in a CUDA graph. It has launched nothing."""


class DataError(FusionError):
    """A kernel has met an index outside its axis, or an integer divisor of zero."""


class NoDefinitionError(FusionError, NotImplementedError):
    pass


class Origin(NamedTuple):
    """The user's call that made a node. In a `with` statement, it is blamed for the errors that have no line."""

    op: str
    file: str
    line: int

    @staticmethod
    def of_caller(op: str) -> "Origin":
        if blamed := _blamed.get():
            return blamed
        frame = inspect.currentframe()
        assert frame is not None
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tir.fusion.", "tir.errors")):
            frame = frame.f_back
        return Origin(op, frame.f_code.co_filename, frame.f_lineno)

    @property
    def span(self) -> Span:
        return Span(Source(self.file, linecache.getlines(self.file)), self.line, 0, None)

    def __enter__(self) -> "Origin":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TirError) and not error.span:
            raise FusionError(f"{self.op}: {error.message}", self, error.hint) from None


_blamed: ContextVar[Origin | None] = ContextVar("blamed", default=None)


@contextlib.contextmanager
def blamed_on(origin: Origin) -> Iterator[None]:
    """For a definition that is written for the user, from a program of theirs."""
    token = _blamed.set(origin)
    try:
        yield
    finally:
        _blamed.reset(token)


def require(condition: object, message: str, hint: str | None = None) -> None:
    if not condition:
        raise FusionError(message, hint=hint)
