"""What the rules work with while they write the code of one graph."""

from collections.abc import Callable, Container, Iterable, Sequence

from tir.arith.algebra import OffsetAlgebra
from tir.arith.polynomial import Polynomial
from tir.ir import INT32, Buffer, BufferLoad, DeclBuffer, Expr, IntImm, Stmt, Target, Var, indexing, ops, seq
from tir.transforms.autoschedule.choices import Choices
from tir.transforms.autoschedule.code import Code
from tir.transforms.autoschedule.graph import Graph, Load, Store
from tir.transforms.autoschedule.sizes import Sizes
from tir.transforms.autoschedule.stages import Axis
from tir.transforms.flatten_buffer import is_flat


class Workspace:
    def __init__(
        self, target: Target, sizes: Sizes, algebra: OffsetAlgebra, arguments: Container[Var], choices: Choices
    ) -> None:
        self.target, self.sizes, self.algebra, self.code = target, sizes, algebra, Code()
        self.arguments = arguments  # The pointers that the caller gives.
        self._choices, self.choose = choices, choices.choose
        self.rules: list[str] = []  # Those used, where no kernel carries the name.
        self._views: dict[Buffer, Buffer] = {}

    def write_variants(self, rule: Callable[["Workspace"], None]) -> None:
        """Add what a rule writes, in a variant for each answer to its questions about the sizes."""
        first = last = self._choices.next

        def write() -> Stmt:
            nonlocal last
            work = Workspace(self.target, self.sizes, self.algebra, self.arguments, self._choices)
            work.rules, work._views, self._choices.next = self.rules, dict(self._views), first
            rule(work)
            last = max(last, self._choices.next)
            return work.code.result()

        self.code.emit(seq(self.sizes.for_all_sizes(write)))
        self._choices.next = last

    def count(self, axes: Iterable[Axis]) -> Expr:
        """The number of points in a box."""
        product = Polynomial(1)
        for axis in axes:
            product *= self.algebra.poly(axis.extent)
        return self.algebra.expr(product)

    def estimate(self, stride: Polynomial) -> int:
        return abs(self.algebra.estimate(stride, self.sizes.estimate))

    def flat_view(self, buffer: Buffer) -> Buffer:
        if is_flat(buffer):
            return buffer
        if buffer not in self._views:
            self._views[buffer] = buffer.copy(
                shape=(indexing.flat_size(buffer),),
                strides=(),
                elem_offset=IntImm(INT32, 0),
                axis_separators=(),
                shape_before_flattening=None if buffer.strides else tuple(map(ops.constant_value, buffer.shape)),
            )
            self.code.emit(DeclBuffer(self._views[buffer]).at(buffer))
        return self._views[buffer]

    def stored(self, graph: Graph, values: Sequence[Var], axes: Sequence[Axis]) -> tuple[list[Store], dict[Var, Load]]:
        """The stores that put `values` in new scratch buffers, and the loads that can then stand for them."""
        shape, indices = [axis.extent for axis in axes], tuple(axis.var for axis in axes)
        places = [BufferLoad(self.code.buffer(var.name, var.dtype, shape, "global"), indices) for var in values]
        pairs = list(zip(places, values, strict=True))
        return [Store(place, var, indices) for place, var in pairs], {var: Load(place) for place, var in pairs}
