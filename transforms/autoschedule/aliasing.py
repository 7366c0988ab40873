"""Which arguments must not alias, now that stages have been moved and fused on the assumption that they don't."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tir.analysis.overlap import OverlapRules, rows_are_apart
from tir.arith.algebra import OffsetAlgebra
from tir.ir import Assert, Buffer, BufferLoad, BufferStore, Expr, PrimFunc, Stmt, indexing, ops, walk
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.stages import Stage


class Aliasing:
    def __init__(self, func: PrimFunc, algebra: OffsetAlgebra) -> None:
        self._positions = {param: position for position, param in enumerate(func.params)}
        self._algebra, self._buffers = algebra, func.buffer_map
        self._rules = OverlapRules(func)
        self._offsets: dict[BufferLoad, object] = {}

    def rules(self) -> list[Any]:
        return self._rules.as_attribute()

    def add_rules(self, rules: OverlapRules) -> None:
        self._rules.update(rules)

    def add_run(self, stages: Sequence[Stage], graphs: Sequence[Graph]) -> None:
        """`graphs` do what the consecutive `stages` did."""
        writers: dict[Buffer, list[int]] = {}
        last_read: dict[Buffer, int] = {}
        for position, stage in enumerate(stages):
            for buffer in (each for each in stage.written if each.data in self._positions):
                writers.setdefault(buffer, []).append(position)
            last_read |= {load.buffer: position for load in stage.loads if load.buffer.data in self._positions}
        at = {buffer: self._positions[buffer.data] for buffer in {**writers, **last_read}}
        inputs = {each: last_read[each] for each in last_read if each not in writers and self._is_unshifted(each)}
        stages_in = Counter(id(stage.nest) for stage in stages)
        for written, (position, *again) in writers.items():
            in_place: set[Buffer] = set()
            if not (again or stages[position].reducer) and self._is_unshifted(written):
                size = written.dtype.bytes
                in_place = {each for each in inputs if inputs[each] <= position and each.dtype.bytes == size}
                self._keep_safe(in_place, written, graphs, is_alone=stages_in[id(stages[position].nest)] == 1)
            self._rules.add([at[written]], [at[each] for each in at if each in in_place], may_be_identical=True)
            self._rules.add([at[written]], [at[each] for each in at if each not in in_place], may_be_identical=False)
            if written.data in self._buffers:
                self._rules.add_written(at[written], self._buffers[written.data])

    def keep_apart(self, nest: Stmt) -> None:
        """No argument that `nest` writes may overlap itself, or another that it uses."""
        used = list(dict.fromkeys(each.data for each in walk(nest, Buffer) if each.data in self._positions))
        for written in dict.fromkeys(each.buffer.data for each in walk(nest, BufferStore)):
            if written in self._buffers:
                at = self._positions[written]
                self._rules.add([at], [self._positions[each] for each in used], may_be_identical=False)
                self._rules.add_written(at, self._buffers[written])

    def _rows_are_apart(self, buffer: Buffer) -> Expr:
        """What the stages that write `buffer` rely on. The call checks it of a parameter."""
        is_sure = not buffer.strides or buffer is self._buffers.get(buffer.data)
        return ops.as_expr(True) if is_sure else rows_are_apart(buffer.shape, buffer.strides)

    def overlapping_outputs(self, body: Stmt) -> set[Buffer]:
        """The buffers that `body` writes, whose constant strides may give two indices one element."""
        written = {store.buffer for store in walk(body, BufferStore)}
        return {buffer for buffer in written if ops.constant_value(self._rows_are_apart(buffer)) == 0}

    def checks(self, written: Iterable[Buffer]) -> list[Stmt]:
        """For the views and the scratch buffers among these, whose strides are known only at run time."""
        conditions = {buffer: self._rows_are_apart(buffer) for buffer in written}
        return [
            Assert(condition, f"`{buffer.name}` is written, so its rows must not overlap or interleave").at(buffer)
            for buffer, condition in conditions.items()
            if ops.constant_value(condition) != 1
        ]

    def _is_unshifted(self, buffer: Buffer) -> bool:
        return not self._algebra.poly(buffer.elem_offset)

    def _keep_safe(self, inputs: set[Buffer], written: Buffer, graphs: Sequence[Graph], is_alone: bool) -> None:
        """Keep the inputs of which each element is read only by the thread that writes it, and before it does."""
        is_written = False
        for graph in graphs if inputs else ():
            store = next((each for each in graph.stores if each.place.buffer is written), None)
            # Stages of one nest took turns, so an earlier one may have seen what a later one wrote.
            if store is None and is_alone and not is_written:
                continue
            is_written |= store is not None
            for place in (load.place for load in graph.loads.values() if load.place.buffer in inputs):
                if not store or len(store.axes) < len(graph.axes) or self._offset(place) != self._offset(store.place):
                    inputs.remove(place.buffer)

    def _offset(self, place: BufferLoad) -> object:
        if place not in self._offsets:
            self._offsets[place] = self._algebra.poly(indexing.flat_offset(place.buffer, place.indices))
        return self._offsets[place]
