"""Keeping what AOTAutograd and the backend make of a captured graph in the disk cache, for later processes.

AOTAutograd can bundle a backend's results with its own metadata, and make its function from such a bundle again. Its
key and its files are replaced by tir's. That key hashes all of torch's and Triton's files, which takes longer than the
rest of a hit, and yet misses an edit of a custom op. Those files are not private, bounded or checked.
"""

import contextlib
import math
import pickle
import threading
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor.config
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from tir.fusion.torch_backend import pickling
from tir.runtime.cache import DiskCache, key_of, open_cache
from tir.runtime.torch_tensors import why_unreadable

_MAX_ENTRIES = 4  # Of one graph, each with other guards on its sizes.
# All that these do is in their arguments and subgraphs. Others look up a function or a kernel by its number.
_HIGHER_ORDER_OPS = ("flex_attention", "tag_activation_checkpoint")
_PACKAGES = ("torch", "builtins", "math", "_operator")
# In a node's `meta`, these follow from the rest of the key or have no say in a trace.
_UNKEYED = {"creation_timestamp", "example_value", "grapharg", "nn_module_stack", "seq_nr", "source_fn_stack"}
_CONFIG = {
    "force_autograd_cache": True,
    "bundled_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,  # A bundle needs both graphs.
    "enable_remote_autograd_cache": False,
    "autograd_cache_normalize_inputs": False,
}


def arithmetic_settings() -> tuple[Any, ...]:
    """Those of torch's settings that the rules read as they translate a graph."""
    precisions = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    return *precisions, torch.are_deterministic_algorithms_enabled(), torch._inductor.config.fallback_random


def _tracing_settings() -> list[Any]:
    """All else that is not in a graph or its inputs, and may change which ops it is traced into."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return [
        (torch.__version__, torch.version.git_version, config.save_config_portable(ignore_private_configs=False)),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        [torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cpu", "cuda")],
        (torch.is_autocast_cache_enabled(), torch.is_anomaly_enabled(), torch.get_default_device()),
        (torch.is_deterministic_algorithms_warn_only_enabled(), torch.utils.deterministic.fill_uninitialized_memory),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        (cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch.backends.mkldnn.enabled),
        (torch._inductor.config.post_grad_fusion_options, torch.backends.opt_einsum.enabled),
        torch.cuda.is_initialized() and torch.cuda.current_device(),
    ]


@contextlib.contextmanager
def traces_cached(module: GraphModule, inputs: Sequence[Any], options: Any) -> Iterator[None]:
    """While AOTAutograd compiles this graph. What the backend gives it may refer to `options`, which are not stored."""
    cache, context = open_cache(), TracingContext.try_get()
    inputs = [*module.parameters(), *module.buffers(), *inputs]
    with contextlib.ExitStack() as stack:
        if cache and context and all(map(_is_plain, inputs)) and _is_self_contained(module):
            entries = _Entries(cache, context, options)
            try:
                stack.enter_context(config.patch(_CONFIG))
                stack.enter_context(_replaced(autograd_cache, "autograd_cache_key", entries.key))
                stack.enter_context(_replaced(autograd_cache.AOTAutogradCache, "_lookup", entries.find))
                stack.enter_context(_replaced(autograd_cache.AOTAutogradCache, "save", entries.save))
            except AttributeError:  # Another version of torch has other names.
                stack.close()
        yield


def _replaced(owner: Any, name: str, stand_in: Callable[..., Any]) -> Any:
    """For this thread alone. Dynamo's lock does not keep another from saving a backward graph of Inductor's."""
    original, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **options: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else original)(*args, **options)

    return patch.object(owner, name, either)


def _is_plain(value: Any) -> bool:
    """A CPU scalar of float64 may stand for a Python float, on whose value a trace can guard."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        is_float = value.is_cpu and value.dtype is torch.float64 and not value.ndim
        return (value.is_cpu or value.is_cuda) and not (is_float or why_unreadable(value))
    return isinstance(value, int | torch.SymInt)


def _is_self_contained(module: GraphModule) -> bool:
    """Whether tracing it runs nothing but its own text and torch."""
    modules = list(module.modules())
    if not all(isinstance(each, GraphModule) and "_checkpoint_context_fn" not in each.meta for each in modules):
        return False
    try:
        for each in modules:
            autograd_cache.check_cacheable(each)
    except Exception:
        return False
    is_own = all(_is_torchs_own(node) for each in modules for node in each.graph.nodes)
    return is_own and not hasattr(module, "saved_tensors_hooks_pack_0") and not torch._C._len_torch_dispatch_stack()


def _is_torchs_own(node: Node) -> bool:
    if node.op == "get_attr":  # A parameter or a buffer becomes an input, and any other tensor a constant.
        owner = node.graph.owning_module
        return node.target in owner._parameters or node.target in owner._buffers or node.target in owner._modules
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name() in _HIGHER_ORDER_OPS
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(node.target).startswith(("aten.", "prims."))
    if node.op == "call_method":
        method = getattr(torch.Tensor, node.target, None)
        return isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType | None) or _is_known(method)
    return _is_known(node.target) if node.op == "call_function" else bool(node.op != "call_module")


def _is_known(function: Any) -> bool:
    """With `functools.wraps`, a user's function takes the module of one of torch's, but not its globals."""
    if not isinstance(function, types.FunctionType | types.BuiltinFunctionType | type):
        return False
    modules = function.__module__, getattr(function, "__globals__", {}).get("__name__", function.__module__)
    return all(str(each).partition(".")[0] in _PACKAGES for each in modules)


class _Entries:
    """The methods stand in for AOTAutograd's own. After an error in `key` or `find`, it goes on with no cache."""

    def __init__(self, cache: DiskCache, context: TracingContext, options: Any) -> None:
        self._cache, self._context, self._shape_env = cache, context, context.fake_mode.shape_env
        self._shared = options, context.fake_mode, self._shape_env

    def key(self, module: GraphModule, inputs: Sequence[Any], *_: Any, **__: Any) -> tuple[str, list[str]]:
        """`inputs` are fake, so a size that may vary is in the key as its symbol."""
        self._sizes = [each for each in inputs if isinstance(each, torch.SymInt) and each.node.hint is not None]
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        storages: dict[int, int] = {}
        aliases = [storages.setdefault(each.untyped_storage()._cdata, at) for at, each in enumerate(tensors)]
        self._has_aliases = len(storages) < len(tensors)
        graphs = [(name, each.code, *map(_annotations, each.graph.nodes)) for name, each in module.named_modules()]
        gpus = [torch.cuda.get_device_name(each) for each in dict.fromkeys(x.device for x in tensors if x.is_cuda)]
        # A trace relies on what Dynamo has found out about the sizes, and a hit has Dynamo guard on all of that too.
        self._known_guards = [each.expr for each in self._shape_env.guards]
        settings = repr((arithmetic_settings(), _tracing_settings(), self._known_guards, self._shape_env.var_to_range))
        is_threaded = torch.get_num_threads() > 1 and any(each.is_cpu for each in tensors)  # CPU convolutions ask.
        return key_of("trace", graphs, [*map(_described, inputs)], aliases, gpus, settings, is_threaded), []

    def _stored(self, key: str) -> dict[str | None, bytes]:
        """By their guards, as a Python expression, with the latest last."""
        return pickle.loads(zlib.decompress(data)) if (data := self._cache.get(key)) else {}

    def find(self, key: str, *_: Any, **__: Any) -> tuple[Any, bytes] | None:
        """AOTAutograd then has Dynamo guard on what the entry does."""
        hints = [each.node.hint for each in self._sizes]
        for guards, data in self._stored(key).items():
            if not guards or self._shape_env.evaluate_guards_expression(guards, hints):
                entry = pickling.loads(data, self._shared)
                self._context.fw_metadata = entry.runtime_metadata  # As a trace leaves it.
                return entry, data
        return None

    def save(self, key: str, entry: Any, *_: Any, **__: Any) -> None:
        traced = entry.runtime_metadata
        if traced.tokens or traced.num_backward_tokens:
            return  # They order ops with side effects, and the function that is made of an entry does not pass them.
        if self._has_aliases and any(each.mutates_data or each.mutates_metadata for each in traced.input_info):
            return  # The trace has added guards on how its inputs overlap, which no entry holds.
        held = {*self._known_guards, *(each.expr for each in self._shape_env.get_pruned_guards(self._sizes))}
        if any(each.expr not in held for each in self._shape_env.guards):
            return  # An entry lacks the guards on a symbol that is no input, or that the trace has replaced.
        symbols = {symbol for each in self._sizes for symbol in each.node.expr.free_symbols}
        with contextlib.suppress(Exception):  # Each kind of object that cannot be pickled has an error of its own.
            entries = self._stored(key) | {entry.guards_expr: pickling.dumps(entry, self._shared, symbols)}
            self._cache.put(key, zlib.compress(pickle.dumps(dict(list(entries.items())[-_MAX_ENTRIES:])), level=1))


def _annotations(node: Node) -> str:
    """What its code does not show: the user's lines, for errors, what is to be recomputed, and the sign of a NaN."""
    signs = map_aggregate((node.args, node.kwargs), lambda x: isinstance(x, float) and math.copysign(1, x))
    return repr(({key: each for key, each in node.meta.items() if key not in _UNKEYED}, signs))


def _described(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    layout = value.dtype, value.device, value.shape, value.stride(), value.storage_offset()
    return repr((layout, value.requires_grad, value.is_leaf, value.is_inference(), value._is_view()))
