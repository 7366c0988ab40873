"""Loops whose iterations run at once, and the memory that they must not share."""

from collections.abc import Container, Iterator
from typing import NoReturn

from tir.analysis.blocks import feeding, outer_predicate
from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE
from tir.analysis.symbols import free_symbols
from tir.analysis.uniformity import Uniformity
from tir.errors import ScheduleError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, AxisKind, Bind, Block, Buffer, DeviceRegion, For, ForKind, If, LaunchThread, Stmt,
    ThreadAxis, Var, walk,
)  # fmt: skip
from tir.schedule.dependences import carrying_loops, conflicts_among, hidden_effect, is_concurrent, is_reduced_over
from tir.schedule.presentation import with_private_tiles
from tir.schedule.rewriting import contents, is_unit
from tir.schedule.scheduled_func import Coverage, Refusal, ScheduledFunc, Site, loops_in, name_of

_VERBS = {ForKind.PARALLEL: "parallelize", ForKind.VECTORIZED: "vectorize", ForKind.UNROLLED: "unroll"}


def set_kind(program: ScheduledFunc, loop: For, kind: ForKind, axis: ThreadAxis | None = None) -> ScheduledFunc:
    """Say how a loop is to be run."""
    refuse: Refusal = Refusal(f"bind `{loop.var}` to {axis}" if axis else f"{_VERBS[kind]} `{loop.var}`", loop)
    if kind is ForKind.VECTORIZED and program.algebra.poly(loop.extent).constant is None:
        hint = "split it by a constant factor, then vectorize the inner loop"
        refuse(f"its extent `{loop.extent}` is not a constant", hint)
    if axis is not None:
        for launch in (*program.path(loop), *_launches(loop)):
            if isinstance(launch, LaunchThread | DeviceRegion):
                _refuse_launch(launch, refuse)
        if program.func.is_kernel:
            refuse(f"`{program.func.name}` is a kernel already")
    result = with_private_tiles(program.edited({loop: loop.replace(kind=kind, axis=axis)}))
    changed = result.loop(loop)
    if is_concurrent(changed) and (effect := hidden_effect(loop.body)) is not None:
        refuse("it has side effects other than buffer stores", at=effect)
    for fault in _races(result, changed):
        refuse(fault.message, fault.hint)
    # What was safe may not be once two loops stand for the same threads.
    for inner in walk(changed.body, For):
        if axis is not None and inner.axis is axis:
            for fault in _cooperation_faults(result, inner):
                refuse(fault.message, fault.hint)
    return result


def checked(before: ScheduledFunc, after: ScheduledFunc, refuse: Refusal) -> ScheduledFunc:
    """`after`, if the computation and memory that have moved are in scope, and no concurrent loop has a new race."""
    after.require_in_scope(refuse)
    untouched = set(_launches(before.root))
    for launch in _launches(after.root):
        if launch not in untouched:
            _refuse_launch(launch, refuse)
    for loop in filter(is_concurrent, after.loops()):
        old = before.loop(loop) if loop.var in before.paths else None
        if old is loop:
            continue
        # A kernel that was bound by hand may have many dependences that only its author can rule out.
        known, now = _surroundings(before, old) if old else {}, _surroundings(after, loop)
        changed = {root for root in now if now[root] != known.get(root)}
        if faults := list(_races(after, loop, changed)):
            excused = {fault.message for fault in _races(before, old, changed)} if old else set()
            for fault in faults:
                if fault.message not in excused:
                    refuse(fault.message, fault.hint)
    return after


def require_no_races(program: ScheduledFunc, block: Block, buffer: Buffer, refuse: Refusal) -> None:
    """In the loops around a block, where `checked` would excuse a race that they seemed to have already."""
    for loop in loops_in(program.path(block)):
        for fault in _races(program, loop, {buffer.data}):
            refuse(fault.message, fault.hint)


def _surroundings(program: ScheduledFunc, loop: For) -> dict[Var, list[object]]:
    """For each buffer in a loop, a value that changes if its allocation, its accesses or what leads to them does."""
    found: dict[Var, list[object]] = {}
    for site in program.sites_in(loop):
        root = site.access.root
        own = found.setdefault(root, [len(program.homes.get(root, ()))])
        own += [id(site.access.node), *(id(part) for stmt in site.path for part in _header(stmt))]
    return found


def _header(stmt: Stmt) -> tuple[object, ...]:
    match stmt:
        case For():
            return stmt.var, stmt.start, stmt.stop, stmt.kind, stmt.axis
        case Block():
            return *stmt.axes, stmt.predicate
    return (getattr(stmt, "condition", None),)


def _launches(stmt: Stmt) -> Iterator[Stmt]:
    return walk(stmt, LaunchThread, DeviceRegion)


def _refuse_launch(launch: Stmt, refuse: Refusal) -> NoReturn:
    """The proofs here know threads only as loops, and a kernel only as the outermost of those."""
    what = "T.launch_thread" if isinstance(launch, LaunchThread) else "T.device_region"
    refuse(f"it would change a kernel that is made with {what}", "write its threads as T.thread_binding loops", launch)


def _races(program: ScheduledFunc, loop: For, roots: Container[Var] | None = None) -> Iterator[ScheduleError]:
    """One for each buffer that has any, among the `roots` if those are given."""
    if not is_concurrent(loop):
        return
    yield from _cooperation_faults(program, loop)
    if is_unit(loop):
        return

    def is_common(site: Site) -> bool:
        is_shared = loop.axis in BLOCK_AXES and site.access.root.scope in (*SHARED_SCOPES, WARP_SCOPE)
        return is_shared or loop not in program.homes.get(site.access.root, ())

    sites = [site for site in program.sites_in(loop) if roots is None or site.access.root in roots]
    racing: set[Var] = set()
    for a, b in conflicts_among(program, list(filter(is_common, sites))):
        if a.access.root in racing:
            continue
        if loop in program.homes.get(a.access.root, ()) and _is_filled_together(program, loop, a):
            continue
        if loop.axis in BLOCK_AXES and is_reduced_over(program, a, b, [loop]):
            continue
        if carrying_loops(program, a, b, [loop]):
            racing.add(a.access.root)
            hint = None
            if loop.var in feeding(a.block, AxisKind.REDUCE):
                hint = "a reduce loop can be bound to threadIdx, or be made a spatial one with rfactor"
            yield ScheduleError(f"possible loop-carried dependence on `{a.name}` in `{loop.var}`", hint=hint)


def _is_filled_together(program: ScheduledFunc, loop: For, write: Site) -> bool:
    """Whether the threads of `loop` all want the same values in a shared tile, and so don't mind who writes them."""
    block, own = write.block, program.sites_of(write.access.root)
    if name_of(block).coverage is not Coverage.ON_DEMAND:
        return False
    if any(each.axis is loop.axis for each in loops_in(write.path[write.path.index(loop) + 1 :])):
        return True  # The inner loop shares the work out, and has been checked for that.
    return all(site.access.is_write == (site.block is block) for site in own)


def _cooperation_faults(program: ScheduledFunc, loop: For) -> Iterator[ScheduleError]:
    """Inside a loop on the same axis, each thread runs just one iteration. The others must do the rest for it."""
    if loop.axis is None or loop.axis.is_virtual:
        return
    for outer in (each for each in loops_in(program.path(loop)[:-1]) if each.axis is loop.axis):
        both = f"`{loop.var}` is inside `{outer.var}`, and both are bound to {loop.axis}"
        if loop.axis in GRID_AXES:
            yield ScheduleError(both)
        if not program.algebra.is_not_negative(program.algebra.poly(outer.extent) - program.algebra.poly(loop.extent)):
            yield ScheduleError(f"{both}, which has only {outer.extent} threads", hint="split it by that number first")
        if not is_unit(outer) and _Divergence(outer).reaches(loop):
            hint = "bind the outer loop before compute_at, so that the tile serves all its threads"
            yield ScheduleError(f"{both}, but each thread needs different work from it", hint=hint)
        for site in program.sites_in(loop):
            root, home = site.access.root, program.homes.get(site.access.root, ())
            # Each thread then has just its own part of a local buffer. `why_unfinished` sees that it reads no other.
            is_reduced = site.access.is_write and loop.var in feeding(site.block, AxisKind.REDUCE)
            is_foreign = is_reduced or (outer in home and root.scope != "local")
            if is_foreign and loop not in home and root.scope not in SHARED_SCOPES:
                yield ScheduleError(f"{both}, but `{site.name}` is not in shared memory")


class _Divergence(Uniformity):
    """What may differ between the threads of one loop, in the code inside it."""

    def __init__(self, threads: For) -> None:
        self._threads = threads
        self._skipped: set[For | LaunchThread] = set()  # The thread loops that only some of them may reach.
        super().__init__(threads)

    def reaches(self, loop: For) -> bool:
        used = (symbol.data if isinstance(symbol, Buffer) else symbol for symbol in free_symbols(loop))
        return loop in self._skipped or not all(map(self.is_uniform, used))

    def visit_launch_thread(self, launch: LaunchThread | For) -> None:
        if launch is self._threads or not self.is_uniform(launch.extent):
            self._varying.add(launch.var)
        if self._is_divergent:
            self._skipped.add(launch)
        self.visit(launch.body)

    def visit_block(self, block: Block) -> None:
        for axis in block.axes:
            self.visit_bind(Bind(axis.var, axis.value))
        self.visit_if(If(outer_predicate(block), contents(block)))
