"""Keep each access inside its buffer, and each integer divisor in a kernel from being zero."""

import hashlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from tir.analysis.accesses import unknown_guard
from tir.analysis.calls import is_only_called_from_python
from tir.analysis.contexts import ContextRewriter
from tir.analysis.pointers import PointerTargets, memory_span, operand_extents, untyped
from tir.analysis.reachability import FunctionFacts, Goal, decide
from tir.analysis.symbols import free_symbols
from tir.analysis.tile_kernels import TileKernel
from tir.arith import Analyzer, simplify
from tir.arith.constraints import ZERO, Constraints, may_be_taken_exact
from tir.arith.elimination import AnyOf, Formula
from tir.ir import (
    INT32, INT64, Add, AddressOf, AllReduce, Assert, Bind, Block, BlockAxis, Buffer, BufferLoad, BufferRegion,
    BufferStore, Call, CheckArgument, Choice, DeclBuffer, DeviceRegion, Division, Evaluate, Expr, FloorDiv,
    FunctionCall, IntImm, IRModule, Let, MatchBuffer, Mul, Node, PrimFunc, Ramp, Rewriter, Select, Stmt, Storage,
    Target, Var, indexing, intrinsics, ops, ptx, rewrite, seq, substitute, walk,
)  # fmt: skip
from tir.ir.checks import CHECK_DIVISOR, CHECK_INDEX, without_checks
from tir.ir.function import IN_BOUNDS, PACKED_PARAMS
from tir.ir.tiles import PLAIN_ACCESSES, is_tile_kernel
from tir.runtime.signature import escaped
from tir.transforms.base import prim_func_pass
from tir.transforms.flatten_buffer import flat_position, is_flat
from tir.transforms.lower_blocks import lower_inits, lower_views

Access = TypeVar("Access", BufferLoad, BufferStore, AddressOf)

_ONE = IntImm(INT32, 1)
_MAX_PARAMETER_NODES = 256
_MAX_SHOWN_SIZES = 8


@prim_func_pass
def InsertChecks(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    for i in range(n):           ->    T.check_argument(not (n > 0 and n > m), ...)
        B[i] = Table[A[i]]             for i in range(n):
                                           B[i] = Table[T.check_index(A[i], 256)]

    What is proved in bounds stays as it is. Where the sizes decide exactly whether an access fails, the call tests
    them once. Any other is tested in place. This comes after inlining, which shows the memory behind a callee's
    pointers. An automatic schedule would hide what plain loops say, so it asks for their checks first.
    """
    is_lowered = any(PACKED_PARAMS in each.attrs for each in mod.values())
    return func if is_lowered else with_checks(func, func.target, is_only_called_from_python(func, mod), mod)


def with_checks(func: PrimFunc, target: Target | None, is_entry: bool, module: IRModule | None = None) -> PrimFunc:
    """The result has no views of regions."""
    func = lower_views(_with_view_checks(lower_inits(func, _is_to_be_opened), target, is_entry))
    if target and not target.has_checks:
        return without_checks(func)
    if func.attrs.get(IN_BOUNDS) is True:
        return func
    func = _FixedLayouts().visit(func)
    func = _Inserter(func, is_entry, not target or target.is_gpu, module).function(func)
    passes_pointers = any(arg.dtype.is_handle for call in walk(func, FunctionCall) for arg in call.args)
    return func if passes_pointers and module is None else func.with_attr(IN_BOUNDS, True)


@prim_func_pass
def InsertViewChecks(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """Holds each view of a region to its own shape, and each padded domain to its type, before both dissolve."""
    return _with_view_checks(func, func.target, is_only_called_from_python(func, mod))


def _with_view_checks(func: PrimFunc, target: Target | None, is_entry: bool) -> PrimFunc:
    if func.attrs.get(IN_BOUNDS) is True or (target and not target.has_checks):
        return func
    if rounded := [axis for axis in walk(func, BlockAxis) if axis.domain.extent.contains(FloorDiv)]:
        func = func.replace(body=seq(_DomainInserter(func, is_entry, checks_divisors=False).checks(rounded), func.body))
    return _ViewInserter(func, is_entry).function(func) if func.contains(MatchBuffer) else func


def sealed(func: PrimFunc) -> PrimFunc:
    """For a checked function that goes to the user, who may edit it. The attribute then vouches for this text alone."""
    return func.with_attr(IN_BOUNDS, _digest(func)) if func.attrs.get(IN_BOUNDS) is True else func


def unsealed(func: PrimFunc) -> PrimFunc:
    digest = func.attrs.get(IN_BOUNDS)
    return func.with_attr(IN_BOUNDS, digest == _digest(func)) if isinstance(digest, str) else func


def _digest(func: PrimFunc) -> str:
    return hashlib.sha256(func.copy(name="main", attrs={}).script().encode(errors="replace")).hexdigest()[:16]


def _is_to_be_opened(block: Block) -> bool:
    """Whether its buffers become statements that cannot stand in its header."""
    return any(
        isinstance(stmt, MatchBuffer) or not all(size.is_pure for size in stmt.buffer.layout) for stmt in block.buffers
    )


class _FixedLayouts(Rewriter):
    """Names the loads in each layout and pointer. A check comes later, when the memory may have changed."""

    def visit_block(self, block: Block) -> Stmt:
        if _is_to_be_opened(block):
            block = block.replace(buffers=(), reads=(), writes=(), body=seq(block.buffers, block.body))
        return self.visit_children(block)

    def visit_storage(self, stmt: Storage | DeclBuffer) -> Stmt:
        old, lets = stmt.buffer, list[Stmt]()
        if all(size.is_pure for size in old.layout):
            return self.visit_children(stmt)
        shape, strides, (offset,) = (self._named(each, lets) for each in (old.shape, old.strides, [old.elem_offset]))
        self.replace_uses(old, new := old.replace(shape=shape, strides=strides, elem_offset=offset))
        return seq(lets, stmt.replace(buffer=new))

    visit_decl_buffer = visit_storage

    def visit_bind(self, bind: Bind) -> Stmt:
        lets: list[Stmt] = []
        pointer = self._pointer(self.visit(bind.value), lets)
        return seq(lets, bind.replace(value=pointer))

    def _pointer(self, pointer: Expr, lets: list[Stmt]) -> Expr:
        match pointer:
            case AddressOf(_, indices):
                return pointer.replace(indices=self._named(indices, lets))
            case Choice(condition, a, b) if pointer.dtype.is_handle and a.is_pure and b.is_pure:
                return pointer.replace(condition=self._named([condition], lets)[0])
            case Call(_, intrinsics.ACCESS_PTR | intrinsics.POINTER_ADD, args):
                parts = [self._pointer(arg, lets) if arg.dtype.is_handle else arg for arg in args]
                return pointer.replace(args=self._named(parts, lets))
        return pointer

    def _named(self, values: Sequence[Expr], lets: list[Stmt]) -> tuple[Expr, ...]:
        named = {each: Var("size", each.dtype) for each in values if not (each.is_pure or each.dtype.is_handle)}
        lets += [Bind(var, self.visit(value)) for value, var in named.items()]
        return tuple(named.get(each, each) for each in values)


class _Inserter(ContextRewriter):
    def __init__(self, func: PrimFunc, is_entry: bool, checks_divisors: bool, module: IRModule | None = None) -> None:
        super().__init__(func)
        self._module, self._passed = module, PointerTargets(func, func.buffers)
        self._is_entry, self._checks_divisors = is_entry, checks_divisors
        self._views = {declaration.buffer for declaration in walk(func, DeclBuffer)}
        self._targets = PointerTargets(func, func.buffers if is_entry else ())
        self._tensor_maps: dict[Var, Call] = {}
        self._is_in_tile_kernel = self._is_masked = False
        self._lets: dict[Var, Expr] = {}
        # What the call knows, each in terms of the function's own parameters.
        self._parameters: dict[Var, Expr] = {var: var for var in (*func.params, *func.sizes)}
        self._at_call: dict[int, Stmt] = {}
        at_entry = Analyzer()
        at_entry.enter(func)
        shapes = {self.analyzer.numbers(size) for buffer in func.buffers for size in buffer.shape if is_entry}
        self._scope = FunctionFacts(self._is_parameter, at_entry, self._lets, shapes)

    def function(self, func: PrimFunc) -> PrimFunc:
        body = self.visit(func.body)
        return func.replace(body=seq(self._at_call.values(), body))

    def bind(self, var: Var, value: Expr) -> None:
        super().bind(var, value)
        if isinstance(value, Call) and value.op is ptx.TENSOR_MAP:
            self._tensor_maps[var] = value
        elif value.is_pure and not var.dtype.is_handle and var.dtype.lanes == 1:
            self._lets[var] = value
            inlined = substitute(value, self._parameters) if self._is_parameter(value) else None
            if inlined is not None and inlined.node_count <= _MAX_PARAMETER_NODES:
                self._parameters[var] = inlined

    def _is_parameter(self, expr: Expr) -> bool:
        """The host and a kernel may round floats differently, so nothing that computes with them counts."""
        return expr.is_pure and all(
            part in self._parameters
            if isinstance(part, Var)
            else not (isinstance(part, AddressOf) or (part.dtype.is_float and part.child_fields))
            for part in walk(expr, Expr)
        )

    # Deciding.

    def _is_ruled_out(self, goal: Goal, problem: str, at: Node, *shown: Expr) -> bool:
        """Whether the goal is never reached, once the checks that this adds to the call have passed."""
        verdict = decide(self.context, goal, self.analyzer, self._scope)
        if verdict is None:
            return False
        failures = [
            (condition, f"`{expr}` would overflow {expr.dtype}: compute it in int64")
            for expr, condition in verdict.overflows
        ]
        failures += [(verdict.reached, problem)] * (ops.constant_value(verdict.reached) != 0)
        if failures and not self._is_entry:
            return False
        for condition, text in failures:
            self._check_at_call(condition, text, at, shown)
        return True

    def _check_at_call(self, fails: Expr, problem: str, at: Node, shown: Sequence[Expr]) -> None:
        fails = rewrite(without_checks(substitute(fails, self._parameters)), {Division: _without_trap})
        used = [var for each in (fails, *shown) for var in walk(each, Var) if self._parameters.get(var) is var]
        sizes = [var for var in dict.fromkeys(used) if var.dtype.is_integer][:_MAX_SHOWN_SIZES]
        values = " and ".join(f"`{escaped(var.name)}` is {{}}" for var in sizes)
        text = (f"when {values}, " if sizes else "") + escaped(problem)
        check = CheckArgument(ops.logical_not(fails), CheckArgument.WHOLE_CALL, text, tuple(sizes)).at(at)
        self._at_call.setdefault(self.analyzer.numbers(fails), check)

    def _is_plainly_inside(self, index: Expr, extent: Expr, count: Expr) -> bool:
        max_count = self.analyzer.bounds(count).high
        if max_count > 1 and all(self.analyzer.factor(each) % max_count == 0 for each in (index, extent)):
            max_count = 1
        return self.analyzer.bounds(index).low >= 0 and self.analyzer.is_at_most(index, extent, max_count)

    def _is_inside(self, index: Expr, extent: Expr, count: Expr, what: str, at: Node) -> bool:
        def leaves(constraints: Constraints) -> Formula:
            # An index that is in bounds as a polynomial cannot have wrapped, if its type holds every position.
            holds_all = may_be_taken_exact(index.dtype) and self.analyzer.bounds(extent).high <= index.dtype.highest
            first = constraints.low_bits(index) if holds_all else constraints.term(index)
            size, length = constraints.term(extent), constraints.term(count)
            return [ZERO.at_most(length, 1), AnyOf(([first.at_most(ZERO, 1)], [size.at_most(first + length, 1)]))]

        problem = f"this access would be out of bounds for {what}, of size {untyped(extent)}"
        return self._is_plainly_inside(index, extent, count) or self._is_ruled_out(leaves, problem, at, extent)

    # Accesses.

    def _checked(self, old: Expr, new: Expr, extent: Expr, count: Expr, what: str, at: Node) -> Expr:
        """`new` is the index `old` with the checks of its own loads. It stands for `count` elements."""
        if isinstance(old, Ramp) and isinstance(new, Ramp) and (span := self.analyzer.span(old)):
            return new.replace(base=self._checked(old.base, new.base, extent, ops.as_expr(span), what, at))
        lanes = [ops.extract(old, lane) for lane in range(old.dtype.lanes)]
        if self.analyzer.bounds(old).within(0, self.analyzer.bounds(extent).low - self.analyzer.bounds(count).high):
            return new
        if all(self._is_inside(lane, extent, count, what, at) for lane in lanes):
            return new
        counts = [count] * (ops.constant_value(count) != 1)
        if len(lanes) == 1:
            return ops.call(CHECK_INDEX, new, extent, what, *counts).at(at)
        return _lane_by_lane(new, lambda lane: ops.call(CHECK_INDEX, lane, extent, what).at(at))

    def visit_buffer_load(self, access: Access) -> Access:
        return self._access(access, _ONE)

    visit_buffer_store = visit_buffer_load

    def _access(self, old: Access, count: Expr) -> Access:
        new, buffer = self.visit_children(old), old.buffer
        if self._is_masked and buffer.scope() == "global":
            return new
        if buffer in self._views or not self._stays_in_a_row(old, count):
            return self._in_memory(old, new, count)
        indices = []
        for axis, extent in enumerate(buffer.shape):
            what = f"axis {axis} of `{buffer.name}`" if len(buffer.shape) > 1 else f"`{buffer.name}`"
            along = count if axis == len(buffer.shape) - 1 else _ONE
            indices.append(self._checked(old.indices[axis], new.indices[axis], extent, along, what, old))
        return new.replace(indices=tuple(indices))

    def _stays_in_a_row(self, access: Access, count: Expr) -> bool:
        """Whether the elements that an intrinsic moves are all along the last axis, if the first is inside it."""
        buffer, length = access.buffer, ops.constant_value(count)
        if length == 1 or is_flat(buffer):
            return True
        if not (length and access.indices) or buffer.strides:
            return False
        return all(self.analyzer.factor(each) % length == 0 for each in (access.indices[-1], buffer.shape[-1]))

    def _in_memory(self, old: Access, new: Access, count: Expr) -> Access:
        """A view often has a token shape, so it is held to the memory behind it, unless that is a bare pointer's."""
        view, target = old.buffer, self._targets.of_pointer(old.buffer.data)
        if target is None:
            return new
        shift, extent = (simplify(each, self.analyzer) for each in memory_span(target, view.dtype))
        positions = [
            each.indices[0] if is_flat(view) else flat_position(view, each.indices, INT64, self.analyzer)
            for each in (old, new)
        ]
        first, second = (
            each if ops.constant_value(shift) == 0 else indexing.shifted(each, shift) for each in positions
        )
        checked = self._checked(first, second, extent, count, f"the memory of `{target.owner.name}`", old)
        if checked is second:
            return new
        if not is_flat(view):
            view = view.copy(shape=(indexing.flat_size(view),), strides=(), elem_offset=IntImm(INT32, 0))
            self.declarations.append(DeclBuffer(view := view.replace(axis_separators=())).at(old))
        index = checked if ops.constant_value(shift) == 0 else indexing.shifted(checked, -shift)
        return new.replace(buffer=view, indices=(index,))

    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        """A tile kernel keeps its accesses within the shapes of global tensors. A view's shape must fit its memory."""
        if not is_tile_kernel(region):
            return self.visit_children(region)
        outer = [each for each in free_symbols(region) if isinstance(each, Buffer)]
        checks = [self._view_check(each, region) for each in outer]
        self._is_in_tile_kernel, self._is_masked = True, not region.attrs.get(PLAIN_ACCESSES)
        region = self.visit_children(region)
        self._is_in_tile_kernel = self._is_masked = False
        if any(each.has_effect or each.contains(Call) for each in checks):
            kernel = TileKernel.of(region)
            return kernel.with_body(seq(checks, kernel.body)).joined()
        return region

    def visit_decl_buffer(self, view: DeclBuffer) -> Stmt:
        return seq(view, self._view_check(view.buffer, view)) if self._is_in_tile_kernel else view

    def _view_check(self, view: Buffer, at: Node) -> Stmt:
        target = self._targets.of_pointer(view.data) if view in self._views and view.scope() == "global" else None
        if target is None:
            return seq()
        first, extent = (simplify(each, self.analyzer) for each in memory_span(target, view.dtype))
        count = simplify(indexing.flat_size(view), self.analyzer)
        checked = self._checked(first, first, extent, count, f"the memory of `{target.owner.name}`", at)
        return seq() if checked is first else Evaluate(checked).at(at)

    def visit_buffer_region(self, old: BufferRegion) -> Node:
        new, buffer = self.visit_children(old), old.buffer
        if not self._is_in_tile_kernel or (self._is_masked and buffer.scope() == "global"):
            return new
        ranges = [
            own.replace(
                start=self._checked(each.start, own.start, size, each.extent, f"axis {axis} of `{buffer.name}`", old)
            )
            for axis, (each, own, size) in enumerate(zip(old.ranges, new.ranges, buffer.shape, strict=True))
        ]
        return new.replace(ranges=tuple(ranges))

    def visit_call(self, call: Call) -> Expr:
        extents = operand_extents(call, self._tensor_maps) if call.contains(AddressOf) else {}
        args = [
            self._access(arg, extents[at]) if isinstance(arg, AddressOf) and at in extents else self.visit(arg)
            for at, arg in enumerate(call.args)
        ]
        return call.replace(args=tuple(args))

    def visit_function_call(self, old: FunctionCall) -> Expr:
        """A callee that was not inlined keeps to the shapes of its parameters, so the memory must hold those."""
        new = self.visit_children(old)
        if self._module is None:
            return new
        callee, args = self._module[old.callee], list(new.args)
        given = dict(zip(callee.params, old.args, strict=True))
        for at, param in enumerate(callee.params):
            buffer, target = callee.buffer_map.get(param), self._passed.of_pointer(old.args[at])
            if buffer is None or target is None or callee.sizes:
                continue
            first, extent = (simplify(each, self.analyzer) for each in memory_span(target, buffer.dtype))
            count = simplify(substitute(indexing.flat_size(buffer), given), self.analyzer)
            if first.has_effect or count.has_effect:  # It cannot be evaluated twice.
                continue
            checked = self._checked(first, first, extent, count, f"the memory of `{target.owner.name}`", old)
            if checked is not first:
                args[at] = ops.call(intrinsics.POINTER_ADD, args[at], checked - first)
        return new.replace(args=tuple(args))

    def visit_all_reduce(self, reduce: AllReduce) -> Stmt:
        with self.within(unknown_guard()):
            values, condition = tuple(map(self.visit, reduce.values)), self.visit(reduce.condition)
            destinations = tuple(self._access(each, _ONE) for each in reduce.destinations)
        return reduce.replace(values=values, condition=condition, destinations=destinations)

    # Divisors. Host code tests each of its own, since the processor would trap.

    def visit_division(self, old: Division) -> Expr:
        new = self.visit_children(old)
        if not (self._checks_divisors and old.own_effects()) or self.analyzer.bounds(old.b).low > 0:
            return new
        if old.dtype.lanes > 1:
            return new.replace(b=_lane_by_lane(new.b, lambda lane: ops.call(CHECK_DIVISOR, lane).at(old)))
        is_explicit = isinstance(old.b, Call) and old.b.op is CHECK_DIVISOR
        if is_explicit or self._is_ruled_out(
            lambda c: c.term(old.b).equals(ZERO), "this is an integer division by zero", old
        ):
            return new
        return new.replace(b=ops.call(CHECK_DIVISOR, new.b).at(old))


class _ViewInserter(_Inserter):
    def __init__(self, func: PrimFunc, is_entry: bool) -> None:
        super().__init__(func, is_entry, checks_divisors=False)
        views = (match.buffer for match in walk(func, MatchBuffer))
        self._chosen = {view for view in views if all(size.is_pure for size in view.shape)}

    def _access(self, old: Access, count: Expr) -> Access:
        is_chosen = old.buffer in self._chosen and count is _ONE
        return super()._access(old, count) if is_chosen else self.visit_children(old)


class _DomainInserter(_Inserter):
    def checks(self, axes: Sequence[BlockAxis]) -> list[Stmt]:
        """If rounding a size up overflows, the loops over it are empty, and no access is left to fail a check."""
        checks: list[Stmt] = []
        for axis in axes:
            for part in walk(axis.domain.extent, Add, Mul):
                if part.dtype is not INT32 or not isinstance(part.b, IntImm) or not self._is_parameter(part):
                    continue
                exact = type(part)(ops.cast(INT64, part.a), ops.cast(INT64, part.b))
                if self.analyzer.bounds(exact).high > INT32.highest:
                    problem = f"the extent of `{axis.var}` would overflow int32: make its sizes int64"
                    if self._is_entry:
                        self._check_at_call(exact > INT32.highest, problem, axis, ())
                    else:
                        checks.append(Assert(exact <= INT32.highest, problem).at(axis))
        return [*self._at_call.values(), *checks]


def _lane_by_lane(vector: Expr, change: Callable[[Expr], Expr]) -> Expr:
    named = Var("lanes", vector.dtype)
    return Let(named, vector, ops.pack([change(ops.extract(named, lane)) for lane in range(vector.dtype.lanes)]))


def _without_trap(division: Division) -> Expr:
    """At the call, the conditions that guard a divisor have not been tested yet."""
    divisor = division.b
    return (
        division.replace(b=Select(divisor == 0, ops.const(1, divisor.dtype), divisor))
        if division.own_effects()
        else division
    )
