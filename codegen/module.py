"""What a build gives."""

import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tir.codegen.artefact import Artefact, Recipe, to_bytes, write_file
from tir.errors import TirError
from tir.ir import Target
from tir.ir.function import UnknownFunctionError

# Pickles hold this name, and are read by other versions of tir, so it is part of the format.
_UNPICKLE = "tir.codegen.export:unpickle"


class Module:
    """Compiled functions. `module(...)` calls "main" or the only one, and `module["name"](...)` any of them.

    Arguments are arrays and scalars, in the order of the parameters. `host_source` is the LLVM IR, and
    `device_source` the CUDA text. `rules` names the automatic schedule that made each kernel or loop nest.
    """

    # With `__call__` as a slot, calling the module goes straight to native code, with no Python frame between.
    __slots__ = (
        "__call__", "__weakref__", "_artefact", "_functions", "_pickled", "_recipe", "device_source", "host_source",
        "rules", "target",
    )  # fmt: skip

    if TYPE_CHECKING:

        def __call__(self, *args: Any) -> Any: ...

    def __init__(self, functions: Mapping[str, Callable[..., Any]], recipe: Recipe, artefact: Artefact) -> None:
        self._functions, self._recipe, self._artefact, self._pickled = dict(functions), recipe, artefact, b""
        self.target = target_text(recipe.target)
        self.host_source, self.device_source = artefact.host_source, artefact.device_source
        self.rules = dict(artefact.rules)
        default = self._default()
        self.__call__ = _ambiguous(list(functions)) if default is None else default  # type: ignore[method-assign]

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write this module to one file, which `tir.load` reads. The file appears whole or not at all."""
        write_file(self._recipe, self._artefact, path)

    def __reduce__(self) -> tuple[Any, ...]:
        self._pickled = self._pickled or to_bytes(self._recipe, self._artefact)
        return pkgutil.resolve_name(_UNPICKLE), (self._pickled,)

    def _default(self) -> Callable[..., Any] | None:
        first, *others = self._functions.values()
        return self._functions.get("main", first if all(other is first for other in others) else None)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function = self._default() if name == "main" else self._functions.get(name)
        if function is None:
            raise UnknownFunctionError(name, list(self._functions))
        return function

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __repr__(self) -> str:
        return f"<tir module for {self.target}: {', '.join(self._functions)}>"


def recipe_of(module: Module) -> Recipe:
    return module._recipe


def written_by(module: Module) -> tuple[int, ...]:
    """The positions of the arrays that a call of `module` may write."""
    entries = module._artefact.entries
    return next((each for each in entries if each.signature.name == "main"), entries[0]).signature.written


def target_text(target: Target) -> str:
    """As `build` takes it: "cuda -arch=sm_80"."""
    return " ".join([target.kind, *(f"-{option}={value}" for option, value in target.options.items())])


def _ambiguous(names: list[str]) -> Callable[..., Any]:
    def refuse(*args: Any, **keywords: Any) -> None:
        raise TirError(
            f"this module has several functions, and none is `main`: {', '.join(names)}",
            hint=f'call module["{names[0]}"](...)',
        )

    return refuse
