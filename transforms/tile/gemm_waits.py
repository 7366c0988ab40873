"""Wait for each wgmma as late as possible, so that other work runs beside it."""

from dataclasses import dataclass, field

from tir.analysis.symbols import defined_symbols, free_vars
from tir.analysis.tile_kernels import EffectFinder, TileKernel, rewrite_tile_kernels
from tir.ir import (
    INT32, Attr, BufferLoad, BufferStore, Call, For, If, Jump, PrimFunc, Seq, Stmt, allocate, mma, new_buffer, ops, ptx,
    rewrite, seq, substitute, walk,
)  # fmt: skip
from tir.ir.tiles import Gemm, WaitGemm, is_fragment
from tir.transforms.base import prim_func_pass
from tir.transforms.tile.annotations import INSTRUCTION, PENDING, RELEASE, annotated
from tir.transforms.tile.liveness import bodies_of

_MAX_PENDING = 7
# These tell no other thread anything of this one's progress.
_SILENT = (ptx.MBARRIER_WAIT, mma.CP_ASYNC_COMMIT, mma.CP_ASYNC_WAIT)


@prim_func_pass
def PlaceGemmWaits(func: PrimFunc) -> PrimFunc:
    """
    T.gemm(Q, K, S)    ->    T.gemm(Q, K, S); T.gemm(P, V, O)
    T.gemm(P, V, O)          T.wait_wgmma(1)
    softmax(S)               softmax(S)
    rescale(O)               T.wait_wgmma(0); rescale(O)

    The release of a stage moves behind the wait for the GEMMs that read it. A loop's last GEMMs run on into its next
    iteration, if that can start another before it needs them.
    """
    return rewrite_tile_kernels(func, _with_waits) if any(map(is_wgmma, walk(func, Gemm))) else func


def is_wgmma(stmt: Stmt) -> bool:
    return isinstance(stmt, Gemm) and stmt.annotations.get(INSTRUCTION) == "wgmma"


def _with_waits(kernel: TileKernel, _: object) -> Stmt:
    return kernel.with_body(_Planner(kernel).closed(kernel.body)).joined()


@dataclass(eq=False)
class _InFlight:
    gemm: Gemm
    releases: list[Stmt] = field(default_factory=list)
    is_carried: bool = False  # From the iteration before.


class _Planner:
    def __init__(self, kernel: TileKernel) -> None:
        self._effects = EffectFinder(kernel.body)

    def closed(self, body: Seq) -> Seq:
        """With nothing left in flight at its end, but what the program itself waits for."""
        stmts = self._sequence(body, pending := list[_InFlight]())
        return seq(stmts, self._complete(pending, _last_owed(pending)))

    def _complete(self, pending: list[_InFlight], count: int) -> list[Stmt]:
        """Wait for the first `count`."""
        count = max(count, len(pending) - _MAX_PENDING) if count else 0
        done, pending[:] = pending[:count], pending[count:]
        if not done:
            return []
        roots = dict.fromkeys(region.buffer.data for each in done for region in (*each.gemm.reads, each.gemm.c))
        wait = annotated(WaitGemm(len(pending)), PENDING, tuple(roots)).at(done[-1].gemm)
        return [wait, *(release for each in done for release in each.releases)]

    def _sequence(self, body: Seq, pending: list[_InFlight]) -> list[Stmt]:
        stmts: list[Stmt] = []
        for position, stmt in enumerate(body, 1):
            if isinstance(stmt, Attr) and stmt.key == RELEASE:
                readers = [
                    each for each in pending if any(root in self._effects.of(each.gemm) for root in stmt.subject)
                ]
                (readers[-1].releases if readers else stmts).append(stmt)
                if any(each.subject[0] is stmt.subject[0] for each in _releases(seq(body.stmts[position:]))):
                    stmts += self._complete(pending, _to_free_a_stage(pending, stmt))
            elif isinstance(stmt, WaitGemm):
                stmts += [stmt, *self._complete(pending, max(len(pending) - stmt.pending, 0))[1:]]
            else:
                stmts += self._complete(pending, self._needed(stmt, pending))
                stmts.append(self._statement(stmt))
                pending += [_InFlight(stmt)] if isinstance(stmt, Gemm) and is_wgmma(stmt) else []
        return stmts

    def _needed(self, stmt: Stmt, pending: list[_InFlight]) -> int:
        """How many of the GEMMs in flight must be complete before `stmt`."""
        if not pending:
            return 0
        own = self._effects.of(stmt)

        def conflicts(gemm: Gemm) -> bool:
            other = self._effects.of(gemm)
            hazards = {root for root in own.roots if root in other.writes or (root in own.writes and root in other)}
            if isinstance(stmt, Gemm) and is_wgmma(stmt):
                # Instructions that accumulate into the same registers run in order.
                return bool(hazards - {stmt.c.buffer.data} if stmt.c.buffer is gemm.c.buffer else hazards)
            # No other instruction may so much as read the registers of an operand.
            return bool(hazards) or (is_fragment(gemm.a.buffer) and gemm.a.buffer.data in own)

        count = max((at for at, each in enumerate(pending, 1) if conflicts(each.gemm)), default=0)
        # A branch may take a stage and release it, as the code around it does.
        has_stage = isinstance(stmt, If) and bool(_releases(stmt))
        rest = rewrite(stmt, {Attr: lambda each: seq() if each.key == RELEASE else each}) if has_stage else stmt
        calls = [call for call in walk(rest, Call) if call.op.effects and not call.dtype.bits]
        waits = not has_stage and any(call.op is ptx.MBARRIER_WAIT for call in calls)
        is_opaque = stmt.contains(Jump) or (bodies_of(stmt) and (stmt.contains(Gemm) or waits))
        return max(count, _last_owed(pending)) if is_opaque or any(call.op not in _SILENT for call in calls) else count

    def _statement(self, stmt: Stmt) -> Stmt:
        if not any(map(is_wgmma, walk(stmt, Gemm))) or not bodies_of(stmt):
            return stmt
        if isinstance(stmt, For) and not stmt.contains(Jump) and (overlapped := self._overlapped(stmt)):
            return overlapped
        return stmt.map_bodies(self.closed)

    def _overlapped(self, loop: For) -> Stmt | None:
        """The loop with its last GEMMs still in flight when the next iteration starts."""
        # ptxas serialises every wgmma if some cross the back edge of a loop whose other code uses an accumulator.
        others = self._effects.of(rewrite(loop.body, {Gemm: lambda gemm: seq()}))
        if any(gemm.c.buffer.data in others for gemm in walk(loop, Gemm)):
            return None
        self._sequence(loop.body, last := list[_InFlight]())
        inner = defined_symbols(loop.body)
        releases = [release for each in last for release in each.releases]
        is_own = any(root in inner for each in last for root in self._effects.of(each.gemm).roots)
        if not last or is_own or any(_to_free_a_stage(last, each) for each in _releases(seq(releases))):
            return None
        if any(each.gemm.is_async for each in last) and not releases:
            return None

        stages = {
            var: new_buffer(f"last_{var.name}", INT32, (), "local")
            for each in releases
            for var in free_vars(each)
            if var in inner
        }
        held = {var: BufferLoad(cell, ()) for var, cell in stages.items()}
        has_run = next(iter(held.values())) >= 0 if held else ops.as_expr(True)

        def carried() -> list[_InFlight]:
            later = [
                [If(has_run, seq(substitute(release, held))).at(release) for release in each.releases] for each in last
            ]
            return [_InFlight(each.gemm, list(own), True) for each, own in zip(last, later, strict=True)]

        stmts = self._sequence(loop.body, pending := carried())
        stmts += self._complete(pending, sum(each.is_carried for each in pending))
        first = next(each for each in seq(stmts) if each.contains(Gemm, WaitGemm))
        if [each.gemm for each in pending] != [each.gemm for each in last] or not is_wgmma(first):
            return None
        if sum(each.pending > 0 for each in walk(seq(stmts), WaitGemm)) > 1:
            return None  # After a loop with two such waits, ptxas may read an accumulator too early.
        before = [each for cell in stages.values() for each in (allocate(cell), BufferStore(cell, ops.as_expr(-1), ()))]
        stmts += [BufferStore(cell, var, ()) for var, cell in stages.items()]
        return seq(before, loop.replace(body=seq(stmts)), self._complete(carried(), len(last)))


def _releases(stmt: Stmt) -> list[Attr]:
    return [each for each in walk(stmt, Attr) if each.key == RELEASE]


def _to_free_a_stage(pending: list[_InFlight], release: Attr) -> int:
    """How many have to be waited for before the ring of this release can be filled again."""
    holders = [
        at
        for at, each in enumerate(pending, 1)
        for held in _releases(seq(each.releases))
        if held.subject[0] is release.subject[0]
    ]
    return holders[0] if len(holders) >= release.value else 0


def _last_owed(pending: list[_InFlight]) -> int:
    """How many have to be waited for, if those that the program calls asynchronous are left to it."""
    return max((at for at, each in enumerate(pending, 1) if each.releases or not each.gemm.is_async), default=0)
