"""An inclusive scan on the GPU that reads and writes each element once.

A block scans one tile of a row, and gets its prefix by a decoupled look-back at what earlier tiles have published.
What they publish forms a tree with 32 branches at each level. So a tile waits for at most 31 values at each level, no
chain of waits is longer than the tree is deep, and floats are combined in the same order on every run.
"""

from collections.abc import Callable
from typing import NamedTuple

from tir.errors import TirError, entry_point
from tir.ir import Buffer, BufferLoad, DType, Expr, PrimFunc, ops, tiles
from tir.ir.function import IN_BOUNDS, MIN_BLOCKS, RULE
from tir.ir.target import DEFAULT_GPU, WARP_SIZE
from tir.script import T

_BRANCHES = WARP_SIZE
_BYTES_PER_THREAD = 128
_READY = 1 << 32  # A published word has this flag above 32 bits of the value, so the two arrive together.
_ATTRIBUTES = {RULE: "scan", tiles.PLAIN_ACCESSES: True}

# For integers and for floats. A NaN stays, as in NumPy.
_OPERATORS = {"sum": ("sum", "sum"), "product": ("prod", "prod"), "min": ("min", "minimum"), "max": ("max", "maximum")}


class _ScanProblem(NamedTuple):
    op: str  # As `T.reduce` names it.
    dtype: DType  # That in which the elements are combined.
    threads: int
    items: int
    vector: int
    run: int  # The consecutive elements that a thread has: a vector, or one.
    load: Callable[[Expr, Expr], Expr]
    store: Callable[[Expr, Expr, Expr], None]

    @property
    def identity(self) -> Expr:
        return tiles.identity(self.op, self.dtype)

    @property
    def words(self) -> int:
        return -(-self.dtype.bytes // 4)

    def combine(self, a: ops.Operand, b: ops.Operand) -> Expr:
        return tiles.combine(self.op, ops.as_expr(a), ops.as_expr(b))

    def blocked(self, threads: int) -> dict[str, tuple[int, int]]:
        return {tiles.BLOCKED: (self.run, threads)}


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
    def main(a: T.handle, out: T.handle) -> None:  # type: ignore[valid-type]
        T.func_attr({IN_BOUNDS: True})
        rows, length = T.int64(), T.int64()
        A = T.match_buffer(a, (rows, length)[-ndim:], dtype)
        Out = T.match_buffer(out, (rows, length)[-ndim:], dtype)
        scan_rows(rows if ndim == 2 else 1, length, _reader(A), _writer(Out))

    return main


def _reader(A: Buffer) -> Callable[..., Expr]:
    return lambda row, column: BufferLoad(A, (row, column)[-len(A.shape) :])


def _writer(Out: Buffer) -> Callable[..., None]:
    @T.macro
    def store(row: Expr, column: Expr, value: Expr) -> None:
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
    if not isinstance(op, str) or op not in _OPERATORS:
        raise TirError(f"a scan has no operator {op!r}", hint=f"it has {', '.join(_OPERATORS)}")
    accumulator = DType("float32") if element.is_narrow_float else element
    vector = min(DEFAULT_GPU.vector_bytes // element.bytes, 8)
    items = _BYTES_PER_THREAD // max(accumulator.bytes, 4) if items is None else items
    if not (_is_multiple(threads, WARP_SIZE, DEFAULT_GPU.max_threads) and _is_multiple(items, vector, 256)):
        hint = f"`threads` is a multiple of {WARP_SIZE} up to 1024, and `items` a multiple of {vector} up to 256"
        raise TirError(f"cannot scan {dtype} with {threads!r} threads of {items!r} items", hint=hint)

    def scan_rows(rows: Expr, length: Expr, load: Callable[..., Expr], store: Callable[..., None]) -> None:
        s = _ScanProblem(_OPERATORS[op][accumulator.is_float], accumulator, threads, items, vector, vector, load, store)
        _scan_rows(s, T.Cast("int64", rows), T.Cast("int64", length))

    return scan_rows


def _is_multiple(number: object, factor: int, limit: int) -> bool:
    return isinstance(number, int) and number in range(factor, limit + 1, factor)


@T.macro
def _scan_rows(s: _ScanProblem, rows: Expr, length: Expr) -> None:
    if length <= s.vector:
        _scan_short_rows(s, rows, length, 1)
    elif length <= 4 * s.vector:
        _scan_short_rows(s, rows, length, 4)
    elif rows > 1 and length % s.vector != 0:  # Without vectors, a striped layout coalesces the accesses.
        _scan_wide_rows(s._replace(run=1), rows, length)
    else:
        _scan_wide_rows(s, rows, length)


@T.macro
def _scan_wide_rows(s: _ScanProblem, rows: Expr, length: Expr) -> None:
    if length <= 16 * s.vector:
        _scan_short_rows(s, rows, length, 16)
    elif length <= s.threads * s.items // 4:
        _scan_short_rows(s, rows, length, WARP_SIZE)
    else:
        _scan_long_rows(s, rows, length)


@T.macro
def _scan_short_rows(s: _ScanProblem, rows: Expr, length: Expr, threads_per_row: int) -> None:
    """A block has whole rows, and carries their prefixes from one tile to the next."""
    block_m, block_n = T.meta_var((max(8 // s.vector, 1) * s.threads // threads_per_row, threads_per_row * s.vector))
    with T.Kernel(T.Cast("int32", T.ceildiv(rows, block_m)), threads=s.threads, attrs=_ATTRIBUTES) as block:
        x, prefix = T.alloc_fragment((block_m, block_n), s.dtype), T.alloc_fragment(block_m, s.dtype)
        scanned, first = T.alloc_fragment((block_m, block_n), s.dtype), T.Cast("int64", block) * block_m
        height = T.Cast("int32", T.min(rows - first, block_m))
        T.fill(prefix, s.identity)
        for chunk in T.serial(T.Cast("int32", T.ceildiv(length, block_n))):
            width = T.Cast("int32", length) - chunk * block_n
            for i, j in T.Parallel(block_m, block_n, annotations=s.blocked(threads_per_row)):
                if i < height and j < width:
                    x[i, j] = s.load(first + i, T.Cast("int64", chunk * block_n + j))
                else:
                    x[i, j] = s.identity
            T.cumsum(x, scanned, dim=1, op=s.op)
            for i, j in T.Parallel(block_m, block_n):
                if i < height and j < width:
                    s.store(first + i, T.Cast("int64", chunk * block_n + j), s.combine(prefix[i], scanned[i, j]))
            T.reduce(x, prefix, s.op, clear=False)


@T.macro
def _scan_long_rows(s: _ScanProblem, rows: Expr, length: Expr) -> None:
    """A tile is cut into a span for each warp. The spans are scanned, and then their aggregates."""
    size, warps, span = T.meta_var((s.threads * s.items, s.threads // WARP_SIZE, WARP_SIZE * s.items))
    per_row = T.Cast("int32", T.ceildiv(length, size))
    count = T.Cast("int32", rows * per_row)
    # Each call clears its own state, so calls on several streams and replays of a graph cannot disturb each other.
    State, Ticket = T.decl_buffer((count, s.words), "uint64"), T.decl_buffer((1,), "int32")
    with T.Kernel(T.ceildiv(count, s.threads), threads=s.threads, attrs={RULE: "scan"}) as block:
        T.clear(State[block * s.threads : (block + 1) * s.threads, :])
        T.clear(Ticket[block : block + 1])  # Writes outside it are dropped.
    # Left alone, NVRTC would take more than twice the registers that the tile needs, and fewer blocks would fit.
    occupancy = T.meta_var(max(DEFAULT_GPU.registers * 2 // (size * max(s.dtype.bytes, 4)), 1))
    with T.Kernel(count, threads=s.threads, attrs={**_ATTRIBUTES, MIN_BLOCKS: min(occupancy, 1024 // s.threads)}):
        Number = T.alloc_shared(1, "int32")
        Aggregates, Prefix = T.alloc_shared(warps, s.dtype), T.alloc_shared(1, s.dtype)
        x, prefix = T.alloc_fragment((warps, span), s.dtype), T.alloc_fragment(warps, s.dtype)
        # Blocks take tiles in the order in which they start, so none waits for a block that is not yet running.
        for _ in T.Parallel(1):
            Number[0] = T.atomic_add(Ticket[0], 1)
        number = Number[0]
        row, tile = T.Cast("int64", number // per_row), number % per_row
        start = T.Cast("int64", tile) * size
        width = T.Cast("int32", T.min(length - start, size))
        for i, j in T.Parallel(warps, span, annotations=s.blocked(WARP_SIZE)):
            if i * span + j < width:
                x[i, j] = s.load(row, start + (i * span + j))
            else:
                x[i, j] = s.identity
        T.cumsum(x, dim=1, op=s.op)
        for i, j in T.Parallel(warps, span):
            if j == span - 1:
                Aggregates[i] = x[i, j]
        if T.get_thread_binding() < WARP_SIZE:
            T.cumsum(Aggregates, op=s.op)
            aggregate = Aggregates[warps - 1]
            _look_back(s, State, number - tile, tile, aggregate, Prefix)
        for i in T.Parallel(warps):
            prefix[i] = s.combine(Prefix[0], Aggregates[i - 1] if i > 0 else s.identity)
        for i, j in T.Parallel(warps, span, annotations=s.blocked(WARP_SIZE)):
            if i * span + j < width:
                s.store(row, start + (i * span + j), s.combine(prefix[i], x[i, j]))


@T.macro
def _look_back(s: _ScanProblem, State: Buffer, first: Expr, tile: Expr, aggregate: Expr, Prefix: Buffer) -> None:
    """Each tile publishes the aggregate of the largest subtree that ends with it, and gathers those to its left."""
    parts, prefix = T.alloc_fragment(_BRANCHES, s.dtype), T.alloc_fragment(1, s.dtype)
    T.fill(prefix, s.identity)
    node, span, must_publish = tile, 1, T.bool(True)
    while T.tvm_thread_invariant(node > 0 or must_publish):
        siblings = node % _BRANCHES
        for k in T.Parallel(1):
            if must_publish and siblings < _BRANCHES - 1:
                _publish(s, State, first + tile, s.combine(prefix[k], aggregate))
        for k in T.Parallel(_BRANCHES):
            parts[k] = s.identity
            if k < siblings:
                parts[k] = _receive(s, State, first + (node - siblings + k + 1) * span - 1)
        T.reduce(parts, prefix, s.op, clear=False)
        node, span, must_publish = node // _BRANCHES, span * _BRANCHES, must_publish and siblings == _BRANCHES - 1
    T.copy(prefix, Prefix)


@T.macro
def _publish(s: _ScanProblem, State: Buffer, slot: Expr, value: Expr) -> None:
    for word in T.unroll(s.words):
        part = T.Cast("uint64", T.reinterpret(f"uint{s.dtype.bits}", value)) >> T.Cast("uint64", 32 * word)
        T.atomic_exchange(State[slot, word], part & T.uint64(_READY - 1) | T.uint64(_READY))


@T.macro
def _receive(s: _ScanProblem, State: Buffer, slot: Expr) -> Expr:
    whole = T.uint64(0)
    for word in T.unroll(s.words):
        seen = T.uint64(0)
        while seen == 0:
            seen = T.load_acquire(State[slot, word])
        whole |= (seen - T.uint64(_READY)) << T.Cast("uint64", 32 * word)
    return T.reinterpret(s.dtype, T.Cast(f"uint{s.dtype.bits}", whole))
