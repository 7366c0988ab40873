"""Python's operators and built-in functions, on Python values and expressions alike."""

import ast
import functools
import operator
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tir.errors import TirError
from tir.ir import BOOL, EQ, GE, GT, INT32, LE, LT, NE, Buffer, Compare, Expr, FloatImm, IntImm, math_ops, ops
from tir.ir.expr import Operators, require_same_type
from tir.script.names import Dialect


def is_symbolic(value: object) -> bool:
    return isinstance(value, Operators)


def _is_dynamic(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(_is_dynamic(item) for item in value)
    return is_symbolic(value) and not isinstance(value, IntImm | FloatImm)


def _has_expression(value: object) -> bool:
    return any(_has_expression(item) for item in value) if isinstance(value, list | tuple) else is_symbolic(value)


def _negated(value: Any) -> Any:
    return ops.logical_not(ops.truth(value)) if is_symbolic(value) else not value


UNARY_OPERATORS: dict[type[ast.AST], Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: _negated,
}
_BINARY_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.MatMult: operator.matmul,
}
_COMPARISONS: dict[type[ast.AST], tuple[Callable[[Any, Any], Any], type[Compare]]] = {
    ast.Eq: (operator.eq, EQ),
    ast.NotEq: (operator.ne, NE),
    ast.Lt: (operator.lt, LT),
    ast.LtE: (operator.le, LE),
    ast.Gt: (operator.gt, GT),
    ast.GtE: (operator.ge, GE),
}


def as_python(value: Any) -> Any:
    """A constant that has the type which Python's own number would get, as that number."""
    if isinstance(value, IntImm) and value.dtype in (INT32, BOOL):
        return bool(value.value) if value.dtype is BOOL else value.value
    return value


def binary_operation(op: ast.operator, left: Any, right: Any, dialect: Dialect) -> Any:
    for operand in (left, right):
        if isinstance(operand, Buffer):
            ops.as_expr(operand)  # Refuses it, with a hint.
    if dialect is Dialect.TILE and isinstance(op, ast.Div | ast.Pow) and (is_symbolic(left) or is_symbolic(right)):
        return ops.truncdiv(left, right) if isinstance(op, ast.Div) else math_ops.pow(left, right)
    return _BINARY_OPERATORS[type(op)](left, right)


def comparison(op: ast.cmpop, left: Any, right: Any, dialect: Dialect = Dialect.SCRIPT) -> Any:
    match op:
        case ast.Is():
            return _is_same(left, right)
        case ast.IsNot():
            return not _is_same(left, right)
        case ast.In():
            return _is_among(left, right)
        case ast.NotIn():
            return _negated(_is_among(left, right))
    by_python, kind = _COMPARISONS[type(op)]
    if isinstance(left, list | tuple) and isinstance(right, list | tuple) and _is_dynamic([left, right]):
        return _compare_sequences(op, left, right)
    if not (is_symbolic(left) or is_symbolic(right)) or _is_no_number(left) or _is_no_number(right):
        return by_python(left, right)
    if is_symbolic(left) and is_symbolic(right) and dialect is not Dialect.TILE:
        a, b = ops.reconcile(left, right)
        if a.dtype.element is not b.dtype.element:
            require_same_type(f"the operands of `{kind.symbol}`", a, b)
    return ops.compare(kind, left, right)


def _is_no_number(value: object) -> bool:
    return value is None or isinstance(value, str)


def _is_same(left: Any, right: Any) -> bool:
    has_number = isinstance(left, int | float) or isinstance(right, int | float)
    if has_number and any(is_symbolic(side) and _is_dynamic(side) for side in (left, right)):
        raise TirError("`is` cannot compare values that are known only at run time", hint="write `==` or `!=`")
    return left is right


def _compare_sequences(op: ast.cmpop, left: Sequence[Any], right: Sequence[Any]) -> Any:
    """Python's own would take two variables for unequal, whatever their values. Equal shapes stay a Python bool."""
    if isinstance(op, ast.NotEq):
        return _negated(_compare_sequences(ast.Eq(), left, right))
    if not isinstance(op, ast.Eq):
        raise TirError("sequences of run-time values can be compared only with `==` and `!=`")
    if len(left) != len(right) or isinstance(left, list) != isinstance(right, list):
        return False
    terms = [comparison(op, a, b) for a, b in zip(left, right, strict=True) if a is not b]
    dynamic = [term for term in terms if _is_dynamic(term)]
    return all(term for term in terms if not _is_dynamic(term)) and (ops.all_of(dynamic) if dynamic else True)


def _is_among(item: Any, items: Any) -> Any:
    is_listed = isinstance(items, Collection) and not isinstance(items, str | bytes)
    if not (is_listed and _has_expression([item, items])):
        return item in items
    if isinstance(item, Expr) and item.has_effect:
        raise TirError("the left side of `in` cannot have a side effect", hint="give it a name first")
    if isinstance(items, range) and items.step == 1:
        return ops.logical_and(ops.less_equal(items.start, item), ops.less(item, items.stop))
    if isinstance(items, set | frozenset):
        items = sorted(items, key=repr)  # The order of a set may differ between processes.
    terms = [comparison(ast.Eq(), item, each) for each in items]
    return ops.any_of(terms) if any(is_symbolic(term) for term in terms) else any(terms)


def subscript(owner: Any, key: Any) -> Any:
    if isinstance(owner, list | tuple | Mapping):
        _refuse_dynamic_key(owner, key)
    return owner[key]


def _refuse_dynamic_key(owner: Any, key: Any) -> None:
    if _is_dynamic(key):
        hint = "keep the values in a buffer, such as one from T.const_buffer"
        raise TirError(f"a Python {type(owner).__name__} cannot take the run-time index `{key}`", hint=hint)


# Python's own would ask for the truth of their operands, which is known only at run time.
_REDUCTIONS: dict[Any, Callable[[list[Any]], Expr]] = {
    min: lambda operands: ops.as_expr(functools.reduce(ops.minimum, operands)),
    max: lambda operands: ops.as_expr(functools.reduce(ops.maximum, operands)),
    all: lambda operands: ops.all_of(map(ops.truth, operands)),
    any: lambda operands: ops.any_of(map(ops.truth, operands)),
}
_CONVERSIONS: dict[Any, str] = {
    int: "T.int32(...)",
    float: "T.float32(...)",
    bool: "T.bool(...)",
    round: "T.round(...)",
}


def refuse_printing(values: Sequence[Any]) -> None:
    """Python would write the name of a run-time value, and do so while the function is parsed."""
    for value in filter(_is_dynamic, values):
        hint = 'write T.print("x =", x), with each value as an argument of its own'
        raise TirError(f"Python cannot print or format `{value}`, which is known only at run time", hint=hint)


def formatted_operands(node: ast.AST) -> Sequence[ast.expr]:
    """What an f-string's field, a `%`, `str`, `repr` or `format` turns into text."""
    match node:
        case ast.FormattedValue(value) | ast.BinOp(ast.Constant(str()), ast.Mod(), value):
            return [value]
        case ast.Call(ast.Name("str" | "repr" | "format") | ast.Attribute(_, "format"), args, keywords):
            return [*args, *(keyword.value for keyword in keywords)]
    return []


def is_builtin(function: object) -> bool:
    return isinstance(function, type | types.BuiltinFunctionType)


def keeps_arguments(function: Any) -> bool:
    """Whether it is a method that puts its arguments into its list or dict."""
    is_method = isinstance(getattr(function, "__self__", None), list | dict)
    return is_method and function.__name__ in ("append", "extend", "insert", "setdefault", "update")


def call_builtin(function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    if function in _REDUCTIONS and args:
        operands = list(args[0]) if len(args) == 1 else args
        if any(is_symbolic(operand) for operand in operands) and not keywords:
            return _REDUCTIONS[function](operands)
        args = [operands]
    if function is print:
        refuse_printing(args)
    dynamic = [arg for arg in args if is_symbolic(arg) and _is_dynamic(arg)]
    if dynamic and function in _CONVERSIONS:
        message = f"Python's `{function.__name__}` cannot take `{dynamic[0]}`, which is known only at run time"
        raise TirError(message, hint=f"write {_CONVERSIONS[function]}")
    if dynamic and function is range:
        raise TirError("a range that is known only at run time can only be the head of a `for` statement")
    owner = getattr(function, "__self__", None)
    if args and isinstance(owner, list | tuple | dict) and function.__name__ in ("get", "count", "index"):
        _refuse_dynamic_key(owner, args[0])
    return function(*args, **keywords)
