"""FusionDefinition: what a program defines a fusion with, and runs it through."""

import functools
import hashlib
import inspect
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tir.errors import TirError, did_you_mean
from tir.fusion.arrays import read_array
from tir.fusion.complex_pairs import ComplexExecutor, is_complex
from tir.fusion.dtypes import DataType, element_type, is_given, torch_dtype_to_nvfuser_dtype
from tir.fusion.errors import FusionError, NoDefinitionError, Origin, require
from tir.fusion.executor import ExecutorCache
from tir.fusion.graph import Declaration, FusionGraph, FusionOutput, OpNode, set_origin
from tir.fusion.handles import Scalar, State, Tensor, Val, Vector
from tir.fusion.ops import OPS
from tir.fusion.ops.elementwise import converted
from tir.fusion.ops.networks import WithUpdates
from tir.fusion.ops.operands import constant, describe, listed, memory_order, scalars, tensor
from tir.fusion.plan import ExecutionPlan, Segment
from tir.fusion.strides import compute_tensor_descriptor
from tir.ir import FLOAT64, print_expr
from tir.runtime.abi import MAX_RANK
from tir.runtime.arguments import CPU
from tir.transforms.targets import TargetLike

_LINES_BY_ID: dict[int, list[str]] = {}  # Only of the definitions that were asked for their id.


class UnknownOpError(FusionError, AttributeError):
    pass


class OpNamespace:
    """`fd.ops`."""

    def __init__(self, record: Callable[..., Any]) -> None:
        self._record = record

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise UnknownOpError(f"there is no op `{name}`", Origin.of_caller(name), did_you_mean(name, OPS, "fd.ops."))
        # With the op's own parameters and docstring, for `help`.
        return functools.update_wrapper(
            functools.partial(self._record, f"ops.{name}", OPS[name]), OPS[name], updated=()
        )

    def __dir__(self) -> list[str]:
        return sorted(OPS)


class FusionDefinition:
    """Define a fusion in a `with` block, or in the `definition` method of a subclass, and then `execute` it.

    With the `id()` of another, it has that one's definition. `max_length` is accepted for nvFuser's sake: a definition
    may have any length.
    """

    def __init__(self, id: int | None = None, *, max_length: int | None = None) -> None:
        self.ops = OpNamespace(self._record)
        self._recorder = _CallRecorder(self)
        self._is_open, self._defining = False, threading.RLock()
        self._program: ExecutorCache | ComplexExecutor | None = None
        self._last: ExecutionPlan | None = None
        self._captures_debug_output = False
        if id is not None:
            require(isinstance(id, int) and id in _LINES_BY_ID, f"no fusion of this process has the id {id!r}")
            self._replay(_LINES_BY_ID[id])

    def __enter__(self) -> Self:
        require(self._program is None and not self._is_open, "this fusion is already defined", "make a new one")
        self._recorder, self._is_open = _CallRecorder(self), True
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._is_open = False
        if kind is None:
            graph, lines = self._recorder.graph, self._recorder.lines
            self._program = (ComplexExecutor if any(map(is_complex, graph.nodes())) else ExecutorCache)(graph, lines)

    def __repr__(self) -> str:
        return self._recorder.source()

    def __getstate__(self) -> tuple[list[str] | None, dict[str, Any]]:
        """The recorded calls, and what a subclass has added. Its handles are of no use once it is defined."""
        require(not self._is_open, "a fusion cannot be pickled while it is being defined")
        ours = vars(FusionDefinition())
        added = {name: each for name, each in vars(self).items() if name not in ours and not isinstance(each, State)}
        return self._recorder.lines if self._program else None, added

    def __setstate__(self, state: tuple[list[str] | None, dict[str, Any]]) -> None:
        FusionDefinition.__init__(self)
        lines, added = state
        vars(self).update(added)
        if lines is not None:
            self._replay(lines)

    def _replay(self, lines: list[str]) -> None:
        with self:
            exec(compile("\n".join(lines), "<recorded fusion>", "exec"), {"fd": self, "DataType": DataType})

    def definition(self) -> None:
        raise NoDefinitionError(
            "this fusion has no definition",
            hint="define it under `with FusionDefinition() as fd:`, or give a subclass a `definition` method",
        )

    def _record(self, name: str, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if not self._is_open:
            raise FusionError(
                f"`{name}` is called outside the definition", Origin.of_caller(name), "call it inside the `with` block"
            )
        return self._recorder.call(name, function, args, keywords)

    def define_tensor(self, *args: Any, **keywords: Any) -> Tensor:
        """Declare an input, as `(shape, contiguity, dtype, is_cpu, stride_order)` or `(sizes, strides, ...)`."""
        second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
        has_strides = "strides" in keywords or "sizes" in keywords or any(type(each) is int for each in second)
        with Origin.of_caller("define_tensor"):
            try:
                fields = (_from_strides if has_strides else _from_shape)(*args, **keywords)
            except TypeError:
                raise FusionError(
                    "it takes (shape, contiguity, dtype, is_cpu, stride_order) "
                    "or (sizes, strides, dtype, static_sizes, is_cpu)"
                ) from None
        tensor: Tensor = self._record("define_tensor", self._recorder.define_tensor, **fields)
        return tensor

    def from_pytorch(self, tensor: Any, static_sizes: bool = False) -> Tensor:
        """Declare an input like this array of torch, CuPy or NumPy."""
        with Origin.of_caller("from_pytorch"):
            array = read_array(tensor)
            if array is None:
                raise FusionError(f"it takes an array, not a {type(tensor).__name__}")
            dtype, is_cpu = torch_dtype_to_nvfuser_dtype(array.dtype), array.device == CPU and not array.shape
        return self.define_tensor(
            sizes=array.shape, strides=array.strides, dtype=dtype, static_sizes=static_sizes, is_cpu=is_cpu
        )

    def define_scalar(self, value: Any = None, dtype: DataType | None = None) -> Scalar:
        """A constant, or without a value an input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        scalar: Scalar = self._record("define_scalar", self._recorder.define_scalar, value, dtype=dtype)
        return scalar

    define_constant = define_scalar

    def define_vector(self, values: Any = None, dtype: DataType = DataType.Int, *, size: int | None = None) -> Vector:
        """A shape made of integers and Scalars, or given a count, of that many inputs."""
        given = size if values is None else values
        vector: Vector = self._record("define_vector", self._recorder.define_vector, given, dtype=dtype)
        return vector

    def add_output(self, output: Tensor, alias_input: Any = None, stride_order: Sequence[int] | None = None) -> None:
        """Return `output`, laid out in `stride_order`, or else write it into `alias_input`."""
        if isinstance(alias_input, list | tuple):
            alias_input, stride_order = None, alias_input
        options = {"alias_input": alias_input, "stride_order": stride_order}
        given = {name: each for name, each in options.items() if each is not None}
        self._record("add_output", self._recorder.add_output, output, **given)

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Any = None,
        target: TargetLike | None = None,
        print_repro: bool = False,
        profile: bool = False,
        override_user_schedule: bool = False,
        capture_debug_output: bool = False,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[Any]:
        """Run the fusion where its inputs are, and give its outputs.

        `_enable_options` may name "all_sizes" and "autotune", and `capture_debug_output` serves `debug_output`.
        The other options after `print_repro` change nothing.
        """
        __tracebackhide__ = True
        try:
            program = self._program or self._define()
            if print_repro:
                print(self)
            self._last, outputs = program.run(inputs, device, target, tuple(_enable_options))
        except TirError as error:
            raise error.with_traceback(None) from error.__cause__
        self._captures_debug_output = capture_debug_output
        return outputs

    def _define(self) -> ExecutorCache | ComplexExecutor:
        with self._defining:  # Threads may make their first calls together.
            hint = "execute it after the `with` block"
            require(not self._is_open, "a fusion cannot run while it is being defined", hint)
            if self._program is None:
                with self:
                    self.definition()
        assert self._program is not None
        return self._program

    def id(self) -> int:
        """Equal definitions have the same one."""
        self._define()
        _LINES_BY_ID[number := self._recorder.digest()] = self._recorder.lines
        return number

    def inputs(self) -> list[int]:
        """The number in each input's printed name, such as 1 for `T1`."""
        self._define()
        return [self._recorder.indices[node] for node in self._recorder.graph.inputs]

    def outputs(self) -> list[int]:
        """The same for the outputs that `execute` returns."""
        self._define()
        return [self._recorder.indices[each.node] for each in self._recorder.graph.outputs]

    def extents(self) -> list[int]:
        """nvFuser numbers the axes of the input tensors from -1 down."""
        self._define()
        return [-1 - axis for axis in range(sum(node.rank or 0 for node in self._recorder.graph.inputs))]

    def debug_output(self) -> str | None:
        """Each segment of the last run as script, if that run had `capture_debug_output`."""
        if not self._captures_debug_output:
            return None
        return "\n".join(
            f"# {each.scheduler}\n{each.func.script() if each.func else ''}" for each in self.last_segments()
        )

    def last_segments(self) -> list[Segment]:
        """The segments of the last run, in order. Each has a `scheduler` and a `func`."""
        if self._last is None:
            raise FusionError("this fusion has not run yet", hint="call execute first")
        return list(self._last.segments)

    def last_cuda_code(self, intrinsic_code: bool = False) -> str:
        """The CUDA text of the last run, which is empty on "llvm"."""
        return "\n".join(filter(None, (segment.cuda_code for segment in self.last_segments())))


def _from_shape(
    shape: Any, contiguity: Any = False, dtype: Any = DataType.Float, is_cpu: bool = False, stride_order: Any = ()
) -> dict[str, Any]:
    return {"shape": shape, "contiguity": contiguity, "dtype": dtype, "is_cpu": is_cpu, "stride_order": stride_order}


def _from_strides(
    sizes: Any, strides: Any, dtype: Any = DataType.Float, static_sizes: bool = False, is_cpu: bool = False
) -> dict[str, Any]:
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = [size if static_sizes or size == 1 else -1 for size in sizes]
    return _from_shape(shape, contiguity, dtype, is_cpu, stride_order)


class _CallRecorder:
    """Records the calls of a definition, as a graph and as the text of a program that repeats them."""

    def __init__(self, fd: FusionDefinition) -> None:
        self.graph = FusionGraph()
        self.lines: list[str] = []
        self.indices: dict[OpNode, int] = {}  # Of the first handle of each node.
        self._fd, self._numbers = fd, itertools.count()

    def call(self, name: str, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Run `function` on the nodes behind the arguments, and give handles for its results."""
        with Origin.of_caller(name.removeprefix("ops.")) as origin:
            result = _checked_call(function, self._nodes(args), {key: self._nodes(x) for key, x in keywords.items()})
            if isinstance(result, WithUpdates):
                for target, value in result.updates.items():
                    self.update(target, value)
                    set_origin([self.graph.updates[target]], origin)
                result = result.results
        handles: State | list[State] | None = None
        if isinstance(result, tuple):
            handles = [self._handle(each, origin) for each in result]
        elif result is not None:
            handles = self._handle(result, origin)
        arguments = [*map(_spelled, args), *(f"{key}={_spelled(each)}" for key, each in keywords.items())]
        targets = "" if handles is None else f"{handles} = "
        self.lines.append(f"{targets}fd.{name}({', '.join(arguments)})")
        return handles

    def digest(self) -> int:
        return int.from_bytes(hashlib.blake2b("\n".join(self.lines).encode(), digest_size=8).digest())

    def source(self) -> str:
        """A function that repeats the definition. Its name has the form that nvFuser's tools look for."""
        body = "".join(f"    {line}\n" for line in self.lines or ["pass"])
        return f"\ndef nvfuser_fusion_id{self.digest()}(fd: FusionDefinition) -> None:\n{body}"

    def _nodes(self, value: Any) -> Any:
        if isinstance(value, Val | Vector):
            require(value.fd is self._fd, f"{value} belongs to another FusionDefinition")
            return value.node if isinstance(value, Val) else value.nodes
        if isinstance(value, list | tuple | range):
            return [self._nodes(each) for each in value]
        return value.item() if isinstance(value, np.generic) else value

    def _handle(self, result: OpNode | list[OpNode], origin: Origin) -> State:
        index = next(self._numbers)
        for node in result if isinstance(result, list) else [result]:
            set_origin([node], origin)
            self.indices.setdefault(node, index)
        if isinstance(result, list):
            return Vector(self._fd, index, result)
        return (Scalar if result.rank is None else Tensor)(self._fd, index, result)

    def _input(self, node: OpNode) -> OpNode:
        self.graph.inputs.append(node)
        return node

    def define_tensor(
        self, shape: Sequence[int], contiguity: Any, dtype: DataType, is_cpu: bool, stride_order: Sequence[int]
    ) -> OpNode:
        """The layout is only checked for sense, since the kernels follow the strides that the array really has."""
        sizes = tuple(listed(shape, "the shape"))
        is_shape = all(isinstance(size, int) and size >= -1 for size in sizes)
        require(is_shape, f"each size must be an integer from -1 up, but the shape is {shape}")
        require(len(sizes) <= MAX_RANK, f"a tensor can have at most {MAX_RANK} axes, not {len(sizes)}")
        require(not (is_cpu and sizes), f"only a tensor with no axes can be a CPU scalar, but the shape is {shape}")
        flags = contiguity if isinstance(contiguity, list) else []
        require(len(flags) in (0, len(sizes)), f"contiguity must have an entry for each of the {len(sizes)} axes")
        node = OpNode("input", element_type(dtype), len(sizes))
        order = memory_order(node, stride_order) or range(len(sizes))
        broadcasts = tuple(axis for axis, flag in zip(order, flags, strict=False) if flag is None)
        node.detail = Declaration(len(self.graph.inputs), sizes, bool(is_cpu), broadcasts)
        return self._input(node)

    def define_scalar(self, value: Any, dtype: DataType | None) -> OpNode:
        given = element_type(dtype) if is_given(dtype) else None
        if value is not None:
            return constant(value, given)
        return self._input(OpNode("scalar", given or FLOAT64, None, detail=len(self.graph.inputs)))

    def define_vector(self, values: Any, dtype: DataType) -> list[OpNode]:
        if isinstance(values, int):
            require(values >= 0, f"a vector cannot have {values} entries")
            return [self.define_scalar(None, dtype) for _ in range(values)]
        return list(scalars(values, "the vector"))

    def add_output(self, output: OpNode, alias_input: OpNode | None = None, stride_order: Any = None) -> None:
        tensor(output, "an output")
        require(output.ndim <= MAX_RANK, f"an output can have at most {MAX_RANK} axes, not {output.ndim}")
        if alias_input is not None:
            require(stride_order is None, "an output that is written into an input has that input's strides")
            return self.update(alias_input, output)
        order = memory_order(output, stride_order) or (output.detail if output.op == "set" else None)
        return self.graph.outputs.append(FusionOutput(output, order))

    def update(self, target: OpNode, value: OpNode) -> None:
        is_array = isinstance(target, OpNode) and target.op == "input" and not target.detail.is_cpu
        require(is_array, f"only an input tensor that is no CPU scalar can be written, not {describe(target)}")
        require(target not in self.graph.updates, f"input {target.detail.position} is already written")
        self.graph.updates[target] = converted(value, target.dtype)


def _checked_call(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **keywords)
    except TypeError:
        signature = inspect.signature(function)
        try:
            signature.bind(*args, **keywords)
        except TypeError as error:
            raise FusionError(str(error), hint=f"it takes {', '.join(signature.parameters)}") from None
        raise


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(_spelled, value))}]"
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, complex):
        return f"complex({_spelled(value.real)}, {_spelled(value.imag)})"
    return print_expr.number(value) if isinstance(value, float) else repr(value)
