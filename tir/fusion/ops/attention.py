"""Scaled dot-product attention. It stays one node until its sizes are known, and is then decomposed,
unless the flash kernels take it.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tir.errors import did_you_mean
from tir.fusion.errors import FusionError, require
from tir.fusion.graph import OpNode
from tir.fusion.ops.elementwise import add, converted, div, exp, le, log, lt, mapped, mul, rsqrt, sub, where, wide
from tir.fusion.ops.indexing import index
from tir.fusion.ops.networks import matmul_accumulator, require_same_dtype, transposed
from tir.fusion.ops.operands import (
    OPS, Operand, constant, describe, flag, listed, op, operand, scalar, shape_of, size_of, tensor, with_same_sizes,
)  # fmt: skip
from tir.fusion.ops.random import fresh_state
from tir.fusion.ops.reductions import reduced
from tir.fusion.ops.shapes import arange, expand, placed, positions, reshape, squeeze
from tir.ir import BOOL, FLOAT32, FLOAT64, INT32, INT64
from tir.kernels.attention_problem import checked_cap, checked_window
from tir.kernels.attention_tilings import SMALLEST_BLOCK

# Each head advances the generator by one Philox counter for every four lanes of a warp.
_INCREMENT_PER_HEAD = 8
_MIN_KEEP_PROB = 1e-30
_POSITIONAL = ("bias", "mask", "dropout_p", "is_causal", "scale")
_OPTIONS = ("bias", "mask", "window", "from_end", "softcap", "sinks", "starts", "score_mod", "mask_mod", "block_mask")
BLOCK_LISTS = [
    f"{axis}_{kind}_{part}" for axis in ("query", "key") for kind in ("partial", "full") for part in ("count", "column")
]


class SdpaOptions(NamedTuple):
    """The detail of both nodes."""

    names: tuple[str, ...]  # Of the operands. The first three are the query, the key and the value.
    window: tuple[int | None, int | None]
    from_end: bool
    softcap: float | None
    block_size: tuple[int, ...]
    wants_bias_gradient: bool


class SdpaSettings(NamedTuple):
    """What is known once there are inputs."""

    has_dropout: bool
    is_causal: bool
    scale: float
    is_grouped: bool
    has_keys: bool

    def window(self, options: SdpaOptions) -> tuple[int | None, int | None]:
        return options.window[0], 0 if self.is_causal else options.window[1]


def operands_of(node: OpNode) -> dict[str, OpNode]:
    return dict(zip(node.detail.names, node.operands, strict=True))


def _checked(query: OpNode, key: OpNode, value: OpNode, scale: Operand | None) -> dict[str, OpNode]:
    for name, each in (("query", query), ("key", key), ("value", value)):
        require(tensor(each, f"the {name}").ndim == 4, f"the {name} must have 4 axes, but is {describe(each)}")
    require_same_dtype(query, key, value)
    require(query.dtype.is_float, f"the operands must be floats, but the query is {describe(query)}")
    key = with_same_sizes(key, query, (0, 0), (3, 3))
    value = with_same_sizes(value, key, (0, 0), (1, 1), (2, 2))
    factor = rsqrt(converted(size_of(query, -1), FLOAT64)) if scale is None else scalar(scale, "the scale")
    return {"query": query, "key": key, "value": value, "scale": factor}


def _like_scores(given: OpNode, name: str, operands: Mapping[str, OpNode]) -> OpNode:
    require(tensor(given, f"`{name}`").ndim <= 4, f"`{name}` has at most 4 axes, not {given.ndim}")
    query = operands["query"]
    term = given if given.dtype.is_bool else converted(given, query.dtype.compute_type)
    return expand(term, [*shape_of(query)[:3], size_of(operands["key"], 2)])


def _integers(given: OpNode, name: str, rank: int) -> OpNode:
    fits = tensor(given, f"each of `{name}`").dtype.is_integer and given.ndim == rank
    require(fits, f"`{name}` must hold a {rank}-d tensor of integers here, not {describe(given)}")
    return converted(given, INT32)


def _score_mod(given: Any, operands: Mapping[str, OpNode], key: OpNode, count: int) -> dict[str, OpNode]:
    names = ("scores", "logits", "derivative")[:count]
    require(len(listed(given, "`score_mod`")) == count, f"`score_mod` must be the list [{', '.join(names)}]")
    source = tensor(given[0], "the scores").detail
    is_own = isinstance(source, _ScoresOf) and source.query is operands["query"] and source.key is key
    require(is_own, "`score_mod` must start with `attention_scores` of this query and key")
    results = {name: _like_scores(each, name, operands) for name, each in zip(names[1:], given[1:], strict=True)}
    return {"scale": source.scale, "scores": given[0], **results}


def _block_mask(given: Any) -> tuple[tuple[int, ...], dict[str, OpNode]]:
    """The size of a block, then the tensors of a BlockMask. Those for the keys are needed only for the gradient."""
    hint = "it is the rows and columns of a block, and then the counts and the indices of torch's BlockMask"
    size, tensors = tuple(listed(given, "`block_mask`")[:2]), given[2:]
    is_valid = all(isinstance(each, int) and each > 0 for each in size) and len(tensors) in (4, 8)
    require(is_valid, "`block_mask` must have two sizes, and four or eight tensors", hint)
    lists = dict(zip(BLOCK_LISTS, tensors, strict=False))
    for kind in ("query_full", "key_full"):  # A mask may have no list of full blocks, but not half of one.
        if lists.get(f"{kind}_count") is None and lists.get(f"{kind}_column") is None:
            lists = {name: each for name, each in lists.items() if not name.startswith(kind)}
    return size, {name: _integers(each, "block_mask", 3 + name.endswith("column")) for name, each in lists.items()}


def _node(
    name: str, given: dict[str, OpNode], key: OpNode, named: Mapping[str, Any], allowed: tuple[str, ...]
) -> OpNode:
    """Its `sizes` are the scalars that decide which kernels it gets."""
    for unknown in (each for each in named if each not in allowed):
        raise FusionError(f"there is no option `{unknown}`", hint=did_you_mean(unknown, allowed))
    named, query = {each: value for each, value in named.items() if value is not None}, given["query"]
    given |= {each: _like_scores(named[each], each, given) for each in ("bias", "mask", "mask_mod") if each in named}
    require(given.get("mask_mod", constant(True)).dtype.is_bool, "`mask_mod` must be a Bool tensor")
    if "sinks" in named:
        require(tensor(named["sinks"], "`sinks`").ndim == 1, "`sinks` must have one axis, with a logit for each head")
        given["sinks"] = converted(with_same_sizes(named["sinks"], query, (0, 1)), query.dtype.compute_type)
    if "starts" in named:
        require(len(listed(named["starts"], "`starts`")) == 2, "`starts` must have those of the queries and the keys")
        others = [each for each in ("bias", "mask", "score_mod", "mask_mod", "block_mask") if each in named]
        require(not others, f"packed sequences take no `{''.join(others[:1])}`")
        first, second = (_integers(each, "starts", 1) for each in named["starts"])
        given |= {"query_starts": first, "key_starts": with_same_sizes(second, first, (0, 0))}
    if "score_mod" in named:
        require(not named.keys() & {"softcap", "scale"}, "with `score_mod`, the scores have the scale and any cap")
        given |= _score_mod(named["score_mod"], given, key, 2 if name == "attention" else 3)
    size, lists = _block_mask(named["block_mask"]) if "block_mask" in named else ((), {})
    if lists:
        require(not given.keys() & {"bias", "mask"}, "a `block_mask` goes with `mask_mod`, not `bias` or `mask`")
    if any(each % SMALLEST_BLOCK for each in size):
        given["mask_mod"], size, lists = _like_scores(_visible(given | lists, size), "mask_mod", given), (), {}
    wants_bias_gradient = flag(named.get("bias_gradient"), "bias_gradient")
    is_plain = not named.keys() & {"softcap", "score_mod", "starts"}
    require(is_plain or not wants_bias_gradient, "there is no `bias_gradient` with `softcap`, `score_mod` or `starts`")
    window, cap = checked_window(named.get("window", (None, None))), checked_cap(named.get("softcap"))
    given |= lists
    options = SdpaOptions(tuple(given), window, flag(named.get("from_end"), "from_end"), cap, size, wants_bias_gradient)
    scalars = given["dropout_p"], scalar(named.get("is_causal") or False, "is_causal"), given["scale"]
    return OpNode(name, query.dtype, 4, tuple(given.values()), options, scalars)


def _dropout(dropout_p: Operand | None, seed: Operand, offset: Operand) -> dict[str, OpNode]:
    state = {"seed": converted(operand(seed), INT64), "offset": converted(operand(offset), INT64)}
    require(not any(each.ndim for each in state.values()), "the seed and the offset must have no axes")
    return {"dropout_p": converted(scalar(dropout_p or 0.0, "dropout_p"), FLOAT64), **state}


class _ScoresOf(NamedTuple):
    query: OpNode
    key: OpNode
    scale: OpNode


@op
def attention_scores(query: OpNode, key: OpNode, scale: Operand | None = None) -> OpNode:
    """`query @ key.T * scale`, from which elementwise ops make a `score_mod`. A flash kernel stores neither."""
    given = _checked(query, key, key, scale)
    scores = mul(matmul_accumulator(query, transposed(_repeated(given["key"], query))), given["scale"])
    return OpNode("segment_set", scores.dtype, 4, (scores,), _ScoresOf(query, key, given["scale"]))


@op
def sdpfa_fwd(query: OpNode, key: OpNode, value: OpNode, *options: Any, **named: Any) -> tuple[OpNode, ...]:
    """The options are `dropout_p`, `is_causal` and `scale`. Newer programs put `bias` and `mask` before them.

    The manual lists those that are tir's own, which go by name.
    """
    is_newer = len(options) > 3 or any(isinstance(each, OpNode) and each.rank is not None for each in options[:2])
    names = _POSITIONAL if is_newer else _POSITIONAL[2:]
    require(len(options) <= len(names), f"it takes at most {3 + len(names)} arguments")
    for name, each in zip(names, options, strict=False):
        require(name not in named, f"`{name}` is given twice")
        named[name] = each
    given, dropout_p = _checked(query, key, value, named.get("scale")), named.get("dropout_p") or 0.0
    state = [named.pop(name, None) for name in ("philox_seed", "philox_offset")]
    require((state[0] is None) == (state[1] is None), "give both philox_seed and philox_offset, or neither")
    if state[0] is None:
        heads = mul(size_of(query, 0), size_of(query, 1))
        fresh = fresh_state(where(le(scalar(dropout_p, "dropout_p"), 0.0), 0, mul(heads, _INCREMENT_PER_HEAD)))
        state = [OpNode("state", INT64, 0, (each,), factor) for each, factor in zip(fresh, (1, 4), strict=True)]
    whole = _node("attention", given | _dropout(dropout_p, *state), key, named, _POSITIONAL + _OPTIONS)
    return OpNode("part", query.dtype, 4, (whole,), 0), OpNode("part", FLOAT32, 3, (whole,), 1), *map(operand, state)


@op
def sdpfa_bwd(
    grad_output: OpNode,
    query: OpNode,
    key: OpNode,
    value: OpNode,
    output: OpNode,
    log_sumexp: OpNode | None = None,
    dropout_p: Operand | None = None,
    is_causal: Operand | None = None,
    philox_seed: Operand | None = None,
    philox_offset: Operand | None = None,
    scale: Operand | None = None,
    *,
    logsumexp: OpNode | None = None,
    **named: Any,
) -> tuple[OpNode, ...]:
    """The gradients of the query, the key and the value, then with `bias_gradient` that, and then that of any sinks."""
    require(log_sumexp is None or logsumexp is None, "give `log_sumexp` or `logsumexp`, not both")
    if philox_seed is None or philox_offset is None:
        raise FusionError("it needs the philox_seed and the philox_offset that sdpfa_fwd gave")
    given = _checked(query, key, value, scale) | _dropout(dropout_p, philox_seed, philox_offset)
    more = {"grad_output": (grad_output, 4), "output": (output, 4), "log_sumexp": (log_sumexp or logsumexp, 3)}
    more |= {} if (direct := named.pop("grad_log_sumexp", None)) is None else {"grad_log_sumexp": (direct, 3)}
    for name, (each, rank) in more.items():
        require((each := tensor(each, name)).ndim == rank, f"{name} must have {rank} axes, but is {describe(each)}")
        each = with_same_sizes(each, query, (0, 0), (1, 1), (2, 2))
        given[name] = with_same_sizes(each, value, (3, 3)) if rank == 4 else each
    named |= {"is_causal": is_causal, "scale": scale}
    whole = _node("attention_gradient", given, key, named, (*_POSITIONAL, *_OPTIONS, "bias_gradient"))
    types = [(query.dtype, 4)] * (3 + whole.detail.wants_bias_gradient) + [(FLOAT32, 1)] * ("sinks" in given)
    return tuple(OpNode("part", *each, (whole,), position) for position, each in enumerate(types))


def _grouped_shape(each: OpNode, query: OpNode, key_heads: OpNode) -> list[OpNode]:
    return [size_of(query, 0), key_heads, div(size_of(query, 1), key_heads), size_of(each, 2), size_of(each, 3)]


def _repeated(each: OpNode, query: OpNode) -> OpNode:
    """The key or the value, with a head for each of the query's."""
    shape = _grouped_shape(each, query, size_of(each, 1))
    return reshape(expand(placed(each, 5, (0, 1, 3, 4)), shape), [*shape_of(query)[:2], *shape[3:]])


def _visible(given: Mapping[str, OpNode], block_size: tuple[int, ...]) -> OpNode:
    """What `mask_mod` and the lists of blocks leave."""
    rows, columns = (div(arange(size_of(given[x], 2)), n) for x, n in zip(("query", "key"), block_size, strict=True))

    def is_listed(kind: str) -> OpNode:
        entries, count = given[f"query_{kind}_column"], placed(given[f"query_{kind}_count"], 4, range(3))
        entries = placed(where(lt(positions(entries, 3), count), entries, -1), 5, range(4))
        return index(reduced("maximum", OPS["eq"](entries, columns), [3]), [None, None, rows], clamp=True)

    partial = where(is_listed("partial"), given.get("mask_mod", True), False)
    return where(is_listed("full"), True, partial) if "query_full_count" in given else partial


def decomposed(node: OpNode, settings: SdpaSettings) -> list[OpNode]:
    """The results of an attention node, in terms of the other ops."""
    parts = _Decomposition(operands_of(node), node.detail, settings)
    return parts.forward() if node.op == "attention" else parts.backward()


class _Decomposition:
    """What the forward and the backward pass share."""

    def __init__(self, given: Mapping[str, OpNode], options: SdpaOptions, settings: SdpaSettings) -> None:
        self._given, self._options, self._settings, query = given, options, settings, given["query"]
        self._key, self._value = (
            _repeated(each, query) if settings.is_grouped else with_same_sizes(each, query, (1, 1))
            for each in (given["key"], given["value"])
        )
        logits = given.get("logits") or mul(matmul_accumulator(query, transposed(self._key)), given["scale"])
        self._derivative = given.get("derivative")
        if options.softcap:
            ratio = OPS["tanh"](div(logits, options.softcap))
            logits, self._derivative = mul(ratio, options.softcap), sub(1.0, mul(ratio, ratio))
        # The batch, the head, the query and the key, as dropout counts them.
        self._at = [positions(logits, axis) for axis in range(4)]
        terms = [given[name] for name in ("bias", "mask") if name in given]
        masks = [*(each for each in terms if each.dtype.is_bool), *self._structure()]
        logits = functools.reduce(add, [each for each in terms if not each.dtype.is_bool], logits)
        self._logits = functools.reduce(lambda x, is_visible: where(is_visible, x, -math.inf), masks, logits)
        self._sink = placed(given["sinks"], 4, [1]) if "sinks" in given else None

    def _structure(self) -> list[OpNode]:
        """The masks that the blocks, the packed sequences and the window make."""
        given, size = self._given, self._options.block_size
        masks = [_visible(given, size)] if size else [given["mask_mod"]] if "mask_mod" in given else []
        lengths = [size_of(given[name], 2) for name in ("query", "key")]
        if "query_starts" in given:
            (self._at[0], self._at[2], lengths[0]), (number, self._at[3], lengths[1]) = (
                _unpacked(at, given[name])
                for at, name in zip(self._at[2:], ("query_starts", "key_starts"), strict=True)
            )
            masks.append(OPS["eq"](self._at[0], number))
        own = add(self._at[2], sub(lengths[1], lengths[0])) if self._options.from_end else self._at[2]
        before, after = self._settings.window(self._options)
        masks += [] if before is None else [le(sub(own, before), self._at[3])]
        return masks + ([] if after is None else [le(self._at[3], add(own, after))])

    def forward(self) -> list[OpNode]:
        """A query that may see no key gives zeros, as in torch."""
        row_max = reduced("maximum" if self._settings.has_keys else "add", self._logits, [3], keepdim=True)
        row_max = _finite_shift(OPS["maximum"](row_max, self._sink) if self._sink else row_max)
        probs = exp(sub(self._logits, row_max))
        row_sum = reduced("add", probs, [3], keepdim=True)
        row_sum = add(row_sum, exp(sub(self._sink, row_max))) if self._sink else row_sum
        output = self._rescaled(_probs_matmul(self._dropped(probs), self._value))
        output, lse = div(output, where(le(row_sum, 0.0), 1.0, row_sum)), squeeze(add(row_max, log(row_sum)), [3])
        return [converted(output, self._value.dtype), converted(lse, FLOAT32)]

    def backward(self) -> list[OpNode]:
        given = self._given
        query, scale, grad_output = given["query"], given["scale"], given["grad_output"]
        lse = _finite_shift(placed(given["log_sumexp"], 4, range(3)))
        probs = exp(sub(self._logits, lse))
        delta = reduced("add", mul(wide(grad_output), wide(given["output"])), [3], keepdim=True)
        delta = sub(delta, placed(given["grad_log_sumexp"], 4, range(3))) if "grad_log_sumexp" in given else delta
        grad_probs = self._rescaled(self._dropped(matmul_accumulator(grad_output, transposed(self._value))))
        grad_scores = mul(probs, sub(grad_probs, delta))
        if self._derivative:  # It may be NaN where the mask hides it.
            grad_scores = where(le(probs, 0.0), 0.0, mul(grad_scores, self._derivative))
        results = [
            mul(_probs_matmul(grad_scores, self._key), scale),
            self._summed_in_groups(mul(_probs_matmul(transposed(grad_scores), query), scale)),
            self._summed_in_groups(self._rescaled(_probs_matmul(transposed(self._dropped(probs)), grad_output))),
            *[grad_scores] * self._options.wants_bias_gradient,
        ]
        sinks = [reduced("add", mul(exp(sub(self._sink, lse)), sub(0.0, delta)), [0, 2, 3])] if self._sink else []
        return [converted(each, query.dtype) for each in results] + [converted(each, FLOAT32) for each in sinks]

    def _summed_in_groups(self, each: OpNode) -> OpNode:
        shape = _grouped_shape(each, self._given["query"], size_of(self._given["key"], 1))
        return reduced("add", reshape(each, shape), [2]) if self._settings.is_grouped else each

    def _dropped(self, probs: OpNode) -> OpNode:
        if not self._settings.has_dropout:
            return probs
        (batch, head, row, column), given = self._at, self._given
        heads, keep_prob = add(mul(batch, size_of(probs, 1)), head), sub(1.0, given["dropout_p"])
        is_kept = mapped("attention_mask", BOOL, given["seed"], given["offset"], heads, row, column, keep_prob)
        return where(is_kept, probs, constant(0, probs.dtype))

    def _rescaled(self, each: OpNode) -> OpNode:
        """This makes up for dropout. It comes after the probabilities are rounded, as in flash attention."""
        if not self._settings.has_dropout:
            return each
        keep_prob = sub(1.0, self._given["dropout_p"])
        return mul(each, where(le(_MIN_KEEP_PROB, keep_prob), div(1.0, keep_prob), 0.0))


def _finite_shift(shift: OpNode) -> OpNode:
    return where(le(shift, -math.inf), 0.0, shift)


def _unpacked(at: OpNode, starts: OpNode) -> tuple[OpNode, OpNode, OpNode]:
    """For each position, the number of its sequence, its position in that, and the sequence's length."""
    number = sub(reduced("add", converted(le(starts, placed(at, 5, range(4))), INT64), [4]), 1)
    start, end = (index(starts, [add(number, step)], clamp=True) for step in (0, 1))
    return number, sub(at, start), sub(end, start)


def _probs_matmul(probs: OpNode, matrix: OpNode) -> OpNode:
    """The probabilities are rounded for the tensor cores, as in flash attention."""
    return matmul_accumulator(converted(probs, matrix.dtype), matrix)
