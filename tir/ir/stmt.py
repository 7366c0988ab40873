"""Statements."""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import field
from typing import Any, ClassVar

from tir.errors import TirError
from tir.ir.buffer import AddressOf, Buffer, BufferRegion, Range, accessed_type
from tir.ir.dtype import INT32
from tir.ir.expr import Expr, IntImm, Sub, Var, require, require_bool, require_integer, require_same_type
from tir.ir.node import HAS_EFFECT, Attribute, Attributes, Binds, Label, Node, Scoped, node
from tir.ir.target import Target


class Stmt(Node):
    __slots__ = ()

    def map_bodies(self, transform: Callable[["Seq"], "Stmt"]) -> "Stmt":
        children = {name: getattr(self, name) for name, _, _ in self.child_fields}
        bodies = {name: seq(transform(each)) for name, each in children.items() if isinstance(each, Seq)}
        return self.replace(**bodies) if bodies else self


@node
class Seq(Stmt):
    """Statements in order. Every body is one, and none holds another directly: make them with `seq`."""

    stmts: Scoped[tuple[Stmt, ...]]

    def check(self) -> None:
        if Seq in map(type, self.stmts):
            raise TirError("a sequence cannot hold another directly", hint="join statements with seq(...)")

    def _replaced_by(self, other: Stmt) -> "Seq":
        return seq(other)

    def _rewrite_children(self, rewriter: Any) -> "Seq":
        return self.replace(stmts=spliced([rewriter.visit(stmt) for stmt in self.stmts]))

    def __iter__(self) -> Iterator[Stmt]:
        return iter(self.stmts)

    def __len__(self) -> int:
        return len(self.stmts)


def spliced(parts: Iterable[Stmt | Iterable[Stmt]]) -> tuple[Stmt, ...]:
    stmts: list[Stmt] = []
    for part in parts:
        if isinstance(part, Seq):
            stmts += part.stmts
        elif isinstance(part, Stmt):
            stmts.append(part)
        else:
            stmts += [each for item in part for each in (item.stmts if isinstance(item, Seq) else (item,))]
    return tuple(stmts)


def seq(*parts: Stmt | Iterable[Stmt]) -> Seq:
    """Join statements, sequences and lists of either into one flat sequence."""
    return Seq(spliced(parts))


@node
class Bind(Stmt):
    """Evaluate `value` now, and call it `var` for the rest of the sequence."""

    var: Binds[Var]
    value: Expr

    def check(self) -> None:
        require_same_type("a variable and its value", self.var, self.value)
        require(self.value.dtype.bits > 0, "what is assigned", self.value, "a value")


def fixed(value: Expr, name: str, lets: list[Stmt]) -> Expr:
    """A value that no later store changes: `value` itself if it is pure, or else a variable that is added to `lets`."""
    if value.is_pure:
        return value
    lets.append(Bind(var := Var(name, value.dtype), value))
    return var


@node
class DeclBuffer(Stmt):
    """Define a buffer over memory that already exists."""

    buffer: Binds[Buffer]


@node
class Storage(Stmt):
    """The base of statements that define a buffer together with its pointer."""

    data: Binds[Var]
    buffer: Binds[Buffer]

    def check(self) -> None:
        if self.buffer.data is not self.data:
            raise TirError(f"`{self.buffer.name}` must be defined together with its own pointer")


@node
class Allocate(Storage):
    """Uninitialised memory that lasts to the end of the sequence."""

    annotations: Attributes = field(default_factory=dict)


def allocate(buffer: Buffer) -> Allocate:
    return Allocate(buffer.data, buffer).at(buffer)


@node
class Constant(Storage):
    """Read-only memory that holds `values`."""

    values: tuple[int | float, ...]
    annotations: Attributes = field(default_factory=dict)


@node
class MatchBuffer(Stmt):
    """Define `buffer` as a view of `source`. `sizes` are the variables of its layout that the view decides."""

    data: Binds[Var]
    sizes: Binds[tuple[Var, ...]]
    buffer: Binds[Buffer]
    source: BufferRegion

    def check(self) -> None:
        view, source = self.buffer, self.source.buffer
        if view.dtype is not source.dtype or len(view.shape) > len(source.shape):
            raise TirError(
                f"a {len(view.shape)}-dimensional {view.dtype} buffer cannot view `{source.name}`, "
                f"which is {len(source.shape)}-dimensional and holds {source.dtype}"
            )


@node
class BufferStore(Stmt):
    buffer: Buffer
    value: Expr
    indices: tuple[Expr, ...]

    def check(self) -> None:
        dtype = accessed_type(self.buffer, self.indices)
        if self.value.dtype is not dtype:
            require(False, f"a value stored in `{self.buffer.name}`", self.value, dtype)

    def own_effects(self) -> int:
        return HAS_EFFECT


@node
class Evaluate(Stmt):
    """Evaluate an expression for its side effects."""

    value: Expr


@node
class Assert(Stmt):
    """Stop with an error that shows `message` unless `condition` holds."""

    condition: Expr
    message: str

    def check(self) -> None:
        require_bool("an assertion", self.condition)

    def own_effects(self) -> int:
        return HAS_EFFECT


@node
class CheckArgument(Stmt):
    """Refuse the call unless `condition` holds. `expected` describes the argument, with a `{}` for each value."""

    condition: Expr
    position: int
    expected: str
    values: tuple[Expr, ...] = ()

    # As the position, where no one argument is at fault. `expected` is then the message.
    WHOLE_CALL: ClassVar[int] = -1

    def check(self) -> None:
        require_bool("a check", self.condition)

    def own_effects(self) -> int:
        return HAS_EFFECT


@node
class If(Stmt):
    condition: Expr
    then_body: Seq
    else_body: Seq = field(default_factory=seq)

    def check(self) -> None:
        require_bool("the condition of an `if`", self.condition)


class ThreadAxis(enum.StrEnum):
    BLOCK_X = "blockIdx.x"
    BLOCK_Y = "blockIdx.y"
    BLOCK_Z = "blockIdx.z"
    THREAD_X = "threadIdx.x"
    THREAD_Y = "threadIdx.y"
    THREAD_Z = "threadIdx.z"
    # Virtual threads are interleaved within one real thread.
    VIRTUAL = "vthread"
    VIRTUAL_X = "vthread.x"
    VIRTUAL_Y = "vthread.y"
    VIRTUAL_Z = "vthread.z"
    COOPERATIVE = "cthread"

    @property
    def is_virtual(self) -> bool:
        return self not in GRID_AXES + BLOCK_AXES


GRID_AXES = (ThreadAxis.BLOCK_X, ThreadAxis.BLOCK_Y, ThreadAxis.BLOCK_Z)
BLOCK_AXES = (ThreadAxis.THREAD_X, ThreadAxis.THREAD_Y, ThreadAxis.THREAD_Z)


class ForKind(enum.StrEnum):
    """How a loop is to be run. The values are the names under `T`."""

    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unroll"
    THREAD = "thread_binding"
    # In a tile kernel.
    TILE = "Parallel"  # The threads share its iterations.
    PIPELINED = "Pipelined"  # Serial, but its copies to shared memory may run ahead.


# The annotation of a serial loop that the back end is to unroll, and the passes are not.
UNROLL_LATE = "pragma_unroll"
# That of a loop that the back end is neither to unroll nor to vectorize, as it otherwise does with simple ones.
KEEP_ROLLED = "tir.keep_rolled"
# That of a parallel loop over the blocks of a kernel, which are independent by definition.
INDEPENDENT = "tir.independent"


@node
class For(Stmt):
    """Run `body` for each `var` from `start` up to but not including `stop`. Both are evaluated once."""

    var: Binds[Var]
    start: Expr
    stop: Expr
    body: Scoped[Seq]
    kind: ForKind = ForKind.SERIAL
    axis: ThreadAxis | None = None
    annotations: Attributes = field(default_factory=dict)

    def check(self) -> None:
        for bound in (self.start, self.stop):
            require_integer("the bound of a loop", bound)
            require_same_type("a loop's variable and its bounds", self.var, bound)
        if (self.kind is ForKind.THREAD) != (self.axis is not None):
            raise TirError("a loop has a thread axis if and only if it is a thread binding")

    @property
    def extent(self) -> Expr:
        if isinstance(self.start, IntImm) and self.start.value == 0:
            return self.stop
        are_constant = isinstance(self.start, IntImm) and isinstance(self.stop, IntImm)
        return self.stop - self.start if are_constant else Sub(self.stop, self.start)

    @property
    def loop_var(self) -> Var:
        """TVM's name for `var`, which schedules use."""
        return self.var


@node
class While(Stmt):
    condition: Expr
    body: Seq

    def check(self) -> None:
        require_bool("the condition of a `while`", self.condition)

    def own_effects(self) -> int:
        return HAS_EFFECT  # It may never end.


@node
class Jump(Stmt):
    """The base of statements after which the sequence does not go on."""

    def own_effects(self) -> int:
        return HAS_EFFECT


@node
class Break(Jump):
    pass


@node
class Continue(Jump):
    pass


@node
class Return(Jump):
    """Leave the function, or end this thread of a kernel."""

    value: Expr | None = None


@node
class LaunchThread(Stmt):
    """Run `body` on `extent` threads along `axis`, each of which sees its own index as `var`."""

    var: Binds[Var]
    axis: ThreadAxis
    extent: Expr
    body: Scoped[Seq]

    def check(self) -> None:
        require_integer(f"the extent of {self.axis}", self.extent)
        require_same_type("a thread's variable and its extent", self.var, self.extent)


@node
class DeviceRegion(Stmt):
    """Code that becomes one kernel."""

    body: Seq
    target: Target | None = None
    restrict: tuple[Var, ...] = ()  # Pointers that have no alias, if their memory is written here.
    attrs: Attributes = field(default_factory=dict)  # For the kernel.


@node
class LaunchKernel(Stmt):
    """Launch a kernel of the module. Nothing happens if the grid or the block is empty."""

    kernel: str
    grid: tuple[Expr, ...]
    block: tuple[Expr, ...]
    shared_bytes: Expr
    args: tuple[Expr, ...]

    def check(self) -> None:
        if len(self.grid) != 3 or len(self.block) != 3:
            raise TirError("a grid and a block each have three extents")
        for size in (*self.grid, *self.block, self.shared_bytes):
            require_integer("the size of a launch", size)

    def own_effects(self) -> int:
        return HAS_EFFECT


@node
class Attr(Stmt):
    """An attribute of `body` that does not change its meaning."""

    subject: Attribute
    key: str
    value: Attribute
    body: Seq


@node
class Reducer(Node):
    """A commutative, associative way to combine two tuples of values."""

    left: Binds[tuple[Var, ...]]
    right: Binds[tuple[Var, ...]]
    results: Scoped[tuple[Expr, ...]]
    identities: tuple[Expr, ...]

    def check(self) -> None:
        if not len(self.left) == len(self.right) == len(self.results) == len(self.identities):
            raise TirError(f"a reducer with {len(self.identities)} identities must give as many results")
        for result, identity in zip(self.results, self.identities, strict=True):
            require_same_type("a reducer's result and its identity", result, identity)


@node
class AllReduce(Stmt):
    """A cross-thread reduction: combine `values` over the `threads` where `condition` holds.

    Each of those threads stores the results.
    """

    reducer: Reducer
    values: tuple[Expr, ...]
    condition: Expr
    destinations: tuple[AddressOf, ...]
    threads: tuple[Expr, ...]  # Thread variables. One whose extent is 1 may have been replaced by 0.

    def check(self) -> None:
        require_bool("the condition of a reduction", self.condition)
        if not len(self.values) == len(self.destinations) == len(self.reducer.identities):
            raise TirError(f"this reducer combines {len(self.reducer.identities)} values at a time")
        for value, place, identity in zip(self.values, self.destinations, self.reducer.identities, strict=True):
            require_same_type("a reduced value and its identity", value, identity)
            require(value.dtype is place.buffer.dtype, f"a value reduced into `{place.buffer.name}`", value, "its type")

    def own_effects(self) -> int:
        return HAS_EFFECT


class AxisKind(enum.StrEnum):
    SPATIAL = "spatial"
    REDUCE = "reduce"
    SCAN = "scan"
    OPAQUE = "opaque"


@node
class BlockAxis(Node):
    """A block's iteration variable (TVM's IterVar), and its binding in terms of the loops outside."""

    var: Binds[Var]
    kind: AxisKind
    domain: Range
    value: Expr

    def check(self) -> None:
        require_integer("the value of a block axis", self.value)
        require_same_type("a block axis and its value", self.var, self.value)


@node
class Block(Stmt):
    """A unit of computation that a schedule can move.

    If `predicate` is false, nothing happens. Otherwise `init` runs if every reduce axis is at the start of its
    domain, and then `body`. Passes rely on `reads` and `writes` only for what goes through a view's pointer.
    """

    name: Label[str]
    axes: tuple[BlockAxis, ...]
    predicate: Scoped[Expr | None]
    buffers: Scoped[tuple[Allocate | MatchBuffer, ...]]
    reads: Scoped[tuple[BufferRegion, ...]]
    writes: Scoped[tuple[BufferRegion, ...]]
    init: Scoped[Seq | None]
    body: Scoped[Seq]
    annotations: Scoped[Attributes] = field(default_factory=dict)

    def check(self) -> None:
        if self.predicate is not None:
            require_bool("the predicate of a block", self.predicate)

    @property
    def name_hint(self) -> str:
        """TVM's name for `name`, which schedules use."""
        return self.name


def heads_of(stmt: If | For | While) -> tuple[Expr, ...]:
    """What decides the way through a branch or a loop."""
    return (stmt.start, stmt.stop) if isinstance(stmt, For) else (stmt.condition,)


def serial_loop(var: Var, stop: Expr | int, *body: Stmt, kind: ForKind = ForKind.SERIAL) -> For:
    """A loop from zero."""
    return For(var, IntImm(var.dtype, 0), IntImm(INT32, stop) if isinstance(stop, int) else stop, seq(*body), kind)
