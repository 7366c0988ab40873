"""Blocked summation. The error of a float sum grows with its chain of additions, so accumulators are emptied often."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from tir.ir import BOOL, FLOAT32, FLOAT64, INT64, Add, Buffer, Expr, ForKind, Var, ops
from tir.transforms.autoschedule.code import Code, long
from tir.transforms.autoschedule.cpu.point import element
from tir.transforms.autoschedule.cpu.tasks import IterationRange
from tir.transforms.autoschedule.graph import Reduction

# So many equal float32 terms are within about 1e-6 of their sum.
LONGEST_CHAIN = 64
MAX_LANES = 64  # Of the accumulators that are kept in registers.


class LongSums:
    """A wider second level for those of the `accumulators` that are float sums. Each has `used` lanes.

    `iterations` is about the number of terms that a lane is given.
    """

    def __init__(
        self,
        code: Code,
        reductions: Sequence[Reduction],
        accumulators: Mapping[Var, Buffer],
        used: Expr,
        iterations: Expr,
    ) -> None:
        self._code, self._used = code, used
        is_short = ops.constant_value(iterations <= LONGEST_CHAIN) == 1
        sums = [
            accumulators[var]
            for each in reductions
            for var, result in zip(each.results, each.reducer.results, strict=True)
            if isinstance(result, Add) and var.dtype.is_float and not (each.is_ordered or is_short)
        ]
        self._wide = {
            each: code.buffer(f"{each.name}_wide", FLOAT32 if each.dtype.is_narrow_float else FLOAT64, each.shape)
            for each in sums
        }
        if sums:
            self._pending = element(code.buffer("pending", INT64, [1]), 0)  # The terms in an accumulator, at most.
            self._is_long = element(code.buffer("is_long", BOOL, [1]), 0)
            code.store_each([self._pending, self._is_long], [long(0), ops.as_expr(False)])

    @contextlib.contextmanager
    def blocks(self, span: IterationRange) -> Iterator[IterationRange]:
        """A loop over parts of a span of iterations, after each of which the accumulators may be emptied."""
        if not self._wide:
            yield span
            return
        with span.pieces(self._code, "block", LONGEST_CHAIN) as (_, block):
            yield block
            self.count(block.length)

    def parts(self, span: IterationRange, is_all: bool) -> Iterator[IterationRange]:
        """As `blocks`, but with a copy of the code for a short span if it `is_all` that the accumulators get."""
        is_short = span.length <= LONGEST_CHAIN if is_all and self._wide else ops.as_expr(False)
        if ops.constant_value(is_short) != 0:
            with self._code.when(is_short):
                yield span
        with self._code.when(ops.logical_not(is_short)), self.blocks(span) as block:
            yield block

    def count(self, iterations: Expr) -> None:
        if not self._wide:
            return
        code, pending = self._code, self._pending
        code.store(pending, pending + iterations)
        with code.when(pending >= LONGEST_CHAIN):
            # The second level is not touched before this, so that a short row pays nothing for it.
            with code.when(ops.logical_not(self._is_long)):
                for _, wide in self._lanes():
                    code.store(wide, ops.const(-0.0, wide.dtype))
            for narrow, wide in self._lanes():
                code.store(wide, wide + ops.cast(wide.dtype, narrow))
                code.store(narrow, ops.const(-0.0, narrow.dtype))
            code.store_each([pending, self._is_long], [long(0), ops.as_expr(True)])

    def finish(self) -> None:
        """Leave the whole sums in the accumulators."""
        if self._wide:
            with self._code.when(self._is_long):
                for narrow, wide in self._lanes():
                    self._code.store(narrow, ops.cast(narrow.dtype, wide + ops.cast(wide.dtype, narrow)))

    def _lanes(self) -> Iterator[tuple[Expr, Expr]]:
        is_vector = (ops.constant_value(self._used) or MAX_LANES + 1) <= MAX_LANES
        with self._code.loop("lane", self._used, ForKind.VECTORIZED if is_vector else ForKind.SERIAL) as lane:
            yield from ((element(narrow, lane), element(wide, lane)) for narrow, wide in self._wide.items())
