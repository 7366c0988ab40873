"""Checking that every function stands alone."""

from tir.analysis.symbols import stepped_variable
from tir.errors import TirError, entry_point
from tir.ir import (
    VOID, AddressOf, Block, Break, Buffer, BufferStore, Call, Constant, Continue, DeviceRegion, Expr, For, ForKind,
    FunctionCall, IRModule, LaunchKernel, LaunchThread, Node, PrimFunc, Return, ScopeVisitor, Seq, Stmt, Symbol, Var,
    While, intrinsics,
)  # fmt: skip
from tir.ir.function import as_module


@entry_point
def verify_well_formed(program: PrimFunc | IRModule, assert_mode: bool = True) -> bool:
    """Check definitions, scopes, types and calls.

    Returns True if there is no fault. Otherwise raises a TirError that lists every fault with its line, or
    returns False if `assert_mode` is off.
    """
    faults = find_faults(program)
    if faults and assert_mode:
        raise faults_as_error(faults)
    return not faults


def verify_script(program: PrimFunc | IRModule) -> None:
    """The check at the end of parsing. As in TVM, a buffer without memory passes it, and fails when it is built."""
    if faults := find_faults(program, may_lack_memory=True):
        raise faults_as_error(faults)


def faults_as_error(faults: list[TirError]) -> TirError:
    if len(faults) == 1:
        return faults[0]
    listed = "\n".join(f"{number}. {fault}" for number, fault in enumerate(faults, 1))
    return TirError(f"the program has {len(faults)} faults:\n{listed}")


def find_faults(
    program: PrimFunc | IRModule, may_share_symbols: bool = False, may_lack_memory: bool = False
) -> list[TirError]:
    """The faults of a program. The callees of a lone function are not known, so its calls are not checked."""
    module = as_module(program)
    owners: dict[Symbol, str] = {}
    faults: list[TirError] = []
    for func in module.values():
        callees = module if program is module else None
        verifier = _Verifier(func, callees, {} if may_share_symbols else owners, may_lack_memory)
        verifier.visit(func)
        faults += verifier.faults
    return faults


def _describe(symbol: Symbol) -> str:
    return f"the {'buffer' if isinstance(symbol, Buffer) else 'variable'} `{symbol.name or '<unnamed>'}`"


class _Verifier(ScopeVisitor):
    def __init__(
        self, func: PrimFunc, module: IRModule | None, owners: dict[Symbol, str], may_lack_memory: bool
    ) -> None:
        super().__init__()
        self.faults: list[TirError] = []
        self._func, self._module, self._owners, self._may_lack_memory = func, module, owners, may_lack_memory
        self._defined: dict[Symbol, Node] = {}
        self._reported: dict[Symbol, None] = {}
        self._nest: list[For | While | LaunchThread] = []  # The loops and launches around, in this kernel or host code.
        self._blocks: list[Block] = []
        self._hidden_loops: dict[Symbol, Block] = {}

    def _report(self, message: str, at: Node | None = None, hint: str | None = None) -> None:
        where = f"in `{self._func.name}`: " if self._module and len(self._module) > 1 else ""
        self.faults.append(TirError(where + message, at if at is not None and at.span else self.site, hint))

    def _report_once(self, symbol: Symbol, message: str, hint: str | None = None) -> None:
        if symbol not in self._reported:
            self._reported[symbol] = None
            self._report(f"{_describe(symbol)} {message}", hint=hint)

    def define(self, symbol: Symbol, binder: Node) -> None:
        if symbol in self._defined:
            first = self._defined[symbol].span
            self._report(f"{_describe(symbol)} is defined twice" + (f", first on line {first.line}" if first else ""))
        elif self._owners.setdefault(symbol, self._func.name) != self._func.name:
            self._report(
                f"{_describe(symbol)} is also defined in `{self._owners[symbol]}`, and functions cannot share one",
                hint="tir.transforms.ConvertSSA gives each function its own",
            )
        self._defined.setdefault(symbol, binder)
        super().define(symbol, binder)

    def use_undefined(self, symbol: Symbol) -> None:
        if symbol in self._defined:
            self._report_once(symbol, "is used after the end of its scope")
        elif symbol in self._owners:
            self._report_once(symbol, f"belongs to `{self._owners[symbol]}`", "pass it as an argument")
        elif isinstance(symbol, Buffer):
            if self._may_lack_memory:
                # Whatever gives it memory gives its sizes too.
                self._reported.update((size, None) for size in symbol.layout if isinstance(size, Var))
            else:
                self._report_once(symbol, "is used where it is not defined", "allocate it, or give it `data=`")
        else:
            hint = "a variable gets its value from a parameter, a parameter's shape, a loop, a thread or an assignment"
            self._report_once(symbol, "is used where it is not defined", hint)

    def visit_var(self, symbol: Symbol) -> None:
        super().visit_var(symbol)
        if block := self._hidden_loops.get(symbol):
            message = f"belongs to a loop outside the block `{block.name}`, which must reach it through an axis"
            self._report_once(symbol, message, f"write `v = T.axis.spatial(extent, {symbol.name})`, and use `v`")

    def visit_stmt(self, stmt: Stmt) -> None:
        self.visit_children(stmt)

    def visit_children(self, node: Node) -> None:
        # Constructors have checked this, but nothing stops a pass from assigning to a field.
        try:
            node.check()
            if hasattr(node, "infer_dtype") and node.infer_dtype() is not node.dtype:  # type: ignore[attr-defined]
                raise TirError(f"`{node}` has the wrong type for its operands")
        except TirError as error:
            self._report(error.message, node, error.hint)
        super().visit_children(node)

    def visit_prim_func(self, func: PrimFunc) -> None:
        self.site = func
        for buffer in func.buffers:
            if buffer.data not in func.params:
                self._report(f"{_describe(buffer)} is matched to no parameter", buffer)
        self.visit_children(func)

    def visit_for(self, stmt: For | While | LaunchThread) -> None:
        self._nest.append(stmt)
        self.visit_children(stmt)
        self._nest.pop()

    visit_while = visit_launch_thread = visit_for

    def visit_device_region(self, region: DeviceRegion) -> None:
        outer, self._nest = self._nest, []
        self.visit_children(region)
        self._nest = outer

    def visit_block(self, block: Block) -> None:
        self._blocks.append(block)
        self.visit_children(block)
        self._blocks.pop()

    def visit_seq(self, body: Seq) -> None:
        # The axes and the predicate of a block are the parts of it that stand outside.
        block, outer = self._blocks[-1] if self._blocks else None, self._hidden_loops
        if block and block.axes and (body is block.body or body is block.init):
            self._hidden_loops = {loop.var: block for loop in self._nest if isinstance(loop, For)}
        self.visit_children(body)
        self._hidden_loops = outer

    def visit_break(self, jump: Break | Continue) -> None:
        word = type(jump).__name__.lower()
        loop = self._nest[-1] if self._nest else None
        if all(isinstance(stmt, LaunchThread) for stmt in self._nest):
            self._report(f"`{word}` is outside any loop", jump)
        elif isinstance(loop, LaunchThread):
            message = f"`{word}` cannot leave the launch of {loop.axis}, whose threads run at once"
            self._report(message, jump, "launch the threads outside the loop")
        elif isinstance(jump, Break) and isinstance(loop, For) and loop.kind in (ForKind.PARALLEL, ForKind.THREAD):
            var = (stepped_variable(loop) or loop).var
            message = f"`break` cannot leave the T.{loop.kind} loop over `{var}`, whose iterations run at once"
            self._report(message, jump)

    visit_continue = visit_break

    def visit_return(self, stmt: Return) -> None:
        given = VOID if stmt.value is None else stmt.value.dtype
        if given is not self._func.return_type:
            self._report(f"`{self._func.name}` returns {self._func.return_type}, but this gives {given}", stmt)
        self.visit_children(stmt)

    def visit_buffer_store(self, store: BufferStore) -> None:
        self._check_writable(store.buffer, store)
        self.visit_children(store)

    def visit_call(self, call: Call) -> None:
        place = call.args[0] if call.op in (*intrinsics.ATOMICS, intrinsics.STORE_RELEASE) else None
        if isinstance(place, AddressOf):
            self._check_writable(place.buffer, call)
        self.visit_children(call)

    def _check_writable(self, buffer: Buffer, write: Node) -> None:
        if isinstance(self.in_scope.get(buffer.data), Constant):
            self._report(f"`{buffer.name}` is constant, and cannot be written", write)

    def visit_function_call(self, call: FunctionCall) -> None:
        callee = self._check_call(call, call.callee, call.args)
        if callee and call.dtype is not callee.return_type:
            self._report(f"`{callee.name}` returns {callee.return_type}, but is called for {call.dtype}", call)

    def visit_launch_kernel(self, launch: LaunchKernel) -> None:
        callee = self._check_call(launch, launch.kernel, launch.args)
        if callee and not callee.is_kernel:
            self._report(f"`{callee.name}` is launched, but is not a kernel", launch)

    def _check_call(self, call: Node, name: str, args: tuple[Expr, ...]) -> PrimFunc | None:
        self.visit_children(call)
        if self._module is None:
            return None
        callee = self._module.functions.get(name)
        if callee is None:
            self._report(f"the module has no function `{name}`", call)
        elif len(args) != len(callee.params):
            self._report(f"`{name}` takes {len(callee.params)} arguments, but is given {len(args)}", call)
        else:
            for param, arg in zip(callee.params, args, strict=True):
                expected, given = _type_of(param), _type_of(arg)
                is_array = param in callee.buffer_map and isinstance(arg, Var) and arg.pointee is not None
                if param.dtype is not arg.dtype or (is_array and expected != given):
                    self._report(f"`{name}` takes {expected} for `{param.name}`, but `{arg}` is {given}", call)
        return callee


def _type_of(value: Expr) -> str:
    return f"a pointer to {value.pointee}" if isinstance(value, Var) and value.pointee else value.dtype
