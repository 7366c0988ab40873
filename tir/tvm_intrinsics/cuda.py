"""TVM's tensor-core intrinsics for `tensorize`, under the names of `tvm.tir.tensor_intrin.cuda`.

Each fills, loads, multiplies or stores a 16x16 tile with one warp. The "wmma" family keeps tiles in buffers whose
layout is hidden. The "mma" family keeps them in "warp" buffers, laid out by the index maps below.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tir.errors import TirError
from tir.ir import (
    Buffer, BufferLoad, DType, Evaluate, Expr, For, ForKind, PrimFunc, Stmt, ThreadAxis, Var, intrinsics, new_buffer,
    ops, seq, tiles,
)  # fmt: skip
from tir.ir.target import WARP_SIZE
from tir.tvm_intrinsics.fragments import PER_LANE, SIDE

Layout: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]
# A description, an implementation, and the orders of their buffers.
Parts: TypeAlias = tuple[PrimFunc, PrimFunc, tuple[str | None, ...]]


def shared_16x16_to_ldmatrix_32x8_layout(i: Any, j: Any) -> tuple[Any, Any]:
    """The lane that holds an element of a tile, and its register there."""
    return i % 8 * 4 + j % 8 // 2, j // 8 * 4 + i // 8 * 2 + j % 2


def shared_16x32_to_ldmatrix_32x16_layout(i: Any, j: Any) -> tuple[Any, Any]:
    return i % 8 * 4 + j % 16 // 4, j // 16 * 8 + i // 8 * 4 + j % 4


def shared_32x16_to_ldmatrix_32x16_layout(i: Any, j: Any) -> tuple[Any, Any]:
    return j % 8 * 4 + i % 16 // 4, j // 8 * 8 + i // 16 * 4 + i % 4


def ldmatrix_32x8_to_shared_16x16_layout(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    return local_id % 4 // 2 * 8 + thread_id // 4, local_id // 4 * 8 + thread_id % 4 * 2 + local_id % 2


_WARP_LAYOUTS: dict[tuple[int, int], Layout] = {
    (16, 16): shared_16x16_to_ldmatrix_32x8_layout,
    (16, 32): shared_16x32_to_ldmatrix_32x16_layout,
    (32, 16): shared_32x16_to_ldmatrix_32x16_layout,
}


class _Parameter(NamedTuple):
    """A parameter of an intrinsic."""

    name: str
    dtype: str
    scope: str
    shape: tuple[int, int] = (SIDE, SIDE)
    order: str | None = None

    def declared(self) -> Buffer:
        """A view that may lie anywhere in a larger buffer."""
        shape = (WARP_SIZE, self.shape[0] * self.shape[1] // WARP_SIZE) if self.scope == "warp" else self.shape
        strides = () if self.scope == "warp" else (Var("row_stride"), Var("column_stride"))
        buffer = new_buffer(self.name, DType(self.dtype), shape, self.scope)
        return buffer.replace(strides=strides, elem_offset=Var("elem_offset"))

    def element(self, buffer: Buffer, i: Expr, j: Expr) -> BufferLoad:
        return BufferLoad(buffer, _WARP_LAYOUTS[self.shape](i, j) if self.scope == "warp" else (i, j))


def _operand(role: str, dtype: str, is_transposed: bool, is_wmma: bool) -> _Parameter:
    """The registers hold A by rows and B by columns, whichever way the tile lay in memory."""
    size_k = SIDE if is_wmma else 2 * SIDE // DType(dtype).bytes
    shape = (SIDE, size_k) if (role == "a") != is_transposed else (size_k, SIDE)
    order = f"{'the transpose of ' * is_transposed}operand {role.upper()}" if role == "b" or is_transposed else None
    return _Parameter(role.upper(), dtype, f"wmma.matrix_{role}" if is_wmma else "warp", shape, order)


def _accumulator(dtype: str, is_wmma: bool) -> _Parameter:
    return _Parameter("C", dtype, "wmma.accumulator" if is_wmma else "warp")


def _intrinsic(params: Sequence[_Parameter], describe: Callable[..., Stmt], implement: Callable[..., Stmt]) -> Parts:
    def function(name: str, body: Callable[..., Stmt]) -> PrimFunc:
        buffers = tuple(tile.declared() for tile in params)
        sizes = tuple(size for buffer in buffers for size in buffer.layout if isinstance(size, Var))
        return PrimFunc(name, tuple(buffer.data for buffer in buffers), sizes, buffers, seq(body(*buffers)))

    orders = tuple(tile.order for tile in params)
    return function("description", describe), function("implementation", implement), orders


def _call(name: str, *args: Any, dtype: str = "handle") -> Stmt:
    return Evaluate(ops.call(intrinsics.named(name), *args, dtype=DType(dtype)))


def _in_each_lane(body: Callable[[Expr], Stmt]) -> Stmt:
    lane = Var("lane")
    return For(lane, ops.as_expr(0), ops.as_expr(WARP_SIZE), seq(body(lane)), ForKind.THREAD, ThreadAxis.THREAD_X)


def _fragment(view: Buffer) -> tuple[Expr, Expr]:
    """The pointer of a wmma buffer, and which of its fragments a view is."""
    row, column = view.elem_offset // view.strides[0], view.elem_offset % view.strides[0]
    return view.data, row // SIDE * (view.strides[0] // SIDE) + column // SIDE


def _on_fragment(name: str, view: Buffer, *args: Any) -> Stmt:
    pointer, index = _fragment(view)
    return _call(name, pointer, SIDE, SIDE, SIDE, index, *args)


def _registers(view: Buffer, lane: Expr, half: int = 0) -> tuple[Expr, Expr]:
    """The pointer of a "warp" buffer, and where the first or the second half of a lane's elements begins."""
    return view.data, view.elem_offset + lane * view.shape[1] + view.shape[1] // 2 * half


def _copying(to: _Parameter, target: Buffer, source: _Parameter, origin: Buffer) -> Stmt:
    def move(i: Expr, j: Expr) -> Stmt:
        return tiles.assign(to.element(target, i, j), source.element(origin, i, j))

    return tiles.loop_nest(to.shape, move, ForKind.SERIAL)


def _fill(tile: _Parameter) -> Parts:
    zero = ops.const(0, DType(tile.dtype))

    def describe(c: Buffer) -> Stmt:
        return tiles.loop_nest(tile.shape, lambda i, j: tiles.assign(tile.element(c, i, j), zero), ForKind.SERIAL)

    def implement(c: Buffer) -> Stmt:
        if tile.scope != "warp":
            return _on_fragment("tvm_fill_fragment", c, zero)
        return _in_each_lane(lambda _: _call("mma_fill", PER_LANE, c.data, c.elem_offset, dtype=tile.dtype))

    return _intrinsic([tile], describe, implement)


def _load(role: str, dtype: str, is_transposed: bool, is_wmma: bool, scope: str) -> Parts:
    tile = _operand(role, dtype, is_transposed, is_wmma)
    memory = _Parameter("Source", dtype, scope, tile.shape)

    def load_matrices(source: Buffer, target: Buffer, lane: Expr) -> Stmt:
        # Each group of eight lanes names the rows of one quarter. Those of a transposed tile go across, then down.
        down, across = (lane // 16, lane // 8 % 2) if is_transposed else (lane // 8 % 2, lane // 16)
        offset = (down * 8 + lane % 8) * source.strides[0] + across * (tile.shape[1] // 2)
        transposes = is_transposed == (role == "a")
        if transposes and source.dtype.bytes == 1:
            offset = source.strides[0]  # T.ptx_ldmatrix then gathers bytes, and takes this as their stride.
        operands = *_registers(target, lane), source.access_ptr("r"), offset
        return _call("ptx_ldmatrix", transposes, 4, ".b16", *operands, dtype=dtype)

    def implement(source: Buffer, target: Buffer) -> Stmt:
        if not is_wmma:
            return _in_each_lane(functools.partial(load_matrices, source, target))
        layout = "col_major" if is_transposed else "row_major"
        return _on_fragment("tvm_load_matrix_sync", target, source.access_ptr("r"), source.strides[0], layout)

    return _intrinsic([memory, tile], lambda source, target: _copying(tile, target, memory, source), implement)


def _store(tile: _Parameter, scope: str) -> Parts:
    memory = _Parameter("Target", tile.dtype, scope)

    def implement(c: Buffer, target: Buffer) -> Stmt:
        pointer, stride = target.access_ptr("w"), target.strides[0]
        if tile.scope != "warp":
            return _on_fragment("tvm_store_matrix_sync", c, pointer, stride, "row_major")
        return _in_each_lane(
            lambda _: _call("mma_store", SIDE, SIDE, pointer, c.data, c.elem_offset, stride, dtype=tile.dtype)
        )

    return _intrinsic([tile, memory], lambda c, target: _copying(memory, target, tile, c), implement)


def _multiply(dtype: str, acc_type: str, transposes_a: bool, transposes_b: bool, is_wmma: bool) -> Parts:
    left, right = _operand("a", dtype, transposes_a, is_wmma), _operand("b", dtype, transposes_b, is_wmma)
    accumulator, size_k = _accumulator(acc_type, is_wmma), max(left.shape)

    def describe(a: Buffer, b: Buffer, c: Buffer) -> Stmt:
        def update(i: Expr, j: Expr, k: Expr) -> Stmt:
            x = left.element(a, k, i) if transposes_a else left.element(a, i, k)
            y = right.element(b, j, k) if transposes_b else right.element(b, k, j)
            place = accumulator.element(c, i, j)
            return tiles.assign(place, place + ops.cast(acc_type, x) * ops.cast(acc_type, y))

        return tiles.loop_nest((SIDE, SIDE, size_k), update, ForKind.SERIAL)

    def implement(a: Buffer, b: Buffer, c: Buffer) -> Stmt:
        if is_wmma:
            return _call("tvm_mma_sync", *_fragment(c), *_fragment(a), *_fragment(b), *_fragment(c))

        def eight_columns(lane: Expr, half: int) -> Stmt:
            operands = *_registers(a, lane), *_registers(b, lane, half), *_registers(c, lane, half)
            return _call(
                "ptx_mma", f"m16n8k{size_k}", "row", "col", dtype, dtype, acc_type, *operands, False, dtype=acc_type
            )

        return _in_each_lane(lambda lane: seq(eight_columns(lane, 0), eight_columns(lane, 1)))

    return _intrinsic([left, right, accumulator], describe, implement)


_GEMM_TYPES = [("float16", "float32"), ("float16", "float16"), ("bfloat16", "float32"), ("int8", "int32")]
_SHARED = ("shared", "shared.dyn")


def _short(dtype: str, is_wmma: bool) -> str:
    return dtype.replace("float", "f").replace("int", "s" if is_wmma else "i")


def _group(
    is_wmma: bool, load_scope: str, store_scope: str, dtype: str, acc_type: str, transposes_a: bool, transposes_b: bool
) -> Iterator[tuple[str, str, Callable[[], Parts]]]:
    """The role, the name and the maker of each of the five intrinsics that make up a GEMM."""
    short, acc = _short(dtype, is_wmma), _short(acc_type, is_wmma)
    loaded, stored = load_scope.replace(".", "_"), store_scope.replace(".", "_")
    accumulator = _accumulator(acc_type, is_wmma)
    name = f"wmma_fill_16x16x16_{acc}" if is_wmma else f"mma_fill_16x16_{acc}"
    yield "init", name, functools.partial(_fill, accumulator)
    for role, is_transposed in (("a", transposes_a), ("b", transposes_b)):
        operand = f"{short}_{role}{'_trans' * is_transposed}"
        dynamic = loaded.removeprefix("shared")
        name = f"wmma_load_16x16x16_{operand}_{loaded}" if is_wmma else f"mma_ldmatrix_{operand}{dynamic}"
        yield f"load_{role}", name, functools.partial(_load, role, dtype, is_transposed, is_wmma, load_scope)
    types = f"{short}{short}{acc}"
    suffix = "_trans_a" * transposes_a + ("_trans" if is_wmma else "_trans_b") * transposes_b
    name = f"wmma_sync_16x16x16_{types}{suffix}" if is_wmma else f"mma_{types}{suffix}"
    yield "compute", name, functools.partial(_multiply, dtype, acc_type, transposes_a, transposes_b, is_wmma)
    name = f"wmma_store_16x16x16_{acc}_{stored}" if is_wmma else f"mma_store_16x16_{acc}_{stored}_"
    yield "store", name, functools.partial(_store, accumulator, store_scope)


def _all() -> Iterator[tuple[str, Callable[[], Parts]]]:
    flags = (False, True)
    choices = itertools.product(flags, _SHARED, ("global", *_SHARED), _GEMM_TYPES, flags, flags)
    for is_wmma, load_scope, store_scope, (dtype, acc_type), transposes_a, transposes_b in choices:
        if is_wmma or dtype != "int8" or not transposes_a:  # No instruction transposes the bytes of A.
            group = _group(is_wmma, load_scope, store_scope, dtype, acc_type, transposes_a, transposes_b)
            for role, name, make in group:
                yield name, make
                # TVM has a second store of each kind, in plain statements. Here they are one.
                yield from [(f"{name}simple_", make)] * (role == "store" and not is_wmma)


BUILT_IN = dict(_all())


def _names(is_wmma: bool, *choices: Any) -> dict[str, str]:
    names = {role: name for role, name, _ in _group(is_wmma, *choices)}
    for name in names.values():
        if name not in BUILT_IN:
            known = ", ".join(f"{dtype} into {acc_type}" for dtype, acc_type in _GEMM_TYPES)
            raise TirError(f"there is no intrinsic {name!r}", hint=f"they load from shared memory, and sum {known}")
    return names


def get_wmma_intrin_group(
    load_scope: str, store_scope: str, in_dtype: str, out_dtype: str, trans_b: bool
) -> dict[str, str]:
    """The names of the intrinsics "init", "load_a", "load_b", "compute" and "store" that go together."""
    return _names(True, load_scope, store_scope, in_dtype, out_dtype, False, trans_b)


def get_mma_intrin_group(
    load_scope: str,
    store_scope: str,
    in_dtype: str,
    out_dtype: str,
    trans_a: bool,
    trans_b: bool,
    not_use_mma_store_intrinic: bool = True,
    store_to_smem_dtype: str | None = None,
) -> dict[str, str]:
    """The same for the "mma" family."""
    names = _names(False, load_scope, store_scope, in_dtype, out_dtype, trans_a, trans_b)
    stored = _short(store_to_smem_dtype or out_dtype, False)
    store = names["store"].replace(_short(out_dtype, False), stored) + "simple_" * not_use_mma_store_intrinic
    return names | {"store": store}


def __getattr__(constant: str) -> str:
    """TVM has a constant for each name, such as WMMA_LOAD_16x16x16_F16_A_DYN_INTRIN, in no regular spelling."""

    def words(name: str) -> list[str]:
        return [word for word in name.lower().split("_") if word not in ("", "intrin", "mma", "shared")]

    for name in BUILT_IN if "_INTRIN" in constant else ():
        if words(name) == words(constant):
            return name
    raise AttributeError(f"module {__name__!r} has no attribute {constant!r}")
