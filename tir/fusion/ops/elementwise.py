"""The elementwise ops and their type rules. `formulas.py` says what each computes."""

from collections.abc import Callable

from tir.fusion import dtypes
from tir.fusion.dtypes import ComplexType, DataType, dtype_label, element_type, is_inexact
from tir.fusion.errors import FusionError, require
from tir.fusion.formulas import DIVISIONS
from tir.fusion.graph import OpNode
from tir.fusion.ops.operands import OPS, Operand, describe, op, operand, scalar
from tir.ir import BOOL, FLOAT32, INT32, INT64, DType

# From the operands' common type, to the type to compute in and the type of the result.
Rule = Callable[[DType], tuple[DType, DType]]


def mapped(name: str, dtype: DType, *operands: OpNode) -> OpNode:
    """A formula on operands that have the types which it takes."""
    ranks = [each.rank for each in operands if each.rank is not None]
    return OpNode("map", dtype, max(ranks, default=None), operands, name)


def converted(arg: Operand, dtype: DType) -> OpNode:
    node = operand(arg)
    if isinstance(node.dtype, ComplexType) and not isinstance(dtype, ComplexType):
        require(dtype.is_bool, "it does not take complex operands")
        return _applied("ne", _test, node, 0)
    return node if node.dtype is dtype else mapped("cast", dtype, node)


def wide(arg: OpNode) -> OpNode:
    return converted(arg, arg.dtype.compute_type)


def common_type(*nodes: OpNode) -> DType:
    return dtypes.common_type((0 if node.rank is None else 1 + (node.rank > 0), node.dtype) for node in nodes)


def _as_number(dtype: DType) -> DType:
    return INT32 if dtype.is_bool else dtype.compute_type


def _arithmetic(dtype: DType) -> tuple[DType, DType]:
    return _as_number(dtype), dtype.compute_type


def _floating(dtype: DType) -> tuple[DType, DType]:
    result = dtype.compute_type if is_inexact(dtype) else FLOAT32
    return result, result


def _keeping(dtype: DType) -> tuple[DType, DType]:
    return _as_number(dtype), dtype


def _keeping_floats(dtype: DType) -> tuple[DType, DType]:
    return _keeping(dtype if is_inexact(dtype) else FLOAT32)


def _sign_bit_only(dtype: DType) -> tuple[DType, DType]:
    return dtype if dtype.is_half else _as_number(dtype), dtype


def _bitwise(dtype: DType) -> tuple[DType, DType]:
    require(not dtype.is_float, f"the operands must be integers or bools, not {dtype_label(dtype)}")
    return dtype, dtype


def _integral(dtype: DType) -> tuple[DType, DType]:
    require(dtype.is_integer, f"the operands must be integers, not {dtype_label(dtype)}")
    return dtype, dtype


def _full_floats(dtype: DType) -> tuple[DType, DType]:
    require(not dtype.is_narrow_float, f"the operands must be Float or Double, not {dtype_label(dtype)}")
    return _floating(dtype)


def _logical(dtype: DType) -> tuple[DType, DType]:
    return BOOL, BOOL


def _test(dtype: DType) -> tuple[DType, DType]:
    return _as_number(dtype), BOOL


def _overflows(node: OpNode, dtype: DType) -> bool:
    """Whether this is a constant that would wrap around in the integer type."""
    is_whole = node.op == "constant" and node.dtype.is_integer
    return is_whole and dtype.is_integer and not dtype.lowest <= node.detail <= dtype.highest


def _applied(name: str, rule: Rule, *args: Operand) -> OpNode:
    nodes = [operand(arg) for arg in args]
    inner, result = rule(common_type(*nodes))
    inner = INT64 if any(_overflows(each, inner) for each in nodes) else inner
    if name in DIVISIONS and inner.is_integer:
        require(nodes[1].op != "constant" or nodes[1].detail, "an integer cannot be divided by zero")
    operands = [converted(each, inner) for each in nodes]
    return converted(mapped(name, BOOL if rule is _test else inner, *operands), result)


def _unary(name: str, rule: Rule) -> Callable[[Operand], OpNode]:
    return lambda arg: _applied(name, rule, arg)


def _binary(name: str, rule: Rule) -> Callable[[Operand, Operand], OpNode]:
    return lambda arg1, arg2: _applied(name, rule, arg1, arg2)


_UNARY: dict[Rule, str] = {
    _floating: """acos acosh asin asinh atan atanh cos cosh erf erfc erfcinv erfcx erfinv exp exp2 expm1 j0 j1
        lgamma log log10 log1p log2 reciprocal rsqrt sigmoid sin sinh sqrt tan tanh y0 y1""",
    _keeping: "ceil floor frac relu round sign trunc",
    _keeping_floats: "silu",
    _sign_bit_only: "neg",
    _bitwise: "bitwise_not",
    _logical: "logical_not",
    _test: "isfinite isinf isnan isneginf isposinf isreal signbit",
}
_BINARY: dict[Rule, str] = {
    _arithmetic: "add div fmod maximum minimum mod mul pow remainder sub",
    _floating: "atan2 copysign hypot truediv",
    _full_floats: "nextafter",
    _bitwise: "bitwise_and bitwise_or bitwise_xor",
    _integral: "bitwise_left_shift bitwise_right_shift gcd logical_right_shift",
    _logical: "logical_and logical_or",
    _test: "eq ge gt le lt ne",
}
OPS.update({name: _unary(name, rule) for rule, names in _UNARY.items() for name in names.split()})
OPS.update({name: _binary(name, rule) for rule, names in _BINARY.items() for name in names.split()})

add, sub, mul, div, maximum, minimum = (
    _binary(name, _arithmetic) for name in "add sub mul div maximum minimum".split()
)
exp, log, rsqrt = (_unary(name, _floating) for name in ("exp", "log", "rsqrt"))
lt, le = _binary("lt", _test), _binary("le", _test)


@op
def cast(arg: Operand, dtype: DataType) -> OpNode:
    """A complex number loses its imaginary part in a real type."""
    result = element_type(dtype)
    return converted(arg if result.is_bool or isinstance(result, ComplexType) else real(arg), result)


@op
def where(condition: Operand, arg1: Operand, arg2: Operand) -> OpNode:
    test, sides = operand(condition), (operand(arg1), operand(arg2))
    require(test.dtype is BOOL, f"the condition must be Bool, not {describe(test)}", "compare it, or cast it to Bool")
    dtype = common_type(*sides)
    return mapped("where", dtype, test, *[converted(side, dtype) for side in sides])


@op
def clamp(arg: Operand, min_val: Operand | None = None, max_val: Operand | None = None) -> OpNode:
    node = operand(arg)
    result = wide(node)
    for limit, bound in ((maximum, min_val), (minimum, max_val)):
        if bound is not None:
            given = scalar(bound, "a bound")
            result = limit(result, given if _overflows(given, result.dtype) else converted(given, result.dtype))
    return converted(result, node.dtype)


@op
def threshold(arg: Operand, threshold: Operand, value: Operand) -> OpNode:
    node = operand(arg)
    return where(le(node, threshold), converted(value, node.dtype), node)


@op
def lerp(start: Operand, end: Operand, weight: Operand) -> OpNode:
    return _applied("lerp", _floating, start, end, weight)


def _in_common_type(*args: Operand) -> list[OpNode]:
    nodes = [operand(arg) for arg in args]
    return [converted(node, common_type(*nodes).compute_type) for node in nodes]


@op
def addcmul(arg1: Operand, arg2: Operand, arg3: Operand, value: Operand) -> OpNode:
    base, a, b, scale = _in_common_type(arg1, arg2, arg3, value)
    return add(base, mul(a, mul(b, scale)))


@op
def add_alpha(arg1: Operand, arg2: Operand, alpha: Operand) -> OpNode:
    base, other, scale = _in_common_type(arg1, arg2, alpha)
    return add(base, mul(other, scale))


@op
def sub_alpha(arg1: Operand, arg2: Operand, alpha: Operand) -> OpNode:
    base, other, scale = _in_common_type(arg1, arg2, alpha)
    return sub(base, mul(other, scale))


@op
def without_fma(arg: Operand) -> OpNode:
    """The operand, with the products of the op that gave it rounded, as in any other fusion that asks for that."""
    node = operand(arg)
    return OpNode("without_fma", node.dtype, node.rank, (node,))


def _of_complex(name: str, of_real: Callable[[OpNode], OpNode]) -> Callable[[Operand], OpNode]:
    """An op that takes a complex number to a real one."""

    def apply(arg: Operand) -> OpNode:
        node = operand(arg)
        return mapped(name, node.dtype.part, node) if isinstance(node.dtype, ComplexType) else of_real(node)

    return apply


def _no_imaginary_part(arg: OpNode) -> OpNode:
    raise FusionError(f"the operand must be complex, not {describe(arg)}")


real = OPS["real"] = _of_complex("real", lambda arg: arg)
OPS["imag"], OPS["abs"] = _of_complex("imag", _no_imaginary_part), _of_complex("abs", _unary("abs", _sign_bit_only))
