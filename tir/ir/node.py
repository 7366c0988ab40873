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
import itertools
import types
import typing
from collections.abc import Callable, Iterable, Mapping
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

# The low bits of `Node.kinds` say what evaluating the subtree may do. The rest stand for node classes.
READS_MEMORY = 1
HAS_EFFECT = 2
MAY_TRAP = 4
_class_bits = (1 << position for position in itertools.count(3))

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
        for name, value in changes.items():
            if not _is_same(getattr(self, name), value):
                return self.copy(**changes)
        return self

    def copy(self, **changes: Any) -> Self:
        """A new node with this one's position and, but for the given ones, its fields."""
        result = type(self)(**self._field_values() | changes)
        result.span = self.span
        return result

    def contains(self, *classes: type["Node"]) -> bool:
        return bool(self.kinds & family_of(classes))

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

        # `node` writes these out for each class.
        def _field_values(self) -> dict[str, Any]: ...
        def _children(self) -> list["Node"]: ...

        # `tir.ir.methods` defines these.
        def script(self) -> str: ...
        def show(self) -> None: ...


def family_of(classes: Iterable[type[Node]]) -> int:
    """The bits of these classes and of their subclasses."""
    bits = 0
    for cls in classes:
        bits |= cls.family
    return bits


def _is_same(old: object, new: object) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))
    return old is new


def nodes_in(value: Attribute) -> list[Node]:
    """The nodes inside an attribute's value."""
    if isinstance(value, Node):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return [each for item in items for each in nodes_in(item)] if items else []


N = TypeVar("N", bound=Node)

NODE_CLASSES: dict[str, type[Node]] = {}


@dataclass_transform(frozen_default=True, eq_default=False)
def node(cls: type[N]) -> type[N]:
    """Declare a node class. It is frozen for the type checker alone: a frozen dataclass is much slower to make."""
    cls.__post_init__ = None  # type: ignore[attr-defined]  # So that `__init__` calls the one set below.
    cls = dataclasses.dataclass(slots=True, eq=False, repr=False)(cls)
    cls.fields = tuple(_describe(field.name, field.type) for field in dataclasses.fields(cls))  # type: ignore[arg-type]
    cls.child_fields = tuple(sorted((f for f in cls.fields if f.holds is not Holds.DATA), key=lambda f: f.role))
    cls.is_scope = any(field.role is Role.SCOPED for field in cls.fields)
    cls.is_binder = any(field.role is Role.BINDS for field in cls.fields)
    cls.bit = cls.family = next(_class_bits)
    for base in cls.__mro__[1:]:
        if issubclass(base, Node):
            base.family = vars(base).get("family", 0) | cls.bit
    cls.__post_init__ = _make_finisher(cls)  # type: ignore[attr-defined]
    cls._field_values, cls._children = _make_readers(cls)  # type: ignore[method-assign]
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


def _make_finisher(cls: type[Node]) -> Callable[[Node], None]:
    """Write out the end of `cls.__init__`. A loop over the fields would double the cost of making a node."""
    lines = ["self.span = None", f"kinds = {cls.bit}", "count = 1", "levels = 0"]
    for name, _, holds in cls.child_fields:
        children = f"self.{name}" if holds is Holds.NODES else f"nodes_in(self.{name})"
        lines += [
            f"if (child := self.{name}) is not None:" if holds is Holds.NODE else f"for child in {children}:",
            "    kinds |= child.kinds",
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
    lines.append("self.kinds = kinds" + (" | self.own_effects()" if cls.own_effects is not Node.own_effects else ""))
    return _method("finish", lines)


def _make_readers(cls: type[Node]) -> tuple[Any, Any]:
    """Write out `_field_values` and `_children`, which every traversal calls for each node."""
    values = ", ".join(f"{name!r}: self.{name}" for name, _, _ in cls.fields)
    appends = {
        Holds.NODE: "if self.{0} is not None: found.append(self.{0})",
        Holds.NODES: "found += self.{0}",
        Holds.ATTRIBUTE: "found += nodes_in(self.{0})",
    }
    lines = ["found = []", *(appends[holds].format(name) for name, _, holds in cls.child_fields), "return found"]
    return _method("field_values", [f"return {{{values}}}"]), _method("children", lines)


def _method(name: str, lines: list[str]) -> Callable[[Node], Any]:
    namespace: dict[str, Any] = {"nodes_in": nodes_in, "too_large": too_large}
    exec(f"def {name}(self):\n    " + "\n    ".join(lines), namespace)
    return typing.cast(Callable[[Node], Any], namespace[name])
