"""Tile operations: statements that the threads of a block carry out together, on whole regions.

They stand in a tile kernel, which is a device region with the attribute `TILE_KERNEL`. There a read outside a global
tensor gives zero, and a write outside one is dropped. A fragment is one tile for all the threads, in their registers.

Each operation has a plain form in parallel loops. That says what it means, and runs on any target.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any, TypeGuard

from tir.errors import TirError
from tir.ir import indexing, math_ops, ops, ptx
from tir.ir.buffer import AddressOf, Buffer, BufferLoad, BufferRegion, new_buffer
from tir.ir.dtype import FLOAT32, INT32, DType
from tir.ir.equality import structural_equal
from tir.ir.expr import Expr, Let, Var, require_bool, require_same_type
from tir.ir.intrinsics import ATOMIC_ADD
from tir.ir.node import HAS_EFFECT, READS_MEMORY, Attributes, Binds, Node, Scoped, node
from tir.ir.stmt import (
    Bind, BufferStore, DeviceRegion, Evaluate, For, ForKind, If, Reducer, Seq, Stmt, allocate, seq, serial_loop,
)  # fmt: skip

FRAGMENT = "local.fragment"

TILE_KERNEL = "tir.tile_kernel"
TILE_RULE = "tiles"  # What `module.rules` calls such a kernel.
RASTERIZATION = "tir.rasterization"  # Of a tile kernel: the panel size and the order of its blocks.
# Of a tile kernel: its global accesses are checked and ordered as those of any other kernel are, and not masked.
PLAIN_ACCESSES = "tir.plain_accesses"
BUSY_THREADS = "tir.busy_threads"  # Of a tile kernel: a promise that all work of the later threads is masked.
BLOCKED = "tir.blocked"  # Of a parallel nest: the vector width along its last loop, and the threads along that loop.
NUM_STAGES = "num_stages"  # Of a pipelined loop.
# Of a function or a tile kernel.
DISABLE_TMA = "tir.disable_tma"
DISABLE_WARP_SPECIALIZATION = "tir.disable_warp_specialization"
# Of a tile kernel: no thread accesses an element of a tensor that another one writes, so tensors need no barriers.
DISJOINT_STORES = "tir.disjoint_stores"
# The key of an `Attr` around code that some of a block's threads run. Its value is the first of them and their count.
THREAD_GROUP = "tir.thread_group"
# That of an `Attr` around a lowered tile operation, within which no thread depends on another. See `ThreadSync`.
COLLECTIVE = "tir.collective"
SHARED_OFFSET = "tir.shared_offset"  # Of an allocation: its first byte and its end in the block's shared memory.

# A tile kernel may use these on any target. Where it lacks them, they are dropped or replaced.
PORTABLE_OPS = (ptx.SETMAXNREG, ptx.FENCE_PROXY_ASYNC, ptx.NAMED_BARRIER, ptx.CLUSTER_RANK)

POLICIES = ("Square", "FullRow", "FullCol")
PRECISIONS = ("ieee", "tf32")


def is_tile_kernel(stmt: Node) -> TypeGuard[DeviceRegion]:
    return isinstance(stmt, DeviceRegion) and bool(stmt.attrs.get(TILE_KERNEL))


def is_parallel(stmt: Node) -> TypeGuard[For]:
    """Whether it is a `T.Parallel` loop, whose iterations are shared among the threads."""
    return isinstance(stmt, For) and stmt.kind is ForKind.TILE


def is_fragment(buffer: Buffer) -> bool:
    return buffer.scope() == FRAGMENT


def constant_shape(sizes: Sequence[Expr]) -> tuple[int, ...] | None:
    values = [value for size in sizes if (value := ops.constant_value(size)) is not None]
    return tuple(values) if len(values) == len(sizes) else None


def long_axes(region: BufferRegion) -> list[int]:
    """Those whose extent is not 1. The others only select a tile."""
    return [axis for axis, each in enumerate(region.ranges) if ops.constant_value(each.extent) != 1]


def matrix_axes(region: BufferRegion) -> list[int]:
    axes = long_axes(region)
    units = [axis for axis in range(len(region.ranges)) if axis not in axes]
    return sorted(axes + units[len(units) - max(2 - len(axes), 0) :])


def extents(region: BufferRegion, axes: Sequence[int] | None = None) -> list[Expr]:
    """Along `axes`, or else along the long ones."""
    return [region.ranges[axis].extent for axis in (long_axes(region) if axes is None else axes)]


def element(region: BufferRegion, indices: Sequence[Expr], axes: Sequence[int] | None = None) -> BufferLoad:
    """The element at `indices` from the region's corner, along `axes` or else along the long ones."""
    offsets = dict(zip(long_axes(region) if axes is None else axes, indices, strict=True))
    position = [
        each.start + offsets[axis] if axis in offsets else each.start for axis, each in enumerate(region.ranges)
    ]
    return BufferLoad(region.buffer, tuple(position)).at(region)


def assign(place: BufferLoad, value: Expr) -> BufferStore:
    return BufferStore(place.buffer, ops.cast(place.dtype, value), place.indices).at(place)


def loop_nest(sizes: Sequence[Expr | int], body: Callable[..., Stmt], kind: ForKind = ForKind.TILE) -> Stmt:
    """Nested loops around `body(*indices)`. With no sizes, a parallel loop still has its one iteration."""
    stops = [ops.as_expr(size) for size in sizes or [1] * (kind is ForKind.TILE)]
    names = "ijl" if kind is ForKind.TILE else "kpq"
    indices = [Var(names[min(axis, 2)], stop.dtype) for axis, stop in enumerate(stops)]
    nest = body(*indices[: len(sizes)])
    for index, stop in reversed(list(zip(indices, stops, strict=True))):
        nest = serial_loop(index, stop, nest, kind=kind)
    return nest


def temporary(name: str, dtype: DType, shape: Sequence[Expr | int]) -> Buffer:
    return new_buffer(name, dtype, shape or (1,), FRAGMENT)


def rasterize(number: Expr, rows: Expr, columns: Expr, panel: int) -> tuple[Expr, Expr]:
    """The row and the column of a tile, if tiles are numbered row by row within panels of `panel` columns."""
    first = number // (ops.maximum(rows, 1) * panel) * panel
    is_whole = (count := ops.constant_value(columns)) is not None and count % panel == 0
    within, width = number - first * rows, panel if is_whole else ops.maximum(ops.minimum(columns - first, panel), 1)
    return within // width, first + within % width


def _require_constant(what: str, region: BufferRegion) -> None:
    if constant_shape(extents(region)) is None:
        raise TirError(f"{what} needs a tile of a constant shape, not `{region}`")


def _shape_text(sizes: Sequence[Expr]) -> str:
    return " x ".join(map(str, sizes)) or "one element"


@node
class TileOp(Stmt):
    """The base of tile operations."""

    def own_effects(self) -> int:
        return READS_MEMORY | HAS_EFFECT

    @property
    def reads(self) -> tuple[BufferRegion, ...]:
        return ()

    @property
    def writes(self) -> tuple[BufferRegion, ...]:
        return (self.dst,) if hasattr(self, "dst") else ()

    def plain(self) -> Seq:
        """The same in parallel loops."""
        stmts = seq(self._plain())
        pending = list(stmts)
        for stmt in pending:
            pending += getattr(stmt.at(self), "body", ())
        return stmts

    def _plain(self) -> Stmt:
        raise NotImplementedError


@node
class Fill(TileOp):
    dst: BufferRegion
    value: Expr

    def check(self) -> None:
        require_same_type("a tile and what fills it", ops.const(0, self.dst.buffer.dtype), self.value)

    def _plain(self) -> Stmt:
        return loop_nest(extents(self.dst), lambda *at: assign(element(self.dst, at), self.value))


@node
class Copy(TileOp):
    """Copy and cast, or with `is_atomic` add. The long axes of the two regions pair up in order.

    With a `barrier` the copy is asynchronous, and that mbarrier's phase also waits for it.
    """

    src: BufferRegion
    dst: BufferRegion
    is_atomic: bool = False
    barrier: AddressOf | None = None
    annotations: Attributes = field(default_factory=dict)

    def check(self) -> None:
        given, wanted = extents(self.src), extents(self.dst)
        if len(given) != len(wanted) or constant_shape(given) != constant_shape(wanted):
            raise TirError(f"cannot copy a tile of {_shape_text(given)} to one of {_shape_text(wanted)}")

    @property
    def reads(self) -> tuple[BufferRegion, ...]:
        return (self.src, self.dst) if self.is_atomic else (self.src,)

    def _plain(self) -> Stmt:
        source, shape = self.src.buffer, extents(self.dst)
        if source.data is self.dst.buffer.data and constant_shape(shape) is not None:
            # The regions may overlap, so all is read before any is written.
            whole = indexing.whole(held := temporary(source.name, source.dtype, shape))
            return seq(allocate(held), Copy(self.src, whole).at(self).plain(), self.replace(src=whole).plain())

        def move(*at: Expr) -> Stmt:
            store = assign(element(self.dst, at), element(self.src, at))
            if self.is_atomic:
                return Evaluate(ops.call(ATOMIC_ADD, AddressOf(store.buffer, store.indices), store.value))
            return store

        if source is not self.dst.buffer:
            return loop_nest(shape, move)
        # No temporary can have a run-time size. Where the regions overlap, one thread copies as memmove does.
        pairs = zip(self.src.ranges, self.dst.ranges, strict=True)
        bounds = [ops.promote(a.start, a.extent, b.start, b.extent) for a, b in pairs]
        overlaps = ops.all_of(test for a, m, b, n in bounds for test in (a < b + n, b < a + m))
        offsets = [indexing.flat_offset(source, [each.start for each in own.ranges]) for own in (self.src, self.dst)]
        is_backwards = ops.less(*ops.promote(*offsets))

        def in_order(*at: Expr) -> Stmt:
            return move(*(ops.if_then_else(is_backwards, size - 1 - i, i) for i, size in zip(at, shape, strict=True)))

        alone = loop_nest((), lambda: loop_nest(shape, in_order, ForKind.SERIAL))
        return If(overlaps, seq(alone), seq(loop_nest(shape, move)))


@node
class Gemm(TileOp):
    """`c += a @ b`, or `c = a @ b` where `clear` holds. The products are summed in any order.

    With the precision "tf32", float32 operands first lose their last 13 bits. If it `is_async`, it may go on reading
    shared memory until a `WaitGemm`.
    """

    a: BufferRegion
    b: BufferRegion
    c: BufferRegion
    clear: Expr
    transpose_a: bool = False
    transpose_b: bool = False
    policy: str = POLICIES[0]
    precision: str = PRECISIONS[0]
    is_async: bool = False
    annotations: Attributes = field(default_factory=dict)

    def check(self) -> None:
        require_bool("`clear_accum`", self.clear)
        for region in (self.a, self.b, self.c):
            _require_constant("T.gemm", region)
            if len(matrix_axes(region)) != 2 or region.buffer.scope() == "local":
                raise TirError(f"T.gemm takes matrices in shared memory or in fragments, and `{region}` is not one")
        (m, k), (depth, n) = self.shape_of(self.a, self.transpose_a), self.shape_of(self.b, self.transpose_b)
        if k != depth or (m, n) != self.shape_of(self.c):
            rows, columns = self.shape_of(self.c)
            hint = "check transpose_A and transpose_B"
            raise TirError(f"T.gemm cannot multiply {m} x {k} by {depth} x {n} into {rows} x {columns}", hint=hint)
        a, b, c = (region.buffer.dtype for region in (self.a, self.b, self.c))
        if (a.is_float or b.is_float) and not c.is_float:
            raise TirError(f"T.gemm cannot accumulate products of {a} and {b} in {c}")

    @staticmethod
    def shape_of(matrix: BufferRegion, is_transposed: bool = False) -> tuple[int, ...]:
        shape = constant_shape(extents(matrix, matrix_axes(matrix))) or ()
        return shape[::-1] if is_transposed else shape

    @property
    def shape(self) -> tuple[int, int, int]:
        """M, N and K."""
        m, n = self.shape_of(self.c)
        return m, n, self.shape_of(self.a, self.transpose_a)[1]

    @property
    def reads(self) -> tuple[BufferRegion, ...]:
        return (self.a, self.b) if ops.constant_value(self.clear) else (self.a, self.b, self.c)

    @property
    def writes(self) -> tuple[BufferRegion, ...]:
        return (self.c,)

    def operand(self, value: Expr) -> Expr:
        return math_ops.tf32(value) if self.precision == "tf32" and value.dtype is FLOAT32 else value

    def a_at(self, m: Expr, k: Expr) -> BufferLoad:
        return element(self.a, (k, m) if self.transpose_a else (m, k), matrix_axes(self.a))

    def b_at(self, k: Expr, n: Expr) -> BufferLoad:
        return element(self.b, (n, k) if self.transpose_b else (k, n), matrix_axes(self.b))

    def c_at(self, m: Expr, n: Expr) -> BufferLoad:
        return element(self.c, (m, n), matrix_axes(self.c))

    def _plain(self) -> Stmt:
        (m, n, depth), dtype = self.shape, self.c.buffer.dtype.compute_type
        sums = temporary(f"{self.c.buffer.name}_sums", dtype, (m, n))

        def start(i: Expr, j: Expr) -> Stmt:
            old = ops.cast(dtype, self.c_at(i, j))
            return assign(BufferLoad(sums, (i, j)), ops.if_then_else(self.clear, ops.const(0, dtype), old))

        def add(i: Expr, j: Expr, k: Expr) -> Stmt:
            total = BufferLoad(sums, (i, j))
            a, b = (ops.cast(dtype, self.operand(each)) for each in (self.a_at(i, k), self.b_at(k, j)))
            return assign(total, total + a * b)

        return seq(
            allocate(sums),
            loop_nest((m, n), start),
            loop_nest((depth,), lambda k: loop_nest((m, n), lambda i, j: add(i, j, k)), ForKind.SERIAL),
            loop_nest((m, n), lambda i, j: assign(self.c_at(i, j), BufferLoad(sums, (i, j)))),
        )


@node
class WaitGemm(TileOp):
    """Wait until all but the last `pending` asynchronous GEMMs are complete."""

    pending: int
    annotations: Attributes = field(default_factory=dict)

    def _plain(self) -> Stmt:
        return seq()


# Extrema of floats that treat NaN as the intrinsic of that name does, with their identities.
_FLOAT_EXTREMA = {"fmax": math.nan, "fmin": math.nan, "maximum": -math.inf, "minimum": math.inf}

# What each reduction combines with. "absmax" and "abssum" take magnitudes first.
REDUCTIONS = {
    **{name: name for name in ("sum", "prod", "max", "min", "bitand", "bitor", "bitxor", *_FLOAT_EXTREMA)},
    "absmax": "max",
    "abssum": "sum",
}


def combine(op: str, a: Expr, b: Expr) -> Expr:
    """The ops "max" and "min" pass over NaN."""
    match REDUCTIONS[op]:
        case "sum":
            return a + b
        case "prod":
            return a * b
        case "max" | "min" as name if a.dtype.is_float:
            return ops.elementwise(f"f{name}", a, b)
        case "max" | "min" as name:
            return (ops.maximum if name == "max" else ops.minimum)(a, b)
        case name if name in _FLOAT_EXTREMA:
            return ops.elementwise(name, a, b)
        case name:
            return ops.elementwise(f"bitwise_{name.removeprefix('bit')}", a, b)


def identity(op: str, dtype: DType) -> Expr:
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    if op == "bitand":
        return ops.cast(dtype, -1)
    if op == "sum" and dtype.is_float:
        return ops.const(-0.0, dtype)  # Adding a positive zero would lose the sign of a negative one.
    return ops.const({"max": lowest, "min": highest, "prod": 1, **_FLOAT_EXTREMA}.get(op, 0), dtype)


def _require_type(op: str, dtype: DType) -> None:
    if op.startswith("bit") and dtype.is_float:
        raise TirError(f"the reduction {op!r} takes integers, not {dtype}")
    if op in _FLOAT_EXTREMA and not dtype.is_float:
        raise TirError(f"the reduction {op!r} takes floats, not {dtype}")


def make_reducer(identities: Sequence[Expr], function: Callable[..., Sequence[Expr]]) -> Reducer:
    """`function` takes the values of the left side, and then those of the right."""
    left, right = (tuple(Var(name, each.dtype) for each in identities) for name in "xy")
    return Reducer(left, right, tuple(function(*left, *right)), tuple(identities))


def applied(reducer: Reducer, operands: Sequence[Expr]) -> list[Expr]:
    """Its results, for the values of its left side and then its right. The traversal depends on this file."""
    values: dict[Node, Expr] = dict(zip(reducer.left + reducer.right, operands, strict=True))

    def copied(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(copied, part))
        if isinstance(part, Let):
            values[part.var] = part.var.copy()
        if not part.child_fields:
            return values.get(part, part)
        return part.replace(**{each.name: copied(getattr(part, each.name)) for each in part.child_fields})

    return list(copied(reducer.results))


def update(reducer: Reducer, places: Sequence[BufferLoad], operands: Sequence[Expr]) -> Seq:
    """`places = reducer(places, operands)`. Each of them is evaluated once, before any is stored."""
    sides, params = [*places, *operands], reducer.left + reducer.right
    is_direct = len(places) == 1 and list(map(id, reducer.results[0]._children())) == list(map(id, params))
    is_direct &= not operands[0].has_effect
    lets = [] if is_direct else [Bind(Var("partial", each.dtype), each) for each in sides]
    results = applied(reducer, [let.var for let in lets] or sides)
    return seq(lets, [assign(place, result) for place, result in zip(places, results, strict=True)])


@node
class Reduce(TileOp):
    """Reduce the `sources` along `axes`, in any order. Without `clear`, what the `results` hold counts too.

    They are combined each by itself with `op`, or together by a `reducer`, as the values and indices of an argmax are.
    """

    sources: tuple[BufferRegion, ...]
    results: tuple[BufferRegion, ...]
    op: str
    axes: tuple[int, ...]
    clear: bool = True
    reducer: Reducer | None = None

    @staticmethod
    def by(
        reducer: Reducer, sources: tuple[BufferRegion, ...], results: tuple[BufferRegion, ...], axes: tuple[int, ...],
        clear: bool,
    ) -> "Reduce":  # fmt: skip
        """With the op that does what the reducer does, if there is one."""
        is_float = [each.dtype.is_float for each in reducer.identities]
        for op in ("sum", "prod", *(_FLOAT_EXTREMA if all(is_float) else () if any(is_float) else ("max", "min"))):
            if structural_equal((named := Reduce(sources, results, op, axes, clear)).combiner, reducer):
                return named
        return Reduce(sources, results, "", axes, clear, reducer)

    def check(self) -> None:
        count = len(self.reducer.identities) if self.reducer else max(len(self.sources), 1)
        if not len(self.sources) == len(self.results) == count:
            raise TirError(f"this reduction takes {count} tiles, and as many for its results")
        if self.reducer and not all(each.is_pure for each in (*self.reducer.results, *self.reducer.identities)):
            raise TirError("a reducer computes its results from its operands alone, and cannot access memory")
        if not self.reducer and self.op not in REDUCTIONS:
            raise TirError(f"there is no reduction {self.op!r}", hint=f"they are {', '.join(REDUCTIONS)}")
        for source, result in zip(self.sources, self.results, strict=True):
            _require_constant("a reduction", source)
            _require_type(self.op, result.buffer.dtype)
            if len({constant_shape([axis.extent for axis in each.ranges]) for each in (source, self.sources[0])}) > 1:
                raise TirError(f"`{self.sources[0]}` and `{source}` are reduced together, and so need one shape")
            kept, given = extents(source, self.kept_axes), extents(result)
            if constant_shape(kept) != constant_shape(given):
                raise TirError(f"this reduction gives {_shape_text(kept)}, and `{result}` is {_shape_text(given)}")

    @property
    def reads(self) -> tuple[BufferRegion, ...]:
        return self.sources if self.clear else self.sources + self.results

    @property
    def writes(self) -> tuple[BufferRegion, ...]:
        return self.results

    @property
    def kept_axes(self) -> list[int]:
        return [axis for axis in long_axes(self.sources[0]) if axis not in self.axes]

    @property
    def combiner(self) -> Reducer:
        """The reducer that was given, or that of `op`. Its types are those of the accumulators."""
        dtypes = [INT32 if each.buffer.dtype.is_bool else each.buffer.dtype.compute_type for each in self.results]
        return self.reducer or make_reducer(
            [identity(self.op, dtype) for dtype in dtypes],
            lambda *both: [combine(self.op, a, b) for a, b in zip(both, both[len(dtypes) :], strict=False)],
        )

    def accumulators(self) -> list[Buffer]:
        """New fragments for the totals."""
        kept, pairs = extents(self.sources[0], self.kept_axes), zip(self.results, self.combiner.identities, strict=True)
        return [temporary(f"{each.buffer.name}_total", start.dtype, kept).at(self) for each, start in pairs]

    def start(self, totals: Sequence[BufferLoad]) -> Seq:
        return seq(map(assign, totals, self.combiner.identities))

    def add(self, totals: Sequence[BufferLoad], values: Sequence[Expr]) -> Seq:
        terms = [ops.cast(total.dtype, value) for total, value in zip(totals, values, strict=True)]
        return update(self.combiner, totals, list(map(ops.absolute, terms)) if self.op.startswith("abs") else terms)

    def finish(self, accumulators: Sequence[Buffer]) -> Stmt:
        """Store the totals."""

        def store(*at: Expr) -> Stmt:
            places = [element(each, at) for each in self.results]
            totals: Sequence[Expr] = [element(indexing.whole(each), at) for each in accumulators]
            if self.clear:
                return seq(map(assign, places, totals))
            olds = [ops.cast(new.dtype, old) for old, new in zip(places, totals, strict=True)]
            results = applied(self.combiner, [*olds, *totals])
            lets = [Bind(Var("total", each.dtype), each) for each in results] if len(results) > 1 else []
            return seq(lets, map(assign, places, [let.var for let in lets] or results))

        is_private = any(each.buffer.scope() == "local" for each in self.results)
        return loop_nest(extents(self.results[0]), store, ForKind.SERIAL if is_private else ForKind.TILE)

    def _plain(self) -> Stmt:
        accumulators, first = self.accumulators(), self.sources[0]

        def row(*at: Expr) -> Stmt:
            totals = [element(indexing.whole(each), at) for each in accumulators]

            def add(*along: Expr) -> Stmt:
                axes = *self.kept_axes, *self.axes
                return self.add(totals, [element(each, (*at, *along), axes) for each in self.sources])

            return seq(self.start(totals), loop_nest(extents(first, self.axes), add, ForKind.SERIAL))

        rows = loop_nest(extents(first, self.kept_axes), row)
        return seq(map(allocate, accumulators), rows, self.finish(accumulators))


@node
class Scan(TileOp):
    """The inclusive scan with `op` along one axis of the source's region, or with `reverse` from its end."""

    src: BufferRegion
    dst: BufferRegion
    axis: int
    reverse: bool = False
    op: str = "sum"

    def check(self) -> None:
        if REDUCTIONS.get(self.op) != self.op:
            raise TirError(
                f"a scan has no operator {self.op!r}", hint=f"it has {', '.join(dict.fromkeys(REDUCTIONS.values()))}"
            )
        _require_type(self.op, self.dst.buffer.dtype)
        _require_constant("a scan", self.src)
        Copy(self.src, self.dst)

    @property
    def reads(self) -> tuple[BufferRegion, ...]:
        return (self.src,)

    def _plain(self) -> Stmt:
        axes = long_axes(self.src)
        if self.axis not in axes:
            return Copy(self.src, self.dst).at(self).plain()
        position, shape = axes.index(self.axis), extents(self.src)
        if self.src.buffer.data is self.dst.buffer.data and not structural_equal(self.src, self.dst):
            # The regions may overlap, so the source is first moved to where it is scanned in place.
            in_place = self.replace(src=self.dst, axis=long_axes(self.dst)[position])
            return seq(Copy(self.src, self.dst).at(self).plain(), in_place.plain())
        total = new_buffer("total", self.dst.buffer.dtype.compute_type, (), "local")

        def row(*others: Expr) -> Stmt:
            def add(k: Expr) -> Stmt:
                at = (*others[:position], shape[position] - 1 - k if self.reverse else k, *others[position:])
                running = BufferLoad(total, ())
                value = combine(self.op, running, ops.cast(total.dtype, element(self.src, at)))
                return seq(assign(running, value), assign(element(self.dst, at), running))

            start = BufferStore(total, identity(self.op, total.dtype), ())
            return seq(allocate(total), start, loop_nest([shape[position]], add, ForKind.SERIAL))

        return loop_nest(shape[:position] + shape[position + 1 :], row)


@node
class PermuteStorage(Stmt):
    """Throughout this kernel, the element of a global tensor at `indices` is at `position` of a box of `shape`."""

    buffer: Buffer
    indices: Binds[tuple[Var, ...]]
    position: Scoped[tuple[Expr, ...]]
    shape: tuple[int, ...]

    def own_effects(self) -> int:
        return HAS_EFFECT
