"""Move each scratch buffer into the loops that carry no dependence through it, and shrink it to what is then used."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tir.analysis.accesses import Access, AccessFinder, Guard, loops_of
from tir.analysis.blocks import ALIGNMENTS
from tir.analysis.dataflow import carrying_loops, index_limits
from tir.analysis.dependence import may_depend_quickly
from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE, starts_kernel
from tir.analysis.pointers import is_compact
from tir.analysis.symbols import defined_symbols, variables
from tir.arith import Affine, Analyzer, is_index, simplify
from tir.arith.affine import build, collect
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, INT32, INT64, AddressOf, Allocate, Attr, Bind, Buffer, BufferLoad, BufferStore, Call, DeclBuffer,
    DeviceRegion, Division, Expr, For, ForKind, If, IntImm, Jump, LaunchThread, Node, PrimFunc, Ramp, Seq, Stmt, Var,
    While, indexing, ops, ptx, rewrite, seq, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.function import OWN_BARRIERS, RULE
from tir.ir.stmt import KEEP_ROLLED
from tir.transforms.base import prim_func_pass
from tir.transforms.lower_blocks import RowAlignment, lower_blocks

_MAX_PROOFS = 64
_MATRIX_ROW_BYTES = 16

# Larger than this, a global buffer inside a loop would be taken from the heap again in every iteration.
_MAX_BYTES_IN_LOOP = 32 * 1024


@prim_func_pass
def CompactBufferAllocation(func: PrimFunc) -> PrimFunc:
    """
    Tile = T.decl_buffer((1024,))        ->    for i in range(64):
    for i in range(64):                            Tile = T.decl_buffer((16,))
        for j in range(16):                        for j in range(16):
            Tile[i * 16 + j] = ...                     Tile[j] = ...

    An axis of constant size whose used part never moves is left alone, so padding survives. Rows are then
    padded as the "buffer_dim_align" annotations of the blocks that write them ask.
    """
    has_parallel_loop = any(loop.kind is ForKind.PARALLEL for loop in walk(func, For))
    fixed = _fixed_buffers(func)

    def is_candidate(buffer: Buffer) -> bool:
        is_scalar = all(ops.constant_value(size) == 1 for size in buffer.shape)
        return is_compact(buffer) and buffer not in fixed and (has_parallel_loop or not is_scalar)

    if not any(is_candidate(each.buffer) for each in walk(func, Allocate)):
        return func
    func = lower_blocks(func)
    return rewrite(func, {Seq: _Compactor(func, is_candidate).sequence})


def _fixed_buffers(func: PrimFunc) -> set[Buffer]:
    """Automatic schedules size their buffers exactly, and a kernel with its own barriers relies on its layout."""
    fixed = {
        each.buffer
        for region in walk(func, DeviceRegion)
        if region.attrs.get(RULE, "fallback") != "fallback" or region.attrs.get(OWN_BARRIERS)
        for each in walk(region, Allocate)
    }
    rolled = [loop for loop in walk(func, For) if loop.annotations.get(KEEP_ROLLED)]
    return fixed | {each.buffer for loop in rolled for each in loop.body if isinstance(each, Allocate)}


def _is_concurrent(stmt: Stmt) -> bool:
    return isinstance(stmt, LaunchThread) or (isinstance(stmt, For) and stmt.kind is ForKind.PARALLEL)


class _WithMatrixRows(AccessFinder):
    """Takes the address that ldmatrix is given as a read of 16 bytes, if those are sure to stay in one row."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: set[AddressOf] = set()

    def visit_call(self, call: Call) -> None:
        if call.op is ptx.LDMATRIX and isinstance(row := call.args[1], AddressOf) and row.indices:
            *outer, last = row.indices
            count = 16 // row.buffer.dtype.bytes
            column, width = self.inline(last), row.buffer.shape[-1]
            if count > 1 and all(Analyzer().factor(each) % count == 0 for each in (column, width)):
                self.rows.add(row)
                self.visit(BufferLoad(row.buffer, (*outer, Ramp(last, ops.const(1, last.dtype), count))))
                return self._escape(call.args[0], call)
        return super().visit_call(call)


class _Site(NamedTuple):
    """A sequence that holds all the uses of a buffer, and the statements on the way down to it."""

    path: tuple[Stmt, ...]
    body: Seq


class _Footprint(NamedTuple):
    starts: list[Expr | None]  # None for an axis that stays as it is.
    shape: tuple[Expr, ...]

    @property
    def size(self) -> int:
        """The number of elements, where a symbolic axis counts as longer than any that is made here."""
        counts = map(ops.constant_value, self.shape)
        return math.prod(_MAX_BYTES_IN_LOOP + 1 if count is None else max(count, 1) for count in counts)


class _Compactor:
    def __init__(self, func: PrimFunc, is_candidate: Callable[[Buffer], bool]) -> None:
        self._is_candidate = is_candidate
        self._definitions = defined_symbols(func)
        self._accesses: dict[Var, list[Access]] = {}
        finder = _WithMatrixRows()
        for access in finder.find(func.body):
            self._accesses.setdefault(access.root, []).append(access)
        # The addresses of these are seen, so their layouts must stay.
        self._exposed = {each.buffer.data for each in walk(func, AddressOf) if each not in finder.rows}
        self._exposed.update(each.buffer.data for each in walk(func, DeclBuffer))
        self._exposed.update(var for bind in walk(func, Bind) for var in walk(bind.value, Var))

    def sequence(self, body: Seq) -> Seq:
        movable = {at: stmt for at, stmt in enumerate(body) if isinstance(stmt, Allocate) and self._is_movable(stmt)}
        if not movable:
            return body
        users: dict[Buffer, dict[int, None]] = {}
        for position, stmt in enumerate(body):
            for buffer in walk(stmt, Buffer):
                users.setdefault(buffer, {})[position] = None
        stmts = list(body)
        for position, allocation in movable.items():
            if own := users.get(allocation.buffer):
                # The lets among its users come along, since the first user cannot refer to them.
                span = [at for at in range(min(own), max(own) + 1) if at in own or isinstance(stmts[at], Bind)]
                stmts[position], changed = self._compact(allocation, seq([stmts[at] for at in span]))
                for at, stmt in zip(span, changed, strict=True):
                    stmts[at] = stmt
        return body.replace(stmts=seq(stmts).stmts)

    def _is_movable(self, allocation: Allocate) -> bool:
        accesses = self._accesses.get(allocation.data, [])
        is_private = allocation.data not in self._exposed and all(each.buffer is allocation.buffer for each in accesses)
        return bool(accesses) and is_private and self._is_candidate(allocation.buffer)

    def _compact(self, allocation: Allocate, users: Seq) -> tuple[Stmt, Seq]:
        """What replaces the allocation, and each statement that uses it."""
        buffer = allocation.buffer
        site, footprint = self._best_site(buffer, self._accesses[allocation.data], users)
        compact = _with_aligned_strides(
            buffer.replace(shape=footprint.shape), allocation.annotations.get(ALIGNMENTS, ())
        )
        _require_aligned_rows(compact, buffer, site.body)
        if compact is buffer and not site.path:
            return allocation, users

        def moved(access: BufferLoad | BufferStore | AddressOf) -> Node:
            if access.buffer is not buffer:
                return access
            return access.replace(buffer=compact, indices=tuple(map(_relative, access.indices, footprint.starts)))

        annotations = {key: value for key, value in allocation.annotations.items() if key != ALIGNMENTS}
        allocation = allocation.replace(buffer=compact, annotations=annotations)
        uses = rewrite(site.body, dict.fromkeys((BufferLoad, BufferStore, AddressOf), moved))
        if not site.path:
            return allocation, uses
        return seq(), _replaced(users, site.path, site.body, seq(allocation, uses))

    def _best_site(self, buffer: Buffer, accesses: list[Access], body: Seq) -> tuple[_Site, _Footprint]:
        chosen, best = _Site((), body), _Footprint([None] * len(buffer.shape), buffer.shape)
        carrying = functools.cache(lambda: carrying_loops(accesses, lambda var: self._is_per_thread(var, buffer)))
        for site in _sites(buffer, chosen):
            footprint = self._footprint(buffer, accesses, site)
            is_from_heap = buffer.scope() == "global" and footprint.size * buffer.dtype.bytes > _MAX_BYTES_IN_LOOP
            saves_memory = footprint.size < best.size and not (site.path and is_from_heap)
            # Concurrent iterations each need a copy of their own, even if it is no smaller.
            if not (saves_memory or (site.path and _is_concurrent(site.path[-1]))):
                continue
            loops = [stmt for stmt in site.path if isinstance(stmt, For | LaunchThread)]
            if loops and loops[0].contains(Jump, While):
                continue
            is_filled_anew = not loops or (
                (carriers := carrying()) is not None and not any(loop.var in carriers for loop in loops)
            )
            if is_filled_anew or self._iterations_are_independent(buffer, accesses, loops, site.body):
                chosen, best = site, footprint
        return chosen, best

    def _is_per_thread(self, var: Var, buffer: Buffer) -> bool:
        """Whether the threads that share `buffer` may disagree on `var`."""
        binder = self._definitions.get(var)
        if buffer.scope() not in (*SHARED_SCOPES, WARP_SCOPE) or not isinstance(binder, Bind | For | LaunchThread):
            return False
        if isinstance(binder, LaunchThread):
            return binder.axis in (BLOCK_AXES[:1] if buffer.scope() == WARP_SCOPE else BLOCK_AXES)
        heads = (binder.value,) if isinstance(binder, Bind) else (binder.start,)
        return any(
            not head.is_pure or any(self._is_per_thread(each, buffer) for each in variables(head)) for head in heads
        )

    def _footprint(self, buffer: Buffer, accesses: list[Access], site: _Site) -> _Footprint:
        inner, analyzer = defined_symbols(site.body), Analyzer()

        def varies(var: Var) -> bool:
            return var in inner or self._is_per_thread(var, buffer)

        for loop in loops_of(accesses[0].context):
            if loop.var not in inner:
                analyzer.bind_range(loop.var, loop.start, loop.stop)
        limits = []
        for access in accesses:
            with analyzer.scope():
                for loop in loops_of(access.context):
                    if loop.var in inner:
                        analyzer.bind_range(loop.var, loop.start, loop.stop)
                limits.append(index_limits(access, varies, analyzer))
        starts: list[Expr | None] = []
        shape = []
        for axis, size in enumerate(buffer.shape):
            types = {access.indices[axis].dtype.element for access in accesses}
            window = _window([each[axis] for each in limits], analyzer) if types <= {INT32, INT64} else None
            start = None
            if window and _is_worth_it(*window, size):
                start = build(window[0], INT64 if INT64 in types else INT32, analyzer.numbers)
            if window and start is not None and (start.is_movable or _is_part_of_each(start, accesses, axis)):
                starts.append(start)
                shape.append(ops.as_expr(window[1]))
            else:
                starts.append(None)
                shape.append(size)
        return _Footprint(starts, tuple(shape))

    def _iterations_are_independent(
        self, buffer: Buffer, accesses: list[Access], loops: list[For | LaunchThread], body: Seq
    ) -> bool:
        """Whether `loops`, which run `body`, have no loop-carried flow dependence through `buffer`."""
        writes = [each for each in accesses if each.is_write]
        pairs = [(write, each) for write in writes for each in accesses if not each.is_write]
        if len(pairs) > _MAX_PROOFS:
            return False
        changing = defined_symbols(loops[0])

        def is_common(var: Var) -> bool:
            return var not in changing and not self._is_per_thread(var, buffer)

        repeating = {
            loop.var
            for loop in loops
            if any(may_depend_quickly(write, read, [loop.var], is_common) for write, read in pairs)
        }
        if not repeating:
            return True
        # Iterations may share an element if each of them writes the same elements before it reads any.
        for write in writes:
            deciding = list(write.indices)
            for fact in write.context:
                deciding += (fact.condition,) if isinstance(fact, Guard) else (fact.start, fact.stop)
            used = variables(*deciding)
            lets = used - {loop.var for loop in loops_of(write.context)}
            if used & repeating or not all(each.is_pure for each in deciding) or any(var in changing for var in lets):
                return False
        last_write = max(position for position, stmt in enumerate(body) if _uses(stmt, buffer, BufferStore))
        return not any(_uses(stmt, buffer, BufferLoad, AddressOf) for stmt in body.stmts[: last_write + 1])


def _with_aligned_strides(buffer: Buffer, alignments: Sequence[RowAlignment]) -> Buffer:
    """`buffer` with its rows padded as `alignments` ask, against bank conflicts. Rows of symbolic size are not."""
    wanted = {axis: (factor, offset) for axis, factor, offset in alignments}
    if not wanted or any(ops.constant_value(size) is None for size in buffer.shape[1:]):
        return buffer
    strides: list[Expr] = []
    stride = 1
    for axis, size in reversed(list(enumerate(buffer.shape))):
        factor, offset = wanted.get(axis, (1, 0))
        stride += (offset - stride) % factor
        strides.insert(0, ops.as_expr(stride))
        stride *= ops.constant_value(size) or 1
    return buffer.copy(strides=tuple(strides))


def _require_aligned_rows(padded: Buffer, buffer: Buffer, uses: Seq) -> None:
    """Nothing after this would notice, and the GPU would fault."""
    row_bytes = [(ops.constant_value(stride) or 0) * padded.dtype.bytes for stride in padded.strides[:-1]]
    if not (misaligned := [each for each in row_bytes if each % _MATRIX_ROW_BYTES]):
        return
    for call in walk(uses, Call):
        if call.op is ptx.LDMATRIX and any(each.buffer is buffer for each in walk(call, AddressOf)):
            message = (
                f"ldmatrix needs 16-byte aligned rows, but those of `{buffer.name}` are {misaligned[-1]} bytes apart"
            )
            raise TirError(message, call, "give storage_align a factor and an offset that are multiples of 16 bytes")


def _window(limits: list[tuple[Affine, Affine] | None], analyzer: Analyzer) -> tuple[Affine, int] | None:
    """The start and the length of the shortest range of indices that was found to hold all the given ones."""
    known = [limit for limit in limits if limit]
    if len(known) < len(limits):
        return None
    windows = []
    for origin in {tuple(low.terms.items()): low for low, _ in known}.values():
        first = min(analyzer.interval(low - origin).low for low, _ in known)
        last = max(analyzer.interval(high - origin).high for _, high in known)
        windows.append((origin + first, last - first + 1))
    return min(windows, key=lambda window: window[1])


def _is_worth_it(start: Affine, length: int, size: Expr) -> bool:
    declared = ops.constant_value(size)
    if declared is None:
        return 0 < length < _MAX_BYTES_IN_LOOP
    return 0 < length < declared and bool(start.terms)


def _relative(index: Expr, start: Expr | None) -> Expr:
    if start is None:
        return index
    shifted = indexing.shifted(index, -start)
    return shifted.replace(base=_cancelled(shifted.base)) if isinstance(shifted, Ramp) else _cancelled(shifted)


def _is_part_of_each(start: Expr, accesses: list[Access], axis: int) -> bool:
    """Whether the start of a window divides only by what each index does, as after fusing symbolic loops."""
    numbers = ValueNumbering()
    own, *others = (
        {numbers(each.b) for each in walk(expr, Division) if not isinstance(each.b, IntImm)}
        for expr in (start, *(access.indices[axis] for access in accesses))
    )
    return start.is_pure and all(own <= divisors for divisors in others)


def _cancelled(offset: Expr) -> Expr:
    """The simplifier would keep a division that might be by zero, even where it only chooses the window."""
    if offset.is_pure and not offset.is_movable and is_index(offset):
        numbers = ValueNumbering()
        offset = build(collect(offset, numbers), offset.dtype, numbers)
    return simplify(offset)


def _bodies(stmt: Stmt) -> dict[str, Seq]:
    """The parts of a statement that a buffer may move into."""
    match stmt:
        case If():
            return {"then_body": stmt.then_body, "else_body": stmt.else_body}
        case For(kind=ForKind.VECTORIZED):
            return {}
        case For() | LaunchThread() if starts_kernel(stmt):
            return {}
        case For() | LaunchThread() | Attr():
            return {"body": stmt.body}
    return {}


def _uses(node: Node, buffer: Buffer, *kinds: type[BufferLoad | BufferStore | AddressOf]) -> bool:
    return any(access.buffer is buffer for access in walk(node, *(kinds or (BufferLoad, BufferStore, AddressOf))))


def _sites(buffer: Buffer, site: _Site) -> Iterator[_Site]:
    """From the outermost inwards."""
    yield site
    users = [stmt for stmt in site.body if _uses(stmt, buffer)]
    if len(users) == 1:
        for name, body in _bodies(users[0]).items():
            if _uses(body, buffer) and not _uses(users[0].replace(**{name: seq()}), buffer):
                yield from _sites(buffer, _Site((*site.path, users[0]), body))


def _replaced(body: Seq, path: Sequence[Stmt], old: Seq, new: Seq) -> Seq:
    if not path:
        return new
    name = next(
        name for name, inner in _bodies(path[0]).items() if inner is old or (len(path) > 1 and path[1] in inner.stmts)
    )
    changed = path[0].replace(**{name: _replaced(getattr(path[0], name), path[1:], old, new)})
    return seq([changed if stmt is path[0] else stmt for stmt in body])
