"""Expressions in CUDA C++. Every one has exactly the C type of its dtype."""

import textwrap
from collections.abc import Callable
from enum import IntEnum
from typing import TypeAlias, TypeGuard

from tir.arith import Analyzer
from tir.codegen.common import ascii_name, flat_index, not_lowered
from tir.codegen.cuda import intrinsics, user_code
from tir.codegen.cuda.spelling import c_type, is_reserved, literal, safe_stem, string_literal
from tir.errors import TirError
from tir.extern.calls import pointee_of
from tir.extern.printing import THREAD_POSITION, as_printf
from tir.extern.sources import is_imported
from tir.ir import (
    FLOAT32, FLOAT64, GE, GT, INT32, INT64, LE, LT, UINT32, Add, AddressOf, And, Binary, Buffer, BufferLoad,
    BufferStore, Call, Cast, Choice, Compare, Div, Division, DType, Expr, FloatImm, FunctionCall, If, IntImm, Let, Max,
    Min, Mul, Not, Or, Ramp, Shuffle, StringImm, Sub, Var, ops, walk,
)  # fmt: skip
from tir.ir.checks import is_check
from tir.ir.intrinsics import PRINT
from tir.ir.print_expr import NameTable


class Level(IntEnum):
    """C's operator precedence. Shifts and bit operators always get parentheses, since few know theirs."""

    CHOICE = 0
    BITS = 1
    OR = 2
    AND = 3
    COMPARISON = 4
    SUM = 5
    PRODUCT = 6
    UNARY = 7
    ATOM = 8


Code: TypeAlias = tuple[str, Level]

_MAX_LIST_COLUMNS = 72

_WRAPPING = {Add: "wrap_add", Sub: "wrap_sub", Mul: "wrap_mul"}


class ExpressionPrinter:
    def __init__(
        self,
        call_function: Callable[[FunctionCall, list[str]], str],
        call_check: Callable[[Call, str], str],
        is_global: Callable[[str], bool],
    ) -> None:
        self.acquires: dict[int, str] = {}  # See `acquiring_atomics`.
        self.sources: tuple[str, ...] = ()  # Of `T.import_source`.
        self.names = NameTable(lambda name: is_reserved(name) or is_global(name))
        self.analyzer = Analyzer()
        self.pointees: dict[Var, DType | None] = {}  # What each pointer is declared to point at.
        self.scalars: dict[Var, str] = {}  # The buffers of one element that are declared as plain variables.
        self.read_once: set[Var] = set()
        # Each named comparison of floats: as it was written, and in terms of the values that it compared.
        self._comparisons: dict[Expr, tuple[Compare, Compare]] = {}
        self._call_function, self._call_check = call_function, call_check

    def define(self, var: Var) -> str:
        return self.names.add(var, safe_stem(ascii_name(var.name)))

    def declaration(self, var: Var, qualifier: str = "") -> str:
        """The type and a new name for `var`."""
        if not var.dtype.is_handle:
            return f"{qualifier}{c_type(var.dtype)} {self.define(var)}"
        self.pointees[var] = var.pointee if var.pointee and var.pointee.is_computable else None
        return f"{self._pointer_type(var)} {self.define(var)}"

    def binding(self, var: Var, value: Expr) -> str:
        """The statement that declares `var` with this value."""
        if not var.dtype.is_handle:
            lines = []
            if _orders_floats(value):
                # A choice may compare the operands again, after memory has changed.
                names = {side: Var("compared", side.dtype) for side in (value.a, value.b) if side.child_fields}
                lines = [self.binding(name, side) for side, name in names.items()]
                written, value = value, value.replace(a=names.get(value.a, value.a), b=names.get(value.b, value.b))
                self._comparisons[var] = written, value
            text = self.text(value)
            return "\n".join([*lines, f"{self.declaration(var, 'const ')} = {text};"])
        text = self.text(value, Level.UNARY)
        return f"{self.declaration(var)} = ({self._pointer_type(var)}){text};"

    def _pointer_type(self, var: Var) -> str:
        pointee = self.pointees.get(var)
        return f"{c_type(pointee) if pointee else 'void'}*"

    def text(self, expr: Expr, at_least: Level = Level.CHOICE, is_offset: bool = False) -> str:
        """A 64-bit offset is assumed not to overflow."""
        code, level = self._code(expr, is_offset)
        return code if level >= at_least else f"({code})"

    def _list(self, *exprs: Expr) -> str:
        return ", ".join([self.text(expr) for expr in exprs])

    def _code(self, expr: Expr, is_offset: bool) -> Code:
        if expr.has_effect:
            expr = _in_order(expr)
        match expr:
            case Var() if expr in self.scalars:
                return f"&{self.scalars[expr]}", Level.UNARY
            case Var():
                return self.names[expr], Level.ATOM
            case IntImm(dtype, number) | FloatImm(dtype, number):
                return literal(number, dtype), Level.UNARY
            case StringImm(text):
                return string_literal(text), Level.ATOM
            case BufferLoad(buffer, indices):
                index = flat_index(buffer, indices)
                if buffer.data in self.read_once:
                    first = index.base if isinstance(index, Ramp) else index
                    load = f"load_once<{index.dtype.lanes}>(&{self.element(buffer, first)})"
                    return load + ".lane[0]" * (index.dtype.lanes == 1), Level.ATOM
                if index.dtype.lanes == 1:
                    return self.element(buffer, index), Level.ATOM
                return f"load_vector<{index.dtype.lanes}>({self.vector_address(buffer, index)})", Level.ATOM
            case AddressOf(buffer, indices):
                if (index := flat_index(buffer, indices)).dtype.lanes > 1:
                    return self.vector_address(buffer, index), Level.UNARY
                return f"&{self.element(buffer, index)}", Level.UNARY
            case Choice(condition, a, b) if extremum := self._extremum(condition, a, b):
                return extremum, Level.ATOM
            case Choice(condition, a, b) if condition.dtype.lanes == 1:
                if_true, if_false = self._side(a, condition, True), self._side(b, condition, False)
                return f"{self.text(condition, Level.OR)} ? {if_true} : {if_false}", Level.CHOICE
            case Shuffle():
                return self._shuffle(expr), Level.ATOM
            case Let():
                return self._lets(expr), Level.ATOM
            case FunctionCall():
                return self._call_function(expr, [self.text(arg, Level.UNARY) for arg in expr.args]), Level.ATOM
            case Call() if not expr.op.is_elementwise or (expr.dtype.lanes == 1 and not expr.dtype.is_narrow_float):
                return self._call(expr)
            case Binary() if expr.dtype.lanes == 1 and not expr.a.dtype.is_narrow_float:
                return self._binary(expr, is_offset)
            case Add(a, b) | Sub(a, b) | Mul(a, b) | Min(a, b) | Max(a, b) if a.dtype.is_half:
                operands = _on_lines([f"{self.text(a)},", self.text(b)])
                kind = c_type(a.dtype.element) + "x2" * (a.dtype.lanes == 2)
                return f"{type(expr).__name__.lower()}_{kind}({operands})", Level.ATOM
            case Not(a) if expr.dtype.lanes == 1:
                return f"!{self.text(a, Level.UNARY)}", Level.UNARY
            case Cast(dtype, value) if dtype.lanes == 1:
                return self._cast(value, dtype)
            case Cast(dtype, value) if dtype.lanes == 2 and (dtype.is_narrow_float or value.dtype.is_narrow_float):
                source, target = c_type(value.dtype.element), c_type(dtype.element)
                return f"{source}x2_to_{target}x2({self.text(value)})", Level.ATOM
        raise not_lowered(expr, f"`{expr}`")

    def _lets(self, expr: Expr) -> str:
        """C++ has no declarations in expressions, so a chain of lets is a lambda that is called at once."""
        statements = []
        with self.names.scope():
            while isinstance(expr, Let):
                statements.append(self.binding(expr.var, expr.value))
                expr = expr.body
            statements.append(f"return {self.text(expr)};")
        return f"([&] {{{_on_lines(statements, ' ')}}}())"  # As an index, a bare one would open an attribute: `[[`.

    def branch_condition(self, branch: If) -> str:
        """`if y > best: best = y` becomes the same select as `_extremum`'s, so its test is written the same way."""
        parts = ops.conjuncts(branch.condition)
        tests = [self._extremum_test(part, branch) for part in parts]
        if not any(tests):
            return self.text(branch.condition)
        return " && ".join(test or self.text(part, Level.UNARY) for test, part in zip(tests, parts, strict=True))

    def _extremum_test(self, condition: Expr, branch: If) -> str | None:
        written, evaluated = self._comparisons.get(condition, (condition, condition))
        if not (_orders_floats(written) and _orders_floats(evaluated)) or evaluated.has_effect:
            return None
        compared = self.analyzer.numbers(written.a), self.analyzer.numbers(written.b)
        if not any(self.analyzer.numbers(store.value) in compared for store in walk(branch, BufferStore)):
            return None
        name, a, b = _as_greater(evaluated)
        return f"is_{name}({self._list(a, b)})"

    def _extremum(self, condition: Expr, x: Expr, y: Expr) -> str | None:
        """`x if condition else y`, if that compares those two floats. The helper `select_gt` says why."""
        if isinstance(condition, Not):
            return self._extremum(condition.a, y, x)
        if _orders_floats(condition) and not condition.has_effect:
            written = evaluated = condition
        elif condition in self._comparisons and all(map(_can_evaluate_again, (x, y))):
            written, evaluated = self._comparisons[condition]
        else:
            return None
        numbers = self.analyzer.numbers
        if {numbers(x), numbers(y)} != {numbers(written.a), numbers(written.b)}:
            return None
        name, a, b = _as_greater(evaluated)
        return f"select_{name}({self._list(a, b, x, y)})"

    def _side(self, value: Expr, condition: Expr, is_true: bool) -> str:
        with self.analyzer.assuming(condition, is_true):
            return f"(void*){self.text(value, Level.UNARY)}" if value.dtype.is_handle else self.text(value, Level.OR)

    def _pointer(self, buffer: Buffer) -> str:
        name = self.text(buffer.data, Level.ATOM)
        return name if self.pointees.get(buffer.data) is buffer.dtype else f"(({c_type(buffer.dtype)}*){name})"

    def element(self, buffer: Buffer, index: Expr) -> str:
        if buffer.data in self.scalars and self.pointees[buffer.data] is buffer.dtype and not index.has_effect:
            return self.scalars[buffer.data]
        return f"{self._pointer(buffer)}[{self.text(index, is_offset=True)}]"

    def vector_address(self, buffer: Buffer, index: Expr) -> str:
        # LowerDeviceVectors leaves only ramps that are aligned to their width, and those cannot wrap.
        if not isinstance(index, Ramp) or ops.constant_value(index.stride) != 1:
            raise not_lowered(index, f"the vector index `{index}`")
        return f"&{self.element(buffer, index.base)}"

    def _shuffle(self, shuffle: Shuffle) -> str:
        lanes: list[str] = []
        for vector in shuffle.vectors:
            if vector.dtype.lanes == 1:
                lanes.append(self.text(vector))
            else:
                lanes += [f"{self.text(vector, Level.ATOM)}.lane[{lane}]" for lane in range(vector.dtype.lanes)]
        *first, last = [lanes[index] for index in shuffle.indices]
        if first:
            return c_type(shuffle.dtype) + "{{" + _on_lines([*(f"{lane}," for lane in first), last]) + "}}"
        has_scalars = any(vector.dtype.lanes == 1 for vector in shuffle.vectors)
        return f"({last})" if has_scalars else last

    def _infix(self, expr: Binary, symbol: str, level: Level, is_offset: bool = False) -> Code:
        # `a < b < c` would read as a chain.
        left = self.text(expr.a, Level.SUM if level is Level.COMPARISON else level, is_offset)
        return f"{left} {symbol} {self.text(expr.b, Level(level + 1), is_offset)}", level

    def _narrowed(self, code: Code, dtype: DType) -> Code:
        """C computes narrow types as int, so their wrapping has to be written out."""
        return code if dtype.bits >= 32 else (f"({c_type(dtype)})({code[0]})", Level.UNARY)

    def _binary(self, expr: Binary, is_offset: bool) -> Code:
        kind, dtype = type(expr), expr.a.dtype
        if isinstance(expr, Compare):
            return self._infix(expr, expr.symbol, Level.COMPARISON)
        if isinstance(expr, And):
            return self._infix(expr, "&&", Level.AND)
        if isinstance(expr, Or):
            return self._infix(expr, "||", Level.OR)
        if isinstance(expr, Min | Max):
            # `max(x, 1.0)` ties with no zero, and no sign of `x` makes it `x`. In plain C++, NVVM can fold it.
            is_plain = not dtype.is_float or (kind is Max and isinstance(expr.b, FloatImm) and expr.b.value > 0)
            names = ("minimum", "maximum") if is_plain else ("float_min", "float_max")
            return f"{names[kind is Max]}({self._list(expr.a, expr.b)})", Level.ATOM
        if isinstance(expr, Division) and dtype.is_integer:
            return self._division(expr)
        level = Level.SUM if isinstance(expr, Add | Sub) else Level.PRODUCT
        if kind is Mul and isinstance(expr.b, FloatImm) and expr.b.value == -1:
            return f"-{self.text(expr.a, Level.ATOM)}", Level.UNARY
        if dtype.is_float:
            return self._infix(expr, expr.symbol, level)
        if dtype == "uint16" and kind is Mul:  # As int, the product could overflow.
            product = f"(unsigned){self.text(expr.a, Level.UNARY)} * {self.text(expr.b, Level.UNARY)}"
            return self._narrowed((product, Level.PRODUCT), dtype)
        is_offset = is_offset and dtype is INT64
        if dtype.is_signed and dtype.bits >= 32 and not is_offset and self.analyzer.may_wrap(expr):
            return f"{_WRAPPING[kind]}({self._list(expr.a, expr.b)})", Level.ATOM
        return self._narrowed(self._infix(expr, expr.symbol, level, is_offset), dtype)

    def _division(self, expr: Division) -> Code:
        symbol, divisors = "/" if isinstance(expr, Div) else "%", self.analyzer.bounds(expr.b)
        if expr.dtype is INT32 and 0 < divisors.low < divisors.high and self.analyzer.bounds(expr.a).low >= 0:
            a, b = (self.text(each, Level.UNARY) for each in (expr.a, expr.b))
            return f"(int)((unsigned){a} {symbol} {b})", Level.UNARY  # Signs cost instructions.
        return self._narrowed(self._infix(expr, symbol, Level.PRODUCT), expr.dtype)

    def _cast(self, value: Expr, target: DType) -> Code:
        source = value.dtype
        match value:
            case Mul(Cast(_, half), FloatImm(_, -1)) if half.dtype is target and target.is_half:
                return f"{c_type(target)}{{(unsigned short)({self.text(half, Level.ATOM)}.bits ^ 0x8000)}}", Level.ATOM
        if source is target:
            return self._code(value, is_offset=False)
        if source.is_narrow_float or target.is_narrow_float:
            if FLOAT32 not in (source, target):
                raise not_lowered(value, f"a cast from {source} to {target}")
            return f"to_{c_type(target)}({self.text(value)})", Level.ATOM
        if source is FLOAT32 and target in (INT32, UINT32):  # These saturate, as `Gpu.saturating_casts` promises.
            return f"__float2{'int' if target is INT32 else 'uint'}_rz({self.text(value)})", Level.ATOM
        return f"({c_type(target)}){self.text(value, Level.UNARY)}", Level.UNARY

    def _call(self, call: Call) -> Code:
        name, dtype = call.op.name, call.dtype
        if is_check(call):
            return self._call_check(call, self._list(*call.args[:2], *call.args[3:])), Level.ATOM
        if call.op is PRINT:
            for axis, var in THREAD_POSITION.items():
                self.names.alias(var, str(axis))
            return self._code(as_printf(call, on_device=True), is_offset=False)
        if is_imported(call, self.sources):
            return user_code.imported_call(call, [self.text(arg) for arg in call.args[1:]]), Level.UNARY
        if name in intrinsics.HANDLERS:
            text = intrinsics.HANDLERS[name](call, *[self.text(arg) for arg in call.args])
            return f"{self.acquires[id(call)]}({text})" if id(call) in self.acquires else text, Level.UNARY
        if name not in intrinsics.OPERATORS:
            raise TirError(f"T.{name} cannot run in a kernel", at=call)
        symbol, operands = intrinsics.OPERATORS[name], [self.text(arg, Level.UNARY) for arg in call.args]
        if name == "shift_left" and dtype.is_signed and self._may_overflow(call):
            unsigned = c_type(DType(f"uint{dtype.bits}"))
            return f"({c_type(dtype)})(({unsigned}){operands[0]} << {operands[1]})", Level.UNARY
        if name == "bitwise_not" and dtype.is_bool:
            return f"!{operands[0]}", Level.UNARY
        if name == "bitwise_not":
            return self._narrowed((f"~{operands[0]}", Level.UNARY), dtype)
        return self._narrowed((f"{operands[0]} {symbol} {operands[1]}", Level.BITS), dtype)

    def _may_overflow(self, shift: Call) -> bool:
        """C++17 leaves a signed left shift undefined if it wraps, or if its value is negative."""
        return self.analyzer.bounds(shift.args[0]).low < 0 or self.analyzer.may_wrap(shift)


def _orders_floats(expr: Expr) -> TypeGuard[Compare]:
    return isinstance(expr, LT | LE | GT | GE) and expr.a.dtype in (FLOAT32, FLOAT64)


def _as_greater(order: Compare) -> tuple[str, Expr, Expr]:
    a, b = (order.a, order.b) if isinstance(order, GT | GE) else (order.b, order.a)
    return "gt" if isinstance(order, GT | LT) else "ge", a, b


def _can_evaluate_again(value: Expr) -> bool:
    """Whether an expression that was safe to evaluate once still is, whatever has been stored since."""
    return value.is_pure or (isinstance(value, BufferLoad) and all(index.is_pure for index in value.indices))


def _in_order(expr: Expr) -> Expr:
    """C++ evaluates operands in any order, so where that could show, all but the last are named first."""
    if isinstance(expr, Binary) and not isinstance(expr, And | Or):
        operands = [expr.a, expr.b]
    elif isinstance(expr, Call | FunctionCall):
        operands = list(expr.args)
    else:
        return expr
    if not any(operand.has_effect for operand in operands):
        return expr
    early = [position for position, operand in enumerate(operands) if not operand.is_pure][:-1]
    lets = []
    for position in early:
        var = Var("operand", operands[position].dtype, pointee=pointee_of(operands[position]))
        lets.append((var, operands[position]))
        operands[position] = var
    if lets:
        expr = expr.replace(a=operands[0]) if isinstance(expr, Binary) else expr.replace(args=tuple(operands))
    for var, value in reversed(lets):
        expr = Let(var, value, expr)
    return expr


def _on_lines(parts: list[str], padding: str = "") -> str:
    """The parts on one line if that is short, and otherwise indented on a line each."""
    joined = " ".join(parts)
    if len(joined) <= _MAX_LIST_COLUMNS and "\n" not in joined:
        return padding + joined + padding
    return "\n" + textwrap.indent("\n".join(parts), "  ") + "\n"
