"""Simplifying expressions. Each rule holds for integers that wrap, or is applied only on proved bounds."""

from tir.arith.affine import Affine, build, collect, is_sum, least_operations
from tir.arith.analyzer import NEGATED, Analyzer, is_index
from tir.arith.facts import FactRewriter
from tir.ir import (
    Add, And, Binary, Broadcast, Call, Cast, Choice, Compare, Conditional, DType, Div, Division, Expr, FloatImm,
    FloorDiv, FloorMod, IntImm, Let, Max, Min, Mod, Mul, Not, Or, Ramp, Select, Shuffle, Sub, Var, ops, walk,
)  # fmt: skip
from tir.ir.checks import has_checks, is_check
from tir.ir.node import MAY_TRAP


def simplify(expr: Expr, analyzer: Analyzer | None = None) -> Expr:
    return ExprSimplifier(analyzer).visit(expr)


def _operations(expr: Expr) -> int:
    """How many operations join the atoms of a sum."""
    count, pending = 0, [expr]
    while pending:
        part = pending.pop()
        if isinstance(part, Binary) and is_sum(part):
            count += 1
            pending += [part.a, part.b]
    return count


class ExprSimplifier(FactRewriter):
    def visit_var(self, var: Var) -> Expr:
        return self._or_constant(var)

    def _or_constant(self, expr: Expr) -> Expr:
        if is_index(expr) and not expr.has_effect and not isinstance(expr, IntImm) and not has_checks(expr):
            low, high = self.analyzer.bounds(expr)
            if low == high:
                return IntImm(expr.dtype, low)
        return expr

    def _fold(self, expr: Binary, a: Expr, b: Expr) -> Expr:
        if not ops.may_fold(a, b):
            return expr if a is expr.a and b is expr.b else type(expr)(a, b)
        if isinstance(a, Broadcast) and isinstance(b, Broadcast):
            return Broadcast(ops.fold_binary(type(expr), a.value, b.value), a.lanes)
        folded = ops.fold_binary(type(expr), a, b)
        is_unchanged = isinstance(folded, Binary) and folded.a is expr.a and folded.b is expr.b
        return expr if is_unchanged and folded is not a and folded is not b else folded

    def visit_binary(self, expr: Binary) -> Expr:
        if is_index(expr) and isinstance(expr, Add | Sub | Mul):
            return self._tidy_sum(self._simplify_atoms(expr))
        folded = self._fold(expr, self.visit(expr.a), self.visit(expr.b))
        if type(folded) is not type(expr) or not isinstance(folded, Binary) or folded.has_effect:
            return folded
        if not is_index(folded.a):
            return folded
        if isinstance(folded, Compare):
            return self._or_truth(folded)
        if isinstance(folded, Division):
            result = self._division(folded)
            # Bounds leave out a divisor of zero, which is an error to be kept.
            may_trap = isinstance(result, Division) and not self._is_not_zero(result.b)
            return result if may_trap else self._or_constant(result)
        return self._extremum(folded) if isinstance(folded, Min | Max) else folded

    def _is_not_zero(self, value: Expr) -> bool:
        return value.value != 0 if isinstance(value, IntImm) else self.analyzer.can_prove(value != 0)

    # Sums.

    def _simplify_atoms(self, expr: Expr) -> Expr:
        """Simplify below a sum and not at each of its levels, which would take quadratic time."""
        if isinstance(expr, Add | Sub | Mul):
            below = self._simplify_atoms if is_sum(expr) else self.visit
            return self._fold(expr, below(expr.a), below(expr.b)).at(expr)
        return self.visit(expr)

    def _tidy_sum(self, expr: Expr) -> Expr:
        if not is_sum(expr) or expr.has_effect:
            return expr
        form = collect(expr, self.analyzer.numbers)
        if expr.kinds & MAY_TRAP and self._cancels_a_division(expr, form):
            return expr
        was_joined = self._join_divisions(form)
        if not (expanded := self.analyzer.expand(form)).terms:
            return ops.cast(expr.dtype, expr.dtype.wrap(expanded.constant))
        if was_joined:
            return self._build(form, expr.dtype)
        # It is rebuilt if that saves an operation, or moves its constant to the end at no cost.
        ends_in_constant = form.constant == 0 or isinstance(expr, Add | Sub) and isinstance(expr.b, IntImm)
        budget = _operations(expr) - ends_in_constant
        if least_operations(form, expr.dtype) > budget:
            return expr
        rebuilt = self._build(form, expr.dtype)
        return rebuilt if _operations(rebuilt) <= budget else expr

    def _cancels_a_division(self, expr: Expr, form: Affine) -> bool:
        """Whether `form` has lost a division of `expr` that may be by zero, and with it an error."""
        numbers = self.analyzer.numbers
        kept = {numbers(each.b) for atom in form.terms for each in walk(numbers.exprs[atom], Division)}
        lost = [each.b for each in walk(expr, Division) if is_index(each) and numbers(each.b) not in kept]
        return not all(map(self._is_not_zero, lost))

    def _build(self, form: Affine, dtype: DType) -> Expr:
        return build(form, dtype, self.analyzer.numbers)

    def _join_divisions(self, form: Affine) -> bool:
        """Replace `x // d * d + x % d` by `x` in place, and say whether there was any."""
        numbers, was_joined = self.analyzer.numbers, False
        pending = list(form.terms)
        while pending:
            atom = pending.pop()
            remainder, scale = numbers.exprs[atom], form.terms.get(atom)
            if not isinstance(remainder, FloorMod) or scale is None:
                continue
            for whole in self._dividends(remainder, form):
                multiple = collect(self._division(FloorDiv(whole, remainder.b)) * remainder.b, numbers)
                needed = multiple * scale
                if needed.terms and needed.terms.items() <= form.terms.items():
                    joined = collect(whole, numbers) - multiple - Affine({atom: 1})
                    form.add(joined, scale)
                    pending += joined.terms
                    was_joined = True
                    break
        return was_joined

    def _dividends(self, remainder: FloorMod, form: Affine) -> list[Expr]:
        """What `x % d` is the remainder of: `x`, and each `x % (k * d)` that `form` divides, as fused loops do."""
        numbers, divisor = self.analyzer.numbers, ops.constant_value(remainder.b)
        found = [remainder.a]
        for atom in form.terms:
            match numbers.exprs[atom]:
                case FloorDiv(FloorMod(x, IntImm(_, larger)) as whole) if divisor and larger and larger % divisor == 0:
                    if numbers(x) == numbers(remainder.a):
                        found.append(whole)
        return found

    # Divisions.

    def _division(self, expr: Division) -> Expr:
        a, b, analyzer = expr.a, expr.b, self.analyzer
        is_quotient = isinstance(expr, Div | FloorDiv)
        if isinstance(expr, Div | Mod):
            if analyzer.bounds(a).low < 0 or analyzer.bounds(b).low < 0:
                return expr
            expr = FloorDiv(a, b) if is_quotient else FloorMod(a, b)
        if isinstance(b, IntImm) and b.value > 1:
            result = self._quotient(a, b.value) if is_quotient else self._remainder(a, b.value)
            return expr if result is None else result
        if analyzer.bounds(a).low >= 0 and analyzer.is_at_most(a, b, 1):
            return ops.const(0, a.dtype) if is_quotient else a
        return expr

    def _divide_again(self, kind: type[Division], a: Expr, divisor: int) -> Expr:
        result = ops.fold_binary(kind, a, ops.const(divisor, a.dtype))
        return self._or_constant(self._division(result)) if type(result) is kind and result is not a else result

    def _quotient(self, a: Expr, divisor: int) -> Expr | None:
        analyzer, dtype = self.analyzer, a.dtype
        if isinstance(a, FloorDiv) and isinstance(a.b, IntImm) and 0 < a.b.value * divisor <= dtype.highest:
            return self._divide_again(FloorDiv, a.a, a.b.value * divisor)
        form = collect(a, analyzer.numbers)
        if not is_sum(a) or not analyzer.interval(form).fits(dtype):
            return None
        # (k * d + r) // d is k + r // d.
        multiples, rest = form.split(divisor)
        low, high = analyzer.interval(rest)
        if low // divisor == high // divisor:
            return self._build(multiples // divisor + low // divisor, dtype)
        if multiples.terms and analyzer.interval(rest).fits(dtype):
            remaining = self._divide_again(FloorDiv, self._build(rest, dtype), divisor)
            return self._tidy_sum(self._build(multiples // divisor, dtype) + remaining)
        if (found := self._common_digit(form, divisor)) is not None:
            # (g * x + r) // (g * d) is x // d when r is in [0, g).
            radix, upper, _ = found
            return self._divide_again(FloorDiv, self._build(upper, dtype), divisor // radix)
        # (x + r) // d is x // d when x is known to be a multiple of d, and r is in [0, d).
        exprs = analyzer.numbers.exprs
        whole = Affine(
            {atom: k for atom, k in form.terms.items() if analyzer.factor(exprs[atom]) * k % divisor == 0}, 0
        )
        left, is_exact = form - whole, whole.terms and analyzer.interval(whole).fits(dtype)
        if is_exact and (left.terms or left.constant) and analyzer.interval(left).within(0, divisor - 1):
            return self._divide_again(FloorDiv, self._build(whole, dtype), divisor)
        return None

    def _remainder(self, a: Expr, divisor: int) -> Expr | None:
        analyzer, dtype = self.analyzer, a.dtype
        if isinstance(a, FloorMod) and isinstance(a.b, IntImm) and a.b.value % divisor == 0 and a.b.value:
            return self._divide_again(FloorMod, a.a, divisor)
        if analyzer.factor(a) % divisor == 0:
            return ops.const(0, dtype)
        if analyzer.bounds(a).within(0, divisor - 1):
            return a
        form = collect(a, analyzer.numbers)
        survives_wrapping = divisor & (divisor - 1) == 0
        if not (survives_wrapping or analyzer.interval(form).fits(dtype)):
            return None
        multiples, rest = form.split(divisor)
        low, high = analyzer.interval(rest)
        if low // divisor == high // divisor:
            return self._build(rest - low // divisor * divisor, dtype)
        if multiples.terms and (survives_wrapping or analyzer.interval(rest).fits(dtype)):
            return self._divide_again(FloorMod, self._build(rest, dtype), divisor)
        if (found := self._common_digit(form, divisor)) is not None:
            # (g * x + r) % (g * d) is x % d * g + r when r is in [0, g).
            radix, upper, lower = found
            digits = self._divide_again(FloorMod, self._build(upper, dtype), divisor // radix)
            return self._tidy_sum(digits * ops.const(radix, dtype) + self._build(lower, dtype))
        return None

    def _common_digit(self, form: Affine, divisor: int) -> tuple[int, Affine, Affine] | None:
        """`(g, x, r)` such that `form` is `g * x + r`, `g` divides `divisor`, and `r` is in [0, g)."""
        for radix in sorted({abs(value) for value in form.terms.values()}, reverse=True):
            if 1 < radix < divisor and divisor % radix == 0:
                multiples, rest = form.split(radix)
                low, high = self.analyzer.interval(rest)
                if (carry := low // radix) == high // radix:
                    return radix, multiples // radix + carry, rest - carry * radix
        return None

    # Choices and conditions.

    def _extremum(self, expr: Min | Max) -> Expr:
        for small, large in ((expr.a, expr.b), (expr.b, expr.a)):
            if self.analyzer.is_at_most(small, large):
                return small if isinstance(expr, Min) else large
        return expr

    def _or_truth(self, condition: Expr) -> Expr:
        truth = self.analyzer.truth(condition)
        return condition if truth is None else ops.as_expr(truth)

    def visit_and(self, expr: And | Or) -> Expr:
        a, b = self.visit(expr.a), self.visit(expr.b)
        with self.analyzer.assuming(a, isinstance(expr, And)):
            return self._fold(expr, a, self._or_truth(b))

    visit_or = visit_and

    def visit_not(self, expr: Not) -> Expr:
        a = self.visit(expr.a)
        if isinstance(a, Not):
            return a.a
        if isinstance(a, Compare) and not a.a.dtype.is_float:
            return NEGATED[type(a)](a.a, a.b)
        return ops.logical_not(a) if isinstance(a, IntImm) else expr.replace(a=a)

    def visit_conditional(self, choice: Conditional) -> Expr:
        return self._decide(super().visit_conditional(choice))

    def visit_select(self, choice: Select) -> Expr:
        return self._decide(self.visit_children(choice))

    def _decide(self, choice: Expr) -> Expr:
        assert isinstance(choice, Choice)
        if (truth := ops.constant_value(self._or_truth(choice.condition))) is not None:
            return choice.true_value if truth else choice.false_value
        numbers = self.analyzer.numbers
        is_moot = not choice.has_effect and numbers(choice.true_value) == numbers(choice.false_value)
        return choice.true_value if is_moot else choice

    # The rest.

    def visit_cast(self, cast: Cast) -> Expr:
        value = self.visit(cast.value)
        if isinstance(value, Cast) and self._keeps_value(value):
            value = value.value
        if value is cast.value and not isinstance(value, IntImm | FloatImm | Broadcast) and value.dtype != cast.dtype:
            return cast
        return ops.cast(cast.dtype, value)

    def _keeps_value(self, cast: Cast) -> bool:
        source, target = cast.value.dtype, cast.dtype
        if source.is_float:
            return target.is_float and target.bits > source.bits
        return source.is_integer and target.is_integer and not self.analyzer.may_wrap(cast)

    def visit_call(self, call: Call) -> Expr:
        call = self.visit_children(call)
        if is_check(call):
            return call.args[0] if self._passes(call) else call
        if call.op.is_elementwise and any(isinstance(arg, IntImm | FloatImm) for arg in call.args):
            folded = ops.elementwise(call.op.name, *call.args)
            if folded is call.args[0] or not isinstance(folded, Call):
                return folded
        return self._or_constant(call)

    def _passes(self, check: Call) -> bool:
        value, *limits = check.args
        if not limits:
            return self._is_not_zero(value)
        count = self.analyzer.bounds(limits[2]).high if len(limits) > 2 else 1
        is_inside = self.analyzer.bounds(value).low >= 0 and self.analyzer.is_at_most(value, limits[0], count)
        return is_inside and not any(each.has_effect for each in limits)

    def visit_shuffle(self, shuffle: Shuffle) -> Expr:
        shuffle = self.visit_children(shuffle)
        match shuffle:
            case Shuffle((vector,), (lane,)) if isinstance(vector, Ramp | Broadcast) and not vector.has_effect:
                return self.visit(ops.extract(vector, lane))
            case Shuffle((vector,), lanes) if lanes == tuple(range(vector.dtype.lanes)):
                return vector
        return shuffle

    def visit_let(self, let: Let) -> Expr:
        value = self.visit(let.value)
        if isinstance(value, Var | IntImm | FloatImm):
            self.replace_uses(let.var, value)
            return self.visit(let.body)
        with self.analyzer.scope():
            self.analyzer.bind(let.var, value)
            return let.replace(value=value, body=self.visit(let.body))
