"""Evaluating the expressions of a script. Python values are computed, and the rest become IR."""

import ast
import contextlib
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tir.arith import Analyzer
from tir.errors import Source, TirError, did_you_mean
from tir.ir import Buffer, BufferRegion, DType, Expr, IntImm, Node, Sub, Var, ops, walk
from tir.recursion import room_to_recurse, usual_limit
from tir.script import operators
from tir.script.builder import active_builder, current
from tir.script.diagnostics import argument_error, place, user_frames
from tir.script.language import printing
from tir.script.language.arithmetic import if_then_else
from tir.script.language.nodes import Conditional, Select
from tir.script.language.types import NamedType
from tir.script.names import Binding, Dialect, Names, Pinned, name_symbol
from tir.script.operators import is_symbolic
from tir.script.sequencing import Condition, check_evaluation_order
from tir.script.source import span_of

_LEVELS_PER_RENEWAL = 8


class Evaluator:
    def __init__(self, source: Source, names: Names) -> None:
        self.source, self.names = source, names
        self.operands: list[Any] = []  # Those of the current statement that wait for others to be evaluated.
        self._depth = 0

    def evaluate(self, node: ast.expr) -> Any:
        waiting, method = len(self.operands), getattr(self, f"_{type(node).__name__.lower()}", self._by_python)
        self._depth += 1
        try:
            # Any operation may run the user's Python, for which the frames of the operations around it do not count.
            if self._depth % _LEVELS_PER_RENEWAL == 0 or type(node) is ast.Call:
                with usual_limit:
                    value = method(node)
            else:
                value = method(node)
        except Exception as error:
            placed = place(error, span_of(node, self.source))
            raise placed from placed.__cause__
        finally:
            self._depth -= 1
        if isinstance(value, Node) and value.span is None:
            value.at(span_of(node, self.source))
        self.operands[waiting:] = [value]
        return value

    def expression(self, node: ast.expr) -> Expr:
        """The value of `node`, which must be a number or an expression."""
        value = self.evaluate(node)
        try:
            return ops.as_expr(value).at(span_of(node, self.source))
        except TirError as error:
            raise place(error, span_of(node, self.source)) from None

    def unquoted(self, annotation: Any, node: ast.expr) -> Any:
        """The value of the annotation `node`, which is evaluated once more if it is in quotes."""
        if type(annotation) is not str:
            return annotation
        quoted = ast.parse(annotation.strip(), mode="eval").body
        for part in ast.walk(quoted):
            ast.copy_location(part, node)
        return self.evaluate(quoted)

    def test(self, node: ast.expr) -> Any:
        """The value of a condition. Outside plain script, which must read back as printed, a constant is Python's."""
        value = self.evaluate(node)
        return value if self.names.dialect is Dialect.SCRIPT else operators.as_python(value)

    def owner(self, node: ast.expr) -> Any:
        """The value of what is subscripted. There, the name of a `T.alloc_var` means its buffer."""
        value, builder = self.evaluate(node), active_builder()
        if builder and isinstance(node, ast.Name) and getattr(value, "buffer", None) in builder.scalars:
            value = self.operands[-1] = value.buffer
        return value

    def key(self, owner: Any, node: ast.expr) -> Any:
        """The subscript `node` of `owner`. In the tile dialect, a provably negative index counts from the end."""
        key = self.evaluate(node)
        items = key if isinstance(key, tuple | list) else (key,)
        if self.names.dialect is not Dialect.TILE or not isinstance(owner, Buffer) or len(items) != len(owner.shape):
            return key
        return tuple(map(_from_the_start, items, owner.shape))

    def snapshot(self, value: Any) -> Any:
        """A variable with the value that an expression has now."""
        if not is_symbolic(value) or (isinstance(value, Var) and (not value.name or value.dtype.is_handle)):
            return value
        return current("prim_func").let("value", value)

    def snapshot_items(self, value: Any) -> Any:
        """As in Python, a list, a tuple or a dict that is given a name holds the values that its items have now."""
        if type(value) is dict:
            items = list(value.values())
            return value if (kept := self.snapshot_items(items)) is items else dict(zip(value, kept, strict=True))
        if type(value) in (list, tuple):
            kept = [self.snapshot_items(item) for item in value]
            return value if all(new is old for new, old in zip(kept, value, strict=True)) else type(value)(kept)
        if not isinstance(value, Expr) or value.dtype.is_handle or not value.dtype.bits:
            return value
        return self.snapshot(value) if self.may_change(value) else value

    def may_change(self, value: Expr) -> bool:
        lets = () if self.names.dialect is Dialect.TILE else current("prim_func").lets
        return not value.is_pure or any(var in lets for var in walk(value, Var))

    def _constant(self, node: ast.Constant) -> Any:
        return node.value

    def _name(self, node: ast.Name) -> Any:
        value = self.names.lookup(node.id)
        value = value.symbol if isinstance(value, Pinned) else value
        name_symbol(value, node.id)
        builder = active_builder()
        element = builder and builder.element_of(value)
        return value if element is None else element

    def _attribute(self, node: ast.Attribute) -> Any:
        owner, is_tile = self.evaluate(node.value), self.names.dialect is Dialect.TILE
        if is_tile and type(owner) is int and node.attr in ("value", "dtype", "astype"):
            owner = ops.as_expr(owner)  # In TileLang, a size such as `A.shape[0]` is a constant of the IR.
        try:
            value = getattr(owner, node.attr)
        except AttributeError:
            text = ast.unparse(node.value)
            hint = did_you_mean(node.attr, dir(owner), f"{text}.")
            raise TirError(f"`{text}` has no `{node.attr}`", hint=hint) from None
        return NamedType(value) if is_tile and isinstance(value, DType) else value

    def _subscript(self, node: ast.Subscript) -> Any:
        owner = self.owner(node.value)
        if isinstance(owner, Expr | BufferRegion):
            raise TirError(f"`{ast.unparse(node.value)}` is not a buffer", hint="index all axes at once, as in A[i, j]")
        item = operators.subscript(owner, self.key(owner, node.slice))
        return item if self.names.dialect is Dialect.SCRIPT else operators.as_python(item)  # As `A.shape[0]`.

    def _slice(self, node: ast.Slice) -> slice:
        return slice(*[part and self.evaluate(part) for part in (node.lower, node.upper, node.step)])

    def _binop(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        return operators.binary_operation(node.op, left, right, self.names.dialect)

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        return operators.UNARY_OPERATORS[type(node.op)](self.evaluate(node.operand))

    def _boolop(self, node: ast.BoolOp) -> Any:
        is_and = isinstance(node.op, ast.And)
        result = self.test(node.values[0])
        for operand in node.values[1:]:
            if is_symbolic(result):
                so_far = self._condition(result)
                value = so_far.evaluate_if(is_and, self.evaluate, operand)
                result = (ops.logical_and if is_and else ops.logical_or)(self._truth(so_far.value), self._truth(value))
            elif bool(result) == is_and:
                result = self.test(operand)
        return result

    def _truth(self, value: Any) -> Any:
        """Only the tile dialect takes an integer for an operand that is a condition."""
        return ops.truth(value) if self.names.dialect is Dialect.TILE else value

    def _condition(self, value: Any) -> Condition:
        """The operand that was evaluated last. It waits no longer, since a `Condition` keeps its place in the order."""
        self.operands.pop()
        return Condition(value)

    def _compare(self, node: ast.Compare) -> Any:
        left = self.evaluate(node.left)
        result: Any = True
        for op, operand in zip(node.ops, node.comparators, strict=True):
            if result is not True and isinstance(left, Expr) and left.has_effect:
                hint = "give it a name first"
                raise TirError("the middle of a chained comparison cannot have a side effect", hint=hint)
            if isinstance(operand, ast.Set) and isinstance(op, ast.In | ast.NotIn):
                operand = ast.copy_location(ast.Tuple(operand.elts, ast.Load()), operand)
            if is_symbolic(result):
                so_far = Condition(result)
                right = so_far.evaluate_if(True, self.evaluate, operand)
                result = ops.logical_and(so_far.value, operators.comparison(op, left, right, self.names.dialect))
            else:
                right = self.evaluate(operand)
                result = operators.comparison(op, left, right, self.names.dialect)
            if not is_symbolic(result) and len(node.ops) > 1 and not result:
                break
            left = right
        return result

    def _ifexp(self, node: ast.IfExp) -> Any:
        test = self.test(node.test)
        if not is_symbolic(test):
            return self.evaluate(node.body if test else node.orelse)
        return ops.if_then_else(*self._choice(ops.truth(test), node.body, node.orelse))

    def _choice(self, test: Any, if_true: ast.expr, if_false: ast.expr) -> list[Any]:
        condition, values = self._condition(test), []
        for is_true, side in ((True, if_true), (False, if_false)):
            values.append(condition.evaluate_if(is_true, self.evaluate, side))
            self.operands.pop()  # The other side never runs after it.
        return [condition.value, *values]

    def _call(self, node: ast.Call) -> Any:
        earlier = len(self.operands)
        function = self.evaluate(node.func)
        if function is print or getattr(function, "__wrapped__", function) is printing.print:
            self._refuse_formatting(node)
        is_choice = function is if_then_else or function is Select or function is Conditional
        if is_choice and len(node.args) == 3 and not any(isinstance(arg, ast.Starred) for arg in node.args):
            args = self._choice(self._truth(self.evaluate(node.args[0])), *node.args[1:])
        else:
            args = self.items(node.args)
        keywords = self.keywords(node)
        builder = active_builder()
        if operators.is_builtin(function):
            # TileLang keeps the expression itself, which may be wanted as a place.
            if builder and operators.keeps_arguments(function) and self.names.dialect is not Dialect.TILE:
                args, keywords = self.snapshot_items([args, keywords])
            return operators.call_builtin(function, args, keywords)
        stmts = builder.scopes[-1].stmts if builder else []
        count = len(stmts)
        try:
            result = function(*args, **keywords)
        except (TypeError, ValueError, AttributeError) as error:
            if user_frames(error.__traceback__) or not callable(function):
                raise
            raise argument_error(ast.unparse(node.func), function, args, keywords, error) from None
        if builder and len(stmts) > count and earlier:
            with room_to_recurse:
                check_evaluation_order(builder, stmts[count:], self.operands[:earlier], ast.unparse(node.func))
        return result

    def _refuse_formatting(self, call: ast.Call) -> None:
        values = []
        for operand in (each for part in ast.walk(call) for each in operators.formatted_operands(part)):
            with contextlib.suppress(Exception):  # It may need a comprehension's names. A real error comes again.
                values.append(self._by_python(operand))
        operators.refuse_printing(values)

    def keywords(self, node: ast.Call) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            keywords.update(value if keyword.arg is None else {keyword.arg: value})
        return keywords

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += self.evaluate(node.value) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return items

    def _tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.items(node.elts))

    def _list(self, node: ast.List) -> list[Any]:
        return self.items(node.elts)

    def _dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result.update(self.evaluate(value) if key is None else {self.evaluate(key): self.evaluate(value)})
        return result

    def signature(self, node: ast.Lambda | ast.FunctionDef) -> inspect.Signature:
        """With its defaults evaluated here and now, as Python does."""
        shell = ast.copy_location(ast.Lambda(node.args, ast.copy_location(ast.Constant(None), node)), node)
        return inspect.signature(self._by_python(shell))

    def _lambda(self, node: ast.Lambda) -> Callable[..., Any]:
        signature = self.signature(node)
        outer, scopes, dialect = self.names.outer, list(self.names.scopes), self.names.dialect

        def function(*args: Any, **keywords: Any) -> Any:
            bound = signature.bind(*args, **keywords)
            bound.apply_defaults()
            builder = active_builder()
            for name, value in bound.arguments.items():
                if builder and isinstance(value, Var):
                    builder.pin(value, name, outer.get(name))
            parameters = {name: Binding(value) for name, value in bound.arguments.items()}
            with room_to_recurse, usual_limit:
                return Evaluator(self.source, Names(outer, [*scopes, parameters], dialect)).evaluate(node.body)

        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    def _listcomp(self, node: ast.ListComp | ast.GeneratorExp) -> list[Any]:
        with self.names.scope(is_statement=False):
            return [self.evaluate(node.elt) for _ in self._iterate(node.generators)]

    _generatorexp = _listcomp

    def _dictcomp(self, node: ast.DictComp) -> dict[Any, Any]:
        with self.names.scope(is_statement=False):
            return {self.evaluate(node.key): self.evaluate(node.value) for _ in self._iterate(node.generators)}

    def _iterate(self, generators: Sequence[ast.comprehension]) -> Iterator[None]:
        if not generators:
            yield
            return
        for item in self.evaluate(generators[0].iter):
            for target, value in unpack(generators[0].target, item):
                self.names.bind(ast.unparse(target), Binding(value))
            if all(self.test(test) for test in generators[0].ifs):
                yield from self._iterate(generators[1:])

    def _namedexpr(self, node: ast.NamedExpr) -> Any:
        raise TirError("script has no `:=`", hint="assign on a line of its own")

    def _by_python(self, node: ast.expr) -> Any:
        """Syntax that never makes IR itself, such as an f-string."""
        return eval(compile(ast.Expression(node), self.source.name, "eval"), self.mentioned_in(node))

    def mentioned_in(self, node: ast.AST) -> dict[str, Any]:
        """The values of the names in `node`, for Python to run it with."""
        own = [{name: binding.value for name, binding in scope.items()} for scope in reversed(self.names.scopes)]
        visible = ChainMap(*own, self.names.outer)  # type: ignore[arg-type]
        names = (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
        return {name: visible[name] for name in names if name in visible}


def _from_the_start(index: Any, size: Expr) -> Any:
    if isinstance(index, slice):
        return slice(_from_the_start(index.start, size), _from_the_start(index.stop, size), index.step)
    return size + index if _is_negative(index) else index


def _is_negative(index: Any) -> bool:
    builder = active_builder()
    if not (builder and isinstance(index, Expr) and index.dtype.is_signed):
        return isinstance(index, int) and index < 0
    if not index.contains(Sub) and all(constant.value >= 0 for constant in walk(index, IntImm)):
        return False
    analyzer = Analyzer()
    for var in dict.fromkeys(walk(index, Var)):
        if known := builder.loop_ranges.get(var):
            analyzer.bind_range(var, known.start, known.start + known.extent)
    return analyzer.can_prove(index < 0)


def unpack(target: ast.expr, value: Any) -> list[tuple[ast.expr, Any]]:
    """The single targets of an assignment, each with its value."""
    if not isinstance(target, ast.Tuple | ast.List):
        return [(target, value)]
    if is_symbolic(value) and len(target.elts) == 1:
        value = [value]
    if is_symbolic(value) or not hasattr(value, "__iter__"):
        raise TirError(f"there are {len(target.elts)} names here, but only one value")
    values, targets = list(value), list(target.elts)
    for position, each in enumerate(targets):
        end = len(values) - (len(targets) - position - 1)
        if isinstance(each, ast.Starred) and end >= position:
            targets[position] = each.value
            values[position:end] = [values[position:end]]
    if len(values) != len(targets):
        raise TirError(f"there are {len(targets)} names here, but the number of values is {len(values)}")
    return [pair for each, item in zip(targets, values, strict=True) for pair in unpack(each, item)]
