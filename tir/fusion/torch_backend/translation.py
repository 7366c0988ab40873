"""Translating nodes of an ATen graph into a fusion, by a table of rules that rules.py fills."""

import enum
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

from tir.errors import TirError
from tir.fusion.definition import FusionDefinition
from tir.fusion.dtypes import DataType, element_type
from tir.fusion.errors import FusionError, blamed_on, require
from tir.fusion.graph import OpNode
from tir.fusion.handles import Tensor
from tir.fusion.outputs import under_views
from tir.fusion.torch_backend.metadata import (
    Extent, check_tensor, data_type, example, extent, getitems_of, is_empty, is_tensor, origin_of, shape_of,
    stride_order,
)  # fmt: skip
from tir.fusion.torch_backend.report import failure_reason

Function = TypeVar("Function", bound=Callable[..., Any])

# In the `meta` of a node that both the forward and the backward graph compute. It must have the same value in each.
IS_RECOMPUTED = "tir.is_recomputed"
OWN_RULE = "tir.rule"  # In the `meta` of a node that does not take its op's rule.

WRITE = torch.ops.aten.copy_.default  # Of a graph's input.
SLOWER = "PyTorch's kernel is much faster"
_SMALL_INTEGERS = (DataType.Int16, DataType.Int8, DataType.UInt8)


class OpKind(enum.Enum):
    POINTWISE = enum.auto()  # Its rule holds whatever shape the operands are given.
    RESHAPE = enum.auto()  # A view that keeps the order of the elements.
    VIEW = enum.auto()
    FACTORY = enum.auto()  # It reads no tensor.
    MATMUL = enum.auto()
    SCATTER = enum.auto()
    OTHER = enum.auto()


class Rule(NamedTuple):
    """`apply` takes an `OpContext` and the op's arguments. It rejects a form by raising a FusionError that says why."""

    kind: OpKind
    apply: Callable[..., Any]


RULES: dict[str, Rule] = {}
_signature = functools.cache(inspect.signature)


def rule(kind: OpKind, names: str) -> Callable[[Function], Function]:
    """A name without an overload stands for the default one, and one without a namespace is ATen's."""

    def register(function: Function) -> Function:
        for name in names.split():
            namespace, _, op = name.rpartition("::")
            RULES[f"{namespace or 'aten'}.{op if '.' in op else op + '.default'}"] = Rule(kind, function)
        return function

    return register


def kind_of(node: Node) -> OpKind | None:
    found = RULES.get(str(node.target))
    return found.kind if found else None


def widened(dtype: DataType) -> DataType:
    return DataType(element_type(dtype).compute_type)


class OpContext:
    """One node as it is translated. `operands` stand in for the translations of some of its arguments."""

    def __init__(self, translation: "Translation", node: Node, operands: dict[Node, Tensor]) -> None:
        self.translation, self.node, self._operands = translation, node, operands
        self.ops, self.size = translation.fd.ops, translation.size

    @property
    def dtype(self) -> DataType:
        """Of the result, or of the first of several."""
        result = example(self.node)
        return data_type((result[0] if isinstance(result, tuple | list) else result).dtype)

    @property
    def shape(self) -> list[Any]:
        return [self.size(each) for each in shape_of(self.node)]

    @property
    def is_on_gpu(self) -> bool:
        return bool(self.translation.device.type == "cuda")

    def require_gpu(self) -> None:
        """For an op whose code is scalar on the CPU, where PyTorch's kernel works on vectors."""
        require(self.is_on_gpu, SLOWER)

    def check(self, holds: Tensor, message: str) -> None:
        """As in eager, a GPU fails with a device-side assertion. That is after the fusion."""
        op, file, line = origin_of(self.node)
        self.translation.checks[f"{message.format(op=op)}, at {file}:{line}"].append(self.ops.min(holds))

    def positions(self, length: Any, axis: int, rank: int) -> Tensor:
        """The numbers below `length`, along one of `rank` axes."""
        tensor: Tensor = self.ops.broadcast(self.ops.iota(self.size(length)), [at != axis for at in range(rank)])
        return tensor

    def tensor(self, arg: Node) -> Tensor:
        tensor: Tensor = self._operands[arg] if arg in self._operands else self.translation.value(arg)
        return tensor

    def as_type(self, arg: Any, dtype: DataType) -> Any:
        """A tensor or a number, converted."""
        if type(arg) is int and dtype in (DataType.Int32, *_SMALL_INTEGERS):
            return self.translation.fd.define_scalar(arg, dtype)  # This refuses one that does not fit.
        return self.translation.cast(self.tensor(arg) if is_tensor(arg) else self.translation.number(arg), dtype)

    def promoted(self, arg: Any) -> Any:
        """An operand of arithmetic. As in eager, a tensor takes the result's type, but a number is not rounded."""
        has_axes = is_tensor(arg) and example(arg).ndim
        return self.ops.cast(self.as_type(arg, self.dtype if has_axes else widened(self.dtype)), widened(self.dtype))


class GraphContext(NamedTuple):
    """What all the fusions of a graph share."""

    device: torch.device
    symbols: dict[Extent, tuple[Node, int | None]]


class Translation:
    """A node for which `is_inside` holds is computed in `fd`, and any other that is read becomes an input."""

    def __init__(self, fd: FusionDefinition, context: GraphContext, is_inside: Callable[[Node], bool]) -> None:
        self.fd, self._context, self._is_inside = fd, context, is_inside
        self.device = context.device
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []  # Those that are computed, each after its operands.
        self.checks: dict[str, list[Tensor]] = defaultdict(list)  # By the message for when one is false.
        self._values: dict[Node, Any] = {}
        self._sizes: dict[Extent, Any] = {}
        self._matrices: dict[Node, Tensor] = {}  # A matmul and its epilogue, in the matmul's own 2-d shape.
        self._returned: set[OpNode] = set()

    def value(self, node: Node) -> Any:
        if node not in self._values:
            if self._is_inside(node):
                with blamed_on(origin_of(node)):
                    self._values[node] = self._computed(node)
                self.nodes.append(node)
            else:
                self._values[node] = self._input(node)
        return self._values[node]

    def _input(self, node: Node) -> Any:
        value = example(node)
        self.inputs.append(node)
        if not is_tensor(node):
            require(isinstance(value, torch.SymInt | torch.SymFloat | float), "an operand is no tensor or number")
            return self.fd.define_scalar(DataType.Int if isinstance(value, torch.SymInt) else DataType.Double)
        check_tensor(value)
        shape, is_elsewhere = shape_of(node), value.device != self._context.device
        require(not is_elsewhere or (value.is_cpu and not shape), f"an operand is on {value.device}")
        declared = [size if isinstance(size, int) else -1 for size in shape]
        tensor = self.fd.define_tensor(declared, dtype=data_type(value.dtype), is_cpu=is_elsewhere)
        for axis, size in enumerate(shape):
            if not isinstance(size, int) and size in self._context.symbols and size not in self._sizes:
                self._sizes[size] = tensor.size(axis)
        return tensor

    def number(self, arg: Any) -> Any:
        if isinstance(example(arg), torch.SymInt | int):
            return self.size(arg)
        return self.value(arg) if isinstance(arg, Node) else arg

    def size(self, arg: Any) -> Any:
        """An int or a Scalar. It is derived from the sizes of the inputs, so that the fusion knows which are equal."""
        size = extent(example(arg))
        if isinstance(size, int) or size.is_Integer:
            return size if isinstance(size, int) else int(size)
        if size not in self._sizes:
            self._sizes[size] = self._symbolic(size)
        return self._sizes[size]

    def _symbolic(self, size: Extent) -> Any:
        ops = self.fd.ops
        if size in self._context.symbols:
            source, axis = self._context.symbols[size]
            return self.value(source) if axis is None else self.value(source).size(axis)
        require(not size.is_Symbol, "a size depends on the data")
        if size.is_Float:
            return float(size)
        # Upsampling by a factor computes its sizes in floats.
        if converted := {"ToFloat": DataType.Double, "TruncToInt": DataType.Int}.get(type(size).__name__):
            return ops.cast(self.size(size.args[0]), converted)
        combine = {
            **dict.fromkeys(("Mod", "PythonMod"), ops.remainder),
            **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: (a - ops.remainder(a, b)) / b),
            "Add": ops.add,
            "Mul": ops.mul,
            "Max": ops.maximum,
            "Min": ops.minimum,
        }.get(type(size).__name__)
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return functools.reduce(ops.mul, [self.size(size.base)] * int(size.exp))
        if combine is None:
            raise FusionError(f"a fusion cannot work out the size {size}")
        return functools.reduce(combine, map(self.size, size.args))

    def _computed(self, node: Node) -> Any:
        if node.target is operator.getitem:
            return self._rounded(self.value(node.args[0])[node.args[1]], node)
        if is_empty(node):
            return self.fd.ops.full([self.size(each) for each in shape_of(node)], 0, data_type(example(node).dtype))
        kind, apply = node.meta.get(OWN_RULE) or RULES[str(node.target)]
        operands = self._as_matrices(node) if kind is OpKind.POINTWISE else {}
        result = apply(OpContext(self, node, operands), *node.args, **node.kwargs)
        if not is_tensor(node):
            return result
        if kind is OpKind.POINTWISE and node.meta.get(IS_RECOMPUTED):
            result = self.fd.ops.without_fma(result)
        result = self._rounded(result, node)
        if operands or (kind is OpKind.MATMUL and result.ndim == 2):
            self._matrices[node] = result
        elif kind is OpKind.RESHAPE and node.args[0] in self._matrices and _keeps_rows(node):
            self._matrices[node] = self._matrices[node.args[0]]
        return self.fd.ops.reshape(result, [self.size(each) for each in shape_of(node)]) if operands else result

    def _rounded(self, result: Tensor, node: Node) -> Any:
        dtype = data_type(example(node).dtype)
        return result if result.dtype() is dtype else self.cast(result, dtype)

    def cast(self, value: Any, dtype: DataType) -> Any:
        """A fusion's cast of a float saturates, while PyTorch's wraps around in a small integer type."""
        return self.fd.ops.cast(self.fd.ops.cast(value, DataType.Int) if dtype in _SMALL_INTEGERS else value, dtype)

    def _as_matrices(self, node: Node) -> dict[Node, Tensor]:
        """ATen reshapes a matmul's result to the batch's shape. An epilogue fuses only if it comes before that."""
        shape = shape_of(node)
        values = {each: self.value(each) for each in node.all_input_nodes if is_tensor(each)}
        whole = [each for each in values if example(each).ndim > 1]
        matrices = [self._matrices[each] for each in whole if each in self._matrices]
        if not matrices or any(shape_of(each) != shape for each in whole):
            return {}
        return {
            each: self._matrices[each]
            if each in self._matrices
            else self.fd.ops.reshape(values[each], matrices[0].shape())
            for each in whole
        }

    def add_output(self, node: Node) -> None:
        """The graph counts on memory of its own for the result, with the strides that were traced."""
        if node.target is WRITE:
            return self.fd.add_output(self.value(node.args[0]))
        value = self.value(node)
        source = under_views(value.node)
        if source.op == "input" or source in self._returned:
            value = self.fd.ops.where(True, value, value)
        self._returned.add(source)
        return self.fd.add_output(value, stride_order=stride_order(example(node)))


def _keeps_rows(reshape: Node) -> bool:
    return shape_of(reshape)[-1:] == shape_of(reshape.args[0])[-1:]


def unsupported_reason(node: Node, context: GraphContext) -> str | None:
    """Why a fusion cannot do this op. It is found by translating the op alone."""
    kind = kind_of(node)
    if kind is None:
        return "tir has no rule for it"
    results = [node] if is_tensor(node) else [part for part in getitems_of(node) if part.users]
    # The definition is never closed, since it is never run.
    translation = Translation(FusionDefinition().__enter__(), context, {node, *results}.__contains__)
    try:
        _check_form(node, context)
        translation.value(node)
        for result in results:
            check_tensor(tensor := example(result))
            require(tensor.device == context.device, f"its result is on {tensor.device}")
            if kind in (OpKind.VIEW, OpKind.RESHAPE):
                continue
            for size in shape_of(result):
                translation.size(size)
            translation.add_output(result)
    except TirError as error:
        return error.message
    except Exception as error:
        return failure_reason(error)
    return None


def _check_form(node: Node, context: GraphContext) -> None:
    require(is_tensor(node) or len(getitems_of(node)) == len(node.users), "its results are used as a list")
    require(not node.kwargs.get("pin_memory"), "it pins memory")
    require(all(example(each) is not None for each in (node, *node.all_input_nodes)), "an operand was not traced")
    devices = [example(each).device for each in node.all_input_nodes if is_tensor(each)]
    if devices and kind_of(node) is not OpKind.FACTORY:
        # Those two take a CPU scalar beside a device's tensors.
        agree = any if kind_of(node) in (OpKind.POINTWISE, OpKind.SCATTER) else all
        require(agree(device == context.device for device in devices), f"its operands are not on {context.device}")
    try:
        _signature(RULES[str(node.target)].apply).bind(None, *node.args, **node.kwargs)
    except TypeError:
        raise FusionError("tir has no rule for these arguments") from None


class Fusion(NamedTuple):
    """It gives a tensor for each of `outputs`, and then a flag that must be true for each of `checks`."""

    definition: FusionDefinition
    inputs: list[Node]
    outputs: Sequence[Node]
    checks: list[str]
    nodes: list[Node]  # All that it computes.


def translate(
    members: Sequence[Node], outputs: Sequence[Node], repeated: Collection[Node], context: GraphContext
) -> Fusion:
    """`repeated` are the nodes that cost nothing, and that each fusion works out for itself."""
    own = set(members)
    with FusionDefinition() as fd:
        translation = Translation(fd, context, lambda node: node in own or node in repeated)
        for member in members:
            translation.value(member)
        for output in outputs:
            translation.add_output(output)
        for flags in translation.checks.values():
            fd.add_output(functools.reduce(operator.and_, flags))
    return Fusion(fd, translation.inputs, outputs, list(translation.checks), translation.nodes)
