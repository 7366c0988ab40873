"""Writing statements from Python, with `with` for what nests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from tir.arith.algebra import delinearize
from tir.ir import (
    INT32, INT64, Bind, Buffer, BufferStore, Cast, DType, DeviceRegion, Expr, For, ForKind, If, LaunchThread,
    Seq, Stmt, ThreadAxis, Var, allocate, intrinsics, new_buffer, ops, rewrite, seq, serial_loop,
)  # fmt: skip
from tir.ir.function import RULE
from tir.ir.node import Attribute
from tir.ir.stmt import KEEP_ROLLED, UNROLL_LATE


def long(value: Expr | int) -> Expr:
    return ops.const(value, INT64) if isinstance(value, int) else ops.cast(INT64, value)


def without_round_trips(expr: Expr) -> Expr:
    """A graph's axes are int64, where a tile's coordinates and a program's indices are often int32."""

    def direct(cast: Cast) -> Expr:
        match cast.value:
            case Cast(dtype, inner) if dtype is INT64 and inner.dtype is cast.dtype is INT32:
                return inner
        return cast

    return rewrite(expr, {Cast: direct})


def ceil_div(size: Expr, divisor: int | Expr) -> Expr:
    return (size + (long(divisor) - 1)) // long(divisor)


def at_least_one(size: Expr) -> Expr:
    return ops.maximum(size, ops.const(1, size.dtype))


def safe_delinearize(position: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """`delinearize`, which divides by no zero even if the box is empty."""
    return delinearize(position, [at_least_one(extent) for extent in extents])


def block_indices(block: Expr, counts: Sequence[Expr]) -> list[Expr]:
    """The coordinates of a thread block, in 32 bits, where a division costs a fraction as much."""
    return [long(index) for index in safe_delinearize(block, [ops.cast(INT32, count) for count in counts])]


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_below(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


class Code:
    def __init__(self) -> None:
        self._bodies: list[list[Stmt]] = [[]]

    def result(self) -> Seq:
        return seq(self._bodies[0])

    def emit(self, stmt: Stmt) -> None:
        self._bodies[-1].append(stmt)

    def let(self, name: str, value: Expr) -> Expr:
        if not value.child_fields:
            return value
        self.emit(bind := Bind(Var(name, value.dtype), value))
        return bind.var

    def buffer(self, name: str, dtype: DType, shape: Sequence[Expr | int], scope: str = "local") -> Buffer:
        self.emit(allocate(buffer := new_buffer(name, dtype, shape, scope)))
        return buffer

    def store(self, place: Expr, value: Expr) -> None:
        """`place` is a load of the element."""
        self.emit(BufferStore(place.buffer, value, place.indices).at(place))  # type: ignore[attr-defined]

    def store_each(self, places: Sequence[Expr], values: Sequence[Expr]) -> None:
        for place, value in zip(places, values, strict=True):
            self.store(place, value)

    @contextmanager
    def nested(self, wrap: Callable[[Seq], Stmt]) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = seq(self._bodies.pop())
        if body:
            self.emit(wrap(body))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self.nested(seq if ops.constant_value(condition) == 1 else lambda body: If(condition, body))

    def barrier(self) -> None:
        self.emit(ops.execute(intrinsics.BARRIER, "shared"))

    def kernel(self, rule: str, attrs: Mapping[str, Attribute] | None = None) -> AbstractContextManager[None]:
        """Attributes that are false or empty are left out."""
        given = {key: value for key, value in (attrs or {}).items() if isinstance(value, Expr) or value}
        return self.nested(lambda body: DeviceRegion(body, attrs={**given, RULE: rule}))

    def loop(self, name: str, extent: Expr | int, kind: ForKind = ForKind.SERIAL) -> AbstractContextManager[Expr]:
        """A loop from zero, or just its body if it has one iteration.

        An unrolled one is left for the back end to write out, since the passes would take as many times longer.
        If its extent is symbolic, that is done a few iterations at a time.
        """
        extent = ops.as_expr(extent)
        if kind is ForKind.UNROLLED and ops.constant_value(extent) is not None:
            return self._loop(name, extent, ForKind.SERIAL, {UNROLL_LATE: True})
        return self._loop(name, extent, kind, {})

    def rolled(self, name: str, extent: Expr, kind: ForKind = ForKind.SERIAL) -> AbstractContextManager[Expr]:
        """A loop that is already as it should be, or too short to gain from the back end's unrolling."""
        return self._loop(name, extent, kind, {KEEP_ROLLED: True})

    @contextmanager
    def _loop(self, name: str, extent: Expr, kind: ForKind, annotations: Mapping[str, Attribute]) -> Iterator[Expr]:
        if ops.constant_value(extent) == 1:
            yield ops.const(0, extent.dtype)
            return
        header: For = serial_loop(Var(name, extent.dtype), extent, kind=kind)
        with self.nested(lambda body: header.replace(body=body, annotations=annotations)):
            yield header.var

    def unrolled(self, name: str, count: int) -> AbstractContextManager[Expr]:
        return self.loop(name, count, ForKind.UNROLLED)

    @contextmanager
    def threads(self, name: str, axis: ThreadAxis, extent: Expr | int) -> Iterator[Expr]:
        count, var = ops.cast(INT32, extent), Var(name, INT32)
        with self.nested(lambda body: LaunchThread(var, axis, count, body)):
            yield ops.const(0, INT32) if ops.constant_value(count) == 1 else var
