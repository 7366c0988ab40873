"""The parts of a tile kernel, and which of its threads run each statement."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tir.analysis.accesses import Access, AccessFinder, note_let
from tir.analysis.launch import binds_thread, join_launches, split_launches
from tir.analysis.symbols import variables
from tir.analysis.uniformity import Uniformity, is_barrier
from tir.arith import Analyzer, FactRewriter
from tir.arith.tabulate import Table, tabulate
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, INT32, Attr, Bind, BufferLoad, BufferStore, Call, DeviceRegion, Expr, For, ForKind,
    FunctionCall, If, LaunchThread, MatchBuffer, Node, PrimFunc, Seq, Stmt, Var, While, intrinsics, ops, ptx, rewrite,
    seq, serial_loop, substitute, tiles, walk,
)  # fmt: skip
from tir.ir.function import OWN_BARRIERS
from tir.ir.tiles import THREAD_GROUP, TileOp, is_fragment, is_parallel, is_tile_kernel
from tir.ir.traversal import passes_through

SMALL_PRODUCER = "tir.small_producer"  # Of a kernel: a producer that only drives TMA keeps the fewest registers.


class TileKernel(NamedTuple):
    region: DeviceRegion
    blocks: list[LaunchThread]
    threads: list[LaunchThread]
    body: Seq

    @staticmethod
    def of(region: DeviceRegion) -> "TileKernel":
        launches, body = split_launches(region.body)
        blocks, threads = ([each for each in launches if each.axis in axes] for axes in (GRID_AXES, BLOCK_AXES))
        for inner in filter(binds_thread, walk(body, For, LaunchThread)):
            raise TirError("a tile kernel binds its own threads", inner, "use T.get_thread_binding()")
        if not (blocks and threads and all(ops.constant_value(each.extent) for each in threads)):
            raise TirError("a tile kernel needs blocks, and a constant number of threads", region, "use T.Kernel")
        return TileKernel(region, blocks, threads, body)

    @property
    def everyone(self) -> range:
        return range(ops.constant_value(ops.product((each.extent for each in self.threads), INT32)) or 0)

    @property
    def thread(self) -> Expr:
        """The running thread's number in its block."""
        number = ops.const(0, INT32)
        for launch in reversed(self.threads):
            number = number * launch.extent + launch.var
        return number

    def indices_of(self, group: range) -> dict[Var, Table]:
        shape = [ops.constant_value(each.extent) or 1 for each in self.threads]
        columns = np.unravel_index(np.array(group), shape, order="F")
        return {launch.var: column for launch, column in zip(self.threads, columns, strict=True)}

    def scalar_accesses(self) -> list[tuple[BufferLoad | BufferStore, bool]]:
        """The accesses of fragments outside tile operations, each with whether all threads make it alike."""
        found: list[tuple[BufferLoad | BufferStore, bool]] = []
        uniformity = functools.cache(lambda: Uniformity(self.joined(), within_groups=True))

        def search(node: Node, controls: tuple[If | For | While, ...]) -> None:
            if isinstance(node, BufferLoad | BufferStore) and is_fragment(node.buffer):
                operands = (*node.indices, *([node.value] if isinstance(node, BufferStore) else []))
                is_alike = all(map(uniformity().is_uniform, operands)) and not any(map(uniformity().diverges, controls))
                found.append((node, is_alike))
            if node.contains(BufferLoad, BufferStore) and not is_parallel(node):
                for child in node._children():
                    search(child, (*controls, node) if isinstance(node, If | For | While) else controls)

        search(self.body, ())
        return found

    def tells_threads_apart(self) -> bool:
        """If not, all its threads do the same outside its parallel loops, and their number is only a hint."""
        outside = rewrite(self.body, {For: lambda loop: seq() if is_parallel(loop) else loop})
        counts_threads = any(each.has_effect and not is_barrier(each) for each in walk(outside, Call, FunctionCall))
        return counts_threads or not {each.var for each in self.threads}.isdisjoint(walk(self.body, Var))

    def with_threads(self, count: int) -> "TileKernel":
        return self._replace(threads=[self.threads[0].replace(extent=ops.like(self.threads[0].var, count))])

    def with_body(self, body: Stmt) -> "TileKernel":
        return self._replace(body=seq(body))

    def joined(self) -> DeviceRegion:
        return self.region.replace(body=join_launches(self.blocks + self.threads, self.body))


class Nest(NamedTuple):
    """Parallel loops directly inside each other."""

    loops: list[For]
    body: Seq

    @staticmethod
    def of(loop: For) -> "Nest":
        loops = [loop]
        while len(body := loops[-1].body) == 1 and is_parallel(inner := body.stmts[0]):
            if not variables(inner.stop).isdisjoint(each.var for each in loops):
                break
            loops.append(inner)
        return Nest(loops, body)

    @property
    def vars(self) -> list[Var]:
        return [loop.var for loop in self.loops]

    @property
    def shape(self) -> tuple[int, ...] | None:
        return tiles.constant_shape([loop.stop for loop in self.loops])

    def around(self, body: Stmt, kind: ForKind = ForKind.TILE) -> Stmt:
        for loop in reversed(self.loops):
            body = loop.replace(body=seq(body), kind=kind, annotations=loop.annotations if kind is loop.kind else {})
        return body

    def shared_among(self, rank: Expr, count: int) -> Stmt:
        """As a serial loop in which each of `count` threads takes every `count`-th iteration."""
        stops = [ops.maximum(loop.stop, 0) for loop in self.loops]
        total = ops.product(stops, ops.promote(*stops)[0].dtype)
        turn, position = Var("turn", total.dtype), Var("position", total.dtype)
        lets, rest = list[Stmt](), ops.as_expr(position)
        for loop, stop in reversed(list(zip(self.loops, stops, strict=True))):
            divisor = ops.maximum(stop, 1)
            lets.append(Bind(loop.var, ops.cast(loop.var.dtype, rest if loop is self.loops[0] else rest % divisor)))
            rest = rest // divisor
        body = seq(Bind(position, turn * count + rank), If(position < total, seq(lets, self.body)).at(self.loops[0]))
        return serial_loop(turn, ops.ceildiv(total, count), body).at(self.loops[0])


def has_tile_kernel(func: PrimFunc) -> bool:
    return any(map(is_tile_kernel, walk(func, DeviceRegion)))


def rewrite_tile_kernels(func: PrimFunc, transform: Callable[[TileKernel, Analyzer], Stmt]) -> PrimFunc:
    """The analyzer knows what holds at the top of the kernel's body."""

    class Finder(FactRewriter):
        def visit_device_region(self, region: DeviceRegion) -> Stmt:
            if not is_tile_kernel(region):
                return region
            inherited = {key: value for key, value in func.attrs.items() if key == OWN_BARRIERS}
            kernel = TileKernel.of(region.replace(attrs={**inherited, **region.attrs}) if inherited else region)
            with self.analyzer.scope():
                for launch in kernel.blocks + kernel.threads:
                    self.analyzer.enter(launch)
                return transform(kernel, self.analyzer)

    return Finder().visit(func) if has_tile_kernel(func) else func


def thread_group(group: range, body: Stmt) -> Attr:
    return Attr(0, THREAD_GROUP, (group.start, len(group)), seq(body))


def group_of(stmt: Node) -> range | None:
    if not (isinstance(stmt, Attr) and stmt.key == THREAD_GROUP):
        return None
    first, count = stmt.value
    return range(first, first + count)


def is_within(inner: range, outer: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def has_tile_work(node: Node) -> bool:
    return node.contains(TileOp) or any(map(is_parallel, walk(node, For)))


class GroupRewriter(FactRewriter):
    """`self.group` holds the threads that run the node that is being visited, and `self.lets` the integer lets."""

    def __init__(self, kernel: TileKernel, analyzer: Analyzer | None = None) -> None:
        super().__init__(analyzer)
        self.kernel, self.group = kernel, kernel.everyone
        self.lets: dict[Var, Expr] = {}

    def run(self) -> TileKernel:
        return self.kernel.with_body(self.visit(self.kernel.body))

    @property
    def rank(self) -> Expr:
        """The running thread's number in its group."""
        return self.kernel.thread - self.group.start if len(self.group) > 1 else ops.const(0, INT32)

    def visit_bind(self, bind: Bind) -> Stmt:
        bind = self.visit_children(bind)
        note_let(self.lets, bind.var, bind.value)
        if bind.var.dtype.is_bool and bind.value.is_pure:
            self.lets[bind.var] = substitute(bind.value, self.lets)
        return bind

    @passes_through
    def visit_attr(self, attr: Attr) -> Stmt:
        outer, self.group = self.group, group_of(attr) or self.group
        attr = self.visit_children(attr)
        self.group = outer
        return attr

    def differs_between_threads(self, value: Expr) -> bool:
        """Whether the thread's index makes it differ within this group. `tx // 128` does not, within a warpgroup."""
        indices = self.kernel.indices_of(self.group)
        pending = [substitute(value, self.lets)]
        for part in pending:
            if not variables(part).isdisjoint(indices):
                if (table := tabulate(part, indices)) is None:
                    pending += [child for child in part._children() if isinstance(child, Expr)]
                elif table.min() != table.max():
                    return True
        return False


_GROUP_WIDE = (intrinsics.BARRIER, ptx.NAMED_BARRIER, ptx.MBARRIER_WAIT, ptx.SETMAXNREG)


def mark_thread_groups(kernel: TileKernel) -> TileKernel:
    """
    if tx < 128:       ->    if tx < 128:
        T.copy(A, S)             with T.attr(0, "tir.thread_group", [0, 128]): T.copy(A, S)
    """
    return _GroupMarker(kernel).run()


class _GroupMarker(GroupRewriter):
    def visit_if(self, branch: If) -> Stmt:
        indices = self.kernel.indices_of(self.group)
        parts = ops.conjuncts(substitute(branch.condition, self.lets))
        masks = [tabulate(part, indices) for part in parts if self.differs_between_threads(part)]
        if not masks:
            return super().visit_if(branch)
        taken = None if any(mask is None for mask in masks) else np.logical_and.reduce(np.array(masks, bool))
        others = None if taken is None or len(masks) < len(parts) else ~taken
        return branch.replace(
            then_body=self._side(branch, branch.then_body, taken),
            else_body=self._side(branch, branch.else_body, others),
        )

    def _side(self, branch: If, body: Seq, mask: Table | None) -> Seq:
        is_marked = len(body) == 1 and group_of(body.stmts[0]) is not None
        if is_marked or not (has_tile_work(body) or any(call.op in _GROUP_WIDE for call in walk(body, Call))):
            return self.visit(body)
        members = [] if mask is None else np.array(self.group)[mask].tolist()
        if mask is not None and not members:
            return seq()
        if members and members[-1] - members[0] + 1 == len(members):
            return seq(self.visit(thread_group(range(members[0], members[-1] + 1), body).at(branch)))
        marked = self.visit(body)
        if has_tile_work(marked):
            hint = "choose a range of threads, as in `if tx < 128:` or `with T.ws(0):`"
            raise TirError(
                "tile operations need neighbouring threads, which this condition does not pick", branch, hint
            )
        return marked


class Effects(NamedTuple):
    """The memory that some code may read and write, by the pointers that were allocated or passed in."""

    reads: Mapping[Var, Node]
    writes: Mapping[Var, Node]

    def __contains__(self, root: object) -> bool:
        return root in self.reads or root in self.writes

    @property
    def roots(self) -> Iterator[Var]:
        return iter({**self.reads, **self.writes})


class EffectFinder(AccessFinder):
    """Takes each tile operation as an access of whole buffers. It knows the views of the code that it starts with."""

    def __init__(self, code: Stmt) -> None:
        super().__init__(inlines_lets=False)
        self._known: dict[Node, Effects] = {}
        for each in walk(code, Bind, MatchBuffer):
            if not isinstance(each, Bind) or each.var.dtype.is_handle:
                self.visit(each)

    def visit_tile_op(self, op: TileOp) -> None:
        self.visit_children(op)
        for regions, is_write in ((op.reads, False), (op.writes, True)):
            for region in regions:
                self.visit_children(region)
                for root in self.roots(region.buffer.data):
                    self.accesses.append(Access(root, region.buffer, (), is_write, False, (), op))

    def of(self, node: Node) -> Effects:
        if node not in self._known:
            found = self.find(node)
            self._known[node] = Effects(
                {each.root: each.node for each in found if not each.is_write or each.is_atomic or not each.buffer},
                {each.root: each.node for each in found if each.is_write},
            )
        return self._known[node]
