"""The checks of attention's indices. They are kept out of the main loops, where they would serialise wgmma."""

import math
from collections.abc import Callable
from typing import Any

from tir.analysis.symbols import variables
from tir.ir import FLOAT32, And, Conditional, Expr, Let, Or, Var, ops
from tir.ir.checks import has_checks, is_check, without_checks
from tir.ir.traversal import children
from tir.kernels.attention_blocks import BLOCK, Visits
from tir.kernels.attention_grids import KERNEL_ATTRS, block_indices
from tir.kernels.attention_logits import placed
from tir.kernels.attention_problem import (
    ANYWHERE, FUNCTIONS, Attention, Sequence, constant_extent, is_in_window, locate,
)  # fmt: skip
from tir.script import T


def with_indices_checked(a: Attention) -> Attention:
    """Launch kernels for the checks in the functions, if they have any, and give the problem without them.

    Only an index that depends on the score has to be checked where the score is.
    """
    score = Var("score", FLOAT32)
    of_score = _checks_in(ops.as_expr(a.score(score, *ANYWHERE))) if a.score else []
    needs_score = score in variables(*of_score)
    of_mask, of_bias = (_checks_in(ops.as_expr(each(*ANYWHERE))) if each else [] for each in (a.mask, a.bias))
    checks, plain = of_mask + of_bias + of_score * (not needs_score), unchecked(a)
    of_pairs = [each for each in checks if variables(each) >= set(ANYWHERE[2:])]
    if of_pairs:
        # What the mask hides has no bias and no score.
        is_shown = ops.as_expr(plain.mask(*ANYWHERE) if plain.mask else True)
        guarded = [ops.if_then_else(is_shown, each, ops.like(each, 0)) for each in of_pairs if each not in set(of_mask)]
        _check_pairs(a, [each for each in of_pairs if each in set(of_mask)] + guarded)
    if others := [each for each in checks if each not in set(of_pairs)]:
        _check_positions(a, others)
    return plain._replace(score=a.score) if needs_score else plain


def unchecked(a: Attention) -> Attention:
    return a._replace(**{name: _unchecked(each) for name in FUNCTIONS if (each := getattr(a, name))})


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


def _evaluate(checks: list[Expr], at: tuple[Any, ...]) -> None:
    for check in checks:
        T.evaluate(placed(check, at))


def _heads_of(a: Attention, *terms: Expr) -> Expr | int:
    return a.Q.shape[1] if ANYWHERE[1] in variables(*terms) else 1


@T.macro
def _check_pairs(a: Attention, checks: list[Expr]) -> None:
    """For each query, and each key of its sequence in its window."""
    batches, heads = a.Q.shape[0], _heads_of(a, *checks)
    rows, columns = a.slots(a.Q.shape[2], BLOCK), T.max(T.ceildiv(a.capacity, BLOCK), 1)
    with T.Kernel(batches * heads * rows * columns, threads=256, attrs=KERNEL_ATTRS) as block:
        batch, head, row, column = block_indices(block, batches, heads, rows, columns)
        sequence, first = locate(a, batch, row, BLOCK, a.QueryStarts)
        for i, j in T.Parallel(BLOCK, BLOCK):
            at = sequence.number, head, first + i, column * BLOCK + j
            if first + i < sequence.queries and is_in_window(a, sequence, *at[2:]):
                _evaluate(checks, at)


@T.macro
def _check_positions(a: Attention, checks: list[Expr]) -> None:
    """Those of a query or of a key alone. If it has any partner in its window, then the nearest is one."""
    batches, heads = a.Q.shape[0], _heads_of(a, *checks)
    slots = T.max(a.slots(a.Q.shape[2], BLOCK), a.slots(a.capacity, BLOCK))
    with T.Kernel(batches * heads * slots, threads=BLOCK, attrs=KERNEL_ATTRS) as block:
        batch, head, slot = block_indices(block, batches, heads, slots)
        for is_query, Starts in ((True, a.QueryStarts), (False, a.KeyStarts)):
            sequence, first = locate(a, batch, slot, BLOCK, Starts)
            own = first + T.get_thread_binding()
            query = own if is_query else T.max(T.min(own - sequence.diagonal, sequence.queries - 1), 0)
            key = T.max(T.min(own + sequence.diagonal, sequence.keys - 1), 0) if is_query else own
            if query < sequence.queries and is_in_window(a, sequence, query, key):
                _evaluate(checks, (sequence.number, head, query, key))


@T.macro
def check_cache(a: Attention, sequence: Sequence, visited: Visits, tile: int, threads: int) -> None:
    """Report a bad length, or a bad page in the tiles that a block has visited. The loads just read zeros for one.

    An `assert` would keep the kernel from getting a producer warpgroup.
    """
    T.evaluate(T.check_index(a.KeyLengths[sequence.number], a.capacity + 1, "the range of `KeyLengths`"))
    if a.Pages is not None:
        run = math.gcd(constant_extent(a.K, 2), tile)  # So many keys always share a page.
        for n in T.serial(T.get_thread_binding(), visited.length * (tile // run), step=threads):
            key = visited.start(n // (tile // run)) + n % (tile // run) * run
            # Pages before the window may have been freed.
            if key < sequence.keys and (a.window[0] is None or key + run > sequence.diagonal - a.window[0]):
                page = a.Pages[sequence.number, key // a.K.shape[2]]
                T.evaluate(T.check_index(page, a.K.shape[0], "the pages of the cache"))


@T.macro
def check_starts(a: Attention, threads: int) -> None:
    for n in T.serial(T.get_thread_binding(), a.QueryStarts.shape[0] - 1, step=threads):
        for Starts, X in ((a.QueryStarts, a.Q), (a.KeyStarts, a.K)):
            T.evaluate(T.check_index(Starts[n], T.int64(Starts[n + 1]) + 1, "the starts, in order"))
            T.evaluate(T.check_index(Starts[n + 1], X.shape[2] + 1, "the starts, in order"))
