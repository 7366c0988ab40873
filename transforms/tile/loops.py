"""A parallel loop as each thread runs it: an unrolled loop over its own iterations, in vectors where memory allows."""

import math
from collections.abc import Callable, Container, Mapping, Sequence

from tir.analysis.launch import SHARED_SCOPES
from tir.analysis.symbols import defined_symbols, variables
from tir.analysis.tile_kernels import GroupRewriter, Nest
from tir.arith import Affine, simplify
from tir.ir import (
    BOOL, GE, GT, INT32, LE, LT, UINT32, AddressOf, Attr, Bind, Buffer, BufferLoad, BufferStore, Cast, Choice, Compare,
    Conditional, Evaluate, Expr, FloatImm, FloorDiv, FloorMod, For, ForKind, If, IntImm, Node, Rewriter, Seq, Stmt, Var,
    allocate, indexing, mma, new_buffer, ops, ptx, rewrite, seq, serial_loop, structural_equal, substitute, walk,
    with_fresh_symbols,
)  # fmt: skip
from tir.ir.checks import has_checks
from tir.ir.layout import CHUNK_BYTES, Digit, Layout
from tir.ir.node import N
from tir.ir.stmt import UNROLL_LATE
from tir.ir.target import WARP_SIZE, Gpu
from tir.ir.tiles import assign, is_fragment
from tir.transforms.tile.accesses import (
    Element, FragmentAccess, coalesced_layout, elements_of, serial_ranges, stated_vector_width,
)  # fmt: skip
from tir.transforms.tile.annotations import ASYNC, FOLD, Tiles
from tir.transforms.tile.tma import is_aligned

# More iterations than these stay a loop. Their fragments would not fit in registers anyway.
_MAX_UNROLLED = 512
_MAX_UNROLLED_WITHOUT_FRAGMENTS = 16
# With fewer iterations for each thread, a mask costs less than a branch around it.
_MIN_VERSIONED = 16


def unrolled(sizes: Sequence[int], body: Callable[..., Stmt]) -> Stmt:
    """Loops that the back end unrolls, so that the passes see one copy of the body."""
    indices = [Var("r") if size > 1 else ops.const(0, INT32) for size in sizes]
    nest = body(*indices)
    for index, size in reversed(list(zip(indices, sizes, strict=True))):
        if isinstance(index, Var):
            nest = serial_loop(index, size, nest).replace(
                annotations={UNROLL_LATE: True} if size <= _MAX_UNROLLED else {}
            )
    return nest


def when(condition: Expr, body: Stmt) -> Stmt:
    return body if ops.constant_value(condition) == 1 else If(condition, seq(body))


def with_lets_written_out(body: Seq) -> Seq:
    """Indices that are named in the body are then seen to be contiguous."""
    lets: dict[Var, Expr] = {}

    def drop(let: Bind) -> Stmt:
        if not (
            let.value.is_movable and (let.var.dtype.is_integer or let.var.dtype.is_bool) and let.var.dtype.lanes == 1
        ):
            return let
        if (value := substitute(let.value, lets)).node_count > 256:
            return let
        lets[let.var] = value
        return seq()

    return substitute(rewrite(body, {Bind: drop}), lets) if body.contains(Bind) else body


class LoopLowerer:
    def __init__(self, context: GroupRewriter, known: Tiles, gpu: Gpu, allocated: Container[Var]) -> None:
        self._allocated = allocated
        self._context, self._analyzer, self._known, self._gpu = context, context.analyzer, known, gpu
        self._ranges = serial_ranges(context.kernel)
        self._registers: dict[Buffer, Buffer] = {}
        self.register_loops: set[Var] = set()  # The serial loops that choose registers, and so have to be unrolled.
        self.prologue: dict[int, Bind] = {}  # Lets for the top of the kernel.
        self._defined, self._early = set(defined_symbols(context.kernel.body)), set[Var]()

    def registers(self, fragment: Buffer) -> Buffer:
        """What each thread has of a fragment."""
        if fragment not in self._registers:
            count = self._known.layouts[fragment.data].register_count
            self._registers[fragment] = new_buffer(fragment.name, fragment.dtype, (count,), "local").at(fragment)
        return self._registers[fragment]

    def thread_in(self, layout: Layout) -> tuple[Expr, Expr]:
        """The running thread's number among those of the layout, and whether it is one of them."""
        thread, group, own = self._context.kernel.thread, self._context.group, layout.group
        tests = [thread >= own.start] * (group.start < own.start) + [thread < own.stop] * (own.stop < group.stop)
        return thread - own.start, ops.all_of(tests)

    def in_registers(self, access: Element, indices: Sequence[Expr]) -> Element:
        register = ops.as_expr(self._known.layouts[access.buffer.data].register_of(indices))
        self.register_loops |= variables(register) & self._ranges.keys()
        return access.replace(buffer=self.registers(access.buffer), indices=(register,))

    def lower(self, nest: Nest, layout: Layout | None) -> Stmt:
        if nest.shape is None:
            return nest.shared_among(self._context.rank, len(self._context.group))
        layout = layout or coalesced_layout([nest], self._context.group)
        nest = nest._replace(body=with_lets_written_out(nest.body))
        thread, is_member = self.thread_in(layout)
        with self._analyzer.assuming(is_member):
            is_async = bool(nest.loops[0].annotations.get(ASYNC))
            # `InteriorVersions` has dealt with the masks of a nest that states its layout.
            if is_async or layout.register_count < _MIN_VERSIONED or stated_vector_width(nest):
                return when(is_member, self._iterations(nest, layout, thread, is_async))
            is_usual, usual = self._without_masks(nest)
            general = self._unless_no_row_needs(nest, layout, thread, self._iterations(nest, layout, thread))
            if usual is nest.body:
                return when(is_member, general)
            fast = with_fresh_symbols(seq(self._iterations(nest._replace(body=usual), layout, thread)))
            return when(is_member, If(is_usual, fast, seq(general)))

    # Masks.

    def _unless_no_row_needs(self, nest: Nest, layout: Layout, thread: Expr, lowered: Stmt) -> Stmt:
        """A condition on the rows of a fragment is first tested for all of a thread's rows, which are few.

        for i, j in T.Parallel(64, 64):    ->    if F[0] > 0 or F[1] > 0:
            if F[i] > 0: X[i, j] = 0                 (the loop)
        """
        branch = nest.body.stmts[0] if len(nest.body) == 1 else None
        if not isinstance(branch, If) or branch.else_body or branch.condition.has_effect:
            return lowered
        read = [each.buffer for each in elements_of(branch.condition)]
        if not read or not all(map(is_fragment, read)) or variables(branch.condition) >= set(nest.vars):
            return lowered
        is_needed = BufferLoad(new_buffer("is_needed", BOOL, (), "local"), ())
        test = nest._replace(body=seq(assign(is_needed, ops.bitwise_or(is_needed, branch.condition))))

        def iteration(register: Expr) -> Stmt:
            indices, of_first = ([ops.as_expr(each) for each in layout.indices(who, register)] for who in (thread, 0))
            return self._at(test, layout, indices, of_first, register)

        start = allocate(is_needed.buffer), assign(is_needed, ops.as_expr(False))
        search = with_fresh_symbols(seq(unrolled((layout.register_count,), iteration)))
        return seq(start, search, If(is_needed, seq(lowered))) if layout.padded_shape == layout.shape else lowered

    def _without_masks(self, nest: Nest) -> tuple[Expr, Seq]:
        """A condition under which no iteration is masked or out of bounds, and the body for that case.

        A comparison that is affine in the loops holds everywhere if it does at the corner that is worst for it.
        """
        tests: dict[int, Expr] = {}
        inner = defined_symbols(nest.body)

        def everywhere(part: Expr, is_true: bool) -> Expr | None:
            if not (isinstance(part, LT | LE | GT | GE) and part.is_movable and part.a.dtype is INT32):
                return None
            slack = self._analyzer.index_form(part.b) - self._analyzer.index_form(part.a)
            slack *= 1 if isinstance(part, LT | LE) == is_true else -1
            atoms = {self._analyzer.numbers.exprs[atom]: slope for atom, slope in slack.terms.items()}
            if any(var in inner or (var is not atom and var in loops) for atom in atoms for var in variables(atom)):
                return None
            corner = {var: stop - 1 if atoms.get(var, 0) < 0 else ops.like(stop, 0) for var, stop in loops.items()}
            test = substitute(part if is_true else ops.logical_not(part), corner)
            return test if self._analyzer.truth(test) is not False else None

        def unmasked(choice: Conditional | If) -> Node:
            sides = (
                (choice.then_body, choice.else_body)
                if isinstance(choice, If)
                else (choice.true_value, choice.false_value)
            )
            first, second = map(_is_mask_value, sides)
            parts = ops.conjuncts(choice.condition) if first < second else [choice.condition]
            found = [everywhere(part, first < second) for part in parts] if first != second else [None]
            if any(each is None for each in found) or variables(choice.condition).isdisjoint(loops):
                return choice
            tests.update({self._analyzer.numbers(each): each for each in found if each is not None})
            return sides[first > second]

        loops = {loop.var: loop.stop for loop in nest.loops}
        body = rewrite(nest.body, {Conditional: unmasked, If: unmasked})
        return ops.all_of(tests.values()), body if tests else nest.body

    # Iterations.

    def _iterations(self, nest: Nest, layout: Layout, thread: Expr, is_async: bool = False) -> Stmt:
        """A fold follows each vector, one element at a time, so that the terms of a reduction take few registers."""
        if not nest.body.contains(Attr) and (moved := self._as_matrix_moves(nest, layout, thread)):
            return moved
        masks, work, fold = _parts(nest)
        elements, is_stated = elements_of(work), bool(stated_vector_width(nest))
        axis, width = layout.vector.axis, self._vector_width(nest, layout, elements)
        outer, lane = layout.by_vectors(width), serial_loop(Var("v"), width, kind=ForKind.VECTORIZED)
        offset, invariants, fixed = lane.var if width > 1 else ops.const(0, INT32), dict[int, Bind](), list[Expr]()
        writes_fragments = any(is_fragment(each.buffer) for each in elements if isinstance(each, BufferStore))

        def vector(number: Expr) -> Stmt:
            def point(of_thread: Expr | int) -> list[Expr]:
                indices = [ops.as_expr(each) for each in outer.indices(of_thread, number)]
                return [each + offset if at == axis else each for at, each in enumerate(indices)]

            indices, counters = point(thread), {*variables(number), lane.var}
            sizes = zip(indices, layout.shape, layout.padded_shape, strict=True)
            tests = [index < size for index, size, padded in sizes if padded > size]
            own = {var: ops.cast(var.dtype, each) for var, each in zip(nest.vars, indices, strict=True)}
            last = dict[Expr, Expr](zip(nest.vars, point(len(layout.group) - 1), strict=True))
            tests += [substitute(_with_sure_masks_shown(mask, last), own) for mask in masks]
            body, then = (
                self._at(nest._replace(body=each), layout, indices, point(0), number * width + offset)
                for each in (work, fold)
            )
            body = self._in_one_replica(body, layout, thread, writes_fragments)
            with self._analyzer.scope():
                if isinstance(number, Var):
                    self._analyzer.bind_range(number, ops.const(0, INT32), ops.as_expr(outer.register_count))
                self._analyzer.enter(lane)
                if width > 1 or is_async:
                    simplifier = _LaneSimplifier(self, lane)
                    body, tests = simplifier.visit(body), [simplifier.visit(each) for each in tests]
                if is_stated:
                    body = self._with_invariants_named(body, counters, invariants)
                    tests = [self._with_invariants_named(each, counters, invariants) for each in tests]
                    fixed.extend(each for each in tests if counters.isdisjoint(variables(each)))
                    tests = [each for each in tests if not counters.isdisjoint(variables(each))]
                in_lane = ops.all_of(each for each in tests if lane.var in variables(each))
                body, then = (seq(when(in_lane, each)) if each else each for each in (body, then))
                copy = self._as_cp_async(body, lane) if is_async else None
            if width > 1:
                body = seq(lane.replace(body=body, annotations={UNROLL_LATE: True})) if body else body
                serial = lane.replace(body=then, kind=ForKind.SERIAL, annotations={UNROLL_LATE: True})
                then = with_fresh_symbols(seq(serial)) if then else then
            return when(ops.all_of(each for each in tests if lane.var not in variables(each)), seq(copy or body, then))

        loop = unrolled((outer.register_count,), vector)
        if outer.register_count > _MAX_UNROLLED_WITHOUT_FRAGMENTS and not any(
            map(is_fragment, walk(nest.body, Buffer))
        ):
            loop = loop.replace(annotations={})
        return seq(invariants.values(), when(ops.all_of(fixed), loop)) if is_stated else loop

    def _with_invariants_named(self, node: N, counters: set[Var], lets: dict[int, Bind]) -> N:
        """CUDA would compute a division or a mask's bound anew under each mask, even if it is the same in all of them.

        Those go to `lets`, or to the kernel's prologue if they can.
        """
        inner, analyzer = defined_symbols(node), self._analyzer

        def named(value: Expr) -> Expr:
            used = variables(value)
            if not value.child_fields or has_checks(value) or any(var in counters or var in inner for var in used):
                return value
            is_early = all(var in self._early or var not in self._defined for var in used)
            let = (self.prologue if is_early else lets).setdefault(
                analyzer.numbers(value), Bind(Var("index", value.dtype), value)
            )
            (self._early if is_early else self._defined).add(let.var)
            return let.var

        def divided(old: FloorDiv | FloorMod) -> Expr:
            if isinstance(old.b, IntImm) or not old.is_pure or analyzer.bounds(old.b).low < 1:
                return old
            new = simplify(old, analyzer)
            if isinstance(new, FloorDiv | FloorMod) and new.dtype is INT32 and analyzer.bounds(new.a).low >= 0:
                # The kernel no longer knows what the host has tested, and a signed division costs twice as much.
                new = ops.cast(INT32, type(new)(ops.cast(UINT32, new.a), ops.cast(UINT32, new.b)))
            return var if isinstance(var := named(new), Var) else old

        def bounded(mask: LT) -> Expr:
            """With all else on one side, each mask is one comparison with a constant."""
            if isinstance(mask.b, IntImm) or not mask.is_movable or mask.a.dtype is not INT32:
                return mask
            first = simplify(substitute(mask.a, {var: ops.like(var, 0) for var in counters}), analyzer)
            step = simplify(mask.a - first, analyzer)
            is_plain = variables(step) <= counters and not analyzer.may_wrap(mask.b - first)
            return step < named(mask.b - first) if is_plain and variables(step) else mask.replace(b=named(mask.b))

        return rewrite(node, {FloorDiv: divided, FloorMod: divided, LT: bounded})

    def _vector_width(self, nest: Nest, layout: Layout, elements: Sequence[Element]) -> int:
        var, width = nest.vars[layout.vector.axis], math.gcd(layout.vector.size, layout.shape[layout.vector.axis], 16)
        moving = [
            each
            for each in elements
            if not each.buffer.scope().startswith("local") and var in variables(*each.indices[-1:])
        ]
        for each in moving:
            if self._known.swizzle(each.buffer).width or nest.loops[0].annotations.get(ASYNC):
                width = math.gcd(width, CHUNK_BYTES // each.buffer.dtype.bytes)
        if stated := stated_vector_width(nest):  # A mask is then tested once for each vector.
            return math.gcd(width, stated) if moving or nest.body.contains(If) else 1
        # Two float8 values are converted by one instruction, but only as a vector.
        has_pairs = any(each.dtype.is_float8 or each.value.dtype.is_float8 for each in walk(nest.body, Cast))
        return width if moving or has_pairs else 1

    def _at(self, nest: Nest, layout: Layout, indices: Sequence[Expr], of_first: Sequence[Expr], register: Expr) -> Seq:
        """The body at one iteration. All threads use the same registers, which are those that the first one does."""
        own, first = (
            {var: ops.cast(var.dtype, each) for var, each in zip(nest.vars, point, strict=True)}
            for point in (indices, of_first)
        )

        def place(node: BufferLoad | BufferStore) -> Node:
            if not is_fragment(node.buffer):
                return node
            access = FragmentAccess(node, nest, self._ranges)
            if access.is_identity and self._known.layouts[node.buffer.data] == layout:
                return node.replace(buffer=self.registers(node.buffer), indices=(register,))
            pairs = zip(node.indices, access.is_known, strict=True)
            return self.in_registers(
                node, [substitute(index, first) if is_known else index for index, is_known in pairs]
            )

        return substitute(rewrite(nest.body, dict.fromkeys((BufferLoad, BufferStore), place)), own)

    def _in_one_replica(self, body: Seq, layout: Layout, thread: Expr, writes_fragments: bool) -> Seq:
        """Each replica updates its own registers, and only the first of them updates memory."""
        if layout.replicas == 1:
            return body
        is_first = ops.equal(layout.replica_of(thread), 0)
        if not writes_fragments:
            return seq(If(is_first, body))

        def once(stmt: BufferStore | Evaluate) -> Stmt:
            return stmt if isinstance(stmt, BufferStore) and stmt.buffer.scope() == "local" else If(is_first, seq(stmt))

        return rewrite(body, {BufferStore: once, Evaluate: once})

    # Instructions that move several elements.

    def first_lane(self, indices: Sequence[Expr], lane: For) -> tuple[Expr, ...] | None:
        """The indices at the first iteration of `lane`, if the later ones are the elements that follow it."""
        *outer, last = (simplify(each, self._analyzer) for each in indices)
        if lane.var in variables(*outer):
            return None
        if ops.constant_value(lane.stop) == 1:
            return (*outer, last)
        numbers = self._analyzer.numbers
        rest = self._analyzer.index_form(last) - Affine({numbers(lane.var): 1})
        if lane.var in variables(*(numbers.exprs[atom] for atom in rest.terms)):
            return None
        return (*outer, simplify(substitute(last, {lane.var: ops.like(lane.var, 0)}), self._analyzer))

    def _is_aligned(self, buffer: Buffer, indices: Sequence[Expr], size: int) -> bool:
        """To `size` bytes, and with its last axis contiguous."""
        if buffer.dtype.bits < 8 or not self._analyzer.can_prove(indexing.strides_of(buffer, INT32)[-1] == 1):
            return False
        is_placed = buffer.scope() in SHARED_SCOPES or is_aligned(buffer.data, size, self._analyzer, self._allocated)
        return (
            is_placed and self._analyzer.factor(indexing.flat_offset(buffer, indices)) * buffer.dtype.bytes % size == 0
        )

    def _as_cp_async(self, body: Seq, lane: For) -> Stmt | None:
        """For a vector that is copied from global to shared memory, or else is zero."""
        match body.stmts:
            case (If(condition, inner, Seq(())),) if lane.var not in variables(condition):
                copy = self._as_cp_async(inner, lane)
                return copy and If(condition, seq(copy))
            case (If(condition, Seq((BufferStore() as a,)), Seq((BufferStore() as b,))),):
                if a.buffer is b.buffer and structural_equal(a.indices, b.indices):
                    return self._as_cp_async(seq(a.replace(value=ops.if_then_else(condition, a.value, b.value))), lane)
            case (BufferStore() as store,) if "cp_async" in self._gpu.features:
                value, tests = store.value, list[Expr]()
                while isinstance(value, Choice) and ops.is_zero_bits(value.false_value):
                    tests.append(value.condition)
                    value = value.true_value
                size = (ops.constant_value(lane.stop) or 1) * store.buffer.dtype.bytes
                if not isinstance(value, BufferLoad) or value.buffer.scope() != "global" or size not in (4, 8, 16):
                    return None
                target, source = (self.first_lane(each.indices, lane) for each in (store, value))
                if target is None or source is None or lane.var in variables(*tests):
                    return None
                if self._is_aligned(store.buffer, target, size) and self._is_aligned(value.buffer, source, size):
                    read = ops.if_then_else(ops.all_of(tests), size, 0)
                    addresses = AddressOf(store.buffer, target), AddressOf(value.buffer, source)
                    return ops.execute(mma.CP_ASYNC, *addresses, size, read).at(store)
        return None

    def _as_matrix_moves(self, nest: Nest, layout: Layout, thread: Expr) -> Stmt | None:
        """With `ldmatrix` or `stmatrix`, for a copy in the layout of the tensor cores: 8 rows of four words a warp."""
        store = nest.body.stmts[0] if len(nest.body) == 1 else None
        shared = [each for each in elements_of(nest.body) if each.buffer.scope() in SHARED_SCOPES]
        if (
            not isinstance(store, BufferStore)
            or len(shared) != 1
            or len(layout.threads) < 2
            or nest.body.contains(Conditional)
        ):
            return None
        (access,), (across, down, *_) = shared, layout.threads
        word, is_store = 4 // access.buffer.dtype.bytes, access is store
        is_matrix = across == Digit(4, across.axis, word) and down.stride == 1 and down.size % 8 == 0
        is_matrix &= word == 1 or layout.vector == Digit(word, across.axis, 1)
        is_whole = (
            layout.padded_shape == layout.shape and layout.first % WARP_SIZE == 0 and not isinstance(access, AddressOf)
        )
        op = ptx.STMATRIX if is_store else ptx.LDMATRIX
        is_safe = layout.replicas == 1 or (not is_store and is_fragment(store.buffer))
        if not (
            word
            and is_matrix
            and is_whole
            and is_safe
            and op.feature in self._gpu.features
            and access.buffer.dtype.bits >= 8
        ):
            return None
        is_transposed = nest.vars[down.axis] in variables(*access.indices[-1:])
        if (is_transposed and word != 2) or not all(each.is_pure for each in access.indices):
            return None
        words = layout.by_vectors(word)
        count, lane = math.gcd(words.register_count, 4), thread % WARP_SIZE
        row_axis, column_axis = (across.axis, down.axis) if is_transposed else (down.axis, across.axis)
        values = new_buffer("matrices", access.buffer.dtype, (count * word,), "local").at(access)
        number, column = serial_loop(Var("r"), words.register_count // count), serial_loop(Var("v"), 4 * word)

        # Lane 8 * m + r names row r of matrix m, whose corner is the element that the first lane has of it.
        corner = words.indices(thread // WARP_SIZE * WARP_SIZE, number.var * count + lane // 8 % count)
        corner[row_axis], corner[column_axis] = corner[row_axis] + lane % 8, corner[column_axis] + column.var
        point = {var: ops.cast(var.dtype, each) for var, each in zip(nest.vars, corner, strict=True)}
        with self._analyzer.inside(number), self._analyzer.inside(column):
            row = self.first_lane([substitute(each, point) for each in access.indices], column)
            if row is None or not self._is_aligned(access.buffer, row, CHUNK_BYTES):
                return None

        def element(at: Expr) -> Stmt:
            own = BufferLoad(values, (at,))
            body = (
                assign(own, store.value)
                if is_store
                else rewrite(store, {BufferLoad: lambda load: own if load is access else load})
            )
            register = number.var * (count * word) + at
            indices, of_first = ([ops.as_expr(each) for each in layout.indices(who, register)] for who in (thread, 0))
            return self._at(nest._replace(body=seq(body)), layout, indices, of_first, register)

        addresses = AddressOf(access.buffer, row), AddressOf(values, (ops.const(0, INT32),))
        move = ops.execute(op, *addresses[:: 1 if is_store else -1], count, is_transposed).at(store)
        steps = [unrolled((count * word,), element), move][:: 1 if is_store else -1]
        return number.replace(body=seq(allocate(values), steps), annotations={UNROLL_LATE: True})


def _parts(nest: Nest) -> tuple[list[Expr], Seq, Seq]:
    """The masks around all of a body that states its layout or has a fold, the rest of that body, and its fold."""
    masks, body = list[Expr](), nest.body
    match body.stmts:
        case (If(mask, inside, Seq(())),) if mask.is_pure and (stated_vector_width(nest) or inside.contains(Attr)):
            masks, body = list(ops.conjuncts(mask)), inside
    folds = [each for each in body if isinstance(each, Attr) and each.key == FOLD]
    return masks, seq([each for each in body if each not in folds]), seq([each.body for each in folds])


def _with_sure_masks_shown(mask: Expr, in_last_thread: Mapping[Expr, Expr]) -> Expr:
    """CUDA does not know how many threads there are. It drops a mask that holds in the last, once it has unrolled.

    j < 1000    ->    127 + r * 128 < 1000 or j < 1000
    """

    def shown(test: LT) -> Expr:
        is_fixed = test.a in in_last_thread and isinstance(test.b, IntImm) and test.a.dtype is INT32
        return ops.logical_or(in_last_thread[test.a] < test.b, test) if is_fixed else test

    return rewrite(mask, {LT: shown})


def _is_mask_value(side: Node) -> int:
    """How likely it is to be the side of a choice for what is masked: nothing or an infinity, or else a constant."""
    if isinstance(side, Seq):
        return 2 * (not side)
    return 0 if not isinstance(side, IntImm | FloatImm) else 1 + (abs(side.value) > 1e30)


class _LaneSimplifier(Rewriter):
    """Makes a test of an aligned vector against an aligned bound the same in all its lanes, so that it stays wide."""

    def __init__(self, lowerer: LoopLowerer, lane: For) -> None:
        super().__init__()
        self._lowerer, self._lane, self._analyzer = lowerer, lane, lowerer._analyzer

    def visit_compare(self, test: Compare) -> Expr:
        if self._lane.var not in variables(test) or not test.a.dtype.is_integer:
            return self.visit_children(test)
        simple = simplify(test, self._analyzer)
        if isinstance(simple, LT | GE) and self._lane.var not in variables(simple.b):
            base, width = self._lowerer.first_lane([simple.a], self._lane), ops.constant_value(self._lane.stop) or 1
            if base and all(self._analyzer.factor(each) % width == 0 for each in (*base, simple.b)):
                return simple.replace(a=base[0])
        return simple
