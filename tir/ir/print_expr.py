"""Expressions as script, and the table of distinct names that any printer of IR needs."""

import json
import keyword
import math
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tir.ir import ops
from tir.ir.buffer import AddressOf, Buffer, BufferLoad, BufferRegion, Range
from tir.ir.dtype import FLOAT64, INT32, shortest_float32
from tir.ir.expr import (
    Binary, Broadcast, Call, Cast, Compare, Conditional, Div, Expr, FloatImm, FunctionCall, IntImm, Let, Not,
    Precedence, Ramp, Select, Shuffle, StringImm, Var,
)  # fmt: skip
from tir.ir.function import IRModule
from tir.ir.intrinsics import FOREIGN_NAMES, Foreign
from tir.ir.node import Attribute, Node
from tir.ir.stmt import Reducer
from tir.ir.target import Target
from tir.ir.traversal import Symbol, walk

_RESERVED = frozenset({"T", "I", "Module", "range", "float", *keyword.kwlist})

# Python's parser stops at 200 open brackets, and at a few thousand terms in a sum. Deeper expressions are split.
_MAX_DEPTH = 1000
_BRACKET_DEPTH = 16
_PART_PREFIX = "_part"


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or (name.startswith(_PART_PREFIX) and name.removeprefix(_PART_PREFIX).isdecimal())


def quote(text: str) -> str:
    """A string literal. Whatever is in `text`, it stays on one line and inside the quotes."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(str(text))


def python_name(name: str) -> str:
    # Python reads identifiers in this normal form, so names that differ only before it would be one name.
    name = unicodedata.normalize("NFKC", name)
    name = "".join(char if f"_{char}".isidentifier() else "_" for char in name)
    return name if name.isidentifier() and name != "__debug__" else f"v{name}"


def as_tuple(items: Iterable[str]) -> str:
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


def number(value: float) -> str:
    return repr(value) if isinstance(value, int) or math.isfinite(value) else f"float({_non_finite(value)})"


def _non_finite(value: float) -> str:
    """With the sign of a NaN, which `repr` drops: kernels are cached by their text, and `copysign` can read it."""
    return quote("-" * (math.copysign(1, value) < 0) + str(abs(value)))


def variable_type(var: Var, is_annotation: bool = True) -> str:
    """The annotation of `var`, or the call that declares one like it."""
    if var.dtype.is_handle and (var.pointee or var.scope != "global"):
        scope = "" if var.scope == "global" else f", {quote(var.scope)}"
        return f"T.handle({quote(var.pointee or 'void')}{scope})"
    if var.is_size:
        return f"T.{var.dtype}(is_size_var=True)"
    return f"T.{var.dtype}" if is_annotation else f"T.{var.dtype}()"


def _would_fold(call: Call) -> bool:
    if not (call.op.is_elementwise and any(isinstance(arg, IntImm | FloatImm | Broadcast) for arg in call.args)):
        return False
    rebuilt = ops.elementwise(call.op.name, *call.args)
    return rebuilt is call.args[0] or not isinstance(rebuilt, Call)


class NameTable:
    """Gives each thing a name that hides no other in scope. A name is free again when its scope ends."""

    def __init__(self, is_reserved: Callable[[str], bool]) -> None:
        self._is_reserved = is_reserved
        self._names: dict[Hashable, str] = {}
        self._live: dict[str, tuple[str, int]] = {}  # Oldest first, each with its stem and that stem's suffix before.
        self._next_suffix: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        first = suffix = self._next_suffix.get(stem, 0)
        while (name := f"{stem}_{suffix}" if suffix else stem) in self._live or self._is_reserved(name):
            suffix += 1
        self._live[name] = stem, first
        self._next_suffix[stem] = suffix + 1
        return name

    def add(self, thing: Hashable, stem: str) -> str:
        self._names[thing] = self.fresh(stem)
        return self._names[thing]

    def alias(self, thing: Hashable, text: str) -> None:
        """Write `thing` as `text`, which takes no name of its own."""
        self._names[thing] = text

    def __contains__(self, thing: Hashable) -> bool:
        return thing in self._names

    def __getitem__(self, thing: Hashable) -> str:
        return self._names[thing]

    @contextmanager
    def scope(self) -> Iterator[None]:
        depth = len(self._live)
        yield
        while len(self._live) > depth:
            _, (stem, suffix) = self._live.popitem()
            self._next_suffix[stem] = suffix


class ExprPrinter:
    """Writes what the parser reads back as the same tree, so it spells out the nodes that operators would fold."""

    def __init__(self, module: IRModule | None = None) -> None:
        self.module = module
        self.names = NameTable(_is_reserved)
        self.pinned: dict[Symbol, None] = {}  # These keep one name throughout, however often they are defined.

        # The lines that name the parts of deep expressions, for a printer that can put them before the statement.
        self.parts: list[str] | None = None
        self._part_count = 0
        self._depth = 0
        self._lambda_params: dict[Var, None] = {}

    def define(self, symbol: Symbol) -> str:
        if symbol in self.pinned:
            return self.names[symbol]
        fallback = symbol.data.name if isinstance(symbol, Buffer) else ""
        return self.names.add(symbol, python_name(symbol.name or fallback))

    def name(self, symbol: Symbol) -> str:
        # Only a piece of a function can use something that has no name yet.
        return self.names[symbol] if symbol in self.names else python_name(symbol.name)

    def expr(self, expr: Expr, at_least: int = 0) -> str:
        outer = self._depth
        if outer > _MAX_DEPTH and self.parts is not None and expr.child_fields:
            return self._part(expr, self.parts)
        needs_no_brackets = isinstance(expr, Binary) and 0 < at_least <= expr.precedence < Precedence.ATOM
        self._depth += 1 if needs_no_brackets else _BRACKET_DEPTH
        text = self._operation(expr, at_least)
        self._depth = outer
        return text

    def _part(self, expr: Expr, lines: list[str]) -> str:
        """Name `expr` on a line of its own, as a function of the variables that only its surroundings have."""
        outer, self._depth = self._depth, 0
        text = self.expr(expr)
        self._depth = outer
        self._part_count += 1
        name = f"{_PART_PREFIX}{self._part_count}"
        if self._lambda_params:
            params = self.exprs(var for var in dict.fromkeys(walk(expr, Var)) if var in self._lambda_params)
            lines.append(f"{name} = T.meta_var(lambda {params}: {text})")
            return f"{name}({params})"
        lines.append(f"{name} = T.meta_var({text})")
        return name

    def function(self, params: Sequence[Var], results: Sequence[Expr]) -> str:
        outer = self._lambda_params
        self._lambda_params = outer | dict.fromkeys(params)
        with self.names.scope():
            names = ", ".join([self.define(var) for var in params])
            body = self.expr(results[0]) if len(results) == 1 else f"({self.exprs(results)})"
        self._lambda_params = outer
        return f"lambda {names}: {body}"

    def _operation(self, expr: Expr, at_least: int) -> str:
        if isinstance(expr, Binary):
            text, precedence = self._binary(expr)
        elif isinstance(expr, Not) and not isinstance(expr.a, IntImm):
            text, precedence = f"not {self.expr(expr.a, Precedence.NOT)}", Precedence.NOT
        else:
            return self._atom(expr)
        return text if precedence >= at_least else f"({text})"

    def exprs(self, exprs: Iterable[Expr]) -> str:
        return ", ".join([self.expr(expr) for expr in exprs])

    def _binary(self, expr: Binary) -> tuple[str, int]:
        kind, a, b = type(expr), expr.a, expr.b
        rebuilt = ops.fold_binary(kind, a, b)
        would_fold = not (isinstance(rebuilt, Binary) and rebuilt.a is a and rebuilt.b is b)
        if would_fold or (isinstance(a, IntImm) and isinstance(b, IntImm)):
            return f"T.{kind.__name__}({self.exprs((a, b))})", Precedence.ATOM
        if kind is Div and not a.dtype.is_float:  # Script refuses `/` between integers.
            return f"T.truncdiv({self.exprs((a, b))})", Precedence.ATOM
        if (precedence := kind.precedence) is Precedence.ATOM:
            return f"T.{kind.symbol}({self.exprs((a, b))})", precedence
        # Operators group from the left, except that Python would read two comparisons as a chain.
        left = self.expr(a, precedence + 1 if isinstance(expr, Compare) else precedence)
        return f"{left} {expr.symbol} {self.expr(b, precedence + 1)}", precedence

    def _atom(self, expr: Expr) -> str:
        match expr:
            case Var():
                return self.name(expr)
            case IntImm(dtype, value):
                return str(value) if dtype is INT32 else f"T.{dtype}({bool(value) if dtype.is_bool else value})"
            case FloatImm(dtype, value):
                digits = repr(value if dtype is FLOAT64 else shortest_float32(value))
                return f"T.{dtype}({digits if math.isfinite(value) else _non_finite(value)})"
            case StringImm(text):
                return quote(text)
            case BufferLoad(buffer, indices):
                return self.element(buffer, indices)
            case AddressOf(buffer, indices):
                return f"T.address_of({self.element(buffer, indices)})"
            case Cast(dtype, operand):
                return f'T.Cast("{dtype}", {self.expr(operand)})'
            case Not(operand):
                return f"T.Not({self.expr(operand)})"
            case Select(condition, a, b) | Conditional(condition, a, b):
                is_plain = isinstance(expr, Conditional) and not isinstance(condition, IntImm)
                return f"T.{'if_then_else' if is_plain else type(expr).__name__}({self.exprs((condition, a, b))})"
            case Ramp(base, stride, lanes):
                return f"T.Ramp({self.exprs((base, stride))}, {lanes})"
            case Broadcast(operand, lanes):
                return f"T.Broadcast({self.expr(operand)}, {lanes})"
            case Shuffle(vectors, lanes):
                return f"T.Shuffle([{self.exprs(vectors)}], {list(lanes)})"
            case Let(var, operand, body):
                bound = self.expr(operand)
                return f"T.Let({self.function([var], [body])}, {bound})"
            case Call():
                return self._call(expr)
            case FunctionCall():
                return self._function_call(expr)
        raise NotImplementedError(type(expr))

    def _call(self, call: Call) -> str:
        op, args = call.op, [self.expr(arg) for arg in call.args]
        if _would_fold(call) or (isinstance(op, Foreign) and op.name not in FOREIGN_NAMES):
            return f'T.Call("{call.dtype}", {quote(op.name)}, [{", ".join(args)}])'
        if isinstance(op, Foreign):
            args.append(f'dtype="{call.dtype}"')
        elif op.spell:
            args = op.spell(args)
        elif op.states_type:
            args.insert(0, f'"{call.dtype}"')
        return f"T.{op.name}({', '.join(args)})"

    def _function_call(self, call: FunctionCall) -> str:
        callee = self.module.functions.get(call.callee) if self.module else None
        types = [call.dtype, *(arg.dtype for arg in call.args)]
        if callee and types == [callee.return_type, *(param.dtype for param in callee.params)]:
            return f"Module.{call.callee}({self.exprs(call.args)})"
        args = [f'"{call.dtype}"', quote(call.callee), *(self.expr(arg) for arg in call.args)]
        return f"T.call_function({', '.join(args)})"

    def element(self, buffer: Buffer, indices: Iterable[Expr]) -> str:
        return f"{self.name(buffer)}[{self.exprs(indices) or '()'}]"

    def bounds(self, span: Range) -> tuple[str, str]:
        return self.expr(span.start), self.expr(ops.add(span.start, span.extent))

    def region(self, region: BufferRegion) -> str:
        axes = [
            self.expr(axis.start) if ops.constant_value(axis.extent) == 1 else ":".join(self.bounds(axis))
            for axis in region.ranges
        ]
        return f"{self.name(region.buffer)}[{', '.join(axes) or '()'}]"

    def attribute(self, value: Attribute) -> str:
        match value:
            case str():
                return quote(value)
            case float():
                return number(value)
            case tuple():
                return f"[{', '.join(self.attribute(item) for item in value)}]"
            case dict():
                return "{" + ", ".join(f"{quote(key)}: {self.attribute(value[key])}" for key in sorted(value)) + "}"
            case Target():
                is_word = value.kind.isidentifier() and not value.options
                return f"T.target({self.attribute(value.kind if is_word else value.to_dict())})"
            case Node():
                return self.piece(value)
        return repr(value)

    def piece(self, node: Node) -> str:
        """Any node that is not a statement or a function."""
        match node:
            case Expr():
                return self.expr(node)
            case Buffer():
                return self.name(node)
            case BufferRegion():
                return self.region(node)
            case Range():
                return f"T.Range({', '.join(self.bounds(node))})"
            case Reducer(left, right, results, identities):
                return f"T.comm_reducer({self.function(left + right, results)}, [{self.exprs(identities)}])"
        return f"<{type(node).__name__}>"
