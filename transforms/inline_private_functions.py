"""Put the body of each private function where it is called."""

from collections import Counter

from tir.analysis.calls import callees, callees_first
from tir.extern.sources import sources_of
from tir.ir import (
    AddressOf, Bind, BufferStore, DeclBuffer, Evaluate, Expr, FunctionCall, IRModule, Let, PrimFunc, Return, Rewriter,
    Seq, Stmt, Var, seq, walk, with_fresh_symbols,
)  # fmt: skip
from tir.ir.function import CUDA_SOURCES
from tir.transforms.base import module_pass
from tir.transforms.lower_blocks import lower_blocks

# Calls that double at each level would otherwise make the program grow exponentially.
_MAX_NODES = 2_000


@module_pass
def InlinePrivateFunctions(module: IRModule) -> IRModule:
    """Inline the private functions that return only at their end, and drop those that nothing calls any more.

    One that only computes a value is inlined anywhere. Any other is inlined where its call is a statement, or is
    all that a statement assigns or returns. The remaining calls stay calls, and so do those of a large function
    that is called more than once.
    """
    called = {name for func in module.values() for name in callees(func)}
    if not called:
        return module
    callers = Counter(call.callee for func in module.values() for call in walk(func, FunctionCall))
    entries = module.entries()
    functions: dict[str, PrimFunc] = {}
    inlinable: dict[str, PrimFunc] = {}
    for name in callees_first(module):
        functions[name] = func = _Inliner(inlinable).visit(module[name])
        if sources := sources_of(functions[each] for each in (*callees(module[name]), name) if each in functions):
            functions[name] = func = func.with_attr(CUDA_SOURCES, sources)
        is_private = module[name] not in entries and not func.is_kernel and not func.sizes
        is_small = func.node_count <= _MAX_NODES or callers[name] <= 1
        if is_private and is_small and all(stmt is func.body.stmts[-1] for stmt in walk(func, Return)):
            inlinable[name] = lower_blocks(func)
    still_called = {name for func in functions.values() for name in callees(func)}
    return module.with_functions(
        [functions[name] for name in module if name in still_called or name not in called or name not in inlinable]
    )


def _pointer_for(param: Var, arg: Expr) -> Var:
    """The parameter, told which memory it points into this time."""
    pointers = [each.buffer.data if isinstance(each, AddressOf) else each for each in walk(arg, Var, AddressOf)]
    scopes = [pointer.scope for pointer in pointers if isinstance(pointer, Var) and pointer.dtype.is_handle]
    return param.copy(scope=scopes[0] if scopes and param.dtype.is_handle else param.scope)


def _only_computes_a_value(func: PrimFunc) -> bool:
    return not func.buffers and func.contains(Return) and all(isinstance(stmt, Bind | Return) for stmt in func.body)


class _Inliner(Rewriter):
    def __init__(self, inlinable: dict[str, PrimFunc]) -> None:
        super().__init__()
        self._inlinable = inlinable

    def _expand(self, call: FunctionCall) -> tuple[Seq, Expr | None]:
        """The statements of a call, and its value."""
        callee = self._inlinable[call.callee]
        lets: list[Stmt] = []
        values: dict[Var, Expr] = {}
        for param, arg in zip(callee.params, map(self.visit, call.args), strict=True):
            values[param] = arg if isinstance(arg, Var) else _pointer_for(param, arg)
            if isinstance(own := values[param], Var) and own is not arg:
                lets.append(Bind(own, arg).at(call))
        views = [DeclBuffer(buffer).at(buffer) for buffer in callee.buffers]
        stmts = [*lets, *with_fresh_symbols(seq(views, callee.body), values)]
        last = stmts.pop() if stmts and isinstance(stmts[-1], Return) else None
        return seq(stmts), last.value if isinstance(last, Return) else None

    def visit_function_call(self, call: FunctionCall) -> Expr:
        callee = self._inlinable.get(call.callee)
        if callee is None or not _only_computes_a_value(callee):
            return self.visit_children(call)
        lets, result = self._expand(call)
        if result is None:
            return self.visit_children(call)
        for let in reversed(lets.stmts):
            assert isinstance(let, Bind)
            result = Let(let.var, let.value, result)
        return result

    def visit_evaluate(self, stmt: Evaluate | Bind | BufferStore | Return) -> Stmt:
        call = stmt.value
        if not isinstance(call, FunctionCall) or call.callee not in self._inlinable:
            return self.visit_children(stmt)
        if call.dtype.bits and not self._inlinable[call.callee].body.contains(Return):
            return self.visit_children(stmt)
        body, result = self._expand(call)
        return body if result is None else seq(body, self.visit_children(stmt.replace(value=result)))

    visit_bind = visit_buffer_store = visit_return = visit_evaluate
