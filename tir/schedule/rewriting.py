"""Reading and rebuilding single loops and blocks, with no regard to the function around them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tir.analysis.blocks import ALIGNMENTS, axes_of, axis_values, paddings_of, with_paddings
from tir.analysis.regions import block_regions
from tir.analysis.symbols import free_symbols, variables
from tir.arith.algebra import IndexAlgebra
from tir.ir import (
    AddressOf, AxisKind, Block, BlockAxis, Buffer, BufferLoad, BufferRegion, BufferStore, Expr, For, ForKind,
    MatchBuffer, Node, Range, Rewriter, Seq, Stmt, Var, indexing, ops, rewrite, seq, substitute,
)  # fmt: skip


def is_unit(loop: For) -> bool:
    return ops.constant_value(loop.extent) == 1


def is_plain_loop(loop: For) -> bool:
    return loop.kind is ForKind.SERIAL and not loop.annotations


def as_plain_loop(loop: For) -> For:
    return loop.replace(kind=ForKind.SERIAL, axis=None, annotations={})


def nest(loops: Sequence[For], body: Stmt) -> Stmt:
    """`body` inside the loops, whose own bodies are dropped."""
    for loop in reversed(loops):
        body = loop.replace(body=seq(body))
    return body


def bodies(stmt: Stmt) -> Iterator[tuple[str, Seq]]:
    for field in stmt.child_fields:
        if isinstance(body := getattr(stmt, field.name), Seq):
            yield field.name, body


def with_inserted(holder: Stmt, position: int, stmt: Stmt) -> Stmt:
    assert isinstance(holder, For | Block)
    return holder.replace(body=seq(holder.body.stmts[:position], stmt, holder.body.stmts[position:]))


def ranges_of(loops: Sequence[For]) -> dict[Var, Range]:
    return {loop.var: Range(loop.start, loop.extent) for loop in loops}


def domains_of(axes: Iterable[BlockAxis]) -> dict[Var, Range]:
    return {axis.var: axis.domain for axis in axes}


def declare_ranges(algebra: IndexAlgebra, ranges: Mapping[Var, Range]) -> IndexAlgebra:
    for var, own in ranges.items():
        algebra.declare_range(var, own.start, own.extent)
    return algebra


def binding_vars(block: Block) -> set[Var]:
    """The variables that its axes are bound to."""
    return variables(*axis_values(block).values())


def init_body(block: Block) -> Seq:
    """Its init, with each reduce axis at its start."""
    starts = {axis.var: axis.domain.start for axis in axes_of(block, AxisKind.REDUCE)}
    return substitute(seq(block.init or ()), starts)


def contents(block: Block) -> Seq:
    return seq(block.buffers, block.init or (), block.body)


def with_regions(block: Block) -> Block:
    """With its regions inferred again. They keep their order, since a schedule names a buffer by its position."""
    reads, writes = block_regions(block, shows_gathers=True)
    inferred = {region.buffer for region in (*reads, *writes)}

    def merged(old: Sequence[BufferRegion], new: Sequence[BufferRegion]) -> tuple[BufferRegion, ...]:
        rank = {region.buffer: at for at, region in enumerate(old)}
        known = iter(sorted((each for each in new if each.buffer in rank), key=lambda each: rank[each.buffer]))
        # What is reached only through a pointer cannot be inferred, so its declaration stands.
        opaque = [each for each in old if each.buffer not in inferred and _mentions(block, each.buffer)]
        return (*opaque, *(next(known) if each.buffer in rank else each for each in new))

    result = block.replace(reads=merged(block.reads, reads), writes=merged(block.writes, writes))
    # A padding names its buffer by a place among the writes.
    return with_paddings(result, paddings_of(block)) if ALIGNMENTS in block.annotations else result


def _mentions(block: Block, buffer: Buffer) -> bool:
    is_viewed = any(isinstance(each, MatchBuffer) and each.source.buffer is buffer for each in block.buffers)
    return is_viewed or any(symbol is buffer.data for symbol in free_symbols(contents(block)))


def with_regions_for(old: Buffer, new: Buffer | None, block: Block) -> Block:
    """With new regions if the old ones mention a buffer that has gone. Its successor takes its position."""
    if not any(region.buffer is old for region in (*block.reads, *block.writes)):
        return block
    if new is not None and ALIGNMENTS not in block.annotations:
        block = block.replace(
            reads=tuple(indexing.whole(new) if each.buffer is old else each for each in block.reads),
            writes=tuple(indexing.whole(new) if each.buffer is old else each for each in block.writes),
        )
    return with_regions(block)


def with_tidy_indices(algebra: IndexAlgebra, block: Block, values: Mapping[Var, Expr]) -> Block:
    """With `values` in place of its old axes, and the quotients and remainders that then cancel taken out."""

    def tidied(access: BufferLoad | BufferStore | AddressOf) -> Node:
        return access.replace(indices=tuple(map(algebra.tidy, access.indices)))

    handlers = dict.fromkeys((BufferLoad, BufferStore, AddressOf), tidied)
    result = rewrite(substitute(block, {var: ops.cast(var.dtype, value) for var, value in values.items()}), handlers)
    assert isinstance(result, Block)
    return result


def name_in_scope(buffer: Buffer, scope: str) -> str:
    return f"{buffer.name}_{scope.replace('.', '_')}"


class _Redirector(Rewriter):
    def visit_match_buffer(self, view: MatchBuffer) -> Stmt:
        scope = self.visit(view.source).buffer.scope()
        if scope != view.data.scope:
            self.replace_uses(view.data, data := view.data.copy(scope=scope))
            view = view.replace(data=data)
        return self.visit_children(view)


def redirected(stmt: Stmt, old: Buffer, new: Buffer) -> Stmt:
    """With another buffer in place of one, also where a view or a pointer leads to it."""
    redirector = _Redirector()
    redirector.replace_uses(old, new)
    redirector.replace_uses(old.data, new.data)
    return redirector.visit(stmt)
