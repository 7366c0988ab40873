"""`tir.build`: the compiler's `build`, with tuning in front of it."""

from collections.abc import Sequence

from tir.codegen import build as compiler
from tir.codegen.module import Module
from tir.errors import TirError, entry_point
from tir.ir import IRModule, PrimFunc
from tir.ir.function import as_module
from tir.transforms.targets import TargetLike, resolve_target


@entry_point
def build(
    program: PrimFunc | IRModule,
    target: TargetLike | None = None,
    *,
    fast_math: bool = False,
    line_info: bool | None = None,
    tune: bool | Sequence[object] = False,
) -> Module:
    """Compile a function or a module.

    `target` is "llvm", "cuda" or "cuda-sim", with options as in "cuda -arch=sm_80", or a dict such as
    {"kind": "cuda", "arch": "sm_80"}. Without one, it is the function's own "target" attribute, or "llvm".
    `fast_math` allows approximate functions, and assumes that there is no NaN, infinity or signed zero.
    `line_info` lets profilers show the program's own lines in kernels. By default, TIR_LINE_INFO=1 turns it on.
    `tune` times the candidates of the automatic schedules, and keeps the winners in the disk cache. It is True, or
    example arguments, which are not written.
    """
    if not isinstance(tune, bool | list | tuple):
        raise TirError(f"`tune` is True, False or a tuple of example arguments, not a {type(tune).__name__}")
    if tune is not False:
        from tir.tools.autotune import with_best_candidates  # It imports the passes, which a cached build never needs.

        module, args = as_module(program), None if tune is True else tune
        if args is not None and len(module) > 1:
            raise TirError("example arguments are for one function, and this module has several", hint="use tune=True")
        chosen = resolve_target(target, module)
        tuned = {name: with_best_candidates(func, chosen, args, fast_math) for name, func in module.items()}
        program = IRModule(tuned, module.attrs)
    return compiler.build(program, target, fast_math=fast_math, line_info=line_info)
