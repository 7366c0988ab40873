"""Canonical forms of the statements that update an accumulator, so that the rules need know only one spelling."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from tir.ir import (
    GE, GT, LE, LT, NE, Add, And, Bind, Buffer, BufferLoad, BufferStore, Call, DType, Expr, If, Node, Not, Reducer,
    Select, Seq, Stmt, Sub, Var, ops, seq, structural_equal, substitute, walk,
)  # fmt: skip
from tir.ir.checks import has_checks


def reads(node: Node, buffers: Container[Buffer]) -> bool:
    return any(load.buffer in buffers for load in walk(node, BufferLoad))


def as_sum(value: Expr, total: Buffer, may_reorder: bool) -> Expr:
    """`C - x` is exactly `C + -x`. `T.fma(a, b, C)` is `C + a * b` only if each term may start a sum of its own."""
    match value:
        case Sub(old, term) if reads(old, [total]):
            return Add(as_sum(old, total, may_reorder), ops.negate(term)).at(value)
        case Add(a, b):
            return value.replace(a=as_sum(a, total, may_reorder), b=as_sum(b, total, may_reorder))
        case Call(_, op, (a, b, old)) if op.name == "fma" and may_reorder and reads(old, [total]):
            return Add(as_sum(old, total, may_reorder), a * b).at(value)
    return value


def with_plain_sums(body: Seq, may_reorder: bool) -> Seq:
    """A lone store has its lets written out, since one of them may hold the accumulator."""
    is_lone = sum(isinstance(stmt, BufferStore) for stmt in body) == 1
    return seq(
        stmt.replace(value=as_sum(stmt.value, stmt.buffer, may_reorder)) if isinstance(stmt, BufferStore) else stmt
        for stmt in (_without_first_lets(body) if is_lone else body)
    )


def _without_first_lets(body: Seq) -> Sequence[Stmt]:
    lets: dict[Var, Expr] = {}
    for position, stmt in enumerate(body):
        if not isinstance(stmt, Bind) or stmt.has_effect:
            return substitute(seq(body.stmts[position:]), lets).stmts
        lets[stmt.var] = substitute(stmt.value, lets)
    return ()


class GuardedStores(NamedTuple):
    """`if all(conditions): stores`, in which the conditions are tested from the first on."""

    conditions: list[Expr]
    stores: list[BufferStore]


def guarded_stores(body: Seq) -> GuardedStores | None:
    match _without_first_lets(body):
        case (If(condition, then_body, Seq(())),) if inner := guarded_stores(then_body):
            return inner._replace(conditions=[*_conjuncts(condition), *inner.conditions])
        case stmts if stmts and all(isinstance(stmt, BufferStore) for stmt in stmts):
            return GuardedStores([], list(stmts))  # type: ignore[arg-type]
    return None


def _conjuncts(condition: Expr) -> list[Expr]:
    return [*_conjuncts(condition.a), *_conjuncts(condition.b)] if isinstance(condition, And) else [condition]


def place_of(store: BufferStore) -> BufferLoad:
    return BufferLoad(store.buffer, store.indices).at(store)


class Search(NamedTuple):
    """`if guard and x > best: best = x`, or with another comparison, and the `others` stored along with it."""

    best: BufferStore
    others: list[BufferStore]
    guard: Expr
    is_max: bool
    is_strict: bool  # The first of equal candidates wins, and otherwise the last.

    def reducer(self, position: DType) -> Reducer:
        """Over a candidate and its position, which breaks ties, so that any order gives what the loops do.

        A NaN never wins. The value from before the loops is at position -1.
        """
        dtype = self.best.value.dtype
        left, right = ((Var(name, dtype), Var(f"{name}_at", position)) for name in "xy")
        (x, x_at), (y, y_at) = left, right
        wins_tie = ops.logical_and(ops.equal(y, x), y_at < x_at if self.is_strict else y_at > x_at)
        wins = ops.logical_or(y > x if self.is_max else y < x, wins_tie)
        lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
        identities = (
            ops.const(lowest if self.is_max else highest, dtype),
            ops.const(position.highest if self.is_strict else -2, position),
        )
        return Reducer(left, right, (Select(wins, y, x), Select(wins, y_at, x_at)), identities)


def match_search(conditions: Sequence[Expr], stores: Sequence[BufferStore]) -> Search | None:
    written = [store.buffer for store in stores]
    tests = [at for at, condition in enumerate(conditions) if reads(condition, written)]
    if len(tests) != 1 or len(set(written)) < len(written) or any(reads(store, written) for store in stores):
        return None
    before, (test, *after) = conditions[: tests[0]], conditions[tests[0] :]
    # What comes after the comparison will be evaluated for the losers too.
    if not isinstance(test, GT | GE | LT | LE) or any(map(has_checks, after)):
        return None
    for best in stores:
        dtype = best.value.dtype
        # A float8 may have no infinity to start from.
        if dtype.is_bool or (dtype.is_float and dtype.bits < 16) or not all(each.is_pure for each in best.indices):
            continue
        for new, old, is_max in ((test.a, test.b, GT | GE), (test.b, test.a, LT | LE)):
            if structural_equal(new, best.value) and structural_equal(old, place_of(best)):
                others = [each for each in stores if each is not best]
                guard = ops.all_of([*before, *after])
                return Search(best, others, guard, isinstance(test, is_max), isinstance(test, GT | LT))
    return None


def as_selects(conditions: Sequence[Expr], stores: Sequence[BufferStore]) -> Seq | None:
    """If-conversion, for an argmax that breaks its own ties: it compares all that it carries, and takes no NaN."""
    condition = ops.all_of(conditions)
    if len(stores) < 2 or condition.contains(Not, NE) or not all(reads(condition, [store.buffer]) for store in stores):
        return None
    wins = Var("wins", condition.dtype)
    return seq(Bind(wins, condition), (each.replace(value=Select(wins, each.value, place_of(each))) for each in stores))
