"""For kernels whose parameters depend on their options: a function around host code, and aligned views of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from tir.ir import UINT64, Buffer, Expr, PrimFunc, Stmt, Var, ops, seq, walk
from tir.ir.function import GLOBAL_SYMBOL, IN_BOUNDS
from tir.script import T
from tir.script.builder import building
from tir.script.finish import finish_function
from tir.script.names import name_symbol

_ALIGNMENT = 16


def expand(macro: Callable[..., None], *args: Any) -> Stmt:
    """The statements of a macro, for IR that is not being parsed."""
    with building() as builder:
        macro(*args)
        while len(builder.scopes) > 1:
            builder.close()
        return finish_function("expansion", builder, root_block=False).body


def function(name: str, params: Sequence[Buffer | Var], launch: Callable[[], None]) -> PrimFunc:
    """`launch` pastes the host code. It gets no checks of indices, so its kernels must guard their own accesses."""
    buffers = tuple(each for each in params if isinstance(each, Buffer))
    variables = tuple(each.data if isinstance(each, Buffer) else each for each in params)
    sizes = dict.fromkeys(var for each in buffers for size in each.layout for var in walk(size, Var))
    own = tuple(var for var in sizes if not any(var is each for each in variables))
    return PrimFunc(name, variables, own, buffers, seq(expand(launch)), attrs={GLOBAL_SYMBOL: "main", IN_BOUNDS: True})


@T.macro
def aligned(X: Buffer) -> Buffer:
    """A view of an array with contiguous rows, whose other strides the compiler can see to be multiples of 16 bytes."""
    count, given = T.meta_var((_ALIGNMENT // X.dtype.bytes, X.strides[:-1]))
    strides = [T.max(stride // count, 0) * count for stride in given]
    # An axis of size 1 may have any stride.
    is_aligned = ops.all_of([X.shape[axis] == 1 or given[axis] == strides[axis] for axis in range(len(given))])
    assert is_aligned, f"the strides of `{X.name}` must be multiples of 16 bytes, and not negative"
    assert ops.reinterpret(UINT64, X.data) % _ALIGNMENT == 0, f"the address of `{X.name}` must be a multiple of 16"
    return _view(X, (*strides, 1))


def _view(X: Buffer, strides: Sequence[Expr | int]) -> Buffer:
    view: Buffer = T.decl_buffer(X.shape, X.dtype, data=X.data, strides=strides)
    name_symbol(view, X.name)
    return view
