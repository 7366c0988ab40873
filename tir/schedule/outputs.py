"""The elements that each point of a block writes, and the proof that they are its own."""

from collections.abc import Iterator, Sequence

from tir.analysis.blocks import axes_of
from tir.analysis.dataflow import carrying_loops
from tir.analysis.symbols import defined_symbols, variables
from tir.ir import (
    Allocate, AxisKind, Bind, Block, Buffer, BufferStore, For, If, Range, Seq, Stmt, indexing, structural_equal, walk,
)  # fmt: skip
from tir.schedule.coverage import are_positive, box_of, range_of
from tir.schedule.dependences import require_only_stores
from tir.schedule.inversion import Inverse, is_plain_index
from tir.schedule.rewriting import contents, domains_of, ranges_of
from tir.schedule.scheduled_func import Refusal, ScheduledFunc, Site, loops_in


class Output(Inverse):
    """Where a block stores, as a function of its spatial axes and of the `loops` inside it that spread the store."""

    def __init__(self, program: ScheduledFunc, block: Block, store: BufferStore) -> None:
        site = next(site for site in program.sites_within(block) if site.access.node is store)
        self.buffer = store.buffer
        used, axes = variables(*site.access.indices), axes_of(block, AxisKind.SPATIAL)
        self.loops = [loop for loop in _loops_inside(block, site) if loop.var in used]
        super().__init__(program, domains_of(axes) | ranges_of(self.loops), site.access.indices)
        bounds = variables(*(bound for loop in self.loops for bound in (loop.start, loop.stop)))
        is_open = defined_symbols(block).keys() & ((used - self.ranges.keys()) | bounds)
        self.is_one_to_one &= not is_open and all(loop.start.is_pure and loop.stop.is_pure for loop in self.loops)

    def box(self) -> list[Range] | None:
        """The elements that the whole domain writes, if they make a box."""
        windows, whole = box_of(self.algebra, self.ranges, self.indices), indexing.whole(self.buffer).ranges
        return None if windows is None else [range_of(self.algebra, *pair) for pair in zip(windows, whole, strict=True)]


def _loops_inside(block: Block, site: Site) -> list[For]:
    return loops_in(site.path[site.path.index(block) :])


def _unconditional_stores(body: Seq) -> Iterator[BufferStore]:
    """Those whose element is written whichever way the branches go."""
    for stmt in body:
        match stmt:
            case BufferStore():
                yield stmt
            case For() | Block(predicate=None):
                yield from _unconditional_stores(stmt.body)
            case If() if not stmt.contains(For):
                others = [(store.buffer, store.indices) for store in _unconditional_stores(stmt.else_body)]
                for store in _unconditional_stores(stmt.then_body):
                    if any(structural_equal((store.buffer, store.indices), other) for other in others):
                        yield store


def outputs(program: ScheduledFunc, block: Block, refuse: Refusal, may_update: bool = False) -> dict[Buffer, Output]:
    """Check that each spatial point of a block writes elements of its own, from nothing that another has written.

    Unless `may_update`, it must always write them, and they must not depend on what they held before.
    """
    name = block.name
    require_only_stores(block, refuse, f"`{name}` has")
    for axis in block.axes:
        if axis.kind not in (AxisKind.SPATIAL, AxisKind.REDUCE):
            refuse(f"`{axis.var}` is {'a' if axis.kind is AxisKind.SCAN else 'an'} {axis.kind} axis of `{name}`")
    for stmt in walk(contents(block), Stmt):
        if not isinstance(stmt, Allocate | Bind | Block | BufferStore | For | If | Seq) or getattr(stmt, "axis", None):
            refuse(f"`{name}` holds more than stores, lets, branches, blocks and loops without threads", at=stmt)
    sites = [site for site in program.sites_within(block) if block not in program.homes.get(site.access.root, ())]
    unconditional = set(_unconditional_stores(contents(block)))

    def is_sure(write: Site) -> bool:
        used = variables(*write.access.indices)
        repeats = [loop.extent for loop in _loops_inside(block, write) if loop.var not in used]
        return write.access.node in unconditional and not are_positive(program, repeats)

    found: dict[Buffer, Output] = {}
    for root in dict.fromkeys(site.access.root for site in sites if site.access.is_write):
        own = [site for site in sites if site.access.root is root]
        write = max((site for site in own if site.access.is_write), key=is_sure)
        assert isinstance(store := write.access.node, BufferStore)
        if not (may_update or is_sure(write)):
            refuse(f"`{name}` does not always write `{write.name}`", "give the `if` an `else`", store)
        output = found[store.buffer] = Output(program, block, store)
        if not output.is_one_to_one:
            refuse(f"the points of `{name}` are not known to write different elements of `{write.name}`", at=store)
        for site in own:
            if site.access.buffer is not store.buffer or not _is_own_element(output, block, site):
                reason = f"`{name}` touches more than its own elements of `{site.name}`, which it writes"
                refuse(reason, at=site.path[-1])
        if not (may_update or _writes_before_reading(block, own)):
            hint = "give a reduction a T.init(), and decompose it only after this primitive"
            refuse(f"`{name}` builds on what `{write.name}` held before", hint, store)
    for site in program.sites_in(block):
        if site.path[-1] is block and any(site.access.root is buffer.data for buffer in found):
            refuse(f"the bindings or the predicate of `{name}` read `{site.name}`, which it writes")
    return found


def _is_own_element(output: Output, block: Block, site: Site) -> bool:
    element, poly = site.access.indices, output.algebra.poly
    if not output.loops and structural_equal(element, output.indices):
        return True
    if not all(map(is_plain_index, element)):
        return False
    point = output.axes_at(element)
    is_same_point = all(poly(point[axis.var]) == poly(axis.var) for axis in axes_of(block, AxisKind.SPATIAL))
    return is_same_point and not output.conditions_at(output.algebra, element)


def _writes_before_reading(block: Block, sites: Sequence[Site]) -> bool:
    """Whether the sites of one buffer read only what the same spatial point has written."""
    first = sites[0]
    if all(site.access.is_write for site in sites) or (first.access.is_write and first.path[-2] is block):
        return True
    carrying = carrying_loops([site.access for site in sites], lambda var: False)
    return carrying is not None and not any(axis.var in carrying for axis in axes_of(block, AxisKind.SPATIAL))
