"""What the names in a script mean."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from tir.errors import TirError, did_you_mean
from tir.ir import Buffer, BufferLoad, Var


class Dialect(Enum):
    """What `name = value` means in a function. The rest of the language is the same in all three, or nearly."""

    SCRIPT = auto()  # A let, or a mutable scalar if the name is assigned again.
    JIT = auto()  # The same, but a Python number stays one unless a run-time loop or branch assigns the name.
    TILE = auto()  # As in TileLang: Python values stay Python values, and only `T.alloc_var` makes a mutable scalar.


class Binding(NamedTuple):
    value: Any
    is_variable: bool = False  # A scalar that a later `name = ...` assigns to.
    is_bare_number: bool = False  # Its type was guessed from a Python number.
    is_rebound: bool = False  # By an `=` of the tile dialect, which cannot reach the enclosing scopes.
    is_lost: bool = False  # An inner scope has rebound it, so that Python would now give that scope's value.


@dataclass
class ElementReference:
    """What a name means that stands for an element, so that assigning to the name stores."""

    element: BufferLoad


@dataclass
class Pinned:
    """A symbol that every definition under its name defines again. Only ill-formed IR is printed with these."""

    symbol: Var | Buffer


def pinned_in(names: Mapping[str, Any]) -> list[Var | Buffer]:
    return [value.symbol for value in names.values() if isinstance(value, Pinned)]


class Names:
    """The names bound in each open scope, and behind them those of the enclosing Python."""

    def __init__(
        self, outer: Mapping[str, Any], scopes: Iterable[dict[str, Binding]] = (), dialect: Dialect = Dialect.SCRIPT
    ) -> None:
        self.outer, self.dialect = outer, dialect
        self.scopes: list[dict[str, Binding]] = [*scopes, {}]
        self.taken_from_outer: set[str] = set()
        self._ended: set[str] = set()

    @contextmanager
    def scope(self, is_statement: bool = True) -> Iterator[dict[str, Binding]]:
        self.scopes.append({})
        try:
            yield self.scopes[-1]
        finally:
            ended = self.scopes.pop()
            if is_statement:
                self._ended.update(ended)

    def bind(self, name: str, binding: Binding) -> None:
        self.scopes[-1][name] = binding

    def find(self, name: str) -> Binding | None:
        """The binding that the script itself has made, if one is in scope."""
        for scope in reversed(self.scopes):
            binding: Binding | None = scope.get(name)
            if binding is not None:
                return binding
        return None

    def lookup(self, name: str) -> Any:
        if binding := self.find(name):
            if binding.is_lost:
                message = f"`{name}` is immutable, so what a loop or a branch has assigned to it does not reach here"
                raise TirError(message, hint=f"declare it as `{name} = T.alloc_var(dtype, init)`")
            return binding.value
        if name in self._ended and not isinstance(self.outer.get(name), Pinned):
            first = f"`{name} = T.alloc_var(dtype)`" if self.dialect is Dialect.TILE else f"`{name}`"
            hint = f"initialize {first} before the `if`, loop or `with`, and assign to it inside"
            raise TirError(f"`{name}` is out of scope here", hint=hint)
        if name in self.outer:
            self.taken_from_outer.add(name)
            return self.outer[name]
        known = [*(each for scope in self.scopes for each in scope), *self.outer]
        raise TirError(f"`{name}` is not defined", hint=did_you_mean(name, known))


def name_symbol(value: object, name: str) -> None:
    """Give a variable or a buffer its name if it has none yet."""
    if isinstance(value, Var | Buffer) and not value.name:
        object.__setattr__(value, "name", name)
        if isinstance(value, Buffer):
            name_symbol(value.data.at(value), name)
