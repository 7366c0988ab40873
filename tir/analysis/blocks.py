"""The parts of a block: its axes, when its body and its init run, and the padding that it asks for."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tir.analysis.symbols import variables, variables_through_lets
from tir.errors import TirError
from tir.ir import AxisKind, Block, BlockAxis, Buffer, BufferStore, Expr, Var, ops, substitute, walk
from tir.ir.function import as_attribute


def axis_values(block: Block) -> dict[Var, Expr]:
    """The value of each axis in terms of what is outside the block."""
    values: dict[Var, Expr] = {}
    for axis in block.axes:
        values[axis.var] = substitute(axis.value, values)
    return values


def outer_predicate(block: Block) -> Expr:
    """The predicate in terms of what is outside the block, so that it can guard the axes' values too."""
    return ops.as_expr(True) if block.predicate is None else substitute(block.predicate, axis_values(block))


def axes_of(block: Block, kind: AxisKind) -> list[BlockAxis]:
    return [axis for axis in block.axes if axis.kind is kind]


def axis_sources(block: Block, lets: Sequence[tuple[Var, Expr]]) -> tuple[set[Var], set[Var]]:
    """The variables that the reduce axes depend on, and those that the others do. The `lets` include the axes."""
    others = [axis.var for axis in block.axes if axis.kind is not AxisKind.REDUCE]
    reduced = [axis.var for axis in axes_of(block, AxisKind.REDUCE)]
    return variables_through_lets(reduced, lets), variables_through_lets(others, lets)


def feeding(block: Block, kind: AxisKind) -> set[Var]:
    """The variables that the axes of one kind are bound to."""
    values = axis_values(block)
    return variables(*(values[axis.var] for axis in axes_of(block, kind)))


def conditions(block: Block) -> list[Expr]:
    """The parts of the predicate, in terms of loops."""
    return [] if block.predicate is None else ops.conjuncts(outer_predicate(block))


def with_conditions(block: Block, parts: Sequence[Expr]) -> Block:
    predicate = ops.all_of(parts)
    return block.replace(predicate=None if ops.constant_value(predicate) == 1 else predicate)


def init_condition(block: Block) -> Expr:
    return ops.all_of(axis.var == axis.domain.start for axis in block.axes if axis.kind is AxisKind.REDUCE)


def refuse_reduction_across_blocks(block: Block) -> None:
    """For a block with a reduce axis along blockIdx. It can be right only if it writes with atomics alone."""
    for store in walk(block, BufferStore):
        if store.buffer.scope() == "global":
            hint = (
                "bind the loop to threadIdx, write partial results for a second kernel to add up, or use T.atomic_add"
            )
            raise TirError(
                f"`{block.name}` reduces along blockIdx, and the blocks of a grid cannot wait for each other",
                store,
                hint,
            )


ALIGNMENTS = "buffer_dim_align"


class Padding(NamedTuple):
    buffer: Buffer
    axis: int
    factor: int
    offset: int


def paddings_of(block: Block) -> list[Padding]:
    entries = block.annotations.get(ALIGNMENTS, ())
    return [_padding(block, entry) for entry in (entries if isinstance(entries, tuple) else (entries,))]


def _padding(block: Block, entry: Any) -> Padding:
    numbers = [_number(each) for each in entry] if isinstance(entry, tuple) else entry
    match numbers:
        case [int(write), int(axis), int(factor), int(offset)] if 0 <= write < len(block.writes) and factor > 0:
            buffer = block.writes[write].buffer
            if -len(buffer.shape) <= axis < len(buffer.shape):
                return Padding(buffer, axis % len(buffer.shape), factor, offset)
    hint = "each entry is [which of the block's writes, an axis of that buffer, a positive factor, an offset]"
    raise TirError(f'`{block.name}` has a "{ALIGNMENTS}" that is malformed', block, hint)


def _number(value: Any) -> Any:
    return ops.constant_value(value) if isinstance(value, Expr) else value


def with_paddings(block: Block, paddings: Iterable[Padding]) -> Block:
    """`block`, asking for those of `paddings` whose buffers it writes, and for no others."""
    written = [region.buffer for region in block.writes]
    entries = [(written.index(each.buffer), *each[1:]) for each in paddings if each.buffer in written]
    others = {key: value for key, value in block.annotations.items() if key != ALIGNMENTS}
    return block.replace(annotations=as_attribute({**others, ALIGNMENTS: entries} if entries else others))
