"""Compute in 32 bits what is proved to fit in them."""

from tir.arith import FactRewriter
from tir.errors import TirError
from tir.ir import (
    INT32, INT64, Add, AddressOf, Binary, Bind, BufferLoad, BufferStore, Cast, Compare, Expr, For, IntImm, LaunchThread,
    PrimFunc, Ramp, Stmt, Var, ops, walk,
)  # fmt: skip
from tir.ir.stmt import UNROLL_LATE
from tir.transforms.base import prim_func_pass


@prim_func_pass
def NarrowDataType(func: PrimFunc, target_bits: int = 32) -> PrimFunc:
    """
    for i in range(T.int64(64)):    ->    for i in range(64):
        A[i * T.int64(2)] = 0                 A[i * 2] = 0

    The axes of a block keep the type of their domains.
    """
    if target_bits not in (8, 16, 32, 64):
        raise TirError(f"NarrowDataType takes a number of bits, such as 32, not {target_bits!r}")
    if target_bits > 32 or not any(expr.dtype is INT64 for expr in walk(func.body, Expr)):
        return func
    return _Narrower().visit(func)


def _narrow(expr: Expr) -> Expr | None:
    """The int32 that `expr` merely widens."""
    if isinstance(expr, IntImm) and INT32.lowest <= expr.value <= INT32.highest:
        return IntImm(INT32, expr.value)
    if isinstance(expr, Cast) and expr.dtype is INT64 and expr.value.dtype.is_integer and INT32.holds(expr.value.dtype):
        return ops.cast(INT32, expr.value)
    return None


class _Narrower(FactRewriter):
    def __init__(self) -> None:
        super().__init__()
        self._unrolled: set[Var] = set()

    def _narrow_var(self, var: Var) -> Var:
        narrow = var.copy(dtype=INT32)
        self.replace_uses(var, Cast(INT64, narrow))
        return narrow

    def _fits(self, *values: Expr) -> bool:
        return all(value.dtype is INT64 and self.analyzer.bounds(value).fits(INT32) for value in values)

    def _as_int32(self, value: Expr) -> Expr:
        narrow = _narrow(value)
        return Cast(INT32, value) if narrow is None else narrow

    def visit_for(self, loop: For) -> Stmt:
        start, stop = self.visit(loop.start), self.visit(loop.stop)
        var = loop.var
        if self._fits(start, stop):
            var, start, stop = self._narrow_var(var), self._as_int32(start), self._as_int32(stop)
        if loop.annotations.get(UNROLL_LATE):
            self._unrolled.add(var)
        return self.rewrite_loop_body(loop.replace(var=var, start=start, stop=stop))

    def visit_launch_thread(self, launch: LaunchThread) -> Stmt:
        var, extent = launch.var, self.visit(launch.extent)
        if self._fits(extent):
            var, extent = self._narrow_var(var), self._as_int32(extent)
        return self.rewrite_launch_body(launch.replace(var=var, extent=extent))

    def visit_bind(self, bind: Bind) -> Stmt:
        value = self.visit(bind.value)
        narrow = _narrow(value) if value.dtype is INT64 else None
        return bind.replace(value=value) if narrow is None else Bind(self._narrow_var(bind.var), narrow)

    def visit_binary(self, expr: Binary) -> Expr:
        expr = self.visit_children(expr)
        if expr.a.dtype is not INT64:
            return expr
        a, b = _narrow(expr.a), _narrow(expr.b)
        if a is None or b is None:
            return expr
        if isinstance(expr, Compare):
            return type(expr)(a, b)
        return Cast(INT64, type(expr)(a, b).at(expr)) if self._fits(expr) else expr

    def visit_cast(self, cast: Cast) -> Expr:
        cast = self.visit_children(cast)
        narrow = _narrow(cast.value) if cast.value.dtype is INT64 else None
        return cast if narrow is None else ops.cast(cast.dtype, narrow)

    def visit_buffer_load(self, access: BufferLoad | BufferStore | AddressOf) -> BufferLoad | BufferStore | AddressOf:
        access = self.visit_children(access)
        return access.replace(indices=tuple(map(self._index, access.indices)))

    visit_buffer_store = visit_address_of = visit_buffer_load

    def _index(self, index: Expr) -> Expr:
        if index.dtype.element is not INT64:
            return index
        if isinstance(index, Ramp) and self.analyzer.bounds(index).fits(INT32):
            base, stride = _narrow(index.base), _narrow(index.stride)
            return index if base is None or stride is None else Ramp(base, stride, index.lanes)
        narrow = _narrow(index)
        return self._with_constants_split(index) if narrow is None else narrow

    def _with_constants_split(self, index: Expr) -> Expr:
        """`int64(a + c)` -> `int64(a) + int64(c)`, if unrolling makes `c` a constant. A load then adds it for free."""
        if isinstance(index, Add):
            return index.replace(a=self._with_constants_split(index.a), b=self._with_constants_split(index.b))
        narrow = _narrow(index)
        while isinstance(narrow, Add) and isinstance(narrow.b, Add):
            narrow = Add(Add(narrow.a, narrow.b.a), narrow.b.b)
        if not (isinstance(narrow, Add) and (used := set(walk(narrow.b, Var))) and used <= self._unrolled):
            return index
        wide = Add(Cast(INT64, narrow.a), Cast(INT64, narrow.b))
        return self._with_constants_split(wide) if self._fits(wide) else index
