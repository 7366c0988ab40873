"""Warp specialisation: one more warpgroup makes the copies of the pipelined loops, and the others only compute.

The producer runs a slice of the kernel: its scalar code and its loops, around those copies. Each group of tiles that
are used together has a ring of stages, with a "full" and an "empty" mbarrier for each stage. The result is a program
that could have been written by hand, with `T.tma_copy` and barriers.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from tir.analysis.launch import cluster_size
from tir.analysis.tile_kernels import (
    SMALL_PRODUCER,
    GroupRewriter,
    TileKernel,
    group_of,
    rewrite_tile_kernels,
    thread_group,
)
from tir.analysis.tile_semantics import groups_of_fragments
from tir.analysis.uniformity import Uniformity, is_group
from tir.arith import Analyzer, simplify
from tir.ir import (
    INT32, UINT64, AddressOf, Allocate, AllReduce, Assert, Attr, Bind, Buffer, BufferLoad, BufferStore, Call, Evaluate,
    Expr, For, If, PrimFunc, Return, Rewriter, Seq, Stmt, Var, While, allocate, indexing, intrinsics, mma, new_buffer,
    ops, ptx, rewrite, seq, serial_loop, substitute, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import CLUSTER, MIN_BLOCKS, as_attribute
from tir.ir.target import WARP_SIZE, Gpu
from tir.ir.tiles import DISABLE_WARP_SPECIALIZATION, Copy, Gemm, PermuteStorage, TileOp, is_parallel
from tir.transforms.base import prim_func_pass
from tir.transforms.tile.annotations import ASYNC, INSTRUCTION, IS_SPECIALIZED, MULTICAST, RELEASE, Tiles, annotated
from tir.transforms.tile.gemm import wgmma_registers
from tir.transforms.tile.gemm_fma import fma_registers
from tir.transforms.tile.gemm_waits import is_wgmma
from tir.transforms.tile.liveness import bodies_of
from tir.transforms.tile.producers import Producer, ProducerFinder, Taint, as_serial, in_stage, stages_of
from tir.transforms.tile.registers import (
    SCALAR_REGISTERS, WARPGROUP, consumer_registers, fragment_registers, initial_registers,
)  # fmt: skip
from tir.transforms.tile.shared_memory import shared_bytes
from tir.transforms.tile.tma import TmaPlanner

# The registers of a producer that only drives TMA, the fewest that it can do with, and those of one that copies.
_TMA_REGISTERS, _MIN_REGISTERS, _COPYING_REGISTERS, _GATHERING_REGISTERS = 40, 24, 64, 88
_RESERVED_SHARED_BYTES = 1024  # For each resident block.
_FEATURES = {"tma", "setmaxnreg"}
_HAND_WRITTEN = (
    ptx.MBARRIER_WAIT,
    ptx.NAMED_BARRIER,
    ptx.SETMAXNREG,
    ptx.SYNC_GRID,
    ptx.CLUSTER_SYNC,
    intrinsics.BARRIER_ANY,
)


@prim_func_pass
def SpecializeWarps(func: PrimFunc) -> PrimFunc:
    """
    for k in T.Pipelined(n, num_stages=3):    ->    if tx >= 256:
        T.copy(A[k * 32, 0], a)                         for k in range(n): wait(empty); T.tma_copy(...); arrive(full)
        use(a)                                      else:
                                                        for k in range(n): wait(full); use(a[stage]); arrive(empty)

    A kernel is left to PipelineLoops if TMA can make none of its copies. One that has a producer of its own only has
    its registers shared out.
    """
    gpu = func.target.gpu if func.target else None
    if not gpu or not gpu.features >= _FEATURES:
        return func
    allocated = {each.data for each in walk(func, Allocate)}
    return rewrite_tile_kernels(func, lambda kernel, analyzer: _specialized(kernel, analyzer, gpu, allocated).joined())


def specialized_bytes(
    kernel: TileKernel, analyzer: Analyzer, gpu: Gpu, allocated: Container[Var], max_stages: int
) -> int | None:
    """The shared memory that a kernel needs beside a producer, if it can have one."""
    planner = _planned(kernel, analyzer, gpu, allocated) if gpu.features >= _FEATURES else None
    return shared_bytes(_Writer(kernel, planner, max_stages).kernel(None)) if planner else None


def _planned(kernel: TileKernel, analyzer: Analyzer, gpu: Gpu, allocated: Container[Var]) -> "_Planner | None":
    if not (any(map(stages_of, walk(kernel.body, For))) and _has_room_for_a_producer(kernel, gpu)):
        return None
    planner = _Planner(kernel, analyzer, TmaPlanner(kernel, Tiles(kernel), gpu, allocated))
    planner.run()
    return planner if planner.by_tma else None


def _specialized(kernel: TileKernel, analyzer: Analyzer, gpu: Gpu, allocated: Container[Var]) -> TileKernel:
    if planner := _planned(kernel, analyzer, gpu, allocated):
        for limit in range(max(map(stages_of, walk(kernel.body, For))), 0, -1):
            writer = _Writer(kernel, planner, limit)
            if (size := shared_bytes(writer.kernel(None))) <= gpu.max_shared_bytes:
                if budget := _budget(kernel, writer.has_copying_threads, size, gpu):
                    return writer.kernel(budget)
                break
    if any(call.op.feature == "clusters" for call in walk(kernel.body, Call)):
        return kernel
    attrs = {key: value for key, value in kernel.region.attrs.items() if key != CLUSTER}
    return _with_own_roles_apart(kernel._replace(region=kernel.region.replace(attrs=attrs)), gpu)


def _with_own_roles_apart(kernel: TileKernel, gpu: Gpu) -> TileKernel:
    """A producer that gives up registers may let another block be resident. Each role then needs its own branch."""
    groups = {group for each in walk(kernel.body, Attr) if (group := group_of(each))}
    idle = groups.difference(*groups_of_fragments(kernel).values())
    used = {call.op for call in walk(kernel.body, Call)}
    if len(idle) != 1 or ptx.MBARRIER_WAIT not in used or ptx.SETMAXNREG in used or MIN_BLOCKS in kernel.region.attrs:
        return kernel
    (producer,), count = idle, len(kernel.everyone)
    start = next(at for at, stmt in enumerate(kernel.body) if any(map(is_group, walk(stmt, Attr))))
    tail = seq(kernel.body.stmts[start:])

    def only(is_kept: Callable[[range], bool]) -> Seq:
        return rewrite(tail, {Attr: lambda each: seq() if (own := group_of(each)) and not is_kept(own) else each})

    # What both roles run must be scalar code, which each can then run by itself.
    common = only(lambda _: False)
    is_scalar = all(each.scope() == "local" for each in walk(common, Buffer)) and not common.contains(Evaluate, TileOp)
    are_apart = all(each == producer or each.stop <= producer.start or producer.stop <= each.start for each in groups)
    if not (
        is_scalar and are_apart and len(producer) == WARPGROUP and producer.start % WARPGROUP == count % WARPGROUP == 0
    ):
        return kernel
    is_producer = kernel.thread // WARPGROUP == producer.start // WARPGROUP
    roles = with_fresh_symbols(only(lambda each: each == producer)), only(lambda each: each != producer)
    budget = _budget(kernel.with_threads(count - WARPGROUP), False, shared_bytes(kernel), gpu)
    if not (budget and budget.blocks > 1 and budget.producer and budget.consumer) or any(
        map(is_parallel, walk(roles[0], For))
    ):
        return kernel
    limits = ops.execute(ptx.SETMAXNREG, "dec", budget.producer), ops.execute(ptx.SETMAXNREG, "inc", budget.consumer)
    split = If(is_producer, *(seq(limit, role) for limit, role in zip(limits, roles, strict=True))).at(kernel.region)
    region = kernel.region.replace(attrs={**kernel.region.attrs, MIN_BLOCKS: budget.blocks})
    return kernel._replace(region=region, body=seq(kernel.body.stmts[:start], split))


def _has_room_for_a_producer(kernel: TileKernel, gpu: Gpu) -> bool:
    count, body = len(kernel.everyone), kernel.body
    if kernel.region.attrs.get(DISABLE_WARP_SPECIALIZATION) or len(kernel.threads) > 1:
        return False
    # A consumer that ended early would leave the producer waiting.
    is_plain = not body.contains(AllReduce, Assert, Return) and not any(map(is_group, walk(body, Attr)))
    is_plain &= not any(call.op in _HAND_WRITTEN for call in walk(body, Call))
    # The barriers of a loop in which threads diverge need a vote of the whole block.
    uniformity = Uniformity(kernel.joined())
    loops = [each for each in walk(body, For, While) if not is_parallel(each) and uniformity.diverges(each)]  # type: ignore[arg-type]
    is_plain &= not any(each.scope().startswith("shared") for loop in loops for each in walk(loop, Buffer))
    return is_plain and count % WARPGROUP == 0 and count + WARPGROUP <= gpu.max_threads


@dataclass
class _Budget:
    blocks: int  # That are to be resident on a multiprocessor.
    producer: int | None = None  # Registers, unless all threads can keep what they start with.
    consumer: int | None = None


def _budget(kernel: TileKernel, has_copying_threads: bool, size: int, gpu: Gpu) -> _Budget | None:
    """As many resident blocks as leave the consumers enough. None if they would spill only because of the producer."""
    count, fragments = len(kernel.everyone), fragment_registers(kernel)
    by_threads = [each for each in walk(kernel.body, Gemm) if each.annotations.get(INSTRUCTION) == "fma"]
    # Not all of the operands are needed at once.
    fragments += max((fma_registers(each, Tiles(kernel)) / 2 for each in by_threads), default=0)
    widest = max(
        (wgmma_registers(each, Tiles(kernel)) for each in walk(kernel.body, Gemm) if is_wgmma(each)), default=0
    )
    most = (gpu.max_shared_bytes + _RESERVED_SHARED_BYTES) // (size + _RESERVED_SHARED_BYTES)
    options: tuple[int, ...]
    options = (_MIN_REGISTERS,) if kernel.region.attrs.get(SMALL_PRODUCER) else (_TMA_REGISTERS, _MIN_REGISTERS)
    if has_copying_threads:  # It keeps the place of each of its rows, where the consumers have registers to spare.
        has_spare = consumer_registers(count, _GATHERING_REGISTERS, 1, gpu) >= fragments + 2 * SCALAR_REGISTERS
        options = (_GATHERING_REGISTERS, _COPYING_REGISTERS) if has_spare else (_COPYING_REGISTERS,)
    for blocks in range(min(most, 2048 // (count + WARPGROUP)), 0, -1):
        initial = initial_registers(count + WARPGROUP, blocks, gpu)
        for producer in (each for each in options if each <= initial and (blocks == 1 or initial >= widest)):
            consumer = consumer_registers(count, producer, blocks, gpu)
            is_last = blocks == 1 and producer == options[-1]
            # Another block is not worth the risk of a spill.
            if consumer >= fragments + SCALAR_REGISTERS * (0.5 if is_last else 1 if blocks == 1 else 1.2):
                return _Budget(blocks, producer, consumer) if consumer > initial else _Budget(blocks)
    return None


class _Planner(GroupRewriter):
    """Finds the producers of each loop that the producer warpgroup can follow."""

    def __init__(self, kernel: TileKernel, analyzer: Analyzer, tma: TmaPlanner) -> None:
        super().__init__(kernel, analyzer)
        self.finder, self._tma = ProducerFinder(kernel), tma
        written = [root for root in self.finder.effects.of(kernel.body).writes if root.scope != "local"]
        self.taint = Taint(kernel.body, [kernel.threads[0].var, *written], self.finder.effects)
        self.cluster = cluster_size(kernel.region.attrs, kernel.region)
        self.producers: dict[Stmt, tuple[Producer, int]] = {}  # With the number of stages.
        self.by_tma: set[Stmt] = set()
        self.multicast: set[Stmt] = set()
        self._controls: list[Stmt] = []  # The loops and branches around the node that is being visited.
        self._lets = list(walk(kernel.body, Bind))

    def visit_for(self, stmt: For | While | If) -> Stmt:
        if is_parallel(stmt) or self.taint.decides(stmt):
            return stmt
        if isinstance(stmt, For) and (stages := stages_of(stmt)):
            self.producers |= {each.stmt: (each, stages) for each in self.finder.find(stmt, self.taint)}
        self._controls.append(stmt)
        getattr(super(), f"visit_{type(stmt).__name__.lower()}")(stmt)
        self._controls.pop()
        return stmt

    visit_while = visit_if = visit_for  # type: ignore[assignment]

    def visit_copy(self, copy: Copy) -> Stmt:
        boxes = self._tma.plan(copy, self.analyzer) if copy in self.producers else None
        tile = copy.dst.buffer
        if boxes and (boxes.swizzle or int(indexing.flat_size(tile)) * tile.dtype.bytes % 128 == 0):  # type: ignore[call-overload]
            self.by_tma.add(copy)
            if self.cluster > 1 and boxes.split(self.cluster) and self._is_common_to_cluster(copy):
                self.multicast.add(copy)
        return copy

    def _is_common_to_cluster(self, copy: Copy) -> bool:
        """Whether the blocks of a cluster all make this copy from the same place, and equally often."""
        block, rank = self.kernel.blocks[0].var, Var("rank")
        trial, number = Analyzer(), Var("cluster")
        trial.bind_range(rank, ops.const(0, INT32), ops.as_expr(self.cluster))
        trial.bind_range(number, ops.const(0, INT32), ops.as_expr(2**24))
        values = {block: ops.cast(block.dtype, number * self.cluster + rank)}

        def split(node: Stmt) -> Stmt:
            return _Simplified(trial).visit(substitute(node, values))

        def inlined(node: Stmt) -> Stmt:
            return split(substitute(node, self.lets))

        scalars = split(
            self.taint.sliced(
                self.kernel.body,
                lambda stmt: None if bodies_of(stmt) or not stmt.has_effect or isinstance(stmt, BufferStore) else seq(),
            )
        )
        lets = seq([split(each) for each in self._lets], scalars)
        by_rank = Taint(lets, [rank], self.finder.effects)
        return not by_rank(inlined(copy)) and not any(by_rank.decides(split(each)) for each in self._controls)


class _Simplified(Rewriter):
    def __init__(self, analyzer: Analyzer) -> None:
        super().__init__()
        self._analyzer = analyzer

    def visit_expr(self, expr: Expr) -> Expr:
        return simplify(expr, self._analyzer)


@dataclass(eq=False)
class _Ring:
    """The stages of the tiles that are first and last used by the same statements."""

    fills: list[list[Producer]]  # Each takes the next stage. A loop with a peeled iteration has two.
    stages: int
    blocks: int  # Those of the cluster whose consumers must all release a stage, since all their producers fill it.
    tiles: dict[Buffer, Allocate]
    full: Buffer
    empty: Buffer

    def at(self, stage: Expr) -> dict[Buffer, tuple[Buffer, Expr]]:
        return {tile: (ring.buffer, stage) for tile, ring in self.tiles.items()}


class _Position:
    """Where one role is in a ring. It carries on from one run of the loop to the next."""

    def __init__(self, ring: _Ring) -> None:
        self._stages = ring.stages
        self._stage, self._phase = (new_buffer(name, INT32, (), "local") for name in ("next_stage", "next_phase"))

    def start(self) -> Stmt:
        return seq([each for cell in (self._stage, self._phase) for each in (allocate(cell), _store(cell, 0))])

    def advance(self) -> tuple[Stmt, Var, Var]:
        """The statements that take the next stage, with its number and the parity of its phase."""
        stage, phase = Var("stage"), Var("phase")
        is_last = stage == self._stages - 1
        lets = [Bind(stage, BufferLoad(self._stage, ())), Bind(phase, BufferLoad(self._phase, ()))]
        steps = [
            _store(self._stage, ops.if_then_else(is_last, 0, stage + 1)),
            _store(self._phase, phase ^ ops.cast(INT32, is_last)),
        ]
        return seq(lets, steps), stage, phase


def _store(cell: Buffer, value: Expr | int) -> Stmt:
    return BufferStore(cell, ops.cast(cell.dtype, value), ())


class _Writer:
    def __init__(self, kernel: TileKernel, plan: _Planner, max_stages: int) -> None:
        self._kernel, self._plan, self._thread = kernel, plan, kernel.threads[0].var
        self._consumers = len(kernel.everyone)
        self.has_copying_threads = len(plan.by_tma) < len(plan.producers)
        together: dict[tuple[Seq, int, int], list[Producer]] = {}
        for producer, _ in plan.producers.values():
            together.setdefault((producer.body, producer.first_use, producer.last_use), []).append(producer)
        alike: dict[tuple[tuple[Buffer, ...], int], list[list[Producer]]] = {}
        for fill in together.values():
            blocks = plan.cluster if any(each.stmt in plan.multicast for each in fill) else 1
            alike.setdefault((tuple(each.tile for each in fill), blocks), []).append(fill)
        self._rings: list[_Ring] = []
        for (tiles, blocks), fills in alike.items():
            stages = min(max(plan.producers[fill[0].stmt][1] for fill in fills), max_stages)
            full, empty = (
                new_buffer(f"{tiles[0].name}_{kind}", UINT64, (stages,), "shared.dyn").at(fills[0][0].stmt)
                for kind in ("full", "empty")
            )
            rings = {tile: plan.finder.ring(tile, stages) for tile in tiles}
            self._rings.append(_Ring(fills, stages, blocks, rings, full, empty))

    def kernel(self, budget: _Budget | None) -> TileKernel:
        old, count, is_clustered = self._kernel, self._consumers, any(ring.blocks > 1 for ring in self._rings)
        roles = [self._producer(), self._consumer()]
        if budget and budget.producer and budget.consumer:
            limits = [
                ops.execute(ptx.SETMAXNREG, "dec", budget.producer),
                ops.execute(ptx.SETMAXNREG, "inc", budget.consumer),
            ]
            roles = [seq(limit, role) for limit, role in zip(limits, roles, strict=True)]
        groups = range(count, count + WARPGROUP), range(count)
        memory = [
            each for ring in self._rings for each in (*ring.tiles.values(), allocate(ring.full), allocate(ring.empty))
        ]
        layouts = list(walk(old.body, PermuteStorage))
        body = seq(
            layouts,
            memory,
            If(self._thread == 0, seq(self._initialisations())),
            ops.execute(ptx.CLUSTER_SYNC) if is_clustered else ops.execute(intrinsics.BARRIER, "shared"),
            If(
                self._thread >= count,
                *(seq(thread_group(group, role)) for group, role in zip(groups, roles, strict=True)),
            ),
        )
        attrs = {key: value for key, value in old.region.attrs.items() if key != CLUSTER or is_clustered}
        attrs |= {IS_SPECIALIZED: True, MIN_BLOCKS: budget.blocks if budget else 1}
        new = old._replace(region=old.region.replace(attrs=as_attribute(attrs))).with_threads(count + WARPGROUP)
        return new.with_body(seq([each.at(old.region) for each in body]))

    def _initialisations(self) -> Iterator[Stmt]:
        for ring in self._rings:
            counts = WARPGROUP if self.has_copying_threads else 1, self._consumers // WARP_SIZE * ring.blocks
            for barrier, count in zip((ring.full, ring.empty), counts, strict=True):
                yield from (
                    ops.execute(ptx.MBARRIER_INIT, _at(barrier, ops.as_expr(stage)), count)
                    for stage in range(ring.stages)
                )

    def _producer(self) -> Stmt:
        positions = {ring: _Position(ring) for ring in self._rings}
        fills: dict[Stmt, Stmt] = {stmt: seq() for stmt in self._plan.producers}
        for ring, fill in ((each, fill) for each in self._rings for fill in each.fills):
            advance, stage, phase = positions[ring].advance()
            full, stmts = _at(ring.full, stage), list[Stmt]()
            for stmt in (each.stmt for each in fill):
                if stmt in self._plan.multicast:
                    stmt = annotated(stmt, MULTICAST, ring.blocks)  # type: ignore[assignment]
                is_by_tma = isinstance(stmt, Copy) and (MULTICAST in stmt.annotations or stmt in self._plan.by_tma)
                stmts.append(
                    in_stage(stmt.replace(barrier=full) if is_by_tma else annotated(stmt, ASYNC), ring.at(stage))
                )
            if not all(each.stmt in self._plan.by_tma for each in fill):
                stmts.append(ops.execute(mma.CP_ASYNC_ARRIVE, full, False))
            wait = ops.execute(ptx.MBARRIER_WAIT, _at(ring.empty, stage), phase ^ 1)
            fills[fill[-1].stmt] = seq(
                [each.at(ring.full) for each in seq(advance, wait, stmts, ops.execute(ptx.MBARRIER_ARRIVE, full))]
            )
        code = seq([each.start() for each in positions.values()], self._plan.taint.sliced(self._kernel.body, fills.get))
        for ring in (each for each in self._rings if each.blocks > 1):
            # No block may end while another can still arrive at its barriers.
            advance, stage, phase = positions[ring].advance()
            wait = ops.execute(ptx.MBARRIER_WAIT, _at(ring.empty, stage), phase ^ 1).at(ring.full)
            code = seq(code, serial_loop(Var("later"), ring.stages, advance, wait))
        code, first = with_fresh_symbols(code), self._consumers
        if self.has_copying_threads:
            return code
        # Under `elect`, and not a test of the thread's index, a TMA instruction needs no loop over the lanes.
        is_elected = ops.logical_and(self._thread < first + WARP_SIZE, ops.call(ptx.ELECT))
        return If(is_elected, seq(thread_group(range(first, first + 1), code)))

    def _consumer(self) -> Stmt:
        positions, writer = {ring: _Position(ring) for ring in self._rings}, self

        class Consumer(Rewriter):
            def visit_for(self, loop: For) -> Stmt:
                return loop if is_parallel(loop) else as_serial(self.visit_children(loop))

            def visit_permute_storage(self, stmt: PermuteStorage) -> Stmt:
                return seq()

            def visit_seq(self, body: Seq) -> Seq:
                stmts = [seq() if stmt in writer._plan.producers else self.visit(stmt) for stmt in body]
                for ring, own in ((each, own) for each in positions for own, *_ in each.fills if own.body is body):
                    advance, stage, phase = positions[ring].advance()
                    first, last = own.first_use, own.last_use
                    stmts[first : last + 1] = [in_stage(each, ring.at(stage)) for each in stmts[first : last + 1]]
                    wait = ops.execute(ptx.MBARRIER_WAIT, _at(ring.full, stage), phase).at(ring.full)
                    stmts[first] = seq(advance, wait, stmts[first])
                    stmts[last] = seq(stmts[last], writer._release(ring, stage))
                return seq(stmts)

        return seq([each.start() for each in positions.values()], Consumer().visit(self._kernel.body))

    def _release(self, ring: _Ring, stage: Expr) -> Stmt:
        """One lane of each warp arrives, or one for each block."""
        lane, empty = self._thread % WARP_SIZE, _at(ring.empty, stage)
        arrive = (
            ops.execute(ptx.MBARRIER_ARRIVE_IN, empty, lane)
            if ring.blocks > 1
            else ops.execute(ptx.MBARRIER_ARRIVE, empty)
        )
        stmts = [ops.execute(intrinsics.BARRIER, "warp"), If(lane < ring.blocks, seq(arrive.at(ring.full)))]
        return Attr(tuple(each.data for each in ring.tiles.values()), RELEASE, ring.stages, seq(stmts)).at(ring.full)


def _at(barriers: Buffer, stage: Expr) -> AddressOf:
    return AddressOf(barriers, (stage,))
