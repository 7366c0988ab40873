"""Write the operations of a tile kernel out for one thread, with tensor-core instructions and swizzled addresses."""

import itertools
import math
from collections.abc import Container

from tir.analysis.launch import SHARED_SCOPES, cluster_size
from tir.analysis.symbols import defined_symbols, variables
from tir.analysis.tile_kernels import (
    EffectFinder, GroupRewriter, Nest, TileKernel, has_tile_kernel, has_tile_work, rewrite_tile_kernels,
)  # fmt: skip
from tir.analysis.tile_semantics import guarded
from tir.arith import Analyzer
from tir.ir import (
    INT32, UINT32, AddressOf, Allocate, Attr, Bind, Buffer, BufferLoad, BufferStore, Call, Evaluate, Expr, For, ForKind,
    If, IRModule, Jump, Node, PrimFunc, Ramp, Seq, Stmt, Var, While, allocate, intrinsics, mma, ops, ptx, rewrite, seq,
    substitute, walk,
)  # fmt: skip
from tir.ir.function import MIN_BLOCKS, RULE
from tir.ir.layout import CHUNK_BYTES, SWIZZLE_ROWS
from tir.ir.stmt import UNROLL_LATE, heads_of
from tir.ir.target import WARP_SIZE, Gpu
from tir.ir.tiles import (
    BUSY_THREADS, DISJOINT_STORES, PLAIN_ACCESSES, SHARED_OFFSET, TILE_KERNEL, TILE_RULE, Copy, Gemm, Reduce, Scan,
    WaitGemm, is_fragment, is_parallel,
)  # fmt: skip
from tir.transforms.base import prim_func_pass
from tir.transforms.lower_blocks import ORDERED
from tir.transforms.tile import host, tma
from tir.transforms.tile.annotations import (
    ASYNC, FOLD, INSTRUCTION, IS_SPECIALIZED, PENDING, RELEASE, Tiles, collective, layout_of,
)  # fmt: skip
from tir.transforms.tile.gathers import with_rows_loaded_first
from tir.transforms.tile.gemm import lower_mma, lower_wgmma
from tir.transforms.tile.gemm_fma import lower_fma
from tir.transforms.tile.gemm_waits import is_wgmma
from tir.transforms.tile.interior import InteriorVersions
from tir.transforms.tile.loops import LoopLowerer, when
from tir.transforms.tile.reduce import lower_exchange, with_folds_in_loops
from tir.transforms.tile.registers import initial_registers
from tir.transforms.tile.scan import lower_scan
from tir.transforms.tile.warp_stores import find_warp_stores

# A longer serial loop is not unrolled to keep a fragment in registers.
_MAX_UNROLLED = 32
_MAX_OVERLAPPED, _MAX_OVERLAPPED_NODES = 8, 2048


@prim_func_pass
def LowerTileOps(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    for i, j in T.Parallel(64, 64):    ->    for r in range(4):
        C[m + i, n + j] = acc[i, j]              for v in T.vectorized(8):
                                                     C[m + tx // 8 + r * 16, n + tx % 8 * 8 + v] = acc[r * 8 + v]

    Each operation is wrapped in an attribute that tells ThreadSync what it accesses, so none of them has a barrier.
    """
    if not has_tile_kernel(func):
        return func
    gpu = func.target.gpu if func.target else None
    if gpu is None:
        return rewrite_tile_kernels(func, lambda kernel, analyzer: host.lower(kernel, analyzer, mod))
    allocated = {each.data for each in walk(func, Allocate)}
    return rewrite_tile_kernels(func, lambda kernel, analyzer: _lower(kernel, analyzer, gpu, allocated))


def _lower(kernel: TileKernel, analyzer: Analyzer, gpu: Gpu, allocated: Container[Var]) -> Stmt:
    known = Tiles(kernel)
    planner = tma.TmaPlanner(kernel, known, gpu, allocated)
    chooser = _CopyChooser(kernel, analyzer, planner, known)
    kernel = chooser.run()
    body = kernel.body if kernel.region.attrs.get(PLAIN_ACCESSES) else guarded(kernel.body, analyzer)
    kernel = InteriorVersions(kernel.with_body(with_folds_in_loops(body, known)), analyzer).run()
    lowerer = _Lowerer(kernel, analyzer, known, gpu, planner, allocated)
    kernel = _Swizzler(lowerer.run(), analyzer, known, lowerer.loops).run()
    hints = TILE_KERNEL, DISJOINT_STORES, PLAIN_ACCESSES
    attrs = {key: value for key, value in kernel.region.attrs.items() if key not in hints}
    if (busy := attrs.pop(BUSY_THREADS, None)) is not None and len(kernel.threads) == 1:
        warps = ops.maximum(ops.ceildiv(ops.cast(INT32, ops.as_expr(busy)), WARP_SIZE), 1)
        extent = ops.minimum(warps * WARP_SIZE, len(kernel.everyone))
        kernel = kernel._replace(threads=[kernel.threads[0].replace(extent=extent)])
    region = kernel.joined().replace(attrs={RULE: TILE_RULE, **attrs})
    return seq(planner.tensor_maps, region)


class _CopyChooser(GroupRewriter):
    """Leaves the copies that TMA is to make. The others become parallel loops."""

    def __init__(self, kernel: TileKernel, analyzer: Analyzer, planner: tma.TmaPlanner, known: Tiles) -> None:
        super().__init__(kernel, analyzer)
        self._planner, self._known = planner, known
        self._written = EffectFinder(kernel.body).of(kernel.body).writes

    def visit_for(self, loop: For) -> Stmt:
        if not is_parallel(loop):
            return super().visit_for(loop)
        return with_rows_loaded_first(loop, self.group, self._known, self._written)

    def visit_copy(self, copy: Copy) -> Stmt:
        is_wanted = copy.barrier is not None or not tma.is_load(copy)
        if not (is_wanted and self._planner.plan(copy, self.analyzer)):
            stmts = [
                each.replace(annotations={ASYNC: True}) if copy.annotations.get(ASYNC) else each
                for each in copy.plain()
            ]
            # Whichever threads arrive at the barrier then do so for all.
            return seq(stmts, [ops.execute(intrinsics.BARRIER, "shared")] * (copy.barrier is not None))
        if tma.is_load(copy):
            return copy
        starts = [each.start for each in copy.dst.ranges if self.analyzer.bounds(each.start).low < 0]
        return If(ops.all_of(each >= 0 for each in starts), seq(copy), copy.plain()) if starts else copy


class _Lowerer(GroupRewriter):
    def __init__(
        self, kernel: TileKernel, analyzer: Analyzer, known: Tiles, gpu: Gpu, planner: tma.TmaPlanner,
        allocated: Container[Var],
    ) -> None:  # fmt: skip
        super().__init__(kernel, analyzer)
        self._known, self._tma, self._effects = known, planner, EffectFinder(kernel.body)
        self.loops = LoopLowerer(self, known, gpu, allocated)
        self._register_limit = initial_registers(len(kernel.everyone), kernel.region.attrs.get(MIN_BLOCKS, 1), gpu)
        self._warp, self._scratch = Var("warp"), list[Stmt]()
        wgmmas, copies = list(filter(is_wgmma, walk(kernel.body, Gemm))), list(walk(kernel.body, Copy))
        self._operands = _shared([each.buffer.data for gemm in wgmmas for each in gemm.reads])
        # These go through the async proxy, which sees a thread's own stores only after a fence.
        self._fenced = {
            *self._operands,
            *_shared([each.buffer.data for copy in copies for each in (copy.src, copy.dst)]),
        }
        prefetches: list[Node] = [each for each in walk(kernel.body, For) if each.annotations.get(ASYNC)]
        prefetches += [call for call in walk(kernel.body, Call) if call.op is mma.CP_ASYNC]
        self._has_fenced_prefetches = any(
            not self._fenced.isdisjoint(self._effects.of(each).writes) for each in prefetches
        )
        self._signals_prefetches = any(call.op is mma.CP_ASYNC_ARRIVE for call in walk(kernel.body, Call))
        is_unordered = any(map(kernel.region.attrs.get, (DISJOINT_STORES, PLAIN_ACCESSES)))
        self._ordered = [] if is_unordered else self._global_hazards()
        # The tiles that a store by TMA may still be reading, and whether the next must follow it. Sums need no order.
        self._loop_depth, self._deferred = 0, dict[Var, bool]()
        self._later_stores: dict[Var, int] = {}  # How many follow that of a tile before it is written again.
        self._by_warps = find_warp_stores(kernel, known)
        for copy in (each for each in copies if each.src.buffer.data in self._by_warps):
            if not planner.plan(self._by_warps[copy.src.buffer.data].share(copy, self._warp), analyzer):
                del self._by_warps[copy.src.buffer.data]

    def _global_hazards(self) -> list[Var]:
        """The tensors that this kernel writes, and that more than one of its operations may access."""
        counts: dict[Var, int] = {}

        is_collective = not self.kernel.tells_threads_apart()  # Then each thread runs the same scalar code.

        def count(body: Seq, weight: int) -> None:
            for stmt in body:
                is_opened = (isinstance(stmt, If) and is_collective) or has_tile_work(stmt)
                if is_opened and isinstance(stmt, For | While | If | Attr) and not is_parallel(stmt):
                    heads = seq(() if isinstance(stmt, Attr) else map(Evaluate, heads_of(stmt)))
                    for part in (heads, *(getattr(stmt, name, None) for name in ("body", "then_body", "else_body"))):
                        count(part or seq(), 2 if isinstance(stmt, For | While) else weight)
                elif not isinstance(stmt, Copy):
                    counts.update({root: counts.get(root, 0) + weight for root in self._effects.of(stmt).roots})

        count(self.kernel.body, 1)
        written, inner = self._effects.of(self.kernel.body).writes, defined_symbols(self.kernel.body)
        return [
            root
            for root, uses in counts.items()
            if uses > 1 and root in written and root.scope == "global" and root not in inner
        ]

    def run(self) -> TileKernel:
        body = self.visit(self.kernel.body)
        top = [*self._scratch, *self.loops.prologue.values()]
        if self._warp in set(walk(body, Var)):
            # The shuffle shows CUDA that a warp agrees on this, so that descriptors can stay in uniform registers.
            operands = ops.const(0xFFFFFFFF, UINT32), self.kernel.thread // WARP_SIZE, 0, WARP_SIZE
            number = ops.call(intrinsics.INTRINSICS["tvm_warp_shuffle"], *operands)
            top.append(Bind(self._warp, number & (1 << (len(self.kernel.everyone) // WARP_SIZE).bit_length()) - 1))
        body = seq(top, body)
        return self.kernel.with_body(Attr(tuple(self._ordered), ORDERED, True, body) if self._ordered else body)

    def _collective(self, old: Stmt, new: Stmt, phase: str = "whole") -> Stmt:
        kinds: dict[str, dict[Var, None]] = {"reads": {}, "writes": {}, "updates": {}}
        for access in self._effects.find(old):
            is_shared = access.root.scope in SHARED_SCOPES and access.root not in self._by_warps
            if is_shared or (access.root in self._ordered and not isinstance(old, Copy)):
                kinds["updates" if access.is_atomic else "writes" if access.is_write else "reads"][access.root] = None
        for each in walk(new, Evaluate, Call):
            each.at(old)
        return collective(new, phase, **{kind: list(roots) for kind, roots in kinds.items()}).at(old)

    def visit_seq(self, body: Seq) -> Seq:
        stmts: list[Stmt] = []
        with self.analyzer.scope():
            for old in body:
                is_leaf = is_parallel(old) or not (has_tile_work(old) or _signals(old))
                written = self._effects.of(old).writes if is_leaf and (self._fenced or self._deferred) else {}
                if reused := [tile for tile in self._deferred if tile in written]:
                    pending = min(self._later_stores.get(tile, 0) for tile in reused)
                    is_ordered = any(self._deferred[tile] for tile in reused)
                    stmts.append(self._wait_for_stores(reused, is_ordered, pending).at(old))
                new = seq(self._scalar(old) if is_leaf and not is_parallel(old) else self.visit(old))
                for stmt in new:
                    self.analyzer.learn(stmt)
                is_late = (
                    isinstance(old, For)
                    and old.annotations.get(ASYNC)
                    and any(call.op is mma.CP_ASYNC for call in walk(new, Call))
                )
                needs_fence = (not self._fenced.isdisjoint(written) and not is_late) or self._completes_prefetches(old)
                stmts += [new, *[ops.execute(ptx.FENCE_PROXY_ASYNC).at(old)] * needs_fence]
        return seq(stmts)

    def _completes_prefetches(self, stmt: Stmt) -> bool:
        op = stmt.value.op if isinstance(stmt, Evaluate) and isinstance(stmt.value, Call) else None
        is_producer = self.kernel.region.attrs.get(IS_SPECIALIZED) and self.group.start > 0
        return self._has_fenced_prefetches and (
            op is mma.CP_ASYNC_WAIT or (op is ptx.MBARRIER_WAIT and self._signals_prefetches and not is_producer)
        )

    def _scalar(self, stmt: Stmt) -> Stmt:
        """Code with no tile operation. Each thread holds all of any fragment that it touches."""
        if isinstance(stmt, Allocate):
            return allocate(self.loops.registers(stmt.buffer)) if is_fragment(stmt.buffer) else stmt
        if isinstance(stmt, Attr) and stmt.key == RELEASE:
            return stmt.body
        return (
            self.visit(stmt)
            if isinstance(stmt, Bind)
            else self._unrolled(rewrite(stmt, dict.fromkeys((BufferLoad, BufferStore), self._replica)))
        )

    def _replica(self, access: BufferLoad | BufferStore) -> Node:
        return self.loops.in_registers(access, access.indices) if is_fragment(access.buffer) else access

    def visit_buffer_load(self, load: BufferLoad) -> Node:
        return self._replica(self.visit_children(load))

    def visit_attr(self, attr: Attr) -> Stmt:
        return attr.body if attr.key == RELEASE else super().visit_attr(attr)

    def _unrolled(self, stmt: Stmt) -> Stmt:
        """A loop that chooses registers has to be unrolled. In a short one that loads, the loads can then overlap."""

        def mark(loop: For) -> Stmt:
            count = ops.constant_value(loop.extent) or _MAX_UNROLLED + 1
            is_wanted = loop.var in self.loops.register_loops and count <= _MAX_UNROLLED
            if count <= _MAX_OVERLAPPED and count * loop.body.node_count <= _MAX_OVERLAPPED_NODES:
                is_wanted |= any(each.buffer.scope() == "global" for each in walk(loop.body, BufferLoad))
            is_open = loop.kind is ForKind.SERIAL and not loop.annotations
            return loop.replace(annotations={UNROLL_LATE: True}) if is_wanted and is_open else loop

        return rewrite(stmt, {For: mark})

    def visit_for(self, loop: For) -> Stmt:
        if is_parallel(loop):
            lowered = self._unrolled(self.loops.lower(Nest.of(loop), layout_of(loop)))
            return self._collective(loop, lowered, "issue" if loop.annotations.get(ASYNC) else "whole")
        # The threads go on while TMA stores a tile, until they are to write it again.
        stores = [each.src.buffer.data for each in walk(loop, Copy) if not tma.is_load(each)]
        if stores:  # Other threads, such as a producer, would not know to wait.
            inside = {each.node for each in self._effects.find(loop)}
            others = {
                each.root for each in self._effects.find(self.kernel.body) if each.is_write and each.node not in inside
            }
            stores = [tile for tile in stores if tile not in others]
        is_one_group = all(attr.key in (RELEASE, FOLD) for attr in walk(loop, Attr))
        ordered = {each.src.buffer.data for each in walk(loop, Copy) if self._needs_order(each)}
        own = {tile: tile in ordered for tile in stores if is_one_group and not self._deferred}
        self._later_stores = self._count_later_stores(loop) if own else self._later_stores
        self._deferred, self._loop_depth = self._deferred or own, self._loop_depth + 1
        result = self._unrolled(super().visit_for(loop))
        self._deferred, self._loop_depth = {} if own else self._deferred, self._loop_depth - 1
        return seq(result, self._wait_for_stores(list(own), is_complete=True)) if own else result

    def _needs_order(self, store: Copy) -> bool:
        return not store.is_atomic and not self.kernel.region.attrs.get(DISJOINT_STORES)

    def _count_later_stores(self, loop: For) -> dict[Var, int]:
        """Those that every iteration makes, if none needs to follow another."""
        stores, counts = [each for each in walk(loop, Copy) if not tma.is_load(each)], dict[Var, int]()
        if len({each.dst.buffer.data for each in stores}) == len(stores) and not loop.contains(Jump):
            for at, store in ((at, each) for at, each in enumerate(loop.body) if each in set(stores)):
                tile, later = store.src.buffer.data, loop.body.stmts[at + 1 :] + loop.body.stmts[:at]
                before = itertools.takewhile(lambda each: tile not in self._effects.of(each), later)  # noqa: B023
                is_only_store = sum(each.src.buffer.data is tile for each in stores) == 1
                is_by_warps = tile in self._by_warps  # The other warps do not count what the first thread stores.
                counted = {each for each in stores if each.src.buffer.data in self._by_warps or not is_by_warps}
                counts[tile] = sum(each in counted for each in before) * is_only_store
        return counts

    def _in_first_thread(self, stmt: Stmt) -> Stmt:
        return when(ops.equal(self.rank, 0), stmt)

    def _wait_for_stores(self, tiles: list[Var], is_complete: bool, pending: int = 0) -> Stmt:
        wait = ops.execute(ptx.TMA_WAIT_COMPLETE if is_complete else ptx.TMA_WAIT, pending)
        common = [tile for tile in tiles if tile not in self._by_warps]
        return seq(
            [self._in_first_lane(wait), ops.execute(intrinsics.BARRIER, "warp")] * (len(common) < len(tiles)),
            [collective(self._in_first_thread(wait), "wait", reads=common)] * bool(common),
        )

    def _in_first_lane(self, stmt: Stmt) -> Stmt:
        return when(ops.equal(self.kernel.thread % WARP_SIZE, 0), stmt)

    def visit_copy(self, copy: Copy) -> Stmt:
        by_warps = self._by_warps.get(copy.src.buffer.data)
        copy = by_warps.share(copy, self._warp) if by_warps else copy
        boxes = self._tma.plan(copy, self.analyzer)
        assert boxes is not None
        rank = ops.cast(INT32, self.kernel.blocks[0].var % cluster_size(self.kernel.region.attrs, copy))
        issue, tile = self._tma.issue(copy, boxes, rank), boxes.tile.buffer.data
        if tma.is_load(copy):
            return collective(self._in_first_thread(issue), "issue", writes=[tile])
        if by_warps:
            issue = seq(ops.execute(intrinsics.BARRIER, "warp"), self._in_first_lane(issue))
        else:
            issue = collective(self._in_first_thread(issue), reads=[tile])
        # Two stores to one place are ordered only if the first is complete.
        others = [each for each in walk(self.kernel.body, Copy) if each.dst.buffer.data is copy.dst.buffer.data]
        wait = self._wait_for_stores(
            [tile], is_complete=self._needs_order(copy) and (len(others) > 1 or self._loop_depth > 0)
        )
        return seq(issue, [wait] * (tile not in self._deferred))

    def visit_gemm(self, gemm: Gemm) -> Stmt:
        gemm = self.visit_children(gemm)
        if not is_wgmma(gemm):
            lower = lower_fma if gemm.annotations[INSTRUCTION] == "fma" else lower_mma
            return self._collective(gemm, lower(gemm, self._known, self.loops))
        warp = self._warp - self._known.layouts[gemm.c.buffer.data].first // WARP_SIZE
        return self._collective(gemm, lower_wgmma(gemm, self._known, warp, self.loops.registers, self._register_limit))

    def visit_wait_gemm(self, wait: WaitGemm) -> Stmt:
        if not any(map(is_wgmma, walk(self.kernel.body, Gemm))):
            return seq()
        return collective(
            ops.execute(ptx.WGMMA_WAIT, wait.pending),
            "wait",
            reads=_shared(wait.annotations.get(PENDING, self._operands)),
        )

    def visit_reduce(self, op: Reduce | Scan) -> Stmt:
        operands = self._known, self.loops
        scratch, code = lower_exchange(op, *operands) if isinstance(op, Reduce) else lower_scan(op, *operands)
        self._scratch += scratch
        return code

    visit_scan = visit_reduce


def _shared(roots: list[Var]) -> list[Var]:
    return [root for root in dict.fromkeys(roots) if root.scope in SHARED_SCOPES]


def _signals(stmt: Stmt) -> bool:
    """Whether there is a barrier somewhere inside a loop or a branch, so that a fence after it would be too late."""
    signals = (ptx.MBARRIER_ARRIVE, ptx.MBARRIER_WAIT, ptx.NAMED_BARRIER, mma.CP_ASYNC_WAIT)
    return not isinstance(stmt, Evaluate) and any(call.op in signals for call in walk(stmt, Call))


class _Swizzler(GroupRewriter):
    """Gives the shared tiles their addresses. Within a vectorized loop, the lanes of a chunk stay contiguous."""

    def __init__(self, kernel: TileKernel, analyzer: Analyzer, known: Tiles, loops: LoopLowerer) -> None:
        super().__init__(kernel, analyzer)
        self._known, self._loops = known, loops
        self._flat: dict[Buffer, Buffer] = {}
        self._lane: For | None = None

    def visit_allocate(self, allocation: Allocate) -> Stmt:
        buffer, swizzle = allocation.buffer, self._known.swizzle(allocation.buffer)
        kept = {key: value for key, value in allocation.annotations.items() if key == SHARED_OFFSET}
        if swizzle.width:
            self._flat[buffer] = buffer = buffer.copy(shape=(ops.as_expr(swizzle.size),), align=swizzle.alignment)
        elif kept:
            self.replace_uses(allocation.buffer, buffer := buffer.copy(align=max(buffer.align, swizzle.alignment)))
        return allocation.replace(buffer=buffer, annotations=kept) if buffer.scope() in SHARED_SCOPES else allocation

    def visit_for(self, loop: For) -> Stmt:
        is_vector = (
            loop.kind is ForKind.VECTORIZED and ops.constant_value(loop.start) == 0 and ops.constant_value(loop.stop)
        )
        outer, self._lane = self._lane, loop if is_vector else self._lane
        result = super().visit_for(loop)
        self._lane = outer
        return result

    def visit_buffer_load(self, access: BufferLoad | BufferStore | AddressOf) -> Node:
        access = self.visit_children(access)
        if access.buffer not in self._flat:
            return access
        *outer, last = access.indices
        chunk = CHUNK_BYTES // access.buffer.dtype.bytes
        if (
            isinstance(last, Ramp)
            and ops.constant_value(last.stride) == 1
            and self._is_in_chunk(last.base, last.lanes, chunk)
        ):
            index: Expr = Ramp(self._offset(access.buffer, [*outer, last.base]), ops.const(1, INT32), last.lanes)
        elif last.dtype.lanes > 1:
            index = ops.pack(
                [self._offset(access.buffer, [*outer, ops.extract(last, at)]) for at in range(last.dtype.lanes)]
            )
        else:
            inlined = [substitute(each, self.lets) for each in access.indices] if self._lane else []
            first = self._lane and self._lane.var in variables(*inlined) and self._loops.first_lane(inlined, self._lane)
            if self._lane and first and self._is_in_chunk(first[-1], ops.constant_value(self._lane.stop) or 1, chunk):
                index = self._offset(access.buffer, list(first)) + ops.cast(INT32, self._lane.var)
            else:
                index = self._offset(access.buffer, list(access.indices))
        return access.replace(buffer=self._flat[access.buffer], indices=(index,))

    visit_buffer_store = visit_address_of = visit_buffer_load

    def _is_in_chunk(self, first: Expr, count: int, chunk: int) -> bool:
        return math.gcd(self.analyzer.factor(first), chunk) % count == 0

    def _offset(self, buffer: Buffer, indices: list[Expr]) -> Expr:
        is_first_row = self.analyzer.factor(indices[-2]) % SWIZZLE_ROWS == 0
        return ops.as_expr(
            self._known.swizzle(buffer).offset([ops.cast(INT32, each) for each in indices], is_first_row)
        )
