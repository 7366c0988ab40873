"""Finding the text and the syntax tree of a Python function, and the names that it can see."""

import ast
import builtins
import functools
import inspect
import itertools
import sys
import types
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from tir import forks
from tir.errors import Source, Span, TirError
from tir.recursion import usual_limit
from tir.script.loaded_text import loaded_text, no_source

# `from_source` leaves its `SourceTree` under this name among the globals of the text that it runs.
TREE_NAME = "__tir_source__"

_FILTERS_LOCK = forks.Lock()


Position: TypeAlias = tuple[int, int]  # A line and a column.


class FunctionSyntax(NamedTuple):
    node: ast.FunctionDef
    owner: ast.ClassDef | None


class SourceTree:
    """A file or a text, with its function definitions by their first line."""

    def __init__(self, source: Source, tree: ast.Module, check_well_formed: bool = True) -> None:
        self.source, self.check_well_formed = source, check_well_formed
        self.definitions: dict[int, FunctionSyntax] = {}
        pending: list[ast.AST] = [tree]
        while pending:
            parent = pending.pop()
            for child in ast.iter_child_nodes(parent):
                if isinstance(child, ast.FunctionDef):
                    first_line = min([child.lineno, *(each.lineno for each in child.decorator_list)])
                    owner = parent if isinstance(parent, ast.ClassDef) else None
                    self.definitions[first_line] = FunctionSyntax(child, owner)
                if not isinstance(child, ast.expr) and not is_decorated(child, "prim_func"):
                    pending.append(child)


def is_decorated(node: ast.AST | None, name: str) -> bool:
    for decorator in getattr(node, "decorator_list", ()):
        called = decorator.func if isinstance(decorator, ast.Call) else decorator
        if name in (getattr(called, "attr", None), getattr(called, "id", None)):
            return True
    return False


def span_of(node: ast.AST, source: Source) -> Span:
    line, start = node.lineno, node.col_offset  # type: ignore[attr-defined]
    return Span(source, line, start, node.end_col_offset if node.end_lineno == line else None)  # type: ignore[attr-defined]


@contextmanager
def without_warnings() -> Iterator[None]:
    """Python warns of much that is right in script. Two threads would each restore the other's filters."""
    with _FILTERS_LOCK, warnings.catch_warnings(action="ignore"):
        yield


def parse_python(text: str, source: Source) -> ast.Module:
    try:
        with without_warnings(), usual_limit:
            return ast.parse(text, source.name)
    except SyntaxError as error:
        raise syntax_error(error, source) from None
    except (RecursionError, MemoryError):
        hint = "split long expressions with `x = ...`, or write a loop"
        raise TirError("an expression is nested more deeply than the limit of Python's parser", hint=hint) from None
    except ValueError as error:
        raise TirError(f"this is not Python text: {error}") from None


def syntax_error(error: SyntaxError, source: Source) -> TirError:
    line = error.lineno or 1
    text = source.lines[line - 1] if line <= len(source.lines) else ""
    start = len(text[: max((error.offset or 1) - 1, 0)].encode(errors="replace"))
    return TirError(f"invalid Python: {error.msg}", Span(source, line, start, start + 1))


@functools.lru_cache(maxsize=8)
def _parse_file(name: str, text: str) -> SourceTree:
    source = Source(name, text.split("\n"))
    return SourceTree(source, parse_python(text, source))


class AssignmentSite(NamedTuple):
    position: Position
    within: tuple[ast.stmt, ...]  # The loops, branches and `with` statements around it.


class PythonFunction(NamedTuple):
    """A decorated function, as the parser needs it."""

    tree: SourceTree
    definition: FunctionSyntax
    names: Mapping[str, Any]  # What its free names meant when it was decorated.
    annotations: Mapping[str, Any]  # Those that Python has evaluated.
    assignments: Mapping[str, list[AssignmentSite]]  # For each name, its statements with `=` or `+=`, in order.

    def nested(self, node: ast.FunctionDef) -> "PythonFunction":
        """A function that is defined in this one's body."""
        return PythonFunction(self.tree, FunctionSyntax(node, None), self.names, {}, _assignments(node))


def inspect_function(func: Callable[..., Any], decorator: str) -> PythonFunction:
    if not isinstance(func, types.FunctionType) or func.__name__ == "<lambda>":
        given = "lambda" if isinstance(func, types.FunctionType) else type(func).__name__
        raise TirError(f"@T.{decorator} goes on a function made by `def`, not on a {given}")
    tree = func.__globals__.get(TREE_NAME)
    if tree is None:
        with without_warnings(), usual_limit:
            text = loaded_text(func)
        tree = _parse_file(func.__code__.co_filename, text)
    definition = tree.definitions.get(func.__code__.co_firstlineno)
    if definition is None or definition.node.name != func.__code__.co_name:
        raise no_source(func)
    try:
        annotations = {name: value for name, value in func.__annotations__.items() if type(value) is not str}
    except NameError:  # From Python 3.14, annotations are evaluated here, and may name other parameters.
        annotations = {}
    return PythonFunction(tree, definition, _visible_names(func), annotations, _assignments(definition.node))


def own_statements(function: ast.FunctionDef) -> Iterator[tuple[ast.stmt, tuple[ast.stmt, ...]]]:
    """Each statement with those around it, in order, but for the bodies of nested functions and classes."""
    pending: list[tuple[ast.stmt, tuple[ast.stmt, ...]]] = [(stmt, ()) for stmt in reversed(function.body)]
    while pending:
        stmt, within = pending.pop()
        yield stmt, within
        if hasattr(stmt, "body") and not isinstance(stmt, ast.FunctionDef | ast.ClassDef):
            within = (*within, stmt)
            pending += ((each, within) for each in reversed([*stmt.body, *getattr(stmt, "orelse", ())]))


def is_seen_outside_its_suite(function: ast.FunctionDef, name: str, assignment: AssignmentSite) -> bool:
    """Whether a statement after the suite of the assignment, or a later iteration of a loop, may read its value."""
    for around, stmt in itertools.pairwise((function, *assignment.within)):
        suite = next(each for each in _suites(around) if stmt in each)
        again = stmt.body if isinstance(stmt, ast.For) else [stmt] if isinstance(stmt, ast.While) else []
        if _reads_first(suite[suite.index(stmt) + 1 :], name) or _reads_first(again, name):
            return True
    nested = (stmt for stmt, _ in own_statements(function) if isinstance(stmt, ast.FunctionDef))
    return any(_reads_first(each.body, name) for each in nested)


def _suites(stmt: ast.stmt) -> list[list[ast.stmt]]:
    return [getattr(stmt, field, []) for field in ("body", "orelse")]


def _reads_first(suite: Sequence[ast.stmt], name: str) -> bool:
    """Whether `name` may be read here before it is assigned."""
    for stmt in suite:
        header = (child for child in ast.iter_child_nodes(stmt) if not isinstance(child, ast.stmt))
        parts = (part for child in header for part in ast.walk(child))
        uses = {type(part.ctx) for part in parts if isinstance(part, ast.Name) and part.id == name}
        if ast.Load in uses or (uses and isinstance(stmt, ast.AugAssign)):
            return True
        if uses and isinstance(stmt, ast.Assign | ast.AnnAssign):
            return False
        if not uses and any(_reads_first(each, name) for each in _suites(stmt)):
            return True
    return False


def _assignments(function: ast.FunctionDef) -> dict[str, list[AssignmentSite]]:
    found: dict[str, list[AssignmentSite]] = {}
    for stmt, within in own_statements(function):
        if isinstance(stmt, ast.FunctionDef):  # It may be called until the end.
            for name in (name for part in ast.walk(stmt) if isinstance(part, ast.Nonlocal) for name in part.names):
                found.setdefault(name, []).append(AssignmentSite((sys.maxsize, 0), (stmt,)))
        elif isinstance(stmt, ast.Assign | ast.AugAssign):
            targets = stmt.targets if isinstance(stmt, ast.Assign) else [stmt.target]
            for part in (part for target in targets if type(target) is not ast.Subscript for part in ast.walk(target)):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    found.setdefault(part.id, []).append(AssignmentSite((stmt.lineno, stmt.col_offset), within))
    return found


def _visible_names(func: types.FunctionType) -> Mapping[str, Any]:
    closure: dict[str, Any] = {}
    later: dict[str, types.CellType] = {}
    for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
        try:
            closure[name] = cell.cell_contents
        except ValueError:  # Not assigned yet, as the name of the class that is being defined.
            later[name] = cell
    # A name that only an annotation mentions is in no closure, but the frames that define the function have it.
    functions: list[dict[str, Any]] = []
    classes: list[dict[str, Any]] = []
    code, frame = func.__code__, sys._getframe().f_back
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            code = frame.f_code
            if frame.f_locals is not func.__globals__:
                (functions if code.co_flags & inspect.CO_OPTIMIZED else classes).append(dict(frame.f_locals))
        frame = frame.f_back
    return ChainMap(closure, *functions, _Cells(later), func.__globals__, *classes, vars(builtins))  # type: ignore[arg-type]


class _Cells(Mapping[str, Any]):
    """Variables of an enclosing function, which count once it has assigned them: one macro may call a later one."""

    def __init__(self, cells: Mapping[str, types.CellType]) -> None:
        self._cells = cells

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
