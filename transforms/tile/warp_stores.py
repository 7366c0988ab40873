"""Staged stores that each warp can make by itself, so that no barrier of the block holds up the faster warpgroup."""

from typing import NamedTuple

import numpy as np

from tir.analysis.tile_kernels import EffectFinder, Nest, TileKernel
from tir.arith import simplify
from tir.ir import BufferRegion, BufferStore, Expr, For, Range, Seq, Var, indexing, ops, structural_equal, tiles, walk
from tir.ir.layout import Layout
from tir.ir.target import WARP_SIZE
from tir.ir.tiles import DISJOINT_STORES, SHARED_OFFSET, Copy, is_parallel
from tir.transforms.tile.annotations import Tiles, layout_of


class WarpStore(NamedTuple):
    layout: Layout  # Of the loop that fills the tile.
    shape: tuple[int, ...]  # Of the box that a warp has of it.

    def share(self, copy: Copy, warp: Expr) -> Copy:
        # Simplified, it shows that a box starts where the swizzle does.
        first = self.layout.indices(warp * WARP_SIZE - self.layout.first, 0)
        corner = [simplify(ops.as_expr(each)) for each in first]

        def box(region: BufferRegion) -> BufferRegion:
            sizes = dict(zip(tiles.long_axes(region), self.shape, strict=True))
            starts = enumerate(tiles.element(region, corner).indices)
            return region.replace(ranges=tuple(Range(each, ops.like(each, sizes.get(at, 1))) for at, each in starts))

        return copy.replace(src=box(copy.src), dst=box(copy.dst))


def find_warp_stores(kernel: TileKernel, known: Tiles) -> dict[Var, WarpStore]:
    """By their tiles. Nothing but one loop and the copy that follows it may touch such a tile's memory."""
    if not kernel.region.attrs.get(DISJOINT_STORES):  # The stores of different warps to one place would have no order.
        return {}
    effects, found = EffectFinder(kernel.body), dict[Var, WarpStore]()
    places = {data: each.annotations.get(SHARED_OFFSET, (0, 0)) for data, each in known.allocations.items()}
    roots = [each.root for each in effects.find(kernel.body)]
    for body in walk(kernel.body, Seq):
        for fill, copy in zip(body.stmts, body.stmts[1:], strict=False):
            if not (isinstance(fill, For) and is_parallel(fill) and isinstance(copy, Copy)):
                continue
            tile = copy.src.buffer.data
            first, end = places.get(tile, (0, 0))
            is_alone = roots.count(tile) == 2 and sum(a < end and first < b for a, b in places.values()) == 1
            # Small boxes are slow to add atomically.
            if is_alone and not copy.is_atomic and (store := _by_warps(fill, copy)):
                found[tile] = store
    return found


def _by_warps(fill: For, copy: Copy) -> WarpStore | None:
    nest, layout, tile = Nest.of(fill), layout_of(fill), copy.src.buffer
    stores = [each for each in walk(nest.body, BufferStore) if each.buffer is tile]
    is_whole = structural_equal(copy.src, indexing.whole(tile)) and nest.shape == tiles.constant_shape(tile.shape)
    if not (layout and stores and is_whole and structural_equal(stores[0].indices, tuple(nest.vars))):
        return None
    if layout.replicas > 1 or layout.padded_shape != layout.shape or (layout.first | len(layout.group)) % WARP_SIZE:
        return None
    shape = tuple(int(each[:WARP_SIZE].max()) + 1 for each in layout.table())
    is_box = np.prod(shape) == WARP_SIZE * layout.register_count and min(shape) > 1
    return WarpStore(layout, shape) if is_box else None
