"""The scalar variables of the function that is being parsed. What each one is becomes clear only at the end.

It is a let unless it is assigned again. One that starts as a weakly typed float has a float64 twin, which is assigned
whenever it is, and takes its place if float64 code reads it. One that may be assigned again stands in a buffer's
layout as a frozen copy, which is dropped if it never is.
"""

from collections.abc import Callable, Container
from typing import Any

from tir.errors import TirError
from tir.ir import (
    FLOAT64, Bind, Block, Buffer, BufferStore, Cast, Expr, PrimFunc, Seq, Stmt, Var, literals, new_buffer, ops, rewrite,
    seq, substitute, walk,
)  # fmt: skip
from tir.ir.literals import Literals
from tir.script.names import name_symbol


class Variables:
    def __init__(self, known: Literals) -> None:
        self._known = known
        self.cells: dict[Var, Buffer] = {}  # The memory of each variable that is assigned again.
        self.assigned_later: set[Var] = set()  # Going by their names, so some may not be after all.
        self._twins: dict[Var, Var] = {}
        self._twin_values: dict[Var, list[Expr]] = {}
        self.in_layouts: set[Var] = set()  # Those that stand there themselves, since no assignment was foreseen.
        self._first_values: dict[Var, Var] = {}  # The frozen copies of parameters and sizes, as the call gives them.
        self._snapshots: dict[Var, Var] = {}  # Each other frozen copy, with its variable.

    def define(self, var: Var, value: Any) -> list[Stmt]:
        """The statements that give `var`, whose type is that of `value`, its first value."""
        if all(choices := literals.choices_of(value)):
            self._known.choices[var] = tuple(each._replace(names=(*each.names, var)) for each in choices if each)
        stmts: list[Stmt] = [Bind(var, ops.as_expr(value))]
        if ops.is_weakly_typed(value):
            twin = self._twins[var] = self._known.wide_forms[var] = Var("", FLOAT64.with_lanes(var.dtype.lanes))
            self._twin_values[twin] = [ops.cast(twin.dtype, value)]
            stmts.append(Bind(twin, *self._twin_values[twin]))
        return stmts

    def assign(self, var: Var, value: Any) -> list[Stmt]:
        if var in self.in_layouts:
            message = f"`{var.name}` is a size of a buffer, so only the function that declares it can assign to it"
            raise TirError(message, hint=f"copy it first, as in `left = {var.name}`, and assign to the copy")
        converted = ops.convert(var.dtype, value)
        stmts = [self._store(var, converted)]
        if (twin := self._twins.get(var)) is not None:
            is_typed = ops.as_expr(value).dtype.is_float and not ops.is_weakly_typed(value)
            if is_typed:
                self._known.wide_forms.pop(var, None)
            name_symbol(twin.at(var), var.name)
            self._twin_values[twin].append(wide := ops.cast(twin.dtype, converted if is_typed else value))
            stmts.append(self._store(twin, wide))
        return stmts

    def _store(self, var: Var, value: Expr) -> Stmt:
        if var not in self.cells:
            self.cells[var] = new_buffer(var.name, var.dtype, (), "local").at(var)
        return BufferStore(self.cells[var], value, ())

    def freeze(self, var: Var, is_first_value: bool) -> tuple[Var, list[Stmt]]:
        """What is to stand for `var` in a layout, and the statements that define it."""
        if var not in self.assigned_later and var not in self.cells:
            self.in_layouts.add(var)
            return var, []
        if is_first_value:
            return self._first_values.setdefault(var, var.copy()), []
        self._snapshots[copy := var.copy()] = var
        return copy, [Bind(copy, var)]

    def settle(self, func: PrimFunc) -> PrimFunc:
        """`func` with one variable of each pair of twins, and only the frozen copies that it needs."""
        for names, error in self._known.range_errors:
            if not any(var in self.cells for var in names):
                raise error
        return self._settle_copies(self._settle_twins(func))

    def _settle_twins(self, func: PrimFunc) -> PrimFunc:
        narrow = self._without(func, self._twin_values)
        pending, wanted = list(walk(narrow, Var)) if self._twins else [], set()
        while pending:
            if (var := pending.pop()) in self._twin_values and var not in wanted:
                wanted.add(var)
                pending += (each for value in self._twin_values[var] for each in walk(value, Var))
        dropped = dict.fromkeys(var if twin in wanted else twin for var, twin in self._twins.items())
        if wanted:
            casts = {var: Cast(var.dtype, twin) for var, twin in self._twins.items() if twin in wanted}
            for var in casts:
                name_symbol(self._twins[var].at(var), var.name)
            narrow = substitute(self._without(func, dropped), casts)
        for var in dropped:
            self.cells.pop(var, None)
        return narrow

    def _settle_copies(self, func: PrimFunc) -> PrimFunc:
        needless = {copy: var for copy, var in self._snapshots.items() if var not in self.cells}
        func = self._without(func, needless)
        needless |= {copy: var for var, copy in self._first_values.items() if var not in self.cells}
        func = substitute(func, needless)
        given = {var: copy for var, copy in self._first_values.items() if var in self.cells}
        params = tuple(given.get(param, param) for param in func.params)
        lets = [Bind(var, value).at(var) for var, value in given.items()]
        return with_own_body(func.replace(params=params), lambda body: seq(lets, body)) if given else func

    def _without(self, func: PrimFunc, variables: Container[Var]) -> PrimFunc:
        """With neither the definitions of `variables` nor the assignments to them."""
        if not variables:
            return func
        cells = {cell for var, cell in self.cells.items() if var in variables}
        return rewrite(
            func,
            {
                Bind: lambda bind: seq() if bind.var in variables else bind,
                BufferStore: lambda store: seq() if store.buffer in cells else store,
            },
        )


def with_own_body(func: PrimFunc, change: Callable[[Seq], Seq]) -> PrimFunc:
    """It changes what is inside a root block, whose buffers keep the sizes that the function was called with."""
    match func.body.stmts:
        case (Block(axes=(), init=None) as root,):
            return func.replace(body=seq(root.replace(body=change(root.body))))
    return func.replace(body=change(func.body))
