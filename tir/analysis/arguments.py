"""What a function demands of its arguments, written as statements that check and unpack them."""

from tir.analysis.accesses import written_pointers
from tir.analysis.overlap import OverlapRule, OverlapRules, rows_are_apart
from tir.analysis.symbols import free_vars
from tir.arith.affine import collect
from tir.errors import TirError
from tir.ir import (
    FLOAT64, HANDLE, INT64, UINT8, UINT64, VOID, Add, Bind, Buffer, Call, Cast, CheckArgument, DeclBuffer, DType, Expr,
    IRModule, IntImm, Mul, PrimFunc, Stmt, StringImm, Sub, Var, intrinsics, ops, walk,
)  # fmt: skip
from tir.ir.equality import ValueNumbering
from tir.ir.function import READS_UNALIGNED
from tir.runtime.abi import MAX_RANK
from tir.runtime.signature import NOT_OVERLAP

_PACKED = ", packed two to a byte as uint8 with the last axis halved"


def parameter_names(func: PrimFunc) -> tuple[str, ...]:
    """How errors name each parameter."""
    names = {buffer.data: buffer.name for buffer in func.buffers if buffer.name != buffer.data.name}
    return tuple(
        f"`{param.name}` (buffer `{names[param]}`)" if param in names else f"`{param.name}`" for param in func.params
    )


def unpack_arguments(func: PrimFunc, args: Var, rules: OverlapRules, module: IRModule | None = None) -> list[Stmt]:
    """Statements that check all the arguments behind `args`, and define the parameters, sizes and buffers."""
    unpacker = _Unpacker(func, args)
    written = written_pointers(func, module)
    arrays = [
        (position, func.buffer_map[param]) for position, param in enumerate(func.params) if param in func.buffer_map
    ]
    for position, param in enumerate(func.params):
        if param in func.buffer_map:
            unpacker.check_array(position, func.buffer_map[param], param in written)
        elif param.dtype.is_handle:
            unpacker.pointer(position, param, param in written)
        else:
            unpacker.scalar(position, param)
    unpacker.solve_sizes(arrays)
    for position, buffer in arrays:
        unpacker.check_layout(position, buffer, buffer.data in written)
    unpacker.check_overlaps(rules)
    return unpacker.stmts + [DeclBuffer(buffer).at(buffer) for _, buffer in arrays]


def widen(size: Expr) -> Expr:
    """`size` computed in 64 bits, so that it is right even where the narrow one would wrap."""
    if isinstance(size, Add | Sub | Mul):
        return ops.fold_binary(type(size), widen(size.a), widen(size.b))
    return ops.cast(INT64, size)


def _text(value: object) -> str:
    return str(value).replace("{", "{{").replace("}", "}}")


class _Unpacker:
    def __init__(self, func: PrimFunc, args: Var) -> None:
        self.stmts: list[Stmt] = []
        self._func, self._args = func, args
        self._unknown = dict.fromkeys(func.sizes)

    def _is(self, position: int, trait: str) -> Expr:
        return ops.call(intrinsics.ARG_IS, self._args, position, trait)

    def _holds(self, position: int, element: DType) -> Expr:
        """Four-bit values come two to a byte. An array of ml_dtypes has one to a byte, and so is refused."""
        if not element.is_packed:
            return self._is(position, element)
        own = "float4_e2m1fnx2" if element.is_float else "int8"
        return ops.logical_or(self._is(position, UINT8), self._is(position, own))

    def _field(self, position: int, name: str) -> Expr:
        return ops.call(intrinsics.ARG_FIELD, self._args, position, name)

    def _shape(self, position: int, axis: int) -> Expr:
        """In elements of the parameter's buffer."""
        size, buffer = ops.call(intrinsics.ARG_SHAPE, self._args, position, axis), self._buffer(position)
        return size * 2 if buffer.dtype.is_packed and axis == len(_array_shape(buffer)) - 1 else size

    def _buffer(self, position: int) -> Buffer:
        return self._func.buffer_map[self._func.params[position]]

    def _stride(self, position: int, axis: int) -> Expr:
        return ops.call(intrinsics.ARG_STRIDE, self._args, position, axis)

    def _check(self, position: int, condition: Expr, expected: str, *values: Expr) -> None:
        if ops.constant_value(condition) != 1:
            self.stmts.append(CheckArgument(condition, position, expected, values).at(self._func.params[position]))

    def _bind(self, var: Var, value: Expr) -> None:
        self.stmts.append(Bind(var, ops.cast(var.dtype, value)).at(var))
        self._unknown.pop(var, None)

    def scalar(self, position: int, param: Var) -> None:
        dtype = param.dtype
        if dtype.lanes > 1:
            raise TirError(f"a call cannot pass the vector `{param.name}`", at=param, hint="take a buffer instead")
        value = ops.call(intrinsics.ARG_VALUE, self._args, position, dtype=FLOAT64 if dtype.is_float else INT64)
        low = 0 if param.is_size else dtype.lowest
        if dtype.is_float:
            self._check(position, self._is(position, "number"), "a number")
        else:
            fits = self._is(position, "unsigned" if dtype is UINT64 else "signed")
            if dtype is not UINT64 and low > INT64.lowest:
                fits = ops.all_of((fits, value >= low, value <= dtype.highest))
            self._check(position, fits, "a bool" if dtype.is_bool else f"an integer from {low} to {dtype.highest}")
        self._bind(param, value)

    def pointer(self, position: int, param: Var, is_written: bool) -> None:
        """A pointer that no buffer is matched to says nothing of the array's size, so that cannot be checked."""
        traits, kind = ["compact", "here"], "contiguous"
        if is_written:
            traits, kind = [*traits, "writable"], f"writable, {kind}"
        if param.pointee:
            kind += f" {param.pointee}"
        tests = [self._is(position, trait) for trait in traits]
        is_fit = ops.all_of(
            tests if param.pointee is None or param.pointee is VOID else [*tests, self._holds(position, param.pointee)]
        )
        self._check(
            position, ops.logical_or(is_fit, self._is(position, "none")), f"a {kind} array on {{device}}, or None"
        )
        self.stmts.append(Bind(param, ops.call(intrinsics.ARG_VALUE, self._args, position, dtype=HANDLE)).at(param))

    def check_array(self, position: int, buffer: Buffer, is_written: bool) -> None:
        element, shape = buffer.dtype.element, _array_shape(buffer)
        if len(shape) > MAX_RANK:
            raise TirError(
                f"`{buffer.name}` has {len(shape)} axes, and an argument can have at most {MAX_RANK}", buffer
            )
        kind = f"{'an' if element.is_signed else 'a'} {element} array of shape {_text(tuple(shape))}"
        if element.is_packed:
            if not shape or buffer.strides or (ops.constant_value(shape[-1]) or 0) % 2:
                message = (
                    f"an argument of {element} must be contiguous with an even last axis, and `{buffer.name}` is not"
                )
                raise TirError(message, buffer, "its array has two elements to a byte")
            kind += _PACKED
        has_rank = self._field(position, "ndim") == len(shape)
        self._check(position, ops.logical_and(self._holds(position, element), has_rank), kind)
        self._check(position, self._is(position, "here"), "on {device}")
        if is_written:
            self._check(position, self._is(position, "writable"), "writable")

    def solve_sizes(self, arrays: list[tuple[int, Buffer]]) -> None:
        """Give each size its value: from where it stands alone if it does, and else from a form such as `n * 8`."""
        equations: list[tuple[Expr, Expr]] = []  # What a buffer states, and what its array gives.
        for position, buffer in arrays:
            equations += [(size, self._shape(position, axis)) for axis, size in enumerate(buffer.shape)]
            for axis, stride in enumerate(buffer.strides):
                equations.append((stride, self._stride(position, axis) // buffer.dtype.bytes))
        # A size that is cut short here fails the check of the same axis later.
        for own, given in equations:
            if isinstance(own, Var) and own in self._unknown:
                self._bind(own, given)
        for _ in range(len(self._unknown)):
            for own, given in equations:
                self._solve(own, given)
        for _, buffer in arrays:
            if isinstance(buffer.elem_offset, Var) and buffer.elem_offset in self._unknown:
                self._bind(buffer.elem_offset, IntImm(INT64, 0))
        for size in self._unknown:
            hint = f"make `{size.name}` a parameter, or the whole extent of one axis of an array"
            raise TirError(f"no argument of `{self._func.name}` tells the value of `{size.name}`", size, hint)

    def _solve(self, own: Expr, given: Expr) -> None:
        unknown = [var for var in free_vars(own) if var in self._unknown]
        if len(unknown) != 1:
            return
        numbers = ValueNumbering()
        form = collect(own, numbers)
        atoms = {numbers.exprs[atom]: coefficient for atom, coefficient in form.terms.items()}
        holders = [atom for atom in atoms if unknown[0] in free_vars(atom)]
        if len(holders) == 1 and (holders[0].value if isinstance(holders[0], Cast) else holders[0]) is unknown[0]:
            coefficient = atoms.pop(holders[0])
            for atom, factor in atoms.items():
                given = given - widen(atom) * factor
            self._bind(unknown[0], (given - form.constant) // coefficient)

    def check_layout(self, position: int, buffer: Buffer, is_written: bool) -> None:
        shape, element = _array_shape(buffer), buffer.dtype.element
        sizes = [widen(size) for size in shape]
        matches = [self._shape(position, axis) == size for axis, size in enumerate(sizes)]
        note = _PACKED * element.is_packed
        if all(isinstance(size, IntImm) for size in shape):
            self._check(position, ops.all_of(matches), f"of shape {_text(tuple(shape))}{note}")
        else:
            for axis, size in enumerate(shape):
                if not isinstance(size, IntImm) and size.dtype.bits < 64:
                    fits = self._shape(position, axis) <= size.dtype.highest
                    self._check(
                        position, fits, f"of shape {_text(tuple(shape))}, where `{_text(size)}` is {size.dtype}"
                    )
            values = "(" + ", ".join(["{}"] * len(shape)) + ("," if len(shape) == 1 else "") + ")"
            self._check(position, ops.all_of(matches), f"of shape {_text(tuple(shape))} = {values}{note}", *sizes)
        is_empty = self._field(position, "begin") == self._field(position, "end")
        if buffer.strides:
            self._check_strides(position, buffer, is_empty, is_written)
        else:
            self._check(position, self._is(position, "compact"), "contiguous, with its last axis innermost")
        address = ops.call(intrinsics.ARG_VALUE, self._args, position, dtype=INT64)
        is_aligned = ops.logical_or((address & (element.bytes - 1)) == 0, is_empty)
        if is_written or not self._func.attrs.get(READS_UNALIGNED):
            self._check(position, is_aligned, f"at an address that is a multiple of {element.bytes}")
        pointer: Expr = ops.call(intrinsics.ARG_VALUE, self._args, position, dtype=HANDLE)
        if ops.constant_value(buffer.elem_offset) != 0:
            # The array is the buffer itself, and the buffer's pointer is that far before its first element.
            pointer = ops.call(intrinsics.POINTER_ADD, pointer, widen(buffer.elem_offset) * -buffer.dtype.bytes)
        self.stmts.append(Bind(buffer.data, pointer).at(buffer))

    def _check_strides(self, position: int, buffer: Buffer, is_empty: Expr, is_written: bool) -> None:
        byte_strides = [widen(stride) * buffer.dtype.bytes for stride in buffer.strides]
        byte_strides += [IntImm(INT64, buffer.dtype.element.bytes)] * (buffer.dtype.lanes > 1)
        matches, distinct = [], []
        for axis, byte_stride in enumerate(byte_strides):
            is_moot = ops.logical_or(is_empty, self._shape(position, axis) == 1)
            matches.append(ops.logical_or(is_moot, self._stride(position, axis) == byte_stride))
            distinct.append(ops.logical_or(is_moot, self._stride(position, axis) != 0))
        blanks = ", ".join(["{}"] * len(byte_strides))
        expected = f"laid out with the strides {_text(buffer.strides)}, which is ({blanks}) in bytes"
        self._check(position, ops.all_of(matches), expected, *byte_strides)
        if is_written:
            self._check(position, ops.all_of(distinct), "free of zero strides, since it is written")

    def check_overlaps(self, rules: OverlapRules) -> None:
        for position in range(len(self._func.params)):
            row = rules.row(position)
            if len(row) > position:
                self._check_own_overlap(position)
            if not rules.are_few and (others := row[:position].rstrip("0")):
                other = Var("overlapped", INT64)
                self._bind(other, ops.call(intrinsics.ARG_OVERLAP, self._args, position, others))
                self._check(position, other < 0, f"an array that does {NOT_OVERLAP} {{:parameter}}", other)
        for rule in rules.listed() if rules.are_few else ():
            if rule.first != rule.second:
                self._check_pair(rule)

    def _check_own_overlap(self, position: int) -> None:
        buffer = self._buffer(position)
        axes = range(len(_array_shape(buffer)))
        sizes, strides = ([read(position, axis) for axis in axes] for read in (self._shape, self._stride))
        are_apart = rows_are_apart(sizes, strides, buffer.dtype.element.bytes)
        is_fine = ops.logical_or(self._is(position, "compact"), are_apart)
        self._check(position, is_fine, f"an array whose rows do {NOT_OVERLAP} or interleave, since it is written")

    def _check_pair(self, rule: OverlapRule) -> None:
        first, second = rule.first, rule.second
        begin, end = ([self._field(at, name) for at in (first, second)] for name in ("begin", "end"))
        is_fine = ops.maximum(*begin) >= ops.minimum(*end)
        other = _text(parameter_names(self._func)[first])
        expected = f"an array that does {NOT_OVERLAP} {other}"
        if rule.may_be_identical:
            same = begin[0] == begin[1], end[0] == end[1]
            is_identical = ops.all_of((*same, self._is(first, "compact"), self._is(second, "compact")))
            is_fine, expected = ops.logical_or(is_fine, is_identical), f"the same array as {other} or {NOT_OVERLAP} it"
        self._check(second, is_fine, expected)


def _array_shape(buffer: Buffer) -> list[Expr]:
    """The lanes of a vector type are the last axis of the array."""
    return [*buffer.shape, *[ops.as_expr(buffer.dtype.lanes)] * (buffer.dtype.lanes > 1)]


def written_arguments(body: Stmt) -> tuple[int, ...]:
    """The positions of the arrays that the checks in the body of a packed function require to be writable."""
    tests = (call for check in walk(body, CheckArgument) for call in walk(check, Call) if call.op is intrinsics.ARG_IS)
    traits = (test.args[1:] for test in tests)
    positions = (at for at, trait in traits if isinstance(trait, StringImm) and trait.value == "writable")
    return tuple(sorted({int(ops.constant_value(position) or 0) for position in positions}))
