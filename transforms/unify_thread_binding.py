"""Give each kernel one launch for each axis, at its top."""

from collections.abc import Hashable, Iterable

from tir.analysis.accesses import Access, AccessFinder, Loop
from tir.analysis.calls import only_stores
from tir.analysis.launch import (
    LaunchShape, axes_that_share, has_threads, join_launches, scope_in_kernel, split_launches,
)  # fmt: skip
from tir.analysis.symbols import defined_symbols, variables
from tir.ir import (
    BLOCK_AXES, GRID_AXES, Allocate, Attr, BufferLoad, BufferStore, Evaluate, For, If, IRModule, LaunchThread, PrimFunc,
    Rewriter, Seq, Stmt, ThreadAxis, Var, ops, seq, structural_equal, walk,
)  # fmt: skip
from tir.ir.function import OWN_BARRIERS
from tir.transforms.base import prim_func_pass
from tir.transforms.kernels import launches_of_several, rewrite_kernels
from tir.transforms.lower_blocks import ORDERED, lower_blocks


@prim_func_pass
def UnifyThreadBinding(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    with T.launch_thread("threadIdx.x", 64) as t:    ->    t = T.launch_thread("threadIdx.x", 64)
        S[t] = A[t]                                        S[t] = A[t]
    Out[64] = 0                                            if t == 0:
    with T.launch_thread("threadIdx.x", 32) as u:              Out[64] = 0
        Out[u] = S[u * 2]                                  if t < 32:
                                                               Out[t] = S[t * 2]
    """
    return rewrite_kernels(
        unify_threads(func, mod), lambda kernel: _order_row_updates(kernel, mod), unless=OWN_BARRIERS
    )


def unify_threads(func: PrimFunc, module: IRModule) -> PrimFunc:
    has_thread_loops = any(loop.axis for loop in walk(func, For))
    return rewrite_kernels(lower_blocks(func) if has_thread_loops else func, lambda kernel: _unify(kernel, module))


def _order_row_updates(kernel: Seq, module: IRModule) -> Stmt:
    """The threads of a row may all read its statistic, work on their own elements, and all store the new statistic.

    In lock-step that is right. On a GPU it takes a barrier, or a fast warp would store before a slow one has read.
    """
    launches, body = split_launches(kernel)
    threads = {each.var for each in launches_of_several(kernel, BLOCK_AXES)}
    stored = {store.buffer.data: None for store in body if isinstance(store, BufferStore)}  # By every thread.
    if not any(load.buffer.data in stored and load.buffer.scope() == "global" for load in walk(body, BufferLoad)):
        return kernel
    inner = defined_symbols(body)
    accesses = [each for each in AccessFinder(module).find(body) if each.root not in inner]

    def is_row_update(root: Var) -> bool:
        times = [time for time, each in enumerate(accesses) if each.root is root]
        if len(times) < 2 or [accesses[time].is_write for time in times] != [False] * (len(times) - 1) + [True]:
            return False
        indices = accesses[times[-1]].indices
        used = variables(*indices)
        work = [each for each in accesses[times[0] : times[-1]] if each.is_write]
        is_known = used.isdisjoint(inner) and all(index.is_pure for index in indices)
        return is_known and any(variables(*each.indices) & (threads - used) for each in work)

    ordered = tuple(root for root in stored if root.scope == "global" and is_row_update(root))
    return join_launches(launches, seq(Attr(ordered, ORDERED, True, body))) if ordered else kernel


def _enclosing_launches(body: Seq) -> list[LaunchThread]:
    """The launches around everything that the kernel does. If one of them is empty, so is the kernel."""
    busy = [stmt for stmt in body if stmt.has_effect or isinstance(stmt, LaunchThread)]
    if len(busy) == 1 and isinstance(busy[0], Attr):
        return _enclosing_launches(busy[0].body)
    return [busy[0], *_enclosing_launches(busy[0].body)] if len(busy) == 1 and isinstance(busy[0], LaunchThread) else []


def _is_unified(kernel: Seq) -> bool:
    launches, body = split_launches(kernel)
    axes = [launch.axis for launch in launches]
    if has_threads(body) or axes != [axis for axis in GRID_AXES + BLOCK_AXES if axis in axes]:
        return False
    is_rectangular = variables(*(launch.extent for launch in launches)).isdisjoint(launch.var for launch in launches)
    return is_rectangular and all(each.buffer.scope() != "global" for each in walk(body, Allocate))


def _unify(kernel: Seq, module: IRModule) -> Stmt:
    if _is_unified(kernel):
        return kernel
    shape, enclosing = LaunchShape(kernel), {launch.axis for launch in _enclosing_launches(kernel)}
    extents, launches = shape.extents(), {}
    for axis in (axis for axis in GRID_AXES + BLOCK_AXES if axis in extents):
        first, extent = shape.uses[axis][0].stmt, extents[axis]
        extent = extent if axis in enclosing else ops.maximum(extent, ops.const(1, extent.dtype))
        launches[axis] = LaunchThread(first.var.copy(dtype=extent.dtype), axis, extent, seq()).at(first)
    needs_no_guard = {
        use.stmt
        for axis in launches
        for use in shape.uses[axis]
        if use.is_exact and structural_equal(use.extent, launches[axis].extent)
    }
    finder = AccessFinder(module)
    accesses = finder.find(kernel)
    body = _Unifier(finder, module, launches, needs_no_guard).visit(kernel)
    wide = {axis for axis in BLOCK_AXES if axis in launches and ops.constant_value(launches[axis].extent) != 1}
    if ordered := _pointers_to_order(kernel, accesses, wide):
        body = seq(Attr(ordered, ORDERED, True, body))
    return join_launches(list(launches.values()), body)


def _pointers_to_order(kernel: Seq, accesses: list[Access], axes: set[ThreadAxis]) -> tuple[Var, ...]:
    """As loops along `axes`, the parts of a kernel run one after the other. As threads, they need barriers for that."""
    inner = defined_symbols(kernel)
    contexts: dict[Var, set[Hashable]] = {}
    written: set[Var] = set()
    for access in accesses:
        if access.root in inner:
            continue
        around = [fact for fact in access.context if isinstance(fact, Loop)]
        threads = [position for position, fact in enumerate(around) if fact.axis in BLOCK_AXES]
        # Outside a thread loop, all its threads make a read, and only the first makes a write.
        is_by_first = access.is_write and not axes <= {fact.axis for fact in around}
        seen = contexts.setdefault(access.root, set())
        seen.add((is_by_first, *(id(around[position].var) for position in threads)))
        # In a serial loop, a thread loop may depend on its own previous iteration.
        if threads and any(fact.axis is None for fact in around[: threads[-1]]):
            seen.add("next iteration")
        if access.is_write:
            written.add(access.root)
    return tuple(root for root, seen in contexts.items() if len(seen) > 1 and root in written)


class _Unifier(Rewriter):
    def __init__(
        self,
        finder: AccessFinder,
        module: IRModule,
        launches: dict[ThreadAxis, LaunchThread],
        needs_no_guard: set[For | LaunchThread],
    ) -> None:
        super().__init__()
        self._module, self._launches, self._needs_no_guard = module, launches, needs_no_guard
        self._finder = finder  # It has seen the kernel, and so knows which memory each view is in.
        self._entered: list[ThreadAxis] = []

    def visit_launch_thread(self, launch: LaunchThread) -> Stmt:
        if launch.axis.is_virtual:
            return self.visit_children(launch)
        index = ops.cast(launch.var.dtype, self._launches[launch.axis].var)
        extent = self.visit(launch.extent)
        self.replace_uses(launch.var, index)
        self._entered.append(launch.axis)
        body = self.visit(launch.body)
        self._entered.pop()
        return body if launch in self._needs_no_guard else If(index < extent, body)

    def visit_allocate(self, allocation: Allocate) -> Stmt:
        has_one_thread = all(axis not in self._launches for axis in BLOCK_AXES)
        is_per_thread = has_one_thread or any(axis in BLOCK_AXES for axis in self._entered)
        scope = scope_in_kernel(allocation.buffer, is_per_thread)
        if scope == allocation.buffer.scope():
            return self.visit_children(allocation)
        data = allocation.data.copy(scope=scope)
        self.replace_uses(allocation.data, data)
        return allocation.replace(data=data, buffer=self.define(allocation.buffer))

    def _once(self, stmt: Stmt, written: Iterable[Var]) -> Stmt:
        """What stands outside a thread loop happens once for each copy of the memory that it writes."""
        roots = [root for pointer in written for root in self._finder.roots(pointer)]
        axes = axes_that_share({self.replacements.get(root, root).scope for root in roots})
        outside = [self._launches[axis] for axis in axes if axis in self._launches and axis not in self._entered]
        is_first = ops.all_of(launch.var == 0 for launch in outside if ops.constant_value(launch.extent) != 1)
        return stmt if ops.constant_value(is_first) == 1 else If(is_first, seq(stmt))

    def visit_buffer_store(self, store: BufferStore) -> Stmt:
        return self._once(self.visit_children(store), [store.buffer.data])

    def visit_evaluate(self, stmt: Evaluate) -> Stmt:
        accesses = self._finder.find(stmt) if only_stores(stmt.value, self._module) else []
        written = [each.root for each in accesses if each.is_write]
        return self._once(self.visit_children(stmt), written)
