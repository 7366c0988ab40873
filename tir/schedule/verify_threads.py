"""Finding a value that cannot get from the thread that makes it to the one that needs it.

The usual recipes pass through such states, as when they set a scope and only then move the consumer. So this stops
no primitive, but a build.
"""

import itertools
from collections.abc import Sequence

from tir.analysis.accesses import Access, Guard
from tir.analysis.blocks import feeding
from tir.analysis.dependence import delinearized
from tir.analysis.launch import WARP_SCOPE
from tir.ir import BLOCK_AXES, GRID_AXES, AxisKind, For, ThreadAxis, Var, ops, substitute, walk
from tir.schedule.dependences import carrying_loops, conflicts_among, outside, shared_loops
from tir.schedule.rewriting import is_unit
from tir.schedule.scheduled_func import ScheduledFunc, Site, loops_in


def why_unfinished(program: ScheduledFunc) -> str | None:
    in_kernels = [site for site in program.sites if _kernel(site)]
    for a, b in conflicts_among(program, in_kernels):
        root, kernel = a.access.root, _kernel(a)
        assert kernel is not None
        if kernel is not _kernel(b):
            if root.scope != "global":
                return f"{_users(a, b)} are in two kernels, but `{a.name}` is in {root.scope} memory"
            continue
        home = program.homes.get(root, ())
        is_under_threads = any(each.axis in BLOCK_AXES for each in loops_in(home))
        is_local = root.scope == "local" or (root.scope == "global" and is_under_threads)
        is_copied = root.scope != "global" or kernel in home  # Each block of the grid has its own.
        is_per_warp = root.scope == WARP_SCOPE or root.scope.startswith("wmma.")
        for axis in GRID_AXES + (BLOCK_AXES if is_local else BLOCK_AXES[1:] if is_per_warp else ()):
            if not (_stays_on(program, a, b, axis, is_copied) and _stays_on(program, b, a, axis, is_copied)):
                return f"{_users(a, b)} may use one element of `{a.name}`, in {root.scope} memory, at different {axis}"
    return None


def _users(a: Site, b: Site) -> str:
    return f"`{a.block.name}`" + ("" if a.block is b.block else f" and `{b.block.name}`")


def _kernel(site: Site) -> For | None:
    return next((loop for loop in site.loops if loop.axis is not None), None)


def _launching(site: Site, last: For | None) -> list[For]:
    """The loops from the start of the kernel up to one."""
    loops = list(itertools.dropwhile(lambda loop: loop.axis is None, site.loops))
    return list(itertools.takewhile(lambda loop: loop is not last, loops))


def _along(loops: Sequence[For], axis: ThreadAxis) -> For | None:
    return next((loop for loop in reversed(loops) if loop.axis is axis), None)


def _stays_on(program: ScheduledFunc, write: Site, other: Site, axis: ThreadAxis, is_copied: bool) -> bool:
    """Whether `other` meets only such writes as were made at its own position along `axis`."""
    mine, theirs = _along(write.loops, axis), _along(other.loops, axis)
    home = program.homes.get(write.access.root, ())
    if not write.access.is_write or mine in home:
        return True
    if mine is theirs and not is_copied and all(loop.axis for loop in _launching(write, mine)):
        return True  # `bind` has ruled out a race, or else the loop is its author's.
    is_earlier = other.time < write.time and write.block is not other.block
    if is_copied and is_earlier and all(loop.axis for loop in shared_loops(program, write, other)):
        return True
    if mine is None and theirs is None and not is_copied:
        kernel = _launching(write, None)[0]
        is_single = all(is_unit(loop) for loop in walk(kernel, For) if loop.axis is axis)
        return is_single or other.access.is_write or _is_run_by_the_first(program, other)
    if mine is None:
        return is_copied or theirs is None or is_unit(theirs)
    if axis in BLOCK_AXES and mine.var in feeding(write.block, AxisKind.REDUCE):
        return True  # Every thread gets the total.
    if theirs is None:
        return is_unit(mine) and _is_run_by_the_first(program, other)
    if is_unit(mine) and is_unit(theirs):
        return True
    if is_unit(mine) or is_unit(theirs) or not ops.constant_value(mine.start) == ops.constant_value(theirs.start) == 0:
        return mine is theirs
    # The longer loop stands for both, so that its range holds for both.
    poly = program.algebra.poly
    if not program.algebra.is_not_negative(poly(mine.stop) - poly(theirs.stop)):
        if not program.algebra.is_not_negative(poly(theirs.stop) - poly(mine.stop)):
            return False
        write, other, mine, theirs = other, write, theirs, mine
    return _meet_in_one_iteration(program, write, other, mine, theirs)


def _is_run_by_the_first(program: ScheduledFunc, site: Site) -> bool:
    """Without a loop along an axis, every position runs a block, unless it stores only to memory that they share."""
    stores = [each.access.root for each in program.sites_in(site.block) if each.access.is_write]
    return all(root.scope == "global" and _kernel(site) not in program.homes.get(root, ()) for root in stores)


def _meet_in_one_iteration(program: ScheduledFunc, write: Site, other: Site, mine: For, theirs: For) -> bool:
    """Whether the accesses meet only in the same iteration of their two loops, of which `mine` is no shorter."""
    home = program.homes.get(write.access.root, ())
    first = next((loop for loop in write.loops if loop not in home and (loop.axis or _kernel(write) in home)), mine)
    is_outside = outside(program, first)
    is_fixed = outside(program, loops_in(home)[-1]) if _kernel(write) in home else is_outside
    around = {loop.var for loop in loops_in(home)}

    def is_common(var: Var) -> bool:
        return var is not mine.var and (var in around or (is_fixed(var) and is_outside(var)))

    renamed = _renamed(other.access, theirs, mine)
    if delinearized(write.access, renamed, is_common, program.algebra).determines(mine.var):
        return True
    return mine is theirs and mine is first and not carrying_loops(program, write, other, [mine])


def _renamed(access: Access, old: For, new: For) -> Access:
    values = {old.var: ops.cast(old.var.dtype, new.var)}
    context = tuple(
        fact._replace(condition=substitute(fact.condition, values)) if isinstance(fact, Guard) else fact
        for fact in access.context
    )
    return access._replace(indices=tuple(substitute(index, values) for index in access.indices), context=context)
