"""Copies by the tensor memory accelerator: when it can make one, and in which boxes."""

import functools
import itertools
import math
from collections.abc import Container
from typing import NamedTuple

from tir.analysis.accesses import Access
from tir.analysis.launch import SHARED_SCOPES
from tir.analysis.symbols import free_symbols
from tir.analysis.tile_kernels import EffectFinder, TileKernel
from tir.arith import Analyzer
from tir.ir import (
    HANDLE, INT32, INT64, AddressOf, Bind, Buffer, BufferRegion, Evaluate, Expr, Stmt, Symbol, Var, indexing, ops, ptx,
    seq, tiles, walk,
)  # fmt: skip
from tir.ir.layout import CHUNK_BYTES, SWIZZLE_ROWS
from tir.ir.target import Gpu
from tir.ir.tiles import DISABLE_TMA, Copy, PermuteStorage, constant_shape
from tir.transforms.lower_device_vectors import address_of
from tir.transforms.tile.annotations import MULTICAST, Tiles

_MAX_SIDE = 256  # Of a box.
_TILE_ALIGNMENT = 128


class Boxes(NamedTuple):
    """A copy as boxes of one size. `sides` and `shape` are along the long axes of its regions."""

    tensor: BufferRegion
    tile: BufferRegion
    shape: tuple[int, ...]
    sides: tuple[int, ...]
    swizzle: int

    @property
    def corners(self) -> list[tuple[int, ...]]:
        return list(
            itertools.product(*(range(0, size, side) for size, side in zip(self.shape, self.sides, strict=True)))
        )

    @property
    def total_bytes(self) -> int:
        return math.prod(self.shape) * self.tile.buffer.dtype.bytes

    def split(self, blocks: int) -> "Boxes | None":
        """In boxes that so many blocks can share evenly. Each keeps whole periods of the swizzle."""
        if len(self.corners) % blocks == 0:
            return self
        first = self.sides[0] // blocks
        is_aligned = first * math.prod(self.sides[1:]) * self.tile.buffer.dtype.bytes % _TILE_ALIGNMENT == 0
        if len(self.sides) < 2 or self.sides[0] % (blocks * SWIZZLE_ROWS) or not is_aligned:
            return None
        return self._replace(sides=(first, *self.sides[1:]))


def is_load(copy: Copy) -> bool:
    return copy.dst.buffer.scope() in SHARED_SCOPES


def is_aligned(pointer: Var, size: int, analyzer: Analyzer, allocated: Container[Var]) -> bool:
    return pointer in allocated or analyzer.factor(address_of(pointer)) % size == 0


class TmaPlanner:
    def __init__(self, kernel: TileKernel, known: Tiles, gpu: Gpu, allocated: Container[Var]) -> None:
        self._kernel, self._known, self._allocated = kernel, known, allocated
        self._is_enabled = "tma" in gpu.features and not kernel.region.attrs.get(DISABLE_TMA)
        self._maps: dict[tuple[Buffer, tuple[int, ...], int], Bind] = {}

    @functools.cached_property
    def _outer(self) -> set[Symbol]:
        permuted = {each.buffer for each in walk(self._kernel.body, PermuteStorage)}
        return set(free_symbols(self._kernel.joined())) - permuted if self._is_enabled else set()

    @functools.cached_property
    def _accesses(self) -> list[Access]:
        return EffectFinder(self._kernel.body).find(self._kernel.body)

    def plan(self, copy: Copy, analyzer: Analyzer) -> Boxes | None:
        tensor, tile = (copy.src, copy.dst) if is_load(copy) else (copy.dst, copy.src)
        shape = constant_shape(tiles.extents(tile))
        if tensor.buffer not in self._outer or copy.annotations.get(DISABLE_TMA) or not shape:
            return None
        # TMA goes around the L1 cache and is not ordered with other accesses, so it has a tensor to itself.
        users = [(each.is_write, each.node) for each in self._accesses if each.root is tensor.buffer.data]
        dtype = tensor.buffer.dtype
        if is_load(copy):
            is_alone = not copy.is_atomic and not any(is_write for is_write, _ in users)
        else:
            is_alone = all(
                isinstance(node, Copy) and not is_load(node) and node.is_atomic == copy.is_atomic for _, node in users
            )
        has_type = dtype.lanes == 1 and dtype.bits >= 8 and not dtype.is_bool
        if not (is_alone and has_type and (dtype in ptx.TMA_ADD_TYPES or not copy.is_atomic)):
            return None
        sides = (
            self._sides(tile, shape, analyzer) if self._takes(tensor, shape[-1], not is_load(copy), analyzer) else None
        )
        return Boxes(tensor, tile, shape, sides, self._known.swizzle(tile.buffer).width) if sides else None

    def _takes(self, tensor: BufferRegion, columns: int, is_stored: bool, analyzer: Analyzer) -> bool:
        buffer, rank = tensor.buffer, len(tensor.ranges)
        *pitches, last = indexing.strides_of(buffer)
        # A store must not hang over the end of a row in the middle of a chunk.
        aligned = [
            *pitches,
            buffer.elem_offset,
            tensor.ranges[-1].start,
            ops.as_expr(columns),
            *[buffer.shape[-1]] * is_stored,
        ]
        return (
            rank <= ptx.MAX_TENSOR_AXES
            and tiles.long_axes(tensor)[-1] == rank - 1
            and analyzer.can_prove(last == 1)
            and all(analyzer.factor(each) * buffer.dtype.bytes % CHUNK_BYTES == 0 for each in aligned)
            and all(analyzer.bounds(each).low > 0 for each in buffer.shape)
            and all(analyzer.bounds(each).low >= 0 for each in buffer.strides)
            and all(INT32.holds(each.start.dtype) or analyzer.bounds(each.start).fits(INT32) for each in tensor.ranges)
            and is_aligned(buffer.data, CHUNK_BYTES, analyzer, self._allocated)
        )

    def _sides(self, tile: BufferRegion, shape: tuple[int, ...], analyzer: Analyzer) -> tuple[int, ...] | None:
        """A box arrives as one contiguous piece, so it spans whole rows of a panel or of the tile."""
        swizzle, axes, rank = self._known.swizzle(tile.buffer), tiles.long_axes(tile), len(tile.ranges)
        starts, size = [each.start for each in tile.ranges], tile.buffer.dtype.bytes
        if axes != list(range(rank - len(axes), rank)) or tile.buffer.strides or not swizzle.shape:
            return None
        if swizzle.size * size < _TILE_ALIGNMENT:  # Such a tile is not aligned for TMA, nor worth it.
            return None
        unit = (
            SWIZZLE_ROWS if swizzle.width else _TILE_ALIGNMENT // math.gcd(_TILE_ALIGNMENT, math.prod(shape[1:]) * size)
        )
        fitting = [each for each in range(unit, _MAX_SIDE + 1, unit) if shape[0] % each == 0]
        first = shape[0] if shape[0] <= _MAX_SIDE else max(fitting, default=0)
        if swizzle.width:
            is_placed = (
                analyzer.factor(starts[-2]) % SWIZZLE_ROWS == 0 and analyzer.factor(starts[-1]) % swizzle.panel == 0
            )
            is_matrix = len(shape) == 2 and shape[1] % swizzle.panel == 0
            return (first, swizzle.panel) if first and is_placed and is_matrix else None
        is_placed = analyzer.factor(indexing.flat_offset(tile.buffer, starts)) * size % _TILE_ALIGNMENT == 0
        is_contiguous = shape[1:] == swizzle.shape[rank - len(axes) + 1 :] and max(shape[1:], default=1) <= _MAX_SIDE
        return (first, *shape[1:]) if first and is_placed and is_contiguous else None

    @property
    def tensor_maps(self) -> list[Bind]:
        """For the host to make before the launch."""
        return list(self._maps.values())

    def _map(self, boxes: Boxes) -> Var:
        buffer, sides = boxes.tensor.buffer, dict(zip(tiles.long_axes(boxes.tensor), boxes.sides, strict=True))
        box = tuple(sides.get(axis, 1) for axis in range(len(buffer.shape)))
        if (key := (buffer, box, boxes.swizzle)) not in self._maps:
            first = AddressOf(buffer, tuple(ops.const(0, INT32) for _ in box))
            sizes = [ops.cast(INT64, each) for each in (*buffer.shape, *indexing.strides_of(buffer)[:-1])]
            sizes += [ops.const(side, INT64) for side in box]
            name = Var(f"{buffer.name}_map", HANDLE, pointee=buffer.dtype, scope=ptx.TENSOR_MAP_SCOPE)
            self._maps[key] = Bind(name, ops.call(ptx.TENSOR_MAP, first, boxes.swizzle, *sizes).at(boxes.tensor)).at(
                boxes.tensor
            )
        return self._maps[key].var

    def issue(self, copy: Copy, boxes: Boxes, rank: Expr) -> Stmt:
        """The instructions, for one thread. `rank` is the block's in its cluster."""
        blocks = copy.annotations.get(MULTICAST, 1)
        boxes = boxes.split(blocks) or boxes
        corners, calls = boxes.corners, list[Expr]()
        if copy.barrier is not None:
            calls.append(ops.call(ptx.MBARRIER_EXPECT_BYTES, copy.barrier, boxes.total_bytes))
        for first in range(0, len(corners), blocks):
            # Of each run of boxes, a block takes the one at its rank.
            corner = [ops.as_expr(each) for each in corners[first]]
            for other in range(1, blocks):
                pairs = zip(corners[first + other], corners[first], corner, strict=True)
                corner = [own if a == b else own + ops.cast(INT32, rank == other) * (a - b) for a, b, own in pairs]
            tile = AddressOf(boxes.tile.buffer, tiles.element(boxes.tile, corner).indices).at(copy)
            coordinates = [ops.cast(INT32, each) for each in tiles.element(boxes.tensor, corner).indices]
            if copy.barrier is None:
                calls.append(ops.call(ptx.TMA_STORE, tile, self._map(boxes), *coordinates, *["add"] * copy.is_atomic))
            else:
                mask = (1 << blocks) - 1 if blocks > 1 else 0
                calls.append(ops.call(ptx.TMA_LOAD, tile, self._map(boxes), copy.barrier, mask, *coordinates))
        calls += [ops.call(ptx.TMA_COMMIT)] * (copy.barrier is None)
        return seq([Evaluate(call.at(copy)).at(copy) for call in calls])
