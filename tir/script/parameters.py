"""Declaring the parameters of a function from their annotations."""

from typing import Any

from tir.errors import TirError
from tir.ir import VOID, Buffer, Var, substitute, walk
from tir.script.assignment import variable_of_type
from tir.script.statements import StatementParser


def declare_scalar(parser: StatementParser, name: str, annotation: Any) -> Var:
    var = variable_of_type(annotation)
    if var.dtype is VOID:
        raise TirError(f"the parameter `{name}` cannot be void")
    var.span = parser.builder.span
    parser.builder.named_sizes[name] = var
    parser.assigner.declare(name, var)
    return var


def declare_array(parser: StatementParser, name: str, annotation: Buffer) -> Var:
    """One annotation may serve several parameters, and sizes that are written as one string are one size."""
    builder = parser.builder
    buffer = annotation.copy(name="", data=annotation.data.copy(name=""))
    buffer.span = buffer.data.span = builder.span
    sizes = {var: builder.named_sizes.setdefault(var.name, var) for var in walk(buffer, Var) if var.name}
    buffer = buffer.replace(
        shape=tuple(substitute(size, sizes) for size in buffer.shape),
        strides=tuple(substitute(stride, sizes) for stride in buffer.strides),
    )
    for size in sizes.values():
        if size.name not in parser.names.outer and not parser.names.find(size.name):
            parser.assigner.declare(size.name, size)
    builder.variables.in_layouts -= set(sizes.values())  # The annotation is not the parameter's buffer.
    buffer = builder.with_frozen_layout(buffer, is_parameter=True)
    builder.param_buffers[buffer.data] = buffer
    parser.assigner.declare(name, buffer)
    return buffer.data
