"""Rewrite the blocks whose reduce axes run across the threads of a block."""

from collections.abc import Container, Sequence

from tir.analysis.accesses import find_accesses, loop_of, note_let
from tir.analysis.blocks import axis_values, init_condition, outer_predicate, refuse_reduction_across_blocks
from tir.analysis.empty_reductions import with_empty_inits
from tir.analysis.launch import has_threads
from tir.analysis.reduction_patterns import ReductionPattern, is_selection, match_reduction, merger
from tir.analysis.symbols import defined_symbols, variables
from tir.arith import Analyzer
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, INT64, AddressOf, AllReduce, Attr, AxisKind, Bind, Block, BufferLoad, BufferStore, Expr, For,
    ForKind, If, LaunchThread, PrimFunc, Reducer, Rewriter, Seq, Stmt, Var, allocate, new_buffer, ops, seq, serial_loop,
    structural_equal, substitute, tiles, walk, with_fresh_symbols,
)  # fmt: skip
from tir.transforms.base import prim_func_pass
from tir.transforms.lower_blocks import ORDERED, lower_blocks

ThreadLoop = For | LaunchThread


@prim_func_pass
def LowerCrossThreadReduction(func: PrimFunc) -> PrimFunc:
    """
    for t in T.thread_binding(32, "threadIdx.x"):    ->    for t in T.thread_binding(32, "threadIdx.x"):
        for s in range(4):                                     partial = 0
            with T.block("sum"):                               for s in range(4):
                vk = T.axis.reduce(128, s * 32 + t)                partial += A[s * 32 + t]
                with T.init():                                 (all-reduce `partial` across t)
                    Out[()] = 0                                if t == 0:
                Out[()] += A[vk]                                   Out[()] = 0 + partial

    If the block's reduction is not known to be associative and commutative, its threads run it serially.
    """
    if not (func.contains(Block) and has_threads(func)):
        return func
    result = _Finder().visit(whole := with_empty_inits(func))
    # The new code uses thread variables directly, which the blocks around it would not allow.
    return func if result is whole else lower_blocks(result)


def _is_thread_loop(loop: ThreadLoop) -> bool:
    return loop.axis in BLOCK_AXES


class _Finder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._loops: list[ThreadLoop] = []
        self._lets: dict[Var, Expr] = {}

    def visit_bind(self, bind: Bind) -> Stmt:
        note_let(self._lets, bind.var, bind.value)
        return bind

    def visit_for(self, loop: ThreadLoop) -> Stmt:
        nest = [loop]
        while len(nest[-1].body) == 1 and isinstance(inner := nest[-1].body.stmts[0], For | LaunchThread):
            nest.append(inner)
        match nest[-1].body.stmts:
            case (Block() as block,) if (result := self._lower(block, nest)) is not None:
                return result
        self._loops.append(loop)
        result = self.visit_children(loop)
        self._loops.pop()
        return result

    visit_launch_thread = visit_for

    def visit_block(self, block: Block) -> Stmt:
        if (result := self._lower(block, [])) is not None:
            return result
        self._lets |= self._axis_values(block)
        return self.visit_children(block)

    def _axis_values(self, block: Block) -> dict[Var, Expr]:
        return {var: substitute(value, self._lets) for var, value in axis_values(block).items()}

    def _lower(self, block: Block, nest: list[ThreadLoop]) -> Stmt | None:
        """Rewrite `block` with the loops directly around it, or give None if it, or this much of them, won't do."""
        values = self._axis_values(block)
        reduced = variables(*(values[axis.var] for axis in block.axes if axis.kind is AxisKind.REDUCE))
        spatial = variables(*(values[axis.var] for axis in block.axes if axis.kind is not AxisKind.REDUCE))
        loops = [loop for loop in (*self._loops, *nest) if loop.var in reduced]
        wide = [loop for loop in loops if ops.constant_value(loop.extent) != 1]
        if any(loop.axis in GRID_AXES for loop in wide):
            refuse_reduction_across_blocks(block)
        threads = [loop for loop in wide if _is_thread_loop(loop)]
        if not threads:
            return None
        serial = [loop for loop in nest if not _is_thread_loop(loop)]
        is_plain = all(isinstance(loop, For) and loop.axis is None and loop.var not in spatial for loop in serial)
        if not is_plain or variables(*(loop.extent for loop in nest), *(loop_of(loop).start for loop in nest)) & {
            loop.var for loop in nest
        }:
            return None
        reduction = match_reduction(block)
        is_first = substitute(
            substitute(init_condition(block), values), {loop.var: loop_of(loop).start for loop in loops}
        )
        starts_first = block.init is None or Analyzer().can_prove(is_first)
        if reduction and starts_first and not spatial & {loop.var for loop in threads}:
            position = variables(*(substitute(output, values) for output in reduction.places))
            if not any(loop.var in position for loop in (*threads, *serial)):
                predicate = substitute(outer_predicate(block), self._lets)
                body = _all_reduce(block, values, reduction, predicate, serial, threads)
                for loop in reversed([loop for loop in nest if _is_thread_loop(loop)]):
                    body = loop.replace(body=seq(body))
                return body
        return None if nest else _serialized(block, threads)


def _ordered(block: Block, body: Stmt) -> Stmt:
    """Other threads of the block may go on to read the result, even from global memory."""
    own = defined_symbols(block)
    written = dict.fromkeys(each.root for each in find_accesses(block) if each.is_write and each.root not in own)
    return Attr(tuple(root for root in written if root.scope == "global"), ORDERED, True, seq(body))


def _all_reduce(
    block: Block,
    values: dict[Var, Expr],
    reduction: ReductionPattern,
    predicate: Expr,
    serial: Sequence[ThreadLoop],
    threads: Sequence[ThreadLoop],
) -> Stmt:
    reducer = reduction.reducer
    buffers = [new_buffer(f"{output.buffer.name}_partial", output.dtype, (), "local") for output in reduction.places]
    partials = tuple(BufferLoad(buffer, ()) for buffer in buffers)
    accumulate: Stmt = If(predicate, substitute(_update(reducer, partials, partials, reduction.inputs), values))
    for loop in reversed(serial):
        assert isinstance(loop, For)
        kind = ForKind.SERIAL if loop.kind is ForKind.VECTORIZED else loop.kind
        accumulate = loop.replace(body=seq(accumulate), kind=kind)
    starts = {loop.var: loop_of(loop).start for loop in (*threads, *serial)}
    at_first = {var: substitute(value, starts) for var, value in values.items()}
    exists = ops.all_of(loop.extent > 0 for loop in serial)
    is_first = ops.all_of((exists, substitute(predicate, starts), substitute(init_condition(block), at_first)))
    finish = substitute(_finish(block, reduction, partials, is_first), at_first)
    guards = _result_guards([substitute(output, at_first) for output in reduction.places], predicate, starts)
    # A result in local memory goes to every thread, and any other is written by one.
    are_local = [output.buffer.scope() == "local" for output in reduction.places]
    if not any(are_local):
        guards += [loop.var == loop_of(loop).start for loop in threads]
    elif not all(are_local):
        raise TirError(f"the results of `{block.name}` must all be in local memory, or none of them", at=block)
    addresses = tuple(AddressOf(buffer, ()) for buffer in buffers)
    across = tuple(loop.var for loop in threads)
    stmts = seq(
        [allocate(buffer) for buffer in buffers],
        [BufferStore(buffer, identity, ()) for buffer, identity in zip(buffers, reducer.identities, strict=True)],
        accumulate,
        AllReduce(with_fresh_symbols(merger(reducer)), partials, ops.as_expr(True), addresses, across),
        If(ops.all_of(guards), finish),
    )
    for stmt in walk(stmts, Stmt):
        stmt.at(block)
    return _ordered(block, stmts).at(block)


def _update(reducer: Reducer, outputs: Sequence[BufferLoad], left: Sequence[Expr], right: Sequence[Expr]) -> Seq:
    """`outputs = reducer(left, right)`."""
    operands, lets = [*left, *right], list[Bind]()
    if len(outputs) > 1:  # All are read before any is written.
        lets = [Bind(var.copy(), value) for var, value in zip(reducer.left + reducer.right, operands, strict=True)]
    return seq(lets, map(tiles.assign, outputs, tiles.applied(reducer, [let.var for let in lets] or operands)))


def _finish(block: Block, reduction: ReductionPattern, partials: Sequence[Expr], is_first: Expr) -> Seq:
    """Combine the all-reduced partial results with the init, or with what the outputs hold from earlier iterations."""
    outputs, init, reducer = reduction.places, block.init or seq(), reduction.reducer
    reducer = merger(reducer) if is_selection(reducer) else reducer
    stores = [stmt for stmt in init if isinstance(stmt, BufferStore) and stmt.value.is_pure]
    is_plain = len(init) == len(stores) == len(outputs) and all(
        store.buffer is output.buffer and structural_equal(store.indices, output.indices)
        for store, output in zip(stores, outputs, strict=True)
    )
    if not is_plain:
        return seq(If(is_first, init), _update(reducer, outputs, outputs, partials))
    # With one store for each output, threads that repeat each other's work write the same value, and so don't race.
    earlier = [ops.if_then_else(is_first, store.value, output) for store, output in zip(stores, outputs, strict=True)]
    return _update(reducer, outputs, earlier, partials)


def _result_guards(outputs: Sequence[Expr], predicate: Expr, reduced: Container[Var]) -> list[Expr]:
    """What is left of the predicate once the `reduced` loops have run."""
    guards = []
    for part in ops.conjuncts(predicate):
        mentioned = variables(part)
        if not any(var in reduced for var in mentioned):
            guards.append(part)
            continue
        # This part may also be all that keeps an output inside its buffer.
        for output in outputs:
            assert isinstance(output, BufferLoad)
            for index, size in zip(output.indices, output.buffer.shape, strict=True):
                if variables(index) & mentioned:
                    guards += [index >= 0, ops.cast(INT64, index) < ops.cast(INT64, size)]
    return guards


def _serialized(block: Block, threads: Sequence[ThreadLoop]) -> Stmt:
    own = defined_symbols(block)
    for store in walk(block, BufferStore):
        if store.buffer.scope() == "local" and store.buffer.data not in own:
            hint = f'give `{store.buffer.name}` the scope "shared", or use T.tvm_thread_allreduce'
            raise TirError(
                f"`{block.name}` is not a known commutative reduction, so its threads must share its result",
                store,
                hint,
            )
    turns = [Var("turn", loop.var.dtype) for loop in threads]
    body: Stmt = If(
        ops.all_of(loop.var - loop_of(loop).start == turn for loop, turn in zip(threads, turns, strict=True)),
        seq(block),
    ).at(block)
    for loop, turn in reversed(list(zip(threads, turns, strict=True))):
        body = serial_loop(turn, loop.extent, body).at(block)
    return _ordered(block, body)
