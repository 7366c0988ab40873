"""Whether two pieces of IR are the same: structural equality, which ignores names, and value numbering."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from tir.errors import TirError, entry_point
from tir.ir.buffer import Buffer
from tir.ir.expr import Add, Binary, Expr, FloatImm, IntImm, Let, Mul, Var
from tir.ir.function import IRModule, PrimFunc
from tir.ir.node import HAS_EFFECT, Holds, Node, Role


class _Difference(NamedTuple):
    path: list[str]  # Innermost first.
    left: Any
    right: Any


class _Nothing:
    """What one side has where only the other has an item."""

    def __repr__(self) -> str:
        return "nothing"


_NOTHING = _Nothing()


class _Comparison:
    def __init__(self, pairs_free_symbols: bool) -> None:
        self._pairs_free_symbols = pairs_free_symbols
        self._right_of: dict[Node, Node] = {}
        self._left_of: dict[Node, Node] = {}
        self.sites: tuple[Node, Node] | None = None  # The innermost pair around the difference with a position.

    def compare(self, a: Any, b: Any, binds: bool = False) -> _Difference | None:
        if type(a) is not type(b):
            same_number = isinstance(a, int) and isinstance(b, int) and a == b  # An attribute may be 1 or True.
            return None if same_number else _Difference([], a, b)
        if isinstance(a, Var | Buffer):
            return self._symbols(a, b, binds)
        if isinstance(a, Node):
            return self._fields(a, b)
        if isinstance(a, IRModule):
            return self._modules(a, b)
        if isinstance(a, tuple | list | dict):
            return self._items(a, b, binds)
        is_same = repr(a) == repr(b) if isinstance(a, float) else a == b  # NaN equals NaN, and 0.0 is not -0.0.
        return None if is_same else _Difference([], a, b)

    def _items(self, a: Any, b: Any, binds: bool) -> _Difference | None:
        left, right = (side if isinstance(side, dict) else dict(enumerate(side)) for side in (a, b))
        for key in left | right:
            if difference := self.compare(left.get(key, _NOTHING), right.get(key, _NOTHING), binds):
                difference.path.append(f"[{key!r}]")
                return difference
        return None

    def _fields(self, a: Node, b: Node) -> _Difference | None:
        data = [field for field in a.fields if field.holds is Holds.DATA and field.role is not Role.LABEL]
        for name, role, _ in (*data, *a.child_fields):
            if difference := self.compare(getattr(a, name), getattr(b, name), role is Role.BINDS):
                difference.path.append(f".{name}")
                if self.sites is None and (a.span or b.span):
                    self.sites = a, b
                return difference
        return None

    def _symbols(self, a: Node, b: Node, binds: bool) -> _Difference | None:
        if a in self._right_of or b in self._left_of:
            return None if self._right_of.get(a) is b else _Difference([], a, b)
        if not (binds or self._pairs_free_symbols):
            return None if a is b else _Difference([], a, b)
        self._right_of[a], self._left_of[b] = b, a
        return self._fields(a, b)

    def _modules(self, a: IRModule, b: IRModule) -> _Difference | None:
        if a.keys() != b.keys():
            return _Difference([], list(a), list(b))
        for name in a:
            self._right_of, self._left_of = {}, {}
            if difference := self.compare(a[name], b[name]):
                difference.path.append(f"[{name!r}]")
                return difference
        if difference := self.compare(a.attrs, b.attrs):
            difference.path.append(".attrs")
        return difference


def _start(a: object, map_free_vars: bool) -> _Comparison:
    # The free variables of a function can only be its faults, which a printed and parsed copy has too.
    return _Comparison(map_free_vars or isinstance(a, PrimFunc | IRModule))


@entry_point
def structural_equal(a: object, b: object, map_free_vars: bool = False) -> bool:
    """Whether two functions, modules or pieces of IR are the same but for names.

    Variables that a piece does not define must be the very same ones, unless `map_free_vars` is set.
    """
    return _start(a, map_free_vars).compare(a, b) is None


@entry_point
def assert_structural_equal(a: object, b: object, map_free_vars: bool = False) -> None:
    """Raise a TirError that shows the first difference, unless `structural_equal(a, b)`."""
    comparison = _start(a, map_free_vars)
    if difference := comparison.compare(a, b):
        path = "".join(reversed(difference.path)).lstrip(".") or "the top"
        left, right = (repr(side).strip().replace("\n", "\n         ") for side in difference[1:])
        lines = [f"the two differ at {path}", f"  left:  {left}", f"  right: {right}"]
        lines += [site.span.excerpt() for site in comparison.sites or () if site.span]
        is_same_name = left == right and isinstance(difference.left, Var | Buffer)
        hint = "they have one name, but come from different definitions" if is_same_name else None
        raise TirError("\n".join(lines), hint=hint)


class ValueNumbering(dict[Expr, int]):
    """Gives equal numbers to expressions of the same structure over the same variables and buffers.

    Two loads with one number have one value only if no store comes between them. An expression with an effect is
    like no other. Numbers rise in the order of first sight, so they are the same on every run.
    """

    def __init__(self) -> None:
        self._by_structure: dict[Hashable, int] = {}
        self.exprs: list[Expr] = []  # The first expression seen with each number.

    __call__ = dict.__getitem__

    def __missing__(self, expr: Expr) -> int:
        number = self[expr] = self._by_structure.setdefault(self._structure(expr), len(self.exprs))
        if number == len(self.exprs):
            self.exprs.append(expr)
        return number

    def _structure(self, expr: Expr) -> Hashable:
        if type(expr) is IntImm:
            return IntImm, expr.dtype, expr.value
        if type(expr) in (Var, Let) or expr.kinds & HAS_EFFECT:
            return id(expr)
        if isinstance(expr, Binary):
            a, b = self[expr.a], self[expr.b]
            is_swapped = b < a and type(expr) in (Add, Mul) and expr.dtype.is_integer
            return (expr.bit, b, a) if is_swapped else (expr.bit, a, b)
        if isinstance(expr, FloatImm):
            return expr.dtype, repr(expr.value)
        parts: list[Hashable] = [type(expr)]
        for name, _, holds in expr.fields:
            value = getattr(expr, name)
            if holds is Holds.NODES:
                parts += [self(item) for item in value]
            elif holds is Holds.NODE:
                parts.append(id(value) if isinstance(value, Buffer) else self(value))
            else:
                parts.append(value)
        return tuple(parts)
