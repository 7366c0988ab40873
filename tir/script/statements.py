"""Parsing the statements of a script."""

import ast
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tir.errors import TirError
from tir.ir import Break, Buffer, BufferLoad, Continue, Expr, If, Node, Return, Seq, Var, While, ops, seq, walk
from tir.ir.node import MAX_NODES
from tir.recursion import room_to_recurse, usual_limit
from tir.script.assignment import Assigner
from tir.script.builder import BlockScope, Builder, Scope
from tir.script.diagnostics import place
from tir.script.evaluator import Evaluator
from tir.script.language import types
from tir.script.language.buffers import match_buffer
from tir.script.language.control_flow import serial
from tir.script.language.statements import Assert, evaluate, ret
from tir.script.language.types import ByReference
from tir.script.names import Binding, Dialect, ElementReference, Names
from tir.script.operators import is_symbolic
from tir.script.source import PythonFunction, own_statements, span_of

_MAX_MACRO_DEPTH = 200
# Python itself runs these, as it would in a helper.
_PYTHON_STATEMENTS = (ast.Import, ast.ImportFrom, ast.Raise, ast.Try, ast.ClassDef, ast.Delete, ast.Match)


class StatementParser:
    def __init__(self, builder: Builder, python: PythonFunction, names: Names) -> None:
        self.builder, self.source, self.names = builder, python.tree.source, names
        self.evaluator = Evaluator(self.source, names)
        self.assigner = Assigner(builder, self.evaluator, python)
        self.python, self.result = python, None
        self._is_tile = names.dialect is Dialect.TILE
        self._is_inlined = False
        self._depth = len(builder.scopes)  # Where the function's own scopes start.
        self._loops: list[int | None] = []  # The same for each open loop that Python runs, and None for the others.
        self._jump: ast.stmt | None = None  # A `return`, `break` or `continue` that Python itself is following.

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """Make `node` the position of what is built, and of what goes wrong."""
        self.builder.span = span = span_of(node, self.source)
        try:
            yield
        except Exception as error:
            placed = place(error, span)
            raise placed from placed.__cause__

    def statements(self, body: Sequence[ast.stmt]) -> None:
        """Parse an indented body. The scopes that are opened in it without `with` end with it."""
        depth = len(self.builder.scopes)
        self._each(body)
        self.builder.close_to(depth)
        self.evaluator.operands.clear()

    def _each(self, body: Sequence[ast.stmt]) -> None:
        for node in body:
            with self.at(node), usual_limit:
                self.builder.declared.clear()
                self.evaluator.operands.clear()
                getattr(self, f"_{type(node).__name__.lower()}", self._by_python)(node)
            if self._jump:
                return

    def _body(self, name: str, body: Sequence[ast.stmt], bindings: list[dict[str, Binding]]) -> Seq:
        with self.builder.gathering(Scope(name, is_branch=True)) as stmts, self.names.scope() as bound:
            self.statements(body)
        bindings.append(bound)
        return seq(stmts)

    def _is_conditional_since(self, depth: int) -> bool:
        return any(scope.is_conditional for scope in self.builder.scopes[depth:])

    def inline(self, arguments: Mapping[str, Any]) -> Any:
        """Paste the function as a macro, and give what it returns."""
        builder, node = self.builder, self.python.definition.node
        if builder.macro_depth >= _MAX_MACRO_DEPTH:
            raise TirError(f"macros are nested more than the limit of {_MAX_MACRO_DEPTH} deep, in `{node.name}`")
        for name, value in arguments.items():
            self.names.bind(name, Binding(self._passed(name, value, arguments)))
        caller, span, self._is_inlined = builder.caller_names, builder.span, True
        builder.caller_names, builder.macro_depth = self.names, builder.macro_depth + 1
        with room_to_recurse, usual_limit:
            self.statements(node.body)
        builder.caller_names, builder.macro_depth, builder.span = caller, builder.macro_depth - 1, span
        return self.result

    def _passed(self, name: str, value: Any, arguments: Mapping[str, Any]) -> Any:
        """An expression is pasted. An element for a `T.Ref` can also be assigned, and in script a `T.alloc_var`."""
        stated = self.python.annotations.get(name)
        is_reference = isinstance(stated, ByReference) or (self._is_tile and stated is types.Var)  # Its older name.
        if isinstance(value, BufferLoad) and value.buffer in self.builder.scalars:
            return value.buffer if is_reference or not self._is_tile else self.builder.let(name, value)
        if isinstance(value, BufferLoad) and is_reference:
            indices = (index if index.is_pure else self.builder.let("index", index) for index in value.indices)
            return ElementReference(value.copy(indices=tuple(indices)))
        if not (self._is_tile and isinstance(value, Expr)) or value.is_pure:
            return value
        # TileLang passes by value. An element that the macro does not assign may be a corner or a barrier instead.
        stores = (part for part in ast.walk(self.python.definition.node) if isinstance(part, ast.Subscript))
        stored = [ast.unparse(each.value) for each in stores if isinstance(each.ctx, ast.Store)]
        written = [arguments.get(each, self.names.outer.get(each)) for each in stored]
        is_stale = any(load.buffer is buffer for load in walk(value, BufferLoad) for buffer in written)
        return self.builder.let(name, value) if is_stale or not isinstance(value, BufferLoad) else value

    def _functiondef(self, node: ast.FunctionDef) -> None:
        decorators = [self.evaluator.evaluate(each) for each in node.decorator_list]
        function: Any = NestedFunction(self, node)
        for decorator in reversed(decorators):
            function = decorator(function)
        self.assigner.assign([ast.Name(node.name)], function)

    def _nonlocal(self, node: ast.Nonlocal) -> None:
        if missing := [name for name in node.names if not self.names.find(name)]:
            raise TirError(f"`{missing[0]}` is captured from the enclosing Python, and cannot be assigned")

    def _by_python(self, node: ast.stmt) -> None:
        if not isinstance(node, _PYTHON_STATEMENTS):
            raise TirError(f"script has no `{ast.unparse(node).split()[0].rstrip(':')}` statement")
        if isinstance(node, ast.Raise) and self.builder.is_conditional and not self._is_tile:
            raise TirError("script has no `raise` at run time", hint='write `assert condition, "message"`')
        before = self.evaluator.mentioned_in(node)
        after, module = dict(before), {key: self.names.outer.get(key) for key in ("__name__", "__package__")}
        exec(compile(ast.Module([node], []), self.source.name, "exec"), module | before, after)
        for name in before.keys() - after.keys():
            self.names.scopes[-1].pop(name, None)
        for name, value in after.items():
            if name not in before or before[name] is not value:
                self.assigner.assign([ast.Name(name)], value)

    def _pass(self, node: ast.Pass) -> None:
        if isinstance(scope := self.builder.scopes[-1], BlockScope):
            scope.has_statements = True

    def _flat(self, value: Any) -> Any:
        """Open a scope without `with`, as TVM's concise scoping does, and return what it binds. Other values pass."""
        if not isinstance(value, Scope):
            return value
        if self._is_tile and value.usage == "for" and len(value.value) == 1:  # As `tx = T.thread_binding(...)`.
            value.usage, value.value = "either", value.value[0]
        if value.usage != "either":
            raise TirError(f"{value.name} needs a body", hint=f"write it in a `{value.usage}` statement")
        self.builder.open(value)
        return value.value

    def _expr(self, node: ast.Expr) -> None:
        value = self.evaluator.evaluate(node.value)
        if isinstance(value, Scope):
            self._flat(value)
        elif isinstance(node.value, ast.Compare):
            raise TirError("this comparison does nothing", hint="assign with `=`, or check with `assert`")
        elif not isinstance(value, Node) and (self._is_tile or isinstance(node.value, ast.Call)):
            return  # What a Python call returns is dropped, as that of `pop`.
        elif not (value is None or value is ... or isinstance(value, str) or getattr(value, "name", None) == ""):
            evaluate(value)

    def _assign(self, node: ast.Assign) -> None:
        self.assigner.assign(node.targets, self._flat(self.evaluator.evaluate(node.value)))

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value is None and isinstance(node.target, ast.Name) and self.annotate(node.target.id, node.annotation):
            return
        if node.value is None or not isinstance(node.target, ast.Name):
            raise TirError(
                "an annotation needs a name and a value",
                hint="write `x: T.int32 = 0`, or declare a size with `n = T.int32()`",
            )
        value = self.evaluator.evaluate(node.value)
        if isinstance(value, Scope) or getattr(value, "name", None) == "":
            self.assigner.assign([node.target], self._flat(value))
        else:
            annotation = self.evaluator.unquoted(self.evaluator.evaluate(node.annotation), node.annotation)
            self.assigner.assign_annotated(node.target.id, annotation, value)

    def annotate(self, name: str, node: ast.expr) -> bool:
        """Carry out `name: node`, which gives a `T.handle` parameter its buffer, and say whether it was allowed."""
        known = self.names.find(name)
        if not (known and isinstance(known.value, Var) and known.value.dtype.is_handle):
            return self._is_tile
        if not isinstance(stated := self.evaluator.evaluate(node), Buffer):
            return self._is_tile
        self.assigner.declare(name, match_buffer(known.value, stated.shape, stated.dtype, strides=stated.strides))
        return True

    def _augassign(self, node: ast.AugAssign) -> None:
        self.assigner.update(node)

    def _if(self, node: ast.If) -> None:
        test = self.evaluator.test(node.test)
        if not is_symbolic(test):
            self._each(node.body if test else node.orelse)
            return
        with self.at(node.test):
            branch = If(ops.truth(test), seq()).at(span_of(node, self.source))
        bound: list[dict[str, Binding]] = []
        then_body, else_body = self._body("an `if`", node.body, bound), self._body("an `else`", node.orelse, bound)
        self.builder.emit(branch.replace(then_body=then_body, else_body=else_body))
        self.assigner.leave(bound, is_conditional=True)

    def _while(self, node: ast.While) -> None:
        if self._is_tile and not isinstance(node.test, ast.Constant) and self._is_python(node.test):
            self._python_loop(node, self._while_true(node.test))
            return
        self._refuse_else(node)
        with self.at(node.test):
            with self.builder.gathering(Scope("a `while`")) as stmts:
                loop = While(ops.truth(self.evaluator.expression(node.test)), seq()).at(span_of(node, self.source))
            if stmts:
                raise TirError("the condition of a `while` cannot emit statements", hint="compute it in the body")
        bound: list[dict[str, Binding]] = []
        self._loops.append(None)
        self.builder.emit(loop.replace(body=self._body("a loop", node.body, bound)))
        self._loops.pop()
        self.assigner.leave(bound, is_conditional=True)

    def _is_python(self, test: ast.expr) -> bool:
        """Going by its names, since evaluating it could change what the loop is to count."""
        values = self.evaluator.mentioned_in(test).values()
        return not any(isinstance(value, Node | ElementReference) or inspect.ismodule(value) for value in values)

    def _while_true(self, test: ast.expr) -> Iterator[None]:
        while value := self.evaluator.test(test):
            yield value

    def _python_loop(self, node: ast.For | ast.While, items: Iterable[Any]) -> None:
        """A loop that Python runs, so that its body is pasted for each item."""
        self._loops.append(len(self.builder.scopes))
        last = None
        for count, item in enumerate(items):
            if count > MAX_NODES:
                raise TirError(f"this loop over Python values has not ended after {MAX_NODES:,} iterations")
            if isinstance(node, ast.For):
                with self.at(node.target):
                    self.assigner.declare_all(node.target, item, is_pasted=True)
            self._each(node.body)
            last, self._jump = self._jump, self._jump if isinstance(self._jump, ast.Return) else None
            if isinstance(last, ast.Break | ast.Return):
                break
        self._loops.pop()
        if not isinstance(last, ast.Break | ast.Return):
            self._each(node.orelse)

    def _for(self, node: ast.For) -> None:
        with self.at(node.iter):
            if isinstance(node.iter, ast.Call) and self.evaluator.evaluate(node.iter.func) is range:
                args, keywords = self.evaluator.items(node.iter.args), self.evaluator.keywords(node.iter)
                if not 1 <= len(args) <= 3:
                    raise TirError(f"range takes one to three values, not {len(args)}")
                start, stop, step = (*args, None, None)[:3]
                loops = serial(start, stop, **{"step": step, **keywords})
            else:
                loops = self.evaluator.evaluate(node.iter)
            is_python = isinstance(loops, Iterable) and not isinstance(loops, Scope | Node)
            if not (is_python or (isinstance(loops, Scope) and loops.usage == "for")):
                hint = "loop over range, T.grid, T.serial, T.parallel, T.vectorized, T.unroll or T.thread_binding"
                raise TirError(f"cannot loop over `{ast.unparse(node.iter)}`", hint=hint)
        if is_python:
            self._python_loop(node, self.evaluator.snapshot_items(loops))
            return
        self._refuse_else(node)
        self.builder.open(loops)
        self._loops.append(None)
        with self.names.scope() as bound:
            is_single = isinstance(node.target, ast.Name) and len(loops.value) == 1
            with self.at(node.target):
                self.assigner.declare_all(node.target, loops.value[0] if is_single else loops.value)
            self.statements(node.body)
        self._loops.pop()
        self.builder.close()
        self.assigner.leave([bound], is_conditional=True)

    def _refuse_else(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            raise TirError("a loop in script has no `else`")

    def _with(self, node: ast.With) -> None:
        depth = len(self.builder.scopes)
        with self.names.scope() as bound:
            for item in node.items:
                with self.at(item.context_expr):
                    count = len(self.builder.scopes[-1].stmts)
                    value = self.evaluator.evaluate(item.context_expr)
                    if isinstance(value, Scope):
                        value = value.__enter__()
                    elif len(self.builder.scopes[-1].stmts) == count:
                        raise TirError(f"`{ast.unparse(item.context_expr)}` opens no scope")
                    if item.optional_vars is not None:
                        self.assigner.declare_all(item.optional_vars, value)
            self.statements(node.body)
        self.builder.close_to(depth)
        self.assigner.leave([bound], is_conditional=False)

    def _assert(self, node: ast.Assert) -> None:
        if isinstance(node.test, ast.Tuple):
            raise TirError("an assertion of a tuple never fails", hint='leave out the brackets: assert x, "message"')
        condition = self.evaluator.test(node.test)
        if not is_symbolic(condition):
            condition = bool(condition)
            if self._is_tile or (self.names.dialect is Dialect.JIT and not self.builder.is_conditional):
                if not condition:
                    raise TirError("assertion failed" + (f": {self.evaluator.evaluate(node.msg)}" if node.msg else ""))
                return
        Assert(condition, "" if node.msg is None else self.evaluator.evaluate(node.msg))

    def _return(self, node: ast.Return) -> None:
        value = None if node.value is None else self.evaluator.evaluate(node.value)
        is_pythons = self._is_inlined or self.builder.call_site is not None
        if (is_pythons or (self._is_tile and value is None)) and not self._is_conditional_since(self._depth):
            self.result, self._jump = value, node
        elif self._is_inlined:
            message = "a macro cannot return from a loop or a branch that is decided at run time"
            raise TirError(message, hint="assign the value to a variable. T.ret(...) leaves the function")
        elif is_pythons and value is not None:
            raise TirError("what a jit function returns cannot be decided at run time", hint="store it in an output")
        else:
            self.builder.emit(value if isinstance(value, Return) else ret(value))

    def _break(self, node: ast.Break | ast.Continue) -> None:
        if not self._loops or (depth := self._loops[-1]) is None:
            self.builder.emit(Break() if isinstance(node, ast.Break) else Continue())
        elif self._is_conditional_since(depth):
            raise TirError("a loop over Python values cannot be left at run time", hint="loop over a range")
        else:
            self._jump = node

    _continue = _break


class NestedFunction:
    """A `def` in a body. It is a macro that also sees the names of the scopes around it."""

    def __init__(self, enclosing: StatementParser, node: ast.FunctionDef) -> None:
        self._builder, self._python = enclosing.builder, enclosing.python.nested(node)
        self._names, self._scopes = enclosing.names, list(enclosing.names.scopes)
        self.__signature__ = enclosing.evaluator.signature(node)
        declarations = [each for each, _ in own_statements(node) if type(each) is ast.Nonlocal]
        self._nonlocals = [name for each in declarations for name in each.names]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        bound = self.__signature__.bind(*args, **keywords)
        bound.apply_defaults()
        assigned = self._python.assignments
        scopes = [{name: each for name, each in scope.items() if name not in assigned} for scope in self._scopes]
        names = Names(self._names.outer, scopes, self._names.dialect)
        owners = {name: scope for scope in self._scopes for name in self._nonlocals if name in scope}
        for name, scope in owners.items():
            names.bind(name, scope[name])
        result = StatementParser(self._builder, self._python, names).inline(bound.arguments)
        for name, scope in owners.items():
            scope[name] = names.scopes[-1][name]
        return result
