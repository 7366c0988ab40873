"""The reduction of a fragment: within each thread, then by shuffles within a warp, then through shared memory."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from tir.analysis.tile_kernels import Nest
from tir.ir import (
    INT32, UINT32, Allocate, Attr, Buffer, BufferLoad, Expr, For, If, Seq, Stmt, Var, allocate, intrinsics, new_buffer,
    ops, seq, structural_equal, tiles, walk,
)  # fmt: skip
from tir.ir.layout import REPLICA, Digit, Layout, digit_values, places
from tir.ir.target import WARP_SIZE
from tir.ir.tiles import Reduce, assign, is_parallel
from tir.transforms.tile.accesses import FragmentAccess, elements_of
from tir.transforms.tile.annotations import FOLD, LAYOUT, Tiles, annotated, collective, layout_of
from tir.transforms.tile.loops import LoopLowerer, unrolled, when

_MAX_FAN_IN = 4  # With more partial results in shared memory, the lanes of a warp share them out.


def with_folds_in_loops(body: Seq, known: Tiles) -> Seq:
    """What is left of a `Reduce` only combines the threads' totals, and comes just before they are read.

    for i, j in T.Parallel(4, 512):    ->    for i in T.Parallel(4): total[i] = 0
        terms[i, j] = f(i, j)                for i, j in T.Parallel(4, 512):
    T.reduce_sum(terms, total)                   terms[i, j] = f(i, j)
                                                 total[i] += terms[i, j]    # Each thread has its own.
                                             (the exchange)
    """
    uses = Counter(each.buffer.data for each in elements_of(body))
    reductions, running = list(walk(body, Reduce)), dict[Var, Reduce]()
    identities = {
        total.buffer.data: identity
        for each in reductions
        for total, identity in zip(each.results, each.combiner.identities, strict=True)
    }
    outside = {total.buffer.data for each in reductions for total in each.results if not each.clear}  # Of a loop.

    def makes_terms(loop: Stmt, reduction: Reduce) -> bool:
        if not is_parallel(loop):
            return False
        roots, nest = {each.buffer.data for each in reduction.sources}, Nest.of(loop)
        own = [FragmentAccess(each, nest, {}) for each in elements_of(loop) if each.buffer.data in roots]
        is_alone = len(own) == sum(uses[root] for root in roots) and all(each.is_identity for each in own)
        return bool(own) and is_alone and layout_of(loop) == known.layouts[own[0].buffer.data]

    def split(body: Seq) -> Seq:
        stmts: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Reduce):
                at = max((at for at, each in enumerate(stmts) if not isinstance(each, Allocate)), default=None)
                is_fused = at is not None and makes_terms(stmts[at], stmt)
                layout = known.layouts[stmt.sources[0].buffer.data]
                loop = _folded(stmt, stmts.pop(at or 0) if is_fused else _loop(layout, lambda *_: seq()))
                starts = [_started(each.buffer, identities[each.buffer.data], known) for each in stmt.results]
                stmts += [*starts, loop, stmt] if stmt.clear else [loop]
                running.update({each.buffer.data: stmt for each in stmt.results if not stmt.clear})
            elif is_parallel(stmt):
                read = [running[each.buffer.data] for each in walk(stmt, BufferLoad) if each.buffer.data in running]
                for total in (total for each in dict.fromkeys(read) for total in each.results):
                    del running[total.buffer.data]
                stmts += [*dict.fromkeys(read), stmt]
            else:
                stmts.append(stmt.map_bodies(split))
                if isinstance(stmt, Allocate) and stmt.data in outside:
                    stmts.append(_started(stmt.buffer, identities[stmt.data], known))
        return seq(stmts)

    return split(body) if body.contains(Reduce) else body


def _loop(layout: Layout, body: Callable[..., Stmt]) -> Stmt:
    nest = tiles.loop_nest(layout.shape, body)
    assert isinstance(nest, For)
    return annotated(nest, LAYOUT, layout)


def _started(total: Buffer, identity: Expr, known: Tiles) -> Stmt:
    """Its padding too, which takes part in the shuffles."""
    layout = known.layouts[total.data]
    return _loop(layout._replace(shape=layout.padded_shape), lambda *at: assign(BufferLoad(total, at), identity))


def _folded(reduction: Reduce, loop: Stmt) -> Stmt:
    assert isinstance(loop, For)
    nest = Nest.of(loop)
    kept = tuple(nest.vars[axis] for axis in reduction.kept_axes) or (ops.as_expr(0),)
    totals = [BufferLoad(each.buffer, kept) for each in reduction.results]
    terms = [BufferLoad(each.buffer, tuple(nest.vars)) for each in reduction.sources]
    body, fold = nest.body, reduction.add(totals, terms)
    match body.stmts:
        # What is masked need not be added, or even written.
        case (If(mask, inside, outside),) if mask.is_pure and structural_equal(outside, reduction.start(terms)):
            return nest.around(If(mask, seq(inside, Attr(0, FOLD, True, fold)))).at(reduction)
    return nest.around(seq(body, Attr(0, FOLD, True, fold))).at(reduction)


def _thread_digits(reduction: Reduce, known: Tiles) -> tuple[list[Digit], list[int], list[int]]:
    """The prime digits of a thread's number, and the positions of those to reduce by shuffles and through memory."""
    layout = known.layouts[reduction.sources[0].buffer.data]
    digits = [part for digit in layout.threads for part in digit.primes()]
    has_warps = layout.first % WARP_SIZE == len(layout.group) % WARP_SIZE == 0
    in_warp, across = list[int](), list[int]()
    for position, (digit, place) in enumerate(places(digits)):
        if digit.axis != REPLICA and digit.axis not in reduction.kept_axes:
            is_lane = has_warps and WARP_SIZE % (place * digit.size) == 0
            (in_warp if is_lane else across).append(position)
    return digits, in_warp, across


def scratch_bytes(reduction: Reduce, known: Tiles) -> int:
    digits, _, across = _thread_digits(reduction, known)
    count = math.prod(known.layouts[reduction.results[0].buffer.data].padded_shape)
    sizes = [
        math.prod(digits[at].size for at in across) * count * each.buffer.dtype.bytes for each in reduction.results
    ]
    return sum(size + -size % 16 for size in sizes) if across else 0


def shuffle(kind: str, value: Expr, lane: Expr | int) -> Expr:
    op = intrinsics.INTRINSICS[f"tvm_warp_shuffle{kind}"]
    return ops.call(op, ops.const(UINT32.highest, UINT32), value, lane, WARP_SIZE)


def lower_exchange(reduction: Reduce, known: Tiles, loops: LoopLowerer) -> tuple[list[Stmt], Stmt]:
    """The scratch memory that it needs, and its code. All replicas get the same bits."""
    target, reducer = known.layouts[reduction.results[0].buffer.data], reduction.combiner
    registers = [loops.registers(each.buffer) for each in reduction.results]
    (thread, is_member), (digits, in_warp, across) = loops.thread_in(target), _thread_digits(reduction, known)
    values = [value for _, value in digit_values(digits, thread)]
    distances = [place for position, (_, place) in enumerate(places(digits)) if position in in_warp]

    def number(positions: Sequence[int]) -> tuple[Expr, int]:
        """The thread's number among those that differ in these digits, and how many they are."""
        own = [digits[at] for at in positions]
        terms = [values[at] * place for at, (_, place) in zip(positions, places(own), strict=True)]
        return sum(terms, ops.const(0, INT32)), math.prod(each.size for each in own)

    def each_total(body: Callable[[Expr, list[BufferLoad]], Stmt]) -> Stmt:
        return unrolled((target.register_count,), lambda at: body(at, [BufferLoad(each, (at,)) for each in registers]))

    def butterfly(totals: list[BufferLoad], distances: Sequence[int]) -> Stmt:
        steps = [tiles.update(reducer, totals, [shuffle("_xor", each, far) for each in totals]) for far in distances]
        # A program's own reducer may round, or break ties, differently with its operands swapped.
        first = thread % WARP_SIZE & WARP_SIZE - 1 - sum(distances)
        return seq(steps, [assign(each, shuffle("", each, first)) for each in totals if reduction.reducer and steps])

    local = each_total(lambda _, totals: butterfly(totals, distances))
    if not across:
        return [], collective(when(is_member, local)) if distances else seq()

    part, count = number(across)
    owner, owners = number([at for at, digit in enumerate(digits) if digit.axis in reduction.kept_axes])
    shape = count, target.register_count, owners  # Neighbouring threads then use different banks.
    scratch = [new_buffer(f"{each.name}_partials", each.dtype, shape, "shared.dyn").at(reduction) for each in registers]
    levels = min(len(in_warp), (count - 1).bit_length()) if count > _MAX_FAN_IN else 0
    lane, lanes = number(in_warp[:levels])

    def partials(part: Expr, at: Expr) -> list[BufferLoad]:
        return [BufferLoad(each, (part, at, owner)) for each in scratch]

    def gather(at: Expr, totals: list[BufferLoad]) -> Stmt:
        def taken(turn: Expr | int) -> list[Expr]:
            exists = lane + turn * lanes < count if count % lanes else ops.as_expr(True)
            pairs = zip(partials(lane + turn * lanes, at), reducer.identities, strict=True)
            return [ops.if_then_else(exists, each, identity) for each, identity in pairs]

        others = unrolled(((count - 1) // lanes,), lambda turn: tiles.update(reducer, totals, taken(turn + 1)))
        return seq(map(assign, totals, taken(0)), [others] * (count > lanes), butterfly(totals, distances[:levels]))

    repeat, _ = number([at for at, digit in enumerate(digits) if at in in_warp or digit.axis == REPLICA])
    publish = when(ops.equal(repeat, 0), each_total(lambda at, totals: seq(map(assign, partials(part, at), totals))))
    roots: list[Var] = [each.data for each in scratch]
    return list(map(allocate, scratch)), seq(
        collective(when(is_member, seq(local, publish)), writes=roots),
        collective(when(is_member, each_total(gather)), reads=roots),
    )
