"""Compute each repeated expression once."""

from dataclasses import dataclass
from typing import TypeAlias

from tir.analysis.launch import starts_kernel
from tir.analysis.symbols import variables
from tir.arith.affine import signed
from tir.arith.polynomial import Atom, Polynomial, multiplied_out
from tir.ir import (
    Add, Bind, Block, Call, Cast, Expr, FloatImm, For, IntImm, Let, Mul, Node, PrimFunc, Reducer, Rewriter, Seq, Stmt,
    Sub, Var, Visitor, intrinsics, seq, substitute, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.transforms.base import prim_func_pass

# A place is the number of a sequence and a position in it. A path has one for each sequence around a statement.
Place: TypeAlias = tuple[int, int]
Path: TypeAlias = tuple[Place, ...]
Key: TypeAlias = tuple[int, Place | None]  # A value number, and the kernel that the expression may not leave.


@prim_func_pass
def CommonSubexprElimTIR(func: PrimFunc, enable_cse_tir: bool = True, identify_equiv_terms: bool = False) -> PrimFunc:
    """
    with T.launch_thread("blockIdx.x", n * 8): ...    ->    cse_var_1: T.int32 = n * 8
    with T.launch_thread("blockIdx.x", n * 8): ...          with T.launch_thread("blockIdx.x", cse_var_1): ...
                                                            with T.launch_thread("blockIdx.x", cse_var_1): ...

    The let goes before the first use, in the innermost sequence that holds them all. Only what reads no memory and
    cannot trap is moved, so it is safe wherever its variables are defined. With `identify_equiv_terms`, integer
    expressions are also the same if they are the same polynomial.
    """
    if not enable_cse_tir:
        return func
    body = _Respeller(func.body).visit(func.body) if identify_equiv_terms else func.body
    counter = _Counter()
    counter.visit(body)
    repeated = {key: use for key, use in counter.uses.items() if use.count > 1}
    return func.replace(body=_Hoister(counter.numbers, repeated).visit(body)) if repeated else func


def _is_candidate(expr: Expr) -> bool:
    # Conditions stay where they are, for the facts that the back ends draw from them.
    dtype = expr.dtype
    is_trivial = not expr.child_fields or (isinstance(expr, Cast) and isinstance(expr.value, Var))
    return (
        (dtype.is_integer or dtype.is_float)
        and dtype.lanes == 1
        and expr.is_movable
        and not is_trivial
        and not expr.contains(Let)
    )


def _key(numbers: ValueNumbering, expr: Expr, kernel: Place | None) -> Key:
    """What only a GPU can compute must not be hoisted into host code."""
    ops = (call.op for call in walk(expr, Call)) if kernel and expr.contains(Call) else ()
    is_bound = any((op.feature and not op.is_for_host) or op is intrinsics.CALL_PURE_EXTERN for op in ops)
    return numbers(expr), kernel if is_bound else None


class _Respeller(Rewriter):
    """Gives each polynomial its longest spelling, as TVM does. Integers wrap, so the laws of a ring hold for them."""

    def __init__(self, body: Seq) -> None:
        super().__init__()
        self._numbers, self._polynomials = ValueNumbering(), dict[Expr, Polynomial]()
        self._spellings: dict[object, Expr] = {}
        for expr in sorted(filter(_is_candidate, walk(body, Add, Sub, Mul)), key=lambda each: -each.node_count):
            self._spellings.setdefault(self._meaning(expr), expr)

    def _polynomial(self, expr: Expr) -> Polynomial:
        if expr not in self._polynomials:
            found = multiplied_out(expr, self._polynomial)
            self._polynomials[expr] = Polynomial.of(Atom(self._numbers(expr))) if found is None else found
        return self._polynomials[expr]

    def _meaning(self, expr: Expr) -> object:
        """It has the variables too, since one that cancels out may not be in scope at another spelling."""
        terms = {(monomial, signed(value, expr.dtype)) for monomial, value in self._polynomial(expr).terms.items()}
        return expr.dtype, frozenset(terms), frozenset(walk(expr, Var))

    def visit_add(self, expr: Add | Sub | Mul) -> Expr:
        spelling = self._spellings.get(self._meaning(expr), expr) if _is_candidate(expr) else expr
        return (
            self.visit_children(expr)
            if self._numbers(spelling) == self._numbers(expr)
            else substitute(spelling, self.replacements)
        )

    visit_sub = visit_mul = visit_add


@dataclass
class _Use:
    count: int
    path: Path


class _Counter(Visitor):
    def __init__(self) -> None:
        self.numbers = ValueNumbering()
        self.uses: dict[Key, _Use] = {}  # Each after its parts.
        self._path: Path = ()
        self._sequences = 0
        self._kernel: Place | None = None
        self._is_repeat = False

    def visit_seq(self, body: Seq) -> None:
        outer, number, kernel = self._path, self._sequences, self._kernel
        self._sequences += 1
        for position, stmt in enumerate(body):
            self._path = (*outer, (number, position))
            self._kernel = kernel or ((number, position) if starts_kernel(stmt) else None)
            self.visit(stmt)
        self._path, self._kernel = outer, kernel

    def visit_block(self, block: Block) -> None:
        # No sequence holds both a block's header and its body, so only the body takes part.
        self.visit(block.body)

    def visit_for(self, loop: For) -> None:
        for part in (loop.start, loop.stop, loop.body):
            self.visit(part)

    def visit_let(self, binder: Let | Reducer) -> None:
        """Its variables are in no sequence's scope."""

    visit_reducer = visit_let

    def visit_expr(self, expr: Expr) -> None:
        if not _is_candidate(expr):
            self.visit_children(expr)
            return
        # The parts of a repeat are not repeats themselves, but they must be defined before the whole.
        key, outer = _key(self.numbers, expr, self._kernel), self._is_repeat
        use = self.uses.get(key)
        self._is_repeat = use is not None
        self.visit_children(expr)
        self._is_repeat = outer
        if use is None:
            self.uses[key] = _Use(1, self._path)
        else:
            if not outer:
                use.count += 1
            use.path = _before_both(use.path, self._path)


def _before_both(first: Path, second: Path) -> Path:
    for depth, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            is_same_sequence = a[0] == b[0]
            return first[: depth + 1] if is_same_sequence else first[:depth]
    return first[: len(second)]


def _before_constants(stmts: list[Stmt], value: Expr) -> int:
    """Where a let of `value` goes. TVM puts it as early as it can be, but passing more would only hold a register."""
    position = len(stmts)
    while position and isinstance(let := stmts[position - 1], Bind) and isinstance(let.value, IntImm | FloatImm):
        if let.var in variables(value):
            break
        position -= 1
    return position


class _Hoister(Rewriter):
    def __init__(self, numbers: ValueNumbering, repeated: dict[Key, _Use]) -> None:
        super().__init__()
        self._numbers, self._sequences = numbers, 0
        self._kernel: Place | None = None
        self._vars: dict[Key, Var] = {}
        self._due: dict[Place, list[Key]] = {}
        for key, use in repeated.items():
            self._due.setdefault(use.path[-1], []).append(key)

    def visit_seq(self, body: Seq) -> Seq:
        sequence, stmts, kernel = self._sequences, list[Stmt](), self._kernel
        self._sequences += 1
        for position, stmt in enumerate(body):
            self._kernel = kernel or ((sequence, position) if starts_kernel(stmt) else None)
            due = {key: self._numbers.exprs[key[0]] for key in self._due.get((sequence, position), ())}
            for key in sorted(due, key=lambda key: -due[key].node_count):  # As in TVM, the largest is numbered first.
                self._vars[key] = Var(f"cse_var_{len(self._vars) + 1}", due[key].dtype)
            for key, expr in due.items():
                value = self.visit_children(expr)
                stmts.insert(_before_constants(stmts, value), Bind(self._vars[key], value).at(value).at(stmt))
            stmts.append(self.visit(stmt))
        self._kernel = kernel
        return body.replace(stmts=tuple(stmts))

    def visit_block(self, block: Block) -> Stmt:
        header = substitute(block.replace(body=seq()), self.replacements)
        # The header's own buffers are new ones if their layouts mention a buffer that has changed.
        for old, new in zip(block.buffers, header.buffers, strict=True):
            self.replace_uses(old.buffer, new.buffer)
        return header.replace(body=self.visit(block.body))

    def visit_for(self, loop: For) -> Stmt:
        return loop.replace(start=self.visit(loop.start), stop=self.visit(loop.stop), body=self.visit(loop.body))

    def visit_let(self, binder: Let | Reducer) -> Node:
        return substitute(binder, self.replacements)

    visit_reducer = visit_let

    def visit_expr(self, expr: Expr) -> Expr:
        var = self._vars.get(_key(self._numbers, expr, self._kernel)) if _is_candidate(expr) else None
        return self.visit_children(expr) if var is None else var
