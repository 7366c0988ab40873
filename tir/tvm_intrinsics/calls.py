"""What each of TVM's calls does, as statements with tir's intrinsics."""

from collections.abc import Callable, Collection
from typing import Any

from tir.errors import TirError
from tir.ir import (
    BOOL, INT32, AddressOf, Buffer, BufferLoad, DType, Evaluate, Expr, Stmt, StringImm, Var, allocate, indexing, mma,
    new_buffer, ops, ptx, seq, serial_loop,
)  # fmt: skip
from tir.ir.intrinsics import Intrinsic
from tir.ir.stmt import UNROLL_LATE
from tir.tvm_intrinsics.fragments import PER_LANE, SIDE, Fragments, Registers
from tir.tvm_intrinsics.pointers import Pointers

_TYPES = {
    **{name: name for name in ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32")},
    "fp16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "fp32": "float32",
    "fp64": "float64",
    ".f16": "float16",
    ".bf16": "bfloat16",
    ".tf32": "float32",
    ".f32": "float32",
    ".f64": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    ".s8": "int8",
    ".u8": "uint8",
    ".s32": "int32",
}


def _constant(operand: Expr, role: str, allowed: Collection[Any]) -> Any:
    given = operand.value if isinstance(operand, StringImm) else ops.constant_value(operand)
    if given not in allowed:
        listed = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else ", ".join(map(repr, allowed))
        raise TirError(f"{role} cannot be {operand}", hint=f"tir supports {listed}")
    return given


def _emit(op: Intrinsic, *operands: Any) -> Stmt:
    given = [AddressOf(each.buffer, each.indices) if isinstance(each, BufferLoad) else each for each in operands]
    return Evaluate(ops.call(op, *given))


def _int32(value: Expr) -> Expr:
    return ops.cast(INT32, value)


def _assign(count: int, target: Callable[[Expr], BufferLoad], value: Callable[[Expr], Any]) -> Stmt:
    position = Var("e")
    place = target(position)
    loop = serial_loop(position, count, indexing.store(place.buffer, place.indices, value(position)))
    return loop.replace(annotations={UNROLL_LATE: True})


def _scratch(like: Registers, count: int) -> tuple[Stmt, Registers]:
    """An intrinsic gets a copy of a fragment, since a buffer whose address is taken cannot shrink. It costs nothing."""
    buffer = new_buffer(f"{like.first.buffer.name}_part", like.first.dtype, (count,), "local")
    return allocate(buffer), Registers(BufferLoad(buffer, (ops.as_expr(0),)))


def _in_registers(*operands: Registers) -> None:
    for buffer in (operand.first.buffer for operand in operands):
        if buffer.scope() != "local":
            raise TirError(f'`{buffer.name}` must have the scope "local" or "warp", not "{buffer.scope()}"')


def _mma(result: Registers, start: Registers, a: Registers, b: Registers, form: str, count: int = 1) -> Stmt:
    """`result = start + a @ b`, in `count` instructions side by side."""
    _in_registers(result, a, b)
    c_size, a_size, b_size = mma.Form.named(form).fragment_sizes
    stmts, copies = [], []
    for operand, size in ((start, c_size * count), (a, a_size), (b, b_size * count)):
        allocation, copy = _scratch(operand, size)
        stmts += [allocation, _assign(size, copy.at, operand.at)]
        copies.append(copy)
    accumulator, left, right = copies
    stmts += [_emit(mma.MMA, accumulator.at(i * c_size), left.first, right.at(i * b_size), form) for i in range(count)]
    return seq(stmts, _assign(c_size * count, result.at, accumulator.at))


def _load_matrices(target: Registers, row: BufferLoad, count: int, transpose: bool) -> Stmt:
    _in_registers(target)
    size = count * 4 // target.first.dtype.bytes
    allocation, copy = _scratch(target, size)
    return seq(allocation, _emit(ptx.LDMATRIX, copy.first, row, count, transpose), _assign(size, target.at, copy.at))


def _position(lane: Expr, element: Expr, dtype: DType, is_b: bool = False) -> tuple[Expr, Expr]:
    """Where a lane's element is in a 16x16 fragment: its row and column, or for operand B its n and k."""
    if dtype.bytes == 1:
        return lane // 4 + element // 4 * 8, lane % 4 * 4 + element % 4
    down, across = (element // 4, element // 2 % 2) if is_b else (element // 2 % 2, element // 4)
    return lane // 4 + down * 8, across * 8 + lane % 4 * 2 + element % 2


class Calls:
    """Each public method is the call of its name, and takes the operands that it has in TVM 0.19."""

    def __init__(self, pointers: Pointers, fragments: Fragments, barriers: Buffer, lane: Callable[[], Expr]) -> None:
        self._pointers, self._fragments, self._barriers, self._lane = pointers, fragments, barriers, lane

    def _registers(self, pointer: Expr, offset: Expr) -> Registers:
        is_in_warp = self._fragments.local_for(pointer) is not None
        return self._fragments.registers(pointer, offset, self._lane() if is_in_warp else None)

    def ptx_mma(
        self, shape: Expr, a_layout: Expr, b_layout: Expr, a_type: Expr, b_type: Expr, c_type: Expr, a: Expr,
        a_offset: Expr, b: Expr, b_offset: Expr, c: Expr, c_offset: Expr, saturates: Expr, bit_op: Expr | None = None,
    ) -> Stmt:  # fmt: skip
        types = [_constant(each, "a type", _TYPES) for each in (a_type, b_type, c_type)]
        form = _constant(shape, "the shape", dict.fromkeys(name.split(".")[0] for name in mma.FORMS))
        _constant(a_layout, "the layout of A", ["row"])
        _constant(b_layout, "the layout of B", ["col"])
        operands = self._registers(a, a_offset), self._registers(b, b_offset), self._registers(c, c_offset)
        for operand, name in zip(operands, types, strict=True):
            if operand.first.dtype != _TYPES[name]:
                hint = "cast the values as you fill the fragment"
                raise TirError(
                    f'`{operand.first.buffer.name}` holds {operand.first.dtype}, which is not "{name}"', hint=hint
                )
        form += ".tf32" * types[0].endswith("tf32") + ".satfinite" * _constant(saturates, "`saturate`", (0, 1))
        return _mma(operands[2], operands[2], operands[0], operands[1], form)

    def ptx_ldmatrix(
        self, transpose: Expr, count: Expr, kind: Expr, local: Expr, local_offset: Expr, shared: Expr, offset: Expr
    ) -> Stmt:
        is_transposed = bool(_constant(transpose, "`trans`", (0, 1)))
        _constant(kind, "the type", [".b16"])
        target = self._registers(local, local_offset)
        if not (is_transposed and target.first.dtype.bytes == 1):
            row = self._pointers.retyped(self._pointers.element(shared, offset), target.first.dtype)
            return _load_matrices(target, row, _constant(count, "the number of matrices", (1, 2, 4)), is_transposed)
        # No instruction transposes bytes. Here TVM takes `offset` as the stride of a 32x16 matrix.
        _constant(count, "the number of transposed matrices of bytes", [4])
        lane = self._lane()

        def byte(e: Expr) -> Expr:
            return self._pointers.element(
                shared, (e // 4 % 2 * 16 + lane % 4 * 4 + e % 4) * offset + lane // 4 + e // 8 * 8
            )

        return _assign(16, target.at, byte)

    def mma_fill(self, size: Expr, pointer: Expr, offset: Expr) -> Stmt:
        target = self._fragments.registers(pointer, offset, None)
        return _assign(_constant(size, "the number of elements", range(1, 257)), target.at, lambda _: 0)

    def mma_store(self, m: Expr, n: Expr, destination: Expr, source: Expr, offset: Expr, stride: Expr) -> Stmt:
        for side in (m, n):
            _constant(side, "m or n", [SIDE])
        accumulator = self._fragments.registers(source, offset, None)
        return _assign(PER_LANE, self._in_memory(destination, stride, accumulator.first.dtype, True), accumulator.at)

    def _in_memory(
        self, pointer: Expr, stride: Expr, dtype: DType, is_row_major: bool, is_b: bool = False
    ) -> Callable[[Expr], BufferLoad]:
        def element(e: Expr) -> BufferLoad:
            line, along = _position(self._lane(), e, dtype, is_b)[:: 1 if is_row_major else -1]
            found = self._pointers.element(pointer, line * stride + along)
            if found.dtype is not dtype:
                raise TirError(f"`{found.buffer.name}` holds {found.dtype}, and the fragment holds {dtype}")
            return found

        return element

    def _tile(self, pointer: Expr, shape: tuple[Expr, ...], index: Expr, scope: str = "wmma") -> Registers:
        if any(ops.constant_value(side) != SIDE for side in shape):
            raise TirError(f"the shape cannot be {'x'.join(map(str, shape))}", hint="tir supports 16x16x16")
        return self._fragments.tile(pointer, index, scope)

    def tvm_fill_fragment(self, fragment: Expr, m: Expr, n: Expr, k: Expr, index: Expr, value: Expr) -> Stmt:
        return _assign(PER_LANE, self._tile(fragment, (m, n, k), index).at, lambda _: value)

    def tvm_load_matrix_sync(
        self, fragment: Expr, m: Expr, n: Expr, k: Expr, index: Expr, source: Expr, stride: Expr, layout: Expr
    ) -> Stmt:
        target, is_b = self._tile(fragment, (m, n, k), index), getattr(fragment, "scope", "") == "wmma.matrix_b"
        is_row_major, dtype = _is_row_major(layout) != is_b, target.first.dtype
        if dtype.is_half and getattr(fragment, "scope", "") != "wmma.accumulator":
            lane = self._lane()
            halves = (lane // 16, lane // 8 % 2) if is_b else (lane // 8 % 2, lane // 16)
            line, along = halves if is_row_major else halves[::-1]
            row = self._pointers.element(source, (line * 8 + lane % 8) * stride + along * 8)
            if row.buffer.scope().startswith("shared"):
                return _load_matrices(target, row, 4, not is_row_major)
        return _assign(PER_LANE, target.at, self._in_memory(source, stride, dtype, is_row_major, is_b))

    def tvm_store_matrix_sync(
        self, fragment: Expr, m: Expr, n: Expr, k: Expr, index: Expr, destination: Expr, stride: Expr, layout: Expr
    ) -> Stmt:
        accumulator = self._tile(fragment, (m, n, k), index, "wmma.accumulator")
        target = self._in_memory(destination, stride, accumulator.first.dtype, _is_row_major(layout))
        return _assign(PER_LANE, target, accumulator.at)

    def tvm_mma_sync(
        self, d: Expr, d_index: Expr, a: Expr, a_index: Expr, b: Expr, b_index: Expr, c: Expr, c_index: Expr
    ) -> Stmt:
        tile = self._fragments.tile
        result, start = tile(d, d_index, "wmma.accumulator"), tile(c, c_index, "wmma.accumulator")
        return _mma(result, start, tile(a, a_index, "wmma.matrix_a"), tile(b, b_index, "wmma.matrix_b"), "m16n8k16", 2)

    def ptx_cp_async(
        self, shared: Expr, to: Expr, source: Expr, offset: Expr, size: Expr, predicate: Expr | None = None
    ) -> Stmt:
        origin, count = self._pointers.element(source, offset), _constant(size, "the number of bytes", (4, 8, 16))
        destination = self._pointers.retyped(self._pointers.element(shared, to), origin.dtype)
        read = count if predicate is None else _int32(ops.cast(BOOL, predicate)) * count
        return _emit(mma.CP_ASYNC, destination, origin, count, read)

    def ptx_commit_group(self) -> Stmt:
        return _emit(mma.CP_ASYNC_COMMIT)

    def ptx_wait_group(self, pending: Expr) -> Stmt:
        return _emit(mma.CP_ASYNC_WAIT, _int32(pending))

    def create_barriers(self, count: Expr) -> Stmt:
        _constant(count, "the number of barriers", range(1, 1025))
        return seq()

    def _barrier(self, number: Expr) -> BufferLoad:
        count, known = ops.constant_value(self._barriers.shape[0]) or 0, ops.constant_value(number)
        if not count or (known is not None and not 0 <= known < count):
            raise TirError(f"there is no barrier {number}, since T.create_barriers has made {count}")
        return BufferLoad(self._barriers, (number,))

    def ptx_init_barrier_thread_count(self, number: Expr, count: Expr) -> Stmt:
        return _emit(ptx.MBARRIER_INIT, self._barrier(number), _int32(count))

    def ptx_arrive_barrier(self, number: Expr) -> Stmt:
        return _emit(ptx.MBARRIER_ARRIVE, self._barrier(number))

    def ptx_arrive_barrier_expect_tx(self, number: Expr, size: Expr) -> Stmt:
        return _emit(ptx.MBARRIER_EXPECT, self._barrier(number), _int32(size))

    def ptx_cp_async_barrier(self, number: Expr) -> Stmt:
        return _emit(mma.CP_ASYNC_ARRIVE, self._barrier(number), False)

    def ptx_wait_barrier(self, number: Expr) -> Stmt:
        """TVM only ever waits for a barrier's first phase."""
        return _emit(ptx.MBARRIER_WAIT, self._barrier(number), 0)


def _is_row_major(layout: Expr) -> bool:
    return bool(_constant(layout, "the layout", ("row_major", "col_major")) == "row_major")


NAMES = frozenset(name for name in vars(Calls) if not name.startswith("_"))
