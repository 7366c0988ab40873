"""How much work a statement is, and cutting work into tasks that are each worth waking a thread for."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tir.analysis.symbols import variables
from tir.ir import INT64, Expr, For, ForKind, Stmt, Symbol, While, ops
from tir.transforms.autoschedule.code import Code, at_least_one, ceil_div, long, safe_delinearize
from tir.transforms.autoschedule.nests import inner_statements

# The iterations of innermost loops in a task. Even in vectors, they take longer than it does to hand them over.
TASK_ITERATIONS = 1 << 15
# With fewer iterations than this, a schedule saves microseconds of a call, and costs milliseconds of the build.
_MIN_ITERATIONS = 1 << 13
# What a loop is taken to have if its iterations cannot be counted in advance.
_USUAL_ITERATIONS = 64
_SHORTEST_VECTOR = 8


def is_small(stmt: Stmt, iterations: int = 1) -> bool:
    """Whether each nest in it is sure to have few iterations, even if it runs `iterations` times."""
    if isinstance(stmt, For):
        extent = ops.constant_value(stmt.extent)
        if extent is None or (iterations := iterations * extent) >= _MIN_ITERATIONS:
            return False
    return all(is_small(inner, iterations) for inner in inner_statements(stmt))


def iterations_of(stmt: Stmt, unknown: Container[Symbol]) -> Expr:
    """About how many iterations its longest nest has, up to those of a task, without using the `unknown` variables."""
    iterations = long(1)
    for inner in inner_statements(stmt):
        iterations = ops.maximum(iterations, iterations_of(inner, unknown))
    if isinstance(stmt, For) and stmt.extent.is_movable and not any(var in unknown for var in variables(stmt.extent)):
        iterations = iterations * clamped(long(stmt.extent), 1, TASK_ITERATIONS)
    elif isinstance(stmt, For | While):
        iterations = iterations * _USUAL_ITERATIONS
    return ops.minimum(iterations, long(TASK_ITERATIONS))


def is_short(length: Expr) -> bool:
    """LLVM writes out a loop this short, and then vectorizes the one around it, with shuffles for the strides."""
    return (ops.constant_value(length) or _SHORTEST_VECTOR) < _SHORTEST_VECTOR


def clamped(size: Expr, least: int | Expr, most: int | Expr) -> Expr:
    return ops.maximum(ops.minimum(size, long(most)), long(least))


def per_task(iterations: Expr) -> Expr:
    """How many items of so many iterations make a task."""
    return at_least_one(long(TASK_ITERATIONS) // at_least_one(iterations))


def rolled(
    code: Code, name: str, extent: Expr | int, kind: ForKind = ForKind.SERIAL
) -> contextlib.AbstractContextManager[Expr]:
    """`Code.rolled`, counting in 64 bits."""
    return code.rolled(name, long(extent), kind)


class IterationRange(NamedTuple):
    """`length` positions from `first`."""

    first: Expr
    length: Expr

    @staticmethod
    def whole(length: Expr) -> "IterationRange":
        return IterationRange(long(0), length)

    def piece(self, code: Code, number: Expr, size: Expr | int) -> "IterationRange":
        """One of the pieces of `size` positions that cover it. The last may be shorter."""
        length, constant = ops.constant_value(self.length), ops.constant_value(size := long(size))
        if length is not None and constant is not None and length <= constant:
            return self
        is_even = constant == 1 or (length is not None and constant is not None and length % constant == 0)
        rest = size if is_even else ops.minimum(size, self.length - number * size)
        return IterationRange(code.let("first", self.first + number * size), code.let("length", rest))

    @contextlib.contextmanager
    def iterations(self, code: Code, name: str, is_rolled: bool = True) -> Iterator[Expr]:
        is_rolled = is_rolled and not is_short(self.length)
        with (rolled if is_rolled else Code.loop)(code, name, self.length) as iteration:
            yield self.first + iteration

    @contextlib.contextmanager
    def pieces(self, code: Code, name: str, size: int) -> Iterator[tuple[Expr, "IterationRange"]]:
        """A loop over its pieces, each with its number."""
        with rolled(code, name, ceil_div(self.length, size)) as number:
            yield number, self.piece(code, number, size)


@contextlib.contextmanager
def tasks(code: Code, cuts: Sequence[tuple[Expr, Expr | int]]) -> Iterator[list[IterationRange]]:
    """A parallel loop over the tiles of a box, given the length of each side and that of a tile along it.

    How the work is cut follows from the sizes alone, and a single task runs on the calling thread.
    """
    sizes = [length if ops.constant_value(length) == 1 else code.let("size", long(size)) for length, size in cuts]
    counts = [
        code.let("pieces", ceil_div(length, at_least_one(size))) for (length, _), size in zip(cuts, sizes, strict=True)
    ]
    with rolled(code, "task", ops.product(counts, INT64), ForKind.PARALLEL) as task:
        numbers = safe_delinearize(task, counts)
        yield [
            IterationRange.whole(length).piece(code, number, size)
            for (length, _), number, size in zip(cuts, numbers, sizes, strict=True)
        ]
