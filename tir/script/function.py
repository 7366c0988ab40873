"""`T.prim_func` and `T.macro`."""

import ast
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, overload

from tir.analysis.verify import verify_script
from tir.errors import TirError, entry_point
from tir.ir import VOID, Buffer, PrimFunc, Var
from tir.ir.function import GLOBAL_SYMBOL
from tir.recursion import room_to_recurse, usual_limit
from tir.script.assignment import variable_of_type
from tir.script.builder import building, current
from tir.script.finish import finish_function
from tir.script.names import Dialect, Names
from tir.script.source import PythonFunction, inspect_function, is_decorated
from tir.script.statements import NestedFunction, StatementParser


class UnparsedFunction:
    """A function with its options. In a module it waits for the class to be complete, since it may call others."""

    def __init__(
        self, python: PythonFunction, is_private: bool, check_well_formed: bool, root_block: bool, dialect: Dialect
    ) -> None:
        self.python, self._dialect = python, dialect
        self.check_well_formed = check_well_formed and python.tree.check_well_formed
        self._is_private, self._root_block = is_private, root_block

    def parse(self, extra_names: Mapping[str, Any] | None = None, signature_only: bool = False) -> PrimFunc:
        node = self.python.definition.node
        names = Names(ChainMap(dict(extra_names or {}), self.python.names), (), self._dialect)  # type: ignore[arg-type]
        with room_to_recurse, building() as builder:
            parser = StatementParser(builder, self.python, names)
            builder.caller_names = names
            with usual_limit:
                self._parse_signature(parser)
            names.taken_from_outer.clear()  # As in Python, annotations stand outside the function.
            if not signature_only:
                parser.statements(node.body)
            with parser.at(node):
                if not self._is_private:
                    builder.attrs.setdefault(GLOBAL_SYMBOL, node.name)
                elif GLOBAL_SYMBOL in builder.attrs:
                    raise TirError(f"`{node.name}` is private, and cannot have a global_symbol")
                return finish_function(node.name, builder, self._root_block).at(builder.span)

    def _parse_signature(self, parser: StatementParser) -> None:
        node, builder = self.python.definition.node, parser.builder
        arguments = node.args
        with parser.at(node):
            has_defaults = arguments.defaults and self._dialect is not Dialect.TILE  # TileLang ignores them.
            if arguments.vararg or arguments.kwarg or arguments.kwonlyargs or has_defaults:
                raise TirError("a function in script takes plain parameters, with no defaults, `*` or `**`")
        parameters = [*arguments.posonlyargs, *arguments.args]
        params: dict[str, Var] = {}
        arrays: list[tuple[ast.arg, Buffer]] = []
        # Scalars come first, so that the shape of any buffer can mention them.
        for parameter in sorted(parameters, key=_is_annotated_as_buffer):
            with parser.at(parameter):
                if parameter.annotation is None:
                    hint = f'write `{parameter.arg}: T.Buffer((4,), "float32")`, T.handle or T.int32'
                    raise TirError(f"the parameter `{parameter.arg}` has no type", hint=hint)
                stated = self._annotation(parser, parameter.arg, parameter.annotation)
                if _is_annotated_as_buffer(parameter) or not isinstance(stated, Buffer):
                    params[parameter.arg] = parser.assigner.declare_parameter(parameter.arg, stated)
                else:  # Under another name, which the sorting could not see through.
                    arrays.append((parameter, stated))
        for parameter, stated in arrays:
            with parser.at(parameter):
                params[parameter.arg] = parser.assigner.declare_parameter(parameter.arg, stated)
        builder.params = [params[parameter.arg] for parameter in parameters]
        if node.returns is not None:
            with parser.at(node.returns):
                stated = self._annotation(parser, "return", node.returns)
                builder.return_type = VOID if stated is None else variable_of_type(stated).dtype
                builder.states_return_type = stated is not None

    def _annotation(self, parser: StatementParser, name: str, node: ast.expr) -> Any:
        value = self.python.annotations[name] if name in self.python.annotations else parser.evaluator.evaluate(node)
        return parser.evaluator.unquoted(value, node)


def _is_annotated_as_buffer(parameter: ast.arg) -> bool:
    text = ast.unparse(parameter.annotation).lower() if parameter.annotation else ""
    return "buffer" in text or "tensor" in text


@overload
def prim_func(func: Callable[..., Any], /) -> PrimFunc: ...
@overload
def prim_func(
    *, private: bool = ..., check_well_formed: bool = ..., s_tir: bool = ..., root_block: bool = ...
) -> Callable[[Callable[..., Any]], PrimFunc]: ...
@entry_point
def prim_func(
    func: Callable[..., Any] | None = None,
    /,
    private: bool = False,
    check_well_formed: bool = True,
    s_tir: bool = False,
    root_block: bool = True,
) -> Any:
    """Read a Python function as a PrimFunc. Its body is parsed and never run.

    A `private` function can be called only by others of its module, unless the module has no public one.
    `s_tir` is accepted and changes nothing. Without `root_block`, no block is put around the body.
    """
    if func is None:
        return functools.partial(prim_func, private=private, check_well_formed=check_well_formed, root_block=root_block)
    return read_function(func, Dialect.SCRIPT, private, check_well_formed, root_block)


def read_function(
    func: Callable[..., Any], dialect: Dialect, private: bool, check_well_formed: bool, root_block: bool
) -> UnparsedFunction | PrimFunc:
    unparsed = UnparsedFunction(inspect_function(func, "prim_func"), private, check_well_formed, root_block, dialect)
    if is_decorated(unparsed.python.definition.owner, "ir_module"):
        return unparsed
    parsed = unparsed.parse()
    if unparsed.check_well_formed:
        verify_script(parsed)
    return parsed


class Macro:
    """Statements that are pasted where the macro is called. A `return` gives the value of the call."""

    def __init__(self, func: Callable[..., Any], is_hygienic: bool, dialect: Dialect) -> None:
        self._python = inspect_function(func, "macro")
        self.__signature__ = inspect.signature(func)
        self._is_hygienic, self._dialect = is_hygienic, dialect
        self.__doc__ = func.__doc__

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        builder, node = current("macro"), self._python.definition.node
        bound = self.__signature__.bind(*args, **keywords)
        bound.apply_defaults()
        outer: Any = ChainMap({node.name: self}, self._python.names)  # type: ignore[arg-type]
        scopes = () if self._is_hygienic else builder.caller_names.scopes
        if not self._is_hygienic:
            outer = ChainMap(builder.caller_names.outer, outer)  # type: ignore[arg-type]
        return StatementParser(builder, self._python, Names(outer, scopes, self._dialect)).inline(bound.arguments)


@overload
def macro(func: Callable[..., Any], /) -> Macro: ...
@overload
def macro(*, hygienic: bool = ...) -> Callable[[Callable[..., Any]], Macro]: ...
@entry_point
def macro(func: Callable[..., Any] | None = None, /, *, hygienic: bool = True) -> Any:
    """Make a function's statements available for pasting into script.

    Its free names mean what they mean where it is defined, or, without `hygienic`, where it is called.
    """
    return functools.partial(macro, hygienic=hygienic) if func is None else read_macro(func, hygienic, Dialect.SCRIPT)


def read_macro(func: Callable[..., Any], is_hygienic: bool, dialect: Dialect) -> Macro | NestedFunction:
    return func if isinstance(func, NestedFunction) else Macro(func, is_hygienic, dialect)
