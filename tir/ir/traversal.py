"""Visiting and rewriting, derived from the nodes' field declarations."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar, overload

from tir.ir import tiles  # noqa: F401  A visitor's table is made from the node classes that exist when it is defined.
from tir.ir.buffer import Buffer
from tir.ir.expr import Expr, Var
from tir.ir.function import as_attribute
from tir.ir.node import N, NODE_CLASSES, NODE_IN_ATTRIBUTE, Attribute, Field, Holds, Node, family_of, nodes_in
from tir.ir.stmt import Seq, Stmt

Symbol: TypeAlias = Var | Buffer
S = TypeVar("S", Var, Buffer)
F = TypeVar("F", bound=Callable[..., Any])

_SYMBOLS = Var.bit | Buffer.bit
# Python 3.11 takes as long to look up an enum's member as to call a function.
_NODE, _NODES = Holds.NODE, Holds.NODES


def children(node: Node, field: Field) -> Sequence[Any]:
    """The nodes that one field of `node` holds."""
    value = getattr(node, field.name)
    if field.holds is _NODE:
        return () if value is None else (value,)
    return value if field.holds is _NODES else nodes_in(value) if node.kinds & NODE_IN_ATTRIBUTE else ()


def walk(root: Node, *classes: type[N]) -> Iterator[N]:
    """Each node of the given classes in `root`, parents first. Variables and buffers come where they are used."""
    if not classes:
        raise TypeError("walk needs the classes of the nodes to find")
    wanted = family_of(classes)
    pending = [root] if root.kinds & wanted else []
    while pending:
        node = pending.pop()
        if node.bit & wanted:
            yield node  # type: ignore[misc]
        if node.node_count > 1 or node is root:  # Not a leaf, nor a buffer where it is used.
            node._push_parts(pending, wanted)


@functools.cache
def _method_names(kind: type[Node]) -> list[str]:
    """Those that may handle a class, the most specific first."""
    bases = [base.__name__ for base in kind.__mro__ if issubclass(base, Node)]
    return ["visit_" + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in bases]


def passes_through(method: F) -> F:
    """Mark a method that only keeps track of where it is, so that a subtree with no other work can be skipped."""
    method.passes_through = True  # type: ignore[attr-defined]
    return method


class _Dispatcher:
    """Finds `visit_buffer_store` for a BufferStore, or else `visit_stmt`, and knows which subtrees to skip."""

    _methods: ClassVar[dict[type[Node], Callable[..., Any]]] = {}
    _handled: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        defined = {name for base in cls.__mro__ for name in vars(base) if name.startswith("visit_")}
        unknown = defined - {"visit_children"}
        cls._methods, cls._handled = {}, 0
        for kind in NODE_CLASSES.values():
            if not defined.isdisjoint(names := _method_names(kind)):  # type: ignore[arg-type]
                unknown.difference_update(names)
                method = cls._methods[kind] = getattr(cls, next(filter(defined.__contains__, names)))
                cls._handled |= 0 if hasattr(method, "passes_through") else kind.bit
        if unknown := unknown.intersection(vars(cls)):
            raise TypeError(f"{cls.__name__}.{min(unknown)} names no node class")


class Visitor(_Dispatcher):
    """Reads IR from the top down.

    Define `visit_for`, `visit_buffer_load` and so on; call `visit_children` in them to go further down.
    """

    def visit(self, node: Node) -> None:
        if node.kinds & self._handled:
            method = self._methods.get(type(node))
            if method:
                method(self, node)
            elif type(node) is not Buffer:
                self.visit_children(node)

    def visit_children(self, node: Node) -> None:
        node._visit_children(self)

    def define(self, symbol: Symbol, binder: Node) -> None:
        """Called where `binder` defines a variable or a buffer."""
        if isinstance(symbol, Buffer):
            self.visit_children(symbol)


class ScopeVisitor(Visitor):
    """A visitor that knows which variables and buffers are defined at each point."""

    def __init__(self) -> None:
        self.in_scope: dict[Symbol, Node] = {}  # With their binders, oldest first.
        self.site: Node | None = None  # The innermost node with a source position.

    def visit_children(self, node: Node) -> None:
        depth, site = len(self.in_scope), self.site
        if node.span:
            self.site = node
        node._visit_children(self)
        self.site = site
        while node.is_scope and len(self.in_scope) > depth:
            self.in_scope.popitem()

    def define(self, symbol: Symbol, binder: Node) -> None:
        super().define(symbol, binder)
        self.in_scope.setdefault(symbol, binder)

    def visit_var(self, symbol: Symbol) -> None:
        if symbol not in self.in_scope:
            self.use_undefined(symbol)

    visit_buffer = visit_var

    def use_undefined(self, symbol: Symbol) -> None:
        """Called for each use of a symbol that is not in scope."""


class Rewriter(_Dispatcher):
    """Rebuilds IR from the top down, and returns unchanged nodes as they are.

    Define `visit_for`, `visit_buffer_load` and so on to return the replacement; `visit_children` gives the node
    with its children rewritten. A statement may be replaced by a sequence, which is spliced into its parent.
    """

    def __init__(self) -> None:
        self._wanted = self._handled
        self.replacements: dict[Symbol, Any] = {}

    def replace_uses(self, symbol: Symbol, replacement: Expr | Buffer) -> None:
        """From now on, put `replacement` wherever `symbol` is used."""
        self.replacements[symbol] = replacement
        self._wanted |= _SYMBOLS

    @overload
    def visit(self, node: Seq) -> Seq: ...
    @overload
    def visit(self, node: Stmt) -> Stmt: ...
    @overload
    def visit(self, node: Expr) -> Expr: ...
    @overload
    def visit(self, node: N) -> N: ...
    def visit(self, node: Any) -> Any:
        if not node.kinds & self._wanted:
            return node
        if node.bit & _SYMBOLS and node in self.replacements:
            return self.replacements[node]
        method = self._methods.get(type(node))
        if method is None:
            return node if node.bit & _SYMBOLS else self.visit_children(node)
        result = method(self, node)
        return result if result is node else _inherit_position(result, node)

    def visit_children(self, node: N) -> N:
        return node._rewrite_children(self)

    def define(self, symbol: S) -> S:
        """The symbol to define in place of `symbol`. If a buffer's layout changes, its uses follow."""
        if isinstance(symbol, Var):
            return symbol
        rebuilt = self.visit_children(symbol)
        if rebuilt is symbol:
            self.replacements.pop(symbol, None)
        else:
            self.replace_uses(symbol, rebuilt)
        return rebuilt

    def rewrite_attribute(self, value: Attribute) -> Attribute:
        if not nodes_in(value):
            return value
        if isinstance(value, dict):
            return {key: self.rewrite_attribute(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(self.rewrite_attribute(item) for item in value)
        return as_attribute(self.visit(value))


def _inherit_position(new: Any, old: Node) -> Any:
    if isinstance(new, Seq):
        for stmt in new:
            stmt.at(old)
    return new if isinstance(new, Var) else new.at(old)


Handlers: TypeAlias = Mapping[type[Any], Callable[[Any], Node]]


class _BottomUp(Rewriter):
    def __init__(self, handlers: Handlers) -> None:
        super().__init__()
        self._handlers = handlers
        self._wanted = self._targets = family_of(handlers)

    def visit(self, node: Any) -> Any:
        if not node.kinds & self._wanted:
            return node
        if not node.bit & _SYMBOLS:
            new = node._rewrite_children(self)
        elif (new := self.replacements.get(node, node)) is not node:
            return new
        if node.bit & self._targets:
            new = next(self._handlers[cls] for cls in type(node).__mro__ if cls in self._handlers)(new)
        return node if new is node else _inherit_position(new, node)


@overload
def rewrite(node: Seq, handlers: Handlers) -> Seq: ...
@overload
def rewrite(node: Stmt, handlers: Handlers) -> Stmt: ...
@overload
def rewrite(node: Expr, handlers: Handlers) -> Expr: ...
@overload
def rewrite(node: N, handlers: Handlers) -> N: ...
def rewrite(node: Any, handlers: Handlers) -> Any:
    """Replace each node of a class in `handlers` by what its handler returns, children first."""
    return _BottomUp(handlers).visit(node)


@overload
def substitute(node: Expr, replacements: Mapping[Any, Expr | Buffer]) -> Expr: ...
@overload
def substitute(node: N, replacements: Mapping[Any, Expr | Buffer]) -> N: ...
def substitute(node: Any, replacements: Mapping[Any, Expr | Buffer]) -> Any:
    """Replace the uses of variables and buffers that are defined outside `node`."""
    if not replacements or node.bit & _SYMBOLS:
        return replacements.get(node, node)
    rewriter = Rewriter()
    if isinstance(node, Expr):
        rewriter.replacements = replacements  # type: ignore[assignment]
    else:
        rewriter.replacements = dict(replacements)  # It grows with each buffer whose layout changes.
    rewriter._wanted = _SYMBOLS
    return rewriter.visit(node)


class Renamer(Rewriter):
    """Gives new symbols to the definitions that `needs_new` picks, and to their uses."""

    def __init__(self) -> None:
        super().__init__()
        self._wanted = _SYMBOLS
        self._hidden: list[tuple[Symbol, Any]] = []

    def needs_new(self, symbol: Symbol) -> bool:
        return True

    def define(self, symbol: S) -> S:
        new = self.visit_children(symbol)
        if self.needs_new(symbol) and new is symbol:
            new = symbol.copy()
        self._hidden.append((symbol, self.replacements.get(symbol, symbol)))
        self.replacements[symbol] = new
        return new

    def visit_children(self, node: N) -> N:
        depth = len(self._hidden)
        result = node._rewrite_children(self)
        while node.is_scope and len(self._hidden) > depth:
            symbol, outer = self._hidden.pop()
            self.replacements[symbol] = outer
        return result


def with_fresh_symbols(node: N, replacements: Mapping[Any, Expr | Buffer] | None = None) -> N:
    """A copy of `node` that shares none of its definitions with it, and has `replacements` for free symbols."""
    renamer = Renamer()
    renamer.replacements.update(replacements or {})
    return renamer.visit(node)
