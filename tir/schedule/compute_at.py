"""Moving a block into the loops of its consumers or of its producers."""

from collections.abc import Iterable, Iterator, Sequence

from tir.analysis.accesses import conditions_of
from tir.analysis.blocks import axes_of, axis_values, conditions, feeding
from tir.analysis.delinearization import Delinearization
from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE
from tir.analysis.symbols import defined_symbols, variables
from tir.arith.polynomial import Polynomial
from tir.errors import ScheduleError
from tir.ir import BLOCK_AXES, AxisKind, Block, Buffer, BufferStore, Division, Expr, For, Stmt, Var, ops, seq, walk
from tir.schedule.concurrency import checked
from tir.schedule.coverage import constant_guards, coverage, covers_domain, guards, require_regular, runs_once
from tir.schedule.dependences import (
    carrying_loops, code_between, comes_first, conflicting, conflicts_among, require_only_stores, shared_loops,
)  # fmt: skip
from tir.schedule.inversion import Inverse, is_plain_index
from tir.schedule.outputs import Output, outputs
from tir.schedule.rewriting import domains_of, is_unit, ranges_of, with_inserted
from tir.schedule.scheduled_func import (
    Coverage, Path, Refusal, ScheduledFunc, Site, common_path, loops_in, successor_name, writes_among,
)  # fmt: skip
from tir.schedule.tiles import following, over_tile, tile_of, use_of


def _meeting_point(program: ScheduledFunc, block: Block, loop: For, refuse: Refusal) -> Path:
    """What is around both the block and the place that it goes to."""
    if program.scope(block) is not program.scope(loop) or program.is_in_init(block) != program.is_in_init(loop):
        refuse("they are not in the same block scope")
    if loop in program.own_loops(block):
        refuse(f"`{loop.var}` is already an ancestor of block `{block.name}`, and holds nothing else")
    paths = program.path(block), program.path(loop)
    shared = common_path(*paths)
    if not all(isinstance(stmt, For) for path in paths for stmt in path[len(shared) : -1]):
        refuse("something other than loops is around one of them")
    if not isinstance(shared[-1], For | Block):
        refuse("they are inside an `if`, a `while` or a thread launch")
    require_only_stores(code_between(*paths), refuse)
    return shared


def _position(site: Site, loop: For) -> int:
    """Which statement of the loop's body holds an access."""
    return loop.body.stmts.index(site.path[site.path.index(loop) + 1])


def _insertion_point(program: ScheduledFunc, block: Block, loop: For, index: int, refuse: Refusal) -> int:
    """As `index` asks: -1 for just before the block's consumers, and -2 for just after its producers."""
    own = program.sites_in(block)
    others = [site for site in program.sites_in(loop) if block not in site.path and site.path[-1] is not loop]
    pairs = [(_position(other, loop), other.time < mine.time) for other, mine in conflicting(others, own)]
    declared = sum(1 for stmt in loop.body if stmt in program.allocations.values())
    first = max([declared, *(at + 1 for at, is_before in pairs if is_before)])
    last = min([len(loop.body), *(at for at, is_before in pairs if not is_before)])
    if first > last:
        refuse(f"there is no place in `{loop.var}` that is after its producers and before its consumers")
    if index in (-1, -2):
        return last if index == -1 else first
    if not first <= index + declared <= last:
        refuse(f"the index must be -1, -2, or from {first - declared} to {last - declared}, not {index}")
    return index + declared


def _moved(program: ScheduledFunc, block: Block, loop: For, position: int, new: Stmt) -> ScheduledFunc:
    """With `new` at a position in the loop's body, and without the block."""
    follower = loop.body.stmts[position:]

    def insert(changed: Stmt) -> Stmt:
        assert isinstance(changed, For)
        is_lost = len(changed.body) < len(loop.body) and not any(stmt in program.path(block) for stmt in follower)
        return with_inserted(changed, position - is_lost, new)

    return program.edited({block: seq(), loop: insert})


def require_only_writer(program: ScheduledFunc, block: Block, buffer: Buffer, refuse: Refusal) -> list[Site]:
    """Check that a scratch buffer holds what one block writes and no more, and give the reads of it."""
    root = buffer.data
    if root not in program.homes:
        reason = f"`{block.name}` is an output block, which must write all of `{buffer.name}`"
        refuse(reason, "use cache_write to get a scratch copy")
    if buffer is not program.allocations[root].buffer:
        refuse(f"it writes `{root.name}` through the view `{buffer.name}`")
    reads = []
    start = program.sites_in(block)[0].time
    reducing = [loop for loop in program.loops_around(block) if loop.var in feeding(block, AxisKind.REDUCE)]
    for site in (site for site in program.sites_of(root) if block not in site.path):
        if site.access.is_write:
            refuse(f"`{site.block.name}` writes `{buffer.name}` too", at=site.path[-1])
        if site.access.buffer is not buffer or any(index.dtype.lanes > 1 for index in site.access.indices):
            refuse(f"`{buffer.name}` is read through a view, a pointer or a vector", at=site.path[-1])
        if site.time < start or any(loop in site.path for loop in reducing if not is_unit(loop)):
            refuse(f"`{site.block.name}` reads `{buffer.name}` before it is finished", at=site.path[-1])
        reads.append(site)
    _require_fresh_values(program, block, buffer, reads, refuse)
    return reads


def _require_fresh_values(
    program: ScheduledFunc, block: Block, buffer: Buffer, reads: Sequence[Site], refuse: Refusal
) -> None:
    """A buffer that outlives the block's scope may hold what other runs of the scope have left in it."""
    scope, algebra = program.scope(block), program.algebra
    if all(map(is_unit, loops_in(program.path(scope)[len(program.homes[buffer.data]) :]))):
        return
    output = outputs(program, block, refuse)[buffer]
    for site in reads:
        if scope in site.path[:-1]:
            access = program.seen_from(scope, site).access
            if not output.conditions_at(algebra, access.indices, algebra.slacks(conditions_of(access.context))):
                continue
        refuse(f"`{site.block.name}` may read what another run of `{scope.name}` has written", at=site.path[-1])


def require_same_inputs(program: ScheduledFunc, block: Block, reads: Sequence[Site], refuse: Refusal) -> None:
    """Check that what a block reads is not written between its running and any of the `reads` of its results."""
    own = program.sites_in(block)
    results = {site.access.root for site in writes_among(own)}
    inputs = [site for site in own if site.access.root not in results]
    # A loop around all of it starts afresh in each iteration, unless it hands out the block's points.
    placed = variables(*axis_values(block).values(), *conditions(block))
    lasting = loops_in(program.path(block)[min(len(program.homes[root]) for root in results) :])
    shared = common_path(program.path(block), *(site.path for site in reads))
    depth = min([len(shared), *(shared.index(loop) for loop in lasting if loop.var in placed and loop in shared)])
    end = max((site.time for site in reads), default=0)
    for write, read in conflicting([site for site in program.sites if block not in site.path], inputs):
        is_earlier = write.time < read.time and comes_first(program, write, read, depth)
        is_later = write.time > end and not any(shared_loops(program, write, each, depth) for each in (read, *reads))
        if not (is_earlier or is_later):
            refuse(f"its input `{write.name}` may be changed by `{write.block.name}` meanwhile", at=write.path[-1])


def compute_at(program: ScheduledFunc, block: Block, loop: For, keeps_unit_loops: bool, index: int) -> ScheduledFunc:
    """Compute, in each iteration of `loop`, just what the consumers inside it read. The buffer moves in too."""
    refuse: Refusal = Refusal(f"compute `{block.name}` at `{loop.var}`", block)
    shared = _meeting_point(program, block, loop, refuse)
    written = outputs(program, block, refuse)
    require_regular(program, block, refuse, Coverage.WHOLE, Coverage.ON_DEMAND)
    reads = [site for buffer in written for site in require_only_writer(program, block, buffer, refuse)]
    for site in reads:
        if loop not in site.path[:-1]:
            hint = "move the consumers into the loop first"
            refuse(f"its consumer `{site.block.name}` is not inside that loop", hint, site.path[-1])
    if not reads:
        refuse("nothing reads what it writes")
    require_same_inputs(program, block, reads, refuse)
    for write, _ in conflicting(writes_among(program.sites), program.sites_in(block)):
        if block not in write.path and set(loops_in(write.path[len(shared) :])) & set(program.path(block)):
            refuse(f"its producer `{write.block.name}` is inside its loops", "place consumers first, then producers")

    threads = _threads_served(loops_in(program.path(loop)), {buffer.scope() for buffer in written})
    inner, algebra = defined_symbols(loop.body), program.algebra
    output_at = {buffer.data: output for buffer, output in written.items()}
    axes, uses = axes_of(block, AxisKind.SPATIAL), []
    for site in (program.seen_from(program.scope(block), read) for read in reads):
        point = output_at[site.access.root].axes_at(site.access.indices)
        followed = [] if _has_guarded_division(program, site) else axes
        uses.append(use_of(algebra, site, {axis.var: point[axis.var] for axis in followed}))
    tile = tile_of(algebra, uses, axes, lambda var: var in inner or var in threads)
    renamed = block.replace(name=successor_name(block, Coverage.ON_DEMAND))
    new = over_tile(program, renamed, tile, constant_guards(program, block), keeps_unit_loops)
    result = _moved(program, block, loop, _insertion_point(program, block, loop, index, refuse), new)

    extents = [each.extent for each in result.own_loops(result.block(block))]
    is_small = all(extent.is_pure and not extent.contains(Var) for extent in extents)
    for buffer in written:
        is_left = buffer.scope() == "global" and not is_small and len(program.homes[buffer.data]) <= len(shared)
        # A kernel can't allocate a tile of unknown size. It can keep the whole buffer if the tiles don't overlap.
        if not (is_left and runs_once(result, result.block(block), result.loops_around(result.block(block)))):
            result = result.with_allocation(program.allocations[buffer.data], loop)
    return checked(program, result, refuse)


def _has_guarded_division(program: ScheduledFunc, read: Site) -> bool:
    """Whether the tile for it would divide outside the condition that keeps the divisor from being zero."""

    def divisors(exprs: Iterable[Expr]) -> set[Polynomial]:
        return {program.algebra.poly(each.b) for expr in exprs for each in walk(expr, Division) if each.own_effects()}

    is_guarded = any(ops.constant_value(each) != 1 for each in conditions_of(read.access.context))
    return is_guarded and not divisors(read.access.indices) <= divisors(axis_values(read.block).values())


def _threads_served(around: Sequence[For], scopes: set[str]) -> set[Var]:
    """The loops for all of whose iterations one tile serves. A shared one serves the virtual threads too."""
    if scopes != {WARP_SCOPE} and not scopes <= set(SHARED_SCOPES):
        return set()
    together = BLOCK_AXES[:1] if scopes == {WARP_SCOPE} else BLOCK_AXES
    return {loop.var for loop in around if loop.axis and (loop.axis in together or loop.axis.is_virtual)}


def reverse_compute_at(
    program: ScheduledFunc, block: Block, loop: For, keeps_unit_loops: bool, index: int
) -> ScheduledFunc:
    """Consume, in each iteration of `loop`, what the producer inside it has just finished."""
    refuse: Refusal = Refusal(f"compute `{block.name}` at `{loop.var}`", block)
    shared = _meeting_point(program, block, loop, refuse)
    outputs(program, block, refuse, may_update=True)
    require_regular(program, block, refuse, Coverage.WHOLE)
    if not runs_once(program, block, loops_in(program.path(block)[len(shared) :])):
        refuse("one of its loops repeats it")
    own = program.sites_in(block)
    writes = [site for site in writes_among(program.sites_in(loop)) if block not in site.path]
    feeds = [(write, read) for write, read in conflicting(writes, own) if not read.access.is_write]
    if not feeds:
        refuse("no producer of it is inside that loop", "to move a producer to its consumer, use compute_at")
    position = _insertion_point(program, block, loop, index, refuse)
    failure = None
    for write, read in reversed(feeds):
        try:
            nests, is_complete = _following_write(program, block, write, read, loop, keeps_unit_loops, refuse)
            for new in nests:
                try:
                    result = _moved(program, block, loop, position, new)
                    if not (is_complete or covers_domain(result, result.block(block))):
                        reason = f"the tiles of `{read.name}` that the iterations make don't divide its points"
                        refuse(reason, "use compute_at to move the producer to it instead")
                    return _checked_consumer(program, result, block, loop, shared, refuse)
                except ScheduleError as error:
                    failure = failure or error
        except ScheduleError as error:
            failure = failure or error
    assert failure is not None
    raise failure


def _following_write(
    program: ScheduledFunc, block: Block, write: Site, read: Site, loop: For, keeps_unit_loops: bool, refuse: Refusal
) -> tuple[Iterator[Stmt], bool]:
    """Nests that run a consumer where it reads what is written, and whether they are known to reach all its points."""
    scope, depth, store = program.scope(loop), len(program.path(loop)), write.access.node
    producer = next((stmt for stmt in write.path[depth:] if isinstance(stmt, Block)), None)
    is_direct = write.access.buffer is read.access.buffer and all(map(is_plain_index, write.access.indices))
    if producer is None or not isinstance(store, BufferStore) or not is_direct or read.path[-1] is block:
        refuse(f"`{read.name}` does not go from a plain store of a block to a plain load", at=write.path[-1])
    element = program.seen_from(block, read).access.indices
    spreading = [each for each in loops_in(read.path[read.path.index(block) :]) if each.var in variables(*element)]
    reader = Inverse(program, domains_of(block.axes) | ranges_of(spreading), element)
    point = reader.axes_at(program.seen_from(scope, write).access.indices)
    values = {axis.var: point[axis.var] for axis in block.axes if axis.var in reader.exact}
    is_complete = False
    if write.block is producer and coverage(program, producer) is not Coverage.UNKNOWN:
        output = Output(program, producer, store)
        is_complete = output.is_one_to_one and not output.conditions_at(reader.algebra, element)
    renamed = block.replace(name=successor_name(block, Coverage.WHOLE))
    inner = loops_in(write.path[depth:])
    return following(program, renamed, producer, inner, values, guards(program, block), keeps_unit_loops), is_complete


def _checked_consumer(
    program: ScheduledFunc, result: ScheduledFunc, block: Block, loop: For, shared: Path, refuse: Refusal
) -> ScheduledFunc:
    """`result`, with its allocations where they now belong, if the consumer may run in its new place."""
    moved, home = result.block(block), result.loop(loop)
    for site in program.sites_in(block):
        if (root := site.access.root) in result.homes and result.homes[root][-1] not in result.path(moved):
            if home not in result.homes[root]:
                refuse(f"`{site.name}` is allocated inside `{loops_in(program.homes[root])[-1].var}`")
            _require_disjoint_tiles(program, root, len(program.path(loop)), refuse)
            result = result.with_allocation(result.allocations[root], home)
            moved, home = result.block(block), result.loop(loop)
    if not runs_once(result, moved, loops_in(result.path(moved)[len(shared) :])):
        hint = "choose a loop outside those that the producer reduces over"
        refuse(f"several iterations would then compute the same point of `{block.name}`", hint)
    _require_same_iterations(program, block, result, loops_in(shared), refuse)
    _require_init_first(result, moved, refuse)
    require_same_order(program, result, block, len(shared), refuse)
    for root in dict.fromkeys(site.access.root for site in program.sites_in(block)):
        result = _with_allocation_sunk(result, root, loop)
    return checked(program, result, refuse)


def _require_disjoint_tiles(program: ScheduledFunc, root: Var, depth: int, refuse: Refusal) -> None:
    """Check that a buffer could be allocated further out, and still hold all that the iterations have written."""
    for a, b in conflicts_among(program, writes_among(program.sites_of(root))):
        if carrying_loops(program, a, b, loops_in(program.homes[root][depth:])):
            refuse(f"the tiles of `{a.name}` overlap", at=a.path[-1])


def _require_same_iterations(
    program: ScheduledFunc, block: Block, result: ScheduledFunc, loops: Sequence[For], refuse: Refusal
) -> None:
    """Check that the loops which stay around a block give it each point in the same iteration as before."""
    algebra, moved = result.algebra, result.block(block)
    for loop in program.loops_around(block):
        if loop.var not in result.paths:
            algebra.declare_loop(loop)
    old, new = ([algebra.poly(value) for value in axis_values(each).values()] for each in (block, moved))
    facts = algebra.slacks(conditions(block)), algebra.slacks(conditions(moved))
    changing = {loop.var for loop in program.loops_around(block) + result.loops_around(moved)}
    solved = Delinearization(algebra, zip(old, new, strict=True), facts, lambda var: var not in changing)
    placed = set().union(*(poly.variables for poly in (*old, *new)))
    placed |= set().union(*(fact.variables for fact in (*facts[0], *facts[1]) if fact.variables & placed))
    for loop in loops:
        if loop.var in placed and not solved.determines(loop.var):
            refuse(f"its points would move to other iterations of `{loop.var}`")


def _require_init_first(program: ScheduledFunc, block: Block, refuse: Refusal) -> None:
    reducing, algebra = feeding(block, AxisKind.REDUCE), program.algebra
    terms = [term for axis in axes_of(block, AxisKind.REDUCE) for term in algebra.poly(axis.value).terms.items()]
    is_rising = all(coefficient > 0 for monomial, coefficient in terms if monomial)
    if not is_rising or reducing & feeding(block, AxisKind.SPATIAL):
        refuse("its reduction would not be sure to start with its first iteration")


def require_same_order(before: ScheduledFunc, after: ScheduledFunc, block: Block, depth: int, refuse: Refusal) -> None:
    """Check that whatever meets a moved block in memory is on the same side of it as before."""
    orders = []
    for program in (before, after):
        moved = program.block(block)
        others = [site for site in program.sites if moved not in site.path]
        pairs = list(conflicting(others, program.sites_in(moved)))
        orders.append([comes_first(program, other, own, depth) for other, own in pairs])
    for (other, _), old, new in zip(pairs, *orders, strict=True):
        if old is None or old != new:
            refuse(f"`{other.block.name}` may not be done with `{other.name}` by then", at=other.path[-1])


def _with_allocation_sunk(program: ScheduledFunc, root: Var, loop: For) -> ScheduledFunc:
    """Allocate a buffer in each iteration of `loop`, if all its uses are there and it carries no value between them."""
    sites, path = program.sites_of(root), program.path(loop)
    if root not in program.homes or len(program.homes[root]) >= len(path):
        return program
    if not all(path[-1] in site.path and site.access.buffer is program.allocations[root].buffer for site in sites):
        return program
    inner = [each for site in sites for each in loops_in(site.path[len(path) :])]
    if root.scope == "global" and any(each.extent.contains(Var) for each in inner):
        return program
    passed = loops_in(path[len(program.homes[root]) :])
    if any(carrying_loops(program, a, b, passed) for a, b in conflicts_among(program, sites)):
        return program
    return program.with_allocation(program.allocations[root], loop)
