"""What is known of integers at one point of a program, and what can be proved from it."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from tir.arith.affine import Affine, collect, is_sum, signed
from tir.arith.bounds import Interval, unwrapped_bounds
from tir.ir import (
    EQ, GE, GT, INT32, INT64, LE, LT, NE, And, Assert, Bind, Block, Call, Cast, Choice, Compare, Div, Evaluate, Expr,
    FloorDiv, FloorMod, For, IntImm, LaunchThread, Max, Min, Mod, Mul, Node, Not, Or, PrimFunc, Ramp, Stmt, Var,
    intrinsics, ops,
)  # fmt: skip
from tir.ir.checks import is_check
from tir.ir.equality import ValueNumbering

NEGATED: dict[type[Compare], type[Compare]] = {EQ: NE, NE: EQ, LT: GE, GE: LT, GT: LE, LE: GT}

# These keep a proof cheap in a long program. Giving up only leaves code in its plain form.
_MAX_TERMS = 16
_MAX_CANCELLATIONS = 24
_MAX_DEPTH = 4
_MAX_FACTS = 6


def is_index(expr: Expr) -> bool:
    return expr.dtype.is_integer and expr.dtype.lanes == 1


def without_hint(condition: Expr) -> Expr:
    while isinstance(condition, Call) and condition.op.name in ("likely", "tvm_thread_invariant"):
        condition = condition.args[0]
    return condition


P = ParamSpec("P")


def _deferred(add: Callable[Concatenate["Analyzer", P], None]) -> Callable[Concatenate["Analyzer", P], None]:
    """Most scopes end before anything is asked in them, so a fact is worked out only at the next question."""

    @functools.wraps(add)
    def defer(self: "Analyzer", /, *args: P.args, **keywords: P.kwargs) -> None:
        if self._is_catching_up:
            add(self, *args, **keywords)
        else:
            self._pending.append((add, args, keywords))

    return defer


@dataclass(slots=True)
class _Scope:
    start: int  # Among the pending facts.
    # Once it is no longer pending: the lengths of the undo log and of the memos, and the memos, to go back to.
    outside: tuple[int, list[int], tuple[dict[Any, Any], ...]] | None = None


class Analyzer:
    """Bounds, divisibility and proofs, which allow for integers that wrap.

    Facts are added inside `scope()` and end with it. Only facts about pure expressions are kept, so no store can
    make one false.
    """

    def __init__(self) -> None:
        self.numbers = ValueNumbering()
        # All by value number.
        self._intervals: dict[int, Interval] = {}
        self._definitions: dict[int, Affine] = {}
        self._factors: dict[int, int] = {}
        self._truths: dict[int, bool] = {}
        self._inequalities: dict[int, tuple[Affine, ...]] = {}  # Forms that are never negative, under each atom.
        self._undo: list[tuple[dict[int, Any], int, Any]] = []
        self._bounds_memo: dict[int, Interval] = {}
        self._inherent_memo: dict[int, tuple[Affine, ...]] = {}
        self._forms_memo: dict[Expr, Affine] = {}
        self._cancellations_left = 0
        self._pending: list[tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]] = []
        self._is_catching_up = False
        self._scopes: list[_Scope] = []

    # Adding facts.

    def scope(self) -> AbstractContextManager[None]:
        self._scopes.append(scope := _Scope(len(self._pending)))
        self._pending.append((Analyzer._open, (scope,), {}))
        return self

    def _open(self, scope: _Scope) -> None:
        memos: tuple[dict[Any, Any], ...] = self._bounds_memo, self._inherent_memo, self._forms_memo
        scope.outside = len(self._undo), [len(memo) for memo in memos], memos

    def __enter__(self) -> None:
        """Only for what `scope` returns."""

    def __exit__(self, *exception: object) -> None:
        scope = self._scopes.pop()
        if scope.outside is None:
            del self._pending[scope.start :]
            return
        self._pending.clear()
        depth, sizes, memos = scope.outside
        self._bounds_memo, self._inherent_memo, self._forms_memo = memos
        for memo, size in zip(memos, sizes, strict=True) if len(self._undo) > depth else ():
            while len(memo) > size:
                memo.popitem()
        while len(self._undo) > depth:
            table, number, old = self._undo.pop()
            table[number] = old
            if old is None:
                del table[number]

    def _catch_up(self) -> None:
        pending, self._pending, self._is_catching_up = self._pending, [], True
        for add, args, keywords in pending:
            add(self, *args, **keywords)
        self._is_catching_up = False

    def assuming(self, condition: Expr, is_true: bool = True) -> AbstractContextManager[None]:
        scope = self.scope()
        self.assume(condition, is_true)
        return scope

    def inside(self, node: Node) -> AbstractContextManager[None]:
        """The facts that hold in the body of a loop, a thread launch, a block or a function."""
        scope = self.scope()
        self.enter(node)
        return scope

    @_deferred
    def enter(self, node: Node) -> None:
        match node:
            case For(var, start, stop):
                self.bind_range(var, start, stop)
            case LaunchThread(var, _, extent):
                self.bind_range(var, IntImm(var.dtype, 0), extent)
            case Block():
                for axis in node.axes:
                    self.bind(axis.var, axis.value)
                if node.predicate is not None:
                    self.assume(node.predicate)
            case PrimFunc():
                for size in (size for buffer in node.buffers for size in buffer.shape):
                    self._assume_is_shape(size)

    def learn(self, stmt: Stmt) -> None:
        """Add what holds for the rest of the sequence after `stmt`."""
        if isinstance(stmt, Bind):
            self.bind(stmt.var, stmt.value)
        elif isinstance(stmt, Assert):
            self.assume(stmt.condition)
        elif isinstance(stmt, Evaluate) and isinstance(call := stmt.value, Call) and call.op is intrinsics.ASSUME:
            self.assume(call.args[0])

    @_deferred
    def bind(self, var: Var, value: Expr) -> None:
        if not var.dtype.is_integer or value.has_effect:
            return
        number, bounds = self.numbers(var), self.bounds(value)
        if is_index(var):
            self._record(self._factors, number, self.factor(value))
            if value.is_pure and len((form := self.form(value)).terms) <= _MAX_TERMS:
                self._record(self._definitions, number, form)
        self._record(self._intervals, number, bounds)

    @_deferred
    def bind_range(self, var: Var, start: Expr, stop: Expr) -> None:
        low, high = self.bounds(start).low, self.bounds(stop).high - 1
        self._record(self._intervals, self.numbers(var), Interval(low, max(low, high)))
        own = Affine({self.numbers(var): 1})
        if start.is_pure and not isinstance(start, IntImm):
            self._assume_not_negative(own - self.form(start))
        if stop.is_pure and not isinstance(stop, IntImm):
            self._assume_not_negative(self.form(stop) - own - 1)
            self._narrow(stop, low + 1, stop.dtype.highest)

    @_deferred
    def assume(self, condition: Expr, is_true: bool = True) -> None:
        condition = without_hint(condition)
        if isinstance(condition, Not):
            self.assume(condition.a, not is_true)
        elif isinstance(condition, And if is_true else Or):
            self.assume(condition.a, is_true)
            self.assume(condition.b, is_true)
        elif condition.is_pure and condition.dtype.lanes == 1:
            self._record(self._truths, self.numbers(condition), is_true)
            if isinstance(condition, Compare) and is_index(condition.a):
                kind = type(condition) if is_true else NEGATED[type(condition)]
                self._assume_comparison(kind, condition.a, condition.b)

    def _assume_comparison(self, kind: type[Compare], a: Expr, b: Expr) -> None:
        if kind is NE:
            for left, right in ((a, b), (b, a)):
                if self.bounds(left).low >= self.bounds(right).high:
                    self._assume_ordered(right, left, 1)
            return
        if kind in (LT, LE, EQ):
            self._assume_ordered(a, b, kind is LT)
        if kind in (GT, GE, EQ):
            self._assume_ordered(b, a, kind is GT)
        if kind is EQ and (claim := self._divisibility(a, b)):
            for multiple in (claim[0], self._behind_lets(claim[0])):
                self._record(self._factors, self.numbers(multiple), math.lcm(self.factor(multiple), claim[1]))

    def _divisibility(self, a: Expr, b: Expr) -> tuple[Expr, int] | None:
        """`(x, d)`, if `a == b` says that `d` divides `x`."""
        remainder = self._behind_lets(a) if ops.constant_value(b) == 0 else None
        if isinstance(remainder, FloorMod | Mod) and isinstance(remainder.b, IntImm) and remainder.b.value:
            return remainder.a, abs(remainder.b.value)
        return None

    def _behind_lets(self, expr: Expr) -> Expr:
        """The expression that a variable merely names or widens."""
        form = self.form(expr) if isinstance(expr, Var | Cast) else None
        if form is None or form.constant or list(form.terms.values()) != [1]:
            return expr
        return self.numbers.exprs[next(iter(form.terms))]

    def _assume_ordered(self, small: Expr, large: Expr, gap: int) -> None:
        difference = self.form(large) - self.form(small) - gap
        self._narrow(small, small.dtype.lowest, self.bounds(large).high - gap)
        self._narrow(large, self.bounds(small).low + gap, large.dtype.highest)
        self._assume_not_negative(difference)

    def _assume_is_shape(self, size: Expr) -> None:
        """A shape is never negative and never wraps. The call checks both."""
        if size.is_pure and not isinstance(size, IntImm):
            form = collect(size, self.numbers)
            if len(form.terms) == 1:
                self._assume_not_negative(form)
                self._assume_not_negative(form * -1 + size.dtype.highest)
            self._narrow(size, 0, size.dtype.highest)

    def _assume_not_negative(self, form: Affine) -> None:
        if len(form.terms) == 1:
            ((atom, coefficient),) = form.terms.items()
            expr, limit = self.numbers.exprs[atom], form.constant // abs(coefficient)
            if coefficient > 0:
                self._narrow(expr, -limit, expr.dtype.highest)
            else:
                self._narrow(expr, expr.dtype.lowest, limit)
        elif len(form.terms) <= _MAX_TERMS:
            for atom in form.terms:
                self._record(self._inequalities, atom, (form, *self._inequalities.get(atom, ()))[:_MAX_FACTS])

    def _narrow(self, expr: Expr, low: int, high: int) -> None:
        known = self.bounds(expr)
        if (narrowed := known.intersect(Interval(low, high))) != known:
            self._record(self._intervals, self.numbers(expr), narrowed)

    def _record(self, table: dict[int, Any], number: int, fact: object) -> None:
        self._undo.append((table, number, table.get(number)))
        table[number] = fact
        # A memo that the fact may change is set aside, and holds again at the end of the scope. None can rest on a
        # value that nothing has asked about, such as the variable of a new let.
        is_used = number in self._bounds_memo or self.numbers.exprs[number] in self._forms_memo
        if is_used and (table is self._intervals or table is self._definitions):
            self._bounds_memo, self._inherent_memo, self._forms_memo = {}, {}, {}
        elif table is self._inequalities:
            self._forms_memo = {}

    # Asking.

    def bounds(self, expr: Expr) -> Interval:
        """Bounds on an integer or bool expression, or on every lane of a vector."""
        if self._pending:
            self._catch_up()
        result = self._bounds_memo.get(number := self.numbers(expr))
        if result is None:
            result = unwrapped_bounds(expr, self.bounds)
            if result is None or not result.fits(expr.dtype):
                result = Interval.of_type(expr.dtype)
            if known := self._intervals.get(number):
                result = result.intersect(known)
            self._bounds_memo[number] = result
        return result

    def may_wrap(self, expr: Expr) -> bool:
        """Whether the last operation of `expr` might overflow."""
        exact = unwrapped_bounds(expr, self.bounds)
        return exact is None or not exact.fits(expr.dtype)

    def is_steady_index(self, ramp: Ramp) -> bool:
        """Whether, as an index, each lane is one stride past the one before, even in a wider type.

        An index of 32 bits or more is taken not to overflow, but an unsigned one can step down only by wrapping.
        """
        dtype = ramp.base.dtype
        if dtype.bits >= 32 and (dtype.is_signed or self.bounds(ramp.stride).high <= dtype.highest // 2):
            return True
        return not self.may_wrap(ramp)

    def span(self, ramp: Ramp) -> int | None:
        """How many elements an index covers from its first lane to its last, if it rises by a constant stride."""
        stride = ops.constant_value(ramp.stride) or 0
        return (ramp.lanes - 1) * stride + 1 if stride > 0 and self.is_steady_index(ramp) else None

    def form(self, expr: Expr) -> Affine:
        """A form that equals `expr` exactly. It looks through lets and casts, and a sum that may wrap is one atom."""
        if self._pending:
            self._catch_up()
        result = self._forms_memo.get(expr)
        if result is None:
            result = self.exact_form(expr) or Affine({self.numbers(expr): 1})
            self._forms_memo[expr] = result
        return result

    def exact_form(self, expr: Expr) -> Affine | None:
        """`form(expr)`, or None for a sum or a cast that may wrap."""
        if isinstance(expr, IntImm):
            return Affine({}, expr.value)
        if isinstance(expr, Cast) and is_index(expr.value):
            return None if self.may_wrap(expr) else self.form(expr.value)
        if self._pending:
            self._catch_up()
        if not is_sum(expr):
            return self._definitions.get(self.numbers(expr)) or Affine({self.numbers(expr): 1})
        form = self.expand(collect(expr, self.numbers))
        low, high = self.interval(form)
        fits_below = low >= expr.dtype.lowest or self.is_not_negative(form - expr.dtype.lowest)
        fits = fits_below and (high <= expr.dtype.highest or self.is_not_negative(form * -1 + expr.dtype.highest))
        return form if fits else None

    def index_form(self, index: Expr) -> Affine:
        """The form of an index, whose sums may be taken not to overflow unless they are narrower than 32 bits."""
        if index.dtype.bits < 32:
            return self.form(index)

        def form_of(atom: int) -> Affine:
            expr = self.numbers.exprs[atom]
            if isinstance(expr, Cast) and expr.dtype is INT64 and expr.value.dtype in (INT32, INT64):
                return self.index_form(expr.value)
            return self.form(expr)

        return collect(index, self.numbers).substituted(form_of)

    def expand(self, collected: Affine) -> Affine:
        """A form with each atom replaced by the atom's own form."""
        if len(collected.terms) > _MAX_TERMS:
            return collected
        return collected.substituted(lambda atom: self.form(self.numbers.exprs[atom]))

    def interval(self, form: Affine) -> Interval:
        if self._pending:
            self._catch_up()
        low = high = form.constant
        for atom, coefficient in form.terms.items():
            least, most = self._bounds_memo.get(atom) or self.bounds(self.numbers.exprs[atom])
            low += coefficient * (least if coefficient > 0 else most)
            high += coefficient * (most if coefficient > 0 else least)
        return Interval(low, high)

    def factor(self, expr: Expr) -> int:
        """A number that divides every value of `expr`. It is 0 only if `expr` is."""
        if self._pending:
            self._catch_up()
        result, may_wrap = 1, True
        match expr:
            case IntImm():
                return abs(expr.value)
            case Var():
                if self.numbers(expr) in self._definitions:
                    # More may have become known of it since the let.
                    result = self._factors.get(self.numbers(self._behind_lets(expr)), 1)
                may_wrap = False
            case _ if is_sum(expr):
                form = collect(expr, self.numbers)
                parts = [value * self.factor(self.numbers.exprs[atom]) for atom, value in form.terms.items()]
                result, may_wrap = math.gcd(form.constant, *parts), not self.interval(form).fits(expr.dtype)
            case Mul(a, b):
                result, may_wrap = self.factor(a) * self.factor(b), self.may_wrap(expr)
            case Cast(_, operand) if is_index(operand):
                result, may_wrap = self.factor(operand), self.may_wrap(expr)
            case FloorMod(a, b) | Mod(a, b) | Min(a, b) | Max(a, b) | Choice(_, a, b):
                result, may_wrap = math.gcd(self.factor(a), self.factor(b)), False
            case FloorDiv(a, IntImm(_, divisor)) | Div(a, IntImm(_, divisor)) if divisor > 0:
                whole, remainder = divmod(self.factor(a), divisor)
                result, may_wrap = 1 if remainder else whole, False
            case Call(_, op, (a, b)) if op.name == "shift_left":
                result = self.factor(a) << max(0, min(self.bounds(b).low, expr.dtype.bits))
            case Call(_, op, (a, b)) if op.name in ("bitwise_xor", "bitwise_or"):
                result = math.gcd(self.factor(a), self.factor(b))
            case Call(_, _, (value, *_)) if is_check(expr):
                result, may_wrap = self.factor(value), False
        if may_wrap and result:
            result = math.gcd(result, 1 << expr.dtype.bits)  # Wrapping keeps only the powers of two.
        return math.lcm(result, self._factors.get(self.numbers(expr), 1))

    def can_prove(self, condition: Expr) -> bool:
        return self.truth(condition) is True

    def truth(self, condition: Expr) -> bool | None:
        """The value that a condition is sure to have, or None."""
        condition = without_hint(condition)
        if isinstance(condition, IntImm):
            return bool(condition.value)
        if condition.dtype.lanes > 1 or condition.has_effect:
            return None
        if self._pending:
            self._catch_up()
        if (known := self._truths.get(self.numbers(condition))) is not None:
            return known
        match condition:
            case Not(operand):
                inner = self.truth(operand)
                return None if inner is None else not inner
            case And(a, b) | Or(a, b):
                deciding = isinstance(condition, Or)
                first, second = self.truth(a), self.truth(b)
                if deciding in (first, second):
                    return deciding
                return first if first == second else None
            case Compare(a, b) if is_index(a):
                if self._holds(type(condition), a, b):
                    return True
                return False if self._holds(NEGATED[type(condition)], a, b) else None
        return None

    def _holds(self, kind: type[Compare], a: Expr, b: Expr) -> bool:
        if kind is EQ:
            if (claim := self._divisibility(a, b)) and self.factor(claim[0]) % claim[1] == 0:
                return True
            return self.is_at_most(a, b) and self.is_at_most(b, a)
        if kind is NE:
            difference = self.form(a) - self.form(b)
            is_off_grid = bool(difference.terms) and difference.constant % difference.gcd() != 0
            return is_off_grid or self.is_at_most(a, b, 1) or self.is_at_most(b, a, 1)
        return self.is_at_most(a, b, kind is LT) if kind in (LT, LE) else self.is_at_most(b, a, kind is GT)

    def is_at_most(self, small: Expr, large: Expr, gap: int = 0) -> bool:
        """Whether `small + gap <= large` is sure."""
        if self.bounds(small).high + gap <= self.bounds(large).low:
            return True
        return self.is_not_negative(self.form(large) - self.form(small) - gap)

    def is_not_negative(self, form: Affine) -> bool:
        """Try to prove `form >= 0` by a short Fourier-Motzkin search, which cancels one atom at a time."""
        left_before, self._cancellations_left = self._cancellations_left, _MAX_CANCELLATIONS
        try:
            return self._search(form, _MAX_DEPTH)
        finally:
            self._cancellations_left = left_before

    def _search(self, form: Affine, depth: int) -> bool:
        low, high = self.interval(form)
        if low >= 0 or high < 0 or depth == 0 or len(form.terms) > _MAX_TERMS:
            return low >= 0
        for atom, coefficient in reversed(form.terms.items()):
            if (inherent := self._inherent_memo.get(atom)) is None:
                inherent = self._inherent_memo[atom] = self._inherent_inequalities(atom)
            for known in self._inequalities.get(atom, ()) + inherent:
                weight = known.terms.get(atom, 0)
                if weight * coefficient > 0 and self._cancellations_left > 0:
                    self._cancellations_left -= 1
                    # `form` is whole, so `|weight| * form > -|weight|` is enough.
                    rest = (form * abs(weight)).plus(known, -abs(coefficient)) + (abs(weight) - 1)
                    if self._search(rest, depth - 1):
                        return True
        return False

    def _inherent_inequalities(self, atom: int) -> tuple[Affine, ...]:
        expr = self.numbers.exprs[atom]
        own, form = Affine({atom: 1}), self._cheap_form
        match expr:
            case FloorDiv(a, IntImm(_, divisor)) if divisor > 0:
                return form(a) - own * divisor, own * divisor + (divisor - 1) - form(a)
            case FloorMod(_, b) if self.bounds(b).low >= 0:
                return (form(b) - own - 1,)
            case Min(a, b):
                return form(a) - own, form(b) - own
            case Max(a, b):
                return own - form(a), own - form(b)
        return ()

    def _cheap_form(self, expr: Expr) -> Affine:
        """`form`, but by intervals alone, so that one proof does not start another."""
        if is_sum(expr):
            form = collect(expr, self.numbers).substituted(lambda atom: self._cheap_form(self.numbers.exprs[atom]))
            if self.interval(form).fits(expr.dtype):
                return form
        elif isinstance(expr, Cast) and is_index(expr.value) and not self.may_wrap(expr):
            return self._cheap_form(expr.value)
        elif isinstance(expr, IntImm):
            return Affine({}, expr.value)
        return self._definitions.get(self.numbers(expr)) or Affine({self.numbers(expr): 1})

    def constant_difference(self, a: Expr, b: Expr) -> int | None:
        """`a - b` as the program would compute it, if that is a constant."""
        difference = self.expand(collect(a, self.numbers)) - self.expand(collect(b, self.numbers))
        return None if difference.terms else signed(difference.constant, a.dtype)
