"""Updates in place: the value that is written into an input is computed in that input's memory, where that is safe.

An update is at first a copy at the end of the run. It is dropped if the segment that computes the value can come after
every other reader of the input, and itself reads the input only at the element that it writes. A scatter then stores
only the elements that it changes, as a KV cache needs.
"""

from collections import defaultdict
from collections.abc import Sequence

from tir.fusion.segmenter import SegmentedGroup, read_of, successive_values
from tir.fusion.values import Value, Values


def updated_in_place(groups: list[SegmentedGroup], roots: Sequence[Value], values: Values) -> list[SegmentedGroup]:
    """The segments in their new order, without the updates that are dropped. This sets the `home` of values."""
    updates = [root for root in roots if root.op == "update"]
    if not updates:
        return groups
    import networkx

    group_of = {member: at for at, group in enumerate(groups) for member in group.members}
    readers: dict[Value, dict[int, None]] = defaultdict(dict)
    for member, at in group_of.items():
        for read in filter(None, map(read_of, member.operands)):
            readers[read.source][at] = None
    order = networkx.DiGraph()
    order.add_nodes_from(range(len(groups)))
    order.add_edges_from((at, reader) for source, at in group_of.items() for reader in readers[source] if reader != at)
    returned, written = set(roots), {update.operands[0] for update in updates}
    for update in updates:
        array = occupant = update.detail
        for value in successive_values(update):
            at = group_of[value]
            others = [each for each in readers[occupant] if each != at]
            # A library kernel was chosen for the layout and the alignment that the value would have had.
            keeps_layout = any(groups[each].is_kernel_call for each in (at, *readers[value]))
            if (
                value.home is None
                and value not in returned
                and occupant not in written  # Another input's update reads it, at the end of the run.
                and _may_overwrite(groups[at], value, occupant)
                and (not keeps_layout or _is_laid_out_as(array, value, values))
                and not any(networkx.has_path(order, at, each) for each in others)
            ):
                order.add_edges_from((each, at) for each in others)
                value.home, occupant = array, value
        last = group_of[update]
        if occupant is update.operands[0]:
            order.remove_node(last)
            del readers[occupant][last]
        else:
            order.add_edges_from((each, last) for each in readers[occupant])
    return [groups[at] for at in networkx.lexicographical_topological_sort(order)]


def _may_overwrite(group: SegmentedGroup, value: Value, old: Value) -> bool:
    """Whether all that the segment reads of `old` goes into `value` alone, and element by element."""
    if old in group.members:
        return False
    # A scan's epilogue would compute the value again for each result that needs it.
    dependent, is_elementwise = {old}, value.op == "map" and group.scheduler != "scan"
    for member in group.members:
        # A scatter leaves the other elements of its first operand where they are.
        is_in_place = member is value and member.op == "scatter" and member.operands[0] is old
        reads = [read for read in map(read_of, member.operands[is_in_place:]) if read and read.source in dependent]
        if reads and not (is_elementwise and member.op == "map" and not any(read.views for read in reads)):
            return False
        if reads and member is not value:
            dependent.add(member)
    return dependent.isdisjoint(group.stored)


def _is_laid_out_as(array: Value, value: Value, values: Values) -> bool:
    ours, theirs = (values.layout(each, each) for each in (array, value))
    assert ours and theirs
    return not array.detail.address and all(ours.strides[axis] == theirs.strides[axis] for axis in value.nonunit_axes)
