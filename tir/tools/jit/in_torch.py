"""Calling a jit kernel inside torch.compile, as a custom op with a fake implementation and declared mutation.

Dynamo runs `trace`, and puts `_call_in_graph` into its graph without looking inside. That is then run on fake tensors
as plain Python, so it can specialise the kernel, and AOTAutograd sees only the op.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tir import forks
from tir.codegen.module import written_by
from tir.errors import TirError
from tir.ir.function import as_module
from tir.runtime.cache import key_of
from tir.tools.jit.shapes import picked

_objects: dict[str, Any] = {}  # Those that graphs name, since a graph holds only tensors and plain constants.
_ops: dict[str, Callable[..., Any]] = {}
_lock = forks.Lock()


def _name_object(identity: int) -> str:
    """torch 2.11 passes only plain constants to such a function. The frame that is traced keeps the object alive."""
    _objects[name := f"@{identity}"] = ctypes.cast(identity, ctypes.py_object).value
    return name


def _encoded(value: Any) -> Any:
    if value is None or isinstance(value, torch.Tensor | torch.dtype) or type(value) in (bool, int, float):
        return value
    if type(value) in (list, tuple):
        return type(value)([_encoded(item) for item in value])
    if type(value) is dict:
        return {key: _encoded(item) for key, item in value.items()}
    return f"={value}" if type(value) is str else _name_object(id(value))  # Dynamo guards on what `id` gives.


def _decoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_decoded, value))
    if isinstance(value, dict):
        return {key: _decoded(item) for key, item in value.items()}
    return value if not isinstance(value, str) else _objects[value] if value[0] == "@" else value[1:]


def _call_in_graph(callee: str, calls: Sequence[Any]) -> Any:
    """`calls` has the arguments of the call, and before them those of the factory if there is one."""
    kernel = _objects[callee]
    for args, keywords in _decoded(calls):
        kernel, inputs = kernel.resolve(args, keywords)
    return call(kernel, inputs)


torch.compiler.assume_constant_result(_name_object)
torch.compiler.allow_in_graph(_call_in_graph)


def trace(callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name, first = _encoded(callee), _encoded([args, keywords])
    if getattr(callee, "is_factory", False):
        return lambda *args, **keywords: _call_in_graph(name, [first, _encoded([args, keywords])])
    return _call_in_graph(name, [first])


def call(kernel: Any, inputs: Sequence[Any]) -> Any:
    """As outside a graph, autograd does not see the call."""
    with torch.no_grad():
        outputs = _op(kernel, inputs)(*inputs)
    listed = () if outputs is None else outputs if isinstance(outputs, list | tuple) else (outputs,)
    return picked(kernel.in_order(inputs, listed), kernel.returned)


def _op(kernel: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    """It is named after its program, since torch keeps compiled graphs on disk under the names of their ops."""
    func = kernel.func
    if func.return_type.bits:
        raise TirError(f"`{func.name}` returns a number, which a call inside torch.compile cannot", at=func)
    digest = key_of(as_module(kernel.program).script(), kernel.outputs, repr(kernel.target), kernel.fast_math)
    name = f"tir::{func.name if func.name.isascii() else 'kernel'}_{digest[:16]}"
    if name not in _ops:
        written = written_by(kernel.module_on(kernel.place(inputs)[1]))
        with _lock:
            if name not in _ops:
                _ops[name] = _define(name, kernel, written)
    return _ops[name]


def _define(name: str, kernel: Any, written: Sequence[int]) -> Callable[..., Any]:
    parameters = []
    for at in kernel.inputs:
        dtype = kernel.func.params[at].dtype
        kind = "bool" if dtype.is_bool else "float" if dtype.is_float else "SymInt" if dtype.is_integer else "Tensor"
        parameters.append(f"{kind}{f'(a{at}!)' * (at in written)} x{at}")
    schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(kernel.outputs))})"
    mutated = [f"x{at}" for at in kernel.inputs if at in written]
    returned = kernel.outputs if len(kernel.outputs) > 1 else next(iter(kernel.outputs), None)
    run = kernel.dispatcher(returned).call
    op: Any = torch.library.custom_op(name, lambda *inputs: run(*inputs), mutates_args=mutated, schema=schema)
    op.register_fake(lambda *inputs: picked(kernel.arguments(inputs), returned))
    return op  # type: ignore[no-any-return]
