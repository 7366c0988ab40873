"""The path of a warm call: Python that is generated for each signature, with no loop and no binding of arguments."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tir.errors import TirError, did_you_mean
from tir.script.eager import Returned
from tir.tools.jit.keys import MISSING, UNKEYED, Readers, readers

_MAX_LAUNCHES = 4096  # Each shape has one, so a program with dynamic sizes could make them without end.

# Takes the values of all the dispatcher's parameters, with `MISSING` for those that are left out.
Launch = Callable[..., Any]
Miss = Callable[[dict[str, Any], tuple[Any, ...], dict[str, Any]], Any]

_DISPATCHER = """
def _tir_key({names}):
    return {key}

def _tir_call({positional} *_tir_more, {keyword_only} **_tir_extra):
    try:
        _tir_launch = None if _tir_more or _tir_extra else _tir_launches[{key}]
    except _tir_errors:  # The slow path names whatever is wrong.
        _tir_launch = None
    if _tir_launch is None:
        return _tir_miss(({names}), _tir_more, _tir_extra)
    return _tir_launch({names})
"""


class CallDispatcher:
    """`call` finds the launch that was remembered for arguments of the same keys, and calls `miss` if there is none.

    `miss` gets the named arguments that are given, and the surplus positional and keyword ones.
    """

    def __init__(
        self, positional: Sequence[str], keyword_only: Sequence[str], run_time: Collection[str], miss: Miss,
        static: Readers,
    ) -> None:  # fmt: skip
        self.names, self._positional, self._miss = (*positional, *keyword_only), positional, miss
        self._launches: dict[Any, Launch] = {}
        self._reads_strides = self._reads_integers = False
        tables = {name: "_tir_run_time" if name in run_time else "_tir_static" for name in self.names}
        text = _DISPATCHER.format(
            names="".join(f"{name}, " for name in self.names),
            positional="".join(f"{name}=_tir_missing, " for name in positional),
            keyword_only="".join(f"{name}=_tir_missing, " for name in keyword_only),
            key="(" + "".join(f"{table}[_tir_type({name})]({name}), " for name, table in tables.items()) + ")",
        )
        self._globals: dict[str, Any] = {
            "_tir_launches": self._launches, "_tir_miss": self._missed, "_tir_missing": MISSING, "_tir_type": type,
            "_tir_errors": Exception, "_tir_static": static, "_tir_run_time": readers("shape", "types"),
        }  # fmt: skip
        exec(_compiled(text), self._globals)
        self.call: Callable[..., Any] = self._globals["_tir_call"]

    def _missed(self, values: Sequence[Any], more: tuple[Any, ...], extra: dict[str, Any]) -> Any:
        return self._miss({n: v for n, v in zip(self.names, values, strict=True) if v is not MISSING}, more, extra)

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Any], tuple[Any, ...], dict[str, Any]]:
        """The arguments as `miss` would get them."""
        given = dict(zip(self._positional, args, strict=False))
        for name in given.keys() & keywords.keys():
            raise TirError(f"`{name}` is given twice, by position and by keyword")
        given |= {name: value for name, value in keywords.items() if name in self.names}
        extra = {name: value for name, value in keywords.items() if name not in self.names}
        return given, tuple(args[len(self._positional) :]), extra

    def refuse_surplus(self, subject: str, more: Sequence[Any], extra: Collection[str]) -> None:
        listed = f"it takes {', '.join(self.names) or 'none'}"
        if more:
            count = len(self._positional)
            raise TirError(f"`{subject}` takes {count} arguments by position, but got {count + len(more)}", hint=listed)
        for name in extra:
            raise TirError(f"`{subject}` has no parameter `{name}`", hint=did_you_mean(name, self.names) or listed)

    def values(self, given: Mapping[str, Any]) -> list[Any]:
        return [given.get(name, MISSING) for name in self.names]

    def remember(self, given: Mapping[str, Any], launch: Launch, strides: bool = False, integers: bool = False) -> None:
        """`strides` and `integers` say that the launch also depends on those of the run-time arguments."""
        if strides:
            self._reads_strides = True
        if integers:
            self._reads_integers = True
        table = readers("strides" if self._reads_strides else "shape", "integers" if self._reads_integers else "types")
        self._globals["_tir_run_time"] = table
        key = self._globals["_tir_key"](*self.values(given))
        if len(self._launches) >= _MAX_LAUNCHES:
            self._launches.clear()
        # Another thread may have put back a table that reads less, under which this launch must not be found.
        if self._globals["_tir_run_time"] is table and not any(part is UNKEYED for part in key):
            self._launches[key] = launch


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> Any:
    return compile(text, "<tir.jit>", "exec")


def make_launch(
    function: Callable[..., Any], count: int, operands: Sequence[int | Callable[[], Any]], returned: Returned,
    recover: Callable[..., Any],
) -> Launch:  # fmt: skip
    """A function of `count` values. Each operand is the position of one, or a function that makes it for each call.

    If `function` raises a TirError, `recover` is called in its place, with the error before the operands.
    """
    makers = {f"make{at}": each for at, each in enumerate(operands) if not isinstance(each, int)}
    names = [f"value{each}" if isinstance(each, int) else f"made{at}" for at, each in enumerate(operands)]

    def text_of(result: Returned) -> str:
        if isinstance(result, tuple):
            return "(" + "".join(f"{text_of(each)}, " for each in result) + ")"
        return "None" if result is None else names[result]

    lines = [f"def launch({', '.join(f'value{at}' for at in range(count))}):"]
    lines += [f"made{name.removeprefix('make')} = {name}()" for name in makers]
    listed = ", ".join(names)
    lines += [f"try: result = function({listed})", f"except TirError as error: result = recover(error, {listed})"]
    lines += [f"return {'result' if returned is None else text_of(returned)}"]
    namespace: dict[str, Any] = {"function": function, "recover": recover, "TirError": TirError, **makers}
    exec(_compiled("\n    ".join(lines)), namespace)
    launch: Launch = namespace.pop("launch")
    return launch


class Dispatched:
    """What is called through a `CallDispatcher`, and inside torch.compile as a custom op."""

    _call: Callable[..., Any]

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from tir.tools.jit import in_torch

            return in_torch.trace(self, args, keywords)
        try:
            return self._call(*args, **keywords)
        except TirError as error:
            raise error.with_traceback(None) from error.__cause__
