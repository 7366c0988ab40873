"""The checks of what attention takes from data as an index. None is in a main loop, where it would serialise wgmma."""
# mypy: disable-error-code="call-overload, misc"

from collections.abc import Callable
from typing import Any

from tir.analysis.symbols import variables
from tir.ir import FLOAT32, And, Conditional, Expr, Let, Or, Var, ops
from tir.ir.checks import has_checks, is_check, without_checks
from tir.ir.traversal import children
from tir.kernels.attention_blocks import BLOCK
from tir.kernels.attention_problem import (
    ANYWHERE, FUNCTIONS, KERNEL_ATTRS, Attention, Sequence, is_in_window, locate, place,
)  # fmt: skip
from tir.script import T


def with_indices_checked(a: Attention) -> Attention:
    """Launch a kernel for the checks in the functions, if they have any, and give the problem without them."""
    score, given = Var("score", FLOAT32), {name: each for name in FUNCTIONS if (each := getattr(a, name))}

    def checks_at(*at: Expr) -> list[Expr]:
        terms = a.mask_terms(at) + ([ops.as_expr(a.score(score, *at))] if a.score else [])
        return [part for term in terms for part in _checks_in(term) if score not in variables(part)]

    if checks := checks_at(*ANYWHERE):
        _evaluate_everywhere(a, checks_at, ANYWHERE[1] in variables(*checks))
    return a._replace(**{name: _unchecked(each) for name, each in given.items()})


def _unchecked(function: Callable[..., Expr]) -> Any:
    return lambda *args: without_checks(ops.as_expr(function(*args)))


def _checks_in(expr: Expr) -> list[Expr]:
    """Each with the conditions and the lets that it is under."""
    if not has_checks(expr):
        return []
    if is_check(expr) or isinstance(expr, And | Or | Conditional | Let):
        return [expr]
    parts = [child for field in expr.child_fields for child in children(expr, field) if isinstance(child, Expr)]
    return [each for part in parts for each in _checks_in(part)]


@T.macro
def _evaluate_everywhere(a: Attention, checks_at: Callable[..., list[Expr]], by_head: bool) -> None:
    """For each query, and each key of its sequence in its window."""
    batches, heads = a.Q.shape[0], a.Q.shape[1] if by_head else 1
    rows, columns = a.slots(a.Q.shape[2], BLOCK), T.max(T.ceildiv(a.capacity, BLOCK), 1)
    with T.Kernel(batches * heads * rows * columns, threads=256, attrs=KERNEL_ATTRS) as block:
        batch, head, row, column = place(block, batches, heads, rows, columns)
        sequence, first = locate(a, batch, row, BLOCK, a.QueryStarts)
        for i, j in T.Parallel(BLOCK, BLOCK):
            if first + i < sequence.queries and is_in_window(a, sequence, first + i, column * BLOCK + j):
                for check in checks_at(sequence.number, head, first + i, column * BLOCK + j):
                    T.evaluate(check)


@T.macro
def check_cache(a: Attention, sequence: Sequence, start: Expr, stop: Expr, threads: int) -> None:
    """Report a bad length, or a bad page of the keys from `start` to `stop`. The loads just read zeros for one.

    An `assert` would keep the kernel from getting a producer warpgroup.
    """
    T.evaluate(T.check_index(a.KeyLengths[sequence.number], a.capacity + 1, "the range of `KeyLengths`"))
    if a.Pages is not None:
        # Pages before the window may have been freed.
        first = start if a.window[0] is None else T.max(start, sequence.diagonal - a.window[0])
        end = T.min(stop, sequence.keys)
        for entry in range(first // a.K.shape[2] + T.get_thread_binding(), T.ceildiv(end, a.K.shape[2]), threads):
            T.evaluate(T.check_index(a.Pages[sequence.number, entry], a.K.shape[0], "the pages of the cache"))


@T.macro
def check_starts(a: Attention, threads: int) -> None:
    for n in range(T.get_thread_binding(), a.QueryStarts.shape[0] - 1, threads):
        for Starts, X in ((a.QueryStarts, a.Q), (a.KeyStarts, a.K)):
            T.evaluate(T.check_index(Starts[n], T.int64(Starts[n + 1]) + 1, "the starts, in order"))
            T.evaluate(T.check_index(Starts[n + 1], X.shape[2] + 1, "the starts, in order"))
