"""Helpers of the kernels that are written for threads."""

from collections.abc import Callable
from typing import Any

from tir.ir import Expr, Stmt
from tir.script import T
from tir.script.builder import building
from tir.script.finish import finish_function


def rolled(count: int) -> Any:
    """A loop that only the CUDA compiler unrolls, which keeps the IR small and the build quick."""
    return T.serial(count, annotations={"pragma_unroll": True})


def warp_number(thread: Expr) -> Expr:
    """The shuffle shows CUDA that a warp agrees on it, so what follows from it can stay in uniform registers."""
    return T.tvm_warp_shuffle(0xFFFFFFFF, thread // 32, 0)


def expand(macro: Callable[..., None], *args: Any) -> Stmt:
    """The statements of a macro, for IR that is not being parsed."""
    with building() as builder:
        macro(*args)
        while len(builder.scopes) > 1:
            builder.close()
        return finish_function("expansion", builder, root_block=False).body
