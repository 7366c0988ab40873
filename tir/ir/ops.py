"""Building expressions as script does: Python numbers become constants, operands are promoted, constants fold."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from tir.errors import TirError
from tir.ir import literals, meaning
from tir.ir.buffer import Buffer, BufferLoad, BufferRegion
from tir.ir.dtype import BOOL, FLOAT32, FLOAT64, FLOAT_NAMES, INT32, INT64, UINT64, VOID, DType
from tir.ir.expr import (
    EQ, GE, GT, LE, LT, NE, Add, And, Binary, Broadcast, Call, Cast, Conditional, Div, Division, Expr, FloatImm,
    FloorDiv, FloorMod, IntImm, Let, Max, Min, Mod, Mul, Not, Or, Ramp, Shuffle, StringImm, Sub, Var, require_bool,
)  # fmt: skip
from tir.ir.intrinsics import INTRINSICS, REINTERPRET, Intrinsic
from tir.ir.stmt import Evaluate

Operand: TypeAlias = Expr | BufferRegion | bool | int | float
Immediate: TypeAlias = IntImm | FloatImm
P = ParamSpec("P")

_CONSTANTS = (IntImm, FloatImm, Broadcast)


def const(value: float, dtype: DType) -> Expr:
    """The constant of type `dtype` nearest to `value`. An integer must fit."""
    if dtype.lanes > 1:
        return Broadcast(const(value, dtype.element), dtype.lanes)
    if not dtype.is_float:
        return IntImm(dtype, int(value))
    return FloatImm(dtype, dtype.nearest(float(value)) if dtype.is_computable else float(value))


def like(model: Expr, value: float) -> Expr:
    """A constant of the same type as `model`."""
    return const(value, model.dtype)


def constant_value(expr: Expr | None) -> int | None:
    """The value of an integer or bool constant, or of a broadcast one."""
    if isinstance(expr, Broadcast):
        expr = expr.value
    return expr.value if isinstance(expr, IntImm) else None


def is_zero_bits(expr: Expr) -> bool:
    """Whether it is the constant 0 or +0.0, as cleared memory holds."""
    return isinstance(expr, IntImm | FloatImm) and repr(float(expr.value)) == "0.0"


def _literal_type(value: float) -> DType:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, float):
        return FLOAT32 if 1e-38 < abs(value) < 1e38 or literals.holds(FLOAT32, value) else FLOAT64
    for dtype in (INT32, INT64, UINT64):
        if dtype.lowest <= value <= dtype.highest:
            return dtype
    raise TirError("an integer constant must fit in 64 bits")


def as_expr(value: Any) -> Expr:
    """`value` as an expression. A bare number is int32, float32 or bool, or has 64 bits if it doesn't fit."""
    if isinstance(value, Expr):
        return value
    match value:
        case int() if type(value) is int:
            return IntImm(_literal_type(value), value)
        case np.generic() if value.dtype.kind in "biuf" or value.dtype.name in FLOAT_NAMES:
            return const(value.item(), DType(value.dtype.name))
        case bool() | int() | float():
            return const(value, _literal_type(value))
        case BufferRegion():
            return _vector_load(value)
        case str():
            return StringImm(str(value))
        case Buffer():
            hint = (
                f"index it, as in {value.name}[{', '.join('0' * len(value.shape)) or '()'}], or pass {value.name}.data"
            )
            raise TirError(f"`{value.name}` is a buffer, and a value is needed here", hint=hint)
    raise TirError(f"expected a number or an expression, but got {'None' if value is None else type(value).__name__}")


def _vector_load(region: BufferRegion) -> BufferLoad:
    extents = [constant_value(axis.extent) for axis in region.ranges]
    if any(extent != 1 for extent in extents[:-1]) or (extents and (extents[-1] or 0) < 1):
        raise TirError(f"`{region}` cannot be a vector: only its last index may be a slice, of constant length")
    indices = [axis.start for axis in region.ranges]
    if extents and (lanes := extents[-1] or 1) > 1:
        indices[-1] = Ramp(indices[-1], IntImm(indices[-1].dtype, 1), lanes)
    return BufferLoad(region.buffer, tuple(indices)).at(region)


def _numpy_value(constant: Immediate) -> meaning.Value:
    # Operations on narrow floats start by widening them, and float32 needs no ml_dtypes.
    return constant.dtype.compute_type.numpy.type(constant.value)


def _fold(operation: meaning.Operation, operands: Sequence[Expr], dtype: DType) -> Expr | None:
    constants = [x for x in operands if isinstance(x, IntImm | FloatImm) and x.dtype.is_computable]
    if len(constants) < len(operands) or not dtype.is_computable:
        return None
    with np.errstate(all="ignore"):
        result = operation(*map(_numpy_value, constants))
    return FloatImm(dtype, float(result)) if dtype.is_float else IntImm(dtype, int(result))


def cast(dtype: str, value: Operand) -> Expr:
    """`value` converted to `dtype`, and broadcast if only `dtype` is a vector."""
    target = DType(dtype)
    if target.is_float and type(value) in (int, float):
        return const(value, target)  # type: ignore[arg-type]  # Rounded once, not to float32 first.
    expr = const(value, FLOAT64) if type(value) is float else as_expr(value)
    if target.element is FLOAT64:
        expr = literals.wide_form(expr)
    source = expr.dtype
    if source is target:
        return expr
    if isinstance(expr, Broadcast) and source.lanes == target.lanes:
        return Broadcast(cast(target.element, expr.value), target.lanes)
    if source.lanes == 1 and target.lanes > 1:
        return Broadcast(cast(target.element, expr), target.lanes)
    if isinstance(expr, IntImm) and target.is_integer:
        return IntImm(target, target.wrap(expr.value))
    is_folded_by_hand = target.is_float and target.scalar.needs_ml_dtypes and isinstance(expr, IntImm | FloatImm)
    if is_folded_by_hand and isinstance(wide := cast(FLOAT32, expr), FloatImm):
        return const(wide.value, target)
    result = Cast(target, expr)
    folded = _fold(lambda x: meaning.cast(x, source, target), [expr], target)
    return result if folded is None else folded


def convert(dtype: DType, value: Operand) -> Expr:
    """The implicit cast of a store or an assignment. It refuses a literal that `dtype` cannot hold."""
    literals.require_fit(dtype, value)
    is_exact = dtype.is_integer and all(literals.choices_of(value))
    return cast(dtype, literals.wide_form(value) if is_exact else value)


def is_weakly_typed(value: object) -> bool:
    """Whether `value` is float32 only for want of a type, and so becomes float64 beside one with no loss of digits."""
    return _literal_type(value) is FLOAT32 if type(value) is float else literals.wide_form(value) is not value


def typed(expr: Expr) -> Expr:
    """`expr` as the result of an explicit cast to its own type."""
    return Cast(expr.dtype, expr) if is_weakly_typed(expr) else expr


def _is_typed_float(value: object) -> bool:
    has_type = isinstance(value, Expr | BufferRegion | np.generic) and not is_weakly_typed(value)
    return has_type and as_expr(value).dtype.is_float


def preserves_weak_type(operation: Callable[P, Expr]) -> Callable[P, Expr]:
    """Mark an operation whose result is weakly typed if all its float operands are."""

    @functools.wraps(operation)
    def apply(*args: P.args, **keywords: P.kwargs) -> Expr:
        result = operation(*args, **keywords)
        if result.dtype.element is FLOAT32 and (known := literals.being_parsed()):
            operands = (*args, *keywords.values())
            if any(map(is_weakly_typed, operands)) and not any(map(_is_typed_float, operands)):
                wide: Any = map(_widened, args), {name: _widened(each) for name, each in keywords.items()}
                known.wide_forms[result] = operation(*wide[0], **wide[1])
        return result

    return apply


def _widened(value: object) -> object:
    return const(value, FLOAT64) if type(value) is float else literals.wide_form(value)


def common_type(a: DType, b: DType) -> DType:
    """The wider type. Any float beats any integer, and at equal width unsigned beats signed."""
    if a is b:
        return a
    if (a.lanes != b.lanes and min(a.lanes, b.lanes) > 1) or a.is_handle or b.is_handle or VOID in (a, b):
        raise TirError(f"cannot combine {a} with {b}")
    if a.is_float and b.is_float and a.bits == b.bits and a.element is not b.element:
        element = FLOAT32
    else:
        element = max(a, b, key=lambda dtype: (dtype.is_float, not dtype.is_bool, dtype.bits, dtype.is_unsigned))
    return element.with_lanes(max(a.lanes, b.lanes))


def promote(*operands: Operand, may_wrap: bool = True) -> list[Expr]:
    """The operands converted to their common type. In script, that must hold each literal, unless it `may_wrap`."""
    exprs = list(map(as_expr, operands))
    dtype, are_alike = exprs[0].dtype, True
    for expr in exprs:
        if expr.dtype is not dtype:
            dtype, are_alike = common_type(dtype, expr.dtype), False
    if (dtype.is_narrow_float or (dtype.is_unsigned and not may_wrap)) and literals.being_parsed():
        for operand in operands:
            literals.require_fit(dtype, operand)
    if are_alike:
        return exprs
    return [e if e.dtype is dtype else cast(dtype, operand) for e, operand in zip(exprs, operands, strict=True)]


def reconcile(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Two operands, of one type if a bare number or the narrower one can take the other's and lose nothing."""
    left, right = adapt(a, as_expr(b).dtype), adapt(b, as_expr(a).dtype)
    first, second = left.dtype, right.dtype
    if first is second or first.lanes != second.lanes:
        return left, right
    are_nested = first.is_integer and second.is_integer and (first.holds(second) or second.holds(first))
    if are_nested or (first.is_float and second.is_float):
        wider = common_type(first, second)
        return cast(wider, left), cast(wider, right)
    return left, right


def truth(value: Operand) -> Expr:
    """`value` as a condition. As in Python, an integer is true unless it is zero."""
    expr = as_expr(value)
    return not_equal(expr, 0) if expr.dtype.is_integer else expr


@functools.lru_cache(maxsize=4096)
def _folded_integers(operation: meaning.Operation, dtype: DType, a: int, b: int) -> int:
    """Index arithmetic folds the same few constants again and again, and NumPy is slow on scalars."""
    with np.errstate(all="ignore"):
        return int(operation(dtype.numpy.type(a), dtype.numpy.type(b)))


def may_fold(a: Expr, b: Expr) -> bool:
    """Whether `fold_binary` may find anything to do: with two constants, or with a 0 or a 1."""
    if isinstance(a, _CONSTANTS):
        return isinstance(b, _CONSTANTS) or constant_value(a) in (0, 1)
    return isinstance(b, _CONSTANTS) and constant_value(b) in (0, 1)


def fold_binary(kind: type[Binary], a: Expr, b: Expr) -> Expr:
    """`kind(a, b)`, unless constants make the operation needless."""
    result = kind(a, b)
    if not may_fold(a, b):
        return result
    left, right = constant_value(a), constant_value(b)
    if right == 0 and issubclass(kind, Division):
        return result  # The program may never get here, so this is an error only when it does.
    if type(a) is IntImm and type(b) is IntImm and a.dtype.is_computable:
        return IntImm(result.dtype, _folded_integers(kind.compute, a.dtype, a.value, b.value))
    are_constant = isinstance(a, _CONSTANTS) and isinstance(b, _CONSTANTS)
    if are_constant and (folded := _fold(meaning.binary(kind, a.dtype), [a, b], result.dtype)) is not None:
        return folded
    if kind in (Add, Or) and left == 0 or kind in (Mul, And) and left == 1:
        return b
    if kind in (Add, Sub, Or) and right == 0 or kind in (Mul, And, Div, FloorDiv) and right == 1:
        return a
    if kind is And and left == 0 or kind is Or and left == 1 or kind is Mul and left == 0 and not b.has_effect:
        return a
    if a.has_effect:
        return result
    if kind in (Mul, And) and right == 0 or kind is Or and right == 1:
        return b
    return const(0, a.dtype) if kind in (Mod, FloorMod) and right == 1 else result


def _arithmetic(kind: type[Binary], a: Operand, b: Operand) -> Expr:
    # Most of what the passes build is arithmetic on indices of one type, which needs no promotion.
    if isinstance(a, Expr) and (a.dtype is INT32 or a.dtype is INT64):
        if type(b) is int and INT32.lowest <= b <= INT32.highest:
            return fold_binary(kind, a, IntImm(a.dtype, b))
        if isinstance(b, Expr) and b.dtype is a.dtype:
            return fold_binary(kind, a, b)
    return _promoted_arithmetic(kind, a, b)


@preserves_weak_type
def _promoted_arithmetic(kind: type[Binary], a: Operand, b: Operand) -> Expr:
    left, right = promote(a, b, may_wrap=not issubclass(kind, Division))
    if left.dtype.is_bool:
        left, right = (cast(INT32.with_lanes(left.dtype.lanes), side) for side in (left, right))
    return fold_binary(kind, left, right)


def add(a: Operand, b: Operand) -> Expr:
    return _arithmetic(Add, a, b)


def sub(a: Operand, b: Operand) -> Expr:
    return _arithmetic(Sub, a, b)


def mul(a: Operand, b: Operand) -> Expr:
    return _arithmetic(Mul, a, b)


def truncdiv(a: Operand, b: Operand) -> Expr:
    """Division that rounds integers towards zero, as in C."""
    return _arithmetic(Div, a, b)


def truncmod(a: Operand, b: Operand) -> Expr:
    """The remainder with the sign of `a`, as in C."""
    return _arithmetic(Mod, a, b)


def floordiv(a: Operand, b: Operand) -> Expr:
    """`a // b`, which rounds down."""
    return _arithmetic(FloorDiv, a, b)


def floormod(a: Operand, b: Operand) -> Expr:
    """`a % b`, which has the sign of `b`."""
    return _arithmetic(FloorMod, a, b)


def ceildiv(a: Operand, b: Operand) -> Expr:
    """`(a + b - 1) // b`, in a form that does not overflow for the largest sizes."""
    dividend, divisor = promote(a, b, may_wrap=False)
    one = const(1, dividend.dtype)
    if constant_value(divisor) == 1:
        return dividend
    if dividend.dtype.is_unsigned:
        return add(floordiv(dividend, divisor), minimum(floormod(dividend, divisor), one))
    return add(floordiv(sub(dividend, one), divisor), one)


def divide(a: Operand, b: Operand) -> Expr:
    """`a / b`."""
    if as_expr(a).dtype.is_signed and as_expr(b).dtype.is_signed:
        hint = "write `//` to round down or T.truncdiv to round towards zero, or cast to a float"
        raise TirError("`/` between integers is ambiguous", hint=hint)
    return truncdiv(a, b)


@preserves_weak_type
def negate(a: Operand) -> Expr:
    value = as_expr(a)
    return mul(value, cast(INT32 if value.dtype.is_bool else value.dtype, -1))


@preserves_weak_type
def _extremum(kind: type[Binary], a: Any, b: Any) -> Expr:
    result = fold_binary(kind, *promote(a, b, may_wrap=False))
    if literals.is_bare(a) and literals.is_bare(b):
        literals.choosing(result, a if (a < b if kind is Min else a > b) else b)
    return result


def minimum(a: Operand, b: Operand) -> Expr:
    """`a if a < b else b`."""
    return _extremum(Min, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """`a if a > b else b`."""
    return _extremum(Max, a, b)


def adapt(value: Any, dtype: DType) -> Expr:
    """`value` as an expression, which has the type `dtype` if it is a bare number that this type can hold."""
    if not literals.is_bare(value):
        return as_expr(literals.wide_form(value) if dtype.element is FLOAT64 else value)
    if dtype.is_float:
        return const(value, dtype) if literals.holds(dtype, value) else as_expr(float(value))
    is_whole = isinstance(value, int) and (dtype.is_integer or dtype.is_bool)
    return const(value, dtype) if is_whole and literals.holds(dtype, value) else as_expr(value)


def compare(kind: type[Binary], a: Operand, b: Operand) -> Expr:
    """A comparison, in which a bare number takes the type of the other side."""
    left, right = adapt(a, as_expr(b).dtype), adapt(b, as_expr(a).dtype)
    for literal, other in ((a, right), (b, left)):
        if type(literal) is int and literal < 0 and other.dtype.is_unsigned:
            raise TirError(f"`{other}` is {other.dtype}, which is never {literal}", hint="cast it to a signed type")
    return fold_binary(kind, *promote(left, right))


def equal(a: Operand, b: Operand) -> Expr:
    return compare(EQ, a, b)


def not_equal(a: Operand, b: Operand) -> Expr:
    return compare(NE, a, b)


def less(a: Operand, b: Operand) -> Expr:
    return compare(LT, a, b)


def less_equal(a: Operand, b: Operand) -> Expr:
    return compare(LE, a, b)


def greater(a: Operand, b: Operand) -> Expr:
    return compare(GT, a, b)


def greater_equal(a: Operand, b: Operand) -> Expr:
    return compare(GE, a, b)


def logical_and(a: Operand, b: Operand) -> Expr:
    return fold_binary(And, *promote(a, b))


def logical_or(a: Operand, b: Operand) -> Expr:
    return fold_binary(Or, *promote(a, b))


def logical_not(a: Operand) -> Expr:
    value = as_expr(a)
    return IntImm(BOOL, 1 - value.value) if isinstance(value, IntImm) and value.dtype is BOOL else Not(value)


def all_of(conditions: Iterable[Operand]) -> Expr:
    result: Expr = IntImm(BOOL, 1)
    for condition in conditions:
        result = logical_and(result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `all_of` would join into this one."""
    return [*conjuncts(condition.a), *conjuncts(condition.b)] if isinstance(condition, And) else [condition]


def any_of(conditions: Iterable[Operand]) -> Expr:
    result: Expr = IntImm(BOOL, 0)
    for condition in conditions:
        result = logical_or(result, condition)
    return result


@preserves_weak_type
def if_then_else(condition: Operand, true_value: Operand, false_value: Operand) -> Expr:
    test = as_expr(condition)
    require_bool("a condition", test)
    a, b = promote(true_value, false_value, may_wrap=False)
    if isinstance(test, IntImm):
        return literals.choosing(a, true_value) if test.value else literals.choosing(b, false_value)
    return literals.choosing(Conditional(test, a, b), true_value, false_value)


def once(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """`use(value)`, which may mention the value several times and still evaluates it once."""
    var = Var("x", value.dtype)
    return use(value) if isinstance(value, Var) else Let(var, value, use(var))


def each_once(values: list[Expr], use: Callable[..., Expr]) -> Expr:
    if not values:
        return use()
    return once(values[0], lambda first: each_once(values[1:], functools.partial(use, first)))


def call(op: Intrinsic, *args: Operand | str, dtype: DType = VOID) -> Call:
    """A call of an intrinsic, with the operands as they are."""
    exprs = tuple(as_expr(arg) for arg in args)
    return Call(op.result_type([expr.dtype for expr in exprs], dtype), op, exprs)


def execute(op: Intrinsic, *args: Operand | str) -> Evaluate:
    """A call for its effect alone."""
    return Evaluate(call(op, *args))


@preserves_weak_type
def elementwise(name: str, *args: Operand) -> Expr:
    """A call of an elementwise intrinsic, on operands promoted to one type."""
    result = call(INTRINSICS[name], *promote(*args))
    operand_type = result.args[0].dtype
    if name in ("shift_left", "shift_right") and constant_value(result.args[1]) == 0:
        return result.args[0]
    if operand_type.is_float and not result.op.folds_floats:
        return result
    folded = _fold(meaning.elementwise(result.op, operand_type), result.args, result.dtype)
    return result if folded is None else folded


def shift_left(a: Operand, b: Operand) -> Expr:
    return elementwise("shift_left", a, b)


def shift_right(a: Operand, b: Operand) -> Expr:
    return elementwise("shift_right", a, b)


def bitwise_and(a: Operand, b: Operand) -> Expr:
    return elementwise("bitwise_and", a, b)


def bitwise_or(a: Operand, b: Operand) -> Expr:
    return elementwise("bitwise_or", a, b)


def bitwise_xor(a: Operand, b: Operand) -> Expr:
    return elementwise("bitwise_xor", a, b)


def bitwise_not(a: Operand) -> Expr:
    return elementwise("bitwise_not", a)


def absolute(a: Operand) -> Expr:
    return elementwise("abs", a)


def reinterpret(dtype: str, value: Operand) -> Expr:
    """The bits of `value` as another type of the same size."""
    expr = as_expr(value)
    return expr if expr.dtype == dtype else call(REINTERPRET, expr, dtype=DType(dtype))


def broadcast(value: Expr, lanes: int) -> Expr:
    """`value` with `lanes` lanes, which it may have already."""
    return value if value.dtype.lanes == lanes else Broadcast(value, lanes)


def pack(parts: Sequence[Expr]) -> Expr:
    """Scalars or vectors, concatenated."""
    total = sum(part.dtype.lanes for part in parts)
    return parts[0] if len(parts) == 1 else Shuffle(tuple(parts), tuple(range(total)))


def extract(vector: Expr, lane: int) -> Expr:
    """One lane of a vector. A scalar has the same value in every lane."""
    if vector.dtype.lanes == 1:
        return vector
    if isinstance(vector, Broadcast):
        return vector.value
    if isinstance(vector, Ramp):
        return add(vector.base, mul(vector.stride, cast(vector.stride.dtype, lane)))
    return Shuffle((vector,), (lane,))


def product(factors: Iterable[Expr], dtype: DType) -> Expr:
    result = const(1, dtype)
    for factor in factors:
        result = mul(result, cast(dtype, factor))
    return result
