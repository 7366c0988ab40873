"""The end of parsing a function: the rewrites that need all of its body."""

from collections.abc import Iterable, Mapping
from typing import Any

from tir.analysis.regions import block_regions
from tir.analysis.symbols import defined_symbols
from tir.ir import (
    Bind, Block, Buffer, BufferLoad, BufferStore, For, LaunchThread, MatchBuffer, PrimFunc, Rewriter, Seq, Stmt, Symbol,
    Var, allocate, rewrite, seq, walk,
)  # fmt: skip
from tir.ir.function import as_attribute
from tir.ir.printer import needs_root_block
from tir.ir.traversal import Renamer, S
from tir.script.builder import MISSING_REGIONS, Builder
from tir.script.names import pinned_in
from tir.script.variables import with_own_body


def finish_function(name: str, builder: Builder, root_block: bool) -> PrimFunc:
    root, body = builder.root, seq(builder.root.stmts)
    if root.buffers or root.annotations or root.reads or root.writes or (root_block and needs_root_block(body)):
        body = seq(root.make_block("root", body, builder.variables.cells))
    buffers = tuple(builder.param_buffers[param] for param in builder.params if param in builder.param_buffers)
    func = PrimFunc(name, tuple(builder.params), (), buffers, body, builder.return_type, as_attribute(builder.attrs))
    func, view_sizes = _bind_view_sizes(builder.variables.settle(func), builder.caller_names.outer)
    func = _resolve_aliases(func, builder.aliases)
    func = func.replace(sizes=_parameter_sizes(func))
    if unpinned := [var for var in view_sizes if var not in builder.aliases]:
        func = with_own(func, unpinned)
    if builder.variables.cells:
        func = _MutableScalars(builder.variables.cells).rewrite_function(func)
    return rewrite(func, {Block: _with_regions})


def _parameter_sizes(func: PrimFunc) -> tuple[Var, ...]:
    in_layouts = (var for buffer in func.buffers for size in buffer.layout for var in walk(size, Var))
    return tuple(var for var in dict.fromkeys(in_layouts) if var not in func.params)


class _Aliases(Rewriter):
    def define(self, symbol: S) -> S:
        return self.replacements[symbol] if symbol in self.replacements else super().define(symbol)


def _resolve_aliases(func: PrimFunc, aliases: dict[Symbol, Symbol]) -> PrimFunc:
    rewriter = _Aliases()
    for symbol, meant in aliases.items():
        # A handle stands for the pointer of the buffer that is matched to it, and that pointer may be pinned.
        meant = aliases.get(meant, meant)
        if symbol is not meant:
            rewriter.replace_uses(symbol, meant)
    return rewriter.visit(func)


class _ViewSizes(Rewriter):
    def __init__(self, defined: Iterable[Symbol]) -> None:
        super().__init__()
        self._defined = dict.fromkeys(defined)
        self.claimed: dict[Symbol, None] = {}

    def visit_match_buffer(self, match: MatchBuffer) -> Stmt:
        bare = dict.fromkeys(size for size in match.buffer.layout if isinstance(size, Var))
        sizes = tuple(var for var in bare if var not in self._defined)
        self._defined.update(dict.fromkeys(sizes))
        self.claimed.update(dict.fromkeys(sizes))
        return match.replace(sizes=sizes)

    def visit_seq(self, scope: Seq | Block) -> Stmt:
        depth = len(self._defined)
        result = self.visit_children(scope)
        while len(self._defined) > depth:
            self._defined.popitem()
        return result

    visit_block = visit_seq


class _RenameSome(Renamer):
    def __init__(self, chosen: dict[Symbol, None]) -> None:
        super().__init__()
        self._chosen = chosen

    def needs_new(self, symbol: Symbol) -> bool:
        return symbol in self._chosen


def with_own(func: PrimFunc, symbols: Iterable[Symbol]) -> PrimFunc:
    """`func` with a new symbol for each definition of one of `symbols`."""
    return _RenameSome(dict.fromkeys(symbols)).visit(func)


def _bind_view_sizes(func: PrimFunc, outer_names: Mapping[str, Any]) -> tuple[PrimFunc, list[Symbol]]:
    """A variable that nothing else defines is defined by each view whose layout it stands in."""
    if not func.contains(MatchBuffer):
        return func, []
    finder = _ViewSizes([*defined_symbols(func), *_parameter_sizes(func), *pinned_in(outer_names)])
    return finder.visit(func), list(finder.claimed)


class _MutableScalars(Rewriter):
    """Moves each variable that is assigned again into memory of its own, from its definition on."""

    def __init__(self, cells: dict[Var, Buffer]) -> None:
        super().__init__()
        self._cells = cells

    def rewrite_function(self, func: PrimFunc) -> PrimFunc:
        defined = defined_symbols(func)
        head: list[Stmt] = []
        for var, cell in self._cells.items():
            if var not in defined:  # Declared as `x = T.int32()`, with no first value.
                head.append(allocate(cell))
                self.replace_uses(var, BufferLoad(cell, ()))
        return with_own_body(func, lambda body: seq(head, self._copy(*func.params, *func.sizes), self.visit(body)))

    def _copy(self, *variables: Var) -> list[Stmt]:
        stmts: list[Stmt] = []
        for var in variables:
            if (cell := self._cells.get(var)) is not None:
                stmts += [allocate(cell), BufferStore(cell, var, ()).at(var)]
                self.replace_uses(var, BufferLoad(cell, ()))
        return stmts

    def visit_bind(self, bind: Bind) -> Stmt:
        bind = self.visit_children(bind)
        if bind.var not in self._cells:
            return bind
        allocation, store = self._copy(bind.var)
        return seq(allocation, store.copy(value=bind.value))

    def visit_for(self, loop: For | LaunchThread) -> Stmt:
        header = self.visit_children(loop.replace(body=seq()))
        return header.replace(body=seq(self._copy(loop.var), self.visit(loop.body)))

    visit_launch_thread = visit_for

    def visit_block(self, block: Block) -> Stmt:
        header = self.visit_children(block.replace(body=seq()))
        return header.replace(body=seq(self._copy(*(axis.var for axis in block.axes)), self.visit(block.body)))


def _with_regions(block: Block) -> Block:
    annotations = dict(block.annotations)
    missing = annotations.pop(MISSING_REGIONS, ())
    if not missing:
        return block
    inferred = dict(zip(("reads", "writes"), block_regions(block), strict=True))
    return block.replace(annotations=annotations, **{kind: inferred[kind] for kind in missing})
