"""What it means to give a value a name: a let, a mutable scalar, a declaration, or just a name."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tir.errors import TirError
from tir.ir import (
    BOOL, FLOAT32, HANDLE, INT32, VOID, AddressOf, Bind, Buffer, BufferLoad, BufferRegion, Call, DeclBuffer, Expr,
    FloatImm, IntImm, Node, Var, indexing, intrinsics, literals, ops, ptx, seq, substitute, walk,
)  # fmt: skip
from tir.script.builder import Builder
from tir.script.evaluator import Evaluator, unpack
from tir.script.language.types import LetAnnotation, MetaValue, ScalarType
from tir.script.names import Binding, Dialect, Pinned, name_symbol
from tir.script.operators import as_python, binary_operation, is_symbolic
from tir.script.source import AssignmentSite, PythonFunction, is_seen_outside_its_suite

_PYTHON_TYPES = ((int, INT32), (float, FLOAT32), (bool, BOOL))


def _is_value(value: object) -> bool:
    """Whether a variable of the program can hold it."""
    return is_symbolic(value) or isinstance(value, bool | int | float | np.number | np.bool_)


def _holds_node(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_node, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Node)


def _are_same(a: object, b: object) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_same, a, b))
    return a is b or (isinstance(a, int | float | str) and isinstance(b, int | float | str) and a == b)


def variable_of_type(annotation: Any) -> Var:
    """A new, unnamed variable of the type that an annotation states."""
    if isinstance(annotation, ScalarType):
        annotation = annotation()
    if isinstance(annotation, Var):
        return annotation.copy(name="")
    for python_type, dtype in _PYTHON_TYPES:
        if annotation is python_type:
            return Var("", dtype)
    if isinstance(annotation, Buffer):
        raise TirError("only a parameter can be annotated as a buffer", hint="make one with T.alloc_buffer")
    hint = 'write T.int32, T.float32, T.handle or T.Buffer((4,), "float32")'
    raise TirError(f"`{annotation}` is not a type", hint=hint)


def _pointer_like(value: Expr) -> Var:
    """A variable for a pointer, which remembers the memory that it points into."""
    if isinstance(value, Call) and value.op is ptx.TENSOR_MAP:
        return Var("", HANDLE, pointee=ptx.type_of(value.args[0]), scope=ptx.TENSOR_MAP_SCOPE)
    while isinstance(value, Call) and value.op in (intrinsics.ACCESS_PTR, intrinsics.POINTER_ADD):
        value = value.args[1] if value.op is intrinsics.ACCESS_PTR else value.args[0]
    if isinstance(value, AddressOf):
        value = value.buffer.data
    return value.copy(name="") if isinstance(value, Var) else Var("", HANDLE)


class Assigner:
    def __init__(self, builder: Builder, evaluator: Evaluator, python: PythonFunction) -> None:
        self._function, self._assignments, self._evaluator = python.definition.node, python.assignments, evaluator
        self._is_tile = evaluator.names.dialect is Dialect.TILE
        self._builder, self._evaluate, self._names = builder, evaluator.evaluate, evaluator.names

    def declare(self, name: str, value: Any, is_bare_number: bool = False) -> None:
        """Bind `name` anew to `value`, which is a symbol that has just been defined or any Python value."""
        builder = self._builder
        if isinstance(value, Pinned):
            raise TirError("T.pinned belongs before the function or the module")
        if isinstance(value, Var | Buffer):
            name_symbol(value.at(builder.span), name)
            if isinstance(value, Var) and value in builder.owners:
                name_symbol(builder.owners[value], name)
            if isinstance(value, Buffer) and builder.unplaced.get(value):
                del builder.unplaced[value]
                builder.emit(DeclBuffer(value))
            if builder.pin(value, name, self._names.outer.get(name)):
                self._names.bind(name, Binding(value))
                return
        is_variable = isinstance(value, Var) and not value.dtype.is_handle and not self._is_tile
        if is_variable and self._later_assignments(name):
            builder.variables.assigned_later.add(value)
        self._names.bind(name, Binding(value, is_variable, is_bare_number))

    def declare_parameter(self, name: str, annotation: Any) -> Var:
        if isinstance(annotation, Buffer):
            return self._declare_array(name, annotation)
        var = variable_of_type(annotation)
        if var.dtype is VOID:
            raise TirError(f"the parameter `{name}` cannot be void")
        var.span = self._builder.span
        self._builder.named_sizes[name] = var
        self.declare(name, var)
        return var

    def _declare_array(self, name: str, annotation: Buffer) -> Var:
        """One annotation may serve several parameters, and sizes that are written as one string are one size."""
        builder = self._builder
        buffer = annotation.copy(name="", data=annotation.data.copy(name=""))
        buffer.span = buffer.data.span = builder.span
        sizes = {var: builder.named_sizes.setdefault(var.name, var) for var in walk(buffer, Var) if var.name}
        buffer = buffer.replace(
            shape=tuple(substitute(size, sizes) for size in buffer.shape),
            strides=tuple(substitute(stride, sizes) for stride in buffer.strides),
        )
        for size in sizes.values():
            if size.name not in self._names.outer and not self._names.find(size.name):
                self.declare(size.name, size)
        builder.variables.in_layouts -= set(sizes.values())  # The annotation is not the parameter's buffer.
        buffer = builder.with_frozen_layout(buffer, is_parameter=True)
        builder.param_buffers[buffer.data] = buffer
        self.declare(name, buffer)
        return buffer.data

    def _later_assignments(self, name: str) -> list[AssignmentSite]:
        span = self._builder.span
        return [each for each in self._assignments.get(name, ()) if span and each.position > span[1:3]]

    def leave(self, scopes: Sequence[Mapping[str, Binding]], is_conditional: bool) -> None:
        """Follow Python as far as it is right, once the suites of a statement with these bindings have ended.

        Python values outlive a suite. A name whose value would depend on what has run cannot be read any more.
        """
        for name, inner in (item for scope in scopes for item in scope.items() if item[1].is_rebound):
            outer = self._names.find(name)
            if not _holds_node(inner.value) and not (is_conditional and outer):
                self._names.bind(name, inner)
            elif outer and (inner.is_lost or not _are_same(inner.value, outer.value)):
                self._names.bind(name, outer._replace(is_rebound=True, is_lost=True))

    def declare_all(self, target: ast.expr, value: Any, is_pasted: bool = False) -> None:
        """Bind the target of a `for` or an `as`. If it `is_pasted`, the value is a Python sequence's item."""
        for each, item in unpack(target, value):
            if not isinstance(each, ast.Name):
                raise TirError(f"`{ast.unparse(each)}` is not a name")
            if is_pasted:
                self._names.bind(each.id, Binding(item))
            else:
                self.declare(each.id, item)

    def assign(self, targets: list[ast.expr], value: Any) -> None:
        is_meta = isinstance(value, MetaValue)
        if len(targets) > 1 and isinstance(value, Expr) and not value.is_pure:
            value = self._evaluator.snapshot(value)
        pairs = [pair for target in targets for pair in unpack(target, value.value if is_meta else value)]
        if len(pairs) > 1 and not is_meta and any(self._overwrites(target) for target, _ in pairs):
            # As in Python, `a, b = b, a` reads both before it writes either.
            pairs = [(target, self._evaluator.snapshot(item)) for target, item in pairs]
        for target, item in pairs:
            if isinstance(target, ast.Subscript):
                owner = self._evaluator.owner(target.value)
                self._store(target, owner, self._evaluator.key(owner, target.slice), item)
            elif isinstance(target, ast.Attribute):
                owner = self._python_owner(target, self._evaluate(target.value))
                setattr(owner, target.attr, self._evaluator.snapshot_items(item))
            elif not isinstance(target, ast.Name):
                raise TirError(f"cannot assign to `{ast.unparse(target)}`", hint="assign to a name or an element")
            elif is_meta or isinstance(item, MetaValue):
                self._names.bind(target.id, Binding(item.value if isinstance(item, MetaValue) else item))
            else:
                self._assign_name(target.id, item)

    def _overwrites(self, target: ast.expr) -> bool:
        known = self._names.find(target.id) if isinstance(target, ast.Name) else None
        is_mutable = known is not None and (known.is_variable or self._element(known) is not None)
        return is_mutable or isinstance(target, ast.Subscript)

    def _element(self, known: Binding | None) -> BufferLoad | None:
        return self._builder.element_of(known.value) if known else None

    def _store(self, target: ast.Subscript, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, Buffer):
            if self._is_tile and owner.dtype.is_float and not isinstance(value, BufferRegion):
                value = ops.cast(owner.dtype.with_lanes(ops.as_expr(value).dtype.lanes), value)  # -1e9 may become -inf.
            self._builder.emit(indexing.store(owner, key, value))
        else:
            self._python_owner(target, owner)[key] = self._evaluator.snapshot_items(value)

    def _python_owner(self, target: ast.Subscript | ast.Attribute, owner: Any) -> Any:
        """A Python object that is to be changed."""
        text = ast.unparse(target.value)
        if isinstance(target, ast.Attribute) and isinstance(owner, Node):
            raise TirError(f"cannot assign to `{ast.unparse(target)}`", hint="assign to a name or an element")
        if isinstance(target, ast.Subscript) and not hasattr(owner, "__setitem__"):
            raise TirError(f"`{text}` is not a buffer, so its elements cannot be assigned")
        if self._builder.is_conditional and not self._is_tile:
            message = f"`{text}` is not a buffer but a Python {type(owner).__name__}, which cannot change at run time"
            raise TirError(message, hint="keep what changes in scalars or in a buffer")
        return owner

    def _is_static(self, value: Any) -> bool:
        """Whether it needs no variable: a constant, or ahead of all loops an expression of sizes, as a shape may be."""
        if not isinstance(value, Expr) or isinstance(value, IntImm | FloatImm):
            return True
        is_size = len(self._builder.scopes) == 1 and value.dtype.is_integer and not self._evaluator.may_change(value)
        return is_size and self._builder.variables.assigned_later.isdisjoint(walk(value, Var))

    def _changes_at_run_time(self, name: str) -> bool:
        """Whether the name is a variable, or a later suite assigns it that no Python condition alone guards."""
        known, span = self._names.find(name), self._builder.span
        later = (stmt for each in self._later_assignments(name) for stmt in each.within)
        return bool(known and known.is_variable) or any(
            not (isinstance(stmt, ast.If) and self._is_python(stmt.test))
            for stmt in later
            if span and (stmt.lineno > span.line or isinstance(stmt, ast.FunctionDef))
        )

    def _is_python(self, test: ast.expr) -> bool:
        names = {part.id for part in ast.walk(test) if isinstance(part, ast.Name)}
        values = self._evaluator.mentioned_in(test)
        is_plain = not any(isinstance(part, ast.Call) for part in ast.walk(test))
        return is_plain and names == set(values) and not _holds_node(values)

    def _rebind(self, name: str, value: Any) -> None:
        """The tile dialect's `name = value`."""
        value = as_python(value)
        if isinstance(value, Expr) and value.dtype.is_handle and not isinstance(value, Var):
            self._builder.emit(Bind(var := _pointer_like(value), value))
            value = var
        elif not (isinstance(value, Var) or self._is_static(value)):
            value = self._builder.let("", value)
        self.declare(name, self._evaluator.snapshot_items(value))
        self._names.bind(name, self._names.scopes[-1][name]._replace(is_rebound=True))

    def _assign_name(self, name: str, value: Any) -> None:
        if _is_value(value) and (element := self._element(self._names.find(name))) is not None:
            self._builder.emit(indexing.store(element.buffer, element.indices, value))
            return
        if self._is_tile:
            self._rebind(name, value)
            return
        is_eager = self._names.dialect is Dialect.JIT and isinstance(value, Expr | int | float)
        if is_eager and getattr(value, "name", None) != "" and self._is_static(value):  # noqa: SIM102
            if not self._changes_at_run_time(name):
                self._refuse_lost_assignment(name, value)
                self._names.bind(name, Binding(as_python(value)))
                return
        is_new_symbol = isinstance(value, Var) and (
            not value.name or value in self._builder.declared or value.dtype.is_handle
        )
        if not (is_new_symbol or isinstance(value, Buffer)):
            self._refuse_lost_assignment(name, value)
        if is_new_symbol or not _is_value(value):
            is_container = isinstance(value, list | tuple | dict)
            self.declare(name, self._evaluator.snapshot_items(value) if is_container else value)
            return
        expr, known = ops.as_expr(value), self._names.find(name)
        if known and known.is_variable and not expr.dtype.is_handle and not self._takes_name_of_size(name, known):
            self._reassign(name, known, value)
            return
        if expr.dtype.is_handle:
            self._builder.emit(Bind(var := _pointer_like(expr), expr))
        else:
            var = self._builder.let("", value)
        self.declare(name, var, is_bare_number=type(value) in (bool, int, float))

    def _takes_name_of_size(self, name: str, known: Binding) -> bool:
        """A size that a string names is not the program's variable, unless the program relies on changing it."""
        builder = self._builder
        is_size = builder.named_sizes.get(name) is known.value and known.value not in set(builder.params)
        here = [each for each in self._assignments.get(name, ()) if builder.span and each.position == builder.span[1:3]]
        return is_size and any(not is_seen_outside_its_suite(self._function, name, each) for each in here)

    def _refuse_lost_assignment(self, name: str, value: Any) -> None:
        """Only a scalar variable can carry a new value out of a scope. Any other name would go back to its old one."""
        known = self._names.find(name)
        is_value = _is_value(value)
        is_outer = known is None and name in self._names.taken_from_outer and _is_value(self._names.outer[name])
        if is_outer and is_value and len(self._names.scopes) > 1:
            hint = f"copy it first, as in `own_{name} = {name}`, and assign to the copy"
            raise TirError(f"`{name}` is captured from the enclosing Python, and cannot be assigned", hint=hint)
        if known is None or name in self._names.scopes[-1] or isinstance(known.value, Buffer):
            return
        if is_value and (known.is_variable or ops.as_expr(value).dtype.is_handle):
            return
        if is_value and _is_value(known.value):
            dtype = ops.as_expr(value).dtype
            hint = f"bind it with a plain `{name} = ...` before, or redeclare it with `{name}: T.{dtype} = ...`"
            raise TirError(f"`{name}` is an alias of an expression, and cannot be assigned", hint=hint)
        python_value = known.value if is_value else value
        raise TirError(
            f"`{name}` cannot change at run time, since one of its values is a Python {type(python_value).__name__}",
            hint="keep what changes in scalars or in a buffer, or use another name here",
        )

    def _reassign(self, name: str, known: Binding, value: Any) -> None:
        var: Var = known.value
        new, old = ops.adapt(value, var.dtype).dtype, var.dtype
        widens = ops.common_type(old, new).element is not old.element
        if (new.is_float and not old.is_float) or (widens and (known.is_bare_number or old.is_bool)):
            lost = "its fraction" if new.is_float and not old.is_float else "some of its bits"
            raise TirError(
                f"`{name}` is {old}, so this {new} value would lose {lost}",
                hint=f'declare it as `{name} = T.{new}(0)`, or write T.Cast("{old}", ...)',
            )
        self._builder.emit(seq(self._builder.variables.assign(var, value)))

    def assign_annotated(self, name: str, annotation: Any, value: Any) -> None:
        """`name: annotation = value`, which always declares, but in the tile dialect only states a type."""
        if self._is_tile:
            is_typed = isinstance(annotation, ScalarType) and _is_value(value)
            self._assign_name(name, ops.convert(annotation.dtype, value) if is_typed else value)
            return
        if isinstance(annotation, LetAnnotation) and annotation.stated is None:
            self.declare(name, self._builder.let("", value))
            return
        annotation = annotation.stated if isinstance(annotation, LetAnnotation) else annotation
        if not (_is_value(value) or isinstance(value, str)):
            if isinstance(value, MetaValue):
                self.assign([ast.Name(name)], value)
            else:
                self.declare(name, self._evaluator.snapshot_items(value))
            return
        var = variable_of_type(annotation)
        literals.require_fit(var.dtype, value)
        expr = ops.adapt(value, var.dtype)
        if expr.dtype is not var.dtype:
            hint = f'write T.Cast("{var.dtype}", ...), or declare it as T.{expr.dtype}'
            raise TirError(f"`{name}` is declared as {var.dtype}, but its value is {expr.dtype}", hint=hint)
        self._builder.emit(Bind(var, expr))
        self.declare(name, var)

    def update(self, node: ast.AugAssign) -> None:
        def combine(old: Any) -> Any:
            value = self._evaluate(node.value)
            if isinstance(old, list) and isinstance(node.op, ast.Add) and self._is_tile:
                old += value  # In place, as in Python.
                return old
            return binary_operation(node.op, old, value, self._names.dialect)

        if not isinstance(node.target, ast.Subscript):
            self.assign([node.target], combine(self._evaluate(node.target)))
            return
        owner = self._evaluator.owner(node.target.value)
        key = self._evaluator.key(owner, node.target.slice)
        if not isinstance(owner, Buffer):
            self._store(node.target, owner, key, combine(self._python_owner(node.target, owner)[key]))
            return
        old = ops.as_expr(owner[key])
        assert isinstance(old, BufferLoad)
        indices = tuple(self._evaluator.snapshot(index) if index.has_effect else index for index in old.indices)
        element = BufferLoad(owner, indices).at(self._builder.span)
        self._evaluator.operands[:] = [element]
        self._store(node.target, owner, indices, combine(element))
