"""Predication of the ops that may fail on their data."""

from collections.abc import Sequence

from tir.fusion.graph import postorder
from tir.fusion.values import Value, Values, unexpanded
from tir.ir import BOOL


def guard_failures(values: Values, roots: Sequence[Value]) -> None:
    """Predicate each division and gather, so that it cannot fail at the elements that a `where` discards.

    where(b != 0, a / b + 1, c)    ->    where(b != 0, a / where(b != 0, b, 1) + 1, c)

    This changes operands in place. Only a condition that holds for every use of a value guards it.
    """
    ordered = postorder(roots, lambda value: value.operands)
    exposed: set[Value] = set()  # What may fail, and the work on that through which a condition can be traced.
    for value in ordered:
        if value.origin or (value.op in ("map", "arrange", "expand") and not exposed.isdisjoint(value.operands)):
            exposed.add(value)
    conditions: dict[Value, list[Value]] = {root: [] for root in roots}
    for value in reversed(ordered):
        own = conditions.get(value, [])
        for position, operand in enumerate(value.operands):
            if operand in exposed:
                passed = [each for each in _passed_on(values, value, position, own) if _fits(each, operand)]
                conditions[operand] = [each for each in conditions.get(operand, passed) if each in passed]
        for condition in own if value.origin and value.op != "scatter" else ():
            first, *risky = value.operands
            harmless = values.constant(risky[0].dtype, int(value.op != "gather"))
            chosen = (values.map("where", each.dtype, [condition, each, harmless], value.shape) for each in risky)
            value.operands = first, *map(unexpanded, chosen)


def _passed_on(values: Values, value: Value, position: int, own: list[Value]) -> list[Value]:
    """The conditions under which `value` needs this operand, given those under which it is needed itself."""
    if value.op == "arrange":
        back = [value.detail.index(axis) if axis in value.detail else None for axis in range(value.operands[0].rank)]
        return [values.arrange(each, back) if each.rank else each for each in own]
    if value.op == "map" and value.detail == "where" and position:
        test = value.operands[0]
        return [*own, test if position == 1 else values.map("logical_not", BOOL, [test], test.shape)]
    return own if value.op in ("map", "expand") or (value.op == "gather" and position) else []


def _fits(condition: Value, value: Value) -> bool:
    """Whether the condition has one answer for each element of the value."""
    pairs = zip(condition.extents, value.extents, strict=False)
    is_within = condition.rank in (0, value.rank) and all(ours in (1, theirs) for ours, theirs in pairs)
    return is_within and (condition.is_uniform or not value.is_uniform)
