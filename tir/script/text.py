"""Reading script from text."""

import __future__

import ast
import codecs
import copy
import re
import sys
import tokenize
import traceback
from collections.abc import Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from tir.errors import Source, Span, TirError
from tir.ir import IRModule, PrimFunc
from tir.script import module
from tir.script import namespace as language
from tir.script.diagnostics import place
from tir.script.source import TREE_NAME, SourceTree, is_decorated, parse_python, syntax_error, without_warnings

_NAME, _MODULE = "<script>", "__script__"
_LINE_END = re.compile(r"\r\n|\r|\n")
_MAX_TEXT_LENGTH = 1 << 24  # Python's parser needs about 100 bytes of memory for each character.


class _TvmScript:
    """What `tvm.script` means in a text that was written for TVM."""

    tir = tirx = T = language
    ir = I = module  # noqa: E741
    ir_module = staticmethod(module.ir_module)


class _Tvm:
    """What `tvm` means there. `tvm.ir.Op.get(name)` stands for the name, which is all that `T.Call` needs."""

    script = _TvmScript
    tir = tirx = language
    ir = SimpleNamespace(Op=SimpleNamespace(get=str), Range=language.Range)
    target = SimpleNamespace(Target=language.target)


def from_source(
    text: str, extra_vars: Mapping[str, Any] | None = None, check_well_formed: bool = True, s_tir: bool = False
) -> Any:
    """The last PrimFunc or IRModule that `text` defines.

    `T` and `I` need no import, and `extra_vars` gives more names. Script text is Python: what stands outside its
    functions is run, and so are the helpers that they call, so trust it as you would any Python file.
    """
    __tracebackhide__ = True
    try:
        return [*programs_in(text, _NAME, extra_vars or {}, check_well_formed).values()][-1]
    except TirError as error:
        raise error.with_traceback(None) from error.__cause__


def programs_in(
    text: str | bytes, file: str, extra_vars: Mapping[str, Any], check_well_formed: bool = True
) -> dict[str, PrimFunc | IRModule]:
    """Run `text`, which errors call `file`, and give what its top level defines, in order. There is at least one."""
    source = _as_source(text, file)
    tree = _parse(source)
    namespace = {"T": language, "I": module, "tvm": _Tvm, **extra_vars}
    namespace |= {"__name__": _MODULE, TREE_NAME: SourceTree(source, tree, check_well_formed)}
    _run(tree, source, namespace)
    programs: dict[str, PrimFunc | IRModule] = {}
    for name in _bound_names(tree):
        if isinstance(found := namespace.get(name), PrimFunc | IRModule):
            programs.pop(name, None)
            programs[name] = found
    if not programs:
        names = [name for name in _bound_names(tree) if hasattr(namespace.get(name), "get_tir")]
        hint = f"give the jit function its arguments, as in `main = {names[-1]}.get_tir(...)`" if names else None
        raise TirError("the text defines no function under @T.prim_func and no class under @I.ir_module", hint=hint)
    return programs


def _as_source(text: str | bytes, file: str) -> Source:
    if isinstance(text, bytes):
        text = _decoded(text, file)
    if not isinstance(text, str):
        hint = "decorate a function with @T.prim_func"
        raise TirError(f"from_source takes text, not a {type(text).__name__}", hint=hint)
    if len(text) > _MAX_TEXT_LENGTH:
        message = f"the text is too long: it has {len(text):,} characters, and the limit is {_MAX_TEXT_LENGTH:,}"
        raise TirError(message, hint="pass large tables as arguments, or through `extra_vars`")
    return Source(file, _LINE_END.split(text.removeprefix("\ufeff")))


def _decoded(data: bytes, file: str) -> str:
    """As a `coding:` line says, or else as UTF-8, with any bytes in comments. PowerShell writes UTF-16."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    head = (line.decode("ascii", errors="ignore").encode() for line in data.splitlines(keepends=True))
    try:
        encoding, _ = tokenize.detect_encoding(head.__next__)
        return data.decode(encoding, errors="replace")
    except (SyntaxError, LookupError, UnicodeError) as error:
        raise TirError(f"cannot read {file} as its `coding:` line says: {error}") from None


def _run(tree: ast.Module, source: Source, namespace: dict[str, Any]) -> None:
    sys.modules.setdefault(_MODULE, ModuleType(_MODULE))  # `dataclass` looks up the module of a class.
    statements = [_to_run(stmt) for stmt in tree.body if not _import_from_tvm(stmt, namespace)]
    try:
        with without_warnings():
            code = compile(ast.Module(statements, []), source.name, "exec", _future_flags(tree), dont_inherit=True)
        exec(code, namespace)
    except Exception as error:
        if isinstance(error, TirError) and (error.span or error.is_placed or "\n" in error.message):
            raise
        if isinstance(error, SyntaxError) and error.filename == source.name:
            raise syntax_error(error, source) from None
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == source.name]
        raise place(error, Span(source, lines[-1] if lines else 1, 0, None)) from None


def _bound_names(node: ast.AST) -> Iterator[str]:
    """The globals that `node` defines or assigns, in the order of the text. An import does neither."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child.name
        elif isinstance(child, ast.Assign | ast.AnnAssign):
            targets = child.targets if isinstance(child, ast.Assign) else [child.target]
            names = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))
        elif not isinstance(child, ast.expr):
            yield from _bound_names(child)


def _parse(source: Source) -> ast.Module:
    """Parse text that may be indented as a whole, and keep every line and column where it is."""
    text = "\n".join(source.lines) + "\n"
    first = next((line for line in source.lines if line.strip() and not line.lstrip().startswith("#")), "")
    if not first.rpartition("\f")[2].startswith((" ", "\t")):  # A form feed starts the count of columns again.
        return parse_python(text, source)
    try:
        tree = parse_python("if 1:\n" + text, source)
    except TirError as error:
        error.span = error.span and error.span._replace(line=error.span.line - 1)
        raise
    ast.increment_lineno(tree, -1)
    assert isinstance(tree.body[0], ast.If)
    return ast.Module(tree.body[0].body + tree.body[1:], [])


def _future_flags(tree: ast.Module) -> int:
    imports = [stmt for stmt in tree.body if isinstance(stmt, ast.ImportFrom) and stmt.module == "__future__"]
    is_postponed = any(alias.name == "annotations" for stmt in imports for alias in stmt.names)
    return __future__.annotations.compiler_flag * is_postponed


def _to_run(stmt: ast.stmt) -> ast.stmt:
    """A definition without what only the parser reads. Python could not compile all that script can say."""
    if isinstance(stmt, ast.ClassDef):
        stmt = copy.copy(stmt)
        stmt.body = [_to_run(member) for member in stmt.body]
    elif isinstance(stmt, ast.FunctionDef) and is_decorated(stmt, "prim_func"):
        stmt = copy.copy(stmt)
        stmt.args, stmt.returns = ast.arguments([], [], None, [], [], None, []), None
        stmt.body = [ast.copy_location(ast.Pass(), stmt)]
    return stmt


def _import_from_tvm(stmt: ast.stmt, namespace: dict[str, Any]) -> bool:
    """Carry out an import of TVM's script names with ours, and say whether `stmt` was one."""
    paths: list[tuple[str, str | None]]
    if isinstance(stmt, ast.ImportFrom):
        if stmt.module == "__future__":
            return True
        paths = [(f"{stmt.module}.{alias.name}", alias.asname or alias.name) for alias in stmt.names]
    elif isinstance(stmt, ast.Import):
        paths = [(alias.name, alias.asname) for alias in stmt.names]
    else:
        return False
    if not all(path.split(".")[0] == "tvm" for path, _ in paths):
        return False
    for path, name in paths:
        found: Any = _Tvm
        for part in path.split(".")[1:]:
            found = getattr(found, part, None)
        if name and found is not None:
            namespace[name] = found
    return True
