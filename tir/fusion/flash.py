"""The `attention` scheduler: when the flash kernels can stand for an attention node, and how they are called."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tir.arith import Analyzer, simplify
from tir.fusion.arrays import is_deterministic
from tir.fusion.elements import Elements
from tir.fusion.errors import require
from tir.fusion.graph import postorder
from tir.fusion.kernel_calls import KernelCall, called, compact, is_misaligned_input, strided_layout
from tir.fusion.ops.attention import BLOCK_LISTS, SdpaOptions, SdpaSettings
from tir.fusion.parameters import ALIGNMENT, Parameters
from tir.fusion.values import VIEWS, Value, Values, numel, unexpanded, view_base
from tir.ir import (
    FLOAT32, INT32, INT64, Assert, Buffer, BufferLoad, DeclBuffer, Expr, Let, Var, indexing, new_buffer, ops, rewrite,
    seq, structural_equal, substitute, with_fresh_symbols,
)  # fmt: skip
from tir.ir.checks import has_checks, without_checks
from tir.ir.ptx import HALVES
from tir.ir.target import Gpu
from tir.kernels.attention_backward import Gradients
from tir.kernels.attention_blocks import BLOCK, list_blocks, list_shapes, varies_along
from tir.kernels.attention_calls import MAX_HEAD_SIZE, launch_backward, launch_forward
from tir.kernels.attention_checks import unchecked
from tir.kernels.attention_logits import soft_capped
from tir.kernels.attention_problem import ALIGNED_ELEMENTS, ANYWHERE, Attention, BlockLists, Dropout, heads_buffer
from tir.kernels.host_code import host_function
from tir.transforms.lower_device_vectors import address_of

_FUSED_SCALES = (1e-30, 1e30)
# So few queries are decoded. Up to a whole tile of them are, if they have that many keys each.
_FEW_QUERIES, _TILE_OF_QUERIES = 16, 64
_LONG_CACHE = 1 << 17  # Keys, of all sequences and heads.
_MAX_INLINED_NODES = 1 << 14
_INLINED = ("logits", "derivative", "mask_mod")
_MASKS = ("bias", "mask", "mask_mod")
_OF_SCORES = (*_INLINED, "bias", "mask")  # The kernels know where the checks of these count.


def has_kernel(dtype: str, head_size: int, value_size: int) -> bool:
    sizes = (head_size, value_size)
    return dtype in HALVES and all(0 < size <= MAX_HEAD_SIZE and size % ALIGNED_ELEMENTS == 0 for size in sizes)


def flash(
    values: Values, gpu: Gpu | None, given: Mapping[str, Value], options: SdpaOptions, settings: SdpaSettings
) -> list[Value] | None:
    """The results, each of which lies in memory as the operand that it is like. None if the kernels cannot do it."""
    query, key, value = given["query"], given["key"], given["value"]
    require("query_starts" not in given or query.extents[0] == 1, "packed sequences must come in a batch of one")
    if not (gpu and "mma" in gpu.features and has_kernel(str(query.dtype), query.extents[3], value.extents[3])):
        return None
    lists = [name for name in BLOCK_LISTS if name in given]
    lacks_lists = "grad_output" in given and lists and "key_partial_count" not in given
    fits = all(numel(each) > 0 and math.prod(each.extents[:3]) <= INT32.highest for each in (query, key))
    if lacks_lists or not fits or (members := _inlined(given)) is None:
        return None
    if not lists and _gains_from_lists(given):
        masks = [name in given and unexpanded(given[name]) for name in _MASKS]
        sizes = *query.extents[:3], key.extents[2], "grad_output" in given
        find = functools.partial(_FlashCall(values, gpu, given, members).block_lists, options, settings)
        found = values.once(("blocks", *masks, *sizes, settings.window(options), options.from_end), find)
        given = {**given, **dict(zip(BLOCK_LISTS, found, strict=False))}
        options = options._replace(block_size=(BLOCK, BLOCK))
    call = _FlashCall(values, gpu, given, members)
    a = call.problem(options, settings)
    return called(values, call.backward(a, options) if "grad_output" in given else call.forward(a))


def _is_decode(given: Mapping[str, Value]) -> bool:
    queries, keys = given["query"].extents[2], given["key"].extents[2]
    are_few = queries <= _FEW_QUERIES or (queries <= _TILE_OF_QUERIES and keys >= queries * _FEW_QUERIES)
    return are_few and not given.keys() & {"query_starts", "grad_output"}


def _gains_from_lists(given: Mapping[str, Value]) -> bool:
    """On a short cache, a block of threads takes one tile of keys, and would only have to wait for its list first."""
    masks = [unexpanded(given[name]) for name in _MASKS if name in given]
    masks = [each for each in masks if not (each.is_uniform and each.dtype.is_bool)]
    if not _is_decode(given):
        return bool(masks)
    is_long = math.prod(given["key"].extents[:3]) >= _LONG_CACHE
    return is_long and bool(masks) and all(each.extents[1] == 1 for each in masks)


def _inlined(given: Mapping[str, Value]) -> list[Value] | None:
    """The elementwise work on the scores and their positions. None if a function does more with the scores."""
    scores, roots = "scores" in given and unexpanded(given["scores"]), [given[x] for x in _INLINED if x in given]
    on_scores, on_positions = {scores}, set[Value]()
    for value in postorder(roots, lambda each: () if each is scores or each.op == "kernel" else each.operands):
        if not on_scores.isdisjoint(value.operands):
            if value.op not in ("map", "expand"):
                return None
            on_scores.add(value)
        is_elementwise = value.op in ("map", "gather", *VIEWS) and not on_positions.isdisjoint(value.operands)
        if value.op == "iota" or is_elementwise:
            on_positions.add(value)
    return [each for each in on_scores | on_positions if each and each is not scores]


class _FlashCall:
    """The tensors of heads are parameters with strides of their own. All else is read as any kernel would read it."""

    def __init__(self, values: Values, gpu: Gpu, given: Mapping[str, Value], members: Sequence[Value]) -> None:
        self._values, self._gpu, self._given = values, gpu, dict(given)
        self._parameters = Parameters(values.symbols)
        self._elements = Elements(self._parameters, members)
        self._inputs: dict[Buffer | Var, Value] = {}
        self._outputs: dict[Buffer, Value] = {}
        self._views: dict[Buffer, Buffer] = {}
        self._score = Var("score", FLOAT32)
        if "scores" in given:
            self._elements.loaders[unexpanded(given["scores"])] = lambda _: self._score
            if unexpanded(given["logits"]) is unexpanded(given["scores"]):
                del self._given["logits"]
        if "grad_output" not in given:
            key, value = (_without_repeats(values, given[name]) for name in ("key", "value"))
            self._given |= {"key": key, "value": value} if key.extents[1] == value.extents[1] else {}

    def _function(self, name: str) -> Any:
        """From indices to the expression for an element, or None if there is no such operand."""
        if (value := self._given.get(name)) is None:
            return None
        at = [Var(f"i{axis}", INT32, is_size=True) for axis in range(value.rank)]
        element = self._elements.whole(value, [ops.cast(INT64, each) for each in at])
        element = rewrite(element, {Let: _inline_let})
        analyzer = Analyzer()  # A check that is left costs a launch.
        for var, size in zip(at, value.shape, strict=True) if has_checks(element) else ():
            analyzer.assume(ops.cast(INT64, var) < self._parameters.size(size))
        element = simplify(element if name in _OF_SCORES else without_checks(element), analyzer)
        element = rewrite(element, {BufferLoad: self._narrowed})
        params = [self._score, *at] if name in ("logits", "derivative") else at
        return lambda *args: with_fresh_symbols(
            element, {var: ops.cast(var.dtype, each) for var, each in zip(params, args, strict=True)}
        )

    def _narrowed(self, load: BufferLoad) -> Expr:
        """Whole tiles are seen to be inside a tensor, and are then read in vectors, only with indices of 32 bits."""
        indices = tuple(simplify(ops.cast(INT32, each)) for each in load.indices)
        if not all(structural_equal(ops.cast(INT64, a), b) for a, b in zip(indices, load.indices, strict=True)):
            return load
        if (buffer := load.buffer) not in self._views:
            shape = tuple(ops.cast(INT32, ops.minimum(size, INT32.highest)) for size in buffer.shape)
            self._views[buffer] = buffer.copy(shape=shape, strides=tuple(indexing.strides_of(buffer)))
        return BufferLoad(self._views[buffer], indices)

    def _heads(self, name: str, operand: str, *shape: Any) -> Buffer:
        value = self._values.cast(self._given[operand], self._given["query"].dtype)
        buffer = heads_buffer(name, str(value.dtype), *shape, int(value.extents[3]))
        self._inputs[buffer] = _aligned(self._values, value)
        return buffer

    def _result(self, buffer: Buffer, shape: Sequence[Any], order: Sequence[int] | None = None) -> Buffer:
        self._outputs[buffer] = self._values.make("result", buffer.dtype, shape, order=order, is_shared=False)
        return buffer

    def _result_like(self, name: str, buffer: Buffer) -> Buffer:
        like = self._inputs[buffer]
        return self._result(heads_buffer(name, str(like.dtype), *buffer.shape), like.shape, _head_dim_last(like))

    def _masked(self, a: Attention, options: SdpaOptions, settings: SdpaSettings) -> Attention:
        given, window = self._given, settings.window(options)
        is_square = "query_starts" not in given and given["query"].shape[2] == given["key"].shape[2]
        terms = [name for name in _MASKS if name in given]
        masks = [self._function(name) for name in terms if given[name].dtype.is_bool]
        return a._replace(
            window=window,
            from_end=options.from_end and window != (None, None) and not is_square,
            bias=_combined(ops.add, [self._function(name) for name in terms if given[name].dtype.is_float]),
            mask=_combined(ops.logical_and, [each for each in masks if ops.constant_value(each(*ANYWHERE)) != 1]),
        )

    def block_lists(self, options: SdpaOptions, settings: SdpaSettings) -> list[Value]:
        """From a call of their own, since all the layers of a model have the same mask."""
        given, values = self._given, self._values
        lengths, sizes = [given[name].extents[2] for name in ("query", "key")], [Var("queries"), Var("keys")]
        self._inputs |= {var: values.constant(INT32, n) for var, n in zip(sizes, lengths, strict=True)}
        Q, K = (new_buffer("Shape", FLOAT32, (1, 1, size, 1)) for size in sizes)
        a = unchecked(self._masked(Attention(Q, K, K, 1, ops.const(1, FLOAT32)), options, settings))
        outer = [given["query"].extents[axis] if varies_along(a, axis) else 1 for axis in (0, 1)]
        extents, is_backward = (*outer, *(-(-each // BLOCK) for each in lengths)), "grad_output" in given
        names = [Var(name) for name in ("batches", "heads", "rows", "columns")]
        shapes = list_shapes(names, is_backward), list_shapes(map(values.symbols.new, extents), is_backward)
        arrays = [self._result(new_buffer("Blocks", INT32, own), shape) for own, shape in zip(*shapes, strict=True)]
        return called(values, replace(self._kernel(list_blocks, a, *arrays), scheduler="attention_blocks"))

    def problem(self, options: SdpaOptions, settings: SdpaSettings) -> Attention:
        given, values = self._given, self._values
        batches, key_heads, keys = Var("batches"), Var("key_heads"), Var("keys")
        Q = self._heads("Q", "query", batches, Var("heads"), Var("queries"))
        K, V = (self._heads(name, each, batches, key_heads, keys) for name, each in (("K", "key"), ("V", "value")))
        self._inputs[scale := Var("scale", FLOAT32)] = values.constant(FLOAT32, settings.scale)
        a = self._masked(Attention(Q, K, V, int(given["value"].extents[3]), scale), options, settings)
        names = {"score": "logits", "score_derivative": "derivative", "sink": "sinks"}
        a = a._replace(**{field: self._function(name) for field, name in names.items()})
        a = soft_capped(a, options.softcap) if options.softcap else a
        if not a.score and not _FUSED_SCALES[0] < settings.scale < _FUSED_SCALES[1]:
            a = a._replace(score=lambda x, *_: x, score_derivative=lambda x, *_: ops.like(x, 1))
        if settings.has_dropout:
            dropout_p, seed, offset = (self._function(name)() for name in ("dropout_p", "seed", "offset"))
            a = a._replace(dropout=Dropout(ops.like(dropout_p, 1) - dropout_p, seed, offset))
        if "key_starts" in given:
            count = Var("starts")
            starts = [new_buffer(name, INT32, (count,)) for name in ("QueryStarts", "KeyStarts")]
            self._inputs |= {starts[0]: compact(values, given["query_starts"])}
            self._inputs |= {starts[1]: compact(values, given["key_starts"])}
            a = a._replace(QueryStarts=starts[0], KeyStarts=starts[1])
        if options.block_size:
            (rows, columns), lists = options.block_size, [self._function(name) for name in BLOCK_LISTS]
            by_keys = BlockLists(columns, rows, *lists[4:]) if lists[4] else None
            a = a._replace(by_queries=BlockLists(rows, columns, *lists[:4]), by_keys=by_keys)
        return a._replace(aligned_arrays=tuple(view for each, view in self._views.items() if self._suits_tma(each)))

    def _suits_tma(self, array: Buffer) -> bool:
        """With symbolic sizes, the kernel could not know that it does."""
        if not array.shape:
            return False
        *pitches, last = (ops.constant_value(simplify(each)) for each in indexing.strides_of(array))
        is_aligned = self._parameters.function("", seq(), False).expected[array.data] == ALIGNMENT
        return is_aligned and last == 1 and all(each and each * array.dtype.bytes % ALIGNMENT == 0 for each in pitches)

    def forward(self, a: Attention) -> KernelCall:
        query = self._inputs[a.Q]
        Out = heads_buffer("Out", str(query.dtype), *a.Q.shape[:3], a.value_size)
        self._result(Out, (*query.shape[:3], self._given["value"].shape[3]), _head_dim_last(query))
        LogSumExp = self._result(new_buffer("LogSumExp", FLOAT32, a.Q.shape[:3]), query.shape[:3])
        lists_agree = all(self._given[name].extents[1] == 1 for name in BLOCK_LISTS[:4] if name in self._given)
        return self._kernel(launch_forward, a, self._gpu, Out, LogSumExp, _is_decode(self._given), lists_agree)

    def backward(self, a: Attention, options: SdpaOptions) -> KernelCall:
        Out = self._heads("Out", "output", *a.Q.shape[:3])
        GradOut = self._heads("GradOut", "grad_output", *a.Q.shape[:3])
        GradQ, GradK, GradV = (self._result_like(f"Grad{each.name}", each) for each in (a.Q, a.K, a.V))
        grad = Gradients(GradOut, GradQ, GradK, GradV)
        query, key = self._given["query"], self._given["key"]
        if options.wants_bias_gradient:
            Bias = new_buffer("GradBias", query.dtype, (*a.Q.shape[:3], a.K.shape[2]))
            grad = grad._replace(Bias=self._result(Bias, (*query.shape[:3], key.shape[2])))
        if a.sink:
            grad = grad._replace(Sinks=self._result(new_buffer("GradSinks", FLOAT32, a.Q.shape[1:2]), query.shape[1:2]))
        grad = grad._replace(log_sum_exp=self._function("grad_log_sumexp"))
        return self._kernel(launch_backward, a, self._gpu, Out, self._function("log_sumexp"), grad, is_deterministic())

    def _kernel(self, launch: Callable[..., None], *args: Any) -> KernelCall:
        others = self._parameters.function("attention", seq(), is_slow_to_build=True)
        params = [*self._outputs, *self._inputs, *(others.func.buffer_map.get(var, var) for var in others.func.params)]
        arguments = [*self._inputs.values(), *others.arguments]
        func = host_function("attention", params, lambda: launch(*args))
        aligned = [var for var, address in others.expected.items() if var.dtype.is_handle and address == ALIGNMENT]
        facts = [Assert(address_of(var) % ALIGNMENT == 0, "a plan's arrays are aligned") for var in aligned]
        func = func.replace(body=seq(facts, [DeclBuffer(each) for each in self._views.values()], func.body))
        lowered = others._replace(func=func, arguments=arguments, origins=tuple(self._elements.origins))
        return KernelCall("attention", lowered, tuple(self._outputs.values()))


def _inline_let(let: Let) -> Expr:
    """The tile passes see through no such let, when they look for vectors and for the tiles that need no guards."""
    is_small = let.value.node_count * let.body.node_count < _MAX_INLINED_NODES
    return substitute(let.body, {let.var: let.value}) if is_small else let


def _combined(combine: Callable[[Expr, Expr], Expr], functions: Sequence[Callable[..., Expr]]) -> Any:
    return (lambda *at: functools.reduce(combine, [each(*at) for each in functions])) if functions else None


def _without_repeats(values: Values, heads: Value) -> Value:
    """A model repeats its key heads where PyTorch's kernel would need that. Ours share them, and read each once."""
    source = heads.operands[0] if heads.op == "reshape" else heads
    if source.op != "expand" or unexpanded(source).extents[-3:-2] != (1,):
        return heads
    if source is heads:
        return values.arrange(heads, [0, None, 2, 3])
    is_repeat = source.rank == 5 and (source.extents[0], *source.extents[3:]) == (heads.extents[0], *heads.extents[2:])
    return values.arrange(source, [0, 1, 3, 4]) if is_repeat else heads


def _head_dim_last(value: Value) -> list[int]:
    return [*(axis for axis in value.order if axis != 3), 3]


def _aligned(values: Values, operand: Value) -> Value:
    """A view of an array, with contiguous rows at aligned addresses."""
    base, layout = view_base(operand), strided_layout(values, operand)
    if layout and layout.strides[3] == 1 and not is_misaligned_input(base):
        steps = [layout.offset, *(layout.strides[axis] for axis in operand.nonunit_axes if axis != 3)]
        if all(each >= 0 and each % ALIGNED_ELEMENTS == 0 for each in steps):
            return operand
    return values.copy(operand, _head_dim_last(operand))
