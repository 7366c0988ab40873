"""The state of the function that is being parsed. The statement-like names under `T` act on it."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tir.analysis.symbols import defined_symbols, free_symbols
from tir.errors import Span, TirError
from tir.ir import (
    VOID, Allocate, Bind, Block, BlockAxis, Buffer, BufferLoad, BufferRegion, DeclBuffer, DType, Expr, LaunchThread,
    MatchBuffer, Range, Reducer, Seq, Stmt, Storage, Symbol, ThreadAxis, Var, ops, seq, substitute, walk,
)  # fmt: skip
from tir.ir.expr import parsing
from tir.ir.literals import Literals, remembering
from tir.ir.node import MAX_NODES, too_large
from tir.recursion import room_to_recurse
from tir.script.call_site import CallSite
from tir.script.names import ElementReference, Names, Pinned, name_symbol
from tir.script.variables import Variables

# A block that leaves out `T.reads` or `T.writes` carries this annotation until the function is complete.
MISSING_REGIONS = "tir.missing_regions"


@dataclass
class Scope:
    """A statement that waits for its body, which the parser gathers in `stmts`."""

    name: str  # For errors.
    wrap: Callable[[Seq], Stmt] = seq
    value: Any = None  # What `as`, `=` or `for` gives a name to.
    usage: str = "with"  # "for", "with", or "either" if it may also take the rest of the enclosing body.
    reducer: Reducer | None = None
    is_parallel: bool = False  # Of `T.Parallel`.
    stmts: list[Stmt] = field(default_factory=list)
    span: Span | None = None
    is_branch: bool = False

    @property
    def is_conditional(self) -> bool:
        """Whether it is known only at run time how often the body runs."""
        return self.usage == "for" or self.is_branch

    def open_in(self, around: "Scope") -> None:
        """It is about to be opened, directly in `around`."""

    def __enter__(self) -> Any:
        """A Python helper opens any scope with `with`, a loop too."""
        current(self.name.removeprefix("T.")).open(self)
        return self.value[0] if self.usage == "for" and len(self.value) == 1 else self.value

    def __exit__(self, error_type: type | None, *details: object) -> None:
        builder = current(self.name)
        while error_type is None and any(scope is self for scope in builder.scopes):
            builder.close()

    def __iter__(self) -> Iterator[Any]:
        hint = "write `with T.serial(n) as i:` there, or make the helper a T.macro"
        raise TirError("a `for` in a Python helper cannot build a loop of the program", hint=hint)


@dataclass
class BlockScope(Scope):
    """A block, or the function's body, which becomes the root block if it needs one."""

    axes: list[BlockAxis] = field(default_factory=list)
    predicate: Expr | None = None
    buffers: list[Allocate | MatchBuffer] = field(default_factory=list)
    reads: tuple[BufferRegion, ...] | None = None
    writes: tuple[BufferRegion, ...] | None = None
    init: Seq | None = None
    annotations: dict[str, Any] = field(default_factory=dict)
    has_statements: bool = False

    def make_block(self, name: str, body: Seq, mutable: Container[Var]) -> Block:
        regions = self.reads or (), self.writes or ()
        header = Block(name, tuple(self.axes), self.predicate, tuple(self.buffers), *regions, self.init, seq(), {})
        # All of these come before the body, so a let of the body that they mention is written out in them.
        needed = free_symbols(header) if body.contains(Bind) else []
        for stmt in reversed(body.stmts):
            if isinstance(stmt, Bind) and stmt.value.is_pure and stmt.var in dict.fromkeys(needed):
                if stmt.var in mutable:
                    _refuse_in_header(stmt, header.replace(reads=(), writes=()))
                header = substitute(header, {stmt.var: stmt.value})
                needed = free_symbols(header)
        stated = {"reads": self.reads, "writes": self.writes}
        missing = tuple(kind for kind in stated if stated[kind] is None or _needs_body(getattr(header, kind), body))
        annotations = self.annotations | ({MISSING_REGIONS: missing} if missing else {})
        return header.replace(body=body, annotations=dict(sorted(annotations.items())), **dict.fromkeys(missing, ()))


def _refuse_in_header(let: Bind, header: Block) -> None:
    """Only its first value could be written out there."""
    if let.var in dict.fromkeys(free_symbols(header)):
        raise TirError(
            f"`{let.var.name}` is assigned again, so the block's axes, T.where and T.init cannot use it",
            hint="they run before the block's body: give each value a name of its own",
        )


def _needs_body(regions: tuple[BufferRegion, ...], body: Seq) -> bool:
    """Whether the regions name a buffer or a value that exists only in the body, and so cannot stand before it."""
    if not regions or not body.contains(Bind, Storage, DeclBuffer, MatchBuffer, LaunchThread):
        return False
    inner = defined_symbols(body)
    return any(symbol in inner for region in regions for symbol in free_symbols(region))


class Builder:
    def __init__(self) -> None:
        self.root = BlockScope("a function", reads=(), writes=())
        self.scopes: list[Scope] = [self.root]
        self.span: Span | None = None  # Of the statement that is being parsed.
        self.params: list[Var] = []
        self.param_buffers: dict[Var, Buffer] = {}
        self.return_type: DType = VOID
        self.states_return_type = False
        self.attrs: dict[str, Any] = {}
        self.loop_ranges: dict[Expr, Range] = {}
        self.env_threads: dict[Var, ThreadAxis] = {}
        self.owners: dict[Var, Buffer] = {}  # The buffers that script knows only by their pointers.
        self.unplaced: dict[Buffer, bool] = {}  # Made by `T.Buffer`, and whether each was given a pointer.
        self.view_sources: dict[Buffer, BufferRegion] = {}  # Of the buffers that are matched to a region.
        self.declared: dict[Var, None] = {}  # Just made with a name of their own, as by `T.Var`.
        self.named_sizes: dict[str, Var] = {}
        self.lets: dict[Var, Expr] = {}
        self.literals = Literals(lambda: self.span)
        self.variables = Variables(self.literals)
        self.aliases: dict[Symbol, Symbol] = {}  # What each definition stands for in the end.
        self.caller_names = Names({})  # What a macro that is not hygienic sees.
        self.macro_depth = 0
        self.scalars: dict[Buffer, None] = {}  # Those of `T.alloc_var`, whose names stand for their one element.
        self.call_site: CallSite | None = None  # For an eager `tir.jit` function.
        self._node_count = 0

    @property
    def is_conditional(self) -> bool:
        return any(scope.is_conditional for scope in self.scopes)

    def emit(self, stmt: Stmt) -> None:
        # Macros could go on adding statements for ever before any node holds them all.
        self._node_count += stmt.node_count
        if self._node_count > MAX_NODES:
            raise too_large(self._node_count)
        scope = self.scopes[-1]
        for each in seq(stmt):
            scope.stmts.append(each.at(self.span))
            if isinstance(each, Bind):
                self.lets[each.var] = each.value
            if isinstance(scope, BlockScope):
                scope.has_statements = True

    def let(self, name: str, value: Any) -> Var:
        """A new variable that holds `value`, and has its type."""
        var = Var(name, ops.as_expr(value).dtype)
        self.emit(seq(self.variables.define(var, value)))
        return var

    def element_of(self, meaning: Any) -> BufferLoad | None:
        """The element that a name with this meaning stands for, if there is one."""
        if isinstance(meaning, ElementReference):
            return meaning.element.copy()
        is_scalar = isinstance(meaning, Buffer) and meaning in self.scalars
        return BufferLoad(meaning, (ops.as_expr(0),)) if is_scalar else None

    def depends_on_data(self, value: Expr) -> bool:
        """Whether it is made of more than constants, the sizes of buffers, and the indices of loops and threads."""
        seen, pending = set[Var](), [value]
        for expr in pending:
            fresh = [var for var in walk(expr, Var) if var not in seen and var not in self.variables.in_layouts]
            seen.update(fresh)
            is_free = any(var in self.variables.assigned_later or any(var is p for p in self.params) for var in fresh)
            if is_free or not expr.is_pure:
                return True
            pending += [self.lets[var] for var in fresh if var in self.lets]
        return False

    def with_frozen_layout(self, buffer: Buffer, is_parameter: bool) -> Buffer:
        """`buffer` with sizes that keep their present values, whatever is assigned to their names later."""
        scope, copies = self.scopes[-1], {}
        is_in_header = isinstance(scope, BlockScope) and not scope.has_statements
        for var in dict.fromkeys(var for size in buffer.layout for var in walk(size, Var)):
            copies[var], stmts = self.variables.freeze(var, is_parameter or (is_in_header and scope is self.root))
            if stmts and is_in_header and not any(axis.var is var for axis in getattr(scope, "axes", ())):
                self.scopes[-2].stmts += stmts  # The block's own buffers come before its body.
            else:
                self.emit(seq(stmts))
        shape, strides = (tuple(substitute(size, copies) for size in sizes) for sizes in (buffer.shape, buffer.strides))
        return buffer.replace(shape=shape, strides=strides, elem_offset=substitute(buffer.elem_offset, copies))

    def emit_buffer(self, stmt: Allocate | MatchBuffer) -> None:
        """A buffer at the top of a block belongs to the block. Anywhere else, it is defined where it stands."""
        scope = self.scopes[-1]
        if isinstance(scope, BlockScope) and not scope.has_statements:
            scope.buffers.append(stmt.at(self.span))
        else:
            self.emit(stmt)

    def pin(self, symbol: Symbol, name: str, meaning: Any) -> bool:
        """If `name`, under which `symbol` is being defined, means a pinned symbol, let that one stand for it."""
        if not (isinstance(meaning, Pinned) and type(meaning.symbol) is type(symbol)):
            return False
        name_symbol(meaning.symbol, name)
        self.aliases[symbol] = meaning.symbol
        if isinstance(symbol, Buffer) and isinstance(meaning.symbol, Buffer):
            self.aliases.setdefault(symbol.data, meaning.symbol.data)
        return True

    @contextmanager
    def gathering(self, scope: Scope) -> Iterator[list[Stmt]]:
        """Keep back the statements that are made meanwhile, for the caller to put somewhere."""
        depth = len(self.scopes)
        self.open(scope)
        yield scope.stmts
        self.close_to(depth + 1)
        self._pop()

    def open(self, scope: Scope) -> None:
        scope.open_in(self.scopes[-1])
        scope.span = self.span
        self.scopes.append(scope)

    def close(self) -> None:
        scope = self._pop()
        with room_to_recurse:
            self.emit(scope.wrap(seq(scope.stmts)))

    def close_to(self, depth: int) -> None:
        while len(self.scopes) > depth:
            self.close()

    def _pop(self) -> Scope:
        scope = self.scopes.pop()
        self.span = scope.span
        self._node_count -= sum(stmt.node_count for stmt in scope.stmts)
        return scope

    def block(self, user: str, may_be_root: bool = False) -> BlockScope:
        """The block that `T.<user>` describes: the innermost one, with no loop or branch in between."""
        scope = next(scope for scope in reversed(self.scopes) if scope.usage != "either")
        if not isinstance(scope, BlockScope) or (scope is self.root and not may_be_root):
            raise TirError(
                f"T.{user} belongs directly in a block, not in {scope.name}",
                hint='put it under `with T.block("name"):`',
            )
        return scope


_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


@contextmanager
def building() -> Iterator[Builder]:
    token = _current.set(builder := Builder())
    try:
        with parsing(), remembering(builder.literals):
            yield builder
    finally:
        _current.reset(token)


def active_builder() -> Builder | None:
    return _current.get()


def current(user: str) -> Builder:
    builder = _current.get()
    if builder is None:
        raise TirError(f"T.{user} can only be used in a function under @T.prim_func")
    return builder
