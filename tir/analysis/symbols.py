"""Which variables and buffers a piece of IR uses without defining them, and which it defines."""

from collections.abc import Iterable, Iterator, Sequence

from tir.ir import Bind, Buffer, Expr, For, Node, ScopeVisitor, Symbol, Var, walk
from tir.ir.node import NODE_CLASSES, Role
from tir.ir.traversal import children

_BINDERS = {
    cls: [field for field in cls.fields if field.role is Role.BINDS] for cls in NODE_CLASSES.values() if cls.is_binder
}


def variables(*exprs: Expr) -> set[Var]:
    """The variables that the expressions mention. Test it for membership, and don't rely on its order."""
    return {var for expr in exprs for var in walk(expr, Var)}


def variables_through_lets(exprs: Iterable[Expr], lets: Sequence[tuple[Var, Expr]]) -> set[Var]:
    """Those that they depend on, also by way of the `lets`, which are listed from the outside in."""
    found = variables(*exprs)
    for var, value in reversed(lets):
        if var in found:
            found |= variables(value)
    return found


def stepped_variable(loop: For) -> Bind | None:
    """A loop with a step counts in a variable that is nowhere in the source, and starts with a let of the user's."""
    first = next(iter(loop.body), None)
    return first if loop.var.span is None and isinstance(first, Bind) and loop.var in variables(first.value) else None


class _FreeSymbols(ScopeVisitor):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Symbol, None] = {}

    def use_undefined(self, symbol: Symbol) -> None:
        self.found[symbol] = None


def free_symbols(node: Node) -> list[Symbol]:
    """The variables and buffers that `node` takes from outside, in the order of their first use."""
    finder = _FreeSymbols()
    finder.visit(node)
    return list(finder.found)


def free_vars(node: Node) -> list[Var]:
    """The variables that `node` takes from outside, with those that its free buffers are made of."""
    return variables_of(free_symbols(node))


def variables_of(symbols: Iterable[Symbol]) -> list[Var]:
    """The variables among them, and those that the buffers among them are made of."""
    found: dict[Var, None] = {}
    for symbol in symbols:
        parts = (symbol.data, *symbol.layout) if isinstance(symbol, Buffer) else (symbol,)
        found.update((var, None) for part in parts for var in free_symbols(part) if isinstance(var, Var))
    return list(found)


def definitions(node: Node) -> Iterator[tuple[Symbol, Node]]:
    """Everything that is defined anywhere in `node`, with the node that defines it."""
    for binder in walk(node, *_BINDERS):
        for field in _BINDERS[type(binder)]:
            for symbol in children(binder, field):
                yield symbol, binder


def defined_symbols(node: Node) -> dict[Symbol, Node]:
    return dict(definitions(node))
