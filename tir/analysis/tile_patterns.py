"""Recognising the loop nest of a GEMM, a copy or a fill, as the tile operation that does the same."""

from collections.abc import Sequence
from typing import NamedTuple

from tir.analysis.symbols import variables
from tir.arith.algebra import IndexAlgebra
from tir.ir import (
    Add, BufferLoad, BufferRegion, BufferStore, Cast, Conditional, Expr, For, If, Mul, Range, Seq,
    ops, structural_equal,
)  # fmt: skip
from tir.ir.tiles import Copy, Fill, Gemm, TileOp

# The annotation of a nest that is to become a tile operation. Its value is one of the names.
TILE_OP = "tir.tile_op"
TILE_OPS: dict[str, type[TileOp]] = {"tile_gemm": Gemm, "tile_copy": Copy, "tile_fill": Fill}


class _Tile(NamedTuple):
    region: BufferRegion
    loops: tuple[For, ...]  # The one that runs along each of its long axes.


def as_tile_op(loop: For) -> TileOp | None:
    """For a perfect nest with no blocks. It may be guarded by the bounds of its tensors, as a tile operation is."""
    loops, guards, body = [loop], list[Expr](), loop.body
    while len(body) == 1 and isinstance(inner := body.stmts[0], For | If):
        if isinstance(inner, For):
            loops.append(inner)
        elif inner.else_body:
            return None
        else:
            guards += ops.conjuncts(inner.condition)
        body = inner.body if isinstance(inner, For) else inner.then_body
    match body:
        case Seq((BufferStore() as store,)):
            if all(ops.constant_value(each.start) == 0 and (ops.constant_value(each.stop) or 0) > 0 for each in loops):
                found = _Matcher(loops).operation(store, guards)
                return found and found.at(loop)
    return None


class _Matcher:
    def __init__(self, loops: Sequence[For]) -> None:
        self._algebra, self._vars = IndexAlgebra(loops), {loop.var for loop in loops}
        self._loops = [loop for loop in loops if ops.constant_value(loop.stop) != 1]

    def operation(self, store: BufferStore, guards: Sequence[Expr]) -> TileOp | None:
        target, value = BufferLoad(store.buffer, store.indices), store.value
        if (dst := self._tile(target)) is None:
            return None
        if len(dst.loops) < len(self._loops):
            return None if guards else self._gemm(dst, target, value)
        masks: list[Expr] = []
        if isinstance(value, Conditional) and ops.is_zero_bits(value.false_value):
            masks, value = ops.conjuncts(value.condition), value.true_value
        if value.is_pure and not masks and self._vars.isdisjoint(variables(value)):
            return Fill(dst.region, value) if self._are_bounds(guards, target) else None
        source = value.value if isinstance(value, Cast) else value
        if not isinstance(source, BufferLoad) or source.buffer.data is store.buffer.data:
            return None
        src = self._tile(source)
        is_copy = (
            src and src.loops == dst.loops and self._are_bounds(masks, source) and self._are_bounds(guards, target)
        )
        return Copy(src.region, dst.region) if src and is_copy else None

    def _gemm(self, c: _Tile, target: BufferLoad, value: Expr) -> Gemm | None:
        if not (isinstance(value, Add) and isinstance(value.b, Mul) and structural_equal(value.a, target)):
            return None
        factors = [each.value if isinstance(each, Cast) else each for each in (value.b.a, value.b.b)]
        tiles = [
            tile for each in factors if (tile := self._tile(each)) and tile.region.buffer.data is not target.buffer.data
        ]
        # A cast that narrows would round what the tensor cores do not.
        is_exact = all(each.dtype is value.dtype or each.dtype.bits < value.dtype.bits for each in factors)
        if len(tiles) != 2 or len(c.loops) != 2 or len(self._loops) != 3 or not is_exact:
            return None
        (m, n), (k,) = c.loops, (loop for loop in self._loops if loop not in c.loops)
        for a, b in (tiles, tiles[::-1]):
            if a.loops in ((m, k), (k, m)) and b.loops in ((k, n), (n, k)):
                return Gemm(a.region, b.region, c.region, ops.as_expr(False), a.loops[0] is k, b.loops[0] is n)
        return None

    def _tile(self, access: Expr) -> _Tile | None:
        if not isinstance(access, BufferLoad) or not all(
            index.is_pure and index.dtype.lanes == 1 for index in access.indices
        ):
            return None
        ranges, along = [], list[For]()
        for index in access.indices:
            poly = self._algebra.poly(index)
            own = [loop for loop in self._loops if loop.var in poly.variables]
            corner = poly - self._algebra.poly(own[0].var) if own else poly
            if corner.variables & self._vars or (own and own[0] in along):
                return None
            extent = ops.cast(index.dtype, own[0].stop if own else 1)
            ranges.append(Range(self._algebra.expr(corner, index.dtype), extent))
            along += own
        return _Tile(BufferRegion(access.buffer, tuple(ranges)).at(access), tuple(along))

    def _are_bounds(self, conditions: Sequence[Expr], access: BufferLoad) -> bool:
        """Whether each only says that the access is inside a tensor."""
        poly = self._algebra.poly
        pairs = list(zip(access.indices, access.buffer.shape, strict=True)) if access.buffer.scope() == "global" else []
        bounds = [slack for index, size in pairs for slack in (poly(index), poly(size) - poly(index) - 1)]
        return all(self._algebra.slack(condition) in bounds for condition in conditions)
