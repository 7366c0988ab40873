"""Turn each vectorized loop into vector operations, where that is proved to keep its meaning."""

import itertools

from tir.analysis.accesses import Access, Loop, find_accesses
from tir.analysis.calls import is_only_called_from_python
from tir.analysis.dependence import may_depend_quickly
from tir.analysis.overlap import with_overlap_rules
from tir.analysis.symbols import defined_symbols
from tir.arith import Analyzer, FactRewriter, is_index, simplify
from tir.ir import (
    GE, GT, LE, LT, Add, AddressOf, And, Binary, Bind, Block, BufferLoad, BufferStore, Call, Cast, Choice, Evaluate,
    Expr, For, ForKind, If, IntImm, IRModule, Let, Mul, Not, Or, PrimFunc, Ramp, Select, Seq, Stmt, Storage, Sub, Var,
    checks, intrinsics, ops, rewrite, seq, serial_loop, substitute, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.node import MAY_TRAP
from tir.transforms.base import prim_func_pass
from tir.transforms.lower_blocks import lower_blocks

_MAX_LANES = 64
_MAX_PROOFS = 256


@prim_func_pass
def VectorizeLoop(func: PrimFunc, enable_vectorize: bool = True, *, mod: IRModule) -> PrimFunc:
    """
    for v in T.vectorized(4):    ->    if i * 4 + 3 < n:
        if i * 4 + v < n:                  B[T.Ramp(i * 4, 1, 4)] = A[T.Ramp(i * 4, 1, 4)]
            B[i * 4 + v] = A[i * 4 + v]    else: (the same as a serial loop)

    A loop with a possible loop-carried dependence, or whose extent is not a constant, becomes a serial one.
    """
    if not _has_vectorized_loop(func.body):
        return func
    is_checked = is_only_called_from_python(func, mod)
    func = with_overlap_rules(func, mod) if is_checked else func
    func = lower_blocks(func) if func.contains(Block) else func
    return _LoopFinder(func, enable_vectorize, params_may_overlap=not is_checked).visit(func)


def _has_vectorized_loop(body: Stmt) -> bool:
    return any(loop.kind is ForKind.VECTORIZED for loop in walk(body, For))


class _LoopFinder(FactRewriter):
    def __init__(self, func: PrimFunc, is_enabled: bool, params_may_overlap: bool) -> None:
        super().__init__()
        self._is_enabled = is_enabled
        self._allocated = {stmt.data for stmt in walk(func, Storage)}
        self._params, self._params_may_overlap = set(func.params), params_may_overlap

    def visit_for(self, loop: For) -> Stmt:
        if loop.kind is not ForKind.VECTORIZED:
            return super().visit_for(loop) if _has_vectorized_loop(loop.body) else loop
        serial = super().visit_for(loop.replace(kind=ForKind.SERIAL))
        assert isinstance(serial, For)
        count = self.analyzer.constant_difference(serial.stop, serial.start) if serial.start.is_pure else None
        if count is None or count < 2 or not (self._is_enabled and self.analyzer.is_at_most(serial.start, serial.stop)):
            return serial
        lanes = next(each for each in range(min(count, _MAX_LANES), 0, -1) if count % each == 0)
        if lanes < 2 or not self._iterations_are_independent(serial):
            return serial
        dtype = serial.var.dtype
        chunk = serial_loop(Var(f"{serial.var.name}_outer", dtype), ops.cast(dtype, count // lanes))
        first = serial.start + chunk.var * ops.cast(dtype, lanes) if count > lanes else serial.start
        try:
            with self.analyzer.inside(chunk):
                body = _Widener(self.analyzer, serial.var, first, lanes).statements(serial.body)
        except _StaysScalarError:
            return serial
        # An expression may have been copied for each lane or each use, and each copy must bind variables of its own.
        body = rewrite(body, {Let: with_fresh_symbols})
        return chunk.replace(body=body) if count > lanes else body

    def _iterations_are_independent(self, loop: For) -> bool:
        accesses, inner = find_accesses(loop), defined_symbols(loop)
        pairs = [
            (a, b)
            for a, b in itertools.combinations(accesses, 2)
            if (a.is_write or b.is_write) and self._may_alias(a, b)
        ]
        if any(a.root is not b.root for a, b in pairs) or len(pairs) > _MAX_PROOFS:
            return False
        # Within one vector store the last lane wins, as the last iteration would. Across an inner loop that is not so.
        pairs += [(a, a) for a in accesses if a.is_write and sum(isinstance(fact, Loop) for fact in a.context) > 1]
        return not any(may_depend_quickly(a, b, [loop.var], lambda var: var not in inner) for a, b in pairs)

    def _may_alias(self, a: Access, b: Access) -> bool:
        if a.root is b.root or not all(root in self._allocated or root in self._params for root in (a.root, b.root)):
            return True
        return self._params_may_overlap and a.root in self._params and b.root in self._params


class _StaysScalarError(Exception):
    """The body has a statement with no vector form."""


class _Widener:
    """Rewrites the body of one loop for `lanes` iterations at a time, from the iteration `first`."""

    def __init__(self, analyzer: Analyzer, var: Var, first: Expr, lanes: int) -> None:
        self._analyzer, self._var, self._first, self._lanes = analyzer, var, first, lanes
        self._vectors: dict[Var, Expr] = {var: Ramp(first, IntImm(var.dtype, 1), lanes)}
        self._written_out: dict[Var, Expr] = {}  # Lets that must be seen through for an index to stay a ramp.

    def _varies(self, node: Expr | Stmt) -> bool:
        return any(var in self._vectors for var in walk(node, Var))

    def statements(self, body: Seq) -> Seq:
        with self._analyzer.scope():
            return seq([self._statement(stmt).at(stmt) for stmt in body])

    def _statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Bind(var, value) if not value.has_effect:
                value = substitute(value, self._written_out)
                if not self._varies(value):
                    return stmt.replace(value=value)
                if self._is_affine(value):
                    self._written_out[var] = value
                    return seq()
                wide = self._widen(value, is_offset=False)
                self._vectors[var] = vector = var.copy(dtype=wide.dtype, is_size=False)
                return Bind(vector, wide)
            case BufferStore(buffer, value, indices) if not any(part.has_effect for part in (value, *indices)):
                return BufferStore(buffer, *self._written(value, indices))
            case Evaluate(Call(_, intrinsics.ATOMIC_ADD, (AddressOf() as place, value)) as call) if not (
                place.has_effect or value.has_effect or place.buffer.dtype is not value.dtype
            ):
                value, indices = self._written(value, place.indices)
                return Evaluate(ops.call(call.op, place.replace(indices=indices), value).at(call))
            case If(condition, then_body, else_body) if not condition.has_effect:
                condition = substitute(condition, self._written_out)
                if not self._varies(condition):
                    return If(condition, self.statements(then_body), self.statements(else_body))
                scalarized = self._scalarized(substitute(stmt, self._written_out))
                if not condition.is_movable:
                    return scalarized
                return If(self._holds_in_all_lanes(condition), self.statements(then_body), scalarized)
            case For(_, start, stop, body, _, None) if not any(
                self._varies(substitute(bound, self._written_out)) for bound in (start, stop)
            ):
                loop = substitute(stmt.replace(body=seq()), self._written_out)
                with self._analyzer.inside(loop):
                    return loop.replace(body=self.statements(body))
        raise _StaysScalarError

    def _written(self, value: Expr, indices: tuple[Expr, ...]) -> tuple[Expr, tuple[Expr, ...]]:
        """The value and the indices of a store or an atomic, for all lanes."""
        value, *parts = (substitute(part, self._written_out) for part in (value, *indices))
        only_last_varies = parts and self._varies(parts[-1]) and not any(map(self._varies, parts[:-1]))
        if value.dtype.lanes > 1 or not only_last_varies:
            raise _StaysScalarError
        return self._vector(value), (*parts[:-1], self._index(parts[-1]))

    def _is_affine(self, value: Expr) -> bool:
        return is_index(value) and value.is_pure and isinstance(self._widen(value, is_offset=True), Ramp)

    def _in_lane(self, lane: int) -> dict[Var, Expr]:
        return {var: ops.extract(vector, lane) for var, vector in self._vectors.items()}

    def _scalarized(self, stmt: Stmt) -> Seq:
        if any(var in self._vectors and var is not self._var for var in walk(stmt, Var)):
            return seq([with_fresh_symbols(seq(stmt), self._in_lane(lane)) for lane in range(self._lanes)])
        lane_var = self._var.copy()
        body = with_fresh_symbols(seq(stmt), {self._var: self._first + lane_var})
        return seq(serial_loop(lane_var, ops.cast(lane_var.dtype, self._lanes), body).at(stmt))

    def _holds_in_all_lanes(self, condition: Expr) -> Expr:
        if isinstance(condition, Call) and condition.op.name == "likely":
            return self._holds_in_all_lanes(condition.args[0])
        if not self._varies(condition):
            return condition
        if isinstance(condition, And):
            return ops.logical_and(self._holds_in_all_lanes(condition.a), self._holds_in_all_lanes(condition.b))
        lanes: list[int] | range = range(self._lanes)
        if isinstance(condition, LT | LE | GT | GE) and is_index(condition.a):
            slopes = [self._slope(side) for side in (condition.a, condition.b)]
            if slopes[0] is not None and slopes[1] is not None:
                # The two sides are affine in the lane, so the lane in which they are closest to failing decides.
                lanes = [self._lanes - 1 if (slopes[0] > slopes[1]) == isinstance(condition, LT | LE) else 0]
        return ops.all_of(simplify(substitute(condition, self._in_lane(lane)), self._analyzer) for lane in lanes)

    def _slope(self, expr: Expr) -> int | None:
        """How much `expr` grows from lane to lane, if that is constant and it doesn't wrap."""
        if not self._varies(expr):
            return 0
        wide = self._widen(expr, is_offset=False)
        return ops.constant_value(wide.stride) if isinstance(wide, Ramp) and self._never_wraps(wide) else None

    def _never_wraps(self, ramp: Ramp) -> bool:
        # A range of 2**k numbers that starts at a multiple of 2**k cannot cross the end of the type.
        is_aligned = ops.constant_value(ramp.stride) == 1 and ramp.lanes.bit_count() == 1
        return (is_aligned and self._analyzer.factor(ramp.base) % ramp.lanes == 0) or not self._analyzer.may_wrap(ramp)

    def _index(self, index: Expr) -> Expr:
        wide = self._widen(index, is_offset=True)
        if isinstance(wide, Ramp) and not self._analyzer.is_steady_index(wide):
            # A ramp would be read as evenly spaced elements.
            return Add(ops.broadcast(wide.base, self._lanes), wide.replace(base=IntImm(wide.base.dtype, 0)))
        return wide

    def _vector(self, expr: Expr) -> Expr:
        return ops.broadcast(self._widen(expr, is_offset=False), self._lanes)

    def _widen(self, expr: Expr, is_offset: bool) -> Expr:
        """`expr` for all lanes, or as it is if it is the same in all. An offset is assumed not to overflow."""
        if not self._varies(expr):
            return expr
        if expr.dtype.lanes > 1 or expr.dtype.is_handle:
            raise _StaysScalarError
        result = self._widen_node(expr, is_offset)
        if result is None:
            result = ops.pack([with_fresh_symbols(expr, self._in_lane(lane)) for lane in range(self._lanes)])
        return result.at(expr)

    def _widen_node(self, expr: Expr, is_offset: bool) -> Expr | None:
        match expr:
            case Var():
                return self._vectors[expr]
            case Add(a, b) | Sub(a, b) | Mul(a, b):
                return self._arithmetic(type(expr), self._widen(a, is_offset), self._widen(b, is_offset))
            case Binary(a, b) if b.is_movable or expr.accepts != "bools":
                return type(expr)(self._vector(a), self._vector(b))
            case Not(a):
                return Not(self._vector(a))
            case Cast(dtype, value):
                is_widening = dtype.is_integer and value.dtype.is_integer and dtype.holds(value.dtype)
                is_offset = is_offset and is_widening and value.dtype.is_signed and value.dtype.bits >= 32
                wide = self._widen(value, is_offset)
                if is_widening and isinstance(wide, Ramp) and (is_offset or self._never_wraps(wide)):
                    return Ramp(ops.cast(dtype, wide.base), ops.cast(dtype, wide.stride), self._lanes)
                return Cast(dtype.with_lanes(self._lanes), wide)
            case Choice(condition, a, b) if not self._varies(condition):
                return type(expr)(condition, self._vector(a), self._vector(b))
            case Choice(condition, a, b) if not (a.kinds | b.kinds) & MAY_TRAP:
                if all(self._may_speculate(side, condition, isinstance(expr, Select)) for side in (a, b)):
                    return Select(self._vector(condition), self._vector(a), self._vector(b))
            case Call(_, checks.CHECK_INDEX, (index, extent, what)) if not self._varies(extent):
                # One check of the whole span keeps the access wide.
                wide = self._widen(index, is_offset=True)
                if isinstance(wide, Ramp) and (span := self._analyzer.span(wide)):
                    return wide.replace(base=expr.replace(args=(wide.base, extent, what, ops.as_expr(span))))
            case BufferLoad(buffer, indices) if not any(map(self._varies, indices[:-1])):
                return BufferLoad(buffer, (*indices[:-1], self._index(indices[-1])))
            case Call(_, op, args) if op.is_elementwise:
                return ops.call(op, *map(self._vector, args))
        return None

    def _may_speculate(self, side: Expr, condition: Expr, allows_loads: bool) -> bool:
        """Whether all lanes may evaluate one side of a choice. The condition may be what keeps an index in bounds."""
        if side.is_movable or side.has_effect or not allows_loads:
            return side.is_movable
        analyzer = self._analyzer
        is_lazy = condition.contains(And, Or, Choice)
        tested = {analyzer.numbers(load) for load in walk(condition, BufferLoad) if not is_lazy}

        def is_inside(index: Expr, extent: Expr) -> bool:
            lanes = [substitute(index, self._in_lane(lane)) for lane in range(self._lanes)]
            return all(analyzer.bounds(each).low >= 0 and analyzer.is_at_most(each, extent, 1) for each in lanes)

        loads = [load for load in walk(side, BufferLoad) if analyzer.numbers(load) not in tested]
        return all(all(map(is_inside, load.indices, load.buffer.shape)) for load in loads)

    def _arithmetic(self, kind: type[Binary], a: Expr, b: Expr) -> Expr:
        if a.dtype.is_integer and all(isinstance(side, Ramp) or side.dtype.lanes == 1 for side in (a, b)):
            zero = IntImm(a.dtype.element, 0)
            (x, dx), (y, dy) = ((side.base, side.stride) if isinstance(side, Ramp) else (side, zero) for side in (a, b))
            if kind is not Mul:
                return Ramp(ops.fold_binary(kind, x, y), ops.fold_binary(kind, dx, dy), self._lanes)
            if dx is zero or dy is zero:
                return Ramp(x * y, dx * y if dy is zero else x * dy, self._lanes)
        return kind(ops.broadcast(a, self._lanes), ops.broadcast(b, self._lanes))
