"""What the attention kernels are given, and the parts that they share: sequences, their keys and their windows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.analysis.symbols import variables
from tir.errors import TirError
from tir.ir import INT64, UINT64, Buffer, BufferLoad, DType, Expr, IntImm, Var, new_buffer, ops, structural_equal, walk
from tir.script import T
from tir.script.names import name_symbol

ALIGNED_ELEMENTS = 8  # Of a head's size, and of the strides and the address of a tensor of heads.
LOG2E = math.log2(math.e)
ANYWHERE = tuple(Var(name) for name in ("batch", "head", "query", "key"))  # To see what a function is made of.
FUNCTIONS = ("score", "score_derivative", "bias", "mask")  # The fields that a user's functions fill.
_MAX_WINDOW = 2**30  # A position plus this fits an int32.


def heads_buffer(name: str, dtype: str, *shape: Expr | int) -> Buffer:
    """A parameter whose rows are contiguous, and whose other strides the call gives."""
    strides = (*(Var(f"{name.lower()}_stride{axis}", INT64) for axis in range(3)), ops.const(1, INT64))
    return new_buffer(name, DType(dtype), shape).replace(strides=strides)


@T.macro
def aligned(X: Buffer) -> Buffer:
    """A view of an array with contiguous rows, whose other strides the compiler can see to be multiples of 16 bytes."""
    count, given = T.meta_var((ALIGNED_ELEMENTS, X.strides[:-1]))
    strides = [T.max(stride // count, 0) * count for stride in given]
    # An axis of size 1 may have any stride.
    is_aligned = ops.all_of([X.shape[axis] == 1 or given[axis] == strides[axis] for axis in range(len(given))])
    assert is_aligned, f"the strides of `{X.name}` must be multiples of 16 bytes, and not negative"
    assert ops.reinterpret(UINT64, X.data) % 16 == 0, f"the address of `{X.name}` must be a multiple of 16"
    return _view(X, (*strides, 1))


def _view(X: Buffer, strides: tuple[Expr | int, ...]) -> Buffer:
    view: Buffer = T.decl_buffer(X.shape, X.dtype, data=X.data, strides=strides)
    name_symbol(view, X.name)
    return view


def constant_extent(X: Buffer, axis: int) -> int:
    extent = X.shape[axis]
    assert isinstance(extent, IntImm)
    return extent.value


class Dropout(NamedTuple):
    keep_prob: Expr
    seed: Expr
    offset: Expr


class BlockLists(NamedTuple):
    """For each row of blocks of the score matrix, the blocks that are not masked out, as in FlexAttention's BlockMask.

    The counts are functions of `(batch, head, row)`, and the columns of `(batch, head, row, position in the list)`.
    The mask and the bias are applied to the partial blocks alone.
    """

    block_m: int
    block_n: int
    partial_count: Callable[..., Expr]
    partial_column: Callable[..., Expr]
    full_count: Callable[..., Expr] | None = None
    full_column: Callable[..., Expr] | None = None


class Attention(NamedTuple):
    """`softmax(score(Q @ K.T * scale) + bias) @ V` over the keys that the window and the mask leave.

    The buffers are (batch, heads, length, size). The functions build expressions from `(batch, head, query, key)`.
    """

    Q: Buffer
    K: Buffer
    V: Buffer  # Or `K` itself, if the values are the first columns of the keys.
    value_size: int
    scale: Expr  # It is positive, unless there is a `score`.
    window: tuple[int | None, int | None] = (None, None)  # How many keys a query sees before and after its own.
    from_end: bool = False  # The last query's own key is the last one. Otherwise the first query's is the first.
    score: Callable[..., Expr] | None = None  # It takes the scaled score first.
    score_derivative: Callable[..., Expr] | None = None  # By that score, and with the same parameters.
    bias: Callable[..., Expr] | None = None
    mask: Callable[..., Expr] | None = None
    sink: Callable[[Expr], Any] | None = None  # For a head, a logit that has no value.
    dropout: Dropout | None = None
    by_queries: BlockLists | None = None
    by_keys: BlockLists | None = None  # Of the transposed matrix.
    finds_blocks: bool = False  # The call makes those two from the mask and the bias.
    # These are buffers of int32, or None.
    QueryStarts: Any = None  # Where each sequence starts in a batch of one, and where the last ends.
    KeyStarts: Any = None
    KeyLengths: Any = None
    Pages: Any = None  # For each sequence, its entries along the first axis of `K` and `V`.
    aligned_arrays: tuple[Buffer, ...] = ()  # Those that the functions read, and whose rows TMA can take.

    @property
    def head_size(self) -> int:
        return constant_extent(self.Q, 3)

    @property
    def capacity(self) -> Expr:
        """The most keys that a sequence can have."""
        return self.K.shape[2] * (1 if self.Pages is None else self.Pages.shape[1])

    @property
    def is_packed(self) -> bool:
        return self.QueryStarts is not None

    @property
    def is_ragged(self) -> bool:
        """Whether a sequence may end before its tensor does. What follows it may be anything, NaN included."""
        return self.is_packed or self.KeyLengths is not None

    @property
    def has_mask(self) -> bool:
        return bool(self.mask or self.bias)

    def mask_terms(self, at: tuple[Expr, ...]) -> list[Expr]:
        return [ops.as_expr(function(*at)) for function in (self.mask, self.bias) if function]

    @property
    def dense_masks(self) -> list[BufferLoad]:
        """The loads of a matrix of queries and keys in the mask and the bias, which can be made a tile at a time."""
        query, key = ANYWHERE[2:]
        loads = [load for term in self.mask_terms(ANYWHERE) for load in walk(term, BufferLoad)]
        return [
            load
            for load in loads
            if load.buffer in self.aligned_arrays
            and structural_equal(load.indices[-2:], (query, key))
            and variables(*load.indices[:-2]) <= set(ANYWHERE[:2])
        ]

    @property
    def group(self) -> Expr:
        """How many heads share a key head."""
        return T.max(self.Q.shape[1] // T.max(self.K.shape[1], 1), 1)

    def slots(self, length: Expr, tile: int) -> Expr:
        """How many tiles an axis needs. Each packed sequence starts a new one, at `start // tile + its number`."""
        return T.max(length // tile + self.QueryStarts.shape[0] - 1 if self.is_packed else T.ceildiv(length, tile), 1)

    def first_slot(self, sequence: "Sequence", start: Expr | int, tile: int) -> Expr | int:
        return start // tile + sequence.number if self.is_packed else 0


def checked_window(window: Any) -> tuple[int | None, int | None]:
    is_pair = isinstance(window, list | tuple) and len(window) == 2
    if not (is_pair and all(side is None or (isinstance(side, int) and side >= 0) for side in window)):
        hint = "give the keys that a query sees before and after its own, or None for all, as in (4095, 0)"
        raise TirError(f"{window!r} is no window", hint=hint)
    before, after = (None if side is None or side > _MAX_WINDOW else side for side in window)
    return before, after


def checked_cap(cap: Any) -> float | None:
    if cap is not None and not (isinstance(cap, int | float) and 0 < cap < math.inf):
        raise TirError(f"`softcap` must be a positive number, not {cap!r}")
    return cap and float(cap)


class Sequence(NamedTuple):
    number: Expr | int
    batch: Expr | int  # Its index along the first axis of `Q`.
    queries: Expr
    keys: Expr
    diagonal: Expr | int  # The first query's own key.
    query_start: Expr | int = 0
    key_start: Expr | int = 0


@T.macro
def locate(a: Attention, batch: Expr, slot: Expr, tile: int, Starts: Any) -> tuple[Sequence, Expr]:
    """The sequence that the tile in this slot belongs to, and the position of the tile's first row in it."""
    if not a.is_packed:
        keys = a.capacity if a.KeyLengths is None else T.min(T.max(a.KeyLengths[batch], 0), a.capacity)
        queries = a.Q.shape[2]
        return Sequence(batch, batch, queries, keys, keys - queries if a.from_end else 0), slot * tile
    low, high = 0, Starts.shape[0] - 1
    while high - low > 1:
        middle = low + (high - low) // 2
        if Starts[middle] // tile + middle <= slot:
            low = middle
        else:
            high = middle
    number = low
    query_start, key_start = T.max(a.QueryStarts[number], 0), T.max(a.KeyStarts[number], 0)
    queries, keys = a.QueryStarts[number + 1] - query_start, a.KeyStarts[number + 1] - key_start
    first = T.max(slot - Starts[number] // tile - number, 0) * tile
    return Sequence(number, 0, queries, keys, keys - queries if a.from_end else 0, query_start, key_start), first


@T.macro
def load_keys(a: Attention, sequence: Sequence, X: Buffer, head: Expr, start: Expr, tile: Buffer) -> None:
    """Keys or values from the position `start`. Those before the first are zero, unless sequences are packed."""
    if a.Pages is None:
        T.copy(X[sequence.batch, head, sequence.key_start + start, 0], tile)
    elif constant_extent(X, 2) % constant_extent(tile, 0) == 0:
        page = a.Pages[sequence.number, start // X.shape[2]]
        T.copy(X[page, head, start % X.shape[2], 0], tile)
    else:
        for j, d in T.Parallel(*tile.shape):
            tile[j, d] = X[a.Pages[sequence.number, (start + j) // X.shape[2]], head, (start + j) % X.shape[2], d]


@T.macro
def clear_tail(a: Attention, count: Expr, *tiles: Buffer) -> None:
    """Clear the rows past the end of a sequence, since a weight of zero does not cancel a NaN."""
    if a.is_ragged and count < tiles[0].shape[0]:
        for tile in tiles:
            for j, d in T.Parallel(tile.shape[0] - T.max(count, 0), tile.shape[1]):
                tile[tile.shape[0] - 1 - j, d] = 0


def window_tests(a: Attention, sequence: Sequence, query: Expr, key: Expr) -> list[Expr]:
    (before, after), own = a.window, query + sequence.diagonal
    tests = [key < sequence.keys]
    tests += [] if before is None else [key >= own - before]
    return tests + ([] if after is None else [key <= own + after])


def is_in_window(a: Attention, sequence: Sequence, query: Expr, key: Expr) -> Expr:
    return ops.all_of(window_tests(a, sequence, query, key))
