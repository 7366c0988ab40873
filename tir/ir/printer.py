"""Statements, functions and modules as script.

Parsing the text gives the same IR back, even if it is ill-formed. A symbol that is defined twice, or used where
its definition does not reach, is declared at the top and given to `T.pinned`: its name then means that one symbol.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tir.errors import entry_point
from tir.ir import ops
from tir.ir.buffer import DEFAULT_ALIGNMENT, Buffer, new_buffer
from tir.ir.dtype import VOID
from tir.ir.equality import structural_equal
from tir.ir.expr import Call, Expr, FunctionCall, IntImm, Var
from tir.ir.function import GLOBAL_SYMBOL, IRModule, PrimFunc, is_function_name
from tir.ir.node import Attributes, Node
from tir.ir.print_expr import ExprPrinter, as_tuple, number, python_name, quote, variable_type
from tir.ir.print_tiles import tile_statement
from tir.ir.stmt import (
    BLOCK_AXES, GRID_AXES,
    Allocate, AllReduce, Assert, Attr, AxisKind, Bind, Block, BlockAxis, Break, BufferStore, CheckArgument, Constant,
    Continue, DeclBuffer, DeviceRegion, Evaluate, For, ForKind, If, LaunchKernel, LaunchThread, MatchBuffer, Return,
    Seq, Stmt, While, seq,
)  # fmt: skip
from tir.ir.tiles import (
    FRAGMENT, NUM_STAGES, TILE_KERNEL, PermuteStorage, TileOp, constant_shape, is_parallel, is_tile_kernel,
)  # fmt: skip
from tir.ir.traversal import ScopeVisitor, Symbol, walk


@entry_point
def to_script(program: Node | IRModule) -> str:
    printer = _Printer(program if isinstance(program, IRModule) else None)
    if isinstance(program, IRModule | PrimFunc):
        printer.program(program)
    elif isinstance(program, Stmt):
        printer.statements(seq(program))
    else:
        return printer.piece(program)
    return "\n".join(printer.lines)


def needs_root_block(body: Seq) -> bool:
    """Whether the parser puts a block around a function body that allocates nothing at its top."""
    is_rooted = len(body) == 1 and isinstance(body.stmts[0], Block) and not body.stmts[0].axes
    return body.contains(Block) and not is_rooted


class _ScopeViolations(ScopeVisitor):
    """Finds the symbols that Python's own scoping of names could not express."""

    def __init__(self, functions: Sequence[PrimFunc]) -> None:
        super().__init__()
        self._defined: dict[Symbol, None] = {}
        self.owners: dict[Var, list[Buffer]] = {}  # The buffers that are defined together with each pointer.
        self._suspects: dict[Symbol, None] = {}
        self.undefined: dict[PrimFunc, dict[Symbol, None]] = {}
        for self._func in functions:
            self.undefined[self._func] = {}
            self.visit(self._func)
        self._begun: set[Symbol] = set()
        self.pinned: dict[Symbol, None] = {}  # Each after those that its declaration mentions.
        for symbol in self._suspects:
            if symbol in self._defined or isinstance(symbol, Buffer):
                self._pin(symbol)

    def define(self, symbol: Symbol, binder: Node) -> None:
        super().define(symbol, binder)
        if symbol in self._defined:
            self._suspects[symbol] = None
        self._defined[symbol] = None
        if isinstance(symbol, Buffer) and not isinstance(binder, DeclBuffer):
            self.owners.setdefault(symbol.data, []).append(symbol)

    def use_undefined(self, symbol: Symbol) -> None:
        self._suspects[symbol] = self.undefined[self._func][symbol] = None

    def _pin(self, symbol: Symbol) -> None:
        if symbol in self._begun:
            return
        self._begun.add(symbol)
        if isinstance(symbol, Buffer):
            for size in symbol.layout:
                parts: Iterator[Symbol] = walk(size, Var, Buffer)
                for part in parts:
                    self._pin(part)
            if symbol.data not in self._defined and symbol.data.pointee is symbol.dtype.element:
                self.owners.setdefault(symbol.data, [symbol])  # It has no memory, and is declared without any.
            self._pin(symbol.data)
            self.pinned[symbol] = None
        else:
            self.pinned[symbol] = None
            for owner in self.owners.get(symbol, ()):
                self._pin(owner)


class _Printer(ExprPrinter):
    def __init__(self, module: IRModule | None) -> None:
        super().__init__(module)
        self.lines: list[str] = []
        self._indent = ""
        self._is_in_tile_kernel = False
        self._loops: dict[Expr, For] = {}
        self._undefined: dict[PrimFunc, dict[Symbol, None]] = {}

    def _line(self, text: str) -> None:
        if self.parts:
            self.lines += [self._indent + part for part in self.parts]
            self.parts.clear()
        self.lines.append(self._indent + text)

    @contextmanager
    def _indented(self, header: str) -> Iterator[None]:
        self._line(f"{header}:")
        count, outer = len(self.lines), self._indent
        self._indent += "    "
        with self.names.scope():
            yield
        if len(self.lines) == count:
            self._line("pass")
        self._indent = outer

    def _nested(self, header: str, body: Seq) -> None:
        with self._indented(header):
            self.statements(body)

    def program(self, program: PrimFunc | IRModule) -> None:
        found = _ScopeViolations(list(program.values()) if isinstance(program, IRModule) else [program])
        self._undefined, self.parts = found.undefined, []
        self._declare_pinned(found)
        if isinstance(program, PrimFunc):
            self._function(program)
            return
        self._line("@I.ir_module")
        with self._indented("class Module"):
            if program.attrs:
                self._line(f"I.module_attrs({self.attribute(program.attrs)})")
            # In the rest of the class, a function named T would hide the language.
            for position, func in enumerate(sorted(program.values(), key=lambda func: func.name == "T")):
                if position:
                    self.lines.append("")
                self._function(func)

    def _declare_pinned(self, found: _ScopeViolations) -> None:
        declared: list[str] = []
        for symbol in found.pinned:
            if isinstance(symbol, Buffer):
                owns_data = symbol.data not in self.names
                declaration = f"T.Buffer({self._layout(symbol, owns_data)})"
                declared.append(self.define(symbol))
                if owns_data:
                    self.names.alias(symbol.data, f"{declared[-1]}.data")
                self._line(f"{declared[-1]} = {declaration}")
            elif symbol not in found.owners:
                self._declare([symbol])
                declared.append(self.name(symbol))
            self.pinned[symbol] = None
        if declared:
            self._line(f"{', '.join(declared)} = T.pinned({', '.join(declared)})")

    def _function(self, func: PrimFunc) -> None:
        name = python_name(func.name)
        if not is_function_name(name):
            name += "_"
        attrs = {key: value for key, value in func.attrs.items() if key != GLOBAL_SYMBOL or value != name}
        options = [] if GLOBAL_SYMBOL in func.attrs else ["private=True"]
        if needs_root_block(func.body):
            options.append("root_block=False")
        self._line(f"@T.prim_func({', '.join(options)})" if options else "@T.prim_func")
        with self.names.scope():
            buffers = func.buffer_map
            params = [self._parameter(param, buffers.get(param)) for param in func.params]
            result = "" if func.return_type is VOID else f" -> T.{func.return_type}"
            with self._indented(f"def {name}({', '.join(text for text, _ in params)}){result}"):
                needed = (*func.sizes, *self._undefined[func])
                self._declare([var for var in needed if isinstance(var, Var) and var not in self.pinned])
                for param, (_, handle) in zip(func.params, params, strict=True):
                    if handle:
                        self._define_buffer(buffers[param], "T.match_buffer", handle)
                if attrs:
                    self._line(f"T.func_attr({self.attribute(attrs)})")
                root = func.body.stmts[0] if len(func.body) == 1 else None
                if isinstance(root, Block) and _is_implied(root):
                    self._block_contents(root)
                else:
                    self._body_after_header(func.body)

    def _parameter(self, param: Var, buffer: Buffer | None) -> tuple[str, str | None]:
        """A parameter's text, and its name if a buffer has yet to be matched to it."""
        if buffer is None:
            return f"{self.define(param)}: {variable_type(param)}", None
        if not all(isinstance(size, IntImm) for size in buffer.layout):
            is_unnamed = param.name == buffer.name or param in self.pinned
            handle = self.names.fresh(f"{python_name(buffer.name)}_handle" if is_unnamed else python_name(param.name))
            return f"{handle}: T.handle", handle
        return f"{self._own(buffer)}: T.Buffer({self._layout(buffer)})", None

    def _declare(self, variables: Sequence[Var]) -> None:
        for var in variables:
            self._line(f"{self.define(var)} = {variable_type(var, is_annotation=False)}")

    def _own(self, buffer: Buffer) -> str:
        name = self.define(buffer)
        if buffer.data not in self.pinned:
            self.names.alias(buffer.data, f"{name}.data")
        return name

    def _layout(self, buffer: Buffer, owns_data: bool = True) -> str:
        parts = [as_tuple(map(self.expr, buffer.shape)), f'"{buffer.dtype}"']
        if not owns_data:
            parts.append(f"data={self.name(buffer.data)}")
        elif buffer.scope() != "global":
            parts.append(f"scope={quote(buffer.scope())}")
        if buffer.strides:
            parts.append(f"strides={as_tuple(map(self.expr, buffer.strides))}")
        offset = self.expr(buffer.elem_offset)
        # An offset factor alone would make the offset a new variable.
        if offset != "0" or buffer.offset_factor != 1:
            parts.append(f"elem_offset={offset}")
        for name, default in _BUFFER_DEFAULTS.items():
            if getattr(buffer, name) != default:
                parts.append(f"{name}={self.attribute(getattr(buffer, name))}")
        return ", ".join(parts)

    def _define_buffer(
        self, buffer: Buffer, function: str, first: str = "", annotations: Attributes | None = None
    ) -> None:
        args = self._layout(buffer) + self._annotations(annotations)
        if first:
            args = f"{first}, {args}"
        self._line(f"{self._own(buffer)} = {function}({args})")

    def _annotations(self, annotations: Attributes | None) -> str:
        return f", annotations={self.attribute(annotations)}" if annotations else ""

    def statements(self, body: Seq) -> None:
        for position, stmt in enumerate(body, 1):
            self._statement(stmt, is_last=position == len(body))

    def _body_after_header(self, body: Seq) -> None:
        if body and isinstance(body.stmts[0], MatchBuffer):
            self._line("pass")  # Without it, the view would join the block's own buffers.
        self.statements(body)

    def _statement(self, stmt: Stmt, is_last: bool) -> None:
        match stmt:
            case Bind(var, value):
                bound = self.expr(value)
                self._line(f"{self.define(var)}: {variable_type(var)} = {bound}")
            case DeclBuffer(buffer):
                layout = self._layout(buffer, owns_data=False)
                self._line(f"{self.define(buffer)} = T.decl_buffer({layout})")
            case Allocate(_, buffer, annotations) if self._is_in_tile_kernel and not annotations and _is_tile(buffer):
                shape, function = as_tuple(map(self.expr, buffer.shape)), _TILE_ALLOCATORS[buffer.scope()]
                self._line(f'{self._own(buffer)} = T.{function}({shape}, "{buffer.dtype}")')
            case Allocate(_, buffer, annotations):
                self._define_buffer(buffer, "T.decl_buffer", annotations=annotations)
            case Constant(_, buffer, values, annotations):
                self._define_buffer(buffer, "T.const_buffer", f"[{', '.join(map(number, values))}]", annotations)
            case MatchBuffer(_, sizes, buffer, source):
                self._declare(sizes)
                self._define_buffer(buffer, "T.match_buffer", self.region(source))
            case If():
                self._if(stmt)
            case For():
                self._for(stmt)
            case While(condition, body):
                self._nested(f"while {self.expr(condition)}", body)
            case LaunchThread(var, axis, extent, body):
                self._scope(f'T.launch_thread("{axis}", {self.expr(extent)})', body, is_last, var)
            case Attr(subject, key, value, body):
                self._scope(f"T.attr({self.attribute(subject)}, {quote(key)}, {self.attribute(value)})", body, is_last)
            case DeviceRegion() if launches := _tile_launches(stmt):
                self._tile_kernel(stmt, launches)
            case TileOp() | PermuteStorage():
                self._line(tile_statement(self, stmt))
            case DeviceRegion(body, target, restrict, attrs):
                args = [self.attribute(target)] if target else []
                if restrict:
                    args.append(f"restrict=[{self.exprs(restrict)}]")
                if attrs:
                    args.append(f"attrs={self.attribute(attrs)}")
                self._nested(f"with T.device_region({', '.join(args)})", body)
            case AllReduce(reducer, values, condition, destinations, threads):
                places = ", ".join(self.element(place.buffer, place.indices) for place in destinations)
                args = [f"T.uint32({len(values)})", self.exprs((*values, condition)), places, *map(self.expr, threads)]
                with self._indented(f'with T.attr({self.piece(reducer)}, "reduce_scope", 0)'):
                    self._line(f"T.tvm_thread_allreduce({', '.join(args)})")
            case Block():
                with self._indented(f"with T.block({quote(stmt.name)})"):
                    self._block_header(stmt)
                    self._block_contents(stmt, states_regions=True)
            case _:
                self._line(self._simple_statement(stmt))

    def _simple_statement(self, stmt: Stmt) -> str:
        match stmt:
            case BufferStore(buffer, value, indices):
                return f"{self.element(buffer, indices)} = {self.expr(value)}"
            case Evaluate(value):
                return self.expr(value) if isinstance(value, Call | FunctionCall) else f"T.evaluate({self.expr(value)})"
            case Assert(condition, message):
                text = f"assert {self.expr(condition)}"
                return f"{text}, {quote(message)}" if message else text
            case CheckArgument(condition, position, expected, values):
                args = [self.expr(condition), str(position), quote(expected), *map(self.expr, values)]
                return f"T.check_argument({', '.join(args)})"
            case LaunchKernel(kernel, grid, block, shared_bytes, operands):
                shape = f"grid=({self.exprs(grid)}), block=({self.exprs(block)})"
                if (shared := self.expr(shared_bytes)) != "0":
                    shape += f", shared_bytes={shared}"
                return f"T.launch_kernel({quote(kernel)}, [{self.exprs(operands)}], {shape})"
            case Return(result):
                return "return" if result is None else f"return {self.expr(result)}"
            case Break() | Continue():
                return type(stmt).__name__.lower()
        raise NotImplementedError(type(stmt))

    def _scope(self, call: str, body: Seq, is_last: bool, var: Var | None = None) -> None:
        """A scope that comes last in its parent is written without `with`, as in TVM's concise scoping."""
        with self.names.scope():
            if is_last:
                self._line(call if var is None else f"{self.define(var)} = {call}")
                self.statements(body)
            else:
                self._nested(f"with {call}" + ("" if var is None else f" as {self.define(var)}"), body)

    def _tile_kernel(self, region: DeviceRegion, launches: list[LaunchThread]) -> None:
        blocks, threads = ([each for each in launches if each.axis in axes] for axes in (GRID_AXES, BLOCK_AXES))
        counts = self.exprs(each.extent for each in threads)
        args = [self.exprs(each.extent for each in blocks), f"threads={f'({counts})' if len(threads) > 1 else counts}"]
        if attrs := {key: value for key, value in region.attrs.items() if key != TILE_KERNEL}:
            args.append(f"attrs={self.attribute(attrs)}")
        with self.names.scope():
            names = ", ".join([self.define(each.var) for each in blocks])
            with self._indented(f"with T.Kernel({', '.join(args)}) as {f'({names})' if len(blocks) > 1 else names}"):
                used = set(walk(launches[-1].body, Var))
                for dim, launch in enumerate(threads):
                    if launch.var in used:
                        self._line(f"{self.define(launch.var)} = T.get_thread_binding({dim})")
                self._is_in_tile_kernel = True
                self.statements(launches[-1].body)
                self._is_in_tile_kernel = False

    def _if(self, branch: If) -> None:
        chain = [branch]
        while len(chain[-1].else_body) == 1 and isinstance(other := chain[-1].else_body.stmts[0], If):
            chain.append(other)
        # All at once, since no part of a deep condition can stand before an `elif`.
        conditions = [self.expr(each.condition) for each in chain]
        for each, condition in zip(chain, conditions, strict=True):
            self._nested(f"{'if' if each is branch else 'elif'} {condition}", each.then_body)
        if chain[-1].else_body:
            self._nested("else", chain[-1].else_body)

    def _for(self, loop: For) -> None:
        nest = [loop]
        while (_fits_grid(nest[-1]) or is_parallel(loop)) and len(nest[-1].body) == 1:
            inner = nest[-1].body.stmts[0]
            if not (isinstance(inner, For) and _fits_grid(inner, loop.kind)):
                break
            if any(var is outer.var for var in walk(inner.stop, Var) for outer in nest):
                break
            nest.append(inner)
        bounds = self.exprs((loop.stop,) if ops.constant_value(loop.start) == 0 else (loop.start, loop.stop))
        if is_parallel(loop):
            iterable = f"T.Parallel({self.exprs(each.stop for each in nest)}{self._annotations(loop.annotations)})"
        elif loop.kind is ForKind.PIPELINED:
            iterable = f"T.Pipelined({bounds}, num_stages={loop.annotations.get(NUM_STAGES, 0)})"
        elif len(nest) > 1:
            iterable = f"T.grid({self.exprs(each.stop for each in nest)})"
        elif loop.kind is ForKind.SERIAL and not loop.annotations:
            iterable = f"range({bounds})"
        else:
            thread = f', thread="{loop.axis}"' if loop.axis else ""
            iterable = f"T.{loop.kind}({bounds}{thread}{self._annotations(loop.annotations)})"
        self._loops.update((each.var, each) for each in nest)
        with self.names.scope():
            self._nested(f"for {', '.join(self.define(each.var) for each in nest)} in {iterable}", nest[-1].body)
        for each in nest:
            self._loops.pop(each.var, None)

    def _block_header(self, block: Block) -> None:
        if len(block.axes) > 1 and all(self._is_remap(axis) for axis in block.axes):
            kinds = "".join(axis.kind[0].upper() for axis in block.axes)
            remap = f'T.axis.remap("{kinds}", [{self.exprs(axis.value for axis in block.axes)}])'
            self._line(f"{', '.join(self.define(axis.var) for axis in block.axes)} = {remap}")
        else:
            for axis in block.axes:
                start, stop = self.bounds(axis.domain)
                domain = stop if ops.constant_value(axis.domain.start) == 0 else f"({start}, {stop})"
                call = f"T.axis.{axis.kind}({domain}, {self.expr(axis.value)})"
                self._line(f"{self.define(axis.var)} = {call}")
        if block.predicate is not None:
            self._line(f"T.where({self.expr(block.predicate)})")

    def _is_remap(self, axis: BlockAxis) -> bool:
        loop = self._loops.get(axis.value)
        is_plain = axis.kind in (AxisKind.SPATIAL, AxisKind.REDUCE) and axis.value not in self.pinned
        if loop is None or not is_plain or ops.constant_value(loop.start) != 0:
            return False
        return structural_equal((axis.domain.start, axis.domain.extent), (loop.start, loop.stop))

    def _block_contents(self, block: Block, states_regions: bool = False) -> None:
        for stmt in block.buffers:
            if isinstance(stmt, Allocate):
                self._define_buffer(stmt.buffer, "T.alloc_buffer", annotations=stmt.annotations)
            else:
                self._statement(stmt, is_last=False)
        if states_regions:
            self._line(f"T.reads({', '.join(map(self.region, block.reads))})")
            self._line(f"T.writes({', '.join(map(self.region, block.writes))})")
        if block.annotations:
            self._line(f"T.block_attr({self.attribute(block.annotations)})")
        if block.init is not None:
            self._nested("with T.init()", block.init)
        self._body_after_header(block.body)


_BUFFER_DEFAULTS = {"align": DEFAULT_ALIGNMENT, "offset_factor": 1, "axis_separators": (), "buffer_type": "default"}


_TILE_ALLOCATORS = {"shared.dyn": "alloc_shared", FRAGMENT: "alloc_fragment"}


def _is_tile(buffer: Buffer) -> bool:
    """Whether one of the tile allocators makes just this."""
    shape = constant_shape(buffer.shape) or (0,)
    plain = new_buffer("", buffer.dtype, shape, buffer.scope()).replace(data=buffer.data)
    return buffer.scope() in _TILE_ALLOCATORS and min(shape) > 0 and structural_equal(buffer, plain, True)


def _tile_launches(region: DeviceRegion) -> list[LaunchThread]:
    """The launches of a region that `T.Kernel` makes, and none for any other."""
    launches: list[LaunchThread] = []
    body = region.body
    while len(body) == 1 and isinstance(launch := body.stmts[0], LaunchThread):
        launches.append(launch)
        body = launch.body
    blocks = sum(each.axis in GRID_AXES for each in launches)
    is_in_order = tuple(each.axis for each in launches) == GRID_AXES[:blocks] + BLOCK_AXES[: len(launches) - blocks]
    is_plain = is_tile_kernel(region) and not (region.target or region.restrict)
    return launches if is_plain and is_in_order and 0 < blocks < len(launches) else []


def _fits_grid(loop: For, kind: ForKind = ForKind.SERIAL) -> bool:
    return loop.kind is kind and not loop.annotations and ops.constant_value(loop.start) == 0


def _is_implied(root: Block) -> bool:
    """Whether the parser makes just this block out of its contents, written straight in the function."""
    is_bare = not (root.axes or root.reads or root.writes) and root.predicate is None and root.init is None
    return is_bare and root.name == "root" and bool(root.buffers or root.annotations or needs_root_block(root.body))
