"""Having an intrinsic or a tile operation do the work of a loop nest.

A tensorized block keeps its loops while the schedule lasts, so later primitives still know what it reads and writes.
It is matched against its intrinsic after each of them, and only the finished function has the implementation.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tir.analysis.accesses import conditions_of
from tir.analysis.blocks import axis_values, init_condition, outer_predicate, paddings_of, with_paddings
from tir.analysis.pointers import untyped
from tir.analysis.symbols import defined_symbols, variables
from tir.analysis.tile_patterns import TILE_OP, TILE_OPS, as_tile_op
from tir.arith.algebra import INDEX_TYPES
from tir.arith.polynomial import Polynomial
from tir.errors import ScheduleError
from tir.ir import (
    INT64, AddressOf, Block, Buffer, BufferLoad, BufferRegion, BufferStore, Call, Expr, For, ForKind, If, LaunchThread,
    MatchBuffer, Node, PrimFunc, Range, Rewriter, Seq, Stmt, ThreadAxis, Var, indexing, intrinsics, ops, rewrite, seq,
    substitute, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import as_attribute
from tir.ir.node import Holds, Role
from tir.ir.tiles import FRAGMENT
from tir.ir.traversal import children
from tir.schedule.index_map import substitute_promoting
from tir.schedule.inversion import is_plain_index
from tir.schedule.rewriting import is_unit
from tir.schedule.scheduled_func import Refusal, ScheduledFunc, loops_in
from tir.tvm_intrinsics.fragments import SIDE
from tir.tvm_intrinsics.registry import TensorIntrin


def _plain_loops(stmt: Stmt) -> Seq:
    """Without blocks, and without the loops of one iteration, neither of which says what is computed."""

    def opened(block: Block) -> Stmt:
        init = seq() if block.init is None else If(init_condition(block), block.init)
        body = substitute(seq(block.buffers, init, block.body), axis_values(block))
        return body if block.predicate is None else If(outer_predicate(block), body)

    def without_unit(loop: For) -> Stmt:
        return substitute(loop.body, {loop.var: loop.start}) if is_unit(loop) else loop

    return rewrite(seq(stmt), {Block: opened, For: without_unit})


def as_tile_operation(program: ScheduledFunc, stmt: For | Block, name: str) -> ScheduledFunc:
    """Mark a nest, or the one that a block holds. A build for a GPU then makes its kernel a tile kernel."""
    loop = stmt.body.stmts[0] if isinstance(stmt, Block) and len(stmt.body) == 1 else stmt
    if not isinstance(loop, For):
        raise ScheduleError(f"{name} needs a nest of loops, and this block does not hold just one", stmt)
    refuse: Refusal = Refusal(f"tensorize `{loop.var}` with {name}", loop)
    for block in walk(loop, Block):
        if block.init is not None:
            refuse(f"`{block.name}` still has its init", "call decompose_reduction first")
    # A block's own memory is then spread over its threads.
    local = [site.access.buffer for site in program.sites_in(loop) if site.access.root.scope == "local"]
    fragments = {each: each.copy(data=each.data.copy(scope=FRAGMENT)) for each in local if each is not None}
    found = as_tile_op(substitute(loop.replace(body=_plain_loops(loop.body)), fragments))
    if not isinstance(found, TILE_OPS[name]):
        hint = "each loop must have a constant extent and run along one axis of a tile; pad_einsum makes whole tiles"
        refuse(f"the nest is not a {name.removeprefix('tile_')} of whole tiles", hint)
    return program.edited({loop: loop.replace(annotations=as_attribute({**loop.annotations, TILE_OP: name}))})


class _DescriptionMatcher:
    """Compares a block's body with a description, and finds the corner of the tile that each parameter stands for."""

    def __init__(self, program: ScheduledFunc, block: Block, desc: PrimFunc, refuse: Refusal) -> None:
        self._params, self._refuse, self._inner = desc.buffers, refuse, defined_symbols(block.body)
        self._symbols: dict[Any, Any] = {}  # The block's for each that the description defines.
        self.algebra = program.new_algebra()
        self.corners: dict[Buffer, tuple[Buffer, list[Polynomial]]] = {}
        self.indices: dict[Buffer, tuple[Expr, ...]] = {}
        self._compare(_plain_loops(block.body), _plain_loops(desc.body))

    def _differ(self, ours: Any, theirs: Any) -> None:
        own, described = (str(each).strip().split("\n")[0] for each in (ours, theirs))
        at = ours if isinstance(ours, Stmt) else None
        self._refuse(f"it has `{own}` where the description has `{described}`", at=at)

    def _poly(self, theirs: Expr) -> Polynomial:
        indices = [var for var in self._symbols if isinstance(var, Var) and var.dtype in INDEX_TYPES]
        return self.algebra.poly(substitute(theirs, {var: ops.cast(var.dtype, self._symbols[var]) for var in indices}))

    def _compare(self, ours: Node, theirs: Node) -> None:
        match ours, theirs:
            case Expr(), Expr() if all(each.dtype in INDEX_TYPES and each.is_pure for each in (ours, theirs)):
                if self.algebra.poly(ours) != self._poly(theirs):
                    self._differ(ours, theirs)
            case BufferLoad(), BufferLoad() if theirs.buffer in self._params:
                self._locate(ours, theirs)
            case BufferStore(), BufferStore() if theirs.buffer in self._params:
                self._locate(ours, theirs)
                self._compare(ours.value, theirs.value)
            case For(), For():
                if ours.kind is ForKind.THREAD:
                    self._refuse(f"`{ours.var}` is bound to threads", at=ours)
                bounds = (ours.start, theirs.start), (ours.stop, theirs.stop)
                if any(self.algebra.poly(own) != self._poly(described) for own, described in bounds):
                    self._differ(ours, theirs)
                self._symbols[theirs.var] = ours.var
                self._compare(ours.body, theirs.body)
            case Var() | Buffer(), _ if self._symbols.get(theirs) is not ours:
                self._differ(ours, theirs)
            case _:
                self._compare_fields(ours, theirs)

    def _compare_fields(self, ours: Node, theirs: Node) -> None:
        data = [name for name, role, holds in ours.fields if holds is Holds.DATA and role is not Role.LABEL]
        if type(ours) is not type(theirs) or any(repr(getattr(ours, n)) != repr(getattr(theirs, n)) for n in data):
            self._differ(ours, theirs)
        for field in ours.child_fields:
            own, described = children(ours, field), children(theirs, field)
            if len(own) != len(described):
                self._differ(ours, theirs)
            for a, b in zip(own, described, strict=True):
                if field.role is Role.BINDS:
                    self._symbols[b] = a
                self._compare(a, b)

    def _locate(self, ours: BufferLoad | BufferStore, theirs: BufferLoad | BufferStore) -> None:
        buffer, param = ours.buffer, theirs.buffer
        if (buffer.dtype, buffer.scope()) != (param.dtype, param.scope()):
            kinds = [f"{each.dtype} in {each.scope()} memory" for each in (buffer, param)]
            self._refuse(f"`{buffer.name}` is {kinds[0]}, and the description's `{param.name}` is {kinds[1]}")
        extra = len(buffer.shape) - len(param.shape)
        offsets = [*[Polynomial()] * extra, *map(self._poly, theirs.indices)]
        if extra < 0 or not all(map(is_plain_index, (*ours.indices, *theirs.indices))):
            self._differ(BufferLoad(buffer, ours.indices), BufferLoad(param, theirs.indices))
        corner = [self.algebra.poly(index) - offset for index, offset in zip(ours.indices, offsets, strict=True)]
        self.indices[param] = ours.indices
        is_fixed = not any(var in self._inner for start in corner for var in start.variables)
        if not is_fixed or self.corners.setdefault(param, (buffer, corner)) != (buffer, corner):
            self._differ(BufferLoad(buffer, ours.indices), BufferLoad(param, theirs.indices))


class Tensorized(NamedTuple):
    """A block that is known to match its intrinsic, and the tile that it gives to each parameter."""

    name: str
    intrinsic: TensorIntrin
    block: Block
    regions: list[BufferRegion]


def match(program: ScheduledFunc, block: Block, name: str, intrinsic: TensorIntrin, refuse: Refusal) -> Tensorized:
    matcher, regions = _DescriptionMatcher(program, block, intrinsic.desc, refuse), []
    for param in intrinsic.desc.buffers:
        if param not in matcher.corners:
            refuse(f"the description does not use its parameter `{param.name}`")
        buffer, corner = matcher.corners[param]
        if buffer.scope().startswith("wmma") and any(each.divided_by(Polynomial(SIDE)) is None for each in corner[-2:]):
            refuse(f"its tile of `{buffer.name}` does not begin at a multiple of {SIDE}")
        extents = [*[ops.as_expr(1)] * (len(corner) - len(param.shape)), *param.shape]
        types = [index.dtype for index in matcher.indices[param]]
        starts = [matcher.algebra.expr(start, dtype) for start, dtype in zip(corner, types, strict=True)]
        ranges = [Range(start, ops.cast(start.dtype, extent)) for start, extent in zip(starts, extents, strict=True)]
        regions.append(BufferRegion(buffer, tuple(ranges)).at(block))
    roots = [root for region in regions for root in program.finder.roots(region.buffer.data)]
    for site in program.sites_in(block):
        if site.access.is_write and site.path[-1] is not block and roots.count(site.access.root) > 1:
            refuse(f"`{site.name}`, which it writes, stands for two of the parameters")
    _require_strides(program, intrinsic.impl, regions, refuse)
    return Tensorized(name, intrinsic, block, regions)


def _require_strides(program: ScheduledFunc, impl: PrimFunc, regions: Sequence[BufferRegion], refuse: Refusal) -> None:
    """Each tile must have the strides that the implementation declares, and those that its pointers count on."""
    used, poly, bound = set(walk(impl.body, Var)), program.algebra.poly, dict[Var, Expr]()
    addresses = list(walk(impl.body, AddressOf))
    for param, region in zip(impl.buffers, regions, strict=True):
        if param.scope().startswith("wmma"):
            continue  # Its pointer only names fragments.
        own = [each for each in addresses if each.buffer is param]
        # The address of the first element is a pointer to all of the tile. Any other leads at most along a row.
        is_pointed_to = param.data in used or (bool(own) and not any(poly(at) for each in own for at in each.indices))
        actual = _strides_of(program, region.buffer)[len(region.ranges) - len(param.shape) :]
        for axis, (stride, given) in enumerate(zip(param.strides or indexing.strides_of(param), actual, strict=True)):
            is_walked = is_pointed_to or (bool(own) and axis == len(actual) - 1)
            if isinstance(stride, Var) and stride not in bound:
                bound[stride] = given
                if axis < len(actual) - 1 or stride in used or not is_walked:
                    continue
                stride = ops.as_expr(1)  # As in TVM's intrinsics, which name the last stride and then ignore it.
            elif not param.strides and (not is_walked or poly(param.shape[axis]) == 1):
                continue
            if poly(wanted := substitute_promoting(stride, bound)) != poly(given):
                refuse(
                    f"the implementation takes the stride of axis {axis} of `{param.name}` to be {untyped(wanted)}, "
                    f"and in `{region.buffer.name}` it is {untyped(given)}",
                    "declare its strides as variables and use them, or change the layout of a copy",
                )


def _strides_of(program: ScheduledFunc, buffer: Buffer) -> Sequence[Expr]:
    """A view of a region has those of its source, whatever it declares."""
    for view in walk(program.root, MatchBuffer):
        if view.buffer is buffer:
            return _strides_of(program, view.source.buffer)[len(view.source.ranges) - len(buffer.shape) :]
    return indexing.strides_of(buffer)


def require_own_threads(program: ScheduledFunc, found: Tensorized, refuse: Refusal) -> None:
    """The threads that carry out an intrinsic together must all ask for the same one."""
    axes = {loop.axis for loop in walk(found.intrinsic.impl, For) if loop.axis}
    axes |= {launch.axis for launch in walk(found.intrinsic.impl, LaunchThread)}
    axes |= {ThreadAxis.THREAD_X for region in found.regions if region.buffer.scope().startswith("wmma")}
    sites = program.sites_in(found.block)
    used = variables(*(each for site in sites for each in (*site.access.indices, *conditions_of(site.access.context))))
    for loop in loops_in(program.path(found.block)):
        if loop.axis in axes and loop.var in used:
            reason = f"the intrinsic needs all the threads along {loop.axis}, but `{loop.var}` gives each its own tile"
            refuse(reason, at=loop)


def why_orders_differ(program: ScheduledFunc, tensorized: Mapping[object, Tensorized]) -> str | None:
    """Whether a buffer that an intrinsic keeps in an order of its own is also used in another."""
    seen: dict[Var, tuple[str | None, str]] = {}
    for site in program.sites if tensorized else ():
        user, order = f"`{site.block.name}`", None
        for found in tensorized.values():
            if any(stmt in site.path for stmt in found.block.body):
                user, orders = found.name, zip(found.regions, found.intrinsic.orders, strict=False)
                order = next((each for region, each in orders if region.buffer.data is site.access.root), None)
        first_order, first_user = seen.setdefault(site.access.root, (order, user))
        if order != first_order:
            how = [f"as {each}" if each else "as it is indexed" for each in (first_order, order)]
            return f"{first_user} keeps `{site.name}` {how[0]}, and {user} keeps it {how[1]}"
    return None


def with_implementation(block: Block, found: Tensorized) -> Block:
    """The parameters of the implementation become views of the tiles."""
    impl = with_fresh_symbols(found.intrinsic.impl)
    if any(each.start.dtype is INT64 for region in found.regions for each in region.ranges):
        impl = _OffsetWidener(impl).function()
    body, inner = impl.body, Block("root", (), None, (), (), (), None, impl.body)
    if len(body) == 1 and isinstance(root := body.stmts[0], Block) and not root.axes and root.predicate is None:
        inner = root
    views, unbound = [], dict.fromkeys(impl.sizes)
    for buffer, region in zip(impl.buffers, found.regions, strict=True):
        sizes = tuple(var for var in dict.fromkeys(walk(buffer, Var)) if var in unbound)
        unbound = {var: None for var in unbound if var not in set(sizes)}
        views.append(MatchBuffer(buffer.data, sizes, buffer, region).at(block))
    for stmt in walk(inner.body, Stmt):
        stmt.at(block)
    annotations = as_attribute({**inner.annotations, **block.annotations})
    result = block.replace(buffers=(*block.buffers, *inner.buffers, *views), body=inner.body, annotations=annotations)
    paddings = [padding for each in walk(found.block, Block) for padding in paddings_of(each)]
    return with_paddings(result, paddings)


class _OffsetWidener(Rewriter):
    """For tiles of a buffer with int64 indices, whose offsets and strides int32 may not hold."""

    def __init__(self, func: PrimFunc) -> None:
        super().__init__()
        self._func = func
        self._wide: dict[Var, Expr] = {size: size.copy(dtype=INT64) for size in func.sizes}

    def function(self) -> PrimFunc:
        def widened(sizes: tuple[Expr, ...]) -> tuple[Expr, ...]:
            return tuple(ops.cast(INT64, substitute_promoting(size, self._wide)) for size in sizes)

        for buffer in self._func.buffers:
            layout = {"shape": widened(buffer.shape), "strides": widened(buffer.strides)}
            self.replace_uses(buffer, buffer.replace(**layout, elem_offset=widened((buffer.elem_offset,))[0]))
        for size, wide in self._wide.items():
            self.replace_uses(size, ops.cast(size.dtype, wide))
        buffers = tuple(self.replacements[buffer] for buffer in self._func.buffers)
        return self._func.replace(sizes=tuple(self._wide.values()), buffers=buffers, body=self.visit(self._func.body))

    def visit_call(self, call: Call) -> Expr:
        """An offset that goes to an instruction or an external function stays wide."""
        if not (call.op.effects or call.op is intrinsics.ACCESS_PTR):
            return self.visit_children(call)
        args = [
            substitute_promoting(arg, self._wide) if arg.dtype in INDEX_TYPES and arg.is_pure else self.visit(arg)
            for arg in call.args
        ]
        return call.replace(args=tuple(args))
