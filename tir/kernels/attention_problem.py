"""What the attention kernels are given, and the parts that they share: sequences, masks and dropout."""
# mypy: disable-error-code="assignment, call-overload, misc, no-any-return"

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tir.arith.algebra import delinearize
from tir.errors import TirError
from tir.ir import FLOAT32, INT32, INT64, UINT32, Buffer, Call, Div, Expr, FloatImm, Var, ops, philox, rewrite
from tir.ir.function import RULE
from tir.ir.philox import LetBinder
from tir.script import T

LOG2E = math.log2(math.e)
# With a rule's name, a tile kernel gets no second version for unaligned rows. The host code refuses those.
KERNEL_ATTRS = {RULE: "attention"}
ANYWHERE = tuple(Var(name) for name in ("batch", "head", "query", "key"))  # To see what a function is made of.
FUNCTIONS = ("score", "score_derivative", "bias", "mask")  # The fields that a user's functions fill.
_LONGEST_WINDOW = 2**30  # A position plus this fits an int32.
_DROPOUT_ROWS, DROPOUT_COLUMNS = 16, 32  # Each lane draws one counter for a tile of this size.
_PHILOX_ROUNDS = 7


class Dropout(NamedTuple):
    keep_prob: Expr
    seed: Expr
    offset: Expr


class BlockLists(NamedTuple):
    """For each row of blocks of the score matrix, the blocks that are not masked out, as in FlexAttention's BlockMask.

    The counts are functions of `(batch, head, row)`, and the columns of `(batch, head, row, position in the list)`.
    The mask and the bias are applied to the partial blocks alone.
    """

    rows: int  # The size of a block.
    columns: int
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
    scale: Expr  # It is positive, unless there is a `score` or a `bias`.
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
    # These are buffers of int32, or None.
    QueryStarts: Any = None  # Where each sequence starts in a batch of one, and where the last ends.
    KeyStarts: Any = None
    KeyLengths: Any = None
    Pages: Any = None  # For each sequence, its entries along the first axis of `K` and `V`.

    @property
    def head_size(self) -> int:
        return int(self.Q.shape[3])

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
    def unit(self) -> Any:
        """The factor that `to_logits` leaves out. The exponent's FMA applies it for nothing."""
        return 1.0 if self.score or self.bias else self.scale

    @property
    def group(self) -> Expr:
        """How many heads share a key head."""
        return T.max(self.Q.shape[1] // T.max(self.K.shape[1], 1), 1)

    def slots(self, length: Expr, tile: int) -> Expr:
        """How many tiles an axis needs. Each packed sequence starts a new one, at `start // tile + its number`."""
        return T.max(length // tile + self.QueryStarts.shape[0] - 1 if self.is_packed else T.ceildiv(length, tile), 1)


def checked_window(window: Any) -> tuple[int | None, int | None]:
    is_pair = isinstance(window, list | tuple) and len(window) == 2
    if not (is_pair and all(side is None or (isinstance(side, int) and side >= 0) for side in window)):
        hint = "give the keys that a query sees before and after its own, or None for all, as in (4095, 0)"
        raise TirError(f"{window!r} is no window", hint=hint)
    before, after = (None if side is None or side > _LONGEST_WINDOW else side for side in window)
    return before, after


def checked_cap(cap: Any) -> float | None:
    if cap is not None and not (isinstance(cap, int | float) and 0 < cap < math.inf):
        raise TirError(f"`softcap` must be a positive number, not {cap!r}")
    return cap and float(cap)


def place(block: Expr, *extents: Any) -> list[Expr]:
    """A block's indices in a box. The grids have one axis, since CUDA's other two end at 65,535."""
    return delinearize(block, [T.max(each, 1) for each in extents])


@T.macro
def fill(X: Buffer, value_at: Callable[..., Any]) -> None:
    """Launch a kernel that sets all of a tensor."""
    with T.Kernel(ops.product(X.shape[:-1], INT32), threads=128, attrs=KERNEL_ATTRS) as block:
        row = place(block, *X.shape[:-1]) if len(X.shape) > 1 else []
        for i in range(T.get_thread_binding(), X.shape[-1], 128):
            X[*row, i] = value_at(*row, i)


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
    elif int(X.shape[2]) % int(tile.shape[0]) == 0:
        page = a.Pages[sequence.number, start // X.shape[2]]
        T.copy(X[page, head, start % X.shape[2], 0], tile)
    else:
        for j, d in T.Parallel(*tile.shape):
            tile[j, d] = X[a.Pages[sequence.number, (start + j) // X.shape[2]], head, (start + j) % X.shape[2], d]


@T.macro
def trim(a: Attention, count: Expr, *tiles: Buffer) -> None:
    """Clear the rows past the end of a sequence, since a weight of zero does not cancel a NaN."""
    if a.is_ragged and count < tiles[0].shape[0]:
        for tile in tiles:
            for j, d in T.Parallel(tile.shape[0] - T.max(count, 0), tile.shape[1]):
                tile[tile.shape[0] - 1 - j, d] = 0


def is_in_window(a: Attention, sequence: Sequence, query: Expr, key: Expr) -> Expr:
    (before, after), own = a.window, query + sequence.diagonal
    tests = [key < sequence.keys]
    tests += [] if before is None else [key >= own - before]
    tests += [] if after is None else [key <= own + after]
    return ops.all_of(tests)


def soft_capped(a: Attention, cap: float) -> Attention:
    """With `cap * tanh(score / cap)` before any other score function."""

    def score(x: Expr, *at: Expr) -> Expr:
        capped = T.tanh(x / cap) * cap
        return a.score(capped, *at) if a.score else capped

    def derivative(x: Expr, *at: Expr) -> Expr:
        ratio = T.tanh(x / cap)
        return (1 - ratio * ratio) * (a.score_derivative(ratio * cap, *at) if a.score else 1)

    return a._replace(score=score, score_derivative=derivative)


def approximated(value: Any) -> Expr:
    """A score function with the GPU's approximate instructions. Their errors are far below a weight's rounding."""

    def quotient(node: Div) -> Expr:
        if node.dtype is not FLOAT32:
            return node
        if isinstance(node.b, FloatImm) and 1e-30 < abs(node.b.value) < 1e30:
            return node.a * T.float32(1 / node.b.value)
        return node.a * T.reciprocal_approx(node.b)

    def call(node: Call) -> Expr:
        if node.dtype is FLOAT32 and node.op.name == "tanh":
            return 1 - 2 * T.reciprocal_approx(T.exp2_approx(node.args[0] * (2 * LOG2E)) + 1)
        return T.exp2_approx(node.args[0] * LOG2E) if node.dtype is FLOAT32 and node.op.name == "exp" else node

    return rewrite(ops.cast(FLOAT32, value), {Div: quotient, Call: call})


@T.macro
def to_logits(
    a: Attention,
    sequence: Sequence,
    scores: Buffer,
    at: Callable[..., Any],
    is_partial: Any,
    checks_queries: bool = False,
) -> None:
    """Apply the score function and the masks to a tile. `at(i, j)` gives an element's batch, head, query and key."""
    if a.score or a.bias:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = (
                approximated(a.score(scores[i, j] * a.scale, *at(i, j))) if a.score else scores[i, j] * a.scale
            )
    if a.has_mask and is_partial:
        for i, j in T.Parallel(*scores.shape):
            biased = scores[i, j] + a.bias(*at(i, j)) if a.bias else scores[i, j]
            scores[i, j] = biased if not a.mask or a.mask(*at(i, j)) else -math.inf
    for i, j in T.Parallel(*scores.shape):
        query, key = at(i, j)[2:]
        is_visible = is_in_window(a, sequence, query, key) and (not checks_queries or query < sequence.queries)
        scores[i, j] = scores[i, j] if is_visible else -math.inf


def is_kept(let: LetBinder, seed: Expr, offset: Expr, head: Expr, row: Expr, column: Expr, keep_prob: Expr) -> Expr:
    """Whether a weight survives dropout. As in flash attention, a lane has a byte for each that it holds of a tile."""
    (down, row), (across, column) = _divided(row, _DROPOUT_ROWS), _divided(column, DROPOUT_COLUMNS)
    lane, tile = row % 8 * 4 + column % 8 // 2, ops.cast(INT64, across) * ops.const(1 << 32, INT64) + down
    words = philox.philox(let, seed, offset + head * 32 + lane, tile, _PHILOX_ROUNDS)
    word, place = philox.select(let, words, column // 8), row // 8 * 2 + column % 2
    byte = ops.cast(INT32, word >> ops.cast(UINT32, place * 8) & ops.like(word, 255))
    return byte <= ops.cast(INT32, keep_prob * ops.like(keep_prob, 255))


def _divided(position: Expr | tuple[Expr, Expr], side: int) -> tuple[Expr, Expr]:
    start, within = position if isinstance(position, tuple) else (0, position)
    return start // side + within // side, within % side


def dropped(a: Attention, value: Expr, batch: Expr, head: Expr, query: Any, key: Any) -> Expr:
    """A position may be a pair of a tile's start and an offset. CUDA then sees which elements share a counter."""
    if a.dropout is None:
        return value
    (keep_prob, seed, offset), number = a.dropout, ops.cast(INT64, batch) * a.Q.shape[1] + head
    kept = philox.with_lets(lambda let: is_kept(let, seed, offset, number, query, key, keep_prob))
    return T.Select(kept, value, T.float32(0))


def dropout_scale(a: Attention) -> Any:
    """This makes up for dropout. It comes after the weights are rounded."""
    if a.dropout is None:
        return 1.0
    keep_prob = T.float32(a.dropout.keep_prob)
    return T.Select(keep_prob > 0, 1 / keep_prob, T.float32(0))
