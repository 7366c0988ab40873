"""Reduce tile kernels to what the later passes handle, and state what each may assume of its arguments."""

import math

from tir.analysis.calls import is_only_called_from_python
from tir.analysis.launch import SHARED_SCOPES, cluster_size
from tir.analysis.symbols import defined_symbols, free_symbols, free_vars, variables
from tir.analysis.tile_kernels import (
    EffectFinder, GroupRewriter, Nest, TileKernel, has_tile_kernel, is_within, rewrite_tile_kernels,
)  # fmt: skip
from tir.analysis.tile_semantics import canonical, groups_of_fragments, with_scope
from tir.arith import Analyzer, simplify
from tir.arith.algebra import delinearize
from tir.ir import (
    INT32, AddressOf, Allocate, Bind, Buffer, BufferLoad, BufferRegion, BufferStore, Call, CheckArgument, DeclBuffer,
    Evaluate, Expr, For, If, IntImm, IRModule, Jump, LaunchThread, Node, PrimFunc, Seq, Stmt, Var, allocate, indexing,
    intrinsics, ops, ptx, rewrite, seq, structural_equal, substitute, tiles, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.checks import has_checks
from tir.ir.function import CLUSTER, MIN_BLOCKS, RULE
from tir.ir.target import Gpu
from tir.ir.tiles import DISABLE_TMA, Copy, Fill, Gemm, Reduce, Scan, TileOp, is_fragment, is_parallel
from tir.transforms.base import prim_func_pass
from tir.transforms.insert_checks import with_checks
from tir.transforms.lower_device_vectors import address_of
from tir.transforms.tile.accesses import elements_of
from tir.transforms.tile.registers import WARPGROUP, initial_registers

UNALIGNED = "tir.unaligned"  # A function with this attribute takes arrays at any address, and is slower.

# Each thread may hold all of a fragment of this size, so that scalar code can read it.
_MAX_REPLICATED = 64
_PERSISTENT_BLOCKS_ON_CPU = 64  # Enough to keep the cores of most processors busy.


@prim_func_pass
def LegalizeTileOps(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    T.fill(acc, 0)        ->    for i, j in T.Parallel(64, 64): acc[i, j] = 0
    T.copy(acc, C[m, n])        for i, j in T.Parallel(64, 64): C[m + i, n + j] = acc[i, j]

    What is left are parallel loops, GEMMs, reductions and scans of whole fragments, and copies between global and
    shared memory. Indices of tiles are checked here, while they are still simple. The call checks that arrays are
    aligned.
    """
    if not has_tile_kernel(func):
        return func
    gpu, is_entry = func.target.gpu if func.target else None, is_only_called_from_python(func, mod)
    func = _with_multiprocessors_named(func, gpu)
    func = rewrite_tile_kernels(func, lambda kernel, _: canonical(_portable(kernel, gpu)).joined())
    func = with_checks(func, func.target, is_entry, mod)
    if gpu is None:
        return func
    aligned: dict[Var, None] = {}

    def legalize(kernel: TileKernel, analyzer: Analyzer) -> Stmt:
        views, kernel = _without_global_views(kernel)
        kernel = _with_valid_register_counts(_rasterized(_with_valid_cluster(kernel, analyzer, gpu)), gpu)
        kernel = _Expander(_with_unplaceable_fragments_shared(kernel), analyzer).run()
        if RULE in kernel.region.attrs:  # An automatic schedule has made its own versions for aligned arrays.
            return seq(views, kernel.joined())
        aligned.update(dict.fromkeys(_moved_in_vectors(kernel)))
        options = {key: True for key in (DISABLE_TMA, tiles.DISABLE_WARP_SPECIALIZATION) if func.attrs.get(key)}
        kernel = kernel._replace(region=kernel.region.replace(attrs={**kernel.region.attrs, **options}))
        return seq(views, _versions(kernel, analyzer, gpu))

    func = rewrite_tile_kernels(func, legalize)
    if not is_entry or func.attrs.get(UNALIGNED):
        return func
    checks = [each for at, param in enumerate(func.params) if param in aligned for each in _alignment(param, at, gpu)]
    return func.replace(body=seq(checks, func.body))


def _with_multiprocessors_named(func: PrimFunc, gpu: Gpu | None) -> PrimFunc:
    """Only the host can ask how many there are."""
    query = next((call for call in walk(func.body, Call) if call.op is ptx.MULTIPROCESSOR_COUNT), None)
    if query is None:
        return func
    count = Var("multiprocessors")
    body = rewrite(func.body, {Call: lambda call: count if call.op is query.op else call})
    value = ops.maximum(query, 1) if gpu else ops.as_expr(_PERSISTENT_BLOCKS_ON_CPU)
    return func.replace(body=seq(Bind(count, value).at(query), body))


def _portable(kernel: TileKernel, gpu: Gpu | None) -> TileKernel:
    rank = ops.cast(INT32, kernel.blocks[0].var % cluster_size(kernel.region.attrs, kernel.region))

    def is_needless(stmt: Evaluate) -> bool:
        return (
            isinstance(stmt.value, Call)
            and stmt.value.op is ptx.FENCE_PROXY_ASYNC
            and not (gpu and "tma" in gpu.features)
        )

    handlers = {
        Call: lambda call: rank if call.op is ptx.CLUSTER_RANK else call,
        Evaluate: lambda stmt: seq() if is_needless(stmt) else stmt,
    }
    return kernel.with_body(rewrite(kernel.body, handlers))


def _without_global_views(kernel: TileKernel) -> tuple[list[Stmt], TileKernel]:
    """The host makes tensor maps, so it has to see the views that it can."""
    inner = defined_symbols(kernel.joined())
    views = [each for each in walk(kernel.body, DeclBuffer) if not any(var in inner for var in free_vars(each))]
    views = [each for each in views if all(size.is_pure for size in each.buffer.layout)]
    moved = {each.buffer for each in views}
    return [*views], kernel.with_body(
        rewrite(kernel.body, {DeclBuffer: lambda each: seq() if each.buffer in moved else each})
    )


def _with_valid_cluster(kernel: TileKernel, analyzer: Analyzer, gpu: Gpu) -> TileKernel:
    """Unless the program itself synchronises a cluster, one only serves to share loads, and can be done without."""
    size, first = cluster_size(kernel.region.attrs, kernel.region), kernel.blocks[0]
    is_needed = any(call.op.feature == "clusters" for call in walk(kernel.body, Call))
    if is_needed or ("clusters" in gpu.features and analyzer.factor(first.extent) % size == 0):
        return kernel
    attrs = {key: value for key, value in kernel.region.attrs.items() if key != CLUSTER}
    return kernel._replace(region=kernel.region.replace(attrs=attrs))


def _rasterized(kernel: TileKernel) -> TileKernel:
    """Blocks start in the order of their numbers, which are now read as places in panels. A cluster stays together."""
    attrs = dict(kernel.region.attrs)
    (panel, order), size = attrs.pop(tiles.RASTERIZATION, (1, None)), attrs.get(CLUSTER, 1)
    kernel = kernel._replace(region=kernel.region.replace(attrs=attrs))
    if order is None or len(kernel.blocks) < 2 or any(each.var.dtype is not INT32 for each in kernel.blocks):
        return kernel
    x, y, *others = kernel.blocks
    own_x, own_y = Var("block_x"), Var("block_y")
    columns, rows, number = x.extent // size, y.extent, Var("block")
    if order == "row":
        column, row = tiles.rasterize(number, columns, rows, panel)
    else:
        row, column = tiles.rasterize(number, rows, columns, max(panel // size, 1))
    # The proofs that follow need the ranges, and cannot derive them from the quotients.
    clamped = [ops.minimum(ops.maximum(value, 0), count - 1) for value, count in ((column, columns), (row, rows))]
    cluster = Var("cluster_x")
    lets = [Bind(number, own_y * columns + own_x // size), Bind(cluster, clamped[0]), Bind(y.var, clamped[1])]
    body = substitute(kernel.body, {x.var: cluster * size + own_x % size})
    blocks: list[LaunchThread] = [x.replace(var=own_x), y.replace(var=own_y), *others]
    return kernel._replace(blocks=blocks, body=seq(lets, body))


def _with_valid_register_counts(kernel: TileKernel, gpu: Gpu) -> TileKernel:
    """A `setmaxnreg` that the register file cannot grant would hang. They are hints, so then all are dropped."""
    requests: list[tuple[range, Call]] = []

    class Finder(GroupRewriter):
        def visit_call(self, call: Call) -> Expr:
            requests.extend([(self.group, call)] * (call.op is ptx.SETMAXNREG))
            return call

    if not any(call.op is ptx.SETMAXNREG for call in walk(kernel.body, Call)):
        return kernel
    Finder(kernel).run()
    attrs = {MIN_BLOCKS: 1, **kernel.region.attrs}
    initial = initial_registers(len(kernel.everyone), attrs[MIN_BLOCKS], gpu)
    changes = {group: (ops.constant_value(call.args[1]) or 0) - initial for group, call in requests}
    is_valid = "setmaxnreg" in gpu.features and sum(len(group) * change for group, change in changes.items()) <= 0
    is_valid &= all(group.start % WARPGROUP == len(group) % WARPGROUP == 0 for group in changes)

    def directed(stmt: Evaluate) -> Stmt:
        if not (isinstance(call := stmt.value, Call) and call.op is ptx.SETMAXNREG):
            return stmt
        direction = "inc" if (ops.constant_value(call.args[1]) or 0) > initial else "dec"
        return ops.execute(call.op, direction, call.args[1]) if is_valid else seq()

    return kernel._replace(region=kernel.region.replace(attrs=attrs), body=rewrite(kernel.body, {Evaluate: directed}))


def _with_unplaceable_fragments_shared(kernel: TileKernel) -> TileKernel:
    """Registers have no address, and belong to one set of threads. A fragment that needs more is made shared."""
    moved = {
        data
        for data, groups in groups_of_fragments(kernel).items()
        if not all(is_within(min(groups, key=len), group) for group in groups)
    }
    moved |= {each.buffer.data for each in walk(kernel.body, AddressOf)}
    moved |= {
        each.buffer.data for each in walk(kernel.body, DeclBuffer) if each.buffer.dtype != each.buffer.data.pointee
    }
    moved |= {var for call in walk(kernel.body, Call) for var in call.args if isinstance(var, Var)}
    for access, is_uniform in kernel.scalar_accesses():
        size = math.prod(tiles.constant_shape(access.buffer.shape) or (_MAX_REPLICATED + 1,))
        if size > _MAX_REPLICATED or (isinstance(access, BufferStore) and not is_uniform):
            moved.add(access.buffer.data)
    vectors = [each for each in elements_of(kernel.body) if each.indices]
    moved |= {each.buffer.data for each in vectors if each.indices[-1].dtype.lanes > 1}
    scopes = {data: "shared.dyn" for data in moved if data.scope == tiles.FRAGMENT}
    return kernel.with_body(with_scope(kernel.body, scopes))


def is_bulk_copy(copy: Copy) -> bool:
    """Whether it is of the kind that an asynchronous instruction could make."""
    scopes = {copy.src.buffer.scope(), copy.dst.buffer.scope()}
    return (
        copy.src.buffer.dtype is copy.dst.buffer.dtype and "global" in scopes and not scopes.isdisjoint(SHARED_SCOPES)
    )


def is_whole(region: BufferRegion) -> bool:
    return structural_equal(region, indexing.whole(region.buffer))


class _Expander(GroupRewriter):
    def __init__(self, kernel: TileKernel, analyzer: Analyzer) -> None:
        super().__init__(kernel, analyzer)
        self._owners = {each.data: each.buffer for each in walk(kernel.body, Allocate) if is_fragment(each.buffer)}
        self._effects = EffectFinder(kernel.body)
        self._running: dict[Reduce, list[Buffer]] = {}  # The accumulators that are outside a loop.

    def visit_seq(self, body: Seq) -> Seq:
        """A GEMM can ignore its accumulator for nothing, which saves clearing it."""
        stmts = list(body)
        for position, fill in enumerate(stmts):
            if isinstance(fill, Fill) and ops.is_zero_bits(fill.value) and is_fragment(fill.dst.buffer):
                later = (at for at in range(position + 1, len(stmts)) if self._may_need(stmts[at], fill.dst.buffer))
                user = stmts[at] if (at := next(later, position)) > position else None
                is_operand = isinstance(user, Gemm) and fill.dst.buffer.data in (user.a.buffer.data, user.b.buffer.data)
                if isinstance(user, Gemm) and structural_equal(user.c, fill.dst) and not is_operand:
                    stmts[position], stmts[at] = seq(), user.replace(clear=ops.as_expr(True))
        return super().visit_seq(seq(stmts))

    def _may_need(self, stmt: Stmt, buffer: Buffer) -> bool:
        return buffer.data in self._effects.of(stmt) or stmt.contains(Jump)

    def visit_allocate(self, allocation: Allocate) -> Stmt:
        if is_fragment(allocation.buffer):
            self._owners[allocation.data] = allocation.buffer
        return allocation

    def visit_decl_buffer(self, view: DeclBuffer) -> Stmt:
        return seq() if is_fragment(view.buffer) else view

    def visit_buffer_load(self, access: BufferLoad | BufferStore) -> Node:
        """A fragment's indices are written out in terms of loops, and of the fragment that a view reshapes."""
        access = self.visit_children(access)
        if not is_fragment(access.buffer):
            return access
        owner, indices = self._owners[access.buffer.data], [substitute(each, self.lets) for each in access.indices]
        if owner is not access.buffer:
            indices = delinearize(indexing.flat_offset(access.buffer, indices, INT32), owner.shape)
        is_plain = all(isinstance(each, Var | IntImm) for each in indices)
        return access.replace(
            buffer=owner, indices=tuple(indices if is_plain else (simplify(each, self.analyzer) for each in indices))
        )

    visit_buffer_store = visit_buffer_load

    def visit_for(self, loop: For) -> Stmt:
        if not is_parallel(loop):
            return self._with_totals_outside(loop)
        nest = Nest.of(loop)
        with self.analyzer.scope():
            for each in nest.loops:
                self.analyzer.enter(each)
            nest = nest._replace(body=self.visit(nest.body))
        if nest.shape is not None and min(nest.shape) < 1:
            return seq()
        for axis in range(len(nest.loops)):
            nest = _along_whole_fragments(nest, axis, self.analyzer)
        return nest.around(nest.body)

    def visit_tile_op(self, op: TileOp) -> Stmt:
        match op:
            case Copy() if is_bulk_copy(op):
                return op
            case Copy(barrier=AddressOf()):
                return seq(self.visit(op.plain()), ops.execute(intrinsics.BARRIER, "shared"))
            case Scan() if op.axis in tiles.long_axes(op.src):
                return self._scan(op)
            case Reduce():
                return self._reduce(op)
            case Gemm():
                return self._gemm(op)
            case Copy() | Fill() | Scan():
                return self.visit(op.plain())
        return op

    def _is_own(self, region: BufferRegion) -> bool:
        return self._owners.get(region.buffer.data) is region.buffer and is_whole(region)

    def _with_totals_outside(self, loop: For) -> Stmt:
        """A total that a loop only adds to is accumulated by each thread, and combined across them once, after it."""
        before, after, inner = list[Stmt](), list[Stmt](), defined_symbols(loop)
        for op in (each for each in loop.body if isinstance(each, Reduce) and not each.clear):
            others = self._effects.of(seq([each for each in loop.body if each is not op]))
            roots = [each.buffer.data for each in op.results]
            is_apart = not any(root in others or root in inner for root in roots)
            is_apart &= set(roots).isdisjoint(each.buffer.data for each in op.sources)
            is_fixed = all(map(self._is_own, op.results)) and not any(var in inner for var in free_vars(op.combiner))
            if is_apart and is_fixed and not loop.body.contains(Jump):
                self._running[op] = totals = op.accumulators()
                before += map(allocate, totals)
                before += map(Fill, map(indexing.whole, totals), op.combiner.identities)
                after.append(op.finish(totals).at(op))
        return seq(
            [self.visit(each.at(loop)) for each in before],
            super().visit_for(loop),
            [self.visit(each) for each in after],
        )

    def _reduce(self, op: Reduce) -> Stmt:
        running, axes, before = self._running.get(op), tiles.long_axes(op.sources[0]), list[Stmt]()
        totals = running or op.accumulators()
        reduction = op.replace(results=tuple(map(indexing.whole, totals)), clear=not running)
        if not all(map(self._is_own, op.sources)):
            shape = tiles.extents(op.sources[0])
            terms = [
                tiles.temporary(f"{each.buffer.name}_terms", each.buffer.dtype, shape).at(op) for each in op.sources
            ]

            def copy(*at: Expr) -> Stmt:
                places = [tiles.element(indexing.whole(each), at) for each in terms]
                return seq(map(tiles.assign, places, [tiles.element(each, at) for each in op.sources]))

            before = [*map(allocate, terms), tiles.loop_nest(shape, copy).at(op)]
            reduced = tuple(axes.index(axis) for axis in op.axes if axis in axes) or (0,) * (not axes)
            reduction = reduction.replace(sources=tuple(map(indexing.whole, terms)), axes=reduced)
        if running:
            return seq([self.visit(each) for each in before], reduction)
        before += map(allocate, totals)
        return seq([self.visit(each) for each in before], reduction, self.visit(op.finish(totals).at(op)))

    def _scan(self, op: Scan) -> Stmt:
        """It becomes a forward scan of a new fragment. With many rows in memory, each thread takes its own."""
        shape, axis = tiles.constant_shape(tiles.extents(op.src)) or (), tiles.long_axes(op.src).index(op.axis)
        if not is_fragment(op.src.buffer) and math.prod(shape) // shape[axis] * 4 >= len(self.group):
            return self.visit(op.plain())
        own = tiles.temporary(f"{op.dst.buffer.name}_scan", op.dst.buffer.dtype.compute_type, shape).at(op)

        def mirrored(at: tuple[Expr, ...]) -> BufferLoad:
            return BufferLoad(own, (*at[:axis], shape[axis] - 1 - at[axis], *at[axis + 1 :]) if op.reverse else at)

        before = tiles.loop_nest(shape, lambda *at: tiles.assign(mirrored(at), tiles.element(op.src, at))).at(op)
        after = tiles.loop_nest(shape, lambda *at: tiles.assign(tiles.element(op.dst, at), mirrored(at))).at(op)
        scan = op.replace(src=indexing.whole(own), dst=indexing.whole(own), axis=axis, reverse=False)
        return seq(self.visit(allocate(own)), self.visit(before), scan, self.visit(after))

    def _gemm(self, gemm: Gemm) -> Stmt:
        """A fragment among its operands is a whole one, which is not also another of them."""
        before: list[Stmt] = []
        after: list[Stmt] = []
        for name in "cab":
            region: BufferRegion = getattr(gemm, name)
            is_plain = self._is_own(region) and len(region.ranges) == 2
            is_plain &= name == "c" or region.buffer.data is not gemm.c.buffer.data
            if not is_plain and (name == "c" or is_fragment(region.buffer)):
                own = indexing.whole(
                    tiles.temporary(region.buffer.name, region.buffer.dtype, Gemm.shape_of(region)).at(gemm)
                )
                is_read = name != "c" or not ops.constant_value(gemm.clear)
                before += [allocate(own.buffer), *[Copy(region, own).at(gemm)] * is_read]
                after += [Copy(own, region).at(gemm)] * (name == "c")
                gemm = gemm.replace(**{name: own})
        return seq([self.visit(each) for each in before], gemm, [self.visit(each) for each in after])


def _along_whole_fragments(nest: Nest, axis: int, analyzer: Analyzer) -> Nest:
    """A loop over a slice of fragments runs over all of them instead, so that it can have their layout.

    for i in T.Parallel(n): S[i] = F[c + i]    ->    for i in T.Parallel(64):
                                                         if c <= i and i < c + n: S[i - c] = F[i]
    """
    loop, inner = nest.loops[axis], defined_symbols(nest.body)
    accesses = [each for each in elements_of(nest.body) if is_fragment(each.buffer)]
    uses = [
        (index, size)
        for each in accesses
        for index, size in zip(each.indices, each.buffer.shape, strict=True)
        if loop.var in variables(index)
    ]
    if not uses or (isinstance(loop.stop, IntImm) and any(index is loop.var for index, _ in uses)):
        return nest
    shift, size = simplify(uses[0][0] - loop.var, analyzer), uses[0][1]
    is_fixed = shift.is_pure and not any(
        var in inner or any(var is own for own in nest.vars) for var in variables(shift)
    )
    is_common = all(structural_equal(each, uses[0]) for each in uses) and not has_checks(uses[0][0])
    if not (is_fixed and is_common and loop.stop.is_pure and shift.dtype is loop.var.dtype):
        return nest
    whole = Var(loop.var.name, loop.var.dtype)

    def rebased(access: BufferLoad | BufferStore) -> Node:
        if not is_fragment(access.buffer):
            return access
        return access.replace(indices=tuple(whole if loop.var in variables(each) else each for each in access.indices))

    body = substitute(rewrite(nest.body, dict.fromkeys((BufferLoad, BufferStore), rebased)), {loop.var: whole - shift})
    body = seq(If(ops.logical_and(shift <= whole, whole - shift < loop.stop), body).at(loop))
    loops = [each.replace(var=whole, stop=ops.cast(whole.dtype, size)) if each is loop else each for each in nest.loops]
    return Nest(loops, body)


def _moved_in_vectors(kernel: TileKernel) -> list[Var]:
    """The tensors that tile operations or parallel loops run along the last axis of."""
    roots = [each.buffer.data for op in walk(kernel.body, Copy) for each in (op.src, op.dst)]
    for loop in filter(is_parallel, walk(kernel.body, For)):
        inner = {each.var for each in walk(loop, For, Bind)}  # type: ignore[attr-defined]
        for access in elements_of(loop):
            if access.indices and not inner.isdisjoint(variables(access.indices[-1])) and _is_wide(access.buffer):
                roots.append(access.buffer.data)
    return roots


def _is_wide(buffer: Buffer) -> bool:
    """A vector of a few values, such as a table of offsets, is often a slice of a larger one."""
    shape = tiles.constant_shape(buffer.shape)
    return shape is None or math.prod(shape) * buffer.dtype.bytes >= 256


def _alignment(pointer: Var, position: int, gpu: Gpu) -> list[Stmt]:
    is_aligned = address_of(pointer) % gpu.vector_bytes == 0
    expected = f'at an address that is a multiple of {gpu.vector_bytes}, unless the function is "{UNALIGNED}"'
    return [
        CheckArgument(is_aligned, position, expected).at(pointer),
        ops.execute(intrinsics.ASSUME, is_aligned),
    ]


def _versions(kernel: TileKernel, analyzer: Analyzer, gpu: Gpu) -> Stmt:
    """Asynchronous copies need aligned rows and tensors that are not empty, which symbolic sizes leave open."""
    outer = {each for each in free_symbols(kernel.joined()) if isinstance(each, Buffer) and each.scope() == "global"}
    regions = [region for copy in walk(kernel.body, Copy) for region in (copy.src, copy.dst)]
    needed: list[Expr] = []
    for buffer in dict.fromkeys(region.buffer for region in regions if region.buffer in outer):
        count = gpu.vector_bytes // buffer.dtype.bytes
        pitches = [*buffer.strides[:-1], buffer.elem_offset] if buffer.strides else buffer.shape[1:][-1:]
        needed += [pitch % count == 0 for pitch in pitches if not isinstance(pitch, IntImm)]
        needed += [stride == 1 for stride in buffer.strides[-1:] if not isinstance(stride, IntImm)]
        if "tma" in gpu.features and not kernel.region.attrs.get(DISABLE_TMA):
            needed += [size > 0 for size in (*buffer.shape, *buffer.strides[:-1]) if not isinstance(size, IntImm)]
    unique = {analyzer.numbers(each): each for each in needed if each.is_pure and not analyzer.can_prove(each)}
    if not unique:
        return kernel.joined()

    def leaves_no_blocks(condition: Expr) -> bool:
        trial = Analyzer()
        trial.assume(condition, False)
        return any(trial.bounds(simplify(launch.extent, trial)).high <= 0 for launch in kernel.blocks)

    general = with_fresh_symbols(seq(kernel.joined())) if not all(map(leaves_no_blocks, unique.values())) else seq()
    return If(ops.all_of(unique.values()), seq(kernel.joined()), general)
