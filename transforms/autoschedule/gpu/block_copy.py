"""A block's copy of a stretch of elements between global and shared memory, in vectors."""

from collections.abc import Sequence
from typing import NamedTuple

from tir.ir import INT64, Buffer, BufferLoad, Expr, Var
from tir.ir.target import WARP_SIZE
from tir.transforms.autoschedule.code import long
from tir.transforms.autoschedule.graph import Graph, Load, Store
from tir.transforms.autoschedule.layout import ONE
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.autoschedule.tile import BOTH, ThreadLayout, Tile
from tir.transforms.autoschedule.workspace import Workspace


class Stretch(NamedTuple):
    buffer: Buffer
    start: Expr

    def at(self, position: Expr) -> BufferLoad:
        return BufferLoad(self.buffer, (self.start + position,))


class BlockCopy:
    """Copies `size` elements from the first stretch of each pair to the second, `lanes` at a time."""

    def __init__(self, pairs: Sequence[tuple[Stretch, Stretch]], size: Expr, lanes: int, work: Workspace) -> None:
        self._pairs, self._size, self._lanes, self._work, self._code = pairs, size, lanes, work, work.code
        axis = Axis(Var("position", INT64), size)
        values, strides = [Var(source.buffer.name, source.buffer.dtype) for source, _ in pairs], {axis.var: ONE}
        loads = {
            var: Load(source.at(axis.var), strides=strides) for var, (source, _) in zip(values, pairs, strict=True)
        }
        stores = tuple(
            Store(target.at(axis.var), var, (axis.var,), strides=strides)
            for var, (_, target) in zip(values, pairs, strict=True)
        )
        self._graph = Graph((axis,), loads, stores)

    def write(self, thread: Expr, items: int) -> None:
        """Each thread has up to `items` vectors in flight."""
        lanes = self._lanes
        whole = self._code.let("whole", self._size // lanes * lanes)
        first = self._code.let("first", (thread // WARP_SIZE * (WARP_SIZE * items) + thread % WARP_SIZE) * lanes)
        with self._code.when(long(first) < whole):
            self._move(ThreadLayout.within(self._code, whole, self._graph.axes, first, WARP_SIZE * lanes, items, lanes))
        self._move_rest(thread)

    def _move_rest(self, thread: Expr) -> None:
        with self._code.when(long(thread) < self._size % self._lanes):
            first = self._size // self._lanes * self._lanes + long(thread)
            self._move(ThreadLayout.within(self._code, None, self._graph.axes, first))

    def _move(self, walk: ThreadLayout) -> None:
        Tile(self._graph, self._code, (ThreadLayout([], long(0)), walk)).compute((), BOTH, stores=self._graph.stores)
