"""The reduction of a fragment: within each thread, then by shuffles within a warp, then through shared memory."""

import math
from collections.abc import Callable, Sequence

from tir.ir import INT32, UINT32, BufferLoad, Expr, Stmt, allocate, intrinsics, new_buffer, ops, seq, tiles
from tir.ir.layout import REPLICA, Digit, Layout, digit_values, places
from tir.ir.target import WARP_SIZE
from tir.ir.tiles import Reduce, assign
from tir.transforms.tile.annotations import Tiles, collective
from tir.transforms.tile.loops import LoopLowerer, unrolled, when

_SHUFFLE_XOR = intrinsics.INTRINSICS["tvm_warp_shuffle_xor"]
_ALL_LANES = ops.const(0xFFFFFFFF, UINT32)


def _thread_digits(reduction: Reduce, layout: Layout) -> tuple[list[Digit], list[int], list[int]]:
    """The prime digits of a thread's number, and the positions of those to reduce by shuffles and through memory."""
    digits = [part for digit in layout.threads for part in digit.primes()]
    has_warps = layout.first % WARP_SIZE == len(layout.group) % WARP_SIZE == 0
    in_warp, across = list[int](), list[int]()
    for position, (digit, place) in enumerate(places(digits)):
        if digit.axis != REPLICA and digit.axis not in reduction.kept_axes:
            is_lane = has_warps and WARP_SIZE % (place * digit.size) == 0
            (in_warp if is_lane else across).append(position)
    return digits, in_warp, across


def scratch_bytes(reduction: Reduce, known: Tiles) -> int:
    digits, _, across = _thread_digits(reduction, known.layouts[reduction.src.buffer.data])
    totals = math.prod(known.layouts[reduction.dst.buffer.data].padded_shape) * reduction.dst.buffer.dtype.bytes
    return math.prod(digits[at].size for at in across) * totals if across else 0


def lower_reduce(reduction: Reduce, known: Tiles, loops: LoopLowerer) -> tuple[list[Stmt], Stmt]:
    """The scratch memory that it needs, and its code. All replicas combine in one order, and so get the same bits."""
    source, target = (known.layouts[each.buffer.data] for each in (reduction.src, reduction.dst))
    terms, totals = loops.registers(reduction.src.buffer), loops.registers(reduction.dst.buffer)
    (thread, is_member), op = loops.thread_in(source), reduction.op
    digits, in_warp, across = _thread_digits(reduction, source)

    def each_total(update: Callable[[Expr, BufferLoad], Stmt]) -> Stmt:
        return unrolled((target.register_count,), lambda at: update(at, BufferLoad(totals, (at,))))

    def add_term(at: Expr) -> Stmt:
        kept = [source.indices(0, at)[axis] for axis in reduction.kept_axes]
        total = BufferLoad(totals, (ops.as_expr(target.register_of(kept)),))
        sizes = zip(source.indices(thread, at), source.shape, source.padded_shape, strict=True)
        is_inside = ops.all_of(ops.less(index, size) for index, size, padded in sizes if padded > size)
        return when(is_inside, assign(total, tiles.combine(op, total, reduction.operand(BufferLoad(terms, (at,))))))

    def exchange(total: BufferLoad, distance: int) -> Stmt:
        return assign(total, tiles.combine(op, total, ops.call(_SHUFFLE_XOR, _ALL_LANES, total, distance, WARP_SIZE)))

    distances = [place for position, (_, place) in enumerate(places(digits)) if position in in_warp]
    local = [
        each_total(lambda _, total: assign(total, tiles.identity(op, total.dtype))),
        unrolled((source.register_count,), add_term),
        each_total(lambda _, total: seq([exchange(total, distance) for distance in distances])),
    ]
    if not across:
        return [], collective(when(is_member, seq(local)))

    count, values = math.prod(digits[at].size for at in across), [value for _, value in digit_values(digits, thread)]
    shape = (count, *target.padded_shape)
    partials = new_buffer(f"{totals.name}_partials", totals.dtype, shape, "shared.dyn").at(reduction)
    part = sum(
        (values[at] * place for at, (_, place) in zip(across, places([digits[at] for at in across]), strict=True)),
        ops.const(0, INT32),
    )
    repeats = [values[at] for at, digit in enumerate(digits) if at in in_warp or digit.axis == REPLICA]

    def partial(number: Expr | int, at: Expr) -> BufferLoad:
        return BufferLoad(partials, tuple(map(ops.as_expr, (number, *target.indices(thread, at)))))

    def gather(at: Expr, total: BufferLoad) -> Stmt:
        others = unrolled((count - 1,), lambda number: assign(total, tiles.combine(op, total, partial(number + 1, at))))
        return seq(assign(total, partial(0, at)), others)

    publish = when(_are_zero(repeats), each_total(lambda at, total: assign(partial(part, at), total)))
    return [allocate(partials)], seq(
        collective(when(is_member, seq(local, publish)), writes=[partials.data]),
        collective(when(is_member, each_total(gather)), reads=[partials.data]),
    )


def _are_zero(values: Sequence[Expr]) -> Expr:
    return ops.equal(sum(values), 0)
