"""A version without masks, for the tiles that lie wholly inside their tensors."""

import math
from collections import Counter
from collections.abc import Container

from tir.analysis.symbols import defined_symbols, variables
from tir.analysis.tile_kernels import GroupRewriter, Nest, TileKernel
from tir.arith import Analyzer, simplify
from tir.ir import (
    INT32, LT, Allocate, BufferLoad, Expr, For, If, Seq, Stmt, Symbol, Var, ops, rewrite, seq, substitute, walk,
    with_fresh_symbols,
)  # fmt: skip
from tir.ir.tiles import BLOCKED, is_parallel
from tir.transforms.tile.accesses import stated_layout, stated_vector_width

# A thread has few predicate registers. With more masks, some loads start only after others have arrived.
_MAX_MASKS = 4


class InteriorVersions(GroupRewriter):
    """Loops that state their layouts share one branch, so that no load is waited for where two branches meet.

    for j in T.Parallel(512):           ->    if 512 <= n:
        if j < n: x[j] = A[j]                     (both loops, without their masks)
    for j in T.Parallel(512):                 else:
        if j < n: B[j] = f(x[j])                  (both loops)
    """

    def __init__(self, kernel: TileKernel, analyzer: Analyzer) -> None:
        super().__init__(kernel, analyzer)
        self._inner = defined_symbols(kernel.joined())
        self._bounds: dict[For, dict[LT, Expr]] = {}  # Each mask of a loop, and when it holds throughout.
        self._costly: set[For] = set()
        self._loads = Counter[For]()  # How many masked ones a thread makes.

    def run(self) -> TileKernel:
        is_stated = any(BLOCKED in each.annotations for each in walk(self.kernel.body, For))
        return super().run() if is_stated else self.kernel

    def visit_for(self, loop: For) -> Stmt:
        if not is_parallel(loop):
            return super().visit_for(loop)
        nest, own = Nest.of(loop), defined_symbols(loop)
        corner = {each.var: each.stop - 1 for each in nest.loops}
        masks = [each for each in walk(nest.body, LT) if self._rises(each.a, nest) and self._is_bound(each.b, own)]
        self._bounds[loop] = {each: substitute(each, corner) for each in masks}
        if layout := stated_layout(nest, self.group):
            axes = [axis for axis, var in enumerate(nest.vars) if var in variables(*masks)]
            count = math.prod(digit.size for digit in layout.registers if digit.axis in axes)
            last, width = [each.b for each in masks if nest.vars[-1] in variables(each)], stated_vector_width(nest) or 1
            count //= width if last else 1
            self._loads[loop] = count * sum(each.buffer.scope() == "global" for each in walk(nest.body, BufferLoad))
            if count > _MAX_MASKS or any(self.analyzer.factor(each) % width for each in last):
                self._costly.add(loop)
        return loop

    def _rises(self, position: Expr, nest: Nest) -> bool:
        """Whether it is a sum of the loops' variables with positive factors, and so is greatest at their ends."""
        if position.dtype is not INT32 or not position.is_movable or not set(nest.vars) >= variables(position) > set():
            return False
        terms = self.analyzer.index_form(position).terms
        return all(isinstance(self.analyzer.numbers.exprs[atom], Var) and slope > 0 for atom, slope in terms.items())

    def _is_bound(self, value: Expr, own: Container[Symbol]) -> bool:
        """Whether it differs from tile to tile. One that the sizes settle would always leave some of the tile out."""
        used = variables(substitute(value, self.lets))
        is_uniform = value.is_movable and not self.differs_between_threads(value)
        return is_uniform and not any(var in own for var in used) and any(var in self._inner for var in used)

    def visit_seq(self, body: Seq) -> Seq:
        stmts, run = list[Stmt](), list[For]()
        for stmt in super().visit_seq(body):
            if isinstance(stmt, For) and stmt in self._bounds:
                run.append(stmt)
            elif isinstance(stmt, Allocate):
                stmts.append(stmt)
            else:
                stmts, run = [*stmts, self._versions(run), stmt], []
        return seq(stmts, self._versions(run))

    def _versions(self, run: list[For]) -> Stmt:
        if self._costly.isdisjoint(run) and sum(self._loads[each] for each in run if self._bounds[each]) <= _MAX_MASKS:
            return seq(run)
        bounds = {mask: test for loop in run for mask, test in self._bounds[loop].items()}

        def settled(branch: If) -> Stmt:
            return branch.then_body if ops.constant_value(simplify(branch.condition)) == 1 else branch

        fast = rewrite(seq(run), {LT: lambda each: ops.as_expr(True) if each in bounds else each, If: settled})
        tests = {self.analyzer.numbers(each): each for each in bounds.values()}
        return If(ops.all_of(tests.values()), with_fresh_symbols(fast), seq(run)).at(run[0])
