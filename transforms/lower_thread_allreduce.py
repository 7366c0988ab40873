"""Write out each reduction across threads as shuffles within warps and shared memory between them."""

from collections.abc import Iterable, Sequence

from tir.analysis.accesses import AccessFinder
from tir.arith import Analyzer
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, INT32, UINT32, AddressOf, AllReduce, Bind, Buffer, BufferLoad, BufferStore, Call, Expr, If, IntImm,
    IRModule, LaunchThread, PrimFunc, Seq, Stmt, Var, allocate, new_buffer, ops, rewrite, seq, tiles, walk,
)  # fmt: skip
from tir.ir.intrinsics import INTRINSICS
from tir.ir.target import Gpu, gpu_of
from tir.transforms.base import prim_func_pass
from tir.transforms.kernels import launches_of_several, rewrite_kernels
from tir.transforms.lift_barriers import lift_barriers
from tir.transforms.unify_thread_binding import unify_threads

# A thread combines up to this many values from shared memory. With more, another level is faster.
_MAX_FAN_IN = 4


@prim_func_pass
def LowerThreadAllreduce(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """Any number of threads, along any axes, can take part. ThreadSync adds the barriers."""
    if not func.contains(AllReduce):
        return func
    func = rewrite_kernels(unify_threads(func, mod), lambda kernel: _lower_kernel(kernel, gpu_of(func.target)))
    for left in walk(func, AllReduce):
        raise TirError(
            "T.tvm_thread_allreduce must be in the function that launches its threads",
            left,
            "make this function private, so that it is inlined",
        )
    return func


def _lower_kernel(kernel: Seq, gpu: Gpu) -> Stmt:
    launches = launches_of_several(kernel, BLOCK_AXES)
    finder = AccessFinder()
    finder.visit(kernel)

    def lower(reduce: AllReduce) -> Stmt:
        named = {var for thread in reduce.threads for var in walk(finder.inline(thread), Var)}
        return _AllReduceWriter(reduce, launches, named, gpu).statements()

    return rewrite(lift_barriers(kernel, set(walk(kernel, AllReduce)), _with_idle_threads), {AllReduce: lower})


def _with_idle_threads(reduce: Stmt, guard: Expr) -> Stmt:
    """All threads take part. Those that the program leaves out give nothing and store nothing."""
    assert isinstance(reduce, AllReduce)
    results = [new_buffer("reduced", value.dtype, (), "local") for value in reduce.values]
    stores = [
        BufferStore(output.buffer, BufferLoad(result, ()), output.indices).at(reduce)
        for output, result in zip(reduce.destinations, results, strict=True)
    ]
    everywhere = reduce.replace(
        condition=ops.logical_and(guard, reduce.condition),
        destinations=tuple(AddressOf(result, ()) for result in results),
    )
    return seq([allocate(result) for result in results], everywhere, If(guard, seq(stores)).at(reduce))


def _position(launches: Sequence[LaunchThread]) -> tuple[Expr, Expr]:
    """A thread's number among those that differ only along these axes, and how many they are."""
    number, count = ops.const(0, INT32), ops.const(1, INT32)
    for launch in launches:
        number, count = number + ops.cast(INT32, launch.var) * count, count * ops.cast(INT32, launch.extent)
    return number, count


class _AllReduceWriter:
    def __init__(self, reduce: AllReduce, launches: list[LaunchThread], named: set[Var], gpu: Gpu) -> None:
        self._reduce, self._reducer = reduce, reduce.reducer
        self._warp, self._max_threads = gpu.subgroup_size, gpu.max_threads
        self._stmts: list[Stmt] = []
        along = [launch for launch in launches if launch.var in named]
        self._rank, self._width = _position(along)
        self._group, self._groups = _position([launch for launch in launches if launch.var not in named])
        self._are_consecutive = along == launches[: len(along)]

    def statements(self) -> Stmt:
        reduce, width = self._reduce, ops.constant_value(self._width)
        values = self._named(
            ops.if_then_else(reduce.condition, value, identity)
            for value, identity in zip(reduce.values, self._reducer.identities, strict=True)
        )
        # Shuffles need each group to start at the start of a warp, or to tile one.
        is_aligned = width is not None and (
            ops.constant_value(self._groups) == 1 or width % self._warp == 0 or self._warp % max(width, 1) == 0
        )
        can_shuffle = self._are_consecutive and all(value.dtype.lanes == 1 for value in values)
        if can_shuffle and width is not None and is_aligned:
            values = self._by_shuffles(values, width)
        elif can_shuffle and self._divides_warp():
            values = self._by_part_of_a_warp(values)
        elif can_shuffle and ops.constant_value(self._groups) == 1 and Analyzer().factor(self._width) % self._warp == 0:
            values = self._by_any_number_of_warps(values)
        else:
            values = self._by_shared_memory(values, width or self._max_threads)
        for output, value in zip(reduce.destinations, values, strict=True):
            store = BufferStore(output.buffer, value, output.indices)
            self._stmts.append(store if output.buffer.scope() == "local" else If(self._rank == 0, seq(store)))
        result = seq(self._stmts)
        for stmt in walk(result, Stmt):
            stmt.at(reduce)
        return result

    def _divides_warp(self) -> bool:
        """Whether the width is `1 << k`, for a `k` that leaves it within a warp."""
        match self._width:
            case Call(_, op, (IntImm(_, 1), shift)) if op.name == "shift_left":
                low, high = Analyzer().bounds(shift)
                return 0 <= low <= high < self._warp.bit_length()
        return False

    def _named(self, values: Iterable[Expr]) -> list[Expr]:
        lets = [Bind(Var("partial", value.dtype), value) for value in values]
        self._stmts += lets
        return [let.var for let in lets]

    def _combined(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        return tiles.applied(self._reducer, [*left, *right])

    def _shuffled(self, kind: str, values: Sequence[Expr], operand: int, width: Expr | int) -> list[Expr]:
        everyone = ops.const(UINT32.highest, UINT32)
        return self._named(
            ops.call(INTRINSICS[f"tvm_warp_shuffle{kind}"], everyone, value, operand, width) for value in values
        )

    def _or_identity(self, exists: Expr, values: Iterable[Expr]) -> list[Expr]:
        return self._named(
            ops.if_then_else(exists, value, identity)
            for value, identity in zip(values, self._reducer.identities, strict=True)
        )

    def _within_warps(self, values: list[Expr], count: int, missing_from: int | None = None) -> list[Expr]:
        """Reduce each group of up to `count` lanes into its first. Ranks from `missing_from` up have no thread."""
        span = 1 << (count - 1).bit_length()
        for distance in (span >> level for level in range(1, span.bit_length())):
            others = self._shuffled("_down", values, distance, span)
            if missing_from is not None:
                others = self._or_identity(self._rank + distance < missing_from, others)
            values = self._named(self._combined(values, others))
        return values

    def _by_shuffles(self, values: list[Expr], width: int) -> list[Expr]:
        is_ragged = width % self._warp != 0 and self._warp % width != 0
        values = self._within_warps(values, min(width, self._warp), width if is_ragged else None)
        if width <= self._warp:
            return values if width == 1 else self._shuffled("", values, 0, 1 << (width - 1).bit_length())
        warps, lane = -(-width // self._warp), self._rank % self._warp
        shared = self._shared(values, warps)
        self._stmts.append(If(lane == 0, self._stores(shared, self._rank // self._warp, values)))
        if warps > _MAX_FAN_IN and not is_ragged:
            values = self._within_warps(self._or_identity(lane < warps, self._loads(shared, lane)), warps)
            return self._shuffled("", values, 0, self._warp)
        return self._gathered(shared, [ops.as_expr(warp) for warp in range(warps)], warps)

    def _by_part_of_a_warp(self, values: list[Expr]) -> list[Expr]:
        for distance in (self._warp >> level for level in range(1, self._warp.bit_length())):
            others = self._shuffled("_down", values, distance, self._width)
            values = self._named(self._combined(values, self._or_identity(distance < self._width, others)))
        return self._shuffled("", values, 0, self._width)

    def _by_any_number_of_warps(self, values: list[Expr]) -> list[Expr]:
        values, lane = self._within_warps(values, self._warp), self._rank % self._warp
        shared = self._shared(values, self._max_threads // self._warp)
        self._stmts.append(If(lane == 0, self._stores(shared, self._rank // self._warp, values)))
        of_warps = self._or_identity(lane < self._width // self._warp, self._loads(shared, lane))
        return self._shuffled("", self._within_warps(of_warps, self._warp), 0, self._warp)

    def _by_shared_memory(self, values: list[Expr], count: int) -> list[Expr]:
        """A tree over at most `count` values, with one barrier for each level."""
        shared = self._shared(values, self._width)
        self._stmts += self._stores(shared, self._rank, values)
        while count > _MAX_FAN_IN:
            remaining = -(-count // _MAX_FAN_IN)
            outer, self._stmts = self._stmts, []
            ranks = [self._rank + distance for distance in range(0, count, remaining)]
            partials = self._gathered(shared, ranks, ops.minimum(self._width, count))
            level = seq(self._stmts, self._stores(shared, self._rank, partials))
            self._stmts = [*outer, If(self._rank < remaining, level)]
            count = remaining
        return self._gathered(shared, [ops.as_expr(rank) for rank in range(count)], self._width)

    def _gathered(self, shared: Sequence[Buffer], ranks: Sequence[Expr], limit: Expr | int) -> list[Expr]:
        """The combination of the values at those of `ranks` that are below `limit`, as the first is."""
        values = self._named(self._loads(shared, ranks[0]))
        for rank in ranks[1:]:
            others = self._or_identity(rank < limit, self._loads(shared, rank))
            values = self._named(self._combined(values, others))
        return values

    def _indices(self, rank: Expr, group: Expr) -> tuple[Expr, Expr]:
        """Consecutive threads get consecutive elements, which avoids bank conflicts."""
        return (group, rank) if self._are_consecutive else (rank, group)

    def _shared(self, values: Sequence[Expr], width: Expr | int) -> list[Buffer]:
        shape = self._indices(ops.as_expr(width), self._groups)
        buffers = [new_buffer("partials", value.dtype, shape, "shared") for value in values]
        self._stmts += map(allocate, buffers)
        return buffers

    def _loads(self, shared: Sequence[Buffer], rank: Expr) -> list[Expr]:
        return [BufferLoad(buffer, self._indices(rank, self._group)) for buffer in shared]

    def _stores(self, shared: Sequence[Buffer], rank: Expr, values: Sequence[Expr]) -> Seq:
        position = self._indices(rank, self._group)
        return seq([BufferStore(buffer, value, position) for buffer, value in zip(shared, values, strict=True)])
