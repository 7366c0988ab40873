"""Keeping Python's order of evaluation where a macro or a helper emits statements in the middle of an expression.

The statements come before the one that holds the expression. Left to themselves, they would run though their operand
is skipped, and ahead of the operands to their left.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tir.analysis.accesses import find_accesses
from tir.errors import TirError
from tir.ir import (
    Bind, BufferLoad, BufferRegion, BufferStore, Expr, If, Stmt, Var, allocate, new_buffer, ops, seq, walk,
)  # fmt: skip
from tir.script.builder import Builder, Scope, active_builder
from tir.script.operators import is_symbolic


class Condition:
    """What decides which operands of an `and`, an `or` or a conditional expression are evaluated."""

    def __init__(self, value: Any) -> None:
        self.value = value  # `evaluate_if` may replace it by a variable.

    def evaluate_if(self, is_true: bool, evaluate: Callable[[ast.expr], Any], operand: ast.expr) -> Any:
        """The value of `operand`, whose statements run only where the condition is `is_true`."""
        builder = active_builder()
        if builder is None or ops.as_expr(self.value).dtype.lanes > 1:  # A vector evaluates both sides.
            return evaluate(operand)
        with builder.gathering(Scope("a conditional operand")) as stmts:
            value = evaluate(operand)
        if all(stmt.is_movable for stmt in stmts):
            for stmt in stmts:
                builder.emit(stmt)
            return value
        # The statements may change what the condition is made of.
        test = ops.truth(self.value)
        self.value = condition = Var("condition", test.dtype)
        builder.emit(Bind(condition, test))
        if is_symbolic(value) and ops.is_weakly_typed(value) and value.dtype.lanes == 1:
            variable = builder.let("operand", 0.0)
            stmts += (each.at(builder.span) for each in builder.variables.assign(variable, value))
            value = variable
        elif is_symbolic(value):
            expr = ops.as_expr(value)
            if expr.dtype.is_handle or not expr.dtype.bits:
                hint = "write an `if` statement"
                raise TirError("this operand emits statements, but is evaluated only conditionally", hint=hint)
            result = new_buffer("operand", expr.dtype, (), "local")
            builder.emit(allocate(result))
            stmts.append(BufferStore(result, expr, ()).at(builder.span))
            value = BufferLoad(result, ())
        builder.emit(If(condition if is_true else ops.logical_not(condition), seq(stmts)))
        return value


def check_evaluation_order(builder: Builder, stmts: Sequence[Stmt], earlier: Sequence[Any], maker: str) -> None:
    """Refuse `stmts` if they could change, or be changed by, the values that Python would compute before them."""
    operands = list(_expressions(earlier))
    if not operands:
        return
    accesses = find_accesses(seq(stmts))
    touched = {access.root for access in accesses}
    written = {access.root for access in accesses if access.is_write}
    for operand in operands:
        cells = [cell.data for var in walk(operand, Var) if (cell := builder.variables.cells.get(var)) is not None]
        is_shared = any(each.root in (touched if each.is_write else written) for each in find_accesses(operand))
        if is_shared or written.intersection(cells):
            raise TirError(
                f"the statements of `{maker}` would run before `{operand}` is evaluated, and could change the result",
                hint="give the earlier value a name, on a line of its own",
            )


def _expressions(values: Sequence[Any]) -> Iterator[Expr]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _expressions(value)
        elif isinstance(value, BufferRegion):
            yield BufferLoad(value.buffer, tuple(axis.start for axis in value.ranges))
        elif isinstance(value, Expr):
            yield value
