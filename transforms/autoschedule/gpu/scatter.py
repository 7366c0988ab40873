"""Scatters, with the results of the loops as written however often an index repeats.

Integer reductions commute, and use atomics, as does a sum that is written with them. Anything else is ordered by
giving each element to one thread, which runs the iterations that touch it in turn. For many narrow stores it is faster
to find the last iteration of each element.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tir.analysis.symbols import variables
from tir.arith.algebra import linearize
from tir.ir import (
    BOOL, INT32, INT64, UINT32, Add, AddressOf, Buffer, BufferLoad, Call, DType, Expr, ForKind, Max, Min,
    ThreadAxis, Var, While, intrinsics, ops, structural_equal, substitute, with_fresh_symbols,
)  # fmt: skip
from tir.ir.checks import CHECK_INDEX
from tir.ir.math_ops import popcount
from tir.ir.target import WARP_SIZE, gpu_of
from tir.transforms.autoschedule.code import (
    Code, at_least_one, block_indices, ceil_div, long, power_of_two_above, safe_delinearize,
)  # fmt: skip
from tir.transforms.autoschedule.gpu.machine import VECTOR_BYTES
from tir.transforms.autoschedule.scatters import Update
from tir.transforms.autoschedule.stages import TRUE, Axis
from tir.transforms.autoschedule.updates import place_of
from tir.transforms.autoschedule.workspace import Workspace

_RULE = "scatter"
_THREADS = 128
_BLOCKS_PER_SM = 12  # So many are resident, even with 40 registers a thread.
_KEYS_PER_THREAD = WARP_SIZE * WARP_SIZE // _THREADS  # A block then has one ballot for each lane of a warp.
_MAX_SHARED_BINS = 4096
_SPREAD_BINS = 256  # Fewer bins get copies, or else a warp's lanes would take turns at one.
_MIN_SHARE = 8  # The iterations of a thread, and those of a block for each bin, that pay for private bins.
# Up to here, one launch in which every block reads all the keys beats three that read each once.
_MAX_SCANNED_KEYS, _WIDE_ROW_BYTES = 2048, 1024
_MAX_TABLE, _MAX_TABLE_PER_KEY = 1 << 26, 16  # Elements of scratch, of which only those with a key are touched.
_MAX_UNSORTED_KEYS = 1 << 14  # With more, a sort costs less than it does for every block to read them all.
_HASH = DType("uint16")  # Two passes sort it.
_GOLDEN_RATIO = 2654435761  # Fibonacci hashing, which spreads consecutive keys evenly.
_ATOMICS = {Add: "add", Min: "min", Max: "max", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}


class Scatter(NamedTuple):
    """Updates that share their loops and their key. Two iterations can meet only with equal keys and `columns`."""

    updates: list[Update]
    rows: list[Axis]
    columns: list[Axis]
    key: dict[int, Expr]  # The indices that vary along the rows alone, by axis.

    @property
    def guard(self) -> Expr:
        return self.updates[0].guard


def grouped(updates: Sequence[Update]) -> list[Scatter]:
    """Ordered updates of several buffers by one key, such as of a KV cache's two halves, share their launches."""
    scatters: list[Scatter] = []
    for update in updates:
        indices, pinned = update.store.indices, update.indirect.union(variables(update.guard))
        free = {axis.var: axis for axis in update.free_axes() if axis.var not in pinned}
        columns = list(dict.fromkeys(var for index in indices for var in variables(index) if var in free))
        rows = [axis for axis in update.axes if axis.var not in set(columns)]
        varying = {at: index for at, index in enumerate(indices) if ops.constant_value(index) is None}
        key = {at: index for at, index in varying.items() if variables(index).isdisjoint(columns)}
        new = Scatter([update], rows, [free[var] for var in columns], key)
        if scatters and _can_share(scatters[-1], new):
            scatters[-1].updates.append(update)
        else:
            scatters.append(new)
    return scatters


def _can_share(first: Scatter, second: Scatter) -> bool:
    def header(each: Scatter) -> tuple[Expr, ...]:
        loops = (axis.var for axis in (*each.rows, *each.columns))
        return (each.guard, *loops, *map(_unchecked, each.key.values()))

    a, b = first.updates[0], second.updates[0]
    is_apart = all(each.is_apart_from(b) for each in first.updates)
    is_alike = is_apart and len(first.columns) == len(second.columns)
    return is_alike and not (_atomic_for(a) or _atomic_for(b)) and structural_equal(header(first), header(second))


def _unchecked(index: Expr) -> Expr:
    """The store checks its own index. The loads within it keep their checks."""
    return index.args[0] if isinstance(index, Call) and index.op is CHECK_INDEX else index


def write_scatter(scatter: Scatter, work: Workspace) -> None:
    first = scatter.updates[0]
    if atomic := _atomic_for(first):
        _write_atomics(first, atomic, work)
    elif first.is_atomic:
        for row, column, lanes in _vectors(scatter, work):
            _update_vector(scatter, row, column, lanes, work.code)
    elif work.sizes.holds(_has_enough_free_axes(scatter, work)):
        _write_in_order(scatter, work)
    elif _can_use_table(scatter) and work.sizes.holds(_is_table_faster(scatter, work)):
        _write_last_stores(scatter, work)
    elif not first.overwrites and work.sizes.holds(_is_sorting_faster(work.count(scatter.rows))):
        _write_sorted(scatter, work)
    else:
        _write_owners(scatter, work)


def _point(code: Code, axes: Sequence[Axis], position: Expr) -> dict[Var, Expr]:
    indices = safe_delinearize(long(position), [long(axis.extent) for axis in axes])
    return {
        axis.var: code.let(axis.var.name, ops.cast(axis.var.dtype, index))
        for axis, index in zip(axes, indices, strict=True)
    }


@contextlib.contextmanager
def _one_thread_each(code: Code, count: Expr) -> Iterator[Expr]:
    with (
        code.kernel(_RULE),
        code.threads("block", ThreadAxis.BLOCK_X, ceil_div(count, _THREADS)) as block,
        code.threads("thread", ThreadAxis.THREAD_X, _THREADS) as thread,
    ):
        position = code.let("position", long(block) * _THREADS + long(thread))
        with code.when(position < count):
            yield position


def _emit_atomic(code: Code, name: str, place: BufferLoad, value: Expr) -> None:
    (op,) = (each for each in intrinsics.ATOMICS if each.name == f"atomic_{name}")
    code.emit(ops.execute(op, AddressOf(place.buffer, place.indices).at(place), value).at(place))


def _element(buffer: Buffer, *indices: Expr | int) -> BufferLoad:
    return BufferLoad(buffer, tuple(map(ops.as_expr, indices)))


def _moved(place: BufferLoad, point: dict[Var, Expr]) -> BufferLoad:
    return place.replace(indices=tuple(substitute(index, point) for index in place.indices))


def _resident_blocks(work: Workspace) -> int:
    return gpu_of(work.target).multiprocessors * _BLOCKS_PER_SM


# Integer reductions.


class _Atomic(NamedTuple):
    name: str
    operand: Expr
    identity: Expr


def _atomic_for(update: Update) -> _Atomic | None:
    if update.store.value.dtype.bits < 32 or not (found := update.as_reduction()):
        return None
    (result,), (identity,) = found[0].results, found[0].identities
    name = _ATOMICS.get(result.op.name if isinstance(result, Call) else type(result))
    return _Atomic(name, found[1], identity) if name else None


def _write_atomics(update: Update, atomic: _Atomic, work: Workspace) -> None:
    """A histogram with few bins is first counted in shared memory, where its atomics contend within one block."""
    code, count, place = work.code, work.count(update.axes), place_of(update.store)
    shape = [long(size) for size in place.buffer.shape]
    size = ops.product(shape, INT64)

    def iteration(position: Expr, target: BufferLoad) -> None:
        point = _point(code, update.axes, position)
        with code.when(substitute(update.guard, point)):
            _emit_atomic(code, atomic.name, _moved(target, point), substitute(atomic.operand, point))

    share = ops.maximum(size, long(_THREADS)) * _MIN_SHARE
    if not work.sizes.holds(ops.logical_and(size <= _MAX_SHARED_BINS, count >= share)):
        with _one_thread_each(code, count) as position:
            iteration(position, place)
        return
    blocks = code.let("blocks", ops.minimum(count // share, long(_resident_blocks(work))))
    with (
        code.kernel(_RULE),
        code.threads("block", ThreadAxis.BLOCK_X, blocks) as block,
        code.threads("thread", ThreadAxis.THREAD_X, _THREADS) as thread,
    ):

        def strided(first: Expr, stride: Expr, limit: Expr) -> Iterator[Expr]:
            with code.loop("round", ceil_div(limit - first, at_least_one(stride))) as number:
                yield code.let("position", first + number * stride)

        capacity = ops.constant_value(size) or _MAX_SHARED_BINS
        copies = min(max(_SPREAD_BINS // capacity, 1), WARP_SIZE)
        bins = code.buffer("bins", place.dtype, [capacity * copies], "shared")
        for position in strided(long(thread), long(_THREADS), size * copies):
            code.store(_element(bins, position), atomic.identity)
        code.barrier()
        own = linearize(list(map(long, place.indices)), shape) * copies + long(thread % copies)
        for position in strided(long(block) * _THREADS + long(thread), blocks * _THREADS, count):
            iteration(position, _element(bins, own).at(place))
        code.barrier()
        for position in strided(long(thread), long(_THREADS), size * copies):
            total, indices = code.let("total", _element(bins, position)), safe_delinearize(position // copies, shape)
            with code.when(total != atomic.identity):
                _emit_atomic(code, atomic.name, place.replace(indices=tuple(indices)), total)


# Many short scatters side by side, as in `Out[b, Idx[b, k]] = X[b, k]`.


def _batch_axes(scatter: Scatter) -> list[Axis]:
    free = [{axis.var for axis in update.free_axes()} for update in scatter.updates]
    return [axis for axis in scatter.rows if all(axis.var in each for each in free)]


def _has_enough_free_axes(scatter: Scatter, work: Workspace) -> Expr:
    """Whether the owners, which are few, would have longer to go than one thread for each of the scatters."""
    batch = _batch_axes(scatter)
    if not batch:
        return ops.as_expr(False)
    return ops.logical_and(work.count(batch) >= _resident_blocks(work), work.count(scatter.columns) < WARP_SIZE)


def _write_in_order(scatter: Scatter, work: Workspace) -> None:
    code, free = work.code, [*_batch_axes(scatter), *scatter.columns]
    carried = [axis for axis in scatter.rows if axis.var not in {each.var for each in free}]
    with _one_thread_each(code, work.count(free)) as position:
        point = _point(code, free, position)
        with code.loop("iteration", work.count(carried)) as iteration:
            point |= _point(code, carried, iteration)
            with code.when(substitute(scatter.guard, point)):
                for update in scatter.updates:
                    code.emit(substitute(update.store, point))


# The last store wins.


def _can_use_table(scatter: Scatter) -> bool:
    """Whether an iteration overwrites all that an earlier one with its key has stored."""
    rows, columns = ([axis.var for axis in axes] for axes in (scatter.rows, scatter.columns))
    used = [variables(index) for update in scatter.updates for index in update.store.indices]
    is_mixed = any(not each.isdisjoint(rows) and not each.isdisjoint(columns) for each in used)
    return not is_mixed and all(update.overwrites for update in scatter.updates)


def _table_shape(scatter: Scatter) -> list[Expr]:
    return [scatter.updates[0].store.buffer.shape[at] for at in scatter.key]


def _is_table_faster(scatter: Scatter, work: Workspace) -> Expr:
    count, size = work.count(scatter.rows), ops.product(map(long, _table_shape(scatter)), INT64)
    row_bytes = work.count(scatter.columns) * sum(each.store.value.dtype.bytes for each in scatter.updates)
    is_narrow = ops.logical_and(row_bytes > 0, row_bytes < _WIDE_ROW_BYTES)
    fits = size <= ops.maximum(count * _MAX_TABLE_PER_KEY, long(_MAX_TABLE))
    return ops.all_of([count > _MAX_SCANNED_KEYS, count <= INT32.highest, is_narrow, fits])


def _write_last_stores(scatter: Scatter, work: Workspace) -> None:
    """A table has the last iteration of each key. It is cleared by a scatter too, so its size costs no time."""
    code, count = work.code, work.count(scatter.rows)
    table = code.buffer("last", INT32, _table_shape(scatter), "global")
    last = _element(table, *scatter.key.values()).at(scatter.updates[0].store)

    def rows() -> Iterator[tuple[Expr, BufferLoad]]:
        with _one_thread_each(code, count) as row:
            point = _point(code, scatter.rows, row)
            with code.when(substitute(scatter.guard, point)):
                yield ops.cast(INT32, row), _moved(last, point)

    for _, entry in rows():
        code.store(entry, ops.const(0, INT32))
    for row, entry in rows():
        _emit_atomic(code, "max", entry, row)
    for row, column, lanes in _vectors(scatter, work):
        _update_vector(scatter, row, column, lanes, code, long(last) == row)


def _vectors(scatter: Scatter, work: Workspace) -> Iterator[tuple[Expr, Expr, int]]:
    """A kernel with a thread for each vector of each row. It gives the row, the first column, and the lanes."""
    count, width = work.count(scatter.rows), work.count(scatter.columns)
    lanes = _lanes(scatter, work) if work.sizes.is_known(width) else 1
    with _one_thread_each(work.code, count * (width // lanes)) as position:
        row, vector = safe_delinearize(position, [count, width // lanes])
        yield work.code.let("row", row), vector * lanes, lanes


def _lanes(scatter: Scatter, work: Workspace) -> int:
    if not scatter.columns:
        return 1
    length = scatter.columns[-1].extent
    widest = VECTOR_BYTES // max(max(each.store.value.dtype.bytes for each in scatter.updates), 2)
    widths = [widest >> shift for shift in range(widest.bit_length())] if work.sizes.is_known(length) else [widest, 1]
    return next(lanes for lanes in widths if work.sizes.holds(length % lanes == 0))


def _update_vector(scatter: Scatter, row: Expr, column: Expr, lanes: int, code: Code, is_due: Expr = TRUE) -> None:
    """`is_due` may use the axes of the rows."""
    point, last = _point(code, scatter.rows, row), [axis.var for axis in scatter.columns[-1:]]
    with code.when(substitute(ops.logical_and(scatter.guard, is_due), point)):
        point |= _point(code, scatter.columns, column)
        for update in scatter.updates:
            # Outside the vector loop, each index is loaded and checked once.
            indices = [
                code.let("index", substitute(index, point)) if variables(index).isdisjoint(last) else index
                for index in update.store.indices
            ]
            place = place_of(update.store).replace(indices=tuple(indices))
            value = update.with_old_value(place)
            with code.loop("lane", lanes, ForKind.VECTORIZED) as lane:
                own = point | {var: point[var] + ops.cast(var.dtype, lane) for var in last}
                if update.is_atomic and isinstance(value, Add):
                    _emit_atomic(code, "add", _moved(place, own), with_fresh_symbols(value.b, own))
                else:
                    code.store(substitute(place, own), with_fresh_symbols(value, own))


# Owner computes.


def _write_owners(scatter: Scatter, work: Workspace) -> None:
    """Keys are hashed to teams of threads. Each block reads all the keys, and its teams run their own iterations.

    A thread keeps its columns, so all the updates of an element are in its program order.
    """
    code, count, lanes = work.code, work.count(scatter.rows), _lanes(scatter, work)
    vectors = work.count(scatter.columns) // lanes
    team_size = min(max(power_of_two_above(ops.constant_value(vectors) or _THREADS), WARP_SIZE), _THREADS)
    teams, strips = _THREADS // team_size, code.let("strips", ceil_div(vectors, team_size))
    # With twice as many teams as keys, few have more than one.
    owners = ops.minimum(ceil_div(count * 2, teams), ceil_div(long(_resident_blocks(work)), at_least_one(strips)))
    owners = code.let("owners", owners)
    with (
        code.kernel(_RULE),
        code.threads("block", ThreadAxis.BLOCK_X, owners * strips) as block,
        code.threads("thread", ThreadAxis.THREAD_X, _THREADS) as thread,
    ):
        owner, strip = (code.let("place", each) for each in block_indices(block, [owners, strips]))
        vector = code.let("vector", strip * team_size + long(thread % team_size))

        team = _hash(scatter, owners * teams)

        def is_ours(row: Expr) -> Expr:
            is_own = ops.logical_and(scatter.guard, team // teams == ops.cast(INT32, owner))
            return substitute(is_own, _point(code, scatter.rows, row))

        for row in _matching(code, count, thread, is_ours):
            # A thread that fails a check leaves stale bits behind, so the row and its guard are tested again.
            with code.when(ops.logical_and(row < count, vector < vectors)):
                is_due = team % teams == thread // team_size if teams > 1 else TRUE
                _update_vector(scatter, row, vector * lanes, lanes, code, is_due)


def _is_sorting_faster(count: Expr) -> Expr:
    return ops.logical_and(count > _MAX_UNSORTED_KEYS, count <= INT32.highest)


def _write_sorted(scatter: Scatter, work: Workspace) -> None:
    """A stable sort by the keys' hashes puts the iterations of each owner side by side. The first of them runs all."""
    # Most builds need not wait for the library's kernels to load.
    from tir.kernels.host_code import expand
    from tir.kernels.sort import sort_long_rows
    from tir.kernels.sort_keys import Order
    from tir.kernels.sort_rows import ITEMS, SortProblem

    code, count = work.code, work.count(scatter.rows)
    hashes, owners, rows = (
        code.buffer(name, dtype, [long(1), ops.cast(INT32, count)], "global")
        for name, dtype in (("hashes", _HASH), ("owners", _HASH), ("rows", INT64))
    )
    with _one_thread_each(code, count) as row:
        owner = ops.if_then_else(scatter.guard, _hash(scatter, long(1 << _HASH.bits)), ops.cast(INT32, row))
        code.store(_element(hashes, 0, row), ops.cast(_HASH, substitute(owner, _point(code, scatter.rows, row))))
    code.emit(expand(sort_long_rows, SortProblem(Order(str(_HASH), descending=False), ITEMS, hashes, owners, rows)))
    for first, column, lanes in _vectors(scatter, work):
        owner, at = code.let("owner", _element(owners, 0, first)), _element(code.buffer("at", INT64, [1]), 0)
        code.store(at, first)
        with (
            code.when(ops.logical_or(first == 0, _element(owners, 0, first - 1) != owner)),
            code.nested(functools.partial(While, ops.logical_and(at < count, _element(owners, 0, at) == owner))),
        ):
            _update_vector(scatter, code.let("row", _element(rows, 0, at)), column, lanes, code)
            code.store(at, at + 1)


def _hash(scatter: Scatter, buckets: Expr) -> Expr:
    """A number below `buckets`, of which there are at most 65,536."""
    mixed = ops.const(0, UINT32)
    for index in scatter.key.values():
        mixed = (mixed + ops.cast(UINT32, _unchecked(index))) * ops.const(_GOLDEN_RATIO, UINT32)
    return ops.cast(INT32, (mixed >> 16) * ops.cast(UINT32, buckets) >> 16)


def _matching(code: Code, count: Expr, thread: Expr, test: Callable[[Expr], Expr]) -> Iterator[Expr]:
    """A loop, in each thread of a block, over the positions below `count` that pass a test. They share the testing."""
    chunk_size, lane = _THREADS * _KEYS_PER_THREAD, thread % WARP_SIZE
    ballots = code.buffer("ballots", UINT32, [WARP_SIZE], "shared")
    passes = code.buffer("passes", BOOL, [_KEYS_PER_THREAD])
    with code.rolled("chunk", ceil_div(count, chunk_size)) as chunk:
        first = code.let("first", chunk * chunk_size)
        # With no branch and no vote between them, the loads are in flight together.
        with code.unrolled("item", _KEYS_PER_THREAD) as item:
            position = code.let("position", first + long(item * _THREADS + thread))
            code.store(
                _element(passes, item), ops.logical_and(test(ops.minimum(position, count - 1)), position < count)
            )
        code.barrier()
        with code.unrolled("item", _KEYS_PER_THREAD) as item:
            ballot = _ballot(code, _element(passes, item))
            with code.when(lane == 0):
                code.store(_element(ballots, (item * _THREADS + thread) // WARP_SIZE), ballot)
        code.barrier()
        for word in _set_bits(code, _ballot(code, _element(ballots, lane) != 0)):
            for bit in _set_bits(code, _element(ballots, word)):
                yield code.let("row", first + long(word * WARP_SIZE + bit))


def _ballot(code: Code, condition: Expr) -> Expr:
    return code.let("ballot", ops.call(intrinsics.WARP_BALLOT, condition, ops.const(UINT32.highest, UINT32)))


def _set_bits(code: Code, word: Expr) -> Iterator[Expr]:
    """A loop over them, from the lowest."""
    rest, one = _element(code.buffer("bits", UINT32, [1]), 0), ops.const(1, UINT32)
    code.store(rest, word)
    with code.nested(lambda body: While(rest != 0, body)):
        bit = code.let("bit", ops.cast(INT32, popcount(rest ^ (rest - one))) - 1)
        code.store(rest, rest & (rest - one))
        yield bit
