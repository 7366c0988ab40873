"""Errors that a user can cause, and the source positions that they show."""

import difflib
import functools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from tir.recursion import room_to_recurse

_EXCERPT_WIDTH = 110


class Source(NamedTuple):
    """A file or a text that script was read from."""

    name: str
    lines: Sequence[str]


class Span(NamedTuple):
    """A range of columns in one line. As in Python's `ast`, lines count from 1 and columns are UTF-8 offsets."""

    source: Source
    line: int
    start: int
    end: int | None

    def excerpt(self) -> str:
        """The position, the text of the line, and carets under the span."""
        place = f"  {self.source.name}:{self.line}"
        if not 0 < self.line <= len(self.source.lines):
            return place
        raw = self.source.lines[self.line - 1].rstrip().encode(errors="replace")
        before, marked, after = (
            part.decode(errors="replace").replace("\t", " ")
            for part in (raw[: self.start], raw[self.start : self.end], raw[self.end :] if self.end else b"")
        )
        before = before.lstrip()
        if len(before + marked + after) > _EXCERPT_WIDTH:
            before = before if len(before) <= 30 else "..." + before[-27:]
            marked = marked[: _EXCERPT_WIDTH - len(before)]
            after = after[: _EXCERPT_WIDTH - len(before + marked)] + "..."
        carets = " " * _columns(before) + "^" * max(1, _columns(marked))
        return f"{place} | {before}{marked}{after}\n{' ' * _columns(place)} | {carets}"


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


class Located(Protocol):
    @property
    def span(self) -> Span | None: ...


class TirError(Exception):
    """The base of every error that a user can cause. It shows the user's line where there is one."""

    is_placed = False  # The parser has pointed it at its cause, and the expressions around that leave it alone.

    def __init__(self, message: str, at: Located | Span | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span: Span | None = at if at is None or isinstance(at, Span) else at.span
        self.hint = hint

    def __str__(self) -> str:
        lines = [self.message, *self.excerpts()]
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)

    def excerpts(self) -> list[str]:
        """What is shown between the message and the hint."""
        return [self.span.excerpt()] if self.span else []

    def __reduce__(self) -> tuple[object, ...]:
        # An error comes back from a worker process by pickle. The constructors of subclasses take other arguments.
        return _blank_error, (type(self), self.args), vars(self)


def _blank_error(kind: type[TirError], args: tuple[object, ...]) -> TirError:
    return kind.__new__(kind, *args)


class ScheduleError(TirError):
    """A schedule primitive that was refused, and has changed nothing."""


class PerformanceWarning(UserWarning):
    """A program is built as written, but will be far slower than its size suggests."""


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str | None:
    close = difflib.get_close_matches(name, [each for each in known if not each.startswith("_")], n=1, cutoff=0.7)
    return f"did you mean `{prefix}{close[0]}`?" if close else None


P = ParamSpec("P")
R = TypeVar("R")


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Mark an entry point of the compiler: it has room to recurse, and its TirErrors show no compiler frames."""

    @functools.wraps(function)
    def enter(*args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True  # Read by pytest and IPython.
        try:
            with room_to_recurse:
                return function(*args, **kwargs)
        except TirError as error:
            raise error.with_traceback(None) from error.__cause__
        except RecursionError:
            hint = "name parts of its longest expressions, or build it outside torch.compile"
            raise TirError("this program is nested too deeply for Python's stack", hint=hint) from None
        except MemoryError:
            raise TirError("out of host memory") from None

    return enter
