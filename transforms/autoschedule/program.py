"""Going through a function's statements: runs of nests become graphs, and the rest stays or falls back."""

import abc
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tir.analysis.accesses import AccessFinder
from tir.analysis.empty_reductions import empty_cases
from tir.analysis.overlap import overlap_rules
from tir.arith import Analyzer
from tir.arith.algebra import OffsetAlgebra
from tir.ir import (
    AddressOf, Allocate, Assert, Attr, Block, Buffer, BufferLoad, BufferStore, Call, Constant, DeclBuffer, For, ForKind,
    PrimFunc, Seq, Stmt, Target, Var, allocate, ops, rewrite, seq, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import IS_SCHEDULED, OVERLAP_RULES, RULES
from tir.runtime.processor import host_processor
from tir.transforms.autoschedule.aliasing import Aliasing
from tir.transforms.autoschedule.choices import Choices
from tir.transforms.autoschedule.graph import Graph
from tir.transforms.autoschedule.grouping import group_stages
from tir.transforms.autoschedule.nests import with_exact_extents, with_private_buffers
from tir.transforms.autoschedule.regions import cut_into_regions
from tir.transforms.autoschedule.sizes import Sizes
from tir.transforms.autoschedule.stages import Axis, Split, split_nest, tidied
from tir.transforms.autoschedule.workspace import Workspace
from tir.transforms.insert_checks import with_checks
from tir.transforms.lower_blocks import lower_blocks, lower_inits
from tir.transforms.round_shared_products import with_repeatable_values


class ProgramScheduler(abc.ABC):
    """What is the same for every target."""

    def __init__(self, func: PrimFunc, target: Target, expected: Mapping[Var, int] | None = None) -> None:
        func = with_checks(func, target, is_entry=True)
        func = with_repeatable_values(func, target.is_gpu or host_processor().has_fma)
        self.func = func = with_exact_extents(func)
        self.target, self.algebra, self.analyzer = target, OffsetAlgebra(), Analyzer()
        self.analyzer.enter(func)
        self.sizes, self.aliasing = Sizes(self.analyzer, expected), Aliasing(func, self.algebra)
        self.choices = Choices(func)
        self.rules: list[str] = []  # For targets that have no kernels to carry the names.
        self._uses: Counter[Buffer] = Counter()
        self._tangled: set[Buffer] = set()
        self._arguments = set(func.params)

    @abc.abstractmethod
    def write_graph(self, graph: Graph, work: Workspace) -> None: ...

    @abc.abstractmethod
    def fall_back(self, stmt: Stmt) -> Stmt:
        """The code for a statement that has no stages."""

    def place_buffers(self, body: Seq) -> Seq:
        """`body` with its own allocations and lets in memory that the rules can use."""
        return body

    def takes(self, stmt: Stmt, split: Split) -> bool:
        """Whether the rules, and not `fall_back`, are to have these stages."""
        return True

    def run(self) -> PrimFunc:
        body = self.sequence(self.func.body)
        checks = [
            Assert(condition, "this function was scheduled for other arguments") for condition in self.sizes.assumed
        ]
        attrs = {IS_SCHEDULED: True, OVERLAP_RULES: self.aliasing.rules(), RULES: self.rules}
        # Even with no rule, the attribute keeps lowering from drawing its own from the new loops.
        return self.func.replace(body=seq(checks, body)).with_attr(
            {key: each for key, each in attrs.items() if each or key == OVERLAP_RULES}
        )

    def sequence(self, body: Seq) -> Seq:
        stmts: list[Stmt] = []
        run: dict[Stmt, Split] = {}
        body = self.place_buffers(with_private_buffers(tidied(_opened(body))))
        uses = _accesses_by_buffer(body)
        self._uses |= uses
        self._tangled |= _tangled_buffers(body, uses) | self.aliasing.overlapping_outputs(body)
        for stmt in body:
            if isinstance(stmt, Allocate | DeclBuffer | Constant) and all(size.is_pure for size in stmt.buffer.layout):
                stmts.append(stmt)
                continue
            split = self._split(stmt)
            if split is None:
                # The fallback may schedule the body of a reduce loop, where nothing would show that the loop is empty.
                parts = seq(lower_inits(stmt)) if stmt in empty_cases(stmt) else [stmt]
                stmts += [self._write_run(run), *map(self.fall_back, parts)]
                run = {}
            else:
                run[stmt] = split
        result = seq(stmts, self._write_run(run))
        used = {
            each.data if isinstance(each, Buffer) else each
            for stmt in result
            if not isinstance(stmt, Allocate)
            for each in walk(stmt, Var, Buffer)
        }
        return seq(stmt for stmt in result if not isinstance(stmt, Allocate) or stmt.data in used)

    def is_tangled(self, stmt: Stmt) -> bool:
        """Whether it uses a buffer whose memory is also reached in another way."""
        return not self._tangled.isdisjoint(walk(stmt, Buffer))

    def _split(self, stmt: Stmt) -> Split | None:
        if not stmt.contains(BufferStore) or self.is_tangled(stmt):
            return None
        split = split_nest(stmt, self.algebra)
        return split if split and self.takes(stmt, split) else None

    def _write_run(self, run: Mapping[Stmt, Split]) -> Seq:
        stages = [stage for split in run.values() for stage in split.stages]
        scratch = [buffer for split in run.values() for buffer in split.scratch]
        regions = cut_into_regions(stages, scratch, self.algebra)
        inside = _accesses_by_buffer(seq(run))
        outputs = {buffer for buffer in inside if buffer.data in self._arguments or inside[buffer] < self._uses[buffer]}
        seen: set[Buffer] = set()
        for region in regions:
            touched = {each for stage in region for each in (*stage.written, *(load.buffer for load in stage.loads))}
            outputs |= touched & seen
            # In a loop of the host, what a stage reads of its own output is what it wrote the last time.
            outputs |= {load.buffer for stage in region for load in stage.loads if load.buffer in stage.written}
            seen |= touched
        arguments = {buffer for buffer in inside if buffer.data in self._arguments}
        groups = (group_stages(region, outputs, arguments, self.algebra, self.target.is_gpu) for region in regions)
        graphs = [graph for group in groups for graph in group]
        self.aliasing.add_run(stages, graphs)
        stored = {store.place.buffer for graph in graphs for store in graph.stores}
        stored.update(load.place.buffer for graph in graphs for load in graph.loads.values())
        allocations = [allocate(buffer) for buffer in scratch if buffer in stored]
        checks = self.aliasing.checks(buffer for stage in stages for buffer in stage.written)
        return seq(checks, allocations, map(self._write, graphs))

    def _write(self, graph: Graph) -> Stmt:
        # A loop whose extent is negative has no iterations.
        axes = [
            each if self.sizes.is_sure(each.extent >= 0) else Axis(each.var, ops.maximum(each.extent, 0))
            for each in graph.axes
        ]
        return self.apply_rule(functools.partial(self.write_graph, Graph(tuple(axes), graph.definitions, graph.stores)))

    def apply_rule(self, rule: Callable[[Workspace], None]) -> Stmt:
        work = Workspace(self.target, self.sizes, self.algebra, self._arguments, self.choices)
        work.write_variants(rule)
        self.rules += work.rules
        return with_fresh_symbols(work.code.result())

    def without_blocks(self, stmt: Stmt) -> Seq:
        return lower_blocks(self.func.replace(body=seq(stmt))).body

    def note_overlaps(self, nest: Stmt, loops: Sequence[For]) -> None:
        """Add the rules under which the iterations of `loops` can run at once."""
        taken = {loop.var for loop in loops}
        marked = rewrite(nest, {For: lambda loop: loop.replace(kind=ForKind.PARALLEL) if loop.var in taken else loop})
        self.aliasing.add_rules(overlap_rules(self.func.replace(body=seq(marked)).without_attr(OVERLAP_RULES)))


def _opened(body: Seq) -> Seq:
    """Without the root block, and whatever else only wraps statements."""
    stmts: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Block) and not stmt.axes and stmt.predicate is None and stmt.init is None:
            stmts += _opened(seq(stmt.buffers, stmt.body))
        else:
            stmts += _opened(stmt.body) if isinstance(stmt, Attr) else [stmt]
    return seq(stmts)


def _accesses_by_buffer(body: Stmt) -> Counter[Buffer]:
    return Counter(access.buffer for access in walk(body, BufferLoad, BufferStore))  # type: ignore[attr-defined]


def _tangled_buffers(body: Seq, uses: Counter[Buffer]) -> set[Buffer]:
    """Those whose memory is also reached in another way, so that knowing their own accesses is not enough."""
    if not body.contains(DeclBuffer, AddressOf, Call):
        return set()
    finder = AccessFinder()
    ways: dict[Var, set[Buffer | None]] = {}
    for access in finder.find(body):
        is_direct = access.is_atomic or isinstance(access.node, BufferLoad | BufferStore)
        is_plain = is_direct and access.buffer and access.buffer.data is access.root
        ways.setdefault(access.root, set()).add(access.buffer if is_plain else None)
    return {each for each in uses if any(ways.get(root) != {each} for root in finder.roots(each.data))}
