"""Attention, its gradient and decoding, each as a function of its own."""

import inspect
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tir.errors import Source, Span, TirError, did_you_mean, entry_point
from tir.ir import (
    FLOAT32, FLOAT64, INT32, INT64, Buffer, BufferLoad, Expr, PrimFunc, Target, Var, new_buffer, ops, rewrite, walk,
)  # fmt: skip
from tir.ir.checks import CHECK_INDEX
from tir.ir.ptx import HALVES
from tir.ir.target import Gpu
from tir.kernels.attention_backward import Gradients
from tir.kernels.attention_blocks import varies_along
from tir.kernels.attention_calls import launch_backward, launch_forward
from tir.kernels.attention_logits import soft_capped
from tir.kernels.attention_problem import (
    ALIGNED_ELEMENTS, ANYWHERE, FUNCTIONS, Attention, Dropout, checked_cap, checked_window, heads_buffer,
)  # fmt: skip
from tir.kernels.host_code import host_function
from tir.runtime.cuda import current_arch
from tir.script.names import name_symbol


@entry_point
def attention(dtype: str, head_size: int, causal: bool = False, **options: Any) -> PrimFunc:
    """A function `(Q, K, V, Out, LogSumExp, scale, ...)` that computes `softmax(Q @ K.T * scale) @ V`, from sm_80 on.

    `Q` and `Out` are (batch, heads, queries, size), `K` and `V` are (batch, key_heads, keys, size), and `LogSumExp` is
    a float32 (batch, heads, queries). Neighbouring heads share a key head. The first three axes may have any strides
    that are multiples of 16 bytes and not negative. With `causal`, query `i` sees the keys up to `i`.

    The manual lists the options: `value_size`, `window`, `from_end`, `softcap`, `score`, `score_derivative`, `bias`,
    `mask`, `target`, and four that add parameters in this order: `packed`, `sinks`, `dropout` and `arrays`.
    """
    call = _AttentionSignature(_AttentionOptions.of(dtype, head_size, causal, options))
    a, results = call.problem, (call.Out, call.LogSumExp)
    params: list[Buffer | Var] = [a.Q, a.K, a.V, *results, call.scale, *call.params]
    return host_function("attention", params, lambda: launch_forward(a, call.gpu, *results))


@entry_point
def attention_backward(
    dtype: str, head_size: int, causal: bool = False, *, deterministic: bool = False, **options: Any
) -> PrimFunc:
    """A function `(GradOut, Q, K, V, Out, LogSumExp, GradQ, GradK, GradV, scale, ...)`: the gradient of `attention`.

    The options and the further parameters are those of `attention`. With `sinks`, their gradient is the last parameter.
    Unless it is `deterministic`, `GradQ` is summed in an order that may differ between runs.
    """
    call = _AttentionSignature(_AttentionOptions.of(dtype, head_size, causal, options))
    a = call.problem
    if options.get("score") and not options.get("score_derivative"):
        hint = "it has the same parameters, and gives the derivative by the first"
        raise TirError("the gradient of attention with a `score` function needs a `score_derivative`", hint=hint)
    GradOut, GradQ, GradK, GradV = [heads_buffer(f"Grad{X.name}", dtype, *X.shape) for X in (call.Out, a.Q, a.K, a.V)]
    grad = Gradients(GradOut, GradQ, GradK, GradV)
    params: list[Buffer | Var] = [GradOut, a.Q, a.K, a.V, call.Out, call.LogSumExp, GradQ, GradK, GradV, call.scale]
    params += call.params
    if a.sink:
        grad = grad._replace(Sinks=new_buffer("GradSinks", FLOAT32, a.Q.shape[1:2]))
        params.append(grad.Sinks)
    arguments = a, call.gpu, call.Out, lambda *at: call.LogSumExp[at], grad, bool(deterministic)
    return host_function("attention_backward", params, lambda: launch_backward(*arguments))


@entry_point
def decode_attention(
    dtype: str, head_size: int, causal: bool = True, *, page_size: int | None = None, latent: bool = False,
    **options: Any,
) -> PrimFunc:  # fmt: skip
    """A function `(Q, K, V, Out, LogSumExp, scale, KeyLengths, ...)`: `attention` of few queries on a long cache.

    The int32 `KeyLengths` says how many keys each sequence has, and its queries are those of its last tokens. With a
    `page_size`, `K` and `V` are (pages, key_heads, page_size, size), and the next parameter is an int32 (batch, pages
    of a sequence). If `latent`, as in MLA, there is no `V`: the values are the first `value_size` columns of the keys.
    """
    checked = _AttentionOptions.of(dtype, head_size, causal, {"from_end": True} | options)
    if checked.packed:
        raise TirError("decode_attention takes no packed sequences", hint="`KeyLengths` gives each its own length")
    if page_size is not None and not _is_count(page_size, 1):
        raise TirError(f"`page_size` must be a positive integer, not {page_size!r}")
    if latent and checked.value_size > head_size:
        raise TirError(f"latent values of {checked.value_size} cannot be a part of keys of {head_size}")
    call = _AttentionSignature(checked, page_size)
    a, results, batches = call.problem, (call.Out, call.LogSumExp), call.Out.shape[0]
    tables: dict[str, Any] = {"KeyLengths": new_buffer("KeyLengths", INT32, (batches,))}
    tables |= {"Pages": new_buffer("Pages", INT32, (batches, Var("sequence_pages")))} if page_size else {}
    params: list[Buffer | Var] = [a.Q, a.K, *[a.V] * (not latent), *results, call.scale, *tables.values(), *call.params]
    # The heads that share a tile must share their blocks.
    a = a._replace(V=a.K if latent else a.V, finds_blocks=a.has_mask and not varies_along(a, 1), **tables)
    return host_function("decode_attention", params, lambda: launch_forward(a, call.gpu, *results, is_decode=True))


def _is_count(value: Any, lowest: int) -> bool:
    return isinstance(value, int) and value >= lowest


@dataclass
class _AttentionOptions:
    dtype: str
    head_size: int
    causal: bool
    value_size: Any = None  # By default the head size.
    window: tuple[int | None, int | None] = (None, None)
    from_end: bool = False
    softcap: float | None = None
    score: Callable[..., Expr] | None = None
    score_derivative: Callable[..., Expr] | None = None
    bias: Callable[..., Expr] | None = None
    mask: Callable[..., Expr] | None = None
    packed: bool = False
    sinks: bool = False
    dropout: bool = False
    arrays: Sequence[Buffer] = ()
    target: Any = "cuda"

    @staticmethod
    def of(dtype: str, head_size: int, causal: bool, given: dict[str, Any]) -> "_AttentionOptions":
        names = [each.name for each in fields(_AttentionOptions)]
        for unknown in (name for name in given if name not in names):
            raise TirError(f"attention has no option `{unknown}`", hint=did_you_mean(unknown, names))
        return _AttentionOptions(dtype, head_size, causal, **given)

    def __post_init__(self) -> None:
        self.value_size = self.head_size if self.value_size is None else self.value_size
        hint = "it takes float16 or bfloat16, and sizes that are multiples of 8; tir.fusion's sdpfa_fwd takes any"
        for size in (self.head_size, self.value_size):
            if self.dtype not in HALVES or not _is_count(size, 1) or size % ALIGNED_ELEMENTS:
                raise TirError(f"there is no attention kernel for {self.dtype!r} with heads of {size!r}", hint=hint)
        before, after = checked_window(self.window)
        self.window, self.softcap = (before, 0 if self.causal else after), checked_cap(self.softcap)
        if not (isinstance(self.arrays, list | tuple) and all(isinstance(each, Buffer) for each in self.arrays)):
            raise TirError("`arrays` must be a list of T.Buffer")
        for name in FUNCTIONS:
            if getattr(self, name) is not None:
                self._check_function(name, [Var("score", FLOAT32)] * name.startswith("score") + list(ANYWHERE))

    def _check_function(self, name: str, params: list[Var]) -> None:
        """It is tried here, since in a kernel its errors would show the kernel's lines."""
        given, hint = getattr(self, name), "to read a tensor, list its T.Buffer in `arrays`, and index that"
        try:
            inspect.signature(given).bind(*params)
        except TypeError:
            names = ", ".join(each.name for each in params)
            raise TirError(f"`{name}` must be a function of ({names}) that builds an expression", hint=hint) from None
        result = ops.as_expr(given(*params))
        if not set(walk(result, Buffer)) <= set(self.arrays):
            raise TirError(f"`{name}` reads a buffer that is not a parameter", hint=hint)
        if result.dtype.is_handle or (name == "mask" and not result.dtype.is_bool):
            raise TirError(f"`{name}` must give a {'bool' if name == 'mask' else 'number'}, not {result.dtype}")


class _AttentionSignature:
    """The parameters that the options ask for, and the problem in terms of them."""

    def __init__(self, options: _AttentionOptions, page_size: int | None = None) -> None:
        self.gpu = _gpu_of(options.target)
        heads, key_heads, queries = Var("heads"), Var("key_heads"), Var("queries")
        batches = 1 if options.packed else Var("batches")
        cache = (Var("pages"), key_heads, page_size) if page_size else (batches, key_heads, Var("keys"))
        Q = heads_buffer("Q", options.dtype, batches, heads, queries, options.head_size)
        K = heads_buffer("K", options.dtype, *cache, options.head_size)
        V = heads_buffer("V", options.dtype, *cache, options.value_size)
        self.Out = heads_buffer("Out", options.dtype, batches, heads, queries, options.value_size)
        self.LogSumExp = new_buffer("LogSumExp", FLOAT32, (batches, heads, queries))
        self.scale = Var("scale", FLOAT32)
        self.params: list[Buffer | Var] = []
        a = Attention(Q, K, V, options.value_size, self.scale, options.window, bool(options.from_end))
        a = a._replace(**{name: _with_checks(given) for name in FUNCTIONS if (given := getattr(options, name))})
        a = a._replace(finds_blocks=a.has_mask)
        if options.packed:
            count = Var("starts")
            self.params += (starts := [new_buffer(name, INT32, (count,)) for name in ("QueryStarts", "KeyStarts")])
            a = a._replace(QueryStarts=starts[0], KeyStarts=starts[1])
        if options.sinks:
            self.params.append(Sinks := new_buffer("Sinks", FLOAT32, (heads,)))
            a = a._replace(sink=lambda head: Sinks[head])
        if options.dropout:
            self.params += (state := [Var("dropout_p", FLOAT64), Var("seed", INT64), Var("offset", INT64)])
            a = a._replace(dropout=Dropout(ops.like(state[0], 1) - state[0], *state[1:]))
        for position, array in enumerate(options.arrays):
            name_symbol(array, f"Array{position}")
        self.params += options.arrays
        self.problem = soft_capped(a, options.softcap) if options.softcap else a


def _with_checks(given: Callable[..., Expr]) -> Any:
    """`build` adds no checks to these kernels, so a user's function gets them here."""
    code = getattr(given, "__code__", None)
    line = code and Span(Source(code.co_filename, linecache.getlines(code.co_filename)), code.co_firstlineno, 0, None)

    def checked(load: BufferLoad) -> Expr:
        indices = [
            ops.call(CHECK_INDEX, index, size, load.buffer.name).at(line)
            for index, size in zip(load.indices, load.buffer.shape, strict=True)
        ]
        return load.replace(indices=tuple(indices))

    return lambda *args: rewrite(ops.as_expr(given(*args)), {BufferLoad: checked})


def _gpu_of(target: Any) -> Gpu:
    gpu = Target.of(target).resolved(current_arch).gpu
    if gpu is None:
        raise TirError("the attention kernels are for a GPU", hint="tir.fusion's sdpfa_fwd also runs on the CPU")
    gpu.require("mma", "attention")
    return gpu
