"""Give a float that the program computes once one value, though the back ends contract products into FMAs.

They do that wherever a product meets a sum: across lets and memory, and for each use by itself.
"""

from collections.abc import Callable, Iterable, Iterator

from tir.analysis.products import is_inexact_product, is_negation, rounded
from tir.ir import (
    Add, AddressOf, Allocate, Bind, Block, Broadcast, BufferLoad, BufferStore, Cast, Choice, Compare, Expr, For,
    FunctionCall, LaunchThread, Let, MatchBuffer, Mul, Node, PrimFunc, Reducer, Return, Rewriter, Shuffle, Sub, Var,
    Visitor, While, ops, walk,
)  # fmt: skip
from tir.ir.traversal import children
from tir.transforms.base import prim_func_pass


@prim_func_pass
def RoundSharedProducts(func: PrimFunc) -> PrimFunc:
    """
    y = A[i] * scale                ->    y = T.mul_rn(A[i], scale)
    B[i] = T.max(y, top) - y              B[i] = T.max(y, top) - y

    A named or stored product is rounded if it has several uses, one of which is a sum.
    """
    return _with_shared_products_rounded(func)


def _with_shared_products_rounded(func: PrimFunc) -> PrimFunc:
    if not any(map(is_inexact_product, walk(func.body, Mul))):
        return func
    uses = _Uses(func)
    names = uses.closure(uses.shared & uses.closure(uses.added, _passed_on), _passed_on)
    values = [each for name in names for each in uses.values.get(name, ())]
    products = {part for value in (*values, *uses.escaping) for part in _passed_on(value) if is_inexact_product(part)}
    return func.replace(body=_Rounder(products).visit(func.body)) if products else func


def with_repeatable_values(func: PrimFunc, has_fma: bool) -> PrimFunc:
    """For a scheduler, which computes values again: each that has several uses, and each condition or index, is left
    with nothing that a back end could contract in one copy and not in another.

    y = A[i] * scale + A[i] * B[i]    ->    y = T.fma(A[i], scale, T.mul_rn(A[i], B[i]))
    """
    if not any(map(is_inexact_product, walk(func.body, Mul))):
        return func
    uses = _Uses(func)
    deciding = {name for each in uses.deciding for name in _names(walk(each, Var, BufferLoad))}
    names = uses.closure(uses.shared | deciding, lambda value: () if value in uses.updates else walk(value, Expr))
    values = {each for name in names for each in uses.values.get(name, ()) if each not in uses.updates}
    return _with_shared_products_rounded(
        func.replace(body=_Fixer(uses, values.union(uses.deciding), has_fma).visit(func.body))
    )


def _passed_on(value: Expr) -> Iterator[Expr]:
    """The parts whose value `value` may have, but for its sign."""
    pending = [value]
    while pending:
        yield (part := pending.pop())
        match part:
            case Choice(_, a, b):
                pending += [a, b]
            case Let(_, _, inner) | Broadcast(inner):
                pending.append(inner)
            case Shuffle(vectors):
                pending += vectors
            case Mul(inner) if is_negation(part):
                pending.append(inner)


def _names(parts: Iterable[Expr]) -> Iterator[Var]:
    """Of the floats among them. A buffer is known by its pointer."""
    for part in parts:
        if isinstance(part, Var | BufferLoad) and part.dtype.is_float:
            yield part if isinstance(part, Var) else part.buffer.data


class _Uses(Visitor):
    """What becomes of the floats that a function names or stores. The order of the sets never shows."""

    def __init__(self, func: PrimFunc) -> None:
        self.values: dict[Var, list[Expr]] = {}  # What is bound to each, or stored in it.
        self.shared: set[Var] = set()  # Those of which one value may be used more than once.
        self.added: set[Var] = set()  # Those that are operands of a sum.
        self.updates: set[Expr] = set()  # The values that a loop accumulates in one element.
        self.deciding: list[Expr] = []  # The floats that are compared or made integers.
        self.escaping: list[Expr] = []  # Those whose uses are elsewhere, as in another function.
        self._loops: list[Var] = []
        self._depths: dict[Var, int] = {}  # How many loops are around each definition.
        self._outer_loops: set[Var] = set()  # Those around several nests, as over time. None is a reduction.
        self._used: set[Var] = set()
        self._sources: dict[Expr, set[Var]] = {}  # The loops that each varies along.
        self._read: dict[Var, set[Var]] = {}  # The buffers that each let is computed from.
        self._aliases: dict[Var, Expr] = {}
        self.visit(func.body)

    def closure(self, names: set[Var], parts_of: Callable[[Expr], Iterable[Expr]]) -> set[Var]:
        """These names, and those that their values are made of."""
        found, pending = set(names), list(names)
        while pending:
            new = {name for value in self.values.get(pending.pop(), ()) for name in _names(parts_of(value))} - found
            found |= new
            pending += new
        return found

    def loops_of(self, *exprs: Expr) -> set[Var]:
        """Those along which the expressions vary. Each answer is kept, or a long sum would take quadratic time."""
        found: set[Var] = set()
        for expr in exprs:
            if isinstance(expr, Var) or not expr.contains(Var):
                found |= self._sources.get(expr, set())
                continue
            if expr not in self._sources:
                parts = [child for field in expr.child_fields for child in children(expr, field)]
                self._sources[expr] = self.loops_of(*[each for each in parts if isinstance(each, Expr)])
            found |= self._sources[expr]
        return found

    def _around(self, name: Var) -> list[Var]:
        """The loops that are between here and the definition."""
        return self._loops[self._depths.get(name, 0) :]

    def _use(self, name: Var, indices: tuple[Expr, ...] = ()) -> None:
        own = {self._plain(index) for index in indices}
        # The caller is another user of what the function did not define.
        if name in self._used or name not in self._depths or not own.issuperset(self._around(name)):
            self.shared.add(name)
        self._used.add(name)

    def _plain(self, index: Expr) -> Expr:
        if isinstance(index, Cast):
            return self._plain(index.value)
        return self._plain(self._aliases[index]) if index in self._aliases else index  # type: ignore[index]

    def _escape(self, node: Node) -> None:
        """The memory that it points to has another name too."""
        pointers = {*walk(node, Var), *(each.buffer.data for each in walk(node, AddressOf))}
        self.shared |= (pointers := {each for each in pointers if each.dtype.is_handle})
        self.added |= pointers

    def visit_for(self, loop: For | LaunchThread | While) -> None:
        self._loops.append(var := Var("iteration") if isinstance(loop, While) else loop.var)
        self._sources[var] = {var}
        if sum(stmt.contains(For, Block) for stmt in loop.body) > 1:
            self._outer_loops.add(var)
        self.visit_children(loop)
        self._loops.pop()

    visit_launch_thread = visit_while = visit_for

    def visit_block(self, block: Block) -> None:
        for axis in block.axes:
            self._aliases[axis.var], self._sources[axis.var] = axis.value, self.loops_of(axis.value)
        self.visit_children(block)

    def visit_bind(self, let: Bind | Let) -> None:
        self._depths[let.var] = len(self._loops)
        if let.var.dtype.is_float:
            self.values.setdefault(let.var, []).append(let.value)
            self._read[let.var] = self._buffers_in(let.value)
        elif let.var.dtype.is_handle:
            self._escape(let.var)
            self._escape(let.value)
        self.visit(let.value)
        self._sources[let.var] = self.loops_of(let.value)
        if isinstance(let, Let):
            self.visit(let.body)

    visit_let = visit_bind

    def visit_allocate(self, allocation: Allocate) -> None:
        self._depths[allocation.data] = len(self._loops)

    def visit_match_buffer(self, view: MatchBuffer) -> None:
        self._escape(view.data)
        self._escape(view.source.buffer.data)

    def visit_var(self, var: Var) -> None:
        if var.dtype.is_float:
            self._use(var)

    def visit_buffer_load(self, load: BufferLoad) -> None:
        self._use(load.buffer.data, load.indices)
        self.visit_children(load)

    def visit_buffer_store(self, store: BufferStore) -> None:
        if store.value.dtype.is_float:
            self.values.setdefault(name := store.buffer.data, []).append(store.value)
            if not (self.loops_of(*store.indices) | self._outer_loops).issuperset(self._around(name)):
                self._note_update(store.value, name)
        self.visit_children(store)

    def _note_update(self, value: Expr, name: Var) -> None:
        """Also the lets by way of which the element comes back to itself. A decay, as in `h * a + b`, is no update."""
        if self._reads(value, name) and not any(
            self._reads(each, name) for each in walk(value, Mul) if isinstance(value, Add | Sub)
        ):
            self.updates.add(value)
            for var in walk(value, Var):
                if name in self._read.get(var, ()) and self.values[var][0] not in self.updates:
                    self._note_update(self.values[var][0], name)

    def _reads(self, value: Expr, name: Var) -> bool:
        return name in self._buffers_in(value)

    def _buffers_in(self, value: Expr) -> set[Var]:
        named = (self._read.get(var, ()) for var in walk(value, Var))
        return {load.buffer.data for load in walk(value, BufferLoad)}.union(*named)

    def visit_reducer(self, reducer: Reducer) -> None:
        self.escaping += reducer.results

    def visit_add(self, total: Add | Sub) -> None:
        if total.dtype.is_float:
            self.added.update(_names((*_passed_on(total.a), *_passed_on(total.b))))
        self.visit_children(total)

    visit_sub = visit_add

    def visit_compare(self, expr: Compare | Cast) -> None:
        if not expr.dtype.is_float:
            operands = (expr.a, expr.b) if isinstance(expr, Compare) else (expr.value,)
            self.deciding += [each for each in operands if each.dtype.is_float]
        self.visit_children(expr)

    visit_cast = visit_compare

    def visit_function_call(self, node: FunctionCall | Return) -> None:
        for value in node.args if isinstance(node, FunctionCall) else () if node.value is None else (node.value,):
            self._escape(value)
            self.escaping.append(value)
            self.shared.update(names := list(_names(_passed_on(value))))
            self.added.update(names)
        self.visit_children(node)

    visit_return = visit_function_call


class _Rounder(Rewriter):
    def __init__(self, products: set[Expr]) -> None:
        super().__init__()
        self._products = products

    def visit_mul(self, product: Mul) -> Expr:
        result = self.visit_children(product)
        return rounded(result) if product in self._products else result


class _Fixer(Rewriter):
    """Writes out the FMAs in the given values, and rounds their other products."""

    def __init__(self, uses: _Uses, values: set[Expr], has_fma: bool) -> None:
        super().__init__()
        self._uses, self._has_fma = uses, has_fma
        self._fixed = {part for value in values for part in walk(value, Mul, Add, Sub) if part.dtype.is_float}
        self._lets: dict[Expr, Mul] = {}  # The products of variables and constants that have a name and one use.

    def visit_bind(self, let: Bind | Let) -> Node:
        value = let.value
        is_simple = isinstance(value, Mul) and not (value.a.child_fields or value.b.child_fields)
        if isinstance(value, Mul) and is_simple and let.var not in self._uses.shared:
            self._lets[let.var] = value
        return self.visit_children(let)

    visit_let = visit_bind

    def visit_mul(self, product: Mul) -> Expr:
        result = self.visit_children(product)
        return rounded(result) if product in self._fixed else result

    def visit_add(self, total: Add | Sub) -> Expr:
        if total not in self._fixed or not self._has_fma or total.dtype.is_narrow_float or total.has_effect:
            return self.visit_children(total)
        # `x * scale - top` stays a difference, for the online softmax to find.
        for term, other in [(total.b, total.a), (total.a, total.b)][: 1 + isinstance(total, Add)]:
            product = self._lets.get(term, term)
            # A product that varies less than the sum is better computed once.
            if is_inexact_product(product) and self._uses.loops_of(product) >= self._uses.loops_of(other):
                assert isinstance(product, Mul)
                a, b = self.visit(product.a), self.visit(product.b)
                return ops.elementwise("fma", a if isinstance(total, Add) else ops.negate(a), b, self.visit(other))
        return self.visit_children(total)

    visit_sub = visit_add
