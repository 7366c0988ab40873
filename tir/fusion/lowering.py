"""Writing a segment as plain loop nests, for the automatic schedules to inline, fuse and tile."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

from tir.analysis.symbols import variables
from tir.arith.algebra import delinearize
from tir.fusion.elements import FIRST, Elements, Index
from tir.fusion.formulas import C_FUNCTIONS, FORMULAS, identity
from tir.fusion.graph import postorder
from tir.fusion.parameters import Lowered, Parameters
from tir.fusion.segmenter import SegmentedGroup
from tir.fusion.sizes import Size, Symbols
from tir.fusion.values import Value, numel
from tir.ir import (
    FLOAT64, INT64, AddressOf, AxisKind, Bind, Block, BlockAxis, Buffer, BufferLoad, BufferStore, DType, Expr,
    Range, Stmt, Var, allocate, intrinsics, math_ops, new_buffer, ops, seq, serial_loop,
)  # fmt: skip
from tir.kernels.scan import row_scanner
from tir.script import T

_SCAN_OPERATORS = {"add": "sum", "mul": "product", "maximum": "max", "minimum": "min"}
# With this many rows adjacent in memory, one thread for each keeps a GPU busy, and its accesses are coalesced.
_MANY_ROWS = 4096
_MAX_INDEX_NODES = 128
_UNNAMED_OPS, _COMMON_OPS = ("cast", "reduce", "matmul", "scan"), ("add", "sub", "mul", "truediv", "div")
_MAX_NAMED_OPS = 3
_OWN_DETAIL = ("argument", "update")  # It only says which scalar or array is meant.


class SegmentLowerer:
    """Lowers each of a plan's segments. One that repeats an earlier one for other arrays shares its function."""

    def __init__(self, symbols: Symbols, is_gpu: bool) -> None:
        self._symbols, self._is_gpu = symbols, is_gpu
        self._known: dict[Hashable, tuple[Lowered, list[Value]]] = {}

    def __call__(self, group: SegmentedGroup) -> Lowered:
        structure, values = _structure(group)
        if structure not in self._known:
            self._known[structure] = lower(group, self._symbols, self._is_gpu), values
        first, earlier = self._known[structure]
        renamed = dict(zip(earlier, values, strict=True))
        return first._replace(arguments=[renamed[x] if isinstance(x, Value) else x for x in first.arguments])


def _structure(group: SegmentedGroup) -> tuple[Hashable, list[Value]]:
    """All that its function depends on, and the values that the numbers in that stand for."""
    members = set(group.members)

    def parts(value: Value) -> list[Value]:
        arrays = [each for each in (value.home, value.detail) if isinstance(each, Value)]
        return [*value.operands, *arrays] if value.is_inlined or value in members else arrays[: bool(value.home)]

    values = postorder(group.members, parts)
    numbers = {value: at for at, value in enumerate(values)}

    def described(value: Value) -> Hashable:
        own = value.dtype, value.shape, value.order, value.home is None, *map(numbers.get, parts(value))
        if value.op == "input":
            return own, value.detail._replace(position=0)
        if not (value.is_inlined or value in members):
            return own
        detail = repr(value.detail) if value.op == "constant" else None if value.op in _OWN_DETAIL else value.detail
        return own, value.op, detail, value.is_uniform, value.origin, value.allows_fma, value.allows_tf32

    order = tuple(tuple(map(numbers.get, each)) for each in (group.members, group.stored))
    return (group.scheduler, order, *map(described, values)), values


def lower(group: SegmentedGroup, symbols: Symbols, is_gpu: bool) -> Lowered:
    parameters = Parameters(symbols)
    elements = Elements(parameters, group.members)
    if group.scheduler == "scan":
        body = seq(_scan_loops(group, elements, parameters, is_gpu))
    else:
        body = seq(_LoopNests(group, elements, parameters, is_gpu).all())
    lowered = parameters.function(_name(group), body, any(member.op == "matmul" for member in group.members))
    return lowered._replace(origins=tuple(elements.origins))


def _name(group: SegmentedGroup) -> str:
    """What a profile shows of its kernels: the scheduler, and the ops that say most, as in `matmul_tanh_add`."""
    names = dict.fromkeys(each.detail if each.op == "map" else each.op for each in group.members)
    named = sorted((each for each in names if each not in _UNNAMED_OPS), key=_COMMON_OPS.__contains__)
    return "_".join([group.scheduler, *named[:_MAX_NAMED_OPS]])


def _materialized(group: SegmentedGroup) -> set[Value]:
    """The values that get a nest and a buffer: the reductions and scatters, and what is read at several indices."""
    members = set(group.members)
    values = postorder(group.members, lambda value: value.operands if value.is_inlined or value in members else ())
    accesses: dict[Value, set[Hashable]] = {value: set() for value in values}
    chosen: set[Value] = set()
    for value in group.stored:
        accesses[value].add(("stored", value))
    for value in reversed(values):
        # No schedule rule takes a nest that calls a C function, so such a call must not be inlined into a reduction.
        is_call = value.op == "map" and value.detail in C_FUNCTIONS
        if value in members and (value.op in ("reduce", "matmul", "scatter") or is_call or len(accesses[value]) > 1):
            chosen.add(value)
            accesses[value] = {value}
        for position, operand in enumerate(value.operands if value.is_inlined or value in members else ()):
            is_same_point = value.op in ("map", "update")
            accesses[operand] |= (
                accesses[value] if is_same_point else {(value, position, each) for each in accesses[value]}
            )
    return chosen


class _LoopNests:
    def __init__(self, group: SegmentedGroup, elements: Elements, parameters: Parameters, is_gpu: bool) -> None:
        self._group, self._elements, self._parameters, self._is_gpu = group, elements, parameters, is_gpu
        self._scratch: list[Buffer] = []

    def all(self) -> list[Stmt]:
        chosen, nests = _materialized(self._group), []
        for value in self._group.members:
            if value.op in ("reduce", "matmul"):
                nests.append(self._reduction(value))
            elif value.op == "scatter":
                nests += self._scatter(value)
            elif value in chosen and value.home:
                # By way of scratch memory, an input would be read in one kernel and written in the next.
                nests.append(self._copy(value, self._parameters.array(value)))
                self._read_from_array(value)
            elif value in chosen:
                nests.append(self._pointwise(value))
        for value in self._group.stored:
            if value.op != "scatter" and not (value.op == "map" and value in chosen and value.home):
                nests.append(self._copy(value, self._parameters.array(value.detail if value.op == "update" else value)))
        return [*map(allocate, self._scratch), *nests]

    def _copy(self, value: Value, array: Buffer) -> Stmt:
        index = _loop_variables(value)
        return self._loops(value, index, BufferStore(array, self._elements.whole(value, index), tuple(index)))

    def _read_from_array(self, value: Value) -> None:
        self._elements.loaders[value] = lambda index: BufferLoad(self._parameters.array(value), tuple(index))

    def _new_scratch(self, dtype: DType, shape: Sequence[Size]) -> Buffer:
        buffer = new_buffer(f"V{len(self._scratch)}", dtype, [self._parameters.size(size) for size in shape])
        self._scratch.append(buffer)
        return buffer

    def _materialize(self, value: Value, index: Index) -> BufferLoad:
        """Give `value` a buffer, from which it is read from now on."""
        axes = value.nonunit_axes
        buffer = self._new_scratch(value.dtype, [value.shape[axis] for axis in axes])

        def load(index: Index) -> BufferLoad:
            return BufferLoad(buffer, tuple(index[axis] for axis in axes))

        self._elements.loaders[value] = load
        return load(index)

    def _pointwise(self, value: Value) -> Stmt:
        index = _loop_variables(value)
        element, ref = self._elements.whole(value, index), self._materialize(value, index)
        return self._loops(value, index, BufferStore(ref.buffer, element, ref.indices))

    def _loops(self, value: Value, index: Index, body: Stmt, axes: Sequence[int] | None = None) -> Stmt:
        for axis in reversed(value.nonunit_axes if axes is None else axes):
            body = serial_loop(index[axis], self._parameters.size(value.shape[axis]), body)  # type: ignore[arg-type]
        return body

    def _scatter(self, value: Value) -> Iterator[Stmt]:
        """A copy of the array, and then a nest over the points that updates the copy."""
        (base, source, *indices), addressing, elements = value.operands, value.detail, self._elements
        array = self._parameters.array(value)
        if (value.home or value) is not (base.home or base):
            yield self._copy(base, array)
        self._read_from_array(value)
        is_range = list(map(_is_range, indices, addressing.indexed(base.extents)))
        lengths = zip(indices, addressing.indexed(base.shape), is_range, strict=True)
        indirect = [(index, length) for index, length, is_direct in lengths if not is_direct]
        ranged = (axis for each in itertools.compress(indices, is_range) for axis in each.nonunit_axes)
        disjoint = {*addressing.axes, *ranged}
        # Points that may share an element keep their order, whatever the layout of the source.
        colliding = [axis for axis in sorted(source.nonunit_axes) if axis not in disjoint]
        in_order = iter(colliding)
        axes = [next(in_order) if axis in colliding else axis for axis in source.nonunit_axes]
        point = _loop_variables(source)
        positions = elements.scattered_to(indirect, point)
        used = variables(*positions)
        row = list(itertools.takewhile(lambda axis: point[axis] not in used, reversed(axes)))[::-1]
        is_float_sum = addressing.combine == "add" and value.dtype.is_float
        is_atomic = self._is_gpu and is_float_sum and not addressing.is_repeatable
        # The automatic schedule orders a scatter only if it sees loads that tell all the colliding points apart.
        is_plain = all(each.contains(BufferLoad) and each.node_count <= _MAX_INDEX_NODES for each in positions)
        if self._is_gpu and colliding and not is_atomic and not (is_plain and used >= {point[x] for x in colliding}):
            spanned, own = [axis for axis in axes if axis in colliding or point[axis] in used], _loop_variables(source)
            tables = [self._new_scratch(INT64, [source.shape[axis] for axis in spanned]) for _ in positions]
            pairs = zip(tables, elements.scattered_to(indirect, own), strict=True)
            stores = [BufferStore(table, each, tuple(own[axis] for axis in spanned)) for table, each in pairs]
            yield self._loops(source, own, seq(stores), spanned)
            positions = [BufferLoad(table, tuple(point[axis] for axis in spanned)) for table in tables]
        bounded = zip(positions, (length for _, length in indirect), strict=True)
        lets = [Bind(Var("position", INT64), elements.checked_index(value, *pair)) for pair in bounded]
        checked, kinds = (let.var for let in lets), zip(indices, is_range, strict=True)
        places = [elements.whole(index, point) if is_direct else next(checked) for index, is_direct in kinds]
        address, new = tuple(addressing.address(point, places)), elements.whole(source, point)
        if is_atomic:
            update: Stmt = ops.execute(intrinsics.ATOMIC_ADD, AddressOf(array, address), new)
        else:
            new = FORMULAS[addressing.combine](BufferLoad(array, address), new) if addressing.combine else new
            update = BufferStore(array, new, address)
        # On the CPU a row is updated in vectors, with its position found before. A GPU gives each point a thread.
        outer = len(axes) if self._is_gpu else len(axes) - len(row)
        yield self._loops(source, point, seq(lets, self._loops(source, point, update, axes[outer:])), axes[:outer])

    def _reduction(self, value: Value) -> Stmt:
        (combine, reduced), elements, first = value.detail, self._elements, value.operands[0]
        kept = [axis for axis in range(first.rank) if axis not in reduced]
        shape = dict(zip(kept, value.shape, strict=True)) | {axis: first.shape[axis] for axis in reduced}
        axes = [*(kept[axis] for axis in value.nonunit_axes), *(axis for axis in first.nonunit_axes if axis in reduced)]
        loops, own = ({axis: Var(f"{name}{axis}", INT64) for axis in axes} for name in "iv")
        index = [own.get(axis, FIRST) for axis in range(first.rank)]
        factors = [elements.whole(each, index) for each in value.operands]
        if value.allows_tf32 and self._is_gpu and not all(each.is_widening for each in value.operands):
            factors = [math_ops.tf32(each) for each in factors]
        ref = self._materialize(value, [index[axis] for axis in kept])
        update = FORMULAS[combine](ref, factors[0] * factors[1] if value.op == "matmul" else factors[0])
        extents = {axis: self._parameters.size(shape[axis]) for axis in axes}
        kinds = {axis: AxisKind.REDUCE if axis in reduced else AxisKind.SPATIAL for axis in axes}
        init, body = (
            seq(BufferStore(ref.buffer, each, ref.indices)) for each in (identity(combine, value.dtype), update)
        )
        block_axes = tuple(BlockAxis(own[axis], kinds[axis], Range(FIRST, extents[axis]), loops[axis]) for axis in axes)
        nest: Stmt = Block(ref.buffer.name, block_axes, None, (), (), (), init, body)
        for axis in reversed(axes):
            nest = serial_loop(loops[axis], extents[axis], nest)
        return nest


def _is_range(index: Value, length: int) -> bool:
    """Whether it is a slice of the positions along an axis, and so is affine, in bounds, and never repeats."""
    while index.op in ("slice", "arrange"):
        (index,) = index.operands
    return index.op == "iota" and index.extents[0] <= length


def _loop_variables(value: Value) -> list[Expr]:
    return [FIRST if extent == 1 else Var(f"i{axis}", INT64) for axis, extent in enumerate(value.extents)]


def _scan_loops(group: SegmentedGroup, elements: Elements, parameters: Parameters, is_gpu: bool) -> Stmt:
    """The loops of a scan, with the views before it and its pointwise epilogue."""
    scan = next(member for member in group.members if member.op == "scan")
    (terms,), (combine, (axis,)) = scan.operands, scan.detail
    others = [each for each in scan.nonunit_axes if each != axis]
    extents, length = [parameters.size(scan.shape[each]) for each in others], parameters.size(scan.shape[axis])

    def index(row: Index, column: Expr) -> list[Expr]:
        places = dict(zip([*others, axis], [*row, ops.cast(INT64, column)], strict=True))
        return [places.get(each, FIRST) for each in range(scan.rank)]

    def stores(at: Index, acc: Expr) -> list[BufferStore]:
        elements.loaders[scan] = lambda _: ops.cast(scan.dtype, acc)
        return [BufferStore(parameters.array(each), elements.whole(each, at), tuple(at)) for each in group.stored]

    if not is_gpu or (scan.nonunit_axes[-1] != axis and numel(scan) // scan.extents[axis] >= _MANY_ROWS):
        rows, column = [Var(f"i{each}", INT64) for each in others], Var("k", INT64)
        # The rounding errors of a serial scan add up along the whole row.
        dtype = FLOAT64 if scan.dtype.is_float and combine in ("add", "mul") else scan.dtype
        at, acc = index(rows, column), BufferLoad(new_buffer("acc", dtype, (), "local"), ())
        update = BufferStore(acc.buffer, FORMULAS[combine](acc, ops.cast(dtype, elements.whole(terms, at))), ())
        init = BufferStore(acc.buffer, identity(combine, dtype), ())
        body: Stmt = seq(allocate(acc.buffer), init, serial_loop(column, length, update, *stores(at, acc)))
        for row, extent in reversed(list(zip(rows, extents, strict=True))):
            body = serial_loop(row, extent, body)
        return body

    def load(row: Expr, column: Expr) -> Expr:
        return elements.whole(terms, index(delinearize(row, extents), column))

    def store(row: Expr, column: Expr, acc: Expr) -> None:
        for each in stores(index(delinearize(row, extents), column), acc):
            T.buffer_store(each.buffer, each.value, list(each.indices))

    scan_rows, row_count = row_scanner(scan.dtype, _SCAN_OPERATORS[combine]), ops.product(extents, INT64)

    @T.prim_func(check_well_formed=False, root_block=False)
    def launches():  # type: ignore[no-untyped-def]
        scan_rows(row_count, length, load, store)

    return launches.body
