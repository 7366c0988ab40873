"""Printing at run time."""

from typing import Any

from tir.extern.printing import print_element, print_line
from tir.ir import (
    INT32, Buffer, BufferLoad, BufferRegion, Evaluate, Expr, ForKind, Stmt, Var, indexing, ops, seq, serial_loop,
)  # fmt: skip
from tir.script.builder import current


def print(*values: Any, msg: str = "", sep: str = " ") -> Expr | Stmt:
    """Print `msg` and the values on one line, at run time. In a kernel each thread does, and says which it is.

    A buffer or a region gives a line for each element, which starts with the other values. The threads of a tile
    kernel share out the elements of a fragment or a shared tile.
    """
    regions = [indexing.as_region(each) for each in values if isinstance(each, Buffer | BufferRegion)]
    others = [each for each in (*[msg] * bool(msg), *values) if not isinstance(each, Buffer | BufferRegion)]
    parts = [part for each in others for part in (*_parts(each), sep)]
    return seq([_elements(parts, region) for region in regions]) if regions else print_line(*parts[:-1])


def _parts(value: Any) -> list[Expr | str]:
    if isinstance(value, Expr) or (type(value) is int and INT32.lowest <= value <= INT32.highest):
        return [ops.as_expr(value)]  # Printed script has a bare number for an int32 constant.
    if not isinstance(value, list | tuple):
        return [str(value)]
    return ["(", *[part for item in value for part in (", ", *_parts(item))][1:], ")"]


def _elements(label: list[Expr | str], region: BufferRegion) -> Stmt:
    loops = [serial_loop(Var(f"i{at}", axis.extent.dtype), axis.extent) for at, axis in enumerate(region.ranges)]
    indices = tuple(ops.add(axis.start, loop.var) for axis, loop in zip(region.ranges, loops, strict=True))
    is_in_kernel = any(scope.name == "T.Kernel" for scope in current("print").scopes)
    kind = ForKind.TILE if is_in_kernel and region.buffer.scope() not in ("global", "local") else ForKind.SERIAL
    body: Stmt = Evaluate(print_element(label, BufferLoad(region.buffer, indices).at(region)))
    for loop in reversed(loops):
        body = loop.replace(body=seq(body), kind=kind)
    return body
