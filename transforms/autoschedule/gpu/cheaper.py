"""Forms with fewer instructions for what an element costs most. With 16-bit data, instructions limit the speed."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from tir.analysis.products import is_negation
from tir.ir import (
    FLOAT16, FLOAT32, Add, Call, Cast, Conditional, Div, Expr, FloatImm, Let, Max, Min, Mul, Select, Sub, Var, math_ops,
    ops, ptx, rewrite,
)  # fmt: skip
from tir.ir.tiles import make_reducer
from tir.transforms.autoschedule.graph import Definition, Graph, Reduction

# A minimax polynomial for log2(erfc(x)) / x, the highest power first. That is negative, so large x need no clamp.
_LOG_ERFC = (
    -2.54461229e-05, 2.92181474e-04, -1.02989818e-03, -1.4595614e-03, 2.87909247e-02, -0.148696885, -0.918377459,
    -1.62791085,
)  # fmt: skip


def with_cheaper_forms(graph: Graph) -> Graph:
    definitions: dict[Var, Definition] = {}

    def cheaper(cast: Cast) -> Expr:
        match graph.resolve(cast.value):
            case Div(a, b) if cast.dtype is FLOAT16 and a.dtype is FLOAT32:
                is_shared = not b.child_fields and b.contains(Var) and graph.axes_of(b) < graph.axes_of(a)
                return cast.replace(value=_quotient_for_half(a, b, definitions)) if is_shared else cast
            case Select(condition, a, b) if cast.dtype is FLOAT32 and a.dtype.is_half and any(map(is_negation, (a, b))):
                return Select(condition, _widened(a), _widened(b))
        return cast

    def shifted(total: Add) -> Expr:
        for one, other in ((total.a, total.b), (total.b, total.a)):
            match graph.resolve(one), graph.resolve(other):
                case FloatImm(dtype, 1), Call(_, op, (x,)) if op.name in _ONE_PLUS and dtype is FLOAT32:
                    definitions[argument := Var("argument", FLOAT32)] = x
                    return _ONE_PLUS[op.name](argument, definitions)
        return total

    def logistic(quotient: Div) -> Expr:
        """A true division is a branch, which keeps a thread from overlapping its elements."""
        total = graph.resolve(quotient.b)
        for one, other in ((total.a, total.b), (total.b, total.a)) if isinstance(total, Add) else ():
            match graph.resolve(one), graph.resolve(other):
                case FloatImm(dtype, 1), Call(_, op, (x,)) if op.name == "exp" and dtype is FLOAT32:
                    return quotient.a * ops.call(ptx.RECIPROCAL_APPROX, 1 + _exp(x))
        return quotient

    stores_halves = all(store.value.dtype.is_half for store in graph.stores)
    for var, definition in graph.definitions.items():
        if isinstance(definition, Reduction) and len(definition.results) == 1 and not definition.is_ordered:
            definition = _with_native_extremum(definition, graph, definitions)
        elif isinstance(definition, Expr):
            definition = rewrite(definition, {Cast: cheaper} | ({Add: shifted, Div: logistic} if stores_halves else {}))
        definitions[var] = definition
    return Graph(graph.axes, definitions, graph.stores).with_stores(graph.stores)


def with_cheaper_exponentials(graph: Graph) -> Graph:
    """For `exp(x - c)`, where `c` comes from a reduction along the row, as in a softmax.

    The error is about that of rounding the difference. Squaring keeps the results that are subnormal.
    """
    definitions: dict[Var, Definition] = {}

    def cheaper(call: Call) -> Expr:
        match graph.resolve(call.args[0]) if call.op.name == "exp" and call.dtype is FLOAT32 else None:
            case Sub(x, c) if graph.phase_of(x) < graph.phase_of(c) and graph.axes_of(x) > graph.axes_of(c):
                definitions[root := Var("root", FLOAT32)] = _exp(call.args[0], 0.5)
                return math_ops.mul_rn(root, root)
        return call

    def rewritten(expr: Expr) -> Expr:
        return expr if expr.contains(Conditional, Let) else rewrite(expr, {Call: cheaper})  # Nothing leaves a scope.

    for var, each in graph.definitions.items():
        if isinstance(each, Reduction) and len(each.results) == 1:
            each = replace(each, operands=tuple(map(rewritten, each.operands)))
        definitions[var] = rewritten(each) if isinstance(each, Expr) else each
    return replace(graph, definitions=definitions)


def _widened(x: Expr) -> Expr:
    """A float32's sign is changed in passing, where a half float must be taken out of its register and put back."""
    return ops.negate(_widened(x.a)) if isinstance(x, Mul) and is_negation(x) else ops.cast(FLOAT32, x)


def _exp(x: Expr, factor: float = 1) -> Expr:
    """Of `factor * x`. Its relative error grows with x, and is 2**-18 where it overflows."""
    return ops.call(ptx.EXP2_APPROX, x * ops.const(factor * math.log2(math.e), FLOAT32))


def _one_plus_tanh(x: Var, _: object) -> Expr:
    """Within 2**-21. Most of tanh's own instructions go into small results, whose digits adding 1 rounds away."""
    return ops.call(ptx.RECIPROCAL_APPROX, ops.elementwise("fma", _exp(x, -2), *[ops.const(0.5, FLOAT32)] * 2))


def _one_plus_erf(x: Var, definitions: dict[Var, Definition]) -> Expr:
    """Within 2**-21, from erfc. erf itself needs a second polynomial for small results."""
    size, (first, *others) = ops.absolute(x), (ops.const(each, FLOAT32) for each in _LOG_ERFC)
    ratio = functools.reduce(lambda value, term: ops.elementwise("fma", value, size, term), others, first)
    definitions[tail := Var("tail", FLOAT32)] = ops.call(ptx.EXP2_APPROX, ratio * size)
    return Select(x < 0, tail, 2 - tail)


_ONE_PLUS: dict[str, Callable[[Var, dict[Var, Definition]], Expr]] = {"tanh": _one_plus_tanh, "erf": _one_plus_erf}


def _with_native_extremum(reduction: Reduction, graph: Graph, definitions: dict[Var, Definition]) -> Definition:
    """`fmax` is one instruction, and skips a NaN. So does `T.max`, if the NaNs come first, as they may."""
    (result,), (combined,) = reduction.results, reduction.reducer.results
    if not (isinstance(combined, Max | Min) and result.dtype.is_float):
        return reduction
    name, nan = "fmax" if isinstance(combined, Max) else "fmin", ops.const(math.nan, result.dtype)
    reducer, native = make_reducer((nan,), lambda a, b: (ops.elementwise(name, a, b),)), result.copy()
    definitions[native] = replace(reduction, results=(native,), reducer=reducer, starts=(nan,))
    return ops.if_then_else(graph.has_iterations(reduction), native, reduction.reducer.identities[0])


def _quotient_for_half(a: Expr, b: Expr, definitions: dict[Var, Definition]) -> Expr:
    """A float32 that rounds to the same float16 as `a / b` does, with one true division for each `b`.

    With a correctly rounded reciprocal, one correction gives the correctly rounded quotient (Markstein). Both sides are
    scaled so that only quotients far outside the range of float16 can overflow or underflow on the way.
    """

    def named(name: str, value: Expr) -> Var:
        definitions[var := Var(name, value.dtype)] = value
        return var

    def constant(value: float) -> Expr:
        return ops.const(value, FLOAT32)

    size = ops.absolute(b)
    power = Select(
        size > constant(2.0**60), constant(2.0**-80), Select(size < constant(2.0**-60), constant(2.0**100), constant(1))
    )
    scale = named("scale", ops.elementwise("copysign", power, b))
    divisor = named("divisor", b * scale)
    reciprocal, dividend = named("reciprocal", constant(1) / divisor), named("dividend", a * scale)
    guess = named("guess", dividend * reciprocal)
    excess = ops.elementwise("fma", guess, divisor, ops.negate(dividend))
    quotient = named("quotient", ops.elementwise("fma", ops.negate(excess), reciprocal, guess))
    # Where an infinity or a zero divisor makes the correction NaN, the guess is right as it is.
    return Select(quotient == quotient, quotient, guess)
