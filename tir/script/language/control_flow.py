"""Loops, thread launches, branches and the other statements that take a body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tir import ir
from tir.errors import TirError, did_you_mean
from tir.ir import INT32, INT64, Expr, ForKind, Seq, Stmt, Target, ThreadAxis, Var, indexing, ops, seq
from tir.ir.expr import require_integer
from tir.ir.function import as_attribute
from tir.script.builder import Scope, current
from tir.script.language.types import dtype_of

Annotations = Mapping[str, Any] | None


def _integer_bounds(what: str, start: Any, stop: Any) -> list[Expr]:
    """Two integers in the wider of their types. A bare number takes the type of the other."""
    first, last = ops.adapt(start, ops.as_expr(stop).dtype), ops.adapt(stop, ops.as_expr(start).dtype)
    for bound in (last, first):
        require_integer(what, bound)
    return ops.promote(first, last)


def loop(
    kind: ForKind, start: Any, stop: Any, step: Any, annotations: Annotations, axis: ThreadAxis | None = None
) -> Scope:
    builder = current(kind)
    if stop is None:
        start, stop = 0, start
    # A bare stop must not take a narrow type from the start: `range(T.int8(0), 100)` is still an int32 loop.
    first, last = _integer_bounds("the bound of a loop", start, ops.as_expr(stop) if type(start) is not int else stop)
    var, attrs = Var("", last.dtype), as_attribute(dict(annotations or {}))
    if step is None or ops.constant_value(ops.as_expr(step)) == 1:
        builder.loop_ranges[var] = indexing.range_between(first, last)
        return Scope("a loop", lambda body: ir.For(var, first, last, body, kind, axis, attrs), [var], "for")
    first, stride = _evaluated_once("start", first), _evaluated_once("step", ops.as_expr(step))
    count = _trip_count(first, last, stride)
    counter, zero = Var("step", count.dtype), ops.const(0, count.dtype)
    value = ops.cast(var.dtype, ops.cast(count.dtype, first) + counter * ops.cast(count.dtype, stride))

    def wrap(body: Seq) -> Stmt:
        return ir.For(counter, zero, count, seq(ir.Bind(var, value), body), kind, axis, attrs)

    return Scope("a loop", wrap, [var], "for")


def _evaluated_once(name: str, value: Expr) -> Expr:
    """The body may assign to whatever a loop's start or step is made of."""
    if isinstance(value, ir.IntImm):
        return value
    var = Var(name, value.dtype)
    current("serial").emit(ir.Bind(var, value))
    return var


def _trip_count(start: Expr, stop: Expr, step: Expr) -> Expr:
    require_integer("the step of a loop", step)
    if ops.constant_value(step) == 0:
        raise TirError("the step of a loop cannot be zero")
    # In 64 bits, since the distance between two int32 need not be one. Narrowing undoes this where it can.
    first, last, stride = (ops.cast(INT64, value) for value in (start, stop, step))
    count = ops.if_then_else(stride > 0, last - first - 1, last - first + 1) // stride + 1
    fits = isinstance(count, ir.IntImm) and abs(count.value) <= INT32.highest and start.dtype is INT32
    return ops.cast(INT32, count) if fits else count


def serial(start: Any, stop: Any = None, *, annotations: Annotations = None, step: Any = None) -> Scope:
    """A loop whose iterations run in order. The same as `range`."""
    return loop(ForKind.SERIAL, start, stop, step, annotations)


def parallel(start: Any, stop: Any = None, *, annotations: Annotations = None, step: Any = None) -> Scope:
    """A loop whose iterations are independent, and may run in parallel on the CPU."""
    return loop(ForKind.PARALLEL, start, stop, step, annotations)


def vectorized(start: Any, stop: Any = None, *, annotations: Annotations = None, step: Any = None) -> Scope:
    """A loop that becomes vector operations where that keeps its meaning."""
    return loop(ForKind.VECTORIZED, start, stop, step, annotations)


def unroll(start: Any, stop: Any = None, *, annotations: Annotations = None, step: Any = None) -> Scope:
    """A loop that is unrolled: its body is copied for each iteration."""
    return loop(ForKind.UNROLLED, start, stop, step, annotations)


def thread_binding(
    start: Any, stop: Any = None, thread: str | None = None, *, annotations: Annotations = None
) -> Scope:
    """A loop whose iterations are GPU threads or blocks along `thread`, such as "threadIdx.x"."""
    if thread is None and isinstance(stop, str):
        stop, thread = None, stop
    return loop(ForKind.THREAD, start, stop, None, annotations, thread_axis(thread))


def grid(*extents: Any) -> Scope:
    """Nested serial loops, one for each extent."""
    return nested([serial(extent) for extent in extents])


def nested(loops: Sequence[Scope], is_parallel: bool = False) -> Scope:
    def nest(body: Seq) -> Stmt:
        for each in reversed(loops):
            body = seq(each.wrap(body).at(scope.span))
        return body

    scope = Scope("a loop", nest, [each.value[0] for each in loops], "for", is_parallel=is_parallel)
    return scope


def thread_axis(name: Any) -> ThreadAxis:
    known = [axis.value for axis in ThreadAxis]
    if not isinstance(name, str) or name not in known:
        listed = 'the axes are "blockIdx.x" to "threadIdx.z", and "vthread.x" to "vthread.z"'
        raise TirError(f"{name!r} is not a thread axis", hint=did_you_mean(str(name), known) or listed)
    return ThreadAxis(name)


def env_thread(thread_tag: str, dtype: Any = "int32") -> Var:
    """Declare a thread variable, which each `T.launch_thread` of it gives a value."""
    var = Var("", dtype_of(dtype))
    current("env_thread").env_threads[var] = thread_axis(thread_tag)
    return var


def launch_thread(thread: str | Var, extent: Any) -> Scope:
    """Run the rest of the scope, or the body of a `with`, on `extent` threads along an axis such as "blockIdx.x"."""
    builder = current("launch_thread")
    if not isinstance(thread, Var):
        count = ops.as_expr(extent)
        launch = ir.LaunchThread(Var("", count.dtype), thread_axis(thread), count, seq())
        return Scope("T.launch_thread", lambda body: launch.replace(body=body), launch.var, "either")
    if thread not in builder.env_threads:
        hint = f'declare it as `{thread.name} = T.env_thread("threadIdx.x")`'
        raise TirError(f"`{thread.name}` is not a thread", hint=hint)
    return _launch_declared(thread, builder.env_threads[thread], extent)


def _launch_declared(declared: Var, axis: ThreadAxis, extent: Any) -> Scope:
    """Each launch of a declared thread defines a variable of its own."""
    require_integer(f"the extent of {axis}", ops.as_expr(extent))
    builder, count = current("launch_thread"), ops.cast(declared.dtype, extent)

    def wrap(body: Seq) -> Stmt:
        own = declared.copy()
        if declared in (cells := builder.variables.cells):
            cells[own] = cells.pop(declared)
        return ir.LaunchThread(own, axis, count, ir.substitute(body, {declared: own}))

    builder.declared[declared] = None
    return Scope("T.launch_thread", wrap, declared, "either")


class IterVar(NamedTuple):
    var: Var
    kind: str
    tag: str


def iter_var(v: Var | str, dom: Any = None, iter_type: str = "DataPar", thread_tag: str = "") -> IterVar:
    """The subject of a `T.attr`, as TVM prints it."""
    return IterVar(v if isinstance(v, Var) else Var(str(v)), iter_type, thread_tag)


def Range(begin: Any, end: Any = None) -> ir.Range:
    """The integers from `begin` up to but not including `end`."""
    bounds = (0, begin) if end is None else (begin, end)
    return indexing.range_between(*_integer_bounds("the bound of a range", *bounds))


def attr(node: Any, attr_key: str, value: Any) -> Scope:
    """An attribute of the rest of the scope, or of the body of a `with`. Unknown keys are kept."""
    if not isinstance(attr_key, str):
        raise TirError(f"the key of an attribute is a string, not `{attr_key}`")
    threads = current("attr").env_threads
    if attr_key in ("thread_extent", "virtual_thread") and isinstance(node, IterVar):
        return _launch_declared(node.var, thread_axis(node.tag), value)
    if attr_key in ("thread_extent", "virtual_thread") and isinstance(node, Var) and node in threads:
        return launch_thread(node, value)
    if attr_key == "reduce_scope" and isinstance(node, ir.Reducer):
        return Scope("T.attr", usage="either", reducer=node)
    if attr_key == "target" and isinstance(node, Target) and node.is_gpu:
        return Scope("T.attr", device_region(node).wrap, usage="either")
    if isinstance(node, Var) and node in threads:
        node = IterVar(node, "ThreadIndex", threads[node])
    subject = {"iter_var": node.var.name, "kind": node.kind, "tag": node.tag} if isinstance(node, IterVar) else node
    header = ir.Attr(as_attribute(subject), attr_key, as_attribute(value), seq())
    return Scope("T.attr", lambda body: header.replace(body=body), usage="either")


def device_region(
    target: Target | None = None, restrict: Sequence[Var] = (), attrs: Mapping[str, Any] | None = None
) -> Scope:
    """Code that becomes one kernel. Without a thread binding inside, it runs on one thread.

    `attrs` become the attributes of the kernel.
    """
    pointers = tuple(map(_pointer, restrict))
    region = ir.DeviceRegion(seq(), target and Target.of(target), pointers, as_attribute(dict(attrs or {})))
    return Scope("T.device_region", lambda body: region.replace(body=body))


def _pointer(value: Any) -> Var:
    if not (isinstance(value, Var) and value.dtype.is_handle):
        raise TirError(f"expected a pointer such as A.data, but got `{value}`")
    return value


@dataclass
class _IfScope(Scope):
    branches: dict[str, Seq] = field(default_factory=dict)


def If(condition: Any) -> Scope:
    """For `with`, around a `with T.Then():` and perhaps a `with T.Else():`. The same as `if`."""
    branch = ir.If(ops.truth(condition), seq())

    def wrap(body: Seq) -> Stmt:
        if body or "Then" not in scope.branches:
            raise TirError("T.If holds a `with T.Then():`, perhaps a `with T.Else():`, and nothing more")
        return branch.replace(then_body=scope.branches["Then"], else_body=scope.branches.get("Else", seq()))

    scope = _IfScope("T.If", wrap)
    return scope


@dataclass
class _BranchScope(Scope):
    """It belongs to the `T.If` in which it is entered, so a helper may make it beforehand."""

    def open_in(self, around: Scope) -> None:
        side = self.name.removeprefix("T.")
        if not isinstance(around, _IfScope) or side in around.branches:
            raise TirError(f"{self.name} belongs directly in a T.If, which has at most one")

        def keep(body: Seq) -> Stmt:
            around.branches[side] = body
            return seq()

        self.wrap = keep


def Then() -> Scope:
    """For `with`: what a `T.If` runs if its condition holds."""
    return _BranchScope("T.Then", is_branch=True)


def Else() -> Scope:
    """For `with`: what a `T.If` runs if its condition does not hold."""
    return _BranchScope("T.Else", is_branch=True)


def While(condition: Any) -> Scope:
    """For `with`. The same as `while`."""
    loop = ir.While(ops.truth(condition), seq())
    return Scope("a loop", lambda body: loop.replace(body=body), is_branch=True)
