"""The host code of attention: it checks the tensors, handles empty ones, and chooses the kernels."""

import math
from collections.abc import Callable

from tir.ir import INT32, Buffer, Expr
from tir.ir.target import Gpu
from tir.kernels.attention_backward import Gradients, backward
from tir.kernels.attention_blocks import with_block_lists
from tir.kernels.attention_checks import with_indices_checked
from tir.kernels.attention_forward import forward
from tir.kernels.attention_grids import fill
from tir.kernels.attention_problem import Attention, aligned
from tir.script import T

MAX_HEAD_SIZE = 256  # All the kernels fit every GPU up to this. A larger head is refused only where it does not fit.


@T.macro
def _prepared(a: Attention, needs_transposed: bool = False) -> Attention:
    Q, K = aligned(a.Q), aligned(a.K)
    checked = with_indices_checked(a)._replace(Q=Q, K=K, V=K if a.V is a.K else aligned(a.V))
    return with_block_lists(checked, needs_transposed) if a.finds_blocks else checked


@T.macro
def _check(a: Attention) -> None:
    batches, heads, queries, _ = a.Q.shape
    assert a.K.shape[1] > 0 and heads % a.K.shape[1] == 0, "the number of key heads must divide that of heads"
    assert a.score or a.scale > 0, "the scale of attention must be positive"
    assert T.int64(batches) * heads * queries <= INT32.highest, "attention takes fewer than 2**31 queries in all"
    if a.dropout:
        assert 0 <= a.dropout.keep_prob <= 1, "the probability of dropout must be from 0 to 1"
    if a.is_packed:
        assert a.QueryStarts.shape[0] > 1, "the starts of packed sequences must be followed by the end of the last"


@T.macro
def launch_forward(
    a: Attention, gpu: Gpu, Out: Buffer, LogSumExp: Buffer, is_decode: bool = False, packs_heads: bool = True
) -> None:
    """To decode, heads that share a key head can share a tile, unless their block lists differ."""
    if a.Q.shape[0] > 0 and a.Q.shape[1] > 0 and a.Q.shape[2] > 0:
        _check(a)
        if a.K.shape[0] <= 0 or a.K.shape[2] <= 0:
            fill(Out, lambda *_: 0)
            fill(LogSumExp, lambda b, head, i: a.sink(head) if a.sink else -math.inf)
        else:
            forward(_prepared(a), gpu, aligned(Out), LogSumExp, is_decode, is_decode and packs_heads)


@T.macro
def launch_backward(
    a: Attention, gpu: Gpu, Out: Buffer, log_sum_exp: Callable[..., Expr], grad: Gradients, is_deterministic: bool
) -> None:
    if a.Q.shape[0] > 0 and a.Q.shape[1] > 0 and a.Q.shape[2] > 0 and a.K.shape[2] > 0:
        _check(a)
        views = Gradients(aligned(grad.Out), aligned(grad.Q), aligned(grad.K), aligned(grad.V), *grad[4:])
        backward(_prepared(a, needs_transposed=True), gpu, aligned(Out), log_sum_exp, views, is_deterministic)
    else:
        for X in (grad.Q, grad.K, grad.V, *[grad.Sinks] * (grad.Sinks is not None)):
            fill(X, lambda *_: 0)
