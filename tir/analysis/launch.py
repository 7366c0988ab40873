"""The shape of a kernel's launch, worked out from the kernel alone."""

from collections.abc import Set
from typing import NamedTuple, TypeGuard

from tir.analysis.symbols import defined_symbols, free_symbols
from tir.arith import Analyzer
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, INT64, Allocate, Bind, Block, Buffer, DeviceRegion, Expr, For, If, IntImm, LaunchThread,
    Node, Seq, Stmt, ThreadAxis, Var, Visitor, indexing, ops, seq, structural_equal, substitute, walk,
)  # fmt: skip
from tir.ir.function import CLUSTER
from tir.ir.node import Attributes

SHARED_SCOPES = ("shared", "shared.dyn")
WARP_SCOPE = "warp"  # Shared by the threads that differ in threadIdx.x alone.

# An extent that varies within a kernel is replaced by its upper bound, if that is a size which a GPU could launch.
_LARGEST_USEFUL_BOUND = 65535
_LARGEST_CLUSTER = 8


def binds_thread(stmt: Node) -> TypeGuard[For | LaunchThread]:
    return isinstance(stmt, LaunchThread) or (isinstance(stmt, For) and stmt.axis is not None)


def starts_kernel(stmt: Node) -> bool:
    """Whether `stmt`, met in host code, is where the device takes over."""
    if binds_thread(stmt):
        assert stmt.axis is not None
        return not stmt.axis.is_virtual or has_threads(stmt.body)
    return isinstance(stmt, DeviceRegion)


def has_threads(node: Node) -> bool:
    return any(binds_thread(stmt) and stmt.axis and not stmt.axis.is_virtual for stmt in walk(node, For, LaunchThread))


def split_launches(kernel: Seq) -> tuple[list[LaunchThread], Seq]:
    """The launches that stand directly around a kernel's code, outermost first, and that code."""
    launches: list[LaunchThread] = []
    while len(kernel) == 1 and isinstance(launch := kernel.stmts[0], LaunchThread):
        launches.append(launch)
        kernel = launch.body
    return launches, kernel


def join_launches(launches: list[LaunchThread], body: Seq) -> Seq:
    for launch in reversed(launches):
        body = seq(launch.replace(body=body))
    return body


def axes_that_share(scopes: Set[str]) -> tuple[ThreadAxis, ...]:
    """Those along which all threads see one copy of the memory in each of these scopes."""
    if not scopes or "local" in scopes:
        return ()
    return BLOCK_AXES + GRID_AXES if scopes == {"global"} else BLOCK_AXES


def scope_in_kernel(buffer: Buffer, is_under_threads: bool) -> str:
    """A "global" buffer that a kernel allocates belongs to the thread, or else the block, that reaches it."""
    return buffer.scope() if buffer.scope() != "global" else "local" if is_under_threads else "shared"


def cluster_size(attrs: Attributes, kernel: Node) -> int:
    """From the attributes of a kernel or of its region."""
    size = attrs.get(CLUSTER, 1)
    if not (isinstance(size, int) and 1 <= size <= _LARGEST_CLUSTER):
        raise TirError(
            f'the attribute "{CLUSTER}" is a number of blocks from 1 to {_LARGEST_CLUSTER}, not {size!r}', kernel
        )
    return int(size)


class ThreadUse(NamedTuple):
    stmt: For | LaunchThread
    extent: Expr  # In terms of what is defined outside the kernel.
    is_exact: bool  # Otherwise `extent` is an upper bound.


class LaunchShape(Visitor):
    """Finds a kernel's thread extents and shared memory in terms of what is defined outside it."""

    def __init__(self, kernel: Stmt) -> None:
        self.uses: dict[ThreadAxis, list[ThreadUse]] = {}
        self.shared: dict[Allocate, Expr | None] = {}  # Each with a bound on its count of elements, if one is known.
        self._inner = defined_symbols(kernel)
        self._analyzer = Analyzer()
        self._guards: list[Expr] = []  # The conditions around this point that the host can evaluate.
        self.visit(kernel)

    def extents(self) -> dict[ThreadAxis, Expr]:
        """For each axis, enough threads for all its uses."""
        result: dict[ThreadAxis, Expr] = {}
        for axis, (first, *others) in self.uses.items():
            result[axis] = first.extent
            for use in others:
                if not structural_equal(use.extent, result[axis]):
                    result[axis] = ops.maximum(result[axis], use.extent)
        return result

    def from_outside(self, expr: Expr) -> Expr | None:
        """`expr` with the kernel's own lets written out, or None if it also depends on its threads or loops."""
        values: dict[Var, Expr] = {}
        for symbol in free_symbols(expr):
            if (binder := self._inner.get(symbol)) is not None:
                value = getattr(binder, "value", None)  # Of a let or of a block's axis.
                if not isinstance(symbol, Var) or value is None or not value.is_pure:
                    return None
                if (value := self.from_outside(value)) is None:
                    return None
                values[symbol] = value
        return substitute(expr, values)

    def visit_for(self, stmt: For | LaunchThread) -> None:
        if stmt.axis is not None:
            extent = self.from_outside(stmt.extent)
            if extent is None:
                use = ThreadUse(stmt, self._upper_bound(stmt), is_exact=False)
            else:
                use = ThreadUse(stmt, self._if_reached(extent), is_exact=True)
            self.uses.setdefault(stmt.axis, []).append(use)
        with self._analyzer.inside(stmt):
            self.visit(stmt.body)

    visit_launch_thread = visit_for

    def visit_if(self, branch: If) -> None:
        outer = self._guards
        sides = ((branch.then_body, branch.condition), (branch.else_body, ops.logical_not(branch.condition)))
        for body, condition in sides:
            if body.contains(For, LaunchThread, Allocate):
                known = [self.from_outside(part) for part in ops.conjuncts(condition)] if has_threads(body) else []
                self._guards = outer + [part for part in known if part is not None and part.is_movable]
                self.visit(body)
        self._guards = outer

    def _if_reached(self, extent: Expr) -> Expr:
        """Where its guards fail, an extent may be far too large, or divide by zero."""
        if isinstance(extent, IntImm):
            return extent
        return ops.if_then_else(ops.all_of(self._guards), extent, IntImm(extent.dtype, 0))

    def _upper_bound(self, stmt: For | LaunchThread) -> Expr:
        bound = self._analyzer.bounds(stmt.extent).high
        if bound > _LARGEST_USEFUL_BOUND:
            raise TirError(
                f"the extent of {stmt.axis}, `{stmt.extent}`, is not known before the kernel starts",
                at=stmt,
                hint="launch as many threads as can be needed, and guard the body with an `if`",
            )
        return IntImm(stmt.var.dtype, bound)

    def visit_seq(self, body: Seq) -> None:
        if not body.contains(For, LaunchThread, Allocate):
            return
        with self._analyzer.scope():
            for stmt in body:
                self.visit(stmt)
                if isinstance(stmt, Bind):
                    self._analyzer.learn(stmt)

    def visit_block(self, block: Block) -> None:
        with self._analyzer.inside(block):
            self.visit_children(block)

    def visit_allocate(self, allocation: Allocate) -> None:
        if allocation.buffer.scope() in SHARED_SCOPES:
            bound = self._analyzer.bounds(indexing.flat_size(allocation.buffer)).high
            self.shared[allocation] = IntImm(INT64, bound) if bound <= _LARGEST_USEFUL_BOUND else None
