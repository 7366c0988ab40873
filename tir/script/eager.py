"""Parsing an eager `tir.jit` function, whose body is the kernel, for the arguments of one call."""

import ast
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tir.analysis.verify import verify_script
from tir.errors import TirError, did_you_mean, entry_point
from tir.ir import Buffer, PrimFunc, Var
from tir.ir.function import GLOBAL_SYMBOL
from tir.recursion import usual_limit
from tir.script.builder import Builder, building
from tir.script.call_site import ArrayType, CallSite, Extent, Undeclared, extents_of
from tir.script.finish import finish_function
from tir.script.language.buffers import BufferType, empty
from tir.script.language.types import ScalarType
from tir.script.names import Binding, Dialect, Names, name_symbol
from tir.script.source import PythonFunction, is_decorated, own_statements
from tir.script.statements import StatementParser

_PYTHON_TYPES = ("int", "float", "bool", "str")

# What a call gives: nothing, the array at a position among the function's parameters, or a tuple of such.
Returned = None | int | tuple[Any, ...]


class Specialized(NamedTuple):
    """`func` takes the arguments called `inputs`, and after them its outputs."""

    func: PrimFunc
    inputs: tuple[str, ...]
    returned: Returned
    guards: Mapping[Extent, int]


class EagerFunction:
    def __init__(self, python: PythonFunction, dialect: Dialect) -> None:
        self.python, self.dialect = python, dialect
        node = python.definition.node
        self.parameters = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        self._statements = [stmt for stmt, _ in own_statements(node)]
        stated = {each.arg: self._annotation(each) for each in self.parameters}
        self.in_signature = {
            name: each for name, each in stated.items() if isinstance(each, Buffer | BufferType | ScalarType)
        }
        bare = [each for each in self._statements if isinstance(each, ast.AnnAssign) and each.value is None]
        annotated = [ast.unparse(each.target) for each in bare if ast.unparse(each.annotation) not in _PYTHON_TYPES]
        self.in_body = [name for name in stated if name in annotated]

    def _annotation(self, parameter: ast.arg) -> Any:
        if parameter.arg in self.python.annotations or parameter.annotation is None:
            return self.python.annotations.get(parameter.arg)
        return self._value_of(parameter.annotation)

    def _value_of(self, node: ast.expr) -> Any:
        """Or None, as for a type that is imported for type checkers alone."""
        with contextlib.suppress(NameError, AttributeError, TypeError):
            return eval(compile(ast.Expression(node), self.python.tree.source.name, "eval"), {}, self.python.names)
        return None

    def is_run_time(self, name: str) -> bool:
        """Whether the parameter is annotated as an array, a pointer or a scalar of the program."""
        return name in self.in_signature or name in self.in_body

    @property
    def is_factory(self) -> bool:
        """Whether the function is plain Python after all, which returns a PrimFunc."""
        if any(is_decorated(each, "prim_func") for each in self._statements):
            return True
        values = [getattr(each, "value", None) for each in self._statements]
        callees = [each.func for each in values if isinstance(each, ast.Call) and isinstance(each.func, ast.Attribute)]
        has_output = any(each.attr == "empty" and self._value_of(each) is empty for each in callees)
        has_array = self.in_body or any(not isinstance(each, ScalarType) for each in self.in_signature.values())
        results = [each.value for each in self._statements if isinstance(each, ast.Return) and each.value]
        items = {ast.unparse(item) for result in results for item in getattr(result, "elts", [result])}
        return not (has_output or has_array or items <= {"None", *(each.arg for each in self.parameters)})

    @entry_point
    def specialize(self, arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> Specialized:
        """`arguments` are as in `CallSite`. `sizes` give values to those of `T.const`, in place of the arrays."""
        node, asked = self.python.definition.node, []
        places: dict[str, Extent] = {}

        def constant(name: str) -> int:
            asked.append(name)
            if name in sizes:
                return sizes[name]
            if name not in places:
                places.update(self._locate(name, arguments, sizes))
            if name not in places:
                hint = f"name it in an annotation, as in `A: T.Tensor(({name},), dtype)`, or pass `{name}=...`"
                raise TirError(f"`{name}` is not the extent of an axis of any array that is given", hint=hint)
            return site.read(places[name])

        site = CallSite(arguments, constant)
        with building() as builder:
            parser = _EagerParser(builder, self, site)
            parser.run()
            with parser.at(node):
                for name in sizes:
                    if name not in asked:
                        hint = did_you_mean(name, [*asked, *(each.arg for each in self.parameters)])
                        raise TirError(f"`{node.name}` has no parameter or T.const called `{name}`", hint=hint)
                inputs = tuple(each.arg for each in self.parameters if each.arg in parser.params)
                for output in site.outputs:
                    name_symbol(output, "output")
                builder.params = [*(parser.params[name] for name in inputs), *(each.data for each in site.outputs)]
                builder.attrs.setdefault(GLOBAL_SYMBOL, node.name)
                returned = _positions(parser.result, builder)
                func = finish_function(node.name, builder, root_block=True).at(builder.span)
        verify_script(func)
        return Specialized(func, inputs, returned, site.guards)

    def _locate(self, wanted: str, arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Extent]:
        """Where the sizes of `T.const` stand in the annotations, which come later and may be computed from them."""
        unknown: dict[str, Var] = {}
        site = CallSite(arguments, lambda name: sizes[name] if name in sizes else unknown.setdefault(name, Var(name)))
        with building() as builder:
            probe = _Probe(builder, self, site)
            probe.is_done = lambda: wanted in probe.places
            probe.run()
        if wanted not in probe.places and probe.errors:
            raise probe.errors[0]
        return probe.places


def _positions(result: Any, builder: Builder) -> Returned:
    if isinstance(result, list | tuple):
        return tuple(_positions(item, builder) for item in result)
    if result is None:
        return None
    if not (isinstance(result, Buffer) and builder.param_buffers.get(result.data) is result):
        raise TirError(f"a jit function returns arrays from T.empty or its parameters, and `{result}` is neither")
    return builder.params.index(result.data)


class _EagerParser(StatementParser):
    def __init__(self, builder: Builder, function: EagerFunction, site: CallSite) -> None:
        super().__init__(builder, function.python, Names(function.python.names, (), function.dialect))
        builder.call_site, builder.caller_names = site, self.names
        self._function, self._site = function, site
        self.params: dict[str, Var] = {}

    def run(self) -> None:
        function, arguments = self._function, self._site.arguments
        for name, value in arguments.items():
            self.names.bind(name, Binding(value))
        for parameter in function.parameters:
            name, given = parameter.arg, arguments.get(parameter.arg, ...)
            with self.at(parameter), usual_limit:
                stated = function.in_signature.get(name)
                if given is None or not (function.is_run_time(name) or isinstance(given, ArrayType)):
                    continue  # An array that is None is no parameter of this specialisation.
                undeclared = Undeclared(name, self._site)
                if name in function.in_body:
                    self.names.bind(name, Binding(undeclared))
                elif isinstance(stated, Buffer | ScalarType):
                    self._declare(name, stated)
                else:
                    self._declare(name, BufferType()(undeclared.shape, undeclared.dtype))
        self.statements(self.python.definition.node.body)

    def _declare(self, name: str, stated: Any) -> None:
        self.params[name] = self.assigner.declare_parameter(name, stated)
        self.builder.params.append(self.params[name])

    def annotate(self, name: str, node: ast.expr) -> bool:
        known = self.names.find(name)
        if known is None or not isinstance(known.value, Undeclared):
            return name in self._site.arguments or super().annotate(name, node)
        self._declare(name, self.evaluator.unquoted(self.evaluator.evaluate(node), node))
        return True


class _Probe(_EagerParser):
    """Parses what stands ahead of the loops with the sizes as variables, and skips whatever needs their values."""

    def __init__(self, builder: Builder, function: EagerFunction, site: CallSite) -> None:
        super().__init__(builder, function, site)
        self.places: dict[str, Extent] = {}
        self.errors: list[TirError] = []  # Those of the annotations.
        self.is_done: Callable[[], bool] = bool

    def _each(self, body: Sequence[ast.stmt]) -> None:
        for node in body:
            is_skipped = isinstance(node, ast.With | ast.For | ast.While | ast.Assert | ast.Return | ast.Raise)
            if is_skipped or self.is_done() or (isinstance(node, ast.Expr) and ast.unparse(node).startswith("print(")):
                continue
            depth = len(self.builder.scopes)
            try:
                super()._each([node])
            except TirError as error:
                self.errors += [error] * isinstance(node, ast.AnnAssign)
                del self.builder.scopes[depth:]

    def _declare(self, name: str, stated: Any) -> None:
        super()._declare(name, stated)
        if isinstance(stated, Buffer) and name in self._site.arguments:
            for size, extent in extents_of(name, stated, self._site.arguments[name]):
                if isinstance(size, Var):
                    self.places.setdefault(size.name, extent)
