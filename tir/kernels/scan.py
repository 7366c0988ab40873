"""An inclusive scan on the GPU that reads and writes each element once.

A block scans one tile of a row, and looks back at what earlier tiles have published to learn what comes before it.
What they publish forms a tree with 32 branches at each level. So a tile waits for one value a lane at each level, no
chain of waits is longer than the tree is deep, and floats are combined in the same order on every run.
"""
# mypy: ignore-errors

from collections.abc import Callable
from typing import Any

from tir.errors import TirError, entry_point
from tir.ir import DType, Expr, PrimFunc
from tir.script import T

_WARP, _ALL_LANES = 32, 0xFFFFFFFF
_WIDEST_ACCESS = 16
_BYTES_PER_THREAD = 128
_READY = 1 << 32  # A published word has this flag above 32 bits of the value, so the two arrive together.

# A NaN stays, as in NumPy. With T.min and T.max, the result would depend on how the elements were grouped.
_OPERATORS = {
    "sum": lambda a, b: a + b,
    "product": lambda a, b: a * b,
    "min": lambda a, b: T.Select(T.Or(a < b, a != a), a, b),
    "max": lambda a, b: T.Select(T.Or(a > b, a != a), a, b),
}


@entry_point
def scan(dtype: str, op: str = "sum", *, ndim: int = 1, threads: int = 256, items: int | None = None) -> PrimFunc:
    """A function `(A, Out)` for a GPU that scans an array of any size along its last axis.

    `op` is "sum", "product", "min" or "max", and `ndim` is 1 or 2. A block has `threads` threads, and each holds
    `items` elements of a long row.
    """
    if ndim not in (1, 2):
        raise TirError(f"a scan takes arrays of 1 or 2 axes, not {ndim!r}", hint="reshape the array to (rows, length)")
    scan_rows = row_scanner(dtype, op, threads, items)

    @T.prim_func
    def main(a: T.handle, out: T.handle):
        T.func_attr({"tir.in_bounds": True})
        rows, length = T.int64(), T.int64()
        A = T.match_buffer(a, (rows, length)[-ndim:], dtype)
        Out = T.match_buffer(out, (rows, length)[-ndim:], dtype)
        scan_rows(rows if ndim == 2 else 1, length, _reader(A), _writer(Out))

    return main


def _reader(A: Any) -> Callable[..., Expr]:
    return lambda row, column: A[(row, column)[-len(A.shape) :]]


def _writer(Out: Any) -> Callable[..., None]:
    @T.macro
    def store(row, column, value):
        Out[(row, column)[-len(Out.shape) :]] = value

    return store


def row_scanner(dtype: str, op: str, threads: int = 256, items: int | None = None) -> Callable[..., None]:
    """A macro `(rows, length, load, store)` for host code, which launches the kernels of a scan.

    `load(row, column)` builds the expression for an element of type `dtype`, and the macro `store(row, column, value)`
    is given each result. For half floats that is a float32, the type in which they are combined.
    """
    element = DType(dtype)
    if element.lanes > 1 or not (element.is_integer or element.is_float) or not element.is_computable:
        raise TirError(f"a scan takes integers or floats, not {dtype}")
    if op not in _OPERATORS:
        raise TirError(f"a scan has no operator {op!r}", hint=f"it has {', '.join(_OPERATORS)}")
    kind = DType("float32") if element.is_narrow_float else element
    vector = min(_WIDEST_ACCESS // element.bytes, 8)
    items = _BYTES_PER_THREAD // max(kind.bytes, 4) if items is None else items
    if not (_is_multiple(threads, _WARP, _WARP * _WARP) and _is_multiple(items, vector, 256)):
        hint = f"`threads` is a multiple of {_WARP} up to 1024, and `items` a multiple of {vector} up to 256"
        raise TirError(f"cannot scan {dtype} with {threads!r} threads of {items!r} items", hint=hint)
    combine, identity = _OPERATORS[op], _identity(op, kind)
    warps, rounds, tile_size, words = threads // _WARP, items // vector, threads * items, -(-kind.bytes // 4)
    bits = f"uint{kind.bits}"

    @T.macro
    def scan_lanes(value, lane, width):
        """Scan the element `value[0]` over each group of `width` lanes."""
        for step in T.unroll(5):
            below = T.tvm_warp_shuffle_up(_ALL_LANES, value[0], 1 << step, width)
            value[0] = T.Select(lane >= 1 << step, combine(below, value[0]), value[0])

    @T.macro
    def scan_vectors(Items, at, Carry, lane, width):
        """Scan a vector from each of `width` lanes. `Carry` has what comes before them, and then takes them in too."""
        for v in T.unroll(1, vector):
            Items[at, v] = combine(Items[at, v - 1], Items[at, v])
        Through = T.decl_buffer((1,), kind, scope="local")
        Through[0] = Items[at, vector - 1]
        scan_lanes(Through, lane, width)
        below = T.tvm_warp_shuffle_up(_ALL_LANES, Through[0], 1, width)
        before = T.Select(lane > 0, combine(Carry[0], below), Carry[0])
        for v in T.unroll(vector):
            Items[at, v] = combine(before, Items[at, v])
        Carry[0] = combine(Carry[0], T.tvm_warp_shuffle(_ALL_LANES, Through[0], width - 1, width))

    @T.macro
    def publish(State, place, value):
        for word in T.unroll(words):
            part = T.Cast("uint64", T.reinterpret(bits, value)) >> T.Cast("uint64", 32 * word)
            T.atomic_exchange(State[place, word], part & T.uint64(_READY - 1) | T.uint64(_READY))

    @T.macro
    def receive(State, place, Value):
        whole = T.uint64(0)
        for word in T.unroll(words):
            seen = T.uint64(0)
            while seen == 0:
                seen = T.load_acquire(State[place, word])
            whole |= (seen - T.uint64(_READY)) << T.Cast("uint64", 32 * word)
        Value[0] = T.reinterpret(kind, T.Cast(bits, whole))

    @T.macro
    def look_back(State, first, tile, total, Before, lane):
        """Each tile publishes the total of the largest subtree that ends with it, and gathers those to its left."""
        Part = T.decl_buffer((1,), kind, scope="local")
        Before[0] = identity
        node, span, is_due = tile, 1, True
        while node > 0 or is_due:
            siblings = node % _WARP
            if is_due and siblings < _WARP - 1:
                if lane == 0:
                    publish(State, first + tile, combine(Before[0], total))
                is_due = False
            Part[0] = identity
            if lane < siblings:
                receive(State, first + (node - siblings + lane + 1) * span - 1, Part)
            scan_lanes(Part, lane, _WARP)
            Before[0] = combine(T.tvm_warp_shuffle(_ALL_LANES, Part[0], _WARP - 1), Before[0])
            node, span = node // _WARP, span * _WARP

    @T.macro
    def fetch(Items, load, row, start, length, is_guarded):
        for at in T.unroll(Items.shape[0]):
            for v in T.vectorized(vector):
                column = start + at * _WARP * vector + v
                Items[at, v] = identity
                if not is_guarded or column < length:
                    Items[at, v] = load(row, column)

    @T.macro
    def deliver(Items, before, store, row, start, length):
        for at in T.unroll(Items.shape[0]):
            for v in T.vectorized(vector):
                column = start + at * _WARP * vector + v
                if column < length:
                    store(row, column, combine(before, Items[at, v]))

    @T.macro
    def scan_tile(State, Ticket, tiles, length, load, store):
        Number = T.decl_buffer((1,), "int32", scope="shared")
        Totals = T.decl_buffer((warps,), kind, scope="shared")
        Starts = T.decl_buffer((warps,), kind, scope="shared")
        thread = T.launch_thread("threadIdx.x", threads)
        warp, lane = thread // _WARP, thread % _WARP
        Items = T.decl_buffer((rounds, vector), kind, scope="local")
        Carry = T.decl_buffer((1,), kind, scope="local")
        Before = T.decl_buffer((1,), kind, scope="local")
        # Blocks take tiles in the order in which they start, so none waits for a block that is not yet running.
        if thread == 0:
            Number[0] = T.atomic_add(Ticket[0], 1)
        T.tvm_storage_sync("shared")
        number = Number[0]
        row = T.Cast("int64", number // tiles)
        tile = number % tiles
        start = T.Cast("int64", tile) * tile_size + (warp * rounds * _WARP + lane) * vector
        if tile < length // tile_size:  # With no guard between them, all the loads are under way at once.
            fetch(Items, load, row, start, length, False)
        else:
            fetch(Items, load, row, start, length, True)
        Carry[0] = identity
        for at in T.unroll(rounds):
            scan_vectors(Items, at, Carry, lane, _WARP)
        if lane == 0:
            Totals[warp] = Carry[0]
        T.tvm_storage_sync("shared")
        if warp == 0:
            Carry[0] = T.if_then_else(lane < warps, Totals[lane], identity)
            scan_lanes(Carry, lane, _WARP)
            below = T.tvm_warp_shuffle_up(_ALL_LANES, Carry[0], 1)
            total = T.tvm_warp_shuffle(_ALL_LANES, Carry[0], warps - 1)
            look_back(State, number - tile, tile, total, Before, lane)
            if lane < warps:
                Starts[lane] = T.Select(lane > 0, combine(Before[0], below), Before[0])
        T.tvm_storage_sync("shared")
        before = Starts[warp]
        deliver(Items, before, store, row, start, length)

    @T.macro
    def scan_long_rows(rows, length, load, store):
        tiles = T.ceildiv(length, tile_size)
        # Each call clears its own state, so calls on several streams and replays of a graph cannot disturb each other.
        State = T.decl_buffer((rows * tiles, words), "uint64")
        Ticket = T.decl_buffer((1,), "int32")
        for block in T.thread_binding(T.ceildiv(rows * tiles, threads), thread="blockIdx.x"):
            for thread in T.thread_binding(threads, thread="threadIdx.x"):
                if block * threads + thread < rows * tiles:
                    for word in T.unroll(words):
                        State[block * threads + thread, word] = 0
                if block == 0 and thread == 0:
                    Ticket[0] = 0
        with T.launch_thread("blockIdx.x", rows * tiles):
            scan_tile(State, Ticket, T.Cast("int32", tiles), length, load, store)

    @T.macro
    def scan_short_rows(rows, length, load, store):
        """A row takes a warp, or as small a part of one as holds it."""
        shift = T.Cast("int32", T.min(T.ceil_log2(T.ceildiv(length, vector)), 5))
        for block in T.thread_binding(T.ceildiv(rows, threads >> shift), thread="blockIdx.x"):
            for thread in T.thread_binding(threads, thread="threadIdx.x"):
                Items = T.decl_buffer((1, vector), kind, scope="local")
                Carry = T.decl_buffer((1,), kind, scope="local")
                row = block * (threads >> shift) + (thread >> shift)
                lane = thread & (1 << shift) - 1
                end = T.Select(row < rows, length, 0)  # Lanes past the last row only take part in the shuffles.
                Carry[0] = identity
                for step in range(T.ceildiv(length, _WARP * vector)):
                    start = (step * _WARP + lane) * vector
                    fetch(Items, load, row, start, end, True)
                    scan_vectors(Items, 0, Carry, lane, 1 << shift)
                    deliver(Items, identity, store, row, start, end)

    @T.macro
    def scan_rows(rows, length, load, store):
        if length <= tile_size // 4:
            scan_short_rows(T.Cast("int64", rows), T.Cast("int64", length), load, store)
        else:
            scan_long_rows(T.Cast("int64", rows), T.Cast("int64", length), load, store)

    return scan_rows


def _is_multiple(number: object, step: int, most: int) -> bool:
    return isinstance(number, int) and number in range(step, most + 1, step)


def _identity(op: str, kind: DType) -> Expr:
    if op in ("sum", "product"):
        # Adding a positive zero would lose the sign of a negative one.
        return T.Cast(kind, 1 if op == "product" else -0.0 if kind.is_float else 0)
    if kind.is_float:
        return T.infinity(kind) if op == "min" else -T.infinity(kind)
    return T.max_value(kind) if op == "min" else T.min_value(kind)
