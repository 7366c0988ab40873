"""How a node is declared.

A node's fields say everything once. Traversal, renaming, equality and scope checks all derive from them:

    var: Binds[Var]      defines a variable or a buffer
    body: Scoped[Seq]    sees what the node binds; the other fields are evaluated before it binds anything
    name: Label[str]     is for readers, and does not count in structural equality

What a node binds ends with the node if it has a `Scoped` field. Otherwise it lasts to the end of the
enclosing node that has one, which is how lets and allocations stand flat in a sequence.
"""

import dataclasses
import enum
import functools
import itertools
import operator
import types
import typing
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar, dataclass_transform

from tir.errors import Span, TirError


class Role(enum.IntEnum):
    """What a field is to its node, in the order in which traversals take the fields."""

    OPERAND = 0
    BINDS = 1
    SCOPED = 2
    LABEL = 3


class Holds(enum.Enum):
    DATA = enum.auto()
    NODE = enum.auto()  # Or None.
    NODES = enum.auto()
    ATTRIBUTE = enum.auto()  # Plain values, tuples and dicts, with nodes anywhere among them.


class Field(NamedTuple):
    name: str
    role: Role
    holds: Holds


X = TypeVar("X")
Binds: TypeAlias = Annotated[X, Role.BINDS]
Scoped: TypeAlias = Annotated[X, Role.SCOPED]
Label: TypeAlias = Annotated[X, Role.LABEL]
Attribute: TypeAlias = Annotated[Any, Holds.ATTRIBUTE]
Attributes: TypeAlias = Annotated[Mapping[str, Any], Holds.ATTRIBUTE]

# The low bits of `Node.kinds` say what evaluating the subtree may do. The high ones stand for node classes.
READS_MEMORY = 1
HAS_EFFECT = 2
MAY_TRAP = 4
NODE_IN_ATTRIBUTE = 8  # Most attributes hold only numbers, which a traversal need not search.
_class_bits = (1 << position for position in itertools.count(4))

# Passes treat IR as a tree, so a few lines that reuse one expression could otherwise keep them busy for ever.
MAX_NODES = 2_000_000
MAX_LEVELS = 6_000


class Node:
    """The base of all IR nodes. Nodes are immutable, and hashed by identity."""

    __slots__ = ("kinds", "node_count", "node_levels", "span")

    kinds: int  # A bit for each class and effect in the subtree, so that a traversal can skip it.
    node_count: int  # Of the subtree, in which a node counts each time that it occurs.
    node_levels: int
    span: Span | None

    bit: ClassVar[int] = 0
    family: ClassVar[int] = 0  # The bits of this class and of its subclasses.
    fields: ClassVar[tuple[Field, ...]] = ()
    child_fields: ClassVar[tuple[Field, ...]] = ()  # Those that hold nodes, in the order of their roles.
    is_scope: ClassVar[bool] = False
    is_binder: ClassVar[bool] = False

    def check(self) -> None:
        """Raise a TirError unless the fields fit together."""

    def own_effects(self) -> int:
        """What evaluating this node may do, apart from its children."""
        return 0

    def at(self, origin: "Node | Span | None") -> Self:
        """Give this node the source position of `origin`, unless it has one."""
        if self.span is None:
            self.span = origin.span if isinstance(origin, Node) else origin
        return self

    def replace(self, **changes: Any) -> Self:
        """A node like this one but for the given fields, or this very node if they are the same."""
        raise NotImplementedError

    def copy(self, **changes: Any) -> Self:
        """A new node with this one's position and, but for the given ones, its fields."""
        raise NotImplementedError

    def _replaced_by(self, other: Any) -> Any:
        """What stands in a parent's field if a rewriter gives `other`, of another class, for this node."""
        return other

    def contains(self, *classes: type["Node"]) -> bool:
        return bool(self.kinds & (classes[0].family if len(classes) == 1 else family_of(classes)))

    @property
    def is_pure(self) -> bool:
        """Whether the value depends on variables alone."""
        return not self.kinds & (READS_MEMORY | HAS_EFFECT)

    @property
    def is_movable(self) -> bool:
        """Whether it may be evaluated at any place where its variables are defined."""
        return not self.kinds & (READS_MEMORY | HAS_EFFECT | MAY_TRAP)

    @property
    def has_effect(self) -> bool:
        return bool(self.kinds & HAS_EFFECT)

    if TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None: ...

        # `node` writes these out for each class, and also the constructor, `replace` and `copy`.
        def _children(self) -> list["Node"]: ...
        def _push_parts(self, stack: list["Node"], wanted: int) -> None: ...
        def _visit_children(self, visitor: Any) -> None: ...
        def _rewrite_children(self, rewriter: Any) -> Self: ...

        # `tir.ir.methods` defines these.
        def script(self) -> str: ...
        def show(self) -> None: ...


def family_of(classes: Iterable[type[Node]]) -> int:
    """The bits of these classes and of their subclasses."""
    bits = 0
    for cls in classes:
        bits |= cls.family
    return bits


def _are_same(old: tuple[object, ...], new: tuple[object, ...]) -> bool:
    return type(old) is type(new) is tuple and len(old) == len(new) and all(map(operator.is_, old, new))


def nodes_in(value: Attribute) -> list[Node]:
    """The nodes inside an attribute's value."""
    if isinstance(value, Node):
        return [value]
    found: list[Node] = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ():
        if type(item) is not int:
            found += nodes_in(item)
    return found


N = TypeVar("N", bound=Node)

NODE_CLASSES: dict[str, type[Node]] = {}


@dataclass_transform(frozen_default=True, eq_default=False)
def node(cls: type[N]) -> type[N]:
    """Declare a node class. It is frozen for the type checker alone: a frozen dataclass is much slower to make."""
    cls = dataclasses.dataclass(slots=True, init=False, eq=False, repr=False)(cls)
    cls.fields = tuple(_describe(field.name, field.type) for field in dataclasses.fields(cls))  # type: ignore[arg-type]
    cls.child_fields = tuple(sorted((f for f in cls.fields if f.holds is not Holds.DATA), key=lambda f: f.role))
    cls.is_scope = any(field.role is Role.SCOPED for field in cls.fields)
    cls.is_binder = any(field.role is Role.BINDS for field in cls.fields)
    cls.bit = cls.family = next(_class_bits)
    for base in cls.__mro__[1:]:
        if issubclass(base, Node):
            base.family = vars(base).get("family", 0) | cls.bit
    _write_methods(cls)
    NODE_CLASSES[cls.__name__] = cls
    return cls


def _describe(name: str, annotation: Any) -> Field:
    marks = getattr(annotation, "__metadata__", ())
    role = next((mark for mark in marks if isinstance(mark, Role)), Role.OPERAND)
    if Holds.ATTRIBUTE in marks:
        return Field(name, role, Holds.ATTRIBUTE)
    held = annotation.__origin__ if marks else annotation
    is_tuple = typing.get_origin(held) is tuple
    while typing.get_origin(held) in (tuple, types.UnionType, typing.Union):
        held = typing.get_args(held)[0]
    if not (isinstance(held, type) and issubclass(held, Node)):
        return Field(name, role, Holds.DATA)
    return Field(name, role, Holds.NODES if is_tuple else Holds.NODE)


def too_large(count: int) -> TirError:
    if count > MAX_NODES:
        hint = "use loops in place of copies, and give a name to an expression that is used more than once"
        return TirError(f"the program is too large: the limit is {MAX_NODES:,} operations in a function", hint=hint)
    hint = "use a loop, or give names to parts of the expression"
    return TirError(f"the program is nested too deeply: the limit is {MAX_LEVELS:,} levels", hint=hint)


# The methods that are written out for each class, as Python text. A loop over the fields would double their cost.

_KEPT = dataclasses.MISSING  # The default of a field that the caller does not give.
_ATTACHED = f"(nodes_in(self.{{0}}) if self.kinds & {NODE_IN_ATTRIBUTE} else ())"


def _write_methods(cls: type[Node]) -> None:
    declared = dataclasses.fields(cls)  # type: ignore[arg-type]
    makers = {each.name: each.default_factory for each in declared if each.default_factory is not _KEPT}
    defaults = {each.name: each.default for each in declared if each.default is not _KEPT or each.name in makers}
    names: dict[str, Any] = {"BIT": cls.bit, "KEPT": _KEPT, "DEFAULTS": defaults, "MAKERS": makers}
    names |= {"nodes_in": nodes_in, "too_large": too_large, "are_same": _are_same}
    methods = {
        "__init__": _constructor(cls, defaults, makers),
        "copy": _copier(cls, may_keep=False),
        "replace": _copier(cls, may_keep=True),
        "_children": _lister(cls),
        "_push_parts": _pusher(cls),
        "_visit_children": _visitor(cls),
        "_rewrite_children": _rewriter(cls),
    }
    for name in methods.keys() - vars(cls):
        exec(_compiled(f"def {name}" + "\n    ".join(methods[name])), names)
        # Python specialises code for the types that it meets, so each class needs its own copy.
        names[name].__qualname__ = qualified = f"{cls.__name__}.{name}"
        names[name].__code__ = names[name].__code__.replace(co_qualname=qualified)
        setattr(cls, name, names[name])


@functools.cache
def _compiled(text: str) -> types.CodeType:
    """Many classes have the same fields."""
    return compile(text, "<node>", "exec")


def _constructor(cls: type[Node], defaults: Container[str], makers: Iterable[str]) -> list[str]:
    params = "".join(f", {name}=DEFAULTS[{name!r}]" if name in defaults else f", {name}" for name, _, _ in cls.fields)
    lines = [f"(self{params}):", *(f"if {name} is KEPT: {name} = MAKERS[{name!r}]()" for name in makers)]
    lines += [f"self.{name} = {name}" for name, _, _ in cls.fields]
    lines += ["self.span = None", "kinds = BIT", "count = 1", "levels = 0"]
    for name, _, holds in cls.child_fields:
        lines += [
            {
                Holds.NODE: f"if (child := {name}) is not None:",
                Holds.NODES: f"for child in {name}:",
                Holds.ATTRIBUTE: f"for child in nodes_in({name}):",
            }[holds],
            "    kinds |= child.kinds" + f" | {NODE_IN_ATTRIBUTE}" * (holds is Holds.ATTRIBUTE),
            "    count += child.node_count",
            "    if child.node_levels > levels: levels = child.node_levels",
        ]
    if cls.child_fields:
        lines.append(f"if count > {MAX_NODES} or levels >= {MAX_LEVELS}: raise too_large(count)")
    # A traversal does not enter a buffer where it is used.
    lines += ["self.node_count = " + ("1" if cls.__name__ == "Buffer" else "count"), "self.node_levels = levels + 1"]
    if cls.check is not Node.check:
        lines.append("self.check()")
    if hasattr(cls, "infer_dtype"):
        lines.append("self.dtype = self.infer_dtype()")
    return [*lines, "self.kinds = kinds" + " | self.own_effects()" * (cls.own_effects is not Node.own_effects)]


def _remade(cls: type[Node], changed: Iterable[Field], may_keep: bool) -> list[str]:
    """The end of a method that has the `changed` fields in variables of their names."""
    tests = {
        name: f"({name} is self.{name} or are_same(self.{name}, {name}))"
        if holds is not Holds.NODE
        else f"{name} is self.{name}"
        for name, _, holds in changed
    }
    values = ", ".join(name if name in tests else f"self.{name}" for name, _, _ in cls.fields)
    kept = [f"if {' and '.join(tests.values()) or True}: return self"] * may_keep
    return [*kept, f"new = type(self)({values})", "new.span = self.span", "return new"]


def _copier(cls: type[Node], may_keep: bool) -> list[str]:
    params = "".join(f", {name}=KEPT" for name, _, _ in cls.fields)
    lines = [f"(self{params}):", *(f"if {name} is KEPT: {name} = self.{name}" for name, _, _ in cls.fields)]
    return lines + _remade(cls, cls.fields, may_keep)


def _lister(cls: type[Node]) -> list[str]:
    forms = {
        Holds.NODE: "if self.{0} is not None: found.append(self.{0})",
        Holds.NODES: "found += self.{0}",
        Holds.ATTRIBUTE: f"found += {_ATTACHED}",
    }
    return [
        "(self):",
        "found = []",
        *(forms[holds].format(name) for name, _, holds in cls.child_fields),
        "return found",
    ]


def _pusher(cls: type[Node]) -> list[str]:
    """For `walk`: the children that have a `wanted` class, last first. Of what is defined, only a buffer's fields."""
    forms = {
        Holds.NODE: "if (child := self.{0}) is not None:",
        Holds.NODES: "for child in self.{0}[::-1]:",
        Holds.ATTRIBUTE: f"for child in {_ATTACHED}[::-1]:",
    }
    lines = ["(self, stack, wanted):", "pass"]
    for name, role, holds in reversed(cls.child_fields):
        push = "child._push_parts(stack, wanted)" if role is Role.BINDS else "stack.append(child)"
        lines += [forms[holds].format(name), f"    if child.kinds & wanted: {push}"]
    return lines


def _visitor(cls: type[Node]) -> list[str]:
    forms = {
        Holds.NODE: "if (child := self.{0}) is not None: ",
        Holds.NODES: "for child in self.{0}: ",
        Holds.ATTRIBUTE: f"for child in {_ATTACHED}: ",
    }
    lines = [
        forms[holds].format(name) + ("visitor.define(child, self)" if role is Role.BINDS else "visitor.visit(child)")
        for name, role, holds in cls.child_fields
    ]
    return ["(self, visitor):", *lines, "pass"]


def _rewriter(cls: type[Node]) -> list[str]:
    lines = ["(self, rewriter):"]
    for name, role, holds in cls.child_fields:
        rewrite = "rewriter.define" if role is Role.BINDS else "rewriter.visit"
        if holds is Holds.NODE:
            lines.append(f"if ({name} := self.{name}) is not None: {name} = {rewrite}({name})")
            lines.append(f"if type({name}) is not type(self.{name}): {name} = self.{name}._replaced_by({name})")
        elif holds is Holds.NODES:
            lines.append(f"{name} = tuple([{rewrite}(child) for child in self.{name}])")
        else:
            lines.append(f"{name} = self.{name}")
            lines.append(f"if self.kinds & {NODE_IN_ATTRIBUTE}: {name} = rewriter.rewrite_attribute({name})")
    return lines + _remade(cls, cls.child_fields, may_keep=True)
