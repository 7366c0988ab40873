"""A whole function on a GPU: what stays on the host, and what becomes of the nests that no rule takes."""

import functools
from collections.abc import Mapping

from tir.analysis.accesses import Guard, find_accesses
from tir.analysis.jumps import loop_jumps
from tir.ir import (
    AddressOf, Allocate, Bind, Block, BufferLoad, BufferStore, Constant, DeclBuffer, For, If, Node, PrimFunc, Return,
    Rewriter, Seq, Stmt, Target, Var, While, allocate, new_buffer, ops, seq, walk, with_fresh_symbols,
)  # fmt: skip
from tir.transforms.autoschedule.gpu.cheaper import with_cheaper_forms
from tir.transforms.autoschedule.gpu.fallback import one_thread_per_iteration
from tir.transforms.autoschedule.gpu.rules import write_graph
from tir.transforms.autoschedule.gpu.scatter import grouped, write_scatter
from tir.transforms.autoschedule.gpu.serial_nests import marked_if_dependent, marked_if_ordered
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.independence import Independence
from tir.transforms.autoschedule.nests import free_loops
from tir.transforms.autoschedule.program import ProgramScheduler
from tir.transforms.autoschedule.scatters import Update, find_scatters
from tir.transforms.autoschedule.stages import Split
from tir.transforms.autoschedule.workspace import Workspace


class GpuScheduler(ProgramScheduler):
    def __init__(self, func: PrimFunc, target: Target, expected: Mapping[Var, int] | None = None) -> None:
        super().__init__(func, target, expected)
        self._on_host: set[Var] = set()  # The scalars that follow from the sizes alone, such as a loop's counter.

    def write_graph(self, graph: Graph, work: Workspace) -> None:
        with work.code.nested(lambda kernels: marked_if_ordered(kernels, graph)):
            write_graph(with_cheaper_forms(graph), work)

    def place_buffers(self, body: Seq) -> Seq:
        scalars = {
            each.data
            for each in body
            if isinstance(each, Allocate) and not each.buffer.shape and each.buffer.scope() == "local"
        }
        if scalars:
            writes = [each for each in find_accesses(body) if each.is_write and each.root in scalars]
            self._on_host |= scalars
            count = 0
            while count != len(self._on_host):
                count = len(self._on_host)
                for write in writes:
                    heads = [
                        part
                        for fact in write.context
                        for part in ((fact.condition,) if isinstance(fact, Guard) else fact[1:3])
                    ]
                    if (
                        write.buffer is None
                        or any(map(self._touches_device, (write.node, *heads)))
                        or _uses_loaded_let(write.node, body)
                    ):
                        self._on_host.discard(write.root)
        mover = Rewriter()
        return seq([self._on_device(mover.visit(stmt), mover) for stmt in body])

    def _on_device(self, stmt: Stmt, mover: Rewriter) -> Stmt:
        """Only global memory outlasts a kernel, so that is where the values between kernels go."""
        if isinstance(stmt, Allocate) and stmt.buffer.scope() != "global" and stmt.data not in self._on_host:
            mover.replace_uses(stmt.data, data := stmt.data.copy(scope="global"))
            return stmt.replace(data=data, buffer=mover.define(stmt.buffer))
        if isinstance(stmt, Bind) and not stmt.var.dtype.is_handle and self._touches_device(stmt.value):
            cell = new_buffer(stmt.var.name, stmt.var.dtype, ()).at(stmt)
            mover.replace_uses(stmt.var, BufferLoad(cell, ()).at(stmt))
            return seq(allocate(cell), BufferStore(cell, stmt.value, ()).at(stmt))
        return stmt

    def _touches_device(self, node: Node) -> bool:
        return any(each.buffer.data not in self._on_host for each in walk(node, BufferLoad, BufferStore, AddressOf))  # type: ignore[attr-defined]

    def takes(self, stmt: Stmt, split: Split) -> bool:
        if any(store.buffer.data in self._on_host for store in walk(stmt, BufferStore)):
            return False
        # A lone sum whose order matters is work for one thread.
        return not any(stage.is_ordered and not stage.spatial for stage in split.stages)

    def fall_back(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Bind | Allocate | DeclBuffer | Constant | Return) or not self._touches_device(stmt):
            return stmt
        if isinstance(stmt, If) and not self._touches_device(stmt.condition):
            with self.analyzer.assuming(stmt.condition):
                then_body = self.sequence(stmt.then_body)
            with self.analyzer.assuming(stmt.condition, False):
                return stmt.replace(then_body=then_body, else_body=self.sequence(stmt.else_body))
        plain = self.without_blocks(stmt)
        if isinstance(stmt, Block):
            return self.sequence(plain)
        (nest,) = plain
        updates = find_scatters(nest) if isinstance(nest, For) and not self.is_tangled(nest) else None
        if updates and not any(each.store.buffer.data in self._on_host for each in updates):
            return self._scatters(nest, updates)
        if isinstance(nest, For) and not self._touches_device(nest.extent) and (loops := free_loops(nest)):
            return self._kernel(nest, loops)
        if isinstance(stmt, For | While) and self._can_repeat_kernels(stmt, plain):
            with self.analyzer.inside(stmt):
                return stmt.replace(body=self.sequence(stmt.body))
        if not stmt.contains(Block):
            _refuse_dependence(nest)
        # What leaves the statement cannot be part of a kernel, and lowering says so.
        return stmt if stmt.contains(Return) or loop_jumps(plain) else self._kernel(nest, [])

    def _scatters(self, nest: Stmt, updates: list[Update]) -> Stmt:
        self.aliasing.keep_apart(nest)
        scatters = [each for each in updates if each.is_scatter()]
        others = [with_fresh_symbols(each.as_nest()) for each in updates if not each.is_scatter()]
        kernels = [self.apply_rule(functools.partial(write_scatter, each)) for each in grouped(scatters)]
        return seq(self.aliasing.checks(each.store.buffer for each in scatters), kernels, self.sequence(seq(others)))

    def _can_repeat_kernels(self, loop: For | While, plain: Seq) -> bool:
        head = loop.extent if isinstance(loop, For) else loop.condition
        return not self._touches_device(head) and any(free_loops(inner) for inner in walk(plain, For))

    def _kernel(self, nest: Stmt, loops: list[For]) -> Stmt:
        if loops:
            self.note_overlaps(nest, loops)
        return marked_if_dependent(one_thread_per_iteration(nest, loops), nest, loops)


def _refuse_dependence(nest: Stmt) -> None:
    """Plain loops would crawl on one thread, which is never what their author hoped for."""
    for loop in walk(nest, For):
        if ops.constant_value(loop.extent) not in (0, 1) and (dependence := Independence(loop).dependence([loop.var])):
            raise dependence.error(loop)


def _uses_loaded_let(node: Node, body: Seq) -> bool:
    loaded = {bind.var for bind in walk(body, Bind) if not bind.value.is_pure}
    return any(var in loaded for var in walk(node, Var))
