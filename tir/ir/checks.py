"""The intrinsics that give their first operand, unless it is an index out of bounds or a divisor of zero."""

from collections.abc import Sequence

from tir.ir.dtype import HANDLE, DType
from tir.ir.expr import Call, Expr
from tir.ir.intrinsics import Intrinsic
from tir.ir.node import MAY_TRAP, N, Node
from tir.ir.traversal import rewrite, walk


def _are_integers(types: Sequence[DType]) -> bool:
    return all(dtype.is_integer and dtype.lanes == 1 for dtype in types)


def _index_rule(types: Sequence[DType], stated: DType) -> DType | None:
    fits = 2 <= len(types) <= 4 and _are_integers([*types[:2], *types[3:]]) and list(types[2:3]) in ([], [HANDLE])
    return types[0] if fits else None


CHECK_INDEX = Intrinsic("check_index", "an index, an extent, and perhaps a name and a count", _index_rule, MAY_TRAP)
CHECK_DIVISOR = Intrinsic(
    "check_divisor",
    "an integer",
    lambda types, _: types[0] if len(types) == 1 and _are_integers(types) else None,
    MAY_TRAP,
)


def is_check(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.op in (CHECK_INDEX, CHECK_DIVISOR)


def has_checks(node: Node) -> bool:
    return bool(node.kinds & MAY_TRAP) and any(map(is_check, walk(node, Call)))


def without_checks(node: N) -> N:
    """What `node` computes wherever no check fails, which is all that an analysis of its values has to consider."""
    if not has_checks(node):
        return node
    return rewrite(node, {Call: lambda call: call.args[0] if is_check(call) else call})
