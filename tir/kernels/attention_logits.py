"""From a tile of scores to logits: the score function, the masks and the window."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.ir import (
    FLOAT32, INT32, Buffer, BufferLoad, Call, Div, Expr, FloatImm, ops, rewrite, structural_equal, with_fresh_symbols,
)  # fmt: skip
from tir.ir.checks import has_checks
from tir.kernels.attention_problem import ANYWHERE, LOG2E, Attention, Sequence, window_tests
from tir.script import T


def soft_capped(a: Attention, cap: float) -> Attention:
    """With `cap * tanh(score / cap)` before any other score function."""

    def score(x: Expr, *at: Expr) -> Expr:
        capped = T.tanh(x / cap) * cap
        return a.score(capped, *at) if a.score else capped

    def derivative(x: Expr, *at: Expr) -> Expr:
        ratio = T.tanh(x / cap)
        return (1 - ratio * ratio) * (a.score_derivative(ratio * cap, *at) if a.score and a.score_derivative else 1)

    return a._replace(score=score, score_derivative=derivative)


def approximated(value: Any) -> Expr:
    """A score function with the GPU's approximate instructions. Their errors are far below a weight's rounding."""

    def quotient(node: Div) -> Expr:
        if node.dtype is not FLOAT32:
            return node
        if isinstance(node.b, FloatImm) and 1e-30 < abs(node.b.value) < 1e30:
            return node.a * T.float32(1 / node.b.value)
        return node.a * T.reciprocal_approx(node.b)

    def call(node: Call) -> Expr:
        if node.dtype is FLOAT32 and node.op.name == "tanh":
            return 1 - 2 * T.reciprocal_approx(T.exp2_approx(node.args[0] * (2 * LOG2E)) + 1)
        return T.exp2_approx(node.args[0] * LOG2E) if node.dtype is FLOAT32 and node.op.name == "exp" else node

    return rewrite(ops.cast(FLOAT32, value), {Div: quotient, Call: call})


class MaskTiles(NamedTuple):
    """Shared tiles for the dense masks. In an accumulator's layout, the loads would not be coalesced."""

    tiles: list[tuple[BufferLoad, Buffer]]
    is_transposed: bool  # The scores are.

    @staticmethod
    def of(loads: list[BufferLoad], queries: int, keys: int, is_transposed: bool = False) -> "MaskTiles":
        return MaskTiles([(load, T.alloc_shared((queries, keys), load.dtype)) for load in loads], is_transposed)

    def load(self, corner: tuple[Expr, ...]) -> None:
        for load, tile in self.tiles:
            T.copy(placed(load, corner), tile)

    def apply(self, function: Callable[..., Expr], at: tuple[Expr, ...], i: Expr, j: Expr) -> Expr:
        def from_tile(load: BufferLoad) -> Expr:
            own = (tile for each, tile in self.tiles if structural_equal(each, load))
            return next((BufferLoad(tile, (j, i) if self.is_transposed else (i, j)) for tile in own), load)

        return placed(rewrite(ops.as_expr(function(*ANYWHERE)), {BufferLoad: from_tile}), at)


def placed(term: Expr, at: tuple[Expr, ...]) -> Expr:
    """A term of `ANYWHERE`, at a batch, a head, a query and a key."""
    return with_fresh_symbols(term, {var: ops.cast(INT32, each) for var, each in zip(ANYWHERE, at, strict=True)})


@T.macro
def to_logits(
    a: Attention,
    sequence: Sequence,
    scores: Buffer,
    masks: MaskTiles,
    at: Callable[..., Any],
    is_partial: Any,
    checks_queries: bool = False,
) -> Any:
    """Apply the score function and the masks to a tile. `at(i, j)` gives an element's batch, head, query and key.

    It gives the factor that the logits still lack, which the exponent's FMA applies for free.
    """
    logit_scale = T.meta_var(1.0 if a.score else a.scale)

    def masked(x: Any, i: Expr, j: Expr) -> Expr:
        x = T.meta_var(x * logit_scale + masks.apply(a.bias, at(i, j), i, j) if a.bias else x)
        return T.Select(masks.apply(a.mask, at(i, j), i, j), x, T.float32(-math.inf)) if a.mask else x

    def tests(i: Expr, j: Expr, checks_queries: bool) -> list[Expr]:
        query, key = T.meta_var(at(i, j)[2:])
        return window_tests(a, sequence, query, key) + [query < sequence.queries] * checks_queries

    if a.score:
        for i, j in T.Parallel(*scores.shape):
            logit = T.meta_var(approximated(a.score(scores[i, j] * a.scale, *at(i, j))))
            if not has_checks(logit) or ops.all_of(tests(i, j, True)):
                scores[i, j] = logit
    if a.has_mask and is_partial:
        for _ in T.Pipelined(1, num_stages=1):  # Few tiles need the masks, so one stage is enough.
            masks.load(at(0, 0))
            for i, j in T.Parallel(*scores.shape):
                scores[i, j] = masked(scores[i, j], i, j)
    # A tile seldom meets two edges, so each gets a loop, which the other tiles skip.
    for edge in tuple(range(1 + sum(side is not None for side in a.window) + checks_queries)):
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = scores[i, j] if tests(i, j, checks_queries)[edge] else -math.inf
    return T.float32(1) if a.bias and is_partial else logit_scale
