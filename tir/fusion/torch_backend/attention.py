"""The rules for the kernels behind `scaled_dot_product_attention` and `varlen_attn`, and for their gradients.

Without dropout, a rule saves the log-sum-exp as PyTorch's kernel does, so either pass may stay in PyTorch. With dropout
both must draw the same mask. Those ops are replaced, as PyTorch traces, by two ops of tir's that take a seed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch.fx import Graph, Node

from tir.fusion.definition import FusionDefinition
from tir.fusion.dtypes import DataType
from tir.fusion.errors import require
from tir.fusion.flash import has_kernel
from tir.fusion.torch_backend.metadata import example, getitems_of, is_empty, is_tensor, shape_of, stride_order
from tir.fusion.torch_backend.translation import SLOWER, OpContext, OpKind, rule

aten = torch.ops.aten
Arguments = dict[str, Any]

_DENSE = [f"_scaled_dot_product_{each}" for each in ("flash_attention", "efficient_attention", "cudnn_attention")]
_CPU = "_scaled_dot_product_flash_attention_for_cpu"
_BY_TOKENS = ("_flash_attention_forward", "torch_attn::_varlen_attn")  # Their heads come after their positions.
_SYNONYMS = {
    "attn_mask": "attn_bias", "grad_out_": "grad_out", "lse": "logsumexp",
    "cu_seq_q": "cum_seq_q", "cu_seq_k": "cum_seq_k",
}  # fmt: skip
_MAX_SCORES_ON_CPU = 1 << 26
_UNSUPPORTED = ("return_debug_mask", "seqused_k", "alibi_slopes", "block_table")


def _arguments(op: Any, args: Sequence[Any], keywords: Arguments) -> Arguments:
    """By names that all these ops have in common, without those that are None."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | keywords
    return {_SYNONYMS.get(name, name): value for name, value in given.items() if value is not None}


def _is_from_end(op: Any) -> bool:
    """Flash attention aligns a causal mask with the last key, and the other kernels with the first."""
    return ("flash" in op.name() and "cpu" not in op.name()) or "varlen" in op.name()


def _hints(*sizes: Any) -> list[int]:
    """One that depends on the data has none, and counts as zero."""
    return [each.node.hint or 0 if isinstance(each, torch.SymInt) else each for each in sizes]


def suits_kernels(query: Tensor, value: Tensor) -> bool:
    return has_kernel(str(query.dtype).removeprefix("torch."), *_hints(query.size(-1), value.size(-1)))


def check_operands(call: OpContext, query: Node, key: Node, value: Node) -> None:
    """Outside the kernels' types and sizes, a fusion stores all the scores."""
    require(not any(map(is_empty, (query, key, value))), "a tensor is empty")
    require(not call.is_on_gpu or suits_kernels(example(query), example(value)), SLOWER)


def is_used(node: Node, position: int) -> bool:
    return any(part.args[1] == position and part.users for part in getitems_of(node))


class _Call:
    """The operands of one op, as those of `sdpfa_fwd`."""

    def __init__(self, call: OpContext, args: Sequence[Any], keywords: Arguments) -> None:
        self.ops, self._call, op = call.ops, call, call.node.target
        self.given = given = _arguments(op, args, keywords)
        operands = given["query"], given["key"], given["value"]
        check_operands(call, *operands)
        scores = math.prod(_hints(*example(operands[0]).shape[:-1], example(operands[1]).size(-2)))
        require("cpu" not in op.name() or scores <= _MAX_SCORES_ON_CPU, "a fusion would store all its scores")
        for name in _UNSUPPORTED:
            require(not given.get(name), f"it has a `{name}`")
        require(given.get("dropout_p", 0) == 0, "it has dropout")
        self._is_packed = example(operands[0]).ndim == 3
        self._is_by_tokens = "_scaled_dot_product" not in op.name()
        require(self._is_packed or len({shape_of(each)[0] for each in operands}) == 1, "it broadcasts over the batch")
        self.operands = [self.by_heads(each) for each in operands]
        window = given.get("window_size") or [given.get(f"window_size_{side}", -1) for side in ("left", "right")]
        require(all(isinstance(side, int) for side in window), "its window is symbolic")
        options = {
            "is_causal": given.get("is_causal", False),
            "scale": call.translation.number(given.get("scale")),
            "bias": given.get("attn_bias") and call.tensor(given["attn_bias"]),
            "from_end": _is_from_end(op) or None,
            "window": [None if side < 0 else side for side in window] if max(window) >= 0 else None,
            "starts": [call.tensor(given[f"cum_seq_{each}"]) for each in "qk"] if self._is_packed else None,
        }
        self.options = {name: value for name, value in options.items() if value is not None}
        is_square = not self._is_packed and len({shape_of(x)[1 if self._is_by_tokens else 2] for x in operands}) == 1
        self.may_hide_rows = "bias" in self.options or (_is_from_end(op) and not is_square)

    def by_heads(self, arg: Node) -> Any:
        tensor = self._call.tensor(arg)
        tensor = self.ops.broadcast(tensor, [True, False, False, False]) if self._is_packed else tensor
        return self.ops.permute(tensor, [0, 2, 1, 3]) if self._is_by_tokens else tensor

    def as_given(self, tensor: Any) -> Any:
        tensor = self.ops.permute(tensor, [0, 2, 1, 3]) if self._is_by_tokens else tensor
        return self.ops.squeeze(tensor, [0]) if self._is_packed else tensor


@rule(OpKind.OTHER, " ".join([*_DENSE, _CPU, *_BY_TOKENS]))
def _forward(call: OpContext, *args: Any, **keywords: Any) -> Any:
    own, ops = _Call(call, args, keywords), call.ops
    require(call.dtype is not DataType.Double or not is_used(call.node, 1), "its log-sum-exp is needed in float64")
    output, lse, *_ = ops.sdpfa_fwd(*own.operands, **own.options)
    if not is_used(call.node, 1):
        return own.as_given(output), None
    shape = [call.size(each) for each in example(call.node)[1].shape]
    if own.may_hide_rows:  # PyTorch's gradient of a row that sees no key needs a finite one.
        lse = ops.where(lse == -math.inf, 0.0, lse)
    if "efficient" in call.node.target.name():
        lse = ops.pad(lse, [0, shape[2] - lse.size(2)], math.inf)
    return own.as_given(output), ops.reshape(lse, shape)


@rule(OpKind.OTHER, " ".join(f"{each.removesuffix('_forward')}_backward" for each in (*_DENSE, _CPU, *_BY_TOKENS)))
def _backward(call: OpContext, *args: Any, **keywords: Any) -> Any:
    own, ops = _Call(call, args, keywords), call.ops
    sizes, lse = own.operands[0].shape(), call.tensor(own.given["logsumexp"])
    rows = [sizes[axis] for axis in range(3)]
    lse = ops.slice(lse, [0, 0, 0], rows) if lse.ndim == 3 else ops.reshape(lse, rows)
    grad_output, output = own.by_heads(own.given["grad_out"]), own.by_heads(own.given["out"])
    options = own.options | ({"bias_gradient": True} if is_used(call.node, 3) else {})
    gradients = ops.sdpfa_bwd(grad_output, *own.operands, output, lse, philox_seed=0, philox_offset=0, **options)
    return [own.as_given(each) for each in gradients]


def forget_unused_state(graph: Graph) -> None:
    """A forward op saves the state of its generator even without dropout. Nothing reads that, so any memory will do."""
    names = {name.rpartition("::")[2] for name in (*_DENSE, *_BY_TOKENS)}
    for node in [each for each in graph.nodes if getattr(each.target, "__name__", "").split(".")[0] in names]:
        if _arguments(node.target, node.args, node.kwargs).get("dropout_p", 0) == 0:
            results = [each.name for each in node.target._schema.returns]
            for part in getitems_of(node):
                if part.args[1] > 1 and is_tensor(part) and "debug" not in results[part.args[1]]:
                    state = example(part)
                    part.target, part.args = aten.empty.memory_format, (list(state.shape),)
                    part.kwargs = {"dtype": state.dtype, "device": example(node.args[0]).device}
                    with state.fake_mode:
                        part.meta["val"] = torch.empty(state.shape, **part.kwargs)


# Dropout.


def _seeded(ops: Any, seed: Any, bias: Any, dropout_p: float, is_causal: bool, from_end: bool, scale: Any) -> Arguments:
    state = {"philox_seed": ops.select(seed, 0, 0), "philox_offset": ops.select(seed, 1, 0)}
    return state | {"bias": bias, "dropout_p": dropout_p, "is_causal": is_causal, "from_end": from_end, "scale": scale}


def _dropout_forward(ops: Any, query: Any, key: Any, value: Any, *options: Any) -> Any:
    return ops.sdpfa_fwd(query, key, value, **_seeded(ops, *options))[:2]


def _dropout_backward(ops: Any, *args: Any) -> Any:
    return ops.sdpfa_bwd(*args[:6], bias_gradient=args[6], **_seeded(ops, *args[7:]))


def _empty_forward(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> list[Tensor]:
    order = sorted(range(3), key=lambda axis: -stride_order(torch.empty_like(query))[axis])
    shape, like = (*query.shape[:3], value.size(3)), {"dtype": query.dtype, "device": query.device}
    return [torch.empty_permuted(shape, [*order, 3], **like), query.new_empty(shape[:3], dtype=torch.float32)]


def _empty_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    of_bias = [query.new_empty(*query.shape[:3], key.size(2))] if rest[2] else []
    return [*map(torch.empty_like, (query, key, value)), *of_bias]


def _define(name: str, parameters: str, compute: Callable[..., Any], allocate: Callable[..., list[Tensor]]) -> None:
    """An op with a rule. Where it does not become a part of a fusion, it runs as one of its own."""

    def run(*args: Any) -> list[Tensor]:
        with FusionDefinition() as fd:
            results = compute(fd.ops, *(fd.from_pytorch(each) if isinstance(each, Tensor) else each for each in args))
            for result, like in zip(results, allocate(*args), strict=True):
                fd.add_output(result, stride_order=stride_order(like))
        return fd.execute([each for each in args if isinstance(each, Tensor)])

    def translate(call: OpContext, *args: Any) -> Any:
        return compute(call.ops, *(call.tensor(x) if is_tensor(x) else call.translation.number(x) for x in args))

    options = "Tensor seed, Tensor? bias, float dropout_p, bool is_causal, bool from_end, float? scale"
    schema = f"({parameters}, {options}) -> Tensor[]"
    torch.library.custom_op(f"tir::{name}", run, mutates_args=(), schema=schema).register_fake(allocate)
    rule(OpKind.OTHER, f"tir::{name}")(translate)


_OPERANDS = "Tensor query, Tensor key, Tensor value"
_define("attention", _OPERANDS, _dropout_forward, _empty_forward)
_define(
    "attention_backward",
    f"Tensor grad_out, {_OPERANDS}, Tensor out, Tensor logsumexp, bool bias_gradient",
    _dropout_backward,
    _empty_backward,
)


def _with_own_dropout(op: Any, *args: Any, **keywords: Any) -> Any:
    """The choice depends only on what a forward op and its gradient have in common."""
    given = _arguments(op, args, keywords)
    query, key, value = operands = given["query"], given["key"], given["value"]
    dropout_p, is_batched = given.get("dropout_p", 0), query.size(0) == key.size(0) == value.size(0)
    if dropout_p == 0 or torch._inductor.config.fallback_random or not (is_batched and suits_kernels(query, value)):
        return NotImplemented
    options = given.get("attn_bias"), dropout_p, given.get("is_causal", False), _is_from_end(op), given.get("scale")
    is_efficient = "efficient" in op.name()
    if "grad_out" in given:
        wants_bias = is_efficient and given["grad_input_mask"][3] and "attn_bias" in given
        saved = given["out"], given["logsumexp"].reshape(query.shape[:3]), wants_bias, given["philox_seed"]
        gradients = torch.ops.tir.attention_backward(given["grad_out"], *operands, *saved, *options)
        return (*gradients, None)[: 3 + is_efficient]
    seed = torch.randint(1 << 32, (2,), device=query.device)
    output, lse = torch.ops.tir.attention(*operands, seed, *options)
    if is_efficient:
        return output.transpose(1, 2).contiguous().transpose(1, 2), lse, seed, seed.new_empty(())
    return output, lse, None, None, query.size(2), key.size(2), seed, seed.new_empty(()), query.new_empty(0)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    op: functools.partial(_with_own_dropout, op)
    for op in (getattr(aten, name + suffix).default for name in _DENSE for suffix in ("", "_backward"))
}
