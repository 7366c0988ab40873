"""Host code for kernels whose parameters depend on their options, and so cannot be those of a `T.prim_func`."""

from collections.abc import Callable, Sequence
from typing import Any

from tir.ir import Buffer, PrimFunc, Stmt, Var, seq, walk
from tir.ir.function import GLOBAL_SYMBOL, IN_BOUNDS
from tir.script.builder import building
from tir.script.finish import finish_function


def expand(macro: Callable[..., None], *args: Any) -> Stmt:
    """The statements of a macro, for IR that is not being parsed."""
    with building() as builder:
        macro(*args)
        while len(builder.scopes) > 1:
            builder.close()
        return finish_function("expansion", builder, root_block=False).body


def host_function(name: str, params: Sequence[Buffer | Var], launch: Callable[[], None]) -> PrimFunc:
    """`launch` pastes the host code. It gets no checks of indices, so its kernels must guard their own accesses."""
    buffers = tuple(each for each in params if isinstance(each, Buffer))
    variables = tuple(each.data if isinstance(each, Buffer) else each for each in params)
    sizes = dict.fromkeys(var for each in buffers for size in each.layout for var in walk(size, Var))
    own = tuple(var for var in sizes if not any(var is each for each in variables))
    return PrimFunc(name, variables, own, buffers, seq(expand(launch)), attrs={GLOBAL_SYMBOL: "main", IN_BOUNDS: True})
