"""The accesses of a parallel loop as maps from its iterations to elements, and what they say of layouts."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tir.analysis.accesses import note_let
from tir.analysis.symbols import variables
from tir.analysis.tile_kernels import Nest, TileKernel, is_within
from tir.arith.tabulate import Table, tabulate
from tir.errors import TirError
from tir.ir import AddressOf, Bind, BufferLoad, BufferStore, Expr, For, Node, Var, ops, rewrite, substitute, walk
from tir.ir.checks import has_checks, without_checks
from tir.ir.layout import CHUNK_BYTES, Digit, Layout
from tir.ir.tiles import BLOCKED, constant_shape, is_fragment, is_parallel

Element: TypeAlias = BufferLoad | BufferStore | AddressOf
Ranges: TypeAlias = Mapping[Var, range]

_MAX_POINTS = 1 << 22  # Of one table.
_MAX_VECTOR = 16


def elements_of(node: Node) -> list[Element]:
    return [each for each in walk(node, BufferLoad, BufferStore, AddressOf) if isinstance(each, Element)]


def serial_ranges(kernel: TileKernel) -> dict[Var, range]:
    """Those of the loops with constant bounds that are not parallel."""
    bounds = {
        each.var: constant_shape((each.start, each.stop)) for each in walk(kernel.body, For) if not is_parallel(each)
    }
    return {var: range(*known) for var, known in bounds.items() if known and known[0] < known[1]}


class FragmentAccess:
    """An index that is not a function of the loops, as one that is loaded is not, may be anything along its axis."""

    def __init__(self, node: Element, nest: Nest, ranges: Ranges) -> None:
        self.node, self.buffer, self.is_write = node, node.buffer, isinstance(node, BufferStore)
        self.shape, self._vars = constant_shape(node.buffer.shape) or (), nest.vars
        self._serial = {var: ranges[var] for index in node.indices for var in walk(index, Var) if var in ranges}
        trial = dict.fromkeys([*self._vars, *self._serial], np.zeros(1, int))
        self.is_known = [not has_checks(index) and tabulate(index, trial) is not None for index in node.indices]
        self.is_identity = len(node.indices) == len(self._vars) and self.shape == nest.shape
        self.is_identity &= all(index is var for index, var in zip(node.indices, self._vars, strict=False))
        used = variables(*(index for index, is_known in zip(node.indices, self.is_known, strict=True) if is_known))
        self.is_injective = all(loop.var in used or ops.constant_value(loop.stop) == 1 for loop in nest.loops)
        self.is_injective &= math.prod(self.shape) >= math.prod(nest.shape or ())

    def __call__(self, point: Sequence[Table], serial: Mapping[Var, Table] | None = None) -> list[Table]:
        """The elements at these iterations, by default in the first iteration of each serial loop."""
        firsts = {var: np.array(each.start) for var, each in self._serial.items()}
        values = {**dict(zip(self._vars, point, strict=True)), **(serial or firsts)}
        tables = [
            tabulate(index, values) if ok else None for index, ok in zip(self.node.indices, self.is_known, strict=True)
        ]
        return [np.array(0) if table is None else table for table in tables]

    def is_local(self, loop: Layout, held: Layout) -> bool:
        """Whether each thread finds its elements in its own registers, and all at the same register numbers.

        For a write, every thread that holds an element must also run every iteration that writes it.
        """
        if self.is_identity and loop == held:
            return True
        if loop.group != held.group and (self.is_write or not is_within(loop.group, held.group)):
            return False
        unknown = [axis for axis, is_known in enumerate(self.is_known) if not is_known]
        others = [*self._serial.values(), *(range(self.shape[axis]) for axis in unknown)]
        if len(loop.group) * loop.register_count * math.prod(map(len, others)) > _MAX_POINTS:
            return False
        values = [each.ravel() for each in np.meshgrid(*others)] if others else []
        point = [each[:, :, None] for each in loop.table()]
        indices = self(point, dict(zip(self._serial, values, strict=False)))
        for axis, value in zip(unknown, values[len(self._serial) :], strict=True):
            indices[axis] = value
        thread = np.arange(len(loop.group))[:, None, None]
        thread, is_run, *indices = np.broadcast_arrays(thread, _is_inside(point, loop.shape), *indices)
        is_run = is_run & _is_inside(indices, self.shape)
        register = held.register_of(indices) + 0 * thread
        found = held.indices(thread + (loop.first - held.first), register)
        is_there = np.logical_and.reduce(
            [register == register[:1], *(a == b for a, b in zip(found, indices, strict=True))]
        )
        if not (is_there | ~is_run).all():
            return False
        if not self.is_write:
            return True
        is_first = is_run & (loop.replica_of(thread) == 0)
        writers = np.bincount(
            np.ravel_multi_index([each[is_first] for each in indices], self.shape), minlength=math.prod(self.shape)
        )
        size, table = held.register_count, held.table()
        own = np.bincount((thread * size + register)[is_run], minlength=len(held.group) * size).reshape(-1, size)
        wanted = writers[np.ravel_multi_index(table, self.shape, mode="clip")]
        return bool(((own == wanted) | ~_is_inside(table, self.shape)).all())


def _is_inside(indices: Sequence[Table], shape: Sequence[int]) -> Table:
    masks = np.broadcast_arrays(*((each >= 0) & (each < size) for each, size in zip(indices, shape, strict=True)))
    return np.asarray(np.logical_and.reduce(masks))


def fragment_accesses(nest: Nest, ranges: Ranges) -> list[FragmentAccess]:
    return [FragmentAccess(each, nest, ranges) for each in elements_of(nest.body) if is_fragment(each.buffer)]


def memory_accesses(nest: Nest) -> list[Element]:
    """Those of global and shared memory that move with the iterations, with the loop's own lets written out."""
    lets: dict[Var, Expr] = {}
    for let in walk(nest.body, Bind):
        note_let(lets, let.var, let.value)
    found = [each for each in elements_of(nest.body) if not each.buffer.scope().startswith("local")]
    found = [each.replace(indices=tuple(substitute(index, lets) for index in each.indices)) for each in found]
    return [each for each in found if not variables(*each.indices).isdisjoint(nest.vars)]


def sample(index: Expr, point: Mapping[Var, Table]) -> Table:
    """An index at these iterations, where all that is not known is zero. It shows the pattern of an access."""
    index = rewrite(without_checks(ops.extract(index, 0)), {BufferLoad: lambda load: ops.const(0, load.dtype)})
    table = tabulate(index, {**dict.fromkeys(variables(index), np.array(0)), **point})
    return np.array(0) if table is None else table


def contiguous_axis(access: Element, nest: Nest) -> int | None:
    """The loop whose neighbouring iterations access neighbouring elements, or the same."""
    for axis, var in reversed(list(enumerate(nest.vars))):
        steps = np.diff(sample(access.indices[-1], {var: np.arange(_MAX_VECTOR)}) + np.zeros(_MAX_VECTOR, int))
        if var in variables(access.indices[-1]) and steps[0] in (0, 1) and steps.max() == 1:
            return axis
    return None


def _main_accesses(nest: Nest) -> list[Element]:
    """Those that move with the most loops. The others, such as a bias or the row numbers of a gather, are few."""
    ranks = [(len(variables(*each.indices) & set(nest.vars)), each) for each in memory_accesses(nest)]
    return [each for rank, each in ranks if rank == max(rank for rank, _ in ranks)]


def stated_vector_width(nest: Nest) -> int | None:
    match nest.loops[0].annotations.get(BLOCKED):
        case None:
            return None
        case (int(width), int(threads)) if min(width, threads) > 0:
            return width
    raise TirError(f'"{BLOCKED}" is a vector width and a number of threads, both positive', nest.loops[0])


def stated_layout(nest: Nest, group: range) -> Layout | None:
    """That of a nest which says how its last loop is shared out. Any threads that are left go along the one before."""
    if not (nest.shape and (width := stated_vector_width(nest))):
        return None
    last, width = len(nest.shape) - 1, math.gcd(width, nest.shape[-1])
    along = math.gcd(nest.loops[0].annotations[BLOCKED][1], len(group)) if last else len(group)
    threads = Digit(along, last, width), Digit(len(group) // along, last - 1, 1)
    return Layout.of(nest.shape, threads[: last + 1], [Digit(width, last, 1)], group.start)


def coalesced_layout(nests: Sequence[Nest], group: range, max_lanes: Mapping[int, int] | None = None) -> Layout:
    """The layout for the first of `nests`, which suits the memory accesses of all. It has no replicas."""
    nest, shape = nests[0], nests[0].shape
    assert shape is not None
    if layout := stated_layout(nest, group):
        return layout
    own = sorted(_main_accesses(nest), key=lambda each: (each.buffer.scope() != "global", isinstance(each, BufferLoad)))
    axes = [axis for each in own if (axis := contiguous_axis(each, nest)) is not None]
    axis = axes[0] if axes else max((at for at, size in enumerate(shape) if size > 1), default=0)
    bits = [
        access.buffer.dtype.bits * access.buffer.dtype.lanes
        for each in nests
        for access in _main_accesses(each)
        if contiguous_axis(access, each) is not None
    ]
    # Of two types, the wider may take two instructions, so that the narrower can fill one.
    width = (
        min(CHUNK_BYTES * 8 // min(bits), 2 * CHUNK_BYTES * 8 // max(bits), _MAX_VECTOR) if bits else 1 if own else 4
    )
    width = math.gcd(max(width, 1), shape[axis])
    has_fragments = any(is_fragment(each.buffer) for each in elements_of(nest.body))
    while has_fragments and width % 2 == 0 and math.prod(shape) < width * len(group):
        width //= 2
    return Layout.blocked(shape, group, axis, width, (max_lanes or {}).get(axis))
