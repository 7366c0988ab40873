"""`I`: the names for writing a module as a class."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, overload

from tir.analysis.verify import verify_script
from tir.errors import TirError, entry_point
from tir.ir import Buffer, Expr, FunctionCall, IRModule, PrimFunc, Symbol, literals, ops
from tir.script.finish import with_own
from tir.script.function import UnparsedFunction
from tir.script.lowered_calls import with_calls_by_symbol_resolved
from tir.script.names import pinned_in

__all__ = ["ir_module", "module_attrs"]

_ATTRS_NAME = "__tir_attrs__"
_NEEDED_BUILTINS = {"range": range, "float": float}


def module_attrs(attrs: Mapping[str, Any]) -> None:
    """Set attributes of the module whose class this is called in."""
    sys._getframe(1).f_locals.setdefault(_ATTRS_NAME, {}).update(attrs)


def _as_written(name: str, cls: type) -> str:
    """Python keeps the member `__x` of a class `C` as `_C__x`."""
    prefix = "_" + cls.__name__.lstrip("_")
    return name.removeprefix(prefix) if name.startswith(f"{prefix}__") else name


class _ClassName:
    """What the class's name means inside its functions: `Module.other(x)` is a call."""

    def __init__(self, members: "_Members") -> None:
        self.__members = members  # Mangled, so that it hides no function.

    def __dir__(self) -> list[str]:
        return [*self.__members.functions, *vars(self.__members.cls)]

    def __getattr__(self, name: str) -> Any:
        members = self.__members
        return members.caller(name) if name in members.functions else getattr(members.cls, name)


class _Members:
    """The functions of a class, each parsed when it is first needed."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.functions = {
            _as_written(name, cls): member
            for name, member in vars(cls).items()
            if isinstance(member, UnparsedFunction | PrimFunc)
        }
        self._in_progress: set[str] = set()

    def caller(self, name: str) -> Callable[..., Expr]:
        return lambda *args, dtype=None: self._call(name, args)

    def _call(self, name: str, args: tuple[Any, ...]) -> Expr:
        callee = self.parsed(name)
        values = [arg.data if isinstance(arg, Buffer) else arg for arg in args]
        for value, param in zip(values, callee.params, strict=False):
            literals.require_fit(param.dtype, value)
        adapted = [ops.adapt(value, param.dtype) for value, param in zip(values, callee.params, strict=False)]
        return FunctionCall(callee.return_type, name, (*adapted, *map(ops.as_expr, values[len(adapted) :])))

    def parsed(self, name: str) -> PrimFunc:
        """A callee is parsed before its caller goes on, since its body may be what tells its return type."""
        func = self.functions[name]
        if isinstance(func, PrimFunc):
            return func
        names: dict[str, Any] = {self.cls.__name__: _ClassName(self)}
        for sibling in self.functions:
            # A bare name calls a sibling only if it means nothing else.
            if isinstance(func.python.names.get(sibling, func), UnparsedFunction):
                names.setdefault(sibling, _NEEDED_BUILTINS.get(sibling) or self.caller(sibling))
        if name in self._in_progress:
            return func.parse(names, signature_only=True)
        self._in_progress.add(name)
        self.functions[name] = parsed = func.parse(names)
        return parsed


@overload
def ir_module(cls: type, /) -> IRModule: ...
@overload
def ir_module(*, check_well_formed: bool = ..., s_tir: bool = ...) -> Callable[[type], IRModule]: ...
@entry_point
def ir_module(cls: type | None = None, /, *, check_well_formed: bool = True, s_tir: bool = False) -> Any:
    """Read a class of `@T.prim_func` functions as an IRModule. They call each other through the class's name."""
    if cls is None:
        return functools.partial(ir_module, check_well_formed=check_well_formed)
    if not isinstance(cls, type):
        raise TirError(f"@I.ir_module goes on a class, not on {cls!r}")
    members = _Members(cls)
    unparsed = [func for func in members.functions.values() if isinstance(func, UnparsedFunction)]
    pinned = set(pinned_in(unparsed[0].python.names) if unparsed else ())
    functions: dict[str, PrimFunc] = {}
    seen: set[Symbol] = set()
    for name in list(members.functions):
        func = members.parsed(name)
        # A size that is declared outside the class can serve several functions, each of which binds it anew.
        shared = [size for size in func.sizes if size in seen and size not in pinned]
        functions[name] = with_own(func, shared) if shared else func
        seen.update(func.sizes)
    module = with_calls_by_symbol_resolved(IRModule(functions, vars(cls).get(_ATTRS_NAME)))
    if check_well_formed and all(func.check_well_formed for func in unparsed):
        verify_script(module)
    return module
