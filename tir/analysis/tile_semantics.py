"""What a tile kernel's statements mean, made explicit in the IR. The interpreter and the lowering start here."""

import functools

from tir.analysis.accesses import find_accesses
from tir.analysis.jumps import loop_jumps
from tir.analysis.parallel_updates import is_private, with_shared_variables, without_dependences
from tir.analysis.symbols import variables, variables_through_lets
from tir.analysis.tile_kernels import (
    GroupRewriter, Nest, TileKernel, group_of, has_tile_work, is_within, mark_thread_groups,
)  # fmt: skip
from tir.analysis.uniformity import Uniformity, is_barrier
from tir.arith import Analyzer, FactRewriter, simplify
from tir.errors import TirError
from tir.ir import (
    AddressOf, Allocate, Attr, Bind, Buffer, BufferLoad, BufferRegion, BufferStore, Call, DeclBuffer, Evaluate, Expr,
    For, ForKind, FunctionCall, If, Let, Node, Ramp, Rewriter, Seq, Stmt, Var, Visitor, While, allocate, indexing,
    intrinsics, mma, new_buffer, ops, rewrite, seq, substitute, tiles, walk,
)  # fmt: skip
from tir.ir.checks import has_checks, without_checks
from tir.ir.function import RULE
from tir.ir.node import N
from tir.ir.stmt import fixed, heads_of
from tir.ir.tiles import Copy, Fill, Gemm, PermuteStorage, Reduce, TileOp, is_fragment, is_parallel

_PARTIAL_TOTALS = 64
_NEUTRAL_OPS = (intrinsics.BARRIER, intrinsics.PRINT, intrinsics.ASSUME, *tiles.PORTABLE_OPS)
# These make the lanes of a warp agree. Around a tile operation, the warps are then taken to agree too.
_BROADCASTS = (intrinsics.INTRINSICS["tvm_warp_shuffle"], *intrinsics.WARP_VOTES)


def with_scope(body: N, scopes: dict[Var, str]) -> N:
    """With these allocations moved to other memory."""
    if not scopes:
        return body

    class Mover(Rewriter):
        def visit_allocate(self, allocation: Allocate) -> Stmt:
            if allocation.data not in scopes:
                return self.visit_children(allocation)
            self.replace_uses(allocation.data, data := allocation.data.copy(scope=scopes[allocation.data]))
            return allocation.replace(data=data, buffer=self.define(allocation.buffer))

    return Mover().visit(body)


def serially(stmt: Stmt, scope: str = "local") -> Stmt:
    """For one thread to run alone. The fragments that it allocates move to `scope`."""
    stmt = rewrite(stmt, {TileOp: lambda op: op.plain()})
    stmt = rewrite(
        stmt, {For: lambda each: Nest([each], seq()).around(each.body, ForKind.SERIAL) if is_parallel(each) else each}
    )
    return with_scope(stmt, {each.data: scope for each in walk(stmt, Allocate) if is_fragment(each.buffer)})


def canonical(kernel: TileKernel) -> TileKernel:
    """The kernel in which every tile operation and parallel loop is collective, and its iterations are independent.

    Work on a thread's own memory is serial, a reduction in a parallel loop is a `Reduce`, the threads that run each
    operation are marked, and a fragment that separate groups of threads use is one fragment for each.
    """
    own = {each.data: "local" for each in walk(kernel.body, Allocate) if each.buffer.scope() == "global"}
    own |= dict.fromkeys(_scalar_fragments(kernel), "local")
    kernel = _Canonicalizer(kernel.with_body(with_scope(kernel.body, own)), knows_groups=False).run()
    kernel = _Canonicalizer(mark_thread_groups(kernel), knows_groups=True).run()
    return _with_operands_named(_with_fragments_for_each_group(kernel))


def _with_operands_named(kernel: TileKernel) -> TileKernel:
    """Corners and values that are loaded become lets, so that the operation itself is analysable."""

    def name(op: TileOp) -> Stmt:
        lets: list[Stmt] = []
        named = functools.partial(fixed, name="operand", lets=lets)

        def at_named_corner(region: BufferRegion) -> BufferRegion:
            return region.replace(ranges=tuple(each.replace(start=named(each.start)) for each in region.ranges))

        changes: dict[str, Node | tuple[Node, ...]] = {}
        for field, _, _ in op.child_fields:
            if isinstance(part := getattr(op, field), BufferRegion):
                changes[field] = at_named_corner(part)
            elif isinstance(part, tuple):
                changes[field] = tuple(map(at_named_corner, part))
            elif isinstance(part, Expr) and not part.dtype.is_handle:
                changes[field] = named(part)
        return seq(lets, op.replace(**changes))

    return kernel.with_body(rewrite(kernel.body, {TileOp: name}))


def _scalar_fragments(kernel: TileKernel) -> set[Var]:
    """A fragment that is at most filled as a tile, and otherwise used by scalar code, is each thread's own."""
    users = [each for each in walk(kernel.body, TileOp, For) if is_parallel(each) or not isinstance(each, For | Fill)]
    shared = {buffer.data for each in users for buffer in walk(each, Buffer)}
    return {access.buffer.data for access, _ in kernel.scalar_accesses()} - shared


class _Canonicalizer(GroupRewriter):
    """Which groups there are depends on what is collective, and whether an index differs in a group on the groups."""

    def __init__(self, kernel: TileKernel, knows_groups: bool) -> None:
        super().__init__(kernel)
        self._uniformity = Uniformity(kernel.joined(), within_groups=True) if knows_groups else None
        self._is_automatic = RULE in kernel.region.attrs  # Such a kernel has proved its own independence.
        # The threads of a program that only names them in tests, if at all, hold the same values.
        self._are_alike = not (knows_groups or self._is_automatic or _computes_by_threads(kernel))
        self._acts_as_one = self._are_alike and variables(kernel.thread).isdisjoint(walk(kernel.body, Var))

    def visit_tile_op(self, op: TileOp) -> Stmt:
        scopes = [[region.buffer.scope() for region in regions] for regions in (op.reads, op.writes)]
        is_private = "local" in scopes[0] + scopes[1] and tiles.FRAGMENT not in scopes[1]
        if is_private and not (isinstance(op, Reduce) and all(each.buffer.scope() != "local" for each in op.sources)):
            return serially(op)
        starts = [each.start for region in op.reads + op.writes for each in region.ranges]
        if self._uniformity and any(map(self.differs_between_threads, starts)):
            if tiles.FRAGMENT in scopes[0] + scopes[1] or isinstance(op, Gemm):
                hint = "to give each warpgroup its own tile, put this under `with T.ws(...)`"
                raise TirError("all the threads of a tile operation must name the same tiles", op, hint)
            return serially(op)
        return _with_operands_on_chip(op) if isinstance(op, Gemm) else op

    def visit_for(self, loop: For) -> Stmt:
        if not is_parallel(loop):
            return self._if_uniform(loop, super().visit_for(loop))
        if self._uniformity:
            return (
                serially(loop) if any(self.differs_between_threads(each.stop) for each in Nest.of(loop).loops) else loop
            )
        nest = _merged(loop)
        for wrong in (*loop_jumps(nest.body), *filter(is_barrier, walk(nest.body, Call))):
            what = "a barrier" if isinstance(wrong, Call) else f"`{type(wrong).__name__.lower()}`"
            raise TirError(f"the iterations of T.Parallel are independent, so it cannot hold {what}", wrong)
        nest = nest._replace(body=seq(serially(nest.body)))
        if is_private(nest, self._acts_as_one):
            return nest.around(nest.body, ForKind.SERIAL)
        lets: list[Stmt] = []
        nest = nest._replace(loops=[each.replace(stop=fixed(each.stop, "extent", lets)) for each in nest.loops])
        before, nest, after = with_shared_variables(nest, self.kernel.body) if self._are_alike else ([], nest, [])
        return seq(lets, before, without_dependences(nest, trusts_indices=self._is_automatic), after)

    def visit_buffer_store(self, store: BufferStore) -> Stmt:
        """If every thread updated a tensor's element, the later ones could see the new value."""
        is_update = any(load.buffer.data is store.buffer.data for load in walk(store, BufferLoad))
        is_once = self._acts_as_one and is_update and store.buffer.scope() == "global"
        return tiles.loop_nest((), lambda: store).at(store) if is_once else store

    def visit_if(self, branch: If) -> Stmt:
        return self._if_uniform(branch, super().visit_if(branch))

    def visit_while(self, loop: While) -> Stmt:
        return self._if_uniform(loop, super().visit_while(loop))

    def _if_uniform(self, old: If | For | While, new: Stmt) -> Stmt:
        heads = heads_of(old)
        if not (self._uniformity and self._uniformity.diverges(old) and has_tile_work(new)):
            return new
        inlined = [substitute(head, self.lets) for head in heads]
        unknown = variables(*inlined) - self.kernel.indices_of(self.group).keys()
        is_known = all(head.is_pure for head in inlined) and all(map(self._uniformity.is_uniform, unknown))
        if (
            is_known
            and not any(map(self.differs_between_threads, heads))
            and not loop_jumps(getattr(old, "body", seq()))
        ):
            return new
        if isinstance(old, If) and any(group_of(stmt) for stmt in walk(old, Attr)):
            return new
        lets = [(each.var, each.value) for each in walk(self.kernel.body, Bind)]
        used = variables_through_lets(heads, lets)
        sources = [*heads, *(value for var, value in lets if var in used)]
        if isinstance(new, If) and any(call.op in _BROADCASTS for each in sources for call in walk(each, Call)):
            return new.replace(condition=ops.call(intrinsics.INTRINSICS["tvm_thread_invariant"], new.condition))
        hint = "if all of them agree, say so with T.tvm_thread_invariant(...)"
        raise TirError("the threads may go different ways here, and must reach a tile operation together", old, hint)


def _computes_by_threads(kernel: TileKernel) -> bool:
    """Whether it uses a thread's index as a value, or can combine what its threads hold, as with a shuffle."""
    untested = rewrite(kernel.body, {If: lambda branch: seq(branch.then_body, branch.else_body)})
    outside = rewrite(kernel.body, {For: lambda loop: seq() if is_parallel(loop) else loop})

    def is_neutral(call: Expr) -> bool:
        return not call.has_effect or (isinstance(call, Call) and call.op in _NEUTRAL_OPS)

    is_indexed = not variables(kernel.thread).isdisjoint(walk(untested, Var))
    return is_indexed or not all(map(is_neutral, walk(outside, Call, FunctionCall)))


def _with_operands_on_chip(gemm: Gemm) -> Stmt:
    before: list[Stmt] = []
    after: list[Stmt] = []
    for name in "abc":
        region: BufferRegion = getattr(gemm, name)
        if region.buffer.scope() == "global":
            scope = tiles.FRAGMENT if name == "c" else "shared.dyn"
            tile = new_buffer(f"{region.buffer.name}_tile", region.buffer.dtype, Gemm.shape_of(region), scope).at(gemm)
            before += [allocate(tile), Copy(region, indexing.whole(tile)).at(gemm)]
            after += [Copy(indexing.whole(tile), region).at(gemm)] * (name == "c")
            gemm = gemm.replace(**{name: indexing.whole(tile)})
    return seq(before, gemm, after) if before else gemm


def _merged(loop: For) -> Nest:
    """Lets between two parallel loops move into the inner one, unless that writes what they read."""
    nest = Nest.of(loop)
    *lets, last = nest.body.stmts or (seq(),)
    if lets and is_parallel(last) and all(isinstance(each, Bind) and not each.has_effect for each in lets):
        inner = _merged(last)
        written = {each.root for each in find_accesses(last) if each.is_write}
        if inner.shape is not None and written.isdisjoint(each.root for each in find_accesses(seq(lets))):
            return Nest(nest.loops + inner.loops, seq(lets, inner.body))
    return nest


def groups_of_fragments(kernel: TileKernel) -> dict[Var, list[range]]:
    """The groups of threads that use each fragment."""
    found: dict[Var, list[range]] = {}

    class Finder(Visitor):
        group = kernel.everyone

        def visit_attr(self, attr: Attr) -> None:
            outer, self.group = self.group, group_of(attr) or self.group
            self.visit_children(attr)
            self.group = outer

        def visit_buffer(self, buffer: Buffer) -> None:
            if is_fragment(buffer) and self.group not in found.setdefault(buffer.data, []):
                found[buffer.data].append(self.group)

    Finder().visit(kernel.body)
    return found


def _with_fragments_for_each_group(kernel: TileKernel) -> TileKernel:
    if not any(map(group_of, walk(kernel.body, Attr))):
        return kernel
    owners = {
        data: [group for group in groups if not any(other != group and is_within(group, other) for other in groups)]
        for data, groups in groups_of_fragments(kernel).items()
    }
    copies: dict[range, dict[Buffer | Var, Buffer | Var]] = {}

    class Cloner(Rewriter):
        def visit_allocate(self, stmt: Allocate | DeclBuffer) -> Stmt:
            buffer, stmts = stmt.buffer, [stmt]
            for group in owners.get(buffer.data, [])[1:]:
                own = copies.setdefault(group, {})
                data = own.setdefault(buffer.data, buffer.data.copy())
                own[buffer] = twin = buffer.copy(data=data)
                stmts.append(allocate(twin) if isinstance(stmt, Allocate) else DeclBuffer(twin))
            return seq(stmts)

        visit_decl_buffer = visit_allocate

        def visit_attr(self, attr: Attr) -> Stmt:
            group = group_of(attr) or kernel.everyone
            own = {old: new for owner in copies if is_within(group, owner) for old, new in copies[owner].items()}
            return substitute(self.visit_children(attr), own)

    return kernel.with_body(Cloner().visit(kernel.body))


def guarded(body: Seq, analyzer: Analyzer) -> Seq:
    """With a test at each global access that may be outside its tensor, and then with tensors in their stated layouts.

    B[i] = A[i]    ->    if i < m: B[i] = T.if_then_else(i < n, A[i], 0)
    """
    body = _Guards(analyzer).visit(body)
    for permutation in list(walk(body, PermuteStorage)):
        body = _permuted(body, permutation)
    return rewrite(body, {PermuteStorage: lambda _: seq()})


def _permuted(body: Seq, permutation: PermuteStorage) -> Seq:
    old = permutation.buffer
    box = old.copy(shape=tuple(map(ops.as_expr, permutation.shape)))

    def moved(access: BufferLoad | BufferStore | AddressOf) -> Node:
        if access.buffer is not old:
            return access
        if access.indices[-1].dtype.lanes > 1:
            raise TirError(f"`{old.name}` has a layout of its own, so it cannot be accessed by vectors", access)
        values = {
            var: ops.cast(var.dtype, index) for var, index in zip(permutation.indices, access.indices, strict=True)
        }
        return access.replace(buffer=box, indices=tuple(substitute(each, values) for each in permutation.position))

    body = rewrite(body, dict.fromkeys((BufferLoad, BufferStore, AddressOf), moved))
    position = next((at + 1 for at, stmt in enumerate(body) if isinstance(stmt, DeclBuffer) and stmt.buffer is old), 0)
    return seq(body.stmts[:position], DeclBuffer(box).at(permutation), body.stmts[position:])


def inside_condition(access: BufferLoad | BufferStore | AddressOf, analyzer: Analyzer) -> Expr:
    """What is left to test of whether all its lanes are inside its tensor."""
    if access.buffer.scope() != "global":
        return ops.as_expr(True)
    conditions = []
    for index, size in zip(map(without_checks, access.indices), access.buffer.shape, strict=True):
        ends = (0, index.dtype.lanes - 1) if isinstance(index, Ramp) else range(index.dtype.lanes)
        for lane in (simplify(ops.extract(index, at), analyzer) for at in ends):
            conditions += [lane >= 0] * (analyzer.bounds(lane).low < 0)
            conditions += [ops.less(*ops.promote(lane, size))] * (not analyzer.is_at_most(lane, size, 1))
    return ops.all_of(conditions)


class _Guards(FactRewriter):
    def _named(self, access: BufferLoad | BufferStore | AddressOf) -> tuple[list[tuple[Var, Expr]], tuple[Expr, ...]]:
        """An index is evaluated twice, for the test and for the access, unless it has an effect or may fail.

        The test would keep a `T.check_index` from ever seeing a bad index.
        """

        def is_named(index: Expr) -> bool:
            own = rewrite(index, {BufferLoad: lambda load: ops.const(0, load.dtype)}) if has_checks(index) else index
            return access.buffer.scope() == "global" and (index.has_effect or has_checks(own))

        names = {index: Var("index", index.dtype) for index in access.indices if is_named(index)}
        return [(var, index) for index, var in names.items()], tuple(names.get(each, each) for each in access.indices)

    def _or_zero(self, access: BufferLoad | AddressOf, value: Expr, lets: list[tuple[Var, Expr]]) -> Expr:
        value = ops.if_then_else(inside_condition(access, self.analyzer), value, ops.const(0, value.dtype))
        for var, index in reversed(lets):
            value = Let(var, index, value)
        return value

    def visit_buffer_load(self, load: BufferLoad) -> Expr:
        lets, indices = self._named(load := self.visit_children(load))
        load = load.replace(indices=indices)
        if load.dtype is load.buffer.dtype or ops.constant_value(inside_condition(load, self.analyzer)) == 1:
            return self._or_zero(load, load, lets)
        lanes = [self._lane(load, lane) for lane in range(indices[-1].dtype.lanes)]
        parts = ops.pack([self._or_zero(each, each, []) for each in lanes])
        value = ops.if_then_else(inside_condition(load, self.analyzer), load, parts)
        return next((Let(var, index, value) for var, index in lets), value)

    def _lane(self, access: BufferLoad | BufferStore, lane: int) -> BufferLoad:
        return BufferLoad(access.buffer, tuple(ops.extract(index, lane) for index in access.indices)).at(access)

    def visit_buffer_store(self, store: BufferStore) -> Stmt:
        lets, indices = self._named(store := self.visit_children(store))
        condition = inside_condition(store := store.replace(indices=indices), self.analyzer)
        if ops.constant_value(condition) == 1 and not lets:
            return store
        is_vector, lanes = store.value.dtype is not store.buffer.dtype, list[Stmt]()
        if store.value.has_effect or is_vector:
            lets.insert(0, (value := Var("value", store.value.dtype), store.value))
            store = store.replace(value=value)
        for lane in range(store.value.dtype.lanes * is_vector):
            place = self._lane(store, lane)
            own = tiles.assign(place, ops.extract(store.value, lane))
            lanes.append(If(inside_condition(place, self.analyzer), seq(own)))
        return seq([Bind(*let) for let in lets], If(condition, seq(store), seq(lanes)))

    def visit_evaluate(self, stmt: Evaluate) -> Stmt:
        call = stmt.value
        if not (isinstance(call, Call) and call.op in intrinsics.ORDERED_ACCESSES):
            return self.visit_children(stmt)
        call = self.visit_children(call)
        if not isinstance(place := call.args[0], AddressOf):
            return stmt.replace(value=call)
        lets, indices = self._named(place)
        place = place.replace(indices=indices)
        stmt, condition = (
            stmt.replace(value=call.replace(args=(place, *call.args[1:]))),
            inside_condition(place, self.analyzer),
        )
        return seq(
            [Bind(*let) for let in lets], stmt if ops.constant_value(condition) == 1 else If(condition, seq(stmt))
        )

    def visit_call(self, call: Call) -> Expr:
        call = self.visit_children(call)
        if call.op is mma.CP_ASYNC and isinstance(source := call.args[1], AddressOf):
            return call.replace(args=(*call.args[:3], self._or_zero(source, call.args[3], [])))
        if call.op in intrinsics.ORDERED_ACCESSES and isinstance(place := call.args[0], AddressOf):
            lets, indices = self._named(place)
            place = place.replace(indices=indices)
            return self._or_zero(place, call.replace(args=(place, *call.args[1:])), lets)
        return call


def expanded(body: Seq, *kept: type[TileOp]) -> Seq:
    """With each tile operation in its plain form, but for those of the `kept` classes."""
    return rewrite(body, {TileOp: lambda op: op if isinstance(op, kept) else _in_short_loops(op)})


def _in_short_loops(op: TileOp) -> Seq:
    """The interpreter takes a step for each iteration of a serial loop, so a long reduction has partial totals."""
    if not (isinstance(op, Reduce) and len(op.axes) == 1 and all(is_fragment(each.buffer) for each in op.sources)):
        return op.plain()
    axes = *op.kept_axes, *op.axes
    *rows, length = tiles.constant_shape(tiles.extents(op.sources[0], axes)) or (1,)
    if length % _PARTIAL_TOTALS or length <= 2 * _PARTIAL_TOTALS:
        return op.plain()
    shape = *rows, _PARTIAL_TOTALS
    partials = [tiles.temporary("partials", each.dtype, shape).at(op) for each in op.combiner.identities]

    def fold(*at: Expr) -> Stmt:
        totals = [BufferLoad(each, at) for each in partials]

        def add(k: Expr) -> Stmt:
            position = *at[:-1], k * _PARTIAL_TOTALS + at[-1]
            return op.add(totals, [tiles.element(each, position, axes) for each in op.sources])

        return seq(op.start(totals), tiles.loop_nest([length // _PARTIAL_TOTALS], add, ForKind.SERIAL))

    rest = op.replace(sources=tuple(map(indexing.whole, partials)), axes=(len(rows),))
    return seq(map(allocate, partials), tiles.loop_nest(shape, fold).at(op), rest.plain())
